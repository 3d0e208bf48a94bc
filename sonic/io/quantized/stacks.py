"""Reads quantised experts that a checkpoint stacks in one tensor, with their scales in another."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from sonic.core.dtypes import NarrowType
from sonic.core.errors import SonicError
from sonic.io.checkpoint import LazyTensor, Slices
from sonic.io.quantized.config import QuantizationConfig
from sonic.io.quantized.formats import StoredLayer
from sonic.io.quantized.methods import Mxfp4
from sonic.io.quantized.weight import QuantizedWeight
from sonic.io.stack import LazyStack, OneOfMany
from sonic.io.tensor_names import holds_real_values
from sonic.kernels.gemm.interface import torch_dtype

_SCALE_ENDINGS = ("_scale_inv", "_scale")
_MXFP4_GROUP = 32
_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
"""The magnitudes of fp4, all of which e4m3 has too."""


@dataclass(frozen=True, eq=False)
class _Fp4AsFp8:
    """A matrix of e2m1 values, two to a byte and the first low, that is read as e4m3."""

    pairs: LazyTensor
    dtype: torch.dtype = torch.float8_e4m3fn

    @property
    def shape(self) -> tuple[int, ...]:
        return self.pairs.shape[0], 2 * self.pairs.shape[1]

    def __getitem__(self, block: Slices) -> Tensor:
        values = torch.tensor([*_E2M1, *(-one for one in _E2M1)], device="cpu")
        codes = values.to(self.dtype).view(torch.uint8)
        # A table of both codes of each byte halves the lookups.
        table = torch.stack([codes.repeat(16), codes.repeat_interleave(16)], 1).view(torch.int16)
        pairs = self.pairs[block[0], :]
        return table[:, 0][pairs.int()].view(self.dtype)[:, block[1]]


def with_stacks(
    tensors: Mapping[str, LazyTensor], config: QuantizationConfig, where: str
) -> dict[str, LazyTensor]:
    """Replaces the tensors of each quantised stack by one `LazyStack`, named as the model's is."""
    joined = dict(tensors)
    dtype = torch_dtype(config.dtype)
    for key, stored in tensors.items():
        name = key.removesuffix("_blocks")
        if name != key and f"{name}_scales" in tensors and isinstance(config.method, Mxfp4):
            parts = joined.pop(key), joined.pop(f"{name}_scales")
            joined[name] = _mxfp4_stack(*parts, dtype, f"{where}: {name}")
        elif len(stored.shape) == 3 and not holds_real_values(stored.dtype):
            scale = next((key + end for end in _SCALE_ENDINGS if key + end in tensors), None)
            if scale is not None and not key.endswith(".weight"):
                joined[key] = _scaled_stack(stored, joined.pop(scale), config, f"{where}: {key}")
    return joined


def _scaled_stack(
    values: LazyTensor, scales: LazyTensor, config: QuantizationConfig, where: str
) -> LazyStack:
    if scales.shape[:1] != values.shape[:1]:
        raise _mismatch(where, values, scales)
    matrices = []
    for expert in range(values.shape[0]):
        parts = {"weight": OneOfMany(values, expert), "weight_scale": OneOfMany(scales, expert)}
        stored = StoredLayer(f"{where}[{expert}]", parts, config.method)
        matrices.append([stored.weight(config.schemes, torch_dtype(config.dtype))])
    return LazyStack(matrices)


def _mxfp4_stack(
    blocks: LazyTensor, scales: LazyTensor, dtype: torch.dtype, where: str
) -> LazyStack:
    """Holds gpt-oss's experts exactly, as fp8 with a power of two for each group."""
    is_bytes = blocks.dtype is scales.dtype is torch.uint8
    if not (is_bytes and len(scales.shape) == 3 and blocks.shape == (*scales.shape, 16)):
        raise _mismatch(where, blocks, scales)
    count, rows, groups = scales.shape
    matrices = (
        QuantizedWeight(
            f"{where}[{expert}]",
            (rows, groups * _MXFP4_GROUP),
            dtype,
            NarrowType.FP8,
            (1, _MXFP4_GROUP),
            None,
            _Fp4AsFp8(OneOfMany(blocks, expert)),
            OneOfMany(scales, expert),
        )
        for expert in range(count)
    )
    return LazyStack([[matrix] for matrix in matrices], transposed=True)


def _mismatch(where: str, values: LazyTensor, scales: LazyTensor) -> SonicError:
    return SonicError(
        f"{where} has values of {values.dtype} in {list(values.shape)}, and scales of "
        f"{scales.dtype} in {list(scales.shape)}, which do not fit. Download the checkpoint again."
    )
