"""A quantised weight that stays where its library put it, and is decoded a block at a time."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from sonic.core.dtypes import DType, NarrowType
from sonic.core.errors import SonicError
from sonic.core.narrow import Narrow
from sonic.core.precision import Scales
from sonic.io.checkpoint import ALL, LazyTensor, Slices, read
from sonic.io.quantized.config import cannot_hold
from sonic.kernels.mosaic.quantization import (
    LARGEST_UNSCALED,
    SYMMETRIC_ZERO_POINT,
    Quantization,
    ScaleBlock,
    grid_shape,
)
from sonic.kernels.mosaic.quantized import QuantizedTensor

EXPONENT_DTYPES = (torch.uint8, torch.float8_e8m0fnu)
"""A scale of these types is a power of two, which bf16 holds exactly."""


def as_held(matrix: Tensor, order: Tensor | None) -> Tensor:
    """Puts the columns of a plain weight in the `order` in which its codes are held."""
    return matrix if order is None else matrix[:, order.to(matrix.device)]


def as_given(matrix: Tensor, order: Tensor | None) -> Tensor:
    """Undoes `as_held`, so that the columns are in the order of the features of `x`."""
    return matrix if order is None else as_held(matrix, order.argsort())


@dataclass(frozen=True, eq=False)
class QuantizedWeight:
    """An [out, in] weight in a checkpoint or a module. Indexing it gives dequantised values."""

    where: str
    """Names the layer in errors."""
    shape: tuple[int, int]
    dtype: torch.dtype
    type: NarrowType
    block: ScaleBlock
    activations: NarrowType | None
    """The 8-bit type to which the checkpoint asks that `x` be rounded, if it does."""
    values: LazyTensor
    """The values are fp8, signed integers, or the floats that a library decoded from either."""
    scale_grid: LazyTensor
    zero_grid: LazyTensor | None = None
    """The zero points are signed as `values` are, so all are 0 in a symmetric weight."""
    order: Tensor | None = None
    """For groups in activation order, this lists the columns group by group.

    The scales, and all that `quantized` gives, are then for the columns in this order.
    """

    @cached_property
    def scales(self) -> Scales:
        stored = self.scale_grid.dtype
        dtype = DType.BF16 if stored in EXPONENT_DTYPES else DType.parse(stored)
        return Scales(dtype, *self.block, self._zero_points() is not None)

    @property
    def narrow(self) -> Narrow:
        return Narrow(self.type, self.scales)

    @property
    def quantization(self) -> Quantization:
        """Reads all the scales and zero points, and none of the values."""
        return Quantization(self.type, self._scales(), self.block, self._zero_points())

    def __getitem__(self, block: Slices) -> Tensor:
        if self.order is not None:
            band = self.quantized(self.dtype, (block[0], slice(None))).dequantize()
            return as_given(band, self.order)[:, block[1]]
        enclosing, inside = self._enclosing(block)
        return self._decode(self.dtype, enclosing).dequantize()[inside]

    def quantized(self, dtype: torch.dtype, block: Slices = ALL) -> QuantizedTensor:
        """Reads a block, for `x` in `dtype`, and only the values that share its scales."""
        enclosing, inside = self._enclosing(block)
        weight = self._decode(dtype, enclosing)
        return (
            weight
            if weight.shape == tuple(one.stop - one.start for one in inside)
            else weight[inside]
        )

    def _enclosing(self, block: Slices) -> tuple[Slices, Slices]:
        """Widens a block back to where its first scale begins, and gives its place in that."""
        enclosing, inside = [], []
        for part, length, size in zip(block, self.shape, self.block, strict=True):
            wanted = range(length)[part]
            before = wanted.start % (size or 1)
            enclosing.append(slice(wanted.start - before, wanted.stop))
            inside.append(slice(before, before + len(wanted)))
        return (enclosing[0], enclosing[1]), (inside[0], inside[1])

    def _decode(self, dtype: torch.dtype, block: Slices) -> QuantizedTensor:
        """Decodes a block that begins where a scale does."""
        if self.order is None:
            values = self.values[block]
        else:
            values = as_held(self.values[block[0], :], self.order[block[1]])
        cells = tuple(
            slice(part.start // size, -(-part.stop // size)) if size else slice(None)
            for part, size in zip(block, self.block, strict=True)
        )
        scales, points = self._scales()[cells].clone(), self._zero_points()
        points = None if points is None else points[cells].clone()
        quantization = Quantization(self.type, scales, self.block, points).to(values.device)
        if values.itemsize > 1:
            values = self._recovered(values, quantization)
        elif quantization.zero_points is not None:
            signed = quantization.zero_points.to(torch.int8) - SYMMETRIC_ZERO_POINT
            values = values - _spread(signed, quantization.block, values)
        try:
            return QuantizedTensor.of(values, quantization, dtype)
        except SonicError as error:
            raise SonicError(f"{self.where}: {error}") from error

    def _scales(self) -> Tensor:
        scales = read(self.scale_grid).reshape(grid_shape(self.shape, self.block))
        if scales.dtype in EXPONENT_DTYPES:
            scales = scales.view(torch.float8_e8m0fnu).to(torch.bfloat16)
        return scales.contiguous()

    def _zero_points(self) -> Tensor | None:
        """Reads the zero points as the stored integers, unless all are the symmetric one."""
        if self.zero_grid is None:
            return None
        signed = read(self.zero_grid).float()
        if not signed.any():
            return None
        if self.type is not NarrowType.INT4:
            raise cannot_hold(self.where, f"asymmetric {self.type}")
        points = signed.reshape(grid_shape(self.shape, self.block)) + SYMMETRIC_ZERO_POINT
        # One that is out of range stays so, and is refused with the weight.
        return points.clamp(-1, 16).long().byte().contiguous()

    def _recovered(self, decoded: Tensor, quantization: Quantization) -> Tensor:
        values = recovered(decoded, quantization)
        if values is None:
            raise cannot_hold(
                self.where,
                f"{decoded.dtype} values that its scales do not give",
                "It is not compressed yet or has changed since. Save it with its library's "
                "save_compressed=True, and load that.",
            )
        return values


def recovered(decoded: Tensor, quantization: Quantization) -> Tensor | None:
    """Finds the numbers whose products with the scales are exactly the `decoded` values, if any."""
    type = quantization.type
    scales = _spread(quantization.scales.float(), quantization.block, decoded)
    ratios = (decoded.float() / scales).masked_fill_(decoded == 0, 0)
    if type is NarrowType.FP8:
        # A product that was rounded to a subnormal may lie far beyond its largest code.
        largest = LARGEST_UNSCALED[type]
        values = ratios.clamp_(-largest, largest).to(torch.float8_e4m3fn)
    else:
        zero: Tensor | int = SYMMETRIC_ZERO_POINT if type is NarrowType.INT4 else 128
        if quantization.zero_points is not None:
            zero = _spread(quantization.zero_points.float(), quantization.block, decoded)
        stored = (ratios.round_() + zero).clamp_(0, 2**type.bits - 1)
        values = (stored - zero).to(torch.int8)
    products = values.float() * scales
    # compressed-tensors rounds each product to the type of the scales first.
    roundings = (products, products.to(quantization.scales.dtype))
    return values if any(one.to(decoded.dtype).equal(decoded) for one in roundings) else None


def _spread(grid: Tensor, block: ScaleBlock, like: Tensor) -> Tensor:
    """Repeats each entry of a grid over its block, so that it broadcasts against `like`."""
    for axis, size in enumerate(block):
        if size and size > 1 and grid.shape[axis] > 1:
            grid = grid.repeat_interleave(size, axis).narrow(axis, 0, like.shape[axis])
    return grid
