"""Reads the tables of `rocm-smi --showtopo` and `amd-smi topology`.

Both print several matrices, with a row for each GPU. The matrices are told apart by their cells,
so a paste needs no titles. Either the link types or the bandwidths are enough.
"""

import re
from collections.abc import Mapping
from enum import Enum
from itertools import combinations

from sonic.core.errors import SonicError
from sonic.topologies.importers import gpu_models
from sonic.topologies.importers.clues import read_clues
from sonic.topologies.importers.gpu_models import GpuModel
from sonic.topologies.importers.host import MOST_GPUS, Host, Pair, PcieLevel, pcie_tree

_SIGN = re.compile(
    r"(?i:between two GPUs|LINK TYPE TABLE)|\d000-\d+000\b|\b(XGMI|PCIE)\W+(0|SELF)\W*$", re.M
)
_LABEL = r"GPU\d{1,4}|[0-9A-F]{4}:[0-9A-F]{2}:[0-9A-F]{2}\.\d"
_GAP = re.compile(r"""[\s|,;"*]+""")
_NUMA_NODE = re.compile(r"GPU ?\[?(\d{1,4})\]?\s*: \(TOPOLOGY\) NUMA NODE: (-?\d+)")
_ONE_HOP_WEIGHT = 15
"""The driver weighs a path 15 for each xGMI link on it. It calls a path of several XGMI too."""
_HOPS_BETWEEN_SOCKETS = "3"
_WHOLE = "Give the whole output of rocm-smi --showtopo or amd-smi topology."


class _Matrix(Enum):
    """The matrices that are read. Each value matches all the cells of one row."""

    LINK_TYPES = r"(?!(0 )+$)((XGMI|PCIE|SELF|0|N/A) )+"
    HOPS = r"(\d )+"
    WEIGHTS = r"(\d{1,9} )+"
    BANDWIDTHS = r"((\d{1,9}-\d{1,9}|N/A) )+"
    """A cell is the MB/s of one link and of all the links between two GPUs, or 0-0 if none."""


_Cells = Mapping[Pair, str]


def holds_amd_tables(text: str) -> bool:
    """Tells whether the text has a title or a row that only AMD's tools print."""
    return bool(_SIGN.search(text))


def read_amd_tables(text: str, source: str, pe: str | None) -> Host:
    """Reads the host that the tables describe. `pe` names the catalog PE that its GPUs are."""
    gpus, matrices = _read_matrices(text.upper(), source)
    kinds = matrices[_Matrix.LINK_TYPES]
    if gpus > 1 and not (kinds or matrices[_Matrix.BANDWIDTHS]):
        raise SonicError(f"{source}: has no table of link types. {_WHOLE}")
    on_xgmi = [pair for pair in combinations(range(gpus), 2) if kinds.get(pair, "XGMI") == "XGMI"]
    counts = {pair: _xgmi_links(pair, matrices) for pair in on_xgmi}
    direct = {pair: count for pair, count in counts.items() if count}

    # Each two GPUs of an MI300's board have one link, and the dies of an MI250 have none to four.
    likely = "gfx90a" if set(counts.values()) - {1} else "gfx942"
    clues = read_clues(text, range(gpus), amd=likely)
    said = f"say only {clues.architecture}" if clues.architecture else "do not name the GPU"
    guess = GpuModel(gpu_models.nearest(clues.architecture or likely), f"the tables {said}")
    models, assumptions = clues.settle(pe, guess)
    for gpu, model in enumerate(models):
        peers = sum(gpu in pair for pair in direct)
        if peers > model.generation.fabric_links:
            raise SonicError(
                f"{source}: a GPU has links to {peers} others, which is more than {model.pe} can "
                "have. If the GPUs are partitioned, give the topology in SPX mode."
            )
    if direct and not matrices[_Matrix.BANDWIDTHS]:
        assumptions.append(
            "GPUs on xGMI are taken to have one link between them. To count the links, add the "
            "output of rocm-smi --shownodesbw."
        )

    nodes = {int(gpu): node for gpu, node in _NUMA_NODE.findall(text.upper())}

    def level(first: int, second: int) -> PcieLevel:
        far = matrices[_Matrix.HOPS].get((first, second)) == _HOPS_BETWEEN_SOCKETS
        return PcieLevel.HOST if far or nodes.get(first) != nodes.get(second) else PcieLevel.SOCKET

    return Host(models, pcie_tree(gpus, level), direct, assumptions=tuple(assumptions))


def _read_matrices(text: str, source: str) -> tuple[int, dict[_Matrix, _Cells]]:
    """Returns the number of GPUs and the cells of each matrix, which has none if it is absent."""
    rows: dict[_Matrix, dict[str, list[str]]] = {matrix: {} for matrix in _Matrix}
    for number, line in enumerate(text.splitlines(), start=1):
        words = _GAP.sub(" ", line).split()
        at = next((at for at, word in enumerate(words) if re.fullmatch(_LABEL, word)), len(words))
        cells = words[at + 1 :]
        matrix = next((m for m in _Matrix if re.fullmatch(m.value, " ".join([*cells, ""]))), None)
        if matrix is None:
            continue
        if rows[matrix].setdefault(words[at], cells) != cells and matrix is _Matrix.LINK_TYPES:
            raise SonicError(
                f"{source}:{number}: {words[at]} has two different rows of link types. Give the "
                "tables of one host."
            )
    gpus = max((len(row) for matrix in rows.values() for row in matrix.values()), default=0)
    if not 0 < gpus <= MOST_GPUS:
        raise SonicError(f"{source}: has {gpus:,} GPUs, and not 1 to {MOST_GPUS}. {_WHOLE}")
    return gpus, {matrix: _cells(matrix, rows[matrix], gpus, source) for matrix in _Matrix}


def _cells(matrix: _Matrix, rows: Mapping[str, list[str]], gpus: int, source: str) -> _Cells:
    """Returns the cell of each pair of GPUs, and refuses a matrix that is cut or lopsided."""
    if not rows:
        return {}
    name = matrix.name.lower().replace("_", " ")
    # amd-smi labels its rows with bus ids, which are in the order of its GPUs as they are printed.
    labels = sorted(rows, key=lambda label: int(label[3:]) if label.startswith("GPU") else 0)
    table = [rows[label] for label in labels]
    if len(table) != gpus or any(len(row) != gpus for row in table):
        raise SonicError(f"{source}: the table of {name} is not {gpus} by {gpus}. {_WHOLE}")
    cells = {(a, b): table[a][b] for a, b in combinations(range(gpus), 2)}
    for (a, b), cell in cells.items():
        if matrix is _Matrix.LINK_TYPES and cell != table[b][a]:
            raise SonicError(
                f"{source}: GPU{a} has {cell} for GPU{b}, which has {table[b][a]} for it. {_WHOLE}"
            )
    return cells


def _xgmi_links(pair: Pair, matrices: Mapping[_Matrix, _Cells]) -> int:
    """Counts the links between two GPUs on xGMI. They have none if their path crosses a third."""
    if int(matrices[_Matrix.WEIGHTS].get(pair, 0)) > _ONE_HOP_WEIGHT:
        return 0
    bandwidths = matrices[_Matrix.BANDWIDTHS]
    one, _, together = bandwidths.get(pair, "").partition("-")
    if together and int(one):
        return int(together) // int(one)
    # Some drivers give no bandwidth for any pair, and then the link type decides.
    is_told = any(cell not in ("0-0", "N/A") for cell in bandwidths.values())
    return int(not is_told and pair in matrices[_Matrix.LINK_TYPES])
