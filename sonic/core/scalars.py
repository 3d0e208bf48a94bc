"""Reads one number from whatever a caller gave: a Python number, or one of numpy's or torch's."""

import math
import operator
from numbers import Real
from typing import Any, SupportsIndex

# Every array and tensor has `__index__`, and raises one of these unless it holds one such number.
_NOT_ONE_NUMBER = TypeError, ValueError, RuntimeError


def as_whole(value: Any) -> int | None:
    """None for anything else, True and False included."""
    try:
        return None if isinstance(value, bool) else operator.index(value)
    except _NOT_ONE_NUMBER:
        return None


def as_real(value: Any) -> float:
    """NaN for anything else, so that it lies in no range."""
    if isinstance(value, bool) or not isinstance(value, Real | SupportsIndex):
        return math.nan
    try:
        return float(value)
    except (*_NOT_ONE_NUMBER, OverflowError):
        return math.nan
