"""A mixture of experts is read from its config or its checkpoint as transformers builds it."""

import pytest
import torch
from safetensors.torch import load_file, save_file

import sonic
from sonic.models.workloads import families
from sonic.models.workloads.mixtures import MIXTURES
from tests.models.zoo import GPU, tiny_config
from tests.planner.models import folder_with

transformers = pytest.importorskip("transformers")

TINY = {"vocab_size": 64, "hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2}
TINY |= {"num_attention_heads": 4, "num_key_value_heads": 4, "num_experts_per_tok": 2}
TINY |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None}
SMALL = {
    "mixtral": {"num_local_experts": 4},
    "qwen3_moe": {"num_experts": 4, "moe_intermediate_size": 256},
    "deepseek_v3": {"n_routed_experts": 4, "moe_intermediate_size": 256, "q_lora_rank": None}
    | {"first_k_dense_replace": 1, "n_group": 1, "topk_group": 1, "kv_lora_rank": 32},
    "gpt_oss": {"num_local_experts": 4},
    "llama4_text": {"num_local_experts": 4, "intermediate_size_mlp": 128},
    "phimoe": {"num_local_experts": 4},
    "aria_text": {"moe_num_experts": 4},
}


def config_of(kind, **values):
    if kind not in transformers.CONFIG_MAPPING:
        pytest.skip(f"this transformers has no {kind}")
    return transformers.AutoConfig.for_model(kind, **values)


def weight_bytes(workload):
    planned = (layer.dense_bytes for layer in workload.layers if not layer.untouchable)
    return workload.other_bytes + sum(planned)


def windows(workload):
    return [block.attention.window for block in workload.architecture.blocks]


@pytest.mark.parametrize("kind", sorted(MIXTURES.keys() - {"kimi_k2"}))
def test_a_config_alone_gives_the_weights_that_transformers_builds(kind):
    given = {"num_hidden_layers": 4, "num_experts_per_tok": 2, "max_position_embeddings": 1 << 20}
    config = config_of(kind, **given)
    ours, whole = (
        families.dense_workload("model", values, "config.json")
        for values in ({"model_type": kind, **given}, config.to_dict())
    )
    assert (ours.stages, ours.architecture) == (whole.stages, whole.architecture)
    with torch.device("meta"):
        shapes = {
            name: tuple(parameter.shape)
            for name, parameter in transformers.AutoModelForCausalLM.from_config(
                config
            ).named_parameters()
        }
    for layer in ours.layers:
        name = layer.name.replace("block_sparse_moe", "mlp")
        assert layer.experts or shapes[f"{name}.weight"] == layer.shape
    elements = sum(torch.Size(shape).numel() for shape in shapes.values())
    assert weight_bytes(ours) == pytest.approx(2 * elements, rel=1e-4)


@pytest.mark.parametrize("kind", ["gemma2", "gemma3_text", "gpt_oss", "llama4_text", "qwen2"])
def test_windows_are_those_of_transformers(kind):
    given = {"num_hidden_layers": 12, "use_sliding_window": True, "max_window_layers": 5}
    given |= {"sliding_window": 96, "attention_chunk_size": 96}
    found = families.dense_workload("model", {"model_type": kind, **given}, "config.json")
    types = config_of(kind, **given).layer_types
    assert windows(found) == [None if one == "full_attention" else 96 for one in types]


@pytest.mark.parametrize("kind", SMALL)
def test_a_checkpoint_gives_its_experts_their_zeros(tmp_path, kind):
    model = transformers.AutoModelForCausalLM.from_config(config_of(kind, **TINY | SMALL[kind]))
    for name, parameter in model.named_parameters():
        if ".experts." in name and parameter.ndim == 3:
            is_flipped = kind in ("gpt_oss", "llama4_text", "aria_text")
            (parameter.data.mT if is_flipped else parameter.data)[..., ::2] = 0
    model.half().save_pretrained(tmp_path)
    workload = sonic.Workload.from_model(tmp_path)
    assert {layer.pattern for layer in workload.layers if layer.experts} <= {"1:2", "2:4"}
    assert weight_bytes(workload) == pytest.approx(2 * model.num_parameters(), rel=1e-4)
    plan = sonic.plan(workload, "hgx-h100x4")
    assert plan.experts
    assert not plan.unpriced


def saved_model(folder, kind, **values):
    model = transformers.AutoModelForCausalLM.from_config(config_of(kind, **TINY | values)).half()
    model.save_pretrained(folder)
    return model


@pytest.mark.parametrize("kind", ["mixtral", "gpt_oss"])
def test_one_dense_matrix_keeps_a_layer_of_experts_from_being_sparse(tmp_path, kind):
    model = saved_model(tmp_path, kind, **SMALL[kind])
    for name, parameter in model.named_parameters():
        if parameter.ndim == 3:
            parameter.data[: 3 if "0.mlp.experts.gate_up" in name else 4] = 0
    model.save_pretrained(tmp_path)
    layers = sonic.Workload.from_model(tmp_path).layers
    assert [layer.pattern for layer in layers if layer.experts] == ["dense", "100%"]


@pytest.mark.parametrize("ignored", [r"re:.*experts.*w[13]$", r"re:.*experts\.[1-7]"])
def test_experts_that_a_config_quantises_in_part_are_refused(tmp_path, ignored):
    weights = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 128}
    section = {"quant_method": "compressed-tensors", "format": "pack-quantized"}
    section |= {"config_groups": {"all": {"targets": ["Linear"], "weights": weights}}}
    config = {"model_type": "mixtral", "quantization_config": section | {"ignore": [ignored]}}
    with pytest.raises(sonic.SonicError, match=r"several precisions in .*experts"):
        sonic.plan(sonic.Workload.from_model(folder_with(tmp_path, config)), "hgx-h200")


def test_a_hybrid_checkpoint_keeps_its_blocks_that_have_no_attention(tmp_path):
    model = saved_model(tmp_path, "jamba", num_experts=4, attn_layer_period=2, attn_layer_offset=1)
    workload = sonic.Workload.from_model(tmp_path)
    assert weight_bytes(workload) == 2 * model.num_parameters()


def test_a_router_within_a_module_stays_whole_and_each_block_has_its_top_k(tmp_path):
    values = {key: value for key, value in TINY.items() if key != "num_experts_per_tok"}
    config = config_of("hunyuan_v1_moe", **values, head_dim=32, num_experts=4, moe_topk=[1, 3])
    config.save_pretrained(tmp_path)
    layers = sonic.Workload.from_model(tmp_path, sparsity="2:4", weights="int4").layers
    assert [layer.experts.top_k for layer in layers if layer.experts] == [1, 3]
    routers = [layer for layer in layers if ".gate." in layer.name]
    assert {(layer.pattern, layer.narrow) for layer in routers} == {("dense", None)}


def test_pruning_leaves_a_router_whole(tmp_path):
    model = saved_model(tmp_path, "hunyuan_v1_moe", head_dim=32, num_experts=4)
    sonic.prune_(model, "2:4")
    mlp = model.model.layers[0].mlp
    assert mlp.gate.wg.weight.all()
    assert not mlp.shared_mlp.gate_proj.weight.all()


def test_experts_without_weights_are_refused(tmp_path):
    config_of("longcat_flash", num_layers=1).save_pretrained(tmp_path)
    with pytest.raises(sonic.SonicError, match="belongs to a mixture of experts"):
        sonic.plan(sonic.Workload.from_model(tmp_path), "hgx-h200")


def test_a_quantised_checkpoint_keeps_its_experts_type_and_drops_token_prediction(tmp_path):
    config = config_of("qwen3_moe", **TINY | SMALL["qwen3_moe"], dtype="bfloat16")
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path)
    state = load_file(tmp_path / "model.safetensors")
    for key in [key for key in state if ".experts." in key]:
        state[key] = torch.ones_like(state[key]).to(torch.float8_e4m3fn)
        state[f"{key}_scale_inv"] = torch.ones([length // 128 for length in state[key].shape])
    state["model.layers.2.mlp.experts.0.up_proj.weight"] = torch.ones(256, 128)
    save_file(state, tmp_path / "model.safetensors")
    fp8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    fp8 |= {"modules_to_not_convert": ["self_attn", "gate"]}
    folder_with(tmp_path, config.to_dict() | {"quantization_config": fp8})
    plan = sonic.plan(sonic.Workload.from_model(tmp_path), GPU)
    assert [str(one.narrow) for one in plan.experts] == ["fp8-block"]
    assert not plan.unpriced


def test_a_family_that_transformers_describes_has_blocks_too(tmp_path):
    tiny_config("opt").save_pretrained(tmp_path)
    architecture = sonic.Workload.from_model(tmp_path).architecture
    attentions = [block.attention for block in architecture.blocks]
    assert [one.kv_heads * one.head_size for one in attentions] == [128, 128]


def test_a_mixture_with_linear_attention_is_refused_for_that(tmp_path):
    text = {"num_experts": 8, "layer_types": ["linear_attention", "full_attention"]}
    with pytest.raises(sonic.SonicError, match='layers of type "linear_attention"'):
        sonic.Workload.from_model(folder_with(tmp_path, {"model_type": "new", "text_config": text}))


@pytest.mark.parametrize(
    ("name", "published_bytes"),
    [
        ("DeepSeek-V3", 671e9),
        ("Qwen3-235B-A22B", 2 * 235e9),
        ("Mixtral-8x22B", 2 * 141e9),
        ("gpt-oss-120b", 60.8 * 2**30),
    ],
)
def test_a_public_mixture_has_its_size_and_fits_eight_h200s(public_data, name, published_bytes):
    workload = sonic.Workload.from_model(public_data / "serving" / "models" / name)
    assert weight_bytes(workload) == pytest.approx(published_bytes, rel=0.02)
    assert sonic.plan(workload, "hgx-h200").memory_bytes > published_bytes / 8
