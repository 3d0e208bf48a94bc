"""Binds a weight to the best code path that works, and falls back to the next when one fails."""

from collections.abc import Callable, Hashable
from dataclasses import replace
from functools import partial
from typing import Self

import numpy as np
import torch
from torch import Tensor

from sonic.core.cost.paths import mosaic_paths
from sonic.core.errors import SonicError, warn
from sonic.core.matmul import Storage
from sonic.core.pattern import Orders, places
from sonic.core.precision import Precision
from sonic.core.tiles import Format
from sonic.kernels.formats.scattered import Scattered
from sonic.kernels.gemm.bound import BoundWeight, forced_path
from sonic.kernels.gemm.csr import CsrSpmm
from sonic.kernels.gemm.dense import DenseKernel, DequantizedKernel, PaddedKernel
from sonic.kernels.gemm.hybrid import HybridKernel, Spmm, WithoutScatter
from sonic.kernels.gemm.interface import (
    Buffered,
    Kernel,
    KernelFailure,
    Target,
    accumulator,
    over_rows,
)
from sonic.kernels.gemm.reference import TorchKernel
from sonic.kernels.gemm.split_k import SplitKKernel, has_long_rows
from sonic.kernels.gemm.summation import has_fast_fp64, is_one_run
from sonic.kernels.gemm.values import ValueGradient, ValueWriter, stored_entries
from sonic.kernels.jit.cuda import architecture_of, prepared, run_outside_capture
from sonic.kernels.jit.selfcheck import import_errors, optional_kernel, warn_of_missing_kernel
from sonic.kernels.mosaic.entries import Entries, entries_of
from sonic.kernels.mosaic.mosaic import (
    Mosaic,
    Weight,
    collect,
    marks_zeros,
    quantization_of,
    stored_form,
    unpack,
)
from sonic.kernels.mosaic.quantized import QuantizedTensor
from sonic.kernels.mosaic.tiled import Tiled, is_mostly_subnormal

_CPU = torch.device("cpu")
_FEW_FP64_OUTPUTS = 1280
"""With more outputs, each of cuBLAS's runs in fp64 is long enough to lose little."""
_LONG_ROW = "long-row"
"""Warnings give this name to the kernel for long dense rows in fp32 and fp64."""


class Product(BoundWeight):
    """Computes `x @ weight.T + bias` for a two-dimensional `x` that has been checked."""

    def __init__(
        self, weight: Weight, target: Target, storage: Storage, forced: str | None
    ) -> None:
        """Lays the weight out as `storage`. If a path is `forced`, there is no fallback."""
        quantization = quantization_of(weight)
        self.precision = target.precision(weight.dtype, quantization)
        rounded = target.rounding and target.rounding.type
        if rounded is not self.precision.weight or not self.precision.can_round:
            target = replace(target, rounding=None)
        super().__init__(target, forced)
        self._kernels_target = target
        self.dtype = weight.dtype
        self.marks_zeros = marks_zeros(weight)
        self.out_features, self.in_features = weight.shape
        self._dense: Callable[[Tiled | Tensor, Target], Kernel]
        self._dense = PaddedKernel if storage is Storage.PADDED else DenseKernel
        if forced is None and _suits_plain_kernel(weight, target.device):
            self._dense = _plain_kernel
        if quantization is not None:
            storage = Storage.MOSAIC
            self._dense = DequantizedKernel
        self._paths = _paths(target.device, self.precision, storage, forced)
        if self._paths == ("dense",):
            storage = Storage.DENSE
        elif storage.is_dense:
            storage = Storage.MOSAIC
        stored, self._orders = stored_form(weight, storage, target.device)
        self._permutation = None
        if self._orders is not None:
            self._permutation = _Permutation(self._orders, target.device)
            if target.bias is not None:
                self._kernels_target = replace(target, bias=target.bias[self._permutation.rows])
        self._retired: list[Kernel] = []
        self._path_of: dict[Kernel, str] = {}
        self._writers: list[ValueWriter] = []
        self._captured_writers: list[list[ValueWriter]] = []
        self._value_gradient: ValueGradient | None = None
        self.kernel = self._first_that_works(stored)
        self._wait_for_layout()

    def __call__(self, x: Tensor) -> Tensor:
        self._note_capture()
        if not (x.numel() and self.out_features):
            y = x.new_zeros(len(x), self.out_features, dtype=self.target.out_dtype)
            return y if self.target.bias is None else y.copy_(self.target.bias)
        order = self._permutation
        try:
            if order is None:
                return self.kernel(x)
            return self.kernel(x.index_select(1, order.cols)).index_select(1, order.row_places)
        except KernelFailure as failure:
            self._replace_kernel(failure)
        return self(x)

    def forward(self, x: Tensor) -> Tensor:
        """Multiplies an `x` of any rank. The result is not a view."""
        repeat = getattr(self.kernel, "repeat", None)
        if repeat is not None and self._permutation is None:
            y: Tensor | None = repeat(x)
            if y is not None:
                self._note_capture()
                return y
        return over_rows(self, x)

    def write(self, x: Tensor, y: Tensor) -> bool:
        """Multiplies into a contiguous `y`, if the kernel can without a copy. Says if it did."""
        return self._try_directly("write", x, y)

    def push(self, x: Tensor, table: Tensor, alignment: int) -> bool:
        """Multiplies into several wider matrices at once, if the kernel can. Says if it did.

        `tuned.push` describes the table. Every row starts at a multiple of `alignment` elements.
        """
        return self._try_directly("push", x, table, alignment)

    def _try_directly(self, method: str, x: Tensor, *target: object) -> bool:
        kernel = self.kernel.tiles if isinstance(self.kernel, DequantizedKernel) else self.kernel
        multiply = getattr(kernel, method, None)
        if multiply is None or self._permutation or not (x.numel() and self.out_features):
            return False
        self._note_capture()
        try:
            return bool(multiply(x, *target))
        except KernelFailure:
            # A plain call comes next, and steps down if it fails too.
            return False

    def matmul(self, columns: Tensor) -> Tensor:
        """Multiplies `columns`, which is [in, batch], to give [out, batch] without transposing."""
        if self._on_gpu and isinstance(self.kernel, DenseKernel | PaddedKernel):
            self._note_capture()
            if (y := self.kernel.matmul(columns)) is not None:
                return y
        if not (isinstance(self.kernel, HybridKernel) and columns.numel()):
            # In place, the result is no view, which would have to be detached.
            return self(columns.t()).t_()
        self._note_capture()
        order = self._permutation
        try:
            if order is None:
                return self.kernel.matmul(columns)
            return self.kernel.matmul(columns[order.cols])[order.row_places]
        except KernelFailure as failure:
            self._replace_kernel(failure)
        return self.matmul(columns)

    def transposed(self, y: Tensor, out_dtype: torch.dtype | None = None) -> Tensor:
        """Computes `y @ weight`, in the weight's type unless `out_dtype` is the accumulator's."""
        self._note_capture()
        dtype = out_dtype or self.dtype
        if not (y.numel() and self.in_features):
            return y.new_zeros(len(y), self.in_features, dtype=dtype)
        if self._on_gpu and y.dtype is not self.dtype:
            # This is the gradient of partial sums, and tensor cores take it in 16 bits.
            y = y.to(self.dtype)
        order = self._permutation
        try:
            if order is None:
                return self.kernel.transposed(y, dtype)
            x = self.kernel.transposed(y.index_select(1, order.rows), dtype)
            return x.index_select(1, order.col_places)
        except KernelFailure as failure:
            self._replace_kernel(failure)
        return self.transposed(y, dtype)

    def transposed_matmul(self, columns: Tensor) -> Tensor:
        """Computes `weight.T @ columns` in the weight's type, for `columns` of [out, batch]."""
        kernel = self.kernel
        is_direct = columns.numel() and columns.dtype is self.dtype
        if not (isinstance(kernel, HybridKernel) and is_direct):
            return self.transposed(columns.t()).t_()
        self._note_capture()
        order = self._permutation
        try:
            if order is None:
                return kernel.transposed(columns.t(), self.dtype, by_columns=True)
            x = kernel.transposed(columns[order.rows].t(), self.dtype, by_columns=True)
            return x[order.col_places]
        except KernelFailure as failure:
            self._replace_kernel(failure)
        return self.transposed_matmul(columns)

    def write_values(self, values: Tensor, *, transposes: bool = True) -> None:
        """Writes new values in place, in stream order. They are contiguous, and in CSR order.

        Without `transposes`, no transposed product may follow before the next write.
        """
        self._note_capture()
        kernels = [self.kernel, *self._retired]
        is_captured = self._on_gpu and torch._C._cuda_isCurrentStreamCapturing()
        if is_captured and transposes and isinstance(self.kernel, HybridKernel):
            # A graph would not write a copy that is made after it.
            self.kernel.transposed_spmm()
        # Only inference mode may write to the tensors of a layer that was built in it.
        with torch.inference_mode():
            is_mapped = len(self._writers) == len(kernels)
            if not (is_mapped and all(writer.is_complete for writer in self._writers)):
                self._writers = prepared(self.target.device, partial(self._new_writers, kernels))
            if is_captured and self._writers not in self._captured_writers:
                self._captured_writers.append(self._writers)
            for writer in self._writers:
                writer(values, transposes)

    @property
    def is_written_by_graph(self) -> bool:
        """Tells whether a CUDA graph may change the values, unseen by the host."""
        return bool(self._captured_writers)

    def sampled(self, x: Tensor, y: Tensor, dtype: torch.dtype) -> Tensor:
        """Computes `y.T @ x` at the weight's entries, in CSR order. Both have the weight's type."""
        self._note_capture()
        if self._value_gradient is None:
            self._value_gradient = prepared(self.target.device, self._new_value_gradient)
        return self._value_gradient(x, y, dtype)

    @property
    def _uses_triton(self) -> bool:
        return self._on_gpu and self._paths[0] != "torch"

    @torch.inference_mode()
    def _new_writers(self, kernels: list[Kernel]) -> list[ValueWriter]:
        writers = [
            ValueWriter(
                kernel,
                partial(self._lay_out, self._path_of[kernel]),
                stored_entries(kernel, self.marks_zeros),
                self._orders,
                self.target.device,
                self._uses_triton,
            )
            for kernel in kernels
        ]
        self.marks_zeros = True
        return writers

    def _new_value_gradient(self) -> ValueGradient:
        entries = stored_entries(self.kernel, self.marks_zeros)
        return ValueGradient(entries, self._orders, self.target.device, self._uses_triton)

    def packed(self) -> Tensor | Mosaic:
        """Gives a copy of the weight, from which the same product can be made."""
        weight = self.kernel.weight
        if isinstance(weight, Tensor):
            return collect(self.entries(), _CPU) if self.marks_zeros else weight.contiguous()
        return replace(collect(weight, _CPU), orders=self._orders, marks_zeros=self.marks_zeros)

    def entries(self) -> Entries:
        """Lists the pattern and its values on the host, in the caller's numbering."""
        entries = entries_of(self.kernel.weight, self.marks_zeros)
        return entries if self._orders is None else entries.reordered(self._orders.inverse())

    def plain(self) -> Tensor | Entries | QuantizedTensor:
        """Gives an unpacked copy of the weight on the host, in the caller's numbering."""
        if self.marks_zeros:
            return self.entries()
        weight = self.kernel.weight
        if isinstance(weight, Tensor):
            return weight.to(_CPU, copy=True, memory_format=torch.contiguous_format)
        return unpack(weight, self._orders)

    def overwrite(self, source: Self) -> bool:
        """Copies the values of `source` into this product's memory, if both have one layout.

        Returns whether it did. CUDA graphs then multiply by the new values.
        """
        if _gradient_spmm(self.kernel) and isinstance(source.kernel, HybridKernel):
            source.kernel.transposed_spmm()
        if self._layout() != source._layout():
            return False
        # One layout may hold two patterns, and these tables are for the present one.
        if (self._writers or self._value_gradient) and not self._has_pattern_of(source):
            return False
        self._copy_buffers(source)
        self.marks_zeros = source.marks_zeros
        self.kernel.adopt_census(source.kernel)
        return True

    def _has_pattern_of(self, other: Self) -> bool:
        own, its = (np.sort(one.entries().pattern.keys()) for one in (self, other))
        return other.marks_zeros and np.array_equal(own, its)

    def _parts(self) -> list[Buffered]:
        kernels = [self.kernel, *self._retired]
        return [*kernels, *filter(None, map(_gradient_spmm, kernels))]

    def _layout(self) -> list[Hashable]:
        return [*super()._layout(), *(order.tobytes() for order in self._orders or ())]

    def _replace_kernel(self, failure: KernelFailure) -> None:
        if self.is_written_by_graph:
            raise SonicError(
                f"the {self.kernel.name} kernel {failure}, and a CUDA graph writes its values. "
                'Build the layer with kernel="portable", and capture the graph again.'
            ) from failure
        if isinstance(self.kernel, DenseKernel):
            warn_of_missing_kernel(_LONG_ROW, failure)
            self._dense = DenseKernel
        else:
            self._step_down(failure)
        # A CUDA graph captured earlier may still read the old kernel's memory.
        self._retired.append(self.kernel)
        weight = self.kernel.weight
        self.kernel = run_outside_capture(
            self.target.device, lambda: self._first_that_works(weight)
        )

    def _first_that_works(self, weight: Tiled | Tensor) -> Kernel:
        while True:
            path = "dense" if isinstance(weight, Tensor) else self._paths[0]
            try:
                kernel = self._lay_out(path, weight)
            except KernelFailure as failure:
                self._step_down(failure)
            else:
                self._path_of[kernel] = path
                return kernel

    def _lay_out(self, path: str, weight: Tiled | Tensor) -> Kernel:
        if isinstance(weight, Tensor) or path == "dense":
            return self._dense(weight, self._kernels_target)
        return _mosaic_kernel(path, weight, self._kernels_target)


class _Permutation:
    """Holds on the device the orders in which a reordered weight has its rows and columns."""

    def __init__(self, orders: Orders, device: torch.device) -> None:
        self.rows = torch.from_numpy(orders.rows).to(device)
        self.cols = torch.from_numpy(orders.cols).to(device)
        self.row_places = torch.from_numpy(places(orders.rows)).to(device)
        self.col_places = torch.from_numpy(places(orders.cols)).to(device)


def _gradient_spmm(kernel: Kernel) -> Spmm | None:
    return kernel.gradient_spmm if isinstance(kernel, HybridKernel) else None


def offered_paths(device: torch.device, precision: Precision) -> tuple[str, ...]:
    """Lists the paths that can be forced: those of a mosaic, best first, and then "dense"."""
    kind = "gpu" if device.type == "cuda" else "cpu"
    return (*mosaic_paths(kind, architecture_of(device), precision), "dense")


def _paths(
    device: torch.device, precision: Precision, storage: Storage, forced: str | None
) -> tuple[str, ...]:
    """Lists the paths to try, in order."""
    offered = offered_paths(device, precision)
    if forced is None:
        return ("dense",) if storage.is_dense else offered[:-1]
    return forced_path(forced, offered, f"{precision.weight} on {device}")


def _suits_plain_kernel(weight: Weight, device: torch.device) -> bool:
    """Says whether cuBLAS would sum in runs, and Sonic's own kernel is known to be faster here."""
    shortest, longest = sorted(weight.shape)
    dtype = weight.dtype
    suits = dtype is torch.float32 or (dtype is torch.float64 and shortest <= _FEW_FP64_OUTPUTS)
    is_measured = has_fast_fp64(device) and architecture_of(device) == "sm_90"
    return suits and is_measured and shortest > 0 and not is_one_run(longest, dtype)


def _plain_kernel(weight: Tiled | Tensor, target: Target) -> Kernel:
    def load() -> Kernel:
        from sonic.kernels.gemm.portable.plain import PlainKernel

        return PlainKernel.checked(weight, target)

    return optional_kernel(_LONG_ROW, load) or DenseKernel(weight, target)


def _mosaic_kernel(path: str, weight: Tiled, target: Target) -> Kernel:
    """Builds the kernel for a mosaic's tiles, joined to an SpMM if it has scattered ones."""
    with import_errors():
        if not weight.census.has(Format.SCATTERED):
            return _tile_kernel(path, weight, target)
        others = WithoutScatter(weight)
        tiles = None
        if len(others.census.formats):
            tiles = _tile_kernel(path, others, replace(target, out_dtype=accumulator(weight.dtype)))
        spmm_name = "torch" if path == "torch" else "portable"
        name = tiles.name if tiles else spmm_name
        return HybridKernel(name, weight, target, tiles, partial(_spmm, path))


def _tile_kernel(path: str, weight: Tiled, target: Target) -> Kernel:
    if path == "torch":
        return TorchKernel(weight, target)
    if path == "portable":
        from sonic.kernels.gemm.portable.tiles import PortableKernel

        return PortableKernel.checked(weight, target)
    if is_mostly_subnormal(weight, target.device):
        # The tuned kernels scale their sums, and would not round these values as `dequantize` does.
        warn(
            "A quantised weight is so small that its values are subnormal in fp16. The layer keeps "
            "them in 16 bits, which takes more memory and time. Use bf16 to keep its codes."
        )
        return DequantizedKernel(
            weight, replace(target, rounding=None), partial(_tile_kernel, path)
        )
    if has_long_rows(weight):
        return SplitKKernel(weight, target, partial(_tile_kernel, path))
    from sonic.kernels.gemm.tuned.checked import checked_kernel

    return checked_kernel(path, weight, target)


def _spmm(path: str, entries: Scattered, shape: tuple[int, int], target: Target) -> Spmm:
    if path == "torch":
        return CsrSpmm(entries, shape, target)
    from sonic.kernels.gemm.portable.spmm import PortableSpmm

    return PortableSpmm.checked(entries, shape, target)
