"""Implements `sonic.prune_`, which prunes a tensor or every linear layer of a model in place."""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import TypeVar

import torch
from torch import Tensor, nn

from sonic.core.errors import SonicError, warn
from sonic.core.sparsity import Sparsity, Structured, Unstructured, parse_sparsity
from sonic.io.quantized.weight import as_given, as_held
from sonic.kernels.mosaic.quantized import QuantizedTensor
from sonic.models.calibration.constraints import ZeroPattern, fit_codes, fit_pruned
from sonic.models.calibration.replay import Parked
from sonic.models.calibration.session import calibrating, read_batches
from sonic.models.calibration.solver import Objective
from sonic.models.calibration.tiles import choose_tiles
from sonic.models.choosing import Change, Chosen, ChosenMatrix, choose_layers
from sonic.models.introspection import unwrapped
from sonic.models.linears import NamedLinear
from sonic.models.prune import tensor
from sonic.models.prune.masks import TrainedMasks, names_masks
from sonic.models.snapshot import restored_on_failure
from sonic.nn.read_only import ReadOnly

Pruned = TypeVar("Pruned", bound=Tensor | nn.Module)
_Write = Callable[[Tensor, Tensor], None]

_PRUNING = Change(
    "prune",
    too_late="Call sonic.prune_ before sonic.optimize or sonic.build.",
    by_hand="To prune such a weight, give sonic.prune_ each of its [out, in] matrices.",
)


def prune_(
    weight: Pruned,
    sparsity: str | os.PathLike[str],
    *,
    calibration: Iterable[object] | None = None,
    exclude: str | Iterable[str] = (),
) -> Pruned:
    """Prunes a tensor, a parameter or a model in place, as `prune` would, and returns it.

    Each linear layer of a model, and each matrix of each expert, is pruned along its inputs.
    Embeddings, routers and task heads, such as a classifier, are left whole. A warning names any
    other weight that is not pruned.

    Args:
        sparsity: a pattern, or for a model the .npz file of masks that PATCH or MaskLLM trained.
        calibration: batches of a model's inputs. Zeros are then chosen, and the other weights
            corrected, so that its outputs on those change least. A share of tiles is then a share
            of the whole model's.
        exclude: names of layers or modules of a model to leave whole; "*" matches anything.
    """
    if isinstance(weight, nn.Module):
        model = unwrapped(weight)
        pattern = None if names_masks(sparsity) else parse_sparsity(sparsity)  # type: ignore[arg-type]
        chosen = choose_layers(model, exclude, _PRUNING)
        if chosen.warning:
            warn(chosen.warning)
        _prune_model(model, chosen, pattern or TrainedMasks(sparsity, model, chosen), calibration)
        return weight
    if exclude:
        raise SonicError(
            f"exclude is {exclude!r}, and a single weight has no layers. Leave it out."
        )
    if calibration is not None or names_masks(sparsity):
        given = "a file of masks" if calibration is None else "calibration"
        raise SonicError(
            f"{given} is for a model, and this is a single weight. Give the nn.Linear or the "
            "model that holds it."
        )
    if isinstance(weight, ReadOnly):
        raise SonicError(f"the weight is a Sonic layer's, and is read-only. {_PRUNING.too_late}")
    return tensor.prune_(weight, sparsity)  # type: ignore[return-value, arg-type]


def _prune_model(
    model: nn.Module, chosen: Chosen, wanted: Sparsity | TrainedMasks, calibration: object
) -> None:
    if calibration is not None:
        fitted = _fitted(model, chosen, wanted, calibration)
        with _undone_on_failure(model) as write:
            for matrix in list(fitted):
                values = fitted.pop(matrix)
                _store(matrix, values.fetch() if isinstance(values, Parked) else values, write)
    elif isinstance(wanted, TrainedMasks):
        with _undone_on_failure(model) as write:
            for matrix in wanted.chosen.matrices:
                _store_zeros(matrix, matrix.weight().where(wanted.kept(matrix), 0), write)
    else:
        for matrix in chosen.matrices:
            _store_zeros(matrix, tensor.prune_to(matrix.weight(), wanted), _write)


def _fitted(
    model: nn.Module, chosen: Chosen, wanted: Sparsity | TrainedMasks, calibration: object
) -> dict[ChosenMatrix, Parked | QuantizedTensor]:
    """Returns each matrix's pruned and corrected values, and leaves the model as it is."""
    batches = read_batches(calibration)
    if isinstance(wanted, TrainedMasks):
        chosen = wanted.chosen
    if not chosen.layers or _asks_for_no_zeros(wanted):
        return {}
    fitted: dict[ChosenMatrix, Parked | QuantizedTensor] = {}

    def fit(matrix: ChosenMatrix, objective: Objective) -> Tensor:
        weight = matrix.weight()
        if isinstance(wanted, TrainedMasks):
            pattern = ZeroPattern((weight != 0) & wanted.kept(matrix))
        else:
            pattern = ZeroPattern(weight != 0, wanted, tiles.get(matrix))
        objective = fit_pruned(objective, pattern)
        if held := matrix.codes():
            codes = fitted[matrix] = fit_codes(objective, *held)
            return as_given(codes.dequantize(), held[1]).to(weight.dtype)
        pruned = objective.unscaled(weight.dtype)
        fitted[matrix] = Parked.of(pruned)
        return pruned

    with calibrating(model, chosen, batches) as session:
        tiles = {}
        if isinstance(wanted, Structured) and wanted.share < 1:
            tiles = choose_tiles(session, wanted)
        session.fit(fit)
    return fitted


def _asks_for_no_zeros(wanted: Sparsity | TrainedMasks) -> bool:
    if isinstance(wanted, Structured):
        return not wanted.share or wanted.kept == wanted.group
    return isinstance(wanted, Unstructured) and not wanted.zeros


def _store_zeros(matrix: ChosenMatrix, pruned: Tensor, write: _Write) -> None:
    """Gives a matrix the zeros of `pruned`, which has its other values as they are."""
    if held := matrix.codes():
        codes, order = held
        _store(matrix, codes.with_codes(codes.codes() * as_held(pruned != 0, order)), write)
    else:
        _store(matrix, pruned, write)


def _store(matrix: ChosenMatrix, values: Tensor | QuantizedTensor, write: _Write) -> None:
    """Overwrites a matrix. Under `torch.nn.utils.prune`, its zeros go to the mask."""
    layer = matrix.layer
    if isinstance(values, QuantizedTensor):
        held = matrix.codes()
        assert held is not None
        write(held[0].stored, values.stored)
    elif isinstance(layer, NamedLinear) and "weight" in layer.masked:
        stored = values.T if layer.transposed else values
        mask, original = layer.module.get_buffer("weight_mask"), layer.parameter.detach()
        is_corrected = (stored != 0) & (stored != original * mask.to(original.dtype))
        write(original, torch.where(is_corrected, stored / mask, original))
        write(mask, mask * (stored != 0))
        layer.module.weight = stored
    else:
        write(matrix.weight(), values)


def _write(destination: Tensor, values: Tensor) -> None:
    with torch.inference_mode(destination.is_inference()), torch.no_grad():
        destination.copy_(values)


@contextmanager
def _undone_on_failure(model: nn.Module) -> Iterator[_Write]:
    """Yields a function that writes to the model's tensors. Any failure undoes all its writes."""
    journal: list[tuple[Tensor, Parked]] = []

    def write(destination: Tensor, values: Tensor) -> None:
        journal.append((destination, Parked.of(destination)))
        _write(destination, values)

    try:
        with restored_on_failure(model):
            yield write
    except BaseException:
        for destination, old in reversed(journal):
            _write(destination, old.values)
        raise
