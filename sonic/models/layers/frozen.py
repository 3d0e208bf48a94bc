"""What `.weight` gives where there is no plain weight: its shape at once, its values on demand."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from sonic.core.errors import SonicError


class Frozen(Tensor):
    """Acts as a tensor that cannot be written to, directly or through a view."""

    fetch: Callable[[], Tensor]
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def of(shape: Sequence[int], like: Tensor, fetch: Callable[[], Tensor]) -> "Frozen":
        """With the dtype and device of `like`."""
        frozen: Frozen = Tensor._make_wrapper_subclass(
            Frozen, shape, dtype=like.dtype, device=like.device
        )
        frozen.fetch = fetch
        return frozen

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        names = [argument.name for argument in func._schema.arguments]
        given = dict(zip(names, args, strict=False)) | (kwargs or {})
        for argument in func._schema.arguments:
            is_written = argument.alias_info is not None and argument.alias_info.is_write
            if is_written and any(
                isinstance(t, cls) for t in tree_leaves(given.get(argument.name))
            ):
                raise SonicError(
                    "the weight and bias of a rewritten layer cannot be changed in place. "
                    "Use load_state_dict, or change them before sonic.optimize."
                )
        if func is torch.ops.aten.detach.default:
            return cls.of(args[0].shape, args[0], args[0].fetch)
        args, kwargs = tree_map_only(cls, lambda frozen: frozen.fetch(), (args, kwargs or {}))
        result = func(*args, **kwargs)
        if not func.is_view:
            return result
        return tree_map_only(Tensor, lambda view: cls.of(view.shape, view, view.contiguous), result)

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self.fetch())

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.fetch().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.fetch().clone()

    def tolist(self) -> Any:
        return self.fetch().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        array = self.fetch().numpy(force=force)
        array.flags.writeable = False
        return array
