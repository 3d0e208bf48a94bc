"""The stored form of a weight: each tile in the cheapest format that holds it exactly."""

import copy
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import cast, overload

import numpy as np
import torch
from torch import Tensor

from sonic.core.census import Ints, TileCensus
from sonic.core.dtypes import NarrowType
from sonic.core.errors import SonicError
from sonic.core.matmul import Storage
from sonic.core.pattern import Orders
from sonic.core.tiles import RAGGED, TILE, Format, tiles_along
from sonic.kernels.formats import FORMATS
from sonic.kernels.formats.interface import IndexArrays, Packed, allocate
from sonic.kernels.formats.scattered import Scattered, index_dtype
from sonic.kernels.mosaic.census import stacked_census, take_census
from sonic.kernels.mosaic.entries import Entries, as_matrix, entries_of, is_nearly_empty
from sonic.kernels.mosaic.quantization import (
    Quantization,
    joined_scales,
    pack_nibbles,
    unpack_nibbles,
)
from sonic.kernels.mosaic.quantized import QuantizedTensor
from sonic.kernels.mosaic.reordering import Reordering, find_reordering
from sonic.kernels.mosaic.stacked import Stacked, as_stack
from sonic.kernels.mosaic.stored_zeros import warn_of_slow_zeros
from sonic.kernels.mosaic.tiled import Chunk, Inspected, Tiled, chunk_ranges, to_dense


@dataclass(frozen=True, eq=False, repr=False)
class Mosaic:
    """Holds a packed weight. Its contents do not depend on the device that packed or holds it.

    The census, the patterns and the orders are fixed at packing. Only `values` depends on the
    numbers in the weight and on their type, so it can be written in place or replaced alone.
    """

    census: TileCensus
    dtype: torch.dtype
    device: torch.device
    patterns: Mapping[Format, IndexArrays]
    """For each format, these arrays say where in its tiles the values belong."""
    values: Mapping[Format, Tensor]
    """For each format, these are the values in the order that its pattern gives them."""
    orders: Orders | None = None
    """If the weight was reordered, all the other fields describe `weight[rows][:, cols]`."""
    quantization: Quantization | None = None
    """If the weight is quantised, `values` are its codes, with two of int4's in each byte."""
    marks_zeros: bool = False
    """Whether each -0.0 among the values is a stored zero of a sparse weight."""

    @classmethod
    def of(
        cls,
        census: TileCensus,
        packed: Mapping[Format, Packed],
        orders: Orders | None = None,
        quantization: Quantization | None = None,
    ) -> "Mosaic":
        """Builds a mosaic from the packed tiles of every format, without copying them."""
        patterns = {format: tiles.pattern for format, tiles in packed.items()}
        values = {format: tiles.values for format, tiles in packed.items()}
        # Scattered values are never codes, so they have the weight's dtype even if there are none.
        sample = values[Format.SCATTERED]
        return cls(census, sample.dtype, sample.device, patterns, values, orders, quantization)

    def __repr__(self) -> str:
        narrow = "" if self.quantization is None else f" {self.quantization},"
        return (
            f"Mosaic(shape={self.shape}, dtype={self.dtype},{narrow} census={self.census.counts})"
        )

    @property
    def shape(self) -> tuple[int, int]:
        return self.census.shape

    @property
    def nbytes(self) -> int:
        """Counts the bytes of values, patterns, scales and orders. An edge tile is stored whole."""
        return sum(array.nbytes for array in (*self.tensors, *(self.orders or ())))

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        """Gives every array of every format, and any scales and zero points."""
        tiles = (array for format in self.values for array in self.packed(format).arrays.values())
        return (*tiles, *(self.quantization.tensors if self.quantization else ()))

    def packed(self, format: Format) -> Packed:
        """Gives the pattern and the values of all the tiles of one format."""
        return Packed(self.patterns[format], self.values[format])

    def to_dense(self) -> Tensor:
        """Unpacks the weight that was packed, in the caller's order of rows and columns."""
        return restored(to_dense(self, self.device), self.orders)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a .safetensors file, atomically."""
        from sonic.kernels.mosaic.file import write_mosaic

        write_mosaic(self, path)

    @staticmethod
    def load(path: str | os.PathLike[str]) -> "Mosaic":
        """Reads onto the CPU what `save` wrote, on whatever device. That may be a stack."""
        from sonic.kernels.mosaic.file import read_mosaic

        return cast(Mosaic, read_mosaic(path))

    def chunks(self, device: torch.device) -> Iterator[Chunk]:
        cursor = _TileCursor(self)
        for format, index in chunk_ranges(self.census, device):
            packed = cursor.take(format, index).map(lambda array: array.to(device))
            if _has_nibbles(self.quantization):
                packed = replace(packed, values=unpack_nibbles(packed.values))
            yield Chunk(format, index, packed)

    def scattered(self, device: torch.device) -> Scattered:
        return Scattered(**self.packed(Format.SCATTERED).arrays).to(device, copy=True)


Weight = Tensor | Entries | Mosaic | QuantizedTensor
"""These are the forms in which a layer can be given its weight."""


def quantization_of(weight: object) -> Quantization | None:
    """Gives the scales of a weight in any form, or None if it is plain."""
    return weight.quantization if isinstance(weight, Mosaic | QuantizedTensor) else None


def marks_zeros(weight: object) -> bool:
    """Says whether a weight has a pattern of its own, which its values do not determine."""
    return isinstance(weight, Entries) or (isinstance(weight, Mosaic) and weight.marks_zeros)


@overload
def pack(weight: Stacked | Sequence[object]) -> Stacked: ...  # type: ignore[overload-overlap]
@overload
def pack(weight: object) -> Mosaic: ...
def pack(weight: object) -> Mosaic | Stacked:
    """Packs an [out, in] matrix, dense, sparse or quantised, exactly, on its own device.

    Of [experts, out, in], it gives a stack with a mosaic for each expert.
    """
    if experts := as_stack(weight):
        return experts.mapped(pack)
    if isinstance(weight, Mosaic):
        return weight
    if isinstance(weight, QuantizedTensor):
        return collect(weight, weight.device)
    matrix = as_matrix(weight, stays=True)
    warn_of_slow_zeros(matrix)
    tiled = inspect(matrix)
    found = find_reordering(matrix, tiled.census)
    if found is None:
        return collect(tiled, matrix.device)
    return replace(collect(reordered(matrix, found), matrix.device), orders=found.orders)


def stored_form(
    weight: Weight, storage: Storage, device: torch.device
) -> tuple[Tiled | Tensor, Orders | None]:
    """Brings any form of a weight into the storage that a plan chose.

    It returns what to keep, and the orders in which that has the weight's rows and columns.
    A quantised weight has only one storage.
    """
    if isinstance(weight, QuantizedTensor) or (isinstance(weight, Mosaic) and weight.quantization):
        return weight, None
    if isinstance(weight, Mosaic):
        if _has_storage(weight, storage):
            return weight, copy.deepcopy(weight.orders)
        mosaic = weight
        weight = plain(mosaic, mosaic.orders)
        if storage is Storage.EXPANDED and mosaic.orders is None and isinstance(weight, Tensor):
            return with_census(weight, mosaic.census.expanded()), None
    if storage is Storage.DENSE:
        return weight, None
    tiled = inspect(weight, device)
    if storage is Storage.EXPANDED:
        return with_census(weight, tiled.census.expanded()), None
    found = find_reordering(weight, tiled.census) if storage is Storage.REORDERED else None
    if found is None:
        return tiled, None
    return reordered(weight, found), found.orders


def _has_storage(mosaic: Mosaic, storage: Storage) -> bool:
    """Says whether a mosaic can serve as this storage without being packed again."""
    if (mosaic.orders is not None) != (storage is Storage.REORDERED):
        return False
    return storage is not Storage.EXPANDED or not any(map(mosaic.census.has, RAGGED))


def inspect(matrix: Tensor | Entries, device: torch.device | None = None) -> Tiled:
    """Takes the census of a matrix, on `device` if one is given."""
    return Inspected(matrix, take_census(matrix, device)) if isinstance(matrix, Tensor) else matrix


def with_census(matrix: Tensor | Entries, census: TileCensus) -> Tiled:
    """Joins a matrix to a census of it, which may give its tiles any formats that fit."""
    if isinstance(matrix, Tensor):
        return Inspected(matrix, census)
    return replace(matrix, given=census)


def reordered(matrix: Tensor | Entries, reordering: Reordering) -> Tiled:
    """Permutes the rows and columns of a matrix as `find_reordering` advised."""
    if isinstance(matrix, Entries):
        return with_census(matrix.reordered(reordering.orders), reordering.census)
    return with_census(restored(matrix, reordering.orders.inverse()), reordering.census)


def plain(weight: Tiled, orders: Orders | None) -> Tensor | Entries:
    """Unpacks onto the host in the caller's numbering. A sparse or nearly empty one is listed."""
    if not (marks_zeros(weight) or is_nearly_empty(weight.census)):
        return restored(to_dense(weight, torch.device("cpu")), orders)
    entries = entries_of(weight, marks_zeros(weight))
    return entries if orders is None else entries.reordered(orders.inverse())


def unpack(weight: Tiled, orders: Orders | None) -> Tensor | Entries | QuantizedTensor:
    """Unpacks onto the host like `plain`, but a quantised weight keeps its codes and scales."""
    if weight.quantization is None:
        return plain(weight, orders)
    return QuantizedTensor.from_tiles(weight, torch.device("cpu"))


def restored(matrix: Tensor, orders: Orders | None) -> Tensor:
    """Undoes the permutations of a matrix that was stored in these orders."""
    if orders is None:
        return matrix
    rows, cols = (torch.from_numpy(order).to(matrix.device) for order in orders.inverse())
    return matrix[rows][:, cols]


def collect(weight: Tiled, device: torch.device) -> Mosaic:
    """Copies any form of a weight into a new mosaic on `device`."""
    census = weight.census
    packed = {Format.SCATTERED: weight.scattered(device).packed}
    quantization = weight.quantization
    if quantization is not None:
        quantization = quantization.to(device, copy=True)
    for format in FORMATS:
        packed[format] = allocate_tiles(format, census, weight.dtype, quantization, device)
    mosaic = replace(Mosaic.of(census, packed, None, quantization), marks_zeros=marks_zeros(weight))
    cursor = _TileCursor(mosaic)
    for chunk in weight.chunks(device):
        arrays = chunk.packed.arrays
        if _has_nibbles(quantization):
            arrays["values"] = pack_nibbles(arrays["values"])
        for name, room in cursor.take(chunk.format, chunk.index).arrays.items():
            room.copy_(arrays[name])
    return mosaic


def allocate_tiles(
    format: Format,
    census: TileCensus,
    dtype: torch.dtype,
    quantization: Quantization | None,
    device: torch.device,
) -> Packed:
    """Allocates, without filling them, the arrays in which a mosaic keeps one format's tiles."""
    nonzeros = census.nonzeros[census.stored_as(format)]
    if quantization is None:
        return allocate(FORMATS[format], nonzeros, dtype, device)
    return allocate(FORMATS[format], nonzeros, torch.int8, device, 8 // quantization.type.bits)


def _has_nibbles(quantization: Quantization | None) -> bool:
    return quantization is not None and quantization.type is NarrowType.INT4


def stack(mosaics: Sequence[Mosaic]) -> Mosaic:
    """Stacks mosaics one below the other, each from the top of a tile. None may be reordered."""
    if len({one.quantization and one.quantization.type for one in mosaics}) > 1:
        raise SonicError("these mosaics have values of different types. Stack only those of one.")
    tops = np.cumsum([0, *(tiles_along(one.shape[0]) for one in mosaics[:-1])]).tolist()
    placed = list(zip(mosaics, tops, strict=True))
    shape = tops[-1] * TILE + mosaics[-1].shape[0], mosaics[0].shape[1]
    census = stacked_census([one.census for one in mosaics], tops, shape)

    def joined(format: Format) -> dict[str, Tensor]:
        parts = [one.packed(format).arrays for one in mosaics]
        return {name: torch.cat([part[name] for part in parts]) for name in parts[0]}

    entries = Scattered(**joined(Format.SCATTERED))
    rows = torch.cat([m.patterns[Format.SCATTERED]["rows"].long() + t * TILE for m, t in placed])
    index = index_dtype(*shape)
    entries = Scattered(rows.to(index), entries.cols.to(index), entries.values)
    tiles = {format: Packed.from_arrays(joined(format)) for format in FORMATS}
    heights = np.diff([*(top * TILE for top in tops), shape[0]]).tolist()
    scales = [
        (one.quantization, (height, shape[1]))
        for one, height in zip(mosaics, heights, strict=True)
        if one.quantization is not None
    ]
    quantization = joined_scales(scales, 0).to(mosaics[0].device, copy=True) if scales else None
    return Mosaic.of(census, {Format.SCATTERED: entries.packed, **tiles}, None, quantization)


class _TileCursor:
    """Walks through each format's arrays in a mosaic, a chunk at a time."""

    def __init__(self, mosaic: Mosaic) -> None:
        self._nonzeros = mosaic.census.nonzeros
        self._rest = {format: mosaic.packed(format) for format in FORMATS}

    def take(self, format: Format, index: Ints) -> Packed:
        """Gives views of the next tiles of a format, which the census lists at `index`."""
        entries = int(self._nonzeros[index].sum())

        def length(array: Tensor) -> int:
            return entries if array.ndim == 1 else len(index)

        rest = self._rest[format]
        self._rest[format] = rest.map(lambda array: array[length(array) :])
        return rest.map(lambda array: array[: length(array)])
