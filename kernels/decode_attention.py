"""Attention of one new token of each sequence over a KV cache, of which a mask hides any part.

PyTorch's kernels for a masked attention give each head one thread block, which reads all of the
cache. This one splits the keys among blocks, reads each key head once for all of its query heads,
and reads no key that is hidden.
"""

import functools
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from sonic.core.dtypes import DType
from sonic.kernels.gemm.interface import KernelFailure
from sonic.kernels.jit.cuda import run_outside_capture
from sonic.kernels.jit.selfcheck import compiler_errors, optional_kernel

_LARGEST_HEAD = 256
_MOST_QUERIES = 64
"""At most so many query heads may share a key head, or half as many if they are over 128 wide."""


def takes(query: Tensor, key: Tensor, value: Tensor, mask: Tensor) -> bool:
    """Says whether `decode_attention` serves these arguments of PyTorch's attention."""
    if any(one.ndim != 4 for one in (query, key, value, mask)):
        return False
    batch, heads, rows, size = query.shape
    key_heads = key.shape[1]
    widest = max(size, value.shape[3])
    # transformers may give the query heads of one key head as rows.
    is_grouped = heads == key_heads or (rows == 1 and heads % key_heads == 0)
    return bool(
        is_grouped
        and heads * rows * (1 if widest <= 128 else 2) <= _MOST_QUERIES * key_heads
        and key.shape[:3] == value.shape[:3]
        and len(key) == batch
        and widest <= _LARGEST_HEAD
        and query.dtype is key.dtype is value.dtype
        and query.dtype in (torch.float16, torch.bfloat16)
        and mask.dtype is torch.bool
        and mask.shape[3] == key.shape[2]
        and all(mask.shape[axis] == 1 or mask.stride(axis) == 0 for axis in (1, 2))
    )


@torch.library.custom_op("sonic::decode_attention", mutates_args=())
def decode_attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scale: float | None
) -> Tensor:
    """Computes `scaled_dot_product_attention` with `enable_gqa`, where `takes` says that it can."""
    batch, _, _, size = query.shape
    grouped = query.reshape(batch, key.shape[1], -1, size)
    sizes = grouped.shape[2], size, value.shape[3]
    attend = _checked_kernel(query.device, query.dtype, *sizes) if query.is_cuda else reference
    seen = mask[:, 0, 0].expand(batch, -1)
    result = attend(grouped, key, value, seen, size**-0.5 if scale is None else scale)
    return result.contiguous().view(*query.shape[:3], value.shape[3])


decode_attention.register_fake(
    lambda query, key, value, mask, scale: query.new_empty(*query.shape[:3], value.shape[3])
)


def reference(query: Tensor, key: Tensor, value: Tensor, seen: Tensor, scale: float) -> Tensor:
    """Attends with PyTorch. Each key head has its queries as rows, and `seen` is [batch, keys]."""
    return scaled_dot_product_attention(query, key, value, seen[:, None, None], scale=scale)


@functools.cache
def _checked_kernel(
    device: torch.device, dtype: torch.dtype, queries: int, size: int, value_size: int
) -> Callable[..., Tensor]:
    """Gives the kernel for heads of these sizes, or `reference` if it fails its check."""

    def check(attend: Callable[..., Tensor], batch: int, keys: int) -> None:
        generator = torch.Generator().manual_seed(0)
        shapes = (queries, size), (keys, size), (keys, value_size)
        operands = [torch.randn(batch, 2, *s, generator=generator, device="cpu") for s in shapes]
        query, key, value = (one.to(dtype) for one in operands)
        seen = torch.rand(batch, keys, generator=generator, device="cpu") < 0.5
        seen[0, 70:] = False
        expected = reference(query.double(), key.double(), value.double(), seen, size**-0.5)
        query, key, value, seen = (one.to(device) for one in (query, key, value, seen))
        with compiler_errors():
            found = attend(query, key, value, seen, size**-0.5)
        bound = DType.parse(dtype).tolerance * expected.norm()
        if not (found.cpu().double() - expected).norm() <= bound:
            raise KernelFailure("disagreed with the reference")

    def load() -> Callable[..., Tensor]:
        from sonic.kernels.gemm.portable.split_attention import attend

        # With few heads, several programs share a head's keys. With many, one takes them all.
        for batch, keys in ((3, 768), (130, 200)):
            run_outside_capture(device, functools.partial(check, attend, batch, keys))
        return attend

    return optional_kernel("decode attention", load) or reference
