"""What a sweep is asked: it plans any point on request, and is checked before the first plan."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice, product
from typing import cast

from sonic.core.errors import SonicError
from sonic.planner.ir.base_plan import BasePlan
from sonic.planner.ir.usage import REPLICATED, Goal
from sonic.planner.ir.workload import ModelWorkload, OperatorGraph
from sonic.planner.search.graph import best_plan
from sonic.planner.search.options import Options
from sonic.planner.search.solver import without_runners_up
from sonic.planner.serving.planning import degree_search
from sonic.planner.whatif.points import Point, Setting, seconds_of, setting_key
from sonic.planner.whatif.values import ScaleKind, Value
from sonic.planner.whatif.variables import (
    OPTION_PATHS,
    WEIGHT_PATHS,
    WORKLOAD_PATHS,
    Variable,
    unknown_path_error,
)
from sonic.topologies.definition import UnreadPathError
from sonic.topologies.figures import with_unlimited_memory
from sonic.topologies.machine import Machine

_MAX_COMPANIONS = 64
"""A value is checked beside at most this many settings of the other variables."""
_MAX_CHECKED_VALUES = 64
"""A range of more values than this has only its two ends checked."""


@dataclass(frozen=True, eq=False)
class SweepSpec:
    """A workload, the machines to plan it on, the planner's options and what is varied."""

    workload: OperatorGraph
    machines: Mapping[str, Machine]
    options: Options
    variables: tuple[Variable, ...]
    unread: frozenset[tuple[str, str]] = frozenset()
    """The pairs of a machine's name and a path that it lacks, though another machine has it."""
    _machines: dict[Hashable, Machine] = field(default_factory=dict, init=False)
    _workloads: dict[Hashable, OperatorGraph] = field(default_factory=dict, init=False)
    _dense_s: dict[Hashable, float | None] = field(default_factory=dict, init=False)
    _one_pe_s: dict[Hashable, float | None] = field(default_factory=dict, init=False)

    @property
    def deadline(self) -> float | None:
        return self.options.goal.deadline

    @property
    def is_serving(self) -> bool:
        return self.options.serving is not None

    def grid(self) -> list[tuple[str, Setting]]:
        """Pairs each machine's name with each setting, the last variable changing fastest."""
        return list(product(self.machines, all_settings(self.variables)))

    def machine_at(self, name: str, setting: Setting) -> Machine:
        """Returns a machine with the values of a setting, which is built only once."""
        own = {
            path: value
            for path, value in setting.items()
            if path not in WORKLOAD_PATHS and (name, path) not in self.unread
        }
        key = (name, setting_key(own))
        if key not in self._machines:
            values = {path: value.setting for path, value in own.items()}
            machine = self.machines[name]
            self._machines[key] = machine.with_values(values) if values else machine
        return self._machines[key]

    def workload_at(self, setting: Setting, *, dense: bool = False) -> OperatorGraph:
        """Returns the workload at a setting, or with `dense` the same without its zeros."""
        values = {path: str(setting[path].setting) for path in WEIGHT_PATHS if path in setting}
        if dense:
            values["sparsity"] = "dense"
        if values in ({}, {"dtype": self.workload.dtype}):
            return self.workload
        key = frozenset(values.items())
        if key not in self._workloads:
            self._workloads[key] = self.workload.with_values(**values)
        return self._workloads[key]

    def options_at(self, setting: Setting) -> Options:
        """Returns the planner's options at a setting."""
        values = {path: setting[path].setting for path in OPTION_PATHS if path in setting}
        return self.options.with_values(values)

    def point(self, name: str, setting: Setting, machine: Machine | None = None) -> Point:
        """Plans one point, on another `machine` if one is given. A refusal becomes its `reason`."""
        on_time = None if self.deadline is None else False
        try:
            where = machine or self.machine_at(name, setting)
            workload = self.workload_at(setting)
            plan, on_time = self._plan(workload, where, self.options_at(setting))
        except SonicError as error:
            return Point(name, setting, None, str(error), on_time)
        return Point(name, setting, plan, meets_deadline=on_time)

    def full_point(self, name: str, setting: Setting) -> Point:
        """Plans one point with its dense time and its efficiency, which take further plans."""
        point = self.point(name, setting)
        if point.plan is None:
            return point
        is_dense = self.workload_at(setting).is_dense
        dense_s = _with_best_kernels(point.plan) if is_dense else self._dense_seconds(point)
        efficiency = None if self.is_serving else self._efficiency(point.plan, setting)
        return replace(point, dense_seconds=dense_s, efficiency=efficiency)

    def without_deadline(self) -> "SweepSpec":
        return replace(self, options=self.options.without_deadline())

    def _plan(
        self, workload: OperatorGraph, machine: Machine, options: Options
    ) -> tuple[BasePlan, bool | None]:
        """Returns a plan that meets the deadline, or else the fastest, and which of them it is."""
        if self.deadline is None:
            return best_plan(workload, machine, options), None
        try:
            return best_plan(workload, machine, options), True
        except SonicError:
            return best_plan(workload, machine, options.without_deadline()), False

    def _dense_seconds(self, point: Point) -> float | None:
        """Predicts the time of a point's workload without zeros, or returns None if it cannot fit.

        If a deadline chose the number of PEs, dense gets as many, or it would seem faster by using
        more.
        """
        name = point.machine
        setting = point.setting
        options = self.options_at(setting).without_deadline()
        if point.meets_deadline:
            options = replace(options, shards=point.pe_count)
        own = {path: value for path, value in setting.items() if path != "sparsity"}
        key = (name, setting_key(own), options.shards)
        if key not in self._dense_s:
            workload = self.workload_at(setting, dense=True)
            try:
                with without_runners_up():
                    plan = best_plan(workload, self.machine_at(name, setting), options)
                self._dense_s[key] = _with_best_kernels(plan)
            except SonicError:
                self._dense_s[key] = None
        return self._dense_s[key]

    def _efficiency(self, plan: BasePlan, setting: Setting) -> float | None:
        """Returns a plan's speed-up over one PE, divided by its number of PEs."""
        count = len(plan.pes)
        if count == 1:
            return 1.0
        one_pe_s = self._one_pe_seconds(plan, setting)
        return one_pe_s and one_pe_s / (count * plan.seconds)

    def _one_pe_seconds(self, plan: BasePlan, setting: Setting) -> float | None:
        """Predicts a plan's workload on PE 0, or returns None if that lacks a rate for its dtype.

        The PE is given unlimited memory, since a weight that lacks room is stored to save bytes and
        not time.
        """
        paths = "batch", "activations", *WEIGHT_PATHS
        own = {path: value for path, value in setting.items() if path in paths}
        key = (plan.machine.pes[0], setting_key(own))
        if key not in self._one_pe_s:
            roomy = with_unlimited_memory(plan.machine)
            unsplit = replace(self.options_at(own), shards=None, expert_parallel=None)
            options = replace(unsplit, io=REPLICATED, goal=Goal(), reserve_bytes=None)
            try:
                self._one_pe_s[key] = best_plan(self.workload_at(own), roomy, options).seconds
            except SonicError:
                self._one_pe_s[key] = None
        return self._one_pe_s[key]


def _with_best_kernels(dense: BasePlan) -> float:
    """Returns a dense plan's time, with a library's kernel for quantised weights if that wins."""
    if dense.serving or not dense.narrows:
        return seconds_of(dense)
    return min(dense.seconds, dense.seconds_with_dense_kernels())


def all_settings(variables: Sequence[Variable]) -> Iterator[Setting]:
    """Yields every combination of the variables' values, the last variable changing fastest."""
    paths = [variable.path for variable in variables]
    for values in product(*(variable.values for variable in variables)):
        yield dict(zip(paths, values, strict=True))


def validated(spec: SweepSpec) -> SweepSpec:
    """Returns the spec with `unread` filled in, and refuses any mistake in it.

    A mistake that got as far as planning would pass for a point at which nothing fits.
    """
    _check_workload(spec)
    of_machine = [variable for variable in spec.variables if variable.is_of_machine]
    unread: set[tuple[str, str]] = set()
    for variable in of_machine:
        lacking = {name: _paths_instead(spec, name, variable) for name in spec.machines}
        if all(lacking.values()):
            known = (path for paths in lacking.values() for path in paths)
            raise unknown_path_error(variable.path, spec.machines, known)
        unread |= {(name, variable.path) for name, known in lacking.items() if known}
    spec = replace(spec, unread=frozenset(unread))
    for variable in of_machine:
        for value in _values_to_check(variable):
            _check_value(spec, variable, value)
    _check_serving(spec)
    return spec


def _check_workload(spec: SweepSpec) -> None:
    """Refuses the options and variables that this kind of workload does not take."""
    paths = {variable.path for variable in spec.variables}
    lacking = paths & {"batch", "sparsity", "weights", "activations"}
    if lacking and not spec.workload.has_weights:
        raise SonicError(f"an elementwise operation has no {min(lacking)}. Vary something else.")
    spec.options.check(spec.workload)
    for variable in spec.variables:
        for value in variable.values if variable.path in OPTION_PATHS else ():
            spec.options_at({variable.path: value}).check(spec.workload)
        for value in variable.values if variable.path == "weights" and "dtype" not in paths else ():
            spec.workload_at({variable.path: value})


def _check_serving(spec: SweepSpec) -> None:
    """Refuses a model whose serving cannot be priced, and given degrees that no machine can have.

    Either may be cured by what is varied, so the search is set up at every point until one works.
    """
    errors = []
    for name, setting in spec.grid() if spec.is_serving else ():
        try:
            model = cast(ModelWorkload, spec.workload_at(setting))
            search = degree_search(model, spec.machine_at(name, setting), spec.options_at(setting))
            search.check_degrees(model.name)
        except SonicError as error:
            errors.append(error)
        else:
            return
    if errors:
        raise errors[0]


def _paths_instead(spec: SweepSpec, name: str, variable: Variable) -> list[str]:
    """Lists the paths that a machine reads, unless it reads this variable's.

    The list is also empty if the machine reads the path only with another PE or other wiring.
    """
    known: list[str] = []
    for setting in _trial_settings(spec, variable, variable.values[0]):
        try:
            spec.machines[name].with_values({p: v.setting for p, v in setting.items()})
        except UnreadPathError as error:
            # Paths are checked in order, so if another one is named, this one was read.
            if len(setting) > 1 and not variable.path.endswith(error.path):
                return []
            known += error.known
        except SonicError:
            continue
        else:
            return []
    return known


def _check_value(spec: SweepSpec, variable: Variable, value: Value) -> None:
    """Refuses a value that suits no machine, whatever else is set."""
    errors = []
    for setting in _trial_settings(spec, variable, value):
        for name in spec.machines:
            if (name, variable.path) not in spec.unread:
                try:
                    spec.machine_at(name, setting)
                except SonicError as error:
                    errors.append(error)
                else:
                    return
    raise errors[0]


def _trial_settings(
    spec: SweepSpec, variable: Variable, value: Value
) -> Iterator[dict[str, Value]]:
    """Yields a value alone, and then beside the values that change a machine's structure."""
    yield {variable.path: value}
    others = [
        other
        for other in spec.variables
        if other is not variable and other.is_of_machine and not _is_continuous(other)
    ]
    for setting in islice(all_settings(others), _MAX_COMPANIONS if others else 0):
        yield {variable.path: value, **setting}


def _values_to_check(variable: Variable) -> list[Value]:
    """Picks the values that are worth checking. Between two sound figures, all are sound."""
    values = variable.ascending
    is_long = variable.scale is not None and len(values) > _MAX_CHECKED_VALUES
    return [values[0], values[-1]] if _is_continuous(variable) or is_long else values


def _is_continuous(variable: Variable) -> bool:
    """Tells whether a variable is a physical figure, which leaves a machine's structure alone."""
    scale = variable.scale
    return scale is not None and scale.kind is ScaleKind.REAL and scale.quantity is not None
