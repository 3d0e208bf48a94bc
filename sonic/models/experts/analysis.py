"""Measures the values of a model's experts, and describes each layer of them to the planner."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace

import torch

from sonic.core.formatting import enumerated
from sonic.core.sparsity import Sparsity
from sonic.core.validation import Section
from sonic.models.checkpoints.saved_model import PackedFile
from sonic.models.experts.finding import NamedExperts
from sonic.models.experts.weights import FIRST, PRODUCTS, LayerWeights
from sonic.models.stats_store import StatsStore
from sonic.models.weight_stats import analyse_weight, find_violation
from sonic.models.workloads.inferred import with_expert_layers
from sonic.models.workloads.stored_experts import fullest
from sonic.planner.ir.node import Node, Violation
from sonic.planner.ir.workload import ModelWorkload


class _Finding(Section):
    """What some of a layer's experts show: their fullest pattern, and any violation."""

    pattern: str
    violation: Violation | None


@dataclass(frozen=True)
class ExpertsAnalysis:
    """What the values of a model's layers of experts show."""

    layers: Mapping[NamedExperts, LayerWeights]
    findings: dict[NamedExperts, list[_Finding]] = field(default_factory=dict)

    def run(
        self, declared: Mapping[str, Sparsity], device: torch.device, store: StatsStore | None
    ) -> None:
        """Analyses the layers, with one matrix on `device` at a time.

        With a `store`, this rank takes the experts that expert parallelism would give it, and
        `gather` fetches the rest.
        """
        for layer, weights in self.layers.items():
            experts = range(layer.form.sizes.count)
            own = experts if store is None else store.own_run(len(experts))
            found = []
            if own and not layer.untouchable:
                node = fullest(_each_matrix(layer, weights, own, declared.get(layer.name), device))
                found.append(_Finding(pattern=node.pattern, violation=node.violation))
            self.findings[layer] = found
            if store is not None:
                store.post_own(layer.name, "".join(one.model_dump_json() for one in found))

    def gather(self, store: StatsStore) -> None:
        """Fetches the other ranks' results. Every rank must have finished `run`."""
        for layer in self.layers:
            texts = filter(None, store.read_all(layer.name))
            self.findings[layer] = list(map(_Finding.model_validate_json, texts))

    def added_to(self, workload: ModelWorkload, *, force: bool) -> ModelWorkload:
        """Returns the workload with the layers of experts in it, and their routers whole.

        With `force`, every layer that has sparsity to use is marked to be packed.
        """
        if not self.layers:
            return workload
        nodes = [self._node(layer, force) for layer in self.layers]
        stacks = (_dense_node(layer) for layer in self.layers if layer.quantized is None)
        other_bytes = workload.other_bytes - sum(node.dense_bytes for node in stacks)
        notes = (*workload.notes, *self._notes())
        return with_expert_layers(replace(workload, other_bytes=other_bytes, notes=notes), nodes)

    def _node(self, layer: NamedExperts, force: bool) -> Node:
        weights = self.layers[layer]
        dense = replace(_dense_node(layer), untouchable=layer.untouchable)
        found = [
            replace(dense.with_values(one.pattern, layer.dtype), violation=one.violation)
            for one in self.findings[layer]
        ]
        node = fullest(found or [dense])
        is_saved_packed = isinstance(weights.stacks[FIRST].parts[0], PackedFile)
        node = replace(node, packed=force or is_saved_packed or None)
        gathers_x = weights.orders(FIRST) is not None
        return node.quantised(weights.narrow, weights.activations, gathers_x)

    def _notes(self) -> Iterator[str]:
        layers = self.layers.items()
        if names := [layer.name for layer, weights in layers if weights.is_dequantised]:
            yield (
                f"The experts of {enumerated(names)} are dequantised. Codes are kept "
                "only in a model of 16 bits, where all of a layer's matrices are quantised alike."
            )
        if names := [one.name for one, weights in layers if one.untouchable and weights.narrow]:
            yield f"Not priced: dequantising the experts of {enumerated(names)}."


def _dense_node(layer: NamedExperts) -> Node:
    return Node.of_experts(layer.name, layer.form.sizes, layer.dtype)


def _each_matrix(
    layer: NamedExperts,
    weights: LayerWeights,
    experts: range,
    declared: Sparsity | None,
    device: torch.device,
) -> Iterator[Node]:
    """Yields the layer as if all its matrices were like one, or as dense if that is in breach."""
    dense = _dense_node(layer)
    for expert in experts:
        for product in PRODUCTS:
            matrix = weights.matrix(product, expert).to(device)
            if violation := find_violation(matrix, declared):
                where = f"in {layer.form.names[product]}[{expert}] {violation.found}"
                yield replace(dense, violation=replace(violation, found=where))
            else:
                yield dense.with_values(analyse_weight(matrix).pattern, layer.dtype)
