"""The layers on which compression is tried, and what their times say of it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import median
from typing import NamedTuple

from sonic.bench.links.hosts import Rates
from sonic.bench.links.verdicts import Verdict, verdicts_table
from sonic.core.formatting import format_seconds, format_table

TOLERANCE = 2e-2
_TRAFFIC_BOUND = 0.85


class Layer(NamedTuple):
    """In fp16."""

    shape: tuple[int, int]
    batch: int
    data: tuple[str, str] = ("all", "all")

    def __str__(self) -> str:
        rows, cols = self.shape
        return f"{rows}×{cols}, batch {self.batch}, {','.join(dict.fromkeys(self.data))}"


# A longer `in` adds compute and no traffic, so on any computer some lie near the bound.
_GATHERED = [Layer((98304, cols), 32) for cols in (128, 192, 256, 384)]
_ROOTED = Layer((98304, 128), 32, ("one", "one"))
_SUMMED = Layer((128, 1024), 8192, ("sharded", "all"))
CASES = {rates: [*_GATHERED, _ROOTED, _SUMMED] for rates in (Rates(150, 50), Rates(300, 100))}
QUICK = {Rates(300, 100): [_GATHERED[0], _ROOTED]}


@dataclass(frozen=True)
class Gain:
    """Each mapping has "exact" and "compressed"."""

    machine: str
    layer: str
    splits: Mapping[str, str]
    predicted_seconds: Mapping[str, float]
    samples: Mapping[str, Sequence[float]]
    """Of the slowest rank in each round. It also has "compute": the exact plan's products alone."""
    errors: Mapping[str, float]

    @property
    def traffic_share(self) -> float:
        return 1 - median(self.samples["compute"]) / median(self.samples["exact"])

    @property
    def speed_up(self) -> float:
        return median(self.samples["exact"]) / median(self.samples["compressed"])


def verdicts(gains: Sequence[Gain]) -> list[Verdict]:
    bound = [gain.speed_up for gain in gains if gain.traffic_share >= _TRAFFIC_BOUND]
    within = sum(gain.errors["compressed"] <= TOLERANCE for gain in gains)
    return [
        Verdict("Exact plans that are at least 85% traffic", len(bound), 1),
        Verdict("Their least speed-up from compression", min(bound, default=0), 1.5),
        Verdict("Errors within the tolerance, %", 100 * within / len(gains), 100),
    ]


def report(gains: Sequence[Gain]) -> str:
    heads = "machine", "layer", "exact", "", "traffic", "with a tolerance", "", "predicted"
    rows = [(*heads, "speed-up", "error")]
    for gain in gains:
        times = {name: format_seconds(median(own)) for name, own in gain.samples.items()}
        exact = gain.splits["exact"], times["exact"], f"{gain.traffic_share:.0%}"
        predicted = format_seconds(gain.predicted_seconds["compressed"])
        lossy = gain.splits["compressed"], times["compressed"], predicted
        result = f"{gain.speed_up:.2f}", f"{gain.errors['compressed']:.1e}"
        rows.append((gain.machine, gain.layer, *exact, *lossy, *result))
    return f"{format_table(rows, indent='')}\n\n{verdicts_table(verdicts(gains))}"
