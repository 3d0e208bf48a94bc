"""Finds a model's task heads: the layers that turn its features into logits, scores or boxes."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress

from torch import nn

from sonic.models.introspection import is_transformers_model

_HEAD_NAME = re.compile(r"(\w+_)?(heads?|classifier|score|regressor)|qa_outputs|head_dist")
"""Matches the names that always mean a task head."""
_HEAD_LAYER_NAMES = ("cls", "logits", "reward")
"""These name a head if they name one layer. A module of such a name may be a whole network."""
_LAST_LAYER_NAMES = ("fc", "fc_out", "last_linear", "output")
"""These name a head where they follow a feature extractor, as `fc` does in a ResNet."""
_OUTPUT_NAME = re.compile(
    r"(\w+_)?(value|reward|critic|actor|policy|cls|logits)(_\w+)?"
    r"|(fc|fc_out|last_linear|final|out|output)(_layer)?"
)
"""Matches names that hidden layers have too. They mean a head if no layer reads its width."""
_KEY_PROJECTION = re.compile(r"(to_|w_?)?(k|key|kv|qkv)(_proj)?", re.IGNORECASE)
"""Matches the usual names of a key projection, which marks its parent as an attention."""
_FEATURE_EXTRACTORS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.RNNBase, nn.Embedding, nn.EmbeddingBag)
_HEAD_GETTERS = ("get_output_embeddings", "get_classifier")
"""The methods by which transformers and timm models give their last layer."""


def find_heads(model: nn.Module, layers: Sequence[nn.Module]) -> set[nn.Module]:
    """Returns the modules that are in a task head. `layers` are the model's linear layers."""
    declared = [head for module in model.modules() for head in _declared_heads(module)]
    widths_read = {getattr(layer, "in_features", None) for layer in layers}
    terminal = {layer for layer in layers if _is_terminal(layer, widths_read)}
    heads = list(_heads_below(model, terminal, in_transformers=False, in_block=False, is_root=True))
    if {tensor for head in heads for tensor in head.parameters()} == set(model.parameters()):
        # With no backbone before it, a "classifier" is the whole model.
        heads = []
    elif _modules_of(heads).issuperset(layers):
        # VGG and AlexNet keep all their linear layers, hidden ones too, in their classifier.
        heads = [layer for head in heads for layer in _layers_in(head, layers)[-1:]]
    return _modules_of([*declared, *heads])


def _declared_heads(module: nn.Module) -> Iterator[nn.Module]:
    """Yields the heads that the module's own getters return."""
    for name in _HEAD_GETTERS:
        with suppress(AttributeError, NotImplementedError, TypeError):
            found = getattr(module, name)() if hasattr(type(module), name) else None
            heads = found if isinstance(found, tuple) else (found,)
            yield from (head for head in heads if isinstance(head, nn.Module))


def _is_terminal(layer: nn.Module, widths_read: set[int | None]) -> bool:
    """Tells whether the layer gives a scalar, or a width that no linear layer reads."""
    outputs = getattr(layer, "out_features", None)
    return outputs is not None and (outputs == 1 or outputs not in widths_read)


def _heads_below(
    module: nn.Module,
    terminal: set[nn.Module],
    *,
    in_transformers: bool,
    in_block: bool,
    is_root: bool = False,
) -> Iterator[nn.Module]:
    """Yields what a task model adds to its backbone, what is named as a head, and output layers.

    `in_block` says that `module` is inside one of a stack of alike blocks, where no head is.
    """
    children = dict(module.named_children())
    has_backbone = any(map(is_transformers_model, children.values()))
    adds_head = False
    if is_transformers_model(module):
        adds_head = has_backbone and _is_task_model(module)
        in_transformers = True
        in_block = False
    in_block = in_block or _is_attention(module, is_root=is_root)
    may_have_outputs = not (in_transformers or in_block)
    is_stack = isinstance(module, nn.ModuleList | nn.Sequential)
    kinds = Counter(map(type, children.values()))
    for name, child in children.items():
        is_candidate = adds_head or (not in_block and _is_named_as_head(name, children))
        if is_candidate and not _is_backbone(child):
            yield child
            continue
        if may_have_outputs and (has_backbone or _is_named_as_output(name, children)):
            yield from terminal.intersection(_last_layer(child))
        is_block = in_block or (is_stack and kinds[type(child)] > 1)
        yield from _heads_below(child, terminal, in_transformers=in_transformers, in_block=is_block)


def _is_task_model(model: nn.Module) -> bool:
    """Tells `BertForQuestionAnswering` and `GPT2LMHeadModel` from `BertModel`."""
    return model.base_model is not model or bool(re.search("For[A-Z]", type(model).__name__))


def _is_named_as_head(name: str, siblings: dict[str, nn.Module]) -> bool:
    if name in _HEAD_LAYER_NAMES:
        return hasattr(siblings[name], "out_features")
    if name not in _LAST_LAYER_NAMES:
        return bool(_HEAD_NAME.fullmatch(name))
    weighted = [one for one in siblings.values() if list(one.parameters())]
    if not weighted or weighted[-1] is not siblings[name]:
        return False
    return any(isinstance(module, _FEATURE_EXTRACTORS) for module in _modules_of(weighted[:-1]))


def _is_named_as_output(name: str, siblings: dict[str, nn.Module]) -> bool:
    """Tells whether a child is named as an output, and follows other weights.

    A layer with one output may have any name, except an index in a list.
    """
    layer = siblings[name]
    is_scalar = getattr(layer, "out_features", None) == 1 and not name.isdigit()
    if not (is_scalar or _OUTPUT_NAME.fullmatch(name)):
        return False
    return any(list(one.parameters()) for one in siblings.values() if one is not layer)


def _last_layer(module: nn.Module) -> list[nn.Module]:
    """Returns a list of the module's last linear layer, which is empty for a backbone."""
    if _is_backbone(module):
        return []
    return [one for one in module.modules() if hasattr(one, "out_features")][-1:]


def _is_backbone(module: nn.Module) -> bool:
    return any(is_transformers_model(one) or _is_attention(one) for one in module.modules())


def _is_attention(module: nn.Module, *, is_root: bool = False) -> bool:
    """Tells an attention by its class's name or by a key projection among its children.

    A module that also holds a task head, or a root that holds an embedding, is a whole model.
    """
    children = dict(module.named_children())
    # A list of `heads` in an attention is no task head.
    names = (name for name, child in children.items() if not isinstance(child, nn.ModuleList))
    reads_tokens = any(isinstance(child, nn.Embedding | nn.RNNBase) for child in children.values())
    if any(map(_HEAD_NAME.fullmatch, names)) or (reads_tokens and is_root):
        return False
    is_named = type(module).__name__.endswith(("Attention", "Attn"))
    return is_named or any(map(_KEY_PROJECTION.fullmatch, children))


def _layers_in(head: nn.Module, layers: Sequence[nn.Module]) -> list[nn.Module]:
    return [module for module in head.modules() if module in layers]


def _modules_of(parents: Sequence[nn.Module]) -> set[nn.Module]:
    return {module for parent in parents for module in parent.modules()}
