"""The symbolic tree of a machine: modules of members, joined by links.

A run of alike members is stored once, so nothing here grows with the number of PEs.
"""

from bisect import bisect_right
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from enum import StrEnum
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from sonic.core.census import Ints
from sonic.core.device import Device


class NcclProtocol(NamedTuple):
    """The cost of one of NCCL's protocols on a link, relative to the link's nominal figures."""

    start_s: float
    """The seconds that pass before any data moves."""
    hop_latencies: float
    """The time of one step, in multiples of the link's latency."""
    efficiency: float
    """The share of the nominal bandwidth that carries data."""
    gap_latencies: float = 0.0
    """The least time between two steps of a ring, in multiples of the link's latency.

    A host thread posts each step's message to the network, even if the step's data came by NVLink.
    """


class NcclProtocols(NamedTuple):
    """NCCL's LL, LL128 and Simple protocols, under the names that a machine file gives them.

    Each starts later than the one before, and reaches more bandwidth.
    """

    low_latency: NcclProtocol
    medium: NcclProtocol
    bulk: NcclProtocol


@dataclass(frozen=True)
class LinkCalibration:
    """What measurements say of a link, beyond its datasheet."""

    protocols: NcclProtocols
    error: float
    """The relative error that about four measurements in five stay within."""
    local_copy_scale: float = 1.0
    """The time that a PE takes to copy its own share in a collective, over the typical time."""


HOST_BYTES_PER_S = 63e9
"""Without peer-to-peer, a PE's data goes to the host and back over PCIe 5.0 x16 at best."""

FAULTY = "faulty "
"""This prefix starts the name of a member that is a copy of another but for one fault."""


class Topology(StrEnum):
    """The pattern in which a link joins the members of a module."""

    SWITCH = "switch"
    """Each member's ports lead to a switch that never blocks."""
    FULL = "full"
    """Each member has ports to every other member."""
    RING = "ring"
    """Each member has ports to the next member, and as many to the one before."""
    MESH = "mesh"
    """Each member has ports to its neighbours along every axis of the module's shape."""
    TORUS = "torus"
    """A mesh whose lines are closed into rings."""
    HYPERCUBE = "hypercube"
    """Each member has ports to those whose index differs from its own in one bit."""
    BUS = "bus"
    """All members share one medium."""

    @property
    def is_lattice(self) -> bool:
        return self not in (Topology.SWITCH, Topology.FULL, Topology.BUS)

    @property
    def folds_count(self) -> bool:
        """Whether a plain count of members is laid out on two axes, as squarely as it can be."""
        return self in (Topology.MESH, Topology.TORUS)


class LinkKind(StrEnum):
    """A link's technology, which decides how much of its nominal rate a collective gets."""

    NVLINK = "nvlink"
    PCIE = "pcie"
    NETWORK = "network"


End = int | str
"""An end of a wire is the index of a member, or the name of one of the module's switches."""


class Wire(NamedTuple):
    """An explicit connection between two ends. Its `ports` multiply those of its link."""

    first: End
    second: End
    ports: int


class Slowdown(NamedTuple):
    """A part of a link that is `factor` times slower: one member's ports, or the wire of two."""

    members: tuple[int, ...]
    factor: float


@dataclass(frozen=True)
class Link:
    """What joins the members of a module, by a regular topology or by explicit wires."""

    name: str
    """The link's key under `links`, or "link" for the module's main one."""
    tier: str | None
    topology: Topology | None
    """The link's pattern, or None where `wires` say what it joins."""
    kind: LinkKind
    bytes_per_s: float
    """The bandwidth of one port in one direction."""
    latency_s: float
    ports: int = 1
    oversubscription: float = 1.0
    rails: bool = False
    """Whether each port serves only its own share of a member's PEs."""
    wires: tuple[Wire, ...] = ()
    in_switch_reduction: bool | None = None
    """Whether the switch can sum, as NVLS does. None leaves that to the link's kind and PEs."""
    peer_to_peer: bool = True
    """Whether data goes straight from one PE's memory to another's, and not through the host's."""
    calibration: LinkCalibration | None = None
    slow: Slowdown | None = None
    has_default_kind: bool = field(default=False, compare=False)
    """Whether neither its keys nor its name say which kind it is."""

    @property
    def path(self) -> str:
        """The link's place in its module, as `--set` names it."""
        return self.name if self.name == "link" else f"links.{self.name}"

    @property
    def uplink_bytes_per_s(self) -> float:
        """The bandwidth of all the ports of one member, to the switch or to one neighbour."""
        return self.bytes_per_s * self.ports / self.oversubscription

    def wire_latency_s(self, wire: Wire) -> float:
        """Returns a wire's latency.

        Two members are one latency apart, whether they are wired directly or through a switch.
        """
        direct = isinstance(wire.first, int) and isinstance(wire.second, int)
        return self.latency_s if direct else self.latency_s / 2


class Run(NamedTuple):
    """A number of identical members that lie side by side in a module."""

    member: "Member"
    copies: int


class MemberSlot(NamedTuple):
    """One member of a module, with its position there."""

    number: int
    """The member's index in the module."""
    start: int
    """The index of the member's first PE among the module's."""
    member: "Member"


class MemberSlots(NamedTuple):
    """The slots of many PEs at once, with the size and the run of each one's member."""

    number: Ints
    start: Ints
    size: Ints
    run: Ints


@dataclass(frozen=True, eq=False, repr=False)
class Module:
    """A group of PEs or of smaller modules, with the links that join them.

    Modules are compared by identity, since they are shared and a walk over all their uses may be
    long.
    """

    name: str
    runs: tuple[Run, ...]
    shape: tuple[int, ...]
    """The shape of the lattice that the members form. The last axis varies fastest."""
    links: tuple[Link, ...]
    watts: float = 0.0
    """The power that the module draws beyond its members."""
    price_per_s: float = 0.0
    """The module's price beyond its members, in USD a second."""

    def __repr__(self) -> str:
        return f"Module({self.name!r}, {self.size} PEs)"

    @cached_property
    def run_numbers(self) -> tuple[int, ...]:
        """The index of the first member of each run, followed by the number of members."""
        return (0, *accumulate(run.copies for run in self.runs))

    @cached_property
    def run_starts(self) -> tuple[int, ...]:
        """The index of the first PE of each run, followed by the number of PEs."""
        return (0, *accumulate(run.copies * size_of(run.member) for run in self.runs))

    @property
    def count(self) -> int:
        """The number of members."""
        return self.run_numbers[-1]

    @property
    def size(self) -> int:
        """The number of PEs."""
        return self.run_starts[-1]

    @cached_property
    def inner(self) -> "tuple[Module, ...]":
        """The distinct modules among the members."""
        return tuple(dict.fromkeys(m for m, _ in self.runs if isinstance(m, Module)))

    @cached_property
    def modules(self) -> "tuple[Module, ...]":
        """This module and all those inside it, each listed once and after its own members."""
        return (*dict.fromkeys(m for inner in self.inner for m in inner.modules), self)

    @cached_property
    def depth(self) -> int:
        """The number of levels of modules, this one included."""
        return 1 + max((inner.depth for inner in self.inner), default=0)

    @cached_property
    def devices(self) -> tuple[Device, ...]:
        """The distinct PEs, in the order in which they first appear."""
        found = (m.devices if isinstance(m, Module) else (m,) for m, _ in self.runs)
        return tuple(dict.fromkeys(device for devices in found for device in devices))

    @property
    def parts(self) -> "tuple[Member, ...]":
        """The distinct PEs, followed by the distinct modules."""
        return (*self.devices, *self.modules)

    @cached_property
    def is_nonblocking(self) -> bool:
        """Whether its members share no wire, and its links favour no pair of them."""
        private = Topology.SWITCH, Topology.FULL
        return all(link.topology in private and not link.slow for link in self.links)

    @cached_property
    def exits(self) -> tuple[str, ...]:
        """The switches that are wired to just one other end, and so lead out of the module."""
        neighbours = wired_neighbours(self.links)
        return tuple(e for e, near in neighbours.items() if isinstance(e, str) and len(near) == 1)

    @cached_property
    def run_kinds(self) -> Ints:
        """The index in `inner` of each run's member, or -1 for a PE."""
        places: dict[Member, int] = {module: n for n, module in enumerate(self.inner)}
        return np.array([places.get(member, -1) for member, _ in self.runs])

    @cached_property
    def faulty_pairs(self) -> list[tuple[int, int]]:
        """The indices in `inner` of each module that has a faulty copy, and of that copy."""
        places = {(m.name, m.shape, m.size): n for n, m in enumerate(self.inner)}
        copies = (
            (n, places.get((FAULTY + m.name, m.shape, m.size))) for n, m in enumerate(self.inner)
        )
        return [(sound, faulty) for sound, faulty in copies if faulty is not None]

    @cached_property
    def _run_table(self) -> Ints:
        """Three rows with a column for each run: its first PE, first member and members' size."""
        sizes = [size_of(member) for member, _ in self.runs]
        return np.array([self.run_starts[:-1], self.run_numbers[:-1], sizes])

    def slot(self, number: int) -> MemberSlot:
        """Returns the slot of the member with this index."""
        run = bisect_right(self.run_numbers, number) - 1
        member = self.runs[run].member
        skipped = (number - self.run_numbers[run]) * size_of(member)
        return MemberSlot(number, self.run_starts[run] + skipped, member)

    def slot_of(self, pe: int) -> MemberSlot:
        """Returns the slot of the member that holds a PE."""
        run = bisect_right(self.run_starts, pe) - 1
        skipped = (pe - self.run_starts[run]) // size_of(self.runs[run].member)
        return self.slot(self.run_numbers[run] + skipped)

    def slots_of(self, pes: Ints) -> MemberSlots:
        """Returns the slots of the members that hold these PEs."""
        if len(self.runs) == 1:
            size = size_of(self.runs[0].member)
            number = pes // size
            run = np.zeros(pes.shape, np.int64)
            return MemberSlots(number, number * size, run + size, run)
        starts, numbers, sizes = self._run_table
        run = starts.searchsorted(pes, side="right") - 1
        skipped, offset = np.divmod(pes - starts[run], sizes[run])
        return MemberSlots(numbers[run] + skipped, pes - offset, sizes[run], run)

    def path_to(self, pe: int) -> Iterator[MemberSlot]:
        """Yields the slots that hold a PE, from the outermost down to the PE's own.

        Each `start` counts from this module's first PE.
        """
        member: Member = self
        start = 0
        while isinstance(member, Module):
            number, inside, member = member.slot_of(pe - start)
            start += inside
            yield MemberSlot(number, start, member)

    def device_at(self, pe: int) -> Device:
        """Returns the PE at this index."""
        *_, slot = self.path_to(pe)
        assert isinstance(slot.member, Device)
        return slot.member

    def device_indices(self, pes: Ints) -> Ints:
        """Returns the index in `devices` of each of these PEs."""
        found = np.zeros_like(pes)
        if len(self.devices) == 1:
            return found
        slots = self.slots_of(pes)
        for run in np.flatnonzero(np.bincount(slots.run.ravel())).tolist():
            member = self.runs[run].member
            here = slots.run == run
            if isinstance(member, Device):
                found[here] = self.devices.index(member)
            else:
                inside = member.device_indices((pes - slots.start)[here])
                found[here] = np.take([self.devices.index(d) for d in member.devices], inside)
        return found


Member = Module | Device


def wired_neighbours(links: Iterable[Link]) -> dict[End, set[End]]:
    """Returns the ends that each end is wired to, over all these links."""
    neighbours: dict[End, set[End]] = {}
    for first, second, _ in (wire for link in links for wire in link.wires):
        neighbours.setdefault(first, set()).add(second)
        neighbours.setdefault(second, set()).add(first)
    return neighbours


def size_of(member: Member) -> int:
    """Returns the number of PEs in a member."""
    return member.size if isinstance(member, Module) else 1
