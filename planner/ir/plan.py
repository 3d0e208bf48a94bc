"""`sonic.Plan`: the view of a plan that has one operator."""

import os
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from sonic.core.dtypes import DType
from sonic.core.narrow import Narrow
from sonic.core.operations import Operation
from sonic.planner.cost.outcome import Outcome, outcome_of, setup_seconds
from sonic.planner.cost.pricing import CallTime
from sonic.planner.ir.base_plan import BasePlan, PlacedOperator
from sonic.planner.ir.layout import Layout
from sonic.planner.ir.lowering import lower
from sonic.planner.ir.operators import GroupedOperator
from sonic.planner.ir.placement import Placement
from sonic.planner.ir.steps import Shard, Step
from sonic.planner.ir.usage import Data, Goal
from sonic.topologies.machine import Machine, noun_of


@dataclass(frozen=True, repr=False)
class Plan(BasePlan):
    """Says how a weight is multiplied on a machine, and how fast. It is plain data."""

    goal: Goal
    layout: Layout
    alternatives: tuple[Outcome, ...]
    """The runners-up, best first. Not sharding is among them, unless it won."""

    def __repr__(self) -> str:
        from sonic.planner.explain.plan import summary

        return f"Plan({summary(self)})"

    @property
    def operators(self) -> tuple[PlacedOperator]:
        return (PlacedOperator("", self.layout),)

    @property
    def shape(self) -> tuple[int, ...]:
        """Gives the weight's shape: (out, in), or (experts, out, in)."""
        operator = self.layout.operator
        return operator.weight_shape if isinstance(operator, GroupedOperator) else operator.shape

    @property
    def dtype(self) -> DType:
        return self.layout.dtype

    @property
    def narrow(self) -> Narrow | None:
        """Says how the weight is quantised, if it is."""
        return self.layout.operator.narrow

    @property
    def op(self) -> Operation:
        return self.layout.operator.op

    @property
    def data(self) -> Data | tuple[Data, Data]:
        """Says where `x` starts and `y` ends, as a pair if they differ."""
        return self.layout.io.option

    @property
    def row_order(self) -> tuple[int, ...] | None:
        """Gives the weight's rows in the order that the shards index, or None for their own."""
        return self.layout.row_order

    @property
    def col_order(self) -> tuple[int, ...] | None:
        """Gives the weight's columns, or a stack's experts, in the order that the shards index."""
        operator = self.layout.operator
        return operator.order if isinstance(operator, GroupedOperator) else self.layout.col_order

    @property
    def shards(self) -> tuple[Shard, ...]:
        """Gives one for each PE used, in order. Their `batch` is a part of the largest batch."""
        return self.layout.shards

    @property
    def pes(self) -> tuple[int, ...]:
        return tuple(self.layout.pes.tolist())

    @property
    def strategy(self) -> str:
        return str(self.layout.mesh)

    @property
    def scope(self) -> list[str]:
        return ["Times leave out the host's overhead, and memory leaves out the driver's own."]

    @property
    def strategy_in_full(self) -> str:
        from sonic.planner.explain.tables import split_name

        return split_name(self.outcome, noun_of(self.machine))

    @property
    def chunks(self) -> list[int]:
        """Gives the parts of the largest planned batch. One is multiplied while others travel."""
        return self.layout.chunks(self.batch.largest)

    @property
    def tolerance(self) -> float | None:
        return self.goal.tolerance

    @cached_property
    def steps(self) -> tuple[Step, ...]:
        """Gives what happens in one call at the largest planned batch, to each chunk in order."""
        pe_count = len(self.machine.pes)
        by_size = {size: self.layout.steps(size, pe_count) for size in set(self.chunks)}
        return tuple(step for size in self.chunks for step in by_size[size])

    @property
    def placement(self) -> Placement:
        return self.placement_of(self.layout)

    @cached_property
    def outcome(self) -> Outcome:
        return outcome_of(self.layout, self.placement, self.batch, self.goal, self.memory_bytes)

    @property
    def setup_seconds(self) -> float:
        """Gives the predicted time to move the weight from PE 0, which `seconds` leaves out."""
        return setup_seconds(self.layout, self.placement)

    def with_outcome(self, outcome: Outcome) -> "Plan":
        """Records what the search found, since pricing many shards takes as long as the search."""
        # It is not a field, so a copy with another machine or layout is priced afresh.
        object.__setattr__(self, "outcome", outcome)
        return self

    def dtype_of(self, layer: str | None) -> DType:
        return self.dtype

    def seconds_on(self, machine: Machine, removed_pe: int | None = None) -> float | None:
        layout = self.layout
        # Where a plan is repeated, its copies close ranks instead.
        if removed_pe is not None and not layout.io.repeats:
            if removed_pe in self.pes:
                return None
            shards = tuple(replace(s, pe=s.pe - (s.pe > removed_pe)) for s in layout.shards)
            moved = lower(replace(layout, shards=shards), len(machine.pes))
            layout = moved.with_compression(move.format for move in layout.moves)
        if layout.reach > len(machine.pes):
            return None
        return replace(self, machine=machine, layout=layout).seconds

    def explain(self) -> str:
        """Returns the choice, the reason for it, its steps and the runners-up."""
        from sonic.planner.explain.plan import explain

        return explain(self)

    def to_dict(self) -> dict[str, Any]:
        from sonic.planner.ir.files.matrix import plan_to_data

        return plan_to_data(self)

    @staticmethod
    def load(path: str | os.PathLike[str]) -> "Plan":
        """Reads what `save` wrote."""
        from sonic.planner.ir.files.matrix import read_plan

        return read_plan(path)

    @property
    def _time(self) -> CallTime:
        return CallTime(self.outcome.compute_seconds, self.outcome.communication_seconds)
