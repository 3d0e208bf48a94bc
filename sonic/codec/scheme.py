"""A codec's settings, checked, and the figures that follow from them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from sonic.codec.tiling import Shape
from sonic.codec.transforms import Transform
from sonic.core.errors import SonicError, one_of
from sonic.core.scalars import as_whole

INDEX_DTYPES = {"int8": torch.int8, "int16": torch.int16}
WIDEST_MATRIX = 128
"""Of a block that a GPU transforms in one product. A larger matrix overflows shared memory."""
_LONGEST_EDGE = 1024
_LARGEST_BLOCK = 1 << 16


class ComputeMode(StrEnum):
    FP32 = "fp32"
    TF32 = "tf32"


@dataclass(frozen=True)
class Scheme:
    block_shape: Shape
    index_dtype: torch.dtype
    transform: Transform = Transform.DCT
    kept: tuple[int, ...] | None = None
    """The places in a block of the coefficients that are stored, ascending. None for all."""
    compute_mode: ComputeMode = ComputeMode.FP32

    @classmethod
    def parse(
        cls, block_shape: object, index_dtype: object, transform: object, mask: object, mode: object
    ) -> "Scheme":
        shape = _block_shape(block_shape)
        return cls(
            shape,
            _index_dtype(index_dtype),
            one_of(Transform, "none" if transform is None else transform, "transform"),
            None if mask is None else _kept(mask, shape),
            one_of(ComputeMode, mode, "compute_mode"),
        )

    def __hash__(self) -> int:
        """Every call looks a scheme up several times, and enums and masks are slow to hash."""
        return hash((self.block_shape, self.radius, self.width))

    def __str__(self) -> str:
        parts = [f"{'×'.join(map(str, self.block_shape))} blocks", self.index_name]
        parts.append("no transform" if self.transform is Transform.NONE else self.transform)
        if self.kept is not None:
            parts.append(f"{self.width} of {self.size} kept")
        return ", ".join(parts + ["tf32"] * (self.compute_mode is ComputeMode.TF32))

    @property
    def index_name(self) -> str:
        return str(self.index_dtype).removeprefix("torch.")

    @cached_property
    def size(self) -> int:
        """The elements of a block."""
        return math.prod(self.block_shape)

    @cached_property
    def width(self) -> int:
        """The indices stored for a block."""
        return self.size if self.kept is None else len(self.kept)

    @cached_property
    def radius(self) -> int:
        """The largest index."""
        return torch.iinfo(self.index_dtype).max

    @property
    def dropped(self) -> tuple[int, ...]:
        return () if self.kept is None else tuple(sorted({*range(self.size)} - {*self.kept}))

    @property
    def has_matrix(self) -> bool:
        """Whether the kept coefficients are anything but the elements themselves."""
        return self.transform is not Transform.NONE or self.kept is not None

    @property
    def keeps_means(self) -> bool:
        """Whether the mask keeps all that a constant block has."""
        return self.kept is None or (self.transform is not Transform.NONE and self.kept[0] == 0)

    @property
    def constant(self) -> tuple[int, float]:
        """A block of ones has so many leading coefficients, each of this value, and then zeros."""
        return (self.size, 1.0) if self.transform is Transform.NONE else (1, math.sqrt(self.size))

    def mask(self) -> Tensor | None:
        if self.kept is None:
            return None
        flags = torch.zeros(self.size, dtype=torch.bool, device="cpu")
        flags[list(self.kept)] = True
        return flags.view(self.block_shape)

    def least_scale(self, dtype: torch.dtype) -> float:
        """Under this, the reciprocal of a bin's width would overflow. It also serves zeros."""
        return self.radius * torch.finfo(dtype).tiny

    def nbytes(self, blocks: int, scale_dtype: torch.dtype) -> int:
        return blocks * (self.width * self.index_dtype.itemsize + scale_dtype.itemsize)


def _block_shape(value: object) -> Shape:
    if isinstance(value, str | bytes) or not isinstance(value, Sequence) or not value:
        raise SonicError(f"block_shape {value!r} is not a shape. Give lengths, as in (8, 8).")
    edges = []
    for edge in value:
        length = as_whole(edge) or 0
        if not (1 <= length <= _LONGEST_EDGE and length.bit_count() == 1):
            raise SonicError(
                f"block_shape {tuple(value)} has a length of {edge!r}. "
                f"Each must be a power of two from 1 to {_LONGEST_EDGE}, as in (8, 8)."
            )
        edges.append(length)
    if math.prod(edges) > _LARGEST_BLOCK:
        raise SonicError(
            f"block_shape {tuple(edges)} has {math.prod(edges):,} elements, and a block may have "
            f"{_LARGEST_BLOCK:,}. Use shorter lengths."
        )
    return tuple(edges)


def _index_dtype(value: object) -> torch.dtype:
    name = str(getattr(value, "__name__", value)).removeprefix("torch.")
    if name not in INDEX_DTYPES:
        raise SonicError(f"index_dtype {name} is not supported. Use torch.int8 or torch.int16.")
    return INDEX_DTYPES[name]


def _kept(mask: object, block_shape: Shape) -> tuple[int, ...] | None:
    remedy = f"Give booleans of shape {block_shape}, true for each coefficient to keep."
    try:
        # torch cannot take a flipped array, whose strides are negative.
        plain = mask.copy() if isinstance(mask, np.ndarray) else mask
        flags = torch.as_tensor(plain, device="cpu").to_dense()
        shape = tuple(flags.shape)
    except (TypeError, ValueError, RuntimeError) as error:
        raise SonicError(f"mask cannot be read as an array ({error}). {remedy}") from error
    if shape != block_shape:
        raise SonicError(f"mask has shape {shape}. {remedy}")
    if ((flags != 0) & (flags != 1)).any():
        raise SonicError(f"mask has values other than 0 and 1. {remedy}")
    if not flags.any():
        raise SonicError(f"mask keeps no coefficient. {remedy}")
    return None if flags.all() else tuple(flags.flatten().nonzero().flatten().tolist())
