"""`sonic bench model`."""

import sys
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Option

from sonic.cli import options
from sonic.cli.bench.common import Only, Out, chosen_groups, exit_if_any
from sonic.core.errors import SonicError

_GROUPS = ("fidelity", "decode")


def command(
    quick: Annotated[bool, Option("--quick", help="One model in fp32, and 2 blocks.")] = False,
    only: Only = None,
    models: Annotated[
        list[str] | None,
        Option("--model", metavar="DIR_OR_HUB_ID", help="Check this language model; may repeat."),
    ] = None,
    out: Out = Path("results"),
    as_json: options.Json = False,
) -> None:
    """Check pruned pretrained models after sonic.optimize, and time a 7B model's decoding.

    The decode group needs a GPU with 64 GB. Exits with 1 if any result is wrong.
    """
    groups = chosen_groups(only, _GROUPS)

    import torch

    from sonic.bench.model import decode, fidelity, tables
    from sonic.bench.model.llama import Shape
    from sonic.measure.results import Results

    has_gpu, skipped = torch.cuda.is_available(), {}
    if "decode" in groups and not has_gpu:
        skipped["decode"] = "it needs a CUDA GPU, and torch finds none here."
        if only:
            raise SonicError(f"--only decode: {skipped['decode']}")
    names, shape = models or fidelity.MODELS[: 1 if quick else None], Shape(2 if quick else 32)
    config = {"quick": quick, "groups": groups, "models": names, "shape": asdict(shape)}
    results, checked, timed = Results(out, "model", config), [], []
    for dtype in ("fp32", "fp16", "bf16")[: 1 if quick else 3] if "fidelity" in groups else ():
        print(f"checking in {dtype}", file=sys.stderr)
        trial = fidelity.Trial(names, dtype, 4 if quick else 16, "cuda:0" if has_gpu else "cpu")
        checked += [*fidelity.in_this_process(trial), *fidelity.on_ranks(trial, 2)]
    if "decode" in groups and has_gpu:
        for measurement in decode.measure(shape, torch.device("cuda", 0), modes=(False, True)):
            print(measurement, file=sys.stderr)
            timed.append(measurement)

    wrong = [*(one for one in checked if one.is_wrong), *(one for one in timed if one.is_wrong)]
    found = {"fidelity": list(map(asdict, checked)), "decode": list(map(asdict, timed))}
    summary = {"folder": str(results.folder), **found, "skipped": skipped, "wrong": len(wrong)}
    results.write("summary", summary)
    if as_json:
        options.print_json(summary)
    else:
        shown = [tables.fidelity_table(checked)] * bool(checked)
        shown += [f"{torch.cuda.get_device_name(0)}\n{tables.decode_table(timed)}"] if timed else []
        shown += [f"Skipped {name}: {reason}" for name, reason in skipped.items()]
        print(*shown, f"Results are in {results.folder}.", sep="\n\n")
    exit_if_any(wrong)
