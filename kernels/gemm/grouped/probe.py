"""A small grouped product with one right answer, on which a kernel is checked before it is used."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from sonic.core.tiles import TILE, Format
from sonic.kernels.gemm.grouped.stack import Stack, tiled_experts
from sonic.kernels.gemm.interface import accumulator
from sonic.kernels.jit.selfcheck import Probe, require_equal
from sonic.kernels.mosaic.mosaic import with_census
from sonic.kernels.mosaic.quantized import QuantizedTensor

_TOP_K = 3


class GroupedProbe:
    """Cuts experts out of the single matmul's probe, whose sums are exact in any order."""

    def __init__(self, probe: Probe, *, is_regular: bool = False, only_dense: bool = False) -> None:
        """Makes experts with empty tiles, or with `is_regular` some that have the same full row."""
        device = probe.target.device
        ragged_rows = len(probe.plain) % TILE
        whole = probe.weight if isinstance(probe.weight, QuantizedTensor) else probe.plain
        tops, rows = ((5, 5), ragged_rows) if is_regular else ((0, 2, 4), TILE + ragged_rows)
        cuts = [slice(top * TILE, top * TILE + rows) for top in tops]
        experts = tiled_experts([whole[cut] for cut in cuts], torch.device("cpu"))
        if only_dense and isinstance(whole, Tensor):
            for number, one in enumerate(experts):
                dense = np.full_like(one.census.formats, Format.DENSE.code)
                experts[number] = with_census(
                    whole[cuts[number]], replace(one.census, formats=dense)
                )
        self.stack = Stack(experts, device)
        self._generator = torch.Generator().manual_seed(0)
        self._weights = torch.stack([probe.plain[cut] for cut in cuts]).double()
        self._bias = self._integers(-9, 10, len(cuts), rows)
        self.target = replace(probe.target, bias=self._bias.to(device, accumulator(whole.dtype)))

    def verify(
        self, multiply: Callable[[Tensor, Tensor], Tensor], slots: int, *, transposed: bool = False
    ) -> None:
        """Raises `KernelFailure` unless a kernel is exact on a routing of about so many slots."""
        count = len(self._weights)
        dtype = self.stack.dtype
        device = self.target.device
        tokens = -(-slots // _TOP_K)
        experts = self._integers(-1, count + 1, tokens, _TOP_K)
        experts[::2, 0] = 0
        # A few distinct rows of `x` keep the host's product short.
        distinct = self._integers(-1, 2, 13, self._weights.shape[2 - transposed]).double()
        picks = self._integers(0, len(distinct), tokens, _TOP_K if transposed else 1)
        products = distinct @ (self._weights if transposed else self._weights.mT)
        products = products if transposed else products + self._bias[:, None]
        inside = experts.clamp(0, count - 1)
        expected = (products[inside, picks] * (inside == experts)[..., None]).flatten(0, 1)
        result = multiply(distinct.to(device, dtype)[picks.flatten()], experts.to(device))
        require_equal(result, expected.to(result.dtype))

    def _integers(self, least: int, stop: int, *shape: int) -> Tensor:
        return torch.randint(least, stop, shape, generator=self._generator, device="cpu")
