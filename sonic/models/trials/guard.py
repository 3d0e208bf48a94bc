"""Watches a module that is run on only some features, and turns what must not be into an error."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

_INDEXING = ("__getitem__", "__setitem__", "index_", "gather", "scatter", "take", "embedding")
_UNTAGGED_POINTWISE = {
    *("clone", "copy", "_to_copy", "_unsafe_view", "glu", "native_dropout", "_prelu_kernel"),
    *("gelu", "silu", "mish", "elu", "celu", "softplus", "leaky_relu", "hardtanh", "hardswish"),
    *("hardsigmoid", "threshold", "log_sigmoid_forward", "masked_fill", "zeros_like", "ones_like"),
}


class Guard(TorchFunctionMode):
    """Against what would end the process."""

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name == "scaled_dot_product_attention":
            _check_heads(*_tensors(args, kwargs)[:3])
        elif name.startswith(_INDEXING):
            tensors = _tensors(args, kwargs)
            # On a GPU, an index out of range leaves the device unusable.
            if len(tensors) > 1 and any(tensor.is_cuda for tensor in tensors):
                on_host, named = tree_map_only(Tensor, Tensor.cpu, (args, kwargs))
                func(*on_host, **named)
        return func(*args, **kwargs)


class OnlyPointwise(TorchDispatchMode):
    """Against mixing hidden features, which may not show in values: a clip by norm, for one."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._hidden: dict[int, Tensor] = {}
        """By the address of their storage, which they keep from being used again."""

    def follow(self, hidden: Tensor) -> None:
        self._hidden[hidden.untyped_storage().data_ptr()] = hidden

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if any(t.untyped_storage().data_ptr() in self._hidden for t in _tensors(args, kwargs)):
            name = func.overloadpacket.__name__.removesuffix("_")
            if not (
                func.is_view or torch.Tag.pointwise in func.tags or name in _UNTAGGED_POINTWISE
            ):
                raise ValueError(f"{func} may mix hidden features")
            for tensor in _tensors(result):
                self.follow(tensor)
        return result


def _tensors(*values: object) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor)]


def _check_heads(query: Tensor, key: Tensor, value: Tensor) -> None:
    """The CPU's kernel divides by the number of heads without a look at it."""
    is_filled = all(tensor.numel() for tensor in (query, key, value))
    if not is_filled or key.shape[:-1] != value.shape[:-1]:
        raise ValueError("attention has no heads, or keys and values that differ")
    if min(query.ndim, key.ndim) > 3 and query.shape[-3] % key.shape[-3]:
        raise ValueError("attention has key heads that do not divide its query heads")
