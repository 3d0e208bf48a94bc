"""Estimates what a mesh must send, which is the same however its shards are stored."""

import math
from collections.abc import Callable
from functools import cache, partial
from itertools import product
from typing import NamedTuple

from sonic.core.census import Ints
from sonic.core.matmul import Storage
from sonic.planner.cost.collectives.libraries import RoutedGroups
from sonic.planner.cost.lower_bounds import Floor
from sonic.planner.cost.outcome import moving_seconds
from sonic.planner.cost.pricing import exact_seconds, packing_seconds
from sonic.planner.ir.layout import handover_routes
from sonic.planner.ir.lowering import MeshCollective, mesh_collectives
from sonic.planner.ir.mesh import Axis, Mesh, MeshShape, granule_of
from sonic.planner.ir.placement import Placement
from sonic.planner.ir.steps import Op
from sonic.planner.ir.usage import Data, TensorName
from sonic.planner.search.compression import best_ratio, least_seconds
from sonic.planner.search.problem import Problem
from sonic.topologies.network.reach import Reach, has_simple_wires, reach_of
from sonic.topologies.tree import Module

_Sides = tuple[list[float], list[float]]
"""The seconds of one chunk's steps for `x`, and of those for `y`."""


class _Buffer(NamedTuple):
    """Holds the size of one collective at one size of the batch."""

    collective: MeshCollective
    nbytes: float
    share: float
    """The share of all calls that have that batch."""


_Bound = Callable[[_Buffer, Mesh, Placement], float]


class TrafficEstimates:
    """Remembers its times, so that searches in other storages need not find them again."""

    def __init__(self, problem: Problem) -> None:
        self._problem = problem
        self._least: dict[tuple[MeshShape, Placement], float] = {}
        self._anywhere: dict[tuple[MeshShape, Module | Placement], float] = {}
        self._on_wires: dict[tuple[Op, float, Reach, Placement | None], float] = {}
        self._sides: dict[tuple[Mesh, Placement, int], _Sides] = {}
        self._handovers: dict[tuple[Placement | int, int], _Sides] = {}
        self._sent: dict[MeshShape, list[_Buffer]] = {}
        self._routes = cache(partial(_handover_routes, problem))
        self._handover_seconds = cache(self._handover_seconds)  # type: ignore[method-assign]
        self._route_of = cache(Reach.route)
        self._floor = cache(Floor.of)
        self._ratio = cache(partial(best_ratio, problem))

    def floor_seconds(self, mesh: Mesh, placement: Placement) -> float:
        """Returns a time that no route beats, from the best links of the module around the PEs."""
        key = mesh.shape, placement.enclosure if self._problem.has_one_device else placement
        if key not in self._anywhere:
            self._anywhere[key] = self._summed(self._least_anywhere, mesh, placement)
        return self._handover_seconds(placement) + self._anywhere[key]

    def least_seconds(self, mesh: Mesh, placement: Placement) -> float:
        """Returns the closest such time that is known without finding any route."""
        # Explicit wires make hundreds of unlike sets of PEs, so there a closer bound pays.
        if self._problem.goal.tolerance or not has_simple_wires(placement.enclosure):
            return self.floor_seconds(mesh, placement)
        key = mesh.shape, placement
        if key not in self._least:
            self._least[key] = self._summed(self._least_on_wires, mesh, placement)
        return self._handover_seconds(placement) + self._least[key]

    def sides(self, mesh: Mesh, placement: Placement, chunks: int) -> _Sides:
        """Prices the steps of one of so many chunks, on their real routes."""
        key = mesh, placement, chunks
        if key not in self._sides:
            self._sides[key] = self._price_sides(mesh, placement, chunks)
        return self._sides[key]

    def moving_seconds(self, mesh: Mesh, placement: Placement) -> float:
        """Returns the share that one call has in first moving the weight, at its smallest."""
        problem = self._problem
        if not problem.goal.uses:
            return 0.0
        storages = Storage.MOSAIC, Storage.DENSE
        least = min(problem.operator.weight_bytes(problem.whole, one).item() for one in storages)
        block_bytes = least / (mesh.tp_rows * mesh.tp_cols)
        return moving_seconds(mesh, placement, block_bytes) / problem.goal.uses

    def _handover_seconds(self, placement: Placement) -> float:
        """Prices handing x and y over, which is the same for all meshes on these PEs."""
        return sum(map(sum, self._handovers_of(placement, 1))) if placement.pes[0] else 0.0

    def _summed(self, bound: _Bound, mesh: Mesh, placement: Placement) -> float:
        return sum([one.share * bound(one, mesh, placement) for one in self._buffers(mesh)])

    def _least_anywhere(self, buffer: _Buffer, mesh: Mesh, placement: Placement) -> float:
        collective, nbytes, _ = buffer
        sent = nbytes / self._ratio(collective) if self._problem.goal.tolerance else nbytes
        floor = self._floor(placement.enclosure)
        packing_s = self._packing_seconds(buffer, placement)
        return floor.seconds(collective.op, sent, mesh.parts(collective.along), packing_s)

    def _least_on_wires(self, buffer: _Buffer, mesh: Mesh, placement: Placement) -> float:
        """Prices a collective as if each group could use all the wires between its members."""
        collective, nbytes, _ = buffer
        # Where PEs differ, so do the time to pack and whether they can share memory.
        unlike = placement if len(placement.enclosure.devices) > 1 else None
        seconds = 0.0
        for group in placement.members[collective.groups(mesh)].tolist():
            reach = reach_of(placement.enclosure, frozenset(group))
            key = collective.op, nbytes, reach, unlike
            if key not in self._on_wires:
                devices = (device for device, _ in placement.devices)
                routed = RoutedGroups.of(reach.members, (self._route_of(reach),), devices)
                dtype = self._problem.workload.dtype
                packing_s = self._packing_seconds(buffer, placement)
                self._on_wires[key] = routed.seconds(collective.op, nbytes, dtype, packing_s)
            seconds = max(seconds, self._on_wires[key])
        return seconds

    def _packing_seconds(self, buffer: _Buffer, placement: Placement) -> float:
        if not self._problem.operator.is_batched:
            return 0.0
        return packing_seconds(buffer.collective.op, buffer.nbytes, placement)

    def _price_sides(self, mesh: Mesh, placement: Placement, chunks: int) -> _Sides:
        before, after = self._handovers_of(placement, chunks)
        moves: dict[TensorName, list[float]] = {"x": [], "y": []}
        for collective, nbytes, share in self._buffers(mesh):
            groups = placement.pes[collective.groups(mesh)]
            seconds = least_seconds(self._problem, collective, nbytes / chunks, groups, placement)
            moves[collective.tensor].append(share * seconds)
        return before + moves["x"], moves["y"] + after

    def _buffers(self, mesh: Mesh) -> list[_Buffer]:
        if mesh.shape not in self._sent:
            problem = self._problem
            self._sent[mesh.shape] = [
                _Buffer(one, self._bytes_of(one.op, one.tensor, n) / self._parts(mesh, one), share)
                for one in mesh_collectives(problem.operator, mesh, problem.io)
                for n, share in problem.batch.shares
            ]
        return self._sent[mesh.shape]

    def _parts(self, mesh: Mesh, collective: MeshCollective) -> float:
        """Returns how many times the largest group's part fits into the tensor, at the most."""
        node = self._problem.workload.nodes[0]
        rows, cols = self._problem.operator.shape
        parts: float = mesh.dp if Axis.DP in collective.across else 1
        if Axis.TP_ROWS in collective.across:
            parts *= rows / _least_widest(rows, mesh.tp_rows, 1)
        if Axis.TP_COLS in collective.across:
            parts *= cols / _least_widest(cols, mesh.tp_cols, node.granules[1])
        return parts

    def _bytes_of(self, op: Op, tensor: TensorName, batch: int) -> int:
        """Returns the size of a whole tensor, as a collective sends it."""
        operator = self._problem.operator
        return (
            math.prod(operator.tensor_shape(tensor, batch)) * op.travels_as(operator.dtype).nbytes
        )

    def _handovers_of(self, placement: Placement, chunks: int) -> _Sides:
        problem = self._problem
        # Unless y goes to all PEs, only the first of a mesh takes part.
        is_by_first = problem.io.y is not Data.ALL and not placement.repeats
        key = int(placement.pes[0]) if is_by_first else placement, chunks
        if key not in self._handovers:
            sides = self._handovers[key] = [], []
            routes = self._routes(placement)
            for (op, tensor, pes), (size, share) in product(routes, problem.batch.shares):
                nbytes = self._bytes_of(op, tensor, size) / chunks
                sides[tensor == "y"].append(share * exact_seconds(op, nbytes, [pes], placement))
        return self._handovers[key]


def _least_widest(length: int, parts: int, group: int) -> float:
    """Returns a length that the widest of so many parts reaches, since cuts lie between strips."""
    granule = granule_of(length, parts, group) or 1
    return max(length / parts, -(-(length // granule) // parts) * granule)


def _handover_routes(problem: Problem, placement: Placement) -> list[tuple[Op, TensorName, Ints]]:
    return handover_routes(placement.pes, problem.io, len(problem.machine.pes))
