"""What a module of experts becomes once Sonic holds its weights, quantised or rewritten."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Protocol, Self

import torch
from torch import Tensor, nn

from sonic.core.errors import SonicError
from sonic.core.narrow import Narrow
from sonic.distributed.groups import RankGroup
from sonic.kernels.mosaic.quantized import DTYPES
from sonic.models.experts.state import entry_shapes, state_entries, weights_from
from sonic.models.experts.weights import DOWN, FIRST, ExpertsForm, LayerWeights
from sonic.models.rewrite.wrapping import class_of, wrap_forward
from sonic.nn.experts_block import Activation
from sonic.nn.read_only import READ_ONLY, ReadOnly
from sonic.nn.shard import usable_entries


class Holder(Protocol):
    """Keeps the weights of one layer of experts, and multiplies by them."""

    @property
    def form(self) -> ExpertsForm: ...

    @property
    def narrow(self) -> Narrow | None: ...

    @property
    def like(self) -> Tensor:
        """An empty tensor with the dtype and the device of `x`."""

    @property
    def is_packed(self) -> bool:
        """Whether it keeps tiles or codes, and not plain matrices."""

    @property
    def rank_group(self) -> RankGroup | None:
        """The ranks that share the weights, if this process does not hold them all."""

    def __call__(self, x: Tensor, experts: Tensor, scores: Tensor | None) -> Tensor:
        """Returns each token's sum over its `experts`. `x` may have a row for each of those."""

    def gathered(self) -> LayerWeights:
        """Returns all the weights. Every rank that shares them must call it."""

    def loaded(self, weights: LayerWeights) -> "Holder":
        """Returns the holder of other values of the same form."""

    def applied(self, fn: Callable[[Tensor], Tensor]) -> "Holder":
        """Returns the holder with `fn` applied to its tensors, as `.to()` asks."""


class HeldExperts(nn.Module):
    """`hold` mixes this into a module's own class. Its stacks and biases are then read-only."""

    holder: Holder

    def extra_repr(self) -> str:
        narrow = self.holder.narrow
        return str(self.holder.form.sizes) + (f", weights={narrow}" if narrow else "")

    def __getattr__(self, name: str) -> Any:
        holder = self.__dict__.get("holder")
        if holder is None or name not in holder.form.shapes:
            return super().__getattr__(name)
        return ReadOnly.lazy(holder.form.shapes[name], holder.like, partial(_read, holder, name))

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self.holder.form.shapes:
            raise SonicError(READ_ONLY)
        super().__setattr__(name, value)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        # `optimize` sets aside a holder that it is about to replace.
        if self.holder is not None:
            vars(self)["holder"] = self.holder.applied(fn)
        return self

    def _save_to_state_dict(self, state: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        for name, tensor in state_entries(self.holder.gathered()).items():
            state[prefix + name] = ReadOnly.of(tensor)
        super()._save_to_state_dict(state, prefix, keep_vars)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *others: Any) -> None:
        own = self.holder.gathered()
        shapes = entry_shapes(own)
        given = {name: state[prefix + name] for name in shapes if prefix + name in state}
        rest = {key: one for key, one in state.items() if key.removeprefix(prefix) not in given}
        if given := usable_entries(given, shapes, prefix, *others[2:]):
            entries = given if len(given) == len(shapes) else state_entries(own) | given
            self.holder = self.holder.loaded(weights_from(entries, own))
        super()._load_from_state_dict(rest, prefix, *others)


def hold(module: nn.Module, holder: Holder) -> None:
    """Gives a module's weights over to `holder`. It keeps its identity, its methods and hooks."""
    for name in holder.form.shapes:
        module._parameters.pop(name, None)
    vars(module).pop("_compiled_call_impl", None)
    vars(module)["holder"] = holder
    wrap_forward(module, _forward, HeldExperts)


def activation_of(module: nn.Module, form: ExpertsForm) -> Activation:
    """Returns the module's own gating, or its activation if it has no gate."""
    return partial(_activate, module, form.sizes.is_gated)


def _activate(module: Any, is_gated: bool, hidden: Tensor) -> Tensor:
    rows = hidden.flatten(0, -2)
    if not is_gated:
        result = module.act_fn(rows)
    elif hasattr(module, "_apply_gate"):
        result = module._apply_gate(rows)
    else:
        gate, up = rows.chunk(2, dim=-1)
        result = up * module.act_fn(gate)
    activated: Tensor = result.to(hidden.dtype).view(*hidden.shape[:-1], result.shape[-1])
    return activated


def _forward(module: Any, /, *args: Any, **kwargs: Any) -> Tensor:
    return forward_with(module.holder, module, *args, **kwargs)


def forward_with(holder: Holder, module: Any, /, *args: Any, **kwargs: Any) -> Tensor:
    """Runs `holder` on the arguments of the class's own forward, whatever it calls them."""
    if kwargs:
        bound = inspect.signature(class_of(module).forward).bind(module, *args, **kwargs)
        args = tuple(bound.arguments.values())[1:]
    x, *routing = args
    sizes = holder.form.sizes
    if not routing:
        # Llama 4's own way is to give every expert an equal run of the rows.
        x = x.reshape(-1, sizes.hidden)
        experts = torch.arange(sizes.count, device=x.device)
        routing = [experts.repeat_interleave(len(x) // sizes.count)[:, None], None]
    experts, scores = routing
    rows = x if x.dtype is holder.like.dtype else x.to(holder.like.dtype)
    if module.__dict__.get("has_post_expert_norm"):
        # The norm needs each expert's whole result, so every choice is a token of its own.
        each = holder(rows.repeat_interleave(experts.shape[1], 0), experts.reshape(-1, 1), None)
        each = module._apply_post_expert_norm(each, experts.flatten())
        y = (each.view(*experts.shape, sizes.hidden) * scores[..., None]).sum(1)
    else:
        y = holder(rows, experts, scores)
    result: Tensor = y if y.dtype is x.dtype else y.to(x.dtype)
    return result


def _read(holder: Holder, name: str) -> Tensor:
    weights = holder.gathered()
    form = holder.form
    if name in form.names:
        return weights.whole(form.names.index(name)).to(holder.like.device)
    return weights.biases[form.bias_names.index(name)].to(holder.like.device)


@dataclass(frozen=True, eq=False)
class QuantizedExperts:
    """A `Holder` of codes and scales, which dequantises the experts that each call needs."""

    weights: LayerWeights
    activation: Activation
    like: Tensor
    is_packed = True
    rank_group = None

    @property
    def form(self) -> ExpertsForm:
        return self.weights.form

    @property
    def narrow(self) -> Narrow | None:
        return self.weights.narrow

    def __call__(self, x: Tensor, experts: Tensor, scores: Tensor | None) -> Tensor:
        sizes = self.form.sizes
        rows = x if x.ndim == 3 else x[:, None].expand(-1, experts.shape[1], -1)
        y = x.new_zeros(*experts.shape, sizes.hidden)
        for expert in experts.unique().tolist():
            if 0 <= expert < sizes.count:
                chosen = experts == expert
                hidden = self.activation(self._product(FIRST, expert, rows[chosen]))
                y[chosen] = self._product(DOWN, expert, hidden).to(y.dtype)
        return (y if scores is None else y * scores[..., None]).sum(1)

    def gathered(self) -> LayerWeights:
        return self.weights

    def loaded(self, weights: LayerWeights) -> "QuantizedExperts":
        return replace(self, weights=_moved(weights, self.like))

    def applied(self, fn: Callable[[Tensor], Tensor]) -> "QuantizedExperts":
        like = fn(self.like)
        return replace(self, weights=_moved(self.weights, like), like=like)

    def _product(self, product: int, expert: int, x: Tensor) -> Tensor:
        weights = self.weights
        bias = weights.biases[product][expert].to(x) if weights.biases else None
        return nn.functional.linear(x, weights.stacks[product].plain(expert, x.dtype).to(x), bias)


def hold_quantized_experts(module: nn.Module, weights: LayerWeights, like: Tensor) -> None:
    """Has a module keep `weights`, which are read now if they are still in a checkpoint."""
    held = weights.holding(weights.codes())
    hold(module, QuantizedExperts(held, activation_of(module, held.form), like))


def _moved(weights: LayerWeights, like: Tensor) -> LayerWeights:
    """Moves codes to a device. A cast to a type wider than 16 bits keeps their values."""
    dtype = like.dtype if like.dtype in DTYPES else weights.dtype
    codes = [[matrix.to(like.device, dtype) for matrix in own] for own in weights.codes()]
    biases = tuple(bias.to(like) for bias in weights.biases)
    return replace(weights.holding(codes), dtype=dtype, biases=biases)
