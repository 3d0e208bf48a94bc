"""The steps of a plan, which `cost.pricing` prices and `distributed.executor` runs.

A step says who sends which features to whom. Only its `batch` depends on the size of a call.
"""

import math
from bisect import bisect_left
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from enum import StrEnum
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from sonic.core.census import Floats, Ints
from sonic.core.collective_compression import CompressionFormat
from sonic.core.dtypes import DType
from sonic.core.matmul import Storage
from sonic.core.operations import Operation
from sonic.core.precision import Rounding
from sonic.core.tiles import Format, tiles_along
from sonic.planner.ir.usage import TensorName

if TYPE_CHECKING:
    from sonic.planner.ir.operators import Operator

COMPUTE = "compute"
"""The `kind` of a `Compute` step."""
EXCHANGE = "exchange"
"""The `kind` of an `Exchange` step. That of a collective is the name of its operation."""


class Span(NamedTuple):
    """Holds a half-open range of indices."""

    start: int
    stop: int

    @property
    def length(self) -> int:
        return self.stop - self.start

    @property
    def slice(self) -> slice:
        return slice(self.start, self.stop)

    def piece(self, index: int, pieces: int) -> "Span":
        """Returns one of so many even pieces. None is longer than the first."""
        first, last = self
        start, stop = even_piece(last - first, index, pieces)
        return Span(first + start, first + stop)


def even_piece(length: int, index: int, pieces: int) -> tuple[int, int]:
    """Returns the start and stop of one even piece. `torch.compile` can trace it on any length."""
    if pieces == 1:
        return 0, length
    return (length * index + pieces - 1) // pieces, (length * (index + 1) + pieces - 1) // pieces


@dataclass(frozen=True)
class StoredBlock:
    """Says how a block of a weight is kept, as the same fields of a `Shard` do."""

    storage: Storage
    tiles: Mapping[Format, float] = field(hash=False)
    nonzeros: Mapping[Format, float] = field(hash=False)


@dataclass(frozen=True)
class Halves:
    """Cuts a shard by its columns: those that its PE starts with, and its halo, which is sent."""

    local: StoredBlock
    halo: StoredBlock
    boundary: tuple[int, ...]
    """The rows that have nonzeros in the halo, ascending. The halo half keeps no others."""


@dataclass(frozen=True)
class Shard:
    """Describes one PE's part of an operator, such as `x[batch, cols] @ weight[rows, cols].T`."""

    pe: int
    rows: Span
    cols: Span
    batch: Span
    storage: Storage
    tiles: Mapping[Format, float] = field(hash=False, repr=False)
    """How many tiles of each format lie in its part of the weight."""
    nonzeros: Mapping[Format, float] = field(default_factory=dict, hash=False, repr=False)
    """The nonzeros in its tiles of each format whose size depends on them."""
    x_part: Span | None = None
    """The features of a sharded `x` that its PE starts with."""
    y_part: Span | None = None
    """The features of a sharded `y` that its PE ends with."""
    touched: tuple[int, ...] | None = field(default=None, repr=False)
    """The columns in which it has nonzeros, ascending, if it is sent and keeps no others."""
    written: tuple[int, ...] | None = field(default=None, repr=False)
    """The rows in which it has nonzeros, ascending, if it sends and keeps no others."""
    rounding: Rounding | None = field(default=None, repr=False)
    """The type to which it rounds its columns of `x`, and from which batch on, if it ever does."""
    halves: Halves | None = field(default=None, repr=False)
    """What it keeps instead, if it multiplies its local columns while its halo travels."""

    @property
    def shape(self) -> tuple[int, int]:
        """Gives the shape of the matrix that it keeps."""
        rows = self.rows.length if self.written is None else len(self.written)
        cols = self.cols.length if self.touched is None else len(self.touched)
        return rows, cols

    @property
    def adds_bias(self) -> bool:
        """Tells whether it adds the bias, as just one of the shards whose results are summed does.

        A shard that writes only some rows cannot.
        """
        return self.cols.start == 0 < self.cols.stop and self.written is None

    @property
    def is_mostly_empty(self) -> bool:
        """Tells whether most of its tiles hold nothing, or only scattered entries."""
        filled = sum(n for format, n in self.tiles.items() if format is not Format.SCATTERED)
        return 2 * filled < math.prod(map(tiles_along, self.shape))

    def changed(self, **values: object) -> "Shard":
        """Copies it with other values. A search makes thousands, and `replace` is far slower."""
        copy = object.__new__(Shard)
        vars(copy).update(vars(self), **values)
        return copy

    def rounds_at(self, tokens: int) -> bool:
        """Tells whether it rounds `x` when it gets so many rows of it."""
        return self.rounding is not None and tokens >= self.rounding.least_batch

    def part(self, tensor: TensorName) -> Span:
        part = self.x_part if tensor == "x" else self.y_part
        assert part is not None
        return part

    def listed(self, tensor: TensorName) -> tuple[int, ...] | None:
        """Returns the features that an exchange brings it or takes from it, if it lists any."""
        features = self.touched if tensor == "x" else self.written
        if features is None or self.halves is None:
            return features
        start, stop = (bisect_left(features, end) for end in self.part(tensor))
        return features[:start] + features[stop:]

    def halved(self) -> tuple["Shard", "Shard"]:
        """Returns its local half and its halo half, each as a shard of its own."""
        halves = self.halves
        assert halves is not None
        plain = replace(self, halves=None)
        return (
            replace(plain, cols=self.part("x"), touched=None, **vars(halves.local)),
            replace(plain, touched=self.listed("x"), written=halves.boundary, **vars(halves.halo)),
        )


@dataclass(frozen=True)
class Compute:
    """Every shard applies the operator to its block of `x`, giving results of `dtype`.

    A compressed step that follows reads the results before they are rounded to that.
    """

    operator: "Operator"
    shards: tuple[Shard, ...]
    dtype: DType

    @property
    def kind(self) -> str:
        return COMPUTE

    @property
    def op(self) -> Operation:
        return self.operator.op

    @property
    def members(self) -> list[tuple[int, ...]]:
        """Gives the sets of PEs that communicate in this step, of which it has none."""
        return []

    def halved(self) -> tuple["Compute", "Compute"]:
        """Returns the work of its shards' local halves, and that of their halo halves."""
        local, halo = zip(*(shard.halved() for shard in self.shards), strict=True)
        return replace(self, shards=local), replace(self, shards=halo)


class Op(StrEnum):
    """Names a collective. Where one has a root, that is the first PE of its group."""

    SCATTER = "scatter"
    BROADCAST = "broadcast"
    REDUCE = "reduce"
    ALL_REDUCE = "all_reduce"
    GATHER = "gather"
    ALL_GATHER = "all_gather"
    REDUCE_SCATTER = "reduce_scatter"
    ALL_TO_ALL = "all_to_all"
    SEND_RECV = "send_recv"

    @property
    def sums(self) -> bool:
        return self in (Op.REDUCE, Op.ALL_REDUCE, Op.REDUCE_SCATTER)

    @property
    def reaches_all(self) -> bool:
        """Tells whether every member ends with a result, rather than the root alone."""
        return self not in (Op.REDUCE, Op.GATHER)

    @property
    def moves_pieces(self) -> bool:
        """Tells whether each member has a block of its own, rather than all the same one."""
        return self in (Op.SCATTER, Op.GATHER, Op.ALL_GATHER, Op.REDUCE_SCATTER)

    def travels_as(self, dtype: DType) -> DType:
        """Returns the type in which it sends a tensor of `dtype`. Partial sums are not rounded."""
        return dtype.accumulator if self.sums else dtype

    def result_share(self, dtype: DType) -> float:
        """Returns the share of its bytes that an all-reduce's total has, rounded to `dtype`."""
        return dtype.nbytes / dtype.accumulator.nbytes if self is Op.ALL_REDUCE else 1.0


@dataclass(frozen=True)
class CollectiveGroup:
    """Lists PEs that communicate, the root first, and the block that each gives or gets."""

    pes: tuple[int, ...]
    features: tuple[Span, ...]
    batch_parts: tuple[int, ...]
    """Which of the `dp` even parts of the batch each member's block lies in."""
    dp: int = 1
    widest: tuple[tuple[int, int], ...] = field(init=False, compare=False, repr=False)
    """Each part of the batch, with the most features that a member has in it."""

    def __post_init__(self) -> None:
        widths: dict[int, int] = {}
        for part, (start, stop) in zip(self.batch_parts, self.features, strict=True):
            if stop - start >= widths.get(part, 0):
                widths[part] = stop - start
        object.__setattr__(self, "widest", tuple(widths.items()))

    @classmethod
    def by_features(cls, pes: tuple[int, ...], features: tuple[Span, ...]) -> "CollectiveGroup":
        """Builds a group in which every member has the whole batch."""
        return cls(pes, features, (0,) * len(pes))

    def slices(self, member: int, batch: int) -> tuple[slice, slice]:
        """Returns where a member's block lies in the whole tensor."""
        top, bottom = even_piece(batch, self.batch_parts[member], self.dp)
        return slice(top, bottom), self.features[member].slice

    def shape(self, member: int, batch: int) -> tuple[int, int]:
        start, stop = self.features[member]
        return self.height(self.batch_parts[member], batch), stop - start

    def height(self, part: int, batch: int) -> int:
        top, bottom = even_piece(batch, part, self.dp)
        return bottom - top

    def slot(self, batch: int) -> int:
        """Returns the elements that travel for each member. Pieces are padded to the largest."""
        if self.dp == 1:
            return batch * self.widest[0][1]
        return max([self.height(part, batch) * width for part, width in self.widest])


@dataclass(frozen=True)
class Collective:
    """Runs one operation in one or more disjoint groups, all at once."""

    op: Op
    tensor: TensorName
    dtype: DType
    groups: tuple[CollectiveGroup, ...]
    batch: int = 1
    """The rows of the whole tensor."""
    in_place: bool = False
    """Whether the pieces lie side by side in memory as they are, and need no packing."""
    format: CompressionFormat | None = None
    """What it is compressed to. Of a sum, only the total is, and the terms travel in `dtype`."""
    result_dtype: DType | None = None
    """The narrower type to which an all-reduce's total is rounded, and may be before it is sent."""
    has_halo_rival: bool = False
    """Whether it gathers all of `x` for a graph, whose shards could exchange just their halos.

    It is then priced through NCCL, as that exchange is. A graph does not give up its partition for
    a few microseconds that rest on symmetric memory, which its ranks may not get.
    """

    @property
    def kind(self) -> str:
        return self.op.value

    @property
    def members(self) -> list[tuple[int, ...]]:
        """Gives the sets of PEs that communicate in this step."""
        return [group.pes for group in self.groups]

    @property
    def nbytes(self) -> int:
        """Gives the largest buffer of any group."""
        return max(map(self.bytes_of, self.groups))

    @property
    def term_bytes(self) -> int:
        """Gives the largest buffer of a compressed sum's terms, or 0 for any other step."""
        if not (self.format and self.op.sums):
            return 0
        blocks = self.nbytes // self.format.block_bytes(self.dtype)
        return blocks * self.format.block * self.dtype.nbytes

    def bytes_of(self, group: CollectiveGroup) -> int:
        """Returns the whole buffer of a group, as in the size column of nccl-tests."""
        if self.format:
            messages = len(group.pes) if self.op.moves_pieces or self.op.sums else 1
            return messages * self.message_blocks(group) * self.format.block_bytes(self.dtype)
        slots = len(group.pes) if self.op.moves_pieces else 1
        return slots * group.slot(self.batch) * self.dtype.nbytes

    def message_blocks(self, group: CollectiveGroup) -> int:
        """Returns the blocks in each compressed message. A sum is cut into one for each member."""
        assert self.format is not None
        shapes = [(group.height(part, self.batch), width) for part, width in group.widest]
        blocks = max(self.format.blocks(*shape) for shape in shapes)
        is_cut = self.op.sums and not self.op.moves_pieces
        return self.format.slot_blocks(blocks, len(group.pes) if is_cut else 1)


class Transfer(NamedTuple):
    """Lists features that one PE holds and a shard reads, or that it sums and a shard writes."""

    owner: int
    user: int
    span: Span
    """Where they stand among the shard's touched columns, or among its written rows."""
    offsets: Ints
    """Where they stand in the owner's part."""


@dataclass(frozen=True)
class Exchange:
    """Sends each shard just the columns of `x` it touches, or sums just the rows it writes."""

    tensor: TensorName
    dtype: DType
    pes: tuple[int, ...]
    transfers: tuple[Transfer, ...] = field(compare=False, repr=False)
    """One from each owner to each shard, in order of shard and then of owner."""
    batch: int = 1

    @property
    def kind(self) -> str:
        return EXCHANGE

    @property
    def members(self) -> list[tuple[int, ...]]:
        """Gives the sets of PEs that communicate in this step, of which it has one."""
        return [self.pes]

    @property
    def format(self) -> None:
        """Gives no format, since an exchange is never compressed."""
        return None

    @property
    def messages(self) -> list[tuple[int, int, int]]:
        """Gives the source, target and bytes of all that leaves a PE."""
        feature_bytes = self.batch * self.dtype.nbytes
        found = []
        for owner, user, span, _ in self.transfers:
            source, target = (owner, user) if self.tensor == "x" else (user, owner)
            if source != target and span.length:
                found.append((source, target, span.length * feature_bytes))
        return found

    @cached_property
    def table(self) -> Ints:
        """Gives the messages as an array of [message, 3]."""
        return np.array(self.messages, dtype=np.int64).reshape(-1, 3)

    @property
    def nbytes(self) -> int:
        """Gives the bytes of all its messages together."""
        return int(self.table[:, 2].sum())

    @property
    def busiest_bytes(self) -> int:
        """Gives the most that any PE sends, or receives."""
        *ends, nbytes = self.table.T
        return int(max(np.bincount(pes, nbytes).max(initial=0) for pes in ends))


@dataclass(frozen=True)
class TokenExchange(Exchange):
    """Dispatches each slot's `x` to the shards that have its expert, or returns their `y`.

    Routing decides the sizes in each call, and its messages have the expected ones. Its `batch`
    counts slots, and it has no transfers.
    """

    elements: Floats = field(kw_only=True, compare=False, repr=False)
    """What passes for each slot of the batch, as [PE that has tokens, shard]."""

    @property
    def kind(self) -> str:
        return Op.ALL_TO_ALL.value

    @property
    def messages(self) -> list[tuple[int, int, int]]:
        return list(map(tuple, self.table.tolist()))

    @cached_property
    def table(self) -> Ints:
        sizes = np.rint(self.elements * self.batch * self.dtype.nbytes).astype(np.int64)
        np.fill_diagonal(sizes, 0)
        ends = np.take(self.pes, sizes.nonzero())
        return np.column_stack([*ends[:: 1 if self.tensor == "x" else -1], sizes[sizes > 0]])


Move = Collective | Exchange
"""A step that communicates."""
Step = Compute | Move
