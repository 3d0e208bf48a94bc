"""Finds where a plan's choice of storage is within the cost model's error, and could be changed."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from sonic.core.cost.matmul import host_bound_seconds
from sonic.core.device import Device
from sonic.core.matmul import MOST_PACKED_SHARE, Matmul, Storage
from sonic.core.tiles import Format
from sonic.planner.ir.base_plan import BasePlan
from sonic.planner.ir.layout import Layout, shard_blocks
from sonic.planner.ir.model_plan import ModelPlan
from sonic.planner.ir.operators import MatmulOperator
from sonic.planner.ir.steps import Shard

CHECKED_GPUS = frozenset(["h100-sxm", "h200-sxm"])
"""The cost model has been held against measurements on these PEs."""


class _Margins(NamedTuple):
    """Says how many times as long as the plan's storage a rival may take and still be timed."""

    dense: float
    packed: float
    """A packed rival gets the smaller factor, since its kernel is compiled even if it loses."""


_CHECKED = _Margins(dense=1.3, packed=1.0)
_UNCHECKED = _Margins(dense=4.0, packed=2.0)
_LAUNCH_DOUBT_S = 3e-6
"""A packed product may take so much longer than predicted when it follows another kernel."""
_MOST_BATCHES = 3
"""Of a mix of batches, so many count: those that are predicted to take most of its time."""
_MOST_TOKENS = 4096
"""A wider batch counts as several of this one, beyond which time grows in proportion."""


class CloseCall(NamedTuple):
    """Holds the storages between which a shard's prediction cannot decide."""

    storages: tuple[Storage, ...]
    """The storages to time, of which the plan's comes first."""
    calls: tuple[tuple[int, float], ...]
    """Each number of tokens, with how often the shard gets it in the plan's mean call."""


@dataclass(frozen=True, eq=False)
class CloseCalls:
    """Finds the close calls among one plan's shards, on the GPU that is to run them."""

    plan: BasePlan
    pe: Device
    is_checked: bool
    """Whether the GPU is one of `CHECKED_GPUS`."""

    def of(self, layout: Layout, shard: Shard) -> CloseCall | None:
        """Returns the close call of a shard, or None if no other storage fits and comes near."""
        if not (_is_plain_product(layout) and layout.dtype in self.pe.dtypes and all(shard.shape)):
            return None
        # The time of scattered entries depends on where they lie, which the planner never sees.
        is_tuned = layout.precision.uses_tensor_cores and not shard.tiles.get(Format.SCATTERED)
        margins = _CHECKED if self.is_checked and is_tuned else _UNCHECKED
        factors = {}
        if shard.storage is not Storage.DENSE and self._fits_dense:
            factors[Storage.DENSE] = margins.dense
        most_bytes = MOST_PACKED_SHARE * _nbytes(layout, shard, Storage.DENSE)
        if shard.storage.is_dense and _nbytes(layout, shard, Storage.MOSAIC) < most_bytes:
            factors[Storage.MOSAIC] = margins.packed
        if not factors:
            return None

        calls = self._calls(layout)
        blocks = shard_blocks([shard])

        def predicted_s(storage: Storage, tokens: int) -> float:
            each_s = layout.operator.seconds(blocks, storage, tokens, self.pe)
            return calls[tokens] * float(each_s.item())

        dearest_first = sorted(calls, key=lambda n: -predicted_s(shard.storage, n))
        longest = sorted(dearest_first[:_MOST_BATCHES])
        totals = {s: sum(predicted_s(s, n) for n in longest) for s in (shard.storage, *factors)}
        planned_s = totals[shard.storage]
        if not shard.storage.is_dense:
            planned_s += _LAUNCH_DOUBT_S * sum(calls[n] for n in longest)
        rivals = [one for one, factor in factors.items() if totals[one] < factor * planned_s]
        packed = Matmul(blocks, layout.precision, Storage.MOSAIC, longest[-1])
        dense_s = predicted_s(Storage.DENSE, longest[-1]) / calls[longest[-1]]
        if Storage.MOSAIC in rivals and dense_s < host_bound_seconds(packed, self.pe).item():
            rivals.remove(Storage.MOSAIC)
        if not rivals:
            return None
        return CloseCall((shard.storage, *rivals), tuple((n, calls[n]) for n in longest))

    @cached_property
    def _fits_dense(self) -> bool:
        """Tells whether the plan would fit with every shard dense, here and on its own machine.

        Otherwise it needs what packing saves, and no shard gives that up.
        """
        plan = self.plan
        growth = {id(layout): _growth_bytes(layout) for layout, _ in plan.layout_calls}
        needed = plan.memory_bytes + sum(growth[id(one.layout)] for one in plan.operators)
        needed += plan.reserve_bytes if isinstance(plan, ModelPlan) else 0
        pes = self.pe, *(plan.machine.pes[number] for number in plan.pes)
        return needed <= min(pe.memory_bytes for pe in pes)

    def _calls(self, layout: Layout) -> dict[int, float]:
        calls: dict[int, float] = {}
        for size, share in self.plan.batch.shares:
            for chunk in layout.chunks(size):
                tokens = -(-chunk // layout.mesh.dp)
                timed = min(tokens, _MOST_TOKENS)
                calls[timed] = calls.get(timed, 0.0) + share * tokens / timed
        return calls


def _is_plain_product(layout: Layout) -> bool:
    """Tells whether it multiplies by one matrix that is not quantised, and so has a choice."""
    return isinstance(layout.operator, MatmulOperator) and not layout.operator.narrow


def _growth_bytes(layout: Layout) -> float:
    """Returns the most that a shard of a plain weight would gain in size if it were dense."""
    if not _is_plain_product(layout):
        return 0.0
    return max(
        _nbytes(layout, shard, Storage.DENSE) - _nbytes(layout, shard, shard.storage)
        for shard in layout.shards
    )


def _nbytes(layout: Layout, shard: Shard, storage: Storage) -> float:
    return float(layout.operator.weight_bytes(shard_blocks([shard]), storage).item())
