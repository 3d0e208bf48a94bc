"""What the times say of the planner's choices."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from sonic.core.formatting import format_seconds, format_table
from sonic.measure.timer import Timing

_NEAR = 0.1


@dataclass(frozen=True)
class Contender:
    name: str
    samples: tuple[float, ...]
    """Of the slowest rank in each round."""
    predicted_seconds: float | None = None
    """None for a peer, as are the rest."""
    parts: tuple[int, ...] | None = None
    """Along batch, rows and columns."""
    placement: str | None = None

    @property
    def seconds(self) -> float:
        return Timing(self.samples).median


@dataclass(frozen=True)
class Contest:
    """One weight and batch on one machine. The planner's choice is the first contender."""

    machine: str
    shape: tuple[int, ...]
    batch: int
    contenders: tuple[Contender, ...]

    @classmethod
    def of(cls, data: dict[str, Any]) -> "Contest":
        def frozen(entry: dict[str, Any]) -> dict[str, Any]:
            return {key: tuple(v) if isinstance(v, list) else v for key, v in entry.items()}

        contenders = [Contender(**frozen(entry)) for entry in data["contenders"]]
        return cls(**frozen(data | {"contenders": contenders}))

    @property
    def chosen(self) -> Contender:
        return self.contenders[0]

    @property
    def best(self) -> Contender:
        return min((one for one in self.contenders if one.parts), key=lambda one: one.seconds)

    @property
    def peer(self) -> Contender:
        return min((one for one in self.contenders if not one.parts), key=lambda one: one.seconds)

    def is_near_best(self, contender: Contender) -> bool:
        margin = max(_NEAR, Timing(self.best.samples).spread)
        return contender.seconds <= self.best.seconds * (1 + margin)

    @property
    def splitting_wins(self) -> bool:
        return self.best.parts != (1, 1, 1)

    @property
    def placement_decides(self) -> bool:
        """Whether the best split, laid otherwise on the nodes, would lose even to not splitting."""
        alone = next(one for one in self.contenders if one.parts == (1, 1, 1))
        return not self.is_near_best(alone) and any(
            one.parts == self.best.parts
            and one.placement != self.best.placement
            and one.seconds > alone.seconds
            for one in self.contenders
        )


@dataclass(frozen=True)
class Verdict:
    """A figure that should be at least its target."""

    name: str
    value: float
    target: float

    @property
    def met(self) -> bool:
        return self.value >= self.target


def verdicts(contests: Sequence[Contest]) -> list[Verdict]:
    near = statistics.mean(one.is_near_best(one.chosen) for one in contests)
    splits = sum(one.splitting_wins for one in contests)
    lead = statistics.geometric_mean(one.peer.seconds / one.chosen.seconds for one in contests)
    return [
        Verdict("Combinations", len(contests), 20),
        Verdict("Shortest time, ms", 1e3 * min(one.best.seconds for one in contests), 100),
        Verdict("Chosen within 10% of the best, or its spread, %", 100 * near, 90),
        Verdict("Splitting wins", splits, 5),
        Verdict("Not splitting wins", len(contests) - splits, 5),
        Verdict("Placement decides", sum(one.placement_decides for one in contests), 1),
        Verdict("Speed over DTensor's better split, geometric mean", lead, 1),
    ]


def report(contests: Sequence[Contest]) -> str:
    heads = "machine", "weight", "batch", "chosen", "predicted", "measured", "best", "", "DTensor"
    table = format_table([(*heads, ""), *map(_row, contests)], indent="")
    return f"{table}\n\n{verdicts_table(verdicts(contests))}"


def verdicts_table(found: Sequence[Verdict]) -> str:
    rows = [
        (one.name, f"{one.value:.3g}", f"{one.target:g}", "met" if one.met else "MISSED")
        for one in found
    ]
    return format_table([("check", "found", "at least", ""), *rows], indent="")


def _row(contest: Contest) -> tuple[str, ...]:
    chosen, best = contest.chosen, contest.best
    return (
        contest.machine,
        "×".join(map(str, contest.shape)),
        str(contest.batch),
        chosen.name,
        format_seconds(chosen.predicted_seconds or 0),
        format_seconds(chosen.seconds),
        *(("the same", "") if best is chosen else (best.name, format_seconds(best.seconds))),
        format_seconds(contest.peer.seconds),
        "" if contest.is_near_best(chosen) else "missed",
    )
