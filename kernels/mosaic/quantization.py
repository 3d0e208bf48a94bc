"""What the codes of a quantised weight stand for.

A code is an int8, and is 0 exactly where the value is. For fp8 it has the bits of an e4m3, which is
never NaN or -0. For int8 it is the integer. For int4 it is the stored integer less its zero point,
modulo 16, so the pattern of zeros does not depend on the zero points.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from sonic.core.census import Ints
from sonic.core.dtypes import DType, NarrowType
from sonic.core.errors import SonicError
from sonic.core.narrow import Narrow
from sonic.core.precision import SMALLEST_GROUP, Scales

ScaleBlock = tuple[int | None, int | None]

SYMMETRIC_ZERO_POINT = 8
"""An int4 weight without zero points has this one throughout, and so spans -8 to 7."""
LARGEST_UNSCALED = {NarrowType.FP8: 448, NarrowType.INT8: 128, NarrowType.INT4: 15}
"""No number that a scale multiplies is larger than this. Its keys are the types that can run."""

SCALE_DTYPES = (torch.float16, torch.bfloat16, torch.float32)
_FP8_NEGATIVE_ZERO = -128
_FP8_NAN = 0x7F
_FP8_VALUES = torch.arange(256, dtype=torch.uint8, device="cpu").view(torch.float8_e4m3fn).float()


@dataclass(frozen=True, eq=False)
class Quantization:
    """Holds the scales of a weight, and any zero points, in a grid of blocks."""

    type: NarrowType
    scales: Tensor
    """This is [blocks down, blocks across], finite, in fp16, bf16 or fp32."""
    block: ScaleBlock
    """These are the rows and columns of a block. None spans the whole axis."""
    zero_points: Tensor | None = None
    """For int4 alone, this has the stored integer, 0 to 15, that means zero in each block."""

    def __str__(self) -> str:
        return self.narrow.in_words

    @property
    def scheme(self) -> Scales:
        """Describes the scales without their values."""
        return Scales(DType.parse(self.scales.dtype), *self.block, self.zero_points is not None)

    @property
    def narrow(self) -> Narrow:
        """Describes the type and the scales, as the planner knows them."""
        return Narrow(self.type, self.scheme)

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        return (self.scales,) if self.zero_points is None else (self.scales, self.zero_points)

    def to(self, device: torch.device, *, copy: bool = False) -> "Quantization":
        scales, *points = (a.detach().to(device, copy=copy).contiguous() for a in self.tensors)
        return Quantization(self.type, scales, self.block, *points)

    def find_fault(self, shape: tuple[int, int]) -> str | None:
        """Says why these scales, from outside, cannot serve a weight of this shape."""
        scales, points = self.scales, self.zero_points
        if self.type not in LARGEST_UNSCALED:
            return f"no kernel runs {self.type}"
        if any(size is not None and not 0 < size < 1 << 62 for size in self.block):
            return f"its scales are for blocks of {self.block}"
        if (self.block[1] or 0) % SMALLEST_GROUP:
            return f"its groups have {self.block[1]} columns, not a multiple of {SMALLEST_GROUP}"
        grid = grid_shape(shape, self.block)
        if scales.dtype not in SCALE_DTYPES or scales.shape != grid:
            return (
                f"its scales are {scales.dtype} of {tuple(scales.shape)}, and not floats of {grid}"
            )
        if not scales.isfinite().all():
            return "a scale is not finite"
        if points is None:
            return None
        if self.type is not NarrowType.INT4:
            return f"it has zero points, which {self.type} does not take"
        if points.dtype is not torch.uint8 or points.shape != grid:
            return f"its zero points are {points.dtype} of {tuple(points.shape)}"
        return "a zero point is not 0 to 15" if (points >> 4).any() else None

    def selected(self, rows: Ints, cols: Ints) -> "Quantization":
        """Gives the scales of `weight[rows][:, cols]`, in smaller blocks where they must be."""
        height, width = map(_block_among, (rows, cols), self.block, self.scales.shape)
        if (width or 0) % SMALLEST_GROUP:
            raise SonicError(
                f"the weight is {self}, and these columns would split its groups into parts of "
                f"{width}. Cut it at multiples of {SMALLEST_GROUP} columns, as its own plan does."
            )
        return self._restated((height, width), rows, cols)

    def scales_at(self, rows: Tensor, cols: Tensor) -> Tensor:
        """Gives the scales at these places, which broadcast. One beyond the edge gets the last."""
        return self._at(self.scales, rows, cols)

    def zero_points_at(self, rows: Tensor, cols: Tensor) -> Tensor | int:
        """Gives the zero points of an int4 weight at these places."""
        if self.zero_points is None:
            return SYMMETRIC_ZERO_POINT
        return self._at(self.zero_points, rows, cols).to(torch.int8)

    def unscaled(self, codes: Tensor, rows: Tensor, cols: Tensor) -> Tensor:
        """Gives in fp32 the numbers that the scales multiply, for the codes at these places."""
        if self.type is NarrowType.FP8 and torch.jit.is_tracing():  # type: ignore[attr-defined, no-untyped-call]
            # TorchScript cannot view a tensor as another type.
            return _FP8_VALUES.to(codes.device)[codes.long()]
        if self.type is NarrowType.FP8:
            return codes.view(torch.float8_e4m3fn).float()
        if self.type is NarrowType.INT8:
            return codes.float()
        zero = self.zero_points_at(rows, cols)
        return ((codes + zero & 15) - zero).float()

    def decode(self, codes: Tensor, rows: Tensor, cols: Tensor, dtype: torch.dtype) -> Tensor:
        """Gives the values of the codes at these places: a product in fp32, rounded to `dtype`."""
        return (self.unscaled(codes, rows, cols) * self.scales_at(rows, cols).float()).to(dtype)

    def _restated(self, block: ScaleBlock, rows: Ints, cols: Ints) -> "Quantization":
        """Gives the scales of these rows and columns, for blocks that each lie in one old block."""
        down, across = (
            torch.from_numpy((places[::size] if size else places[:1]).copy()).to(self.scales.device)
            for places, size in zip((rows, cols), block, strict=True)
        )
        scales, *points = (self._at(grid, down[:, None], across) for grid in self.tensors)
        return Quantization(self.type, scales, block, *points)

    def _at(self, grid: Tensor, rows: Tensor, cols: Tensor) -> Tensor:
        down, across = (
            (places // (size or 1)).clamp_(max=count - 1)
            for places, size, count in zip((rows, cols), self.block, grid.shape, strict=True)
        )
        return grid[down, across]


def _block_among(places: Ints, size: int | None, count: int) -> int | None:
    """Gives the largest part of a block's side within which these places never change block."""
    if size is None:
        return None
    changes = np.flatnonzero(np.diff(np.minimum(places // size, count - 1))) + 1
    return int(np.gcd.reduce(np.append(changes, size)))


def joined_scales(parts: Sequence[tuple[Quantization, tuple[int, int]]], axis: int) -> Quantization:
    """Gives the scales of weights of one type and these shapes, once joined along an axis."""
    parts = [part for part in parts if part[1][axis]] or parts[:1]
    first = parts[0][0]
    sizes = [[one.block[side] or 0 for one, _ in parts] for side in (0, 1)]
    if not any(sizes[axis]) and all(_are_same(one, first) for one, _ in parts):
        return first
    sizes[axis] += [shape[axis] for _, shape in parts[:-1]]
    block = (math.gcd(*sizes[0]) or None, math.gcd(*sizes[1]) or None)
    if (block[1] or 0) % SMALLEST_GROUP:
        raise SonicError(
            f"weights of {[shape[1] for _, shape in parts]} columns have scales of their own, and "
            f"can be joined only at multiples of {SMALLEST_GROUP}. Join their dequantize()."
        )
    restated = [one._restated(block, *map(np.arange, shape)) for one, shape in parts]
    # Mixed types of scale are promoted to fp32, which holds them all.
    joined = Quantization(first.type, torch.cat([one.scales for one in restated], axis), block)
    if all(one.zero_points is None for one in restated):
        return joined
    points = [
        torch.full_like(one.scales, SYMMETRIC_ZERO_POINT, dtype=torch.uint8)
        if one.zero_points is None
        else one.zero_points
        for one in restated
    ]
    return replace(joined, zero_points=torch.cat(points, axis))


def _are_same(one: Quantization, other: Quantization) -> bool:
    return one.scheme == other.scheme and all(map(torch.equal, one.tensors, other.tensors))


def grid_shape(shape: tuple[int, int], block: ScaleBlock) -> tuple[int, int]:
    """Counts the blocks down and across a weight."""
    down, across = (
        -(-length // size) if size else min(length, 1)
        for length, size in zip(shape, block, strict=True)
    )
    return down, across


def stored_shape(shape: tuple[int, int], type: NarrowType) -> tuple[int, int]:
    """Gives the shape of the bytes that hold a matrix of codes."""
    return shape[0], -(-shape[1] * type.bits // 8)


def stored_codes(values: Tensor, type: NarrowType) -> Tensor:
    """Gives the bytes that hold a matrix of unscaled numbers, which are e4m3 or else int8."""
    codes = values.view(torch.int8)
    if type is NarrowType.FP8:
        return codes.masked_fill(codes == _FP8_NEGATIVE_ZERO, 0)
    if type is NarrowType.INT4:
        return pack_nibbles(pad(codes & 15, (0, codes.shape[1] % 2)))
    return codes


def are_valid_codes(stored: Tensor, type: NarrowType) -> bool:
    """Says whether every byte is a code of this type. Only fp8 has some that are not."""
    if type is not NarrowType.FP8:
        return True
    return not ((stored & _FP8_NAN == _FP8_NAN) | (stored == _FP8_NEGATIVE_ZERO)).any()


def pack_nibbles(codes: Tensor) -> Tensor:
    """Puts two int4 codes in each byte along the last axis, which is even, the first one low."""
    return codes[..., 0::2] | codes[..., 1::2] << 4


def unpack_nibbles(pairs: Tensor) -> Tensor:
    """Gives each int4 code a byte of its own, which doubles the last axis."""
    return torch.stack((pairs & 15, pairs >> 4 & 15), dim=-1).flatten(-2)
