"""Checks that a transformers model has the config that its checkpoint was saved with.

Only the settings that can change the model's outputs are compared.
"""

import copy
import inspect
import json
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import nn

from sonic.core.errors import SonicError, warn
from sonic.core.formatting import enumerated
from sonic.io.model_folder import (
    CONFIG,
    DATA,
    LIBRARY_WEIGHTS,
    MANIFEST,
    ModelFolder,
    read_config,
)


def check_config(model: Any, folder: ModelFolder, source: object) -> None:
    """Refuses a model whose config is not the checkpoint's, unless it is a changed copy of it."""
    if folder.config_file is None or _is_of_other_weights(model, folder, source):
        return
    found = _config_differences(model, folder.config)
    if not found:
        return
    fault = f"{folder.config_file}: differs from the model's config in {enumerated(found)}."
    if not _was_read_from(model.config, folder, source):
        raise SonicError(
            f'{fault} Build the model from AutoConfig.from_pretrained("{folder.config_file.parent}"'
            "), and pass that call any setting that you mean to change."
        )
    warn(f"{fault} The model's settings are used.")


def check_saved_config(model: Any, folder: ModelFolder, original: Path) -> bool:
    """Tells whether the model has the config that `sonic.save` wrote, and warns of any edit."""
    found = _config_differences(model, read_config(original)) if original.is_file() else []
    if not found:
        return True
    if not _config_differences(model, folder.config):
        warn(
            f"{folder.config_file}: has been changed since the weights were saved, in "
            f"{enumerated(found)}. The new settings are used, and the old are in {original}."
        )
    return False


def _config_differences(model: Any, stored: Mapping[str, Any]) -> list[str]:
    """Describes each setting in which the model computes differently from the `stored` config."""
    if "model_type" not in stored:
        return []
    kind = model.config.model_type
    part = _section_for(kind, stored)
    if part is None:
        return [f"model_type ({stored['model_type']!r}, not {kind!r})"]
    try:
        config = type(model.config).from_dict(copy.deepcopy(dict(part)))
    except Exception as error:  # A config class may raise anything for a value that is wrong.
        raise SonicError(
            f"transformers cannot read the checkpoint's config ({error}). Correct it."
        ) from error
    if found := _differing_settings(model, config):
        # A constructor may fill in settings. One that fails on this config leaves the differences.
        with suppress(Exception), torch.device("meta"):
            found = _differing_settings(model, type(model)(config).config)
    return found


def _section_for(kind: str, stored: Mapping[str, Any]) -> Mapping[str, Any] | None:
    """Finds the part of a config with this `model_type`, such as CLIP's text encoder."""
    return next((part for part in _sections(stored) if part.get("model_type") == kind), None)


def _sections(config: Mapping[str, Any]) -> Iterator[Mapping[str, Any]]:
    yield config
    for value in config.values():
        if isinstance(value, Mapping):
            yield from _sections(value)


def _is_of_other_weights(model: Any, folder: ModelFolder, source: object) -> bool:
    """Tells whether a file with a name of its own lies beside another type of model's config."""
    name = Path(str(source)).name
    is_named = folder.weights is not None and folder.weights.name == name
    has_own_name = is_named and name != MANIFEST and not LIBRARY_WEIGHTS.fullmatch(name)
    return has_own_name and _section_for(model.config.model_type, folder.config) is None


def _was_read_from(config: Any, folder: ModelFolder, source: object) -> bool:
    """Tells whether the model's config was read from this checkpoint's config file.

    `AutoConfig` records the folder or hub id that it was given, but not its `subfolder`.
    """
    assert folder.config_file is not None
    origin = config.name_or_path
    if not origin:
        return False
    root = Path(origin).resolve()
    place = folder.config_file.parent.resolve()
    if origin == source or root in (place, folder.config_file.resolve()):
        return True
    if place.match(f"models--{origin.replace('/', '--')}/snapshots/*"):
        return True
    if root not in place.parents:
        return False
    others = (file for file in root.rglob(CONFIG) if file.parent != place)
    rivals = (read_config(file) for file in others if not file.parent.match(DATA))
    return all(_section_for(config.model_type, rival) is None for rival in rivals)


_HARMLESS = re.compile(
    r"_.*|transformers_\w+|(torch_)?dtype|architectures|auto_map|\w+_config_dict"
    r"|id2label|label2id|problem_type|use_cache|return_dict|output_(attentions|hidden_states)"
    r"|\w*(dropout|pdrop|layerdrop|initializer)\w*|(quantization|sparsity)_config"
    r"|gradient_checkpointing|task_specific_params"
)
"""Settings that only describe or train a model, or that follow from its tensors."""
_OFTEN_UNREAD = re.compile(r"\w+_token_ids?|tie_word_embeddings")
"""Settings that most models leave to `generate` or to the loader, and that some compute with."""
_SHARED_CODE = ("masking_utils", "cache_utils", "modeling_layers", "utils.generic")
"""The modules of transformers that read a config on behalf of any model's forward."""


def settings_of(config: Any) -> dict[str, Any]:
    """Returns a config's settings as JSON would hold them."""
    values: dict[str, Any] = json.loads(json.dumps(config.to_dict(), default=str))
    return values


def computing_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the settings without those, at any depth, that cannot change an output."""
    return {
        key: computing_settings(value) if isinstance(value, Mapping) else value
        for key, value in sorted(settings.items())
        if not _HARMLESS.fullmatch(key)
    }


def _differing_settings(model: Any, config: Any) -> list[str]:
    """Describes each setting of `config` that would change what the model computes."""
    theirs, ours = settings_of(config), settings_of(model.config)
    return list(_differing_keys(theirs, ours, "", lambda key: _is_read(model, key)))


def _differing_keys(
    theirs: Mapping[str, Any], ours: Mapping[str, Any], prefix: str, is_read: Callable[[str], bool]
) -> Iterator[str]:
    """Yields the differences of two nested configs. An optional key counts if it `is_read`."""
    # A config keeps keys that its class has dropped. A table such as `rope_parameters` does not.
    is_config = "model_type" in ours
    for key in {**theirs, **ours}:
        their, our = theirs.get(key), ours.get(key)
        # NaN differs from itself.
        if their == our or repr(their) == repr(our) or _HARMLESS.fullmatch(key):
            continue
        if key == "type" and "rope_type" in ours:  # This is the older name of "rope_type".
            continue
        is_optional = key not in theirs or key not in ours or _OFTEN_UNREAD.fullmatch(key)
        if isinstance(their, Mapping) and isinstance(our, Mapping):
            yield from _differing_keys(their, our, f"{prefix}{key}.", is_read)
        elif not (is_config and is_optional) or is_read(key):
            yield f"{prefix}{key} ({their!r}, not {our!r})"


def _is_read(model: nn.Module, key: str) -> bool:
    """Tells whether the model's source takes `key` from a config. With no source, it may."""
    classes = {base for module in model.modules() for base in type(module).__mro__}
    names = {kind.__module__ for kind in classes if issubclass(kind, nn.Module)}
    library = re.compile(r"torch\.|sonic\.|transformers\.(?!models\.)")
    own = [name for name in names if not library.match(name)]
    shared = [f"transformers.{name}" for name in _SHARED_CODE]
    reading = re.compile(rf"""(?<!generation_)(config|cfg)(\.|,\s*["']){re.escape(key)}\b""")
    try:
        modules = (sys.modules[name] for name in own + shared if name in sys.modules)
        return any(reading.search(inspect.getsource(module)) for module in modules)
    except (OSError, TypeError):
        return True
