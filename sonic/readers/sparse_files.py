"""Text formats for sparse matrices: Matrix Market, and the .smtx of Google's DLMC."""

import bz2
import codecs
import gzip
import io
import re
import zlib
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from sonic.core.errors import SonicError, warn
from sonic.kernels.sparse_tensors import quietly

_LARGEST_EXACT = 1 << 53
_HEADER = re.compile(rb"(?:[ \t\r]*(?:%[^\n]*)?\n)*")
# scipy reads as much of a number as it can, so "1,5" and Fortran's "1D5" would both become 1.
_NO_NUMBER = re.compile(rb"[^-+.\deE\s]+")
_NO_WHOLE_NUMBER = re.compile(rb"[^-+\d\s]+")
_SPECIALS = (b"nan", b"inf", b"infinity")


def read_matrix_market(file: Path) -> Tensor:
    """In fp64. It is sparse, unless the file lists every entry as an array."""
    from scipy.io import mminfo, mmread

    content = _content(file)
    banner = content.partition(b"\n")[0].lower().split()
    if len(banner) > 1 and banner[1] == b"vector":
        raise SonicError(f"{file}: holds a vector. Give a file that holds a matrix.")
    try:
        rows, cols, entries, layout, field, symmetry = mminfo(io.BytesIO(content))
        if field == "complex":
            raise SonicError(f"{file}: holds complex numbers. Save the real part on its own.")
        if symmetry != "general" and rows != cols:
            raise ValueError(f"it is {symmetry}, and not square")
        # Each takes two bytes or more, and a symmetric array lists about half of its entries.
        if entries > len(content):
            raise ValueError(f"it is too short for the {entries:,} entries that it announces")
        _check_numbers(file, content, _NO_WHOLE_NUMBER if "integer" in field else _NO_NUMBER)
        if not rows * cols:
            return torch.zeros(rows, cols, dtype=torch.float64)
        matrix: Any = mmread(io.BytesIO(content))
    except SonicError:
        raise
    except (ValueError, OverflowError) as error:
        cause = str(error).rstrip(".")
        raise SonicError(
            f"{file}: is not a whole Matrix Market file ({cause}). Save or download it again."
        ) from error
    values = _exact_floats(file, matrix if layout == "array" else matrix.data)
    if layout == "array":
        return torch.from_numpy(np.ascontiguousarray(values))
    return listed(matrix.shape, matrix.row, matrix.col, torch.from_numpy(values))


def read_smtx(file: Path) -> Tensor:
    """Three lines: rows, columns and nonzeros; where each row starts; the columns."""
    form = 'Write "rows, columns, nonzeros", then the rows\' pointers, then the columns.'
    lines = [line for line in _content(file).replace(b",", b" ").splitlines() if line.strip()]
    try:
        sizes, pointers, cols = (np.array(line.split(), np.int64) for line in [*lines, b""][:3])
        height, width, count = sizes.tolist()
    except (ValueError, OverflowError) as error:
        raise SonicError(f"{file}: is not three lines of whole numbers. {form}") from error
    lengths = np.diff(pointers)
    faults = {
        "has more than three lines": len(lines) > 3,
        f"has {len(pointers):,} pointers for {height:,} rows": len(pointers) != height + 1,
        f"lists {len(cols):,} of its {count:,} nonzeros": len(cols) != count,
        "has pointers that do not rise from 0 to its nonzeros": (
            pointers[0] or pointers[-1] != count or (lengths < 0).any()
        ),
        f"has a column outside 0 to {width - 1}": width < 0 or ((cols < 0) | (cols >= width)).any(),
    }
    if fault := next((fault for fault, holds in faults.items() if holds), None):
        raise SonicError(f"{file}: {fault}. {form}")
    warn(f"{file}: an .smtx file has no values, so every nonzero is 1.")
    matrix = listed((height, width), np.repeat(np.arange(height), lengths), cols, torch.ones(count))
    matrix.values().fill_(1)
    return matrix


def listed(
    shape: tuple[int, int], rows: NDArray[Any], cols: NDArray[Any], values: Tensor
) -> Tensor:
    """A sparse tensor in which repeated entries are summed."""
    places = torch.from_numpy(np.array([rows, cols], dtype=np.int64))
    try:
        with quietly():
            return torch.sparse_coo_tensor(places, values, shape, check_invariants=True).coalesce()
    except RuntimeError as error:
        raise SonicError(f"a sparse matrix of shape {shape} cannot be made: {error}.") from error


def _content(file: Path) -> bytes:
    """Unpacked if it is compressed, whatever its name says, and with plain line ends."""
    content = file.read_bytes()
    try:
        if content.startswith(b"\x1f\x8b"):
            content = gzip.decompress(content)
        elif content.startswith(b"BZh"):
            content = bz2.decompress(content)
        if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            content = content.decode("utf-16").encode()
    except (OSError, EOFError, ValueError, zlib.error) as error:
        raise SonicError(f"{file}: is damaged ({error}). Save or download it again.") from error
    content = content.removeprefix(codecs.BOM_UTF8).replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    return content.lstrip() + b"\n"


def _check_numbers(file: Path, content: bytes, stray: re.Pattern[bytes]) -> None:
    header = _HEADER.match(content)
    for found in stray.finditer(content, header.end() if header else 0):
        if stray is _NO_WHOLE_NUMBER or found[0].lower() not in _SPECIALS:
            start = content.rfind(b"\n", 0, found.start()) + 1
            text = content[start : start + 60].partition(b"\n")[0].decode(errors="replace")
            line = content.count(b"\n", 0, start) + 1
            wanted = "whole numbers, as the first line says"
            wanted = wanted if stray is _NO_WHOLE_NUMBER else "numbers such as 12, 1.5 or 2e-3"
            raise SonicError(
                f"{file}:{line}: {text.strip()!r} is not numbers alone. Write {wanted}."
            )


def _exact_floats(file: Path, values: NDArray[Any]) -> NDArray[np.float64]:
    if values.dtype.kind in "iu" and ((values > _LARGEST_EXACT) | (values < -_LARGEST_EXACT)).any():
        raise SonicError(
            f"{file}: holds integers beyond 2^53, which fp64 would round. Save them as real."
        )
    return values.astype(np.float64)
