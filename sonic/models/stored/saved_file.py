"""The folder that `sonic.save` writes: version 1. `docs/models.md` describes its files."""

import json
import os
import secrets
import shutil
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Annotated, NamedTuple

import torch
from pydantic import Field
from safetensors.torch import save
from torch import Tensor

from sonic.core.dtypes import DType
from sonic.core.errors import SonicError
from sonic.core.files import check_version, reading, write_atomically
from sonic.core.json_files import CHECKSUM, checksum_of
from sonic.core.tiles import TILE, Format, tiles_along
from sonic.core.validation import Section
from sonic.kernels.mosaic import Mosaic
from sonic.kernels.mosaic_file import CENSUS_DTYPES
from sonic.models.findings import Findings
from sonic.models.sites import key_of
from sonic.models.stored.checksums import CheckedFile, checksum_of_file
from sonic.readers.checkpoint import Block, Stored, read, with_plain_names
from sonic.readers.model_folder import MANIFEST, WEIGHTS, read_config

VERSION = 1
_FILE_BYTES = 1 << 30
_FINDINGS = "findings.safetensors"
_Length = Annotated[int, Field(strict=True, ge=1)]


@dataclass(frozen=True, eq=False)
class SavedLayer:
    name: str
    transposed: bool
    findings: Findings
    dead_inputs: Tensor
    """Marks the inputs that were proved to be zero."""


class Entry(NamedTuple):
    """A layer to be written."""

    layer: SavedLayer
    dtype: torch.dtype
    mosaic: Mosaic | None = None
    tensors: Mapping[str, Tensor] = {}
    """Those of its own that are not among the model's parameters."""


class _Layer(Section):
    name: str
    shape: tuple[_Length, _Length]
    dtype: DType
    transposed: bool
    pattern: str
    packed: bool


class _Manifest(Section):
    version: int
    folder: Annotated[str, Field(pattern=r"^sonic-[0-9a-f]{16}$")]
    tensor_files: Annotated[int, Field(strict=True, ge=0)]
    aliases: dict[str, str]
    layers: list[_Layer]
    checksums: dict[str, int] = Field(default_factory=dict)
    crc32: int | None = None


@dataclass(frozen=True, eq=False)
class PackedFile:
    """A weight that is stored as a mosaic of [out, in], and indexed as the model stores it."""

    file: CheckedFile
    shape: tuple[int, ...]
    dtype: torch.dtype
    transposed: bool

    def mosaic(self) -> Mosaic:
        found = Mosaic.load(self.file.path)
        if (found.shape[:: -1 if self.transposed else 1], found.dtype) != (self.shape, self.dtype):
            raise SonicError(
                f"{self.file.path}: is not the weight that was saved. Save the model again."
            )
        self.file.check()
        return found

    def __getitem__(self, block: Block) -> Tensor:
        values = self.mosaic().to_dense()
        return (values.T if self.transposed else values)[block].contiguous()


def write_saved(
    path: Path,
    layers: Iterable[Entry],
    tensors: Mapping[str, Tensor],
    aliases: dict[str, str],
    configs: Mapping[str, str],
) -> None:
    """The manifest changes last and at once, so an older model stays whole until then."""
    if foreign := next((name for name in WEIGHTS if os.path.lexists(path / name)), None):
        raise SonicError(f"{path}: holds another checkpoint ({foreign}). Save to a new folder.")
    earlier, replaced = _folder_in(path), {name: _content(path / name) for name in configs}
    folder = path / f"sonic-{secrets.token_hex(8)}"
    try:
        folder.mkdir(parents=True)
    except OSError as error:
        raise SonicError(f"{path}: cannot write: {error.strerror}. Give another folder.") from error
    try:
        entries: list[dict[str, object]] = []
        found: dict[str, Tensor] = {}
        loose = _write_layers(folder, layers, entries, found)
        count = sum(1 for _ in _write_tensors(folder, chain(loose, tensors.items())))
        write_atomically(folder / _FINDINGS, save(found))
        manifest = {
            "version": VERSION,
            "folder": folder.name,
            "tensor_files": count,
            "aliases": aliases,
            "layers": entries,
            "checksums": {file.name: checksum_of_file(file) for file in sorted(folder.iterdir())},
        }
        text = json.dumps(manifest | {CHECKSUM: checksum_of(manifest)}, indent=1) + "\n"
        for name, config in configs.items():
            write_atomically(path / name, config)
        write_atomically(path / MANIFEST, text)
    finally:
        # The manifest says how far it got, wherever it was interrupted.
        is_saved = _folder_in(path) == folder
        if doomed := earlier if is_saved else folder:
            shutil.rmtree(doomed, ignore_errors=True)
        for name, content in () if is_saved else replaced.items():
            _put_back(path / name, content)


def open_saved(path: Path) -> tuple[dict[str, Stored], dict[str, SavedLayer]]:
    manifest = _read_manifest(path)
    folder, layers = path.parent / manifest.folder, {}

    def checked(name: str) -> CheckedFile:
        return CheckedFile(folder / name, manifest.checksums.get(name))

    tensors: dict[str, Stored] = {}
    for number in range(manifest.tensor_files):
        tensors |= checked(f"tensors-{number}.safetensors").tensors()
    found = checked(_FINDINGS).tensors()
    for number, entry in enumerate(manifest.layers):
        arrays = {k.partition(".")[2]: v for k, v in found.items() if k.startswith(f"{number}.")}
        layers[key := key_of(entry.name, "weight")] = _saved_layer(entry, arrays, folder)
        if entry.packed:
            file, dtype = checked(f"layer-{number}.safetensors"), entry.dtype.torch_name
            shape = entry.shape[:: -1 if entry.transposed else 1]
            tensors[key] = PackedFile(file, shape, getattr(torch, dtype), entry.transposed)
    tensors |= {alias: tensors[key] for alias, key in manifest.aliases.items() if key in tensors}
    return with_plain_names(tensors, path), layers


def _write_layers(
    folder: Path, layers: Iterable[Entry], listed: list[dict[str, object]], found: dict[str, Tensor]
) -> Iterator[tuple[str, Tensor]]:
    """Adds each to `listed` and `found`, and passes on its tensors that are not packed."""
    for number, (layer, dtype, mosaic, tensors) in enumerate(layers):
        arrays = layer.findings.arrays() | {"dead_inputs": layer.dead_inputs}
        found |= {f"{number}.{name}": array.clone() for name, array in arrays.items()}
        listed.append(
            {
                "name": layer.name,
                "shape": list(layer.findings.census.shape),
                "dtype": DType.parse(dtype).value,
                "transposed": layer.transposed,
                "pattern": layer.findings.pattern,
                "packed": mosaic is not None,
            }
        )
        if mosaic is not None:
            mosaic.save(folder / f"layer-{number}.safetensors")
        yield from tensors.items()


def _write_tensors(folder: Path, tensors: Iterable[tuple[str, Tensor]]) -> Iterator[Path]:
    """Holds one file's worth on the host at a time."""
    batch: dict[str, Tensor] = {}
    number, left = 0, iter(tensors)
    while True:
        for key, tensor in left:
            batch[key] = tensor.detach().to("cpu", copy=True).contiguous()
            if sum(one.nbytes for one in batch.values()) > _FILE_BYTES:
                break
        if not batch:
            return
        write_atomically(file := folder / f"tensors-{number}.safetensors", save(batch))
        yield file
        batch, number = {}, number + 1


def _folder_in(path: Path) -> Path | None:
    """That of the model which is saved there, if one is."""
    try:
        return path / _read_manifest(path / MANIFEST).folder
    except SonicError:
        return None


def _content(file: Path) -> bytes | None:
    with reading(file, "Save to another folder."):
        return file.read_bytes() if file.is_file() else None


def _put_back(file: Path, content: bytes | None) -> None:
    if content is None and file.is_file():
        file.unlink()
    elif content is not None and content != _content(file):
        write_atomically(file, content)


def _read_manifest(path: Path) -> _Manifest:
    data = read_config(path)
    check_version(data.get("version"), newest=VERSION, kind="saved model", where=str(path))
    manifest = _Manifest.read(data, str(path))
    if (manifest.checksums or CHECKSUM in data) and manifest.crc32 != checksum_of(data):
        raise SonicError(f"{path}: has been edited, as its checksum does not match. Save it again.")
    return manifest


def _saved_layer(entry: _Layer, stored: dict[str, Stored], folder: Path) -> SavedLayer:
    (rows, cols), tiles = entry.shape, stored["formats"].shape if "formats" in stored else None
    needed = {name: (tiles, dtype) for name, dtype in CENSUS_DTYPES.items()}
    needed["zero_rows"] = (rows,), torch.bool
    needed |= dict.fromkeys(("zero_cols", "dead_inputs"), ((cols,), torch.bool))
    is_whole = {name: (one.shape, one.dtype) for name, one in stored.items()} == needed
    arrays = {name: read(one) for name, one in stored.items()} if is_whole else {}
    limits = {"tile_rows": tiles_along(rows), "tile_cols": tiles_along(cols)}
    limits |= {"nonzeros": TILE**2 + 1, "formats": max(format.code for format in Format) + 1}
    if not is_whole or not all(((arrays[n] >= 0) & (arrays[n] < limits[n])).all() for n in limits):
        raise SonicError(
            f'{folder / _FINDINGS}: does not describe "{entry.name}". Save the model again.'
        )
    findings = Findings.from_arrays(entry.shape, entry.pattern, arrays)
    return SavedLayer(entry.name, entry.transposed, findings, arrays["dead_inputs"])
