"""The features of `x` or of `y` that one process holds."""

from collections.abc import Sequence

import torch
from torch import Tensor

from sonic.distributed.autograd import FeatureShards, needs_autograd_node
from sonic.distributed.collectives import Held, IndexOnDevices
from sonic.distributed.groups import RankGroup
from sonic.kernels.gemm.interface import without_autocast
from sonic.planner.ir.layout import Layout
from sonic.planner.ir.steps import Span
from sonic.planner.ir.usage import Data, TensorName


class Parts:
    """Says which features of `x` or of `y` this process holds, and moves between parts and whole.

    Where the tensor is sharded, a rank holds its shard's features. A single process holds all.
    """

    def __init__(self, layout: Layout, tensor: TensorName, rank_group: RankGroup | None) -> None:
        self.data = layout.io.of(tensor)
        self.is_sharded = self.data is Data.SHARDED and not layout.moves_tokens
        self.length = layout.all_features(tensor).length
        order = layout.col_order if tensor == "x" else layout.row_order
        self._order = None if order is None else IndexOnDevices(torch.tensor(order, device="cpu"))
        self._spans = dict(layout.owners(tensor)) if self.is_sharded else {}
        self._columns = [
            (pe, *span) for pe, span in sorted(self._spans.items(), key=lambda p: p[1])
        ]
        """The PE, the start and the stop of each part, in order of features."""
        self._own = Span(0, self.length)
        self._pe = 0
        self._among_ranks = None
        self._rank_group = rank_group
        self._widths = {self.length}
        if rank_group is not None and self.is_sharded:
            self._own = self.span(rank_group.pe)
            self._pe = rank_group.pe
            spans = [self.span(pe) for pe in range(len(rank_group))]
            self._among_ranks = FeatureShards(rank_group, spans)
            self._widths = {span.length for span in spans}
        self.width = self._own.length
        """The number of features that this process holds."""

    @property
    def is_reordered(self) -> bool:
        return self._order is not None

    @property
    def is_split(self) -> bool:
        """Tells whether other ranks have some of the features."""
        return self._among_ranks is not None

    def may_be_mistaken(self, size: int) -> bool:
        """Tells whether some ranks, but not all, have as many features as `size`."""
        return size in self._widths and len(self._widths) > 1

    def agreed(self, claims: Sequence[bool], device: torch.device) -> list[bool]:
        """Returns which claims hold on every rank. All must call it, and the host waits."""
        own = torch.tensor(claims, dtype=torch.uint8, device=device)
        return [all(row) for row in self.on_every_rank(own)]

    def on_every_rank(self, own: Tensor) -> list[list[float]]:
        """Lists what each rank has in each place of a short vector. All must call it."""
        ranks = self._rank_group
        assert ranks is not None
        each = FeatureShards.of_widths(ranks, [1] * len(ranks)).gather(own[:, None])
        with torch._C._DisableFuncTorch():
            return torch.func.debug_unwrap(each).tolist()

    def span(self, pe: int) -> Span:
        """Returns a PE's features of a sharded tensor. A PE without a shard has none."""
        return self._spans.get(pe, Span(0, 0))

    def indices(self, device: torch.device) -> Tensor:
        """Returns this process's features, in the caller's numbering."""
        if self._among_ranks is not None and self._order is not None:
            return self._order.on(device)[self._own.slice].clone()
        return torch.arange(*self._own, device=device)

    def split(self, local: Tensor) -> Held:
        """Gives each PE of this process its part of a sharded matrix."""
        if self._among_ranks is not None:
            return {self._pe: local}
        if self._order is not None:
            local = local[:, self._order.on(local.device)]
        return {pe: local.narrow(1, start, stop - start) for pe, start, stop in self._columns}

    def joined(self, held: Held, like: Tensor) -> Tensor:
        """Joins the parts that this process's PEs hold. `like` has the batch and the device."""
        if self._among_ranks is not None:
            return held[self._pe] if self._pe in held else like.new_empty(like.shape[0], 0)
        parts = [held[pe].to(like.device) for pe, _, _ in self._columns]
        return self._in_callers_order(torch.cat(parts, dim=1))

    def taken(self, whole: Tensor) -> Tensor:
        """Returns a copy of this process's part of a tensor that every rank has."""
        if self._among_ranks is None:
            return whole.clone()
        if self._order is None:
            return self._among_ranks.take(whole)
        order = self._order.on(whole.device)
        if needs_autograd_node(whole):
            return self._among_ranks.take(whole[..., order])
        return whole[..., order[self._own.slice]]

    def gathered(self, local: Tensor) -> Tensor:
        """Returns the whole tensor in the caller's order. Among ranks, all must call it."""
        if self._among_ranks is None:
            return local
        with without_autocast(local.device):
            return self._in_callers_order(self._among_ranks.gather(local))

    def _in_callers_order(self, whole: Tensor) -> Tensor:
        if self._order is None:
            return whole
        return torch.empty_like(whole).index_copy(-1, self._order.on(whole.device), whole)
