"""Flash decoding in plain Triton: each program attends to some of the keys, and a second sums."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra import cuda

from sonic.kernels.gemm.interface import on_device
from sonic.kernels.jit.cuda import has_dependent_launch

_KEYS = 64
"""A program takes so many keys at a time."""
_PROGRAMS = 512
"""About so many programs keep enough loads in flight to fill a large GPU's bandwidth."""
_MOST_SPLITS = 32
_STAGES = 2
"""With more blocks of keys in shared memory, fewer programs fit on an SM, and it is slower."""
_LEAST_TILE = 16
"""Tensor cores take no side that is shorter."""


@triton.jit
def _follow_previous_kernel(OVERLAPS: tl.constexpr) -> None:
    if OVERLAPS:
        # With PDL, the next kernel is launched meanwhile, and a tuned one loads its weight.
        cuda.gdc_launch_dependents()
        cuda.gdc_wait()


@triton.jit(do_not_specialize=["length", "splits", "seen_stride"])
def _attend_to_split(
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    seen: tl.tensor,
    means: tl.tensor,
    log_weights: tl.tensor,
    scale: tl.float32,
    length: tl.int32,
    splits: tl.int32,
    seen_stride: tl.int32,
    HEADS: tl.constexpr,
    QUERIES: tl.constexpr,
    SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    QUERY_TILE: tl.constexpr,
    SIZE_TILE: tl.constexpr,
    VALUE_TILE: tl.constexpr,
    KEYS: tl.constexpr,
    OVERLAPS: tl.constexpr,
) -> None:
    """Writes the attention over one split's keys, and the logarithm of their total weight."""
    _follow_previous_kernel(OVERLAPS)
    head = tl.program_id(0).to(tl.int64)
    split = tl.program_id(1)
    rows = tl.arange(0, QUERY_TILE)
    cols = tl.arange(0, SIZE_TILE)[None, :]
    value_cols = tl.arange(0, VALUE_TILE)[None, :]
    is_query = rows < QUERIES
    queries = head * QUERIES + rows
    q = tl.load(query + queries[:, None] * SIZE + cols, is_query[:, None] & (cols < SIZE), 0.0)
    peak = tl.full((QUERY_TILE,), -1e30, tl.float32)
    total = tl.zeros((QUERY_TILE,), tl.float32)
    sums = tl.zeros((QUERY_TILE, VALUE_TILE), tl.float32)
    # Splits take turns, so all have the same work wherever the hidden keys lie.
    for start in range(split * KEYS, length, splits * KEYS):
        slots = start + tl.arange(0, KEYS)
        is_seen = tl.load(seen + head // HEADS * seen_stride + slots, slots < length, 0) != 0
        at = (head * length + slots)[:, None]
        k = tl.load(key + at * SIZE + cols, is_seen[:, None] & (cols < SIZE), 0.0)
        is_value = is_seen[:, None] & (value_cols < VALUE_SIZE)
        v = tl.load(value + at * VALUE_SIZE + value_cols, is_value, 0.0)
        scores = tl.where(is_seen[None, :], tl.dot(q, tl.trans(k)) * scale, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        fading = tl.exp(peak - new_peak)
        weights = tl.exp(scores - new_peak[:, None])
        total = total * fading + tl.sum(weights, 1)
        sums = sums * fading[:, None] + tl.dot(weights.to(v.dtype), v)
        peak = new_peak
    # With no key seen, the peak is so low that this split counts for nothing.
    total = tl.where(total == 0, 1.0, total)
    own = queries * splits + split
    tl.store(log_weights + own, peak + tl.log(total), is_query)
    is_mean = is_query[:, None] & (value_cols < VALUE_SIZE)
    tl.store(means + own[:, None] * VALUE_SIZE + value_cols, sums / total[:, None], is_mean)


@triton.jit(do_not_specialize=["splits"])
def _sum_splits(
    result: tl.tensor,
    means: tl.tensor,
    log_weights: tl.tensor,
    splits: tl.int32,
    VALUE_SIZE: tl.constexpr,
    VALUE_TILE: tl.constexpr,
    SPLIT_TILE: tl.constexpr,
    OVERLAPS: tl.constexpr,
) -> None:
    _follow_previous_kernel(OVERLAPS)
    query = tl.program_id(0).to(tl.int64)
    is_split = tl.arange(0, SPLIT_TILE) < splits
    own = query * splits + tl.arange(0, SPLIT_TILE)
    cols = tl.arange(0, VALUE_TILE)
    logs = tl.load(log_weights + own, is_split, float("-inf"))
    weights = tl.exp(logs - tl.max(logs, 0))
    is_mean = is_split[:, None] & (cols[None, :] < VALUE_SIZE)
    parts = tl.load(means + own[:, None] * VALUE_SIZE + cols[None, :], is_mean, 0.0)
    mean = tl.sum(parts * weights[:, None], 0) / tl.sum(weights, 0)
    tl.store(result + query * VALUE_SIZE + cols, mean, cols < VALUE_SIZE)


def attend(query: Tensor, key: Tensor, value: Tensor, seen: Tensor, scale: float) -> Tensor:
    """Computes what `decode_attention.reference` does. The cache's length compiles nothing."""
    batch, heads, queries, size = query.shape
    length, value_size = value.shape[2:]
    overlaps = has_dependent_launch(query.device)
    # A GPU before Hopper may have only 64 KiB of shared memory.
    keys = _KEYS if overlaps or max(size, value_size) <= 128 else _KEYS // 2
    splits = min(max(_PROGRAMS // (batch * heads), 1), triton.cdiv(length, keys), _MOST_SPLITS)
    seen = seen if seen.stride(1) == 1 else seen.contiguous()
    result = query.new_empty(batch, heads, queries, value_size)
    log_weights = query.new_empty(batch, heads, queries, splits, dtype=torch.float32)
    means = result if splits == 1 else log_weights.new_empty(*log_weights.shape, value_size)
    query_tile, size_tile, value_tile = (
        max(triton.next_power_of_2(side), _LEAST_TILE) for side in (queries, size, value_size)
    )
    values = {"VALUE_SIZE": value_size, "VALUE_TILE": value_tile, "OVERLAPS": overlaps}
    values |= {"launch_pdl": True} if overlaps else {}
    with on_device(query.device):
        _attend_to_split[batch * heads, splits](
            *(one.contiguous() for one in (query, key, value)),
            seen,
            means,
            log_weights,
            scale,
            length,
            splits,
            seen.stride(0),
            HEADS=heads,
            QUERIES=queries,
            SIZE=size,
            QUERY_TILE=query_tile,
            SIZE_TILE=size_tile,
            KEYS=keys,
            num_stages=_STAGES,
            **values,
        )
        if splits > 1:
            _sum_splits[batch * heads * queries,](
                result, means, log_weights, splits, SPLIT_TILE=_MOST_SPLITS, **values
            )
    return result
