"""Ranges as users write them: `25GB/s..450GB/s`, with `:12`, `:x2` or `:+25GB/s` to space them."""

import math
import re

import numpy as np

from sonic.core.errors import SonicError
from sonic.planner.whatif.values import Kind, Reading, Scale, common_scale, read, rounded
from sonic.topologies.language.units import NUMBER, Quantity

MOST_POINTS = 10_000

_RANGE = re.compile(r"([^/.].*?|\.\d.*?)\.\.([^/\\].*?)(?::\s*(\d+|[x×*+][^:]*))?")
_USUAL_COUNT = 9
_EVERY_WHOLE_UP_TO = 16
_FORMS = "Write FROM..TO, and then :12 for a count, :x2 for a factor or :+8 for a step."


def expanded(text: str, quantity: Quantity | None) -> list[Reading] | None:
    """The numbers of a range, with both its ends if it has a count. None if it is no range."""
    if not (match := _RANGE.fullmatch(text)) or text.lower().endswith((".yaml", ".yml")):
        return None
    ends = [read(end, quantity) for end in match.group(1, 2)]
    if (scale := common_scale(ends)) is None:
        units = f", each with a unit such as {quantity.usual_units[0]}" if quantity else ""
        raise SonicError(f'"{text}" needs two figures of one kind{units}. {_FORMS}')
    low, high = (end.on(scale) for end in ends if end)
    if low >= high:
        raise SonicError(f'"{text}" does not rise. Write the smaller end first.')
    spacing = match[3] or ""
    if spacing.startswith("+"):
        step = read(spacing[1:], quantity)
        alike = step and (step.scale.is_like(scale) or step.scale.kind is scale.kind is Kind.SHARE)
        if not (step and alike and step.number):
            raise SonicError(f'"{text}" needs a step above zero, of the same kind as its ends.')
        steps = np.arange(_count((high - low) / step.on(scale) + 1, text))
        numbers = (low + steps * step.on(scale)).tolist()
        scale = Scale(Kind.REAL) if scale.kind is Kind.WHOLE is not step.scale.kind else scale
    elif spacing and not spacing.isdecimal():
        factor = float(spacing[1:]) if re.fullmatch(NUMBER, spacing[1:].strip()) else 0
        if not (1 < factor < math.inf and low):
            raise SonicError(f'"{text}" needs a factor above 1, and a start above zero. {_FORMS}')
        numbers = [low * factor**n for n in range(_count(math.log(high / low, factor) + 1, text))]
    elif spacing:
        if float(spacing) < 2:
            raise SonicError(f'"{text}" has fewer values than ends. Give a count of 2 or more.')
        numbers = _spread(low, high, _count(float(spacing), text), scale)
    else:
        numbers = _usual(low, high, scale)
    return [Reading(number, scale) for number in numbers]


def too_many(what: str) -> SonicError:
    return SonicError(
        f"{what}, and a sweep has at most {MOST_POINTS:,} points. Take fewer values: flips "
        "between them are found anyway."
    )


def _count(exact: float, text: str) -> int:
    if exact > MOST_POINTS + 0.5:
        raise too_many(f'"{text}" has {exact:,.0f} values')
    return math.floor(exact + 1e-9)


def _usual(low: float, high: float, scale: Scale) -> list[float]:
    if scale.kind is not Kind.WHOLE:
        return _spread(low, high, _USUAL_COUNT, scale)
    if high - low < _EVERY_WHOLE_UP_TO:
        return list(range(round(low), round(high) + 1))
    powers = (1 << power for power in range(round(high).bit_length()))
    return [low, *(power for power in powers if low < power < high), high]


def _spread(low: float, high: float, count: int, scale: Scale) -> list[float]:
    """In even ratios where there are such, and as round as they can be and still differ."""
    space = np.geomspace if low and scale.kind is not Kind.SHARE else np.linspace
    if scale.kind is Kind.WHOLE:
        places = np.arange(min(count, round(high - low) + 1))
        spare = np.maximum.accumulate(space(low, high, len(places)).round() - places)
        wholes: list[float] = (np.minimum(spare, high - places[-1]) + places).tolist()
        return wholes
    exact: list[float] = space(low, high, count).tolist()
    for digits in range(3, 12):
        numbers = [low, *(rounded(number, digits) for number in exact[1:-1]), high]
        if sorted(set(numbers)) == numbers:
            return numbers
    return exact
