"""What a link with a regular topology carries. The work grows with the traffic, not the machine."""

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
"""NVSwitch can sum (NVLS) from this compute capability on, which is Hopper's."""


def carry(link: Link, traffic: Traffic) -> Crossing:
    """Returns what the traffic gets of one link."""
    sizes = traffic.subgroup_sizes
    rings = _embedding(link, traffic)
    pe_load = rings.load
    if link.topology is Topology.BUS:
        # While one PE of each subgroup sends, the bus is shared by subgroups and not by members.
        pe_load = int(multiplicity(traffic.module_start[traffic.segments[traffic.subgroups]]).max())

    port_rates, pe_port_rates, on_own_rails = _port_shares(link, traffic)
    channels = rings.channels.repeat(sizes)
    wire_rate = link.uplink_bytes_per_s / rings.load
    rates = channels * np.minimum(port_rates, wire_rate)
    pe_rates = channels * np.minimum(pe_port_rates, link.uplink_bytes_per_s / pe_load)
    exchange_s = max(
        (traffic.exchanged / rates).max(), traffic.exchanged_by_pairs(rings.pairs) / wire_rate
    )
    return Crossing(
        module=traffic.module.name,
        link=link,
        hops=traffic.longest_path(rings.hops),
        latency_s=link.latency_s * (2 if link.rails and not on_own_rails else 1),
        bytes_per_s=float(rates.min()),
        pe_bytes_per_s=float(pe_rates.min()),
        pair_bytes_per_s=min(float(pe_port_rates.min()), wire_rate),
        exchange_bytes_per_s=1 / float(exchange_s),
        width=int(sizes.max()),
        span=rings.span,
        fewest_pes=int(traffic.segment_sizes.min()),
        reduces=_reduces(link, traffic.module),
        direct=on_own_rails,
        over_pcie=link.kind is LinkKind.PCIE,
    )


def _embedding(link: Link, traffic: Traffic) -> lattice.Embedding:
    """Lays a ring through each subgroup on the link's topology."""
    if link.topology is not None and link.topology.is_lattice:
        return lattice.embed(link, traffic)
    sizes = traffic.subgroup_sizes
    on_switch = lattice.Embedding(sizes - 1, np.ones_like(sizes), load=1, span=1, pairs=0.0)
    if link.topology is Topology.FULL:
        return on_switch._replace(channels=np.maximum(sizes - 1, 1), pairs=float(sizes.max() > 1))
    if link.topology is Topology.BUS:
        senders = multiplicity(traffic.module_start[traffic.segments])
        return on_switch._replace(load=int(senders.max()))
    return on_switch


def _reduces(link: Link, module: Module) -> bool:
    """Tells whether a link's switch can sum, by its own word or else by its kind and its GPUs."""
    if link.topology is not Topology.SWITCH:
        return False
    if link.in_switch_reduction is not None:
        return link.in_switch_reduction
    oldest = min(compute_capability(device.architecture) for device in module.devices)
    return link.kind is LinkKind.NVLINK and oldest >= _FIRST_REDUCING_CAPABILITY


def _port_shares(link: Link, traffic: Traffic) -> tuple[Floats, Floats, bool]:
    """Returns the rates of each segment and of one PE in it, and whether no data changes rails.

    A member's ports are one pool, or a pool for each rail. Subgroups that use a pool share it
    equally, and a PE gets at most its own share of the ports, or one port.
    """
    if not link.rails:
        segments = traffic.segments
        fair = link.uplink_bytes_per_s / multiplicity(traffic.start[segments])
        alone = link.bytes_per_s * np.maximum(1, link.ports / traffic.member_size[segments])
        return np.minimum(fair, alone * traffic.segment_sizes), np.minimum(fair, alone), False
    pools = np.minimum(link.ports, traffic.member_size)
    pool = traffic.offset * pools // traffic.member_size
    uses = run_starts(traffic.subgroup, traffic.member, pool)
    fair = link.uplink_bytes_per_s / pools[uses] / multiplicity((traffic.start + pool)[uses])
    alone = link.bytes_per_s * np.maximum(1, link.ports / traffic.member_size[uses])
    segments = uses.searchsorted(traffic.segments)
    rates = np.add.reduceat(np.minimum(fair, alone * run_lengths(uses, len(pool))), segments)
    pe_rates = np.minimum.reduceat(np.minimum(fair, alone), segments)
    return rates, pe_rates, _keeps_rails(link, traffic, uses)


def _keeps_rails(link: Link, traffic: Traffic, uses: Ints) -> bool:
    """Tells whether every subgroup has the same rails in each of its members."""
    rails = (traffic.offset[uses] * (link.ports / traffic.member_size[uses]) + 1e-9).astype(int)
    subgroup = traffic.segments[traffic.subgroups].searchsorted(uses, side="right") - 1
    on_rail = multiplicity(subgroup * (int(rails.max()) + 1) + rails)
    return bool((on_rail == traffic.subgroup_sizes[subgroup]).all())
