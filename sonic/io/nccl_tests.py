"""Reads logs of nccl-tests and rccl-tests as the times of collectives on a machine's PEs.

Each run's ranks are placed on the machine, and its collective is identified, since only recent
versions of nccl-tests name it. A run that timed something else than single collectives is skipped,
and one that may mislead is marked as in doubt.
"""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from pathlib import Path

from sonic.core.device import Device
from sonic.core.errors import SonicError
from sonic.core.formatting import counted, enumerated, short
from sonic.io.nccl_tests_output import LoggedRun, read_runs
from sonic.planner.cost.calibration.measurements import CollectiveTimes
from sonic.planner.cost.calibration.placement import LoggedRank, place_ranks, with_distinct_hosts
from sonic.planner.cost.collectives import bus_factor
from sonic.planner.ir.steps import Op
from sonic.topologies import catalog
from sonic.topologies.importers import gpu_models
from sonic.topologies.tree import Module

_COMMONEST_FIRST = tuple(dict.fromkeys((Op.ALL_REDUCE, Op.ALL_GATHER, *Op)))
_POINT_TO_POINT = (Op.ALL_TO_ALL, Op.SEND_RECV)
_VENDORS = {"nvidia": "sm_", "tesla": "sm_", "amd": "gfx", "instinct": "gfx", "radeon": "gfx"}
"""How the names of architectures begin, by a word in the name of a GPU."""
_FORM_FACTOR = re.compile(r"sxm|pcie|nvl")


@dataclass
class Logs:
    """The measurements in some logs, and what the user should know about them."""

    measured: list[CollectiveTimes] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)
    """A sentence for each part that was left out, which says why."""
    notes: list[str] = field(default_factory=list)
    """A sentence for each thing that was assumed, or looks amiss, in the parts that were kept."""


def read_logs(paths: Sequence[Path], root: Module) -> Logs:
    """Reads logs that were measured on the machine `root`, and refuses them if none is usable.

    The runs of one collective on the same PEs in one file make one sweep.
    """
    logs = Logs()
    for path in dict.fromkeys(paths):
        _read_log(path, root, logs)
    if not logs.measured:
        raise SonicError(" ".join(["no log can be used.", *logs.skipped]))
    return logs


def _read_log(path: Path, root: Module, logs: Logs) -> None:
    sweeps: dict[CollectiveTimes, list[tuple[int, float]]] = {}
    doubted: set[CollectiveTimes] = set()
    # A log may repeat its heading for every size, and should not repeat a remark with it.
    skipped: dict[str, int] = {}
    notes: dict[str, int] = {}
    for run in read_runs(path):
        try:
            sweep, doubts = _identify(run, path, root)
        except SonicError as error:
            skipped.setdefault(str(error), run.line)
            continue
        sweeps.setdefault(sweep, []).extend((row.nbytes, row.seconds) for row in run.rows)
        if doubts:
            doubted.add(sweep)
        for remark in (*_setup_notes(run), *doubts):
            notes.setdefault(remark, run.line)
    if not sweeps and not skipped:
        logs.skipped.append(
            f"{path}: holds no table of nccl-tests. Give what all_reduce_perf or the like printed."
        )
    logs.skipped += [f"{path}:{line}: {reason}" for reason, line in skipped.items()]
    logs.notes += [f"{path}:{line}: {remark}" for remark, line in notes.items()]
    for sweep, rows in sweeps.items():
        nbytes, seconds = zip(*sorted(rows), strict=True)
        whole = replace(sweep, nbytes=nbytes, seconds=seconds, in_doubt=sweep in doubted)
        logs.measured.append(whole)


def _identify(run: LoggedRun, path: Path, root: Module) -> tuple[CollectiveTimes, list[str]]:
    """Returns the sweep that a run belongs to, as yet without times, and reasons to doubt it."""
    _refuse_other_timings(run)
    logged = _ranks(run)
    ranks = with_distinct_hosts(logged)
    hosts = len({rank.host for rank in ranks})
    if run.nodes > hosts:
        raise SonicError(
            f"NCCL counted {run.nodes} nodes in this run, and its Rank lines show "
            f"{counted(hosts, 'host')}. Give each host its own name, and run it again."
        )
    doubts = list(_doubts(run))
    if ranks != logged:
        doubts.append(
            "this run names one GPU of one host more than once, so each repeat is taken for "
            "another host of that name. If ranks shared a GPU, run it again with a GPU for each."
        )
    try:
        groups = place_ranks(ranks, root)
    except SonicError as error:
        if ranks == logged:
            raise
        raise SonicError(f"{doubts[-1]} Otherwise {error}") from None
    op, *others = _possible_ops(run, len(groups[0]), path.name)
    if others:
        doubts.append(
            f"this run may be {' or '.join([op, *others])}, and is taken for {op}. "
            "If it is not, put the collective in the file's name."
        )
    # The bus bandwidth of any other collective has confirmed the number of ranks.
    if run.is_elided and bus_factor(op, 2) == bus_factor(op, 3):
        doubts.append(
            f"an ellipsis follows this run's Rank lines, which show {len(ranks)} ranks. "
            "If it had more, its times are of another link: give the whole log."
        )
    devices = list(dict.fromkeys(root.device_at(pe) for group in groups for pe in group))
    doubts += [
        f"this ran on {short(model, 60)}, and the machine has {devices[0].name}. Check --machine."
        for model in sorted(run.models)
        if all(_is_another_gpu(model, device) for device in devices)
    ]
    return CollectiveTimes(str(path), op, groups, (), (), run.gpus_per_thread > 1), doubts


def _refuse_other_timings(run: LoggedRun) -> None:
    """Refuses a run that does not give the time of one collective at any size."""
    if run.cpu_time:
        raise SonicError(
            "this run reports cputime, which is the launch and not the collective. "
            "Run it again without -C."
        )
    if run.aggregated > 1:
        raise SonicError(
            f"this run has agg iters: {run.aggregated}, so each time is a share of one launch of "
            "that many collectives, and not the time of one. Run it again with -m 1."
        )
    if not run.rows:
        raise SonicError("this run has no whole row of results. Run it again.")


def _ranks(run: LoggedRun) -> list[LoggedRank]:
    """Returns the ranks of a run in order, and refuses a run whose groups cannot be used."""
    if not run.ranks or max(run.ranks) >= len(run.ranks):
        raise SonicError(
            'this run lacks "Rank … on host" lines, which say where it ran. Give the whole log.'
        )
    ranks = [run.ranks[number] for number in range(len(run.ranks))]
    sizes = set(Counter(rank.group for rank in ranks).values())
    if run.members > len(ranks):
        raise SonicError(
            f"NCCL counted {run.members} ranks in this run, and its Rank lines show {len(ranks)}. "
            "Give the whole log."
        )
    if sizes == {1}:
        raise SonicError("this run has one rank to a group, so it used no link. Run it on more.")
    if len(sizes) > 1:
        raise SonicError("this run's groups differ in size. Split its ranks evenly.")
    return ranks


def _doubts(run: LoggedRun) -> Iterator[str]:
    """Yields a remark on each thing that may make a run's times wrong or incomplete."""
    if not run.finished:
        yield "this run is cut short. The rows that it has are used."
    if run.broken_rows:
        yield f"{counted(run.broken_rows, 'row')} of this run cannot be read. The rest are used."
    if run.wrong_results:
        yield "this run computed wrong results. Find the fault, and run it again."
    if run.blocking:
        yield "the host waited for each collective, and the times include that. Run it without -z."
    if run.unaligned:
        yield "this run misaligned its buffers, which slows NCCL. Run it with unalign: 0."


def _setup_notes(run: LoggedRun) -> Iterator[str]:
    """Yields a remark on each choice that makes a run's times hold only for jobs run like it."""
    if run.gpus_per_thread > 1:
        yield (
            f"one thread drove {run.gpus_per_thread} GPUs, which slows small collectives. "
            "If you run a process for each GPU, measure that way, with mpirun and -g 1."
        )
    if run.overrides:
        yield (
            f"this ran with {enumerated(sorted(run.overrides))}, which limits NCCL's choices. "
            "If your jobs do not, measure without."
        )


@lru_cache(maxsize=256)
def _is_another_gpu(model: str, device: Device) -> bool:
    """Tells whether the GPU that a log calls `model` is evidently not the machine's device."""
    if gpu_models.is_unlike(model, device.architecture) or (model and device.kind == "cpu"):
        return True
    prefixes = tuple(_VENDORS[word] for word in _words(model) if word in _VENDORS)
    if prefixes and device.architecture and not device.architecture.startswith(prefixes):
        return True
    if device.name not in catalog.pe_names():
        return False
    # The name of a catalog PE holds its chip, which is the first word with a digit.
    name = (gpu_models.named(model) or model).lower()
    chip = next((word for word in _words(name) if not word.isalpha()), None)
    form_factors = set(_FORM_FACTOR.findall(f"{name} {device.name}"))
    return chip not in (None, *_words(device.name)) or len(form_factors) > 1


def _possible_ops(run: LoggedRun, members: int, file_name: str) -> list[Op]:
    """Returns the collectives that a run could have timed, the commonest first."""
    # A build may add any suffix to "all_reduce_perf". A program of another name says nothing.
    program = re.split(r"[/\\]", run.program)[-1]
    test, is_test, _ = program.partition("_perf")
    ops = list(_COMMONEST_FIRST)
    if is_test:
        named = [op for op in ops if _letters(test).endswith(_letters(op))]
        if not named:
            raise SonicError(f"Sonic has no model of {short(program)}. Run all_reduce_perf.")
        ops = [max(named, key=len)]
    # Both rates are rounded to 0.01 GB/s or five digits, which the fastest row suffers from least.
    row = max(run.rows, key=lambda row: row.algbw)
    rounding = max(0.02, 2e-4 * row.busbw)
    ops = [op for op in ops if abs(row.algbw * bus_factor(op, members) - row.busbw) < rounding]
    if not ops:
        raise SonicError(
            f"a busbw of {row.busbw} for an algbw of {row.algbw} does not fit "
            f"{short(program) or 'any collective'} on its {members} ranks. Keep every Rank line."
        )
    for fits in _clues(run, f"{program} {file_name}"):
        if len(ops) > 1:
            ops = [op for op in ops if fits(op)] or ops
    return ops


def _clues(run: LoggedRun, names: str) -> Iterator[Callable[[Op], bool]]:
    """Yields tests that the run's collective should pass, the surest first.

    Versions of nccl-tests differ, so the caller skips a test that no collective passes.
    """
    row = run.rows[-1]
    yield lambda op: row.is_split == (op.moves_pieces or op is Op.ALL_TO_ALL)
    yield lambda op: (row.root >= 0) == (op in (Op.BROADCAST, Op.REDUCE, Op.SCATTER, Op.GATHER))
    # sendrecv_perf prints "sum", and sums nothing.
    yield lambda op: (row.redop not in (None, "none")) == op.sums or op is Op.SEND_RECV
    if run.columns and "root" not in run.columns:
        # In such old versions, only tests that sum and alltoall_perf have a "redop" column.
        has_redop = "redop" in run.columns
        yield lambda op: has_redop == (op.sums or op is Op.ALL_TO_ALL)
    if len(row.checked) == 2 and row.checked[0]:
        # Point-to-point tests cannot run in place, so that result is never verified.
        yield lambda op: row.checked[1] != (op in _POINT_TO_POINT)
    yield lambda op: op is _op_named_in(names)


@lru_cache(maxsize=256)
def _op_named_in(names: str) -> Op | None:
    """Returns the collective with the longest name that some names of files contain."""
    return max((op for op in Op if _letters(op) in _letters(names)), key=len, default=None)


def _letters(name: str) -> str:
    return re.sub(r"[^a-z]", "", name.lower())


def _words(name: str) -> list[str]:
    return re.findall(r"[a-z\d]+", name.lower())
