"""Reads a checkpoint a tensor or a block at a time, in the forms that pruning tools write."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import torch
from torch import Tensor

from sonic.core.errors import SonicError
from sonic.core.files import as_path
from sonic.io.file_checks import check_growth
from sonic.io.matrix_file import MatrixFile, open_tensors
from sonic.io.model_folder import read_config
from sonic.io.torch_files import read_tensors

Slices = tuple[slice, slice]
"""The rows and the columns of a block of a matrix."""
ALL: Slices = slice(None), slice(None)
"""These slices select a whole tensor."""
_WEIGHTS = ("weight", "weight_packed")


class LazyTensor(Protocol):
    """A tensor that has not been read yet. One that is not 2-D is indexed as a single row."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> torch.dtype: ...

    def __getitem__(self, block: Slices) -> Tensor: ...


def read(stored: LazyTensor) -> Tensor:
    """Reads a whole tensor, in its own shape."""
    return stored[ALL].reshape(stored.shape)


def read_shape(stored: LazyTensor | None) -> tuple[int, ...]:
    """Reads the shape that a checkpoint keeps beside a matrix, or at most its first three axes."""
    return () if stored is None else tuple(map(int, read(stored).flatten()[:3].tolist()))


@dataclass(frozen=True, eq=False)
class _Plain:
    """A tensor that is stored as it is, either in a safetensors file or in memory."""

    shape: tuple[int, ...]
    matrix: MatrixFile | Tensor

    @property
    def dtype(self) -> torch.dtype:
        return self.matrix.dtype

    def __getitem__(self, block: Slices) -> Tensor:
        values = self.matrix[block]
        # A tensor maps its file, and must not change if that is written again.
        return values.clone() if isinstance(self.matrix, Tensor) else values


@dataclass(frozen=True, eq=False)
class LazyTranspose:
    """The transpose of a stored matrix."""

    stored: LazyTensor

    @property
    def shape(self) -> tuple[int, ...]:
        return self.stored.shape[::-1]

    @property
    def dtype(self) -> torch.dtype:
        return self.stored.dtype

    def __getitem__(self, block: Slices) -> Tensor:
        return self.stored[block[1], block[0]].T


@dataclass(frozen=True, eq=False)
class _Masked:
    """A weight that `torch.nn.utils.prune` left as its original values and a mask."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    original: LazyTensor
    mask: LazyTensor

    def __getitem__(self, block: Slices) -> Tensor:
        return self.original[block] * self.mask[block].to(self.dtype)


@dataclass(frozen=True, eq=False)
class _Bitmasked:
    """A weight in the `sparse-bitmask` or `sparse-24-bitmask` form of compressed-tensors."""

    where: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    values: LazyTensor
    bitmask: LazyTensor

    def __getitem__(self, block: Slices) -> Tensor:
        packed = read(self.bitmask)
        bits = torch.tensor([1 << bit for bit in range(8)], dtype=torch.uint8, device=packed.device)
        mask = (packed[..., None] & bits).bool().flatten(1)[:, : self.shape[1]]
        values = read(self.values).flatten()
        marked = int(mask.count_nonzero())
        if marked != len(values):
            raise SonicError(
                f"{self.where}: its bitmask marks {marked:,} entries, and it has {len(values):,} "
                "values. Save or download it again."
            )
        rows = range(self.shape[0])[block[0]]
        values = values[int(mask[: rows.start].count_nonzero()) :]
        # torch scatters no 8-bit floats.
        values = values.view(torch.int8) if values.itemsize == 1 else values
        band = values.new_zeros(len(rows), self.shape[1]).masked_scatter_(mask[block[0]], values)
        return band[:, block[1]].contiguous().view(self.dtype)


def open_checkpoint(weights: Path) -> dict[str, LazyTensor]:
    """Opens the tensors of a checkpoint, given its index or its single file.

    A masked or bitmask-compressed weight appears under its plain name.
    """
    is_index = weights.name.lower().endswith(".json")
    tensors = _open_shards(weights) if is_index else dict(open_file(weights))
    return with_plain_names(tensors, weights)


def shards_of(index: Path) -> dict[str, Path]:
    """Returns the file of each tensor that an index lists."""
    files = read_config(index).get("weight_map")
    if not isinstance(files, dict) or not all(isinstance(name, str) for name in files.values()):
        raise SonicError(f'{index}: has no "weight_map" of file names. Download it again.')
    paths = {name: _shard_path(index, name) for name in sorted(set(files.values()))}
    return {key: paths[name] for key, name in files.items()}


def _open_shards(index: Path) -> dict[str, LazyTensor]:
    """Opens the tensors of all the files that an index lists."""
    files = shards_of(index)
    shards = {file: dict(open_file(file)) for file in sorted(set(files.values()))}
    for key, file in files.items():
        if key not in shards[file]:
            raise SonicError(
                f'{index}: lists "{key}" in {file.name}, which lacks it. Download it again.'
            )
    # As in transformers, a file's tensors count even if the index does not list them.
    tensors: dict[str, LazyTensor] = {}
    shard_of: dict[str, str] = {}
    for file, shard in shards.items():
        for key, stored in shard.items():
            if key in tensors and not _are_equal(tensors[key], stored):
                raise SonicError(
                    f'{index}: "{key}" is in both {shard_of[key]} and {file.name}, with different '
                    "values. Save or download the checkpoint again."
                )
            tensors[key] = stored
            shard_of[key] = file.name
    return tensors


def _shard_path(index: Path, name: str) -> Path:
    """Returns the path of a shard that an index names, which must lie in the index's folder."""
    if Path(name).is_absolute() or ".." in Path(name).parts:
        raise SonicError(f'{index}: names "{name}", outside its folder. Keep the files together.')
    return as_path(index.parent / name)


def open_file(file: Path) -> Iterator[tuple[str, LazyTensor]]:
    """Yields the name and the unread tensor of each entry in a safetensors or torch.save file."""
    if file.suffix.lower() == ".safetensors":
        yield from ((key, _Plain(*found)) for key, found in open_tensors(file).items())
        return
    for key, tensor in read_tensors(file).items():
        if tensor.layout is not torch.strided:
            nbytes = tensor.numel() * tensor.itemsize
            check_growth(file, stored=file.stat().st_size, unpacked=nbytes)
            tensor = tensor.to_dense()
        yield key, in_memory(tensor)


def in_memory(tensor: Tensor) -> LazyTensor:
    """Wraps a tensor that has been read already."""
    return _Plain(tuple(tensor.shape), tensor if tensor.ndim == 2 else tensor.reshape(1, -1))


def _are_equal(first: LazyTensor, second: LazyTensor) -> bool:
    """Tells whether two tensors have the same shape, dtype and values. It may read both."""
    is_alike = (first.shape, first.dtype) == (second.shape, second.dtype)
    return is_alike and read(first).equal(read(second))


def with_plain_names(tensors: dict[str, LazyTensor], where: Path | str) -> dict[str, LazyTensor]:
    """Adds each masked or bitmask-compressed weight to `tensors` under its plain name.

    The parts of a compressed weight are removed. Those of a masked one stay, for a model that is
    itself still pruned by a mask.
    """
    for key in list(tensors):
        masked = key.removesuffix("_orig")
        compressed = key.removesuffix(".compressed")
        if masked != key and f"{masked}_mask" in tensors:
            _add_masked(tensors, masked, where)
        elif compressed != key and f"{compressed}.bitmask" in tensors:
            _add_bitmasked(tensors, compressed, where)
    return tensors


def _add_masked(tensors: dict[str, LazyTensor], name: str, where: Path | str) -> None:
    original, mask = tensors[f"{name}_orig"], tensors[f"{name}_mask"]
    if mask.shape != original.shape:
        raise SonicError(
            f'{where}: "{name}_orig" has shape {original.shape}, and its mask {mask.shape}. '
            "Save it again."
        )
    weight = _Masked(original.shape, original.dtype, original, mask)
    if name in tensors and not _are_equal(tensors[name], weight):
        raise _stored_twice(where, name, f"{name}_orig")
    tensors[name] = weight


def _add_bitmasked(tensors: dict[str, LazyTensor], name: str, where: Path | str) -> None:
    weight = _bitmasked(tensors, name, f'{where}: "{name}"')
    for part in ("compressed", "bitmask", "shape", "row_offsets"):
        tensors.pop(f"{name}.{part}", None)
    plain = name if name.rpartition(".")[2] in _WEIGHTS else f"{name}.weight"
    if plain in tensors:
        raise _stored_twice(where, plain, f"{name}.compressed")
    tensors[plain] = weight


def _stored_twice(where: Path | str, plain: str, encoded: str) -> SonicError:
    return SonicError(
        f'{where}: "{plain}" and "{encoded}" both stand for one weight. Save only one of them.'
    )


def is_part_of_another(key: str, tensors: Mapping[str, LazyTensor]) -> bool:
    """Tells whether `key` is the "_orig" or the "_mask" tensor of a masked weight."""
    name, _, part = key.rpartition("_")
    return part in ("orig", "mask") and f"{name}_orig" in tensors and f"{name}_mask" in tensors


def stored_bytes(stored: LazyTensor) -> int:
    """Returns the bytes that a tensor takes once it is read."""
    return math.prod(stored.shape) * stored.dtype.itemsize


def _bitmasked(tensors: Mapping[str, LazyTensor], name: str, where: str) -> LazyTensor:
    """Checks the parts of a bitmask-compressed weight against its shape, and joins them."""
    values, bitmask = tensors[f"{name}.compressed"], tensors[f"{name}.bitmask"]
    shape = read_shape(tensors.get(f"{name}.shape"))
    if len(shape) != 2 or min(shape) < 0:
        raise SonicError(f'{where}: needs a ".shape" of two lengths. Save or download it again.')
    needed = shape[0], -(-shape[1] // 8)
    if bitmask.shape != needed or bitmask.dtype is not torch.uint8:
        raise SonicError(
            f"{where}: its bitmask is {bitmask.dtype} of {bitmask.shape}, and a weight of {shape} "
            f"needs torch.uint8 of {needed}. Save or download it again."
        )
    return _Bitmasked(where, shape, values.dtype, values, bitmask)
