"""Recognises the modules whose code Sonic knows: unmodified classes of torch and transformers."""

import inspect
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from torch import nn

from sonic.models.sites import has_replaced_forward

_POINTWISE = {
    *(nn.Identity, nn.Dropout, nn.ReLU, nn.ReLU6, nn.LeakyReLU, nn.GELU, nn.SiLU, nn.Mish),
    *(nn.ELU, nn.SELU, nn.CELU, nn.Sigmoid, nn.LogSigmoid, nn.Tanh, nn.Tanhshrink, nn.Threshold),
    *(nn.Softplus, nn.Softsign, nn.Softshrink),
    *(nn.Hardswish, nn.Hardsigmoid, nn.Hardtanh, nn.Hardshrink),
}
_ACTIVATIONS = (nn.functional.relu, nn.functional.gelu, nn.functional.silu)


def is_pointwise(module: nn.Module) -> bool:
    """Whether each element of its result depends on that element of its input alone."""
    kind = type(module)
    is_activation = kind.__module__ == "transformers.activations" and not module._parameters
    return (kind in _POINTWISE or is_activation) and is_unmodified(module)


def is_plain_sequential(module: nn.Module) -> bool:
    """Whether a call of it passes one value through its children in order, and does no more."""
    kind = type(module)
    methods = "forward", "__iter__", "__call__"
    is_inherited = all(getattr(kind, m, None) is getattr(nn.Sequential, m) for m in methods)
    return is_inherited and not has_replaced_forward(module)


def is_unmodified(module: nn.Module) -> bool:
    """Whether it is a class of torch's or transformers' that runs only that library's code."""
    kind = type(module)
    library = kind.__module__.partition(".")[0]
    if library not in ("torch", "transformers") or has_replaced_forward(module):
        return False
    # Researchers often patch the attention function beside a class, and leave the class alone.
    attention = getattr(sys.modules[kind.__module__], "eager_attention_forward", kind.forward)
    held = [value for name, value in vars(module).items() if name[0] != "_" and name != "forward"]
    unbound = (value.func if isinstance(value, partial) else value for value in held)
    functions = [one for one in unbound if inspect.isroutine(one) and one not in _ACTIVATIONS]
    return all(_is_from(function, library) for function in (kind.forward, attention, *functions))


def _is_from(function: Callable[..., Any], library: str) -> bool:
    """Goes by the file of its code, since a patch may copy the original's name and module."""
    folder = Path(str(sys.modules[library].__file__)).parent
    file = Path(getattr(getattr(function, "__code__", None), "co_filename", ""))
    # Hugging Face's `kernels` package wraps many of transformers' forwards, where it is installed.
    if file.is_relative_to(folder.with_name("kernels")) and hasattr(function, "__wrapped__"):
        return _is_from(function.__wrapped__, library)
    return file.is_relative_to(folder)
