"""Knows how each library lays out the tensors of one quantised layer."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from sonic.core.dtypes import NarrowType
from sonic.core.errors import SonicError
from sonic.io.checkpoint import LazyTensor, LazyTranspose, Slices, read, read_shape
from sonic.io.quantized.config import cannot_hold
from sonic.io.quantized.methods import Awq, Gptq, LayerScheme, QuantMethod
from sonic.io.quantized.weight import EXPONENT_DTYPES, QuantizedWeight
from sonic.kernels.mosaic.quantization import SCALE_DTYPES, ScaleBlock, grid_shape

SCALES = ("weight_scale", "weight_scale_inv", "scales")
"""The values are multiplied by each of these, even by the one that is called an inverse."""
VALUES = ("qweight", "weight_packed", "weight")
_ZERO_POINTS = ("qzeros", "weight_zero_point")
_GROUP_INDICES = ("g_idx", "weight_g_idx")
_FURTHER_FACTORS = ("weight_global_scale", "weight_scale_2", "pre_quant_scale", "weight_offset")
PARTS = (*VALUES, *SCALES, *_ZERO_POINTS, *_GROUP_INDICES, *_FURTHER_FACTORS, "weight_shape")
"""These are the names, within a layer, of all the tensors that together stand for its weight."""

_WORD_BITS = 32
_AWQ_ORDER = (0, 4, 1, 5, 2, 6, 3, 7)
"""AWQ keeps the eight values of a word in these nibbles."""
_WHOLE_AXES: tuple[ScaleBlock, ...] = (None, None), (1, None)


@dataclass(frozen=True, eq=False)
class _Packed:
    """Signed integers that lie along each row of int32 words, lowest first and made unsigned."""

    words: LazyTensor
    bits: int
    length: int
    """The integers in a row, without the padding of its last word."""
    order: tuple[int, ...] | None = None
    added_to_words: int = 0
    added_to_each: int = 0
    dtype: torch.dtype = torch.int8

    @property
    def shape(self) -> tuple[int, ...]:
        return self.words.shape[0], self.length

    @property
    def is_whole(self) -> bool:
        """Tells whether the words are of the type and number that the integers need."""
        needed = -(-self.length * self.bits // _WORD_BITS)
        return self.words.dtype is torch.int32 and self.words.shape[1:] == (needed,)

    def __getitem__(self, block: Slices) -> Tensor:
        per_word = _WORD_BITS // self.bits
        cols = range(self.length)[block[1]]
        first, skipped = divmod(cols.start, per_word)
        words = self.words[block[0], first : -(-cols.stop // per_word)] + self.added_to_words
        unsigned = self._fields(words)[:, skipped : skipped + len(cols)] + self.added_to_each
        return unsigned.bitwise_and_(2**self.bits - 1).sub_(2 ** (self.bits - 1)).view(torch.int8)

    def _fields(self, words: Tensor) -> Tensor:
        """Gives a byte for each integer, whose low bits are that integer."""
        if self.order:
            # The caller wants the transpose, and that of whole words is far quicker to make.
            octets = words.T.flatten().view(torch.uint8).view(*words.T.shape, 4)
            planes = [octets[..., nibble // 2] >> nibble % 2 * 4 for nibble in self.order]
            return torch.stack(planes, dim=1).flatten(0, 1).T
        octets = words.flatten().view(torch.uint8).view(len(words), 4 * words.shape[1])
        return octets if self.bits == 8 else torch.stack((octets, octets >> 4), dim=-1).flatten(1)


@dataclass(frozen=True)
class StoredLayer:
    """The tensors of one quantised layer, by their names within it."""

    where: str
    parts: Mapping[str, LazyTensor]
    method: QuantMethod | None

    def weight(self, schemes: Sequence[LayerScheme], dtype: torch.dtype) -> QuantizedWeight:
        """Returns the weight under the first of `schemes` that its tensors' shapes fit.

        A config names layers as some release of transformers did, so only the shapes are certain.
        """
        if factor := next((name for name in _FURTHER_FACTORS if name in self.parts), None):
            raise cannot_hold(self.where, f'a "{factor}" beside its scales')
        for names in (VALUES, SCALES):
            if sum(name in self.parts for name in names) != 1:
                raise self._mismatch(f"needs one of {', '.join(names)}")
        for scheme in schemes:
            if weight := self._under(scheme, dtype):
                if scheme.reorders and "qweight" in self.parts and "g_idx" not in self.parts:
                    raise self._mismatch("is in activation order (desc_act), and lacks its g_idx")
                return replace(weight, order=self._order(weight))
        raise self._mismatch(f"is not the {schemes[0].type} weight that its config describes")

    def _part(self, names: Sequence[str]) -> LazyTensor | None:
        return next((self.parts[name] for name in names if name in self.parts), None)

    def _under(self, scheme: LayerScheme, dtype: torch.dtype) -> QuantizedWeight | None:
        stored, scales = self._part(VALUES), self._part(SCALES)
        assert stored is not None
        assert scales is not None
        if len(stored.shape) != 2:
            raise cannot_hold(self.where, f"a quantised tensor of shape {stored.shape}")
        if "qweight" in self.parts:
            if len(scales.shape) != 2:
                return None
            scales = LazyTranspose(scales)
            found = self._of_qweight(stored, scheme, scales.shape[0])
        else:
            found = self._of_weight(stored, scheme)
        if found is None or scales.dtype not in (*SCALE_DTYPES, *EXPONENT_DTYPES):
            return None
        values, zeros = found
        shape = values.shape[0], values.shape[1]
        declared = scheme.scales.rows, scheme.scales.cols
        # GPTQ and AWQ show their columns only in the count of their groups, which must then fit.
        for block in (declared,) if "qweight" in self.parts else (declared, *_WHOLE_AXES):
            grid = grid_shape(shape, block)
            if all(_fills(one, grid) for one in (scales, zeros) if one is not None):
                kind, activations = scheme.type, scheme.activations
                return QuantizedWeight(
                    self.where, shape, dtype, kind, block, activations, values, scales, zeros
                )
        return None

    def _of_weight(
        self, stored: LazyTensor, scheme: LayerScheme
    ) -> tuple[LazyTensor, LazyTensor | None] | None:
        """Returns the values and zero points of a layer that stores them as [out, in]."""
        if str(stored.dtype).startswith("torch.float8") and stored.dtype is not torch.float8_e4m3fn:
            raise cannot_hold(self.where, f"values in {stored.dtype}")
        bits = scheme.type.bits
        is_fp8 = scheme.type is NarrowType.FP8
        if stored.dtype is torch.int32 and not is_fp8:
            shape = read_shape(self.parts.get("weight_shape"))
            stored = _Packed(stored, bits, shape[-1] if shape else 0)
            if stored.shape != shape or not stored.is_whole:
                return None
        elif stored.dtype not in (*SCALE_DTYPES, torch.float8_e4m3fn if is_fp8 else torch.int8):
            return None
        zeros = self.parts.get("weight_zero_point")
        if zeros is not None and zeros.dtype is torch.int32 and len(zeros.shape) == 2:
            packed = _Packed(LazyTranspose(zeros), bits, stored.shape[0])
            zeros = LazyTranspose(packed) if packed.is_whole else zeros
        return stored, zeros

    def _of_qweight(
        self, stored: LazyTensor, scheme: LayerScheme, rows: int
    ) -> tuple[LazyTensor, LazyTensor | None] | None:
        """Returns the values and zero points of a GPTQ or AWQ layer, which stores [in, out]."""
        bits = scheme.type.bits
        qzeros = self.parts.get("qzeros")
        if qzeros is None or len(qzeros.shape) != 2:
            return None
        zeros = _Packed(qzeros, bits, rows)
        if isinstance(self.method, Awq):
            packed = _Packed(stored, bits, rows, _AWQ_ORDER)
            values: LazyTensor = LazyTranspose(packed)
            zeros = replace(zeros, order=_AWQ_ORDER)
        elif isinstance(self.method, Gptq):
            indices = self._part(_GROUP_INDICES)
            cols = math.prod(indices.shape) if indices else 0
            values = packed = _Packed(
                LazyTranspose(stored), bits, cols or stored.shape[0] * _WORD_BITS // bits
            )
            # The first version stores each zero point less one. GPTQModel takes that from whole
            # words, so that a zero point of 0 borrows from its neighbour.
            if self.method.layout == "gptq" and self.method.is_by_gptqmodel:
                zeros = replace(zeros, added_to_words=0x11111111 if bits == 4 else 0x01010101)
            elif self.method.layout == "gptq":
                zeros = replace(zeros, added_to_each=1)
        else:
            return None
        return (values, LazyTranspose(zeros)) if packed.is_whole and zeros.is_whole else None

    def _order(self, weight: QuantizedWeight) -> Tensor | None:
        """Lists the columns group by group, unless they lie so. Indices of -1 were never set."""
        stored = self._part(_GROUP_INDICES)
        if stored is None:
            return None
        indices = read(stored).flatten().to("cpu", torch.int64)
        cols = weight.shape[1]
        runs = torch.arange(cols, device="cpu") // (weight.block[1] or cols)
        if (indices == -1).all() or indices.equal(runs):
            return None
        groups, order = indices.sort(stable=True)
        if not groups.equal(runs):
            raise cannot_hold(self.where, "a g_idx whose groups differ in size")
        return order

    def _mismatch(self, fault: str) -> SonicError:
        tensors = ", ".join(
            f"{name} ({str(one.dtype).removeprefix('torch.')}, {list(one.shape)})"
            for name, one in self.parts.items()
        )
        return SonicError(
            f"{self.where} {fault}: it has {tensors}. Give the whole checkpoint with its own "
            "config, or download it again."
        )


def _fills(stored: LazyTensor, grid: tuple[int, int]) -> bool:
    """Tells whether a tensor has an entry for each block. A single column may lie any way."""
    lengths = [length for length in stored.shape if length != 1]
    return stored.shape == grid or (grid[1] == 1 and lengths == [n for n in grid if n != 1])
