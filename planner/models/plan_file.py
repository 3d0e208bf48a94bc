"""The file of a model's plan: JSON, version 1, with `"kind": "model"`. It embeds its machine."""

import os
from collections.abc import Iterator
from dataclasses import asdict
from typing import Annotated, Any, Literal

from pydantic import Field, ValidationError

from sonic.core.cost import Storage
from sonic.core.dtypes import DType
from sonic.core.errors import SonicError
from sonic.core.tiles import Format
from sonic.core.validation import Section, first_mistake
from sonic.planner.models.layer_plan import Decision, LayerPlan
from sonic.planner.models.plan import Alternative, ModelPlan
from sonic.planner.models.ways import Piece, Split, Way
from sonic.planner.models.workload import Reduction, Violation, Widening
from sonic.planner.plan_file import (
    MODEL,
    VERSION,
    Amount,
    BatchEntry,
    Bytes,
    Index,
    Length,
    Range,
    is_of_a_model,
    machine_and_batch,
    read_json,
)
from sonic.planner.steps import Op, Span


class _Piece(Section):
    pe: Index
    rows: Annotated[list[Range], Field(min_length=1)]
    cols: Range
    shape: tuple[Length, Length]
    tiles: dict[Format, Amount]
    nonzeros: dict[Format, Amount]


class _Violation(Section):
    declared: str
    found: str
    position: tuple[Index, Index] | None


class _Widening(Section):
    shape: tuple[Length, Length]
    stacked: Length


class _Layer(Section):
    name: str
    decision: Decision
    reason: str
    pattern: str | None
    census: dict[str, Index]
    violation: _Violation | None
    dead_inputs: Index
    dead_outputs: Index
    seconds: Amount
    dense_seconds: Amount
    bytes: Bytes
    dense_bytes: Bytes
    calls: Length
    launch: str | None
    shape: tuple[Length, Length] | None = None
    dtype: DType | None = None
    split: Split = Split.WHOLE
    paired: bool = False
    collective: Op | None = None
    storage: Storage = Storage.DENSE
    reduction: Reduction | None = None
    widening: _Widening | None = None
    shards: list[_Piece] = Field(default_factory=list)


class _Alternative(Section):
    pes: Length
    seconds: Amount
    memory_bytes: Bytes
    missing_bytes: Bytes


class _File(Section):
    version: int
    kind: Literal["model"]
    name: str
    seconds: Amount
    seconds_range: tuple[Amount, Amount]
    compute_seconds: Amount
    communication_seconds: Amount
    dense_seconds: Amount
    covers: str
    calibrated: bool
    dtype: DType
    batch: Annotated[list[BatchEntry], Field(min_length=1)]
    forced: bool
    shards: list[dict[str, Any]]
    memory_bytes: Bytes
    other_bytes: Bytes
    reserve_bytes: Bytes
    layers: list[_Layer]
    alternatives: list[_Alternative]
    notes: list[str]
    machine: dict[str, Any]
    selection: list[Index] | None


def plan_to_data(plan: ModelPlan) -> dict[str, Any]:
    selection, batch = plan.machine.selection, [0, plan.batch.largest]
    return {
        "version": VERSION,
        "kind": MODEL,
        "name": plan.name,
        "seconds": plan.seconds,
        "seconds_range": list(plan.seconds_range),
        "compute_seconds": plan.compute_seconds,
        "communication_seconds": plan.communication_seconds,
        "dense_seconds": plan.dense_seconds,
        "covers": "the linear layers and their communication",
        "calibrated": plan.calibrated,
        "dtype": plan.dtype.value,
        "batch": [{"size": size, "calls": calls} for size, calls in plan.batch.calls],
        "forced": plan.forced,
        "shards": [{"pe": pe, "rows": None, "cols": None, "batch": batch} for pe in plan.pes],
        "memory_bytes": plan.memory_bytes,
        "other_bytes": plan.other_bytes,
        "reserve_bytes": plan.reserve_bytes,
        "layers": [_layer_data(layer) for layer in plan.layers],
        "alternatives": list(map(asdict, plan.alternatives)),
        "notes": list(plan.notes),
        "machine": plan.machine.definition.to_data(),
        "selection": None if selection is None else list(selection),
    }


def read_model_plan(path: str | os.PathLike[str]) -> ModelPlan:
    document = read_json(path)
    if not is_of_a_model(document):
        raise SonicError(f"{path}: is the plan of one matrix. Read it with sonic.Plan.load.")
    try:
        file = _File.model_validate(document.data)
    except ValidationError as error:
        raise document.error(*first_mistake(error)) from None
    machine, batch = machine_and_batch(document, file.machine, file.selection, file.batch)
    plan = ModelPlan(
        machine=machine,
        batch=batch,
        name=file.name,
        dtype=file.dtype,
        layers=tuple(map(_layer, file.layers)),
        memory_bytes=file.memory_bytes,
        other_bytes=file.other_bytes,
        reserve_bytes=file.reserve_bytes,
        forced=file.forced,
        alternatives=tuple(Alternative(**dict(entry)) for entry in file.alternatives),
        notes=tuple(file.notes),
    )
    for fault in _faults(plan):
        raise document.error(("layers",), f"{fault} Make the plan again.")
    return plan


def _faults(plan: ModelPlan) -> Iterator[str]:
    for layers in plan.launches:
        if len({one.way and len(one.way.pieces) for one in layers} | {None}) != 2:
            yield f"that share a launch with {layers[0].name} differ in their shards."
        if not all(one.way for one in layers):
            yield f"that share a launch with {layers[0].name} lack a shape, a dtype or shards."
    if len(plan.pes) > len(plan.machine.pes):
        yield "use PEs that the machine lacks."


def _layer_data(layer: LayerPlan) -> dict[str, Any]:
    data = {"bytes" if key == "nbytes" else key: value for key, value in vars(layer).items()}
    data |= {"decision": layer.decision.value, "census": dict(layer.census)}
    if (broken := layer.violation) is not None:
        data["violation"] = asdict(broken) | {"position": broken.position and [*broken.position]}
    if (way := data.pop("way")) is None:
        return data
    return data | {
        "shape": list(way.shape),
        "dtype": way.dtype.value,
        "split": way.split.value,
        "paired": way.paired,
        "collective": way.collective and way.collective.value,
        "storage": way.storage.value,
        "reduction": way.reduction and way.reduction.value,
        "widening": way.widening and asdict(way.widening) | {"shape": list(way.widening.shape)},
        "shards": [_piece_data(pe, piece) for pe, piece in enumerate(way.pieces)],
    }


def _piece_data(pe: int, piece: Piece) -> dict[str, Any]:
    return {
        "pe": pe,
        "rows": list(map(list, piece.rows)),
        "cols": list(piece.cols),
        "shape": list(piece.shape),
        "tiles": {format.value: count for format, count in piece.tiles.items()},
        "nonzeros": {format.value: count for format, count in piece.nonzeros.items()},
    }


def _layer(entry: _Layer) -> LayerPlan:
    way = None
    if entry.shape and entry.dtype and entry.shards:
        pieces = tuple(
            Piece(tuple(Span(*r) for r in p.rows), Span(*p.cols), p.shape, p.tiles, p.nonzeros)
            for p in entry.shards
        )
        widening = Widening(**dict(entry.widening)) if entry.widening else None
        forms = entry.storage, entry.reduction, entry.paired, widening
        way = Way(entry.shape, entry.dtype, entry.split, pieces, *forms)
    fields = {key: value for key, value in entry if key in LayerPlan.__dataclass_fields__}
    fields["violation"] = entry.violation and Violation(**dict(entry.violation))
    return LayerPlan(**fields, nbytes=entry.bytes, way=way)
