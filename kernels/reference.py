"""The `torch` path: a mosaic multiplied with plain PyTorch, on any device."""

from collections.abc import Hashable, Iterator
from dataclasses import replace
from typing import Self

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from sonic.core.tiles import TILE, tiles_along
from sonic.kernels.kernel import Target, accumulator, exactly, tile_layout
from sonic.kernels.mosaic import collect
from sonic.kernels.tiled import Tiled


class MosaicKernel:
    """A kernel that reads a mosaic in its stored form."""

    def __init__(self, weight: Tiled, target: Target) -> None:
        self.weight = collect(weight, target.device)
        self.tensors = self.weight.tensors
        self.buffers: tuple[Tensor | None, ...] = (*self.tensors, target.bias)
        self._target = target

    @property
    def layout(self) -> Hashable:
        return tile_layout(self.weight.census)

    def adopt_census(self, source: Self) -> None:
        self.weight = replace(self.weight, census=source.weight.census)


class TorchKernel(MosaicKernel):
    name = "torch"

    def __call__(self, x: Tensor) -> Tensor:
        with exactly(x.device):
            y = multiply(self.weight, x)
        if self._target.bias is not None:
            y += self._target.bias
        return y.to(self._target.out_dtype).contiguous()


def multiply(weight: Tiled, x: Tensor) -> Tensor:
    """`x @ weight.T` in the accumulator's type, without any scattered tiles."""
    rows = weight.census.shape[0]
    source = _in_tiles(x)
    y = source.new_zeros(len(x), tiles_along(rows), TILE)
    for row, cols, strip in _strips(weight, source.dtype, x.device):
        y[:, row] += source[:, cols].flatten(1) @ strip.T
    return y.flatten(1)[:, :rows]


def multiply_transposed(weight: Tiled, y: Tensor) -> Tensor:
    """`y @ weight` in the accumulator's type: the gradient of `multiply`."""
    width = weight.census.shape[1]
    source = _in_tiles(y)
    x = source.new_zeros(len(y), tiles_along(width), TILE)
    for row, cols, strip in _strips(weight, source.dtype, y.device):
        x[:, cols] += (source[:, row] @ strip).unflatten(1, (-1, TILE))
    return x.flatten(1)[:, :width]


def _in_tiles(x: Tensor) -> Tensor:
    padded = pad(x.to(accumulator(x.dtype)), (0, -x.shape[1] % TILE))
    return padded.reshape(len(x), tiles_along(x.shape[1]), TILE)


def _strips(
    weight: Tiled, dtype: torch.dtype, device: torch.device
) -> Iterator[tuple[int, Tensor, Tensor]]:
    """Runs of tiles from one row of tiles: the row, their columns, and the tiles side by side."""
    census = weight.census
    for chunk in weight.chunks(device):
        tiles = chunk.unpack().to(dtype)
        cols = torch.from_numpy(census.tile_cols[chunk.index]).to(device, non_blocking=True)
        rows, starts = np.unique(census.tile_rows[chunk.index], return_index=True)
        for row, start, stop in zip(rows, starts, [*starts[1:], len(tiles)], strict=True):
            yield int(row), cols[start:stop], tiles[start:stop].transpose(0, 1).flatten(1)
