"""Finds which links groups of PEs cross when they communicate, and what they get of each."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from itertools import compress

import numpy as np

from sonic.core.census import Flags, Ints
from sonic.topologies.network import lattice, regular, wired
from sonic.topologies.network.traffic import Crossing, Traffic, run_lengths, run_starts
from sonic.topologies.tree import HOST_BYTES_PER_S, Link, LinkKind, Module, size_of

Route = tuple[Crossing, ...]
"""A route is the crossings that one group makes, the innermost first."""

_MOST_PES_CACHED = 4096
"""The routes of groups with at most this many PEs in all are cached."""


def routes(root: Module, groups: Ints) -> tuple[Route, ...]:
    """Returns the distinct routes of `groups`, given as [group, PE], while all of them are busy."""
    ordered = _without_repeats(root, np.sort(groups, axis=1))
    # A search asks about the same small groups again and again.
    find = _cached_routes if ordered.size <= _MOST_PES_CACHED else _find_routes
    return find(root, len(ordered), ordered.tobytes())


def _without_repeats(root: Module, groups: Ints) -> Ints:
    """Drops the groups of consecutive PEs that repeat the first few on other whole members."""
    if not root.is_nonblocking or len(root.runs) > 1:
        return groups
    size = groups.shape[1]
    period = math.lcm(size, size_of(root.runs[0].member))
    if groups.size % period or (groups.ravel() != np.arange(groups.size)).any():
        return groups
    return groups[: period // size]


def pair_route(root: Module, first: int, second: int) -> Route:
    """Returns the route between two PEs while nothing else is sent."""
    signature = [_signature(root, pe) for pe in (first, second)]
    parting = next(
        depth
        for depth, slots in enumerate(zip(root.path_to(first), root.path_to(second), strict=False))
        if slots[0].number != slots[1].number
    )
    return _pair_route(_Pair(root, (parting, *signature), (first, second)))


@dataclass(frozen=True)
class _Pair:
    """A cache key under which symmetric pairs of PEs are equal, and so are routed only once."""

    root: Module
    symmetry: tuple[object, ...]
    pes: tuple[int, int] = field(compare=False)


def _signature(root: Module, pe: int) -> tuple[object, ...]:
    """Returns all that links can tell of a PE: its members, its place among wires and its rails."""
    signature = []
    module = root
    for slot in root.path_to(pe):
        placed = any(link.wires or link.slow for link in module.links)
        railed = any(link.rails for link in module.links)
        inner = slot.member if isinstance(slot.member, Module) else None
        signature.append((inner, placed and slot.number, railed and pe - slot.start))
        module = inner or module
    return tuple(signature)


@lru_cache(maxsize=8192)
def _pair_route(pair: _Pair) -> Route:
    [route] = routes(pair.root, np.array([pair.pes], dtype=np.int64))
    return route


def _find_routes(root: Module, count: int, buffer: bytes) -> tuple[Route, ...]:
    """Finds the routes of `count` sorted groups, whose PEs come as bytes so that they hash."""
    pes = np.frombuffer(buffer, dtype=np.int64)
    size = len(pes) // count
    group = np.arange(count).repeat(size)
    outbound = np.zeros(len(pes), np.bool_)
    found = list(_descend(root, size, group, pes, np.zeros_like(pes), outbound, 0))
    crosses = np.zeros((count, len(found)), dtype=np.bool_)
    for column, (_, groups) in enumerate(found):
        crosses[groups, column] = True
    kinds = dict.fromkeys(map(tuple, (crosses[:1] if crosses.all() else crosses).tolist()))
    crossings = [crossing for crossing, _ in found]
    return tuple(_with_transit_latency(list(compress(crossings, row))) for row in kinds)


_cached_routes = lru_cache(maxsize=1024)(_find_routes)


def _with_transit_latency(route: list[Crossing]) -> Route:
    """Adds the latency of links that data only passes through to each hop of the next link."""
    passed: list[Crossing] = []
    for place, crossing in enumerate(route):
        if not crossing.hops:
            passed.append(min((crossing, *crossing.alternatives), key=lambda c: c.latency_s))
        elif passed:
            route[place] = _with_alternatives(crossing, partial(_plus_latencies, passed))
            passed = []
    return tuple(route)


def _plus_latencies(passed: Sequence[Crossing], crossing: Crossing) -> Crossing:
    """Adds the latencies of the `passed` links to a crossing.

    Two members of nested switches of one kind are one hop apart, as they are on a single switch.
    """
    latency_s = crossing.latency_s
    delay_s = 0.0
    for inner in passed:
        if inner.continues_in(crossing):
            latency_s = max(latency_s, inner.latency_s)
        else:
            delay_s += inner.latency_s
    return replace(crossing, latency_s=latency_s + delay_s)


def _with_alternatives(crossing: Crossing, change: Callable[[Crossing], Crossing]) -> Crossing:
    """Applies a change to a crossing and to each of its alternatives."""
    if not crossing.alternatives:
        return change(crossing)
    return replace(change(crossing), alternatives=tuple(map(change, crossing.alternatives)))


def _descend(
    module: Module,
    size: int,
    group: Ints,
    position: Ints,
    module_start: Ints,
    outbound: Flags,
    level: int,
) -> Iterator[tuple[Crossing, Ints]]:
    """Yields the crossings in all copies of a module, each with the groups that make it.

    The arrays have an entry for each PE, as in `Traffic`. `outbound` marks the PEs whose data goes
    on beyond the module, and so through its links.
    """
    slots = module.slots_of(position - module_start)
    start = module_start + slots.start
    own = []
    if module.links:
        firsts = run_starts(group, module_start)
        lengths = run_lengths(firsts, len(group))
        sends = outbound | (start[firsts] != start[firsts + lengths - 1]).repeat(lengths)
        if senders := np.count_nonzero(sends):
            # As a rule every PE sends, and a slice copies nothing.
            kept = slice(None) if senders == len(sends) else sends
            traffic = Traffic(
                module,
                group_size=size,
                group=group[kept],
                subgroup=np.arange(len(firsts)).repeat(lengths)[kept],
                module_start=module_start[kept],
                member=slots.number[kept],
                start=start[kept],
                offset=(position - start)[kept],
                member_size=slots.size[kept],
                outbound=outbound[kept],
            )
            crossing = _cross(traffic)
            if level:
                crossing = _with_alternatives(crossing, partial(replace, level=level))
            own = [(crossing, traffic.group)]
            outbound = sends & (not crossing.direct)
    if module.inner and len(module.runs) == 1:
        yield from _descend(module.inner[0], size, group, position, start, outbound, level + 1)
    elif module.inner:
        kinds = module.run_kinds[slots.run]
        for sound, faulty in module.faulty_pairs:
            # Data crosses a faulty module and its sound copies at once, so they count as one kind.
            # As two, their latencies would add up.
            if (kinds == faulty).any():
                kinds[kinds == sound] = faulty
        for kind in np.bincount(kinds + 1)[1:].nonzero()[0].tolist():
            inner = module.inner[kind]
            here = kinds == kind
            inside = group[here], position[here], start[here], outbound[here]
            yield from _descend(inner, size, *inside, level + 1)
    yield from own


def _cross(traffic: Traffic) -> Crossing:
    """Returns what the traffic gets of a module's links."""
    links = traffic.module.links
    found = [_slowed(regular.carry(one, traffic), [one], traffic) for one in links if one.topology]
    wires = [link for link in links if not link.topology]
    if wires:
        found += [_slowed(crossing, wires, traffic) for crossing in wired.carry(traffic)]
    if all(device.kind == "cpu" for device in traffic.module.devices):
        found = [replace(crossing, among_cpus=True) for crossing in found]
    return on_best_kind(found)


def on_best_kind(found: Sequence[Crossing]) -> Crossing:
    """Returns the crossing of the fastest kind among some links, with the others as alternatives.

    Links of one kind work together, and a collective runs on one kind.
    """
    if len(found) == 1:
        return _through_host(found[0])
    kinds = ([crossing for crossing in found if crossing.link.kind is kind] for kind in LinkKind)
    usable = map(_through_host, map(_aggregated, filter(None, kinds)))
    fastest, *alternatives = sorted(usable, key=lambda c: -c.bytes_per_s)
    return replace(fastest, alternatives=tuple(alternatives)) if alternatives else fastest


def _slowed(crossing: Crossing, links: Sequence[Link], traffic: Traffic) -> Crossing:
    """Slows a crossing that uses a faulty part of a link.

    NCCL does not measure its links, so a collective keeps the pace of the slowest that it uses.
    """
    factor = 1.0
    for link in links:
        if link.slow and link.kind is crossing.link.kind:
            subgroups = (
                set(traffic.subgroup[traffic.member == n].tolist()) for n in link.slow.members
            )
            forwards = link.topology is not None and link.topology.is_lattice
            if set.intersection(*subgroups) or (
                forwards and lattice.uses_wire(link, traffic, link.slow.members)
            ):
                factor = max(factor, link.slow.factor)
    return crossing if factor == 1 else _divided(crossing, factor)


def _through_host(crossing: Crossing) -> Crossing:
    """Sends a crossing's data by way of the host's memory, if its link has no peer-to-peer."""
    if crossing.link.peer_to_peer:
        return crossing
    staged = _divided(crossing, max(1.0, crossing.pe_bytes_per_s / HOST_BYTES_PER_S))
    return replace(staged, reduces=False, over_pcie=True)


def _divided(crossing: Crossing, factor: float) -> Crossing:
    """Divides all the rates of a crossing by a factor."""
    return replace(
        crossing,
        bytes_per_s=crossing.bytes_per_s / factor,
        pe_bytes_per_s=crossing.pe_bytes_per_s / factor,
        pair_bytes_per_s=crossing.pair_bytes_per_s / factor,
        exchange_bytes_per_s=crossing.exchange_bytes_per_s / factor,
    )


def _aggregated(crossings: Sequence[Crossing]) -> Crossing:
    """Joins parallel links: small messages take the quickest, and large ones use them all."""
    if len(crossings) == 1:
        return crossings[0]
    return replace(
        min(crossings, key=lambda crossing: crossing.hops * crossing.latency_s),
        bytes_per_s=sum(crossing.bytes_per_s for crossing in crossings),
        pe_bytes_per_s=sum(crossing.pe_bytes_per_s for crossing in crossings),
        pair_bytes_per_s=sum(crossing.pair_bytes_per_s for crossing in crossings),
        exchange_bytes_per_s=sum(crossing.exchange_bytes_per_s for crossing in crossings),
        reduces=all(crossing.reduces for crossing in crossings),
        direct=all(crossing.direct for crossing in crossings),
    )
