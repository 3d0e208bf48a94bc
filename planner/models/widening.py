"""Gives an MLP a regular hidden size, so that padding passes from one layer to the next."""

from dataclasses import replace

from sonic.core.alignment import LEAST_GAIN_S, is_irregular, padded_size
from sonic.planner.models.blocks import Block
from sonic.planner.models.menus import Menus, Option
from sonic.planner.models.workload import Layer, ModelWorkload, Stage, Widening


def widened(model: ModelWorkload, menus: Menus) -> ModelWorkload:
    """Wherever that is faster on one PE. The search then takes the wider layers as they come."""
    stages = list(model.stages)

    def fastest(stage: Stage) -> Option:
        return min(menus.alone(stage, 1), key=lambda option: option.feared_seconds)

    def seconds(pair: list[Stage]) -> float:
        return sum(fastest(stage).feared_seconds for stage in pair)

    for index, stage in enumerate(model.stages[:-1]):
        if not (stage.block and stage.block.widens and is_irregular(stage.block.units)):
            continue
        pair = stages[index : index + 2]
        wider = _wider(pair[0], pair[1], stage.block)
        is_allowed = all(
            not layer.untouchable and menus.allows_padding(layer)
            for one in wider
            for layer in one.layers
        )
        # Layers that would stay as they are must gain enough to be worth rewriting.
        is_plain = any(way.is_original for one in pair for way in fastest(one).ways)
        if is_allowed and seconds(wider) + is_plain * LEAST_GAIN_S < seconds(pair):
            stages[index : index + 2] = wider
    return replace(model, stages=tuple(stages))


def _wider(first: Stage, last: Stage, block: Block) -> list[Stage]:
    hidden, stacked = padded_size(block.units), block.stacked
    firsts = (_resized(one, (stacked * hidden, one.shape[1]), stacked) for one in first.layers)
    lasts = (_resized(one, (one.shape[0], hidden), 1) for one in last.layers)
    wider = Block.mlp(hidden, layers=len(first.layers), stacked=stacked)
    return [replace(first, layers=tuple(firsts), block=wider), replace(last, layers=tuple(lasts))]


def _resized(layer: Layer, shape: tuple[int, int], stacked: int) -> Layer:
    """So few features more leave its tiles much as they were."""
    widening = Widening(layer.given_shape, stacked)
    return replace(
        layer, census=replace(layer.census, shape=shape), widening=widening, reductions=()
    )
