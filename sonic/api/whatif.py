"""Implements `sonic.whatif`, which parses a sweep's options, runs it and shows its progress."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import count
from typing import TYPE_CHECKING

from sonic.api.plan import as_workload
from sonic.core.alignment import MAX_PADDING
from sonic.core.errors import SonicError
from sonic.core.progress import progress_bar
from sonic.planner.ir.usage import IOPlacement
from sonic.planner.ir.workload import OperatorGraph
from sonic.planner.search.options import Options
from sonic.planner.serving.options import SERVING_KEYS, ServingOptions, serving_values
from sonic.planner.whatif.failures import as_pe_list, parse_faults
from sonic.planner.whatif.spec import SweepSpec, validated
from sonic.planner.whatif.sweep import run_sweep
from sonic.planner.whatif.variables import Variable, variables_of
from sonic.reports.sweep import Sweep
from sonic.topologies.machine import LOCAL, Machine

if TYPE_CHECKING:
    from sonic.nn.weights import WeightLike

MachineLike = Machine | str | os.PathLike[str]


def whatif(
    weight: "WeightLike | OperatorGraph",
    machines: MachineLike | Iterable[MachineLike] = LOCAL,
    *,
    vary: Mapping[str, object] | None = None,
    batch: int | Mapping[int, float] = 16,
    data: str | tuple[str, str] = "all",
    shards: int | None = None,
    uses: int | None = None,
    deadline: str | float | None = None,
    tolerance: float | None = None,
    reserve: str | float | None = None,
    max_padding: float = MAX_PADDING,
    activations: str | None = None,
    input_tokens: int | None = None,
    output_tokens: int | None = None,
    users: int | None = None,
    static: bool = False,
    tp: int | None = None,
    pp: int | None = None,
    ep: int | None = None,
    dp: int | None = None,
    kv_dtype: str | None = None,
    engine: str | None = None,
    max_ttft: str | float | None = None,
    max_tpot: str | float | None = None,
    top_k: int | None = None,
    routing: object = None,
    fewest: bool | None = None,
    bottleneck: bool | None = None,
    remove_pe: int | Iterable[int] | None = None,
    slow_pe: Mapping[int, float] | None = None,
    slow_link: Mapping[tuple[int, int], float] | None = None,
    progress: bool | None = None,
) -> Sweep:
    """Plans a workload on each machine at each combination of values, and says what follows.

    Options that `sonic.plan` has mean the same here.

    Args:
        weight: all that `sonic.plan` takes. A real weight is inspected once.
        machines: one or several, each a `Machine`, a catalog name, a path or "local".
        vary: for each path of the machine, or for "batch", "sparsity", "dtype", "weights",
            "activations", "data", "shards", "uses" or any option of serving, a list of values or
            a range such as "25GB/s..450GB/s".
        fewest: whether to find the fewest PEs that serve `users` within the limits. By default
            that is done if `users` is given, and nothing is varied or fails.
        bottleneck: whether to rank the machine's figures by what doubling each would gain.
            By default that is done if nothing else is asked.
        remove_pe: a PE that fails, or several that each fail alone.
        slow_pe: `{3: 2}` asks what happens if PE 3 runs at half its speed.
        slow_link: `{(0, 1): 4}` asks the same of the link from PE 0 to PE 1, at a quarter.
        progress: whether to show a bar. By default there is one on a terminal.
    """
    named = _named(machines)
    load = serving_values(locals())
    is_serving = input_tokens is not None or output_tokens is not None
    variables = variables_of(
        {} if vary is None else vary, list(named.values()), is_serving=is_serving
    )
    options = Options.parse(
        batch, data, shards, uses, deadline, tolerance, reserve, max_padding, activations
    )
    degrees = {} if top_k is None else {key: load.pop(key) for key in ("tp", "ep")}
    options = options.with_load(top_k, routing, **degrees)
    of_load = [one for one in variables if one.path not in degrees]
    options = replace(options, serving=_serving_options(load, of_load))
    if fewest and not (users or any(variable.path == "users" for variable in variables)):
        raise SonicError(
            "fewest finds the PEs for a number of users, and there is none. Give users, "
            "input_tokens and output_tokens."
        )
    removed = as_pe_list(remove_pe)
    faults = {name: parse_faults(one, removed, slow_pe, slow_link) for name, one in named.items()}
    placements = [data, *(v.setting for one in variables if one.path == "data" for v in one.values)]
    # Data that is not on all PEs needs the closest look at the weight.
    closest = min(map(IOPlacement.parse, placements), key=lambda one: one.repeats)
    workload = options.routed(as_workload(weight, closest))
    spec = validated(SweepSpec(workload, named, options, variables))
    if bottleneck is None:
        asks_size = bool(users and (max_ttft or max_tpot)) if fewest is None else fewest
        bottleneck = len(named) == 1 and not (variables or asks_size or any(faults.values()))
    with progress_bar(progress) as on_step:
        result = run_sweep(
            spec, with_bottlenecks=bottleneck, fewest=fewest, faults=faults, progress=on_step
        )
    return Sweep(result)


def _serving_options(
    given: Mapping[str, object], variables: Sequence[Variable]
) -> ServingOptions | None:
    """Parses the serving options. A length that is only varied starts at its first value."""
    varied = {one.path: one.values[0].setting for one in variables if one.path in SERVING_KEYS}
    lengths = {key: varied.get(key) for key in ("input_tokens", "output_tokens") if not given[key]}
    found = ServingOptions.parse(**{**given, **{k: v for k, v in lengths.items() if v}})
    if found is None and varied:
        raise SonicError(
            f"{next(iter(varied))} is an option of serving, which needs the lengths of a request. "
            "Give input_tokens and output_tokens too."
        )
    return found


def _named(machines: MachineLike | Iterable[MachineLike]) -> dict[str, Machine]:
    """Loads the machines and keys them by name, numbering any that share one."""
    is_one = isinstance(machines, str) or not isinstance(machines, Iterable)
    named: dict[str, Machine] = {}
    for machine in map(Machine.load, [machines] if is_one else machines):  # type: ignore[arg-type]
        names = (machine.name + f" #{number}" * (number > 1) for number in count(1))
        named[next(name for name in names if name not in named)] = machine
    if not named:
        raise SonicError('there is no machine. Give one or several, as in ["dgx-h100"].')
    return named
