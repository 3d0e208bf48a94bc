"""One operator of a model's plan: the product of one layer, or of several that are stacked."""

import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch._C import _is_any_autocast_enabled
from torch.nn.functional import pad

from sonic.core.census import TileCensus
from sonic.core.errors import SonicError
from sonic.core.matmul import Storage
from sonic.core.tiles import TILE
from sonic.kernels.formats.scattered import Scattered
from sonic.kernels.gemm.interface import is_intercepted, is_traced, is_tracked
from sonic.kernels.mosaic.mosaic import Mosaic, collect, stack
from sonic.kernels.mosaic.quantization import Quantization
from sonic.kernels.mosaic.quantized import QuantizedTensor
from sonic.kernels.mosaic.tiled import Chunk, Tiled, to_dense
from sonic.models.introspection import NotInStateDict
from sonic.models.rewrite.slices import LayerSlices
from sonic.nn.devices import Devices
from sonic.nn.layers import WholeLayer
from sonic.nn.shard import ShardLinear, check_input
from sonic.nn.sharded import linear_layer
from sonic.planner.ir.model_plan import stacked_rows

_HOST = torch.device("cpu")


class PieceValues(NamedTuple):
    """Holds one layer's weight and bias in one shard."""

    weight: Tensor | Mosaic | QuantizedTensor
    bias: Tensor | None


class _SharedResult(NamedTuple):
    """Holds what a shared launch gave for one input, until each layer has taken its part."""

    x: Tensor
    state: tuple[int, bool]
    """The version of `x`, and whether autograd recorded the product."""
    y: Tensor
    served: tuple[int, ...]


class GroupState:
    """Tells the layers of a tensor-parallel group whether they act together in this call.

    While they are joined, padded or rank-local features pass from one layer to the next. Otherwise
    each takes and gives whole tensors, as an `nn.Linear` does. They are joined only within a call
    of the module that owns the group, and only for the thread that makes that call.
    """

    def __init__(self) -> None:
        # Not a subclass of `threading.local`, whose attributes `torch.compile` does not write back.
        self._thread = threading.local()
        self.set(False)

    @property
    def is_joined(self) -> bool:
        return getattr(self._thread, "is_joined", False)

    @property
    def is_sharing(self) -> bool:
        """Whether a shared launch serves all its layers. It may even if they are not joined."""
        return getattr(self._thread, "is_sharing", False)

    @property
    def shared(self) -> _SharedResult | None:
        return getattr(self._thread, "shared", None)

    def set(self, is_joined: bool, is_sharing: bool = False) -> None:
        thread = self._thread
        thread.is_joined = is_joined
        thread.is_sharing = is_joined or is_sharing
        thread.shared = thread.views = None

    def share(self, result: _SharedResult | None) -> None:
        self._thread.shared = result

    def keep_views(self, x: Tensor, views: dict[int, Tensor]) -> None:
        """Keeps each layer's part of a launch's result for `x`, which autograd did not record."""
        self._thread.views = x, x.is_inference() or x._version, views

    def take_view(self, x: Tensor, member: int) -> Tensor | None:
        """Returns a layer's part once, if one is kept for this very `x`."""
        kept = getattr(self._thread, "views", None)
        if kept is None or kept[0] is not x or kept[1] != (x.is_inference() or x._version):
            return None
        view: Tensor | None = kept[2].pop(member, None)
        return view

    def __reduce__(self) -> tuple[Any, ...]:
        return GroupState, ()


class StackedLinear(nn.Module):
    """Serves the layers of one launch from the `sonic.nn` layer that runs its layout.

    While their group shares, the first to be called multiplies for all that get the same input.
    Otherwise each call multiplies anew.
    """

    def __init__(
        self,
        layers: Sequence[LayerSlices],
        values: Sequence[Sequence[PieceValues]],
        devices: Devices,
    ) -> None:
        """`values` has this process's pieces of each of the `layers`."""
        super().__init__()
        first = layers[0]
        layout = first.sharding.layout
        by_shard = dict(zip(first.own_numbers, zip(*values, strict=True), strict=True))

        def make_shard(number: int, device: torch.device) -> ShardLinear:
            return _StackedShard(
                *stacked(by_shard[number]),
                device=device,
                storage=layout.shards[number].storage,
                partial=layout.gives_partial_sums,
                rounding=layout.shards[number].rounding,
            )

        self.linear = linear_layer(layout, first.rank_group, devices, make_shard, compiles=True)
        self._layer_count = len(layers)
        self._is_reordered = any(one.storage is Storage.REORDERED for one in layout.shards)
        rows = [
            stacked_rows([piece.shape[0] for piece in pieces])
            for pieces in zip(*(layer.sharding.pieces for layer in layers), strict=True)
        ]
        self._own_rows = [rows[number] for number in first.own_numbers]
        """Where each layer lies in each of this process's shards."""
        tops = [(shard.rows.start, own) for shard, own in zip(layout.shards, rows, strict=True)]
        if first.gives_local_features:
            tops = [(0, self._own_rows[0])]
        self._features = [
            [(top + own[member].start, own[member].length) for top, own in tops]
            for member in range(len(layers))
        ]
        """The start and the length of each run of a layer's features, in the result."""
        self._is_whole = isinstance(self.linear, WholeLayer)
        ends = sorted({end for span in rows[0] for end in (span.start, span.stop)})
        self._cuts = [stop - start for start, stop in pairwise(ends)]
        """The widths of the layers in the result of one shard, and of any gaps between them."""
        self._cut_of = [ends.index(span.start) for span in rows[0]]

    @property
    def dtype(self) -> torch.dtype:
        return self.linear.local_shards()[0].dtype

    def result(
        self, x: Tensor, member: int, group: GroupState | None, cast_to: torch.dtype | None
    ) -> Tensor:
        """Returns one layer's features, in the order of the shards that give them.

        Any cast of `x` is made here, since layers share a product only if they get the same tensor.
        """
        if self._layer_count == 1:
            return self._multiply(x, cast_to)
        if group is None or not group.is_sharing:
            y = self._multiply(x, cast_to)
        else:
            y = self._shared(x, member, group, cast_to)
        runs = [y.narrow(-1, start, length) for start, length in self._features[member]]
        if len(runs) > 1:
            return torch.cat(runs, -1)
        # Only transformers' modules share a launch, and they take views. Autograd would forbid
        # changing one in place once another view of the same tensor has been.
        if group is not None and group.is_joined and not (y.requires_grad or is_traced()):
            return runs[0]
        return runs[0].clone(memory_format=torch.contiguous_format)

    def direct_result(self, x: Tensor, member: int, group: GroupState | None) -> Tensor | None:
        """Returns `result` by a short path for the usual call without gradients, or else None.

        The time of `model.generate` is the host's, to which each Python call here would add.
        """
        is_shared = self._layer_count > 1
        if is_shared:
            if group is not None and (view := group.take_view(x, member)) is not None:
                return view
            if group is None or not group.is_joined:
                return None
        if not self._is_whole or is_intercepted(x) or _is_any_autocast_enabled():
            return None
        linear: Any = self._modules["linear"]
        shard = linear._modules["shard"]
        try:
            check_input(x, shard.in_features, shard.dtype, shard.device)
        except SonicError:
            return None
        y: Tensor = shard.product.forward(x)
        if group is None or not is_shared:
            return y
        cuts = y.split_with_sizes(self._cuts, -1)
        views = {number: cuts[cut] for number, cut in enumerate(self._cut_of)}
        group.keep_views(x, views)
        return views.pop(member)

    def values(self, member: int) -> list[PieceValues]:
        """Returns this process's pieces of one layer, unpacked and on the host."""
        found = []
        for shard, rows in zip(self.linear.local_shards(), self._own_rows, strict=True):
            own = rows[member].slice
            bias = shard.plain_bias()
            weight: Tensor | QuantizedTensor
            tiles = shard.product.kernel.weight
            if not isinstance(tiles, Tensor) and tiles.quantization is not None:
                weight = QuantizedTensor.from_tiles(_RowBand(tiles, own), _HOST)[own]
            elif self._is_reordered:
                # Only a layer that has a launch to itself is reordered, so all rows are its own.
                weight = shard.product.packed().to_dense().cpu()
            else:
                weight = _unpacked_rows(tiles, own)
            found.append(PieceValues(weight, None if bias is None else bias[own]))
        return found

    def reload(self, member: int, values: Sequence[PieceValues]) -> None:
        layers = [values if n == member else self.values(n) for n in range(self._layer_count)]
        by_shard = zip(*layers, strict=True)
        for shard, pieces in zip(self.linear.local_shards(), by_shard, strict=True):
            shard.reload(*stacked(pieces))

    def _shared(
        self, x: Tensor, member: int, group: GroupState, cast_to: torch.dtype | None
    ) -> Tensor:
        state = _version(x), is_tracked(x)
        held = group.shared
        if held is not None and held.x is x and held.state == state and member not in held.served:
            y = held.y
            served = (*held.served, member)
        else:
            y = self._multiply(x, cast_to)
            served = (member,)
        group.share(
            None if len(served) == self._layer_count else _SharedResult(x, state, y, served)
        )
        return y

    def _multiply(self, x: Tensor, cast_to: torch.dtype | None) -> Tensor:
        # Going through `nn.Module.__getattr__` would cost a microsecond each time.
        linear: Any = self._modules["linear"]
        y: Tensor = linear.compute(x if cast_to is None else x.to(cast_to))
        return y


class _StackedShard(NotInStateDict, ShardLinear):
    """A shard of a launch, whose layers each list their own weight."""


def _version(x: Tensor) -> int:
    return 0 if torch.compiler.is_compiling() or x.is_inference() else x._version


def stacked(pieces: Sequence[PieceValues]) -> PieceValues:
    """Puts the pieces of several layers one below the other, each starting on a tile."""
    if len(pieces) == 1:
        return pieces[0]
    weights = [
        collect(weight, weight.device) if isinstance(weight, QuantizedTensor) else weight
        for weight, _ in pieces
    ]
    gaps = [-weight.shape[0] % TILE for weight in weights[:-1]] + [0]
    given = [piece.bias for piece in pieces if piece.bias is not None]
    bias = None
    if given:
        biases = (
            given[0].new_zeros(w.shape[0]) if b is None else b.to(given[0]) for w, b in pieces
        )
        bias = torch.cat([pad(one, (0, gap)) for one, gap in zip(biases, gaps, strict=True)])
    mosaics = [weight for weight in weights if isinstance(weight, Mosaic) and not weight.orders]
    if len(mosaics) == len(weights):
        return PieceValues(stack(mosaics), bias)
    plain = [weight.to_dense() for weight in weights]
    padded = [pad(w.to(plain[0].device), (0, 0, 0, n)) for w, n in zip(plain, gaps, strict=True)]
    return PieceValues(torch.cat(padded), bias)


def _unpacked_rows(weight: Tiled | Tensor, rows: slice) -> Tensor:
    """Unpacks some rows of a shard onto the host. They may be a view of a plain `weight`."""
    if isinstance(weight, Tensor):
        return weight[rows].contiguous().cpu()
    return to_dense(_RowBand(weight, rows), _HOST)[rows]


@dataclass(frozen=True, eq=False)
class _RowBand:
    """Stands for a weight without the chunks that have no tile in these rows."""

    whole: Tiled
    rows: slice

    @property
    def census(self) -> TileCensus:
        return self.whole.census

    @property
    def dtype(self) -> torch.dtype:
        return self.whole.dtype

    @property
    def quantization(self) -> Quantization | None:
        return self.whole.quantization

    def chunks(self, device: torch.device) -> Iterator[Chunk]:
        tops = self.census.tile_rows * TILE
        is_inside = (self.rows.start < tops + TILE) & (tops < self.rows.stop)
        return (chunk for chunk in self.whole.chunks(device) if is_inside[chunk.index].any())

    def scattered(self, device: torch.device) -> Scattered:
        return self.whole.scattered(device)
