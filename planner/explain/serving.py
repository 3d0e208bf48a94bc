"""Says how a model is to be served, why so, and where a user's time goes."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from itertools import groupby

from sonic.core.formatting import (
    counted,
    format_amount,
    format_bytes,
    format_joules,
    format_seconds,
    format_table,
)
from sonic.core.narrow import types_title
from sonic.planner.explain.assumptions import about_prices, assumptions_of
from sonic.planner.explain.serving_launch import ENGINE_TITLES, launch_lines
from sonic.planner.explain.unpriced import caveats
from sonic.planner.ir.model_plan import ModelPlan
from sonic.planner.serving.result import Replica, Serving, limits_in_doubt
from sonic.topologies.machine import noun_of

SCOPE = (
    "Serving times are means over requests of about one length, with no prefix cache and no "
    "speculative decoding. Tokens are output tokens."
)
_MOST_KINDS = 6


def summary(plan: ModelPlan, serving: Serving) -> str:
    label = ", hypothetical" if serving.hypothetical else ""
    rate = format_amount(serving.tokens_per_second)
    return f"{_subject(plan, serving)}: {serving.degrees}, {rate} tokens/s{label}"


def explain(plan: ModelPlan, serving: Serving) -> str:
    assumptions = [*assumptions_of(plan), *plan.machine.definition.assumptions]
    basis = "calibrated" if plan.calibrated else "uncalibrated, from nominal figures"
    scope = f"{SCOPE} The estimate is {basis}."
    sections = [
        f"{_subject(plan, serving)} ({plan.machine.inventory})",
        "\n".join(_verdict(plan, serving)),
        _placement(plan, serving),
        _time_table(serving),
        _runners_up(plan, serving),
        "\n".join(launch_lines(plan, serving)),
        "\n".join([scope, *caveats(plan.unpriced), *plan.notes, *assumptions]),
    ]
    return "\n\n".join(filter(None, sections))


def _subject(plan: ModelPlan, serving: Serving) -> str:
    asked = serving.asked
    load = (
        f"a static batch of {serving.users:,}" if asked.static else counted(serving.users, "user")
    )
    return (
        f"{plan.name} in {types_title(plan.dtype, plan.narrows)} for {load}, "
        f"{asked.input_tokens:,} tokens in and {asked.output_tokens:,} out, "
        f"with {ENGINE_TITLES[asked.engine]} on {plan.machine.name}"
    )


def _verdict(plan: ModelPlan, serving: Serving) -> Iterator[str]:
    noun = noun_of(plan.machine)
    asked = serving.asked
    if serving.hypothetical:
        yield (
            f"This is hypothetical: it takes {ENGINE_TITLES[asked.engine]} to have Sonic's kernels "
            "for sparse weights."
        )
    given = f" ({asked.given_degrees} as asked)" if asked.given_degrees else ""
    low, high = map(format_amount, serving.tokens_per_second_range)
    yield (
        f"Serve it with {serving.degrees} on {counted(serving.pe_count, noun)}{given}: "
        f"{format_amount(serving.tokens_per_second)} tokens/s (probably {low} to {high}), or "
        f"{format_amount(serving.tokens_per_second_per_pe)} for each {noun}."
    )
    first = _time(serving.ttft_seconds, serving.ttft_range)
    if asked.output_tokens == 1:
        yield f"A user waits {first} for the one token."
    else:
        yield (
            f"A user waits {first} for the first token and "
            f"{_time(serving.tpot_seconds, serving.tpot_range)} for each after it: "
            f"{format_amount(serving.tokens_per_second_per_user)} tokens/s, and "
            f"{format_seconds(serving.request_seconds)} in all."
        )
    if asked.engine == "sglang" and not asked.static and serving.users > serving.dp:
        yield (
            "On SGLang, a benchmark's requests of exactly one length stay in step, and wait "
            "several times as long for the first token."
        )
    if close := limits_in_doubt(serving):
        yield f"A real run may miss {' and '.join(close)}, which the range reaches beyond."
    if serving.activations:
        yield f"x is rounded to {serving.activations}. With activations=none it stays {plan.dtype}."
    elif plan.narrows or plan.activations:
        yield f"x is not rounded, so the weights are multiplied in {plan.dtype}."
    yield (
        f"The fullest {noun} holds {format_bytes(plan.memory_bytes)} of weights. The KV cache "
        f"takes {format_bytes(serving.kv_bytes)} in all, and has room for "
        f"{counted(serving.max_users, 'user')}"
        f"{', so the others queue' if serving.users > serving.max_users else ''}."
    )
    running = sum(one.running for one in serving.replicas)
    if asked.max_tpot and running < min(serving.users, serving.max_users):
        yield f"Only {running:,} run at once, to meet max_tpot, and the others queue."
    if asked.users is None:
        yield "No users were given, so it takes as many as that room and any limits allow."
    cost = serving.cost_per_million_tokens
    energy = serving.joules_per_token
    costs = [
        f"cost ${cost:,.2f}" if cost else "",
        f"take {format_joules(1e6 * energy)}" if energy else "",
    ]
    if any(costs):
        yield f"A million tokens {' and '.join(filter(None, costs))}, on the {noun}s in use."
    yield from about_prices([plan])
    if idle := len(plan.machine.pes) - serving.pe_count:
        why = "" if asked.given_degrees else ", since using more gains too little"
        yield f"It leaves {counted(idle, noun)} free{why}."


def _placement(plan: ModelPlan, serving: Serving) -> str:
    """Lists the replicas, with one row for those that differ only in the numbers of their PEs."""
    if serving.pe_count == len(plan.machine.pes) == 1:
        return ""
    pes = plan.machine.pes
    kinds: dict[tuple[str, str, int], list[Replica]] = {}
    for one in serving.replicas:
        types = Counter(pes[pe].name for stage in one.stages for pe in stage)
        inventory = " + ".join(f"{count} × {name}" for name, count in types.items())
        kinds.setdefault((inventory, _listed(one.stage_layers), one.users), []).append(one)
    noun = noun_of(plan.machine)
    rows = [("replicas", "each on", "users on each", "blocks by stage", f"{noun}s of the first")]
    for (inventory, layers, users), alike in list(kinds.items())[:_MOST_KINDS]:
        stages = " | ".join(map(_runs, alike[0].stages))
        rows.append((f"{len(alike):,}", inventory, f"{users:,}", layers, stages))
    more = "\n  plan.serving.replicas lists the rest." if len(kinds) > _MOST_KINDS else ""
    return f"Placement\n{format_table(rows)}{more}"


def _time_table(serving: Serving) -> str:
    def cell(parts: Mapping[str, float], name: str) -> str:
        seconds = parts.get(name)
        return f"{format_seconds(seconds)} ({seconds / sum(parts.values()):.0%})" if seconds else ""

    prefill = serving.prefill_parts
    decode = serving.decode_parts if serving.asked.output_tokens > 1 else {}
    names = sorted({**prefill, **decode}, key=lambda name: -(decode or prefill).get(name, 0.0))
    rows = [(name, cell(prefill, name), cell(decode, name)) for name in names]
    headings = "", "first token", "each later token" if decode else ""
    return f"Where the time goes\n{format_table([headings, *rows])}"


def _runners_up(plan: ModelPlan, serving: Serving) -> str:
    noun = noun_of(plan.machine)
    has_later = serving.asked.output_tokens > 1
    rows = [
        (
            str(one.degrees),
            f"{one.degrees.pe_count:,}",
            format_amount(one.tokens_per_second),
            format_seconds(one.ttft_seconds),
            *[format_seconds(one.tpot_seconds)] * has_later,
            one.reason.replace("PEs", f"{noun}s"),
        )
        for one in serving.runners_up
    ]
    times = ["first token", "each later"] if has_later else ["first token"]
    headings = "degrees", f"{noun}s", "tokens/s", *times, "why it lost"
    return f"Runners-up\n{format_table([headings, *rows])}" if rows else ""


def _time(seconds: float, ends: tuple[float, float]) -> str:
    return "{} ({} to {})".format(*map(format_seconds, (seconds, *ends)))


def _listed(numbers: Iterable[int]) -> str:
    return " | ".join(map(str, numbers))


def _runs(pes: Iterable[int]) -> str:
    """Writes PEs as `--select` takes them, as in 0,4-7."""
    runs = ([pe for _, pe in run] for _, run in groupby(enumerate(pes), lambda p: p[1] - p[0]))
    return ",".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
