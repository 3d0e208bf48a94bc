"""What the modules that hold one device's weights have in common."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, Generic, Self, TypeVar

import torch
from torch import Tensor, nn

from sonic.core.dtypes import DType
from sonic.core.errors import SonicError
from sonic.core.precision import Rounding
from sonic.kernels.gemm.dispatch import Product
from sonic.kernels.gemm.grouped.product import GroupedProduct
from sonic.kernels.gemm.interface import Target, accumulator
from sonic.nn import op
from sonic.nn.read_only import read_only

ProductT = TypeVar("ProductT", Product, GroupedProduct)


class ProductModule(nn.Module, ABC, Generic[ProductT]):
    """Holds one device's weight and bias, and serves `.to()` and state dicts for them."""

    product: ProductT
    _handle: Tensor

    def __init__(self, product: ProductT) -> None:
        super().__init__()
        self._binding = op.Binding(product)
        self._handles: list[Tensor] = []
        self._bind(product)

    @property
    def kernel(self) -> str:
        """Names the code path in use."""
        return self.product.kernel.name

    @property
    def nbytes(self) -> int:
        """Gives the memory that the weight takes."""
        return sum(tensor.nbytes for tensor in self.product.kernel.tensors)

    def plain_bias(self) -> Tensor | None:
        """Gives a copy of any bias on the host."""
        bias = self.product.target.bias
        return None if bias is None else bias.to("cpu", copy=True)

    @abstractmethod
    def _moved_product(self, dtype: torch.dtype, device: torch.device) -> ProductT:
        """Lays the same weight out again, for another type or device."""

    @abstractmethod
    def _weight_entries(self) -> dict[str, Tensor]:
        """Gives the weight's entries of a state dict, as copies on the host."""

    @abstractmethod
    def _load_entries(self, given: dict[str, Any], prefix: str, *faults: list[str]) -> None:
        """Loads this module's entries of a state dict.

        `faults` are torch's lists of missing keys, unexpected keys and errors, to which it adds.
        """

    def _save_to_state_dict(self, state: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        entries = self._weight_entries()
        bias = self.plain_bias()
        if bias is not None:
            entries["bias"] = bias
        state.update((prefix + name, read_only(entry)) for name, entry in entries.items())

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *others: Any) -> None:
        given = {key.removeprefix(prefix): state[key] for key in state if key.startswith(prefix)}
        self._load_entries(given, prefix, *others[2:])

    def _bind(self, product: ProductT) -> None:
        self.product = self._binding.product = product
        self.out_features: int = product.out_features
        self.in_features: int = product.in_features
        self.device: torch.device = product.target.device
        self.dtype: torch.dtype = product.dtype
        self.out_dtype: torch.dtype = product.target.out_dtype
        self._buffers.clear()
        for number, tensor in enumerate(product.kernel.tensors):
            self.register_buffer(f"_weight_{number}", tensor, persistent=False)
        self._handles.append(op.new_handle(self._binding))
        self.register_buffer("_handle", self._handles[-1], persistent=False)

    def _take_values(self, product: ProductT) -> None:
        """Writes a product's values into the memory in use, or else takes its place."""
        # A backward pass that is still to come must fail, as after any change of a saved tensor.
        torch.autograd.graph.increment_version(self._handles)
        self._binding.drop_twins()
        if not self.product.overwrite(product):
            self._replace(product)

    def _replace(self, product: ProductT) -> None:
        old = self.product
        self._bind(product)
        old.retire()
        self._binding.drop_twins()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Serves `.to()`. A layout belongs to a device and a type, so the weight is laid anew."""
        wanted = fn(torch.empty(0, dtype=self.dtype, device=self.device))
        if wanted.is_meta:
            raise SonicError("a Sonic layer needs its values. Keep it off the meta device.")
        if (wanted.dtype, wanted.device) != (self.dtype, self.device):
            DType.parse(wanted.dtype)
            self._replace(self._moved_product(wanted.dtype, wanted.device))
        return self


def target_of(
    dtype: torch.dtype,
    bias: Tensor | None,
    device: torch.device,
    *,
    partial: bool,
    rounding: Rounding | None = None,
) -> Target:
    """Describes a shard's results, with its own copy of the bias. `partial` ones stay unrounded."""
    device = torch.empty(0, device=device).device
    sums = accumulator(dtype)
    if bias is not None:
        bias = bias.detach().to(device, sums, copy=True).contiguous()
    return Target(device, sums if partial else dtype, bias, rounding)
