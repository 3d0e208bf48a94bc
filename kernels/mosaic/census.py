"""Finds, from the values alone, which tiles of a weight are empty and which formats fit."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from sonic.core.census import Flags, Ints, TileCensus
from sonic.core.dtypes import DType
from sonic.core.errors import SonicError
from sonic.core.tiles import TILE, tiles_along
from sonic.kernels.formats import two_four
from sonic.kernels.mosaic.quantization import unpack_nibbles


def as_weight(weight: object) -> Tensor:
    """Checks that `weight` is a matrix of real values and returns it as a detached tensor."""
    if isinstance(weight, np.ndarray):
        dtype = DType.parse(weight.dtype.name)
        # torch takes neither negative strides nor read-only or byte-swapped memory.
        weight = torch.from_numpy(np.require(weight, dtype.torch_name, ["C", "W"]))
    if not isinstance(weight, Tensor):
        example = ", such as its dequantize()" * hasattr(weight, "dequantize")
        raise SonicError(
            f"the weight is a {type(weight).__name__}. Give a torch tensor or a numpy array"
            f"{example}."
        )
    if weight.is_nested:
        raise SonicError("the weight is a nested tensor. Give a plain matrix.")
    if weight.ndim != 2:
        raise SonicError(
            f"the weight has shape {tuple(weight.shape)}, and must be a matrix. "
            "Reshape it to [out, in]."
        )
    if weight.layout != torch.strided:
        raise SonicError(f"the weight has layout {weight.layout}. Pass weight.to_dense().")
    if weight.is_meta:
        raise SonicError(
            "the weight is on the meta device and has no values. Load it, or plan from its "
            "shape with Workload.matmul."
        )
    DType.parse(weight.dtype)
    return weight.detach()


def slab_tiles(device: torch.device) -> int:
    """Gives the number of tiles to work on at once, to fill a GPU or stay in a CPU's cache."""
    return 128 if device.type == "cpu" else 1024


def slabs(
    weight: Tensor, device: torch.device, *, nibbles: bool = False
) -> Iterator[tuple[int, Tensor]]:
    """Copies a few rows of tiles at a time to `device`, as [n, TILE, TILE] padded with zeros.

    Each slab comes with the row-major index of its first tile. With `nibbles`, each byte of
    `weight` holds two codes.
    """
    across = tiles_along(weight.shape[1] * (2 if nibbles else 1))
    if across == 0:
        return
    height = max(slab_tiles(device) // across, 1) * TILE
    for top in range(0, len(weight), height):
        slab = weight[top : top + height].to(device)
        if nibbles:
            slab = unpack_nibbles(slab)
        if len(slab) % TILE or slab.shape[1] % TILE:
            slab = pad(slab, (0, -slab.shape[1] % TILE, 0, -len(slab) % TILE))
        tiles = slab.reshape(-1, TILE, across, TILE).transpose(1, 2).contiguous()
        yield top // TILE * across, tiles.view(-1, TILE, TILE)


def take_census(weight: Tensor, device: torch.device | None = None) -> TileCensus:
    """Inspects `weight` on `device`, by default its own. -0.0 counts as zero; NaN does not."""
    rows, cols = weight.shape
    dtype = DType.parse(weight.dtype)
    return TileCensus.choosing((rows, cols), *count_nonzeros(weight, device), dtype)


def count_nonzeros(
    weight: Tensor, device: torch.device | None = None, *, nibbles: bool = False
) -> tuple[Ints, Ints, Flags]:
    """Gives the row-major place of each non-empty tile, its nonzeros, and whether it fits 2:4."""
    device = device or weight.device
    found = [torch.zeros(2, 0, dtype=torch.int64, device=device)]
    for _, tiles in slabs(weight, device, nibbles=nibbles):
        nonzero = tiles != 0
        counted = nonzero.view(torch.uint8).sum(2, dtype=torch.uint8).sum(1)
        found.append(torch.stack((counted, two_four.fits(nonzero))))
    nonzeros, fits = torch.cat(found, dim=1).cpu().numpy()
    filled = np.flatnonzero(nonzeros)
    return filled, nonzeros[filled], fits[filled] > 0


def stacked_census(
    censuses: Sequence[TileCensus], tops: Sequence[int], shape: tuple[int, int]
) -> TileCensus:
    """Joins the censuses of weights that start at these rows of tiles, in a weight of `shape`."""
    placed = zip(censuses, tops, strict=True)
    each = [replace(one, tile_rows=one.tile_rows + top).arrays() for one, top in placed]
    arrays = {name: np.concatenate([own[name] for own in each]) for name in each[0]}
    return TileCensus(shape, **arrays)
