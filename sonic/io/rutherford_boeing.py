"""Reads Rutherford-Boeing and Harwell-Boeing files.

scipy's reader refuses symmetric matrices, patterns and short header lines, and so most real files.
"""

import re
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from sonic.core.errors import SonicError
from sonic.core.text import decode
from sonic.io.sparse_files import coo_tensor, with_mirrors

_WIDTH = re.compile(r"\([^)]*?[IEDFG](\d+)", re.IGNORECASE)
"""Matches a Fortran format, such as (16I5) or (1P,4D20.12), up to the width of its fields."""
_MIRROR_SIGNS = {"u": 0, "r": 0, "s": 1, "h": 1, "z": -1}
"""For each letter of symmetry, the factor from a listed entry to its mirror image."""


def read_rutherford_boeing(file: Path, content: bytes) -> Tensor:
    """Reads an assembled matrix in fp64, and leaves out any right-hand sides."""
    lines = decode(content, file).split("\n")
    try:
        _, pointer_lines, index_lines, value_lines, *side_lines = map(int, lines[1].split())
        kind, *sizes = lines[2].lower().split()
        if not re.fullmatch("[rip][urshz]a", kind):
            raise SonicError(
                f'{file}: has the type "{kind}", and only assembled matrices that are real, '
                "integer or a pattern are read. Save it as one of those."
            )
        height, width, count = map(int, sizes[:3])
        widths = [int(found) for found in _WIDTH.findall(lines[3])]
        starts = np.cumsum([4 + any(side_lines), pointer_lines, index_lines, value_lines])

        def numbers(section: int, expected: int, dtype: type) -> NDArray[Any]:
            own = lines[starts[section] : starts[section + 1]]
            return np.array(_fields(own, expected, widths[section]), dtype)

        pointers = numbers(0, width + 1, np.int64) - 1
        rows = numbers(1, count, np.int64) - 1
        values = np.ones(count) if kind[0] == "p" else numbers(2, count, np.float64)
        if pointers[0] or pointers[-1] != count or (np.diff(pointers) < 0).any():
            raise ValueError("its pointers do not rise from 1 to its entries")
    except SonicError:
        raise
    except (ValueError, IndexError, OverflowError) as error:
        raise SonicError(
            f"{file}: is not a whole Rutherford-Boeing file ({error}). Save or download it again."
        ) from error
    cols = np.repeat(np.arange(width), np.diff(pointers))
    if sign := _MIRROR_SIGNS[kind[1]]:
        remedy = f'give it the type "{kind[0]}ua"'
        rows, cols, values = with_mirrors(file, rows, cols, values, sign=sign, remedy=remedy)
    return coo_tensor(file, (height, width), rows, cols, torch.from_numpy(values))


def _fields(lines: list[str], expected: int, width: int) -> list[str]:
    """Splits lines at spaces, or by `width` where Fortran has left none between numbers."""
    text = "\n".join(lines).upper().replace("D", "E")
    fields = text.split()
    if len(fields) != expected:
        fields = [field for field in re.findall(f".{{1,{width}}}", text) if field.strip()]
    if len(fields) != expected:
        raise ValueError(f"it lists {len(fields):,} numbers where {expected:,} are due")
    return fields
