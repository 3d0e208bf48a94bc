"""`sonic.Machine`: PEs and the links between them."""

import os
from collections import Counter
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice
from numbers import Integral
from typing import TYPE_CHECKING, overload

from sonic.core.device import Device
from sonic.core.errors import SonicError, suggest
from sonic.core.files import as_path
from sonic.core.scalars import as_python
from sonic.topologies import catalog
from sonic.topologies.definition import LOCAL as LOCAL
from sonic.topologies.definition import Definition, define
from sonic.topologies.language.document import read_document
from sonic.topologies.network.graph import expand
from sonic.topologies.network.routes import pair_route
from sonic.topologies.tree import Module

if TYPE_CHECKING:
    import networkx as nx

MOST_LISTED = 1 << 20
"""At most this many PEs may be named one by one."""
_MOST_SHOWN = 4


@dataclass(frozen=True, repr=False)
class Machine:
    """An immutable tree of modules. Nothing in it grows with the number of PEs."""

    definition: Definition
    selection: tuple[int, ...] | None = None
    """The position in the tree of each PE, if `select` kept only some."""

    def __post_init__(self) -> None:
        if not isinstance(self.definition, Definition):
            raise SonicError(f"a Machine is loaded. Write Machine.load({self.definition!r}).")

    @classmethod
    def load(cls, source: "str | os.PathLike[str] | Machine") -> "Machine":
        """Reads a catalog name, the path of a YAML file, or "local" for this computer."""
        if isinstance(source, Machine):
            return source
        if not isinstance(source, str | os.PathLike):
            raise SonicError(f'machine {source!r} is not a catalog name, a path or "local".')
        if source == LOCAL:
            from sonic.topologies.local import define_local

            return cls(define_local())
        files = catalog.machine_files()
        if isinstance(source, str) and source in files:
            return cls(define(catalog.machine(source)))
        path = as_path(source)
        if isinstance(source, str) and source == path.stem and not os.path.lexists(path):
            if source in catalog.pe_names():
                raise SonicError(
                    f'"{source}" is a PE, and not a machine. Write "of: {source}" in a machine '
                    f"file, or set node.of={source} on a catalog machine."
                )
            raise SonicError(
                f'"{source}" is neither a catalog machine nor a file. '
                + suggest(source.lower(), [*files, LOCAL])
            )
        return cls(define(read_document(path)))

    def __repr__(self) -> str:
        return f"Machine({self.name!r}, {self.inventory})"

    @property
    def name(self) -> str:
        return self.definition.name

    @property
    def root(self) -> Module:
        return self.definition.root

    @property
    def pes(self) -> Sequence[Device]:
        """The PEs, numbered innermost first, as torchrun numbers ranks."""
        return _PEs(self.root, positions_of(self))

    @cached_property
    def inventory(self) -> str:
        """The number of PEs of each type, as in "8 × h100-sxm"."""
        pes = (f"{n:,} × {part.name}" for part, n in self._part_counts if isinstance(part, Device))
        return " + ".join(pes)

    @property
    def power(self) -> float:
        """The watts that its PEs and the modules that hold them draw, or 0 if none are given."""
        return sum(part.watts * count for part, count in self._part_counts)

    @property
    def price(self) -> float:
        """The USD a second that its PEs and modules cost, or 0 if no price is given."""
        return sum(part.price_per_s * count for part, count in self._part_counts)

    def bandwidth(self, source: int, target: int) -> float:
        """Returns the nominal bytes/s from one PE to another while nothing else is sent.

        From a PE to itself, it is the bandwidth of its memory.
        """
        first, second = self._position(source), self._position(target)
        if first == second:
            return self.root.device_at(first).bytes_per_s
        return min(crossing.pe_bytes_per_s for crossing in pair_route(self.root, first, second))

    def select(self, pes: Iterable[int]) -> "Machine":
        """Returns a machine of only these PEs, renumbered from 0 in the order given."""
        if not isinstance(pes, Iterable):
            raise SonicError(f"the selection {pes!r} is not a list of PEs. Write it as in [4, 5].")
        given = islice(as_python(pes), MOST_LISTED + 1)
        positions = tuple(map(self._position, given))
        if len(positions) > MOST_LISTED:
            raise SonicError(f"the selection has over {MOST_LISTED:,} PEs. Set a smaller count.")
        if not positions or len(set(positions)) < len(positions):
            fault = "names a PE twice" if positions else "is empty"
            raise SonicError(f"the selection from {self.name} {fault}. Give each PE to keep once.")
        return replace(self, selection=positions)

    def with_values(self, values: Mapping[str, object]) -> "Machine":
        """Returns a copy with other values, as in `{"nodes": 16, "node.link.latency": "1 us"}`.

        A plain number is in bytes, bytes/s, seconds or FLOP/s.
        """
        if not isinstance(values, Mapping):
            raise SonicError(f'{values!r} is not a mapping. Write it as in {{"nodes": 16}}.')
        changed = Machine(self.definition.with_values(values))
        return changed if self.selection is None else changed.select(self.selection)

    def graph(self) -> "nx.Graph[Hashable]":
        """Returns a networkx graph. Nodes 0, 1, … are PEs, and switches have names like "node[0]".

        Nodes have a `kind`, "pe", "switch" or "bus". Edges have a `module`, `link` and `tier`, a
        `latency`, and a `bandwidth` in one direction over all their ports.
        """
        return expand(self.root, positions_of(self))

    @cached_property
    def _part_counts(self) -> list[tuple[Module | Device, int]]:
        """Each distinct PE and module, with the number of its copies."""
        counts: Counter[Module | Device] = Counter({self.root: 1})
        if self.selection is None:
            for module in reversed(self.root.modules):
                for member, copies in module.runs:
                    counts[member] += counts[module] * copies
        else:
            slots = (slot for pe in self.selection for slot in self.root.path_to(pe))
            counts.update(slot.member for slot in dict.fromkeys(slots))
        return [(part, counts[part]) for part in self.root.parts if part in counts]

    def _position(self, pe: int) -> int:
        """Returns the position of a PE in the tree, and refuses one that the machine lacks."""
        positions = positions_of(self)
        if isinstance(pe, bool) or not (isinstance(pe, Integral) and 0 <= pe < len(positions)):
            raise SonicError(f"{self.name} has no PE {pe!r}. Use 0 to {len(positions) - 1}.")
        return positions[pe]


def positions_of(machine: Machine) -> Sequence[int]:
    """Returns the position of each PE in the tree, which is its number before any selection."""
    return machine.selection or range(machine.root.size)


def noun_of(*machines: Machine) -> str:
    """Returns the word for all the PEs of some machines, which is "PE" if they are of two kinds."""
    parts = (part for machine in machines for part, _ in machine._part_counts)
    nouns = {part.noun for part in parts if isinstance(part, Device)}
    return nouns.pop() if len(nouns) == 1 else "PE"


@dataclass(frozen=True, eq=False, repr=False)
class _PEs(Sequence[Device]):
    """The PEs of a machine, as a sequence that looks each one up when it is asked for."""

    root: Module
    positions: Sequence[int]

    def __repr__(self) -> str:
        names = [device.name for device in self[:_MOST_SHOWN]]
        return f"<{len(self):,} PEs: {', '.join(names + ['…'] * (len(self) > _MOST_SHOWN))}>"

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Sequence) or len(self) != len(other):
            return False
        return all(ours == theirs for ours, theirs in zip(self, other, strict=True))

    def __len__(self) -> int:
        return len(self.positions)

    @overload
    def __getitem__(self, index: int) -> Device: ...
    @overload
    def __getitem__(self, index: slice) -> Sequence[Device]: ...
    def __getitem__(self, index: int | slice) -> Device | Sequence[Device]:
        if isinstance(index, slice):
            return _PEs(self.root, self.positions[index])
        position = self.positions[index]
        devices = self.root.devices
        return devices[0] if len(devices) == 1 else self.root.device_at(position)
