"""A plan: operators placed on meshes of a machine. `Plan` and `ModelPlan` are views of it."""

import json
import os
from abc import ABC, abstractmethod
from collections import Counter
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

from sonic.core.dtypes import DType, NarrowType
from sonic.core.errors import SonicError
from sonic.core.files import write_atomically
from sonic.core.matmul import Storage
from sonic.core.narrow import Narrow
from sonic.planner.cost.accuracy import Confidence
from sonic.planner.cost.compression import expected_error
from sonic.planner.cost.pricing import CallTime, price_mix
from sonic.planner.explain.notebook import plan_html
from sonic.planner.ir.layout import Layout
from sonic.planner.ir.placement import Placement
from sonic.planner.ir.usage import BatchMix, whole_number
from sonic.planner.serving.result import Serving
from sonic.topologies.machine import Machine


class PlacedOperator(NamedTuple):
    """Holds one operator of a plan. Operators that are alike share one `layout` object."""

    name: str
    layout: Layout
    calls: int = 1
    """How often it runs in one call of the plan."""


@dataclass(frozen=True, repr=False)
class BasePlan(ABC):
    """Holds what the plan of one operator and that of a model have in common."""

    machine: Machine
    batch: BatchMix
    memory_bytes: int
    """Weights and activations on the fullest PE, at the largest planned batch."""
    forced: bool
    """Whether the caller fixed the number of shards."""
    serving: Serving | None = field(default=None, kw_only=True)
    """The degrees and the predictions for a load, if a model was planned for one."""

    def _repr_html_(self) -> str:
        return plan_html(self.explain(), *self._time)

    @property
    @abstractmethod
    def operators(self) -> tuple[PlacedOperator, ...]:
        """Gives its operators in the order in which they run, one after another."""

    @property
    @abstractmethod
    def pes(self) -> tuple[int, ...]:
        """Gives the PEs that one copy of the plan runs on."""

    @property
    @abstractmethod
    def strategy(self) -> str:
        """Names its split in a few words."""

    @property
    def strategy_in_full(self) -> str:
        """Names its split, with any choice of PEs, chunks and compression."""
        return self.strategy

    @property
    def tolerance(self) -> float | None:
        """Gives the relative L2 error that the caller allowed in `y`."""
        return None

    @property
    @abstractmethod
    def scope(self) -> list[str]:
        """Says in sentences what its time and its memory leave out."""

    @abstractmethod
    def dtype_of(self, layer: str | None) -> DType:
        """Returns the type of the layer of this name, or for None that of the whole plan."""

    @abstractmethod
    def explain(self) -> str:
        """Returns paragraphs: the subject, the verdict, and then details."""

    @abstractmethod
    def to_dict(self) -> dict[str, Any]:
        """Returns the content of its file."""

    @property
    def seconds(self) -> float:
        """Gives the predicted time of one call. For a mix of batches, it is the mean over calls."""
        return self._time.seconds

    @property
    def compute_seconds(self) -> float:
        return self._time.compute_seconds

    @property
    def communication_seconds(self) -> float:
        """Gives the time of the communication that is not hidden behind compute."""
        return self._time.communication_seconds

    @property
    def seconds_range(self) -> tuple[float, float]:
        """Gives the range in which a measurement of `seconds` would probably fall."""
        return self.confidence.seconds_range(*self._time)

    @cached_property
    def running_costs(self) -> tuple[float, float]:
        """Gives the USD a second and the watts of its PEs, and of the modules that hold them."""
        is_whole = len(self.pes) == len(self.machine.pes)
        in_use = self.machine if is_whole else self.machine.select(self.pes)
        return in_use.price, in_use.power

    @property
    def calibrated(self) -> bool:
        """Tells whether every PE and link that it uses has measured figures."""
        return self.confidence.calibrated

    @property
    def compressed(self) -> bool:
        """Tells whether any step is compressed, which takes a `tolerance` and a slow link."""
        return any(layout.compression for layout, _ in self.layout_calls)

    @property
    def expected_error(self) -> float:
        """Estimates the relative L2 error of a `y`, from compression and from its own rounding."""
        errors = (expected_error(one.compression, one.dtype) for one, _ in self.layout_calls)
        return max(errors, default=0.0)

    @property
    def is_batched(self) -> bool:
        return any(layout.operator.is_batched for layout, _ in self.layout_calls)

    @property
    def narrows(self) -> list[Narrow]:
        """Gives each way in which a weight of it is quantised."""
        found = (layout.operator.narrow for layout, _ in self.layout_calls)
        return list(dict.fromkeys(filter(None, found)))

    @property
    def activations(self) -> NarrowType | None:
        """Gives the type to which `x` may be rounded. Each shard's `rounding` says if it is."""
        return next(filter(None, (one.operator.activations for one, _ in self.layout_calls)), None)

    @property
    def rounds_x(self) -> bool:
        """Tells whether any shard rounds `x` at the largest planned batch."""
        return any(layout.rounds_at(self.batch.largest) for layout, _ in self.layout_calls)

    @cached_property
    def layer_machine(self) -> Machine:
        """Gives the PEs that its layouts number: for serving, the first tensor-parallel group."""
        serving = self.serving
        return self.machine.select(serving.replicas[0].stages[0]) if serving else self.machine

    @cached_property
    def layout_calls(self) -> list[tuple[Layout, int]]:
        """Gives each distinct layout, with how often it runs in one call."""
        layouts = {id(one.layout): one.layout for one in self.operators}
        calls: Counter[int] = Counter()
        for one in self.operators:
            calls[id(one.layout)] += one.calls
        return [(layout, calls[key]) for key, layout in layouts.items()]

    @property
    def collectives(self) -> Counter[str]:
        """Counts the steps of each kind that communicate. All chunks of a step count as one."""
        pe_count = len(self.layer_machine.pes)
        moves = (move for one in self.operators for move in one.layout.moves_among(pe_count))
        return Counter(move.kind for move in moves)

    @cached_property
    def confidence(self) -> Confidence:
        pe_count = len(self.layer_machine.pes)
        uses = [(one.moves_among(pe_count), self.placement_of(one)) for one, _ in self.layout_calls]
        return Confidence.of(uses or [((), Placement.of(self.machine, self.pes, repeats=True))])

    def placement_of(self, layout: Layout) -> Placement:
        """Returns where one of its layouts lies on the machine."""
        key = layout.pes.tobytes(), layout.io.repeats
        if key not in self._placements:
            placement = Placement.of(self.layer_machine, layout.pes, repeats=layout.io.repeats)
            # One call reads all that a PE holds, so a near store keeps all of it or none.
            is_one_of_many = len(self.operators) > 1
            self._placements[key] = placement.holding(self.memory_bytes if is_one_of_many else 0)
        return self._placements[key]

    def seconds_at(self, batch: int) -> float:
        """Returns the predicted time of this same placement at another batch."""
        size = whole_number(batch, "batch", least=0)
        return self._price(BatchMix(((size if self.is_batched else 1, 1.0),))).seconds

    def seconds_with_dense_kernels(self) -> float:
        """Returns the time of the same split, if each quantised shard were dense.

        Each then has the best dense kernel of its precision, whether Sonic's or a library's.
        """

        def time(layout: Layout) -> CallTime:
            if layout.operator.narrow:
                shards = tuple(replace(shard, storage=Storage.DENSE) for shard in layout.shards)
                layout = replace(layout, shards=shards)
            return price_mix(layout, self.placement_of(layout), self.batch)

        return CallTime.total((calls, time(one)) for one, calls in self.layout_calls).seconds

    @abstractmethod
    def seconds_on(self, machine: Machine, removed_pe: int | None = None) -> float | None:
        """Returns the time of the same shards on another machine, or None if it lacks their PEs.

        Memory is not checked. `removed_pe` is one that `machine` has lost, so that those after it
        have moved down by one.
        """

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the file that `load` reads."""
        write_atomically(path, json.dumps(self.to_dict(), indent=1) + "\n")

    @cached_property
    def _placements(self) -> dict[tuple[bytes, bool], Placement]:
        return {}

    @cached_property
    def _time(self) -> CallTime:
        return self._price(self.batch)

    def _price(self, batch: BatchMix) -> CallTime:
        return CallTime.total(
            (calls, price_mix(layout, self.placement_of(layout), batch))
            for layout, calls in self.layout_calls
        )


def check_plan(plan: object) -> None:
    if not isinstance(plan, BasePlan):
        raise SonicError(
            f"the plan is a {type(plan).__name__}. Give one from sonic.plan or sonic.Plan.load."
        )
