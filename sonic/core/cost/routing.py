"""How a router spreads tokens over experts, and the load that this gives the busiest PE."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from sonic.core.census import Floats, Ints
from sonic.core.errors import SonicError
from sonic.core.experts import Experts
from sonic.core.scalars import as_python

_USUAL_SKEW = 0.6
"""The exponent that comes closest to the skewed routing of aiconfigurator's timings."""
MOST_SKEW = 8.0
_SKEWED = re.compile(r"skewed(?::(\d+\.?\d*|\.\d+))?")
_SPREADS = 5.0
"""The standard deviations beyond which no load is expected."""
_POWER = 2 / 3
"""A small count has a long upper tail, and is nearly normal once it is raised to this power."""
_LEAST_MEAN = 1e-6
_LEVELS = (np.arange(48) + 0.5) / 48


@dataclass(frozen=True)
class Routing:
    """Says how popular each expert is. Each token chooses its experts apart from the others."""

    skew: float = 0.0
    """The nth most popular expert has a share of n ** -skew. Their order is unknown."""
    counts: tuple[float, ...] | None = None
    """How often each expert was chosen, which replaces `skew`."""
    is_exact: bool = False
    """Whether each call gives each expert just its share of the tokens, with nothing of chance."""
    sources: tuple[tuple[float, ...], ...] | None = None
    """The counts of each PE's own tokens, if they are known. They add up to `counts`."""

    @classmethod
    def parse(cls, value: object) -> "Routing":
        """Reads "uniform", "balanced", "skewed", "skewed:1.2", or a count for each expert."""
        if isinstance(value, str):
            name = value.strip().lower()
            if name in ("uniform", "balanced"):
                return cls(is_exact=name == "balanced")
            match = _SKEWED.fullmatch(name)
            if match and float(match[1] or 0) <= MOST_SKEW:
                return cls(float(match[1] or _USUAL_SKEW))
            raise SonicError(
                f'routing "{value}" is not supported. Give "uniform", "balanced", "skewed", an '
                f'exponent from 0 to {MOST_SKEW:g} as in "skewed:1.2", or counts of tokens.'
            )
        listed = _listed(value)
        counts = [_listed(one) for one in listed] if isinstance(listed, list) else []
        are_numbers = all(type(one) in (int, float) and 0 <= one < 2**63 for one in counts)
        if not (are_numbers and any(counts)):
            raise SonicError(
                f"routing has {listed!r:.60}. Give the number of tokens that each expert got: "
                "none negative, and not all zero."
            )
        return cls(counts=tuple(map(float, counts)))

    @classmethod
    def parse_each(cls, value: object, expert_counts: Sequence[int]) -> list["Routing"]:
        """Reads one routing for all the layers that have so many experts, or a row for each."""
        rows = _rows(value)
        layers = len(expert_counts)
        found = [cls.parse(row) for row in rows] if rows else [cls.parse(value)] * layers
        if len(found) != layers:
            raise SonicError(
                f"routing has {len(found)} rows, and the model has experts in {layers} layers. "
                "Give a row of counts for each of those, or one list for all."
            )
        for routing, count in zip(found, expert_counts, strict=True):
            if routing.counts and len(routing.counts) != count:
                raise SonicError(
                    f"routing has {len(routing.counts)} counts for a layer of {count} experts. "
                    "Give one for each expert."
                )
        return found

    @classmethod
    def parse_by_source(cls, value: object, count: int) -> "Routing":
        """Reads the routing of so many experts, which may have a row of counts for each PE."""
        rows = _rows(value)
        if not rows:
            return cls.parse_each(value, [count])[0]
        # A PE may have no tokens, so its row may be all zeros.
        idle = [0] * count
        sources = tuple(
            tuple(map(float, idle)) if _listed(row) == idle else cls.parse(row).counts or ()
            for row in rows
        )
        if any(len(row) != count for row in sources):
            raise SonicError(
                f"routing has a row that is not {count} counts. Give one for each expert."
            )
        return cls(counts=cls.parse(np.sum(sources, axis=0)).counts, sources=sources)

    def __str__(self) -> str:
        if self.counts:
            return "measured"
        if self.skew:
            return f"skewed:{self.skew:g}"
        return "balanced" if self.is_exact else "uniform"


def _listed(value: object) -> Any:
    """Turns a tuple, an array or a tensor into Python's lists and numbers."""
    return list(value) if isinstance(value, tuple | range) else as_python(value)


def _rows(value: object) -> list[Any]:
    """Returns the rows of a table, and none for anything else."""
    rows = _listed(value)
    return rows if isinstance(rows, list) and rows and isinstance(_listed(rows[0]), list) else []


UNIFORM = Routing()
BALANCED = Routing(is_exact=True)


class ExpertLoad(NamedTuple):
    """What one call gives a PE, as expected values for each number of tokens."""

    touched: Floats
    """The experts that get a token, and so have their weights read."""
    rows: Floats
    """The pairs of a token and one of its experts."""


def uniform_load(count: int, tokens: int, choices: float) -> ExpertLoad:
    """Returns the load of `count` experts, of which each token is expected to choose so many."""
    touched = count * (1 - (1 - min(choices / count, 1.0)) ** tokens)
    return ExpertLoad(np.array(touched), np.array(tokens * choices))


@lru_cache(maxsize=1024)
def chances(routing: Routing, count: int, top_k: int) -> Floats:
    """Returns the chance that a token goes to each expert. They add up to `top_k`.

    No token goes to an expert twice, so what one has over certainty is shared among the others.
    """
    popularity = np.array(routing.counts or np.arange(1.0, count + 1) ** -routing.skew)
    popularity = np.maximum(popularity / popularity.max(), 1e-12)
    descending = np.sort(popularity)[::-1]
    rest = descending[::-1].cumsum()[::-1][:top_k]
    factor = ((top_k - np.arange(top_k)) / rest).max()
    found: Floats = np.minimum(popularity * factor, 1.0)
    found.flags.writeable = False
    return found


def busiest_load(
    experts: Experts,
    routing: Routing,
    tokens: ArrayLike,
    ep: int = 1,
    owners: Ints | None = None,
    held: int | None = None,
) -> ExpertLoad:
    """Returns the load of the busiest of `ep` PEs that share out the experts.

    `owners` says which PE has each expert. Without it they are dealt out at random. If other PEs
    have some too, their owner is -1, and `held` is the most that one of these has.
    """
    calls = np.asarray(tokens, dtype=np.float64)
    chance = chances(routing, experts.count, experts.top_k)
    is_even = not (routing.skew or routing.counts)
    if is_even:
        chance = chance[:1]
    rows = calls[..., None] * chance
    if routing.is_exact:
        touched = np.minimum(rows, 1)
        by_chance = 0.0
    else:
        touched = np.minimum(1 - (1 - chance) ** calls[..., None], rows)
        by_chance = 1.0
    held = held or math.ceil(experts.count / ep)
    ours = slice(None) if owners is None or is_even else owners >= 0

    def busiest(means: Floats, variances: Floats) -> Floats:
        if ep == 1:
            return np.asarray(held * means[..., ours].mean(axis=-1))
        if owners is None or is_even:
            variance = held * (by_chance * variances.mean(axis=-1) + means.var(axis=-1))
            mean, deviation = _as_normal(held * means.mean(axis=-1), variance)
            largest = np.maximum(mean + _expected_lead(ep) * deviation, 0) ** (1 / _POWER)
            # One expert may stand so far out that its PE is always the busiest.
            others = (means.sum(axis=-1) - means.max(axis=-1)) / (experts.count - 1)
            return np.asarray(np.maximum(largest, means.max(axis=-1) + (held - 1) * others))
        holds = owners[:, None] == np.arange(ep)
        loads = _as_normal(means @ holds, by_chance * variances @ holds)
        return np.maximum(_expected_largest(*loads), 0) ** (1 / _POWER)

    most_rows = calls * min(experts.top_k, held)
    least_rows = rows[..., ours].max(axis=-1)
    busiest_rows = np.clip(busiest(rows, rows * (1 - chance)), least_rows, most_rows)
    busiest_rows = np.maximum(busiest_rows, np.minimum(calls, 1))
    busiest_touched = np.minimum(busiest(touched, touched * (1 - touched)), held)
    return ExpertLoad(np.clip(busiest_touched, np.minimum(calls, 1), busiest_rows), busiest_rows)


def _as_normal(means: Floats, variances: Floats) -> tuple[Floats, Floats]:
    """Returns the means and the standard deviations of counts that are raised to `_POWER`."""
    spread = variances / np.maximum(means, _LEAST_MEAN) ** 2
    raised = means**_POWER
    return raised * (1 + _POWER * (_POWER - 1) * spread / 2), raised * _POWER * np.sqrt(spread)


@lru_cache(maxsize=256)
def _expected_lead(count: int) -> float:
    """Returns the standard deviations by which the largest of so many loads exceeds their mean."""
    return float(_expected_largest(np.zeros(count), np.ones(count)))


def _expected_largest(means: Floats, deviations: Floats) -> Floats:
    """Returns the expected maximum of independent normal loads, which lie along the last axis."""
    low = (means - _SPREADS * deviations).max(axis=-1)
    span = (means + _SPREADS * deviations).max(axis=-1) - low
    levels = low[..., None, None] + span[..., None, None] * _LEVELS[:, None]
    scores = (levels - means[..., None, :]) / np.maximum(deviations[..., None, :], 1e-12)
    # This curve is within 0.0003 of the normal distribution's.
    below = 0.5 + 0.5 * np.tanh(0.7979 * scores * (1 + 0.0447 * scores**2))
    largest: Floats = low + span * (1 - below.prod(axis=-1)).mean(axis=-1)
    return largest
