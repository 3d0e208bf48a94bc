"""Chooses a sweep's charts, and draws its comparisons, Pareto fronts, bottlenecks and failures."""

from collections.abc import Sequence
from functools import partial

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import SubFigure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from sonic.core.census import Floats
from sonic.core.formatting import counted, short
from sonic.planner.whatif.failures import Failure
from sonic.planner.whatif.points import (
    Point,
    comparable_groups,
    contested_expenses,
    format_setting,
    pareto_front,
)
from sonic.planner.whatif.sensitivity import MIN_NOTICEABLE_GAIN, Sensitivity
from sonic.planner.whatif.sweep import SweepResult
from sonic.reports.charts import panels
from sonic.reports.charts.curves import curves
from sonic.reports.charts.panels import (
    COLOURS,
    GREY,
    MARKERS,
    ROW_INCHES,
    PaceAxis,
    Panel,
    TimeUnit,
)
from sonic.reports.charts.serving import front_panels
from sonic.reports.charts.strategies import strategy_maps
from sonic.reports.tables import MILLION
from sonic.topologies.machine import noun_of


def sweep_panels(result: SweepResult) -> list[Panel]:
    """Returns every chart that has something to show, which is always at least one."""
    kinds = front_panels, curves, _comparison, strategy_maps, _pareto, _bottlenecks, _failures
    return [panel for kind in kinds for panel in kind(result)]


_MAX_BARS = 16
_MAX_GAINS = 10
_MAX_MACHINES = 4
_MAX_NAMED = 6
_EXPENSE_AXES = {
    "cost": ("cost per million calls (USD)", MILLION),
    "energy": ("energy per call (J)", 1.0),
}
"""The axis label of each expense, and the factor on its figures."""


def _comparison(result: SweepResult) -> list[Panel]:
    """Charts each machine's time as a bar, unless there are curves to show the times."""
    if result.variables and any(point.plan for point in result.points):
        return []
    points = list({point.machine: point for point in result.points}.values())[:_MAX_BARS]
    is_serving = result.spec.is_serving
    title = f"{'Throughput' if is_serving else 'Time'} of the best plan, with its error range"
    draw = partial(_draw_times, points, is_serving)
    return [Panel(title, 0.8 + 1.3 * ROW_INCHES * len(points), draw)]


def _pareto(result: SweepResult) -> list[Panel]:
    """Charts time against cost and energy, for the first work on which they trade off."""
    if result.spec.is_serving:
        return []
    fixed = [variable.path for variable in result.variables if not variable.is_a_choice]
    for group in comparable_groups(result.points, result.variables):
        known = contested_expenses(group)
        if known:
            where = format_setting({path: group[0].setting[path] for path in fixed})
            title = f"Time against {' and '.join(known)}" + f", with {where}" * bool(where)
            inches = 3.0 + panels.legend_inches([*_series(group, known), "Pareto front"])
            return [Panel(title, inches, partial(_draw_fronts, group, known))]
    return []


def _bottlenecks(result: SweepResult) -> list[Panel]:
    """Charts, for each machine, the time that doubling each figure would save."""
    found = []
    for name in list(result.spec.machines)[:_MAX_MACHINES]:
        own = [gain for gain in result.bottlenecks if gain.before.machine == name]
        gains = [gain for gain in own if gain.gain is not None][:_MAX_GAINS]
        if gains:
            verb = "add" if result.spec.is_serving else "save"
            title = f"What doubling a figure of {short(name)}, or halving a latency, would {verb}"
            found.append(Panel(title, 0.8 + ROW_INCHES * len(gains), partial(_draw_gains, gains)))
    return found


def _failures(result: SweepResult) -> list[Panel]:
    """Charts the time before each fault, of the old plan after it, and of a new plan."""
    shown = result.failures[:_MAX_BARS]
    if not shown:
        return []
    draw = partial(_draw_failures, shown, result)
    return [Panel("The old plan and a new one after a fault", 1.2 + 0.7 * len(shown), draw)]


def _draw_times(points: Sequence[Point], is_serving: bool, figure: SubFigure) -> None:
    axes = figure.add_subplot()
    pace = PaceAxis(TimeUnit.of(max(point.seconds or 0 for point in points)), is_serving)
    for row, point in enumerate(points):
        if not (point.plan and point.seconds and point.seconds_range):
            _annotate(axes, 0, row, "no plan" if is_serving else "nothing fits")
            continue
        low, place, high = sorted(map(pace.place, (point.seconds, *point.seconds_range)))
        errors = [[place - low], [high - place]]
        axes.barh(row, place, 0.6, xerr=errors, color=COLOURS[5], capsize=3)
        pes = counted(len(point.plan.machine.pes), noun_of(point.plan.machine))
        _annotate(axes, high, row, f"{pace.text(point.seconds)}, {point.pe_count:,} of {pes}")
    _label_rows(axes, [point.machine for point in points], pace.label, room=0.55)


def _draw_fronts(points: Sequence[Point], expenses: Sequence[str], figure: SubFigure) -> None:
    unit = TimeUnit.of(min(point.seconds for point in points if point.seconds))
    names = _series(points, expenses)
    entries: dict[str, Artist] = {}
    for column, expense in enumerate(expenses):
        axes = figure.add_subplot(1, len(expenses), column + 1)
        label = _EXPENSE_AXES[expense][0]
        placed = partial(_coordinates, expense, unit)
        axes.step(*placed(pareto_front(points, expense)), where="post", color=GREY, lw=1)
        axes.plot(*placed(pareto_front(points, expense)), "o", ms=12, mfc="none", mec=GREY)
        for number, (name, members) in enumerate(names.items()):
            own = placed(members)
            if own.size:
                marker = MARKERS[number % len(MARKERS)]
                colour = COLOURS[number % len(COLOURS)]
                [entries[name]] = axes.plot(*own, marker, color=colour)
        axes.margins(0.12)
        for axis, numbers in zip("xy", placed(points).tolist(), strict=True):
            if not panels.log_if_wide(axes, axis, numbers):
                axes.set(**{f"{axis}lim": (0, 1.12 * max(numbers))})
        axes.set(xlabel=f"time per call ({unit.name})", ylabel=label)
        axes.grid()
    ring = Line2D([], [], color=GREY, lw=1, marker="o", ms=10, mfc="none")
    panels.legend(figure, [*((h, n) for n, h in entries.items()), (ring, "Pareto front")])


def _series(points: Sequence[Point], expenses: Sequence[str]) -> dict[str, list[Point]]:
    """Groups points under the legend's names. Among many, only some on the fronts are named."""
    named = points = [point for point in points if point.plan]
    if len(points) > len(COLOURS):
        fronts = (point for expense in expenses for point in pareto_front(points, expense))
        best = list({(p.machine, p.seconds, p.cost, p.energy): p for p in fronts}.values())
        picks = np.linspace(0, len(best) - 1, min(len(best), _MAX_NAMED)).round().astype(int)
        named = [best[n] for n in picks]
    paths = [path for path in points[0].setting if len({p.setting[path].label for p in points}) > 1]
    several = len({point.machine for point in points}) > 1
    found: dict[str, list[Point]] = {}
    for point in named:
        values = format_setting({p: point.setting[p] for p in paths})
        machine = short(point.machine) * (several or not values)
        found.setdefault(", ".join(filter(None, [machine, values])), []).append(point)
    rest: dict[str, list[Point]] = {}
    for point in points:
        if not any(point is one for one in named):
            name = f"{short(point.machine)}, other settings" if paths else short(point.machine)
            rest.setdefault(name, []).append(point)
    # The named ones are drawn last, so that no other hides them.
    return rest | found


def _coordinates(expense: str, unit: TimeUnit, points: Sequence[Point]) -> Floats:
    """Returns the points' times in one row of an array, and their expenses in another."""
    known = [
        (point.seconds, getattr(point, expense)) for point in points if getattr(point, expense)
    ]
    places: Floats = np.array(known).reshape(-1, 2) * (1 / unit.seconds, _EXPENSE_AXES[expense][1])
    return places.T


def _draw_gains(gains: Sequence[Sensitivity], figure: SubFigure) -> None:
    axes = figure.add_subplot()
    for row, gain in enumerate(gains):
        share = gain.benefit if abs(gain.benefit) >= MIN_NOTICEABLE_GAIN else 0.0
        axes.barh(row, 100 * share, 0.6, color=COLOURS[0])
        _annotate(axes, 100 * max(share, 0), row, f"{share:.0%}")
    what = "throughput added" if gains[0].before.serving else "time saved"
    _label_rows(axes, [gain.path for gain in gains], f"{what} after replanning (%)", room=0.1)


def _draw_failures(shown: Sequence[Failure], result: SweepResult, figure: SubFigure) -> None:
    several = len(result.spec.machines) > 1
    axes = figure.add_subplot()
    times = [(one.healthy.seconds, one.old_seconds, one.new_seconds) for one in shown]
    unit = TimeUnit.of(max(seconds or 0 for three in times for seconds in three))
    pace = PaceAxis(unit, result.spec.is_serving)
    kinds = {"before the fault": "#b0b6bd", "old plan": COLOURS[1], "new plan": COLOURS[0]}
    for row, three in enumerate(times):
        for place, (seconds, (kind, colour)) in enumerate(zip(three, kinds.items(), strict=True)):
            y = row + 0.28 * (place - 1)
            length = pace.place(seconds) if seconds else 0
            axes.barh(y, length, 0.25, color=colour)
            lack = "cannot run" if kind == "old plan" else "nothing fits"
            _annotate(axes, length, y, pace.text(seconds) if seconds else f"{kind}: {lack}")
    names = [
        f"{short(one.healthy.machine, 16)}: " * several + one.title(result.noun) for one in shown
    ]
    _label_rows(axes, names, pace.label, room=0.15)
    panels.legend(figure, [(Patch(color=colour), kind) for kind, colour in kinds.items()])


def _annotate(axes: Axes, x: float, y: float, text: str) -> None:
    axes.annotate(text, (x, y), (5, 0), textcoords="offset points", va="center", size=9)


def _label_rows(axes: Axes, names: Sequence[str], label: str, *, room: float) -> None:
    """Names the rows of a bar chart. `room` is the share of its width that is added for notes."""
    axes.set_yticks(range(len(names)), [short(name, 44) for name in names])
    least, most = (min(axes.dataLim.x0, 0), axes.dataLim.x1) if axes.patches else (0, 0)
    axes.set(xlabel=label, xlim=(least, most * (1 + room) if most > 0 else 1))
    axes.set_ylim(len(names) - 0.5, -0.5)
    axes.grid(axis="x")
