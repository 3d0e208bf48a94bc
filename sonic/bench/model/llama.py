"""A decoder of Llama's design with random weights, whose step has fixed shapes and no host work."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention, silu


@dataclass(frozen=True)
class Shape:
    """By default, Llama 2's at 7B."""

    layers: int = 32
    hidden: int = 4096
    wide: int = 11008
    heads: int = 32
    vocabulary: int = 32000


def _linear(cols: int, rows: int) -> nn.Linear:
    layer = nn.Linear(cols, rows, bias=False, dtype=torch.float16)
    nn.init.normal_(layer.weight, std=cols**-0.5)
    return layer


class Block(nn.Module):
    """Projections of one input are one layer, as in a tuned dense implementation."""

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        hidden, self._heads = shape.hidden, shape.heads
        self.norms = nn.ModuleList(nn.RMSNorm(hidden, 1e-5, dtype=torch.float16) for _ in range(2))
        self.qkv = _linear(hidden, 3 * hidden)
        self.out = _linear(hidden, hidden)
        self.gate_up = _linear(hidden, 2 * shape.wide)
        self.down = _linear(shape.wide, hidden)

    def forward(
        self, x: Tensor, cache: Tensor, place: Tensor, turn: Tensor, seen: Tensor
    ) -> Tensor:
        """`x` is [batch, hidden], and `cache` [2, batch, heads, context, head size]."""
        projected = self.qkv(self.norms[0](x)).chunk(3, -1)
        q, k, v = (one.unflatten(-1, (self._heads, 1, -1)) for one in projected)
        cache.index_copy_(3, place, torch.stack((_rotated(k, turn), v)))
        mixed = scaled_dot_product_attention(_rotated(q, turn), cache[0], cache[1], seen)
        x = x + self.out(mixed.flatten(1))
        gate, up = self.gate_up(self.norms[1](x)).chunk(2, -1)
        result: Tensor = x + self.down(silu(gate) * up)
        return result


class Llama(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.embedding = nn.Embedding(shape.vocabulary, shape.hidden, dtype=torch.float16)
        self.blocks = nn.ModuleList(Block(shape) for _ in range(shape.layers))
        self.norm = nn.RMSNorm(shape.hidden, 1e-5, dtype=torch.float16)
        self.head = _linear(shape.hidden, shape.vocabulary)

    def forward(self, tokens: Tensor, caches: list[Tensor], place: Tensor) -> Tensor:
        """The logits after one token of each sequence, which stands at `place` of the caches."""
        context, size = caches[0].shape[-2:]
        angles = place * 1e4 ** (torch.arange(0, size, 2, device=place.device) / -size)
        turn = torch.stack((angles.cos(), angles.sin())).half()
        seen = (torch.arange(context, device=place.device) <= place).view(1, 1, 1, context)
        x = self.embedding(tokens)
        for block, cache in zip(self.blocks, caches, strict=True):
            x = block(x, cache, place, turn, seen)
        logits: Tensor = self.head(self.norm(x))
        return logits


def _rotated(x: Tensor, turn: Tensor) -> Tensor:
    (first, second), (cos, sin) = x.chunk(2, -1), turn
    return torch.cat((first * cos - second * sin, second * cos + first * sin), -1)
