"""Gradients where autograd cannot follow: through collectives, and into a constant weight.

A gradient lies where its tensor does. That of a tensor on all ranks is the same on all of them.
"""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from sonic.core.errors import SonicError

NO_WEIGHT_GRADIENTS = (
    "a Sonic layer's weight and bias are constants, and get no gradients. "
    "Build it from weight.detach() and bias.detach(), or train a dense layer."
)


class AcrossRanks(torch.autograd.Function):
    """Gives `forward()`, and from its gradient has `backward` give those of `inputs`.

    Where `forward` gives None, a result of no features stands in, so that this rank can still
    join the backward pass. Where `backward` does, the input was not used.
    """

    @staticmethod
    def forward(
        ctx: Any,
        forward: Callable[[], Tensor | None],
        backward: Callable[[Tensor], Sequence[Tensor | None]],
        *inputs: Tensor,
    ) -> Tensor:
        ctx.gradients, ctx.shapes = backward, [tensor.shape for tensor in inputs]
        y = forward()
        # Detached, since autograd forbids changing a view in place if it was made in here.
        return inputs[0].new_empty(len(inputs[0]), 0) if y is None else y.detach()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        found = zip(ctx.gradients(gradient), ctx.shapes, strict=True)
        return None, None, *(gradient.new_zeros(shape) if g is None else g for g, shape in found)


class RefuseGradient(torch.autograd.Function):
    """Gives `y`, as if it depended on a weight that requires a gradient."""

    @staticmethod
    def forward(ctx: Any, y: Tensor, weight: Tensor) -> Tensor:
        return y.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> NoReturn:
        raise SonicError(NO_WEIGHT_GRADIENTS)
