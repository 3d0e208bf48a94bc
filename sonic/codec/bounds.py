"""Worst-case errors. Each is an L2 norm over the whole tensor, which a transform leaves alone."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from sonic.codec import reference
from sonic.codec.scheme import WIDEST_MATRIX, ComputeMode, Scheme

_ROUNDINGS = 16
"""More than a coefficient goes through in being scaled, added and binned."""


class Extent(NamedTuple):
    """How large a vector is. Both are NaN if it has one."""

    peak: float
    norm: float

    @classmethod
    def of(cls, values: Tensor) -> "Extent":
        """While a CUDA graph is captured nothing can be read, and its replays may hold anything."""
        if not values.numel():
            return cls(0.0, 0.0)
        if values.is_cuda and torch.cuda.is_current_stream_capturing():
            return cls(0.0, math.inf)
        wide = values.flatten().double()
        norm = reference.norm if values.dtype is torch.float64 else torch.linalg.vector_norm
        return cls(*torch.stack([torch.linalg.vector_norm(wide, math.inf), norm(wide)]).tolist())


def of_rounding(scheme: Scheme, scales: Tensor, envelope: float) -> float:
    """What arithmetic on the scales adds, underflow included.

    The `envelope` is the norm of the coefficients, were each as large as its block's scale.
    """
    underflow = scheme.least_scale(scales.dtype) * math.sqrt(len(scales) * scheme.size)
    return envelope * (_ROUNDINGS * _roundoff(scales.dtype)) + underflow


def of_coefficients(
    scheme: Scheme, scales: Tensor, envelope: float, inherited: float, norm: float
) -> float:
    """How far they are from the exact ones, given at least their `norm`.

    Each is off by half a bin, besides the `inherited` error and the transform's rounding.
    """
    error = inherited + envelope / (2 * scheme.radius) + of_rounding(scheme, scales, envelope)
    share = _of_transform(scheme, scales.dtype)
    return (error + share * norm) / (1 - share) if share else error


def of_decoding(scheme: Scheme, dtype: torch.dtype, elements: int, norm: float) -> float:
    """What the inverse transform adds, and then rounding to the tensor's type."""
    share = _of_transform(scheme, torch.promote_types(dtype, torch.float32))
    subnormal = torch.finfo(dtype).tiny * _roundoff(dtype)
    return (share + (1 + share) * _roundoff(dtype)) * norm + subnormal * math.sqrt(elements)


def _of_transform(scheme: Scheme, dtype: torch.dtype) -> float:
    """As a share of the norm, on any path. A sum of n products is off by n roundings at most."""
    if not scheme.has_matrix:
        return 0.0
    is_whole = scheme.size <= WIDEST_MATRIX
    lengths = [scheme.size] if is_whole else scheme.block_shape
    share = sum((n + _ROUNDINGS) * math.sqrt(n) for n in lengths) * _roundoff(dtype)
    if scheme.compute_mode is ComputeMode.TF32 and is_whole and dtype is torch.float32:
        # Values are cut off after 11 bits, and the matrix is rounded to as many.
        share += 2**-10 + 2**-11 * math.sqrt(scheme.size)
    return share


def _roundoff(dtype: torch.dtype) -> float:
    return torch.finfo(dtype).eps / 2
