"""A model's layer of experts: two grouped products, a weighted sum, and one sum over the shards."""

from collections.abc import Callable
from functools import cache, partial
from importlib import import_module
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from sonic.core.errors import SonicError
from sonic.core.experts import Swiglu
from sonic.distributed.autograd import Opaque, needs_autograd_node, with_summed_gradient
from sonic.distributed.executor import Executor, own_shards, stand_in
from sonic.distributed.groups import Communicator, RankGroup
from sonic.kernels.gemm.interface import accumulator, is_tracked, needs_dispatch
from sonic.kernels.mosaic.mosaic import Weight
from sonic.nn.devices import Devices
from sonic.nn.experts_shard import OwnExperts, ShardExperts, check_routed
from sonic.planner.ir.layout import Layout
from sonic.planner.ir.steps import Span

Activation = Callable[[Tensor], Tensor]
"""Takes the results of the first product to the inputs of the second, for any part of the width."""


class ExpertWeights(NamedTuple):
    """Holds one expert's two [out, in] matrices, cut to a shard's part of its width."""

    first: Weight
    second: Weight
    first_bias: Tensor | None = None
    second_bias: Tensor | None = None
    """The whole bias, which only the shard at the start of the width adds."""


class BlockPart(OwnExperts):
    """Holds one shard of a block: the `width` of its `experts`, in both products."""

    def __init__(
        self,
        layout: Layout,
        number: int,
        device: torch.device,
        read: Callable[[int, Span], ExpertWeights],
        kernel: str | None,
    ) -> None:
        super().__init__(layout, number, device)
        self._is_whole = layout.mesh.size == 1
        firsts, seconds, *biases = zip(*(read(e, self.width) for e in self.experts), strict=True)
        first_bias, second_bias = (None if b[0] is None else torch.stack(b) for b in biases)
        self.first = ShardExperts(
            firsts, first_bias, device=device, kernel=kernel, share=self.share
        )
        self.second = ShardExperts(
            seconds,
            None if self.width.start else second_bias,
            device=device,
            partial=layout.mesh.tp_rows > 1,
            kernel=kernel,
            share=self.share,
        )

    def forward(
        self,
        x: Tensor,
        experts: Tensor,
        scores: Tensor | None,
        activation: Activation,
        swiglu: Swiglu | None,
    ) -> Tensor:
        """Returns this shard's terms of the result, which stay wide if other shards add theirs."""
        # Each lookup and call through `nn.Module` costs the host a microsecond or two.
        shards: Any = self._modules
        first, second = shards["first"], shards["second"]
        if x.device != first.device:
            x, experts = x.to(first.device), experts.to(first.device)
        if scores is not None and scores.device != first.device:
            scores = scores.to(first.device)
        own = self.renumbered(experts)
        sums = accumulator(x.dtype)
        dtype = x.dtype if self._is_whole else sums
        is_seen = needs_dispatch(x) or (scores is not None and needs_dispatch(scores))
        is_direct = not is_seen and sums is torch.float32 and first.kernel != "torch"
        if is_direct and swiglu is not None:
            y = second.product(_pointwise().gated(first.product(x, own), swiglu), own)
        else:
            y = second(activation(first(x, own)), own)
        # An activation may have parameters, which then need gradients.
        if is_direct and not y.requires_grad:
            total: Tensor = _pointwise().weighted_sum(y, scores, dtype)
        else:
            y = y if scores is None else y * scores.to(sums)[..., None]
            total = y.sum(1, dtype=sums).to(dtype)
        return total


class ExpertsBlock(nn.Module):
    """Runs the layout of a model's experts, for every PE or for this rank's.

    Every PE has every token, so nothing is dispatched, and one all-reduce combines the shards.
    """

    def __init__(
        self,
        layout: Layout,
        rank_group: RankGroup | None,
        devices: Devices,
        read: Callable[[int, Span], ExpertWeights],
        activation: Activation,
        *,
        swiglu: Swiglu | None = None,
        kernel: str | None = None,
    ) -> None:
        """`read` gives an expert's part of the width, and is asked only for this process's.

        `swiglu` declares what `activation` computes, so that a GPU can do that in one launch.
        """
        super().__init__()
        self.layout = layout
        self.activation = activation
        self.swiglu = swiglu
        numbers = own_shards(layout, rank_group)
        if not numbers:
            raise SonicError(
                f"this rank has no part of experts that span {layout.period} PEs. "
                f"Start a multiple of {layout.period} ranks."
            )
        self._pes = tuple(numbers)
        self.parts = nn.ModuleList(
            BlockPart(layout, n, devices.of(pe), read, kernel) for pe, n in numbers.items()
        )
        self._parts = tuple(self.parts)
        self._executor = Executor(layout, rank_group) if layout.mesh.size > 1 else None
        self._ranks = None
        if rank_group is not None and layout.mesh.size > 1:
            shift = rank_group.pe - layout.shards[numbers[rank_group.pe]].pe
            self._ranks = Communicator(rank_group, (layout.pes + shift).tolist())

    @property
    def kernel(self) -> str:
        """Names the code paths of this process's shards."""
        return "+".join(sorted({shard.kernel for shard in self.local_shards()}))

    @property
    def nbytes(self) -> int:
        """Gives the memory that this process's weights take."""
        return sum(shard.nbytes for shard in self.local_shards())

    def local_shards(self) -> list[ShardExperts]:
        return [module for module in self.modules() if isinstance(module, ShardExperts)]

    def forward(self, x: Tensor, experts: Tensor, scores: Tensor | None = None) -> Tensor:
        """Returns [tokens, hidden]: the sum of each token's experts, weighted by their `scores`."""
        home = self._parts[0]._modules["first"]
        assert isinstance(home, ShardExperts)
        check_routed(x, experts, home.in_features, home.dtype, home.device)
        if scores is not None and scores.shape != experts.shape:
            raise SonicError(
                f"the scores have shape {tuple(scores.shape)}, and experts has "
                f"{tuple(experts.shape)}. Give a score for each expert of each token."
            )
        if self._ranks is not None:
            x = self._with_summed_gradient(x)
            scores = None if scores is None else self._with_summed_gradient(scores)
        terms = [part(x, experts, scores, self.activation, self.swiglu) for part in self._parts]
        if self._executor is None:
            y: Tensor = terms[0]
        elif self._ranks is not None and needs_autograd_node(terms[0]):
            y = Opaque.apply(partial(self._summed, x.dtype), _gradient_of_sum, *terms)
        else:
            y, _ = self._summed(x.dtype, *terms)
        return y

    def extra_repr(self) -> str:
        return f"{self.layout.operator.title()}, {self.layout.mesh}"

    def _with_summed_gradient(self, tensor: Tensor) -> Tensor:
        assert self._ranks is not None
        return with_summed_gradient(self._ranks, tensor) if is_tracked(tensor) else tensor

    def _summed(self, dtype: torch.dtype, *terms: Tensor) -> tuple[Tensor, None]:
        assert self._executor is not None
        by_pe = {pe: terms[number] for number, pe in enumerate(self._pes)}
        devices = {pe: own.device for pe, own in by_pe.items()}
        like = stand_in(terms[0].shape, dtype, terms[0].device)
        y = self._executor.run(like, lambda pe, _: by_pe[pe], devices)
        assert y is not None
        return y, None


@cache
def _pointwise() -> Any:
    """Imports Triton, only where one of its kernels has already run."""
    return import_module("sonic.kernels.gemm.grouped.pointwise")


def _gradient_of_sum(_: None, of_y: Tensor) -> list[Tensor]:
    return [of_y.to(accumulator(of_y.dtype))]
