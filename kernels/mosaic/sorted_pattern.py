"""The pattern of a sparse tensor, checked, sorted and counted on the tensor's own device."""

from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from sonic.core.census import Ints, TileCensus
from sonic.core.dtypes import DType
from sonic.core.errors import SonicError
from sonic.core.pattern import Pattern
from sonic.core.tiles import TILE, tiles_along
from sonic.kernels.formats.scattered import index_dtype

_TILE_BITS = TILE.bit_length() - 1
"""A CPU shifts many integers at once, and divides only one."""


class SortedPattern(Pattern):
    """Keeps a pattern in row-major order on any device. The host gets a copy only if it asks."""

    def __init__(self, shape: tuple[int, int], rows: Tensor, cols: Tensor) -> None:
        object.__setattr__(self, "shape", shape)
        self.tensors = rows, cols

    @cached_property
    def rows(self) -> Ints:
        return self.tensors[0].cpu().long().numpy()

    @cached_property
    def cols(self) -> Ints:
        return self.tensors[1].cpu().long().numpy()

    def census(self, dtype: DType) -> TileCensus:
        """Takes the census. The host gets a few bytes for each tile, and nothing for an entry."""
        rows, cols = self.tensors
        tiles = tile_places(self.shape, rows, cols)
        # Three entries in one group of four columns rule out 2:4, and here they are neighbours.
        groups = cols >> 2
        overfull = tiles[2:][(groups[2:] == groups[:-2]) & (rows[2:] == rows[:-2])]
        places, nonzeros = _sorted(tiles).unique_consecutive(return_counts=True)
        kinds = (2 * nonzeros + 1).int()
        lacking = torch.searchsorted(places, overfull)
        kinds[lacking] = kinds[lacking] & ~1
        narrow = kinds.to(torch.uint16).cpu().numpy()
        counts = kinds.bincount().cpu().numpy()
        return TileCensus.of_kinds(self.shape, places.cpu().numpy(), narrow, counts, dtype)


def tensors_of(pattern: Pattern) -> tuple[Tensor, Tensor]:
    """Gives the rows and the columns of any pattern where they lie, without a copy."""
    if isinstance(pattern, SortedPattern):
        return pattern.tensors
    return torch.from_numpy(pattern.rows), torch.from_numpy(pattern.cols)


def tile_places(shape: tuple[int, int], rows: Tensor, cols: Tensor) -> Tensor:
    """Gives the row-major index of each entry's tile."""
    down, across = map(tiles_along, shape)
    index = index_dtype(down * across)
    return (rows >> _TILE_BITS).to(index).mul_(across).add_(cols >> _TILE_BITS)


def sorted_entries(weight: Tensor) -> tuple[SortedPattern, Tensor]:
    """Lists a sparse matrix by rows, with the values of repeated entries summed in fp64."""
    shape = (len(weight), weight.shape[1])
    listed = weight.to_sparse_coo()
    places, values = listed._indices(), listed._values()
    _check_inside(shape, places)
    keys = (places[0] * shape[1]).add_(places[1])
    # torch checks neither the range nor the order of indices, even where it calls them coalesced.
    if (keys[1:] <= keys[:-1]).any():
        keys, order = keys.sort(stable=True)
        is_first = torch.ones_like(keys, dtype=torch.bool)
        is_first[1:] = keys[1:] != keys[:-1]
        values = values[order]
        if not is_first.all():
            keys = keys[is_first]
            values = _summed(values, is_first)
        places = torch.stack([keys // shape[1], keys % shape[1]])
    rows, cols = places.to(index_dtype(*shape), memory_format=torch.contiguous_format, copy=True)
    return SortedPattern(shape, rows, cols), values


def argsort(keys: Tensor) -> Tensor:
    return torch.from_numpy(np.argsort(keys.numpy())) if keys.is_cpu else keys.argsort()


def _sorted(keys: Tensor) -> Tensor:
    """Sorts integers. On a CPU, numpy does that several times as fast as torch."""
    return torch.from_numpy(np.sort(keys.numpy())) if keys.is_cpu else keys.sort().values


def _check_inside(shape: tuple[int, int], places: Tensor) -> None:
    if not places.numel():
        return
    lengths = places.new_tensor(shape)
    if ((places.amin(1) < 0) | (places.amax(1) >= lengths)).any():
        outside = ((places < 0) | (places >= lengths[:, None])).any(0)
        raise SonicError(
            f"the weight has shape {shape}, and an entry at {places[:, outside][:, 0].tolist()}. "
            "Count rows and columns from 0, or give a larger shape."
        )


def _summed(values: Tensor, is_first: Tensor) -> Tensor:
    """Adds up each run of values. The host adds the repeats, in order, so every device agrees."""
    sums = values[is_first]
    runs = is_first.cumsum(0)[~is_first] - 1
    repeated, place = runs.unique_consecutive(return_inverse=True)
    wide = torch.float64 if values.is_floating_point() else values.dtype
    totals = sums[repeated].cpu().to(wide)
    totals.index_add_(0, place.cpu(), values[~is_first].cpu().to(wide))
    sums[repeated] = totals.to(sums.dtype).to(sums.device)
    return sums
