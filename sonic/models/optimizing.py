"""`sonic.optimize`: verifies a model, plans it, and rewrites it in place or not at all."""

import gc
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

import torch
from torch import nn

from sonic.core.errors import SonicError, warn
from sonic.core.formatting import counted
from sonic.models.archive import Archive
from sonic.models.comparing import Reference
from sonic.models.declared import declared_by_caller, declared_by_config, matching
from sonic.models.loading import load_all_but, load_layers, slots, tie_again
from sonic.models.peers import Peers
from sonic.models.report import Report
from sonic.models.rewriting import Builder, install, move_all_but
from sonic.models.sites import Site, find_sites, unwrapped
from sonic.models.snapshot import restored_on_failure
from sonic.models.structure import find_structure
from sonic.models.survey import Survey
from sonic.models.understudy import Inputs, device_of
from sonic.models.values import Values
from sonic.planner.models.plan import ModelPlan
from sonic.planner.models.search import Request, parse_reserve, plan_model
from sonic.planner.usage import BatchMix
from sonic.readers.model_folder import find_model
from sonic.runtime.agreement import Facts, Occasion, digest, together
from sonic.runtime.devices import DeviceLike, choose_devices, device_of_group
from sonic.runtime.distributed import GroupLike, Team, connect, team_of
from sonic.topologies.machine import Machine

_OPTIMISING = Occasion("optimise", "model", "sonic.optimize")


@dataclass(frozen=True)
class _Asked:
    machine: Machine
    request: Request
    inputs: Inputs | None
    sparsity: str | Mapping[str, str] | None
    exclude: Iterable[str]
    force: bool
    checkpoint: str | os.PathLike[str] | None
    device: DeviceLike | None
    team: Team | None


def optimize(
    model: nn.Module,
    machine: Machine | str | os.PathLike[str] = "local",
    *,
    batch: int | Mapping[int, float] = 16,
    example_inputs: object = None,
    sparsity: str | Mapping[str, str] | None = None,
    exclude: str | Iterable[str] = (),
    force: bool = False,
    shards: int | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    reserve: str | float | None = None,
    device: DeviceLike | None = None,
    group: "GroupLike | None" = None,
) -> Report:
    """Rewrites the linear layers that would gain, and moves the model to the plan's device.

    Among ranks, every rank must call this with the same model; each keeps only its slices.

    Args:
        batch: tokens in a call, or several numbers of them with their numbers of calls.
        example_inputs: the model's arguments, as a tuple or a dict. With them, dead features are
            followed through the graph, and outputs are compared before and after.
        sparsity: a pattern that the layers must have, or one for each name such as "*.mlp.*".
            A layer that breaks it is not packed. Nothing is ever pruned.
        exclude: names of layers or modules to leave as they are.
        force: packs every sparse layer, whether or not that is predicted to gain.
        shards: splits every layer that can be split so many ways.
        checkpoint: a folder or hub id from which to load the model, which may be on "meta".
        reserve: the memory to leave free on each PE, such as "30 GiB".
        device: where to run, in place of the machine's kind of device.
        group: the process group or `DeviceMesh` whose i-th rank is PE i, in place of all ranks.
    """
    root, team = unwrapped(model), team_of(group)
    with torch.inference_mode(False), restored_on_failure(root):
        with together(team, _OPTIMISING) as facts:
            ranks = len(team) if team else None
            asked = _Asked(
                Machine.load(machine),
                Request(BatchMix.parse(batch), shards, parse_reserve(reserve), ranks=ranks),
                None if example_inputs is None else Inputs.parse(example_inputs),
                sparsity,
                exclude
                if isinstance(exclude, Iterable) and not isinstance(exclude, str)
                else [exclude],
                force,
                checkpoint,
                device_of_group(group) if device is None else device,
                team,
            )
            report, reference, peers = _rewrite(root, asked)
            facts |= _facts(report, asked)
        if peers:
            connect([run for one in peers for run in one.every_run()], report.device, team)
            for one in peers:
                one.find_group()
        if reference is not None:
            with together(team, _OPTIMISING):
                found = reference.compare(root, has_local_heads=bool(peers))
            report = replace(report, relative_error=found.error, allowed_error=found.allowed)
    # Copies that were made for trial runs hold cycles, and through them the dense weights.
    gc.collect()
    return report


def _rewrite(model: nn.Module, asked: _Asked) -> tuple[Report, Reference | None, list[Peers]]:
    """Sends nothing."""
    team, machine, origin = asked.team, asked.machine, device_of(model)
    sites, skipped, values = _open(model, asked)
    prunable = [site.name for site in sites if site.is_prunable]
    declared = declared_by_config(_config(model, values), prunable)
    declared |= declared_by_caller(asked.sparsity, [site.name for site in sites], prunable)
    home = choose_devices(machine, origin, asked.device, pes=[team.pe if team else 0]).home
    survey = Survey.take(sites, values, declared, home)

    may_split = len(machine.pes) > 1 and asked.request.shards != 1
    structure = find_structure(
        type(model).__name__, model, sites, skipped, asked.inputs, pairs=may_split
    )
    survey.follow_zeros(model, structure.workload, asked.inputs)
    plan = plan_model(
        survey.workload(structure.workload, force=asked.force), machine, asked.request
    )
    _check_ranks(plan, team)
    devices = choose_devices(machine, origin, asked.device, pes=[team.pe] if team else plan.pes)
    if devices.caveat:
        warn(devices.caveat)

    builder = Builder(survey.sites, values, survey.findings, survey.dead_inputs, devices, team)
    layers = {layer.form.name: layer for layer in builder.layers(plan)}
    leaving = [site for site in sites if site.name in layers]
    if values.archive is not None:
        staying = [site for site in sites if not (site.untouchable or site.name in layers)]
        load_layers(staying, values.whole)
    move_all_but(model, leaving, devices.home)
    reference = None
    if asked.inputs is not None:
        reference = Reference(model, leaving, values, asked.inputs, devices.home)
    for site in leaving:
        install(site, layers[site.name], structure.pairings.get(site.name))
    kernels = {name: layer.kernel for name, layer in layers.items()}
    report = Report(plan, devices.home, kernels, devices.emulated)
    return report, reference, [builder.peers[count] for count in sorted(builder.peers)]


def _open(model: nn.Module, asked: _Asked) -> tuple[list[Site], list[tuple[str, str]], Values]:
    """Loads any checkpoint, but for the weights that the plan has yet to place."""
    if asked.checkpoint is not None:
        tie_again(model)
    sites, skipped = find_sites(model)
    names = [site.name for site in sites] + [name for name, _ in skipped]
    excluded = {name for glob in asked.exclude for name in matching(glob, names, "exclude")}
    sites = [replace(s, untouchable="excluded") if s.name in excluded else s for s in sites]
    places = slots(model)
    if asked.checkpoint is None:
        if empty := next((own[0][0] for tensor, own in places.items() if tensor.is_meta), None):
            raise SonicError(
                f'"{empty}" is on the meta device and has no values. Give checkpoint=, or plan '
                "from a config with sonic.Workload.from_model."
            )
        return sites, skipped, Values(None)
    keys = (key for own in places.values() for key, _, _ in own)
    archive = Archive.open(find_model(asked.checkpoint, with_weights=True), keys)
    load_all_but(model, archive, [site for site in sites if not site.untouchable])
    return sites, skipped, Values(archive)


def _config(model: nn.Module, values: Values) -> Mapping[str, object]:
    if values.archive is not None:
        return {} if values.archive.saved else values.archive.config
    config = getattr(model, "config", None)
    return config if isinstance(config, Mapping) else getattr(config, "__dict__", {})


def _check_ranks(plan: ModelPlan, team: Team | None) -> None:
    if team is not None and len(team) % (span := len(plan.pes)):
        raise SonicError(
            f"the plan spans {span} PEs, and the process group has {counted(len(team), 'rank')}. "
            f"Start a multiple of {span} ranks, or plan on machine.select(range({len(team)}))."
        )


def _facts(report: Report, asked: _Asked) -> Facts:
    ways = [(layer.name, layer.way) for layer in report.layers if layer.way]
    cuts = [(way.split, way.paired, [(p.rows, p.cols) for p in way.pieces]) for _, way in ways]
    sharing = [one.launch for one in report.layers if one.way and len(one.way.pieces) > 1]
    return {
        "the model's layers": digest([(name, way.shape, way.dtype) for name, way in ways]),
        "the plan's split": digest((cuts, sharing)),
        "example_inputs": "none" if asked.inputs is None else "given",
        "the kind of device": report.device.type,
    }
