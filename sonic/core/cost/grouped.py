"""The time of a layer of experts on one PE: two grouped matmuls, and the kernels around them.

Dense experts are priced as a library's grouped GEMM. Its constants were fitted to vLLM's fused
experts on an H100, and are shares of the PE's own figures. Sonic's own kernel is priced by the SM
cost model, through `routed`.
"""

from typing import NamedTuple

import numpy as np

from sonic.core.census import Blocks, Floats
from sonic.core.cost import routed
from sonic.core.cost.cublas import MOST_RAMP_STEPS
from sonic.core.cost.matmul import check_rate, kernel_seconds
from sonic.core.cost.memory import roofline_seconds
from sonic.core.cost.paths import PATHS, two_four_path
from sonic.core.cost.routing import ExpertLoad
from sonic.core.cost.tuned import clock_hz, tensor_cores
from sonic.core.device import Device
from sonic.core.experts import Experts
from sonic.core.matmul import Matmul, Storage
from sonic.core.precision import Precision
from sonic.core.tiles import TILE, Format

_SHARPNESS = 3.0
"""The sharpness of the roofline's corner for a library's grouped GEMM."""
_TUNED_SHARPNESS = 5.5
"""The sharpness of the roofline's corner for Sonic's grouped kernel."""
_ACTIVATION_TRAFFIC = 1.7
"""The bytes of the weight that take as long to move as one byte of a slot's `x` or `y`."""
_OTHER_LAUNCHES = 4
"""The launches of a layer beside Sonic's two products: two that choose, gating and a sum."""
_TOKEN_TILE = 64
"""The most tokens that a program takes. An expert's last tile is half empty on average."""


class GroupedCost(NamedTuple):
    """The constants of a library's grouped GEMM."""

    launches: float = 9.8
    """The launch latencies of a layer: choosing, sorting, two products, gating and a sum."""
    rounding_launches: float = 0.24
    """The launch latencies that rounding the inputs of both products adds."""
    ramp_per_step: float = 0.14
    """The launch latencies that each step of 128 columns adds while a product's pipeline fills."""
    flops_share: float = 0.49
    """The share of the nominal rate that is reached in 16 bits."""
    rounded_flops_share: float = 0.33
    """The share that is reached with a rounded `x`, whose sums are scaled as they go."""
    widening_traffic: float = 1.41
    """The factor on the bytes of a 4-bit weight, in a kernel that widens it."""


LIBRARY = GroupedCost()


def layer_seconds(
    experts: Experts,
    products: tuple[Blocks, Blocks],
    precision: Precision,
    storage: Storage,
    tokens: Floats,
    load: ExpertLoad,
    device: Device,
    cost: GroupedCost = LIBRARY,
) -> Floats:
    """Returns the time of the layer on a PE with this `load`, for each number of `tokens`.

    `products` are the PE's parts of the two matrices of one expert.
    """
    check_rate(device, precision.activation)
    library_launches = cost.launches + (cost.rounding_launches if precision.rounded else 0)
    launches = library_launches if storage.is_dense else _OTHER_LAUNCHES
    first, second = products
    # Gating reads the first product's results and writes the second's inputs. The sum reads a
    # slot for each expert of each token, whichever PE has that expert.
    elements = load.rows * (first.rows + second.cols).item()
    elements = elements + tokens * (experts.top_k + 1) * experts.hidden
    moved_bytes = elements * precision.activation.nbytes
    seconds = launches * device.launch_s + moved_bytes / _bytes_per_s(device)
    for blocks in products:
        if storage.is_dense:
            seconds = seconds + _library_seconds(blocks, precision, load, device, cost)
        else:
            seconds = seconds + product_seconds(blocks, precision, load, device)
    return np.where(tokens > 0, seconds, 0.0)


def product_seconds(
    blocks: Blocks, precision: Precision, load: ExpertLoad, device: Device
) -> Floats:
    """Returns the time of Sonic's grouped kernel, with its launch. `blocks` is one expert's.

    That kernel keeps only 2:4 and dense tiles, and never rounds `x`.
    """
    precision = precision.with_rounded_x(False)
    check_rate(device, precision.activation)
    expert = blocks.expanded()
    path = two_four_path(device, precision)
    if path.tuned is None or (
        device.is_design and precision.activation not in device.two_four_flops
    ):
        return _tall_mosaic_seconds(expert, precision, load, device)

    shape = np.shape(load.rows)
    load = ExpertLoad(*(np.ravel(amount) for amount in load))
    cores = tensor_cores(device, precision, path.tuned)
    units = routed.expected_units(expert, precision, load, path.tuned, cores)
    programs = device.sm_count * path.tuned.programs_per_sm
    busy, exposed = routed.launch_clocks(units, load.rows, programs, device.sm_count)
    weight_bytes = np.maximum(load.touched, 1) * Matmul(expert, precision).tile_bytes.item()
    slot = Matmul(expert, precision)
    activation_bytes = load.rows * (slot.x_bytes + slot.y_bytes).item()
    clock = clock_hz(device, precision)
    roofline_s = roofline_seconds(
        busy / clock,
        weight_bytes + _ACTIVATION_TRAFFIC * activation_bytes,
        weight_bytes + activation_bytes,
        device.stores(precision.operand, two_four=bool(expert.tiles[Format.TWO_FOUR].any())),
        path.bandwidth_share,
        _TUNED_SHARPNESS,
    )
    best_s = (roofline_s + exposed / clock).min((0, 1)).reshape(shape)
    return np.asarray(device.launch_s * path.launch_share + path.start_s + best_s)


def _bytes_per_s(device: Device) -> float:
    return device.bytes_per_s * PATHS["dense"].bandwidth_share


def _library_seconds(
    blocks: Blocks, precision: Precision, load: ExpertLoad, device: Device, cost: GroupedCost
) -> Floats:
    """Prices one grouped GEMM, without its launch."""
    rows, cols = float(blocks.rows.item()), float(blocks.cols.item())
    is_gpu = device.kind == "gpu"
    touched = np.maximum(load.touched, 1e-9)
    each = load.rows / touched
    padded_rows = load.rows + is_gpu * touched * np.minimum(each, _TOKEN_TILE / 2)
    share = cost.rounded_flops_share if precision.rounded else cost.flops_share
    flops = 2 * padded_rows * rows * (cols + is_gpu * TILE)
    compute_s = flops / (device.dense_flops[precision.operand] * share)

    expert_bytes = Matmul(blocks, precision, Storage.DENSE).weight_bytes.item()
    widens = precision.weight.bits < 8 and precision.rounded is None
    weight_bytes = touched * expert_bytes * (cost.widening_traffic if widens else 1)
    token_bytes = cols * precision.operand.nbytes + rows * precision.output.nbytes
    moved_bytes = weight_bytes + load.rows * token_bytes
    stores = device.stores(precision.operand)
    held_bytes = touched * expert_bytes
    share = PATHS["dense"].bandwidth_share
    ramp = is_gpu * cost.ramp_per_step * min(cols / TILE, MOST_RAMP_STEPS)
    roofline_s = roofline_seconds(compute_s, moved_bytes, held_bytes, stores, share, _SHARPNESS)
    return ramp * device.launch_s + roofline_s


def _tall_mosaic_seconds(
    blocks: Blocks, precision: Precision, load: ExpertLoad, device: Device
) -> Floats:
    """Prices the touched experts as one mosaic, for a PE that has no tuned kernel."""
    touched = np.maximum(load.touched, 1).ravel()
    rows = np.ceil(blocks.rows.item() * touched).astype(np.int64)
    stack = blocks.mapped(rows, blocks.cols.ravel(), lambda amount: amount.item() * touched)
    batch = np.maximum(np.rint(load.rows.ravel() / touched), 1).astype(np.int64)
    seconds = kernel_seconds(Matmul(stack, precision, Storage.MOSAIC, batch), device)
    return seconds.reshape(np.shape(load.rows))
