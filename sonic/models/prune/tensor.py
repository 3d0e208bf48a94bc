"""Prunes a tensor by magnitude, a slab of rows at a time, on the tensor's own device.

Of equal magnitudes the earlier is kept, so every device gives the same result. NaN counts as the
largest magnitude, so pruning never hides one.
"""

from collections.abc import Iterator
from contextlib import nullcontext

import torch
from torch import Tensor
from torch.nn.functional import pad

from sonic.core.errors import SonicError
from sonic.core.sparsity import Sparsity, Structured, parse_sparsity
from sonic.core.tiles import TILE, tiles_along
from sonic.kernels.mosaic.census import as_weight
from sonic.kernels.mosaic.stacked import as_stack

_SLAB_ELEMENTS = 1 << 22
"""About how many elements are pruned at once, which bounds the temporary memory."""
_DIGIT_BITS = 16
"""The bits of a magnitude that one pass of the radix selection settles."""
_LARGEST_GROUP_COMPARED = 8
"""N:M groups up to this size are ranked by comparing all pairs, and larger ones by sorting."""
_INTEGERS = {2: torch.int16, 4: torch.int32, 8: torch.int64}
"""The integer type that holds a float's bits, by its size in bytes."""


def prune(weight: object, sparsity: str) -> Tensor:
    """Returns a pruned copy of a tensor or array of [out, in], or of [experts, out, in].

    Args:
        sparsity: "N:M" keeps the N largest of each M along `in`. "2:4@50%" does so in that share
            of the 128×128 tiles, those that lose least. "90%" zeroes that share of all entries.
            Each expert is pruned apart.
    """
    if isinstance(weight, torch.nn.Module):
        raise SonicError("prune copies one weight. Use sonic.prune_ to prune a model in place.")
    if stack := as_stack(weight):
        return prune_(torch.stack([as_weight(matrix) for matrix in stack]), sparsity)
    return prune_(as_weight(weight).clone(memory_format=torch.contiguous_format), sparsity)


def prune_(weight: Tensor, sparsity: str) -> Tensor:
    """Prunes a tensor or a parameter in place, as `prune` would, and returns it."""
    if not isinstance(weight, Tensor):
        raise SonicError(
            f"prune_ was given a {type(weight).__name__}, and changes only tensors and models in "
            "place. Use sonic.prune for a copy."
        )
    return prune_to(weight, parse_sparsity(sparsity))


def prune_to(weight: Tensor, pattern: Sparsity) -> Tensor:
    """Prunes a tensor in place to a pattern that has been read."""
    matrices = [as_weight(matrix) for matrix in as_stack(weight) or [weight]]
    if any(step == 0 and n > 1 for step, n in zip(weight.stride(), weight.shape, strict=True)):
        raise SonicError("the weight is expanded, so its entries share memory. Use sonic.prune.")
    # A tensor that was made in inference mode can be written only in that mode.
    with torch.inference_mode() if weight.is_inference() else nullcontext():
        for matrix in matrices if weight.numel() else ():
            if isinstance(pattern, Structured):
                _prune_groups(matrix, pattern)
            else:
                prune_smallest(matrix, round(pattern.zeros * matrix.numel()))
    return weight


def _slabs(matrix: Tensor) -> Iterator[Tensor]:
    """Yields views of whole rows of tiles."""
    height = max(1, _SLAB_ELEMENTS // matrix.shape[1] // TILE) * TILE
    return (matrix[top : top + height] for top in range(0, len(matrix), height))


def _magnitudes(slab: Tensor) -> Tensor:
    """Returns the floats' bits without their signs. They sort as magnitudes do, with NaN on top."""
    integer = _INTEGERS[slab.element_size()]
    return slab.view(integer) & torch.iinfo(integer).max


def _prune_groups(matrix: Tensor, pattern: Structured) -> None:
    chosen = None if pattern.share == 1 else _tiles_that_lose_least(matrix, pattern)
    top = 0
    for slab in _slabs(matrix):
        dropped = dropped_in_groups(slab, pattern)
        if chosen is not None:
            dropped &= tiles_spread(chosen[top // TILE : tiles_along(top + len(slab))], slab)
        slab.masked_fill_(dropped, 0)
        top += len(slab)


def dropped_in_groups(slab: Tensor, pattern: Structured) -> Tensor:
    """Marks all but the largest of each group. A short last group keeps as many as a whole one."""
    rows, cols = slab.shape
    padded = pad(_magnitudes(slab), (0, -cols % pattern.group), value=-1)
    groups = padded.reshape(rows, -1, pattern.group)
    if pattern.group > _LARGEST_GROUP_COMPARED:
        losers = groups.argsort(dim=2, descending=True, stable=True)[:, :, pattern.kept :]
        dropped = torch.zeros_like(groups, dtype=torch.bool).scatter_(2, losers, True)
    else:
        # Comparing every pair is several times faster than sorting millions of short lists.
        places = groups.permute(2, 0, 1).contiguous()
        beaten_by = torch.zeros_like(places, dtype=torch.uint8)
        for index, rival in enumerate(places):
            beaten_by[:index] += rival > places[:index]
            beaten_by[index + 1 :] += rival >= places[index + 1 :]
        dropped = (beaten_by >= pattern.kept).permute(1, 2, 0)
    return dropped.reshape(rows, -1)[:, :cols]


def _tiles_that_lose_least(matrix: Tensor, pattern: Structured) -> Tensor:
    """Marks the tiles whose pruned entries have the least sum of squares."""
    lost = (slab.where(dropped_in_groups(slab, pattern), 0) for slab in _slabs(matrix))
    return least_share(
        torch.cat([tile_sums(one.double().square_()) for one in lost]), pattern.share
    )


def least_share(losses: Tensor, share: float) -> Tensor:
    """Marks this share of the losses, from the least."""
    least = losses.flatten().argsort(stable=True)[: round(share * losses.numel())]
    chosen = torch.zeros(losses.numel(), dtype=torch.bool, device=losses.device)
    return chosen.index_fill_(0, least, True).view(losses.shape)


def tile_sums(matrix: Tensor) -> Tensor:
    """Sums each tile of a matrix."""
    whole = pad(matrix, (0, -matrix.shape[1] % TILE, 0, -len(matrix) % TILE))
    return whole.reshape(len(whole) // TILE, TILE, -1, TILE).sum((1, 3))


def tiles_spread(tiles: Tensor, like: Tensor) -> Tensor:
    """Gives each entry of a matrix the value of its tile."""
    entries = tiles.repeat_interleave(TILE, 0).repeat_interleave(TILE, 1)
    return entries[: len(like), : like.shape[1]]


def prune_smallest(matrix: Tensor, count: int) -> None:
    """Zeroes so many entries, those of the least magnitude."""
    if not count:
        return
    threshold, ties_kept = _threshold(matrix, count)
    for slab in _slabs(matrix):
        magnitudes = _magnitudes(slab)
        rows, cols = (magnitudes == threshold).nonzero()[:ties_kept].T
        ties_kept -= len(rows)
        dropped = magnitudes <= threshold
        dropped[rows, cols] = False
        slab.masked_fill_(dropped, 0)


def _threshold(matrix: Tensor, count: int) -> tuple[int, int]:
    """Returns the `count`-th smallest magnitude, and how many equal to it survive pruning.

    This is a radix selection: each pass over the weight settles sixteen more bits.
    """
    prefix = beyond = 0
    for shift in reversed(range(0, 8 * matrix.element_size(), _DIGIT_BITS)):
        histogram = sum(
            (torch.bincount(d, minlength=1 << _DIGIT_BITS) for d in _digits(matrix, shift, prefix)),
            start=torch.zeros((), dtype=torch.int64, device=matrix.device),
        )
        through = histogram.cumsum(0)
        digit = int((through < count).sum())
        beyond = int(through[digit]) - count
        count = int(histogram[digit]) - beyond
        prefix = prefix << _DIGIT_BITS | digit
    return prefix, beyond


def _digits(matrix: Tensor, shift: int, prefix: int) -> Iterator[Tensor]:
    """Yields the digit at `shift` of each magnitude whose higher digits are `prefix`."""
    for slab in _slabs(matrix):
        upper = _magnitudes(slab).flatten() >> shift
        if shift + _DIGIT_BITS < 8 * matrix.element_size():
            upper = upper[upper >> _DIGIT_BITS == prefix] & (1 << _DIGIT_BITS) - 1
        yield upper.int()
