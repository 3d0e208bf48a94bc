"""Finds the quantised layers among a checkpoint's tensors, in a loaded module, or in one file."""

import re
from collections.abc import Collection, Mapping
from pathlib import Path

from torch import nn

from sonic.core.errors import SonicError
from sonic.io.checkpoint import LazyTensor, in_memory, open_file, shards_of, with_plain_names
from sonic.io.model_folder import CONFIG, WEIGHTS, read_config
from sonic.io.quantized.config import QuantizationConfig, cannot_hold
from sonic.io.quantized.formats import PARTS, VALUES, StoredLayer
from sonic.io.quantized.methods import Fp8, Gptq, Mxfp4, QuantMethod
from sonic.io.quantized.stacks import with_stacks
from sonic.io.quantized.weight import QuantizedWeight
from sonic.io.tensor_names import holds_real_values
from sonic.kernels.gemm.interface import torch_dtype

_ACTIVATION_SCALE = re.compile(
    r"(^|\.)(input|output|act|activation|q|k|v|kv|prob)_(scale|scale_ub|zero_point|global_scale)$"
)
_SCALED_ACTIVATION = re.compile(r"(^|\.)(act|act_fn|activation|gelu_impl|activation_fn)\.scales$")
_KEEPS_ITS_LAYOUT = re.compile(
    r"(Awq)?(Torch|TritonV2|GEMM|GEMMTriton)(Quant)?Linear|WQLinear_GEMM"
)
"""Matches the classes of GPTQ and AWQ layers that do not repack `qweight` for their kernels."""


def is_activation_scale(key: str) -> bool:
    """Tells whether a tensor is a static scale of activations or of the KV cache.

    Sonic applies none. It leaves those values in 16 bits, or finds a scale for each token.
    """
    return bool(_ACTIVATION_SCALE.search(key))


def with_quantized(
    tensors: Mapping[str, LazyTensor], config: QuantizationConfig | None, where: str
) -> dict[str, LazyTensor]:
    """Replaces the tensors of each quantised layer by one `QuantizedWeight`, named as a weight.

    A stack of experts becomes a `LazyStack` of them.
    Without a config nothing says what such tensors mean, so all stay as they are.
    """
    if config is None:
        return dict(tensors)
    # MXFP4 can be held only as gpt-oss stores it, in stacks of blocks.
    if not (isinstance(config.method, Mxfp4) and any(key.endswith("_blocks") for key in tensors)):
        config.check(where)
    joined = with_stacks(tensors, config, where)
    for key in filter(_SCALED_ACTIVATION.search, tensors):
        raise cannot_hold(f"{where}: it", f'an activation function that AWQ divides by "{key}"')
    for layer in dict.fromkeys(key.rpartition(".")[0] for key in tensors):
        parts = _parts_of(layer, tensors)
        if _is_quantised(parts):
            config.check(where)
            for name in parts:
                del joined[_key(layer, name)]
            stored = StoredLayer(f"{where}: {layer or 'its layer'}", parts, config.method)
            joined[_key(layer, "weight")] = _weight(stored, layer, config)
    return joined


def from_module(
    module: nn.Module, name: str, config: QuantizationConfig | None
) -> QuantizedWeight | None:
    """Returns the weight of a layer that its library has loaded, or None if it is not quantised."""
    own = (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False))
    where = name or "the model"
    tensors = {key: in_memory(tensor.detach()) for key, tensor in own}
    if "bitmask" in tensors:
        tensors = {_key("layer", key): tensor for key, tensor in tensors.items()}
        parts = _parts_of("layer", with_plain_names(tensors, where))
    else:
        parts = _parts_of("", tensors)
    if config is None or not _is_quantised(parts):
        return None
    if isinstance(config.method, Fp8) and "weight" in parts and parts["weight"].dtype.itemsize > 1:
        # transformers' fp8 layer multiplies by such a weight as it is, and ignores its scales.
        return None
    config.check(where)
    if "weight" in parts:
        # compressed-tensors may leave this behind once it has decompressed the layer.
        parts.pop("weight_packed", None)
    if any(tensor.is_meta for key, tensor in own if key in PARTS):
        raise SonicError(
            f"{where} is quantised, and its tensors are on the meta device. Load the model without "
            "offloading, or build it unquantised on the meta device and give checkpoint=."
        )
    if getattr(module, "adapter", None) is not None:
        raise cannot_hold(where, "an adapter that corrects its weight")
    if "qweight" in parts and _may_be_repacked(module):
        raise SonicError(
            f"{where} is a {type(module).__name__}, which may have repacked its weight for a "
            "kernel. Build the model unquantised on the meta device, and give checkpoint=."
        )
    return _weight(StoredLayer(where, parts, _method_in_memory(module, config)), name, config)


def find_quantized(file: Path, name: str | None) -> QuantizedWeight | None:
    """Returns the quantised layer whose name, or whose values' name, a checkpoint's file has.

    The file's folder must hold the config, and any other shard that has part of the layer.
    """
    if file.suffix.lower() != ".safetensors":
        return None
    tensors = dict(open_file(file))
    if name is None:
        layers = {key.rpartition(".")[0] for key, one in tensors.items() if len(one.shape) == 2}
        if len(layers) != 1:
            return None
        layer = layers.pop()
    else:
        owner, _, last = name.rpartition(".")
        layer = owner if last in (*VALUES, "compressed") else name
    stored = {key: one for key, one in tensors.items() if key.rpartition(".")[0] == layer}
    if not (_is_quantised(_parts_of(layer, stored)) or _key(layer, "bitmask") in stored):
        return None
    config_file = file.with_name(CONFIG)
    values = read_config(config_file) if config_file.is_file() else {}
    config = QuantizationConfig.read(values, file.parent)
    if config is None:
        return None
    for shard in _other_shards(file, layer):
        stored |= {key: one for key, one in open_file(shard) if key.rpartition(".")[0] == layer}
    parts = _parts_of(layer, with_plain_names(stored, file))
    if not _is_quantised(parts):
        return None
    config.check(str(file))
    return _weight(StoredLayer(f"{file}: {layer}", parts, config.method), layer, config)


def _other_shards(file: Path, layer: str) -> set[Path]:
    """Returns the other files that have part of a layer, if an index lists this one."""
    index = file.with_name(WEIGHTS[1])
    shards = shards_of(index) if index.is_file() else {}
    if file not in shards.values():
        return set()
    return {shard for key, shard in shards.items() if key.startswith(f"{layer}.")} - {file}


def _key(layer: str, part: str) -> str:
    return f"{layer}.{part}" if layer else part


def _parts_of(layer: str, tensors: Mapping[str, LazyTensor]) -> dict[str, LazyTensor]:
    return {name: tensors[_key(layer, name)] for name in PARTS if _key(layer, name) in tensors}


def _is_quantised(parts: Mapping[str, LazyTensor]) -> bool:
    """Tells whether a layer is quantised. Any module may have a parameter called "scales"."""
    signs: Collection[str] = parts.keys() - {"weight", "scales"}
    weight = parts.get("weight")
    if weight is None or len(weight.shape) < 2:
        return bool(signs)
    return bool(signs) or not holds_real_values(weight.dtype)


def _weight(stored: StoredLayer, name: str, config: QuantizationConfig) -> QuantizedWeight:
    named = config.scheme_of(name)
    schemes = [named, *config.schemes] if named else config.schemes
    return stored.weight(schemes, torch_dtype(config.dtype))


def _may_be_repacked(module: nn.Module) -> bool:
    """Tells whether a layer may have repacked its weight, in `post_init` or at its first call."""
    if not hasattr(module, "post_init") or _KEEPS_ITS_LAYOUT.fullmatch(type(module).__name__):
        return False
    is_for_cpu = type(module).__name__.startswith("Torch") and hasattr(module, "linear_mode")
    return not is_for_cpu or module.linear_mode is not None


def _method_in_memory(module: nn.Module, config: QuantizationConfig) -> QuantMethod | None:
    """Returns a loaded layer's method. GPTQModel converts zero points to version 2 as it loads."""
    version = getattr(module, "qzero_format", None)
    if isinstance(config.method, Gptq) and callable(version) and version() == 2:
        return config.method.model_copy(update={"checkpoint_format": "gptq_v2"})
    return config.method
