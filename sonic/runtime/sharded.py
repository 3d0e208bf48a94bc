"""The layers that execute a plan's steps, alone or as one of several ranks."""

from collections.abc import Mapping
from functools import cached_property, partial

import torch
from torch import Tensor, nn

from sonic.kernels.kernel import is_tracked, torch_dtype
from sonic.kernels.linear import ShardLinear, check_input
from sonic.planner.plan import Plan
from sonic.planner.steps import Shard
from sonic.planner.usage import Data
from sonic.runtime.devices import Devices
from sonic.runtime.distributed import Team
from sonic.runtime.executor import Executor
from sonic.runtime.gradients import AcrossRanks
from sonic.runtime.layers import Layer, check_width
from sonic.runtime.parts import as_rows


class SteppedLayer(Layer):
    """What a sharded product and an elementwise operation have in common."""

    _like_x: Tensor

    def __init__(
        self, plan: Plan, team: Team | None, devices: Devices, late_bias: Tensor | None = None
    ) -> None:
        super().__init__(plan, team, emulated=devices.emulated)
        # A rank may hold no shard, and must still follow `.to()`.
        like_x = torch.empty(0, dtype=torch_dtype(plan.dtype), device=devices.home)
        self.register_buffer("_like_x", like_x, persistent=False)
        self._forward = Executor(plan.layout, team, late_bias)
        # A submodule, so that its bias follows `.to()`.
        self._sparse = self._forward.sparse

    @property
    def device(self) -> torch.device:
        return self._like_x.device

    @cached_property
    def _backward(self) -> Executor:
        return Executor(self.plan.layout.transposed(), self._team)


class ShardedLayer(SteppedLayer):
    def __init__(
        self,
        plan: Plan,
        team: Team | None,
        devices: Devices,
        shards: Mapping[int, ShardLinear],
        late_bias: Tensor | None,
    ) -> None:
        super().__init__(plan, team, devices, late_bias)
        self.shards = nn.ModuleDict({str(pe): shard for pe, shard in shards.items()})

    def _multiply(self, x: Tensor) -> Tensor | None:
        if torch.compiler.is_compiling():
            # The steps depend on the batch, so a trace of them would serve only one size.
            return torch.compiler.disable(self._multiply)(x)  # type: ignore[no-any-return]
        width = self._x_parts.width
        if self._x_parts.data is Data.SHARDED:
            check_width("the layer", x, width, "in_indices, as layer.scatter(x) gives")
        check_input(x, width, self._like_x.dtype, self.device)
        flat = as_rows(x)
        forward = partial(self._forward.run, flat, self._product, self._devices)
        is_opaque = (self._team is not None or self.plan.compressed) and is_tracked(x)
        y = AcrossRanks.apply(forward, self._gradient, flat) if is_opaque else forward()
        return None if y is None else y.reshape(*x.shape[:-1], y.shape[1])

    def _gradient(self, of_y: Tensor) -> list[Tensor | None]:
        return [self._backward.run(of_y, self._transposed_product, self._devices)]

    def _product(self, shard: Shard, block: Tensor) -> Tensor:
        return self._linear(shard.pe).forward(block)

    def _transposed_product(self, shard: Shard, block: Tensor) -> Tensor:
        linear = self._linear(shard.pe)
        if not (block.numel() and linear.in_features):
            return block.new_zeros(len(block), linear.in_features)
        return linear.product.transposed(block)

    @property
    def _devices(self) -> dict[int, torch.device]:
        return {int(pe): self._linear(int(pe)).device for pe in self.shards}

    def _linear(self, pe: int) -> ShardLinear:
        linear = self.shards[str(pe)]
        assert isinstance(linear, ShardLinear)
        return linear
