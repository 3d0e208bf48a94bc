"""Collectives over symmetric memory, in which PEs load from and store to each other's buffers.

One shot reads every peer's whole buffer. Two shots are a reduce-scatter and an all-gather, each
straight from the peers, and multicast has the switch do both. All skip NCCL's channels, and so
start sooner. Serving engines' own all-reduce works the same way.
"""

from collections.abc import Sequence
from typing import NamedTuple

from sonic.core.device import Device
from sonic.planner.cost.collectives.algorithms import NVLS_RATE_SHARE, Algorithm
from sonic.planner.cost.collectives.protocols import protocols_of, typical_protocols
from sonic.planner.cost.collectives.tuner import Method, collective_seconds
from sonic.planner.ir.steps import Op
from sonic.topologies.network.traffic import Crossing
from sonic.topologies.tree import Link, LinkKind

SYMMETRIC_OPS = (Op.ALL_REDUCE, Op.ALL_GATHER)
"""The collectives that can run over symmetric memory."""
MOST_MEMBERS = 8
"""The kernels are compiled for at most so many PEs."""
SYMMETRIC_BYTES = 1 << 24
"""The size of the shared buffer. A larger collective goes through NCCL."""
_FENCE_S = 0.7e-6
_FENCE_PER_MEMBER_S = 0.15e-6
"""A gather starts so much later than a one-shot sum, as it must fence its stores to the peers.

That was timed on one H100, with two and eight members as streams.
"""


class SymmetricCost(NamedTuple):
    """Says what a kernel over symmetric memory gets of a link's datasheet figures."""

    start_latencies: float
    """The link latencies that the launch and the barrier take."""
    peer_latencies: float
    """The link latencies that each member adds, as its flag is polled."""
    second_shot_latencies: float
    """The link latencies that the second shot and its barrier add."""
    efficiency: float
    """The share of the link's rate that loads from a peer's memory reach."""


TYPICAL_COST = SymmetricCost(1.39, 0.0485, 2.61, 0.59)
"""The default costs, fitted to aiconfigurator's tables for vLLM, SGLang and TensorRT-LLM."""


def has_symmetric_memory(device: Device) -> bool:
    """Tells whether a PE is a GPU that PyTorch could map a peer's memory into."""
    return device.kind == "gpu" and bool(device.architecture)


def maps_peers(link: Link) -> bool:
    """Tells whether a link carries one GPU's loads and stores to another's memory."""
    return link.kind is LinkKind.NVLINK and link.peer_to_peer


def rate_scale(link: Link) -> float:
    """Returns the factor by which a calibration found NCCL faster on a link than is typical."""
    return protocols_of(link).bulk.efficiency / typical_protocols(link).bulk.efficiency


def latency_scale(link: Link) -> float:
    """Returns the factor by which a calibration found a hop slower than is typical.

    Hops that seem faster may only have been hidden behind the launches.
    """
    found = protocols_of(link).low_latency.hop_latencies
    return max(1.0, found / typical_protocols(link).low_latency.hop_latencies)


def peer_route(members: int, route: Sequence[Crossing]) -> list[Crossing]:
    """Returns the crossings by which all pairs of members reach each other, or else none."""
    found = [one for level in route for one in (level, *level.alternatives) if maps_peers(one.link)]
    is_joined = len(found) == len(route) and all(one.span <= 1 for one in found)
    is_flat = all(map(Crossing.continues_in, found, found[1:]))
    return found if members <= MOST_MEMBERS and is_joined and is_flat else []


def symmetric_method(
    op: Op,
    nbytes: float,
    members: int,
    route: Sequence[Crossing],
    *,
    result_share: float = 1.0,
    cost: SymmetricCost = TYPICAL_COST,
) -> Method | None:
    """Returns the fastest way to run a collective over symmetric memory, if there is any.

    `result_share` is the size of a sum's total over that of a term, if the total is rounded.
    """
    levels = peer_route(members, route) if op in SYMMETRIC_OPS else []
    if not levels or nbytes > SYMMETRIC_BYTES:
        return None
    latency_s = max(level.latency_s * latency_scale(level.link) for level in levels)
    start_s = (cost.start_latencies + cost.peer_latencies * members) * latency_s
    bytes_per_s = min(level.exchange_bytes_per_s * rate_scale(level.link) for level in levels)
    exchange_s = nbytes / (bytes_per_s * cost.efficiency)
    if op is Op.ALL_GATHER:
        fence_s = _FENCE_S + _FENCE_PER_MEMBER_S * members
        times = [(start_s + fence_s + exchange_s, Algorithm.ONE_SHOT)]
    else:
        second_start_s = start_s + cost.second_shot_latencies * latency_s
        times = [
            (start_s + members * exchange_s, Algorithm.ONE_SHOT),
            (second_start_s + (1 + result_share) * exchange_s, Algorithm.TWO_SHOT),
        ]
        if all(level.reduces for level in levels):
            # A member sends all its terms to the switch, and then its own part of the total.
            multicast_s = exchange_s * (members + result_share) / (members - 1) / NVLS_RATE_SHARE
            times.append((second_start_s + multicast_s, Algorithm.MULTICAST))
    seconds, algorithm = min(times)
    return Method(seconds, algorithm, None, tuple(level.link for level in levels))


def quickest_seconds(
    op: Op,
    nbytes: float,
    members: int,
    route: Sequence[Crossing],
    *,
    cost: SymmetricCost = TYPICAL_COST,
) -> float:
    """Predicts an engine's collective: over symmetric memory, or by NCCL if that is faster."""
    nccl_s = collective_seconds(op, nbytes, members, route)
    method = symmetric_method(op, nbytes, members, route, cost=cost)
    return min(nccl_s, method.seconds) if method else nccl_s
