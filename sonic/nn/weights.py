"""The forms in which a caller may hand over a weight, and whether one suits a plan."""

import os
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from sonic.core.census import AnalyticCensus, Ints, TileCensus
from sonic.core.dtypes import DType, NarrowType
from sonic.core.errors import SonicError, warn
from sonic.core.narrow import precision_of
from sonic.core.sparsity import Structured, Unstructured
from sonic.core.tiles import tiles_along
from sonic.io.matrix_file import MatrixFile
from sonic.kernels.mosaic.census import as_weight, take_census
from sonic.kernels.mosaic.entries import Entries, as_matrix, entries_of
from sonic.kernels.mosaic.mosaic import (
    Mosaic,
    Weight,
    inspect,
    marks_zeros,
    quantization_of,
    unpack,
)
from sonic.kernels.mosaic.quantized import QuantizedTensor
from sonic.kernels.mosaic.reordering import find_reordering
from sonic.kernels.mosaic.stacked import Stacked, as_stack
from sonic.nn.dtensors import is_dtensor
from sonic.nn.partial_weights import (
    LocalBlock,
    PartialWeight,
    census_by_bands,
    entries_by_bands,
)
from sonic.nn.shard import check_bias
from sonic.planner.ir.base_plan import check_plan
from sonic.planner.ir.plan import Plan
from sonic.planner.ir.steps import Span
from sonic.planner.ir.workload import Workload, can_be_listed, may_skip_features

if TYPE_CHECKING:
    from scipy.sparse import sparray, spmatrix

WeightLike: TypeAlias = """(
    Tensor | NDArray[Any] | Mosaic | QuantizedTensor | MatrixFile | Stacked
    | sparray[Any, Any] | spmatrix[Any]
)"""
WeightForm = Tensor | Mosaic | Entries | QuantizedTensor | PartialWeight
_Expert = Tensor | Mosaic | QuantizedTensor | MatrixFile


def as_source(weight: object) -> WeightForm:
    """Checks a caller's weight of two dimensions, and returns it in a form that layers read."""
    if isinstance(weight, str | os.PathLike):
        raise SonicError(
            f"the weight is the path {weight}. Use sonic.open_matrix or sonic.load_matrix on it."
        )
    if is_dtensor(weight):
        return LocalBlock.of(weight)
    if isinstance(weight, Mosaic | QuantizedTensor | MatrixFile):
        return weight
    return as_matrix(weight, stays=True)


def as_experts(weight: object) -> Stacked | None:
    """Returns a stack of experts with each matrix checked, or None for any other weight."""
    if is_dtensor(weight) and weight.ndim == 3:
        raise SonicError("the experts are a DTensor. Pass weights.full_tensor(), or open a file.")
    stack = as_stack(weight)
    return stack and stack.mapped(_as_expert)


def _as_expert(matrix: object) -> _Expert:
    return (
        matrix if isinstance(matrix, Mosaic | QuantizedTensor | MatrixFile) else as_weight(matrix)
    )


def rows_of(matrix: _Expert, rows: Span) -> Weight:
    """Returns some rows of an expert, and reads no others from a file."""
    if rows.length == matrix.shape[0] and not isinstance(matrix, MatrixFile):
        return matrix
    return unpacked_expert(matrix)[rows.slice, :]


def unpacked_expert(matrix: _Expert) -> Tensor | QuantizedTensor | MatrixFile:
    """Returns a form of an expert that rows can be cut from."""
    if not isinstance(matrix, Mosaic):
        return matrix
    whole = unpack(matrix, matrix.orders)
    return whole.to_sparse().to_dense() if isinstance(whole, Entries) else whole


def nonzeros_of(weight: WeightForm) -> Entries:
    """Lists a weight's entries, stored zeros included, in the caller's numbering."""
    if isinstance(weight, PartialWeight):
        return entries_by_bands(weight)
    entries = entries_of(weight, marks_zeros(weight))
    if isinstance(weight, Mosaic) and weight.orders is not None:
        return entries.reordered(weight.orders.inverse())
    return entries


def unsorted_keys(weight: Any) -> Ints | None:
    """Returns the row-major index of each entry of a CSR matrix, if they do not ascend.

    One with repeated entries has no order that values could be given in.
    """
    if getattr(weight, "format", None) == "bsr" and not weight.has_sorted_indices:
        # scipy's other formats give a sorted CSR.
        weight = weight.tocsr()
    if isinstance(weight, Tensor) and weight.layout is torch.sparse_csr:
        starts, cols = weight.crow_indices(), weight.col_indices()
        descents = (cols[1:] < cols[:-1]).nonzero()[:, 0] + 1
        if torch.isin(descents, starts).all():
            return None
        arrays = starts.numpy(force=True), cols.numpy(force=True)
    elif getattr(weight, "format", None) == "csr" and not weight.has_sorted_indices:
        arrays = weight.indptr, weight.indices[: weight.nnz]
    else:
        return None
    rows = np.repeat(np.arange(weight.shape[0]), np.diff(arrays[0]))
    keys: Ints = rows * weight.shape[1] + arrays[1]
    return keys if np.diff(np.sort(keys)).all() else None


def workload_of(weight: object, *, with_pattern: bool, is_labelled: bool = False) -> Workload:
    """Describes a weight for the planner. With `is_labelled`, even a dense one gets a pattern."""
    if experts := as_experts(weight):
        return _workload_of_experts(experts)
    source = as_source(weight)
    if isinstance(source, LocalBlock) and source.values.shape != source.shape:
        raise SonicError(
            "the weight is a DTensor, and no rank has all its values. Plan for its shape with "
            "Workload.matmul, or for weight.full_tensor()."
        )
    census, reordered = _censuses(source)
    if quantization := quantization_of(source):
        return Workload(census, DType.parse(source.dtype), narrow=quantization.narrow)
    is_wanted = is_labelled or (with_pattern and may_skip_features(census))
    pattern = nonzeros_of(source).pattern if is_wanted and can_be_listed(census) else None
    return Workload(census, DType.parse(source.dtype), pattern=pattern, reordered=reordered)


def _workload_of_experts(experts: Stacked) -> Workload:
    """Describes each expert as their mean: by the share of all tiles that are not dense."""
    count, rows, cols = experts.shape
    quantization = experts.quantization
    narrow = quantization.narrow if quantization else None
    dtype = DType.parse(experts.dtype)
    dense_tiles = sum(int((~_census_of(matrix).fits_two_four).sum()) for matrix in experts)
    share = 1 - dense_tiles / max(count * tiles_along(rows) * tiles_along(cols), 1)
    sparsity = Structured(2, 4, round(share, 6)) if share else Unstructured(0.0)
    census = AnalyticCensus((rows, cols), sparsity, dtype, is_expanded=True)
    return Workload(census, dtype, narrow=narrow).stacked(count)


def _census_of(matrix: _Expert) -> TileCensus:
    if isinstance(matrix, Mosaic) and matrix.orders is not None:
        return nonzeros_of(matrix).census
    whole = matrix[:, :] if isinstance(matrix, MatrixFile) else matrix
    return take_census(whole) if isinstance(whole, Tensor) else whole.census


def _censuses(source: WeightForm) -> tuple[TileCensus, TileCensus | None]:
    """Returns the census in the caller's numbering, and that in better orders if any exist."""
    if isinstance(source, PartialWeight):
        return census_by_bands(source), None
    if isinstance(source, QuantizedTensor):
        return source.census, None
    if isinstance(source, Mosaic):
        if source.orders is None:
            return source.census, None
        return nonzeros_of(source).census, source.census
    census = inspect(source).census
    found = find_reordering(source, census)
    return census, None if found is None else found.census


def unpacked(weight: WeightForm) -> Tensor | Entries | QuantizedTensor | PartialWeight:
    """Returns a form that blocks can be cut from, on the host, as a GPU may be too small."""
    if isinstance(weight, Entries):
        return weight.on_host()
    return unpack(weight, weight.orders) if isinstance(weight, Mosaic) else weight


def check_operands(plan: object, weight: object, bias: object) -> WeightForm | Stacked | None:
    """Refuses a weight or a bias that the plan was not made for, and returns any weight."""
    check_plan(plan)
    if not isinstance(plan, Plan):
        raise SonicError("the plan is for a whole model. Use sonic.optimize on that model.")
    if not plan.layout.operator.has_weight:
        if weight is not None or bias is not None:
            raise SonicError(
                f"the plan is for {plan.op}, which has no weight and no bias. Leave them out, and "
                "pass the operands to the layer."
            )
        return None
    if weight is None:
        raise SonicError(f"the plan is for a matmul. Give its weight, of shape {plan.shape}.")
    source = as_experts(weight) or as_source(weight)
    shape = tuple(source.shape)
    dtype = DType.parse(source.dtype)
    if shape != plan.shape or dtype is not plan.dtype:
        raise SonicError(
            f"the plan was made for a weight of shape {plan.shape} in {plan.dtype}, and this one "
            f"has shape {shape} in {dtype}. Plan for this weight."
        )
    _check_precision(plan, source[0] if isinstance(source, Stacked) else source)
    if bias is not None and not (isinstance(bias, Tensor) and bias.is_floating_point()):
        found = bias.dtype if isinstance(bias, Tensor) else f"a {type(bias).__name__}"
        raise SonicError(f"the bias is {found}. Give a floating-point tensor, or None.")
    if not isinstance(source, Stacked):
        check_bias(bias, shape[0])
    elif bias is not None and bias.shape != shape[:2]:
        raise SonicError(
            f"the bias has shape {tuple(bias.shape)}, and the weights have {shape}. "
            f"Give a bias of shape {shape[:2]}, with a row for each expert."
        )
    if is_dtensor(bias) and not all(one.is_replicate() for one in bias.placements):
        raise SonicError(
            f"the bias is a DTensor with placements {bias.placements}, and every rank needs all "
            "of it. Pass bias.full_tensor()."
        )
    return source


def _check_precision(plan: Plan, weight: WeightForm) -> None:
    """Refuses values of another type than was planned for. Other scales only change the time."""
    planned = plan.narrow and plan.narrow.type
    quantization = quantization_of(weight)
    if planned is NarrowType.FP4:
        raise SonicError(
            "the plan is for fp4 weights, which can be planned for, but no kernel runs them. "
            "Plan for fp8, int8 or int4."
        )
    if planned is not (quantization and quantization.type):
        if quantization is None:
            remedy = f'pass sonic.quantize(weight, "{planned}")'
        else:
            remedy = f"pass one of {planned or plan.dtype}"
        raise SonicError(
            f"the plan was made for a weight of {planned or plan.dtype}, and this one is "
            f"{quantization or 'not quantised'}. Plan for this weight, or {remedy}."
        )
    rounds = any(shard.rounding for shard in plan.shards)
    if rounds and quantization and not precision_of(plan.dtype, quantization.narrow).can_round:
        warn(
            f"The plan rounds x, which a weight of {quantization} does not allow, so x stays in "
            f"{plan.dtype}. Plan for this weight to get its time."
        )
