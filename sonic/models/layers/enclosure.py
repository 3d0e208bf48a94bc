"""Keeps an MLP's padding out of sight: it passes between layers only in a call of their parent."""

import sys
import threading
from collections.abc import Iterator
from types import FrameType
from typing import Any

import torch
from torch import nn
from torch.nn.modules import module as every_module

from sonic.models.layers.launch import Launch
from sonic.models.sites import HOOKS

_GLOBAL_HOOKS = [getattr(every_module, f"_global{kind}") for kind in HOOKS]


class Seal:
    """Unless it is closed, a widened layer strips its result, so a caller sees no change."""

    def __init__(self) -> None:
        # Not a subclass of it, whose attributes `torch.compile` does not write back.
        self._thread = threading.local()
        self.set(is_closed=False)

    @property
    def is_closed(self) -> bool:
        if not getattr(self._thread, "is_closed", False):
            return False
        if torch.compiler.is_compiling() or self._thread.call is None:
            return True
        # After Ctrl-C torch runs no hook, so only the stack shows that the call has ended.
        return _is_running(self._thread.call)

    def set(self, *, is_closed: bool, call: FrameType | None = None) -> None:
        """It stays closed no longer than the `call` lasts. Compiled code has none."""
        self._thread.is_closed, self._thread.call = is_closed, call

    def __reduce__(self) -> tuple[Any, ...]:
        return Seal, ()


class Enclosure:
    """Closes a seal while this thread is in the parent, if that is still as it was tried.

    A hook or a module that was added later could see the hidden features.
    """

    def __init__(self, parent: nn.Module) -> None:
        """An enclosure inside this one must be made first, since it adds hooks of its own."""
        self.seal = Seal()
        inner = list(_inside(parent))
        hooks = [getattr(module, kind) for module in inner for kind in HOOKS]
        self._hooks = [(own, len(own)) for own in hooks]
        self._children = [(m._modules, list(m._modules.values())) for m in (parent, *inner)]
        parent.register_forward_pre_hook(self._enter)
        parent.register_forward_hook(self._leave, prepend=True, always_call=True)

    def _enter(self, *_: object) -> None:
        call = None if torch.compiler.is_compiling() else sys._getframe(1)
        self.seal.set(is_closed=self._is_unchanged() and not any(_GLOBAL_HOOKS), call=call)

    def _leave(self, *_: object) -> None:
        self.seal.set(is_closed=False)

    def _is_unchanged(self) -> bool:
        for hooks, count in self._hooks:
            if len(hooks) != count:
                return False
        for modules, before in self._children:
            if len(modules) != len(before):
                return False
            for now, then in zip(modules.values(), before, strict=True):
                if now is not then:
                    return False
        return True


def _is_running(call: FrameType) -> bool:
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame is not call:
        frame = frame.f_back
    return frame is call


def _inside(parent: nn.Module) -> Iterator[nn.Module]:
    """Not the parts of a rewritten layer, which are made anew when it is given other weights."""
    for child in parent.children():
        if not isinstance(child, Launch):
            yield child
            yield from _inside(child)
