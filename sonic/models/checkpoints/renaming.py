"""Matches a checkpoint's names to a model's, and converts tensors as transformers does."""

import copy
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from importlib import import_module
from typing import Any

from torch import nn

from sonic.core.errors import SonicError
from sonic.io.checkpoint import LazyTensor, in_memory, read
from sonic.models.checkpoints.expert_stacks import (
    joined_stack,
    only_transposes,
    stacks_experts,
    transposed_stack,
    usual_stack,
)
from sonic.models.experts.finding import find_experts
from sonic.models.introspection import is_transformers_model

Renamer = Callable[[str], str]
"""Turns a checkpoint's name for a tensor into the model's."""
Converter = Callable[[str, Mapping[str, LazyTensor]], Mapping[str, LazyTensor] | None]
"""Makes the tensors for a name from the stored ones that lead to it, or None to keep those."""


def renamer_of(model: nn.Module) -> Renamer:
    """Returns the model's renamer. transformers stores some models under their older names."""
    return Conversions(model).rename_only if is_transformers_model(model) else str


class Conversions:
    """The ways in which transformers renames, joins, splits and permutes tensors as it loads."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._library = import_module("transformers.core_model_loading")
        mapping = import_module("transformers.conversion_mapping")
        changes = mapping.get_model_conversion_mapping(model)
        self._renamings = [one for one in changes if isinstance(one, self._library.WeightRenaming)]
        self._converters = [one for one in changes if one not in self._renamings]
        layers = find_experts(model)[0]
        self._stacks = {key: layer.form for layer in layers for key in layer.keys}

    def rename_only(self, key: str) -> str:
        """Renames a tensor, unless it needs converting."""
        return str(self._library.rename_source_key(key, self._renamings, [])[0])

    def rename(self, key: str) -> str:
        """Renames a tensor. One that needs converting gets the name of the first made from it."""
        target, pattern = self._match(key)
        usual = usual_stack(target) if self._stacks and pattern is None else None
        return usual[0] if usual else target

    def convert(self, name: str, sources: Mapping[str, LazyTensor]) -> dict[str, LazyTensor] | None:
        """Converts the `sources` of a name as a `Converter` does.

        Stacks of experts stay in the checkpoint, and any other results are on the host.
        """
        matches = {key: self._match(key) for key in sources}
        if name in self._stacks and (stack := self._stack(name, sources, matches)):
            return {name: stack}
        for target, pattern in matches.values():
            if pattern is None or not (name.endswith(target) or target.endswith(name)):
                return None
        first = next(iter(matches.values()))[1]
        converter = copy.deepcopy(self._converter(first))
        for key, (_, pattern) in matches.items():
            converter.add_tensor(name, key, pattern, read(sources[key]))
        try:
            made = converter.convert(name, model=self._model, config=self._model.config)
        except (RuntimeError, ValueError, LookupError) as error:
            raise SonicError(
                f'transformers cannot make "{name}" from the checkpoint ({error}). '
                "Give the checkpoint of this very model."
            ) from error
        return {
            key: in_memory(one[0] if isinstance(one, list) else one) for key, one in made.items()
        }

    def _stack(
        self,
        name: str,
        sources: Mapping[str, LazyTensor],
        matches: Mapping[str, tuple[str, str | None]],
    ) -> LazyTensor | None:
        """Makes a stack of experts, unless only transformers' own conversion can."""
        form = self._stacks[name]
        patterns = {key: pattern for key, (_, pattern) in matches.items() if pattern is not None}
        if not patterns:
            usual = {key: usual_stack(target) for key, (target, _) in matches.items()}
            places = {key: found[1] for key, found in usual.items() if found}
            is_usual = form.is_concatenated and len(places) == len(sources)
            return (
                joined_stack(name, sources, places, transposed=form.transposed)
                if is_usual
                else None
            )
        converter = self._converter(next(iter(patterns.values())))
        if len(patterns) < len(sources):
            return None
        if stacks_experts(converter.operations) and not form.transposed:
            places = {key: converter.source_patterns.index(one) for key, one in patterns.items()}
            return joined_stack(name, sources, places, transposed=False)
        [stored, *others] = sources.values()
        if others or len(stored.shape) != 3 or not only_transposes(converter.operations):
            return None
        fits = stored.shape == form.shapes[name.rpartition(".")[2]]
        return stored if fits and converter.operations[0].check_dims else transposed_stack(stored)

    def _converter(self, pattern: str | None) -> Any:
        return next(one for one in self._converters if pattern in one.source_patterns)

    def _match(self, key: str) -> tuple[str, str | None]:
        target, pattern = self._library.rename_source_key(key, self._renamings, self._converters)
        return target, pattern


def natural_order(key: str) -> str:
    """Returns a sort key that puts "layers.2" before "layers.10"."""
    return re.sub(r"\d+", lambda number: number[0].zfill(9), key)


def match_names(
    keys: Iterable[str], wanted: Collection[str], rename: Renamer, where: str
) -> dict[str, list[str]]:
    """Returns the stored keys by the name that the model has for them.

    One prefix may be added or dropped, so a base model's checkpoint also serves the model with a
    head, and the reverse.
    """
    modern = {key: rename(key) for key in sorted(keys, key=natural_order)}
    ours = sorted({key.partition(".")[0] + "." for key in wanted})
    theirs = sorted({key.partition(".")[0] + "." for key in [*modern, *modern.values()]})
    # Each change is a prefix to drop and a prefix to add.
    changes = [("", ""), *(("", prefix) for prefix in ours), *((prefix, "") for prefix in theirs)]

    def name(key: str, change: tuple[str, str]) -> str:
        dropped, added = change
        new, old = (added + one.removeprefix(dropped) for one in (modern[key], key))
        return next((one for one in (modern[key], new, key, old) if one in wanted), new)

    def found(change: tuple[str, str]) -> set[str]:
        return {new for key in modern if (new := name(key, change)) in wanted}

    if len(found(changes[0])) == min(len(modern), len(wanted)):
        # No change can find more, and a long `nn.Sequential` has as many prefixes as layers.
        del changes[1:]
    counts = {change: len(found(change)) for change in changes}
    best = max(changes, key=counts.__getitem__)
    rivals = [change[0] for change in changes if change[0] and counts[change] == counts[best]]
    if best[0] and len(rivals) > 1:
        raise SonicError(
            f'{where}: holds the model under both "{rivals[0]}" and "{rivals[1]}". '
            "Save the one that you want on its own."
        )
    names: dict[str, list[str]] = {}
    for key in modern:
        names.setdefault(name(key, best), []).append(key)
    return names
