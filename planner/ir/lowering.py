"""Lowers a placed operator to steps. This is the only place that decides who talks to whom."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

from sonic.core.census import Ints
from sonic.planner.ir.layout import Layout
from sonic.planner.ir.mesh import Axis, Mesh
from sonic.planner.ir.operators import Operator
from sonic.planner.ir.steps import Move, Op, Span
from sonic.planner.ir.usage import REPLICATED, TENSORS, Data, IOPlacement, TensorName


@dataclass(frozen=True)
class MeshCollective:
    """Names a collective along some axes of a mesh, before the mesh is cut or placed."""

    op: Op
    tensor: TensorName
    along: tuple[Axis, ...]
    across: tuple[Axis, ...] = ()
    """The axes that cut its tensor into the parts of different groups."""

    def groups(self, mesh: Mesh) -> Ints:
        """Returns the numbers of its shards, as [group, member]."""
        groups = mesh.groups(self.along)
        # Only the first shard has all of x or wants all of y, so only its group takes part.
        return groups[:1] if self.op in (Op.SCATTER, Op.GATHER) else groups


def lower(layout: Layout, machine_pes: int) -> Layout:
    """Gives a layout the steps that it needs in a machine of so many PEs."""
    moves: list[Move] = []
    collectives = mesh_collectives(layout.operator, layout.mesh, layout.io)
    if layout.moves_tokens and layout.mesh.size > 1:
        moves += map(layout.token_exchange, TENSORS)
        collectives = ()
    for one in collectives:
        if layout.listed_features(one.tensor) is None:
            moves.append(layout.collective(one.op, one.tensor, one.groups(layout.mesh).tolist()))
        else:
            moves.append(layout.exchange(one.tensor))
    handovers = layout.handovers_among(machine_pes)
    return replace(layout, moves=tuple(moves), handovers=handovers, machine_pes=machine_pes)


def with_all_tokens(layout: Layout) -> Layout:
    """Returns a layout of experts as it runs where every PE has every token."""
    if not layout.moves_tokens:
        return layout
    return lower(replace(layout, io=REPLICATED), layout.reach)


def lower_backward(layout: Layout) -> Layout:
    """Returns the layout that turns the gradient of `y` into that of an input, uncompressed."""
    shards = tuple(replace(s, x_part=s.y_part, y_part=s.x_part) for s in layout.shards)
    io = replace(layout.io, x=layout.io.y, y=layout.io.x)
    backward = layout.operator.backward(replace(layout, io=io, shards=shards))
    return lower(backward, layout.machine_pes)


@lru_cache(maxsize=4096)
def mesh_collectives(operator: Operator, mesh: Mesh, io: IOPlacement) -> tuple[MeshCollective, ...]:
    """Returns the collectives that bring `x` to the shards and `y` to its place, in order."""
    x_axes = operator.axes("x")
    y_axes = operator.axes("y")
    copied = _other_axes(x_axes)
    summed = _other_axes(y_axes)
    of_x = {
        Data.ALL: [],
        Data.ONE: [
            MeshCollective(Op.SCATTER, "x", x_axes),
            MeshCollective(Op.BROADCAST, "x", copied, x_axes),
        ],
        Data.SHARDED: [MeshCollective(Op.ALL_GATHER, "x", copied, x_axes)],
    }
    of_y = {
        Data.ALL: [
            MeshCollective(Op.ALL_REDUCE, "y", summed, y_axes),
            MeshCollective(Op.ALL_GATHER, "y", y_axes),
        ],
        Data.ONE: [
            MeshCollective(Op.REDUCE, "y", summed, y_axes),
            MeshCollective(Op.GATHER, "y", y_axes),
        ],
        Data.SHARDED: [MeshCollective(Op.REDUCE_SCATTER, "y", summed, y_axes)],
    }
    return tuple(one for one in (*of_x[io.x], *of_y[io.y]) if mesh.parts(one.along) > 1)


def with_even_parts(layout: Layout) -> Layout:
    """Gives each shard its part of a sharded `x` or `y`.

    Shards that read the same features share them out evenly, as do those that write the same.
    """
    if not layout.io.either_is(Data.SHARDED):
        return layout
    parts = (_even_parts(layout, tensor) for tensor in TENSORS)
    shards = tuple(
        shard.changed(x_part=x_part, y_part=y_part)
        for shard, x_part, y_part in zip(layout.shards, *parts, strict=True)
    )
    return replace(layout, shards=shards)


def _even_parts(layout: Layout, tensor: TensorName) -> Sequence[Span | None]:
    mesh, shards = layout.mesh, layout.shards
    if layout.io.of(tensor) is not Data.SHARDED:
        return [None] * len(shards)
    if layout.io.feeds_back(layout.shape):
        return [shard.cols if mesh.tp_cols > 1 else shard.rows for shard in shards]
    parts = [layout.operator.features(shard, tensor) for shard in shards]
    for number, (axis, pieces) in enumerate(zip(Axis, mesh.shape, strict=True)):
        if pieces > 1 and axis not in layout.operator.axes(tensor):
            places = zip(parts, mesh.coordinates, strict=True)
            parts = [part.piece(coordinate[number], pieces) for part, coordinate in places]
    return parts


def _other_axes(axes: tuple[Axis, ...]) -> tuple[Axis, ...]:
    return tuple(axis for axis in Axis if axis not in axes)
