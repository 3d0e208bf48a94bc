"""Finds the weights that a model multiplies by outside its linear layers.

Such are convolutions, stacked experts and recurrent cells. Embeddings, norms and biases are looked
up, scaled by or added, and so are not among them.
"""

import re
from collections.abc import Iterable, Mapping, Sequence

from torch import nn

from sonic.models.sites import key_of
from sonic.planner.models.workload import OutsideWeight

EMBEDDING = re.compile(r"emb(?!_?out)|(^|\.)(wte|wpe|shared)\.", re.IGNORECASE)
"""Matches the name of a table in a checkpoint, where no module says what it is."""
_ELEMENTWISE = re.compile(
    r"(^|_)(bias(es)?|emb(ed(ding)?)?s?|pos(ition(al)?)?|tokens?|table|mask|A_log)(_|$)"
)
"""Matches the last part of the name of a parameter that is added, looked up or scaled by."""


def outside_weights(model: nn.Module, layer_names: Iterable[str]) -> tuple[OutsideWeight, ...]:
    """Finds them in a module. `layer_names` are those of its linear layers, skipped or not."""
    within = {inner for name in layer_names for inner in model.get_submodule(name).modules()}
    found = []
    for owner, module in model.named_modules():
        is_table = isinstance(module, nn.Embedding | nn.EmbeddingBag)
        if module in within or is_table or "Norm" in type(module).__name__:
            continue
        for name, parameter in module.named_parameters(recurse=False):
            if not nn.parameter.is_lazy(parameter) and _is_multiplied(name, parameter.shape):
                found.append(OutsideWeight(key_of(owner, name), tuple(parameter.shape)))
    return tuple(found)


def stored_outside_weights(shapes: Mapping[str, Sequence[int]]) -> tuple[OutsideWeight, ...]:
    """Finds them by their names, among the tensors of a checkpoint that are no layer's weight."""
    return tuple(
        OutsideWeight(key, tuple(shape))
        for key, shape in shapes.items()
        if _is_multiplied(key.rpartition(".")[2], shape)
        and not (len(shape) == 2 and EMBEDDING.search(key))
    )


def _is_multiplied(name: str, shape: Sequence[int]) -> bool:
    is_matrix = sum(length > 1 for length in shape) > 1 and 0 not in shape
    return is_matrix and not _ELEMENTWISE.search(name)
