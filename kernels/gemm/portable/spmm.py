"""Multiplies scattered entries on a GPU, with the kernel that suits the batch."""

from collections.abc import Hashable
from functools import cached_property, partial
from typing import Protocol

import torch
from torch import Tensor
from torch.nn.functional import pad

from sonic.core.census import Ints
from sonic.core.cost.scattered import (
    LONGEST_SLICE,
    Spread,
    can_slice,
    slice_steps,
    sliced_clocks,
    slot_clocks,
)
from sonic.core.tiles import Format, tiles_along
from sonic.kernels.formats.scattered import Scattered, index_dtype
from sonic.kernels.gemm.hybrid import HybridKernel
from sonic.kernels.gemm.interface import Buffers, Target, new_matrix, precision_of
from sonic.kernels.gemm.portable.slots import SlotSpmm
from sonic.kernels.gemm.portable.spmv import Spmv
from sonic.kernels.jit.bound import MOST_REMEMBERED
from sonic.kernels.jit.cuda import architecture_of, prepared
from sonic.kernels.jit.selfcheck import check_once, passes
from sonic.kernels.mosaic.tiled import Tiled

_LEAST_HOT_ENTRIES = 1 << 23
"""Keeping hot columns takes a launch and their loads, which fewer entries do not make up for."""
_HAVE_ROOM_FOR_HOT_COLUMNS = ("sm_90", "sm_100", "sm_103")


class _SpmmKernel(Protocol):
    """Launches one of the kernels for scattered entries."""

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        """Lists the tables that it has made."""

    def __call__(self, x: Tensor, y: Tensor, base: Tensor | None) -> None:
        """Writes `entries @ x + base` to `y`, which is contiguous or the transpose of that."""


class PortableSpmm:
    """Keeps one copy of the entries, in CSR order. Each kernel makes its tables when first used."""

    def __init__(self, entries: Scattered, shape: tuple[int, int], target: Target) -> None:
        self._shape = shape
        self._out_dtype = target.out_dtype
        self._count = len(entries.cols)
        self._cols = pad(entries.cols, (0, -self._count % 16))
        self._values = pad(entries.values, (0, -self._count % 16))
        self._lengths = entries.rows.bincount(minlength=shape[0]).cpu().numpy()
        self._device = target.device
        self._precision = precision_of(entries.values.dtype)
        self._fits_int32 = index_dtype(*shape, self._count) is torch.int32
        self._may_keep_hot_columns = (
            entries.values.dtype is torch.float32
            and self._count >= _LEAST_HOT_ENTRIES
            and self._fits_int32
            and architecture_of(self._device) in _HAVE_ROOM_FOR_HOT_COLUMNS
        )
        self._kernels: dict[str, _SpmmKernel] = {}
        self._by_batch: dict[int, _SpmmKernel] = {}
        self.buffers = Buffers(pattern=(self._cols,), values=(self._values,))

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        tables = (table for kernel in self._kernels.values() for table in kernel.tensors)
        return (self._cols, self._values, *tables)

    @property
    def layout(self) -> Hashable:
        # A table of hot columns would not follow a new pattern with rows of the same lengths.
        cols = self._cols.cpu().numpy().tobytes() if self._may_keep_hot_columns else None
        return self._lengths.tobytes(), cols

    @classmethod
    def checked(cls, entries: Scattered, shape: tuple[int, int], target: Target) -> "PortableSpmm":
        """Builds the SpMM, or raises `KernelFailure` if it fails its check."""

        def make_kernel(probe: Tiled, its: Target) -> HybridKernel:
            return HybridKernel("portable", probe, its, None, cls)

        precision = target.precision(entries.values.dtype)
        check_once(make_kernel, (Format.SCATTERED,), precision, target.device, batches=(1, 35))
        return cls(entries, shape, target)

    def entries(self) -> Scattered:
        rows = torch.repeat_interleave(torch.from_numpy(self._lengths)).to(self._cols)
        return Scattered(rows, self._cols[: self._count], self._values[: self._count])

    def __call__(self, columns: Tensor, base: Tensor | None, *, transposed: bool) -> Tensor:
        rows, batch = self._shape[0], columns.shape[1]
        shape = (batch, rows) if transposed else (rows, batch)
        result = new_matrix(columns, *shape, self._out_dtype)
        multiply = self._by_batch.get(batch) or self._choose(batch)
        base = None if base is None else base.expand(rows, batch)
        multiply(columns, result.T if transposed else result, base)
        return result

    def _choose(self, batch: int) -> _SpmmKernel:
        name = "vector" if batch == 1 else "sliced" if self._gains_by_slices(batch) else "slots"
        if name not in self._kernels:
            self._kernels.setdefault(name, prepared(self._device, partial(self._make, name)))
        if len(self._by_batch) >= MOST_REMEMBERED:
            self._by_batch = {}
        return self._by_batch.setdefault(batch, self._kernels[name])

    def _gains_by_slices(self, batch: int) -> bool:
        """Says whether the sliced kernel takes these rows, and is predicted to be the faster."""
        rows, width = self._shape
        steps = self._slice_steps
        if steps is None:
            return False
        sm_count = torch.cuda.get_device_properties(self._device).multi_processor_count
        sliced = sliced_clocks(len(steps), steps.mean(), steps.max(), batch, sm_count)
        tiles = min(self._count, tiles_along(rows) * tiles_along(width))
        return bool(
            sliced < slot_clocks(Spread(self._count, tiles, rows, width), batch, self._precision)
        )

    @cached_property
    def _slice_steps(self) -> Ints | None:
        """Gives the steps of each slice, or None if the sliced kernel does not take these rows."""
        is_offered = can_slice(self._shape[1], self._precision, architecture_of(self._device))
        if is_offered and self._fits_int32 and self._lengths.max() <= LONGEST_SLICE:
            return slice_steps(self._lengths)
        return None

    def _make(self, name: str) -> _SpmmKernel:
        entries = self._lengths, self._cols, self._values
        width = self._shape[1]
        kind = (Format.SCATTERED,), self._precision, self._device
        if name == "sliced":
            from sonic.kernels.gemm.portable import sliced

            if passes("wide SpMM", sliced.check, *kind):
                return sliced.SlicedSpmm(*entries, width)
        elif name == "vector" and self._may_keep_hot_columns:
            from sonic.kernels.gemm.portable import hot_columns

            is_hot = hot_columns.has_hot_columns(self._cols, width)
            if is_hot and passes("SpMV for graphs", hot_columns.check, *kind):
                return hot_columns.HotSpmv(*entries, width)
        return (Spmv if name == "vector" else SlotSpmm)(*entries)
