"""`sonic.Codec`, which compresses tensors, and the `sonic.CompressedTensor` that it returns."""

import math
import operator
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import torch
from numpy.typing import ArrayLike
from torch import Tensor

from sonic.codec import bounds, dispatch
from sonic.codec.bounds import Extent
from sonic.codec.scheme import Bins, Scheme, Tiling, tiling_of
from sonic.codec.search import smallest_scheme
from sonic.codec.statistics import MomentSums, coefficient_norm
from sonic.codec.validation import (
    as_scalar,
    check_means,
    check_range,
    check_tensor,
    clamped_excess,
    not_finite_error,
)
from sonic.core.collective_compression import parse_tolerance
from sonic.core.errors import SonicError


@dataclass(frozen=True, init=False, repr=False)
class Codec:
    """Cuts a tensor into blocks, transforms each, and keeps small integers and a scale for it.

    Args:
        block_shape: powers of two, for the tensor's last axes.
        index_dtype: `torch.int8` or `torch.int16`.
        transform: "dct", "haar" or "none".
        mask: booleans of `block_shape`, true for each coefficient to keep. By default all are.
        compute_mode: "fp32"; or "tf32", which lets a GPU transform with 11 bits of precision.
    """

    _scheme: Scheme

    def __init__(
        self,
        block_shape: Sequence[int] = (8, 8),
        *,
        index_dtype: torch.dtype = torch.int8,
        transform: str | None = "dct",
        mask: Tensor | ArrayLike | None = None,
        compute_mode: str = "fp32",
    ) -> None:
        scheme = Scheme.parse(block_shape, index_dtype, transform, mask, compute_mode)
        object.__setattr__(self, "_scheme", scheme)

    @classmethod
    def _of(cls, scheme: Scheme) -> "Codec":
        """Builds the codec that has these settings."""
        return cls(
            scheme.block_shape,
            index_dtype=scheme.index_dtype,
            transform=scheme.transform,
            mask=scheme.mask(),
            compute_mode=scheme.compute_mode,
        )

    @classmethod
    def for_error(cls, sample: Tensor, tolerance: float) -> "Codec":
        """Returns the codec that stores `sample` in the fewest bytes, within a relative L2 error.

        That error is measured on the sample, and is only an estimate for other tensors.
        """
        values = check_tensor(sample, "the sample")
        allowed = parse_tolerance(tolerance)
        return cls._of(smallest_scheme(values, allowed))

    def __repr__(self) -> str:
        return f"Codec({self._scheme})"

    @property
    def block_shape(self) -> tuple[int, ...]:
        return self._scheme.block_shape

    @property
    def index_dtype(self) -> torch.dtype:
        return self._scheme.index_dtype

    @property
    def transform(self) -> str:
        return self._scheme.transform.value

    @property
    def mask(self) -> Tensor | None:
        """The coefficients that are kept, as booleans of `block_shape`, or None if all are."""
        return self._scheme.mask()

    @property
    def compute_mode(self) -> str:
        return self._scheme.compute_mode.value

    def compress(self, tensor: Tensor) -> "CompressedTensor":
        """Compresses a tensor, and refuses one that has NaN or infinity.

        The check makes the host wait for a GPU, and is skipped while a CUDA graph is captured.
        """
        values = check_tensor(tensor, "the tensor")
        scheme = self._scheme
        if values.ndim < len(scheme.block_shape):
            raise SonicError(
                f"the tensor has shape {tuple(values.shape)}, and blocks of {scheme.block_shape} "
                "need at least as many dimensions. Reshape it, or use a block_shape such as (64,)."
            )
        encoded = dispatch.encode_checked(
            scheme, tiling_of(values.shape, scheme.block_shape), values
        )
        if encoded is None:
            raise not_finite_error(values)
        return CompressedTensor(scheme, values.shape, values.dtype, *encoded)

    def decompress(self, compressed: "CompressedTensor") -> Tensor:
        """Returns a tensor of the shape and dtype that were compressed, by whichever codec."""
        if not isinstance(compressed, CompressedTensor):
            raise SonicError(
                f"decompress was given a {type(compressed).__name__}. "
                "Give what compress or CompressedTensor.load returns."
            )
        return compressed.decompress()


@dataclass(frozen=True, eq=False, repr=False)
class CompressedTensor:
    """An immutable compressed tensor, from `Codec.compress` or `load`. It has no gradient.

    Statistics are float64 tensors of no dimensions. In the methods' descriptions, e is an operand's
    `error_bound`, n is its number of elements, and an error is the most that a result can differ
    from the exact one.
    """

    _scheme: Scheme
    shape: torch.Size
    dtype: torch.dtype
    _bins: Bins
    _inherited_error: float = 0.0
    """The error from before the last binning: that of the operands, or what a mask dropped."""
    _extent: Extent | None = None
    """The largest magnitude and the norm of the scales, once they have been measured."""

    __array_ufunc__ = None  # numpy then leaves `scalar * self` to this class.

    def __repr__(self) -> str:
        return f"CompressedTensor({tuple(self.shape)}, {self.dtype}, {self._scheme})"

    @property
    def codec(self) -> Codec:
        return Codec._of(self._scheme)

    @property
    def device(self) -> torch.device:
        return self._bins.scales.device

    @property
    def nbytes(self) -> int:
        """The bytes of the indices and the scales."""
        return self._bins.indices.nbytes + self._bins.scales.nbytes

    @property
    def ratio(self) -> float:
        """The compression ratio: the bytes of the plain tensor over `nbytes`."""
        return self.shape.numel() * self.dtype.itemsize / self.nbytes if self.nbytes else 1.0

    @cached_property
    def error_bound(self) -> float:
        """The most that `decompress()` is from the exact tensor in L2, and so in any element.

        After arithmetic, the exact tensor is the same arithmetic on the originals.
        """
        norm = float(coefficient_norm(self._scheme, self._bins))
        decoding = bounds.decoding_error(self._scheme, self.dtype, self.shape.numel(), norm)
        return self._coefficient_error(norm) + decoding

    @property
    def relative_error_bound(self) -> float:
        """`error_bound` over the least norm that the exact tensor can have. It may be infinite."""
        least = float(self.l2_norm()) - self.error_bound
        return self.error_bound / least if least > 0 else math.inf

    def decompress(self) -> Tensor:
        """Returns a tensor of the shape and dtype that were compressed."""
        limit = torch.finfo(self.dtype).max
        values = dispatch.decode(self._scheme, self._tiling, self._bins, self.dtype, limit)
        return values if values.shape == self.shape else values.view(self.shape)

    def to(self, device: torch.device | str | int) -> "CompressedTensor":
        """Returns the same compressed tensor on another device."""
        try:
            target = torch.empty(0, device=device).device
        except (TypeError, ValueError, RuntimeError, AssertionError) as error:
            raise SonicError(
                f'cannot move to {device!r}. Give a device that torch has here, such as "cpu".'
            ) from error
        if target.type == "meta":
            raise SonicError('the meta device holds no values. Give another, such as "cpu".')
        bins = Bins(self._bins.indices.to(target).contiguous(), self._bins.scales.to(target))
        return replace(self, _bins=bins)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a safetensors file."""
        from sonic.codec.file import CompressedFile, write

        write(
            CompressedFile(self._scheme, self.shape, self.dtype, self._bins, self._inherited_error),
            path,
        )

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "CompressedTensor":
        """Reads a file that `save` wrote onto the CPU."""
        from sonic.codec.file import read

        return cls(*read(path))

    def __neg__(self) -> "CompressedTensor":
        """Negates the scales, which is exact. The result shares this tensor's indices."""
        return replace(self, _bins=Bins(self._bins.indices, -self._bins.scales))

    def __add__(self, other: "CompressedTensor | Tensor | float") -> "CompressedTensor":
        """Adds and bins again.

        The error is the operands' e, plus half a bin in each coefficient.
        """
        inherited = self._coefficient_error(self._envelope)
        if isinstance(other, CompressedTensor):
            self._check_alike(other, "a sum")
            others = Bins(other._bins.indices[None], other._bins.scales[None])
            constant = 0.0
            inherited = inherited + other._coefficient_error(other._envelope)
        elif (scalar := as_scalar(other, "the term")) is None:
            return NotImplemented
        else:
            check_means(self._scheme, "adding a scalar")
            others = Bins(self._bins.indices[None][:0], self._bins.scales[None][:0])
            constant = scalar
        bins = dispatch.add(self._scheme, self._bins, others, constant)
        return self._result(bins, inherited, "the sum")

    __radd__ = __add__

    def __sub__(self, other: "CompressedTensor | Tensor | float") -> "CompressedTensor":
        """Subtracts, with the error of a sum."""
        term = other if isinstance(other, CompressedTensor) else as_scalar(other, "the term")
        return NotImplemented if term is None else self + -term

    def __rsub__(self, other: Tensor | float) -> "CompressedTensor":
        return (-self).__add__(other)

    def __mul__(self, factor: Tensor | float) -> "CompressedTensor":
        """Multiplies only the scales, so the error is e times the factor."""
        scalar = as_scalar(factor, "the factor")
        if scalar is None:
            return NotImplemented
        return self._scaled(operator.mul, scalar, "the product")

    __rmul__ = __mul__

    def __truediv__(self, divisor: Tensor | float) -> "CompressedTensor":
        """Divides only the scales, so the error is e over the divisor."""
        scalar = as_scalar(divisor, "the divisor")
        if scalar is None:
            return NotImplemented
        if not scalar:
            raise SonicError("the divisor is 0, and the quotient must be finite. Give another.")
        return self._scaled(operator.truediv, scalar, "the quotient")

    def mean(self) -> Tensor:
        """Returns the mean of all elements, with an error of e / √n."""
        return self._checked_moments(self, "mean").mean()

    def variance(self, *, correction: float = 0) -> Tensor:
        """Returns the variance. For a standard deviation of s ± d, the error is d (2s + d)."""
        return self._checked_moments(self, "variance", correction).deviation(correction).square()

    def standard_deviation(self, *, correction: float = 0) -> Tensor:
        """Returns the standard deviation, with an error of e / √(n - `correction`)."""
        return self._checked_moments(self, "standard_deviation", correction).deviation(correction)

    def covariance(self, other: "CompressedTensor", *, correction: float = 0) -> Tensor:
        """Returns the covariance.

        For standard deviations of s ± d and s' ± d', the error is s d' + s' d + d d'.
        """
        return self._checked_moments(other, "covariance", correction).covariance(correction)

    def dot(self, other: "CompressedTensor") -> Tensor:
        """Returns the dot product over all elements.

        For norms of m and m', the error is m e' + m' e + e e'.
        """
        return self._moments(other, "dot").dot()

    def l2_norm(self) -> Tensor:
        """Returns the L2 norm over all elements, with an error of e."""
        return self._moments(self, "l2_norm").norm()

    def cosine_similarity(self, other: "CompressedTensor") -> Tensor:
        """Returns the cosine of the angle between two tensors, or zero if either is all zeros.

        For norms of m and m', the error is 2 (e / m + e' / m').
        """
        return self._moments(other, "cosine_similarity").cosine()

    def structural_similarity(self, other: "CompressedTensor", *, data_range: float = 1) -> Tensor:
        """Returns the structural similarity (SSIM) in its global form, with one window.

        `data_range` is the span that values can have. The error is 2 (e + e') (1 / 0.01 + 1 / 0.03)
        / (√n `data_range`), and far less where means and deviations are large beside those shares
        of the range.
        """
        span = as_scalar(data_range, "data_range")
        if span is None or span <= 0:
            raise SonicError(f"data_range is {data_range!r}. Give a number above zero, as in 255.")
        return self._checked_moments(other, "structural_similarity").similarity(span)

    @property
    def _tiling(self) -> Tiling:
        return tiling_of(self.shape, self._scheme.block_shape)

    @property
    def _envelope(self) -> float:
        """The norm that the coefficients would have if each were as large as its block's scale."""
        if self._extent is None or math.isinf(self._extent.norm):
            object.__setattr__(self, "_extent", Extent.of(self._bins.scales))
        assert self._extent is not None
        return self._extent.norm * math.sqrt(self._scheme.width)

    def _result(self, bins: Bins, inherited: float, name: str) -> Self:
        """Wraps the bins that the operation `name` gave, and refuses them if they overflow."""
        extent = Extent.of(bins.scales)
        # An unknown error stays unknown, even times zero.
        inherited = math.inf if math.isnan(inherited) else inherited
        result = replace(self, _bins=bins, _inherited_error=inherited, _extent=extent)
        excess = clamped_excess(self._scheme, self._tiling, bins, extent.peak, self.dtype)
        if excess.peak == 0:
            return result
        check_range(excess, result.error_bound, self.dtype, name)
        # The exact result may be out of range too, and then clamping moves away from it.
        return replace(result, _inherited_error=inherited + excess.norm)

    def _coefficient_error(self, norm: float) -> float:
        """Returns the error bound of the coefficients, given at least their `norm`."""
        scales = self._bins.scales
        return bounds.coefficient_error(
            self._scheme, scales, self._envelope, self._inherited_error, norm
        )

    def _scaled(self, by: Callable[[Any, float], Any], scalar: float, name: str) -> Self:
        """Returns this tensor multiplied or divided, as `by` says, by a scalar."""
        scales = by(self._bins.scales.double(), scalar).to(self._bins.scales.dtype)
        rounding = bounds.rounding_error(self._scheme, scales, by(self._envelope, abs(scalar)))
        inherited = by(self._inherited_error, abs(scalar)) + rounding
        return self._result(Bins(self._bins.indices, scales), inherited, name)

    def _moments(self, other: "CompressedTensor", name: str) -> MomentSums:
        self._check_alike(other, name)
        return MomentSums.of(self._scheme, self._tiling, self._bins, other._bins)

    def _checked_moments(
        self, other: "CompressedTensor", name: str, correction: float = 0
    ) -> MomentSums:
        """Returns the moments for a statistic that needs means, and refuses an undefined one."""
        check_means(self._scheme, name)
        degrees = as_scalar(correction, "correction")
        if degrees is None or not 0 <= degrees < self.shape.numel():
            raise SonicError(
                f"{name} of {self.shape.numel()} elements with a correction of {correction!r} is "
                "not defined. There must be more elements than the correction, which is 0 or more."
            )
        return self._moments(other, name)

    def _check_alike(self, other: object, name: str) -> None:
        """Refuses an operand whose codec, shape, dtype or device differs from this tensor's."""
        if not isinstance(other, CompressedTensor):
            raise SonicError(f"{name} was given a {type(other).__name__}. Compress it first.")
        sides = {
            "codec": (self._scheme, other._scheme),
            "shape": (tuple(self.shape), tuple(other.shape)),
            "dtype": (self.dtype, other.dtype),
            "device": (self.device, other.device),
        }
        for what, (ours, theirs) in sides.items():
            if ours != theirs:
                if str(ours) == str(theirs):
                    theirs = "the same with another mask"
                raise SonicError(
                    f"{name} was given tensors that differ in their {what}: {ours}; and {theirs}. "
                    f"Give both the same {what}."
                )
