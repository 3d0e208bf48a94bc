"""What a run found, beside what its plan predicted."""

import math
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from sonic.core.formatting import format_seconds
from sonic.planner.models.plan import ModelPlan
from sonic.planner.plan import Plan
from sonic.runtime.trial import Trial

AnyPlan = TypeVar("AnyPlan", bound=Plan | ModelPlan, covariant=True)


@dataclass(frozen=True)
class RunResult(Trial, Generic[AnyPlan]):
    plan: AnyPlan
    ranks: int

    @property
    def correct(self) -> bool:
        """Whether the error is within the dtype's bound, or a compressed plan's tolerance."""
        return self.relative_error < _bound(self.plan)

    def to_dict(self) -> dict[str, Any]:
        error = self.relative_error if math.isfinite(self.relative_error) else None
        changed = {"plan": self.plan.to_dict(), "relative_error": error, "correct": self.correct}
        return vars(self) | changed

    def __str__(self) -> str:
        plan: Plan | ModelPlan = self.plan
        split = plan.layout.grid if isinstance(plan, Plan) else plan.strategy
        verdict = "correct, under" if self.correct else "WRONG, not under"
        where = f"{self.ranks} on {self.device}" + (", emulated" if self.emulated else "")
        expected = ""
        if isinstance(plan, Plan) and plan.compressed:
            expected = f"; expected {plan.expected_error:.1e}"
        lines = [
            ("plan:", f"{split}, on {plan.machine.name}"),
            ("kernel:", self.kernel),
            ("ranks:", where),
            ("predicted:", format_seconds(plan.seconds)),
            ("measured:", format_seconds(self.measured_seconds)),
            ("error:", f"{self.relative_error:.1e} ({verdict} {_bound_text(plan)}{expected})"),
        ]
        return "\n".join(map(" ".join, lines))


def complaint(result: RunResult[Plan | ModelPlan]) -> str:
    """For one that is not correct."""
    plan = result.plan
    lossy = " Otherwise plan with a smaller tolerance, or none." if _is_lossy(plan) else ""
    return (
        f"The result's relative error is {result.relative_error:.1e}, and should be under "
        f"{_bound_text(plan)}. If outputs overflow or underflow {plan.dtype}, use a "
        f"wider dtype.{lossy}"
    )


def _is_lossy(plan: Plan | ModelPlan) -> bool:
    return isinstance(plan, Plan) and plan.compressed


def _bound(plan: Plan | ModelPlan) -> float:
    if isinstance(plan, ModelPlan):
        return max(layer.way.dtype.tolerance for layer in plan.layers if layer.way)
    return plan.tolerance if plan.compressed and plan.tolerance else plan.dtype.tolerance


def _bound_text(plan: Plan | ModelPlan) -> str:
    return format(_bound(plan), "g" if _is_lossy(plan) else ".0e")
