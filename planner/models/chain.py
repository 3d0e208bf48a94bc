"""The cheapest path through a chain of stages, within a budget of bytes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from sonic.planner.models.menus import Option

_STEEPEST = 1e3
"""Seconds for a byte, at which only bytes count."""
_GENTLEST = 1e-20
_HALVINGS = 24


@dataclass(frozen=True)
class Choices:
    """The options at one stage: for it alone, and for it and the next as a pair."""

    alone: Sequence[Option]
    paired: Sequence[Option]


def cheapest(stages: Sequence[Choices], budget_bytes: float) -> list[Option]:
    """Options that cover every stage once: the fastest that fit, or else the smallest.

    A byte is given a price in seconds, which rises until the path fits. Alike stages would all
    give way at the same price, so as many of the first as there is room for get a lower one.
    """

    def path(low: float, high: float, cheap_stages: int = 0) -> list[Option]:
        return _path(stages, [low] * cheap_stages + [high] * (len(stages) - cheap_stages))

    def fits(options: list[Option]) -> bool:
        return sum(option.nbytes for option in options) <= budget_bytes

    if fits(fastest := path(0, 0)):
        return fastest
    if not fits(smallest := path(0, _STEEPEST)):
        return smallest
    low, high = _GENTLEST, _STEEPEST
    for _ in range(_HALVINGS):
        middle = math.sqrt(low * high)
        low, high = (low, middle) if fits(path(0, middle)) else (middle, high)
    few, many = 0, len(stages)
    while many - few > 1:
        count = (few + many) // 2
        few, many = (count, many) if fits(path(low, high, count)) else (few, count)
    return path(low, high, few)


def _path(stages: Sequence[Choices], prices: Sequence[float]) -> list[Option]:
    known: dict[tuple[int, float], tuple[float, Option]] = {}

    def best(menu: Sequence[Option], price: float) -> tuple[float, Option]:
        if (key := (id(menu), price)) not in known:
            costs = [option.feared_seconds + price * option.nbytes for option in menu]
            known[key] = min(costs), menu[costs.index(min(costs))]
        return known[key]

    rest = [0.0] * (len(stages) + 2)
    moves: dict[int, tuple[int, Option]] = {}
    for index in reversed(range(len(stages))):
        rest[index] = math.inf
        for stride, menu in enumerate((stages[index].alone, stages[index].paired), start=1):
            if menu:
                cost, option = best(menu, prices[index])
                if cost + rest[index + stride] < rest[index]:
                    rest[index], moves[index] = cost + rest[index + stride], (stride, option)
    found, index = [], 0
    while index < len(stages):
        stride, option = moves[index]
        found.append(option)
        index += stride
    return found
