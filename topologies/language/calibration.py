"""Applies a file's `calibration` section to its built tree.

Entries name links and PEs from outside. So they reach those that the catalog, a template or another
file defines, and leave the datasheet's figures where they are written.
"""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from itertools import count

from sonic.core.device import Device
from sonic.core.dtypes import DType, NarrowType, ValueType
from sonic.core.errors import SonicError, suggest
from sonic.topologies.language.cursor import Cursor
from sonic.topologies.language.units import Quantity
from sonic.topologies.pe_units import WiredDevice
from sonic.topologies.tree import (
    Link,
    LinkCalibration,
    Member,
    Module,
    NcclProtocol,
    NcclProtocols,
    Run,
)

_LINK_KEYS = (*NcclProtocols._fields, "in_switch_reduction", "local_copy_scale")
_PE_KEYS = ("compute_scale", "launch_scale")
_LEAST = 1e-9
_MOST = 1e9


def calibrated(
    root: Module, entries: Mapping[str, Cursor], own_names: Mapping[str, str]
) -> tuple[Module, list[tuple[Cursor, str]]]:
    """Returns the calibrated tree, and each entry that names nothing in it with a remedy.

    `own_names` gives what the file's members are called in the tree, where an outer file may have
    taken their names.
    """
    root = _with_distinct_names(root)
    if not entries:
        return root, []
    parts = [(device.name, "") for device in root.devices]
    parts += [(module.name, f".{link.path}") for module in root.modules for link in module.links]
    found: dict[str, Cursor] = {}
    unused = []
    for key, entry in entries.items():
        named = _named(key, parts, own_names)
        if not named:
            unused.append((entry, suggest(key, map("".join, parts))))
        found |= dict.fromkeys(named, entry)

    def change(member: Member) -> Member:
        if isinstance(member, Device):
            return _calibrated_pe(member, found[member.name]) if member.name in found else member
        places = ((link, found.get(f"{member.name}.{link.path}")) for link in member.links)
        return replace(
            member, links=tuple(_calibrated_link(link, at) if at else link for link, at in places)
        )

    return _rebuilt(root, change), unused


def entry_name(root: Module, name: str) -> str:
    """Returns what an entry should call a module or PE.

    Its arguments are left out where that is unambiguous, since `--set` may change them.
    """
    return _bare(name) if sum(_bare(m.name) == _bare(name) for m in root.parts) == 1 else name


def _named(key: str, parts: list[tuple[str, str]], own_names: Mapping[str, str]) -> list[str]:
    """Returns the PEs and links that an entry's key names.

    An exact name is tried first, then one without its arguments, and then one without its file as
    well.
    """
    wanted = [
        (own_names.get(key.removesuffix(path), key.removesuffix(path)), part, path)
        for part, path in parts
        if key.endswith(path)
    ]
    for shorten in (str, _bare, lambda part: _bare(part).rpartition("/")[2]):
        named = [part + path for name, part, path in wanted if shorten(part) == name]
        if named:
            return named
    return []


def _bare(name: str) -> str:
    """Returns a member's name without its arguments and its "#2"."""
    return re.sub(r"(\(.*\))?(#\d+)?$", "", name, count=1)


def _calibrated_link(link: Link, entry: Cursor) -> Link:
    """Returns a link with its entry applied."""
    _refuse_keys(entry, _PE_KEYS, "a PE, and this is a link")
    protocols = NcclProtocols(*(_protocol(entry[name]) for name in NcclProtocols._fields))
    sums = link.in_switch_reduction
    if sums is None and entry["in_switch_reduction"].given:
        sums = entry["in_switch_reduction"].flag()
    copy = entry["local_copy_scale"]
    copy_scale = _number(copy, least=0) if copy.given else 1.0
    return replace(
        link,
        bytes_per_s=link.bytes_per_s * _scale(entry["bandwidth_scale"]),
        in_switch_reduction=sums,
        calibration=LinkCalibration(protocols, _number(entry["error"], least=0), copy_scale),
    )


def _protocol(place: Cursor) -> NcclProtocol:
    gap = place["gap_latencies"]
    return NcclProtocol(
        start_s=place["start"].figure(Quantity.TIME),
        hop_latencies=_number(place["hop_latencies"], least=0),
        efficiency=_number(place["efficiency"], most=1),
        gap_latencies=_number(gap, least=0) if gap.given else 0.0,
    )


def _calibrated_pe(device: Device, entry: Cursor) -> Device:
    """Returns a PE with its entry applied."""
    _refuse_keys(entry, _LINK_KEYS, "a link, and this is a PE")
    if isinstance(device, WiredDevice):
        _refuse_keys(
            entry, ("bandwidth_scale", "compute_scale"), "a flat PE, and this one has units"
        )
    given = entry["compute_scale"]
    scales: dict[ValueType, float] = {dtype: _scale(given[dtype.value]) for dtype in DType}
    # Narrow types run on fp16's tensor cores, under the same limits of clock and power.
    scales |= {t: _scale(given[t.value], default=scales[DType.FP16]) for t in NarrowType}
    return replace(
        device,
        bytes_per_s=device.bytes_per_s * _scale(entry["bandwidth_scale"]),
        dense_flops={t: rate * scales[t] for t, rate in device.dense_flops.items()},
        two_four_flops={t: rate * scales[t] for t, rate in device.two_four_flops.items()},
        launch_s=device.launch_s * _scale(entry["launch_scale"]),
        calibration_error=_number(entry["error"], least=0),
    )


def _refuse_keys(entry: Cursor, keys: Iterable[str], owner: str) -> None:
    """Refuses any of these keys, which belong to another kind of entry."""
    for key in keys:
        if entry[key].given:
            raise entry[key].error(f"belongs to {owner}. Remove it.")


def _scale(place: Cursor, default: float = 1.0) -> float:
    return _number(place) if place.given else default


def _number(place: Cursor, least: float = _LEAST, most: float = _MOST) -> float:
    """Reads a plain number within a range."""
    with place.reading() as value:
        amount = place.amount(value)
        if amount.quantity or not least <= float(amount.value) <= most:
            raise SonicError(
                f'"{value}" is not a plain number from {least:g} to {most:g}. Give one.'
            )
        return float(amount.value)


def _with_distinct_names(root: Module) -> Module:
    """Renames members that share a name, as when two files calibrate one member differently."""
    taken = {part.name for part in root.parts}
    seen = set[str]()
    if len(taken) == len(root.parts):
        return root

    def rename(member: Member) -> Member:
        if member.name in seen:
            names = (f"{member.name}#{number}" for number in count(2))
            member = replace(member, name=next(name for name in names if name not in taken))
        seen.add(member.name)
        taken.add(member.name)
        return member

    return _rebuilt(root, rename)


def _rebuilt(root: Module, change: Callable[[Member], Member]) -> Module:
    """Returns the tree with `change` applied to each distinct member, the innermost first."""
    changed: dict[Member, Member] = {device: change(device) for device in root.devices}
    for module in root.modules:
        runs = tuple(Run(changed[member], copies) for member, copies in module.runs)
        changed[module] = change(replace(module, runs=runs))
    new_root = changed[root]
    assert isinstance(new_root, Module)
    return new_root
