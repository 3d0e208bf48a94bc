"""Lists the sets of PEs that are worth trying, besides a machine's first."""

from collections.abc import Hashable, Iterator, Sequence
from itertools import chain, groupby, islice, pairwise, product

import numpy as np

from sonic.core.census import Ints
from sonic.core.device import Device
from sonic.planner.ir.mesh import spare_pes
from sonic.planner.ir.placement import Placement, are_peers
from sonic.planner.ir.usage import Data
from sonic.planner.search.problem import Problem
from sonic.topologies.machine import Machine, positions_of
from sonic.topologies.tree import Link, Member, Module, Topology, size_of

EVERY_SUBSET_OF = 8
"""Every subset of a machine's first so many PEs is tried."""
_LONGEST = 4096
"""The most PEs in an order."""
_MOST_KINDS = 8
"""The most kinds of node for which an order is made."""
_CLEAR_LEAD = 4
"""The factor in bandwidth beyond which a link is the faster one, whatever the kinds of the two."""


def other_placements(problem: Problem, shards: int | None, most: int) -> list[Placement]:
    """Returns every subset of the first PEs, and likely sets of up to `most`. No two are alike."""
    machine = problem.machine
    positions = positions_of(machine)
    few = min(len(machine.pes), EVERY_SUBSET_OF)
    subsets = [pes for pes in _subsets(machine.root, positions[:few]) if shards in (None, len(pes))]
    for order in _orders(problem) if len(machine.pes) > few else ():
        longest = min(len(order), most)
        sizes = {*range(1, EVERY_SUBSET_OF), *(1 << n for n in range(longest.bit_length()))}
        for count in sorted({*sizes, longest}) if shards is None else [shards]:
            if count <= len(order):
                subsets += [tuple(range(count)), tuple(sorted(order[:count].tolist()))]
    if problem.io.repeats:
        distinct = [pes for pes in dict.fromkeys(subsets) if _tiles(pes, few)]
    else:
        by_signature: dict[Hashable, tuple[int, ...]] = {}
        for pes in sorted(set(subsets)):
            places = [positions[pe] for pe in pes]
            ranks = sorted(range(len(pes)), key=places.__getitem__)
            by_signature.setdefault((_signature(machine.root, sorted(places)), *ranks), pes)
        distinct = list(by_signature.values())
    return [problem.on(pes) for pes in distinct if pes[-1] >= len(pes)]


def _subsets(root: Module, positions: Sequence[int]) -> list[tuple[int, ...]]:
    """Returns subsets that take only the first of any neighbouring PEs that are alike."""
    stretches = [[0]]
    for pe, pair in enumerate(pairwise(positions), start=1):
        if are_peers(root, *pair) and len(set(map(root.device_at, pair))) == 1:
            stretches[-1].append(pe)
        else:
            stretches.append([pe])
    choices = ([stretch[:count] for count in range(len(stretch) + 1)] for stretch in stretches)
    return [tuple(chain(*chosen)) for chosen in product(*choices) if any(chosen)]


def _tiles(pes: Sequence[int], few: int) -> bool:
    """Tells whether copies of `pes` leave no gap. Sets that reach past `few` are strided."""
    if pes[0] or pes[-1] >= few:
        return not pes[0]
    return not (few % len(pes) or len(spare_pes(np.array(pes), few, repeats=True)))


def _signature(member: Member, pes: Sequence[int]) -> Hashable:
    """Returns a key that is equal for sets of positions that no link or kernel can tell apart."""
    if isinstance(member, Device):
        return member.name
    visits = [(slot, [pe - slot.start for pe in own]) for slot, own in groupby(pes, member.slot_of)]
    has_rails = len(visits) > 1 and any(link.rails for link in member.links)
    is_wired = any(link.topology is None or link.topology.is_lattice for link in member.links)
    slow = {number for link in member.links if link.slow for number in link.slow.members}
    # Order counts: it decides which shards are neighbours along an axis.
    return member.name, *(
        (
            _signature(slot.member, own),
            slot.number if is_wired or slot.number in slow else None,
            has_rails and tuple(own),
        )
        for slot, own in visits
    )


def _orders(problem: Problem) -> Iterator[Ints]:
    """Yields orders of a large machine's PEs whose beginnings may beat the machine's own."""
    machine = problem.machine
    if not problem.io.repeats:
        for order in (*_by_merit(problem), *_by_node(machine)):
            yield order
            if order[0] and problem.io.either_is(Data.ONE):
                yield np.insert(order[order > 0], 0, 0)
    if machine.selection is None:
        yield from _one_from_each(machine.root)


def _by_merit(problem: Problem) -> Iterator[Ints]:
    """Yields the PEs with the most bandwidth, compute or memory: alone, and before the rest."""
    root = problem.machine.root
    dtype = problem.workload.dtype
    if len(root.devices) == 1:
        return
    selection = problem.machine.selection
    kinds = root.device_indices(np.array(selection) if selection else np.arange(root.size))
    members = [np.flatnonzero(kinds == kind)[:_LONGEST] for kind in range(len(root.devices))]
    merits = [(d.bytes_per_s, d.dense_flops.get(dtype, 0), d.memory_bytes) for d in root.devices]
    for merit in np.array(merits, dtype=np.float64).T:
        ranked = [members[kind] for kind in np.argsort(-merit, kind="stable") if len(members[kind])]
        yield ranked[0]
        yield np.concatenate(ranked)[:_LONGEST]


def _by_node(machine: Machine) -> Iterator[Ints]:
    """Yields the fullest copy of each kind of innermost module: alone, and before the others."""
    nodes: dict[Module, list[Ints]] = {}
    if machine.selection is None:
        for module, start in islice(_innermost(machine.root, 0), _LONGEST):
            nodes.setdefault(module, []).append(start + np.arange(min(module.size, _LONGEST)))
    else:
        held: dict[tuple[Module, int], list[int]] = {}
        for pe, position in enumerate(machine.selection[:_LONGEST]):
            slots = [
                (m, at) for _, at, m in machine.root.path_to(position) if isinstance(m, Module)
            ]
            held.setdefault(slots[-1] if slots else (machine.root, 0), []).append(pe)
        for (module, _), pes in held.items():
            nodes.setdefault(module, []).append(np.array(pes))
    if len(nodes) > 1 or machine.selection is not None:
        for copies in islice(nodes.values(), _MOST_KINDS):
            copies.sort(key=len, reverse=True)
            yield copies[0]
            yield np.concatenate(copies)[:_LONGEST]


def _innermost(module: Module, start: int) -> Iterator[tuple[Module, int]]:
    """Yields each module that holds no other with its first PE, but only a few of a long run."""
    if not module.inner:
        yield module, start
    for (member, copies), inside in zip(module.runs, module.run_starts, strict=False):
        if isinstance(member, Module):
            for copy in range(min(copies, max(1, _LONGEST // _MOST_KINDS // member.size))):
                yield from _innermost(member, start + inside + copy * member.size)


def _one_from_each(root: Module) -> Iterator[Ints]:
    """Yields one PE from each member of a module, unless its members' own links are far better."""
    levels = [root, *(slot.member for slot in root.path_to(0))]
    modules = [level for level in levels if isinstance(level, Module) and level.count > 1]
    for depth, outer in enumerate(modules):
        inner = [link for module in modules[depth + 1 :] for link in module.links]
        if any(not _outruns(link, other) for link in inner for other in outer.links):
            stride = size_of(outer.runs[0].member)
            yield np.arange(min(outer.runs[0].copies, _LONGEST)) * stride


def _outruns(inner: Link, outer: Link) -> bool:
    """Tells whether nothing can be gained by leaving a member through `outer`."""
    return (
        inner.topology in (Topology.SWITCH, Topology.FULL)
        and inner.uplink_bytes_per_s >= _CLEAR_LEAD * outer.bytes_per_s
        and inner.latency_s <= outer.latency_s
    )
