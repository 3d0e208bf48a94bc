"""Lets an attention module run on this rank's heads, and seem to its callers to have them all."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from sonic.distributed.autograd import FeatureShards
from sonic.distributed.groups import RankGroup
from sonic.kernels.gemm.interface import is_tracked
from sonic.models.rewrite.layer import agree_to_read
from sonic.models.rewrite.wrapping import class_of
from sonic.models.tensor_parallel.known_code import attends_unmodified
from sonic.nn.read_only import ReadOnly
from sonic.planner.ir.steps import Span

_PROJECTED = ("hidden_states", "encoder_hidden_states", "key_value_states")
"""The arguments of an attention that go through its column-parallel layers."""


class ConfigWithHeads:
    """Wraps a config to give another number of heads, which Phi-3 reads in each call."""

    def __init__(self, config: Any, heads: int) -> None:
        self._config = config
        self.num_attention_heads = heads

    def __getattr__(self, name: str) -> Any:
        if name == "_config":
            raise AttributeError(name)
        return getattr(self._config, name)


@dataclass
class LocalHeads:
    """The heads of one attention that this rank runs, and how to gather the others'."""

    rank_group: RankGroup
    spans: list[Span]
    """The query heads of each rank."""
    attributes: list[tuple[nn.Module, str, Any]]
    """Attributes that count heads, each with the value that it does not have at present."""
    group: int
    """How many query heads share a key head."""
    kind: type | None = None
    """The class of a transformers attention."""
    config: Any = None

    def __post_init__(self) -> None:
        group = self.group
        self._own_key_heads = [
            range(one.start // group, -(-one.stop // group)) for one in self.spans
        ]
        self._key_shards = FeatureShards.of_widths(
            self.rank_group, list(map(len, self._own_key_heads))
        )
        self._query_shards = FeatureShards(self.rank_group, self.spans)

    def swap(self) -> None:
        """Goes from the counts of all heads to those of this rank's, or back."""
        for index, (module, name, value) in enumerate(self.attributes):
            self.attributes[index] = module, name, getattr(module, name)
            setattr(module, name, value)

    def are_independent(self) -> bool:
        """Tells whether heads stay apart. A patched or registered attention may mix them."""
        name = None if self.config is None else self.config._attn_implementation
        return self.kind is None or attends_unmodified(self.kind.__module__, name)

    def may_join(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        """Tells whether the arguments of an attention's call let it run on this rank's heads."""
        cached = _cache_layer(module, args, kwargs)
        # With one key head, every rank's cache is whole.
        if cached is not None and cached.keys.shape[1] == self._key_heads > 1:
            return False
        if kwargs.get("output_attentions") and (self.kind is None or torch.is_grad_enabled()):
            # Gathered weights would not be those that the result depends on.
            return False
        if not torch.is_grad_enabled():
            return True
        # Each rank would find only a part of the gradient of a mask or of rotary angles.
        others = [*args[1:], *(value for name, value in kwargs.items() if name not in _PROJECTED)]
        return not any(isinstance(x, Tensor) and is_tracked(x) for x in tree_leaves(others))

    def gather_cache(
        self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        """Gives all key heads to a cache that earlier calls have filled with this rank's."""
        cached = _cache_layer(module, args, kwargs)
        if cached is None or cached.keys.shape[1] == self._key_heads:
            return
        heads = [head for own in self._own_key_heads for head in own]
        firsts = [heads.index(head) for head in range(self._key_heads)]
        for name in ("keys", "values"):
            every = _gathered(getattr(cached, name), self._key_shards)
            setattr(cached, name, every[:, firsts])

    @property
    def _key_heads(self) -> int:
        return self.spans[-1].stop // self.group

    def attend(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Calls a transformers attention, cutting a mask for each head and gathering weights."""
        own_args = [self._own(value) for value in args]
        own_kwargs = {name: self._own(value) for name, value in kwargs.items()}
        result = class_of(module).forward(module, *own_args, **own_kwargs)
        # Eager attention returns its weights whether or not they are wanted.
        if not (isinstance(result, tuple) and isinstance(result[1], Tensor)):
            return result
        own = result[1]
        weights = None
        hooks = [getattr(hook, "__module__", "") for hook in module._forward_hooks.values()]
        if kwargs.get("output_attentions") or any(h.startswith("transformers.") for h in hooks):
            weights = _gathered(own, self._query_shards)
        elif not torch.compiler.is_compiling():
            # Nothing is sent unless they are read.
            shape = len(own), self.spans[-1].stop, *own.shape[2:]
            weights = ReadOnly.lazy(shape, own, partial(self._read, own.detach()))
        return result[0], weights, *result[2:]

    def _read(self, weights: Tensor) -> Tensor:
        agree_to_read(self.rank_group, "attention weights")
        return _gathered(weights, self._query_shards)

    def _own(self, value: Any) -> Any:
        if isinstance(value, Tensor) and value.ndim == 4 and value.shape[1] == self.spans[-1].stop:
            own = self.spans[self.rank_group.pe]
            return value[:, own.start : own.stop]
        return value


def _gathered(own: Tensor, shards: FeatureShards) -> Tensor:
    """Joins the ranks' tensors of [batch, heads, ...] along their heads."""
    return shards.gather(own.movedim(1, -1)).movedim(-1, 1).contiguous()


def _cache_layer(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Returns an attention's part of a transformers cache among its arguments, if it has keys."""
    index = getattr(module, "layer_idx", None)
    is_cross = any(kwargs.get(name) is not None for name in _PROJECTED[1:])
    part = "cross_attention_cache" if is_cross else "self_attention_cache"
    for value in (*args, *kwargs.values()):
        layers = getattr(getattr(value, part, value), "layers", None)
        if isinstance(layers, list) and index is not None and index < len(layers):
            keys = getattr(layers[index], "keys", None)
            return layers[index] if isinstance(keys, Tensor) and keys.ndim == 4 else None
    return None
