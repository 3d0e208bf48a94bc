"""Turns coefficients into indices and scales, in four passes of plain PyTorch."""

import torch
from torch import Tensor

from sonic.codec.scheme import Scheme
from sonic.codec.tiling import Bins

_AS_INTEGER = {torch.float32: torch.int32, torch.float64: torch.int64}


class Binner:
    """For one band after another in the buffer `found`, of [line, coefficient, block].

    It overwrites that and `work`, which has the same shape.
    """

    def __init__(self, scheme: Scheme, found: Tensor, work: Tensor, into: Bins) -> None:
        (lines, width, across), (apart, step) = found.shape, into.indices.stride()
        self._found, self._work, self._into, self._radius = found, work, into, scheme.radius
        self._least = scheme.least_scale(into.scales.dtype)
        self._peaks = found.new_empty(lines, 1, across)
        # Magnitudes compare faster as integers, and NaN is then the largest.
        self._bits = [each.view(_AS_INTEGER[found.dtype]) for each in (work, self._peaks)]
        # Added to a float, this leaves the nearest integer in the low bits.
        self._rounder = found.new_full((width, 1), 1.5 / torch.finfo(found.dtype).eps)
        self._index_strides = across * apart, step, apart

    def write(self, first_block: int) -> None:
        (indices, scales), (bits, peak_bits), peaks = self._into, self._bits, self._peaks
        torch.abs(self._found, out=self._work)
        torch.amax(bits, 1, keepdim=True, out=peak_bits)
        scales.as_strided(peaks.shape, peaks.stride(), first_block).copy_(
            peaks.clamp_(min=self._least)
        )
        torch.addcdiv(self._rounder, self._found, peaks.div_(self._radius), out=self._work)
        start = first_block * self._index_strides[-1]
        indices.as_strided(bits.shape, self._index_strides, start).copy_(bits)
