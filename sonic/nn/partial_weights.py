"""Weights that no process holds whole: one in a file, and one that a DTensor shares out."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from sonic.core.census import TileCensus
from sonic.core.dtypes import DType
from sonic.core.errors import SonicError
from sonic.core.files import reading
from sonic.core.pattern import Pattern
from sonic.core.tiles import TILE, tiles_along
from sonic.distributed.agreement import digest
from sonic.distributed.checksum import checksum
from sonic.distributed.groups import is_rank
from sonic.io.matrix_file import MatrixFile
from sonic.kernels.mosaic.census import as_weight, take_census
from sonic.kernels.mosaic.entries import Entries, entries_of
from sonic.nn.dtensors import local_block
from sonic.planner.ir.steps import Span

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor

_BAND_ELEMENTS = 1 << 23
"""About so many elements of a weight are in memory at once while it is read."""

_file_checksums: dict[str, str] = {}
"""The checksum of each matrix that this rank has read from a file to plan, by `file_identity`."""


@dataclass(frozen=True, eq=False)
class LocalBlock:
    """Holds this rank's part of a DTensor, which is indexed as the whole is."""

    shape: tuple[int, int]
    values: Tensor
    rows: Span
    cols: Span

    @classmethod
    def of(cls, weight: "DTensor") -> "LocalBlock":
        values = as_weight(weight.to_local())
        return cls((weight.shape[0], weight.shape[1]), values, *local_block(weight))

    @property
    def dtype(self) -> torch.dtype:
        return self.values.dtype

    @property
    def device(self) -> torch.device:
        return self.values.device

    @property
    def place(self) -> str:
        """Says where this part lies in the whole, as slices."""
        return _text(self.rows, self.cols)

    def __getitem__(self, block: tuple[slice, slice]) -> Tensor:
        rows, cols = (Span(*part.indices(n)[:2]) for part, n in zip(block, self.shape, strict=True))
        if not (rows.length and cols.length):
            return self.values.new_empty(rows.length, cols.length)
        pairs = (rows, self.rows), (cols, self.cols)
        if any(want.start < have.start or want.stop > have.stop for want, have in pairs):
            raise SonicError(
                f"this rank needs {_text(rows, cols)} of the weight, and its part of the DTensor "
                f"is {self.place}. Pass weight.full_tensor()."
            )
        return self.values[tuple(slice(w.start - h.start, w.stop - h.start) for w, h in pairs)]


PartialWeight = MatrixFile | LocalBlock


def census_by_bands(weight: PartialWeight) -> TileCensus:
    """Takes a weight's census, with only a band of its rows in memory at a time."""
    found = []
    across = tiles_along(weight.shape[1])
    # Ranks will compare the file's values when they build, and need not then read it again.
    takes_checksum = isinstance(weight, MatrixFile) and is_rank()
    checksums = []
    for top, band in _bands(weight):
        if takes_checksum:
            checksums.append(checksum(band))
        census = take_census(band)
        places = (census.tile_rows + top // TILE) * across + census.tile_cols
        found.append((places, census.nonzeros, census.fits_two_four))
    if isinstance(weight, MatrixFile) and takes_checksum:
        _file_checksums[file_identity(weight)] = digest(checksums)
    places, nonzeros, fits = map(np.concatenate, zip(*found, strict=True))
    return TileCensus.choosing(weight.shape, places, nonzeros, fits, DType.parse(weight.dtype))


def entries_by_bands(weight: PartialWeight) -> Entries:
    """Lists a weight's nonzeros, with only a band of its rows in memory at a time."""
    found = [(top, entries_of(band)) for top, band in _bands(weight)]
    rows = np.concatenate([entries.pattern.rows + top for top, entries in found])
    cols = np.concatenate([entries.pattern.cols for _, entries in found])
    values = torch.cat([entries.values for _, entries in found])
    return Entries(Pattern(weight.shape, rows, cols), values)


def checksum_by_bands(weight: MatrixFile | Tensor) -> str:
    """Returns a checksum that is the same for a file and for a tensor of the same values."""
    if isinstance(weight, MatrixFile) and file_identity(weight) in _file_checksums:
        return _file_checksums[file_identity(weight)]
    return digest([checksum(band) for _, band in _bands(weight)])


def path_identity(path: Path) -> str:
    """Returns a text that ranks share only if they see one version of one file there."""
    with reading(path, "Give a file that every rank can read."):
        status = path.stat()
    return digest((status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns))


def file_identity(weight: MatrixFile) -> str:
    """Returns a text that ranks share only if they have opened one matrix of one such file."""
    return digest((weight.name, weight.offset, weight.stamp, path_identity(weight.path)))


def _bands(weight: PartialWeight | Tensor) -> Iterator[tuple[int, Tensor]]:
    """Yields whole rows of tiles, each with the number of its first row."""
    rows, cols = weight.shape
    height = max(1, _BAND_ELEMENTS // TILE // max(cols, 1)) * TILE
    for top in range(0, max(rows, 1), height):
        yield top, weight[top : top + height, :]


def _text(rows: Span, cols: Span) -> str:
    return f"[{rows.start}:{rows.stop}, {cols.start}:{cols.stop}]"
