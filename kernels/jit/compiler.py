"""Compiles the tuned kernels, with or without a GPU.

This is the one place that joins a kernel to its tile scheduler and its epilogue.
"""

import contextlib
import hashlib
import io
import threading
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import triton
from triton.backends.compiler import GPUTarget
from triton.experimental.gluon import language as gl
from triton.experimental.gluon._runtime import GluonASTSource

from sonic.core.dtypes import NarrowType
from sonic.core.precision import Scaling
from sonic.core.tiles import Format
from sonic.kernels.gemm.grouped.configs import GroupedVariant, arena_kib, tables_offset
from sonic.kernels.gemm.grouped.kernels import (
    GatheredInput,
    ampere_grouped,
    hopper_grouped,
    store_in_slots,
)
from sonic.kernels.gemm.grouped.routing import BY_ROUTING
from sonic.kernels.gemm.interface import KernelFailure
from sonic.kernels.gemm.sm80.kernel import StridedInput, ampere_matmul
from sonic.kernels.gemm.sm90.kernel import hopper_matmul
from sonic.kernels.gemm.tuned.configs import PTX_TYPES, Codes, Operands, Variant
from sonic.kernels.gemm.tuned.epilogue import ADD_BIAS, SCALE_AND_ADD_BIAS, TileEpilogue
from sonic.kernels.gemm.tuned.mainloop import GemmShape, WeightStream
from sonic.kernels.gemm.tuned.stream_k import FROM_TABLE, TileScheduler, Workspace
from sonic.kernels.jit.selfcheck import compiler_errors

_KERNELS: dict[str, Any] = {"hopper": hopper_matmul, "ampere": ampere_matmul}
_GROUPED_KERNELS: dict[str, Any] = {"hopper": hopper_grouped, "ampere": ampere_grouped}
_HOPPER_LAUNCH_REGISTERS = {1: 168, 2: 128, 3: 80}
"""A thread starts with so many, by the programs on its SM. Producers then give most away."""
_one_at_a_time = threading.Lock()


@dataclass(frozen=True)
class Binary:
    """Holds a compiled kernel and what a launch must know of it."""

    variant: Variant
    name: str
    parameters: tuple[str, ...]
    """These are the names of the kernel's arguments in the driver's order, without their groups."""
    cubin: bytes
    ptx: str
    """This is empty if Triton is set to store only binaries."""
    threads: int
    shared_bytes: int


def compile_kernel(
    variant: Variant,
    capability: int,
    *,
    scheduler: TileScheduler = FROM_TABLE,
    epilogue: TileEpilogue | None = None,
) -> Binary:
    """Compiles a variant. Triton keeps the result on disk, so a later process only reads it."""
    epilogue = epilogue or _usual_epilogue(variant)
    signature = _signature(variant, scheduler, epilogue) | _input(variant)
    constants = partial(_Constants, variant, scheduler, epilogue)
    return _compile(_KERNELS[variant.config.path], signature, constants, variant, capability)


def compile_grouped(variant: GroupedVariant, capability: int) -> Binary:
    """Compiles a variant of the grouped kernel, which has the single matmul's epilogue."""
    tiles = variant.tiles
    usual = _usual_epilogue(tiles)
    epilogue = replace(usual, store=store_in_slots)
    signature = _signature(tiles, BY_ROUTING, epilogue)
    signature["input"] = GatheredInput(f"*{tiles.precision.activation}", "i64", "i32")
    widths = (tiles.config.batch_tile, *variant.narrower)

    def constants(parameters: tuple[str, ...], place: int = 0) -> _Constants:
        has_narrower = place + 1 < len(widths)
        return _Constants(
            tiles,
            BY_ROUTING,
            epilogue,
            parameters,
            path=tiles.config.path,
            bins=variant.bins,
            only_dense=tiles.config.only_dense,
            arena_kib=arena_kib(tiles.config),
            tables_offset=tables_offset(tiles.config),
            store_rows=usual.store,
            operands=replace(_operands(tiles), idle_tokens=widths[0] - widths[place]),
            narrower=constants(parameters, place + 1) if has_narrower else None,
            narrower_tokens=widths[place + 1] if has_narrower else 0,
        )

    return _compile(_GROUPED_KERNELS[tiles.config.path], signature, constants, tiles, capability)


def _usual_epilogue(variant: Variant) -> TileEpilogue:
    return ADD_BIAS if variant.config.narrow is None else SCALE_AND_ADD_BIAS


def _compile(
    function: Any,
    signature: dict[str, Any],
    make_constants: Callable[[tuple[str, ...]], "_Constants"],
    variant: Variant,
    capability: int,
) -> Binary:
    """Compiles a kernel whose constants are made from the names of its parameters."""
    config = variant.config
    leaves = list(_flatten(signature))
    parameters = tuple(name for _, name, _ in leaves)
    if len(set(parameters)) < len(parameters):
        raise ValueError(f"a launch sets arguments by name, but these repeat one: {parameters}")
    aligned = {place: [["tt.divisibility", 16]] for place, _, type in leaves if type[0] == "*"}

    # Triton 3.9 warns unless fusion is chosen. The kernels have no multiply and add to fuse.
    options: dict[str, object] = {"num_warps": 4, "enable_fp_fusion": False}
    if config.path == "hopper":
        options["maxnreg"] = _HOPPER_LAUNCH_REGISTERS[config.programs_per_sm]
    with compiler_errors():
        constants = make_constants(parameters)
        named = dict(zip(function.arg_names, [*signature.values(), "constexpr"], strict=True))
        source = GluonASTSource(function, named, {"C": constants}, aligned)
        # When the assembler fails, Triton prints the whole kernel.
        with _one_at_a_time, contextlib.redirect_stdout(io.StringIO()):
            compiled = triton.compile(source, GPUTarget("cuda", capability, 32), options)

    # The kernel addresses its arena from the start of shared memory. Triton places the largest
    # buffer first; anything before this one would have to be padded to 1 KiB or more.
    spare = compiled.metadata.shared - constants.arena_kib.value * 1024
    if not 0 <= spare < 1024 or compiled.metadata.global_scratch_size:
        raise KernelFailure(f"got an unexpected memory layout from Triton {triton.__version__}")
    return Binary(
        variant=variant,
        name=compiled.metadata.name,
        parameters=parameters,
        cubin=compiled.asm["cubin"],
        ptx=compiled.asm.get("ptx", ""),
        threads=compiled.metadata.num_warps * 32,
        shared_bytes=compiled.metadata.shared,
    )


def _signature(
    variant: Variant, scheduler: TileScheduler, epilogue: TileEpilogue
) -> dict[str, Any]:
    """Gives Triton's name for the type of each argument before those of `x`, in their order."""
    precision = variant.precision
    return {
        "weight": WeightStream(panels="*i8", steps="*i32", read_once="i32"),
        "shape": GemmShape(rows="i32", cols="i32", batch="i32"),
        "schedule": scheduler.argument_types,
        "workspace": Workspace(partials=f"*{precision.accumulator}", flags="*i64"),
        "output": epilogue.argument_types(precision),
    }


def _input(variant: Variant) -> dict[str, Any]:
    """Gives the type of the last argument of a single matmul, through which it reads `x`."""
    precision = variant.precision
    if variant.config.path == "ampere":
        return {"input": StridedInput(x=f"*{precision.activation}", x_stride="i64")}
    # The tensor map must come last, since Triton adds parameters for its shape after it.
    bits = precision.activation.bits
    layout = gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=bits, rank=2)
    box = f"{precision.activation}[{variant.config.batch_tile}, 64]"
    return {"x_map": f"tensordesc<{box},{layout!r}>"}


def _flatten(signature: Mapping[str, Any]) -> Iterator[tuple[tuple[int, ...], str, str]]:
    """Yields the place, the name and the type of each argument, also within NamedTuples."""
    for place, (name, type) in enumerate(signature.items()):
        if isinstance(type, str):
            yield (place,), name, type
        else:
            for inner, (field, field_type) in enumerate(type._asdict().items()):
                yield (place, inner), field, field_type


def _pairs_steps(variant: Variant) -> bool:
    """Says whether the kernel takes two steps at once, as it can for 2:4 tiles with no scales."""
    scales = variant.precision.scales
    # Three pairs of stages cover the latency of loading them, and two do not.
    has_room = variant.config.stages >= 6
    return variant.config.rounds and has_room and bool(scales and scales.scaling is Scaling.ROWS)


def _operands(variant: Variant) -> Operands:
    config, precision = variant.config, variant.precision
    codes = None
    if isinstance(precision.weight, NarrowType) and precision.scales is not None:
        scales = precision.scales
        codes = Codes(precision.weight, scales.scaling, scales.tile_group, scales.zero_points)
    type = PTX_TYPES[precision.operand]
    return Operands(config.batch_tile, type, variant.transposed, codes, config.path == "hopper")


class _Constants:
    """Holds all that a kernel knows at compile time, which it takes as its parameter `C`."""

    def __init__(
        self,
        variant: Variant,
        scheduler: TileScheduler,
        epilogue: TileEpilogue,
        parameters: tuple[str, ...],
        **further: object,
    ) -> None:
        """Takes the constants from a variant, and then sets any `further` ones by name."""
        config = variant.config
        self.batch_tile = gl.constexpr(config.batch_tile)
        self.band = gl.constexpr(config.band)
        self.stages = gl.constexpr(config.stages)
        self.plain_tiles = gl.constexpr(config.formats != (Format.BITMAP,))
        self.bitmaps = gl.constexpr(config.bitmaps is not None)
        self.slot_bytes = gl.constexpr(config.slot_bytes)
        self.x_bytes = gl.constexpr(config.x_bytes)
        self.stage_bytes = gl.constexpr(config.stage_bytes)
        self.arena_kib = gl.constexpr(config.arena_kib)
        self.transposed = gl.constexpr(variant.transposed)
        self.vector = gl.constexpr(variant.vector)
        self.is_quantised = gl.constexpr(config.narrow is not None)
        self.dense_codes = gl.constexpr(config.narrow is not None and config.narrow.dense)
        self.rounds = gl.constexpr(config.rounds)
        self.pairs_steps = gl.constexpr(_pairs_steps(variant))
        is_integer = variant.precision.rounded is NarrowType.INT8
        self.sum_type = gl.constexpr(gl.int32 if is_integer else gl.float32)
        self.operands = gl.constexpr(_operands(variant))
        if "x_map" in parameters:
            self.x_map_symbol = gl.constexpr(f"hopper_matmul_param_{parameters.index('x_map')}")
        self.fetch_segment = gl.constexpr(scheduler.fetch)
        self.splits_units = gl.constexpr(scheduler.splits_units)
        self.prefetch_output = gl.constexpr(epilogue.prefetch)
        self.store_output = gl.constexpr(epilogue.store)
        vars(self).update((name, gl.constexpr(value)) for name, value in further.items())

        # A Gluon function's `cache_key` covers its source, and that of all that it calls.
        values = [getattr(one.value, "cache_key", one.value) for one in vars(self).values()]
        self._digest = hashlib.sha256(repr(values).encode()).hexdigest()[:32]

    def __repr__(self) -> str:
        """Gives the text on which Triton keys its cache, and which it puts into symbols."""
        return f"constants_{self._digest}"
