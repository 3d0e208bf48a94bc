"""Implements `sonic.quantize_`, which quantises every linear layer of a model in place."""

from collections.abc import Iterable
from typing import TypeVar

import torch
from torch import nn

from sonic.core.errors import SonicError, warn
from sonic.core.formatting import enumerated
from sonic.kernels.mosaic.quantize import parse_scheme, quantize_as
from sonic.kernels.mosaic.quantized import DTYPES, QuantizedTensor
from sonic.models.calibration.constraints import fit_quantized
from sonic.models.calibration.session import calibrating, read_batches
from sonic.models.calibration.solver import Objective
from sonic.models.choosing import Change, ChosenMatrix, choose_layers
from sonic.models.experts.finding import NamedExperts
from sonic.models.experts.held import hold_quantized_experts
from sonic.models.experts.weights import PRODUCTS
from sonic.models.introspection import unwrapped
from sonic.models.linears import NamedLinear
from sonic.models.quantized.linear import hold_quantized
from sonic.models.snapshot import restored_on_failure

Model = TypeVar("Model", bound=nn.Module)


def quantize_(
    model: Model,
    type: str,
    *,
    group: int | str | tuple[int, int] | None = None,
    zero_points: bool = False,
    calibration: Iterable[object] | None = None,
    exclude: str | Iterable[str] = (),
) -> Model:
    """Rounds a model's linear layers and experts in place, as `quantize` would, and returns it.

    Embeddings, routers and task heads are left whole. A warning names any other weight that is not
    rounded. The model still runs by itself, slowly, until `sonic.optimize` gives it kernels.

    Args:
        calibration: batches of the model's inputs. Values are then chosen so that each layer's
            outputs on those change least, and no longer rounded to the nearest.
        exclude: names of layers or modules to leave whole; "*" matches anything.
    """
    if isinstance(model, torch.Tensor):
        raise SonicError("a tensor cannot change its type in place. Use sonic.quantize on it.")
    root = unwrapped(model)
    narrow = parse_scheme(type, group, zero_points)
    chosen = choose_layers(root, exclude, _QUANTISING)
    if chosen.warning:
        warn(chosen.warning)
    if partly := [one.name for one, own in chosen.experts.items() if len(own) < len(PRODUCTS)]:
        warn(
            f"exclude names one of the two stacks of {enumerated(partly)}. A layer of "
            "experts has one type, so both stay whole. Exclude neither to quantise them."
        )

    whole = {one: own for one, own in chosen.experts.items() if len(own) == len(PRODUCTS)}
    chosen = chosen._replace(experts=whole)
    fitted: dict[ChosenMatrix, QuantizedTensor] = {}

    def fit(matrix: ChosenMatrix, objective: Objective) -> torch.Tensor:
        fitted[matrix] = fit_quantized(matrix.weight(), objective, narrow)
        return fitted[matrix].dequantize()

    def rounded(matrix: ChosenMatrix) -> QuantizedTensor:
        try:
            return fitted[matrix] if fitted else quantize_as(matrix.weight(), narrow)
        except SonicError as error:
            raise SonicError(f"{matrix.name}: {error}") from None

    if calibration is not None:
        with calibrating(root, chosen, read_batches(calibration)) as session:
            session.fit(fit)
    with torch.inference_mode(False), restored_on_failure(root):
        for linear in chosen.linears:
            hold_quantized(
                linear.module, rounded(ChosenMatrix(linear)), transposed=linear.transposed
            )
        for experts in chosen.experts:
            numbers = range(experts.form.sizes.count)
            codes = [
                [rounded(ChosenMatrix(experts, product, one)) for one in numbers]
                for product in PRODUCTS
            ]
            like = experts.parameter.detach().new_empty(0)
            hold_quantized_experts(experts.module, experts.weights().holding(codes), like)
    return model


def _reason_to_skip(layer: NamedLinear | NamedExperts) -> str | None:
    if layer.narrow is not None:
        return f"is {layer.narrow} already"
    return None if layer.parameter.dtype in DTYPES else f"is {layer.dtype}"


_QUANTISING = Change(
    "quantise",
    too_late="Call sonic.quantize_ before sonic.optimize or sonic.build.",
    by_hand=(
        "Only plain linear layers and experts in fp16 or bf16 are quantised, so cast a wider model "
        "with half() or bfloat16() first."
    ),
    reason_to_skip=_reason_to_skip,
)
