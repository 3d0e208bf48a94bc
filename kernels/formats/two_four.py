"""2:4 tiles: two values from each group of four along `in`, and their positions.

`values` is [n, TILE, TILE / 2]. `positions` is [n, TILE, TILE / 8] bytes with a nibble for each
group, low nibble first: the first value's position in bits 0-1 and the second's in bits 2-3.
Positions ascend, as sparse tensor cores require, so a sparser group is filled up with zeros.
"""

import torch
from torch import Tensor

from sonic.core.tiles import TILE


def fits(nonzero: Tensor) -> Tensor:
    """Marks the tiles, given as contiguous boolean masks, that this format holds exactly."""
    # Four booleans read as one word; the product adds its bytes into the top one.
    in_group = nonzero.view(torch.int32) * 0x01010101 >> 24
    return in_group.flatten(1).amax(1) <= 2


def pack(tiles: Tensor) -> tuple[Tensor, ...]:
    a, b, c, d = tiles.unflatten(2, (-1, 4)).unbind(3)
    has_a, has_b, has_c = a != 0, b != 0, c != 0
    # The first position is the earliest nonzero's, or 2. The second is the last other's, or 3.
    first = (~has_a).byte() + (~has_a & ~has_b).byte()
    second_is_b, second_is_c = has_a & has_b, has_c & (first < 2)
    second = 3 - second_is_c.byte() - 2 * second_is_b.byte()
    first_value = torch.where(has_a, a, torch.where(has_b, b, c))
    second_value = torch.where(second_is_b, b, torch.where(second_is_c, c, d))
    nibbles = first | second << 2
    values = torch.stack((first_value, second_value), dim=3).flatten(2)
    return values, nibbles[..., 0::2] | nibbles[..., 1::2] << 4


def unpack(payload: tuple[Tensor, ...]) -> Tensor:
    values, positions = payload
    pairs = values.unflatten(2, (-1, 2))
    places = torch.stack([positions >> shift & 3 for shift in (0, 2, 4, 6)], dim=3)
    groups = values.new_zeros(len(values), TILE, TILE // 4, 4)
    return groups.scatter_(3, places.view(pairs.shape).long(), pairs).flatten(2)
