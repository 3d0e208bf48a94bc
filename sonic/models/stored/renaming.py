"""Matches a checkpoint's names to a model's."""

from collections.abc import Callable, Collection, Mapping
from importlib import import_module
from typing import TypeVar

from torch import nn

Renamer = Callable[[str], str]
T = TypeVar("T")


def renamer_of(model: nn.Module) -> Renamer:
    """transformers stores some models under the names that its older releases gave them."""
    if not any(kind.__name__ == "PreTrainedModel" for kind in type(model).__mro__):
        return str
    try:
        loading = import_module("transformers.core_model_loading")
        changes = import_module("transformers.conversion_mapping").get_model_conversion_mapping(
            model
        )
    except ImportError:
        return str
    renamings = [change for change in changes if isinstance(change, loading.WeightRenaming)]
    return lambda key: str(loading.rename_source_key(key, renamings, [])[0])


def renamed(tensors: Mapping[str, T], wanted: Collection[str], rename: Renamer) -> dict[str, T]:
    """A base model's checkpoint also serves the model with a head, and the reverse."""
    ours, theirs = ({key.partition(".")[0] + "." for key in keys} for keys in (wanted, tensors))
    changes = [("", ""), *(("", p) for p in sorted(ours)), *((p, "") for p in sorted(theirs))]
    modern = {key: key if key in wanted else rename(key) for key in tensors}

    def name(key: str, change: tuple[str, str]) -> str:
        return new if (new := modern[key]) in wanted else change[1] + new.removeprefix(change[0])

    best = max(changes, key=lambda change: sum(name(key, change) in wanted for key in tensors))
    return {name(key, best): tensor for key, tensor in tensors.items()}
