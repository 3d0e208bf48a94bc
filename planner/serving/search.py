"""Searches the degrees that are not given, for the most tokens a second within the limits."""

import math
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from typing import Any

from sonic.core.errors import SonicError
from sonic.core.formatting import counted, enumerated
from sonic.planner.ir.mesh import divisors
from sonic.planner.serving.arrangement import Arranger, Pipeline
from sonic.planner.serving.deployment import Deployment, ReplicaKind, best_stages
from sonic.planner.serving.options import ServingOptions
from sonic.planner.serving.replica import ReplicaPricer
from sonic.topologies.machine import Machine, noun_of

LEAST_GAIN = 0.02
"""More PEs, a pipeline or expert parallelism are always taken for this much more throughput."""
_PE_PENALTY = 0.1
"""Within `LEAST_GAIN`, 1% more PEs must give this many percent more throughput."""
_WIDEST_TP = 128
_STAGE_COUNTS = (*range(1, 9), 12, 16, 24, 32, 48, 64)
_FEW_REPLICAS = 8
"""Every number of replicas up to this is priced. Above it, only those that may win are."""

_Replicas = list[tuple[ReplicaKind, Pipeline]]


@dataclass(frozen=True, eq=False)
class DegreeSearch:
    """Prices the choices of TP, PP, EP and DP for one model, machine and load."""

    pricers: tuple[ReplicaPricer, ...]
    """There is one for each way to keep the weights, the smallest first."""
    machine: Machine
    arranger: Arranger
    options: ServingOptions
    caps_batches: bool = False
    """Whether a replica keeps its batch small enough for `max_tpot`, and lets the rest queue."""

    @property
    def pricer(self) -> ReplicaPricer:
        return self.pricers[0]

    def changed(self, **values: Any) -> "DegreeSearch":
        """Returns the search for another load, or with other degrees given."""
        return replace(self, options=replace(self.options, **values))

    @cached_property
    def best(self) -> Deployment | None:
        """Gives the winner, or None if nothing fits and meets the limits."""
        on_time = [one for one in self.deployments if not one.overrun]
        least = (1 - LEAST_GAIN) * max((one.tokens_per_second for one in on_time), default=0)
        near = (one for one in on_time if one.tokens_per_second >= least)
        return max(near, key=_merit, default=None)

    def capped_if_due(self) -> "DegreeSearch":
        """Returns it with `caps_batches` if users queue in any case, or `max_ttft` lets them.

        A small KV cache must not then win just because it keeps the batch within `max_tpot`.
        """
        options = self.options
        if not options.users or not any("max_tpot" in one.overrun for one in self.deployments):
            return self
        if self.best:
            is_due = self.best.queues
        else:
            is_due = bool(options.max_ttft) or all(one.queues for one in self.deployments)
        capped = replace(self, caps_batches=True)
        return capped if is_due and capped.best else self

    @cached_property
    def deployments(self) -> list[Deployment]:
        """Gives all that were priced. Each fits in memory, and may break a limit."""
        options = self.options
        fleets = list(self._fleets())
        found = [
            [Deployment.of(options, fleet[:dp]) for dp in self._replica_counts(fleet)]
            for fleet in fleets
        ]
        rates = (one.tokens_per_second for own in found for one in own if not one.overrun)
        least = (1 - LEAST_GAIN) * max(rates, default=math.inf)
        for fleet, own in zip(fleets, found, strict=True) if options.dp is None else ():
            for last in list(own):
                # Fewer replicas may do nearly as well.
                while last.degrees.dp > _FEW_REPLICAS and last.tokens_per_second >= least:
                    last = Deployment.of(options, fleet[: self._fewer(last.degrees.dp)])
                    own.append(last)
        return [one for own in found for one in own]

    def shapes(self) -> Iterator[tuple[int, int, int]]:
        """Yields each `tp`, `pp` and `ep` that the model, the machine and the options allow."""
        options = self.options
        most = len(self.machine.pes) // (options.dp or 1)
        for tp in [options.tp] if options.tp else range(1, min(most, _WIDEST_TP) + 1):
            # vLLM spreads experts over all the PEs of a group, or over none.
            usual = {1, tp} if options.engine == "vllm" else divisors(tp)
            eps = [options.ep] if options.ep else sorted(usual)
            eps = [ep for ep in eps if tp % ep == 0 and self.pricer.allows(tp, ep)]
            for pp in [options.pp] if options.pp else sorted({*_STAGE_COUNTS, most // tp}):
                if 1 <= pp <= min(most // tp, self.pricer.blocks):
                    yield from ((tp, pp, ep) for ep in eps)

    def check_degrees(self, name: str) -> None:
        """Refuses given degrees that the model or the machine cannot have."""
        if any(self.shapes()):
            return
        options = self.options
        available = len(self.machine.pes)
        given = {"tp": options.tp or options.ep, "pp": options.pp, "dp": options.dp}
        needed = math.prod(degree or 1 for degree in given.values())
        if needed > available:
            raise SonicError(
                f"{options.given_degrees} would take {counted(needed, noun_of(self.machine))}, and "
                f"{self.machine.name} has {available:,}. Keep tp × pp × dp within that, or leave "
                "them out to have them searched."
            )
        if (options.pp or 1) > self.pricer.blocks:
            raise SonicError(
                f"pp is {options.pp}, and {name} has {counted(self.pricer.blocks, 'block')}. "
                f"Each stage needs one, so set pp to at most {self.pricer.blocks}."
            )
        free = list(self.changed(tp=None, ep=None, engine="sonic").shapes())
        tps = sorted({tp for tp, _, _ in free})
        if options.tp and options.tp not in tps:
            raise SonicError(
                f"tp is {options.tp}, and the heads and features of {name} cannot be shared "
                f"evenly among so many. Choose from {enumerated(map(str, tps), 12)}."
            )
        eps = sorted({ep for tp, _, ep in free if options.tp in (None, tp)})
        choices = f", or choose from {enumerated(map(str, eps), 12)}" * (eps != [1])
        raise SonicError(
            f"ep is {options.ep or 1}, and {name} has no experts that can be shared evenly so. "
            f"Leave ep out{choices}."
        )

    def _fleets(self) -> Iterator[_Replicas]:
        """Yields the replicas that fit, the best first, for each shape and each arrangement."""
        arranged: dict[tuple[int, int], list[dict[Hashable, list[Pipeline]]]] = {}
        for tp, pp, ep in self.shapes():
            if (tp, pp) not in arranged:
                arranged[tp, pp] = list(map(self._by_kind, self.arranger.arrangements(tp, pp)))
            for by_kind, pricer in product(arranged[tp, pp], self.pricers):
                fleet = self._fleet(pricer, list(by_kind.values()), ep)
                if len(fleet) >= (self.options.dp or 1):
                    yield fleet

    def _by_kind(self, pipelines: Sequence[Pipeline]) -> dict[Hashable, list[Pipeline]]:
        found: dict[Hashable, list[Pipeline]] = {}
        for pipeline in pipelines:
            found.setdefault(self.arranger.kind_of(pipeline), []).append(pipeline)
        return found

    def _fleet(self, pricer: ReplicaPricer, alike: Sequence[list[Pipeline]], ep: int) -> _Replicas:
        options = self.options
        count = options.dp or sum(map(len, alike))
        users = options.users and math.ceil(options.users / count)
        kinds = (best_stages(pricer, self.machine, options, own[0], ep, users) for own in alike)
        fitting = [(kind, own) for kind, own in zip(kinds, alike, strict=True) if kind.max_users]
        if self.caps_batches:
            fitting = [(kind.capped(), own) for kind, own in fitting]
        fitting.sort(key=lambda pair: pair[0].rank(users))
        replicas = [(kind, pipeline) for kind, own in fitting for pipeline in own]
        return replicas[: options.dp or options.users]

    def _replica_counts(self, fleet: _Replicas) -> list[int]:
        """Returns the numbers of replicas to price first: a few, and all down to each kind."""
        if self.options.dp:
            return [self.options.dp]
        count = len(fleet)
        if count <= _FEW_REPLICAS:
            return list(range(1, count + 1))
        return [n for n in range(1, count + 1) if n == count or fleet[n][0] is not fleet[n - 1][0]]

    def _fewer(self, dp: int) -> int:
        """Returns the next smaller number of replicas worth pricing."""
        users = self.options.users
        return math.ceil(users / math.ceil(users / (dp - 1))) if users else dp // 2


def _merit(deployment: Deployment) -> float:
    """Returns its throughput, less a little for each PE, for a pipeline and for EP."""
    degrees = deployment.degrees
    complications = (degrees.pp > 1) + (degrees.ep > 1)
    penalty: float = degrees.pe_count**_PE_PENALTY * (1 + LEAST_GAIN) ** complications
    return deployment.tokens_per_second / penalty
