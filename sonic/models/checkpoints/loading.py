"""Fills a model, usually one on the meta device, from a checkpoint."""

import re
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor, nn
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.weight_norm import WeightNorm

from sonic.core.errors import SonicError, warn
from sonic.core.formatting import counted, enumerated
from sonic.io.casts import in_dtype
from sonic.io.checkpoint import is_part_of_another, read
from sonic.io.quantized.layers import is_activation_scale
from sonic.io.tensor_names import holds_real_values
from sonic.kernels.mosaic.quantized import DTYPES, QuantizedTensor
from sonic.models.checkpoints.initialisation import initialise
from sonic.models.checkpoints.reading import ModelCheckpoint, StoredQuantized
from sonic.models.experts.finding import NamedExperts
from sonic.models.introspection import (
    EXTRA_STATE,
    TensorLocation,
    is_transformers_model,
    modules_with_extra_state,
    qualified_name,
    replace_tensor,
    tensor_locations,
)
from sonic.models.linears import NamedLinear
from sonic.models.quantized.linear import QuantizedLinear, hold_quantized
from sonic.models.quantized.state import SCALE_NAMES

_OBSOLETE = (r"rotary_emb\.inv_freq", r"(^|\.)position_ids$")
"""Buffers that older releases of transformers stored, and newer ones compute."""
_OF_ONE_EXPERT = re.compile(r"experts\.\d+\.")
_MOST_NAMED = 8


def load_model(
    model: nn.Module,
    checkpoint: ModelCheckpoint,
    linears: Sequence[NamedLinear],
    experts: Sequence[NamedExperts],
    *,
    recompute_buffers: bool,
) -> None:
    """Loads onto the host all but the weights that a plan has yet to place.

    With `recompute_buffers`, buffers that are in no state dict come from the model's config, even
    if the checkpoint has them.
    """
    for linear in linears:
        checkpoint.refuse_quantised(linear.name)
    quantized = _load_untouchable_quantized(checkpoint, linears)
    deferred = {linear.parameter for linear in linears if is_deferred(linear)}
    deferred |= {model.get_parameter(key) for layer in experts for key in layer.keys}
    used = set(quantized)
    absent: list[str] = []
    to_initialise: dict[Tensor, list[TensorLocation]] = {}
    for tensor, locations in tensor_locations(model).items():
        if isinstance(locations[0].module, QuantizedLinear) and locations[0].name[0] == "_":
            continue
        is_persistent = any(location.is_persistent for location in locations)
        keys = _keys_for(checkpoint, locations) if is_persistent or not recompute_buffers else []
        used.update(keys)
        if checkpoint.data_folder:
            # `sonic.save` stores every buffer, and an edit of the config outdates some.
            used.update(location.key for location in locations)
        if tensor in deferred and locations[0].key in quantized:
            continue
        if tensor in deferred:
            # This checks that the weight is there and has its shape, and reads no values.
            checkpoint.get(locations[0].key, tuple(tensor.shape))
        elif keys:
            replace_tensor(tensor, _read(checkpoint, keys[0], tensor, locations[0]), locations)
        elif not is_persistent or _may_be_missing(model, locations[0].key):
            if tensor.is_meta or recompute_buffers:
                to_initialise[tensor] = locations
        elif isinstance(tensor, nn.Parameter) or locations[0].is_masked:
            raise checkpoint.missing(locations[0].key)
        else:
            absent.append(locations[0].key)
            if is_transformers_model(model):
                to_initialise[tensor] = locations
    initialise(model, to_initialise)
    _recompute_weights(model)
    _refuse_meta(model, deferred, checkpoint.where)
    if absent:
        count = counted(len(absent), "buffer")
        warn(f"{checkpoint.where}: lacks {count}, so the model sets {_listed(absent)} itself.")
    stateful = {
        qualified_name(name, EXTRA_STATE): module
        for name, module in modules_with_extra_state(model)
    }
    _report_unused_tensors(model, checkpoint, linears, used | stateful.keys())
    _load_extra_state(stateful, checkpoint)


def is_deferred(linear: NamedLinear) -> bool:
    """Tells whether a layer's weight stays in the checkpoint until the plan places it.

    A masked weight is loaded at once, since its state dict keeps the values under the mask.
    """
    return not (linear.untouchable or linear.quantized or "weight" in linear.masked)


def read_quantized(stored: StoredQuantized, linear: NamedLinear) -> QuantizedTensor:
    """Reads a whole quantised weight. A layer of 32 bits or more gets its stored 16-bit values."""
    dtype = linear.parameter.dtype
    return stored.quantized(dtype if dtype in DTYPES else stored.dtype)


def load_quantized(stored: StoredQuantized, linear: NamedLinear) -> None:
    """Turns a plain layer into one that holds a quantised weight."""
    hold_quantized(
        linear.module,
        read_quantized(stored, linear),
        transposed=linear.transposed,
        activations=stored.activations,
        order=stored.order,
        like=torch.empty(0, dtype=linear.parameter.dtype, device="cpu"),
    )


def _load_untouchable_quantized(
    checkpoint: ModelCheckpoint, linears: Sequence[NamedLinear]
) -> set[str]:
    """Loads the quantised layers that no plan will place, and returns all quantised layers' keys.

    A tied weight is dequantised, as the module that shares it needs.
    """
    keys = set()
    for linear in linears:
        stored = checkpoint.quantized(linear.key("weight"), linear.shape)
        if stored is None or (linear.is_tied and not linear.transposed):
            continue
        keys.add(linear.key("weight"))
        if not is_deferred(linear):
            load_quantized(stored, linear)
    return keys


def _keys_for(checkpoint: ModelCheckpoint, locations: list[TensorLocation]) -> list[str]:
    """Returns the checkpoint's keys for a tensor.

    A masked tensor may be stored as its two parts, or under its plain name with the mask applied.
    """
    keys = [location.key for location in locations]
    for location in locations:
        plain = location.key.rpartition("_")[0]
        parts = f"{plain}_orig", f"{plain}_mask"
        if location.is_masked and not any(part in checkpoint.tensors for part in parts):
            keys.append(plain)
    return [key for key in keys if key in checkpoint.tensors]


def _read(
    checkpoint: ModelCheckpoint, key: str, tensor: Tensor, location: TensorLocation
) -> Tensor:
    """Reads a tensor in the model's dtype, and refuses a cast that would change its meaning."""
    stored = checkpoint.get(key, tuple(tensor.shape))
    is_quantised = holds_real_values(stored.dtype) != holds_real_values(tensor.dtype)
    if isinstance(tensor, nn.Parameter) and is_quantised:
        raise SonicError(
            f'{checkpoint.where}: "{key}" is {stored.dtype} and the model has {tensor.dtype} '
            "there, so only one is quantised. Load the model with its own library, and leave out "
            "checkpoint=."
        )
    values = read(stored)
    if location.key == f"{key}_mask":
        values = values != 0
    loaded = in_dtype(values, tensor.dtype, key)
    is_rounded = loaded.is_complex() or (loaded.is_floating_point() and not values.is_complex())
    if not is_rounded and not loaded.to(values.dtype).equal(values):
        raise SonicError(
            f'{checkpoint.where}: "{key}" has values of {values.dtype} that the model\'s '
            f"{tensor.dtype} cannot hold. Build the model with that tensor in {values.dtype}."
        )
    return loaded


def _may_be_missing(model: nn.Module, key: str) -> bool:
    """Tells whether a checkpoint may lack this key, as older ones lack a batch norm's counter."""
    patterns = getattr(model, "_keys_to_ignore_on_load_missing", None) or ()
    return key.endswith(".num_batches_tracked") or _matches(patterns, key)


def _matches(patterns: Iterable[str], *keys: str) -> bool:
    return any(re.search(pattern, key) for pattern in patterns for key in keys)


def _recompute_weights(model: nn.Module) -> None:
    """Runs the hooks of masks and weight norm, which keep their result in a plain attribute."""
    for module in model.modules():
        for hook in module._forward_pre_hooks.values():
            if isinstance(hook, BasePruningMethod | WeightNorm):
                with torch.no_grad():
                    hook(module, ())


def _refuse_meta(model: nn.Module, deferred: set[Tensor], where: str) -> None:
    """Refuses a model that still has a tensor without values, other than a deferred weight."""
    for prefix, module in model.named_modules():
        for name, value in (vars(module) | module._parameters | module._buffers).items():
            is_empty = isinstance(value, Tensor) and value.is_meta and value not in deferred
            if is_empty and f"{name}_orig" not in module._parameters:
                raise SonicError(
                    f'"{qualified_name(prefix, name)}" is on the meta device, {where} lacks '
                    "it, and the model cannot compute it again. Give it real values before "
                    "sonic.optimize."
                )


def _report_unused_tensors(
    model: nn.Module, checkpoint: ModelCheckpoint, linears: Sequence[NamedLinear], used: set[str]
) -> None:
    """Names the stored tensors that the model has no place for, unless its class waives them."""
    waived = list(getattr(model, "_keys_to_ignore_on_load_unexpected", None) or ())
    waived += _OBSOLETE if is_transformers_model(model) else ()
    unused = {
        key: checkpoint.stored_name(key)
        for key in checkpoint.tensors
        if key not in used
        and f"{key}_orig" not in used
        and not (is_part_of_another(key, checkpoint.tensors) and key.rpartition("_")[0] in used)
        and not _matches(waived, key, checkpoint.stored_name(key))
        and not _is_spare_of_quantized(checkpoint, key)
    }
    # `from_pretrained` leaves out even these, where `load_state_dict` refuses them.
    prefixes = (
        () if is_transformers_model(model) else tuple(f"{linear.name}." for linear in linears)
    )
    parts = (key for key in unused if key.startswith(prefixes) and not key.endswith(SCALE_NAMES))
    if inside := next(map(unused.get, parts), None):
        raise SonicError(
            f'{checkpoint.where}: "{inside}" is part of a linear layer, and the model\'s layer '
            "has no place for it. Build the model with that bias or adapter, or merge it into the "
            "weight."
        )
    if unused:
        count = counted(len(unused), "tensor")
        names = _listed(unused.values())
        warn(f"{checkpoint.where}: the model has no use for {count}, and leaves out {names}.")


def _is_spare_of_quantized(checkpoint: ModelCheckpoint, key: str) -> bool:
    """Tells a scale of activations, which the report names, or AutoGPTQ's bias of zeros."""
    if checkpoint.quantization is None:
        return False
    is_bias = key.rpartition(".")[2] == "bias"
    weight = checkpoint.tensors.get(f"{key.removesuffix('bias')}weight")
    if is_bias and (isinstance(weight, StoredQuantized) or _OF_ONE_EXPERT.search(key)):
        return not read(checkpoint.tensors[key]).any()
    return is_activation_scale(key)


def _listed(keys: Iterable[str]) -> str:
    return enumerated((f'"{key}"' for key in keys), _MOST_NAMED)


def _load_extra_state(stateful: dict[str, nn.Module], checkpoint: ModelCheckpoint) -> None:
    """Sets the modules' extra state. It must come last, since a failure may not undo it."""
    for key, module in stateful.items():
        if key not in checkpoint.tensors and module.get_extra_state() is not None:
            raise checkpoint.missing(key)
    for key, module in stateful.items():
        if key in checkpoint.tensors:
            module.set_extra_state(read(checkpoint.tensors[key]))
