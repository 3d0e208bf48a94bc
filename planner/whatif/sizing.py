"""Finds the fewest PEs that serve a number of users, and what limits one fewer."""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Any

from sonic.core.errors import SonicError
from sonic.planner.ir.workload import ModelWorkload
from sonic.planner.search.graph import best_plan
from sonic.planner.serving.deployment import Deployment
from sonic.planner.serving.planning import degree_search
from sonic.planner.serving.result import Serving, limits_in_doubt
from sonic.planner.serving.search import DegreeSearch
from sonic.planner.whatif.points import Point, Setting
from sonic.planner.whatif.spec import SweepSpec
from sonic.topologies.machine import Machine


@dataclass(frozen=True)
class Sizing:
    """The fewest PEs of one machine, or of copies of it, that serve the users within the limits."""

    point: Point
    """The sweep's point for the same load, on one whole machine."""
    users: int
    parts: tuple[tuple[int, Serving], ...]
    """How many machines run each plan. It is empty if no number of them would do."""
    users_on_one_fewer: int
    limit: str
    """What stops one more user than those: "max_ttft", "max_tpot", "kv_cache", "memory" or
    "degrees", if those that were given take more PEs."""

    @property
    def machine(self) -> str:
        return self.point.machine

    @property
    def machines(self) -> int:
        return sum(copies for copies, _ in self.parts)

    @property
    def pe_count(self) -> int | None:
        return sum(copies * one.pe_count for copies, one in self.parts) or None

    @property
    def tokens_per_second(self) -> float | None:
        return sum(copies * one.tokens_per_second for copies, one in self.parts) or None

    @property
    def cost_per_million_tokens(self) -> float | None:
        price = sum(copies * one.price for copies, one in self.parts)
        return 1e6 * price / self.tokens_per_second if price and self.tokens_per_second else None

    @property
    def limits_in_doubt(self) -> list[str]:
        """The limits that are met as predicted, but lie within the error range."""
        return sorted({name for _, one in self.parts for name in limits_in_doubt(one)})

    def to_dict(self) -> dict[str, Any]:
        return {
            "machine": self.machine,
            "values": self.point.values,
            "users": self.users,
            "pe_count": self.pe_count,
            "machines": self.machines,
            "tokens_per_second": self.tokens_per_second,
            "cost_per_million_tokens": self.cost_per_million_tokens,
            "users_on_one_fewer": self.users_on_one_fewer,
            "limit": self.limit,
            "parts": [
                {"machines": copies, "users": one.users, **one.degrees._asdict()}
                for copies, one in self.parts
            ],
        }


def fewest_pes(spec: SweepSpec, point: Point) -> Sizing | None:
    """Sizes the machine of a point for its load, or returns None if its values do not go together.

    Replicas need no links, so a machine that is too small is copied, unless `dp` is given. All
    copies but the last are full.
    """
    try:
        sizer = _Sizer(spec, point.machine, point.setting)
        size = len(sizer.machine.pes)
        users = sizer.users
        most = sizer.most_users(size, users)
    except SonicError:
        return None
    if not most or (most < users and sizer.has_fixed_replicas):
        return Sizing(point, users, (), most, sizer.limit(size, most + 1))
    full = (users - 1) // most
    rest = users - full * most
    count = sizer.fewest(rest)
    parts = [(1, sizer.serving(count, rest))]
    if rest == most:
        parts = [(full + 1, parts[0][1])]
    elif full:
        parts.insert(0, (full, sizer.serving(sizer.fewest(most), most)))
    fewer = sizer.most_users(count - 1, rest)
    limit = sizer.limit(size, most + 1) if full and not fewer else sizer.limit(count - 1, fewer + 1)
    return Sizing(point, users, tuple(parts), full * most + fewer, limit)


class _Sizer:
    """Searches the degrees on the first PEs of one machine, for any number of users."""

    def __init__(self, spec: SweepSpec, name: str, setting: Setting) -> None:
        model = spec.workload_at(setting)
        self._options = spec.options_at(setting)
        asked = self._options.serving
        assert isinstance(model, ModelWorkload)
        assert asked is not None
        assert asked.users is not None
        self._model = model
        self._asked = asked
        self._search = cache(self._new_search)
        self.machine = spec.machine_at(name, setting)
        self.users = asked.users
        self.has_fixed_replicas = asked.dp is not None

    def fewest(self, users: int) -> int:
        """Returns the fewest PEs that serve some users, which the whole machine must do."""
        counts = range(1, len(self.machine.pes) + 1)
        guess = round(users / self._users_per_pe)
        return _first(counts, guess, lambda count: bool(self._serving(count, users)))

    def most_users(self, count: int, users: int) -> int:
        """Returns how many of some users so many PEs serve."""
        if self._serving(count, users):
            return users
        least = self._asked.dp or 1
        numbers = range(least, max(users, least) + 1)
        guess = round(count * self._users_per_pe)
        too_many = _first(numbers, guess, lambda number: not self._serving(count, number))
        return too_many - 1 if too_many > least else 0

    @cached_property
    def _users_per_pe(self) -> float:
        """Estimates the users that a PE serves at best, which only says where searches start."""
        found = self._search(len(self.machine.pes)).changed(users=None).deployments
        on_time = (one for one in found if not one.overrun)
        return max((one.users / one.degrees.pe_count for one in on_time), default=1)

    def limit(self, count: int, users: int) -> str:
        """Names what keeps so many PEs from serving some users."""
        found = self._deployments(count, max(users, self._asked.dp or 1))
        if not found:
            return "degrees" if count and not any(self._search(count).shapes()) else "memory"
        overrun = min((one.overrun for one in found), key=lambda own: max(own.values(), default=0))
        return max(overrun, key=overrun.__getitem__, default="kv_cache")

    def serving(self, count: int, users: int) -> Serving:
        """Plans the best way in which so many PEs serve some users."""
        best = max(self._serving(count, users), key=lambda one: one.tokens_per_second)
        options = replace(
            self._options, serving=replace(self._asked, users=users, **best.degrees._asdict())
        )
        found = best_plan(self._model, self._part(count), options).serving
        assert found is not None
        return found

    def _serving(self, count: int, users: int) -> list[Deployment]:
        """Returns the deployments within the limits. Only `max_ttft` lets a request queue."""
        return [
            one
            for one in self._deployments(count, users)
            if not one.overrun
            if self._asked.max_ttft or not one.queues
        ]

    def _deployments(self, count: int, users: int) -> list[Deployment]:
        if not count:
            return []
        search = self._search(count).changed(users=users)
        return (search.capped_if_due() if self._asked.max_ttft else search).deployments

    def _new_search(self, count: int) -> DegreeSearch:
        return degree_search(self._model, self._part(count), self._options)

    def _part(self, count: int) -> Machine:
        return self.machine if count == len(self.machine.pes) else self.machine.select(range(count))


def _first(numbers: range, guess: int, holds: Callable[[int], bool]) -> int:
    """Finds the number from which on a condition holds, as it does for the last one.

    It strides out from `guess` and then bisects, since each trial is a whole search.
    """
    low, high = numbers[0], numbers[-1]
    trial = min(max(guess, low), high - 1)
    stride = 1
    while low <= trial < high:
        if holds(trial):
            high = trial
            trial -= stride
        else:
            low = trial + 1
            trial += stride
        stride *= 2
    return low + bisect_left(range(low, high), True, key=holds)
