"""The layer of an elementwise plan. Its features are the elements, in row-major order."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from sonic.core.errors import SonicError
from sonic.core.formatting import counted
from sonic.core.operations import Operation
from sonic.distributed.autograd import NO_SECOND_DERIVATIVE, Opaque
from sonic.distributed.collectives import DeviceMap, reshaped
from sonic.distributed.groups import RankGroup
from sonic.kernels.gemm.interface import is_tracked
from sonic.nn import dtensors
from sonic.nn.devices import Devices
from sonic.nn.shard import check_input
from sonic.nn.sharded import SteppedLayer
from sonic.planner.ir.layout import Layout
from sonic.planner.ir.usage import Data

FUNCTIONS: Mapping[Operation, Callable[..., Tensor]] = {
    Operation.ADD: torch.add,
    Operation.SUB: torch.sub,
    Operation.MUL: torch.mul,
    Operation.DIV: torch.div,
    Operation.RELU: functional.relu,
    Operation.GELU: functional.gelu,
    Operation.SILU: functional.silu,
}

_OperandsByPe = dict[int, list[Tensor]]
"""The operands of each shard, by its PE."""


class ElementwiseLayer(SteppedLayer):
    """Applies an elementwise operation, such as `add` or `gelu`, split as its plan says."""

    def __init__(self, layout: Layout, rank_group: RankGroup | None, devices: Devices) -> None:
        super().__init__(layout, rank_group, devices)
        self._op = layout.operator.op
        self._built_on = devices

    @property
    def kernel(self) -> str:
        return "torch"

    def forward(self, x: Tensor, *others: Tensor) -> Tensor | None:
        """Returns `y` in the operands' shape, or flat if just one of them and `y` is sharded."""
        if torch.compiler.is_dynamo_compiling():
            return torch.compiler.disable(self.forward)(x, *others)  # type: ignore[no-any-return]
        if not dtensors.is_dtensor(x):
            return self.compute(x, *others)
        parts = self._x_parts, self._y_parts
        operands = [
            dtensors.unwrap(one, self.rank_group, *parts) if dtensors.is_dtensor(one) else one
            for one in (x, *others)
        ]
        y = self.compute(*operands)
        assert y is not None
        return dtensors.wrap(y, x.device_mesh, self._y_parts)

    def compute(self, x: Tensor, *others: Tensor) -> Tensor | None:
        operands = x, *others
        are_tensors = all(isinstance(one, Tensor) for one in operands)
        if torch._C._is_tracing() or (self.rank_group and are_tensors and is_tracked(*operands)):
            y: Tensor | None = Opaque.apply(self._run_and_save, self._gradients, *operands)
            return y
        y = self._run(operands, {})
        # Autograd may have saved the result, as it does for relu, and the caller may change it.
        return y.clone() if y is not None and y.requires_grad else y

    def scatter(self, x: Tensor) -> Tensor:  # type: ignore[override]
        """Returns this process's elements of a whole operand, of any shape. Nothing is sent."""
        return super().scatter(x.flatten() if isinstance(x, Tensor) else x)

    def gather(self, y: Tensor) -> Tensor:  # type: ignore[override]
        is_part = isinstance(y, Tensor) and self._y_parts.is_sharded
        return super().gather(y.flatten() if is_part else y)

    def check_is_matrix(self) -> None:
        raise SonicError(f"the plan is for {self._op}, and has no weight. Call the layer.")

    def _as_rows(self, operands: Sequence[Tensor]) -> list[Tensor]:
        """Checks the operands, and returns each as one row."""
        op = self._op
        width = self._x_parts.width
        shapes = [tuple(t.shape) if isinstance(t, Tensor) else type(t).__name__ for t in operands]
        fit = all(isinstance(one, Tensor) and one.numel() == width for one in operands)
        if len(operands) != op.inputs or len(set(shapes)) > 1 or not fit:
            raise SonicError(
                f"{op} was given {' and '.join(map(str, shapes))}. Give "
                f"{counted(op.inputs, 'tensor')} of one shape, with {width:,} elements here."
            )
        if any(map(dtensors.is_dtensor, operands)):
            raise SonicError(f"{op} was given a plain tensor and a DTensor. Give two of a kind.")
        rows = [one.reshape(1, width) for one in operands]
        for row in rows:
            check_input(row, width, self._like_x.dtype, self.device)
        return rows

    def _run(self, operands: Sequence[Tensor], kept: _OperandsByPe) -> Tensor | None:
        """Computes `y`, and leaves the operands of this process's shards in `kept`."""
        rows = self._as_rows(operands)
        devices = self._devices()
        # Operands are stacked into one x only if they have to be sent.
        are_sent = self._x_parts.data is Data.ONE and self.layout.reach > 1
        is_source = are_sent and not (self.rank_group and self.rank_group.pe)

        def work(pe: int, block: Tensor) -> Tensor:
            others = [] if are_sent else [self._forward.block(pe, row) for row in rows[1:]]
            kept[pe] = [one.to(devices[pe]) for one in (*block.split(1), *others)]
            return FUNCTIONS[self._op](*kept[pe])

        x = torch.cat(rows) if is_source and len(rows) > 1 else rows[0]
        y = self._forward.run(x, work, devices)
        if y is None:
            return None
        is_alike = self._x_parts.is_sharded == self._y_parts.is_sharded
        keeps_shape = is_alike and y.numel() == rows[0].numel()
        return reshaped(y, operands[0].shape if keeps_shape else (y.numel(),))

    def _run_and_save(
        self, *operands: Tensor
    ) -> tuple[Tensor | None, tuple[_OperandsByPe, torch.Size]]:
        kept: _OperandsByPe = {}
        y = self._run(operands, kept)
        # The caller may change its operands in place before the backward pass.
        copies = {pe: [one.clone() for one in own] for pe, own in kept.items()}
        return y, (copies, operands[0].shape)

    def _gradients(
        self, saved: tuple[_OperandsByPe, torch.Size], of_y: Tensor
    ) -> list[Tensor | None]:
        if torch.is_grad_enabled():
            # The gradient depends on the operands, and autograd cannot see their copies.
            raise SonicError(NO_SECOND_DERIVATIVE)
        kept, shape = saved

        def work(number: int, pe: int, block: Tensor) -> Tensor:
            operands = [one.detach().requires_grad_() for one in kept[pe]]
            with torch.enable_grad():
                y = FUNCTIONS[self._op](*operands)
            return torch.autograd.grad(y, operands[number], block.to(y.device))[0]

        row = of_y.reshape(1, of_y.numel())
        numbers = range(self._op.inputs)
        found = (self._backward.run(row, partial(work, n), self._devices()) for n in numbers)
        return [None if one is None else one.reshape(shape) for one in found]

    def _devices(self) -> DeviceMap:
        """Returns where each shard runs. After `.to()`, all run where the layer is."""
        by_pe = self._built_on.by_pe
        return by_pe if self.device == self._built_on.home else dict.fromkeys(by_pe, self.device)
