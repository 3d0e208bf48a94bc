"""Builds the stages of a block's attention and of its experts, from a config."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import replace

from sonic.core.errors import SonicError
from sonic.core.experts import MOST_EXPERTS, Experts
from sonic.models.workloads.config_reader import ConfigReader
from sonic.planner.ir.architecture import Attention, Indexer, Latent
from sonic.planner.ir.hidden_units import HiddenUnits, UnitRows
from sonic.planner.ir.node import ROUTER, Node, Stage
from sonic.planner.ir.usage import whole_number

_COUNT_KEYS = ("n_routed_experts", "num_experts", "num_local_experts")
TOP_K_KEYS = ("num_experts_per_tok", "experts_per_token", "moe_topk", "moe_k", "top_k_experts")
_BLOCK = re.compile(r".*?\.(\d+)\.")
ROUTER_NAMES = ("gate", "router")


def is_router(name: str, parents: Iterable[str]) -> bool:
    """Tells whether a layer is, or is within, the router of any of these holders of experts."""
    routers = tuple(f"{parent}.{one}.".lstrip(".") for parent in parents for one in ROUTER_NAMES)
    return f"{name}.".startswith(routers)


def block_named(name: str) -> str | None:
    """Returns the part of a layer's or a tensor's name up to its block's number, with the dot."""
    match = _BLOCK.match(f"{name}.")
    return match[0] if match else None


def block_number(name: str) -> int:
    """Returns the number of the block that a layer or a tensor is in, or 0 if it is in none."""
    match = _BLOCK.match(f"{name}.")
    return int(match[1]) if match else 0


def grouped_attention(
    config: ConfigReader, prefix: str, index: int, *, is_stacked: bool = False
) -> tuple[Attention, list[Stage]]:
    """Describes grouped-query attention, whose three projections may be stacked in one layer."""
    hidden = config.number("hidden_size")
    heads = config.number("num_attention_heads")
    group = config.quotient("num_attention_heads", "num_key_value_heads")
    size = config.number("head_dim", hidden // heads)
    kv_width = heads // group * size
    qkv = {"q_proj": heads * size, "k_proj": kv_width, "v_proj": kv_width}
    if is_stacked:
        qkv = {"qkv_proj": sum(qkv.values())}
    units = HiddenUnits.attention(heads, size, group, stacked=is_stacked)
    stages = config.parallel_stages(prefix, units, hidden, qkv, "o_proj")
    return Attention(heads, heads // group, size, config.window(index)), list(stages)


def latent_attention(
    config: ConfigReader, prefix: str, index: int
) -> tuple[Attention, list[Stage]]:
    """Describes DeepSeek's attention, which projects down to latent vectors and up to its heads."""
    hidden = config.number("hidden_size")
    heads = config.number("num_attention_heads")
    q_rank = config.number("q_lora_rank", 0, least=0)
    plain_size = config.number("qk_nope_head_dim")
    latent = Latent(*map(config.number, ("kv_lora_rank", "qk_rope_head_dim", "v_head_dim")))
    q_size = plain_size + latent.rope_size
    kv_size = plain_size + latent.value_size

    def layer(name: str, rows: int, cols: int) -> Node:
        return config.layer(f"{prefix}.{name}", rows, cols)

    down = [layer("q_a_proj", q_rank, hidden)] if q_rank else []
    down.append(layer("kv_a_proj_with_mqa", latent.kv_rank + latent.rope_size, hidden))
    stages = [Stage(tuple(down))]
    indexer = None
    if "index_topk" in config.values:
        indexer = Indexer(*map(config.number, ("index_n_heads", "index_head_dim", "index_topk")))
    if indexer and config.of_block("indexer_types", index) != "shared":
        keys = layer("indexer.wk", indexer.head_size, hidden)
        weights = layer("indexer.weights_proj", indexer.heads, hidden)
        queries = layer("indexer.wq_b", indexer.heads * indexer.head_size, q_rank or hidden)
        stages += [Stage((keys, weights)), Stage((queries,))]
    up = (
        layer("q_b_proj" if q_rank else "q_proj", heads * q_size, q_rank or hidden),
        layer("kv_b_proj", heads * kv_size, latent.kv_rank),
    )
    sections = UnitRows(0, 0, q_size), UnitRows(1, 0, kv_size)
    units = HiddenUnits(heads, latent.value_size, sections, is_attention=True)
    stages.append(Stage(up, units, may_share_launch=False))
    stages.append(Stage((layer("o_proj", hidden, heads * latent.value_size),)))
    return Attention(heads, heads, q_size, None, latent, indexer), stages


def expert_count(config: ConfigReader) -> int:
    """Returns the number of routed experts, under whichever key gives it, or else 0."""
    key = config.first_given(_COUNT_KEYS)
    return config.number(key, least=0) if key else 0


def experts_layer(config: ConfigReader, name: str, count: int, hidden: int, width: int) -> Node:
    key = config.first_given(TOP_K_KEYS) or TOP_K_KEYS[0]
    # Hunyuan lists a number for each block.
    own = config.of_block(key, block_number(name))
    top_k = config.number(key) if own is None else whole_number(own, f'{config.where}: "{key}"')
    if not top_k <= count <= MOST_EXPERTS:
        raise SonicError(
            f'{config.where}: has {count:,} experts, and "{key}" is {top_k}. Give from {top_k} '
            f"to {MOST_EXPERTS:,} experts."
        )
    return Node.of_experts(name, Experts(count, top_k, hidden, width), config.dtype)


def routed_stages(config: ConfigReader, prefix: str, router: str, width: int) -> Iterator[Stage]:
    """Yields the router, which stays whole, and then the experts."""
    hidden = config.number("hidden_size")
    count = expert_count(config)
    yield Stage((replace(config.layer(f"{prefix}.{router}", count, hidden), untouchable=ROUTER),))
    yield Stage((experts_layer(config, f"{prefix}.experts", count, hidden, width),))
