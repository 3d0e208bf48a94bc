"""Holds the closed forms of the load against a scheduler that is simulated step by step."""

from collections import deque
from dataclasses import dataclass, replace

import numpy as np
import pytest

from sonic.planner.serving.engines import POOLED, STEP_TOKENS
from sonic.planner.serving.load import Batch, Load, Part, StepTime, serve

_BARE = replace(POOLED, request_s=0.0, prompt_token_s=0.0, convoy_share=0.0)


def _step_seconds(tokens):
    return 10e-3 + 40e-6 * tokens


@dataclass(frozen=True)
class _LinearPipeline:
    depth: int = 1
    overheads: object = _BARE

    def step(self, batch: Batch) -> StepTime:
        seconds = _step_seconds(batch.decodes + batch.prefill_tokens)
        return StepTime(Part.LINEAR_LAYERS.taking(seconds), seconds / self.depth)


def _simulated(load, slots):
    """Returns the mean TPOT and request time under chunked prefill. Answers vary in length."""
    random = np.random.default_rng(0)
    queue = deque([0.0] * load.users)
    running, tpots, requests = [], [], []
    now = 0.0
    while len(requests) < 12 * load.users:
        while queue and len(running) < slots:
            length = round(load.output_tokens * random.uniform(0.7, 1.3))
            running.append(
                {"came": queue.popleft(), "prompt": load.input_tokens, "made": 0, "length": length}
            )
        decodes = sum(not one["prompt"] for one in running)
        room = STEP_TOKENS
        for one in running:
            taken = min(one["prompt"], room)
            one["prompt"] -= taken
            room -= taken
        now += _step_seconds(decodes + STEP_TOKENS - room)
        for one in [one for one in running if not one["prompt"]]:
            one["made"] += 1
            one.setdefault("first", now)
            if one["made"] == one["length"]:
                running.remove(one)
                queue.append(now)
                tpots.append((now - one["first"]) / (one["length"] - 1))
                requests.append(now - one["came"])
    settled = slice(3 * load.users, None)
    return np.mean(tpots[settled]), np.mean(requests[settled])


@pytest.mark.parametrize(
    ("load", "slots"),
    [
        (Load(1024, 100, 1), 1),
        (Load(1024, 100, 16), 16),
        (Load(20000, 100, 8), 8),
        (Load(256, 20, 64), 64),
        (Load(1024, 100, 32), 8),
        (Load(4096, 10, 64), 64),
    ],
)
def test_continuous_batching_agrees_with_a_simulated_scheduler(load, slots):
    tpot_s, request_s = _simulated(load, slots)
    ttft, tpot, rate = serve(_LinearPipeline(), load, slots)
    assert tpot.sum() == pytest.approx(tpot_s, rel=0.1)
    predicted_s = ttft.sum() + (load.output_tokens - 1) * tpot.sum()
    assert predicted_s == pytest.approx(request_s, rel=0.1)
    assert rate * predicted_s == pytest.approx(load.users)


def test_static_batches_that_do_not_fit_together_run_one_after_another():
    def batch_seconds(size):
        return _step_seconds(size * 100) + 9 * _step_seconds(size)

    *_, rate = serve(_LinearPipeline(), Load(100, 10, 10, static=True), 4)
    assert 10 / rate == pytest.approx(2 * batch_seconds(4) + batch_seconds(2))


def test_a_convoy_waits_for_half_of_the_other_prompts():
    pipeline = _LinearPipeline(overheads=replace(_BARE, convoy_share=1.0))
    ttft, *_ = serve(pipeline, Load(STEP_TOKENS, 10, 9), 9)
    assert ttft.sum() == pytest.approx(5 * _step_seconds(STEP_TOKENS))


def test_each_stage_of_a_pipeline_has_a_batch_of_its_own():
    _, tpot, _ = serve(_LinearPipeline(depth=4), Load(100, 10, 400, static=True), 400)
    assert tpot.sum() == pytest.approx(_step_seconds(100))
