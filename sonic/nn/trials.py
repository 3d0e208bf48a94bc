"""Settles close calls between packed and dense storage by timing them, once, on the real GPU.

An outcome is kept on disk and shared among ranks, so that every build of such a shard stores it
alike, and gives the same bits.
"""

import functools
import json
import math
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor
from torch.nn.functional import linear

from sonic.core.census import Blocks
from sonic.core.formatting import format_seconds
from sonic.core.matmul import Storage
from sonic.distributed.agreement import first_proposed
from sonic.distributed.executor import own_shards
from sonic.distributed.groups import RankGroup
from sonic.kernels.gemm.dispatch import offered_paths
from sonic.kernels.jit import tuning_cache
from sonic.kernels.mosaic.mosaic import Weight, stored_form
from sonic.measure.timer import Call, time_cold
from sonic.measure.versions import DISTRIBUTION, installed_version
from sonic.nn.devices import Devices
from sonic.nn.shard import ShardLinear
from sonic.planner.cost import close_calls
from sonic.planner.cost.close_calls import CloseCall, CloseCalls
from sonic.planner.ir.base_plan import BasePlan
from sonic.planner.ir.layout import Layout, shard_blocks
from sonic.topologies.importers import gpu_models
from sonic.topologies.machine import LOCAL, Machine

_LEAST_GAIN = 1.01
"""Any other storage must be this many times as fast as dense to win, since timings err too."""
_GRAPH_DELAY_S = 1.5e-6
"""The seconds that a packed product loses to cuBLAS in a CUDA graph, beyond what a trial shows."""
_ROUNDS = (5, 15, 45)
_AGREEMENT = 1.1
"""Timing goes on for more rounds until the two least times of each call are within this factor."""
_WORKING_BYTES = 512 << 20
"""The GPU memory that packing and timing need, besides the operands."""
_ALIKE = 1.05
"""Weights of one shape share an outcome if their counts round to the same powers of this."""


@dataclass(frozen=True)
class Trial:
    """Holds the outcome of a trial, which times one shard in each storage that might be best."""

    planned: Storage
    seconds: Mapping[Storage, float] = field(hash=False)
    """The time of a call in each storage. It is empty if the GPU was too full or too busy."""

    @property
    def chosen(self) -> Storage:
        return min(self.seconds, key=self._judged_seconds, default=self.planned)

    def _judged_seconds(self, storage: Storage) -> float:
        factor = 1.0 if storage is Storage.DENSE else _LEAST_GAIN
        return factor * self.seconds[storage] + (0.0 if storage.is_dense else _GRAPH_DELAY_S)

    @property
    def overrules(self) -> bool:
        return self.chosen is not self.planned

    def __str__(self) -> str:
        if not self.seconds:
            return f"{self.planned}, as planned: this GPU is too full or too busy to time others"
        times = (f"{format_seconds(s)} {storage}" for storage, s in self.seconds.items())
        how = f"and not {self.planned}" if self.overrules else "as planned"
        return f"{self.chosen}, {how}: timed on this GPU, it takes {' and '.join(times)}"


class Trials:
    """Runs the trials of one plan's shards in this process, once for all that are alike."""

    def __init__(self, plan: BasePlan, devices: Devices, rank_group: RankGroup | None) -> None:
        self._plan = plan
        self._devices = devices
        self._rank_group = rank_group
        self._close_calls: dict[torch.device, CloseCalls | None] = {}
        self._outcomes: dict[tuple[object, ...], Trial] = {}

    def settle(
        self, layout: Layout, read: Callable[[int], Weight], *, dense_is_torch: bool = False
    ) -> tuple[Layout, tuple[Trial, ...]]:
        """Returns the layout with the fastest storage for this process's shards, and their trials.

        `read` gives the weight of the shard with a number. It is not called for one like another
        that is settled already. With `dense_is_torch`, a dense layer would be left to PyTorch.
        """
        if os.environ.get("SONIC_TRIALS") == "0" or self._devices.emulated or layout.overlaps_halos:
            return layout, ()
        shards = list(layout.shards)
        trials = []
        for pe, number in own_shards(layout, self._rank_group).items():
            device = self._devices.of(pe)
            if device not in self._close_calls:
                self._close_calls[device] = _close_calls_on(device, self._plan)
            finder = self._close_calls[device]
            if close := finder and finder.of(layout, shards[number]):
                # Ranks that hold the same shards meet the same weight first under each key.
                kind = _rough_census(shard_blocks([shards[number]]))
                key = close, layout.mesh, number, layout.dtype, kind, dense_is_torch
                if key not in self._outcomes:
                    timer = _StorageTimer(close, read(number), layout, device, dense_is_torch)
                    self._outcomes[key] = timer.trial(self._rank_group)
                trials.append(self._outcomes[key])
                shards[number] = replace(shards[number], storage=trials[-1].chosen)
        is_changed = any(trial.overrules for trial in trials)
        return replace(layout, shards=tuple(shards)) if is_changed else layout, tuple(trials)


def is_checked(device: torch.device) -> bool:
    """Tells whether the cost model has been held against measurements on this kind of GPU."""
    return gpu_models.named(torch.cuda.get_device_name(device)) in close_calls.CHECKED_GPUS


def _close_calls_on(device: torch.device, plan: BasePlan) -> CloseCalls | None:
    if device.type != "cuda":
        return None
    is_local = plan.machine.definition.is_this_computer
    if is_checked(device) and not is_local:
        return None
    gpus = [pe for pe in (plan.machine if is_local else _local_machine()).pes if pe.kind == "gpu"]
    # Only NVIDIA's GPUs are detected. For any other, the plan has the best figures that there are.
    pe = gpus[device.index] if device.index < len(gpus) else plan.machine.pes[plan.pes[0]]
    return CloseCalls(plan, pe, is_checked(device))


@functools.cache
def _local_machine() -> Machine:
    return Machine.load(LOCAL)


@dataclass(frozen=True, eq=False)
class _StorageTimer:
    """Times one real weight in the storages of a close call."""

    close: CloseCall
    weight: Weight
    layout: Layout
    device: torch.device
    dense_is_torch: bool

    def trial(self, rank_group: RankGroup | None) -> Trial:
        """Recalls or takes the times. Among ranks, those of the first to have any count for all."""
        key = self._key()
        storages = self.close.storages
        seconds = tuning_cache.recall_times(key, len(storages)) or []
        if not seconds and self._has_room(copies=len(storages) + 1):
            seconds = self._timed()
            # Another process may have finished first, and is using what it found.
            seconds = tuning_cache.recall_times(key, len(storages)) or seconds
        elif self._trial_of(seconds).overrules and not self._has_room(copies=1):
            seconds = []
        if rank_group is not None and len(rank_group) > 1:
            seconds = json.loads(first_proposed(f"trial {key}", json.dumps(seconds)))
        if seconds:
            tuning_cache.remember_times(key, seconds)
        return self._trial_of(seconds)

    def _trial_of(self, seconds: list[float]) -> Trial:
        storages = self.close.storages
        return Trial(storages[0], dict(zip(storages, seconds, strict=False)))

    def _key(self) -> str:
        """Names all that the outcome depends on. The plan may have had only a stand-in's tiles."""
        tiled, _ = stored_form(self.weight, Storage.MOSAIC, self.device)
        assert not isinstance(tiled, Tensor)
        precision = self.layout.precision
        return tuning_cache.digest(
            _gpu_and_versions(self.device),
            offered_paths(self.device, precision),
            (str(precision.activation), self.layout.keeps_wide_sums, self.dense_is_torch),
            _rough_census(tiled.census.whole()),
            [str(storage) for storage in self.close.storages],
            [(tokens, f"{count:.2g}") for tokens, count in self.close.calls],
        )

    def _has_room(self, *, copies: int) -> bool:
        """Tells whether the GPU can take so many dense copies of the weight, and multiply."""
        rows, cols = self.weight.shape
        tokens = self.close.calls[-1][0]
        precision = self.layout.precision
        weights = copies * rows * cols * precision.weight.nbytes
        needed = weights + 2 * tokens * (rows + cols) * precision.accumulator.nbytes
        return needed + _WORKING_BYTES <= _free_bytes(self.device)

    def _timed(self) -> list[float]:
        """Returns the time of the mean call in each storage, or nothing if it cannot be had."""
        device = self.device
        generator = torch.Generator(device).manual_seed(0)
        seconds = dict.fromkeys(self.close.storages, 0.0)
        try:
            products = {storage: self._product(storage) for storage in seconds}
            for tokens, count in self.close.calls:
                x = torch.empty(
                    tokens, self.weight.shape[1], dtype=self.weight.dtype, device=device
                )
                x.normal_(generator=generator)
                calls = {str(s): functools.partial(one, x) for s, one in products.items()}
                if not (found := _undisturbed_seconds(calls, device)):
                    return []
                for storage in seconds:
                    seconds[storage] += count * found[storage]
        except torch.OutOfMemoryError:
            return []
        return list(seconds.values())

    def _product(self, storage: Storage) -> Callable[[Tensor], Tensor]:
        is_partial = self.layout.keeps_wide_sums
        shard = ShardLinear(self.weight, device=self.device, storage=storage, partial=is_partial)
        matrix = shard.product.kernel.weight
        if self.dense_is_torch and storage is Storage.DENSE and isinstance(matrix, Tensor):
            return functools.partial(linear, weight=matrix.contiguous())
        return shard.product


def _undisturbed_seconds(calls: Mapping[str, Call], device: torch.device) -> dict[str, float]:
    """Returns the least time of each call, or nothing if other work on the GPU leaves it in doubt.

    Such work only ever adds to a time, and seldom adds the same twice.
    """
    for rounds in _ROUNDS:
        # A capture would make errors of what other threads of the caller's do meanwhile.
        timings = time_cold(calls, device, rounds=rounds, graphs=False)
        least = {name: sorted(timing.samples)[:2] for name, timing in timings.items()}
        if all(0 < first <= second < _AGREEMENT * first for first, second in least.values()):
            return {name: first for name, (first, _) in least.items()}
    return {}


def _rough_census(blocks: Blocks) -> str:
    """Describes one block by its shape, and roughly by its counts of tiles and nonzeros."""
    counts = [
        sorted(
            (str(f), round(math.log(n.item(), _ALIKE))) for f, n in tally.items() if n.item() > 0
        )
        for tally in (blocks.tiles, blocks.nonzeros)
    ]
    return f"{blocks.rows.item()}x{blocks.cols.item()} {counts}"


def _free_bytes(device: torch.device) -> int:
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + cached


@functools.cache
def _gpu_and_versions(device: torch.device) -> tuple[object, ...]:
    """Names the GPU, and the releases whose kernels run on it."""
    gpu = torch.cuda.get_device_properties(device)
    versions = map(installed_version, (DISTRIBUTION, "torch", "triton"))
    return gpu.name, gpu.multi_processor_count, *versions
