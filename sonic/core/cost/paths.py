"""The code paths: which ones a PE has, and how much of its nominal rates each one reaches."""

from dataclasses import dataclass
from typing import NamedTuple

from sonic.core.device import Device, compute_capability
from sonic.core.dtypes import NarrowType
from sonic.core.precision import Precision


class TileShape(NamedTuple):
    """One way in which a tuned kernel can divide a product among its programs."""

    widest_batch_tile: int
    """The rows of `x` that a program takes. A narrow batch gets a narrower tile."""
    band: int
    """The rows of tiles that a program multiplies at once."""
    cluster: int
    """The SMs that share each load of the weight."""


@dataclass(frozen=True)
class TunedCost:
    """What the SM cost model needs to know of a tuned kernel."""

    shapes: tuple[TileShape, ...]
    programs_per_sm: int = 1
    """The most programs that share an SM."""
    step_slowdown: float = 1.0
    """The time of a program's pipeline step, over that of the Hopper kernel."""
    bitmap_step_slowdown: float = 1.0
    """The slowdown of a step that expands a bitmap, which both kernels do with the same code."""
    compacts: bool = False
    """Whether it takes compact tiles. Most other GPUs gain more from the fewer bytes of stripes."""


@dataclass(frozen=True)
class PathCost:
    """The shares of a PE's nominal rates that a code path reaches, and its fixed costs."""

    bandwidth_share: float
    flops_share: float = 1.0
    """The share of the dense rate. A tuned kernel has its steps counted in clocks instead."""
    start_s: float = 0.0
    """What a call takes beyond the PE's launch latency."""
    launch_share: float = 1.0
    """The share of that latency which PDL does not hide behind the kernel before."""
    tuned: TunedCost | None = None

    @property
    def is_sparse(self) -> bool:
        """Whether it multiplies 2:4 tiles on sparse tensor cores, instead of expanding them."""
        return self.tuned is not None


TUNED = {
    "hopper": TunedCost(
        shapes=(
            TileShape(64, band=1, cluster=2),
            TileShape(64, band=2, cluster=1),
            TileShape(128, band=1, cluster=2),
            TileShape(128, band=2, cluster=1),
            TileShape(128, band=2, cluster=2),
        ),
        compacts=True,
    ),
    # Its warps load as well as multiply, so a second program on the SM covers the first's waits.
    "ampere": TunedCost(
        shapes=(TileShape(64, band=1, cluster=1),),
        programs_per_sm=2,
        step_slowdown=4.0,
        bitmap_step_slowdown=1.9,
    ),
}

# `dense` and `ampere` were fitted on an H100, and `hopper` on an H100 and an H200. The rest are
# estimates from a few products on an H100, and on a CPU for `torch`.
PATHS = {
    "dense": PathCost(bandwidth_share=0.908, flops_share=0.792, start_s=0.25e-6),
    "hopper": PathCost(bandwidth_share=0.94, launch_share=0.94, tuned=TUNED["hopper"]),
    "ampere": PathCost(bandwidth_share=0.92, start_s=3.4e-6, tuned=TUNED["ampere"]),
    "portable": PathCost(bandwidth_share=0.30, flops_share=0.10, start_s=2.5e-6),
    "torch": PathCost(bandwidth_share=0.05, flops_share=0.50, start_s=50e-6),
}


_MMA_SYNC_SHARES = {90: 0.629, 100: 0.248, 103: 0.248, 110: 0.248}
"""The share of the nominal rate that `mma.sync` reaches, where the rest needs another instruction.

Hopper's is from Luo et al., arXiv:2501.12084. Blackwell's is 576 of `tcgen05`'s 2,325 TFLOP/s on a
B300, from the microbenchmarks of github.com/ademeure/QuickRunCUDA.
"""


def tensor_core_share(kernel: TunedCost, device: Device) -> float:
    """Returns the share of a PE's nominal rates at which a tuned kernel's steps are priced.

    The slowdowns of `ampere` were fitted on Hopper, so they hold what `mma.sync` loses there.
    """
    share = _MMA_SYNC_SHARES.get(compute_capability(device.architecture))
    return share / _MMA_SYNC_SHARES[90] if share and kernel is TUNED["ampere"] else 1.0


def mosaic_paths(kind: str, architecture: str | None, precision: Precision) -> tuple[str, ...]:
    """Returns the code paths that can multiply a mosaic on such a PE, best first."""
    if kind != "gpu":
        return ("torch",)
    capability = compute_capability(architecture) if precision.uses_tensor_cores else 0
    if capability == 90:
        return ("hopper", "ampere", "portable", "torch")
    return ("ampere", "portable", "torch") if capability >= 80 else ("portable", "torch")


def priced_path(device: Device, precision: Precision) -> PathCost:
    """Returns the best path that the PE can run. Without an architecture that is plain PyTorch."""
    if not device.is_known_gpu:
        return PATHS["torch"]
    return PATHS[mosaic_paths(device.kind, device.architecture, precision)[0]]


def two_four_path(device: Device, precision: Precision) -> PathCost:
    """Returns the path for a mosaic that has no bitmaps.

    A design, which names no architecture, says by its 2:4 rate that it has a kernel for such tiles.
    That kernel is taken to be as good as Hopper's. So is a design's kernel for quantised weights,
    and that of any GPU for a product in fp4, which only a plan has.
    """
    has_kernel = precision.activation in device.two_four_flops or precision.scales is not None
    if device.is_design and precision.uses_tensor_cores and has_kernel:
        return PATHS["hopper"]
    if device.kind == "gpu" and precision.rounded is NarrowType.FP4:
        return PATHS["hopper"]
    return priced_path(device, precision)


def can_round_on(device: Device, precision: Precision) -> bool:
    """Tells whether the PE's best kernel can multiply in the type to which `x` is rounded."""
    has_rate = precision.rounded in device.dense_flops
    return has_rate and two_four_path(device, precision) is PATHS["hopper"]
