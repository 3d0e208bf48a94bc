"""NCCL's collective algorithms, each described by what it asks of every link on a route.

To price a new algorithm, name it in `Algorithm`, write a function that returns its
`CollectiveSchedule`, and list that function in `SCHEDULERS` under the collectives that it runs.
The constants were fitted to the public measurements that docs/peers.md names.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from enum import StrEnum
from typing import NamedTuple

from sonic.planner.ir.steps import Op
from sonic.topologies.network.messages import LinkLoad
from sonic.topologies.network.traffic import Crossing
from sonic.topologies.tree import Link, LinkKind

LL, LL128, SIMPLE = range(3)
"""The indices of NCCL's protocols among a link's `NcclProtocols`."""

_LOCAL_COPY_STEPS = 0.55
"""Ring steps that a PE takes to copy its own share. Only NVLink is fast enough for it to show."""

_MAX_CHAIN_PES = 8
"""Inside a node, NCCL's tree is a chain of up to this many PEs."""
_TREE_RATE_SHARE = 0.97
"""A tree gets this share of a ring's rate."""
_NETWORK_TREE_STEPS = 1.8
"""Ring steps that a tree's hop between nodes takes. NCCL's own tuning has 5 us against 2.7 us."""

_PAT_RATE_SHARE = 0.75
"""Parallel aggregated trees (PAT) get this share of a ring's rate. PAT's figures are NCCL's."""
_PAT_DOUBLING_STEPS = 1 / 3.5
"""Ring steps that PAT takes for each doubling of the distance."""
_PAT_MEMBER_STEPS = 0.2
"""Ring steps that each member adds to PAT, as its piece is handled."""

NVLS_RATE_SHARE = 0.73
"""NVLS gets this share of a ring's rate."""
_NVLS_STEPS = 11.0
"""Ring steps that a sum in the switch takes, with the barriers around it."""
_NVLS_MIN_MEMBERS = 5
"""NCCL keeps to rings where a switch would sum fewer members than this."""

_NETWORK_PEER_RATE_SHARE = 0.52
"""One peer gets this share of a network port, since NCCL gives it too few channels to fill it."""
_EXTRA_PEER_STEPS = 0.35
"""Ring steps that each further peer adds when a PE sends to many at once."""
DIRECT_START_SHARE = 0.3
"""The share of Simple's start that is left where no ring or tree has to get under way."""


class Algorithm(StrEnum):
    """A collective algorithm. The values are the names that `sonic collective` prints."""

    RING = "ring"
    TREE = "tree"
    NVLS = "in-switch"
    """NVLink SHARP, in which the switch sums the members' buffers."""
    NVLS_TREE = "hierarchical"
    """NVLS on the levels whose switches can sum, and a tree on the others."""
    DIRECT = "direct"
    """Point-to-point sends, with no member in between."""
    ONE_SHOT = "one-shot"
    """Over symmetric memory, each member reads all the others' buffers, or writes to them."""
    TWO_SHOT = "two-shot"
    """Over symmetric memory, each member sums one part, and then all gather the parts."""
    MULTICAST = "multicast"
    """Two shots in which the switch sums each part, and copies the total to all members."""


class Leg(NamedTuple):
    """What an algorithm asks of one level of a route, at the link's datasheet figures."""

    link: Link
    latency_s: float
    """The latency of all the steps on this level together."""
    seconds_per_byte: float
    """The transfer time on this level for each byte of the whole buffer."""
    wait_seconds_per_byte: float = 0.0
    """The time for each byte to make all the hops on this level, if the buffer is a single chunk.

    Where data enters at one end, each member forwards a chunk only once it has all of it.
    """
    paced_s: float = 0.0
    """The link's latency, times the messages that one connection on it carries in turn."""


class CollectiveSchedule(NamedTuple):
    """An algorithm laid over a route.

    The legs are pipelined, so their latencies add up and the slowest of them sets the rate.
    """

    algorithm: Algorithm
    legs: list[Leg]
    """There is one leg for each level of the route, in the route's order."""
    protocols: tuple[int, ...] = (LL, LL128, SIMPLE)
    """The protocols that NCCL enables for it."""
    start_share: float = 1.0
    """The share of Simple's start that it takes."""


Scheduler = Callable[[Op, int, Sequence[Crossing]], CollectiveSchedule | None]
"""Takes a collective, its number of members and its route. Returns None if it does not apply.

Whether it applies must not depend on a rate or a latency, or a faster link could give a slower
collective.
"""


class _Domain(NamedTuple):
    """Where a level lies among nested switches of one kind, which NCCL sees as a single switch.

    Any other level is a domain by itself.
    """

    outer_width: int
    """The group's members in one copy of the domain, down to the level around this one."""
    own_width: int
    """The group's members in one copy of the domain, down to this level."""
    width: int
    """The group's members in one copy of the domain, down to its innermost level."""
    peers: int
    """The PEs that one of the group reaches through the domain."""
    bytes_per_s: float
    """The rate of the domain's slowest level."""
    reduces: bool
    """Whether the switches of all the domain's levels can sum."""
    is_last: bool
    """Whether the domain is the outermost of the route."""

    @property
    def begins(self) -> bool:
        """Tells whether this is the outermost level of the domain on which the group parts."""
        return self.outer_width == 1 < self.own_width


def ring(op: Op, members: int, route: Sequence[Crossing]) -> CollectiveSchedule:
    """Passes each member's share round a ring. An all-reduce goes round twice."""
    passes = 2 if op is Op.ALL_REDUCE else 1
    legs = [_ring_leg(c, members, passes) for c in route]
    return CollectiveSchedule(Algorithm.RING, legs, _protocols_on(route))


def chain(op: Op, members: int, route: Sequence[Crossing]) -> CollectiveSchedule:
    """Pipelines the whole buffer along the ring, from or to its root."""
    legs = [
        Leg(c.link, c.hops * c.latency_s, 1 / c.bytes_per_s, c.hops / domain.bytes_per_s)
        for c, domain in _levels(route)
    ]
    return CollectiveSchedule(Algorithm.RING, legs, _protocols_on(route))


def pat(op: Op, members: int, route: Sequence[Crossing]) -> CollectiveSchedule | None:
    """Doubles the distance at each step, which NCCL does only with one PE in each node."""
    if any(c.link.kind is not LinkKind.NETWORK and c.width != 1 for c in route):
        return None
    legs = [_pat_leg(c, domain) for c, domain in _levels(route)]
    return CollectiveSchedule(Algorithm.TREE, legs, (SIMPLE,), DIRECT_START_SHARE)


def tree(op: Op, members: int, route: Sequence[Crossing]) -> CollectiveSchedule | None:
    """Sends partial sums up a tree and the result down it. Two members keep to the ring."""
    if members == 2:
        return None
    legs = [_tree_leg(c, domain) for c, domain in _levels(route)]
    return CollectiveSchedule(Algorithm.TREE, legs, _protocols_on(route))


def nvls(op: Op, members: int, route: Sequence[Crossing]) -> CollectiveSchedule | None:
    """Sums in the switch on each level that can, and by a tree on the others."""
    if members < _NVLS_MIN_MEMBERS:
        return None
    levels = _levels(route)
    if not any(_has_nvls(domain) for _, domain in levels):
        return None
    legs = [(_nvls_leg if _has_nvls(domain) else _tree_leg)(c, domain) for c, domain in levels]
    is_one_domain = sum(domain.begins for _, domain in levels) == 1
    return CollectiveSchedule(
        Algorithm.NVLS if is_one_domain else Algorithm.NVLS_TREE, legs, (SIMPLE,)
    )


def send_recv(op: Op, members: int, route: Sequence[Crossing]) -> CollectiveSchedule:
    """Sends each member's buffer straight to the next member."""
    return _sends([_send_recv_leg(c, domain) for c, domain in _levels(route)])


def direct(op: Op, members: int, route: Sequence[Crossing]) -> CollectiveSchedule:
    """Sends each piece straight to its receiver, to all peers at once."""
    return _sends([_direct_leg(op, c, domain, members) for c, domain in _levels(route)])


def direct_terms(op: Op, members: int, route: Sequence[Crossing]) -> CollectiveSchedule:
    """Sends each member the terms of its own part of a sum, which it then adds up."""
    return direct(Op.ALL_TO_ALL, members, route)


def binomial(op: Op, members: int, route: Sequence[Crossing]) -> CollectiveSchedule:
    """Doubles the members that have the buffer in each round, with no pipeline."""
    rounds = math.ceil(math.log2(members))
    legs = [
        Leg(c.link, c.hops * c.latency_s, (rounds if c.hops else 1) / c.bytes_per_s) for c in route
    ]
    return CollectiveSchedule(Algorithm.TREE, legs, _protocols_on(route))


def messages_schedule(load: LinkLoad, peers: int) -> CollectiveSchedule:
    """Sends messages of any sizes over one link, on which a PE has at most so many peers.

    Its buffer counts as one byte, since the load already has the sizes.
    """
    steps = 2 * load.hops + _EXTRA_PEER_STEPS * (peers - 1)
    return _sends([Leg(load.link, steps * load.link.latency_s, load.seconds)])


SCHEDULERS: Mapping[Op, tuple[Scheduler, ...]] = {
    Op.ALL_REDUCE: (ring, tree, nvls),
    Op.ALL_GATHER: (ring, pat),
    Op.REDUCE_SCATTER: (ring, pat),
    Op.BROADCAST: (chain,),
    Op.REDUCE: (chain,),
    Op.SEND_RECV: (send_recv,),
    Op.ALL_TO_ALL: (direct,),
    Op.SCATTER: (direct,),
    Op.GATHER: (direct,),
}
"""The algorithms that can run each collective. The first applies on every route."""
GLOO_SCHEDULERS: Mapping[Op, tuple[Scheduler, ...]] = {
    **{op: schedulers[:1] for op, schedulers in SCHEDULERS.items()},
    Op.REDUCE_SCATTER: (direct_terms,),
    Op.BROADCAST: (binomial,),
}
"""The algorithms that gloo has for each collective among CPUs."""


def _protocols_on(route: Sequence[Crossing]) -> tuple[int, ...]:
    """Leaves out LL128 on PCIe, which may split the 128-byte stores that it relies on."""
    return (LL, SIMPLE) if any(c.over_pcie for c in route) else (LL, LL128, SIMPLE)


def _sends(legs: list[Leg]) -> CollectiveSchedule:
    """Runs legs as NCCL's sends and receives, which never use LL128."""
    return CollectiveSchedule(Algorithm.DIRECT, legs, (LL, SIMPLE), DIRECT_START_SHARE)


def _ring_leg(crossing: Crossing, members: int, passes: int) -> Leg:
    """Prices a ring, each of whose steps moves one member's share over every link."""
    steps = passes * (members - 1)
    latency_s = passes * crossing.hops * crossing.latency_s
    seconds_per_byte = (steps + _local_copy_steps(crossing)) / members / crossing.bytes_per_s
    return Leg(crossing.link, latency_s, seconds_per_byte, paced_s=steps * crossing.link.latency_s)


def _pat_leg(crossing: Crossing, domain: _Domain) -> Leg:
    """Prices PAT, whose far steps cross the bisection as an all-to-all does."""
    steps = _PAT_DOUBLING_STEPS * _tree_hops(crossing, domain) + _PAT_MEMBER_STEPS * crossing.hops
    bytes_per_s = min(crossing.bytes_per_s, crossing.exchange_bytes_per_s) * _PAT_RATE_SHARE
    return Leg(crossing.link, steps * crossing.latency_s, 1 / bytes_per_s)


def _tree_leg(crossing: Crossing, domain: _Domain) -> Leg:
    """Prices a tree, in which a member sends both a sum and a result unless it has one peer."""
    has_one_peer = domain.width == 2 or (domain.begins and domain.own_width == 2)
    buffers = 1 if domain.is_last and has_one_peer else 2
    steps_per_hop = _NETWORK_TREE_STEPS if crossing.link.kind is LinkKind.NETWORK else 1
    hops = 2 * _tree_hops(crossing, domain)
    latency_s = hops * steps_per_hop * crossing.latency_s
    seconds_per_byte = buffers / (crossing.bytes_per_s * _TREE_RATE_SHARE)
    return Leg(crossing.link, latency_s, seconds_per_byte, hops / domain.bytes_per_s)


def _nvls_leg(crossing: Crossing, domain: _Domain) -> Leg:
    """Prices NVLS, in which each member sends its buffer once, however many members there are."""
    latency_s = _NVLS_STEPS * crossing.latency_s if domain.begins else 0.0
    return Leg(crossing.link, latency_s, 1 / (crossing.bytes_per_s * NVLS_RATE_SHARE))


def _send_recv_leg(crossing: Crossing, domain: _Domain) -> Leg:
    """Prices a send to one peer, which takes a single path."""
    share = _NETWORK_PEER_RATE_SHARE if crossing.link.kind is LinkKind.NETWORK else 1
    latency_s = _round_trip_steps(crossing, domain) * crossing.latency_s
    return Leg(crossing.link, latency_s, 1 / (crossing.pair_bytes_per_s * share))


def _direct_leg(op: Op, crossing: Crossing, domain: _Domain, members: int) -> Leg:
    """Prices an all-to-all by the bisection, and a scatter or a gather by the root's port."""
    extra_peers = max(0, domain.peers - 1) if domain.begins else 0
    steps = _round_trip_steps(crossing, domain) + _EXTRA_PEER_STEPS * extra_peers
    if op is Op.ALL_TO_ALL:
        seconds_per_byte = 1 / crossing.exchange_bytes_per_s
    else:
        seconds_per_byte = (1 - crossing.fewest_pes / members) / crossing.pe_bytes_per_s
    seconds_per_byte += _local_copy_steps(crossing) / members / crossing.bytes_per_s
    return Leg(crossing.link, steps * crossing.latency_s, seconds_per_byte)


def _round_trip_steps(crossing: Crossing, domain: _Domain) -> int:
    """Counts the hops of a receiver's "ready" and of the data. A domain pays them once."""
    return 2 * min(crossing.span, crossing.hops) if domain.begins else 0


def _local_copy_steps(crossing: Crossing) -> float:
    link = crossing.link
    if link.kind is not LinkKind.NVLINK:
        return 0.0
    return _LOCAL_COPY_STEPS * (link.calibration.local_copy_scale if link.calibration else 1)


def _tree_hops(crossing: Crossing, domain: _Domain) -> int:
    """Counts a level's hops from a leaf to the root of its domain's tree, or else across it."""
    max_chain = 1 if crossing.link.kind is LinkKind.NETWORK else _MAX_CHAIN_PES
    hops = _tree_depth(domain.own_width, max_chain) - _tree_depth(domain.outer_width, max_chain)
    return max(hops, _round_trip_steps(crossing, domain) // 2)


def _tree_depth(width: int, max_chain: int) -> int:
    """Counts the hops along a chain of members, and then up a binary tree of such chains."""
    length = min(width, max_chain)
    return length - 1 + math.ceil(math.log2(width / length))


def _has_nvls(domain: _Domain) -> bool:
    return domain.reduces and domain.width >= _NVLS_MIN_MEMBERS


def _lone_domain(crossing: Crossing, *, is_last: bool) -> _Domain:
    width = crossing.width
    peers = (width - 1) * crossing.fewest_pes
    return _Domain(1, width, width, peers, crossing.bytes_per_s, crossing.reduces, is_last)


def _levels(route: Sequence[Crossing]) -> list[tuple[Crossing, _Domain]]:
    """Pairs each level of a route with its domain."""
    if not any(map(Crossing.continues_in, route, route[1:])):
        return [(c, _lone_domain(c, is_last=c is route[-1])) for c in route]
    outer_widths = [1] * len(route)
    tops = list(range(len(route)))
    for index, crossing in reversed(list(enumerate(route))):
        around = (n for n in range(index + 1, len(route)) if route[n].level < crossing.level)
        parent = next(around, None)
        if parent is not None and crossing.continues_in(route[parent]):
            outer_widths[index] = outer_widths[parent] * route[parent].width
            tops[index] = tops[parent]
    levels = []
    for crossing, outer_width, top in zip(route, outer_widths, tops, strict=True):
        own = [index for index, other in enumerate(tops) if other == top]
        # Where the group fills its parts unevenly, the product of the widths is too many.
        most = 1 + sum(route[index].hops for index in own)
        width = min(most, max(outer_widths[index] * route[index].width for index in own))
        domain = _Domain(
            outer_width=min(outer_width, width),
            own_width=min(outer_width * crossing.width, width),
            width=width,
            peers=(width - 1) * min(route[index].fewest_pes for index in own),
            bytes_per_s=min(route[index].bytes_per_s for index in own),
            reduces=all(route[index].reduces for index in own),
            is_last=top == len(route) - 1,
        )
        levels.append((crossing, domain))
    return levels
