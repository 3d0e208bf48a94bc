"""The planner benchmark's table, its JSON and its pictures."""

import re
from collections.abc import Sequence
from dataclasses import asdict

from matplotlib.figure import Figure

from sonic.bench.planner.checks import Check
from sonic.core.formatting import format_seconds, format_table
from sonic.reports.images import WITH_POWERS, encoded, styled

_MOST_NAMED = 12


def table(checks: Sequence[Check]) -> str:
    verdicts = {True: "met", False: "MISSED", None: ""}
    rows = [(c.name, _figure(c, c.value), _figure(c, c.target), verdicts[c.met]) for c in checks]
    return format_table([("check", "found", "target", ""), *rows], indent="")


def to_data(check: Check) -> dict[str, object]:
    sweeps = [asdict(sweep) | {"error": sweep.error} for sweep in check.sweeps]
    return vars(check) | {"met": check.met, "sweeps": sweeps}


@styled(WITH_POWERS)
def draw(checks: Sequence[Check]) -> dict[str, bytes]:
    """Predicted against measured, as a PNG for each check that has sweeps."""
    return {"-".join(re.findall(r"\w+", c.name.lower())): _scatter(c) for c in checks if c.sweeps}


def _figure(check: Check, value: float | None) -> str:
    if value is None:
        return ""
    return format_seconds(value) if check.unit == "seconds" else f"{value:.1%}"


def _scatter(check: Check) -> bytes:
    figure = Figure(figsize=(7, 6), layout="constrained")
    axes = figure.add_subplot(xlabel="measured (s)", ylabel="predicted (s)")
    for sweep in check.sweeps:
        axes.loglog(sweep.measured, sweep.predicted, ".", label=f"{sweep.name}: {sweep.error:.0%}")
    times = [seconds for sweep in check.sweeps for seconds in sweep.measured]
    ends = min(times), max(times)
    axes.plot(ends, ends, color="grey", linewidth=0.8)
    if check.target is not None:
        low, high = ([end * (1 + sign * check.target) for end in ends] for sign in (-1, 1))
        axes.fill_between(ends, low, high, color="grey", alpha=0.2)
    axes.set_title(f"{check.name}: {check.value:.1%}", fontsize="medium", wrap=True)
    axes.grid(alpha=0.3)
    if len(check.sweeps) <= _MOST_NAMED:
        axes.legend(fontsize="small")
    return encoded(figure, "png")
