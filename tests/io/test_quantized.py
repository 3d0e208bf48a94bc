"""Each library's quantised layers decode to the weights that they stand for, or are refused."""

import json

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

import sonic
from sonic.core.dtypes import NarrowType
from sonic.io.checkpoint import ALL, open_checkpoint
from sonic.io.matrix_file import MatrixFile
from sonic.io.quantized.config import QuantizationConfig
from sonic.io.quantized.layers import from_module, is_activation_scale, with_quantized
from tests.io.quantized_forms import FORMS, LLAMA, ORDERED, Form, compressed_tensors, write

BF16 = torch.bfloat16
SHAPE = 200, 384
INT4 = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 128}
FLOAT8 = {"num_bits": 8, "type": "float", "strategy": "channel"}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128}
Q, DOWN = "model.layers.1.self_attn.q_proj", "model.layers.11.mlp.down_proj"


def config_of(section):
    return QuantizationConfig.read(LLAMA | {"quantization_config": section})


def stored(folder, form, parts):
    return write(folder, {f"up.{name}": one for name, one in parts.items()}, form.section)


def opened(folder, form, parts):
    file = stored(folder, form, parts) / "model.safetensors"
    return with_quantized(open_checkpoint(file), config_of(form.section), "here")


def module_with(parts, kind=nn.Module):
    module = kind()
    for name, tensor in parts.items():
        module.register_buffer(name, tensor)
    return module


@pytest.mark.parametrize("name", FORMS)
def test_a_layer_and_each_block_of_it_decode_exactly(tmp_path, name):
    form = FORMS[name]
    parts, expected = form.layer(SHAPE)
    [(key, weight)] = opened(tmp_path, form, parts).items()
    assert (key, weight.shape, weight.type) == ("up.weight", SHAPE, form.type)
    assert (weight.block, weight.scales.zero_points) == (form.block, form.asymmetric)
    assert weight.narrow.stored_bytes(*SHAPE) == weight.quantized(BF16).nbytes
    for block in (ALL, (slice(3, 133), slice(128, 256)), (slice(131, 200), slice(160, 352))):
        for dtype in (BF16, torch.float16):
            assert weight.quantized(dtype, block).dequantize().equal(expected[block].to(dtype))
    assert weight[5:9, 131:141].equal(expected[5:9, 131:141].to(BF16))


@pytest.mark.parametrize(
    "name", ["pack int4 asymmetric", "pack int8", "float bitmask", "fp8 block"]
)
def test_sides_that_fill_no_word_or_group_decode(tmp_path, name):
    parts, expected = FORMS[name].layer((131, 203))
    assert opened(tmp_path, FORMS[name], parts)["up.weight"][ALL].equal(expected.to(BF16))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("name", FORMS)
def test_a_loaded_module_decodes_on_its_device(name, device):
    parts, expected = FORMS[name].layer(SHAPE)
    module = module_with(parts).to(device)
    weight = from_module(module, Q, config_of(FORMS[name].section)).quantized(BF16)
    assert {one.device.type for one in (weight.stored, *weight.quantization.tensors)} == {device}
    assert weight.dequantize().cpu().equal(expected.to(BF16))


@pytest.mark.parametrize("name", ["float block", "int channel", "naive int4"])
def test_a_module_that_its_library_has_decompressed_gives_the_same_codes(name):
    parts, expected = FORMS[name].layer(SHAPE)
    config = config_of(FORMS[name].section)
    compressed = from_module(module_with(parts), Q, config).quantized(BF16)
    module = module_with(parts | {"weight": expected.to(BF16)})
    assert from_module(module, Q, config).quantized(BF16).stored.equal(compressed.stored)
    module.weight += 1e-4
    with pytest.raises(sonic.SonicError, match="not compressed yet or has changed"):
        from_module(module, Q, config).quantized(BF16)


def test_a_gptq_module_says_which_zero_points_it_has_and_may_not_be_repacked():
    parts, expected = FORMS["gptq v2"].layer(SHAPE)
    config = config_of(FORMS["gptq asymmetric"].section)
    hooks = {"qzero_format": lambda _: 2, "post_init": lambda _: None}
    plain, marlin = (type(name, (nn.Module,), hooks) for name in ("TorchLinear", "MarlinLinear"))
    assert from_module(module_with(parts, plain), Q, config)[ALL].equal(expected.to(BF16))
    with pytest.raises(sonic.SonicError, match="MarlinLinear, which may have repacked"):
        from_module(module_with(parts, marlin), Q, config)
    assert from_module(nn.Linear(4, 4), Q, config) is None


def test_a_gptq_module_that_was_not_converted_has_its_configs_zero_points():
    parts, expected = FORMS["gptq v2"].layer(SHAPE)
    config = config_of(FORMS["gptq v2"].section)
    hooks = {"qzero_format": lambda _: 1, "post_init": lambda _: None, "linear_mode": None}
    module = module_with(parts, type("TorchAtenLinear", (nn.Module,), hooks))
    assert from_module(module, Q, config)[ALL].equal(expected.to(BF16))
    module.linear_mode = "inference"
    with pytest.raises(sonic.SonicError, match="may have repacked"):
        from_module(module, Q, config)


@pytest.mark.parametrize("name", ORDERED)
def test_a_layer_in_activation_order_is_only_dequantised_by_load_matrix(tmp_path, name):
    parts, expected = ORDERED[name].layer((200, 368))
    weight = opened(tmp_path, ORDERED[name], parts)["up.weight"]
    assert weight[5:9, 131:141].equal(expected[5:9, 131:141].to(BF16))
    file = tmp_path / "model.safetensors"
    assert sonic.load_matrix(f"{file}:up", "fp32").equal(expected.to(BF16).float())
    with pytest.raises(sonic.SonicError, match=r"activation order.*fp32"):
        sonic.load_matrix(f"{file}:up")


def test_static_groups_are_not_reordered():
    sections = {}, {"static_groups": True}, {"meta": {"static_groups": True}}, {"group_size": -1}
    configs = (config_of(GPTQ | {"desc_act": True} | one) for one in sections)
    assert [one.scheme_of(Q).reorders for one in configs] == [True, False, False, False]


@pytest.mark.parametrize("name", ["pack int4", "gptq", "awq", "fp8 block"])
def test_a_shard_reads_only_its_own_values(tmp_path, monkeypatch, name):
    parts, _ = FORMS[name].layer((512, 512))
    weight = opened(tmp_path, FORMS[name], parts)["up.weight"]
    original, nbytes = MatrixFile.__getitem__, []

    def counted(file, block):
        nbytes.append((values := original(file, block)).nbytes)
        return values

    monkeypatch.setattr(MatrixFile, "__getitem__", counted)
    weight.quantized(BF16, (slice(256, 512), slice(128, 256)))
    assert 0 < sum(nbytes) < weight.narrow.stored_bytes(512, 512) / 5


def test_scales_that_are_exponents_are_held_exactly(tmp_path):
    parts, _ = FORMS["fp8 block"].layer((256, 128))
    expected = parts["weight"].float() * torch.tensor([2.0**-7, 4]).repeat_interleave(128)[:, None]
    for dtype in (torch.uint8, torch.float8_e8m0fnu):
        parts["weight_scale_inv"] = torch.tensor([[120], [129]], dtype=torch.uint8).view(dtype)
        assert opened(tmp_path, FORMS["fp8 block"], parts)["up.weight"][ALL].equal(
            expected.to(BF16)
        )


def test_scales_of_activations_and_biases_are_left_for_the_caller(tmp_path):
    parts, _ = FORMS["float tensor"].layer(SHAPE)
    parts |= {name: torch.ones(1) for name in ("input_scale", "k_scale", "bias")}
    tensors = opened(tmp_path, FORMS["float tensor"], parts)
    found = {key: is_activation_scale(key) for key in tensors}
    assert found == {
        "up.weight": False,
        "up.bias": False,
        "up.input_scale": True,
        "up.k_scale": True,
    }


def test_a_layer_in_activation_order_is_refused_without_its_order(tmp_path):
    parts, _ = ORDERED["gptq"].layer(SHAPE)
    del parts["g_idx"]
    with pytest.raises(sonic.SonicError, match=r"up is in activation order .* lacks its g_idx"):
        opened(tmp_path, ORDERED["gptq"], parts)


def _with(tensor, value):
    changed = tensor.clone()
    changed.view(-1)[0] = value
    return changed


@pytest.mark.parametrize(
    ("name", "part", "change", "words"),
    [
        ("gptq", "g_idx", lambda one: _with(one, 1), "groups differ in size"),
        ("gptq int8", "qzeros", lambda one: one - 1, "asymmetric int8"),
        ("gptq", "qweight", lambda one: one[:-1].clone(), "is not the int4 weight"),
        ("awq", "qzeros", None, "is not the int4 weight"),
        ("awq", "act.scales", lambda _: torch.ones(8), "activation function that AWQ divides"),
        ("pack int4", "weight_g_idx", lambda _: torch.arange(384) % 2, "groups differ in size"),
        ("pack int4", "weight_shape", lambda one: one * 2, "is not the int4 weight"),
        ("pack int4", "weight_scale", lambda one: one[:, :2].clone(), r"bfloat16, \[200, 2\]"),
        ("naive int4", "weight", lambda one: _with(one, 8), "up: .*does not fit in four bits"),
        ("int channel", "weight_scale", None, "needs one of weight_scale"),
        ("int channel", "weight_zero_point", lambda _: torch.ones(200, 1), "asymmetric int8"),
        ("int channel", "pre_quant_scale", lambda _: torch.ones(384), '"pre_quant_scale"'),
        ("fp8 block", "weight", lambda one: one.to(torch.float8_e5m2), "float8_e5m2"),
        ("fp8 block", "weight", lambda one: one.to(torch.float8_e4m3fnuz), "e4m3fnuz"),
        ("fp8 block", "weight", lambda one: _with(one, torch.nan), "NaN"),
        ("fp8 block", "weight", lambda one: one[None], r"shape \(1, 200, 384\)"),
        ("fp8 block", "weight_scale_inv", lambda one: _with(one, torch.inf), "not finite"),
        ("fp8 block", "weight_scale_inv", lambda one: _with(one, 1e4), "overflows fp16"),
    ],
)
def test_tensors_that_cannot_be_held_exactly_are_refused(tmp_path, name, part, change, words):
    parts, _ = FORMS[name].layer(SHAPE)
    before = parts.pop(part, None)
    parts |= {part: change(before)} if change else {}
    with pytest.raises(sonic.SonicError, match=words):
        opened(tmp_path, FORMS[name], parts)["up.weight"].quantized(torch.float16)


@pytest.mark.parametrize(
    ("section", "words"),
    [
        (GPTQ | {"bits": 3}, "3-bit integers"),
        (GPTQ | {"bits": 8, "sym": False}, "asymmetric int8"),
        (GPTQ | {"group_size": 16}, "groups of 16 columns"),
        (GPTQ | {"checkpoint_format": "marlin"}, 'repacked as "marlin"'),
        (GPTQ | {"dynamic": {"+:.*down": {"bits": 2}}}, "2-bit integers"),
        (GPTQ | {"rotation": "hadamard"}, '"hadamard" rotation'),
        (GPTQ | {"bits": "four"}, 'bits: "four" is not valid'),
        ({"quant_method": "awq", "version": "GEMV"}, 'repacked as "gemv"'),
        ({"quant_method": "fp8", "fmt": "e5m2"}, "e5m2"),
        ({"quant_method": "mxfp4"}, "fp4 values"),
        ({"quant_method": "hqq"}, 'method "hqq"'),
        ({"load_in_4bit": True}, "bitsandbytes"),
        (compressed_tensors(INT4, format="marlin-24"), "marlin-24"),
        (compressed_tensors(INT4, transform_config={"config_groups": {"u": {}}}), "rotations"),
        (compressed_tensors(INT4, ignore=["re:("]), "no regular expression"),
        (compressed_tensors(INT4 | {"type": "float", "group_size": 16}), "nvfp4"),
    ],
)
def test_a_scheme_that_cannot_be_held_exactly_is_refused_by_name(section, words):
    with pytest.raises(sonic.SonicError, match=f"{words}.*sonic.quantize_"):
        with_quantized({}, config_of(section), "here")


def groups(**targets):
    weights = {"int4": INT4, "fp8": FLOAT8}
    listed = {name: {"targets": one, "weights": weights[name]} for name, one in targets.items()}
    return {"config_groups": listed}


@pytest.mark.parametrize(
    ("section", "expected"),
    [
        (compressed_tensors(FLOAT8), ("fp8", "fp8", None)),
        (compressed_tensors(FLOAT8, ignore=["re:.*mlp"]), ("fp8", None, "fp8")),
        (groups(fp8=["Linear"], int4=["re:.*down_proj$"]), ("fp8", "int4", "fp8")),
        (groups(fp8=[Q], int4=["re:.*_proj"]), ("fp8", "int4", None)),
        (
            {"quant_method": "fp8", "modules_to_not_convert": ["model.layers.1"]},
            (None, "fp8-tensor", None),
        ),
        (
            {"quant_method": "fbgemm_fp8", "modules_to_not_convert": ["*.mlp.*"]},
            ("fp8", None, None),
        ),
        (
            {"quant_method": "awq", "modules_to_not_convert": ["self_attn", "down"]},
            (None, "int4-zp", None),
        ),
        (GPTQ | {"lm_head": True, "dynamic": {"-:.*q_proj": {}}}, (None, "int4", "int4")),
        (
            GPTQ | {"dynamic": {r"+:.*\.11\.": {"bits": 8, "group_size": -1}}},
            ("int4", "int8", None),
        ),
        (GPTQ | {"modules_in_block_to_quantize": [["mlp.down_proj"]]}, (None, "int4", None)),
    ],
)
def test_a_config_gives_each_layer_its_scheme(section, expected):
    config = config_of(section)
    found = (config.scheme_of(name, is_head=name == "lm_head") for name in (Q, DOWN, "lm_head"))
    assert tuple(one and str(one.narrow) for one in found) == expected


def test_a_config_says_whether_x_may_be_rounded():
    assert config_of(compressed_tensors(FLOAT8)).scheme_of(Q).activations is None
    assert config_of(compressed_tensors(FLOAT8, FLOAT8)).scheme_of(Q).activations is NarrowType.FP8
    assert config_of(compressed_tensors({}, {})).scheme_of(Q).activations is NarrowType.INT8


def test_a_section_is_found_nested_under_an_older_key_or_in_a_file_beside(tmp_path):
    nested = QuantizationConfig.read({"text_config": {"quantization_config": GPTQ}})
    assert nested.scheme_of("model.language_model.layers.0.mlp.up_proj").type == "int4"
    assert nested.scheme_of("model.vision_tower.layers.0.mlp.fc1") is None
    assert QuantizationConfig.read({"compression_config": groups(fp8=[Q])}).scheme_of(Q)
    assert QuantizationConfig.read(LLAMA, tmp_path) is None
    for file, content, expected in [
        ("quant_config.json", {"w_bit": 4, "q_group_size": 64, "version": "GEMM"}, "int4-g64-zp"),
        ("quantize_config.json", {"bits": 8, "group_size": 32}, "int8-g32"),
        ("hf_quant_config.json", {"quantization": {"quant_algo": "NVFP4"}}, "fp4"),
    ]:
        (tmp_path / file).write_text(json.dumps(content))
        assert str(QuantizationConfig.read(LLAMA, tmp_path).scheme_of(Q).narrow) == expected


@pytest.mark.parametrize(
    ("name", "key"),
    [
        ("int channel", "up.weight"),
        ("awq", "up.qweight"),
        ("float bitmask", "up.compressed"),
        ("gptq", "up"),
        ("pack int4", ""),
    ],
)
def test_load_matrix_gives_a_checkpoints_layer_quantised(tmp_path, name, key):
    parts, expected = FORMS[name].layer(SHAPE)
    file = stored(tmp_path, FORMS[name], parts) / "model.safetensors"
    assert sonic.load_matrix(f"{file}:{key}").dequantize().equal(expected.to(BF16))
    assert sonic.load_matrix(f"{file}:{key}", "fp16").dequantize().equal(expected.half())


def test_load_matrix_finds_scales_in_another_shard_and_refuses_what_it_cannot_hold(tmp_path):
    form = Form("fp8", "fp8", (128, 128))
    parts, expected = form.layer(SHAPE)
    stored(tmp_path, form, {}).joinpath("model.safetensors").unlink()
    for part, tensor in parts.items():
        save_file({f"up.{part}": tensor}, tmp_path / f"{part}.safetensors")
    index = {"weight_map": {f"up.{part}": f"{part}.safetensors" for part in parts}}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    path = f"{tmp_path}/weight.safetensors:up.weight"
    assert sonic.load_matrix(path).dequantize().equal(expected.to(BF16))
    (tmp_path / "config.json").write_text(
        json.dumps({"quantization_config": {"quant_method": "x"}})
    )
    with pytest.raises(sonic.SonicError, match='method "x"'):
        sonic.load_matrix(path, "fp16")
