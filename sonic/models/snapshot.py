"""Puts a model back as it was if anything interrupts its rewriting."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn

_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_forward_hooks_always_called")
_CONTAINERS = ("_parameters", "_buffers", "_modules", *_HOOKS)


@contextmanager
def restored_on_failure(model: nn.Module) -> Iterator[None]:
    """It copies no tensor, and keeps all the present ones alive until the end."""
    modules = [module for module in model.modules() if type(module._modules) is dict]
    states = [(module, type(module), dict(vars(module))) for module in modules]
    contents = [
        (held, dict(held))
        for m in modules
        for held in map(vars(m).get, _CONTAINERS)
        if held is not None
    ]
    tensors = [
        (one, one.data, one.grad) for one in model.parameters() if not nn.parameter.is_lazy(one)
    ]
    gradients = [(grad, grad.data) for _, _, grad in tensors if grad is not None]
    try:
        yield
    except BaseException:
        for module, kind, state in states:
            object.__setattr__(module, "__class__", kind)
            vars(module).clear()
            vars(module).update(state)
        for container, entries in contents:
            container.clear()
            container.update(entries)
        for tensor, data in [*((one, data) for one, data, _ in tensors), *gradients]:
            if tensor.device != data.device:
                tensor.data = data
        raise
