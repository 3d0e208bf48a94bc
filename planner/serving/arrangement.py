"""Places the axes on a machine's hierarchy: TP on the fastest links, then PP, and DP outermost."""

from collections.abc import Hashable, Sequence
from itertools import pairwise
from typing import NamedTuple

from sonic.topologies.machine import Machine, positions_of
from sonic.topologies.network.routes import pair_route

Group = tuple[int, ...]
"""The PEs of one tensor-parallel group."""
Pipeline = tuple[Group, ...]
"""The groups of one replica, by stage."""

_MOST_WEIGHED = 16
"""Among at most so many PEs, explicit wires decide which form a group. Otherwise order does."""


class _Unit(NamedTuple):
    """Holds a PE, or a group, that is to be joined with others."""

    pes: Group
    path: tuple[int, ...]
    """The numbers of the modules that hold all of it, from the outermost."""
    types: tuple[int, ...]
    """The type of each PE, as an index into the machine's."""


class Arranger:
    """Forms groups and pipelines of PEs that are close together and, where it can, alike."""

    def __init__(self, machine: Machine) -> None:
        root = machine.root
        self._machine = machine
        self._positions = positions_of(machine)
        self._is_wired = any(link.wires or link.slow for one in root.modules for link in one.links)
        numbers = {id(device): root.devices.index(device) for device in root.devices}
        self._pes: list[_Unit] = []
        for pe, position in enumerate(self._positions):
            *outer, own = root.path_to(position)
            if id(own.member) not in numbers:
                numbers[id(own.member)] = root.devices.index(own.member)
            path = tuple(slot.number for slot in outer)
            self._pes.append(_Unit((pe,), path, (numbers[id(own.member)],)))
        self._groups: dict[int, list[_Unit]] = {}
        self._group_kinds: dict[Group, int] = {}
        self._hops: dict[tuple[int, int], int] = {}
        self._numbers: dict[Hashable, int] = {}

    def arrangements(self, tp: int, pp: int) -> list[list[Pipeline]]:
        """Returns ways to fill the machine with pipelines of `pp` groups of `tp` PEs.

        The first keeps alike PEs together. If they differ, others deal them out to the
        pipelines, the fastest or the largest first, since small ones may hold no replica alone.
        """
        if tp not in self._groups:
            self._groups[tp] = [_joined(one) for one in self._packed(self._pes, tp)]
        groups = self._groups[tp]
        found = [self._packed(groups, pp)]
        count = len(groups) // pp
        if pp > 1 and count and len({group.types for group in groups}) > 1:
            for figure in ("bytes_per_s", "memory_bytes"):
                sizes = [getattr(device, figure) for device in self._machine.root.devices]
                by_type = sorted(groups, key=lambda group: -min(sizes[n] for n in group.types))
                found.append([by_type[first::count][:pp] for first in range(count)])
        listed = (tuple(tuple(sorted(g.pes for g in one)) for one in way) for way in found)
        return [list(way) for way in dict.fromkeys(listed) if way]

    def kind_of(self, pipeline: Pipeline) -> Hashable:
        """Returns a key that is equal for pipelines of alike PEs on alike links."""
        hops = (self._hop(before[0], after[0]) for before, after in pairwise(pipeline))
        return *map(self._group_kind, pipeline), *hops

    def _group_kind(self, group: Group) -> int:
        if group not in self._group_kinds:
            types = tuple(self._pes[pe].types for pe in group)
            hops = tuple(self._hop(*pair) for pair in pairwise(group))
            self._group_kinds[group] = self._number((types, hops))
        return self._group_kinds[group]

    def _hop(self, first: int, second: int) -> int:
        if (first, second) not in self._hops:
            route = pair_route(self._machine.root, self._positions[first], self._positions[second])
            figures = tuple((one.latency_s, one.pe_bytes_per_s) for one in route)
            self._hops[first, second] = self._number(figures)
        return self._hops[first, second]

    def _number(self, key: Hashable) -> int:
        return self._numbers.setdefault(key, len(self._numbers))

    def _packed(self, units: Sequence[_Unit], size: int) -> list[list[_Unit]]:
        """Joins units by `size`, in the innermost module that has enough alike ones left."""
        if size == 1:
            return [[unit] for unit in units]
        found: list[list[_Unit]] = []
        deepest = max((len(unit.path) for unit in units), default=0)
        for is_alike in (True, False):
            for depth in range(deepest, -1, -1):
                pools: dict[Hashable, list[_Unit]] = {}
                for unit in units:
                    pools.setdefault((unit.path[:depth], is_alike and unit.types), []).append(unit)
                for pool in pools.values():
                    found += self._take(pool, size)
                units = sorted(unit for pool in pools.values() for unit in pool)
        return found

    def _take(self, pool: list[_Unit], size: int) -> list[list[_Unit]]:
        """Removes as many sets of `size` from a pool as it has, and returns them."""
        end = len(pool) - len(pool) % size
        if self._is_wired and size < len(pool) <= _MOST_WEIGHED:
            for place in range(end):
                taken = [unit.pes[0] for unit in pool[place - place % size : place]]
                rates = [
                    sum(self._machine.bandwidth(pe, unit.pes[0]) for pe in taken)
                    for unit in pool[place:]
                ]
                pool.insert(place, pool.pop(place + rates.index(max(rates))))
        sets = [sorted(pool[start : start + size]) for start in range(0, end, size)]
        del pool[:end]
        return sets


def _joined(units: Sequence[_Unit]) -> _Unit:
    path = units[0].path
    while any(unit.path[: len(path)] != path for unit in units):
        path = path[:-1]
    pes = tuple(pe for unit in units for pe in unit.pes)
    return _Unit(pes, path, tuple(number for unit in units for number in unit.types))
