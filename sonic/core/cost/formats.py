"""Format choice: gives each tile the format that the SM cost model finds fastest for decoding.

A packed weight must not depend on the GPU that packed it, so every tile is priced on an H100 at
batch 16. A time is the clocks of all SMs added together.
"""

import numpy as np
from numpy.typing import ArrayLike, NDArray

from sonic.core.cost import sm
from sonic.core.cost.paths import PATHS
from sonic.core.precision import Precision
from sonic.core.tiles import FULLEST_BITMAP, FULLEST_COMPACT, Format, laid_out_bitmap_bytes

FormatCodes = NDArray[np.uint8]

_BATCH = 16
_MEMORY_BYTES_PER_CLOCK = 3.35e12 * PATHS["hopper"].bandwidth_share / 132 / sm.H100_CLOCK_HZ
"""What an H100's memory delivers to each of its 132 SMs in a clock."""
_SECOND_LAUNCH_CLOCKS = 1.5e6
"""The cost of a second launch and the copy before it: about 6 µs of all SMs."""
_PERMUTE_CLOCKS_PER_BYTE = 7.7
"""The cost of permuting a feature of `x` or `y`, for each byte of its type."""
_MOST_TIME_KEPT = 0.95
"""A further format makes a larger kernel or another launch, so it must save a twentieth."""
_MOST_TWO_FOUR_TIME_KEPT = 0.7
"""A 2:4 tile gains more than a bitmap does from faster memory, and loses less to a wider batch."""


def tile_clocks(
    format: Format, nonzeros: ArrayLike, precision: Precision, *, compacts: bool = False
) -> sm.Clocks:
    """Returns the time of tiles with so many nonzeros, if they are stored in `format`.

    Unless the kernel `compacts` sparse bitmaps, which only Hopper's does, they are all striped.
    """
    count = np.asarray(nonzeros, dtype=np.float64)
    if format is Format.SCATTERED:
        return sm.gather_clocks(count, _BATCH, precision)
    nbytes = format.tile_bytes(precision.weight) + count * format.entry_bytes(precision.weight)
    if not precision.uses_tensor_cores:
        # Every tile is expanded and multiplied in full, which costs as much as moving one.
        return (nbytes + Format.DENSE.tile_bytes(precision.weight)) / _MEMORY_BYTES_PER_CLOCK
    if format is Format.BITMAP:
        is_compact = compacts & (count <= FULLEST_COMPACT)
        alone = sm.bitmap_clocks(count, is_compact, _BATCH)
        # Two warpgroups take turns on an SM at all but the narrowest batch.
        multiply = sm.step_clocks(2 * alone, alone, sm.bitmap_turnarounds(is_compact), 0) / 2
        nbytes = np.asarray(laid_out_bitmap_bytes(count, is_compact))
    else:
        multiply = sm.multiply_clocks(format, _BATCH, precision)
    return np.maximum(multiply, nbytes / _MEMORY_BYTES_PER_CLOCK)


def mosaic_clocks(
    codes: FormatCodes, nonzeros: NDArray[np.int64], tiles: NDArray[np.int64], precision: Precision
) -> float:
    """Returns the time of a mosaic, from the format, nonzeros and number of each kind of tile."""
    each = ((format, codes == format.code) for format in Format)
    clocks = sum((tile_clocks(f, nonzeros[own], precision) * tiles[own]).sum() for f, own in each)
    is_mixed = 0 < np.count_nonzero(codes == Format.SCATTERED.code) < len(codes)
    return float(clocks + is_mixed * _SECOND_LAUNCH_CLOCKS)


def reordering_clocks(shape: tuple[int, int], precision: Precision) -> float:
    """Returns the time of the two launches that permute `x` and `y` for a reordered weight."""
    rows, cols = shape
    nbytes = rows * precision.output.nbytes + cols * precision.activation.nbytes
    return _SECOND_LAUNCH_CLOCKS + _PERMUTE_CLOCKS_PER_BYTE * nbytes


def plain_formats(fits_two_four: NDArray[np.bool_]) -> FormatCodes:
    """Chooses between 2:4 and dense, the formats that tensor cores read as they are stored."""
    return np.where(fits_two_four, np.uint8(Format.TWO_FOUR.code), np.uint8(Format.DENSE.code))


def choose_formats(
    nonzeros: ArrayLike,
    fits_two_four: NDArray[np.bool_],
    precision: Precision,
    shape: tuple[int, int],
    tiles: NDArray[np.float64],
) -> FormatCodes:
    """Returns a `Format.code` for each kind of non-empty tile. `tiles` counts each kind."""
    nonzeros, dtype = np.asarray(nonzeros), precision.weight
    options = {f: tile_clocks(f, nonzeros, precision, compacts=True) for f in Format}
    options[Format.BITMAP][nonzeros > FULLEST_BITMAP] = np.inf
    is_close = options[Format.BITMAP] > _MOST_TWO_FOUR_TIME_KEPT * options[Format.TWO_FOUR]
    options[Format.BITMAP][fits_two_four & is_close & precision.uses_tensor_cores] = np.inf
    scattered_bytes = nonzeros * Format.SCATTERED.entry_bytes(dtype)
    if 2 * float((scattered_bytes * tiles).sum()) > shape[0] * shape[1] * dtype.nbytes:
        # So full a weight is packed to save memory, since cuBLAS would be about as fast.
        options[Format.SCATTERED][scattered_bytes > 2 * Format.BITMAP.tile_bytes(dtype)] = np.inf

    codes = plain_formats(fits_two_four)
    clocks = np.where(fits_two_four, options[Format.TWO_FOUR], options[Format.DENSE])
    total = float((clocks * tiles).sum())
    is_two_four = precision.uses_tensor_cores and fits_two_four[tiles > 0].all()
    for format, launch_clocks in ((Format.BITMAP, 0.0), (Format.SCATTERED, _SECOND_LAUNCH_CLOCKS)):
        gains = options[format] < _MOST_TIME_KEPT * clocks
        new_clocks = np.where(gains, options[format], clocks)
        new_total = float((new_clocks * tiles).sum()) + launch_clocks
        # A few bitmaps, as at a ragged edge, would take a 2:4 weight off its fastest kernel.
        ends_two_four = format is Format.BITMAP and is_two_four
        if new_total < (_MOST_TWO_FOUR_TIME_KEPT if ends_two_four else _MOST_TIME_KEPT) * total:
            codes[gains] = format.code
            clocks, total = new_clocks, new_total
    # A weight that is all scattered entries needs no second launch.
    if float((options[Format.SCATTERED] * tiles).sum()) < total:
        codes[:] = Format.SCATTERED.code
    return codes
