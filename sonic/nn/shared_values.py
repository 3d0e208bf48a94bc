"""Stops ranks from building one layer out of different weights or biases."""

from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

from sonic.distributed.agreement import Facts, Purpose, compare, digest, exchange, ranks_agree
from sonic.distributed.checksum import checksum
from sonic.distributed.groups import RankGroup
from sonic.io.matrix_file import MatrixFile
from sonic.kernels.mosaic.entries import Entries
from sonic.kernels.mosaic.quantized import QuantizedTensor
from sonic.kernels.mosaic.stacked import Stacked
from sonic.nn.partial_weights import LocalBlock, checksum_by_bands, file_identity
from sonic.nn.weights import WeightForm, nonzeros_of, unpacked, unpacked_expert

_WEIGHT = "the weight's values"
_DENSE = "dense"
_SPARSE = "sparse"
_REMEDY = (
    "Give every rank the same values: load one file, set one seed, or broadcast them from rank 0."
)


def compare_values(
    rank_group: RankGroup, purpose: Purpose, weight: WeightForm, bias: Tensor | None
) -> None:
    """Raises on all the group's ranks if two have different values for one part of the layer.

    Each rank may have the weight in another form. All must call this.
    """
    with ranks_agree(rank_group, purpose):
        weight = unpacked(weight)
        form = _form(weight)
    forms = set(exchange(rank_group, purpose, form).values())

    checksums: Facts = {}
    with ranks_agree(rank_group, purpose):
        is_one_file = isinstance(weight, MatrixFile) and len(forms) == 1
        if not is_one_file:
            checksums |= _weight_checksum(weight, as_nonzeros=_SPARSE in forms)
        if bias is not None:
            checksums["the bias's values"] = checksum(bias.double())
    _compare_shared(rank_group, purpose, checksums)


def compare_experts(
    rank_group: RankGroup,
    purpose: Purpose,
    weights: Stacked,
    own: Iterable[int],
    bias: Tensor | None,
) -> None:
    """Raises on all the group's ranks if two that hold an expert have different values for it.

    Each rank reads only its `own` experts. All must call this.
    """
    with ranks_agree(rank_group, purpose):
        is_filed = all(isinstance(matrix, MatrixFile) for matrix in weights)
        form = digest(list(map(file_identity, weights))) if is_filed else _DENSE
    forms = set(exchange(rank_group, purpose, form).values())

    checksums: Facts = {}
    with ranks_agree(rank_group, purpose):
        for expert in () if is_filed and len(forms) == 1 else own:
            matrix = unpacked_expert(weights[expert])
            [found] = _weight_checksum(matrix, as_nonzeros=False).values()
            found += "" if bias is None else f", bias of {checksum(bias[expert].double())}"
            checksums[f"the values of expert {expert}"] = found
    _compare_shared(rank_group, purpose, checksums)


def _compare_shared(rank_group: RankGroup, purpose: Purpose, checksums: Facts) -> None:
    """Raises if any two ranks that have a checksum for the same topic differ in it."""
    by_rank = exchange(rank_group, purpose, checksums)
    for topic in dict.fromkeys(topic for facts in by_rank.values() for topic in facts):
        values = {rank: facts[topic] for rank, facts in by_rank.items() if topic in facts}
        compare(topic, values, _REMEDY)


def _form(weight: WeightForm) -> str:
    if isinstance(weight, MatrixFile):
        return file_identity(weight)
    return _SPARSE if isinstance(weight, Entries) else _DENSE


def _weight_checksum(weight: WeightForm, *, as_nonzeros: bool) -> Facts:
    """Returns one checksum, under a topic that names the part of the weight that this rank has."""
    topic = _WEIGHT
    if isinstance(weight, QuantizedTensor):
        quantization = weight.quantization
        return {topic: f"{quantization}, {checksum(weight.stored, *quantization.tensors)}"}
    if isinstance(weight, LocalBlock):
        if weight.values.shape != weight.shape:
            topic += f" in {weight.place}"
        weight = weight.values
    if isinstance(weight, Tensor | MatrixFile) and not as_nonzeros:
        return {topic: checksum_by_bands(weight)}
    entries = nonzeros_of(weight)
    places = entries.pattern.rows.astype(np.int64) * entries.shape[1] + entries.pattern.cols
    sorted_places, order = torch.from_numpy(places).sort()
    return {topic: checksum(sorted_places, entries.values[order])}
