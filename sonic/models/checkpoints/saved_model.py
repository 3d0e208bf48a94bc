"""Defines the files of a model that `sonic.save` wrote, and opens them.

`docs/files.md` describes the format. Values are read, and each file is checked against the
manifest's checksum, only when they are first needed.
"""

import json
import zlib
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor

from sonic.core.dtypes import DType, NarrowType
from sonic.core.errors import SonicError
from sonic.core.experts import MOST_EXPERTS
from sonic.core.files import check_version, reading
from sonic.core.json_files import CHECKSUM, checksum_of
from sonic.core.narrow import Narrow
from sonic.core.precision import Scales
from sonic.core.text import MIB
from sonic.core.tiles import TILE, Format, tiles_along
from sonic.core.validation import Section
from sonic.io.checkpoint import (
    ALL,
    LazyTensor,
    Slices,
    in_memory,
    open_file,
    read,
    with_plain_names,
)
from sonic.io.model_folder import current_file, read_config
from sonic.io.quantized.weight import as_given
from sonic.io.stack import LazyStack
from sonic.kernels.gemm.interface import torch_dtype
from sonic.kernels.mosaic.file import CENSUS_DTYPES, is_reordered
from sonic.kernels.mosaic.mosaic import Mosaic
from sonic.kernels.mosaic.quantization import Quantization
from sonic.kernels.mosaic.quantized import QuantizedTensor
from sonic.models.introspection import qualified_name
from sonic.models.quantized.state import ORDER, is_order
from sonic.models.weight_stats import WeightStats

PLAIN_VERSION = 1
QUANTIZED_VERSION = 2
"""This version adds quantised layers, and only a model that has one is given it."""
VERSION = 3
"""This version adds packed experts, and only a model that has them is given it."""
STATS_FILE = "findings.safetensors"
"""The file that holds every layer's `WeightStats` and dead inputs."""
_Length = Annotated[int, Field(strict=True, ge=1)]


@dataclass(frozen=True, eq=False)
class SavedLayer:
    """What a saved model records of a linear layer, so that it need not be analysed again."""

    name: str
    transposed: bool
    stats: WeightStats
    dead_inputs: Tensor
    """Marks the input channels that a trace found to be zero."""


class ManifestQuantization(Section):
    """How a layer in the manifest is quantised."""

    type: NarrowType
    scale_dtype: DType
    block: tuple[_Length | None, _Length | None]
    zero_points: bool
    activations: NarrowType | None
    """The type to which its checkpoint let `x` be rounded."""

    @classmethod
    def of(cls, given: Quantization, activations: NarrowType | None) -> "ManifestQuantization":
        return cls(
            type=given.type,
            scale_dtype=DType.parse(given.scales.dtype),
            block=given.block,
            zero_points=given.zero_points is not None,
            activations=activations,
        )


class ManifestLayer(Section):
    """One linear layer in the manifest. Its index there numbers its file and its statistics."""

    name: str
    shape: tuple[_Length, _Length]
    dtype: DType
    transposed: bool
    pattern: str
    packed: bool
    quantization: ManifestQuantization | None = None


class ManifestStack(Section):
    """One packed stack of experts in the manifest. Its index there numbers its files."""

    key: str
    count: Annotated[_Length, Field(le=MOST_EXPERTS)]
    shape: tuple[_Length, _Length]
    """Each expert's [out, in]."""
    dtype: DType
    transposed: bool
    quantization: ManifestQuantization | None


class Manifest(Section):
    """The contents of sonic-model.json."""

    version: int
    folder: Annotated[str, Field(pattern=r"^sonic-[0-9a-f]{16}$")]
    """The data folder, which lies beside the manifest."""
    tensor_files: Annotated[int, Field(strict=True, ge=0)]
    aliases: dict[str, str]
    """The key under which each tied tensor is stored, by its other keys."""
    layers: list[ManifestLayer]
    stacks: list[ManifestStack] = Field(default_factory=list)
    checksums: dict[str, int] = Field(default_factory=dict)
    """The CRC-32 of each data file, by its name."""
    crc32: int | None = None

    def to_json(self) -> str:
        """Returns the manifest's text, with a checksum of its other fields."""
        data = self.model_dump(mode="json")
        if not self.stacks:
            del data["stacks"]
        for layer in data["layers"]:
            if layer["quantization"] is None:
                del layer["quantization"]
        return json.dumps(data | {CHECKSUM: checksum_of(data)}, indent=1) + "\n"


def read_manifest(path: Path) -> Manifest:
    """Reads a manifest, and refuses one that is newer than this code or has been edited."""
    data = read_config(path)
    check_version(data.get("version"), newest=VERSION, kind="saved model", where=str(path))
    manifest = Manifest.read(data, str(path))
    if (manifest.checksums or CHECKSUM in data) and manifest.crc32 != checksum_of(data):
        raise SonicError(f"{path}: has been edited, as its checksum does not match. Save it again.")
    return manifest


def tensor_file(number: int) -> str:
    return f"tensors-{number}.safetensors"


def layer_file(number: int) -> str:
    return f"layer-{number}.safetensors"


def expert_file(stack: int, expert: int) -> str:
    return f"stack-{stack}-{expert}.safetensors"


def orders_key(stack_key: str) -> str:
    """Names the tensor that lists the columns of a stack's matrices in activation order."""
    return f"{stack_key}_order"


_REMEDY = "Save or copy the model again."


def checksum_of_file(path: Path) -> int:
    found = 0
    with reading(path, _REMEDY), path.open("rb") as file:
        while piece := file.read(MIB):
            found = zlib.crc32(piece, found)
    return found


@dataclass(frozen=True, eq=False)
class CheckedFile:
    """A data file whose checksum is verified once, when its values are first read."""

    path: Path
    checksum: int | None
    """The CRC-32 that the manifest gives for the file, or None if it gives none."""

    def check(self) -> None:
        if not self._is_intact:
            raise SonicError(f"{self.path}: has changed, as its checksum does not match. {_REMEDY}")

    def tensors(self) -> dict[str, LazyTensor]:
        return {key: _CheckedTensor(self, stored) for key, stored in open_file(self.path)}

    @cached_property
    def _is_intact(self) -> bool:
        return self.checksum is None or self.checksum == checksum_of_file(self.path)


@dataclass(frozen=True, eq=False)
class _CheckedTensor:
    """A stored tensor that verifies its file before it gives any values."""

    file: CheckedFile
    stored: LazyTensor

    @property
    def shape(self) -> tuple[int, ...]:
        return self.stored.shape

    @property
    def dtype(self) -> torch.dtype:
        return self.stored.dtype

    def __getitem__(self, block: Slices) -> Tensor:
        self.file.check()
        return self.stored[block]


@dataclass(frozen=True, eq=False)
class PackedFile:
    """A weight that is stored packed as [out, in], and is indexed as the model stores it."""

    file: CheckedFile
    shape: tuple[int, ...]
    dtype: torch.dtype
    transposed: bool

    def mosaic(self) -> Mosaic:
        found = Mosaic.load(self.file.path)
        shape = found.shape[:: -1 if self.transposed else 1]
        if (shape, found.dtype) != (self.shape, self.dtype) or not self._is_as_described(found):
            raise SonicError(
                f"{self.file.path}: is not the weight that was saved. Save the model again."
            )
        self.file.check()
        return found

    def __getitem__(self, block: Slices) -> Tensor:
        values = self.mosaic().to_dense()
        return (values.T if self.transposed else values)[block].contiguous()

    def _is_as_described(self, found: Mosaic) -> bool:
        return found.quantization is None


@dataclass(frozen=True, eq=False)
class QuantizedFile(PackedFile):
    """A quantised weight that is stored packed. It is indexed as [out, in], for plain values."""

    described: ManifestQuantization
    order: Tensor | None

    @property
    def narrow(self) -> Narrow:
        own = self.described
        return Narrow(own.type, Scales(own.scale_dtype, *own.block, own.zero_points))

    @property
    def activations(self) -> NarrowType | None:
        return self.described.activations

    @property
    def quantization(self) -> Quantization:
        found = self.mosaic().quantization
        assert found is not None
        return found

    def __getitem__(self, block: Slices) -> Tensor:
        return as_given(self.mosaic().to_dense(), self.order)[block].contiguous()

    def quantized(self, dtype: torch.dtype, block: Slices = ALL) -> QuantizedTensor:
        """Reads the weight and returns a block of it, for `x` in `dtype`."""
        mosaic = self.mosaic()
        weight = QuantizedTensor.from_tiles(mosaic, mosaic.device).to(dtype)
        return weight if block == ALL else weight[block]

    def _is_as_described(self, found: Mosaic) -> bool:
        given = found.quantization
        described = given and ManifestQuantization.of(given, self.activations)
        return described == self.described


def open_saved_model(path: Path) -> tuple[dict[str, LazyTensor], dict[str, SavedLayer], Path]:
    """Returns the tensors, the layers and the data folder of the model that a manifest names."""
    manifest = read_manifest(current_file(path.parent, path.name))
    folder = path.parent / manifest.folder

    def checked(name: str) -> CheckedFile:
        return CheckedFile(folder / name, manifest.checksums.get(name))

    tensors: dict[str, LazyTensor] = {}
    for number in range(manifest.tensor_files):
        tensors |= checked(tensor_file(number)).tensors()
    tensors |= {alias: tensors[key] for alias, key in manifest.aliases.items() if key in tensors}
    tensors = with_plain_names(tensors, path)
    stats = checked(STATS_FILE).tensors()
    layers: dict[str, SavedLayer] = {}
    for number, entry in enumerate(manifest.layers):
        arrays = {k.partition(".")[2]: v for k, v in stats.items() if k.startswith(f"{number}.")}
        key = qualified_name(entry.name, "weight")
        layers[key] = _saved_layer(entry, arrays, folder)
        if entry.quantization is not None:
            file = checked(layer_file(number))
            dtype = torch_dtype(entry.dtype)
            stored = tensors.pop(qualified_name(entry.name, ORDER), None)
            order = _order(stored, entry.shape[1], entry.name, folder)
            tensors[key] = QuantizedFile(file, entry.shape, dtype, False, entry.quantization, order)
        elif entry.packed:
            file = checked(layer_file(number))
            shape = entry.shape[:: -1 if entry.transposed else 1]
            packed = PackedFile(file, shape, torch_dtype(entry.dtype), entry.transposed)
            tensors[key] = packed
            if is_reordered(file.tensors()):
                found = replace(layers[key].stats, reordered=packed.mosaic().census)
                layers[key] = replace(layers[key], stats=found)
    for number, stack in enumerate(manifest.stacks):
        files = [checked(expert_file(number, expert)) for expert in range(stack.count)]
        tensors[stack.key] = _stack(stack, files, tensors.pop(orders_key(stack.key), None), folder)
    return tensors, layers, folder


def _stack(
    entry: ManifestStack, files: list[CheckedFile], orders: LazyTensor | None, folder: Path
) -> LazyStack:
    dtype = torch_dtype(entry.dtype)
    matrices: list[PackedFile] = []
    for expert, file in enumerate(files):
        if entry.quantization is None:
            matrices.append(PackedFile(file, entry.shape, dtype, False))
            continue
        stored = orders and in_memory(orders[expert : expert + 1, :].flatten())
        order = _order(stored, entry.shape[1], entry.key, folder)
        matrices.append(QuantizedFile(file, entry.shape, dtype, False, entry.quantization, order))
    return LazyStack([[matrix] for matrix in matrices], entry.transposed)


def _order(stored: LazyTensor | None, cols: int, name: str, folder: Path) -> Tensor | None:
    """Reads the order of a matrix's columns, if it has one, and checks that it lists each once."""
    order = None if stored is None else read(stored)
    if order is not None and not is_order(order, cols):
        raise SonicError(f'{folder}: has no valid order for "{name}". Save the model again.')
    return order


def _saved_layer(entry: ManifestLayer, stored: dict[str, LazyTensor], folder: Path) -> SavedLayer:
    """Reads one layer's statistics, and refuses any of the wrong shape, dtype or range."""
    rows, cols = entry.shape
    tiles = stored["formats"].shape if "formats" in stored else None
    needed = {name: (tiles, dtype) for name, dtype in CENSUS_DTYPES.items()}
    needed["zero_rows"] = (rows,), torch.bool
    needed |= dict.fromkeys(("zero_cols", "dead_inputs"), ((cols,), torch.bool))
    is_whole = {name: (one.shape, one.dtype) for name, one in stored.items()} == needed
    arrays = {name: read(one) for name, one in stored.items()} if is_whole else {}
    limits = {"tile_rows": tiles_along(rows), "tile_cols": tiles_along(cols)}
    limits |= {"nonzeros": TILE**2 + 1, "formats": max(format.code for format in Format) + 1}
    if not is_whole or not all(((arrays[n] >= 0) & (arrays[n] < limits[n])).all() for n in limits):
        raise SonicError(
            f'{folder / STATS_FILE}: does not describe "{entry.name}". Save the model again.'
        )
    stats = WeightStats.from_arrays(entry.shape, entry.pattern, arrays)
    return SavedLayer(entry.name, entry.transposed, stats, arrays["dead_inputs"])
