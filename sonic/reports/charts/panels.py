"""What all charts share: panels, their layout in a figure, legends, axes and units of time."""

import textwrap
from collections.abc import Callable, Sequence
from typing import NamedTuple

from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure, SubFigure
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

from sonic.core.formatting import printable, short
from sonic.planner.explain.sweep import pace_text
from sonic.planner.ir.steps import COMPUTE, EXCHANGE, Op
from sonic.reports.images import encoded, styled

COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#6b4c9a", "#8c6d31")
MARKERS = "osD^v"
GREY = "#555d66"
STEP_COLOURS: dict[str, str] = {
    COMPUTE: "#0072b2",
    Op.ALL_REDUCE: "#d55e00",
    Op.ALL_GATHER: "#009e73",
    Op.REDUCE_SCATTER: "#cc79a7",
    Op.ALL_TO_ALL: "#e69f00",
    Op.BROADCAST: "#6b4c9a",
    Op.SCATTER: "#8c6d31",
    Op.GATHER: "#8fd6a8",
    Op.REDUCE: "#8b1a1a",
    Op.SEND_RECV: "#e6d335",
    EXCHANGE: "#1b1f24",
}
"""Each kind of step has the same colour in every chart."""
ROW_INCHES = 0.27
"""The height of one row of a bar chart."""

_WIDTH_INCHES = 9.0
_TITLE_WIDTH = 92
"""The characters that fit in one line of a title."""
_LEGEND_WIDTH = 120
"""The characters that fit in one row of a legend."""
_WIDE_RATIO = 12
"""An axis is logarithmic if its largest number is at least this many times its smallest."""
STYLE = {
    "axes.axisbelow": True,
    "axes.spines.right": False,
    "axes.spines.top": False,
    "font.size": 10,
    "grid.alpha": 0.3,
    "legend.fontsize": 9,
    "legend.frameon": False,
}


class Panel(NamedTuple):
    """One chart, which is drawn once it has been given its part of a figure."""

    title: str
    inches: float
    """The chart's height without its title."""
    draw: Callable[[SubFigure], None]


class TimeUnit(NamedTuple):
    """The unit in which an axis shows times."""

    name: str
    seconds: float

    @classmethod
    def of(cls, seconds: float) -> "TimeUnit":
        """Returns the largest unit, down to microseconds, in which a time is at least 1."""
        units = (cls("s", 1.0), cls("ms", 1e-3))
        return next((unit for unit in units if seconds >= unit.seconds), cls("µs", 1e-6))


class PaceAxis(NamedTuple):
    """Shows the `seconds` of a sweep's points: as times, or in serving as tokens a second."""

    unit: TimeUnit
    is_serving: bool

    @property
    def label(self) -> str:
        return "tokens/s of all users" if self.is_serving else f"time per call ({self.unit.name})"

    def place(self, seconds: float) -> float:
        return 1 / seconds if self.is_serving else seconds / self.unit.seconds

    def text(self, seconds: float) -> str:
        return pace_text(seconds, is_serving=self.is_serving).replace("us", "µs")


def render(panels: Sequence[Panel], file_format: str, heading: str = "") -> bytes:
    """Draws panels, and returns the contents of their SVG or PNG file."""
    with styled(STYLE):
        return encoded(to_figure(panels, heading), file_format)


def to_figure(panels: Sequence[Panel], heading: str = "") -> Figure:
    """Draws panels one above the other, under an optional heading."""
    titles = [_wrapped(panel.title) for panel in panels]
    top = _wrapped(heading)
    heights = [p.inches + _text_inches(t) for p, t in zip(panels, titles, strict=True)]
    figure = Figure((_WIDTH_INCHES, sum(heights) + _text_inches(top)), layout="constrained")
    if top:
        figure.suptitle(top, size=11, weight="bold")
    grid = figure.add_gridspec(len(panels), height_ratios=heights)
    for row, (panel, title) in enumerate(zip(panels, titles, strict=True)):
        part = figure.add_subfigure(grid[row])
        part.suptitle(title, size=10.5)
        panel.draw(part)
    return figure


def legend(figure: SubFigure, entries: Sequence[tuple[Artist, str]]) -> None:
    """Puts a legend below the axes, where it hides nothing."""
    labels = [short(label, 90) for _, label in entries]
    handles = [handle for handle, _ in entries]
    figure.legend(handles, labels, loc="outside lower center", ncols=_columns(labels))


def legend_inches(labels: Sequence[str]) -> float:
    """Returns the height that a legend of these labels needs."""
    return 0.15 + 0.21 * -(-len(labels) // _columns(labels))


def log_if_wide(axes: Axes, name: str, numbers: Sequence[float], *, base: int = 10) -> bool:
    """Makes the axis "x" or "y" logarithmic if the numbers span widely, and tells if it did.

    Its ticks stay plain numbers.
    """
    if not numbers or min(numbers) <= 0:
        return False
    ratio = max(numbers) / min(numbers)
    if ratio < _WIDE_RATIO:
        return False
    axis: Axis = getattr(axes, f"{name}axis")
    getattr(axes, f"set_{name}scale")("log", base=base)
    subs = (1.0, 2.0, 5.0) if base == 10 and ratio < 1000 else (1.0,)
    axis.set_major_locator(LogLocator(base, subs, numticks=10 if ratio < 1e6 else 6))
    axis.set_major_formatter(FuncFormatter(lambda number, _: f"{number:,.10g}"))
    axis.set_minor_formatter(NullFormatter())
    return True


def _columns(labels: Sequence[str]) -> int:
    return max(1, min(len(labels), _LEGEND_WIDTH // (max(map(len, labels)) + 10)))


def _wrapped(text: str) -> str:
    return textwrap.fill(printable(text), _TITLE_WIDTH, max_lines=4, placeholder=" …")


def _text_inches(text: str) -> float:
    return 0.12 + 0.2 * (text.count("\n") + 1) if text else 0.0
