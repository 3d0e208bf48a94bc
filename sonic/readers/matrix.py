"""`sonic.load_matrix`: one matrix from a file, by the end of its name. No code is unpickled."""

import os
import pickle
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open
from torch import Tensor

from sonic.core.dtypes import DType
from sonic.core.errors import SonicError, suggest, warn
from sonic.kernels.mosaic import plain
from sonic.kernels.mosaic_file import HEADER_KEY, read_mosaic
from sonic.readers.sparse_files import listed, read_matrix_market, read_smtx

_FLOATS: dict[DType, torch.dtype] = {dtype: getattr(torch, dtype.torch_name) for dtype in DType}


def load_matrix(path: str | os.PathLike[str], dtype: object = None) -> Tensor:
    """Reads a matrix onto the CPU. Write "file:tensor" to name one of several.

    It is sparse if the file is. It keeps the file's dtype unless another is given, and refuses a
    cast that would overflow.
    """
    if not isinstance(path, str | os.PathLike):
        raise SonicError(f"{path!r} is not a path. Give that of a file that holds a matrix.")
    wanted = None if dtype is None else DType.parse(dtype)
    file, name = _split(os.fspath(path))
    # Unlike Path's methods, these do not raise for a name too long or a folder closed to us.
    if not os.path.isfile(file):  # noqa: PTH113
        fault = "is a folder" if os.path.isdir(file) else "no such file"  # noqa: PTH112
        raise SonicError(f"{file}: {fault}. Give a file ending in {', '.join(_READERS)}.")
    if (read := _READERS.get(_ending(file))) is None:
        raise SonicError(
            f'{file}: Sonic does not read "{file.suffix}" files. '
            f"Save the matrix as one of {', '.join(_READERS)}."
        )
    try:
        matrix = read(file, name)
    except OSError as error:
        raise SonicError(f"{file}: cannot read: {error.strerror or error}.") from error
    return cast(matrix, wanted, str(path))


def _ending(file: Path) -> str:
    return next((end for end in _READERS if file.name.lower().endswith(end)), "")


def _split(text: str) -> tuple[Path, str | None]:
    """A colon may also belong to the file's name or to the tensor's."""
    places = [len(text), *(index for index, letter in enumerate(text) if letter == ":")]
    files = [Path(os.path.expanduser(text[:place])) for place in places]  # noqa: PTH111
    for fits in (os.path.isfile, lambda file: _ending(file) in _READERS):
        for place, file in zip(places, files, strict=True):
            if fits(file):
                return file, text[place + 1 :] or None
    return files[0], None


def _choose(file: Path, name: str | None, shapes: Mapping[str, Sequence[int]]) -> str:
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


def _read_safetensors(file: Path, name: str | None) -> Tensor:
    try:
        with safe_open(file, "pt") as opened:
            if HEADER_KEY in (opened.metadata() or {}):
                return _only_matrix(_unpack)(file, name)
            shapes = {key: opened.get_slice(key).get_shape() for key in opened.keys()}  # noqa: SIM118
            matrix: Tensor = opened.get_tensor(_choose(file, name, shapes))
    except SafetensorError as error:
        raise SonicError(
            f"{file}: is not a whole safetensors file ({error}). Save or download it again."
        ) from error
    # The tensor maps the file, and must not change or vanish if the file is written again.
    return matrix.clone()


def _unpack(file: Path) -> Tensor:
    mosaic = read_mosaic(file)
    matrix = plain(mosaic, mosaic.orders)
    return matrix if isinstance(matrix, Tensor) else matrix.to_sparse().coalesce()


def _read_npy(file: Path, name: str | None) -> Tensor:
    try:
        with file.open("rb") as opened:
            array = np.lib.format.read_array(opened, allow_pickle=False)
        matrix = _from_numpy(array)
    except (ValueError, TypeError, EOFError) as error:
        raise SonicError(
            f"{file}: is not a .npy file of numbers ({error}). Save it with numpy.save."
        ) from error
    _choose(file, name, {"": array.shape})
    return matrix


def _read_npz(file: Path, name: str | None) -> Tensor:
    """One of numpy's named arrays, or the matrix that scipy.sparse.save_npz wrote."""
    try:
        with file.open("rb") as opened, np.lib.npyio.NpzFile(opened, allow_pickle=False) as arrays:
            if not {"format", "shape", "data"} <= set(arrays):
                shapes = {key: arrays[key].shape for key in arrays}
                return _from_numpy(arrays[_choose(file, name, shapes)])
        from scipy.sparse import load_npz

        matrix: Any = load_npz(file)
        _choose(file, name, {"": matrix.shape})
        if hasattr(matrix, "check_format"):
            matrix.check_format()
        matrix = matrix.tocoo()
        return listed(matrix.shape, matrix.row, matrix.col, _from_numpy(matrix.data))
    except SonicError:
        raise
    except (ValueError, TypeError, EOFError, KeyError, zipfile.BadZipFile, zlib.error) as error:
        raise SonicError(
            f"{file}: is not a whole .npz file of numbers ({error}). Save it with numpy.savez or "
            "scipy.sparse.save_npz."
        ) from error


def _from_numpy(array: NDArray[Any]) -> Tensor:
    return torch.from_numpy(np.require(array, array.dtype.newbyteorder("="), ["C", "W"]))


def _only_matrix(read: Callable[[Path], Tensor]) -> Callable[[Path, str | None], Tensor]:
    def read_unnamed(file: Path, name: str | None) -> Tensor:
        _choose(file, name, {"": (1, 1)})
        return read(file)

    return read_unnamed


def _read_torch(file: Path, name: str | None) -> Tensor:
    tensors = read_tensors(file)
    # The tensor maps the file, and must not change or vanish if the file is written again.
    return tensors[_choose(file, name, {key: t.shape for key, t in tensors.items()})].clone()


def read_tensors(file: Path) -> dict[str, Tensor]:
    """All that `torch.save` wrote. They are read only as they are used, where the format allows."""
    try:
        content = torch.load(file, "cpu", weights_only=True, mmap=zipfile.is_zipfile(file))
    except OSError as error:
        raise SonicError(f"{file}: cannot read: {error.strerror or error}.") from error
    except (pickle.UnpicklingError, RuntimeError, EOFError, LookupError, ValueError) as error:
        raise SonicError(
            f"{file}: is damaged, or holds objects that only running its code could load. "
            "Save a tensor or a state dict with torch.save."
        ) from error
    return {key: tensor.detach() for key, tensor in _tensors_in(content, "")}


def _tensors_in(content: object, name: str) -> Iterator[tuple[str, Tensor]]:
    if isinstance(content, Tensor):
        yield name, content
    elif isinstance(content, Mapping):
        for key, value in content.items():
            yield from _tensors_in(value, f"{name}.{key}" if name else str(key))


def cast(matrix: Tensor, dtype: DType | None, where: str) -> Tensor:
    if matrix.is_complex() or matrix.is_quantized:
        raise SonicError(f"{where}: holds {matrix.dtype}. Save real, floating-point values.")
    if dtype is None:
        if matrix.dtype not in _FLOATS.values():
            raise SonicError(
                f"{where}: holds {matrix.dtype}. Ask for a dtype to convert it to: "
                f"{', '.join(DType)}."
            )
        return matrix
    result = matrix.to(_FLOATS[dtype])
    before, after = (
        t.to_sparse().coalesce().values() if _is_sparse(t) else t for t in (matrix, result)
    )
    overflowed = before[after.isinf()].double()
    if (overflowed := overflowed[overflowed.isfinite()]).numel():
        raise SonicError(
            f"{where}: values up to {overflowed.abs().max():.3g} overflow {dtype}, whose largest "
            f"is {torch.finfo(result.dtype).max:.5g}. Use a wider dtype."
        )
    if lost := int(before.count_nonzero() - after.count_nonzero()):
        warn(f"{where}: {lost:,} of its values are too small for {dtype}, and become zero.")
    return result


def _is_sparse(tensor: Tensor) -> bool:
    return tensor.layout != torch.strided


_READERS: dict[str, Callable[[Path, str | None], Tensor]] = {
    ".safetensors": _read_safetensors,
    ".npy": _read_npy,
    ".pt": _read_torch,
    ".pth": _read_torch,
    ".npz": _read_npz,
    **dict.fromkeys((".mtx", ".mtx.gz", ".mtx.bz2"), _only_matrix(read_matrix_market)),
    ".smtx": _only_matrix(read_smtx),
}
