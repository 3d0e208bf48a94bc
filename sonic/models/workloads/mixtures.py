"""The families of mixtures of experts that are described from config.json alone."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

from sonic.models.workloads.blocks import expert_count, routed_stages
from sonic.models.workloads.config_reader import ConfigReader
from sonic.planner.ir.node import ROUTER, Stage

_SIZES = (
    *("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers"),
    *("num_attention_heads", "num_key_value_heads", "num_local_experts", "num_experts_per_tok"),
)


class Mixture(NamedTuple):
    """Says how a family names the parts of its blocks, as its checkpoints do."""

    sizes: tuple[int | None, ...]
    """What transformers takes for each of the usual sizes, if a config leaves it out."""
    others: Mapping[str, int] = {}
    """The defaults of the keys that only this family has."""
    module: str = "mlp"
    router: str = "gate"
    has_biases: bool = False

    @property
    def defaults(self) -> dict[str, object]:
        return {**dict(zip(_SIZES, self.sizes, strict=True)), **self.others}


_LATENT = {
    "kv_lora_rank": 512,
    "q_lora_rank": 1536,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
}
_DEEPSEEK = {"moe_intermediate_size": 2048, "n_shared_experts": 1, "first_k_dense_replace": 3}
_INDEXED = _LATENT | _DEEPSEEK | {"index_topk": 2048, "index_head_dim": 128, "index_n_heads": 64}
_DEEPSEEK_V3 = Mixture((129280, 7168, 18432, 61, 128, 128, 256, 8), _LATENT | _DEEPSEEK)

MIXTURES = {
    "mixtral": Mixture((32000, 4096, 14336, 32, 32, 8, 8, 2), module="block_sparse_moe"),
    "qwen2_moe": Mixture(
        (151936, 2048, 5632, 24, 16, 16, 60, 4),
        {"moe_intermediate_size": 1408, "shared_expert_intermediate_size": 5632},
    ),
    "qwen3_moe": Mixture((151936, 2048, 6144, 24, 32, 4, 128, 8), {"moe_intermediate_size": 768}),
    "olmoe": Mixture((50304, 2048, 2048, 16, 16, None, 64, 8)),
    "deepseek_v2": Mixture(
        (102400, 4096, 11008, 32, 32, None, 64, None),
        _LATENT | {"moe_intermediate_size": 1407, "n_shared_experts": 2},
    ),
    "deepseek_v3": _DEEPSEEK_V3,
    "kimi_k2": _DEEPSEEK_V3,
    "deepseek_v32": _DEEPSEEK_V3._replace(others=_INDEXED),
    "glm4_moe": Mixture(
        (151552, 4096, 10944, 46, 96, 8, 128, 8),
        {"moe_intermediate_size": 1408, "n_shared_experts": 1, "first_k_dense_replace": 1},
    ),
    "glm_moe_dsa": Mixture(
        (154880, 6144, 12288, 78, 64, 64, 256, 8),
        _INDEXED
        | {"q_lora_rank": 2048, "qk_nope_head_dim": 192, "v_head_dim": 256, "index_n_heads": 32},
    ),
    "gpt_oss": Mixture(
        (201088, 2880, 2880, 36, 64, 8, 128, 4), {"head_dim": 64}, router="router", has_biases=True
    ),
    "llama4_text": Mixture(
        (202048, 5120, 8192, 48, 40, 8, 16, 1),
        {"head_dim": 128, "intermediate_size_mlp": 16384},
        module="feed_forward",
        router="router",
    ),
    "minimax_m2": Mixture(
        (200064, 3072, 1536, 62, 48, 8, 256, 8), {"head_dim": 128}, module="block_sparse_moe"
    ),
}


def feed_forward(config: ConfigReader, family: Mixture, block: str, index: int) -> Iterator[Stage]:
    """Yields the stages that follow a block's attention: experts, or else a plain MLP."""
    prefix = f"{block}.{family.module}"
    intermediate = config.number("intermediate_size")
    if not _has_experts(config, index):
        yield from config.gated_mlp(prefix, config.number("intermediate_size_mlp", intermediate))
        return
    width = config.number("moe_intermediate_size", intermediate)
    yield from routed_stages(config, prefix, family.router, width)
    if shared := config.number("n_shared_experts", 0, least=0):
        yield from config.gated_mlp(f"{prefix}.shared_experts", shared * width)
    elif config.values["model_type"] == "llama4_text":
        yield from config.gated_mlp(f"{prefix}.shared_expert", width)
    elif shared := config.number("shared_expert_intermediate_size", 0, least=0):
        yield from config.gated_mlp(f"{prefix}.shared_expert", shared)
        gate = config.layer(f"{prefix}.shared_expert_gate", 1, config.number("hidden_size"))
        yield Stage((replace(gate, untouchable=ROUTER),))


def _has_experts(config: ConfigReader, index: int) -> bool:
    if not expert_count(config) or index in config.listed("mlp_only_layers"):
        return False
    if kind := config.of_block("mlp_layer_types", index):
        return bool(kind == "sparse")
    if isinstance(config.values.get("moe_layers"), list):
        return index in config.listed("moe_layers")
    step = config.number("decoder_sparse_step", config.number("interleave_moe_layer_step", 1))
    is_in_step = (index + 1) % step == 0 and index % config.number("moe_layer_freq", 1) == 0
    return is_in_step and index >= config.number("first_k_dense_replace", 0, least=0)
