"""Tensors that refuse to be written to, for values that a layer keeps in another form.

A packed layer can only hand out a copy of its weight. An edit of a plain copy would be lost
without a word, where the same edit of an `nn.Linear` takes effect.
"""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from sonic.core.errors import SonicError

READ_ONLY = (
    "the weight and bias of a Sonic layer cannot be set or changed in place, even through its "
    "state dict. Change a clone(), and give that to load_state_dict."
)


class ReadOnly(Tensor):
    """Raises `SonicError` when it or a view of it is written to.

    A clone, a deep copy and what `torch.save` stores are plain tensors.
    """

    _values: Callable[[], Tensor]
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def of(values: Tensor) -> "ReadOnly":
        """Wraps `values` without a copy. It has their storage, which safetensors reads directly."""
        # Never an inference tensor, whose views autograd would refuse in another mode.
        with torch.inference_mode(False):
            place = values.untyped_storage(), values.storage_offset(), values.shape, values.stride()
            plain = values.new_empty(0).set_(*place)
            wrapped: ReadOnly = Tensor._make_subclass(ReadOnly, plain)
        wrapped._values = lambda: plain
        return wrapped

    @staticmethod
    def lazy(shape: Sequence[int], like: Tensor, fetch: Callable[[], Tensor]) -> "ReadOnly":
        """Has the dtype and device of `like`, and calls `fetch` whenever its values are needed."""
        with torch.inference_mode(False):
            wrapped: ReadOnly = Tensor._make_wrapper_subclass(
                ReadOnly, shape, dtype=like.dtype, device=like.device
            )
        wrapped._values = fetch
        return wrapped

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        names = [argument.name for argument in func._schema.arguments]
        given = dict(zip(names, args, strict=False)) | (kwargs or {})
        for argument in func._schema.arguments:
            is_written = argument.alias_info is not None and argument.alias_info.is_write
            leaves = tree_leaves(given.get(argument.name)) if is_written else ()
            if any(isinstance(leaf, cls) for leaf in leaves):
                raise SonicError(READ_ONLY)
        if func is torch.ops.aten.detach.default and not args[0].data_ptr():
            return cls.lazy(args[0].shape, args[0], args[0]._values)
        plain_args, plain_kwargs = tree_map_only(cls, cls._read, (args, kwargs or {}))
        result = func(*plain_args, **plain_kwargs)
        if not func.is_view:
            return result
        # An operator such as `reshape` or `to` gives a view only when it can, and else a copy.
        source = plain_args[0].untyped_storage().data_ptr()
        return tree_map_only(
            Tensor, lambda t: cls.of(t) if t.untyped_storage().data_ptr() == source else t, result
        )

    def _read(self) -> Tensor:
        return self._values()

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, _: Tensor) -> None:
        raise SonicError(READ_ONLY)

    @property
    def _is_param(self) -> bool:
        return False

    @_is_param.setter
    def _is_param(self, _: bool) -> None:
        """`nn.Parameter` sets this on its own view, which then becomes a parameter like any other.

        So a dense model that takes the values with `load_state_dict(assign=True)` can change them.
        """
        own = torch.nn.Parameter(self._read().clone(), self.requires_grad)
        torch.utils.swap_tensors(self, own)

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self._read())

    def __format__(self, format_spec: str) -> str:
        return format(self._read(), format_spec)

    def __dlpack__(self, *args: Any, **kwargs: Any) -> NoReturn:
        """Refuses, since whoever took its memory could write to it."""
        raise SonicError(READ_ONLY)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._read().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self._read().clone()

    def tolist(self) -> Any:
        return self._read().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        array = self._read().numpy(force=force)
        array.flags.writeable = False
        return array


class ReadOnlySparse(ReadOnly):
    """Wraps a sparse tensor. It has no storage, so its views are known by their operators."""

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


def unwrapped(tensor: Tensor) -> Tensor:
    """Returns the plain tensor behind a read-only one, and any other tensor as it is."""
    return tensor._read() if isinstance(tensor, ReadOnly) else tensor


def read_only(values: Tensor) -> ReadOnly:
    """Wraps a dense or a sparse tensor, without a copy."""
    if values.layout == torch.strided:
        return ReadOnly.of(values)
    with torch.inference_mode(False):
        plain = values.clone() if values.is_inference() else values
        wrapped: ReadOnlySparse = Tensor._make_subclass(ReadOnlySparse, plain)
    wrapped._plain = plain
    return wrapped
