"""Times calibrated pruning and quantising of a large model. Random weights take the same work."""

import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from sonic.bench.harness import Measurement, Verdict
from sonic.core.formatting import format_bytes, format_seconds
from sonic.models.prune.model import prune_
from sonic.models.quantized.model import quantize_

LLAMA_3_8B = {
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
}
_BLOCKS = 32
_QUICK_BLOCKS = 3
"""A quick run has the fewest blocks that are replayed one at a time, as a whole model's are."""
_TARGET_S = 15 * 60


@dataclass(frozen=True)
class CalibrationTime(Measurement):
    """The time that one call of `prune_` or `quantize_` took."""

    file = "calibration.jsonl"
    change: str
    blocks: int
    tokens: int
    seconds: float
    peak_bytes: int

    def row(self) -> dict[str, str]:
        return {
            "change": self.change,
            "blocks": str(self.blocks),
            "tokens": f"{self.tokens:,}",
            "took": format_seconds(self.seconds),
            "peak": format_bytes(self.peak_bytes),
        }

    def verdict(self) -> Verdict:
        """Scales the time to all the blocks, which overstates what comes before and after them."""
        seconds = self.seconds * _BLOCKS / self.blocks
        return Verdict(
            f"calibrating {_BLOCKS} blocks to {self.change}", seconds, _TARGET_S, "seconds"
        )


def measure_calibration(
    device: torch.device,
    *,
    quick: bool,
    sizes: Mapping[str, Any] = LLAMA_3_8B,
    batches: tuple[int, int] = (128, 2048),
) -> Iterator[CalibrationTime]:
    """Prunes a Llama and then quantises it, on so many `batches` of so many tokens."""
    from transformers import AutoModelForCausalLM, LlamaConfig

    blocks = _QUICK_BLOCKS if quick else _BLOCKS
    config = LlamaConfig(**sizes, num_hidden_layers=blocks)
    with device:
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    tokens = torch.randint(config.vocab_size, batches)
    is_gpu = device.type == "cuda"
    for change, how in ((prune_, "2:4@50%"), (prune_, "2:4"), (quantize_, "int4")):
        if is_gpu:
            torch.cuda.reset_peak_memory_stats(device)
        start = time.perf_counter()
        change(model, how, calibration=tokens.split(1))
        if is_gpu:
            torch.cuda.synchronize(device)
        peak = torch.cuda.max_memory_allocated(device) if is_gpu else 0
        yield CalibrationTime(how, blocks, tokens.numel(), time.perf_counter() - start, peak)
