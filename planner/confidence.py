"""How far a prediction can be trusted: what it rests on, and the range it probably lies in."""

from collections.abc import Iterable
from dataclasses import dataclass

from sonic.planner.accuracy import Accuracy, device_accuracy, link_accuracy
from sonic.planner.placement import Placement
from sonic.planner.steps import Step, groups_of
from sonic.topologies.network.routes import Route


@dataclass(frozen=True)
class Confidence:
    """That of the least known PE, and of the least known link if any is crossed."""

    devices: Accuracy
    links: Accuracy | None

    @classmethod
    def of(cls, steps: tuple[Step, ...], placement: Placement) -> "Confidence":
        groups = filter(None, map(groups_of, steps))
        return cls.on((route for pes in groups for route in placement.routes(pes)), placement)

    @classmethod
    def on(cls, routes: Iterable[Route], placement: Placement) -> "Confidence":
        links = [link_accuracy(crossing.link) for route in routes for crossing in route]
        devices = [device_accuracy(device) for device, _ in placement.devices]
        return cls(_least(devices), _least(links) if links else None)

    @property
    def calibrated(self) -> bool:
        return self.devices.calibrated and (self.links is None or self.links.calibrated)

    def seconds_range(self, compute_s: float, communication_s: float) -> tuple[float, float]:
        parts = [
            (compute_s, 1 + self.devices.error),
            (communication_s, 1 + (self.links.error if self.links else 0)),
        ]
        return sum(s / factor for s, factor in parts), sum(s * factor for s, factor in parts)


def _least(found: list[Accuracy]) -> Accuracy:
    return Accuracy(
        calibrated=all(one.calibrated for one in found), error=max(one.error for one in found)
    )
