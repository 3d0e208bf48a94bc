"""Makes a model's stacks of experts from a checkpoint's tensors, without reading them."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from sonic.core.errors import SonicError
from sonic.io.checkpoint import LazyTensor
from sonic.io.stack import LazyStack

_ONE_EXPERTS = re.compile(r"(.*\.)(\d+)\.(\w+)\.weight")
_USUAL_PARTS = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}
"""Quantising tools store experts apart under these names, even where transformers does not."""


def usual_stack(key: str) -> tuple[str, int] | None:
    """Returns the stack in which one expert's matrix belongs, and which part of it that is."""
    match = _ONE_EXPERTS.fullmatch(key)
    for stack, parts in _USUAL_PARTS.items() if match and match[1].endswith("experts.") else ():
        if match and match[3] in parts:
            return match[1] + stack, parts.index(match[3])
    return None


def stacks_experts(operations: Sequence[Any]) -> bool:
    """Tells whether a conversion only stacks experts, with any parts one below the other."""
    steps = [(type(one).__name__, getattr(one, "dim", None)) for one in operations]
    return steps in ([("MergeModulelist", 0)], [("MergeModulelist", 0), ("Concatenate", 1)])


def only_transposes(operations: Sequence[Any]) -> bool:
    [first, *others] = operations
    return not others and type(first).__name__ == "Transpose" and {first.dim0, first.dim1} == {1, 2}


def transposed_stack(stored: LazyTensor) -> LazyStack:
    """Returns a stored tensor of three axes with the last two swapped."""
    return replace(LazyStack.of(stored, transposed=True), transposed=False)


def joined_stack(
    name: str, sources: Mapping[str, LazyTensor], places: Mapping[str, int], *, transposed: bool
) -> LazyStack:
    """Stacks the [out, in] matrices of single experts. `places` says which part each one is."""
    found: dict[tuple[int, int], LazyTensor] = {}
    for key, stored in sources.items():
        if (match := _ONE_EXPERTS.fullmatch(key)) and len(stored.shape) == 2:
            found[int(match[2]), places[key]] = stored
    parts = sorted(set(places.values()))
    experts = range(len(sources) // len(parts))
    is_whole = found.keys() == {(expert, part) for expert in experts for part in parts}
    if not is_whole or len(found) < len(sources) or len({one.shape for one in found.values()}) > 1:
        raise SonicError(
            f'the checkpoint\'s {len(sources)} tensors for "{name}" are not matrices of one shape '
            "for each expert. Give the whole checkpoint of this very model."
        )
    return LazyStack([[found[expert, part] for part in parts] for expert in experts], transposed)
