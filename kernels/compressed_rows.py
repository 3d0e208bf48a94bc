"""Scattered entries on the `torch` path: PyTorch's own product with a CSR matrix."""

import numpy as np
import torch
from torch import Tensor

from sonic.core.dtypes import DType
from sonic.kernels.formats.scattered import Scattered, index_dtype
from sonic.kernels.kernel import LONGEST_SUM, Target, accumulator, exactly
from sonic.kernels.sparse_tensors import csr


class CompressedRows:
    layout = None

    def __init__(self, entries: Scattered, shape: tuple[int, int], target: Target) -> None:
        self._shape, self._dtype, self._out_dtype = shape, entries.values.dtype, target.out_dtype
        self._matrix = matrix = _as_csr(entries, shape)
        self.tensors = (matrix.crow_indices(), matrix.col_indices(), matrix.values().detach())
        self.buffers = self.tensors

    def entries(self) -> Scattered:
        starts, cols, values = self.tensors
        rows = torch.repeat_interleave(starts.diff(), output_size=len(cols))
        index = index_dtype(*self._shape)
        return Scattered(rows.to(index), cols.to(index), values.to(self._dtype))

    def __call__(self, columns: Tensor, base: Tensor | None, *, transposed: bool) -> Tensor:
        matrix = self._matrix
        columns = columns.to(matrix.dtype).contiguous()
        sums = _empty((len(matrix), columns.shape[1]), matrix.dtype, matrix.device)
        with exactly(matrix.device):
            if columns.shape[1] == 1:
                torch.addmv(sums[:, 0], matrix, columns[:, 0], beta=0, out=sums[:, 0])
            else:
                torch.addmm(sums, matrix, columns, beta=0, out=sums)
        y = (sums if base is None else sums.add_(base)).to(self._out_dtype)
        return y.T.clone(memory_format=torch.contiguous_format) if transposed else y


def _as_csr(entries: Scattered, shape: tuple[int, int]) -> Tensor:
    """In the type of the sums, since few libraries sum entries any wider than they are stored."""
    index = index_dtype(*shape, len(entries.values))
    starts = torch.zeros(shape[0] + 1, dtype=index, device=entries.rows.device)
    lengths, dtype = entries.rows.bincount(minlength=shape[0]), entries.values.dtype
    starts[1:] = lengths.cumsum(0)
    is_too_long = dtype is torch.float32 and bool((lengths > LONGEST_SUM).any())
    values = entries.values.to(torch.float64 if is_too_long else accumulator(dtype))
    return csr(starts, entries.cols.to(index), values, shape)


def _empty(shape: tuple[int, int], dtype: torch.dtype, device: torch.device) -> Tensor:
    if device.type != "cpu":
        return torch.empty(shape, dtype=dtype, device=device)
    # numpy asks for huge pages. With torch's small ones, faults take as long as the product.
    return torch.from_numpy(np.empty(shape, DType.parse(dtype).torch_name))
