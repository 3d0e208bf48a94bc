"""Says from which batch it is faster to expand a weight's tiles, and let cuBLAS multiply them.

Times are counted in tokens: one is what cuBLAS takes for each token of a wide batch, on the whole
dense weight. Arithmetic and bandwidth keep about the same ratio from one GPU to the next, and so
these figures, which were measured on an H100 and an H200, serve them all.
"""

import math
from dataclasses import replace

import numpy as np

from sonic.core.census import Floats, TileCensus
from sonic.core.cost import cublas
from sonic.core.device import Device
from sonic.core.matmul import Matmul
from sonic.core.tiles import Format, tiles_along

READ_TOKENS = 220
"""The time to read or write the dense weight once, which is the least that cuBLAS takes."""
DECODE_TOKENS = {Format.TWO_FOUR: 110, Format.DENSE: 130, Format.BITMAP: 190}
"""The time that decoding adds to writing the dense weight, if every tile has this format."""
LAUNCH_TILE_TOKENS = 150_000
"""The time of one more launch, for a weight of one tile."""
CUBLAS_TILE_CLOCKS = 8.2
"""The SM clocks that cuBLAS takes on Hopper for each tile and token."""
MOSAIC_SLOWDOWN = 8.0
"""The block-sparse kernel takes so many times cuBLAS's time for a 16-bit tile of a mosaic."""
_PANEL_SLOWDOWN = 4.0
_STRIPED_SLOWDOWN = 8.5
_COMPACT_SLOWDOWN = 14.0
"""A tuned path's gradient takes so many times cuBLAS's time: for most tiles, and for bitmaps."""
_DECODE_BOUND_BATCH = 64
"""A tuned path's gradient takes about as long for any batch up to this."""
_MMA_SHARE = {9: 0.62, 10: 0.25, 11: 0.25}
"""`mma.sync` reaches this share of cuBLAS's rate, by major compute capability, and else all."""
_NEVER_PRICED = 32
"""No kernel is slower than expanding at such a batch, which saves the planner pricing both."""
_MARGIN = 1.05
"""A kernel must be so much slower than cuBLAS for the scratch memory to be worth taking."""


def or_expanded(own_s: Floats, matmul: Matmul, device: Device) -> Floats:
    """Returns the planner's time for 16-bit or quantised tiles, which a kernel takes in `own_s`."""
    if not device.is_known_gpu or np.max(matmul.tokens, initial=0) <= _NEVER_PRICED:
        return own_s
    blocks, dtype = matmul.blocks, matmul.precision.activation
    decoding = sum(tokens * blocks.tiles.get(f, 0.0) for f, tokens in DECODE_TOKENS.items())
    moved_tiles = blocks.filled().tiles[Format.DENSE] + decoding / READ_TOKENS
    moved_bytes = moved_tiles * Format.DENSE.tile_bytes(dtype)
    plain = replace(matmul, precision=replace(matmul.precision, weight=dtype, scales=None))
    expanded_s = device.launch_s + moved_bytes / device.bytes_per_s
    return np.minimum(own_s, expanded_s + cublas.padded_seconds(plain, device))


def tuned_tiles(clocks_per_token: float, capability: int) -> float:
    """Returns the dense tiles that cuBLAS multiplies in what a tuned kernel takes on this GPU."""
    mma_share = _MMA_SHARE.get(capability // 10, 1.0)
    return clocks_per_token / CUBLAS_TILE_CLOCKS * _MMA_SHARE[9] / mma_share


def least_expanded_gradient(census: TileCensus, compact_tiles: int) -> float:
    """Returns the batch from which a tuned path expands its tiles for the gradient, or infinity."""
    bitmaps = census.counts[Format.BITMAP]
    own_tiles = (
        _PANEL_SLOWDOWN * (len(census.formats) - bitmaps)
        + _STRIPED_SLOWDOWN * (bitmaps - compact_tiles)
        + _COMPACT_SLOWDOWN * compact_tiles
    )
    least = least_expanded_batch(census, own_tiles)
    return least if least > _DECODE_BOUND_BATCH else 0


def least_expanded_batch(census: TileCensus, own_tiles: float) -> float:
    """Returns the batch from which expanding beats a kernel as slow as cuBLAS on `own_tiles`.

    It is infinite if expanding never does.
    """
    places = math.prod(map(tiles_along, census.shape))
    if own_tiles <= _MARGIN * places:
        return math.inf
    slowdown = own_tiles / (_MARGIN * places)
    decoding = sum(tokens * census.counts[format] for format, tokens in DECODE_TOKENS.items())
    expanding = READ_TOKENS + (decoding + LAUNCH_TILE_TOKENS) / places
    return max(expanding / (slowdown - 1), (expanding + READ_TOKENS) / slowdown)
