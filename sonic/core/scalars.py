"""Reads one number from whatever a caller gave: a Python number, or one of numpy's or torch's."""

import math
import operator
from numbers import Real
from typing import Any, SupportsIndex

# Every array and tensor has `__index__`, and raises one of these unless it holds one such number.
_NOT_ONE_NUMBER = TypeError, ValueError, RuntimeError


def as_whole(value: Any) -> int | None:
    """Returns the integer that `value` is, or None if it is none. A bool does not count."""
    try:
        return None if isinstance(value, bool) else operator.index(value)
    except _NOT_ONE_NUMBER:
        return None


def as_real(value: Any) -> float:
    """Returns the real number that `value` is, or else NaN, which lies in no range."""
    if isinstance(value, bool) or not isinstance(value, Real | SupportsIndex):
        return math.nan
    try:
        return float(value)
    except (*_NOT_ONE_NUMBER, OverflowError):
        return math.nan


def as_python(value: Any) -> Any:
    """Turns an array or a tensor into Python's lists and numbers, and leaves anything else."""
    return value.tolist() if hasattr(value, "tolist") and not isinstance(value, type) else value
