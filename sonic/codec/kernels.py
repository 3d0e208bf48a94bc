"""The fused kernels. Each reads its input once and writes its output once.

A tile is [block, element]. Its transform is one product with the block's whole matrix, on tensor
cores: that is more arithmetic than going axis by axis, but it hides behind the memory traffic.
"""

import triton
import triton.language as tl

_ROUNDER = tl.constexpr(1.5 * 2**23)
"""Added to a float, it leaves the nearest integer in the low bits, faster than a conversion."""
_MAGNITUDE = tl.constexpr(0x7FFFFFFF)
_INFINITY = tl.constexpr(0x7F800000)
_TF32 = tl.constexpr(-(1 << 13))


@triton.jit
def encode(
    values: tl.tensor,
    matrix: tl.tensor,
    indices: tl.tensor,
    scales: tl.tensor,
    dropped: tl.tensor,
    fault: tl.tensor,
    n0: int,
    n1: int,
    n2: int,
    PLACES: tl.constexpr,
    PIECES: tl.constexpr,
    KEPT: tl.constexpr,
    RADIUS: tl.constexpr,
    BLOCKS: tl.constexpr,
    WIDTH: tl.constexpr,
    TILES: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """The matrix's columns have the kept coefficients first."""
    pieces = _pieces(matrix, PIECES, WIDTH)
    for turn in tl.range(TILES, num_stages=STAGES):
        tile = tl.program_id(0) * TILES + turn
        blocks, exists, offsets, inside = _locate(tile, n0, n1, n2, PLACES, BLOCKS, WIDTH)
        found = _times(tl.load(values + offsets, inside, other=0), pieces, PIECES)
        if dropped is not None:
            is_kept = tl.arange(0, WIDTH)[None, :] < KEPT
            lost = tl.where(is_kept, 0.0, found)
            unit = _scale(lost, 1)
            lost = lost * (1 / unit)[:, None]
            tl.store(dropped + blocks, tl.sqrt(tl.sum(lost * lost, 1)) * unit, exists)
            found = tl.where(is_kept, found, 0.0)
        _bin(found, indices, scales, fault, blocks, exists, KEPT, RADIUS)


@triton.jit
def decode(
    values: tl.tensor,
    matrix: tl.tensor,
    indices: tl.tensor,
    scales: tl.tensor,
    limit: float,
    n0: int,
    n1: int,
    n2: int,
    PLACES: tl.constexpr,
    PIECES: tl.constexpr,
    KEPT: tl.constexpr,
    RADIUS: tl.constexpr,
    BLOCKS: tl.constexpr,
    WIDTH: tl.constexpr,
    TILES: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    pieces = _pieces(matrix, PIECES, WIDTH)
    for turn in tl.range(TILES, num_stages=STAGES):
        tile = tl.program_id(0) * TILES + turn
        blocks, exists, offsets, inside = _locate(tile, n0, n1, n2, PLACES, BLOCKS, WIDTH)
        found = _indices(indices, blocks, exists, KEPT, WIDTH)
        steps = tl.load(scales + blocks, exists, other=0) * (1 / RADIUS)
        found = _times(found, pieces, PIECES) * steps[:, None]
        found = tl.clamp(found, -limit, limit, propagate_nan=tl.PropagateNan.ALL)
        tl.store(values + offsets, found.to(values.dtype.element_ty), inside)


@triton.jit
def add(
    indices: tl.tensor,
    scales: tl.tensor,
    first_indices: tl.tensor,
    first_scales: tl.tensor,
    other_indices: tl.tensor,
    other_scales: tl.tensor,
    constant: float,
    count: int,
    OTHERS: tl.constexpr,
    LEADING: tl.constexpr,
    KEPT: tl.constexpr,
    RADIUS: tl.constexpr,
    BLOCKS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    blocks = tl.program_id(0).to(tl.int64) * BLOCKS + tl.arange(0, BLOCKS)
    exists, theirs = blocks < count, blocks
    steps = tl.load(first_scales + blocks, exists, other=0) * (1 / RADIUS)
    total = _indices(first_indices, blocks, exists, KEPT, WIDTH).to(tl.float32) * steps[:, None]
    for _ in range(OTHERS):
        steps = tl.load(other_scales + theirs, exists, other=0) * (1 / RADIUS)
        found = _indices(other_indices, theirs, exists, KEPT, WIDTH)
        total += found.to(tl.float32) * steps[:, None]
        theirs += count
    if LEADING:
        total += tl.where(tl.arange(0, WIDTH) < LEADING, constant, 0.0)[None, :]
    _bin(total, indices, scales, None, blocks, exists, KEPT, RADIUS)


@triton.jit
def moments(
    sums: tl.tensor,
    a_indices: tl.tensor,
    a_scales: tl.tensor,
    b_indices: tl.tensor,
    b_scales: tl.tensor,
    count: int,
    LEADING: tl.constexpr,
    KEPT: tl.constexpr,
    BLOCKS: tl.constexpr,
    WIDTH: tl.constexpr,
    TILES: tl.constexpr,
) -> None:
    """Writes [sum, program]. Sums inside a block are of integers, and so exact."""
    zero = tl.zeros([BLOCKS], tl.float64)
    sum_a, sum_b, sum_ab, sum_aa, sum_bb = zero, zero, zero, zero, zero
    wide: tl.constexpr = tl.int32 if a_indices.dtype.element_ty == tl.int8 else tl.int64
    leads = tl.arange(0, WIDTH)[None, :] < LEADING
    for turn in range(TILES):
        blocks = (tl.program_id(0).to(tl.int64) * TILES + turn) * BLOCKS + tl.arange(0, BLOCKS)
        a = _indices(a_indices, blocks, blocks < count, KEPT, WIDTH).to(tl.int32)
        p = tl.load(a_scales + blocks, blocks < count, other=0).to(tl.float64)
        sum_a += p * tl.sum(tl.where(leads, a, 0), 1)
        sum_aa += p * p * tl.sum((a * a).to(wide), 1)
        if b_indices is not None:
            b = _indices(b_indices, blocks, blocks < count, KEPT, WIDTH).to(tl.int32)
            q = tl.load(b_scales + blocks, blocks < count, other=0).to(tl.float64)
            sum_b += q * tl.sum(tl.where(leads, b, 0), 1)
            sum_ab += p * q * tl.sum((a * b).to(wide), 1)
            sum_bb += q * q * tl.sum((b * b).to(wide), 1)
    if b_indices is None:
        sum_b, sum_ab, sum_bb = sum_a, sum_aa, sum_aa
    found = sum_a, sum_b, sum_ab, sum_aa, sum_bb
    for row in tl.static_range(5):
        tl.store(sums + row * tl.num_programs(0) + tl.program_id(0), tl.sum(found[row]))


@triton.jit
def _locate(
    tile: int,
    n0: int,
    n1: int,
    n2: int,
    PLACES: tl.constexpr,
    BLOCKS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tuple:
    """A tile's blocks and which exist; and its elements' offsets and which are not padding."""
    e0: tl.constexpr = PLACES[0]
    e1: tl.constexpr = PLACES[1]
    e2: tl.constexpr = PLACES[2]
    # The last length comes in units, which tells the compiler how wide an access may be.
    length = tl.cast(n2, tl.int64) * PLACES[3]
    g1, g2 = tl.cdiv(n1, e1), tl.cdiv(length, e2).to(tl.int32)
    if PLACES[4]:
        # A tile within one line of blocks needs no division for each block.
        runs = tl.cdiv(g2, BLOCKS)
        line = tile // runs + tl.zeros([BLOCKS], tl.int32)
        i2 = tile % runs * BLOCKS + tl.arange(0, BLOCKS)
    else:
        numbers = tile * BLOCKS + tl.arange(0, BLOCKS)
        line, i2 = numbers // g2, numbers % g2
    i0, i1 = line // g1, line % g1
    exists = (i0 * e0 < n0) & (i2 < g2)
    element = tl.arange(0, WIDTH)[None, :]
    p0 = i0[:, None] * e0 + element // (e1 * e2)
    p1 = i1[:, None] * e1 + element // e2 % e1
    p2 = i2.to(tl.int64)[:, None] * e2 + element % e2
    inside = (p0 < n0) & (p1 < n1) & (p2 < length)
    if e0 * e1 * e2 < WIDTH:
        inside &= element < e0 * e1 * e2
    return line.to(tl.int64) * g2 + i2, exists, (p0 * n1 + p1).to(tl.int64) * length + p2, inside


@triton.jit
def _pieces(matrix: tl.tensor, PIECES: tl.constexpr, WIDTH: tl.constexpr) -> tl.tuple:
    """Narrow matrices that add up to the real one, the largest first."""
    offsets = tl.arange(0, WIDTH)[:, None] * WIDTH + tl.arange(0, WIDTH)[None, :]
    first = tl.load(matrix + offsets) if PIECES > 0 else 0
    second = tl.load(matrix + WIDTH * WIDTH + offsets) if PIECES > 1 else 0
    return first, second, tl.load(matrix + 2 * WIDTH * WIDTH + offsets) if PIECES > 2 else 0


@triton.jit
def _times(tile: tl.tensor, pieces: tl.tuple, PIECES: tl.constexpr) -> tl.tensor:
    """A tile that is wider than the tensor cores take is cut in two as well."""
    if PIECES == 0:
        found = tile.to(tl.float32)
    else:
        found = tl.zeros(tile.shape, tl.float32)
        if tile.dtype == tl.float32:
            high = (tile.to(tl.int32, bitcast=True) & _TF32).to(tl.float32, bitcast=True)
            if PIECES > 1:
                found = tl.dot(tile - high, pieces[0], found, input_precision="tf32")
        elif tile.dtype == tl.int16:
            high = (tile & -256).to(tl.float16)
            found = tl.dot((tile & 255).to(tl.float16), pieces[0], found)
            if PIECES > 1:
                found = tl.dot((tile & 255).to(tl.float16), pieces[1], found)
        else:
            high = tile.to(pieces[0].dtype)
        for piece in tl.static_range(PIECES - 1, -1, -1):
            found = tl.dot(high, pieces[piece], found, input_precision="tf32")
    return found


@triton.jit
def _indices(
    indices: tl.tensor, blocks: tl.tensor, exists: tl.tensor, KEPT: tl.constexpr, W: tl.constexpr
) -> tl.tensor:
    column = tl.arange(0, W)[None, :]
    return tl.load(indices + blocks[:, None] * KEPT + column, exists[:, None] & (column < KEPT), 0)


@triton.jit
def _scale(found: tl.tensor, RADIUS: tl.constexpr) -> tl.tensor:
    """Compared as integers, NaN is the largest magnitude, and so is never lost."""
    bits = tl.max(found.to(tl.int32, bitcast=True) & _MAGNITUDE, 1)
    peak = tl.maximum(bits.to(tl.float32, bitcast=True), RADIUS * 2.0**-126)
    return tl.where(bits < _INFINITY, peak, float("nan"))


@triton.jit
def _bin(
    found: tl.tensor,
    indices: tl.tensor,
    scales: tl.tensor,
    fault: tl.tensor,
    blocks: tl.tensor,
    exists: tl.tensor,
    KEPT: tl.constexpr,
    RADIUS: tl.constexpr,
) -> None:
    scale, column = _scale(found, RADIUS), tl.arange(0, found.shape[1])[None, :]
    tl.store(scales + blocks, scale, exists)
    if fault is not None:
        tl.store(fault + 0 * blocks, 1, exists & (scale != scale))
    rounded = (found * (RADIUS / scale)[:, None] + _ROUNDER).to(tl.int32, bitcast=True)
    places, wanted = indices + blocks[:, None] * KEPT + column, exists[:, None] & (column < KEPT)
    tl.store(places, rounded.to(indices.dtype.element_ty), wanted)
