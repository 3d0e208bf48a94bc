"""Finds a model's layers, where their values lie, and the patterns that are declared for them."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

from torch import nn

from sonic.core.errors import SonicError
from sonic.core.sparsity import Sparsity
from sonic.models.declared import declared_by_caller, declared_by_config
from sonic.models.exclusion import excluded_names
from sonic.models.sites import Site, find_sites
from sonic.models.stored.archive import Archive
from sonic.models.stored.loading import load_all_but, load_generation_config, slots, tie_again
from sonic.models.stored.renaming import renamer_of
from sonic.models.stored.values import Values
from sonic.planner.models.workload import Skipped
from sonic.readers.model_folder import find_model


@dataclass(frozen=True)
class Opened:
    sites: list[Site]
    skipped: list[Skipped]
    values: Values
    declared: dict[str, Sparsity]


def open_model(
    model: nn.Module,
    checkpoint: str | os.PathLike[str] | None,
    exclude: str | Iterable[str] | None,
    sparsity: str | Mapping[str, str] | None,
) -> Opened:
    """Loads any checkpoint, but for the weights that a plan has yet to place."""
    if checkpoint is not None:
        tie_again(model)
    sites, skipped = find_sites(model)
    names = [site.name for site in sites]
    excluded = excluded_names(exclude, names + [one.name for one in skipped])
    sites = [replace(s, untouchable="excluded") if s.name in excluded else s for s in sites]
    prunable = [site.name for site in sites if site.is_prunable]
    by_caller = declared_by_caller(sparsity, names, prunable)

    archive, places = None, slots(model)
    if checkpoint is not None:
        keys = (key for own in places.values() for key, _, _ in own)
        archive = Archive.open(
            folder := find_model(checkpoint, with_weights=True), keys, renamer_of(model)
        )
        load_generation_config(model, folder)
        load_all_but(model, archive, [site for site in sites if not site.untouchable])
    elif empty := next((own[0].key for tensor, own in places.items() if tensor.is_meta), None):
        raise SonicError(
            f'"{empty}" is on the meta device and has no values. Give checkpoint=, or plan from a '
            "config with sonic.Workload.from_model."
        )
    declared = declared_by_config(_config(model, archive), prunable) | by_caller
    return Opened(sites, skipped, Values(archive), declared)


def _config(model: nn.Module, archive: Archive | None) -> Mapping[str, object]:
    if archive is not None:
        return {} if archive.saved else archive.config
    config = getattr(model, "config", None)
    return config if isinstance(config, Mapping) else getattr(config, "__dict__", {})
