"""All the weights of one layer of experts, and the cut that a shard takes of them."""

from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from sonic.core.dtypes import NarrowType
from sonic.core.experts import Experts
from sonic.core.narrow import Narrow
from sonic.io.casts import in_dtype
from sonic.io.checkpoint import ALL, Slices
from sonic.io.stack import HeldMatrix, LazyStack
from sonic.kernels.mosaic.quantized import DTYPES, QuantizedTensor, concatenate
from sonic.planner.ir.steps import Span

FIRST = 0
"""The product that gives the gate, if there is one, and the up projection."""
DOWN = 1
PRODUCTS = FIRST, DOWN

ExpertMatrix = Tensor | QuantizedTensor


@dataclass(frozen=True)
class ExpertsForm:
    """Says how a module lays out its experts, in the terms of transformers' experts interface."""

    sizes: Experts
    transposed: bool
    """Whether its stacks are [experts, in, out]."""
    is_concatenated: bool
    """Whether all of the gate comes before the up projection. Otherwise they take turns."""
    has_bias: bool

    @property
    def names(self) -> tuple[str, str]:
        """The names of its two stacks."""
        return stack_names(is_gated=self.sizes.is_gated)

    @property
    def bias_names(self) -> tuple[str, ...]:
        return tuple(f"{name}_bias" for name in self.names if self.has_bias)

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """The shape of each stack and each bias, by its name."""
        count = self.sizes.count
        matrices = self.sizes.shapes(self.sizes.width)
        stacks = [(count, *shape[:: -1 if self.transposed else 1]) for shape in matrices]
        biases = [(count, rows) for rows, _ in matrices]
        return dict(zip((*self.names, *self.bias_names), (*stacks, *biases), strict=False))

    def row_runs(self, width: Span) -> list[slice]:
        """Returns the runs of the first product's rows that give this part of the width."""
        sizes = self.sizes
        if width.length == sizes.width:
            return [ALL[0]]
        if not sizes.is_gated:
            return [width.slice]
        if self.is_concatenated:
            return [width.slice, slice(sizes.width + width.start, sizes.width + width.stop)]
        return [slice(2 * width.start, 2 * width.stop)]

    def rows(self, width: Span, order: Tensor | None) -> Tensor:
        """Lists the first product's rows for a part of the width, taken in any `order`."""
        sizes = self.sizes
        units = (torch.arange(sizes.width, device="cpu") if order is None else order)[width.slice]
        if not sizes.is_gated:
            return units
        if self.is_concatenated:
            return torch.cat([units, sizes.width + units])
        return torch.stack([2 * units, 2 * units + 1], dim=1).flatten()


def stack_names(*, is_gated: bool) -> tuple[str, str]:
    return "gate_up_proj" if is_gated else "up_proj", "down_proj"


@dataclass(frozen=True, eq=False)
class LayerWeights:
    """Reads a layer's matrices from wherever they lie, in the layer's dtype, and keeps none."""

    name: str
    form: ExpertsForm
    dtype: torch.dtype
    stacks: tuple[LazyStack, ...]
    biases: tuple[Tensor, ...]
    """Each product's bias, as [experts, out], or none at all."""

    @cached_property
    def narrow(self) -> Narrow | None:
        """Says how the layer is quantised, if a kernel can take its codes as they are."""
        first, down = (stack.narrow for stack in self.stacks)
        if first is None or down is None or self.dtype not in DTYPES:
            return None
        if (first.type, first.scales.cols) != (down.type, down.scales.cols):
            return None
        return first if first.scales.zero_points > down.scales.zero_points else down

    @property
    def activations(self) -> NarrowType | None:
        return self.stacks[FIRST].activations if self.narrow else None

    @property
    def is_dequantised(self) -> bool:
        """Whether it is read as plain values, although some of them are stored as codes."""
        return self.narrow is None and any(stack.quantized_parts for stack in self.stacks)

    def orders(self, product: int) -> Tensor | None:
        """Lists each expert's columns as `matrix` has them, if any are in activation order."""
        return self.stacks[product].orders if self.narrow else None

    def order(self, product: int, expert: int) -> Tensor | None:
        orders = self.orders(product)
        return None if orders is None else orders[expert]

    def matrix(self, product: int, expert: int, block: Slices = ALL) -> ExpertMatrix:
        """Reads a block of one [out, in] matrix, as codes if the layer is quantised."""
        stack = self.stacks[product]
        if self.narrow:
            return stack.quantized(expert, self.dtype, block)
        return in_dtype(stack.plain(expert, self.dtype, block), self.dtype, self.name)

    def whole(self, product: int) -> Tensor:
        """Reads a stack's plain values, as the model keeps them."""
        return in_dtype(self.stacks[product].whole(self.dtype), self.dtype, self.name)

    def cut(
        self, expert: int, width: Span
    ) -> tuple[ExpertMatrix, ExpertMatrix, Tensor | None, Tensor | None]:
        """Reads one expert's two matrices and two biases, for a part of its width.

        Where the down projection is in activation order, the first product's rows are put in that
        order too, so that nothing is gathered between them.
        """
        order = self.order(DOWN, expert)
        rows = self.form.rows(width, order)
        if order is None:
            runs = self.form.row_runs(width)
            first = _joined([self.matrix(FIRST, expert, (run, ALL[1])) for run in runs])
        else:
            first = self.matrix(FIRST, expert)[rows]
        down = self.matrix(DOWN, expert, (ALL[0], width.slice))
        if not self.biases:
            return first, down, None, None
        first_bias, down_bias = (bias[expert] for bias in self.biases)
        return first, down, first_bias[rows.to(first_bias.device)], down_bias

    def holding(self, matrices: list[list[QuantizedTensor]]) -> "LayerWeights":
        """Returns the layer with these codes for each product, in the same orders of columns."""
        stacks = (
            LazyStack(
                [
                    [HeldMatrix(one, self.order(product, expert), self.activations)]
                    for expert, one in enumerate(own)
                ],
                self.form.transposed,
            )
            for product, own in enumerate(matrices)
        )
        return replace(self, stacks=tuple(stacks))

    def codes(self) -> list[list[QuantizedTensor]]:
        """Reads all the matrices of a quantised layer, for each product."""
        experts = range(self.form.sizes.count)
        return [[stack.quantized(one, self.dtype) for one in experts] for stack in self.stacks]


def _joined(runs: list[ExpertMatrix]) -> ExpertMatrix:
    if len(runs) == 1:
        return runs[0]
    quantized = [run for run in runs if isinstance(run, QuantizedTensor)]
    return concatenate(quantized) if quantized else torch.cat(runs)  # type: ignore[arg-type]
