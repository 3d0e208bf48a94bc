"""An operator placed on a mesh, with the steps that compute it."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from sonic.core.census import Blocks, Ints, stacked
from sonic.core.collective_compression import CompressionFormat
from sonic.core.dtypes import DType
from sonic.core.narrow import precision_of
from sonic.core.pattern import Orders
from sonic.core.precision import Precision
from sonic.planner.ir.mesh import Mesh, copy_offsets, copy_period, spare_pes
from sonic.planner.ir.operators import ExpertsOperator, Operator
from sonic.planner.ir.steps import (
    Collective,
    CollectiveGroup,
    Compute,
    Exchange,
    Move,
    Op,
    Shard,
    Span,
    Step,
    TokenExchange,
    Transfer,
)
from sonic.planner.ir.usage import Data, IOPlacement, TensorName

MOST_CHUNKS = 8
"""The most chunks that a batch is cut into. Plan files rely on this number."""


@dataclass(frozen=True)
class Layout:
    """Fixes how an operator is computed, whatever the batch. Its shards ascend by PE.

    `lowering.lower` gives a new layout its steps. One that is read from a file has the file's.
    """

    operator: Operator
    io: IOPlacement
    mesh: Mesh
    shards: tuple[Shard, ...]
    row_order: tuple[int, ...] | None = field(default=None, repr=False)
    """The caller's number for each row, if the shards' ranges index another order."""
    col_order: tuple[int, ...] | None = field(default=None, repr=False)
    chunk_rows: int | None = None
    """The fewest rows of `x` in a chunk, if chunks overlap their traffic with others' compute."""
    moves: tuple[Move, ...] = field(default=(), repr=False)
    """The communication among the shards. Those of `x` precede the compute step."""
    handovers: tuple[Collective, ...] = field(default=(), repr=False)
    """The communication with PEs that have no shard, in a machine of `machine_pes`."""
    machine_pes: int = 0

    @property
    def shape(self) -> tuple[int, int]:
        return self.operator.shape

    @property
    def dtype(self) -> DType:
        return self.operator.dtype

    @property
    def precision(self) -> Precision:
        """Gives the types of its operands. Each shard says whether it rounds `x`."""
        return precision_of(self.dtype, self.operator.narrow)

    @property
    def result_dtype(self) -> DType:
        """Gives the type of a shard's results. Partial sums stay in the accumulator's."""
        is_exact = not self.gives_partial_sums or self.operator.has_disjoint_terms
        return self.dtype if is_exact else self.dtype.accumulator

    @property
    def gives_partial_sums(self) -> bool:
        return self.mesh.parts(self.operator.axes("y")) < self.mesh.size

    @property
    def moves_tokens(self) -> bool:
        """Tells whether each PE has only its own tokens, which travel to their experts."""
        return isinstance(self.operator, ExpertsOperator) and self.io.x is not Data.ALL

    @property
    def keeps_wide_sums(self) -> bool:
        """Tells whether a shard's results are left unrounded, to be summed or to be compressed."""
        return self.gives_partial_sums or self.overlaps_halos or bool(self.compression)

    @cached_property
    def pes(self) -> Ints:
        return np.array([shard.pe for shard in self.shards])

    @property
    def reach(self) -> int:
        """Counts the PEs up to the last that it uses."""
        return self.shards[-1].pe + 1

    @cached_property
    def period(self) -> int:
        """Counts the fewest PEs that its copies fill. That is its size, unless it skips PEs."""
        return copy_period(self.pes) or self.machine_pes

    @property
    def has_sparse_traffic(self) -> bool:
        return self.shards[0].touched is not None or self.shards[0].written is not None

    @property
    def has_halos(self) -> bool:
        """Tells whether each shard starts with some of `x`, and is sent the rest that it reads."""
        return self.io.x is Data.SHARDED and self.shards[0].touched is not None

    @property
    def overlaps_halos(self) -> bool:
        """Tells whether each shard multiplies its local columns while its halo travels."""
        return self.shards[0].halves is not None

    @cached_property
    def pieces(self) -> tuple[Shard, ...]:
        """Gives what is stored: the shards, or their local halves and then their halo halves."""
        if not self.overlaps_halos:
            return self.shards
        local, halo = zip(*(shard.halved() for shard in self.shards), strict=True)
        return local + halo

    @property
    def has_mosaic(self) -> bool:
        return any(not one.is_dense for one in {shard.storage for shard in self.shards})

    @property
    def compression(self) -> tuple[CompressionFormat | None, ...]:
        """Gives the format of each move, or nothing if none is compressed."""
        formats = tuple(move.format for move in self.moves)
        return formats if any(formats) else ()

    def with_compression(self, formats: Iterable[CompressionFormat | None]) -> "Layout":
        """Returns the same layout with one of these formats for each move."""
        moves = tuple(
            replace(move, format=format) if isinstance(move, Collective) else move
            for move, format in zip(self.moves, formats, strict=True)
        )
        return replace(self, moves=moves)

    def orders(self) -> Orders:
        """Returns the caller's number for each row and column, reordered or not."""
        rows = self.row_order or range(self.shape[0])
        cols = self.col_order or range(self.shape[1])
        return Orders(np.array(rows), np.array(cols))

    def owners(self, tensor: TensorName) -> list[tuple[int, Span]]:
        """Returns the PEs of the mesh on which `x` starts or `y` ends, each with its features."""
        if self.io.of(tensor) is Data.SHARDED:
            return [(shard.pe, shard.part(tensor)) for shard in self.shards]
        return [(self.shards[0].pe, self.all_features(tensor))]

    def all_features(self, tensor: TensorName) -> Span:
        return Span(0, self.operator.tensor_shape(tensor, 1)[1])

    def chunks(self, batch: int) -> list[int]:
        """Returns the sizes of the parts of a batch that each go through the steps."""
        return chunk_sizes(batch, self.chunk_rows)

    def rounds_at(self, batch: int) -> bool:
        """Tells whether any shard rounds `x` in a call of this size."""
        tokens = -(-self.chunks(batch)[0] // self.mesh.dp)
        return any(shard.rounds_at(tokens) for shard in self.shards)

    def steps(self, batch: int, pe_count: int) -> tuple[Step, ...]:
        """Returns the steps of one copy for one chunk, in a machine of so many PEs."""
        spans = batch_spans(self.mesh, batch)
        shards = tuple(
            shard if shard.batch == span else shard.changed(batch=span)
            for shard, span in zip(self.shards, spans, strict=True)
        )
        moves = [self.at_batch(move, batch) for move in self.moves_among(pe_count)]
        before = [move for move in moves if move.tensor == "x"]
        after = [move for move in moves if move.tensor == "y"]
        return *before, Compute(self.operator, shards, self.result_dtype), *after

    def at_batch(self, move: Move, batch: int) -> Move:
        return replace(move, batch=self.operator.tensor_shape(move.tensor, batch)[0])

    def moves_among(self, pe_count: int) -> list[Move]:
        """Returns its moves in order, between the handovers that so many PEs need."""
        handovers = self.handovers
        if pe_count != self.machine_pes:
            handovers = self.handovers_among(pe_count)
        before = [one for one in handovers if one.tensor == "x"]
        after = [one for one in handovers if one.tensor == "y"]
        return [*before, *self.moves, *after]

    def handovers_among(self, pe_count: int) -> tuple[Collective, ...]:
        routes = handover_routes(self.pes, self.io, pe_count)
        return tuple(self.handover(op, tensor, pes.tolist()) for op, tensor, pes in routes)

    def copy_offsets(self, pe_count: int) -> list[int]:
        """Returns how far each of its copies is shifted, among so many PEs."""
        offsets: list[int] = copy_offsets(self.pes, pe_count).tolist() if self.io.repeats else [0]
        return offsets

    def shard_number(self, pe: int, pe_count: int) -> int | None:
        """Returns which shard a PE runs, in whichever copy it is. A spare PE runs none."""
        found = np.flatnonzero(np.isin(pe - self.pes, self.copy_offsets(pe_count)))
        return int(found[0]) if len(found) else None

    def collective(self, op: Op, tensor: TensorName, groups: Sequence[Sequence[int]]) -> Collective:
        """Builds a collective among groups of its shards, which are given by their numbers."""
        if self.io.of(tensor) is Data.SHARDED:
            features = [shard.part(tensor) for shard in self.shards]
        else:
            features = [self.operator.features(shard, tensor) for shard in self.shards]
        coordinates = self.mesh.coordinates
        built = tuple(
            CollectiveGroup(
                tuple([self.shards[number].pe for number in numbers]),
                tuple([features[number] for number in numbers]),
                tuple([coordinates[number][0] for number in numbers]),
                self.mesh.dp,
            )
            for numbers in groups
        )
        in_place = not self.operator.is_batched
        dtype = self.result_dtype if op.sums else self.dtype
        rounded = self.dtype if op is Op.ALL_REDUCE and dtype is not self.dtype else None
        gathers_x = op is Op.ALL_GATHER and tensor == "x"
        return Collective(
            op,
            tensor,
            dtype,
            built,
            in_place=in_place,
            result_dtype=rounded,
            has_halo_rival=gathers_x and any(shard.is_mostly_empty for shard in self.shards),
        )

    def handover(self, op: Op, tensor: TensorName, pes: Sequence[int]) -> Collective:
        """Builds a step that sends a whole tensor from the first of `pes` to the others."""
        group = CollectiveGroup.by_features(tuple(pes), (self.all_features(tensor),) * len(pes))
        return Collective(op, tensor, self.dtype, (group,))

    def listed_features(self, tensor: TensorName) -> list[tuple[int, ...]] | None:
        """Returns the features that each shard touches or writes, if the shards list them."""
        lists = [shard.listed(tensor) for shard in self.shards]
        return None if lists[0] is None else [features or () for features in lists]

    def exchange(self, tensor: TensorName) -> Exchange:
        """Builds the step that moves just the features of a tensor that its shards list."""
        owners = self.owners(tensor)
        transfers = []
        for user, features in zip(self.shards, self.listed_features(tensor) or (), strict=True):
            listed = np.array(features, dtype=np.int64)
            for owner, part in owners:
                span = Span(*listed.searchsorted(part).tolist())
                transfers.append(Transfer(owner, user.pe, span, listed[span.slice] - part.start))
        dtype = self.dtype if tensor == "x" else self.dtype.accumulator
        return Exchange(tensor, dtype, tuple(self.pes.tolist()), tuple(transfers))

    def token_exchange(self, tensor: TensorName) -> TokenExchange:
        """Builds the all-to-all that dispatches tokens to their experts, or brings results back."""
        operator = self.operator
        assert isinstance(operator, ExpertsOperator)
        shares = operator.slot_shares(len(self.shards) if self.io.x is Data.SHARDED else 1)
        by_run = shares @ (operator.owners[:, None] == np.arange(operator.ep))
        runs = [run for _, _, run in self.mesh.coordinates]
        widths = [operator.features(shard, tensor).length for shard in self.shards]
        dtype = self.dtype if tensor == "x" else self.result_dtype
        pes = tuple(self.pes.tolist())
        return TokenExchange(tensor, dtype, pes, (), elements=by_run[:, runs] * widths)


def handover_routes(pes: Ints, io: IOPlacement, total: int) -> list[tuple[Op, TensorName, Ints]]:
    """Lists what a mesh on `pes` gets from, or sends to, the rest of so many PEs in `total`."""
    first = int(pes[0])
    fills_machine = io.repeats and pes[-1] == len(pes) - 1 and total % len(pes) == 0
    if fills_machine or not io.serves_spare_pes:
        return []
    found: list[tuple[Op, TensorName, Ints]] = []
    if first and io.x is Data.ONE:
        found.append((Op.SEND_RECV, "x", np.array([0, first])))
    if first and io.y is Data.ONE:
        found.append((Op.SEND_RECV, "y", np.array([first, 0])))
    if io.y is Data.ALL:
        spares = spare_pes(pes, total, repeats=io.repeats)
        if len(spares):
            found.append((Op.BROADCAST, "y", np.insert(spares, 0, first)))
    return found


def batch_spans(mesh: Mesh, batch: int) -> list[Span]:
    """Returns each shard's rows of `x`. They all cost the same, so the batch is cut evenly."""
    spans = [Span(0, batch).piece(part, mesh.dp) for part in range(mesh.dp)]
    return [spans[part] for part, _, _ in mesh.coordinates]


def chunk_sizes(batch: int, chunk_rows: int | None) -> list[int]:
    """Cuts a batch into as many even chunks as have at least `chunk_rows` rows each."""
    count = 1 if chunk_rows is None else max(1, min(batch // chunk_rows, MOST_CHUNKS))
    return [Span(0, batch).piece(index, count).length for index in range(count)]


def shard_blocks(shards: Sequence[Shard]) -> Blocks:
    """Returns the shapes and tile counts of some shards, as the cost model takes them."""
    rows, cols = np.array([shard.shape for shard in shards]).T
    tiles = stacked([shard.tiles for shard in shards], np.array)
    nonzeros = stacked([shard.nonzeros for shard in shards], np.array)
    return Blocks(rows, cols, tiles, nonzeros)
