"""Chooses the layers whose values `sonic.prune_` and `sonic.quantize_` change."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor, nn

from sonic.core.errors import SonicError
from sonic.kernels.mosaic.quantized import QuantizedTensor
from sonic.models.experts.finding import NamedExperts, find_experts, find_routers, has_stacks
from sonic.models.experts.weights import PRODUCTS
from sonic.models.linears import ALREADY_REWRITTEN, NamedLinear, find_linears
from sonic.models.quantized.linear import QuantizedLinear
from sonic.models.selection import excluded_names
from sonic.models.task_heads import find_heads
from sonic.models.workloads.outside_weights import matrices_outside
from sonic.planner.ir.workload import Skipped

_LOOKED_UP = re.compile(r"embed|(^|[._])(pos|position|tokens?|bias)(_|$)")
"""Matches the names of embeddings and biases, which are left whole without a warning."""
_MOST_NAMED = 8


ChosenLayer = NamedLinear | NamedExperts


@dataclass(frozen=True)
class Change:
    """Describes what is done to each chosen layer, for messages."""

    verb: str
    too_late: str
    """The advice for a layer that is already rewritten."""
    by_hand: str
    """The advice for any other weight that is passed over."""
    reason_to_skip: Callable[[ChosenLayer], str | None] = lambda _: None


class ChosenMatrix(NamedTuple):
    """A linear layer's weight, or one of an expert's two."""

    layer: ChosenLayer
    product: int = 0
    expert: int = 0

    @property
    def name(self) -> str:
        if isinstance(self.layer, NamedLinear):
            return self.layer.name or "the model"
        return f"{self.layer.keys[self.product]}[{self.expert}]"

    def weight(self) -> Tensor:
        """Returns its values as [out, in]. They are a view, unless it is quantised or masked."""
        if isinstance(self.layer, NamedLinear):
            return self.layer.weight()
        weights = self.layer.weights()
        return weights.stacks[self.product].plain(self.expert, weights.dtype)

    def codes(self) -> tuple[QuantizedTensor, Tensor | None] | None:
        """Returns a view of a quantised matrix, with any order in which it has its columns."""
        layer = self.layer
        if layer.quantized is None:
            return None
        if isinstance(layer.quantized, QuantizedLinear):
            return layer.quantized.quantized(), layer.quantized.order
        weights = layer.quantized.weights
        codes = weights.stacks[self.product].quantized(self.expert, weights.dtype)
        return codes, weights.order(self.product, self.expert)


class Chosen(NamedTuple):
    """The layers of a model that are to be pruned or quantised."""

    linears: list[NamedLinear]
    experts: dict[NamedExperts, list[int]]
    """Each layer of experts, with those of its two products that are not excluded."""
    warning: str | None = None
    """Names any weights that cannot be changed."""

    @property
    def layers(self) -> list[ChosenLayer]:
        return [*self.linears, *self.experts]

    @property
    def matrices(self) -> list[ChosenMatrix]:
        stacked = [
            ChosenMatrix(layer, product, expert)
            for layer, products in self.experts.items()
            for product in products
            for expert in range(layer.form.sizes.count)
        ]
        return [*map(ChosenMatrix, self.linears), *stacked]


def choose_layers(model: nn.Module, exclude: str | Iterable[str], change: Change) -> Chosen:
    """Returns the layers to change.

    Embeddings, task heads and routers of experts are left whole, with no warning.
    """
    linears, skipped = find_linears(model)
    experts, skipped_experts = find_experts(model)
    skipped += skipped_experts
    layers: list[ChosenLayer] = [*linears, *experts]
    reasons = {layer.name: change.reason_to_skip(layer) for layer in layers}
    reasons |= {linear.name: "is tied to another weight" for linear in linears if linear.is_tied}
    reasons |= {linear.name: None for linear in linears if linear.is_head}
    unfit = {name: Skipped(name, reason) for name, reason in reasons.items() if reason}
    outside = _weights_outside_layers(model, [*layers, *skipped])
    others = [*skipped, *unfit.values(), *outside]
    names = [layer.name for layer in layers] + [other.name for other in others]
    excluded = excluded_names(exclude, names + [key for one in experts for key in one.keys])
    routers = tuple(f"{name}." for name, _ in find_routers(model))
    left = excluded | {name for name in names if f"{name}.".startswith(routers)}
    passed = [layer for layer in others if layer.name not in left]
    left |= unfit.keys()
    products = {one: [n for n in PRODUCTS if one.keys[n] not in left] for one in experts}
    chosen = Chosen(
        [linear for linear in linears if not (linear.is_head or linear.name in left)],
        {layer: own for layer, own in products.items() if own and layer.name not in left},
    )
    is_late = any(layer.reason == ALREADY_REWRITTEN for layer in passed)
    advice = change.too_late if is_late else change.by_hand
    if any(hasattr(module, "hf_quantizer") for module in model.modules()):
        advice = "The model was loaded quantised. Start from the unquantised one."
    if not (chosen.linears or chosen.experts or excluded):
        passed += [Skipped(linear.name, "is a task head") for linear in linears if linear.is_head]
        first = f" {passed[0].as_the_first()}" if passed else ""
        raise SonicError(f"the model has no linear layer to {change.verb}.{first} {advice}")
    for layer in chosen.layers:
        if layer.parameter.is_meta:
            raise SonicError(
                f"{layer.name} is on the meta device and has no values. Load it first."
            )
    if not passed:
        return chosen
    count = "1 layer was" if len(passed) == 1 else f"{len(passed)} layers were"
    return chosen._replace(warning=f"{count} not {change.verb}d. {_describe(passed)} {advice}")


def _weights_outside_layers(
    model: nn.Module, named: Sequence[NamedLinear | NamedExperts | Skipped]
) -> Iterator[Skipped]:
    """Yields the weights that none of these layers holds, such as convolutions.

    Unlike the planner's `outside_weights`, it passes over task heads and whatever is inside an
    embedding, such as a patch convolution. They take time, but nobody expects them to be changed.
    """
    layers = [model.get_submodule(layer.name) for layer in named]
    heads = find_heads(model, [layer for layer in layers if not has_stacks(layer)])
    for key, module, _ in matrices_outside(model, layers):
        if not (module in heads or isinstance(module, nn.LayerNorm) or _LOOKED_UP.search(key)):
            yield Skipped(key, "is in no linear layer")


def _describe(passed: Sequence[Skipped]) -> str:
    """Names one weight of each kind. Names that differ only in a number are of one kind."""
    kinds: dict[str, str] = {}
    for layer in passed:
        kinds.setdefault(re.sub(r"\d+", "", layer.name), f"{layer.name} {layer.reason}.")
    return " ".join(list(kinds.values())[:_MOST_NAMED])
