"""Finds the cheapest path through a chain of stages, within a limit on memory."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from sonic.planner.search.launches import Strategy

_STEEPEST = 1e3
"""A price in seconds for a byte at which only bytes count."""
_GENTLEST = 1e-20
"""A price at which only seconds count."""
_BISECTIONS = 24


@dataclass(frozen=True)
class StageCandidates:
    """Lists the strategies for one stage alone, and for it and the next as a group."""

    alone: Sequence[Strategy]
    grouped: Sequence[Strategy] = ()


def fastest_path(stages: Sequence[StageCandidates]) -> list[Strategy]:
    """Returns strategies that cover every stage once, in the least time."""
    return _path(stages, [0.0] * len(stages))


def fastest_path_that_fits(
    stages: Sequence[StageCandidates], fits: Callable[[list[Strategy]], bool]
) -> list[Strategy]:
    """Returns a fast path that `fits`, or else the smallest path.

    A byte is given a price in seconds, which rises until the path fits. Alike stages would all
    give way at the same price, so as many of the first as there is room for get a lower one.
    """

    def path(low: float, high: float, cheap_stages: int = 0) -> list[Strategy]:
        return _path(stages, [low] * cheap_stages + [high] * (len(stages) - cheap_stages))

    smallest = path(0, _STEEPEST)
    if not fits(smallest):
        return smallest
    low, high = _GENTLEST, _STEEPEST
    for _ in range(_BISECTIONS):
        middle = math.sqrt(low * high)
        low, high = (low, middle) if fits(path(0, middle)) else (middle, high)
    few, many = 0, len(stages)
    while many - few > 1:
        count = (few + many) // 2
        few, many = (count, many) if fits(path(low, high, count)) else (few, count)
    return path(low, high, few)


def _path(stages: Sequence[StageCandidates], prices: Sequence[float]) -> list[Strategy]:
    """Returns the cheapest path, if a byte in each stage costs so many seconds."""
    known: dict[tuple[int, float], tuple[float, Strategy]] = {}

    def cheapest(candidates: Sequence[Strategy], price: float) -> tuple[float, Strategy]:
        key = id(candidates), price
        if key not in known:
            costs = [one.judged_seconds + price * one.nbytes for one in candidates]
            known[key] = min(costs), candidates[costs.index(min(costs))]
        return known[key]

    cost_from = [math.inf] * len(stages) + [0.0]
    choices: dict[int, tuple[int, Strategy]] = {}
    for index in reversed(range(len(stages))):
        for stride, candidates in enumerate((stages[index].alone, stages[index].grouped), start=1):
            if not candidates:
                continue
            cost, strategy = cheapest(candidates, prices[index])
            if cost + cost_from[index + stride] < cost_from[index]:
                cost_from[index] = cost + cost_from[index + stride]
                choices[index] = stride, strategy
    found = []
    index = 0
    while index < len(stages):
        stride, strategy = choices[index]
        found.append(strategy)
        index += stride
    return found
