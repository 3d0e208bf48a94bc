"""The host that the table of `nvidia-smi topo -m` describes."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import combinations

from sonic.topologies.importers.host import Branch, Host, Level, Pair
from sonic.topologies.importers.models import UNKNOWN, Model
from sonic.topologies.importers.nvidia_smi_table import LEVELS, Row, read_rows

_NO_CPUS = "The table ends before CPU Affinity, so any NIC or socket beyond that is left out."


def read_matrix(text: str, source: str, pe: str | None) -> Host:
    rows = read_rows(text, source)
    model = Model(pe) if pe else _guess(_nvlinks(rows, range(len(rows))), len(rows))
    host = host_of(rows, range(len(rows)), (model,) * len(rows))
    if all(row.has_cpus for row in rows):
        return host
    return replace(host, assumptions=(*host.assumptions, _NO_CPUS))


def host_of(rows: Sequence[Row], gpus: Sequence[int], models: tuple[Model, ...]) -> Host:
    """The host of these GPUs alone, renumbered in the order given."""
    links, assumptions, switched = _nvlinks(rows, gpus), [], 0
    # Only a switch lets every pair have more links than one GPU can share out.
    if _all_alike(links, len(gpus)) and (each := min(links.values())) * (len(rows) - 1) > (
        models[0].generation.fabric_links
    ):
        links, switched = {}, each
        assumptions.append(f"NV{each} between all the GPUs is taken to be a switch.")
    leaves = [Branch(Level.GPU, gpu=gpu) for gpu in range(len(gpus))]
    levels = {
        (a, b): _level(rows[gpus[a]], rows[gpus[b]], gpus[b])
        for a, b in combinations(range(len(gpus)), 2)
    }
    for level in sorted(set(levels.values())):
        leaves = _clustered(leaves, [pair for pair, at in levels.items() if at is level], level)
    columns = zip(*(rows[gpu].cells[len(rows) :] for gpu in gpus), strict=False)
    nics = min(sum(not {"PIX", "PXB"}.isdisjoint(column) for column in columns), len(gpus))
    return Host(models, leaves[0], links, switched, nics, assumptions=tuple(assumptions))


def _nvlinks(rows: Sequence[Row], gpus: Sequence[int]) -> dict[Pair, int]:
    cells = {(a, b): rows[gpus[a]].cells[gpus[b]] for a, b in combinations(range(len(gpus)), 2)}
    return {pair: int(cell[2:]) for pair, cell in cells.items() if cell.startswith("NV")}


def _all_alike(links: dict[Pair, int], gpus: int) -> bool:
    return len(links) == gpus * (gpus - 1) // 2 and len(set(links.values())) == 1


def _guess(links: dict[Pair, int], gpus: int) -> Model:
    if not links:
        return Model(UNKNOWN, "the table does not name the GPU")
    most, whole = max(links.values()), _all_alike(links, gpus)
    if most <= 2 or (most == 6 and gpus > 4 and whole):
        pe = "v100-sxm"
    elif most in (4, 12):
        pe = "a100-sxm" if whole and gpus > 2 else "a100-pcie"
    else:
        pe = "h100-sxm"
    return Model(pe, f"the table does not name the GPU, and NV{most} suggests this one")


def _level(first: Row, second: Row, column: int) -> Level:
    """An NVLink hides the PCIe path between two GPUs. Their CPUs still tell the socket."""
    hidden = Level.SOCKET if first.cpus == second.cpus else Level.HOST
    return LEVELS.get(first.cells[column], hidden)


def _clustered(branches: list[Branch], pairs: list[Pair], level: Level) -> list[Branch]:
    """Joins the branches that hold the two GPUs of each pair."""
    cluster_of = {gpu: index for index, branch in enumerate(branches) for gpu in branch.gpus}
    for first, second in pairs:
        if (kept := cluster_of[first]) != (dropped := cluster_of[second]):
            cluster_of = {gpu: kept if at == dropped else at for gpu, at in cluster_of.items()}
    clusters: dict[int, list[Branch]] = {}
    for branch in branches:
        clusters.setdefault(cluster_of[branch.gpus[0]], []).append(branch)
    return [Branch(level, tuple(cluster)) for cluster in clusters.values()]
