"""Where a mesh lies on a machine: the PEs that run each shard, and the links between them."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache

import numpy as np
from numpy.typing import ArrayLike

from sonic.core.census import Flags, Floats, Ints
from sonic.core.device import Device
from sonic.planner.ir.mesh import copy_offsets
from sonic.topologies.machine import Machine
from sonic.topologies.network.messages import Messages
from sonic.topologies.network.routes import Route, routes
from sonic.topologies.tree import Member, Module, Topology, size_of

MOST_TAKING_PART = 1 << 17
"""The most PEs that may have a shard, or be sent `y` or the weight. Each costs time to plan."""

_SAMPLED_PES = 512
"""Copies of a mesh along a run of alike members are taken to fare like those on so many PEs."""
_MOST_COMPARED = 8
"""A placement with more distinct copies than this is taken not to be uniform."""
_LARGEST_CACHED = 16
"""The most PEs of a placement that is cached between plans."""


@dataclass(frozen=True, eq=False)
class Placement:
    """Shard i runs on `pes[i]`, ascending. If it `repeats`, so do copies on the other PEs.

    A call ends when its slowest copy does, and copies contend for links.
    """

    machine: Machine
    pes: Ints
    repeats: bool = False
    working_set_bytes: float = 0
    """What each PE reads between two calls. A near store that is smaller keeps nothing."""

    @classmethod
    def of(cls, machine: Machine, pes: ArrayLike, *, repeats: bool) -> "Placement":
        listed = np.arange(pes.start, pes.stop, pes.step) if isinstance(pes, range) else pes
        numbers = np.asarray(listed, dtype=np.int64)
        if len(numbers) > _LARGEST_CACHED:
            return cls(machine, numbers, repeats)
        key = _Key(machine, machine.root, machine.selection, tuple(numbers.tolist()), repeats)
        return _cached_placement(key)

    def holding(self, nbytes: float) -> "Placement":
        """Returns the same PEs, each with a working set of `nbytes`."""
        if not nbytes or all(pe.holding(nbytes) is pe for pe in self.machine.root.devices):
            return self
        return replace(self, working_set_bytes=nbytes)

    @property
    def size(self) -> int:
        return len(self.pes)

    @property
    def is_first(self) -> bool:
        """Tells whether its PEs are the first of the machine."""
        return int(self.pes[-1]) == self.size - 1

    @cached_property
    def is_uniform(self) -> bool:
        """Tells whether all its PEs, and all their pairs, are alike."""
        if len(self.devices) > 1:
            return False
        ends = self._ends
        return len(ends) <= _MOST_COMPARED and all(are_peers(self.machine.root, *e) for e in ends)

    @cached_property
    def devices(self) -> list[tuple[Device, Flags]]:
        """Gives each type of PE that is used, and the shards that it runs in some copy."""
        root = self.machine.root
        nbytes = self.working_set_bytes
        types = [device.holding(nbytes) if nbytes else device for device in root.devices]
        if len(types) == 1:
            return [(types[0], np.ones(self.size, dtype=np.bool_))]
        indices = root.device_indices(self._positions(self.pes[None], self._starts))
        runs = ((device, (indices == i).any(axis=0)) for i, device in enumerate(types))
        return [(device, shards) for device, shards in runs if shards.any()]

    @property
    def capacity_bytes(self) -> Floats:
        """Gives the memory for each shard, which is that of the smallest PE that runs it."""
        each = [np.where(shards, device.memory_bytes, np.inf) for device, shards in self.devices]
        least: Floats = np.min(each, axis=0)
        return least

    @cached_property
    def enclosure(self) -> Module:
        """Gives the smallest module that holds all its PEs."""
        return _enclosure(self.machine.root, *self._ends[0])

    @cached_property
    def members(self) -> Ints:
        """Gives the index of each of its PEs in the innermost module that holds that PE."""
        [positions] = self._positions(self.pes[None], self._starts[:1]).tolist()
        return np.array([_innermost_number(self.machine.root, pe) for pe in positions])

    @property
    def addresses(self) -> list[tuple[int, ...]]:
        """Gives for each of its PEs the member that holds it in each module, outermost first."""
        [positions] = self._positions(self.pes[None], self._starts[:1]).tolist()
        return [tuple(slot.number for slot in self.machine.root.path_to(pe)) for pe in positions]

    def routes(self, groups: ArrayLike) -> tuple[Route, ...]:
        """Returns the routes of groups, given as [group, PE], while every copy communicates.

        A group that reaches a PE outside the mesh exists only once.
        """
        pes = np.asarray(groups, dtype=np.int64)
        key = len(pes), pes.tobytes()
        if key not in self._routes:
            starts = self._starts if pes[0, -1] in self.pes else self._starts[:1]
            self._routes[key] = routes(self.machine.root, self._positions(pes, starts))
        return self._routes[key]

    def messages(self, sent: ArrayLike) -> Messages:
        """Returns what all copies send, given the source, target and bytes of those of one."""
        table = np.array(sent, dtype=np.float64).reshape(-1, 3)
        sources, targets = self._positions(table[:, :2].astype(np.int64), self._starts).T
        return Messages.of(sources, targets, np.tile(table[:, 2], len(self._starts)))

    @cached_property
    def _routes(self) -> dict[tuple[int, bytes], tuple[Route, ...]]:
        """Caches routes, since each size of chunk asks about the same groups."""
        return {}

    @cached_property
    def _ends(self) -> list[tuple[int, int]]:
        """Gives the lowest and the highest position of each copy."""
        if self.machine.selection is None:
            first, last = self.pes.item(0), self.pes.item(-1)
            return [(start + first, start + last) for start in self._starts.tolist()]
        copies = self._positions(self.pes[None], self._starts)
        return list(zip(copies.min(axis=1).tolist(), copies.max(axis=1).tolist(), strict=True))

    def _positions(self, groups: Ints, starts: Ints) -> Ints:
        pes = (starts[:, None, None] + groups).reshape(-1, groups.shape[1])
        selection = self.machine.selection
        return pes if selection is None else np.take(selection, pes)

    @cached_property
    def _starts(self) -> Ints:
        """Gives the first PE of each copy, less copies that can only fare like another."""
        last = len(self.machine.pes) - self.size
        if not self.repeats:
            return np.zeros(1, dtype=np.int64)
        root = self.machine.root
        if self.machine.selection is not None or not self.is_first:
            every = copy_offsets(self.pes, len(self.machine.pes))
            if self.machine.selection is None and all(len(m.runs) == 1 for m in root.modules):
                return every[every < max(_SAMPLED_PES, 2 * self.pes[-1])]
            return every
        starts = set(_distinct_starts(root, 0, self.size, set()))
        return np.array(sorted(start for start in starts if start <= last))


@dataclass(frozen=True)
class _Key:
    """Identifies a placement by its machine's tree, since whole machines are slow to compare."""

    machine: Machine = field(compare=False)
    root: Module
    selection: tuple[int, ...] | None
    pes: tuple[int, ...]
    repeats: bool


@lru_cache(maxsize=256)
def _cached_placement(key: _Key) -> Placement:
    """Lets plans for one machine share the routes that their placements have found."""
    return Placement(key.machine, np.array(key.pes, dtype=np.int64), key.repeats)


def are_peers(root: Module, first: int, second: int) -> bool:
    """Tells whether two positions are members of one module whose links favour no pair."""
    module = _enclosure(root, first, second)
    symmetric = Topology.SWITCH, Topology.FULL, Topology.BUS
    is_even = all(link.topology in symmetric and not link.slow for link in module.links)
    return is_even and not module.inner


@lru_cache(maxsize=256)
def _enclosure(root: Module, first: int, second: int) -> Module:
    found = root
    for _, start, member in root.path_to(first):
        if isinstance(member, Module) and start <= second < start + member.size:
            found = member
    return found


@lru_cache(maxsize=256)
def _innermost_number(root: Module, position: int) -> int:
    *_, slot = root.path_to(position)
    return slot.number


def _edges(member: Member) -> set[int]:
    """Returns the positions at which a member changes, if it is too large to sample whole."""
    if not isinstance(member, Module) or member.size <= _SAMPLED_PES:
        return {0}
    runs = zip(member.runs, member.run_starts, strict=False)
    return {start + edge for run, start in runs for edge in _edges(run.member)} | {member.size - 1}


def _distinct_starts(module: Module, start: int, size: int, seen: set[Module]) -> Iterator[int]:
    """Yields the starts of copies that may fare differently, in a module that begins with one."""
    contained = all(size_of(member) % size == 0 for member, _ in module.runs)
    is_plain = module.is_nonblocking and len(module.runs) == 1
    if is_plain and size % size_of(module.runs[0].member) == 0:
        yield start  # Copies of whole members, which share no wire.
        return
    for (member, copies), inside in zip(module.runs, module.run_starts, strict=False):
        first = start + inside
        if not contained:
            for edge in (first + inner for inner in _edges(member)):
                stop = min(edge + _SAMPLED_PES, first + copies * size_of(member))
                yield from range(edge - edge % size, stop, size)
        elif not isinstance(member, Module):
            yield first
        elif member not in seen:
            seen.add(member)
            yield from _distinct_starts(member, first, size, seen)
