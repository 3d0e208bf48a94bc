"""The product, the transposed product and the sampled product (SDDMM), for autograd.

All three are derivatives of one scalar, `sum(y * (x @ A.T))`, where `A` has a fixed pattern and
the given `values`. Each takes two of `values`, `x` and `y`, and gives the third. So the derivative
of any is another, to any order and in either mode.
"""

from typing import Any, Protocol

import torch
from torch import Tensor

from sonic.kernels.gemm.interface import is_intercepted, is_tracked


class Bilinear(Protocol):
    """Multiplies plain tensors of any strides, with no bias. Each result is a new tensor."""

    def product(self, values: Tensor, x: Tensor) -> Tensor:
        """Computes `x @ A.T`, for `x` of [batch, in]."""

    def transposed(self, values: Tensor, y: Tensor) -> Tensor:
        """Computes `y @ A`, for `y` of [batch, out]."""

    def sampled(self, x: Tensor, y: Tensor) -> Tensor:
        """Computes `y.T @ x` at the places of the pattern, in the order of the values."""


def contract(
    form: Bilinear, values: Tensor | None = None, x: Tensor | None = None, y: Tensor | None = None
) -> Tensor:
    """Computes whichever of `values`, `x` and `y` is not given, as a differentiable result."""
    given = [one for one in (values, x, y) if one is not None]
    is_followed = is_tracked(*given) or any(map(is_intercepted, given))
    compute = _Contraction.apply if is_followed else _Contraction.forward
    result: Tensor = compute(form, values, x, y)
    return result


class _Contraction(torch.autograd.Function):
    @staticmethod
    def forward(form: Bilinear, values: Any, x: Any, y: Any) -> Tensor:
        values, x, y = (None if one is None else one.resolve_neg() for one in (values, x, y))
        if values is None:
            result = form.sampled(x, y)
        else:
            result = form.transposed(values, y) if x is None else form.product(values, x)
        # Autograd forbids changing a view in place if it was made in here.
        return result.detach()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.form, *operands = inputs
        ctx.wanted = [one is None for one in operands].index(True)
        ctx.save_for_backward(*operands)
        ctx.save_for_forward(*operands)
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, ...]:
        known = _with(ctx.saved_tensors, ctx.wanted, gradient)
        return None, *(
            contract(ctx.form, *_with(known, n, None)) if needed and gradient is not None else None
            for n, needed in enumerate(ctx.needs_input_grad[1:])
        )

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Tensor | None) -> Tensor:
        first, *rest = (
            contract(ctx.form, *_with(ctx.saved_tensors, n, tangent))
            for n, tangent in enumerate(tangents)
            if tangent is not None
        )
        return sum(rest, first)

    @staticmethod
    def vmap(
        info: Any, axes: tuple[int | None, ...], form: Bilinear, *operands: Any
    ) -> tuple[Tensor, int]:
        pairs = list(zip(operands, axes[1:], strict=True))
        if operands[0] is not None and axes[1] is None:
            # With the same values, the mapped axis is more of the batch.
            place = 1 if operands[2] is None else 2
            stack = operands[place].movedim(axes[1 + place], 0)
            rows = contract(form, *_with(operands, place, stack.flatten(0, 1)))
            return rows.unflatten(0, stack.shape[:2]), 0
        each = [
            contract(form, *(one if axis is None else one.select(axis, n) for one, axis in pairs))
            for n in range(info.batch_size)
        ]
        return torch.stack(each), 0


def _with(operands: Any, place: int, operand: Tensor | None) -> list[Tensor | None]:
    return [operand if n == place else one for n, one in enumerate(operands)]
