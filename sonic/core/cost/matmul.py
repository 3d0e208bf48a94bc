"""The time of a matmul on one PE: a launch, and a roofline over its SM clocks and its bytes.

Every function takes a descriptor that may stand for many shards, and returns a time for each.
"""

from dataclasses import replace
from functools import lru_cache

import numpy as np

from sonic.core.alignment import LEAST_GAIN_S, has_cliffs, is_irregular
from sonic.core.census import Blocks, Floats, Ints
from sonic.core.cost import cublas, sm
from sonic.core.cost.blocks import block_seconds, multiplies_in_fp64
from sonic.core.cost.expansion import or_expanded
from sonic.core.cost.memory import (
    copy_seconds,
    repadding_seconds,
    roofline_seconds,
    rounding_seconds,
)
from sonic.core.cost.paths import PATHS, PathCost, can_round_on, priced_path, two_four_path
from sonic.core.cost.scattered import scattered_seconds
from sonic.core.cost.tuned import layout_bytes, tuned_seconds
from sonic.core.device import Device, Store
from sonic.core.dtypes import DType
from sonic.core.errors import SonicError
from sonic.core.matmul import Matmul, Storage
from sonic.core.operations import Operation
from sonic.core.precision import FP32_RUN, Precision
from sonic.core.tiles import Format

_MOST_CACHED_PRODUCTS = 256
_SHARPNESS = 3.1
"""The sharpness of the roofline's corner for a mosaic's tiles."""
_BITMAP_SHARPNESS = 6.0
"""The corner is sharper for a tuned kernel's bitmaps, whose warpgroups hide each other's waits."""
_ACTIVATION_TRAFFIC = 2.5
"""The bytes of the weight that take as long to move as one byte of `x` or `y`."""
_SCALAR_STORE_BYTES = 6.2
"""The traffic that an output adds if the rows of `y` are not aligned for vector stores."""

_TWO_LAUNCHES_HOST_S = 25e-6
"""What the host takes for an eager call with a copy and a product. `nn.Linear` takes 16 µs."""

_NONE = np.zeros(1)


def kernel_seconds(matmul: Matmul, device: Device) -> Floats:
    """Returns the time of each product, with its operands in the best store that holds them."""
    if matmul.count > _MOST_CACHED_PRODUCTS:
        return _kernel_seconds(matmul, device)
    return _cached_seconds(matmul, device).copy()


def _kernel_seconds(matmul: Matmul, device: Device) -> Floats:
    blocks, tokens, precision = matmul.blocks, matmul.tokens, matmul.precision
    check_rate(device, precision.activation)
    if precision.scales is not None:
        seconds = _quantised_seconds(matmul, device)
    elif matmul.storage is Storage.PADDED:
        seconds = cublas.padded_seconds(matmul, device)
    elif matmul.storage is Storage.DENSE:
        seconds = _dense_seconds(matmul, device)
    else:
        seconds = _tiles_seconds(matmul, device)
        if Format.SCATTERED in blocks.nonzeros:
            seconds = _with_scattered_entries(seconds, matmul, device)
    if matmul.storage is Storage.REORDERED:
        seconds = seconds + copy_seconds(tokens * blocks.cols, precision.activation, device)
        seconds = seconds + copy_seconds(tokens * blocks.rows, precision.output, device)
    return np.where((tokens > 0) & (blocks.rows > 0), seconds, 0.0)


_cached_seconds = lru_cache(maxsize=4096)(_kernel_seconds)
"""A sweep asks about the same shards at every point."""


def at_worst(
    predicted_s: Floats | float, batch: int, dtype: DType, storage: Storage = Storage.MOSAIC
) -> Floats:
    """Returns the time to assume for a storage, so that choosing it over cuBLAS loses nothing.

    Both predictions err, most of all for a short product at a wide batch.
    """
    seconds = np.asarray(predicted_s, dtype=np.float64)
    if storage is Storage.PADDED:
        return 1.05 * seconds + LEAST_GAIN_S
    # Dense fp32 runs on Sonic's kernel or in several launches, and has no faster rival to fear.
    if batch <= 32 or dtype is DType.FP32:
        return 1.05 * seconds
    return 1.03 * seconds + np.minimum(0.09 * seconds, 20e-6) + 2.5e-6


def host_bound_seconds(matmul: Matmul, device: Device) -> Floats:
    """Returns the host's time for each product that takes more launches than cuBLAS, and else 0.

    Where cuBLAS is quicker than that, the product gains only in a CUDA graph, and loses otherwise.
    """
    blocks, storage = matmul.blocks, matmul.storage
    if storage is Storage.DENSE or not has_cliffs(device, matmul.precision):
        return _NONE
    has_more = is_irregular(blocks.cols) | (storage is Storage.REORDERED)
    if storage is Storage.PADDED:
        has_more = has_more | is_irregular(blocks.rows) & (matmul.tokens > 1)
    elif Format.SCATTERED in blocks.nonzeros:
        has_more = has_more | (blocks.nonzeros[Format.SCATTERED] > 0) & (matmul.tokens > 1)
    return np.where(has_more, _TWO_LAUNCHES_HOST_S, 0.0)


def kept_bytes(matmul: Matmul, device: Device) -> Floats:
    """Returns the memory of each weight on this PE, in the layout of its best code path."""
    return matmul.weight_bytes + layout_bytes(matmul, priced_path(device, matmul.precision).tuned)


def elementwise_seconds(elements: Ints, op: Operation, dtype: DType, device: Device) -> Floats:
    """Returns the time to read the inputs and write the result, which hides the arithmetic."""
    check_rate(device, dtype)
    moved = elements.astype(np.float64) * (op.inputs + 1) * dtype.nbytes
    share = PATHS["dense"].bandwidth_share
    roofline_s = roofline_seconds(_NONE, moved, moved, device.stores(dtype), share)
    return np.where(elements > 0, device.launch_s + roofline_s, 0.0)


def missing_rate(device: Device, dtype: DType, other_remedy: str = "") -> SonicError:
    """Returns the error for a PE that cannot compute in `dtype`."""
    return SonicError(
        f"{device.name} has no rate for {dtype}. Add one to the PE, or use one of "
        f"{', '.join(device.dtypes)}{other_remedy}."
    )


def check_rate(device: Device, dtype: DType) -> None:
    """Refuses a PE that cannot compute in `dtype`."""
    if dtype not in device.dense_flops:
        raise missing_rate(device, dtype)


def _dense_seconds(matmul: Matmul, device: Device) -> Floats:
    """Prices cuBLAS, or for rows of fp32 that are too long for one run, what sums them instead."""
    seconds = cublas.dense_seconds(matmul, device)
    if not (device.is_known_gpu and matmul.precision.activation is DType.FP32):
        return seconds
    runs = np.ceil(matmul.blocks.cols / FP32_RUN)
    if multiplies_in_fp64(device):
        long_s = block_seconds(replace(matmul, blocks=matmul.blocks.filled()), device)
    else:
        # Each run's sums are written, and read again by the launch that adds them.
        long_s = seconds + device.launch_s + 2 * runs * matmul.y_bytes / device.bytes_per_s
    return np.where(runs > 1, long_s, seconds)


def _quantised_seconds(matmul: Matmul, device: Device) -> Floats:
    """Prices a mosaic, or in dense storage the better of Sonic's dense tiles and a library's GEMM.

    A kernel that cannot round `x` on this PE leaves it as it is.
    """
    precision = matmul.precision
    widened = replace(matmul, precision=replace(precision, rounded=None))
    if matmul.storage.is_dense:
        tiles = replace(matmul, blocks=matmul.blocks.filled(), storage=Storage.MOSAIC)
        seconds = _quantised_seconds(tiles, device)
        if device.kind != "gpu":
            return seconds
        library = matmul if precision.rounded in device.dense_flops else widened
        return np.minimum(seconds, cublas.quantised_seconds(library, device))
    own = matmul if can_round_on(device, precision) else widened
    if device.is_design and precision.activation not in device.two_four_flops:
        # Nothing says that its kernel can read 2:4 tiles.
        tiles_in_all = sum(own.blocks.tiles.values(), _NONE)
        dense = Blocks(own.blocks.rows, own.blocks.cols, {Format.DENSE: tiles_in_all})
        own = replace(own, blocks=dense)
    seconds = _path_seconds(own, device, two_four_path(device, own.precision))
    if own.precision.rounded:
        return seconds + rounding_seconds(own, device)
    return or_expanded(seconds, own, device)


def _tiles_seconds(matmul: Matmul, device: Device) -> Floats:
    """Prices all but the scattered entries, on the code path that each shard would take."""
    if device.is_known_gpu and not matmul.precision.uses_tensor_cores:
        return block_seconds(matmul, device)
    general = priced_path(device, matmul.precision)
    without_bitmaps = two_four_path(device, matmul.precision)
    seconds = _path_seconds(matmul, device, without_bitmaps)
    bitmaps = matmul.blocks.tiles.get(Format.BITMAP)
    if general is not without_bitmaps and bitmaps is not None:
        seconds = np.where(bitmaps > 0, _path_seconds(matmul, device, general), seconds)
    return or_expanded(seconds, matmul, device)


def _path_seconds(matmul: Matmul, device: Device, path: PathCost) -> Floats:
    tiles, precision = matmul.blocks.tiles, matmul.precision
    two_four = tiles.get(Format.TWO_FOUR, _NONE)
    bitmaps = tiles.get(Format.BITMAP, _NONE)
    others = tiles.get(Format.DENSE, _NONE) + bitmaps
    weight_bytes = matmul.tile_bytes + layout_bytes(matmul, path.tuned)
    if path.tuned is not None:
        compute_s = tuned_seconds(matmul, device, path.tuned)
    else:
        compute_s = _untuned_seconds(matmul, two_four + others, device, path)
        # Expanding a bitmap takes as long as moving a dense tile.
        weight_bytes = weight_bytes + bitmaps * Format.DENSE.tile_bytes(precision.weight)
    x_bytes = matmul.x_bytes * (precision.operand.nbytes / precision.activation.nbytes)
    activation_bytes = x_bytes + matmul.y_bytes
    held = weight_bytes + activation_bytes
    if path.tuned is None and precision.scales is not None:
        # Such a path is limited by its work on each value, and gains nothing from narrow ones.
        weight_bytes = replace(matmul, precision=Precision.of(precision.activation)).tile_bytes
        if path is PATHS["torch"]:
            # It expands each 2:4 tile in memory, so such a tile saves nothing either.
            weight_bytes = (two_four + others) * Format.DENSE.tile_bytes(precision.activation)
    moved = weight_bytes + _ACTIVATION_TRAFFIC * activation_bytes

    sharpness = np.where(
        (2 * bitmaps > two_four + others) & path.is_sparse, _BITMAP_SHARPNESS, _SHARPNESS
    )

    def through(stores: tuple[Store, ...]) -> Floats:
        return roofline_seconds(compute_s, moved, held, stores, path.bandwidth_share, sharpness)

    stores = device.stores(precision.operand)
    two_four_stores = device.stores(precision.operand, two_four=path.is_sparse)
    seconds = through(stores)
    if two_four_stores != stores:
        # The 2:4 units have a way of their own to memory, and a mixed shard needs both ways.
        needs_two_four = (two_four > 0) | (others == 0)
        seconds = np.maximum((others > 0) * seconds, needs_two_four * through(two_four_stores))
    if path.tuned is not None and has_cliffs(device, precision):
        seconds = seconds + _irregular_seconds(matmul, device)
    return device.launch_s * path.launch_share + path.start_s + seconds


def _irregular_seconds(matmul: Matmul, device: Device) -> Floats:
    """Prices what an irregular shape adds to a tuned kernel: padding `x`, and scalar stores."""
    rows, cols, tokens = matmul.blocks.rows, matmul.blocks.cols, matmul.tokens
    padding_s = repadding_seconds(tokens, cols, matmul.precision.activation, device)
    storing_s: Floats = _SCALAR_STORE_BYTES * tokens * rows * (rows % 4 > 0) / device.bytes_per_s
    return padding_s + storing_s


def _untuned_seconds(matmul: Matmul, tiles: Floats, device: Device, path: PathCost) -> Floats:
    """Prices the arithmetic of a path that expands every tile and multiplies it in full."""
    rate = device.dense_flops[matmul.precision.activation] * path.flops_share
    if device.kind != "gpu":
        return tiles * sm.tile_flops(matmul.tokens) / rate
    # A program takes 64 rows of the weight and 16 of `x` through all of `in`.
    batch_tiles = np.ceil(matmul.tokens / 16)
    waves = np.maximum(np.ceil(matmul.blocks.rows / 64) * batch_tiles, 1) / device.sm_count
    seconds: Floats = tiles * sm.tile_flops(16 * batch_tiles) / rate * np.ceil(waves) / waves
    return seconds


def _with_scattered_entries(tiles_s: Floats, matmul: Matmul, device: Device) -> Floats:
    """Adds the launches for scattered entries to those of any other tiles."""
    blocks = matmul.blocks
    entries = blocks.nonzeros[Format.SCATTERED]
    has_other_tiles = sum(blocks.tiles.values()) > blocks.tiles.get(Format.SCATTERED, entries)
    # The other tiles' sums are written, and read back to be added.
    sums = has_other_tiles * matmul.tokens * blocks.rows
    seconds = scattered_seconds(matmul, device, 2 * sums * matmul.precision.accumulator.nbytes)
    return np.where(entries > 0, seconds + has_other_tiles * tiles_s, tiles_s)
