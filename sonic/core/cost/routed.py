"""The SM clocks of Sonic's tuned grouped kernel, which launch choice and the planner both read.

The host never sees the routing, so a launch is priced for the counts that a load is expected to
give its experts. A unit is one band of an expert's rows for one batch tile. Its steps are priced as
those of the single matmul are. The constants were fitted on an H100 and an H200.
"""

from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from sonic.core.census import Blocks, Floats
from sonic.core.cost import sm
from sonic.core.cost.paths import TUNED, TunedCost
from sonic.core.cost.routing import ExpertLoad
from sonic.core.cost.tuned import main_loop
from sonic.core.matmul import Matmul
from sonic.core.precision import Precision
from sonic.core.tiles import TILE, Numbers

SORTED_IN_KERNEL = 2048
"""Each program sorts up to so many slots for itself. More are sorted by launches of their own."""

_START_CLOCKS = 3900.0
"""The time to read the routing, list a program's units, and get the first tile from memory."""
_SLOT_CLOCKS = 2.5
"""What each slot adds to `_START_CLOCKS`, if the program sorts them."""
_SORT_CLOCKS = 15000.0
"""The time of the two launches that sort more slots than `SORTED_IN_KERNEL`."""
_STREAM_BYTES_PER_CLOCK = 30.0
"""What one SM's stages can draw from memory in a clock, given its latency."""
_GATHER_SLOWDOWN = 1.27
"""The time of a step whose `x` is gathered, over that of one whose `x` comes by TMA."""
_WIDENED_SLOWDOWN = 1.45
"""The slowdown of a quantised tile's step, whose widening competes with the gather to issue."""
_WIDENED_SLOWDOWN_PER_TOKEN = 0.002
"""What each token of the instructions' width adds to `_WIDENED_SLOWDOWN`."""
_MOST_PIECES = max(sm.STREAM_K_PIECES)
_SCORES = np.array([NormalDist().inv_cdf((n + 0.5) / 16) for n in range(16)])
"""These standard scores stand for equal shares of the experts that get a token."""


class RoutedShape(NamedTuple):
    """One way in which a grouped kernel can divide a product into units."""

    batch_tile: int
    band: int
    narrower: tuple[int, ...] = ()
    """Tensor cores also take these numbers of tokens, widest first, where a tile has no more."""


def routed_shapes(kernel: TunedCost, precision: Precision) -> tuple[RoutedShape, ...]:
    """Lists the shapes in which a path's grouped kernel is compiled."""
    is_quantised = precision.scales is not None
    if kernel is TUNED["ampere"]:
        return tuple(RoutedShape(tile, 1) for tile in (8, 16, 32, 64)[not is_quantised :])
    widest = RoutedShape(128, 2, (96, 64))
    if not is_quantised:
        return RoutedShape(16, 1), RoutedShape(32, 1), RoutedShape(64, 2), widest
    narrow = (RoutedShape(tile, band) for tile, band in ((8, 1), (8, 2), (16, 2), (32, 2)))
    return *narrow, RoutedShape(64, 2, (48,)), widest


class Units(NamedTuple):
    """The units of a launch. Each array has an axis for the shapes, and then those of the load."""

    number: Floats
    steps: Floats
    """The clocks of a unit's main loop."""
    columns: Floats
    """The columns of tiles that it walks along."""
    epilogue: sm.Epilogue
    loaded_bytes: Floats
    throttling: Floats


def expected_units(
    expert: Blocks,
    precision: Precision,
    load: ExpertLoad,
    kernel: TunedCost,
    cores: sm.TensorCores,
) -> Units:
    """Counts and prices the units of each of `routed_shapes`. `expert` has one expert's tiles."""
    shapes = routed_shapes(kernel, precision)
    axes = (1,) * np.ndim(load.rows)
    rows, cols = expert.rows.ravel(), expert.cols.ravel()
    matmul = Matmul(expert.mapped(rows, cols, np.ravel), precision)
    batch_tile, band = np.array([one[:2] for one in shapes], float).T.reshape(2, -1, 1, *axes)

    touched = np.maximum(load.touched, 1)
    mean = np.maximum(load.rows / touched, 1)
    counts = np.maximum(np.rint(mean + _SCORES.reshape(-1, *axes) * np.sqrt(mean - 1)), 1)
    tiles = np.ceil(counts / batch_tile)
    tokens = np.ceil(counts / tiles)
    width = np.broadcast_to(batch_tile, tokens.shape).copy()
    for own_width, own_tokens, shape in zip(width, tokens, shapes, strict=True):
        for narrower in shape.narrower:
            own_width[own_tokens <= narrower] = narrower

    steps, throttling, loaded_bytes = main_loop(matmul, kernel, width, band, np.ones(1), cores)
    widened = _WIDENED_SLOWDOWN + _WIDENED_SLOWDOWN_PER_TOKEN * width
    slowdown = _GATHER_SLOWDOWN if precision.scales is None else widened
    if kernel.step_slowdown > 1:
        # Its warps copy `x` in the same way for a single matmul.
        slowdown = kernel.step_slowdown
    down = np.maximum(np.ceil(rows / TILE), 1)
    weight_bytes = band * matmul.tile_bytes / down
    steps = np.maximum(steps * slowdown, weight_bytes / _STREAM_BYTES_PER_CLOCK / tiles)
    columns = np.maximum(sum(expert.tiles.values(), np.zeros(1)).item() / down, 1)
    idle_bytes = columns * sm.x_tile_bytes(width - tokens, precision)

    def mean_of(amounts: Numbers) -> Floats:
        return np.asarray((amounts * tiles).sum(1) / tiles.sum(1))

    whole = sm.epilogue_clocks(batch_tile, band, precision)
    store = sm.epilogue_clocks((tokens + batch_tile) / 2, band, precision).store
    return Units(
        number=touched * tiles.mean(1) * np.ceil(down / band[:, 0]),
        steps=mean_of(steps),
        columns=columns,
        epilogue=sm.Epilogue(*map(mean_of, (store, whole.publish, whole.gather))),
        loaded_bytes=mean_of(np.maximum(loaded_bytes - idle_bytes, 0)),
        throttling=mean_of(throttling),
    )


def least_share(units: Units) -> Floats:
    """Returns the least part of a unit that is worth a program, as each piece must be added."""
    best = np.sqrt(units.epilogue.gather / np.maximum(units.steps, 1))
    return np.clip(best, np.maximum(1 / _MOST_PIECES, 1 / units.columns), 1)


def last_wave(units: Units, left: Numbers, programs: Numbers) -> tuple[Floats, Floats]:
    """Prices `left` units that are cut along `in` among the programs.

    Returns the clocks of a program's steps, and those of the fixup, which no load overlaps.
    """
    share = np.maximum(left / programs, least_share(units))
    fixup = units.epilogue.publish + np.ceil(1 / share) * units.epilogue.gather
    return share * units.steps, fixup


def launch_clocks(
    units: Units, slots: Numbers, programs: Numbers, sm_count: int
) -> tuple[Floats, Floats]:
    """Returns the clocks that loads from memory overlap, and those that they do not.

    Each has a new first axis, for a last wave of whole units and for one that is cut.
    """
    waves = np.ceil(units.number / programs) - 1
    before = waves * (units.steps + units.epilogue.store)
    cut, fixup = last_wave(units, units.number - waves * programs, programs)
    l2 = sm.l2_clocks(units.number * units.loaded_bytes, sm_count)
    busy = sm.overlapped(before + np.stack([units.steps, cut]), l2)
    sorting = np.where(slots > SORTED_IN_KERNEL, _SORT_CLOCKS, _SLOT_CLOCKS * slots)
    ends = _START_CLOCKS + sorting + units.epilogue.store
    throttled = units.throttling * units.number / sm_count
    return busy + throttled, np.stack([ends, ends + fixup])
