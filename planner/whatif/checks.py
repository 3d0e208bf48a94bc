"""Finds mistakes in a question before its first plan, so that none passes for a misfit."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import islice

from sonic.core.errors import SonicError
from sonic.planner.whatif import workloads
from sonic.planner.whatif.question import Question, settings_of
from sonic.planner.whatif.values import Kind, Value
from sonic.planner.whatif.variables import OF_CALL, Variable, unknown_path
from sonic.topologies.definition import UnreadPathError

_MOST_COMPANIONS = 64
_MOST_CHECKED = 64


def checked(question: Question) -> Question:
    """The same question, knowing which machines lack which paths."""
    _check_workload(question)
    of_machine = [variable for variable in question.variables if variable.is_of_machine]
    unread: set[tuple[str, str]] = set()
    for variable in of_machine:
        lacking = {name: _paths_instead(question, name, variable) for name in question.machines}
        if all(lacking.values()):
            known = (path for paths in lacking.values() for path in paths)
            raise unknown_path(variable.path, question.machines, known)
        unread |= {(name, variable.path) for name, known in lacking.items() if known}
    question = replace(question, unread=frozenset(unread))
    for variable in of_machine:
        for value in _telling(variable):
            _check_value(question, variable, value)
    return question


def _check_workload(question: Question) -> None:
    paths = {variable.path for variable in question.variables}
    if workloads.is_elementwise(question.workload) and (lacking := paths & {"batch", "sparsity"}):
        raise SonicError(f"an elementwise operation has no {min(lacking)}. Vary something else.")
    question.options.check(question.workload)
    for variable in question.variables:
        for value in variable.values if variable.path in OF_CALL else ():
            question.options_at({variable.path: value}).check(question.workload)


def _paths_instead(question: Question, name: str, variable: Variable) -> list[str]:
    """Empty if the machine reads the path, as it may only with another PE or other wiring."""
    known: list[str] = []
    for setting in _settings(question, variable, variable.values[0]):
        try:
            question.machines[name].with_values({p: v.setting for p, v in setting.items()})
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


def _check_value(question: Question, variable: Variable, value: Value) -> None:
    """A value is a mistake if it suits no machine, whatever else is set."""
    errors = []
    for setting in _settings(question, variable, value):
        for name in question.machines:
            if (name, variable.path) not in question.unread:
                try:
                    question.machine_at(name, setting)
                except SonicError as error:
                    errors.append(error)
                else:
                    return
    raise errors[0]


def _settings(question: Question, variable: Variable, value: Value) -> Iterator[dict[str, Value]]:
    """The value alone, and then beside the values of others that change a machine's structure."""
    yield {variable.path: value}
    others = [
        other
        for other in question.variables
        if other is not variable and other.is_of_machine and not _is_continuous(other)
    ]
    for setting in islice(settings_of(others), _MOST_COMPANIONS if others else 0):
        yield {variable.path: value, **setting}


def _telling(variable: Variable) -> list[Value]:
    """Between two sound figures, all are sound."""
    values = variable.ascending
    is_long = variable.scale is not None and len(values) > _MOST_CHECKED
    return [values[0], values[-1]] if _is_continuous(variable) or is_long else values


def _is_continuous(variable: Variable) -> bool:
    scale = variable.scale
    return scale is not None and scale.kind is Kind.REAL and scale.quantity is not None
