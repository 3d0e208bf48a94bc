"""Takes over the layers of a model that transformers has loaded from a quantised checkpoint.

Each becomes a `QuantizedLinear` with the same codes and scales. The model is then no longer its
library's, so the hooks and the settings by which that would decompress or save it go too.
"""

import copy
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from sonic.core.errors import SonicError
from sonic.core.formatting import enumerated
from sonic.io.checkpoint import in_memory
from sonic.io.quantized.config import SECTIONS, QuantizationConfig, cannot_hold
from sonic.io.quantized.layers import from_module, is_activation_scale
from sonic.io.quantized.methods import METHODS
from sonic.io.quantized.stacks import with_stacks
from sonic.io.quantized.weight import QuantizedWeight
from sonic.io.stack import LazyStack
from sonic.io.tensor_names import holds_real_values
from sonic.kernels.mosaic.quantized import DTYPES
from sonic.models.experts.finding import form_of, has_stacks
from sonic.models.experts.held import hold_quantized_experts
from sonic.models.experts.weights import LayerWeights, stack_names
from sonic.models.introspection import (
    HOOKS,
    has_replaced_forward,
    is_transformers_model,
    qualified_name,
)
from sonic.models.quantized.linear import hold_quantized
from sonic.models.snapshot import snapshot

_LIBRARY = "compressed_tensors"
_PLAIN_PRODUCT = re.compile(r"(Compressed|FP8|CompressedTensorsFP8)?Linear\.forward")
"""Matches the forwards that only multiply by a weight. A layer with a `qweight` does so too."""
_CONV1D_NAMES = ("c_attn", "q_attn", "c_proj", "c_fc")
_LAYER_MARKS = ("quantization_scheme", "quantization_status", "quantization_enabled")
_MODEL_MARKS = (
    "hf_quantizer",
    "quantization_method",
    "is_quantized",
    "ct_decompress_hook",
    "_weight_conversions",
)
_FROM_CHECKPOINT = "Build the model unquantised on the meta device, and give checkpoint=."


def adopt_quantized(model: nn.Module) -> list[str]:
    """Takes over each quantised transformers model in `model`, and returns notes for the report.

    The layers of a library that Sonic does not know, such as bitsandbytes, stay as they are.
    """
    notes: list[str] = []
    for module in filter(_is_dispatched, model.modules()):
        _undo_dispatch(module)
    for prefix, owner in model.named_modules():
        method = getattr(owner, "quantization_method", None)
        is_foreign = method is not None and getattr(method, "value", method) not in METHODS
        if is_foreign or not is_transformers_model(owner):
            continue
        if not any(_quantization_sections(owner.config)):
            continue
        config = QuantizationConfig.read(owner.config.to_dict())
        found = {
            name: weight
            for name, module in owner.named_modules()
            if (weight := from_module(module, name, config))
        }
        experts = _quantized_experts(owner, config) if config and config.method else {}
        if not (found or experts):
            continue
        if getattr(owner.config, "_is_quantized", False) and not hasattr(owner, "hf_quantizer"):
            raise SonicError(
                f"this {type(owner).__name__} is part of a quantised model, whose library would "
                "still decompress and save it. Give the whole model that from_pretrained returned."
            )
        static = [key for key in _tensor_names(owner) if is_activation_scale(key)]
        stacks = [stack for own in experts.values() for stack in own]
        notes += notes_on_activations(static, [*found.values(), *stacks])
        dtype = _dtype_of(owner)
        for name, own in experts.items():
            _adopt_experts(owner, name, own, dtype)
        for name, weight in found.items():
            _adopt(owner, name, weight, dtype, qualified_name(prefix, name))
        forget_quantization(owner)
        _remove_library(owner)
    return notes


@contextmanager
def adopted_meanwhile(model: nn.Module) -> Iterator[None]:
    """Takes over a model for the block, and then gives it back to its library."""
    owners = filter(is_transformers_model, model.modules())
    with ExitStack() as stack:
        is_quantized = any(any(_quantization_sections(owner.config)) for owner in owners)
        if is_quantized or any(map(_is_dispatched, model.modules())):
            stack.callback(snapshot(model))
            adopt_quantized(model)
        yield


def notes_on_activations(static: Iterable[str], weights: Iterable[Any]) -> Iterator[str]:
    """Says how Sonic differs from a checkpoint's library in what it does to activations."""
    if types := sorted({one.activations for one in weights if one.activations}):
        yield (
            f"The checkpoint lets x be rounded to {' or '.join(types)}. Its library always does "
            "that, and Sonic only where it is faster."
        )
    if names := sorted({key.rpartition(".")[2] for key in static}):
        yield (
            f"The checkpoint's {enumerated(names)} for activations are not applied. "
            "The KV cache stays in 16 bits, and so does x unless it gets a scale for each token."
        )


def forget_quantization(model: nn.Module) -> None:
    """Gives the modules copies of their configs, without the library's quantisation.

    Otherwise `save_pretrained` would write plain values under a config that calls them codes.
    """
    copies: dict[int, Any] = {}
    for module in model.modules():
        if is_transformers_model(module) and any(_quantization_sections(module.config)):
            for holder, section in list(
                _quantization_sections(copy.deepcopy(module.config, copies))
            ):
                del vars(holder)[section]
    for module in model.modules():
        if id(vars(module).get("config")) in copies:
            vars(module)["config"] = copies[id(module.config)]


def _quantization_sections(config: Any) -> Iterator[tuple[Any, str]]:
    """Yields each config, this or a nested one, that declares a quantisation, with its key."""
    for key, value in vars(config).items():
        if key in SECTIONS and value is not None:
            yield config, key
        elif hasattr(value, "to_diff_dict") and hasattr(value, "model_type"):
            yield from _quantization_sections(value)


def _tensor_names(module: nn.Module, *, recurse: bool = True) -> list[str]:
    tensors = (*module.named_parameters(recurse=recurse), *module.named_buffers(recurse=recurse))
    return [name for name, _ in tensors]


def _is_dispatched(module: nn.Module) -> bool:
    return hasattr(module._parameters, "offloaded_values")


def _undo_dispatch(module: nn.Module) -> None:
    """Gives a module plain tensors again. compressed-tensors wraps all as it decompresses."""
    state = vars(module)
    for name in ("_parameters", "_buffers"):
        state[name] = dict(state[name].offloaded_values)
    if inner := state.pop("_original_forward_func", None):
        state["forward"] = inner.__get__(module)
    if getattr(state.get("forward"), "__func__", None) is type(module).forward:
        del state["forward"]


def _dtype_of(model: nn.Module) -> torch.dtype:
    """Returns the type in which a model computes, which its scales and codes need not have."""
    weights = (one for name, one in model.named_parameters() if name.rpartition(".")[2] == "weight")
    return next((one.dtype for one in weights if holds_real_values(one.dtype)), torch.bfloat16)


def _adopt(
    owner: nn.Module, name: str, stored: QuantizedWeight, dtype: torch.dtype, where: str
) -> None:
    module = owner.get_submodule(name)
    _check_is_plain_product(module, where)
    decoded = getattr(module, "weight", None)
    if isinstance(decoded, nn.Parameter) and holds_real_values(decoded.dtype):
        dtype = decoded.dtype
    weight = stored.quantized(dtype if dtype in DTYPES else stored.dtype)
    bias = getattr(module, "bias", None)
    for held in (vars(module), module._parameters, module._buffers):
        held.pop("bias", None)
    vars(module).pop("forward", None)
    transposed = _replaces_conv1d(owner, name)
    # The device still has the library's tensors, in case of a failure, and will have the kernels'.
    hold_quantized(
        module,
        weight.to("cpu"),
        transposed=transposed,
        activations=stored.activations,
        order=stored.order,
        like=torch.empty(0, dtype=dtype, device=weight.device),
    )
    if isinstance(bias, Tensor) and not (isinstance(bias, nn.Parameter) and bias.dtype is dtype):
        bias = nn.Parameter(bias.detach().to(dtype), requires_grad=False)
    module.register_parameter("bias", bias)


def _quantized_experts(owner: nn.Module, config: QuantizationConfig) -> dict[str, list[LazyStack]]:
    """Returns the two stacks of each module of experts that keeps codes, by the module's name."""
    found = {}
    for name, module in owner.named_modules():
        if has_stacks(module) and not has_replaced_forward(module):
            own = module.named_parameters(recurse=False)
            stored = {key: in_memory(one.detach()) for key, one in own if not one.is_meta}
            tensors = with_stacks(stored, config, name)
            names = stack_names(is_gated=getattr(module, "has_gate", True))
            stacks = [one for one in map(tensors.get, names) if isinstance(one, LazyStack)]
            if len(stacks) == len(names) and not getattr(module, "has_bias", True):
                found[name] = stacks
    return found


def _adopt_experts(
    owner: nn.Module, name: str, stacks: list[LazyStack], dtype: torch.dtype
) -> None:
    module = owner.get_submodule(name)
    form = form_of(owner, name)
    like = torch.empty(0, dtype=dtype, device=next(module.parameters()).device)
    own = tuple(LazyStack.of(stack, transposed=form.transposed) for stack in stacks)
    weights = LayerWeights(name, form, dtype if dtype in DTYPES else own[0].dtype, own, ())
    # As with a linear layer, the device keeps the library's tensors in case of a failure.
    codes = [[matrix.to("cpu") for matrix in product] for product in weights.codes()]
    module._parameters.clear()
    hold_quantized_experts(module, weights.holding(codes), like)


def _check_is_plain_product(module: nn.Module, where: str) -> None:
    """Refuses a module that may do more than multiply by its weight and add its bias."""
    kind = type(module)
    tensors = _tensor_names(module, recurse=False)
    if "qweight" not in tensors and not _PLAIN_PRODUCT.fullmatch(kind.forward.__qualname__):
        raise SonicError(
            f"{where} is a quantised {kind.__name__}, and Sonic takes over only linear layers. "
            f"{_FROM_CHECKPOINT}"
        )
    if module._modules:
        raise cannot_hold(where, "a module inside it")
    forward = vars(module).get("forward")
    if forward is not None and not _is_librarys(forward):
        raise SonicError(
            f"{where} is quantised, and has had its forward replaced, as offloading does. "
            f"{_FROM_CHECKPOINT}"
        )


def _is_librarys(function: Any) -> bool:
    """Tells whether compressed-tensors wrote a function, which may have copied another's name."""
    code = getattr(getattr(function, "__func__", function), "__code__", None)
    return code is not None and _LIBRARY in code.co_filename


def _replaces_conv1d(owner: nn.Module, name: str) -> bool:
    """Tells whether the model's class would build this layer as a `Conv1D`, which is [in, out]."""
    parent, _, child = name.rpartition(".")
    source = sys.modules.get(type(owner.get_submodule(parent)).__module__)
    return child in _CONV1D_NAMES and hasattr(source, "Conv1D")


def _remove_library(owner: Any) -> None:
    """Removes the hooks and the marks by which a library would still treat the model as its own.

    Those of an attention round its queries, keys and values, with static scales.
    """
    for module in list(owner.modules()):
        for hooks in (getattr(module, kind) for kind in HOOKS):
            for key in [key for key, hook in hooks.items() if _is_librarys(hook)]:
                del hooks[key]
        for name, child in list(module.named_children()):
            if type(child).__module__.startswith(_LIBRARY):
                del module._modules[name]
                if hasattr(child, "_original_impl"):
                    owner.set_attn_implementation(child._original_impl)
        if hasattr(module, "quantization_scheme"):
            for name in filter(is_activation_scale, _tensor_names(module, recurse=False)):
                delattr(module, name)
        marks = _MODEL_MARKS if is_transformers_model(module) else _LAYER_MARKS
        for mark in marks:
            vars(module).pop(mark, None)
