"""Chooses how each block of a mesh is stored, and finds how long it takes and whether it fits."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial, reduce

import numpy as np

from sonic.core.alignment import SECTOR, VECTOR, is_irregular, padded_size, padding_share
from sonic.core.census import Blocks, Flags, Floats, Ints, stacked
from sonic.core.cost.matmul import at_worst, host_bound_seconds
from sonic.core.device import Device
from sonic.core.matmul import MOST_PACKED_SHARE, Matmul, Storage
from sonic.core.precision import Precision
from sonic.planner.ir.mesh import Axis, Mesh
from sonic.planner.ir.placement import Placement
from sonic.planner.ir.usage import TENSORS, Data, TensorName
from sonic.planner.search.problem import Problem

_STORAGES = list(Storage)

_Parts = tuple[int, int, int] | tuple[Ints, Ints, Ints]
"""The `shape` of one mesh, or arrays with those of many."""
_Forms = dict[Storage, Blocks]
"""The blocks as each storage would keep them. The storage to prefer in a tie comes first."""


@dataclass(frozen=True, eq=False)
class Fit:
    """Holds each block's storage, time and memory, for the largest part of the batch."""

    blocks: Blocks
    """The blocks as they are stored. Dense ones have the tiles that a mosaic would have."""
    storage: Ints
    """An index into `Storage`."""
    seconds: Floats
    weight_bytes: Floats
    needed_bytes: Floats
    """The weight and the activations together."""
    capacity_bytes: Floats

    @property
    def is_dense(self) -> Flags:
        found: Flags = np.array([storage.is_dense for storage in _STORAGES])[self.storage]
        return found

    @property
    def room_bytes(self) -> float:
        """Gives what the PE with the least room has left. It is negative if that overflows."""
        return float((self.capacity_bytes - self.needed_bytes).min())

    @property
    def missing_bytes(self) -> float:
        return max(0.0, -self.room_bytes)


def fit(problem: Problem, mesh: Mesh, placement: Placement, blocks: Blocks) -> Fit:
    """Fits blocks that are indexed by [tp_rows, tp_cols] onto the PEs of a placement."""
    forms = _forms(problem, blocks)
    seconds = {storage: np.zeros(1) for storage in forms}
    capacity = np.full(1, np.inf)
    for device, shards in placement.devices:
        # A block must suit every PE that runs it, for any part of the batch and in any copy.
        runs = shards[mesh.numbers].any(axis=0) if len(placement.devices) > 1 else True
        room_bytes = device.memory_bytes - problem.reserved_bytes
        capacity = np.minimum(capacity, np.where(runs, room_bytes, np.inf))
        for storage, mean_s in _seconds(problem, mesh.dp, forms, device).items():
            seconds[storage] = np.maximum(seconds[storage], runs * mean_s)
    widest = int(blocks.rows.max()), int(blocks.cols.max())
    on_each, on_first = _activation_bytes(problem, mesh.shape, blocks, widest)
    on_each[0, 0] += on_first
    devices = [device for device, _ in placement.devices]
    return _choose(problem, mesh.dp, forms, seconds, on_each, capacity, devices)


def fit_evenly(problem: Problem, mesh: Mesh, placement: Placement) -> Fit:
    """Fits the mean block onto every shard. The arrays have one entry, unless the PEs differ."""
    return fit(problem, mesh, placement, _mean_blocks(problem, mesh.shape))


def fit_means(problem: Problem, shapes: Ints, device: Device) -> Fit:
    """Fits the mean block of each of many meshes, given as [mesh, axis], onto its fullest PE."""
    parts = shapes[:, 0], shapes[:, 1], shapes[:, 2]
    blocks = _mean_blocks(problem, parts)
    on_each, on_first = _activation_bytes(problem, parts, blocks, (blocks.rows, blocks.cols))
    forms = _forms(problem, blocks)
    seconds = _seconds(problem, parts[0], forms, device)
    capacity = np.full(1, device.memory_bytes - problem.reserved_bytes)
    return _choose(problem, parts[0], forms, seconds, on_each + on_first, capacity, [device])


def _mean_blocks(problem: Problem, parts: _Parts) -> Blocks:
    _, row_parts, col_parts = parts
    rows = problem.whole.rows // row_parts
    cols = problem.whole.cols // col_parts
    # Real cuts fall between tiles, so a mean must not be taken for an irregular size.
    rows = rows - rows % VECTOR * ((row_parts > 1) & (rows > VECTOR))
    cols = cols - cols % SECTOR * ((col_parts > 1) & (cols > SECTOR))
    return problem.whole.mapped(rows, cols, lambda amount: amount / (row_parts * col_parts))


def _forms(problem: Problem, blocks: Blocks) -> _Forms:
    """Returns the allowed storages that would differ for these blocks."""
    allowed = problem.useful_storages
    forms = {}
    if Storage.DENSE in allowed:
        forms[Storage.DENSE] = blocks
    may_pad = Storage.PADDED in allowed and Precision.of(problem.workload.dtype).uses_tensor_cores
    if may_pad and (is_irregular(blocks.rows).any() or is_irregular(blocks.cols).any()):
        forms[Storage.PADDED] = blocks
    if Storage.MOSAIC in allowed:
        forms[Storage.MOSAIC] = blocks
    if Storage.EXPANDED in allowed and blocks.nonzeros:
        forms[Storage.EXPANDED] = blocks.expanded()
    reordered = problem.reordered if Storage.REORDERED in allowed else None
    if reordered is not None and _is_whole(problem, blocks).any():
        forms[Storage.REORDERED] = reordered.mapped(blocks.rows, blocks.cols, lambda n: n)
    return forms


def _is_whole(problem: Problem, blocks: Blocks) -> Flags:
    rows, cols = problem.workload.shape
    found: Flags = (blocks.rows == rows) & (blocks.cols == cols)
    return found


def _seconds(
    problem: Problem, dp: int | Ints, forms: _Forms, device: Device
) -> dict[Storage, Floats]:
    """Returns the time of each block in each storage, in the mean call."""
    seconds = problem.operator.seconds
    batches = [(-(-size // dp), share) for size, share in problem.batch.shares]
    return {
        storage: np.sum([part * seconds(blocks, storage, n, device) for n, part in batches], axis=0)
        for storage, blocks in forms.items()
    }


def _choose(
    problem: Problem,
    dp: int | Ints,
    forms: _Forms,
    seconds: dict[Storage, Floats],
    activation_bytes: Floats,
    capacity: Floats,
    devices: Sequence[Device],
) -> Fit:
    """Gives each block the fastest storage that fits, or the smallest if none does."""
    first, *others = forms
    weights = {
        storage: reduce(
            np.maximum, (problem.operator.weight_bytes(blocks, storage, on) for on in devices)
        )
        for storage, blocks in forms.items()
    }
    sizes = {storage: nbytes + activation_bytes for storage, nbytes in weights.items()}
    if Storage.REORDERED in forms:
        # The orders were found for the whole weight, and say nothing of a part of it.
        sizes[Storage.REORDERED] += np.where(_is_whole(problem, forms[first]), 0, np.inf)
    if Storage.PADDED in forms:
        sizes[Storage.PADDED] += _padding_bytes(problem, dp, forms[first])

    def judged_seconds(storage: Storage) -> Floats:
        if storage is Storage.DENSE or not problem.needs_clear_gain:
            return seconds[storage]
        batch = problem.batch.largest
        worst_s = at_worst(seconds[storage], batch, problem.operator.dtype, storage)
        if first is not Storage.DENSE:
            return worst_s
        matmul = Matmul(forms[storage], Precision.of(problem.workload.dtype), storage, batch)
        host_s = host_bound_seconds(matmul, problem.machine.pes[0])
        return np.where(seconds[first] < host_s, np.inf, worst_s)

    judged_s = judged_seconds(first)
    needed = sizes[first]
    choice = np.zeros(np.broadcast(judged_s, needed).shape, dtype=np.int64)
    for index, other in enumerate(others, start=1):
        other_s = judged_seconds(other)
        gains = other_s < judged_s
        if first is Storage.DENSE and not other.is_dense:
            # A mosaic that saves no bytes could win only by its launch, after another of Sonic's.
            gains = gains & (weights[other] < MOST_PACKED_SHARE * weights[first])
        time_decides = (np.maximum(needed, sizes[other]) <= capacity) & (not problem.saves_memory)
        wins = np.where(time_decides, gains, sizes[other] < needed)
        choice = np.where(wins, index, choice)
        judged_s = np.where(wins, other_s, judged_s)
        needed = np.where(wins, sizes[other], needed)
    return Fit(
        blocks=_chosen_blocks(list(forms.values()), choice),
        storage=np.array([_STORAGES.index(storage) for storage in forms])[choice],
        seconds=np.choose(choice, [seconds[storage] for storage in forms]),
        weight_bytes=np.choose(choice, list(weights.values())),
        needed_bytes=needed,
        capacity_bytes=capacity,
    )


def _padding_bytes(problem: Problem, dp: int | Ints, blocks: Blocks) -> Floats:
    """Returns the size of the padded copies of `x` and `y`, or infinity beyond `max_padding`."""
    precision = Precision.of(problem.workload.dtype)
    y_bytes = is_irregular(blocks.rows) * padded_size(blocks.rows) * precision.output.nbytes
    x_bytes = is_irregular(blocks.cols) * padded_size(blocks.cols) * precision.activation.nbytes
    nbytes = np.ceil(problem.batch.largest / dp) * (x_bytes + y_bytes)
    return np.where(padding_share(blocks.rows, blocks.cols) <= problem.max_padding, nbytes, np.inf)


def _chosen_blocks(forms: list[Blocks], choice: Ints) -> Blocks:
    """Takes each block from the form that was chosen for it."""
    if all(form is forms[0] for form in forms):
        return forms[0]
    tallies = zip(*(form.tallies[:2] for form in forms), strict=True)
    chosen = (stacked(tally, partial(np.choose, choice)) for tally in tallies)
    return Blocks(forms[0].rows, forms[0].cols, *chosen)


def _activation_bytes(
    problem: Problem, parts: _Parts, blocks: Blocks, widest: tuple[int, int] | tuple[Ints, Ints]
) -> tuple[Floats, Floats]:
    """Returns the activations that each shard holds, and those that the first holds besides.

    Each has its own blocks. A PE that has all of `x` or `y` has that too, and a buffer for it.
    """
    operator = problem.operator
    batch = problem.batch.largest
    dp, row_parts, col_parts = parts
    size = dp * row_parts * col_parts
    along = dict(zip(Axis, np.array(parts), strict=True))

    def pieces(tensor: TensorName) -> Ints:
        found: Ints = np.prod([along[axis] for axis in operator.axes(tensor)], axis=0)
        return found

    on_each = operator.activation_bytes(blocks, np.ceil(float(batch) / dp), pieces("y") < size)
    buffer_widths = {
        "x": (problem.io.x is Data.ONE) * col_parts * widest[1],
        "y": row_parts * widest[0],
    }
    whole = {data: np.zeros(()) for data in Data}
    for tensor in TENSORS:
        height, width = operator.tensor_shape(tensor, batch)
        is_packed = (pieces(tensor) > 1) & operator.is_batched
        features = width + is_packed * buffer_widths[tensor]
        data = problem.io.of(tensor)
        whole[data] = whole[data] + (size > 1) * float(height) * features * operator.dtype.nbytes
    return on_each + whole[Data.ALL], whole[Data.ONE]
