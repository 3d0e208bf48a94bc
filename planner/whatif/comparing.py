"""Which of several ways to do the same work is best, as far as the error ranges can tell."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from operator import itemgetter

from sonic.planner.whatif.points import Point, key_of
from sonic.planner.whatif.values import rounded
from sonic.planner.whatif.variables import Variable

EXPENSES = ("cost", "energy")


@dataclass(frozen=True)
class Contest:
    ranked: tuple[Point, ...]
    """Those that have a plan, fastest first."""

    @classmethod
    def of(cls, points: Sequence[Point]) -> "Contest":
        return cls(tuple(sorted((p for p in points if p.plan), key=lambda p: p.seconds or 0)))

    @property
    def leaders(self) -> list[Point]:
        """The fastest, and all whose error ranges overlap its own."""
        ranges = [(point, point.plan.seconds_range) for point in self.ranked if point.plan]
        return [point for point, (low, _) in ranges if low <= ranges[0][1][1]]

    @property
    def winner(self) -> Point | None:
        return leaders[0] if len(leaders := self.leaders) == 1 else None


def grouped(points: Sequence[Point], paths: Sequence[str]) -> list[list[Point]]:
    """The points that agree in these paths."""
    groups: dict[Hashable, list[Point]] = {}
    for point in points:
        groups.setdefault(key_of({path: point.setting[path] for path in paths}), []).append(point)
    return list(groups.values())


def rivals(points: Sequence[Point], variables: Sequence[Variable]) -> list[list[Point]]:
    """Groups that do the same work. A smaller batch is faster, but no better a choice."""
    return grouped(points, [variable.path for variable in variables if not variable.is_a_choice])


def with_fronts(points: Sequence[Point], variables: Sequence[Variable]) -> tuple[Point, ...]:
    fronts: dict[int, list[str]] = {}
    for group in rivals(points, variables):
        for expense in EXPENSES:
            for point in front(group, expense):
                fronts.setdefault(id(point), []).append(expense)
    return tuple(replace(point, pareto=tuple(fronts.get(id(point), ()))) for point in points)


def contested(points: Sequence[Point]) -> list[str]:
    """The expenses that these points run up at unequal rates. For others the fastest is best."""

    def rates(expense: str) -> set[float]:
        spent = ((getattr(point, expense), point.seconds) for point in points)
        return {rounded(amount / seconds, 9) for amount, seconds in spent if amount and seconds}

    return [expense for expense in EXPENSES if len(rates(expense)) > 1]


def front(points: Sequence[Point], expense: str) -> list[Point]:
    """Those that no other beats in time or in the expense without losing in the other."""
    known = [((p.seconds, getattr(p, expense)), p) for p in points if getattr(p, expense)]
    found: list[Point] = []
    for (_, spent), equals in groupby(sorted(known, key=itemgetter(0)), key=itemgetter(0)):
        if not found or spent < getattr(found[-1], expense):
            found += [point for _, point in equals]
    return found
