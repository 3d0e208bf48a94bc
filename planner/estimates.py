"""Puts candidates in order without cutting the weight, as if it could be shared out evenly."""

import heapq
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np

from sonic.core.cost import Storage, weight_bytes
from sonic.core.device import Device
from sonic.planner.fit import fit_means
from sonic.planner.floors import Floor
from sonic.planner.grid import Axis, Grid
from sonic.planner.layout import token_width
from sonic.planner.moving import moving_seconds
from sonic.planner.overlap import LEAST_CONTENTION, chunk_rows_to_try, turn_seconds
from sonic.planner.phases import Phase, handovers, phases
from sonic.planner.placement import Placement
from sonic.planner.pricing import exchange_seconds, packing_seconds
from sonic.planner.problem import Problem
from sonic.planner.usage import Rank

_SLACK = 0.97
"""An estimate ignores imbalance and padding, so this much of it is hardly ever above the price."""

_Shape = tuple[int, int, int]


@dataclass(frozen=True)
class Candidate:
    grid: Grid
    placement: Placement


class Estimates:
    """Optimistic ranks: first one that needs no route, and then, where it matters, a closer one."""

    def __init__(self, problem: Problem) -> None:
        self._problem = problem
        self._means: dict[tuple[Device, _Shape], tuple[float, float]] = {}
        self._handovers: dict[Placement, float] = {}
        self._close: dict[Candidate, Rank] = {}
        self._sent: dict[_Shape, list[tuple[Phase, float, float]]] = {}
        self._floor = cache(Floor.of)
        self._may_overlap = bool(chunk_rows_to_try(problem.batch.largest))

    def ranked(
        self, candidates: Sequence[Candidate], promising: Callable[[Rank], bool]
    ) -> Iterator[tuple[Rank, Candidate]]:
        """Best first, for as long as they are `promising`."""
        self._fit_means(candidates)
        heap = [(self._rough(one), order, False) for order, one in enumerate(candidates)]
        heapq.heapify(heap)
        while heap and promising(heap[0][0]):
            rank, order, is_close = heapq.heappop(heap)
            if is_close or rank.missing_bytes:
                yield rank, candidates[order]
            else:
                heapq.heappush(heap, (self._closer(candidates[order]), order, True))

    def _rough(self, candidate: Candidate) -> Rank:
        grid, placement = candidate.grid, candidate.placement
        floor = self._floor(placement.enclosure)
        # Handing x and y over is the same for all grids on these PEs, so it is priced just once.
        seconds = self._handover_seconds(placement) if placement.pes[0] else 0.0
        for phase, nbytes, share in self._buffers(grid):
            seconds += share * floor.seconds(phase.op, nbytes, grid.parts(phase.along))
            if not self._problem.workload.op.is_elementwise:
                seconds += share * packing_seconds(phase.op, nbytes, placement)
        return self._rank(candidate, seconds)

    def _closer(self, candidate: Candidate) -> Rank:
        if candidate not in self._close:
            grid, placement = candidate.grid, candidate.placement
            in_place = self._problem.workload.op.is_elementwise
            seconds = self._handover_seconds(placement) + self._moving_seconds(candidate)
            for phase, nbytes, share in self._buffers(grid):
                groups = placement.pes[phase.groups(grid)]
                seconds += share * exchange_seconds(
                    phase.op, nbytes, groups, placement, in_place=in_place
                )
            self._close[candidate] = self._rank(candidate, seconds)
        return self._close[candidate]

    def _rank(self, candidate: Candidate, traffic_s: float) -> Rank:
        missing_bytes, compute_s = self._compute(candidate)
        seconds = compute_s + traffic_s
        if self._may_overlap:
            seconds = turn_seconds(compute_s, traffic_s, LEAST_CONTENTION)
        return self._problem.goal.rank(missing_bytes, _SLACK * seconds, candidate.grid.size)

    def _compute(self, candidate: Candidate) -> tuple[float, float]:
        """The bytes that are missing, and the seconds."""
        devices, shape = candidate.placement.devices, candidate.grid.shape
        if len(devices) == 1:
            over_bytes, seconds = self._means[devices[0][0], shape]
            return max(0.0, over_bytes), seconds
        # Unequal PEs get shares that suit their speeds, or failing that their memories.
        launch_s = min(device.launch_s for device, _ in devices)
        means = np.array([self._means[device, shape] for device, _ in devices])
        runs = np.array([shards for _, shards in devices])
        over, times = np.where(runs, means.T[:, :, None], -math.inf).max(axis=1)
        # The batch is cut evenly, so a block takes as long as the slowest PE that has it.
        times = times[candidate.grid.pes].max(axis=0)
        busy_s = 1 / np.mean(1 / np.maximum(times - launch_s, 1e-12))
        return max(0.0, float(over.mean())), launch_s + float(busy_s)

    def _fit_means(self, candidates: Sequence[Candidate]) -> None:
        """All shapes at once, since each call of the cost model has a large fixed cost."""
        shapes = {one.grid.shape for one in candidates}
        placements = {one.placement for one in candidates}
        for device in {device for placement in placements for device, _ in placement.devices}:
            if new := [shape for shape in shapes if (device, shape) not in self._means]:
                means = fit_means(self._problem, np.array(new), device)
                over = (means.needed_bytes - means.capacity_bytes).ravel().tolist()
                for shape, *pair in zip(new, over, means.seconds.ravel().tolist(), strict=True):
                    self._means[device, shape] = pair[0], pair[1]

    def _buffers(self, grid: Grid) -> list[tuple[Phase, float, float]]:
        """Each collective at each batch: its bytes, and its share of the calls."""
        if grid.shape in self._sent:
            return self._sent[grid.shape]
        workload, found = self._problem.workload, self._sent.setdefault(grid.shape, [])
        for phase in phases(grid, self._problem.ends, workload.op):
            axis = Axis.COLS if phase.tensor == "x" else Axis.ROWS
            pieces = grid.parts({Axis.BATCH, axis} - set(phase.along))
            width = token_width(workload.shape, workload.op, phase.tensor)
            token_bytes = width * phase.travels_as(workload.dtype).nbytes / pieces
            found += [(phase, n * token_bytes, share) for n, share in self._problem.batch.shares]
        return found

    def _handover_seconds(self, placement: Placement) -> float:
        if placement not in self._handovers:
            problem, workload = self._problem, self._problem.workload
            seconds = 0.0
            for one in handovers(placement.pes, problem.ends, len(problem.machine.pes)):
                nbytes = (
                    token_width(workload.shape, workload.op, one.tensor) * workload.dtype.nbytes
                )
                for size, share in problem.batch.shares:
                    seconds += share * exchange_seconds(one.op, size * nbytes, [one.pes], placement)
            self._handovers[placement] = seconds
        return self._handovers[placement]

    def _moving_seconds(self, candidate: Candidate) -> float:
        problem, grid = self._problem, candidate.grid
        if not problem.goal.uses or problem.workload.op.is_elementwise:
            return 0.0
        least = min(weight_bytes(problem.whole, problem.workload.dtype, s).item() for s in Storage)
        block_bytes = least / (grid.shape[1] * grid.shape[2])
        return moving_seconds(grid, candidate.placement, block_bytes) / problem.goal.uses
