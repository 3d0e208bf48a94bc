"""`plan.serving`: how a model is laid out for a load, and what its users then get."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from sonic.core.dtypes import NarrowType
from sonic.core.errors import SonicError
from sonic.planner.serving.options import ServingOptions


class UnservableError(SonicError):
    """No choice of degrees fits in memory and meets the limits."""

    def __init__(self, message: str, limit: str = "memory") -> None:
        super().__init__(message)
        self.limit = limit
        """Which limit fails: "memory", "max_ttft" or "max_tpot"."""


class Degrees(NamedTuple):
    """Holds the degrees of tensor, pipeline, expert and data parallelism."""

    tp: int
    pp: int
    ep: int
    dp: int

    @property
    def pe_count(self) -> int:
        return self.tp * self.pp * self.dp

    def __str__(self) -> str:
        named = (f"{axis.upper()} {n}" for axis, n in self._asdict().items() if n > 1)
        return ", ".join(named) or "TP 1"


@dataclass(frozen=True)
class Replica:
    """Describes one copy of the model."""

    stages: tuple[tuple[int, ...], ...]
    """The tensor-parallel group of PEs that runs each stage of its pipeline."""
    stage_layers: tuple[int, ...]
    """The number of transformer blocks in each stage."""
    users: int
    running: int
    """How many of its users its KV cache holds. The others queue."""


@dataclass(frozen=True)
class RunnerUp:
    """Describes a choice of degrees that lost."""

    degrees: Degrees
    tokens_per_second: float
    ttft_seconds: float
    tpot_seconds: float
    reason: str


@dataclass(frozen=True)
class Serving:
    """Holds the chosen degrees and their predictions. Times are means over requests."""

    asked: ServingOptions
    tp: int
    pp: int
    ep: int
    dp: int
    users: int
    ttft_seconds: float
    """The time to a request's first token, with any wait in the queue."""
    tpot_seconds: float
    """The time for each later token, with other requests' prefill."""
    request_seconds: float
    tokens_per_second: float
    """The output tokens of all users."""
    max_users: int
    """How many requests the KV caches of all the replicas hold at their full length."""
    kv_bytes: int
    """The KV cache that the running requests take at their full length, over all PEs."""
    price: float
    """The USD a second that the PEs in use cost, or 0 if the machine gives no price."""
    watts: float
    """The power that the PEs in use draw, or 0 if the machine gives none."""
    ttft_range: tuple[float, float]
    tpot_range: tuple[float, float]
    request_range: tuple[float, float]
    tokens_per_second_range: tuple[float, float]
    hypothetical: bool
    """Whether it takes another engine to have kernels for sparse weights that only Sonic has."""
    replicas: tuple[Replica, ...] = field(repr=False)
    prefill_parts: Mapping[str, float] = field(hash=False, repr=False)
    """The seconds of each part of `ttft_seconds`."""
    decode_parts: Mapping[str, float] = field(hash=False, repr=False)
    """The seconds of each part of `tpot_seconds`."""
    runners_up: tuple[RunnerUp, ...] = field(repr=False)
    activations: NarrowType | None
    """The type to which the engine rounds `x`, at least in prefill, if it does."""

    @property
    def degrees(self) -> Degrees:
        return Degrees(self.tp, self.pp, self.ep, self.dp)

    @property
    def pe_count(self) -> int:
        return self.degrees.pe_count

    @property
    def pes(self) -> tuple[int, ...]:
        """Gives the PEs in use, by replica, then by stage, then by tensor-parallel rank."""
        return tuple(pe for one in self.replicas for stage in one.stages for pe in stage)

    def why_unrunnable(self) -> str | None:
        """Says what `sonic.optimize` cannot run of it, with the remedy, or returns None."""
        if self.pp == 1:
            return None
        return (
            f"sonic.optimize cannot run a pipeline (pp={self.pp}). Plan again with pp=1, or use "
            "another engine."
        )

    @property
    def tokens_per_second_per_pe(self) -> float:
        return self.tokens_per_second / self.pe_count

    @property
    def tokens_per_second_per_user(self) -> float:
        """Gives the rate at which one user's answer arrives, once it has begun."""
        return 1 / (self.tpot_seconds or self.request_seconds)

    @property
    def cost_per_million_tokens(self) -> float | None:
        """Gives the USD for a million output tokens, or None if the machine gives no price."""
        return 1e6 * self.price / self.tokens_per_second if self.price else None

    @property
    def joules_per_token(self) -> float | None:
        return self.watts / self.tokens_per_second if self.watts else None


def limits_in_doubt(serving: Serving) -> list[str]:
    """Names the limits that the slow end of the error range would break."""
    return list(serving.asked.overrun(serving.ttft_range[1], serving.tpot_range[1]))
