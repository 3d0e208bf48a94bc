"""`sonic bench alignment`."""

import sys
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Option

from sonic.cli import options
from sonic.cli.bench.common import Only, Out, chosen_groups, exit_if_any
from sonic.core.errors import SonicError
from sonic.core.files import write_atomically

Smoke = Annotated[bool, Option("--smoke", "--quick", help="Tiny shapes, which a CPU can run.")]
Redraw = Annotated[
    Path | None, Option(metavar="FOLDER", help="Measure nothing, and draw this run's plots again.")
]


def command(
    smoke: Smoke = False,
    only: Only = None,
    redraw: Redraw = None,
    out: Out = Path("results"),
    as_json: options.Json = False,
) -> None:
    """Time products and attention at sizes such as 107, as they are and as Sonic pads them.

    Its groups are gemm, sdpa and layers. Exits with 1 if any result is wrong.
    """
    from sonic.bench.alignment import plots, summary
    from sonic.bench.alignment.findings import GROUPS, Findings

    groups = chosen_groups(only, GROUPS)
    folder = redraw or _measure(groups, out, smoke=smoke)
    found = Findings.read(folder)
    for name, png in plots.draw(found).items():
        (folder / "plots").mkdir(exist_ok=True)
        write_atomically(folder / "plots" / f"{name}.png", png)
    if as_json:
        options.print_json(
            {
                "folder": str(folder),
                "comparisons": list(map(asdict, summary.comparisons(found))),
                "prediction_errors": summary.prediction_errors(found.gemm),
                "layers": [one.model_dump() for one in found.layers],
                "wrong": len(found.wrong),
            }
        )
    else:
        print(f"{summary.text(found)}\n\nResults are in {folder}.")
    exit_if_any(found.wrong)


def _measure(groups: list[str], out: Path, *, smoke: bool) -> Path:
    import torch

    if not (smoke or torch.cuda.is_available()):
        raise SonicError(
            "sonic bench alignment needs a CUDA GPU, and torch finds none here. "
            "Add --smoke to try it on the CPU."
        )

    from sonic.bench.alignment import gemm, layers, sdpa
    from sonic.bench.alignment.findings import Findings
    from sonic.bench.alignment.setting import SMOKE, Setting, deterministic
    from sonic.measure.results import Results

    device = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
    setting, found = SMOKE if smoke else Setting(), Findings()
    config = {"smoke": smoke, "groups": groups, "device": device.type, **asdict(setting)}
    measures = {"gemm": gemm.measure, "sdpa": sdpa.measure, "layers": layers.measure}
    with deterministic(setting.seed):
        folder = Results(out, "alignment", config).folder
        try:
            for group in groups:
                print(f"timing {group}", file=sys.stderr)
                getattr(found, group).extend(measures[group](setting, device))
                found.write(folder)
        finally:
            # What was measured outlives a failure or an interruption.
            found.write(folder)
    return folder
