"""The values that a sweep tries: what each one sets, where it lies on an axis, and its name."""

import re
from dataclasses import dataclass
from enum import Enum, auto
from numbers import Integral, Real
from typing import NamedTuple

from sonic.core.errors import SonicError
from sonic.topologies.language.units import NUMBER, Quantity, plain, read_unit

_FIGURE = re.compile(rf"(\$?)({NUMBER})\s*([^\d\s*+]*)")
_SHARE = re.compile(rf"(\d+:\d+@)?({NUMBER})\s*%")
_UNITS = {
    Quantity.SIZE: ("B", "kB", "MB", "GB"),
    Quantity.RATE: ("B/s", "MB/s", "GB/s"),
    Quantity.TIME: ("ns", "us", "ms", "s"),
    Quantity.FLOPS: ("FLOP/s", "GFLOP/s", "TFLOP/s"),
    Quantity.POWER: ("W", "kW"),
    Quantity.PRICE: ("USD/h",),
}
_LARGEST = 1e30


class Kind(Enum):
    WHOLE = auto()
    REAL = auto()
    SHARE = auto()


@dataclass(frozen=True)
class Value:
    setting: object
    """As the machine or the planner is given it."""
    data: object
    """For JSON: a figure is a number in its base unit."""
    label: str
    number: float | None = None
    """In the unit of its scale."""


@dataclass(frozen=True)
class Scale:
    """An axis of numbers, which can make a value for any place on it."""

    kind: Kind
    unit: str = ""
    size: float = 1.0
    """Of the unit, in base units."""
    quantity: Quantity | None = None
    prefix: str = ""
    """Such as the "2:4@" of a share of tiles."""

    @classmethod
    def of(cls, quantity: Quantity | None, magnitude: float) -> "Scale":
        """With a unit that suits a figure of this size in base units."""
        if quantity is None:
            return cls(Kind.WHOLE if float(magnitude).is_integer() else Kind.REAL)
        scales = [cls._in(unit, quantity) for unit in _UNITS[quantity]]
        return next((scale for scale in scales[::-1] if scale.size <= magnitude), scales[0])

    @classmethod
    def _in(cls, unit: str, quantity: Quantity) -> "Scale":
        reading = read_unit(unit, "1", quantity)
        assert reading is not None
        return cls(Kind.REAL, unit, float(reading[1]), quantity)

    def at(self, number: float) -> Value:
        if self.kind is Kind.WHOLE:
            return Value(whole := round(number), whole, str(whole), whole)
        # Twelve digits drop the noise of converting between units.
        digits = f"{number:.12g}"
        if self.kind is Kind.SHARE:
            share = f"{number:.10f}".rstrip("0").rstrip(".")
            return Value(text := f"{self.prefix}{share}%", text, text, float(digits))
        if self.quantity is None:
            return Value(float(digits), float(digits), f"{number:.6g}", float(digits))
        base = float(f"{number * self.size:.12g}")
        shown = self if not number or 1e-3 <= number < 1e6 else Scale.of(self.quantity, base)
        label = f"{base / shown.size:.6g} {shown.unit}"
        return Value(f"{digits} {self.unit}", base, label, float(digits))

    def is_like(self, other: "Scale") -> bool:
        marks = ((s.quantity, s.prefix, s.kind is Kind.SHARE) for s in (self, other))
        return next(marks) == next(marks)


class Reading(NamedTuple):
    """A number, on the scale that it was written in."""

    number: float
    scale: Scale

    def on(self, scale: Scale) -> float:
        return self.number * self.scale.size / scale.size


def read(given: object, quantity: Quantity | None) -> Reading | None:
    """None for what is no plain figure, such as a name, a shape or an expression.

    A number in Python is in the base unit of `quantity`, and text must say its own unit.
    """
    if isinstance(given, Real) and not isinstance(given, bool):
        if not -_LARGEST < given < _LARGEST:  # type: ignore[operator]
            raise SonicError(f"{given!r} is out of range. Give a finite number.")
        number = int(given) if isinstance(given, Integral) else float(given)
        return Reading(number / (scale := Scale.of(quantity, number)).size, scale)
    if not isinstance(given, str):
        return None
    if share := _SHARE.fullmatch(text := plain(given)):
        return _finite(share[2], Scale(Kind.SHARE, "%", prefix=share[1] or ""))
    if not (match := _FIGURE.fullmatch(text)):
        return None
    digits, unit = match[2], ("USD" if match[1] else "") + match[3]
    if not unit:
        if quantity is None or float(digits) == 0:
            return _finite(digits, Scale.of(quantity, float(digits)))
        return None
    if not (found := read_unit(unit, digits, quantity)):
        return None
    return _finite(digits, Scale(Kind.REAL, unit, float(found[1]), found[0]))


def common_scale(readings: list[Reading | None]) -> Scale | None:
    """That of the first which is not zero, if all of them fit on it."""
    found = [reading for reading in readings if reading]
    if len(found) < len(readings):
        return None
    scale = next((reading for reading in found if reading.number), found[0]).scale
    if not all(scale.is_like(one.scale) for one in found if one.number or one.scale.unit):
        return None
    if scale.kind is Kind.WHOLE and any(one.scale.kind is Kind.REAL for one in found):
        return Scale(Kind.REAL)
    return scale


def rounded(number: float, digits: int = 3) -> float:
    return float(f"{number:.{digits}g}")


def _finite(digits: str, scale: Scale) -> Reading | None:
    return Reading(float(digits), scale) if float(digits) < _LARGEST else None
