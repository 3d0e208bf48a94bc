"""`sonic.tune`: times the launch choices that the rule ranks highest, and stores the fastest."""

import functools
from typing import TYPE_CHECKING, cast

import torch
from torch import nn

from sonic.core.errors import SonicError, warn
from sonic.kernels.gemm.dense import DequantizedKernel
from sonic.kernels.gemm.hybrid import HybridKernel
from sonic.kernels.gemm.interface import Kernel
from sonic.kernels.gemm.split_k import SplitKKernel
from sonic.kernels.gemm.tuned.configs import CONFIGS
from sonic.kernels.gemm.tuned.heuristics import Choice
from sonic.kernels.jit import tuning_cache
from sonic.measure.timer import copies_to_outrun_cache, time_calls
from sonic.nn.shard import ShardLinear
from sonic.planner.ir.usage import whole_number

if TYPE_CHECKING:
    from sonic.kernels.gemm.tuned.launcher import TunedKernel

_CANDIDATES = 12


def tune(model: nn.Module, *, batch: int = 16) -> None:
    """Searches for the fastest way to launch each Sonic layer in `model` at this batch.

    The result is kept on disk. It serves every layer with the same pattern of tiles on the same
    model of GPU, in this process and in later ones.
    """
    if not isinstance(model, nn.Module):
        raise SonicError(f"tune was given a {type(model).__name__}. Give it a built layer.")
    batch = whole_number(batch, "batch")
    shards = [m for m in model.modules() if isinstance(m, ShardLinear) and m.kernel in CONFIGS]
    if not shards:
        warn(f"Nothing to tune: only the {' and '.join(CONFIGS)} kernels have choices.")
    searched = set()
    for shard in filter(lambda shard: shard.nbytes, shards):
        kernel = tuned_part(shard.product.kernel)
        rounds = kernel.rounds(batch)
        for part in kernel.launch_sizes(batch):
            size = kernel.size_class(part, rounds)
            key = kernel.tuning_key(size, rounds)
            if key not in searched:
                tuning_cache.remember(key, _fastest(kernel, size, rounds))
                searched.add(key)
        kernel.forget_choices()


def tuned_part(kernel: Kernel | None) -> "TunedKernel":
    """Returns the tuned kernel that multiplies the tiles of a layer on a tuned path."""
    if isinstance(kernel, DequantizedKernel | HybridKernel | SplitKKernel):
        return tuned_part(kernel.tiles)
    return cast("TunedKernel", kernel)


def _fastest(kernel: "TunedKernel", batch: int, rounds: bool) -> Choice:
    from sonic.kernels.gemm.tuned.checked import checked_kernel

    weight = kernel.weight
    target = kernel.target
    device = target.device
    count = copies_to_outrun_cache(weight.stream.nbytes, device)
    copies = [kernel, *(checked_kernel(kernel.name, weight, target) for _ in range(count - 1))]
    x = torch.empty(batch, weight.census.shape[1], dtype=weight.dtype, device=device)
    x.normal_(generator=torch.Generator(device).manual_seed(0))
    choices = {repr(choice): choice for choice in kernel.choices(batch, rounds)[:_CANDIDATES]}
    calls = {
        name: [functools.partial(copy.run_as, choice, x) for copy in copies]
        for name, choice in choices.items()
    }
    timings = time_calls(calls, device)
    return choices[min(timings, key=lambda name: timings[name].median)]
