"""What each rank does to time a compressed plan beside the exact one."""

import json
import sys
from dataclasses import asdict
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor

from sonic.bench.links.gains import TOLERANCE, Gain, Layer
from sonic.bench.links.hosts import RANKS
from sonic.bench.links.rank import CONTESTS, JOB, start
from sonic.core.errors import SonicError
from sonic.kernels.linear import ShardLinear
from sonic.measure.ranks import largest
from sonic.measure.timer import Timing, time_calls
from sonic.planner.plan import Plan
from sonic.planner.tables import split_name
from sonic.planner.workload import Workload
from sonic.planning import plan
from sonic.runtime.builder import build
from sonic.runtime.trial import relative_error
from sonic.topologies.machine import Machine

_CPU = torch.device("cpu")


def plans_for(case: Layer, machine: Machine) -> dict[str, Plan]:
    """Each is the planner's own choice, on PEs with just the memory for a split over all."""

    def on(where: Machine, tolerance: float | None, shards: int | None = None) -> Plan:
        work, batch = Workload.matmul(case.shape), case.batch
        return plan(work, where, batch=batch, data=case.data, shards=shards, tolerance=tolerance)

    needed = on(machine, TOLERANCE, RANKS).memory_bytes
    small = machine.with_values({"process.memory.capacity": f"{needed + 1024} B"})
    found = {"exact": on(small, None), "compressed": on(small, TOLERANCE)}
    if not any(one.grid.size == 1 and one.missing_bytes for one in found["exact"].alternatives):
        raise SonicError(f"{case} fits on one PE, so it shows nothing. Use a smaller batch.")
    return found


def _gain(case: Layer, machine: Machine, rounds: int) -> Gain:
    plans, generator = plans_for(case, machine), torch.Generator().manual_seed(0)
    lengths, width = (case.shape[0], case.batch), case.shape[1]
    weight, x = (torch.randn(rows, width, generator=generator).half() for rows in lengths)
    layers = {name: build(one, weight) for name, one in plans.items()}
    calls = {name: [partial(layer, layer.scatter(x))] for name, layer in layers.items()}
    errors = {}
    for name, [call] in calls.items():
        y = call()
        error = 0.0 if y is None else relative_error(layers[name].gather(y), x, weight, None)
        errors[name] = largest(error, _CPU)
    # The exact plan without its collectives.
    rows = plans["exact"].shards[0].batch.length
    shards = [one for one in layers["exact"].modules() if isinstance(one, ShardLinear)]
    calls["compute"] = [partial(_products, shards, x[:rows])]
    barrier = partial(largest, 0, _CPU)
    timings = time_calls(calls, _CPU, rounds=rounds, repeats=1, before_round=barrier)
    slowest = {n: Timing(tuple(largest(s, _CPU) for s in t.samples)) for n, t in timings.items()}
    return Gain(
        machine=machine.name,
        layer=str(case),
        splits={name: split_name(one.outcome) for name, one in plans.items()},
        predicted_seconds={name: one.seconds for name, one in plans.items()},
        samples={name: timing.samples for name, timing in slowest.items()},
        errors=errors,
    )


def _products(shards: list[ShardLinear], x: Tensor) -> None:
    for shard in shards:
        shard(x[:, : shard.in_features])


def _work(folder: Path) -> None:
    job, machine = json.loads((folder / JOB).read_text()), start(folder)
    for shape, batch, data in job["cases"]:
        with torch.no_grad():
            gain = _gain(Layer(tuple(shape), batch, tuple(data)), machine, job["rounds"])
        if dist.get_rank() == 0:
            with (folder / CONTESTS).open("a") as file:
                print(json.dumps(asdict(gain)), file=file)
    dist.destroy_process_group()


if __name__ == "__main__":
    _work(Path(sys.argv[1]))
