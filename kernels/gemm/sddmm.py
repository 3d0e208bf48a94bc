"""The sampled product (SDDMM): `y.T @ x` at the places of a pattern, which is the values' gradient.

It reads no values, so it has tables of its own and serves every storage. A tile with many entries
is multiplied whole, and every other entry is a dot product. Each result has one writer.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from sonic.core.census import Ints, TileCensus
from sonic.core.pattern import Pattern
from sonic.core.tiles import TILE, tiles_along
from sonic.kernels.formats.scattered import index_dtype
from sonic.kernels.gemm.interface import accumulator, without_autocast
from sonic.kernels.gemm.summation import LONGEST_RUN, TENSOR_CORE_RUN, matmul_in_runs
from sonic.kernels.mosaic.entries import csr

Sampler = Callable[[Tensor, Tensor, Tensor], None]
"""A sampler takes `x` and `y`, with any strides, and writes some entries of a result."""
MakeSampler = Callable[[Pattern, Ints | None, torch.dtype, torch.device], Sampler]
"""A sampler is made from entries in CSR order, and their places in any larger result."""

_FULL_ON_TENSOR_CORES = 256
_FULL = 1536
"""From so many entries on, a tile's whole product takes less time than their dot products."""
_LONGEST_SUM = {torch.float32: 8 * LONGEST_RUN[torch.float32], torch.float64: 4096}
"""A longer batch is cut into runs. Any kernel spreads an fp32 sum over eight accumulators."""
_CPU_VECTOR = 8
_GATHERED_AT_ONCE = 1 << 24
"""A GPU without Triton gathers so many numbers of `x` at a time."""


class Samplers(NamedTuple):
    """Names one code path's ways to sample full tiles, and single entries."""

    tiles: MakeSampler
    entries: MakeSampler


class Sddmm:
    """Samples at the entries of a pattern, which are in CSR order."""

    def __init__(
        self,
        pattern: Pattern,
        census: TileCensus,
        dtype: torch.dtype,
        device: torch.device,
        samplers: Samplers,
    ) -> None:
        self._count = len(pattern.rows)
        self._run = _LONGEST_SUM.get(dtype, TENSOR_CORE_RUN)
        has_tensor_cores = dtype.itemsize == 2 and samplers is not TORCH_SAMPLERS
        is_full = census.nonzeros >= (_FULL_ON_TENSOR_CORES if has_tensor_cores else _FULL)
        self._samples: list[Sampler] = []
        if is_full.any() and not is_full.all():
            full = (census.tile_rows * tiles_along(pattern.shape[1]) + census.tile_cols)[is_full]
            in_full = np.isin(pattern.tiles(), full)
            for make, own in zip(samplers, map(np.flatnonzero, (in_full, ~in_full)), strict=True):
                some = Pattern(pattern.shape, pattern.rows[own], pattern.cols[own])
                self._samples.append(make(some, own, dtype, device))
        elif self._count:
            make = samplers.tiles if is_full.any() else samplers.entries
            self._samples.append(make(pattern, None, dtype, device))

    def __call__(self, x: Tensor, y: Tensor, dtype: torch.dtype) -> Tensor:
        """Takes `x` of [batch, in] and `y` of [batch, out], and gives their type or a wider one."""
        if not 0 < len(x) <= self._run:
            total = x.new_zeros(self._count, dtype=torch.float64)
            for start in range(0, len(x), self._run):
                run = slice(start, start + self._run)
                total += self(x[run], y[run], accumulator(x.dtype))
            return total.to(dtype)
        result = x.new_empty(self._count, dtype=dtype)
        for sample in self._samples:
            sample(x, y, result)
        return result


def on_device(indices: Ints, device: torch.device) -> Tensor:
    """Copies indices to a device, in the narrowest type that holds them."""
    return torch.from_numpy(indices).to(device, index_dtype(int(indices.max(initial=0))), copy=True)


class _TorchTiles:
    """Multiplies each row of tiles with the device's library, and picks its entries."""

    def __init__(
        self, pattern: Pattern, targets: Ints | None, dtype: torch.dtype, device: torch.device
    ) -> None:
        self._targets = None if targets is None else on_device(targets, device)
        self._strips = []
        tops, starts = np.unique(pattern.rows // TILE * TILE, return_index=True)
        each = (np.split(indices, starts[1:]) for indices in (pattern.rows, pattern.cols))
        for top, rows, cols in zip(tops.tolist(), *each, strict=True):
            tiles, number = np.unique(cols // TILE, return_inverse=True)
            places = ((rows - top) * len(tiles) + number) * TILE + cols % TILE
            self._strips.append((top, on_device(tiles, device), on_device(places, device)))

    def __call__(self, x: Tensor, y: Tensor, result: Tensor) -> None:
        wide = accumulator(x.dtype)
        in_tiles = pad(x.T.to(wide), (0, 0, 0, -x.shape[1] % TILE)).reshape(-1, TILE, len(x))
        found = []
        for top, tiles, places in self._strips:
            touched = in_tiles if len(tiles) == len(in_tiles) else in_tiles.index_select(0, tiles)
            left = y[:, top : top + TILE].T.to(wide)
            strip = matmul_in_runs(left, touched.flatten(0, 1).T, x.dtype)
            found.append(strip.flatten().index_select(0, places))
        _store(torch.cat(found), self._targets, result)


class _TorchEntries:
    """Takes a dot product for each entry."""

    def __init__(
        self, pattern: Pattern, targets: Ints | None, dtype: torch.dtype, device: torch.device
    ) -> None:
        self._targets = None if targets is None else on_device(targets, device)
        self._shape = pattern.shape
        rows = pattern.rows
        if device.type == "cpu":
            # PyTorch's sampled product takes CSR, which has the start of each row.
            rows = np.append(0, np.bincount(rows, minlength=pattern.shape[0]).cumsum())
        index = index_dtype(*pattern.shape, len(pattern.cols))
        self._rows, self._cols = (
            torch.tensor(a, dtype=index, device=device) for a in (rows, pattern.cols)
        )

    def __call__(self, x: Tensor, y: Tensor, result: Tensor) -> None:
        x, y = (one.T.to(accumulator(one.dtype)).contiguous() for one in (x, y))
        with without_autocast(x.device):
            found = self._by_library(x, y) if x.is_cpu else self._by_gathers(x, y)
        _store(found, self._targets, result)

    def _by_library(self, x: Tensor, y: Tensor) -> Tensor:
        if 1 < x.shape[1] < _CPU_VECTOR:
            # torch takes several times longer over part of a vector than over a whole one.
            x, y = (pad(one, (0, _CPU_VECTOR - one.shape[1])) for one in (x, y))
        sums = csr(self._rows, self._cols, x.new_zeros(len(self._cols)), self._shape)
        return torch.sparse.sampled_addmm(sums, y, x.T, beta=0, out=sums).values()

    def _by_gathers(self, x: Tensor, y: Tensor) -> Tensor:
        """Serves a GPU, where cuSPARSE does not promise the same bits at each call."""
        step = max(_GATHERED_AT_ONCE // x.shape[1], 1)
        parts = zip(self._rows.split(step), self._cols.split(step), strict=True)
        return torch.cat([y[rows].mul_(x[cols]).sum(1) for rows, cols in parts])


def _store(found: Tensor, targets: Tensor | None, result: Tensor) -> None:
    if targets is None:
        result.copy_(found)
    else:
        result.index_put_((targets,), found.to(result.dtype))


TORCH_SAMPLERS = Samplers(_TorchTiles, _TorchEntries)
