"""Carries out one group's collective in compressed form, among ranks or in a single process.

Every member decodes the same bytes, those of its own piece too, so all end with the same bits.
"""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from sonic.codec import paths
from sonic.codec.scheme import INDEX_DTYPES, Scheme
from sonic.codec.tiling import Bins, tiling_of
from sonic.codec.transforms import Transform
from sonic.kernels.kernel import accumulator
from sonic.planner.steps import Block, Collective, Group, Op, Span
from sonic.planner.wire import carriers
from sonic.runtime.transport import Held, assemble, split_features

Send = Callable[[Op, Group, Held], Held]
"""Runs a collective on tensors of bytes."""


def exchange_compressed(
    send: Send, step: Collective, group: Group, held: Held, dtype: torch.dtype
) -> Held:
    """What this process holds afterwards, in `dtype`."""
    op, wire = step.op, _Wire(step, group, dtype)
    first, *others = carriers(op)
    messages = {pe: wire.encode(tensor) for pe, tensor in held.items()}
    messages = send(first, wire.in_bytes, messages)
    if op.sums:
        messages = {pe: wire.add(terms) for pe, terms in messages.items()}
    for other in others:
        messages = send(other, wire.in_bytes, messages)
    # Popped, so that a message is freed before its values are joined.
    return {pe: wire.shaped(wire.decode(messages.pop(pe)), pe) for pe in list(messages)}


class _Wire:
    """A message is the indices of a fixed number of blocks, and then their scales."""

    def __init__(self, step: Collective, group: Group, dtype: torch.dtype) -> None:
        format = step.format
        assert format is not None
        self._op, self._group, self._dtype, self._block = step.op, group, dtype, format.block
        index_dtype = INDEX_DTYPES[f"int{format.bits}"]
        self._scheme = Scheme((format.block,), index_dtype, Transform(format.transform))
        self._blocks = step.message_blocks(group)
        self._nbytes = self._scheme.nbytes(self._blocks, accumulator(dtype))
        places = range(0, len(group.pes) * self._nbytes, self._nbytes)
        spans = (Span(start, start + self._nbytes) for start in places)
        self.in_bytes = Group(group.pes, tuple(Block(Span(0, 1), span) for span in spans))

    def encode(self, tensor: Tensor) -> Tensor:
        """A message for each member if it scatters or sums, and otherwise one."""
        op, group, pieces = self._op, self._group, [tensor.detach()]
        if op is Op.SCATTER:
            pieces = [pieces[0][block.slices] for block in group.blocks]
        elif op is Op.REDUCE_SCATTER:
            pieces = list(split_features(pieces[0], group))
        count = len(group.pes) if op.sums or op is Op.SCATTER else 1
        values = self._padded(pieces, count * self._blocks * self._block)
        tiling = tiling_of(values.shape, self._scheme.block_shape)
        return self._packed(paths.encode(self._scheme, tiling, values)[0])

    def add(self, messages: Tensor) -> Tensor:
        """In the members' order, whoever adds them."""
        indices, scales = self._unpacked(messages)
        first, others = Bins(indices[0], scales[0]), Bins(indices[1:], scales[1:])
        return self._packed(paths.add(self._scheme, first, others))

    def decode(self, messages: Tensor) -> Tensor:
        indices, scales = self._unpacked(messages)
        bins = Bins(indices.flatten(0, 1), scales.flatten())
        tiling = tiling_of((indices.numel(),), self._scheme.block_shape)
        # A transform's error must not overflow the type, but a sum that is too large for it must.
        is_held = self._scheme.has_matrix and not self._op.sums
        limit = torch.finfo(self._dtype).max if is_held else math.inf
        return paths.decode(self._scheme, tiling, bins, self._dtype, limit)

    def shaped(self, values: Tensor, pe: int) -> Tensor:
        """Without the padding."""
        blocks, member = self._group.blocks, self._group.pes.index(pe)
        if self._op not in (Op.GATHER, Op.ALL_GATHER):
            return self._within(values, blocks[member].shape).contiguous()
        slots = zip(values.view(len(blocks), -1), blocks, strict=True)
        return assemble(blocks, [self._within(slot, block.shape) for slot, block in slots])

    def _padded(self, pieces: Sequence[Tensor], length: int) -> Tensor:
        """The pieces in equal slots, each of their rows starting a block."""
        is_tight = all(piece.shape[1] % self._block == 0 for piece in pieces)
        is_tight = is_tight and all(piece.numel() * len(pieces) == length for piece in pieces)
        if is_tight and len(pieces) == 1:
            return pieces[0].flatten()
        if is_tight and len({piece.shape for piece in pieces}) == 1:
            return torch.stack(list(pieces)).flatten()
        values = pieces[0].new_zeros(length)
        for slot, piece in zip(values.view(len(pieces), -1), pieces, strict=True):
            self._within(slot, (piece.shape[0], piece.shape[1])).copy_(piece)
        return values

    def _within(self, slot: Tensor, shape: tuple[int, int]) -> Tensor:
        rows, stride = shape[0], shape[1] + -shape[1] % self._block
        return slot[: rows * stride].view(rows, stride)[:, : shape[1]]

    def _packed(self, bins: Bins) -> Tensor:
        count = len(bins.scales) // self._blocks
        return torch.cat([each.view(count, -1).view(torch.uint8) for each in bins], 1).view(1, -1)

    def _unpacked(self, messages: Tensor) -> Bins:
        """With a leading axis for the message."""
        scale_dtype, rows = accumulator(self._dtype), messages.view(-1, self._nbytes)
        cut = self._nbytes - self._blocks * scale_dtype.itemsize
        indices = rows[:, :cut].view(self._scheme.index_dtype).unflatten(1, (self._blocks, -1))
        return Bins(indices, rows[:, cut:].view(scale_dtype))
