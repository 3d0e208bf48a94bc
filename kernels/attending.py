"""`sonic.attention`: PyTorch's attention, with an irregular head size padded for its kernels."""

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from sonic.core.alignment import VECTOR, padded_size
from sonic.core.errors import SonicError
from sonic.kernels.padding import padded


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """`scaled_dot_product_attention`, for [..., heads, tokens, head size].

    On a GPU, a head size that the fused kernels refuse or pad slowly is padded with zeros, which
    change no score, and the softmax keeps the scale of the size that was given. The result is
    then a view of a wider tensor, as that of PyTorch's flash attention is.
    """
    _check(query, key, value)
    width, value_width = query.shape[-1], value.shape[-1]
    if gains_from_padding(query, value):
        scale = width**-0.5 if scale is None else scale
        query, key, value = map(_regular, (query, key, value))
    result = scaled_dot_product_attention(
        query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
    )
    return result if result.shape[-1] == value_width else result[..., :value_width]


def gains_from_padding(query: Tensor, value: Tensor) -> bool:
    """Fused kernels want rows of whole 16-byte vectors, and there is none for fp64."""
    dtype = query.dtype
    if not (query.is_cuda and dtype in (torch.float16, torch.bfloat16, torch.float32)):
        return False
    if torch.is_autocast_enabled("cuda"):
        dtype = torch.get_autocast_dtype("cuda")
    multiple = 2 * VECTOR // dtype.itemsize
    return query.shape[-1] > 0 and any(one.shape[-1] % multiple for one in (query, value))


def _regular(heads: Tensor) -> Tensor:
    width = padded_size(heads.shape[-1])
    return heads if width == heads.shape[-1] else padded(heads, width)


def _check(query: Tensor, key: Tensor, value: Tensor) -> None:
    for name, given in (("query", query), ("key", key), ("value", value)):
        if not isinstance(given, Tensor) or given.ndim < 2:
            found = f"shape {tuple(given.shape)}" if isinstance(given, Tensor) else "no tensor"
            raise SonicError(f"{name} was given {found}. Give [..., tokens, head size].")
    # Padding would make 105 and 107 alike, and so hide the mistake.
    if query.shape[-1] != key.shape[-1]:
        raise SonicError(
            f"query has a head size of {query.shape[-1]}, and key of {key.shape[-1]}. "
            "Give both the same last dimension."
        )
