"""Times `plan` and `build` of a large sparse tensor that is already on its device."""

import time
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from sonic.api.build import build
from sonic.api.plan import plan
from sonic.bench.planner.predictions import PlannerCheck
from sonic.bench.weights import banded, mesh, power_law
from sonic.kernels.mosaic.entries import quietly

_GPU_ENTRIES = 30_000_000
_GPU_SECONDS = 1.0


def build_checks(device: torch.device, *, quick: bool) -> Iterator[PlannerCheck]:
    """Yields the time for each kind of matrix. A GPU takes the full size even in a quick run."""
    is_gpu = device.type == "cuda"
    entries = _GPU_ENTRIES // 1000 if quick and not is_gpu else _GPU_ENTRIES
    makers: dict[str, Callable[[int], Tensor]] = {
        "a power-law graph": lambda count: power_law(count // 10, device, count),
        "a 3-D mesh": lambda count: mesh(round((count / 7) ** (1 / 3)), device),
        "a band": lambda count: banded(60, device, count),
    }
    for name, make in makers.items():
        # The first layer of a kind compiles and checks its kernels.
        _seconds(make(entries // 30))
        weight = make(entries)
        title = f"Plan and build of {name} of {weight._nnz():,} entries on {device.type}"
        yield PlannerCheck(title, _seconds(weight), _GPU_SECONDS if is_gpu else None, "seconds")


def _seconds(weight: Tensor) -> float:
    with quietly():
        weight = weight.to_sparse_csr()
    if weight.is_cuda:
        torch.cuda.synchronize(weight.device)
    began = time.perf_counter()
    # `build` waits for the GPU before it returns.
    build(plan(weight, shards=1), weight, device=weight.device)
    return time.perf_counter() - began
