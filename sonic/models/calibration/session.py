"""Fits a model's layers in the order in which they run, and leaves the model as it is.

Each batch is replayed twice. One replay has the original weights, and stays ahead. The other has
the fitted ones, so each layer is fitted to give its original output from the input that it will
really get, and makes up for the errors of the layers before it.
"""

import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import NamedTuple

import torch
from torch import Tensor, nn

from sonic.core.errors import SonicError, warn
from sonic.core.formatting import enumerated
from sonic.core.progress import Progress, progress_bar
from sonic.models.calibration.replay import (
    Parked,
    Recording,
    Replay,
    Use,
    record,
    replays_faithfully,
)
from sonic.models.calibration.solver import Curvature, Moments, Objective
from sonic.models.calibration.taps import LayerInput, Taps, ignore
from sonic.models.choosing import Chosen, ChosenLayer, ChosenMatrix
from sonic.models.experts.finding import NamedExperts
from sonic.models.experts.weights import FIRST
from sonic.models.tracing.trace import (
    ExampleInputs,
    describe_error,
    device_of,
    isolated,
    tensors_in,
)

FitMatrix = Callable[[ChosenMatrix, Objective], Tensor]
"""Chooses and keeps a matrix's new values, and returns them as a plain [out, in] weight."""
Siblings = tuple[ChosenLayer, ...]
"""Layers that always read the same input, and so share a Hessian."""

_MOST_NAMED = 4
_BATCHES = (
    "Give batches of the model's inputs: tensors for model(batch), tuples for model(*batch) or "
    "dicts for model(**batch)."
)


def read_batches(calibration: object) -> list[ExampleInputs]:
    """Copies the batches to the host, since a generator runs once and may reuse its buffers."""
    given = [calibration] if isinstance(calibration, Tensor | Mapping) else calibration
    if not isinstance(given, Iterable) or isinstance(given, str | bytes):
        raise SonicError(f"calibration is a {type(given).__name__}. {_BATCHES}")
    batches = []
    for number, batch in enumerate(given):
        if not isinstance(batch, Tensor | Mapping | tuple | list):
            advice = "Tokenise it first." if isinstance(batch, str) else _BATCHES
            raise SonicError(f"batch {number} of calibration is a {type(batch).__name__}. {advice}")
        with torch.inference_mode(False):
            batches.append(ExampleInputs.parse(batch).copy_to(torch.device("cpu")))
    if not batches:
        raise SonicError(f"calibration is empty, as a generator is after one use. {_BATCHES}")
    return batches


@contextmanager
def calibrating(
    model: nn.Module, chosen: Chosen, batches: Sequence[ExampleInputs]
) -> Iterator["Session"]:
    """Opens a session, during which the model is in eval mode and no change to it lasts."""
    with ExitStack() as stack:
        progress = stack.enter_context(progress_bar(None))
        stack.enter_context(isolated(model, {}, hooks=True))
        for kind in {layer.parameter.device.type for layer in chosen.layers}:
            stack.enter_context(torch.autocast(kind, enabled=False))
        if "torch._dynamo" in sys.modules:
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        # The fast path of torch's encoder layers calls none of their children.
        stack.callback(
            torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled()
        )
        torch.backends.mha.set_fastpath_enabled(False)
        try:
            yield Session(model, chosen, batches, progress)
        except torch.OutOfMemoryError as error:
            raise SonicError(
                f"calibration ran out of memory ({describe_error(error)}). Give smaller batches, "
                "as tokens.split(1) does, or use a GPU with more room. The model is as it was."
            ) from error


class _Sample(NamedTuple):
    """The input of one call of a layer, as [tokens, in]."""

    given: LayerInput
    original: Tensor | None
    real: Tensor | None


_Problem = tuple[list[ChosenMatrix], Moments]


class _Enough(BaseException):
    """Ends a replay once a layer has had all its inputs. No model's handler catches it."""


class Session:
    """One calibration of one model."""

    def __init__(
        self, model: nn.Module, chosen: Chosen, batches: Sequence[ExampleInputs], progress: Progress
    ) -> None:
        self.model = model
        self.chosen = chosen
        self.progress = progress
        self.taps = Taps(model, chosen)
        self._batches = batches
        self.recordings = self._record(is_whole=False)
        is_cut = any(len(recording.calls) > 1 for recording in self.recordings)
        if is_cut and not replays_faithfully(self.recordings):
            warn(
                "the model's blocks give other results when they are run apart, so calibration "
                "runs the whole model for each layer, which is slow. Give each block all that it "
                "needs as arguments."
            )
            self.recordings = self._record(is_whole=True)

    def batches(self, stage: str) -> Iterator[ExampleInputs]:
        """Yields a fresh copy of each batch on the model's device, and shows the progress."""
        device = device_of(self.model)
        for number, batch in enumerate(self._batches):
            self.progress(stage, number, len(self._batches))
            yield batch.without_cache(self.model).copy_to(device)

    def fit(self, fit: FitMatrix) -> None:
        """Calls `fit` once for each chosen matrix."""
        stages = _stages(self.recordings)
        leaders = {stage[0] for stage in stages}
        runs = [_Run(recording, self.taps, leaders) for recording in self.recordings]
        seen = {layer for stage in stages for layer in stage}
        stages += [(layer,) for layer in self.chosen.layers if layer not in seen]
        blank = []
        for number, stage in enumerate(stages):
            self.progress("Fitting layers", number, len(stages))
            samples = (sample for run in runs for sample in run.samples(stage[0]))
            for matrices, moments in self._moments(stage, samples):
                curvature = Curvature(moments, matrices[0].name)
                for matrix in matrices:
                    self.taps.weights[matrix] = fit(matrix, curvature.objective(_finite(matrix)))
                    if curvature.is_blank:
                        blank.append(matrix.name)
            for layer in {matrix.layer for matrix in self.taps.weights}:
                if all(run.has_passed(layer) for run in runs):
                    self.taps.forget(layer)
        if blank:
            warn(
                f"no calibration token reached {enumerated(blank, _MOST_NAMED)}, so only the "
                "weights' own values were used there. Give more inputs, or more varied ones."
            )

    def _record(self, *, is_whole: bool) -> list[Recording]:
        recordings: list[Recording] = []
        batches = self.batches("Running the model")
        try:
            for one in record(
                self.model, self.taps, self.chosen.layers, batches, is_whole=is_whole
            ):
                recordings.append(one)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            batch = self._batches[len(recordings)]
            tensors = tensors_in([batch.args, batch.kwargs])
            given = ", ".join(f"{one.dtype} {list(one.shape)}" for one in tensors) or "no tensor"
            raise SonicError(
                f"the model fails on batch {len(recordings)} of calibration, which has {given} "
                f"({describe_error(error)}). {_BATCHES} Keep the batch axis, and leave out labels."
            ) from error
        return recordings

    def _moments(self, stage: Siblings, samples: Iterator[_Sample]) -> Iterator[_Problem]:
        leader = stage[0]
        if isinstance(leader, NamedExperts):
            yield from self._expert_moments(leader, samples)
            return
        moments = Moments(leader.shape[1], leader.parameter.device)
        for given, original, real in samples:
            moments.add(given.x, original, real)
        yield [ChosenMatrix(layer) for layer in stage], moments

    def _expert_moments(
        self, layer: NamedExperts, samples: Iterator[_Sample]
    ) -> Iterator[_Problem]:
        """Gives each expert the tokens that now go to it, weighted by their scores."""
        sizes = layer.form.sizes
        device = layer.parameter.device
        holder = self.taps.experts[layer]
        routed = [torch.cat(parts) for parts in zip(*map(_routed, samples), strict=True)]
        for expert in range(sizes.count):
            if routed:
                x, original, experts, scores = routed
                rows, choices = ((experts == expert) & (scores != 0)).nonzero().T
                x, original, scores = x[rows], original[rows], scores[rows, choices]
                original_hidden = holder.hidden(expert, original)
            for product in self.chosen.experts[layer]:
                moments = Moments((sizes.hidden, sizes.width)[product], device)
                if routed and product == FIRST:
                    moments.add(x, original, scores)
                elif routed:
                    moments.add(holder.hidden(expert, x), original_hidden, scores)
                yield [ChosenMatrix(layer, product, expert)], moments


class _Run:
    """The two replays of one batch."""

    def __init__(self, recording: Recording, taps: Taps, leaders: set[ChosenLayer]) -> None:
        self._uses = recording.uses
        self._taps = taps
        self._original = Replay(recording)
        self._fitted = Replay(recording)
        self._pending: dict[ChosenLayer, list[Parked]] = {
            layer: [] for layer in recording.uses if layer in leaders
        }
        """The first layer of each stage that is not yet fitted, with its original inputs so far."""

    def has_passed(self, layer: ChosenLayer) -> bool:
        """Tells whether no replay will call the layer again."""
        is_over = layer not in self._uses or not self._pending
        return is_over or self._uses[layer][-1].call < self._fitted.position

    def samples(self, layer: ChosenLayer) -> list[_Sample]:
        """Returns the inputs of all the layer's calls. It must be fitted before the next layer."""
        if layer not in self._pending:
            return []
        uses = self._uses[layer]
        stop = uses[-1].call + 1
        self._taps.on_input = self._keep_original
        self._original.run_to(stop)
        self._taps.on_input = ignore
        self._fitted.run_to(min(self._uses[one][0].call for one in self._pending))
        originals = self._pending.pop(layer)
        samples: list[_Sample] = []

        def take(called: ChosenLayer, given: LayerInput) -> None:
            if called is not layer:
                return
            number = len(samples)
            original = originals[number].fetch() if number < len(originals) else None
            samples.append(_sample(given, original, uses[number]))
            if len(samples) == len(uses):
                raise _Enough

        self._taps.on_input = take
        with suppress(_Enough):
            self._fitted.fork().run_to(stop)
        self._taps.on_input = ignore
        return samples

    def _keep_original(self, layer: ChosenLayer, given: LayerInput) -> None:
        if layer in self._pending:
            self._pending[layer].append(Parked.of(given.x))


def _stages(recordings: Sequence[Recording]) -> list[Siblings]:
    """Groups the layers that are called, in the order of their first calls."""
    inputs: dict[ChosenLayer, list[object]] = defaultdict(list)
    for number, recording in enumerate(recordings):
        for layer, uses in recording.uses.items():
            apart = layer if isinstance(layer, NamedExperts) else None
            inputs[layer] += [(number, use.call, use.input, apart) for use in uses]
    stages = defaultdict(list)
    for layer, read in inputs.items():
        stages[tuple(read)].append(layer)
    return [tuple(stage) for stage in stages.values()]


def _sample(given: LayerInput, original: Tensor | None, use: Use) -> _Sample:
    """Pairs an input's rows with the original ones, if they are surely of the same tokens."""
    cols = given.x.shape[-1]
    x = given.x.reshape(-1, cols).clone()
    is_paired = original is not None and original.shape == given.x.shape and not use.is_routed
    return _Sample(
        given._replace(x=x),
        original.reshape(-1, cols) if original is not None and is_paired else None,
        use.real if use.real is not None and len(use.real) == len(x) else None,
    )


def _routed(sample: _Sample) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Returns the rows that experts get, the original ones, their experts and their scores."""
    (x, experts, scores), original, real = sample
    assert experts is not None
    scores = torch.ones_like(experts, dtype=torch.float32) if scores is None else scores.float()
    scores = scores if real is None else scores.where(real[:, None], 0)
    original = x if original is None else original
    # Llama 4 gives every expert a row for every token, which is zero unless it was chosen.
    rows = x.any(1).nonzero()[:, 0]
    return x[rows], original[rows], experts[rows], scores[rows]


def _finite(matrix: ChosenMatrix) -> Tensor:
    weight = matrix.weight()
    if not weight.isfinite().all():
        raise SonicError(
            f"{matrix.name} has NaN or infinity, and only finite weights can be calibrated. "
            "Replace those values, as torch.nan_to_num does."
        )
    return weight
