"""The `wide` group: random products through the public interface, beside what they replace."""

import math
import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from enum import StrEnum
from functools import partial
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from sonic.api.build import build
from sonic.api.plan import plan
from sonic.api.run.check import relative_error, rounded_already
from sonic.api.run.job import error_bound
from sonic.bench.mosaic.comparison import Comparison
from sonic.bench.mosaic.peers import narrow_csr
from sonic.bench.weights import TileMix, banded, make_weight, power_law, quantized
from sonic.core.dtypes import DType
from sonic.core.tiles import TILE
from sonic.kernels.gemm.interface import torch_dtype
from sonic.measure.timer import Call, Timing, time_calls, time_cold
from sonic.nn.weights import WeightLike
from sonic.topologies.machine import Machine

T = TypeVar("T")

_TARGET = 0.97
_DRAWS = 200
_QUICK_DRAWS = 30
_MOST_WEIGHT_BYTES = 1 << 28
_MOST_ACTIVATION_BYTES = 1 << 28
_MOST_FLOPS = {DType.FP16: 5e11, DType.BF16: 5e11, DType.FP32: 5e10, DType.FP64: 5e10}
"""The most FLOPs of a drawn product, which keep a dense call near a millisecond."""
_ROUNDS = 5
_CLOSE_ROUNDS = 21
"""A draw that seems to lose by under a tenth is timed again for so many rounds, which count."""
_GRAPHS = {"banded": banded, "power-law": power_law}
_ZEROS = (0.3, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.98, 0.99, 0.999)


class Interface(StrEnum):
    CALL = "layer(x)"
    MATMUL = "matmul"
    BACKWARD = "forward and backward"


class SparseMatrix(NamedTuple):
    """A square matrix that is given as a sparse tensor, and so replaces cuSPARSE."""

    kind: str
    row_entries: int

    def __str__(self) -> str:
        return f"{self.kind} with {self.row_entries} in a row"


@dataclass(frozen=True)
class Draw:
    """One product, and the way in which it is called."""

    shape: tuple[int, int]
    pattern: TileMix | SparseMatrix
    dtype: DType
    batch: int
    interface: Interface
    is_captured: bool
    has_bias: bool = False
    weights: str | None = None
    activations: str | None = None

    @property
    def check(self) -> str:
        kind = "quantised" if self.weights else "plain"
        return f"wide, {kind}, {self.interface}, {self._mode}"

    @property
    def _mode(self) -> str:
        return "captured" if self.is_captured else "eager"

    def __str__(self) -> str:
        types = " ".join(filter(None, (self.weights, self.dtype, self.activations and "rounding")))
        weight = "{}x{}".format(*self.shape) + " with bias" * self.has_bias
        call = f"batch {self.batch}, {self.interface}, {self._mode}"
        return f"{weight}, {self.pattern}, {types}, {call}"


def draws(seed: int, *, quick: bool) -> list[Draw]:
    """Returns the products of a seed. A quick run has the first few of them."""
    source = random.Random(seed)
    return [_draw(source) for _ in range(_QUICK_DRAWS if quick else _DRAWS)]


def _draw(source: random.Random) -> Draw:
    def pick(shares: dict[T, float]) -> T:
        return source.choices(list(shares), list(shares.values()))[0]

    def between(low: int, high: int) -> int:
        return round(low * math.pow(high / low, source.random()))

    def side() -> int:
        multiple = pick({TILE: 6, 8: 3, 1: 1})
        length = between(*pick({(64, 2048): 1, (2048, 32768): 2}))
        return math.ceil(length / multiple) * multiple

    interface = pick({Interface.CALL: 2, Interface.MATMUL: 1, Interface.BACKWARD: 1})
    is_captured = pick({True: 3, False: 2})
    batch = pick({between(1, 4096): 1, 2 ** source.randrange(13): 1})
    if source.random() < 0.08:
        matrix = SparseMatrix(source.choice(list(_GRAPHS)), between(3, 100))
        nodes = max(between(30_000, 3_000_000) // matrix.row_entries, 2000)
        dtype = pick({DType.FP32: 3, DType.FP64: 1})
        batch = pick({1: 1, between(2, 128): 2})
        return Draw((nodes, nodes), matrix, dtype, batch, interface, is_captured)

    weights = pick({None: 16, "fp8": 2, "int8": 1, "int4": 2})
    activations = weights if weights in ("fp8", "int8") and source.random() < 0.5 else None
    wide_share = 0 if weights else 1
    dtype = pick({DType.FP16: 6, DType.BF16: 4, DType.FP32: 2 * wide_share, DType.FP64: wide_share})
    pattern = pick(
        {
            TileMix(0): 1,
            TileMix(1): 4,
            TileMix(source.choice((0.25, 0.5, 0.75, 0.9))): 2,
            TileMix(0, empty=source.choice((0.25, 0.5, 0.75, 0.9))): 2,
            TileMix(0, zeros=source.choice(_ZEROS)): 7,
            TileMix(0.3, empty=0.3, zeros=source.choice(_ZEROS)): 2,
        }
    )
    has_bias = interface is not Interface.MATMUL and source.random() < 0.3
    while True:
        rows, cols = side(), side()
        if (
            rows * cols * dtype.nbytes <= _MOST_WEIGHT_BYTES
            and batch * (rows + cols) * dtype.nbytes <= _MOST_ACTIVATION_BYTES
            and 2 * batch * rows * cols <= _MOST_FLOPS[dtype]
        ):
            call = batch, interface, is_captured
            return Draw((rows, cols), pattern, dtype, *call, has_bias, weights, activations)


class BuiltDraw:
    """Holds a draw's layer, and a call of it and of its plain alternative on the same operands."""

    def __init__(self, draw: Draw, machine: Machine, device: torch.device) -> None:
        self.draw = draw
        self._device = device
        self._generator = torch.Generator(device).manual_seed(0)
        self._weight = _weight_of(draw, device)
        source: WeightLike = self._weight
        if draw.weights:
            source = narrow = quantized(self._weight, draw.weights)
            self._weight = narrow.dequantize()
        rows, cols = draw.shape
        self._bias = self._random(rows) if draw.has_bias else None
        chosen = plan(source, machine, batch=draw.batch, shards=1, activations=draw.activations)
        self.layer = build(chosen, source, self._bias, device=device)
        x = self._random(draw.batch, cols)
        self._x = rounded_already(x, chosen.layout).to(x.dtype)
        self._of_y = self._random(draw.batch, rows)
        self.calls = self._calls()

    def compare(self) -> Comparison:
        error = self.error()
        timings = self._time(_ROUNDS)
        if 0.9 < timings["plain"].median / timings["sonic"].median < 1:
            timings = self._time(_CLOSE_ROUNDS)
        draw, layer = self.draw, self.layer
        figures = timings["sonic"], timings["plain"], error, error_bound(layer.plan, None)
        kernel = f"{layer.kernel} ({layer.layout.shards[0].storage})"
        return Comparison(draw.check, str(draw), kernel, *figures, _TARGET)

    def error(self) -> float:
        """Returns the relative error of what Sonic's call gives: `y`, or the gradient of `x`."""
        found: Any = self.calls["sonic"]()
        if self.draw.interface is Interface.BACKWARD:
            return relative_error(found, self._of_y, self._weight.t(), None)
        y = found.T if self.draw.interface is Interface.MATMUL else found
        return relative_error(y, self._x, self._weight, self._bias)

    def _time(self, rounds: int) -> dict[str, Timing]:
        if self.draw.is_captured:
            return time_cold(self.calls, self._device, rounds=rounds)
        contenders = {name: [call] for name, call in self.calls.items()}
        return time_calls(contenders, self._device, rounds=rounds, graphs=False)

    def _calls(self) -> dict[str, Call]:
        layer, interface = self.layer, self.draw.interface
        is_sparse = self._weight.is_sparse
        matrix = narrow_csr(self._weight) if is_sparse else self._weight
        kept = layer.local_shards()[0].product.kernel.weight
        if isinstance(kept, Tensor) and kept.is_contiguous() and not is_sparse:
            # Where a matrix lies in memory moves a short product's time by a few percent.
            matrix = kept
        if interface is Interface.MATMUL:
            columns = self._x.T.contiguous()
            return {"sonic": lambda: layer.matmul(columns), "plain": lambda: matrix @ columns}
        plain = _SparseLinear(self._weight) if is_sparse else _frozen_linear(matrix, self._bias)
        modules = {"sonic": layer, "plain": plain}
        if interface is Interface.CALL:
            return {name: partial(module, self._x) for name, module in modules.items()}
        return {name: partial(self._gradient, module) for name, module in modules.items()}

    def _gradient(self, module: Callable[[Tensor], Tensor]) -> Tensor:
        x = self._x.detach().requires_grad_()
        return torch.autograd.grad(module(x), x, self._of_y)[0]

    def _random(self, *shape: int) -> Tensor:
        values = torch.empty(shape, dtype=self._weight.dtype, device=self._device)
        return values.normal_(generator=self._generator)


def measure_draws(drawn: Sequence[Draw], device: torch.device) -> Iterator[Comparison]:
    machine = Machine.load("local")
    for draw in drawn:
        yield BuiltDraw(draw, machine, device).compare()


def compile_draw(draw: Draw, device: torch.device) -> None:
    """Calls a draw's layer once, which compiles all that it needs."""
    BuiltDraw(draw, Machine.load("local"), device).calls["sonic"]()


def _weight_of(draw: Draw, device: torch.device) -> Tensor:
    pattern, dtype = draw.pattern, torch_dtype(draw.dtype)
    if isinstance(pattern, TileMix):
        return make_weight(draw.shape, pattern, dtype, device)
    nodes = draw.shape[0]
    size = pattern.row_entries if pattern.kind == "banded" else nodes
    return _GRAPHS[pattern.kind](size, device, nodes * pattern.row_entries).to(dtype)


def _frozen_linear(weight: Tensor, bias: Tensor | None) -> nn.Linear:
    linear = nn.Linear(weight.shape[1], len(weight), bias=bias is not None, device="meta")
    linear.weight = nn.Parameter(weight, requires_grad=False)
    if bias is not None:
        linear.bias = nn.Parameter(bias, requires_grad=False)
    return linear


class _SparseLinear(nn.Module):
    """Multiplies with cuSPARSE, which is given the transpose for its backward pass beforehand."""

    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        self._matrices = narrow_csr(weight), narrow_csr(weight.t())

    def forward(self, x: Tensor) -> Tensor:
        if not x.requires_grad:
            return (self._matrices[0] @ x.T).T
        y: Tensor = _SparseProduct.apply(x, *self._matrices)
        return y


class _SparseProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, matrix: Tensor, transpose: Tensor) -> Tensor:
        ctx.transpose = transpose
        return (matrix @ x.T).T

    @staticmethod
    def backward(ctx: Any, of_y: Tensor) -> tuple[Tensor, None, None]:
        return (ctx.transpose @ of_y.T).T, None, None
