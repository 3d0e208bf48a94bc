"""Arranges a model's layers in stages, from what rehearsals show of how they are called."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

from torch import nn

from sonic.models.sites import Site, is_watched, other_bytes
from sonic.models.trials.pairing import Pairing, find_pairing
from sonic.models.trials.rehearsal import Rehearsal, rehearsals, rehearse
from sonic.models.trials.understudy import Inputs
from sonic.planner.models.workload import (
    READ_DIRECTLY,
    Layer,
    ModelWorkload,
    Skipped,
    Stage,
    commonest_dtype,
)


@dataclass(frozen=True)
class Structure:
    workload: ModelWorkload
    """As if every layer were dense."""
    pairings: Mapping[str, Pairing]
    """By the name of the pair's last layer."""
    take_views: frozenset[str]
    """The layers whose parents can use a result that is not contiguous, which spares a copy."""


def find_structure(
    name: str,
    model: nn.Module,
    sites: Sequence[Site],
    skipped: Sequence[Skipped],
    inputs: Inputs | None,
    *,
    pairs: bool,
) -> Structure:
    """Without `pairs`, it looks for no MLPs and attentions, which splits and padding need."""
    records = list(rehearsals(model, sites, inputs))
    calls = Counter(call.site for record in records for call in record.calls)
    read = {site for record in records for site in record.read}
    by_module = {site.module: site for site in sites}
    resolved = {
        site: replace(site, untouchable=site.untouchable or READ_DIRECTLY) if site in read else site
        for site in sites
    }

    def layer(site: Site) -> Layer:
        return replace(resolved[site].as_dense_layer(), calls=max(calls[site], 1))

    stages, pairings, placed = [], {}, set()
    for record in records:
        groups: list[list[Site]] = []
        for call in record.calls:
            if call.repeats_input and calls[call.site] == 1 == calls[groups[-1][0]]:
                groups[-1].append(call.site)
            else:
                groups.append([call.site])
        for group, following in pairwise([*groups, []]):
            if group[0] in placed:
                continue
            placed.update(group)
            is_free = all(calls[s] == 1 and not resolved[s].untouchable for s in group + following)
            pairing = None
            if pairs and is_free and len(following) == 1:
                pairing = find_pairing(model, group, following[0], record, by_module)
            if pairing:
                pairings[following[0].name] = pairing
            stages.append(Stage(tuple(map(layer, group)), pairing.block if pairing else None))
    alone = [site for site in sites if site not in placed]
    stages += [Stage((layer(site),)) for site in alone]

    notes = []
    if len(sites) > 1 and (
        unseen := [site.name for site in alone if not resolved[site].untouchable]
    ):
        notes.append(
            f"{len(unseen)} layers, such as {unseen[0]}, were not reached in a trial run, "
            "so each is planned alone and as called once."
        )
    dtype = commonest_dtype(one for stage in stages for one in stage.layers)
    fixed = other_bytes(model, list(resolved.values()))
    workload = ModelWorkload(name, tuple(stages), dtype, fixed, tuple(skipped), tuple(notes))
    take_views = (name for record in records for name in _taking_views(model, record, by_module))
    return Structure(workload, pairings, frozenset(take_views))


def _taking_views(model: nn.Module, record: Rehearsal, sites: Mapping[nn.Module, Site]) -> set[str]:
    """Only in transformers' own modules: a kernel of someone's own may misread one in silence."""

    def is_trusted(site: Site) -> bool:
        parent = model.get_submodule(site.name.rpartition(".")[0])
        is_plain = not any(map(is_watched, parent.modules()))
        return is_plain and type(parent).forward.__module__.startswith("transformers.")

    names = {call.site.name for call in record.calls if is_trusted(call.site)}
    if not (names and any(call.repeats_input for call in record.calls)):
        return set()
    again = rehearse(record.root, sites, record.inputs[record.root][0], strided=True)
    return set() if again.failure else names
