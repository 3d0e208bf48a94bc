"""Pads the rows of activations with zeros, and strips them again, at the speed of a copy."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from sonic.kernels.gemm.interface import needs_dispatch
from sonic.kernels.jit.selfcheck import optional_kernel

_Restride = Callable[[Tensor, Tensor, bool], None]
"""This copies from a ragged matrix to a padded one if its flag is set, and else the other way."""


def padded(x: Tensor, width: int) -> Tensor:
    """Copies `x` with zeros after its last dimension, up to a regular `width`."""
    if x.ndim > 2 and _allows_launch(x):
        # Heads are often a transposed view, whose rows lie evenly once taken in memory's order.
        order = [*sorted(range(x.ndim - 1), key=x.stride, reverse=True), x.ndim - 1]
        inner = x.permute(order)
        wide = padded(inner.flatten(0, -2), width).view(*inner.shape[:-1], width)
        return wide.permute([order.index(axis) for axis in range(x.ndim)])
    copy = _copy_for(x) if x.ndim == 2 else None
    if copy is None:
        wide = x.new_zeros(*x.shape[:-1], width)
        wide[..., : x.shape[-1]] = x
        return wide
    wide = x.new_empty(x.shape[0], width)
    copy(x, wide, True)
    return wide


def stripped(y: Tensor, width: int) -> Tensor:
    """Gives the first columns of a fresh, contiguous matrix of a regular width, contiguously."""
    copy = None if y.shape[0] == 1 else _copy_for(y)
    if copy is None:
        return y[:, :width].contiguous().view(-1).view(y.shape[0], width)
    narrow = y.new_empty(y.shape[0], width)
    copy(narrow, y, False)
    return narrow


def joined(left: Tensor, right: Tensor) -> Tensor:
    """Appends a few columns to a fresh, contiguous matrix of a regular width, like `torch.cat`."""
    copy = _copy_for(left)
    if copy is None or not _allows_launch(right):
        return torch.cat([left, right], 1)
    rows, width = left.shape
    both = left.new_empty(rows, width + right.shape[1])
    copy(both[:, :width], left, False)
    both[:, width:] = right
    return both


def _allows_launch(x: Tensor) -> bool:
    """Says whether `x` is on a GPU, and neither autograd nor a tracer must see its use."""
    return x.is_cuda and not needs_dispatch(x)


def _copy_for(matrix: Tensor) -> _Restride | None:
    """Gives the kernel that can copy this matrix, or None if PyTorch must."""
    is_suited = _allows_launch(matrix) and matrix.numel() and matrix.stride(1) == 1
    return _checked_copy(matrix.device, matrix.dtype) if is_suited else None


@functools.cache
def _checked_copy(device: torch.device, dtype: torch.dtype) -> _Restride | None:
    def load() -> _Restride:
        from sonic.kernels.gemm.portable.padding import RowCopy

        return RowCopy(device, dtype)

    return optional_kernel("padding", load)
