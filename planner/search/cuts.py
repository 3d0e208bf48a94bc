"""Finds cut points that give every shard of a mesh the same predicted time."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, lru_cache
from itertools import pairwise

import numpy as np

from sonic.core.census import Floats, Ints, TileCensus
from sonic.core.device import Device
from sonic.core.matmul import Storage
from sonic.planner.cost.fit import Fit, fit, fit_evenly
from sonic.planner.ir.layout import Layout, batch_spans
from sonic.planner.ir.lowering import with_even_parts
from sonic.planner.ir.mesh import Mesh, granule_of
from sonic.planner.ir.node import Node
from sonic.planner.ir.placement import Placement
from sonic.planner.ir.steps import Shard, Span, StoredBlock
from sonic.planner.search.problem import REMEMBERED_QUESTIONS, Problem
from sonic.planner.search.rounding import roundings_of

_BALANCING_ROUNDS = 4
_MEMORY_BISECTIONS = 10
"""The steps of the search between shares that follow the PEs' memories and their speeds."""
_MOST_STRIPS = 1 << 16
"""A vast weight gets wider strips, since each is counted to balance it."""
_LONGEST_BALANCED = 1 << 27
"""A mere shape may be far too long to list its strips."""
_LARGEST_CACHED = 64
"""The most shards of a mesh whose cuts are cached between plans."""


@dataclass(frozen=True, eq=False)
class Cutting:
    """Holds the cut points along the rows and the columns, and how the blocks between them fit."""

    rows: Ints
    cols: Ints
    fit: Fit

    @property
    def score(self) -> tuple[float, float]:
        return self.fit.missing_bytes, float(self.fit.seconds.max())


def cuttings(problem: Problem, mesh: Mesh, placement: Placement) -> Sequence[Cutting]:
    """Returns the cuts that best balance the shards, and then even cuts, if those are others."""
    (device, _), *others = placement.devices
    if others or mesh.size > _LARGEST_CACHED:
        return _find_cuttings(problem, mesh, placement)
    known = _known_cuttings(problem.question, device)
    if mesh not in known:
        known[mesh] = _find_cuttings(problem, mesh, placement)
    return known[mesh]


@lru_cache(maxsize=REMEMBERED_QUESTIONS)
def _known_cuttings(question: object, device: Device) -> dict[Mesh, Sequence[Cutting]]:
    """Lets the points of a sweep share cuts, which on PEs of one type depend on no link."""
    return {}


def _find_cuttings(problem: Problem, mesh: Mesh, placement: Placement) -> Sequence[Cutting]:
    """Balances the shards' predicted times.

    Time is not a sum over tiles, as each shard has its own roofline and storage. So it first cuts
    by bytes, then rescales the loads inside each shard to add up to its time, and cuts again.
    Unequal PEs get loads in proportion to their speeds, as far as their memories allow.
    """
    census = problem.workload.census
    is_real = isinstance(census, TileCensus)
    node = problem.workload.nodes[0]
    # Rows are cut between tiles anyway, unless so many shards are forced that they cannot be.
    groups = 1, node.granules[1]
    sides = [
        Strips.of_weight(length, parts, group, is_real=is_real)
        for length, parts, group in zip(census.shape, mesh.shape[1:], groups, strict=True)
    ]

    def cut_at(rows: Ints, cols: Ints) -> Cutting:
        return Cutting(rows, cols, fit(problem, mesh, placement, census.blocks(rows, cols)))

    best = latest = even = cut_at(*(side.even_cuts() for side in sides))
    is_uniform = len(placement.devices) == 1 or max(census.shape) > _LONGEST_BALANCED
    if (is_uniform and not is_real) or even.fit.seconds.size == 1:
        return [even]

    mean = fit_evenly(problem, mesh, placement)
    speeds = [1 / busy_seconds(mean, placement, axis) for axis in range(2)]
    sizes = [
        strip_bytes(node, axis, side.edges(), problem.batch.largest)
        for axis, side in enumerate(sides)
    ]
    loads = sizes
    for turn in range(_BALANCING_ROUNDS):
        cuts = list(map(Strips.balanced_cuts, sides, loads, speeds))
        if not all(map(np.array_equal, cuts, (latest.rows, latest.cols))):
            latest = cut_at(*cuts)
        elif turn:
            break
        best = min(best, latest, key=lambda cutting: cutting.score)
        totals = [busy_seconds(latest.fit, placement, axis) * speeds[axis] for axis in range(2)]
        loads = list(map(Strips.rescaled, sides, loads, cuts, totals))
    if best.fit.missing_bytes and len(placement.devices) > 1:
        rooms = [np.maximum(mean.capacity_bytes.min(axis=1 - axis), 1) for axis in range(2)]
        # At a level of 0 shares follow the memories, and at 1 the speeds.
        low, level, high = 0.0, 0.0, 1.0
        for _ in range(_MEMORY_BISECTIONS):
            shares = [_capped(*pair, level) for pair in zip(speeds, rooms, strict=True)]
            latest = cut_at(*map(Strips.balanced_cuts, sides, sizes, shares))
            best = min(best, latest, key=lambda cutting: cutting.score)
            low, high = (low, level) if latest.fit.missing_bytes else (level, high)
            if not high:
                break
            level = (low + high) / 2
    return [even] if best is even else [best, even]


def lay_out(problem: Problem, mesh: Mesh, placement: Placement, cutting: Cutting) -> Layout:
    """Builds the shards of a cut operator. The layout is not yet lowered."""
    rows, cols = (spans_between(cuts) for cuts in (cutting.rows, cutting.cols))
    stored = stored_blocks(cutting.fit)
    roundings = roundings_of(problem, mesh, placement, cutting.fit.blocks, cutting.rows)
    batches = batch_spans(mesh, problem.batch.largest)
    places = zip(placement.pes.tolist(), batches, mesh.coordinates, strict=True)
    shards = tuple(
        Shard(
            pe=pe,
            rows=rows[row],
            cols=cols[col],
            batch=batch,
            rounding=roundings.get((row, col)),
            **vars(stored[row][col]),
        )
        for pe, batch, (_, row, col) in places
    )
    return with_even_parts(Layout(problem.operator, problem.io, mesh, shards))


def stored_blocks(fitted: Fit) -> list[list[StoredBlock]]:
    """Says how each block is kept, by its place along the rows and then the columns."""
    tiles, nonzeros = fitted.blocks.tiles, fitted.blocks.nonzeros
    storages = list(Storage)

    # Most blocks of a large mesh are alike, and share one record.
    @cache
    def stored(chosen: int, *counts: float) -> StoredBlock:
        of_tiles = dict(zip(tiles, counts, strict=False))
        of_nonzeros = dict(zip(nonzeros, counts[len(tiles) :], strict=True))
        return StoredBlock(storages[chosen], of_tiles, of_nonzeros)

    grids = (grid.tolist() for grid in (fitted.storage, *tiles.values(), *nonzeros.values()))
    return [list(map(stored, *in_row)) for in_row in zip(*grids, strict=True)]


def spans_between(cuts: Ints) -> list[Span]:
    return [Span(start, stop) for start, stop in pairwise(cuts.tolist())]


def busy_seconds(fitted: Fit, placement: Placement, axis: int) -> Floats:
    """Returns the longest time, less its launch, in each band of rows (axis 0) or of columns."""
    launch_s = min(device.launch_s for device, _ in placement.devices)
    longest: Floats = np.maximum(fitted.seconds - launch_s, 1e-12).max(axis=1 - axis)
    return longest


def strip_bytes(node: Node, axis: int, edges: Ints, batch: int) -> Floats:
    """Returns the bytes that each strip of rows (axis 0) or of columns makes a kernel move."""
    cuts = [np.array([0, length]) for length in node.shape]
    cuts[axis] = edges
    stored = node.operator.weight_bytes(node.census.blocks(*cuts), Storage.MOSAIC).ravel()
    moved: Floats = stored + np.diff(edges) * float(node.dtype.nbytes * batch)
    return moved


def _capped(speeds: Floats, rooms: Floats, level: float) -> Floats:
    """Returns shares that fill the tightest PEs equally, and follow the speeds of the others."""
    tightness = speeds / rooms
    cap = tightness.min() ** (1 - level) * tightness.max() ** level
    shares: Floats = np.minimum(speeds, cap * rooms)
    return shares


@dataclass(frozen=True)
class Strips:
    """Divides a length that is to be cut into `parts` into strips, which no cut may divide."""

    length: int
    parts: int
    granule: int

    @classmethod
    def of_weight(cls, length: int, parts: int, group: int = 1, *, is_real: bool) -> "Strips":
        granule = granule_of(length, parts, group) or 1
        if is_real:
            granule *= max(length // granule // max(_MOST_STRIPS, 64 * parts), 1)
        return cls(length, parts, granule)

    @property
    def count(self) -> int:
        return -(-self.length // self.granule)

    def edges(self) -> Ints:
        return self._points(np.arange(self.count + 1))

    def even_cuts(self) -> Ints:
        # Spare strips go to the last parts, since the very last strip may be a short one.
        each, spare = divmod(self.count, self.parts)
        index = np.arange(self.parts + 1)
        if each == 0:
            return self._points(index)
        return self._points(index * each + np.maximum(index - (self.parts - spare), 0))

    def balanced_cuts(self, loads: Floats, speeds: Floats) -> Ints:
        """Minimises the largest load over speed of any part, by bisection on that ratio."""
        if not 1 < self.parts < self.count:
            return self.even_cuts()
        sums = np.concatenate([[0], loads.cumsum()])
        speeds = np.broadcast_to(speeds / speeds.max(), self.parts)
        low = max(sums[-1] / speeds.sum(), loads.max())
        high = (low + loads.max() / speeds.min()) * (1 + 1e-9)
        while high - low > 1e-4 * high:
            limit = (low + high) / 2
            covers = self._fill(sums, limit * speeds)[-1] == self.count
            low, high = (low, limit) if covers else (limit, high)
        return self._points(np.array(self._fill(sums, high * speeds)))

    def rescaled(self, loads: Floats, cuts: Ints, totals: Floats) -> Floats:
        """Scales the loads so that those between each pair of cuts add up to its total."""
        part = np.searchsorted(cuts, self.edges()[:-1], side="right") - 1
        scaled: Floats = loads * totals[part] / np.bincount(part, loads)[part]
        return scaled

    def _fill(self, sums: Floats, limits: Floats) -> list[int]:
        """Fills parts up to their limits in turn, leaving a strip for each one to come."""
        stops = [0]
        for to_come, limit in zip(reversed(range(self.parts)), limits.tolist(), strict=True):
            stop = int(sums.searchsorted(sums[stops[-1]] + limit, side="right")) - 1
            stops.append(min(stop, self.count - to_come))
        return stops

    def _points(self, strips: Ints) -> Ints:
        return np.minimum(strips * self.granule, self.length)
