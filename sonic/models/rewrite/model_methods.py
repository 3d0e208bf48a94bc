"""Wraps the methods of a transformers model that would go wrong on rewritten layers."""

from functools import partial
from typing import Any

from torch import nn

from sonic.distributed.collectives import share_random_state
from sonic.distributed.groups import Communicator
from sonic.models.introspection import is_transformers_model
from sonic.models.quantized.linear import QuantizedLinear
from sonic.models.rewrite.layer import RewrittenLinear, masked
from sonic.models.tracing.trace import device_of


def wrap_methods(model: nn.Module, ranks: Communicator | None) -> None:
    """Wraps each transformers model in `model`. `ranks` share one copy of it, if it is split."""
    for module in model.modules():
        if not is_transformers_model(module):
            continue
        if ranks is not None or _rewritten_head(module) is not None:
            _wrap(module, "resize_token_embeddings", _resize, ranks)
        if ranks is not None:
            _wrap(module, "save_pretrained", _save_pretrained)
        if ranks is not None and hasattr(module, "generate"):
            _wrap(module, "generate", _generate, ranks)
            vars(module)["_sonic_ranks"] = ranks


def ranks_sharing(model: nn.Module) -> Communicator | None:
    """Returns the ranks among which a model that generates is split, if it is."""
    return vars(model).get("_sonic_ranks")


def _wrap(module: nn.Module, name: str, wrapper: Any, *args: object) -> None:
    """Has a method call `wrapper` with the module, the method that it had, and then `args`."""
    own = vars(module).get(name) or partial(getattr(type(module), name), module)
    vars(module)[name] = partial(wrapper, module, own, *args)


def _generate(
    model: nn.Module, generate: Any, ranks: Communicator, /, *args: Any, **kwargs: Any
) -> Any:
    """Samples alike on all ranks, or they would add up the partial sums of different inputs."""
    share_random_state(ranks, device_of(model))
    return generate(*args, **kwargs)


def _save_pretrained(model: nn.Module, save: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Gathers the weights first, so that no file has changed if another rank fails to come."""
    if kwargs.get("state_dict") is None:
        kwargs["state_dict"] = model.state_dict()
    return save(*args, **kwargs)


def _resize(
    model: Any, resize: Any, ranks: Communicator | None, /, *args: Any, **kwargs: Any
) -> Any:
    """Makes a rewritten head plain again before resizing, since transformers resizes no other."""
    if ranks is not None:
        # The new rows are drawn at random, and all ranks must get the same.
        share_random_state(ranks, device_of(model))
    head = _rewritten_head(model)
    if head is not None:
        state = head.state_dict()
        weight, bias = masked(state, "weight"), masked(state, "bias")
        plain = nn.Linear(head.in_features, head.out_features, bias is not None, "meta")
        plain.load_state_dict({"weight": weight, "bias": bias}, strict=False, assign=True)
        model.set_output_embeddings(plain.to(head.weight.device).train(head.training))
    return resize(*args, **kwargs)


def _rewritten_head(model: Any) -> RewrittenLinear | QuantizedLinear | None:
    head = model.get_output_embeddings()
    return head if isinstance(head, RewrittenLinear | QuantizedLinear) else None
