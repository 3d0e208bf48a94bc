"""Gives the weights of a model's layers, from the model itself or from a checkpoint."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from sonic.core.narrow import Narrow
from sonic.io.casts import in_dtype
from sonic.io.checkpoint import ALL, LazyTensor, LazyTranspose, Slices
from sonic.io.quantized.weight import QuantizedWeight, as_given
from sonic.kernels.mosaic.mosaic import Mosaic
from sonic.kernels.mosaic.quantized import QuantizedTensor, concatenate
from sonic.models.checkpoints.loading import is_deferred, load_quantized, read_quantized
from sonic.models.checkpoints.reading import ModelCheckpoint, StoredQuantized
from sonic.models.checkpoints.saved_model import PackedFile, SavedLayer
from sonic.models.experts.finding import NamedExperts
from sonic.models.experts.held import hold_quantized_experts
from sonic.models.experts.weights import LayerWeights
from sonic.models.linears import NamedLinear
from sonic.models.quantized.linear import QuantizedLinear
from sonic.models.rewrite.slices import cut
from sonic.planner.ir.model_plan import Piece


@dataclass(frozen=True)
class WeightSource:
    """Reads weights as [out, in] matrices in each layer's dtype, and keeps none in memory."""

    checkpoint: ModelCheckpoint | None

    def saved(self, linear: NamedLinear) -> SavedLayer | None:
        """Returns what `sonic.save` recorded of the layer, if anything."""
        found = None if self.checkpoint is None else self.checkpoint.saved.get(linear.key("weight"))
        return found if found and found.stats.census.shape == linear.shape else None

    def is_packed(self, linear: NamedLinear) -> bool:
        """Tells whether the layer can take its weight from the checkpoint already packed."""
        if self.checkpoint is None or linear.untouchable:
            return False
        return isinstance(self.checkpoint.tensors.get(linear.key("weight")), PackedFile)

    def quantized(self, linear: NamedLinear) -> QuantizedLinear | StoredQuantized | None:
        """Returns what holds the layer's codes and scales, if it is quantised."""
        if self.checkpoint is None or not is_deferred(linear):
            return linear.quantized
        return self.checkpoint.quantized(linear.key("weight"), linear.shape)

    def narrow(self, linear: NamedLinear) -> Narrow | None:
        """Says how the layer is quantised, if it is."""
        source = self.quantized(linear)
        return None if source is None else source.narrow

    def as_stored(self, linear: NamedLinear) -> Tensor | QuantizedTensor:
        """Returns the layer's whole weight, as codes in their own order if it is quantised."""
        source = self.quantized(linear)
        if isinstance(source, QuantizedLinear):
            return source.quantized()
        return self.whole(linear) if source is None else read_quantized(source, linear)

    def whole(self, linear: NamedLinear) -> Tensor:
        """Returns the layer's whole weight as plain values, with any mask applied."""
        if isinstance(source := self.quantized(linear), StoredQuantized):
            held = read_quantized(source, linear).dequantize()
            return as_given(held, source.order).to(linear.parameter.dtype)
        stored = self._stored(linear)
        return linear.weight() if stored is None else self._read(linear, stored, ALL)

    def pieces(
        self, linear: NamedLinear, pieces: list[Piece]
    ) -> Sequence[Tensor | Mosaic | QuantizedTensor]:
        """Returns these shards of a weight, reading no more of a checkpoint than they need."""
        source = self.quantized(linear)
        if isinstance(source, QuantizedWeight):
            dtype = linear.parameter.dtype
            return [
                concatenate([source.quantized(dtype, (r.slice, one.cols.slice)) for r in one.rows])
                for one in pieces
            ]
        if source is not None:
            weight = self.as_stored(linear)
            assert isinstance(weight, QuantizedTensor)
            return [cut(weight, piece) for piece in pieces]
        stored = self._stored(linear)
        if all(piece.shape == linear.shape for piece in pieces):
            if isinstance(stored, PackedFile) and stored.dtype is linear.parameter.dtype:
                return [stored.mosaic()] * len(pieces)
            return [self.whole(linear)] * len(pieces)
        if stored is None or isinstance(stored, PackedFile):
            whole = self.whole(linear)
            return [cut(whole, piece) for piece in pieces]
        return [
            torch.cat(
                [self._read(linear, stored, (rows.slice, one.cols.slice)) for rows in one.rows]
            )
            for one in pieces
        ]

    def load(self, linear: NamedLinear) -> None:
        """Gives a layer that is not rewritten the weight that it has left in the checkpoint."""
        source = self.quantized(linear)
        if isinstance(source, StoredQuantized):
            load_quantized(source, linear)
        elif self._stored(linear) is not None:
            weight = self.whole(linear)
            stored = (weight.T if linear.transposed else weight).contiguous()
            linear.module.weight = nn.Parameter(stored, linear.parameter.requires_grad)

    def experts(self, layer: NamedExperts) -> LayerWeights:
        """Returns what reads the matrices of a layer of experts."""
        if self.checkpoint is None:
            return layer.weights()
        form = layer.form
        stacks = (
            self.checkpoint.stack(key, form.shapes[name], transposed=form.transposed)
            for key, name in zip(layer.keys, form.names, strict=True)
        )
        return layer.weights(tuple(stacks))

    def load_experts(self, layer: NamedExperts, weights: LayerWeights) -> None:
        """Gives experts that are not rewritten the weights that they left in the checkpoint."""
        if self.checkpoint is None:
            return
        if weights.narrow:
            like = torch.empty(0, dtype=weights.dtype, device="cpu")
            hold_quantized_experts(layer.module, weights, like)
            return
        for product, name in enumerate(layer.form.names):
            requires_grad = layer.module.get_parameter(name).requires_grad
            setattr(layer.module, name, nn.Parameter(weights.whole(product), requires_grad))

    def _stored(self, linear: NamedLinear) -> LazyTensor | None:
        """Returns the weight in the checkpoint, or None if the model itself holds it."""
        if self.checkpoint is None or not is_deferred(linear):
            return None
        self.checkpoint.refuse_quantised(linear.name)
        return self.checkpoint.get(linear.key("weight"), tuple(linear.parameter.shape))

    def _read(self, linear: NamedLinear, stored: LazyTensor, block: Slices) -> Tensor:
        values = (LazyTranspose(stored) if linear.transposed else stored)[block]
        return in_dtype(values, linear.parameter.dtype, linear.key("weight"))
