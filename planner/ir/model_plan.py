"""`sonic.ModelPlan`: the view of a plan whose operators are the linear layers of a model.

Each operator is one launch. It multiplies by one layer's weight, or by those of several layers
that read the same tensor, stacked.
"""

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import StrEnum
from functools import cached_property
from itertools import accumulate
from typing import Any, NamedTuple

from sonic.core.dtypes import DType
from sonic.core.experts import Experts
from sonic.core.matmul import Storage
from sonic.core.narrow import Narrow
from sonic.core.tiles import TILE, Format, tiles_along
from sonic.planner.ir.base_plan import BasePlan, PlacedOperator
from sonic.planner.ir.layout import Layout, shard_blocks
from sonic.planner.ir.node import Reduction, Violation, Widening
from sonic.planner.ir.operators import ExpertsOperator
from sonic.planner.ir.steps import Op, Shard, Span
from sonic.topologies.machine import Machine


class Split(StrEnum):
    """Names what a layer's mesh splits, for reports."""

    WHOLE = "whole"
    ROWS = "rows"
    COLS = "cols"
    BATCH = "batch"
    GRID = "grid"
    """More than one of the others."""


class LayerDecision(StrEnum):
    """Says whether a plan replaces a layer of the model."""

    REWRITTEN = "rewritten"
    DENSE = "dense"
    """It stays the layer that it was."""
    SKIPPED = "skipped"
    """It stays too, since Sonic cannot read it or cannot price it."""


@dataclass(frozen=True)
class Piece:
    """Says what one shard keeps of one layer's weight."""

    rows: tuple[Span, ...]
    """Runs of rows, which it keeps one below the other."""
    cols: Span
    shape: tuple[int, int]
    """Its shape as it is stored."""
    tiles: Mapping[Format, float] = field(hash=False, repr=False)
    nonzeros: Mapping[Format, float] = field(hash=False, repr=False)


@dataclass(frozen=True)
class Sharding:
    """Says how one layer runs: the layout of its launch, and its piece in each shard of that."""

    shape: tuple[int, int]
    """The layer's shape, with any widening."""
    layout: Layout
    pieces: tuple[Piece, ...]
    reduction: Reduction | None = None
    widening: Widening | None = None

    @property
    def dtype(self) -> DType:
        return self.layout.dtype

    @property
    def narrow(self) -> Narrow | None:
        return self.layout.operator.narrow

    @property
    def experts(self) -> Experts | None:
        """Gives its sizes if it is a layer of experts. Its `shape` is then (width, count)."""
        operator = self.layout.operator
        return operator.experts if isinstance(operator, ExpertsOperator) else None

    @property
    def given_shape(self) -> tuple[int, int]:
        return self.shape if self.widening is None else self.widening.shape

    @cached_property
    def split(self) -> Split:
        axes = [Split(axis.value) for axis, _ in self.layout.mesh.splits] or [Split.WHOLE]
        return axes[0] if len(axes) == 1 else Split.GRID

    @property
    def in_tp_group(self) -> bool:
        """Tells whether its rows are the next layer's columns, or the reverse."""
        return self.layout.io.in_tp_group

    @property
    def collective(self) -> Op | None:
        """Gives the first collective that follows its launch."""
        return Op(self.layout.moves[0].kind) if self.layout.moves else None

    @cached_property
    def storage(self) -> Storage:
        """Gives the storage of its first packed shard, or of its first if none is packed."""
        return min((shard.storage for shard in self.layout.shards), key=lambda one: one.is_dense)

    @cached_property
    def is_original(self) -> bool:
        """Tells whether the layer is computed just as it was."""
        is_changed = self.reduction or self.widening or self.storage is not Storage.DENSE
        return self.split is Split.WHOLE and not is_changed

    @property
    def is_in_two_runs(self) -> bool:
        """Tells whether it is a tied weight, multiplied in two runs in place of padding."""
        return self.split is Split.WHOLE and len(self.pieces[0].rows) > 1

    @cached_property
    def nbytes(self) -> int:
        """Gives the memory of its largest piece."""
        by_storage: dict[Storage, list[Shard]] = {}
        for shard, piece in zip(self.layout.shards, self.pieces, strict=True):
            rows, cols = (Span(0, length) for length in piece.shape)
            own = Shard(
                shard.pe, rows, cols, shard.batch, shard.storage, piece.tiles, piece.nonzeros
            )
            by_storage.setdefault(shard.storage, []).append(own)
        weight_bytes = self.layout.operator.weight_bytes
        sizes = (weight_bytes(shard_blocks(own), kind).max() for kind, own in by_storage.items())
        return round(float(max(sizes)))


def stacked_rows(heights: Sequence[int]) -> list[Span]:
    """Returns the rows of a shard at which the pieces of the layers that share it lie.

    Each starts on a tile, so that its tiles keep the formats that were priced.
    """
    tops = [0, *accumulate(tiles_along(height) * TILE for height in heights[:-1])]
    return [Span(top, top + height) for top, height in zip(tops, heights, strict=True)]


@dataclass(frozen=True)
class LayerPlan:
    """Says what was decided for one layer of a model, and why."""

    name: str
    decision: LayerDecision
    reason: str
    pattern: str | None = None
    census: Mapping[str, int] = field(default_factory=dict, hash=False)
    """The number of tiles that are "empty", and in each format."""
    violation: Violation | None = None
    dead_inputs: int = 0
    dead_outputs: int = 0
    seconds: float = 0.0
    """Its share of its launch and of that launch's collectives, in one call of the model."""
    dense_seconds: float = 0.0
    """Its share of its launch in the dense model on one PE."""
    nbytes: int = 0
    """The memory of its largest piece."""
    dense_bytes: int = 0
    calls: int = 1
    launch: str | None = None
    """The first of the layers that share its launch, which may be itself."""
    sharding: Sharding | None = field(default=None, repr=False)
    """None for a layer that is skipped."""


@dataclass(frozen=True)
class Alternative:
    """Describes the best plan that was found on another number of PEs."""

    pe_count: int
    seconds: float
    memory_bytes: int
    missing_bytes: int


class Unpriced(NamedTuple):
    """Names a weight or a layer whose true time is not in a plan's time."""

    name: str
    reason: str
    """The rest of a sentence that begins with the name."""


@dataclass(frozen=True, repr=False)
class ModelPlan(BasePlan):
    """Says how each linear layer of a model runs. Each of its PEs has the inputs and outputs.

    Times cover the linear layers and their communication, and nothing else that the model does.
    With `serving` they are those of one decode step, and a shard's `pe` is its rank in the
    tensor-parallel group of any stage.
    """

    name: str
    dtype: DType
    layers: tuple[LayerPlan, ...]
    other_bytes: int
    """The part of `memory_bytes` that is neither split nor packed, such as embeddings."""
    reserve_bytes: int
    alternatives: tuple[Alternative, ...]
    notes: tuple[str, ...]
    unpriced: tuple[Unpriced, ...]
    """What the times leave out or miscount, besides all that has no weight."""

    def __repr__(self) -> str:
        from sonic.planner.explain.model import summary

        return f"ModelPlan({summary(self)})"

    @cached_property
    def launches(self) -> tuple[tuple[LayerPlan, ...], ...]:
        """Gives the layers that each of its operators serves."""
        found: dict[str, list[LayerPlan]] = {}
        for layer in self.layers:
            if layer.launch is not None:
                found.setdefault(layer.launch, []).append(layer)
        return tuple(map(tuple, found.values()))

    @cached_property
    def operators(self) -> tuple[PlacedOperator, ...]:
        return tuple(
            PlacedOperator(" + ".join(one.name for one in layers), sharding.layout, layers[0].calls)
            for layers in self.launches
            if (sharding := layers[0].sharding)
        )

    @cached_property
    def span(self) -> int:
        """Counts the consecutive PEs that one copy of the model takes up."""
        return math.lcm(*(layout.period for layout, _ in self.layout_calls))

    @cached_property
    def pes(self) -> tuple[int, ...]:
        if self.serving:
            return self.serving.pes
        placed = {tuple(layout.pes.tolist()) for layout, _ in self.layout_calls} - {(0,)}
        return placed.pop() if len(placed) == 1 else tuple(range(self.span))

    @property
    def scope(self) -> list[str]:
        from sonic.planner.explain.model import scope_of

        return scope_of(self)

    @property
    def strategy(self) -> str:
        if self.serving:
            return str(self.serving.degrees)
        meshes = [layout.mesh for layout, _ in self.layout_calls if layout.mesh.size > 1]
        if not meshes:
            return "unsharded"
        is_by_batch = all(mesh.dp == mesh.size for mesh in meshes)
        name = f"{'data' if is_by_batch else 'tensor'}-parallel {len(self.pes)}"
        ep = max((one.ep for one in self.experts), default=1)
        return name if ep == 1 else f"{name}, expert-parallel {ep}"

    @property
    def experts(self) -> list[ExpertsOperator]:
        """Gives each distinct operator that is a layer of experts."""
        operators = (layout.operator for layout, _ in self.layout_calls)
        return [one for one in operators if isinstance(one, ExpertsOperator)]

    @property
    def dense_seconds(self) -> float:
        """Gives the time of the dense model on one PE, with shared launches, even if too large."""
        return sum(layer.dense_seconds for layer in self.layers)

    @cached_property
    def shardings(self) -> dict[str, Sharding]:
        """Gives the sharding of each layer that is not skipped, by its name."""
        return {layer.name: layer.sharding for layer in self.layers if layer.sharding}

    def dtype_of(self, layer: str | None) -> DType:
        return self.dtype if layer is None else self.shardings[layer].dtype

    def seconds_on(self, machine: Machine, removed_pe: int | None = None) -> float | None:
        reach = max(self.pes) + 1 if self.serving else self.span
        return replace(self, machine=machine).seconds if reach <= len(machine.pes) else None

    def explain(self) -> str:
        """Returns the choice, the reason for it, a row for each kind of layer, and runners-up."""
        from sonic.planner.explain.model import explain

        return explain(self)

    def to_dict(self) -> dict[str, Any]:
        from sonic.planner.ir.files.model import plan_to_data

        return plan_to_data(self)

    @staticmethod
    def load(path: str | os.PathLike[str]) -> "ModelPlan":
        """Reads what `save` wrote, in this release or in any earlier one."""
        from sonic.planner.ir.files.model import read_model_plan

        return read_model_plan(path)
