"""What "file:tensor" names: a file, and one matrix among those in it."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from sonic.core.errors import SonicError, suggest
from sonic.core.files import as_path


def split_name(path: object, endings: tuple[str, ...]) -> tuple[Path, str | None]:
    """A colon may also belong to the file's name or to the tensor's."""
    whole = as_path(path)
    text = os.fsdecode(path) if isinstance(path, str) else str(whole)
    places = [len(text), *(index for index, letter in enumerate(text) if letter == ":")]
    for fits in (os.path.isfile, lambda file: file.name.lower().endswith(endings)):
        for place in places:
            if fits(file := as_path(text[:place])):
                return file, text[place + 1 :] or None
    return whole, None


def choose_matrix(file: Path, name: str | None, shapes: Mapping[str, Sequence[int]]) -> str:
    """A tensor that its format gives no name has the key ""."""
    matrices = [key for key, shape in shapes.items() if len(shape) == 2]
    if name is not None and name in shapes and name not in matrices:
        raise SonicError(f'{file}: "{name}" has shape {tuple(shapes[name])}. Name a matrix.')
    if not matrices:
        found = f" It has shape {tuple(*shapes.values())}." if len(shapes) == 1 else ""
        raise SonicError(f"{file}: holds no matrix.{found} Give a file with a 2-D tensor.")
    if name is None and len(matrices) > 1:
        raise SonicError(
            f'{file}: holds {len(matrices)} matrices. Name one, as in "{file}:{matrices[0]}". '
            + suggest("", matrices, most=6)
        )
    if name is not None and name not in matrices:
        remedy = "Leave the name out." if matrices == [""] else suggest(name, matrices, most=6)
        raise SonicError(f'{file}: has no tensor "{name}". {remedy}')
    return name or matrices[0]
