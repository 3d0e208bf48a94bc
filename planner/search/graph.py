"""Plans a workload: how many PEs it spans, and a strategy for each of its operators."""

import math
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from operator import is_

import numpy as np

from sonic.core.alignment import LEAST_GAIN_S, is_irregular, padded_size
from sonic.core.census import Floats
from sonic.core.cost.matmul import check_rate
from sonic.planner.cost.baseline import dense_seconds
from sonic.planner.cost.pricing import price_mix
from sonic.planner.explain import refusals
from sonic.planner.explain.layers import layer_plans
from sonic.planner.explain.unpriced import unpriced_in
from sonic.planner.ir.base_plan import BasePlan
from sonic.planner.ir.hidden_units import HiddenUnits
from sonic.planner.ir.layout import Layout
from sonic.planner.ir.mesh import divisors
from sonic.planner.ir.model_plan import Alternative, ModelPlan, Sharding
from sonic.planner.ir.node import Node, Stage, Widening
from sonic.planner.ir.placement import Placement
from sonic.planner.ir.plan import Plan
from sonic.planner.ir.usage import BatchMix, PlanScore, ungrouped_placement
from sonic.planner.ir.workload import ModelWorkload, OperatorGraph, Workload
from sonic.planner.search.candidates import round_counts
from sonic.planner.search.experts import plan_experts
from sonic.planner.search.launches import LaunchPricer, Priority, Strategy, on_each
from sonic.planner.search.options import Options
from sonic.planner.search.problem import Problem
from sonic.planner.search.shortest_path import StageCandidates, fastest_path, fastest_path_that_fits
from sonic.planner.search.solver import fullest, plan_labelled, search
from sonic.planner.search.strategies import StrategyFinder
from sonic.topologies.machine import Machine

_USUAL_WIDEST = 64
"""A model is spread over more PEs than this only while it fits on no fewer."""
_WIDEST = 1024

_Launch = list[tuple[Node, Sharding]]
_GATHERS = (
    "Layers in activation order stand alone. Not priced: the gather with which each reorders x."
)


def best_plan(workload: OperatorGraph, machine: Machine, options: Options) -> BasePlan:
    """Returns the best plan, as the view that suits the workload. The options must be checked."""
    workload = options.routed(workload)
    if isinstance(workload, Workload):
        return plan_operator(workload, machine, options)
    assert isinstance(workload, ModelWorkload)
    if options.serving is not None:
        # Serving plans the winner's layers with `plan_model`.
        from sonic.planner.serving.planning import plan_serving

        return plan_serving(workload, machine, options)
    return plan_model(workload, machine, options)


def plan_operator(workload: Workload, machine: Machine, options: Options) -> Plan:
    problem = Problem(
        workload,
        machine,
        options.batch if workload.is_batched else BatchMix.parse(1),
        options.io,
        options.goal,
        options.max_padding,
        options.needs_clear_gain(machine),
        activations=options.activations,
    )
    if options.partition is not None:
        return plan_labelled(problem, options.partition, options.shards)
    if workload.experts:
        return plan_experts(problem, options)
    return search(problem, shards=options.shards)


def plan_model(model: ModelWorkload, machine: Machine, options: Options) -> ModelPlan:
    searches = list(_searches(model, machine, options))
    found: list[_Path] = []
    for span in _spans(machine, options):
        if span > _USUAL_WIDEST and any(not one.score.missing_bytes for one in found):
            break
        found.append(min((one.on(span) for one in searches), key=lambda path: path.score))
    best = searches[0].as_a_matrix() or min(found, key=lambda path: path.score)
    deadline = options.goal.deadline
    if best.outcome.missing_bytes:
        raise refusals.model_does_not_fit(model.name, machine, options, best.outcome)
    if deadline is not None and best.outcome.seconds > deadline:
        raise refusals.model_too_slow(model.name, machine, best.outcome, deadline)

    others = {path.outcome.pe_count: path.outcome for path in reversed(found)}
    others.pop(best.outcome.pe_count, None)
    launches = list(best.launches())
    shared = [[layer.name for layer, _ in launch] for launch in launches]
    baseline = dense_seconds(model, shared if options.will_run else None, machine, options)
    working_set_bytes = best.outcome.memory_bytes if len(launches) > 1 else 0
    layers = layer_plans(best.model, launches, machine, options.batch, working_set_bytes, baseline)
    gathers = any(layer.gathers_x for layer in model.layers)
    return ModelPlan(
        machine=machine,
        batch=options.batch,
        memory_bytes=best.outcome.memory_bytes,
        forced=options.shards is not None,
        name=model.name,
        dtype=model.dtype,
        layers=tuple(layers),
        other_bytes=model.other_bytes,
        reserve_bytes=options.reserve_bytes or 0,
        alternatives=tuple(others[pe_count] for pe_count in sorted(others)),
        notes=(*model.notes, _GATHERS) if gathers else model.notes,
        unpriced=unpriced_in(model),
    )


@dataclass(frozen=True)
class _Path:
    """Holds a strategy for every stage of one form of a model, and what they cost together."""

    model: ModelWorkload
    strategies: list[Strategy]
    outcome: Alternative
    score: PlanScore

    def launches(self) -> Iterator[_Launch]:
        return _launches(self.model, self.strategies)


@dataclass(frozen=True, eq=False)
class _PathSearch:
    """Finds the best path that keeps at most `limit_bytes` on a PE, or else the smallest."""

    model: ModelWorkload
    machine: Machine
    options: Options
    finder: StrategyFinder
    limit_bytes: float
    has_near_stores: bool

    def as_a_matrix(self) -> _Path | None:
        """Plans a model of one layer, which has nothing to trade, as that matrix is planned."""
        layers = self.model.layers
        strategy = self.finder.as_a_matrix(layers[0]) if len(layers) == 1 else None
        if strategy is None or (self.options.ranks or 0) % strategy.span:
            return None
        path = self._priced([strategy], self._room_bytes(strategy.span))
        return None if path.outcome.missing_bytes else path

    def on(self, span: int) -> _Path:
        """Returns the best path whose copies each take up a divisor of `span` PEs."""
        room_bytes = self._room_bytes(span)
        budget_bytes = np.minimum(room_bytes, self.limit_bytes)

        def fits(strategies: list[Strategy]) -> bool:
            return bool((self._needed_bytes(strategies, span) <= budget_bytes).all())

        strategies = fastest_path(self._candidates(span, [Priority.TIME]))
        if not fits(strategies):
            strategies = fastest_path_that_fits(self._candidates(span, list(Priority)), fits)
        return self._priced(strategies, room_bytes)

    def _candidates(self, span: int, priorities: Sequence[Priority]) -> list[StageCandidates]:
        """Returns each stage's candidates. Alike stages get the same lists, to be weighed once."""
        stages = self.model.stages
        known: dict[Hashable, StageCandidates] = {}
        found: list[StageCandidates] = []
        for stage, following in zip(stages, [*stages[1:], None], strict=False):
            if found and found[-1].grouped and not (found[-1].alone or stage.hidden):
                # The stage before can only run in a group with this one.
                found.append(StageCandidates(()))
                continue
            following = following if stage.hidden else None
            key = self.finder.stage_key(stage), following and self.finder.stage_key(following)
            if key not in known:
                known[key] = self._stage_candidates(stage, following, span, priorities)
            found.append(known[key])
        return found

    def _stage_candidates(
        self, stage: Stage, following: Stage | None, span: int, priorities: Sequence[Priority]
    ) -> StageCandidates:
        finder = self.finder
        spans = tuple(divisors(span)) if self.options.shards is None else (span,)
        grouped: list[Strategy] = []
        ends_in_group = False
        if stage.hidden and following:
            own = [one for one in priorities if one is not Priority.TIME_WITHOUT_COPIES]
            for tp in reversed([one for one in spans if one > 1]):
                found = list(filter(None, (finder.grouped(stage, following, tp, p) for p in own)))
                grouped = found + grouped
                if found and stage.hidden.is_attention:
                    # Attention itself and its cache are not priced, and shrink with every PE.
                    break
            ends_in_group = bool(grouped) and not following.hidden
            if ends_in_group:
                # So does all else between the layers, so a group is only ever split as one.
                spans = tuple(one for one in spans if one == 1)

        is_short_of_memory = len(priorities) > 1
        choices = [(spans, Priority.TIME)]
        if is_short_of_memory:
            choices += [((one,), priority) for one in spans for priority in priorities]
        alone = list(filter(None, (finder.alone(stage, *choice) for choice in choices)))
        if not alone and not grouped:
            alone = list(filter(None, (finder.alone(stage, (1,), one) for one in priorities)))
        if not alone and not grouped:
            raise refusals.lacks_rate(self.machine, stage.layers[0].dtype)
        if ends_in_group and not is_short_of_memory:
            # If half of the group is slower alone than all of it, the other half needs no search.
            grouped_s = min(one.judged_seconds for one in grouped)
            alone = [one for one in alone if one.judged_seconds < grouped_s]
        return StageCandidates(alone, grouped)

    def _room_bytes(self, span: int) -> Floats:
        """Returns what the model may take on each of so many PEs, in any copy."""
        placement = Placement.of(self.machine, range(span), repeats=True)
        return placement.capacity_bytes - (self.options.reserve_bytes or 0)

    def _needed_bytes(self, strategies: Sequence[Strategy], span: int) -> Floats:
        """Returns what each PE holds: all its weights, and the activations of one launch."""
        weight_bytes = np.full(span, float(self.model.other_bytes))
        activation_bytes = np.zeros(span)
        for strategy, count in Counter(strategies).items():
            weight_bytes += count * on_each(strategy.weight_bytes, span)
            activation_bytes = np.maximum(
                activation_bytes, on_each(strategy.activation_bytes, span)
            )
        needed_bytes: Floats = weight_bytes + activation_bytes
        return needed_bytes

    def _priced(self, strategies: list[Strategy], room_bytes: Floats) -> _Path:
        needed_bytes = self._needed_bytes(strategies, len(room_bytes))
        memory_bytes, missing_bytes = fullest(needed_bytes, room_bytes)
        seconds = sum(strategy.seconds for strategy in strategies)
        if self.has_near_stores:
            seconds = self._seconds_holding(strategies, memory_bytes)
        layouts = [one.layout for strategy in set(strategies) for one in strategy.shardings]
        pe_count = math.lcm(*(layout.mesh.size for layout in layouts))
        outcome = Alternative(pe_count, seconds, memory_bytes, missing_bytes)
        score = self.options.goal.score(missing_bytes, seconds, pe_count)
        return _Path(self.model, strategies, outcome, score)

    def _seconds_holding(self, strategies: Sequence[Strategy], working_set_bytes: int) -> float:
        """Prices a path again, since its size decides which store its weights are read from."""
        calls: Counter[Layout] = Counter()
        for (layer, sharding), *_ in _launches(self.model, strategies):
            calls[sharding.layout] += layer.calls
        seconds = 0.0
        for layout, count in calls.items():
            placement = Placement.of(self.machine, layout.pes, repeats=True)
            time = price_mix(layout, placement.holding(working_set_bytes), self.options.batch)
            seconds += count * time.seconds
        return seconds


def _launches(model: ModelWorkload, strategies: Sequence[Strategy]) -> Iterator[_Launch]:
    layers = iter(model.layers)
    for strategy in strategies:
        own = [(next(layers), sharding) for sharding in strategy.shardings]
        yield from ([own[number] for number in launch] for launch in strategy.launches)


def _searches(model: ModelWorkload, machine: Machine, options: Options) -> Iterator[_PathSearch]:
    """Yields a search for each form of the model, and each store that it might be read from."""
    dtypes = {layer.dtype for layer in model.layers}
    for dtype in dtypes:
        check_rate(machine.pes[0], dtype)
    near_sizes = {
        store.capacity_bytes
        for pe_type in machine.root.devices
        for dtype in dtypes.intersection(pe_type.dtypes)
        for two_four in (False, True)
        for store in pe_type.stores(dtype, two_four=two_four)[1:]
        if store.capacity_bytes > model.other_bytes and len(model.layers) > 1
    }
    reserved_bytes = model.other_bytes + (options.reserve_bytes or 0)
    ungrouped = ungrouped_placement(len(model.layers))
    for limit_bytes in sorted([*near_sizes, math.inf], reverse=True):
        working_set_bytes = limit_bytes if len(model.layers) > 1 else 0
        pricer = LaunchPricer(machine, options, ungrouped, reserved_bytes, working_set_bytes)
        finder = StrategyFinder(pricer)
        for form in _widenings(model, finder, pricer):
            yield _PathSearch(form, machine, options, finder, limit_bytes, bool(near_sizes))


def _spans(machine: Machine, options: Options) -> list[int]:
    """Returns the numbers of PEs that one copy of a model may take up, ascending."""
    if options.shards is not None:
        refusals.check_shards(machine, options.shards)
        return [options.shards]
    available = len(machine.pes)
    ranks = options.ranks
    spans = round_counts(available)
    most = min(available, _WIDEST)
    return sorted(n for n in spans if n <= most and (not ranks or n > ranks or ranks % n == 0))


def _widenings(
    model: ModelWorkload, finder: StrategyFinder, pricer: LaunchPricer
) -> list[ModelWorkload]:
    """Returns the forms of a model to search: as it is, or with regular hidden sizes in its MLPs.

    Padding then passes from one layer to the next. A model that will run is widened where that
    clearly gains on one PE. Any other is tried both ways, so that no figure of the machine takes a
    plan out of the search.
    """
    will_run = pricer.options.will_run
    stages = list(model.stages)
    for index, stage in enumerate(model.stages[:-1]):
        if not (stage.hidden and stage.hidden.widens and is_irregular(stage.hidden.units)):
            continue
        given = stages[index : index + 2]
        wider = _widened(given[0], given[1], stage.hidden)
        layers = [layer for one in wider for layer in one.layers]
        is_fixed = any(one.untouchable or one.narrow for one in layers)
        is_allowed = not is_fixed and all(pricer.padding_left(one) >= 0 for one in layers)
        if is_allowed and (not will_run or _clearly_gains(given, wider, finder)):
            stages[index : index + 2] = wider
    if all(map(is_, stages, model.stages)):
        return [model]
    widened = replace(model, stages=tuple(stages))
    return [widened] if will_run else [model, widened]


def _clearly_gains(given: list[Stage], wider: list[Stage], finder: StrategyFinder) -> bool:
    before, after = (
        sum(filter(None, (finder.alone(one, (1,), Priority.TIME) for one in stages)), Strategy())
        for stages in (given, wider)
    )
    # Layers that would stay as they are must gain enough to be worth rewriting.
    is_plain = any(sharding.is_original for sharding in before.shardings)
    return after.judged_seconds + is_plain * LEAST_GAIN_S < before.judged_seconds


def _widened(first: Stage, last: Stage, hidden: HiddenUnits) -> list[Stage]:
    units = padded_size(hidden.units)
    stacked = hidden.stacked
    firsts = (_resized(one, (stacked * units, one.shape[1]), stacked) for one in first.layers)
    lasts = (_resized(one, (one.shape[0], units), 1) for one in last.layers)
    wider = HiddenUnits.mlp(units, layers=len(first.layers), stacked=stacked)
    return [replace(first, layers=tuple(firsts), hidden=wider), replace(last, layers=tuple(lasts))]


def _resized(layer: Node, shape: tuple[int, int], stacked: int) -> Node:
    """Returns a layer with a few more features, which leave its tiles much as they were."""
    census = replace(layer.census, shape=shape)
    widening = Widening(layer.given_shape, stacked)
    return replace(layer, census=census, widening=widening, reductions=(), reordered=None)
