"""The layers whose shards run among collectives, and the choice of a layer for a layout."""

from collections.abc import Callable, Mapping
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn

from sonic.core.errors import SonicError
from sonic.distributed.agreement import digest
from sonic.distributed.autograd import Opaque, as_one_node, needs_autograd_node
from sonic.distributed.collectives import Held, as_rows, reshaped
from sonic.distributed.executor import Executor, own_pieces
from sonic.distributed.groups import RankGroup
from sonic.distributed.halo import halo_of
from sonic.distributed.linear_map import LinearMap, is_transformed
from sonic.distributed.methods import plain_below
from sonic.distributed.sums import multiply_and_sum
from sonic.kernels.gemm.interface import (
    accumulator,
    is_tracked,
    needs_dispatch,
    over_rows,
    torch_dtype,
)
from sonic.nn.devices import Devices
from sonic.nn.layers import Layer, WholeLayer
from sonic.nn.op import FORWARD, Mode
from sonic.nn.read_only import ReadOnly
from sonic.nn.shard import ShardLinear, check_input
from sonic.planner.ir.layout import Layout
from sonic.planner.ir.lowering import lower_backward
from sonic.planner.ir.usage import Data


class SpreadLayer(Layer):
    """Is the base of split layers. It knows its device and type even on a rank with no shard."""

    _like_x: Tensor

    def __init__(self, layout: Layout, rank_group: RankGroup | None, devices: Devices) -> None:
        super().__init__(layout, rank_group, devices.emulated)
        # As a buffer, it follows `.to()`.
        like_x = torch.empty(0, dtype=torch_dtype(layout.dtype), device=devices.home)
        self.register_buffer("_like_x", like_x, persistent=False)
        self._loads = 0
        """The number of times that the layer has been given other values."""

    @property
    def device(self) -> torch.device:
        return self._like_x.device

    @property
    def torch_dtype(self) -> torch.dtype:
        return self._like_x.dtype

    def _check_not_reloaded(self, loads: int) -> None:
        """Raises if the weight has changed since a call at which `_loads` had this value."""
        if loads != self._loads:
            raise SonicError(
                "the layer loaded a state dict or new values between a call and its backward pass, "
                "which needs the old weight. Call backward first, or call the layer again."
            )

    def _load_from_state_dict(self, *args: Any) -> None:
        self._loads += 1
        super()._load_from_state_dict(*args)


class SteppedLayer(SpreadLayer):
    """Hands a layout's steps to an executor. A subclass says what each shard computes."""

    def __init__(
        self,
        layout: Layout,
        rank_group: RankGroup | None,
        devices: Devices,
        late_bias: Callable[[], Tensor | None] | None = None,
    ) -> None:
        super().__init__(layout, rank_group, devices)
        self._forward = Executor(layout, rank_group, late_bias)

    @cached_property
    def _backward(self) -> Executor:
        return Executor(lower_backward(self.layout), self.rank_group)


class ShardedLayer(SteppedLayer):
    """Runs a sharded product: each shard's local matmul, with the collectives around it."""

    def __init__(
        self,
        layout: Layout,
        rank_group: RankGroup | None,
        devices: Devices,
        shards: Mapping[int, ShardLinear],
        late_bias: Tensor | None = None,
        *,
        compiles: bool = False,
    ) -> None:
        """Takes the `shards` of this process by their PEs, as `own_pieces` lists them.

        If it `compiles`, `torch.compile` traces its steps with the batch in one piece. Otherwise it
        is a graph break, and keeps its overlap. Only all-reduces and all-gathers can be traced.
        """
        bias = _LateBias(late_bias) if layout.has_sparse_traffic else None
        super().__init__(layout, rank_group, devices, None if bias is None else bias.values)
        self._sparse = bias
        self.shards = nn.ModuleDict(
            {str(pe) if pe >= 0 else f"halo_{halo_of(pe)}": one for pe, one in shards.items()}
        )
        self._by_pe = dict(shards)
        self._shortcut = self._forward.shortcut()
        self._compiles = compiles
        self._sums_gradients = layout.mesh.tp_rows > 1
        # Autograd sees neither ranks nor the codec.
        self._hides_steps = rank_group is not None or bool(layout.compression)
        if compiles:
            self._backward = Executor(lower_backward(layout), rank_group)
        if layout.has_sparse_traffic or layout.row_order or layout.col_order:
            # Shards of the same shapes may hold other rows and columns under another plan.
            # The name of this entry keeps their state dict from being loaded here.
            places = [(s.rows, s.cols, s.touched, s.written) for s in layout.pieces]
            name = digest((layout.row_order, layout.col_order, places)).replace(" ", "_")
            self.register_buffer(f"plan_{name}", torch.empty(0))

    def compute(self, x: Tensor) -> Tensor | None:
        if not needs_dispatch(x):
            return self._run_eagerly(x)
        if torch.compiler.is_dynamo_compiling():
            if not self._compiles:
                return torch.compiler.disable(self.compute)(x)  # type: ignore[no-any-return]
            is_opaque = is_tracked(x) and not self._autograd_can_follow(x)
        elif not isinstance(x, Tensor) or torch._C._is_tracing():
            is_opaque = isinstance(x, Tensor)
        else:
            is_opaque = is_transformed() or (is_tracked(x) and not self._autograd_can_follow(x))
        if not is_opaque:
            return self._run(x)
        if torch.compiler.is_compiling() or torch._C._is_tracing():
            y: Tensor = Opaque.apply(self._run_and_save, self._gradients, x)
            return y
        self._check(x)
        return self._as_map(FORWARD)(x)

    def _multiply(self, x: Tensor, mode: Mode) -> Tensor | None:
        if torch.compiler.is_dynamo_compiling():
            return torch.compiler.disable(self._multiply)(x, mode)  # type: ignore[no-any-return]
        if mode.by_columns:
            y = self._multiply(x.t(), mode._replace(by_columns=False))
            if y is None:
                return None
            # Autograd refuses to change a view in place if it was made in another grad mode.
            return y.t().clone() if needs_dispatch(y) else y.t().detach()
        if mode == FORWARD and x.dtype is self.torch_dtype:
            return self.compute(x)
        if needs_autograd_node(x):
            return as_one_node(self._as_map(mode), x)
        return self._run_as(mode, x)

    def _as_map(self, mode: Mode) -> LinearMap:
        run = partial(self._run_unless_reloaded, self._loads)
        linear = mode.backward().backward()
        return LinearMap(partial(run, mode), partial(run, mode.backward()), partial(run, linear))

    def _run_unless_reloaded(self, loads: int, mode: Mode, x: Tensor) -> Tensor | None:
        self._check_not_reloaded(loads)
        return self._run(x) if mode == FORWARD else self._run_as(mode, x)

    def _run_as(self, mode: Mode, x: Tensor) -> Tensor | None:
        """Runs the steps of any product but the plain one, where autograd does not follow."""
        is_wide = x.dtype is not self.torch_dtype

        def work(pe: int, block: Tensor) -> Tensor:
            shard = self._by_pe[pe]
            if not is_wide:
                return shard.multiply(block.to(shard.device), mode)
            return shard.widened(block.to(shard.device), mode)

        if mode.transposed:
            executor = self._backward
        else:
            executor = self._forward if mode.with_bias else self._linear
        by_shard = self._transposed_product if mode.transposed and not is_wide else work
        y = executor.run(as_rows(x), by_shard, self._devices())
        return None if y is None else reshaped(y, (*x.shape[:-1], y.shape[1]))

    @cached_property
    def _linear(self) -> Executor:
        """Gives the steps of a derivative, which add no bias and compress nothing."""
        exact = self.layout.with_compression([None] * len(self.layout.moves))
        return Executor(exact, self.rank_group)

    def _autograd_can_follow(self, x: Tensor) -> bool:
        if self._hides_steps:
            return False
        # It would add up the shards' gradients in the type of x. `torch.func` has no other way.
        sums_narrowly = self._sums_gradients and x.dtype != accumulator(x.dtype)
        return not sums_narrowly or torch._C._are_functorch_transforms_active()

    def _check(self, x: Tensor) -> None:
        width = self._x_parts.width
        like: Any = self._buffers["_like_x"]
        if self._x_parts.is_sharded and isinstance(x, Tensor) and x.shape[-1:] != (width,):
            raise SonicError(
                f"the layer was given shape {tuple(x.shape)}. Give a tensor whose last dimension "
                f"is {width}: in_indices, as layer.scatter(x) gives."
            )
        check_input(x, width, like.dtype, like.device)

    def _run_eagerly(self, x: Tensor) -> Tensor | None:
        """Runs a call that PyTorch need not follow, so that shards can launch without checks."""
        self._check(x)
        shortcut = self._shortcut
        if shortcut is not None and 0 < x.numel() <= shortcut.most_elements:
            pe, columns, summed_over, _ = shortcut
            block = x if columns is None else x.narrow(-1, columns.start, columns.length)
            product = self._by_pe[pe].product
            if summed_over is not None:
                return over_rows(partial(multiply_and_sum, summed_over, product), block)
            y = product.forward(block)
            return y if y.dtype == x.dtype else y.to(x.dtype)
        own = self._by_pe.get(self.rank_group.pe) if self.rank_group else None
        direct = None if own is None else own.product
        rows = self._forward.run(as_rows(x), self._launch, self._devices(), direct)
        if rows is None:
            return None
        if x.ndim == 2 and rows.is_contiguous() and not rows._is_view():
            return rows
        # Autograd refuses to change a view in place if it was made in another grad mode.
        return rows.contiguous().view(*x.shape[:-1], rows.shape[1]).detach()

    def _launch(self, pe: int, block: Tensor) -> Tensor:
        shard = self._by_pe[pe]
        return shard.product(block if block.device == shard.device else block.to(shard.device))

    def _run(self, x: Tensor) -> Tensor | None:
        self._check(x)
        if self._shortcut is not None and torch.compiler.is_dynamo_compiling():
            pe, columns, summed_over, _ = self._shortcut
            if summed_over is not None and plain_below.get(summed_over.name) == 0:
                block = x if columns is None else x.narrow(-1, columns.start, columns.length)
                return self._by_pe[pe].summed(block, summed_over.name)
        y = self._forward.run(as_rows(x), self._product, self._devices())
        return None if y is None else reshaped(y, (*x.shape[:-1], y.shape[1]))

    def _run_and_save(self, x: Tensor) -> tuple[Tensor | None, int]:
        return self._run(x), self._loads

    def _gradients(self, loads: int, of_y: Tensor) -> list[Tensor | None]:
        self._check_not_reloaded(loads)
        of_x = self._backward.run(as_rows(of_y), self._transposed_product, self._devices())
        return [None if of_x is None else of_x.reshape(*of_y.shape[:-1], of_x.shape[1])]

    def _product(self, pe: int, block: Tensor) -> Tensor:
        shard = self._by_pe[pe]
        return shard.forward(block if block.device == shard.device else block.to(shard.device))

    def _transposed_product(self, pe: int, block: Tensor) -> Tensor:
        shard = self._by_pe[pe]
        block = block.to(shard.device)
        dtype = accumulator(shard.dtype) if self._sums_gradients else shard.dtype
        if not (block.numel() and shard.in_features):
            return block.new_zeros(block.shape[0], shard.in_features, dtype=dtype)
        if needs_dispatch(block):
            # The operator takes only the dtype of the shard's results.
            block = block.to(shard.out_dtype)
        return shard.transposed(block, dtype)

    def blocks(self, x: Tensor, y: Tensor) -> tuple[Held, Held]:
        return self._linear.blocks(x, self._devices()), self._backward.blocks(y, self._devices())

    def _update_values(self, values: object) -> None:
        super()._update_values(values)
        self._loads += 1

    def _devices(self) -> dict[int, torch.device]:
        return {pe: shard.device for pe, shard in self._by_pe.items()}


class _LateBias(nn.Module):
    """Holds a bias that is added after the exchange of `y`, since no shard has a whole sum."""

    bias: Tensor | None

    def __init__(self, bias: Tensor | None) -> None:
        super().__init__()
        # A float buffer would be rounded by `.half()`, and the sum is to be rounded only once.
        self.register_buffer("bias", None if bias is None else bias.double().view(torch.int64))

    def values(self) -> Tensor | None:
        return None if self.bias is None else self.bias.view(torch.float64)

    def _save_to_state_dict(self, state: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        if self.bias is not None:
            state[prefix + "bias"] = ReadOnly.of(self.bias.to("cpu", copy=True).view(torch.float64))

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        key = prefix + "bias"
        given = state.get(key)
        if isinstance(given, Tensor) and given.is_floating_point():
            state = state | {key: given.detach().to(torch.float64, copy=True).view(torch.int64)}
        super()._load_from_state_dict(state, prefix, *rest)


def linear_layer(
    layout: Layout,
    rank_group: RankGroup | None,
    devices: Devices,
    make_shard: Callable[[int, torch.device], ShardLinear],
    late_bias: Tensor | None = None,
    *,
    compiles: bool = False,
) -> Layer:
    """Builds the layer of a matmul. `make_shard(n, device)` builds `layout.pieces[n]`."""
    is_alone = rank_group is None or len(rank_group) == 1 or layout.io.repeats
    is_source = rank_group is not None and rank_group.pe == 0 and layout.io.both_are(Data.ONE)
    if layout.reach == 1 and (is_alone or is_source):
        return WholeLayer(layout, rank_group, make_shard(0, devices.home))
    shards = {
        key: make_shard(number, devices.of(layout.pieces[number].pe))
        for key, number in own_pieces(layout, rank_group).items()
    }
    return ShardedLayer(layout, rank_group, devices, shards, late_bias, compiles=compiles)
