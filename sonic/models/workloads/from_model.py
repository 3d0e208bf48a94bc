"""Implements `Workload.from_model`: layers come from a config, and patterns from the weights."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from sonic.core.dtypes import DType
from sonic.core.errors import SonicError
from sonic.core.narrow import NONE, parse_values
from sonic.core.sparsity import parse_sparsity
from sonic.io.model_folder import CONFIG, ModelFolder, find_model
from sonic.io.quantized.config import CannotHold, QuantizationConfig
from sonic.io.quantized.methods import LayerScheme, Mxfp4
from sonic.models.selection import declared_by_config
from sonic.models.workloads import families
from sonic.models.workloads.config_checks import (
    custom_class,
    refuse_added_experts,
    refuse_hybrid_mixture,
)
from sonic.planner.explain.unpriced import is_refused
from sonic.planner.ir.node import Node
from sonic.planner.ir.workload import ModelWorkload


class ModelOutline(NamedTuple):
    """What a config says of a model's layers, and of how a checkpoint stores them."""

    workload: ModelWorkload | None = None
    """The model as if it were dense, or None if only its weights can describe it."""
    transposed: frozenset[str] = frozenset()
    """The names of the layers that are stored as [in, out]."""
    rename: Callable[[str], str] = str
    """Turns a checkpoint's name for a tensor into the model's."""


def describe_model(
    source: object, sparsity: str | None, dtype: object, weights: str | None = None
) -> ModelWorkload:
    """Returns the workload of a folder, file or hub id, reading weights only where they matter."""
    if sparsity is not None:
        parse_sparsity(sparsity)
    parse_values(weights, dtype, default=DType.FP16)
    # With both, the caller replaces all that the stored weights could tell.
    is_restated = sparsity is not None and dtype is not None
    folder = find_model(source, with_weights=False)
    refuse_added_experts(folder)
    refuse_hybrid_mixture(folder)
    quantization = QuantizationConfig.read(folder.config, folder.path)
    outline = _outline_if_known(folder)
    workload = outline.workload
    if workload is not None and (custom := custom_class(folder.config)):
        workload = _with_custom_weights(find_model(source, with_weights=True), outline, custom)
    # Weights that could change nothing, or that Sonic cannot read, are neither fetched nor read.
    elif workload is not None and (is_refused(workload) or (quantization and quantization.fault)):
        workload = _as_declared(folder, workload, sparsity)
    else:
        folder = find_model(source, with_weights=sparsity is None)
        workload = _with_weights(folder, outline, sparsity)
    if not (workload.stages or workload.skipped):
        raise SonicError(
            f"{folder.weights or folder.name} has no linear layer that can be planned. "
            'Give a model with floating-point matrices whose names end in "weight".'
        )
    replaced = workload.quantisation
    if is_restated and weights is None and (replaced or workload.is_quantised):
        note = f"It is planned unquantised in {DType.parse(dtype)}, as a sparsity and a dtype are "
        note += "both given. Leave out the dtype to keep its quantisation, or give weights."
        weights = NONE
        workload = replace(workload, quantisation=None, notes=(*workload.notes, note))
    elif replaced and weights is not None:
        note = f'It is planned with weights "{weights}", though {replaced}.'
        workload = replace(workload, quantisation=None, notes=(*workload.notes, note))
    return workload.with_values(sparsity=sparsity, dtype=dtype, weights=weights)


def _outline_if_known(folder: ModelFolder) -> ModelOutline:
    """Reads the config. One that cannot be built is no error yet, as weights may come with it."""
    try:
        return read_architecture(folder)
    except SonicError:
        return ModelOutline()


def _with_custom_weights(folder: ModelFolder, outline: ModelOutline, custom: str) -> ModelWorkload:
    """Describes a model of a `custom` class, whose additions only its weights can show."""
    if folder.weights is not None:
        workload = _with_weights(folder, outline, None)
        if workload.quantisation is None:
            return workload
    kind = folder.config["model_type"]
    raise SonicError(
        f'{folder.config_file}: names the class {custom}, which may have weights that a "{kind}" '
        "model lacks. Give a folder with weights that Sonic can load, or remove "
        f'"architectures" and "auto_map" to plan a plain "{kind}" model.'
    )


def _with_weights(
    folder: ModelFolder, outline: ModelOutline, sparsity: str | None
) -> ModelWorkload:
    """Fills in the layers' patterns and precisions from the folder's weights, if it has any."""
    if folder.config_file is None and folder.weights is None:
        raise SonicError(
            f"{folder.path}: has no {CONFIG}{'' if sparsity else ' and no weights'}. "
            "Give the folder that the model was saved in."
        )
    if outline.workload is None:
        outline = read_architecture(folder)
    workload, transposed, rename = outline
    if folder.weights is None:
        assert workload is not None
        return _as_declared(folder, workload, sparsity)
    from sonic.models.workloads.from_checkpoint import inspect_checkpoint

    try:
        return inspect_checkpoint(folder, workload, transposed, rename)
    except CannotHold as refusal:
        if workload is None:
            raise
        return replace(_as_declared(folder, workload, sparsity), quantisation=refusal.finding)


def _as_declared(folder: ModelFolder, dense: ModelWorkload, sparsity: str | None) -> ModelWorkload:
    """Gives the layers the patterns and precisions that the config alone declares."""
    workload = dense
    if sparsity is None:
        prunable = (layer.name for layer in dense.layers if not layer.is_head)
        patterns = {
            name: str(one) for name, one in declared_by_config(folder.config, prunable).items()
        }
        workload = dense.mapped(lambda one: one.with_values(patterns.get(one.name), one.dtype))
        taken = "with the sparsity that it declares" if patterns else "as dense"
        note = f"Only its config was read and no sparsity was given, so it is planned {taken}."
        workload = replace(workload, notes=(*workload.notes, note))
    config = QuantizationConfig.read(folder.config, folder.path)
    if config is None:
        return workload
    found = {one.name: _schemes_of(config, one) for one in workload.layers if not one.untouchable}
    schemes = {name: own[0] for name, own in found.items() if own[0]}
    mixed = (name for name, own in found.items() if any(one != own[0] for one in own))
    fault = config.unreadable or next((f"several precisions in {name}" for name in mixed), None)
    if not (fault or schemes):
        fault = "no target among its linear layers"
    workload = workload.with_values(dtype=config.dtype)
    if fault:
        return replace(workload, quantisation=f"{config.clause} that has {fault}")
    if config.fault:
        note = f"It has {config.fault}, which Sonic can plan and cannot run."
        if isinstance(config.method, Mxfp4):
            note = "sonic.optimize holds MXFP4 experts exactly, as fp8, in twice the planned bytes."
        workload = replace(workload, notes=(*workload.notes, note))
    types = {name: (one.narrow, one.activations, one.reorders) for name, one in schemes.items()}
    return workload.mapped(
        lambda one: one.quantised(*types[one.name]) if one.name in types else one
    )


def _schemes_of(config: QuantizationConfig, layer: Node) -> list[LayerScheme | None]:
    """Returns how a config quantises a layer, or both products of its first and last experts."""
    if layer.experts is None:
        return [config.scheme_of(layer.name, is_head=layer.is_head)]
    matrices = ("w2", "w3") if "block_sparse_moe" in layer.name else ("down_proj", "up_proj")
    ends = 0, layer.experts.count - 1
    return [config.scheme_of(f"{layer.name}.{end}.{one}") for end in ends for one in matrices]


def read_architecture(folder: ModelFolder) -> ModelOutline:
    """Describes the model from its config: as a built-in family, or else through transformers."""
    if families.is_known(folder.config):
        workload = families.dense_workload(folder.name, folder.config, str(folder.config_file))
        is_composite = families.language_config(folder.config) is not folder.config
        rename = families.renamed_key if is_composite else str
        return ModelOutline(workload, families.transposed_layers(folder.config, workload), rename)
    if folder.config_file is None:
        return ModelOutline()
    # Only this path needs torch, which takes seconds to import.
    from sonic.models.workloads.meta_model import build_meta_model, describe_meta_model

    try:
        model = build_meta_model(folder)
    except SonicError:
        if folder.weights is None:
            raise
        return ModelOutline()
    return ModelOutline(*describe_meta_model(folder.name, model))
