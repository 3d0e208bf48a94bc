"""The fused kernels. Each reads its input once and writes its output once."""

import triton
import triton.language as tl

from sonic.codec.tile_steps import (
    bin_tile,
    load_indices,
    load_pieces,
    locate,
    regroup,
    scale_of,
    transform,
)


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
    SIDE: tl.constexpr,
    KEPT: tl.constexpr,
    RADIUS: tl.constexpr,
    BLOCKS: tl.constexpr,
    WIDTH: tl.constexpr,
    TILES: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """The matrix's columns have the kept coefficients first."""
    pieces = load_pieces(matrix, PIECES, SIDE)
    for turn in tl.range(TILES, num_stages=STAGES):
        tile = tl.program_id(0) * TILES + turn
        blocks, exists, offsets, inside = locate(tile, n0, n1, n2, PLACES, BLOCKS, WIDTH)
        found = transform(
            regroup(tl.load(values + offsets, inside, other=0), PLACES), pieces, PIECES
        )
        if dropped is not None:
            is_kept = tl.arange(0, WIDTH)[None, :] < KEPT
            lost = tl.where(is_kept, 0.0, found)
            unit = scale_of(lost, 1)
            lost = lost * (1 / unit)[:, None]
            tl.store(dropped + blocks, tl.sqrt(tl.sum(lost * lost, 1)) * unit, exists)
            found = tl.where(is_kept, found, 0.0)
        bin_tile(found, indices, scales, fault, blocks, exists, KEPT, RADIUS)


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
    SIDE: tl.constexpr,
    KEPT: tl.constexpr,
    RADIUS: tl.constexpr,
    BLOCKS: tl.constexpr,
    WIDTH: tl.constexpr,
    TILES: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    pieces = load_pieces(matrix, PIECES, SIDE)
    for turn in tl.range(TILES, num_stages=STAGES):
        tile = tl.program_id(0) * TILES + turn
        blocks, exists, offsets, inside = locate(tile, n0, n1, n2, PLACES, BLOCKS, WIDTH)
        found = load_indices(indices, blocks, exists, KEPT, WIDTH)
        steps = tl.load(scales + blocks, exists, other=0) * (1 / RADIUS)
        found = transform(found, pieces, PIECES) * steps[:, None]
        found = tl.clamp(found, -limit, limit, propagate_nan=tl.PropagateNan.ALL)
        tl.store(values + offsets, regroup(found.to(values.dtype.element_ty), PLACES), inside)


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
    total = load_indices(first_indices, blocks, exists, KEPT, WIDTH).to(tl.float32) * steps[:, None]
    for _ in range(OTHERS):
        steps = tl.load(other_scales + theirs, exists, other=0) * (1 / RADIUS)
        found = load_indices(other_indices, theirs, exists, KEPT, WIDTH)
        total += found.to(tl.float32) * steps[:, None]
        theirs += count
    if LEADING:
        total += tl.where(tl.arange(0, WIDTH) < LEADING, constant, 0.0)[None, :]
    bin_tile(total, indices, scales, None, blocks, exists, KEPT, RADIUS)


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
        a = load_indices(a_indices, blocks, blocks < count, KEPT, WIDTH).to(tl.int32)
        p = tl.load(a_scales + blocks, blocks < count, other=0).to(tl.float64)
        sum_a += p * tl.sum(tl.where(leads, a, 0), 1)
        sum_aa += p * p * tl.sum((a * a).to(wide), 1)
        if b_indices is not None:
            b = load_indices(b_indices, blocks, blocks < count, KEPT, WIDTH).to(tl.int32)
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
def encode_message(
    values: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    count: int,
    OVERFLOW: tl.constexpr,
    RADIUS: tl.constexpr,
    BLOCKS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Writes the codes and scales of `count` blocks, as `sonic.codec.messages` defines them."""
    blocks, exists, offsets = _message_tile(count, BLOCKS, WIDTH)
    found = tl.load(values + offsets, exists[:, None], other=0).to(tl.float32)
    is_finite = tl.abs(found) < OVERFLOW
    magnitudes = tl.where(is_finite, tl.abs(found), 0.0)
    peaks = tl.max(magnitudes, 1)
    peaks = tl.where(peaks > 0, peaks, 1.0)
    tl.store(scales + blocks, peaks, exists)
    steps = (tl.sqrt(magnitudes / peaks[:, None]) * RADIUS + 0.5).to(tl.int32)
    steps = tl.where(is_finite, steps, RADIUS + 1)
    steps = tl.where(found < 0, -steps, steps)
    steps = tl.where(found != found, -RADIUS - 2, steps)
    tl.store(codes + offsets, steps.to(codes.dtype.element_ty), exists[:, None])


@triton.jit
def decode_messages(
    values: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    codes_stride: int,
    scales_stride: int,
    count: int,
    RADIUS: tl.constexpr,
    BLOCKS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Decodes messages of `count` blocks each. The grid's second axis counts the messages."""
    message = tl.program_id(1).to(tl.int64)
    blocks, exists, offsets = _message_tile(count, BLOCKS, WIDTH)
    steps = tl.load(codes + message * codes_stride + offsets, exists[:, None], other=0)
    steps = steps.to(tl.float32)
    shares = tl.minimum(steps * steps * (1 / RADIUS**2), 1.0)
    shares = tl.where(tl.abs(steps) > RADIUS, float("inf"), shares)
    shares = tl.where(steps < 0, -shares, shares)
    shares = tl.where(steps < -RADIUS - 1, float("nan"), shares)
    peaks = tl.load(scales + message * scales_stride + blocks, exists, other=1)
    found = (shares * peaks[:, None]).to(values.dtype.element_ty)
    tl.store(values + message * count * WIDTH + offsets, found, exists[:, None])


@triton.jit
def _message_tile(count: int, BLOCKS: tl.constexpr, WIDTH: tl.constexpr) -> tl.tuple:
    """Returns this program's blocks, which of them exist, and the offsets of their values."""
    blocks = tl.program_id(0).to(tl.int64) * BLOCKS + tl.arange(0, BLOCKS)
    return blocks, blocks < count, blocks[:, None] * WIDTH + tl.arange(0, WIDTH)[None, :]
