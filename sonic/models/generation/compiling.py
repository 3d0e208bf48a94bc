"""Compiles a decode step, so that its norms, rotary embeddings and residuals take few launches.

Its attention gets Sonic's kernel on the way. That is done in the traced graph, where the meaning
of each call is certain, and the model stays as it is.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.nn.functional import scaled_dot_product_attention

from sonic.kernels import decode_attention

_ARGUMENTS = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal")
_NEW_AXIS = (slice(None), slice(None), None, slice(None), slice(None))
_MOST_VARIANTS = 256
"""All models and batch sizes share one function, which torch would compile only eight times."""
_loaded: list[object] = []
"""A CUDA graph launches these functions' kernels, even after `torch.compiler.reset`."""


def compiled(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Returns the function, to be compiled whole at its first call with each model and shape."""
    inner = torch.compile(function, backend=_backend, fullgraph=True, dynamic=False)
    limited: Callable[..., Tensor] = torch._dynamo.config.patch(recompile_limit=_MOST_VARIANTS)(
        inner
    )
    return limited


def _backend(graph: fx.GraphModule, inputs: Sequence[Any]) -> Any:
    for node in list(graph.graph.nodes):
        if node.target is scaled_dot_product_attention:
            _replace_attention(node)
    graph.recompile()
    lowered = _lower(graph, inputs)
    _loaded.append(lowered)
    return lowered


def _lower(graph: fx.GraphModule, inputs: Sequence[Any]) -> Any:
    from torch._inductor import compile as inductor

    # A fused kernel then rounds wherever the separate ones would have.
    options: dict[str, Any] = {"emulate_precision_casts": True}
    if any(isinstance(one, Tensor) and one.is_cuda for one in inputs):
        # The rotary embeddings and the writes to the cache then share one launch.
        options |= {"combo_kernels": True, "combo_kernel_allow_mixed_sizes": 2}
    return inductor(graph, list(inputs), options)


def _replace_attention(node: fx.Node) -> None:
    """Sends a call of PyTorch's attention to Sonic's kernel, if that computes the same."""
    given: dict[str, Any] = dict(zip(_ARGUMENTS, node.args, strict=False)) | dict(node.kwargs)
    if given.get("attn_mask") is None or given.get("dropout_p") or given.get("is_causal"):
        return
    key, value = _unrepeated(given["key"]), _unrepeated(given["value"])
    operands = given["query"], key, value, given["attn_mask"]
    if decode_attention.takes(*map(_example, operands)):
        node.target = torch.ops.sonic.decode_attention.default
        node.args = (*operands, given.get("scale"))
        node.kwargs = {}


def _unrepeated(heads: fx.Node) -> fx.Node:
    """Returns the key or value heads that transformers' `repeat_kv` copies for each query head."""
    source: Any = heads
    chain = []
    for target in ("reshape", "expand", operator.getitem):
        if source.target != target:
            return heads
        chain.append(source)
        source = source.args[0]
    _, expanded, unsqueezed = chain
    if unsqueezed.args[1] != _NEW_AXIS or _example(source).ndim != 4:
        return heads
    batch, count, length, size = _example(source).shape
    repeats = _example(expanded).shape[2]
    is_repeat = _example(heads).shape == (batch, count * repeats, length, size)
    return source if is_repeat else heads


def _example(node: fx.Node) -> Tensor:
    example: Tensor = node.meta["example_value"]
    return example
