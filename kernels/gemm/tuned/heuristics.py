"""Launch choice: picks a configuration and a division of work by the SM cost model, untimed.

It prices the exact steps of one weight. Only their ratios decide, so every GPU is priced with
Hopper's tensor cores, and neither the power limit nor what is in L2 already is counted.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from sonic.core.cost import sm
from sonic.core.cost.paths import PATHS, TUNED
from sonic.core.matmul import Matmul
from sonic.core.precision import Precision
from sonic.core.tiles import COMPACT_HEADER_BYTES, Format
from sonic.kernels.gemm.tuned.configs import CLUSTERS, LINE_BYTES, Config
from sonic.kernels.gemm.tuned.scheduler import Schedule, UnitCosts, make_schedule
from sonic.kernels.gemm.tuned.steps import Steps, TileOp

_SUSTAINED_CLOCK_HZ = 1.72e9
"""The clock that an H100 sustains over a mix of products, which turns memory's time into clocks."""
_LOADED_LATENCY_S = 2.1e-6
"""The time from a stage's being freed to its being multiplied again, when memory is busy."""
_TOKENS_IN_A_WAVE = 2048
"""The rows of `x` that the programs of one wave cover, so that they stay in L2."""
_WORK = {
    TileOp.SPARSE_HALF: (Format.TWO_FOUR, 0.5),
    TileOp.SPARSE_WHOLE: (Format.TWO_FOUR, 1.0),
    TileOp.DENSE_HALF: (Format.DENSE, 0.5),
    TileOp.DENSE_WHOLE: (Format.DENSE, 1.0),
}
"""The format of the tile that each plain operation of a step multiplies, and how much of it."""


@dataclass(frozen=True)
class Gpu:
    """The figures of a GPU that launch choice reads, as the current CUDA context has them."""

    sm_count: int
    shared_bytes_per_sm: int
    dram_bytes_per_s: float
    """The memory's bandwidth, or 0 if the driver gives no clock. Then L2 alone limits the loads."""

    @property
    def bytes_in_flight(self) -> float:
        """The bytes that each SM must have on their way to keep memory busy. More read slower."""
        return self.dram_bytes_per_s * _LOADED_LATENCY_S / self.sm_count

    def programs_per_sm(self, arena_kib: int) -> int:
        """Counts the programs of this size that fit on an SM. The system takes 1 KiB for each."""
        return self.shared_bytes_per_sm // ((arena_kib + 1) * 1024)

    def memory_clocks(self, nbytes: float) -> float:
        """Returns the clocks in which memory delivers so many bytes to a tuned kernel."""
        bytes_per_s = self.dram_bytes_per_s * PATHS["hopper"].bandwidth_share
        return nbytes / bytes_per_s * _SUSTAINED_CLOCK_HZ if bytes_per_s else 0.0


@dataclass(frozen=True)
class Choice:
    """One way to launch a tuned kernel."""

    config: Config
    programs: int
    """The size of the persistent grid. A cluster counts as one program."""
    cluster: int = 1
    """The SMs that take neighbouring batch tiles and share each load of the weight."""
    pieces: int = 1
    """The most pieces into which stream-K cuts one output tile."""

    def tiles(self, batch: int) -> int:
        """Returns how many programs it takes to cover the batch."""
        return -(-batch // (self.config.batch_tile * self.cluster))


def size_class(batch: int, narrowest: int = 16) -> int:
    """Returns the largest batch that has the same batch tiles, and so the same choice."""
    return next((n for n in (narrowest, 16, 32) if batch <= n), -(-batch // 64) * 64)


def ranked(
    configs: Sequence[Config], steps: Mapping[int, Steps], matmul: Matmul, gpu: Gpu
) -> list[tuple[float, Choice]]:
    """Returns the reasonable choices with their clocks, best first. `steps` is keyed by band."""
    batch = int(matmul.batch)
    priced = [
        option
        for config in configs
        if min(batch, 64) <= config.batch_tile < 4 * batch or config.batch_tile == 16 >= batch
        for cluster in (CLUSTERS[config.path] if batch > config.batch_tile else (1,))
        if cluster <= gpu.sm_count
        for option in _divisions(config, cluster, steps[config.band], matmul, gpu)
    ]
    return sorted(priced, key=lambda option: option[0])


def clocks_per_token(
    configs: Sequence[Config], steps: Mapping[int, Steps], precision: Precision
) -> float:
    """Returns the least SM clocks that each token of a very wide batch takes, in all."""
    return min(
        float(_costs(steps[c.band], c, max(CLUSTERS[c.path]), precision).steps.sum())
        / (c.batch_tile * (2 if c.shares_sm else TUNED[c.path].programs_per_sm))
        for c in configs
    )


def schedule(choice: Choice, steps: Steps, matmul: Matmul) -> Schedule:
    """Divides the product's steps among the programs of `choice`."""
    return make_schedule(
        steps.band_starts,
        _costs(steps, choice.config, choice.cluster, matmul.precision),
        tiles=choice.tiles(int(matmul.batch)),
        tiles_at_once=choice.tiles(_TOKENS_IN_A_WAVE),
        programs=choice.programs,
        pieces=choice.pieces,
    )


def _divisions(
    config: Config, cluster: int, steps: Steps, matmul: Matmul, gpu: Gpu
) -> Iterator[tuple[float, Choice]]:
    """Prices a configuration with whole output tiles, and then with ever finer stream-K."""
    fitting = gpu.programs_per_sm(config.arena_kib)
    most = config.programs_per_sm * TUNED[config.path].programs_per_sm
    room = gpu.sm_count // cluster * max(min(fitting, most), 1)
    batch_tiles = Choice(config, room, cluster).tiles(int(matmul.batch))
    costs = _costs(steps, config, cluster, matmul.precision)
    longest_first = np.sort(steps.per_band(costs.steps))[::-1] + costs.store
    tiles = np.repeat(longest_first, batch_tiles)

    weight_bytes = float(steps.lines.sum() * LINE_BYTES)
    x_bytes = float(steps.halves.sum() * cluster * config.x_bytes / 2)
    l2_clocks = sm.l2_clocks(batch_tiles * (weight_bytes + x_bytes), gpu.sm_count)
    loading = np.maximum(gpu.memory_clocks(weight_bytes), l2_clocks)

    # Half the SMs can saturate memory, so waves of equal width lose nothing to a wider, ragged one.
    waves = -(-len(tiles) // room)
    programs = -(-len(tiles) // waves)
    start = sm.THIRD_PROGRAM_CLOCKS * (config.programs_per_sm > 2)
    clocks = start + sm.overlapped(tiles[::programs].sum(), loading)
    yield float(clocks), Choice(config, programs, cluster)

    epilogue = sm.Epilogue(costs.store, costs.publish, costs.gather)
    for pieces in sm.STREAM_K_PIECES:
        cut = sm.stream_k_clocks(tiles.sum(), tiles[0], len(tiles), room, pieces, epilogue)
        clocks = start + sm.overlapped(cut.busiest, loading) + cut.fixup
        yield float(clocks), Choice(config, room, cluster, pieces)
        if cut.busiest < 1.01 * cut.even or pieces >= len(steps.ops):
            break


def _costs(steps: Steps, config: Config, cluster: int, precision: Precision) -> UnitCosts:
    """Prices each step of the weight, and the epilogue, for one configuration."""
    step_bytes = steps.lines * LINE_BYTES
    multiply = np.select(
        [steps.ops == op for op in _WORK],
        [
            share * sm.multiply_clocks(format, config.batch_tile, precision)
            for format, share in _WORK.values()
        ],
    )
    is_compact = steps.ops == TileOp.COMPACT
    is_bitmap = is_compact | (steps.ops == TileOp.BITMAP)
    # A compact tile takes about so many bytes for each nonzero.
    nonzeros = (step_bytes - COMPACT_HEADER_BYTES) / 3.6
    multiply = multiply + is_bitmap * sm.bitmap_clocks(nonzeros, is_compact, config.batch_tile)
    has_bitmap = is_bitmap.any(1)
    turnarounds = np.where(is_bitmap, sm.bitmap_turnarounds(is_compact), 1.0).max(1)
    if config.rounds:
        starts_run = (steps.ops != np.roll(steps.ops, 1, axis=0)).any(1)
        turnarounds = sm.RUN_TURNAROUNDS * starts_run
    loaded_bytes = step_bytes.sum(1) / cluster + steps.halves * config.x_bytes / 2
    on_the_sm = multiply.sum(1) * config.programs_per_sm
    clocks = sm.step_clocks(on_the_sm, multiply.max(1), turnarounds, loaded_bytes)
    epilogue = sm.epilogue_clocks(config.batch_tile, config.band, precision, bool(config.bitmaps))
    kernel = TUNED[config.path]
    slowdown = np.where(has_bitmap, kernel.bitmap_step_slowdown, kernel.step_slowdown)
    return UnitCosts(clocks * slowdown, *map(float, epilogue))
