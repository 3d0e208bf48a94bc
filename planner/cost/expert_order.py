"""Places experts on PEs by the tokens that each gets, the PEs' speeds and the links between.

A run is the consecutive experts, in the order chosen here, that one expert-parallel rank holds.
"""

import numpy as np

from sonic.core.census import Floats, Ints
from sonic.core.cost.routing import Routing, chances
from sonic.core.experts import Experts
from sonic.planner.ir.steps import Span

_SWEEPS = 4
"""The most passes over all runs in search of swaps."""
_WORTH_SWAPPING = 0.999
"""A swap must bring the heavier of two runs below this share of its load."""


def balanced_order(routing: Routing, experts: Experts, ep: int) -> tuple[int, ...]:
    """Orders the experts so that `ep` even runs of them get nearly the same number of tokens.

    Neighbouring runs lie on the nearest PEs. Busy runs are kept apart, so that each node and
    each switch gets an even load too, and no link between them carries more than it must.
    """
    chance = chances(routing, experts.count, experts.top_k)
    sizes = np.array([Span(0, experts.count).piece(part, ep).length for part in range(ep)])
    runs = _Assignment(np.repeat(chance[:, None], ep, axis=1), sizes)
    # The last experts had no choice of run, which swaps with the busiest run make up for.
    for _ in range(experts.count):
        if not runs.swap_from(int(runs.loads.argmax())):
            break
    owners = runs.owners
    if experts.count % ep == 0:
        busiest_first = np.argsort(-runs.loads, kind="stable").tolist()
        owners = np.argsort(_interleaved(busiest_first, runs.loads))[owners]
    return _order_of(owners)


def cheapest_order(costs: Floats, sizes: Ints) -> tuple[int, ...]:
    """Orders the experts into runs of these `sizes`, so that the costliest run costs little.

    `costs` is [expert, run]: what an expert adds to that run's time, in compute and in traffic.
    """
    runs = _Assignment(costs, sizes)
    for _ in range(_SWEEPS):
        for run in np.argsort(-runs.loads, kind="stable").tolist():
            for _ in range(sizes[run]):
                if not runs.swap_from(run):
                    break
    return _order_of(runs.owners)


def shared_out(count: int, speeds: Floats, most: Floats) -> Ints:
    """Gives each run at least one of so many experts, so that all end at nearly the same time.

    A run gets more than its `most` only if all the others have theirs.
    """
    sizes = np.ones(len(speeds), dtype=np.int64)
    for _ in range(count - len(speeds)):
        has_room = sizes + 1 <= most
        ends = (sizes + 1) / (np.where(has_room, speeds, 1e-30) if has_room.any() else most + 1)
        sizes[ends.argmin()] += 1
    return sizes


class _Assignment:
    """Deals experts out to runs, the costliest first, each to the run that it leaves lightest."""

    def __init__(self, costs: Floats, sizes: Ints) -> None:
        self._costs = costs
        self.loads = np.zeros(len(sizes))
        self.owners = np.zeros(len(costs), dtype=np.int64)
        room = sizes.copy()
        for expert in np.argsort(-costs.max(axis=1), kind="stable"):
            run = np.where(room > 0, self.loads + costs[expert], np.inf).argmin()
            self.owners[expert] = run
            self.loads[run] += costs[expert, run]
            room[run] -= 1

    def swap_from(self, run: int) -> bool:
        """Swaps one of a run's experts, if that makes the heavier of the two runs lighter."""
        costs, owners, loads = self._costs, self.owners, self.loads
        own = np.flatnonzero(owners == run)
        here = loads[run] - costs[own, run, None] + costs[:, run]
        there = loads[owners] - costs[np.arange(len(costs)), owners] + costs[own][:, owners]
        gains = np.maximum(here, there) / np.maximum(loads[run], loads[owners])
        gains[:, own] = np.inf
        row, other = np.unravel_index(gains.argmin(), gains.shape)
        if not gains[row, other] < _WORTH_SWAPPING:
            return False
        loads[[run, int(owners[other])]] = here[row, other], there[row, other]
        owners[own[row]], owners[other] = owners[other], run
        return True


def _order_of(owners: Ints) -> tuple[int, ...]:
    return tuple(np.argsort(owners, kind="stable").tolist())


def _interleaved(runs: list[int], loads: Floats) -> list[int]:
    """Reorders runs, the busiest of which is first, so that each half of them has an even load."""
    if len(runs) % 2:
        return runs
    halves: tuple[list[int], list[int]] = [], []
    for run in runs:
        with_room = (half for half in halves if 2 * len(half) < len(runs))
        min(with_room, key=lambda half: loads[half].sum()).append(run)
    return [run for half in halves for run in _interleaved(half, loads)]
