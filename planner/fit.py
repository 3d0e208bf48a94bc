"""For the blocks of a grid: how each is best stored, how long it takes, and whether it fits."""

from dataclasses import dataclass
from functools import partial

import numpy as np

from sonic.core.census import AnalyticCensus, Blocks, Flags, Floats, Ints, stacked
from sonic.core.cost import Storage, at_worst, elementwise_seconds, kernel_seconds, weight_bytes
from sonic.core.device import Device
from sonic.core.sparsity import Unstructured
from sonic.core.tiles import Format
from sonic.planner.grid import Grid
from sonic.planner.layout import token_width
from sonic.planner.placement import Placement
from sonic.planner.problem import Problem
from sonic.planner.usage import Data

_STORAGES = list(Storage)

_Parts = tuple[int, int, int] | tuple[Ints, Ints, Ints]
"""Along batch, rows and columns: of one grid, or of many."""


@dataclass(frozen=True, eq=False)
class Fit:
    """Arrays with an entry for each block, for the largest part of the batch."""

    blocks: Blocks
    """As they are stored; those kept dense, as a mosaic would have them."""
    storage: Ints
    """An index into `Storage`."""
    seconds: Floats
    needed_bytes: Floats
    capacity_bytes: Floats

    @property
    def is_dense(self) -> Flags:
        found: Flags = self.storage == _STORAGES.index(Storage.DENSE)
        return found

    @property
    def fullest_bytes(self) -> float:
        """On the PE with the least room left."""
        return float(self.needed_bytes.flat[(self.needed_bytes - self.capacity_bytes).argmax()])

    @property
    def room_bytes(self) -> float:
        """What that PE has left."""
        return float((self.capacity_bytes - self.needed_bytes).min())

    @property
    def missing_bytes(self) -> float:
        """By how much that PE overflows."""
        return max(0.0, float((self.needed_bytes - self.capacity_bytes).max()))


def fit(problem: Problem, grid: Grid, placement: Placement, blocks: Blocks) -> Fit:
    """For blocks of [row, column]."""
    forms = _forms(problem, blocks)
    seconds = {storage: np.zeros(1) for storage in forms}
    capacity = np.full(1, np.inf)
    for device, shards in placement.devices:
        # A block must suit every PE that runs it, for any part of the batch and in any copy.
        runs = shards[grid.pes].any(axis=0) if len(placement.devices) > 1 else True
        capacity = np.minimum(capacity, np.where(runs, device.memory_bytes, np.inf))
        for storage, mean in _seconds(problem, grid.shape[0], forms, device).items():
            seconds[storage] = np.maximum(seconds[storage], runs * mean)
    widest = int(blocks.rows.max()), int(blocks.cols.max())
    on_each, on_first = _activation_bytes(problem, grid.shape, blocks, widest)
    on_each[0, 0] += on_first
    return _choose(problem, forms, seconds, on_each, capacity)


def fit_evenly(problem: Problem, grid: Grid, placement: Placement) -> Fit:
    """As if every shard got the mean block. Its arrays have one entry, unless the PEs differ."""
    return fit(problem, grid, placement, _mean_blocks(problem, grid.shape))


def fit_means(problem: Problem, shapes: Ints, device: Device) -> Fit:
    """The mean block of each of many grids, [grid, axis], on the fullest PE."""
    parts = shapes[:, 0], shapes[:, 1], shapes[:, 2]
    blocks = _mean_blocks(problem, parts)
    on_each, on_first = _activation_bytes(problem, parts, blocks, (blocks.rows, blocks.cols))
    forms = _forms(problem, blocks)
    seconds = _seconds(problem, parts[0], forms, device)
    return _choose(problem, forms, seconds, on_each + on_first, np.full(1, device.memory_bytes))


def _mean_blocks(problem: Problem, parts: _Parts) -> Blocks:
    whole, (_, row_parts, col_parts) = problem.whole, parts
    rows, cols = whole.rows // row_parts, whole.cols // col_parts
    # Real cuts fall between tiles, so a mean must not be taken for an unaligned width.
    cols = cols - cols % 16 * ((col_parts > 1) & (cols > 16))
    return whole.mapped(rows, cols, lambda amount: amount / (row_parts * col_parts))


def _forms(problem: Problem, blocks: Blocks) -> dict[Storage, Blocks]:
    """The storages that could differ, the one to prefer in a tie first."""
    census = problem.workload.census
    is_full = isinstance(census, AnalyticCensus) and census.sparsity == Unstructured(0.0)
    if is_full and list(blocks.tiles) == [Format.DENSE]:
        return {Storage.DENSE: blocks}
    forms = {Storage.DENSE: blocks, Storage.MOSAIC: blocks}
    if blocks.nonzeros:
        forms[Storage.EXPANDED] = blocks.expanded()
    if problem.reordered is not None and _is_whole(problem, blocks).any():
        forms[Storage.REORDERED] = problem.reordered.mapped(blocks.rows, blocks.cols, lambda n: n)
    return forms


def _is_whole(problem: Problem, blocks: Blocks) -> Flags:
    rows, cols = problem.workload.shape
    found: Flags = (blocks.rows == rows) & (blocks.cols == cols)
    return found


def _seconds(
    problem: Problem, batch_parts: int | Ints, forms: dict[Storage, Blocks], device: Device
) -> dict[Storage, Floats]:
    op, dtype = problem.workload.op, problem.workload.dtype
    if op.is_elementwise:
        elements = forms[Storage.DENSE].rows
        return dict.fromkeys(forms, elementwise_seconds(elements, op, dtype, device))
    return {
        storage: np.sum(
            [
                share * kernel_seconds(blocks, -(-size // batch_parts), dtype, device, storage)
                for size, share in problem.batch.shares
            ],
            axis=0,
        )
        for storage, blocks in forms.items()
    }


def _choose(
    problem: Problem,
    forms: dict[Storage, Blocks],
    seconds: dict[Storage, Floats],
    activation_bytes: Floats,
    capacity: Floats,
) -> Fit:
    """Gives each block the fastest storage that fits, or the smallest if none does."""
    has_weight, dtype = not problem.workload.op.is_elementwise, problem.workload.dtype
    first, times = forms[Storage.DENSE], [seconds[storage] for storage in forms]
    sizes = [has_weight * weight_bytes(b, dtype, s) + activation_bytes for s, b in forms.items()]
    if Storage.REORDERED in forms:
        # The orders were found for the whole weight, and say nothing of a part of it.
        sizes[-1] = np.where(_is_whole(problem, first), sizes[-1], np.inf)
    shape = np.broadcast(times[0], sizes[0]).shape
    place, feared, needed, time = np.zeros(shape, dtype=np.int64), times[0], sizes[0], times[0]
    for other in range(1, len(forms)):
        both_fit = np.maximum(needed, sizes[other]) <= capacity
        cautious = at_worst(times[other], problem.batch.largest)
        # One that saves no bytes could win only by its launch, and only after another of Sonic's.
        gains = (cautious < feared) & (sizes[other] < sizes[0])
        wins = np.where(both_fit, gains, sizes[other] < needed)
        place, feared = np.where(wins, other, place), np.where(wins, cautious, feared)
        needed, time = np.where(wins, sizes[other], needed), np.where(wins, times[other], time)
    storage = np.array([_STORAGES.index(storage) for storage in forms])[place]
    return Fit(_picked(list(forms.values()), place), storage, time, needed, capacity)


def _picked(forms: list[Blocks], place: Ints) -> Blocks:
    """Each block from the form at its `place`."""
    if len(forms) <= 2:
        return forms[0]

    tallies = zip(*(form.tallies[:2] for form in forms), strict=True)
    picked = (stacked(tally, partial(np.choose, place)) for tally in tallies)
    return Blocks(forms[0].rows, forms[0].cols, *picked)


def _activation_bytes(
    problem: Problem, parts: _Parts, blocks: Blocks, widest: tuple[int, int] | tuple[Ints, Ints]
) -> tuple[Floats, Floats]:
    """What each shard holds, and what the first holds besides.

    That is a shard's own blocks; and on a PE that has all of `x` or `y`, that and its buffer.
    """
    workload, batch = problem.workload, float(problem.batch.largest)
    dtype, (batch_parts, row_parts, col_parts) = workload.dtype, parts
    x_width, y_width = (token_width(workload.shape, workload.op, name) for name in ("x", "y"))
    tokens, is_split = np.ceil(batch / batch_parts), batch_parts * row_parts * col_parts > 1
    read = blocks.rows * workload.op.inputs if workload.op.is_elementwise else blocks.cols
    written = blocks.rows * np.where(col_parts > 1, dtype.accumulator.nbytes, dtype.nbytes)
    on_each: Floats = tokens * (written + read * dtype.nbytes)

    scatters = (batch_parts * col_parts > 1) & (problem.ends.x is Data.ONE)
    gathers = (batch_parts * row_parts > 1) & (not workload.op.is_elementwise)
    widths = x_width + scatters * col_parts * widest[1], y_width + gathers * row_parts * widest[0]
    whole = {data: np.zeros(()) for data in Data}
    for data, width in zip(problem.ends, widths, strict=True):
        whole[data] = whole[data] + is_split * batch * width * dtype.nbytes
    return on_each + whole[Data.ALL], whole[Data.ONE]
