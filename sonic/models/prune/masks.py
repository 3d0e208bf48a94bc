"""Reads the masks that PATCH and MaskLLM train.

Each is `numpy.packbits` of a whole parameter, flattened, with 1 where a weight is kept. PATCH names
it as the parameter, and adds `NAME.__shape__` and `__meta__`. MaskLLM adds `.mask` to the name.
"""

import math
import os
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from sonic.core.errors import SonicError, suggest, warn
from sonic.core.files import as_path, reading
from sonic.core.formatting import enumerated
from sonic.io.file_checks import check_is_data
from sonic.io.numpy_files import NpzArrays, opened_npz
from sonic.models.choosing import Chosen, ChosenLayer, ChosenMatrix
from sonic.models.experts.finding import NamedExperts, find_experts
from sonic.models.linears import NamedLinear, find_linears

_SHAPE = ".__shape__"
_REMEDY = "Give the .npz file of masks that PATCH or MaskLLM made for this model."


def names_masks(sparsity: object) -> bool:
    """Tells a file of masks from a pattern."""
    is_named = isinstance(sparsity, str) and sparsity.lower().endswith(".npz")
    return is_named or isinstance(sparsity, os.PathLike)


class TrainedMasks:
    """A file's masks, all checked against a model and still packed."""

    def __init__(self, path: str | os.PathLike[str], model: nn.Module, chosen: Chosen) -> None:
        file = as_path(path)
        linears = find_linears(model)[0]
        layers: list[ChosenLayer] = [*linears, *find_experts(model)[0]]
        shapes = {key: shape for layer in layers for key, shape in _parameters(layer).items()}
        with reading(file, _REMEDY):
            check_is_data(file)
            with opened_npz(file, _REMEDY) as arrays:
                self._bits = _checked_bits(file, arrays, shapes)
        self._shapes = shapes

        products = {
            layer: [product for product in own if layer.keys[product] in self._bits]
            for layer, own in chosen.experts.items()
        }
        self.chosen = Chosen(
            [linear for linear in chosen.linears if linear.key("weight") in self._bits],
            {layer: own for layer, own in products.items() if own},
        )
        """The layers that may be pruned, and have a mask."""
        used = set(map(_key, self.chosen.matrices))
        if lacking := sorted(set(map(_key, chosen.matrices)) - used):
            warn(f"{file}: has no mask for {enumerated(lacking)}, which stay whole.")
        heads = [one.key("weight") for one in linears if one.is_head]
        if unused := [key for key in heads if key in self._bits]:
            names = enumerated(unused)
            warn(f"{file}: has a mask for {names}, which is not used, as task heads stay whole.")

    def kept(self, matrix: ChosenMatrix) -> Tensor:
        """Returns the mask of one matrix, as [out, in] on its device."""
        layer = matrix.layer
        rows, cols = self._shapes[_key(matrix)][-2:]
        first_byte, skipped = divmod(matrix.expert * rows * cols, 8)
        bits = np.unpackbits(self._bits[_key(matrix)][first_byte:], count=skipped + rows * cols)
        kept = torch.from_numpy(bits[skipped:].view(bool)).to(layer.parameter.device)
        transposed = layer.transposed if isinstance(layer, NamedLinear) else layer.form.transposed
        return kept.view(rows, cols).T if transposed else kept.view(rows, cols)


def _key(matrix: ChosenMatrix) -> str:
    return list(_parameters(matrix.layer))[matrix.product]


def _parameters(layer: ChosenLayer) -> dict[str, tuple[int, ...]]:
    """Returns the key and the stored shape of each of a layer's weights."""
    if isinstance(layer, NamedExperts):
        return dict(zip(layer.keys, layer.form.shapes.values(), strict=False))
    return {layer.key("weight"): tuple(layer.parameter.shape)}


def _checked_bits(
    file: Path, arrays: NpzArrays, shapes: dict[str, tuple[int, ...]]
) -> dict[str, NDArray[Any]]:
    """Reads the packed masks by their parameters' keys, and refuses any that fits none."""
    found: dict[str, NDArray[Any]] = {}
    for name in arrays.shapes:
        if name == "__meta__" or name.endswith(_SHAPE):
            continue
        key = name.removesuffix(".mask")
        if key not in shapes:
            raise SonicError(
                f'{file}: has a mask for "{name}", which is no weight of a linear layer of this '
                f"model. {suggest(key, shapes, most=4)} {_REMEDY}"
            )
        if key in found:
            raise SonicError(f"{file}: has two masks for {key}. {_REMEDY}")
        shape = shapes[key]
        if name + _SHAPE in arrays.shapes:
            stated = tuple(arrays.read(name + _SHAPE).ravel().tolist())
            if stated != shape:
                raise SonicError(
                    f"{file}: the mask of {key} is {stated}, and the weight {shape}. {_REMEDY}"
                )
        bits = found[key] = arrays.read(name)
        nbytes = -(-math.prod(shape) // 8)
        if bits.dtype != np.uint8 or bits.shape != (nbytes,):
            raise SonicError(
                f"{file}: the mask of {key} is {bits.dtype} of {bits.shape}, and numpy.packbits "
                f"makes uint8 of ({nbytes},) from a weight of {shape}. {_REMEDY}"
            )
    if not found:
        raise SonicError(f"{file}: has no masks. {_REMEDY}")
    return found
