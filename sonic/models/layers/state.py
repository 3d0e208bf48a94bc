"""A rewritten layer's entries in a state dict, which keep the keys, layout and values they had."""

from collections.abc import Mapping

import torch
from torch import Tensor

Stored = Mapping[str, Tensor]
"""Whole tensors by their names in a state dict, as the layer stored them before its rewriting."""


def effective(stored: Stored, name: str) -> Tensor | None:
    """The "weight" or "bias" that a layer multiplies by or adds, with any pruning mask applied."""
    if (original := stored.get(f"{name}_orig")) is not None:
        return original * stored[f"{name}_mask"].to(original.dtype)
    return stored.get(name)


def given_state(
    shapes: Mapping[str, tuple[int, ...]],
    state: Mapping[str, Tensor],
    prefix: str,
    missing: list[str],
    unexpected: list[str],
    errors: list[str],
) -> dict[str, Tensor]:
    """The entries of `state` for tensors of these names and `shapes`, with faults as torch's.

    A masked tensor may be given for a plain one, and the reverse.
    """
    given = {k.removeprefix(prefix): v.detach() for k, v in state.items() if k.startswith(prefix)}
    for name in ("weight", "bias"):
        masked = f"{name}_orig", f"{name}_mask"
        if name in shapes and name not in given and given.keys() >= set(masked):
            given[name] = given.pop(masked[0]) * given.pop(masked[1])
        elif masked[0] in shapes and masked[0] not in given and name in given:
            plain = given.pop(name)
            given |= {masked[0]: plain, masked[1]: torch.ones_like(plain)}
    missing.extend(prefix + name for name in shapes if name not in given)
    unexpected.extend(prefix + name for name in given if name not in shapes)
    usable = {name: given[name] for name in shapes if name in given}
    wrong = [
        f"{prefix}{name} has shape {tuple(tensor.shape)}, and needs {shapes[name]}."
        for name, tensor in usable.items()
        if tensor.shape != shapes[name]
    ]
    errors.extend(wrong)
    return {} if wrong else usable
