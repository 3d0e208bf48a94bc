"""Pictures of `sonic bench mosaic`, as PNG."""

import statistics
from collections.abc import Callable, Sequence

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator

from sonic.bench.cases import LARGE, SMALL, Mix
from sonic.bench.mosaic import Measurement
from sonic.bench.summary import PEER_NAMES
from sonic.reports.images import encoded, styled


@styled()
def draw(measurements: Sequence[Measurement], gpu: str) -> dict[str, bytes]:
    """Each picture that has something to show, by name."""
    planned = [m for m in measurements if m.case.kernel is None]
    sparse = [m for m in planned if m.case.mix == Mix() and m.best("cusparselt")]
    mixed = [
        m
        for m in planned
        if m.case.shape in LARGE and m.case.mix == Mix(m.case.mix.two_four) and m.case.batch == 16
    ]
    pictures = {}
    if sparse:
        pictures["speedup-by-batch"] = _by_batch(sparse, gpu)
    if mixed:
        title, label = f"Dense and 2:4 tiles mixed, batch 16, {gpu}", "tiles that are 2:4 (%)"
        pictures["speedup-by-share"] = _by_share(mixed, title, label, lambda mix: mix.two_four)
    if unstructured := [m for m in planned if m.case.mix.zeros]:
        title = f"Unstructured zeros, batch 16, {gpu}"
        pictures["speedup-by-zeros"] = _by_share(
            unstructured, title, "zeros (%)", lambda m: m.zeros
        )
    return pictures


def _by_batch(measurements: Sequence[Measurement], gpu: str) -> bytes:
    figure = Figure(figsize=(9, 3.6), layout="constrained")
    figure.suptitle(f"All tiles 2:4, {gpu}: geometric mean and range over shapes")
    batches = sorted({m.case.batch for m in measurements})
    for axes, peer in zip(figure.subplots(1, 2), ("cublas", "cusparselt"), strict=True):
        for label, shapes in (("large shapes", LARGE), ("small shapes", SMALL)):
            mine = [m for m in measurements if m.case.shape in shapes]
            _curve(axes, mine, lambda m: m.case.batch, peer, label)
        axes.set_xscale("log", base=2)
        axes.set_xticks(batches, [str(batch) for batch in batches], rotation=45)
        axes.xaxis.set_minor_locator(NullLocator())
        _label(axes, "batch (rows of x)", peer)
    return encoded(figure, "png")


def _by_share(
    measurements: Sequence[Measurement], title: str, label: str, share: Callable[[Mix], float]
) -> bytes:
    figure = Figure(figsize=(5.5, 3.6), layout="constrained")
    figure.suptitle(title)
    axes = figure.add_subplot()
    _curve(axes, measurements, lambda m: 100 * share(m.case.mix), "cublas", "large shapes")
    _label(axes, label, "cublas")
    return encoded(figure, "png")


def _curve(
    axes: Axes,
    measurements: Sequence[Measurement],
    position: Callable[[Measurement], float],
    peer: str,
    label: str,
) -> None:
    points: dict[float, list[float]] = {}
    for measurement in sorted(measurements, key=position):
        if (speedup := measurement.speedup(peer)) is not None:
            points.setdefault(position(measurement), []).append(speedup)
    if points:
        xs, groups = list(points), list(points.values())
        axes.plot(xs, [statistics.geometric_mean(g) for g in groups], marker="o", label=label)
        axes.fill_between(xs, [min(g) for g in groups], [max(g) for g in groups], alpha=0.2)


def _label(axes: Axes, x_label: str, peer: str) -> None:
    axes.axhline(1, color="grey", linewidth=0.8)
    axes.set(xlabel=x_label, ylabel=f"speed-up over {PEER_NAMES[peer]} (×)")
    axes.grid(alpha=0.3)
    axes.legend()
