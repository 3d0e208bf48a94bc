"""Checks and times collectives over symmetric memory against NCCL, as building a layer does.

`python -m sonic.api.peer_profile FOLDER` is one of the ranks that `profile_local_gpus` starts.
"""

import json
import sys
import tempfile
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import groupby
from pathlib import Path
from typing import Any

import torch

from sonic.api.run.worker import join
from sonic.core.formatting import format_bytes, format_seconds, format_table
from sonic.distributed.groups import Communicator, connect, whole_job
from sonic.distributed.launcher import launch
from sonic.distributed.methods import backend_of
from sonic.distributed.selection import checked_tuner
from sonic.distributed.symmetric.memory import Absent, Unavailable
from sonic.planner.cost.collectives.symmetric import MOST_MEMBERS

_DTYPE = torch.float16


@dataclass(frozen=True)
class PeerProfile:
    """Holds what one group of ranks found. Its sums have fp32 terms, and all results are fp16."""

    members: int
    problem: str | None = None
    """Why symmetric memory cannot be used, if it cannot."""
    failed: bool = False
    """Whether the hardware should have allowed it."""
    times: list[dict[str, Any]] = field(default_factory=list)
    """Each has an `op`, its `bytes`, and the `seconds` of each method by name."""

    def __str__(self) -> str:
        if self.problem:
            return f"{self.members} GPUs have no symmetric memory: {self.problem}."
        tables = [f"Among {self.members} GPUs, symmetric memory gave the right bits."]
        for op, group in groupby(self.times, lambda row: row["op"]):
            rows = list(group)
            lines = [(op, *rows[0]["seconds"], "fastest")]
            for row in rows:
                seconds = row["seconds"]
                times = map(format_seconds, seconds.values())
                lines.append((format_bytes(row["bytes"]), *times, min(seconds, key=seconds.get)))
            tables.append(format_table(lines))
        return "\n\n".join(tables)


def profile_peers(device: torch.device, counts: Iterable[int]) -> list[PeerProfile]:
    """Profiles the first so many ranks of the job, for each count. Every rank must call it.

    A rank gets the profiles of the groups that it is in.
    """
    job = whole_job()
    sizes = sorted({min(count, MOST_MEMBERS) for count in counts if count > 1})
    connect([tuple(range(size)) for size in sizes], device)
    return [_profile(Communicator(job, range(size)), device) for size in sizes if job.pe < size]


def profile_local_gpus(gpus: int) -> PeerProfile:
    """Starts a rank on each of this computer's GPUs, and profiles them."""
    with tempfile.TemporaryDirectory(prefix="sonic-") as name:
        launch(["-m", __name__, name], min(gpus, MOST_MEMBERS), Path(name))
        return PeerProfile(**json.loads(Path(name, "profile.json").read_text()))


def _profile(ranks: Communicator, device: torch.device) -> PeerProfile:
    try:
        samples = checked_tuner(ranks, device, _DTYPE).time()
    except Unavailable as problem:
        return PeerProfile(ranks.size, str(problem), not isinstance(problem, Absent))
    backend = backend_of(ranks.group, device)
    times = [
        {"op": op, "bytes": nbytes, "seconds": {one.shot or backend: one.seconds for one in rivals}}
        for (op, nbytes), rivals in groupby(samples, lambda one: (one.op, one.nbytes))
    ]
    return PeerProfile(ranks.size, times=times)


def _report(folder: Path) -> None:
    job = whole_job()
    device = torch.device("cuda", job.rank % torch.cuda.device_count())
    join(folder, device)
    [profile] = profile_peers(device, [len(job)])
    if job.rank == 0:
        (folder / "profile.json").write_text(json.dumps(vars(profile)))
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    _report(Path(sys.argv[1]))
