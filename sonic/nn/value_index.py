"""Which of a layer's values each shard holds. They are one vector, in the order of its CSR."""

from dataclasses import dataclass
from itertools import compress

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from sonic.core.census import Ints
from sonic.core.errors import warn
from sonic.distributed.collectives import Held
from sonic.distributed.executor import groups_needed, own_pieces
from sonic.distributed.groups import Communicator, RankGroup, connect
from sonic.kernels.gemm.interface import accumulator
from sonic.kernels.gemm.sddmm import on_device
from sonic.nn.shard import ShardLinear
from sonic.nn.slicing import features_held
from sonic.planner.ir.layout import Layout


@dataclass(frozen=True, eq=False)
class HeldValues:
    """Names the values of one shard, in the order of its own CSR."""

    pe: int
    shard: ShardLinear
    places: slice | Tensor
    """Their places among all the values. A tensor is on the GPU already, as a CUDA graph needs."""

    def of(self, values: Tensor) -> Tensor:
        """Returns this shard's part of all the values, on its device."""
        if isinstance(self.places, slice):
            return values[self.places].to(self.shard.device)
        return values.index_select(0, self.places).to(self.shard.device)

    def add_to(self, total: Tensor, own: Tensor) -> None:
        """Adds this shard's values to all. No place comes twice, so the sum is deterministic."""
        if isinstance(self.places, slice):
            total[self.places].add_(own.to(total.device))
        else:
            total.index_add_(0, self.places, own.to(total.device))


class ValueIndex:
    """Finds the places of this process's entries among all. Among ranks, all must make it."""

    def __init__(
        self,
        layout: Layout,
        rank_group: RankGroup | None,
        shards: list[ShardLinear],
        device: torch.device,
        listed: Ints | None,
    ) -> None:
        """`listed` has the row-major index of each entry of a CSR whose columns did not ascend."""
        numbers = own_pieces(layout, rank_group)
        self._ranks = _connect_copy(layout, rank_group, device)
        orders = layout.orders()
        keys = [
            _keys(shard, *features_held(layout.pieces[number], orders), layout.shape[1])
            for number, shard in zip(numbers.values(), shards, strict=True)
        ]
        # Shards that differ only in their part of the batch have the same entries.
        firsts = [not layout.mesh.coordinates[n % layout.mesh.size][0] for n in numbers.values()]
        every = np.concatenate([np.zeros(0, np.int64), *compress(keys, firsts)])
        every = every if self._ranks is None else _gathered(self._ranks, every, device)
        every.sort(kind="stable")
        self.count = len(every) if shards or self._ranks else None
        """The number of values, or None on a rank that takes no part in the layer."""

        order = None if listed is None else listed.argsort()
        if listed is not None and np.array_equal(listed[order], every):
            warn(
                "The weight's CSR had unsorted columns, and values are taken in the order that it "
                "had at build, even if scipy has since sorted it. Sort it before building."
            )
        else:
            order = None
        self.held = []
        for pe, shard, own in zip(numbers, shards, keys, strict=True):
            places = np.arange(len(own)) if np.array_equal(own, every) else every.searchsorted(own)
            places = places if order is None else order[places]
            self.held.append(HeldValues(pe, shard, _compactly(places, device)))
        held = [one.places if isinstance(one.places, slice) else None for one in self.held]
        self._is_whole = self._ranks is None and held == [slice(0, self.count)]

    def gradient(self, x: Held, y: Held, like: Tensor) -> Tensor:
        """Samples `y.T @ x` from each shard's blocks, and gives every rank all the results.

        They have the size, the type and the device of `like`.
        """
        dtype = like.dtype if self._is_whole else accumulator(like.dtype)
        sampled = (
            one.shard.product.sampled(
                x[one.pe].to(one.shard.device), y[one.pe].to(one.shard.device), dtype
            )
            for one in self.held
        )
        if self._is_whole:
            return next(sampled).to(like.device)
        total = like.new_zeros(like.shape, dtype=dtype)
        for one, own in zip(self.held, sampled, strict=True):
            one.add_to(total, own)
        if self._ranks is not None:
            self._ranks.call(dist.all_reduce, total)
        return total.to(like.dtype)


def _keys(shard: ShardLinear, rows: Ints, cols: Ints, width: int) -> Ints:
    """Gives the row-major index in the whole weight of each entry of a shard's CSR."""
    pattern = shard.product.entries().pattern
    keys = rows[pattern.rows] * width + cols[pattern.cols]
    order = pattern.csr_order()
    return keys if order is None else keys[order]


def _compactly(places: Ints, device: torch.device) -> slice | Tensor:
    first = int(places[0]) if len(places) else 0
    if (np.diff(places) == 1).all():
        return slice(first, first + len(places))
    return on_device(places, device)


def _connect_copy(
    layout: Layout, rank_group: RankGroup | None, device: torch.device
) -> Communicator | None:
    """Connects the ranks of this copy of the mesh. Those without a shard join the first copy."""
    if rank_group is None or len(rank_group) == 1 or not groups_needed(layout, len(rank_group)):
        return None
    _, *others = (
        tuple(sorted((layout.pes + offset).tolist()))
        for offset in layout.copy_offsets(len(rank_group))
    )
    first = tuple(sorted(set(range(len(rank_group))).difference(*others)))
    copies = [pes for pes in (first, *others) if len(pes) > 1]
    connect(copies, device, rank_group)
    return next((Communicator(rank_group, pes) for pes in copies if rank_group.pe in pes), None)


def _gathered(ranks: Communicator, own: Ints, device: torch.device) -> Ints:
    """Joins the ranks' arrays, whose lengths may differ."""
    lengths = torch.zeros(ranks.size, dtype=torch.int64, device=device)
    lengths[ranks.index] = len(own)
    ranks.call(dist.all_reduce, lengths)
    every = lengths.new_zeros(int(lengths.sum()))
    every.split(lengths.tolist())[ranks.index].copy_(torch.from_numpy(own))
    ranks.call(dist.all_reduce, every)
    return every.cpu().numpy()
