"""The options that several commands share, and the parsers of their text."""

import json
import os
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import chain
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Context, Option
from typer.core import TyperGroup

from sonic.core.errors import SonicError
from sonic.core.files import as_path, check_writable
from sonic.io.tensor_names import split_name
from sonic.topologies import catalog
from sonic.topologies.definition import UnreadPathError
from sonic.topologies.machine import Machine

FILE_HELP = "A weight, as .safetensors, .pt, .npy, .npz, .mtx and so on; FILE:TENSOR names one."
File = Annotated[str | None, Argument(metavar="[FILE]", help=FILE_HELP)]
Shape = Annotated[str | None, Option(metavar="OUTxIN", help="A shape, in place of a file.")]
Sparsity = Annotated[
    str | None, Option(metavar="PATTERN", help="Of the stand-in: dense, N:M, 2:4@50% or 90%.")
]
Model = Annotated[
    str | None,
    Option(metavar="DIR_OR_HUB_ID", help="A checkpoint; with --sparsity, its config.json alone."),
]
MaxPadding = Annotated[
    float, Option(metavar="SHARE", help="What padding may add to a weight's memory; 0 for none.")
]
Reserve = Annotated[
    str | None, Option(metavar="SIZE", help="For a model: leave so much free, as in 30GiB.")
]
DTypeName = Annotated[
    str | None,
    Option("--dtype", help="fp16, bf16, fp32 or fp64.  [default: the file's; fp16 for a shape]"),
]
Weights = Annotated[
    str | None,
    Option(metavar="TYPE", help="Quantise the weights: fp8, int8, int4, int4-g32, fp4 and so on."),
]
RoutingName = Annotated[
    str | None,
    Option("--routing", help="For experts: uniform, balanced, skewed, or a JSON file of counts."),
]
TopK = Annotated[
    int | None, Option(help="For weights of EXPERTSxOUTxIN: the experts that each token takes.")
]
Activations = Annotated[
    str | None,
    Option(metavar="TYPE", help="Let x be rounded to the weights' fp8 or int8, where that wins."),
]
MachineName = Annotated[str, Option("--machine", help='A catalog name, a YAML file or "local".')]
Batch = Annotated[str, Option(help="Rows of x, or a mix of SIZE:CALLS, as in 4096:1,32:256.")]
DataPlacement = Annotated[
    str,
    Option("--data", help="Where x and y are: all, one or sharded; or a pair, as in all,sharded."),
]
OpName = Annotated[str, Option("--op", help="matmul, or an elementwise operation such as add.")]
Uses = Annotated[
    int | None, Option(help="Count moving the weight from PE 0, shared among so many calls.")
]
Deadline = Annotated[
    str | None, Option(metavar="TIME", help="Use the fewest PEs that meet this, as in 50us.")
]
Tolerance = Annotated[
    float | None,
    Option(
        metavar="ERROR", help="Let slow links compress, within this relative error, as in 2e-2."
    ),
]
Shards = Annotated[int | None, Option(help="Force this number of shards.")]
Partition = Annotated[
    Path | None,
    Option(metavar="FILE", help="With --data sharded: each row's PE, as text or in a .npy file."),
]
InputTokens = Annotated[int | None, Option(help="Plan serving: the tokens of each prompt.")]
OutputTokens = Annotated[int | None, Option(help="The tokens of each answer.")]
Users = Annotated[
    int | None, Option(help="Requests in flight.  [default: the most within the limits]")
]
Static = Annotated[bool, Option("--static", help="The requests start together, once.")]
Tp = Annotated[int | None, Option(help="Tensor-parallel degree.  [default: searched]")]
Pp = Annotated[int | None, Option(help="Pipeline stages.  [default: searched]")]
Ep = Annotated[int | None, Option(help="Expert-parallel degree, within tp.  [default: searched]")]
Dp = Annotated[int | None, Option(help="Replicas.  [default: searched]")]
KvDtype = Annotated[
    str | None, Option(metavar="TYPE", help="Of the KV cache, as in fp8.  [default: the model's]")
]
Engine = Annotated[
    str | None, Option(metavar="NAME", help="sonic, vllm, sglang or trtllm.  [default: sonic]")
]
MaxTtft = Annotated[
    str | None, Option(metavar="TIME", help="Limit the mean time to first token, as in 500ms.")
]
MaxTpot = Annotated[
    str | None, Option(metavar="TIME", help="Limit the mean time per output token, as in 20ms.")
]
Select = Annotated[str | None, Option(metavar="PES", help="Use only these PEs, as in 0,4-7.")]
Set = Annotated[
    list[str] | None,
    Option("--set", metavar="PATH=VALUE", help="Such as nodes=16 or node.link.latency=1us."),
]
Html = Annotated[Path | None, Option(metavar="OUT", help="Also write a page that works offline.")]
Trace = Annotated[Path | None, Option(metavar="OUT", help="Also write a trace for Perfetto.")]
Json = Annotated[bool, Option("--json", help="Print JSON, in seconds and bytes.")]


def print_json(data: object) -> None:
    print(json.dumps(data, indent=1, allow_nan=False))


def adjusted(machine: Machine, settings: Sequence[str] | None, select: str | None) -> Machine:
    """Applies `--set` and then `--select` to a machine."""
    if settings:
        machine = machine.with_values(_parse_settings(settings))
    if select is not None:
        machine = machine.select(chain.from_iterable(map(_parse_range, select.split(","))))
    return machine


def each_adjusted(
    machines: Sequence[Machine], settings: Sequence[str] | None, select: str | None
) -> list[Machine]:
    """Adjusts machines to be compared. A PE's figure is set only in those that have the PE."""
    owned = {device.name for machine in machines for device in machine.root.devices}
    pe_names = {*owned, *catalog.pe_names()}
    misses: Counter[str] = Counter()

    def with_known(machine: Machine, values: dict[str, str]) -> Machine:
        try:
            return machine.with_values(values) if values else machine
        except UnreadPathError as error:
            misses[error.path] += 1
            if error.path.partition(".")[0] not in pe_names or misses[error.path] == len(machines):
                raise
            spellings = (error.path, f"pe_types.{error.path}")
            rest = {path: value for path, value in values.items() if path not in spellings}
        return with_known(machine, rest)

    given = _parse_settings(settings or ())
    return [adjusted(with_known(machine, given), None, select) for machine in machines]


def check_outputs(
    outputs: Iterable[Path | None], machines: Iterable[Machine], files: Iterable[str | Path | None]
) -> None:
    """Refuses, before any work, an output that cannot be written or would overwrite an input.

    The inputs are `files` and all the files that the machines were read from.
    """
    inputs = [split_name(file, ())[0] for file in files if file is not None]
    for source in (machine.definition.source for machine in machines):
        inputs += [one.path for one in (source.document, *source.files.read.values()) if one.path]
    taken = set()
    for path in filter(None, outputs):
        check_writable(path, inputs=inputs)
        target = os.path.realpath(as_path(path))
        if target in taken:
            raise SonicError(f"{path} is named for two outputs. Give each a file of its own.")
        taken.add(target)


def parse_shape(text: str) -> list[int]:
    """Parses the `--shape` of a weight, as in 16384x4096, or of a stack of experts."""
    if not re.fullmatch(r"\s*\d{1,18}(\s*[xX×]\s*\d{1,18}){1,2}\s*", text):
        raise SonicError(
            f'--shape "{text}" is not OUTxIN. Write it as in 16384x4096, or for experts as in '
            "128x768x2048."
        )
    return parse_lengths(text)


def parse_lengths(text: str) -> list[int]:
    """Parses the `--shape` of an elementwise operation, which has any number of axes."""
    if not re.fullmatch(r"\s*\d{1,18}(\s*[xX×]\s*\d{1,18})*\s*", text):
        raise SonicError(f'--shape "{text}" is not a shape. Write it as in 1000000 or 16x4096.')
    return list(map(int, re.findall(r"\d+", text)))


def parse_data(text: str) -> str | tuple[str, str]:
    """Parses `--data`: one placement for x and y, or a pair."""
    x, comma, y = text.partition(",")
    return (x.strip(), y.strip()) if comma else text


def parse_batch(text: str) -> int | dict[int, float]:
    """Parses `--batch`: a size, or a mix that maps each size to its number of calls."""
    if re.fullmatch(r"\s*-?\d{1,18}\s*", text):
        return int(text)
    mix: dict[int, float] = {}
    for entry in text.split(","):
        match = re.fullmatch(r"\s*(\d{1,18})\s*:\s*(\d+(?:\.\d+)?)\s*", entry)
        if not match:
            raise SonicError(
                f'--batch "{text}" is neither a size nor a mix. Write 16, or 4096:1,32:256.'
            )
        mix[int(match[1])] = mix.get(int(match[1]), 0) + float(match[2])
    return mix


def parse_vary(texts: Sequence[str]) -> dict[str, str]:
    """Parses each `--vary` into a path and the text of its values."""
    form = "PATH=VALUES, as in node.link.bandwidth=25GB/s,450GB/s"
    return _by_path(texts, "--vary", form, "Give all its values in one list.")


def _parse_settings(texts: Sequence[str]) -> dict[str, str]:
    form = "PATH=VALUE, as in node.link.bandwidth=25GB/s"
    return _by_path(texts, "--set", form, "Give it one value, or several with sonic whatif --vary.")


def _by_path(texts: Sequence[str], option: str, form: str, if_repeated: str) -> dict[str, str]:
    found: dict[str, str] = {}
    for text in texts:
        path, equals, value = (part.strip() for part in text.partition("="))
        if not (path and equals):
            raise SonicError(f'{option} "{text}" is not {form}.')
        if path in found:
            raise SonicError(f'{option} has "{path}" twice. {if_repeated}')
        found[path] = value
    return found


def _parse_range(text: str) -> range:
    match = re.fullmatch(r"\s*(\d{1,18})\s*(?:-\s*(\d{1,18})\s*)?", text)
    pes = range(int(match[1]), int(match[2] or match[1]) + 1) if match else None
    if not pes:
        raise SonicError(f'--select "{text}" is not a PE or a rising range. Write it as in 0,4-7.')
    return pes


class GroupRefusingRepeats(TyperGroup):
    """A group of commands that refuses an option given twice, since only the last would count."""

    def resolve_command(self, ctx: Any, args: list[str]) -> Any:
        name, command, rest = super().resolve_command(ctx, args)
        if command is not None:
            _refuse_repeats(command, ctx, rest)
        return name, command, rest


def _refuse_repeats(command: Any, parent: Any, arguments: list[str]) -> None:
    # A resilient parser leaves all other mistakes to the real one, which follows.
    context = Context(command, parent=parent, resilient_parsing=True)
    _, _, given = command.make_parser(context).parse_args(list(arguments))
    for option, count in Counter(given).items():
        has_a_value = not getattr(option, "is_flag", False) or option.secondary_opts
        if count > 1 and has_a_value and not option.multiple:
            name = "/".join([option.opts[0], *option.secondary_opts])
            compare = ", or compare machines with sonic whatif" if name == "--machine" else ""
            raise SonicError(
                f"{name} is given {count} times, and takes one value. Give it once{compare}."
            )
