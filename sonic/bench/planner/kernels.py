"""Sets the predicted times of Sonic's kernels beside those that random products take here."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np
import torch

from sonic.bench.harness import Measurement, grouped
from sonic.bench.mosaic.cases import KernelCase
from sonic.bench.mosaic.contender import SonicContender
from sonic.bench.mosaic.measure import errors_of
from sonic.bench.mosaic.peers import Contender
from sonic.bench.mosaic.warmup import call_in_parallel
from sonic.bench.planner.predictions import PlannerCheck, PredictedSweep
from sonic.bench.products import TimedProduct
from sonic.bench.weights import TileMix, make_weight
from sonic.core.dtypes import DType
from sonic.core.formatting import format_seconds
from sonic.measure.timer import time_calls
from sonic.nn.layers import Layer
from sonic.planner.ir.plan import Plan
from sonic.topologies.machine import Machine

_BATCHES = (1, 8, 16, 24, 48, 100, 256, 700, 2048, 4096)


class _WeightKind(NamedTuple):
    """A mix of tiles, with the `weights` and `activations` that it is quantised and planned for."""

    mix: TileMix
    weights: str | None = None
    activations: str | None = None


@dataclass(frozen=True)
class _DrawnGroup:
    """How one group draws its products, and the errors that their predictions may have."""

    title: str
    seed: int
    kinds: Sequence[_WeightKind]
    median_target: float | None = None
    tail_target: float | None = None
    """The most error that is wanted at the 95th percentile."""
    count: int = 120


_PLAIN = (TileMix(), TileMix(), TileMix(0.5), TileMix(0.5, empty=0.5), TileMix(0, empty=0.5))
_UNSTRUCTURED = [_WeightKind(TileMix(0, zeros=z)) for z in (0.5, 0.7, 0.8, 0.9, 0.95, 0.99)]
_QUANTIZED = (
    _WeightKind(TileMix(), "fp8"),
    _WeightKind(TileMix(), "fp8", "fp8"),
    _WeightKind(TileMix(0.5), "fp8", "fp8"),
    _WeightKind(TileMix(0), "fp8", "fp8"),
    _WeightKind(TileMix(0), "fp8-block", "fp8"),
    _WeightKind(TileMix(), "int8", "int8"),
    _WeightKind(TileMix(), "int4"),
    _WeightKind(TileMix(0), "int4"),
)
_EXPERTS = (
    _WeightKind(TileMix(0)),
    _WeightKind(TileMix()),
    _WeightKind(TileMix(), "fp8"),
    _WeightKind(TileMix(), "int4"),
    _WeightKind(TileMix(0), "fp8-block"),
    _WeightKind(TileMix(0), "int4"),
)
DRAWS = {
    "kernels": _DrawnGroup("Kernels", 1, [_WeightKind(mix) for mix in _PLAIN], 0.05, 0.20),
    "unstructured-kernels": _DrawnGroup(
        "Kernels for unstructured zeros", 4, _UNSTRUCTURED, 0.05, count=48
    ),
    "quantized-kernels": _DrawnGroup("Quantised kernels", 2, _QUANTIZED, 0.05),
    "expert-kernels": _DrawnGroup("Grouped kernels", 5, _EXPERTS, 0.07),
    "quantized-fit": _DrawnGroup("Quantised kernels (in-sample)", 3, _QUANTIZED),
}
"""The cost model may be fitted to the last group. It must never change in view of the others."""


@dataclass(frozen=True)
class KernelPrediction(Measurement):
    """The measured and the predicted time of one random product on this computer."""

    file = "kernels.jsonl"
    pe: str
    shape: tuple[int, int]
    mix: TileMix
    batch: int
    kernel: str
    measured_seconds: float
    predicted_seconds: float
    group: str = "kernels"
    weights: str | None = None
    activations: str | None = None
    product: TimedProduct | None = None
    relative_error: float = 0.0
    experts: tuple[int, int] | None = None
    """A grouped product has so many experts of that shape, and each token takes so many."""

    @property
    def is_wrong(self) -> bool:
        return self.product is not None and not self.relative_error <= self.product.tolerance

    def __str__(self) -> str:
        measured, predicted = map(format_seconds, (self.measured_seconds, self.predicted_seconds))
        weights = f" {self.weights}" if self.weights else ""
        case = f"{self.shape[0]}x{self.shape[1]}{weights}, {self.mix}, batch {self.batch}"
        if self.experts:
            case = f"{self.experts[1]} of {self.experts[0]} experts of {case}"
        return f"{case}, {self.kernel}: {measured}, predicted {predicted}"


def measure_kernels(
    machine: Machine,
    device: torch.device,
    count: int,
    longest: int = 32768,
    *,
    group: str = "kernels",
) -> Iterator[KernelPrediction]:
    """Plans random products for the machine's first PE, and times each like the kernels' suite."""
    alone = machine.select([0])
    cases = _drawn_cases(DRAWS[group], count, longest)
    call_in_parallel([partial(_layers_of, case, alone, device, most=1) for case in cases], device)
    for case in cases:
        assert not isinstance(case.shape, str)
        built, layer, contender = _layers_of(case, alone, device)
        yield KernelPrediction(
            pe=alone.pes[0].name,
            shape=case.shape,
            mix=case.mix,
            batch=case.batch,
            kernel=layer.kernel,
            measured_seconds=time_calls({"": contender.calls}, device)[""].median,
            predicted_seconds=built.seconds,
            group=group,
            weights=case.weights,
            activations=case.activations,
            product=TimedProduct.of(built),
            relative_error=errors_of({"sonic": contender})["sonic"],
        )


def _drawn_cases(draw: _DrawnGroup, count: int, longest: int) -> list[KernelCase]:
    random = np.random.default_rng(draw.seed)
    cases = []
    for _ in range(count):
        rows, cols = (8 * int(longest / 8 / 32 ** random.random()) for _ in range(2))
        mix, weights, activations = draw.kinds[int(random.integers(len(draw.kinds)))]
        batch = int(random.choice(_BATCHES))
        cases.append(KernelCase((rows, cols), DType.FP16, mix, batch, None, weights, activations))
    return cases


def _layers_of(
    case: KernelCase, machine: Machine, device: torch.device, *, most: int | None = None
) -> tuple[Plan, Layer, Contender]:
    """Builds a case's layers and calls one. The plan has the storage that any trial chose."""
    assert not isinstance(case.shape, str)
    weight = make_weight(case.shape, case.mix, torch.float16, device)
    x = weight.new_empty(case.batch, case.shape[1])
    x.normal_(generator=torch.Generator(device).manual_seed(0))
    sonic = SonicContender(weight, machine, case.weights)
    chosen = sonic.plan(case)
    layers = sonic.layers(chosen, None, most=most)
    layers[0](x)
    return replace(chosen, layout=layers[0].layout), layers[0], sonic.contender(chosen, layers, x)


def kernel_checks(products: Sequence[KernelPrediction]) -> list[PlannerCheck]:
    """Returns the checks of the median and the 95th percentile of the errors in each group."""
    checks = []
    for group, drawn in grouped(products, lambda one: one.group).items():
        sweeps = tuple(
            PredictedSweep(
                name,
                measured=tuple(one.measured_seconds for one in own),
                predicted=tuple(one.predicted_seconds for one in own),
            )
            for name, own in grouped(drawn, lambda one: one.weights or one.kernel).items()
        )
        errors = [error for sweep in sweeps for error in sweep.errors]
        median, tail = np.percentile(errors, [50, 95]).tolist()
        draw = DRAWS[group]
        name = f"{draw.title} on {drawn[0].pe}, {len(drawn)} shapes"
        checks.append(PlannerCheck(f"{name}, median", median, draw.median_target, sweeps=sweeps))
        checks.append(PlannerCheck(f"{name}, 95th percentile", tail, draw.tail_target))
    return checks
