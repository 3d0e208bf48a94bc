"""Pictures of a run, as PNG. Points are means, and their bars one standard deviation."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from sonic.bench.alignment.findings import Findings
from sonic.bench.alignment.records import Gemm, Sdpa, Times
from sonic.reports.images import WITH_POWERS, encoded, styled

Record = TypeVar("Record", Gemm, Sdpa)
Quantity = Callable[[Times], tuple[float, float]]

_COLOURS = {"sonic": "C3", "default": "black", "linear": "black", "matmul": "grey"}
_COLOURS |= {"flash": "C0", "efficient": "C1", "cudnn": "C2", "math": "C4"}
_BACKENDS = ("math", "efficient", "flash", "cudnn")


@styled(WITH_POWERS)
def draw(found: Findings) -> dict[str, bytes]:
    """Each picture that has something to show, by name."""
    pictures = {}
    if found.gemm:
        pictures["gemm-latency"] = _curves(found.gemm, _microseconds, "latency (µs)")
        pictures["gemm-tflops"] = _curves(found.gemm, _tflops, "TFLOP/s")
    if found.sdpa:
        pictures["sdpa-latency"] = _curves(found.sdpa, _microseconds, "latency (µs)", log=True)
        pictures["sdpa-backend"] = _backends(found.sdpa)
    return pictures


def _microseconds(times: Times) -> tuple[float, float]:
    return 1e6 * times.mean, 1e6 * times.std


def _tflops(times: Times) -> tuple[float, float]:
    return times.tflops, times.tflops * times.std / times.mean


def _curves(records: Sequence[Record], quantity: Quantity, label: str, log: bool = False) -> bytes:
    figure = Figure(layout="constrained")
    for axes, own in _panels(figure, records, label):
        for name in dict.fromkeys(one.contender for one in own):
            _curve(axes, name, {one.d: one.times for one in own if one.contender == name}, quantity)
        axes.set_yscale("log") if log else axes.set_ylim(bottom=0)
    return _finished(figure)


def _curve(axes: Axes, name: str, timed: dict[int, Times | None], quantity: Quantity) -> None:
    """A size that was refused leaves a gap."""
    if any(timed.values()):
        sizes = sorted(timed)
        points = [quantity(times) if (times := timed[d]) else (math.nan, 0) for d in sizes]
        means, deviations = zip(*points, strict=True)
        axes.errorbar(
            sizes, means, deviations, fmt=".-", capsize=2, c=_COLOURS.get(name), label=name
        )


def _backends(records: Sequence[Sdpa]) -> bytes:
    figure = Figure(layout="constrained")
    marks = {
        "runs when forced": ("o", 4, "grey"),
        "refuses": ("x", 6, "grey"),
        "out of memory": ("v", 6, "grey"),
        "default": ("s", 11, "black"),
        "sonic": ("D", 13, _COLOURS["sonic"]),
    }
    outcomes = {"ok": "runs when forced", "refused": "refuses", "out_of_memory": "out of memory"}
    for axes, own in _panels(figure, records, "backend"):
        points = defaultdict(list)
        for one in own:
            if one.contender in _BACKENDS:
                points[outcomes[one.status]].append((one.d, _BACKENDS.index(one.contender)))
            elif one.backend in _BACKENDS:
                points[one.contender].append((one.d, _BACKENDS.index(one.backend)))
        for label, (marker, size, colour) in marks.items():
            if points[label]:
                sizes, places = zip(*points[label], strict=True)
                axes.plot(sizes, places, marker, ms=size, mfc="none", color=colour, label=label)
        axes.set_yticks(range(len(_BACKENDS)), _BACKENDS)
        axes.set_ylim(-0.5, len(_BACKENDS) - 0.5)
    return _finished(figure)


def _panels(
    figure: Figure, records: Sequence[Record], label: str
) -> Iterator[tuple[Axes, list[Record]]]:
    """A row for each dtype, and a column for each shape."""
    cells = defaultdict(list)
    for one in records:
        cells[one.dtype, _title(one)].append(one)
    dtypes, titles = (list(dict.fromkeys(keys)) for keys in zip(*cells, strict=True))
    figure.set_size_inches(max(3 * len(titles), 7), 2.6 * len(dtypes) + 0.5)
    grid = figure.subplots(len(dtypes), len(titles), squeeze=False)
    for (dtype, title), own in cells.items():
        axes = grid[dtypes.index(dtype), titles.index(title)]
        axes.set(xlabel="d", ylabel=label, xticks=sorted({one.d for one in own}))
        axes.set_title(f"{title}, {dtype}", fontsize=9)
        axes.tick_params(which="both", labelsize=7)
        axes.grid(alpha=0.3)
        yield axes, own


def _title(record: Gemm | Sdpa) -> str:
    if isinstance(record, Sdpa):
        return f"batch {record.batch}, sequence {record.sequence}"
    k, n = (record.k, "d") if record.experiment == "A" else ("d", record.n)
    return f"{record.experiment}: ({record.m}, {k}) @ ({k}, {n})"


def _finished(figure: Figure) -> bytes:
    pairs = (zip(*axes.get_legend_handles_labels(), strict=True) for axes in figure.axes)
    handles = {label: handle for own in pairs for handle, label in own}
    figure.legend(handles.values(), handles, loc="outside upper center", ncols=len(handles))
    return encoded(figure, "png")
