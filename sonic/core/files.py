"""Atomic writes and format versions, for everything Sonic stores."""

import os
import secrets
import shutil
from pathlib import Path

from sonic.core.errors import SonicError


def write_atomically(path: str | os.PathLike[str], content: str | bytes) -> None:
    """Leaves either the old file or the new one, whole, whatever interrupts the write."""
    target = Path(path).resolve()
    draft = target.parent / f".sonic-{secrets.token_hex(8)}.tmp"
    try:
        file = draft.open("xb")
        try:
            with file:
                file.write(content.encode() if isinstance(content, str) else content)
                file.flush()
                os.fsync(file.fileno())
            if target.is_file():
                shutil.copymode(target, draft)
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise SonicError(
            f"{path}: cannot write: {error.strerror}. Give a file in a folder you can write to."
        ) from error


def check_writable(path: str | os.PathLike[str]) -> None:
    """Refuses, before long work, a file that could not be written after it."""
    folder = Path(path).resolve().parent
    if os.path.isdir(path) or not (os.path.isdir(folder) and os.access(folder, os.W_OK)):  # noqa: PTH112
        raise SonicError(f"{path}: cannot write there. Give a file in a folder you can write to.")


def check_version(found: object, *, newest: int, kind: str, where: str) -> None:
    """Refuses a stored `kind` ("plan", "machine") that this release cannot read in full."""
    if not isinstance(found, int) or isinstance(found, bool) or found < 1:
        stated = "has no version" if found is None else f"has version {found!r}"
        raise SonicError(f"{where}: this {kind} {stated}. The current version is {newest}.")
    if found > newest:
        raise SonicError(
            f"{where}: this {kind} has version {found}, and this Sonic reads up to version "
            f"{newest}. Upgrade Sonic."
        )
