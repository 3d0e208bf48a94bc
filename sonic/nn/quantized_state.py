"""A quantised weight in a state dict, which holds its codes and scales and so loses nothing."""

from collections.abc import Iterable, Mapping
from dataclasses import replace

import torch
from torch import Tensor

from sonic.core.errors import SonicError
from sonic.kernels.mosaic.quantized import QuantizedTensor
from sonic.nn.read_only import unwrapped

SCALES = "weight_scales"
ZERO_POINTS = "weight_zero_points"
"""The scales and the zero points have these names in a whole model's state dict too."""
_BLOCK = "weight_block"


def state_of(weight: QuantizedTensor) -> dict[str, Tensor]:
    """Gives a weight's entries. No name is "weight", so that no plain layer takes the codes."""
    quantization = weight.quantization
    block = [size or 0 for size in quantization.block]
    return {
        f"weight_{quantization.type}": weight.stored,
        **dict(zip((SCALES, ZERO_POINTS), quantization.tensors, strict=False)),
        _BLOCK: torch.tensor(block, device="cpu"),
    }


def loaded_weight(
    own: QuantizedTensor,
    given: Mapping[str, Tensor],
    unexpected: Iterable[str],
    prefix: str,
    errors: list[str],
) -> QuantizedTensor | None:
    """Gives `own` with the `given` entries of a state dict, or else adds to `errors`."""
    mine = state_of(own)
    found = {name: unwrapped(given.get(name, mine[name])).detach().to(own.device) for name in mine}
    others = sorted(name for name in unexpected if name.partition("_")[0] == "weight")
    if not (others or torch.equal(found[_BLOCK].cpu(), mine[_BLOCK])):
        others = [_BLOCK]
    if others:
        errors.append(
            f"{prefix}{others[0]} is not of this layer's kind of weight, which is "
            f"{own.quantization}. Load the state of a layer whose weight was quantised so."
        )
        return None
    points = found.get(ZERO_POINTS)
    quantization = replace(own.quantization, scales=found[SCALES], zero_points=points)
    stored = found[f"weight_{quantization.type}"]
    try:
        return QuantizedTensor(stored, quantization, own.shape, own.dtype).checked()
    except SonicError as error:
        errors.append(f"{prefix}weight: {error}")
        return None
