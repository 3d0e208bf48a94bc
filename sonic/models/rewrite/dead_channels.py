"""Takes the rows and columns that cannot matter out of a weight, and puts them back."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from sonic.core.alignment import SECTOR
from sonic.models.weight_stats import WeightStats
from sonic.planner.ir.node import Reduction

_LEAST_ELIMINATED = 0.05
"""The least share of a side that must be dead for compacting it to be tried."""


@dataclass(frozen=True, eq=False)
class DeadChannels:
    """Records which rows and columns were taken out of a weight. Its tensors are on the host."""

    shape: tuple[int, int]
    dead_inputs: Tensor
    """Marks the columns that were zeroed or dropped because a trace found their inputs zero."""
    lost: Tensor
    """The values of those columns."""
    rows: Tensor | None = None
    """The rows that are kept, if not all are."""
    cols: Tensor | None = None

    def restored(self, kept: Tensor) -> Tensor:
        rows = torch.arange(self.shape[0], device="cpu") if self.rows is None else self.rows
        cols = torch.arange(self.shape[1], device="cpu") if self.cols is None else self.cols
        whole = kept.new_zeros(self.shape)
        whole[rows[:, None], cols] = kept
        whole[:, self.dead_inputs] = self.lost.to(kept.dtype)
        return whole

    def kept(self, whole: Tensor) -> Tensor:
        """Returns the rows and columns that stay, with zeros for dead inputs."""
        kept = whole.masked_fill(self.dead_inputs.to(whole.device), 0)
        for axis, live in enumerate((self.rows, self.cols)):
            kept = kept if live is None else kept.index_select(axis, live.to(kept.device))
        return kept

    def kept_bias(self, bias: Tensor | None) -> Tensor | None:
        return bias if bias is None or self.rows is None else bias[self.rows.to(bias.device)]

    def for_values(self, whole: Tensor) -> "DeadChannels | None":
        """Returns the record for another weight, if that loses nothing and needs no new check."""
        dead = replace(self, lost=whole[:, self.dead_inputs])
        is_exact = dead.restored(dead.kept(whole)).equal(whole)
        return dead if is_exact and (self.lost.any() or not dead.lost.any()) else None


def reduced(
    weight: Tensor, stats: WeightStats, dead_inputs: Tensor, reduction: Reduction
) -> tuple[Tensor, DeadChannels]:
    """Returns a weight without its dead channels, and the record by which it is restored."""
    rows = cols = None
    if reduction is Reduction.COMPACT:
        rows, cols = _live(stats.zero_rows), _live(stats.zero_cols | dead_inputs)
    lost = weight[:, dead_inputs.to(weight.device)].cpu()
    dead = DeadChannels(stats.census.shape, dead_inputs, lost, rows, cols)
    return dead.kept(weight), dead


def worthwhile(stats: WeightStats, dead_inputs: Tensor) -> Iterator[Reduction]:
    """Yields the reductions that would change a weight."""
    if (dead_inputs & ~stats.zero_cols).any():
        yield Reduction.MASKED
    if any(_live(dead) is not None for dead in (stats.zero_rows, stats.zero_cols | dead_inputs)):
        yield Reduction.COMPACT


def _live(dead: Tensor) -> Tensor | None:
    """Returns the live indices, and dead ones to fill whole sectors, unless too few would go."""
    count = max(-(-int((~dead).sum()) // SECTOR), 1) * SECTOR
    if count > (1 - _LEAST_ELIMINATED) * len(dead):
        return None
    return dead.byte().argsort(stable=True)[:count].sort().values
