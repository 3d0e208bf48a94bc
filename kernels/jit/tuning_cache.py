"""Keeps what timing found, as small files in the user's cache: launch choices, and trials."""

import contextlib
import hashlib
import json
import math
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import asdict
from pathlib import Path
from typing import Any, TypeVar

from sonic.core.census import Ints
from sonic.core.errors import SonicError, warn
from sonic.core.files import check_version, write_atomically
from sonic.core.matmul import Matmul
from sonic.kernels.gemm.tuned.heuristics import Choice, Gpu

T = TypeVar("T")

_VERSION = 1

_ignoring = ContextVar("ignoring", default=False)
_unsaved: dict[tuple[Path, bool], list[float]] = {}
"""These times last for the process, since their file could not be written or was being ignored."""


@contextlib.contextmanager
def ignored() -> Iterator[None]:
    """Acts as on a computer where nothing was ever timed, and stores no trial."""
    token = _ignoring.set(True)
    try:
        yield
    finally:
        _ignoring.reset(token)


def key_of(path: str, gpu: Gpu, matmul: Matmul, tiles: Iterable[Ints]) -> str:
    """Gives a key that is the same for all products on which a search would take the same course.

    `tiles` has arrays with the place and the size of each tile. The key names a file that users
    keep, so the text that it is made from must not change.
    """
    precision = matmul.precision
    shape = (matmul.blocks.rows.item(), matmul.blocks.cols.item())
    types = f"torch.{precision.activation.torch_name}, torch.{precision.output.torch_name}"
    setting = f"({path!r}, {gpu!r}, {shape}, {types}, {matmul.batch})"
    if precision.activation is not precision.weight or precision.scales is not None:
        setting += repr(precision)
    digest = hashlib.sha256(setting.encode())
    for array in tiles:
        digest.update(array.tobytes())
    return digest.hexdigest()[:32]


def digest(*settings: object) -> str:
    """Gives a key for any settings that JSON can hold."""
    return hashlib.sha256(json.dumps(settings).encode()).hexdigest()[:32]


def remember(key: str, choice: Choice) -> None:
    """Stores a choice under a key from `key_of`."""
    _write(key, "choice", _record(choice))


def recall(key: str, choices: Sequence[Choice]) -> Choice:
    """Gives the one of `choices` that was stored under this key, or else the first."""
    wanted = _read(key, "choice", _fields_in_use)
    return next((choice for choice in choices if _record(choice) == wanted), choices[0])


def remember_times(key: str, seconds: list[float]) -> None:
    """Stores a trial's times under a key from `digest`, or failing that keeps them in memory."""
    if recall_times(key, len(seconds)) == seconds:
        return
    if not _ignoring.get():
        try:
            _write(key, "seconds", seconds)
        except SonicError as error:
            warn(f"{error} Until then, each process times its layers anew.")
        else:
            return
    _unsaved[_path(key), _ignoring.get()] = seconds


def recall_times(key: str, count: int) -> list[float] | None:
    """Gives the `count` times that were stored under this key, if any were."""

    def parse(stored: Any) -> list[float]:
        if len(stored) != count or not all(map(math.isfinite, stored)):
            raise ValueError(f"it must have {count} times")
        return list(stored)

    return _unsaved.get((_path(key), _ignoring.get())) or _read(key, "seconds", parse)


def _write(key: str, name: str, value: object) -> None:
    path = _path(key)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise SonicError(
            f"{path.parent}: cannot create it: {error.strerror}. Set SONIC_CACHE to another folder."
        ) from error
    write_atomically(path, json.dumps({"version": _VERSION, name: value}))


def _read(key: str, name: str, parse: Callable[[Any], T]) -> T | None:
    if _ignoring.get():
        return None
    path = _path(key)
    try:
        stored = json.loads(path.read_bytes())
        check_version(stored["version"], newest=_VERSION, kind="tuning result", where=path.name)
        return parse(stored[name])
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (OSError, ValueError, LookupError, TypeError) as error:
        warn(f"Ignoring {path} ({error}). Delete it, or tune again.")
        return None


def _record(choice: Choice) -> object:
    """Gives a choice as it is stored."""
    return _fields_in_use(asdict(choice))


def _fields_in_use(record: object) -> object:
    """Drops the fields that are None or False, which are not the same ones in every release."""
    if not isinstance(record, dict):
        return record
    return {
        name: _fields_in_use(value)
        for name, value in record.items()
        if value is not None and value is not False
    }


def _path(key: str) -> Path:
    caches = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111
    return Path(os.environ.get("SONIC_CACHE") or Path(caches, "sonic"), "tuning", f"{key}.json")
