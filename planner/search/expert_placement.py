"""Lists the ways to share out a layer's experts that are worth pricing on some PEs."""

from collections.abc import Hashable, Iterator
from dataclasses import replace
from functools import lru_cache

import numpy as np

from sonic.core.census import Blocks, Floats
from sonic.core.cost.routing import chances
from sonic.planner.cost.expert_order import cheapest_order, shared_out
from sonic.planner.cost.pricing import exact_seconds
from sonic.planner.ir.operators import ExpertsOperator
from sonic.planner.ir.placement import Placement
from sonic.planner.ir.steps import Op
from sonic.planner.ir.usage import BatchMix, Data, IOPlacement

_LONG_MESSAGE_BYTES = 1 << 30
"""The time of a message of this size is nearly all in its bytes."""
_EVERY_PAIR_OF = 32
"""Among more PEs than this, one pair stands for all those between the same two nodes."""


def placements_of(
    even: ExpertsOperator, width: int, placement: Placement, io: IOPlacement, batch: BatchMix
) -> Iterator[ExpertsOperator]:
    """Yields the operator with even shares, and then as unequal PEs and links would have it."""
    yield even
    is_unequal = len(placement.devices) > 1
    has_traffic = io.x is not Data.ALL and even.routing.counts is not None
    if even.ep == 1 or not (is_unequal or has_traffic):
        return
    whole_s, most = _run_limits(even, width, placement, batch)
    count = even.experts.count
    choices = [np.array([span.length for span in even.spans])]
    if is_unequal:
        choices += [shared_out(count, speeds, most) for speeds in (1 / whole_s, most + 1)]
    costs = np.outer(chances(even.routing, count, even.experts.top_k) / even.experts.top_k, whole_s)
    if has_traffic:
        costs += _traffic_seconds(even, width, placement, io, batch)
    found = (
        replace(even, sizes=None if np.array_equal(sizes, choices[0]) else tuple(sizes.tolist()))
        for sizes in choices
    )
    for one in dict.fromkeys(found):
        sizes = np.array([span.length for span in one.spans])
        placed = replace(one, order=cheapest_order(costs, sizes)) if even.routing.counts else one
        if placed != even:
            yield placed


def _run_limits(
    even: ExpertsOperator, width: int, placement: Placement, batch: BatchMix
) -> tuple[Floats, Floats]:
    """Returns the time that each run's PEs would take for all experts, and how many they hold."""
    whole = replace(even, ep=1, order=None)
    storage = even.storages[-1]
    one = Blocks(np.array([width]), np.array([1]), {})
    expert_bytes = max(even.weight_bytes(one, storage).item(), 1)
    busy = replace(one, cols=np.array([even.experts.count]))
    other_bytes = even.activation_bytes(busy, np.array(float(batch.largest)), np.array(True)).item()
    seconds = np.zeros(even.ep)
    most = np.full(even.ep, np.inf)
    sizes, shares = np.transpose(batch.shares)
    for device, shards in placement.devices:
        runs = shards.reshape(even.ep, -1).any(axis=1)
        mean_s = whole.busiest_seconds(width, storage, sizes, device) @ shares
        seconds[runs] = np.maximum(seconds[runs], mean_s)
        room_bytes = max(device.memory_bytes - other_bytes, 0)
        most[runs] = np.minimum(most[runs], room_bytes // expert_bytes)
    return seconds, most


def _traffic_seconds(
    even: ExpertsOperator, width: int, placement: Placement, io: IOPlacement, batch: BatchMix
) -> Floats:
    """Returns [expert, run]: the time on the links of an expert's tokens, if that run has it."""
    shares = even.slot_shares(placement.size if io.x is Data.SHARDED else 1)
    byte_s = _byte_seconds(placement)[: len(shares)].reshape(len(shares), even.ep, -1).max(axis=2)
    slots = even.experts.top_k * sum(size * share for size, share in batch.shares)
    slot_bytes = (even.experts.hidden + width) * even.dtype.nbytes
    seconds: Floats = slots * slot_bytes * shares.T @ byte_s
    return seconds


@lru_cache(maxsize=4)
def _byte_seconds(placement: Placement) -> Floats:
    """Returns [PE, PE]: the time of each byte of a long message that has its route to itself."""
    pes = placement.pes.tolist()
    nodes = [one if len(pes) <= _EVERY_PAIR_OF else one[:-1] for one in placement.addresses]
    known: dict[Hashable, float] = {}
    seconds = np.zeros((len(pes), len(pes)))
    for first, second in zip(*np.triu_indices(len(pes), 1), strict=True):
        key = nodes[first], nodes[second]
        if key not in known:
            pair = [[pes[first], pes[second]]]
            known[key] = exact_seconds(Op.SEND_RECV, _LONG_MESSAGE_BYTES, pair, placement)
        seconds[first, second] = seconds[second, first] = known[key] / _LONG_MESSAGE_BYTES
    return seconds
