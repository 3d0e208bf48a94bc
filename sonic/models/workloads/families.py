"""Describes the layers of common language models from config.json alone, without torch."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from sonic.core.formatting import enumerated
from sonic.io.model_folder import dtype_in
from sonic.models.workloads.blocks import grouped_attention, latent_attention
from sonic.models.workloads.config_reader import ConfigReader
from sonic.models.workloads.mixtures import MIXTURES, feed_forward
from sonic.planner.ir.architecture import Architecture, Attention, TransformerBlock
from sonic.planner.ir.hidden_units import HiddenUnits
from sonic.planner.ir.node import ROUTER, Stage
from sonic.planner.ir.workload import ModelWorkload


class _LlamaDefaults(NamedTuple):
    """What transformers takes for the keys that the config of a Llama-like model leaves out."""

    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int | None = None
    """None gives each attention head its own keys and values."""
    head_dim: int | None = None
    """None shares `hidden_size` among the heads."""
    tie_word_embeddings: bool = False


class _Gpt2Defaults(NamedTuple):
    """What transformers takes for the keys that a GPT-2 config leaves out."""

    vocab_size: int = 50257
    n_positions: int = 1024
    n_embd: int = 768
    n_layer: int = 12
    n_head: int = 12
    tie_word_embeddings: bool = True


_DEFAULTS: dict[str, _LlamaDefaults | _Gpt2Defaults] = {
    "llama": _LlamaDefaults(32000, 4096, 11008, 32, 32),
    "mistral": _LlamaDefaults(32000, 4096, 14336, 32, 32, 8),
    "qwen2": _LlamaDefaults(151936, 4096, 22016, 32, 32, 32),
    "granite": _LlamaDefaults(32000, 4096, 11008, 32, 32),
    "olmo": _LlamaDefaults(50304, 4096, 11008, 32, 32),
    "cohere": _LlamaDefaults(256000, 8192, 22528, 40, 64, tie_word_embeddings=True),
    "smollm3": _LlamaDefaults(128256, 2048, 11008, 36, 16, 4, tie_word_embeddings=True),
    "qwen3": _LlamaDefaults(151936, 4096, 22016, 32, 32, 32, 128),
    "gemma": _LlamaDefaults(256000, 3072, 24576, 28, 16, 16, 256, tie_word_embeddings=True),
    "gemma2": _LlamaDefaults(256000, 2304, 9216, 26, 8, 4, 256, tie_word_embeddings=True),
    "gemma3_text": _LlamaDefaults(262208, 2304, 9216, 26, 8, 4, 256, tie_word_embeddings=True),
    "phi3": _LlamaDefaults(32064, 3072, 8192, 32, 32),
    "gpt2": _Gpt2Defaults(),
}
FAMILIES = tuple(_DEFAULTS)
"""The values of `model_type` without experts that are described here, with no transformers."""
_GPT2_KEYS = {
    "hidden_size": "n_embd",
    "max_position_embeddings": "n_positions",
    "num_attention_heads": "n_head",
    "num_hidden_layers": "n_layer",
}
"""A GPT-2 config may give these sizes under the usual keys, which then replace its own."""
_TRANSPOSED = ("gpt2",)
"""The families whose layers, other than the head, are stored as [in, out]."""
_COMPOSITES = ("llama4", "kimi_k25")
"""The multimodal families of which only the language model, in "text_config", is described."""
_LANGUAGE_MODEL = "model.language_model"

_Described = tuple[list[Stage], Architecture, int]
"""A model's stages and blocks, and the number of elements in its embeddings, norms and biases."""


def _llama(config: ConfigReader, root: str) -> _Described:
    kind = config.values["model_type"]
    mixture = MIXTURES.get(kind)
    hidden = config.number("hidden_size")
    intermediate = config.number("intermediate_size")
    depth = config.depth("num_hidden_layers")
    stages: list[Stage] = []
    blocks = []
    for index in range(depth):
        prefix = f"{root}.layers.{index}"
        name = f"{prefix}.self_attn"
        if mixture and "kv_lora_rank" in mixture.others:
            attention, own = latent_attention(config, name, index)
        else:
            attention, own = grouped_attention(config, name, index, is_stacked=kind == "phi3")
        if mixture:
            own += feed_forward(config, mixture, prefix, index)
        elif kind == "phi3":
            units = HiddenUnits.mlp(intermediate, stacked=2)
            gate_up = {"gate_up_proj": 2 * intermediate}
            own += config.parallel_stages(f"{prefix}.mlp", units, hidden, gate_up, "down_proj")
        else:
            own += config.gated_mlp(f"{prefix}.mlp", intermediate)
        blocks.append(TransformerBlock(attention, range(len(stages), len(stages) + len(own))))
        stages += own
    stages.append(config.head("lm_head", hidden))
    vocabulary = config.number("vocab_size")
    elements = hidden * (vocabulary + 2 * depth + 1)
    for layer in (stage.layers[0] for stage in stages if mixture):
        if layer.untouchable == ROUTER:
            elements += layer.shape[0] * hidden
        elif layer.experts and mixture and mixture.has_biases:
            elements += layer.experts.count * (2 * layer.experts.width + hidden)
    return stages, Architecture(hidden, vocabulary, tuple(blocks), context=config.context), elements


def _gpt2(config: ConfigReader) -> _Described:
    hidden = config.number("n_embd")
    head_dim = config.quotient("n_embd", "n_head")
    intermediate = config.number("n_inner", 4 * hidden)
    depth = config.depth("n_layer")
    attention = HiddenUnits.attention(hidden // head_dim, head_dim, stacked=True)
    qkv = {"c_attn": 3 * hidden}
    mlp = HiddenUnits.mlp(intermediate)
    up = {"c_fc": intermediate}
    stages: list[Stage] = []
    for index in range(depth):
        prefix = f"transformer.h.{index}"
        stages += config.parallel_stages(f"{prefix}.attn", attention, hidden, qkv, "c_proj")
        stages += config.parallel_stages(f"{prefix}.mlp", mlp, hidden, up, "c_proj")
    stages.append(config.head("lm_head", hidden))
    embeddings = config.number("vocab_size") + config.number("n_positions")
    heads = Attention(attention.units, attention.units, head_dim)
    blocks = tuple(
        TransformerBlock(heads, range(4 * index, 4 * index + 4)) for index in range(depth)
    )
    architecture = Architecture(hidden, config.number("vocab_size"), blocks, context=config.context)
    return stages, architecture, hidden * (embeddings + 2) + depth * (9 * hidden + intermediate)


def language_config(config: Mapping[str, Any]) -> Mapping[str, Any]:
    """Returns the part of a multimodal model's config that is its language model's, or else all."""
    text = config.get("text_config")
    return text if isinstance(text, Mapping) else config


def is_mixture(config: Mapping[str, Any]) -> bool:
    """Tells whether a config is that of a language model of one of the `MIXTURES`."""
    if config.get("model_type") in _COMPOSITES:
        config = language_config(config)
    return config.get("model_type") in tuple(MIXTURES) and _is_plain(config)


def is_known(config: Mapping[str, Any]) -> bool:
    """Tells whether a config is that of a plain language model that is described here."""
    return is_mixture(config) or (config.get("model_type") in FAMILIES and _is_plain(config))


def _is_plain(config: Mapping[str, Any]) -> bool:
    classes = config.get("architectures") or ["ForCausalLM"]
    is_causal = isinstance(classes, list) and str(classes[0]).endswith(("CausalLM", "LMHeadModel"))
    return is_causal and not config.get("add_cross_attention")


def renamed_key(key: str) -> str:
    """Turns a multimodal checkpoint's name for a tensor into the workload's."""
    if key.startswith("language_model.model."):
        return _LANGUAGE_MODEL + key.removeprefix("language_model.model")
    return key.removeprefix("language_model.")


def dense_workload(name: str, values: Mapping[str, Any], where: str) -> ModelWorkload:
    """Describes the model with these config `values`, as if its weights had no zeros."""
    dtype = dtype_in(values)
    notes = []
    root = "model"
    if values["model_type"] in _COMPOSITES:
        values = language_config(values)
        root = _LANGUAGE_MODEL
        notes.append("Only its language model is planned.")
    kind = values["model_type"]
    if kind == "gpt2":
        renamed = {own: values[usual] for usual, own in _GPT2_KEYS.items() if usual in values}
        values = {**values, **renamed}
    if kind in MIXTURES:
        defaults = {"tie_word_embeddings": False, **MIXTURES[kind].defaults}
        if values.get("num_nextn_predict_layers") or values.get("use_mtp"):
            notes.append("Its layers for multi-token prediction are left out.")
    else:
        defaults = _DEFAULTS[kind]._asdict()
    defaulted = tuple(key for key in defaults if key not in values and type(defaults[key]) is int)
    config = ConfigReader({**defaults, **values}, defaulted, where, dtype)
    stages, architecture, elements = _gpt2(config) if kind == "gpt2" else _llama(config, root)
    has_count = values.keys() & {"n_routed_experts", "num_experts"}
    if silent := [key for key in defaulted if not (has_count and key == "num_local_experts")]:
        sizes = enumerated([f"{key} = {defaults[key]}" for key in silent], len(silent))
        notes.append(
            f'Where its config is silent, it has the defaults of a "{kind}" model: {sizes}.'
        )
    return ModelWorkload(
        name,
        tuple(stages),
        dtype,
        elements * dtype.nbytes,
        notes=tuple(notes),
        architecture=architecture,
    )


def transposed_layers(config: Mapping[str, Any], workload: ModelWorkload) -> frozenset[str]:
    """Returns the names of the layers that a checkpoint of this family stores as [in, out]."""
    if config["model_type"] not in _TRANSPOSED:
        return frozenset()
    return frozenset(layer.name for layer in workload.layers if not layer.is_head)
