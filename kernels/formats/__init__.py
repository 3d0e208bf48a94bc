"""One module for each way to store a tile. Those in `FORMATS` work on stacks of [n, TILE, TILE].

Scattered tiles are never filled in, so their entries travel as one list.
"""

from typing import Protocol

from torch import Tensor

from sonic.core.tiles import Format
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
