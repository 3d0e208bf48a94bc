"""Says what a `tp_plan` would gain, for layers that stand alone and look like an MLP or attention.

The guess is only ever priced. Nothing is rewritten on the strength of it.
"""

import json
from collections.abc import Callable, Iterator, Sequence

from torch import nn

from sonic.core.errors import SonicError
from sonic.core.formatting import format_seconds
from sonic.models.sites import Site
from sonic.models.structure import groups
from sonic.models.structure.known_code import is_plain_sequential
from sonic.models.structure.outline import Structure
from sonic.models.structure.tp_plans import (
    COLWISE,
    PACKED,
    ROWWISE,
    Styles,
    glob_of,
    library_styles,
)

_MOST_COLUMNS = 3
_LEAST_GAIN = 0.01


def advice(
    model: nn.Module,
    sites: Sequence[Site],
    structure: Structure,
    seconds: float,
    seconds_with: Callable[[Styles], float],
) -> Iterator[str]:
    """A note for the report, if any layers look like a group. `seconds` is the time as planned."""
    settled = {site.name for group in structure.groups for site in group.sites}
    settled |= library_styles(model).keys()
    by_parent: dict[str, list[Site]] = {}
    for site in sites:
        if site.name and site.name not in settled and not site.untouchable:
            by_parent.setdefault(site.name.rpartition(".")[0], []).append(site)
    guess: Styles = {}
    for name, own in by_parent.items():
        if not is_plain_sequential(parent := model.get_submodule(name)):
            guess |= _guess(parent, own)
    if not guess:
        return
    try:
        declared_s = seconds_with(guess)
    except SonicError:
        return
    globs = {glob_of(name): style for name, style in guess.items()}
    gain = "would gain nothing on this machine"
    if declared_s < (1 - _LEAST_GAIN) * seconds:
        gain = f"would take {format_seconds(declared_s)} in place of {format_seconds(seconds)}"
    layout = ", and a packed layer holds its projections one after another" * (
        PACKED in guess.values()
    )
    yield (
        f"{len(guess)} layers stand alone, since nothing declares what happens between them. "
        f"tp_plan={json.dumps(globs)} {gain}. It is right only if no code between those layers "
        f"mixes hidden features or heads, on any path{layout}. Give example_inputs to test it."
    )


def _guess(parent: nn.Module, sites: Sequence[Site]) -> Styles:
    """Takes the longest run of layers that fits, in the order of their definition."""
    styles: Styles = {}
    start = 0
    while start < len(sites) - 1:
        for count in range(min(_MOST_COLUMNS, len(sites) - start - 1), 0, -1):
            *columns, row = sites[start : start + count + 1]
            if style := _style(parent, columns, row):
                styles |= {site.name: style for site in columns} | {row.name: ROWWISE}
                start += count
                break
        start += 1
    return styles


def _style(parent: nn.Module, columns: Sequence[Site], row: Site) -> str | None:
    if len({site.shape[1] for site in columns}) > 1:
        return None
    size, packed = groups.head_size_of([parent], row), len(columns) == 1
    if size and len(columns) != 2 and groups.attention_block(columns, row, size, packed=packed):
        return PACKED if packed else COLWISE
    if groups.mlp_block(columns, row, packed=True):
        return PACKED
    return COLWISE if groups.mlp_block(columns, row, packed=False) else None
