"""The sizes at which NCCL's tuner runs an all-reduce on a few nodes as a ring with LL.

The tuner ranks its options by fixed constants (`src/graph/tuning.cc`), which underrate a ring's
steps over a network. Its choice then takes up to three times as long as a tree, and the window
closes as nodes are added. A model of the fastest option would carry that hump to every scale.
"""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from sonic.topologies.network.traffic import Crossing
from sonic.topologies.tree import LinkKind

_PE_BYTES_PER_S = 25e9
"""The tuner is taken to see this network rate for each GPU.

The file's own rate is not used, since a faster link could then move a size into the window.
"""
_MOST_LL_BYTES_PER_S = 45e9
"""The tuner's cap on the bus bandwidth of LL."""
_LL_TREE_SHARE = 0.048
_LL128_TREE_SHARE = 0.13
_SIMPLE_TREE_SHARE = 0.27
"""The shares of a node's network rate at which the tuner expects trees to move about a MiB."""


class _Estimate(NamedTuple):
    """The tuner's estimate of one option."""

    latency_us: float
    bytes_per_s: float


def ring_window(members: int, route: Sequence[Crossing]) -> tuple[float, float]:
    """Returns the window's least and most bytes, which are out of order if it is empty."""
    nodes = 1 + sum([crossing.hops for crossing in route if crossing.link.kind is LinkKind.NETWORK])
    return _window(members, nodes) if 1 < nodes < members else (math.inf, 0.0)


@lru_cache(maxsize=256)
def _window(members: int, nodes: int) -> tuple[float, float]:
    """Works out the window from the tuner's latencies in us: its base, NVLink and network hops."""
    bytes_per_s = _PE_BYTES_PER_S * members / nodes
    ring_share = members / (2 * (members - 1))

    def ring(base: float, inside: float, between: float, bus_bytes_per_s: float) -> _Estimate:
        latency_us = base + 2 * ((members - nodes) * inside + (nodes - 1) * between)
        return _Estimate(latency_us, bus_bytes_per_s * ring_share)

    def tree(base: float, inside: float, between: float, share: float) -> _Estimate:
        latency_us = base + 2 * ((members / nodes - 1) * inside + int(math.log2(nodes)) * between)
        return _Estimate(latency_us, bytes_per_s * share)

    own = ring(6.6, 1.0, 2.7, min(_MOST_LL_BYTES_PER_S, bytes_per_s / 2))
    rivals = (
        ring(14, 1.9, 4, 0.92 * bytes_per_s),
        tree(6.8, 0.6, 5, _LL_TREE_SHARE),
        tree(14, 1.25, 8.5, _LL128_TREE_SHARE),
        tree(8.4, 4, 14, _SIMPLE_TREE_SHARE),
    )
    least, most = 0.0, math.inf
    for rival in rivals:
        lead_s = (rival.latency_us - own.latency_us) * 1e-6
        loss_s_per_byte = 1 / own.bytes_per_s - 1 / rival.bytes_per_s
        if loss_s_per_byte > 0:
            most = min(most, lead_s / loss_s_per_byte)
        elif lead_s < 0:
            least = max(least, lead_s / loss_s_per_byte if loss_s_per_byte else math.inf)
    return least, most
