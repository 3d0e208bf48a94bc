"""Lays messages between pairs of PEs on their routes, and finds the busiest wire of each link.

A message takes the first kind of link that joins its ends, as NCCL's transports do. Its route
never depends on a rate, so a faster link can only lighten a load.
"""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from sonic.core.census import Flags, Floats, Ints
from sonic.topologies.network import lattice, wired
from sonic.topologies.network.traffic import run_starts
from sonic.topologies.network.wire_graphs import wires_of
from sonic.topologies.tree import (
    HOST_BYTES_PER_S,
    End,
    Link,
    LinkKind,
    MemberSlots,
    Module,
    Topology,
)

_OUTSIDE = -1
"""This stands for the member of an end that lies beyond the module."""


class Messages(NamedTuple):
    """Messages that are all sent at once, between PEs given by their positions in the machine."""

    sources: Ints
    targets: Ints
    nbytes: Floats

    @classmethod
    def of(cls, sources: ArrayLike, targets: ArrayLike, nbytes: ArrayLike) -> "Messages":
        """Lists those that move anything. The three arrays are broadcast against each other."""
        ends = np.asarray(sources, dtype=np.int64), np.asarray(targets, dtype=np.int64)
        every = cls(*map(np.ravel, np.broadcast_arrays(*ends, np.asarray(nbytes, np.float64))))
        return every.where((every.sources != every.targets) & (every.nbytes > 0))

    def where(self, chosen: Flags | Ints) -> "Messages":
        return Messages(self.sources[chosen], self.targets[chosen], self.nbytes[chosen])


class LinkLoad(NamedTuple):
    """What some messages ask of one link, over all copies of its module."""

    module: str
    link: Link
    seconds: float
    """The time for which its busiest port or wire is in use, at the nominal rate."""
    hops: int
    """The most hops that a message makes on it."""
    messages: Messages
    """Those that cross it."""


class _Transit(NamedTuple):
    """Messages in the copies of one module. An end beyond the module has the member `_OUTSIDE`."""

    messages: Messages
    module_start: Ints
    members: Ints
    """The member of each end, as [source or target, message]. The next two are laid out alike."""
    offsets: Ints
    """The index of each end's PE in its member."""
    sizes: Ints
    """The PEs in each end's member."""

    def where(self, chosen: Flags) -> "_Transit":
        ends = (one[:, chosen] for one in (self.members, self.offsets, self.sizes))
        return _Transit(self.messages.where(chosen), self.module_start[chosen], *ends)


def loads(root: Module, messages: Messages) -> list[LinkLoad]:
    """Returns the load of every link that the messages cross."""
    return list(_descend(root, messages, np.zeros_like(messages.sources)))


def _descend(module: Module, messages: Messages, module_start: Ints) -> Iterator[LinkLoad]:
    """Yields the loads in all copies of a module. A message is listed for each that it is in."""
    positions = np.array([messages.sources, messages.targets]) - module_start
    inside = (positions >= 0) & (positions < module.size)
    slots = module.slots_of(np.where(inside, positions, 0))
    members = np.where(inside, slots.number, _OUTSIDE)
    transit = _Transit(messages, module_start, members, positions - slots.start, slots.size)
    crosses = members[0] != members[1]
    if module.links and crosses.any():
        yield from map(_through_host, _module_loads(module, transit.where(crosses)))
        inside &= ~(crosses & _stays_on_rail(module, transit))
    inside[1] &= crosses
    yield from _inner_loads(module, transit, slots, inside)


def _inner_loads(
    module: Module, transit: _Transit, slots: MemberSlots, enters: Flags
) -> Iterator[LinkLoad]:
    """Yields the loads inside the members, of the ends whose data goes through their links."""
    starts = transit.module_start + slots.start
    for kind, inner in enumerate(module.inner):
        end, number = (enters & (module.run_kinds[slots.run] == kind)).nonzero()
        if len(number):
            yield from _descend(inner, transit.messages.where(number), starts[end, number])


def _through_host(load: LinkLoad) -> LinkLoad:
    """Holds each PE to the rate of the host's memory, if the link has no peer-to-peer."""
    if load.link.peer_to_peer:
        return load
    sources, targets, nbytes = load.messages
    staged_s = max(_busiest(pes[None], nbytes / HOST_BYTES_PER_S) for pes in (sources, targets))
    return load._replace(seconds=max(load.seconds, staged_s))


def _stays_on_rail(module: Module, transit: _Transit) -> Flags:
    """Marks the messages between two PEs on one rail, which need no link inside their members."""
    stays: Flags = (transit.members != _OUTSIDE).all(axis=0)
    for link in module.links:
        rails = transit.offsets * link.ports // transit.sizes
        stays = stays & link.rails & (rails[0] == rails[1])
    return stays


def _module_loads(module: Module, transit: _Transit) -> Iterator[LinkLoad]:
    """Yields the loads on the links of one module."""
    regular = [link for link in module.links if link.topology]
    first_kind = next((kind for kind in LinkKind if any(one.kind is kind for one in regular)), None)
    by_wire = np.zeros(len(transit.module_start), dtype=np.bool_)
    if any(link.wires for link in module.links):
        pairs = list(zip(*transit.members.tolist(), strict=True))
        paths = {pair: _wire_shares(module, pair[0], pair[1], first_kind) for pair in set(pairs)}
        by_wire = np.array([bool(paths[pair]) for pair in pairs])
        yield from _wire_loads(module, transit, [paths[pair] for pair in pairs])
    if regular and not by_wire.all():
        rest = transit.where(~by_wire)
        parallel = [_regular_load(module, one, rest) for one in regular if one.kind is first_kind]
        # Links of one kind work together: small messages take the quickest, and large ones all.
        quickest = min(parallel, key=lambda load: load.hops * load.link.latency_s)
        yield quickest._replace(seconds=1 / sum(1 / load.seconds for load in parallel))


def _regular_load(module: Module, link: Link, transit: _Transit) -> LinkLoad:
    """Returns the load on a link with a topology, whose ports are shared as in `regular.carry`."""
    assert link.topology is not None
    nbytes = transit.messages.nbytes
    if link.slow:
        touches = [(transit.members == member).any(axis=0) for member in link.slow.members]
        nbytes = np.where(np.all(touches, axis=0), nbytes * link.slow.factor, nbytes)
    times = []
    for end, members in enumerate(transit.members):
        own = members != _OUTSIDE
        # On a switch or a bus all of a member's messages share its ports. Elsewhere it has ports
        # for each neighbour.
        has_one_way = link.topology in (Topology.SWITCH, Topology.BUS)
        peers = transit.members[1 - end] * (not has_one_way)
        offsets, sizes = transit.offsets[end], transit.sizes[end]
        pools = np.minimum(link.ports if link.rails else 1, sizes)
        alone = link.bytes_per_s * np.maximum(1, link.ports / sizes)
        shared_by = (offsets, alone), (offsets * pools // sizes, link.uplink_bytes_per_s / pools)
        for port, bytes_per_s in shared_by:
            keys = np.array([transit.module_start, members, peers, port])
            times.append(_busiest(keys[:, own], (nbytes / bytes_per_s)[own]))
    hops = 1
    if link.topology is Topology.BUS:
        times.append(_busiest(transit.module_start[None], nbytes / link.uplink_bytes_per_s))
    elif link.topology.is_lattice:
        within = (transit.members != _OUTSIDE).all(axis=0)
        here, goal = transit.members[:, within]
        most_bytes, hops = lattice.busiest_wire(
            module, link, transit.module_start[within], here, goal, transit.messages.nbytes[within]
        )
        times.append(most_bytes / link.uplink_bytes_per_s)
    return LinkLoad(module.name, link, max(times), max(hops, 1), transit.messages)


def _busiest(keys: Ints, seconds: Floats) -> float:
    """Returns the largest sum of the seconds that have the same column of keys."""
    if not len(seconds):
        return 0.0
    order = np.lexsort(keys)
    return float(np.add.reduceat(seconds[order], run_starts(*keys[:, order])).max())


def _wire_shares(
    module: Module, source: int, target: int, rival: LinkKind | None
) -> wired.WireShares:
    """Returns the wires that a message takes, or none if a link of the `rival` kind takes it."""
    if source == _OUTSIDE:
        return tuple(((b, a), share) for (a, b), share in wired.exit_shares(module, target))
    if target == _OUTSIDE:
        return wired.exit_shares(module, source)
    return wired.pair_shares(module, source, target, rival)


def _wire_loads(
    module: Module, transit: _Transit, paths: list[wired.WireShares]
) -> Iterator[LinkLoad]:
    """Yields the load on each link whose explicit wires the messages take."""
    graph = wires_of(module)
    carried: dict[tuple[int, End, End], float] = defaultdict(float)
    users: dict[Link, set[int]] = {}
    each = zip(transit.module_start.tolist(), transit.messages.nbytes.tolist(), paths, strict=True)
    for number, (start, nbytes, path) in enumerate(each):
        for (near, far), share in path:
            carried[start, near, far] += nbytes * share
            users.setdefault(graph[near][far].link, set()).add(number)
    for link, numbers in users.items():
        seconds = max(
            nbytes * wired.slowdown(link, near, far) / graph[near][far].capacity
            for (_, near, far), nbytes in carried.items()
            if graph[near][far].link is link
        )
        yield LinkLoad(
            module.name, link, seconds, 1, transit.messages.where(np.array(sorted(numbers)))
        )
