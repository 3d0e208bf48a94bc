"""`sonic bench planner`."""

import sys
from pathlib import Path
from typing import Annotated

from typer import Option

from sonic.cli import options
from sonic.cli.bench.common import Only, Out, chosen_groups, data_folder
from sonic.core.errors import SonicError


def command(
    quick: Annotated[bool, Option("--quick", help="Fewer problems, shapes and repeats.")] = False,
    only: Only = None,
    out: Out = Path("results"),
    as_json: options.Json = False,
) -> None:
    """Hold the planner against public measurements, brute force and this computer's GPU.

    The public data is read from the folder that SONIC_DATA names.
    """
    from sonic.bench.planner.parts import PARTS, Setting, Unavailable

    names = chosen_groups(only, PARTS)

    from sonic.bench.planner import report
    from sonic.measure.results import Results

    setting = Setting(data_folder(), quick)
    results = Results(out, "planner", {"quick": quick, "groups": names})
    checks, skipped = [], {}
    for name in names:
        print(f"checking {name}", file=sys.stderr)
        try:
            checks += PARTS[name](setting)
        except Unavailable as reason:
            skipped[name] = str(reason)
        except OSError as error:
            raise SonicError(
                f"{error.filename or setting.data}: cannot read: {error.strerror or error}. "
                "Set SONIC_DATA to a whole copy of the public data."
            ) from error
    found = list(map(report.to_data, checks))
    summary = {"folder": str(results.folder), "checks": found, "skipped": skipped}
    results.write("summary", summary)
    for name, png in report.draw(checks).items():
        results.write_plot(name, png)
    if as_json:
        options.print_json(summary)
        return
    notes = [f"Skipped {name}: {reason}" for name, reason in skipped.items()]
    print(report.table(checks), "", *notes, f"Results are in {results.folder}.", sep="\n")
