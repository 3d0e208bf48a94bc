"""What all plan files are made of: a header, and a record of each placed operator.

Each key is declared once, as a field of a `Record`. It is copied to and from the attribute of the
same name, so only keys that differ from their attribute are named again.
"""

import dataclasses
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import AfterValidator, Field

from sonic.core.collective_compression import CompressionFormat
from sonic.core.dtypes import DType, NarrowType
from sonic.core.errors import SonicError
from sonic.core.files import as_path, check_version
from sonic.core.json_files import CHECKSUM, checksum_of, read_json
from sonic.core.matmul import Storage
from sonic.core.narrow import Narrow
from sonic.core.operations import Operation
from sonic.core.precision import Rounding, Scales
from sonic.core.tiles import Format
from sonic.core.validation import Section
from sonic.planner.cost.compression import stages
from sonic.planner.ir.base_plan import BasePlan
from sonic.planner.ir.layout import Layout
from sonic.planner.ir.mesh import Axis, Mesh
from sonic.planner.ir.operators import Operator
from sonic.planner.ir.steps import (
    COMPUTE,
    EXCHANGE,
    Collective,
    Compute,
    Exchange,
    Halves,
    Move,
    Op,
    Shard,
    Span,
    Step,
    StoredBlock,
    TokenExchange,
)
from sonic.planner.ir.usage import LARGEST, BatchMix, Data, IOPlacement, TensorName
from sonic.planner.ir.verification import LayoutFault, check_precision, check_shards, check_steps
from sonic.topologies.definition import define
from sonic.topologies.language.document import Document
from sonic.topologies.machine import Machine

MODEL = "model"
"""The `kind` of a model's plan. The plan of one matrix has no such key."""
REPLAN = "Make the plan again."
_MOST_MIB = 1024
_WITH_WEIGHTS = (Operation.MATMUL, Operation.EXPERTS, Operation.GROUPED_MATMUL)

Index = Annotated[int, Field(strict=True, ge=0, le=LARGEST)]
Indices = Annotated[tuple[Index, ...], Field(fail_fast=True)]
Length = Annotated[int, Field(strict=True, ge=1, le=LARGEST)]
Bytes = Annotated[int, Field(strict=True, ge=0, le=LARGEST**3)]
Amount = Annotated[float, Field(strict=True, ge=0, allow_inf_nan=False)]
Range = Annotated[tuple[Index, Index], AfterValidator(Span._make)]
Tally = dict[Format, Annotated[Amount, Field(le=LARGEST**2)]]

ValueT = TypeVar("ValueT")


class Record(Section):
    """Mirrors a dataclass as a mapping in a plan file. A key with a default may be absent."""

    @classmethod
    def of(cls, *sources: object, **given: Any) -> Self:
        """Takes each field from `given`, or else from the first source that has its name.

        A field that a source leaves at its default is not written.
        """
        values = dict(given)
        for name, default in _defaults(cls).items():
            for source in () if name in given else sources:
                value = getattr(source, name, _ABSENT)
                if value is not _ABSENT:
                    if value is not default:
                        values[name] = value
                    break
        return cls.model_construct(**values)

    def to(self, kind: type[ValueT], **given: Any) -> ValueT:
        """Builds the dataclass `kind` from `given`, and from the fields that share its names."""
        names = {field.name for field in dataclasses.fields(kind)}  # type: ignore[arg-type]
        return kind(**{name: value for name, value in self if name in names} | given)


_ABSENT = object()


@cache
def _defaults(kind: type[Record]) -> dict[str, object]:
    return {name: field.default for name, field in kind.model_fields.items()}


class SplitRecord(Record):
    axis: Axis
    parts: Annotated[Length, Field(ge=2)]


def grid_of(mesh: Mesh) -> list[SplitRecord]:
    return [SplitRecord.of(axis=axis, parts=parts) for axis, parts in mesh.splits]


def mesh_of(grid: Sequence[SplitRecord]) -> Mesh:
    return Mesh(tuple((split.axis, split.parts) for split in grid))


class ScalesRecord(Record):
    dtype: DType | NarrowType
    rows: Length | None = None
    cols: Length | None = None
    zero_points: bool


class RoundingRecord(Record):
    type: NarrowType
    least_batch: Length


class StoredRecord(Record):
    storage: Storage
    tiles: Tally
    nonzeros: Tally


class HalvesRecord(Record):
    local: StoredRecord
    halo: StoredRecord
    boundary: Indices

    @classmethod
    def of_halves(cls, own: Halves) -> "HalvesRecord":
        return cls.of(own, local=StoredRecord.of(own.local), halo=StoredRecord.of(own.halo))

    def to_halves(self) -> Halves:
        return self.to(Halves, local=self.local.to(StoredBlock), halo=self.halo.to(StoredBlock))


class ShardRecord(Record):
    pe: Index
    rows: Range
    cols: Range
    batch: Range
    storage: Storage
    tiles: Tally
    nonzeros: Tally
    x_part: Range | None = None
    y_part: Range | None = None
    touched: Indices | None = None
    written: Indices | None = None
    rounding: RoundingRecord | None = None
    halves: HalvesRecord | None = None

    @classmethod
    def of_shard(cls, shard: Shard) -> "ShardRecord":
        nested: dict[str, Record] = {}
        if shard.rounding is not None:
            nested["rounding"] = RoundingRecord.of(shard.rounding)
        if shard.halves is not None:
            nested["halves"] = HalvesRecord.of_halves(shard.halves)
        return cls.of(shard, **nested)

    def to_shard(self) -> Shard:
        rounding = self.rounding and self.rounding.to(Rounding)
        return self.to(Shard, rounding=rounding, halves=self.halves and self.halves.to_halves())


class FormatRecord(Record):
    bits: Length
    block: Length
    transform: Literal["dct", "none"]


class GroupRecord(Record):
    pes: Annotated[Indices, Field(min_length=2)]
    bytes: Bytes


class MessageRecord(Record):
    source: Index = Field(alias="from")
    to_pe: Index = Field(alias="to")
    bytes: Bytes


class StepRecord(Record):
    """Stores a step. Its `bytes`, `messages` and `via` are for people, and nothing runs by them."""

    op: Literal["compute", "exchange"] | Op
    tensor: TensorName | None = None
    dtype: DType
    groups: list[GroupRecord] | None = None
    messages: list[MessageRecord] | None = None
    compression: FormatRecord | None = None
    via: list[str] | None = None

    @classmethod
    def of_step(cls, step: Step) -> "StepRecord":
        if isinstance(step, Compute):
            return cls.of(op=COMPUTE, dtype=step.dtype)
        if isinstance(step, TokenExchange):
            group = GroupRecord.of(pes=step.pes, bytes=step.nbytes)
            return cls.of(op=Op.ALL_TO_ALL, tensor=step.tensor, dtype=step.dtype, groups=[group])
        if isinstance(step, Exchange):
            messages = [MessageRecord.of(source=a, to_pe=b, bytes=n) for a, b, n in step.messages]
            group = GroupRecord.of(pes=step.pes, bytes=step.nbytes)
            return cls.of(step, op=EXCHANGE, groups=[group], messages=messages)
        groups = [GroupRecord.of(group, bytes=step.bytes_of(group)) for group in step.groups]
        if step.format is None:
            return cls.of(step, groups=groups)
        format = FormatRecord.of(step.format)
        return cls.of(step, groups=groups, compression=format, via=stages(step.op))

    @property
    def members(self) -> list[tuple[int, ...]]:
        return [group.pes for group in self.groups or ()]

    @property
    def action(self) -> tuple[object, ...]:
        """Gives all of it that is the same for every chunk of a batch."""
        return self.op, self.tensor, self.dtype, self.members, self.compression


class LayoutRecord(Record):
    """Stores one placed operator, with the steps of each of its chunks at the largest batch."""

    op: Operation
    shape: tuple[Length, Length]
    dtype: DType
    data: Data | tuple[Data, Data]
    grid: list[SplitRecord]
    shards: list[ShardRecord]
    row_order: Indices | None
    col_order: Indices | None
    chunk_rows: Length | None
    steps: list[StepRecord]
    weights: NarrowType | None = None
    scales: ScalesRecord | None = None
    activations: NarrowType | None = None

    @classmethod
    def of_layout(cls, layout: Layout, plan: BasePlan, *sources: object, **given: Any) -> Self:
        chunks = layout.chunks(plan.batch.largest)
        by_size = {
            size: list(map(StepRecord.of_step, layout.steps(size, len(plan.layer_machine.pes))))
            for size in set(chunks)
        }
        if narrow := layout.operator.narrow:
            given |= {"weights": narrow.type, "scales": ScalesRecord.of(narrow.scales)}
        if layout.operator.activations:
            given["activations"] = layout.operator.activations
        return cls.of(
            layout,
            *sources,
            op=layout.operator.op,
            data=layout.io.option,
            grid=grid_of(layout.mesh),
            shards=[ShardRecord.of_shard(shard) for shard in layout.shards],
            steps=[step for size in chunks for step in by_size[size]],
            **given,
        )

    @property
    def narrow(self) -> Narrow | None:
        """Gives how its weight is quantised. It raises `LayoutFault` unless that can be."""
        if self.weights and self.scales and self.op in _WITH_WEIGHTS:
            return Narrow(self.weights, self.scales.to(Scales))
        if self.weights or self.scales:
            raise LayoutFault("weights", "need both a type and scales, and a matmul.")
        return None

    def placed(self, operator: Operator, io: IOPlacement, batch: int, pe_count: int) -> Layout:
        """Builds the layout without steps. It raises `LayoutFault` unless its shards are right."""
        shards = tuple(shard.to_shard() for shard in self.shards)
        mesh = mesh_of(self.grid)
        layout = self.to(Layout, operator=operator, io=io, mesh=mesh, shards=shards)
        layout = dataclasses.replace(layout, machine_pes=pe_count)
        if operator.shape != self.shape:
            raise LayoutFault("shape", f"does not suit {operator.op}.")
        check_shards(layout, batch)
        return layout

    def to_layout(self, operator: Operator, io: IOPlacement, batch: int, pe_count: int) -> Layout:
        """Builds the layout with its stored steps. It raises `LayoutFault` unless that is right."""
        layout = self.placed(operator, io, batch, pe_count)
        check_precision(layout)
        layout = _with_steps(layout, self._one_chunk(len(layout.chunks(batch))))
        check_steps(layout)
        return layout

    def _one_chunk(self, chunks: int) -> list[StepRecord]:
        first = self.steps[: len(self.steps) // chunks]
        if [step.action for step in self.steps] != [step.action for step in first] * chunks:
            raise LayoutFault("steps", f"are not the same for each of its {chunks} chunks.")
        return first


def _with_steps(layout: Layout, steps: Sequence[StepRecord]) -> Layout:
    numbers = {shard.pe: number for number, shard in enumerate(layout.shards)}
    moves = []
    handovers = []
    stages_taken = []
    for step in steps:
        if step.op == COMPUTE:
            dtype = layout.result_dtype
            stage = 0
        elif all(pe in numbers for pes in step.members for pe in pes):
            moves.append(_move(layout, step, numbers))
            dtype = moves[-1].dtype
            stage = -1 if step.tensor == "x" else 1
        else:
            handovers.append(_handover(layout, step, numbers))
            dtype = layout.dtype
            stage = -2 if step.tensor == "x" else 2
        if step.dtype is not dtype:
            raise LayoutFault("steps", f"have {step.op} in {step.dtype}, and it needs {dtype}.")
        stages_taken.append(stage)
    if stages_taken.count(0) != 1 or stages_taken != sorted(stages_taken):
        raise LayoutFault("steps", "do not move x, compute once and move y, in that order.")
    return dataclasses.replace(layout, moves=tuple(moves), handovers=tuple(handovers))


def _move(layout: Layout, step: StepRecord, numbers: Mapping[int, int]) -> Move:
    if step.tensor is None or not step.members:
        raise LayoutFault("steps", f"have {step.op} without a tensor or without groups.")
    if isinstance(step.op, Op):
        groups = [[numbers[pe] for pe in pes] for pes in step.members]
        format = step.compression.to(CompressionFormat) if step.compression else None
        return dataclasses.replace(layout.collective(step.op, step.tensor, groups), format=format)
    is_listed = layout.listed_features(step.tensor) is not None
    if not is_listed or step.members != [tuple(numbers)] or step.compression:
        raise LayoutFault("steps", "have an exchange that is not of all shards' listed features.")
    return layout.exchange(step.tensor)


def _handover(layout: Layout, step: StepRecord, numbers: Mapping[int, int]) -> Collective:
    pes, *other_groups = step.members
    is_by_first_shard = [pe for pe in pes if pe in numbers] == [layout.shards[0].pe]
    is_sound = is_by_first_shard and max(pes) < layout.machine_pes
    is_plain = step.op in (Op.SEND_RECV, Op.BROADCAST) and not (other_groups or step.compression)
    if step.tensor is None or not (is_sound and is_plain):
        raise LayoutFault("steps", f"have {step.op} with PEs that cannot take part in it.")
    return layout.handover(Op(step.op), step.tensor, pes)


class BatchRecord(Record):
    size: Length
    calls: Annotated[Amount, Field(gt=0)]


class PlanHeader(Record):
    """Stores what every plan has. The prediction is for people: a loaded plan is priced afresh."""

    version: int
    seconds: Amount
    seconds_range: tuple[Amount, Amount]
    compute_seconds: Amount
    communication_seconds: Amount
    calibrated: bool
    dtype: DType
    batch: Annotated[list[BatchRecord], Field(min_length=1)]
    forced: bool
    memory_bytes: Bytes
    machine: dict[str, Any]
    selection: Indices | None
    crc32: int | None = None

    @staticmethod
    def given_by(plan: BasePlan) -> dict[str, Any]:
        """Returns the fields of the header that are not plain attributes of the plan."""
        return {
            "batch": [BatchRecord.of(size=size, calls=calls) for size, calls in plan.batch.calls],
            "machine": plan.machine.definition.to_data(),
            "selection": plan.machine.selection,
        }

    def to_data(self) -> dict[str, Any]:
        """Returns the content of the file, with the long machine last and then the checksum."""
        data = self.model_dump(mode="json", by_alias=True, exclude_unset=True, exclude={"machine"})
        data |= {"machine": self.machine}
        return data | {CHECKSUM: _checksum(data)}

    def machine_and_batch(self, document: Document) -> tuple[Machine, BatchMix]:
        machine = Machine(define(Document(f"{document.source}: machine", self.machine)))
        try:
            machine = machine if self.selection is None else machine.select(self.selection)
            return machine, BatchMix.parse({entry.size: entry.calls for entry in self.batch})
        except SonicError as error:
            raise document.error((), str(error)) from None


def names_narrow_types(plan: BasePlan) -> bool:
    """Tells whether its file has keys that the versions before quantised weights lack."""
    return bool(plan.narrows or plan.activations)


def open_plan(path: str | os.PathLike[str], *, of_a_model: bool, newest: int) -> Document:
    """Reads a plan file's JSON, and refuses another kind of file or a version above `newest`."""
    data = read_json(as_path(path), kind="a plan file", most_mib=_MOST_MIB)
    kind = data.get("kind")
    if kind not in (None, MODEL):
        raise SonicError(f'{path}: is of kind "{kind}", and not a plan. Give what plan.save wrote.')
    if (kind == MODEL) != of_a_model:
        fault, reader = ("not ", "Plan") if of_a_model else ("", "ModelPlan")
        raise SonicError(
            f"{path}: is {fault}the plan of a model. Read it with sonic.{reader}.load."
        )
    check_version(data.get("version"), newest=newest, kind="plan", where=str(path))
    return Document(str(path), data)


@contextmanager
def reporting_faults(document: Document, *keys: str | int) -> Iterator[None]:
    """Turns a `LayoutFault` into an error about the file, under these keys."""
    try:
        yield
    except LayoutFault as fault:
        raise document.error((*keys, fault.key), f"{fault} {REPLAN}") from None


def check_unedited(document: Document) -> None:
    """Raises if the checksum does not match. Call it last, as other checks say what is wrong."""
    data = document.data
    if isinstance(data, dict) and CHECKSUM in data and data[CHECKSUM] != _checksum(data):
        raise document.error((), f"has been edited, as its checksum does not match. {REPLAN}")


def _checksum(data: Mapping[str, Any]) -> int:
    """Returns the checksum of all but the runners-up. Nothing runs those, so they may be cut."""
    return checksum_of({key: value for key, value in data.items() if key != "alternatives"})
