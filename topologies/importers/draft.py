"""Drafts a machine file, with a comment on each figure that was not in the source.

A host is written as nested modules where its GPUs allow, and otherwise as one module with wires.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import combinations, count, groupby

from sonic.core.formatting import counted
from sonic.topologies.definition import define
from sonic.topologies.importers.gpu_models import GpuGeneration, GpuModel
from sonic.topologies.importers.host import Host, Pair, PcieLevel, PcieNode, nested, simplified
from sonic.topologies.language.document import parse_document
from sonic.topologies.language.schema import least_version
from sonic.topologies.language.yaml_text import Commented, block


def assumed(value: object, why: str = "") -> Commented:
    """Marks a value that was not in the source with a comment that says so."""
    return Commented(value, f"assumed: {why}" if why else "assumed")


def rate_text(bytes_per_s: float) -> str:
    """Writes a bandwidth as a machine file gives it."""
    return f"{bytes_per_s / 1e9:.10g} GB/s"


@dataclass
class Draft:
    """The sections of a machine file that is being written. `origin` becomes its description."""

    origin: str
    assumptions: list[str] = field(default_factory=list)
    parameters: dict[str, object] = field(default_factory=dict)
    pe_types: dict[str, object] = field(default_factory=dict)
    modules: dict[str, object] = field(default_factory=dict)

    def text(self, name: str) -> str:
        """Returns the file as YAML."""
        keys = {
            "version": least_version({"pe_types": self.pe_types}),
            "name": name,
            "description": self.origin,
            "assumptions": list(dict.fromkeys(self.assumptions)),
            "parameters": self.parameters,
            "pe_types": self.pe_types,
            "modules": self.modules,
        }
        head = '# Figures marked "assumed" are not in the source. Correct those that you know.'
        return "\n".join([head, *block({k: v for k, v in keys.items() if v}, ""), ""])


Keys = dict[str, object]

_PCIE_LATENCY = assumed("5 us")


def describe_host(host: Host, tool: str) -> Draft:
    """Drafts a host, and a module that joins several such hosts if it has NICs for that."""
    draft = describe_node(host, f"Imported from {tool}")
    if host.nics:
        draft.parameters["nodes"] = Commented(
            1, "--set nodes=4 gives four such hosts on one switch"
        )
        draft.modules["cluster"] = {"of": "node", "count": "$nodes", "link": _network(host)}
    return draft


def describe_node(host: Host, origin: str) -> Draft:
    """Drafts a host alone, as the module "node"."""
    draft = Draft(origin, list(host.assumptions))
    _HostWriter(host, draft).write()
    return draft


def _network(host: Host) -> Keys:
    """Returns the keys of the link between hosts."""
    # A NIC is about as fast as the PCIe slot of its day: 100 Gb/s on 3.0, doubling from there.
    slots = max(1, round(_slot_bytes_per_s(host) / 15.75e9))
    link: Keys = {
        "kind": "network",
        "bandwidth": assumed(f"{100 * slots} Gb/s"),
        "ports": assumed(host.nics, "one for each NIC that is placed to serve the GPUs"),
        "latency": assumed("5 us"),
    }
    if host.nic_bytes_per_s:
        link |= {"bandwidth": f"{host.nic_bytes_per_s / 1.25e8:g} Gb/s", "ports": host.nics}
    if host.nics > 1:
        link["rails"] = assumed(True, "each NIC serves the GPUs beside it")
    return link


def _slot_bytes_per_s(host: Host) -> float:
    """Returns the bandwidth of the slowest PCIe link among the GPUs of the newest generation.

    An older GPU beside them, such as a display card, says nothing of the host.
    """
    usual = [model.generation.pcie_bytes_per_s for model in host.models]
    leaves = (
        c for branch in _inner_nodes(host.tree) for c in branch.children if c.level is PcieLevel.GPU
    )
    newest = max(usual)
    known = (leaf.bytes_per_s for leaf in leaves if leaf.bytes_per_s and usual[leaf.gpu] == newest)
    return min(known, default=newest)


class _HostWriter:
    """Adds the PE types and the modules of one host to a draft."""

    def __init__(self, host: Host, draft: Draft) -> None:
        self._host = host
        self._draft = draft
        self._generations = [model.generation for model in host.models]
        self._slot_bytes_per_s = _slot_bytes_per_s(host)
        names = {model: self._pe(model) for model in dict.fromkeys(host.models)}
        self._pes = [names[model] for model in host.models]

    def write(self) -> None:
        host = self._host
        if len(host.switched) == len(host.models):
            self._draft.modules["node"] = _members(self._pes) | {"link": self._island(0, 1)}
            return
        tree = simplified(host.tree)
        through_switch = {pair: host.switched[pair[0]] for pair in combinations(host.switched, 2)}
        hierarchy = nested(tree, {**host.direct, **through_switch})
        if hierarchy is None or any(map(self._is_uneven, _inner_nodes(hierarchy))):
            self._draft.modules["node"] = self._wired(tree)
        else:
            self._draft.modules["node"] = self._module(hierarchy)

    def _pe(self, model: GpuModel) -> object:
        """Returns what `of` should say for a GPU, and adds a PE type if the catalog's differs."""
        if model.guess:
            self._draft.assumptions.append(f"The GPU is taken to be {model.pe}; {model.guess}.")
        own = _own_figures(model)
        if not own:
            return assumed(model.pe, "give --pe, or correct it") if model.guess else model.pe
        name = model.name or model.pe
        # A type hides the catalog's PE of its name, which another GPU may need.
        if any(other.pe == name and not _own_figures(other) for other in self._host.models):
            name += "-variant"
        return _add_definition(self._draft.pe_types, name, {"like": model.pe} | own)

    def _is_uneven(self, branch: PcieNode) -> bool:
        """Tells whether one PCIe rate for all of a node's children would slow some two GPUs."""
        rates = sorted(self._uplink_bytes_per_s(branch, child) for child in branch.children)
        # Below the root, the fastest child also sends to GPUs outside the node.
        fastest = rates[-2] if len(branch.gpus) == len(self._pes) else rates[-1]
        return branch.level is not PcieLevel.ISLAND and rates[0] < fastest

    def _uplink_bytes_per_s(self, branch: PcieNode, child: PcieNode) -> float:
        """Returns the bandwidth from a child to its node: the dump's, or else its fastest GPU's."""
        usual = max(self._generations[gpu].pcie_bytes_per_s for gpu in child.gpus)
        own = child.bytes_per_s or usual
        return min(own, self._slot_bytes_per_s / 2) if branch.level is PcieLevel.HOST else own

    def _module(self, branch: PcieNode) -> Keys:
        """Returns the keys of the module for one node of a nested tree."""
        if branch.level is PcieLevel.GPU:
            return _members([self._pes[branch.gpu]])
        members = _members([self._member(child) for child in branch.children])
        if branch.level is PcieLevel.ISLAND:
            return members | {"link": self._island(*branch.gpus[:2])}
        link = {"topology": "switch"} | self._pcie(branch, branch.children)
        ports = min(child.ports for child in branch.children)
        if branch.level < PcieLevel.HOST and ports > 1:
            link["ports"] = ports
        return members | {"link": link}

    def _member(self, branch: PcieNode) -> object:
        """Returns the name of a node's PE or module, and adds the module to the draft."""
        if branch.level is PcieLevel.GPU:
            return self._pes[branch.gpu]
        is_pair = branch.level is PcieLevel.ISLAND and len(branch.gpus) == 2
        name = "pair" if is_pair else branch.level.name.lower()
        return _add_definition(self._draft.modules, name, self._module(branch))

    def _wired(self, tree: PcieNode) -> Keys:
        """Returns the keys of one module that has every fabric and PCIe link as explicit wires."""
        host = self._host
        fabrics: dict[GpuGeneration, list[Keys]] = {}
        bundles: dict[tuple[int, GpuGeneration], list[Pair]] = {}
        for pair, ports in sorted(host.direct.items(), key=lambda item: (item[1], item[0])):
            bundles.setdefault((ports, self._generations[pair[0]]), []).append(pair)
        for (ports, generation), pairs in bundles.items():
            sources, targets = zip(*pairs, strict=True)
            fabrics.setdefault(generation, []).append(
                {"from": sources, "to": targets, "ports": ports}
            )
        switches = {b: f"{b.level.name.lower()}{n}" for n, b in enumerate(_inner_nodes(tree))}
        names = tuple(switches.values())
        if host.switched:
            first = min(host.switched)
            fan = {
                "broadcast": "nvswitch",
                "to": tuple(host.switched),
                "ports": host.switched[first],
            }
            fabrics.setdefault(self._generations[first], []).append(fan)
            names += ("nvswitch",)
        links = [self._fabric(each, 1) | {"wires": wires} for each, wires in fabrics.items()]
        tiers: dict[tuple[tuple[str, object], ...], dict[str, list[object]]] = {}
        for branch, switch in switches.items():
            for child in branch.children:
                tier = tiers.setdefault(tuple(self._pcie(branch, [child]).items()), {})
                tier.setdefault(switch, []).append(switches.get(child, child.gpu))
        for figures, fans in tiers.items():
            fanned = [{"broadcast": switch, "to": tuple(ends)} for switch, ends in fans.items()]
            links.append(dict(figures) | {"wires": fanned})
        others = {
            f"{link['kind']}{n if n > 1 else ''}": link for n, link in enumerate(links[1:], 1)
        }
        keys = {"switches": names, "link": links[0], "links": others}
        return _members(self._pes) | {key: value for key, value in keys.items() if value}

    def _island(self, first: int, second: int) -> Keys:
        """Returns the keys of the fabric that joins these two GPUs, and others in the same way."""
        switched = self._host.switched.get(first)
        fabric = self._fabric(
            self._generations[first], switched or self._host.direct[first, second]
        )
        return {"topology": "switch" if switched else "full"} | fabric

    def _fabric(self, generation: GpuGeneration, links: int) -> Keys:
        """Returns the keys of a link that bundles this many NVLinks or xGMI links."""
        each = generation.fabric_bytes_per_s
        self._draft.assumptions.append(f"A link between GPUs is taken to carry {rate_text(each)}.")
        bandwidth = assumed(
            rate_text(links * each), f"{counted(links, 'link')} of {rate_text(each)}"
        )
        latency = assumed(f"{generation.fabric_latency_us:g} us")
        return {"kind": "nvlink", "bandwidth": bandwidth, "latency": latency}

    def _pcie(self, branch: PcieNode, children: Sequence[PcieNode]) -> Keys:
        """Returns the keys of the PCIe link from these children to their node."""
        known = [child.bytes_per_s for child in children if child.bytes_per_s]
        slowest = rate_text(min(self._uplink_bytes_per_s(branch, child) for child in children))
        bandwidth: object = slowest
        if branch.level is PcieLevel.HOST:
            self._draft.assumptions.append(f"Between NUMA nodes, GPUs are taken to get {slowest}.")
            bandwidth = assumed(slowest, "between NUMA nodes, half of a GPU's PCIe link")
        elif len(known) < len(children):
            self._draft.assumptions.append(f"PCIe is taken to carry {slowest}.")
            bandwidth = assumed(slowest, "the x16 link of this GPU's generation")
        elif len(set(known)) > 1:
            bandwidth = assumed(slowest, "the slowest of the members' links, for all")
        return {"kind": "pcie", "bandwidth": bandwidth, "latency": _PCIE_LATENCY}


def _own_figures(model: GpuModel) -> Keys:
    """Returns the keys in which a GPU differs from its catalog PE."""
    memory = {
        "capacity": model.memory_bytes and f"{model.memory_bytes} B",
        "bandwidth": model.bytes_per_s and rate_text(model.bytes_per_s),
    }
    keys: Keys = {
        "architecture": model.architecture,
        "memory": {key: value for key, value in memory.items() if value},
        "sm_count": model.sm_count,
    }
    if model.sm_count:
        alone = Draft(model.pe, modules={"node": _members([model.pe])}).text(model.pe)
        [whole] = define(parse_document(alone, model.pe)).root.devices
        share = model.sm_count / whole.sm_count
        for key, rates in (("dense", whole.dense_flops), ("two_four", whole.two_four_flops)):
            keys[key] = {t.value: f"{flops * share:.4g} FLOP/s" for t, flops in rates.items()}
    return {key: value for key, value in keys.items() if value}


def _members(members: Sequence[object]) -> Keys:
    """Returns the keys that list a module's members, with a count for each run of equal ones."""
    runs = [(member, len(list(alike))) for member, alike in groupby(members)]
    if len(runs) == 1:
        return {"of": runs[0][0], "count": runs[0][1]}
    return {
        "members": [
            member._replace(value={"of": member.value, "count": copies})
            if isinstance(member, Commented)
            else {"of": member, "count": copies}
            for member, copies in runs
        ]
    }


def _add_definition(definitions: dict[str, object], name: str, keys: Keys) -> str:
    """Adds a definition and returns its name, which gets a number if it is taken by another."""
    names = (name if number == 1 else f"{name}-{number}" for number in count(1))
    return next(free for free in names if definitions.setdefault(free, keys) == keys)


def _inner_nodes(branch: PcieNode) -> Iterator[PcieNode]:
    """Yields the nodes of a tree that have children, each after those under it."""
    for child in branch.children:
        yield from _inner_nodes(child)
    if branch.children:
        yield branch
