"""Says how far a measured serving time may lie from the predicted one."""

import math
from collections.abc import Iterable
from enum import StrEnum
from typing import NamedTuple

from sonic.core.device import Device, compute_capability


class ErrorFactors(NamedTuple):
    """Holds the factors on a prediction between which most public measurements lie."""

    low: float
    high: float

    def around(self, seconds: float, link_error: float = 0.0) -> tuple[float, float]:
        """Returns the range of a time, of which unfamiliar links add a relative `link_error`."""
        extra = math.log1p(link_error)
        below, above = (math.hypot(math.log(factor), extra) for factor in self)
        return seconds * math.exp(-below), seconds * math.exp(above)


class TimeKind(StrEnum):
    """Names the predictions that share a spread."""

    TTFT = "time to first token"
    UNDER_LOAD = "other times under load"
    STATIC = "other times of static batches"
    OTHER_MAKER = "any time on a PE that is not NVIDIA's"


SPREADS = {
    TimeKind.TTFT: ErrorFactors(0.65, 4.25),
    TimeKind.UNDER_LOAD: ErrorFactors(0.72, 1.22),
    TimeKind.STATIC: ErrorFactors(0.69, 1.20),
    TimeKind.OTHER_MAKER: ErrorFactors(0.87, 5.02),
}
"""`sonic bench planner --only serving` finds these from its left-out errors, and prints them."""


def kind_of(devices: Iterable[Device], *, static: bool, is_ttft: bool) -> TimeKind:
    """Says which spread a time has. Engines reach less of a datasheet's figures without CUDA."""
    if not all(compute_capability(device.architecture) for device in devices):
        return TimeKind.OTHER_MAKER
    if is_ttft:
        return TimeKind.TTFT
    return TimeKind.STATIC if static else TimeKind.UNDER_LOAD
