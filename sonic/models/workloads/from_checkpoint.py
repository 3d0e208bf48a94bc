"""Gives each layer of a workload the statistics of its weight in a checkpoint, one at a time."""

from collections.abc import Mapping
from dataclasses import replace

from sonic.core.dtypes import DType
from sonic.core.formatting import enumerated
from sonic.core.sparsity import Sparsity
from sonic.io.checkpoint import ALL, LazyTranspose, is_part_of_another, stored_bytes
from sonic.io.model_folder import ModelFolder
from sonic.models.checkpoints.reading import ModelCheckpoint, StoredQuantized
from sonic.models.checkpoints.renaming import Renamer, natural_order
from sonic.models.introspection import qualified_name
from sonic.models.quantized.state import SCALE_NAMES
from sonic.models.selection import declared_by_config
from sonic.models.weight_stats import analyse_weight, find_violation
from sonic.models.workloads import families
from sonic.models.workloads.config_checks import custom_class
from sonic.models.workloads.outside_weights import is_embedding_key, stored_outside_weights
from sonic.models.workloads.stored_experts import ALIKE, StoredExperts
from sonic.planner.ir.node import Node, Stage
from sonic.planner.ir.workload import ModelWorkload, Skipped, commonest_dtype

_MOST_NAMED = 8


def inspect_checkpoint(
    folder: ModelFolder, dense: ModelWorkload | None, transposed: frozenset[str], rename: Renamer
) -> ModelWorkload:
    """Returns the `dense` workload with the patterns and dtypes of the folder's weights.

    Without a workload, the checkpoint's names alone say which matrices are layers.
    """
    wanted = (
        [] if dense is None else [_weight_key(layer) for layer in dense.layers if not layer.experts]
    )
    checkpoint = ModelCheckpoint.open(folder, wanted, rename)
    is_named_by_weights = dense is None
    if dense is None:
        dense = _workload_from_names(folder.name, checkpoint)
        transposed = checkpoint.transposed
    for layer in dense.layers:
        if reason := checkpoint.quantisation_of(layer.name):
            return replace(dense, quantisation=f"{layer.name} {reason}")
    prunable = (layer.name for layer in dense.layers if not layer.is_head)
    declared = declared_by_config(folder.config, prunable)
    of_experts = (layer.name for layer in dense.layers if layer.experts)
    experts = StoredExperts((layer.name for layer in dense.layers), of_experts, checkpoint)
    workload = dense.mapped(
        lambda layer: (
            experts.with_stats(layer)
            if layer.experts
            else _with_stats(layer, checkpoint, transposed, declared)
        )
    )
    if any(layer.experts for layer in dense.layers):
        workload = replace(workload, notes=(*workload.notes, ALIKE))

    layers = workload.layers
    known = set(map(_weight_key, layers)) | experts.routers
    tensors = {
        key: stored
        for key, stored in checkpoint.tensors.items()
        if not (is_part_of_another(key, checkpoint.tensors) or key in experts.unplanned)
        and not key.endswith(SCALE_NAMES)
    }
    if is_named_by_weights or families.is_known(folder.config) or custom_class(folder.config):
        # Its own class was not built, so only the checkpoint shows what else it multiplies by.
        shapes = {key: stored.shape for key, stored in tensors.items() if key not in known}
        workload = replace(workload, outside_weights=stored_outside_weights(shapes))
    planned = {_weight_key(layer) for layer in layers if not layer.untouchable}
    other_bytes = sum(
        stored.narrow.stored_bytes(*stored.shape)
        if isinstance(stored, StoredQuantized) and key in known
        else stored_bytes(stored)
        for key, stored in tensors.items()
        if key not in planned
    )
    return replace(workload, dtype=commonest_dtype(layers), other_bytes=other_bytes)


def _weight_key(layer: Node) -> str:
    return qualified_name(layer.name, "weight")


def _with_stats(
    layer: Node,
    checkpoint: ModelCheckpoint,
    transposed: frozenset[str],
    declared: Mapping[str, Sparsity],
) -> Node:
    key = _weight_key(layer)
    if layer.untouchable and key not in checkpoint.tensors:
        # A tied weight is stored under the other module's name.
        return layer
    quantized = checkpoint.quantized(key, layer.shape)
    is_transposed = layer.name in transposed and quantized is None
    stored = checkpoint.get(key, layer.shape[::-1] if is_transposed else layer.shape)
    layer = replace(layer, dtype=DType.parse(stored.dtype))
    if key in checkpoint.saved:
        layer = checkpoint.saved[key].stats.applied_to(layer)
    else:
        matrix = LazyTranspose(stored) if is_transposed else stored
        weight = matrix[ALL] if quantized is None else quantized.quantized(stored.dtype)
        layer = replace(layer, violation=find_violation(weight, declared.get(layer.name)))
        layer = analyse_weight(weight).with_reordering(weight).applied_to(layer)
    if quantized is None or layer.untouchable:
        return layer
    return layer.quantised(quantized.narrow, quantized.activations, quantized.order is not None)


def _workload_from_names(name: str, checkpoint: ModelCheckpoint) -> ModelWorkload:
    """Takes each matrix named "weight" for a linear layer, unless it looks like an embedding."""
    stages: list[Stage] = []
    skipped: dict[str, Skipped] = {}
    embeddings: list[str] = []
    for key in sorted(checkpoint.tensors, key=natural_order):
        owner, _, last = key.rpartition(".")
        shape = checkpoint.tensors[key].shape
        is_matrix = last == "weight" and len(shape) == 2 and min(shape) > 0
        if len(shape) > 1 and (reason := checkpoint.quantisation_of(owner)):
            skipped[owner] = Skipped(owner, reason)
        elif (
            is_matrix and key not in checkpoint.saved and is_embedding_key(key, checkpoint.tensors)
        ):
            embeddings.append(owner)
        elif key in checkpoint.saved or (is_matrix and not checkpoint.saved):
            saved = checkpoint.saved.get(key)
            rows, cols = saved.stats.census.shape if saved else shape
            stages.append(Stage((Node.dense(owner, (rows, cols), DType.FP16),)))
    note = (
        "Its architecture is not known here, so each layer is planned alone, and every matrix "
        'named "weight" that is not an embedding is taken for a layer of [out, in].'
    )
    if embeddings:
        note += f" Taken for embeddings, which cost no time: {enumerated(embeddings, _MOST_NAMED)}."
    return ModelWorkload(name, tuple(stages), DType.FP16, 0, tuple(skipped.values()), (note,))
