"""Joins a group's layers for the length of a call of their owner, if nothing in it has changed.

A hook or a module that is added later could see hidden features, or write to a shared input.
The layers then stand alone, which is slower and always right.
"""

import inspect
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from types import MethodType
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.nn.modules import module as every_module

from sonic.core.errors import warn
from sonic.kernels.kernel import is_tracked
from sonic.models.layers.heads import LocalHeads
from sonic.models.layers.peers import Peers
from sonic.models.layers.switch import Switch
from sonic.models.sites import HOOKS, has_replaced_forward

_GLOBAL_HOOKS = [getattr(every_module, f"_global{kind}") for kind in HOOKS]

Place = tuple[nn.Module, str]


class Around(Protocol):
    """Something to do before and after each call of a module."""

    def enter(self) -> Any:
        """Returns what `leave` needs."""

    def leave(self, entered: Any) -> None: ...


class Watch:
    """Notices hooks, children and functions that differ from those at the time of the rewrite."""

    def __init__(
        self, owner: nn.Module, inside: Sequence[nn.Module], layers: set[nn.Module]
    ) -> None:
        """The children of the rewritten `layers` are Sonic's own, and are not watched."""
        holders = [owner, *(module for module in inside if module not in layers)]
        self._hooks = [getattr(module, kind) for module in inside for kind in HOOKS]
        self._hook_counts = list(map(len, self._hooks))
        self._children = [(module, list(module._modules.values())) for module in holders]
        self._functions = [
            (module, name, value)
            for module in holders
            for name, value in vars(module).items()
            if inspect.isroutine(value) and not inspect.ismethod(value) and name[0] != "_"
        ]
        self._classes = [(module, type(module).forward) for module in holders]
        self._inside = list(inside)

    def is_unchanged(self) -> bool:
        if list(map(len, self._hooks)) != self._hook_counts:
            return False
        for module, children in self._children:
            if not _are_the_same(list(module._modules.values()), children):
                return False
        for module, name, function in self._functions:
            if getattr(module, name) is not function:
                return False
        for module, forward in self._classes:
            if type(module).forward is not forward:
                return False
        return not (any(_GLOBAL_HOOKS) or any(map(has_replaced_forward, self._inside)))


def _are_the_same(now: list[Any], then: list[Any]) -> bool:
    if not torch.compiler.is_compiling():
        return now == then
    return len(now) == len(then) and all(a is b for a, b in zip(now, then, strict=True))


@dataclass
class Scope:
    switch: Switch
    watch: Watch
    is_local: bool
    """Whether each rank has only its own hidden features while the layers are joined."""
    may_recompute: bool
    """Whether the owner may checkpoint a part of its call, which would then run outside it."""
    droppers: list[nn.Module]
    """The modules that drop hidden features in training, and must then see them all."""
    heads: LocalHeads | None = None

    def enter(self) -> bool:
        was_joined = self.switch.is_joined
        self.set(self._may_join())
        return was_joined

    def leave(self, was_joined: bool) -> None:
        self.set(was_joined)

    def set(self, is_joined: bool) -> None:
        if self.heads is not None and is_joined != self.switch.is_joined:
            self.heads.swap()
        self.switch.set(is_joined)

    def _may_join(self) -> bool:
        if self.may_recompute and not self.is_local and torch.is_grad_enabled():
            return False
        for module in self.droppers:
            if module.training:
                return False
        if self.watch.is_unchanged() and (self.heads is None or self.heads.are_independent()):
            return True
        if self.is_local and not torch.compiler.is_compiling():
            warn(
                "A hook, module or function has changed inside a tensor-parallel group. Its layers "
                "now gather their results, which is slower than planned."
            )
        return False


@dataclass
class SummedGradients:
    """Parameters that each rank applies to its own features, finding a part of their gradient."""

    switch: Switch
    peers: Peers
    places: list[Place]

    def enter(self) -> list[tuple[nn.Module, str, Tensor]]:
        found = [(module, name, getattr(module, name)) for module, name in self.places]
        swapped = [one for one in found if self.switch.is_joined and is_tracked(one[2])]
        for module, name, parameter in swapped:
            module._parameters[name] = self.peers.shared(parameter)  # type: ignore[assignment]
        return swapped

    def leave(self, swapped: list[tuple[nn.Module, str, Any]]) -> None:
        for module, name, parameter in swapped:
            module._parameters[name] = parameter


@dataclass
class Wrapping:
    """All that one module's calls are wrapped in."""

    arounds: list[Around] = field(default_factory=list)
    starting: dict[int, Scope] = field(default_factory=dict)
    """For a Sequential, each scope by the index of the first child that it covers."""
    ending: dict[int, Scope] = field(default_factory=dict)
    """The same by the index of the last."""
    attention: Scope | None = None
    """The scope of a transformers attention, whose masks and weights have an axis of heads."""

    def copy(self) -> "Wrapping":
        return Wrapping([*self.arounds], {**self.starting}, {**self.ending}, self.attention)


def wrapping_of(module: nn.Module) -> Wrapping:
    """Wraps the module's forward, and gives the record of what the wrapper does.

    Hooks would not do: after Ctrl-C torch runs none, and the layers would stay joined.
    """
    # A copy, so that undoing a failed rewrite brings back the wrapping before it.
    wrapping: Wrapping = vars(module).get("_sonic_wrapping", Wrapping()).copy()
    forward: Any = partial(_call, module)
    forward.__wrapped__ = MethodType(type(module).forward, module)
    # As an argument of the partial, the wrapping would tie a compiled graph to this one module.
    vars(module).update(forward=forward, _sonic_wrapping=wrapping)
    return wrapping


def _call(module: Any, /, *args: Any, **kwargs: Any) -> Any:
    wrapping: Wrapping = module._sonic_wrapping
    entered = []
    try:
        for around in wrapping.arounds:
            entered.append((around, around.enter()))
        if wrapping.starting:
            return _in_order(module, wrapping, *args, **kwargs)
        scope = wrapping.attention
        if scope is not None and scope.heads is not None and scope.switch.is_joined:
            return scope.heads.attend(module, args, kwargs)
        return type(module).forward(module, *args, **kwargs)
    finally:
        for around, state in reversed(entered):
            around.leave(state)


def _in_order(sequential: Any, wrapping: Wrapping, input: Any) -> Any:
    """`nn.Sequential.forward`, with each group joined only while its own children run."""
    try:
        for index, child in enumerate(sequential):
            if index in wrapping.starting:
                wrapping.starting[index].enter()
            input = child(input)
            if index in wrapping.ending:
                wrapping.ending[index].set(False)
        return input
    finally:
        for scope in wrapping.starting.values():
            scope.set(False)
