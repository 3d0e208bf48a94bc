"""Cuts a model into the shards that the PEs of a pipeline stage hold."""

from collections import Counter
from dataclasses import dataclass, replace
from functools import cache
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from sonic.core.census import Floats
from sonic.core.cost.matmul import check_rate
from sonic.core.device import Device
from sonic.core.dtypes import VALUE_TYPES, NarrowType
from sonic.core.errors import SonicError
from sonic.core.formatting import enumerated
from sonic.planner.cost.experts import can_split, experts_bytes, experts_seconds
from sonic.planner.explain.unpriced import check_priceable
from sonic.planner.ir.architecture import Architecture, Attention, Role
from sonic.planner.ir.node import Node, Stage
from sonic.planner.ir.workload import ModelWorkload
from sonic.planner.serving import linear
from sonic.planner.serving.attention import AttentionShard
from sonic.planner.serving.linear import TOKENS, Kernels
from sonic.planner.serving.step import ModelSizes, StageShard, TokenCurve

_Weights = tuple[tuple[Role, Stage], ...]


@dataclass(frozen=True, eq=False)
class _BlockKind:
    """Stands for all the blocks that cost the same."""

    attention: Attention
    weights: _Weights
    lone: tuple[int, ...]
    """Numbers the stages that join no tensor-parallel group.

    Each of their layers is split by rows, and an all-gather gives every PE its whole result.
    """

    @property
    def has_whole_heads(self) -> bool:
        """Tells whether every PE gets all of q, k and v, and so attends with every head."""
        units = (self.weights[number][1].hidden for number in self.lone)
        return any(one and one.is_attention for one in units)

    @property
    def all_reduces(self) -> int:
        """Counts the sums of its attention's results, and of those of its MLP or experts."""
        has_lone_mlp = len(self.lone) > 2 * self.has_whole_heads
        has_experts = any(role is Role.EXPERTS for role, _ in self.weights)
        return (not self.has_whole_heads) + (has_experts or not has_lone_mlp)

    @property
    def gathered_features(self) -> list[int]:
        return [layer.shape[0] for number in self.lone for layer in self.weights[number][1].layers]


class _WeightsShard(NamedTuple):
    """Holds one PE's part of some weights. Its times are at each of `TOKENS`."""

    linear_s: Floats
    block_scaled_s: Floats
    """The part of `linear_s` that is in launches which are `PricedLaunch.is_block_scaled`."""
    experts_s: Floats
    dequantises_experts: bool
    column_features: int
    nbytes: float


class ShardedModel:
    """Prices each kind of block once for each type of PE and each degree."""

    def __init__(self, workload: ModelWorkload, kv_dtype: str | None, kernels: Kernels) -> None:
        architecture = _servable(workload)
        self.sizes = ModelSizes(architecture.hidden, architecture.vocabulary, workload.dtype)
        self._kv_element_bytes = next(
            one.nbytes for one in VALUE_TYPES if one == (kv_dtype or workload.dtype)
        )
        self._kernels = kernels

        def nameless(stage: Stage) -> Stage:
            return replace(stage, layers=tuple(replace(one, name="") for one in stage.layers))

        known: dict[tuple[Attention, _Weights], _BlockKind] = {}
        self.kinds = []
        for block in architecture.blocks:
            weights = tuple((role, nameless(stage)) for role, stage in workload.roles(block))
            key = block.attention, weights
            lone = _lone_stages(weights) if kernels.are_sonics else ()
            self.kinds.append(known.setdefault(key, _BlockKind(*key, lone)))
        self._distinct = tuple(known.values())

        after = workload.stages[architecture.blocks[-1].stages.stop :]
        self._is_tied = any(layer.untouchable for stage in after for layer in stage.layers)
        # Sonic leaves a tied head whole, and the other engines split every head by its rows.
        role = Role.REPLICATED if kernels.are_sonics and self._is_tied else Role.COLUMN
        self._head = tuple((role, nameless(stage)) for stage in after)
        embedding_bytes = architecture.hidden * architecture.vocabulary * workload.dtype.nbytes
        self._embedding_bytes = min(embedding_bytes, workload.other_bytes)
        self._small_bytes = (workload.other_bytes - self._embedding_bytes) / len(self.kinds)
        self._weights = cache(self._weights)  # type: ignore[method-assign]
        self._stage = cache(self._stage)  # type: ignore[method-assign]

    @property
    def has_lone_layers(self) -> bool:
        return any(kind.lone for kind in self._distinct)

    def allows(self, tp: int, ep: int) -> bool:
        """Tells whether all PEs get equal numbers of query heads, KV heads and experts."""
        attentions = [kind.attention for kind in self._distinct]
        splits_heads = all(
            one.heads % tp == 0
            and (one.latent or max(one.kv_heads, tp) % min(one.kv_heads, tp) == 0)
            for one in attentions
        )
        stages = (pair for kind in self._distinct for pair in kind.weights)
        experts = [stage.layers[0] for role, stage in stages if role is Role.EXPERTS]
        if not experts:
            return splits_heads and ep == 1
        return splits_heads and tp % ep == 0 and all(can_split(e, tp // ep, ep) for e in experts)

    def activations_on(self, device: Device) -> NarrowType | None:
        layers = (one for kind in self._distinct for _, s in kind.weights for one in s.layers)
        rounding = (one for one in layers if linear.rounds_x(one, device, self._kernels))
        return next((layer.activations for layer in rounding), None)

    def shard(self, device: Device, blocks: range, tp: int, ep: int) -> StageShard:
        """Returns what one PE has of these blocks. Stages that are alike get the same object."""
        counts = Counter(self.kinds[blocks.start : blocks.stop])
        kinds = tuple((kind, counts[kind]) for kind in self._distinct if kind in counts)
        return self._stage(device, kinds, blocks.start == 0, blocks.stop == len(self.kinds), tp, ep)

    def _stage(
        self,
        device: Device,
        kinds: tuple[tuple[_BlockKind, int], ...],
        is_first: bool,
        is_last: bool,
        tp: int,
        ep: int,
    ) -> StageShard:
        check_rate(device, self.sizes.dtype)
        blocks = sum(count for _, count in kinds)
        nbytes = self._small_bytes * blocks
        if is_first or (is_last and self._is_tied):
            nbytes += self._embedding_bytes / (1 if self._kernels.are_sonics else tp)
        nbytes += sum(count * self._weights(kind, device, tp, ep).nbytes for kind, count in kinds)
        nbytes += is_last * self._weights(None, device, tp, ep).nbytes
        # A step reads all the weights, so a cache that cannot hold them keeps none.
        device = device.holding(nbytes)
        shards = [(self._weights(kind, device, tp, ep), count) for kind, count in kinds]
        attentions: Counter[AttentionShard] = Counter()
        all_gathers: Counter[int] = Counter()
        for kind, count in kinds:
            parts = 1 if kind.has_whole_heads else tp
            attentions[AttentionShard.of(kind.attention, parts, self._kv_element_bytes)] += count
            all_gathers.update(kind.gathered_features * count)
        linear_s = np.sum([count * one.linear_s for one, count in shards], axis=0)
        block_scaled_s = np.sum([count * one.block_scaled_s for one, count in shards], axis=0)
        return StageShard(
            device=device,
            blocks=blocks,
            linear=TokenCurve(linear_s),
            block_scaled_share=float(np.mean(block_scaled_s / linear_s)),
            dequantises_experts=any(one.dequantises_experts for one, _ in shards),
            experts=TokenCurve(np.sum([count * one.experts_s for one, count in shards], axis=0)),
            head=TokenCurve(self._weights(None, device, tp, ep).linear_s) if is_last else None,
            attentions=tuple(attentions.items()),
            column_features=sum(count * one.column_features for one, count in shards),
            weight_bytes=nbytes,
            all_reduces=sum(count * kind.all_reduces for kind, count in kinds),
            all_gathers=tuple(all_gathers.items()),
        )

    def _weights(self, kind: _BlockKind | None, device: Device, tp: int, ep: int) -> _WeightsShard:
        """Prices the weights of one block, or for None those of the head."""
        linear_s, block_scaled_s, experts_s = np.zeros((3, len(TOKENS)))
        dequantises = False
        column_features = 0
        nbytes = 0.0
        for number, (role, stage) in enumerate(self._head if kind is None else kind.weights):
            if role is Role.EXPERTS:
                [node] = stage.layers
                experts_s += experts_seconds(
                    node, TOKENS, device, tp=tp // ep, ep=ep, activations=node.activations
                )
                nbytes += experts_bytes(node, tp=tp // ep, ep=ep)
                dequantises = _dequantises(node, device)
                continue
            is_lone = kind is not None and number in kind.lone
            split = (Role.COLUMN, replace(stage, hidden=None)) if is_lone else (role, stage)
            for launch in linear.launches(*split, tp, self._kernels):
                priced = linear.price(launch, device, self._kernels)
                linear_s += priced.seconds + linear.gather_seconds(launch, device)
                block_scaled_s += priced.seconds * priced.is_block_scaled
                column_features += priced.rows * (tp if is_lone else 1) * (role is Role.COLUMN)
                # The workload counts an untouchable weight among its other bytes.
                nbytes += priced.weight_bytes * (not launch.layers[0].untouchable)
        return _WeightsShard(
            linear_s, block_scaled_s, experts_s, dequantises, column_features, nbytes
        )


def _lone_stages(weights: _Weights) -> tuple[int, ...]:
    """Numbers both stages of each pair that activation order keeps Sonic from grouping."""
    lone: list[int] = []
    for number, ((_, first), (role, second)) in enumerate(pairwise(weights)):
        if role is Role.ROW and any(one.gathers_x for one in (*first.layers, *second.layers)):
            lone += number, number + 1
    return tuple(lone)


def _dequantises(layer: Node, device: Device) -> bool:
    """Tells whether a kernel widens a weight or scales its blocks. Tensor cores scale only fp4."""
    if layer.narrow is None:
        return False
    has_blocks = layer.narrow.scales.cols is not None and layer.narrow.type is not NarrowType.FP4
    return has_blocks or linear.rounded_on(layer, device) is None


def _servable(workload: ModelWorkload) -> Architecture:
    """Returns the model's architecture, and refuses one whose step cannot be priced whole."""
    check_priceable(workload)
    architecture = workload.architecture
    remedy = "Leave out the serving options to plan its linear layers alone."
    if architecture is None or not architecture.blocks:
        raise SonicError(
            f"cannot predict how {workload.name} serves: it is not a decoder-only language model "
            f"whose attention Sonic can read from its config. {remedy}"
        )
    if unpriced := architecture.unpriced:
        raise SonicError(
            f"cannot predict how {workload.name} serves: it has layers of "
            f"{enumerated(unpriced, len(unpriced))}, which Sonic cannot price. {remedy}"
        )
    return architecture
