"""The cuBLAS cost model: the time of a dense product, on the matrix as it is or padded.

The constants were fitted on an H100. They also stand for the dense library of any other PE.
"""

from typing import NamedTuple

import numpy as np

from sonic.core.alignment import has_cliffs, is_irregular, padded_size, straddles_sectors
from sonic.core.census import Floats, Ints
from sonic.core.cost.memory import repadding_seconds, roofline_seconds, rounding_seconds
from sonic.core.cost.paths import PATHS
from sonic.core.device import Device
from sonic.core.dtypes import DType
from sonic.core.matmul import Matmul
from sonic.core.precision import Precision
from sonic.core.tiles import TILE

SHARPNESS = 7.0
"""The sharpness of the roofline's corner."""
_ACTIVATION_TRAFFIC = 1.28
"""The bytes of the weight that take as long to move as one byte of `x` or `y`."""
_RAMP_PER_STEP = 0.045
"""The launch latencies that each step of 128 columns adds while the pipeline fills."""
MOST_RAMP_STEPS = 31.0
"""The steps after which the pipeline is full."""
_WIDE_RAMP_PER_STEP = 0.3
"""What a type without tensor cores adds to `_RAMP_PER_STEP`."""
_MOST_WIDE_RAMP_STEPS = 4.0
"""The steps after which a type without tensor cores adds no more."""
_EPILOGUE_COLUMNS = 165.0
"""The columns of the weight that take as long to multiply as the epilogue does to run."""
_WAVE_QUANTISATION = 0.27
"""The exponent by which idle SMs in the last wave count: 0 is not at all, and 1 is in full."""
_STRADDLING = 0.05
"""What rows that straddle cache sectors add to any product."""
_STRADDLING_ONE_WAVE = 0.25
"""What rows that straddle cache sectors add besides to a product of a single wave."""
_CPU_WEIGHT_PACKING = 2.2
"""The reads of the weight that a CPU's GEMM could make while it packs it, on the same cores."""
_CPU_X_PACKING = 4.0
"""The reads of `x` that packing it costs. Both are from fp32 products on one core of an EPYC."""
_WIDENING_TRAFFIC = {8: 1.0, 4: 1.35}
"""The factor on a quantised weight's bytes in a kernel that widens it, by its bits.

That for 4 bits is from Humming's int4 kernels on an H200.
"""
_QUANTISED_FLOPS_SHARE = 0.88
"""What a quantised product keeps of its share of the nominal rate. This is cuBLAS's in fp8."""


class _UnalignedKernel(NamedTuple):
    """A kernel that cuBLAS falls back on at an irregular size.

    It loads one element at a time, or two if both sizes are even. Issuing those loads is the
    limit, so its rate goes by the number of SMs.
    """

    sm_flops: float
    epilogue_columns: float
    bandwidth_share: float
    ramp_per_step: float
    early_ramp: float
    """What each of the first two steps adds to `ramp_per_step`."""


_ODD = _UnalignedKernel(
    sm_flops=0.807e12,
    epilogue_columns=41.0,
    bandwidth_share=0.376,
    ramp_per_step=0.039,
    early_ramp=0.85,
)
_EVEN = _UnalignedKernel(
    sm_flops=1.528e12,
    epilogue_columns=100.0,
    bandwidth_share=0.722,
    ramp_per_step=0.053,
    early_ramp=0.46,
)
_UNALIGNED_SHARPNESS = 3.0
_LEAST_UNALIGNED_SHARE = 0.05
"""The share of the nominal rate that those kernels keep on a GPU with few and very large SMs."""
_UNALIGNED_VECTOR_SLOWDOWN = 1.2
"""The factor by which a single row of `x` is slower, since it uses no tensor cores anyway."""


def dense_seconds(matmul: Matmul, device: Device) -> Floats:
    """Returns the time of the product on the matrix as it is."""
    rows, cols = matmul.blocks.rows, matmul.blocks.cols
    seconds = _aligned_seconds(rows, cols, matmul.tokens, matmul.precision, device)
    irregular = is_irregular(rows) | is_irregular(cols)
    if not (has_cliffs(device, matmul.precision) and irregular.any()):
        return seconds
    odd_s, even_s = (_unaligned_seconds(kernel, matmul, device) for kernel in (_ODD, _EVEN))
    unaligned_s = np.maximum(np.where((rows | cols) % 2, odd_s, even_s), seconds)
    slow_s = np.where(matmul.tokens > 1, unaligned_s, _UNALIGNED_VECTOR_SLOWDOWN * seconds)
    return np.where(irregular, slow_s, seconds)


def padded_seconds(matmul: Matmul, device: Device) -> Floats:
    """Returns the time of the product on the padded matrix, with the copies of `x` and `y`."""
    rows, cols = matmul.blocks.rows, matmul.blocks.cols
    tokens, precision = matmul.tokens, matmul.precision
    seconds = _aligned_seconds(padded_size(rows), padded_size(cols), tokens, precision, device)
    padding_s = repadding_seconds(tokens, cols, precision.activation, device)
    # A single row of `y` is stripped by a view.
    stripping_s = (tokens > 1) * repadding_seconds(tokens, rows, precision.output, device)
    return seconds + padding_s + stripping_s


def quantised_seconds(matmul: Matmul, device: Device) -> Floats:
    """Returns the time of a library's dense product with a quantised weight.

    With a rounded `x` it is a GEMM in that type, as `torch._scaled_mm` is. Otherwise its kernel
    widens the weight.
    """
    rows, cols = padded_size(matmul.blocks.rows), padded_size(matmul.blocks.cols)
    seconds = _aligned_seconds(rows, cols, matmul.tokens, matmul.precision, device)
    return seconds + rounding_seconds(matmul, device) if matmul.precision.rounded else seconds


def _aligned_seconds(
    rows: Ints, cols: Ints, tokens: Floats, precision: Precision, device: Device
) -> Floats:
    path = PATHS["dense"]
    is_gpu = device.kind == "gpu"
    dtype = precision.operand

    widest_untiled = 8 if dtype is DType.FP32 else 64
    tiled_tokens = np.where(is_gpu & (tokens > widest_untiled), np.ceil(tokens / 64) * 64, tokens)
    flops = 2 * tiled_tokens * rows * (cols + is_gpu * _EPILOGUE_COLUMNS)
    compute_s = flops / (device.dense_flops[dtype] * path.flops_share)
    waves = np.maximum(np.ceil(rows / TILE) * np.ceil(tokens / TILE), 1) / device.sm_count
    compute_s = compute_s * (np.ceil(waves) / waves) ** _WAVE_QUANTISATION
    straddling = _STRADDLING + _STRADDLING_ONE_WAVE / np.maximum(waves, 1)
    compute_s = compute_s * (
        1 + is_gpu * straddling * straddles_sectors(cols, precision.activation)
    )

    weight_bytes = rows.astype(np.float64) * cols * precision.weight.nbytes
    if precision.scales is not None:
        weight_bytes = weight_bytes + precision.scales.nbytes(rows, cols)
        compute_s = compute_s / _QUANTISED_FLOPS_SHARE
        if precision.rounded is None:
            weight_bytes = weight_bytes * _WIDENING_TRAFFIC[precision.weight.bits]
    x_bytes = tokens * cols * dtype.nbytes
    activation_bytes = x_bytes + tokens * rows * precision.output.nbytes
    if device.kind == "cpu":
        packed_bytes = _CPU_WEIGHT_PACKING * weight_bytes + _CPU_X_PACKING * x_bytes
        compute_s = compute_s + (tokens > 1) * packed_bytes / device.bytes_per_s
    # The first row of tiles streams `x` as it would a weight, and only the others read it again.
    streamed_bytes = x_bytes * TILE / np.maximum(rows, TILE)
    reread_bytes = activation_bytes - streamed_bytes
    roofline_s = roofline_seconds(
        compute_s,
        weight_bytes + streamed_bytes + _ACTIVATION_TRAFFIC * reread_bytes,
        weight_bytes + activation_bytes,
        device.stores(dtype),
        path.bandwidth_share,
        SHARPNESS,
    )

    # A step loads the same bytes of each row, whatever their type.
    steps = cols / TILE * (precision.rounded.bits / 16 if precision.rounded else 1)
    ramp = _RAMP_PER_STEP * np.minimum(steps, MOST_RAMP_STEPS)
    if not precision.uses_tensor_cores:
        ramp = ramp + _WIDE_RAMP_PER_STEP * np.minimum(steps, _MOST_WIDE_RAMP_STEPS)
    seconds: Floats = device.launch_s * (1 + is_gpu * ramp) + path.start_s + roofline_s
    return seconds


def _unaligned_seconds(kernel: _UnalignedKernel, matmul: Matmul, device: Device) -> Floats:
    rows, cols = matmul.blocks.rows, matmul.blocks.cols
    dtype = matmul.precision.activation
    least_rate = _LEAST_UNALIGNED_SHARE * device.dense_flops[dtype]
    rate = max(kernel.sm_flops * device.sm_count, least_rate)
    outputs = np.ceil(matmul.tokens / 64) * np.ceil(rows / 64) * 64**2
    compute_s = 2 * outputs * (cols + kernel.epilogue_columns) / rate
    moved_bytes = matmul.weight_bytes + matmul.x_bytes + matmul.y_bytes
    roofline_s = roofline_seconds(
        compute_s,
        moved_bytes,
        moved_bytes,
        device.stores(dtype),
        kernel.bandwidth_share,
        _UNALIGNED_SHARPNESS,
    )
    steps = np.minimum(cols / TILE, MOST_RAMP_STEPS)
    ramp: Floats = 1 + kernel.ramp_per_step * steps + kernel.early_ramp * np.minimum(steps, 2)
    return device.launch_s * ramp + roofline_s
