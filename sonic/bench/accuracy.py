"""How far a benchmark's result lies from the one that it is held against."""

from torch import Tensor


def relative_distance(found: Tensor, exact: Tensor) -> float:
    """In the L2 norm."""
    return float((found.double() - exact.double()).norm() / exact.double().norm())
