"""Says why the plan of one operator is what it is."""

from sonic.core.formatting import counted, format_bytes, format_joules, format_seconds
from sonic.core.matmul import Storage
from sonic.core.operations import Operation
from sonic.planner.cost.accuracy import crossed_by
from sonic.planner.cost.compression import can_compress, formats_for
from sonic.planner.cost.outcome import Outcome
from sonic.planner.explain.assumptions import assumptions_of
from sonic.planner.explain.experts import routing_lines
from sonic.planner.explain.irregular import Irregularity
from sonic.planner.explain.precision import precision_lines, speed_text
from sonic.planner.explain.tables import runners_up_table, shards_table, split_name, steps_table
from sonic.planner.ir.placement import Placement
from sonic.planner.ir.plan import Plan
from sonic.planner.ir.steps import Collective
from sonic.planner.search.subsets import EVERY_SUBSET_OF
from sonic.topologies.machine import noun_of
from sonic.topologies.network.messages import LinkLoad
from sonic.topologies.network.traffic import Crossing


def summary(plan: Plan) -> str:
    time = format_seconds(plan.seconds)
    return f"{_subject(plan)} on {plan.machine.name}: {plan.strategy_in_full}, {time}"


def explain(plan: Plan) -> str:
    capacities = {device.memory_bytes for device, _ in plan.placement.devices}
    room = f" of {format_bytes(max(capacities))}" if len(capacities) == 1 else ""
    at_batch = f" at batch {plan.batch.largest}" if plan.is_batched else ""
    chunks = plan.chunks
    if len(chunks) > 1:
        at_batch += f", for each of {len(chunks)} chunks of {chunks[0]} that overlap"
    if plan.layout.overlaps_halos:
        at_batch += ", with each shard's local columns multiplied during the exchange"
    topics = [_choice, _reason, routing_lines, _precision, _irregular, _compression, _close_call]
    topics += [_moving, _expense]
    sections = [
        f"{_subject(plan)} on {plan.machine.name} ({plan.machine.inventory}), {plan.layout.io}",
        "\n".join(filter(None, (say(plan) for say in topics))),
        f"Steps{at_batch}\n{steps_table(plan)}",
        f"Shards (the fullest holds {format_bytes(plan.memory_bytes)}{room})\n{shards_table(plan)}",
        f"Runners-up\n{runners_up_table(plan)}" if plan.alternatives else "",
        "\n".join(
            [_basis(plan), *plan.scope, *assumptions_of(plan), *plan.machine.definition.assumptions]
        ),
    ]
    return "\n\n".join(filter(None, sections))


def _subject(plan: Plan) -> str:
    title = plan.layout.operator.title()
    return f"{title} at batch {plan.batch}" if plan.is_batched else title


def _noun(plan: Plan) -> str:
    return noun_of(plan.machine)


def _choice(plan: Plan) -> str:
    count = len(plan.shards)
    time = format_seconds(plan.seconds)
    why = ", as asked" if plan.forced else ""
    if plan.goal.deadline and not plan.forced:
        found = " found" * (len(plan.machine.pes) > EVERY_SUBSET_OF)
        why = f", the fewest{found} that meet {format_seconds(plan.goal.deadline)}"
    if count > 1:
        pes = counted(count, _noun(plan))
        return f"Split it over {pes}{why} ({plan.strategy_in_full}): {time}."
    where = f" ({_noun(plan)} {plan.shards[0].pe})" if plan.shards[0].pe else ""
    return f"Keep it on one {_noun(plan)}{where}{why}: {time}."


def _reason(plan: Plan) -> str:
    noun = _noun(plan)
    rival = _rival(plan)
    if len(plan.shards) > 1:
        split = f"It {_where_time_goes(plan, plan.outcome)}"
        if rival is None:
            return f"{split}."
        if rival.missing_bytes:
            return f"{split}. One {noun} lacks {format_bytes(rival.missing_bytes)} of memory."
        verdict = "only " if rival.total_seconds < plan.outcome.total_seconds else ""
        return f"{split}. One {noun} would take {verdict}{format_seconds(rival.seconds)}."
    if rival:
        return f"The best split ({split_name(rival, _noun(plan))}) {_where_time_goes(plan, rival)}."
    if len(plan.machine.pes) == 1:
        return f"The machine has no other {noun}."
    return "No split was considered." if plan.forced else "No split has whole tiles and fits."


def _rival(plan: Plan) -> Outcome | None:
    """Returns the best plan on the other side of the question whether to split."""
    is_split = len(plan.shards) > 1
    return next((one for one in plan.alternatives if (one.mesh.size > 1) != is_split), None)


def _precision(plan: Plan) -> str:
    lines = precision_lines(plan)
    if plan.narrow is not None:
        dense_s = plan.seconds_with_dense_kernels()
        where = " in this split" if len(plan.shards) > 1 else ""
        lines.append(
            f"Dense at the same precision, the best kernel would take {format_seconds(dense_s)}"
            f"{where}: this is {speed_text([dense_s / plan.seconds])}."
        )
    return "\n".join(lines)


def _irregular(plan: Plan) -> str:
    device = plan.machine.pes[plan.shards[0].pe]
    found = Irregularity(plan.layout.shape, plan.dtype, device, plan.batch)
    if plan.narrow or plan.op is not Operation.MATMUL or not found.is_costly:
        return ""
    storages = {shard.storage for shard in plan.shards}
    if Storage.PADDED in storages:
        remedy = "The plan pads the weight once, and counts the copies in each call."
    elif storages != {Storage.DENSE}:
        remedy = "A mosaic's tiles are padded already, and the plan counts any copy of x."
    else:
        remedy = f"The plan does not pad, {found.why_not_padded()}."
    return f"{found} {remedy}"


def _compression(plan: Plan) -> str:
    if plan.tolerance is None:
        return ""
    error = (
        f"The expected error is {plan.expected_error:.1e}, for a tolerance of {plan.tolerance:g}."
    )
    moves = [step for step in plan.layout.moves if isinstance(step, Collective)]
    if plan.compressed:
        names = " and ".join(f"{step.op} of {step.tensor}" for step in moves if step.format)
        return f"It compresses the {names}. {error}"
    if plan.tolerance <= plan.dtype.tolerance:
        why = f"{plan.dtype} alone may be off by {plan.dtype.tolerance:g}"
    elif not (plan.is_batched and moves):
        why = "it has no collective of a matmul's shards"
    elif not any(can_compress(step.op, step.tensor) for step in moves):
        why = "it sends only x and partial sums, whose errors would have no bound in y"
    elif not any(formats_for(step.op, step.tensor, plan.dtype, plan.tolerance) for step in moves):
        why = "no format that is smaller is also accurate enough"
    else:
        why = "the codec would cost too much time or memory for what it saves on these links"
    return f"It compresses nothing: {why}. {error}"


def _close_call(plan: Plan) -> str:
    """Warns if the rival's time lies inside this plan's error range."""
    rival = _rival(plan)
    if rival is None or rival.missing_bytes:
        return ""
    low, high = plan.seconds_range
    lead_s = rival.total_seconds - plan.outcome.total_seconds
    if not low - plan.seconds <= lead_s <= high - plan.seconds:
        return ""
    helps = (lead_s > 0) == (len(plan.shards) > 1)
    return (
        f"The split's {'gain' if helps else 'loss'} of {format_seconds(abs(lead_s))} is inside the "
        "error range: measure both before relying on it."
    )


def _moving(plan: Plan) -> str:
    if not (plan.goal.uses and plan.outcome.moving_seconds):
        return ""
    whole, each = map(format_seconds, (plan.setup_seconds, plan.outcome.moving_seconds))
    return (
        f"Moving the weight from {_noun(plan)} 0 first takes {whole}, which adds {each} a call "
        f"over {counted(plan.goal.uses, 'use')}."
    )


def _where_time_goes(plan: Plan, outcome: Outcome) -> str:
    computes = f"computes in {format_seconds(outcome.compute_seconds)}"
    moves = ""
    if outcome.moving_seconds and outcome is not plan.outcome:
        moves = f", and moving the weight adds {format_seconds(outcome.moving_seconds)} a call"
    if not outcome.communication_seconds:
        return f"{computes} and sends nothing{moves}"
    pes = outcome.pes or range(outcome.mesh.size)
    placement = Placement.of(plan.machine, pes, repeats=plan.layout.io.repeats)
    crossed: list[LinkLoad | Crossing] = [c for r in placement.routes([placement.pes]) for c in r]
    if outcome is plan.outcome and outcome.sparse_traffic:
        crossed = [c for move in plan.layout.moves for c in crossed_by(move, placement)]
    links = " and ".join(
        dict.fromkeys(f"{c.module}.{c.link.path} ({c.link.kind})" for c in crossed if c.hops)
    )
    time = format_seconds(outcome.communication_seconds)
    overlaps_halos = outcome is plan.outcome and plan.layout.overlaps_halos
    time += " more" if outcome.chunks > 1 or overlaps_halos else ""
    return f"{computes} and spends {time} communicating over {links}{moves}"


def _expense(plan: Plan) -> str:
    price_per_s, watts = plan.running_costs
    parts = [f"use at most {format_joules(watts * plan.seconds * 1e6)}"] if watts else []
    if price_per_s:
        parts.append(f"cost {price_per_s * plan.seconds * 1e6:,.4g} USD")
    pes = counted(len(plan.pes), _noun(plan))
    return f"On {pes}, a million calls {' and '.join(parts)}." if parts else ""


def _basis(plan: Plan) -> str:
    devices, links = plan.confidence.devices, plan.confidence.links
    expected = "Expect {} to {}.".format(*map(format_seconds, plan.seconds_range))
    if plan.calibrated:
        return f"{expected} Times rest on calibrated figures."
    if devices.calibrated or (links and links.calibrated):
        pes = f"{_noun(plan)}s"
        known, unknown = (pes, "links") if devices.calibrated else ("links", pes)
        basis = f"calibrated figures for the {known}, and datasheet figures for the {unknown}"
        return f"{expected} Times rest on {basis}."
    return f"{expected} Times rest on datasheet figures, not calibrated on this machine."
