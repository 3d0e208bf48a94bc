"""Sums among ranks: over symmetric memory, or by NCCL or gloo in one step or in two."""

import math

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.functional import pad

from sonic.distributed.groups import Communicator
from sonic.distributed.methods import backend_of, methods_named, methods_of, plain_below
from sonic.kernels.gemm.dispatch import Product
from sonic.kernels.gemm.interface import is_traced, needs_dispatch
from sonic.measure.ranks import on_one_buffer
from sonic.planner.ir.steps import Op

FUNCTIONAL = torch.ops._c10d_functional
"""These are the collectives that `torch.compile` can trace."""

_TERM_BYTES = 4
"""The symmetric kernels sum fp32 terms, and only those are rounded before they are gathered."""
_MOST_WIDENED_BYTES = 1 << 19
"""Terms of 16 bits are widened for those kernels only while latency matters more than bytes."""


def all_reduce(ranks: Communicator, terms: Tensor, dtype: torch.dtype) -> Tensor:
    """Returns the sum of the ranks' terms, rounded once to `dtype`. It may overwrite `terms`."""
    terms = (terms.detach() if terms.requires_grad else terms).contiguous()
    if not needs_dispatch(terms):
        total = _sum_in_memory(ranks, terms, dtype)
        return sum_by_backend(ranks, terms, dtype) if total is None else total
    limit = plain_below.get(ranks.name, math.inf)
    # An exported graph may not branch on its batch.
    if limit == math.inf or (limit and not is_traced() and terms.numel() * _TERM_BYTES < limit):
        return sum_by_backend(ranks, terms, dtype)
    traced: Tensor = _all_reduce_op(terms, ranks.name, dtype)
    return traced


def multiply_for_sum(ranks: Communicator, product: Product, x: Tensor) -> Tensor:
    """Returns a shard's terms for the `all_reduce` that must come next, where it will read them."""
    methods = methods_of(ranks.group)
    shape = (x.shape[0], product.out_features)
    buffers = methods.buffers_on(x.device)
    if buffers and methods.shot(Op.ALL_REDUCE, x.dtype, math.prod(shape) * _TERM_BYTES):
        terms = buffers.terms(*shape)
        if product.write(x, terms):
            return terms
    return product(x)


def multiply_and_sum(ranks: Communicator, product: Product, x: Tensor) -> Tensor:
    """Returns the sum of the ranks' products, in the type of the matrix `x`."""
    return all_reduce(ranks, multiply_for_sum(ranks, product, x), x.dtype)


def sum_by_backend(ranks: Communicator, terms: Tensor, dtype: torch.dtype) -> Tensor:
    """Sums contiguous terms by NCCL or gloo. A large sum may be rounded before it is gathered."""
    if torch.compiler.is_compiling():
        return awaited(FUNCTIONAL.all_reduce(terms, "sum", ranks.name)).to(dtype)
    count = terms.numel()
    if terms.dtype is dtype or not methods_of(ranks.group).gathers_rounded(count * _TERM_BYTES):
        ranks.call(dist.all_reduce, terms)
        return terms if terms.dtype is dtype else terms.to(dtype)
    gap = -count % ranks.size
    slots = pad(terms.view(-1), (0, gap)) if gap else terms.view(-1)
    share = reduce_scatter(ranks, slots)
    totals = terms.new_empty(len(slots), dtype=dtype)
    ranks.call(on_one_buffer(Op.ALL_GATHER), totals, share.to(dtype))
    return totals[:count].view(terms.shape).detach()


def reduce_scatter(ranks: Communicator, slots: Tensor) -> Tensor:
    """Returns this rank's share of the sum of flat tensors, which have an equal slot for each."""
    if backend_of(ranks.group, slots.device) == "gloo":
        # gloo's own is a whole all-reduce, which sends twice as much.
        received = torch.empty_like(slots)
        ranks.call(dist.all_to_all_single, received, slots)
        return received.view(ranks.size, -1).sum(0)
    share = slots.new_empty(len(slots) // ranks.size)
    ranks.call(on_one_buffer(Op.REDUCE_SCATTER), share, slots)
    return share


def awaited(pending: Tensor) -> Tensor:
    result: Tensor = FUNCTIONAL.wait_tensor(pending)
    return result


def _sum_in_memory(ranks: Communicator, terms: Tensor, dtype: torch.dtype) -> Tensor | None:
    """Returns the rounded sum over symmetric memory, or None if the backend is to take it."""
    methods = methods_of(ranks.group)
    nbytes = terms.numel() * _TERM_BYTES
    shot = methods.shot(Op.ALL_REDUCE, dtype, nbytes)
    if not (shot and (buffers := methods.buffers_on(terms.device))):
        return None
    if terms.dtype is torch.float32:
        return buffers.all_reduce(shot, terms, dtype)
    if terms.dtype is dtype and nbytes <= _MOST_WIDENED_BYTES:
        return buffers.all_reduce(shot, terms.float(), dtype)
    return None


@torch.library.custom_op("sonic::all_reduce", mutates_args=())
def _all_reduce_op(terms: Tensor, group: str, dtype: torch.dtype) -> Tensor:
    """Serves a tracer, which would miss a kernel's launch, and chooses the method as it runs."""
    ranks = Communicator(methods_named(group).members)
    total = _sum_in_memory(ranks, terms, dtype)
    if total is None:
        return sum_by_backend(ranks, terms.clone(memory_format=torch.contiguous_format), dtype)
    return total


_all_reduce_op.register_fake(lambda terms, _, dtype: terms.new_empty(terms.shape, dtype=dtype))
