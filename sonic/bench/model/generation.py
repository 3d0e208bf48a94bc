"""Times whole calls of `sonic.generate` and `model.generate` on transformers' Llama."""

import gc
import statistics
import tempfile
import time
import timeit
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from sonic.api.plan import plan
from sonic.bench.harness import Measurement, Verdict, relative_distance
from sonic.core.errors import SonicError, SonicWarning
from sonic.core.formatting import format_bytes, format_seconds
from sonic.models.generation.generate import generate
from sonic.models.optimize import optimize
from sonic.models.prune.model import prune_
from sonic.models.quantized.model import quantize_
from sonic.planner.ir.model_plan import ModelPlan
from sonic.planner.ir.workload import Workload
from sonic.planner.serving.result import Serving

_DENSE = "dense"
_TARGETS = {"2:4": (1.5, 1.7), "2:4 fp8": (2.0, 2.3), "2:4 int4": (2.4, 2.8)}
"""The least speed-ups over the dense model: through the same loop, and at transformers' best."""
_PREDICTION_ERROR = 0.1
_SONIC = "sonic.generate"
_PLAIN = "model.generate"
_COMPILED = "model.generate, compiled"
_REPEATS = 3
_ENOUGH_S = 5.0
"""A call is not repeated once it has been timed for so long."""
_LARGEST_ERROR = 0.25
"""The most relative error in the logits after 32 blocks in bf16. A wrong weight gives about 1."""


@dataclass(frozen=True)
class GenerationCase:
    """The sizes of a model and of its requests. The defaults are those of Llama 3 at 8B."""

    layers: int = 32
    hidden: int = 4096
    wide: int = 14336
    heads: int = 32
    key_heads: int = 8
    vocabulary: int = 128256
    input_tokens: int = 512
    output_tokens: int = 256
    batches: tuple[int, ...] = (1, 16)


@dataclass(frozen=True)
class GenerationTime(Measurement):
    """The wall-clock time of one call, from the prompts to the last token."""

    file = "generation.jsonl"
    weights: str
    blocks: int
    call: str
    batch: int
    seconds: float
    first_seconds: float
    """The time of the first call, which compiles."""
    tokens_per_second: float
    weight_bytes: int
    relative_error: float
    """The error of a decode step's logits, against the same weights before `optimize`."""
    prefill_seconds: float | None
    """The time of a call for one token, which tells an error in the prefill from one in a step."""
    predicted_seconds: float | None
    """The time of a request in the plan for serving with Sonic."""
    predicted_prefill_seconds: float | None
    warnings: list[str]

    @property
    def is_wrong(self) -> bool:
        return not self.relative_error < _LARGEST_ERROR

    def row(self) -> dict[str, str]:
        times = {
            "time": self.seconds,
            "predicted": self.predicted_seconds,
            "prefill": self.prefill_seconds,
            "predicted prefill": self.predicted_prefill_seconds,
            "first call": self.first_seconds,
        }
        return {
            "weights": self.weights,
            "call": self.call,
            "batch": str(self.batch),
            **{name: "" if one is None else format_seconds(one) for name, one in times.items()},
            "tokens/s": f"{self.tokens_per_second:,.0f}",
            "memory": format_bytes(self.weight_bytes),
            "error": f"{self.relative_error:.1e}",
            "warnings": " ".join(self.warnings),
        }


def measure_generation(case: GenerationCase, device: torch.device) -> Iterator[GenerationTime]:
    """Times each form of the weights in turn, with one model on the device at a time."""
    for weights in (_DENSE, *_TARGETS):
        yield from _measure_form(case, weights, device)
        gc.collect()
        torch.cuda.empty_cache()


def _measure_form(
    case: GenerationCase, weights: str, device: torch.device
) -> Iterator[GenerationTime]:
    sparsity, _, narrow = weights.partition(" ")
    model = _llama(case, device)
    prompts = torch.randint(case.vocabulary, (max(case.batches), case.input_tokens), device=device)
    if weights != _DENSE:
        prune_(model, sparsity)
    if narrow:
        quantize_(model, narrow)
    # The first new token is made to be this one, whatever the rounding.
    checked = {
        "sequence_bias": [[[1], 1e4]],
        "return_dict_in_generate": True,
        "output_logits": True,
    }
    with torch.no_grad():
        extended = torch.cat((prompts[:1], prompts.new_ones(1, 1)), 1)
        expected = model(extended, logits_to_keep=1).logits[0, -1].cpu()
    calls = {_SONIC: partial(generate, model), _PLAIN: model.generate}
    if weights == _DENSE:
        calls[_COMPILED] = partial(model.generate, cache_implementation="static")
    else:
        steps = dict.fromkeys(case.batches, case.output_tokens)
        prefills = {batch * case.input_tokens: 1 for batch in case.batches}
        optimize(model, "local", batch=steps | prefills, shards=1, device=device)
    weight_bytes = sum(one.nbytes for one in (*model.parameters(), *model.buffers()))
    for name, call in calls.items():
        for batch in case.batches:
            if name == _COMPILED:
                # A second batch size would otherwise be compiled as a dynamic one, which is slower.
                torch.compiler.reset()
            request = partial(
                call, prompts[:batch], do_sample=False, max_new_tokens=case.output_tokens
            )
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always", SonicWarning)
                start = time.perf_counter()
                found = request(**checked).logits[1][0].cpu()
                first_seconds = time.perf_counter() - start
                seconds = _median_seconds(request)
            prefill_seconds = predicted = None
            if name == _SONIC:
                prefill_seconds = _median_seconds(partial(request, max_new_tokens=1))
                predicted = _predicted(model, case, weights, batch)
            yield GenerationTime(
                weights=weights,
                blocks=case.layers,
                call=name,
                batch=batch,
                seconds=seconds,
                first_seconds=first_seconds,
                tokens_per_second=batch * case.output_tokens / seconds,
                weight_bytes=weight_bytes,
                relative_error=relative_distance(found, expected),
                prefill_seconds=prefill_seconds,
                predicted_seconds=predicted.request_seconds if predicted else None,
                predicted_prefill_seconds=predicted.ttft_seconds if predicted else None,
                warnings=sorted({str(w.message) for w in caught if w.category is SonicWarning}),
            )


def _llama(case: GenerationCase, device: torch.device) -> Any:
    """Builds a model with random weights in bf16, and with no token at which it stops."""
    try:
        from transformers import AutoModelForCausalLM, LlamaConfig
    except ImportError as error:
        raise SonicError("timing needs transformers. Install sonic-planner[models].") from error
    config = LlamaConfig(
        num_hidden_layers=case.layers,
        hidden_size=case.hidden,
        intermediate_size=case.wide,
        num_attention_heads=case.heads,
        num_key_value_heads=case.key_heads,
        vocab_size=case.vocabulary,
        max_position_embeddings=8192,
        bos_token_id=None,
        eos_token_id=None,
        # Larger weights make attention so sharp that a deep model magnifies every rounding.
        initializer_range=0.5 * case.hidden**-0.5,
    )
    torch.manual_seed(0)
    with device:
        return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


def _median_seconds(call: Callable[[], Tensor]) -> float:
    times: list[float] = []
    while len(times) < _REPEATS and sum(times) < _ENOUGH_S:
        times.append(timeit.timeit(lambda: call().cpu(), number=1))
    return statistics.median(times)


def _predicted(model: Any, case: GenerationCase, weights: str, batch: int) -> Serving:
    sparsity, _, narrow = weights.partition(" ")
    with tempfile.TemporaryDirectory(prefix="sonic-") as folder:
        model.config.save_pretrained(folder)
        workload = Workload.from_model(folder, sparsity=sparsity, weights=narrow or None)
    served = plan(
        workload,
        "local",
        input_tokens=case.input_tokens,
        output_tokens=case.output_tokens,
        users=batch,
        static=True,
        engine="sonic",
        tp=1,
        pp=1,
        dp=1,
    )
    assert isinstance(served, ModelPlan)
    assert served.serving is not None
    return served.serving


def generation_verdicts(times: Sequence[GenerationTime]) -> Iterator[Verdict]:
    """Compares each call with the dense model's, and with its prediction."""
    dense = {(one.call, one.batch): one.seconds for one in times if one.weights == _DENSE}
    for one in times:
        case = f"{one.blocks} blocks, {one.weights}, batch {one.batch}"
        ratios = {}
        if one.weights != _DENSE and one.call == _SONIC:
            same, best = _TARGETS[one.weights]
            fastest = min(dense[call, one.batch] for call in (_PLAIN, _COMPILED))
            ratios["over dense sonic.generate"] = dense[_SONIC, one.batch], same
            ratios["over the fastest dense model.generate"] = fastest, best
        elif one.weights != _DENSE:
            ratios["model.generate, over dense"] = dense[_PLAIN, one.batch], 1.0
        for name, (seconds, target) in ratios.items():
            yield Verdict(f"{case}: {name}", seconds / one.seconds, target, "ratio", at_least=True)
        if one.predicted_seconds is not None:
            error = abs(one.predicted_seconds / one.seconds - 1)
            yield Verdict(f"{case}: error of the plan", error, _PREDICTION_ERROR)
