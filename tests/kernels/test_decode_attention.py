"""The attention of a decode step. `gemm/interpreted.py` runs its kernel on the CPU."""

import pytest
import torch

from sonic.kernels import decode_attention
from tests.models.zoo import error

SIZES = [
    (1, 1, 1, 1, 8, 8),
    (3, 2, 4, 200, 80, 48),
    (2, 1, 17, 2200, 128, 128),
    (33, 8, 4, 200, 32, 32),
]
"""Sequences, key heads, queries of each, keys, and the sizes of a key and of a value."""


def operands(sizes, dtype, device):
    """Hides keys at random, and all but one key of the first sequence."""
    batch, heads, queries, length, size, value_size = sizes
    torch.manual_seed(0)
    shapes = (queries, size), (length, size), (length, value_size)
    seen = torch.rand(batch, length) < 0.5
    seen[0] = torch.arange(length) == length // 2
    tensors = [torch.randn(batch, heads, *shape).to(device, dtype) for shape in shapes]
    return *tensors, seen.to(device)


def exact(query, key, value, seen, scale):
    scores = (scale * query.double() @ key.double().mT).where(seen[:, None, None], -torch.inf)
    return scores.softmax(-1) @ value.double()


@pytest.mark.filterwarnings("error::sonic.SonicWarning")
@pytest.mark.parametrize(("dtype", "bound"), [(torch.float16, 1e-3), (torch.bfloat16, 8e-3)])
@pytest.mark.parametrize("sizes", SIZES)
def test_each_query_head_attends_to_the_seen_keys_of_its_key_head(sizes, dtype, bound, device):
    query, key, value, seen = operands(sizes, dtype, device)
    arguments = query.flatten(1, 2)[:, :, None], key, value, seen[:, None, None]
    assert decode_attention.takes(*arguments)
    found = decode_attention.decode_attention(*arguments, None)
    expected = exact(query, key, value, seen, sizes[4] ** -0.5)
    assert error(found[:, :, 0], expected.flatten(1, 2)) < bound


def test_other_masks_and_types_are_left_to_pytorch():
    query, key, value, seen = operands(SIZES[1], torch.float16, "cpu")
    mask = seen[:, None, None]
    assert decode_attention.takes(query, key, value, mask)
    assert not decode_attention.takes(query, key, value, mask.half())
    assert not decode_attention.takes(query, key, value, mask.repeat(1, 1, 4, 1))
    assert not decode_attention.takes(query.float(), key.float(), value.float(), mask)


@pytest.mark.parametrize(("queries", "size"), [(64, 128), (32, 256)])
def test_more_queries_than_shared_memory_holds_are_left_to_pytorch(queries, size):
    for count in (queries, queries + 1):
        *tensors, seen = operands((1, 1, count, 8, size, size), torch.float16, "cpu")
        assert decode_attention.takes(*tensors, seen[:, None, None]) == (count == queries)
