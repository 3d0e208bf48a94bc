"""The file of a `Plan`, which has one operator.

Version 2 adds quantised weights and the rounding of `x`. A plan with neither is still version 1.
Version 3 is that of a stack of experts, and version 4 has shards in halves.
"""

import os
from dataclasses import replace
from typing import Annotated, Any

from pydantic import Field

from sonic.core.collective_compression import CompressionFormat
from sonic.core.errors import warn
from sonic.core.operations import Operation
from sonic.planner.cost.outcome import Outcome
from sonic.planner.ir.files.experts import ExpertsRecord
from sonic.planner.ir.files.records import (
    Amount,
    Bytes,
    FormatRecord,
    Indices,
    LayoutRecord,
    Length,
    PlanHeader,
    Record,
    SplitRecord,
    check_unedited,
    grid_of,
    mesh_of,
    names_narrow_types,
    open_plan,
    reporting_faults,
)
from sonic.planner.ir.layout import Layout
from sonic.planner.ir.operators import GroupedOperator, operator_for
from sonic.planner.ir.plan import Plan
from sonic.planner.ir.usage import Goal, IOPlacement
from sonic.planner.ir.verification import LayoutFault, check_compression
from sonic.planner.search.compression import within_tolerance

_PLAIN_VERSION = 1
_NARROW_VERSION = 2
_STACK_VERSION = 3
_VERSION = 4


class _OutcomeRecord(Record):
    grid: list[SplitRecord]
    pes: Indices | None
    sparse_traffic: bool
    reordered: bool
    compute_seconds: Amount
    communication_seconds: Amount
    moving_seconds: Amount
    memory_bytes: Bytes
    missing_bytes: Bytes
    chunks: Length
    compressed: bool = False


class _PlanFile(LayoutRecord, PlanHeader):
    setup_seconds: Amount | None
    uses: Length | None
    deadline: Annotated[Amount, Field(gt=0)] | None
    tolerance: Annotated[Amount, Field(gt=0, lt=1)] | None = None
    expected_error: Amount | None = None
    compression: list[FormatRecord | None] | None = None
    alternatives: list[_OutcomeRecord]
    experts: ExpertsRecord | None = None

    def check_compression_of(self, layout: Layout) -> None:
        formats = tuple(
            one.to(CompressionFormat) if one else None for one in self.compression or ()
        )
        if formats and not self.tolerance:
            raise LayoutFault("compression", "needs a tolerance, and there is none.")
        check_compression(layout, formats, self.tolerance or 0)
        if formats != layout.compression:
            raise LayoutFault("compression", "is not that of the steps.")


def plan_to_data(plan: Plan) -> dict[str, Any]:
    formats = [format and FormatRecord.of(format) for format in plan.layout.compression]
    given = PlanHeader.given_by(plan)
    given["version"] = _NARROW_VERSION if names_narrow_types(plan) else _PLAIN_VERSION
    if isinstance(operator := plan.layout.operator, GroupedOperator):
        given |= {"version": _STACK_VERSION, "experts": ExpertsRecord.of_operator(operator)}
    if plan.layout.overlaps_halos:
        given["version"] = _VERSION
    file = _PlanFile.of_layout(
        plan.layout,
        plan,
        plan.goal,
        plan,
        **given,
        setup_seconds=plan.setup_seconds if plan.goal.uses else None,
        compression=formats,
        alternatives=[_OutcomeRecord.of(one, grid=grid_of(one.mesh)) for one in plan.alternatives],
    )
    if plan.tolerance is None:
        file.model_fields_set.difference_update({"expected_error", "compression"})
    return file.to_data()


def read_plan(path: str | os.PathLike[str]) -> Plan:
    """Reads a plan, unless its shards or steps would not give the whole result exactly once."""
    document = open_plan(path, of_a_model=False, newest=_VERSION)
    file = _PlanFile.read(document.data, document.source)
    machine, batch = file.machine_and_batch(document)
    others = tuple(
        one.to(Outcome, mesh=replace(mesh_of(one.grid), cuts_experts=bool(file.experts)))
        for one in file.alternatives
    )
    pe_count = len(machine.pes)
    with reporting_faults(document):
        if file.op is Operation.EXPERTS:
            raise LayoutFault("op", "is one that only a model has.")
        if (file.op is Operation.GROUPED_MATMUL) != (file.experts is not None):
            raise LayoutFault("experts", f"does not go with {file.op}.")
        io = IOPlacement.parse(file.data)
        if file.experts:
            layout = file.experts.layout(file, io, batch.largest, pe_count)
        else:
            operator = operator_for(file.op, file.shape, file.dtype, file.narrow, file.activations)
            layout = file.to_layout(operator, io, batch.largest, pe_count)
        file.check_compression_of(layout)
        if any(max(one.pes or [one.mesh.size - 1]) >= pe_count for one in others):
            raise LayoutFault("alternatives", "use PEs that the machine lacks.")
    check_unedited(document)
    plan = file.to(
        Plan, machine=machine, batch=batch, goal=file.to(Goal), layout=layout, alternatives=others
    )
    bounded = within_tolerance(layout, file.tolerance or 0)
    if bounded.compression == layout.compression:
        return plan
    warn(
        f"{path}: has compression that could exceed its tolerance of {file.tolerance:g}, so those "
        "steps are sent more finely or exactly. Planning again may find a faster split."
    )
    return replace(plan, layout=bounded)
