"""Where the nonzeros of a very sparse weight lie, entry by entry."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from sonic.core.census import Ints, TileCensus
from sonic.core.dtypes import DType
from sonic.core.tiles import TILE, tiles_along


class Orders(NamedTuple):
    """Permutations that stand for `weight[rows][:, cols]`."""

    rows: Ints
    cols: Ints

    def inverse(self) -> "Orders":
        return Orders(places(self.rows), places(self.cols))


@dataclass(frozen=True, eq=False)
class Pattern:
    """The row and column of each nonzero, once, in any order."""

    shape: tuple[int, int]
    rows: Ints
    cols: Ints

    def __repr__(self) -> str:
        return f"Pattern(shape={self.shape}, nonzeros={len(self.rows)})"

    def transposed(self) -> "Pattern":
        return Pattern((self.shape[1], self.shape[0]), self.cols, self.rows)

    def reordered(self, row_order: Ints, col_order: Ints) -> "Pattern":
        """That of `weight[row_order][:, col_order]`."""
        return Pattern(self.shape, places(row_order)[self.rows], places(col_order)[self.cols])

    def tiles(self) -> Ints:
        """The row-major place of each entry's tile."""
        return self.rows // TILE * tiles_along(self.shape[1]) + self.cols // TILE

    def census(self, dtype: DType) -> TileCensus:
        """Its cost grows with the nonzeros, and not with the shape."""
        groups = (self.tiles() * TILE + self.rows % TILE) * (TILE // 4) + self.cols % TILE // 4
        groups.sort()
        tile = groups // (TILE * TILE // 4)
        starts = np.flatnonzero(np.diff(tile, prepend=-1))
        tiles, fits = tile[starts], np.ones(len(starts), dtype=np.bool_)
        fits[tiles.searchsorted(tile[2:][groups[2:] == groups[:-2]])] = False
        nonzeros = np.diff(starts, append=len(tile))
        return TileCensus.choosing(self.shape, tiles, nonzeros, fits, dtype)


def places(order: Ints) -> Ints:
    """Where each index stands in a permutation."""
    found = np.empty_like(order)
    found[order] = np.arange(len(order))
    return found
