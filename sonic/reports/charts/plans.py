"""One plan: its weight with the cuts, and when each PE computes and communicates."""

from functools import partial

import numpy as np
from matplotlib.colors import ListedColormap
from matplotlib.figure import SubFigure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from sonic.core.census import Ints, TileCensus
from sonic.core.tiles import TILE, Format, tiles_along
from sonic.planner.plan import Plan
from sonic.planner.steps import Span
from sonic.planner.timeline import COMPUTE, JOIN, Timeline, timeline_of
from sonic.planner.whatif.points import AnyPlan
from sonic.reports import mosaic_picture
from sonic.reports.charts import panels
from sonic.reports.charts.panels import COLOURS, Panel, TimeUnit

_MOST_LANES = 16
_MOST_CELLS = 256
_MOST_LABELLED = 16, 8
"""Blocks along the rows, and along the columns."""
_MOST_CUTS = 128
_CUT = "#d6202a"


def timeline(plan: AnyPlan) -> Panel:
    found = timeline_of(plan, _MOST_LANES)
    title = "One call, as predicted"
    if not (isinstance(plan, Plan) and plan.op.is_elementwise):
        title += f" at batch {found.batch:,}"
    if found.unshown:
        title += f" ({found.unshown:,} more PEs are not shown)"
    return Panel(title, 1.3 + 0.3 * len(found.pes), partial(_draw_timeline, found))


def mosaic(plan: Plan, census: TileCensus | None) -> Panel:
    """Without a census, or in another order, only each shard's shares of the formats are known."""
    if plan.row_order or plan.col_order:
        census = None
    where = "" if census else " (each shard's mix of formats, not their places)"
    cuts = "with its cuts" if plan.layout.grid.shape[1:] != (1, 1) else "which is not cut"
    return Panel(f"The weight, {cuts}{where}", 4.6, partial(_draw_mosaic, plan, census))


def _draw_timeline(found: Timeline, figure: SubFigure) -> None:
    axes, unit = figure.add_subplot(), TimeUnit.of(found.seconds)
    kinds = dict.fromkeys([COMPUTE, *(event.kind for event in found.events)])
    colours = {kind: COLOURS[n % len(COLOURS)] for n, kind in enumerate(kinds)}
    for lane, pe in enumerate(found.pes):
        for kind, colour in colours.items():
            events = [event for event in found.events if (event.pe, event.kind) == (pe, kind)]
            spans = [(e.start_s / unit.seconds, e.seconds / unit.seconds) for e in events]
            top = lane - 0.38 if kind in (COMPUTE, JOIN) else lane
            edge = 0.6 if len(events) <= 16 else 0
            axes.broken_barh(spans, (top, 0.38), facecolor=colour, edgecolor="white", lw=edge)
    axes.set_yticks(range(len(found.pes)), [f"PE {pe}" for pe in found.pes])
    axes.set(xlabel=f"time since the call began ({unit.name})", ylim=(len(found.pes) - 0.5, -0.5))
    axes.set_xlim(0, 1.01 * found.seconds / unit.seconds)
    axes.grid(axis="x")
    panels.legend(figure, [(Patch(color=colour), kind) for kind, colour in colours.items()])


def _draw_mosaic(plan: Plan, census: TileCensus | None, figure: SubFigure) -> None:
    (rows, cols), axes = plan.shape, figure.add_subplot()
    if census:
        cells, (down, across) = mosaic_picture.cells_of(census, _MOST_CELLS, _MOST_CELLS)
        corner = cells.shape[1] * across * TILE, cells.shape[0] * down * TILE
    else:
        cells, corner = _mixed_cells(plan), (cols, rows)
    colours, extent = mosaic_picture.COLOURS, (0, corner[0], corner[1], 0)
    axes.imshow(
        cells,
        cmap=ListedColormap(colours),
        vmin=0,
        vmax=len(colours) - 1,
        extent=extent,
        interpolation="nearest",
        aspect="auto",
    )
    holders: dict[tuple[Span, Span], list[int]] = {}
    for shard in plan.shards:
        holders.setdefault((shard.rows, shard.cols), []).append(shard.pe)
    row_cuts, col_cuts = (sorted({block[n].start for block in holders} - {0}) for n in (0, 1))
    width = 1.5 if max(len(row_cuts), len(col_cuts)) < _MOST_CUTS // 4 else 0.3
    axes.hlines(row_cuts, 0, cols, color=_CUT, lw=width)
    axes.vlines(col_cuts, 0, rows, color=_CUT, lw=width)
    for (down_span, across_span), pes in holders.items():
        room = (
            down_span.length / rows * _MOST_LABELLED[0],
            across_span.length / cols * _MOST_LABELLED[1],
        )
        if min(room) >= 0.9:
            name = f"PE {pes[0]}" + f" +{len(pes) - 1}" * (len(pes) > 1)
            box = {"facecolor": "white", "edgecolor": "none", "pad": 1}
            middle = sum(across_span) / 2, sum(down_span) / 2
            axes.text(*middle, name, ha="center", va="center", size=8, bbox=box)
    order = ", reordered" * bool(plan.row_order)
    axes.set(
        xlim=(0, cols), ylim=(rows, 0), xlabel=f"column (in{order})", ylabel=f"row (out{order})"
    )
    axes.locator_params(integer=True, nbins=6)
    entries = [
        (Patch(facecolor=colours[n], edgecolor="grey"), f"{mosaic_picture.NAMES[n]} tiles")
        for n in np.unique(cells).tolist()
    ]
    cut = [(Line2D([], [], color=_CUT), "cut")] * bool(row_cuts or col_cuts)
    panels.legend(figure, [*entries, *cut])


def _mixed_cells(plan: Plan) -> Ints:
    """Each shard's formats, strewn over it in their shares."""
    shape = [min(tiles_along(length), _MOST_CELLS) for length in plan.shape]
    draws = np.random.default_rng(0).random(shape)
    cells = np.zeros(shape, dtype=np.int64)
    for shard in {(shard.rows, shard.cols): shard for shard in plan.shards}.values():
        spans = zip((shard.rows, shard.cols), shape, plan.shape, strict=True)
        block = tuple(slice(s.start * n // whole, -(-s.stop * n // whole)) for s, n, whole in spans)
        counts = np.cumsum([shard.tiles.get(format, 0) for format in Format])
        tiles = max(tiles_along(shard.rows.length) * tiles_along(shard.cols.length), 1)
        cells[block] = (counts.searchsorted(draws[block] * tiles, "right") + 1) % (len(Format) + 1)
    return cells
