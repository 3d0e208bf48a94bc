"""The file of a `ModelPlan`, which has `"kind": "model"`.

Version 2 stores each distinct operator with its steps, and each layer names its operator. Version 1
has only the layers, from which `_migrated` makes the operators. Version 3 adds quantised weights
and the rounding of `x`, and a plan with neither is still version 2. Version 4 adds `serving` and
experts.
"""

import os
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Annotated, Any, Literal

from pydantic import Field

from sonic.core.dtypes import DType
from sonic.core.matmul import Storage
from sonic.core.operations import Operation
from sonic.planner.ir.files.experts import ExpertsRecord
from sonic.planner.ir.files.records import (
    MODEL,
    Amount,
    Bytes,
    GroupRecord,
    Index,
    LayoutRecord,
    Length,
    PlanHeader,
    Range,
    Record,
    ShardRecord,
    StepRecord,
    Tally,
    check_unedited,
    grid_of,
    names_narrow_types,
    open_plan,
    reporting_faults,
)
from sonic.planner.ir.files.serving import ServingRecord
from sonic.planner.ir.layout import Layout
from sonic.planner.ir.mesh import Mesh, copy_period
from sonic.planner.ir.model_plan import (
    Alternative,
    LayerDecision,
    LayerPlan,
    ModelPlan,
    Piece,
    Sharding,
    Split,
    Unpriced,
    stacked_rows,
)
from sonic.planner.ir.node import Reduction, Violation, Widening
from sonic.planner.ir.operators import ExpertsOperator
from sonic.planner.ir.operators.matmul import LayerOverheads, MatmulOperator
from sonic.planner.ir.steps import COMPUTE, Op, Span
from sonic.planner.ir.usage import (
    COLUMN_PARALLEL,
    ROW_PARALLEL,
    Data,
    IOPlacement,
    ungrouped_placement,
)
from sonic.planner.ir.verification import LayoutFault, joined
from sonic.topologies.language.document import Document

_PLAIN_VERSION = 2
_NARROW_VERSION = 3
_VERSION = 4
_COVERS = "the linear layers and their communication"


class _OverheadsRecord(Record):
    is_shared: bool
    is_in_two_runs: bool
    compacted_from: tuple[Length, Length] | None
    checked_inputs: Index


class _OperatorRecord(LayoutRecord):
    op: Literal[Operation.MATMUL, Operation.EXPERTS]
    overheads: _OverheadsRecord | None = None
    experts: ExpertsRecord | None = None

    def layout(self, ungrouped: IOPlacement, batch: int, pe_count: int) -> Layout:
        overheads = self.overheads.to(LayerOverheads) if self.overheads else None
        by_option = {io.option: io for io in (ungrouped, COLUMN_PARALLEL, ROW_PARALLEL)}
        io = by_option.get(IOPlacement.parse(self.data).option)
        if io is None:
            raise LayoutFault("data", "is not a placement that a model's layer can have.")
        if (self.op is Operation.EXPERTS) != (self.experts is not None):
            raise LayoutFault("experts", f"does not go with {self.op}.")
        if self.experts:
            return self.experts.layout(self, io, batch, pe_count)
        operator = MatmulOperator(self.shape, self.dtype, overheads, self.narrow, self.activations)
        layout = self.to_layout(operator, io, batch, pe_count)
        if layout.compression or layout.has_sparse_traffic or copy_period(layout.pes) is None:
            raise LayoutFault("steps", "are not those of a model's layer.")
        return layout


class _PieceRecord(Record):
    pe: Index
    rows: Annotated[tuple[Range, ...], Field(min_length=1)]
    cols: Range
    shape: tuple[Index, Index]
    tiles: Tally
    nonzeros: Tally


class _ViolationRecord(Record):
    declared: str
    found: str
    position: tuple[Index, Index] | None


class _WideningRecord(Record):
    shape: tuple[Length, Length]
    stacked: Length


class _LayerRecord(Record):
    """Stores a layer. One that is skipped has none of the keys from `shape` on."""

    name: str
    decision: LayerDecision
    reason: str
    pattern: str | None
    census: dict[str, Index]
    violation: _ViolationRecord | None
    dead_inputs: Index
    dead_outputs: Index
    seconds: Amount
    dense_seconds: Amount
    nbytes: Bytes
    dense_bytes: Bytes
    calls: Length
    launch: str | None
    shape: tuple[Length, Length] | None = None
    dtype: DType | None = None
    weights: str | None = None
    split: Split | None = None
    paired: bool = False
    collective: Op | None = None
    storage: Storage | None = None
    reduction: Reduction | None = None
    widening: _WideningRecord | None = None
    operator: Index | None = None
    shards: list[_PieceRecord] | None = None

    @classmethod
    def of_layer(cls, layer: LayerPlan, operators: dict[int, int]) -> "_LayerRecord":
        """Records a layer. `operators` gives each layout's place in the file, by its `id`."""
        violation = layer.violation and _ViolationRecord.of(layer.violation)
        sharding = layer.sharding
        if sharding is None:
            return cls.of(layer, violation=violation)
        pieces = zip(sharding.pieces, sharding.layout.shards, strict=True)
        quantised = {"weights": str(sharding.narrow)} if sharding.narrow else {}
        return cls.of(
            layer,
            sharding,
            **quantised,
            violation=violation,
            paired=sharding.in_tp_group,
            collective=sharding.collective,
            reduction=sharding.reduction,
            widening=sharding.widening and _WideningRecord.of(sharding.widening),
            operator=operators[id(sharding.layout)],
            shards=[_PieceRecord.of(piece, shard) for piece, shard in pieces],
        )

    def to_layer(self, layout: Layout | None) -> LayerPlan:
        sharding = None
        if layout is not None:
            pieces = tuple(piece.to(Piece) for piece in self.shards or ())
            widening = self.widening and self.widening.to(Widening)
            sharding = self.to(Sharding, layout=layout, pieces=pieces, widening=widening)
        violation = self.violation and self.violation.to(Violation)
        return self.to(LayerPlan, violation=violation, sharding=sharding)


class _AlternativeRecord(Record):
    pe_count: Length
    seconds: Amount
    memory_bytes: Bytes
    missing_bytes: Bytes


class _UnpricedRecord(Record):
    name: str
    reason: str


class _ModelFile(PlanHeader):
    kind: Literal["model"]
    name: str
    dense_seconds: Amount
    covers: str
    shards: list[dict[str, Any]]
    row_order: None = None
    col_order: None = None
    other_bytes: Bytes
    reserve_bytes: Bytes
    layers: list[_LayerRecord]
    operators: list[_OperatorRecord] | None = None
    alternatives: list[_AlternativeRecord]
    notes: tuple[str, ...]
    unpriced: list[_UnpricedRecord] | None = None
    serving: ServingRecord | None = None


def plan_to_data(plan: ModelPlan) -> dict[str, Any]:
    layouts = [layout for layout, _ in plan.layout_calls]
    places = {id(layout): place for place, layout in enumerate(layouts)}
    batch = [0, plan.batch.largest]
    older_version = _NARROW_VERSION if names_narrow_types(plan) else _PLAIN_VERSION
    file = _ModelFile.of(
        plan,
        **PlanHeader.given_by(plan),
        version=_VERSION if plan.serving or plan.experts else older_version,
        serving=plan.serving and ServingRecord.of_serving(plan.serving),
        kind=MODEL,
        covers=f'{_COVERS}, except what is "unpriced"' if plan.unpriced else _COVERS,
        shards=[{"pe": pe, "rows": None, "cols": None, "batch": batch} for pe in plan.pes],
        row_order=None,
        col_order=None,
        layers=[_LayerRecord.of_layer(layer, places) for layer in plan.layers],
        operators=[_operator_record(layout, plan) for layout in layouts],
        alternatives=[_AlternativeRecord.of(one) for one in plan.alternatives],
        unpriced=[_UnpricedRecord.of(one) for one in plan.unpriced],
    )
    if not plan.unpriced:
        file.model_fields_set.discard("unpriced")
    if not plan.serving:
        file.model_fields_set.discard("serving")
    return file.to_data()


def read_model_plan(path: str | os.PathLike[str]) -> ModelPlan:
    document = open_plan(path, of_a_model=True, newest=_VERSION)
    file = _ModelFile.read(document.data, document.source)
    machine, batch = file.machine_and_batch(document)
    with reporting_faults(document):
        serving = file.serving and file.serving.to_serving(len(machine.pes))
        pe_count = serving.tp if serving else len(machine.pes)
        layouts = _layouts(file, document, batch.largest, pe_count)
        skipped = [layer for layer in file.layers if layer.decision is LayerDecision.SKIPPED]
        plan = file.to(
            ModelPlan,
            machine=machine,
            batch=batch,
            serving=serving,
            layers=tuple(layer.to_layer(layouts.get(layer.launch)) for layer in file.layers),
            alternatives=tuple(one.to(Alternative) for one in file.alternatives),
            # The first release did not write that key, but did mark the layers that it skipped.
            unpriced=tuple(Unpriced(one.name, one.reason) for one in file.unpriced or skipped),
        )
        for layers in plan.launches:
            _check_pieces(layers[0].name, [one.sharding for one in layers if one.sharding])
        if plan.span > pe_count:
            raise LayoutFault("layers", "use PEs that the machine lacks.")
    check_unedited(document)
    return plan


def _operator_record(layout: Layout, plan: ModelPlan) -> _OperatorRecord:
    if isinstance(layout.operator, ExpertsOperator):
        experts = ExpertsRecord.of_operator(layout.operator)
        return _OperatorRecord.of_layout(layout, plan, experts=experts)
    assert isinstance(layout.operator, MatmulOperator)
    overheads = layout.operator.overheads
    given = {} if overheads is None else {"overheads": _OverheadsRecord.of(overheads)}
    return _OperatorRecord.of_layout(layout, plan, **given)


def _layouts(
    file: _ModelFile, document: Document, batch: int, pe_count: int
) -> dict[str | None, Layout]:
    """Returns the layout of each launch, by the name of its first layer."""
    launches: dict[str, list[_LayerRecord]] = {}
    for layer in file.layers:
        if layer.launch is not None:
            launches.setdefault(layer.launch, []).append(layer)
    for name, layers in launches.items():
        if not all(layer.shape and layer.dtype and layer.shards for layer in layers):
            raise _launch_fault(name, "lack a shape, a dtype or shards")
        if len({(len(layer.shards or ()), layer.operator) for layer in layers}) > 1:
            raise _launch_fault(name, "differ in their shards")
    ungrouped = ungrouped_placement(sum(map(len, launches.values())))
    if file.version == 1:
        return dict(_migrated(launches, ungrouped, batch, pe_count))
    stored = []
    for place, record in enumerate(file.operators or ()):
        with reporting_faults(document, "operators", place):
            stored.append(record.layout(ungrouped, batch, pe_count))
    found: dict[str | None, Layout] = {}
    for name, (first, *_) in launches.items():
        if first.operator is None or first.operator >= len(stored):
            raise _launch_fault(name, "name no operator of this file")
        found[name] = stored[first.operator]
    return found


def _launch_fault(name: str, fault: str) -> LayoutFault:
    return LayoutFault("layers", f"that share a launch with {name} {fault}.")


def _check_pieces(name: str, shardings: Sequence[Sharding]) -> None:
    """Raises unless the layers' pieces make up their operator's shards, and their own weights."""
    shards = shardings[0].layout.shards
    if any(len(one.pieces) != len(shards) for one in shardings):
        raise _launch_fault(name, "differ in their shards")
    for shard, *pieces in zip(shards, *(one.pieces for one in shardings), strict=True):
        height = stacked_rows([piece.shape[0] for piece in pieces])[-1].stop
        if {(height, piece.shape[1]) for piece in pieces} != {shard.shape}:
            raise _launch_fault(name, "have pieces that do not make up their operator's shards")
    for one in shardings:
        if not _covers_its_weight(one):
            raise _launch_fault(name, "have pieces that do not cover their weights")


def _covers_its_weight(sharding: Sharding) -> bool:
    height, width = sharding.shape
    if sharding.reduction is Reduction.COMPACT:
        return len(sharding.pieces) == 1
    for piece, shard in zip(sharding.pieces, sharding.layout.shards, strict=True):
        if piece.cols != shard.cols or piece.shape[0] != sum(span.length for span in piece.rows):
            return False
    # Shards may each have a copy of the same rows, as of a key head.
    runs = sorted({span for piece in sharding.pieces for span in piece.rows})
    return joined(runs) == (0, height) and sharding.layout.shape[1] == width


def _migrated(
    launches: dict[str, list[_LayerRecord]], ungrouped: IOPlacement, batch: int, pe_count: int
) -> Iterator[tuple[str, Layout]]:
    """Yields the layout of each launch of a version-1 file. Those that are alike are one object."""
    known: dict[Layout, Layout] = {}
    for name, layers in launches.items():
        record = _version_1_operator(layers, batch)
        try:
            layout = record.layout(ungrouped, batch, len(record.shards))
        except LayoutFault as fault:
            raise _launch_fault(name, f"have {fault.key} that {str(fault).rstrip('.')}") from None
        layout = replace(layout, handovers=layout.handovers_among(pe_count), machine_pes=pe_count)
        yield name, known.setdefault(layout, layout)


def _version_1_operator(layers: Sequence[_LayerRecord], batch: int) -> _OperatorRecord:
    """Builds the operator of one launch, with the collective that the file says follows it.

    In version 1, piece i runs on PE i with the whole batch, in one chunk and in one storage.
    """
    first = layers[0]
    assert first.dtype is not None
    by_shard = list(zip(*(layer.shards or () for layer in layers), strict=True))
    heights = [stacked_rows([piece.shape[0] for piece in pieces])[-1].stop for pieces in by_shard]
    widths = [pieces[0].shape[1] for pieces in by_shard]
    by_cols = first.split is Split.COLS
    stops = list(accumulate(widths if by_cols else heights))
    shards = []
    for pe, pieces in enumerate(by_shard):
        own = Span(stops[pe - 1] if pe else 0, stops[pe])
        shard = ShardRecord.of(
            pe=pe,
            rows=Span(0, heights[pe]) if by_cols else own,
            cols=own if by_cols else Span(0, widths[pe]),
            batch=Span(0, batch),
            storage=first.storage or Storage.DENSE,
            tiles=dict(sum((Counter(piece.tiles) for piece in pieces), Counter())),
            nonzeros=dict(sum((Counter(piece.nonzeros) for piece in pieces), Counter())),
            **({"x_part" if by_cols else "y_part": own} if first.paired else {}),
        )
        shards.append(shard)

    dtype = first.dtype.accumulator if by_cols else first.dtype
    steps = [StepRecord.of(op=COMPUTE, dtype=dtype)]
    if first.collective is not None:
        group = GroupRecord.of(pes=tuple(range(len(shards))), bytes=0)
        steps.append(StepRecord.of(op=first.collective, tensor="y", dtype=dtype, groups=[group]))
    overheads = LayerOverheads(
        is_shared=len(layers) > 1,
        is_in_two_runs=len(shards) == 1 and len(by_shard[0][0].rows) > 1,
        compacted_from=first.shape if first.reduction is Reduction.COMPACT else None,
        checked_inputs=first.dead_inputs if first.reduction else 0,
    )
    in_group = ROW_PARALLEL if by_cols else COLUMN_PARALLEL
    return _OperatorRecord.of(
        op=Operation.MATMUL,
        shape=(heights[0], stops[-1]) if by_cols else (stops[-1], widths[0]),
        dtype=first.dtype,
        data=in_group.option if first.paired else Data.ALL,
        grid=grid_of(Mesh.of(**{"cols" if by_cols else "rows": len(shards)})),
        shards=shards,
        row_order=None,
        col_order=None,
        chunk_rows=None,
        steps=steps,
        overheads=None if overheads == LayerOverheads() else _OverheadsRecord.of(overheads),
    )
