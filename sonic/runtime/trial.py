"""Checks a built layer against float64 and times it, in one process or on every rank."""

import copy
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace

import torch
import torch.distributed as dist
from torch import Tensor

from sonic.core.operations import Operation
from sonic.kernels.kernel import torch_dtype
from sonic.measure.ranks import largest
from sonic.measure.timer import Call, copies_to_outrun_cache, time_calls
from sonic.planner.plan import Plan
from sonic.readers.matrix_file import MatrixFile
from sonic.runtime import distributed
from sonic.runtime.builder import build
from sonic.runtime.devices import DeviceLike
from sonic.runtime.elementwise import FUNCTIONS
from sonic.runtime.layers import Layer

Matrix = Tensor | MatrixFile

_SLAB_ELEMENTS = 1 << 24
_CALLS_A_ROUND = 16
_FEWEST_SUMS = 64

_Pairs = Iterator[tuple[Tensor, Tensor]]
"""Pieces of a result, each beside the same in float64."""


@dataclass(frozen=True)
class Trial:
    measured_seconds: float
    relative_error: float
    kernel: str
    device: str
    emulated: bool
    worst_layer: str | None = field(default=None, kw_only=True)
    """Of a model: the layer whose error is given."""


def try_out(
    plan: Plan,
    weight: Matrix | None,
    bias: Tensor | None,
    device: DeviceLike | None,
    kernel: str | None,
) -> Trial:
    """Among ranks, each must call this, and each gets the worst figures of any."""
    layer = build(plan, weight, bias, device=device, kernel=kernel)
    home = layer.device
    together = distributed.is_rank()
    if together:
        distributed.connect([], home)
    seconds = error = 0.0
    with torch.no_grad():
        layers = [layer] if layer.emulated or weight is None else _copies(layer, home, together)
        for batch, share in plan.batch.shares:
            checked = batch if weight is None else batch_to_check(batch, weight.shape[0])
            x, parts = _inputs(layer, checked)
            if (y := layer(*parts)) is not None:
                y = layer.gather(y)
                pairs = _elements(y, x, plan.op) if weight is None else _slabs(y, x, weight, bias)
                error = max(error, _distance(pairs))
            if checked != batch:
                _, parts = _inputs(layer, batch)
            calls = [functools.partial(one, *parts) for one in layers]
            seconds += share * median_seconds(calls, home)
    own = Trial(seconds, error, layer.kernel, str(home), layer.emulated)
    return worst_among_ranks(own, home, lambda trial: trial.relative_error)


def batch_to_check(batch: int, outputs: int) -> int:
    """A few sums alone may cancel to nearly nothing, and make any rounding look large."""
    return max(batch, math.ceil(_FEWEST_SUMS / outputs))


def random_x(shape: tuple[int, int], *, seed: int) -> Tensor:
    """Drawn on the host, so that every rank has the same."""
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def median_seconds(calls: Sequence[Call], device: torch.device) -> float:
    """Of equivalent calls. Among ranks, each must call this."""
    if not distributed.is_rank():
        return time_calls({"": calls}, device)[""].median
    repeats = max(1, _CALLS_A_ROUND // len(calls)) if device.type == "cuda" else 1
    barrier = functools.partial(largest, 0, device)
    timings = time_calls({"": calls}, device, graphs=False, repeats=repeats, before_round=barrier)
    return timings[""].median


def worst_among_ranks(own: Trial, home: torch.device, wrongness: Callable[[Trial], float]) -> Trial:
    found = [own]
    if distributed.is_rank():
        found = found * dist.get_world_size()
        # NCCL sends objects from the current GPU, which the caller's ranks may all have left at 0.
        with torch.cuda.device(home) if home.type == "cuda" else nullcontext():
            dist.all_gather_object(found, found[0])
    kernels = {name for trial in found for name in trial.kernel.split("+")} - {"none"}
    return replace(
        max(found, key=wrongness),
        measured_seconds=max(trial.measured_seconds for trial in found),
        kernel="+".join(sorted(kernels)),
        device=found[0].device,
        emulated=own.emulated,
    )


def relative_error(y: Tensor, x: Tensor, weight: Matrix, bias: Tensor | None) -> float:
    """The L2 distance of `y` from the float64 product, relative to that product's norm."""
    return _distance(_slabs(y, x, weight, bias))


def _inputs(layer: Layer, batch: int) -> tuple[Tensor, list[Tensor]]:
    """A whole `x`, whose rows are an elementwise plan's operands, and what the layer takes here."""
    op = layer.plan.op
    is_matmul = op is Operation.MATMUL
    x = random_x((batch if is_matmul else op.inputs, layer.in_features), seed=batch)
    if op is Operation.DIV:
        x[1] += x[1].sign()  # A divisor near zero would overflow fp16.
    x = x.to(layer.device, torch_dtype(layer.plan.dtype))
    return x, [layer.scatter(one) for one in ([x] if is_matmul else x.unbind())]


def _slabs(y: Tensor, x: Tensor, weight: Matrix, bias: Tensor | None) -> _Pairs:
    wide, length = x.double(), weight.shape[0]
    sparse = weight if isinstance(weight, Tensor) and weight.is_sparse else None
    height = max(1, _SLAB_ELEMENTS // max(x.shape)) if sparse is None else length
    for top in range(0, length, height):
        rows = slice(top, top + height)
        slab = (weight[rows, :] if sparse is None else sparse).to(y.device).double()
        exact = (slab @ wide.T).T
        yield y[:, rows], exact if bias is None else exact + bias[rows].to(y.device).double()


def _elements(y: Tensor, x: Tensor, op: Operation) -> _Pairs:
    for got, operands in zip(y.split(_SLAB_ELEMENTS), x.split(_SLAB_ELEMENTS, 1), strict=True):
        yield got, FUNCTIONS[op](*operands.double())


def _distance(pairs: _Pairs) -> float:
    """Outputs that are truly NaN or infinite are left out, provided that `y` is so too."""
    distance = norm = 0.0
    for got, exact in pairs:
        finite = exact.isfinite()
        if not torch.equal(got.isfinite(), finite):
            return math.inf
        distance = math.hypot(distance, (got - exact).where(finite, 0).norm().item())
        norm = math.hypot(norm, exact.where(finite, 0).norm().item())
    if not norm:
        return math.inf if distance else 0.0
    return distance / norm


def _copies(layer: Layer, device: torch.device, together: bool) -> list[Layer]:
    """Enough layers to take turns without any finding its weight still in the GPU's cache."""
    nbytes = largest(layer.nbytes, device) if together else layer.nbytes
    count = copies_to_outrun_cache(nbytes, device)
    count = largest(count, device) if together else count
    return [layer, *(copy.deepcopy(layer, {id(layer.plan): layer.plan}) for _ in range(count - 1))]
