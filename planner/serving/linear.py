"""Shards a model's linear layers as tensor parallelism does, and prices them for every batch."""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from sonic.core.census import Blocks, Floats, stacked
from sonic.core.cost import cublas
from sonic.core.cost.memory import copy_seconds
from sonic.core.cost.paths import can_round_on
from sonic.core.device import Device
from sonic.core.matmul import Matmul, Storage
from sonic.core.narrow import with_rounding
from sonic.core.precision import Precision
from sonic.core.tiles import Format
from sonic.planner.ir.architecture import Role
from sonic.planner.ir.node import Node, Stage
from sonic.planner.ir.operators import MatmulOperator
from sonic.planner.ir.steps import Span
from sonic.planner.serving.engines import STEP_TOKENS

TOKENS = np.array([1, 2, 4, *(size << shift for shift in range(2, 14) for size in (2, 3))])
"""The batches at which operators are priced. Those in between are interpolated."""


class ShardedLaunch(NamedTuple):
    """Describes one product on one PE: the shards of some layers, one below the other."""

    layers: tuple[Node, ...]
    row_parts: tuple[int, ...]
    """Into how many different shards the rows of each layer are cut."""
    col_parts: int


class Kernels(NamedTuple):
    """Says how the storage of each launch is chosen."""

    are_sonics: bool
    """Whether Sonic's kernels multiply dense weights too, and not a library's."""
    is_compact: bool
    """Whether sparse weights take their smallest storage, which leaves more room for requests."""


class PricedLaunch(NamedTuple):
    """Holds the time of a launch at each of `TOKENS`, in the storage that suits it best."""

    seconds: Floats
    weight_bytes: float
    rows: int
    is_block_scaled: bool
    """Whether a library multiplies it, and its scales change along each row."""


def launches(role: Role, stage: Stage, tp: int, kernels: Kernels) -> Iterator[ShardedLaunch]:
    """Yields the products of a stage. Layers that read the same tensor are fused if they can be.

    Sonic keeps an activation order for each layer. Other engines keep one for a fused launch.
    """
    parts = [
        _row_parts(stage, n, tp) if role is Role.COLUMN else 1 for n in range(len(stage.layers))
    ]
    col_parts = tp if role is Role.ROW else 1
    may_fuse = stage.has_one_input if kernels.are_sonics else stage.may_share_launch
    if may_fuse and len({layer.launch_types for layer in stage.layers}) == 1:
        yield ShardedLaunch(stage.layers, tuple(parts), col_parts)
    else:
        for layer, count in zip(stage.layers, parts, strict=True):
            yield ShardedLaunch((layer,), (count,), col_parts)


def _row_parts(stage: Stage, layer: int, tp: int) -> int:
    """Counts the different shards of a layer, which are fewer than `tp` if KV heads are copied."""
    hidden = stage.hidden
    if hidden is None or not hidden.is_attention:
        return tp
    own = hidden.rows(layer, Span(0, -(-hidden.units // tp)))
    rows = sum(span.stop - span.start for span in own)
    return max(round(stage.layers[layer].shape[0] / rows), 1) if rows else tp


def gather_seconds(launch: ShardedLaunch, device: Device) -> Floats | float:
    """Prices the kernel that puts `x` in a launch's activation order, if it has one."""
    if not any(layer.gathers_x for layer in launch.layers):
        return 0.0
    first = launch.layers[0]
    return copy_seconds(TOKENS * (first.shape[1] / launch.col_parts), first.dtype, device)


@lru_cache(maxsize=4096)
def price(launch: ShardedLaunch, device: Device, kernels: Kernels) -> PricedLaunch:
    """Prices a launch. An engine without Sonic's kernels gives dense weights to a library."""
    first = launch.layers[0]
    pieces = zip(launch.layers, launch.row_parts, strict=True)
    blocks = _stack([_fullest_shard(layer, parts, launch.col_parts) for layer, parts in pieces])
    shape = blocks.rows.item(), blocks.cols.item()
    operator = MatmulOperator(shape, first.dtype, None, first.narrow, first.activations)
    dense_tiles = blocks.tiles.get(Format.DENSE, np.zeros(1)).item()
    is_sparse = dense_tiles < 0.999 * blocks.filled().tiles[Format.DENSE].item()

    def kept_as(storage: Storage) -> PricedLaunch:
        if first.narrow and storage.is_dense:
            precision = rounded_on(first, device) or first.precision
            seconds = cublas.quantised_seconds(Matmul(blocks, precision, storage, TOKENS), device)
        else:
            seconds = operator.seconds(blocks, storage, TOKENS, device)
        is_block_scaled = storage.is_dense and bool(first.narrow and first.narrow.scales.cols)
        nbytes = operator.weight_bytes(blocks, storage, device).item()
        return PricedLaunch(seconds, nbytes, shape[0], is_block_scaled)

    if first.narrow is None:
        storages = [Storage.DENSE, Storage.PADDED, *[Storage.MOSAIC] * is_sparse]
    elif kernels.are_sonics:
        storages = [Storage.MOSAIC]
    else:
        storages = [Storage.DENSE, *[Storage.MOSAIC] * is_sparse]
    if is_sparse and kernels.is_compact:
        return min(map(kept_as, storages), key=lambda one: one.weight_bytes)
    # One storage serves decode and prefill, so each size of batch counts alike.
    in_use = TOKENS <= STEP_TOKENS
    return min(map(kept_as, storages), key=lambda one: np.log(one.seconds[in_use]).sum())


def rounded_on(layer: Node, device: Device) -> Precision | None:
    """Returns a layer's precision with `x` rounded, as a library does wherever it may and can."""
    can_round = layer.activations is not None and layer.activations in device.dense_flops
    return with_rounding(layer.precision, layer.activations) if can_round else None


def rounds_x(layer: Node, device: Device, kernels: Kernels) -> bool:
    """Tells whether a layer rounds `x` in a wide batch. Sonic's kernels can on fewer PEs."""
    precision = rounded_on(layer, device)
    return precision is not None and (not kernels.are_sonics or can_round_on(device, precision))


def _fullest_shard(layer: Node, row_parts: int, col_parts: int) -> Blocks:
    """Returns the shard with the most bytes, for which the others wait."""
    row_cuts, col_cuts = (
        np.unique(np.arange(parts + 1) * length // parts)
        for parts, length in zip((row_parts, col_parts), layer.shape, strict=True)
    )
    shards = layer.census.blocks(row_cuts, col_cuts)
    grid = np.broadcast(shards.rows, shards.cols).shape
    sizes = Matmul(shards, layer.precision).weight_bytes + 1e-6 * shards.rows * shards.cols
    fullest = int(np.argmax(np.broadcast_to(sizes, grid)))

    def pick(values: np.ndarray) -> np.ndarray:
        return np.broadcast_to(values, grid).ravel()[fullest : fullest + 1]

    return shards.mapped(pick(shards.rows), pick(shards.cols), pick)


def _stack(shards: Sequence[Blocks]) -> Blocks:
    rows = np.sum([shard.rows for shard in shards], axis=0)
    tallies = zip(*(shard.tallies for shard in shards), strict=True)
    counts = (stacked(one, lambda parts: sum(parts, np.zeros(1))) for one in tallies)
    return Blocks(rows, shards[0].cols, *counts)
