"""The weights of all experts as one tall weight, in which each starts at the top of a tile."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from sonic.core.census import TileCensus
from sonic.core.tiles import RAGGED, TILE
from sonic.kernels.formats.scattered import Scattered
from sonic.kernels.gemm.interface import Target, accumulator
from sonic.kernels.mosaic.census import stacked_census
from sonic.kernels.mosaic.mosaic import Mosaic, Weight, inspect, plain, with_census
from sonic.kernels.mosaic.quantization import Quantization, joined_scales
from sonic.kernels.mosaic.quantized import QuantizedTensor
from sonic.kernels.mosaic.stacked import Stacked
from sonic.kernels.mosaic.tiled import Chunk, Tiled

_CPU = torch.device("cpu")


@dataclass(frozen=True, eq=False)
class StackedExpert:
    """Holds all that the host keeps of one expert in a stack."""

    census: TileCensus
    quantization: Quantization | None
    tiles: slice
    """The stack's census lists its tiles here."""


@dataclass(frozen=True, eq=False)
class Outline:
    """Holds all that the host keeps of a stack, once its tiles have been laid out."""

    members: tuple[StackedExpert, ...]
    shape: tuple[int, int]
    """This is [out, in] of one expert."""
    height: int
    """Each expert takes so many rows of the stack."""
    dtype: torch.dtype


class Stack:
    """Shows experts of one shape as one weight, without copying their tiles.

    After the last comes one more that is all zeros, for the slots that have no expert.
    """

    def __init__(self, experts: Sequence[Tiled], device: torch.device) -> None:
        self.experts = experts
        self.dtype = experts[0].dtype
        rows, cols = self.expert_shape = experts[0].census.shape
        self.height = -(-rows // (2 * TILE)) * 2 * TILE
        """Each expert takes so many rows, which make whole bands of two rows of tiles."""
        tops = [number * self.height // TILE for number in range(len(experts))]
        shape = ((len(experts) + 1) * self.height, cols)
        self.census = stacked_census([one.census for one in experts], tops, shape)
        scales = [
            (one.quantization.to(device), (self.height, cols))
            for one in (*experts, experts[-1])
            if one.quantization is not None
        ]
        self.quantization = joined_scales(scales, 0) if scales else None

    def outline(self) -> Outline:
        """Gives what the host keeps of the stack, which refers to none of its tiles."""
        stops = np.cumsum([len(one.census.formats) for one in self.experts]).tolist()
        members = tuple(
            StackedExpert(
                one.census,
                one.quantization and one.quantization.to(_CPU, copy=True),
                slice(stop - len(one.census.formats), stop),
            )
            for one, stop in zip(self.experts, stops, strict=True)
        )
        return Outline(members, self.expert_shape, self.height, self.dtype)

    def stacked_bias(self, target: Target) -> Tensor:
        """Gives a bias for every row of the stack, from the target's of [experts, out] or none."""
        shape = (len(self.experts) + 1, self.height)
        bias = torch.zeros(shape, dtype=accumulator(self.dtype), device=target.device)
        if target.bias is not None:
            bias[:-1, : self.expert_shape[0]] = target.bias
        return bias.view(-1)

    def chunks(self, device: torch.device) -> Iterator[Chunk]:
        first = 0
        for expert in self.experts:
            for chunk in expert.chunks(device):
                yield replace(chunk, index=chunk.index + first)
            first += len(expert.census.formats)

    def scattered(self, device: torch.device) -> Scattered:
        return Scattered.none(self.dtype, device)


def tiled_experts(weights: Sequence[Weight], device: torch.device) -> list[Tiled]:
    """Checks that experts are alike, and gives each of their tiles the 2:4 or the dense format."""
    return [_expanded(weight, device) for weight in Stacked(tuple(weights))]


def _expanded(weight: Weight, device: torch.device) -> Tiled:
    if isinstance(weight, QuantizedTensor):
        return weight
    if isinstance(weight, Mosaic):
        if weight.orders is None and not any(map(weight.census.has, RAGGED)):
            return weight
        weight = plain(weight, weight.orders)
    matrix = weight.detach() if isinstance(weight, Tensor) else weight
    return with_census(matrix, inspect(matrix, device).census.expanded())
