"""The `dense` path: a plain matrix and the device's own library, for when that is faster."""

from collections.abc import Callable
from dataclasses import replace
from typing import Self

import torch
from torch import Tensor
from torch.nn.functional import pad

from sonic.core.alignment import VECTOR, padded_size
from sonic.kernels.gemm.interface import (
    Buffers,
    Kernel,
    Target,
    accumulator,
    precision_of,
    without_autocast,
)
from sonic.kernels.gemm.math_mode import full_precision
from sonic.kernels.gemm.padding import padded, stripped
from sonic.kernels.gemm.summation import is_one_run, lacks_wide_sums, matmul_in_runs
from sonic.kernels.mosaic.mosaic import collect
from sonic.kernels.mosaic.tiled import Dequantized, Tiled, to_dense

_WIDENED_AT_ONCE = 1 << 20
"""A CPU converts about so many values of the weight to the accumulator's type at a time."""
_NARROW_ON_A_CPU = 2
"""Up to this batch, any CPU multiplies a 16-bit weight sooner than it converts it."""
_CLEAR_OF_SUBNORMALS = 2.0**-64
"""A CPU's bf16 instructions take subnormals for zero, which may show in a result below this."""
_WORTH_PADDING = 1 << 30
"""From so many multiplications on, cuBLAS's unaligned kernels lose over 15 µs on an H100."""


def library_kernel(device: torch.device) -> str:
    """Names the code path of a layer that PyTorch itself multiplies on this device."""
    return "dense" if device.type == "cuda" else "torch"


class DenseKernel:
    """Multiplies a plain matrix with cuBLAS, or with the CPU's library."""

    layout = None
    _keeps_runs_together = True

    def __init__(self, weight: Tiled | Tensor, target: Target) -> None:
        plain = weight if isinstance(weight, Tensor) else to_dense(weight, target.device)
        dtype = plain.dtype
        is_short = is_one_run(plain.shape[1], dtype)
        # Kept as [in, out], each of fp32's short runs is one stretch of memory.
        is_transposed = self._keeps_runs_together and dtype is torch.float32 and not is_short
        stored = (plain.T if is_transposed else plain).to(
            target.device,
            copy=plain is weight or is_transposed,
            memory_format=torch.contiguous_format,
        )
        self.weight = stored.T if is_transposed else stored
        self._transposed = self.weight.T
        self.tensors = (stored,)
        self.name = library_kernel(target.device)
        self._device = target.device
        self._out_dtype = target.out_dtype
        self._bias = None if target.bias is None else target.bias.to(target.out_dtype)
        self.buffers = Buffers(values=(self.weight,)).with_bias(self._bias)
        is_native = dtype == target.out_dtype and _is_native(self.weight)
        self._is_one_call = is_native and is_short
        self._writes = is_short and _is_native(self.weight)
        self._is_one_call_transposed = is_native and is_one_run(len(plain), dtype)
        self._full_precision = full_precision(target.device, dtype)
        self._may_stay_narrow = stored.is_cpu and dtype == target.out_dtype and not is_native
        self._has_onednn = self._may_stay_narrow and _onednn_has(dtype)

    def __call__(self, x: Tensor) -> Tensor:
        if not self._is_one_call:
            is_faster = self._has_onednn or (self._may_stay_narrow and len(x) <= _NARROW_ON_A_CPU)
            if is_faster and (y := _narrow_matmul(x, self._transposed, self._bias)) is not None:
                return y
            y = library_matmul(x, self._transposed)
            if self._bias is not None:
                y.add_(self._bias)
            return y if y.dtype is self._out_dtype else y.to(self._out_dtype)
        with without_autocast(self._device), self._full_precision:
            if self._bias is None:
                return torch.mm(x, self._transposed)
            return torch.addmm(self._bias, x, self._transposed)

    def write(self, x: Tensor, y: Tensor) -> bool:
        """Multiplies into `y`, if that takes one call of the library."""
        if self._writes:
            matmul_into(y, x, self._transposed, self._bias)
        return self._writes

    def matmul(self, columns: Tensor, part: Tensor | None = None) -> Tensor | None:
        """Computes `weight @ columns` as PyTorch does, or gives None if one call cannot.

        `part` is a top left corner of the weight, to take in its place.
        """
        if not self._is_one_call:
            return None
        weight = self.weight if part is None else part
        batch = columns.shape[1]
        if batch % VECTOR and batch > 1 and self._gains_by_padding(columns):
            y = self.matmul(padded(columns, padded_size(batch)), part)
            return None if y is None else y[:, :batch]
        with without_autocast(self._device), self._full_precision:
            if self._bias is None:
                return torch.mm(weight, columns)
            return torch.addmm(self._bias[: len(weight), None], weight, columns)

    def _gains_by_padding(self, columns: Tensor) -> bool:
        """Says whether rows of an irregular length slow cuBLAS by more than a copy takes."""
        work = self.weight.numel() * max(columns.shape[1], 64)
        return work >= _WORTH_PADDING and columns.element_size() == 2 and columns.stride(1) == 1

    def transposed(self, y: Tensor, dtype: torch.dtype) -> Tensor:
        if not (self._is_one_call_transposed and dtype is y.dtype is self._out_dtype):
            is_faster = self._has_onednn and dtype is y.dtype is self._out_dtype
            if is_faster and (x := _narrow_matmul(y, self.weight, None)) is not None:
                return x
            return library_matmul(y, self.weight).to(dtype)
        with without_autocast(self._device), self._full_precision:
            return torch.mm(y, self.weight)

    def adopt_census(self, source: Self) -> None:
        """Does nothing, since a plain matrix has no census."""


class DequantizedKernel:
    """Multiplies by a plain copy of a quantised weight, whose codes and scales stay on the host."""

    def __init__(
        self,
        weight: Tiled | Tensor,
        target: Target,
        make_kernel: Callable[[Tiled, Target], Kernel] = DenseKernel,
    ) -> None:
        assert not isinstance(weight, Tensor)
        self.weight = collect(weight, torch.device("cpu"))
        self.tiles = make_kernel(Dequantized(weight), target)
        self.name = self.tiles.name
        self.tensors = self.tiles.tensors
        self.buffers = self.tiles.buffers
        self.layout = self.tiles.layout

    def __call__(self, x: Tensor) -> Tensor:
        return self.tiles(x)

    def transposed(self, y: Tensor, dtype: torch.dtype) -> Tensor:
        return self.tiles.transposed(y, dtype)

    def adopt_census(self, source: Self) -> None:
        self.weight = source.weight
        self.tiles.adopt_census(source.tiles)


def _is_native(operand: Tensor) -> bool:
    """Says whether the device's library has this type. Most CPUs lack those of tensor cores."""
    return operand.is_cuda or not precision_of(operand.dtype).uses_tensor_cores


def _onednn_has(dtype: torch.dtype) -> bool:
    """Says whether this CPU's library has a 16-bit type. It sums in fp32, but rounds the result."""
    if not torch.backends.mkldnn.is_available():
        return False
    if dtype is torch.bfloat16:
        return bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())
    return bool(torch.ops.mkldnn._is_mkldnn_fp16_supported())


def _narrow_matmul(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor | None:
    """Computes `x @ weight + bias` on a CPU in 16 bits, or gives None if that may be inexact."""
    if not is_one_run(len(weight), x.dtype):
        return None
    with without_autocast(x.device):
        y = torch.mm(x, weight) if bias is None else torch.addmm(bias, x, weight)
    if x.dtype is not torch.bfloat16 or not y.numel():
        return y
    is_tiny = y.abs().amax(1) < _CLEAR_OF_SUBNORMALS
    # The rows of zeros that pad a batch need no second look.
    return None if is_tiny.any() and x[is_tiny].any() else y


def library_matmul(x: Tensor, weight: Tensor) -> Tensor:
    """Computes `x @ weight` in the accumulator's type. `x` may have that type already."""
    if x.dtype == weight.dtype and _is_native(x):
        return matmul_in_runs(x, weight, weight.dtype)
    wide = x.to(accumulator(x.dtype))
    if x.is_cuda:
        return matmul_in_runs(wide, weight.to(wide.dtype), weight.dtype)
    # A CPU widens a cache's worth of the weight at a time.
    parts = weight.split(max(_WIDENED_AT_ONCE // max(x.shape[1], 1), 64), 1)
    return torch.cat([matmul_in_runs(wide, part.to(wide.dtype), part.dtype) for part in parts], 1)


def matmul_into(y: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None) -> None:
    """Writes `x @ weight + bias` in a type that the library has. The bias has that of `y`."""
    if not is_one_run(len(weight), x.dtype) or lacks_wide_sums(x):
        sums = library_matmul(x, weight)
        y.copy_(sums if bias is None else sums.add_(bias))
        return
    with full_precision(x.device, x.dtype):
        if y.dtype is not x.dtype:
            torch.mm(x, weight, out_dtype=y.dtype, out=y)
            if bias is not None:
                y.add_(bias)
        elif bias is None:
            torch.mm(x, weight, out=y)
        else:
            torch.addmm(bias, x, weight, out=y)


class PaddedKernel:
    """Multiplies a plain matrix that is padded to regular sizes.

    The added zeros meet only zeros, and the rows that they add to the result are dropped.
    """

    layout = None

    def __init__(self, weight: Tiled | Tensor, target: Target) -> None:
        plain = weight if isinstance(weight, Tensor) else to_dense(weight, target.device)
        self._rows, self._cols = plain.shape
        self._height, self._width = map(padded_size, plain.shape)
        added_rows = self._height - self._rows
        bias = None if target.bias is None else pad(target.bias, (0, added_rows))
        wide = pad(plain, (0, self._width - self._cols, 0, added_rows))
        self._kernel = DenseKernel(wide, replace(target, bias=bias))
        self.name = self._kernel.name
        self.tensors = self._kernel.tensors
        self.weight = self._kernel.weight[: self._rows, : self._cols]
        self.buffers = self._kernel.buffers

    def __call__(self, x: Tensor) -> Tensor:
        y = self._kernel(x if self._width == self._cols else padded(x, self._width))
        return y if self._height == self._rows else stripped(y, self._rows)

    def matmul(self, columns: Tensor) -> Tensor | None:
        """Computes `weight @ columns`, or gives None if one call cannot.

        Nothing is padded, since neither side of the weight is the length of a row of `columns`.
        """
        return self._kernel.matmul(columns, self.weight) if columns.is_contiguous() else None

    def transposed(self, y: Tensor, dtype: torch.dtype) -> Tensor:
        tall = y if self._height == self._rows else padded(y, self._height)
        x = self._kernel.transposed(tall, dtype)
        return x if self._width == self._cols else stripped(x, self._cols)

    def adopt_census(self, source: Self) -> None:
        """Does nothing, since a plain matrix has no census."""
