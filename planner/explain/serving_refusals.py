"""Says which limit no choice of degrees meets, and offers only remedies that were tried."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import islice

from sonic.core.formatting import counted, format_bytes, format_seconds
from sonic.planner.ir.workload import ModelWorkload
from sonic.planner.search.options import Options
from sonic.planner.serving.deployment import Deployment
from sonic.planner.serving.options import ServingOptions
from sonic.planner.serving.replica import PipelineStage
from sonic.planner.serving.result import UnservableError
from sonic.planner.serving.search import DegreeSearch
from sonic.topologies.machine import noun_of

_SearchFor = Callable[[ModelWorkload, Options], DegreeSearch]
"""Makes the same search for other weights or options."""

_FREE = dict.fromkeys(("tp", "pp", "ep", "dp"))
_TIMES = {"max_ttft": "to the first token", "max_tpot": "for each output token"}


def context_notes(model: ModelWorkload, asked: ServingOptions) -> list[str]:
    """Says so if a request is longer than the model's context."""
    context = model.architecture and model.architecture.context
    if not context or asked.tokens <= context:
        return []
    return [
        f"A request of {asked.tokens:,} tokens is longer than the context of {model.name}, which "
        f"is {context:,}, so an engine would refuse it. Shorten it, or extend the config's context."
    ]


def order_notes(model: ModelWorkload, asked: ServingOptions) -> list[str]:
    """Says how the engine runs layers that were quantised in activation order, if there are any."""
    if not any(layer.gathers_x and not layer.experts for layer in model.layers):
        return []
    if asked.engine == "sonic":
        return [
            "Layers in activation order stand alone, and each gathers x. Under tp each is followed "
            "by an all-gather, which is listed as all-reduce, and every PE attends with all heads."
        ]
    return [
        "Layers in activation order are priced as the Marlin kernel runs them: fused, after a "
        "gather of x. TensorRT-LLM and vLLM's newest releases do not reorder x, so check that "
        "your engine loads this checkpoint."
    ]


def refusal(
    model: ModelWorkload, options: Options, search: DegreeSearch, search_for: _SearchFor
) -> UnservableError:
    """Returns the error for a search that has no winner."""
    given = search.options.given_degrees
    subject = f"{model.name} on {search.machine.name}" + f" with {given}" * bool(given)
    if search.deployments:
        return _too_slow(subject, search)
    ways = _ways_to_fit(model, options, search, search_for)
    remedies = islice((text for text, other in ways if other.deployments), 2)
    reserve = options.reserve_bytes
    subject += (
        f", beside {format_bytes(reserve)} reserved on each {noun_of(search.machine)},"
        if reserve
        else ""
    )
    return _does_not_fit(subject, search, list(remedies))


def _too_slow(subject: str, search: DegreeSearch) -> UnservableError:
    options = search.options
    closest = min(search.deployments, key=lambda one: (len(one.overrun), max(one.overrun.values())))
    times = {"max_ttft": closest.ttft_seconds, "max_tpot": closest.tpot_seconds}
    broken = sorted(closest.overrun, key=lambda limit: -closest.overrun[limit])
    asked = " and ".join(f"{one}={_in_ms(getattr(options, one))}" for one in broken)
    kept = [one for one in _TIMES if getattr(options, one) and one not in broken]
    takes = " and ".join(f"{format_seconds(times[one])} {_TIMES[one]}" for one in broken)
    allowed = " and ".join(f"{one}={_in_ms(_rounded_up(times[one]))}" for one in broken)
    remedies = [f"Allow {allowed}"]
    if options.users and (fewer := _for_fewer_users(search, options.users)):
        remedies.append(f"serve users={fewer.users}")
    if options.given_degrees and (free := search.changed(**_FREE).best):
        remedies.append(f"leave the degrees out, which gives {free.degrees}")
    return UnservableError(
        f"no plan for {subject} meets {asked} for {counted(options.users or 1, 'user')}. The "
        f"closest{f' within {kept[0]}' if kept else ''}, {closest.degrees}, takes {takes}. "
        f"{', or '.join(remedies)}.",
        broken[0],
    )


def _for_fewer_users(search: DegreeSearch, users: int) -> Deployment | None:
    most = search.changed(users=None).best
    return search.changed(users=most.users).best if most and most.users < users else None


def _does_not_fit(subject: str, search: DegreeSearch, found: list[str]) -> UnservableError:
    machine = search.machine
    tokens = search.options.tokens
    if search.changed(input_tokens=1, output_tokens=1).deployments:
        fault = f"its weights fit, and leave no room for the KV cache of {tokens:,} tokens"
        last_resort = "ask for shorter requests"
    else:
        [weight_bytes] = search.pricer.weight_bytes([PipelineStage((0,), search.pricer.blocks)])
        sizes = [device.memory_bytes for device in machine.pes]
        fault = (
            f"its weights take {format_bytes(weight_bytes)}, and no split leaves room for a "
            f"request on {machine.inventory}, with {format_bytes(sum(sizes))} in all"
        )
        last_resort = "plan on a machine with more memory"
    remedies = ", or ".join([*found, last_resort])
    return UnservableError(
        f"{subject} does not fit in memory: {fault}. {remedies[0].upper()}{remedies[1:]}."
    )


def _ways_to_fit(
    model: ModelWorkload, options: Options, search: DegreeSearch, search_for: _SearchFor
) -> Iterator[tuple[str, DegreeSearch]]:
    if search.options.given_degrees:
        yield "leave the degrees out", search.changed(**_FREE)
    if options.reserve_bytes:
        yield "leave reserve out", search_for(model, replace(options, reserve_bytes=None))
    yield "set kv_dtype=fp8", search_for(model, options.with_values({"kv_dtype": "fp8"}))
    for weights in ("fp8", "int4") if model.dtype.nbytes == 2 else ():
        narrower = search_for(model.with_values(weights=weights), options)
        yield f"quantise with weights={weights}", narrower


def _rounded_up(seconds: float) -> float:
    """Rounds up to three digits, so that a limit that is copied from a message is met."""
    unit: float = 10.0 ** (math.floor(math.log10(seconds)) - 2)
    return (math.floor(seconds / unit) + 1) * unit


def _in_ms(seconds: float) -> str:
    return f"{seconds * 1e3:.10g}ms"
