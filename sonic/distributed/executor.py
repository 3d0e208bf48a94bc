"""Runs a layout's steps: for every PE in one process, or for one PE as a rank of a group.

It runs the steps that the plan holds and the planner priced. The same code serves a product, its
gradient and an elementwise operation, since only the work of a shard differs.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from sonic.distributed.collectives import DeviceMap, GroupCollective, Held, Work
from sonic.distributed.compressed import run_compressed
from sonic.distributed.groups import Communicator, RankGroup, Ranks
from sonic.distributed.halo import HaloOverlap, halo_of
from sonic.distributed.overlap import overlap
from sonic.distributed.parts import Parts
from sonic.distributed.sparse_exchange import SparseExchange
from sonic.kernels.gemm.dispatch import Product
from sonic.kernels.gemm.interface import accumulator, torch_dtype, without_autocast
from sonic.planner.cost.overlap import turns
from sonic.planner.ir.layout import Layout, chunk_sizes
from sonic.planner.ir.lowering import lower_backward
from sonic.planner.ir.steps import Collective, CollectiveGroup, Exchange, Move, Op, Span, even_piece
from sonic.planner.ir.usage import Data


@dataclass
class _BatchChunk:
    """Holds some rows of `x` on their way through the steps."""

    x: Tensor
    held: Held


class Shortcut(NamedTuple):
    """Describes a rank whose only steps are its product and perhaps one all-reduce.

    Those are the steps of every layer in a tensor-parallel group, where the host's time matters
    most. They need no bookkeeping, and `x` may have any number of dimensions.
    """

    pe: int
    columns: Span | None
    """The features of `x` that its shard reads, unless it reads all."""
    summed_over: Communicator | None
    most_elements: float
    """The largest `x` that may take the shortcut. `Executor.run` cuts a larger one into chunks."""


class Executor:
    """Runs the steps of one layout, for the PEs of this process."""

    def __init__(
        self,
        layout: Layout,
        rank_group: RankGroup | None,
        late_bias: Callable[[], Tensor | None] | None = None,
    ) -> None:
        """`late_bias` gives the bias that an exchange of `y` adds, since no shard can."""
        self.x_parts = Parts(layout, "x", rank_group)
        self.y_parts = Parts(layout, "y", rank_group)
        self._is_rank = rank_group is not None
        self._is_batched = layout.operator.is_batched
        # One process has no collectives to hide: its copies wait for both devices' kernels.
        self._chunk_rows = layout.chunk_rows if rank_group and self._is_batched else None
        self._caller = rank_group.pe if rank_group else layout.shards[0].pe
        """The PE that is handed `x` and hands back `y`."""
        self._has_all_of_x = layout.io.x is Data.ALL
        self._starts_with_x = layout.io.x is Data.ONE and not (rank_group and rank_group.pe)
        self._dp = layout.mesh.dp
        self._blocks = {
            pe: (layout.mesh.coordinates[n][0], *layout.operator.features(layout.shards[n], "x"))
            for pe, n in own_shards(layout, rank_group).items()
        }
        """For each PE of this process: its part of the batch, and the features that it reads."""

        # A single process takes x from its caller and hands back y, so it needs no handovers.
        moves = _of_every_copy(layout, len(rank_group)) if rank_group else list(layout.moves)
        self._moves = [
            SparseExchange(layout, move, rank_group, late_bias)
            if isinstance(move, Exchange)
            else _CollectiveStep(layout, move, rank_group)
            for move in moves
        ]
        self._compute_step = sum(move.tensor == "x" for move in moves)
        self._halos = None
        if layout.overlaps_halos:
            self._compute_step -= layout.has_halos
            exchange = self._moves.pop(self._compute_step)
            assert isinstance(exchange, SparseExchange)
            self._halos = HaloOverlap(layout, own_shards(layout, rank_group), exchange, rank_group)
        self._before = self._moves[: self._compute_step]
        self._after = self._moves[self._compute_step :]
        first = self._after[0] if self._after and not (layout.compression or self._halos) else None
        self._next = first.own if isinstance(first, _CollectiveStep) else None
        """The collective that reads this rank's product unchanged, if there is one."""
        self._is_direct = rank_group is None and _only_joins_results(layout)
        self._sums = layout.gives_partial_sums

    def shortcut(self) -> "Shortcut | None":
        """Returns this rank's steps, if they are only its product and at most a plain sum."""
        if not self._is_rank or len(self._blocks) != 1 or self._before or self._dp > 1:
            return None
        if self._halos is not None:
            return None
        [(pe, (_, start, stop))] = self._blocks.items()
        is_all = self.x_parts.is_sharded or stop - start == self.x_parts.length
        one = self._next
        summed_over = one.communicator if one and one.op is Op.ALL_REDUCE else None
        has_other_steps = len(self._after) > (summed_over is not None)
        if has_other_steps or Data.ONE in (self.x_parts.data, self.y_parts.data):
            return None
        most_rows = math.inf if self._chunk_rows is None else self._chunk_rows
        columns = None if is_all else Span(start, stop)
        return Shortcut(pe, columns, summed_over, most_rows * self.x_parts.width)

    def run(
        self, x: Tensor, work: Work, devices: DeviceMap, product: Product | None = None
    ) -> Tensor | None:
        """Returns `y` if it ends in this process. `devices` are those of this process's shards.

        If a rank's `work` is just a `product`, that may write where the next collective reads.
        """
        if x.is_cpu and torch.is_autocast_enabled("cpu"):
            # It would refuse to join blocks of the other 16-bit type.
            with without_autocast(x.device):
                return self.run(x, work, devices, product)
        if self._is_direct:
            return self._run_directly(x, work)
        # A compiler sees neither other threads nor streams, so it gets the batch in one piece.
        if self._chunk_rows is not None and not torch.compiler.is_dynamo_compiling():
            sizes = chunk_sizes(x.shape[0], self._chunk_rows)
            if len(sizes) > 1:
                return self._run_overlapped(x, sizes, work, devices)
        held = self._start(x)
        for move in self._before:
            held = move.run(held, x, devices)
        if product is not None and self._next is not None:
            work = partial(_multiply_for, self._next, product, x.shape[0])
        held = self._compute(x, held, work, devices)
        for move in self._after:
            held = move.run(held, x, devices)
        y = self._result(x, held)
        if y is None or (y.dtype == x.dtype and y.device == x.device):
            return y
        return y.to(x.device, x.dtype)

    def blocks(self, x: Tensor, devices: DeviceMap) -> Held:
        """Takes the steps before the product, and returns what this process's shards would read."""
        with without_autocast(x.device):
            held = self._start(x)
            for move in self._before:
                held = move.run(held, x, devices)
            own = self._own_blocks(x, held)
            return own if self._halos is None else self._halos.blocks(x, own, devices)

    def block(self, pe: int, x: Tensor) -> Tensor:
        """Returns what a shard reads of an `x` that does not have to travel."""
        if self.x_parts.is_sharded:
            return self.x_parts.split(x)[pe]
        part, start, stop = self._blocks[pe]
        if self._dp > 1:
            top, bottom = even_piece(x.shape[0], part, self._dp)
            x = x[top:bottom]
        return x if stop - start == self.x_parts.length else x.narrow(1, start, stop - start)

    def _run_directly(self, x: Tensor, work: Work) -> Tensor:
        """Joins or adds up the shards' results on the device of `x`, and on no other."""
        if self._sums:
            parts = [work(pe, x.narrow(1, a, b - a)) for pe, (_, a, b) in self._blocks.items()]
        else:
            parts = [work(pe, x) for pe in self._blocks]
        device = x.device
        parts = [part if part.device == device else part.to(device) for part in parts]
        y = sum(parts[1:], parts[0]) if self._sums else torch.cat(parts, dim=1)
        return y if y.dtype == x.dtype else y.to(x.dtype)

    def _start(self, x: Tensor) -> Held:
        if self.x_parts.is_sharded:
            return self.x_parts.split(x)
        return {self._caller: x} if self._starts_with_x else {}

    def _take(self, step: int, x: Tensor, held: Held, work: Work, devices: DeviceMap) -> Held:
        """Takes the step of this number, and returns what this process's PEs hold after it."""
        if step == self._compute_step:
            return self._compute(x, held, work, devices)
        return self._moves[step - (step > self._compute_step)].run(held, x, devices)

    def _compute(self, x: Tensor, held: Held, work: Work, devices: DeviceMap) -> Held:
        own = self._own_blocks(x, held)
        if self._halos is not None:
            return self._halos.run(x, own, work, devices)
        return {pe: work(pe, block) for pe, block in own.items()}

    def _own_blocks(self, x: Tensor, held: Held) -> Held:
        if self._has_all_of_x:
            return {pe: self.block(pe, x) for pe in self._blocks}
        return {pe: held[pe] for pe in self._blocks}

    def _result(self, x: Tensor, held: Held) -> Tensor | None:
        if self.y_parts.is_sharded:
            return self.y_parts.joined(held, x if self._is_batched else x[:1])
        return held.get(self._caller)

    def _run_overlapped(
        self, x: Tensor, sizes: list[int], work: Work, devices: DeviceMap
    ) -> Tensor | None:
        """Takes the turns that were priced: one chunk is multiplied while others communicate."""

        def take(due: Sequence[tuple[_BatchChunk, int]]) -> None:
            for chunk, step in due:
                chunk.held = self._take(step, chunk.x, chunk.held, work, devices)

        chunks = [_BatchChunk(rows, self._start(rows)) for rows in x.split(sizes)]
        y = None
        rows_done = 0
        for turn in turns(len(chunks), len(self._moves) + 1):
            moves = [(chunks[n], step) for n, step in turn if step != self._compute_step]
            products = [(chunks[n], step) for n, step in turn if step == self._compute_step]
            if moves and products:
                # Freed any sooner, one stream's input could be overwritten by the other stream.
                inputs = [chunk.held for chunk, _ in moves + products]
                overlap(x.device, partial(take, moves), partial(take, products))
                del inputs
            else:
                take(moves + products)
            number, step = turn[0]
            oldest = chunks[number]
            rows = self._result(oldest.x, oldest.held) if step == len(self._moves) else None
            if rows is not None:
                y = x.new_empty(len(x), rows.shape[1]) if y is None else y
                y[rows_done : rows_done + len(rows)] = rows
                rows_done += len(rows)
                oldest.held = {}
        return y


class _CollectiveStep:
    """Runs one collective in the groups that this process has members of."""

    def __init__(self, layout: Layout, step: Collective, rank_group: RankGroup | None) -> None:
        groups = [group for group in step.groups if not rank_group or rank_group.pe in group.pes]
        self._collectives = [GroupCollective(step.op, group, rank_group) for group in groups]
        self._sums = step.op.sums and not layout.operator.has_disjoint_terms
        # A compressed step that follows reads the total before it is rounded.
        self._rounds = step.op is Op.ALL_REDUCE and not layout.compression
        self._compressed = step if step.format else None
        self._planned_dtype = torch_dtype(layout.dtype)
        operator = layout.operator
        self._height = None if operator.is_batched else operator.tensor_shape(step.tensor, 1)[0]

    @property
    def own(self) -> GroupCollective | None:
        """Gives this rank's collective, if it takes part in this step."""
        return next((one for one in self._collectives if one.communicator), None)

    def run(self, held: Held, x: Tensor, devices: DeviceMap) -> Held:
        batch = x.shape[0] if self._height is None else self._height
        dtype = accumulator(x.dtype) if self._sums else x.dtype
        # A format keeps the tolerance only with the rounding of the planned dtype.
        compressed = self._compressed if x.dtype == self._planned_dtype else None
        after = dict(held)
        for collective in self._collectives:
            given = {pe: after.pop(pe) for pe in collective.pes if pe in after}
            if compressed is not None and collective.group.slot(batch):
                step = replace(compressed, batch=batch)
                after.update(run_compressed(step, collective, given, x, devices))
                continue
            given = {pe: own if own.dtype == dtype else own.to(dtype) for pe, own in given.items()}
            like = x if self._rounds else next(iter(given.values()), None)
            like = x.new_empty(0, dtype=dtype) if like is None else like
            after.update(collective.run(given, batch, like, devices))
        return after


def _multiply_for(
    collective: GroupCollective, product: Product, batch: int, pe: int, block: Tensor
) -> Tensor:
    return collective.multiply(product, block, batch)


def _only_joins_results(layout: Layout) -> bool:
    """Tells whether a product is split along one side of its weight, and none of `x` travels.

    That holds for most layers of a split model, where the host's time matters most.
    """
    if layout.compression or layout.has_sparse_traffic or layout.row_order or layout.col_order:
        return False
    if not layout.operator.has_weight or layout.mesh.dp > 1 or len(layout.mesh.splits) != 1:
        return False
    written = [layout.operator.features(shard, "y") for shard in layout.shards]
    return layout.io.repeats and written == sorted(written)


def stand_in(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Returns an `x` that takes no memory, for work that finds its own inputs on every PE."""
    return torch.empty((), dtype=dtype, device=device).expand(*shape)


def own_shards(layout: Layout, rank_group: RankGroup | None) -> dict[int, int]:
    """Returns the number of the shard that each PE of this process runs, in whichever copy."""
    if rank_group is None:
        return {shard.pe: number for number, shard in enumerate(layout.shards)}
    number = layout.shard_number(rank_group.pe, len(rank_group))
    return {} if number is None else {rank_group.pe: number}


def own_pieces(layout: Layout, rank_group: RankGroup | None) -> dict[int, int]:
    """Returns the numbers of this process's `layout.pieces`, by PE or by `halo_of(pe)`."""
    own = own_shards(layout, rank_group)
    if not layout.overlaps_halos:
        return own
    return own | {halo_of(pe): len(layout.shards) + number for pe, number in own.items()}


def groups_needed(layout: Layout, pe_count: int) -> list[Ranks]:
    """Returns the sets of PEs that communicate in a call, in its backward pass, or to gather."""
    moves = [
        move for one in (layout, lower_backward(layout)) for move in _of_every_copy(one, pe_count)
    ]
    everyone = [tuple(range(pe_count))] if layout.io.either_is(Data.SHARDED) else []
    return [pes for move in moves for pes in move.members] + everyone


def _of_every_copy(layout: Layout, pe_count: int) -> list[Move]:
    """Returns the moves among so many PEs, with the groups of all copies of the mesh."""
    offsets = layout.copy_offsets(pe_count)

    def shifted(group: CollectiveGroup, offset: int) -> CollectiveGroup:
        return replace(group, pes=tuple(pe + offset for pe in group.pes))

    repeated = [
        replace(move, groups=tuple(shifted(group, n) for n in offsets for group in move.groups))
        if isinstance(move, Collective)
        else move
        for move in layout.moves
    ]
    return replace(layout, moves=tuple(repeated)).moves_among(pe_count)
