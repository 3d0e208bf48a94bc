"""Joins a tensor-parallel group's layers during a call of their owner, where that is surely right.

In any other call the layers stand alone, which is slower and right for any code.
"""

import inspect
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as every_module

from sonic.core.errors import warn
from sonic.distributed.agreement import Purpose, agree_on
from sonic.distributed.autograd import with_summed_gradient
from sonic.distributed.groups import Communicator, RankGroup
from sonic.kernels.gemm.interface import is_tracked
from sonic.models.introspection import (
    HOOKS,
    ModuleAttribute,
    has_dropout,
    has_replaced_forward,
    lora_base,
)
from sonic.models.rewrite.heads import ConfigWithHeads, LocalHeads
from sonic.models.rewrite.launch import GroupState
from sonic.models.rewrite.layer import RewrittenLinear
from sonic.models.rewrite.wrapping import class_of, wrap_forward, wrapper_of
from sonic.models.tensor_parallel.groups import GroupSource, LayerGroup
from sonic.planner.ir.steps import Span

_CHANGING = Purpose("hook or change", "split block", "a model with the same hooks and modules")
_GLOBAL_HOOKS = [getattr(every_module, f"_global{kind}") for kind in HOOKS]


def join_groups(groups: Iterable[LayerGroup]) -> None:
    """Joins the installed layers. A group that the plan does not use is left as it is."""
    for group in groups:
        columns = [s.module for s in group.column_parallel if isinstance(s.module, RewrittenLinear)]
        if any(map(_needs_its_group, columns)):
            _join(group, columns)


def _needs_its_group(column: RewrittenLinear) -> bool:
    slices = column.slices
    is_taller = slices.sharding.shape[0] > slices.sharding.given_shape[0]
    return is_taller or slices.member > 0 or slices.gives_local_features


def _join(group: LayerGroup, columns: list[RewrittenLinear]) -> None:
    first = columns[0].slices
    row = group.row_parallel.module
    rank_group = first.rank_group if first.gives_local_features else None
    state = GroupState()
    for column in columns:
        column.column_parallel_in = state
    layers: set[nn.Module] = {*columns}
    if isinstance(row, RewrittenLinear):
        row.row_parallel_in = state
        layers.add(row)

    snapshot = ModuleSnapshot(group.owner, group.inside, layers)
    # A shared launch alone leaves the hidden features as they were.
    changes_features = rank_group is not None or first.sharding.widening is not None
    # A dropout mask for padded or local features is not the dense model's.
    dropouts = list(filter(has_dropout, (group.owner, *group.inside))) if changes_features else []
    scope = GroupScope(
        group.row_parallel.name,
        state,
        snapshot,
        rank_group,
        group.source is GroupSource.CALLER,
        dropouts,
    )
    if rank_group is not None:
        scope.replicated = [place for part in group.replicated for place in _places(part)]
        if group.block.is_attention:
            assert isinstance(row, RewrittenLinear)
            scope.heads = _local_heads(group, row, rank_group)

    # The earlier forward is never changed, so that undoing a failed rewrite brings it back.
    forward = wrapper_of(group.owner) or JoinedForward()
    assert isinstance(forward, JoinedForward)
    if group.source is GroupSource.SEQUENTIAL:
        starting = forward.starting | {
            _index_of(group.column_parallel[0].module, group.owner): scope
        }
        ending = forward.ending | {_index_of(row, group.owner): scope}
        wrap_forward(group.owner, replace(forward, starting=starting, ending=ending))
    else:
        wrap_forward(group.owner, replace(forward, around=(*forward.around, scope)))


def _index_of(layer: nn.Module, sequential: nn.Module) -> int:
    """Returns the index of the child that is the layer, or that holds it."""
    children = enumerate(sequential._modules.values())
    return next(i for i, child in children if child is not None and layer in child.modules())


def _places(part: nn.Module | ModuleAttribute) -> list[ModuleAttribute]:
    if not isinstance(part, nn.Module):
        return [part]
    return [(one, name) for one in part.modules() for name, _ in one.named_parameters("", False)]


def _local_heads(group: LayerGroup, row: RewrittenLinear, rank_group: RankGroup) -> LocalHeads:
    width = group.block.width
    spans = [Span(p.cols.start // width, p.cols.stop // width) for p in row.slices.sharding.pieces]
    own = spans[rank_group.pe]
    attributes = [(*place, count) for place, count in group.local_attributes(own).items()]
    heads = LocalHeads(rank_group, spans, attributes, group.block.group)
    if group.source is GroupSource.TRANSFORMERS:
        heads.kind = class_of(group.owner)
        configs = (vars(module).get("config") for module in (group.owner, *group.inside))
        heads.config = next(filter(None, configs), None)
        if type(group.owner).__name__ == "Phi3Attention":
            local_config = ConfigWithHeads(heads.config, own.length)
            heads.attributes.append((group.owner, "config", local_config))
    return heads


class ModuleSnapshot:
    """Notices hooks, children and functions that differ from those at the time of the rewrite.

    Any of them could see hidden features, or write to a shared input.
    """

    def __init__(
        self, owner: nn.Module, inside: Sequence[nn.Module], layers: set[nn.Module]
    ) -> None:
        """The children of the rewritten `layers` are Sonic's own, and are left out."""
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
        self._classes = [(module, class_of(module).forward) for module in holders]
        self._inside = list(inside)

    def is_unchanged(self, *, but_for_lora: bool = False) -> bool:
        if list(map(len, self._hooks)) != self._hook_counts:
            return False
        for module, children in self._children:
            now = list(module._modules.values())
            if but_for_lora:
                now = [lora_base(child) or child for child in now]
            if not _are_the_same(now, children):
                return False
        for module, name, function in self._functions:
            if getattr(module, name) is not function:
                return False
        for module, forward in self._classes:
            if class_of(module).forward is not forward:
                return False
        return not (any(_GLOBAL_HOOKS) or any(map(has_replaced_forward, self._inside)))


def _are_the_same(now: list[Any], then: list[Any]) -> bool:
    if not torch.compiler.is_compiling():
        return now == then
    return len(now) == len(then) and all(a is b for a, b in zip(now, then, strict=True))


@dataclass
class GroupScope:
    """Decides for each call whether the layers of one group act together."""

    name: str
    """The name of the group's row-parallel layer."""
    state: GroupState
    snapshot: ModuleSnapshot
    rank_group: RankGroup | None
    """The ranks, if each has only its own hidden features while the layers are joined."""
    is_callers: bool
    """Whether the owner's code is the caller's, of which only a declaration is known."""
    dropouts: list[nn.Module]
    """The modules that drop hidden features in training, and must then see them all."""
    replicated: list[ModuleAttribute] = field(default_factory=list)
    """Parameters that each rank applies to its own features, finding a part of their gradient."""
    heads: LocalHeads | None = None
    _was_unchanged: bool = True

    def __post_init__(self) -> None:
        self._ranks = None if self.rank_group is None else Communicator(self.rank_group)

    def may_join(self, owner: nn.Module) -> bool:
        # The caller's code may recompute a part of itself outside this call. It may also combine
        # hidden features with any tensor, of whose gradient each rank would find only a part,
        # and in training it may drop some at random.
        if self.is_callers and (torch.is_grad_enabled() or owner.training):
            return False
        for module in self.dropouts:
            if module.training:
                return False
        is_unchanged = self.snapshot.is_unchanged()
        if self.heads is not None:
            is_unchanged = is_unchanged and self.heads.are_independent()
        if self.rank_group is not None and not torch.compiler.is_compiling():
            if self._was_unchanged and not is_unchanged:
                agree_on(self.rank_group, _CHANGING, "the group that has changed", self.name)
                warn(
                    "A hook, module or function has changed inside a tensor-parallel group. Its "
                    "layers now gather their results, which is slower than planned."
                )
            self._was_unchanged = is_unchanged
        return is_unchanged

    def may_share(self) -> bool:
        """Tells whether layers that cannot be joined may still share their launch.

        LoRA needs whole features, but hands each layer its input and writes to nothing.
        """
        return not self.is_callers and self.snapshot.is_unchanged(but_for_lora=True)

    def set(self, is_joined: bool, is_sharing: bool = False) -> None:
        if self.heads is not None and is_joined != self.state.is_joined:
            self.heads.swap()
        self.state.set(is_joined, is_sharing)

    def share_replicated(self) -> list[tuple[nn.Module, str, Tensor]]:
        """Has the gradients of `replicated` summed over ranks, and returns what to put back."""
        found = [(module, name, getattr(module, name)) for module, name in self.replicated]
        swapped = [one for one in found if is_tracked(one[2])]
        for module, name, parameter in swapped:
            assert self._ranks is not None
            module._parameters[name] = with_summed_gradient(self._ranks, parameter)  # type: ignore[assignment]
        return swapped


@dataclass(frozen=True)
class JoinedForward:
    """Takes the place of the forward of a module that owns groups."""

    around: tuple[GroupScope, ...] = ()
    """The scopes that cover its whole call."""
    starting: dict[int, GroupScope] = field(default_factory=dict)
    """For a Sequential, each further scope by the index of the first child that it covers."""
    ending: dict[int, GroupScope] = field(default_factory=dict)
    """The scopes of `starting`, by the index of the last child that each covers."""

    def __call__(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        before = [(scope.state.is_joined, scope.state.is_sharing) for scope in self.around]
        swapped: list[tuple[nn.Module, str, Any]] = []
        try:
            attention = None
            for scope in self.around:
                may_join = scope.may_join(module)
                heads = scope.heads
                if heads is not None:
                    may_join = may_join and heads.may_join(module, args, kwargs)
                    if not may_join:
                        heads.gather_cache(module, args, kwargs)
                    elif not scope.is_callers:
                        attention = heads
                scope.set(may_join, may_join or scope.may_share())
                if may_join and scope.replicated:
                    swapped += scope.share_replicated()
            if self.starting:
                return self._in_order(module, *args, **kwargs)
            if attention is not None:
                return attention.attend(module, args, kwargs)
            return class_of(module).forward(module, *args, **kwargs)
        finally:
            for holder, name, parameter in swapped:
                holder._parameters[name] = parameter
            for scope, was in zip(self.around, before, strict=True):
                scope.set(*was)

    def _in_order(self, sequential: Any, input: Any) -> Any:
        """Runs as `nn.Sequential` does, with each group joined only while its own children run."""
        try:
            for index, child in enumerate(sequential):
                if index in self.starting:
                    self.starting[index].set(self.starting[index].may_join(sequential))
                input = child(input)
                if index in self.ending:
                    self.ending[index].set(False)
            return input
        finally:
            for scope in self.starting.values():
                scope.set(False)
