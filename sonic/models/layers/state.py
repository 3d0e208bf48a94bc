"""A rewritten layer's entries in a state dict, which keep the keys and the layout they had."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from sonic.core.errors import warn
from sonic.models.layers.form import Form, cut

Held = Mapping[str, Tensor]
"""The "weight", as [out, in], and any "bias" that this process holds."""


def save_state(form: Form, held: Held, state: dict[str, Any], prefix: str) -> None:
    if form.peers is not None:
        warn(
            "The state dict of a model that ranks share has only this rank's slices, and is no "
            "whole checkpoint. Use sonic.save for that."
        )
    for name, tensor in held.items():
        tensor = (tensor.t() if form.transposed else tensor).to("cpu", copy=True).contiguous()
        if name in form.masked:
            state[f"{prefix}{name}_orig"] = tensor
            state[f"{prefix}{name}_mask"] = (tensor != 0).to(tensor.dtype)
        else:
            state[prefix + name] = tensor


def changed_state(
    form: Form,
    held: Held,
    state: Mapping[str, Any],
    prefix: str,
    missing: list[str],
    unexpected: list[str],
    errors: list[str],
) -> Held:
    """The tensors that differ. Among ranks, each may be given whole, or as this rank's part."""
    given = {key.removeprefix(prefix): state[key] for key in state if key.startswith(prefix)}
    changed = {}
    for name, old in held.items():
        if (tensor := _take(given, name)) is None:
            missing.append(prefix + name + ("_orig" if name in form.masked else ""))
            continue
        new = tensor.detach().T if form.transposed and tensor.ndim == 2 else tensor.detach()
        if new.shape != old.shape and new.shape == form.way.given_shape[: old.ndim]:
            new = cut(form.widened(new), form.pieces[0])
        if new.shape != old.shape:
            needed = tuple(old.shape[:: -1 if form.transposed else 1])
            errors.append(f"{prefix}{name} has shape {tuple(tensor.shape)}, and needs {needed}.")
            return {}
        if not new.to(old).equal(old):
            changed[name] = new.to(old.dtype)
    unexpected.extend(prefix + name for name in given)
    return changed


def _take(given: dict[str, Tensor], name: str) -> Tensor | None:
    if name not in given and {f"{name}_orig", f"{name}_mask"} <= given.keys():
        return given.pop(f"{name}_orig") * given.pop(f"{name}_mask")
    return given.pop(name, None)
