"""How blocks cover a tensor, and what is stored for each."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import NamedTuple

from torch import Tensor

Shape = tuple[int, ...]


class Bins(NamedTuple):
    """A kept coefficient is its index, times its block's scale, over the largest index."""

    indices: Tensor
    """[block, coefficient], with whatever strides suit the device."""
    scales: Tensor
    """[block]. Negative after a negation, and NaN for a block that is not finite."""


@dataclass(frozen=True)
class Tiling:
    """Blocks are numbered in row-major order, and so are the elements of each."""

    shape: Shape
    block: Shape

    @cached_property
    def grid(self) -> Shape:
        return tuple(-(-n // edge) for n, edge in zip(self.shape, self.block, strict=True))

    @cached_property
    def blocks(self) -> int:
        return math.prod(self.grid)

    @property
    def is_ragged(self) -> bool:
        return any(n % edge for n, edge in zip(self.shape, self.block, strict=True))

    def bands(self, elements: int) -> Iterator[tuple[slice, slice, "Tiling"]]:
        """Cuts the first axis into runs of about so many elements: their rows, blocks, tiling."""
        if not self.blocks:
            return
        across, edge = self.blocks // self.grid[0], self.block[0]
        count = max(1, elements // (across * math.prod(self.block)))
        band = self
        for top in range(0, self.grid[0], count):
            rows = slice(top * edge, min((top + count) * edge, self.shape[0]))
            if band.shape[0] != rows.stop - rows.start:
                band = Tiling((rows.stop - rows.start, *self.shape[1:]), self.block)
            yield rows, slice(top * across, (top + count) * across), band

    def edges(self) -> Iterator[tuple[tuple[slice, ...], "Tiling"]]:
        """The blocks that have padding, in disjoint boxes of the grid, each with its tiling."""
        box, shape = [slice(None)] * len(self.shape), list(self.shape)
        for axis, edge in enumerate(self.block):
            whole, left = divmod(shape[axis], edge)
            if left:
                box[axis], shape[axis] = slice(whole, None), left
                if all(shape):
                    yield tuple(box), Tiling(tuple(shape), self.block)
                box[axis], shape[axis] = slice(whole), whole * edge


@lru_cache(maxsize=1024)
def tiling_of(shape: Shape, block_shape: Shape) -> Tiling:
    """The blocks lie on the last axes. Axes are merged wherever that moves no element or block."""
    edges = (1,) * (len(shape) - len(block_shape)) + block_shape
    axes: list[tuple[int, int]] = []
    for length, edge in zip(shape, edges, strict=True):
        if axes and axes[-1][1] == 1 and length % edge == 0:
            length *= axes.pop()[0]
        axes.append((length, edge))
    return Tiling(tuple(length for length, _ in axes), tuple(edge for _, edge in axes))
