"""What a state dict holds of experts that Sonic keeps: plain stacks, and any scales beside them."""

from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import Tensor

from sonic.io.stack import HeldMatrix, LazyStack
from sonic.models.experts.weights import PRODUCTS, LayerWeights
from sonic.models.quantized.state import scale_entries, weight_from


def state_entries(weights: LayerWeights) -> dict[str, Tensor]:
    """Returns host copies of a layer's tensors, by their names in its module."""
    form = weights.form
    entries = {name: weights.whole(product).cpu() for product, name in enumerate(form.names)}
    for name, bias in zip(form.bias_names, weights.biases, strict=True):
        entries[name] = bias.to("cpu", copy=True)
    for product in PRODUCTS:
        each = [_scales_of(weights, product, expert) for expert in range(form.sizes.count)]
        entries |= {
            _key(weights, product, name): torch.stack([one[name] for one in each]).cpu()
            for name in each[0]
        }
    return entries


def entry_shapes(weights: LayerWeights) -> dict[str, tuple[int, ...]]:
    """Returns the shape of each of `state_entries`."""
    return weights.form.shapes | {
        _key(weights, product, name): (weights.form.sizes.count, *tensor.shape)
        for product in PRODUCTS
        for name, tensor in _scales_of(weights, product, 0).items()
    }


def weights_from(entries: Mapping[str, Tensor], own: LayerWeights) -> LayerWeights:
    """Returns the layer that has exactly these `entries`, quantised as its `own` weights are."""
    form = own.form
    stacks = []
    for product, name in enumerate(form.names):
        stack = LazyStack.of(
            entries[name].detach().to("cpu", copy=True), transposed=form.transposed
        )
        stacks.append(_with_codes(stack, entries, own, product) if own.narrow else stack)
    biases = (entries[name].detach().to("cpu", own.dtype, copy=True) for name in form.bias_names)
    return replace(own, stacks=tuple(stacks), biases=tuple(biases))


def _with_codes(
    plain: LazyStack, entries: Mapping[str, Tensor], own: LayerWeights, product: int
) -> LazyStack:
    quantization = own.stacks[product].quantization(0)
    names = list(_scales_of(own, product, 0))
    matrices = []
    for expert in range(own.form.sizes.count):
        scales = {name: entries[_key(own, product, name)][expert] for name in names}
        where = f"expert {expert} of {own.name or 'the model'}"
        found = weight_from(plain.plain(expert, own.dtype), scales, quantization, own.dtype, where)
        matrices.append([HeldMatrix(*found, own.activations)])
    return replace(plain, matrices=matrices)


def _scales_of(weights: LayerWeights, product: int, expert: int) -> dict[str, Tensor]:
    if weights.narrow is None:
        return {}
    return scale_entries(
        weights.stacks[product].quantization(expert), weights.order(product, expert)
    )


def _key(weights: LayerWeights, product: int, name: str) -> str:
    """Gives a name such as "down_scales". transformers would split one that had a stack's in it."""
    return weights.form.names[product].removesuffix("_proj") + name.removeprefix("weight")
