"""`sonic bench links`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from sonic.cli import options
from sonic.cli.bench.common import Only, Out, chosen_groups


def command(
    quick: Annotated[bool, Option("--quick", help="Two weights, on one pair of rates.")] = False,
    only: Only = None,
    out: Out = Path("results"),
    as_json: options.Json = False,
) -> None:
    """Time every plan, DTensor and compression, on two nodes made of network namespaces.

    It needs root, and takes about 30 minutes. Its groups are decisions and compression.
    """
    from sonic.bench.links import hosts

    groups = chosen_groups(only, ("decisions", "compression"))
    hosts.check_privileges()

    from sonic.bench.links.suite import run_groups

    summary, text = run_groups(groups, out, quick=quick)
    if as_json:
        options.print_json(summary)
    else:
        print(f"{text}\n\nResults are in {summary['folder']}.")
