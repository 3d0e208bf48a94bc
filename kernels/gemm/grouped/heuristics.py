"""Launch choice for the tuned grouped kernels, by the SM cost model that the planner reads."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from sonic.core.census import Blocks
from sonic.core.cost import routed, sm
from sonic.core.cost.paths import TUNED
from sonic.core.cost.routing import ExpertLoad
from sonic.core.matmul import Matmul
from sonic.core.precision import Precision
from sonic.kernels.gemm.grouped.configs import arena_kib, config_for
from sonic.kernels.gemm.tuned.configs import Config
from sonic.kernels.gemm.tuned.heuristics import Gpu


@dataclass(frozen=True)
class GroupedChoice:
    """One way to launch a tuned grouped kernel."""

    config: Config
    narrower: tuple[int, ...]
    programs: int
    most_split: int
    """The last wave is cut along `in` only if it has at most so many units."""
    least_share: int
    """A program then takes at least so many steps."""


def ranked(
    path: str,
    expert: Blocks,
    precision: Precision,
    band_steps: Mapping[int, int],
    load: ExpertLoad,
    gpu: Gpu,
) -> list[GroupedChoice]:
    """Returns a choice for each shape, best first. `band_steps` is keyed by the band's height."""
    kernel = TUNED[path]
    shapes = routed.routed_shapes(kernel, precision)
    configs = [config_for(path, shape, expert.tiles.keys(), precision) for shape in shapes]
    fitting = np.array([gpu.programs_per_sm(arena_kib(config)) for config in configs])
    programs = gpu.sm_count * fitting.clip(1, kernel.programs_per_sm)[:, None]

    load = ExpertLoad(*(np.reshape(amount, 1) for amount in load))
    units = routed.expected_units(expert, precision, load, kernel, sm.hopper_cores(precision))
    memory = gpu.memory_clocks(
        max(load.touched.item(), 1) * Matmul(expert, precision).tile_bytes.item()
    )
    busy, exposed = routed.launch_clocks(units, load.rows, programs, gpu.sm_count)
    clocks = (sm.overlapped(busy, memory) + exposed).min(0).ravel()

    # The size of the last wave is known only on the device, so every size is priced.
    left = np.arange(1, programs.max())
    loading = memory * left / units.number
    cut, fixup = routed.last_wave(units, left, programs)
    gains = sm.overlapped(cut, loading) + fixup < sm.overlapped(units.steps, loading)
    most_split = (gains * left).max(1, initial=0)
    shares = routed.least_share(units).ravel()
    return [
        GroupedChoice(
            configs[n],
            shapes[n].narrower,
            int(programs[n, 0]),
            int(most_split[n]),
            math.ceil(shares[n] * band_steps[shapes[n].band]),
        )
        for n in np.argsort(clocks, kind="stable")
    ]
