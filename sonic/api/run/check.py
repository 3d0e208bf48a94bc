"""Compares results with float64, allowing for what their dtypes cannot avoid losing."""

import math
from collections.abc import Iterable, Iterator
from decimal import Decimal
from typing import NamedTuple

import torch
from torch import Tensor

from sonic.core.dtypes import DType
from sonic.io.matrix_file import MatrixFile
from sonic.kernels.gemm.interface import accumulator
from sonic.kernels.gemm.rounding import LARGEST, round_tokens
from sonic.kernels.mosaic.quantized import QuantizedTensor
from sonic.planner.ir.layout import Layout

Matrix = Tensor | MatrixFile | QuantizedTensor

SLAB_ELEMENTS = 1 << 24
"""The most float64 elements of a weight or of a result that are held at once."""
_FEWEST_ROWS = 32
_AGAINST_OVERFLOW = 2.0**-64
"""The scale at which float64 sums are taken again if they overflow."""


class SquaredNorms(NamedTuple):
    """The squared norms of a piece of a result and of its error. Decimals cannot overflow."""

    error: Decimal
    exact: Decimal


def rows_to_check(batch: int) -> int:
    """Returns how many random rows of `x` a check takes, in calls of `batch` rows each.

    With only a few, all the sums of a weight of low rank may cancel, and make rounding look large.
    """
    return batch * math.ceil(_FEWEST_ROWS / batch)


def random_x(shape: tuple[int, int], *, seed: int) -> Tensor:
    """Draws an input on the host, so that every rank has the same."""
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), device="cpu")


def rounded_already(x: Tensor, layout: Layout) -> Tensor:
    """Changes a random `x` into one that no shard's rounding changes, if the layout has any.

    One reference then serves whichever shards and kernels round it.
    """
    rounding = next(filter(None, (shard.rounding for shard in layout.shards)), None)
    if rounding is None:
        return x
    values, _ = round_tokens(x, rounding.type)
    # Each shard finds the largest value in its own columns, and so gets a power of two as a scale.
    largest = LARGEST[rounding.type]
    values[:, [shard.cols.start for shard in layout.shards if shard.cols.length]] = largest
    return values / math.exp2(math.floor(math.log2(largest / 2)))


def relative_error(y: Tensor, x: Tensor, weight: Matrix, bias: Tensor | None) -> float:
    """Returns the L2 distance of `y` from the float64 product, relative to that product's norm.

    What the dtypes cannot avoid losing to underflow or overflow is not counted.
    """
    return relative_to_exact(product_norms(y, x, weight, bias))


def product_norms(
    y: Tensor, x: Tensor, weight: Matrix, bias: Tensor | None
) -> Iterator[SquaredNorms]:
    """Compares `y` with the float64 product, a slab of the weight's rows at a time."""
    wide = x.double()
    length = weight.shape[0]
    offsets = wide.new_zeros(length) if bias is None else bias.to(y.device).double()
    sparse = weight if isinstance(weight, Tensor) and weight.is_sparse else None
    height = max(1, SLAB_ELEMENTS // max(x.shape)) if sparse is None else length
    for top in range(0, length, height):
        rows = slice(top, top + height)
        part = (weight[rows, :] if sparse is None else sparse).to(y.device)
        slab = (part.dequantize() if isinstance(part, QuantizedTensor) else part).double()
        got = y[:, rows]
        exact = (slab @ wide.T).T + offsets[rows]
        if not (got.isfinite().all() and exact.isfinite().all()):
            # The reference's own sums may overflow on the way to a result that float64 holds.
            shrunk = (slab @ (wide.T * _AGAINST_OVERFLOW)).T + offsets[rows] * _AGAINST_OVERFLOW
            exact = exact.where(exact.isfinite(), shrunk / _AGAINST_OVERFLOW)
            magnitudes = (slab.abs() @ wide.abs().T).T + offsets[rows].abs()
            counts = ~_is_fair_overflow(got, exact, magnitudes)
            got, exact = got[counts], exact[counts]
        yield squared_norms(got, exact, terms=x.shape[1] + 1)


def _is_fair_overflow(got: Tensor, exact: Tensor, magnitudes: Tensor) -> Tensor:
    """Marks the outputs that are rightly not finite, from the summed `magnitudes` of their terms.

    Either the sum rounds to that infinity, or its terms can overflow the accumulator in some order.
    """
    least_infinite = torch.finfo(got.dtype).max * (1 - DType.parse(got.dtype).tolerance)
    rounds_to_it = got.isinf() & (got.sign() * exact >= least_infinite)
    cannot_overflow = magnitudes < torch.finfo(accumulator(got.dtype)).max
    return rounds_to_it | ~(got.isfinite() | cannot_overflow)


def squared_norms(got: Tensor, exact: Tensor, *, terms: int) -> SquaredNorms:
    """Compares two results, allowing each of the `terms` of an output, and it, to underflow."""
    underflow = terms * _least_positive(accumulator(got.dtype)) + _least_positive(got.dtype) / 2
    excess = (got - exact).abs_().sub_(underflow).clamp_(min=0)
    return SquaredNorms(_squared_norm(excess), _squared_norm(exact))


def _least_positive(dtype: torch.dtype) -> float:
    return torch.finfo(dtype).smallest_normal * torch.finfo(dtype).eps


def _squared_norm(values: Tensor) -> Decimal:
    peak = values.abs().max().item() if values.numel() else 0.0
    if not math.isfinite(peak):
        return Decimal(math.inf)
    # A GPU divides by a number through its reciprocal, which must not overflow.
    peak = max(peak, torch.finfo(values.dtype).smallest_normal)
    return (Decimal(peak) * Decimal((values / peak).norm().item())) ** 2


def relative_to_exact(norms: Iterable[SquaredNorms]) -> float:
    """Returns the relative error of a result from the norms of its pieces."""
    error = exact = Decimal(0)
    for one in norms:
        error += one.error
        exact += one.exact
    if not error:
        return 0.0
    return float((error / exact).sqrt()) if exact and error.is_finite() else math.inf
