"""Statistics of one or two compressed tensors, from a single pass over their indices."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from sonic.codec import dispatch, reference
from sonic.codec.scheme import Bins, Scheme, Tiling

_SSIM_K1 = 0.01
"""This share of the data's range stabilises SSIM's luminance term (Wang et al., 2004)."""
_SSIM_K2 = 0.03
"""This share of the data's range stabilises SSIM's contrast term."""


@dataclass(frozen=True)
class MomentSums:
    """The sums of a, b, ab, aa and bb over all `count` elements of two tensors, in float64.

    `a` is in multiples of `unit_a` and `b` in multiples of `unit_b`, so that no square overflows. A
    statistic of one tensor is that of `a`.
    """

    count: int
    unit_a: Tensor | float
    unit_b: Tensor | float
    a: Tensor
    b: Tensor
    ab: Tensor
    aa: Tensor
    bb: Tensor

    @classmethod
    def of(cls, scheme: Scheme, tiling: Tiling, a: Bins, b: Bins) -> "MomentSums":
        """Computes the sums from the indices.

        Padding is not data, so the blocks that have any are decoded and cropped. No other block is
        decoded.
        """
        is_same = b is a
        a, unit_a = _in_units(a)
        b, unit_b = (a, unit_a) if is_same else _in_units(b)
        whole = _without_edges(tiling, a)
        sums = dispatch.moments(scheme, whole, whole if is_same else _without_edges(tiling, b))
        sums[:2] *= scheme.constant[1] * scheme.radius
        sums /= scheme.radius**2
        for box, edge in tiling.edges():
            p = _decode_box(scheme, tiling, a, box, edge)
            sums += reference.sums_of(
                p, p if is_same else _decode_box(scheme, tiling, b, box, edge)
            )
        return cls(math.prod(tiling.shape), unit_a, unit_b, *sums)

    def mean(self) -> Tensor:
        return self.a / self.count * self.unit_a

    def dot(self) -> Tensor:
        return self._in_both_units(self.ab)

    def norm(self) -> Tensor:
        return self.aa.sqrt() * self.unit_a

    def covariance(self, correction: float) -> Tensor:
        return self._in_both_units(
            self._centred(self.ab, self.a, self.b) / (self.count - float(correction))
        )

    def deviation(self, correction: float) -> Tensor:
        centred = self._centred(self.aa, self.a, self.a).clamp(min=0)
        return (centred / (self.count - float(correction))).sqrt() * self.unit_a

    def cosine(self) -> Tensor:
        return _cosine(self.ab, self.aa, self.bb)

    def similarity(self, data_range: float) -> Tensor:
        """Returns the structural similarity (SSIM) of the two tensors, with one global window."""
        other = MomentSums(
            self.count, self.unit_b, self.unit_a, self.b, self.a, self.ab, self.bb, self.aa
        )
        # Under a large mean, rounding can leave a covariance that no such deviations could have.
        correlation = _cosine(
            self._centred(self.ab, self.a, self.b),
            self._centred(self.aa, self.a, self.a).clamp(min=0),
            self._centred(self.bb, self.b, self.b).clamp(min=0),
        )
        luminance = _ssim_term(self.mean(), other.mean(), 1, _SSIM_K1 * data_range)
        spreads = self.deviation(0), other.deviation(0)
        return luminance * _ssim_term(*spreads, correlation, _SSIM_K2 * data_range)

    def _centred(self, products: Tensor, p: Tensor, q: Tensor) -> Tensor:
        """Returns the sum of products about the means, from the sums of pq, p and q."""
        return products - p * q / self.count

    def _in_both_units(self, value: Tensor) -> Tensor:
        """Multiplies by both units, the smaller first, so that no partial product overflows."""
        if not (isinstance(self.unit_a, Tensor) and isinstance(self.unit_b, Tensor)):
            return value
        return value * self.unit_a.minimum(self.unit_b) * self.unit_a.maximum(self.unit_b)


def _cosine(pq: Tensor, pp: Tensor, qq: Tensor) -> Tensor:
    lengths = pp.sqrt() * qq.sqrt()
    return torch.where(lengths == 0, 0, pq / lengths).clamp(-1, 1)


def _ssim_term(p: Tensor, q: Tensor, correlation: Tensor | float, c: float) -> Tensor:
    """Returns (2 correlation p q + c²) / (p² + q² + c²), with no square that could overflow."""
    terms = torch.stack([p, q, torch.full_like(p, c)])
    p, q, floor = terms / terms.abs().amax()
    return torch.div(2 * correlation * p * q + floor**2, p**2 + q**2 + floor**2)


def coefficient_norm(scheme: Scheme, bins: Bins) -> Tensor:
    """Returns the L2 norm of all stored coefficients, those of padding included."""
    bins, unit = _in_units(bins)
    return dispatch.moments(scheme, bins, bins)[3].sqrt() / scheme.radius * unit


def _in_units(bins: Bins) -> tuple[Bins, Tensor | float]:
    """Returns the bins divided by a unit, and that unit.

    float64 holds the square of any float32, so only float64 scales need a unit other than 1.
    """
    if bins.scales.dtype is not torch.float64 or not len(bins.scales):
        return bins, 1.0
    unit = bins.scales.abs().amax().clamp(min=torch.finfo(torch.float64).tiny)
    return Bins(bins.indices, bins.scales / unit), unit


def _without_edges(tiling: Tiling, bins: Bins) -> Bins:
    """Returns the bins with a scale of zero for each block that has padding."""
    if not tiling.is_ragged:
        return bins
    scales = bins.scales.clone()
    for box, _ in tiling.edges():
        scales.view(tiling.grid)[box] = 0
    return Bins(bins.indices, scales)


def _decode_box(
    scheme: Scheme, tiling: Tiling, bins: Bins, box: tuple[slice, ...], edge: Tiling
) -> Tensor:
    """Decodes the blocks in one box of the grid, whose own tiling is `edge`, to float64."""
    indices = bins.indices.unflatten(0, tiling.grid)[box].reshape(edge.blocks, scheme.width)
    boxed = Bins(indices, bins.scales.view(tiling.grid)[box].flatten())
    return reference.decode(scheme, edge, boxed, torch.float64, math.inf)
