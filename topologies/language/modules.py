"""Reads a module: its members, their shape and their links."""

import math
import re
from collections.abc import Callable, Mapping
from itertools import groupby

from sonic.core.errors import SonicError
from sonic.topologies.language.cursor import Cursor
from sonic.topologies.language.links import read_links
from sonic.topologies.language.units import Quantity
from sonic.topologies.tree import LinkKind, Member, Module, Run

DEEPEST = 64
_MOST_PES = 1 << 24
_MOST_AXES = 24

_FindMember = Callable[[Cursor, Cursor], Member]
"""From an `of` and its `with`."""


def read_module(name: str, place: Cursor, find: _FindMember, tiers: Mapping[str, Cursor]) -> Module:
    if place["members"].entries():
        runs, shape = _listed_runs(place, find)
    else:
        member, shape = find(place["of"], place["with"]), _shape(place["count"])
        runs = (Run(member, math.prod(shape)),)
    bare = Module(name, runs, shape, ())
    if bare.size > _MOST_PES:
        raise (place["count"] if place["count"].given else place).error(
            f"makes {bare.size:,} PEs, and the limit is {_MOST_PES:,}. Lower it."
        )
    if bare.depth > DEEPEST:
        raise place.error(f"nests over {DEEPEST} modules deep. Merge some levels.")
    if len({device.kind for device in bare.devices}) > 1:
        raise place.error("mixes GPUs and CPUs, and a plan runs on one kind. Keep one.")

    joins_gpus = not bare.inner and all(device.is_known_gpu for device in bare.devices)
    links = read_links(
        place, tiers, bare.count, LinkKind.NVLINK if joins_gpus else LinkKind.NETWORK
    )
    folds = any(link.topology and link.topology.folds_count for link in links)
    if folds and not (place["count"].given and _sides(place["count"].value())):
        rows = max(n for n in range(1, math.isqrt(bare.count) + 1) if bare.count % n == 0)
        shape = rows, bare.count // rows
    watts = place["power"].figure(Quantity.POWER, default=0)
    return Module(name, runs, shape, links, watts, place["price"].figure(Quantity.PRICE, default=0))


def _listed_runs(place: Cursor, find: _FindMember) -> tuple[tuple[Run, ...], tuple[int, ...]]:
    for key in ("of", "with"):
        if place[key].layers[0].data is not None:
            raise place[key].error('cannot stand beside "members". Move it into one of them.')
    listed = []
    for entry in place["members"].entries():
        is_name = isinstance(entry.layers[0].data, str) and not entry["of"].given
        member = find(entry if is_name else entry["of"], entry["with"])
        listed.append(Run(member, math.prod(_shape(entry["count"])) if entry["count"].given else 1))
    alike = groupby(listed, key=lambda run: run.member)
    runs = tuple(Run(member, sum(run.copies for run in group)) for member, group in alike)
    total = sum(run.copies for run in runs)
    shape = _shape(place["count"]) if place["count"].given else (total,)
    if math.prod(shape) != total:
        raise place["count"].error(f"is not the {total} members listed. Remove or correct it.")
    return runs, shape


def _shape(count: Cursor) -> tuple[int, ...]:
    with count.reading() as value:
        if len(sides := _sides(value) or (value,)) > _MOST_AXES:
            raise SonicError(f"has over {_MOST_AXES} axes. Leave out those of 1.")
        return tuple(map(count.whole_part, sides))


def _sides(value: object) -> tuple[object, ...]:
    """Of a list, or of text such as "[2, 4]" or "2x4", as a command line gives it."""
    if isinstance(value, str) and re.fullmatch(r"\[[\d\s,]+\]|[1-9]\d*(\s*[x×]\s*\d+)+", value):
        return tuple(re.findall(r"\d+", value))
    return value if isinstance(value, tuple) else ()
