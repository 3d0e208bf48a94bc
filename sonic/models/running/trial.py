"""Builds a plan's layers, checks each against float64, and times one call of them all."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial

import torch
from torch import Tensor, nn

from sonic.core.errors import SonicError, warn
from sonic.core.formatting import format_bytes
from sonic.models.building import Builder, library_kernel
from sonic.models.layers.form import cut
from sonic.models.layers.peers import Peers, introduce
from sonic.models.layers.tied import TiedLinear
from sonic.models.running.weights import Weights
from sonic.planner.models.layer_plan import LayerPlan
from sonic.planner.models.plan import ModelPlan
from sonic.planner.models.ways import Split
from sonic.planner.steps import Span
from sonic.runtime.devices import Devices, choose_devices
from sonic.runtime.distributed import Team, connect, team_of
from sonic.runtime.trial import Trial, median_seconds, relative_error, worst_among_ranks
from sonic.topologies.local import host_memory_bytes, local_ranks

_Calls = list[tuple[nn.Module, Tensor]]


@dataclass(frozen=True)
class _Built:
    module: nn.Module
    kernel: str
    weight: Tensor
    """The rows that it gives here, with all their columns."""
    cols: Span
    """The features of `x` that it is given here."""


def try_out(plan: ModelPlan, weights: Weights, device: torch.device | None) -> Trial:
    """Among ranks, each must call this, and each gets the worst figures of any."""
    team = team_of(None)
    pes = [team.pe] if team else plan.pes
    devices = choose_devices(plan.machine, torch.device("cpu"), device, pes=pes)
    _check_room(plan, home := devices.home, team)
    if devices.caveat:
        warn(devices.caveat)
    peers, random_x = _connect(plan, home, team), cache(partial(_random_x, home))
    calls: dict[int, _Calls] = {batch: [] for batch, _ in plan.batch.shares}
    error, kernels = 0.0, set[str]()
    with torch.no_grad():
        for launch in plan.launches:
            built = list(_build(launch, weights, devices, team, peers))
            first = built[0]
            kernels.add(first.kernel)
            for batch, own in calls.items():
                x, given = random_x(batch, first.weight.shape[1], first.cols, first.weight.dtype)
                for one in built:
                    error = max(error, relative_error(one.module(given), x, one.weight, None))
                own += [(one.module, given) for one in built] * launch[0].calls
        seconds = sum(
            share * median_seconds([partial(_in_turn, calls[batch])], home)
            for batch, share in plan.batch.shares
        )
    trial = Trial(seconds, error, "+".join(kernels), str(home), devices.emulated)
    return worst_among_ranks(trial, home)


def _check_room(plan: ModelPlan, home: torch.device, team: Team | None) -> None:
    """A GPU says when it is full. A host would swap, or kill the process."""
    layers = ((one.nbytes, len(one.way.pieces)) for one in plan.layers if one.way)
    needed = sum(nbytes * (local_ranks() if team else pieces) for nbytes, pieces in layers)
    if home.type == "cpu" and needed > (host_bytes := host_memory_bytes() or math.inf):
        raise SonicError(
            f"the layers of {plan.name} take {format_bytes(needed)} here, and this computer has "
            f"{format_bytes(host_bytes)}. Use sonic plan, or a config with fewer layers."
        )


def _connect(plan: ModelPlan, home: torch.device, team: Team | None) -> dict[int, Peers]:
    if team is None:
        return {}
    counts = sorted({len(one.way.pieces) for one in plan.layers if one.way} - {1})
    peers = {count: Peers(team, count) for count in counts}
    connect([], home, team)
    introduce(list(peers.values()), home)
    return peers


def _build(
    launch: Sequence[LayerPlan],
    weights: Weights,
    devices: Devices,
    team: Team | None,
    peers: dict[int, Peers],
) -> Iterator[_Built]:
    on_gpu = devices.home.type == "cuda" and team is None
    sites = {layer.name: weights.site(layer, on_gpu=on_gpu) for layer in launch}
    way = launch[0].way
    assert way is not None
    if way.is_original or way.is_in_runs:
        for site in sites.values():
            whole = weights.values.whole(site).to(devices.home).contiguous()
            module = (TiedLinear if way.is_in_runs else nn.Linear)(1, 1, bias=False, device="meta")
            module.weight = nn.Parameter(whole, requires_grad=False)
            yield _Built(module, library_kernel(devices.home), whole, Span(0, whole.shape[1]))
        return
    builder = Builder(sites, weights.values, {}, {}, frozenset(), devices, team, peers)
    for layer in builder.launch(launch):
        form = layer.form
        whole, cols = form.widened(weights.values.whole(sites[form.name])), Span(0, way.shape[1])
        if form.is_local and way.split is Split.ROWS:
            whole = cut(whole, form.pieces[0])
        elif form.is_local:
            cols = form.pieces[0].cols
        yield _Built(layer, layer.kernel, whole, cols)


def _random_x(
    home: torch.device, batch: int, width: int, cols: Span, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """All of it, and some columns. It is drawn on the host, so that every rank has the same."""
    x = torch.randn(batch, width, generator=torch.Generator().manual_seed(batch)).to(home, dtype)
    return x, x[:, cols.slice].contiguous()


def _in_turn(calls: _Calls) -> None:
    for module, x in calls:
        module(x)
