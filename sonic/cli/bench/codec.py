"""`sonic bench codec`."""

import sys
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Option

from sonic.cli import options
from sonic.cli.bench.common import Out, exit_if_any


def command(
    quick: Annotated[bool, Option("--quick", help="The default codec, in fp32 and fp16.")] = False,
    out: Out = Path("results"),
    as_json: options.Json = False,
) -> None:
    """Time the codec beside a copy and plain PyTorch, on the GPU if there is one.

    Exits with 1 if an error is over its bound.
    """
    import torch

    from sonic.bench.codec import measure, report
    from sonic.measure.results import Results

    device = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
    results, found = Results(out, "codec", {"quick": quick, "threads": torch.get_num_threads()}), []
    for one in measure(device, quick=quick):
        print(f"timed {one.codec} in {one.dtype}", file=sys.stderr)
        found.append(one)
    summary = {"folder": str(results.folder), "device": device.type, "cases": [*map(asdict, found)]}
    results.write("summary", summary)
    if as_json:
        options.print_json(summary)
    else:
        print(f"{report(found, device)}\nResults are in {results.folder}.")
    exit_if_any([f"{one.codec} in {one.dtype}" for one in found if not one.within_bound])
