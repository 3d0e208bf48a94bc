"""Device meshes with named axes, where they are cut, and how they repeat over a machine."""

import math
from collections.abc import Collection
from dataclasses import dataclass, field
from enum import StrEnum
from functools import cached_property, lru_cache
from itertools import permutations

import numpy as np

from sonic.core.alignment import SECTOR, VECTOR
from sonic.core.census import Ints
from sonic.core.tiles import TILE

MeshShape = tuple[int, int, int]
"""The parts of a mesh along `dp`, `tp_rows` and `tp_cols`."""

_LARGEST_CACHED = 256
"""The most shards of a mesh whose groups are cached."""
_GRANULES = (TILE, SECTOR, VECTOR, 4, 1)
"""What cuts may be multiples of, best first: tiles, regular sizes, or the groups of 2:4."""


class Axis(StrEnum):
    """Names an axis of a mesh. Its value is the dimension that it splits, as files write it."""

    DP = "batch"
    """Data parallelism, which splits the rows of `x`."""
    TP_ROWS = "rows"
    """Column parallelism in Megatron's words, which splits the rows of an [out, in] weight."""
    TP_COLS = "cols"
    """Row parallelism, which splits the weight's columns and so leaves partial sums."""


@dataclass(frozen=True)
class Mesh:
    """Lists the axes that have more than one part, each with its number of parts.

    The first axis varies fastest with a shard's number, so it lies on the innermost links.
    """

    splits: tuple[tuple[Axis, int], ...] = ()
    cuts_experts: bool = field(default=False, compare=False)
    """Whether its columns are experts, which changes only its name."""

    @classmethod
    def of(cls, **parts: int) -> "Mesh":
        """Builds a mesh from the parts of each dimension, as in `Mesh.of(cols=2, rows=4)`."""
        return cls(tuple((Axis(axis), count) for axis, count in parts.items() if count > 1))

    def __str__(self) -> str:
        words = {Axis.DP: "batch", Axis.TP_ROWS: "rows", Axis.TP_COLS: "columns"}
        if self.cuts_experts:
            words = {Axis.DP: "batch", Axis.TP_ROWS: "tp", Axis.TP_COLS: "ep"}
        return " × ".join(f"{words[axis]} {count}" for axis, count in self.splits) or "unsharded"

    @cached_property
    def shape(self) -> MeshShape:
        """Gives `dp`, `tp_rows` and `tp_cols`."""
        parts = dict(self.splits)
        return parts.get(Axis.DP, 1), parts.get(Axis.TP_ROWS, 1), parts.get(Axis.TP_COLS, 1)

    @property
    def dp(self) -> int:
        return self.shape[0]

    @property
    def tp_rows(self) -> int:
        return self.shape[1]

    @property
    def tp_cols(self) -> int:
        return self.shape[2]

    @cached_property
    def size(self) -> int:
        return math.prod(self.shape)

    @cached_property
    def numbers(self) -> Ints:
        """Gives the number of the shard at each [dp, tp_rows, tp_cols] coordinate."""
        split = [axis for axis, _ in reversed(self.splits)]
        order = [axis for axis in Axis if axis not in split] + split
        sizes = dict(zip(Axis, self.shape, strict=True))
        numbers = np.arange(self.size).reshape([sizes[axis] for axis in order])
        return numbers.transpose([order.index(axis) for axis in Axis])

    @cached_property
    def coordinates(self) -> list[list[int]]:
        """Gives the [dp, tp_rows, tp_cols] coordinate of each shard."""
        places = np.unravel_index(np.argsort(self.numbers, axis=None), self.shape)
        found: list[list[int]] = np.transpose(places).tolist()
        return found

    def refines(self, other: "Mesh") -> bool:
        """Tells whether it cuts each axis at least as finely as `other`, in the same order."""
        theirs = [axis for axis, _ in other.splits]
        ours = [axis for axis, _ in self.splits if axis in theirs]
        return ours == theirs and all(map(int.__ge__, self.shape, other.shape))

    def parts(self, axes: Collection[Axis]) -> int:
        return math.prod([count for axis, count in self.splits if axis in axes])

    def groups(self, along: Collection[Axis]) -> Ints:
        """Returns the sets of shards that differ only along these axes, as [group, member]."""
        find = _cached_groups if self.size <= _LARGEST_CACHED else _groups
        return find(self, tuple(along))


def _groups(mesh: Mesh, along: tuple[Axis, ...]) -> Ints:
    splits = mesh.splits[::-1]
    order = sorted(range(len(splits)), key=lambda index: splits[index][0] in along)
    numbers = np.arange(mesh.size).reshape([count for _, count in splits])
    groups = numbers.transpose(order).reshape(-1, mesh.parts(along))
    groups.flags.writeable = False
    return groups


_cached_groups = lru_cache(maxsize=1024)(_groups)


@lru_cache(maxsize=64)
def meshes_of(count: int, *, every_order: bool) -> tuple[Mesh, ...]:
    """Returns every mesh of `count` shards, starting with those that have the fewest axes."""
    axes = Axis.TP_COLS, Axis.TP_ROWS, Axis.DP
    shapes = [
        (cols, rows, count // cols // rows)
        for cols in divisors(count)
        for rows in reversed(divisors(count // cols))
    ]
    every = [tuple([s for s in zip(axes, shape, strict=True) if s[1] > 1]) for shape in shapes]
    # Rows and batch are gathered together, so their order changes nothing.
    repeated = [Axis.DP, Axis.TP_ROWS]
    return tuple(
        Mesh(order)
        for splits in sorted(every, key=len)
        for order in (permutations(splits) if every_order else [splits])
        if [axis for axis, _ in order if axis is not axes[0]] != repeated
    )


def divisors(number: int) -> list[int]:
    small = [factor for factor in range(1, math.isqrt(number) + 1) if number % factor == 0]
    return sorted({*small, *(number // factor for factor in small)})


def granule_of(length: int, parts: int, group: int = 1) -> int | None:
    """Returns the widest strip of which each of so many parts can have one, if there is any.

    It is a multiple of `group`.
    """
    sizes = (math.lcm(size, group) for size in _GRANULES)
    return next((size for size in sizes if -(-length // size) >= parts), None)


def copy_offsets(pes: Ints, total: int) -> Ints:
    """Returns how far each copy of a mesh on the ascending `pes` is shifted, among `total` PEs.

    Each copy takes the lowest PEs that are still free.
    """
    last = int(pes[-1])
    if last == len(pes) - 1:
        return np.arange(0, total - last, len(pes))
    taken = np.zeros(total, dtype=np.bool_)
    offsets = []
    period = total
    for offset in range(total - last):
        if taken[pes + offset].any():
            continue
        taken[pes + offset] = True
        offsets.append(offset)
        if offset + last + 1 == len(offsets) * len(pes):
            # The copies fill a stretch of PEs, and every further stretch fills alike.
            period = offset + last + 1
            break
    every: Ints = (np.arange(0, total, period)[:, None] + offsets).ravel()
    return every[every + last < total]


def copy_period(pes: Ints) -> int | None:
    """Returns the fewest PEs that copies of a mesh on `pes` fill without a gap, if any do."""
    size = len(pes)
    reach = int(pes[-1]) + 1
    totals = range(reach + -reach % size, 2 * reach + 1, size)
    return next((total for total in totals if len(copy_offsets(pes, total)) * size == total), None)


def spare_pes(pes: Ints, total: int, *, repeats: bool) -> Ints:
    """Returns the PEs that hold no shard of any copy."""
    if repeats and pes[-1] == len(pes) - 1:
        return np.arange(total - total % len(pes), total)
    free = np.ones(total, dtype=np.bool_)
    free[copy_offsets(pes, total)[:, None] + pes if repeats else pes] = False
    return free.nonzero()[0]
