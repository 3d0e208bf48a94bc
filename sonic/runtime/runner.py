"""`sonic.run`: builds a plan, checks its result and sets measured beside predicted time."""

import math
import tempfile
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from sonic.core.errors import SonicError, warn
from sonic.core.formatting import counted, format_seconds
from sonic.kernels.entries import Entries
from sonic.planner.plan import Plan
from sonic.planner.workload import whole_number
from sonic.runtime import distributed, worker
from sonic.runtime.launcher import launch
from sonic.runtime.partial_weights import LocalBlock
from sonic.runtime.trial import Matrix, Trial, try_out
from sonic.runtime.weights import Source, WeightLike, check_operands, unpacked

_MOST_RANKS = 64


@dataclass(frozen=True)
class RunResult(Trial):
    plan: Plan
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
        plan = self.plan
        verdict = "correct, under" if self.correct else "WRONG, not under"
        where = f"{self.ranks} on {self.device}" + (", emulated" if self.emulated else "")
        expected = f"; expected {plan.expected_error:.1e}" if plan.compressed else ""
        lines = [
            ("plan:", f"{plan.layout.grid}, on {plan.machine.name}"),
            ("kernel:", self.kernel),
            ("ranks:", where),
            ("predicted:", format_seconds(plan.seconds)),
            ("measured:", format_seconds(self.measured_seconds)),
            ("error:", f"{self.relative_error:.1e} ({verdict} {_bound_text(plan)}{expected})"),
        ]
        return "\n".join(map(" ".join, lines))


def run(
    plan: Plan,
    weight: "WeightLike | None" = None,
    bias: Tensor | None = None,
    *,
    ranks: int | None = None,
    kernel: str | None = None,
) -> RunResult:
    """Runs the plan on random inputs of each planned batch, checks it against float64 and times it.

    With a GPU here for each shard it starts a rank for each, and otherwise emulates them.
    In a process group it uses that group, and every rank must call it.

    Args:
        ranks: starts this many processes, on the CPU if there are too few GPUs.
        kernel: a code path to force.
    """
    source, count = check_operands(plan, weight, bias), plan.layout.reach
    matrix = None if source is None else _checkable(source)
    on_gpus = plan.machine.pes[0].kind == "gpu"
    gpus = torch.cuda.device_count() if on_gpus and torch.cuda.is_available() else 0
    if ranks is not None:
        _check_ranks(ranks, plan)

    if distributed.is_rank():
        _, present = distributed.rank_and_ranks()
        if ranks not in (None, present):
            raise SonicError(f"ranks={ranks}, in a process group of {present}. Leave ranks out.")
        ranks, trial = present, try_out(plan, matrix, bias, None, kernel)
    elif ranks == 1 or (ranks is None and not 1 < count <= gpus):
        ranks, trial = 1, try_out(plan, matrix, bias, None, kernel)
    else:
        ranks = ranks or count
        if on_gpus and gpus < ranks:
            warn(
                f"The plan is for GPUs and torch finds {gpus} here, so its {ranks} ranks run on "
                "the CPU, with the right result and not the predicted time."
            )
        trial = _in_new_ranks(plan, matrix, bias, ranks, "cuda" if gpus >= ranks else "cpu", kernel)

    result = RunResult(**asdict(trial), plan=plan, ranks=ranks)
    if not result.correct:
        lossy = " Otherwise plan with a smaller tolerance, or none." if plan.compressed else ""
        warn(
            f"The result's relative error is {result.relative_error:.1e}, and should be under "
            f"{_bound_text(plan)}. If outputs overflow or underflow {plan.dtype}, use a "
            f"wider dtype.{lossy}"
        )
    return result


def _bound(plan: Plan) -> float:
    return plan.tolerance if plan.compressed and plan.tolerance else plan.dtype.tolerance


def _bound_text(plan: Plan) -> str:
    return format(_bound(plan), "g" if plan.compressed else ".0e")


def _checkable(source: Source) -> Matrix:
    held = unpacked(source)
    matrix = held.to_sparse() if isinstance(held, Entries) else held
    if isinstance(matrix, LocalBlock):
        raise SonicError("run checks against the whole weight. Pass weight.full_tensor().")
    return matrix


def _check_ranks(ranks: int, plan: Plan) -> None:
    if not plan.layout.reach <= whole_number(ranks, "ranks") <= _MOST_RANKS:
        raise SonicError(
            f"{counted(ranks, 'rank')} cannot run a plan of {counted(len(plan.shards), 'shard')} "
            f"here. Ask for {plan.layout.reach} to {_MOST_RANKS}, or force fewer shards."
        )


def _in_new_ranks(
    plan: Plan,
    weight: Matrix | None,
    bias: Tensor | None,
    ranks: int,
    device: str,
    kernel: str | None,
) -> Trial:
    with tempfile.TemporaryDirectory(prefix="sonic-") as name:
        worker.write_job(folder := Path(name), plan, weight, bias)
        launch(["-m", worker.__name__, name, device, kernel or ""], ranks, folder)
        trial, warnings = worker.read_result(folder)
    for message in warnings:
        warn(message)
    return trial
