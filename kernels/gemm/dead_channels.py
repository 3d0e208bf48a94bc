"""Multiplies the columns that dead-channel elimination left out, if their inputs stop being zero.

The check is made on the device in every call, so it holds under a CUDA graph and makes no host
wait. Until they are needed, the columns stay in pinned host memory, which a kernel can read.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from sonic.core.errors import warn
from sonic.kernels.jit.cuda import run_outside_capture
from sonic.kernels.jit.selfcheck import optional_kernel

AddIf = Callable[[Tensor, Tensor, Tensor, Tensor, Tensor], None]
"""This is the signature of `add_if` in `portable/conditional.py`."""


@dataclass
class _Placed:
    """Holds what calls on one device and in one dtype use. A captured graph may refer to it."""

    cols: Tensor
    on_host: Tensor
    was_revived: Tensor
    """The kernel sets this flag, which lies on the host, when it finds a nonzero input."""
    on_device: Tensor | None = None


class DeadColumns:
    """Holds the columns of one layer whose inputs were all zero when it was built."""

    def __init__(self, name: str, cols: Tensor, values: Tensor) -> None:
        """Keeps `values`, which has the columns `cols` of the weight, on the host."""
        self._name = name
        self._cols = cols
        self._values = values
        self._placed: dict[tuple[torch.device, torch.dtype], _Placed] = {}
        self._has_warned = False

    def add_if_revived(self, y: Tensor, x: Tensor, *, may_allocate: bool) -> None:
        """Adds the columns' product to a contiguous `y`, unless their inputs are all zero."""
        placed = self._place(x.device, y.dtype)
        inputs = x.index_select(-1, placed.cols)
        if not x.is_cuda:
            if inputs.any():
                self._warn()
                y.add_(self.product(x, y.dtype))
            return
        add_if = _checked_kernel(x.device, y.dtype)
        if add_if is None:
            y.add_(self.product(x, y.dtype))
            return
        if placed.on_device is None and placed.was_revived.item():
            self._warn()
            if may_allocate:
                self._move(placed)
        flat = inputs.to(y.dtype).reshape(-1, inputs.shape[-1])
        weight = placed.on_host if placed.on_device is None else placed.on_device
        add_if(y.view(-1, y.shape[-1]), flat, weight, flat.any(), placed.was_revived)

    def product(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        """Computes the columns' product by operators that autograd and tracers can follow."""
        if torch.compiler.is_compiling() or not x.is_cuda or type(x) is not Tensor:
            cols = self._cols.to(x.device)
            weight = self._values.to(x.device, dtype)
        else:
            placed = self._place(x.device, dtype)
            cols = placed.cols
            weight = self._move(placed)
        inputs = x.index_select(-1, cols)
        if dtype is torch.float32:
            # A long fp32 sum would pass its bound, and TF32 may be on.
            return (inputs.double() @ weight.double().T).to(dtype)
        return (inputs.to(dtype) @ weight.T).to(dtype)

    def reload(self, values: Tensor) -> None:
        """Writes new values in place, so that captured graphs follow."""
        self._values = values
        for placed in self._placed.values():
            if placed.cols.is_cuda:
                torch.cuda.synchronize(placed.cols.device)
                placed.on_host.copy_(values)
            if placed.on_device is not None:
                placed.on_device.copy_(values)

    def __reduce__(self) -> tuple[Any, ...]:
        return DeadColumns, (self._name, self._cols, self._values)

    def _place(self, device: torch.device, dtype: torch.dtype) -> _Placed:
        def place() -> _Placed:
            mark = torch.zeros(1, dtype=torch.int32, device="cpu")
            tensors = self._values.to(dtype).contiguous(), mark
            pinned = (one.pin_memory() if device.type == "cuda" else one for one in tensors)
            return _Placed(self._cols.to(device), *pinned)

        if (device, dtype) not in self._placed:
            self._placed[device, dtype] = run_outside_capture(device, place)
        return self._placed[device, dtype]

    def _move(self, placed: _Placed) -> Tensor:
        if placed.on_device is None:
            device = placed.cols.device
            placed.on_device = run_outside_capture(device, lambda: placed.on_host.to(device))
        return placed.on_device

    def _warn(self) -> None:
        if not self._has_warned:
            self._has_warned = True
            warn(
                f"Inputs of {self._name} that were dead for example_inputs are not zero in every "
                "call. It then multiplies them too, which is slower."
            )


@functools.cache
def _checked_kernel(device: torch.device, dtype: torch.dtype) -> AddIf | None:
    """Gives the conditional kernel, or None if PyTorch must always multiply the columns."""
    if dtype is torch.float64:
        return None

    def load() -> AddIf:
        from sonic.kernels.gemm.portable.conditional import add_if, check

        run_outside_capture(device, lambda: check(device, dtype))
        return add_if

    return optional_kernel("dead-channel", load)
