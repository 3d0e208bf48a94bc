"""Finds the experts and the blocks of a model that transformers has built, by names and shapes."""

import re
from collections.abc import Iterable
from dataclasses import replace

from sonic.core.errors import SonicError
from sonic.io.quantized.methods import OTHER_MODALITIES
from sonic.models.introspection import qualified_name
from sonic.models.workloads.blocks import (
    ROUTER_NAMES,
    TOP_K_KEYS,
    block_named,
    experts_layer,
    is_router,
)
from sonic.models.workloads.config_reader import ConfigReader
from sonic.planner.ir.architecture import Architecture, Attention, TransformerBlock
from sonic.planner.ir.node import ROUTER, Node, Stage
from sonic.planner.ir.workload import ModelWorkload, commonest_dtype

_STACK = ".experts.down_proj"


def with_experts(model: ModelWorkload, config: ConfigReader) -> ModelWorkload:
    """Makes a layer of each gated stack of experts, and of its router. Others stay outside."""
    shapes = dict(model.outside_weights)
    blocks = set(map(_block_of, model.stages))
    hidden = config.values.get("hidden_size")
    # LongCat also routes to experts without weights, so `top_k` is not what a token reads.
    is_described = config.first_given(TOP_K_KEYS) and not config.values.get("zero_expert_num")
    layers = []
    for parent in [name.removesuffix(_STACK) for name in shapes if name.endswith(_STACK)]:
        count, *sides = shapes[parent + _STACK]
        gate_up = shapes.get(f"{parent}.experts.gate_up_proj", ())
        if block_named(parent) in blocks and is_described and len(sides) == 2 and hidden in sides:
            sides.remove(hidden)
            if sorted(gate_up[1:]) == sorted([hidden, 2 * sides[0]]):
                layers.append(experts_layer(config, f"{parent}.experts", count, hidden, sides[0]))
    other_bytes = model.other_bytes - sum(layer.dense_bytes for layer in layers)
    return with_expert_layers(replace(model, other_bytes=other_bytes), layers)


def with_expert_layers(model: ModelWorkload, layers: Iterable[Node]) -> ModelWorkload:
    """Puts each layer of experts at the end of its block, after a router that stays whole."""
    shapes = dict(model.outside_weights)
    skipped = {one.name: one for one in model.skipped}
    stages = list(model.stages)
    other_bytes = model.other_bytes
    for layer in layers:
        assert layer.experts is not None
        shape = layer.experts.count, layer.experts.hidden
        parent = layer.name.rpartition(".")[0]
        for stack in ("gate_up_proj", "up_proj", "down_proj"):
            shapes.pop(qualified_name(layer.name, stack), None)
        added = [Stage((layer,))]
        for name in (qualified_name(parent, router) for router in ROUTER_NAMES):
            # A router is a bare weight, or a linear layer with a forward of its own.
            if shapes.get(f"{name}.weight") == shape or name in skipped:
                router = Node.dense(name, shape, layer.dtype)
                added.insert(0, Stage((replace(router, untouchable=ROUTER),)))
                shapes.pop(f"{name}.weight", None)
                skipped.pop(name, None)
        own = [n for n, stage in enumerate(stages) if _block_of(stage) == block_named(parent)]
        for number in own:
            # A router may also be a module that holds a plain linear layer.
            first = stages[number].layers[0]
            if is_router(first.name, [parent]) and not first.untouchable:
                stages[number] = Stage((replace(first, untouchable=ROUTER),))
                other_bytes += first.dense_bytes
        end = own[-1] + 1 if own else len(stages)
        stages[end:end] = added
    return replace(
        model,
        stages=tuple(stages),
        dtype=commonest_dtype(layer for stage in stages for layer in stage.layers),
        other_bytes=other_bytes,
        skipped=tuple(skipped.values()),
        outside_weights=tuple(one for one in model.outside_weights if one.name in shapes),
    )


def architecture_of(model: ModelWorkload, config: ConfigReader) -> Architecture | None:
    """Describes a language model that has one stack of blocks and then its head."""
    numbers: dict[str, list[int]] = {}
    for number, stage in enumerate(model.stages):
        if (name := _block_of(stage)) and not re.match(OTHER_MODALITIES, name):
            numbers.setdefault(name, []).append(number)
    try:
        depth = config.depth("num_hidden_layers")
    except SonicError:
        return None
    head = model.layers[-1] if model.layers else None
    is_in_runs = all(own[-1] - own[0] + 1 == len(own) for own in numbers.values())
    is_decoder = not config.values.get("is_encoder_decoder") and len(numbers) == depth
    if not (head and head.is_head and is_in_runs and is_decoder):
        return None
    blocks = []
    unpriced = config.other_layer_types
    for index, own in enumerate(numbers.values()):
        groups = (model.stages[number].hidden for number in own)
        attentions = [units for units in groups if units and units.is_attention]
        if len(attentions) != 1 or config.values.get("kv_lora_rank"):
            unpriced = unpriced or (f"{config.values['model_type']} block",)
            continue
        [units] = attentions
        heads = units.units
        attention = Attention(heads, heads // units.group, units.width, config.window(index))
        blocks.append(TransformerBlock(attention, range(own[0], own[-1] + 1)))
    vocabulary, hidden = head.shape
    return Architecture(hidden, vocabulary, tuple(blocks), unpriced, config.context)


def _block_of(stage: Stage) -> str | None:
    return block_named(stage.layers[0].name)
