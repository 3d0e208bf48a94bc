"""`sonic whatif` sweeps, compares and stresses machines, through `sonic.whatif`."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

from typer import Option

from sonic.cli import options
from sonic.cli.source import WorkloadOptions
from sonic.core.alignment import MAX_PADDING
from sonic.core.errors import SonicError
from sonic.io.model_folder import files_of
from sonic.planner.serving.options import serving_values
from sonic.topologies.machine import LOCAL, Machine

Machines = Annotated[
    list[str] | None,
    Option("--machine", help='A catalog name, a YAML file or "local". Repeat it to compare.'),
]
Vary = Annotated[
    list[str] | None,
    Option(
        metavar="PATH=VALUES",
        help="A path as for --set, or batch, sparsity, dtype, weights, activations, data, shards, "
        "uses or an option of serving; and a list such as 2,4,8 or a range such as "
        "25GB/s..450GB/s, which :12, :x2 or :+25GB/s may follow.",
    ),
]
Fewest = Annotated[
    bool | None,
    Option(
        "--fewest/--no-fewest",
        help="Find the fewest PEs that serve --users within the limits.  "
        "[default: if nothing is varied]",
        show_default=False,
    ),
]
Bottleneck = Annotated[
    bool | None,
    Option(
        "--bottleneck/--no-bottleneck",
        help="Rank figures by what doubling each gains.  [default: if nothing else is asked]",
        show_default=False,
    ),
]
RemovePE = Annotated[list[int] | None, Option(metavar="PE", help="What if this PE fails?")]
SlowPE = Annotated[
    list[str] | None, Option(metavar="PE=FACTOR", help="3=2: what if PE 3 has half its speed?")
]
SlowLink = Annotated[
    list[str] | None,
    Option(metavar="PE-PE=FACTOR", help="0-1=4: what if this link has a quarter of its bandwidth?"),
]
Csv = Annotated[Path | None, Option(metavar="OUT", help="Also write the points as CSV.")]
Out = Annotated[
    list[Path] | None,
    Option("--out", "-o", metavar="FILE", help="Also write a .png, .svg, .csv, .json or .html."),
]

_PE = r"\s*(\d{1,18})\s*"
_FACTOR = r"=\s*(\d+\.?\d*|\.\d+)\s*[x×]?\s*"


def command(
    file: options.File = None,
    shape: options.Shape = None,
    model: options.Model = None,
    sparsity: options.Sparsity = None,
    op: options.OpName = "matmul",
    dtype: options.DTypeName = None,
    weights: options.Weights = None,
    activations: options.Activations = None,
    routing: options.RoutingName = None,
    top_k: options.TopK = None,
    machines: Machines = None,
    batch: options.Batch = "16",
    data: options.DataPlacement = "all",
    shards: options.Shards = None,
    uses: options.Uses = None,
    deadline: options.Deadline = None,
    tolerance: options.Tolerance = None,
    reserve: options.Reserve = None,
    max_padding: options.MaxPadding = MAX_PADDING,
    input_tokens: options.InputTokens = None,
    output_tokens: options.OutputTokens = None,
    users: options.Users = None,
    static: options.Static = False,
    tp: options.Tp = None,
    pp: options.Pp = None,
    ep: options.Ep = None,
    dp: options.Dp = None,
    kv_dtype: options.KvDtype = None,
    engine: options.Engine = None,
    max_ttft: options.MaxTtft = None,
    max_tpot: options.MaxTpot = None,
    select: options.Select = None,
    settings: options.Set = None,
    vary: Vary = None,
    fewest: Fewest = None,
    bottleneck: Bottleneck = None,
    remove_pe: RemovePE = None,
    slow_pe: SlowPE = None,
    slow_link: SlowLink = None,
    html: options.Html = None,
    csv: Csv = None,
    out: Out = None,
    as_json: options.Json = False,
) -> None:
    """Sweep figures, compare machines, and find break-evens, bottlenecks and what faults cost.

    With --input-tokens and --output-tokens, it answers in tokens a second and their cost.
    """
    from sonic.api.whatif import whatif
    from sonic.reports.sweep import format_of

    asked = [(html, "html"), (csv, "csv"), *((path, None) for path in out or ())]
    files = [(path, format_of(path, format)) for path, format in asked if path is not None]
    loaded = [Machine.load(one) for one in machines or [LOCAL]]
    where = options.each_adjusted(loaded, settings, select)
    options.check_outputs([path for path, _ in files], where, [file, *files_of(model)])
    varied = options.parse_vary(vary or ())
    pes = _parse_faults(slow_pe, _PE, "--slow-pe", "3=2")
    links = _parse_faults(slow_link, f"{_PE}-{_PE}", "--slow-link", "0-1=4")
    if model and "sparsity" in varied and not (bottleneck or remove_pe or pes or links):
        # No point needs the checkpoint's own zeros, so its config is enough.
        sparsity = sparsity or "dense"
    given = WorkloadOptions(file, shape, model, sparsity, op, dtype, weights, routing)
    of_stack = given.routing_of_stack(top_k)
    sweep = whatif(
        given.read(),
        where,
        vary=varied,
        batch=options.parse_batch(batch),
        data=options.parse_data(data),
        shards=shards,
        uses=uses,
        deadline=deadline,
        tolerance=tolerance,
        max_padding=max_padding,
        reserve=reserve,
        activations=activations,
        top_k=top_k,
        routing=of_stack,
        fewest=fewest,
        bottleneck=bottleneck,
        remove_pe=remove_pe,
        slow_pe={pe: factor for (pe,), factor in pes.items()},
        slow_link={(first, second): factor for (first, second), factor in links.items()},
        **serving_values(locals()),
    )
    for path, format in files:
        sweep.save(path, format=format)
    if as_json:
        options.print_json(sweep.to_dict())
    else:
        print(sweep)


def _parse_faults(
    texts: Sequence[str] | None, place: str, option: str, example: str
) -> dict[tuple[int, ...], float]:
    """Parses each PLACE=FACTOR, where `place` is a pattern with a group for each PE."""
    found = {}
    for text in texts or ():
        match = re.fullmatch(place + _FACTOR, text)
        if not match:
            raise SonicError(f'{option} "{text}" is not a place and a factor, as in {example}.')
        *numbers, factor = match.groups()
        pes = tuple(map(int, numbers))
        if pes in found:
            raise SonicError(f'{option} "{text}" names its place again. Give each one factor.')
        found[pes] = float(factor)
    return found
