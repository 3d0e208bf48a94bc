"""The figures of one processing element (PE), as the cost model reads them."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Literal

from sonic.core.dtypes import DType, ValueType


@dataclass(frozen=True)
class Store:
    """A memory or cache, with the bandwidth and latency at which the compute units reach it."""

    name: str
    capacity_bytes: int
    bytes_per_s: float
    latency_s: float


@dataclass(frozen=True)
class Device:
    """A PE's nominal figures, as a datasheet has them. The cost model applies its efficiencies."""

    name: str
    kind: Literal["gpu", "cpu"]
    architecture: str | None
    """The architecture, such as "sm_90", decides which code path multiplies a mosaic."""
    memory_bytes: int
    bytes_per_s: float
    dense_flops: Mapping[ValueType, float] = field(hash=False)
    """A narrow type has a rate only if the PE multiplies two operands of that type."""
    two_four_flops: Mapping[ValueType, float] = field(hash=False)
    """The 2:4 rates count flops as if dense. A type with no sparse instruction has none."""
    sm_count: int
    launch_s: float
    """The latency of launching a kernel."""
    watts: float = 0.0
    price_per_s: float = 0.0
    calibration_error: float | None = None
    """The relative error that is left once the figures are fitted to measurements."""

    @property
    def dtypes(self) -> list[DType]:
        """The types of `x` and `y` in which it can compute. There is at least one."""
        return [dtype for dtype in DType if dtype in self.dense_flops]

    @property
    def is_known_gpu(self) -> bool:
        """Whether it names a GPU architecture. Any other PE that is no CPU could be anything."""
        return self.kind == "gpu" and self.architecture is not None

    @property
    def is_design(self) -> bool:
        """Whether it is an accelerator that names no architecture, and is known by its rates."""
        return self.kind == "gpu" and self.architecture is None

    @property
    def noun(self) -> str:
        """The word for it in reports: "GPU", "CPU", "TPU" or "PE"."""
        if self.is_design and self.name.lower().startswith("tpu"):
            return "TPU"
        return self.kind.upper() if self.is_known_gpu or self.kind == "cpu" else "PE"

    def holding(self, nbytes: float) -> "Device":
        """Returns the same PE without the caches that a working set of `nbytes` overflows."""
        return self

    def stores(self, dtype: ValueType, *, two_four: bool = False) -> tuple[Store, ...]:
        """Returns the memories that the units for such a product can read, the largest first."""
        return (Store("memory", self.memory_bytes, self.bytes_per_s, 0.0),)


@lru_cache(maxsize=64)
def compute_capability(architecture: str | None) -> int:
    """Returns 90 for "sm_90" or "sm_90a", and 0 for any architecture that is not NVIDIA's."""
    match = re.fullmatch(r"sm_(\d{1,4})[af]?", architecture or "")
    return int(match[1]) if match else 0
