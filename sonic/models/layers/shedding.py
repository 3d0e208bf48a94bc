"""Takes the rows and columns that cannot matter out of a weight, and puts them back."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from sonic.core.alignment import SECTOR
from sonic.core.errors import warn
from sonic.models.findings import Findings
from sonic.planner.models.workload import Reduction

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


class Dormant:
    """Keeps a layer exact if its dead inputs come alive: on a path that the example did not take,
    under a new hook, or with new weights in another layer.
    """

    def __init__(self, name: str, shed: Shed) -> None:
        self._name, self._is_revived = name, False
        self._cols, self._lost = shed.dead_inputs.nonzero()[:, 0], shed.lost

    def add_if_revived(self, y: Tensor, x: Tensor) -> None:
        """A CUDA graph cannot look at values, so it goes by what the calls before it saw."""
        may_look = not (
            self._is_revived or (x.is_cuda and torch.cuda.is_current_stream_capturing())
        )
        if may_look and self._inputs(x).any():
            self._is_revived = True
            warn(
                f"Inputs of {self._name} that were dead for example_inputs are not zero in this "
                "call. From now on it multiplies them too, which is slower."
            )
        if self._is_revived:
            y.add_(self.product(x, y.dtype))

    def product(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        self._lost = _moved(self._lost, x.device)
        return (self._inputs(x).to(dtype) @ self._lost.to(dtype).T).to(dtype)

    def _inputs(self, x: Tensor) -> Tensor:
        self._cols = _moved(self._cols, x.device)
        return x.index_select(-1, self._cols)


def _moved(tensor: Tensor, device: torch.device) -> Tensor:
    """Autograd could not save a copy that was made in inference mode."""
    if tensor.device == device or torch.compiler.is_compiling():
        return tensor.to(device)
    with torch.inference_mode(False):
        return tensor.to(device)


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


def _live(dead: Tensor) -> Tensor | None:
    """With enough dead ones to fill whole sectors. None if too few would go."""
    count = max(-(-int((~dead).sum()) // SECTOR), 1) * SECTOR
    if count > (1 - _LEAST_SHED) * len(dead):
        return None
    return dead.byte().argsort(stable=True)[:count].sort().values
