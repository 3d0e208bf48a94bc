"""Dense tiles: every value, in row-major order."""

from torch import Tensor


def pack(tiles: Tensor) -> tuple[Tensor, ...]:
    return (tiles,)


def unpack(payload: tuple[Tensor, ...]) -> Tensor:
    return payload[0]
