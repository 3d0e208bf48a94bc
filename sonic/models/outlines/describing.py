"""`Workload.from_model`: a model's layers from its config, and their patterns from its weights."""

from collections.abc import Callable
from dataclasses import replace

from sonic.core.errors import SonicError
from sonic.core.sparsity import parse_sparsity
from sonic.models.outlines import families
from sonic.planner.models.workload import ModelWorkload
from sonic.readers.model_folder import CONFIG, ModelFolder, find_model


def describe_model(source: object, sparsity: str | None, dtype: object) -> ModelWorkload:
    if sparsity is not None:
        parse_sparsity(sparsity)
    folder = find_model(source, with_weights=sparsity is None)
    if folder.config_file is None and folder.weights is None:
        raise SonicError(
            f"{folder.path}: has no {CONFIG}{'' if sparsity else ' and no weights'}. "
            "Give the folder that the model was saved in."
        )
    workload, transposed, rename = outline_of(folder)
    if folder.weights is not None:
        from sonic.models.outlines.inspecting import inspect_checkpoint

        workload = inspect_checkpoint(folder, workload, transposed, rename)
    assert workload is not None
    if sparsity is None and folder.weights is None:
        note = "Only its config was read and no sparsity was given, so it is planned as dense."
        workload = replace(workload, notes=(*workload.notes, note))
    if not workload.stages:
        first = f" {workload.skipped[0].as_the_first()}" if workload.skipped else ""
        raise SonicError(
            f"{folder.weights or folder.name} has no linear layer that can be planned.{first} "
            'Give a model with floating-point matrices whose names end in "weight".'
        )
    return workload.with_values(sparsity=sparsity, dtype=dtype)


def outline_of(
    folder: ModelFolder,
) -> tuple[ModelWorkload | None, frozenset[str], Callable[[str], str]]:
    """Also the layers that are stored transposed, and how a checkpoint's names become its own.

    The workload is None if only the weights can describe it.
    """
    if families.is_known(folder.config):
        workload = families.dense_workload(folder.name, folder.config, str(folder.config_file))
        are_flipped = folder.config["model_type"] in families.TRANSPOSED
        flipped = (layer.name for layer in workload.layers if are_flipped and not layer.is_head)
        return workload, frozenset(flipped), str
    if folder.config_file is None:
        return None, frozenset(), str
    # Only these need torch, which takes seconds to import.
    from sonic.models.outlines.architectures import workload_from_transformers

    return workload_from_transformers(folder)
