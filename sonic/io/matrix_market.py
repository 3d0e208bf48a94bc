"""Reads Matrix Market files. scipy parses them, once each line is known to be unambiguous."""

import io
import re
from decimal import Decimal
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from sonic.core.errors import SonicError
from sonic.core.text import MIB, plain_utf8
from sonic.io.sparse_files import coo_tensor, with_mirrors

BANNER = re.compile(rb"%+ ?Matrix ?Market\b", re.IGNORECASE)
"""Matches the start of a file. A program that writes it with printf often loses or gains a %."""

_SYNONYMS = {
    **dict.fromkeys([b"double", b"float", b"single", b"float32", b"float64"], b"real"),
    **dict.fromkeys([b"int", b"long", b"int32", b"int64"], b"integer"),
    **dict.fromkeys([b"unsymmetric", b"asymmetric", b"nonsymmetric"], b"general"),
    **dict.fromkeys([b"skew", b"skewsymmetric", b"skew_symmetric"], b"skew-symmetric"),
    b"sparse": b"coordinate",
    b"dense": b"array",
}
"""The standard's word for each of those that programs write in a banner."""
_LARGEST_EXACT = 1 << 53
"""fp64 holds every integer up to this one exactly."""
_MOST_DIGITS = 19
"""The largest 64-bit integer has this many digits."""
_CELL = re.compile(rb"\S+")
_SIZES = re.compile(rb"^[ \t]*+[^%\s].*", re.MULTILINE)
"""Matches the first line that is no comment, which gives the matrix's sizes."""
# Only single characters are possessive here: Python before 3.11.5 mismatches possessive groups.
_WHOLE = rb"[-+]?+\d++"
_REAL = rb"[-+]?+(?:(?:\d++\.?+\d*+|\.\d++)(?:[eE][-+]?+\d++)?|(?i:nan|inf(?:inity)?))"
_DECIMAL = re.compile(rb"[-+]?+\d++\.?+\d*+(?:[eE][-+]?+\d{1,3})?")
_LEADING_PLUS = re.compile(rb"\+(?<=\s\+)")
"""Matches a sign that Fortran and C write and scipy refuses. A literal comes first for speed."""
_DIGITS_TO_ZERO = bytes.maketrans(b"123456789", b"000000000")


class _Info(NamedTuple):
    """What `scipy.io.mminfo` finds in a file's banner and line of sizes."""

    rows: int
    cols: int
    entries: int
    layout: str
    field: str
    symmetry: str


def read_matrix_market(file: Path, content: bytes) -> Tensor:
    """Reads a matrix in fp64. It is sparse, unless the file has the array layout."""
    from scipy.io import mminfo, mmread

    content = _as_scipy_reads(file, content)
    if content[:200].lower().split()[1:2] == [b"vector"]:
        raise SonicError(f"{file}: holds a vector. Give a file that holds a matrix.")
    try:
        info = _Info(*mminfo(io.BytesIO(content)))
        _check_sizes(file, content, info)
        content, forms = _checked_lines(file, content, info)
        _check_count(content, info)
        if not info.rows * info.cols:
            return torch.zeros(info.rows, info.cols, dtype=torch.float64, device="cpu")
        if _LEADING_PLUS.search(forms):
            content = _LEADING_PLUS.sub(b"", content)
        if info.layout != "array" and info.symmetry != "general":
            # scipy would mirror even the entries whose images are listed.
            content = content.replace(info.symmetry.encode(), b"general", 1)
        matrix: Any = mmread(io.BytesIO(content))
    except SonicError:
        raise
    except (ValueError, OverflowError) as error:
        cause = str(error).rstrip(".")
        raise SonicError(
            f"{file}: is not a whole Matrix Market file ({cause}). Save or download it again."
        ) from error
    values = _exact_floats(file, forms, matrix if info.layout == "array" else matrix.data)
    if info.layout == "array":
        return torch.from_numpy(np.ascontiguousarray(values))
    rows, cols = matrix.row, matrix.col
    if info.symmetry != "general":
        sign = -1 if info.symmetry == "skew-symmetric" else 1
        remedy = 'write "general" in the first line'
        rows, cols, values = with_mirrors(file, rows, cols, values, sign=sign, remedy=remedy)
    return coo_tensor(file, matrix.shape, rows, cols, torch.from_numpy(values))


def _as_scipy_reads(file: Path, content: bytes) -> bytes:
    """Returns a file as UTF-8, with the standard's banner on its first line, and plain sizes.

    All other lines keep their numbers.
    """
    content = plain_utf8(content, file)
    offset = _entries_offset(content)
    header = _SIZES.sub(_with_plain_integers, content[:offset])
    stripped = header.lstrip()
    banner, _, rest = stripped.partition(b"\n")
    if start := BANNER.match(banner):
        words = [_SYNONYMS.get(word, word) for word in banner[start.end() :].lower().split()]
        banner = b" ".join([b"%%MatrixMarket", *words, *[b"general"] * (len(words) == 3)])
    breaks = b"\n" * (1 + header.count(b"\n", 0, len(header) - len(stripped)))
    header = banner + breaks + rest
    if header == content[:offset] and content.endswith(b"\n"):
        return content
    return b"".join([header, memoryview(content)[offset:], b"\n"])


def _check_sizes(file: Path, content: bytes, info: _Info) -> None:
    """Refuses a banner or sizes that cannot be right, before scipy allocates for them."""
    if info.field == "complex":
        raise SonicError(f"{file}: holds complex numbers. Save the real part on its own.")
    if info.symmetry != "general" and info.rows != info.cols:
        raise ValueError(f"it is {info.symmetry}, and not square")
    if max(info.rows, info.cols) >> 62 or (info.entries and not info.rows * info.cols):
        raise ValueError(f"it has {info.entries:,} entries in {info.rows:,}×{info.cols:,}")
    entries = _expected_entries(info)
    if 2 * entries > len(content) - _entries_offset(content):
        raise ValueError(f"it is too short for the {entries:,} entries that it announces")


def _check_count(content: bytes, info: _Info) -> None:
    """Counts the values of a symmetric array, the only kind of file that scipy does not count."""
    if info.layout == "array" and info.symmetry != "general":
        found = sum(1 for _ in _CELL.finditer(content, _entries_offset(content)))
        expected = _expected_entries(info)
        if found != expected:
            raise ValueError(f"it lists {found:,} values, and its size needs {expected:,}")


def _entries_offset(content: bytes) -> int:
    """Returns the offset at which the entries begin."""
    sizes = _SIZES.search(content)
    return sizes.end() if sizes else len(content)


def _expected_entries(info: _Info) -> int:
    """Returns how many entries the file should list."""
    if info.layout != "array":
        return info.entries
    diagonal = -info.rows if info.symmetry == "skew-symmetric" else info.rows
    entries = info.rows * info.cols
    return entries if info.symmetry == "general" else (entries + diagonal) // 2


def _with_plain_integers(line: re.Match[bytes]) -> bytes:
    """Rewrites the whole numbers of a line as plain digits.

    R writes 100000 as "1e+05", and numpy writes 3 as "3.000e+00".
    """

    def plain(cell: re.Match[bytes]) -> bytes:
        if not _DECIMAL.fullmatch(cell[0]):
            return cell[0]
        number = Decimal(cell[0].decode())
        is_whole = number.adjusted() < _MOST_DIGITS and number == int(number)
        return b"%d" % int(number) if is_whole else cell[0]

    return _CELL.sub(plain, line[0])


def _checked_lines(file: Path, content: bytes, info: _Info) -> tuple[bytes, bytes]:
    """Returns the content, with plain integers where scipy needs them, and its lines' forms.

    scipy reads as much of a line as it can: "1,5", "1.5.2", "1 500" and "1D5" all start as 1.
    """
    cells = [_WHOLE] * 2
    wanted = "a row and a column"
    if info.field != "pattern":
        is_whole = "integer" in info.field
        cells = [*cells * (info.layout != "array"), _WHOLE if is_whole else _REAL]
        wanted = "one value" if info.layout == "array" else "a row, a column and a value"
    stray = re.compile(rb"\n(?![ \t]*+(?:" + rb"[ \t]++".join(cells) + rb"[ \t]*+)?\n|\Z).*")
    start = _entries_offset(content)
    forms = line_forms(content, start)
    if stray.search(forms):
        content = content[:start] + stray.sub(_with_plain_integers, content[start:])
        forms = line_forms(content, start)
    if stray.search(forms) and (found := stray.search(content, start)):
        at = found.start() + 1
        text = content[at : at + 60].partition(b"\n")[0].decode(errors="replace").strip()
        line = content.count(b"\n", 0, at) + 1
        remedy = "whole numbers, as the first line says"
        remedy = remedy if cells[-1] is _WHOLE else "numbers such as 12, 1.5 or 2e-3"
        raise SonicError(f"{file}:{line}: {text!r} is not numbers for {wanted}. Write {remedy}.")
    return content, forms


def line_forms(content: bytes, start: int) -> bytes:
    """Returns each distinct line from `start` on once, with every digit written as 0.

    Whether a line is valid does not depend on which digits it has. Millions of lines have a few
    thousand forms, and finding those is several times faster than matching every line.
    """
    stream = io.BytesIO(content)
    stream.seek(start)
    forms: set[bytes] = set()
    while block := stream.read(MIB) + stream.readline():
        forms.update(io.BytesIO(block.translate(_DIGITS_TO_ZERO)))
    return b"\n" + b"".join(forms)


def _exact_floats(file: Path, forms: bytes, values: NDArray[Any]) -> NDArray[np.float64]:
    """Converts values to fp64, and refuses any that would be rounded or have overflowed."""
    if values.dtype.kind in "iu" and ((values > _LARGEST_EXACT) | (values < -_LARGEST_EXACT)).any():
        raise SonicError(
            f"{file}: holds integers beyond 2^53, which fp64 would round. Save them as real."
        )
    if np.isinf(values).any() and b"inf" not in forms.lower():
        raise SonicError(f"{file}: holds values beyond 1.8e308, the largest in fp64. Scale them.")
    return values.astype(np.float64, copy=False)
