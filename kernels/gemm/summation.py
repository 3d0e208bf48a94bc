"""How many terms one accumulator may add up, and a library product that keeps to that.

Each addition rounds. Terms of one sign and size all round the same way, so the error grows with
their number, and not with its root. A longer sum is cut into runs, whose sums are added apart.
"""

import functools
import re

import torch
from torch import Tensor

from sonic.core.precision import FP32_RUN
from sonic.kernels.gemm.interface import precision_of, without_autocast
from sonic.kernels.gemm.math_mode import full_precision
from sonic.kernels.jit.cuda import capability_of

LONGEST_RUN = {
    torch.float16: 4096,
    torch.bfloat16: 4096,
    torch.float32: FP32_RUN,
    torch.float64: 4096,
}
"""So many terms may be added in order, by the weight's type."""

LONGEST_TENSOR_CORE_SUM = {torch.float16: 1 << 16, torch.bfloat16: 1 << 18}
"""Tensor cores may add so many columns in one accumulator, which truncates and does not round."""

LONGEST_NARROW_SUM = 1 << 16
"""One accumulator may add so many columns of a quantised weight, since it may be an int32."""

TENSOR_CORE_RUN = 1 << 14
"""A longer sum on tensor cores is cut into runs of so many columns."""

MOST_RUNS_IN_ORDER = 32
"""The sums of so many runs may themselves be added in order, in the accumulator's type."""

_MOST_PARTIAL_SUMS = 1 << 24
"""One batched product may write so many sums of runs, which bounds its memory."""
_LARGE_ON_A_CPU = 1 << 16
_LARGE_ON_A_GPU = 1 << 21
"""From so many outputs on, one run is enough work for the whole device."""
_LONG_RUN = 2048
"""cuBLAS fills a GPU with one run of this length, whatever the outputs, by splitting it."""
_NARROW = 16
"""A product with fewer rows or columns than this may go to a matrix-vector kernel."""

_FAST_FP64 = re.compile(r"\b(A30|A100|G?H100|G?H200|G?B200)\b")
"""These GPUs multiply fp64 as fast as fp32. Others of their kind, like the H20, do not."""
_WORTH_WIDENING = 256
"""From this batch on, a copy of the weight in fp64 costs less than runs do."""
_WIDENED_AT_ONCE = 1 << 25
"""So many values of the weight are copied to fp64 at a time."""


def is_one_run(terms: int, dtype: torch.dtype) -> bool:
    """Says whether a library keeps the bound of `dtype` when it sums so many terms its way."""
    return terms <= LONGEST_TENSOR_CORE_SUM.get(dtype, LONGEST_RUN[dtype])


def matmul_in_runs(x: Tensor, y: Tensor, weight_dtype: torch.dtype) -> Tensor:
    """Computes `x @ y` in the accumulator's type, within the error bound of `weight_dtype`.

    The operands have one type, which may be a type of tensor cores only on a GPU.
    """
    device = x.device
    dtype = x.dtype
    with without_autocast(device), full_precision(device, dtype):
        if lacks_wide_sums(x):
            return matmul_in_runs(x.float(), y.float(), weight_dtype)
        if precision_of(dtype).uses_tensor_cores:
            return _on_tensor_cores(x, y)
        batch, terms = x.shape
        run = LONGEST_RUN[weight_dtype]
        is_wide_fp32 = dtype is torch.float32 and batch >= _WORTH_WIDENING
        if is_wide_fp32 and terms > run and has_fast_fp64(device):
            return _in_fp64(x, y)
        return _in_runs(x, y, _even_run(terms, run))


def lacks_wide_sums(operand: Tensor) -> bool:
    """Says whether cuBLAS refuses fp32 results for such operands, as for bf16 before Ampere."""
    return operand.dtype is torch.bfloat16 and _is_before_ampere(operand.device)


@functools.cache
def _is_before_ampere(device: torch.device) -> bool:
    return 0 < capability_of(device) < 80


@functools.cache
def has_fast_fp64(device: torch.device) -> bool:
    """Says whether the device is a GPU that multiplies fp64 as fast as fp32."""
    return device.type == "cuda" and bool(_FAST_FP64.search(torch.cuda.get_device_name(device)))


@functools.cache
def _even_run(terms: int, longest: int) -> int:
    """Finds a length of run that leaves no terms over, if one is nearly as long and aligned."""
    lengths = range(longest, longest // 2, -4) if terms > longest else ()
    return next((run for run in lengths if terms % run == 0), longest)


def _in_runs(x: Tensor, y: Tensor, run: int) -> Tensor:
    """Computes `x @ y` with at most `run` terms added in order."""
    batch, terms = x.shape
    if terms <= run:
        return x @ y
    width = y.shape[1]
    runs, left_over = divmod(terms, run)
    large = _LARGE_ON_A_GPU if x.is_cuda else _LARGE_ON_A_CPU
    # A library adds to the result last, but for a matrix-vector product may sum within it.
    is_enough_work = batch * width >= large or (x.is_cuda and run >= _LONG_RUN and runs <= 8)
    is_large = is_enough_work and min(batch, width) >= _NARROW
    if is_large and terms <= MOST_RUNS_IN_ORDER * run:
        first, *rest = zip(x.split(run, 1), y.split(run), strict=True)
        sums = torch.mm(*first)
        for operands in rest:
            sums.addmm_(*operands)
        return sums
    if left_over and not is_large:
        cut = runs * run
    elif is_large or runs * batch * width > _MOST_PARTIAL_SUMS:
        cut = runs // 2 * run
    else:
        # torch.sum adds in a tree.
        return torch.bmm(x.view(batch, runs, run).transpose(0, 1), y.view(runs, run, width)).sum(0)
    return _in_runs(x[:, :cut], y[:cut], run).add_(_in_runs(x[:, cut:], y[cut:], run))


def _in_fp64(x: Tensor, y: Tensor) -> Tensor:
    wide = x.double()
    result = x.new_empty(len(x), y.shape[1])
    step = max(_WIDENED_AT_ONCE // len(y), _NARROW)
    for part, sums in zip(y.split(step, 1), result.split(step, 1), strict=True):
        sums.copy_(wide @ part.double())
    return result


def _on_tensor_cores(x: Tensor, y: Tensor) -> Tensor:
    if is_one_run(len(y), x.dtype):
        return torch.mm(x, y, out_dtype=torch.float32)
    runs = zip(x.split(TENSOR_CORE_RUN, 1), y.split(TENSOR_CORE_RUN), strict=True)
    sums = torch.mm(*next(runs), out_dtype=torch.float32)
    for operands in runs:
        sums += torch.mm(*operands, out_dtype=torch.float32)
    return sums
