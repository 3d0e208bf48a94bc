"""What holds a model's experts once they are rewritten: this process's shards of them."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from sonic.core.dtypes import DType
from sonic.core.errors import SonicError, warn
from sonic.core.experts import Swiglu
from sonic.core.narrow import Narrow
from sonic.distributed.checksum import checksum
from sonic.distributed.collectives import broadcast
from sonic.distributed.groups import Communicator, RankGroup
from sonic.io.stack import HeldMatrix, LazyStack
from sonic.kernels.mosaic.quantization import Quantization, stored_codes
from sonic.kernels.mosaic.quantized import QuantizedTensor
from sonic.models.experts.finding import NamedExperts
from sonic.models.experts.held import activation_of
from sonic.models.experts.state import state_entries
from sonic.models.experts.weights import DOWN, FIRST, PRODUCTS, LayerWeights
from sonic.models.introspection import NotInStateDict, has_hooks
from sonic.models.rewrite.layer import agree_to_load, agree_to_read
from sonic.models.tensor_parallel.known_code import is_unmodified
from sonic.nn.devices import Devices
from sonic.nn.experts_block import Activation, BlockPart, ExpertsBlock, ExpertWeights
from sonic.nn.experts_shard import ShardExperts
from sonic.planner.ir.layout import Layout
from sonic.planner.ir.operators import ExpertsOperator
from sonic.planner.ir.steps import Shard, Span

_HOST = torch.device("cpu")
_PROBED_ROWS = 8


class _UnlistedShard(NotInStateDict, ShardExperts):
    """A shard of a model's experts, whose module lists the whole stacks."""


class ShardedExperts:
    """A `Holder` that runs a layout. It takes and gives whole tensors on every rank."""

    _x_orders: Tensor | None
    """Lists the features of `x` as each expert takes them, if any is in activation order."""

    def __init__(
        self,
        layer: NamedExperts,
        weights: LayerWeights,
        layout: Layout,
        rank_group: RankGroup | None,
        devices: Devices,
    ) -> None:
        """`rank_group` has the ranks that share the layer. Only this one's part is read."""
        self.name = layer.name
        self.form = layer.form
        self.layout = layout
        assert isinstance(layout.operator, ExpertsOperator)
        self._operator = layout.operator
        self.rank_group = rank_group
        self.like = torch.empty(0, dtype=weights.dtype, device=devices.home)
        self._module = layer.module
        self._devices = devices
        self.block = self._built(weights)
        for shard in self.block.local_shards():
            shard.__class__ = _UnlistedShard
        for part in self.block.parts:
            part._non_persistent_buffers_set.update(part._buffers)

    @property
    def is_packed(self) -> bool:
        return self.narrow is not None or (self.layout.has_mosaic and self._operator.is_sparse)

    @property
    def kernel(self) -> str:
        return self.block.kernel

    def __call__(self, x: Tensor, experts: Tensor, scores: Tensor | None) -> Tensor:
        if self._x_orders is not None:
            orders = self._x_orders[experts.clamp(0, self.form.sizes.count - 1)]
            x = (x if x.ndim == 3 else x[:, None]).expand(orders.shape).gather(2, orders)
        y: Tensor = self.block(x, experts, scores)
        if y.requires_grad and self._module.training and not torch.compiler.is_compiling():
            y.register_hook(lambda _: warn("Rewritten experts' weights get no gradients."))
        return y

    def gathered(self) -> LayerWeights:
        if self.rank_group is not None:
            agree_to_read(self.rank_group, self.name)
        stacks = tuple(map(self._gathered_stack, PRODUCTS))
        biases = tuple(bias.to(self.like.dtype) for bias in self._biases)
        return LayerWeights(self.name, self.form, self.like.dtype, stacks, biases)

    def loaded(self, weights: LayerWeights) -> "ShardedExperts":
        if self.rank_group is not None:
            agree_to_load(self.rank_group, self.name, checksum(*state_entries(weights).values()))
        orders = self._x_orders
        # A shard takes the values in place where it can, so that CUDA graphs follow.
        pairs = zip(self.block.local_shards(), self._built(weights).local_shards(), strict=True)
        for shard, other in pairs:
            shard.reload(other.weights().matrices, other.plain_bias())
        if orders is not None and self._x_orders is not None:
            self._x_orders = orders.copy_(self._x_orders)
        return self

    def applied(self, fn: Callable[[Tensor], Tensor]) -> "ShardedExperts":
        self.like = fn(self.like)
        self._x_orders = None if self._x_orders is None else self._x_orders.to(self.like.device)
        return self

    def _built(self, weights: LayerWeights) -> ExpertsBlock:
        """Builds a block, and keeps on the host what its shards do not hold of the whole."""
        self.narrow: Narrow | None = weights.narrow
        self._activations = weights.activations
        self._biases = tuple(bias.to(_HOST, copy=True) for bias in weights.biases)
        self._orders = [weights.orders(product) for product in PRODUCTS]
        orders = self._orders[FIRST]
        self._x_orders = None if orders is None else orders.to(self.like.device)
        self._scales: dict[int, list[Quantization]] = {}

        def read(expert: int, width: Span) -> ExpertWeights:
            if weights.narrow and expert not in self._scales:
                found = (stack.quantization(expert) for stack in weights.stacks)
                self._scales[expert] = [one.to(_HOST, copy=True) for one in found]
            return ExpertWeights(*weights.cut(expert, width))

        activation = activation_of(self._module, self.form)
        swiglu = _swiglu_of(self._module) if self.form.sizes.is_gated else None
        if swiglu is None:
            self._check_gating(activation)
        return ExpertsBlock(
            self.layout, self.rank_group, self._devices, read, activation, swiglu=swiglu
        )

    @torch.no_grad()
    def _check_gating(self, activation: Activation) -> None:
        """Refuses gating that gives a shard other values than its part of the whole width."""
        sizes = self.form.sizes
        spans = {shard.rows for shard in self.layout.shards}
        order = self._order(DOWN, 0)
        if len(spans) == 1 and order is None:
            return
        own_tensors = self._module.named_parameters()
        tensors = (one for name, one in own_tensors if name not in self.form.shapes)
        device = next(tensors, self.like).device
        shape = _PROBED_ROWS, sizes.shapes(sizes.width)[FIRST][0]
        generator = torch.Generator().manual_seed(0)
        hidden = torch.randn(shape, generator=generator, device=_HOST).to(device, self.like.dtype)
        whole = activation(hidden.clone())
        if not _is_close(activation(hidden.clone()), whole):
            # It draws at random, as dropout does in training.
            return
        whole = whole if order is None else whole[:, order.to(device)]
        for span in spans:
            own = hidden[:, self.form.rows(span, order).to(device)]
            cause = None
            try:
                if _is_close(activation(own), whole[:, span.slice]):
                    continue
            except RuntimeError as error:
                cause = error
            raise SonicError(
                f"the gating of {self.name or 'the model'} does not treat each of an expert's "
                "features alone and alike, so their width cannot be cut or reordered. Name the "
                "layer in exclude, or give a plan for serving whose ep equals its tp."
            ) from cause

    def _gathered_stack(self, product: int) -> LazyStack:
        sizes = self.form.sizes
        shape = sizes.shapes(sizes.width)[product]
        whole = torch.empty(sizes.count, *shape, dtype=self._stored_dtype, device=_HOST)
        scales: dict[int, Quantization] = {}
        for shard, experts in self._shards():
            for expert, piece in zip(experts, self._pieces(product, shard, experts), strict=True):
                if product == DOWN:
                    whole[expert, :, shard.rows.slice] = piece
                else:
                    whole[expert, self.form.rows(shard.rows, self._order(DOWN, expert))] = piece
            if self.narrow and not shard.rows.start:
                scales |= zip(experts, self._scales_in(product, shard, experts), strict=True)
        if self.narrow is None:
            return replace(LazyStack.of(whole, transposed=False), transposed=self.form.transposed)
        matrices = []
        for expert, codes in enumerate(whole):
            stored = stored_codes(codes, self.narrow.type)
            weight = QuantizedTensor(stored, scales[expert], shape, self.like.dtype)
            matrices.append([HeldMatrix(weight, self._order(product, expert), self._activations)])
        return LazyStack(matrices, self.form.transposed)

    @property
    def _stored_dtype(self) -> torch.dtype:
        return torch.int8 if self.narrow else self.like.dtype

    def _order(self, product: int, expert: int) -> Tensor | None:
        orders = self._orders[product]
        return None if orders is None else orders[expert]

    def _shards(self) -> Iterator[tuple[Shard, tuple[int, ...]]]:
        """Yields each shard of the layout, with the numbers of its experts."""
        return ((shard, self._operator.experts_in(shard.cols)) for shard in self.layout.shards)

    def _is_own(self, shard: Shard) -> bool:
        return self.rank_group is None or shard.pe == self.rank_group.pe

    def _pieces(self, product: int, shard: Shard, experts: tuple[int, ...]) -> Iterator[Tensor]:
        """Yields the values or the codes that a shard holds of each of its experts."""
        shape = self.form.sizes.shapes(shard.rows.length)[product]
        held = {}
        for part in self.block.parts if self._is_own(shard) else ():
            if isinstance(part, BlockPart) and (part.width, part.experts) == (shard.rows, experts):
                matrices = (part.first, part.second)[product].weights().matrices
                held = dict(zip(part.experts, matrices, strict=True))
        for expert in experts:
            piece = held.get(expert, torch.empty(shape, dtype=self._stored_dtype, device=_HOST))
            values = piece.codes() if isinstance(piece, QuantizedTensor) else piece.to_dense()
            yield self._sent_by(shard, values)

    def _scales_in(
        self, product: int, shard: Shard, experts: tuple[int, ...]
    ) -> Iterator[Quantization]:
        """Yields the scales of each of a shard's experts. All experts' have the same shapes."""
        for expert in experts:
            own = self._scales.get(expert, next(iter(self._scales.values())))[product]
            scales, *points = (self._sent_by(shard, tensor) for tensor in own.tensors)
            yield Quantization(own.type, scales, own.block, *points)

    def _sent_by(self, shard: Shard, tensor: Tensor) -> Tensor:
        """Returns on the host the tensor of this shape that the shard's rank gives."""
        if self.rank_group is None:
            return tensor.cpu()
        values = tensor.to(self.like.device, copy=True).contiguous()
        return broadcast(Communicator(self.rank_group), values, shard.pe).cpu()


def _is_close(found: Tensor, expected: Tensor) -> bool:
    """Allows for the last bits, in which a function's vector and scalar code may differ."""
    if found.shape != expected.shape:
        return False
    bound = DType.parse(found.dtype).tolerance * expected.double().norm()
    return bool((found.double() - expected.double()).norm() <= bound)


def _swiglu_of(module: Any) -> Swiglu | None:
    """Describes a module's gating, if it is one of transformers' own that a kernel has too."""
    gate = getattr(module, "_apply_gate", None)
    is_librarys = getattr(gate, "__module__", "").startswith("transformers.")
    name = gate.__qualname__ if gate and is_librarys else None
    if name == "GptOssExperts._apply_gate":
        return Swiglu(True, float(module.alpha), float(module.limit), 1.0)
    act = getattr(module, "act_fn", None)
    is_silu = isinstance(act, nn.Module) and type(act).__name__ in ("SiLU", "SiLUActivation")
    is_plain = act and is_silu and is_unmodified(act) and not has_hooks(act)
    return Swiglu() if is_plain and (gate is None or name == "_default_apply_gate") else None
