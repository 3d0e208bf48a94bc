"""`sonic.optimize`: verifies a model, plans it, and rewrites it in place or not at all."""

import gc
import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace

import torch
from torch import nn

from sonic.core.alignment import MAX_PADDING
from sonic.core.errors import SonicError, warn
from sonic.core.formatting import counted
from sonic.distributed.agreement import Purpose, digest, model_facts, ranks_agree
from sonic.distributed.collectives import share_random_state
from sonic.distributed.groups import Communicator, GroupLike, RankGroup, rank_group_of
from sonic.kernels.gemm.dense import library_kernel
from sonic.models.adapters import adapters_set_aside, move_adapters
from sonic.models.experts.analysis import ExpertsAnalysis
from sonic.models.experts.install import install_experts, with_experts_rewritten
from sonic.models.introspection import unwrapped
from sonic.models.preparation import PreparedModel, prepare_model
from sonic.models.rank_consistency import ranks_share_file, setting_facts, weight_facts
from sonic.models.report import Report
from sonic.models.rewrite.building import LayerBuilder, connect_layers
from sonic.models.rewrite.install import TiedLinear, install, move_all_but
from sonic.models.rewrite.joining import join_groups
from sonic.models.rewrite.model_methods import wrap_methods
from sonic.models.rewrite.trials import settled
from sonic.models.serving import as_served, check_same_model, with_routing
from sonic.models.snapshot import restored_on_failure
from sonic.models.stats_store import StatsStore
from sonic.models.tensor_parallel.advice import suggest_tp_plan
from sonic.models.tensor_parallel.groups import GroupSource
from sonic.models.tensor_parallel.structure import ModelStructure, find_structure
from sonic.models.tensor_parallel.tp_plans import ParallelStyles, callers_styles
from sonic.models.tracing.output_check import ReferenceOutputs
from sonic.models.tracing.trace import ExampleInputs, device_of, trace_usage
from sonic.models.weight_analysis import WeightAnalysis
from sonic.nn.devices import DeviceLike, Devices, choose_devices, device_of_group
from sonic.planner.ir.model_plan import ModelPlan
from sonic.planner.ir.node import READ_DIRECTLY
from sonic.planner.search.graph import plan_model
from sonic.planner.search.options import Options
from sonic.topologies.machine import Machine

_OPTIMISING = Purpose("optimise", "model", "sonic.optimize")
_LOCAL_HEADS = "Where attention is split, its cache holds only the rank's own heads."
_NO_GRAD = "The layers of tp_plan's groups act together only in eval mode under torch.no_grad()."


@dataclass(frozen=True)
class _Request:
    """Holds the arguments of `optimize`, parsed."""

    machine: Machine
    options: Options
    inputs: ExampleInputs | None
    declared: ParallelStyles
    force: bool
    device: DeviceLike | None
    origin: torch.device
    """Where the model is before it is rewritten."""
    rank_group: RankGroup | None
    served: ModelPlan | None
    """The plan for serving whose degrees it runs, if one was given."""

    def devices(self, pes: Sequence[int]) -> Devices:
        own = [self.rank_group.pe] if self.rank_group else pes
        return choose_devices(self.machine, self.origin, self.device, pes=own)


def optimize(
    model: nn.Module,
    machine: Machine | ModelPlan | str | os.PathLike[str] = "local",
    *,
    batch: int | Mapping[int, float] = 16,
    activations: str | None = None,
    example_inputs: object = None,
    sparsity: str | Mapping[str, str] | None = None,
    exclude: str | Iterable[str] = (),
    tp_plan: Mapping[str, str] | None = None,
    force: bool = False,
    shards: int | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    reserve: str | float | None = None,
    max_padding: float = MAX_PADDING,
    device: DeviceLike | None = None,
    group: "GroupLike | None" = None,
) -> Report:
    """Rewrites the linear layers and experts that gain, and moves the model to the plan's device.

    Among ranks, every rank must call this with the same model; each keeps only its slices.

    Args:
        machine: a machine, or a plan for serving, which then sets the PEs, `batch` and `shards`.
            Each run of `tp` ranks is one replica, and shares out its experts as `ep` says.
        batch: tokens in a call, or several numbers of them with their numbers of calls.
        activations: "fp8" or "int8" lets layers with weights of that type round `x` to it, where
            that is faster. By default they do as their checkpoint says, and "none" forbids it.
        example_inputs: the model's arguments, as a tuple or a dict. With them, dead features are
            followed through the graph, and outputs are compared before and after.
        sparsity: a pattern that the layers must have, or one for each name such as "*.mlp.*".
            A layer that breaks it is not packed. Nothing is ever pruned.
        exclude: names of layers or modules to leave as they are.
        tp_plan: declares MLPs and attentions in transformers' vocabulary, such as
            {"*.up": "colwise", "*.down": "rowwise"}, so that hidden features need no gathering.
        force: packs every sparse layer, whether or not that is predicted to gain. It also gives
            whole dense experts the grouped kernel, as a plan for serving does.
        shards: splits every layer that can be split so many ways.
        checkpoint: a folder or hub id from which to load the model, which may be on "meta".
        reserve: the memory to leave free on each PE, such as "30 GiB".
        max_padding: the share that padding an irregular size may add to a weight's memory.
        device: where to run, in place of the machine's kind of device.
        group: the process group or `DeviceMesh` whose i-th rank is PE i, in place of all ranks.
    """
    root = unwrapped(model)
    rank_group = rank_group_of(group)
    # Weights in memory may differ from rank to rank, so only a checkpoint's inspection is shared.
    # Every rank opens the store even so, to keep step with any that was given a checkpoint.
    opened = None if rank_group is None else StatsStore(rank_group)
    stats_store = None if checkpoint is None else opened
    # A checkpoint has the names of the model as it is, with any adapters.
    aside: AbstractContextManager[list[nn.Module]]
    aside = adapters_set_aside(root) if checkpoint is None else nullcontext([])
    with torch.inference_mode(False), restored_on_failure(root), aside as adapters:
        with ranks_agree(rank_group, _OPTIMISING) as facts:
            options = Options.parse(
                batch,
                shards=shards,
                reserve=reserve,
                max_padding=max_padding,
                activations=activations,
            )
            served = machine if isinstance(machine, ModelPlan) else None
            if isinstance(machine, ModelPlan):
                machine, options = as_served(machine, options, len(rank_group or ()))
            request = _Request(
                Machine.load(machine),
                replace(options, ranks=len(rank_group) if rank_group else None, will_run=True),
                None if example_inputs is None else ExampleInputs.parse(example_inputs),
                callers_styles(root, tp_plan),
                force,
                device_of_group(group) if device is None else device,
                device_of(root),
                rank_group,
                served,
            )
            prepared = prepare_model(root, checkpoint, exclude, sparsity)
            if served is not None:
                check_same_model(served, prepared.linears, prepared.experts)
            home = request.devices([0]).home
            analysis = WeightAnalysis.run(
                prepared.linears, prepared.weights, prepared.declared, home, stats_store
            )
            experts = ExpertsAnalysis(prepared.experts)
            experts.run(prepared.declared, home, stats_store)
            layers: list[object] = [
                (one.name, one.shape, one.parameter.dtype, prepared.weights.narrow(one))
                for one in prepared.linears
            ]
            layers += [(w.name, w.form, w.dtype, w.narrow) for w in prepared.experts.values()]
            facts["the model's layers"] = digest(layers)
            facts["checkpoint"] = "none" if checkpoint is None else "given"
            facts["example_inputs"] = "none" if example_inputs is None else "given"
        files = prepared.weights.checkpoint
        is_one_file = bool(
            rank_group and files and ranks_share_file(rank_group, _OPTIMISING, files)
        )
        with ranks_agree(rank_group, _OPTIMISING) as facts:
            if stats_store is not None:
                analysis.gather(stats_store)
                experts.gather(stats_store)
            structure, plan = _plan(root, prepared, analysis, experts, request)
            is_asked = force or served is not None
            plan = with_experts_rewritten(plan, prepared.experts, home, is_asked=is_asked)
            _check_ranks(plan, rank_group)
            shared = {}
            if rank_group is not None and plan.span > 1:
                shared = setting_facts(root) | weight_facts(root, prepared, is_one_file=is_one_file)
            report, reference = _rewrite(root, prepared, analysis, request, structure, plan)
            facts |= model_facts(report.plan, report.device) | shared
        report = _finish(root, report, reference, rank_group)
        move_adapters(adapters, report.device)
    # Traces leave reference cycles, which would keep the dense weights alive.
    gc.collect()
    return report


def _rewrite(
    model: nn.Module,
    prepared: PreparedModel,
    analysis: WeightAnalysis,
    request: _Request,
    structure: ModelStructure,
    plan: ModelPlan,
) -> tuple[Report, ReferenceOutputs | None]:
    """Rewrites the model on this rank alone, with no communication."""
    weights = prepared.weights
    devices = request.devices(plan.pes)
    if devices.caveat:
        warn(devices.caveat)

    builder = LayerBuilder(
        analysis.linears, weights, analysis.stats, analysis.dead_inputs, devices, request.rank_group
    )
    plan = plan if request.force else settled(plan, structure.workload, builder)
    layers = {layer.slices.name: layer for layer in builder.layers(plan)}
    tied = builder.tied(plan)
    leaving = [linear for linear in prepared.linears if linear.name in layers]
    for linear in prepared.linears:
        if linear.name not in layers:
            weights.load(linear)
    holders = dict(builder.experts(plan, prepared.experts))
    for layer, source in prepared.experts.items():
        if layer not in holders:
            weights.load_experts(layer, source)
    move_all_but(model, leaving, list(holders), devices.home)
    reference = None
    if request.inputs is not None:
        roundings = {name: layer.rounding for name, layer in layers.items()}
        experts = {layer: prepared.experts[layer] for layer in holders}
        reference = ReferenceOutputs(
            model, leaving, tied, experts, weights, roundings, request.inputs, devices.home
        )
    for linear in tied:
        linear.module.__class__ = TiedLinear
    for linear in leaving:
        install(linear, layers[linear.name])
    for layer, holder in holders.items():
        install_experts(model, layer, holder)
    join_groups(structure.groups)

    is_split_over_ranks = request.rank_group is not None and plan.span > 1
    if is_split_over_ranks and any(group.block.is_attention for group in structure.groups):
        plan = replace(plan, notes=(*plan.notes, _LOCAL_HEADS))
    if any(group.source is GroupSource.CALLER for group in structure.groups):
        plan = replace(plan, notes=(*plan.notes, _NO_GRAD))
    kernels = {name: layer.kernel for name, layer in layers.items()}
    kernels |= {linear.name: library_kernel(devices.home) for linear in tied}
    kernels |= {layer.name: holder.kernel for layer, holder in holders.items()}
    return Report(plan, devices.home, kernels, devices.emulated), reference


def _finish(
    model: nn.Module,
    report: Report,
    reference: ReferenceOutputs | None,
    rank_group: RankGroup | None,
) -> Report:
    """Connects the ranks that share a rewritten model, and checks it against `reference`."""
    sharers = None
    if rank_group is not None and report.plan.span > 1:
        connect_layers(report.plan, rank_group, report.device)
        sharers = Communicator(rank_group.run_of(report.plan.span))
    wrap_methods(model, sharers)
    if reference is not None:
        # A rank that fails in here must not wait for the others, which are in a collective.
        outputs = reference.outputs_of(model)
        with ranks_agree(rank_group, _OPTIMISING):
            found = reference.compare(outputs, has_local_heads=sharers is not None)
        report = replace(report, relative_error=found.error, allowed_error=found.allowed)
    if sharers is not None:
        # Dropout and sampling must draw alike on all the ranks that share the model.
        share_random_state(sharers, report.device)
    return report


def _plan(
    model: nn.Module,
    prepared: PreparedModel,
    analysis: WeightAnalysis,
    experts: ExpertsAnalysis,
    request: _Request,
) -> tuple[ModelStructure, ModelPlan]:
    usage = None
    if request.inputs is not None:
        stubbed = [layer.module for layer in prepared.experts]
        usage = trace_usage(model, prepared.linears, request.inputs, stubbed)
    read = set() if usage is None else usage.read
    linears = [
        replace(linear, untouchable=linear.untouchable or READ_DIRECTLY)
        if linear.name in read
        else linear
        for linear in prepared.linears
    ]

    def structure_with(more: ParallelStyles) -> ModelStructure:
        name = type(model).__name__
        calls = None if usage is None else usage.calls
        declared = request.declared | more
        return find_structure(
            name, model, linears, prepared.skipped, declared=declared, calls=calls
        )

    def plan_of(structure: ModelStructure) -> ModelPlan:
        workload = analysis.workload(structure.workload, force=request.force)
        workload = experts.added_to(workload, force=request.force)
        if request.served is not None:
            workload = with_routing(workload, request.served)
        return plan_model(workload, request.machine, request.options)

    def seconds_with(more: ParallelStyles) -> float:
        return plan_of(structure_with(more)).seconds

    structure = structure_with({})
    analysis.find_dead_channels(model, structure.workload, request.inputs)
    plan = plan_of(structure)
    undeclared = [linear for linear in linears if linear.name not in request.declared]
    notes = suggest_tp_plan(model, undeclared, structure, plan.seconds, seconds_with)
    return structure, replace(plan, notes=(*plan.notes, *prepared.notes, *notes))


def _check_ranks(plan: ModelPlan, rank_group: RankGroup | None) -> None:
    span = plan.span
    ranks = 0 if rank_group is None else len(rank_group)
    if ranks % span:
        raise SonicError(
            f"the plan spans {span} PEs, and the process group has {counted(ranks, 'rank')}. "
            f"Start a multiple of {span} ranks, or plan on machine.select(range({ranks}))."
        )
