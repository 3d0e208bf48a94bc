"""`sonic plan`."""

from sonic.cli import options
from sonic.cli.source import elementwise, read_source
from sonic.core.operations import Operation
from sonic.planning import plan
from sonic.topologies.machine import LOCAL, Machine


def command(
    file: options.File = None,
    shape: options.Shape = None,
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
    select: options.Select = None,
    settings: options.Set = None,
    as_json: options.Json = False,
) -> None:
    """Decide whether and how to split a weight, and say why.

    The output of --json is a plan file, which sonic.Plan.load reads.
    """
    where = options.adjusted(Machine.load(machine), settings, select)
    mix, ends = options.parse_batch(batch), options.parse_data(data)
    within = options.parse_deadline(deadline)
    read = read_source(file, shape, sparsity, dtype) if op == Operation.MATMUL else None
    weight = read.stand_in if read else elementwise(op, file, shape, sparsity, dtype)
    chosen = plan(
        weight,
        where,
        batch=mix,
        data=ends,
        shards=shards,
        uses=uses,
        deadline=within,
        tolerance=tolerance,
    )
    if as_json:
        options.print_json(chosen.to_dict())
    else:
        print(chosen.explain())
