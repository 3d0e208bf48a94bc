"""`sonic.load_matrix`, which picks a reader by a file's ending and never unpickles code."""

import os
from collections.abc import Callable
from functools import partial
from pathlib import Path

from torch import Tensor

from sonic.core.dtypes import DType
from sonic.core.errors import SonicError
from sonic.core.files import reading
from sonic.io.bundles import read_mat, read_tar
from sonic.io.casts import cast_checked
from sonic.io.checkpoint import read
from sonic.io.edge_list import read_edge_list
from sonic.io.file_checks import check_is_data, read_decompressed
from sonic.io.matrix_file import choose_tensor, is_packed
from sonic.io.matrix_market import read_matrix_market
from sonic.io.numpy_files import read_npy, read_npz
from sonic.io.quantized.layers import find_quantized
from sonic.io.quantized.weight import QuantizedWeight
from sonic.io.rutherford_boeing import read_rutherford_boeing
from sonic.io.sparse_files import read_smtx
from sonic.io.tensor_names import choose_matrix, split_name
from sonic.io.torch_files import read_torch
from sonic.kernels.gemm.interface import torch_dtype
from sonic.kernels.mosaic.entries import Entries
from sonic.kernels.mosaic.file import read_mosaic
from sonic.kernels.mosaic.mosaic import unpack
from sonic.kernels.mosaic.quantized import DTYPES, QuantizedTensor
from sonic.kernels.mosaic.stacked import Stacked

_COMPRESSED = (".gz", ".bz2")

Loaded = Tensor | QuantizedTensor | Stacked
"""What a file holds. Only quantised experts are a `Stacked`."""
_Reader = Callable[[Path, str | None], Loaded]
"""Reads a matrix, given a file and the name of a tensor in it, if the user gave one."""


def load_matrix(path: str | os.PathLike[str], dtype: object = None) -> Loaded:
    """Reads a matrix or a stack onto the CPU. Write "file:tensor" to name one of several.

    It is sparse or quantised if the file is. It keeps the file's dtype unless another is given, and
    refuses a cast that would overflow. A cast to fp32 or fp64 dequantises.
    """
    file, name = split_name(path, tuple(_READERS))
    wanted = None if dtype is None else DType.parse(dtype)
    # Unlike Path's methods, these do not raise for a name too long or a folder closed to us.
    if not os.path.isfile(file):  # noqa: PTH113
        fault = "is a folder" if os.path.isdir(file) else "no such file"  # noqa: PTH112
        raise SonicError(f"{file}: {fault}. Give a file ending in {_ENDINGS}.")
    ending = next((end for end in _READERS if file.name.lower().endswith(end)), None)
    if not ending:
        raise SonicError(
            f'{file}: Sonic does not read "{file.suffix}" files. '
            f"Save the matrix as one of {_ENDINGS}."
        )
    with reading(file, "Give a whole file that you may read."):
        check_is_data(file)
        layer = find_quantized(file, name)
        matrix = _READERS[ending](file, name) if layer is None else _of_layer(layer, wanted)
        if not isinstance(matrix, Tensor):
            cast = matrix.dtype if wanted is None else torch_dtype(wanted)
            return matrix.to(cast) if cast in DTYPES else matrix.dequantize().to(cast)
        return cast_checked(matrix, wanted, str(path))


def _of_layer(layer: QuantizedWeight, wanted: DType | None) -> Tensor | QuantizedTensor:
    """Reads a checkpoint's layer. Only a model's layer can gather `x` into activation order."""
    if layer.order is None:
        return layer.quantized(layer.dtype)
    if wanted is None or torch_dtype(wanted) in DTYPES:
        raise SonicError(
            f"{layer.where} has groups in activation order, which a weight alone cannot keep. "
            "Ask for the dtype fp32 to dequantise it, or give the whole model to sonic.optimize."
        )
    return read(layer)


def _read_safetensors(file: Path, name: str | None) -> Loaded:
    if is_packed(file):
        return _unnamed(_unpack)(file, name)
    opened = choose_tensor(file, name)
    return opened.to_dense() if isinstance(opened, Stacked) else opened[:, :]


def _unpack(file: Path) -> Loaded:
    """Returns the matrix of a packed weight that Sonic saved."""
    mosaic = read_mosaic(file)
    if isinstance(mosaic, Stacked):
        return (
            mosaic.mapped(partial(unpack, orders=None))
            if mosaic.quantization
            else mosaic.to_dense()
        )
    matrix = unpack(mosaic, mosaic.orders)
    return matrix.to_sparse().coalesce() if isinstance(matrix, Entries) else matrix


def _unnamed(read: Callable[[Path], Loaded]) -> _Reader:
    """Makes a reader for a format that holds one matrix, which refuses any tensor's name."""

    def read_unnamed(file: Path, name: str | None) -> Loaded:
        choose_matrix(file, name, {"": (1, 1)})
        return read(file)

    return read_unnamed


def _text(parse: Callable[[Path, bytes], Tensor], *endings: str) -> dict[str, _Reader]:
    """Makes the reader for each ending of a format of text, which may be compressed."""
    reader = _unnamed(lambda file: parse(file, read_decompressed(file)))
    return {ending + packed: reader for ending in endings for packed in ("", *_COMPRESSED)}


_READERS: dict[str, _Reader] = {
    ".safetensors": _read_safetensors,
    ".npy": read_npy,
    ".pt": read_torch,
    ".pth": read_torch,
    ".npz": read_npz,
    ".mat": read_mat,
    **_text(read_matrix_market, ".mtx"),
    **_text(read_rutherford_boeing, ".rb", ".hb", ".rua", ".rsa"),
    **_text(read_edge_list, ".txt", ".csv", ".tsv", ".edges", ".edgelist"),
    **_text(read_smtx, ".smtx"),
    **dict.fromkeys((".tar", ".tar.gz", ".tgz", ".tar.bz2"), read_tar),
}
_ENDINGS = ", ".join(
    ending for ending in _READERS if ending == ".tar.gz" or not ending.endswith(_COMPRESSED)
)
