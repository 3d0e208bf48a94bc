"""Lets autograd follow collectives.

A gradient lies where its tensor does, so that of a tensor which all ranks have is the same on all.
"""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from sonic.core.errors import SonicError
from sonic.distributed.collectives import GroupCollective, as_rows, reshaped
from sonic.distributed.groups import Communicator, RankGroup
from sonic.distributed.linear_map import LinearMap, is_transformed
from sonic.distributed.sums import all_reduce
from sonic.kernels.gemm.interface import is_tracked
from sonic.planner.ir.steps import CollectiveGroup, Op, Span

NO_SECOND_DERIVATIVE = (
    "Sonic has no second derivative for experts, elementwise layers, a traced split layer or a "
    "parameter inside a tensor-parallel group. Use a dense layer for that."
)


class Opaque(torch.autograd.Function):
    """Runs code with collectives as one step, for autograd and for `torch.jit.trace`.

    `call(*inputs)` returns the result and anything that `gradients(saved, gradient)` will need.
    That returns the gradient of each input, or None for one that was not used. Where the result is
    None, one of no features stands in, so that this rank can still join the backward pass.
    """

    @staticmethod
    def forward(
        ctx: Any,
        call: Callable[..., tuple[Tensor | None, Any]],
        gradients: Callable[[Any, Tensor], Sequence[Tensor | None]],
        *inputs: Tensor,
    ) -> Tensor:
        if torch.compiler.is_compiling():
            y, ctx.saved = call(*inputs)
            ctx.shapes = [tensor.shape for tensor in inputs]
        else:
            # A trace calls this function again for each input, and must not record its insides.
            tracing = torch._C._get_tracing_state()
            torch._C._set_tracing_state(None)  # type: ignore[attr-defined]
            try:
                y, ctx.saved = call(*inputs)
                ctx.shapes = [tensor.shape for tensor in inputs]
                y = inputs[0].new_empty(*ctx.shapes[0][:-1], 0) if y is None else y
            finally:
                torch._C._set_tracing_state(tracing)  # type: ignore[attr-defined]
            # Autograd forbids changing a view in place if it was made in here. A trace must see
            # this last step, since it refuses an unknown result that requires a gradient.
            y = y.detach()
        ctx.gradients = gradients
        assert y is not None
        return y

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        found = zip(ctx.gradients(ctx.saved, gradient.detach()), ctx.shapes, strict=True)
        of_inputs = [gradient.new_zeros(shape) if g is None else g for g, shape in found]
        return None, None, *[_as_last_derivative(one, gradient) for one in of_inputs]


def _as_last_derivative(found: Tensor, gradient: Tensor) -> Tensor:
    """Returns what was `found` from a gradient outside autograd, so that its derivative raises.

    Under `once_differentiable`, `torch.autograd.grad` would leave that term out in silence.
    """
    if torch.compiler.is_compiling() or not is_tracked(gradient):
        return found
    linked: Tensor = _LastDerivative.apply(found, gradient)
    return linked


class _LastDerivative(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, found: Tensor, gradient: Tensor) -> Tensor:
        return found.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> NoReturn:
        raise SonicError(NO_SECOND_DERIVATIVE)


def needs_autograd_node(x: Tensor) -> bool:
    """Tells whether a collective on `x` must be a node. A trace may be replayed with gradients."""
    if is_tracked(x):
        return True
    return not torch.compiler.is_compiling() and (torch._C._is_tracing() or is_transformed())


def as_one_node(linear: LinearMap, x: Tensor) -> Tensor:
    """Applies a map as one node of autograd. A compiler or a trace gets no second derivative."""
    if not (torch.compiler.is_compiling() or torch._C._is_tracing()):
        return linear(x)
    y: Tensor = Opaque.apply(linear.run_and_save, linear.gradients, x)
    return y


class FeatureShards:
    """Moves between a tensor that every rank has, and one whose last axis the ranks share out.

    Autograd can follow both directions.
    """

    def __init__(self, rank_group: RankGroup, spans: Sequence[Span]) -> None:
        """`spans` has the features of each rank of the group. Together they cover a range once."""
        group = CollectiveGroup.by_features(tuple(range(len(rank_group))), tuple(spans))
        self._all_gather = GroupCollective(Op.ALL_GATHER, group, rank_group)
        self._pe = rank_group.pe
        self._start, self._stop = spans[rank_group.pe]

    @classmethod
    def of_widths(cls, rank_group: RankGroup, widths: Sequence[int]) -> "FeatureShards":
        starts = [sum(widths[:number]) for number in range(len(widths))]
        return cls(rank_group, [Span(a, a + n) for a, n in zip(starts, widths, strict=True)])

    def gather(self, local: Tensor) -> Tensor:
        """Returns every rank's features side by side. All ranks must call it."""
        if not needs_autograd_node(local):
            return self._gather(local)
        return as_one_node(LinearMap(self._gather, self._take), local)

    def take(self, whole: Tensor) -> Tensor:
        """Returns a copy of this rank's features. Only its backward pass sends anything."""
        if not needs_autograd_node(whole):
            return self._take(whole)
        return as_one_node(LinearMap(self._take, self._gather), whole)

    def _gather(self, local: Tensor) -> Tensor:
        rows = as_rows(local)
        whole = self._all_gather.run({self._pe: rows}, rows.shape[0], rows, {})[self._pe]
        return reshaped(whole, (*local.shape[:-1], self._all_gather.width))

    def _take(self, whole: Tensor) -> Tensor:
        own = whole[..., self._start : self._stop]
        return own.clone(memory_format=torch.contiguous_format)


def with_summed_gradient(ranks: Communicator, tensor: Tensor) -> Tensor:
    """Returns a tensor that all ranks have, of whose gradient each will find only a part."""
    shared: Tensor = _SumsGradient.apply(tensor, ranks)
    return shared


class _SumsGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, ranks: Communicator) -> Tensor:
        ctx.ranks = ranks
        return tensor.view_as(tensor)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        own = gradient.detach().clone(memory_format=torch.contiguous_format)
        return _as_last_derivative(all_reduce(ctx.ranks, own, own.dtype), gradient), None
