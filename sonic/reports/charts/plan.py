"""Charts one plan: its weight's tiles with the cuts between shards, and its timeline."""

import math
from collections.abc import Mapping
from functools import partial
from typing import NamedTuple, cast

import numpy as np
from matplotlib.figure import SubFigure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from sonic.core.census import Ints, TileCensus
from sonic.core.formatting import short
from sonic.core.operations import Operation
from sonic.core.tiles import TILE, Format, tiles_along
from sonic.planner.cost.timeline import Timeline, timeline_of
from sonic.planner.ir.base_plan import BasePlan
from sonic.planner.ir.model_plan import ModelPlan
from sonic.planner.ir.plan import Plan
from sonic.planner.ir.steps import COMPUTE, Span
from sonic.planner.ir.workload import OperatorGraph
from sonic.reports.charts import panels
from sonic.reports.charts.panels import GREY, STEP_COLOURS, Panel, TimeUnit
from sonic.reports.mosaic_picture import FORMAT_COLOURS, FORMAT_NAMES, cells_of, show_cells
from sonic.topologies.machine import noun_of

_MAX_CELLS = 256
_MAX_LABELLED = 16, 8
"""Shards are labelled if about this many or fewer lie along the rows, and along the columns."""
_MAX_BOLD_CUTS = 32
_CUT_COLOUR = "#d6202a"
_MAX_LANES = 16
"""A timeline shows at most this many PEs."""
_MAX_OPERATORS = 16
"""A model's timeline shows at most this many launches."""


class _DrawnShard(NamedTuple):
    """The block of a weight that one PE holds."""

    pe: int
    rows: Span
    cols: Span
    shares: Mapping[Format, float]
    """The share of its tiles that has each format."""


class _DrawnWeight(NamedTuple):
    """A weight as it is drawn. It has a census only if its real tiles are known."""

    name: str
    shape: tuple[int, int]
    parts: list[_DrawnShard]
    census: TileCensus | None
    is_reordered: bool = False


def mosaic_panels(plan: BasePlan, workload: OperatorGraph | None) -> list[Panel]:
    """Returns the chart of a plan's weight and its cuts, if the plan has a weight.

    Without a real weight, only each shard's share of each format is known.
    """
    if isinstance(plan, Plan):
        weight = _matrix_weight(plan, workload)
    else:
        weight = _largest_layer(cast(ModelPlan, plan), workload)
    if weight is None:
        return []
    is_cut = len({(part.rows, part.cols) for part in weight.parts}) > 1
    title = f"{weight.name}, {'with its cuts' if is_cut else 'which is not cut'}"
    is_mixed = any(0 < share < 1 for part in weight.parts for share in part.shares.values())
    if is_mixed and not weight.census:
        title += " (each shard's mix of formats, not their places)"
    return [Panel(title, 4.6, partial(_draw_weight, weight, noun_of(plan.machine)))]


def _matrix_weight(plan: Plan, workload: OperatorGraph | None) -> _DrawnWeight | None:
    if plan.op is not Operation.MATMUL:
        return None
    parts = [
        _DrawnShard(s.pe, s.rows, s.cols, _shares(s.tiles, (s.rows.length, s.cols.length)))
        for s in plan.shards
    ]
    census = workload.nodes[0].census if workload else None
    is_reordered = bool(plan.row_order or plan.col_order)
    if is_reordered:
        pattern = workload.pattern if workload else None
        census = pattern.reordered(*plan.layout.orders()).census(plan.dtype) if pattern else None
    real = census if isinstance(census, TileCensus) else None
    return _DrawnWeight("The weight", plan.layout.shape, parts, real, is_reordered)


def _largest_layer(plan: ModelPlan, model: OperatorGraph | None) -> _DrawnWeight | None:
    """Picks a model's largest packed layer, or its largest dense one if none is packed."""
    shardings = {name: one for name, one in plan.shardings.items() if not one.experts}
    if not shardings:
        return None
    name, sharding = max(
        shardings.items(), key=lambda one: (not one[1].storage.is_dense, math.prod(one[1].shape))
    )
    parts = [
        _DrawnShard(shard.pe, rows, piece.cols, _shares(piece.tiles, piece.shape))
        for shard, piece in zip(sharding.layout.shards, sharding.pieces, strict=True)
        for rows in piece.rows
    ]
    census = next((one.census for one in model.nodes if one.name == name), None) if model else None
    real = census if isinstance(census, TileCensus) else None
    return _DrawnWeight(f"The weight of {short(name, 60)}", sharding.shape, parts, real)


def _shares(tiles: Mapping[Format, float], shape: tuple[int, int]) -> dict[Format, float]:
    places = max(math.prod(map(tiles_along, shape)), 1)
    return {format: count / places for format, count in tiles.items()}


def _draw_weight(weight: _DrawnWeight, noun: str, figure: SubFigure) -> None:
    rows, cols = weight.shape
    census = weight.census
    axes = figure.add_subplot()
    if census:
        cells, (down, across) = cells_of(census, _MAX_CELLS, _MAX_CELLS)
        cell: tuple[float, float] = down * TILE, across * TILE
    else:
        cells = _mixed_cells(weight)
        cell = rows / cells.shape[0], cols / cells.shape[1]
    show_cells(axes, cells, cell, weight.shape)
    holders: dict[tuple[Span, Span], list[int]] = {}
    for part in weight.parts:
        holders.setdefault((part.rows, part.cols), []).append(part.pe)
    row_cuts, col_cuts = (sorted({block[n].start for block in holders} - {0}) for n in (0, 1))
    width = 1.5 if max(len(row_cuts), len(col_cuts)) < _MAX_BOLD_CUTS else 0.3
    axes.hlines(row_cuts, 0, cols, color=_CUT_COLOUR, lw=width)
    axes.vlines(col_cuts, 0, rows, color=_CUT_COLOUR, lw=width)
    for (down_span, across_span), pes in holders.items():
        room = (
            down_span.length / rows * _MAX_LABELLED[0],
            across_span.length / cols * _MAX_LABELLED[1],
        )
        if min(room) >= 0.9:
            name = f"{noun} {pes[0]}" + f" +{len(pes) - 1}" * (len(pes) > 1)
            box = {"facecolor": "white", "edgecolor": "none", "pad": 1}
            middle = sum(across_span) / 2, sum(down_span) / 2
            axes.text(*middle, name, ha="center", va="center", size=8, bbox=box)
    order = ", reordered" * weight.is_reordered
    axes.set(xlabel=f"column (in{order})", ylabel=f"row (out{order})")
    axes.locator_params(integer=True, nbins=6)
    entries = [
        (Patch(facecolor=FORMAT_COLOURS[n], edgecolor="grey"), f"{FORMAT_NAMES[n]} tiles")
        for n in np.unique(cells).tolist()
    ]
    cut = [(Line2D([], [], color=_CUT_COLOUR), "cut")] * bool(row_cuts or col_cuts)
    panels.legend(figure, [*entries, *cut])


def _mixed_cells(weight: _DrawnWeight) -> Ints:
    """Strews each shard's formats over it at random, in their shares."""
    shape = [min(tiles_along(length), _MAX_CELLS) for length in weight.shape]
    draws = np.random.default_rng(0).random(shape)
    cells = np.zeros(shape, dtype=np.int64)
    for part in {(part.rows, part.cols): part for part in weight.parts}.values():
        spans = zip((part.rows, part.cols), shape, weight.shape, strict=True)
        block = tuple(slice(s.start * n // whole, -(-s.stop * n // whole)) for s, n, whole in spans)
        counts = np.cumsum([part.shares.get(format, 0) for format in Format])
        cells[block] = (counts.searchsorted(draws[block], "right") + 1) % (len(Format) + 1)
    return cells


def timeline_panel(plan: BasePlan) -> Panel:
    """Returns the chart of when each PE computes and communicates in one call."""
    found = timeline_of(plan, _MAX_LANES, _MAX_OPERATORS)
    noun = noun_of(plan.machine)
    title = "One call, as predicted"
    if plan.is_batched:
        title += f" at batch {found.batch:,}"
    if len(plan.operators) > _MAX_OPERATORS:
        title += f": the first {_MAX_OPERATORS} of its {len(plan.operators):,} launches"
    if found.unshown:
        title += f" ({found.unshown:,} more {noun}s are not shown)"
    return Panel(title, 1.3 + 0.3 * len(found.pes), partial(_draw_timeline, found, noun))


def _draw_timeline(found: Timeline, noun: str, figure: SubFigure) -> None:
    axes = figure.add_subplot()
    unit = TimeUnit.of(found.seconds)
    kinds = dict.fromkeys([COMPUTE, *(event.kind for event in found.events)])
    colours = {kind: STEP_COLOURS.get(kind, GREY) for kind in kinds}
    for lane, pe in enumerate(found.pes):
        for kind, colour in colours.items():
            events = [event for event in found.events if (event.pe, event.kind) == (pe, kind)]
            spans = [(e.start_s / unit.seconds, e.seconds / unit.seconds) for e in events]
            top = lane if events and events[0].communicates else lane - 0.38
            edge = 0.6 if len(events) <= 16 else 0
            axes.broken_barh(spans, (top, 0.38), facecolor=colour, edgecolor="white", lw=edge)
    axes.set_yticks(range(len(found.pes)), [f"{noun} {pe}" for pe in found.pes])
    axes.set(xlabel=f"time since the call began ({unit.name})", ylim=(len(found.pes) - 0.5, -0.5))
    axes.set_xlim(0, 1.01 * found.seconds / unit.seconds)
    axes.grid(axis="x")
    panels.legend(figure, [(Patch(color=colour), kind) for kind, colour in colours.items()])
