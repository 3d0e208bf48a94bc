"""What a collective becomes once it is compressed: its traffic, its work and its error."""

import math
from collections.abc import Iterable, Iterator

from sonic.core.dtypes import DType
from sonic.core.wire import WIRE_FORMATS, CodecWork, WireFormat
from sonic.planner.steps import Op, TensorName

Choice = tuple[Op, TensorName, WireFormat | None]

_VIA = {
    Op.ALL_REDUCE: (Op.ALL_TO_ALL, Op.ALL_GATHER),
    Op.REDUCE: (Op.ALL_TO_ALL, Op.GATHER),
    Op.REDUCE_SCATTER: (Op.ALL_TO_ALL,),
}
_ROUNDING = {DType.FP16: 2.1e-4, DType.BF16: 1.7e-3, DType.FP32: 2.5e-8, DType.FP64: 4.7e-17}
"""The relative L2 error of rounding Gaussian values to each type."""
_AMPLIFICATION = 2.5
"""How many times the expected error `y` may get from `x`, or from partial sums that cancel.

In the layers of two small language models it was up to 1.9.
"""


def carriers(op: Op) -> tuple[Op, ...]:
    """NCCL cannot add bins. So each member is sent one piece of every sum, and adds that itself."""
    return _VIA.get(op, (op,))


def stages(op: Op) -> list[str]:
    first, *others = carriers(op)
    return [first.value, *["add"] * op.sums, *(other.value for other in others)]


def codec_work(op: Op, members: int, elements: float, dtype: DType, nbytes: float) -> CodecWork:
    """For a whole buffer of so many `elements` of `dtype`, which compress to `nbytes`.

    One end codes all of it, and the other its piece. Each copies bins to or from its messages.
    """
    coded, plain_bytes = 1 + (1 / members if op.moves_pieces else 1), elements * dtype.nbytes
    moved_bytes = coded * (plain_bytes + 3 * nbytes)
    moved_bytes += op.moves_pieces * 2 * plain_bytes + op.sums * 3 * nbytes
    return CodecWork(coded * elements, op.sums * elements, moved_bytes, 10 if op.sums else 6)


def expected_error(choices: Iterable[Choice], dtype: DType) -> float:
    """Of `y`, for Gaussian values. The errors of different binnings are independent."""
    errors = (format.expected_error for format, _ in _binnings(choices))
    return math.hypot(_ROUNDING[dtype], *errors)


def is_within(choices: Iterable[Choice], dtype: DType, tolerance: float) -> bool:
    """Leaves room for outliers in every block, and for the error of an exact plan."""
    errors = [
        max(format.allowed_error, 0 if is_y else _AMPLIFICATION * format.expected_error)
        for format, is_y in _binnings(choices)
    ]
    return not errors or math.hypot(dtype.tolerance, *errors) <= tolerance


def formats_for(op: Op, tensor: TensorName, dtype: DType, tolerance: float) -> list[WireFormat]:
    """Those that shrink this collective and are within the tolerance alone, the smallest first.

    An outlier in `x` coarsens its neighbours, which the weight may care more about. So `x` always
    gets the transform, which spreads the outlier thin.
    """
    sent = dtype.accumulator if op.sums else dtype
    return [
        format
        for format in WIRE_FORMATS
        if format.ratio(sent) > 1 and is_within([(op, tensor, format)], dtype, tolerance)
        if tensor == "y" or format.transform == "dct"
    ]


def _binnings(choices: Iterable[Choice]) -> Iterator[tuple[WireFormat, bool]]:
    """Each with whether it is of `y` itself. A sum is binned as its terms, then as its total."""
    for op, tensor, format in choices:
        if format and op.sums:
            yield format, False
        if format:
            yield format, tensor == "y"
