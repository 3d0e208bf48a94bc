"""Reads Matrix Market files. scipy does the parsing, once each line is known to mean one thing."""

import io
import re
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from sonic.core.errors import SonicError, warn
from sonic.core.text import decode
from sonic.readers.contents import unpacked
from sonic.readers.sparse_files import listed

_LARGEST_EXACT = 1 << 53
_CELL = re.compile(rb"\S+")
_SIZES = re.compile(rb"^[ \t]*+[^%\s].*", re.MULTILINE)
# Only single characters are possessive here: Python before 3.11.5 mismatches possessive groups.
_WHOLE = rb"[-+]?+\d++"
_REAL = rb"[-+]?+(?:(?:\d++\.?+\d*+|\.\d++)(?:[eE][-+]?+\d++)?|(?i:nan|inf(?:inity)?))"
_LEADING_PLUS = re.compile(rb"(?<=\s)\+")


class _Info(NamedTuple):
    rows: int
    cols: int
    entries: int
    layout: str
    field: str
    symmetry: str


def read_matrix_market(file: Path) -> Tensor:
    """In fp64. It is sparse, unless the file lists every entry as an array."""
    from scipy.io import mminfo, mmread

    content = _content(file)
    if content[:200].lower().split()[1:2] == [b"vector"]:
        raise SonicError(f"{file}: holds a vector. Give a file that holds a matrix.")
    try:
        info = _Info(*mminfo(io.BytesIO(content)))
        _check(file, content, info)
        if not info.rows * info.cols:
            return torch.zeros(info.rows, info.cols, dtype=torch.float64)
        # Fortran and C write signs that scipy refuses.
        is_signed = any(space + b"+" in content for space in (b" ", b"\t", b"\n"))
        matrix: Any = mmread(io.BytesIO(_LEADING_PLUS.sub(b"", content) if is_signed else content))
    except SonicError:
        raise
    except (ValueError, OverflowError) as error:
        cause = str(error).rstrip(".")
        raise SonicError(
            f"{file}: is not a whole Matrix Market file ({cause}). Save or download it again."
        ) from error
    values = _exact_floats(file, content, matrix if info.layout == "array" else matrix.data)
    if info.layout == "array":
        return torch.from_numpy(np.ascontiguousarray(values))
    found = listed(file, matrix.shape, matrix.row, matrix.col, torch.from_numpy(values))
    if info.symmetry != "general" and len(found.values()) < len(values):
        # The entries as written come first, and then their mirror images.
        rows, cols = matrix.row[: info.entries], matrix.col[: info.entries]
        if (rows < cols).any() and (rows > cols).any():
            warn(
                f"{file}: is {info.symmetry}, yet lists entries on both sides of the diagonal, so "
                'each is added to its mirror image. If it lists them all, write "general".'
            )
    return found


def _content(file: Path) -> bytes:
    """With its banner on the first line, where scipy needs it, and all others where they were."""
    content = decode(unpacked(file), file).encode() + b"\n"
    if content[:1].isspace():
        banner, _, rest = (stripped := content.lstrip()).partition(b"\n")
        return banner + b"\n" * (1 + content.count(b"\n", 0, len(content) - len(stripped))) + rest
    return content


def _check(file: Path, content: bytes, info: _Info) -> None:
    if info.field == "complex":
        raise SonicError(f"{file}: holds complex numbers. Save the real part on its own.")
    if info.symmetry != "general" and info.rows != info.cols:
        raise ValueError(f"it is {info.symmetry}, and not square")
    if max(info.rows, info.cols) >> 62 or (info.entries and not info.rows * info.cols):
        raise ValueError(f"it has {info.entries:,} entries in {info.rows:,}×{info.cols:,}")
    sizes = _SIZES.search(content)
    start, entries = sizes.end() if sizes else 0, info.entries
    if info.layout == "array":
        diagonal = -info.rows if info.symmetry == "skew-symmetric" else info.rows
        entries = info.rows * info.cols
        entries = entries if info.symmetry == "general" else (entries + diagonal) // 2
    if 2 * entries > len(content) - start:
        raise ValueError(f"it is too short for the {entries:,} entries that it announces")
    _check_lines(file, content, start, info)
    # scipy counts the values of any other file.
    if info.layout == "array" and info.symmetry != "general":
        found = sum(1 for _ in _CELL.finditer(content, start))
        if found != entries:
            raise ValueError(f"it lists {found:,} values, and its size needs {entries:,}")


def _check_lines(file: Path, content: bytes, start: int, info: _Info) -> None:
    """scipy reads as much of a line as it can: "1,5", "1.5.2", "1 500" and "1D5" all start as 1."""
    cells, wanted = [_WHOLE] * 2, "a row and a column"
    if info.field != "pattern":
        is_whole = "integer" in info.field
        cells = [*cells * (info.layout != "array"), _WHOLE if is_whole else _REAL]
        wanted = "one value" if info.layout == "array" else "a row, a column and a value"
    stray = re.compile(rb"\n(?![ \t]*+(?:" + rb"[ \t]++".join(cells) + rb"[ \t]*+)?\n|\Z)")
    if found := stray.search(content, start):
        at = found.end()
        text = content[at : at + 60].partition(b"\n")[0].decode(errors="replace").strip()
        line = content.count(b"\n", 0, at) + 1
        remedy = "whole numbers, as the first line says"
        remedy = remedy if cells[-1] is _WHOLE else "numbers such as 12, 1.5 or 2e-3"
        raise SonicError(f"{file}:{line}: {text!r} is not numbers for {wanted}. Write {remedy}.")


def _exact_floats(file: Path, content: bytes, values: NDArray[Any]) -> NDArray[np.float64]:
    if values.dtype.kind in "iu" and ((values > _LARGEST_EXACT) | (values < -_LARGEST_EXACT)).any():
        raise SonicError(
            f"{file}: holds integers beyond 2^53, which fp64 would round. Save them as real."
        )
    if np.isinf(values).any() and not re.search(rb"(?i)inf(?:inity)?[ \t]*\n", content):
        raise SonicError(f"{file}: holds values beyond 1.8e308, the largest in fp64. Scale them.")
    return values.astype(np.float64)
