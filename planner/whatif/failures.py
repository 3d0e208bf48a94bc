"""Failure analysis: what a fault does to a plan made without it, and what replanning recovers."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from sonic.core.errors import SonicError
from sonic.core.scalars import as_python, as_real
from sonic.planner.whatif.points import Point
from sonic.planner.whatif.spec import SweepSpec
from sonic.topologies import fault_injection
from sonic.topologies.machine import Machine

_MAX_SLOWDOWN = 1e6
"""The largest factor by which a PE or a link may be slowed."""


@dataclass(frozen=True)
class HardwareFault:
    """A PE that is removed or slowed, or a link that is slowed."""

    name: str
    machine: Machine
    """The machine with the fault in it."""
    removed: int | None = None
    """The number of the PE that is removed, if any."""
    slowed: int | None = None
    """The number of the PE that is slowed, if any."""


@dataclass(frozen=True)
class Failure:
    """The times before a fault, after it, and after replanning."""

    fault: str
    healthy: Point
    old_seconds: float | None
    """The time of the healthy machine's plan on the damaged one. None if it cannot run there.

    In serving, the plan keeps its degrees and its users, and must still meet the limits.
    """
    replanned: Point
    without_seconds: float | None = None
    """The time of a new plan that does without the slow PE, if there is one and it fits."""

    def title(self, noun: str) -> str:
        """Names the fault for a reader, with `noun` in place of "PE"."""
        return self.fault.replace("PE", noun)

    @property
    def new_seconds(self) -> float | None:
        return self.replanned.seconds

    def to_dict(self) -> dict[str, Any]:
        plan = self.replanned.plan
        return {
            "machine": self.healthy.machine,
            "fault": self.fault,
            "healthy_seconds": self.healthy.seconds,
            "old_seconds": self.old_seconds,
            "new_seconds": self.new_seconds,
            "without_seconds": self.without_seconds,
            "meets_deadline": self.replanned.meets_deadline,
            "reason": self.replanned.reason,
            "plan": plan and plan.to_dict(),
        }


def as_pe_list(given: Any) -> list[Any]:
    """Turns None, a number, an array or any iterable into a list. An iterator is read once."""
    given = as_python(given)
    if given is None:
        return []
    return list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]


def parse_faults(
    machine: Machine, remove_pe: Any, slow_pe: Any, slow_link: Any
) -> list[HardwareFault]:
    """Applies each of the faults that `sonic.whatif` was given to the machine, one at a time."""
    found = [
        HardwareFault(f"PE {pe} removed", fault_injection.without_pe(machine, pe), int(pe))
        for pe in as_pe_list(remove_pe)
    ]
    for pe, factor in _slowdowns(slow_pe, "slow_pe", "{3: 2}"):
        slowed = fault_injection.with_slow_pe(machine, pe, factor)
        found.append(HardwareFault(f"PE {pe} slowed {factor:g}×", slowed, slowed=int(pe)))
    for ends, factor in _slowdowns(slow_link, "slow_link", "{(0, 1): 4}"):
        if not isinstance(ends, tuple) or len(ends) != 2:
            raise SonicError(f"link {ends!r} is not a pair of PEs. Write it as in {{(0, 1): 4}}.")
        slowed = fault_injection.with_slow_link(machine, ends[0], ends[1], factor)
        found.append(HardwareFault(f"link {ends[0]}-{ends[1]} slowed {factor:g}×", slowed))
    return found


def assess_fault(spec: SweepSpec, healthy: Point, fault: HardwareFault) -> Failure:
    """Prices the healthy machine's plan on the damaged machine, and plans again for it."""
    old_s = None
    if healthy.serving:
        kept = {"users": healthy.serving.users, **healthy.serving.degrees._asdict()}
        same = replace(spec, options=spec.options.with_values(kept))
        old_s = same.point(healthy.machine, {}, fault.machine).seconds
    elif healthy.plan:
        old_s = healthy.plan.seconds_on(fault.machine, fault.removed)
    replanned = spec.point(healthy.machine, {}, fault.machine)
    machine = spec.machines[healthy.machine]
    without_s = None
    if fault.slowed is not None and len(machine.pes) > 1:
        # Where every rank must end with y, no plan escapes a slow PE while it stays a rank.
        rest = fault_injection.without_pe(machine, fault.slowed)
        without_s = spec.point(healthy.machine, {}, rest).seconds
    return Failure(fault.name, healthy, old_s, replanned, without_s)


def _slowdowns(given: Any, option: str, example: str) -> list[tuple[Any, float]]:
    """Checks a mapping from PEs or links to slowdown factors, and returns its items."""
    if given is None:
        return []
    if not isinstance(given, Mapping):
        raise SonicError(f"{option} {given!r} is not a mapping. Write it as in {example}.")
    for factor in given.values():
        if not 1 <= as_real(factor) <= _MAX_SLOWDOWN:
            raise SonicError(
                f"a slowdown of {factor!r} is not a factor from 1 to {_MAX_SLOWDOWN:,.0f}. "
                "Give 2 for half the speed."
            )
    return [(key, float(factor)) for key, factor in given.items()]
