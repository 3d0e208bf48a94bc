"""Reads .npy files, and the .npz archives of numpy and of scipy.sparse."""

import math
import tokenize
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch
from numpy.lib import format as npy
from numpy.typing import NDArray
from torch import Tensor

from sonic.core.errors import SonicError
from sonic.core.formatting import counted
from sonic.io.file_checks import check_archive
from sonic.io.sparse_files import coo_tensor
from sonic.io.tensor_names import check_needs_no_scales, choose_matrix

# numpy parses a header as Python, and scipy takes whatever arrays it finds for a matrix's.
_BAD_ARRAY = (ValueError, TypeError, EOFError, OverflowError, SyntaxError, tokenize.TokenError)
_BAD_ARCHIVE = (zipfile.BadZipFile, zlib.error, RuntimeError, LookupError, AttributeError)


def read_npy(file: Path, name: str | None) -> Tensor:
    """Reads the matrix that numpy.save wrote."""
    try:
        with file.open("rb") as opened:
            choose_matrix(file, name, {"": _checked_shape(opened, file.stat().st_size)})
            opened.seek(0)
            return as_tensor(npy.read_array(opened, allow_pickle=False))
    except SonicError:
        raise
    except _BAD_ARRAY as error:
        raise SonicError(
            f"{file}: is not a .npy file of numbers ({error}). Save it with numpy.save."
        ) from error


def read_npz(file: Path, name: str | None) -> Tensor:
    """Reads one of the named arrays of numpy.savez, or the matrix of scipy.sparse.save_npz."""
    with opened_npz(file, "Save it with numpy.savez or scipy.sparse.save_npz.") as arrays:
        if {"format", "shape", "data"} <= set(arrays.shapes):
            return _read_scipy(file, name)
        key = choose_matrix(file, name, arrays.shapes)
        matrix = as_tensor(arrays.read(key))
        check_needs_no_scales(file, name, key, arrays.shapes, matrix.dtype)
        return matrix


class NpzArrays:
    """The arrays of an open .npz file, which are read one at a time and never unpickled."""

    def __init__(self, archive: zipfile.ZipFile) -> None:
        self._archive = archive
        self.shapes: dict[str, tuple[int, ...]] = {}
        for member in archive.infolist():
            if member.filename.endswith(".npy"):
                with archive.open(member) as opened:
                    key = member.filename.removesuffix(".npy")
                    self.shapes[key] = _checked_shape(opened, member.file_size)

    def read(self, key: str) -> NDArray[Any]:
        with self._archive.open(f"{key}.npy") as opened:
            return npy.read_array(opened, allow_pickle=False)


@contextmanager
def opened_npz(file: Path, remedy: str) -> Iterator[NpzArrays]:
    """Opens an archive. Any damage that is met while it is open gives a `SonicError`."""
    try:
        with zipfile.ZipFile(file) as archive:
            check_archive(file, archive)
            yield NpzArrays(archive)
    except SonicError:
        raise
    except (*_BAD_ARRAY, *_BAD_ARCHIVE, ZeroDivisionError) as error:
        raise SonicError(
            f"{file}: is not a whole .npz file of numbers ({error}). {remedy}"
        ) from error


def _read_scipy(file: Path, name: str | None) -> Tensor:
    from scipy.sparse import load_npz

    matrix: Any = load_npz(file)
    choose_matrix(file, name, {"": matrix.shape})
    return from_scipy(file, matrix)


def from_scipy(file: Path, matrix: Any) -> Tensor:
    """Converts a sparse matrix that scipy has read from a file, and has not yet checked."""
    if hasattr(matrix, "check_format"):
        # scipy skips its own check of the pointers if the last is 0, and then writes by them.
        if (np.diff(matrix.indptr) < 0).any():
            raise ValueError("its pointers do not rise")
        matrix.check_format()
    if matrix.format == "dia":
        return _from_diagonals(file, matrix)
    matrix = matrix.tocoo()
    return coo_tensor(file, matrix.shape, matrix.row, matrix.col, as_tensor(matrix.data))


def _from_diagonals(file: Path, matrix: Any) -> Tensor:
    """Converts a matrix in scipy's DIA format.

    scipy's own conversion takes memory for each row that the file claims to have.
    """
    diagonals, cols = np.nonzero(matrix.data[:, : matrix.shape[1]])
    rows = cols - matrix.offsets[diagonals]
    inside = (rows >= 0) & (rows < matrix.shape[0])
    values = as_tensor(matrix.data[diagonals, cols][inside])
    return coo_tensor(file, matrix.shape, rows[inside], cols[inside], values)


def _checked_shape(opened: IO[bytes], nbytes: int) -> tuple[int, ...]:
    """Reads the shape in an array's header, and checks it against the file's size of `nbytes`.
    numpy allocates all that a header announces before it reads any.
    """
    is_first = npy.read_magic(opened) == (1, 0)
    shape, _, dtype = (npy.read_array_header_1_0 if is_first else npy.read_array_header_2_0)(opened)
    if dtype.hasobject:
        return shape
    room = nbytes - opened.tell()
    needed = math.prod(shape) * max(dtype.itemsize, 1)
    if not 0 <= needed <= room:
        raise ValueError(f"it is too short for the shape {shape} that it announces")
    surplus = room - needed
    if surplus:
        raise ValueError(
            f"it has {counted(surplus, 'byte')} more than its shape {shape} takes, as after a "
            "transfer in text mode or a second save to one file"
        )
    return shape


def as_tensor(array: NDArray[Any]) -> Tensor:
    """Wraps an array, which is copied only if it is not native, contiguous and writable."""
    return torch.from_numpy(np.require(array, array.dtype.newbyteorder("="), ["C", "W"]))
