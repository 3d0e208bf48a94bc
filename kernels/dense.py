"""The `dense` path: a plain matrix and the device's own library, for when that is faster."""

from dataclasses import replace
from typing import Self

import torch
from torch import Tensor
from torch.nn.functional import linear, pad

from sonic.core.alignment import padded_size
from sonic.kernels.kernel import LONGEST_SUM, Target, accumulator, exactly
from sonic.kernels.padding import padded, stripped
from sonic.kernels.tiled import Tiled, to_dense

_WIDENED_AT_ONCE = 1 << 20


def library_kernel(device: torch.device) -> str:
    """The name of the code path of a layer that PyTorch itself multiplies."""
    return "dense" if device.type == "cuda" else "torch"


class DenseKernel:
    layout = None

    def __init__(self, weight: Tiled | Tensor, target: Target) -> None:
        if isinstance(weight, Tensor):
            self.weight = weight.to(target.device, copy=True, memory_format=torch.contiguous_format)
        else:
            self.weight = to_dense(weight, target.device)
        self.tensors = (self.weight,)
        self._on_gpu = target.device.type == "cuda"
        self.name = library_kernel(target.device)
        self._out_dtype = target.out_dtype
        self._bias = None if target.bias is None else target.bias.to(target.out_dtype)
        self.buffers = (self.weight, self._bias)

    def __call__(self, x: Tensor) -> Tensor:
        with exactly(x.device):
            return self._multiply(x)

    def adopt_census(self, source: Self) -> None:
        """A plain matrix has no census."""

    def _multiply(self, x: Tensor) -> Tensor:
        if not self._on_gpu and x.dtype is torch.float32 and x.shape[1] > LONGEST_SUM:
            y = self._in_runs(x)
        elif x.dtype == self._out_dtype and (self._on_gpu or x.itemsize > 2):
            return linear(x, self.weight, self._bias)
        elif self._on_gpu:
            y = torch.mm(x, self.weight.T, out_dtype=self._out_dtype)
        else:
            y = self._widened(x)
        return (y if self._bias is None else y.add_(self._bias)).to(self._out_dtype)

    def _in_runs(self, x: Tensor) -> Tensor:
        runs = zip(x.split(LONGEST_SUM, 1), self.weight.split(LONGEST_SUM, 1), strict=True)
        return torch.stack([linear(*run) for run in runs]).sum(0)

    def _widened(self, x: Tensor) -> Tensor:
        """Most CPUs have no 16-bit matmul, so this widens a cache's worth of rows at a time."""
        wide = x.to(accumulator(x.dtype))
        height = max(_WIDENED_AT_ONCE // x.shape[1], 64)
        return torch.cat([wide @ part.to(wide.dtype).T for part in self.weight.split(height)], 1)


class PaddedKernel:
    """The same at regular sizes. Zeros meet only zeros, and the rows that they add are dropped."""

    layout = None

    def __init__(self, weight: Tiled | Tensor, target: Target) -> None:
        plain = weight if isinstance(weight, Tensor) else to_dense(weight, target.device)
        self._rows, self._cols = rows, cols = plain.shape
        self._height, self._width = height, width = padded_size(rows), padded_size(cols)
        bias = None if target.bias is None else pad(target.bias, (0, height - rows))
        wide = pad(plain, (0, width - cols, 0, height - rows))
        self._kernel = DenseKernel(wide, replace(target, bias=bias))
        self.name, self.tensors = self._kernel.name, self._kernel.tensors
        self.weight = self._kernel.weight[:rows, :cols]
        self.buffers = self._kernel.buffers

    def __call__(self, x: Tensor) -> Tensor:
        y = self._kernel(x if self._width == self._cols else padded(x, self._width))
        return y if self._height == self._rows else stripped(y, self._rows)

    def adopt_census(self, source: Self) -> None:
        """A plain matrix has no census."""
