"""The entries of the result files. They need no torch, so that plots can be redrawn anywhere."""

from collections.abc import Sequence
from typing import Literal

import numpy as np
from pydantic import BaseModel

from sonic.core.dtypes import DType


class Times(BaseModel, frozen=True):
    """Seconds of one call. Rates are of the work that was asked for, without any padding."""

    mean: float
    std: float
    p50: float
    p90: float
    p99: float
    tflops: float
    gbytes_per_s: float
    host_seconds: float
    """What submitting a call takes. On a GPU, that is not in the other times."""
    raw: list[float]

    @classmethod
    def of(cls, samples: Sequence[float], host_s: float, flops: float, nbytes: float) -> "Times":
        mean, (p50, p90, p99) = float(np.mean(samples)), np.percentile(samples, [50, 90, 99])
        return cls(
            mean=mean,
            std=float(np.std(samples, ddof=1)),
            p50=p50,
            p90=p90,
            p99=p99,
            tflops=flops / mean / 1e12,
            gbytes_per_s=nbytes / mean / 1e9,
            host_seconds=host_s,
            raw=list(samples),
        )


class Gemm(BaseModel, frozen=True):
    """(m, k) @ (k, n), where `d` is n in experiment A and k in B."""

    experiment: Literal["A", "B"]
    dtype: DType
    d: int
    m: int
    k: int
    n: int
    contender: str
    storage: str | None
    """As Sonic's plan keeps the weight."""
    predicted_seconds: float
    relative_error: float
    times: Times

    @property
    def is_wrong(self) -> bool:
        return not self.relative_error <= self.dtype.tolerance


class Sdpa(BaseModel, frozen=True):
    dtype: DType
    d: int
    heads: int
    sequence: int
    batch: int
    contender: str
    """A backend that was forced, "default" or "sonic"."""
    status: Literal["ok", "refused", "out_of_memory"]
    reason: str | None = None
    backend: str | None = None
    """The one that the profiler saw."""
    relative_error: float | None = None
    times: Times | None = None

    @property
    def is_wrong(self) -> bool:
        """A fused kernel rounds the softmax to the dtype as well as the result."""
        return not (self.relative_error or 0) <= 2 * self.dtype.tolerance


class WholeLayer(BaseModel, frozen=True):
    """Median seconds in fp16, by contender: "torch", "sonic", and the "regular" neighbour."""

    name: str
    batch: int
    seconds: dict[str, float]
    eager_seconds: dict[str, float]
    """Without a CUDA graph, so that the host counts where it is the slower."""
    relative_error: float
    """Of Sonic's result against PyTorch's, which is rounded too."""

    @property
    def is_wrong(self) -> bool:
        return not self.relative_error <= 2 * DType.FP16.tolerance
