"""How the block-sparse kernel divides a product among its programs, and how long that takes.

The times are for fp32 and fp64. The constants were fitted on an H200.
"""

from typing import NamedTuple

import numpy as np

from sonic.core.census import Floats
from sonic.core.cost.memory import roofline_seconds
from sonic.core.cost.sm import tile_flops
from sonic.core.cost.tuned import clock_hz
from sonic.core.device import Device, compute_capability
from sonic.core.dtypes import DType
from sonic.core.matmul import Matmul
from sonic.core.tiles import TILE, Format, Numbers

_PROGRAMS_PER_SM = 4
_TILES_FOR_TALL_BLOCKS = 24
"""With so many tiles for each SM to multiply, a block of all 128 outputs is the faster."""

_TILE_CLOCKS = {DType.FP32: 2020, DType.FP64: 2700}
"""The time to bring a tile's operands to fp64 tensor cores, in blocks of 64 outputs."""
_FMA_TILE_CLOCKS = 16000
"""The time of a tile without fp64 tensor cores, where bank conflicts slow shared memory's loads."""
_DECODE_CLOCKS_PER_BYTE = {Format.TWO_FOUR: 600, Format.BITMAP: 1000}
"""The time to expand a tile, for each byte of its type."""
_MATH_SHARE = 0.95
"""The share of a tile's time at the nominal rate that its loads do not hide."""
_LONE_TILE_CLOCKS = 2030
_LONE_OUTPUT_CLOCKS = 1.8
"""The time of a tile in a program that has its SM alone, and what each of its sums adds."""
_PIECE_BYTES_PER_CLOCK = 6.7
"""The sums of pieces that an SM writes, and then adds up, in a clock."""
_CUT_FROM = 0.7
"""Most rows of tiles are taken to be cut once their mean length passes this share of a run."""
_SECOND_LAUNCH_SHARE = 0.5
_BANDWIDTH_SHARE = 0.92
_SHARPNESS = 3.1


class Division(NamedTuple):
    """Says what one program of the block-sparse kernel multiplies."""

    outputs: Numbers
    tokens: Numbers
    """A program makes a block of so many outputs for so many tokens."""
    run: Numbers
    """It takes at most so many of the tiles that add to them."""


def divide(tiles: Numbers, height: Numbers, batch: Numbers, sm_count: int) -> Division:
    """Returns the block for `height` outputs, and the longest run that keeps every SM busy."""
    tokens = 16 + 16 * (batch > 16) + 32 * (batch > 64)
    passes = np.ceil(batch / tokens)
    is_tall = (tokens == 64) & (tiles * passes >= _TILES_FOR_TALL_BLOCKS * sm_count)
    outputs = 64 + 64 * is_tall
    work = tiles * passes * (TILE // outputs) / sm_count
    run = 2 ** np.ceil(np.log2(np.maximum(work / _PROGRAMS_PER_SM, 1 + (work >= 1.5))))
    # Where whole rows nearly fill the GPU, only those far longer than the rest are worth cutting.
    is_full = height / outputs * passes >= (_PROGRAMS_PER_SM - 1) * sm_count
    # Rows of two tiles take less time whole than the launch that would add their pieces.
    is_short = tiles <= 2.5 * np.ceil(height / TILE)
    return Division(outputs, tokens, np.maximum(run * (1 + 3 * is_full), 4 * is_short))


def multiplies_in_fp64(device: Device) -> bool:
    """Tells whether a GPU has fp64 tensor cores so fast that the kernel uses them for fp32 too."""
    fp32, fp64 = (device.dense_flops.get(dtype, 0.0) for dtype in (DType.FP32, DType.FP64))
    return compute_capability(device.architecture) in (80, 90, 100) and 2 * fp64 >= fp32


def block_seconds(matmul: Matmul, device: Device) -> Floats:
    """Returns the time of the launches for a mosaic's tiles, without its scattered entries."""
    blocks, batch, dtype = matmul.blocks, matmul.tokens, matmul.precision.activation
    counts = {f: n for f, n in blocks.tiles.items() if f is not Format.SCATTERED}
    tiles = sum(counts.values(), np.zeros(1))
    outputs, tokens, run = divide(tiles, blocks.rows, batch, device.sm_count)
    hz = clock_hz(device, matmul.precision)

    has_cores = multiplies_in_fp64(device)
    rate = device.dense_flops[DType.FP64 if has_cores else dtype]
    loading = _TILE_CLOCKS[dtype] * 64 / outputs if has_cores else _FMA_TILE_CLOCKS
    decoding = sum(n * _DECODE_CLOCKS_PER_BYTE.get(f, 0) for f, n in counts.items()) * dtype.nbytes
    pass_s = (tiles * loading + decoding) / (device.sm_count * hz)
    pass_s = pass_s + _MATH_SHARE * tiles * tile_flops(tokens) / rate

    tile_rows = np.maximum(np.ceil(blocks.rows / TILE), 1)
    mean = tiles / tile_rows
    absent = np.maximum(1 - mean / np.maximum(np.ceil(blocks.cols / TILE), 1), 0)
    longest = mean + 2 * np.sqrt(mean * absent)
    chain = np.minimum(run, longest) * (_LONE_TILE_CLOCKS + _LONE_OUTPUT_CLOCKS * outputs * tokens)
    times = np.ceil(batch / tokens) * pass_s, chain / hz
    compute_s = sum(one**_SHARPNESS for one in times) ** (1 / _SHARPNESS)

    moved = matmul.tile_bytes + matmul.x_bytes + matmul.y_bytes
    stores = device.stores(dtype)
    seconds = roofline_seconds(compute_s, moved, moved, stores, _BANDWIDTH_SHARE, _SHARPNESS)
    piece_bytes = np.maximum(tiles / run, tile_rows) * TILE * batch * dtype.nbytes
    adding_s = piece_bytes / (_PIECE_BYTES_PER_CLOCK * device.sm_count * hz)
    second_s = (mean > _CUT_FROM * run) * (_SECOND_LAUNCH_SHARE * device.launch_s + adding_s)
    total_s: Floats = device.launch_s + seconds + second_s
    return total_s
