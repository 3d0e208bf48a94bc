"""Reads the matrix that `nvidia-smi topo -m` prints, even after it has been pasted around."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import combinations

from sonic.core.errors import SonicError
from sonic.topologies.importers import gpu_models
from sonic.topologies.importers.clues import Clues, read_clues
from sonic.topologies.importers.gpu_models import GpuModel
from sonic.topologies.importers.host import MOST_GPUS, Host, Pair, PcieLevel, pcie_tree

LEVELS = {
    "PIX": PcieLevel.SWITCH,
    "PXB": PcieLevel.BRIDGE,
    "PHB": PcieLevel.ROOT,
    "NODE": PcieLevel.SOCKET,
    "SYS": PcieLevel.HOST,
    "SOC": PcieLevel.HOST,
}
"""Each of these cells says at which level of the PCIe tree two GPUs meet."""
_GAP = r"""[\s|,;"]"""
# Where a tab was lost, two cells run together.
_CELL = re.compile(rf"{_GAP}*(X|NV[1-9]\d?|{'|'.join(LEVELS)})")
_ROW = re.compile(rf"(?<![A-Z0-9])GPU(\d{{1,4}})(?={_GAP}+(?:X(?!GMI)|NV\d|{'|'.join(LEVELS)}))")
_ESCAPE = re.compile(r"(?:\x1b|\^\[|␛)?\[[\d;]*m")
"""Matches a terminal's colour codes, whole or as they look once pasted."""
_P2P_CELLS = ("OK", "NS", "CNS", "GNS", "TNS", "DR", "U")
"""These are the cells of `nvidia-smi topo -p2p`, which is often pasted beside the matrix."""
_PCIE_ONLY = re.compile(r"TOPO +(-MP|--MATRIX_PCI)\b")
_WITH_NVLINK = re.compile(r"TOPO +(-M|--MATRIX)\b|NV#")
_NO_CPUS = "The table ends before CPU Affinity, so any NIC or socket beyond that is left out."
_WHOLE = "Give the whole table, as nvidia-smi topo -m prints it."


@dataclass(frozen=True)
class TopoRow:
    """One GPU's row of the matrix."""

    line: int
    cells: tuple[str, ...]
    """The row's cells for the GPUs, followed by those for the NICs."""
    affinities: tuple[str, ...]
    """The words after the cells. A whole row has its CPUs, their NUMA nodes and the GPU's own."""

    @property
    def cpus(self) -> str:
        return "".join(self.affinities[:1])

    @property
    def has_cpus(self) -> bool:
        return self.cpus[:1].isdigit() or self.cpus == "N/A"

    @property
    def has_nvlink(self) -> bool:
        return any(cell.startswith("NV") for cell in self.cells)

    @property
    def is_beside_grace(self) -> bool:
        """Whether the GPU's memory makes NUMA nodes, which beside a Grace CPU it does."""
        _, nodes, own_node = (*self.affinities, "", "", "")[:3]
        return own_node.isdecimal() or bool(re.fullmatch(r"\d+(,\d+-\d+)+", nodes))


def holds_matrix(text: str) -> bool:
    """Tells whether any line of the text is a row of the matrix."""
    return any(map(_ROW.search, _plain(text).splitlines()))


def _plain(text: str) -> str:
    """Returns the text in capitals, without colour codes or Markdown's emphasis."""
    return _ESCAPE.sub("", text).replace("**", "").upper()


def _read_rows(text: str, source: str) -> list[TopoRow]:
    """Returns a row for each GPU, once the rows are checked against one another."""
    rows: dict[int, TopoRow] = {}
    count = 0
    has_pcie_table = _is_pcie_only(text)
    for number, line in enumerate(text.splitlines(), start=1):
        label = _ROW.search(line)
        if not label:
            if re.search(rf"GPU0{_GAP}*GPU1", line):
                count = max(count, *(int(n) + 1 for n in re.findall(r"GPU(\d{1,4})", line)))
            continue
        cells = []
        at = label.end()
        while cell := _CELL.match(line, at):
            cells.append(cell[1])
            at = cell.end()
        row = TopoRow(number, tuple(cells), tuple(line[at:].replace("|", " ").split()))
        first = rows.setdefault(int(label[1]), row)
        if first.cpus in _P2P_CELLS or row.cpus in _P2P_CELLS:
            rows[int(label[1])] = first if row.cpus in _P2P_CELLS else row
        elif has_pcie_table and first.has_nvlink != row.has_nvlink:
            rows[int(label[1])] = first if first.has_nvlink else row
        elif first.cells != row.cells:
            raise SonicError(
                f"{source}:{number}: GPU{label[1]} has another row on line {first.line}. "
                "Give the table of one host."
            )
    count = max(count, max(rows, default=0) + 1)
    if count > MOST_GPUS:
        raise SonicError(f"{source}: has {count:,} GPUs, and the limit is {MOST_GPUS}. {_WHOLE}")
    missing = [gpu for gpu in range(count) if gpu not in rows]
    if missing:
        raise SonicError(f"{source}: has no row for GPU{missing[0]}. {_WHOLE}")
    ordered = [rows[gpu] for gpu in range(count)]
    _check_symmetric(ordered, source)
    _check_width(ordered, text, source)
    return ordered


def _check_symmetric(rows: Sequence[TopoRow], source: str) -> None:
    """Refuses a matrix that is cut short, lacks its diagonal or is not symmetric."""
    for gpu, row in enumerate(rows):
        if len(row.cells) < len(rows):
            found = f'"{row.cpus}"' if row.cpus else "nothing"
            raise SonicError(
                f"{source}:{row.line}: GPU{gpu} has {found} for GPU{len(row.cells)}, where NV#, "
                f"{', '.join(LEVELS)} or X belongs. {_WHOLE}"
            )
        if [column for column, cell in enumerate(row.cells) if cell == "X"] != [gpu]:
            raise SonicError(f"{source}:{row.line}: GPU{gpu} needs X in its own column. {_WHOLE}")
        for other, above in enumerate(rows[:gpu]):
            if row.cells[other] != above.cells[gpu]:
                raise SonicError(
                    f"{source}:{row.line}: GPU{gpu} has {row.cells[other]} for GPU{other}, which "
                    f"has {above.cells[gpu]} for it. {_WHOLE}"
                )


def _check_width(rows: Sequence[TopoRow], text: str, source: str) -> None:
    """Refuses rows that a terminal wrapped or clipped, as the NICs' own rows and legend show."""
    nics = len(set(re.findall(r"NIC\d+", text)) or set(re.findall(r"MLX\d_\w+", text)))
    for gpu, row in enumerate(rows):
        found = len(row.cells) - len(rows)
        if not row.has_cpus and found < nics:
            raise SonicError(
                f"{source}:{row.line}: GPU{gpu} has a cell for {found} of the {nics} NICs, so its "
                "line is wrapped or cut. Save the table with nvidia-smi topo -m > topo.txt."
            )


def read_topo_matrix(text: str, source: str, pe: str | None) -> Host:
    """Reads the host that a matrix describes. `pe` names the catalog PE that its GPUs are."""
    plain = _plain(text)
    rows = _read_rows(plain, source)
    pairs = list(combinations(range(len(rows)), 2))
    cells = {(a, b): rows[a].cells[b] for a, b in pairs}
    links = {pair: int(cell[2:]) for pair, cell in cells.items() if cell.startswith("NV")}
    clues = read_clues(text, range(len(rows)))
    guess = _guess(rows, links, clues)
    clues = replace(clues, models=_able_to_link(clues.models, links, guess))
    models, assumptions = clues.settle(pe, guess)
    switched = _links_to_switch(links, models, clues.models or models, assumptions)
    if pairs and not links:
        assumptions += _remarks_on_pcie(plain)
    if not all(row.has_cpus for row in rows):
        assumptions.append(_NO_CPUS)
    tree = pcie_tree(len(rows), lambda a, b: _level(rows[a], rows[b], b))
    nics = _nics(rows, assumptions)
    return Host(models, tree, {} if switched else links, switched, nics, None, tuple(assumptions))


def _able_to_link(
    models: Sequence[GpuModel], links: dict[Pair, int], guess: GpuModel
) -> tuple[GpuModel, ...]:
    """Puts `guess` in place of each uncertain model that cannot have the NVLinks of its GPU."""
    replaced = {}
    for pair, count in links.items():
        for model in (models[gpu] for gpu in pair if models):
            if model.guess and model.generation.fabric_links < count:
                why = f'its links suggest this one for "{model.listed_as}"'
                named = replace(model, pe=guess.pe, guess=why)
                replaced[model] = named if model.listed_as else guess
    return tuple(replaced.get(model, model) for model in models)


def _links_to_switch(
    links: dict[Pair, int],
    models: Sequence[GpuModel],
    pasted: Sequence[GpuModel],
    assumptions: list[str],
) -> dict[int, int]:
    """Returns each GPU's NVLinks to a switch, or nothing if the links join GPUs directly.

    `pasted` has the models that the source names, which `--pe` may have replaced in `models`.
    """
    linked = {gpu for pair in links for gpu in pair}
    if not _all_alike(links, len(linked)):
        return {}
    each = min(links.values())
    # Only a switch lets every pair have more links than one GPU can share out.
    if each * (len(linked) - 1) <= models[min(linked)].generation.fabric_links:
        return {}
    # A GPU of another kind, such as a display card, never was on the switch.
    kinds = {pasted[gpu] for gpu in linked}
    members = [gpu for gpu, model in enumerate(pasted) if model in kinds]
    which = "all" if len(members) == len(models) else f"{len(members)} of"
    assumptions.append(f"NV{each} between {which} the GPUs is taken to be a switch.")
    assumptions += [
        f"GPU{gpu} shows no NVLink, unlike the others. It is given theirs, as if it were repaired."
        for gpu in members
        if gpu not in linked
    ]
    return dict.fromkeys(members, each)


def _is_pcie_only(text: str) -> bool:
    """Tells whether the text has a table of `topo -mp`, whose legend has no line for NV#."""
    legends = len(re.findall(r"PIX *= *CONNECTION", text))
    return bool(_PCIE_ONLY.search(text)) or legends > text.count("NV#")


def _remarks_on_pcie(text: str) -> list[str]:
    """Returns what the user should know of a table in which no two GPUs have an NVLink."""
    remarks = []
    remedy = "If the GPUs have it, import the output of nvidia-smi topo -m."
    if not _WITH_NVLINK.search(text):
        origin = "is" if _is_pcie_only(text) else "may be"
        remarks.append(f"The table {origin} from nvidia-smi topo -mp, which hides NVLink. {remedy}")
    if re.search(r"GPU\d+\s+(X\s+)?(CNS|GNS|TNS)\b", text):
        remarks.append(
            "Some GPUs have no peer-to-peer access, so PCIe will be slower than is given here."
        )
    return remarks


def _nics(rows: Sequence[TopoRow], assumptions: list[str]) -> int:
    """Counts the NICs that serve collectives: those on a GPU's PCIe switch, or else any."""
    columns = list(zip(*(row.cells[len(rows) :] for row in rows), strict=False))
    near = sum(not {"PIX", "PXB"}.isdisjoint(column) for column in columns)
    serving = min(near or len(columns), len(rows))
    if columns and not near:
        assumptions.append(
            f"No NIC shares a PCIe switch with a GPU. Of the {len(columns)} listed, collectives "
            f"are taken to use {serving}."
        )
    return serving


def _all_alike(links: dict[Pair, int], gpus: int) -> bool:
    """Tells whether every pair of GPUs has the same number of NVLinks."""
    return len(links) == gpus * (gpus - 1) // 2 and len(set(links.values())) == 1


def _guess(rows: Sequence[TopoRow], links: dict[Pair, int], clues: Clues) -> GpuModel:
    """Guesses a GPU that nothing names from its architecture, its affinities and its NVLinks."""
    gpus = len(rows)
    most = max(links.values(), default=0)
    whole = _all_alike(links, gpus)
    # The memory of a V100, with its three NVLinks at most, is a NUMA node beside a POWER9.
    beside_grace = rows[0].is_beside_grace and not 0 < most <= 3
    sign = f"NV{most}"
    if clues.architecture:
        pe = gpu_models.nearest(clues.architecture, beside_grace=beside_grace)
        sign = clues.architecture
    elif beside_grace:
        # A Grace CPU serves two Blackwell GPUs, or one Hopper.
        pe = "gb200" if len({row.cpus for row in rows}) < gpus else "gh200"
        sign = "its NUMA layout"
    elif not links:
        return GpuModel(gpu_models.UNKNOWN, "the table does not name the GPU")
    elif most <= 3 or (most == 6 and gpus > 4 and whole):
        pe = "v100-sxm"
    elif most in (4, 12):
        pe = "a100-sxm" if whole and gpus > 2 else "a100-pcie"
    else:
        pe = "h800" if most == 8 and whole and gpus > 2 else "h100-sxm"
    return GpuModel(pe, f"the table does not name the GPU, and {sign} suggests this one")


def _level(first: TopoRow, second: TopoRow, column: int) -> PcieLevel:
    """Returns where two GPUs meet. An NVLink hides that, but their CPUs still tell the socket."""
    hidden = PcieLevel.SOCKET if first.cpus == second.cpus else PcieLevel.HOST
    return LEVELS.get(first.cells[column], hidden)
