"""What is measured, and under which of PyTorch's settings."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
import torch.utils.deterministic

from sonic.core.dtypes import DType
from sonic.topologies.machine import Machine

SONIC = "sonic"


@dataclass(frozen=True)
class Setting:
    sizes: tuple[int, ...] = (96, 104, 107, 112, 120, 128)
    dtypes: tuple[DType, ...] = (DType.FP16, DType.BF16)
    width: int = 4096
    """The sides of a product that are regular."""
    tokens: tuple[int, ...] = (1024, 4096, 16384)
    heads: int = 32
    sequences: tuple[int, ...] = (1024, 4096)
    batches: tuple[int, ...] = (1, 4, 8)
    shrink: int = 1
    """Whole layers are so many times smaller each way."""
    warmups: int = 10
    runs: int = 100
    seed: int = 42


SMOKE = Setting(
    width=64, tokens=(16, 48), heads=2, sequences=(32,), batches=(1,), shrink=64, warmups=2, runs=5
)


@contextmanager
def deterministic(seed: int) -> Iterator[None]:
    """As far as that leaves every backend in play, and adds no work of its own."""
    was_on = torch.are_deterministic_algorithms_enabled()
    only_warned = torch.is_deterministic_algorithms_warn_only_enabled()
    options = torch.utils.deterministic
    filled = options.fill_uninitialized_memory  # type: ignore[attr-defined]
    cudnn = torch.backends.cudnn
    before = cudnn.deterministic, cudnn.benchmark
    torch.manual_seed(seed)
    torch.use_deterministic_algorithms(True, warn_only=True)
    options.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    cudnn.deterministic, cudnn.benchmark = True, False
    try:
        with torch.no_grad():
            yield
    finally:
        torch.use_deterministic_algorithms(was_on, warn_only=only_warned)
        options.fill_uninitialized_memory = filled  # type: ignore[attr-defined]
        cudnn.deterministic, cudnn.benchmark = before


def first_pe() -> Machine:
    return Machine.load("local").select([0])
