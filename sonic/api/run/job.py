"""Measures a job, which is a plan with what it runs on, and sets that beside the prediction."""

import math
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

import torch
import torch.distributed as dist

from sonic.core.formatting import format_seconds
from sonic.distributed.groups import is_rank
from sonic.measure.ranks import largest
from sonic.measure.timer import Call, time_calls
from sonic.nn.devices import DeviceLike
from sonic.planner.ir.base_plan import BasePlan

PLAN = "plan.json"
"""The name of the plan's file in a job's folder."""
_CALLS_A_ROUND = 16
"""How many calls ranks on GPUs make in each timed round."""
_ROUNDED_BOUND = 2e-3
"""The bound on the error against a rounded `x`, since 8-bit tensor cores keep shorter sums."""

PlanT = TypeVar("PlanT", bound=BasePlan, covariant=True)


class CheckedLayers(NamedTuple):
    """Holds a plan's layers in this process, once they have been compared with float64."""

    errors: Mapping[str | None, float]
    """The relative error of each layer by its name, or under None that of the only one."""
    calls: Mapping[int, Sequence[Call]]
    """For each planned batch, equivalent ways to make one call of the plan."""
    kernel: str
    device: torch.device
    emulated: bool


class Job(Protocol):
    """A plan with all that it needs to run, which new ranks can read from a folder."""

    @property
    def plan(self) -> BasePlan: ...

    @property
    def pe_count(self) -> int:
        """Counts the ranks that it needs."""

    def build_and_check(self, device: DeviceLike | None) -> CheckedLayers: ...

    def write(self, folder: Path) -> None:
        """Writes the files from which new ranks `read` it."""

    @classmethod
    def read(cls, folder: Path) -> "Job": ...


@dataclass(frozen=True)
class RunFigures:
    """What a run measured, in a form that ranks can send to their parent."""

    measured_seconds: float
    relative_error: float
    kernel: str
    device: str
    emulated: bool
    worst_layer: str | None = field(default=None, kw_only=True)
    """For a model, the layer whose error is given."""


@dataclass(frozen=True)
class RunResult(RunFigures, Generic[PlanT]):
    """Holds what a run found, beside the plan that predicted it."""

    plan: PlanT
    ranks: int

    @property
    def correct(self) -> bool:
        """Tells whether the error is within the dtype's bound, or a compressed plan's tolerance."""
        return self.relative_error < error_bound(self.plan, self.worst_layer)

    def to_dict(self) -> dict[str, Any]:
        error = self.relative_error if math.isfinite(self.relative_error) else None
        changed = {"plan": self.plan.to_dict(), "relative_error": error, "correct": self.correct}
        return vars(self) | changed

    def __str__(self) -> str:
        plan = self.plan
        verdict = "correct, under" if self.correct else "WRONG, not under"
        expected = f"; expected {plan.expected_error:.1e}" if plan.compressed else ""
        lines = [
            f"plan: {plan.strategy}, on {plan.machine.name}",
            f"kernel: {self.kernel}",
            f"ranks: {self.ranks} on {self.device}" + (", emulated" if self.emulated else ""),
            f"predicted: {format_seconds(plan.seconds)}",
            f"measured: {format_seconds(self.measured_seconds)}",
            f"error: {self._error_text} ({verdict} {self._bound_text}{expected})",
        ]
        return "\n".join(lines)

    @property
    def complaint(self) -> str:
        """Gives the warning for a result that is not correct."""
        return (
            f"The result's relative error is {self._error_text}, and should be under "
            f"{self._bound_text}. That is a fault in Sonic or in the device. Run sonic doctor to "
            "check each code path."
        )

    @property
    def _error_text(self) -> str:
        place = f" in layer {self.worst_layer}" if self.worst_layer else ""
        return f"{self.relative_error:.1e}{place}"

    @property
    def _bound_text(self) -> str:
        bound = error_bound(self.plan, self.worst_layer)
        return format(bound, "g" if self.plan.compressed else ".0e")


def error_bound(plan: BasePlan, layer: str | None) -> float:
    """Returns the relative error that a layer of a plan must stay under."""
    bound = max(plan.dtype_of(layer).tolerance, _ROUNDED_BOUND * plan.rounds_x)
    return (plan.compressed and plan.tolerance) or bound


def measure(job: Job, device: DeviceLike | None = None) -> RunFigures:
    """Checks and times a job. Among ranks all must call it, and each gets the worst of any."""
    plan = job.plan
    with torch.no_grad():
        layers = job.build_and_check(device)
        home = layers.device
        seconds = sum(part * median_seconds(layers.calls[n], home) for n, part in plan.batch.shares)

    def share_of_bound(figures: RunFigures) -> float:
        return figures.relative_error / error_bound(plan, figures.worst_layer)

    by_layer = [
        RunFigures(seconds, error, layers.kernel, str(home), layers.emulated, worst_layer=name)
        for name, error in layers.errors.items()
    ]
    by_rank = _from_every_rank(max(by_layer, key=share_of_bound), home)
    kernels = {name for figures in by_rank for name in figures.kernel.split("+")} - {"none"}
    return replace(
        max(by_rank, key=share_of_bound),
        measured_seconds=max(figures.measured_seconds for figures in by_rank),
        kernel="+".join(sorted(kernels)),
        device=by_rank[0].device,
        emulated=layers.emulated,
    )


def median_seconds(calls: Sequence[Call], device: torch.device) -> float:
    """Times equivalent calls. Among ranks, all must call it."""
    if not is_rank():
        return time_calls({"": calls}, device)[""].median
    repeats = max(1, _CALLS_A_ROUND // len(calls)) if device.type == "cuda" else 1
    barrier = partial(largest, 0, device)
    timings = time_calls({"": calls}, device, graphs=False, repeats=repeats, before_round=barrier)
    return timings[""].median


def _from_every_rank(own: RunFigures, home: torch.device) -> list[RunFigures]:
    if not is_rank():
        return [own]
    found = [own] * dist.get_world_size()
    # NCCL sends objects from the current GPU, which the caller's ranks may all have left at 0.
    with torch.cuda.device(home) if home.type == "cuda" else nullcontext():
        dist.all_gather_object(found, own)
    return found
