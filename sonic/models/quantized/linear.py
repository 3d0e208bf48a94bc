"""The module that holds a quantised weight in a model, until `sonic.optimize` rewrites it."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn

from sonic.core.dtypes import NarrowType
from sonic.core.errors import SonicError
from sonic.core.narrow import Narrow
from sonic.io.quantized.weight import as_given
from sonic.kernels.mosaic.quantization import Quantization, ScaleBlock
from sonic.kernels.mosaic.quantized import DTYPES, QuantizedTensor
from sonic.models.introspection import remove_pruning_hooks
from sonic.models.quantized.state import SCALE_NAMES, scale_entries, weight_from
from sonic.nn.read_only import READ_ONLY, ReadOnly
from sonic.nn.shard import usable_entries

WEIGHT_BUFFERS = ("_weight_codes", "_weight_scales", "_weight_zero_points", "_weight_order")


class QuantizedLinear(nn.Module):
    """Keeps a weight as codes and scales, and dequantises it for each call.

    It is never constructed: `hold_quantized` turns a model's own layer into one.
    """

    in_features: int
    out_features: int
    bias: Tensor | None
    transposed: bool
    """Whether `weight` is [in, out], as that of a `Conv1D` is."""
    activations: NarrowType | None
    """The type to which its checkpoint lets `x` be rounded, once the layer is rewritten."""
    _type: NarrowType
    _block: ScaleBlock
    _product_dtype: torch.dtype
    """The 16-bit type to which values are rounded. A cast to a wider type keeps them."""
    _like: Tensor
    _weight_codes: Tensor
    _weight_scales: Tensor
    _weight_zero_points: Tensor | None
    _weight_order: Tensor | None

    @property
    def order(self) -> Tensor | None:
        """Lists the columns as its codes have them, if it was quantised in activation order."""
        return self._weight_order

    @property
    def quantization(self) -> Quantization:
        return Quantization(self._type, self._weight_scales, self._block, self._weight_zero_points)

    @property
    def narrow(self) -> Narrow:
        return self.quantization.narrow

    @property
    def weight(self) -> Tensor:
        if torch.compiler.is_compiling():
            return self._stored_weight()
        shape = (self.out_features, self.in_features)[:: -1 if self.transposed else 1]
        return ReadOnly.lazy(shape, self._like, self._stored_weight)

    def quantized(self) -> QuantizedTensor:
        """Returns the weight without a copy, and so with its columns in any `order`."""
        shape = self.out_features, self.in_features
        return QuantizedTensor(self._weight_codes, self.quantization, shape, self._product_dtype)

    def dequantize(self) -> Tensor:
        """Returns the plain weight as [out, in]."""
        return as_given(self.quantized().dequantize(), self.order).to(self._like)

    def forward(self, input: Tensor) -> Tensor:
        return nn.functional.linear(input, self.dequantize(), self.bias)

    def overwrite(self, weight: QuantizedTensor, order: Tensor | None) -> None:
        """Takes other codes and scales of the same shapes, in place, so CUDA graphs follow."""
        if weight.quantization.scales.dtype is not self._weight_scales.dtype:
            self._weight_scales = weight.quantization.scales.to(self._weight_scales.device)
        for name, tensor in _buffers_of(weight, order).items():
            if tensor is not None:
                self.get_buffer(name).copy_(tensor)

    def extra_repr(self) -> str:
        sizes = f"in_features={self.in_features}, out_features={self.out_features}"
        return f"{sizes}, bias={self.bias is not None}, weights={self.narrow}"

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "weight":
            raise SonicError(READ_ONLY)
        super().__setattr__(name, value)

    def _stored_weight(self) -> Tensor:
        return self.dequantize().T.contiguous() if self.transposed else self.dequantize()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Serves `.to()`, which moves the codes and the scales and never casts them."""
        held = {name: self._buffers[name] for name in WEIGHT_BUFFERS}
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        for name, tensor in held.items():
            if tensor is not None and self.get_buffer(name).dtype is not tensor.dtype:
                self._buffers[name] = tensor.to(self._like.device)
        if self._like.dtype in DTYPES:
            self._product_dtype = self._like.dtype
        return self

    def _save_to_state_dict(self, state: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        state[prefix + "weight"] = ReadOnly.of(self._stored_weight().cpu())
        for name, tensor in scale_entries(self.quantization, self.order).items():
            state[prefix + name] = ReadOnly.of(tensor.to("cpu", copy=True))
        super()._save_to_state_dict(state, prefix, keep_vars)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *others: Any) -> None:
        ours = {prefix + name: name for name in ("weight", *SCALE_NAMES)}
        own = {"weight": self.weight, **scale_entries(self.quantization, self.order)}
        shapes = {name: tuple(tensor.shape) for name, tensor in own.items()}
        given = {name: state[key] for key, name in ours.items() if key in state}
        if given := usable_entries(given, shapes, prefix, *others[2:]):
            entries = own | given
            values = entries["weight"].T if self.transposed else entries["weight"]
            name = prefix.removesuffix(".") or "the model"
            found = weight_from(values, entries, self.quantization, self._product_dtype, name)
            if self._like.is_meta and others[0].get("assign_to_params_buffers"):
                device = state.get(prefix + "bias", values).device
                for buffer, held in list(self.named_buffers(recurse=False)):
                    self._buffers[buffer] = torch.empty_like(held, device=device)
            self.overwrite(*found)
        rest = {key: tensor for key, tensor in state.items() if key not in ours}
        super()._load_from_state_dict(rest, prefix, *others)


def hold_quantized(
    module: nn.Module,
    weight: QuantizedTensor,
    *,
    transposed: bool,
    activations: NarrowType | None = None,
    order: Tensor | None = None,
    like: Tensor | None = None,
) -> None:
    """Turns a linear module into a `QuantizedLinear`. It keeps its identity, bias and hooks.

    `like` has the dtype and the device of `x`, if those are not the weight's.
    """
    remove_pruning_hooks(module, "weight")
    for tensors in (module._parameters, module._buffers):
        for name in [name for name in tensors if not name.startswith("bias")]:
            del tensors[name]
    state = vars(module)
    for name in ("weight", "_compiled_call_impl"):
        state.pop(name, None)
    object.__setattr__(module, "__class__", QuantizedLinear)
    rows, cols = weight.shape
    quantization = weight.quantization
    state.update(out_features=rows, in_features=cols, nf=rows, nx=cols)
    state.update(transposed=transposed, activations=activations)
    state.update(_type=quantization.type, _block=quantization.block, _product_dtype=weight.dtype)
    like = weight.stored.new_empty(0, dtype=weight.dtype) if like is None else like
    for name, tensor in {"_like": like, **_buffers_of(weight, order)}.items():
        module.register_buffer(name, tensor, persistent=False)


def _buffers_of(weight: QuantizedTensor, order: Tensor | None) -> dict[str, Tensor | None]:
    tensors = weight.stored, weight.quantization.scales, weight.quantization.zero_points, order
    return dict(zip(WEIGHT_BUFFERS, tensors, strict=True))
