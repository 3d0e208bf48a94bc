"""The plan file: JSON. It embeds its machine, so it needs no other file.

A plan with a tolerance has version 2. Any other has version 1, and none of the keys that 2 adds.
"""

import json
import os
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field, ValidationError

from sonic.core.cost import Storage
from sonic.core.dtypes import DType
from sonic.core.errors import SonicError
from sonic.core.files import check_version
from sonic.core.operations import Operation
from sonic.core.tiles import Format
from sonic.core.validation import Section, first_mistake
from sonic.core.wire import WireFormat
from sonic.planner.grid import Axis, Grid
from sonic.planner.layout import Layout
from sonic.planner.outcome import Outcome
from sonic.planner.plan import Plan
from sonic.planner.soundness import compression_fault, first_fault
from sonic.planner.steps import Compute, Exchange, Shard, Span, Step
from sonic.planner.usage import BatchMix, Data, Ends, Goal
from sonic.planner.wire import stages
from sonic.planner.workload import LARGEST
from sonic.topologies.definition import define
from sonic.topologies.language.document import Document
from sonic.topologies.machine import Machine

VERSION = 1
_VERSION_WITH_TOLERANCE = 2
MODEL = "model"
"""The `kind` of a model's plan. That of one matrix has no such key."""

Index = Annotated[int, Field(strict=True, ge=0, le=LARGEST)]
Length = Annotated[int, Field(strict=True, ge=1, le=LARGEST)]
Bytes = Annotated[int, Field(strict=True, ge=0)]
Amount = Annotated[float, Field(strict=True, ge=0, allow_inf_nan=False)]
Range = tuple[Index, Index]
_Indices = tuple[Index, ...]
_REPLAN = "Make the plan again."


class _Split(Section):
    axis: Axis
    parts: Annotated[Length, Field(ge=2)]


class BatchEntry(Section):
    size: Length
    calls: Annotated[Amount, Field(gt=0)]


class _Shard(Section):
    pe: Index
    rows: Range
    cols: Range
    batch: Range
    storage: Storage
    tiles: dict[Format, Amount]
    nonzeros: dict[Format, Amount] = Field(default_factory=dict)
    x_part: Range | None = None
    y_part: Range | None = None
    touched: _Indices | None = None
    written: _Indices | None = None


class _Alternative(Section):
    grid: list[_Split]
    pes: _Indices | None
    sparse_traffic: bool
    reordered: bool
    compute_seconds: Amount
    communication_seconds: Amount
    moving_seconds: Amount
    memory_bytes: Bytes
    missing_bytes: Bytes
    chunks: Length = 1
    compressed: bool = False


class _Format(Section):
    bits: Length
    block: Length
    transform: Literal["dct", "none"]


class _PlanFile(Section):
    version: int
    seconds: Amount
    seconds_range: tuple[Amount, Amount]
    calibrated: bool
    setup_seconds: Amount | None
    op: Operation
    shape: tuple[Length, Length]
    dtype: DType
    batch: Annotated[list[BatchEntry], Field(min_length=1)]
    data: Data | tuple[Data, Data]
    uses: Length | None
    deadline: Annotated[Amount, Field(gt=0)] | None
    forced: bool
    grid: list[_Split]
    shards: list[_Shard]
    row_order: _Indices | None
    col_order: _Indices | None
    chunk_rows: Length | None = None
    tolerance: Annotated[Amount, Field(gt=0, lt=1)] | None = None
    expected_error: Amount | None = None
    compression: list[_Format | None] = Field(default_factory=list)
    steps: list[dict[str, Any]]
    memory_bytes: Bytes
    alternatives: list[_Alternative]
    machine: dict[str, Any]
    selection: list[Index] | None


def plan_to_data(plan: Plan) -> dict[str, Any]:
    x, y = plan.layout.ends
    lossy = {
        "tolerance": plan.tolerance,
        "expected_error": plan.expected_error,
        "compression": [format and asdict(format) for format in plan.layout.compression],
    }
    return {
        "version": _VERSION_WITH_TOLERANCE if plan.tolerance else VERSION,
        "seconds": plan.seconds,
        "seconds_range": list(plan.seconds_range),
        "calibrated": plan.calibrated,
        "setup_seconds": plan.setup_seconds if plan.goal.uses else None,
        "op": plan.op.value,
        "shape": list(plan.shape),
        "dtype": plan.dtype.value,
        "batch": [{"size": size, "calls": calls} for size, calls in plan.batch.calls],
        "data": x.value if x is y else [x.value, y.value],
        "uses": plan.goal.uses,
        "deadline": plan.goal.deadline,
        "forced": plan.forced,
        "grid": _grid_data(plan.layout.grid),
        "shards": [_shard_data(shard) for shard in plan.shards],
        "row_order": _listed(plan.row_order),
        "col_order": _listed(plan.col_order),
        "chunk_rows": plan.layout.chunk_rows,
        **(lossy if plan.tolerance else {}),
        "steps": [_step_data(step) for step in plan.steps],
        "memory_bytes": plan.memory_bytes,
        "alternatives": list(map(_outcome_data, plan.alternatives)),
        "machine": plan.machine.definition.to_data(),
        "selection": _listed(plan.machine.selection),
    }


def read_plan(path: str | os.PathLike[str]) -> Plan:
    """Refuses a file whose shards or steps would not give the whole product exactly once."""
    document = read_json(path)
    if is_of_a_model(document):
        raise SonicError(f"{path}: is the plan of a model. Read it with sonic.ModelPlan.load.")
    try:
        file = _PlanFile.model_validate(document.data)
    except ValidationError as error:
        raise document.error(*first_mistake(error)) from None
    if (file.version > VERSION) != bool(file.tolerance) or (
        file.compression and not file.tolerance
    ):
        rule = "a plan has version 2 if it has a tolerance, and is compressed only then"
        raise document.error(
            ("version",), f"is {file.version}, and {rule}. Upgrade Sonic, or make the plan again."
        )
    machine, batch = machine_and_batch(document, file.machine, file.selection, file.batch)
    layout = Layout(
        shape=file.shape,
        dtype=file.dtype,
        ends=Ends.parse(file.data),
        grid=_grid(file.grid),
        shards=tuple(map(_shard, file.shards)),
        op=file.op,
        row_order=file.row_order,
        col_order=file.col_order,
        chunk_rows=file.chunk_rows,
        compression=tuple(WireFormat(**dict(one)) if one else None for one in file.compression),
    )
    fault = first_fault(layout, batch.largest, len(machine.pes))
    if fault := fault or compression_fault(layout, file.tolerance or 0):
        raise document.error((fault.key,), f"{fault.message} {_REPLAN}")
    others = tuple(map(_outcome, file.alternatives))
    if any(max(one.pes or [one.grid.size - 1]) >= len(machine.pes) for one in others):
        raise document.error(("alternatives",), f"use PEs that the machine lacks. {_REPLAN}")
    goal = Goal(file.uses, file.deadline, file.tolerance)
    plan = Plan(machine, batch, goal, layout, file.memory_bytes, others, file.forced)
    if file.steps != [_step_data(step) for step in plan.steps]:
        raise document.error(("steps",), f"are not those that these shards need. {_REPLAN}")
    return plan


def is_of_a_model(document: Document) -> bool:
    return isinstance(document.data, dict) and document.data.get("kind") == MODEL


def machine_and_batch(
    document: Document, data: dict[str, Any], pes: list[int] | None, batch: list[BatchEntry]
) -> tuple[Machine, BatchMix]:
    machine = Machine(define(Document(f"{document.source}: machine", data)))
    try:
        machine = machine if pes is None else machine.select(pes)
        return machine, BatchMix.parse({entry.size: entry.calls for entry in batch})
    except SonicError as error:
        raise document.error((), str(error)) from None


def read_json(path: str | os.PathLike[str]) -> Document:
    if not isinstance(path, str | os.PathLike):
        raise SonicError(f"{path!r} is not a path. Give that of a file written by plan.save.")
    remedy = "Give a file written by plan.save or by sonic plan --json."
    try:
        data = json.loads(Path(path).read_bytes())
    except OSError as error:
        raise SonicError(f"{path}: cannot read: {error.strerror}. {remedy}") from error
    except json.JSONDecodeError as error:
        raise SonicError(f"{path}:{error.lineno}: not valid JSON: {error.msg}. {remedy}") from error
    except (ValueError, RecursionError) as error:
        raise SonicError(f"{path}: is not JSON text. {remedy}") from error
    if not isinstance(data, dict):
        raise SonicError(f"{path}: is not a plan. {remedy}")
    newest = VERSION if data.get("kind") == MODEL else _VERSION_WITH_TOLERANCE
    check_version(data.get("version"), newest=newest, kind="plan", where=str(path))
    return Document(str(path), data)


def _grid(splits: list[_Split]) -> Grid:
    return Grid(tuple((split.axis, split.parts) for split in splits))


def _shard(entry: _Shard) -> Shard:
    fields = dict(entry)
    for key in ("rows", "cols", "batch", "x_part", "y_part"):
        fields[key] = fields[key] and Span(*fields[key])
    return Shard(**fields)


def _outcome(entry: _Alternative) -> Outcome:
    fields = dict(entry)
    fields["grid"] = _grid(entry.grid)
    return Outcome(**fields)


def _outcome_data(outcome: Outcome) -> dict[str, Any]:
    data = vars(outcome) | {"grid": _grid_data(outcome.grid), "pes": _listed(outcome.pes)}
    return {key: value for key, value in data.items() if key != "compressed" or value}


def _listed(indices: tuple[int, ...] | None) -> list[int] | None:
    return None if indices is None else list(indices)


def _grid_data(grid: Grid) -> list[dict[str, Any]]:
    return [{"axis": axis.value, "parts": parts} for axis, parts in grid.splits]


def _shard_data(shard: Shard) -> dict[str, Any]:
    optional = {key: getattr(shard, key) for key in ("x_part", "y_part", "touched", "written")}
    return {
        "pe": shard.pe,
        "rows": list(shard.rows),
        "cols": list(shard.cols),
        "batch": list(shard.batch),
        "storage": shard.storage.value,
        "tiles": {format.value: count for format, count in shard.tiles.items()},
        "nonzeros": {format.value: count for format, count in shard.nonzeros.items()},
        **{key: list(value) for key, value in optional.items() if value is not None},
    }


def _step_data(step: Step) -> dict[str, Any]:
    if isinstance(step, Compute):
        return {"op": "compute", "dtype": step.dtype.value}
    about = {"tensor": step.tensor, "dtype": step.dtype.value}
    if isinstance(step, Exchange):
        messages = [dict(zip(("from", "to", "bytes"), m, strict=True)) for m in step.messages]
        groups = [{"pes": list(step.pes), "bytes": step.nbytes}]
        return {"op": "exchange", **about, "groups": groups, "messages": messages}
    groups = [{"pes": list(group.pes), "bytes": step.bytes_of(group)} for group in step.groups]
    lossy = {"compression": asdict(step.format), "via": stages(step.op)} if step.format else {}
    return {"op": step.op.value, **about, "groups": groups, **lossy}
