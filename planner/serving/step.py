"""The time of one step of a replica: each pipeline stage's operators, collectives and sends."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from sonic.core.census import Floats
from sonic.core.cost.paths import PATHS
from sonic.core.device import Device
from sonic.core.dtypes import DType
from sonic.planner.serving.attention import AttentionShard
from sonic.planner.serving.engines import EngineOverheads
from sonic.planner.serving.linear import TOKENS
from sonic.planner.serving.load import PARTS, Batch, Part, StepTime

_SAMPLING_LAUNCHES = 8
_LOGIT_BYTES = 16
"""The traffic for each logit: it is widened to fp32, and read for a softmax and for a choice."""
_FEATURE_PASSES = 1.5
"""An activation or a rotary embedding reads a column-parallel layer's result, and writes half."""

_TOKENS: list[int] = TOKENS.tolist()


class TokenCurve:
    """Interpolates a time that is known at each of `TOKENS`, and continues it in proportion."""

    def __init__(self, seconds: Floats | Sequence[float]) -> None:
        # No kernel gets faster with more tokens, since it could always be given padding.
        padded = np.minimum.accumulate(np.array(seconds)[::-1])[::-1]
        # Nor does a token get dearer: batches vary about their mean, which evens out tiles' steps.
        self._seconds: list[float] = (np.minimum.accumulate(padded / TOKENS) * TOKENS).tolist()

    def __call__(self, tokens: float) -> float:
        seconds = self._seconds
        above = bisect_left(_TOKENS, tokens)
        if above == 0:
            return seconds[0]
        if above == len(_TOKENS):
            return seconds[-1] * tokens / _TOKENS[-1]
        low, high = _TOKENS[above - 1], _TOKENS[above]
        rise_s = seconds[above] - seconds[above - 1]
        return seconds[above - 1] + rise_s * (tokens - low) / (high - low)


class ModelSizes(NamedTuple):
    hidden: int
    vocabulary: int
    dtype: DType


@dataclass(frozen=True, eq=False)
class StageShard:
    """Holds what one PE of a pipeline stage computes and keeps, summed over the stage's blocks."""

    device: Device
    blocks: int
    linear: TokenCurve
    block_scaled_share: float
    """The share of `linear` spent in a library's kernels for weights with blocks of scales."""
    experts: TokenCurve
    dequantises_experts: bool
    head: TokenCurve | None
    """Only the last stage has the head."""
    attentions: tuple[tuple[AttentionShard, int], ...]
    """Each kind of attention, with the number of blocks that have it."""
    column_features: int
    """The outputs of its column-parallel layers, on which small operators then work."""
    weight_bytes: float
    all_reduces: int
    all_gathers: tuple[tuple[int, int], ...]
    """Each width of a result that is gathered whole, with the number of layers that have it."""

    def cache_bytes(self, tokens: float) -> float:
        return sum(count * one.cache_bytes(tokens) for one, count in self.attentions)


class GroupLinks(NamedTuple):
    """Holds the times of a tensor-parallel group's collectives."""

    all_reduce: TokenCurve
    gather_logits: TokenCurve
    gather_hidden: TokenCurve | None = None
    """The time to gather hidden features, if any layer joins no tensor-parallel group."""


class PricedStage(NamedTuple):
    """Holds all that the time of one pipeline stage depends on."""

    shards: tuple[StageShard, ...]
    """There is one for each type of PE in the stage's group."""
    links: GroupLinks
    send: TokenCurve | None
    """The time to pass the tokens' hidden features to the next stage."""


@dataclass(frozen=True)
class PricedPipeline:
    """Implements `StepModel`."""

    stages: tuple[tuple[PricedStage, int], ...]
    """Each distinct stage, with the number of stages that are like it."""
    depth: int
    sizes: ModelSizes
    overheads: EngineOverheads

    @property
    def devices(self) -> list[Device]:
        return [shard.device for stage, _ in self.stages for shard in stage.shards]

    def step(self, batch: Batch) -> StepTime:
        parts = np.zeros(PARTS)
        beat_s = 0.0
        for stage, count in self.stages:
            own = max((self._stage_parts(stage, one, batch) for one in stage.shards), key=sum)
            beat_s = max(beat_s, sum(own))
            parts += np.multiply(own, count)
        host_s = self.overheads.step_s + self.overheads.sequence_s * batch.requests
        parts[Part.ENGINE] += host_s
        return StepTime(parts, beat_s + host_s)

    def _stage_parts(self, stage: PricedStage, shard: StageShard, batch: Batch) -> list[float]:
        overheads, device = self.overheads, shard.device
        hidden, vocabulary, dtype = self.sizes
        tokens = batch.decodes + batch.prefill_tokens
        bytes_per_s = device.bytes_per_s * PATHS["dense"].bandwidth_share
        parts = [0.0] * PARTS
        scaling = 1 + shard.block_scaled_share * (overheads.block_scale_slowdown - 1)
        parts[Part.LINEAR_LAYERS] = scaling * shard.linear(tokens)
        dequantising = overheads.dequantising_slowdown if shard.dequantises_experts else 1
        parts[Part.EXPERTS] = dequantising * shard.experts(tokens)
        for attention, count in shard.attentions:
            seconds = attention.decode_seconds(batch.decodes, batch.context, device, dtype)
            seconds += attention.prefill_seconds(batch.prefill_tokens, batch.prompt, device, dtype)
            parts[Part.ATTENTION] += count * seconds

        launches = overheads.block_launches * shard.blocks
        features = overheads.activation_passes * hidden * shard.blocks
        features += _FEATURE_PASSES * shard.column_features
        moving_s = tokens * features * dtype.nbytes / bytes_per_s
        parts[Part.SMALL_OPERATORS] = launches * device.launch_s + moving_s

        parts[Part.ALL_REDUCE] = shard.all_reduces * stage.links.all_reduce(tokens)
        if gather := stage.links.gather_hidden:
            gathers = shard.all_gathers
            parts[Part.ALL_REDUCE] += sum(n * gather(tokens * rows / hidden) for rows, n in gathers)
        if shard.head is not None:
            sampled = batch.requests
            head_s = shard.head(sampled) + stage.links.gather_logits(sampled)
            sampling_s = sampled * vocabulary * _LOGIT_BYTES / bytes_per_s
            parts[Part.HEAD_AND_SAMPLING] = (
                head_s + sampling_s + _SAMPLING_LAUNCHES * device.launch_s
            )
        if batch.prefill_tokens:
            parts[Part.ENGINE] = max(overheads.eager_block_s * shard.blocks - sum(parts), 0.0)
        if stage.send is not None:
            parts[Part.PIPELINE_SENDS] = stage.send(tokens)
        return parts
