"""N:M statistics of a weight: which patterns it keeps along `in`, and where it breaks 2:4."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from sonic.core.census import Ints
from sonic.core.pattern import Pattern
from sonic.core.tiles import TILE, tiles_along
from sonic.kernels.mosaic.census import slabs
from sonic.kernels.mosaic.entries import Entries

_PATTERNS = ((1, 4), (2, 4), (2, 8), (4, 8), (6, 8), (4, 16), (8, 32))
"""These are the N:M patterns that are reported."""
_WIDTHS = (4, 8, 16, 32)
"""These are the values of M. Each must be twice the one before."""


@dataclass(frozen=True, eq=False)
class NMStatistics:
    """Describes how a weight's nonzeros fall into aligned groups of columns."""

    most: dict[int, int]
    """For each width of group, this is the most nonzeros that any such group has."""
    violations: Ints
    """For each tile that is not 2:4, this counts its groups of four with over two nonzeros."""
    surplus: int
    """So many nonzeros would have to go for the whole weight to be 2:4."""
    first: tuple[int, int] | None
    """This is the row and the first column of the earliest group that breaks 2:4."""

    @property
    def patterns(self) -> list[str]:
        """Lists the N:M patterns that the whole weight keeps."""
        return [f"{kept}:{width}" for kept, width in _PATTERNS if self.most[width] <= kept]


def nm_statistics(weight: Tensor | Entries) -> NMStatistics:
    """Gathers the N:M statistics of a dense or a sparse weight."""
    return _of_tensor(weight) if isinstance(weight, Tensor) else _of_pattern(weight.pattern)


def _of_tensor(weight: Tensor) -> NMStatistics:
    most = dict.fromkeys(_WIDTHS, 0)
    surplus = 0
    first = None
    violations = [np.zeros(0, dtype=np.int64)]
    across = tiles_along(weight.shape[1])
    for start, tiles in slabs(weight, weight.device):
        counts = fours = (tiles != 0).unflatten(2, (-1, 4)).sum(3, dtype=torch.int8)
        for width in _WIDTHS:
            most[width] = max(most[width], int(counts.max()))
            counts = counts[..., ::2] + counts[..., 1::2]
        surplus += int((fours - 2).clamp(min=0).sum())
        violations.append((fours > 2).sum((1, 2)).cpu().numpy())
        if first is None and surplus:
            by_row = (fours > 2).unflatten(0, (-1, across)).transpose(1, 2).flatten()
            row, group = divmod(int(by_row.byte().argmax()), across * TILE // 4)
            first = start // across * TILE + row, 4 * group
    each = np.concatenate(violations)
    return NMStatistics(most, each[each > 0], surplus, first)


def _of_pattern(pattern: Pattern) -> NMStatistics:
    padded = tiles_along(pattern.shape[1]) * TILE
    places = np.sort(pattern.rows * padded + pattern.cols)
    found = {width: np.unique(places // width, return_counts=True) for width in _WIDTHS}
    most = {width: int(counts.max(initial=0)) for width, (_, counts) in found.items()}
    groups, counts = found[4]
    rows, cols = np.divmod(4 * groups[counts > 2], padded)
    violations = np.unique(rows // TILE * padded + cols // TILE, return_counts=True)[1]
    first = (int(rows[0]), int(cols[0])) if len(rows) else None
    return NMStatistics(most, violations, int((counts[counts > 2] - 2).sum()), first)
