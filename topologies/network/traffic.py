"""What groups of PEs ask of one module's links (`Traffic`), and what they get (`Crossing`)."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from sonic.core.census import Flags, Floats, Ints
from sonic.topologies.tree import Link, Module, Topology

_MOST_BINS_EACH = 16
"""Values that spread over more bins than this for each entry are ranked before they are counted."""


@dataclass(frozen=True)
class Crossing:
    """What one module's links give to the worst served of several groups of PEs."""

    module: str
    link: Link
    hops: int
    """The hops on a path through a whole group, summed over all copies of the module.

    It is 0 if the data only passes through on its way out.
    """
    latency_s: float
    """The latency of one hop."""
    bytes_per_s: float
    """The nominal rate at which a group can pass data from member to member."""
    pe_bytes_per_s: float
    """The nominal rate of data that all leaves one PE, or all reaches one."""
    pair_bytes_per_s: float
    """The nominal rate while each PE sends only to the next, and so over one path."""
    exchange_bytes_per_s: float
    """The nominal rate of an all-to-all, counted in bytes of one PE's buffer."""
    width: int
    """The most members that a group has in one copy of the module."""
    span: int
    """The hops between the farthest two of a group's members in one copy of the module."""
    fewest_pes: int
    """The fewest PEs that a group has in one of its members."""
    reduces: bool = False
    """Whether a switch can sum the members' data, as NVLS does."""
    direct: bool = False
    """Whether the link reaches the PEs without using the links inside their members."""
    over_pcie: bool = False
    """Whether data between the members goes over PCIe."""
    alternatives: tuple["Crossing", ...] = ()
    """The crossings of other kinds of link that could serve instead, at lower nominal rates."""
    among_cpus: bool = False
    """Whether every PE of the module is a CPU, so that gloo runs the collective and not NCCL."""
    level: int = 0
    """The number of modules around this one."""

    def continues_in(self, outer: "Crossing") -> bool:
        """Tells whether both links are switches of one kind, which together act as a single one."""
        are_switches = self.link.topology is outer.link.topology is Topology.SWITCH
        return are_switches and self.link.kind is outer.link.kind


@dataclass(frozen=True, eq=False)
class Traffic:
    """The PEs that send over a module's links, in every copy of the module.

    Each array has an entry for each PE. A subgroup is the PEs of one group in one copy of the
    module, and a segment is the PEs of one subgroup in one member. The PEs are sorted by subgroup
    and then by position, so both are contiguous.
    """

    module: Module
    group_size: int
    group: Ints
    subgroup: Ints
    module_start: Ints
    """The position in the machine at which the PE's copy of the module starts."""
    member: Ints
    """The index in the module of the PE's member."""
    start: Ints
    """The position in the machine at which the PE's member starts."""
    offset: Ints
    """The index of the PE in its member."""
    member_size: Ints
    outbound: Flags
    """Whether the PE's data goes on beyond the module, through these links."""

    @cached_property
    def segments(self) -> Ints:
        """The index of the first PE of each segment."""
        return run_starts(self.subgroup, self.member)

    @cached_property
    def subgroups(self) -> Ints:
        """The index of the first segment of each subgroup."""
        return run_starts(self.subgroup[self.segments])

    @cached_property
    def subgroup_sizes(self) -> Ints:
        """The number of members in each subgroup. One of a single member only passes through."""
        return run_lengths(self.subgroups, len(self.segments))

    @cached_property
    def segment_sizes(self) -> Ints:
        """The number of PEs in each segment."""
        return run_lengths(self.segments, len(self.group))

    @cached_property
    def exchanged(self) -> Floats:
        """What each segment sends out of its member in an all-to-all, in buffers of one PE."""
        return self.segment_sizes * (1 - self.segment_sizes / self.group_size)

    def exchanged_by_pairs(self, pairs: float) -> float:
        """Returns the buffers that this many pairs of members pass one way in an all-to-all."""
        return pairs * int(self.segment_sizes.max()) ** 2 / self.group_size

    def longest_path(self, hops: Ints) -> int:
        """Returns the most hops that any group makes, given those of each subgroup."""
        return int(np.bincount(self.group[self.segments[self.subgroups]], hops).max())


def run_starts(first: Ints, *others: Ints) -> Ints:
    """Returns the indices at which any of the keys changes, starting with 0."""
    changes = np.empty(len(first), dtype=np.bool_)
    changes[:1] = True
    later = np.not_equal(first[1:], first[:-1], out=changes[1:])
    for key in others:
        later |= key[1:] != key[:-1]
    return changes.nonzero()[0]


def run_lengths(starts: Ints, total: int) -> Ints:
    """Returns the length of each run, given where they start and their total length."""
    lengths = -starts
    lengths[:-1] += starts[1:]
    lengths[-1] += total
    return lengths


def multiplicity(keys: Ints) -> Ints:
    """Returns how often each entry's value occurs among all the entries. None is negative."""
    if keys.max() > _MOST_BINS_EACH * len(keys):
        keys = np.sort(keys).searchsorted(keys)
    return np.bincount(keys)[keys]
