"""Sends each rank's tokens to the ranks that have their experts, and brings the results back."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from sonic.core.errors import SonicError
from sonic.distributed.collectives import IndexOnDevices, all_to_all_rows
from sonic.distributed.groups import Communicator, RankGroup
from sonic.planner.ir.layout import Layout
from sonic.planner.ir.lowering import lower_backward
from sonic.planner.ir.operators import ExpertsOperator
from sonic.planner.ir.steps import Span
from sonic.planner.ir.usage import Data

RoutedWork = Callable[[Tensor, Tensor], Tensor]
"""Gives a shard's results, from rows of its `x` and its own number for the expert of each."""


class TokenRoute(NamedTuple):
    """Says where the slots of one call go, as one rank sees it. A slot is a token's one expert."""

    slots: Tensor
    """This rank's slots in the order of their experts' columns, less any out of range."""
    outgoing: list[Span]
    """The range of `slots` that each shard gets."""
    incoming: list[int]
    """The number of slots that each rank sends to this one's shard."""
    experts: Tensor
    """The shard's own number for the expert of each slot that arrives."""


class TokenExecutor:
    """Takes the steps of a layout that moves tokens: dispatch, the shard's work, and combine.

    It stands for a rank that has a shard. Just the routed rows travel, so their counts go first.
    """

    def __init__(self, layout: Layout, rank_group: RankGroup) -> None:
        operator = layout.operator
        assert isinstance(operator, ExpertsOperator)
        self._ranks = Communicator(rank_group, layout.moves[0].members[0])
        self._sources = len(layout.shards) if layout.io.x is Data.SHARDED else 1
        self._cols = [shard.cols for shard in layout.shards]
        self._splits_width = layout.mesh.tp_rows > 1
        count = operator.experts.count
        # Numbers out of range sort last, and go nowhere.
        columns = torch.tensor(
            [*operator.experts_in(Span(0, count)), count], device="cpu"
        ).argsort()
        self._columns = IndexOnDevices(columns)
        self._features = {
            is_backward: [
                [one.operator.features(shard, tensor) for shard in one.shards]
                for tensor in ("x", "y")
            ]
            for is_backward, one in ((False, layout), (True, lower_backward(layout)))
        }

    def route(self, experts: Tensor) -> TokenRoute:
        """Tells each shard how many slots each of its experts will get. All ranks must call it."""
        device = experts.device
        if experts.is_cuda and torch.cuda.is_current_stream_capturing():
            raise SonicError(
                "a CUDA graph cannot capture experts whose tokens travel, since the host reads "
                'the sizes of their messages. Plan with data="all", or call outside the graph.'
            )
        table = self._columns.on(device)
        columns = table[experts.flatten().clamp(-1, len(table) - 1)]
        counts = torch.zeros_like(table).index_add_(0, columns, torch.ones_like(columns))
        own = self._cols[self._ranks.index].length
        is_source = self._ranks.index < self._sources
        sent = [counts[span.slice if is_source else slice(0)] for span in self._cols]
        lengths = [own * (member < self._sources) for member in range(len(sent))]
        got = self._exchanged(torch.cat(sent), list(map(len, sent)), lengths)
        arriving = got.view(self._sources, own)

        sizes = torch.cat([counts.cumsum(0), arriving.sum(1)]).tolist()
        starts = [0, *sizes[: len(table)]]
        incoming = sizes[len(table) :] + [0] * (len(sent) - self._sources)
        numbers = torch.arange(own, device=device).repeat(self._sources)
        return TokenRoute(
            slots=columns.argsort(stable=True)[: starts[-2]],
            outgoing=[Span(starts[start], starts[stop]) for start, stop in self._cols],
            incoming=incoming,
            experts=numbers.repeat_interleave(arriving.flatten(), output_size=sum(incoming)),
        )

    def run(
        self,
        x: Tensor,
        slots: int,
        route: TokenRoute,
        work: RoutedWork,
        *,
        is_backward: bool = False,
    ) -> Tensor:
        """Returns a row for each of this rank's `slots`. Each row of `x` serves as many of them."""
        reads, writes = (
            list(zip(route.outgoing, spans, strict=True)) for spans in self._features[is_backward]
        )
        own = self._ranks.index
        rows = x[route.slots // max(slots // max(len(x), 1), 1)]
        if self._splits_width:
            rows = torch.cat([rows[run.slice, cols.slice].flatten() for run, cols in reads])
        width = reads[own][1].length
        arrived = self._exchanged(rows, _sizes(reads), [n * width for n in route.incoming])
        results = work(arrived.view(-1, width), route.experts)

        sent = [n * results.shape[1] for n in route.incoming]
        total = self._exchanged(results, sent, _sizes(writes))
        shape = len(route.slots), max(cols.stop for _, cols in writes)
        if self._splits_width:
            pieces = total.split(_sizes(writes))
            total = total.new_zeros(shape)
            for (run, cols), piece in zip(writes, pieces, strict=True):
                total[run.slice, cols.slice] += piece.view(run.length, cols.length)
        return total.new_zeros(slots, shape[1]).index_copy_(0, route.slots, total.view(shape))

    def _exchanged(self, values: Tensor, outgoing: list[int], incoming: list[int]) -> Tensor:
        """Sends each member so many of the values in turn, and returns those that all have sent."""
        return all_to_all_rows(self._ranks, values.reshape(-1, 1), outgoing, incoming).view(-1)


def _sizes(blocks: list[tuple[Span, Span]]) -> list[int]:
    return [rows.length * cols.length for rows, cols in blocks]
