"""What a run shows, as data and as text. Ratios are of medians."""

import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from sonic.bench.alignment.findings import Findings
from sonic.bench.alignment.records import Gemm, Sdpa, WholeLayer
from sonic.core.alignment import is_irregular
from sonic.core.formatting import format_seconds, format_table

_PLAIN = ("matmul", "linear", "default")


@dataclass(frozen=True)
class Comparison:
    case: str
    d: int
    torch_seconds: float
    """In the faster layout, or on the default backend."""
    replaced_seconds: float
    """Of the very call that Sonic stands in for: `linear`, or attention."""
    sonic_seconds: float
    path: str
    """What each of them ran on."""

    @property
    def speedup(self) -> float:
        return self.torch_seconds / self.sonic_seconds


def comparisons(found: Findings) -> Iterator[Comparison]:
    cases: dict[tuple[str, int], dict[str, tuple[float, str]]] = defaultdict(dict)
    for gemm in found.gemm:
        case = f"{gemm.experiment} {gemm.dtype}, M={gemm.m}"
        cases[case, gemm.d][gemm.contender] = gemm.times.p50, gemm.storage or gemm.contender
    for sdpa in found.sdpa:
        if sdpa.times and sdpa.backend:
            case = f"C {sdpa.dtype}, batch {sdpa.batch}, sequence {sdpa.sequence}"
            cases[case, sdpa.d][sdpa.contender] = sdpa.times.p50, sdpa.backend
    for (case, d), own in cases.items():
        if "sonic" in own and (plain := [own[name] for name in _PLAIN if name in own]):
            (torch_s, theirs), (sonic_s, ours) = min(plain), own["sonic"]
            yield Comparison(case, d, torch_s, plain[-1][0], sonic_s, f"{theirs}, {ours}")


def prediction_errors(records: Sequence[Gemm]) -> dict[str, float]:
    """The median for each experiment and contender, at all sizes and at irregular ones."""
    errors = defaultdict(list)
    for one in records:
        name = f"{one.experiment}, {one.contender}"
        for key in [name] + [f"{name}, irregular"] * bool(is_irregular(one.d)):
            errors[key].append(abs(one.predicted_seconds / one.times.p50 - 1))
    return {name: statistics.median(errors[name]) for name in sorted(errors)}


def text(found: Findings) -> str:
    compared, errors = list(comparisons(found)), prediction_errors(found.gemm)
    rows = [(name, f"{error:.1%}") for name, error in errors.items()]
    sections = [
        _irregular([one for one in compared if is_irregular(one.d)]),
        _regular([one for one in compared if not is_irregular(one.d)]),
        _failures(found.sdpa),
        format_table([("predicted", "median error"), *rows]) if rows else "",
        _layers(found.layers),
    ]
    return "\n\n".join(filter(None, sections))


def _irregular(compared: Sequence[Comparison]) -> str:
    rows = [
        (
            *(one.case, str(one.d)),
            *map(format_seconds, (one.torch_seconds, one.sonic_seconds)),
            *(f"{one.speedup:.2f}×", one.path),
        )
        for one in compared
    ]
    headings = "case", "d", "PyTorch", "Sonic", "speed-up", "how each ran"
    return format_table([headings, *rows]) if rows else ""


def _regular(compared: Sequence[Comparison]) -> str:
    if not compared:
        return ""
    speedups = {
        "the call it replaces": [one.replaced_seconds / one.sonic_seconds for one in compared],
        "the faster layout": [one.speedup for one in compared],
    }
    rows = [
        (name, *(f"{of(own):.3f}×" for of in (statistics.geometric_mean, min, max)))
        for name, own in speedups.items()
    ]
    return format_table([(f"{len(compared)} regular cases, over", "mean", "least", "most"), *rows])


def _failures(records: Sequence[Sdpa]) -> str:
    sizes = defaultdict(set)
    for one in records:
        if one.status != "ok":
            sizes[one.contender, one.status.replace("_", " "), one.reason].add(one.d)
    return "\n".join(
        f"{name}, d={','.join(map(str, sorted(own)))}: {status}. {reason}"
        for (name, status, reason), own in sizes.items()
    )


def _layers(records: Sequence[WholeLayer]) -> str:
    def ratios(seconds: dict[str, float]) -> str:
        ours = seconds["sonic"]
        return f"{seconds['torch'] / ours:.2f}×, {ours / seconds['regular']:.3f}"

    rows = [
        (
            *(one.name, str(one.batch), *map(format_seconds, one.seconds.values())),
            *(ratios(one.seconds), ratios(one.eager_seconds)),
        )
        for one in records
    ]
    headings = "layer", "batch", "PyTorch", "Sonic", "regular", "speed-up, over regular", "eager"
    return format_table([headings, *rows]) if rows else ""
