"""All that the search for one operator's layout is asked."""

from collections.abc import Hashable
from dataclasses import dataclass, field, fields
from functools import cached_property, lru_cache

from numpy.typing import ArrayLike

from sonic.core.alignment import MAX_PADDING
from sonic.core.census import AnalyticCensus, Blocks
from sonic.core.dtypes import NarrowType
from sonic.core.matmul import Storage
from sonic.core.operations import Operation
from sonic.core.sparsity import Unstructured
from sonic.core.tiles import Format
from sonic.planner.ir.operators import MatmulOperator, Operator
from sonic.planner.ir.operators.matmul import LayerOverheads
from sonic.planner.ir.placement import Placement
from sonic.planner.ir.usage import BatchMix, Goal, IOPlacement
from sonic.planner.ir.workload import Workload
from sonic.topologies.machine import Machine

ANY_STORAGE = frozenset(Storage)
PLAIN_STORAGE = frozenset([Storage.DENSE])
DENSE_STORAGES = frozenset(storage for storage in Storage if storage.is_dense)
PACKED_STORAGES = ANY_STORAGE - DENSE_STORAGES
REMEMBERED_QUESTIONS = 256
"""Caches between plans serve at most so many problems that differ in more than their links."""


@dataclass(frozen=True)
class Problem:
    """Holds one operator, the machine, and the limits within which it is to be laid out."""

    workload: Workload
    machine: Machine
    batch: BatchMix
    io: IOPlacement
    goal: Goal = field(default_factory=Goal)
    max_padding: float = MAX_PADDING
    needs_clear_gain: bool = False
    """Whether a plain matrix gives way only to a gain beyond the error of the cost model."""
    storages: frozenset[Storage] = ANY_STORAGE
    """The forms in which a shard may keep its weight."""
    saves_memory: bool = False
    """Whether each shard takes its smallest storage, in place of its fastest."""
    reserved_bytes: int = 0
    """The memory of each PE that the operator cannot have."""
    working_set_bytes: float = 0
    """All that a PE reads between two calls of the operator, if other operators run there too."""
    overheads: LayerOverheads | None = None
    activations: NarrowType | None = None
    """The type to which `x` may be rounded."""

    @cached_property
    def operator(self) -> Operator:
        work = self.workload
        is_plain = self.overheads is None and self.activations is None
        if is_plain or work.op is not Operation.MATMUL:
            return work.nodes[0].operator
        return MatmulOperator(work.shape, work.dtype, self.overheads, work.narrow, self.activations)

    @cached_property
    def whole(self) -> Blocks:
        """Gives the weight as one block."""
        return self.workload.census.whole()

    @cached_property
    def reordered(self) -> Blocks | None:
        census = self.workload.reordered
        return None if census is None else census.whole()

    @cached_property
    def useful_storages(self) -> frozenset[Storage]:
        """Gives those of `storages` that could be the best for this operator."""
        if not self.operator.has_weight:
            return PLAIN_STORAGE
        if self.workload.narrow:
            return frozenset([Storage.MOSAIC])
        census = self.workload.census
        is_full = isinstance(census, AnalyticCensus) and census.sparsity == Unstructured(0.0)
        if is_full and list(self.whole.tiles) == [Format.DENSE]:
            return self.storages & DENSE_STORAGES or self.storages
        return self.storages

    @cached_property
    def question(self) -> object:
        """Gives a key for caches, which the same problem on another machine shares.

        A real weight gets a key of its own, so that no cache keeps its census alive.
        """
        if self.workload.is_real:
            return object()
        return _key_for(*(getattr(self, one.name) for one in fields(self) if one.name != "machine"))

    @cached_property
    def has_one_device(self) -> bool:
        """Tells whether all the machine's PEs are of one type."""
        return len(self.machine.root.devices) == 1

    def can_run_on(self, placement: Placement) -> bool:
        return all(self.workload.dtype in device.dense_flops for device, _ in placement.devices)

    def on(self, pes: ArrayLike) -> Placement:
        placement = Placement.of(self.machine, pes, repeats=self.io.repeats)
        return placement.holding(self.working_set_bytes)

    def on_first(self, count: int) -> Placement:
        if count not in self._on_first:
            self._on_first[count] = self.on(range(count))
        return self._on_first[count]

    @cached_property
    def _on_first(self) -> dict[int, Placement]:
        return {}


@lru_cache(maxsize=REMEMBERED_QUESTIONS)
def _key_for(*contents: Hashable) -> object:
    """Returns one object for equal contents, which is far quicker to hash than they are."""
    return object()
