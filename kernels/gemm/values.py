"""What a product needs to take new values, and to give their gradient. It is made at first use.

Values come in the order of the weight's CSR in the caller's numbering, whatever the storage.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from importlib import import_module
from types import ModuleType

import numpy as np
import torch
from torch import Tensor

from sonic.core.census import Ints
from sonic.core.pattern import Orders, Pattern, places
from sonic.core.tiles import Format
from sonic.kernels.gemm.hybrid import HybridKernel
from sonic.kernels.gemm.interface import Buffered, Kernel, precision_of
from sonic.kernels.gemm.sddmm import TORCH_SAMPLERS, Sddmm, on_device
from sonic.kernels.gemm.value_map import ValueCopy, find_runs, labels
from sonic.kernels.jit.selfcheck import optional_kernel, passes
from sonic.kernels.mosaic.entries import Entries, entries_of
from sonic.kernels.mosaic.tiled import Tiled


class ValueWriter:
    """Writes values into one kernel, and into its transposed copy if it has made one."""

    def __init__(
        self,
        kernel: Kernel,
        lay_out: Callable[[Tiled], Kernel],
        entries: Entries,
        orders: Orders | None,
        device: torch.device,
        uses_triton: bool,
    ) -> None:
        """Maps the `entries` that `kernel` stores. `lay_out` makes another kernel like it."""
        numbers = torch.from_numpy(_csr_numbers(entries.pattern, orders))
        entries = replace(entries, given=entries.census)
        labelled = [lay_out(replace(entries, values=one)) for one in labels(numbers, entries.dtype)]
        module = _checked("copy_values", "value copy", entries.dtype, device, uses_triton)

        def copies(part: Buffered, others: Sequence[Buffered]) -> list[ValueCopy]:
            return [
                module.RunCopy(runs) if module and runs.buffer.dtype is entries.dtype else runs.copy
                for runs in find_runs(part, others, entries.dtype)
            ]

        self._kernel = kernel
        self._copies = copies(kernel, labelled)
        self._transposed_copies = None
        if isinstance(kernel, HybridKernel) and kernel.gradient_spmm is not None:
            others = [one.transposed_spmm() for one in labelled if isinstance(one, HybridKernel)]
            self._transposed_copies = copies(kernel.gradient_spmm, others)
        self._fence = torch.zeros(1, device=device) if kernel.name == "hopper" else None

    @property
    def is_complete(self) -> bool:
        """Tells whether it knows every copy of the values that the kernel has made so far."""
        has_transposed = getattr(self._kernel, "gradient_spmm", None) is not None
        return self._transposed_copies is not None or not has_transposed

    def __call__(self, values: Tensor, transposes: bool) -> None:
        for copy in self._copies:
            copy(values)
        for copy in (self._transposed_copies or ()) if transposes else ():
            copy(values)
        if self._fence is not None:
            # Under programmatic dependent launch, a product reads its weight before the kernel
            # ahead of it has ended. This one is ahead of it, and starts only after the copies.
            self._fence.neg_()


class ValueGradient:
    """Samples `y.T @ x` at a weight's entries, in the orders in which its tiles are fullest."""

    def __init__(
        self, entries: Entries, orders: Orders | None, device: torch.device, uses_triton: bool
    ) -> None:
        pattern = entries.pattern
        order = pattern.csr_order()
        if order is not None:
            pattern = Pattern(pattern.shape, pattern.rows[order], pattern.cols[order])
        module = _checked("sddmm", "SDDMM", entries.dtype, device, uses_triton)
        samplers = module.TRITON_SAMPLERS if module else TORCH_SAMPLERS
        self._sddmm = Sddmm(pattern, entries.census, entries.dtype, device, samplers)
        self._indices = None
        if orders is not None:
            indices = (*orders, places(_csr_numbers(pattern, orders)))
            self._indices = [on_device(one, device) for one in indices]

    def __call__(self, x: Tensor, y: Tensor, dtype: torch.dtype) -> Tensor:
        if self._indices is None:
            return self._sddmm(x, y, dtype)
        rows, cols, results = self._indices
        sampled = self._sddmm(x.T.index_select(0, cols).T, y.T.index_select(0, rows).T, dtype)
        return sampled.index_select(0, results)


def stored_entries(kernel: Kernel, marks_zeros: bool) -> Entries:
    """Lists what a kernel stores, in its own numbering and with the formats that it has."""
    weight = kernel.weight
    census = None if isinstance(weight, Tensor) else weight.census
    return replace(entries_of(weight, marks_zeros), given=census)


def _csr_numbers(stored: Pattern, orders: Orders | None) -> Ints:
    """Gives the place of each stored entry among the values."""
    order = (stored if orders is None else stored.reordered(*orders.inverse())).csr_order()
    return np.arange(len(stored.rows)) if order is None else places(order)


def _checked(
    module: str, name: str, dtype: torch.dtype, device: torch.device, uses_triton: bool
) -> ModuleType | None:
    """Gives a module of portable kernels, unless PyTorch must do their work."""
    if not uses_triton:
        return None
    found = optional_kernel(name, lambda: import_module(f"sonic.kernels.gemm.portable.{module}"))
    if found and passes(name, found.check, (Format.DENSE,), precision_of(dtype), device):
        return found
    return None
