"""A quantised model is planned at its own precision, from its weights or from its config alone."""

import subprocess
import sys
from dataclasses import replace

import pytest
import torch

import sonic
from tests.io.quantized_forms import FORMS, LLAMA, ORDERED, compressed_tensors, llama_tensors, write
from tests.planner.models import LLAMA_70B, folder_with

QWEN3_32B = {"model_type": "qwen3", "hidden_size": 5120, "intermediate_size": 25600}
QWEN3_32B |= {"num_hidden_layers": 64, "num_attention_heads": 64, "num_key_value_heads": 8}
BLOCK_FP8 = {"quantization_config": FORMS["fp8 block"].section, "torch_dtype": "bfloat16"}
SMALL = LLAMA_70B | {"num_hidden_layers": 1}


def described(folder, config, **options):
    return sonic.Workload.from_model(folder_with(folder, config), **options)


def precisions(model):
    """Gives the precisions of the layers but the head, and then the head's."""
    *layers, head = (str(layer.narrow or layer.dtype) for layer in model.layers)
    return *dict.fromkeys(layers), head


def test_a_config_in_fp8_takes_a_byte_for_each_weight_of_its_blocks(tmp_path):
    model = described(tmp_path, QWEN3_32B | BLOCK_FP8)
    assert precisions(model) == ("fp8-block", "bf16")
    # Qwen3-32B has 31.2e9 parameters in its blocks, and 1.56e9 in its embedding and head.
    nbytes = sum(layer.dense_bytes for layer in model.layers) + model.other_bytes
    assert nbytes == pytest.approx(31.2e9 + 2 * 1.56e9, rel=0.005)


def test_planning_a_quantised_config_imports_no_torch(tmp_path):
    folder_with(tmp_path, SMALL | BLOCK_FP8)
    code = "import sonic, sys; sonic.plan(sonic.Workload.from_model(sys.argv[1]), 'dgx-h100')"
    subprocess.run(
        [sys.executable, "-c", f"{code}; sys.exit('torch' in sys.modules)", tmp_path], check=True
    )


@pytest.mark.parametrize("name", ["float bitmask", "pack int4 asymmetric", "gptq", "awq"])
def test_weights_give_their_real_tiles_and_the_precision_that_the_config_declares(tmp_path, name):
    tensors, _ = llama_tensors(FORMS[name], two_four=True)
    model = sonic.Workload.from_model(write(tmp_path, tensors, FORMS[name].section))
    declared = sonic.Workload.from_model(tmp_path, sparsity="2:4")
    assert model.is_real
    assert [one.narrow for one in model.layers] == [one.narrow for one in declared.layers]
    assert [one.census.counts for one in model.layers] == [
        one.census.counts for one in declared.layers
    ]
    assert model.other_bytes == declared.other_bytes
    assert not sonic.plan(model, "dgx-h100").unpriced


def test_a_config_alone_gives_the_sparsity_that_it_declares(tmp_path):
    section = compressed_tensors({}, sparsity_config={"sparsity_structure": "2:4"})
    model = described(tmp_path, SMALL | {"quantization_config": section})
    assert model.title().endswith("2:4 int8-tensor with fp16 x")


def test_weights_asks_for_another_precision_and_leaves_the_head(tmp_path):
    assert precisions(described(tmp_path, SMALL, weights="int4")) == ("int4", "fp16")
    assert precisions(described(tmp_path, SMALL | BLOCK_FP8, weights="int8")) == ("int8", "bf16")
    assert precisions(described(tmp_path, SMALL | BLOCK_FP8, weights="none")) == ("bf16", "bf16")


def test_fp4_is_planned_from_its_config_and_says_that_it_cannot_run(tmp_path):
    section = compressed_tensors({"num_bits": 4, "type": "float", "group_size": 16})
    model = sonic.Workload.from_model(write(tmp_path, {"codes": torch.ones(1)}, section))
    assert precisions(model) == ("fp4", "bf16")
    assert "cannot run" in sonic.plan(model, "hgx-b200").explain()


@pytest.mark.parametrize("has_weights", [False, True])
def test_a_scheme_that_cannot_be_held_is_refused_and_the_remedy_works(tmp_path, has_weights):
    form = FORMS["gptq asymmetric"]
    section = form.section | {"bits": 3}
    folder_with(tmp_path, LLAMA | {"quantization_config": section})
    if has_weights:
        write(tmp_path, llama_tensors(form)[0], section)
    with pytest.raises(sonic.SonicError, match=r"3-bit integers.*--weights int4"):
        sonic.plan(sonic.Workload.from_model(tmp_path), "dgx-h100")
    plan = sonic.plan(sonic.Workload.from_model(tmp_path, weights="int4"), "dgx-h100")
    assert "3-bit integers" in plan.explain()


def served(folder, *, ordered, **options):
    """Plans four blocks of Llama 2 70B in int4, in activation order or not."""
    section = ORDERED["gptq"].section | {"desc_act": ordered}
    model = described(folder, LLAMA_70B | {"num_hidden_layers": 4, "quantization_config": section})
    load = {"input_tokens": 512, "output_tokens": 64, "users": 4, "pp": 1, "dp": 1}
    return sonic.plan(model, "dgx-h100", **load, **options)


@pytest.mark.parametrize(("engine", "launches"), [("sonic", 7), ("sglang", 4), ("vllm", 4)])
def test_serving_prices_a_gather_for_each_launch_in_activation_order(tmp_path, engine, launches):
    plans = [served(tmp_path, ordered=one, engine=engine, tp=1) for one in (False, True)]
    plain_s, ordered_s = (plan.serving.decode_parts["linear layers"] for plan in plans)
    # Four tokens take no longer to gather than a kernel takes to start.
    gathers_s = 4 * launches * plans[0].machine.pes[0].launch_s
    if engine == "sonic":
        assert ordered_s - plain_s > 1.2 * gathers_s
    else:
        assert ordered_s - plain_s == pytest.approx(gathers_s, rel=0.15)
    assert ("stand alone" in plans[1].explain()) == (engine == "sonic")
    assert "activation order" not in plans[0].explain()


@pytest.mark.parametrize(("engine", "copies"), [("sonic", 4), ("sglang", 1)])
def test_only_sonic_keeps_activation_order_out_of_tensor_parallel_groups(tmp_path, engine, copies):
    plain, ordered = (
        served(tmp_path, ordered=o, engine=engine, tp=4).serving for o in (False, True)
    )
    assert ordered.kv_bytes == copies * plain.kv_bytes
    ratio = ordered.decode_parts["all-reduce"] / plain.decode_parts["all-reduce"]
    # Seven all-gathers take the place of two all-reduces.
    assert 2 < ratio < 4 if engine == "sonic" else ratio == 1


def test_layers_in_activation_order_are_planned_alone(tmp_path):
    def plan_of(folder, **options):
        return sonic.plan(sonic.Workload.from_model(folder, **options), "dgx-h100", shards=2)

    form = ORDERED["gptq"]
    folder_with(tmp_path, LLAMA | {"quantization_config": form.section})
    assert len(plan_of(tmp_path).launches) == 8
    plan = plan_of(write(tmp_path, llama_tensors(form)[0], form.section))
    assert len(plan.launches) == 8
    assert "activation order stand alone" in plan.explain()
    assert len(plan_of(tmp_path, weights="int8").launches) < 8
    # The weights have the last word.
    in_runs, _ = llama_tensors(replace(form, ordered=False))
    assert len(plan_of(write(tmp_path, in_runs, form.section)).launches) < 8
