"""The cost of memory traffic, which is the only part of a kernel that scales with bandwidth."""

import numpy as np

from sonic.core.alignment import is_irregular, padded_size
from sonic.core.census import Floats, Ints
from sonic.core.device import Device, Store
from sonic.core.dtypes import DType
from sonic.core.matmul import Matmul

_TRANSPOSE_BANDWIDTH_SHARE = 0.3
"""The share of the bandwidth that a transposing or permuting copy reaches."""
_PAD_BANDWIDTH_SHARE = 0.86
"""The share of the bandwidth that the kernel which pads or strips rows reaches."""
_PAD_LAUNCH_SHARE = 0.5
"""The share of the launch latency that the kernel which pads or strips rows does not hide."""
ROUND_BANDWIDTH_SHARE = 0.75
"""The share of the bandwidth that the kernel which rounds `x` reaches."""
ROUND_LAUNCH_SHARE = 0.55
"""The share of the launch latency that the kernel which rounds `x` does not hide."""


def roofline_seconds(
    compute_s: Floats,
    moved_bytes: Floats,
    held_bytes: Floats,
    stores: tuple[Store, ...],
    bandwidth_share: float,
    sharpness: Floats | float = 1.0,
) -> Floats:
    """Returns the time of a kernel whose data lie in the best store that can hold them.

    It is the longer of computing and moving, and somewhat more where the two are close and
    interfere. The higher the `sharpness`, the less they do.
    """
    best_s = np.array(np.inf)
    for store in stores:
        memory_s = moved_bytes / (store.bytes_per_s * bandwidth_share)
        bound_s = (compute_s**sharpness + memory_s**sharpness) ** (1 / sharpness)
        # What overflows even the largest store is priced as if it fitted, and refused later.
        fits = (store is stores[0]) | (held_bytes <= store.capacity_bytes)
        best_s = np.where(fits, np.minimum(best_s, store.latency_s + bound_s), best_s)
    return best_s


def copy_seconds(elements: Floats | int, dtype: DType, device: Device) -> Floats:
    """Returns the time of a copy that transposes or permutes."""
    moved_bytes = 2.0 * np.asarray(elements, dtype=np.float64) * dtype.nbytes
    return device.launch_s + moved_bytes / (_TRANSPOSE_BANDWIDTH_SHARE * device.bytes_per_s)


def rounding_seconds(matmul: Matmul, device: Device) -> Floats:
    """Returns the time of the launch that reads `x`, and writes it rounded with its scales."""
    precision = matmul.precision
    token_bytes = matmul.blocks.cols * precision.operand.nbytes + precision.accumulator.nbytes
    moved_bytes = matmul.x_bytes + matmul.tokens * token_bytes
    moving_s = moved_bytes / (ROUND_BANDWIDTH_SHARE * device.bytes_per_s)
    return ROUND_LAUNCH_SHARE * device.launch_s + moving_s


def repadding_seconds(tokens: Floats, width: Ints, dtype: DType, device: Device) -> Floats:
    """Returns the time to pad the rows of `x` or strip those of `y`: none for a regular `width`."""
    moved_bytes = tokens * (width + padded_size(width)) * dtype.nbytes
    moving_s = moved_bytes / (_PAD_BANDWIDTH_SHARE * device.bytes_per_s)
    return np.where(is_irregular(width), _PAD_LAUNCH_SHARE * device.launch_s + moving_s, 0.0)
