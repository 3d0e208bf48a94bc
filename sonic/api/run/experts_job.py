"""The job of a stack of experts: a layer from `sonic.build`, on tokens routed at random."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import cycle
from pathlib import Path

import torch
from torch import Tensor

from sonic.api.build import build
from sonic.api.run.check import (
    SquaredNorms,
    product_norms,
    random_x,
    relative_to_exact,
    rows_to_check,
)
from sonic.api.run.job import CheckedLayers
from sonic.api.run.matrix_job import MatrixJob, ready_to_time
from sonic.core.cost.routing import chances
from sonic.io.matrix_file import MatrixFile, open_matrix
from sonic.kernels.gemm.interface import torch_dtype
from sonic.kernels.mosaic.mosaic import Mosaic
from sonic.kernels.mosaic.stacked import Stacked
from sonic.nn.devices import DeviceLike
from sonic.nn.layers import Layer
from sonic.nn.weights import rows_of, unpacked_expert
from sonic.planner.ir.operators import ExpertsOperator
from sonic.planner.ir.plan import Plan
from sonic.planner.ir.steps import Span

_PACKED = "experts.safetensors"
_MOST_ROUTINGS = 16


@dataclass(frozen=True)
class ExpertsJob:
    """The plan of a stack of experts, with what it is built from."""

    plan: Plan
    weights: Stacked
    bias: Tensor | None = None
    kernel: str | None = None

    @property
    def pe_count(self) -> int:
        return self.plan.layout.reach

    def build_and_check(self, device: DeviceLike | None) -> CheckedLayers:
        layer = build(self.plan, self.weights, self.bias, device=device, kernel=self.kernel)
        copies = ready_to_time(layer)
        operator = self.plan.layout.operator
        assert isinstance(operator, ExpertsOperator)
        error = 0.0
        calls = {}
        for batch, _ in self.plan.batch.shares:
            x, experts = routed_operands(operator, rows_to_check(batch), layer.device)
            error = max(error, relative_to_exact(self._norms(layer, x, experts, batch)))
            # A narrow batch has several routings, or it would find its few experts in L2.
            routings = [layer.scatter(one) for one in experts.split(batch)[:_MOST_ROUTINGS]]
            turns = zip(range(max(len(copies), len(routings))), cycle(copies), cycle(routings))
            own = layer.scatter(x[:batch])
            calls[batch] = [partial(one, own, routing) for _, one, routing in turns]
        return CheckedLayers({None: error}, calls, layer.kernel, layer.device, layer.emulated)

    def write(self, folder: Path) -> None:
        """Names the weights' file if they are all of one tensor in it, and otherwise packs them."""
        first = self.weights[0]
        whole = isinstance(first, MatrixFile) and open_matrix(f"{first.path}:{first.name}")
        is_filed = isinstance(whole, Stacked) and whole.matrices == self.weights.matrices
        MatrixJob(self.plan, first if is_filed else None, self.bias, self.kernel).write(folder)
        if not is_filed:
            rows = Span(0, self.weights.shape[1])
            self.weights.mapped(partial(rows_of, rows=rows)).save(folder / _PACKED)

    @classmethod
    def read(cls, folder: Path) -> "ExpertsJob":
        job = MatrixJob.read(folder)
        weights = job.weight or Mosaic.load(folder / _PACKED)
        assert isinstance(weights, Stacked)
        return cls(job.plan, weights, job.bias, job.kernel)

    def _norms(
        self, layer: Layer, x: Tensor, experts: Tensor, batch: int
    ) -> Iterator[SquaredNorms]:
        pieces = zip(x.split(batch), experts.split(batch), strict=True)
        results = [layer(layer.scatter(rows), layer.scatter(own)) for rows, own in pieces]
        if results[0] is None:
            return
        y = torch.cat([layer.gather(result) for result in results])
        for expert in experts.unique().tolist():
            tokens, choices = (experts == expert).nonzero().T
            bias = None if self.bias is None else self.bias[expert]
            matrix = unpacked_expert(self.weights[expert])
            yield from product_norms(y[tokens, choices], x[tokens], matrix, bias)


def routed_operands(
    operator: ExpertsOperator, tokens: int, device: torch.device
) -> tuple[Tensor, Tensor]:
    """Draws `x` and each token's experts, as popular as the plan has them, alike on every rank."""
    sizes = operator.experts
    popularity = torch.tensor(chances(operator.routing, sizes.count, sizes.top_k), device="cpu")
    generator = torch.Generator().manual_seed(tokens)
    experts = popularity.expand(tokens, -1).multinomial(sizes.top_k, generator=generator)
    x = random_x((tokens, sizes.hidden), seed=tokens)
    return x.to(device, torch_dtype(operator.dtype)), experts.to(device)
