"""A PE built from storage, compute and move units, and the roofline that their wiring gives."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, TypeVar

from sonic.core.device import Device, Store
from sonic.core.dtypes import VALUE_TYPES, DType, ValueType

if TYPE_CHECKING:
    import networkx as nx

_SOURCE = ("source",)
_SINK = ("sink",)


@dataclass(frozen=True)
class StorageUnit:
    """A memory or a cache inside a PE."""

    name: str
    count: int
    """The number of identical units that work side by side. The other figures are of one."""
    capacity_bytes: int
    bytes_per_s: float
    latency_s: float


@dataclass(frozen=True)
class ComputeUnit:
    """A unit that multiplies, and `reads` its operands directly from the named units."""

    name: str
    count: int
    dense_flops: Mapping[ValueType, float] = field(hash=False)
    two_four_flops: Mapping[ValueType, float] = field(hash=False)
    latency_s: float
    reads: tuple[str, ...]


@dataclass(frozen=True)
class MoveUnit:
    """A unit that carries data from its `sources` to its `targets`."""

    name: str
    count: int
    bytes_per_s: float
    latency_s: float
    sources: tuple[str, ...]
    targets: tuple[str, ...]


UnitT = TypeVar("UnitT", StorageUnit, ComputeUnit)
RatesOf = Callable[[ComputeUnit], Mapping[ValueType, float]]
"""Picks the dense or the 2:4 rates of a compute unit."""


@dataclass(frozen=True)
class PEUnits:
    """All the units of one PE."""

    storage: tuple[StorageUnit, ...]
    compute: tuple[ComputeUnit, ...]
    moves: tuple[MoveUnit, ...]

    @cached_property
    def pools(self) -> list[list[StorageUnit]]:
        """The groups of identical storage units that hold a working set together, largest first.

        Two units of which one feeds the other are in different pools.
        """
        names = {unit.name for unit in self.storage}
        fed = {name: len(self.feeds(name) & names) for name in names}
        pools = _grouped(
            self.storage, lambda u: (u.capacity_bytes, u.bytes_per_s, u.latency_s, fed[u.name])
        )
        return sorted(pools, key=lambda p: (_capacity_bytes(p), fed[p[0].name]), reverse=True)

    def fastest(self, dtype: ValueType, rates: RatesOf) -> tuple[float, list[ComputeUnit]]:
        """Returns the total rate and the units of the fastest kind. A matmul uses one kind."""
        # Units that differ only in another narrow type are of one kind.
        kinds = _grouped(self.compute, lambda u: (*map(rates(u).get, (*DType, dtype)), u.latency_s))
        totals = [(sum(u.count * rates(u).get(dtype, 0) for u in kind), kind) for kind in kinds]
        return max(totals, key=lambda total: total[0])

    def feeds(self, source: str) -> set[str]:
        """Returns the names of the units that data can reach from a unit."""
        import networkx as nx

        reached = nx.descendants(self._graph, (source, "out"))
        return {name for name, _ in reached}

    def stores(self, readers: Sequence[ComputeUnit]) -> tuple[Store, ...]:
        """Returns each pool that can feed these compute units, as they see it."""
        return tuple(filter(None, (self._store(pool, readers) for pool in self.pools)))

    def _store(self, pool: Sequence[StorageUnit], readers: Sequence[ComputeUnit]) -> Store | None:
        """Returns a pool with its maximum flow and least latency to the readers, or None."""
        import networkx as nx

        graph = self._graph.copy()
        graph.add_edges_from(((_SOURCE, (unit.name, "in")) for unit in pool), latency=0.0)
        graph.add_edges_from(((u.name, "in"), _SINK, {"latency": u.latency_s}) for u in readers)
        if not nx.has_path(graph, _SOURCE, _SINK):
            return None
        return Store(
            name="+".join(unit.name for unit in pool),
            capacity_bytes=_capacity_bytes(pool),
            bytes_per_s=float(nx.maximum_flow_value(graph, _SOURCE, _SINK)),
            latency_s=nx.dijkstra_path_length(graph, _SOURCE, _SINK, "latency"),
        )

    @cached_property
    def _graph(self) -> "nx.DiGraph[tuple[str, ...]]":
        """The flow network, in which a unit is an edge from its "in" node to its "out" node.

        Nothing leads out of a compute unit.
        """
        import networkx as nx

        graph: nx.DiGraph[tuple[str, ...]] = nx.DiGraph()
        carriers: list[StorageUnit | MoveUnit] = [*self.storage, *self.moves]
        for unit in carriers:
            rate = round(unit.count * unit.bytes_per_s)
            graph.add_edge(
                (unit.name, "in"), (unit.name, "out"), capacity=rate, latency=unit.latency_s
            )
        graph.add_nodes_from((unit.name, "in") for unit in self.compute)
        joins = [(name, unit.name) for unit in self.compute for name in unit.reads]
        joins += [(name, move.name) for move in self.moves for name in move.sources]
        joins += [(move.name, name) for move in self.moves for name in move.targets]
        graph.add_edges_from((((a, "out"), (b, "in")) for a, b in joins), latency=0.0)
        return graph


@dataclass(frozen=True, kw_only=True)
class WiredDevice(Device):
    """A PE of units. Its flat figures are those of its largest store and its fastest units."""

    units: PEUnits
    dense_stores: Mapping[ValueType, tuple[Store, ...]] = field(hash=False)
    two_four_stores: Mapping[ValueType, tuple[Store, ...]] = field(hash=False)

    def holding(self, nbytes: float) -> Device:
        """Returns the PE without the nearer stores that are too small for `nbytes`."""

        def roomy(
            stores: Mapping[ValueType, tuple[Store, ...]],
        ) -> dict[ValueType, tuple[Store, ...]]:
            return {
                dtype: (largest, *(store for store in nearer if store.capacity_bytes >= nbytes))
                for dtype, (largest, *nearer) in stores.items()
            }

        dense, two_four = roomy(self.dense_stores), roomy(self.two_four_stores)
        return replace(self, dense_stores=dense, two_four_stores=two_four)

    def stores(self, dtype: ValueType, *, two_four: bool = False) -> tuple[Store, ...]:
        return (two_four and self.two_four_stores.get(dtype)) or self.dense_stores[dtype]


def wired_device(outline: Device, units: PEUnits) -> WiredDevice:
    """Builds a PE from units. `outline` gives the figures that units do not, such as its name."""
    dense_flops, two_four_flops = {}, {}
    dense_stores, two_four_stores = {}, {}
    unit_counts = {}
    for dtype in VALUE_TYPES:
        rate, readers = units.fastest(dtype, lambda unit: unit.dense_flops)
        if not rate:
            continue
        dense_flops[dtype] = rate
        dense_stores[dtype] = units.stores(readers)
        unit_counts[dtype] = sum(unit.count for unit in readers)
        rate, readers = units.fastest(dtype, lambda unit: unit.two_four_flops)
        if rate:
            two_four_flops[dtype] = rate
            two_four_stores[dtype] = units.stores(readers)
    # A unit for narrow types alone changes none of the figures that other products read.
    dtypes = [dtype for dtype in DType if dtype in dense_flops]
    flat = replace(
        outline,
        memory_bytes=_capacity_bytes(units.pools[0]),
        bytes_per_s=max(dense_stores[dtype][0].bytes_per_s for dtype in dtypes),
        dense_flops=dense_flops,
        two_four_flops=two_four_flops,
        sm_count=max((dense_flops[dtype], unit_counts[dtype]) for dtype in dtypes)[1],
    )
    return WiredDevice(
        **vars(flat), units=units, dense_stores=dense_stores, two_four_stores=two_four_stores
    )


def _capacity_bytes(pool: Iterable[StorageUnit]) -> int:
    return sum(unit.count * unit.capacity_bytes for unit in pool)


def _grouped(units: Iterable[UnitT], figures: Callable[[UnitT], Hashable]) -> list[list[UnitT]]:
    """Groups the units whose figures are equal."""
    kinds: dict[Hashable, list[UnitT]] = {}
    for unit in units:
        kinds.setdefault(figures(unit), []).append(unit)
    return list(kinds.values())
