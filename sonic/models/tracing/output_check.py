"""Compares a model's outputs after rewriting with those before."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import count
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from sonic.core.errors import SonicError
from sonic.core.precision import Rounding
from sonic.kernels.gemm.rounding import round_tokens
from sonic.models.checkpoints.weight_source import WeightSource
from sonic.models.experts.finding import NamedExperts, find_routers
from sonic.models.experts.weights import LayerWeights
from sonic.models.linears import NamedLinear
from sonic.models.tracing.trace import ExampleInputs, describe_error, isolated, tensors_in

_MARGIN = 3
"""How many times the effect of the layers' guaranteed rounding error an output may move."""


@dataclass(frozen=True)
class OutputError:
    """The relative L2 error and its bound, for the output that came closest to its bound."""

    error: float
    allowed: float

    @property
    def excess(self) -> float:
        """How far the error passes its bound. An output with no bound passes it least of all."""
        return -math.inf if math.isinf(self.allowed) else self.error - self.allowed


class ReferenceOutputs:
    """The outputs of a model before rewriting, and how far rounding may move each.

    A deep model magnifies rounding. So each output may move a few times as far as it does when
    every rewritten layer errs by just its dtype's guaranteed bound, and rounds `x` as its plan may.
    Rounding may also tip a token to another expert, so routers repeat what they gave at first.
    """

    def __init__(
        self,
        model: nn.Module,
        replaced: Sequence[NamedLinear],
        tied: Sequence[NamedLinear],
        experts: Mapping[NamedExperts, LayerWeights],
        weights: WeightSource,
        roundings: Mapping[str, Rounding | None],
        inputs: ExampleInputs,
        device: torch.device,
    ) -> None:
        """Runs the model twice: as it is, and with noise added to the layers that will change.

        Args:
            replaced: the layers to be rewritten. All tensors but their weights must be on `device`.
            tied: the layers that keep their weights, but will round differently.
            experts: the layers of experts to be rewritten, whose weights may be anywhere.
            roundings: how each of the `replaced` may round `x`, by its name.
        """
        self._roundings = roundings
        self._inputs = inputs
        self._device = device
        self._experts = experts
        self._routed: dict[str, list[object]] = {}
        layers: list[NamedLinear | NamedExperts] = [*replaced, *tied, *experts]
        self._bounds = {layer: layer.dtype.tolerance for layer in layers}
        self._least_allowed = max(self._bounds.values(), default=0.0)
        self._outputs = self._original_outputs(model, replaced, weights, noisy=False)
        noisy = self._original_outputs(model, replaced, weights, noisy=True)
        self._noise_errors = list(map(_relative_error, noisy, self._outputs))

    def outputs_of(self, model: nn.Module) -> list[Tensor]:
        """Runs the rewritten model on the same inputs."""
        with isolated(model, {}, hooks=True):
            return self._run(model, "after")

    def compare(self, outputs: Sequence[Tensor], *, has_local_heads: bool) -> OutputError:
        """Returns the worst error of the `outputs`, or raises if rounding cannot explain it.

        With `has_local_heads`, a KV cache may hold only this rank's heads, and is not compared.
        """
        errors = []
        for after, before, noise in zip(outputs, self._outputs, self._noise_errors, strict=False):
            if has_local_heads and after.ndim == 4 and after.shape != before.shape:
                continue
            allowed = max(_MARGIN * noise, self._least_allowed)
            errors.append(OutputError(_relative_error(after, before), allowed))
        worst = max(errors, key=lambda each: each.excess, default=OutputError(0, 0))
        if worst.error > worst.allowed or len(outputs) != len(self._outputs):
            raise SonicError(
                f"rewriting would change the output on example_inputs by {worst.error:.2g}, "
                f"and rounding explains {worst.allowed:.2g}. The model is left as it was. "
                "Correct any tp_plan, or find the layer at fault with exclude=."
            )
        return worst

    def _original_outputs(
        self,
        model: nn.Module,
        replaced: Sequence[NamedLinear],
        weights: WeightSource,
        *,
        noisy: bool,
    ) -> list[Tensor]:
        generator = torch.Generator(self._device).manual_seed(0)
        is_stored = weights.checkpoint is not None

        def is_absent(layer: NamedLinear | NamedExperts) -> bool:
            return is_stored or layer.parameter.device != self._device

        absent = list(filter(is_absent, replaced))
        with isolated(model, {}, hooks=True):
            for linear in absent:
                _load_for_calls(linear.module, partial(_load_weight, linear, weights, self._device))
            for experts, source in self._experts.items():
                if not experts.quantized and is_absent(experts):
                    _load_for_calls(experts.module, partial(_load_stacks, source, self._device))
            for layer, bound in self._bounds.items() if noisy else ():
                layer.module.register_forward_hook(
                    partial(_add_noise, bound, generator), prepend=True
                )
                if rounding := self._roundings.get(layer.name):
                    layer.module.register_forward_pre_hook(
                        partial(_round_input, rounding), with_kwargs=True
                    )
            outputs = self._run(model, "before")
        if not outputs:
            raise SonicError("the model returns no tensor to compare. Leave out example_inputs.")
        return outputs

    def _run(self, model: nn.Module, when: str) -> list[Tensor]:
        for name, router in find_routers(model):
            earlier = self._routed.setdefault(name, [])
            router.register_forward_hook(partial(_repeat_routing, earlier, count()), prepend=True)
        try:
            return list(tensors_in(self._inputs.copy_to(self._device).call(model)))
        except Exception as error:
            remedy = "Give inputs that it takes" if when == "before" else "It is left as it was"
            raise SonicError(
                f"the model fails on example_inputs {when} rewriting "
                f"({describe_error(error)}). {remedy}."
            ) from error


def _load_for_calls(module: nn.Module, load: Callable[[nn.Module, object], None]) -> None:
    """Has `load` give a module its weights before each call, and puts its own back afterwards."""
    parameters = dict(module._parameters)
    buffers = dict(module._buffers)

    def unload(*_: object) -> None:
        vars(module).pop("weight", None)
        module._parameters.update(parameters)
        module._buffers.update(buffers)

    module.register_forward_pre_hook(load, prepend=True)
    module.register_forward_hook(unload)


def _load_weight(
    linear: NamedLinear, weights: WeightSource, device: torch.device, module: nn.Module, _: object
) -> None:
    """Puts a layer's weight on the device just before its call, so that one is there at a time."""
    if linear.quantized is not None:
        held = module._buffers.items()
        module._buffers.update({name: one.to(device) for name, one in held if one is not None})
        return
    weight = weights.whole(linear).to(device)
    weight = weight.T if linear.transposed else weight
    if "weight" in linear.masked:
        module._buffers["weight_mask"] = weight.new_ones(())
    module._parameters[linear.parameter_name] = weight  # type: ignore[assignment]


def _load_stacks(weights: LayerWeights, device: torch.device, module: nn.Module, _: object) -> None:
    for product, name in enumerate(weights.form.names):
        module._parameters[name] = weights.whole(product).to(device)  # type: ignore[assignment]


def _repeat_routing(
    earlier: list[object], calls: Iterator[int], _: nn.Module, __: object, routing: object
) -> object:
    """Returns what a router gave in this call of the first run, which records it."""
    call = next(calls)
    if call == len(earlier):
        earlier.append(routing)
    return tree_map_only(Tensor, Tensor.clone, earlier[call])


def _round_input(rounding: Rounding, _: nn.Module, *arguments: Any) -> Any:
    """Rounds a layer's input, if it has tokens enough for a kernel to."""

    def rounded(x: Tensor) -> Tensor:
        tokens = x.reshape(-1, x.shape[-1])
        if len(tokens) < rounding.least_batch:
            return x
        return torch.mul(*round_tokens(tokens, rounding.type)).to(x.dtype).view(x.shape)

    return tree_map_only(Tensor, rounded, arguments)


def _add_noise(
    bound: float, generator: torch.Generator, _: nn.Module, __: object, y: Tensor
) -> Tensor:
    """Gives a layer's result a relative error of about `bound`."""
    noise = torch.randn(y.shape, generator=generator, device=y.device, dtype=y.dtype)
    return torch.addcmul(y, y, noise, value=bound)


def _relative_error(found: Tensor, expected: Tensor) -> float:
    """Returns the relative L2 error. It is infinite if the shapes or the finite elements differ."""
    if found.shape != expected.shape:
        return math.inf
    wide = torch.promote_types(expected.dtype, torch.float32)
    found, expected = found.to(wide), expected.to(wide)
    finite = expected.isfinite()
    if not finite.equal(found.isfinite()):
        return math.inf
    # Without scaling, the square of an attention mask's most negative value would overflow.
    scale = expected.where(finite, 0).abs().max().clamp(min=1e-30) if finite.any() else 1
    error, size = ((one.where(finite, 0) / scale).norm() for one in (found - expected, expected))
    return float(error / size) if size else float(error > 0)
