"""The keywords of `sonic.plan`, parsed and checked."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from sonic.core.alignment import MAX_PADDING, parse_max_padding
from sonic.core.census import Ints
from sonic.core.dtypes import NarrowType
from sonic.core.errors import SonicError
from sonic.core.narrow import parse_activations
from sonic.planner.explain.unpriced import check_priceable
from sonic.planner.ir.node import Node
from sonic.planner.ir.usage import REPLICATED, BatchMix, Data, Goal, IOPlacement, whole_number
from sonic.planner.ir.workload import ModelWorkload, OperatorGraph, Workload
from sonic.planner.search.labels import parse_labels
from sonic.planner.serving.engines import ENGINES
from sonic.planner.serving.options import ServingOptions, serving_values
from sonic.topologies.language.units import Quantity, parse_quantity
from sonic.topologies.machine import Machine

DEFAULT_BATCH = 16


@dataclass(frozen=True)
class Options:
    """Holds what the caller asks of a plan, whatever the workload and the machine."""

    batch: BatchMix
    io: IOPlacement = REPLICATED
    goal: Goal = field(default_factory=Goal)
    shards: int | None = None
    reserve_bytes: int | None = None
    max_padding: float = MAX_PADDING
    activations: NarrowType | None = None
    """The type to which `x` may be rounded, where the weight has it too and that is faster."""
    keeps_x: bool = False
    """Whether the caller forbids rounding `x`, even where a checkpoint allows it."""
    expert_parallel: int | None = None
    """The parts into which experts are shared out, if the planner is not to choose."""
    top_k: int | None = None
    """The experts that each token takes, of a stack of weights."""
    routing: object = field(default=None, compare=False)
    """How tokens choose among those, as the caller gave it."""
    partition: Ints | None = field(default=None, compare=False)
    """The PE of each row of the weight, if the planner is not to choose."""
    ranks: int | None = None
    """How many ranks will run a model, if that is known. Its copies must leave none over."""
    will_run: bool = False
    """Whether the plan is to be run, and is not only a prediction.

    Rewriting a layer costs host time, so a dense one is then not rewritten merely to share a
    launch, nor widened for a small gain.
    """
    serving: ServingOptions | None = None
    """The load that a model is to serve, which then sets its batches and its PEs."""

    @classmethod
    def parse(
        cls,
        batch: int | Mapping[int, float],
        data: object = "all",
        shards: object = None,
        uses: object = None,
        deadline: object = None,
        tolerance: object = None,
        reserve: object = None,
        max_padding: object = MAX_PADDING,
        activations: object = None,
        partition: object = None,
    ) -> "Options":
        return cls(
            batch=BatchMix.parse(batch),
            io=IOPlacement.parse(data),
            goal=Goal.parse(uses, deadline, tolerance),
            shards=None if shards is None else whole_number(shards, "shards"),
            max_padding=parse_max_padding(max_padding),
            reserve_bytes=None if reserve is None else _parse_reserve(reserve),
            partition=None if partition is None else parse_labels(partition),
        )._with_activations(activations)

    def _with_activations(self, text: object) -> "Options":
        if text is None:
            return self
        activations = parse_activations(text)
        return replace(self, activations=activations, keeps_x=activations is None)

    def with_load(self, top_k: object, routing: object, **load: object) -> "Options":
        """Adds the keywords of serving, or of a stack of experts, which takes `tp` and `ep` too."""
        if top_k is None:
            if routing is not None:
                raise SonicError(
                    "routing is for experts. Give top_k with a stack of weights, or give a "
                    "model's routing to sonic.Workload.from_model."
                )
            return replace(self, serving=ServingOptions.parse(**load))
        stack = replace(self, top_k=whole_number(top_k, "top_k"), routing=routing)
        stack = stack._with_degrees(load.pop("tp", None), load.pop("ep", None))
        return replace(stack, serving=ServingOptions.parse(**load))

    def _with_degrees(self, tp: object, ep: object) -> "Options":
        """Sets the degrees of a stack of experts. One that is None stays as it is."""
        shards = self.shards if tp is None else whole_number(tp, "tp")
        if self.shards not in (None, shards):
            raise SonicError(
                f"tp is {tp} and shards is {self.shards}, and both count all the PEs that share "
                "the experts. Leave out tp, and set ep to say how many runs of experts they form."
            )
        runs = self.expert_parallel if ep is None else whole_number(ep, "ep")
        return replace(self, shards=shards, expert_parallel=runs)

    def activations_of(self, layer: Node) -> NarrowType | None:
        """Returns the type to which a layer may round `x`, by caller, checkpoint or engine."""
        by_engine = ENGINES[self.serving.engine].rounding_of(layer.narrow) if self.serving else None
        return None if self.keeps_x else self.activations or layer.activations or by_engine

    def needs_clear_gain(self, machine: Machine) -> bool:
        """Tells whether a plain matrix gives way only to a gain beyond the cost model's error.

        Only a plan that will run on this computer has that margin, since it would let a faster
        machine get a slower plan.
        """
        return self.will_run and machine.definition.is_this_computer

    def with_values(self, values: Mapping[str, Any]) -> "Options":
        """Returns them with the values that a sweep gives to `batch`, `data` and so on."""
        counts = {key: whole_number(values[key], key) for key in values.keys() & {"shards", "uses"}}
        changed = replace(
            self,
            batch=BatchMix.parse(values["batch"]) if "batch" in values else self.batch,
            io=IOPlacement.parse(values["data"]) if "data" in values else self.io,
            goal=replace(self.goal, uses=counts.get("uses", self.goal.uses)),
            shards=counts.get("shards", self.shards),
        )._with_activations(values.get("activations"))
        if self.serving:
            return replace(changed, serving=self.serving.with_values(values))
        return changed.with_load(self.top_k, self.routing, **serving_values(values))

    def without_deadline(self) -> "Options":
        return replace(self, goal=replace(self.goal, deadline=None))

    def check(self, workload: object) -> None:
        """Refuses an option of one weight for a model, the reverse, and what cannot be priced."""
        if self.activations and isinstance(workload, Workload) and not workload.has_weights:
            raise SonicError(f"{workload.op} has no weight to round x for. Leave out activations.")
        if self.partition is not None and isinstance(workload, ModelWorkload):
            raise SonicError("partition is for one weight, and not a whole model. Leave it out.")
        if self.partition is not None and not self.io.both_are(Data.SHARDED):
            raise SonicError(
                f'partition shares out both x and y, and data has {self.io}. Set data="sharded".'
            )
        if self.serving and not isinstance(workload, ModelWorkload):
            raise SonicError(
                "input_tokens and output_tokens are for whole language models. Plan one from "
                "sonic.Workload.from_model or --model, or leave the serving options out."
            )
        if self.serving and self.batch != BatchMix.parse(DEFAULT_BATCH):
            raise SonicError("batch does not apply to serving. Leave it out, and set users.")
        if self.serving and self.shards is not None:
            raise SonicError(f"shards does not apply to serving. Set tp={self.shards} instead.")
        if self.serving and self.goal.deadline is not None:
            raise SonicError("deadline does not apply to serving. Set max_ttft or max_tpot.")
        if not isinstance(workload, ModelWorkload):
            if self.reserve_bytes is not None:
                raise SonicError(
                    "reserve is for whole models. Leave it out, or set less memory on the PE."
                )
        elif self.io != REPLICATED or self.goal.uses is not None:
            raise SonicError(
                "a model is planned with its weights in place, and its inputs and outputs on "
                "every PE. Leave out data and uses."
            )
        elif self.goal.tolerance is not None:
            raise SonicError("tolerance is for one weight, and not a whole model. Leave it out.")
        else:
            check_priceable(workload)

    def routed(self, workload: OperatorGraph) -> OperatorGraph:
        """Gives a stack of experts its routing. It refuses options that need one, or forbid one."""
        if not isinstance(workload, Workload) or workload.experts is None:
            if self.top_k is not None:
                raise SonicError(
                    "top_k is for a stack of weights, of [experts, out, in], and a model has its "
                    "own. Leave it out."
                )
            return workload
        if self.top_k is None:
            raise SonicError(
                f"the weight is a stack of {workload.experts.count} experts. Give top_k, the "
                "number of them that each token takes, or give one [out, in] matrix."
            )
        if self.io.x is not self.io.y:
            raise SonicError(
                f"data has {self.io}, and a token's results end where it starts. "
                'Give "all", "one" or "sharded".'
            )
        if self.goal.tolerance is not None:
            raise SonicError("tolerance is for one matrix, and not for experts. Leave it out.")
        return workload.routed(self.top_k, self.routing)


def _parse_reserve(reserve: object) -> int:
    if not isinstance(reserve, bool) and reserve in (0, "0"):
        return 0
    try:
        return math.ceil(parse_quantity(reserve, Quantity.SIZE))
    except SonicError as error:
        raise SonicError(f"reserve {error}") from None
