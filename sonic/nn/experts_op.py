"""The grouped product as a `torch.library` operator, for autograd, compilers and tracers."""

from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.autograd import forward_ad

from sonic.core.errors import SonicError
from sonic.distributed.autograd import NO_SECOND_DERIVATIVE
from sonic.kernels.gemm.grouped.product import GroupedProduct
from sonic.kernels.gemm.interface import accumulator
from sonic.nn.op import is_differentiated_by_transform, product_of


def refuse_transforms(x: Tensor) -> None:
    """Raises for a derivative that would otherwise ignore the operator's own, and be wrong."""
    if torch.compiler.is_compiling():
        return
    has_tangent = forward_ad._current_level >= 0 and forward_ad.unpack_dual(x).tangent is not None
    if has_tangent or is_differentiated_by_transform():
        raise SonicError(
            "experts have no derivative under torch.func or in forward mode. "
            "Use backward() or torch.autograd.grad."
        )


@torch.library.custom_op("sonic::grouped", mutates_args=())
def grouped(x: Tensor, experts: Tensor, handle: Tensor, width: int, dtype: torch.dtype) -> Tensor:
    """Multiplies by the experts of the layer that `handle` names, giving `width` of `dtype`."""
    product: GroupedProduct = product_of(handle)
    device = product.target.device
    if (x.dtype, x.device, experts.device) != (product.dtype, device, device):
        raise SonicError(
            f"a recorded call gave a Sonic layer {x.dtype} on {x.device}, and it takes "
            f"{product.dtype} on {device}. Record the call again if the layer was moved or cast."
        )
    return product(x, experts).detach()


@torch.library.custom_op("sonic::grouped_transposed", mutates_args=())
def grouped_transposed(y: Tensor, experts: Tensor, handle: Tensor, width: int) -> Tensor:
    """Gives the gradient of each slot's `x`, in the accumulator's type."""
    product: GroupedProduct = product_of(handle)
    return product.transposed(y, experts).detach()


@grouped.register_fake
def _(x: Tensor, experts: Tensor, handle: Tensor, width: int, dtype: torch.dtype) -> Tensor:
    return x.new_empty(*experts.shape, width, dtype=dtype)


@grouped_transposed.register_fake
def _(y: Tensor, experts: Tensor, handle: Tensor, width: int) -> Tensor:
    return y.new_empty(*experts.shape, width, dtype=accumulator(y.dtype))


def _remember_routing(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, experts, handle, _, _ = inputs
    ctx.save_for_backward(experts, handle)
    ctx.ndim = x.ndim
    ctx.width = x.shape[-1]
    ctx.dtype = x.dtype


def _gradient(ctx: Any, of_y: Tensor) -> tuple[Tensor, None, None, None, None]:
    of_slots = grouped_transposed(of_y, *ctx.saved_tensors, ctx.width)
    of_x = of_slots.sum(1) if ctx.ndim == 2 else of_slots
    return of_x.to(ctx.dtype), None, None, None, None


def _gradient_of_transposed(ctx: Any, gradient: Tensor) -> NoReturn:
    raise SonicError(NO_SECOND_DERIVATIVE)


grouped.register_autograd(_gradient, setup_context=_remember_routing)
grouped_transposed.register_autograd(_gradient_of_transposed)
