"""The walk along `in` that a program makes through a band of one or two rows of tiles.

A step fills one pipeline stage. It spans a tile's 128 columns, or 64 where the band has a dense
tile, so that a stage need not have room for one. A bitmap is always taken whole, in the first.
A quantised tile is small, and is always one step.
"""

import functools
from dataclasses import dataclass
from enum import IntEnum

import numpy as np
from numpy.typing import NDArray

from sonic.core.census import Flags, Floats, Ints, TileCensus
from sonic.core.tiles import TILE, Format, tiles_along

READ_AHEAD = 8
"""The table has so many rows of padding, since kernels fetch a step before they need it."""
_LONGEST_RUN = 126
"""The length of a run is even, where it can be, and fits in seven bits."""


class TileOp(IntEnum):
    """Says what one row of tiles does in a step. Testing bits is quicker than a jump table."""

    NOTHING = 0
    SPARSE_HALF = 1
    SPARSE_WHOLE = 2
    DENSE_HALF = 4
    BITMAP = 8
    COMPACT = 9
    DENSE_WHOLE = 12
    """Only a quantised weight has this. Its other tiles are SPARSE_WHOLE, with neither bit."""


@dataclass(frozen=True, eq=False)
class Steps:
    """Describes the steps of a whole weight for one height of band."""

    band_starts: Ints
    """This has the first step of each band, and then the number of steps."""
    ops: NDArray[np.uint8]
    """This has a `TileOp` for each step and each row of the band."""
    lines: Ints
    """This has the number of lines that each of those operations loads."""

    @functools.cached_property
    def halves(self) -> Ints:
        """Counts the blocks of 64 columns of `x` that each step reads."""
        whole = (TileOp.SPARSE_WHOLE, TileOp.BITMAP, TileOp.COMPACT, TileOp.DENSE_WHOLE)
        halves: Ints = np.where(np.isin(self.ops, whole).any(1), 2, 1)
        return halves

    def per_band(self, values: Floats) -> Floats:
        """Sums, over each band, a value that each step has."""
        return np.diff(np.concatenate(([0.0], np.cumsum(values)))[self.band_starts])


def walk(
    census: TileCensus,
    tile_lines: Ints,
    tile_offsets: Ints,
    band: int,
    *,
    is_quantised: bool = False,
    is_compact: Flags | bool = False,
) -> tuple[Steps, NDArray[np.int32]]:
    """Gives the steps for bands of `band` rows of tiles, and the table that kernels read.

    A row of the table has the words of a `mainloop.StepRow`. The first byte of its code has each
    row's `TileOp`. The next two have each row's lines, and the last has the halves of `x`.
    A quantised weight always reads both halves, and has there the length of the step's run.
    """
    down, across = map(tiles_along, census.shape)
    across = max(across, 1)
    bands, side = np.divmod(census.tile_rows, band)
    places, place = np.unique(bands * across + census.tile_cols, return_inverse=True)
    dense, bitmap = census.stored_as(Format.DENSE), census.stored_as(Format.BITMAP)
    halved = np.bincount(place[dense & (not is_quantised)], minlength=len(places)) > 0

    ops = np.zeros((len(places), 2), dtype=np.uint8)
    offsets, lines = np.zeros((2, len(places), 2), dtype=np.int64)
    sparse_op = np.where(halved[place], TileOp.SPARSE_HALF, TileOp.SPARSE_WHOLE)
    dense_op = TileOp.DENSE_WHOLE if is_quantised else TileOp.DENSE_HALF
    bitmap_op = np.where(is_compact, TileOp.COMPACT, TileOp.BITMAP)
    ops[place, side] = np.select([dense, bitmap], [dense_op, bitmap_op], sparse_op)
    offsets[place, side] = tile_offsets
    lines[place, side] = tile_lines >> (halved[place] & ~bitmap)

    source = np.repeat(np.arange(len(places)), 1 + halved)
    second_half = np.diff(source, prepend=-1) == 0
    is_due = ~(second_half[:, None] & (ops[source] & TileOp.BITMAP > 0))
    ops = ops[source] * is_due
    lines = lines[source] * is_due
    step_bands, tile_cols = np.divmod(places[source], across)
    steps = Steps(np.searchsorted(step_bands, np.arange(-(-down // band) + 1)), ops, lines)

    table = np.zeros((len(source) + READ_AHEAD, 4), dtype=np.int32)
    rows = table[: len(source)]
    rows[:, 0] = tile_cols * TILE + second_half * (TILE // 2)
    both_ops = ops[:, 0] | ops[:, 1] << 4
    last_byte = _run_lengths(both_ops) if is_quantised else steps.halves
    rows[:, 1] = both_ops | lines[:, 0] << 8 | lines[:, 1] << 16 | last_byte << 24
    rows[:, 2:] = offsets[source] + second_half[:, None] * lines
    return steps, table


def _run_lengths(ops: NDArray[np.uint8]) -> Ints:
    """Counts for each step how many in a row, from it on, have its operations."""
    steps = np.arange(len(ops))
    ends = np.append(np.flatnonzero(ops[1:] != ops[:-1]) + 1, len(ops))
    lengths: Ints = np.minimum(ends[ends.searchsorted(steps, "right")] - steps, _LONGEST_RUN)
    return lengths
