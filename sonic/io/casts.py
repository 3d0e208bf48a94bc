"""Casts the values that a file holds, and refuses a cast that would overflow."""

import torch
from torch import Tensor

from sonic.core.dtypes import DType
from sonic.core.errors import SonicError, warn
from sonic.kernels.gemm.interface import torch_dtype


def in_dtype(values: Tensor, dtype: torch.dtype, key: str) -> Tensor:
    """Casts a tensor, and refuses a cast that would overflow. `key` names it in the error."""
    if values.dtype is dtype or dtype is not torch.float16:
        return values.to(dtype)
    narrowed = values.to(dtype)
    return cast_checked(values, DType.FP16, key) if narrowed.isinf().any() else narrowed


def cast_checked(matrix: Tensor, dtype: DType | None, where: str) -> Tensor:
    """Casts a matrix to `dtype`, or with None checks that it has a floating-point type already.

    It refuses a cast that overflows, and warns of values that underflow to zero.
    """
    if matrix.is_complex() or matrix.is_quantized:
        raise SonicError(f"{where}: holds {matrix.dtype}. Save real, floating-point values.")
    if dtype is None:
        if matrix.dtype not in map(torch_dtype, DType):
            raise SonicError(
                f"{where}: holds {matrix.dtype}. Ask for a dtype to convert it to: "
                f"{', '.join(DType)}."
            )
        return matrix
    try:
        result = matrix.to(torch_dtype(dtype))
    except NotImplementedError as error:
        raise SonicError(
            f"{where}: holds {matrix.dtype}, which torch cannot convert. Save it as {dtype}."
        ) from error
    before, after = _stored_values(matrix), _stored_values(result)
    overflowed = before[after.isinf()].double()
    overflowed = overflowed[overflowed.isfinite()]
    if overflowed.numel():
        raise SonicError(
            f"{where}: values up to {overflowed.abs().max():.3g} overflow {dtype}, whose largest "
            f"is {torch.finfo(result.dtype).max:.5g}. Use a wider dtype."
        )
    # torch counts neither 8-bit floats nor its wider unsigned types.
    lost = int(before.bool().count_nonzero() - after.count_nonzero())
    if lost:
        warn(f"{where}: {lost:,} of its values are too small for {dtype}, and become zero.")
    return result


def _stored_values(matrix: Tensor) -> Tensor:
    return matrix if matrix.layout is torch.strided else matrix.to_sparse().coalesce().values()
