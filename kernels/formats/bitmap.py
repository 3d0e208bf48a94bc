"""Bitmap tiles: a bit for each place, and the nonzeros alone.

`mask` is [n, TILE, TILE / 8] bytes, low bit first. `values` is flat: tile by tile, row by row.
"""

import torch
from torch import Tensor

# Eight booleans read as one word; the product gathers their low bits in its top byte.
_GATHER = 0x0102040810204080


def pack(tiles: Tensor) -> tuple[Tensor, ...]:
    nonzero = tiles != 0
    return pack_bits(nonzero), tiles.masked_select(nonzero)


def unpack(payload: tuple[Tensor, ...]) -> Tensor:
    mask, values = payload
    nonzero = unpack_bits(mask)
    return values.new_zeros(nonzero.shape).masked_scatter_(nonzero, values)


def pack_bits(flags: Tensor) -> Tensor:
    return (flags.contiguous().view(torch.int64) * _GATHER >> 56).to(torch.uint8)


def unpack_bits(mask: Tensor) -> Tensor:
    bits = 1 << torch.arange(8, dtype=torch.uint8, device=mask.device)
    return (mask[..., None] & bits).flatten(-2) != 0


def count_bits(mask: Tensor) -> Tensor:
    """Along the last dimension."""
    pairs = mask - (mask >> 1 & 0x55)
    nibbles = (pairs & 0x33) + (pairs >> 2 & 0x33)
    return (nibbles + (nibbles >> 4) & 15).sum(-1)
