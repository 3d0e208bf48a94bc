"""Parses what nccl-tests and rccl-tests write, as text or as JSON, into one record for each run.

The layouts are those of nccl-tests' src/util.cu, and of older versions as public logs show them.
"""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from pydantic import BaseModel, Field, ValidationError

from sonic.core.errors import SonicError
from sonic.core.json_files import parse_json
from sonic.core.text import read_text
from sonic.core.validation import first_mistake
from sonic.planner.cost.calibration.placement import LoggedRank

_KIND = "a log of nccl-tests"
_MOST_MIB = 64
_MOST_LINES = 2_000_000
_LONGEST_LINE = 1000
_MOST_GPUS_PER_PROCESS = 128
_ELEMENT_BYTES = {
    **dict.fromkeys(("int8", "uint8", "f8e4m3", "f8e5m2", "fp8_e4m3", "fp8_e5m2"), 1),
    **dict.fromkeys(("half", "bfloat16", "bf16"), 2),
    **dict.fromkeys(("int32", "uint32", "float"), 4),
    **dict.fromkeys(("int64", "uint64", "double"), 8),
}
_SET_TO = r"""(?:=["']?| set by environment to )"""
_OVERRIDE = re.compile(
    rf"(NCCL_(?:ALGO|PROTO|(?:P2P|SHM|IB)_DISABLE(?={_SET_TO}1)|(?:NVLS|MNNVL)_ENABLE(?={_SET_TO}0)))"
    rf"{_SET_TO}([\w^,;:]{{1,60}})"
)
"""Matches the variables that force NCCL's choice of method or link, as set or as logged."""


class ResultRow(NamedTuple):
    """The out-of-place columns of one row of results."""

    nbytes: int
    elements: int
    dtype: str
    redop: str | None
    root: int
    seconds: float
    algbw: float
    busbw: float
    checked: tuple[bool, ...] = ()
    """Whether the result was verified: out of place, and in place if that was run."""

    @property
    def is_consistent(self) -> bool:
        """Whether the rate agrees with the size and the time, which shows that all were read."""
        return 0 < self.seconds < math.inf and math.isclose(
            self.nbytes / self.seconds / 1e9, self.algbw, rel_tol=0.05, abs_tol=0.011
        )

    @property
    def is_split(self) -> bool | None:
        """Whether the count is that of one rank's piece of the buffer, if the type is known."""
        element_bytes = _ELEMENT_BYTES.get(self.dtype)
        return None if element_bytes is None else self.nbytes > self.elements * element_bytes


@dataclass
class LoggedRun:
    """The heading and the results of one run of one test, which starts at `line` of its log."""

    line: int
    program: str = ""
    gpus_per_thread: int = 1
    aggregated: int = 1
    """How many collectives were grouped into one launch, and share its time (-m)."""
    unaligned: bool = False
    """Whether the buffers were misaligned on purpose."""
    blocking: bool = False
    """Whether the host waited for each collective (-z)."""
    cpu_time: bool = False
    """Whether the times are those that the host took to launch (-C)."""
    overrides: set[str] = field(default_factory=set)
    """The settings, such as "NCCL_ALGO=Ring", that forced NCCL's choices."""
    nodes: int = 0
    """How many nodes NCCL's own messages counted, if the log has them."""
    members: int = 0
    """How many ranks NCCL's own messages counted in a group, if the log has them."""
    is_elided: bool = False
    """Whether an ellipsis follows a Rank line, so that further ranks may have been cut out."""
    ranks: dict[int, LoggedRank] = field(default_factory=dict)
    models: set[str] = field(default_factory=set)
    columns: tuple[str, ...] = ()
    rows: list[ResultRow] = field(default_factory=list)
    broken_rows: int = 0
    wrong_results: bool = False
    finished: bool = False

    def add(self, row: ResultRow) -> None:
        """Keeps a row or counts it as broken. One that moved no bytes is no measurement."""
        if row.nbytes and row.is_consistent:
            self.rows.append(row)
        elif row.nbytes:
            self.broken_rows += 1


def read_runs(path: Path) -> list[LoggedRun]:
    """Returns the runs in what nccl-tests printed, or in the file that its -J option wrote."""
    text = read_text(path, kind=_KIND, most_mib=_MOST_MIB)
    if re.match(r"\s*\{", text) and '"results"' in text:
        return [_parse_json_run(text, path)]
    if '"bus_bw"' in text:
        raise SonicError(
            f"{path}: has nccl-tests' JSON after other text. Give the JSON as a file of its own."
        )
    if text.count("\n") > _MOST_LINES:
        raise SonicError(
            f"{path}: has over {_MOST_LINES:,} lines. Keep only the runs to be fitted."
        )
    parser = _TextParser()
    for number, (line, message) in enumerate(_lines(text), start=1):
        parser.read(number, line, message)
    return parser.runs


# A row is printed in three parts, so a launcher's tag or a message of NCCL's may fall inside it.
_TAG = re.compile(r"\[\d+,\d+\]<std(?:out|err)>:")
_MESSAGE = re.compile(r"[A-Za-z][\w.-]{0,63}+:\d+:\d+ \[-?\d+\] (?:\S+ ){0,2}NCCL [A-Z]+ ")

_NODES = re.compile(r"nRanks \d+ nNodes (\d+)")
_MEMBERS = re.compile(r"\bn[rR]anks (\d+)")
_ELLIPSIS = re.compile(r"\.\.\.|\N{HORIZONTAL ELLIPSIS}")
_PROGRAM = re.compile(r"Collective\s+test\s+(starting|concluded):\s+(\S+)")
_LAUNCH = re.compile(r"nThread\s+\d+\s+nGpus\s+(\d+)")
_AGGREGATED = re.compile(r"agg\s+iters:\s*(\d+)")
_UNALIGNED = re.compile(r"unalign:\s*[1-9]")
_BLOCKING = re.compile(r"Blocking\s+Enabled")
_RANK = re.compile(
    r"Rank\s+(?P<rank>\d+)\s+(?:Group\s+(?P<group>\d+)\s+)?(?:Pid\s+\d+\s+)?on\s+(?P<host>\S+)"
    r"\s+device\s+(?P<device>\d+)(?:\s+\[(?P<bus>\S*)\])?(?P<model>.*)"
)
_COLUMNS = re.compile(r"size\s+count\s+type\s(.*)algbw")
_END = re.compile(r"Out\s+of\s+bounds(?P<failed>\s+values\s*:\s*[1-9])?|Avg\s+bus")

_LABELS = (
    r"(?<![\w.,])(?P<size>\d{1,18}+)\s++(?P<count>\d{1,18}+)\s++(?P<type>[a-z]\w*+)"
    r"(?:\s++(?P<redop>[a-z]++))?(?:\s++(?P<root>-?\d{1,9}+))?"
)
# A figure gives up its decimals to keep its width, so 1,024.56 GB/s is printed as 1024.6.
_TIME = r"\d++(?:\.\d++)?(?:e[+-]\d\d)?"
_RATE = r"(?:\d++\.\d++|\d{5,6}+)"
_FIGURES = (
    rf"(?<!\S)(?P<us>{_TIME})\s++(?P<algbw>{_RATE})\s++(?P<busbw>{_RATE})"
    r"(?:(?=\s)|(?<=\.\d\d)$)(?P<rest>.*)"
)
_ROW = re.compile(rf"{_LABELS}\s++{_FIGURES}")
_ROW_START = re.compile(_LABELS)
_ROW_END = re.compile(_FIGURES)
_DTYPE_CELL = re.compile(rf"\d\s++(?:{'|'.join(_ELEMENT_BYTES)})\b")
_WRONG_COUNT = re.compile(r"\s+(?:[1-9]\d*|[\d.]+e\+(?!00)\d+)(?!\S)")
"""Matches a count of wrong elements. Old versions print a rounding error there, such as 2e-07."""


def _lines(text: str) -> Iterator[tuple[str, str]]:
    """Yields each line without launchers' tags, and apart from it any message of NCCL's there.

    A row that a message broke is given whole at its last line, so that lines keep their numbers.
    """
    start = ""
    # PowerShell's >> appends UTF-16 to whatever was there, and that is ASCII between NULs.
    for whole in _TAG.sub("", text.replace("\0", "")).split("\n"):
        line = whole[:_LONGEST_LINE]
        message = " NCCL " in line and _MESSAGE.search(line)
        if message:
            start = (start + line[: message.start()])[:_LONGEST_LINE]
            start = start if _DTYPE_CELL.search(start) else ""
            yield "", line[message.end() :]
        else:
            yield start + line, ""
            start = ""


@dataclass
class _TextParser:
    """Gathers lines into runs. Logs are cut anywhere, so any heading line may start a run."""

    runs: list[LoggedRun] = field(default_factory=list)
    interrupted: re.Match[str] | None = None
    """The start of a row that other output broke off before its figures."""
    overrides: set[str] = field(default_factory=set)
    """The settings in the commands and messages that were pasted before the next run."""

    def read(self, number: int, line: str, message: str) -> None:
        if "NCCL_" in line:
            self.overrides.update(_overrides_in(line))
        # A message after a run's end is of the next run, whose heading may be held in a buffer.
        if message and self.runs and not self.runs[-1].finished:
            _read_message(self.runs[-1], message)
        elif message:
            self.overrides.update(_overrides_in(message))
        elif line and not self._read_heading(number, line):
            self._read_results(number, line)

    def _run(self, number: int, *, is_new: bool) -> LoggedRun:
        """Returns the run that a line belongs to."""
        if is_new or not self.runs:
            self.runs.append(LoggedRun(number, overrides=self.overrides))
            self.overrides = set()
            self.interrupted = None
        return self.runs[-1]

    def _read_heading(self, number: int, line: str) -> bool:
        """Reads a line from above or below a table, and tells whether it was one."""
        last = self.runs[-1] if self.runs else LoggedRun(number)
        has_table = bool(last.rows or last.broken_rows)
        if rank := _RANK.search(line):
            run = self._run(number, is_new=has_table)
            run.ranks[int(rank["rank"])] = LoggedRank(
                rank["host"], int(rank["device"]), int(rank["group"] or 0), rank["bus"] or ""
            )
            run.models.add(" ".join(rank["model"].split()))
        elif program := _PROGRAM.search(line):
            self._run(number, is_new=program[1] == "starting").program = program[2]
        elif launch := _LAUNCH.search(line):
            run = self._run(number, is_new=has_table or bool(last.ranks or last.columns))
            run.gpus_per_thread = int(launch[1])
            self._read_options(line)
        elif columns := _COLUMNS.search(line):
            run = self._run(number, is_new=has_table)
            run.columns = tuple(columns[1].split())
            run.cpu_time = "cputime" in run.columns
        elif end := _END.search(line):
            last.finished = True
            last.wrong_results |= bool(end["failed"])
        else:
            # A terminal wraps the long line of options.
            if self.runs and not last.ranks:
                self._read_options(line)
            elif last.ranks and not (last.columns or has_table):
                last.is_elided |= bool(_ELLIPSIS.search(line))
            return False
        return True

    def _read_options(self, line: str) -> None:
        run = self.runs[-1]
        if aggregated := _AGGREGATED.search(line):
            run.aggregated = int(aggregated[1])
        run.unaligned |= bool(_UNALIGNED.search(line))
        run.blocking |= bool(_BLOCKING.search(line))

    def _read_results(self, number: int, line: str) -> None:
        """Reads a row or a part of one. What is recognisably a row is never passed over."""
        is_open = bool(self.runs) and not self.runs[-1].finished
        if row := _ROW.search(line):
            self.interrupted = None
            _add_row(self._run(number, is_new=not is_open), row, row)
        elif not is_open:
            return
        elif _DTYPE_CELL.search(line):
            self.interrupted = _ROW_START.search(line)
            self.runs[-1].broken_rows += 1
        elif figures := _ROW_END.search(line):
            if self.interrupted:
                self.runs[-1].broken_rows -= 1
                _add_row(self.runs[-1], self.interrupted, figures)
            elif _ROW_END.search(figures["rest"]):
                self.runs[-1].broken_rows += 1
            self.interrupted = None


def _read_message(run: LoggedRun, message: str) -> None:
    """Notes what one of NCCL's debug messages says of a run."""
    run.overrides.update(_overrides_in(message))
    if nodes := _NODES.search(message):
        run.nodes = max(run.nodes, int(nodes[1]))
    if members := _MEMBERS.search(message):
        run.members = max(run.members, int(members[1]))


def _overrides_in(text: str) -> set[str]:
    return set(map("=".join, _OVERRIDE.findall(text)))


def _add_row(run: LoggedRun, labels: re.Match[str], figures: re.Match[str]) -> None:
    rest = figures["rest"]
    run.wrong_results |= bool(_WRONG_COUNT.match(rest))
    row = ResultRow(
        nbytes=int(labels["size"]),
        elements=int(labels["count"]),
        dtype=labels["type"],
        redop=labels["redop"],
        root=int(labels["root"] or -1),
        seconds=float(figures["us"]) / 1e6,
        algbw=float(figures["algbw"]),
        busbw=float(figures["busbw"]),
        checked=tuple(cell != "N/A" for cell in rest.split()[:5:4]),
    )
    run.add(row)


class _JsonDevice(BaseModel):
    """The first rank of one process. The file does not list the process's other ranks."""

    rank: int = Field(ge=0)
    group: int = 0
    hostname: str
    device: int = Field(ge=0)
    device_hex: str = ""
    device_info: str = ""


class _JsonConfig(BaseModel):
    nthreads: int = Field(default=1, ge=1, le=_MOST_GPUS_PER_PROCESS)
    ngpus: int = Field(default=1, ge=1, le=_MOST_GPUS_PER_PROCESS)
    aggregated_iterations: int = 1
    blocking_collectives: bool = False
    maximum_bytes: int = 0
    devices: list[_JsonDevice]


class _JsonFigures(BaseModel):
    time: float = math.nan
    cpu_time: float | None = None
    alg_bw: float
    bus_bw: float
    nwrong: float | None = None


class _JsonResult(BaseModel):
    size: int = Field(ge=0, lt=10**18)
    count: int
    type: str
    redop: str | None = None
    root: int = -1
    out_of_place: _JsonFigures | None = None
    in_place: _JsonFigures | None = None


class _JsonFooter(BaseModel):
    count: int = 0
    """How many results were wrong."""


class _JsonReport(BaseModel):
    """The file that -J writes. New versions add keys, so unknown ones are allowed."""

    args: list[str] = []
    env: list[str] = []
    config: _JsonConfig
    results: list[object]
    """The rows are validated one by one, since an interrupted run ends in half a row."""
    out_of_bounds: _JsonFooter | None = None


def _parse_json_run(text: str, path: Path) -> LoggedRun:
    try:
        report = _JsonReport.model_validate(parse_json(text, str(path), kind=_KIND))
    except ValidationError as error:
        keys, message = first_mistake(error)
        raise SonicError(
            f"{path}: is not what the -J option of nccl-tests writes. "
            f"{'.'.join(map(str, keys))}: {message}"
        ) from None
    config = report.config
    run = LoggedRun(
        line=1,
        program=report.args[0] if report.args else "",
        gpus_per_thread=config.ngpus,
        aggregated=config.aggregated_iterations,
        blocking=config.blocking_collectives,
        overrides={found[0] for found in map(_OVERRIDE.match, report.env) if found},
        wrong_results=bool(report.out_of_bounds and report.out_of_bounds.count),
        ranks=_json_ranks(config, path),
        models={device.device_info for device in config.devices},
    )
    for result in report.results:
        try:
            _add_json_row(run, _JsonResult.model_validate(result))
        except ValidationError:
            run.broken_rows += 1
    # An interrupted run still closes its JSON, but writes no footer.
    reaches_end = any(row.nbytes >= config.maximum_bytes for row in run.rows)
    run.finished = report.out_of_bounds is not None or reaches_end
    return run


def _json_ranks(config: _JsonConfig, path: Path) -> dict[int, LoggedRank]:
    """Returns every rank, given that a process takes consecutive ranks and devices."""
    per_process = config.nthreads * config.ngpus
    if per_process * len(config.devices) > _MOST_LINES:
        raise SonicError(f"{path}: has over {_MOST_LINES:,} ranks. Give it as it was written.")
    ranks = {}
    for first in sorted(config.devices, key=lambda device: device.rank):
        for offset in range(per_process - first.rank % per_process):
            bus_id = f"{first.device_hex}+{offset}" if offset else first.device_hex
            place = LoggedRank(first.hostname, first.device + offset, first.group, bus_id)
            ranks[first.rank + offset] = place
    return ranks


def _add_json_row(run: LoggedRun, result: _JsonResult) -> None:
    figures = result.out_of_place or result.in_place
    if figures is None:
        run.broken_rows += 1
        return
    run.cpu_time |= figures.cpu_time is not None
    run.wrong_results |= any(one.nwrong for one in (figures, result.in_place) if one)
    row = ResultRow(
        nbytes=result.size,
        elements=result.count,
        dtype=result.type,
        redop=result.redop,
        root=result.root,
        seconds=figures.time / 1e6,
        algbw=figures.alg_bw,
        busbw=figures.bus_bw,
    )
    run.add(row)
