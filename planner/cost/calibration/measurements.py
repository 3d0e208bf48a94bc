"""The measurements that a machine is fitted to, whether read from a log or just taken."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from sonic.core.census import Blocks, Floats
from sonic.core.cost.matmul import kernel_seconds
from sonic.core.device import Device
from sonic.core.dtypes import DType
from sonic.core.formatting import counted, format_bytes
from sonic.core.matmul import Matmul, Storage
from sonic.core.precision import Precision
from sonic.planner.cost.collectives import sweep_seconds
from sonic.planner.ir.steps import Op
from sonic.topologies.network.routes import Route, routes
from sonic.topologies.tree import Module

_ERROR_QUANTILE = 0.8
"""A calibration's stated error covers this share of the measurements."""
_UNMEASURED_ERROR = 0.1
"""The relative error that is added for kernels, collectives and groups that were not measured."""
_OUTLIER_LOG_RATIO = 0.05
"""A misfit beyond about 5% costs a fit in proportion to its size, and not to its square."""
_POOR_FIT_ERROR = 0.25
"""A fit is poor if it leaves a sweep, or the sweep's largest size, further off than this."""
_IGNORED_FACTOR = 2.5
"""A fit in effect drops a size that it leaves further off. NCCL's own tuning costs up to 2."""
MAX_LOG_FACTOR = math.log(1e4)
"""A fit scales no figure by more than 10,000, up or down."""
_MOST_PREDICTED_SIZES = 1024
"""A sweep of more sizes is predicted at this many, and interpolated to within 0.1% between."""


@dataclass(frozen=True)
class CollectiveTimes:
    """The measured times of one collective over a range of sizes."""

    source: str
    """Where the times came from, such as the path of a log."""
    op: Op
    groups: tuple[tuple[int, ...], ...]
    """The PEs of each of the groups that ran the collective at the same time."""
    nbytes: tuple[int, ...]
    seconds: tuple[float, ...]
    one_thread: bool = False
    """Whether one thread launched on several GPUs in turn, which delays every collective alike."""
    in_doubt: bool = False
    """Whether the times may be incomplete, or from another machine or collective than assumed."""

    @property
    def members(self) -> int:
        return len(self.groups[0])

    @property
    def title(self) -> str:
        return f"{self.op} on {self.members} PEs"

    def routes(self, root: Module) -> tuple[Route, ...]:
        """Returns the routes that the groups take through a machine."""
        return routes(root, np.array(self.groups, dtype=np.int64))

    def predicted_on(self, found: tuple[Route, ...]) -> Floats:
        """Predicts the seconds of each size on the slowest of these routes."""
        sizes: Sequence[float] = sorted(set(self.nbytes))
        if len(sizes) > _MOST_PREDICTED_SIZES:
            sizes = np.geomspace(sizes[0], sizes[-1], _MOST_PREDICTED_SIZES).tolist()
        seconds = [sweep_seconds(self.op, sizes, self.members, route) for route in found]
        predicted: Floats = np.interp(self.nbytes, sizes, np.max(seconds, axis=0))
        return predicted

    def predicted(self, root: Module) -> Floats:
        """Predicts the seconds of each size on a machine."""
        return self.predicted_on(self.routes(root))


@dataclass(frozen=True)
class MatmulTimes:
    """The measured times of dense matmuls of several shapes on one PE."""

    source: str
    pe: int
    dtype: DType
    shapes: tuple[tuple[int, int, int], ...]
    """The batch, the rows and the columns of each matmul."""
    seconds: tuple[float, ...]

    @property
    def title(self) -> str:
        return f"{self.dtype} matmul on PE {self.pe}"

    def predicted_on(self, device: Device) -> Floats:
        """Predicts the seconds of each shape on a device."""
        batch, rows, cols = np.array(self.shapes, dtype=np.int64).T
        matmul = Matmul(Blocks(rows, cols, {}), Precision.of(self.dtype), Storage.DENSE, batch)
        return kernel_seconds(matmul, device)

    def predicted(self, root: Module) -> Floats:
        """Predicts the seconds of each shape on a machine."""
        return self.predicted_on(root.device_at(self.pe))


Times = CollectiveTimes | MatmulTimes


def robust_residuals(predicted: Floats, times: Times) -> Floats:
    """Returns residuals for a least-squares fit in which outliers weigh little."""
    ratios = np.log(predicted / times.seconds)
    residuals: Floats = ratios / (ratios**2 + _OUTLIER_LOG_RATIO**2) ** 0.25
    return residuals


def stated_error(errors: Sequence[Floats]) -> float:
    """Returns the error that a calibration states, given the relative errors left by its fit."""
    return math.hypot(np.quantile(np.concatenate(errors), _ERROR_QUANTILE), _UNMEASURED_ERROR)


def poor_fit(predicted: Floats, times: CollectiveTimes) -> str | None:
    """Says how a fit fails a sweep, if it does. It may have taken some sizes for outliers."""
    from scipy.ndimage import median

    error = median_error(predicted, times)
    if error > _POOR_FIT_ERROR:
        return (
            f"{times.title} is still {error:.0%} off. The machine may have a bottleneck that "
            "its file lacks, such as a shared PCIe switch, or the sweeps may differ in set-up."
        )
    sizes, labels = np.unique(times.nbytes, return_inverse=True)
    ratios = np.asarray(median(predicted / times.seconds, labels, np.arange(len(sizes))))
    if abs(ratios[-1] - 1) > _POOR_FIT_ERROR:
        return (
            f"{times.title} is still {abs(ratios[-1] - 1):.0%} off at its largest size, "
            f"{format_bytes(sizes[-1])}. Measure it again on an idle machine."
        )
    factors = np.maximum(ratios, 1 / ratios)
    if factors.max() > _IGNORED_FACTOR:
        ignored = counted(int(np.sum(factors > _IGNORED_FACTOR)), "size")
        return (
            f"{times.title} has {ignored} that the fit does not follow, and is {factors.max():.1f} "
            f"times off at {format_bytes(sizes[factors.argmax()])}. "
            "Measure it again on an idle machine."
        )
    return None


def median_error(predicted: Floats, times: Times) -> float:
    return float(np.median(relative_errors(predicted, times)))


def relative_errors(predicted: Floats, times: Times) -> Floats:
    """Returns the size of each prediction's error, as a share of the measured time."""
    errors: Floats = np.abs(predicted / times.seconds - 1)
    return errors
