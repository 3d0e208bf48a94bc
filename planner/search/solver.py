"""Searches for the best layout of one operator, and keeps the runners-up."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from functools import partial

from sonic.core.census import Floats, Ints
from sonic.core.matmul import MOST_PACKED_SHARE, Storage
from sonic.core.progress import progress_bar
from sonic.planner.cost.fit import Fit
from sonic.planner.cost.outcome import Outcome, outcome_of
from sonic.planner.cost.overlap import chunk_rows_to_try, turn_seconds
from sonic.planner.cost.pricing import contention_of, halo_contention, price_mix
from sonic.planner.explain import refusals
from sonic.planner.ir.layout import Layout
from sonic.planner.ir.lowering import lower
from sonic.planner.ir.mesh import Mesh
from sonic.planner.ir.placement import Placement
from sonic.planner.ir.plan import Plan
from sonic.planner.ir.usage import PlanScore
from sonic.planner.search.candidates import near, on_first_pes, on_pes
from sonic.planner.search.compression import with_compression
from sonic.planner.search.cuts import cuttings, lay_out
from sonic.planner.search.estimates import Candidate, Estimates
from sonic.planner.search.halos import with_halves
from sonic.planner.search.labels import parts_of
from sonic.planner.search.problem import DENSE_STORAGES, PACKED_STORAGES, Problem
from sonic.planner.search.sparse_traffic import SparseLayouts
from sonic.planner.search.subsets import other_placements
from sonic.planner.search.traffic_estimates import TrafficEstimates

RUNNERS_UP = 4
_MOST_SHARDS_PRICED = 10_000
"""Once the priced candidates have so many shards in all, others are priced only in order to fit."""
_MOST_SHARDS_REFUSED = 256
"""A larger mesh that does not fit in memory is not even laid out."""
_CLEAR_GAIN = 0.97
"""The share of a plan's time that compression, halo overlap or unbalanced cuts must get below."""
_KEEPS_RUNNERS_UP = ContextVar("keeps_runners_up", default=True)


@dataclass(frozen=True)
class Priced:
    """Holds a candidate that has been cut, lowered and priced."""

    layout: Layout | None
    """None for a mesh of very many shards that do not fit."""
    fit: Fit
    outcome: Outcome
    score: PlanScore
    exact: Outcome | None = None
    """The outcome of the same split without compression, if this one is compressed."""


def search(problem: Problem, *, shards: int | None = None) -> Plan:
    """Returns the best plan that fits in memory, with exactly so many `shards` if that is given."""
    operator_search = OperatorSearch(problem, forced=shards is not None)
    return operator_search.plan_from(operator_search.explore(shards))


def plan_on(problem: Problem, mesh: Mesh, pes: Sequence[int] | None = None) -> Plan:
    """Returns the plan for one mesh, however slow, on the first PEs or on the ascending `pes`."""
    refusals.check_size(problem, mesh.size)
    candidate = Candidate(mesh, problem.on(range(mesh.size) if pes is None else pes))
    operator_search = OperatorSearch(problem, forced=True)
    priced = [operator_search.price(candidate)]
    for storages in storages_for_chunks(problem, priced):
        priced.append(operator_search.only_in(storages).price(candidate))
    return operator_search.plan_from(priced)


def plan_labelled(problem: Problem, labels: Ints, shards: int | None) -> Plan:
    """Returns the plan that gives each row to the PE that its label names, however slow."""
    placement = problem.on_first(
        parts_of(labels, problem.workload, shards, len(problem.machine.pes))
    )
    if not problem.can_run_on(placement):
        raise refusals.lacks_rate(problem.machine, problem.workload.dtype)
    if placement.size == 1:
        return plan_on(problem, Mesh())
    assert problem.workload.pattern is not None
    layout, fit = SparseLayouts(problem, problem.workload.pattern).labelled(placement, labels)
    priced = [price_layout(problem, placement, layout, fit)]
    return OperatorSearch(problem, forced=True).plan_from(_with_halo_overlap(problem, priced))


@contextmanager
def without_runners_up() -> Iterator[None]:
    """Has searches price only what may win, for a caller that wants a time and no explanation."""
    token = _KEEPS_RUNNERS_UP.set(False)
    try:
        yield
    finally:
        _KEEPS_RUNNERS_UP.reset(token)


class OperatorSearch:
    """Prices candidates in the order of their optimistic estimates, and remembers the prices."""

    def __init__(
        self, problem: Problem, *, forced: bool, traffic: TrafficEstimates | None = None
    ) -> None:
        """`forced` says that the caller has fixed the number of shards."""
        self.problem = problem
        self._forced = forced
        self._estimates = Estimates(problem, traffic)
        self._prices: dict[Candidate, Priced] = {}
        self._narrowed: dict[frozenset[Storage], OperatorSearch] = {}

    def only_in(self, storages: frozenset[Storage]) -> "OperatorSearch":
        if storages not in self._narrowed:
            problem = replace(self.problem, storages=storages)
            self._narrowed[storages] = OperatorSearch(
                problem, forced=self._forced, traffic=self._estimates.traffic
            )
        return self._narrowed[storages]

    def explore(self, shards: int | None) -> list[Priced]:
        """Prices all that may be the best on the whole machine, and a few runners-up."""
        problem = self.problem
        refusals.check_size(problem, shards)
        priced: list[Priced] = []
        seen: dict[Candidate, None] = {}

        def consider(candidates: Sequence[Candidate], *, at_least: int = 0) -> None:
            fresh = [candidate for candidate in candidates if candidate not in seen]
            seen.update(dict.fromkeys(fresh))
            self._price_promising(fresh, priced, at_least)

        wanted = 1 + RUNNERS_UP * _KEEPS_RUNNERS_UP.get()
        consider(on_first_pes(problem, self._estimates, shards), at_least=wanted)
        centre = None
        while priced and not self._forced and best_of(priced) is not centre:
            centre = best_of(priced)
            is_on_time = centre.score.pes_on_time < math.inf
            consider(near(problem, centre.outcome.mesh, is_on_time=is_on_time))

        most = _most_pes(best_of(priced)) if priced else len(problem.machine.pes)
        placements = other_placements(problem, shards, most)
        consider([one for pes in placements for one in on_pes(problem, pes, forced=self._forced)])
        if not priced:
            raise refusals.lacks_rate(problem.machine, problem.workload.dtype)
        self._price_other_storages(list(seen), priced)
        priced += self._with_sparse_traffic(best_of(priced), shards)
        return _with_halo_overlap(problem, priced)

    def best_among(self, candidates: Sequence[Candidate]) -> Priced | None:
        priced: list[Priced] = []
        self._price_promising(candidates, priced)
        self._price_other_storages(candidates, priced)
        return best_of(priced) if priced else None

    def price(self, candidate: Candidate) -> Priced:
        if candidate not in self._prices:
            self._prices[candidate] = self._price_cuts(candidate.mesh, candidate.placement)
        return self._prices[candidate]

    def plan_from(self, priced: Sequence[Priced]) -> Plan:
        """Returns the plan for the best of these, or raises if that does not fit or is too slow."""
        problem = self.problem
        ranked = sorted(priced, key=lambda one: one.score)
        best = ranked[0]
        deadline = problem.goal.deadline
        if best.layout is None or best.outcome.missing_bytes:
            raise refusals.does_not_fit(problem, best.outcome, self._forced)
        if deadline is not None and best.outcome.total_seconds > deadline:
            raise refusals.too_slow(problem, best.outcome, deadline)
        plan = Plan(
            machine=problem.machine,
            batch=problem.batch,
            memory_bytes=best.outcome.memory_bytes,
            forced=self._forced,
            goal=problem.goal,
            layout=best.layout,
            alternatives=tuple(self._runners_up(ranked)),
        )
        return plan.with_outcome(best.outcome)

    def _price_promising(
        self, candidates: Sequence[Candidate], priced: list[Priced], at_least: int = 0
    ) -> None:
        """Adds to `priced` each candidate that may beat it, and others until it has `at_least`."""
        may_win = partial(_may_win, priced, at_least)
        for _, candidate in self._estimates.ranked(candidates, may_win):
            priced.append(self.price(candidate))

    def _price_other_storages(self, candidates: Sequence[Candidate], priced: list[Priced]) -> None:
        for storages in storages_for_chunks(self.problem, priced):
            bar = best_of(priced).score
            hopeful = [one for one in candidates if self._may_beat(one, storages, bar)]
            self.only_in(storages)._price_promising(hopeful, priced)

    def _may_beat(self, candidate: Candidate, storages: frozenset[Storage], bar: PlanScore) -> bool:
        known = self._prices.get(candidate)
        if storages <= DENSE_STORAGES:
            was_priced_dense = known is not None and known.fit.is_dense.all()
            return not was_priced_dense and self._estimates.may_beat(candidate, bar)
        # A mosaic hides no more traffic than dense shards do, so their estimate holds for it too.
        if known is None or not _may_gain_if_packed(self.problem, known):
            return False
        return self._estimates.closer(candidate) < bar

    def _price_cuts(self, mesh: Mesh, placement: Placement) -> Priced:
        """Prices balanced and even cuts. A forced split stays balanced if they nearly tie."""
        problem = self.problem
        found = cuttings(problem, mesh, placement)
        fit = found[0].fit
        if fit.missing_bytes and mesh.size > _MOST_SHARDS_REFUSED:
            memory = fullest(fit.needed_bytes, fit.capacity_bytes)
            outcome = Outcome(mesh, None, False, False, math.inf, 0, 0, *memory)
            return Priced(None, fit, outcome, outcome.score(problem.goal))
        balanced, *others = (
            price_layout(problem, placement, lay_out(problem, mesh, placement, one), one.fit)
            for one in found
        )
        bar_s = balanced.outcome.total_seconds * (_CLEAR_GAIN if self._forced else 1)
        return best_of([balanced, *(one for one in others if one.outcome.total_seconds < bar_s)])

    def _with_sparse_traffic(self, best: Priced, shards: int | None) -> list[Priced]:
        problem = self.problem
        priced: list[Priced] = []
        if problem.workload.pattern is None:
            return priced
        layouts = SparseLayouts(problem, problem.workload.pattern)
        with progress_bar(None if layouts.is_large else False) as progress:
            for count in layouts.counts() if shards is None else [shards]:
                most = _most_pes(best) * (2 if layouts.is_large else 1)
                if shards is None and count > most and not best.score.missing_bytes:
                    continue
                # Partitioning is slow, so an odd number of parts is tried only near a good one.
                is_round = count.bit_count() == 1 or count in (shards, len(problem.machine.pes))
                is_near = best.outcome.reordered and best.outcome.mesh.size < 2 * count
                placement = problem.on_first(count)
                progress(f"Trying {count} shards", 0, 1)
                for layout, fit in layouts.on(
                    placement, forced=self._forced, reorder=is_round or is_near, progress=progress
                ):
                    priced.append(price_layout(problem, placement, layout, fit))
                    best = best_of([best, priced[-1]])
        return priced

    def _runners_up(self, ranked: Sequence[Priced]) -> list[Outcome]:
        problem = self.problem
        best = ranked[0]
        # The same split on worse PEs would tell the reader nothing.
        by_kind: dict[tuple[Mesh, bool, bool], Outcome] = {}
        for outcome in (one.outcome for one in ranked if one.layout):
            by_kind.setdefault((outcome.mesh, outcome.sparse_traffic, outcome.reordered), outcome)
        others = list(by_kind.values())[1 : 1 + RUNNERS_UP]
        if best.exact:
            others = sorted([*others, best.exact], key=lambda one: one.score(problem.goal))
        if any(outcome.mesh.size == 1 for outcome in (best.outcome, *others)):
            return others
        unsharded = [one for one in ranked if one.outcome.mesh.size == 1]
        if not unsharded and _KEEPS_RUNNERS_UP.get() and problem.can_run_on(problem.on_first(1)):
            unsharded = [self.price(Candidate(Mesh(), problem.on_first(1)))]
        return others + [one.outcome for one in unsharded[:1]]


def price_layout(problem: Problem, placement: Placement, layout: Layout, fit: Fit) -> Priced:
    """Lowers and prices a layout: in chunks if that gains, and compressed if that clearly does."""
    layout = lower(layout, len(problem.machine.pes))
    exact = _in_chunks(problem, placement, layout, fit)
    if problem.goal.tolerance is None or fit.missing_bytes:
        return exact
    found = with_compression(problem, layout, placement, fit.room_bytes)
    if found is None:
        return exact
    compressed, extra_bytes = found
    fuller = replace(fit, needed_bytes=fit.needed_bytes + extra_bytes)
    lossy = _in_chunks(problem, placement, compressed, fuller)
    score = lossy.score._replace(seconds=lossy.score.seconds / _CLEAR_GAIN)
    return best_of([exact, replace(lossy, score=score, exact=exact.outcome)])


def _with_halo_overlap(problem: Problem, priced: Sequence[Priced]) -> list[Priced]:
    """Adds the same layouts with their shards in halves, where that clearly gains.

    Halving takes another census, so it is tried only where hiding all it can would give the best.
    """
    found = list(priced)
    for one in sorted(priced, key=lambda one: one.score):
        if one.layout is None or not one.layout.has_halos:
            continue
        placement = problem.on(one.layout.pes.tolist())
        whole = replace(
            one.layout.with_compression(None for _ in one.layout.moves), chunk_rows=None
        )
        time = price_mix(whole, placement, problem.batch)
        hidden_s = min(time) * (1 - halo_contention(whole, placement))
        least_s = min(time.seconds, one.outcome.seconds) - hidden_s + one.outcome.moving_seconds
        bar_s = _CLEAR_GAIN * one.outcome.total_seconds
        at_best = problem.goal.score(0, least_s, placement.size)
        if least_s < bar_s and at_best < best_of(found).score:
            halved = price_layout(problem, placement, *with_halves(problem, placement, whole))
            if halved.outcome.total_seconds < bar_s:
                found.append(halved)
    return found


def best_of(priced: Sequence[Priced]) -> Priced:
    return min(priced, key=lambda one: one.score)


def storages_for_chunks(problem: Problem, priced: Sequence[Priced]) -> list[frozenset[Storage]]:
    """Returns the kinds of storage to try in place of those that these layouts have.

    A shard takes the storage that is fastest for its whole batch, but chunks may favour another.
    Dense shards hide more traffic than a mosaic does, and a mosaic is cheaper to read again.
    """
    has_no_choice = problem.saves_memory or problem.workload.narrow
    if has_no_choice or not chunk_rows_to_try(problem.batch.largest):
        return []
    kinds = []
    if any(one.layout.has_mosaic for one in priced if one.layout):
        kinds.append(DENSE_STORAGES)
    if not problem.needs_clear_gain and any(_may_gain_if_packed(problem, one) for one in priced):
        kinds.append(PACKED_STORAGES)
    return [problem.storages & kind for kind in kinds if problem.storages & kind]


def _may_gain_if_packed(problem: Problem, priced: Priced) -> bool:
    """Tells whether a layout that communicates has dense shards that a mosaic would shrink."""
    layout = priced.layout
    if layout is None or layout.has_mosaic or not priced.outcome.communication_seconds:
        return False
    if Storage.MOSAIC not in problem.useful_storages:
        return False
    packed_bytes = problem.operator.weight_bytes(priced.fit.blocks, Storage.MOSAIC)
    return bool((packed_bytes < MOST_PACKED_SHARE * priced.fit.weight_bytes).all())


def _may_win(priced: Sequence[Priced], at_least: int, estimate: PlanScore) -> bool:
    if not priced:
        return True
    best = best_of(priced).score
    if sum(one.outcome.mesh.size for one in priced) > _MOST_SHARDS_PRICED:
        return bool(best.missing_bytes) and not estimate.missing_bytes
    return estimate < best or (len(priced) < at_least and not estimate.missing_bytes)


def _most_pes(best: Priced) -> int:
    """Returns the most PEs that are worth a further look, given the best candidate so far."""
    return max(4 * best.outcome.mesh.size, 16)


def _in_chunks(problem: Problem, placement: Placement, layout: Layout, fit: Fit) -> Priced:
    """Prices a layout in ever more chunks, for as long as that gains time."""
    memory = fullest(fit.needed_bytes, fit.capacity_bytes)

    def priced(one: Layout) -> Priced:
        outcome = outcome_of(one, placement, problem.batch, problem.goal, *memory)
        return Priced(one, fit, outcome, outcome.score(problem.goal))

    best = priced(layout)
    sizes = chunk_rows_to_try(problem.batch.largest)
    sent_s = best.outcome.communication_seconds
    if fit.missing_bytes or not sizes or not sent_s or layout.overlaps_halos:
        return best
    at_best_s = turn_seconds(best.outcome.compute_seconds, sent_s, contention_of(layout, placement))
    # In a mix, the means may hide one size that would gain.
    if at_best_s >= best.outcome.seconds and len(problem.batch.calls) == 1:
        return best
    for rows in sizes:
        finer = priced(replace(layout, chunk_rows=rows))
        if finer.score >= best.score:
            break
        best = finer
    return best


def fullest(needed_bytes: Floats, room_bytes: Floats) -> tuple[int, int]:
    """Returns what the PE with the least room left needs, and how much of that it lacks."""
    over_bytes = needed_bytes - room_bytes
    return math.ceil(needed_bytes.flat[over_bytes.argmax()]), max(math.ceil(over_bytes.max()), 0)
