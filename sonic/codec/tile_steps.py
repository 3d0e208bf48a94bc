"""What the fused kernels do to a tile of [block, element].

Its transform is a product with the block's whole matrix, on tensor cores. That is more arithmetic
than going axis by axis, but it hides behind the memory traffic.
"""

import triton
import triton.language as tl

_ROUNDER = tl.constexpr(1.5 * 2**23)
"""Added to a float, it leaves the nearest integer in the low bits, faster than a conversion."""
_MAGNITUDE = tl.constexpr(0x7FFFFFFF)
_INFINITY = tl.constexpr(0x7F800000)
_TF32 = tl.constexpr(-(1 << 13))


@triton.jit
def locate(
    tile: tl.tensor,
    n0: int,
    n1: int,
    n2: int,
    PLACES: tl.constexpr,
    BLOCKS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tuple:
    """A tile's blocks and which exist; and its elements' offsets and which are not padding.

    The last two are of a strip, [row, column] as in the tensor, so that a warp's accesses adjoin.
    """
    e0: tl.constexpr = PLACES[0]
    e1: tl.constexpr = PLACES[1]
    e2: tl.constexpr = PLACES[2]
    # The last length comes in units, which tells the compiler how wide an access may be.
    length = tl.cast(n2, tl.int64) * PLACES[3]
    g1, g2 = tl.cdiv(n1, e1), tl.cdiv(length, e2).to(tl.int32)
    if e2 == WIDTH:
        row, column = 0, tl.arange(0, BLOCKS)[:, None] * e2 + tl.arange(0, e2)[None, :]
    else:
        row, column = tl.arange(0, WIDTH // e2)[:, None], tl.arange(0, BLOCKS * e2)[None, :]
    if PLACES[4]:
        # A tile within one line of blocks needs no division for each block.
        runs = tl.cdiv(g2, BLOCKS)
        line, first = tile // runs, tile % runs * BLOCKS
        blocks = line.to(tl.int64) * g2 + first + tl.arange(0, BLOCKS)
        exists = (line // g1 * e0 < n0) & (first + tl.arange(0, BLOCKS) < g2)
        p2 = first.to(tl.int64) * e2 + column
    else:
        blocks = tile.to(tl.int64) * BLOCKS + tl.arange(0, BLOCKS)
        exists = blocks < tl.cdiv(n0, e0) * g1 * g2
        numbers = tile * BLOCKS + column // e2
        line, p2 = numbers // g2, (numbers % g2).to(tl.int64) * e2 + column % e2
    p0, p1 = line // g1 * e0 + row // e1, line % g1 * e1 + row % e1
    inside = (p0 < n0) & (p1 < n1) & (p2 < length)
    if e0 * e1 * e2 < WIDTH:
        inside &= row < e0 * e1
    return blocks, exists, (p0 * n1 + p1).to(tl.int64) * length + p2, inside


@triton.jit
def regroup(tile: tl.tensor, PLACES: tl.constexpr) -> tl.tensor:
    """From a strip to [block, element], or back. Blocks of one row are loaded as they are."""
    height: tl.constexpr = tile.shape[0]
    count: tl.constexpr = tile.shape[1] // PLACES[2]
    if count > 1:
        tile = tile.reshape(height, count, PLACES[2]).permute(1, 0, 2)
        tile = tile.reshape(count, height * PLACES[2])
    return tile


@triton.jit
def load_pieces(matrix: tl.tensor, PIECES: tl.constexpr, WIDTH: tl.constexpr) -> tl.tuple:
    """Narrow matrices that add up to the real one, the largest first."""
    offsets = tl.arange(0, WIDTH)[:, None] * WIDTH + tl.arange(0, WIDTH)[None, :]
    first = tl.load(matrix + offsets) if PIECES > 0 else 0
    second = tl.load(matrix + WIDTH * WIDTH + offsets) if PIECES > 1 else 0
    return first, second, tl.load(matrix + 2 * WIDTH * WIDTH + offsets) if PIECES > 2 else 0


@triton.jit
def transform(tile: tl.tensor, pieces: tl.tuple, PIECES: tl.constexpr) -> tl.tensor:
    """A matrix that is smaller than the block is that of each of its two axes."""
    blocks: tl.constexpr = tile.shape[0]
    side: tl.constexpr = pieces[0].shape[0] if PIECES > 0 else tile.shape[1]
    if PIECES == 0:
        found = tile.to(tl.float32)
    elif side == tile.shape[1]:
        found = _times(tile, pieces, PIECES)
    else:
        found = tile.reshape(blocks * side, side)
        for _ in tl.static_range(2):
            turned = _times(found, pieces, PIECES).reshape(blocks, side, side).permute(0, 2, 1)
            found = turned.reshape(blocks * side, side)
        found = found.reshape(blocks, side * side)
    return found


@triton.jit
def _times(tile: tl.tensor, pieces: tl.tuple, PIECES: tl.constexpr) -> tl.tensor:
    """A tile that is wider than the matrix's type is cut in two as well."""
    narrow: tl.constexpr = pieces[0].dtype
    found = tl.zeros(tile.shape, tl.float32)
    if narrow == tl.float32:
        high = tile.to(narrow)
        if PIECES > 1 and tile.dtype.primitive_bitwidth > 8:
            whole, high = high, (high.to(tl.int32, bitcast=True) & _TF32).to(narrow, bitcast=True)
            found = _accumulate(whole - high, pieces, 1, found)
        found = _accumulate(high, pieces, PIECES, found)
    elif tile.dtype == tl.int16:
        found = _accumulate((tile & 255).to(narrow), pieces, PIECES, found)
        found = _accumulate((tile & -256).to(narrow), pieces, PIECES, found)
    elif tile.dtype == narrow or tile.dtype == tl.int8:
        found = _accumulate(tile.to(narrow), pieces, PIECES, found)
    else:
        # fp16 products are twice as fast as tf32's. A power of two brings each row into range.
        wide = tile.to(tl.float32)
        exponents = tl.max(wide.to(tl.int32, bitcast=True) & _MAGNITUDE, 1) >> 23
        shifts = (tl.maximum(exponents, 15) - 141)[:, None]
        wide *= ((127 - shifts) << 23).to(tl.float32, bitcast=True)
        high = wide.to(narrow)
        found = _accumulate((wide - high.to(tl.float32)).to(narrow), pieces, 1, found)
        found = _accumulate(high, pieces, PIECES, found)
        found *= ((127 + shifts) << 23).to(tl.float32, bitcast=True)
    return found


@triton.jit
def _accumulate(
    tile: tl.tensor, pieces: tl.tuple, PIECES: tl.constexpr, total: tl.tensor
) -> tl.tensor:
    for piece in tl.static_range(PIECES - 1, -1, -1):
        total = tl.dot(tile, pieces[piece], total, input_precision="tf32")
    return total


@triton.jit
def load_indices(
    indices: tl.tensor, blocks: tl.tensor, exists: tl.tensor, KEPT: tl.constexpr, W: tl.constexpr
) -> tl.tensor:
    column = tl.arange(0, W)[None, :]
    return tl.load(indices + blocks[:, None] * KEPT + column, exists[:, None] & (column < KEPT), 0)


@triton.jit
def scale_of(found: tl.tensor, RADIUS: tl.constexpr) -> tl.tensor:
    """Compared as integers, NaN is the largest magnitude, and so is never lost."""
    bits = tl.max(found.to(tl.int32, bitcast=True) & _MAGNITUDE, 1)
    peak = tl.maximum(bits.to(tl.float32, bitcast=True), RADIUS * 2.0**-126)
    return tl.where(bits < _INFINITY, peak, float("nan"))


@triton.jit
def bin_tile(
    found: tl.tensor,
    indices: tl.tensor,
    scales: tl.tensor,
    fault: tl.tensor,
    blocks: tl.tensor,
    exists: tl.tensor,
    KEPT: tl.constexpr,
    RADIUS: tl.constexpr,
) -> None:
    scale, column = scale_of(found, RADIUS), tl.arange(0, found.shape[1])[None, :]
    tl.store(scales + blocks, scale, exists)
    if fault is not None:
        tl.store(fault + 0 * blocks, 1, exists & (scale != scale))
    rounded = (found * (RADIUS / scale)[:, None] + _ROUNDER).to(tl.int32, bitcast=True)
    places, wanted = indices + blocks[:, None] * KEPT + column, exists[:, None] & (column < KEPT)
    tl.store(places, rounded.to(indices.dtype.element_ty), wanted)
