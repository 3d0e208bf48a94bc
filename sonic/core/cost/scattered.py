"""The time of scattered entries, on each of the kernels that gather rows of `x` for them.

The planner knows how many entries there are and how many tiles hold them. It takes all rows to be
about as long. The constants were fitted on an H200, and a CPU's on one core of an EPYC.
"""

from typing import NamedTuple

import numpy as np

from sonic.core.census import Flags, Floats, Ints
from sonic.core.cost import cublas
from sonic.core.cost.memory import copy_seconds, roofline_seconds
from sonic.core.cost.paths import PATHS
from sonic.core.cost.sm import overlapped
from sonic.core.cost.tuned import clock_hz
from sonic.core.device import Device, compute_capability
from sonic.core.matmul import SCATTER_ROW_BYTES, Matmul
from sonic.core.precision import Precision
from sonic.core.tiles import TILE, Format, Numbers

SLOTS = 32
"""A program of the SpMM kernel walks along so many rows, or parts of rows, at once."""
WINDOW = 1024
"""A program of the SpMV kernel takes so many entries."""
SLICE_ROWS = 16
SLICE_TOKENS = 64
"""A warp of the kernel for 16-bit entries at a wide batch takes so many rows and tokens."""
LONGEST_SLICE = 4096
"""The sliced kernel adds a row up in order, and so takes none with more entries than this."""
CPU_PANEL = 32
"""A CPU takes so many tokens through all the entries at a time."""

_PROGRAMS_TO_FILL_A_GPU = 4096
_SHALLOWEST = 4
_USUAL = 16
_DEEPEST = 64
"""These are the fewest, the usual and the most entries that a slot is meant to take."""
_SPARE_SLOTS = 1.4
"""The factor by which a row's slots grow, as their number is rounded up to a power of two."""
_WIDEST_BATCH_TILE = 32
_INDEX_BYTES = 4
_SECTOR_BYTES = 32

_VECTOR_ENTRY_CLOCKS = 0.58
"""The time to load an entry, gather from L1 and take part in the scan."""
_VECTOR_MISS_CLOCKS = 1.9
"""The time between an SM's requests to L2, however little each asks for."""
_ENTRY_CLOCKS = 0.58
_ENTRY_BYTE_CLOCKS = 0.0121
"""The time of an entry in the SpMM kernel, and what each byte of the sums that it adds to adds."""
_SLOT_CLOCKS = 0.87
_SLOT_BYTE_CLOCKS = 0.027
"""The time to start and finish a slot, and what each byte of its sums adds."""
_MISS_CLOCKS = 1.1
_MISS_BYTE_CLOCKS = 0.0196
"""The time that an entry loses if its row of `x` is not in L1, and what each byte of it adds."""
_MISSES_IN_A_TILE = 1.08
"""Of the entries that one program has in a tile, so many find none of their `x` in L1."""
_SLICE_STEP_CLOCKS = 33
_LONE_STEP_CLOCKS = 580
"""The time of a slice's step on a full SM, and the least time between a warp's steps."""
_SLICE_CLOCKS = 170
"""The time to start a slice and to store its sums."""
_PACK_CLOCKS = 0.25
"""The time to pack an entry for the sliced kernel."""
_L1_BYTES = 52e3
_L2_BYTES = 17e6
"""The parts of `x` that stay in each cache while the entries stream through it."""
_STAGING_BANDWIDTH_SHARE = 0.73
_STAGING_LAUNCH_SHARE = 0.49
"""The share of the launch latency that the copy which stages `x` adds."""
_LIBRARY_ENTRY_BYTES = 16
"""What a scattered entry costs PyTorch besides its row of `x`, counted as traffic."""
_CPU_ENTRY_BYTES = 10
_CPU_ROW_BYTES = 150
"""What an entry and a row cost a CPU in each panel, counted as traffic. A row ends a loop."""
_CPU_FLOPS_SHARE = 0.66
_CPU_CACHE_BYTES = 2e6
"""The part of a panel of `x` that stays near a core."""
_CPU_LINE_BYTES = 64


class Spread(NamedTuple):
    """Says how many scattered entries a weight has, and over how much of it. None is zero."""

    entries: Numbers
    tiles: Numbers
    rows: Numbers
    cols: Numbers

    @property
    def slots(self) -> Numbers:
        """The slots that the SpMM kernel gives them."""
        wanted = _SPARE_SLOTS * self.entries / slot_depth(self.entries, self.rows)
        return np.maximum(self.rows, wanted)

    def misses(self, share: Numbers, row_bytes: Numbers) -> Numbers:
        """Returns the entries whose `x` is not in L1, if a program takes this share of the rows."""
        neighbours = self.entries / self.tiles * np.minimum(share * self.rows / TILE, 1)
        is_first = np.minimum(_MISSES_IN_A_TILE / neighbours, 1)
        return self.entries * is_first * np.maximum(1 - _L1_BYTES / (self.cols * row_bytes), 0)


def slot_depth(entries: Numbers, rows: Numbers) -> Numbers:
    """Returns the entries that each slot of the SpMM kernel is meant to take.

    A small product lasts as long as its busiest slot. A large one gains from fewer sums between
    slots, until short rows wait for long ones.
    """
    plenty = entries / (SLOTS * _PROGRAMS_TO_FILL_A_GPU)
    return np.clip(np.minimum(plenty, np.maximum(_USUAL, entries / rows)), _SHALLOWEST, _DEEPEST)


def slot_batch_tile(batch: Numbers, itemsize: float) -> Numbers:
    """Returns the tokens that a program of the SpMM kernel takes, which fill at least 16 bytes."""
    covering: Numbers = 2 ** np.ceil(np.log2(np.maximum(batch, 1)))
    return np.clip(covering, 16 / itemsize, _WIDEST_BATCH_TILE)


def slot_clocks(spread: Spread, batch: Numbers, precision: Precision) -> Numbers:
    """Returns one SM's time for the SpMM kernel."""
    batch_tile = slot_batch_tile(batch, precision.activation.nbytes)
    row_bytes = batch_tile * precision.activation.nbytes
    sum_bytes = batch_tile * precision.accumulator.nbytes
    misses = spread.misses(SLOTS / spread.slots, row_bytes)
    clocks = spread.entries * (_ENTRY_CLOCKS + _ENTRY_BYTE_CLOCKS * sum_bytes)
    clocks = clocks + spread.slots * (_SLOT_CLOCKS + _SLOT_BYTE_CLOCKS * sum_bytes)
    clocks = clocks + misses * (_MISS_CLOCKS + _MISS_BYTE_CLOCKS * row_bytes)
    return np.ceil(batch / batch_tile) * clocks


def can_slice(cols: Numbers, precision: Precision, architecture: str | None) -> Flags:
    """Tells whether the sliced kernel takes such a weight. A word has its value and its column."""
    is_offered = precision.uses_tensor_cores and compute_capability(architecture) >= 80
    flags: Flags = np.logical_and(is_offered, cols < 1 << 16)
    return flags


def slice_steps(lengths: Ints) -> Ints:
    """Returns the length of the longest row in each slice."""
    steps: Ints = np.maximum.reduceat(lengths, np.arange(0, len(lengths), SLICE_ROWS))
    return steps


def sliced_warps(slices: Numbers, passes: Numbers, sm_count: int) -> tuple[Numbers, Numbers]:
    """Returns the warps in a program of the sliced kernel, and those of the busiest SM in all.

    A large program finds more of `x` in L1, and small ones are dealt out more evenly.
    """
    large, small = (n * np.ceil(np.ceil(slices / n) * passes / sm_count) for n in (32, 8))
    return np.where(large <= small, 32, 8), np.minimum(large, small)


def sliced_clocks(
    slices: Numbers, mean_steps: Numbers, most_steps: Numbers, batch: Numbers, sm_count: int
) -> Numbers:
    """Returns the time of the sliced kernel and of packing its entries, on all the SMs together."""
    _, warps = sliced_warps(slices, np.ceil(batch / SLICE_TOKENS), sm_count)
    busy = overlapped(warps * mean_steps * _SLICE_STEP_CLOCKS, most_steps * _LONE_STEP_CLOCKS)
    packing = slices * SLICE_ROWS * mean_steps * _PACK_CLOCKS
    clocks: Numbers = (busy + warps * _SLICE_CLOCKS) * sm_count + packing
    return clocks


def scattered_seconds(matmul: Matmul, device: Device, base_bytes: Floats) -> Floats:
    """Returns the time of all the launches, which also move `base_bytes` of other tiles' sums."""
    blocks, tokens, precision = matmul.blocks, matmul.tokens, matmul.precision
    dtype = precision.activation
    entries = blocks.nonzeros[Format.SCATTERED]
    counts = (entries, blocks.tiles.get(Format.SCATTERED, entries), blocks.rows, blocks.cols)
    spread = Spread(*(np.maximum(count, 1.0) for count in counts))
    is_vector = tokens <= 1
    batch_tile = np.where(is_vector, 1, slot_batch_tile(tokens, dtype.nbytes))

    # A tile's entries find each other's rows of `x` in L2, and so may other tiles'.
    row_bytes = batch_tile * dtype.nbytes
    missed = np.maximum(1 - _L2_BYTES / (spread.cols * row_bytes), 0)
    reads = np.minimum(entries, spread.tiles * TILE / 2)
    reread_bytes = missed * reads * np.maximum(row_bytes, _SECTOR_BYTES)
    table_bytes = np.where(is_vector, _INDEX_BYTES * spread.rows, SCATTER_ROW_BYTES * spread.slots)
    weight_bytes = entries * (_INDEX_BYTES + precision.weight.nbytes) + table_bytes
    activation_bytes = matmul.x_bytes + matmul.y_bytes + base_bytes

    if device.is_known_gpu:
        clocks = _gather_clocks(spread, tokens, precision, device)
        gather_s = clocks / (device.sm_count * clock_hz(device, precision))
        staging_s = 2 * matmul.x_bytes / (_STAGING_BANDWIDTH_SHARE * device.bytes_per_s)
        staging_s = staging_s + _STAGING_LAUNCH_SHARE * device.launch_s
    elif device.kind == "cpu":
        gather_s = _cpu_gather_seconds(spread, tokens, precision, device)
        staging_s = copy_seconds(tokens * (blocks.cols + blocks.rows), dtype, device)
    else:
        gather_s = entries * (_LIBRARY_ENTRY_BYTES + tokens * dtype.nbytes) / device.bytes_per_s
        staging_s = copy_seconds(tokens * blocks.cols, dtype, device)
    roofline_s = roofline_seconds(
        np.maximum(gather_s, 2 * entries * tokens / device.dense_flops[dtype]),
        (weight_bytes + reread_bytes) * np.ceil(tokens / batch_tile) + activation_bytes,
        weight_bytes + activation_bytes,
        device.stores(dtype),
        PATHS["dense"].bandwidth_share,
        cublas.SHARPNESS,
    )
    return device.launch_s + roofline_s + np.where(is_vector, 0.0, staging_s)


def _cpu_gather_seconds(
    spread: Spread, batch: Floats, precision: Precision, device: Device
) -> Floats:
    """Returns the time of taking each panel of tokens through all the entries."""
    row_bytes = np.minimum(batch, CPU_PANEL) * precision.accumulator.nbytes
    missed = np.maximum(1 - _CPU_CACHE_BYTES / (spread.cols * row_bytes), 0)
    entry_bytes = _CPU_ENTRY_BYTES + missed * np.maximum(row_bytes, _CPU_LINE_BYTES)
    panel_bytes = spread.entries * entry_bytes + spread.rows * _CPU_ROW_BYTES
    rate = _CPU_FLOPS_SHARE * device.dense_flops[precision.activation]
    moving_s: Floats = np.ceil(batch / CPU_PANEL) * panel_bytes / device.bytes_per_s
    return moving_s + 2 * spread.entries * batch / rate


def _gather_clocks(spread: Spread, batch: Floats, precision: Precision, device: Device) -> Floats:
    """Returns the time on all the SMs together, with the kernel that a layer would choose."""
    misses = spread.misses(WINDOW / spread.entries, precision.activation.nbytes)
    vector = np.maximum(spread.entries * _VECTOR_ENTRY_CLOCKS, misses * _VECTOR_MISS_CLOCKS)
    slots = slot_clocks(spread, batch, precision)
    # The longest of 16 rows, and of thousands, are so many standard deviations over the mean.
    mean = spread.entries / spread.rows
    steps, most = (mean + n * np.sqrt(mean) for n in (1.77, 3.5))
    sliced = sliced_clocks(np.ceil(spread.rows / SLICE_ROWS), steps, most, batch, device.sm_count)
    is_offered = can_slice(spread.cols, precision, device.architecture) & (most <= LONGEST_SLICE)
    return np.where(batch <= 1, vector, np.where(is_offered, np.minimum(sliced, slots), slots))
