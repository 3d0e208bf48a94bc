"""The job of a model's plan: its layers as `sonic.optimize` builds them, without the model."""

import math
import os
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

import torch
from torch import Tensor, nn

from sonic.api.run.block_job import CheckedBlock
from sonic.api.run.check import random_x, relative_error, rounded_already, rows_to_check
from sonic.api.run.job import PLAN, CheckedLayers
from sonic.api.run.matrix_job import random_weight
from sonic.core.errors import SonicError, warn
from sonic.core.formatting import format_bytes
from sonic.distributed.agreement import Purpose, digest, model_facts, ranks_agree
from sonic.distributed.groups import RankGroup, rank_group_of
from sonic.io.model_folder import find_model
from sonic.kernels.gemm.dense import library_kernel
from sonic.kernels.gemm.interface import torch_dtype
from sonic.kernels.mosaic.quantize import quantize_as
from sonic.measure.timer import Call
from sonic.models.checkpoints.reading import ModelCheckpoint
from sonic.models.checkpoints.weight_source import WeightSource
from sonic.models.introspection import qualified_name
from sonic.models.linears import NamedLinear
from sonic.models.quantized.linear import hold_quantized
from sonic.models.rewrite.building import LayerBuilder, connect_layers
from sonic.models.rewrite.install import TiedLinear
from sonic.models.rewrite.launch import GroupState
from sonic.models.rewrite.layer import RewrittenLinear
from sonic.models.rewrite.slices import indices
from sonic.models.workloads.from_model import read_architecture
from sonic.models.workloads.stored_experts import StoredExperts
from sonic.nn.devices import DeviceLike, Devices, choose_devices
from sonic.planner.ir.layout import Layout
from sonic.planner.ir.model_plan import LayerPlan, ModelPlan
from sonic.planner.ir.steps import Span
from sonic.topologies.local import host_memory_bytes, local_ranks

_RUNNING = Purpose("run", "model", "sonic run")
_CHECKPOINT = "checkpoint-path"
_IN_MEMORY = "its values are in memory"

_Calls = list[Call]


@dataclass(frozen=True)
class ModelJob:
    """A model's plan, with the source of its weights."""

    plan: ModelPlan
    checkpoint: Path | None
    """The file of its weights. Without one, they are drawn."""

    @property
    def pe_count(self) -> int:
        return self.plan.span

    def build_and_check(self, device: DeviceLike | None) -> CheckedLayers:
        rank_group = rank_group_of(None)
        weights, devices = self._prepare(device, rank_group)
        if rank_group is not None:
            connect_layers(self.plan, rank_group, devices.home)
        draw = cache(partial(_inputs, devices.home))
        calls: dict[int, _Calls] = {batch: [] for batch, _ in self.plan.batch.shares}
        errors: dict[str | None, float] = dict.fromkeys(self.plan.shardings, 0.0)
        kernels = set()
        block_of = cache(partial(CheckedBlock, rank_group=rank_group, devices=devices))
        checked_call = cache(CheckedBlock.checked_call)
        for launch in self.plan.launches:
            name = launch[0].name
            layout = self.plan.shardings[name].layout
            if experts := self.plan.shardings[name].experts:
                # Alike drawn layers share one block, since no cache holds one between two calls.
                block = block_of(layout, weights.experts and weights.experts.stacks(name, experts))
                kernels.add(block.block.kernel)
                for batch, own_calls in calls.items():
                    error, call = checked_call(block, batch)
                    errors[name] = max(errors[name], error)
                    own_calls += [call] * launch[0].calls
                continue
            built = list(_build(launch, weights, devices, rank_group))
            kernels.add(built[0].kernel)
            rounding = layout if any(shard.rounding for shard in layout.shards) else None
            for batch, own_calls in calls.items():
                drawn = [draw(batch, o.width, o.cols, o.weight.dtype, rounding) for o in built]
                turns = [
                    [partial(one.module, part) for part in parts]
                    for one, (_, parts) in zip(built, drawn, strict=True)
                ]
                # The layers take turns, as in the model, so that those that share a launch do so.
                by_turn = [[call() for call in turn] for turn in zip(*turns, strict=True)]
                for one, (x, _), *results in zip(built, drawn, *by_turn, strict=True):
                    errors[one.name] = max(errors[one.name], one.error(x, torch.cat(results)))
                own_calls += [own[0] for own in turns] * launch[0].calls
        timed = {batch: [partial(_in_turn, own)] for batch, own in calls.items()}
        return CheckedLayers(errors, timed, "+".join(kernels), devices.home, devices.emulated)

    def write(self, folder: Path) -> None:
        self.plan.save(folder / PLAN)
        (folder / _CHECKPOINT).write_bytes(os.fsencode(self.checkpoint or ""))

    @classmethod
    def read(cls, folder: Path) -> "ModelJob":
        path = os.fsdecode((folder / _CHECKPOINT).read_bytes())
        return cls(ModelPlan.load(folder / PLAN), Path(path) if path else None)

    def _prepare(
        self, device: DeviceLike | None, rank_group: RankGroup | None
    ) -> tuple["PlanWeights", Devices]:
        plan = self.plan
        with ranks_agree(rank_group, _RUNNING) as facts:
            pes = [rank_group.pe] if rank_group else plan.pes
            devices = choose_devices(plan.machine, torch.device("cpu"), device, pes=pes)
            layers = [(one.name, one.pattern, one.calls) for one in plan.layers]
            dtypes = [(sharding.dtype, sharding.narrow) for sharding in plan.shardings.values()]
            facts["the weights"] = "random" if self.checkpoint is None else "a checkpoint's"
            facts["the model's layers"] = digest((layers, dtypes))
            facts["the batch"] = str(plan.batch)
            facts |= model_facts(plan, devices.home)
            if devices.home.type == "cpu":
                _check_host_memory(plan, is_rank=rank_group is not None)
            weights = PlanWeights.open(plan, self.checkpoint)
        if devices.caveat:
            warn(devices.caveat)
        return weights, devices


@dataclass(frozen=True)
class PlanWeights:
    """Gives a plan's layers the weights of a checkpoint, or random ones in the planned pattern."""

    values: WeightSource
    transposed: frozenset[str]
    experts: StoredExperts | None = None

    @classmethod
    def open(cls, plan: ModelPlan, checkpoint: Path | None) -> "PlanWeights":
        if checkpoint is None:
            return cls(WeightSource(None), frozenset())
        folder = find_model(checkpoint, with_weights=True)
        outline, transposed, rename = read_architecture(folder)
        names = [one.name for one in plan.layers]
        of_experts = [name for name, one in plan.shardings.items() if one.experts]
        wanted = (qualified_name(name, "weight") for name in names if name not in of_experts)
        stored = ModelCheckpoint.open(folder, wanted, rename)
        transposed = stored.transposed if outline is None else transposed
        return cls(WeightSource(stored), transposed, StoredExperts(names, of_experts, stored))

    def linear(self, layer: LayerPlan, *, on_gpu: bool) -> NamedLinear:
        """Returns a module that holds a layer's weight. A tied one has no tensor, and is drawn.

        A weight that is not quantised as the plan says is made so, from its plain values.
        """
        assert layer.sharding is not None
        sharding = layer.sharding
        stored = self.values.checkpoint
        shape = sharding.given_shape
        if stored is None or qualified_name(layer.name, "weight") not in stored.tensors:
            pattern = layer.pattern or "dense"
            seed = zlib.crc32(layer.name.encode())
            weight = random_weight(shape, sharding.dtype, pattern, on_gpu=on_gpu, seed=seed)
        else:
            transposed = layer.name in self.transposed
            stored_shape = shape[:: -1 if transposed else 1]
            empty = torch.empty(stored_shape, dtype=torch_dtype(sharding.dtype), device="meta")
            unread = NamedLinear(layer.name, _holder(empty), transposed, None, False, False)
            if self.values.narrow(unread) == sharding.narrow:
                return unread
            weight = self.values.whole(unread)
        holder = _holder(weight)
        if sharding.narrow is not None:
            hold_quantized(holder, quantize_as(weight, sharding.narrow), transposed=False)
        return NamedLinear(layer.name, holder, False, _IN_MEMORY, is_tied=False, is_head=False)


def _holder(weight: Tensor) -> nn.Module:
    holder = nn.Module()
    holder.weight = nn.Parameter(weight, requires_grad=False)
    return holder


@dataclass(frozen=True)
class BuiltLayer:
    """Holds one layer, beside the plain weight that it is checked against."""

    name: str
    module: nn.Module
    kernel: str
    weight: Tensor
    """The rows that it gives in this process, with all their columns and no padding."""
    width: int
    """The features of a whole `x`, with any padding."""
    cols: Span
    """The features of `x` that it is given in this process."""
    outputs: Tensor | slice
    """The features of its result that are not padding."""

    def error(self, x: Tensor, y: Tensor) -> float:
        return relative_error(y[:, self.outputs], x[:, : self.weight.shape[1]], self.weight, None)


def _build(
    launch: Sequence[LayerPlan],
    weights: PlanWeights,
    devices: Devices,
    rank_group: RankGroup | None,
) -> Iterator[BuiltLayer]:
    """Yields the layers of one launch, joined to their group as they would be in the model."""
    on_gpu = devices.home.type == "cuda" and rank_group is None
    linears = {layer.name: weights.linear(layer, on_gpu=on_gpu) for layer in launch}
    sharding = launch[0].sharding
    assert sharding is not None
    if sharding.is_original or sharding.is_in_two_runs:
        for name, linear in linears.items():
            weight = weights.values.whole(linear).to(devices.home).contiguous()
            yield _dense(name, weight, TiedLinear if sharding.is_in_two_runs else nn.Linear)
        return
    joined = GroupState()
    joined.set(True)
    for layer in LayerBuilder(linears, weights.values, {}, {}, devices, rank_group).launch(launch):
        layer.row_parallel_in = layer.column_parallel_in = joined
        yield _rewritten(layer, weights.values.whole(linears[layer.slices.name]))


def _dense(name: str, weight: Tensor, kind: type[nn.Linear]) -> BuiltLayer:
    module = kind(1, 1, bias=False, device="meta")
    module.weight = nn.Parameter(weight, requires_grad=False)
    width = weight.shape[1]
    kernel = library_kernel(weight.device)
    return BuiltLayer(name, module, kernel, weight, width, Span(0, width), slice(None))


def _rewritten(layer: RewrittenLinear, weight: Tensor) -> BuiltLayer:
    """Finds a layer's true rows without its help, so that a fault in widening would show."""
    slices = layer.slices
    height, width = slices.sharding.shape
    piece = slices.own_pieces[0]
    cols = piece.cols if slices.takes_local_features else Span(0, width)
    held = indices(piece.rows if slices.gives_local_features else [Span(0, height)])
    stacked = slices.sharding.widening.stacked if slices.sharding.widening else 1
    run, place = held // (height // stacked), held % (height // stacked)
    length = len(weight) // stacked
    is_real = place < length
    rows = (run * length + place)[is_real]
    is_whole = rows.equal(torch.arange(len(weight), device=rows.device))
    own = weight if is_whole else weight[rows.to(weight.device)]
    return BuiltLayer(slices.name, layer, layer.kernel, own, width, cols, is_real.to(layer.device))


def _check_host_memory(plan: ModelPlan, *, is_rank: bool) -> None:
    """Refuses layers that a host has no room for, since it would swap or kill the process."""
    needed = sum(
        sharding.nbytes * (local_ranks() if is_rank else len(sharding.pieces))
        for sharding in plan.shardings.values()
    )
    host_bytes = host_memory_bytes() or math.inf
    if needed > host_bytes:
        raise SonicError(
            f"the layers of {plan.name} take {format_bytes(needed)} here, and this computer has "
            f"{format_bytes(host_bytes)}. Use sonic plan, or a config with fewer layers."
        )


def _inputs(
    home: torch.device,
    batch: int,
    width: int,
    cols: Span,
    dtype: torch.dtype,
    rounding: Layout | None,
) -> tuple[Tensor, Sequence[Tensor]]:
    """Returns a whole `x` for several calls, and some of its features for each call.

    No shard of a layout that is given as `rounding` changes this `x` by rounding it.
    """
    x = random_x((rows_to_check(batch), width), seed=batch)
    x = (x if rounding is None else rounded_already(x, rounding)).to(home, dtype)
    return x, [rows[:, cols.slice].clone() for rows in x.split(batch)]


def _in_turn(calls: _Calls) -> None:
    for call in calls:
        call()
