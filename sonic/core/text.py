"""Turns a file that someone saved or pasted into plain text, for every reader of text."""

import math
import re
from pathlib import Path

from charset_normalizer import from_bytes

from sonic.core.errors import SonicError
from sonic.core.files import reading

MIB = 1 << 20

_ENCODINGS = ["ascii", "utf_8", "utf_32", "utf_16", "cp1252", "latin_1"]
"""The first encoding that fits is taken. A few accents cannot tell other code pages apart."""
_REPLACEMENTS = {
    "\N{BYTE ORDER MARK}": "",
    "ï»¿": "",
    "Â\N{NO-BREAK SPACE}": " ",
    "\N{NO-BREAK SPACE}": " ",
    "\r\r\n": "\n",
    "\r\n": "\n",
    "\r": "\n",
}
"""Joining files leaves marks inside, and may leave UTF-8's mark and no-break space in Latin-1.
Converting a file twice doubles its carriage returns."""
_COLOUR = re.compile(rb"\x1b\[[\d;]*[A-Za-z]")
_FENCE = re.compile(rb"^```.*", re.MULTILINE)
_PROMPT = re.compile(
    r"(?:\(\S+\) )?(?:[$%>]|\S+[$#%]|\[.*\][$#]|\S+@\S+ \S+ [$%]|(?:PS |[A-Z]:\\).*>)"
    r" ?(?:[bz]*cat|type|Get-Content|sonic) .*"
)
_LONGEST_PROMPT = 500


def read_text(path: Path, *, kind: str, most_mib: int) -> str:
    """Reads a text file of bounded size. `kind` names it in errors, as "a machine file"."""
    content = bytearray()
    with reading(path, f"Give {kind}."), path.open("rb") as file:
        # A pipe has no size, and is counted as it comes.
        size = path.stat().st_size
        while size <= most_mib * MIB and (piece := file.read(MIB)):
            content += piece
            size = len(content)
    if size > most_mib * MIB:
        raise SonicError(f"{path}: is over {most_mib:,} MiB, the limit for {kind}. Is it one?")
    return decode(bytes(content), path)


def decode(content: bytes, where: Path) -> str:
    """Returns the text that `plain_utf8` leaves of a file."""
    return plain_utf8(content, where).decode()


def plain_utf8(content: bytes, where: Path) -> bytes:
    """Returns the text in UTF-8, where every line keeps its number and ends in "\\n".

    What a terminal or a web page adds is taken out: colours, no-break spaces, code fences, and the
    command that printed the file. ASCII that needs no change is not copied.
    """
    if not content.isascii():
        matches = from_bytes(
            content, cp_isolation=_ENCODINGS, threshold=math.inf, preemptive_behaviour=False
        )
        content = str(min(matches, key=lambda match: _ENCODINGS.index(match.encoding))).encode()
    if "\0" in _start(content)[:2]:
        raise SonicError(f"{where}: is not text, as it has NUL bytes. Save it as UTF-8.")
    # Looking for one byte is many times faster than for several, which shows in a large file.
    for old, new in _REPLACEMENTS.items():
        if old.encode()[0] in content:
            content = content.replace(old.encode(), new.encode())
    content = _COLOUR.sub(b"", content) if b"\x1b" in content else content
    content = _FENCE.sub(b"", content) if b"`" in content else content
    first = _start(content).lstrip().partition("\n")[0]
    return content.replace(first.encode(), b"", 1) if _PROMPT.fullmatch(first) else content


def _start(content: bytes) -> str:
    """Returns the first characters of UTF-8, each of which has up to four bytes."""
    return content[: 4 * _LONGEST_PROMPT].decode(errors="ignore")[:_LONGEST_PROMPT]
