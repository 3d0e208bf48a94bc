"""A machine as a picture, with one colour for each tier of links."""

from pathlib import Path

from sonic.core.files import write_atomically
from sonic.core.formatting import counted
from sonic.reports.images import image_format
from sonic.reports.picture.colours import tier_colours
from sonic.reports.picture.legend import draw_legend
from sonic.reports.picture.marks import FAINT_INK, Sketch, caption, stacked
from sonic.reports.picture.nesting import draw_tree
from sonic.reports.picture.paint import paint
from sonic.topologies.machine import Machine


def draw(machine: Machine, out: Path) -> None:
    """Writes an SVG or a PNG, as the file's extension says."""
    write_atomically(out, render(machine, image_format(out, "a machine")))


def render(machine: Machine, file_format: str = "svg") -> bytes:
    """The contents of the file that `draw` writes."""
    return paint(lay_out(machine), file_format)


def lay_out(machine: Machine) -> Sketch:
    colours = tier_colours(machine.root)
    title = f"{machine.name}: {counted(len(machine.pes), 'PE')}"
    heading = [caption(title, most=64, size=17, bold=True)]
    if description := machine.definition.description.strip():
        heading.append(caption(description, most=100, colour=FAINT_INK))
    tree = draw_tree(machine, colours)
    # The legend comes first, as a large picture is read from its top left corner.
    parts = [stacked(heading, gap=2), draw_legend(machine.root, colours, tree), tree]
    return stacked(parts, gap=12).padded(16, 14)
