"""Lays a bitmap tile out as stripes, which the tuned kernels expand into registers.

A striped tile has 16 bytes of mask for each of 128 threads. Then come the byte offsets of each
thread's two runs of values, one for each half of the columns, and then the values. A run goes down
a column of lines, and the lanes of a warp get different banks, so that no load from shared memory
conflicts with another. Runs that cannot be stacked evenly lie end to end instead, at odd offsets.

Tiles are given as [n, TILE, TILE] 16-bit `words`, and the flags of those that are stored.
"""

import functools

import numpy as np
import torch
from torch import Tensor

from sonic.core.tiles import STRIPED_HEADER_BYTES, TILE
from sonic.kernels.formats import bitmap
from sonic.kernels.gemm.tuned.configs import LINE_BYTES, LINE_WORDS, MOST_SPARE_LINES

BANKS = 32
_MASK_WORDS = TILE * TILE // 16
_HEADER_WORDS = STRIPED_HEADER_BYTES // 2
_RUN = TILE // 2
"""A run has the stored values among so many of a thread's places."""
_EVEN_DEAL = (0, 3, 4, 7, 1, 2, 5, 6)
"""Eight sorted numbers, taken in this order, make two fours with nearly the same sum."""


def count_lines(is_stored: Tensor) -> Tensor:
    """Gives the size of each tile in lines."""
    return _place_runs(_by_thread(is_stored))[1]


def lay_out(words: Tensor, is_stored: Tensor, lines: int) -> Tensor:
    """Gives a row of words for each tile, with room for so many `lines`."""
    is_stored = _by_thread(is_stored)
    laid = words.new_zeros(len(words), lines * LINE_WORDS)
    laid[:, :_MASK_WORDS] = bitmap.pack_bits(_swap_bits(is_stored)).view(torch.int16)
    laid[:, _MASK_WORDS:_HEADER_WORDS] = _place_runs(is_stored)[0]
    laid.view(-1)[_value_places(laid, is_stored)] = _by_thread(words).masked_select(is_stored)
    return laid


def read(laid: Tensor) -> tuple[Tensor, Tensor]:
    """Gives the words and the flags from which `lay_out` made these tiles."""
    is_stored = _swap_bits(bitmap.unpack_bits(laid[:, :_MASK_WORDS].view(torch.uint8)))
    values = laid.view(-1)[_value_places(laid, is_stored)]
    words = laid.new_zeros(is_stored.shape).masked_scatter_(is_stored, values)
    back = thread_order(2).argsort().view(TILE, TILE).to(laid.device)
    return words[:, back], is_stored[:, back]


def stack(lengths: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Stacks [..., 4, lanes] runs in 32 banks, with one from each of the four groups in a bank.

    Returns each run's first line and its bank, and the height of the whole. This is the
    rearrangement algorithm of Puccetti and Rüschendorf: each group in turn gives its longest run to
    the bank in which the others have the least.
    """
    longest_first, lanes = lengths.sort(dim=-1, descending=True, stable=True)
    in_bank = lengths.clone()
    banks = torch.empty_like(lengths)
    for group in 2 * [*range(4)]:
        own = in_bank[..., group, :]
        banks[..., group, :] = (in_bank.sum(-2) - own).argsort(dim=-1, stable=True)
        own.scatter_(-1, banks[..., group, :], longest_first[..., group, :])
    banks = torch.empty_like(banks).scatter_(-1, lanes, banks)
    ends = in_bank.cumsum(-2)
    return (ends - in_bank).gather(-1, banks), banks, ends[..., -1, :].amax(-1)


@functools.cache
def thread_order(per_register: int) -> Tensor:
    """Lists the places of a matrix as threads hold them for the tensor cores, operand by operand.

    It is a tile with two values to a register, or with one the groups of four of a 2:4 tile.
    """
    # The axes are warp and g, product, row + 8, step, column + 8, q, and place in the register.
    places = np.arange(TILE * 32 * per_register**2).reshape(32, 2, 2, -1, 2, 4, per_register)
    return torch.from_numpy(places.transpose(0, 5, 3, 1, 4, 2, 6).ravel())


def _by_thread(tiles: Tensor) -> Tensor:
    return tiles.flatten(1)[:, thread_order(2).to(tiles.device)]


def _place_runs(is_stored: Tensor) -> tuple[Tensor, Tensor]:
    """Gives the byte offsets of each tile's 256 runs, and its lines."""
    lengths = is_stored.unflatten(1, (-1, _RUN)).sum(2)
    # The lanes of a warp read a group of runs together. Four groups share each half of the banks.
    groups = lengths.view(-1, 4, BANKS, 2).transpose(2, 3).flatten(1, 2)
    dealt = groups.sum(2).argsort(dim=1, stable=True)[:, _EVEN_DEAL, None].expand_as(groups)
    tops, banks, heights = stack(groups.gather(1, dealt).unflatten(1, (2, 4)))
    half = torch.arange(2, device=lengths.device)[:, None, None]
    starts = (tops * LINE_WORDS + 2 * banks + half).flatten(1, 2)
    starts = torch.empty_like(groups).scatter_(1, dealt, starts)
    striped = starts.unflatten(1, (4, 2)).transpose(2, 3).flatten(1)

    ends = lengths.cumsum(1)
    least = -(-ends[:, -1] // LINE_WORDS)
    height = heights.amax(1)
    is_even = height <= least + MOST_SPARE_LINES
    offsets = torch.where(is_even[:, None], 2 * striped, 2 * (ends - lengths) + 1)
    lines = torch.where(is_even, height, least)
    return STRIPED_HEADER_BYTES + offsets, STRIPED_HEADER_BYTES // LINE_BYTES + lines


def _value_places(laid: Tensor, is_stored: Tensor) -> Tensor:
    """Gives the index of each value in the flattened `laid`, whose offsets are written."""
    offsets = laid[:, _MASK_WORDS:_HEADER_WORDS, None]
    strides = torch.where(offsets % 2 == 1, 1, LINE_WORDS).short()
    runs = is_stored.unflatten(1, (-1, _RUN))
    inside = (runs.cumsum(2, dtype=torch.int16) - 1) * strides + offsets // 2
    firsts = torch.arange(0, laid.numel(), laid.shape[1], dtype=torch.int32, device=laid.device)
    return (inside + firsts[:, None, None]).masked_select(runs)


def _swap_bits(flags: Tensor) -> Tensor:
    """Converts between the order of a thread's operands and that of their bits, either way."""
    return flags.reshape(-1, 4, 4, 2).transpose(1, 2).reshape(flags.shape)
