"""The shapes in which the tuned kernels are compiled."""

from dataclasses import dataclass, replace

import numpy as np

from sonic.core.census import Ints, TileCensus
from sonic.core.cost.paths import TUNED
from sonic.core.cost.sm import shares_an_sm
from sonic.core.dtypes import DType, NarrowType
from sonic.core.precision import Precision, Scaling
from sonic.core.tiles import (
    COMPACT_HEADER_BYTES,
    FULLEST_COMPACT,
    STRIPED_HEADER_BYTES,
    TILE,
    Format,
)
from sonic.kernels.gemm.tuned.steps import READ_AHEAD

LINE_BYTES = 128
"""Sizes and offsets in the panels are counted in lines of so many bytes."""
LINE_WORDS = LINE_BYTES // 2
"""A line has so many 16-bit words."""
PANEL_BYTES = 8192
"""A panel is 128 rows of 32 values."""
SPARSE_HALF_BYTES = PANEL_BYTES + 1024
"""64 columns of a 2:4 tile take a panel of values, and their positions."""
POSITION_BYTES = 2048
"""The positions of a whole 2:4 tile take so many bytes."""
INTERLEAVED_GROUPS = (0, 4, 1, 5, 2, 6, 3, 7)
"""8-bit operands have the groups of four within each 32 columns in this order."""

PTX_TYPES = {DType.FP16: "f16", DType.BF16: "bf16", NarrowType.FP8: "e4m3", NarrowType.INT8: "s8"}
"""These are the types that the kernels' MMA instructions take, with their names in PTX."""
OPERAND_BYTES = 2
"""The size of a value of `x`, unless it is rounded."""
FLAG_BYTES = 8
"""Each slot of the stream-K workspace has a flag of this size."""

MOST_SPARE_LINES = 6
"""A striped tile may take so many more lines than its values fill."""

_HOPPER_SM_KIB = 228
"""The programs on an SM share so much memory, and the system takes 1 KiB for each."""
_PLAIN_SLOT_KIB = 18
"""A whole 2:4 tile, or half of a dense one, fits in so much."""
_COMPACT_SLOT_KIB = 12
"""A compact tile fits in so much."""
_COMPACT_SPARE_BYTES = 4 * LINE_BYTES
_BITMAP_SLOTS_KIB = (8, _COMPACT_SLOT_KIB, _PLAIN_SLOT_KIB, 27)
"""A kernel for bitmap tiles has the least of these rooms that holds the weight's largest step."""
_ROOM_KIB = {"hopper": 222, "ampere": 98}
"""A program's stages may take so much. Consumer cards give a program 99 KiB."""


@dataclass(frozen=True)
class NarrowStage:
    """Says what a stage holds for a quantised weight."""

    slot_kib: int
    """This is the room for the largest of its tiles."""
    dense: bool
    """This says whether the kernel has the code and the room for dense tiles."""
    rounded: bool
    """This says whether `x` has been rounded to 8 bits."""
    shares_sm: bool = False
    """This says whether two programs of the Hopper kernel run on each SM."""

    @classmethod
    def of(cls, precision: Precision, *, dense: bool) -> "NarrowStage":
        """Gives the stage for 2:4 tiles of this precision, and with `dense` for dense ones too."""
        largest = code_tile_bytes(Format.DENSE if dense else Format.TWO_FOUR, precision)
        return cls(-(-largest // 1024), dense, bool(precision.rounded))


@dataclass(frozen=True)
class BitmapStage:
    """Says what a stage holds for a weight with bitmap tiles."""

    slot_kib: int
    """This is the room for the largest of its steps."""
    programs_per_sm: int = 1
    """So many programs of the Hopper kernel run on each SM."""


@dataclass(frozen=True)
class Config:
    """Gives the block shape and the pipeline depth of a tuned kernel."""

    path: str
    batch_tile: int
    """A program multiplies so many tokens at once."""
    band: int
    """A program multiplies so many rows of tiles at once, each on a warpgroup of its own."""
    stages: int
    bitmaps: BitmapStage | None = None
    narrow: NarrowStage | None = None
    only_dense: bool = False
    """This says whether a stage has room only for the half steps of 16-bit dense tiles."""

    @property
    def formats(self) -> tuple[Format, ...]:
        """Lists the formats of the tiles that the kernel can multiply."""
        if self.narrow is not None and not self.narrow.dense:
            return (Format.TWO_FOUR,)
        if self.bitmaps is None:
            return (Format.DENSE,) if self.only_dense else (Format.TWO_FOUR, Format.DENSE)
        has_room = self.bitmaps.slot_kib >= _PLAIN_SLOT_KIB
        return (*(Format.TWO_FOUR, Format.DENSE) * has_room, Format.BITMAP)

    @property
    def shares_sm(self) -> bool:
        return self.narrow is not None and self.narrow.shares_sm

    @property
    def programs_per_sm(self) -> int:
        """Counts the programs of the Hopper kernel that run on each SM."""
        return self.bitmaps.programs_per_sm if self.bitmaps else 1 + self.shares_sm

    @property
    def rounds(self) -> bool:
        """Says whether the kernel takes `x` rounded to 8 bits."""
        return self.narrow is not None and self.narrow.rounded

    @property
    def slot_bytes(self) -> int:
        """Gives a stage's room for one row of tiles."""
        stage = self.narrow or self.bitmaps
        plain_kib = 16 if self.only_dense else _PLAIN_SLOT_KIB
        return (stage.slot_kib if stage else plain_kib) * 1024

    @property
    def x_bytes(self) -> int:
        """Gives a stage's room for `x`."""
        return self.batch_tile * TILE * (1 if self.rounds or self.only_dense else OPERAND_BYTES)

    @property
    def stage_bytes(self) -> int:
        return self.x_bytes + self.band * self.slot_bytes

    @property
    def arena_kib(self) -> int:
        """Gives the shared memory that the kernel lays out itself: stages, then mbarriers."""
        used = self.stages * self.stage_bytes // 1024 + 1
        # With room for one more program, some SMs would take it while others idle.
        least = _HOPPER_SM_KIB // (self.programs_per_sm + 1) + 2
        return max(used, least) if self.path == "hopper" else used


@dataclass(frozen=True)
class Variant:
    """Holds all that one compilation of a tuned kernel depends on."""

    config: Config
    precision: Precision
    vector: int
    """So many outputs are stored at once: 4 where the rows of `y` are aligned for it, else 1."""
    transposed: bool = False
    """This says whether `x` lies in memory as [in, batch]."""


@dataclass(frozen=True)
class Codes:
    """Holds what a kernel must know of a quantised weight."""

    type: NarrowType
    scaling: Scaling
    group: int
    """So many columns of a tile share a scale."""
    zero_points: bool


@dataclass(frozen=True)
class Operands:
    """Holds all that the assembly which multiplies a step depends on."""

    batch_tile: int
    type: str
    """This is the name in PTX of the type in which the weight and `x` are multiplied."""
    transposed: bool
    quantised: Codes | None = None
    converts_fp8: bool = False
    """This says whether the kernel may use the instruction that widens fp8 to fp16."""
    idle_tokens: int = 0
    """The `hopper` kernel leaves out so many tokens at the end of the batch tile."""

    @property
    def codes(self) -> Codes:
        """Describes the weight, which must be quantised."""
        assert self.quantised is not None
        return self.quantised

    @property
    def scales_sums(self) -> bool:
        """Says whether a tile's scales multiply its sums, which are fewer than its values."""
        codes = self.quantised
        is_scaled = codes is not None and codes.scaling is not Scaling.ROWS and codes.group == TILE
        return is_scaled and self.batch_tile <= 16

    # `mainloop.accumulate` passes each of its operands once for each of a thread's sums.
    @property
    def weight(self) -> str:
        """Names the assembly operand with the address of the tile in shared memory."""
        return f"${2 * self.batch_tile}"

    @property
    def x(self) -> str:
        """Names the assembly operand with the address of `x` in shared memory."""
        return f"${3 * self.batch_tile}"

    @property
    def thread(self) -> str:
        """Names the assembly operand with the thread's number in its warpgroup."""
        return f"${4 * self.batch_tile}"

    def extra(self, number: int) -> str:
        """Names one of any further assembly operands."""
        return f"${(5 + number) * self.batch_tile}"


CLUSTERS = {"hopper": (1, 2), "ampere": (1,)}
"""So many SMs may share each load of the weight by multicast. The kernel learns it at launch."""

CONFIGS = {
    # At a narrow batch four stages cover the latency of memory, and eight read it 3% slower.
    "hopper": (
        Config("hopper", batch_tile=16, band=1, stages=4),
        Config("hopper", batch_tile=32, band=1, stages=4),
        Config("hopper", batch_tile=64, band=1, stages=6),
        Config("hopper", batch_tile=64, band=2, stages=4),
        Config("hopper", batch_tile=128, band=1, stages=4),
        Config("hopper", batch_tile=128, band=2, stages=3),
    ),
    # Consumer cards give a program at most 99 KiB.
    "ampere": (
        Config("ampere", batch_tile=16, band=1, stages=4),
        Config("ampere", batch_tile=32, band=1, stages=3),
        Config("ampere", batch_tile=64, band=1, stages=2),
    ),
}
"""These serve 16-bit weights without bitmap tiles."""

_BITMAP_SHAPES = {
    "hopper": (
        (16, 1, 3),
        (16, 1, 2),
        (16, 2, 1),
        (32, 1, 2),
        (32, 2, 1),
        (64, 1, 2),
        (64, 2, 1),
        (128, 2, 1),
    ),
    "ampere": ((16, 1, 1), (32, 1, 1), (64, 1, 1)),
}
"""These are the batch tiles, bands and programs to an SM for weights with bitmap tiles."""
_NARROW_SHAPES = {
    "hopper": (
        (8, 1),
        (8, 2),
        (16, 1),
        (16, 2),
        (32, 1),
        (32, 2),
        (64, 1),
        (64, 2),
        (128, 1),
        (128, 2),
    ),
    "ampere": ((8, 1), (16, 1), (32, 1), (64, 1)),
}
"""These are the batch tiles and bands for quantised weights, whose stages vary in size."""


def configs_for(
    path: str, census: TileCensus, precision: Precision, bytes_in_flight: float = 0.0
) -> tuple[Config, ...]:
    """Lists the configurations of a path that suit a weight with these tiles.

    A weight with quantised or bitmap tiles gets enough stages for each SM to keep
    `bytes_in_flight` of it.
    """
    if precision.scales is None:
        has_bitmaps = census.has(Format.BITMAP)
        return _bitmap_configs(path, census, bytes_in_flight) if has_bitmaps else CONFIGS[path]
    stage = NarrowStage.of(precision, dense=census.has(Format.DENSE))
    only_dense = stage.dense and not census.has(Format.TWO_FOUR)
    smallest = code_tile_bytes(Format.DENSE if only_dense else Format.TWO_FOUR, precision)
    configs = []
    for batch_tile, band in _NARROW_SHAPES[path]:
        shares_sm = path == "hopper" and bool(shares_an_sm(batch_tile, precision))
        if (shares_sm and band > 1) or (precision.rounded and batch_tile < 16):
            continue
        config = Config(path, batch_tile, band, 1, narrow=replace(stage, shares_sm=shares_sm))
        configs.append(replace(config, stages=_stages(config, bytes_in_flight / smallest)))
    return tuple(configs)


def code_tile_bytes(format: Format, precision: Precision) -> int:
    """Gives the size of a laid-out tile of a quantised weight, with its scales."""
    assert precision.scales is not None
    return format.tile_bytes(precision.weight) + precision.scales.tile_bytes


def most_bitmap_bytes(nonzeros: Ints, compacts: bool) -> Ints:
    """Bounds the sizes of laid-out bitmap tiles. One that would take more is not made compact."""
    spare = (MOST_SPARE_LINES + 1) * LINE_BYTES - 1
    striped = STRIPED_HEADER_BYTES + OPERAND_BYTES * nonzeros + spare
    # At worst each nonzero of a compact tile takes a whole pair.
    compact = COMPACT_HEADER_BYTES + 2 * OPERAND_BYTES * nonzeros + _COMPACT_SPARE_BYTES
    compact = np.minimum(compact, _COMPACT_SLOT_KIB * 1024)
    sizes: Ints = np.maximum(striped, compact * (compacts & (nonzeros <= FULLEST_COMPACT)))
    return sizes // LINE_BYTES * LINE_BYTES


def _bitmap_configs(path: str, census: TileCensus, bytes_in_flight: float) -> tuple[Config, ...]:
    """Lists the shapes that have room for two stages of a weight with bitmap tiles."""
    sizes = most_bitmap_bytes(census.nonzeros, TUNED[path].compacts)
    largest = np.where(census.stored_as(Format.BITMAP), sizes, _PLAIN_SLOT_KIB * 1024).max()
    slot_kib = next(kib for kib in _BITMAP_SLOTS_KIB if kib * 1024 >= largest)
    configs = []
    for batch_tile, band, programs in _BITMAP_SHAPES[path]:
        config = Config(path, batch_tile, band, 0, BitmapStage(slot_kib, programs))
        # The mean tile fills about three quarters of its room.
        stages = _stages(config, bytes_in_flight / (0.75 * config.slot_bytes))
        configs.append(replace(config, stages=stages))
    return tuple(config for config in configs if config.stages >= 2)


def _stages(config: Config, tiles_in_flight: float) -> int:
    """Gives the depth of the pipeline for a weight with quantised or bitmap tiles."""
    programs = config.programs_per_sm
    fitting = _ROOM_KIB[config.path] // programs * 1024 // config.stage_bytes
    if config.path == "ampere":
        # That kernel reads the table as many steps past its end as it has stages.
        fitting = min(fitting, READ_AHEAD)
    is_wide = config.path == "hopper" and config.batch_tile >= 64
    least = 6 if is_wide else 4 if config.band * config.slot_bytes <= 24 * 1024 else 3
    wanted = round(tiles_in_flight / (programs * config.band))
    if config.bitmaps and config.path == "hopper":
        # A bitmap's stage is held for as long as memory takes to fill the next.
        return min(fitting, max(wanted + 1, 4 if is_wide else 2))
    return min(fitting, max(wanted, least))
