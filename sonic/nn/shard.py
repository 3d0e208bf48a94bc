"""One shard of a linear layer on one device, as an `nn.Module`."""

import functools
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from sonic.core.errors import SonicError
from sonic.core.matmul import Storage
from sonic.core.precision import Rounding
from sonic.kernels.gemm.dispatch import Product
from sonic.kernels.gemm.interface import is_intercepted, needs_dispatch, over_rows
from sonic.kernels.mosaic.census import as_weight
from sonic.kernels.mosaic.entries import Entries, as_matrix, entries_of
from sonic.kernels.mosaic.mosaic import Mosaic, Weight, unpack
from sonic.kernels.mosaic.quantized import QuantizedTensor
from sonic.nn import op
from sonic.nn.product_module import ProductModule, target_of
from sonic.nn.quantized_state import loaded_weight, state_of
from sonic.nn.read_only import unwrapped

_VAST = 1 << 28
"""A weight of more elements than this stays sparse in a state dict, if it is stored so."""
_BY_COLUMNS = op.Mode(by_columns=True)


def check_input(x: Tensor, in_features: int, dtype: torch.dtype, device: torch.device) -> None:
    """Raises unless `x` is a dense tensor of [..., in_features], of this type and device."""
    if not isinstance(x, Tensor):
        raise SonicError(
            f"x is a {type(x).__name__}, and the layer takes a torch tensor. For a numpy array, "
            "use `layer @ X`, or give a solver scipy's aslinearoperator(layer)."
        )
    if x.is_nested:
        raise SonicError("x is a nested tensor. Pass its values, or pad it to a plain one.")
    if x.ndim == 0 or x.shape[-1] != in_features:
        raise SonicError(
            f"x has shape {tuple(x.shape)}, and the weight has {in_features} columns. "
            f"Give x a last dimension of {in_features}."
        )
    if x.dtype != dtype:
        raise SonicError(f"x is {x.dtype}, and the weight is {dtype}. Pass x.to({dtype}).")
    if x.device != device:
        raise SonicError(f'x is on {x.device}, and the layer on {device}. Pass x.to("{device}").')
    if x.layout != torch.strided:
        raise SonicError(f"x has layout {x.layout}, and must be dense. Pass x.to_dense().")


def autocasts(x: Tensor, weight_dtype: torch.dtype) -> bool:
    """Says whether autocast would cast the operands of a dense layer's product with `x`."""
    if not torch._C._is_any_autocast_enabled():
        return False
    is_eligible = x.is_floating_point() and torch.float64 not in (x.dtype, weight_dtype)
    return is_eligible and torch.is_autocast_enabled(x.device.type)


def check_bias(bias: Tensor | None, rows: int) -> None:
    if bias is not None and bias.shape != (rows,):
        raise SonicError(
            f"the bias has shape {tuple(bias.shape)}, and the weight has {rows} rows. "
            f"Give a bias of shape ({rows},)."
        )


def usable_entries(
    given: Mapping[str, Tensor],
    shapes: Mapping[str, tuple[int, ...]],
    prefix: str,
    missing: list[str],
    unexpected: list[str],
    errors: list[str],
) -> dict[str, Tensor]:
    """Returns the `given` entries of a state dict that a layer has, if all have the right shape.

    It lists the faults as torch's own layers do.
    """
    missing.extend(prefix + name for name in shapes if name not in given)
    unexpected.extend(prefix + name for name in given if name not in shapes)
    usable = {name: given[name] for name in shapes if name in given}
    wrong = [
        f"{prefix}{name} has shape {tuple(tensor.shape)}, and this layer needs {shapes[name]}."
        if isinstance(tensor, Tensor)
        else f"{prefix}{name} is a {type(tensor).__name__}, and this layer needs a tensor."
        for name, tensor in usable.items()
        if not isinstance(tensor, Tensor) or tensor.shape != shapes[name]
    ]
    errors.extend(wrong)
    return {} if wrong else usable


class ShardLinear(ProductModule[Product]):
    """Computes `x @ weight.T + bias`, for `x` of [..., in] and a constant weight of [out, in].

    A `partial` result stays in the accumulator's type, to be summed with other shards'.
    `kernel` forces a code path. The state dict holds read-only copies of the plain weight and
    bias, on the CPU; the weight is sparse only if it is vast and nearly all zeros. For a quantised
    weight it holds the codes and scales, and `rounding` lets a kernel round `x` to their type.
    """

    def __init__(
        self,
        weight: Weight,
        bias: Tensor | None = None,
        *,
        device: torch.device,
        storage: Storage = Storage.MOSAIC,
        partial: bool = False,
        kernel: str | None = None,
        rounding: Rounding | None = None,
    ) -> None:
        self._storage = Storage(storage)
        self._partial = partial
        self._forced = kernel
        self._rounding = rounding
        self.reloads = 0
        is_tiled = isinstance(weight, Mosaic | Entries | QuantizedTensor)
        product = self._new_product(weight if is_tiled else as_weight(weight), bias, device)
        super().__init__(product)
        self._binding.make_twin = functools.partial(_twin, self._storage, kernel)

    def forward(self, x: Tensor) -> Tensor:
        check_input(x, self.in_features, self.dtype, self.device)
        # The operator's dispatch costs more than a small product, so plain calls go around it.
        if is_intercepted(x):
            return op.multiply(x, self._handle, op.FORWARD, self.out_features, self.out_dtype)
        if x.requires_grad and torch.is_grad_enabled():
            return op.record(x, self._handles[-1], op.FORWARD)
        return self.product.forward(x)

    def summed(self, x: Tensor, group: str) -> Tensor:
        """Returns the sum of this product over a process group, as an operator with no gradient."""
        y: Tensor = op.linear_summed(x, self._handle, self.out_features, x.dtype, group)
        return y

    def multiply(self, x: Tensor, mode: op.Mode) -> Tensor:
        """Returns any of the weight's products with an `x` that has been checked."""
        if is_intercepted(x):
            features = self.in_features if mode.transposed else self.out_features
            dtype = self.dtype if mode.transposed else self.out_dtype
            return op.multiply(x, self._handle, mode, features, dtype)
        is_followed = x.requires_grad and torch.is_grad_enabled()
        return (op.record if is_followed else op.launch)(x, self._handles[-1], mode)

    def widened(self, x: Tensor, mode: op.Mode) -> Tensor:
        """Multiplies an `x` of a wider type by a copy of the weight in it, with no gradient."""
        return op.launch(x, self._handles[-1], mode, x.dtype)

    def matmul(self, columns: Tensor) -> Tensor:
        """Returns `weight @ columns + bias`, for `columns` of [in, batch]."""
        check_input(columns.t(), self.in_features, self.dtype, self.device)
        return self.multiply(columns, _BY_COLUMNS)

    def transposed(self, y: Tensor, out_dtype: torch.dtype) -> Tensor:
        """Returns `y @ weight`, for `y` of [batch, out] in the type of this layer's results.

        `out_dtype` is the weight's type, or its accumulator's for a sum with other shards'.
        """
        if needs_dispatch(y):
            return op.multiply(y, self._handle, op.TRANSPOSED, self.in_features, out_dtype)
        return over_rows(functools.partial(self.product.transposed, out_dtype=out_dtype), y)

    def update_values(self, values: Tensor) -> None:
        """Takes new values for the pattern, in CSR order. A pending backward pass then fails."""
        self.write_values(values, transposes=True)
        torch.autograd.graph.increment_version(self._handles)

    def write_values(self, values: Tensor, *, transposes: bool) -> None:
        """Writes values into every copy of the weight, as `Product.write_values` does."""
        for product in (self.product, *self._binding.twins.values()):
            own = values if values.dtype is product.dtype else values.to(product.dtype)
            product.write_values(own, transposes=transposes)

    def reload(self, weight: Weight, bias: Tensor | None) -> None:
        """Takes another weight of the same shape, cast to this layer's dtype, and another bias.

        With the same layout, as with the same pattern of zeros, the values are written into the
        memory in use, and CUDA graphs follow. Otherwise a graph captured before gives NaN.
        The pattern of a sparse or updated weight stays as it is, if it has room for every nonzero.
        """
        if tuple(weight.shape) != (self.out_features, self.in_features):
            raise SonicError(
                f"the weight has shape {tuple(weight.shape)}, and this layer needs "
                f"{(self.out_features, self.in_features)}. Build a new layer for another shape."
            )
        weight = cast_weight(weight, self.dtype)
        if self.product.marks_zeros and isinstance(weight, Tensor | Entries):
            weight = entries_of(weight).within(self.product.entries().pattern)
        self._take_values(self._new_product(weight, bias, self.device))
        self.reloads += 1

    def drop_bias(self) -> None:
        """Takes the bias out of a layer that only the current stream has used.

        Unlike `reload`, it does not wait for the whole GPU, which would spoil a graph's capture.
        """
        self._bind(self._new_product(self.product.packed(), None, self.device))

    def extra_repr(self) -> str:
        return f"in={self.in_features}, out={self.out_features}, kernel={self.kernel}"

    def _new_product(self, weight: Weight, bias: Tensor | None, device: torch.device) -> Product:
        target = target_of(
            weight.dtype, bias, device, partial=self._partial, rounding=self._rounding
        )
        check_bias(bias, weight.shape[0])
        return Product(weight, target, self._storage, self._forced)

    def _moved_product(self, dtype: torch.dtype, device: torch.device) -> Product:
        weight = cast_weight(self.product.packed(), dtype)
        return self._new_product(weight, self.plain_bias(), device)

    def _own_weight(self) -> Tensor | QuantizedTensor:
        weight = self.product.plain()
        return weight.to_sparse() if isinstance(weight, Entries) else weight

    def __reduce__(self) -> tuple[Any, ...]:
        rebuild = functools.partial(
            type(self),
            device=self.device,
            storage=self._storage,
            partial=self._partial,
            kernel=self._forced,
            rounding=self._rounding,
        )
        return rebuild, (self.product.packed(), self.plain_bias())

    def _weight_entries(self) -> dict[str, Tensor]:
        weight = self._own_weight()
        if isinstance(weight, QuantizedTensor):
            return state_of(weight)
        return {"weight": weight if weight.numel() > _VAST else weight.to_dense()}

    def _load_entries(self, given: dict[str, Any], prefix: str, *faults: list[str]) -> None:
        shapes: dict[str, tuple[int, ...]] = {"weight": (self.out_features, self.in_features)}
        own = None if self.product.precision.scales is None else self._own_weight()
        if isinstance(own, QuantizedTensor):
            shapes = {name: tuple(entry.shape) for name, entry in state_of(own).items()}
        if self.product.target.bias is not None:
            shapes["bias"] = (self.out_features,)
        usable = usable_entries(given, shapes, prefix, *faults)
        weight: Weight | None = usable.get("weight")
        if isinstance(own, QuantizedTensor):
            *_, errors = faults
            weight = loaded_weight(own, usable, given.keys() - shapes.keys(), prefix, errors)
        elif usable and weight is None:
            weight = self._own_weight()
        if usable and weight is not None:
            self.reload(weight, usable.get("bias", self.plain_bias()))


def _twin(
    storage: Storage, forced: str | None, product: Product, dtype: torch.dtype, with_bias: bool
) -> Product:
    """Lays a product's weight out again in `dtype`, which holds its values exactly."""
    target = product.target
    bias = target.bias if with_bias else None
    if dtype is product.dtype:
        return Product(product.packed(), replace(target, bias=bias, rounding=None), storage, forced)
    weight = product.plain() if product.precision.scales else product.packed()
    weight = weight.dequantize() if isinstance(weight, QuantizedTensor) else weight
    target = target_of(dtype, bias, target.device, partial=False)
    return Product(cast_weight(weight, dtype), target, storage, None)


def cast_weight(weight: Weight, dtype: torch.dtype) -> Weight:
    """Returns a weight in `dtype`. A mosaic of another type is unpacked first."""
    if isinstance(weight, Tensor):
        return as_matrix(unwrapped(weight).to(dtype))
    if weight.dtype == dtype:
        return weight
    unpacked = unpack(weight, weight.orders) if isinstance(weight, Mosaic) else weight
    if isinstance(unpacked, QuantizedTensor):
        return unpacked.to(dtype)
    return cast_weight(unpacked if isinstance(unpacked, Tensor) else unpacked.to_sparse(), dtype)
