"""States sparsity and quantisation as projections, and fits a weight under each."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from sonic.core.narrow import Narrow
from sonic.core.sparsity import Sparsity, Structured, Unstructured
from sonic.io.quantized.weight import as_given, as_held
from sonic.kernels.mosaic.quantize import Levels, quantize_as
from sonic.kernels.mosaic.quantized import QuantizedTensor
from sonic.models.calibration.solver import Objective
from sonic.models.prune.tensor import dropped_in_groups, prune_smallest, tiles_spread

_SAMPLED_ENTRIES = 1 << 16
"""While the zeros are being searched for, so many entries estimate an unstructured threshold."""


@dataclass(frozen=True)
class ZeroPattern:
    """The zeros that one matrix must have."""

    allowed: Tensor
    """Marks the entries that may be nonzero at all."""
    sparsity: Sparsity | None = None
    tiles: Tensor | None = None
    """Marks the tiles that get an N:M `sparsity`, if not all do."""


def fit_pruned(objective: Objective, pattern: ZeroPattern) -> Objective:
    """Chooses the zeros, and returns the objective whose target is the best weight with those."""
    sparsity = pattern.sparsity
    allowed = pattern.allowed.float()
    inside = None if pattern.tiles is None else tiles_spread(pattern.tiles, allowed)

    def project(values: Tensor) -> Tensor:
        values = values * allowed
        if isinstance(sparsity, Structured):
            dropped = dropped_in_groups(values, sparsity)
            values.masked_fill_(dropped if inside is None else dropped & inside, 0)
        elif isinstance(sparsity, Unstructured):
            values.masked_fill_(values.abs() < _threshold(values, sparsity.zeros), 0)
        return values

    if inside is not None and not inside.any() and pattern.allowed.all():
        return objective
    found = objective.search(project)
    if isinstance(sparsity, Unstructured):
        found = found * allowed
        prune_smallest(found, round(sparsity.zeros * found.numel()))
    else:
        found = project(found)
    return objective.within(found != 0, found)


def fit_quantized(weight: Tensor, objective: Objective, narrow: Narrow) -> QuantizedTensor:
    """Chooses the scales and the codes of a weight. Its zeros stay zeros."""
    kept = weight != 0
    if not kept.all():
        objective = objective.within(kept, weight.float() * objective.curvature.scale)
    return fit_codes(objective, quantize_as(objective.unscaled(weight.dtype), narrow), None)


def fit_codes(objective: Objective, like: QuantizedTensor, order: Tensor | None) -> QuantizedTensor:
    """Chooses codes for the scales of `like`, whose columns are in `order`. Zeros stay zeros."""
    levels = Levels(like)
    steps = levels.scales * as_held(objective.curvature.scale[None], order)
    kept = (as_held(objective.target, order) != 0) & (steps != 0)
    divisors = steps.where(kept, torch.inf)

    def nearest(values: Tensor) -> Tensor:
        return levels.nearest(as_held(values, order) / divisors)

    found = objective.search(lambda values: as_given(nearest(values).float().mul_(steps), order))
    return levels.holding(nearest(found))


def _threshold(values: Tensor, zeros: float) -> Tensor:
    """Estimates the magnitude below which this share of the entries lie, with no host wait."""
    stride = max(values.numel() // _SAMPLED_ENTRIES, 1)
    while math.gcd(stride, values.shape[1]) > 1:
        stride += 1
    sample = values.flatten()[::stride].abs()
    return sample.topk(max(round((1 - zeros) * len(sample)), 1), sorted=False).values.min()
