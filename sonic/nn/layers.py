"""The layers that run a layout. `sonic.build`, `sonic.optimize` and `sonic run` all use these."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from functools import cached_property, partial
from typing import Any, Self

import torch
from torch import Tensor, nn

from sonic.core.errors import SonicError
from sonic.distributed.agreement import digest
from sonic.distributed.collectives import (
    Held,
    Opaque,
    as_one_node,
    as_rows,
    needs_autograd_node,
    reshaped,
)
from sonic.distributed.executor import Executor, groups_needed, own_pieces, own_shards
from sonic.distributed.groups import RankGroup
from sonic.distributed.halo import halo_of
from sonic.distributed.linear_map import LinearMap, is_transformed
from sonic.distributed.methods import library_of, plain_below
from sonic.distributed.parts import Parts
from sonic.distributed.selection import shareable_steps
from sonic.distributed.sums import multiply_and_sum
from sonic.kernels.gemm.interface import (
    accumulator,
    is_tracked,
    needs_dispatch,
    over_rows,
    torch_dtype,
)
from sonic.nn import dtensors
from sonic.nn import values as layer_values
from sonic.nn.arrays import Array
from sonic.nn.devices import Devices
from sonic.nn.linear_operator import LinearOperator, Operand, Transposed
from sonic.nn.op import (
    FORWARD,
    NO_WEIGHT_GRADIENTS,
    BackwardWarning,
    Mode,
    without_weight_gradient,
)
from sonic.nn.read_only import ReadOnly
from sonic.nn.shard import ShardLinear, autocasts, check_input
from sonic.nn.trials import Trial
from sonic.planner.ir.layout import Layout
from sonic.planner.ir.lowering import lower_backward
from sonic.planner.ir.plan import Plan
from sonic.planner.ir.usage import Data

_is_any_autocast_enabled = torch._C._is_any_autocast_enabled
RELOADED = (
    "the layer loaded a state dict or new values between a call and its backward pass, which needs "
    "the old weight. Call backward first, or call the layer again."
)


class Layer(nn.Module, LinearOperator, ABC):
    """Computes `x @ weight.T + bias` for `x` of [..., in], as a layout says.

    It stands for every PE or, given a `rank_group`, for this rank's. It is also its weight as a
    linear operator: `layer @ X`, `layer.T @ Y`, and what scipy's solvers call.
    """

    plan: Plan
    """The plan that `sonic.build` made it from. The launches of a model have none."""
    has_bias = False
    """Whether `sonic.build` was given a bias, whichever rank adds it."""
    trials: tuple[Trial, ...] = ()
    """What `sonic.build` found by timing this process's shards, where the plan was in doubt."""

    def __init__(
        self, layout: Layout, rank_group: RankGroup | None, emulated: bool = False
    ) -> None:
        super().__init__()
        self.layout = layout
        self.rank_group = rank_group
        self.emulated = emulated
        self._x_parts = Parts(layout, "x", rank_group)
        self._y_parts = Parts(layout, "y", rank_group)
        self.in_features = self._x_parts.length
        self.out_features = self._y_parts.length
        self.weight_wants_gradient = False
        """Whether it was built from a weight or a bias that requires a gradient."""
        self._backward_warning = BackwardWarning()
        self.value_tables = layer_values.ValueTables()

    @property
    def kernel(self) -> str:
        """Names the code paths of this process's shards, such as "hopper" or "dense+hopper"."""
        return "+".join(sorted({shard.kernel for shard in self.local_shards()})) or "none"

    @property
    def collectives(self) -> str:
        """Names what runs its exact all-reduces and all-gathers: "symmetric", "nccl" or "gloo"."""
        steps = shareable_steps(self.layout, self.rank_group) if self.rank_group else ()
        return "+".join(sorted({library_of(ranks, self.device) for _, ranks in steps})) or "none"

    @property
    @abstractmethod
    def device(self) -> torch.device:
        """Gives the device on which `x` must be, and `y` will be."""

    @property
    def nbytes(self) -> int:
        """Gives the memory that this process's part of the weight takes."""
        return sum(shard.nbytes for shard in self.local_shards())

    @property
    @abstractmethod
    def torch_dtype(self) -> torch.dtype:
        """Gives the type of `x` and `y`."""

    @property
    def T(self) -> LinearOperator:
        """Gives the weight's transpose, which has no bias and shares this layer's memory."""
        return Transposed(self)

    def _oriented(self) -> "tuple[Layer, bool]":
        return self, False

    def sides(self, transposed: bool) -> tuple[Parts, Parts]:
        """Returns this process's features of a product's operand, and of its result."""
        return (self._y_parts, self._x_parts) if transposed else (self._x_parts, self._y_parts)

    @cached_property
    def joins_all_ranks(self) -> bool:
        """Tells whether every rank of its group works on one product, and gets some of it."""
        count = len(self.rank_group or ())
        if count < 2 or self.layout.io.either_is(Data.ONE):
            return False
        return tuple(range(count)) in groups_needed(self.layout, count)

    def forward(self, x: Tensor) -> Tensor | None:
        """Returns `y`, or None if it ends on another rank. A rank without `x` gives its shape."""
        if type(x) is not Tensor or _is_any_autocast_enabled():
            return self.times(x, FORWARD)
        y = self.compute(x)
        return self._with_constant_weight(y) if self.weight_wants_gradient else y

    def times(self, x: Tensor, mode: Mode, values: Tensor | None = None) -> Tensor | None:
        """Returns a product with a caller's tensor, which may be a DTensor or under autocast."""
        operand, result = self.sides(mode.transposed)
        if type(x) is not Tensor and dtensors.is_dtensor(x):
            y = self.times(dtensors.unwrap(x, self.rank_group, operand, result), mode, values)
            assert y is not None
            return dtensors.wrap(y, x.device_mesh, result)
        dtype = self.torch_dtype
        if isinstance(x, Tensor) and x.dtype is not dtype and autocasts(x, dtype):
            y = self.times(x.to(dtype), mode, values)
            return None if y is None else y.to(torch.get_autocast_dtype(x.device.type))
        if mode is FORWARD and values is None:
            return self._with_constant_weight(self.compute(x))
        check_input(x.t() if mode.by_columns else x, operand.width, dtype, self.device)
        if values is not None:
            return self._multiply_by(values, x, mode)
        return self._with_constant_weight(self._multiply(x, mode))

    def _with_constant_weight(self, y: Tensor | None) -> Tensor | None:
        """Has a backward pass say so, if the caller expects the weight to get a gradient."""
        if self.weight_wants_gradient and y is not None and torch.is_grad_enabled():
            return without_weight_gradient(y, self._backward_warning)
        return y

    @abstractmethod
    def compute(self, x: Tensor) -> Tensor | None:
        """Runs the steps on a plain tensor."""

    def multiply(
        self,
        x: Tensor,
        *,
        transposed: bool = False,
        with_bias: bool = True,
        by_columns: bool = False,
    ) -> Tensor | None:
        """Returns any of the weight's products with a plain tensor that has been checked.

        `x` is [..., features], or `by_columns` [features, batch], and so is the result. An `x` of a
        wider type than the layer's is multiplied in that type, and gets no gradient.
        """
        return self._multiply(x, Mode(transposed, with_bias and not transposed, by_columns))

    def _multiply(self, x: Tensor, mode: Mode) -> Tensor | None:
        raise NotImplementedError

    def update_values(self, values: Tensor | Array) -> None:
        """Gives the pattern new values in place, in the order of the weight's CSR.

        Stored zeros count. CUDA graphs stay valid. Among ranks, each must pass all the values.
        """
        if torch.compiler.is_dynamo_compiling():
            torch.compiler.disable(self.update_values)(values)
        else:
            self._update_values(values)

    def _update_values(self, values: object) -> None:
        layer_values.write(self, values)

    def _multiply_by(self, values: Tensor, x: Tensor, mode: Mode) -> Tensor | None:
        """Multiplies by these values in place of the layer's own, so that both get gradients."""
        if torch.compiler.is_dynamo_compiling():
            return torch.compiler.disable(self._multiply_by)(values, x, mode)  # type: ignore[no-any-return]
        layer_values.check_takes_values(self, "a product with values")
        return layer_values.multiply(*self._scratch_and_bias(mode), values, x, mode)

    def _scratch_and_bias(self, mode: Mode) -> "tuple[Layer, Tensor | None]":
        return self.value_tables.scratch(self)

    def blocks(self, x: Tensor, y: Tensor) -> tuple[Held, Held]:
        """Returns what each shard of this process reads of `x`, and of the gradient of `y`."""
        [pe] = own_shards(self.layout, self.rank_group)
        return {pe: x}, {pe: y}

    def _load_from_state_dict(self, *args: Any) -> None:
        self.value_tables.forget()
        super()._load_from_state_dict(*args)

    def check_is_matrix(self) -> None:
        """Refuses to be a linear operator, if its weight is not one matrix."""

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        if requires_grad:
            raise SonicError(NO_WEIGHT_GRADIENTS)
        self.weight_wants_gradient = False
        return self

    def extra_repr(self) -> str:
        machine = f" on {self.plan.machine.name}" if hasattr(self, "plan") else ""
        return "; ".join([f"{self.layout.mesh}{machine}", *dict.fromkeys(map(str, self.trials))])

    def local_shards(self) -> list[ShardLinear]:
        """Returns this process's shards, in the order of their PEs."""
        return [module for module in self.modules() if isinstance(module, ShardLinear)]


class WholeLayer(Layer):
    """Runs an unsharded product: one step, with nothing between the caller and the kernel."""

    def __init__(self, layout: Layout, rank_group: RankGroup | None, shard: ShardLinear) -> None:
        super().__init__(layout, rank_group)
        self.shard = shard

    @property
    def device(self) -> torch.device:
        shard: Any = self._modules["shard"]
        device: torch.device = shard.device
        return device

    @property
    def torch_dtype(self) -> torch.dtype:
        shard: Any = self._modules["shard"]
        dtype: torch.dtype = shard.dtype
        return dtype

    def compute(self, x: Tensor) -> Tensor:
        # Going through `nn.Module.__getattr__` would cost a microsecond each time.
        shard: Any = self._modules["shard"]
        y: Tensor = shard.forward(x)
        return y

    def matmul(self, columns: Operand, *, values: Tensor | None = None) -> Operand | None:
        # The general way adds microseconds, and a small product on a GPU takes the host's time.
        is_watched = self.weight_wants_gradient or self._forward_hooks or self._forward_pre_hooks
        is_plain = type(columns) is Tensor and values is None and not _is_any_autocast_enabled()
        if (
            is_plain
            and not is_watched
            and columns.ndim == 2
            and columns.shape[0] == self.in_features
        ):
            shard: Any = self._modules["shard"]
            y: Operand = shard.matmul(columns)
            return y
        return super().matmul(columns, values=values)

    def _multiply(self, x: Tensor, mode: Mode) -> Tensor:
        shard: Any = self._modules["shard"]
        y: Tensor = (shard.multiply if x.dtype is shard.dtype else shard.widened)(x, mode)
        return y


class SteppedLayer(Layer):
    """Hands a layout's steps to an executor. A subclass says what each shard computes."""

    _like_x: Tensor

    def __init__(
        self,
        layout: Layout,
        rank_group: RankGroup | None,
        devices: Devices,
        late_bias: Callable[[], Tensor | None] | None = None,
    ) -> None:
        super().__init__(layout, rank_group, devices.emulated)
        # A rank may hold no shard, and must still follow `.to()`.
        like_x = torch.empty(0, dtype=torch_dtype(layout.dtype), device=devices.home)
        self.register_buffer("_like_x", like_x, persistent=False)
        self._forward = Executor(layout, rank_group, late_bias)

    @property
    def device(self) -> torch.device:
        return self._like_x.device

    @property
    def torch_dtype(self) -> torch.dtype:
        return self._like_x.dtype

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
        self._loads = 0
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
        if loads != self._loads:
            raise SonicError(RELOADED)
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
        if loads != self._loads:
            raise SonicError(RELOADED)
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

    def _load_from_state_dict(self, *args: Any) -> None:
        self._loads += 1
        super()._load_from_state_dict(*args)


class _LateBias(nn.Module):
    """Keeps the whole bias where shards write only some rows, so that none of them can add it."""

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
    """Builds the layer of a matmul. `make_shard` builds the piece of a number, on a device."""
    is_alone = rank_group is None or len(rank_group) == 1 or layout.io.repeats
    is_source = rank_group is not None and rank_group.pe == 0 and layout.io.both_are(Data.ONE)
    if layout.reach == 1 and (is_alone or is_source):
        return WholeLayer(layout, rank_group, make_shard(0, devices.home))
    shards = {
        key: make_shard(
            number, devices.home if rank_group else devices.by_pe[layout.pieces[number].pe]
        )
        for key, number in own_pieces(layout, rank_group).items()
    }
    return ShardedLayer(layout, rank_group, devices, shards, late_bias, compiles=compiles)
