"""Sets the predicted time of a layer of experts beside public timings of vLLM's on an H100."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from sonic.bench.planner.predictions import PlannerCheck, PredictedSweep, csv_rows
from sonic.core.cost.grouped import LIBRARY, GroupedCost, layer_seconds
from sonic.core.cost.routing import BALANCED, ExpertLoad, Routing, busiest_load
from sonic.core.device import Device
from sonic.core.dtypes import DType, NarrowType
from sonic.core.errors import SonicError
from sonic.core.experts import Experts
from sonic.core.matmul import Storage
from sonic.core.narrow import Narrow, precision_of, with_rounding
from sonic.planner.ir.node import ShapeOnly
from sonic.topologies.machine import Machine

_FILE = "serving/operators/moe_h100.csv"
_WEIGHTS = {
    "bfloat16": "none",
    "fp8": "fp8-tensor",
    "fp8_block": "fp8-block",
    "w4a16_mxfp4": "mxfp4",
}
_UNTUNED = "fp8"
"""Nothing is fitted to rows of this type, which are mostly slower than bf16 with half the bytes."""
_FITTED = {
    Experts(128, 8, 2048, 768),
    Experts(8, 2, 4096, 14336),
    Experts(256, 8, 6144, 2048),
    Experts(128, 1, 5120, 8192),
    Experts(128, 4, 2880, 2880),
}
"""The layers to which the constants of `GroupedCost` were fitted."""
_TARGET = 0.15


class ExpertsSweep(NamedTuple):
    """Names one rank of a layer that was timed at several numbers of tokens."""

    kind: str
    experts: Experts
    tp: int
    ep: int
    is_balanced: bool

    @property
    def is_fitted(self) -> bool:
        return self.experts in _FITTED and self.kind != _UNTUNED

    def routing(self, tokens: int) -> Routing:
        """Returns the routing that was timed. A skewed one has counts even on a log scale.

        Their range is that of aiconfigurator's collector, which times the busiest rank.
        """
        if self.is_balanced:
            return BALANCED
        count = self.experts.count
        low, high = (1, 0.8 * tokens) if tokens * self.experts.top_k > count else (0.01, 2)
        counts = low * (high / low) ** ((np.arange(count) + 0.5) / count)
        return Routing(counts=tuple(counts.tolist()), is_exact=True)

    def load(self, tokens: list[int]) -> ExpertLoad:
        loads = [busiest_load(self.experts, self.routing(n), n, self.ep) for n in tokens]
        return ExpertLoad(*np.array(loads).T)

    def seconds(
        self, tokens: list[int], load: ExpertLoad, device: Device, cost: GroupedCost = LIBRARY
    ) -> list[float]:
        precision = precision_of(DType.BF16, Narrow.parse(_WEIGHTS[self.kind], DType.BF16))
        precision = with_rounding(precision, NarrowType.FP8) or precision
        shapes = self.experts.shapes(self.experts.width // self.tp)
        first, second = (ShapeOnly(shape).whole() for shape in shapes)
        calls = np.array(tokens, dtype=np.float64)
        seconds = layer_seconds(
            self.experts, (first, second), precision, Storage.DENSE, calls, load, device, cost
        )
        return list(map(float, seconds))

    def __str__(self) -> str:
        routing = "balanced" if self.is_balanced else "skewed"
        return f"{self.experts}, {self.kind}, tp {self.tp}, ep {self.ep}, {routing}"


def read_sweeps(data: Path) -> Mapping[ExpertsSweep, Mapping[int, float]]:
    """Returns the measured seconds of each sweep, by the number of tokens."""
    path = data / _FILE
    found: dict[ExpertsSweep, dict[int, float]] = defaultdict(dict)
    sizes = "num_experts", "topk", "hidden_size", "inter_size", "moe_tp_size", "moe_ep_size"
    try:
        for row in csv_rows(path):
            count, top_k, hidden, width, tp, ep = (int(row[key]) for key in sizes)
            is_balanced = row["distribution"] == "balanced"
            experts = Experts(count, top_k, hidden, width)
            if row["moe_dtype"] in _WEIGHTS:
                sweep = ExpertsSweep(row["moe_dtype"], experts, tp, ep, is_balanced)
                found[sweep][int(row["num_tokens"])] = float(row["us"]) * 1e-6
    except (KeyError, TypeError, ValueError) as error:
        raise SonicError(
            f"{path}: is no table of experts' times ({error}). Set SONIC_DATA to a whole copy of "
            "the public data."
        ) from error
    return found


def checks(data: Path) -> Iterator[PlannerCheck]:
    """Yields the error on layers that were left out of the fit, on all, and on the rest."""
    device = Machine.load("dgx-h100").pes[0]
    groups: dict[str, list[PredictedSweep]] = defaultdict(list)
    for sweep, measured in read_sweeps(data).items():
        tokens = list(measured)
        predicted = sweep.seconds(tokens, sweep.load(tokens), device)
        group = "in-sample" if sweep.is_fitted else "shapes left out of the fit"
        group = "vLLM's fp8 with one scale, not fitted" if sweep.kind == _UNTUNED else group
        found = PredictedSweep(str(sweep), tuple(measured.values()), tuple(predicted))
        groups["all rows"].append(found)
        groups[group].append(found)
    for group, sweeps in sorted(groups.items()):
        target = _TARGET if group.startswith(("all", "shapes")) else None
        yield PlannerCheck.of(f"Experts on an H100 ({group})", sweeps, target)
