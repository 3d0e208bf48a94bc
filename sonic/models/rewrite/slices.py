"""Cuts a layer's weight and bias into the pieces that this process holds, and puts them back."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import Tensor
from torch.nn.functional import pad

from sonic.distributed.executor import own_shards
from sonic.distributed.groups import RankGroup
from sonic.kernels.mosaic.quantized import QuantizedTensor, concatenate
from sonic.planner.ir.model_plan import Piece, Sharding
from sonic.planner.ir.steps import Span
from sonic.planner.ir.usage import COLUMN_PARALLEL, ROW_PARALLEL

Whole = TypeVar("Whole", Tensor, QuantizedTensor)


@dataclass(frozen=True)
class LayerSlices:
    """How one linear layer is cut into pieces, and which of them this process holds."""

    name: str
    transposed: bool
    """Whether the layer stored its weight as [in, out]."""
    sharding: Sharding
    member: int
    """Its place among the layers of its launch."""
    rank_group: RankGroup | None
    """The ranks that share its pieces. Without them, this process has all the pieces."""

    @property
    def own_numbers(self) -> list[int]:
        """Gives the numbers of the shards that this process holds."""
        return list(own_shards(self.sharding.layout, self.rank_group).values())

    @property
    def own_pieces(self) -> list[Piece]:
        return [self.sharding.pieces[number] for number in self.own_numbers]

    @property
    def gives_local_features(self) -> bool:
        """Tells whether it is column-parallel in a group, and gives only this rank's features."""
        return self.rank_group is not None and self.sharding.layout.io == COLUMN_PARALLEL

    @property
    def takes_local_features(self) -> bool:
        """Tells whether it is row-parallel in a group, and takes only this rank's features."""
        return self.rank_group is not None and self.sharding.layout.io == ROW_PARALLEL

    def widened(self, whole: Tensor) -> Tensor:
        """Returns a weight or a bias as its pieces have it: with repeated rows and zero columns."""
        widening = self.sharding.widening
        if widening is None:
            return whole
        rows, cols = widening.shape
        height, width = self.sharding.shape
        stacked = widening.stacked
        tall = whole[_repeating_last(rows // stacked, height // stacked, stacked).to(whole.device)]
        return tall if whole.ndim == 1 else pad(tall, (0, width - cols))

    def own_weights(self, whole: Whole) -> list[Whole]:
        """Returns this process's pieces of a whole weight, as it was given."""
        # The planner widens no quantised layer.
        wide = self.widened(whole) if isinstance(whole, Tensor) else whole
        return [cut(wide, piece) for piece in self.own_pieces]

    def own_biases(self, bias: Tensor | None) -> list[Tensor | None]:
        """Returns the bias of each of this process's pieces. A sum gets it only once."""
        wide = None if bias is None else self.widened(bias)
        shards = self.sharding.layout.shards
        return [
            cut(wide, self.sharding.pieces[n]) if wide is not None and shards[n].adds_bias else None
            for n in self.own_numbers
        ]

    def row_order(self) -> Tensor | None:
        """Returns where each row lies among the pieces' results, if these interleave or repeat."""
        mesh = self.sharding.layout.mesh
        if not 1 < mesh.tp_rows == mesh.size:
            return None
        height = self.sharding.shape[0]
        rows = indices([span for piece in self.sharding.pieces for span in piece.rows])
        if rows.equal(torch.arange(height, device=rows.device)):
            return None
        return rows.new_empty(height).scatter_(0, rows, torch.arange(len(rows), device=rows.device))

    def assembled(self, parts: Sequence[tuple[Piece, Tensor]]) -> Tensor:
        """Returns the whole weight as it was given, from pieces that cover it."""
        whole = parts[0][1].new_zeros(self.sharding.shape)
        for piece, part in parts:
            whole[indices(piece.rows), piece.cols.slice] = part
        widening = self.sharding.widening
        if widening is None:
            return whole
        rows, cols = widening.shape
        return without_repeats(whole, 0, rows, widening.stacked)[:, :cols].contiguous()


def _repeating_last(count: int, wider: int, stacked: int) -> Tensor:
    """Returns the rows that pad each of `stacked` runs of `count` rows to `wider`.

    A feature of zeros could become NaN in an activation, and zero times NaN is not zero. A copy of
    a real feature is finite wherever that one is.
    """
    run = torch.arange(wider, device="cpu").clamp(max=count - 1)
    return torch.cat([run + number * count for number in range(stacked)])


def without_repeats(tensor: Tensor, axis: int, length: int, stacked: int) -> Tensor:
    """Removes the features that widening added along an axis, which is left with this `length`."""
    runs: Tensor = tensor.unflatten(axis, (stacked, tensor.shape[axis] // stacked))
    return runs.narrow(axis + 1, 0, length // stacked).flatten(axis, axis + 1)


def indices(spans: Sequence[Span]) -> Tensor:
    return torch.cat([torch.arange(*span, device="cpu") for span in spans])


def cut(whole: Whole, piece: Piece) -> Whole:
    """Returns a copy of one piece of a weight or of a bias."""
    if isinstance(whole, QuantizedTensor):
        return concatenate([whole[rows.slice, piece.cols.slice] for rows in piece.rows])
    return torch.cat([whole[(rows.slice, piece.cols.slice)[: whole.ndim]] for rows in piece.rows])
