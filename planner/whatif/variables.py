"""The variables of a sweep: each is a path of the machine or of the workload, with its values."""

import difflib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

from sonic.core.dtypes import DType
from sonic.core.errors import SonicError
from sonic.core.narrow import NONE, parse_activations, parse_values
from sonic.core.scalars import as_python
from sonic.core.sparsity import parse_sparsity
from sonic.planner.ir.usage import BatchMix, IOPlacement, whole_number
from sonic.planner.serving.options import SERVING_KEYS, ServingOptions
from sonic.planner.whatif.values import (
    MAX_POINTS,
    ParsedFigure,
    Scale,
    ScaleKind,
    Value,
    common_scale,
    expand_range,
    parse_figure,
    too_many_points,
)
from sonic.topologies.figures import quantity_of
from sonic.topologies.language.declarations import collect_declarations
from sonic.topologies.language.units import Quantity, split_list
from sonic.topologies.machine import Machine

WEIGHT_PATHS = ("sparsity", "dtype", "weights")
"""The paths that change the weight."""
CALL_PATHS = ("batch", "data", "shards", "uses", "activations")
"""The paths that change how a weight or a model is called."""
OPTION_PATHS = (*CALL_PATHS, *SERVING_KEYS)
"""The paths that change an option of the planner, or of serving."""
WORKLOAD_PATHS = (*WEIGHT_PATHS, *OPTION_PATHS)
"""The paths that leave the machine as it is."""

DEGREE_PATHS = ("tp", "pp", "ep", "dp")
_REQUEST_PATHS = ("input_tokens", "output_tokens", "static")
_LIMIT_PATHS = ("max_ttft", "max_tpot")

_AXIS_UNITS = {"batch": "rows of x", "shards": "count", "uses": "calls", "sparsity": "% zeros"}


@dataclass(frozen=True)
class Variable:
    """A path that a sweep varies, such as `batch` or `node.link.bandwidth`, and its values."""

    path: str
    values: tuple[Value, ...]
    scale: Scale | None
    """The axis that its values lie on. It is None if they have no order, as names have none."""

    @property
    def is_of_machine(self) -> bool:
        return self.path not in WORKLOAD_PATHS

    @property
    def is_a_choice(self) -> bool:
        """Whether its values are different ways to do the same work, and so can compete."""
        return self.is_of_machine or self.path in ("shards", *DEGREE_PATHS, "engine", "kv_dtype")

    @property
    def is_of_request(self) -> bool:
        """Whether it changes what a user asks of a served model."""
        return self.path in _REQUEST_PATHS

    @property
    def counts_parts(self) -> bool:
        """Whether it counts parts that share the work, such as PEs, nodes or shards."""
        is_whole = self.scale is not None and self.scale.kind is ScaleKind.WHOLE
        return self.is_a_choice and is_whole and not self.path.endswith("oversubscription")

    @property
    def has_rivals(self) -> bool:
        """Whether a reader would pick one of its values: hardware, or the form of the weight."""
        return self.is_a_choice or self.path in (*WEIGHT_PATHS, "activations")

    @property
    def title(self) -> str:
        """The label of its axis in a chart."""
        unit = self._axis_unit()
        return f"{self.path} ({unit})" if unit else self.path

    def _axis_unit(self) -> str:
        if self.scale is None:
            return ""
        if self.scale.prefix:
            return f"% of tiles {self.scale.prefix[:-1]}"
        if self.path in _AXIS_UNITS:
            return _AXIS_UNITS[self.path]
        if self.scale.unit:
            return self.scale.unit
        if self.path.endswith(".count"):
            return "members"
        return "count" if self.counts_parts else ""

    @property
    def ascending(self) -> list[Value]:
        return sorted(self.values, key=lambda value: value.number or 0)


def variables_of(
    vary: object, machines: Sequence[Machine], *, is_serving: bool = False
) -> tuple[Variable, ...]:
    """Parses the `vary` option of `sonic.whatif`."""
    if not isinstance(vary, Mapping) or not all(isinstance(path, str) for path in vary):
        raise SonicError(
            f'vary {vary!r} does not map paths to values. Write it as in {{"batch": [16, 4096]}}.'
        )
    found: list[Variable] = []
    points = len(machines)
    for written, given in vary.items():
        path = _path_of(written, machines, is_serving=is_serving)
        if any(path == variable.path for variable in found):
            raise SonicError(f'vary has "{path}" twice. Give all its values in one list.')
        try:
            found.append(_variable(path, given, _quantity(path, machines)))
        except SonicError as error:
            raise SonicError(f"{path}: {error}") from None
        points *= len(found[-1].values)
        if points > MAX_POINTS:
            raise too_many_points(
                f"the machines and the values up to {path} make {points:,} points"
            )
    return tuple(found)


def unknown_path_error(path: str, machines: Iterable[str], known: Iterable[str]) -> SonicError:
    """Builds the error for a path that no machine reads, which suggests the nearest `known`."""
    paths = list(dict.fromkeys([*known, *OPTION_PATHS, *WEIGHT_PATHS]))
    ending = [other for other in paths if other.endswith(f".{path}")]
    near = ending or difflib.get_close_matches(path.lower(), paths, n=3, cutoff=0.5)
    usual = [other for other in paths if other.endswith(("bandwidth", ".count"))]
    listed = ", ".join(f'"{other}"' for other in (near or [*usual, "batch"])[:6])
    return SonicError(
        f'"{path}" cannot be varied: nothing in {" or ".join(machines)} reads it. '
        + (f"The nearest paths are {listed}." if near else f"Try {listed}.")
    )


def _path_of(written: str, machines: Sequence[Machine], *, is_serving: bool) -> str:
    """Reads a serving option with hyphens too. Without serving, a machine's parameter wins."""
    path = written.replace("-", "_")
    if path not in SERVING_KEYS:
        return written
    is_parameter = not is_serving and any(_parameter(written, one) for one in machines)
    return f"parameters.{written}" if is_parameter else path


def _variable(path: str, given: object, quantity: Quantity | None) -> Variable:
    """Parses the values of one path, expanding ranges and dropping repeats."""
    entries: list[object] = []
    for entry in _entries(given):
        numbers = expand_range(entry, quantity) if isinstance(entry, str) else None
        entries += [entry] if numbers is None else numbers
        if len(entries) > MAX_POINTS:
            raise too_many_points(f"it has over {MAX_POINTS:,} values")
    if not entries or any(one is None or (isinstance(one, str) and not one) for one in entries):
        raise SonicError("a value is missing. Give a list such as 2,4,8 or a range such as 2..8.")
    readings = [
        one if isinstance(one, ParsedFigure) else parse_figure(one, quantity) for one in entries
    ]
    # A name may look like a number, as the PE "4090" does.
    # So do degrees, and not every number between two of them is one.
    scale = None if path.endswith(".of") or path in DEGREE_PATHS else common_scale(readings)
    values = [_value(*pair, scale) for pair in zip(entries, readings, strict=True)]
    distinct = {repr(value.data): value for value in (_normalised(path, one) for one in values)}
    return Variable(path, tuple(distinct.values()), scale)


def _entries(given: object) -> Iterable[object]:
    """Splits what was given for a path into single values and ranges."""
    if isinstance(given, str):
        return split_list(given)
    if isinstance(given, Mapping) or not isinstance(given, Iterable):
        return [given]
    return [as_python(one) for one in islice(given, MAX_POINTS + 1)]


def _value(entry: object, reading: ParsedFigure | None, scale: Scale | None) -> Value:
    """Makes the value of one entry, which has a place on an axis only if all entries do."""
    if scale and reading:
        return scale.at(reading.on(scale))
    if isinstance(entry, ParsedFigure):
        return replace(entry.scale.at(entry.number), number=None)
    if isinstance(entry, list | tuple):
        return Value(entry, list(entry), "x".join(map(str, entry)))
    return Value(entry, entry if isinstance(entry, int | float) else str(entry), str(entry))


def _normalised(path: str, value: Value) -> Value:
    """Refuses a value that the planner would, and gives all spellings of a value one name."""
    setting = value.setting
    if path == "batch":
        mix = BatchMix.parse(setting)  # type: ignore[arg-type]
        if isinstance(setting, Mapping):
            return Value(setting, [{"size": s, "calls": n} for s, n in mix.calls], str(mix))
    elif path in ("shards", "uses"):
        whole_number(setting, path)
    elif path == "data":
        io = IOPlacement.parse(setting)
        name = ",".join(dict.fromkeys([io.x, io.y]))
        return Value(setting, name, name)
    elif path == "dtype":
        name = DType.parse(setting).value
        return Value(name, name, name)
    elif path == "weights":
        dtype, narrow = parse_values(setting, None, default=DType.FP16)
        name = str(narrow or (NONE if str(setting).strip().lower() == NONE else dtype))
        return Value(name, name, name)
    elif path == "activations":
        name = str(parse_activations(setting) or NONE)
        return Value(name, name, name)
    elif path == "sparsity":
        parse_sparsity(str(setting))
    elif path in SERVING_KEYS:
        return _serving_value(path, value)
    return value


def _serving_value(path: str, value: Value) -> Value:
    """Refuses a value that a serving option cannot have, and names any other as the option does."""
    setting = value.setting
    if isinstance(setting, str) and value.number is None:
        setting = int(setting) if setting.isdecimal() else setting
        setting = {"true": True, "false": False}.get(str(setting).lower(), setting)
    options = ServingOptions(input_tokens=1, output_tokens=1).with_values({path: setting})
    parsed = getattr(options, path)
    return value if value.number is not None else Value(parsed, parsed, str(parsed).lower())


def _parameter(name: str, machine: Machine) -> Any:
    """Returns the declaration of a machine's parameter, or None if it has none of that name."""
    source = machine.definition.source
    return collect_declarations(source.document, source.files).named("parameters").get(name)


def _quantity(path: str, machines: Sequence[Machine]) -> Quantity | None:
    """Finds what a path measures. A machine's parameter measures what its default does."""
    if path in WORKLOAD_PATHS:
        return Quantity.TIME if path in _LIMIT_PATHS else None
    name = path.removeprefix("parameters.").removeprefix("$")
    if "." in name:
        return quantity_of(name)
    for machine in machines:
        entry = _parameter(name, machine)
        default = parse_figure(entry.data, None) if entry else None
        if default:
            return default.scale.quantity
    return None
