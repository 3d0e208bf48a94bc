"""When each PE computes and communicates in one call, as the planner priced it."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from sonic.planner.cost.overlap import slowed_seconds, turn_seconds, turns
from sonic.planner.cost.pricing import contention_of, halo_contention, price, price_call
from sonic.planner.ir.base_plan import BasePlan
from sonic.planner.ir.layout import Layout
from sonic.planner.ir.placement import Placement
from sonic.planner.ir.steps import COMPUTE, Compute, Exchange, Move, Step

JOIN = "join chunks"


class Event(NamedTuple):
    """Is one stretch of time in which a PE computes, communicates or joins chunks."""

    pe: int
    kind: str
    """The kind of a step, or `JOIN`."""
    name: str
    start_s: float
    seconds: float

    @property
    def communicates(self) -> bool:
        return self.kind not in (COMPUTE, JOIN)


@dataclass(frozen=True)
class Timeline:
    """Holds the events of one call, on some of the PEs that take part."""

    events: tuple[Event, ...]
    seconds: float
    batch: int
    pes: tuple[int, ...]
    """The PEs that are shown."""
    unshown: int
    """The number of PEs that take part and are left out."""


def timeline_of(plan: BasePlan, most_pes: int, most_operators: int | None = None) -> Timeline:
    """Lays out a call at the largest planned batch, for the first PEs of one copy of the plan."""
    pe_count = len(plan.layer_machine.pes)
    moves = (move for layout, _ in plan.layout_calls for move in layout.moves_among(pe_count))
    own_pes = range(pe_count) if plan.serving else plan.pes
    every = sorted({*own_pes, *(pe for move in moves for pes in move.members for pe in pes)})
    shown = every[:most_pes]
    batch = plan.batch.largest
    known: dict[int, tuple[list[Event], float]] = {}
    events = []
    start_s = 0.0
    for name, layout, calls in plan.operators[:most_operators]:
        if id(layout) not in known:
            known[id(layout)] = _one_call(layout, plan.placement_of(layout), batch, shown)
        own, seconds = known[id(layout)]
        for _ in range(calls):
            for event in own:
                title = f"{event.name}: {name}" if name else event.name
                events.append(event._replace(name=title, start_s=start_s + event.start_s))
            start_s += seconds
    if plan.serving:
        events = [event._replace(pe=plan.pes[event.pe]) for event in events]
        shown = [plan.pes[pe] for pe in shown]
    return Timeline(tuple(events), start_s, batch, tuple(shown), len(every) - len(shown))


def _one_call(
    layout: Layout, placement: Placement, batch: int, shown: Sequence[int]
) -> tuple[list[Event], float]:
    """Returns the events of one operator on the PEs that are `shown`, and its time."""
    events_of = _halo_events if layout.overlaps_halos else _step_events
    events = list(events_of(layout, placement, batch, shown[-1]))
    total_s = price_call(layout, placement, batch).seconds
    end_s = max((event.start_s + event.seconds for event in events), default=0.0)
    if len(layout.chunks(batch)) > 1 and not math.isclose(end_s, total_s):
        pes = sorted({event.pe for event in events})
        events += [Event(pe, JOIN, JOIN, end_s, total_s - end_s) for pe in pes]
    # A shown PE that is in no step of the first copy is in another copy.
    idle = set(shown) - {event.pe for event in events}
    copies = [
        event._replace(pe=event.pe + offset)
        for offset in layout.copy_offsets(shown[-1] + layout.reach)[1:]
        for event in events
        if event.pe + offset in idle
    ]
    return events + copies, total_s


def _step_events(layout: Layout, placement: Placement, batch: int, last_pe: int) -> Iterator[Event]:
    chunks = layout.chunks(batch)
    steps = {size: layout.steps(size, len(placement.machine.pes)) for size in set(chunks)}
    seconds = {size: price(own, placement) for size, own in steps.items()}
    kernels = {size: _kernel_seconds(own, placement, last_pe) for size, own in steps.items()}
    contention = contention_of(layout, placement)
    start_s = 0.0
    for turn in turns(len(chunks), len(steps[chunks[0]])):
        tasks = [(chunk, steps[chunks[chunk]][n], seconds[chunks[chunk]][n]) for chunk, n in turn]
        computing_s = sum(time for _, step, time in tasks if step.kind == COMPUTE)
        sent_s = sum(time for _, step, time in tasks if step.kind != COMPUTE)
        queued_s = 0.0
        for chunk, step, time in tasks:
            suffix = f", chunk {chunk + 1}" if len(chunks) > 1 else ""
            if isinstance(step, Compute):
                for pe, own_s in kernels[chunks[chunk]].items():
                    slowed_s = slowed_seconds(own_s, sent_s, contention)
                    yield Event(pe, COMPUTE, COMPUTE + suffix, start_s, slowed_s)
                continue
            yield from _move_events(step, suffix, start_s + queued_s, time, last_pe)
            queued_s += time
        start_s += turn_seconds(computing_s, sent_s, contention)


def _halo_events(layout: Layout, placement: Placement, batch: int, last_pe: int) -> Iterator[Event]:
    exchange, compute, *later = layout.steps(batch, len(placement.machine.pes))
    assert isinstance(exchange, Exchange)
    assert isinstance(compute, Compute)
    local, _ = compute.halved()
    sent_s, local_s, compute_s = price([exchange, local, compute], placement)
    contention = halo_contention(layout, placement)
    arrived_s = turn_seconds(local_s, sent_s, contention)
    yield from _move_events(exchange, "", 0.0, sent_s, last_pe)
    in_all = _kernel_seconds([compute], placement, last_pe)
    for pe, own_s in _kernel_seconds([local], placement, last_pe).items():
        slowed_s = slowed_seconds(own_s, sent_s, contention)
        yield Event(pe, COMPUTE, f"{COMPUTE}, local columns", 0.0, slowed_s)
        yield Event(pe, COMPUTE, f"{COMPUTE}, halo", arrived_s, in_all[pe] - own_s)
    start_s = arrived_s + compute_s - local_s
    for step, time in zip(later, price(later, placement), strict=True):
        assert not isinstance(step, Compute)
        yield from _move_events(step, "", start_s, time, last_pe)
        start_s += time


def _move_events(
    move: Move, suffix: str, start_s: float, seconds: float, last_pe: int
) -> Iterator[Event]:
    for pe in sorted(pe for pes in move.members for pe in pes if pe <= last_pe):
        yield Event(pe, move.kind, f"{move.kind} of {move.tensor}{suffix}", start_s, seconds)


def _kernel_seconds(steps: Sequence[Step], placement: Placement, last_pe: int) -> dict[int, float]:
    """Returns the time of each shard's own kernel, by its PE."""
    [step] = (step for step in steps if isinstance(step, Compute))
    shards = [shard for shard in step.shards if shard.pe <= last_pe]
    times = price([replace(step, shards=(shard,)) for shard in shards], placement)
    return {shard.pe: time for shard, time in zip(shards, times, strict=True)}
