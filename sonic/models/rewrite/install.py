"""Moves a model to its device, and turns its own layers into those that were built."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from sonic.core.alignment import SECTOR
from sonic.kernels.gemm.padding import joined
from sonic.models.experts.finding import NamedExperts
from sonic.models.experts.held import HeldExperts
from sonic.models.introspection import remove_pruning_hooks
from sonic.models.linears import NamedLinear
from sonic.models.rewrite.layer import RewrittenLinear


def move_all_but(
    model: nn.Module,
    leaving: Sequence[NamedLinear],
    experts: Sequence[NamedExperts],
    device: torch.device,
) -> None:
    """Moves a model to a device, except for the weights of `leaving` layers and `experts`."""
    held = [(linear.module._parameters, linear.module._buffers) for linear in leaving]
    set_aside: list[tuple[dict[str, Any], dict[str, Any]]] = [
        (own, {k: t for k, t in own.items() if "weight" in k}) for two in held for own in two
    ]
    for layer in experts:
        state: dict[str, Any] = vars(layer.module) if layer.quantized else layer.module._parameters
        names = ("holder",) if layer.quantized else layer.form.names
        set_aside.append((state, {name: state[name] for name in names}))
    for own, kept in set_aside:
        own.update(dict.fromkeys(kept))
    try:
        likes = (vars(one).get("holder") for one in model.modules() if isinstance(one, HeldExperts))
        tensors = (*model.parameters(), *model.buffers(), *(one.like for one in likes if one))
        if any(tensor.device != device for tensor in tensors):
            model.to(device)
    finally:
        for own, kept in set_aside:
            own.update(kept)


def install(linear: NamedLinear, layer: RewrittenLinear) -> None:
    """Turns a linear module into `layer`. It stays one object, so references and hooks hold."""
    module = linear.module
    state = vars(module)
    if not any(one.requires_grad for one in module.parameters()):
        layer.freeze()
    remove_pruning_hooks(module, "weight", "bias")
    for name in ("weight", "bias", "_compiled_call_impl"):
        state.pop(name, None)
    state.update({k: v for k, v in vars(layer).items() if "hook" not in k and k != "training"})
    object.__setattr__(module, "__class__", RewrittenLinear)
    assert isinstance(module, RewrittenLinear)
    module.register()


class TiedLinear(nn.Linear):
    """Stands in for a tied output layer of irregular height, whose weight cannot be padded.

    Two regular products stand in for the irregular one: nearly all rows, and the last few.
    """

    def forward(self, input: Tensor) -> Tensor:
        if torch.jit.is_scripting():  # type: ignore[attr-defined]
            return linear(input, self.weight, self.bias)
        return self._in_runs(input)

    @torch.jit.unused
    def _in_runs(self, input: Tensor) -> Tensor:
        weight, bias = self.weight, self.bias
        if not isinstance(input, Tensor) or input.is_nested or not input.ndim:
            return linear(input, weight, bias)
        rows = weight.shape[0]
        rest = rows % SECTOR
        if not rest or rows < SECTOR:
            return linear(input, weight, bias)
        x = input.reshape(math.prod(input.shape[:-1]), input.shape[-1])
        most, last = (
            linear(x, weight[part], None if bias is None else bias[part])
            for part in (slice(rows - rest), slice(rows - SECTOR, rows))
        )
        return joined(most, last[:, -rest:]).view(*input.shape[:-1], rows)
