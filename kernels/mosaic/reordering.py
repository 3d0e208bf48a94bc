"""Finds orders of rows and columns that gather a weight's nonzeros into fewer tiles."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, islice

import numpy as np
import torch
from torch import Tensor

from sonic.core.census import Ints, TileCensus
from sonic.core.cost.formats import reordering_clocks, tile_clocks
from sonic.core.dtypes import DType
from sonic.core.pattern import Orders, Pattern
from sonic.core.precision import Precision
from sonic.core.tiles import TILE, Format
from sonic.kernels.mosaic.entries import Entries, entries_of
from sonic.kernels.mosaic.sorted_pattern import tensors_of

_MOST_ENTRIES = 1 << 25
"""With more nonzeros than this, the search would take minutes and gigabytes."""
_WORTH_IT = 0.8
"""A reordered weight, with its permutations, may take this share of the original's time."""
_SAMPLED_ROWS = 12
_SAMPLED_COLS = 64
"""The quick test for structure looks at so many columns of each sampled row."""
_CLEARLY_FULLER = 1.4
"""Similar rows must have so many times the nonzeros that chance would give them."""
_MOST_BANDS = 256
"""The estimate by degree groups rows, and columns, into at most so many bands."""
_PROPAGATION_ROUNDS = 2


@dataclass(frozen=True, eq=False)
class Reordering:
    """Holds orders of a weight's rows and columns, and the tiles that they give."""

    orders: Orders
    census: TileCensus
    """This is the census of the reordered weight."""


def find_reordering(matrix: Tensor | Entries, census: TileCensus) -> Reordering | None:
    """Finds the best orders, if they save clearly more than permuting `x` and `y` costs."""
    dtype = DType.parse(matrix.dtype)
    precision = Precision.of(dtype)
    nonzeros = census.total
    best = None
    limit = _WORTH_IT * census.clocks(precision) - reordering_clocks(census.shape, precision)
    all_full = nonzeros / TILE**2 * tile_clocks(Format.DENSE, TILE**2, precision)
    if nonzeros > _MOST_ENTRIES or all_full >= limit or not _may_gather(matrix, census, limit):
        return None
    pattern = entries_of(matrix).pattern
    for orders in _candidates(pattern):
        gathered = pattern.reordered(*orders).census(dtype)
        clocks = gathered.clocks(precision)
        if clocks < limit:
            best = Reordering(orders, gathered)
            limit = clocks
            if clocks < 1.1 * all_full:
                break
    return best


def _may_gather(matrix: Tensor | Entries, census: TileCensus, limit: float) -> bool:
    """Says whether other orders might bring the time under `limit` clocks.

    This takes a few passes, where trying the orders takes dozens. Pruning by magnitude leaves some
    rows and columns fuller than others, which looks like structure, but seldom gains enough.
    """
    found = _similar_rows(matrix, census)
    first = next(found, None)
    if first is None:
        return False
    in_rows, in_cols = _degrees(matrix)
    if _clocks_by_degree(in_rows, in_cols, Precision.of(DType.parse(matrix.dtype))) < limit:
        return True
    return any(
        nonzeros > _CLEARLY_FULLER * in_rows[rows].sum() / in_rows.sum() * in_cols[cols].sum()
        for rows, cols, nonzeros in chain([first], found)
    )


def _similar_rows(
    matrix: Tensor | Entries, census: TileCensus
) -> Iterator[tuple[Ints, Ints, float]]:
    """Yields rows so like a sampled one that together they fill a tile much better.

    They are picked on half of its columns and judged on the other half, so that chance does not
    pass for structure. That half comes with them, and their nonzeros in it.
    """
    kinds = census.kinds
    fill = float(np.average(kinds.nonzeros, weights=kinds.nonzeros * kinds.tiles))
    precision = Precision.of(DType.parse(matrix.dtype))
    few = tile_clocks(Format.BITMAP, 0, precision) / tile_clocks(Format.SCATTERED, 1, precision)
    for (all_rows, numbers), cols, width in _samples(matrix):
        rows, place = np.unique(all_rows, return_inverse=True)
        picking, judging = (np.bincount(place, numbers % 2 == n, len(rows)) for n in range(2))
        picked = np.argsort(-picking)[:TILE]
        nonzeros = judging[picked].sum()
        density = nonzeros / max(len(cols) // 2, 1)
        if density * min(width, TILE) > max(_CLEARLY_FULLER * fill, few):
            yield rows[picked], cols[1::2], nonzeros


def _samples(matrix: Tensor | Entries) -> Iterator[tuple[tuple[Ints, Ints], Ints, int]]:
    """Yields, for a few rows, all nonzeros in some of its columns, those columns, and its length.

    A nonzero is given by its row, and by the number of its column in the sample.
    """
    random = np.random.default_rng(0)

    def some(cols: Ints) -> Ints:
        return random.permutation(cols)[:_SAMPLED_COLS]

    if isinstance(matrix, Tensor):
        tried = (matrix[row] for row in random.permutation(len(matrix))[: 8 * _SAMPLED_ROWS])
        found = (row.nonzero()[:, 0].cpu().numpy() for row in tried)
        for cols in islice(filter(len, found), _SAMPLED_ROWS):
            sample = some(cols)
            strip = matrix[:, torch.from_numpy(sample).to(matrix.device)]
            rows, numbers = strip.nonzero().T.cpu().numpy()
            yield (rows, numbers), sample, len(cols)
        return
    all_rows, all_cols = tensors_of(matrix.pattern)
    for entry in random.choice(len(all_rows), _SAMPLED_ROWS):
        cols = all_cols[all_rows == all_rows[entry]].cpu().long().numpy()
        sample = np.sort(some(cols))
        is_sampled = all_cols.new_zeros(matrix.shape[1], dtype=torch.bool)
        is_sampled[torch.from_numpy(sample).to(all_cols.device)] = True
        inside = is_sampled.index_select(0, all_cols).nonzero()[:, 0]
        rows, hit = (one[inside].cpu().long().numpy() for one in (all_rows, all_cols))
        yield (rows, sample.searchsorted(hit)), sample, len(cols)


def _degrees(matrix: Tensor | Entries) -> tuple[Ints, Ints]:
    """Counts the nonzeros of each row and of each column."""
    if isinstance(matrix, Entries):
        return _pattern_degrees(matrix.pattern)
    # A sum widens all its terms first. A column of one band has a count that fits a byte.
    bands = ((band != 0).view(torch.uint8) for band in matrix.split(TILE))
    sums = ((band.sum(1, dtype=torch.int32), band.sum(0, dtype=torch.uint8)) for band in bands)
    in_rows, in_cols = zip(*sums, strict=True)
    return torch.cat(in_rows).long().cpu().numpy(), torch.stack(in_cols).sum(0).cpu().numpy()


def _pattern_degrees(pattern: Pattern) -> tuple[Ints, Ints]:
    lines = zip(tensors_of(pattern), pattern.shape, strict=True)
    in_rows, in_cols = (one.bincount(minlength=length).cpu().numpy() for one, length in lines)
    return in_rows, in_cols


def _clocks_by_degree(in_rows: Ints, in_cols: Ints, precision: Precision) -> float:
    """Estimates the time with the fullest rows and columns first, if nothing else relates them."""
    rows, cols = (_bands(degrees) for degrees in (in_rows, in_cols))
    tiles = np.outer(rows[1], cols[1])
    nonzeros = np.outer(rows[0], cols[0]) / in_rows.sum() / tiles
    formats = Format.SCATTERED, Format.BITMAP, Format.DENSE
    clocks = np.min([tile_clocks(format, nonzeros, precision) for format in formats], axis=0)
    return float((clocks * tiles).sum())


def _bands(degrees: Ints) -> tuple[Ints, Ints]:
    """Groups lines by their fullness, and gives the nonzeros and the tiles of each group."""
    by_tile = np.add.reduceat(np.sort(degrees)[::-1], np.arange(0, len(degrees), TILE))
    starts = np.unique(np.geomspace(1, len(by_tile), _MOST_BANDS).astype(np.int64)) - 1
    return np.add.reduceat(by_tile, starts), np.diff(starts, append=len(by_tile))


def _candidates(pattern: Pattern) -> Iterator[Orders]:
    yield _by_community(pattern)
    yield _by_bandwidth(pattern)
    yield _by_degree(pattern)


def _by_degree(pattern: Pattern) -> Orders:
    """Puts the fullest rows and columns first."""
    in_rows, in_cols = _pattern_degrees(pattern)
    return Orders(np.argsort(-in_rows, kind="stable"), np.argsort(-in_cols, kind="stable"))


def _by_community(pattern: Pattern) -> Orders:
    """Orders by label propagation, which finds blocks even among stray entries.

    Empty rows and columns come last.
    """
    height, width = pattern.shape
    rows, cols = pattern.rows, pattern.cols
    of_rows = _commonest(rows, cols, height, width)
    for _ in range(_PROPAGATION_ROUNDS):
        of_cols = _commonest(cols, of_rows[rows], width, width)
        of_rows = _commonest(rows, of_cols[cols], height, width)
    return Orders(np.argsort(of_rows, kind="stable"), np.argsort(of_cols, kind="stable"))


def _commonest(owners: Ints, labels: Ints, count: int, kinds: int) -> Ints:
    """Gives each owner's commonest label, or the least of equals, or `kinds` if it has none."""
    pairs, votes = np.unique(owners * kinds + labels, return_counts=True)
    owner, label = np.divmod(pairs, kinds)
    starts = np.flatnonzero(np.diff(owner, prepend=-1))
    chosen = np.full(count, kinds)
    chosen[owner[starts]] = np.minimum.reduceat(label - votes * kinds, starts) % kinds
    return chosen


def _by_bandwidth(pattern: Pattern) -> Orders:
    """Orders by reverse Cuthill-McKee on the graph that joins rows to their columns."""
    from scipy.sparse import csr_array
    from scipy.sparse.csgraph import reverse_cuthill_mckee

    height = pattern.shape[0]
    nodes = sum(pattern.shape)
    edges = np.ones(len(pattern.rows), dtype=np.int8), (pattern.rows, pattern.cols + height)
    order = reverse_cuthill_mckee(csr_array(edges, shape=(nodes, nodes))).astype(np.int64)
    return Orders(order[order < height], order[order >= height] - height)
