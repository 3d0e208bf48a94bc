"""A layer's weight as a linear operator, for tensors, for numpy and for scipy's solvers."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, TypeVar

import numpy as np
import torch
from torch import Tensor

from sonic.core.errors import SonicError
from sonic.distributed.parts import Parts
from sonic.nn.arrays import Array, OperatorDType, as_tensor, promoted_product
from sonic.nn.dtensors import is_dtensor
from sonic.nn.op import FORWARD, TRANSPOSED, WITHOUT_BIAS, Mode

if TYPE_CHECKING:
    from sonic.nn.layers import Layer

Operand = TypeVar("Operand", Tensor, Array)
_BY_COLUMNS = Mode(False, True, True), Mode(True, False, True)
"""These are the modes of `layer @ X` and of `layer.T @ Y`, for a matrix."""

_SAMPLED = 16
"""Ranks compare so many elements of an array that they should all have."""


class LinearOperator(ABC):
    """Multiplies by a layer's weight or by its transpose. An array gives an array.

    `@` and `matmul` take and give what the plan places in this process. `matvec` and its kin give
    whole results for whole operands, so that a solver need not know of ranks.
    """

    __array_ufunc__ = None
    """With None here, numpy leaves `array @ layer` to the layer."""
    ndim = 2

    @abstractmethod
    def _oriented(self) -> "tuple[Layer, bool]":
        """Gives the layer, and whether this is its transpose."""

    @property
    @abstractmethod
    def T(self) -> "LinearOperator":
        """Gives the transpose, which shares the layer's memory."""

    @property
    def shape(self) -> tuple[int, int]:
        """Gives the rows and the columns of the whole matrix, on every rank."""
        operand, result = self._sides()
        return result.length, operand.length

    @property
    def dtype(self) -> OperatorDType:
        """Gives the weight's type, in a form that both torch and numpy take."""
        return OperatorDType(self._oriented()[0].torch_dtype)

    @property
    def in_indices(self) -> Tensor:
        """Gives the features of `x` that this process passes, in order."""
        return self._sides()[0].indices(self._oriented()[0].device)

    @property
    def out_indices(self) -> Tensor:
        """Gives the features of `y` that this process gets, in order."""
        return self._sides()[1].indices(self._oriented()[0].device)

    def matmul(self, columns: Operand, *, values: Tensor | None = None) -> Operand | None:
        """Returns `weight @ columns` plus any bias, for [in], [in, batch] or [..., in, batch].

        `values`, in the order of the weight's CSR, stand in for its own in this call and in its
        backward pass, and get a gradient.
        """
        layer, transposed = self._oriented()
        return _times(layer, transposed, columns, "matmul", on_left=False, values=values)

    def __matmul__(self, columns: Operand) -> Operand | None:
        return self.matmul(columns)

    def __rmatmul__(self, rows: Operand) -> Operand | None:
        layer, transposed = self._oriented()
        return _times(layer, not transposed, rows, "@", on_left=True)

    def matvec(self, vector: Operand) -> Operand | None:
        """Returns all of `weight @ vector` from all of `vector`, or a rank's part from its part."""
        layer, transposed = self._oriented()
        if layer.has_bias:
            raise SonicError(
                "the layer has a bias, so it is not the linear operator that a solver needs. "
                "Build it without the bias, or use `@`."
            )
        operand, result = layer.sides(transposed)
        if not (operand.is_split or result.is_split):
            y = _times(layer, transposed, vector, "matvec", on_left=False)
            _check_is_shared(layer, vector)
            return y
        layer.check_is_matrix()
        shape = _shape_of("matvec", vector)
        axis = -min(len(shape), 2)
        is_whole = bool(shape) and shape[axis] == operand.length
        if operand.may_be_mistaken(operand.length):
            [is_whole] = operand.agreed([is_whole], layer.device)
        part = self.scatter(vector, dim=axis) if is_whole else vector
        y = _times(layer, transposed, part, "matvec", on_left=False)
        if not is_whole or y is None:
            return y
        _check_is_shared(layer, vector)
        return self.gather(y, dim=axis)

    def rmatvec(self, vector: Operand) -> Operand | None:
        """Returns `weight.T @ vector`, as `matvec` returns `weight @ vector`."""
        return self.T.matvec(vector)

    matmat = matvec
    rmatmat = rmatvec

    def scatter(self, x: Operand, *, dim: int | None = None) -> Operand:
        """Returns this process's part of a whole `x`: its `in_indices`. Nothing is sent.

        The features lie along `dim`: by default the last, the last but one or the first dimension,
        whichever first has as many.
        """
        parts = self._sides()[0]
        fitting = _fitting("scatter", x, dim, parts.length, "the weight's columns")
        return _along(fitting[0], parts.taken, x, torch.device("cpu"))

    def gather(self, y: Operand, *, dim: int | None = None) -> Operand:
        """Returns all of `y` from this process's part of it. Among ranks, all must call it.

        The features lie along `dim`, which by default is found as for `scatter`.
        """
        parts = self._sides()[1]
        if not parts.is_sharded:
            return y
        device = self._oriented()[0].device
        axis, *_ = fitting = _fitting("gather", y, dim, parts.width, "out_indices")
        others = [size for number, size in enumerate(y.shape) if number != axis]
        if dim is None and any(map(parts.may_be_mistaken, others)):
            # Some rank has as many features as another dimension is long, and cannot tell alone.
            axes = _axes(y.ndim)
            axis = axes[parts.agreed([one in fitting for one in axes], device).index(True)]
        return _along(axis, parts.gathered, y, device)

    def _sides(self) -> tuple[Parts, Parts]:
        layer, transposed = self._oriented()
        return layer.sides(transposed)


class Transposed(LinearOperator):
    """Multiplies by the transpose of a layer's weight, with no bias."""

    def __init__(self, layer: "Layer") -> None:
        self._layer = layer

    @property
    def T(self) -> "Layer":
        return self._layer

    @property
    def device(self) -> torch.device:
        return self._layer.device

    def __repr__(self) -> str:
        return f"{self._layer!r}.T"

    def _oriented(self) -> "tuple[Layer, bool]":
        return self._layer, True


def _times(
    layer: "Layer",
    transposed: bool,
    operand: Operand,
    taker: str,
    *,
    on_left: bool,
    values: Tensor | None = None,
) -> Operand | None:
    """Applies the weight or its transpose to an operand's columns, or `on_left` to its rows."""
    layer.check_is_matrix()
    parts = layer.sides(transposed)[0]
    is_tensor = type(operand) is Tensor
    is_whole = not is_tensor and is_dtensor(operand)
    width = parts.length if is_whole else parts.width
    shape = operand.shape if is_tensor else _shape_of(taker, operand)
    along_rows = on_left or len(shape) == 1
    if not shape or shape[-1 if along_rows else -2] != width:
        wanted = f"(batch, {width})" if on_left else f"({width}, batch)"
        part = ": this rank's part, as scatter gives it" if parts.is_split else ""
        raise SonicError(
            f"{taker} was given shape {tuple(shape)}, and the weight has {width} "
            f"{'rows' if transposed else 'columns'} here. "
            f"Give an operand of shape {wanted} or ({width},){part}."
        )
    mode = TRANSPOSED if transposed else FORWARD
    if on_left and not transposed and layer.has_bias:
        # This is `x @ layer.T`, and the transpose has no bias.
        mode = WITHOUT_BIAS
    if isinstance(operand, np.ndarray):
        if values is not None:
            raise SonicError(
                "matmul was given values and a numpy array. Give a tensor, or use update_values."
            )
        multiply = partial(_times_promoted, layer, mode, along_rows)
        return promoted_product(multiply, operand, layer.torch_dtype, layer.device)
    has_hooks = layer._forward_hooks or layer._forward_pre_hooks
    is_hooked = has_hooks and mode is FORWARD and values is None
    if len(shape) == 2 and not (along_rows or is_hooked or is_whole):
        # torch 2.11 cannot compile an index that is a bool.
        return layer.times(operand, _BY_COLUMNS[int(transposed)], values)
    rows = operand if along_rows else operand.mT
    y = layer(rows) if is_hooked else layer.times(rows, mode, values)
    # Autograd refuses to change a view in place if it was made in another grad mode.
    return y if along_rows or y is None else y.mT.clone(memory_format=torch.contiguous_format)


def _times_promoted(
    layer: "Layer", mode: Mode, along_rows: bool, x: Tensor, is_real_part: bool
) -> Tensor | None:
    """Multiplies the real or the imaginary part of an array. Only the real part gets a bias."""
    multiply = partial(
        layer.multiply, transposed=mode.transposed, with_bias=mode.with_bias and is_real_part
    )
    if along_rows or x.ndim == 2:
        return multiply(x, by_columns=not along_rows)
    y = multiply(x.mT)
    return None if y is None else y.mT


def _check_is_shared(layer: "Layer", operand: object) -> None:
    """Raises on all ranks if a sample of a whole array differs among them.

    Some of scipy's solvers draw their first vector, and would go on with a mixture of all ranks'.
    """
    if not (layer.joins_all_ranks and isinstance(operand, np.ndarray) and operand.size):
        return
    places = np.linspace(0, operand.size - 1, _SAMPLED).astype(np.int64)
    array = np.asarray(operand)
    sample = np.append(array.flat[places].real, np.abs(array).max()).astype(np.float64)
    each = np.array(layer.sides(False)[0].on_every_rank(as_tensor(sample, layer.device)))
    # Hosts of different kinds round a solver's own sums differently.
    if np.isfinite(each).all() and np.ptp(each, axis=1).max() > 0.01 * each[-1].max():
        raise SonicError(
            "the ranks gave matvec different arrays, and it needs the same one from all. Give "
            "every rank the same right-hand side, and the same v0 for eigsh or svds."
        )


def _shape_of(taker: str, operand: object) -> tuple[int, ...]:
    if not isinstance(operand, Tensor | np.ndarray):
        raise SonicError(
            f"{taker} was given a {type(operand).__name__}. Give a dense tensor or a numpy array."
        )
    return tuple(operand.shape)


def _axes(ndim: int) -> list[int]:
    """Lists the dimensions along which features may lie, the likeliest first."""
    return [ndim - 1, ndim - 2, 0][:ndim]


def _fitting(taker: str, operand: object, dim: int | None, width: int, features: str) -> list[int]:
    """Lists the dimensions of an operand that may hold its `width` features."""
    if is_dtensor(operand):
        raise SonicError(f"{taker} was given a DTensor, which has its own means. Use redistribute.")
    shape = _shape_of(taker, operand)
    axes = _axes(len(shape))
    if dim is not None:
        axes = [axis for axis in range(len(shape)) if dim in (axis, axis - len(shape))]
    fitting = [axis for axis in axes if shape[axis] == width]
    if not fitting:
        where = "last dimension, or first," if dim is None else f"dimension {dim!r}"
        raise SonicError(
            f"{taker} was given shape {shape}. Give a tensor whose {where} is {width}: {features}."
        )
    return fitting


def _along(
    axis: int, move: Callable[[Tensor], Tensor], operand: Operand, device: torch.device
) -> Operand:
    """Applies a function of the last dimension to another. An array goes by way of `device`."""
    if isinstance(operand, np.ndarray):
        return _along(axis, move, as_tensor(operand, device), device).numpy(force=True)
    if axis == operand.ndim - 1:
        return move(operand)
    moved = move(operand.movedim(axis, -1)).movedim(-1, axis)
    return moved.clone(memory_format=torch.contiguous_format)
