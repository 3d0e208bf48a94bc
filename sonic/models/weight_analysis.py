"""Weight analysis: measures every linear layer's values before a model is planned."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor, nn

from sonic.core.census import TileCensus
from sonic.core.errors import SonicError
from sonic.core.formatting import enumerated
from sonic.core.sparsity import Sparsity
from sonic.kernels.mosaic.census import take_census
from sonic.kernels.mosaic.quantized import DTYPES, QuantizedTensor
from sonic.models.checkpoints.weight_source import WeightSource
from sonic.models.linears import NamedLinear
from sonic.models.rewrite.dead_channels import reduced, worthwhile
from sonic.models.stats_store import StatsStore
from sonic.models.tracing.dead_channels import NotExportable, find_dead_inputs, has_dead_channels
from sonic.models.tracing.trace import ExampleInputs
from sonic.models.weight_stats import WeightStats, analyse_weight, find_violation
from sonic.planner.ir.node import Node, Reduction, Violation
from sonic.planner.ir.workload import ModelWorkload

_Reductions = tuple[tuple[Reduction, TileCensus], ...]


@dataclass(frozen=True)
class WeightAnalysis:
    """What the values of a model's linear layers show. Each dict is by layer name."""

    linears: dict[str, NamedLinear]
    weights: WeightSource
    device: torch.device
    stats: dict[str, WeightStats]
    violations: dict[str, Violation | None]
    dead_inputs: dict[str, Tensor]
    """Marks the input channels that a trace, or a saved model, found to be zero."""
    notes: list[str]
    _reductions_by_name: dict[str, _Reductions] = field(default_factory=dict)

    @classmethod
    def run(
        cls,
        linears: Sequence[NamedLinear],
        weights: WeightSource,
        declared: Mapping[str, Sparsity],
        device: torch.device,
        stats_store: StatsStore | None,
    ) -> "WeightAnalysis":
        """Analyses the layers, with one weight on `device` at a time.

        With a `stats_store`, this rank analyses only its share, and `gather` fetches the rest.
        """
        analysis = cls({linear.name: linear for linear in linears}, weights, device, {}, {}, {}, [])
        for number, linear in enumerate(linears):
            saved = weights.saved(linear)
            none_dead = torch.zeros(linear.shape[1], dtype=torch.bool, device="cpu")
            analysis.dead_inputs[linear.name] = none_dead if saved is None else saved.dead_inputs
            if stats_store is not None and not stats_store.is_own_share(number):
                continue
            stats, violation = analysis._analyse(linear, declared.get(linear.name))
            analysis.stats[linear.name] = stats
            analysis.violations[linear.name] = violation
            if stats_store is not None:
                stats_store.post(number, stats, violation)
        return analysis

    def gather(self, stats_store: StatsStore) -> None:
        """Fetches the other ranks' results. Every rank must have finished `run`."""
        for number, name in enumerate(self.linears):
            if name not in self.stats:
                self.stats[name], self.violations[name] = stats_store.read(number)

    def find_dead_channels(
        self, model: nn.Module, dense: ModelWorkload, inputs: ExampleInputs | None
    ) -> None:
        """Propagates zeros through the model to fill `dead_inputs`, or notes why it cannot."""
        linears = list(self.linears.values())
        if not has_dead_channels(model, linears, self.stats):
            return
        if inputs is None:
            if not any(map(self.weights.saved, linears)):
                self.notes.append(
                    "Some features are dead. Give example_inputs to have them followed."
                )
            return
        free = [self.linears[layer.name] for layer in dense.layers if not layer.untouchable]
        try:
            found = find_dead_inputs(model, free, self.stats, self.weights.whole, inputs)
        except NotExportable as reason:
            self.notes.append(
                f"Dead features were not followed, as the model cannot be exported ({reason})."
            )
        else:
            self.dead_inputs.update(found)

    def workload(self, dense: ModelWorkload, *, force: bool) -> ModelWorkload:
        """Returns the `dense` workload with each layer's statistics filled in.

        With `force`, every layer that has sparsity to use is marked to be packed.
        """
        filled = dense.mapped(lambda layer: self._with_stats(layer, force))
        return replace(filled, notes=(*dense.notes, *self.notes, *self._left_quantized(dense)))

    def _left_quantized(self, dense: ModelWorkload) -> Iterator[str]:
        left = (self.linears[layer.name] for layer in dense.layers if layer.untouchable)
        if names := [linear.name for linear in left if self.weights.quantized(linear)]:
            yield (
                f"Not priced: dequantising {enumerated(names)} in every call, as a "
                "quantised layer does unless it is rewritten."
            )

    def _weight(self, linear: NamedLinear) -> Tensor | QuantizedTensor:
        return self.weights.as_stored(linear).to(self.device)

    def _analyse(
        self, linear: NamedLinear, declared: Sparsity | None
    ) -> tuple[WeightStats, Violation | None]:
        """Measures one layer. A saved layer's weight is read only to check a declared pattern."""
        saved = self.weights.saved(linear)
        if saved is None:
            weight = self._weight(linear)
            return analyse_weight(weight).with_reordering(weight), find_violation(weight, declared)
        violation = None if declared is None else find_violation(self._weight(linear), declared)
        is_quantized = self.weights.quantized(linear) is not None
        return saved.stats if is_quantized else saved.stats.in_dtype(linear.dtype), violation

    def _with_stats(self, layer: Node, force: bool) -> Node:
        linear = self.linears[layer.name]
        stats = self.stats[layer.name]
        violation = self.violations[layer.name]
        quantized = None if layer.untouchable else self.weights.quantized(linear)
        if quantized is not None:
            if linear.parameter.dtype not in DTYPES:
                raise SonicError(
                    f"{layer.name or 'the model'} is {quantized.narrow}, which multiplies fp16 or "
                    f"bf16, and the model has {linear.dtype} there. Give from_pretrained one of "
                    "those as its dtype, cast a model of your own, or name the layer in exclude=."
                )
            filled = replace(stats.applied_to(layer), violation=violation)
            gathers_x = quantized.order is not None
            return filled.quantised(quantized.narrow, quantized.activations, gathers_x)
        reductions = () if layer.untouchable or violation else self._reductions(linear)
        packed = self.weights.is_packed(linear) if self.weights.saved(linear) else None
        if force and (stats.pattern != "dense" or reductions):
            packed = True
        return replace(
            stats.applied_to(layer),
            violation=violation,
            packed=packed,
            reductions=reductions,
            dead_inputs=int(self.dead_inputs[layer.name].sum()),
        )

    def _reductions(self, linear: NamedLinear) -> _Reductions:
        """Returns each useful kind of dead-channel elimination, with the census that it leaves."""
        if linear.name not in self._reductions_by_name:
            zeros = self.stats[linear.name], self.dead_inputs[linear.name]
            kinds = list(worthwhile(*zeros))
            weight = self.weights.whole(linear).to(self.device) if kinds else torch.empty(0)
            found = ((kind, take_census(reduced(weight, *zeros, kind)[0])) for kind in kinds)
            self._reductions_by_name[linear.name] = tuple(found)
        return self._reductions_by_name[linear.name]
