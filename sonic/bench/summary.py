"""Sets the measured speed-ups beside their targets."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from sonic.bench.cases import Group
from sonic.bench.mosaic import Measurement
from sonic.core.dtypes import DType
from sonic.core.formatting import format_table

PEER_NAMES = {
    "cublas": "cuBLAS",
    "cusparselt": "cuSPARSELt",
    "bsr": "torch BSR",
    "cusparse": "cuSPARSE",
    "even": "even spread",
    "bitmap": "bitmaps",
    "bytes": "dense bytes",
}
_HEADINGS = (
    *("group", "against", "target", "reached", "in fp16"),
    *("range", "cases", "spread", "of floor", ""),
)


@dataclass(frozen=True)
class Verdict:
    group: str
    peer: str
    target: float
    reached: float
    """The geometric mean, or the worst case where the target is for every case."""
    lowest: float
    highest: float
    cases: int
    met: bool
    spread: float | None = None
    """The median over cases of the interquartile range of Sonic's times, as a share."""
    floor_share: float | None = None
    """The floor over Sonic's time, as a geometric mean."""
    reached_in_fp16: float | None = None
    """cuSPARSELt is far slower in bf16 at a narrow batch, which flatters a mean over both."""


def summarise(groups: Sequence[Group], measurements: Sequence[Measurement]) -> list[Verdict]:
    verdicts = []
    for group in groups:
        cases = set(group.cases(quick=False))
        mine = [m for m in measurements if m.case in cases]
        overall = min if group.every_case else statistics.geometric_mean
        for peer, target in group.targets.items():
            if not (speedups := _speedups(mine, peer)):
                continue
            reached = overall(speedups)
            in_fp16 = _speedups([m for m in mine if m.case.dtype is DType.FP16], peer)
            floor_shares = [m.floor_seconds / m.timings["sonic"].median for m in mine]
            verdicts.append(
                Verdict(
                    group.name,
                    peer,
                    target,
                    reached,
                    lowest=min(speedups),
                    highest=max(speedups),
                    cases=len(speedups),
                    spread=statistics.median(m.timings["sonic"].spread for m in mine),
                    floor_share=statistics.geometric_mean(floor_shares),
                    met=reached >= target,
                    reached_in_fp16=overall(in_fp16) if in_fp16 else None,
                )
            )
        if group.most_kept is not None and (kept := [m.kept_share for m in mine]):
            most, met = max(kept), max(kept) <= group.most_kept
            verdicts.append(
                Verdict(group.name, "bytes", group.most_kept, most, min(kept), most, len(kept), met)
            )
    return verdicts


def _speedups(measurements: Sequence[Measurement], peer: str) -> list[float]:
    return [speedup for m in measurements if (speedup := m.speedup(peer)) is not None]


def table(verdicts: Sequence[Verdict]) -> str:
    rows = [
        (
            *(v.group, PEER_NAMES[v.peer], f"{v.target:.2f}", f"{v.reached:.3f}"),
            "" if v.reached_in_fp16 is None else f"{v.reached_in_fp16:.3f}",
            *(f"{v.lowest:.2f} to {v.highest:.2f}", str(v.cases)),
            *(("", "") if v.spread is None else (f"{v.spread:.1%}", f"{v.floor_share:.0%}")),
            "" if v.met else "missed",
        )
        for v in verdicts
    ]
    return format_table([_HEADINGS, *rows], indent="")


def line(measurement: Measurement) -> str:
    """One case: each contender's median and spread."""
    case, shape = measurement.case, measurement.case.shape
    weight = shape if isinstance(shape, str) else f"{shape[0]}x{shape[1]}, {case.mix}"
    times = ", ".join(
        f"{name} {timing.median * 1e6:.1f} us ±{timing.spread / 2:.1%}"
        for name, timing in measurement.timings.items()
    )
    return (
        f"{weight}, {case.dtype}, batch {case.batch}, {measurement.kernel}: {times}, "
        f"floor {measurement.floor_seconds * 1e6:.1f} us"
    )
