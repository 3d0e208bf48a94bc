"""What is to be planned: a graph of operators. One matmul is a graph of one."""

import math
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar, NamedTuple, Self

from sonic.core.census import AnalyticCensus, Census, TileCensus
from sonic.core.cost.routing import UNIFORM, Routing
from sonic.core.dtypes import DType
from sonic.core.errors import SonicError
from sonic.core.experts import MOST_EXPERTS, Experts
from sonic.core.narrow import Narrow, parse_values, types_title
from sonic.core.operations import Operation
from sonic.core.pattern import Pattern
from sonic.core.sparsity import parse_sparsity
from sonic.core.tiles import tiles_along
from sonic.planner.ir.architecture import Architecture, Role, TransformerBlock
from sonic.planner.ir.node import Node, ShapeOnly, Stage
from sonic.planner.ir.usage import whole_number

_MOST_LISTED_ENTRIES = 1 << 26
"""The most nonzeros of a weight whose pattern is listed entry by entry."""
_MOST_PATCHY_ENTRIES = 1 << 24
"""A weight that only has empty tiles gains less from a long search, and is listed up to this."""
_LONGEST_LISTED_SIDE = 1 << 25
"""Skipping features takes arrays as long as a side, however few the entries."""
_DENSEST_LISTED = 0.04
"""The largest share of nonzeros at which a shard is likely to need only some of `x`."""


class _Unstated(str):
    """Marks a default, which gives way to another option as a stated value would not."""


class OperatorGraph(ABC):
    """Lists operators in stages, in the order in which they run. It holds no values."""

    dtype: DType
    pattern: Pattern | None = None
    """Where the nonzeros lie, which is known at most for a workload of one weight."""
    takes_data_option: ClassVar[bool] = True
    """Whether the caller says where its input and its output lie."""

    @property
    @abstractmethod
    def nodes(self) -> tuple[Node, ...]: ...

    @abstractmethod
    def with_values(
        self, *, sparsity: str | None = None, dtype: object = None, weights: str | None = None
    ) -> Self:
        """Returns the same shapes with their zeros spread as in `sparsity`, or in other types."""

    @abstractmethod
    def title(self, *, with_sparsity: bool = True, with_dtype: bool = True) -> str:
        """Returns what prose calls it."""

    @property
    def is_batched(self) -> bool:
        return any(node.operator.is_batched for node in self.nodes)

    @property
    def has_weights(self) -> bool:
        return any(node.operator.has_weight for node in self.nodes)

    @property
    def is_quantised(self) -> bool:
        return any(node.narrow for node in self.nodes)

    @property
    def is_real(self) -> bool:
        """Tells whether it describes real weights, whose zeros lie where they lie."""
        return any(isinstance(node.census, TileCensus) for node in self.nodes)

    @property
    def is_dense(self) -> bool:
        """Tells whether it is known to have no zeros."""
        return not (self.is_real or self._declared_sparsities)

    @property
    def declared_sparsity(self) -> str:
        """Gives the pattern that all its sparse weights were declared with, or else nothing."""
        declared = self._declared_sparsities
        return declared.pop() if len(declared) == 1 else ""

    @property
    def _declared_sparsities(self) -> set[str]:
        censuses = (node.census for node in self.nodes)
        return {str(one.sparsity) for one in censuses if isinstance(one, AnalyticCensus)} - {
            "dense"
        }


@dataclass(frozen=True)
class Workload(OperatorGraph):
    """Stands in for one operator and its weight, so that planning needs no values and no torch."""

    census: Census | ShapeOnly
    dtype: DType
    op: Operation = Operation.MATMUL
    pattern: Pattern | None = None
    """Where the nonzeros lie, if they are so few that a shard may need only some of `x`."""
    reordered: TileCensus | None = None
    """What the weight becomes in other orders of rows and columns, if those gain anything."""
    narrow: Narrow | None = None
    """How the weight is quantised. It then has only 2:4 and dense tiles, and no `pattern`."""
    experts: Experts | None = None
    """Given if the weight is a stack of experts. Its census is then that of their mean matrix."""
    routing: Routing = UNIFORM

    def __post_init__(self) -> None:
        for length in self.shape:
            whole_number(length, f"each length of the shape {self.shape}")

    @classmethod
    def matmul(
        cls,
        shape: Sequence[int],
        *,
        sparsity: str = "dense",
        dtype: object = _Unstated("fp16"),
        weights: str | None = None,
    ) -> "Workload":
        """Describes a weight of `shape`, (out, in) or (experts, out, in), with evenly spread zeros.

        `dtype` is that of `x` and `y`, and of the weight too unless `weights` names a quantised
        type: "fp8", "int8", "int4", "fp4", or one such as "int4-g32".
        """
        if isinstance(shape, str) or not isinstance(shape, Sequence) or len(shape) not in (2, 3):
            raise SonicError(
                f"shape {shape!r} is not (out, in). Give two lengths, or three for experts."
            )
        *count, rows, cols = _lengths(shape)
        stated = None if isinstance(dtype, _Unstated) else dtype
        element, narrow = parse_values(weights, stated, default=DType.FP16)
        census = AnalyticCensus((rows, cols), parse_sparsity(sparsity), element, bool(narrow))
        matrix = cls(census, element, narrow=narrow)
        return matrix.stacked(*count) if count else matrix

    @classmethod
    def elementwise(
        cls, shape: int | Sequence[int], *, op: str = "add", dtype: object = "fp16"
    ) -> "Workload":
        """Describes an operation on tensors of `shape`. Its plan has a row for each element."""
        operation = Operation.parse(op)
        if operation is Operation.MATMUL:
            raise SonicError(f'op "{op}" is not elementwise. Use Workload.matmul.')
        lengths = _lengths(shape if isinstance(shape, Sequence) else [shape])
        elements = whole_number(math.prod(lengths), f"the number of elements in {shape}")
        return cls(ShapeOnly((elements, 1)), DType.parse(dtype), operation)

    @staticmethod
    def from_model(
        path_or_hub_id: str | os.PathLike[str],
        *,
        sparsity: str | None = None,
        dtype: object = None,
        weights: str | None = None,
        routing: object = None,
    ) -> "ModelWorkload":
        """Describes a checkpoint's linear layers. With a `sparsity`, only config.json is read.

        A quantised checkpoint keeps its precision, unless `weights` names another or both
        `sparsity` and `dtype` are given. `routing` says how tokens choose experts: "uniform",
        "balanced", "skewed", or the tokens that each expert got, in all layers or in each.
        """
        from sonic.models.workloads.from_model import describe_model

        model = describe_model(path_or_hub_id, sparsity, dtype, weights)
        return model if routing is None else model.routed(routing)

    @property
    def shape(self) -> tuple[int, int]:
        return self.census.shape

    @cached_property
    def nodes(self) -> tuple[Node]:
        node = Node("", self.census, self.dtype, op=self.op, narrow=self.narrow)
        return (replace(node, experts=self.experts, routing=self.routing),)

    def stacked(self, count: int) -> Self:
        """Returns so many experts like this matrix, of which each token takes one."""
        if count > MOST_EXPERTS:
            raise SonicError(
                f"the weights have {count:,} experts, and the limit is {MOST_EXPERTS:,}. "
                "Give them as [experts, out, in], and split a larger stack into several layers."
            )
        experts = Experts(count, 1, self.shape[1], self.shape[0], is_gated=False)
        return replace(self, op=Operation.GROUPED_MATMUL, experts=experts)

    def routed(self, top_k: int, routing: object) -> Self:
        """Returns its experts with so many for each token, which are chosen as `routing` says."""
        assert self.experts is not None
        count = self.experts.count
        if top_k > count:
            raise SonicError(
                f"top_k is {top_k}, and the weights have {count} experts. Give at most {count}."
            )
        parsed = UNIFORM if routing is None else Routing.parse_by_source(routing, count)
        return replace(self, experts=replace(self.experts, top_k=top_k), routing=parsed)

    def with_values(
        self, *, sparsity: str | None = None, dtype: object = None, weights: str | None = None
    ) -> Self:
        element, narrow = parse_values(weights, dtype, default=self.dtype, narrow=self.narrow)
        if narrow and not self.has_weights:
            raise SonicError(f"{self.op} has no weight to make {narrow}. Leave out weights.")
        if sparsity is not None and self.has_weights:
            census = AnalyticCensus(self.shape, parse_sparsity(sparsity), element, bool(narrow))
            return self._holding(census, element, narrow)
        if element is self.dtype and narrow == self.narrow:
            return self
        if narrow:
            return self._holding(self.census.expanded(), element, narrow)
        reordered = self.reordered and self.reordered.in_dtype(element)
        cast = self.census.in_dtype(element)
        return replace(self, census=cast, dtype=element, reordered=reordered, narrow=None)

    def _holding(self, census: Census | ShapeOnly, dtype: DType, narrow: Narrow | None) -> Self:
        changed = replace(self, census=census, dtype=dtype, narrow=narrow)
        return replace(changed, pattern=None, reordered=None)

    def title(self, *, with_sparsity: bool = True, with_dtype: bool = True) -> str:
        sparsity = self.declared_sparsity if with_sparsity else ""
        return self.nodes[0].operator.title(sparsity, with_dtype=with_dtype)


class Skipped(NamedTuple):
    """Names a layer that cannot even be priced, and says why."""

    name: str
    reason: str

    def as_the_first(self) -> str:
        return f"The first, {self.name}, {self.reason}."


class OutsideWeight(NamedTuple):
    """Names a weight that a model multiplies by outside any linear layer, as a convolution does."""

    name: str
    shape: tuple[int, ...]


@dataclass(frozen=True, repr=False)
class ModelWorkload(OperatorGraph):
    """Stands in for the linear layers of a model. `sonic.Workload.from_model` makes one."""

    takes_data_option = False

    name: str
    stages: tuple[Stage, ...]
    dtype: DType
    """The type of most of its weights."""
    other_bytes: int = 0
    """What every PE holds whole: embeddings, norms, biases and untouchable weights."""
    skipped: tuple[Skipped, ...] = ()
    notes: tuple[str, ...] = ()
    outside_weights: tuple[OutsideWeight, ...] = ()
    quantisation: str | None = None
    """A clause that says how its weights are quantised in a way that cannot be priced."""
    architecture: Architecture | None = None
    """Its blocks and their attention, if it is known to be a decoder-only language model."""

    def __repr__(self) -> str:
        return f"ModelWorkload({self.name!r}, {len(self.layers)} layers, {self.dtype})"

    @cached_property
    def layers(self) -> tuple[Node, ...]:
        return tuple(layer for stage in self.stages for layer in stage.layers)

    @property
    def nodes(self) -> tuple[Node, ...]:
        return self.layers

    def with_values(
        self, *, sparsity: str | None = None, dtype: object = None, weights: str | None = None
    ) -> Self:
        """Returns the model as `sonic.prune_` and `sonic.quantize_` would leave it, or in a dtype.

        Neither touches the head, and the second leaves an untouchable layer too.
        """

        def changed(layer: Node) -> Node:
            element, narrow = parse_values(weights, dtype, default=layer.dtype, narrow=layer.narrow)
            if narrow and not layer.narrow and (layer.is_head or layer.untouchable):
                narrow = None
            layer = layer.with_values(sparsity, element)
            return layer if narrow == layer.narrow else layer.quantised(narrow)

        element, _ = parse_values(weights, dtype, default=self.dtype)
        other_bytes = self.other_bytes * element.nbytes // self.dtype.nbytes
        return replace(self.mapped(changed), dtype=element, other_bytes=other_bytes)

    def title(self, *, with_sparsity: bool = True, with_dtype: bool = True) -> str:
        sparsity = self.declared_sparsity if with_sparsity else ""
        types = types_title(self.dtype, (one.narrow for one in self.layers)) if with_dtype else ""
        return " ".join(filter(None, [self.name, sparsity, types]))

    def routed(self, routing: object) -> Self:
        """Returns the model with one routing for all its layers of experts, or a row for each."""
        layers = [(one.name, one.experts) for one in self.layers if one.experts]
        if not layers:
            raise SonicError(f"{self.name} has no experts to route tokens to. Leave out routing.")
        each = Routing.parse_each(routing, [experts.count for _, experts in layers])
        by_name = {name: own for (name, _), own in zip(layers, each, strict=True)}
        return self.mapped(
            lambda one: replace(one, routing=by_name[one.name]) if one.experts else one
        )

    def roles(self, block: TransformerBlock) -> list[tuple[Role, Stage]]:
        """Returns the stages of a block, each with how tensor parallelism splits it."""
        found: list[tuple[Role, Stage]] = []
        for stage in (self.stages[number] for number in block.stages):
            if stage.layers[0].experts:
                role = Role.EXPERTS
            elif found and found[-1][0] is Role.COLUMN:
                role = Role.ROW
            else:
                role = Role.COLUMN if stage.hidden else Role.REPLICATED
            found.append((role, stage))
        return found

    def mapped(self, change: Callable[[Node], Node]) -> Self:
        stages = (replace(one, layers=tuple(map(change, one.layers))) for one in self.stages)
        return replace(self, stages=tuple(stages))


def commonest_dtype(layers: Iterable[Node]) -> DType:
    """Returns the type in which most bytes of these layers' weights are."""
    sizes = dict.fromkeys(DType, 0)
    for layer in layers:
        sizes[layer.dtype] += layer.dense_bytes
    return max(sizes, key=sizes.__getitem__)


def can_be_listed(census: TileCensus) -> bool:
    """Tells whether a weight is small enough for its pattern to be listed."""
    is_short = max(census.shape) <= _LONGEST_LISTED_SIDE
    return is_short and census.total <= _MOST_LISTED_ENTRIES


def may_skip_features(census: TileCensus) -> bool:
    """Tells whether a pattern is worth listing: it is very sparse, or half its tiles are empty."""
    rows, cols = census.shape
    nonzeros = census.total
    is_patchy = 2 * len(census.nonzeros) <= tiles_along(rows) * tiles_along(cols)
    is_few = nonzeros <= _MOST_PATCHY_ENTRIES
    return (is_patchy and is_few) or nonzeros <= _DENSEST_LISTED * rows * cols


def _lengths(shape: Sequence[object]) -> list[int]:
    return [whole_number(length, f"each length of the shape {tuple(shape)}") for length in shape]
