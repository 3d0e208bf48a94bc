"""Builds the layers that a plan calls for, beside the model and without changing it."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from sonic.distributed.executor import groups_needed
from sonic.distributed.groups import RankGroup, connect
from sonic.distributed.selection import choose_methods
from sonic.kernels.mosaic.mosaic import Weight
from sonic.models.checkpoints.weight_source import WeightSource
from sonic.models.experts.finding import NamedExperts
from sonic.models.experts.sharded import ShardedExperts
from sonic.models.experts.weights import LayerWeights
from sonic.models.linears import NamedLinear
from sonic.models.rewrite.dead_channels import DeadChannels, reduced
from sonic.models.rewrite.launch import PieceValues, StackedLinear, stacked
from sonic.models.rewrite.layer import QuantizedAs, RewrittenLinear
from sonic.models.rewrite.slices import LayerSlices
from sonic.models.weight_stats import WeightStats
from sonic.nn.devices import Devices
from sonic.planner.ir.layout import Layout
from sonic.planner.ir.model_plan import LayerDecision, LayerPlan, ModelPlan


@dataclass(frozen=True)
class LayerBuilder:
    """Builds this process's part of each rewritten layer, from the source of its weight."""

    linears: Mapping[str, NamedLinear]
    weights: WeightSource
    stats: Mapping[str, WeightStats]
    dead_inputs: Mapping[str, Tensor]
    devices: Devices
    rank_group: RankGroup | None

    def layers(self, plan: ModelPlan) -> Iterator[RewrittenLinear]:
        for launch in plan.launches:
            linear = self.linears.get(launch[0].name)
            if launch[0].decision is LayerDecision.REWRITTEN and linear and not linear.is_tied:
                yield from self.launch(launch)

    def experts(
        self, plan: ModelPlan, sources: Mapping[NamedExperts, LayerWeights]
    ) -> Iterator[tuple[NamedExperts, ShardedExperts]]:
        rewritten = {one.name for one in plan.layers if one.decision is LayerDecision.REWRITTEN}
        for layer, weights in sources.items():
            if layer.name in rewritten:
                layout = plan.shardings[layer.name].layout
                sharers = self._sharers(layout)
                yield layer, ShardedExperts(layer, weights, layout, sharers, self.devices)

    def tied(self, plan: ModelPlan) -> list[NamedLinear]:
        """Returns the layers that keep their weights, and only multiply by them differently."""
        rewritten = (one for one in plan.layers if one.decision is LayerDecision.REWRITTEN)
        linears = (self.linears.get(one.name) for one in rewritten)
        return [linear for linear in linears if linear and linear.is_tied]

    def launch(self, layers: Sequence[LayerPlan]) -> Iterator[RewrittenLinear]:
        """Yields the layers that share one launch."""
        slices = [self._slices(layer, member) for member, layer in enumerate(layers)]
        biases = [self.linears[layer.name].bias() for layer in layers]
        values, dead_channels = zip(*map(self._values, slices, biases), strict=True)
        launch = StackedLinear(slices, values, self.devices)
        for own, bias, dead in zip(slices, biases, dead_channels, strict=True):
            masks = self.linears[own.name].masks()
            quantized = self._quantized_as(self.linears[own.name])
            yield RewrittenLinear(own, launch, bias, dead, masks, quantized, self.devices.home)

    def stacked(self, layers: Sequence[LayerPlan], number: int) -> Weight:
        """Returns the weight of one of this process's shards of a launch."""
        slices = [self._slices(layer, member) for member, layer in enumerate(layers)]
        place = list(slices[0].own_numbers).index(number)
        return stacked([self._values(own, None)[0][place] for own in slices]).weight

    def _quantized_as(self, linear: NamedLinear) -> QuantizedAs | None:
        source = self.weights.quantized(linear)
        if source is None:
            return None
        scales = source.quantization.to(torch.device("cpu"), copy=True)
        order = None if source.order is None else source.order.to("cpu", copy=True)
        return QuantizedAs(scales, source.activations, order)

    def _slices(self, layer: LayerPlan, member: int) -> LayerSlices:
        assert layer.sharding is not None
        sharers = self._sharers(layer.sharding.layout)
        transposed = self.linears[layer.name].transposed
        return LayerSlices(layer.name, transposed, layer.sharding, member, sharers)

    def _sharers(self, layout: Layout) -> RankGroup | None:
        period = layout.period
        return self.rank_group.run_of(period) if self.rank_group and period > 1 else None

    def _values(
        self, slices: LayerSlices, bias: Tensor | None
    ) -> tuple[list[PieceValues], DeadChannels | None]:
        linear = self.linears[slices.name]
        sharding = slices.sharding
        if sharding.reduction is not None:
            found = self.stats[linear.name], self.dead_inputs[linear.name]
            weight, dead = reduced(self.weights.whole(linear), *found, sharding.reduction)
            return [PieceValues(weight, dead.kept_bias(bias))], dead
        if sharding.widening is None:
            weights = self.weights.pieces(linear, slices.own_pieces)
        else:
            weights = list(slices.own_weights(self.weights.whole(linear)))
        return list(map(PieceValues, weights, slices.own_biases(bias))), None


def connect_layers(plan: ModelPlan, rank_group: RankGroup, device: torch.device) -> None:
    """Makes the groups of every copy of a model, and chooses their methods. All ranks must call."""
    groups = []
    needs = [(plan.span, [tuple(range(plan.span))])]
    for layout, _ in plan.layout_calls:
        period = layout.period
        needs.append((period, [*groups_needed(layout, period), tuple(range(period))]))
    for period, own in needs:
        for first in range(0, len(rank_group), period) if period > 1 else ():
            groups += [tuple(first + pe for pe in pes) for pes in own]
    connect(groups, device, rank_group)
    layouts = (layout for layout, _ in plan.layout_calls if layout.period > 1)
    choose_methods(((one, rank_group.run_of(one.period)) for one in layouts), plan.machine, device)
