"""The product as a `torch.library` operator, for autograd, compilers, tracers and `torch.func`.

An operator takes only tensors and numbers, so a layer travels as a handle: a one-byte tensor
whose address names it. Unlike a number, a tensor lets one compiled graph serve many layers.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import torch
from torch import Tensor
from torch._C._functorch import TransformType, get_interpreter_stack, is_legacy_batchedtensor
from torch.autograd import forward_ad

from sonic.core.errors import SonicError, warn
from sonic.distributed.groups import Communicator
from sonic.distributed.linear_map import is_transformed, unchecked_apply
from sonic.distributed.methods import methods_named
from sonic.distributed.sums import multiply_and_sum
from sonic.kernels.gemm.dispatch import Product
from sonic.kernels.gemm.interface import accumulator, is_intercepted, over_rows
from sonic.kernels.jit.cuda import prepared

NO_WEIGHT_GRADIENTS = (
    "a Sonic layer's weight and bias are constants, and get no gradients. "
    "Build it from weight.detach() and bias.detach(), or with trainable=True."
)
_ONLY_X = f"Only x gets a gradient: {NO_WEIGHT_GRADIENTS}"
with torch.inference_mode(False):
    _WEIGHT = torch.empty(0, dtype=torch.float32, device="cpu", requires_grad=True)
    """Stands in autograd's graph for any layer's weight."""


class Mode(NamedTuple):
    """Selects one of a weight's products: plain or transposed, with or without its bias."""

    transposed: bool = False
    with_bias: bool = True
    """A transposed product never has a bias."""
    by_columns: bool = False
    """Whether the operand and the result are [features, batch], and not [..., features]."""

    def backward(self) -> "Mode":
        """Returns the product that gives the gradient of this one's operand."""
        return Mode(not self.transposed, False, self.by_columns)


FORWARD = Mode()
TRANSPOSED = FORWARD.backward()
WITHOUT_BIAS = TRANSPOSED.backward()


@dataclass(eq=False)
class Binding:
    """Holds a layer's product. All its handles lead here, so that traces follow a reload."""

    product: Any
    make_twin: Callable[[Product, torch.dtype, bool], Product] | None = None
    """Makes a twin, which is a copy of the weight in another type or without its bias."""
    twins: dict[tuple[torch.dtype, bool], Product] = field(default_factory=dict)

    def twin(self, dtype: torch.dtype, with_bias: bool) -> Product:
        """Returns the product in `dtype`, and exactly linear unless it is `with_bias`.

        A kernel is bound to its type and its bias. So any other takes a copy of the weight, which
        is kept until the layer is reloaded, and which updates of its values reach too.
        """
        product: Product = self.product
        target = product.target
        is_linear = target.bias is None and target.rounding is None
        if dtype is product.dtype and (with_bias or is_linear):
            return product
        key = dtype, with_bias and target.bias is not None
        if key not in self.twins:
            if product.is_written_by_graph:
                raise SonicError(
                    "this call needs a second copy of the weight, which a CUDA graph that updates "
                    "its values would not reach. Make one such call before capturing the update."
                )
            assert self.make_twin is not None
            self.twins[key] = prepared(target.device, partial(self.make_twin, product, *key))
        return self.twins[key]

    def drop_twins(self) -> None:
        while self.twins:
            self.twins.popitem()[1].retire()


_bindings: WeakValueDictionary[int, Binding] = WeakValueDictionary()
# A compiled CUDA graph is recorded anew only if a handle's address changes, so none is reused.
_addresses_taken: list[torch.UntypedStorage] = []


def new_handle(binding: Binding) -> Tensor:
    """Returns a one-byte tensor by which operators find this binding."""
    with torch.inference_mode(False):
        handle = torch.zeros(1, dtype=torch.uint8, device=binding.product.target.device)
    # Autograd saves the handle, and may outlive the layer.
    handle.binding = binding  # type: ignore[attr-defined]
    _bindings[handle.data_ptr()] = binding
    _addresses_taken.append(handle.untyped_storage())
    return handle


def launch(x: Tensor, handle: Any, mode: Mode, dtype: torch.dtype | None = None) -> Tensor:
    """Multiplies directly, unseen by autograd and tracers. A `dtype` selects a wider copy."""
    binding = handle.binding
    product: Product = binding.product
    transposed, with_bias, by_columns = mode
    if dtype is not None or not (transposed or with_bias):
        product = binding.twin(dtype or product.dtype, with_bias or transposed)
    if not by_columns:
        return over_rows(product.transposed, x) if transposed else product.forward(x)
    y: Tensor = product.transposed_matmul(x) if transposed else product.matmul(x)
    return y.detach() if y._is_view() else y


def multiply(x: Tensor, handle: Tensor, mode: Mode, width: int, dtype: torch.dtype) -> Tensor:
    """Multiplies through an operator that PyTorch sees. The result has `width` and `dtype`."""
    if mode.by_columns:
        return multiply(x.t(), handle, Mode(*mode[:2]), width, dtype).t().clone()
    if not torch.compiler.is_dynamo_compiling() and is_differentiated():
        y: Tensor = _Linear.apply(x, handle, width, dtype, mode.transposed, mode.with_bias)
        return y
    return _operator(mode.transposed, mode.with_bias)(x, handle, width, dtype)


def _operator(transposed: bool, with_bias: bool) -> Callable[..., Tensor]:
    return linear_transposed if transposed else linear if with_bias else linear_without_bias


@torch.library.custom_op("sonic::linear", mutates_args=())
def linear(x: Tensor, handle: Tensor, width: int, dtype: torch.dtype) -> Tensor:
    product = product_of(handle)
    _check_unchanged(x, product.in_features, product.dtype, product)
    y: Tensor = product.forward(x)
    return y


@torch.library.custom_op("sonic::linear_without_bias", mutates_args=())
def linear_without_bias(x: Tensor, handle: Tensor, width: int, dtype: torch.dtype) -> Tensor:
    product = product_of(handle)
    # The gradient of a shard's partial sums has their type, which may be wider.
    x = x.to(product.dtype) if x.dtype is accumulator(product.dtype) else x
    _check_unchanged(x, product.in_features, product.dtype, product)
    return _bindings[handle.data_ptr()].twin(product.dtype, False).forward(x)


@torch.library.custom_op("sonic::linear_summed", mutates_args=())
def linear_summed(x: Tensor, handle: Tensor, width: int, dtype: torch.dtype, group: str) -> Tensor:
    """Joins a product to its all-reduce, so that it can write straight to symmetric memory."""
    product = product_of(handle)
    _check_unchanged(x, product.in_features, product.dtype, product)
    ranks = Communicator(methods_named(group).members)
    return over_rows(partial(multiply_and_sum, ranks, product), x)


@torch.library.custom_op("sonic::linear_transposed", mutates_args=())
def linear_transposed(y: Tensor, handle: Tensor, width: int, dtype: torch.dtype) -> Tensor:
    product = product_of(handle)
    _check_unchanged(y, product.out_features, product.target.out_dtype, product)
    return over_rows(partial(product.transposed, out_dtype=dtype), y)


def product_of(handle: Tensor) -> Any:
    """Returns the product of the layer that a handle names, which is of that layer's kind."""
    if (binding := _bindings.get(handle.data_ptr())) is None:
        raise SonicError(
            "a traced graph refers to a Sonic layer that is not in this process. "
            "Build the layer and trace it again."
        )
    return binding.product


def _check_unchanged(operand: Tensor, width: int, dtype: torch.dtype, product: Product) -> None:
    """Repeats the checks that a trace leaves out, as the layer may have been moved since."""
    device = product.target.device
    if (operand.shape[-1:], operand.dtype, operand.device) != ((width,), dtype, device):
        raise SonicError(
            f"a recorded call gave a Sonic layer {operand.dtype} of shape {tuple(operand.shape)} "
            f"on {operand.device}, and it takes {dtype} of width {width} on {device}. "
            "Pass that, or record the call again if the layer was moved or cast."
        )


def is_differentiated_by_transform() -> bool:
    transforms = get_interpreter_stack() or ()
    return any(one.key() in (TransformType.Grad, TransformType.Jvp) for one in transforms)


def is_differentiated() -> bool:
    """Says whether a derivative is being taken that ignores those which an operator registers."""
    return forward_ad._current_level >= 0 or is_differentiated_by_transform()


def _result_like(x: Tensor, handle: Tensor, width: int, dtype: torch.dtype) -> Tensor:
    return x.new_empty(*x.shape[:-1], width, dtype=dtype)


def _batched(
    operator: Callable[..., Tensor], info: Any, axes: tuple[int | None, ...], x: Tensor, *rest: Any
) -> tuple[Tensor, int]:
    """Serves `torch.vmap`, whose axis becomes one more leading dimension of `x`."""
    x_axis, handle_axis, *_ = axes
    if x_axis is None or handle_axis is not None:
        raise SonicError("vmap cannot map over the weights of Sonic layers. Call each in turn.")
    return operator(x.movedim(x_axis, 0), *rest), 0


def _remember_input(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, handle, *_ = inputs
    ctx.save_for_backward(handle)
    ctx.width = x.shape[-1]
    ctx.dtype = x.dtype


def _gradient(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
    (handle,) = ctx.saved_tensors
    return multiply(grad, handle, TRANSPOSED, ctx.width, ctx.dtype), None, None, None


def _gradient_of_transposed(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
    (handle,) = ctx.saved_tensors
    return multiply(grad, handle, WITHOUT_BIAS, ctx.width, ctx.dtype), None, None, None


class _EagerLinear(torch.autograd.Function):
    """Serves a call that only autograd follows, in a fraction of the operator's time."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, handle: Any, mode: Mode) -> Tensor:
        # Autograd then refuses a backward pass after a reload.
        ctx.save_for_backward(handle)
        product = handle.binding.product
        ctx.called = handle, product, mode
        y: Tensor = product.forward(x) if mode is FORWARD else launch(x, handle, mode)
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        _ = ctx.saved_tensors
        handle, product, mode = ctx.called
        back = TRANSPOSED if mode is FORWARD else mode.backward()
        was_moved = handle.binding.product is not product
        if was_moved or is_intercepted(grad) or is_legacy_batchedtensor(grad):
            return multiply(grad, handle, back, *result_of(product, back)), None, None
        is_followed = grad.requires_grad and torch.is_grad_enabled()
        return (record if is_followed else launch)(grad, handle, back), None, None


record: Callable[[Tensor, Tensor, Mode], Tensor] = unchecked_apply(_EagerLinear)
"""Multiplies `x` by the layer of a handle, and records the call for autograd."""


def result_of(product: Product, mode: Mode) -> tuple[int, torch.dtype]:
    """Gives the features and the type of a product's result."""
    if mode.transposed:
        return product.in_features, product.dtype
    return product.out_features, product.target.out_dtype


class _Linear(torch.autograd.Function):
    """Wraps the operators for `torch.func` and forward mode, which ignore their own derivatives."""

    @staticmethod
    def forward(x: Tensor, handle: Tensor, width: int, dtype: torch.dtype, *mode: bool) -> Any:
        return _operator(*mode)(x, handle, width, dtype)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        _remember_input(ctx, inputs, output)
        ctx.save_for_forward(inputs[1])
        ctx.result = inputs[2:4]
        ctx.transposed = inputs[4]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        gradient = _gradient_of_transposed if ctx.transposed else _gradient
        return *gradient(ctx, grad), None, None

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, *_: Any) -> Tensor:
        (handle,) = ctx.saved_tensors
        return multiply(tangent, handle, Mode(ctx.transposed, False), *ctx.result)

    @classmethod
    def vmap(cls, *args: Any) -> tuple[Tensor, int]:
        return _batched(cls.apply, *args)


for _one, _backward in [
    (linear, _gradient),
    (linear_without_bias, _gradient),
    (linear_transposed, _gradient_of_transposed),
]:
    _one.register_fake(_result_like)
    _one.register_vmap(partial(_batched, _one))
    _one.register_autograd(_backward, setup_context=_remember_input)
linear_summed.register_fake(lambda *arguments: _result_like(*arguments[:-1]))


@dataclass(eq=False)
class BackwardWarning:
    """Warns in a layer's first backward pass. Hooking every call would double its host time."""

    message: str = _ONLY_X
    is_due: bool = True

    def watch(self, y: Tensor) -> None:
        if self.is_due:
            y.register_hook(self._warn)

    def _warn(self, _: Tensor) -> None:
        self.is_due = False
        warn(self.message)


def without_weight_gradient(y: Tensor, warning: BackwardWarning) -> Tensor:
    """Gives `y`, as if it depended on a weight that requires a gradient.

    A backward pass warns, or raises if it has no `x` to serve and so is meant only for the weight.
    """
    if y.requires_grad and not torch.compiler.is_compiling():
        warning.watch(y)
        return y
    if is_transformed():
        return y
    mark = _MissingWeightGradient.apply if is_intercepted(y) else _mark_eagerly
    marked: Tensor = mark(y, _WEIGHT)
    return marked


class _MissingWeightGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, y: Tensor, weight: Tensor) -> Tensor:
        return y.clone() if torch.compiler.is_compiling() else y.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        return gradient, _report_missing_gradient(gradient, ctx.needs_input_grad[0])


_mark_eagerly = unchecked_apply(_MissingWeightGradient)


@torch.library.custom_op("sonic::report_missing_gradient", mutates_args=())
def _report_missing_gradient(gradient: Tensor, serves_x: bool) -> Tensor:
    """Raises or warns. As an operator, it does so when a compiled backward pass runs."""
    if not serves_x:
        raise SonicError(NO_WEIGHT_GRADIENTS)
    warn(_ONLY_X)
    return torch.empty_like(_WEIGHT)


_report_missing_gradient.register_fake(lambda *_: torch.empty(0, dtype=_WEIGHT.dtype, device="cpu"))
