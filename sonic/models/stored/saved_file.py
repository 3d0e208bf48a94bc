"""The folder that `sonic.save` writes: version 1. `docs/models.md` describes its files."""

import json
import secrets
import shutil
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import torch
from pydantic import Field, ValidationError
from safetensors.torch import save
from torch import Tensor

from sonic.core.dtypes import DType
from sonic.core.errors import SonicError
from sonic.core.files import check_version, write_atomically
from sonic.core.tiles import TILE, Format, tiles_along
from sonic.core.validation import Section, first_mistake
from sonic.kernels.mosaic import Mosaic
from sonic.kernels.mosaic_file import CENSUS_DTYPES
from sonic.models.findings import Findings
from sonic.readers.checkpoint import Block, Stored, open_file, read, with_plain_names
from sonic.readers.model_folder import CONFIG, MANIFEST, WEIGHTS, read_json
from sonic.topologies.language.document import Document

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


@dataclass(frozen=True, eq=False)
class PackedFile:
    """A weight that is stored as a mosaic of [out, in], and indexed as the model stores it."""

    path: Path
    shape: tuple[int, ...]
    dtype: torch.dtype
    transposed: bool

    def mosaic(self) -> Mosaic:
        found = Mosaic.load(self.path)
        if (found.shape[:: -1 if self.transposed else 1], found.dtype) != (self.shape, self.dtype):
            raise SonicError(
                f"{self.path}: is not the weight that was saved. Save the model again."
            )
        return found

    def __getitem__(self, block: Block) -> Tensor:
        values = self.mosaic().to_dense()
        return (values.T if self.transposed else values)[block].contiguous()


def write_saved(
    path: Path,
    layers: Iterable[tuple[SavedLayer, Mosaic | Tensor]],
    tensors: Iterable[tuple[str, Tensor]],
    aliases: dict[str, str],
    config: str | None,
) -> None:
    """The manifest changes last and at once, so an older model stays whole until then."""
    if foreign := next((name for name in WEIGHTS if (path / name).exists()), None):
        raise SonicError(f"{path}: holds another checkpoint ({foreign}). Save to a new folder.")
    folder = path / f"sonic-{secrets.token_hex(8)}"
    try:
        folder.mkdir(parents=True)
    except OSError as error:
        raise SonicError(f"{path}: cannot write: {error.strerror}. Give another folder.") from error
    doomed: Path | None = folder
    try:
        entries: list[dict[str, object]] = []
        found: dict[str, Tensor] = {}
        loose = _write_layers(folder, layers, entries, found)
        count = sum(1 for _ in _write_tensors(folder, (t for ts in (loose, tensors) for t in ts)))
        write_atomically(folder / _FINDINGS, save(found))
        manifest = {"version": VERSION, "folder": folder.name, "tensor_files": count}
        text = json.dumps(manifest | {"aliases": aliases, "layers": entries}, indent=1) + "\n"
        earlier = path / _read_manifest(path / MANIFEST).folder if _is_ours(path) else None
        if config is not None:
            write_atomically(path / CONFIG, config)
        write_atomically(path / MANIFEST, text)
        doomed = earlier
    finally:
        if doomed is not None:
            shutil.rmtree(doomed, ignore_errors=True)


def open_saved(path: Path) -> tuple[dict[str, Stored], dict[str, SavedLayer]]:
    manifest = _read_manifest(path)
    folder, layers = path.parent / manifest.folder, {}
    tensors: dict[str, Stored] = {}
    for number in range(manifest.tensor_files):
        tensors |= dict(open_file(folder / f"tensors-{number}.safetensors"))
    found = dict(open_file(folder / _FINDINGS))
    for number, entry in enumerate(manifest.layers):
        arrays = {k.partition(".")[2]: v for k, v in found.items() if k.startswith(f"{number}.")}
        layers[key := weight_key(entry.name)] = _saved_layer(entry, arrays, folder)
        if entry.packed:
            file, dtype = folder / f"layer-{number}.safetensors", entry.dtype.torch_name
            shape = entry.shape[:: -1 if entry.transposed else 1]
            tensors[key] = PackedFile(file, shape, getattr(torch, dtype), entry.transposed)
    tensors |= {alias: tensors[key] for alias, key in manifest.aliases.items() if key in tensors}
    return with_plain_names(tensors, path), layers


def weight_key(name: str) -> str:
    return f"{name}.weight" if name else "weight"


def _write_layers(
    folder: Path,
    layers: Iterable[tuple[SavedLayer, Mosaic | Tensor]],
    entries: list[dict[str, object]],
    found: dict[str, Tensor],
) -> Iterator[tuple[str, Tensor]]:
    """Lists each in `entries` and `found`, and passes on any weight that is not packed."""
    for number, (layer, weight) in enumerate(layers):
        findings = layer.findings
        arrays = findings.arrays() | {"dead_inputs": layer.dead_inputs}
        found |= {f"{number}.{name}": array.clone() for name, array in arrays.items()}
        entries.append(
            {
                "name": layer.name,
                "shape": list(findings.census.shape),
                "dtype": DType.parse(weight.dtype).value,
                "transposed": layer.transposed,
                "pattern": findings.pattern,
                "packed": isinstance(weight, Mosaic),
            }
        )
        if isinstance(weight, Mosaic):
            weight.save(folder / f"layer-{number}.safetensors")
        elif weight.numel():
            yield weight_key(layer.name), weight.T if layer.transposed else weight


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


def _is_ours(path: Path) -> bool:
    try:
        _read_manifest(path / MANIFEST)
    except SonicError:
        return False
    return True


def _read_manifest(path: Path) -> _Manifest:
    data = read_json(path)
    check_version(data.get("version"), newest=VERSION, kind="saved model", where=str(path))
    try:
        return _Manifest.model_validate(data)
    except ValidationError as error:
        raise Document(str(path), data).error(*first_mistake(error)) from None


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
