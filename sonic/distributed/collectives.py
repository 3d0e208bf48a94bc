"""Every collective that Sonic runs: among ranks, or among the shards of one process.

`torch.compile` can trace the all-reduce and the all-gather, at any batch.
"""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.functional import pad

from sonic.distributed.groups import Communicator, RankGroup
from sonic.distributed.methods import Methods, methods_named, methods_of, plain_below
from sonic.distributed.sums import FUNCTIONAL, all_reduce, awaited, multiply_for_sum, reduce_scatter
from sonic.distributed.symmetric.buffers import Place
from sonic.kernels.gemm.dispatch import Product
from sonic.kernels.gemm.interface import is_traced, needs_dispatch
from sonic.measure.ranks import on_one_buffer
from sonic.planner.ir.steps import CollectiveGroup, Op, Span

Held = dict[int, Tensor]
"""The tensor that each PE of this process holds, between one step and the next."""
Work = Callable[[int, Tensor], Tensor]
"""Gives the result of the shard on a PE, from its block of `x`."""
DeviceMap = Mapping[int, torch.device]
"""The device of each PE of this process."""


class GroupCollective:
    """Runs one collective in one group: as one of its ranks, or for all its PEs in one process.

    Its tensors are blocks of a matrix that has `batch` rows. All that does not depend on the batch
    is worked out once, in plain values, so that one compiled graph can serve many layers.
    """

    def __init__(self, op: Op, group: CollectiveGroup, rank_group: RankGroup | None) -> None:
        self.op = op
        self.group = group
        self.pes = group.pes
        self.sums = op.sums
        self.rank_group = rank_group
        self.communicator = None if rank_group is None else Communicator(rank_group, group.pes)
        self._in_process = _IN_PROCESS[op]
        self._gathers = op in (Op.GATHER, Op.ALL_GATHER)
        self.receivers = group.pes if op.reaches_all else group.pes[:1]
        if op is Op.SEND_RECV:
            self.receivers = group.pes[1:]

        first = min(span.start for span in group.features)
        self.width = max(span.stop for span in group.features) - first
        self.columns = [(span.start - first, span.stop - first) for span in group.features]
        """Where each member's features lie among those of the whole group."""
        order = sorted(range(len(group.pes)), key=lambda n: (group.batch_parts[n], self.columns[n]))
        parts = sorted(set(group.batch_parts))
        self._bands = [[n for n in order if group.batch_parts[n] == part] for part in parts]
        self._is_in_order = order == sorted(order)

    def run(self, held: Held, batch: int, like: Tensor, devices: DeviceMap) -> Held:
        """Returns what this process's members hold afterwards.

        `like` has the type that travels. Among ranks, an all-reduce rounds its total to that type.
        """
        if self.communicator is None:
            return self._in_process(self, held, batch, devices)
        pe = self.communicator.pe
        if self.group.slot(batch) and self.op is Op.ALL_REDUCE:
            result = all_reduce(self.communicator, held[pe], like.dtype)
        elif self.group.slot(batch):
            result = _AMONG_RANKS[self.op](self, self.communicator, held.get(pe, like), batch)
        else:
            shape = self.group.shape(self.communicator.index, batch)
            result = like.new_empty((batch, self.width) if self._gathers else shape)
        return {pe: result} if pe in self.receivers else {}

    def multiply(self, product: Product, x: Tensor, batch: int) -> Tensor:
        """Returns this rank's product, left in symmetric memory if the collective will use that."""
        ranks = self.communicator
        assert ranks is not None
        if self.op is Op.ALL_REDUCE:
            return multiply_for_sum(ranks, product, x)
        if self.op is Op.ALL_GATHER and len(self._bands) == 1:
            methods = methods_of(ranks.group)
            place = self.place(batch)
            buffers = methods.buffers_on(x.device)
            if buffers and methods.shot(self.op, x.dtype, place.size * x.dtype.itemsize):
                table = buffers.destinations(place, x.dtype)
                if product.push(x, table, math.gcd(place.left, place.cols)):
                    return buffers.pushed(place, product.out_features, x.dtype)
        return product(x)

    def place(self, batch: int) -> Place:
        """Returns where this rank's block lies in the matrix that `joined` gives."""
        assert self.communicator is not None
        own = self.communicator.index
        top = rows = 0
        for band in self._bands:
            top = rows if own in band else top
            rows += self.group.height(self.group.batch_parts[band[0]], batch)
        return Place(top, self.columns[own][0], rows, self.width)

    def all_gather_by_backend(self, mine: Tensor, batch: int) -> Tensor:
        """Gathers the members' blocks through NCCL or gloo, and never over symmetric memory."""
        ranks = self.communicator
        assert ranks is not None
        own = _to_slot(mine, self.group.slot(batch))
        if torch.compiler.is_compiling():
            slots = awaited(FUNCTIONAL.all_gather_into_tensor(own, ranks.size, ranks.name))
        else:
            slots = own.new_empty(ranks.size * own.shape[0])
            ranks.call(on_one_buffer(Op.ALL_GATHER), slots, own)
        return self.joined_slots(slots.view(ranks.size, own.shape[0]), batch)

    def joined(self, pieces: Sequence[Tensor]) -> Tensor:
        """Joins the members' blocks into the matrix that they tile."""
        bands = [
            pieces[band[0]] if len(band) == 1 else torch.cat([pieces[n] for n in band], dim=1)
            for band in self._bands
        ]
        return bands[0] if len(bands) == 1 else torch.cat(bands)

    def joined_slots(self, slots: Tensor, batch: int) -> Tensor:
        """Joins the members' blocks from a buffer of [member, slot], without a copy if it can."""
        lie_side_by_side = self._is_in_order and (len(self._bands[0]) == 1 or batch == 1)
        if lie_side_by_side and slots.numel() == batch * self.width:
            return slots.view(batch, self.width)
        members = range(len(self.pes))
        return self.joined([_from_slot(slots[n], self.group.shape(n, batch)) for n in members])

    def cut(self, total: Tensor) -> list[Tensor]:
        """Returns each member's features of a matrix that has those of the whole group."""
        return [total[:, start:stop] for start, stop in self.columns]


def _to_slot(piece: Tensor, slot: int) -> Tensor:
    """Flattens a block and pads it, since neither NCCL nor gloo moves pieces of unequal sizes."""
    flat = piece.detach().contiguous().view(-1)
    return flat if flat.shape[0] == slot else pad(flat, (0, slot - flat.shape[0]))


def _from_slot(slot: Tensor, shape: tuple[int, int]) -> Tensor:
    return slot[: shape[0] * shape[1]].view(shape)


# Among ranks. `mine` is this rank's tensor, or an empty one of the right type if it gives nothing.
# What a rank that is no receiver returns is ignored.


def _scatter(one: GroupCollective, ranks: Communicator, mine: Tensor, batch: int) -> Tensor:
    slot = mine.new_empty(one.group.slot(batch))
    pieces = None
    if ranks.index == 0:
        blocks = (mine[one.group.slices(member, batch)] for member in range(len(one.pes)))
        pieces = [_to_slot(block, len(slot)) for block in blocks]
    ranks.call_pairwise(dist.scatter, slot, pieces, ranks.root)
    return _from_slot(slot, one.group.shape(ranks.index, batch))


def _broadcast(one: GroupCollective, ranks: Communicator, mine: Tensor, batch: int) -> Tensor:
    shape = one.group.shape(ranks.index, batch)
    return broadcast(ranks, mine.new_empty(shape) if ranks.index else mine.detach().contiguous(), 0)


def _reduce(one: GroupCollective, ranks: Communicator, mine: Tensor, batch: int) -> Tensor:
    total = mine.detach().contiguous()
    ranks.call(dist.reduce, total, ranks.root)
    return total


def _reduce_scatter(one: GroupCollective, ranks: Communicator, mine: Tensor, batch: int) -> Tensor:
    terms = torch.cat([_to_slot(piece, one.group.slot(batch)) for piece in one.cut(mine)])
    return _from_slot(reduce_scatter(ranks, terms), one.group.shape(ranks.index, batch))


def _gather(one: GroupCollective, ranks: Communicator, mine: Tensor, batch: int) -> Tensor:
    own = _to_slot(mine, one.group.slot(batch))
    if ranks.index:
        ranks.call_pairwise(dist.gather, own, None, ranks.root)
        return own
    slots = own.new_empty(len(one.pes), len(own))
    ranks.call_pairwise(dist.gather, own, list(slots), ranks.root)
    return one.joined_slots(slots, batch)


def _all_gather(one: GroupCollective, ranks: Communicator, mine: Tensor, batch: int) -> Tensor:
    mine = mine.detach() if mine.requires_grad else mine
    if not needs_dispatch(mine):
        return _all_gather_directly(one, methods_of(ranks.group), mine, batch)
    if plain_below.get(ranks.name, math.inf):
        return one.all_gather_by_backend(mine, batch)
    group = one.group
    blocks = (
        [a for a, _ in one.columns],
        [b for _, b in one.columns],
        list(group.batch_parts),
        group.dp,
    )
    whole: Tensor = _all_gather_op(mine, ranks.name, *blocks, batch, one.place(batch).rows)
    return whole


def _all_gather_directly(
    one: GroupCollective, methods: Methods, mine: Tensor, batch: int
) -> Tensor:
    if buffers := methods.buffers_on(mine.device):
        place = one.place(batch)
        if methods.shot(Op.ALL_GATHER, mine.dtype, place.size * mine.dtype.itemsize):
            return buffers.all_gather(mine, place)
    return one.all_gather_by_backend(mine, batch)


def _all_to_all(one: GroupCollective, ranks: Communicator, mine: Tensor, batch: int) -> Tensor:
    """Swaps equal parts of one row, which is all that a compressed sum needs."""
    received = torch.empty_like(mine)
    ranks.call_pairwise(dist.all_to_all_single, received.view(-1), mine.view(-1))
    return received


_AMONG_RANKS: Mapping[Op, Callable[[GroupCollective, Communicator, Tensor, int], Tensor]] = {
    Op.SCATTER: _scatter,
    Op.BROADCAST: _broadcast,
    Op.SEND_RECV: _broadcast,
    Op.REDUCE: _reduce,
    Op.REDUCE_SCATTER: _reduce_scatter,
    Op.GATHER: _gather,
    Op.ALL_GATHER: _all_gather,
    Op.ALL_TO_ALL: _all_to_all,
}


def broadcast(ranks: Communicator, tensor: Tensor, source: int) -> Tensor:
    """Overwrites a contiguous tensor with that of the member at index `source`, and returns it."""
    ranks.call(dist.broadcast, tensor, ranks.rank_of(source))
    return tensor


def all_to_all_rows(
    ranks: Communicator, rows: Tensor, outgoing: list[int], incoming: list[int]
) -> Tensor:
    """Sends each member so many of the `rows` in turn, and returns the rows that all have sent."""
    received = rows.new_empty(sum(incoming), rows.shape[1])
    if rows.shape[1]:
        ranks.call_pairwise(dist.all_to_all_single, received, rows, incoming, outgoing)
    return received


def share_random_state(ranks: Communicator, device: torch.device) -> None:
    """Gives every member the first one's random state, on the host and on `device`."""
    on_gpu = [torch.cuda.default_generators[device.index]] if device.type == "cuda" else []
    for generator in (torch.default_generator, *on_gpu):
        generator.set_state(broadcast(ranks, generator.get_state().to(device), 0).cpu())


@torch.library.custom_op("sonic::all_gather", mutates_args=())
def _all_gather_op(
    block: Tensor,
    group: str,
    starts: list[int],
    stops: list[int],
    batch_parts: list[int],
    dp: int,
    batch: int,
    rows: int,
) -> Tensor:
    """Serves a tracer, which would miss a kernel's launch, and chooses the method as it runs."""
    methods = methods_named(group)
    one = _gather_among(methods.members, tuple(map(Span, starts, stops)), tuple(batch_parts), dp)
    return _all_gather_directly(one, methods, block, batch)


_all_gather_op.register_fake(
    lambda block, _, __, stops, *rest: block.new_empty(rest[-1], max(stops))
)


@functools.cache
def _gather_among(
    members: RankGroup, spans: tuple[Span, ...], batch_parts: tuple[int, ...], dp: int
) -> GroupCollective:
    group = CollectiveGroup(tuple(range(len(members))), spans, batch_parts, dp)
    return GroupCollective(Op.ALL_GATHER, group, members)


# In one process, where autograd can follow every operation.


def _scatter_locally(one: GroupCollective, held: Held, batch: int, devices: DeviceMap) -> Held:
    whole = held[one.pes[0]]
    return {pe: whole[one.group.slices(n, batch)].to(devices[pe]) for n, pe in enumerate(one.pes)}


def _broadcast_locally(one: GroupCollective, held: Held, batch: int, devices: DeviceMap) -> Held:
    return {pe: held[one.pes[0]].to(devices[pe]) for pe in one.receivers}


def _combined_at_root(one: GroupCollective, held: Held, devices: DeviceMap) -> Tensor:
    pieces = [held[pe].to(devices[one.pes[0]]) for pe in one.pes]
    return sum(pieces[1:], pieces[0]) if one.sums else one.joined(pieces)


def _combine_locally(one: GroupCollective, held: Held, batch: int, devices: DeviceMap) -> Held:
    result = _combined_at_root(one, held, devices)
    return {pe: result.to(devices[pe]) for pe in one.receivers}


def _reduce_scatter_locally(
    one: GroupCollective, held: Held, batch: int, devices: DeviceMap
) -> Held:
    parts = one.cut(_combined_at_root(one, held, devices))
    return {pe: part.to(devices[pe]) for pe, part in zip(one.pes, parts, strict=True)}


def _all_to_all_locally(one: GroupCollective, held: Held, batch: int, devices: DeviceMap) -> Held:
    sent = [one.cut(held[pe]) for pe in one.pes]
    return {
        pe: torch.cat([parts[member].to(devices[pe]) for parts in sent], dim=1)
        for member, pe in enumerate(one.pes)
    }


_IN_PROCESS: Mapping[Op, Callable[[GroupCollective, Held, int, DeviceMap], Held]] = {
    Op.SCATTER: _scatter_locally,
    Op.BROADCAST: _broadcast_locally,
    Op.SEND_RECV: _broadcast_locally,
    Op.REDUCE: _combine_locally,
    Op.ALL_REDUCE: _combine_locally,
    Op.REDUCE_SCATTER: _reduce_scatter_locally,
    Op.GATHER: _combine_locally,
    Op.ALL_GATHER: _combine_locally,
    Op.ALL_TO_ALL: _all_to_all_locally,
}


def as_rows(tensor: Tensor) -> Tensor:
    """Returns a tensor of [..., features] as a matrix."""
    if tensor.ndim == 2:
        return tensor
    return tensor.reshape(math.prod(tensor.shape[:-1]), tensor.shape[-1])


def reshaped(y: Tensor, shape: Sequence[int]) -> Tensor:
    """Reshapes a result that nothing else refers to, as `matmul` does: without making it a view.

    Autograd refuses to change a view in place if it was made in another grad mode.
    """
    result: Tensor = torch.ops.aten._unsafe_view.default(y.contiguous(), shape)
    return result


class IndexOnDevices:
    """Copies an index to each device once, so that later calls can be captured in a CUDA graph."""

    def __init__(self, index: Tensor) -> None:
        self._copies = {index.device: index}
        self._original = index

    def on(self, device: torch.device) -> Tensor:
        if device not in self._copies:
            if is_traced():
                # A tracer's copy may have no values, and must not be kept.
                return self._original.to(device)
            # A copy that `torch.func` had wrapped would outlive its transform.
            plainly = nullcontext if torch.compiler.is_compiling() else torch._C._DisableFuncTorch
            with torch.inference_mode(False), plainly():
                self._copies[device] = self._original.to(device)
        return self._copies[device]
