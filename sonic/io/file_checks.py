"""Checks what a file really holds before a library trusts its headers."""

import bz2
import gzip
import io
import zipfile
import zlib
from collections import Counter
from pathlib import Path

from sonic.core.errors import SonicError
from sonic.core.text import MIB

_FREE_MIB = 256
"""Any file may unpack to this many MiB, whatever its compression ratio."""
_MOST_GROWTH = 100
"""Beyond that allowance, a file may unpack to this many times its size."""
_FAILED_DOWNLOADS = {
    b"version https://git-lfs": "a Git LFS pointer, and not the data. Run git lfs pull",
    b"<!doctype html": "a web page, and not the data. Download the raw file",
    b"<html": "a web page, and not the data. Download the raw file",
}
"""The first bytes of what a failed download leaves, each with what to tell the user."""


def check_is_data(file: Path) -> None:
    """Refuses an empty file, a Git LFS pointer or a web page, as a failed download leaves."""
    with file.open("rb") as opened:
        start = opened.read(100)
    if not start:
        raise SonicError(f"{file}: is empty. Save or download it again.")
    for magic, what in _FAILED_DOWNLOADS.items():
        if start.lstrip().lower().startswith(magic):
            raise SonicError(f"{file}: is {what}.")


def check_growth(file: Path, *, stored: int, unpacked: int) -> None:
    """Refuses a file whose `stored` bytes unpack to so many more that memory could run out."""
    if unpacked > _FREE_MIB * MIB + _MOST_GROWTH * stored:
        raise SonicError(
            f"{file}: unpacks to over {_FREE_MIB} MiB beyond {_MOST_GROWTH} times its size, which "
            "is the limit. Save it uncompressed, or as a sparse matrix."
        )


def check_archive(file: Path, archive: zipfile.ZipFile) -> None:
    """Refuses a zip archive that unpacks to too much, repeats a name or has an unusual method."""
    members = archive.infolist()
    check_growth(file, stored=file.stat().st_size, unpacked=sum(m.file_size for m in members))
    for name, count in Counter(archive.namelist()).items():
        if count > 1:
            raise SonicError(f'{file}: has {count} members named "{name}". Save it anew.')
    # zipfile unpacks other methods with no bound, whatever size a member states.
    if any(m.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) for m in members):
        raise SonicError(
            f"{file}: is zipped in a way that numpy and torch never use. Save it anew."
        )


def check_checksums(file: Path, archive: zipfile.ZipFile) -> None:
    """Verifies the CRC of each member of an archive, which torch never does.

    A CRC of 0 is skipped, since torch writes that when it is told not to compute them.
    """
    for member in archive.infolist():
        try:
            with archive.open(member) as opened:
                while member.CRC and opened.read(MIB):
                    pass
        except zipfile.BadZipFile as error:
            raise SonicError(f"{file}: is damaged ({error}). Save or download it again.") from error


def read_decompressed(file: Path) -> bytes:
    """Returns a file's bytes, decompressed if they are gzip or bzip2, whatever its name says."""
    content = io.BytesIO()
    with file.open("rb") as raw:
        magic = raw.peek(3)
        unpack = (
            gzip.open if magic[:2] == b"\x1f\x8b" else bz2.open if magic[:3] == b"BZh" else None
        )
        if unpack is None:
            return file.read_bytes()
        try:
            with unpack(raw) as stream:
                while piece := stream.read(MIB):
                    content.write(piece)
                    check_growth(file, stored=raw.tell(), unpacked=content.tell())
        except (OSError, EOFError, zlib.error) as error:
            raise SonicError(f"{file}: is damaged ({error}). Save or download it again.") from error
    return content.getvalue()
