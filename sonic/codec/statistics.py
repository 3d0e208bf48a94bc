"""Statistics of one or two compressed tensors, from a single pass over their indices."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from sonic.codec import paths, reference
from sonic.codec.scheme import Scheme
from sonic.codec.tiling import Bins, Tiling

_LUMINANCE, _CONTRAST = 0.01, 0.03
"""The shares of the data's range that steady structural similarity (Wang et al., 2004)."""


@dataclass(frozen=True)
class Moments:
    """Sums over all elements in float64, of `a` and `b` each in its own unit."""

    count: int
    unit_a: Tensor | float
    unit_b: Tensor | float
    a: Tensor
    b: Tensor
    ab: Tensor
    aa: Tensor
    bb: Tensor

    @classmethod
    def of(cls, scheme: Scheme, tiling: Tiling, a: Bins, b: Bins) -> "Moments":
        """Padding is not data. So blocks that have any are decoded, and the rest never are."""
        is_one, (a, unit_a) = b is a, _in_units(a)
        b, unit_b = (a, unit_a) if is_one else _in_units(b)
        whole = _without_edges(tiling, a)
        sums = paths.moments(scheme, whole, whole if is_one else _without_edges(tiling, b))
        sums[:2] *= scheme.constant[1] * scheme.radius
        sums /= scheme.radius**2
        for box, edge in tiling.edges():
            p = _decoded(scheme, tiling, a, box, edge)
            sums += reference.sums_of(p, p if is_one else _decoded(scheme, tiling, b, box, edge))
        return cls(math.prod(tiling.shape), unit_a, unit_b, *sums)

    def mean(self) -> Tensor:
        return self.a / self.count * self.unit_a

    def dot(self) -> Tensor:
        return self.ab * self.unit_a * self.unit_b

    def norm(self) -> Tensor:
        return self.aa.sqrt() * self.unit_a

    def covariance(self, correction: float) -> Tensor:
        centred = self.ab - self.a * self.b / self.count
        return centred / (self.count - correction) * self.unit_a * self.unit_b

    def deviation(self, correction: float) -> Tensor:
        centred = (self.aa - self.a * self.a / self.count).clamp(min=0)
        return (centred / (self.count - correction)).sqrt() * self.unit_a

    def cosine(self) -> Tensor:
        lengths = self.aa.sqrt() * self.bb.sqrt()
        return torch.where(lengths == 0, 0, self.ab / lengths).clamp(-1, 1)

    def similarity(self, data_range: float) -> Tensor:
        other = Moments(
            self.count, self.unit_b, self.unit_a, self.b, self.a, self.ab, self.bb, self.aa
        )
        mean_a, mean_b = self.mean() / data_range, other.mean() / data_range
        spread_a, spread_b = self.deviation(0) / data_range, other.deviation(0) / data_range
        shared = self.covariance(0) / data_range / data_range
        luminance = (2 * mean_a * mean_b + _LUMINANCE**2) / (mean_a**2 + mean_b**2 + _LUMINANCE**2)
        return luminance * (2 * shared + _CONTRAST**2) / (spread_a**2 + spread_b**2 + _CONTRAST**2)


def coefficient_norm(scheme: Scheme, bins: Bins) -> Tensor:
    """Of all blocks, with their padding."""
    bins, unit = _in_units(bins)
    return paths.moments(scheme, bins, bins)[3].sqrt() / scheme.radius * unit


def _in_units(bins: Bins) -> tuple[Bins, Tensor | float]:
    """float64 holds the square of any float32, but not of any float64."""
    if bins.scales.dtype is not torch.float64 or not len(bins.scales):
        return bins, 1.0
    unit = bins.scales.abs().amax().clamp(min=torch.finfo(torch.float64).tiny)
    return Bins(bins.indices, bins.scales / unit), unit


def _without_edges(tiling: Tiling, bins: Bins) -> Bins:
    if not tiling.is_ragged:
        return bins
    scales = bins.scales.clone()
    for box, _ in tiling.edges():
        scales.view(tiling.grid)[box] = 0
    return Bins(bins.indices, scales)


def _decoded(
    scheme: Scheme, tiling: Tiling, bins: Bins, box: tuple[slice, ...], edge: Tiling
) -> Tensor:
    indices = bins.indices.unflatten(0, tiling.grid)[box].reshape(edge.blocks, scheme.width)
    found = Bins(indices, bins.scales.view(tiling.grid)[box].flatten())
    return reference.decode(scheme, edge, found, torch.float64, math.inf)
