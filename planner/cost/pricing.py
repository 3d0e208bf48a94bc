"""Prices the steps of a layout on a machine. Every predicted time comes from here."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from sonic.core.collective_compression import CompressionFormat, codec_seconds
from sonic.core.cost.memory import copy_seconds
from sonic.core.device import Device
from sonic.core.dtypes import DType
from sonic.core.matmul import Storage
from sonic.core.tiles import Format
from sonic.planner.cost.collectives.exchange import exchange_seconds
from sonic.planner.cost.collectives.libraries import RoutedGroups
from sonic.planner.cost.compression import codec_work
from sonic.planner.cost.overlap import added_seconds, contention_on, turn_seconds
from sonic.planner.ir.layout import Layout, shard_blocks
from sonic.planner.ir.operators import ExpertsOperator
from sonic.planner.ir.placement import Placement
from sonic.planner.ir.steps import (
    COMPUTE,
    Collective,
    Compute,
    Exchange,
    Op,
    Shard,
    Step,
    TokenExchange,
)
from sonic.planner.ir.usage import BatchMix

_ROUTING_LAUNCHES = 12
"""The small kernels with which a rank counts and sorts its slots, before it dispatches them."""
_COUNT_BYTES = 8
"""The bytes of each count of slots that ranks exchange before their tokens."""
_THREAD_SECONDS = 130e-6
"""What a CPU takes to start and join the thread that communicates. Measured on an EPYC."""
_CODEC_MARGIN = {"gpu": 4.0, "cpu": 1.5}
"""The factor by which the codec's passes are overrated, in deciding whether to compress at all.

On links nearly as fast as a GPU's memory, the gain would be within the error of either prediction,
and the codec would take SMs and bandwidth from any kernel beside it. On a CPU this is only the
error of its rates.
"""


class CallTime(NamedTuple):
    """Holds the predicted time of one call, as its compute and its communication."""

    compute_seconds: float
    communication_seconds: float
    """The time of the communication that is not hidden behind compute."""

    @classmethod
    def total(cls, weighted: Iterable[tuple[float, "CallTime"]]) -> "CallTime":
        """Adds up some times, each multiplied by its weight."""
        compute_s = communication_s = 0.0
        for weight, time in weighted:
            compute_s += weight * time.compute_seconds
            communication_s += weight * time.communication_seconds
        return cls(compute_s, communication_s)

    @property
    def seconds(self) -> float:
        return self.compute_seconds + self.communication_seconds


class CompressedCost(NamedTuple):
    """Holds the time of a compressed collective, on the links and in the codec."""

    links_s: float
    codec_s: float
    break_even_s: float
    """What the exact collective must take for compression to be a clear gain."""

    @property
    def seconds(self) -> float:
        return self.links_s + self.codec_s


def price_mix(layout: Layout, placement: Placement, batch: BatchMix) -> CallTime:
    """Returns the time of the mean call of a mix of batches."""
    return CallTime.total((part, price_call(layout, placement, n)) for n, part in batch.shares)


def price_call(layout: Layout, placement: Placement, batch: int) -> CallTime:
    """Returns the time of one call, with its chunks overlapping."""
    sizes = layout.chunks(batch)
    steps = {size: layout.steps(size, len(placement.machine.pes)) for size in set(sizes)}
    seconds = {size: price(own, placement) for size, own in steps.items()}
    chunks = [seconds[size] for size in sizes]
    compute = [step.kind for step in steps[sizes[0]]].index(COMPUTE)
    contention = contention_of(layout, placement) if len(sizes) > 1 else 0.0
    added_s = added_seconds(chunks, compute, contention)
    if layout.overlaps_halos:
        local, _ = steps[batch][compute].halved()  # type: ignore[union-attr]
        sent_s = chunks[0][compute - 1]
        local_s = _step_seconds(local, placement)
        both_s = turn_seconds(local_s, sent_s, halo_contention(layout, placement))
        added_s += both_s - local_s - sent_s
    if len(sizes) > 1:
        added_s += sum(_joining_seconds(layout, size, placement) for size in sizes)
    return CallTime(sum(chunk[compute] for chunk in chunks), added_s)


def price(steps: Sequence[Step], placement: Placement) -> list[float]:
    """Returns the seconds of each step, if it waits for all of the one before."""
    return [_step_seconds(step, placement) for step in steps]


def contention_of(layout: Layout, placement: Placement) -> float:
    """Returns the share of their speed that the layout's kernels lose beside a collective."""
    has_mosaic = layout.has_mosaic
    return max(contention_on(d, layout.dtype, has_mosaic=has_mosaic) for d, _ in placement.devices)


def halo_contention(layout: Layout, placement: Placement) -> float:
    """Returns the share of their speed that the layout's kernels lose while a halo travels.

    Scattered entries need no tuned kernel, and so lose only what a dense one would.
    """
    is_local = placement.machine.definition.is_this_computer
    if is_local and any(device.kind == "cpu" for device, _ in placement.devices):
        # What its processes send each other is copied by the cores that would multiply.
        return 1.0
    has_tiles = any(
        count and format is not Format.SCATTERED and not shard.storage.is_dense
        for shard in layout.shards
        for format, count in shard.tiles.items()
    )
    return max(contention_on(d, layout.dtype, has_mosaic=has_tiles) for d, _ in placement.devices)


def exact_seconds(
    op: Op,
    nbytes: float,
    groups: ArrayLike,
    placement: Placement,
    *,
    in_place: bool = False,
    dtype: DType = DType.FP32,
) -> float:
    """Returns the time of a collective with a result of `dtype`, and of any pass that packs it."""
    packing_s = 0.0 if in_place else packing_seconds(op, nbytes, placement)
    return _routed(groups, placement).seconds(op, nbytes, dtype, packing_s)


def shares_memory(groups: ArrayLike, placement: Placement) -> bool:
    """Tells whether the members of every group can map each other's memory."""
    return _routed(groups, placement).shares_memory


def gathers_rounded(step: Collective, placement: Placement) -> bool:
    """Tells whether NCCL is faster with a reduce-scatter and a gather of the rounded total."""
    if step.result_dtype is None:
        return False
    routed = _routed(step.members, placement)
    rounded_s = routed.rounded_gather_seconds(step.nbytes, step.result_dtype)
    return rounded_s < routed.nccl_seconds(step.op, step.nbytes)


def messages_seconds(messages: ArrayLike, placement: Placement) -> float:
    """Returns the time of messages that are sent at once, each as its source, target and bytes."""
    return exchange_seconds(placement.machine.root, *placement.messages(messages))


def price_compressed(step: Collective, placement: Placement) -> CompressedCost:
    """Prices a step that has a format of compression."""
    assert step.format is not None
    return compressed_cost(step.op, step.format, step.dtype, step.nbytes, step.members, placement)


def compressed_cost(
    op: Op,
    format: CompressionFormat,
    dtype: DType,
    nbytes: float,
    groups: ArrayLike,
    placement: Placement,
) -> CompressedCost:
    """Prices a collective whose buffer of `dtype` is `nbytes` once it is compressed."""
    if not nbytes:
        return CompressedCost(0.0, 0.0, 0.0)
    routed = _routed(groups, placement)
    elements = nbytes * format.block / format.block_bytes(dtype)
    gather = Op.ALL_GATHER if op.sums else op
    links_s = routed.nccl_seconds(gather, nbytes)
    if op.sums:
        term_bytes = elements * dtype.nbytes
        links_s += routed.nccl_seconds(Op.ALL_TO_ALL, term_bytes)
    work = codec_work(op, routed.members, elements, dtype, nbytes)
    times = [(d.kind, *codec_seconds(work, dtype, d)) for d, _ in placement.devices]
    codec_s = max(start_s + passes_s for _, start_s, passes_s in times)
    at_worst_s = max(start_s + _CODEC_MARGIN[kind] * passes_s for kind, start_s, passes_s in times)
    return CompressedCost(links_s, codec_s, links_s + at_worst_s)


def packing_seconds(op: Op, nbytes: float, placement: Placement) -> float:
    """Returns the time of one pass over a collective's buffer, if it needs one."""
    if not nbytes or op in (Op.BROADCAST, Op.SEND_RECV):
        return 0.0
    return max(d.launch_s + 2 * nbytes / d.bytes_per_s for d, _ in placement.devices)


def _routed(groups: ArrayLike, placement: Placement) -> RoutedGroups:
    pes = np.asarray(groups)
    devices = (device for device, _ in placement.devices)
    return RoutedGroups.of(pes.shape[1], placement.routes(pes), devices)


def _joining_seconds(layout: Layout, chunk: int, placement: Placement) -> float:
    """Returns the time to copy a finished chunk to its place in `y`."""
    width = max(part.length for _, part in layout.owners("y"))
    return packing_seconds(Op.GATHER, chunk * width * layout.dtype.nbytes, placement)


def _step_seconds(step: Step, placement: Placement) -> float:
    if isinstance(step, Exchange):
        packing_s = packing_seconds(Op.ALL_TO_ALL, step.busiest_bytes, placement)
        if isinstance(step, TokenExchange) and step.tensor == "x":
            packing_s += _routing_seconds(step, placement)
        return messages_seconds(step.table, placement) + packing_s
    if isinstance(step, Compute) and step.shards[0].halves:
        return sum(price(step.halved(), placement)) + _adding_seconds(step, placement)
    if isinstance(step, Compute):
        numbers = placement.pes.searchsorted([shard.pe for shard in step.shards])
        return max(
            _slowest_kernel(step, [step.shards[i] for i in runs[numbers].nonzero()[0]], device)
            for device, runs in placement.devices
        )
    if step.format:
        return price_compressed(step, placement).seconds
    if step.has_halo_rival:
        packing_s = packing_seconds(step.op, step.nbytes, placement)
        return _routed(step.members, placement).nccl_seconds(step.op, step.nbytes) + packing_s
    dtype = step.result_dtype or step.dtype
    return exact_seconds(
        step.op, step.nbytes, step.members, placement, in_place=step.in_place, dtype=dtype
    )


def _adding_seconds(step: Compute, placement: Placement) -> float:
    """Prices joining the halo's stream or thread, and adding and rounding the halves' results."""
    batch = step.shards[0].batch.length
    boundary = max(len(shard.halves.boundary) for shard in step.shards if shard.halves)
    wide = step.dtype.accumulator
    rounded = 0 if wide is step.dtype else max(shard.rows.length for shard in step.shards)
    adding_s = max(
        (_THREAD_SECONDS if device.kind == "cpu" else device.launch_s)
        + float(copy_seconds(batch * boundary, wide, device))
        for device, _ in placement.devices
    )
    return adding_s + packing_seconds(Op.GATHER, batch * rounded * wide.nbytes, placement)


def _routing_seconds(step: TokenExchange, placement: Placement) -> float:
    """Prices sorting the slots by expert, and telling each shard how many it will get."""
    op = Op.ALL_TO_ALL if len(step.elements) > 1 else Op.SCATTER
    counts_s = _routed(step.members, placement).nccl_seconds(op, _COUNT_BYTES * len(step.pes))
    return counts_s + _ROUTING_LAUNCHES * max(device.launch_s for device, _ in placement.devices)


def _slowest_kernel(step: Compute, shards: Sequence[Shard], device: Device) -> float:
    slowest_s = 0.0
    operator = step.operator
    if isinstance(operator, ExpertsOperator):
        operator = operator.on_shards(shards)
    for storage in Storage:
        if alike := [shard for shard in shards if shard.storage is storage]:
            batches = np.array([shard.batch.length for shard in alike])
            rounds = None
            if step.operator.activations and not storage.is_dense:
                rounds = np.array([shard.rounds_at(shard.batch.length) for shard in alike])
            seconds = operator.seconds(shard_blocks(alike), storage, batches, device, rounds)
            slowest_s = max(slowest_s, seconds.max())
    return float(slowest_s)
