"""Says how far a predicted time can be trusted, from the devices and links that it rests on."""

import math
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from sonic.core.device import Device
from sonic.planner.ir.placement import Placement
from sonic.planner.ir.steps import Exchange, Move
from sonic.topologies.network.messages import LinkLoad, loads
from sonic.topologies.network.traffic import Crossing
from sonic.topologies.tree import Link, LinkKind

_LINK_ERRORS = {LinkKind.NVLINK: 0.25, LinkKind.PCIE: 0.75, LinkKind.NETWORK: 0.45}
"""The relative error of a collective's predicted time on an uncalibrated link of each kind.

Each is the rounded 80th percentile on public sweeps that start at a few bytes and leave the choice
of algorithm to NCCL.
"""
_DEVICE_ERRORS = {"gpu": 0.15, "cpu": 0.5}
"""The relative error that is assumed of a product's predicted time on an uncalibrated device."""


class TimePart(NamedTuple):
    """A part of a predicted time, with the range in which a measurement would probably fall."""

    source: Hashable
    """What its error comes from, such as a kernel on an architecture or a kind of link."""
    seconds: float
    low_seconds: float
    high_seconds: float

    @property
    def middle_seconds(self) -> float:
        return math.sqrt(self.low_seconds * self.high_seconds)


@dataclass(frozen=True)
class Accuracy:
    """How well the times of one device or link are known."""

    calibrated: bool
    error: float
    """A bound on |predicted / measured - 1| that about four measurements in five stay within."""

    def part(self, source: Hashable, seconds: float) -> TimePart:
        """Gives a time its range.

        Hardware falls short of its datasheet far more often than it beats it, so until it is
        calibrated, the error counts twice on the slow side.
        """
        factor = 1 + self.error
        slowest = factor if self.calibrated else factor**2
        return TimePart(source, seconds, seconds / factor, seconds * slowest)


def typical_error(link: Link) -> float:
    """Returns the relative error of predictions on a link of this kind that is not calibrated."""
    return _LINK_ERRORS[link.kind]


def link_accuracy(link: Link) -> Accuracy:
    if link.calibration is None:
        return Accuracy(calibrated=False, error=typical_error(link))
    return Accuracy(calibrated=True, error=link.calibration.error)


def device_accuracy(device: Device) -> Accuracy:
    if device.calibration_error is None:
        return Accuracy(calibrated=False, error=_DEVICE_ERRORS[device.kind])
    return Accuracy(calibrated=True, error=device.calibration_error)


@dataclass(frozen=True)
class Confidence:
    """The accuracy of a plan's least known PE, and of its least known link if it crosses any."""

    devices: Accuracy
    links: Accuracy | None
    device_sources: frozenset[Hashable]
    """The architectures of its PEs, with their calibrations. Errors follow these, not figures."""
    link_sources: frozenset[Hashable]
    """The kinds of its links, with their calibrations."""

    @classmethod
    def of(cls, work: Iterable[tuple[Iterable[Move], Placement]]) -> "Confidence":
        """Returns the confidence in some operators, given the moves and the placement of each."""
        links = []
        devices = []
        for moves, placement in work:
            links += [one.link for move in moves for one in crossed_by(move, placement)]
            devices += [device for device, _ in placement.devices]
        return cls.on(devices, links)

    @classmethod
    def on(cls, devices: Sequence[Device], links: Sequence[Link]) -> "Confidence":
        """Returns the confidence in work that uses these PEs and links."""
        return cls(
            _least_known(list(map(device_accuracy, devices))),
            _least_known(list(map(link_accuracy, links))) if links else None,
            frozenset((one.architecture or one.name, one.calibration_error) for one in devices),
            frozenset((link.kind, link.calibration) for link in links),
        )

    @property
    def calibrated(self) -> bool:
        return self.devices.calibrated and (self.links is None or self.links.calibrated)

    def parts(
        self, compute_s: float, communication_s: float, kernels: Hashable = None
    ) -> list[TimePart]:
        """Gives a call's two times their ranges, and leaves out one that is zero.

        `kernels` names those that compute, since other kernels have other errors.
        """
        links = self.links or Accuracy(calibrated=True, error=0.0)
        found = [
            self.devices.part(("compute", self.device_sources, kernels), compute_s),
            links.part(("links", self.device_sources, self.link_sources), communication_s),
        ]
        return [part for part in found if part.seconds]

    def seconds_range(self, compute_s: float, communication_s: float) -> tuple[float, float]:
        """Returns the least and the most time that a call with these predicted parts may take."""
        parts = self.parts(compute_s, communication_s)
        return sum(part.low_seconds for part in parts), sum(part.high_seconds for part in parts)


def crossed_by(move: Move, placement: Placement) -> Sequence[LinkLoad | Crossing]:
    """Returns the links that a step crosses, each with its module."""
    if isinstance(move, Exchange):
        return loads(placement.machine.root, placement.messages(move.table))
    return [crossing for route in placement.routes(move.members) for crossing in route]


def _least_known(found: list[Accuracy]) -> Accuracy:
    return Accuracy(
        calibrated=all(one.calibrated for one in found), error=max(one.error for one in found)
    )
