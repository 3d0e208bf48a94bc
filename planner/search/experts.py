"""Lays out a layer of experts under tensor parallelism, expert parallelism and both."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from sonic.core.census import Floats
from sonic.core.errors import SonicError
from sonic.core.formatting import counted
from sonic.core.matmul import Storage
from sonic.core.tiles import Format
from sonic.planner.cost.experts import can_split, placed_operator, width_spans
from sonic.planner.cost.outcome import Outcome, outcome_of
from sonic.planner.cost.pricing import CallTime, price_mix
from sonic.planner.explain import refusals
from sonic.planner.ir.layout import Layout, shard_blocks
from sonic.planner.ir.lowering import lower
from sonic.planner.ir.mesh import Mesh, divisors
from sonic.planner.ir.node import Node
from sonic.planner.ir.operators import ExpertsOperator
from sonic.planner.ir.placement import Placement
from sonic.planner.ir.plan import Plan
from sonic.planner.ir.steps import Shard, Span
from sonic.planner.ir.usage import BatchMix, Data, IOPlacement
from sonic.planner.search.candidates import EVERY_COUNT_UP_TO, round_counts
from sonic.planner.search.expert_placement import placements_of
from sonic.planner.search.options import Options
from sonic.planner.search.problem import Problem
from sonic.planner.search.rounding import experts_rounding
from sonic.planner.search.solver import RUNNERS_UP, fullest

_MOST_SHARDS = 1024
"""The most PEs of one layer of experts. An all-to-all has a message for each pair of them."""
_WIDE = 64
_WIDE_DEGREES = 3
"""Where tokens travel among more than `_WIDE` PEs, only so many of the largest `ep` are priced."""


class PricedExperts(NamedTuple):
    """Holds one layout of a layer of experts, with its time and its memory."""

    layout: Layout
    time: CallTime
    weight_bytes: Floats
    """What each of its PEs keeps."""
    activation_bytes: Floats


def plan_experts(problem: Problem, options: Options) -> Plan:
    """Returns the best plan that fits, for a workload of stacked weights."""
    goal = problem.goal
    forced = options.shards is not None
    counts = _pe_counts(problem, options)
    found: list[tuple[Outcome, Layout]] = []
    for count in counts:
        if found and not found[0][0].missing_bytes and count > 4 * found[0][0].mesh.size >= 16:
            break
        found += _outcomes(problem, problem.on_first(count), options)
        found.sort(key=lambda one: one[0].score(goal))
    if not found:
        raise _cannot_split(problem, counts, options)
    best, layout = found[0]
    if best.missing_bytes:
        raise refusals.does_not_fit(problem, best, forced)
    if goal.deadline is not None and best.total_seconds > goal.deadline:
        raise refusals.too_slow(problem, best, goal.deadline)
    by_mesh = {one.mesh: one for one, _ in reversed(found)}
    others = sorted(by_mesh.values(), key=lambda one: one.score(goal))
    others = [one for one in others if one.mesh != best.mesh]
    unsharded = [one for one in others[RUNNERS_UP:] if one.mesh.size == 1]
    plan = Plan(
        machine=problem.machine,
        batch=problem.batch,
        memory_bytes=best.memory_bytes,
        forced=forced,
        goal=goal,
        layout=layout,
        alternatives=(*others[:RUNNERS_UP], *unsharded),
    )
    return plan.with_outcome(best)


def expert_layouts(
    layer: Node, placement: Placement, io: IOPlacement, options: Options
) -> Iterator[PricedExperts]:
    """Yields each split over all of these PEs, with each placement of experts and each storage."""
    if any(layer.dtype not in device.dense_flops for device, _ in placement.devices):
        return
    batch = options.batch
    for ep in _expert_degrees(layer, placement.size, io, options):
        tp = placement.size // ep
        widths = width_spans(layer, tp)
        # The shards of the same experts are neighbours, so groups of experts follow the hierarchy.
        mesh = replace(Mesh.of(rows=tp, cols=ep), cuts_experts=True)
        # Sonic's own grouped kernels never round x.
        even = placed_operator(
            layer, ep, None if options.will_run else options.activations_of(layer)
        )
        storages = _storages(even, layer, placement, options)
        for operator in placements_of(even, widths[0].length, placement, io, batch):
            for storage in storages:
                shards = _shards(operator, widths, storage, placement, batch)
                layout = lower(Layout(operator, io, mesh, shards), len(placement.machine.pes))
                blocks = shard_blocks(shards)
                tokens = np.array(float(batch.largest))
                yield PricedExperts(
                    layout,
                    price_mix(layout, placement, batch),
                    operator.weight_bytes(blocks, storage),
                    operator.activation_bytes(blocks, tokens, np.array(mesh.size > 1)),
                )


def _storages(
    operator: ExpertsOperator, layer: Node, placement: Placement, options: Options
) -> tuple[Storage, ...]:
    """Returns the forms to price. Sonic's own kernel runs experts that are split or quantised."""
    is_rewritten = not layer.untouchable and (placement.size > 1 or layer.narrow is not None)
    has_kernel = all(device.kind == "gpu" for device, _ in placement.devices)
    if options.will_run and is_rewritten and has_kernel:
        return (operator.packed_storage,)
    return operator.storages[-1:] if layer.packed else operator.storages


def _expert_degrees(layer: Node, pes: int, io: IOPlacement, options: Options) -> list[int]:
    """Returns the numbers of runs into which so many PEs may share out the experts, ascending."""
    if pes > 1 and layer.untouchable:
        return []
    asked = [ep for ep in divisors(pes) if pes == 1 or options.expert_parallel in (None, ep)]
    found = [ep for ep in asked if can_split(layer, pes // ep, ep)]
    # A token travels to every shard of its run, so long runs send far more.
    return found[-_WIDE_DEGREES:] if io.x is not Data.ALL and pes > _WIDE else found


def _pe_counts(problem: Problem, options: Options) -> list[int]:
    """Returns the numbers of PEs to try, ascending. Sharded tokens are on all, by default."""
    available = len(problem.machine.pes)
    sources = problem.workload.routing.sources
    asked = options.shards or (len(sources) if sources else None)
    if asked is None and problem.io.x is Data.SHARDED and problem.goal.deadline is None:
        asked = available
    refusals.check_size(problem, asked)
    if sources and (problem.io.x is not Data.SHARDED or asked != len(sources)):
        raise SonicError(
            f"routing has {counted(len(sources), 'row')}, which is one for each PE that has "
            f'tokens. Plan with data="sharded" and shards={len(sources)}, or give one list.'
        )
    if asked is not None and asked > _MOST_SHARDS:
        raise SonicError(
            f"experts would be split over {asked:,} PEs, and the limit is {_MOST_SHARDS:,}. "
            "Ask for fewer shards."
        )
    counts = round_counts(available)
    if not problem.io.repeats:
        counts |= set(range(1, EVERY_COUNT_UP_TO))
    ep = options.expert_parallel or 1
    allowed = [asked] if asked else sorted(counts | {ep})
    return [n for n in allowed if n <= min(available, _MOST_SHARDS) and n % ep == 0]


def _outcomes(
    problem: Problem, placement: Placement, options: Options
) -> Iterator[tuple[Outcome, Layout]]:
    for one in expert_layouts(problem.workload.nodes[0], placement, problem.io, options):
        memory = fullest(one.weight_bytes + one.activation_bytes, placement.capacity_bytes)
        outcome = outcome_of(one.layout, placement, problem.batch, problem.goal, *memory, one.time)
        yield outcome, one.layout


def _cannot_split(problem: Problem, counts: list[int], options: Options) -> SonicError:
    if counts and not problem.can_run_on(problem.on_first(counts[0])):
        return refusals.lacks_rate(problem.machine, problem.workload.dtype)
    given = {"shards": options.shards, "ep": options.expert_parallel}
    asked = " and ".join(f"{name}={value}" for name, value in given.items() if value)
    return SonicError(
        f"{problem.operator.title()} cannot be split with {asked or 'a shard on each PE'} on "
        f"{problem.machine.name}. Each shard needs a PE, an expert and some of its rows, and ep "
        "must divide the number of shards. Ask for fewer shards, or leave out ep."
    )


def _shards(
    operator: ExpertsOperator,
    widths: list[Span],
    storage: Storage,
    placement: Placement,
    batch: BatchMix,
) -> tuple[Shard, ...]:
    rounding = experts_rounding(operator, widths[0].length, storage, placement, batch)
    alike: dict[tuple[int, int], Shard] = {}
    shards = []
    for number, pe in enumerate(placement.pes.tolist()):
        rows = widths[number % len(widths)]
        cols = operator.spans[number // len(widths)]
        shape = rows.length, cols.length
        if shape not in alike:
            products = operator.products(rows.length, storage)
            tiles = _total([one.tiles for one in products], cols.length)
            nonzeros = _total([one.nonzeros for one in products], cols.length)
            tokens = Span(0, batch.largest)
            alike[shape] = Shard(
                pe, rows, cols, tokens, storage, tiles, nonzeros, rounding=rounding
            )
        shards.append(alike[shape].changed(pe=pe, rows=rows, cols=cols))
    return tuple(shards)


def _total(tallies: list[Mapping[Format, Floats]], experts: int) -> dict[Format, float]:
    """Adds up the counts of one expert's matrices, for so many experts."""
    formats = [format for format in Format if any(format in one for one in tallies)]
    return {f: experts * sum(float(one[f].item()) for one in tallies if f in one) for f in formats}
