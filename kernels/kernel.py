"""What a code path must offer."""

import contextlib
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from sonic.core.dtypes import DType
from sonic.kernels.tiled import Tiled

LONGEST_SUM = 1 << 16
"""Terms that a library may add one by one in fp32. Their error is 4e-6, and grows as the root."""


class KernelFailure(RuntimeError):
    """A code path cannot compile here, or gave a wrong answer when checked."""

    @classmethod
    def of_compiler(cls, version: str, error: BaseException) -> "KernelFailure":
        while error.__cause__ is not None:
            error = error.__cause__
        reason = " ".join(f"{type(error).__name__}: {error}".split())
        return cls(f"does not compile on Triton {version} ({reason[:300]})")


@dataclass(frozen=True, eq=False)
class Target:
    """Where a product runs and what becomes of its sums."""

    device: torch.device
    out_dtype: torch.dtype
    bias: Tensor | None
    """On `device`, in the accumulator's type."""


class Kernel(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def weight(self) -> Tiled | Tensor:
        """The only copy of the weight that this path keeps."""

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        """The memory behind `weight`."""

    def __call__(self, x: Tensor) -> Tensor:
        """Takes [batch, in] with any strides to a contiguous [batch, out]. No size is zero."""


def exactly(device: torch.device) -> contextlib.AbstractContextManager[object]:
    """Keeps the caller's autocast from narrowing the products of plain PyTorch."""
    if torch.is_autocast_enabled(device.type):
        return torch.autocast(device.type, enabled=False)
    return contextlib.nullcontext()


def is_tracked(*tensors: Tensor) -> bool:
    """Whether autograd records what is done with any of them."""
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)


def is_traced() -> bool:
    """Whether a tracer records this call, to replay it later with no Python and in any grad mode.

    `torch.compile` does not count, since it guards on what a call has branched on.
    """
    if torch.compiler.is_compiling():
        return torch.compiler.is_exporting()
    return torch._C._is_tracing() or torch._C._len_torch_dispatch_stack() > 0


def torch_dtype(dtype: DType) -> torch.dtype:
    found: torch.dtype = getattr(torch, dtype.torch_name)
    return found


def accumulator(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)
