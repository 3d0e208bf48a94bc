"""Finds a model's layers of experts and their routers, through transformers' experts interface."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from sonic.core.dtypes import DType
from sonic.core.experts import Experts
from sonic.core.narrow import Narrow
from sonic.io.stack import LazyStack
from sonic.models.experts.held import HeldExperts, QuantizedExperts
from sonic.models.experts.weights import ExpertsForm, LayerWeights, stack_names
from sonic.models.introspection import has_replaced_forward, qualified_name, under_adapters
from sonic.models.linears import ALREADY_REWRITTEN, HAS_ADAPTER, reason_to_skip_weight, tied_tensors
from sonic.models.rewrite.wrapping import class_of
from sonic.models.workloads.blocks import ROUTER_NAMES, TOP_K_KEYS
from sonic.planner.ir.workload import Skipped

_INTERFACE = ("has_gate", "has_bias", "is_transposed")
"""transformers' `use_experts_implementation` sets these on each module of a class."""
_LLAMA4 = "Llama4TextExperts"
"""This class has the stacks of the interface, and is given its tokens in another way."""
_USUAL_TOP_K = 2
"""Experts are priced for so many choices if the model does not say. Calls may make any number."""


@dataclass(frozen=True, eq=False)
class NamedExperts:
    """One layer of routed experts in a model, plain or quantised."""

    name: str
    module: nn.Module
    form: ExpertsForm
    untouchable: str | None = None
    """Why the layer must keep its weights as they are, or None if it need not."""

    @property
    def quantized(self) -> QuantizedExperts | None:
        holder = vars(self.module).get("holder")
        return holder if isinstance(holder, QuantizedExperts) else None

    @property
    def narrow(self) -> Narrow | None:
        return None if self.quantized is None else self.quantized.narrow

    @property
    def parameter(self) -> Tensor:
        """The first stack as the module keeps it, which has the layer's dtype and device."""
        stack: Tensor = getattr(self.module, self.form.names[0])
        return stack

    @property
    def dtype(self) -> DType:
        return DType.parse(self.parameter.dtype)

    @property
    def keys(self) -> list[str]:
        """The state dict's keys for its two stacks."""
        return [qualified_name(self.name, name) for name in self.form.names]

    def weights(self, stacks: tuple[LazyStack, ...] = ()) -> LayerWeights:
        """Returns a view of the module's own weights, or of these `stacks` with its biases."""
        if self.quantized is not None:
            return replace(self.quantized.weights, name=self.name)
        form = self.form
        tensors = [getattr(self.module, name).detach() for name in form.shapes]
        stacks = stacks or tuple(
            LazyStack.of(one, transposed=form.transposed) for one in tensors[:2]
        )
        return LayerWeights(self.name, form, tensors[0].dtype, stacks, tuple(tensors[2:]))


def find_experts(model: nn.Module) -> tuple[list[NamedExperts], list[Skipped]]:
    """Returns the layers of experts, and those that are skipped, with the reasons."""
    modules = model.named_modules()
    candidates = {name: one for name, one in modules if has_stacks(one) or _is_for_a_kernel(one)}
    tied = tied_tensors(model) if candidates else set()
    adapted = under_adapters(model)
    layers: list[NamedExperts] = []
    skipped: list[Skipped] = []
    for name, module in candidates.items():
        if reason := HAS_ADAPTER if module in adapted else _reason_to_skip(module, tied):
            skipped.append(Skipped(name, reason))
        else:
            layers.append(NamedExperts(name, module, form_of(model, name)))
    return layers, skipped


def has_stacks(module: nn.Module) -> bool:
    """Tells whether a module's class declares that it holds stacks of experts."""
    return is_llama4(module) or all(name in vars(module) for name in _INTERFACE)


def is_llama4(module: nn.Module) -> bool:
    kind = class_of(module)
    return bool(kind.__name__ == _LLAMA4 and kind.__module__.startswith("transformers."))


def form_of(model: nn.Module, name: str) -> ExpertsForm:
    """Reads the layout that the module of this name declares, and the sizes of its stacks."""
    module: Any = model.get_submodule(name)
    if isinstance(module, HeldExperts):
        return module.holder.form
    transposed = getattr(module, "is_transposed", True)
    count, hidden, width = (module.down_proj.mT if transposed else module.down_proj).shape
    parent = model.get_submodule(name.rpartition(".")[0])
    top_k = min(_top_k(parent, module), count)
    return ExpertsForm(
        Experts(count, top_k, hidden, width, getattr(module, "has_gate", True)),
        transposed,
        getattr(module, "is_concatenated", True),
        getattr(module, "has_bias", False),
    )


def find_routers(model: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """Yields the modules that choose a token's experts or weigh them, each with its name."""
    for prefix, parent in model.named_modules():
        children = dict(parent.named_children())
        if "experts" in children or any(map(has_stacks, children.values())):
            names = (name for name in (*ROUTER_NAMES, "shared_expert_gate") if name in children)
            yield from ((qualified_name(prefix, name), children[name]) for name in names)


def _is_for_a_kernel(module: nn.Module) -> bool:
    """Tells experts that transformers has repacked for a kernel, and may keep in no parameter."""
    kind = type(module)
    return kind.__module__.startswith("transformers.integrations.") and "Experts" in kind.__name__


def _top_k(parent: nn.Module, module: nn.Module) -> int:
    given = [vars(one).get("top_k") for one in (parent, *parent.children())]
    given += [getattr(vars(module).get("config"), key, None) for key in TOP_K_KEYS]
    return next((one for one in given if isinstance(one, int) and one > 0), _USUAL_TOP_K)


def _reason_to_skip(module: Any, tied: set[Tensor]) -> str | None:
    """Says why the module may compute something else than the interface says, if it may."""
    if has_replaced_forward(module):
        return "has had its forward replaced"
    if isinstance(module, HeldExperts):
        return None if isinstance(module.holder, QuantizedExperts) else ALREADY_REWRITTEN
    kind = class_of(module)
    if not (is_llama4(module) or "experts_interface" in kind.forward.__code__.co_freevars):
        return f"is a {kind.__name__}, whose forward is not that of transformers' experts interface"
    names = stack_names(is_gated=getattr(module, "has_gate", True))
    biases = [f"{name}_bias" for name in names if getattr(module, "has_bias", False)]
    for name in (*names, *biases):
        tensor = module._parameters.get(name)
        if tensor is None:
            return f'has no parameter "{name}", or computes it at each call'
        if reason := reason_to_skip_weight(tensor):
            return reason
        if tensor in tied:
            return "is tied to another weight"
    if module.down_proj.ndim != 3:
        return f"has a down_proj of shape {tuple(module.down_proj.shape)}"
    shapes = form_of(module, "").shapes
    tensors = {name: module._parameters[name] for name in shapes}
    if any(tensor.shape != shapes[name] for name, tensor in tensors.items()):
        return "has stacks whose shapes do not make an MLP"
    dtypes: set[torch.dtype] = {tensor.dtype for tensor in tensors.values()}
    return "has tensors of several dtypes" if len(dtypes) > 1 else None
