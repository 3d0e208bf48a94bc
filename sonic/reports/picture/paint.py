"""Paints a sketch with matplotlib."""

import math
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from sonic.reports.images import encoded, styled
from sonic.reports.picture.marks import Box, Label, Line, Point, Sketch

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_PIXELS_PER_INCH = 96
_POINTS_PER_PIXEL = 72 / _PIXELS_PER_INCH
_LONGEST_SIDE_DOUBLED = 1000
_BEND = 9.0
_CORNER = 3.0


def paint(sketch: Sketch, file_format: str) -> bytes:
    sharp = max(sketch.width, sketch.height) <= _LONGEST_SIDE_DOUBLED
    with styled():
        return encoded(to_figure(sketch), file_format, dpi=_PIXELS_PER_INCH * (2 if sharp else 1))


def to_figure(sketch: Sketch) -> "Figure":
    from matplotlib.collections import PathCollection
    from matplotlib.figure import Figure
    from matplotlib.patches import BoxStyle
    from matplotlib.path import Path
    from matplotlib.transforms import Affine2D

    width, height = math.ceil(sketch.width), math.ceil(sketch.height)
    figure = Figure((width / _PIXELS_PER_INCH, height / _PIXELS_PER_INCH), dpi=_PIXELS_PER_INCH)
    page = Affine2D().scale(1 / width, -1 / height).translate(0, 1) + figure.transFigure

    marks = list(sketch.marks())
    boxes = [mark for mark in marks if isinstance(mark, Box)]
    outline = BoxStyle.Round(pad=0, rounding_size=_CORNER)
    frames = PathCollection(
        [outline(box.x, box.y, box.width, box.height, 1) for box in boxes],
        facecolors=[box.fill for box in boxes],
        edgecolors=[box.edge for box in boxes],
        linestyles=["dashed" if box.dashed else "solid" for box in boxes],
        linewidths=_POINTS_PER_PIXEL,
        transform=page,
    )
    lines = [mark for mark in marks if isinstance(mark, Line)]
    bend = [Path.LINETO, Path.CURVE3, Path.CURVE3]
    wires = PathCollection(
        [
            Path(list(_rounded(points)), [Path.MOVETO, *bend * (len(points) - 2), Path.LINETO])
            for points in (line.points for line in lines)
        ],
        facecolors="none",
        edgecolors=[line.colour for line in lines],
        linewidths=[line.width * _POINTS_PER_PIXEL for line in lines],
        capstyle="butt",
        transform=page,
    )
    figure.add_artist(frames)
    figure.add_artist(wires)
    for label in (mark for mark in marks if isinstance(mark, Label)):
        figure.text(
            label.x,
            label.y + 0.97 * label.size,
            label.text,
            color=label.colour,
            family=["DejaVu Sans Mono", "monospace"],
            size=label.size * _POINTS_PER_PIXEL,
            weight="bold" if label.bold else "normal",
            parse_math=False,
            transform=page,
        )
    return figure


def _rounded(points: Sequence[Point]) -> Iterator[Point]:
    """Curves tell a wire that turns from two that cross. Each corner becomes three points."""
    yield points[0]
    for before, corner, after in zip(points, points[1:], points[2:], strict=False):
        yield from (_towards(corner, before), corner, _towards(corner, after))
    yield points[-1]


def _towards(start: Point, goal: Point) -> Point:
    share = _BEND / max(math.dist(start, goal), 2 * _BEND)
    return start[0] + share * (goal[0] - start[0]), start[1] + share * (goal[1] - start[1])
