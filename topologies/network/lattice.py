"""Rings, meshes, tori and hypercubes, as lattices whose lines may be closed."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from sonic.core.census import Ints
from sonic.topologies.network.traffic import Traffic, multiplicity
from sonic.topologies.tree import Link, Module, Topology


class Embedding(NamedTuple):
    hops: Ints
    """Of a path through each team."""
    lanes: Ints
    """How many rings each team can run side by side."""
    load: int
    """The most rings on any wire in one direction."""
    span: int
    """The most hops between two members of a team."""
    pairs: float
    """The most pairs of a team's members whose data share a wire in an all-to-all."""


def axes(module: Module, link: Link) -> Iterator[tuple[int, int, bool]]:
    """The stride and length of each axis, fastest first, and whether a wire closes its lines."""
    shape = module.shape
    if link.topology is Topology.RING:
        shape = (module.count,)
    elif link.topology is Topology.HYPERCUBE:
        shape = (2,) * (module.count.bit_length() - 1)
    stride = 1
    for length in reversed(shape):
        if length > 1:
            yield stride, length, link.topology is not Topology.MESH and length > 2
        stride *= length


def neighbours(module: Module, link: Link) -> Iterator[tuple[int, int]]:
    for stride, length, closed in axes(module, link):
        for member in range(module.count):
            if member // stride % length < length - 1:
                yield member, member + stride
            elif closed:
                yield member - (length - 1) * stride, member


def embed(link: Link, traffic: Traffic) -> Embedding:
    """Lays a ring through each team, routed one axis after another."""
    teams, sizes = traffic.teams, traffic.team_sizes
    home = traffic.home[traffic.visits]
    here, goal = _ring_ends(traffic)
    team = np.repeat(np.arange(len(teams)), sizes)
    last = teams + sizes - 1

    distance, moving, load = np.zeros_like(here), here, 1
    lanes, product, box = np.zeros_like(sizes), np.ones_like(sizes), np.ones_like(sizes)
    span, pairs = np.zeros_like(sizes), 0.0
    for stride, length, closed in axes(traffic.module, link):
        start, stop = here // stride % length, goal // stride % length
        step = _shortest(stop - start, length, closed=closed)
        line = (home + moving - start * stride) * 4 * length + length
        for way in (step > 0, step < 0):
            low = (start + np.minimum(step, 0)) % length + line
            load = max(load, _most_overlapping(low[way], np.abs(step[way]), length))
        moving, distance = moving + (stop - start) * stride, distance + np.abs(step)

        places = np.bincount(team, 1 / multiplicity(team * length + start)).round().astype(np.int64)
        # A whole closed line is used in both directions. Part of one needs the second to return.
        ways = 1 + (closed & (places == length))
        lanes += (places > 1) * ways
        product *= places
        extent = np.maximum.reduceat(start, teams) - np.minimum.reduceat(start, teams)
        box *= extent + 1
        span += np.minimum(extent, length // 2) if closed else extent
        # The two halves of the team exchange over one wire of each line, or two if it is closed.
        pairs = max(pairs, float((sizes / places * (places**2 // 4) / ways).max()))
    distance[last] = 0
    hops = np.where(box == sizes, sizes - 1, np.add.reduceat(distance, teams))
    lanes = np.where(product == sizes, np.maximum(lanes, 1), 1)
    return Embedding(hops, lanes, load, int(np.minimum(span, hops).max()), pairs)


def passes(link: Link, traffic: Traffic, members: Sequence[int]) -> bool:
    """Tells whether some team's ring uses a wire that has all these members at its ends."""
    moving, goal = _ring_ends(traffic)
    for stride, length, closed in axes(traffic.module, link):
        start, stop = moving // stride % length, goal // stride % length
        step = _shortest(stop - start, length, closed=closed)
        low, line = start + np.minimum(step, 0), moving - start * stride
        is_used, offsets = step != 0, []
        for member in members:
            place = member // stride % length
            offsets.append((place - low) % length)
            is_used &= (line == member - place * stride) & (offsets[-1] <= np.abs(step))
        if (is_used & (np.ptp(offsets, axis=0) <= 1)).any():
            return True
        moving = line + stop * stride
    return False


def _ring_ends(traffic: Traffic) -> tuple[Ints, Ints]:
    """Gives the member of each visit, and the next one in its team's ring."""
    teams, here = traffic.teams, traffic.member[traffic.visits]
    goal = np.roll(here, -1)
    goal[teams + traffic.team_sizes - 1] = here[teams]
    return here, goal


def _shortest(step: Ints, length: int, *, closed: bool) -> Ints:
    """On a closed line, data goes the shorter way round."""
    return (step + (length - 1) // 2) % length - (length - 1) // 2 if closed else step


def _most_overlapping(starts: Ints, lengths: Ints, period: int) -> int:
    """The most arcs over any wire. Each is laid twice, a turn apart, as it may pass the end."""
    starts = np.concatenate([starts, starts + period])
    ends = np.sort(starts + np.tile(lengths, 2))
    open_arcs = np.arange(1, len(starts) + 1) - np.searchsorted(ends, np.sort(starts), "right")
    return int(open_arcs.max(initial=0))
