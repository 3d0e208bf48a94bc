"""The experts that one device holds, as an `nn.Module`."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from sonic.core.errors import SonicError
from sonic.distributed.agreement import digest
from sonic.kernels.gemm.grouped.product import GroupedProduct
from sonic.kernels.gemm.interface import needs_dispatch
from sonic.kernels.mosaic.mosaic import Weight
from sonic.kernels.mosaic.stacked import Stacked
from sonic.nn import experts_op
from sonic.nn.product_module import ProductModule, target_of
from sonic.nn.quantized_state import loaded_weight, state_of
from sonic.nn.read_only import unwrapped
from sonic.nn.shard import cast_weight, check_input, usable_entries
from sonic.planner.ir.layout import Layout
from sonic.planner.ir.operators import ExpertsOperator

_INDICES = (torch.int32, torch.int64)


def check_routed(
    x: Tensor, experts: Tensor, in_features: int, dtype: torch.dtype, device: torch.device
) -> None:
    """Raises unless `experts` is [tokens, top_k], and `x` has a row for each token or slot."""
    check_input(x, in_features, dtype, device)
    if not isinstance(experts, Tensor) or experts.dtype not in _INDICES:
        found = experts.dtype if isinstance(experts, Tensor) else f"a {type(experts).__name__}"
        raise SonicError(
            f"experts is {found}. Give each token's experts as a tensor of int32 or int64, "
            "as the indices of torch.topk are."
        )
    if experts.ndim != 2 or x.shape[:-1] not in (experts.shape[:1], experts.shape):
        raise SonicError(
            f"x has shape {tuple(x.shape)}, and experts has {tuple(experts.shape)}. Give experts "
            "of [tokens, top_k], and x of [tokens, in] or [tokens, top_k, in]."
        )
    if experts.device != device:
        raise SonicError(
            f"experts is on {experts.device}, and the layer on {device}. "
            f'Pass experts.to("{device}").'
        )


class OwnExperts(nn.Module):
    """Knows which of a layout's experts one shard has, and numbers them from 0."""

    _table: Tensor | None

    def __init__(self, layout: Layout, number: int, device: torch.device) -> None:
        super().__init__()
        operator = layout.operator
        assert isinstance(operator, ExpertsOperator)
        shard = layout.shards[number]
        self.width = shard.rows
        self.experts = operator.experts_in(shard.cols)
        self.share = 1.0 if layout.moves_tokens else len(self.experts) / operator.experts.count
        """The share of a call's slots that is expected to go to this shard's experts."""
        table = None
        if operator.order is not None:
            # The last entry serves every number that is out of range.
            table = torch.full((operator.experts.count + 1,), -1, dtype=torch.int32, device=device)
            table[list(self.experts)] = torch.arange(len(self.experts), device=device).to(table)
            # The name of this entry keeps out the state dict of a shard with other experts.
            self.register_buffer(digest(self.experts).replace("digest ", "plan_"), torch.empty(0))
        self.register_buffer("_table", table, persistent=False)

    def renumbered(self, experts: Tensor) -> Tensor:
        """Gives this shard's number for each expert. One that it lacks is out of range."""
        table = self._table
        if table is not None:
            return table[experts.clamp(-1, len(table) - 1)]
        return experts - self.experts[0] if self.experts[0] else experts


class ShardExperts(ProductModule[GroupedProduct]):
    """Computes `x[t] @ weights[e].T + bias[e]` for each expert `e` of each token `t`.

    A number out of range gives zeros. A `partial` result stays in the accumulator's type. The state
    dict is that of a `ShardLinear`, with the experts along the first dimension of each entry.
    """

    def __init__(
        self,
        matrices: Sequence[Weight],
        bias: Tensor | None = None,
        *,
        device: torch.device,
        partial: bool = False,
        kernel: str | None = None,
        share: float = 1.0,
    ) -> None:
        """`share` is the part of a call's slots that is expected to name one of these experts."""
        self._share = share
        self._partial = partial
        self._forced = kernel
        product = self._new_product(matrices, bias, device)
        super().__init__(product)
        self.count = product.experts

    def forward(self, x: Tensor, experts: Tensor) -> Tensor:
        check_routed(x, experts, self.in_features, self.dtype, self.device)
        if needs_dispatch(x):
            experts_op.refuse_transforms(x)
            arguments = self._handle, self.out_features, self.out_dtype
            y: Tensor = experts_op.grouped(x, experts, *arguments)
            return y
        return self.product(x, experts).detach()

    def transposed(self, y: Tensor, experts: Tensor) -> Tensor:
        """Takes [tokens, top_k, out] to each slot's `y @ weight`, in the accumulator's type."""
        x: Tensor = experts_op.grouped_transposed(y, experts, self._handle, self.in_features)
        return x

    def weights(self) -> Stacked:
        """Gives a copy of the weights on the host: plain, or with their codes and scales."""
        return Stacked(tuple(map(self.product.plain, range(self.count))))

    def reload(self, matrices: Sequence[Weight], bias: Tensor | None) -> None:
        """Takes other weights of the same shape, in place if they have the same layout."""
        weights = [cast_weight(matrix, self.dtype) for matrix in matrices]
        product = self._new_product(weights, bias, self.device)
        self._take_values(product)

    def extra_repr(self) -> str:
        sizes = f"experts={self.count}, in={self.in_features}, out={self.out_features}"
        return f"{sizes}, kernel={self.kernel}"

    def _new_product(
        self, matrices: Sequence[Weight], bias: Tensor | None, device: torch.device
    ) -> GroupedProduct:
        target = target_of(matrices[0].dtype, bias, device, partial=self._partial)
        return GroupedProduct(list(matrices), target, self._forced, share=self._share)

    def _moved_product(self, dtype: torch.dtype, device: torch.device) -> GroupedProduct:
        weights = [cast_weight(matrix, dtype) for matrix in self._packed()]
        return self._new_product(weights, self.plain_bias(), device)

    def _packed(self) -> list[Weight]:
        return [self.product.packed(expert) for expert in range(self.count)]

    def __reduce__(self) -> tuple[Any, ...]:
        rebuild = functools.partial(
            type(self),
            device=self.device,
            partial=self._partial,
            kernel=self._forced,
            share=self._share,
        )
        return rebuild, (self._packed(), self.plain_bias())

    def _weight_entries(self) -> dict[str, Tensor]:
        return _stacked_entries(self.weights())

    def _load_entries(self, given: dict[str, Any], prefix: str, *faults: list[str]) -> None:
        *_, errors = faults
        own = self.weights()
        shapes = {name: tuple(entry.shape) for name, entry in _stacked_entries(own).items()}
        if self.product.target.bias is not None:
            shapes["bias"] = (self.count, self.out_features)
        usable = usable_entries(given, shapes, prefix, *faults)
        usable = {name: unwrapped(entry).detach() for name, entry in usable.items()}
        matrices = [] if own.quantization else list(usable.get("weight", own))
        for expert, matrix in enumerate(own if own.quantization else ()):
            entries = {name: entry[expert] for name, entry in usable.items()}
            loaded = loaded_weight(matrix, entries, given.keys() - shapes.keys(), prefix, errors)
            if loaded is None:
                return
            matrices.append(loaded)
        if usable:
            self.reload(matrices, usable.get("bias", self.plain_bias()))


def _stacked_entries(weights: Stacked) -> dict[str, Tensor]:
    """Gives the entries of a state dict, each with the experts along its first dimension."""
    each = [state_of(one) if weights.quantization else {"weight": one} for one in weights]
    return {name: torch.stack([own[name] for own in each]) for name in each[0]}
