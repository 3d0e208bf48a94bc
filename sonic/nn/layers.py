"""What every layer that runs a layout offers, and the layer of an unsharded product."""

from abc import ABC, abstractmethod
from functools import cached_property
from typing import Any, Self

import torch
from torch import Tensor, nn

from sonic.core.errors import SonicError
from sonic.distributed.collectives import Held
from sonic.distributed.executor import groups_needed, own_shards
from sonic.distributed.groups import RankGroup
from sonic.distributed.methods import library_of
from sonic.distributed.parts import Parts
from sonic.distributed.selection import shareable_steps
from sonic.nn import dtensors
from sonic.nn import values as layer_values
from sonic.nn.arrays import Array
from sonic.nn.linear_operator import LinearOperator, Operand, Transposed
from sonic.nn.op import (
    FORWARD,
    NO_WEIGHT_GRADIENTS,
    BackwardWarning,
    Mode,
    without_weight_gradient,
)
from sonic.nn.shard import ShardLinear, autocasts, check_input
from sonic.nn.trials import Trial
from sonic.planner.ir.layout import Layout
from sonic.planner.ir.plan import Plan
from sonic.planner.ir.usage import Data

_is_any_autocast_enabled = torch._C._is_any_autocast_enabled


class Layer(nn.Module, LinearOperator, ABC):
    """Computes `x @ weight.T + bias` for `x` of [..., in], as a layout says.

    It stands for every PE or, given a `rank_group`, for this rank's. It is also its weight as a
    linear operator: `layer @ X`, `layer.T @ Y`, and what scipy's solvers call.
    """

    plan: Plan
    """The plan that `sonic.build` was given. The layers inside a rewritten model have none."""
    has_bias = False
    """Whether `sonic.build` was given a bias, whichever rank adds it."""
    trials: tuple[Trial, ...] = ()
    """The outcomes of timing this process's shards packed and dense, where the plan was unsure."""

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
        """Makes a backward pass warn or raise, if the caller expects a gradient for the weight."""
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
        """Returns a layer with no bias whose values a call may overwrite, and the bias to add."""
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
