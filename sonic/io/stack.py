"""One product's matrices for all the experts of a layer, wherever they lie and however stored."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Protocol, TypeGuard

import torch
from torch import Tensor

from sonic.core.dtypes import NarrowType
from sonic.core.narrow import Narrow
from sonic.io.checkpoint import ALL, LazyTensor, LazyTranspose, Slices
from sonic.io.quantized.weight import QuantizedWeight, as_given
from sonic.kernels.mosaic.quantization import (
    SYMMETRIC_ZERO_POINT,
    Quantization,
    grid_shape,
    joined_scales,
)
from sonic.kernels.mosaic.quantized import DTYPES, QuantizedTensor, concatenate


class QuantizedMatrix(LazyTensor, Protocol):
    """An [out, in] weight whose codes can be read, with their columns in any activation `order`."""

    @property
    def narrow(self) -> Narrow: ...

    @property
    def activations(self) -> NarrowType | None: ...

    @property
    def order(self) -> Tensor | None: ...

    @property
    def quantization(self) -> Quantization: ...

    def quantized(self, dtype: torch.dtype, block: Slices = ALL) -> QuantizedTensor: ...


@dataclass(frozen=True, eq=False)
class HeldMatrix:
    """A `QuantizedMatrix` that is in memory."""

    weight: QuantizedTensor
    order: Tensor | None = None
    activations: NarrowType | None = None

    @property
    def shape(self) -> tuple[int, int]:
        return self.weight.shape

    @property
    def dtype(self) -> torch.dtype:
        return self.weight.dtype

    @property
    def narrow(self) -> Narrow:
        return self.quantization.narrow

    @property
    def quantization(self) -> Quantization:
        return self.weight.quantization

    def quantized(self, dtype: torch.dtype, block: Slices = ALL) -> QuantizedTensor:
        return (self.weight if block == ALL else self.weight[block]).to(dtype)

    def __getitem__(self, block: Slices) -> Tensor:
        return as_given(self.weight.dequantize(), self.order)[block]


@dataclass(frozen=True, eq=False)
class OneOfMany:
    """The entry at one index along the first axis of a stored tensor, as a matrix."""

    stored: LazyTensor
    index: int

    @property
    def shape(self) -> tuple[int, int]:
        _, *sides = (*self.stored.shape, 1)
        return sides[0], math.prod(sides[1:])

    @property
    def dtype(self) -> torch.dtype:
        return self.stored.dtype

    def __getitem__(self, block: Slices) -> Tensor:
        height, width = self.shape
        rows = range(height)[block[0]]
        if len(self.stored.shape) == 2:
            return self.stored[self.index : self.index + 1, block[0]].T[:, block[1]]
        start = (self.index * height + rows.start) * width
        band = self.stored[ALL[0], slice(start, start + len(rows) * width)]
        return band.reshape(len(rows), width)[:, block[1]]


@dataclass(frozen=True, eq=False)
class LazyStack:
    """Holds an [out, in] matrix for each expert. As a `LazyTensor` it has their plain values."""

    matrices: Sequence[Sequence[LazyTensor]]
    """Each expert's matrix, in parts of one shape that lie one below the other."""
    transposed: bool = False
    """Whether the model keeps it as [experts, in, out]."""

    @classmethod
    def of(cls, stored: LazyTensor, *, transposed: bool) -> "LazyStack":
        """Views a tensor of three axes, which is [experts, in, out] if it is `transposed`."""
        if isinstance(stored, LazyStack) and stored.transposed == transposed:
            return stored
        matrices: list[LazyTensor]
        if isinstance(stored, LazyStack):
            matrices = [_flipped(matrix) for [matrix] in stored.matrices]
        elif isinstance(stored, Tensor):
            matrices = list(stored.detach().mT if transposed else stored.detach())
        else:
            matrices = [OneOfMany(stored, expert) for expert in range(stored.shape[0])]
            matrices = list(map(_flipped, matrices)) if transposed else matrices
        return cls([[matrix] for matrix in matrices], transposed)

    @property
    def matrix_shape(self) -> tuple[int, int]:
        parts = self.matrices[0]
        return len(parts) * parts[0].shape[0], parts[0].shape[1]

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self.matrices), *self.matrix_shape[:: -1 if self.transposed else 1]

    @property
    def dtype(self) -> torch.dtype:
        return self.matrices[0][0].dtype

    @property
    def parts(self) -> list[LazyTensor]:
        return [part for parts in self.matrices for part in parts]

    @property
    def quantized_parts(self) -> list[QuantizedMatrix]:
        return list(filter(is_quantized, self.parts))

    @cached_property
    def narrow(self) -> Narrow | None:
        """Says how every matrix is quantised, or is None unless all are quantised alike."""
        parts = self.quantized_parts
        if len(parts) < len(self.parts) or not all(map(_have_one_order, self.matrices)):
            return None
        narrows = {part.narrow for part in parts}
        has_points = any(one.scales.zero_points for one in narrows)
        kinds = {(one.type, replace(one.scales, zero_points=has_points)) for one in narrows}
        if len(kinds) > 1:
            return None
        [(kind, scales)] = kinds
        if len(self.matrices[0]) > 1:
            scales = replace(scales, rows=math.gcd(scales.rows or 0, parts[0].shape[0]))
        return Narrow(kind, scales)

    @property
    def activations(self) -> NarrowType | None:
        """The type to which the checkpoint lets `x` be rounded."""
        return self.quantized_parts[0].activations if self.narrow else None

    @cached_property
    def orders(self) -> Tensor | None:
        """Lists each matrix's columns as its codes have them, if any is in activation order."""
        firsts = [part for part, *_ in self.matrices if is_quantized(part)]
        if not self.narrow or all(part.order is None for part in firsts):
            return None
        natural = torch.arange(self.matrix_shape[1], device="cpu")
        return torch.stack([natural if one.order is None else one.order.cpu() for one in firsts])

    def plain(self, expert: int, dtype: torch.dtype, block: Slices = ALL) -> Tensor:
        """Reads a block of one matrix as plain values. Codes are decoded for `x` of `dtype`."""
        found = []
        for part, own in self._blocks(expert, block):
            if is_quantized(part):
                weight = part.quantized(dtype if dtype in DTYPES else part.dtype, (own[0], ALL[1]))
                found.append(as_given(weight.dequantize(), part.order)[:, own[1]].to(dtype))
            else:
                found.append(part[own])
        return found[0] if len(found) == 1 else torch.cat(found)

    def quantized(self, expert: int, dtype: torch.dtype, block: Slices = ALL) -> QuantizedTensor:
        """Reads a block of one matrix's codes, with scales of the same form for every expert."""
        blocks = self._blocks(expert, block)
        found = [part.quantized(dtype, own) for part, own in blocks if is_quantized(part)]
        weight = found[0] if len(found) == 1 else concatenate(found)
        return replace(weight, quantization=self._alike(weight.quantization, weight.shape))

    def quantization(self, expert: int) -> Quantization:
        """Reads the scales that `quantized` gives one whole matrix."""
        parts = filter(is_quantized, self.matrices[expert])
        own = [(part.quantization, (part.shape[0], part.shape[1])) for part in parts]
        return self._alike(own[0][0] if len(own) == 1 else joined_scales(own, 0), self.matrix_shape)

    def whole(self, dtype: torch.dtype) -> Tensor:
        """Reads all the plain values, in the shape in which the model keeps them."""
        first = self.plain(0, dtype)
        values = first.new_empty(self.shape, dtype=dtype if self.quantized_parts else None)
        for expert, matrix in enumerate(values.mT if self.transposed else values):
            matrix.copy_(self.plain(expert, dtype) if expert else first)
        return values

    def __getitem__(self, block: Slices) -> Tensor:
        return self.whole(self.dtype).reshape(1, -1)[block]

    def _blocks(self, expert: int, block: Slices) -> list[tuple[LazyTensor, Slices]]:
        """Returns the parts of a matrix that a block meets, each with its share of the block."""
        parts = self.matrices[expert]
        if len(parts) == 1:
            return [(parts[0], block)]
        height = parts[0].shape[0]
        rows = range(len(parts) * height)[block[0]]
        return [
            (part, (slice(max(rows.start - top, 0), rows.stop - top), block[1]))
            for part, top in zip(parts, range(0, rows.stop, height), strict=False)
            if rows.start < top + height
        ]

    def _alike(self, own: Quantization, shape: tuple[int, int]) -> Quantization:
        """Restates scales that one expert happens to have in a shorter form than the others."""
        assert self.narrow is not None
        scales = self.narrow.scales
        if own.block[0] is None and scales.rows:
            block = scales.rows, own.block[1]
            grids = (one.expand(grid_shape(shape, block)) for one in own.tensors)
            values, *points = (one.contiguous() for one in grids)
            own = Quantization(own.type, values, block, *points)
        if scales.zero_points and own.zero_points is None:
            middle = torch.full_like(own.scales, SYMMETRIC_ZERO_POINT, dtype=torch.uint8)
            own = replace(own, zero_points=middle)
        return own


def is_quantized(matrix: LazyTensor) -> TypeGuard[QuantizedMatrix]:
    return hasattr(matrix, "quantized")


def _have_one_order(parts: Sequence[LazyTensor]) -> bool:
    first, *others = (part.order for part in parts if is_quantized(part))
    if first is None:
        return all(order is None for order in others)
    return all(order is not None and order.equal(first) for order in others)


def _flipped(matrix: LazyTensor) -> LazyTensor:
    """Transposes a matrix, and with it any grid of scales."""
    if not isinstance(matrix, QuantizedWeight):
        return LazyTranspose(matrix)
    return replace(
        matrix,
        shape=matrix.shape[::-1],
        block=matrix.block[::-1],
        values=LazyTranspose(matrix.values),
        scale_grid=LazyTranspose(matrix.scale_grid),
        zero_grid=matrix.zero_grid and LazyTranspose(matrix.zero_grid),
    )
