"""`sonic.open_matrix`: a matrix that stays in its safetensors file, and is read block by block."""

import json
import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from io import FileIO
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from sonic.core.errors import SonicError
from sonic.readers.matrix import _choose, _split

_FLOATS = {"F16": torch.float16, "BF16": torch.bfloat16, "F32": torch.float32, "F64": torch.float64}
_DTYPES = {
    **_FLOATS,
    **{f"I{bits}": getattr(torch, f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"U{bits}": getattr(torch, f"uint{bits}") for bits in (8, 16, 32, 64)},
    "BOOL": torch.bool,
    "C64": torch.complex64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
}
_LENGTH_BYTES = 8


@dataclass(frozen=True)
class MatrixFile:
    """It is read and never mapped: a system may refuse to map a file larger than its memory."""

    path: Path
    name: str
    shape: tuple[int, int]
    dtype: torch.dtype
    offset: int = field(repr=False)
    stamp: tuple[int, int] = field(repr=False)
    """The file's size and time of change when it was opened."""

    @property
    def device(self) -> torch.device:
        return torch.device("cpu")

    def __getitem__(self, block: tuple[slice, slice]) -> Tensor:
        """Reads these rows and columns, and no other bytes."""
        if not (isinstance(block, tuple) and [*map(type, block)] == [slice, slice]):
            raise SonicError(
                f"{self.path}: {block!r} is not a block. Give two slices, as in [:4, :]."
            )
        rows, cols = (range(length)[part] for part, length in zip(block, self.shape, strict=True))
        if (rows.step, cols.step) != (1, 1):
            raise SonicError(f"{self.path}: {block} skips entries. Give slices without a step.")
        size, width = self.dtype.itemsize, self.shape[1]
        values = torch.empty(len(rows), len(cols), dtype=self.dtype, device="cpu")
        if not values.numel():
            return values
        runs = values.view(1 if len(cols) == width else len(rows), -1).view(torch.uint8).numpy()
        with _opened(self.path) as file:
            for row, run in zip(rows, runs, strict=False):
                file.seek(self.offset + (row * width + cols.start) * size)
                left = run.data
                while left and (count := file.readinto(left)):
                    left = left[count:]
            if _stamp(file) != self.stamp:
                raise SonicError(f"{self.path}: has changed since it was opened. Open it again.")
        return values


def open_matrix(path: str | os.PathLike[str]) -> MatrixFile:
    """Stands in for a weight in a safetensors file. Write "file:tensor" to name one of several.

    `sonic.plan` reads it a band at a time, and `sonic.build` reads only this process's shards.
    """
    if not isinstance(path, str | os.PathLike):
        raise SonicError(f"{path!r} is not a path. Give that of a .safetensors file.")
    where, name = _split(os.fspath(path))
    if not can_open(path):
        raise SonicError(
            f"{where}: only a .safetensors file can be read in parts. Use sonic.load_matrix."
        )
    tensors = open_tensors(where)
    _, matrix = tensors[_choose(where, name, {key: shape for key, (shape, _) in tensors.items()})]
    if matrix.dtype not in _FLOATS.values():
        held = next(code for code, dtype in _DTYPES.items() if dtype is matrix.dtype)
        raise SonicError(
            f'{where}: "{matrix.name}" holds {held}, and only {", ".join(_FLOATS)} are read in '
            "parts. Use sonic.load_matrix with a dtype."
        )
    return matrix


def open_tensors(path: Path) -> dict[str, tuple[tuple[int, ...], MatrixFile]]:
    """Each tensor of a safetensors file with its shape. One that is no matrix is a single row."""
    with _opened(path) as file:
        try:
            # The library checks the header against the file, but does not tell its offsets.
            with safe_open(path, "np"):
                length = int.from_bytes(file.read(_LENGTH_BYTES), "little")
        except SafetensorError as error:
            raise SonicError(
                f"{path}: is not a whole safetensors file ({error}). Save or download it again."
            ) from error
        header, stamp = json.loads(file.read(length)), _stamp(file)
    header.pop("__metadata__", None)
    found = {}
    for name, entry in header.items():
        shape, (start, stop) = tuple(entry["shape"]), entry["data_offsets"]
        if (dtype := _DTYPES.get(entry["dtype"])) is None:
            shape, dtype = (stop - start,), torch.uint8  # Such as values of four bits.
        rows, cols = shape if len(shape) == 2 else (1, math.prod(shape))
        offset = _LENGTH_BYTES + length + start
        found[name] = shape, MatrixFile(path.absolute(), name, (rows, cols), dtype, offset, stamp)
    return found


def can_open(path: str | os.PathLike[str]) -> bool:
    return _split(os.fspath(path))[0].suffix.lower() == ".safetensors"


@contextmanager
def _opened(path: Path) -> Iterator[FileIO]:
    try:
        with FileIO(path) as file:
            yield file
    except OSError as error:
        raise SonicError(
            f"{path}: cannot read: {error.strerror or error}. Give a file that every rank can read."
        ) from error


def _stamp(file: FileIO) -> tuple[int, int]:
    status = os.fstat(file.fileno())
    return status.st_size, status.st_mtime_ns
