"""One module for each way to store a tile. Those in `FORMATS` work on stacks of [n, TILE, TILE].

Scattered tiles are never filled in, so their entries travel as one list.
"""

from typing import Protocol

import torch
from torch import Tensor

from sonic.core.census import TileCensus
from sonic.core.tiles import TILE, Format
from sonic.kernels.formats import bitmap, dense, two_four

Payload = tuple[Tensor, ...]
"""A format's arrays for some tiles. A flat one counts nonzeros, and any other counts tiles."""


class TileFormat(Protocol):
    def pack(self, tiles: Tensor) -> Payload: ...

    def unpack(self, payload: Payload) -> Tensor: ...


FORMATS: dict[Format, TileFormat] = {
    Format.TWO_FOUR: two_four,
    Format.DENSE: dense,
    Format.BITMAP: bitmap,
}


def array_kinds(
    format: Format, census: TileCensus, dtype: torch.dtype
) -> list[tuple[torch.dtype, tuple[int, ...]]]:
    """The type and shape of each array that holds a weight's tiles of this format."""
    nonzeros = census.nonzeros[census.stored_as(format)]
    empty = FORMATS[format].pack(torch.empty(0, TILE, TILE, dtype=dtype, device="cpu"))
    return [
        (array.dtype, (int(nonzeros.sum()) if array.ndim == 1 else len(nonzeros), *array.shape[1:]))
        for array in empty
    ]
