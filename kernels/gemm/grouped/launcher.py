"""Runs the weights of experts on a tuned grouped kernel."""

import copy
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import partial
from typing import Self

import numpy as np
import torch
from torch import Tensor

from sonic.core.alignment import VECTOR
from sonic.core.cost.routed import SORTED_IN_KERNEL
from sonic.core.cost.routing import uniform_load
from sonic.core.tiles import TILE, tiles_along
from sonic.kernels.gemm.grouped import heuristics
from sonic.kernels.gemm.grouped.blocks import RoutedBlocks
from sonic.kernels.gemm.grouped.configs import MOST_SEGMENTS
from sonic.kernels.gemm.grouped.heuristics import GroupedChoice
from sonic.kernels.gemm.grouped.sorting import SlotSorter
from sonic.kernels.gemm.grouped.stack import Stack
from sonic.kernels.gemm.interface import Buffers, Target, new_matrix, tile_layout
from sonic.kernels.gemm.padding import padded
from sonic.kernels.gemm.tuned.code_panels import lay_out
from sonic.kernels.gemm.tuned.configs import FLAG_BYTES, OPERAND_BYTES
from sonic.kernels.gemm.tuned.steps import walk
from sonic.kernels.gemm.tuned.transposed import panel_reader
from sonic.kernels.jit.contexts import (
    describe_gpu,
    green_sm_count,
    has_current_context,
    is_in_primary_context,
    primary_context,
)
from sonic.kernels.jit.cuda import run_outside_capture
from sonic.kernels.jit.driver import LoadedKernel, PreparedLaunch
from sonic.kernels.jit.selfcheck import compiler_errors
from sonic.kernels.mosaic.tiled import Tiled


@dataclass(frozen=True, eq=False)
class _Walk:
    """Holds the steps of the stack for one height of band."""

    steps: Tensor
    band_starts: Tensor
    bands: int
    most_steps: int
    is_regular: bool


@dataclass(frozen=True, eq=False)
class _GroupedLaunch:
    """Holds a launch and the size of its stream-K workspace."""

    prepared: PreparedLaunch
    partial_bytes: int
    flag_bytes: int


class TunedGrouped:
    """Multiplies routed slots by a stack of experts on the `hopper` or the `ampere` path."""

    def __init__(
        self,
        name: str,
        stack: Stack,
        target: Target,
        load_kernel: Callable[[GroupedChoice, bool], LoadedKernel],
        bins: int,
        share: float = 1.0,
    ) -> None:
        """Lays the stack out, and expects about this `share` of the slots to be in range.

        `load_kernel` takes a choice and whether the slots come sorted. Its kernels have `bins`.
        """
        self._share = share
        self.name = name
        self.target = target
        self._load_kernel = load_kernel
        self._precision = target.precision(stack.dtype, stack.quantization)
        self._rows, cols = stack.expert_shape
        self._cols = -(-cols // VECTOR) * VECTOR
        self._device_index = target.device.index
        self._outline = stack.outline()
        self._count = len(stack.experts)

        self.weight = lay_out(stack, target.device)
        self._bias = stack.stacked_bias(target)
        self.tensors = tuple(self.weight.arguments.values())
        self.buffers = Buffers(values=self.tensors, bias=(self._bias,))
        rows = np.array([self._rows])
        whole = stack.census.whole()
        self._mean_expert = whole.mapped(rows, whole.cols, lambda n: n.ravel() / self._count)
        self._walks = {band: self._walk(band) for band in ((1, 2) if name == "hopper" else (1,))}
        self._sort = SlotSorter(self._count, bins, target.device, overlaps=name == "hopper")
        reader = panel_reader(self.weight)
        self._blocks = RoutedBlocks(self._outline, stack.census, reader, self._bias, terms=TILE)
        self._by_batch: dict[tuple[tuple[int, ...], int | None], _GroupedLaunch] = {}

    @property
    def layout(self) -> Hashable:
        return self.name, self._precision, tile_layout(self.weight.census)

    def adopt_census(self, source: Self) -> None:
        self._outline = source._outline

    def expert(self, number: int) -> Tiled:
        member = self._outline.members[number]
        view = copy.copy(self.weight)
        view.census, view.quantization = member.census, member.quantization
        view.lines, view.offsets = view.lines[member.tiles], view.offsets[member.tiles]
        return view

    def __call__(self, x: Tensor, experts: Tensor) -> Tensor:
        return self.run_as(None, x, experts)

    def transposed(self, y: Tensor, experts: Tensor) -> Tensor:
        return self._blocks.transposed(y, experts)

    def run_as(self, choice: GroupedChoice | None, x: Tensor, experts: Tensor) -> Tensor:
        """Multiplies with `choice` in place of the usual one, if it is given."""
        index = self._device_index
        is_primary = is_in_primary_context(index)
        if not (is_primary or has_current_context(index)):
            with primary_context(index):
                return self.run_as(choice, x, experts)
        stream = torch._C._cuda_getCurrentRawStream(index)
        slots = experts.numel()
        if choice is None:
            # The default stream belongs to the current context.
            key = (experts.shape, None if is_primary and not stream else green_sm_count(stream))
            launch = self._by_batch.get(key) or self.launch_for(*key)
        else:
            launch = self._prepare_launch(choice, slots)

        stride, column_stride = x.stride()
        is_aligned = not (x.data_ptr() | stride * OPERAND_BYTES) % 16
        if column_stride != 1 or x.shape[1] != self._cols or not is_aligned:
            x = padded(x, self._cols)
            stride = self._cols
        y = new_matrix(x, slots, self._rows, self.target.out_dtype)
        # The allocator gives a workspace at each call, so streams and graphs never share one.
        workspace = new_matrix(x, 1, launch.partial_bytes + launch.flag_bytes, torch.uint8)
        order = workspace
        if slots > SORTED_IN_KERNEL:
            with compiler_errors():
                order = self._sort(experts)
        partials = workspace.data_ptr()
        launch.prepared.run_with(
            stream,
            x=x.data_ptr(),
            x_stride=stride,
            slots_per_row=slots // len(x),
            experts=experts.data_ptr(),
            index_words=experts.itemsize // 4,
            sorted=order.data_ptr(),
            batch=slots,
            y=y.data_ptr(),
            partials=partials,
            flags=partials + launch.partial_bytes,
        )
        return y

    def choices(self, tokens: int, top_k: int, sm_count: int | None = None) -> list[GroupedChoice]:
        """Lists the reasonable ways to launch, with the one predicted to be fastest first."""
        gpu = describe_gpu(self.target.device, sm_count)
        load = uniform_load(self._count, tokens, top_k * self._share)
        steps = {band: walk.most_steps for band, walk in self._walks.items()}
        return heuristics.ranked(self.name, self._mean_expert, self._precision, steps, load, gpu)

    def launch_for(self, routing: tuple[int, ...], sm_count: int | None = None) -> _GroupedLaunch:
        """Gives [tokens, top_k] the launch of its size class, which is chosen and checked once."""
        tokens, top_k = routing
        # There are eight classes to each doubling. Slots that a program sorts keep to their own.
        step = 1 << max(tokens.bit_length() - 4, 0)
        size = -(-tokens // step) * step
        if tokens * top_k <= SORTED_IN_KERNEL:
            size = min(size, SORTED_IN_KERNEL // top_k)
        launch = self._by_batch.get(((size, top_k), sm_count))
        if launch is None:
            launch = self._prepare_launch(self.choices(size, top_k, sm_count)[0], size * top_k)
            self._by_batch[(size, top_k), sm_count] = launch
        return self._by_batch.setdefault((routing, sm_count), launch)

    def _prepare_launch(self, choice: GroupedChoice, slots: int) -> _GroupedLaunch:
        config = choice.config
        steps = self._walks[config.band]
        experts = self._count
        most_tiles = min(slots, experts + 1 + slots // config.batch_tile)
        # A program has up to three segments beyond its part of the whole waves.
        rounds = -(-most_tiles * steps.bands // (choice.programs * (MOST_SEGMENTS - 3)))
        programs = choice.programs * rounds
        is_sorted = slots > SORTED_IN_KERNEL
        device = self.target.device
        kernel = run_outside_capture(device, partial(self._load_kernel, choice, is_sorted))
        prepared = PreparedLaunch(
            kernel,
            programs,
            1,
            **{name: tensor.data_ptr() for name, tensor in self.weight.arguments.items()},
            steps=steps.steps.data_ptr(),
            read_once=0,
            rows=self._rows,
            cols=self._cols,
            bias=self._bias.data_ptr(),
            expert_count=experts,
            bands=steps.bands,
            stacked_bands=self._outline.height // TILE // config.band,
            band_starts=steps.band_starts.data_ptr(),
            band_steps=steps.most_steps,
            is_regular=steps.is_regular,
            most_split=choice.most_split if rounds == 1 else 0,
            least_share=min(choice.least_share, steps.most_steps),
        )
        pieces = programs * config.band if choice.most_split and rounds == 1 else 0
        piece_bytes = config.batch_tile * TILE * self._precision.accumulator.nbytes
        return _GroupedLaunch(prepared, pieces * piece_bytes, pieces * FLAG_BYTES)

    def _walk(self, band: int) -> _Walk:
        weight = self.weight
        is_quantised = weight.quantization is not None
        steps, table = walk(
            weight.census, weight.lines, weight.offsets, band, is_quantised=is_quantised
        )
        bands = -(-tiles_along(self._rows) // band)
        lengths = np.diff(steps.band_starts).reshape(self._count + 1, -1)[:-1, :bands]
        most_steps = max(int(lengths.max()), 1)
        starts = steps.band_starts.astype(np.int32)
        rows, firsts = (torch.from_numpy(one).to(self.target.device) for one in (table, starts))
        return _Walk(rows, firsts, bands, most_steps, bool((lengths == most_steps).all()))
