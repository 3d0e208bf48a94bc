"""The shapes in which the tuned grouped kernels are compiled."""

from collections.abc import Collection
from dataclasses import dataclass, replace

from sonic.core.cost.routed import SORTED_IN_KERNEL, RoutedShape
from sonic.core.precision import Precision
from sonic.core.tiles import Format
from sonic.kernels.gemm.tuned.configs import Config, NarrowStage, Variant
from sonic.kernels.gemm.tuned.steps import READ_AHEAD

MOST_SEGMENTS = 127
"""A program's list of work has room for so many segments, and a mark after the last."""
SEGMENT_BYTES = 32
TABLES_KIB = ((MOST_SEGMENTS + 1) * SEGMENT_BYTES + 2 * SORTED_IN_KERNEL) // 1024
"""That list and the sorted slots take so much shared memory, after the stages and mbarriers."""
MOST_EXPERTS = 1022
"""The counters of so many experts fit in the stages of any configuration."""
_ROOM_KIB = {"hopper": 225 - TABLES_KIB, "ampere": 97 - TABLES_KIB}
"""The stages may take so much. Consumer cards give a program 99 KiB."""
_BYTES_IN_FLIGHT = 76 << 10
"""An SM keeps an H200's memory busy with so much of the weight on its way. More reads slower."""


@dataclass(frozen=True)
class GroupedVariant:
    """Holds all that one compilation of a tuned grouped kernel depends on."""

    tiles: Variant
    """This is the variant of the single matmul whose tile code it runs."""
    bins: int
    """Slots are sorted into so many bins: one for each expert, one for none, and one to spare."""
    narrower: tuple[int, ...] = ()
    """Tensor cores also take these numbers of tokens, widest first, where a tile has no more."""


def tables_offset(config: Config) -> int:
    """Gives the place of a program's list of work in its shared memory."""
    return config.stages * config.stage_bytes + 1024


def arena_kib(config: Config) -> int:
    """Gives the shared memory that a grouped kernel lays out itself."""
    return max(config.arena_kib, tables_offset(config) // 1024 + TABLES_KIB)


def config_for(
    path: str, shape: RoutedShape, formats: Collection[Format], precision: Precision
) -> Config:
    """Gives the stages of a shape, for experts whose tiles have these formats."""
    config = Config(path, shape.batch_tile, shape.band, stages=1)
    if precision.scales is None:
        config = replace(config, only_dense=Format.TWO_FOUR not in formats)
    else:
        config = replace(config, narrow=NarrowStage.of(precision, dense=Format.DENSE in formats))
    in_flight = round(_BYTES_IN_FLIGHT / (shape.band * config.slot_bytes))
    wanted = max(in_flight, 6 if shape.batch_tile >= 64 else 4)
    # The `ampere` kernel reads the table as many steps past its end as it has stages.
    return replace(
        config, stages=min(wanted, _ROOM_KIB[path] * 1024 // config.stage_bytes, READ_AHEAD)
    )


def bins_for(experts: int) -> int:
    """Gives the number of bins, which is the same for most models so that they share kernels."""
    return max(1 << (experts + 1).bit_length(), 256)
