"""Describes all that a CUDA graph has frozen of a model, so that a stale graph is never replayed.

A graph holds addresses, and whatever Python decided as it was captured. It follows values that are
written in place, so those are left out.
"""

from typing import Any

import torch
from torch import Tensor, nn

from sonic.models.rewrite.launch import StackedLinear
from sonic.models.rewrite.wrapping import class_of
from sonic.nn.layers import WholeLayer
from sonic.nn.product_module import ProductModule

_PLAIN = {bool, int, float, str, type(None), torch.dtype, torch.device}
_UNREAD = {*vars(nn.Module()), "generation_config"} - {"training", "_parameters", "_buffers"}
"""A step does not read these attributes, or `check_model` sees to them."""


def fingerprint(model: nn.Module) -> list[object]:
    """Returns a value that differs after any change of the model that a graph would miss."""
    found: list[object] = [torch.backends.cuda.matmul.fp32_precision]
    configs = {}
    modules: list[nn.Module | None] = [model]
    for module in modules:
        if module is None:
            continue
        found += type(module), class_of(module).forward, list(module._modules)
        modules += module._modules.values()
        if isinstance(module, ProductModule):
            # A weight that is laid out anew gets a handle at an address that no other has had.
            found.append(module._handle.data_ptr())
        elif not isinstance(module, StackedLinear | WholeLayer):
            for key, value in vars(module).items():
                if key == "config":
                    configs[id(value)] = value
                elif key not in _UNREAD and not _is_pruned(module, key, value):
                    found += key, _described(value)
    return found + [_described(getattr(config, "__dict__", config)) for config in configs.values()]


def _is_pruned(module: nn.Module, key: str, value: object) -> bool:
    """torch's pruning computes such a tensor anew in each call."""
    return type(value) is Tensor and f"{key}_orig" in module._parameters


def _described(value: Any) -> object:
    if type(value) in _PLAIN:
        return value
    if isinstance(value, Tensor):
        return value.data_ptr(), value.dtype, value.shape, value.stride()
    if isinstance(value, dict):
        return [(key, _described(one)) for key, one in value.items()]
    if isinstance(value, list | tuple | set):
        return list(map(_described, value))
    # A function is known by its code, since the function itself may hold the model.
    return type(value), getattr(value, "__code__", None)
