"""The census, which is all that the planner knows of a weight: its tiles and their formats."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from sonic.core.cost.formats import FormatCodes, choose_formats, mosaic_clocks, plain_formats
from sonic.core.dtypes import DType, ValueType
from sonic.core.precision import Precision
from sonic.core.sparsity import Sparsity
from sonic.core.tiles import RAGGED, TILE, Format, tiles_along

Floats = NDArray[np.float64]
Ints = NDArray[np.int64]
Flags = NDArray[np.bool_]
Cuts = Sequence[int] | Ints

_LARGEST_SUMMED_GRID = 1 << 20
"""The most cells in a summed-area table. A weight with more tiles gets larger cells."""


@dataclass(frozen=True, eq=False)
class Blocks:
    """The sizes and tile counts of rectangles of a weight, as arrays that broadcast together.

    A format that none of them has may be missing from the mappings.
    """

    rows: Ints
    cols: Ints
    tiles: Mapping[Format, Floats]
    """The number of tiles in each format."""
    nonzeros: Mapping[Format, Floats] = field(default_factory=dict)
    """The number of nonzeros in the tiles of each format whose size depends on it."""
    could_be_two_four: Mapping[Format, Floats] = field(default_factory=dict)
    """The number of tiles in those formats that also fit 2:4."""

    @property
    def tallies(self) -> tuple[Mapping[Format, Floats], ...]:
        """The three mappings of counts, in the order of the fields."""
        return self.tiles, self.nonzeros, self.could_be_two_four

    def mapped(self, rows: Ints, cols: Ints, change: Callable[[Floats], Floats]) -> "Blocks":
        """Returns blocks of the given sizes, with `change` applied to every count."""
        return Blocks(rows, cols, *({f: change(n) for f, n in t.items()} for t in self.tallies))

    def expanded(self) -> "Blocks":
        """Returns the same blocks with every tile stored as 2:4 or dense."""
        two_four = sum(
            self.could_be_two_four.values(), self.tiles.get(Format.TWO_FOUR, np.zeros(1))
        )
        dense = np.maximum(sum(self.tiles.values(), -two_four), 0)
        return Blocks(self.rows, self.cols, {Format.TWO_FOUR: two_four, Format.DENSE: dense})

    def filled(self) -> "Blocks":
        """Returns blocks of the same sizes in which every tile is dense."""
        tiles = np.ceil(self.rows / TILE) * np.ceil(self.cols / TILE)
        return Blocks(self.rows, self.cols, {Format.DENSE: tiles})


def stacked(
    tallies: Sequence[Mapping[Format, Any]], join: Callable[[list[Any]], Floats]
) -> dict[Format, Floats]:
    """Joins the counts of several blocks, for each format that any of them has."""
    present = filter(set().union(*tallies).__contains__, Format)
    return {format: join([tally.get(format, 0.0) for tally in tallies]) for format in present}


class Kinds(NamedTuple):
    """Describes the tiles of a census in groups of equal ones, with no regard to their places."""

    nonzeros: Ints
    fits_two_four: Flags
    formats: FormatCodes
    tiles: Ints
    """The number of tiles in each group."""


class _Listing(NamedTuple):
    """Holds a census in a few bytes for each tile."""

    places: NDArray[Any]
    """The row-major index of each tile."""
    kinds: NDArray[Any]
    """Twice its nonzeros, and one more if it fits 2:4."""
    codes: FormatCodes
    """The format of each kind."""


@dataclass(frozen=True, eq=False)
class TileCensus:
    """The non-empty tiles of a real weight, in row-major order.

    A graph may have as many tiles as entries. So a census that `of_kinds` makes fills each of its
    arrays only when that is read, and its totals need none of them.
    """

    shape: tuple[int, int]
    tile_rows: Ints
    tile_cols: Ints
    nonzeros: Ints
    fits_two_four: Flags
    formats: FormatCodes
    """The `Format.code` in which each is stored."""

    @classmethod
    def choosing(
        cls, shape: tuple[int, int], places: Ints, nonzeros: Ints, fits: Flags, dtype: DType
    ) -> "TileCensus":
        """Gives the tiles at these row-major `places` their best formats."""
        kinds = 2 * nonzeros + fits
        return cls.of_kinds(shape, places, kinds, np.bincount(kinds), dtype)

    @classmethod
    def of_kinds(
        cls,
        shape: tuple[int, int],
        places: NDArray[Any],
        kinds: NDArray[Any],
        counts: Ints,
        dtype: DType,
    ) -> "TileCensus":
        """Gives tiles their best formats, from `2 * nonzeros + fits` and the `bincount` of that."""
        # Millions of tiles are of a few thousand kinds.
        found = np.flatnonzero(counts)
        codes = np.zeros(len(counts), dtype=np.uint8)
        codes[found] = choose_formats(
            found // 2, found % 2 == 1, Precision.of(dtype), shape, counts[found].astype(float)
        )
        return cls._listed(shape, _Listing(places, kinds, codes), counts)

    @classmethod
    def _listed(cls, shape: tuple[int, int], listing: _Listing, counts: Ints) -> "TileCensus":
        found = np.flatnonzero(counts)
        kinds = Kinds(found // 2, found % 2 == 1, listing.codes[found], counts[found])
        census = object.__new__(cls)
        vars(census).update(shape=shape, _listing=listing, kinds=kinds)
        return census

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> NDArray[Any]:
            if name not in self.__dataclass_fields__ or "_listing" not in vars(self):
                raise AttributeError(name)
            places, kinds, codes = self._listing
            if name in ("tile_rows", "tile_cols"):
                part = np.floor_divide if name == "tile_rows" else np.remainder
                array = part(places, max(tiles_along(self.shape[1]), 1), dtype=np.int64)
            elif name == "nonzeros":
                array = np.right_shift(kinds, 1, dtype=np.int64)
            else:
                array = codes[kinds] if name == "formats" else kinds & 1 == 1
            return vars(self).setdefault(name, array)

    @cached_property
    def kinds(self) -> Kinds:
        return Kinds(self.nonzeros, self.fits_two_four, self.formats, np.ones_like(self.nonzeros))

    @property
    def total(self) -> int:
        """The number of nonzeros in the weight."""
        return int(self.kinds.nonzeros @ self.kinds.tiles)

    def __repr__(self) -> str:
        return f"TileCensus(shape={self.shape}, counts={self.counts})"

    @property
    def counts(self) -> dict[str, int]:
        """The number of tiles that are "empty", and in each format."""
        grid = tiles_along(self.shape[0]) * tiles_along(self.shape[1])
        kinds = self.kinds
        stored = {f.value: int(kinds.tiles[kinds.formats == f.code].sum()) for f in Format}
        return {"empty": grid - sum(stored.values()), **stored}

    def nbytes(self, format: Format, dtype: ValueType) -> int:
        """Returns the bytes of all the tiles that are stored in `format`."""
        tiles = self.kinds.tiles * (self.kinds.formats == format.code)
        entries = int(self.kinds.nonzeros @ tiles)
        return int(tiles.sum()) * format.tile_bytes(dtype) + entries * format.entry_bytes(dtype)

    def clocks(self, precision: Precision) -> float:
        """Returns the time of a product at a narrow batch, as format choice counts it."""
        kinds = self.kinds
        return mosaic_clocks(kinds.formats, kinds.nonzeros, kinds.tiles, precision)

    def stored_as(self, format: Format) -> Flags:
        """Flags the tiles that are stored in `format`."""
        chosen: Flags = self.formats == format.code
        return chosen

    def has(self, format: Format) -> bool:
        """Tells whether any tile is stored in `format`."""
        return bool((self.kinds.formats == format.code).any())

    def among(self, kept: Flags | Ints) -> "TileCensus":
        """Returns the census of the flagged or listed tiles alone."""
        if "_listing" in vars(self):
            places, kinds, codes = vars(self)["_listing"]
            listing = _Listing(places[kept], kinds[kept], codes)
            return self._listed(self.shape, listing, np.bincount(listing.kinds))
        arrays = {name: array[kept] for name, array in self.arrays().items()}
        return TileCensus(self.shape, **arrays)

    @cached_property
    def unscattered(self) -> Ints:
        """The index of each tile that is not stored as scattered entries."""
        if (self.kinds.formats == Format.SCATTERED.code).all():
            return np.zeros(0, dtype=np.int64)
        return np.flatnonzero(~self.stored_as(Format.SCATTERED))

    def arrays(self) -> dict[str, NDArray[Any]]:
        """Returns the arrays that have an element for each tile, by name."""
        return {one.name: getattr(self, one.name) for one in fields(self)[1:]}

    def in_dtype(self, dtype: DType) -> "TileCensus":
        """Returns the census with the formats that are best for another type."""
        places = self.tile_rows * tiles_along(self.shape[1]) + self.tile_cols
        return self.choosing(self.shape, places, self.nonzeros, self.fits_two_four, dtype)

    def expanded(self) -> "TileCensus":
        """Returns the census with every tile stored as 2:4 or dense."""
        return replace(self, formats=plain_formats(self.fits_two_four))

    def whole(self) -> Blocks:
        """Counts the tiles of the weight as one block."""
        kinds = self.kinds

        def total(mine: Flags, amounts: Ints | Flags) -> Floats:
            return np.array([[amounts[mine] @ kinds.tiles[mine]]], np.float64)

        return self._tallied(kinds, total)

    def blocks(self, row_cuts: Cuts, col_cuts: Cuts) -> Blocks:
        """Counts the tiles of each block between consecutive, ascending cuts.

        Counts are exact for cuts between cells, and a cell that a cut crosses is shared by area.
        A cell is a tile, or a few where the grid has over a million.
        """
        if (list(row_cuts), list(col_cuts)) == ([0, self.shape[0]], [0, self.shape[1]]):
            return self.whole()
        down, across = map(_CellCuts, (row_cuts, col_cuts), self.shape, self._cell)

        def count(summed: Floats) -> Floats:
            sums = summed[down.edges[:, None], across.edges]
            return across.between_cuts(down.between_cuts(sums.T).T)

        found = self._summed.mapped(down.lengths[:, None], across.lengths, count)
        growth = down.growth[:, None] * across.growth
        tiles, could_be = (
            {format: counts * growth for format, counts in tally.items()}
            for tally in (found.tiles, found.could_be_two_four)
        )
        return replace(found, tiles=tiles, could_be_two_four=could_be)

    @cached_property
    def _cell(self) -> tuple[int, int]:
        """The rows and columns of the weight in one cell of the summed-area tables."""
        cell = np.full(2, TILE)
        while (grid := np.ceil(self.shape / cell)).prod() > _LARGEST_SUMMED_GRID:
            cell[grid.argmax()] *= 2
        return int(cell[0]), int(cell[1])

    @cached_property
    def _summed(self) -> Blocks:
        """Summed-area tables, which count all that lies above and left of each cell's corner."""
        down, across = (-(-n // cell) + 1 for n, cell in zip(self.shape, self._cell, strict=True))
        cells = (self.tile_rows * TILE // self._cell[0] + 1) * across
        cells += self.tile_cols * TILE // self._cell[1] + 1

        def table(mine: Flags, amounts: Ints | Flags) -> Floats:
            counts = np.bincount(cells[mine], amounts[mine], down * across).astype(np.float64)
            return counts.reshape(down, across).cumsum(0).cumsum(1)

        return self._tallied(self, table)

    def _tallied(
        self, tiles: "Kinds | TileCensus", total: Callable[[Flags, Ints | Flags], Floats]
    ) -> Blocks:
        """Builds every count with `total`, from flags for some tiles and an amount for each."""
        flags = {format: tiles.formats == format.code for format in Format}
        present = {format: mine for format, mine in flags.items() if mine.any()}
        ragged = {format: mine for format, mine in present.items() if format in RAGGED}
        return Blocks(
            np.array([[self.shape[0]]]),
            np.array([self.shape[1]]),
            {format: total(mine, mine) for format, mine in present.items()},
            {format: total(mine, tiles.nonzeros) for format, mine in ragged.items()},
            {format: total(mine, tiles.fits_two_four) for format, mine in ragged.items()},
        )


@dataclass(frozen=True)
class AnalyticCensus:
    """The expected census of a shape and a pattern, with the formats spread evenly."""

    shape: tuple[int, int]
    sparsity: Sparsity
    dtype: DType
    is_expanded: bool = False
    """Whether every tile is stored as 2:4 or dense, as those of a quantised weight are."""

    @property
    def counts(self) -> dict[str, int]:
        """The expected number of tiles that are "empty", and in each format."""
        stored = {
            f.value: round(self._grid * self._mean_tile.tiles.get(f, np.zeros(1)).item())
            for f in Format
        }
        return {"empty": max(self._grid - sum(stored.values()), 0), **stored}

    def in_dtype(self, dtype: DType) -> "AnalyticCensus":
        """Returns the census with the formats that are best for another type."""
        return replace(self, dtype=dtype, is_expanded=False)

    def expanded(self) -> "AnalyticCensus":
        """Returns the census with every tile stored as 2:4 or dense."""
        return replace(self, is_expanded=True)

    def whole(self) -> Blocks:
        """Counts the tiles of the weight as one block."""
        return self.blocks(*([0, length] for length in self.shape))

    def blocks(self, row_cuts: Cuts, col_cuts: Cuts) -> Blocks:
        """Counts the tiles that each block between consecutive cuts is expected to have."""
        rows, cols = np.diff(row_cuts)[:, None], np.diff(col_cuts)
        grid = np.ceil(rows / TILE) * np.ceil(cols / TILE)
        found = self._mean_tile.mapped(rows, cols, lambda amount: amount * grid)
        share = rows / self.shape[0] * (cols / self.shape[1]) * float(self._grid)
        return replace(found, nonzeros={f: n * share for f, n in self._mean_tile.nonzeros.items()})

    @property
    def _grid(self) -> int:
        return tiles_along(self.shape[0]) * tiles_along(self.shape[1])

    @cached_property
    def _mean_tile(self) -> Blocks:
        """What the mean tile adds to each count."""
        elements = min(self.shape[0], TILE) * min(self.shape[1], TILE)
        kinds = [kind for kind in self.sparsity.kinds_of_tile(elements) if kind.share > 0]
        shares = np.array([kind.share for kind in kinds])
        nonzeros = np.array([kind.nonzeros for kind in kinds])
        fits = np.array([kind.fits_two_four for kind in kinds], dtype=np.bool_)
        tiles = shares * float(self._grid)
        if self.is_expanded:
            codes = plain_formats(fits)
        else:
            codes = choose_formats(nonzeros, fits, Precision.of(self.dtype), self.shape, tiles)

        def tally(formats: Sequence[Format], amounts: Floats) -> dict[Format, Floats]:
            return {
                f: amounts[codes == f.code].sum(keepdims=True) for f in formats if f.code in codes
            }

        one = np.ones(1, dtype=np.int64)
        ragged = (tally(RAGGED, shares * amounts) for amounts in (nonzeros, fits))
        return Blocks(one, one, tally(list(Format), shares), *ragged)


Census = TileCensus | AnalyticCensus


class _CellCuts:
    """Cuts along one axis, measured in cells. A ragged last cell counts as a whole one."""

    def __init__(self, cuts: Cuts, length: int, cell: int) -> None:
        points = np.asarray(cuts, dtype=np.int64)
        whole, inside = np.divmod(points, cell)
        self.lengths: Ints = np.diff(points)
        self._fraction = inside / np.clip(length - whole * cell, 1, cell)
        self.edges, index = np.unique([whole, whole + (inside > 0)], return_inverse=True)
        self._below, self._above = index.reshape(2, -1)
        # A block is tiled afresh from its own corner, so a part of a tile grows to a whole one.
        tiles, rest = np.divmod(points, TILE)
        span = np.diff(tiles + rest / np.clip(length - tiles * TILE, 1, TILE))
        self.growth: Floats = np.ceil(self.lengths / TILE) / np.where(span > 0, span, 1)

    def between_cuts(self, sums: Floats) -> Floats:
        """Turns running sums at `edges`, along the last axis, into counts for each block."""
        below, above = sums[..., self._below], sums[..., self._above]
        counts: Floats = np.diff(below + (above - below) * self._fraction)
        return counts
