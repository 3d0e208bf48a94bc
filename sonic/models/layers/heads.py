"""Lets an attention module run on this rank's heads, and seem to its callers to have them all."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from sonic.core.errors import SonicError
from sonic.kernels.kernel import is_tracked
from sonic.kernels.read_only import ReadOnly
from sonic.models.layers.peers import Peers
from sonic.models.layers.wrapping import class_of
from sonic.models.structure.known_code import attends_unmodified
from sonic.planner.steps import Span

_PROJECTED = ("hidden_states", "encoder_hidden_states", "key_value_states")
"""The arguments of an attention that go through its column-parallel layers."""


class ConfigWithHeads:
    """A model's config but for its number of heads, which Phi-3's attention reads in each call."""

    def __init__(self, config: Any, heads: int) -> None:
        self._config = config
        self.num_attention_heads = heads

    def __getattr__(self, name: str) -> Any:
        if name == "_config":
            raise AttributeError(name)
        return getattr(self._config, name)


@dataclass
class LocalHeads:
    peers: Peers
    spans: list[Span]
    """The heads of each peer."""
    attributes: list[tuple[nn.Module, str, Any]]
    """Attributes that count heads, each with the value that it does not have at present."""
    group: int
    """How many query heads share a key head."""
    kind: type | None = None
    """The class of a transformers attention."""
    config: Any = None

    def swap(self) -> None:
        """Goes from the counts of all heads to those of this rank's, or back."""
        for index, (module, name, value) in enumerate(self.attributes):
            self.attributes[index] = module, name, getattr(module, name)
            setattr(module, name, value)

    def are_independent(self) -> bool:
        """An attention function that a user has patched or registered may mix heads."""
        name = None if self.config is None else self.config._attn_implementation
        return self.kind is None or attends_unmodified(self.kind.__module__, name)

    def may_join(
        self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], *, is_allowed: bool
    ) -> bool:
        """Whether a call of a transformers attention can run on this rank's heads, if allowed."""
        all_keys = self.spans[-1].stop // self.group
        cached = _cached_heads(getattr(module, "layer_idx", None), args, kwargs)
        # With one key head, every rank's cache is whole.
        if is_allowed and (cached != all_keys or all_keys == 1):
            # Each rank would find only a part of the gradient of a mask or of rotary angles, and
            # the weights that it returns would not be those that its result depends on.
            if not torch.is_grad_enabled():
                return True
            others = [*args[1:], *(v for name, v in kwargs.items() if name not in _PROJECTED)]
            tensors = [value for value in tree_leaves(others) if isinstance(value, Tensor)]
            if not (any(map(is_tracked, tensors)) or kwargs.get("output_attentions")):
                return True
        if cached not in (None, all_keys):
            raise SonicError(
                "the KV cache holds only this rank's heads, and this call needs them all, for a "
                "hook or a gradient. Start again with an empty cache."
            )
        return False

    def attend(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Calls a transformers attention, cutting a mask for each head and gathering weights."""
        own_args = [self._own(value) for value in args]
        own_kwargs = {name: self._own(value) for name, value in kwargs.items()}
        result = class_of(module).forward(module, *own_args, **own_kwargs)
        # Eager attention returns its weights whether or not they are wanted.
        if not (isinstance(result, tuple) and isinstance(result[1], Tensor)):
            return result
        own, weights = result[1], None
        hooks = [getattr(hook, "__module__", "") for hook in module._forward_hooks.values()]
        if kwargs.get("output_attentions") or any(h.startswith("transformers.") for h in hooks):
            weights = self._gathered(own)
        elif hooks and not torch.compiler.is_compiling():
            # The hook may be on one rank alone, so nothing is sent unless it reads the weights.
            shape = len(own), self.spans[-1].stop, *own.shape[2:]
            weights = ReadOnly.lazy(shape, own, partial(self._read, own.detach()))
        return result[0], weights, *result[2:]

    def _gathered(self, weights: Tensor) -> Tensor:
        counts = [span.length for span in self.spans]
        return self.peers.concatenated(weights.movedim(1, -1), counts).movedim(-1, 1).contiguous()

    def _read(self, weights: Tensor) -> Tensor:
        self.peers.meet_to_read("attention weights")
        return self._gathered(weights)

    def _own(self, value: Any) -> Any:
        if isinstance(value, Tensor) and value.ndim == 4 and value.shape[1] == self.spans[-1].stop:
            own = self.spans[self.peers.index]
            return value[:, own.start : own.stop]
        return value


def _cached_heads(layer: int | None, args: tuple[Any, ...], kwargs: dict[str, Any]) -> int | None:
    """How many key heads a transformers cache among the arguments has for this layer, if any."""
    is_cross = any(kwargs.get(name) is not None for name in _PROJECTED[1:])
    part = "cross_attention_cache" if is_cross else "self_attention_cache"
    for value in (*args, *kwargs.values()):
        layers = getattr(getattr(value, part, value), "layers", None)
        if isinstance(layers, list) and layer is not None and layer < len(layers):
            keys = getattr(layers[layer], "keys", None)
            return keys.shape[1] if isinstance(keys, Tensor) and keys.ndim == 4 else None
    return None
