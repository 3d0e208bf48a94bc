"""Chooses how many PEs a model spans, and a way for each of its layers."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from sonic.core.alignment import MAX_PADDING
from sonic.core.cost import missing_rate
from sonic.core.errors import SonicError
from sonic.core.formatting import counted, format_bytes, format_seconds
from sonic.planner.grid import divisors
from sonic.planner.models.chain import Choices, cheapest
from sonic.planner.models.costs import Costs
from sonic.planner.models.layer_plan import layer_plans
from sonic.planner.models.menus import Menus, Option
from sonic.planner.models.plan import Alternative, ModelPlan
from sonic.planner.models.unpriced import unpriced_in
from sonic.planner.models.widening import widened
from sonic.planner.models.workload import ModelWorkload
from sonic.planner.usage import BatchMix, Goal, Rank
from sonic.planner.workload import whole_number
from sonic.topologies.language.units import Quantity, parse_quantity
from sonic.topologies.machine import Machine

_USUAL_WIDEST = 64
_WIDEST = 1024
"""Spans beyond the usual are tried only while nothing fits."""


@dataclass(frozen=True)
class Request:
    batch: BatchMix
    shards: int | None = None
    reserve_bytes: int = 0
    deadline: float | None = None
    max_padding: float = MAX_PADDING
    ranks: int | None = None
    """How many will run it, if that is known. Its copies must leave none over."""


@dataclass(frozen=True)
class _Found:
    options: list[Option]
    outcome: Alternative
    rank: Rank


def parse_reserve(reserve: object) -> int:
    if reserve is None or (not isinstance(reserve, bool) and reserve in (0, "0")):
        return 0
    try:
        return math.ceil(parse_quantity(reserve, Quantity.SIZE))
    except SonicError as error:
        raise SonicError(f"reserve {error}") from None


def plan_model(model: ModelWorkload, machine: Machine, request: Request) -> ModelPlan:
    search = _Search(model, machine, request)
    found: dict[int, _Found] = {}
    for span in _spans(machine, request):
        if span > _USUAL_WIDEST and any(not one.rank.missing_bytes for one in found.values()):
            break
        found[span] = search.on(span)
    best = min(found.values(), key=lambda one: one.rank)
    if best.outcome.missing_bytes:
        raise _does_not_fit(model, machine, request, best.outcome)
    if request.deadline is not None and best.outcome.seconds > request.deadline:
        raise SonicError(
            f"no plan for {model.name} on {machine.name} meets the deadline of "
            f"{format_seconds(request.deadline)}. The fastest, on "
            f"{counted(best.outcome.pe_count, 'PE')}, takes "
            f"{format_seconds(best.outcome.seconds)}. Allow that much, or plan on a faster machine."
        )
    others = {one.outcome.pe_count: one.outcome for one in reversed(found.values())}
    others.pop(best.outcome.pe_count)
    layers = layer_plans(search.model, best.options, search.costs, request.batch)
    return ModelPlan(
        machine=machine,
        batch=request.batch,
        name=model.name,
        dtype=model.dtype,
        layers=tuple(layers),
        memory_bytes=best.outcome.memory_bytes,
        other_bytes=model.other_bytes,
        reserve_bytes=request.reserve_bytes,
        forced=request.shards is not None,
        alternatives=tuple(others[pes] for pes in sorted(others)),
        notes=model.notes,
        unpriced=unpriced_in(model),
    )


class _Search:
    def __init__(self, model: ModelWorkload, machine: Machine, request: Request) -> None:
        self._request, self.costs = request, Costs(machine)
        self._menus = Menus(self.costs, request.batch, request.max_padding)
        self._merged: dict[tuple[int, ...], list[Option]] = {}
        passing = (
            one.shape[0] * one.dtype.accumulator.nbytes + one.shape[1] * one.dtype.nbytes
            for one in model.layers
        )
        self._fixed_bytes = model.other_bytes + request.batch.largest * max(passing, default=0)
        for device, _ in self.costs.on(1).devices:
            for dtype in {layer.dtype for layer in model.layers} - device.dense_flops.keys():
                raise missing_rate(device, dtype)
        self.model = widened(model, self._menus)
        self._stages = self.model.stages

    def on(self, span: int) -> _Found:
        capacity = min(device.memory_bytes for device, _ in self.costs.on(span).devices)
        room = capacity - self._request.reserve_bytes
        options = cheapest(list(self._choices(span)), room - self._fixed_bytes)
        needed = self._fixed_bytes + sum(option.nbytes for option in options)
        pes = math.lcm(*(len(way.pieces) for option in options for way in option.ways))
        outcome = Alternative(pes, self._seconds(options), needed, max(needed - room, 0))
        goal = Goal(deadline=self._request.deadline)
        return _Found(options, outcome, goal.rank(outcome.missing_bytes, outcome.seconds, pes))

    def _choices(self, span: int) -> Iterator[Choices]:
        counts, menus = divisors(span) if self._request.shards is None else [span], self._menus
        for stage, following in zip(self._stages, [*self._stages[1:], None], strict=False):
            pairs: dict[int, list[Option]] = {}
            apart = counts
            if stage.block and following:
                offered = {pes: menus.paired(stage, following, pes) for pes in counts if pes > 1}
                pairs = {pes: menu for pes, menu in offered.items() if menu}
                if stage.block.is_attention and pairs:
                    # Attention itself and its cache are not priced, and shrink with every PE.
                    pairs = {max(pairs): pairs[max(pairs)]}
                if not following.block:
                    # So does all else between the layers, so a group is only ever split as one.
                    apart = [pes for pes in counts if pes not in pairs]
            alone = self._merge([menus.alone(stage, pes) for pes in apart])
            paired = self._merge(list(pairs.values()))
            yield Choices(alone if alone or paired else menus.alone(stage, 1), paired)

    def _merge(self, menus: Sequence[list[Option]]) -> list[Option]:
        """Alike stages get the very same list, so that the chain weighs it once."""
        return self._merged.setdefault(tuple(map(id, menus)), [o for one in menus for o in one])

    def _seconds(self, options: list[Option]) -> float:
        calls = iter([layer.calls for stage in self._stages for layer in stage.layers])
        known: dict[object, float] = {}
        total = 0.0
        for option in options:
            counts = tuple(next(calls) for _ in option.ways)
            if (key := (id(option), counts)) not in known:
                known[key] = sum(
                    counts[members[0]]
                    * share
                    * self.costs.seconds([option.ways[i] for i in members], size)
                    for members in option.launches
                    for size, share in self._request.batch.shares
                )
            total += known[key]
        return total


def _spans(machine: Machine, request: Request) -> list[int]:
    available, ranks = len(machine.pes), request.ranks
    if request.shards is not None:
        if (shards := whole_number(request.shards, "shards")) > available:
            raise SonicError(
                f"{shards} shards need as many PEs, and {machine.name} has {available}. "
                "Ask for fewer shards, or plan on a larger machine."
            )
        return [shards]
    spans = {*divisors(available), *(1 << n for n in range(available.bit_length()))}
    most = min(available, _WIDEST)
    return sorted(n for n in spans if n <= most and (not ranks or n > ranks or ranks % n == 0))


def _does_not_fit(
    model: ModelWorkload, machine: Machine, request: Request, closest: Alternative
) -> SonicError:
    room = closest.memory_bytes - closest.missing_bytes
    reserve, less = "", ""
    if request.reserve_bytes:
        reserve, less = (
            f" beside the {format_bytes(request.reserve_bytes)} reserved",
            "less reserve, ",
        )
    more = "more PEs" if request.shards in (None, len(machine.pes)) else "more shards"
    return SonicError(
        f"{model.name} does not fit in the memory of {machine.name}. The closest plan, on "
        f"{counted(closest.pe_count, 'PE')}, needs {format_bytes(closest.memory_bytes)} on a PE "
        f"that has {format_bytes(max(room, 0))}{reserve}: {format_bytes(closest.missing_bytes)} is "
        f"missing. Use {more}, {less}a smaller batch, a narrower dtype or a sparser model."
    )
