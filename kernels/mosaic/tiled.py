"""What every form of a weight offers: its tiles a chunk at a time, and its scattered entries.

One form is made from another through this interface, so no conversion holds a third copy.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from sonic.core.census import Flags, Ints, TileCensus
from sonic.core.precision import SMALLEST_GROUP
from sonic.core.tiles import TILE, Format, tiles_along
from sonic.kernels.formats import FORMATS
from sonic.kernels.formats.interface import Packed
from sonic.kernels.formats.scattered import Scattered
from sonic.kernels.formats.zeros import as_words
from sonic.kernels.mosaic.census import slab_tiles, slabs
from sonic.kernels.mosaic.quantization import LARGEST_UNSCALED, Quantization

_SUBNORMAL_ERROR = 2.5e-4
"""Subnormals may add so much relative error to a weight, which is what rounding adds to any."""


@dataclass(frozen=True, eq=False)
class Chunk:
    """Holds a few packed tiles of one format. A format's chunks come in the order of the census."""

    format: Format
    index: Ints
    """The place at which the census lists each tile."""
    packed: Packed
    """The values of a quantised weight are its codes, one to each int8."""

    def unpack(self) -> Tensor:
        return FORMATS[self.format].unpack(self.packed)

    def places(self, census: TileCensus) -> tuple[Tensor, Tensor]:
        """Gives each tile's row and column in the grid of tiles, on the chunk's device."""
        device = self.packed.values.device
        return _on(device, census.tile_rows[self.index]), _on(device, census.tile_cols[self.index])


class Tiled(Protocol):
    """Stands for any form of a weight whose tiles have been given their formats."""

    @property
    def census(self) -> TileCensus: ...

    @property
    def dtype(self) -> torch.dtype:
        """Gives the type of `x` and `y`, which is also that of the values unless they are codes."""

    @property
    def quantization(self) -> Quantization | None:
        """Says what the codes of a quantised weight stand for. Its tiles are 2:4 or dense."""

    def chunks(self, device: torch.device) -> Iterator[Chunk]:
        """Yields every tile but the scattered ones, packed on `device`."""

    def scattered(self, device: torch.device) -> Scattered:
        """Gives the entries of the scattered tiles, in arrays that the caller may keep."""


@dataclass(frozen=True, eq=False)
class Inspected:
    """Joins a plain matrix to its census. Its tiles are packed as they are asked for."""

    weight: Tensor
    census: TileCensus
    nibbles: bool = False
    """Whether each byte of the matrix holds two codes of a quantised weight."""
    quantization = None

    @property
    def dtype(self) -> torch.dtype:
        return self.weight.dtype

    def chunks(self, device: torch.device) -> Iterator[Chunk]:
        for index, tiles in self._tiles(~self.census.stored_as(Format.SCATTERED), device):
            for format, module in FORMATS.items():
                mine = np.flatnonzero(self.census.formats[index] == format.code)
                if len(mine):
                    picked = tiles if len(mine) == len(index) else tiles[_on(device, mine)]
                    yield Chunk(format, index[mine], module.pack(picked))

    def scattered(self, device: torch.device) -> Scattered:
        tiles = self._tiles(self.census.stored_as(Format.SCATTERED), device)
        return Scattered.of(self.census.shape, *list_tiles(self, tiles)).to(device)

    def _tiles(self, wanted: Flags, device: torch.device) -> Iterator[tuple[Ints, Tensor]]:
        """Yields stacks of the wanted tiles, each with the tiles' index in the census."""
        census = self.census
        index = np.flatnonzero(wanted)
        if not len(index):
            return
        places = census.tile_rows[index] * tiles_along(census.shape[1]) + census.tile_cols[index]
        for first, tiles in slabs(self.weight, device, nibbles=self.nibbles):
            start, stop = np.searchsorted(places, (first, first + len(tiles)))
            if stop > start:
                yield index[start:stop], tiles[_on(device, places[start:stop] - first)]


def chunk_ranges(census: TileCensus, device: torch.device) -> Iterator[tuple[Format, Ints]]:
    """Cuts each format's tiles into chunks, given by their index in the census."""
    step = slab_tiles(device)
    for format in FORMATS:
        index = np.flatnonzero(census.stored_as(format))
        for start in range(0, len(index), step):
            yield format, index[start : start + step]


@dataclass(frozen=True, eq=False)
class Dequantized:
    """Shows a quantised weight as the plain one that `dequantize` gives, in the same formats."""

    source: Tiled
    quantization = None

    @property
    def census(self) -> TileCensus:
        return self.source.census

    @property
    def dtype(self) -> torch.dtype:
        return self.source.dtype

    def chunks(self, device: torch.device) -> Iterator[Chunk]:
        return _decoded_chunks(self.source, device, self.dtype)

    def scattered(self, device: torch.device) -> Scattered:
        return Scattered.none(self.dtype, device)


def _decoded_chunks(weight: Tiled, device: torch.device, dtype: torch.dtype) -> Iterator[Chunk]:
    """Yields the chunks of a quantised weight, with values of `dtype` in place of codes."""
    assert weight.quantization is not None
    quantization = weight.quantization.to(device)
    inside = torch.arange(TILE, device=device)
    for chunk in weight.chunks(device):
        tops, lefts = (TILE * places.view(-1, 1, 1, 1) for places in chunk.places(weight.census))
        codes = chunk.packed.values.unflatten(2, (TILE // SMALLEST_GROUP, -1))
        rows, cols = tops + inside[:, None, None], lefts + inside[::SMALLEST_GROUP, None]
        values = quantization.decode(codes, rows, cols, dtype).flatten(2)
        yield replace(chunk, packed=Packed(chunk.packed.pattern, values))


def plain_tiles(weight: Tiled, device: torch.device) -> Iterator[tuple[Chunk, Tensor]]:
    """Yields each chunk with its [n, TILE, TILE] values, dequantised if they are codes."""
    plain = weight if weight.quantization is None else Dequantized(weight)
    return ((chunk, chunk.unpack()) for chunk in plain.chunks(device))


def is_mostly_subnormal(weight: Tiled, device: torch.device) -> bool:
    """Says whether rounding its subnormal values moves a quantised fp16 weight enough to matter."""
    if weight.quantization is None or weight.dtype is not torch.float16:
        return False
    info = torch.finfo(weight.dtype)
    worst_squares = int(weight.census.nonzeros.sum()) * (info.smallest_normal * info.eps / 2) ** 2
    allowed_squares = error_squares = 0.0
    for chunk in _decoded_chunks(weight, device, torch.float32):
        exact = chunk.packed.values
        allowed_squares += (_SUBNORMAL_ERROR * float(torch.linalg.vector_norm(exact))) ** 2
        if allowed_squares >= worst_squares:
            # An ordinary weight gets here with its first chunk.
            return False
        errors = (exact.to(weight.dtype) - exact) * (exact.abs() < info.smallest_normal)
        error_squares += float(torch.linalg.vector_norm(errors)) ** 2
    return error_squares > allowed_squares


def overflows(weight: Tiled, device: torch.device) -> bool:
    """Says whether a value of a quantised weight is infinite in its dtype, once it is scaled."""
    quantization = weight.quantization
    assert quantization is not None
    largest = float(quantization.scales.abs().max()) if quantization.scales.numel() else 0.0
    if largest * LARGEST_UNSCALED[quantization.type] <= torch.finfo(weight.dtype).max:
        return False
    return any(tiles.isinf().any() for _, tiles in plain_tiles(weight, device))


def list_tiles(
    weight: Tiled, tiles: Iterator[tuple[Ints, Tensor]], marks_zeros: bool = False
) -> tuple[Ints, Ints, Tensor]:
    """Lists on the host the rows, columns and values of the nonzeros in stacks of tiles.

    Each stack comes with its tiles' index in the census of `weight`.
    """
    places = [np.zeros((2, 0), dtype=np.int64)]
    values = [torch.zeros(0, dtype=weight.dtype, device="cpu")]
    for index, stack in tiles:
        corners = TILE * np.array([weight.census.tile_rows[index], weight.census.tile_cols[index]])
        tile, *inside = (as_words(stack) if marks_zeros else stack).nonzero().T
        places.append(corners[:, tile.cpu().numpy()] + torch.stack(inside).cpu().numpy())
        values.append(stack[tile, *inside].cpu())
    rows, cols = np.concatenate(places, axis=1)
    return rows, cols, torch.cat(values)


def to_dense(weight: Tiled, device: torch.device) -> Tensor:
    """Unpacks a weight into a plain matrix, in the numbering of its census."""
    census = weight.census
    rows, cols = census.shape
    down, across = tiles_along(rows), tiles_along(cols)
    grid = torch.zeros(down, TILE, across, TILE, dtype=weight.dtype, device=device)
    for chunk, tiles in plain_tiles(weight, device):
        tile_rows, tile_cols = chunk.places(census)
        grid[tile_rows, :, tile_cols] = tiles
    matrix = grid.view(down * TILE, across * TILE)
    listed = weight.scattered(device)
    matrix[listed.rows.long(), listed.cols.long()] = listed.values
    return matrix[:rows, :cols].contiguous()


def _on(device: torch.device, index: Ints) -> Tensor:
    return torch.from_numpy(index).to(device)
