"""Builds sparse tensors from lists of entries, and reads the .smtx files of Google's DLMC."""

import re
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from sonic.core.errors import SonicError, warn
from sonic.core.text import decode
from sonic.kernels.mosaic.entries import quietly
from sonic.kernels.mosaic.sorted_pattern import sorted_entries


def read_smtx(file: Path, content: bytes) -> Tensor:
    """Reads a pattern of ones from three lines: its sizes, its CSR pointers and its columns."""
    form = 'Write "rows, columns, nonzeros", then the rows\' pointers, then the columns.'
    text = decode(content, file).replace(",", " ")
    lines = [line[0] for line in islice(re.finditer(r"\S.*", text), 4)]
    try:
        sizes, pointers, cols = (np.array(line.split(), np.int64) for line in [*lines, ""][:3])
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
    fault = next((fault for fault, holds in faults.items() if holds), None)
    if fault:
        raise SonicError(f"{file}: {fault}. {form}")
    warn(f"{file}: an .smtx file has no values, so every nonzero is 1.")
    rows = np.repeat(np.arange(height), lengths)
    matrix = coo_tensor(file, (height, width), rows, cols, torch.ones(count, device="cpu"))
    matrix.values().fill_(1)
    return matrix


def with_mirrors(
    file: Path,
    rows: NDArray[Any],
    cols: NDArray[Any],
    values: NDArray[Any],
    *,
    sign: int = 1,
    origin: int = 1,
    remedy: str,
) -> tuple[NDArray[Any], NDArray[Any], NDArray[Any]]:
    """Adds `sign` times the mirror image of each entry, unless the file lists that place too.

    Two listed halves must agree. The error counts rows from `origin`, and ends with `remedy`.
    """
    is_lone = rows != cols
    if (rows < cols).any() and (rows > cols).any():
        size = int(max(rows.max(), cols.max())) + 1
        pairs = np.minimum(rows, cols).astype(np.int64) * size + np.maximum(rows, cols)
        # A pair of places has two slots, one for each side of the diagonal.
        own = 2 * torch.from_numpy(pairs).unique(return_inverse=True)[1].numpy() + (rows > cols)
        mirrored = own ^ 1
        sums = np.bincount(own, values, 2 * len(own))
        is_listed = np.isin(mirrored, own)
        # A writer may have computed the two halves apart, and printed them to six digits.
        agrees = np.isclose(sums[mirrored], sign * sums[own], 1e-5, 0, equal_nan=True)
        differs = is_lone & is_listed & ~agrees
        if differs.any():
            row, col = rows[differs][0] + origin, cols[differs][0] + origin
            raise SonicError(
                f"{file}: is {'skew-' * (sign < 0)}symmetric, yet its entries at ({col}, {row}) "
                f"and ({row}, {col}) disagree. List only one of each pair, or {remedy}."
            )
        is_lone &= ~is_listed
    images = sign * values[is_lone]
    return np.r_[rows, cols[is_lone]], np.r_[cols, rows[is_lone]], np.r_[values, images]


def coo_tensor(
    file: Path, shape: tuple[int, int], rows: NDArray[Any], cols: NDArray[Any], values: Tensor
) -> Tensor:
    """Builds a coalesced COO tensor, in which repeated entries are summed."""
    try:
        with quietly():
            places, sums = _counted(shape, rows, cols, values) or _sorted(shape, rows, cols, values)
            return torch.sparse_coo_tensor(places, sums, shape, is_coalesced=True, device="cpu")
    except SonicError:
        raise
    except (RuntimeError, ValueError) as error:
        raise SonicError(
            f"{file}: is no sparse matrix of shape {shape} ({error}). Save it again."
        ) from error


def _counted(
    shape: tuple[int, int], rows: NDArray[Any], cols: NDArray[Any], values: Tensor
) -> tuple[Tensor, Tensor] | None:
    """Orders fp64 entries by scipy's counting sort, which takes a third of the time of `_sorted`.

    It declines if most rows are empty, since it takes memory for each. It also declines repeats,
    which scipy sums in any order, so that a symmetric matrix could lose its symmetry.
    """
    from scipy.sparse import csr_array

    if values.dtype is not torch.float64 or not 0 < shape[0] <= 4 * len(rows):
        return None
    matrix = csr_array((values.numpy(), (rows, cols)), shape).tocoo(copy=False)
    if matrix.nnz < len(rows):
        return None
    return _places(matrix.row, matrix.col), torch.from_numpy(matrix.data)


def _sorted(
    shape: tuple[int, int], rows: NDArray[Any], cols: NDArray[Any], values: Tensor
) -> tuple[Tensor, Tensor]:
    """Orders entries of any type, and sums repeats in the order of the file."""
    is_whole = not (values.is_floating_point() or values.is_complex() or values.dtype is torch.bool)
    # Whole numbers could wrap around in their own type, and torch cannot sum the unsigned ones.
    terms = values.long() if is_whole else values
    listed = torch.sparse_coo_tensor(
        _places(rows, cols), terms, shape, check_invariants=True, device="cpu"
    )
    pattern, sums = sorted_entries(listed)
    if is_whole and sums.to(values.dtype).long().equal(sums):
        sums = sums.to(values.dtype)
    return torch.stack(pattern.tensors).long(), sums


def _places(rows: NDArray[Any], cols: NDArray[Any]) -> Tensor:
    return torch.from_numpy(np.array([rows, cols], dtype=np.int64))
