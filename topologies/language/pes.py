"""Reads a PE type, which has either flat figures or storage, compute and move units."""

import re
from collections.abc import Collection
from dataclasses import replace
from enum import StrEnum

from sonic.core.device import Device
from sonic.core.dtypes import VALUE_TYPES, DType, ValueType
from sonic.core.errors import suggest
from sonic.topologies.language.cursor import Cursor
from sonic.topologies.language.units import Quantity
from sonic.topologies.pe_units import ComputeUnit, MoveUnit, PEUnits, StorageUnit, wired_device

_FLAT_KEYS = ("memory", "dense", "two_four", "sm_count")
_UNIT_KEYS = ("storage", "compute", "move")
_MOST_UNITS = 64
_GENERATIONS = {
    "volta": "sm_70",
    "turing": "sm_75",
    "ampere": "sm_80",
    "ada": "sm_89",
    "hopper": "sm_90",
    "blackwell": "sm_100",
}
"""An error suggests these architectures to a user who wrote the name of a generation."""


class _PEKind(StrEnum):
    GPU = "gpu"
    CPU = "cpu"


def read_pe(name: str, pe: Cursor) -> Device:
    """Builds the PE at the cursor `pe`."""
    on_cpu = pe["kind"].given and pe["kind"].choice(_PEKind) is _PEKind.CPU
    outline = Device(
        name=name,
        kind="cpu" if on_cpu else "gpu",
        architecture=_architecture(pe["architecture"]) if pe["architecture"].given else None,
        memory_bytes=0,
        bytes_per_s=0,
        dense_flops={},
        two_four_flops={},
        sm_count=0,
        launch_s=pe["launch_latency"].figure(Quantity.TIME),
        watts=pe["power"].figure(Quantity.POWER, default=0),
        price_per_s=pe["price"].figure(Quantity.PRICE, default=0),
    )
    if _is_wired(pe):
        units = _read_units(pe)
        _check_computes(pe["compute"], [t for unit in units.compute for t in unit.dense_flops])
        return wired_device(outline, units)
    dense, two_four = _read_rates(pe)
    _check_computes(pe["dense"], dense)
    return replace(
        outline,
        memory_bytes=round(pe["memory"]["capacity"].figure(Quantity.SIZE)),
        bytes_per_s=pe["memory"]["bandwidth"].figure(Quantity.RATE),
        dense_flops=dense,
        two_four_flops=two_four,
        sm_count=pe["sm_count"].whole(),
    )


def _architecture(place: Cursor) -> str:
    text = place.text().lower()
    if re.fullmatch(r"sm_\d{2,4}[af]?|gfx[0-9a-f]{3,5}", text):
        return text
    digits = re.fullmatch(r"(?:sm)?[ -]?(\d{1,2})\.?(\d)", text)
    meant = f"sm_{digits[1]}{digits[2]}" if digits else _GENERATIONS.get(text)
    remedy = 'Write it as in "sm_90" or "gfx942", or leave it out for a design of your own.'
    raise place.error(
        f'"{text}" is not an architecture. ' + (f'Did you mean "{meant}"?' if meant else remedy)
    )


def _is_wired(pe: Cursor) -> bool:
    """Tells whether a PE has units.

    They may replace the flat figures of a PE that it is `like`, but flat figures may not replace
    units.
    """
    for depth, overlay in enumerate(pe.overlays):
        if any(overlay.at(key).data for key in _UNIT_KEYS):
            for key in _FLAT_KEYS:
                if any(above.at(key).data for above in pe.overlays[: depth + 1]):
                    raise pe[key].error("follows from the PE's units. Remove it, or the units.")
            return True
    return False


def _read_rates(owner: Cursor) -> tuple[dict[ValueType, float], dict[ValueType, float]]:
    """Reads the dense and the 2:4 rates of a PE or of a compute unit."""
    dense, two_four = (
        {t: rates[t.value].figure(Quantity.FLOPS) for t in VALUE_TYPES if rates[t.value].given}
        for rates in (owner["dense"], _down_to_empty(owner["two_four"]))
    )
    if not dense:
        raise owner["dense"].error("needs a rate, as in dense: {fp16: 100 TFLOP/s}.")
    alone = next((dtype for dtype in two_four if dtype not in dense), None)
    if alone:
        raise owner["two_four"][alone.value].error(f"has no dense rate. Add {alone} under dense.")
    return dense, two_four


def _check_computes(place: Cursor, types: Collection[ValueType]) -> None:
    """Refuses a PE whose rates are all of narrow types, which `x` and `y` never have."""
    if not any(dtype in types for dtype in DType):
        raise place.error(
            f"has rates only for {', '.join(dict.fromkeys(types))}. "
            f"Add one for the type of x and y ({', '.join(DType)}), "
            "as in dense: {fp16: 100 TFLOP/s}."
        )


def _down_to_empty(rates: Cursor) -> Cursor:
    """Drops the overlays behind an empty mapping, which hides the rates that a PE inherits."""
    depth = next(
        (n for n, overlay in enumerate(rates.overlays) if overlay.data == {}), len(rates.overlays)
    )
    return replace(rates, overlays=rates.overlays[: depth + 1])


def _read_units(pe: Cursor) -> PEUnits:
    places: dict[str, Cursor] = {}
    for key in _UNIT_KEYS:
        if key != "move" and not pe[key].items():
            raise pe[key].error("is missing. A PE of units needs both storage and compute.")
        for name, unit in pe[key].items():
            if places.setdefault(name, unit) is not unit:
                raise unit.error("is also the name of another unit. Rename one of them.")
    if len(places) > _MOST_UNITS:
        raise pe.error(f"has over {_MOST_UNITS} units. Give alike ones a count.")
    carriers = [name for key in ("storage", "move") for name, _ in pe[key].items()]
    units = PEUnits(
        storage=tuple(
            StorageUnit(
                name,
                unit["count"].whole(default=1),
                round(unit["capacity"].figure(Quantity.SIZE)),
                unit["bandwidth"].figure(Quantity.RATE),
                unit["latency"].figure(Quantity.TIME, default=0),
            )
            for name, unit in pe["storage"].items()
        ),
        compute=tuple(
            ComputeUnit(
                name,
                unit["count"].whole(default=1),
                *_read_rates(unit),
                unit["latency"].figure(Quantity.TIME, default=0),
                _names(unit["reads"], carriers) if unit["reads"].given else (),
            )
            for name, unit in pe["compute"].items()
        ),
        moves=tuple(
            MoveUnit(
                name,
                unit["count"].whole(default=1),
                unit["bandwidth"].figure(Quantity.RATE),
                unit["latency"].figure(Quantity.TIME, default=0),
                _names(unit["from"], carriers),
                _names(unit["to"], list(places)),
            )
            for name, unit in pe["move"].items()
        ),
    )
    _check_connected(units, places)
    return units


def _names(cursor: Cursor, known: list[str]) -> tuple[str, ...]:
    """Reads one or several names of units, each of which must be `known`."""
    value = cursor.value()
    names = tuple(map(str, value if isinstance(value, tuple) else [value]))
    for name in names:
        if name not in known:
            raise cursor.error(f'"{name}" is not a unit that fits here. {suggest(name, known)}')
    return names


def _check_connected(units: PEUnits, places: dict[str, Cursor]) -> None:
    """Refuses a unit that is not on a path from a store to a compute unit."""
    readers = [unit.name for unit in units.compute]
    largest = units.pools[0]
    fed = {name for store in largest for name in units.feeds(store.name)}
    for name in readers:
        if name not in fed:
            raise places[name].error(
                f'cannot be reached from "{largest[0].name}", the largest store. '
                f'Add "reads: {largest[0].name}", or a move unit that leads here.'
            )
    for name in places:
        if name not in readers and units.feeds(name).isdisjoint(readers):
            raise places[name].error("leads to no compute unit. Wire it to one, or remove it.")
    filled = {name for store in units.storage for name in units.feeds(store.name)}
    for move in units.moves:
        if move.name not in filled:
            raise places[move.name].error("is fed by no store. Wire one to it, or remove it.")
