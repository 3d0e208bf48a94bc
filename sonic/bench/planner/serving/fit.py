"""Fits the engines' overheads to measured runs, and again with each model and each GPU left out.

The unknowns are logarithms: a pooled value of each overhead, and each engine's difference from it.
Weak pulls towards a guess and towards the pool keep an overhead sensible where there are few runs.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import astuple, fields
from functools import cached_property
from typing import NamedTuple

import numpy as np

from sonic.bench.planner.serving.runs import PublishedRun
from sonic.core.census import Flags, Floats
from sonic.planner.serving.engines import EngineOverheads

FITTED_ENGINES = ("vllm", "sglang", "trtllm")
_GUESS = EngineOverheads(
    step_s=0.4e-3,
    sequence_s=10e-6,
    static_step_s=0.4e-3,
    static_sequence_s=10e-6,
    request_s=15e-3,
    prompt_token_s=1e-6,
    eager_block_s=0.4e-3,
    block_launches=6.0,
    activation_passes=8.0,
    block_scale_slowdown=1.0,
    dequantising_slowdown=1.0,
    convoy_share=0.2,
)
"""The fit starts from these round figures."""
_COUNT = len(astuple(_GUESS))
_NAMES = [field.name for field in fields(EngineOverheads)]
_POOL_PULLS = [20.0 if name.endswith("_slowdown") else 2.0 for name in _NAMES]
"""One over the variance that is expected of each logarithm, before any run is seen."""
_OWN = {
    "step_s": 2.0,
    "request_s": 2.0,
    "block_launches": 2.0,
    "static_step_s": 0.3,
    "static_sequence_s": 0.3,
}
"""The overheads in which engines differ, each with its pull. They share the others."""
_ENGINE_PULLS = [_OWN.get(name, 1e9) for name in _NAMES]
_IS_STATIC = [name.startswith("static_") for name in _NAMES]
_SCALES = {"ttft": 0.25}
_USUAL_SCALE = 0.1
"""The error of a metric beyond which a run counts less and less, as an outlier."""
_ROUNDS = 2
_ITERATIONS = 40
_LONGEST_MOVE = 0.4
_NUDGE = 0.02


class OverheadsFit:
    """Holds an entry for each measurement of some runs, in order."""

    def __init__(self, runs: Sequence[PublishedRun]) -> None:
        self._runs = runs
        self.runs = [run for run in runs for _ in run.measured]
        self.metrics = np.array([metric for run in runs for metric, _ in run.measured])
        self.measured: Floats = np.array([s for run in runs for _, s in run.measured])
        self._scales = np.array([_SCALES.get(metric, _USUAL_SCALE) for metric in self.metrics])
        series = [
            (run.setup.model, run.setup.gpu, run.setup.engine, metric)
            for run, metric in zip(self.runs, self.metrics, strict=True)
        ]
        sizes = Counter(series)
        # The runs of one model, GPU and release share most of their error, so they count as one.
        self._weights = np.array([1 / sizes[one] for one in series])
        self._is_dated = np.array([run.setup.is_dated for run in self.runs])

    def column(self, name: str) -> np.ndarray:
        return np.array([getattr(run.setup, name) for run in self.runs])

    @cached_property
    def overheads(self) -> dict[str, EngineOverheads]:
        """The result on all the runs."""
        return _overheads_of(self._optimum.unknowns)

    def left_out(self, name: str) -> Floats:
        """Predicts each measurement from a fit to those with other values in a column."""
        values = self.column(name)
        predicted = np.zeros(len(values))
        for value in np.unique(values):
            own = values == value
            runs = [run for run in self._runs if getattr(run.setup, name) == value]
            predicted[own] = predict(runs, _overheads_of(self._solve(self._optimum, ~own)))
        return predicted

    @cached_property
    def _optimum(self) -> "_Linearisation":
        expansion = self._expanded(np.zeros((1 + len(FITTED_ENGINES)) * _COUNT))
        for _ in range(_ROUNDS):
            expansion = self._expanded(self._solve(expansion, np.ones(len(self.runs), np.bool_)))
        return expansion

    def _expanded(self, unknowns: Floats) -> "_Linearisation":
        predicted = predict(self._runs, _overheads_of(unknowns))
        nudges = np.log1p(_NUDGE) * np.eye(_COUNT, len(unknowns))
        nudged = [predict(self._runs, _overheads_of(unknowns + one)) for one in nudges]
        shares = (np.stack(nudged, axis=1) / predicted[:, None] - 1) / _NUDGE
        is_of_engine = np.array([run.engine for run in self.runs])[:, None] == FITTED_ENGINES
        groups = np.hstack([np.ones((len(self.runs), 1)), is_of_engine])
        return _Linearisation(unknowns, np.log(predicted / self.measured), shares, groups)

    def _solve(self, expansion: "_Linearisation", used: Flags) -> Floats:
        """Minimises a Cauchy loss of the `used` rows, by reweighted Gauss-Newton from the guess."""
        pulls = np.array(_POOL_PULLS + _ENGINE_PULLS * len(FITTED_ENGINES))
        unknowns = np.zeros_like(expansion.unknowns)
        for _ in range(_ITERATIONS):
            errors, slopes = expansion.at(unknowns)
            # An old release says what static batches cost the host, and nothing of today's kernels.
            slopes[self._is_dated] *= np.tile(_IS_STATIC, 1 + len(FITTED_ENGINES))
            weighted = slopes.T * (used * self._weights / (self._scales**2 + errors**2))
            gradient = weighted @ errors + pulls * unknowns
            move = np.linalg.solve(weighted @ slopes + np.diag(pulls), -gradient)
            unknowns = unknowns + np.clip(move, -_LONGEST_MOVE, _LONGEST_MOVE)
        return unknowns


class _Linearisation(NamedTuple):
    """Stands in for the model near some `unknowns`, where a time is linear in each overhead."""

    unknowns: Floats
    errors: Floats
    shares: Floats
    """The share of each prediction that is proportional to each overhead."""
    groups: Floats
    """Which sets of unknowns each row depends on: the pool's, and its own engine's."""

    def at(self, unknowns: Floats) -> tuple[Floats, Floats]:
        """Returns the errors, and their slopes along each unknown."""
        factors = np.exp(self.groups @ (unknowns - self.unknowns).reshape(-1, _COUNT))
        growth = np.maximum(1 + (self.shares * (factors - 1)).sum(axis=1), 0.05)
        slopes = self.groups[:, :, None] * (self.shares * factors / growth[:, None])[:, None]
        return self.errors + np.log(growth), slopes.reshape(len(growth), -1)


def _overheads_of(unknowns: Floats) -> dict[str, EngineOverheads]:
    """Returns the overheads of each engine. Those of "other" are the pooled ones."""
    pooled, *differences = unknowns.reshape(-1, _COUNT)
    found = {}
    for name, difference in zip(
        ("other", *FITTED_ENGINES), (0 * pooled, *differences), strict=True
    ):
        found[name] = EngineOverheads(
            *(np.array(astuple(_GUESS)) * np.exp(pooled + difference)).tolist()
        )
    return found


def predict(runs: Sequence[PublishedRun], overheads: dict[str, EngineOverheads]) -> Floats:
    return np.array([seconds for run in runs for seconds in run.predicted(overheads[run.engine])])
