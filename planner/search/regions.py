"""Cuts layers that run together into regions, and counts the tiles of those as they are stacked."""

import math
from collections.abc import Mapping, Sequence
from functools import partial, reduce
from operator import add

import numpy as np
from numpy.typing import ArrayLike

from sonic.core.alignment import has_cliffs
from sonic.core.census import Blocks, Census, Floats, TileCensus, stacked
from sonic.core.matmul import Storage
from sonic.core.precision import Precision
from sonic.core.tiles import Format
from sonic.planner.cost.fit import fit_evenly
from sonic.planner.ir.hidden_units import HiddenUnits
from sonic.planner.ir.layout import Layout
from sonic.planner.ir.mesh import Mesh, granule_of
from sonic.planner.ir.model_plan import Piece, stacked_rows
from sonic.planner.ir.node import Node, ShapeOnly
from sonic.planner.ir.steps import Span
from sonic.planner.search.cuts import Strips, busy_seconds, spans_between, strip_bytes
from sonic.planner.search.problem import Problem

Region = tuple[tuple[Span, ...], Span]
"""A region of a weight is some runs of its rows, and one run of its columns."""


def even_rows(layer: Node, count: int) -> list[Region]:
    """Cuts a layer into so many even bands of rows, or into none if it has too few."""
    rows, cols = layer.shape
    granule = granule_of(rows, count, layer.granules[0])
    bands = [] if granule is None else spans_between(Strips(rows, count, granule).even_cuts())
    return [((band,), Span(0, cols)) for band in bands]


def hidden_cuts(
    hidden: HiddenUnits, columns: Sequence[Node], row_parallel: Problem, tp: int
) -> list[list[Span]]:
    """Returns even cuts of the hidden units, and cuts that suit uneven weights or PEs."""
    placement = row_parallel.on_first(tp)
    last = row_parallel.workload.nodes[0]
    precision = Precision.of(last.dtype)
    keeps_regular = any(has_cliffs(device, precision) for device, _ in placement.devices)
    granule = hidden.granule(tp, keeps_regular=keeps_regular)
    if granule is None:
        return []
    row_granules = [layer.granules[0] for layer in columns]
    granule = math.lcm(granule, hidden.units_between(row_granules, last.granules[1]))
    strips = Strips(hidden.units, tp, granule)
    if strips.count < tp:
        return []
    found = [strips.even_cuts()]
    is_real = any(isinstance(layer.census, TileCensus) for layer in (*columns, last))
    if strips.count > tp and (is_real or len(placement.devices) > 1):
        edges = strips.edges()
        batch = row_parallel.batch.largest
        loads = strip_bytes(last, 1, edges * hidden.width, batch)
        for number, start, width, group in hidden.sections:
            loads = loads + strip_bytes(columns[number], 0, start + edges * width // group, batch)
        shares = [np.ones(1)]
        if len(placement.devices) > 1:
            mean = fit_evenly(row_parallel, Mesh.of(cols=tp), placement)
            rooms = np.maximum(mean.capacity_bytes.ravel(), 1)
            shares = [1 / busy_seconds(mean, placement, 1), rooms]
        found += [strips.balanced_cuts(loads, own) for own in shares]
    return [spans_between(np.array(cuts)) for cuts in dict.fromkeys(map(tuple, found))]


def count_tiles(census: Census | ShapeOnly, regions: Sequence[Region], by_cols: bool) -> Blocks:
    """Returns a block for each region, indexed as [tp_rows, tp_cols]."""
    if len(regions) == 1:
        return census.whole()
    height, width = census.shape
    runs = [(cols,) if by_cols else rows for rows, cols in regions]
    cuts = np.unique(np.concatenate(runs))
    between = census.blocks([0, height], cuts) if by_cols else census.blocks(cuts, [0, width])
    starts = cuts[:-1]
    inside = np.array([sum((a <= starts) & (starts < b) for a, b in own) for own in runs])
    lengths = inside @ np.diff(cuts)
    if by_cols:
        return between.mapped(np.array([[height]]), lengths, lambda n: (inside @ n.ravel())[None])
    return between.mapped(lengths[:, None], np.array([width]), lambda n: inside @ n.reshape(-1, 1))


def stack_blocks(members: Sequence[Blocks]) -> Blocks:
    """Returns the blocks of layers that share a launch, one below the other."""
    if len(members) == 1:
        return members[0]
    heights = np.hstack([member.rows for member in members]).tolist()
    rows = np.array([[stacked_rows(own)[-1].stop] for own in heights])
    tallies = zip(*(member.tallies for member in members), strict=True)
    return Blocks(rows, members[0].cols, *(stacked(own, partial(reduce, add)) for own in tallies))


def region_pieces(layout: Layout, blocks: Blocks, regions: Sequence[Region]) -> tuple[Piece, ...]:
    """Returns one layer's piece in each shard of its launch, from its block there."""
    shape = layout.mesh.shape[1:]

    def listed(amounts: ArrayLike) -> list[float]:
        found: list[float] = np.broadcast_to(amounts, shape).ravel().tolist()
        return found

    is_expanded = [shard.storage is Storage.EXPANDED for shard in layout.shards]
    forms = {expanded: blocks.expanded() if expanded else blocks for expanded in set(is_expanded)}
    tallies = {
        expanded: [{f: listed(n) for f, n in tally.items()} for tally in form.tallies[:2]]
        for expanded, form in forms.items()
    }
    sizes = zip(listed(blocks.rows), listed(blocks.cols), strict=True)
    pieces = []
    for number, ((rows, cols), (height, width)) in enumerate(zip(regions, sizes, strict=True)):
        tiles, nonzeros = (
            {format: amounts[number] for format, amounts in tally.items() if amounts[number]}
            for tally in tallies[is_expanded[number]]
        )
        pieces.append(Piece(rows, cols, (int(height), int(width)), tiles, nonzeros))
    return tuple(pieces)


def shard_pieces(layout: Layout) -> tuple[Piece, ...]:
    """Returns the pieces of a layer that has a launch to itself, which are its shards."""
    return tuple(
        Piece((s.rows,), s.cols, s.shape, _present(s.tiles), _present(s.nonzeros))
        for s in layout.shards
    )


def _present(tally: Mapping[Format, float]) -> dict[Format, float]:
    return {format: amount for format, amount in tally.items() if amount}


def by_pe(layout: Layout, by_block: Floats) -> Floats:
    """Turns amounts of [..., tp_rows, tp_cols] into those on each PE of the layout's period."""
    _, rows, cols = zip(*layout.mesh.coordinates, strict=True)
    by_shard = by_block[..., rows, cols]
    if layout.period == layout.mesh.size:
        return by_shard
    found = np.zeros((*by_block.shape[:-2], layout.period))
    for offset in layout.copy_offsets(layout.period):
        found[..., layout.pes + offset] = by_shard
    return found
