"""The codec in plain PyTorch: the CPU's path, and what the fused kernels are held to.

It works on a band of blocks at a time, which stays in the cache through all its passes. In between,
coefficients are [coefficient, block], so that every pass runs along long rows.
"""

import math
from collections.abc import Iterator
from functools import cache

import torch
from torch import Tensor
from torch.nn.functional import pad

from sonic.codec.scheme import Scheme
from sonic.codec.tiling import Bins, Tiling
from sonic.codec.transforms import Transform, edge_matrix
from sonic.kernels.cuda import prepare_aside
from sonic.kernels.kernel import accumulator, exactly

_BAND_ELEMENTS = {"cpu": 1 << 18}
_ACCELERATOR_BAND_ELEMENTS = 1 << 26


def encode(scheme: Scheme, tiling: Tiling, tensor: Tensor) -> tuple[Bins, Tensor | None]:
    """The bins, and with a mask, the norm of what it drops from each block."""
    values, working = tensor.reshape(tiling.shape), _working_dtype(tensor.dtype, tensor.device)
    shape, dtype = (tiling.blocks, scheme.width), scheme.index_dtype
    if len(tiling.shape) == 1:
        indices = tensor.new_empty(shape, dtype=dtype)
    else:
        indices = tensor.new_empty(shape[::-1], dtype=dtype).T
    scales = tensor.new_empty(tiling.blocks, dtype=accumulator(tensor.dtype))
    dropped = None if scheme.kept is None else torch.empty_like(scales)
    with exactly(tensor.device):
        for rows, blocks, band in tiling.bands(_band_elements(tensor)):
            found = coefficients(scheme.transform, band, values[rows].to(working))
            if dropped is not None:
                kept, others = _places(scheme, tensor.device)
                found, dropped[blocks] = found[kept], norm(found[others], dim=0)
            _bin(scheme, found, Bins(indices[blocks], scales[blocks]))
    return Bins(indices, scales), dropped


def decode(scheme: Scheme, tiling: Tiling, bins: Bins, dtype: torch.dtype, limit: float) -> Tensor:
    """The values, of the tiling's shape, held within ±`limit`."""
    values = bins.scales.new_empty(tiling.shape, dtype=dtype)
    working = _working_dtype(dtype, values.device)
    with exactly(values.device):
        for rows, blocks, band in tiling.bands(_band_elements(values)):
            found = bins.indices[blocks].T.to(working)
            if scheme.kept is not None:
                kept = _places(scheme, values.device)[0]
                found = found.new_zeros(scheme.size, band.blocks).index_copy_(0, kept, found)
            # Scaled last, since sums of indices cannot overflow.
            found = _inverse(scheme.transform, band, found)
            found.mul_(bins.scales[blocks].to(working) / scheme.radius).clamp_(-limit, limit)
            _place(band, found, values[rows])
    return values


def add(scheme: Scheme, first: Bins, others: Bins, constant: float) -> Bins:
    """The sum of `first`, a constant, and any number of `others` stacked on a leading axis."""
    total = Bins(torch.empty_like(first.indices), torch.empty_like(first.scales))
    leading, weight = scheme.constant
    for blocks in _runs(first):
        found = first.indices[blocks].T * (first.scales[blocks] / scheme.radius)
        for indices, scales in zip(*others, strict=True):
            found += indices[blocks].T * (scales[blocks] / scheme.radius)
        if constant:
            found[:leading] += constant * weight
        _bin(scheme, found, Bins(total.indices[blocks], total.scales[blocks]))
    return total


def moments(scheme: Scheme, a: Bins, b: Bins) -> Tensor:
    """Sums of scaled indices in float64: of the leading ones of `a` and `b`, and of ab, aa, bb."""
    total, leading = a.scales.new_zeros(5, dtype=torch.float64), scheme.constant[0]
    for blocks in _runs(a):
        p = a.indices[blocks].T.double().mul_(a.scales[blocks])
        q = p if b is a else b.indices[blocks].T.double().mul_(b.scales[blocks])
        total += sums_of(p, q, leading)
    return total


def sums_of(p: Tensor, q: Tensor, leading: int | None = None) -> Tensor:
    pp = (p * p).sum()
    pq, qq = (pp, pp) if q is p else ((p * q).sum(), (q * q).sum())
    return torch.stack([p[:leading].sum(), q[:leading].sum(), pq, pp, qq])


def norm(values: Tensor, dim: int = 0) -> Tensor:
    """The L2 norm, even of values whose squares would overflow or underflow."""
    if not values.shape[dim]:
        return values.sum(dim)
    unit = values.abs().amax(dim, keepdim=True).clamp_(min=torch.finfo(values.dtype).tiny)
    return (values / unit).square_().sum(dim).sqrt_() * unit.squeeze(dim)


def coefficients(transform: Transform, tiling: Tiling, values: Tensor) -> Tensor:
    """[coefficient, block]. It may share the memory of `values`."""
    if tiling.is_ragged:
        gaps = [-n % edge for n, edge in zip(tiling.shape, tiling.block, strict=True)]
        values = pad(values, [side for gap in reversed(gaps) for side in (0, gap)])
    *outer, last = tiling.block
    found = values.reshape(-1, last).T
    if transform is not Transform.NONE:
        matrix = edge_matrix(transform, last, found.dtype, found.device)
        found = matrix @ found if outer else (found.T @ matrix.T).T
        before = last
        for count, edge in zip(tiling.grid, outer, strict=False):
            found = _along(transform, found.reshape(before * count, edge, -1), inverse=False)
            before *= count * edge
    # The last edge now comes first, and each other one still follows its axis of the grid.
    lengths = [n for pair in zip(tiling.grid, outer, strict=False) for n in pair]
    found, axes = found.reshape(last, *lengths, tiling.grid[-1]), 2 * len(tiling.block)
    return found.permute(*range(2, axes, 2), 0, *range(1, axes, 2)).reshape(-1, tiling.blocks)


def _inverse(transform: Transform, tiling: Tiling, found: Tensor) -> Tensor:
    """From [coefficient, block] to [element, block]."""
    if transform is Transform.NONE:
        return found
    if len(tiling.block) == 1:
        return (found.T @ edge_matrix(transform, len(found), found.dtype, found.device)).T
    before = 1
    for edge in tiling.block:
        found, before = _along(transform, found.reshape(before, edge, -1), True), before * edge
    return found.reshape(before, tiling.blocks)


def _along(transform: Transform, stack: Tensor, inverse: bool) -> Tensor:
    """Transforms the middle of three axes."""
    if stack.shape[1] == 1:
        return stack
    matrix = edge_matrix(transform, stack.shape[1], stack.dtype, stack.device)
    return torch.bmm((matrix.T if inverse else matrix).expand(len(stack), -1, -1), stack)


def _place(tiling: Tiling, elements: Tensor, values: Tensor) -> None:
    """Writes [element, block] to `values`, without the padding."""
    axes = len(tiling.block)
    order = [axis for i in range(axes) for axis in (axes + i, i)]
    blocked = elements.reshape(*tiling.block, *tiling.grid).permute(order)
    if tiling.is_ragged:
        padded = blocked.reshape([n * e for n, e in zip(tiling.grid, tiling.block, strict=True)])
        values.copy_(padded[tuple(map(slice, tiling.shape))])
    else:
        values.view(blocked.shape).copy_(blocked)


def _bin(scheme: Scheme, found: Tensor, into: Bins) -> None:
    work, least = found.abs(), scheme.least_scale(into.scales.dtype)
    into.scales.copy_(work.amax(0)).clamp_(min=least).nan_to_num_(math.nan, math.nan)
    into.indices.T.copy_(torch.mul(found, scheme.radius / into.scales, out=work).round_())


def _runs(bins: Bins) -> Iterator[slice]:
    blocks, width = bins.indices.shape
    step = max(1, _band_elements(bins.scales) // width)
    return (slice(start, start + step) for start in range(0, blocks, step))


def _band_elements(like: Tensor) -> int:
    return _BAND_ELEMENTS.get(like.device.type, _ACCELERATOR_BAND_ELEMENTS)


def _working_dtype(dtype: torch.dtype, device: torch.device) -> torch.dtype:
    """Where the caller has let torch round fp32 products, only fp64 keeps the error bound."""
    backend = torch.backends.cuda if device.type == "cuda" else torch.backends.mkldnn
    is_rounded = backend.matmul.fp32_precision in ("tf32", "bf16")
    return torch.float64 if is_rounded else accumulator(dtype)


@cache
def _places(scheme: Scheme, device: torch.device) -> tuple[Tensor, Tensor]:
    def places() -> tuple[Tensor, Tensor]:
        return torch.tensor(scheme.kept, device=device), torch.tensor(scheme.dropped, device=device)

    return prepare_aside(device, places)
