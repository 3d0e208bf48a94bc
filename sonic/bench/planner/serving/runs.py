"""Reads public measurements of serving, and prices each run as `sonic plan` would."""

from collections import Counter
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import NamedTuple

from sonic.bench.planner.predictions import csv_rows
from sonic.core.dtypes import DType
from sonic.core.errors import SonicError
from sonic.core.narrow import Narrow
from sonic.planner.ir.workload import ModelWorkload, Workload
from sonic.planner.serving.engines import ENGINES, POOLED, Engine, EngineOverheads
from sonic.planner.serving.load import Load, serve
from sonic.planner.serving.replica import PipelineStage, ReplicaPricer
from sonic.planner.serving.step import PricedPipeline
from sonic.topologies.machine import Machine

_OWN_MACHINES = Path(__file__).parent.parent / "machines"
_MACHINES = {
    "a100": str(_OWN_MACHINES / "a100-40gb-x8.yaml"),
    "a100-sxm-80gb": "dgx-a100",
    "b200-sxm": "hgx-b200",
    "h100-sxm": "dgx-h100",
    "h200-sxm": "hgx-h200",
    "mi300x": "mi300x-8",
    "rtx-pro-6000": str(_OWN_MACHINES / "rtx-pro-6000-x8.yaml"),
}
_WEIGHTS = {"fp8": "fp8", "fp4": "fp4", "int4": "int4", "w8a16": "int8", "w4a16": "int4"}
_OTHER_ENGINE = Engine("other", POOLED, has_own_all_reduce=False)
"""This stands for gpt-fast and for unnamed engines, and has the overheads that Sonic's is given."""
_SATURATING_USERS = 2048
"""TensorRT-LLM's default limit on its batch."""
_ANY_OUTPUT_TOKENS = 200
"""The length that is taken where a source gives only the time for each token."""


class Setup(NamedTuple):
    """Holds the columns that say what was run. Rows that share them are metrics of one run."""

    source: str
    engine: str
    model: str
    gpu: str
    dtype: str
    load: str
    batch: str
    input_len: str
    output_len: str
    gpus: str
    tp: str
    pp: str
    ep: str
    dp: str

    @property
    def is_dated(self) -> bool:
        """Tells whether its engine is a release of 2024 or before."""
        return self.engine.endswith(("-2023", "-2024")) or self.engine.startswith("trtllm-0.")


@dataclass(frozen=True)
class PublishedRun:
    """Holds a measured run, with all of its prediction that no fitted constant enters."""

    setup: Setup
    engine: str
    pipeline: PricedPipeline
    load: Load
    running: int
    measured: tuple[tuple[str, float], ...]
    """Each metric with its seconds. A throughput is given as the seconds for each token."""

    def predicted(self, overheads: EngineOverheads) -> list[float]:
        """Returns the prediction of each of `measured`."""
        load = self.load
        pipeline = replace(self.pipeline, overheads=overheads.under(static=load.static))
        ttft, tpot, rate = serve(pipeline, load, self.running)
        seconds = {
            "ttft": ttft.sum(),
            "tpot": tpot.sum(),
            "e2e_latency": load.users / rate,
            "output_throughput": 1 / (rate * load.output_tokens * int(self.setup.dp)),
        }
        return [seconds[metric] for metric, _ in self.measured]


def read_runs(folder: Path) -> tuple[list[PublishedRun], Counter[str]]:
    """Returns the runs that can be priced, and counts the other measurements by their reason."""
    metrics: dict[Setup, list[tuple[str, float]]] = {}
    for row in csv_rows(folder / "measured.csv"):
        value = float(row["value"])
        seconds = value / 1000 if row["unit"] == "ms" else 1 / value
        setup = Setup(*(row[column] for column in Setup._fields))
        metrics.setdefault(setup, []).append((row["metric"], seconds))
    runs = []
    unpriced: Counter[str] = Counter()
    for setup, measured in metrics.items():
        run = _price(folder, setup, tuple(measured))
        if isinstance(run, str):
            unpriced[run] += len(measured)
        else:
            runs.append(run)
    return runs, unpriced


def machine_of(gpu: str) -> Machine:
    return Machine.load(_MACHINES[gpu])


def _price(
    folder: Path, setup: Setup, measured: tuple[tuple[str, float], ...]
) -> PublishedRun | str:
    """Prices a run, or says why it cannot be."""
    tp, pp, ep, dp = map(int, (setup.tp, setup.pp, setup.ep, setup.dp))
    if setup.gpu not in _MACHINES:
        return "the GPU has no machine file"
    if tp % ep:
        return "experts are shared among data-parallel replicas"
    engine = ENGINES.get(setup.engine.split("-")[0], _OTHER_ENGINE)
    try:
        pricer = _pricer(folder / "models" / setup.model, setup.dtype, setup.gpu, engine)
    except SonicError:
        return "the model is refused"
    if not pricer.allows(tp, ep):
        return "the degrees do not divide the model"
    cuts = [pricer.blocks * n // pp for n in range(pp + 1)]
    stages = [
        PipelineStage(tuple(range(n * tp, (n + 1) * tp)), cuts[n + 1] - cuts[n]) for n in range(pp)
    ]
    lengths = int(setup.input_len), int(setup.output_len or _ANY_OUTPUT_TOKENS)
    load = Load(*lengths, -(-int(setup.batch or 1) // dp), static=setup.load == "static")
    max_users = pricer.max_users(stages, load, ep)
    if not max_users:
        return "it is predicted not to fit in memory"
    if setup.load == "saturated":
        load = replace(load, users=min(max_users, _SATURATING_USERS * pp))
    running = min(load.users, max_users)
    return PublishedRun(
        setup, engine.name, pricer.pipeline(stages, load, ep), load, running, measured
    )


@cache
def _pricer(model: Path, dtype: str, gpu: str, engine: Engine) -> ReplicaPricer:
    workload = workload_of(model, dtype).mapped(
        lambda one: replace(one, activations=engine.rounding_of(one.narrow))
    )
    return ReplicaPricer(workload, machine_of(gpu), engine=engine, kv_dtype=kv_dtype_of(dtype))


def kv_dtype_of(dtype: str) -> str | None:
    """Guesses the KV cache's type, which the data lacks: fp8 wherever `x` is rounded."""
    return "fp8" if dtype in ("fp8", "fp4") else None


@cache
def workload_of(model: Path, dtype: str) -> ModelWorkload:
    """Describes a model in a row's type. A quantised checkpoint says which layers have it."""
    declared = Workload.from_model(model)
    if dtype not in _WEIGHTS:
        return declared.with_values(weights=dtype.removesuffix("?"))
    if not declared.is_quantised:
        return Workload.from_model(model, weights=_WEIGHTS[dtype], dtype=DType.BF16)
    narrow = Narrow.parse(_WEIGHTS[dtype], declared.dtype)
    assert narrow is not None
    return declared.mapped(
        lambda one: one.quantised(narrow) if one.narrow and one.narrow.type != narrow.type else one
    )
