"""Replaces the model in a folder in a single step, and clears up after a save that was killed.

`sonic.io.model_folder` gives the layout, and says which rename makes the new model current.
"""

import re
import secrets
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock

from sonic.core.errors import SonicError
from sonic.io.model_folder import (
    CONFIG,
    DATA,
    GENERATION,
    INDEX,
    MANIFEST,
    STAGED,
    other_models,
    read_config,
    staged_files,
)
from sonic.models.checkpoints.saved_model import (
    read_manifest,
)

_LOCK = ".sonic.lock"
_OWN_FILE = re.compile(
    r"(findings|(layer|tensors|stack-\d+)-\d+)\.safetensors"
    rf"|(generation_)?config\.json|{re.escape(INDEX)}|\.sonic-\w+\.tmp"
)
"""Matches the files that a save may leave in a data folder. No others are ever removed."""


@contextmanager
def replacing_model(path: Path, configs: Mapping[str, str]) -> Iterator[Path]:
    """Yields an empty data folder, whose model becomes current if its manifest gets staged.

    Savers to one folder take turns, and each clears up after any that was killed.
    """
    try:
        path.mkdir(parents=True, exist_ok=True)
        with _locked(path):
            _refuse_other_model(path, configs)
            _finish_staged(path)
            earlier = _current_data(path)
            if earlier is not None:
                _remove_data_but(path, earlier)
            data = path / f"sonic-{secrets.token_hex(8)}"
            try:
                (data / STAGED).mkdir(parents=True)
                yield data
            finally:
                _commit_or_discard(path, data, earlier)
    except OSError as error:
        raise SonicError(f"{path}: cannot write: {error.strerror}. Give another folder.") from error


@contextmanager
def _locked(path: Path) -> Iterator[None]:
    with FileLock(path / _LOCK):
        try:
            yield
        finally:
            # A saver that waits on the removed file notices, and locks a new one.
            with suppress(OSError):
                (path / _LOCK).unlink()


def _refuse_other_model(path: Path, configs: Mapping[str, str]) -> None:
    """Refuses a folder with other weights or another program's config.json.

    The new configs would be taken for those of the other weights.
    """
    is_saved_model = (path / MANIFEST).exists() or staged_files(path) is not None
    is_replaced = CONFIG in configs and (path / CONFIG).exists() and not is_saved_model
    if is_replaced and "model_type" not in read_config(path / CONFIG):
        raise SonicError(
            f"{path / CONFIG}: is not a model's config, and saving would replace it. "
            "Move it, or save to a new folder."
        )
    if others := other_models(path):
        raise SonicError(
            f"{path}: holds another checkpoint ({others[0].name}). Save to a new folder."
        )


def _commit_or_discard(path: Path, data: Path, earlier: Path | None) -> None:
    """Makes the new `data` folder current if its manifest is staged, and else removes it."""
    try:
        if (data / STAGED / MANIFEST).is_file():
            if (data / STAGED / CONFIG).is_file():
                _move_to_top(data / STAGED / CONFIG, path)
            _finish_staged(path)
            _remove_stale_configs(path, data, earlier)
            _remove_data_but(path, data)
    finally:
        if data != _current_data(path) and data / STAGED != staged_files(path):
            _remove_data(data)


def _finish_staged(path: Path) -> None:
    """Moves to the top the remaining staged files of a save that has become current."""
    staging = staged_files(path)
    if staging is None:
        return
    if (staging / GENERATION).is_file():
        _move_to_top(staging / GENERATION, path)
    _move_to_top(staging / MANIFEST, path)
    shutil.rmtree(staging, ignore_errors=True)


def _move_to_top(staged: Path, path: Path) -> None:
    target = path / staged.name
    if target.is_file():
        shutil.copymode(target, staged)
    staged.replace(target)


def _remove_stale_configs(path: Path, data: Path, earlier: Path | None) -> None:
    """Removes the configs that the earlier save wrote, nobody edited, and the new model lacks."""
    for name in (CONFIG, GENERATION):
        if earlier is None or (data / name).exists():
            continue
        with suppress(FileNotFoundError):
            if (path / name).read_bytes() == (earlier / name).read_bytes():
                (path / name).unlink()


def _current_data(path: Path) -> Path | None:
    """Returns the data folder that the manifest names, or None if there is no valid manifest."""
    try:
        return path / read_manifest(path / MANIFEST).folder
    except SonicError:
        return None


def _remove_data_but(path: Path, kept: Path) -> None:
    for data in list(path.glob(DATA)):
        if data != kept and not data.is_symlink():
            _remove_data(data)


def _remove_data(data: Path) -> None:
    """Removes a data folder, but for any file that is not Sonic's.

    What cannot be removed is left for the next save.
    """
    with suppress(OSError):
        # This goes first, since a staged manifest with no config beside it is current.
        (data / STAGED / MANIFEST).unlink(missing_ok=True)
        shutil.rmtree(data / STAGED, ignore_errors=True)
        for file in list(data.iterdir()):
            if _OWN_FILE.fullmatch(file.name):
                file.unlink()
        data.rmdir()
