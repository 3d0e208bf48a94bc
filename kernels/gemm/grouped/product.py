"""Binds the weights of experts to the best code path that works, and falls back when one fails."""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Self

import torch
from torch import Tensor

from sonic.kernels.gemm.bound import BoundWeight, forced_path
from sonic.kernels.gemm.dispatch import offered_paths
from sonic.kernels.gemm.grouped.interface import GroupedKernel
from sonic.kernels.gemm.grouped.reference import TorchGrouped, transposed_by_torch
from sonic.kernels.gemm.grouped.stack import Stack, tiled_experts
from sonic.kernels.gemm.interface import KernelFailure, Target, accumulator
from sonic.kernels.jit.cuda import run_outside_capture
from sonic.kernels.jit.selfcheck import import_errors, warn_of_missing_kernel
from sonic.kernels.mosaic.mosaic import Mosaic, Weight, collect
from sonic.kernels.mosaic.quantized import QuantizedTensor
from sonic.kernels.mosaic.tiled import Tiled, to_dense

_CPU = torch.device("cpu")


class GroupedProduct(BoundWeight):
    """Computes `x[t] @ weights[e].T + bias[e]` for each expert `e` that token `t` is routed to.

    A number out of range, such as -1, gives zeros. The caller has checked the inputs' shapes.
    """

    def __init__(
        self,
        weights: Sequence[Weight],
        target: Target,
        forced: str | None = None,
        *,
        share: float = 1.0,
    ) -> None:
        """Lays out an [out, in] weight for each expert. The target's bias is [experts, out].

        About this `share` of the slots is expected to be in range, which only guides the speed.
        """
        super().__init__(replace(target, rounding=None), forced)
        tiled = tiled_experts(weights, target.device)
        self.experts = len(tiled)
        self.dtype = tiled[0].dtype
        self.out_features, self.in_features = tiled[0].census.shape
        self.precision = target.precision(self.dtype, tiled[0].quantization)
        self._share = share
        self._paths = offered_paths(target.device, self.precision)[:-1]
        if forced is not None:
            what = f"experts of {self.precision.weight} on {target.device}"
            self._paths = forced_path(forced, self._paths, what)
        if not (self.out_features and self.in_features):
            self._paths = ("torch",)
        self._gradient_failed = False
        self._retired: list[GroupedKernel] = []
        self.kernel = self._first_that_works(tiled)
        self._wait_for_layout()

    def __call__(self, x: Tensor, experts: Tensor) -> Tensor:
        """Takes `x` of [tokens, in] or [tokens, top_k, in] to [tokens, top_k, out].

        `experts` is [tokens, top_k], of int32 or int64.
        """
        self._note_capture()
        shape = (*experts.shape, self.out_features)
        if not (experts.numel() and self.out_features and self.in_features):
            return self._bias_alone(experts, shape)
        try:
            y = self.kernel(x.flatten(0, -2), experts.contiguous())
        except KernelFailure as failure:
            self._replace_kernel(failure)
            return self(x, experts)
        return y.view(shape)

    def transposed(self, y: Tensor, experts: Tensor) -> Tensor:
        """Takes the gradient of a result to that of each slot's `x`, which is [tokens, top_k, in].

        It has the accumulator's type, so that a token's slots can be summed before rounding.
        """
        self._note_capture()
        shape = (*experts.shape, self.in_features)
        if not (y.numel() and self.in_features):
            return y.new_zeros(shape, dtype=accumulator(self.dtype))
        operands = y.flatten(0, 1), experts.contiguous()
        try:
            if self._has_gradient():
                return self.kernel.transposed(*operands).view(shape)
        except KernelFailure as failure:
            warn_of_missing_kernel("grouped gradient", failure)
            self._gradient_failed = True
        return transposed_by_torch(self._tiled(), *operands).view(shape)

    def packed(self, expert: int) -> Mosaic:
        """Gives a copy of one expert's weight on the host, from which it can be laid out again."""
        return collect(self.kernel.expert(expert), _CPU)

    def plain(self, expert: int) -> Tensor | QuantizedTensor:
        """Gives an unpacked copy of one expert's weight on the host."""
        weight = self.kernel.expert(expert)
        if weight.quantization is None:
            return to_dense(weight, _CPU)
        return QuantizedTensor.from_tiles(weight, _CPU)

    def overwrite(self, source: Self) -> bool:
        """Copies the values of `source` into this product's memory, if both have one layout.

        Returns whether it did. CUDA graphs then multiply by the new values.
        """
        if self._layout() != source._layout():
            return False
        self._copy_buffers(source)
        self.kernel.adopt_census(source.kernel)
        return True

    def _tiled(self) -> list[Tiled]:
        return [self.kernel.expert(number) for number in range(self.experts)]

    def _has_gradient(self) -> bool:
        """Says whether the path's own transposed product works."""
        if self.kernel.name == "torch":
            return True
        if self._gradient_failed:
            return False
        from sonic.kernels.gemm.grouped.checked import has_gradient

        return has_gradient(self.kernel.name, self.precision, self.target.device)

    def _bias_alone(self, experts: Tensor, shape: tuple[int, ...]) -> Tensor:
        y = experts.new_zeros(shape, dtype=self.target.out_dtype)
        if self.target.bias is None:
            return y
        inside = experts.clamp(0, self.experts - 1)
        return y.copy_(self.target.bias[inside].where((inside == experts)[..., None], 0))

    def _parts(self) -> list[GroupedKernel]:
        return [self.kernel, *self._retired]

    def _layout(self) -> list[Hashable]:
        return [*super()._layout(), self.out_features, self.in_features]

    def _replace_kernel(self, failure: KernelFailure) -> None:
        self._step_down(failure)
        # A CUDA graph captured earlier may still read the old kernel's memory.
        self._retired.append(self.kernel)
        tiled = self._tiled()
        self.kernel = run_outside_capture(self.target.device, lambda: self._first_that_works(tiled))

    def _first_that_works(self, experts: Sequence[Tiled]) -> GroupedKernel:
        while True:
            try:
                return _grouped_kernel(self._paths[0], experts, self.target, self._share)
            except KernelFailure as failure:
                self._step_down(failure)


def _grouped_kernel(
    path: str, experts: Sequence[Tiled], target: Target, share: float
) -> GroupedKernel:
    if path == "torch":
        return TorchGrouped(experts, target)
    with import_errors():
        from sonic.kernels.gemm.grouped.checked import checked_portable, checked_tuned
    stack = Stack(experts, target.device)
    if path == "portable":
        return checked_portable(stack, target)
    return checked_tuned(path, stack, target, share)
