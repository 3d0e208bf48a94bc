"""Turns the time of a step into that of a request, under static or continuous batching.

Times are arrays with an entry for each `Part`, so that every result says where its time goes.
"""

import math
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple, Protocol

import numpy as np

from sonic.core.census import Floats
from sonic.planner.serving.engines import STEP_TOKENS, EngineOverheads

_WAITING_STEPS = 1.5
"""A request arrives halfway through a step on average, when the next is already scheduled."""


class Part(IntEnum):
    """Indexes the things on which a request's time is spent."""

    LINEAR_LAYERS = 0
    EXPERTS = 1
    ATTENTION = 2
    SMALL_OPERATORS = 3
    HEAD_AND_SAMPLING = 4
    ALL_REDUCE = 5
    PIPELINE_SENDS = 6
    PIPELINE_BUBBLES = 7
    ENGINE = 8
    OTHER_PREFILL = 9
    QUEUEING = 10

    @property
    def title(self) -> str:
        special = {Part.ALL_REDUCE: "all-reduce", Part.OTHER_PREFILL: "other requests' prefill"}
        return special.get(self, self.name.lower().replace("_", " "))

    def taking(self, seconds: float) -> Floats:
        """Returns a time that is all spent on this part."""
        parts = np.zeros(PARTS)
        parts[self] = seconds
        return parts


PARTS = len(Part)


@dataclass(frozen=True)
class Load:
    """Describes the requests that one replica serves."""

    input_tokens: int
    output_tokens: int
    users: int
    static: bool = False
    """Whether they start together, once. Otherwise each is replaced as it ends."""
    most_running: int | None = None
    """The engine's limit on its batch, if it is set below what the KV cache holds."""

    @property
    def tokens(self) -> int:
        return self.input_tokens + self.output_tokens

    @property
    def context(self) -> float:
        """Gives the mean tokens in the KV cache of a request that decodes."""
        return self.input_tokens + self.output_tokens / 2


class Batch(NamedTuple):
    """Describes the work of one step. Its numbers are means, and need not be whole."""

    decodes: float
    """The requests that get their next token."""
    prefill_tokens: float
    prompt: int
    """The length of each prompt."""
    context: float
    """The tokens in the KV cache of each request that decodes."""

    @property
    def requests(self) -> float:
        """Counts the requests that get a token from the step."""
        return self.decodes + self.prefill_tokens / self.prompt


class StepTime(NamedTuple):
    """Holds the time of one batch's step."""

    parts: Floats
    """The time from entering the first pipeline stage to leaving the last."""
    beat_s: float
    """The time of the slowest stage, after which the next batch can follow."""

    def bubble_seconds(self, batches: int) -> float:
        """Returns how long it waits for the other batches that share the pipeline."""
        return max(batches * self.beat_s - float(self.parts.sum()), 0.0) if batches > 1 else 0.0

    def among(self, batches: int) -> Floats:
        """Returns the time from one step to its next, while so many batches share the pipeline."""
        return self.parts + Part.PIPELINE_BUBBLES.taking(self.bubble_seconds(batches))


class StepModel(Protocol):
    """Prices the steps of one replica."""

    @property
    def depth(self) -> int:
        """The number of pipeline stages."""

    @property
    def overheads(self) -> EngineOverheads: ...

    def step(self, batch: Batch) -> StepTime: ...


class Service(NamedTuple):
    """Holds the mean times of a request, and the rate at which requests end."""

    ttft: Floats
    tpot: Floats
    requests_per_s: float


def serve(pipeline: StepModel, load: Load, running: int) -> Service:
    """Prices a load of which the KV cache holds `running` requests at a time."""
    overheads = pipeline.overheads
    front_s = overheads.request_s + overheads.prompt_token_s * load.input_tokens
    if load.static:
        return _static(pipeline, load, running, front_s)
    spread_ttft, spread_tpot = _spread_out(pipeline, load, running)
    convoy_ttft, convoy_tpot = _in_convoy(pipeline, load, running)
    share = overheads.convoy_share
    ttft = share * convoy_ttft + (1 - share) * spread_ttft
    tpot = share * convoy_tpot + (1 - share) * spread_tpot
    # By Little's law, a request lasts as long as the replica takes to end one for every user.
    held_s = _request_seconds(ttft, tpot, load)
    request_s = max(held_s + front_s, held_s * load.users / running)
    ttft = ttft + Part.ENGINE.taking(front_s)
    ttft[Part.QUEUEING] += max(request_s - held_s - front_s, 0.0)
    return Service(ttft, tpot, load.users / request_s)


def _static(pipeline: StepModel, load: Load, running: int, front_s: float) -> Service:
    """Prices batches that each prefill whole and then decode, and that run one after another."""
    full_batches, rest = divmod(load.users, running)
    ttft = Part.ENGINE.taking(front_s)
    tpot = np.zeros(PARTS)
    elapsed_s = 0.0
    for size, count in ((running, full_batches), (rest, 1)):
        if size:
            _, prefill = _prefill(pipeline, load, size)
            decode = _decode(pipeline, load, size)
            batch_s = _request_seconds(prefill, decode, load)
            waiting = Part.QUEUEING.taking(elapsed_s + (count - 1) / 2 * batch_s)
            ttft += size * count / load.users * (prefill + waiting)
            tpot += size * count / load.users * decode
            elapsed_s += count * batch_s
    return Service(ttft, tpot, load.users / (elapsed_s + front_s))


def _in_convoy(pipeline: StepModel, load: Load, running: int) -> tuple[Floats, Floats]:
    """Gives TTFT and TPOT of requests that arrive together, and are prefilled in turn.

    The mean request waits for half of the others before its first token, and for half after it.
    """
    first, whole = _prefill(pipeline, load, running)
    half = Part.OTHER_PREFILL.taking(max(whole.sum() - first.sum(), 0.0) / 2)
    return first + half, _decode(pipeline, load, running) + half / max(load.output_tokens - 1, 1)


def _spread_out(pipeline: StepModel, load: Load, running: int) -> tuple[Floats, Floats]:
    """Gives TTFT and TPOT of requests that arrive evenly, and are prefilled among the decodes."""
    batches = min(pipeline.depth, running)
    members = running / batches
    chunks = math.ceil(load.input_tokens / STEP_TOKENS)
    chunk_tokens = load.input_tokens / chunks
    steps = chunks + load.output_tokens - 1
    waits = (1 - 1 / members) * _WAITING_STEPS
    # In a request's life, each other request of its batch is prefilled once.
    mixed_share = min((members - 1) * chunks / max(steps - chunks + waits, 1e-9), 1.0)
    size = members * steps / (steps + waits)
    chunks_at_once = max(size * chunks / steps, 1.0)
    # Prompts that find no room in a step wait, and fewer requests then decode.
    admitted = min(STEP_TOKENS / (chunks_at_once * chunk_tokens), 1.0)
    decodes = admitted * max(size - chunks_at_once, 0.0)
    prefill_tokens = admitted * chunks_at_once * chunk_tokens
    mixed = pipeline.step(Batch(decodes, prefill_tokens, load.input_tokens, load.context))
    mixed_s = mixed.among(batches).sum()
    decode = pipeline.step(Batch(admitted * size, 0, load.input_tokens, load.context))
    tpot = decode.among(batches)
    tpot[Part.OTHER_PREFILL] = mixed_share * max(mixed_s - tpot.sum(), 0.0)
    waiting_s = waits * tpot.sum() + (1 / admitted - 1) * (steps + waits) * mixed_s
    # A prompt's chunks follow each other through the pipeline as closely as other batches allow.
    own = _train(mixed._replace(beat_s=batches * mixed.beat_s), chunks)
    own[Part.PIPELINE_BUBBLES] += mixed.bubble_seconds(batches)
    return own + Part.QUEUEING.taking(waiting_s), tpot


def _prefill(pipeline: StepModel, load: Load, requests: int) -> tuple[Floats, Floats]:
    """Gives the times until the first and the last of some prompts have been prefilled."""
    tokens = requests * load.input_tokens
    step_tokens = min(tokens / min(pipeline.depth, requests), STEP_TOKENS)
    step = pipeline.step(Batch(0, step_tokens, load.input_tokens, 0))
    return _train(step, max(load.input_tokens / step_tokens, 1)), _train(step, tokens / step_tokens)


def _train(step: StepTime, count: float) -> Floats:
    """Gives the time of so many like steps that follow each other through the pipeline."""
    parts: Floats = step.parts * (1 + (count - 1) * step.beat_s / step.parts.sum())
    return parts


def _decode(pipeline: StepModel, load: Load, requests: int) -> Floats:
    """Gives the time between tokens with no prefill. Each stage has a batch of its own."""
    batches = min(pipeline.depth, requests)
    step = pipeline.step(Batch(requests / batches, 0, load.input_tokens, load.context))
    return step.among(batches)


def _request_seconds(ttft: Floats, tpot: Floats, load: Load) -> float:
    return float(ttft.sum() + (load.output_tokens - 1) * tpot.sum())
