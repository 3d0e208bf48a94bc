"""Makes the plan of a model for a load: the winning degrees, and its layers at those degrees."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

from sonic.core.errors import SonicError
from sonic.planner.explain.serving_refusals import context_notes, order_notes, refusal
from sonic.planner.ir.model_plan import ModelPlan
from sonic.planner.ir.placement import MOST_TAKING_PART
from sonic.planner.ir.usage import BatchMix
from sonic.planner.ir.workload import ModelWorkload
from sonic.planner.search.graph import plan_model
from sonic.planner.search.options import Options
from sonic.planner.serving.arrangement import Arranger
from sonic.planner.serving.deployment import Deployment
from sonic.planner.serving.engines import ENGINES
from sonic.planner.serving.replica import Estimate, PipelineStage, ReplicaPricer
from sonic.planner.serving.result import Degrees, Replica, RunnerUp, Serving
from sonic.planner.serving.search import DegreeSearch
from sonic.topologies.machine import Machine

_MOST_RUNNERS_UP = 5
_ENDLESS_BYTES = 1 << 60


def plan_serving(model: ModelWorkload, machine: Machine, options: Options) -> ModelPlan:
    """Returns the plan that serves `options.serving` best, or says which limit cannot be met."""
    if len(machine.pes) > MOST_TAKING_PART:
        raise SonicError(
            f"{machine.name} has {len(machine.pes):,} PEs, and serving is planned on at most "
            f"{MOST_TAKING_PART:,}. Plan a part of it, with its share of the users."
        )
    arranger = Arranger(machine)

    def search_for(workload: ModelWorkload, asked: Options) -> DegreeSearch:
        return degree_search(workload, machine, asked, arranger)

    search = search_for(model, options)
    search.check_degrees(model.name)
    search = search.capped_if_due()
    best = search.best
    if best is None:
        raise refusal(model, options, search, search_for)
    return _with_layers(model, machine, options, best, _result(model, search, best))


def degree_search(
    model: ModelWorkload, machine: Machine, options: Options, arranger: Arranger | None = None
) -> DegreeSearch:
    """Sets up the search for `options.serving`. Searches on one machine may share an `arranger`."""
    assert options.serving is not None
    pricer = partial(
        ReplicaPricer,
        model.mapped(lambda layer: replace(layer, activations=options.activations_of(layer))),
        machine,
        engine=ENGINES[options.serving.engine],
        kv_dtype=options.serving.kv_dtype,
        reserve_bytes=options.reserve_bytes or 0,
    )
    fastest = pricer()
    compact = pricer(is_compact=True) if _is_sparse(model) else fastest
    whole = [PipelineStage((0,), fastest.blocks)]
    is_smaller = compact.weight_bytes(whole) < fastest.weight_bytes(whole)
    pricers = (compact, fastest) if is_smaller else (fastest,)
    return DegreeSearch(pricers, machine, arranger or Arranger(machine), options.serving)


def _is_sparse(model: ModelWorkload) -> bool:
    return any(layer.pattern != "dense" for layer in model.layers)


def _with_layers(
    model: ModelWorkload, machine: Machine, options: Options, best: Deployment, serving: Serving
) -> ModelPlan:
    """Plans the layers for one decode step of the first tensor-parallel group."""
    step = replace(
        options,
        serving=None,
        batch=BatchMix.parse(math.ceil(best.shares[0].estimate.running / serving.pp)),
        shards=serving.tp,
        expert_parallel=serving.ep,
        # The search has checked memory, and a group holds only its own stage's layers.
        reserve_bytes=-_ENDLESS_BYTES,
    )
    layers = plan_model(model, machine.select(serving.replicas[0].stages[0]), step)
    weight_bytes, kv_bytes = max(_bytes_on_a_pe(best), key=sum)
    return replace(
        layers,
        machine=machine,
        serving=serving,
        notes=(
            *model.notes,
            *order_notes(model, serving.asked),
            *context_notes(model, serving.asked),
        ),
        forced=serving.asked.tp is not None,
        memory_bytes=math.ceil(weight_bytes),
        reserve_bytes=math.ceil(kv_bytes) + (options.reserve_bytes or 0),
    )


def _bytes_on_a_pe(deployment: Deployment) -> Iterator[tuple[float, float]]:
    """Yields the weights and the KV cache on one PE of each stage."""
    for share in deployment.shares:
        estimate = share.estimate
        for stage, weight_bytes in zip(share.kind.stages, estimate.weight_bytes, strict=True):
            part = stage.blocks / share.kind.pricer.blocks / len(stage.pes)
            yield weight_bytes, estimate.kv_bytes * part


def _result(model: ModelWorkload, search: DegreeSearch, best: Deployment) -> Serving:
    def mean_range(ends: Callable[[Estimate], tuple[float, float]]) -> tuple[float, float]:
        return best.mean(lambda one: ends(one)[0]), best.mean(lambda one: ends(one)[1])

    def mean_parts(parts: Callable[[Estimate], dict[str, float]]) -> dict[str, float]:
        def mean(name: str) -> float:
            return float(best.mean(lambda one: parts(one).get(name, 0.0)))

        return {name: mean(name) for share in best.shares for name in parts(share.estimate)}

    shares = (share for share in best.shares for _ in range(share.replicas))
    replicas = tuple(
        Replica(
            pipeline,
            tuple(stage.blocks for stage in share.kind.stages),
            share.users,
            share.estimate.running,
        )
        for pipeline, share in zip(best.pipelines, shares, strict=True)
    )
    in_use = search.machine.select(pe for one in best.pipelines for group in one for pe in group)
    rate = best.tokens_per_second
    low, high = mean_range(
        lambda one: (
            one.tokens_per_second_range[0] / one.tokens_per_second,
            one.tokens_per_second_range[1] / one.tokens_per_second,
        )
    )
    return Serving(
        search.options,
        *best.degrees,
        users=best.users,
        ttft_seconds=best.ttft_seconds,
        tpot_seconds=best.tpot_seconds,
        request_seconds=best.mean(lambda one: one.request_seconds),
        tokens_per_second=rate,
        max_users=round(best.total(lambda one: one.max_users)),
        kv_bytes=round(best.total(lambda one: one.kv_bytes)),
        price=float(in_use.price),
        watts=float(in_use.power),
        ttft_range=mean_range(lambda one: one.ttft_range),
        tpot_range=mean_range(lambda one: one.tpot_range),
        request_range=mean_range(lambda one: one.request_range),
        tokens_per_second_range=(low * rate, high * rate),
        hypothetical=_is_sparse(model) and search.options.engine != "sonic",
        replicas=replicas,
        prefill_parts=mean_parts(lambda one: dict(one.prefill_parts)),
        decode_parts=mean_parts(lambda one: dict(one.decode_parts)),
        runners_up=_runners_up(search.deployments, best),
        activations=next(filter(None, map(search.pricer.activations_on, set(in_use.pes))), None),
    )


def _runners_up(deployments: list[Deployment], best: Deployment) -> tuple[RunnerUp, ...]:
    """Picks the best of each other shape: the fastest, and at least one with no pipeline."""
    by_shape: dict[Degrees, Deployment] = {}
    for one in sorted(deployments, key=lambda one: (bool(one.overrun), -one.tokens_per_second)):
        by_shape.setdefault(one.degrees._replace(dp=1), one)
    others = [one for one in by_shape.values() if one.degrees != best.degrees]
    others.sort(key=lambda one: -one.tokens_per_second)
    ahead = [one for one in others if one.tokens_per_second > best.tokens_per_second][:2]
    behind = [one for one in others if one.tokens_per_second <= best.tokens_per_second]
    shown = [*ahead, *behind][:_MOST_RUNNERS_UP]
    plain = [one for one in behind if one.degrees.pp == 1]
    if plain and not any(one.degrees.pp == 1 for one in shown):
        shown[-1] = plain[0]
    return tuple(
        RunnerUp(
            one.degrees,
            one.tokens_per_second,
            one.ttft_seconds,
            one.tpot_seconds,
            _why_it_lost(one, best),
        )
        for one in shown
    )


def _why_it_lost(other: Deployment, best: Deployment) -> str:
    if other.overrun:
        return f"breaks {' and '.join(other.overrun)}"
    loss = 1 - other.tokens_per_second / best.tokens_per_second
    if loss < 0:
        means = "a pipeline" if other.degrees.pp > best.degrees.pp else "expert parallelism"
        means = "more PEs" if other.degrees.pe_count > best.degrees.pe_count else means
        return f"gains only {-loss:.1%} from {means}"
    room = round(other.total(lambda one: one.running))
    cause = f"; it runs only {room:,} at once" if room < other.users else ""
    return f"{loss:.0%} fewer tokens{cause}" if loss >= 0.005 else "as fast, and no better"
