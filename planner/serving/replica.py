"""Prices one replica of a model under a load: its times, its memory, and where the time goes."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache, partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from sonic.core.census import Floats
from sonic.core.device import Device
from sonic.core.dtypes import NarrowType
from sonic.core.errors import SonicError
from sonic.core.formatting import format_bytes
from sonic.planner.cost.accuracy import link_accuracy
from sonic.planner.cost.collectives import sweep_seconds
from sonic.planner.cost.collectives.libraries import RoutedGroups
from sonic.planner.cost.collectives.symmetric import quickest_seconds
from sonic.planner.ir.steps import Op
from sonic.planner.ir.workload import ModelWorkload
from sonic.planner.serving.engines import ENGINES, MEMORY_SHARE, STEP_TOKENS, Engine
from sonic.planner.serving.linear import TOKENS, Kernels
from sonic.planner.serving.load import Batch, Load, Part, serve
from sonic.planner.serving.ranges import SPREADS, kind_of
from sonic.planner.serving.sharding import ShardedModel
from sonic.planner.serving.step import (
    GroupLinks,
    PricedPipeline,
    PricedStage,
    StageShard,
    TokenCurve,
)
from sonic.topologies.machine import Machine, positions_of
from sonic.topologies.network.routes import Route, pair_route, routes
from sonic.topologies.tree import LinkKind

_LIVE_ACTIVATIONS = 4
"""How many tensors of a step's hidden features are alive at once, beside a layer's result."""


class PipelineStage(NamedTuple):
    """Names the PEs of one stage of a pipeline, and counts its transformer blocks."""

    pes: tuple[int, ...]
    """Its tensor-parallel group."""
    blocks: int


_Stages = tuple[PipelineStage, ...]


@dataclass(frozen=True)
class Estimate:
    """Holds the mean times of a replica's requests. Each range is the least and the most."""

    ttft_seconds: float
    tpot_seconds: float
    request_seconds: float
    tokens_per_second: float
    max_users: int
    """The requests that the KV cache holds at their full length. Further ones queue."""
    running: int
    kv_bytes: int
    """The KV cache of the running requests, on all the replica's PEs."""
    weight_bytes: tuple[int, ...]
    """The weights on one PE of each stage."""
    prefill_parts: Mapping[str, float]
    decode_parts: Mapping[str, float]
    ttft_range: tuple[float, float]
    tpot_range: tuple[float, float]
    request_range: tuple[float, float]
    tokens_per_second_range: tuple[float, float]


class ReplicaPricer:
    """Prices replicas of one model on one machine, and keeps what they have in common."""

    def __init__(
        self,
        workload: ModelWorkload,
        machine: Machine,
        *,
        engine: Engine = ENGINES["sonic"],
        kv_dtype: str | None = None,
        reserve_bytes: int = 0,
        is_compact: bool = False,
    ) -> None:
        self._model = ShardedModel(
            workload, kv_dtype, Kernels(engine.has_sonic_kernels, is_compact)
        )
        self._machine = machine
        self._positions = positions_of(machine)
        self._engine = engine
        self._reserve_bytes = reserve_bytes
        self._pair_route = cache(partial(pair_route, machine.root))
        self._shards = cache(self._shards)  # type: ignore[method-assign]
        self._group_route = cache(self._group_route)  # type: ignore[method-assign]
        self._links = cache(self._links)  # type: ignore[method-assign]
        self._send = cache(self._send)  # type: ignore[method-assign]
        self._placed = cache(self._placed)  # type: ignore[method-assign]
        self._stages = cache(self._stages)  # type: ignore[method-assign]
        self._link_error = cache(self._link_error)  # type: ignore[method-assign]
        # Searches for different numbers of users give most replicas the same loads again.
        self._replica = lru_cache(1 << 14)(self._replica)  # type: ignore[method-assign]

    @property
    def blocks(self) -> int:
        return len(self._model.kinds)

    def allows(self, tp: int, ep: int = 1) -> bool:
        """Tells whether the heads and the experts can be shared out evenly."""
        return self._model.allows(tp, ep)

    def activations_on(self, device: Device) -> NarrowType | None:
        """Returns the type to which any layer rounds `x` on such a PE."""
        return self._model.activations_on(device)

    def weight_bytes(self, stages: Sequence[PipelineStage], ep: int = 1) -> tuple[int, ...]:
        """Returns the weights on one PE of each stage."""
        placed = self._placed(tuple(stages), ep)
        return tuple(math.ceil(max(one.weight_bytes for one in shards)) for shards in placed)

    def max_users(self, stages: Sequence[PipelineStage], load: Load, ep: int = 1) -> int:
        """Counts the requests whose whole KV cache fits beside the weights, on every stage."""
        shards = {shard for shards in self._placed(tuple(stages), ep) for shard in shards}
        return max(min(int(self._free_bytes(s) // s.cache_bytes(load.tokens)) for s in shards), 0)

    def block_seconds(self, pes: Sequence[int], load: Load, ep: int = 1) -> float:
        """Returns the mean block's share of the time that a group spends on the load."""
        pipeline = self.pipeline([PipelineStage(tuple(pes), self.blocks)], load, ep)
        decode = pipeline.step(Batch(load.users, 0, load.input_tokens, load.context))
        prefill = pipeline.step(Batch(0, load.input_tokens, load.input_tokens, 0))
        return (load.users * prefill.beat_s + load.output_tokens * decode.beat_s) / self.blocks

    def pipeline(self, stages: Sequence[PipelineStage], load: Load, ep: int = 1) -> PricedPipeline:
        """Returns the model of a step of these stages."""
        distinct = self._stages(tuple(stages), ep)
        overheads = self._engine.overheads_under(static=load.static)
        return PricedPipeline(distinct, len(stages), self._model.sizes, overheads)

    def replica(self, stages: Sequence[PipelineStage], load: Load, *, ep: int = 1) -> Estimate:
        """Prices a load on these stages, whose blocks must add up to the model's."""
        return self._replica(tuple(stages), load, ep)

    def _replica(self, stages: tuple[PipelineStage, ...], load: Load, ep: int) -> Estimate:
        weight_bytes = self.weight_bytes(stages, ep)
        max_users = self.max_users(stages, load, ep)
        if not max_users:
            raise SonicError(
                f"{format_bytes(max(weight_bytes))} of weights on a PE leave no room for the KV "
                f"cache of one request of {load.tokens:,} tokens. Use more PEs or narrower weights."
            )
        running = min(load.users, load.most_running or max_users, max_users)
        pipeline = self.pipeline(stages, load, ep)
        ttft, tpot, requests_per_s = serve(pipeline, load, running)
        ttft_s, tpot_s = float(ttft.sum()), float(tpot.sum())
        ttft_spread, tpot_spread = (
            SPREADS[kind_of(pipeline.devices, static=load.static, is_ttft=is_ttft)]
            for is_ttft in (True, False)
        )
        link_error = self._link_error(stages)
        ttft_range = ttft_spread.around(ttft_s, link_error * _link_share(ttft))
        tpot_range = tpot_spread.around(tpot_s, link_error * _link_share(tpot))
        request = ttft + (load.output_tokens - 1) * tpot
        request_s = float(request.sum())
        # Waiting moves time between TTFT and TPOT, so their sum is known as well as TPOT is.
        spread = tpot_spread if load.output_tokens > 1 else ttft_spread
        low_s, high_s = spread.around(request_s, link_error * _link_share(request))
        rate = requests_per_s * load.output_tokens
        placed = zip(stages, self._placed(stages, ep), strict=True)
        request_bytes = sum(len(stage.pes) * s[0].cache_bytes(load.tokens) for stage, s in placed)
        return Estimate(
            ttft_seconds=ttft_s,
            tpot_seconds=tpot_s,
            request_seconds=request_s,
            tokens_per_second=rate,
            max_users=max_users,
            running=running,
            kv_bytes=round(running * request_bytes),
            weight_bytes=weight_bytes,
            prefill_parts=_named(ttft),
            decode_parts=_named(tpot),
            ttft_range=ttft_range,
            tpot_range=tpot_range,
            request_range=(low_s, high_s),
            tokens_per_second_range=(rate * request_s / high_s, rate * request_s / low_s),
        )

    def _free_bytes(self, shard: StageShard) -> float:
        """Returns the room for the KV cache, beside the weights and the largest step's tensors."""
        hidden, _, dtype = self._model.sizes
        features = _LIVE_ACTIVATIONS * hidden + shard.column_features / shard.blocks
        taken_bytes = shard.weight_bytes + STEP_TOKENS * features * dtype.nbytes
        return MEMORY_SHARE * shard.device.memory_bytes - taken_bytes - self._reserve_bytes

    def _placed(self, stages: _Stages, ep: int) -> list[tuple[StageShard, ...]]:
        placed = []
        first = 0
        for pes, blocks in stages:
            placed.append(self._shards(pes, first, blocks, ep))
            first += blocks
        if first != self.blocks or min(stage.blocks for stage in stages) < 1:
            raise SonicError(
                f"the stages have {[stage.blocks for stage in stages]} blocks, and the model has "
                f"{self.blocks}. Give each block to one stage, and each stage at least one."
            )
        return placed

    def _shards(
        self, pes: tuple[int, ...], first: int, blocks: int, ep: int
    ) -> tuple[StageShard, ...]:
        types = self._machine.root.devices
        devices = types if len(types) == 1 else dict.fromkeys(self._machine.pes[pe] for pe in pes)
        span = range(first, first + blocks)
        return tuple(self._model.shard(device, span, len(pes), ep) for device in devices)

    def _stages(self, stages: _Stages, ep: int) -> tuple[tuple[PricedStage, int], ...]:
        """Returns each distinct stage, with the number of stages that are like it."""
        sends = [self._send(route) for route in self._send_routes(stages)]
        links = (self._links(self._group_route(s.pes), len(s.pes)) for s in stages)
        priced = map(PricedStage, self._placed(stages, ep), links, [*sends, None])
        return tuple(Counter(priced).items())

    def _group_route(self, pes: tuple[int, ...]) -> Route:
        if len(pes) == 1:
            return ()
        return routes(self._machine.root, np.array([[self._positions[pe] for pe in pes]]))[0]

    def _send_routes(self, stages: Sequence[PipelineStage]) -> list[Route]:
        leaders = [self._positions[stage.pes[0]] for stage in stages]
        return [self._pair_route(*pair) for pair in pairwise(leaders)]

    def _links(self, route: Route, tp: int) -> GroupLinks:
        hidden, vocabulary, dtype = self._model.sizes
        sizes = (TOKENS * hidden * dtype.nbytes).tolist()
        logit_sizes = (TOKENS * vocabulary * dtype.nbytes).tolist()
        if self._engine.has_sonic_kernels:
            # Its partial sums travel in the accumulator's type.
            widening = dtype.accumulator.nbytes / dtype.nbytes
            group = RoutedGroups.of(tp, (route,), self._machine.root.devices)
            sums = [group.seconds(Op.ALL_REDUCE, nbytes * widening, dtype) for nbytes in sizes]

            def gathers(buffers: list[int]) -> TokenCurve:
                return TokenCurve([group.seconds(Op.ALL_GATHER, one, dtype) for one in buffers])

            of_hidden = gathers(sizes) if self._model.has_lone_layers else None
            return GroupLinks(TokenCurve(sums), gathers(logit_sizes), of_hidden)
        if self._engine.has_own_all_reduce:
            sums = [quickest_seconds(Op.ALL_REDUCE, nbytes, tp, route) for nbytes in sizes]
        else:
            sums = sweep_seconds(Op.ALL_REDUCE, sizes, tp, route)
        return GroupLinks(
            TokenCurve(sums), TokenCurve(sweep_seconds(Op.ALL_GATHER, logit_sizes, tp, route))
        )

    def _send(self, route: Route) -> TokenCurve:
        hidden, _, dtype = self._model.sizes
        sizes = (TOKENS * hidden * dtype.nbytes).tolist()
        return TokenCurve(sweep_seconds(Op.SEND_RECV, sizes, 2, route))

    def _link_error(self, stages: _Stages) -> float:
        """Returns the error of the least known link but NVLink, whose error the ranges have."""
        crossed = [*(self._group_route(s.pes) for s in stages), *self._send_routes(stages)]
        links = (crossing.link for route in crossed for crossing in route)
        errors = (link_accuracy(one).error for one in links if one.kind is not LinkKind.NVLINK)
        return max(errors, default=0.0)


def _link_share(parts: Floats) -> float:
    """Returns the share of a time that rests on links. Waiting is taken to be like the rest."""
    own_s = parts[: Part.OTHER_PREFILL].sum() - parts[Part.PIPELINE_BUBBLES]
    return float((parts[Part.ALL_REDUCE] + parts[Part.PIPELINE_SENDS]) / own_s)


def _named(parts: Floats) -> dict[str, float]:
    return {
        title: seconds for title, seconds in zip(_TITLES, parts.tolist(), strict=True) if seconds
    }


_TITLES = [part.title for part in Part]
