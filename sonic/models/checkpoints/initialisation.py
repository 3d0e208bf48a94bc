"""Does for a model what `from_pretrained` does besides reading tensors.

It ties and unties weights, keeps some layers in fp32, reads the settings for `generate`, and
computes the tensors that no checkpoint holds, such as rotary frequencies.
"""

import copy
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from sonic.core.errors import SonicError
from sonic.io.checkpoint import read
from sonic.io.model_folder import GENERATION, ModelFolder, current_file, read_config
from sonic.models.checkpoints.reading import ModelCheckpoint
from sonic.models.introspection import (
    TensorLocation,
    is_transformers_model,
    replace_tensor,
    tensor_locations,
)


def retie_weights(model: Any) -> None:
    """Ties the embeddings of a transformers model, which building it on "meta" may untie."""
    if is_transformers_model(model) and any(one.is_meta for one in model.parameters()):
        model.tie_weights()


def untie_differing_weights(model: Any, checkpoint: ModelCheckpoint) -> None:
    """Unties the tied weights for which the checkpoint has different values.

    A checkpoint may hold a head of its own although its config says that the head is tied.
    """
    for tensor, locations in tensor_locations(model).items():
        groups = _group_by_stored_value(checkpoint, tensor, locations)
        if len(groups) < 2:
            continue
        sources = getattr(model, "all_tied_weights_keys", {})
        followers = [location for location in locations if location.key not in checkpoint.tensors]
        attributes = {(location.module, location.name) for location in locations}
        is_one_module = len(attributes) < len(locations)
        has_sources = all(sources.get(location.key) in checkpoint.tensors for location in followers)
        if not is_transformers_model(model) or is_one_module or not has_sources:
            raise SonicError(
                f'{checkpoint.where}: "{groups[0][0].key}" and "{groups[1][0].key}" differ, and '
                "the model ties them. Build the model without that tie."
            )
        for group in groups:
            keys = {location.key for location in group}
            group += [location for location in followers if sources[location.key] in keys]
            replace_tensor(tensor, tensor.detach().clone(), group)
        group_of = {
            location.key: number for number, group in enumerate(groups) for location in group
        }
        model.all_tied_weights_keys = {
            target: source
            for target, source in sources.items()
            if group_of.get(target) == group_of.get(source)
        }


def _group_by_stored_value(
    checkpoint: ModelCheckpoint, tensor: Tensor, locations: list[TensorLocation]
) -> list[list[TensorLocation]]:
    """Groups the locations of a tied tensor by the values that the checkpoint has for them."""
    groups: list[list[TensorLocation]] = []

    def are_alike(first: TensorLocation, second: TensorLocation) -> bool:
        one, other = (
            checkpoint.get(location.key, tuple(tensor.shape)) for location in (first, second)
        )
        return one is other or read(one).to(tensor.dtype).equal(read(other).to(tensor.dtype))

    for location in locations:
        if location.key not in checkpoint.tensors or not location.is_persistent:
            continue
        if group := next((group for group in groups if are_alike(group[0], location)), None):
            group.append(location)
        else:
            groups.append([location])
    return groups


def keep_in_fp32(model: nn.Module, checkpoint: ModelCheckpoint) -> None:
    """Widens the tensors that the model's class says would overflow or round badly in 16 bits."""
    strict = list(getattr(model, "_keep_in_fp32_modules_strict", None) or ())
    globs = {
        torch.bfloat16: strict,
        torch.float16: [*strict, *(getattr(model, "_keep_in_fp32_modules", None) or ())],
    }
    for tensor, locations in tensor_locations(model).items():
        patterns = [glob.replace("*", ".*") for glob in globs.get(tensor.dtype, ())]
        key = locations[0].key
        if key not in checkpoint.tensors or not any(re.search(one, key) for one in patterns):
            continue
        # What sonic.save stored in 16 bits was in 16 bits in the model that it saved.
        if not checkpoint.data_folder or checkpoint.tensors[key].dtype is torch.float32:
            replace_tensor(tensor, tensor.detach().float(), locations)


def load_generation_config(model: Any, folder: ModelFolder) -> None:
    """Gives the model the checkpoint's settings for `generate`, as `from_pretrained` does."""
    present: Any = getattr(model, "generation_config", None)
    if not hasattr(present, "from_dict"):
        return
    file = current_file(folder.path, GENERATION)
    if file.is_file():
        settings = read_config(file)
        try:
            model.generation_config = present.from_dict(settings)
        except (ValueError, TypeError, AttributeError) as error:
            raise SonicError(
                f"{file}: transformers cannot read it ({error}). Correct it, or remove it."
            ) from error
        return
    # Older checkpoints keep these in config.json, from which a config object drops them.
    model.generation_config = copy.deepcopy(present)
    for key, value in folder.config.items():
        is_dropped = not (key.startswith("_") or hasattr(model.config, key))
        is_token = key.endswith("_token_id") and value is not None
        if key in vars(present) and (is_dropped or is_token):
            setattr(model.generation_config, key, value)


def initialise(model: nn.Module, wanted: Mapping[Tensor, list[TensorLocation]]) -> None:
    """Computes the `wanted` tensors with the model's own initialisers, and changes no others.

    A tensor that no initialiser writes stays as it is.
    """
    if not wanted:
        return
    everything = tensor_locations(model)
    computed: dict[Tensor, Tensor] = {}
    try:
        # An initialiser writes all the tensors of its module, so the others are hidden from it.
        for tensor, locations in everything.items():
            replace_tensor(tensor, torch.empty_like(tensor, device="meta"), locations)
        for tensor, locations in wanted.items():
            for initialiser in _initialisers(model, locations[0]):
                values = _run_initialiser(initialiser, tensor, locations)
                if values is not None:
                    computed[tensor] = values
                    break
    finally:
        for tensor, locations in everything.items():
            for location in locations:
                setattr(location.module, location.name, tensor)
    for tensor, values in computed.items():
        replace_tensor(tensor, values, wanted[tensor])


def _initialisers(model: nn.Module, location: TensorLocation) -> Iterator[Callable[[], object]]:
    """Yields the initialisers of the location's module, and then those of its ancestors."""
    names = location.key.split(".")[:-1]
    lineage = [model.get_submodule(".".join(names[:n])) for n in range(len(names), -1, -1)]
    for depth, module in enumerate(lineage):
        owners = (one for one in lineage[depth:] if hasattr(one, "_init_weights"))
        if callable(init_weights := getattr(next(owners, None), "_init_weights", None)):
            yield partial(init_weights, module)
        for name in ("init_non_persistent_buffers", "reset_parameters"):
            if callable(method := getattr(module, name, None)):
                yield method


def _run_initialiser(
    initialiser: Callable[[], object], old: Tensor, locations: list[TensorLocation]
) -> Tensor | None:
    """Returns what an initialiser writes to a blank copy of `old`, or None if it writes nothing."""
    replace_tensor(old, torch.zeros_like(old, device="cpu"), locations)
    blank = getattr(locations[0].module, locations[0].name)
    version = blank._version
    # These are what torch raises if the initialiser needs the values of a hidden tensor.
    with suppress(RuntimeError, NotImplementedError), torch.no_grad(), torch.random.fork_rng([]):
        # All ranks must draw the same values.
        torch.default_generator.manual_seed(0)
        initialiser()
        found: Tensor = getattr(locations[0].module, locations[0].name)
        is_written = found is not blank or blank._version != version or blank.any()
        if is_written and not found.is_meta:
            return found.detach()
    return None
