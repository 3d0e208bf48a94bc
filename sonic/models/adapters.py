"""Fits PEFT's adapters around layers whose weights stay packed or quantised."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from sonic.core.errors import SonicError, warn
from sonic.models.experts.held import HeldExperts
from sonic.models.introspection import lora_base
from sonic.models.quantized.linear import QuantizedLinear
from sonic.models.rewrite.layer import RewrittenLinear
from sonic.nn.read_only import READ_ONLY

_CONSTANT = RewrittenLinear | QuantizedLinear | HeldExperts
"""The modules whose weights cannot be written to."""


@contextmanager
def taken_for_linear(model: nn.Module, config: Any) -> Iterator[None]:
    """Makes Sonic's layers instances of the classes that they stand in for, during the block."""
    _refuse_training_whole(model, tuple(getattr(config, "modules_to_save", None) or ()))
    kinds: dict[RewrittenLinear | QuantizedLinear, type] = {
        layer: type(layer)
        for layer in model.modules()
        if isinstance(layer, RewrittenLinear | QuantizedLinear)
    }
    for layer, kind in kinds.items():
        is_transposed = (layer.slices if isinstance(layer, RewrittenLinear) else layer).transposed
        object.__setattr__(layer, "__class__", _also_linear(kind, is_transposed))
    try:
        yield
    except SonicError as error:
        start = getattr(config, "init_lora_weights", None)
        if str(error) != READ_ONLY or not isinstance(start, str):
            raise
        raise SonicError(
            f'init_lora_weights="{start}" changes the base weights, which Sonic holds as '
            "constants. Leave that option out. PEFT turns a trained adapter of this kind into a "
            "plain one with save_pretrained(path_initial_model_for_weight_conversion=...)."
        ) from None
    finally:
        for layer, kind in kinds.items():
            object.__setattr__(layer, "__class__", kind)
    if getattr(config, "bias", "none") == "none":
        for layer in kinds:
            if isinstance(layer, RewrittenLinear):
                layer.freeze()


@functools.cache
def _also_linear(kind: type, is_transposed: bool) -> type:
    if not is_transposed:
        return type(kind.__name__, (kind, nn.Linear), {})
    from transformers.pytorch_utils import Conv1D

    return type(kind.__name__, (kind, Conv1D), {})


def _refuse_training_whole(model: nn.Module, endings: tuple[str, ...]) -> None:
    """PEFT would train a copy of each such module, and a copy of a constant learns nothing."""
    for name, module in model.named_modules():
        if name.endswith(endings) and any(isinstance(one, _CONSTANT) for one in module.modules()):
            raise SonicError(
                f"modules_to_save has {name}, whose weight Sonic holds as a constant. Name it in "
                "the exclude= of sonic.quantize_ and sonic.optimize, or in target_modules."
            )


def check_target_parameters(model: nn.Module, config: Any) -> None:
    """Says so if an adapter is meant for the very weights that Sonic holds, as for experts'.

    PEFT would pass over them, and so load only a part of a trained adapter.
    """
    endings = tuple(f".{target}" for target in config.target_parameters)
    for name, module in model.named_modules():
        if not isinstance(module, _CONSTANT):
            continue
        weights = module.holder.form.names if isinstance(module, HeldExperts) else ["weight"]
        if any(f".{name}.{weight}".endswith(endings) for weight in weights):
            problem = (
                f"PEFT cannot adapt {name} and its like, whose weights Sonic holds as constants. "
                "Name them in the exclude= of sonic.quantize_ and sonic.optimize."
            )
            if config.inference_mode:
                raise SonicError(problem)
            warn(problem)
            return


def refuse_merge(model: nn.Module) -> None:
    """Raises, before anything is merged, if an adapter lies on a weight that is constant."""
    for name, module in model.named_modules():
        if isinstance(module._modules.get("base_layer"), _CONSTANT):
            raise SonicError(
                f"the adapter of {name} cannot be merged, as the sum would have neither the zeros "
                "nor the codes in which Sonic holds that weight. Leave it attached, or load it "
                "onto the plain model that the base's save_pretrained writes, and merge it there."
            )


@contextmanager
def adapters_set_aside(model: nn.Module) -> Iterator[list[nn.Module]]:
    """Puts back the layers that PEFT has wrapped during the block, and yields their wrappers."""
    places = [
        (parent, name, child, inner)
        for parent in model.modules()
        for name, child in parent._modules.items()
        if child is not None and (inner := _wrapped_by(child)) is not None
    ]
    for parent, name, _, inner in places:
        parent._modules[name] = inner
    try:
        yield [wrapper for _, _, wrapper, _ in places]
    finally:
        for parent, name, wrapper, _ in places:
            parent._modules[name] = wrapper


def move_adapters(wrappers: list[nn.Module], device: torch.device) -> None:
    """Moves what the wrappers add. The layers inside them may have shards on other devices."""
    for wrapper in wrappers:
        for child in wrapper.children():
            if child is not _wrapped_by(wrapper):
                child.to(device)


def _wrapped_by(module: nn.Module) -> nn.Module | None:
    if type(module).__name__ == "ModulesToSaveWrapper":
        return module._modules.get("original_module")
    return lora_base(module)
