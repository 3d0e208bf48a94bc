"""A model's layer of experts for `sonic run`, with a checkpoint's weights or drawn ones."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import silu

from sonic.api.run.check import relative_to_exact, rows_to_check, squared_norms
from sonic.api.run.experts_job import routed_operands
from sonic.api.run.matrix_job import random_weight
from sonic.core.experts import Swiglu
from sonic.distributed.groups import RankGroup
from sonic.io.casts import in_dtype
from sonic.io.stack import LazyStack
from sonic.kernels.gemm.interface import torch_dtype
from sonic.kernels.mosaic.quantize import quantize_as
from sonic.kernels.mosaic.quantized import QuantizedTensor
from sonic.kernels.mosaic.stacked import dense_matrix
from sonic.measure.timer import Call
from sonic.nn.devices import Devices
from sonic.nn.experts_block import ExpertsBlock, ExpertWeights
from sonic.planner.ir.layout import Layout
from sonic.planner.ir.operators import ExpertsOperator
from sonic.planner.ir.steps import Span


class CheckedBlock:
    """Builds the block of a layout. An expert is read again to check it, and so is never kept."""

    def __init__(
        self,
        layout: Layout,
        stacks: tuple[LazyStack, LazyStack] | None,
        rank_group: RankGroup | None,
        devices: Devices,
    ) -> None:
        """`stacks` has a checkpoint's two products. Without it, they are drawn in the pattern."""
        assert isinstance(layout.operator, ExpertsOperator)
        self._stacks = stacks
        self._operator = layout.operator
        self._home = devices.home
        self._on_gpu = devices.home.type == "cuda" and rank_group is None
        swiglu = Swiglu() if self._operator.experts.is_gated else None
        self.block = ExpertsBlock(
            layout, rank_group, devices, self._read, self._activation, swiglu=swiglu
        )

    def checked_call(self, batch: int) -> tuple[float, Call]:
        """Returns its relative error against float64 at this batch, and a call to time."""
        x, experts = routed_operands(self._operator, rows_to_check(batch), self._home)
        scores = x.new_full(experts.shape, 1 / experts.shape[1])
        calls = [partial(self.block, *one) for one in _split(batch, x, experts, scores)]
        got = torch.cat([call() for call in calls])
        exact = torch.zeros_like(got, dtype=torch.float64)
        for expert in experts.unique().tolist():
            tokens, choices = (experts == expert).nonzero().T
            first, second = (dense_matrix(one).to(exact) for one in self._matrices(expert))
            y = self._activation(x[tokens].double() @ first.T) @ second.T
            exact[tokens] += y * scores[tokens, choices, None]
        norms = squared_norms(got, exact, terms=self._operator.experts.width)
        return relative_to_exact([norms]), calls[0]

    def _matrices(self, expert: int) -> Iterator[Tensor | QuantizedTensor]:
        """Yields an expert's two matrices. Those not quantised as the plan says are made so."""
        operator = self._operator
        narrow = operator.narrow
        dtype = torch_dtype(operator.dtype)
        for product, shape in enumerate(operator.experts.shapes(operator.experts.width)):
            if self._stacks is None:
                pattern = str(operator.sparsity)
                seed = 2 * expert + product
                plain = random_weight(
                    shape, operator.dtype, pattern, on_gpu=self._on_gpu, seed=seed
                )
            elif narrow and self._stacks[product].narrow == narrow:
                yield self._stacks[product].quantized(expert, dtype)
                continue
            else:
                stored = self._stacks[product].plain(expert, dtype)
                plain = in_dtype(stored, dtype, f"expert {expert}")
            yield quantize_as(plain, narrow) if narrow else plain

    def _read(self, expert: int, width: Span) -> ExpertWeights:
        first, second = self._matrices(expert)
        starts = range(0, first.shape[0], self._operator.experts.width)
        rows = [start + row for start in starts for row in range(*width)]
        return ExpertWeights(first[rows], second[:, width.slice])

    def _activation(self, hidden: Tensor) -> Tensor:
        if not self._operator.experts.is_gated:
            return silu(hidden)
        gate, up = hidden.chunk(2, dim=-1)
        return silu(gate) * up


def _split(batch: int, *tensors: Tensor) -> list[tuple[Tensor, ...]]:
    return list(zip(*(tensor.split(batch) for tensor in tensors), strict=True))
