"""Holds a transformers model to the configs that its checkpoint was saved with."""

import copy
import json
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from sonic.core.errors import SonicError, warn
from sonic.core.formatting import enumerated
from sonic.readers.model_folder import ModelFolder, read_config
from sonic.readers.saved_folder import GENERATION, current_file

_HARMLESS = re.compile(
    r"_.*|transformers_\w+|(torch_)?dtype|architectures|auto_map|\w+_config_dict"
    r"|id2label|label2id|problem_type|use_cache|return_dict|output_(attentions|hidden_states)"
    r"|\w+_token_ids?|\w*(dropout|pdrop|layerdrop|initializer)\w*|(quantization|sparsity)_config"
    r"|tie_word_embeddings|is_decoder|is_encoder_decoder|task_specific_params"
)
"""Settings that only describe or train a model, or that follow from its class or its tensors."""
_MOST_NAMED = 4


def check_config(model: Any, folder: ModelFolder, source: object) -> None:
    """Refuses a model whose config is not the checkpoint's, unless it is a changed copy of it."""
    if folder.config_file is None or not (found := differences(model, folder.config)):
        return
    fault = f"{folder.config_file}: differs from the model's config in {_listed(found)}."
    if not _was_read_from(model.config, folder, source):
        raise SonicError(
            f'{fault} Build the model from AutoConfig.from_pretrained("{folder.config_file.parent}"'
            "), and pass that call any setting that you mean to change."
        )
    warn(f"{fault} The model's settings are used.")


def check_saved_config(model: Any, folder: ModelFolder, original: Path) -> bool:
    """Returns whether the model has the config that `sonic.save` wrote, and tells of any edit."""
    if not original.is_file() or not (found := differences(model, read_config(original))):
        return True
    if not differences(model, folder.config):
        warn(
            f"{folder.config_file}: has been changed since the weights were saved, in "
            f"{_listed(found)}. The new settings are used, and the old are in {original}."
        )
    return False


def differences(model: Any, stored: Mapping[str, Any]) -> list[str]:
    """Describes each setting in which the model computes otherwise than `stored` says."""
    if "model_type" not in stored:
        return []
    ours = _as_json(model.config)
    # The model may be one tower of the checkpoint's, such as CLIP's text encoder.
    parts = (part for part in _sections(stored) if part.get("model_type") == ours["model_type"])
    if (part := next(parts, None)) is None:
        return [f"model_type ({stored['model_type']!r}, not {ours['model_type']!r})"]
    try:
        config = type(model.config).from_dict(copy.deepcopy(dict(part)))
    except Exception as error:  # A config class may raise anything for a value that is wrong.
        raise SonicError(
            f"transformers cannot read the checkpoint's config ({error}). Correct it."
        ) from error
    if found := list(_differing(_as_json(config), ours, "")):
        # A constructor may fill in settings. One that fails on this config leaves the differences.
        with suppress(Exception), torch.device("meta"):
            found = list(_differing(_as_json(type(model)(config).config), ours, ""))
    return found


def load_generation_config(model: Any, folder: ModelFolder) -> None:
    """Gives the model the checkpoint's settings for `generate`, as `from_pretrained` does."""
    present: Any = getattr(model, "generation_config", None)
    if not hasattr(present, "from_dict"):
        return
    if (file := current_file(folder.path, GENERATION)).is_file():
        model.generation_config = present.from_dict(read_config(file))
        return
    # Older checkpoints keep these in config.json, from which a config object drops them.
    model.generation_config = copy.deepcopy(present)
    for key, value in folder.config.items():
        if key in vars(present) and not (key.startswith("_") or hasattr(model.config, key)):
            setattr(model.generation_config, key, value)


def _as_json(config: Any) -> dict[str, Any]:
    values: dict[str, Any] = json.loads(json.dumps(config.to_dict(), default=str))
    return values


def _sections(config: Mapping[str, Any]) -> Iterator[Mapping[str, Any]]:
    yield config
    for value in config.values():
        if isinstance(value, Mapping):
            yield from _sections(value)


def _differing(theirs: Mapping[str, Any], ours: Mapping[str, Any], prefix: str) -> Iterator[str]:
    for key, value in theirs.items():
        if key not in ours or _HARMLESS.fullmatch(key):
            continue
        if isinstance(value, Mapping) and isinstance(ours[key], Mapping):
            yield from _differing(value, ours[key], f"{prefix}{key}.")
        elif value != ours[key] and repr(value) != repr(ours[key]):  # NaN differs from itself.
            yield f"{prefix}{key} ({value!r}, not {ours[key]!r})"


def _was_read_from(config: Any, folder: ModelFolder, source: object) -> bool:
    assert folder.config_file is not None
    if not (origin := config.name_or_path):
        return False
    places = folder.config_file.resolve(), folder.config_file.parent.resolve()
    return origin == source or Path(origin).resolve() in places


def _listed(found: list[str]) -> str:
    return enumerated(found, _MOST_NAMED)
