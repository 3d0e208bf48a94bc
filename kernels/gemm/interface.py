"""What a code path must offer, and when PyTorch lets a kernel be launched directly."""

import contextlib
import functools
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, replace
from typing import Protocol, Self

import torch
from torch import Tensor
from torch.autograd import forward_ad

from sonic.core.census import TileCensus
from sonic.core.dtypes import DType
from sonic.core.precision import Precision, Rounding
from sonic.kernels.mosaic.quantization import Quantization
from sonic.kernels.mosaic.tiled import Tiled

_UNCHANGED = contextlib.nullcontext()
_PRE_DISPATCH = torch._C.DispatchKey.PreDispatch
empty_on_current_gpu = torch._C._dynamo.guards._empty_strided_cuda  # type: ignore[attr-defined]
"""Inductor's code allocates with this, which goes around PyTorch's dispatcher."""


class KernelFailure(RuntimeError):
    """A code path cannot compile here, or gave a wrong answer when checked."""

    @classmethod
    def of_compiler(cls, version: str, error: BaseException) -> "KernelFailure":
        """Builds the failure for an error of this version of Triton, from its first cause."""
        while error.__cause__ is not None:
            error = error.__cause__
        reason = " ".join(f"{type(error).__name__}: {error}".split())
        return cls(f"does not compile on Triton {version} ({reason[:300]})")


@dataclass(frozen=True, eq=False)
class Target:
    """Says where a product runs and what becomes of its sums."""

    device: torch.device
    out_dtype: torch.dtype
    bias: Tensor | None
    """The bias lies on `device`, in the accumulator's type."""
    rounding: Rounding | None = None
    """This says at which batches `x` is rounded to the 8-bit type of a quantised weight."""

    def precision(self, dtype: torch.dtype, quantization: Quantization | None = None) -> Precision:
        """Gives the precision of a product here whose `x` has `dtype`, and is not rounded."""
        precision = replace(precision_of(dtype), output=DType.parse(self.out_dtype))
        if quantization is None:
            return precision
        return replace(precision, weight=quantization.type, scales=quantization.scheme)


@dataclass(frozen=True, eq=False)
class Buffers:
    """Lists the tensors that a launch reads, with the pattern apart from the values."""

    pattern: tuple[Tensor, ...] = ()
    """These say where the values belong. New values for the same pattern leave them alone."""
    values: tuple[Tensor, ...] = ()
    """These hold the weight's values. The tuned paths keep each tile's pattern among them."""
    bias: tuple[Tensor, ...] = ()

    def __add__(self, other: "Buffers") -> "Buffers":
        return Buffers(
            self.pattern + other.pattern, self.values + other.values, self.bias + other.bias
        )

    def __iter__(self) -> Iterator[Tensor]:
        return iter(self.pattern + self.values + self.bias)

    def with_bias(self, bias: Tensor | None) -> "Buffers":
        """Adds a bias to the list, if there is one."""
        return self if bias is None else self + Buffers(bias=(bias,))


class Buffered(Protocol):
    """Launches kernels that read a weight from fixed addresses, where another can be written."""

    @property
    def buffers(self) -> Buffers:
        """Lists every tensor that a launch reads and that `layout` does not determine."""

    @property
    def layout(self) -> Hashable:
        """Gives what a launch depends on, beside the shapes and the contents of `buffers`."""


class Kernel(Buffered, Protocol):
    """Holds one weight, laid out for one code path, and multiplies by it."""

    @property
    def name(self) -> str:
        """Gives the name of the code path, as `layer.kernel` shows it."""

    @property
    def weight(self) -> Tiled | Tensor:
        """Gives the only copy of the weight that this path keeps."""

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        """Lists the memory behind `weight`."""

    def __call__(self, x: Tensor) -> Tensor:
        """Takes [batch, in] with any strides to a contiguous [batch, out]. No size is zero."""

    def transposed(self, y: Tensor, dtype: torch.dtype) -> Tensor:
        """Computes `y @ weight` for such a [batch, out], which on a GPU has the weight's type.

        The result is contiguous, and its `dtype` is the weight's or its accumulator's.
        """

    def adopt_census(self, source: Self) -> None:
        """Takes from a kernel whose buffers were copied into this one's all that the host keeps.

        That is the counts of nonzeros, and any scales that are not among the buffers.
        """


def tile_layout(census: TileCensus) -> Hashable:
    """Gives the place and the format of each tile, in a form that can be compared."""
    return census.tile_rows.tobytes(), census.tile_cols.tobytes(), census.formats.tobytes()


def without_autocast(device: torch.device) -> contextlib.AbstractContextManager[object]:
    """Keeps the caller's autocast from narrowing the products of plain PyTorch."""
    # Asking for the device's type takes longer than asking about every device at once.
    if torch._C._is_any_autocast_enabled() and torch.is_autocast_enabled(device.type):
        return torch.autocast(device.type, enabled=False)
    return _UNCHANGED


def on_device(device: torch.device) -> contextlib.AbstractContextManager[object]:
    """Makes `device` current, since Triton launches there whichever GPU holds the tensors."""
    if device.type != "cuda" or torch._C._cuda_getDevice() == device.index:
        return _UNCHANGED
    return torch.cuda.device(device)


def is_tracked(*tensors: Tensor) -> bool:
    """Says whether autograd records what is done with any of these tensors."""
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)


def is_traced() -> bool:
    """Says whether a tracer records this call, to replay it with no Python in any grad mode.

    `torch.compile` does not count, since it guards on what a call has branched on.
    """
    if torch.compiler.is_compiling():
        # In torch 2.11, `torch.compile` takes `is_exporting()` to be always true.
        return torch.compiler._is_exporting_flag
    return _is_traced_eagerly()


def _is_traced_eagerly() -> bool:
    return (
        torch._C._is_tracing()
        or torch._C._len_torch_dispatch_stack() > 0
        or torch._C._dispatch_tls_is_dispatch_key_included(_PRE_DISPATCH)
    )


def needs_dispatch(x: Tensor) -> bool:
    """Says whether PyTorch must see what is done with `x`, which rules out a direct launch."""
    return is_intercepted(x) or (x.requires_grad and torch.is_grad_enabled())


def is_intercepted(x: Tensor) -> bool:
    """Says whether anything but autograd's backward mode must see what is done with `x`.

    A compiler, a tracer or a transform would miss a direct launch. The values of a subclass or of a
    negated view are not those in its memory.
    """
    return (
        torch.compiler.is_compiling()
        or type(x) is not Tensor
        or _is_traced_eagerly()
        or torch._C._are_functorch_transforms_active()
        or forward_ad._current_level >= 0
        or x.is_neg()
    )


def new_matrix(like: Tensor, rows: int, cols: int, dtype: torch.dtype) -> Tensor:
    """Allocates a matrix where `like` is. On the current GPU, `new_empty` takes thrice as long."""
    if like.is_cuda and like.get_device() == torch._C._cuda_getDevice():
        matrix: Tensor = empty_on_current_gpu((rows, cols), (cols, 1), dtype)
        return matrix
    return like.new_empty(rows, cols, dtype=dtype)


def over_rows(multiply: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """Applies a product of matrices to `x` of any rank. The result is not a view.

    Autograd refuses to change a view in place if an operator returned it, or if it was made in
    another grad mode. Nothing else refers to a product's result, so it can be detached.
    """
    if x.ndim == 2:
        y = multiply(x)
        return y.detach() if y._is_view() else y
    y = multiply(x.flatten(0, -2) if x.ndim > 2 else x[None])
    if y._is_view() or not y.is_contiguous():
        return y.view(*x.shape[:-1], y.shape[1]).detach()
    return y.resize_(*x.shape[:-1], y.shape[1])


def torch_dtype(dtype: DType) -> torch.dtype:
    found: torch.dtype = getattr(torch, dtype.torch_name)
    return found


@functools.cache
def precision_of(dtype: torch.dtype) -> Precision:
    """Gives the precision of a product whose weight, `x` and `y` all have `dtype`."""
    return Precision.of(DType.parse(dtype))


def accumulator(dtype: torch.dtype) -> torch.dtype:
    """Gives the type in which products of this type are summed."""
    return torch.promote_types(dtype, torch.float32)
