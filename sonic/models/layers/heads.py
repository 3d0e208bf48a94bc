"""Lets an attention module run on this rank's heads, and seem to its callers to have them all."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from sonic.models.layers.peers import Peers
from sonic.planner.steps import Span

_PLAIN_ATTENTIONS = (None, "eager", "sdpa", "flex_attention")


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
    config: Any = None
    """That of a transformers attention."""

    def swap(self) -> None:
        """Goes from the counts of all heads to those of this rank's, or back."""
        for index, (module, name, value) in enumerate(self.attributes):
            self.attributes[index] = module, name, getattr(module, name)
            setattr(module, name, value)

    def are_independent(self) -> bool:
        """An attention function that a user has registered with transformers may mix heads."""
        name = None if self.config is None else self.config._attn_implementation
        return name in _PLAIN_ATTENTIONS or "flash" in name

    def attend(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Calls a transformers attention, cutting a mask for each head and gathering weights."""
        own_args = [self._own(value) for value in args]
        own_kwargs = {name: self._own(value) for name, value in kwargs.items()}
        result = type(module).forward(module, *own_args, **own_kwargs)
        # transformers collects the weights through a hook, and eager attention always returns them.
        is_asked = kwargs.get("output_attentions") or module._forward_hooks
        if not (is_asked and isinstance(result, tuple) and isinstance(result[1], Tensor)):
            return result
        counts = [span.length for span in self.spans]
        weights = self.peers.concatenated(result[1].movedim(1, -1), counts)
        return result[0], weights.movedim(-1, 1).contiguous(), *result[2:]

    def _own(self, value: Any) -> Any:
        if isinstance(value, Tensor) and value.ndim == 4 and value.shape[1] == self.spans[-1].stop:
            own = self.spans[self.peers.index]
            return self.peers.shared(value)[:, own.start : own.stop]
        return value
