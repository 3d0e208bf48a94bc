"""Writes the files of a saved model: its packed weights, other tensors, configs and manifest."""

import json
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors.torch import save
from torch import Tensor

from sonic.core.dtypes import DType, NarrowType
from sonic.core.files import write_atomically
from sonic.io.model_folder import (
    CONFIG,
    INDEX,
    MANIFEST,
    SAVED_METHOD,
    STAGED,
)
from sonic.kernels.mosaic.mosaic import Mosaic, collect, inspect, quantization_of
from sonic.models.checkpoints.replacing import replacing_model
from sonic.models.checkpoints.saved_model import (
    PLAIN_VERSION,
    QUANTIZED_VERSION,
    STATS_FILE,
    VERSION,
    Manifest,
    ManifestLayer,
    ManifestQuantization,
    ManifestStack,
    SavedLayer,
    checksum_of_file,
    expert_file,
    layer_file,
    orders_key,
    tensor_file,
)
from sonic.models.experts.weights import LayerWeights
from sonic.models.introspection import qualified_name

_HOST = torch.device("cpu")
_FILE_BYTES = 1 << 30
"""A file of tensors is closed once it holds more than this many bytes."""


class LayerToSave(NamedTuple):
    """A linear layer to be written, with its weight if that is packed."""

    layer: SavedLayer
    dtype: torch.dtype
    mosaic: Mosaic | None = None
    tensors: Mapping[str, Tensor] = {}
    """The layer's tensors that are not among the model's parameters, by their keys."""
    activations: NarrowType | None = None
    """The type to which a quantised layer's checkpoint let `x` be rounded."""


class ExpertsToSave(NamedTuple):
    """A layer of experts whose weights Sonic holds, and whether they are to be written packed."""

    weights: LayerWeights
    is_packed: bool


def write_saved_model(
    path: Path,
    layers: Iterable[LayerToSave],
    tensors: Mapping[str, Tensor],
    aliases: dict[str, str],
    configs: Mapping[str, str],
    experts: Iterable[ExpertsToSave] = (),
    *,
    is_transformers: bool = False,
) -> None:
    """Writes a model into the folder at `path`, taking one layer at a time from `layers`.

    The data folder keeps a copy of the `configs`, so that later edits to them can be detected.
    """
    with replacing_model(path, configs) as folder:
        entries: list[ManifestLayer] = []
        stats: dict[str, Tensor] = {}
        unpacked = _write_layers(folder, layers, entries, stats)
        stacks: list[ManifestStack] = []
        of_experts = _write_experts(folder, experts, stacks)
        tensor_files = _write_tensors(folder, chain(unpacked, of_experts, tensors.items()))
        write_atomically(folder / STATS_FILE, save(stats))
        files = sorted(folder.glob("*.safetensors"))
        version = QUANTIZED_VERSION if any(one.quantization for one in entries) else PLAIN_VERSION
        manifest = Manifest(
            version=VERSION if stacks else version,
            folder=folder.name,
            tensor_files=tensor_files,
            aliases=aliases,
            layers=entries,
            stacks=stacks,
            checksums={file.name: checksum_of_file(file) for file in files},
        )
        if is_transformers:
            configs = _for_transformers(folder, configs, files)
        for name, config in configs.items():
            write_atomically(folder / name, config)
            write_atomically(folder / STAGED / name, config)
        write_atomically(folder / STAGED / MANIFEST, manifest.to_json())


def _for_transformers(
    folder: Path, configs: Mapping[str, str], files: Iterable[Path]
) -> dict[str, str]:
    """Writes the index by which `from_pretrained` fetches the model, and has the config name it."""
    inside = [*(file.name for file in files), *configs]
    names = [MANIFEST, *(f"{folder.name}/{name}" for name in inside)]
    index = {"metadata": {}, "weight_map": {name: name for name in names}}
    write_atomically(folder / INDEX, json.dumps(index, indent=1) + "\n")
    section = {"quant_method": SAVED_METHOD, "index": f"{folder.name}/{INDEX}"}
    config = json.loads(configs[CONFIG]) | {"quantization_config": section}
    return {**configs, CONFIG: json.dumps(config, indent=2, sort_keys=True) + "\n"}


def _write_layers(
    folder: Path,
    layers: Iterable[LayerToSave],
    entries: list[ManifestLayer],
    stats: dict[str, Tensor],
) -> Iterator[tuple[str, Tensor]]:
    """Writes the packed weights, fills `entries` and `stats`, and yields the other tensors."""
    for number, (layer, dtype, mosaic, tensors, activations) in enumerate(layers):
        scales = quantization_of(mosaic)
        arrays = layer.stats.arrays() | {"dead_inputs": layer.dead_inputs}
        stats |= {f"{number}.{name}": array.clone() for name, array in arrays.items()}
        entries.append(
            ManifestLayer(
                name=layer.name,
                shape=layer.stats.census.shape,
                dtype=DType.parse(dtype),
                transposed=layer.transposed,
                pattern=layer.stats.pattern,
                packed=mosaic is not None,
                quantization=ManifestQuantization.of(scales, activations) if scales else None,
            )
        )
        if mosaic is not None:
            mosaic.save(folder / layer_file(number))
        yield from tensors.items()


def _write_experts(
    folder: Path, layers: Iterable[ExpertsToSave], entries: list[ManifestStack]
) -> Iterator[tuple[str, Tensor]]:
    """Writes a file for each packed matrix, so that a rank reads only its own experts'.

    It fills `entries`, and yields the other tensors.
    """
    for weights, is_packed in layers:
        form = weights.form
        for name, bias in zip(form.bias_names, weights.biases, strict=True):
            yield qualified_name(weights.name, name), bias
        for product, stack in enumerate(weights.stacks):
            key = qualified_name(weights.name, form.names[product])
            if not is_packed:
                yield key, weights.whole(product)
                continue
            for expert in range(form.sizes.count):
                matrix = weights.matrix(product, expert)
                mosaic = collect(inspect(matrix) if isinstance(matrix, Tensor) else matrix, _HOST)
                mosaic.save(folder / expert_file(len(entries), expert))
            scales = quantization_of(mosaic)
            described = ManifestQuantization.of(scales, weights.activations) if scales else None
            entries.append(
                ManifestStack(
                    key=key,
                    count=form.sizes.count,
                    shape=stack.matrix_shape,
                    dtype=DType.parse(weights.dtype),
                    transposed=form.transposed,
                    quantization=described,
                )
            )
            if (orders := weights.orders(product)) is not None:
                yield orders_key(key), orders


def _write_tensors(folder: Path, tensors: Iterable[tuple[str, Tensor]]) -> int:
    """Writes the tensors with one file's worth on the host at a time, and counts the files."""
    files = 0
    batch: dict[str, Tensor] = {}
    for key, tensor in tensors:
        batch[key] = tensor.detach().to("cpu", copy=True).contiguous()
        if sum(held.nbytes for held in batch.values()) > _FILE_BYTES:
            write_atomically(folder / tensor_file(files), save(batch))
            batch.clear()
            files += 1
    if batch:
        write_atomically(folder / tensor_file(files), save(batch))
        files += 1
    return files
