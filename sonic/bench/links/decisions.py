"""Times every plan and DTensor's two splits, and judges whether the planner chose the fastest.

Run as a module, it is one of the ranks that take the times.
"""

import statistics
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    ParallelStyle,
    RowwiseParallel,
    parallelize_module,
)

from sonic.api.build import build
from sonic.api.run.check import relative_error
from sonic.bench.harness import Measurement, Verdict
from sonic.bench.links.cases import DecisionCase, every_plan, problem_of, weight_of
from sonic.bench.links.hosts import (
    BURST_BYTES,
    RANKS,
    RANKS_A_NODE,
    LinkRates,
    calibrated_machine,
    largest_of_ranks,
    serve_on_own_cores,
    slowest_seconds,
)
from sonic.core.errors import SonicError
from sonic.core.formatting import format_seconds
from sonic.measure.timer import Timing
from sonic.planner.ir.plan import Plan
from sonic.planner.ir.steps import Collective, Exchange, Move, Op
from sonic.topologies.machine import Machine

_CHECKED_ROWS = 16
"""About so many rows of each result are checked against float64."""
_NEAR_BEST = 0.1
"""A plan that takes at most this share longer than the best counts as a right choice."""
_OUT_OF_THE_RACE = (2.0, 1.4, 1.25)
"""After each round, a contender is dropped if its best time is so many times the leader's median.

The first round is cold, and its times are not kept. The last factor holds for all later rounds.
"""
_UNSPLIT = (1, 1, 1)
_DTENSOR_STYLES = {
    "DTensor, column-wise": lambda: ColwiseParallel(output_layouts=Replicate()),
    "DTensor, row-wise": lambda: RowwiseParallel(input_layouts=Replicate()),
}
_PEER_ROUNDS = 1
"""DTensor gets so few rounds, since its splits can take seconds and judge no choice."""


@dataclass(frozen=True)
class TimedSplit:
    """The times of one of Sonic's plans, or of a peer, which has only a name and samples."""

    name: str
    samples: tuple[float, ...]
    """The seconds of the slowest rank in each round that it ran. See also `is_bound`."""
    predicted_seconds: float | None = None
    parts: tuple[int, ...] | None = None
    """The number of parts along the batch, the rows and the columns."""
    placement: str | None = None
    is_bound: bool = False
    """Whether it was never run, and its one sample is the least that its bytes need on a link."""

    @property
    def seconds(self) -> float:
        return statistics.median(self.samples)


@dataclass(frozen=True)
class DecisionTimes(Measurement):
    """Every way to multiply one weight on one machine. The planner's choice comes first."""

    file = "times.jsonl"
    machine: str
    shape: tuple[int, ...]
    batch: int
    contenders: tuple[TimedSplit, ...]
    kind: str = "dense"

    @property
    def chosen(self) -> TimedSplit:
        return self.contenders[0]

    @property
    def best(self) -> TimedSplit:
        return min((one for one in self.contenders if one.parts), key=lambda one: one.seconds)

    @property
    def peer_seconds(self) -> float | None:
        """Gives the time of DTensor's better split. It has none for a sparse weight."""
        return min((one.seconds for one in self.contenders if not one.parts), default=None)

    def is_near_best(self, split: TimedSplit) -> bool:
        margin = max(_NEAR_BEST, Timing(self.best.samples).spread)
        return split.seconds <= self.best.seconds * (1 + margin)

    @property
    def placement_decides(self) -> bool:
        """Whether the best split, laid otherwise on the nodes, would lose even to not splitting."""
        unsplit = next(one for one in self.contenders if one.parts == _UNSPLIT)
        return not self.is_near_best(unsplit) and any(
            one.parts == self.best.parts
            and one.placement != self.best.placement
            and one.seconds > unsplit.seconds
            for one in self.contenders
        )

    def row(self) -> dict[str, str]:
        best = f"{self.best.name}: {format_seconds(self.best.seconds)}"
        return {
            "machine": self.machine,
            "weight": f"{self.kind} {'×'.join(map(str, self.shape))}",
            "batch": str(self.batch),
            "chosen": self.chosen.name,
            "predicted": format_seconds(self.chosen.predicted_seconds or 0),
            "measured": format_seconds(self.chosen.seconds),
            "best": "the same" if self.best is self.chosen else best,
            "DTensor": format_seconds(self.peer_seconds) if self.peer_seconds else "",
            "": "" if self.is_near_best(self.chosen) else "missed",
        }


def verdicts(decisions: Sequence[DecisionTimes]) -> list[Verdict]:
    if not decisions:
        return []
    near = statistics.mean(one.is_near_best(one.chosen) for one in decisions)
    splits = sum(one.best.parts != _UNSPLIT for one in decisions)
    leads = [one.peer_seconds / one.chosen.seconds for one in decisions if one.peer_seconds]
    at_least = partial(Verdict, unit="number", at_least=True)
    return [
        at_least("Combinations", len(decisions), 20),
        at_least("Shortest time, ms", 1e3 * min(one.best.seconds for one in decisions), 100),
        at_least("Chosen within 10% of the best, or its spread, %", 100 * near, 90),
        at_least("Splitting wins", splits, 5),
        at_least("Not splitting wins", len(decisions) - splits, 5),
        at_least("Placement decides", sum(one.placement_decides for one in decisions), 1),
        at_least(
            "Speed over DTensor's better split, geometric mean", statistics.geometric_mean(leads), 1
        ),
    ]


def least_seconds(plan: Plan, rates: LinkRates) -> float:
    """Returns the time in which the shaped links could pass what a plan must send.

    It rests on the links' rates alone, and on nothing that the planner predicts.
    """
    ports: Counter[int] = Counter()
    uplinks: Counter[int] = Counter()
    for step in plan.layout.steps(plan.batch.largest, RANKS):
        if isinstance(step, Collective | Exchange):
            ports.update(_received(step, lambda pe: pe))
            uplinks.update(_received(step, lambda pe: pe // RANKS_A_NODE))
    loads = (ports, rates.inside), (uplinks, rates.between)
    return max(
        (max(own.values(), default=0) - BURST_BYTES) / (megabits * 1e6 / 8)
        for own, megabits in loads
    )


def _received(step: Move, part_of: Callable[[int], int]) -> Counter[int]:
    """Returns the fewest bytes that each part of the machine gets from outside it in a step."""
    found: Counter[int] = Counter()
    if isinstance(step, Exchange):
        for source, target, nbytes in step.messages:
            found[part_of(target)] += nbytes * (part_of(source) != part_of(target))
        return found
    for group in step.groups:
        members = len(group.pes)
        for part, own in Counter(map(part_of, group.pes)).items():
            has_root = part == part_of(group.pes[0])
            shares = {
                Op.ALL_REDUCE: own < members,
                Op.ALL_GATHER: 1 - own / members,
                Op.REDUCE_SCATTER: own % members / members,
                Op.BROADCAST: not has_root,
            }
            found[part] += int(step.bytes_of(group) * shares.get(step.op, 0))
    return found


def race(
    timers: Mapping[str, Callable[[], float]], rounds: int, kept: Collection[str]
) -> dict[str, tuple[float, ...]]:
    """Times contenders in turns, and drops those that cannot be the best unless they are `kept`."""
    samples = {name: [timer()] for name, timer in timers.items()}
    running = list(timers)
    for turn in range(rounds):
        factor = _OUT_OF_THE_RACE[min(turn, len(_OUT_OF_THE_RACE) - 1)]
        bar_s = factor * min(statistics.median(samples[name]) for name in running)
        running = [name for name in running if name in kept or min(samples[name]) <= bar_s]
        for name in running[turn % len(running) :] + running[: turn % len(running)]:
            samples[name] = [*(samples[name] if turn else ()), timers[name]()]
    return {name: tuple(own) for name, own in samples.items()}


@dataclass(frozen=True)
class DecisionJob:
    cases: Sequence[DecisionCase]
    rounds: int
    rates: LinkRates

    def measure_on_rank(self, folder: Path) -> Iterator[DecisionTimes]:
        machine = calibrated_machine(folder)
        for case in self.cases:
            yield self._time_case(case, machine)

    @torch.no_grad()
    def _time_case(self, case: DecisionCase, machine: Machine) -> DecisionTimes:
        weight = weight_of(case, machine)
        plans = every_plan(problem_of(case, weight, machine))
        x = torch.randn(case.batch, weight.shape[1], generator=torch.Generator().manual_seed(0))
        chosen, *others = plans
        unsplit = next(name for name, plan in plans.items() if len(plan.shards) == 1)
        timers = {name: _sonic_timer(plans[name], weight, x) for name in {chosen: 0, unsplit: 0}}
        # A plan whose bytes alone take longer than one of these two is not built.
        bar_s = min(max(timer(), timer()) for timer in timers.values())
        bounds = {name: least_seconds(plans[name], self.rates) for name in others}
        hopeful = [name for name in others if name not in timers and bounds[name] < bar_s]
        timers |= {name: _sonic_timer(plans[name], weight, x) for name in hopeful}
        samples = race(timers, self.rounds, kept={chosen})

        contenders = []
        for name, plan in plans.items():
            mesh = plan.layout.mesh
            placement = f"{mesh} on {plan.layout.pes.tolist()}"
            own = samples.get(name) or (bounds[name],)
            contenders.append(
                TimedSplit(name, own, plan.seconds, mesh.shape, placement, name not in samples)
            )
        if case.kind == "dense":
            peers = {name: _dtensor_timer(one, weight, x) for name, one in _DTENSOR_STYLES.items()}
            contenders += [TimedSplit(*pair) for pair in race(peers, _PEER_ROUNDS, ()).items()]
        shape = tuple(weight.shape)
        return DecisionTimes(machine.name, shape, case.batch, tuple(contenders), case.kind)


def _sonic_timer(plan: Plan, weight: Tensor, x: Tensor) -> Callable[[], float]:
    layer = build(plan, weight)
    return _checked_timer(repr(plan), layer, layer.scatter(x), layer.gather, weight, x)


def _dtensor_timer(
    style: Callable[[], ParallelStyle], weight: Tensor, x: Tensor
) -> Callable[[], float]:
    """Times a layer that, like Sonic's, takes all of `x` and leaves all of `y` on every rank."""
    linear = nn.Linear(weight.shape[1], len(weight), bias=False, device="meta")
    linear.weight = nn.Parameter(weight, requires_grad=False)
    layer = parallelize_module(linear, _mesh(), style(), src_data_rank=None)
    return _checked_timer("DTensor", layer, x, lambda y: y, weight, x)


def _checked_timer(
    name: str,
    layer: nn.Module,
    own_x: Tensor,
    gather: Callable[[Tensor], Tensor],
    weight: Tensor,
    x: Tensor,
) -> Callable[[], float]:
    """Returns a function that times one call of a layer, and checks the first call's result."""
    checked = slice(None, None, max(1, len(x) // _CHECKED_ROWS))
    outputs: list[Tensor] = []

    def timer() -> float:
        # Reading `y` also waits for it, which DTensor would otherwise put off.
        seconds = slowest_seconds(lambda: outputs.append(layer(own_x)[checked] + 0))
        if len(outputs) == 1:
            error = largest_of_ranks(relative_error(gather(outputs[0]), x[checked], weight, None))
            if not error < 1e-5:
                raise SonicError(
                    f"{name} has a relative error of {error:.1e}, so its time is void."
                )
        return seconds

    return timer


@cache
def _mesh() -> DeviceMesh:
    return init_device_mesh("cpu", (RANKS,))


if __name__ == "__main__":
    serve_on_own_cores(DecisionJob)
