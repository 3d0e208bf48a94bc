"""Gives each layer of a workload the census of its weight in a checkpoint, one at a time."""

import re
from dataclasses import replace

from sonic.core.dtypes import DType
from sonic.models.declared import declared_by_config
from sonic.models.findings import inspect_layer, violation_of
from sonic.models.sites import key_of
from sonic.models.stored.archive import Archive, read_block
from sonic.models.stored.renaming import Renamer
from sonic.planner.models.workload import Layer, ModelWorkload, Skipped, Stage, commonest_dtype
from sonic.readers.checkpoint import ALL, is_part_of_another, stored_bytes
from sonic.readers.model_folder import ModelFolder

_EMBEDDING = re.compile(r"emb(?!_?out)|(^|\.)(wte|wpe|shared)\.", re.IGNORECASE)


def inspect_checkpoint(
    folder: ModelFolder, outline: ModelWorkload | None, transposed: frozenset[str], rename: Renamer
) -> ModelWorkload:
    """Without an `outline`, the checkpoint's names alone say which matrices are layers."""
    wanted = [] if outline is None else [key_of(layer.name, "weight") for layer in outline.layers]
    archive = Archive.open(folder, wanted, rename)
    if outline is None:
        outline, transposed = _from_names(folder.name, archive), archive.transposed
    prunable = (layer.name for layer in outline.layers if not layer.is_head)
    declared, skipped = declared_by_config(folder.config, prunable), list(outline.skipped)

    def inspected(layer: Layer) -> Layer | None:
        if reason := archive.quantisation_of(layer.name):
            skipped.append(Skipped(layer.name, reason))
            return None
        if layer.untouchable and key_of(layer.name, "weight") not in archive.tensors:
            return layer
        flipped, saved = layer.name in transposed, archive.saved.get(key_of(layer.name, "weight"))
        stored = archive.get(key_of(layer.name, "weight"), layer.shape[:: -1 if flipped else 1])
        layer = replace(layer, dtype=DType.parse(stored.dtype))
        if saved is not None:
            return saved.findings.applied_to(layer)
        weight = read_block(stored, ALL, transposed=flipped)
        violation = violation_of(weight, declared.get(layer.name))
        return replace(inspect_layer(weight).applied_to(layer), violation=violation)

    found = [tuple(filter(None, map(inspected, stage.layers))) for stage in outline.stages]
    is_whole = [len(own) == len(one.layers) for own, one in zip(found, outline.stages, strict=True)]
    stages = tuple(
        replace(
            stage, layers=layers, block=stage.block if all(is_whole[index : index + 2]) else None
        )
        for index, (layers, stage) in enumerate(zip(found, outline.stages, strict=True))
        if layers
    )
    layers = [layer for stage in stages for layer in stage.layers]
    planned = {key_of(layer.name, "weight") for layer in layers if not layer.untouchable}
    others = (
        stored
        for key, stored in archive.tensors.items()
        if key not in planned and not is_part_of_another(key, archive.tensors)
    )
    return replace(
        outline,
        stages=stages,
        dtype=commonest_dtype(layers),
        other_bytes=sum(map(stored_bytes, others)),
        skipped=tuple(skipped),
    )


def _from_names(name: str, archive: Archive) -> ModelWorkload:
    stages = []
    for key in sorted(
        archive.tensors, key=lambda key: re.sub(r"\d+", lambda n: n[0].zfill(9), key)
    ):
        (owner, _, last), shape = key.rpartition("."), archive.tensors[key].shape
        is_matrix = last == "weight" and len(shape) == 2 and min(shape) > 0
        if key in archive.saved or (is_matrix and not archive.saved and not _EMBEDDING.search(key)):
            saved = archive.saved.get(key)
            rows, cols = saved.findings.census.shape if saved else shape
            stages.append(Stage((Layer.dense(owner, (rows, cols), DType.FP16),)))
    note = (
        "Its architecture is not known here, so each layer is planned alone, and every matrix "
        'named "weight" that is not an embedding is taken for a layer of [out, in].'
    )
    return ModelWorkload(name, tuple(stages), DType.FP16, notes=(note,))
