"""A time that none of a plan's collectives can beat, known without finding a route."""

from collections import Counter
from dataclasses import dataclass

from sonic.planner.cost.collectives.algorithms import DIRECT_START_SHARE, SIMPLE
from sonic.planner.cost.collectives.protocols import protocols_of
from sonic.planner.cost.collectives.symmetric import (
    MOST_MEMBERS,
    SYMMETRIC_OPS,
    TYPICAL_COST,
    maps_peers,
    rate_scale,
)
from sonic.planner.ir.steps import Op
from sonic.topologies.network.lattice import axes
from sonic.topologies.tree import Link, Module, Topology


@dataclass(frozen=True)
class Floor:
    """Bounds from below the time of any collective inside a module."""

    lines: tuple[tuple[float, float], ...]
    """For each protocol, its least start-up time and the most bytes/s that any one PE can send."""
    symmetric_line: tuple[float, float] | None
    """The least start-up time and the most bytes/s over symmetric memory, if any link allows it."""

    @classmethod
    def of(cls, root: Module) -> "Floor":
        """Finds the bound for collectives among the PEs of this module."""
        links = [link for module in root.modules for link in module.links]
        lines = []
        for number, protocols in enumerate(zip(*map(protocols_of, links), strict=True)):
            pairs = zip(protocols, links, strict=True)
            hop_s = min(protocol.hop_latencies * link.latency_s for protocol, link in pairs)
            start_s = min(protocol.start_s for protocol in protocols)
            start_s *= DIRECT_START_SHARE if number == SIMPLE else 1
            efficiency = max(protocol.efficiency for protocol in protocols)
            lines.append((start_s + hop_s, efficiency * _most_bytes_per_s(root)))
        mapped = list(filter(maps_peers, links))
        if not mapped:
            return cls(tuple(lines), None)
        start_s = TYPICAL_COST.start_latencies * min(link.latency_s for link in mapped)
        efficiency = TYPICAL_COST.efficiency * max(map(rate_scale, mapped))
        return cls(tuple(lines), (start_s, efficiency * _most_bytes_per_s(root)))

    def seconds(self, op: Op, nbytes: float, members: int, packing_s: float = 0.0) -> float:
        """Returns the time in which one member moves the buffer, or all but its own piece.

        `packing_s` is added to NCCL's time alone.
        """
        others_share = (members - 1) / members
        sent = nbytes * others_share if op.moves_pieces else nbytes
        if op is Op.ALL_REDUCE:
            # The others' terms go out whole, and the total may come back at half its size.
            sent = nbytes * min(1, 1.5 * others_share)
        seconds = packing_s + min([start_s + sent / rate for start_s, rate in self.lines])
        if self.symmetric_line and op in SYMMETRIC_OPS and members <= MOST_MEMBERS:
            start_s, rate = self.symmetric_line
            return min(seconds, start_s + sent / rate)
        return seconds


def _most_bytes_per_s(root: Module) -> float:
    """Returns the rate at which data can leave a PE, over its own module's links and over rails."""
    own = (sum(_ports(m, link) for link in m.links) for m in root.modules if _may_hold_pes(m))
    rails = (_ports(m, link) for m in root.modules for link in m.links if link.rails)
    return max(own, default=0.0) + sum(rails)


def _may_hold_pes(module: Module) -> bool:
    return any(not isinstance(member, Module) or member.count == 1 for member, _ in module.runs)


def _ports(module: Module, link: Link) -> float:
    """Returns the bytes/s that all the ports of the best connected member carry."""
    neighbours = 1
    if link.topology is None:
        ports: Counter[int | str] = Counter()
        for wire in link.wires:
            ports.update({end: wire.ports for end in wire[:2] if isinstance(end, int)})
        neighbours = max(ports.values(), default=0)
    elif link.topology is Topology.FULL:
        neighbours = module.count - 1
    elif link.topology.is_lattice:
        neighbours = sum(1 + (length > 2) for _, length, _ in axes(module, link))
    return neighbours * link.uplink_bytes_per_s
