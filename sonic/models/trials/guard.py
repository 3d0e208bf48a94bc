"""Turns what would end the process, when a module is run on only some features, into an error."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

_INDEXING = ("__getitem__", "__setitem__", "index_", "gather", "scatter", "take", "embedding")


class Guard(TorchFunctionMode):
    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name == "scaled_dot_product_attention":
            _check_heads(*[t for t in (*args, *kwargs.values()) if isinstance(t, Tensor)][:3])
        elif name.startswith(_INDEXING):
            tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
            # On a GPU, an index out of range leaves the device unusable.
            if len(tensors) > 1 and any(tensor.is_cuda for tensor in tensors):
                on_host, named = tree_map_only(Tensor, Tensor.cpu, (args, kwargs))
                func(*on_host, **named)
        return func(*args, **kwargs)


def _check_heads(query: Tensor, key: Tensor, value: Tensor) -> None:
    """The CPU's kernel divides by the number of heads without a look at it."""
    is_filled = all(tensor.numel() for tensor in (query, key, value))
    if not is_filled or key.shape[:-1] != value.shape[:-1]:
        raise ValueError("attention has no heads, or keys and values that differ")
    if min(query.ndim, key.ndim) > 3 and query.shape[-3] % key.shape[-3]:
        raise ValueError("attention has key heads that do not divide its query heads")
