"""What each rank does on its host: calibrate, then time every plan and DTensor's two splits."""

import json
import os
import sys
from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from sonic.bench.links.cases import Case, every_plan, problem_of
from sonic.bench.links.hosts import RANKS
from sonic.bench.links.verdicts import Contender, Contest
from sonic.core.errors import SonicError
from sonic.core.files import write_atomically
from sonic.measure.ranks import largest
from sonic.measure.timer import time_calls
from sonic.planner.calibration import calibrate
from sonic.runtime.builder import build
from sonic.runtime.distributed import rank_and_ranks
from sonic.runtime.trial import relative_error
from sonic.runtime.worker import join
from sonic.surveying import survey
from sonic.topologies.machine import Machine

JOB, NOMINAL, CALIBRATED, CONTESTS = "job.json", "nominal.yaml", "calibrated.yaml", "contests.jsonl"

_CPU = torch.device("cpu")
_CHECKED_ROWS = 16


def _calibrated(folder: Path) -> Machine:
    nominal = Machine.load(folder / NOMINAL)
    if measured := survey(nominal):
        write_atomically(
            folder / CALIBRATED, calibrate(nominal, measured, folder / CALIBRATED).text
        )
    dist.barrier()
    return Machine.load(folder / CALIBRATED)


def _peers(weight: Tensor, mesh: DeviceMesh) -> dict[str, nn.Module]:
    """Like Sonic's layers, they take all of `x` on every rank and leave all of `y` there."""
    styles = {
        "DTensor, column-wise": ColwiseParallel(output_layouts=Replicate()),
        "DTensor, row-wise": RowwiseParallel(input_layouts=Replicate()),
    }
    found = {}
    for name, style in styles.items():
        linear = nn.Linear(weight.shape[1], len(weight), bias=False, device="meta")
        linear.weight = nn.Parameter(weight, requires_grad=False)
        found[name] = parallelize_module(linear, mesh, style, src_data_rank=None)
    return found


def _contest(case: Case, machine: Machine, mesh: DeviceMesh, rounds: int) -> Contest:
    problem, generator = problem_of(case, machine), torch.Generator().manual_seed(0)
    plans, shape, batch = every_plan(problem), problem.workload.shape, case.batch
    weight, x = (torch.randn(rows, shape[1], generator=generator) for rows in (shape[0], batch))
    layers = {name: build(plan, weight) for name, plan in plans.items()} | _peers(weight, mesh)
    checked, outputs = slice(None, None, max(1, batch // _CHECKED_ROWS)), {}

    def call(name: str, layer: Callable[[Tensor], Tensor]) -> None:
        # Reading `y` also waits for it, which DTensor would otherwise put off.
        outputs[name] = layer(x)[checked] + 0

    calls = {name: [partial(call, name, layer)] for name, layer in layers.items()}
    barrier = partial(largest, 0, _CPU)
    timings = time_calls(calls, _CPU, rounds=rounds, repeats=1, before_round=barrier)
    contenders = []
    for name, timing in timings.items():
        if not (error := relative_error(outputs[name], x[checked], weight, None)) < 1e-5:
            raise SonicError(f"{name} has a relative error of {error:.1e}, so its time is void.")
        samples = tuple(largest(seconds, _CPU) for seconds in timing.samples)
        if (plan := plans.get(name)) is None:
            contenders.append(Contender(name, samples))
        else:
            layout = plan.layout
            place = f"{layout.grid} on {layout.pes.tolist()}"
            contenders.append(Contender(name, samples, plan.seconds, layout.grid.shape, place))
    return Contest(machine.name, shape, batch, tuple(contenders))


def start(folder: Path) -> Machine:
    """Joins the other ranks, and calibrates the machine with them."""
    # Left to the scheduler, ranks that wake together may all take turns on one core.
    cores = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, cores[rank_and_ranks()[0] % len(cores) :: RANKS])
    join(folder, _CPU)
    return _calibrated(folder)


def _work(folder: Path) -> None:
    job, machine = json.loads((folder / JOB).read_text()), start(folder)
    mesh = init_device_mesh("cpu", (RANKS,))
    for case in job["cases"]:
        with torch.no_grad():
            contest = _contest(Case(*case), machine, mesh, job["rounds"])
        if dist.get_rank() == 0:
            with (folder / CONTESTS).open("a") as file:
                print(json.dumps(asdict(contest)), file=file)
    dist.destroy_process_group()


if __name__ == "__main__":
    _work(Path(sys.argv[1]))
