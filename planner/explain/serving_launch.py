"""Writes the command that starts an engine with a plan's degrees."""

from collections.abc import Iterator
from typing import NamedTuple

from sonic.core.formatting import counted
from sonic.planner.ir.model_plan import ModelPlan
from sonic.planner.serving.result import Replica, Serving
from sonic.topologies.machine import positions_of
from sonic.topologies.network.routes import pair_route
from sonic.topologies.tree import LinkKind, Module

ENGINE_TITLES = {"sonic": "Sonic", "vllm": "vLLM", "sglang": "SGLang", "trtllm": "TensorRT-LLM"}


class _EngineFlags(NamedTuple):
    """Holds one engine's spelling of each setting, with {} for its value."""

    command: str
    tp: str
    pp: str
    ep: str
    dp: str
    length: str
    batch: str
    fp8_cache: str
    partition: str
    """The environment variable that gives the blocks of each stage."""


_FLAGS = {
    "vllm": _EngineFlags(
        "vllm serve MODEL",
        "--tensor-parallel-size {}",
        "--pipeline-parallel-size {}",
        "--enable-expert-parallel",
        "--data-parallel-size {}",
        "--max-model-len {}",
        "--max-num-seqs {}",
        "--kv-cache-dtype fp8",
        "VLLM_PP_LAYER_PARTITION",
    ),
    "sglang": _EngineFlags(
        "python -m sglang.launch_server --model-path MODEL",
        "--tp-size {}",
        "--pp-size {}",
        "--ep-size {}",
        "--dp-size {}",
        "--context-length {}",
        "--max-running-requests {}",
        "--kv-cache-dtype fp8_e4m3",
        "SGLANG_PP_LAYER_PARTITION",
    ),
    "trtllm": _EngineFlags(
        "trtllm-serve MODEL",
        "--tp_size {}",
        "--pp_size {}",
        "--ep_size {}",
        "",
        "--max_seq_len {}",
        "--max_batch_size {}",
        "",
        "",
    ),
}
_MOST_COMMANDS = 4
_SPARE_TOKENS = 16
"""Engines refuse a request that fills the context to its last few tokens."""


def launch_lines(plan: ModelPlan, serving: Serving) -> Iterator[str]:
    """Yields how to start the plan. Only Sonic can start that of a sparse model."""
    engine = serving.asked.engine
    if engine == "sonic":
        if reason := serving.why_unrunnable():
            yield reason
        else:
            ranks = f" on each of {serving.pe_count:,} ranks" if serving.pe_count > 1 else ""
            yield f"To run it, call sonic.optimize(model, plan){ranks}."
    if any(layer.pattern not in (None, "dense") for layer in plan.layers):
        return
    if engine == "sonic":
        yield "The same degrees on vLLM, whose times engine=vllm predicts:"
        engine = "vllm"
    else:
        yield f"To start it on {ENGINE_TITLES[engine]}:"
    yield from (f"  {line}" for line in _commands(plan, serving, engine))


def _commands(plan: ModelPlan, serving: Serving, engine: str) -> Iterator[str]:
    flags = _FLAGS[engine]
    replicas = sorted(serving.replicas, key=lambda one: -one.running)
    # Replicas that differ only by one user share a command.
    kinds: dict[Replica, int] = {}
    for one in replicas:
        alike = (kind for kind in kinds if kind.stage_layers == one.stage_layers)
        kind = next((kind for kind in alike if kind.running - one.running <= 1), one)
        kinds[kind] = kinds.get(kind, 0) + 1
    # With experts, an engine's own DP flag would spread them over all the replicas.
    has_dp_flag = flags.dp and serving.pp == 1 and not plan.experts
    is_together = has_dp_flag and len(kinds) == 1 and not _spans_hosts(plan, serving.pes)
    if serving.dp == 1 or is_together:
        yield from _command(plan, serving, engine, replicas[0], is_alone=True)
    else:
        yield "# Each replica is a server, with its own devices and port, behind a load balancer."
        for kind, count in list(kinds.items())[:_MOST_COMMANDS]:
            yield f"# Start {counted(count, 'server')} for {counted(kind.users, 'user')} at most:"
            yield from _command(plan, serving, engine, kind, is_alone=False)
        if len(kinds) > _MOST_COMMANDS:
            yield "# The others follow plan.serving.replicas."
    cache = serving.asked.kv_dtype
    if cache not in (None, "fp8", plan.dtype):
        yield f"# No flag here gives it a KV cache in {cache}."
    if plan.narrows:
        yield "# MODEL must be a checkpoint that is quantised as planned."
    if _spans_hosts(plan, sum(replicas[0].stages, ())):
        yield "# A server that spans hosts also needs the engine's own flags for several nodes."


def _command(
    plan: ModelPlan, serving: Serving, engine: str, replica: Replica, *, is_alone: bool
) -> Iterator[str]:
    """Yields the lines that start one server. If it `is_alone`, it runs all the replicas."""
    dp = serving.dp if is_alone else 1
    flags = _FLAGS[engine]
    asked = serving.asked
    words = [flags.command, flags.tp.format(serving.tp)]
    degrees = (flags.pp, serving.pp), (flags.ep, serving.ep), (flags.dp, dp)
    words += [flag.format(degree) for flag, degree in degrees if degree > 1]
    words.append(flags.length.format(asked.tokens + _SPARE_TOKENS))
    words.append(flags.batch.format(replica.running * (dp if engine == "sglang" else 1)))
    in_file = []
    if asked.kv_dtype == "fp8":
        words.append(flags.fp8_cache)
        in_file += [] if flags.fp8_cache else ["kv_cache_config: {dtype: fp8}"]
    layers = replica.stage_layers
    if len(set(layers)) > 1 and flags.partition:
        words.insert(0, f"{flags.partition}={','.join(map(str, layers))}")
    elif len(set(layers)) > 1:
        in_file.append(f"pp_partition: {list(layers)}")
    visible = _positions(plan, serving.pes)
    root = plan.machine.root
    is_chosen = is_alone and visible != list(range(len(visible)))
    if is_chosen and not _crosses_network(root, 0, root.size - 1):
        words.insert(0, f"CUDA_VISIBLE_DEVICES={','.join(map(str, visible))}")
    if in_file:
        words.append("--extra_llm_api_options options.yaml")
        yield f"echo '{{{', '.join(in_file)}}}' > options.yaml"
    yield " ".join(filter(None, words))


def _positions(plan: ModelPlan, pes: tuple[int, ...]) -> list[int]:
    """Returns the numbers that PEs had before any were selected."""
    positions = positions_of(plan.machine)
    return [positions[pe] for pe in pes]


def _spans_hosts(plan: ModelPlan, pes: tuple[int, ...]) -> bool:
    positions = _positions(plan, pes)
    return _crosses_network(plan.machine.root, min(positions), max(positions))


def _crosses_network(root: Module, first: int, last: int) -> bool:
    route = pair_route(root, first, last) if first != last else ()
    return any(crossing.link.kind is LinkKind.NETWORK for crossing in route)
