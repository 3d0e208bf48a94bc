"""Decides from a model's declarations and structure whether a CUDA graph can replay its step.

A replay runs no Python, and cannot wait for the host. So all the step's code must be of libraries
that keep no state of their own from one token to the next, and read no value on the host.
"""

import inspect
from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.modules import module as every_module
from torch.nn.utils.prune import BasePruningMethod

from sonic.models.experts.held import QuantizedExperts
from sonic.models.introspection import has_dropout, has_replaced_forward
from sonic.models.rewrite.model_methods import ranks_sharing
from sonic.models.rewrite.wrapping import class_of
from sonic.models.tensor_parallel.known_code import attends_unmodified

_LIBRARIES = ("torch", "transformers", "kernels", "peft", "sonic")
_LOOP_METHODS = ("_sample", "_prefill", "_update_model_kwargs_for_generation")
_PREPARATION = "prepare_inputs_for_generation"
_USUAL_PREPARATION = (
    "GenerationMixin",
    "Phi3ForCausalLM",
    "BloomForCausalLM",
    "Gemma3ForConditionalGeneration",
)
"""In these classes that method differs only for inputs that are refused, or is not needed."""
_USUAL_INPUTS = {"attention_mask", "position_ids", "cache_position", "inputs_embeds"}
_USUAL_INPUTS |= {"use_cache", "logits_to_keep"}
_CACHE_LAYERS = ("DynamicLayer", "DynamicSlidingWindowLayer")
STATIC_CACHES = ("static", "sliding_window", "hybrid", "hybrid_chunked")
"""These values of `cache_implementation` ask for what `sonic.generate` does anyway."""


class Uncapturable(Exception):
    """The call must go to `model.generate`. The message names the cause, as a noun phrase."""


def check_class(model: Any) -> None:
    """Raises `Uncapturable` unless this transformers model decodes in the usual way."""
    kind = class_of(model)
    if model.config.is_encoder_decoder:
        raise Uncapturable(f"{kind.__name__}, which is an encoder-decoder")
    if not getattr(kind, "_can_compile_fullgraph", False):
        raise Uncapturable(f"{kind.__name__}, which does not declare that it compiles whole")
    for name in ("generate", *_LOOP_METHODS, _PREPARATION):
        owners = _USUAL_PREPARATION if name == _PREPARATION else ("GenerationMixin",)
        method = getattr(kind if name == "generate" else model, name)
        if getattr(method, "__qualname__", "").partition(".")[0] not in owners:
            raise Uncapturable(f"{kind.__name__}, which has its own {name}")


def check_model(model: Any) -> None:
    """Raises `Uncapturable` unless the model's decode step can be replayed as it is now.

    Call it from within `generate`, since PEFT hooks and patches a model only during that call.
    """
    check_class(model)
    kind = class_of(model)
    attention = model.config.get_text_config(decoder=True)._attn_implementation
    if attention not in ("sdpa", "eager"):
        raise Uncapturable(f'attn_implementation="{attention}", but only "sdpa" and "eager"')
    if not attends_unmodified(kind.__module__, attention):
        raise Uncapturable("an attention whose functions have been replaced")
    if every_module._global_forward_hooks or every_module._global_forward_pre_hooks:
        raise Uncapturable("a hook on every module")
    device = model.device
    if torch.is_autocast_enabled(device.type):
        raise Uncapturable("a call under autocast")
    for name, module in model.named_modules():
        if fault := _fault_of(module, device):
            raise Uncapturable(f"{name or 'the model'}, which {fault}")
    ranks = ranks_sharing(model)
    if ranks and device.type == "cuda" and "nccl" not in dist.get_backend(ranks.group):
        raise Uncapturable("collectives that are not NCCL's")


def _fault_of(module: nn.Module, device: torch.device) -> str | None:
    state = vars(module)
    kind = class_of(module)
    # A patch may copy a function's name and module, but not its globals.
    home = getattr(kind.forward, "__globals__", {}).get("__name__", "")
    if not (_is_known(kind.__module__) and _is_known(home)):
        return "runs code that Sonic does not know"
    # transformers itself gives some modules the forward of a kernel from the hub.
    if has_replaced_forward(module) and "_kernel_repo" not in state:
        return "has had its forward replaced"
    for hook in (*module._forward_hooks.values(), *module._forward_pre_hooks.values()):
        # transformers leaves in place the idle hooks by which it once collected outputs.
        is_idle = inspect.isfunction(hook) and hook.__module__.startswith("transformers.")
        if not (is_idle or isinstance(hook, BasePruningMethod)):
            return "has a hook"
    if module.training and (has_dropout(module) or state.get("gradient_checkpointing")):
        return "is in training mode"
    if any(name in str(state.get("rope_type", "")) for name in ("dynamic", "longrope")):
        return "changes its rotary frequencies with the length"
    if isinstance(state.get("holder"), QuantizedExperts):
        return "reads its routing on the host until sonic.optimize rewrites it"
    tensors = (*module._parameters.values(), *module._buffers.values())
    if other := next((t.device for t in tensors if t is not None and t.device != device), None):
        return f"is on {other}, and not on {device}"
    return None


def _is_known(module_name: str) -> bool:
    return module_name.partition(".")[0] in _LIBRARIES


def check_call(config: Any, model_kwargs: Mapping[str, Any]) -> None:
    """Raises `Uncapturable` unless Sonic's loop serves this config and these prepared inputs."""
    mode = config.get_generation_mode().value
    if mode not in ("greedy_search", "sample"):
        beams = f" (num_beams={config.num_beams})" if "beam" in mode else ""
        raise Uncapturable(mode.replace("_", " ") + beams)
    for name in ("output_attentions", "output_hidden_states", "prefill_chunk_size"):
        if getattr(config, name):
            raise Uncapturable(name)
    if config.cache_implementation not in (None, "dynamic", *STATIC_CACHES):
        raise Uncapturable(f'cache_implementation="{config.cache_implementation}"')
    cache = cache_name(model_kwargs)
    if cache is None or not config.use_cache:
        raise Uncapturable("a call with use_cache=False, or a model that has no KV cache")
    for key, value in model_kwargs.items():
        if value is not None and key != cache and key not in _USUAL_INPUTS:
            raise Uncapturable(f"the input {key}")
    if not isinstance(model_kwargs.get("logits_to_keep", 1), int):
        raise Uncapturable("a tensor of logits_to_keep")


def check_cache(cache: Any) -> None:
    """Raises `Uncapturable` unless the cache holds only the keys and values of each token."""
    if type(cache).__name__ != "DynamicCache" or cache.offloading:
        raise Uncapturable(f"a given {type(cache).__name__}, but only a DynamicCache on the device")
    for layer in cache.layers:
        if type(layer).__name__ not in _CACHE_LAYERS:
            raise Uncapturable(f"a cache that has a {type(layer).__name__}")


def cache_name(model_kwargs: Mapping[str, Any]) -> str | None:
    """Returns the name under which this release of transformers passes the cache, if it does."""
    from transformers import Cache

    return next((key for key, value in model_kwargs.items() if isinstance(value, Cache)), None)
