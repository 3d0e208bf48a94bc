"""Finds layouts whose shards get only the columns they touch, or send only the rows they write.

Each shard drops its empty columns, or rows, and so multiplies by a smaller matrix too. The code is
written for a split by rows; a split by columns is that of the transposed weight.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

from sonic.core.census import Blocks, Ints, stacked
from sonic.core.dtypes import DType
from sonic.core.pattern import Pattern
from sonic.core.progress import Progress, no_progress
from sonic.core.tiles import tiles_along
from sonic.planner.cost.fit import Fit, fit, fit_evenly
from sonic.planner.ir.layout import Layout
from sonic.planner.ir.mesh import Axis, Mesh
from sonic.planner.ir.placement import Placement
from sonic.planner.ir.usage import Data
from sonic.planner.search.cuts import Cutting, busy_seconds, cuttings, lay_out, spans_between
from sonic.planner.search.estimates import Candidate
from sonic.planner.search.labels import MOST_PARTS, column_labels
from sonic.planner.search.problem import Problem

_LITTLE_TRAFFIC = 0.001
"""If less than this share of the features crosses between shards, no new order is sought."""
_MANY_ENTRIES = 1 << 20
"""With more nonzeros than this each layout takes seconds, so only the likeliest are tried."""


@dataclass(frozen=True, eq=False)
class _Partitioning:
    """Holds the cuts along the split axis and, with a new order, the parts of the other axis."""

    cuts: Ints
    order: Ints | None = None
    other_cuts: Ints | None = None
    other_order: Ints | None = None

    @classmethod
    def of_labels(cls, own: Ints, other: Ints, count: int) -> "_Partitioning":
        """Gathers the features of each part, which keep the caller's order within it."""
        cuts, other_cuts = (np.bincount(p + 1, minlength=count + 1).cumsum() for p in (own, other))
        order, other_order = (np.argsort(part, kind="stable") for part in (own, other))
        return cls(cuts, order, other_cuts, other_order)


class SparseLayouts:
    """Lays one very sparse weight out on any PEs, in its own order and as it is partitioned."""

    def __init__(self, problem: Problem, pattern: Pattern) -> None:
        self._problem = problem
        self._pattern = pattern
        io = {Axis.TP_ROWS: problem.io.x, Axis.TP_COLS: problem.io.y}
        patterns = {Axis.TP_ROWS: pattern, Axis.TP_COLS: pattern.transposed()}
        self._patterns = {axis: patterns[axis] for axis in io if io[axis] is not Data.ALL}
        self.is_large = len(pattern.rows) > _MANY_ENTRIES
        if self.is_large:
            self._patterns = dict(list(self._patterns.items())[:1])
        # Only the parts of a sharded tensor can follow a new order at no cost to each call.
        self._reordered = [
            axis
            for axis in self._patterns
            if problem.io.both_are(Data.SHARDED)
            and not (axis is Axis.TP_COLS and _is_symmetric(pattern))
        ]

    def counts(self) -> list[int]:
        """Returns the numbers of shards to try: powers of two, all PEs, and then small others."""
        most = min(len(self._problem.machine.pes), MOST_PARTS)
        counts = [*(1 << power for power in range(1, most.bit_length())), most, 7, 6, 5, 3]
        counts = [8, 64, most] if self.is_large else counts
        return [count for count in dict.fromkeys(counts) if 1 < count <= most]

    def labelled(self, placement: Placement, labels: Ints) -> tuple[Layout, Fit]:
        """Returns the layout that gives each row to the shard that its label names."""
        candidate = Candidate(Mesh(((Axis.TP_ROWS, placement.size),)), placement)
        division = _Partitioning.of_labels(
            labels, column_labels(labels, self._pattern), placement.size
        )
        return self._lay_out(candidate, Axis.TP_ROWS, division)

    def on(
        self,
        placement: Placement,
        *,
        forced: bool,
        reorder: bool = True,
        progress: Progress = no_progress,
    ) -> Iterator[tuple[Layout, Fit]]:
        """Yields the layouts on these PEs, each with its fit. They are not yet lowered."""
        count = placement.size
        for axis, pattern in self._patterns.items():
            most = pattern.shape[0] if forced else tiles_along(pattern.shape[0])
            if not (1 < count <= min(most, MOST_PARTS) and self._problem.can_run_on(placement)):
                continue
            candidate = Candidate(Mesh(((axis, count),)), placement)
            cutting = cuttings(self._problem, candidate.mesh, placement)[0]
            cuts = cutting.rows if axis is Axis.TP_ROWS else cutting.cols
            layout, fitted = self._lay_out(candidate, axis, _Partitioning(cuts))
            yield layout, fitted
            if reorder and axis in self._reordered and not _is_local(layout, axis, pattern):
                division = self._partitioned(candidate, axis, progress)
                # A few very long rows may leave nothing for some part.
                if np.diff(division.cuts).all():
                    yield self._lay_out(candidate, axis, division)

    def _partitioned(self, candidate: Candidate, axis: Axis, progress: Progress) -> _Partitioning:
        # It imports scipy, which planning from a shape does without.
        from sonic.planner.search.partition import partition

        placement = candidate.placement
        mean = fit_evenly(self._problem, candidate.mesh, placement)
        speeds = 1 / busy_seconds(mean, placement, int(axis is Axis.TP_COLS))
        shares = np.broadcast_to(speeds, placement.size)
        labels = partition(self._patterns[axis], shares, placement.addresses, progress)
        return _Partitioning.of_labels(*labels, placement.size)

    def _lay_out(
        self, candidate: Candidate, axis: Axis, division: _Partitioning
    ) -> tuple[Layout, Fit]:
        by_rows = axis is Axis.TP_ROWS
        pattern = self._patterns[axis]
        if division.order is not None and division.other_order is not None:
            pattern = pattern.reordered(division.order, division.other_order)
        used, pieces = zip(*map(_compacted, bands(pattern, division.cuts)), strict=True)
        pieces = pieces if by_rows else tuple(piece.transposed() for piece in pieces)
        blocks = blocks_of(pieces, self._problem.workload.dtype, (-1, 1) if by_rows else (1, -1))
        fitted = fit(self._problem, candidate.mesh, candidate.placement, blocks)
        cuts = division.cuts, np.array([0, pattern.shape[1]])
        row_cuts, col_cuts = cuts if by_rows else cuts[::-1]
        layout = lay_out(
            self._problem, candidate.mesh, candidate.placement, Cutting(row_cuts, col_cuts, fitted)
        )

        shards = [
            replace(shard, touched=features) if by_rows else replace(shard, written=features)
            for shard, features in zip(layout.shards, used, strict=True)
        ]
        if division.other_cuts is not None:
            parts = spans_between(division.other_cuts)
            shards = [
                replace(shard, x_part=part) if by_rows else replace(shard, y_part=part)
                for shard, part in zip(shards, parts, strict=True)
            ]
        orders = [
            o if o is None else tuple(o.tolist()) for o in (division.order, division.other_order)
        ]
        row_order, col_order = orders if by_rows else orders[::-1]
        layout = replace(layout, shards=tuple(shards), row_order=row_order, col_order=col_order)
        return layout, fitted


def bands(pattern: Pattern, cuts: Ints) -> Iterator[Pattern]:
    """Yields the band of rows between each two cuts."""
    band = np.searchsorted(cuts, pattern.rows, side="right") - 1
    order = np.argsort(band.astype(np.int16), kind="stable")
    stops = np.bincount(band, minlength=len(cuts) - 1).cumsum()
    for (top, bottom), own in zip(pairwise(cuts.tolist()), np.split(order, stops), strict=False):
        yield Pattern((bottom - top, pattern.shape[1]), pattern.rows[own] - top, pattern.cols[own])


def _compacted(band: Pattern) -> tuple[tuple[int, ...], Pattern]:
    """Returns the columns that a band touches, and the band without the others."""
    touched, cols = renumbered(band.cols, band.shape[1])
    return tuple(touched.tolist()), Pattern((band.shape[0], len(touched)), band.rows, cols)


def renumbered(cols: Ints, width: int) -> tuple[Ints, Ints]:
    """Returns the columns that occur, and the place of each entry's column among them."""
    if width > 16 * len(cols):
        return np.unique(cols, return_inverse=True)
    occurs = np.zeros(width, dtype=np.bool_)
    occurs[cols] = True
    return np.flatnonzero(occurs), occurs.cumsum()[cols] - 1


def blocks_of(pieces: tuple[Pattern, ...], dtype: DType, shape: tuple[int, int]) -> Blocks:
    """Counts the tiles of each piece, in arrays of this shape."""
    rows, cols = np.array([piece.shape for piece in pieces]).T
    each = [piece.census(dtype).whole().tallies for piece in pieces]

    tallies = (
        stacked(tally, lambda amounts: np.hstack([*map(np.ravel, amounts)]).reshape(shape))
        for tally in zip(*each, strict=True)
    )
    return Blocks(rows.reshape(shape), cols.reshape(shape), *tallies)


def _is_local(layout: Layout, axis: Axis, pattern: Pattern) -> bool:
    """Tells whether so few features cross between shards that a new order could gain little."""
    exchange = layout.exchange("x" if axis is Axis.TP_ROWS else "y")
    return exchange.nbytes < _LITTLE_TRAFFIC * pattern.shape[1] * exchange.dtype.nbytes


def _is_symmetric(pattern: Pattern) -> bool:
    """Tells whether a pattern is its own transpose, so a split by columns offers nothing new."""
    height, width = pattern.shape
    return height == width and np.array_equal(
        np.sort(pattern.keys()), np.sort(pattern.transposed().keys())
    )
