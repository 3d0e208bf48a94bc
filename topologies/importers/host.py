"""One computer as a topology dump shows it, and how its PCIe tree is reduced to modules."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import IntEnum
from functools import cached_property
from itertools import combinations

from sonic.topologies.importers.gpu_models import GpuModel

MOST_GPUS = 256

Pair = tuple[int, int]
"""A pair is the indices of two GPUs, the lower first."""


class PcieLevel(IntEnum):
    """The height of a node in the PCIe tree. An imported module is named after its level."""

    GPU = 0
    ISLAND = 1
    """An island is some GPUs that a direct fabric joins, such as a bridged pair."""
    SWITCH = 2
    BRIDGE = 3
    ROOT = 4
    SOCKET = 5
    HOST = 6


@dataclass(frozen=True)
class PcieNode:
    """A node of the PCIe tree: a GPU, or something that GPUs hang from."""

    level: PcieLevel
    children: "tuple[PcieNode, ...]" = ()
    gpu: int = 0
    """The index of the GPU, if this node is one."""
    bytes_per_s: float | None = None
    """The bandwidth of the link to the node above, if the dump gives it."""
    ports: int = 1

    @cached_property
    def gpus(self) -> tuple[int, ...]:
        """The GPUs at or under this node."""
        if self.level is PcieLevel.GPU:
            return (self.gpu,)
        return tuple(gpu for child in self.children for gpu in child.gpus)


@dataclass(frozen=True)
class Host:
    """The GPUs of one computer or NVLink domain, and their links to each other and the network."""

    models: tuple[GpuModel, ...]
    tree: PcieNode
    direct: Mapping[Pair, int] = field(default_factory=dict)
    """The number of NVLinks or xGMI links between each two GPUs that have any."""
    switched: Mapping[int, int] = field(default_factory=dict)
    """The number of NVLinks to a switch, for each GPU that the switch joins."""
    nics: int = 0
    """The number of NICs that are fast enough, or near enough to a GPU, to serve collectives."""
    nic_bytes_per_s: float | None = None
    assumptions: tuple[str, ...] = ()


def on_switch(counts: Sequence[int], assumptions: list[str]) -> dict[int, int]:
    """Returns the GPUs that a switch joins, each with the fewest NVLinks that any of them has."""
    linked = {gpu: count for gpu, count in enumerate(counts) if count}
    if len(linked) < 2:
        return {}
    fewest = min(linked.values())
    if fewest < max(counts):
        assumptions.append(f"The GPUs differ in links to the switch; each is given {fewest}.")
    assumptions += [
        f"GPU{gpu} shows no NVLink to the switch, so it is reached over PCIe."
        for gpu, count in enumerate(counts)
        if not count
    ]
    return dict.fromkeys(linked, fewest)


def pcie_tree(gpus: int, level_of: Callable[[int, int], PcieLevel]) -> PcieNode:
    """Builds the tree in which each two GPUs, the lower first, meet at the level given."""
    branches = [PcieNode(PcieLevel.GPU, gpu=gpu) for gpu in range(gpus)]
    levels = {pair: level_of(*pair) for pair in combinations(range(gpus), 2)}
    for level in sorted(set(levels.values())):
        branches = _clustered(branches, [pair for pair, at in levels.items() if at is level], level)
    return branches[0]


def _clustered(branches: list[PcieNode], pairs: list[Pair], level: PcieLevel) -> list[PcieNode]:
    """Joins the trees that hold the two GPUs of each pair under new nodes of this level."""
    cluster_of = {gpu: index for index, branch in enumerate(branches) for gpu in branch.gpus}
    for first, second in pairs:
        kept, dropped = cluster_of[first], cluster_of[second]
        if kept != dropped:
            cluster_of = {gpu: kept if at == dropped else at for gpu, at in cluster_of.items()}
    clusters: dict[int, list[PcieNode]] = {}
    for branch in branches:
        clusters.setdefault(cluster_of[branch.gpus[0]], []).append(branch)
    return [PcieNode(level, tuple(cluster)) for cluster in clusters.values()]


def simplified(branch: PcieNode) -> PcieNode:
    """Drops the nodes that hold no GPU or have one child, and sorts the rest by their GPUs."""
    children = [simplified(child) for child in branch.children if child.gpus]
    if len(children) != 1:
        return replace(branch, children=tuple(sorted(children, key=lambda c: min(c.gpus))))
    [child] = children
    rates = [rate for rate in (branch.bytes_per_s, child.bytes_per_s) if rate]
    return replace(child, bytes_per_s=min(rates, default=None), ports=1)


def nested(tree: PcieNode, direct: Mapping[Pair, int]) -> PcieNode | None:
    """Returns the tree with directly linked GPUs gathered into islands.

    It returns None if that would lose a link or renumber a GPU.
    """
    peers = {gpu: {gpu} for gpu in tree.gpus}
    for first, second in direct:
        peers[first].add(second)
        peers[second].add(first)
    for island in {frozenset(gpus) for gpus in peers.values() if len(gpus) > 1}:
        links = {direct.get(pair) for pair in combinations(sorted(island), 2)}
        if len(links) > 1 or any(peers[gpu] != island for gpu in island):
            return None
        tree = _gathered(tree, island)
    tree = simplified(tree)
    return tree if tree.gpus == tuple(range(len(tree.gpus))) else None


def _gathered(branch: PcieNode, island: frozenset[int]) -> PcieNode:
    """Hangs an island where its GPUs meet, with a port for each way by which they reach there."""
    touched = [child for child in branch.children if not island.isdisjoint(child.gpus)]
    if len(touched) == 1:
        children = (_gathered(c, island) if c is touched[0] else c for c in branch.children)
        return replace(branch, children=tuple(children))
    leaves = tuple(PcieNode(PcieLevel.GPU, gpu=gpu) for gpu in sorted(island))
    slowest = min((child.bytes_per_s for child in touched if child.bytes_per_s), default=None)
    whole = PcieNode(PcieLevel.ISLAND, leaves, bytes_per_s=slowest, ports=len(touched))
    rest = (_without(child, island) for child in branch.children if set(child.gpus) - island)
    return replace(branch, children=(whole, *rest))


def _without(branch: PcieNode, gpus: frozenset[int]) -> PcieNode:
    """Returns a tree without these GPUs, and without the nodes that held only them."""
    kept = (_without(child, gpus) for child in branch.children if set(child.gpus) - gpus)
    return replace(branch, children=tuple(kept))
