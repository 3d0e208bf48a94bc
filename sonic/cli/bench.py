"""`sonic bench`."""

import os
import sys
from collections.abc import Collection
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Exit, Option, Typer

from sonic.bench.cases import GROUPS
from sonic.cli import options
from sonic.core.errors import SonicError, suggest

app = Typer(help="Measure Sonic beside its peers.", no_args_is_help=True, rich_markup_mode=None)

Quick = Annotated[bool, Option("--quick", help="One shape of each group, in fp16.")]
Only = Annotated[list[str] | None, Option(metavar="GROUP", help="Run only this group; may repeat.")]
Out = Annotated[Path, Option("--out", "-o", help="The folder that results are written under.")]


@app.command()
def mosaic(
    quick: Quick = False,
    only: Only = None,
    out: Out = Path("results"),
    as_json: options.Json = False,
) -> None:
    """Time the mosaic kernels beside cuBLAS, cuSPARSELt and cuSPARSE, on one GPU.

    Public matrices are read from the folder that SONIC_DATA names.
    Exits with 1 if any contender's result is wrong.
    """
    known = {group.name: group for group in GROUPS}
    groups = [known[name] for name in chosen_groups(only, known)]

    import torch

    if not torch.cuda.is_available():
        raise SonicError("sonic bench mosaic needs a CUDA GPU, and torch finds none here.")

    from sonic.bench import plots, summary
    from sonic.bench.mosaic import measure
    from sonic.bench.overheads import measure_overheads
    from sonic.kernels.tuned import memo
    from sonic.measure.ceilings import measure_ceilings
    from sonic.measure.results import Results

    device = torch.device("cuda", torch.cuda.current_device())
    gpu = torch.cuda.get_device_name(device)
    results = Results(out, "mosaic", {"quick": quick, "groups": [asdict(g) for g in groups]})
    ceilings, overheads = measure_ceilings(device), measure_overheads(device)
    measurements = []
    with memo.ignored():
        for measurement in measure(groups, device, ceilings, _data(), quick=quick):
            print(summary.line(measurement), file=sys.stderr)
            measurements.append(measurement)
            results.append("times", asdict(measurement))

    verdicts = summary.summarise(groups, measurements)
    wrong = [{"case": asdict(m.case), "contenders": m.wrong} for m in measurements if m.wrong]
    report = {
        "gpu": gpu,
        "folder": str(results.folder),
        "ceilings": asdict(ceilings),
        "overheads": asdict(overheads),
        "groups": [asdict(verdict) for verdict in verdicts],
        "wrong": wrong,
    }
    results.write("summary", report)
    for name, png in plots.draw(measurements, gpu).items():
        results.write_plot(name, png)
    if as_json:
        options.print_json(report)
    else:
        print(f"{gpu}: {ceilings}\n\n{summary.table(verdicts)}\n\n{overheads}")
        print(f"Results are in {results.folder}.")
    for entry in wrong:
        print(f"error: outside the error bound: {entry}", file=sys.stderr)
    if wrong:
        raise Exit(1)


@app.command()
def planner(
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

    setting = Setting(_data(), quick)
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


@app.command()
def links(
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


@app.command()
def codec(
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
    if wrong := [f"{one.codec} in {one.dtype}" for one in found if not one.within_bound]:
        print(f"error: outside the error bound: {'; '.join(wrong)}", file=sys.stderr)
        raise Exit(1)


def _data() -> Path:
    return Path(os.environ.get("SONIC_DATA", "../shared/data"))


def chosen_groups(only: list[str] | None, known: Collection[str]) -> list[str]:
    for name in only or ():
        if name not in known:
            raise SonicError(f'--only "{name}" is not a group. {suggest(name, known)}')
    return list(dict.fromkeys(only or known))
