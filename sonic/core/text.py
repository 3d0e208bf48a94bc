"""Turns a file that someone saved or pasted into plain text, for every reader of text."""

import codecs
import re
from pathlib import Path

from sonic.core.errors import SonicError
from sonic.core.files import reading

MIB = 1 << 20

_COLOUR = re.compile(r"\x1b\[[\d;]*[A-Za-z]")
_FENCE = re.compile(r"^```.*", re.MULTILINE)
_PROMPT = re.compile(
    r"(?:\(\S+\) )?(?:[$%>]|\S+[$#%]|\[.*\][$#]|\S+@\S+ \S+ [$%]|(?:PS |[A-Z]:\\).*>)"
    r" ?(?:[bz]*cat|type|Get-Content|sonic) .*"
)
_LONGEST_PROMPT = 500


def read_text(path: Path, *, kind: str, most_mib: int, strict: bool = True) -> str:
    """`kind` is what the file should be, such as "a machine file"."""
    content = bytearray()
    with reading(path, f"Give {kind}."), path.open("rb") as file:
        # A pipe has no size, and is counted as it comes.
        size = path.stat().st_size
        while size <= most_mib * MIB and (piece := file.read(MIB)):
            content += piece
            size = len(content)
    if size > most_mib * MIB:
        raise SonicError(f"{path}: is over {most_mib:,} MiB, the limit for {kind}. Is it one?")
    return decode(content, path, strict=strict)


def decode(content: bytes | bytearray, where: Path, *, strict: bool = True) -> str:
    """Reads UTF-8, or UTF-16 with its mark. Every line keeps its number and ends in "\\n".

    What a terminal or a web page adds is taken out: colours, no-break spaces, code fences, and the
    command that printed the file. Unless `strict`, bytes that are no text become "�".
    """
    is_wide = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    encoding = "utf-16" if is_wide else "utf-8"
    try:
        text = content.decode(encoding, "strict" if strict else "replace")
    except UnicodeDecodeError as error:
        line = content[: error.start].decode(encoding, "replace").count("\n") + 1
        raise SonicError(f"{where}:{line}: is not UTF-8 text. Save it as UTF-8.") from error
    if "\0" in text[:4]:
        raise SonicError(f"{where}: is not UTF-8 text, as it has NUL bytes. Save it as UTF-8.")
    # Joining files leaves marks inside, and converting one twice doubles its carriage returns.
    text = text.replace("\N{BYTE ORDER MARK}", "").replace("\r\r\n", "\n")
    text = text.replace("\r\n", "\n").replace("\r", "\n").replace("\N{NO-BREAK SPACE}", " ")
    text = _COLOUR.sub("", text)
    text = _FENCE.sub("", text) if "```" in text else text
    first = text[:_LONGEST_PROMPT].lstrip().partition("\n")[0]
    return text.replace(first, "", 1) if _PROMPT.fullmatch(first) else text
