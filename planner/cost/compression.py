"""What a collective becomes once it is compressed: its traffic, its work and its error."""

import math
from collections.abc import Iterable

from sonic.core.collective_compression import COMPRESSION_FORMATS, CodecWork, CompressionFormat
from sonic.core.dtypes import DType
from sonic.planner.ir.steps import Op
from sonic.planner.ir.usage import TensorName

CompressionChoice = tuple[Op, TensorName, CompressionFormat | None]
"""A collective, the tensor that it sends, and the format that it is compressed to, if any."""

_VIA = {
    Op.ALL_REDUCE: (Op.ALL_TO_ALL, Op.ALL_GATHER),
    Op.REDUCE: (Op.ALL_TO_ALL, Op.GATHER),
    Op.REDUCE_SCATTER: (Op.ALL_TO_ALL,),
}
"""The collectives that carry each sum, as a plan file lists them. Only an all-reduce is planned."""
_ROUNDING = {DType.FP16: 2.1e-4, DType.BF16: 1.7e-3, DType.FP32: 2.5e-8, DType.FP64: 4.7e-17}
"""The relative L2 error of rounding Gaussian values to each type."""
_CODEC_ROUNDINGS = 16
"""A bound on the roundings that a value goes through in being encoded and decoded."""


def can_compress(op: Op, tensor: TensorName) -> bool:
    """Tells whether a collective sends finished values of `y`, as an all-reduce does in the end.

    An error in `x` or in a partial sum can be any multiple of `y`, unknown to its sender.
    """
    return tensor == "y" and op in (Op.GATHER, Op.ALL_GATHER, Op.ALL_REDUCE)


def stages(op: Op) -> list[str]:
    """Names what a compressed collective does in turn. In a sum, each member adds one piece."""
    first, *others = _VIA.get(op, (op,))
    return [first.value, *["add"] * op.sums, *(other.value for other in others)]


def codec_work(op: Op, members: int, elements: float, dtype: DType, nbytes: float) -> CodecWork:
    """Returns a member's work for a buffer of so many `elements`, which compress to `nbytes`.

    A member encodes its own piece and decodes every piece. Then a gather joins the pieces, where
    a sum has first added up its own.
    """
    plain_bytes = elements * dtype.nbytes
    encoding_bytes = (elements * dtype.accumulator.nbytes + nbytes) / members
    decoding_bytes = nbytes + plain_bytes
    other_bytes = plain_bytes * (1 + 1 / members if op.sums else 2)
    moved_bytes = encoding_bytes + decoding_bytes + other_bytes
    return CodecWork(elements * (1 + 1 / members), moved_bytes, 8 if op.sums else 6)


def expected_error(formats: Iterable[CompressionFormat | None], dtype: DType) -> float:
    """Returns the error of `y` for Gaussian values. The errors of its steps are independent."""
    errors = (format.expected_error for format in formats if format)
    return math.hypot(_ROUNDING[dtype], *errors)


def is_within(choices: Iterable[CompressionChoice], dtype: DType, tolerance: float) -> bool:
    """Tells whether the relative L2 error of `y` is within the tolerance for every input.

    The first compressed step reads sums that are not yet rounded to `dtype`, and each rounds what
    it decodes. Errors may line up, so they are not added in quadrature.
    """
    compressed = [(op, tensor, format) for op, tensor, format in choices if format]
    if not all(can_compress(op, tensor) for op, tensor, _ in compressed):
        return False
    growth = 1 + dtype.accumulator.tolerance
    for _, _, format in compressed:
        growth *= 1 + format.worst_error + _CODEC_ROUNDINGS * dtype.accumulator.roundoff
        growth *= 1 + dtype.roundoff
    return not compressed or growth - 1 <= tolerance


def formats_for(
    op: Op, tensor: TensorName, dtype: DType, tolerance: float
) -> list[CompressionFormat]:
    """Returns the formats that shrink this collective and are within the tolerance, best first."""
    sent = op.travels_as(dtype)
    return [
        format
        for format in COMPRESSION_FORMATS
        if format.ratio(sent) > 1 and is_within([(op, tensor, format)], dtype, tolerance)
    ]
