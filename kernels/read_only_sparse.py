"""A sparse tensor that refuses to be written to, for a weight too vast to fill in."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from sonic.kernels.read_only import ReadOnly


class ReadOnlySparse(ReadOnly):
    """It has no storage of its own, so its views are told by the operators that make them."""

    _plain: Tensor

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if not func.is_view:
            return super().__torch_dispatch__(func, types, args, kwargs)
        plain_args, plain_kwargs = tree_map_only(cls, cls._read, (args, kwargs or {}))
        result = func(*plain_args, **plain_kwargs)
        return tree_map_only(Tensor, read_only, result)

    def _read(self) -> Tensor:
        return self._plain


def read_only(values: Tensor) -> ReadOnly:
    """Wraps a dense or a sparse tensor, without a copy."""
    if values.layout == torch.strided:
        return ReadOnly.of(values)
    with torch.inference_mode(False):
        plain = values.clone() if values.is_inference() else values
        wrapped: ReadOnlySparse = Tensor._make_subclass(ReadOnlySparse, plain)
    wrapped._plain = plain
    return wrapped
