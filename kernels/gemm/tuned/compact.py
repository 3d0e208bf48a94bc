"""Lays a sparse bitmap tile out as a compact one: a 2:4 tile without its empty groups of four.

Sparse tensor cores then put the values in their places, so a thread makes 32 loads where stripes
take 128. The third and fourth nonzeros of a group are surplus entries, which are listed.

| Bytes | Hold |
|---|---|
| 2048 | Each thread's four words of positions |
| 512 | Each thread's flags, one for each of its groups that is stored |
| 256 | The byte offset of each thread's run, plus its warp's number of rounds |
| 128 a round | For each warp and q: two surplus values, then their rows and columns |
| 128 a line | Runs of pairs of values, which go down the banks as in `stripes.py` |

Zero words are padding, so a stored zero is written as -0.0. Tiles are given as [n, TILE, TILE]
16-bit `words`, and the flags of those that are stored.
"""

import functools
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from sonic.core.tiles import COMPACT_HEADER_BYTES, TILE
from sonic.kernels.formats import bitmap, two_four
from sonic.kernels.formats.interface import Packed
from sonic.kernels.gemm.tuned.configs import LINE_BYTES, LINE_WORDS, POSITION_BYTES
from sonic.kernels.gemm.tuned.stripes import BANKS, stack, thread_order

MOST_ROUNDS = 3
"""A warp multiplies its surplus entries eight at a time, in at most so many rounds."""
_ROUND = 8
_WARPS = 4
_FLAGS_AT = POSITION_BYTES // 2
_OFFSETS_AT = _FLAGS_AT + 2 * TILE
_HEADER_WORDS = COMPACT_HEADER_BYTES // 2
_NEGATIVE_ZERO = -(1 << 15)


class CompactSizes(NamedTuple):
    """Names what each tile would take as a compact one."""

    lines: Tensor
    rounds: Tensor


def count_lines(is_stored: Tensor) -> CompactSizes:
    """Measures tiles, also those with too many surplus entries to be laid out."""
    _, _, sizes = _place_runs(is_stored)
    return sizes


def lay_out(words: Tensor, is_stored: Tensor, lines: int) -> Tensor:
    """Gives a row of words for each tile, with room for so many `lines`."""
    words = words.masked_fill(is_stored & (words == 0), _NEGATIVE_ZERO)
    is_surplus = is_stored.unflatten(2, (-1, 4)).cumsum(3, dtype=torch.int8).flatten(2) > 2
    is_surplus &= is_stored
    kept = two_four.pack(words.masked_fill(is_surplus, 0))
    flags, offsets, _ = _place_runs(is_stored)

    laid = words.new_zeros(len(words), lines * LINE_WORDS)
    positions = kept.pattern["positions"].flatten(1).view(torch.int16)
    laid[:, :_FLAGS_AT] = positions[:, _position_order().to(words.device)]
    bits = flags.unflatten(2, (8, 4)).transpose(2, 3).flatten(1)
    laid[:, _FLAGS_AT:_OFFSETS_AT] = bitmap.pack_bits(bits).view(torch.int16)
    laid[:, _OFFSETS_AT:_HEADER_WORDS] = offsets
    pairs = _by_thread(kept.values.view(torch.int32))
    laid.view(torch.int32).view(-1)[_pair_places(laid, flags)] = pairs.masked_select(flags)

    tile, warp, row, col = is_surplus.unflatten(1, (_WARPS, -1)).nonzero().T
    owner = tile * _WARPS + warp
    number = torch.arange(len(owner), device=owner.device) - torch.searchsorted(owner, owner)
    at = _entry_word(warp, number)
    laid[tile, at] = words.masked_select(is_surplus)
    laid[tile, at + 2] = (row << 8 | col << 1).short()
    return laid


def read(laid: Tensor) -> tuple[Tensor, Tensor]:
    """Gives the words and the flags from which `lay_out` made these tiles."""
    device = laid.device
    bits = bitmap.unpack_bits(laid[:, _FLAGS_AT:_OFFSETS_AT].view(torch.uint8))
    flags = bits.view(-1, TILE, 4, 8).transpose(2, 3).flatten(2)
    stored = laid.view(torch.int32).view(-1)[_pair_places(laid, flags)]
    pairs = stored.new_zeros(flags.shape).masked_scatter_(flags, stored).flatten(1)
    values = pairs[:, thread_order(1).argsort().view(TILE, -1).to(device)].view(torch.int16)
    positions = laid[:, _position_order().argsort().view(TILE, -1).to(device)].view(torch.uint8)
    words = two_four.unpack(Packed({"positions": positions}, values))

    rounds = laid[:, _OFFSETS_AT:_HEADER_WORDS:BANKS, None] % 4
    is_used = torch.arange(MOST_ROUNDS * _ROUND, device=device) < rounds * _ROUND
    tile, warp, number = is_used.nonzero().T
    at = _entry_word(warp, number)
    is_entry = laid[tile, at] != 0
    tile, warp, at = tile[is_entry], warp[is_entry], at[is_entry]
    place = laid[tile, at + 2].long()
    words[tile, warp * 32 + (place >> 8), place % 256 >> 1] = laid[tile, at]
    return words, words != 0


def _place_runs(is_stored: Tensor) -> tuple[Tensor, Tensor, CompactSizes]:
    """Gives each thread's [32] flags and its offset, and the tiles' sizes."""
    counts = is_stored.unflatten(2, (-1, 4)).sum(3, dtype=torch.int8)
    surplus = (counts - 2).clamp_(min=0).view(len(counts), _WARPS, -1).sum(2)
    warp_rounds = -(-surplus // _ROUND)
    rounds = warp_rounds.amax(1)
    flags = _by_thread(counts > 0)
    tops, banks, height = stack(flags.sum(2).view(-1, _WARPS, BANKS))
    first_line = COMPACT_HEADER_BYTES // LINE_BYTES + rounds
    offsets = (first_line[:, None, None] + tops) * LINE_BYTES + 4 * banks + warp_rounds[..., None]
    return flags, offsets.flatten(1), CompactSizes(first_line + height, rounds)


def _pair_places(laid: Tensor, flags: Tensor) -> Tensor:
    """Gives the index of each stored pair in the flattened 32-bit `laid`, given its offsets."""
    starts = laid[:, _OFFSETS_AT:_HEADER_WORDS, None] // 4
    firsts = torch.arange(0, laid.numel() // 2, laid.shape[1] // 2, device=laid.device)
    return ((flags.cumsum(2) - 1) * BANKS + starts + firsts[:, None, None]).masked_select(flags)


def _entry_word(warp: Tensor, number: Tensor) -> Tensor:
    """Gives the word with the value of a warp's surplus entry. Its place is two words on."""
    inside = number % _ROUND
    return _HEADER_WORDS + number // _ROUND * LINE_WORDS + warp * 16 + inside // 2 * 4 + inside % 2


def _by_thread(groups: Tensor) -> Tensor:
    return groups.flatten(1)[:, thread_order(1).view(TILE, -1).to(groups.device)]


@functools.cache
def _position_order() -> Tensor:
    """Lists a tile's 16-bit words of positions as threads hold them."""
    # The axes are warp and g, product, row + 8, half, and q.
    words = np.arange(_FLAGS_AT).reshape(32, 2, 2, 2, 4)
    return torch.from_numpy(words.transpose(0, 4, 3, 1, 2).ravel())
