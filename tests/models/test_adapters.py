"""PEFT's LoRA on a model whose layers stay packed, against the same on `nn.Linear`."""

import copy

import pytest
import torch
from torch import nn

import sonic
from sonic.kernels.gemm.dispatch import Product
from sonic.models.quantized.linear import QuantizedLinear
from sonic.models.rewrite.layer import RewrittenLinear
from tests.models.zoo import IDS, error, forced, from_config, tiny

peft = pytest.importorskip("peft")
pytestmark = pytest.mark.filterwarnings("ignore:fan_in_fan_out")
slow = pytest.mark.slow


def with_lora(model, targets="all-linear", **options):
    adapted = peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules=targets, **options))
    torch.manual_seed(1)
    for name, parameter in adapted.named_parameters():
        if "lora_A" in name or "lora_B" in name:
            parameter.data.copy_(0.1 * torch.randn(parameter.shape, device="cpu"))
    return adapted


def plain_twin(model):
    twin = from_config(copy.deepcopy(model.config)).float()
    twin.load_state_dict(model.state_dict(), strict=False)
    return twin


def gradients(model):
    ids = IDS.to(model.device)
    model(input_ids=ids, labels=ids).loss.backward()
    return torch.cat([one.grad.flatten() for one in model.parameters() if one.requires_grad])


def with_dead_neurons():
    model = tiny("llama", num_hidden_layers=1)
    model.model.layers[0].mlp.up_proj.weight.data[:160] = 0
    return model


CASES = {
    "shared launches": (lambda: tiny("qwen2", num_hidden_layers=1), {}),
    "transposed": (lambda: tiny("gpt2", n_layer=1), {}),
    "quantised": (lambda: sonic.quantize_(tiny("llama", num_hidden_layers=1).half(), "int4"), {}),
    "dead channels": (with_dead_neurons, {"example_inputs": (IDS,)}),
    "split": (lambda: tiny("llama", num_hidden_layers=1), {"machine": "dgx-h100", "shards": 2}),
}


@pytest.mark.filterwarnings("error:.*no gradients", "error:Unsupported layer", "error:.*unpacked")
@pytest.mark.filterwarnings("ignore:.*(emulated|were dead)")
@pytest.mark.parametrize("is_first", [True, False], ids=["before", "after"])
@pytest.mark.parametrize(
    "case", [one if one == "quantised" else pytest.param(one, marks=slow) for one in CASES]
)
def test_lora_gets_the_gradients_that_it_gets_on_plain_layers(case, is_first, device):
    make, options = CASES[case]
    model = make()
    bound = 1e-2 if model.dtype is torch.float16 else 1e-4
    expected = gradients(with_lora(plain_twin(model)))
    model = with_lora(model) if is_first else model
    forced(model, device=device, **options)
    model = model if is_first else with_lora(model)
    bases = [one.base_layer for one in model.modules() if hasattr(one, "base_layer")]
    assert sum(type(base) is RewrittenLinear for base in bases) >= 4
    model.train(case != "transposed")
    assert error(gradients(model), expected) < bound


def test_layers_under_lora_still_share_their_launch(monkeypatch):
    model = tiny("llama", num_hidden_layers=1)
    forced(model)
    calls = []
    multiply = Product.__call__
    monkeypatch.setattr(Product, "__call__", lambda *args: calls.append(1) or multiply(*args))
    model(IDS)
    without = len(calls)
    with_lora(model, ["q_proj", "v_proj", "up_proj"])(input_ids=IDS)
    assert len(calls) == 2 * without < 2 * 7


@slow
def test_adapters_save_and_load_onto_a_saved_base(tmp_path):
    import transformers

    model = tiny("llama", num_hidden_layers=1)
    twin = plain_twin(model)
    forced(model)
    sonic.save(model, tmp_path / "base")
    base = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    trained = with_lora(base, task_type="CAUSAL_LM")
    trained.save_pretrained(tmp_path / "adapter")
    expected = trained(input_ids=IDS).logits
    assert error(model(IDS).logits, expected) > 0.1
    for loaded in (
        peft.PeftModel.from_pretrained(model, tmp_path / "adapter"),
        peft.PeftModel.from_pretrained(twin, tmp_path / "adapter").merge_and_unload(),
        peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter"),
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "adapter"),
    ):
        assert error(loaded(input_ids=IDS).logits, expected) < 1e-5


def test_a_merge_is_refused_before_any_layer_has_changed():
    model = tiny("llama", num_hidden_layers=1).half()
    model = with_lora(sonic.quantize_(model, "int8", exclude="*.q_proj"))
    for merge in (model.merge_and_unload, model.merge_adapter):
        with pytest.raises(sonic.SonicError, match=r"adapter of .*k_proj cannot be merged"):
            merge()
    attention = model.get_base_model().model.layers[0].self_attn
    assert not attention.q_proj.merged
    model.unload()
    assert type(attention.k_proj) is QuantizedLinear
    assert not isinstance(attention.k_proj, nn.Linear)


@pytest.mark.filterwarnings("ignore:.*unpacked")
@pytest.mark.parametrize("start", ["pissa", "olora"])
def test_a_start_that_changes_the_base_weights_is_refused_by_name(start):
    model = sonic.quantize_(tiny("llama", num_hidden_layers=1).half(), "int8")
    with pytest.raises(sonic.SonicError, match=f'init_lora_weights="{start}" changes the base'):
        with_lora(model, init_lora_weights=start)
    assert type(model.model.layers[0].self_attn.q_proj) is QuantizedLinear


def test_a_module_that_is_trained_whole_stays_a_parameter_or_is_refused():
    whole = {"targets": ["q_proj"], "modules_to_save": ["down_proj"]}
    model = tiny("llama", num_hidden_layers=1)
    expected = gradients(with_lora(plain_twin(model), **whole))
    adapted = with_lora(copy.deepcopy(model), **whole)
    forced(adapted)
    assert error(gradients(adapted), expected) < 1e-4
    forced(model)
    with pytest.raises(sonic.SonicError, match=r"modules_to_save has .*down_proj"):
        with_lora(model, **whole)


@slow
def test_experts_with_an_adapter_stay_parameters_and_held_ones_are_named(tmp_path):
    from tests.models.experts.mixtures import mixture

    model = sonic.prune_(mixture("qwen3_moe"), "2:4")
    targets = {"targets": ["q_proj"], "target_parameters": ["down_proj", "o_proj.weight"]}
    expected = gradients(with_lora(copy.deepcopy(model), **targets))
    adapted = with_lora(copy.deepcopy(model), **targets)
    forced(adapted)
    assert error(gradients(adapted), expected) < 1e-4
    adapted.save_pretrained(tmp_path)
    forced(model, exclude="*.o_proj")
    with pytest.raises(sonic.SonicError, match=r"cannot adapt .*experts"):
        peft.PeftModel.from_pretrained(model, tmp_path)
    with pytest.warns(sonic.SonicWarning, match=r"cannot adapt .*experts"):
        with_lora(model, **targets)
