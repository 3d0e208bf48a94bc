"""Chooses the fastest algorithm, protocol and links for a collective, as NCCL's tuner does.

Which options there are never depends on a rate or a latency, and each option's time rises with
size and latency and falls with rate. So the time of the chosen option does too.
"""

from collections.abc import Iterable, Iterator, Sequence
from itertools import islice, product
from operator import itemgetter
from typing import NamedTuple

from sonic.planner.cost.collectives.algorithms import (
    GLOO_SCHEDULERS,
    LL,
    SCHEDULERS,
    Algorithm,
    CollectiveSchedule,
)
from sonic.planner.cost.collectives.protocols import PROTOCOL_NAMES, fastest_protocol
from sonic.planner.cost.collectives.ring_window import ring_window
from sonic.planner.ir.steps import Op
from sonic.topologies.network.traffic import Crossing
from sonic.topologies.tree import Link, LinkKind

_MAX_LINK_CHOICES = 27
"""The most combinations of links that are tried: all three kinds, on three levels of a route."""
_MOST_OF_RISE = 0.9
"""Within the ring window, a time gets at most this share of the way to that at the window's end.

Measured times fall at that end. A search needs them to rise with the size.
"""


class Method(NamedTuple):
    """One way to run a collective, with its predicted time."""

    seconds: float
    algorithm: Algorithm
    protocol: str | None
    """One of `PROTOCOL_NAMES`, or None for a method that does not go through NCCL."""
    links: tuple[Link, ...]
    """The link that it uses on each level of the route."""


_TimedSchedule = tuple[float, int, CollectiveSchedule]
"""The seconds of a schedule under a protocol, that protocol, and the schedule."""


class _Candidates(NamedTuple):
    """The schedules that NCCL chooses among, and the sizes at which it takes a ring with LL."""

    schedules: list[CollectiveSchedule]
    window: tuple[float, float] | None

    @classmethod
    def of(cls, op: Op, members: int, route: Sequence[Crossing]) -> "_Candidates":
        is_tuned = op is Op.ALL_REDUCE and not route[-1].among_cpus
        window = ring_window(members, route) if is_tuned else None
        return cls(list(_schedules(op, members, route)), window)

    def chosen(self, nbytes: float) -> _TimedSchedule:
        """Returns NCCL's choice, with its time held under that of the next size past the window."""
        if not (self.window and self.window[0] <= nbytes < self.window[1]):
            return _fastest(self.schedules, nbytes)
        rings = [
            s._replace(protocols=(LL,)) for s in self.schedules if s.algorithm is Algorithm.RING
        ]
        seconds, protocol, ring = _fastest(rings, nbytes)
        fastest_s, end_s = (_fastest(self.schedules, n)[0] for n in (nbytes, self.window[1]))
        return min(seconds, fastest_s + _MOST_OF_RISE * (end_s - fastest_s)), protocol, ring


def collective_seconds(op: Op, nbytes: float, members: int, route: Sequence[Crossing]) -> float:
    """Predicts a collective's time. `nbytes` is the whole buffer, as nccl-tests counts it."""
    return _Candidates.of(op, members, route).chosen(nbytes)[0] if nbytes and route else 0.0


def sweep_seconds(
    op: Op, sizes: Sequence[float], members: int, route: Sequence[Crossing]
) -> list[float]:
    """Returns `collective_seconds` of each size, and lays out the algorithms only once."""
    if not route:
        return [0.0] * len(sizes)
    candidates = _Candidates.of(op, members, route)
    return [candidates.chosen(nbytes)[0] if nbytes else 0.0 for nbytes in sizes]


def fastest_method(op: Op, nbytes: float, members: int, route: Sequence[Crossing]) -> Method:
    """Returns the method whose time `collective_seconds` gives. The route must not be empty."""
    seconds, protocol, schedule = _Candidates.of(op, members, route).chosen(nbytes)
    links = tuple(leg.link for leg in schedule.legs)
    return Method(seconds, schedule.algorithm, PROTOCOL_NAMES[protocol], links)


def bus_factor(op: Op, members: int) -> float:
    """Returns the factor by which nccl-tests turns algorithm bandwidth into bus bandwidth."""
    if op in (Op.BROADCAST, Op.REDUCE, Op.SEND_RECV):
        return 1.0
    return (2 if op is Op.ALL_REDUCE else 1) * (members - 1) / members


def _fastest(schedules: Sequence[CollectiveSchedule], nbytes: float) -> _TimedSchedule:
    return min([(*fastest_protocol(one, nbytes), one) for one in schedules], key=itemgetter(0))


def _schedules(op: Op, members: int, route: Sequence[Crossing]) -> Iterator[CollectiveSchedule]:
    """Yields every algorithm that applies, on every choice of links."""
    choices: Iterable[Sequence[Crossing]] = (route,)
    if any([crossing.alternatives for crossing in route]):  # noqa: C419, as a list is quicker.
        choices = islice(product(*map(_usable_links, route)), _MAX_LINK_CHOICES)
    schedulers = GLOO_SCHEDULERS if route[-1].among_cpus else SCHEDULERS
    for choice in choices:
        for scheduler in schedulers[op]:
            schedule = scheduler(op, members, choice)
            if schedule is not None:
                yield schedule


def _usable_links(crossing: Crossing) -> Iterator[Crossing]:
    """Yields a level's links, one of each kind, up to the first that is calibrated.

    A measurement of NVLink already includes whatever NCCL gains from the PCIe beside it.
    """
    by_kind = {each.link.kind: each for each in (crossing, *crossing.alternatives)}
    for each in filter(None, map(by_kind.get, LinkKind)):
        yield each
        if each.link.calibration:
            return
