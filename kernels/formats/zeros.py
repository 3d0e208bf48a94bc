"""How a stored zero keeps its place among the zeros that fill a tile: it is written as -0.0.

That changes no sum and takes no memory. It holds only in a weight that `marks_zeros`. In any other,
as in a dense matrix that was pruned by a mask, -0.0 is a zero like the rest.
"""

import torch
from torch import Tensor

_WORDS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def marked(values: Tensor, out: Tensor | None = None) -> Tensor:
    """Copies values, with each zero as -0.0."""
    return torch.add(values.new_zeros(()), values, alpha=-1, out=out).neg_()


def unmarked(values: Tensor) -> Tensor:
    """Copies values, with each zero as +0.0."""
    return values + 0.0


def as_words(values: Tensor) -> Tensor:
    """Views values as integers, of which only that of +0.0 is zero."""
    return values.view(_WORDS[values.itemsize])


def has_marks(values: Tensor) -> bool:
    """Says whether any of the values is -0.0."""
    return bool((values.signbit() & (values == 0)).any())
