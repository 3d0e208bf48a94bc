"""`sonic plan`."""

from typing import Any

from sonic.cli import options
from sonic.cli.source import elementwise, read_model, read_source
from sonic.core.errors import SonicError
from sonic.core.operations import Operation
from sonic.planning import plan
from sonic.topologies.machine import LOCAL, Machine


def command(
    file: options.File = None,
    shape: options.Shape = None,
    model: options.Model = None,
    sparsity: options.Sparsity = None,
    op: options.OpName = "matmul",
    dtype: options.DTypeName = None,
    machine: options.MachineName = LOCAL,
    batch: options.Batch = "16",
    data: options.DataPlacement = "all",
    shards: options.Shards = None,
    uses: options.Uses = None,
    deadline: options.Deadline = None,
    tolerance: options.Tolerance = None,
    reserve: options.Reserve = None,
    select: options.Select = None,
    settings: options.Set = None,
    as_json: options.Json = False,
) -> None:
    """Decide whether and how to split a weight or a model, and say why.

    The output of --json is a plan file, which sonic.Plan.load or sonic.ModelPlan.load reads.
    """
    where = options.adjusted(Machine.load(machine), settings, select)
    mix, ends = options.parse_batch(batch), options.parse_data(data)
    within = options.parse_deadline(deadline)
    weight: Any
    if model is not None and op != Operation.MATMUL:
        raise SonicError("--op is for a --shape. Leave it out with --model.")
    if model is not None:
        weight = read_model(model, file, shape, sparsity, dtype)
    elif op == Operation.MATMUL:
        weight = read_source(file, shape, sparsity, dtype).stand_in
    else:
        weight = elementwise(op, file, shape, sparsity, dtype)
    asked: dict[str, Any] = {"data": ends, "uses": uses, "deadline": within, "reserve": reserve}
    chosen = plan(weight, where, batch=mix, shards=shards, tolerance=tolerance, **asked)
    if as_json:
        options.print_json(chosen.to_dict())
    else:
        print(chosen.explain())
