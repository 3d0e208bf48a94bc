"""How every figure becomes an SVG or a PNG: the same bytes, whatever the user's matplotlibrc."""

import io
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sonic.core.errors import SonicError

if TYPE_CHECKING:
    from matplotlib.figure import Figure

IMAGE_FORMATS = ("png", "svg")
WITH_POWERS = {"text.parse_math": True}
"""For a figure that shows none of the user's names: a log axis is labelled in mathematics."""

# Real text, the same bytes each time, and no name taken for mathematics.
_SETTINGS = {"svg.fonttype": "none", "svg.hashsalt": "sonic", "text.parse_math": False}
_NO_METADATA = dict.fromkeys(("Date", "Creator", "Format", "Type"))


def image_format(out: Path, subject: str) -> str:
    """As the file's extension says."""
    if (found := out.suffix.lower().removeprefix(".")) not in IMAGE_FORMATS:
        raise SonicError(
            f"{out}: {subject} is drawn as SVG or PNG. End the file's name with .svg or .png."
        )
    return found


@contextmanager
def styled(settings: Mapping[str, Any] | None = None) -> Iterator[None]:
    """A figure is made and encoded in here, since a matplotlibrc could ask for TeX, or crop it."""
    from matplotlib import style

    with style.context(["default", {**_SETTINGS, **(settings or {})}]), warnings.catch_warnings():
        # An SVG's viewer has its own fonts, and a PNG shows a box in place of the glyph.
        warnings.filterwarnings("ignore", "Glyph .* missing from|Matplotlib currently does not")
        yield


def encoded(figure: "Figure", file_format: str, *, dpi: int = 110, crop: bool = False) -> bytes:
    buffer, metadata = io.BytesIO(), _NO_METADATA if file_format == "svg" else None
    box = "tight" if crop else None
    figure.savefig(buffer, format=file_format, dpi=dpi, metadata=metadata, bbox_inches=box)
    return buffer.getvalue()
