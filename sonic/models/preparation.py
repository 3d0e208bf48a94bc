"""Readies a model for planning: loads any checkpoint, and applies `exclude=` and `sparsity=`."""

import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace

from torch import nn

from sonic.core.errors import SonicError
from sonic.core.files import as_path
from sonic.core.sparsity import Sparsity
from sonic.io.model_folder import ADAPTER, CONFIG, ModelFolder, find_model
from sonic.io.quantized.layers import is_activation_scale
from sonic.io.stack import LazyStack, is_quantized
from sonic.models.checkpoints.configs import check_config, check_saved_config
from sonic.models.checkpoints.initialisation import (
    keep_in_fp32,
    load_generation_config,
    retie_weights,
    untie_differing_weights,
)
from sonic.models.checkpoints.loading import load_model
from sonic.models.checkpoints.reading import ModelCheckpoint
from sonic.models.checkpoints.renaming import Conversions
from sonic.models.checkpoints.weight_source import WeightSource
from sonic.models.experts.finding import NamedExperts, find_experts, find_routers
from sonic.models.experts.held import HeldExperts, QuantizedExperts
from sonic.models.experts.weights import LayerWeights
from sonic.models.introspection import (
    is_transformers_model,
    tensor_locations,
    unregistered_state_key,
)
from sonic.models.linears import NamedLinear, find_linears
from sonic.models.quantized.linear import QuantizedLinear
from sonic.models.quantized.loaded import adopt_quantized, forget_quantization, notes_on_activations
from sonic.models.rewrite.layer import RewrittenLinear
from sonic.models.selection import declared_by_caller, declared_by_config, excluded_names
from sonic.planner.ir.node import ROUTER
from sonic.planner.ir.workload import Skipped


@dataclass(frozen=True)
class PreparedModel:
    """A model's linear layers and experts, and the source of their weights."""

    linears: list[NamedLinear]
    experts: dict[NamedExperts, LayerWeights]
    skipped: list[Skipped]
    weights: WeightSource
    declared: dict[str, Sparsity]
    """The pattern that the caller or the config says that a layer has, by the layer's name."""
    notes: list[str]


def prepare_model(
    model: nn.Module,
    source: str | os.PathLike[str] | None,
    exclude: str | Iterable[str] | None,
    sparsity: str | Mapping[str, str] | None,
) -> PreparedModel:
    """Finds the linear layers, and loads the checkpoint at `source` if there is one.

    The weights that a plan may pack or split stay in the checkpoint until the plan places them.
    """
    checkpoint = None
    recompute_buffers = False
    config = _config_of(model)
    if source is None:
        notes = adopt_quantized(model)
    else:
        _refuse_unloadable(model)
        folder = find_model(source, with_weights=True)
        checkpoint = _open_checkpoint(model, folder, source)
        data = checkpoint.data_folder
        recompute_buffers = is_transformers_model(model) and not (
            data and check_saved_config(model, folder, data / CONFIG)
        )
    linears, skipped = find_linears(model)
    experts, skipped_experts = find_experts(model)
    skipped += skipped_experts
    names = [linear.name for linear in linears] + [layer.name for layer in experts]
    excluded = excluded_names(exclude, names + [layer.name for layer in skipped])
    routers = {module for _, router in find_routers(model) for module in router.modules()}
    reasons = {linear.name: ROUTER for linear in linears if linear.module in routers}
    reasons |= dict.fromkeys(excluded, "excluded")
    linears = [replace(one, untouchable=reasons.get(one.name, one.untouchable)) for one in linears]
    experts = [replace(one, untouchable=reasons.get(one.name)) for one in experts]
    prunable = [one.name for one in linears if one.is_prunable and one.module not in routers]
    prunable += [layer.name for layer in experts]
    by_caller = declared_by_caller(sparsity, names, prunable)

    if checkpoint is None:
        _refuse_meta_tensors(model)
    else:
        load_model(model, checkpoint, linears, experts, recompute_buffers=recompute_buffers)
        # The config of a saved model may declare a sparsity that its weights have since lost.
        config = {} if checkpoint.saved else checkpoint.config
        notes = list(_notes_on(checkpoint))
        forget_quantization(model)
    declared = declared_by_config(config, prunable) | by_caller
    weights = WeightSource(checkpoint)
    sources = {layer: weights.experts(layer) for layer in experts}
    return PreparedModel(linears, sources, skipped, weights, declared, notes)


def _notes_on(checkpoint: ModelCheckpoint) -> Iterator[str]:
    stored = checkpoint.tensors.values()
    matrices = (
        part for one in stored for part in (one.parts if isinstance(one, LazyStack) else [one])
    )
    weights = list(filter(is_quantized, matrices))
    static = filter(is_activation_scale, checkpoint.tensors if checkpoint.quantization else ())
    return notes_on_activations(static, weights)


def _refuse_meta_tensors(model: nn.Module) -> None:
    for tensor, locations in tensor_locations(model).items():
        if tensor.is_meta:
            raise SonicError(
                f'"{locations[0].key}" is on the meta device and has no values. Give checkpoint=, '
                "or plan from a config with sonic.Workload.from_model."
            )


def _refuse_unloadable(model: nn.Module) -> None:
    for name, module in model.named_modules():
        if isinstance(module, RewrittenLinear | QuantizedLinear | HeldExperts):
            holder = vars(module).get("holder", module)
            has_codes = isinstance(holder, QuantizedLinear | QuantizedExperts)
            done = "quantised" if has_codes else "rewritten"
            raise SonicError(
                f"{name or 'the model'} is already {done}, so checkpoint= cannot fill it. "
                "Build the model anew, or use load_state_dict."
            )
        if key := unregistered_state_key(name, module):
            raise SonicError(
                f'"{key}" is no parameter or buffer, so checkpoint= cannot fill it. '
                "Use load_state_dict, and leave out checkpoint=."
            )


def _open_checkpoint(
    model: nn.Module, folder: ModelFolder, source: str | os.PathLike[str]
) -> ModelCheckpoint:
    """Opens the checkpoint, and gives the model its ties, dtypes and generation config."""
    if not as_path(source).is_file() and (folder.path / ADAPTER).is_file():
        raise SonicError(
            f"{folder.path}: holds an adapter ({ADAPTER}), which Sonic does not apply. Merge it "
            "with peft's merge_and_unload, or name the base model's file in place of the folder."
        )
    if is_transformers_model(model):
        check_config(model, folder, source)
    retie_weights(model)
    keys = [
        location.key for locations in tensor_locations(model).values() for location in locations
    ]
    # A masked tensor may be stored under its plain name.
    keys += [key.removesuffix("_orig") for key in keys]
    if is_transformers_model(model):
        conversions = Conversions(model)
        checkpoint = ModelCheckpoint.open(folder, keys, conversions.rename, conversions.convert)
    else:
        checkpoint = ModelCheckpoint.open(folder, keys, str)
    untie_differing_weights(model, checkpoint)
    keep_in_fp32(model, checkpoint)
    load_generation_config(model, folder)
    return checkpoint


def _config_of(model: nn.Module) -> Mapping[str, object]:
    """Returns the model's own config, which may declare a sparsity."""
    config = getattr(model, "config", None)
    return config if isinstance(config, Mapping) else getattr(config, "__dict__", {})
