"""Chooses, across a whole model, the tiles whose pruning changes its outputs least.

An entry's loss is its square, times the mean square of its input, times the summed squares of the
gradients at its output. That is the diagonal of a Kronecker-factored Fisher matrix.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import islice

import torch
from torch import Tensor, nn

from sonic.core.errors import warn
from sonic.core.sparsity import Structured
from sonic.models.calibration.padding import rows_under
from sonic.models.calibration.replay import Recording
from sonic.models.calibration.session import Session
from sonic.models.calibration.taps import ignore
from sonic.models.choosing import ChosenMatrix
from sonic.models.prune.tensor import dropped_in_groups, least_share, tile_sums
from sonic.models.tracing.trace import describe_error, has_scratch_state, tensors_in

_ENOUGH_BATCHES = 16
_ENOUGH_TOKENS = 8192
"""Gradients are taken for evenly spaced batches, which are at least this many and this long."""
_UNMEASURED = 1e200
"""Multiplies the relative losses of a matrix that no gradient reaches, so that it goes last."""


@dataclass
class _Sensitivity:
    inputs: Tensor
    gradients: Tensor
    tokens: Tensor


def choose_tiles(session: Session, pattern: Structured) -> dict[ChosenMatrix, Tensor]:
    """Marks each matrix's part of the model's share of tiles."""
    measured = _measure(session)
    matrices = session.chosen.matrices
    losses = [_tile_losses(one.weight(), measured.get(one), pattern) for one in matrices]
    chosen = least_share(torch.cat([one.flatten().cpu() for one in losses]), pattern.share)
    parts = chosen.split([one.numel() for one in losses])
    return {
        matrix: part.view(loss.shape).to(loss.device)
        for matrix, part, loss in zip(matrices, parts, losses, strict=True)
    }


def _tile_losses(weight: Tensor, measured: _Sensitivity | None, pattern: Structured) -> Tensor:
    """Returns each tile's loss per entry, so that the small tiles at an edge are not favoured."""
    losses = weight.float().square()
    if measured is not None and measured.tokens:
        losses *= measured.inputs / measured.tokens
        factor = measured.gradients[:, None].double()
    else:
        factor = _UNMEASURED / losses.mean().double().clamp(min=1e-60)
    lost = losses.where(dropped_in_groups(losses, pattern), 0) * factor
    return tile_sums(lost) / tile_sums(torch.ones_like(losses))


def _measure(session: Session) -> dict[ChosenMatrix, _Sensitivity]:
    measured: dict[ChosenMatrix, _Sensitivity] = {}
    anchor = torch.zeros((), requires_grad=True, device="cpu")

    def watch(matrix: ChosenMatrix, x: Tensor, y: Tensor) -> Tensor:
        inputs = x.detach().reshape(-1, x.shape[-1]).clone()

        def add(gradient: Tensor) -> None:
            rows = gradient.reshape(-1, gradient.shape[-1]).float().nan_to_num(0.0)
            # Padding has no gradient.
            is_real = rows.any(1)
            energy = inputs.float().where(is_real[:, None], 0).square_().sum(0)
            sums = measured.setdefault(
                matrix, _Sensitivity(0 * energy, rows.new_zeros(rows.shape[1]), 0 * is_real.sum())
            )
            sums.inputs += energy
            sums.gradients += rows.square_().sum(0)
            sums.tokens += is_real.sum()

        y = y + anchor
        if y.requires_grad:
            y.register_hook(add)
        return y

    # Frozen layers keep no inputs for autograd, which cannot keep what inference mode made.
    for module in filter(has_scratch_state, session.model.modules()):
        for name, one in module._parameters.items():
            if type(one) is nn.Parameter:
                values = one.clone() if one.is_inference() else one.detach()
                module._parameters[name] = nn.Parameter(values, requires_grad=False)

    recordings = session.recordings
    tokens = sum(one.tokens for one in recordings)
    stride = max(min(len(recordings) // _ENOUGH_BATCHES, tokens // _ENOUGH_TOKENS), 1)
    pairs = zip(session.batches("Weighing tiles"), recordings, strict=True)
    session.taps.on_input, session.taps.on_product = ignore, watch
    for batch, recording in islice(pairs, 0, None, stride):
        with torch.enable_grad():
            outputs, gradients = _probes(batch.call(session.model), recording)
        try:
            # Autograd's own thread has no CUDA context yet, and cuBLAS would warn of that.
            with torch.autograd.set_multithreading_enabled(False):
                torch.autograd.grad(outputs, anchor, gradients)
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            warn(
                f"the model gives no gradients ({describe_error(error)}), so tiles are chosen by "
                "their values alone. Have it return logits or features."
            )
            measured.clear()
            break
    session.taps.on_product = None
    return measured


def _probes(result: object, recording: Recording) -> tuple[list[Tensor], list[Tensor]]:
    """Returns outputs, and random gradients for them whose covariance is the loss's curvature.

    The loss of `logits` is their KL divergence. That of other outputs is their relative error.
    """
    logits = result.get("logits") if isinstance(result, Mapping) else None
    is_choice = isinstance(logits, Tensor) and logits.requires_grad and logits.shape[-1] > 1
    outputs = [one for one in tensors_in(logits if is_choice else result) if one.requires_grad]
    gradients = []
    for output in outputs:
        values = torch.atleast_2d(output.detach()).float()
        real = rows_under(recording.real, values)
        values = values.flatten(0, -2).nan_to_num(0.0)
        if is_choice:
            gradient = values.softmax(1)
            drawn = torch.multinomial(gradient, 1)
            gradient.scatter_add_(1, drawn, gradient.new_full(drawn.shape, -1))
        else:
            size = (values if real is None else values[real]).square().mean().sqrt()
            gradient = torch.randn_like(values) / size.where(size > 0, 1)
        gradient = gradient if real is None else gradient * real[:, None]
        gradients.append(gradient.view(output.shape).to(output.dtype))
    return outputs, gradients
