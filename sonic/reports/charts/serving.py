"""Charts serving: each user's speed against throughput and cost, and where the time goes."""

from collections.abc import Sequence
from functools import partial

from matplotlib.axes import Axes
from matplotlib.figure import SubFigure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from sonic.core.formatting import format_seconds, short
from sonic.planner.ir.steps import COMPUTE, Op
from sonic.planner.serving.result import Serving
from sonic.planner.whatif.points import (
    THROUGHPUT,
    Point,
    comparable_groups,
    format_setting,
    pareto_front,
)
from sonic.planner.whatif.sweep import SweepResult
from sonic.planner.whatif.variables import Variable
from sonic.reports.charts import panels
from sonic.reports.charts.panels import COLOURS, GREY, MARKERS, STEP_COLOURS, Panel

_MAX_GROUPS = 3
_LEAST_LABEL_GAP = 0.045, 0.05
"""A point goes without its label if another's is within this share of the width and the height."""
_PART_COLOURS = {
    "linear layers": STEP_COLOURS[COMPUTE],
    "experts": "#003f63",
    "attention": "#56b4e9",
    "small operators": "#a9d3ee",
    "head and sampling": "#5d7fa3",
    "all-reduce": STEP_COLOURS[Op.ALL_REDUCE],
    "pipeline sends": STEP_COLOURS[Op.SEND_RECV],
    "pipeline bubbles": "#efe9c8",
    "engine": GREY,
    "other requests' prefill": "#9aa2ab",
    "queueing": "#d5dae0",
}
"""Computing is blue, waiting is grey, and a collective has its usual colour."""


def front_panels(result: SweepResult) -> list[Panel]:
    """Returns the chart of throughput and cost against each user's speed, for each request."""
    served = [point for point in result.points if point.serving]
    fixed = [one.path for one in result.variables if one.is_of_request]
    groups = [group for group in comparable_groups(served, result.variables) if len(group) > 1]
    found = []
    for group in groups[:_MAX_GROUPS]:
        free = [one for one in result.variables if not one.is_of_request]
        along = max(free, key=lambda one: (one.scale is not None, len(one.values)), default=None)
        series = _series(result, group, along)
        where = format_setting({path: group[0].setting[path] for path in fixed})
        title = f"Tokens a second for each {result.noun} against those for each user"
        title += f", with {where}" * bool(where) + (f" (labels: {along.path})" if along else "")
        title += f" (1 of {len(groups)} kinds of request)" * (len(groups) > _MAX_GROUPS)
        inches = 3.8 + panels.legend_inches([*series, "Pareto front"])
        found.append(Panel(title, inches, partial(_draw_fronts, series, along, result.noun)))
    return found


def parts_panel(serving: Serving) -> Panel:
    """Returns the chart of where the time to the first token, and for each later one, goes."""
    return Panel("Where the time goes, as predicted", 2.2, partial(_draw_parts, serving))


def _series(
    result: SweepResult, points: Sequence[Point], along: Variable | None
) -> dict[str, list[Point]]:
    """Groups the points that differ only `along` one variable, under their name in the legend."""
    found: dict[str, list[Point]] = {}
    for point in points:
        others = [one.path for one in result.variables if not (one is along or one.is_of_request)]
        values = format_setting({path: point.setting[path] for path in others})
        machine = short(point.machine) * (len(result.spec.machines) > 1 or not values)
        found.setdefault(", ".join(filter(None, [machine, values])), []).append(point)
    if len(found) <= len(COLOURS):
        return found
    best = sorted(found, key=lambda name: -sum(bool(point.pareto) for point in found[name]))
    named = {name: found.pop(name) for name in best[: len(COLOURS) - 1]}
    return named | {"others": [point for own in found.values() for point in own]}


def _draw_fronts(
    series: dict[str, list[Point]], along: Variable | None, noun: str, figure: SubFigure
) -> None:
    points = [point for own in series.values() for point in own]
    labels = {THROUGHPUT: f"tokens/s for each {noun}"}
    if any(point.cost for point in points):
        labels["cost"] = "USD for a million tokens"
    is_ordered = along is not None and along.scale is not None
    entries = {}
    for column, (expense, label) in enumerate(labels.items()):
        axes = figure.add_subplot(1, len(labels), column + 1)
        front = pareto_front(points, expense)
        axes.plot(*_places(front, expense), "o", ms=12, mfc="none", mec=GREY)
        if not is_ordered:
            axes.step(*_places(front, expense), where="post", color=GREY, lw=0.8, ls=":")
        for number, (name, own) in enumerate(series.items()):
            is_line = is_ordered and name != "others"
            if along and is_line:
                own = sorted(own, key=lambda point: point.setting[along.path].number or 0)
            style = MARKERS[number % len(MARKERS)] + "-" * is_line
            [entries[name]] = axes.plot(*_places(own, expense), style, color=COLOURS[number], ms=5)
        xs, ys = _places(points, expense)
        axes.set_xlim(0, 1.12 * max(xs))
        axes.margins(y=0.12)
        if expense == THROUGHPUT or not panels.log_if_wide(axes, "y", ys):
            axes.set_ylim(0, 1.12 * max(ys))
        if along:
            _label_points(axes, front if is_ordered else [*front, *points], along, expense)
        axes.set(xlabel="tokens/s for each user", ylabel=label)
        axes.grid()
    ring = Line2D([], [], color=GREY, ls="", marker="o", ms=10, mfc="none")
    panels.legend(
        figure, [*((line, name) for name, line in entries.items()), (ring, "Pareto front")]
    )


def _places(points: Sequence[Point], expense: str) -> tuple[list[float], list[float]]:
    """Returns each user's tokens a second, and those of each PE or the cost of a million."""
    known = [(point.serving, point.expense(expense)) for point in points]
    pairs = [(serving, spent) for serving, spent in known if serving and spent]
    return (
        [serving.tokens_per_second_per_user for serving, _ in pairs],
        [1 / spent if expense == THROUGHPUT else 1e6 * spent for _, spent in pairs],
    )


def _label_points(axes: Axes, points: Sequence[Point], along: Variable, expense: str) -> None:
    """Writes each point's value beside it, but not where it would run into an earlier one."""
    taken: list[Sequence[float]] = []
    # Labels go above the curve, which falls for throughput and rises for cost.
    offset, side = ((7, 6), "left") if expense == THROUGHPUT else ((-7, 7), "right")
    to_shares = axes.transScale + axes.transLimits
    for point in (one for one in points if one.expense(expense)):
        [x], [y] = _places([point], expense)
        text = short(point.setting[along.path].label, 16)
        across, up = to_shares.transform((x, y))
        width, height = _LEAST_LABEL_GAP
        width *= max(1, len(text) / 2)
        if all(abs(across - a) > width or abs(up - b) > height for a, b in taken):
            taken.append((across, up))
            axes.annotate(text, (x, y), offset, textcoords="offset points", ha=side, size=8)


def _draw_parts(serving: Serving, figure: SubFigure) -> None:
    axes = figure.add_subplot()
    rows = {"first token": serving.prefill_parts}
    if serving.asked.output_tokens > 1:
        rows["each later token"] = serving.decode_parts
    colours = {}
    for row, parts in enumerate(rows.values()):
        left = 0.0
        for name, seconds in parts.items():
            share = 100 * seconds / sum(parts.values())
            colours[name] = _PART_COLOURS.get(name, "black")
            axes.barh(row, share, 0.6, left, color=colours[name], edgecolor="white", lw=0.6)
            left += share
    names = [f"{name}\n{format_seconds(sum(parts.values()))}" for name, parts in rows.items()]
    axes.set_yticks(range(len(rows)), names)
    axes.set(xlabel="share of the time (%)", xlim=(0, 100), ylim=(len(rows) - 0.5, -0.5))
    panels.legend(figure, [(Patch(color=colour), name) for name, colour in colours.items()])
