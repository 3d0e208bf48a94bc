"""Takes the samples that a machine is calibrated on: dense products, and collectives."""

import math
import time
from collections.abc import Iterator, Sequence
from functools import partial

import torch
import torch.distributed as dist

from sonic.core.dtypes import DType
from sonic.kernels.gemm.dense import DenseKernel
from sonic.kernels.gemm.interface import Target, torch_dtype
from sonic.measure.ranks import largest, on_one_buffer
from sonic.measure.timer import Call, copies_to_outrun_cache, time_calls
from sonic.planner.cost.calibration.measurements import CollectiveTimes, MatmulTimes
from sonic.planner.ir.steps import Op

_MATMUL_SHAPES = {
    "cpu": ((1, 128, 128), (1, 2048, 2048), (1, 4096, 4096), (128, 1024, 1024), (256, 2048, 2048)),
    "cuda": ((1, 128, 128), (1, 4096, 4096), (16, 8192, 8192), (1024, 4096, 4096), (4096,) * 3),
}
"""The timed (batch, rows, columns). One is bound by its launch, two by memory, two by compute."""
_MATMUL_ROUNDS = 5
_SHARED_ROUND_S = 0.03
"""The CPU time of a round among ranks. One within a time slice would have its core to itself."""

_OPS = (Op.ALL_REDUCE, Op.ALL_GATHER)
"""No rooted collective is timed, since its repeated calls overlap and hide their latency."""
_SIZES = tuple(1 << power for power in range(10, 29, 2))
"""The bytes of each collective in a sweep, from 1 KiB to 256 MiB."""
_LARGEST_ON_CPU = 1 << 24
"""The bytes at which a sweep on CPUs ends."""
_LEAST_LARGEST = 1 << 20
"""The bytes that a sweep reaches even when its time is up, or it would show no bandwidth."""
_ROUNDS = 7
_ROUND_S = 0.02
"""The seconds for which a round repeats a collective, up to `_MOST_REPEATS` times."""
_MOST_REPEATS = 20
_GROWTH = 5
"""A size takes at most about so many times as long as the one before."""


def time_matmuls(
    device: torch.device, pe: int, dtype: DType, barrier: Call | None = None
) -> MatmulTimes:
    """Times the dense products that show a device's launch latency, bandwidth and rate.

    Ranks that share a CPU pass a barrier, so that they contend for it as they do in a run.
    """
    shapes = _MATMUL_SHAPES[device.type]
    products = (
        (str(shape), list(_products(shape, torch_dtype(dtype), device))) for shape in shapes
    )
    if barrier:
        # The shapes take turns, so that another program's burst spoils only one round of each.
        calls = {name: own * _repeats_to_share(own[0]) for name, own in products}
        timings = time_calls(calls, device, rounds=_MATMUL_ROUNDS, repeats=1, before_round=barrier)
    else:
        timings = {n: time_calls({n: own}, device, rounds=_MATMUL_ROUNDS)[n] for n, own in products}
    seconds = tuple(timing.median for timing in timings.values())
    return MatmulTimes("measurements", pe, dtype, shapes, seconds)


def _repeats_to_share(call: Call) -> int:
    """Counts the calls that last many time slices of the scheduler, alike on every rank."""
    call()
    began = time.thread_time()
    call()
    once_s = largest(time.thread_time() - began, torch.device("cpu"))
    return math.ceil(_SHARED_ROUND_S / max(once_s, 1e-5))


def _products(
    shape: tuple[int, int, int], dtype: torch.dtype, device: torch.device
) -> Iterator[Call]:
    batch, rows, cols = shape
    # The data is random, since a chip draws less power on zeros and so runs faster.
    weight = torch.rand(rows, cols, device=device).sub_(0.5).to(dtype)
    x = torch.randn(batch, cols, device=device).to(dtype)
    for _ in range(copies_to_outrun_cache(weight.nbytes, device)):
        yield partial(DenseKernel(weight, Target(device, dtype, None)), x)


def time_collectives(
    device: torch.device, counts: Sequence[int], budget_s: float
) -> Iterator[CollectiveTimes]:
    """Times collectives among the first so many ranks, for each of the counts.

    Every rank must call it. Each sweep ends when its share of the budget is spent.
    """
    for members in counts:
        made = dist.new_group(list(range(members))) if members < dist.get_world_size() else None
        group = made if isinstance(made, dist.ProcessGroup) else None
        for op in _OPS:
            found = dict(_sweep(op, members, group, device, budget_s / len(counts) / len(_OPS)))
            pes = tuple(range(members))
            yield CollectiveTimes("measurements", op, (pes,), tuple(found), tuple(found.values()))


def _sweep(
    op: Op, members: int, group: dist.ProcessGroup | None, device: torch.device, budget_s: float
) -> Iterator[tuple[int, float]]:
    """Yields the bytes and the slowest rank's seconds of one collective, at rising sizes."""
    barrier = partial(largest, 0.0, device)
    began = None
    seconds = _ROUND_S / _MOST_REPEATS
    for size in _SIZES:
        if size > _LARGEST_ON_CPU and device.type == "cpu":
            return
        # The data is zeros, which stay finite however often they are summed.
        buffer = torch.zeros(members, max(1, size // 4 // members), device=device)
        call = _call(op, buffer, group) if dist.get_rank() < members else _idle
        if began is None:
            call()  # The first call sets up the connections, which takes NCCL seconds.
            began = time.monotonic()
        repeats = max(1, min(_MOST_REPEATS, round(_ROUND_S / seconds)))
        timings = time_calls(
            {op: [call]},
            device,
            rounds=_ROUNDS,
            graphs=False,
            repeats=repeats,
            before_round=barrier,
        )
        # Ranks decide only on what they have agreed, or some would stop while others wait.
        seconds = largest(timings[op].median, device)
        yield buffer.nbytes, seconds
        next_ends_s = largest(time.monotonic() - began, device) + _GROWTH * _ROUNDS * seconds
        if next_ends_s > budget_s and size >= _LEAST_LARGEST:
            return


def _call(op: Op, buffer: torch.Tensor, group: dist.ProcessGroup | None) -> Call:
    if op is Op.ALL_REDUCE:
        return partial(dist.all_reduce, buffer, group=group)
    return partial(on_one_buffer(op), buffer.view(-1), buffer[0].clone(), group=group)


def _idle() -> None:
    """Stands for the collective on a rank outside the group."""
