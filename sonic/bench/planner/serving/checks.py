"""Yields the errors of serving predictions, with each model and each GPU left out in turn."""

import time
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path

import numpy as np

from sonic.api.plan import plan
from sonic.bench.planner.predictions import PlannerCheck, csv_rows
from sonic.bench.planner.ranges import held_checks
from sonic.bench.planner.serving import operators
from sonic.bench.planner.serving.fit import OverheadsFit, predict
from sonic.bench.planner.serving.operators import median_error
from sonic.bench.planner.serving.runs import PublishedRun, Setup, read_runs
from sonic.core.census import Flags, Floats
from sonic.planner.ir.workload import Workload
from sonic.planner.serving import linear
from sonic.planner.serving.engines import ENGINES, POOLED
from sonic.planner.serving.ranges import ErrorFactors, TimeKind, kind_of
from sonic.topologies.machine import Machine

_TAIL = 0.055
"""The share of left-out measurements that a range leaves on each side."""
_LEAST_FACTOR = 1.15
"""A range reaches at least this far on both sides of its prediction."""
_NEAR_BEST = 1.1
_DEGREES = ("tp", "pp", "ep", "dp")
_NOUNS = {"model": "model", "gpu": "GPU"}


def serving_checks(data: Path) -> Iterator[PlannerCheck]:
    """Yields the checks, and the constants that a fit to all the data gives."""
    folder = data / "serving"
    yield from _speed_checks(folder / "models")
    runs, unpriced = read_runs(folder)
    fit = OverheadsFit(runs)
    for reason, count in unpriced.items():
        yield PlannerCheck(f"Measurements not priced, as {reason}", count, None, "number")
    left_out = {column: fit.left_out(column) for column in _NOUNS}
    for column, predicted in left_out.items():
        how = f"each {_NOUNS[column]} left out"
        yield from _error_checks(fit, predicted, how, has_targets=True)
        yield from _peer_checks(fit, predicted, how, folder)
        yield from _choice_checks(fit, predicted, how)
        yield from _range_checks(fit, predicted, column, how)
    share = operators.share_in_seconds_range(folder / "operators")
    yield from held_checks("Within `seconds_range`: vLLM's linear layers", share)
    yield from operators.all_reduce_checks(folder / "operators")
    yield from operators.attention_checks(folder / "operators")

    shipped = {name: engine.overheads for name, engine in ENGINES.items()} | {"other": POOLED}
    yield from _error_checks(fit, predict(runs, shipped), "as shipped (in-sample)")
    yield from _constants(fit, list(left_out.values()))


def _error_checks(
    fit: OverheadsFit, predicted: Floats, how: str, *, has_targets: bool = False
) -> Iterator[PlannerCheck]:
    loads, metrics = fit.column("load"), fit.metrics
    is_whole = metrics == "e2e_latency"
    rows = [
        (
            "Time for an output token, under load",
            (loads == "concurrency") & (metrics == "tpot"),
            0.08,
        ),
        ("Time to first token, under load", (loads == "concurrency") & (metrics == "ttft"), 0.25),
        ("Static batches, whole request", is_whole, 0.15),
        ("The same on NVIDIA's GPUs", is_whole & (_kinds(fit) != TimeKind.OTHER_MAKER), None),
        ("Static batches, other metrics", (loads == "static") & ~is_whole, None),
        ("Tokens a second with a full KV cache", loads == "saturated", None),
    ]
    for name, used, target in rows:
        error = median_error(predicted[used], fit.measured[used])
        columns = {"note": f"{used.sum():,} measurements"}
        yield PlannerCheck(
            f"{name}, {how}", error, target if has_targets else None, columns=columns
        )


def _peer_checks(
    fit: OverheadsFit, predicted: Floats, how: str, folder: Path
) -> Iterator[PlannerCheck]:
    """Yields Sonic's errors on the runs that aiconfigurator has predicted, beside its own."""
    shared = [name for name in Setup._fields if name != "load"]
    places = {
        (*(getattr(run.setup, name) for name in shared), metric): place
        for place, (run, metric) in enumerate(zip(fit.runs, fit.metrics, strict=True))
    }
    rows = list(csv_rows(folder / "aiconfigurator_predictions.csv"))
    for metric in ("tpot", "ttft"):
        found = [(places.get((*(row[name] for name in shared), metric)), row) for row in rows]
        ours, theirs, measured = np.transpose(
            [
                (
                    1000 * predicted[place],
                    *(float(row[f"{one}_{metric}_ms"]) for one in ("predicted", "measured")),
                )
                for place, row in found
                if place is not None
            ]
        )
        note = (
            f"aiconfigurator: {median_error(theirs, measured):.1%}; {len(ours)} of {len(rows)} runs"
        )
        name = f"{metric.upper()} on aiconfigurator's runs, {how}"
        yield PlannerCheck(name, median_error(ours, measured), None, columns={"note": note})


def _choice_checks(fit: OverheadsFit, predicted: Floats, how: str) -> Iterator[PlannerCheck]:
    """Yields how often the degrees predicted to be fastest are near the fastest measured."""
    for title, free in (("as many GPUs", _DEGREES), ("any number of GPUs", (*_DEGREES, "gpus"))):
        cases: dict[Setup, list[tuple[float, float]]] = defaultdict(list)
        for setup, times in _request_times(fit, predicted).items():
            cases[setup._replace(**dict.fromkeys(free, ""))].append(times)
        near = [
            min(times)[1] <= _NEAR_BEST * min(measured for _, measured in times)
            for times in cases.values()
            if len(times) > 1
        ]
        name = f"Chosen degrees within 10% of the best on {title}, {how}"
        columns = {"note": f"{len(near)} cases"}
        yield PlannerCheck(name, float(np.mean(near)), 0.9, at_least=True, columns=columns)


def _request_times(fit: OverheadsFit, predicted: Floats) -> dict[Setup, tuple[float, float]]:
    """Gives each run's predicted and measured time, in proportion to one over its throughput."""
    entries: dict[Setup, dict[str, list[Floats]]] = defaultdict(lambda: defaultdict(list))
    pairs = np.stack([predicted, fit.measured], axis=1)
    for run, metric, pair in zip(fit.runs, fit.metrics, pairs, strict=True):
        tokens = run.load.output_tokens - 1 if metric == "tpot" else 1
        entries[run.setup][metric].append(tokens * pair)
    return {
        setup: tuple(sum(np.median(repeats, axis=0) for repeats in metrics.values()))  # type: ignore[arg-type]
        for setup, metrics in entries.items()
        if setup.load != "concurrency" or len(metrics) == 2
    }


def _kind(run: PublishedRun, metric: str) -> TimeKind:
    return kind_of(run.pipeline.devices, static=run.load.static, is_ttft=metric == "ttft")


def _kinds(fit: OverheadsFit) -> np.ndarray:
    return np.array([_kind(*pair) for pair in zip(fit.runs, fit.metrics, strict=True)])


def _spread(ratios: Floats) -> ErrorFactors:
    low, high = np.quantile(ratios, [_TAIL, 1 - _TAIL]).tolist()
    return ErrorFactors(min(low, 1 / _LEAST_FACTOR), max(high, _LEAST_FACTOR))


def _range_checks(
    fit: OverheadsFit, predicted: Floats, column: str, how: str
) -> Iterator[PlannerCheck]:
    """Yields the share of measurements in ranges that the other models or GPUs alone have set."""
    ratios = fit.measured / predicted
    kinds, values = _kinds(fit), fit.column(column)
    held: Flags = np.zeros(len(ratios), dtype=np.bool_)
    for kind, value in set(zip(kinds, values, strict=True)):
        own = (kinds == kind) & (values == value)
        others = (kinds == kind) & (values != value)
        # Where no other has this kind, that of TTFT stands in, being the widest.
        low, high = _spread(ratios[others if others.any() else kinds == TimeKind.TTFT])
        held[own] = (low <= ratios[own]) & (ratios[own] <= high)
    yield from held_checks(f"Within the serving ranges, {how}", float(held.mean()))
    for kind in TimeKind:
        yield PlannerCheck(f"The same for {kind}", float(held[kinds == kind].mean()), None)


def _constants(fit: OverheadsFit, left_out: list[Floats]) -> Iterator[PlannerCheck]:
    """Yields what planner/serving should ship, and how far its figures are from that."""
    for name, overheads in fit.overheads.items():
        shipped = asdict(ENGINES[name].overheads if name in ENGINES else POOLED)
        fitted = asdict(overheads)
        drift = max(abs(shipped[key] / value - 1) for key, value in fitted.items())
        note = ", ".join(f"{key}={value:.3g}" for key, value in fitted.items())
        title = f"Shipped overheads of {name}, against the fit"
        yield PlannerCheck(title, drift, None, columns={"note": note})
    kinds = _kinds(fit)
    for kind in TimeKind:
        low, high = _spread(
            np.concatenate([(fit.measured / one)[kinds == kind] for one in left_out])
        )
        columns = {"note": f"from {low:.2f} to {high:.2f} times the prediction"}
        yield PlannerCheck(
            f"Width of the range of {kind}", high / low, None, "ratio", columns=columns
        )


def _speed_checks(models: Path) -> Iterator[PlannerCheck]:
    """Yields the longest that a full search takes, for two dense models and one of experts."""
    for pes, target_s in ((8, 0.5), (1024, 3.0)):
        slowest_s = 0.0
        for name in ("Llama-3.1-8B", "Llama-3.1-70B", "Qwen3-235B-A22B"):
            workload = Workload.from_model(models / name)
            machine = Machine.load("h100-superpod").with_values({"nodes": pes // 8})
            linear.price.cache_clear()
            began = time.perf_counter()
            plan(workload, machine, input_tokens=1024, output_tokens=256, users=8 * pes)
            slowest_s = max(slowest_s, time.perf_counter() - began)
        yield PlannerCheck(f"Slowest full search on {pes:,} GPUs", slowest_s, target_s, "seconds")
