"""Finds the weight, among those that a constraint allows, whose outputs are nearest to a target.

SparseGPT and GPTQ minimise the same second-order loss greedily, a column at a time. This uses ADMM,
which alternates a linear solve with a projection onto the constraint. So any pattern and any
rounding is only a projection, and each step is one product of whole matrices.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from sonic.core.errors import SonicError
from sonic.kernels.gemm.summation import matmul_in_runs

Projection = Callable[[Tensor], Tensor]
"""Returns the allowed matrix that is nearest to one whose columns are scaled."""

_PENALTIES = (0.2, 0.3, 0.45, 0.7, 1.2)
"""ADMM's penalty rises through these, against a Hessian whose diagonal is 1, until it settles."""
_STEPS_PER_PENALTY = 4
_OVER_RELAXATION = 1.5
_REFIT_STEPS = 6
_LEAST_DAMPING = 0.02
_DAMPING_PER_COLUMN = 0.3
"""Damping grows by this times the columns per token, so that few tokens are not overfitted."""


class Moments:
    """Sums the products of a layer's inputs over tokens, in fp32."""

    def __init__(self, cols: int, device: torch.device) -> None:
        self.hessian = torch.zeros(cols, cols, dtype=torch.float32, device=device)
        self.drift = torch.zeros_like(self.hessian)
        """The sum of `(original - x).T @ x`, which says how earlier changes have moved `x`."""
        self.tokens = self.hessian.new_zeros(())

    def add(self, x: Tensor, original: Tensor | None, weights: Tensor | None) -> None:
        """Adds [tokens, in] inputs, beside the unchanged model's. A row of weight 0 is ignored."""
        # Tensor cores multiply 16-bit values exactly and sum in fp32, ten times as fast as fp32.
        is_unscaled = weights is None or weights.dtype is torch.bool
        dtype = x.dtype if x.is_cuda and x.itemsize == 2 and is_unscaled else torch.float32

        def weighted(rows: Tensor) -> Tensor:
            if weights is None:
                return rows.to(dtype)
            # Padding may hold NaN, which a product with zero would keep.
            return rows.to(dtype).where(weights[:, None] != 0, 0).mul_(weights[:, None])

        def add_product(total: Tensor, rows: Tensor) -> None:
            if dtype is total.dtype:
                total.addmm_(rows.T, x)
            else:
                total += matmul_in_runs(rows.T, x, dtype)

        x = weighted(x)
        add_product(self.hessian, x)
        self.tokens += x.any(1).sum()
        if original is not None:
            add_product(self.drift, weighted(original) - x)


class Curvature:
    """The damped Hessian of one input, scaled to a diagonal of 1. Its readers share its factors."""

    def __init__(self, moments: Moments, name: str) -> None:
        """Takes over the memory of `moments`."""
        if not (moments.hessian.diagonal().isfinite().all() and moments.drift.isfinite().all()):
            raise SonicError(
                f"the input of {name or 'the model'} has NaN or infinity on the calibration data. "
                "Give finite inputs and weights, and use bf16 if fp16 overflows."
            )
        self.is_blank = not moments.tokens
        tokens = moments.tokens.clamp(min=1)
        energy = moments.hessian.diagonal()
        # Each column is credited with one typical token, so that dead inputs keep a small say.
        typical = energy.where(energy > 0, torch.nan).sort().values[(energy > 0).sum() // 2]
        energy = energy + typical.nan_to_num(1.0) / tokens
        damping = _LEAST_DAMPING + _DAMPING_PER_COLUMN * len(energy) / tokens
        self.scale = (energy * (1 + damping)).sqrt()
        """Multiplies each column of a weight, which makes its entries' sizes their saliences."""
        self.hessian = moments.hessian.div_(self.scale).div_(self.scale[:, None]).fill_diagonal_(1)
        self._drift = moments.drift.div_(self.scale).div_(self.scale[:, None])

    def objective(self, weight: Tensor) -> "Objective":
        """Aims at the outputs that `weight` gave in the unchanged model."""
        target = weight.to(self.scale.device, torch.float32) * self.scale
        if not self.is_blank:
            target += torch.cholesky_solve((target @ self._drift).T, self._factor).T
        return Objective(self, target)

    @cached_property
    def inverses(self) -> list[Tensor]:
        """Holds `penalty * inv(hessian + penalty)` for each penalty."""
        return [torch.cholesky_inverse(self._factorised(one)).mul_(one) for one in _PENALTIES]

    @cached_property
    def _factor(self) -> Tensor:
        return self._factorised(0.0)

    def _factorised(self, penalty: float) -> Tensor:
        shifted = self.hessian.clone().fill_diagonal_(1 + penalty)
        factor, fault = torch.linalg.cholesky_ex(shifted)
        # Rounding, above all TF32's, can take more from an eigenvalue than damping has added.
        return self._factorised(2 * penalty + _LEAST_DAMPING) if fault else factor


@dataclass(frozen=True, eq=False)
class Objective:
    """The loss `trace((w - target) @ hessian @ (w - target).T)` of a weight with scaled columns."""

    curvature: Curvature
    target: Tensor

    def unscaled(self, dtype: torch.dtype) -> Tensor:
        """Returns the target as a plain weight, whose values `dtype` can hold."""
        most = min(torch.finfo(dtype).max, torch.finfo(torch.float32).max)
        return (self.target / self.curvature.scale).clamp_(-most, most).to(dtype)

    def search(self, project: Projection) -> Tensor:
        """Returns a matrix whose projection has a small loss, and never more than the target's."""
        target = self.target
        if self.curvature.is_blank:
            return target
        allowed = target
        dual = torch.zeros_like(target)
        previous = _PENALTIES[0]
        for penalty, inverse in zip(_PENALTIES, self.curvature.inverses, strict=True):
            dual *= previous / penalty
            previous = penalty
            for _ in range(_STEPS_PER_PENALTY):
                free = torch.addmm(target, (allowed - dual).sub_(target), inverse)
                found = torch.lerp(allowed, free, _OVER_RELAXATION).add_(dual)
                allowed = project(found)
                dual = found - allowed
        return torch.where(self._loss(allowed) < self._loss(project(target)), found, target)

    def within(self, kept: Tensor, start: Tensor) -> "Objective":
        """Aims at the best weight that is zero outside `kept`, by conjugate gradients."""
        hessian = self.curvature.hessian
        kept = kept.float()
        weight = start * kept
        residual = ((self.target - weight) @ hessian).mul_(kept)
        direction = residual.clone()
        size = _row_dots(residual, residual)
        for _ in range(_REFIT_STEPS):
            response = (direction @ hessian).mul_(kept)
            step = _ratio(size, _row_dots(direction, response))
            weight.addcmul_(step, direction)
            residual.addcmul_(step, response, value=-1)
            size, before = _row_dots(residual, residual), size
            direction.mul_(_ratio(size, before)).add_(residual)
        return replace(self, target=weight)

    def _loss(self, weight: Tensor) -> Tensor:
        error = weight - self.target
        return _row_dots(error @ self.curvature.hessian, error).sum()


def _row_dots(first: Tensor, second: Tensor) -> Tensor:
    return (first * second).sum(1, keepdim=True)


def _ratio(top: Tensor, bottom: Tensor) -> Tensor:
    """Divides, and gives 0 for the rows that are solved already."""
    return (top / bottom).where(bottom > 0, 0)
