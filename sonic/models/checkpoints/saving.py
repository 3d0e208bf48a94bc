"""Implements `sonic.save`, which keeps packed layers packed and gathers those that ranks split."""

import copy
import os
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from sonic.core.errors import SonicError
from sonic.core.files import as_path
from sonic.core.matmul import Storage
from sonic.distributed.agreement import Purpose, ranks_agree
from sonic.distributed.groups import GroupLike, RankGroup, rank_group_of
from sonic.io.model_folder import CONFIG, GENERATION
from sonic.kernels.mosaic.mosaic import collect, pack, with_census
from sonic.kernels.mosaic.quantized import QuantizedTensor
from sonic.models.checkpoints.saved_model import SavedLayer
from sonic.models.checkpoints.writing import ExpertsToSave, LayerToSave, write_saved_model
from sonic.models.experts.held import HeldExperts
from sonic.models.introspection import (
    EXTRA_STATE,
    is_transformers_model,
    modules_with_extra_state,
    qualified_name,
    tensor_locations,
    unregistered_state_key,
    unwrapped,
)
from sonic.models.linears import NamedLinear, find_linears
from sonic.models.quantized.linear import QuantizedLinear
from sonic.models.quantized.loaded import adopted_meanwhile
from sonic.models.quantized.state import ORDER
from sonic.models.rewrite.layer import RewrittenLinear
from sonic.models.weight_stats import analyse_weight
from sonic.nn.experts_block import ExpertsBlock

_SAVING = Purpose("save", "model", "sonic.save")


def save(
    model: nn.Module, path: str | os.PathLike[str], *, group: "GroupLike | None" = None
) -> None:
    """Writes a folder that `sonic.optimize(..., checkpoint=path)` reopens, on any machine.

    Among ranks, every rank of `group`, or of the job, must call this, and the first one writes.
    """
    root = unwrapped(model)
    rank_group = rank_group_of(group)
    with ExitStack() as stack:
        # A rendezvous first tells a rank that came alone why it waits, before a collective hangs.
        with ranks_agree(rank_group, _SAVING):
            folder = as_path(path)
            stack.enter_context(adopted_meanwhile(root))
            tensors, aliases = _plain_tensors(root)
        _gather_and_write(root, folder, tensors, aliases, rank_group)


def _gather_and_write(
    root: nn.Module,
    folder: Path,
    tensors: dict[str, Tensor],
    aliases: dict[str, str],
    rank_group: RankGroup | None,
) -> None:
    rewritten = {n: m for n, m in root.named_modules() if isinstance(m, RewrittenLinear)}
    gathered = ((name, layer, *layer.gathered()) for name, layer in rewritten.items())
    holders = {n: m.holder for n, m in root.named_modules() if isinstance(m, HeldExperts)}
    experts = (
        ExpertsToSave(replace(holder.gathered(), name=name), holder.is_packed)
        for name, holder in holders.items()
    )
    with ranks_agree(rank_group, _SAVING):
        try:
            if rank_group is None or rank_group.pe == 0:
                layers = chain(
                    (_rewritten_layer(*one) for one in gathered),
                    map(_dense_layer, find_linears(root)[0]),
                )
                contents = layers, tensors, aliases, dict(_configs(root)), experts
                write_saved_model(folder, *contents, is_transformers=is_transformers_model(root))
        finally:
            # The other ranks wait in these collectives, even if the writing has failed.
            is_split = any(layer.slices.rank_group for layer in rewritten.values())
            if is_split or any(holder.rank_group for holder in holders.values()):
                for _ in chain(gathered, experts):
                    pass


def _plain_tensors(model: nn.Module) -> tuple[dict[str, Tensor], dict[str, str]]:
    """Returns the tensors outside rewritten layers by key, and the aliases of the tied ones."""
    layers = (one for one in model.modules() if isinstance(one, RewrittenLinear | ExpertsBlock))
    rewritten = {module for layer in layers for module in layer.modules()}
    tensors: dict[str, Tensor] = {}
    aliases: dict[str, str] = {}
    for tensor, (first, *others) in tensor_locations(model).items():
        is_quantized = isinstance(first.module, QuantizedLinear) and not first.is_persistent
        if first.module not in rewritten and not is_quantized:
            tensors[first.key] = tensor
            aliases |= {other.key: first.key for other in others}
    if any(tensor.is_meta for tensor in tensors.values()):
        raise SonicError("the model is on the meta device and has no values. Load it first.")
    unfit = [key for key, tensor in tensors.items() if not _is_plain(tensor)]
    for name, module in model.named_modules():
        is_sonics = module in rewritten or isinstance(module, QuantizedLinear | HeldExperts)
        if not is_sonics and (key := unregistered_state_key(name, module)):
            unfit.append(key)
    if unfit:
        raise SonicError(
            f'"{unfit[0]}" is not a plain parameter or buffer, and sonic.save stores no other '
            "kind. Store the model's state_dict() with torch.save."
        )
    for name, module in modules_with_extra_state(model):
        state = module.get_extra_state()
        if not isinstance(state, Tensor):
            raise SonicError(
                f"{name or 'the model'} has extra state that is a {type(state).__name__}, and only "
                "tensors are saved. Have get_extra_state return one."
            )
        tensors[qualified_name(name, EXTRA_STATE)] = state
    return tensors, aliases


def _is_plain(tensor: Tensor) -> bool:
    """Tells whether a tensor holds its own values. A DTensor, say, may hold only a slice."""
    is_wrapper = type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__
    return tensor.layout is torch.strided and not (tensor.is_quantized or is_wrapper)


def _configs(model: Any) -> Iterator[tuple[str, str]]:
    """Yields the file name and the text of each config of a transformers model."""
    if hasattr(getattr(model, "config", None), "to_json_string"):
        config = copy.deepcopy(model.config)
        config.architectures = [type(model).__name__]
        config.dtype = getattr(model, "dtype", None)
        yield CONFIG, config.to_json_string()
    if hasattr(getattr(model, "generation_config", None), "to_json_string"):
        yield GENERATION, model.generation_config.to_json_string()


def _dense_layer(linear: NamedLinear) -> LayerToSave:
    """Describes a layer that was not rewritten. A plain weight is saved with the other tensors."""
    quantized = linear.quantized
    weight = linear.weight() if quantized is None else quantized.quantized()
    none_dead = torch.zeros(linear.shape[1], dtype=torch.bool, device="cpu")
    saved = SavedLayer(linear.name, linear.transposed, analyse_weight(weight), none_dead)
    if quantized is None:
        return LayerToSave(saved, weight.dtype)
    tensors = {} if quantized.order is None else {linear.key(ORDER): quantized.order}
    return LayerToSave(saved, weight.dtype, pack(weight), tensors, quantized.activations)


def _rewritten_layer(
    name: str, layer: RewrittenLinear, weight: Tensor | QuantizedTensor, bias: Tensor | None
) -> LayerToSave:
    """Describes a rewritten layer from its gathered weight and bias, packing it if it was."""
    slices = layer.slices
    weight = weight.to(layer.device)
    stats = analyse_weight(weight)
    none_dead = torch.zeros(weight.shape[1], dtype=torch.bool, device="cpu")
    dead = none_dead if layer.dead_channels is None else layer.dead_channels.dead_inputs
    saved = SavedLayer(name, slices.transposed, stats, dead)
    tensors = {} if bias is None else {"bias": bias}
    mosaic = None
    if isinstance(weight, QuantizedTensor):
        mosaic = pack(weight)
    elif slices.sharding.storage.is_dense:
        tensors["weight"] = weight.T if slices.transposed else weight
    elif slices.sharding.storage is Storage.REORDERED:
        mosaic = pack(weight)
    else:
        mosaic = collect(with_census(weight, stats.census), weight.device)
    # A masked tensor is stored as its original and its mask, whose product it is.
    tensors = {key: one for key, one in tensors.items() if f"{key}_mask" not in layer.masks}
    tensors |= {key: one.to(weight.dtype) for key, one in layer.masks.items()}
    if layer.quantized_as and layer.quantized_as.order is not None:
        tensors[ORDER] = layer.quantized_as.order
    tensors = {qualified_name(name, key): one for key, one in tensors.items()}
    activations = layer.quantized_as.activations if layer.quantized_as else None
    return LayerToSave(saved, weight.dtype, mosaic, tensors, activations)
