"""Runs a weight on a tuned kernel.

Each weight prepares a launch once for each size of batch. A call then only fills in the addresses
of `x` and `y`.
"""

import copy
import functools
import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from sonic.core.alignment import VECTOR, padded_size
from sonic.core.cost import expansion
from sonic.core.cost.paths import TUNED
from sonic.core.dtypes import NarrowType
from sonic.core.matmul import Matmul
from sonic.core.tiles import TILE, tiles_along
from sonic.kernels.gemm.interface import (
    Buffers,
    Target,
    empty_on_current_gpu,
    new_matrix,
    tile_layout,
    torch_dtype,
)
from sonic.kernels.gemm.padding import padded
from sonic.kernels.gemm.tuned import heuristics
from sonic.kernels.gemm.tuned.code_panels import lay_out
from sonic.kernels.gemm.tuned.configs import FLAG_BYTES, OPERAND_BYTES, configs_for
from sonic.kernels.gemm.tuned.heuristics import Choice, Gpu
from sonic.kernels.gemm.tuned.round_x import round_together
from sonic.kernels.gemm.tuned.steps import Steps, walk
from sonic.kernels.gemm.tuned.transposed import PanelProducts
from sonic.kernels.jit import tuning_cache
from sonic.kernels.jit.contexts import (
    describe_gpu,
    green_sm_count,
    has_current_context,
    is_in_primary_context,
    primary_context,
)
from sonic.kernels.jit.cuda import capability_of, run_outside_capture
from sonic.kernels.jit.driver import LoadedKernel, PreparedLaunch
from sonic.kernels.mosaic.tiled import Tiled

_ONE_LAUNCH = 4096
"""Larger batches go in powers of two, which bounds the number of schedules that a layer keeps."""
_MOST_TILES_OF_OUTPUT = 1 << 15
"""One launch makes at most so many tiles of `y`, which bounds the size of its schedule."""
_NEVER_EXPANDED = 128
"""A batch of up to so many tokens reads each tile once, and so gains nothing from a dense copy."""
_COPY_ALIGNMENT = 16
"""TMA and `cp.async` need each row of `x` to start at a multiple of so many bytes."""


@dataclass(frozen=True, eq=False)
class _ScheduledLaunch:
    """Holds a launch, the table that it follows, and the size of its stream-K workspace."""

    prepared: PreparedLaunch
    segments: Tensor
    partial_bytes: int
    flag_bytes: int

    def run(
        self, y: Tensor, x: int, batch: int, cols: int, stride: int, token_scales: int, stream: int
    ) -> None:
        """Multiplies into `y` the matrix at address `x`, whose rows are `stride` apart."""
        partials = 0
        if self.partial_bytes:
            # The allocator gives a workspace at each call, so streams and graphs never share one.
            workspace = new_matrix(y, 1, self.partial_bytes + self.flag_bytes, torch.uint8)
            partials = workspace.data_ptr()
        self.prepared.run(
            x=x,
            x_cols=cols,
            x_stride=stride,
            batch=batch,
            y=y.data_ptr(),
            partials=partials,
            flags=partials + self.partial_bytes,
            token_scales=token_scales,
            stream=stream,
        )


class TunedKernel:
    """Multiplies a weight without scattered tiles on the `hopper` or the `ampere` path."""

    def __init__(
        self,
        name: str,
        weight: Tiled,
        target: Target,
        load_kernel: Callable[..., LoadedKernel],
    ) -> None:
        """Lays the weight out.

        `load_kernel` takes a config, whether `x` is transposed, and `pushes` if the epilogue does.
        """
        self.name = name
        self.target = target
        self._load_kernel = load_kernel
        self._precision = target.precision(weight.dtype, weight.quantization)
        rounding = target.rounding if name == "hopper" else None
        self._least_rounded_batch = rounding.least_batch if rounding else math.inf
        self._rows, self._cols = weight.census.shape
        self._padded_cols = padded_size(self._cols)
        self._device_index = target.device.index
        is_regular = _are_aligned(0, self._cols, self._cols)
        self._most_repeated_batch = min(_NEVER_EXPANDED * is_regular, self._least_rounded_batch - 1)

        is_quantised = weight.quantization is not None
        self.weight = lay_out(weight, target.device, compacts=TUNED[name].compacts)
        # The last band may have a row of tiles beyond the weight, whose bias is read too.
        self._bias = torch.zeros(
            (tiles_along(self._rows) + 1) * TILE,
            dtype=torch_dtype(self._precision.accumulator),
            device=target.device,
        )
        if target.bias is not None:
            self._bias[: self._rows] = target.bias
        self.tensors = tuple(self.weight.arguments.values())
        own_bias = None if target.bias is None else self._bias[: self._rows]
        self._products = PanelProducts(self.weight, self._precision, own_bias)
        self.buffers = Buffers(values=self.tensors, bias=(self._bias, self._products.zeros))

        self.steps: dict[int, Steps] = {}
        self._step_tables: dict[int, Tensor] = {}
        for band in {config.band for config in configs_for(name, weight.census, self._precision)}:
            self.steps[band], table = walk(
                weight.census,
                self.weight.lines,
                self.weight.offsets,
                band,
                is_quantised=is_quantised,
                is_compact=self.weight.is_compact,
            )
            self._step_tables[band] = torch.from_numpy(table).to(target.device)
        self._by_batch: dict[tuple[int, bool, bool, int | None], _ScheduledLaunch] = {}
        self._by_choice: dict[tuple[Choice, int, bool], _ScheduledLaunch] = {}
        self._pusher: TunedKernel | None = None

    @property
    def gpu(self) -> Gpu:
        """Describes the GPU as the current stream sees it."""
        if not has_current_context(self._device_index):
            with primary_context(self._device_index):
                return self.gpu
        stream = torch._C._cuda_getCurrentRawStream(self._device_index)
        return describe_gpu(self.target.device, green_sm_count(stream))

    def __call__(self, x: Tensor) -> Tensor:
        batch = x.shape[0]
        if batch > _NEVER_EXPANDED and self._expands(batch):
            return self._products.expander(x, self.target.out_dtype, transposed=False)
        y = new_matrix(x, batch, self._rows, self.target.out_dtype)
        rounds = batch >= self._least_rounded_batch
        if batch <= _ONE_LAUNCH:
            return self._run(x, y, rounds)
        sizes = self.launch_sizes(batch)
        for x_part, y_part in zip(x.split(sizes), y.split(sizes), strict=True):
            self._run(x_part, y_part, rounds)
        return y

    def repeat(self, x: Tensor) -> Tensor | None:
        """Multiplies a contiguous `x` of any rank by a launch that is ready, or else gives None.

        A decode step takes the host's time, of which reshaping `x` and `y` would be a fifth.
        """
        batch, shape, strides = _tokens_and_result(x.shape, self._rows)
        launch = self._by_batch.get((batch, False, False, None))
        if launch is None or batch > self._most_repeated_batch or not x.is_contiguous():
            return None
        index = self._device_index
        address = x.data_ptr()
        is_here = torch._C._cuda_getDevice() == index and is_in_primary_context(index)
        if address % _COPY_ALIGNMENT or not is_here:
            return None
        stream = torch._C._cuda_getCurrentRawStream(index)
        if stream and green_sm_count(stream) is not None:
            return None
        y: Tensor = empty_on_current_gpu(shape, strides, self.target.out_dtype)
        launch.run(y, address, batch, self._cols, self._cols, 0, stream)
        return y

    def transposed(self, y: Tensor, dtype: torch.dtype) -> Tensor:
        return self._products.transposed(y, dtype)

    @functools.cached_property
    def least_expanded_batch(self) -> float:
        """Gives the batch from which it is faster to expand the tiles for cuBLAS, or infinity."""
        census = self.weight.census
        configs = configs_for(self.name, census, self._precision)
        clocks = heuristics.clocks_per_token(configs, self.steps, self._precision)
        capability = capability_of(self.target.device)
        return expansion.least_expanded_batch(census, expansion.tuned_tiles(clocks, capability))

    def write(self, x: Tensor, y: Tensor) -> bool:
        """Multiplies into `y`, if that takes one launch."""
        batch = x.shape[0]
        if batch > _ONE_LAUNCH or (batch > _NEVER_EXPANDED and self._expands(batch)):
            return False
        self._run(x, y, batch >= self._least_rounded_batch)
        return True

    def push(self, x: Tensor, table: Tensor, alignment: int) -> bool:
        """Multiplies into each matrix of a table, if their rows are aligned as its own would be."""
        if self._pusher is None:
            # It shares the weight, and has launches of its own.
            self._pusher = copy.copy(self)
            self._pusher._load_kernel = functools.partial(self._load_kernel, pushes=True)
            self._pusher._by_batch = {}
            self._pusher._by_choice = {}
        return alignment % store_vector(self._rows) == 0 and self._pusher.write(x, table)

    @property
    def layout(self) -> Hashable:
        tiles = self.weight.lines.tobytes(), self.weight.is_compact.tobytes()
        return self.name, self._precision, tile_layout(self.weight.census), *tiles

    def adopt_census(self, source: Self) -> None:
        self.weight.census = source.weight.census
        self.weight.quantization = source.weight.quantization

    def launch_sizes(self, batch: int) -> list[int]:
        """Cuts a batch into the parts that each get a launch."""
        most = max(_MOST_TILES_OF_OUTPUT // tiles_along(self._rows) * TILE, _ONE_LAUNCH)
        sizes = []
        while batch:
            left = min(batch, most)
            sizes.append(left if left <= _ONE_LAUNCH else 1 << (left.bit_length() - 1))
            batch -= sizes[-1]
        return sizes

    def size_class(self, batch: int, needs_sixteen: bool) -> int:
        """Gives the batch whose launch serves this one.

        Only quantised weights have a batch tile of 8, and not for a transposed or a rounded `x`.
        """
        has_eight = self.weight.quantization is not None and not needs_sixteen
        return heuristics.size_class(batch, 8 if has_eight else 16)

    def rounds(self, batch: int) -> bool:
        """Says whether a call with so many tokens rounds them to 8 bits."""
        return batch >= self._least_rounded_batch

    def choices(self, batch: int, rounds: bool = False) -> list[Choice]:
        """Lists the reasonable ways to launch, with the one predicted to be fastest first."""
        gpu = self.gpu
        matmul = self._matmul(batch, rounds)
        configs = configs_for(self.name, self.weight.census, matmul.precision, gpu.bytes_in_flight)
        return [choice for _, choice in heuristics.ranked(configs, self.steps, matmul, gpu)]

    def tuning_key(self, batch: int, rounds: bool = False) -> str:
        """Gives the key under which the tuning cache keeps the choice for this batch."""
        census = self.weight.census
        tiles = (census.tile_rows, census.tile_cols, self.weight.lines)
        return tuning_cache.key_of(self.name, self.gpu, self._matmul(batch, rounds), tiles)

    def forget_choices(self) -> None:
        """Makes the next call at each batch look in the tuning cache again."""
        self._by_batch = {}
        if self._pusher is not None:
            self._pusher.forget_choices()

    def run_as(self, choice: Choice, x: Tensor, y: Tensor | None = None) -> Tensor:
        """Multiplies in one launch, with `choice` in place of the usual one."""
        if y is None:
            y = x.new_empty((len(x), self._rows), dtype=self.target.out_dtype)
        return self._run(x, y, choice.config.rounds, choice)

    def _expands(self, batch: int) -> bool:
        is_faster = self.least_expanded_batch <= batch < self._least_rounded_batch
        return is_faster and self._products.can_expand

    def _matmul(self, batch: int, rounds: bool) -> Matmul:
        return Matmul(
            self.weight.census.whole(), self._precision.with_rounded_x(rounds), batch=batch
        )

    def _run(self, x: Tensor, y: Tensor, rounds: bool, choice: Choice | None = None) -> Tensor:
        index = self._device_index
        is_primary = is_in_primary_context(index)
        if not (is_primary or has_current_context(index)):
            with primary_context(index):
                return self._run(x, y, rounds, choice)
        stream = torch._C._cuda_getCurrentRawStream(index)

        batch, cols = x.shape
        token_scales = 0
        if rounds:
            assert isinstance(self._precision.weight, NarrowType)
            x = round_together(x, self._precision.weight, True)
            cols = x.shape[1]
            token_scales = x.data_ptr() + batch * cols
        token_stride, column_stride = x.stride()
        address = x.data_ptr()
        transposed = False
        if column_stride == 1 and _are_aligned(address, token_stride, cols):
            stride = token_stride
        elif token_stride == 1 and _are_aligned(address, column_stride, batch):
            stride = column_stride
            transposed = True
        elif token_stride == 1 and column_stride > 1 and batch >= VECTOR:
            # A copy that only realigns is several times faster than one that transposes.
            x = padded(x.t(), stride := padded_size(batch))
            address = x.data_ptr()
            transposed = True
        else:
            x = padded(x, self._padded_cols)
            address = x.data_ptr()
            stride = cols = self._padded_cols

        if choice is None:
            # The default stream belongs to the current context.
            sm_count = None if is_primary and not stream else green_sm_count(stream)
            key = (batch, transposed, rounds, sm_count)
            launch = self._by_batch.get(key) or self._choose_launch(*key)
        else:
            launch = self._prepare_launch(choice, batch, transposed)
        launch.run(y, address, batch, cols, stride, token_scales, stream)
        return y

    def _choose_launch(
        self, batch: int, transposed: bool, rounds: bool, sm_count: int | None
    ) -> _ScheduledLaunch:
        """Gives a batch the launch of its size class, which is chosen on first use."""
        size = self.size_class(batch, transposed or rounds)
        launch = self._by_batch.get((size, transposed, rounds, sm_count))
        if launch is None:
            choice = tuning_cache.recall(self.tuning_key(size, rounds), self.choices(size, rounds))
            launch = self._prepare_launch(choice, size, transposed)
            self._by_batch[size, transposed, rounds, sm_count] = launch
        return self._by_batch.setdefault((batch, transposed, rounds, sm_count), launch)

    def _prepare_launch(self, choice: Choice, batch: int, transposed: bool) -> _ScheduledLaunch:
        config = choice.config
        batch_tiles = choice.tiles(batch)
        key = (choice, batch_tiles, transposed)
        if key in self._by_choice:
            return self._by_choice[key]
        matmul = self._matmul(batch, config.rounds)
        schedule = heuristics.schedule(choice, self.steps[config.band], matmul)
        segments = self._upload(torch.from_numpy(schedule.segments))
        prepared = PreparedLaunch(
            run_outside_capture(self.target.device, lambda: self._load_kernel(config, transposed)),
            schedule.programs,
            choice.cluster,
            **{name: tensor.data_ptr() for name, tensor in self.weight.arguments.items()},
            steps=self._step_tables[config.band].data_ptr(),
            read_once=batch_tiles == 1,
            rows=self._rows,
            cols=self._cols,
            segments=segments.data_ptr(),
            bias=self._bias.data_ptr(),
        )
        slots = schedule.slots * choice.cluster * config.band
        slot_bytes = config.batch_tile * TILE * self._precision.accumulator.nbytes
        launch = _ScheduledLaunch(prepared, segments, slots * slot_bytes, slots * FLAG_BYTES)
        # A launch is never replaced, since a captured graph may be reading its table.
        return self._by_choice.setdefault(key, launch)

    def _upload(self, table: Tensor) -> Tensor:
        """Copies a table to memory that no graph claims, and that outlasts this stream's work."""
        device = self.target.device
        stream = torch.cuda.current_stream(device)
        is_captured = torch.cuda.is_current_stream_capturing()
        if not is_captured and green_sm_count(stream.cuda_stream) is not None:
            # With `record_stream`, the allocator would use this stream after its context's end.
            return table.to(device)
        uploaded = run_outside_capture(device, lambda: table.to(device))
        if not is_captured:
            uploaded.record_stream(stream)
        return uploaded


@functools.lru_cache(maxsize=256)
def _tokens_and_result(
    shape: torch.Size, rows: int
) -> tuple[int, tuple[int, ...], tuple[int, ...]]:
    """Counts the tokens of an `x` of this shape, and gives the shape and the strides of `y`."""
    result = (*shape[:-1], rows)
    strides = tuple(math.prod(result[axis + 1 :]) for axis in range(len(result)))
    return math.prod(shape[:-1]), result, strides


def store_vector(rows: int) -> int:
    """Gives how many adjacent results a kernel stores at once, for a weight of so many rows."""
    return 4 if rows % 4 == 0 else 1


def _are_aligned(address: int, stride: int, length: int) -> bool:
    """Says whether contiguous runs of `length` values, `stride` apart, can be copied in place."""
    return not (address | stride * OPERAND_BYTES) % _COPY_ALIGNMENT and stride >= length
