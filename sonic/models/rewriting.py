"""Moves a model to its device, and turns its own layers into those that were built."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.nn.utils.prune import BasePruningMethod

from sonic.models.layers.layer import RewrittenLinear
from sonic.models.layers.state import effective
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


def adapt_transformers_methods(model: nn.Module, *, is_shared: bool) -> None:
    """Wraps those that would go wrong on rewritten layers. `is_shared` says if ranks split any."""
    for module in model.modules():
        if hasattr(module, "resize_token_embeddings") and _rewritten_head(module) is not None:
            vars(module)["resize_token_embeddings"] = partial(_resize, module)
        if hasattr(module, "save_pretrained") and is_shared:
            vars(module)["save_pretrained"] = partial(_save_pretrained, module)


def _save_pretrained(model: Any, *args: Any, state_dict: Any = None, **kwargs: Any) -> Any:
    """Gathers the weights first, so that no file has changed if another rank fails to come."""
    state_dict = model.state_dict() if state_dict is None else state_dict
    return type(model).save_pretrained(model, *args, state_dict=state_dict, **kwargs)


def _rewritten_head(model: Any) -> RewrittenLinear | None:
    head = model.get_output_embeddings()
    return head if isinstance(head, RewrittenLinear) else None


def _resize(model: Any, *args: Any, **kwargs: Any) -> Any:
    """transformers resizes only a plain head, so a rewritten one is first made plain again."""
    if (head := _rewritten_head(model)) is not None:
        state = head.state_dict()
        weight, bias = effective(state, "weight"), effective(state, "bias")
        plain = nn.Linear(head.in_features, head.out_features, bias is not None, "meta")
        plain.load_state_dict({"weight": weight, "bias": bias}, strict=False, assign=True)
        model.set_output_embeddings(plain.to(head.device).train(head.training))
    return type(model).resize_token_embeddings(model, *args, **kwargs)
