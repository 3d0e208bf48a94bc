"""Moves a model to its device, and turns its own layers into those that were built."""

from collections.abc import Sequence

import torch
from torch import nn
from torch.nn.utils.prune import BasePruningMethod

from sonic.models.layers.layer import RewrittenLinear
from sonic.models.sites import Site


def move_all_but(model: nn.Module, leaving: Sequence[Site], device: torch.device) -> None:
    """The weights of the layers that are `leaving` need never reach the device."""
    held = [(site.module._parameters, site.module._buffers) for site in leaving]
    aside = [(own, {k: t for k, t in own.items() if "weight" in k}) for two in held for own in two]
    for own, tensors in aside:
        own.update(dict.fromkeys(tensors))
    try:
        if any(tensor.device != device for tensor in (*model.parameters(), *model.buffers())):
            model.to(device)
    finally:
        for own, tensors in aside:
            own.update(tensors)  # type: ignore[arg-type]


def install(site: Site, layer: RewrittenLinear) -> None:
    """The module stays the same object, so references to it and hooks on it hold."""
    module, state = site.module, vars(site.module)
    for key, hook in list(module._forward_pre_hooks.items()):
        if isinstance(hook, BasePruningMethod):
            del module._forward_pre_hooks[key]
    for name in ("weight", "bias", "_compiled_call_impl"):
        state.pop(name, None)
    state.update({k: v for k, v in vars(layer).items() if "hook" not in k and k != "training"})
    object.__setattr__(module, "__class__", RewrittenLinear)
    assert isinstance(module, RewrittenLinear)
    module.enrol()
