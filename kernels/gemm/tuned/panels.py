"""Lays a weight out byte for byte as the tuned kernels read it from shared memory.

Tiles follow each other in row-major order, so loading is a plain copy, whatever the batch size.
A panel is 128 rows of 32 values, 8 KiB, with the 64-byte swizzle applied. A dense tile is two
halves of 64 columns, each two panels; a 2:4 half is one panel and 1 KiB of positions. A bitmap
tile is laid out by `stripes.py` or by `compact.py`.

A tile's pattern lies beside its values, so that one bulk copy fetches both. Where each word goes
depends on the pattern alone, so new values can be written in place.
"""

import functools
from collections.abc import Iterator
from types import ModuleType

import numpy as np
import torch
from torch import Tensor

from sonic.core.census import Flags, Ints
from sonic.core.dtypes import DType
from sonic.core.tiles import FULLEST_COMPACT, TILE, Format
from sonic.kernels.formats import bitmap
from sonic.kernels.formats.interface import Packed
from sonic.kernels.formats.scattered import Scattered
from sonic.kernels.gemm.tuned import compact, stripes
from sonic.kernels.gemm.tuned.configs import LINE_BYTES, LINE_WORDS, most_bitmap_bytes
from sonic.kernels.mosaic.quantization import Quantization
from sonic.kernels.mosaic.tiled import Chunk, Tiled, chunk_ranges

_WORD_BYTES = 2
"""The layout moves 16-bit words, each of which is one value or a part of a pattern."""


class TileStream:
    """Keeps a weight without scattered tiles as one `stream` of tiles of so many `lines`."""

    quantization: Quantization | None = None

    def __init__(
        self, weight: Tiled, lines: Ints, device: torch.device, order: Ints | None = None
    ) -> None:
        """Makes room for the tiles. `order` lists them as they lie, if not as the census does."""
        self.census = weight.census
        self.dtype = weight.dtype
        self.lines = lines
        self.is_compact: Flags = np.zeros(len(lines), dtype=bool)
        """This marks the bitmap tiles that are laid out as compact ones."""
        stored = slice(None) if order is None else order
        self.offsets = np.empty_like(lines)
        self.offsets[stored] = lines[stored].cumsum() - lines[stored]
        self.stream = torch.empty(int(lines.sum()), LINE_WORDS, dtype=torch.int16, device=device)
        self.arguments = {"panels": self.stream}
        """These are all the weight's tensors on the device, by their names in the kernel."""

    def put(self, index: Ints, words: Tensor) -> None:
        """Writes the tiles at this index of the census."""
        self.stream[self._line_numbers(index)] = words.view(-1, LINE_WORDS)

    def take(self, index: Ints) -> Tensor:
        """Copies the lines of the tiles at this index of the census."""
        return self.stream[self._line_numbers(index)]

    def scattered(self, device: torch.device) -> Scattered:
        return Scattered.none(self.dtype, device)

    def _line_numbers(self, index: Ints) -> Tensor:
        counts = self.lines[index]
        shifts = np.repeat(self.offsets[index] - counts.cumsum() + counts, counts)
        return torch.from_numpy(shifts + np.arange(len(shifts))).to(self.stream.device)


class Panels(TileStream):
    """Lays out a weight of 16-bit values."""

    def __init__(self, weight: Tiled, device: torch.device, *, compacts: bool = False) -> None:
        """Lays out all the tiles. If it `compacts`, the sparsest bitmaps become compact tiles."""
        census = weight.census
        dtype = DType.parse(weight.dtype)
        lines = np.array([f.tile_bytes(dtype) // LINE_BYTES for f in Format])[census.formats]
        is_compact = np.zeros(len(lines), dtype=bool)
        if census.has(Format.BITMAP):
            # A bitmap's size depends on its pattern. A second pass saves holding a second copy.
            for chunk in weight.chunks(device):
                if chunk.format is Format.BITMAP:
                    sizes = _size_bitmaps(chunk, census.nonzeros[chunk.index], compacts)
                    lines[chunk.index], is_compact[chunk.index] = sizes
        super().__init__(weight, lines, device)
        self.is_compact = is_compact
        for chunk in weight.chunks(device):
            self.write(chunk)

    def write(self, chunk: Chunk) -> None:
        """Writes tiles in place. They must have the formats and patterns that they had."""
        if chunk.format is Format.BITMAP:
            self._write_bitmaps(chunk.index, chunk.packed)
        else:
            arrays = (chunk.packed.values, *chunk.packed.pattern.values())
            words = torch.cat([array.flatten(1).view(torch.int16) for array in arrays], 1)
            self.put(chunk.index, words[:, _word_order(chunk.format).to(words.device)])

    def chunks(self, device: torch.device) -> Iterator[Chunk]:
        for format, index in chunk_ranges(self.census, device):
            if format is Format.BITMAP:
                packed = self._read_bitmaps(index, device)
            else:
                packed = _read_panels(self.take(index).to(device).view(len(index), -1), format)
            yield Chunk(format, index, Packed(packed.pattern, packed.values.view(self.dtype)))

    def _write_bitmaps(self, index: Ints, packed: Packed) -> None:
        is_stored = bitmap.unpack_bits(packed.pattern["mask"])
        words = bitmap.unpack(packed).view(torch.int16)
        for layout, picked, is_used in self._by_layout(index, words.device):
            laid = layout.lay_out(words[picked], is_stored[picked], is_used.shape[1])
            self.put(index[picked], laid.view(*is_used.shape, LINE_WORDS)[is_used])

    def _read_bitmaps(self, index: Ints, device: torch.device) -> Packed:
        """Turns laid-out bitmap tiles back into packed ones, whose values are raw words."""
        words = torch.empty(len(index), TILE, TILE, dtype=torch.int16, device=device)
        is_stored = torch.empty_like(words, dtype=torch.bool)
        for layout, picked, is_used in self._by_layout(index, device):
            laid = words.new_zeros(*is_used.shape, LINE_WORDS)
            laid[is_used] = self.take(index[picked]).to(device)
            words[picked], is_stored[picked] = layout.read(laid.flatten(1))
        return Packed({"mask": bitmap.pack_bits(is_stored)}, words.masked_select(is_stored))

    def _by_layout(
        self, index: Ints, device: torch.device
    ) -> Iterator[tuple[ModuleType, Ints, Tensor]]:
        """Yields each layout, which of these bitmap tiles have it, and their lines in use."""
        for layout in (stripes, compact):
            picked = np.flatnonzero(self.is_compact[index] == (layout is compact))
            if len(picked):
                lines = self.lines[index[picked], None]
                yield layout, picked, torch.from_numpy(np.arange(lines.max()) < lines).to(device)


def swizzled_panels(places: Ints, piece: int) -> Ints:
    """Puts a tile's row-major `places` in the order of its panels. `piece` of them fill 16 bytes.

    A warp's thread accumulates rows g and g + 8 of each of two 64-row products. Rows are dealt out
    so that those four are neighbours in the output, and can be stored as one vector.
    """
    # The axes are warp, g, product, +8, panel, 16-byte piece, value.
    split = places.reshape(4, 8, 2, 2, -1, 4, piece)
    panels = split.transpose(4, 2, 0, 3, 1, 5, 6).reshape(-1, TILE, 4, piece)
    row = np.arange(TILE)[:, None]
    return panels[:, row, np.arange(4) ^ (row >> 1 & 3)]


def _read_panels(laid: Tensor, format: Format) -> Packed:
    """Turns laid-out dense or 2:4 tiles back into packed ones, whose values are raw words."""
    words = laid[:, _word_order(format).argsort().to(laid.device)]
    if format is Format.DENSE:
        return Packed({}, words.view(-1, TILE, TILE))
    values, positions = words.unflatten(1, (-1, TILE // 16)).split([1024, TILE], 1)
    return Packed({"positions": positions.view(torch.uint8)}, values.reshape(-1, TILE, TILE // 2))


@functools.cache
def _word_order(format: Format) -> Tensor:
    """Gives, for each word of a laid-out tile, its place in the tile's values and then pattern."""
    words = np.arange(format.tile_bytes(DType.FP16) // _WORD_BYTES)
    kept = TILE * TILE if format is Format.DENSE else TILE * TILE // 2
    halves = swizzled_panels(words[:kept], 16 // _WORD_BYTES).reshape(2, -1)
    if format is Format.TWO_FOUR:
        # Thread q of a quad gives the positions in columns 16q to 16q + 15 of its two rows.
        # The axes are warp, g, product, +8, half, q.
        positions = words[kept:].reshape(4, 8, 2, 2, 2, 4).transpose(4, 0, 1, 5, 2, 3)
        halves = np.concatenate((halves, positions.reshape(2, -1)), axis=1)
    return torch.from_numpy(halves.ravel())


def _size_bitmaps(chunk: Chunk, nonzeros: Ints, compacts: bool) -> tuple[Ints, Flags]:
    """Gives the lines of a chunk's tiles, and marks those that are to be compact."""
    is_stored = bitmap.unpack_bits(chunk.packed.pattern["mask"])
    lines = np.zeros_like(nonzeros)
    is_compact = compacts & (nonzeros <= FULLEST_COMPACT)
    if is_compact.any():
        lines, rounds = (size.cpu().numpy() for size in compact.count_lines(is_stored))
        fits = lines * LINE_BYTES <= most_bitmap_bytes(nonzeros, compacts)
        is_compact &= fits & (rounds <= compact.MOST_ROUNDS)
    if not is_compact.all():
        lines = np.where(is_compact, lines, stripes.count_lines(is_stored).cpu().numpy())
    return lines, is_compact
