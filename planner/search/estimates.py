"""Orders candidates without cutting the weight, as if it could be shared out evenly."""

import heapq
import math
from collections.abc import Callable, Iterator, Sequence
from functools import cache, lru_cache
from typing import NamedTuple

import numpy as np

from sonic.core.device import Device
from sonic.planner.cost.fit import fit_means
from sonic.planner.cost.overlap import added_seconds, chunk_rows_to_try, contention_on, turn_seconds
from sonic.planner.ir.mesh import Mesh, MeshShape
from sonic.planner.ir.placement import Placement
from sonic.planner.ir.usage import PlanScore
from sonic.planner.search.problem import REMEMBERED_QUESTIONS, Problem
from sonic.planner.search.traffic_estimates import TrafficEstimates

_SLACK = 0.97
"""An estimate ignores imbalance and padding, so this much of it is hardly ever above the price."""
_TRAFFIC_SLACK = 0.995
"""This much of the estimated traffic counts, as even shares are sent no slower than real ones."""


class Candidate(NamedTuple):
    """Pairs a mesh with the PEs that it would lie on."""

    mesh: Mesh
    placement: Placement


class _Mean(NamedTuple):
    """Describes the mean shard of a mesh, on one type of PE."""

    over_bytes: float
    """The bytes that the shard needs beyond the PE's memory, which are negative if it fits."""
    seconds: float
    contention: float


class _ComputeEstimate(NamedTuple):
    missing_bytes: float
    seconds: float


class Estimates:
    """Gives optimistic scores: a rough one that needs no route, and where it matters a closer."""

    def __init__(self, problem: Problem, traffic: TrafficEstimates | None = None) -> None:
        """`traffic` may be that of the same problem in other storages."""
        self._problem = problem
        self.traffic = traffic or TrafficEstimates(problem)
        self._means: dict[Device, dict[MeshShape, _Mean]] = {}
        self._scores: dict[tuple[MeshShape | Candidate, float, bool], PlanScore] = {}
        self._close: dict[Candidate, PlanScore] = {}
        self._chunks = [
            problem.batch.largest // n for n in chunk_rows_to_try(problem.batch.largest)
        ]

    def ranked(
        self, candidates: Sequence[Candidate], promising: Callable[[PlanScore], bool]
    ) -> Iterator[tuple[PlanScore, Candidate]]:
        """Yields the candidates best first, for as long as their scores are `promising`."""
        self._fit_means(candidates)
        # Each score is at least the one before, and takes longer to find.
        refinements = self._floored, self._rough, self.closer
        heap = [(self._score(c, 0.0, may_overlap=False), n, 0) for n, c in enumerate(candidates)]
        heapq.heapify(heap)
        # Many candidates tie, and what is promising changes only while the caller has its turn.
        is_promising = cache(promising)
        while heap and is_promising(heap[0][0]):
            score, order, done = heapq.heappop(heap)
            if done == len(refinements) or (done > 1 and score.missing_bytes):
                yield score, candidates[order]
                is_promising.cache_clear()
            else:
                heapq.heappush(heap, (refinements[done](candidates[order]), order, done + 1))

    def may_beat(self, candidate: Candidate, bar: PlanScore) -> bool:
        """Tells whether a ranked candidate could beat `bar` in any storage, fully overlapped."""
        missing_bytes, compute_s = self._compute(candidate)
        for bound in (self.traffic.floor_seconds, self.traffic.least_seconds):
            seconds = _SLACK * max(compute_s, bound(*candidate))
            if self._problem.goal.score(missing_bytes, seconds, candidate.mesh.size) >= bar:
                return False
        return True

    def _floored(self, candidate: Candidate) -> PlanScore:
        traffic_s = self.traffic.floor_seconds(*candidate)
        return self._score(candidate, traffic_s, may_overlap=bool(self._chunks))

    def _rough(self, candidate: Candidate) -> PlanScore:
        traffic_s = self.traffic.least_seconds(*candidate)
        return self._score(candidate, traffic_s, may_overlap=bool(self._chunks))

    def closer(self, candidate: Candidate) -> PlanScore:
        """Returns the score with real routes and turns, for a candidate that has been ranked."""
        if candidate not in self._close:
            seconds = sum(map(sum, self.traffic.sides(candidate.mesh, candidate.placement, 1)))
            # Of a mix only the mean time to compute is known, and not how it falls on the turns.
            is_mix = len(self._problem.batch.calls) > 1
            busy_s = self._compute(candidate).seconds
            may_gain = turn_seconds(busy_s, seconds, self._contention(candidate)) < busy_s + seconds
            for chunks in self._chunks if may_gain and not is_mix else ():
                if (finer_s := self._added_seconds(candidate, chunks)) >= seconds:
                    break
                seconds = finer_s
            seconds += self.traffic.moving_seconds(candidate.mesh, candidate.placement)
            may_overlap = is_mix and bool(self._chunks)
            self._close[candidate] = self._score(candidate, seconds, may_overlap=may_overlap)
        return self._close[candidate]

    def _added_seconds(self, candidate: Candidate, chunks: int) -> float:
        """Returns what communication adds, if a chunk computes for just its share of the time."""
        before, after = self.traffic.sides(candidate.mesh, candidate.placement, chunks)
        steps = [*before, self._compute(candidate).seconds / chunks, *after]
        return added_seconds([steps] * chunks, len(before), self._contention(candidate))

    def _contention(self, candidate: Candidate) -> float:
        devices = candidate.placement.devices
        shape = candidate.mesh.shape
        return min([self._means[device][shape].contention for device, _ in devices])

    def _score(self, candidate: Candidate, traffic_s: float, *, may_overlap: bool) -> PlanScore:
        """Scores a candidate. On PEs of one type, hundreds of them differ only in their traffic."""
        key = (
            candidate.mesh.shape if self._problem.has_one_device else candidate,
            traffic_s,
            may_overlap,
        )
        if key not in self._scores:
            self._scores[key] = self._new_score(candidate, traffic_s, may_overlap=may_overlap)
        return self._scores[key]

    def _new_score(self, candidate: Candidate, traffic_s: float, *, may_overlap: bool) -> PlanScore:
        missing_bytes, compute_s = self._compute(candidate)
        seconds = compute_s + traffic_s
        if may_overlap:
            seconds = turn_seconds(compute_s, traffic_s, self._contention(candidate))
        least_s = _SLACK * compute_s + _TRAFFIC_SLACK * (seconds - compute_s)
        return self._problem.goal.score(missing_bytes, least_s, candidate.mesh.size)

    def _compute(self, candidate: Candidate) -> _ComputeEstimate:
        devices = candidate.placement.devices
        shape = candidate.mesh.shape
        if len(devices) == 1:
            mean = self._means[devices[0][0]][shape]
            return _ComputeEstimate(max(0.0, mean.over_bytes), mean.seconds)
        # Unequal PEs get shares that suit their speeds, or failing that their memories.
        launch_s = min(device.launch_s for device, _ in devices)
        means = np.array([self._means[device][shape] for device, _ in devices])
        runs = np.array([shards for _, shards in devices])
        over, times, _ = np.where(runs, means.T[:, :, None], -math.inf).max(axis=1)
        # The batch is cut evenly, so a block takes as long as the slowest PE that has it.
        times = times[candidate.mesh.numbers].max(axis=0)
        busy_s = 1 / np.mean(1 / np.maximum(times - launch_s, 1e-12))
        return _ComputeEstimate(max(0.0, float(over.mean())), launch_s + float(busy_s))

    def _fit_means(self, candidates: Sequence[Candidate]) -> None:
        """Fits all new shapes at once, since each call of the cost model has a large fixed cost."""
        shapes = {one.mesh.shape for one in candidates}
        placements = {one.placement for one in candidates}
        for device in {device for placement in placements for device, _ in placement.devices}:
            known = self._means.setdefault(device, _known_means(self._problem.question, device))
            if new := [shape for shape in shapes if shape not in known]:
                means = fit_means(self._problem, np.array(new), device)
                dtype = self._problem.workload.dtype
                dense, mosaic = (contention_on(device, dtype, has_mosaic=m) for m in (False, True))
                over = means.needed_bytes - means.capacity_bytes
                columns = over, means.seconds, np.where(means.is_dense, dense, mosaic)
                for shape, *row in zip(new, *(c.ravel().tolist() for c in columns), strict=True):
                    known[shape] = _Mean(*row)


@lru_cache(maxsize=REMEMBERED_QUESTIONS)
def _known_means(question: object, device: Device) -> dict[MeshShape, _Mean]:
    """Lets the points of a sweep share their mean shards, which depend on no link."""
    return {}
