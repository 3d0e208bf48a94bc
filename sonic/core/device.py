"""What one processing element can do."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from sonic.core.dtypes import DType


@dataclass(frozen=True)
class Store:
    """A place for a working set, as the compute units see it through all that lies between."""

    name: str
    capacity_bytes: int
    bytes_per_s: float
    latency_s: float


@dataclass(frozen=True)
class Device:
    """Nominal figures, as a datasheet gives them. The cost model applies its own efficiencies."""

    name: str
    kind: Literal["gpu", "cpu"]
    architecture: str | None
    """Such as "sm_90". It decides which code path multiplies a mosaic."""
    memory_bytes: int
    bytes_per_s: float
    dense_flops: Mapping[DType, float] = field(hash=False)
    two_four_flops: Mapping[DType, float] = field(hash=False)
    """Counted as the dense product would be. Absent for types with no sparse instruction."""
    sm_count: int
    launch_s: float
    watts: float = 0.0
    price_per_s: float = 0.0
    calibration_error: float | None = None
    """The relative error that is left once the figures are fitted to measurements."""

    @property
    def is_known_gpu(self) -> bool:
        """Whether it names a GPU architecture. Any other PE that is no CPU could be anything."""
        return self.kind == "gpu" and self.architecture is not None

    @property
    def noun(self) -> str:
        """What prose calls it: "GPU", "CPU" or "PE"."""
        return self.kind.upper() if self.is_known_gpu or self.kind == "cpu" else "PE"

    def holding(self, nbytes: float) -> "Device":
        """Gives the same PE without the nearer stores that a working set of `nbytes` overflows."""
        return self

    def stores(self, dtype: DType, *, two_four: bool = False) -> tuple[Store, ...]:
        """Where the units that do such a product can read from. The first is the largest."""
        return (Store("memory", self.memory_bytes, self.bytes_per_s, 0.0),)


def compute_capability(architecture: str | None) -> int:
    """90 for "sm_90" or "sm_90a", and 0 for any architecture that is not NVIDIA's."""
    match = re.fullmatch(r"sm_(\d{1,4})[af]?", architecture or "")
    return int(match[1]) if match else 0
