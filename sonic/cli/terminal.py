"""How errors, warnings and other text reach a terminal, whatever it can show."""

import io
import sys
from contextlib import suppress

_LONGEST = 2000


def accept_any_text() -> None:
    """In an ASCII locale, or piped on Windows, a stream would raise at the first "×"."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            # By lines, so that a full disk is met in the command and not as Python exits.
            stream.reconfigure(errors="backslashreplace", line_buffering=True)


def drop_unwritten() -> None:
    """Python would try it again as it exits, and report that failure in its own way."""
    try:
        print(end="", flush=True)
    except OSError:
        with suppress(OSError):
            sys.stdout.close()


def say(label: str, message: object) -> None:
    """One line on standard error, whatever the input that it quotes holds."""
    text = str(message).replace("\n", " | ")
    if len(text) > _LONGEST:
        text = f"{text[: _LONGEST // 2]} … {text[-_LONGEST // 2 :]}"
    shown = (c if c.isprintable() else ascii(c)[1:-1] for c in text)
    print(f"{label}: {''.join(shown)}", file=sys.stderr)
