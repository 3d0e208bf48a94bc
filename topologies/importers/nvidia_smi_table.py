"""Reads the table that `nvidia-smi topo -m` prints, as it is after being pasted around."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from sonic.core.errors import SonicError
from sonic.topologies.importers.host import MOST_GPUS, Level

LEVELS = {
    "PIX": Level.SWITCH,
    "PXB": Level.BRIDGE,
    "PHB": Level.ROOT,
    "NODE": Level.SOCKET,
    "SYS": Level.HOST,
    "SOC": Level.HOST,
}
_GAP = r"""[\s|,;"]"""
# Where a tab was lost, two cells run together.
_CELL = re.compile(rf"{_GAP}*(X|NV[1-9]\d?|{'|'.join(LEVELS)})")
_ROW = re.compile(rf"(?<![A-Z0-9])GPU(\d{{1,4}})(?={_GAP}+(?:X|NV\d|{'|'.join(LEVELS)}))")
_ESCAPE = re.compile(r"(?:\x1b|\^\[|␛)?\[[\d;]*m")
_WHOLE = "Give the whole table, as nvidia-smi topo -m prints it."


@dataclass(frozen=True)
class Row:
    line: int
    cells: tuple[str, ...]
    """For the GPUs, and then for the NICs."""
    cpus: str

    @property
    def has_cpus(self) -> bool:
        return self.cpus[:1].isdigit() or self.cpus == "N/A"


def read_rows(text: str, source: str) -> list[Row]:
    """One for each GPU, checked against one another."""
    rows: dict[int, Row] = {}
    count, text = 0, _ESCAPE.sub("", text).upper()
    for number, line in enumerate(text.splitlines(), start=1):
        if not (label := _ROW.search(line)):
            if re.search(rf"GPU0{_GAP}*GPU1", line):
                count = max(count, *(int(n) + 1 for n in re.findall(r"GPU(\d{1,4})", line)))
            continue
        cells, at = [], label.end()
        while cell := _CELL.match(line, at):
            cells.append(cell[1])
            at = cell.end()
        row = Row(number, tuple(cells), "".join(line[at:].replace("|", " ").split()[:1]))
        if (first := rows.setdefault(int(label[1]), row)).cells != row.cells:
            raise SonicError(
                f"{source}:{number}: GPU{label[1]} has another row on line {first.line}. "
                "Give the table of one host."
            )
    if (count := max(count, max(rows, default=0) + 1)) > MOST_GPUS:
        raise SonicError(f"{source}: has {count:,} GPUs, and the limit is {MOST_GPUS}. {_WHOLE}")
    if missing := [gpu for gpu in range(count) if gpu not in rows]:
        raise SonicError(f"{source}: has no row for GPU{missing[0]}. {_WHOLE}")
    _check(ordered := [rows[gpu] for gpu in range(count)], source)
    _check_width(ordered, text, source)
    return ordered


def _check(rows: Sequence[Row], source: str) -> None:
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


def _check_width(rows: Sequence[Row], text: str, source: str) -> None:
    """A terminal wraps or clips the rows, and the NICs' own rows and legend show what it took."""
    nics = len(set(re.findall(r"NIC\d+", text)) or set(re.findall(r"MLX\d_\w+", text)))
    for gpu, row in enumerate(rows):
        if not row.has_cpus and (found := len(row.cells) - len(rows)) < nics:
            raise SonicError(
                f"{source}:{row.line}: GPU{gpu} has a cell for {found} of the {nics} NICs, so its "
                "line is wrapped or cut. Save the table with nvidia-smi topo -m > topo.txt."
            )
