"""The `graphs` group: training steps beside torch.sparse and PyTorch Geometric, and updates.

`python -m sonic.bench.mosaic.graphs [EDGES]` runs it alone, on the CPU if there is no GPU.
"""

import importlib.util
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, leaky_relu

from sonic.api.build import build
from sonic.api.plan import plan
from sonic.api.run.check import relative_error
from sonic.bench.harness import default_device
from sonic.bench.mosaic.comparison import Comparison
from sonic.bench.weights import TileMix, make_weight, mesh, power_law
from sonic.core.dtypes import DType
from sonic.core.errors import warn
from sonic.kernels.mosaic.entries import csr, quietly
from sonic.measure.timer import time_calls, time_cold
from sonic.nn.layers import Layer

_EDGES = 10_000_000
_DEGREE = 25
_FEATURES = 64
_CLASSES = 32
_ROUNDS = 5
_GRADIENT_TOLERANCE = 1e-3
"""A step's gradients are held against torch.sparse's, whose long fp32 sums have errors too."""
_KEPT = "torch.sparse with a kept transpose"

Aggregate = Callable[..., Tensor]
"""This multiplies [nodes, features] by the graph, with any `values` in place of its own."""


def measure_graphs(device: torch.device, quick: bool, edges: int = _EDGES) -> Iterator[Comparison]:
    """Times a step of each network in fp32 on a power-law graph, and then `update_values`."""
    has_pyg = importlib.util.find_spec("torch_geometric") is not None
    if not has_pyg:
        warn("Skipping PyTorch Geometric, which is not installed. Run pip install torch-geometric.")
    graph = _GraphData.of(power_law(edges // _DEGREE, device, edges))
    layer = _built(graph.matrix, _FEATURES)
    for name, step in _STEPS.items():
        calls: dict[str, Callable[[], tuple[Tensor, ...]]] = {
            "sonic": partial(step, graph, cast(Aggregate, layer.matmul)),
            "torch.sparse": partial(step, graph, graph.by_torch),
        }
        if name == "GCN":
            calls[_KEPT] = partial(step, graph, partial(_WithTranspose.apply, *graph.both_ways()))
        if has_pyg:
            calls["PyTorch Geometric"] = _by_pyg(name, graph)
        found, expected = calls["sonic"](), calls["torch.sparse"]()
        errors = [(a - b).norm() / b.norm() for a, b in zip(found, expected, strict=True)]
        # Python's `max` would pass over a NaN that does not come first.
        error = float(torch.stack(errors).max())
        times = time_calls({n: [c] for n, c in calls.items()}, device, rounds=_ROUNDS, graphs=False)
        own = times.pop("sonic")
        case = f"{len(graph.rows):,} edges, {_FEATURES} features"
        for peer, time in times.items():
            check = f"graphs, {name}, over {peer}"
            goal = None if peer == _KEPT else 2.0
            yield Comparison(check, case, layer.kernel, own, time, error, _GRADIENT_TOLERANCE, goal)

    tiled = partial(make_weight, (max(edges // 2500, 1), 4096), dtype=torch.float16, device=device)
    yield _update("graph, with a transposed copy", layer, graph.matrix)
    weights: dict[str, Callable[[], Tensor]] = {
        "mesh": lambda: mesh(round((edges / 7) ** (1 / 3)), device).double(),
        "2:4": partial(tiled, TileMix()),
        "80% zeros": partial(tiled, TileMix(0, zeros=0.8)),
    }
    for name, make in weights.items():
        weight = make()
        yield _update(name, _built(weight, 16), weight)


@dataclass(frozen=True, eq=False)
class _GraphData:
    """Holds a graph, its nodes' data, and the parameters of both networks."""

    matrix: Tensor
    by_rows: Tensor
    rows: Tensor
    cols: Tensor
    x: Tensor
    labels: Tensor
    first: Tensor
    second: Tensor
    scorer: Tensor

    @classmethod
    def of(cls, pattern: Tensor) -> "_GraphData":
        """Gives each node the mean of its neighbours."""
        nodes, device = len(pattern), pattern.device
        rows, cols = pattern.indices()
        pattern.values().copy_(1 / rows.bincount(minlength=nodes)[rows])
        generator = torch.Generator(device).manual_seed(0)
        normal = partial(torch.randn, generator=generator, device=device)
        labels = torch.randint(_CLASSES, (nodes,), generator=generator, device=device)
        first, second, scorer = (
            (normal(_FEATURES, width) / 8).requires_grad_() for width in (_FEATURES, _CLASSES, 2)
        )
        with quietly():
            by_rows = pattern.to_sparse_csr()
        x = normal(nodes, _FEATURES)
        return cls(pattern, by_rows, rows, cols, x, labels, first, second, scorer)

    def both_ways(self) -> tuple[Tensor, Tensor]:
        return self.by_rows, self.by_rows.t().to_sparse_csr()

    def by_torch(self, h: Tensor, values: Tensor | None = None) -> Tensor:
        if values is None:
            return self.by_rows @ h
        if h.ndim == 1:
            # The only vector is one of ones.
            return torch.zeros_like(h).index_add(0, self.rows, values)
        return _WithValueGradient.apply(self.by_rows, values, h)  # type: ignore[no-any-return]


class _WithTranspose(torch.autograd.Function):
    """Keeps the CSR of the transpose, which autograd would make in each backward pass."""

    @staticmethod
    def forward(ctx: Any, matrix: Tensor, transpose: Tensor, h: Tensor) -> Tensor:
        ctx.transpose = transpose
        return matrix @ h

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, None, Tensor]:
        return None, None, ctx.transpose @ gradient


class _WithValueGradient(torch.autograd.Function):
    """Joins torch's SpMM to its SDDMM, as autograd would go through a dense matrix."""

    @staticmethod
    def forward(ctx: Any, like: Tensor, values: Tensor, h: Tensor) -> Tensor:
        matrix = csr(like.crow_indices(), like.col_indices(), values, (len(like), len(h)))
        ctx.save_for_backward(matrix, h)
        return matrix @ h

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, Tensor, Tensor]:
        matrix, h = ctx.saved_tensors
        sampled = torch.sparse.sampled_addmm(matrix, gradient, h.T, beta=0)
        return None, sampled.values(), matrix.t() @ gradient


def _gcn(graph: _GraphData, aggregate: Aggregate) -> tuple[Tensor, ...]:
    """Takes the forward and the backward pass of two graph convolutions."""
    hidden = aggregate(graph.x @ graph.first).relu()
    loss = cross_entropy(aggregate(hidden @ graph.second), graph.labels)
    return torch.autograd.grad(loss, (graph.first, graph.second))


def _attention(graph: _GraphData, aggregate: Aggregate) -> tuple[Tensor, ...]:
    """Takes both passes of one head of attention, as examples/graph_attention.py has it."""
    h = graph.x @ graph.first
    own, other = (h @ graph.scorer).T.contiguous()
    scores = leaky_relu(own.index_select(0, graph.rows) + other.index_select(0, graph.cols), 0.2)
    with torch.no_grad():
        peaks = torch.full_like(own, -torch.inf).scatter_reduce(0, graph.rows, scores, "amax")
    weights = (scores - peaks[graph.rows]).exp()
    totals = aggregate(torch.ones_like(own), values=weights).clamp(min=0.5)
    loss = cross_entropy(aggregate(h, values=weights) / totals[:, None], graph.labels)
    return torch.autograd.grad(loss, (graph.first, graph.scorer))


_STEPS = {"GCN": _gcn, "attention": _attention}


def _by_pyg(name: str, graph: _GraphData) -> Callable[[], tuple[Tensor, ...]]:
    """Gives the same step through PyTorch Geometric's own layers, on a list of edges."""
    from torch_geometric.nn import GATConv, SimpleConv

    edges = torch.stack([graph.cols, graph.rows])
    if name == "GCN":
        convolve = partial(SimpleConv(), edge_index=edges, edge_weight=graph.matrix.values())
        return partial(_gcn, graph, convolve)
    layer = GATConv(_FEATURES, _FEATURES, add_self_loops=False, bias=False).to(edges.device)
    own = list(layer.parameters())
    return lambda: torch.autograd.grad(cross_entropy(layer(graph.x, edges), graph.labels), own)


def _built(weight: Tensor, batch: int) -> Layer:
    return build(plan(weight, "local", batch=batch, shards=1), weight, device=weight.device)


def _update(name: str, layer: Layer, weight: Tensor) -> Comparison:
    """Times an update beside a product at batch 16, which may take half as long."""
    values = -(weight.values() if weight.is_sparse else weight[weight != 0])
    generator = torch.Generator(weight.device).manual_seed(0)
    columns = values.new_empty(weight.shape[1], 16).normal_(generator=generator)
    calls: dict[str, Callable[[], object]] = {
        "update": partial(layer.update_values, values),
        "product": partial(layer.matmul, columns),
    }
    times = time_cold(calls, weight.device, rounds=_ROUNDS)
    y = layer.matmul(columns)
    assert y is not None
    dtype = DType.parse(weight.dtype)
    error = relative_error(-y.T, columns.T, weight, None)
    check = f"graphs, update_values, {name}, over a product"
    case = f"{len(values):,} values, {dtype}"
    own, peer = times.values()
    return Comparison(check, case, layer.kernel, own, peer, error, dtype.tolerance, 0.5)


if __name__ == "__main__":
    for comparison in measure_graphs(default_device(), True, *map(int, sys.argv[1:])):
        print(f"{comparison.check}: {comparison}")
