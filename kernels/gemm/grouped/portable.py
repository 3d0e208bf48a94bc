"""The `portable` path of the grouped matmul, which keeps the stack as one mosaic."""

from dataclasses import replace
from operator import itemgetter
from typing import Self

import numpy as np
from torch import Tensor

from sonic.core.tiles import Format
from sonic.kernels.gemm.grouped.blocks import RoutedBlocks
from sonic.kernels.gemm.grouped.stack import Stack
from sonic.kernels.gemm.interface import Target
from sonic.kernels.gemm.portable.tiles import PortableKernel
from sonic.kernels.mosaic.mosaic import Mosaic
from sonic.kernels.mosaic.tiled import Tiled


class PortableGrouped:
    """Multiplies routed slots by a stack of experts on any GPU that Triton supports."""

    name = "portable"

    def __init__(self, stack: Stack, target: Target) -> None:
        bias = stack.stacked_bias(target)
        self._whole = whole = PortableKernel(stack, replace(target, bias=bias))
        self._outline = stack.outline()
        self._out_dtype = target.out_dtype
        self._blocks = RoutedBlocks(self._outline, stack.census, whole.reader, bias, terms=32)
        self.tensors = whole.tensors
        self.buffers = whole.buffers
        self.layout = whole.layout

    def adopt_census(self, source: Self) -> None:
        self._outline = source._outline

    def expert(self, number: int) -> Tiled:
        member = self._outline.members[number]
        whole = self._whole.weight
        packed = {}
        for format in Format:
            start = np.count_nonzero(whole.census.formats[: member.tiles.start] == format.code)
            own = slice(start, start + np.count_nonzero(member.census.stored_as(format)))
            packed[format] = whole.packed(format).map(itemgetter(own))
        return Mosaic.of(member.census, packed, None, member.quantization)

    def __call__(self, x: Tensor, experts: Tensor) -> Tensor:
        return self._blocks(x, experts, self._out_dtype)

    def transposed(self, y: Tensor, experts: Tensor) -> Tensor:
        return self._blocks.transposed(y, experts)
