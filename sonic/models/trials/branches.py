"""Reads a module's `forward` for paths that a trial run may not have taken.

Those of torch and transformers are known, and pass.
"""

import dis
import inspect
from collections.abc import Iterator
from types import CodeType

from torch import nn

from sonic.models.trials.understudy import Inputs

_LIBRARIES = ("torch.", "transformers.")


def has_untried_options(module: nn.Module, inputs: Inputs) -> bool:
    """Whether it branches, and has arguments that were left out."""
    names = list(inspect.signature(type(module).forward).parameters)[1 + len(inputs.args) :]
    return any(map(_branches, _own_code(module))) and any(n not in inputs.kwargs for n in names)


def has_one_path(module: nn.Module) -> bool:
    """Checkpointing counts as another, since it runs layers again outside their parent's call."""
    return not any(
        _branches(code) or any("checkpoint" in name for name in code.co_names)
        for code in _own_code(module)
    )


def _own_code(module: nn.Module) -> Iterator[CodeType]:
    """Of `forward`, the functions inside it, and the module's methods that those name."""
    waiting, seen = ["forward"], {"forward"}
    while waiting:
        method = inspect.unwrap(getattr(type(module), waiting.pop(), len))
        if inspect.isfunction(method) and not method.__module__.startswith(_LIBRARIES):
            for code in _with_inner(method.__code__):
                waiting += set(code.co_names) - seen
                seen.update(code.co_names)
                yield code


def _with_inner(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _with_inner(constant)


def _branches(code: CodeType) -> bool:
    return any("_IF_" in step.opname for step in dis.get_instructions(code))
