"""The SM cost model: what each piece of a kernel's work takes, in SM clocks.

Format choice prices one tile with these functions, launch choice the exact steps of a weight, and
the planner the steps that a shard is expected to have. Nothing here scales with the bandwidth of
memory. The constants were measured on an H100 and an H200, and every function works on arrays.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from sonic.core.precision import Precision, Scaling
from sonic.core.tiles import TILE, Format, Numbers

Clocks = NDArray[np.float64]

H100_CLOCK_HZ = 1.83e9
"""The clock at which an H100's datasheet rates its tensor cores."""
SHARED_BYTES_PER_CLOCK = 128
"""What shared memory gives an SM's tensor cores in a clock."""
LOAD_BYTES_PER_CLOCK = 65
"""What one SM can load from L2 in a clock, if few others load."""
L2_BYTES_PER_CLOCK = 5800 / 132
"""What L2 gives each SM in a clock when all of them load at once."""
SUM_BYTES_PER_CLOCK = 35
"""The bytes of accumulators that an SM hands to another through L2 in a clock."""
TURNAROUND_CLOCKS = 170
"""The gap between a warpgroup's pipeline steps, in which it waits on barriers."""
ROUND_TRIP_CLOCKS = 1300
"""The time for a flag that one SM sets in global memory to be seen by another."""
STORE_CLOCKS = 200
"""The fixed part of an epilogue, which then writes its accumulators."""
STRIPED_CLOCKS = 640
"""The time to issue the 512 loads from shared memory that expand a striped tile."""
COMPACT_CLOCKS = 280
"""The time to fetch a compact tile's 2:4 part, which takes a quarter as many."""
SURPLUS_CLOCKS = (20, 2.5)
"""A round of a compact tile's surplus entries takes so long, and so much more for each token."""
STRIPED_TURNAROUNDS = 6.0
COMPACT_TURNAROUNDS = 3.8
"""A warpgroup waits so many turnarounds for its own loads, unless others have work meanwhile."""
THIRD_PROGRAM_CLOCKS = 1500
"""What a third program on each SM adds to the start and the end of a launch."""
BITMAP_PUBLISH_CLOCKS = 2600
"""What busy memory adds to handing on a stream-K piece. A kernel bound by memory makes that up."""
GATHER_ENTRY_CLOCKS = 1.2
"""The time to load a scattered entry and to address its row of `x`."""
GATHER_SUM_BYTES_PER_CLOCK = 64
"""The bytes of accumulators that gathered rows of `x` are added to in a clock."""

WIDENED_TILE_CLOCKS = 106.0
"""What a quantised tile takes for a 16-bit `x`, beyond widening and multiplying its values."""
WIDEN_CLOCKS = {8: 52.0, 4: 44.0}
"""The time to widen a 2:4 tile's values of so many bits. A dense tile has twice as many."""
SCALE_CLOCKS = {Scaling.ROWS: 0.0, Scaling.TILES: 32.0, Scaling.GROUPS: 32.0}
"""The time to multiply a 2:4 tile's widened values by their scales."""
WIDENED_MATH_SHARE = 0.81
"""The share of a quantised tile's multiplication that does not overlap with its widening."""
ROUNDED_TILE_CLOCKS = 85.0
"""What a tile takes beyond its instructions for a rounded `x`, whose loop hides the turnaround."""
RUN_TURNAROUNDS = 6.0
"""A run of like steps takes so many turnarounds to start, with a rounded `x`."""

STREAM_K_PIECES = (2, 3, 4, 6, 8, 12, 16)
"""The numbers of pieces into which stream-K may cut an output tile."""


@dataclass(frozen=True)
class TensorCores:
    """The flops that one SM does in a clock. Those of 2:4 tiles count as if they were dense."""

    dense_flops: float
    two_four_flops: float


HOPPER_TENSOR_CORES = TensorCores(dense_flops=4096, two_four_flops=8192)
"""Hopper's rates for 16-bit operands."""


def hopper_cores(precision: Precision) -> TensorCores:
    """Returns Hopper's rates in the type of the operands, which double as their bits halve."""
    if precision.rounded is None:
        return HOPPER_TENSOR_CORES
    gain = 16 / precision.rounded.bits
    cores = HOPPER_TENSOR_CORES
    return TensorCores(gain * cores.dense_flops, gain * cores.two_four_flops)


class Epilogue(NamedTuple):
    """The clocks of each way in which a program can finish with an output tile's accumulators."""

    store: Numbers
    """Writing them to `y`."""
    publish: Numbers
    """Handing a stream-K piece to the program that finishes its tile."""
    gather: Numbers
    """Adding one such piece."""


def multiply_clocks(
    format: Format, batch_tile: Numbers, precision: Precision, cores: TensorCores | None = None
) -> Clocks:
    """Returns the time in which a warpgroup multiplies a 2:4 or dense tile by `batch_tile` tokens.

    `cores` has the rates in the type of the operands, and is Hopper's unless it is given.
    """
    cores = cores or hopper_cores(precision)
    flops = tile_flops(batch_tile)
    is_sparse = format is Format.TWO_FOUR
    values = TILE * TILE / (2 if is_sparse else 1)
    # An instruction covers 64 rows of the weight, so a tile reads `x` from shared memory twice.
    read = 2 * x_tile_bytes(batch_tile, precision)
    rate = cores.two_four_flops if is_sparse else cores.dense_flops
    if precision.scales is not None and precision.rounded is None:
        # Widened values reach the tensor cores from registers.
        math = np.maximum(read / SHARED_BYTES_PER_CLOCK, flops / rate)
        widen = WIDEN_CLOCKS[precision.weight.bits] + SCALE_CLOCKS[precision.scales.scaling]
        widen = WIDENED_TILE_CLOCKS + widen * (1 if is_sparse else 2)
        clocks: Clocks = np.maximum(widen + WIDENED_MATH_SHARE * math, math)
        return clocks
    read = read + values * precision.weight.nbytes
    clocks = np.maximum(read / SHARED_BYTES_PER_CLOCK, flops / rate)
    return clocks if precision.rounded is None else clocks + ROUNDED_TILE_CLOCKS


def bitmap_clocks(
    nonzeros: Numbers,
    is_compact: Numbers,
    batch_tile: Numbers,
    cores: TensorCores = HOPPER_TENSOR_CORES,
) -> Clocks:
    """Returns the time in which a warpgroup expands a bitmap tile, and then multiplies it."""
    flops = tile_flops(batch_tile)
    # A warp has 1,024 groups of four, in which any three nonzeros leave one over.
    surplus = 4096 * (nonzeros / TILE**2) ** 3
    rounds = np.minimum(surplus, 1) + np.maximum(surplus - 4.5, 0) / 8
    compact = COMPACT_CLOCKS + rounds * (SURPLUS_CLOCKS[0] + SURPLUS_CLOCKS[1] * batch_tile)
    expand = np.where(is_compact, compact, STRIPED_CLOCKS)
    math = flops / np.where(is_compact, cores.two_four_flops, cores.dense_flops)
    clocks: Clocks = expand + math
    return clocks


def bitmap_turnarounds(is_compact: Numbers) -> Clocks:
    """Returns the turnarounds of a step that has a bitmap tile."""
    return np.where(is_compact, COMPACT_TURNAROUNDS, STRIPED_TURNAROUNDS)


def shares_an_sm(batch_tile: Numbers, precision: Precision) -> Numbers:
    """Tells whether the Hopper kernel runs two programs of one row of tiles on each SM.

    Widening int4 for a narrow batch is about 8% faster so than with two rows in one program.
    """
    return (batch_tile <= 16) & (precision.weight.bits == 4) & (precision.rounded is None)


def tile_flops(batch_tile: Numbers) -> Numbers:
    """Returns the flops of one tile's product, counted as if the tile were dense."""
    return 2 * TILE * TILE * batch_tile


def x_tile_bytes(batch_tile: Numbers, precision: Precision) -> Numbers:
    """Returns the bytes of the part of `x` by which one tile is multiplied."""
    return batch_tile * TILE * precision.operand.nbytes


def step_clocks(
    multiply: Numbers, slowest: Numbers, turnarounds: Numbers, loaded_bytes: Numbers
) -> Clocks:
    """Returns the time of pipeline steps, in which loads overlap with multiplying.

    The warpgroups share the tensor cores, and take `multiply` clocks on them in all. One hides
    another's turnaround, but the `slowest` must still wait out its own.
    """
    compute = np.maximum(multiply, slowest + turnarounds * TURNAROUND_CLOCKS)
    return np.maximum(compute, loaded_bytes / LOAD_BYTES_PER_CLOCK)


def epilogue_clocks(
    batch_tile: Numbers, band: Numbers, precision: Precision, has_bitmaps: Numbers = False
) -> Epilogue:
    """Returns the epilogue's costs for an output tile of `band` rows of tiles."""
    sums = batch_tile * band * TILE * precision.accumulator.nbytes / SUM_BYTES_PER_CLOCK
    publish = ROUND_TRIP_CLOCKS + sums + has_bitmaps * BITMAP_PUBLISH_CLOCKS
    return Epilogue(store=STORE_CLOCKS + sums / 2, publish=publish, gather=sums)


class StreamK(NamedTuple):
    """The clocks of a launch whose last wave of output tiles is cut along `in`."""

    busiest: Clocks
    """The work of the program that has the most."""
    even: Clocks
    """The work of each program, if it could be divided exactly."""
    fixup: Numbers
    """The wait for a tile's pieces and their sum, which no load overlaps."""


def stream_k_clocks(
    total: Numbers,
    longest: Numbers,
    tiles: Numbers,
    programs: Numbers,
    pieces: Numbers,
    epilogue: Epilogue,
) -> StreamK:
    """Shares out `tiles` output tiles that take `total` clocks, and at most `longest` each."""
    last_wave = tiles - (np.ceil(tiles / programs) - 1) * programs
    whole_waves = total * (1 - last_wave / tiles) / programs
    cuts = np.minimum(last_wave * (pieces - 1), programs)
    even = (total + cuts * epilogue.publish) / programs
    # Few pieces cannot be made to come out quite even.
    ragged = even + (even - whole_waves) / (5 * pieces**2)
    indivisible = np.maximum(whole_waves + total / tiles / pieces, longest / pieces)
    fixup = ROUND_TRIP_CLOCKS + pieces * epilogue.gather
    return StreamK(np.maximum(ragged, indivisible), even, fixup)


def l2_clocks(loaded_bytes: Numbers, sm_count: int) -> Numbers:
    """Returns the time in which L2 delivers what all the SMs load."""
    return loaded_bytes / (L2_BYTES_PER_CLOCK * sm_count)


def gather_clocks(entries: Numbers, batch: Numbers, precision: Precision) -> Clocks:
    """Returns one SM's time for scattered entries, when their rows and neighbours are unknown."""
    token_clocks = precision.accumulator.nbytes / GATHER_SUM_BYTES_PER_CLOCK
    return np.multiply(entries, GATHER_ENTRY_CLOCKS + batch * token_clocks, dtype=np.float64)


def overlapped(first: Numbers, second: Numbers) -> Clocks:
    """Returns the time of two activities that run at once, and interfere when they are as long."""
    # The fourth power of a whole number of clocks would overflow an int64.
    squares = np.square(first, dtype=np.float64), np.square(second, dtype=np.float64)
    clocks: Clocks = np.sqrt(np.sqrt(np.square(squares[0]) + np.square(squares[1])))
    return clocks
