"""Reads a graph from a list of its edges, as SNAP, OGB and networkx write it."""

import io
import re
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from sonic.core.errors import SonicError, warn
from sonic.core.text import plain_utf8
from sonic.io.matrix_market import BANNER, line_forms, read_matrix_market
from sonic.io.sparse_files import coo_tensor, with_mirrors

_MOST_NODES = 1 << 31
_FIRST_EDGE = re.compile(rb"""^[ \t"]*[-+.]?\d.*""", re.MULTILINE)
_EMPTY_CELLS = re.compile(r"(?:^[ \t]|[,;])[ \t,;]{0,1000}$", re.MULTILINE)
"""Matches the empty cells with which a spreadsheet may end a line, and lines of spaces."""
_ERROR_CELL = re.compile(rb"#(?<![^\n]#)(?:N/A|NAME\?|(?:DIV/0|NULL|NUM|REF|VALUE)!)")
"""Matches a spreadsheet's error at the start of a line, which would pass for a comment."""
_PLAIN = rb"-?\d++(?:\.\d*+)?(?:[eE][-+]?\d++)?"
_GAPS_TO_BREAKS = bytes.maketrans(b" \t,;", b"\n\n\n\n")
_NOT_NAMES = re.compile(
    r"^[,;]|[\s,;]\d+\b|^\W*(to|target|dst|dest)\w*\W+(from|source|src)", re.IGNORECASE
)
"""Matches a first line that is a damaged edge, or whose first column is not the source."""
_NODES = re.compile(r"^#.*\bNodes: (\d{1,9})\b", re.MULTILINE)
_UNDIRECTED = re.compile(r"^(#\s*undirected\b|% sym\b)", re.MULTILINE | re.IGNORECASE)
_FORM = (
    "Write each edge on a line: its source and target, counted from 0, and perhaps a weight. "
    "Save a dense matrix with numpy.save."
)


def read_edge_list(file: Path, content: bytes) -> Tensor:
    """Returns the fp64 adjacency matrix, which has an edge's weight at [source, target]."""
    text = plain_utf8(content, file)
    if BANNER.match(text[:200].lstrip()):
        return read_matrix_market(file, content)
    first = _FIRST_EDGE.search(text)
    if first is None:
        raise SonicError(f"{file}: has no line that starts with a number. {_FORM}")
    header = _without_empty_cells(text[: first.start()])
    cells = _without_empty_cells(first[0]).partition("#")[0]
    delimiter = next((mark for mark in ";," if mark in cells), None)
    # Comments and one line of names may come first. More text than that would be lost edges.
    titles = [line for line in map(str.strip, header.splitlines()) if line[:1] not in "#%"]
    try:
        if len(titles) > 1 or any(map(_NOT_NAMES.search, titles)):
            raise ValueError(f"it starts with {titles[0][:60]!r}")
        if cell := _ERROR_CELL.search(text):
            raise ValueError(f"it has the node {cell[0].decode()}")
        table = _table(text[first.start() :], delimiter)
    except ValueError as error:
        cause = str(error).partition("; use")[0].rstrip(".")
        raise SonicError(f"{file}: is not a list of edges ({cause}). {_FORM}") from error
    if table.shape[1] not in (2, 3):
        raise SonicError(f"{file}: has lines of {table.shape[1]} numbers. {_FORM}")
    ends = table[:, :2]
    is_node = (ends >= 0) & (ends < _MOST_NODES) & (ends == ends.round())
    if not is_node.all():
        raise SonicError(
            f"{file}: has the node {ends[~is_node][0]:.15g}, and nodes are whole numbers below "
            f"2^31. {_FORM}"
        )
    if table.shape[1] == 3:
        warn(f"{file}: is read as a list of edges, with the third number of a line as its weight.")
    rows, cols = ends.T.astype(np.int64)
    values = table[:, 2].copy() if table.shape[1] == 3 else np.ones(len(table))
    size = max([int(ends.max()) + 1, *map(int, _NODES.findall(header))])
    if _UNDIRECTED.search(header):
        remedy = "remove the comment that calls the graph undirected"
        rows, cols, values = with_mirrors(file, rows, cols, values, origin=0, remedy=remedy)
    return coo_tensor(file, (size, size), rows, cols, torch.from_numpy(values))


def _table(body: bytes, delimiter: str | None) -> NDArray[np.float64]:
    """Parses lines of numbers. numpy takes quotes and comments too, and says what is wrong.

    scipy is several times as fast, and checks little. It gets lines of plain numbers, as a column.
    """
    from scipy.io import mmread

    ended = body.rstrip(b"\n") + b"\n"
    forms = line_forms(ended, 0)
    gap = delimiter.encode() if delimiter else rb"[ \t]"
    for width in (2, 3):
        if not re.search(rb"\n(?!%b\n|\Z)" % gap.join([_PLAIN] * width), forms):
            count = width * ended.count(b"\n")
            banner = b"%%%%MatrixMarket matrix array real general\n%d 1\n" % count
            column = mmread(io.BytesIO(banner + ended.translate(_GAPS_TO_BREAKS)))
            return np.asarray(column).reshape(-1, width)
    lines = io.StringIO(_without_empty_cells(body))
    return np.loadtxt(lines, delimiter=delimiter, quotechar='"', ndmin=2)


def _without_empty_cells(lines: bytes) -> str:
    return _EMPTY_CELLS.sub("", lines.decode())
