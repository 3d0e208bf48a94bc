"""A weight as a list of its nonzeros, and conversions from and to the sparse types of libraries."""

import contextlib
import sys
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sonic.core.census import Ints, TileCensus
from sonic.core.dtypes import DType
from sonic.core.errors import SonicError
from sonic.core.pattern import Orders, Pattern, places
from sonic.core.tiles import TILE, Format, tiles_along
from sonic.kernels.formats import FORMATS
from sonic.kernels.formats.interface import Packed
from sonic.kernels.formats.scattered import Scattered
from sonic.kernels.formats.zeros import as_words, marked, unmarked
from sonic.kernels.mosaic.census import as_weight
from sonic.kernels.mosaic.sorted_pattern import (
    SortedPattern,
    argsort,
    sorted_entries,
    tensors_of,
    tile_places,
)
from sonic.kernels.mosaic.tiled import Chunk, Tiled, chunk_ranges, list_tiles, plain_tiles

_CPU = torch.device("cpu")
_WORKING_BYTES = 128
"""Sorting and packing an entry takes at most so much memory for a while."""


@dataclass(frozen=True, eq=False)
class Entries:
    """Holds a weight in COO form. Its tiles are filled in as they are asked for.

    An entry may be a stored zero, which counts as a nonzero and is marked in the tiles.
    """

    pattern: Pattern
    values: Tensor
    """There is one value for each entry of the pattern, on the same device."""
    device: torch.device = _CPU
    """This is the device on which the caller had the weight."""
    given: TileCensus | None = None
    """This is the census, if it is already known or has other formats than the best."""
    quantization = None

    @property
    def shape(self) -> tuple[int, int]:
        return self.pattern.shape

    @property
    def dtype(self) -> torch.dtype:
        return self.values.dtype

    @cached_property
    def census(self) -> TileCensus:
        return self.given or self.pattern.census(DType.parse(self.dtype))

    def chunks(self, device: torch.device) -> Iterator[Chunk]:
        kept = self.census.unscattered
        if not len(kept):
            return
        census = self.census.among(kept)
        ranges = list(chunk_ranges(census, device))
        # Each tile gets a slot, in the order in which the chunks hold them.
        slots = torch.from_numpy(places(np.concatenate([index for _, index in ranges])))
        numbers, in_tiles = self._tile_numbers()
        rows, cols = (one[in_tiles] % TILE for one in tensors_of(self.pattern))
        spots = (slots.to(numbers.device)[numbers[in_tiles]] * TILE + rows) * TILE + cols
        order = argsort(spots)
        spots, values = spots[order], marked(self.values[in_tiles][order])
        first = start = 0
        for format, index in ranges:
            own = slice(start, start + int(census.nonzeros[index].sum()))
            tiles = torch.zeros(len(index), TILE, TILE, dtype=self.dtype, device=device)
            tiles.view(-1)[spots[own].to(device) - first * TILE**2] = values[own].to(device)
            words = FORMATS[format].pack(as_words(tiles))
            yield Chunk(format, kept[index], Packed(words.pattern, words.values.view(self.dtype)))
            first += len(index)
            start = own.stop

    def scattered(self, device: torch.device) -> Scattered:
        if not self.census.has(Format.SCATTERED):
            return Scattered.none(self.dtype, device)
        rows, cols = tensors_of(self.pattern)
        values = self.values
        if len(self.census.unscattered):
            mine = ~self._tile_numbers()[1]
            rows, cols, values = rows[mine], cols[mine], values[mine]
        if isinstance(self.pattern, SortedPattern):
            return Scattered(rows, cols, marked(values)).to(device, copy=True)
        return Scattered.of(self.shape, rows.numpy(), cols.numpy(), marked(values)).to(device)

    def on_host(self) -> "Entries":
        """Gives the same entries, of which nothing is kept on a GPU."""
        if not isinstance(self.pattern, SortedPattern):
            return self
        pattern = Pattern(self.shape, self.pattern.rows, self.pattern.cols)
        given = vars(self).get("census", self.given)
        return Entries(pattern, self.values.cpu(), self.device, given)

    def reordered(self, orders: Orders) -> "Entries":
        return Entries(self.pattern.reordered(*orders), self.values.cpu(), self.device)

    def to_sparse(self) -> Tensor:
        indices = torch.from_numpy(np.array([self.pattern.rows, self.pattern.cols]))
        return coo(indices, self.values.cpu(), self.shape)

    def among(self, rows: Ints, cols: Ints) -> "Entries":
        """Selects `weight[rows][:, cols]`, for indices without repeats."""
        new_rows = _renumbered(self.pattern.rows, rows, self.shape[0])
        new_cols = _renumbered(self.pattern.cols, cols, self.shape[1])
        kept = (new_rows >= 0) & (new_cols >= 0)
        pattern = Pattern((len(rows), len(cols)), new_rows[kept], new_cols[kept])
        return Entries(pattern, self.values.cpu()[torch.from_numpy(kept)], self.device)

    def within(self, pattern: Pattern) -> "Entries":
        """Adds stored zeros to fill `pattern`, unless some entry lies outside it."""
        _, spots, own = np.intersect1d(pattern.keys(), self.pattern.keys(), True, True)
        if len(own) < len(self.values):
            return self
        values = torch.zeros(len(pattern.rows), dtype=self.dtype, device=_CPU)
        values[torch.from_numpy(spots)] = self.values.cpu()[torch.from_numpy(own)]
        return Entries(pattern, values, self.device)

    def _tile_numbers(self) -> tuple[Tensor, Tensor]:
        """Numbers each entry's tile among those not scattered, and flags the entries in those."""
        census = self.census.among(self.census.unscattered)
        tiles = tile_places(self.shape, *tensors_of(self.pattern))
        listed = census.tile_rows * tiles_along(self.shape[1]) + census.tile_cols
        wanted = torch.from_numpy(listed).to(tiles)
        numbers = torch.searchsorted(wanted, tiles).clamp_(max=len(wanted) - 1)
        return numbers, wanted[numbers] == tiles


def _renumbered(indices: Ints, wanted: Ints, length: int) -> Ints:
    """Gives the place of each index among those that are `wanted`, or -1 if it is not."""
    found = np.full(length, -1)
    found[wanted] = np.arange(len(wanted))
    return found[indices]


def is_nearly_empty(census: TileCensus) -> bool:
    """Says whether filling in the zeros would take far more memory than a list does."""
    return census.shape[0] * census.shape[1] > 32 * census.total


def as_matrix(weight: object, *, stays: bool = False) -> Tensor | Entries:
    """Checks a weight, dense or sparse. Repeated entries are summed, and stored zeros are kept.

    A sparse one is listed on the host, unless it `stays` and its device has room to work in.
    """
    # Only a caller who has imported scipy can hold one of its matrices.
    scipy = sys.modules.get("scipy.sparse")
    if scipy and scipy.issparse(weight):
        weight = _from_scipy(scipy.coo_array(weight))
    if not isinstance(weight, Tensor) or weight.layout == torch.strided:
        return as_weight(weight)
    if weight.ndim != 2 or weight.dense_dim():
        raise SonicError(
            f"the weight has shape {tuple(weight.shape)} with {weight.dense_dim()} dense "
            "dimensions, and must be a matrix that is sparse in both. Pass weight.to_dense()."
        )
    DType.parse(weight.dtype)
    if weight.is_meta:
        raise SonicError("the weight is on the meta device and has no values. Load it.")
    pattern, values = sorted_entries(
        weight.detach() if stays and _has_room(weight) else weight.detach().cpu()
    )
    entries = Entries(pattern, unmarked(values), weight.device)
    return entries if stays else entries.on_host()


def _has_room(weight: Tensor) -> bool:
    if not weight.is_cuda:
        return False
    device = weight.device
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    values = weight._values() if weight.is_sparse else weight.values()
    return values.numel() * _WORKING_BYTES < torch.cuda.mem_get_info(device)[0] + cached


def entries_of(weight: Tensor | Tiled, marks_zeros: bool = False) -> Entries:
    """Lists the nonzeros of any form of a weight, in the numbering of its census.

    If it `marks_zeros`, each -0.0 in it is listed too, as a stored zero.
    """
    if isinstance(weight, Entries):
        return weight.on_host()
    if isinstance(weight, Tensor):
        rows, cols = (as_words(weight) if marks_zeros else weight).nonzero().T
        pattern = Pattern((len(weight), weight.shape[1]), rows.cpu().numpy(), cols.cpu().numpy())
        return Entries(pattern, unmarked(weight[rows, cols].cpu()))
    tiles = ((chunk.index, values) for chunk, values in plain_tiles(weight, _CPU))
    rows_in_tiles, cols_in_tiles, values = list_tiles(weight, tiles, marks_zeros)
    listed = weight.scattered(_CPU)
    all_rows = np.concatenate([rows_in_tiles, listed.rows.numpy()])
    all_cols = np.concatenate([cols_in_tiles, listed.cols.numpy()])
    pattern = Pattern(weight.census.shape, all_rows, all_cols)
    return Entries(pattern, unmarked(torch.cat([values, listed.values])))


def _from_scipy(matrix: Any) -> Tensor:
    if matrix.ndim != 2:
        raise SonicError(f"the weight has shape {matrix.shape}. Reshape it to [out, in].")
    if matrix.dtype.kind in "biu":
        raise SonicError(f"the weight holds {matrix.dtype}. Pass weight.astype(numpy.float32).")
    values = np.require(matrix.data, DType.parse(matrix.dtype.name).torch_name, ["C", "W"])
    indices = torch.from_numpy(np.array([matrix.row, matrix.col], dtype=np.int64))
    return coo(indices, torch.from_numpy(values), matrix.shape)


def coo(indices: Tensor, values: Tensor, shape: tuple[int, int]) -> Tensor:
    """Builds a torch COO tensor from indices that are known to be sound."""
    with quietly():
        return torch.sparse_coo_tensor(
            indices, values, shape, check_invariants=False, device=values.device
        )


def csr(starts: Tensor, cols: Tensor, values: Tensor, shape: tuple[int, int]) -> Tensor:
    """Builds a torch CSR tensor from indices that are known to be sound."""
    with quietly():
        return torch.sparse_csr_tensor(
            starts, cols, values, shape, check_invariants=False, device=values.device
        )


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """Hides torch's warnings about sparse tensors, which Sonic's caller can do nothing about."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Sparse (invariant checks|... tensor support)")
        yield
