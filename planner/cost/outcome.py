"""What a candidate was found to cost, including the first move of its weight from PE 0."""

from dataclasses import dataclass

import numpy as np

from sonic.core.matmul import Storage
from sonic.planner.cost.pricing import CallTime, exact_seconds, price_mix
from sonic.planner.ir.layout import Layout, shard_blocks
from sonic.planner.ir.mesh import Mesh, copy_offsets
from sonic.planner.ir.placement import Placement
from sonic.planner.ir.steps import Op
from sonic.planner.ir.usage import BatchMix, Goal, PlanScore


@dataclass(frozen=True)
class Outcome:
    """Holds the predicted time and memory of one candidate split, without its shards."""

    mesh: Mesh
    pes: tuple[int, ...] | None
    """The PEs that it runs on, or None for the first PEs of the machine."""
    sparse_traffic: bool
    """Whether shards exchange only the features that they touch."""
    reordered: bool
    compute_seconds: float
    communication_seconds: float
    """The time of the communication that is not hidden behind compute."""
    moving_seconds: float
    """One call's share of first moving the weight."""
    memory_bytes: int
    """The bytes of weight and activations on the fullest PE."""
    missing_bytes: int
    chunks: int = 1
    """How many chunks overlap at the largest planned batch."""
    compressed: bool = False

    @property
    def seconds(self) -> float:
        """Gives the time of one call, with the weight in place."""
        return self.compute_seconds + self.communication_seconds

    @property
    def total_seconds(self) -> float:
        return self.seconds + self.moving_seconds

    def score(self, goal: Goal) -> PlanScore:
        return goal.score(self.missing_bytes, self.total_seconds, self.mesh.size)


def outcome_of(
    layout: Layout,
    placement: Placement,
    batch: BatchMix,
    goal: Goal,
    memory_bytes: int,
    missing_bytes: int = 0,
    time: CallTime | None = None,
) -> Outcome:
    """Prices a layout, unless the `time` of its calls is known."""
    time = time or price_mix(layout, placement, batch)
    return Outcome(
        mesh=layout.mesh,
        pes=None if placement.is_first else tuple(placement.pes.tolist()),
        sparse_traffic=layout.has_sparse_traffic,
        reordered=layout.row_order is not None,
        compute_seconds=time.compute_seconds,
        communication_seconds=time.communication_seconds,
        moving_seconds=setup_seconds(layout, placement) / goal.uses if goal.uses else 0.0,
        memory_bytes=memory_bytes,
        missing_bytes=missing_bytes,
        chunks=len(layout.chunks(batch.largest)),
        compressed=bool(layout.compression),
    )


def setup_seconds(layout: Layout, placement: Placement) -> float:
    """Returns the time to move the weight from PE 0, each shard as it is stored."""
    largest_bytes = max(
        float(layout.operator.weight_bytes(shard_blocks(alike), storage).max())
        for storage in Storage
        if (alike := [shard for shard in layout.shards if shard.storage is storage])
    )
    return moving_seconds(layout.mesh, placement, largest_bytes)


def moving_seconds(mesh: Mesh, placement: Placement, block_bytes: float) -> float:
    """Prices a scatter of each block to its first holder, and a broadcast to its other holders."""
    if not block_bytes:
        return 0.0
    holders = placement.pes[mesh.numbers].reshape(mesh.dp, -1).T
    if placement.repeats:
        offsets = copy_offsets(placement.pes, len(placement.machine.pes))
        holders = (holders[:, None] + offsets[:, None]).reshape(len(holders), -1)
    once = Placement(placement.machine, placement.pes)
    firsts = np.union1d([0], holders[:, 0])
    seconds = 0.0
    if len(firsts) > 1:
        nbytes = block_bytes * len(firsts)
        seconds += exact_seconds(Op.SCATTER, nbytes, [firsts], once, in_place=True)
    if holders.shape[1] > 1:
        seconds += exact_seconds(Op.BROADCAST, block_bytes, holders, once)
    return seconds
