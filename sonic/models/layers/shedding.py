"""Takes the rows and columns that cannot matter out of a weight, and puts them back."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from sonic.core.census import TileCensus
from sonic.kernels.inspector import take_census
from sonic.models.findings import Findings
from sonic.planner.models.workload import Reduction

_ALIGNMENT = 16
"""Tensor cores want rows of `x` and `y` that fill whole 32-byte sectors."""
_LEAST_SHED = 0.05


@dataclass(frozen=True, eq=False)
class Shed:
    """On the host."""

    shape: tuple[int, int]
    dead_inputs: Tensor
    """Marks the columns that were zeroed or dropped because their inputs are always zero."""
    lost: Tensor
    """The values of those columns."""
    rows: Tensor | None = None
    """Those that are kept, if not all."""
    cols: Tensor | None = None

    def restored(self, kept: Tensor) -> Tensor:
        rows = torch.arange(self.shape[0]) if self.rows is None else self.rows
        cols = torch.arange(self.shape[1]) if self.cols is None else self.cols
        whole = kept.new_zeros(self.shape)
        whole[rows[:, None], cols] = kept
        whole[:, self.dead_inputs] = self.lost.to(kept.dtype)
        return whole


def reduced(
    weight: Tensor, findings: Findings, dead_inputs: Tensor, reduction: Reduction
) -> tuple[Tensor, Shed]:
    dead, rows, cols = dead_inputs.to(weight.device), None, None
    kept = weight.masked_fill(dead, 0)
    if reduction is Reduction.COMPACT:
        rows, cols = _live(findings.zero_rows), _live(findings.zero_cols | dead_inputs)
        for axis, live in enumerate((rows, cols)):
            kept = kept if live is None else kept.index_select(axis, live.to(kept.device))
    return kept, Shed(findings.census.shape, dead_inputs, weight[:, dead].cpu(), rows, cols)


def worthwhile(findings: Findings, dead_inputs: Tensor) -> Iterator[Reduction]:
    if (dead_inputs & ~findings.zero_cols).any():
        yield Reduction.MASKED
    if any(
        _live(dead) is not None for dead in (findings.zero_rows, findings.zero_cols | dead_inputs)
    ):
        yield Reduction.COMPACT


def census_after(
    weight: Tensor, findings: Findings, dead_inputs: Tensor, reduction: Reduction
) -> TileCensus:
    return take_census(reduced(weight, findings, dead_inputs, reduction)[0])


def _live(dead: Tensor) -> Tensor | None:
    """With enough dead ones to keep the length aligned. None if too few would go."""
    count = max(-(-int((~dead).sum()) // _ALIGNMENT), 1) * _ALIGNMENT
    if count > (1 - _LEAST_SHED) * len(dead):
        return None
    return dead.byte().argsort(stable=True)[:count].sort().values
