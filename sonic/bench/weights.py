"""Random weights with a chosen mix of tiles."""

import torch
from torch import Tensor

from sonic.bench.cases import REGIONS, Mix, Shape
from sonic.core.tiles import TILE, tiles_along

_TWO_OF_FOUR = ((1, 1, 0, 0), (1, 0, 1, 0), (1, 0, 0, 1), (0, 1, 1, 0), (0, 1, 0, 1), (0, 0, 1, 1))


def make_weight(shape: Shape, mix: Mix, dtype: torch.dtype, device: torch.device) -> Tensor:
    if mix.regions:
        return _in_regions(shape, dtype, device)
    generator = torch.Generator(device).manual_seed(0)
    down, across = map(tiles_along, shape)
    if mix.bunched:
        rank = torch.arange(down * across, device=device).flip(0)
    else:
        rank = torch.randperm(down * across, generator=generator, device=device)
    rank = rank.view(down, 1, across, 1)

    grid = (down, TILE, across, TILE)
    groups = torch.randint(
        6,
        (down * across * TILE * TILE // 4,),
        generator=generator,
        dtype=torch.int32,
        device=device,
    )
    # Four booleans to a word, so that one look-up makes a group's mask.
    patterns = torch.tensor(_TWO_OF_FOUR, dtype=torch.bool, device=device).view(torch.int32)
    kept = patterns.flatten()[groups].view(torch.bool).view(grid)
    is_other = rank >= round((mix.empty + mix.two_four) * down * across)
    survives = torch.rand(grid, generator=generator, device=device) >= mix.zeros
    kept = torch.where(is_other, survives, kept) & (rank >= round(mix.empty * down * across))
    weight = torch.randn(grid, generator=generator, dtype=dtype, device=device).mul_(kept)
    return weight.view(down * TILE, across * TILE)[: shape[0], : shape[1]].contiguous()


def _in_regions(shape: Shape, dtype: torch.dtype, device: torch.device) -> Tensor:
    half = shape[0] // 2, shape[1] // 2
    quarters = [make_weight(half, mix, dtype, device) for mix in REGIONS]
    return torch.cat([torch.cat(quarters[:2], 1), torch.cat(quarters[2:], 1)])
