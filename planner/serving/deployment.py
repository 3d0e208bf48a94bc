"""Prices a set of replicas: the length of each stage, each replica's users, and their sum."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from itertools import permutations

import numpy as np
from numpy.typing import ArrayLike

from sonic.planner.serving.arrangement import Pipeline
from sonic.planner.serving.load import Load
from sonic.planner.serving.options import ServingOptions
from sonic.planner.serving.replica import Estimate, PipelineStage, ReplicaPricer
from sonic.planner.serving.result import Degrees
from sonic.topologies.machine import Machine

_Lengths = tuple[int, ...]
"""The number of blocks in each stage."""


def load_of(options: ServingOptions, users: int, most_running: int | None = None) -> Load:
    return Load(options.input_tokens, options.output_tokens, users, options.static, most_running)


@dataclass(eq=False)
class ReplicaKind:
    """Stands for all the replicas that have alike PEs, links and stages."""

    pricer: ReplicaPricer
    options: ServingOptions
    stages: tuple[PipelineStage, ...]
    ep: int
    most_running: int | None = None

    @cached_property
    def max_users(self) -> int:
        return self.pricer.max_users(self.stages, load_of(self.options, 1), ep=self.ep)

    @cached_property
    def users_within_limits(self) -> int:
        """Gives the most users that it serves within the limits and its KV cache, or else 1."""
        counts = range(1, self.max_users + 1)
        if not self.is_late(counts[-1]):
            return counts[-1]
        return 1 if self.is_late(1) else max(bisect_left(counts, True, key=self.is_late), 1)

    def capped(self) -> "ReplicaKind":
        """Returns it with the largest batch that meets `max_tpot`, beyond which users queue."""
        unhurried = replace(self, options=replace(self.options, max_ttft=None))
        return replace(self, most_running=unhurried.users_within_limits)

    def at(self, users: int) -> Estimate:
        load = load_of(self.options, users, self.most_running)
        return self.pricer.replica(self.stages, load, ep=self.ep)

    def is_late(self, users: int) -> bool:
        estimate = self.at(users)
        return bool(self.options.overrun(estimate.ttft_seconds, estimate.tpot_seconds))

    def rank(self, users: int | None) -> tuple[bool, float]:
        """Returns a key that is lower for a better replica, for `users` or for all that it can."""
        users = users or self.users_within_limits
        return self.is_late(users), -self.at(users).tokens_per_second


@dataclass(frozen=True)
class Share:
    """Counts the replicas of one kind that each serve so many users."""

    kind: ReplicaKind
    users: int
    replicas: int

    @cached_property
    def estimate(self) -> Estimate:
        return self.kind.at(self.users)


@dataclass(frozen=True, eq=False)
class Deployment:
    """Holds replicas under their load. `shares` lists them in the order of `pipelines`."""

    options: ServingOptions
    pipelines: Sequence[Pipeline]
    shares: Sequence[Share]

    @classmethod
    def of(
        cls, options: ServingOptions, replicas: Sequence[tuple[ReplicaKind, Pipeline]]
    ) -> "Deployment":
        """Shares the users among replicas, of which those of one kind must be side by side."""
        counts = Counter(kind for kind, _ in replicas)
        pipelines = [pipeline for _, pipeline in replicas]
        if options.users is None:
            full = [Share(kind, kind.users_within_limits, n) for kind, n in counts.items()]
            return cls(options, pipelines, full)
        shares = []
        totals = _users_by_kind(counts, options.users)
        for (kind, count), total in zip(counts.items(), totals, strict=True):
            users, more = divmod(total, count)
            shares += [Share(kind, users + 1, more), Share(kind, users, count - more)]
        return cls(options, pipelines, [share for share in shares if share.replicas])

    @cached_property
    def degrees(self) -> Degrees:
        first = self.pipelines[0]
        return Degrees(len(first[0]), len(first), self.shares[0].kind.ep, len(self.pipelines))

    @property
    def users(self) -> int:
        return sum(share.users * share.replicas for share in self.shares)

    @cached_property
    def tokens_per_second(self) -> float:
        if self.options.static:
            # A batch has ended only when its last replica has.
            return self.users * min(s.estimate.tokens_per_second / s.users for s in self.shares)
        return self.total(lambda one: one.tokens_per_second)

    @cached_property
    def ttft_seconds(self) -> float:
        return self.mean(lambda one: one.ttft_seconds)

    @cached_property
    def tpot_seconds(self) -> float:
        return self.mean(lambda one: one.tpot_seconds)

    @property
    def overrun(self) -> dict[str, float]:
        return self.options.overrun(self.ttft_seconds, self.tpot_seconds)

    @property
    def queues(self) -> bool:
        return any(share.users > share.estimate.running for share in self.shares)

    def total(self, figure: Callable[[Estimate], float]) -> float:
        return sum(share.replicas * figure(share.estimate) for share in self.shares)

    def mean(self, figure: Callable[[Estimate], float]) -> float:
        """Returns the mean over requests, of which a faster replica serves more."""
        weights = [
            one.replicas * (one.users if self.options.static else one.estimate.tokens_per_second)
            for one in self.shares
        ]
        pairs = zip(weights, self.shares, strict=True)
        return sum(weight / sum(weights) * figure(share.estimate) for weight, share in pairs)


def _users_by_kind(counts: Counter[ReplicaKind], users: int) -> list[int]:
    """Returns the users of all replicas of each kind, such that a request takes as long on any.

    That is where a router that balances load ends up. Every replica gets at least one.
    """
    if len(counts) == 1:
        return [users]
    curves = []
    for kind in counts:
        doublings = (1 << n for n in range(users.bit_length() + 1))
        grid = sorted({*doublings, kind.max_users})
        curves.append((np.maximum.accumulate([kind.at(n).request_seconds for n in grid]), grid))
    times = np.unique(np.concatenate([seconds for seconds, _ in curves]))
    replicas = np.array(list(counts.values()))
    served = replicas[:, None] * np.array([np.interp(times, *curve) for curve in curves])
    wanted = np.array([np.interp(users, served.sum(axis=0), row) for row in served])
    spare = apportioned(users - int(replicas.sum()), wanted - replicas + 1e-9)
    return [count + more for count, more in zip(counts.values(), spare, strict=True)]


def best_stages(
    pricer: ReplicaPricer,
    machine: Machine,
    options: ServingOptions,
    pipeline: Pipeline,
    ep: int,
    users: int | None,
) -> ReplicaKind:
    """Returns a pipeline with the stage lengths that serve `users` best. It may not fit.

    Alike PEs get even stages. Unequal ones start from stages in proportion to their speed or their
    memory, and then pass blocks between them for as long as that gains.
    """

    @cache
    def kind_with(lengths: _Lengths) -> ReplicaKind:
        return ReplicaKind(pricer, options, tuple(map(PipelineStage, pipeline, lengths)), ep)

    count = len(pipeline)
    each, more = divmod(pricer.blocks, count)
    # The last stage has the head too, so the blocks that are over go to those before it.
    even = tuple(each + (count - 1 - more <= stage < count - 1) for stage in range(count))
    if len(machine.root.devices) == 1:
        return kind_with(even)
    types = [frozenset(machine.pes[pe] for pe in group) for group in pipeline]
    if len(set(types)) == 1:
        return kind_with(even)
    rooms = np.array([min(device.memory_bytes for device in own) for own in types])
    speeds = [1 / pricer.block_seconds(one, load_of(options, users or 1), ep) for one in pipeline]

    def badness(lengths: _Lengths) -> tuple[float, ...]:
        kind = kind_with(lengths)
        if kind.max_users:
            return 0, *kind.rank(users)
        return 1, *sorted(pricer.weight_bytes(kind.stages, ep) / rooms, reverse=True)

    starts = (apportioned(pricer.blocks - count, weights) for weights in (speeds, rooms))
    best = min([even, *(tuple(n + 1 for n in start) for start in starts)], key=badness)
    step = max(each // 4, 1)
    while step:
        moved = min([best, *_moves(best, types, step)], key=badness)
        if moved == best:
            step //= 2
        best = moved
    return kind_with(best)


def _moves(lengths: _Lengths, types: Sequence[Hashable], blocks: int) -> Iterator[_Lengths]:
    """Yields the lengths after the longest stage of one type gives to the shortest of another."""
    by_type: dict[Hashable, list[int]] = {own: [] for own in types}
    for stage in sorted(range(len(lengths)), key=lengths.__getitem__):
        by_type[types[stage]].append(stage)
    for (*_, giver), (taker, *_) in permutations(by_type.values(), 2):
        if lengths[giver] > blocks:
            change = {giver: -blocks, taker: blocks}
            yield tuple(length + change.get(stage, 0) for stage, length in enumerate(lengths))


def apportioned(total: int, weights: ArrayLike) -> list[int]:
    """Shares a whole number out in proportion to weights, by the largest remainders."""
    exact = total * np.asarray(weights) / np.sum(weights)
    found = np.floor(exact).astype(np.int64)
    found[np.argsort(found - exact, kind="stable")[: total - found.sum()]] += 1
    return [int(n) for n in found]
