"""Keeps an MLP's padding out of sight: it passes between layers only in a call of their parent."""

import threading
from collections.abc import Collection
from typing import Any

from torch import nn


class Enclosure:
    """It is sealed while this thread is in the parent, unless a hook could see the hidden features.

    Otherwise a widened layer strips its result, so a caller gets the features that it always did.
    """

    def __init__(self, inner_hooks: list[dict[int, Any]]) -> None:
        self._inner_hooks, self._thread = inner_hooks, threading.local()

    @classmethod
    def around(cls, parent: nn.Module, parents: Collection[nn.Module]) -> "Enclosure":
        """The hooks on other `parents` will be those of their own enclosures."""
        inner = [module for module in parent.modules() if module not in parents]
        enclosure = cls([own for m in inner for own in (m._forward_hooks, m._forward_pre_hooks)])
        parent.register_forward_pre_hook(enclosure._enter)
        parent.register_forward_hook(enclosure._leave, prepend=True, always_call=True)
        return enclosure

    @property
    def is_sealed(self) -> bool:
        return getattr(self._thread, "is_sealed", False)

    def __getstate__(self) -> tuple[list[dict[int, Any]]]:
        return (self._inner_hooks,)

    def __setstate__(self, state: tuple[list[dict[int, Any]]]) -> None:
        self._inner_hooks, self._thread = state[0], threading.local()

    def _enter(self, *_: object) -> None:
        self._thread.is_sealed = not any(self._inner_hooks)

    def _leave(self, *_: object) -> None:
        self._thread.is_sealed = False
