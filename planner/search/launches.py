"""Prices one launch of a model's layers, and gives it as a `Strategy` that others can be added to.

Layers that share a launch are stacked into one matrix, which is then fitted, lowered and priced by
the same functions as any other.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from functools import partial

import numpy as np

from sonic.core.census import Floats
from sonic.core.cost.matmul import at_worst
from sonic.core.matmul import Storage
from sonic.planner.cost.fit import fit
from sonic.planner.ir.mesh import Axis, Mesh
from sonic.planner.ir.model_plan import Sharding
from sonic.planner.ir.node import Node, Reduction, ShapeOnly
from sonic.planner.ir.placement import Placement
from sonic.planner.ir.usage import ROW_PARALLEL, IOPlacement
from sonic.planner.ir.workload import Workload
from sonic.planner.search.cuts import Cutting, lay_out
from sonic.planner.search.experts import expert_layouts
from sonic.planner.search.options import Options
from sonic.planner.search.problem import (
    ANY_STORAGE,
    DENSE_STORAGES,
    PACKED_STORAGES,
    PLAIN_STORAGE,
    Problem,
)
from sonic.planner.search.regions import (
    Region,
    by_pe,
    count_tiles,
    region_pieces,
    shard_pieces,
    stack_blocks,
)
from sonic.planner.search.solver import Priced, best_of, price_layout, storages_for_chunks
from sonic.topologies.machine import Machine

_CutLayer = tuple[Node, Sequence[Region]]
"""A layer of a launch, with its region in each shard."""


class Priority(Enum):
    """Says what a strategy is to be best at."""

    TIME = auto()
    TIME_WITHOUT_COPIES = auto()
    """The least time among meshes that split the weight, and do not copy it for the batch."""
    MEMORY = auto()


@dataclass(frozen=True, eq=False)
class Strategy:
    """Gives each layer of one stage, or of two, its sharding."""

    shardings: tuple[Sharding, ...] = ()
    launches: tuple[tuple[int, ...], ...] = ()
    """The layers that each launch serves."""
    seconds: float = 0.0
    judged_seconds: float = 0.0
    """Strategies are compared by this. Where a gain must be clear, a mosaic is at its worst."""
    nbytes: float = 0.0
    """Its weights on the PE whose memory they fill most, scaled to the smallest memory."""
    weight_bytes: Floats = field(default_factory=partial(np.zeros, 1))
    """Its weights on each PE. The pattern repeats along the machine."""
    activation_bytes: Floats = field(default_factory=partial(np.zeros, 1))
    """The most that any of its launches holds besides, on each PE."""

    def __add__(self, other: "Strategy") -> "Strategy":
        later = tuple(tuple(len(self.shardings) + n for n in launch) for launch in other.launches)
        span = math.lcm(self.span, other.span)
        return Strategy(
            self.shardings + other.shardings,
            self.launches + later,
            self.seconds + other.seconds,
            self.judged_seconds + other.judged_seconds,
            self.nbytes + other.nbytes,
            on_each(self.weight_bytes, span) + on_each(other.weight_bytes, span),
            np.maximum(on_each(self.activation_bytes, span), on_each(other.activation_bytes, span)),
        )

    @property
    def span(self) -> int:
        """Counts the consecutive PEs that one copy of it takes up."""
        return len(self.weight_bytes)


def on_each(nbytes: Floats, span: int) -> Floats:
    """Repeats a pattern of bytes on each PE over a multiple of its length."""
    return nbytes if len(nbytes) == span else np.tile(nbytes, span // len(nbytes))


@dataclass(frozen=True, eq=False)
class LaunchPricer:
    """Holds all that the launches of one model on one machine have in common."""

    machine: Machine
    options: Options
    ungrouped: IOPlacement
    """The placement of layers that are in no tensor-parallel group."""
    reserved_bytes: int
    working_set_bytes: float

    def padding_left(self, layer: Node) -> float:
        """Returns the share that padding may still add to a layer. It is negative if overspent."""
        if not layer.padding:
            return self.options.max_padding
        return (1 + self.options.max_padding) / (1 + layer.padding) - 1

    def problem(
        self, layer: Node, priority: Priority = Priority.TIME, io: IOPlacement | None = None
    ) -> Problem:
        """States a layer as the problem of one matrix. By default it is in no group."""
        return Problem(
            Workload(layer.census, layer.dtype, reordered=layer.reordered, narrow=layer.narrow),
            self.machine,
            self.options.batch,
            io or self.ungrouped,
            max_padding=self.padding_left(layer),
            needs_clear_gain=self.options.needs_clear_gain(self.machine),
            storages=storages_of(layer),
            saves_memory=priority is Priority.MEMORY,
            reserved_bytes=self.reserved_bytes,
            working_set_bytes=self.working_set_bytes,
            activations=self.options.activations_of(layer),
        )

    def launch(
        self, problem: Problem, members: Sequence[_CutLayer], reduction: Reduction | None = None
    ) -> Strategy:
        """Prices layers that are cut into given regions and stacked, as one operator."""
        count = len(members[0][1])
        by_cols = problem.io is ROW_PARALLEL
        mesh = Mesh(((Axis.TP_COLS if by_cols else Axis.TP_ROWS, count),) if count > 1 else ())
        counted = [
            count_tiles(
                dict(layer.reductions)[reduction] if reduction else layer.census, own, by_cols
            )
            for layer, own in members
        ]
        blocks = stack_blocks(counted)
        row_cuts, col_cuts = (np.cumsum([0, *n.ravel()]) for n in (blocks.rows, blocks.cols))
        shape = ShapeOnly((int(row_cuts[-1]), int(col_cuts[-1])))
        storages = problem.useful_storages if len(members) == 1 else problem.storages
        stack = Workload(shape, problem.workload.dtype, narrow=problem.workload.narrow)
        problem = replace(problem, workload=stack, storages=storages)
        placement = problem.on_first(count)

        def price(asked: Problem) -> Priced:
            cutting = Cutting(row_cuts, col_cuts, fit(asked, mesh, placement, blocks))
            layout = lay_out(asked, mesh, placement, cutting)
            return price_layout(asked, placement, layout, cutting.fit)

        best = price(problem)
        if best.outcome.communication_seconds:
            for storages in storages_for_chunks(problem, [best]):
                best = best_of([best, price(replace(problem, storages=storages))])
        layout = best.layout
        assert layout is not None
        shardings = [
            Sharding(
                layer.shape, layout, region_pieces(layout, own, regions), reduction, layer.widening
            )
            for (layer, regions), own in zip(members, counted, strict=True)
        ]
        return self._strategy(members[0][0], shardings, best)

    def from_search(self, layer: Node, priced: Priced) -> Strategy | None:
        """Returns the strategy of a layer that `OperatorSearch` has laid out, if it has."""
        if priced.layout is None:
            return None
        sharding = Sharding(
            layer.shape, priced.layout, shard_pieces(priced.layout), widening=layer.widening
        )
        return self._strategy(layer, [sharding], priced)

    def of_experts(self, layer: Node, span: int) -> Iterator[Strategy]:
        """Yields every strategy for a layer of experts on so many PEs."""
        placement = Placement.of(self.machine, range(span), repeats=True)
        placement = placement.holding(self.working_set_bytes)
        for one in expert_layouts(layer, placement, self.ungrouped, self.options):
            yield Strategy(
                shardings=(Sharding(one.layout.shape, one.layout, shard_pieces(one.layout)),),
                launches=((0,),),
                seconds=layer.calls * one.time.seconds,
                judged_seconds=layer.calls * one.time.seconds,
                nbytes=float(one.weight_bytes.max()),
                weight_bytes=one.weight_bytes,
                activation_bytes=one.activation_bytes,
            )

    def _strategy(self, first: Node, shardings: Sequence[Sharding], priced: Priced) -> Strategy:
        """Builds the strategy of one launch, whose `first` layer is given."""
        layout = shardings[0].layout
        fitted = priced.fit
        compute_s = priced.outcome.compute_seconds
        storage = shardings[0].storage
        is_plain = storage is Storage.DENSE and not shardings[0].reduction
        if self.options.needs_clear_gain(self.machine) and not is_plain:
            batch = self.options.batch.largest
            compute_s = float(at_worst(compute_s, batch, layout.dtype, storage))
        # The model's `other_bytes` count an untouchable weight already.
        kept = fitted.weight_bytes * (not first.untouchable)
        capacity = np.maximum(fitted.capacity_bytes, 1)
        weight_bytes, activation_bytes = by_pe(
            layout, np.stack([kept, fitted.needed_bytes - fitted.weight_bytes])
        )
        return Strategy(
            shardings=tuple(shardings),
            launches=(tuple(range(len(shardings))),),
            seconds=first.calls * priced.outcome.seconds,
            judged_seconds=first.calls * (compute_s + priced.outcome.communication_seconds),
            nbytes=float((kept * (capacity.min() / capacity)).max()),
            weight_bytes=weight_bytes,
            activation_bytes=activation_bytes,
        )


def storages_of(layer: Node) -> frozenset[Storage]:
    """Returns the forms in which a layer may be stored."""
    if layer.narrow:
        return frozenset([Storage.MOSAIC])
    if layer.untouchable:
        return PLAIN_STORAGE
    if layer.violation or layer.packed is False:
        return DENSE_STORAGES
    return PACKED_STORAGES if layer.packed else ANY_STORAGE
