"""Reads what torch keeps inside modules: their names, tensors, hooks and extra state."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.jit import ScriptModule
from torch.nn.utils.prune import BasePruningMethod

from sonic.core.errors import SonicError

EXTRA_STATE = "_extra_state"
"""The name under which a state dict holds the result of a module's `get_extra_state`."""
HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
"""The attributes in which an `nn.Module` keeps the hooks that see its calls."""

ModuleAttribute = tuple[nn.Module, str]
"""A module, and the name of one of its attributes or parameters."""


class TensorLocation(NamedTuple):
    """One attribute of one module that holds a parameter or a buffer."""

    key: str
    """The tensor's qualified name, as a state dict would have it."""
    module: nn.Module
    name: str

    @property
    def is_persistent(self) -> bool:
        """Whether a state dict holds the tensor under this name."""
        return self.name not in self.module._non_persistent_buffers_set

    @property
    def is_masked(self) -> bool:
        """Whether this is the `_orig` or the `_mask` of a tensor that torch's pruning masks."""
        name, _, part = self.name.rpartition("_")
        has_original = f"{name}_orig" in self.module._parameters
        has_mask = f"{name}_mask" in self.module._buffers
        return part in ("orig", "mask") and has_original and has_mask


class NotInStateDict:
    """A mixin for a shard whose values the model's own module gives whole in a state dict."""

    def _save_to_state_dict(self, *_: Any, **__: Any) -> None:
        pass

    def _load_from_state_dict(self, *_: Any, **__: Any) -> None:
        pass


def tensor_locations(model: nn.Module) -> dict[Tensor, list[TensorLocation]]:
    """Returns every parameter and buffer with its locations. A tied weight has several."""
    locations: dict[Tensor, list[TensorLocation]] = {}
    for prefix, module in model.named_modules(remove_duplicate=False):
        for name, tensor in (*module._parameters.items(), *module._buffers.items()):
            if tensor is not None:
                location = TensorLocation(qualified_name(prefix, name), module, name)
                locations.setdefault(tensor, []).append(location)
    return locations


def replace_tensor(old: Tensor, new: Tensor, locations: list[TensorLocation]) -> None:
    """Puts `new` in these locations, as one parameter if `old` is a parameter."""
    if isinstance(old, nn.Parameter):
        new = nn.Parameter(new, old.requires_grad)
    for location in locations:
        setattr(location.module, location.name, new)


def modules_with_extra_state(model: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """Yields the name of each module whose class defines `get_extra_state`, and the module."""
    for name, module in model.named_modules():
        if type(module).get_extra_state is not nn.Module.get_extra_state:
            yield name, module


def unregistered_state_key(prefix: str, module: nn.Module) -> str | None:
    """Returns a key that the module adds to a state dict from outside its parameters and buffers.

    A quantised layer keeps its weight so, as does one that `sonic.build` made.
    """
    if type(module)._save_to_state_dict is nn.Module._save_to_state_dict:
        return None
    state: dict[str, object] = {}
    module._save_to_state_dict(state, "", keep_vars=True)
    known = {*module._parameters, *module._buffers, EXTRA_STATE}
    return next((qualified_name(prefix, name) for name in state if name not in known), None)


def qualified_name(module: str, tensor: str) -> str:
    """Joins a module's name to that of its tensor or child. The root's name is empty."""
    return f"{module}.{tensor}" if module else tensor


def unwrapped(model: object) -> nn.Module:
    """Returns the model, or the module inside it if `torch.compile` has wrapped it."""
    if not isinstance(model, nn.Module):
        raise SonicError(f"the model is a {type(model).__name__}. Give a torch.nn.Module.")
    if isinstance(model, ScriptModule):
        raise SonicError("the model is TorchScript, whose layers are fixed. Give the eager model.")
    inner = model._modules.get("_orig_mod")
    return model if inner is None else inner


def has_hooks(module: nn.Module) -> bool:
    """Tells whether a hook or a replaced forward sees the module's calls.

    The hooks of `torch.nn.utils.prune` do not count, since they only apply a mask.
    """
    hooks = (hook for kind in HOOKS for hook in getattr(module, kind).values())
    return has_replaced_forward(module) or any(not isinstance(h, BasePruningMethod) for h in hooks)


def remove_pruning_hooks(module: nn.Module, *names: str) -> None:
    """Removes the hooks by which `torch.nn.utils.prune` masks the tensors of these names."""
    for key, hook in list(module._forward_pre_hooks.items()):
        if isinstance(hook, BasePruningMethod) and hook._tensor_name in names:
            del module._forward_pre_hooks[key]


def has_dropout(module: nn.Module) -> bool:
    """Tells whether the module itself drops values at random in training mode."""
    rates = [v for name, v in vars(module).items() if "drop" in name and type(v) is float]
    return any(rates) or (isinstance(module, nn.Dropout) and module.p > 0)


def has_replaced_forward(module: nn.Module) -> bool:
    """Tells whether `forward` is set on the instance, hiding that of its class."""
    return "forward" in vars(module)


def is_transformers_model(module: nn.Module) -> bool:
    """Tells whether this is a `PreTrainedModel`, without importing transformers."""
    return any(kind.__name__ == "PreTrainedModel" for kind in type(module).__mro__)


def under_adapters(model: nn.Module) -> set[nn.Module | None]:
    """Returns the modules that PEFT has wrapped, and whose weights it may read or replace."""
    wrappers = (one for one in model.modules() if type(one).__module__.startswith("peft."))
    return {wrapper._modules.get("base_layer") for wrapper in wrappers}


def lora_base(module: nn.Module | None) -> nn.Module | None:
    """Returns the layer inside PEFT's plain LoRA, which only calls it and adds to its result.

    Variants such as DoRA also read its weight, and do not count.
    """
    kind = type(module)
    if module is None or (kind.__module__, kind.__name__) != ("peft.tuners.lora.layer", "Linear"):
        return None
    is_plain = not (vars(module).get("lora_variant") or has_hooks(module))
    return module._modules["base_layer"] if is_plain else None
