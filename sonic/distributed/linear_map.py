"""Lets autograd and `torch.func` follow a linear map whose steps they cannot see."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch._C._functorch import TransformType, get_interpreter_stack, is_legacy_batchedtensor
from torch.autograd import forward_ad

from sonic.kernels.gemm.interface import is_tracked

FeatureMap = Callable[[Tensor], Tensor | None]
"""Maps the last dimension of a plain tensor, or gives None if the result is on another rank."""


@dataclass(frozen=True)
class LinearMap:
    """Joins a map to its transpose. Each is the other's derivative, to any order."""

    forward: FeatureMap
    transposed: FeatureMap
    without_bias: FeatureMap | None = None
    """The linear part of `forward`, if that adds a constant."""
    missing_width: int = 0
    """Zeros of so many features stand in for a result that is on another rank."""

    def __call__(self, x: Tensor) -> Tensor:
        result: Tensor
        if is_legacy_batchedtensor(x):
            # This is the older vmap, of `torch.autograd.grad(is_grads_batched=True)`.
            return torch._add_batch_dim(self(torch._remove_batch_dim(x, 1, 1, 0)), 0, 1)
        if is_transformed():
            result = _Transformed.apply(self, x)
        else:
            result = _record(self, x) if is_tracked(x) else self.plain(x)
        return result

    def plain(self, x: Tensor) -> Tensor:
        """Applies the map without recording it for autograd."""
        y = self.forward(x)
        # Autograd forbids changing a view in place if it was made inside a function.
        return x.new_zeros(*x.shape[:-1], self.missing_width) if y is None else y.detach()

    def run_and_save(self, x: Tensor) -> tuple[Tensor | None, None]:
        """Applies the map for `Opaque`. It is a method, since with lambdas two traces differ."""
        return self.forward(x), None

    def gradients(self, _: None, of_y: Tensor) -> list[Tensor | None]:
        return [self.transposed(of_y)]


def is_transformed() -> bool:
    """Says whether `vmap`, forward mode or a derivative of `torch.func` is under way."""
    if torch.compiler.is_dynamo_compiling():
        return False
    kinds = {one.key() for one in get_interpreter_stack() or ()}
    return TransformType.Functionalize not in kinds if kinds else forward_ad._current_level >= 0


def unchecked_apply(function: type[torch.autograd.Function]) -> Callable[..., Tensor]:
    """Gives a function's `apply` without the part that looks for `torch.func`, which is slow."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc, no-any-return]


class _Transformed(torch.autograd.Function):
    @staticmethod
    def forward(linear: LinearMap, x: Tensor) -> Tensor:
        return linear.plain(x)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[LinearMap, Tensor], output: Tensor) -> None:
        ctx.linear, x = inputs
        ctx.width = x.shape[-1]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, Tensor]:
        one = ctx.linear
        transposed = LinearMap(one.transposed, one.without_bias or one.forward, None, ctx.width)
        return None, transposed(gradient)

    @staticmethod
    def jvp(ctx: Any, _: None, tangent: Tensor) -> Tensor:
        one = ctx.linear
        linear = LinearMap(one.without_bias or one.forward, one.transposed, None, one.missing_width)
        return linear(tangent)

    @staticmethod
    def vmap(info: Any, axes: tuple[None, int], linear: LinearMap, x: Tensor) -> tuple[Tensor, int]:
        return linear(x.movedim(axes[1], 0)), 0


_record = unchecked_apply(_Transformed)
