"""Describes each serving engine by a few overheads, and by its kind of all-reduce."""

from dataclasses import dataclass, replace

from sonic.core.dtypes import NarrowType
from sonic.core.narrow import Narrow


@dataclass(frozen=True)
class EngineOverheads:
    """Lists what an engine adds to the time that the machine's figures give.

    `sonic bench planner --only serving` fits them to public measurements, and prints them.
    """

    step_s: float
    """The host's time for each step that the GPU's work does not hide."""
    sequence_s: float
    """The host's time for each request in a step's batch: scheduling it, and detokenising."""
    static_step_s: float
    static_sequence_s: float
    """These replace `step_s` and `sequence_s` in static batches. Most are of 2024's releases."""
    request_s: float
    """The time from a request's arrival to the scheduler, and from its first token to the user."""
    prompt_token_s: float
    """What each token of the prompt adds to `request_s`, to be tokenised and copied."""
    eager_block_s: float
    """The host's time to launch one block without a CUDA graph, as a step with prefill does."""
    block_launches: float
    """The launch latencies of a block's norms, rotary embedding, activation and residuals."""
    activation_passes: float
    """How often the small operators of a block read or write each token's hidden features."""
    block_scale_slowdown: float
    """The factor on a library's linear layers whose scales change along each row."""
    dequantising_slowdown: float
    """The factor on experts that are widened, or scaled by block, outside tensor cores."""
    convoy_share: float
    """The share of requests that arrive together with all the others, and wait for their prefill.

    They spread out after the first round, unless their lengths are exactly equal and the scheduler
    puts prefill first. That is a benchmark's case and not a service's, so the engines share this.
    """

    def under(self, *, static: bool) -> "EngineOverheads":
        """Returns them with the host's times for this kind of load."""
        if not static:
            return self
        return replace(self, step_s=self.static_step_s, sequence_s=self.static_sequence_s)


@dataclass(frozen=True)
class Engine:
    """Holds all that the model of a step and of the load knows of an engine."""

    name: str
    overheads: EngineOverheads
    has_own_all_reduce: bool = True
    """Whether it has one-shot and two-shot kernels beside NCCL."""
    has_sonic_kernels: bool = False
    """Whether Sonic runs its collectives and dense weights. It always multiplies sparse ones."""

    static_loop: EngineOverheads | None = None
    """The overheads of the loop that runs its static batches, if that is not the engine itself."""

    def overheads_under(self, *, static: bool) -> EngineOverheads:
        if static and self.static_loop is not None:
            return self.static_loop
        return self.overheads.under(static=static)

    def rounding_of(self, narrow: Narrow | None) -> NarrowType | None:
        """Returns the type to which it rounds `x` for such a weight, unasked, on a PE that can."""
        if narrow is None or self.has_sonic_kernels:
            return None
        return narrow.type if narrow.type in (NarrowType.FP8, NarrowType.FP4) else None


STEP_TOKENS = 8192
"""The most prompt tokens in one step. A longer prompt is prefilled in chunks."""
MEMORY_SHARE = 0.9
"""The share of a PE's memory that an engine takes for weights, activations and the KV cache."""

POOLED = EngineOverheads(
    step_s=0.311e-3,
    sequence_s=7.06e-6,
    static_step_s=0.455e-3,
    static_sequence_s=14.6e-6,
    request_s=20.4e-3,
    prompt_token_s=1.08e-6,
    eager_block_s=0.344e-3,
    block_launches=3.8,
    activation_passes=9.39,
    block_scale_slowdown=1.21,
    dequantising_slowdown=1.14,
    convoy_share=0.191,
)
"""The overheads that suit all the measured engines best."""
_GENERATE = replace(
    POOLED,
    step_s=0.0,
    sequence_s=0.0,
    request_s=4e-3,
    prompt_token_s=0.0,
    eager_block_s=1.3e-3,
    block_launches=2.4,
    activation_passes=105.0,
)
"""`sonic.generate` launches steps ahead, which hides the host, and its prefill fuses nothing.

These were fitted to `sonic bench model --only decode --quick` on an H100.
"""
_VLLM = replace(
    POOLED,
    step_s=0.288e-3,
    static_step_s=1.96e-3,
    static_sequence_s=116e-6,
    request_s=24.5e-3,
    block_launches=3.71,
)
_SGLANG = replace(POOLED, step_s=0.304e-3, request_s=20.9e-3, block_launches=3.62)
_TRTLLM = replace(
    POOLED,
    step_s=0.269e-3,
    static_step_s=1.26e-3,
    static_sequence_s=24.8e-6,
    request_s=22.6e-3,
    block_launches=3.19,
)

ENGINES = {
    "sonic": Engine("sonic", POOLED, has_sonic_kernels=True, static_loop=_GENERATE),
    "vllm": Engine("vllm", _VLLM),
    "sglang": Engine("sglang", _SGLANG),
    "trtllm": Engine("trtllm", _TRTLLM),
}
