"""The layer of a stack of experts, which `sonic.build` makes."""

from functools import cached_property, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from sonic.core.errors import SonicError
from sonic.distributed.autograd import FeatureShards, Opaque
from sonic.distributed.collectives import reshaped
from sonic.distributed.executor import Executor, own_shards, stand_in
from sonic.distributed.groups import RankGroup
from sonic.distributed.token_exchange import TokenExecutor, TokenRoute
from sonic.kernels.gemm.interface import is_tracked, without_autocast
from sonic.kernels.mosaic.stacked import Stacked
from sonic.nn import dtensors
from sonic.nn.devices import Devices
from sonic.nn.experts_op import refuse_transforms
from sonic.nn.experts_shard import OwnExperts, ShardExperts, check_routed
from sonic.nn.sharded import SpreadLayer
from sonic.nn.weights import rows_of
from sonic.planner.ir.layout import Layout
from sonic.planner.ir.lowering import lower_backward, with_all_tokens
from sonic.planner.ir.steps import Span
from sonic.planner.ir.usage import Data


class _StackPart(OwnExperts):
    """Holds one shard of a stack: some rows of some experts, and reads only those."""

    def __init__(
        self,
        layout: Layout,
        number: int,
        device: torch.device,
        weights: Stacked,
        bias: Tensor | None,
        kernel: str | None,
    ) -> None:
        super().__init__(layout, number, device)
        matrices = [rows_of(weights[expert], self.width) for expert in self.experts]
        own_bias = None if bias is None else bias[list(self.experts), self.width.slice]
        self.shard = ShardExperts(
            matrices, own_bias, device=device, kernel=kernel, share=self.share
        )

    def forward(self, x: Tensor, experts: Tensor) -> Tensor:
        """Returns its rows of `y`, with zeros in the slots of other shards' experts."""
        shard = self.shard
        return shard.forward(x.to(shard.device), self.renumbered(experts.to(shard.device)))

    def transposed(self, of_y: Tensor, experts: Tensor) -> Tensor:
        """Returns its terms of the gradient of each slot's `x`."""
        device = self.shard.device
        own = self.renumbered(experts.to(device))
        return self.shard.transposed(of_y[..., self.width.slice].to(device), own)


class _SavedCall(NamedTuple):
    """Holds what the backward pass needs of a call."""

    experts: Tensor
    route: TokenRoute | None
    has_slots: bool
    """Whether `x` had a row for each slot, and not one for each token."""
    loads: int


class ExpertsLayer(SpreadLayer):
    """Computes `x[t] @ weights[e].T + bias[e]` for each expert `e` of each token `t`.

    `experts` is [tokens, top_k], `x` is [tokens, in] or [tokens, top_k, in], and the result is
    [tokens, top_k, out]. A number out of range, such as -1, gives zeros.
    """

    def __init__(
        self,
        layout: Layout,
        rank_group: RankGroup | None,
        devices: Devices,
        weights: Stacked,
        bias: Tensor | None,
        kernel: str | None,
    ) -> None:
        super().__init__(layout, rank_group, devices)
        self._by_pe = {
            pe: _StackPart(layout, n, devices.of(pe), weights, bias, kernel)
            for pe, n in own_shards(layout, rank_group).items()
        }
        self.shards = nn.ModuleDict({str(pe): part for pe, part in self._by_pe.items()})
        self._whole = self.local_shards() if layout.mesh.size == 1 else []
        """The only shard, if it is here. Nothing then lies between the caller and the kernel."""
        self._is_shared_out = rank_group is not None and layout.io.x is Data.SHARDED
        self._gets_y = layout.io.y is not Data.ONE or rank_group is None or rank_group.pe == 0
        self._tokens = None
        self._forward = None
        if rank_group is None or not layout.moves_tokens:
            # One process has every token, wherever the plan has them start.
            self._steps = with_all_tokens(layout)
            self._forward = Executor(self._steps, rank_group)
        elif self._by_pe and layout.moves:
            self._tokens = TokenExecutor(layout, rank_group)

    @property
    def own_experts(self) -> list[int]:
        """Lists the experts of which this process holds any rows."""
        return sorted({expert for part in self._by_pe.values() for expert in part.experts})

    def local_shards(self) -> list[ShardExperts]:  # type: ignore[override]
        return [part.shard for part in self._by_pe.values()]

    def forward(self, x: Tensor, experts: Tensor | None = None) -> Tensor | None:
        """Returns `y` for this process's tokens, or None if it ends on another rank."""
        return self._with_constant_weight(self.compute(x, experts))

    def compute(self, x: Tensor, experts: Any = None) -> Tensor | None:
        if type(x) is not Tensor and dtensors.is_dtensor(x):
            raise SonicError("x is a DTensor, and experts take plain tensors. Pass x.to_local().")
        if self._whole:
            return self._whole[0].forward(x, experts)
        if torch.compiler.is_dynamo_compiling():
            return torch.compiler.disable(self.compute)(x, experts)  # type: ignore[no-any-return]
        check_routed(x, experts, self.in_features, self._like_x.dtype, self.device)
        refuse_transforms(x)
        with without_autocast(x.device):
            if is_tracked(x) or torch._C._is_tracing():
                y: Tensor = Opaque.apply(self._run, self._gradients, x, experts)
                return y
            return self._run(x, experts)[0]

    def scatter(self, x: Tensor) -> Tensor:  # type: ignore[override]
        """Returns this process's even share of the tokens of a whole `x`, or of `experts`."""
        if not self._is_shared_out:
            return _with_tokens("scatter", x).clone()
        assert self.rank_group is not None
        tokens = len(_with_tokens("scatter", x))
        shares = [Span(0, tokens).piece(n, self.layout.reach) for n in range(self.layout.reach)]
        shares += [Span(tokens, tokens)] * (len(self.rank_group) - len(shares))
        own = FeatureShards(self.rank_group, shares).take(x.movedim(0, -1))
        return own.movedim(-1, 0).contiguous()

    def gather(self, y: Tensor) -> Tensor:  # type: ignore[override]
        """Returns the tokens of all ranks in turn, from this one's. All ranks must call it."""
        if not self._is_shared_out:
            return y
        assert self.rank_group is not None
        own = torch.tensor([len(_with_tokens("gather", y))], device=y.device)
        tokens = FeatureShards.of_widths(self.rank_group, [1] * len(self.rank_group)).gather(own)
        whole = FeatureShards.of_widths(self.rank_group, tokens.tolist()).gather(y.movedim(0, -1))
        return whole.movedim(-1, 0).contiguous()

    def check_is_matrix(self) -> None:
        raise SonicError("the weight is a stack of experts. Call layer(x, experts).")

    @cached_property
    def _backward(self) -> Executor:
        return Executor(lower_backward(self._steps), self.rank_group)

    def _run(self, x: Tensor, experts: Tensor) -> tuple[Tensor | None, _SavedCall]:
        has_slots = x.ndim == 3
        if not self._gets_y:
            x, experts = x[:0], experts[:0]
        slots = experts.numel()
        route = None
        if self._forward is not None:
            y = self._forward.run(
                stand_in((slots, self.in_features), x.dtype, x.device),
                lambda pe, _: self._by_pe[pe].forward(x, experts).flatten(0, 1),
                self._devices(),
            )
        elif self._tokens is not None:
            route = self._tokens.route(experts)
            y = self._tokens.run(
                x.flatten(0, -2), slots, route, partial(self._multiply_received, False)
            )
        elif slots:
            raise SonicError(
                f"this rank was given {len(experts)} tokens, and the plan has tokens only on its "
                f"{self.layout.reach} shards. Pass none here, or plan a shard for each rank."
            )
        else:
            y = x.new_empty(0)
        assert y is not None
        # The caller may change its routing in place before the backward pass.
        kept = experts.clone() if x.requires_grad and route is None else experts
        y = reshaped(y, (*experts.shape, self.out_features)) if self._gets_y else None
        return y, _SavedCall(kept, route, has_slots, self._loads)

    def _gradients(self, saved: _SavedCall, of_y: Tensor) -> list[Tensor | None]:
        self._check_not_reloaded(saved.loads)
        experts, route, has_slots, _ = saved
        shape = (*experts.shape[: 1 + has_slots], self.in_features)

        def of_rows(of_slots: Tensor) -> Tensor:
            return of_slots.flatten(0, 1) if has_slots else of_slots.sum(1)

        of_x = None
        if self._forward is not None:
            height = experts.numel() if has_slots else len(experts)
            of_x = self._backward.run(
                stand_in((height, self.out_features), of_y.dtype, of_y.device),
                lambda pe, _: of_rows(self._by_pe[pe].transposed(of_y, experts)),
                self._devices(),
            )
        elif self._tokens is not None and route is not None:
            slots = experts.numel()
            rows = of_y.flatten(0, 1) if self._gets_y else of_y.new_empty(0, self.out_features)
            work = partial(self._multiply_received, True)
            of_slots = self._tokens.run(rows, slots, route, work, is_backward=True)
            of_x = of_rows(of_slots.view(*experts.shape, self.in_features)).to(of_y.dtype)
        return [of_x.reshape(shape) if of_x is not None and self._gets_y else None, None]

    def _multiply_received(self, is_backward: bool, rows: Tensor, experts: Tensor) -> Tensor:
        """Multiplies the rows that other ranks have sent to this one's shard."""
        [shard] = self.local_shards()
        multiply = shard.transposed if is_backward else shard.forward
        return multiply(rows[:, None], experts[:, None])[:, 0]

    def _devices(self) -> dict[int, torch.device]:
        return {pe: part.shard.device for pe, part in self._by_pe.items()}


def _with_tokens(taker: str, tensor: object) -> Tensor:
    if not isinstance(tensor, Tensor) or not tensor.ndim:
        raise SonicError(f"{taker} was given {tensor!r:.40}. Give a tensor of [tokens, ...].")
    return tensor
