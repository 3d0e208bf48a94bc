"""What a link with a topology carries. Nothing is expanded: the work grows with the traffic."""

import numpy as np

from sonic.core.census import Floats, Ints
from sonic.core.device import compute_capability
from sonic.topologies.network import lattice
from sonic.topologies.network.traffic import (
    Crossing,
    Traffic,
    multiplicity,
    run_lengths,
    run_starts,
)
from sonic.topologies.tree import Link, LinkKind, Module, Topology

_FIRST_REDUCING_CAPABILITY = 90
"""NVSwitch has summed since the generation that came with Hopper."""


def carry(link: Link, traffic: Traffic) -> Crossing:
    sizes, teams = traffic.team_sizes, traffic.teams
    rates, pe_rates, on_own_rails = _shares(link, traffic)
    hops, lanes, load, pe_load, span, pairs = sizes - 1, np.ones_like(sizes), 1, 1, 1, 0.0
    if link.topology is Topology.FULL:
        lanes, pairs = np.maximum(sizes - 1, 1), float(sizes.max() > 1)
    elif link.topology is Topology.BUS:
        homes = traffic.home[traffic.visits]
        load, pe_load = int(multiplicity(homes).max()), int(multiplicity(homes[teams]).max())
    elif link.topology is not Topology.SWITCH:
        hops, lanes, load, span, pairs = lattice.embed(link, traffic)
        pe_load = load

    wire_rate, lanes = link.uplink_bytes_per_s / load, np.repeat(lanes, sizes)
    rates = np.minimum(rates, wire_rate) * lanes
    exchange_s = max(
        (traffic.exchanged / rates).max(), traffic.exchanged_by_pairs(pairs) / wire_rate
    )
    return Crossing(
        module=traffic.module.name,
        link=link,
        hops=traffic.longest_path(hops),
        latency_s=link.latency_s * (2 if link.rails and not on_own_rails else 1),
        bytes_per_s=float(rates.min()),
        pe_bytes_per_s=float(
            (lanes * np.minimum(pe_rates, link.uplink_bytes_per_s / pe_load)).min()
        ),
        pair_bytes_per_s=min(float(pe_rates.min()), wire_rate),
        exchange_bytes_per_s=1 / float(exchange_s),
        width=int(sizes.max()),
        span=span,
        fewest_pes=int(traffic.visit_sizes.min()),
        reduces=_reduces(link, traffic.module),
        direct=on_own_rails,
    )


def _reduces(link: Link, module: Module) -> bool:
    if link.topology is not Topology.SWITCH:
        return False
    if link.in_switch_reduction is not None:
        return link.in_switch_reduction
    oldest = min(compute_capability(device.architecture) for device in module.devices)
    return link.kind is LinkKind.NVLINK and oldest >= _FIRST_REDUCING_CAPABILITY


def _shares(link: Link, traffic: Traffic) -> tuple[Floats, Floats, bool]:
    """What each visit, and one PE of it, gets of its member's ports; and if no rail is changed.

    The ports are one pool, or a pool for each rail. Teams that use a pool share it equally, and a
    PE gets at most its own share of the ports, or one port.
    """
    pools = np.minimum(link.ports if link.rails else 1, traffic.member_size)
    pool = traffic.offset * pools // traffic.member_size
    uses = run_starts(traffic.team, traffic.member, pool)
    fair = link.uplink_bytes_per_s / pools[uses] / multiplicity((traffic.start + pool)[uses])
    alone = link.bytes_per_s * np.maximum(1, link.ports / traffic.member_size[uses])
    visits = np.searchsorted(uses, traffic.visits)
    rates = np.add.reduceat(np.minimum(fair, alone * run_lengths(uses, len(pool))), visits)
    pe_rates = np.minimum.reduceat(np.minimum(fair, alone), visits)
    return rates, pe_rates, link.rails and _keeps_rails(link, traffic, uses)


def _keeps_rails(link: Link, traffic: Traffic, uses: Ints) -> bool:
    """Whether every team has the same rails in each of its members."""
    rails = (traffic.offset[uses] * (link.ports / traffic.member_size[uses]) + 1e-9).astype(int)
    team = np.searchsorted(traffic.visits[traffic.teams], uses, side="right") - 1
    on_rail = multiplicity(team * (int(rails.max()) + 1) + rails)
    return bool((on_rail == traffic.team_sizes[team]).all())
