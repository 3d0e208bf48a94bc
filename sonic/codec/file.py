"""The file of a compressed tensor: safetensors, version 1. `docs/codec.md` lists its contents."""

import json
import math
import os
import zlib
from typing import Annotated, Any, NamedTuple

import torch
from pydantic import Field, ValidationError
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from sonic.codec.scheme import Scheme
from sonic.codec.tiling import Bins, tiling_of
from sonic.core.dtypes import DType
from sonic.core.errors import SonicError
from sonic.core.files import check_version, write_atomically
from sonic.core.validation import Section, first_mistake

VERSION = 1
HEADER_KEY = "sonic.compressed"

_Length = Annotated[int, Field(strict=True, ge=0, lt=1 << 62)]


class Stored(NamedTuple):
    scheme: Scheme
    shape: torch.Size
    dtype: torch.dtype
    bins: Bins
    inherited: float


class _Header(Section):
    version: int
    shape: tuple[_Length, ...]
    dtype: DType
    block_shape: tuple[_Length, ...]
    index_dtype: str
    transform: str
    mask: list[Any] | None
    compute_mode: str
    inherited_error: Annotated[float, Field(ge=0)]
    crc32: int


def write(stored: Stored, path: str | os.PathLike[str]) -> None:
    _check_path(path)
    scheme, mask = stored.scheme, stored.scheme.mask()
    header: dict[str, Any] = {
        "version": VERSION,
        "shape": list(stored.shape),
        "dtype": DType.parse(stored.dtype).value,
        "block_shape": list(scheme.block_shape),
        "index_dtype": scheme.index_name,
        "transform": scheme.transform.value,
        "mask": None if mask is None else mask.int().tolist(),
        "compute_mode": scheme.compute_mode.value,
        "inherited_error": stored.inherited,
    }
    # Flat, so that no reader of weights takes the indices for a matrix.
    arrays = {name: array.cpu().flatten() for name, array in stored.bins._asdict().items()}
    if not arrays["scales"].isfinite().all():
        raise SonicError(
            f"{path}: not written, since the tensor has blocks that are NaN. A CUDA graph "
            "compresses without checking. Replace NaN and infinity, and compress again."
        )
    header["crc32"] = _checksum(header, arrays)
    write_atomically(path, save(arrays, {HEADER_KEY: json.dumps(header)}))


def read(path: str | os.PathLike[str]) -> Stored:
    _check_path(path)
    try:
        with safe_open(path, "pt") as opened:
            text = (opened.metadata() or {}).get(HEADER_KEY)
            if text is None:
                raise SonicError(
                    f"{path}: holds no compressed tensor. Give a file from CompressedTensor.save."
                )
            header = _versioned(text, str(path))
            # A tensor maps the file, and must not change if the file is written again.
            arrays = {key: opened.get_tensor(key).clone() for key in opened.keys()}  # noqa: SIM118
    except OSError as error:
        raise SonicError(
            f"{path}: cannot read: {error.strerror or error}. Give a file that exists."
        ) from error
    except SafetensorError as error:
        raise _damaged(path, str(error)) from error
    try:
        return _stored(header, arrays)
    except ValidationError as error:
        keys, message = first_mistake(error)
        raise _damaged(path, f"{'.'.join(map(str, keys))} {message}") from None
    except SonicError as error:
        raise _damaged(path, str(error)) from None


def _versioned(text: str, where: str) -> dict[str, Any]:
    try:
        header = json.loads(text)
    except (ValueError, RecursionError):
        header = None
    if not isinstance(header, dict):
        raise _damaged(where, "its header cannot be read")
    check_version(header.get("version"), newest=VERSION, kind="compressed tensor", where=where)
    return header


def _stored(data: dict[str, Any], arrays: dict[str, Tensor]) -> Stored:
    """Kernels trust the header with their addresses, so every length is checked."""
    header = _Header.model_validate(data)
    scheme = Scheme.parse(
        header.block_shape, header.index_dtype, header.transform, header.mask, header.compute_mode
    )
    is_vast = math.prod(filter(None, header.shape)) >> 62
    if is_vast or len(header.shape) < len(scheme.block_shape):
        raise SonicError(f"its shape is {header.shape}")
    blocks = tiling_of(header.shape, scheme.block_shape).blocks
    wanted = {
        "indices": (scheme.index_dtype, (blocks * scheme.width,)),
        "scales": (getattr(torch, header.dtype.accumulator.torch_name), (blocks,)),
    }
    if {name: (array.dtype, tuple(array.shape)) for name, array in arrays.items()} != wanted:
        raise SonicError("its arrays do not suit its shape and settings")
    if _checksum(data, arrays) != header.crc32:
        raise SonicError("its checksum does not match")
    if not arrays["scales"].isfinite().all():
        raise SonicError("a scale is not finite")
    bins = Bins(arrays["indices"].view(blocks, scheme.width), arrays["scales"])
    dtype = getattr(torch, header.dtype.torch_name)
    return Stored(scheme, torch.Size(header.shape), dtype, bins, header.inherited_error)


def _checksum(header: dict[str, Any], arrays: dict[str, Tensor]) -> int:
    settings = {key: value for key, value in header.items() if key != "crc32"}
    found = zlib.crc32(json.dumps(settings, sort_keys=True).encode())
    for name in Bins._fields:
        found = zlib.crc32(arrays[name].numpy().data, found)
    return found


def _check_path(path: object) -> None:
    if not isinstance(path, str | os.PathLike):
        raise SonicError(f"{path!r} is not a path. Give that of a .safetensors file.")


def _damaged(path: object, fault: str) -> SonicError:
    return SonicError(
        f"{path}: is not a whole compressed tensor ({fault.rstrip('.')}). Save or copy it again."
    )
