"""After `import sonic`, transformers' `from_pretrained` opens what `sonic.save` wrote."""

import json
import shutil

import pytest
import torch

import sonic
from sonic.models.rewrite.layer import RewrittenLinear
from tests.models.experts.mixtures import mixture
from tests.models.zoo import IDS, error, forced, from_config, same_state, tiny, tiny_config
from tests.processes import python

transformers = pytest.importorskip("transformers")
AUTO = transformers.AutoModelForCausalLM


def optimised(model):
    forced(model)
    return model


MODELS = {
    "dense": lambda: from_config(tiny_config("llama")),
    "pruned and tied": lambda: tiny("gpt2"),
    "packed and tied": lambda: optimised(tiny("gpt2", n_layer=1)),
    "quantised": lambda: sonic.quantize_(tiny("qwen2", num_hidden_layers=1).half(), "int4"),
    "packed": lambda: optimised(tiny("llama").bfloat16()),
    "plain experts": lambda: mixture("mixtral"),
    "packed experts": lambda: optimised(sonic.prune_(mixture("gpt_oss"), "2:4")),
    "quantised experts": lambda: sonic.quantize_(mixture("qwen3_moe").half(), "fp8"),
}
QUICK = ("pruned and tied", "quantised")


def packed(model):
    return [name for name, one in model.named_modules() if isinstance(one, RewrittenLinear)]


@pytest.mark.filterwarnings("error::sonic.SonicWarning")
@pytest.mark.parametrize(
    "name", [one if one in QUICK else pytest.param(one, marks=pytest.mark.slow) for one in MODELS]
)
def test_a_saved_model_comes_back_whole(name, tmp_path, device, monkeypatch):
    # A trial may find so small a layer faster when it is dense.
    monkeypatch.setenv("SONIC_TRIALS", "0")
    model = MODELS[name]()
    model.generation_config.max_new_tokens = 3
    sonic.save(model, tmp_path)
    loaded, info = AUTO.from_pretrained(tmp_path, device_map=device, output_loading_info=True)
    assert not any(info.values())
    assert same_state(loaded.state_dict(), model.state_dict())
    assert error(loaded(IDS.to(device)).logits, model(IDS).logits) < 2e-2
    assert (loaded.dtype, loaded.device, loaded.training) == (model.dtype, device, False)
    assert loaded.generation_config.max_new_tokens == 3
    assert set(packed(loaded)) >= set(packed(model))
    assert bool(packed(loaded)) == name.startswith(("packed", "quantised"))
    is_tied = loaded.lm_head.weight is loaded.get_input_embeddings().weight
    assert is_tied == ("tied" in name)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved")
    model = optimised(tiny("llama", num_hidden_layers=1))
    sonic.save(model, folder)
    return folder, model(IDS).logits


def test_the_loaded_model_is_no_longer_marked_as_saved(saved, tmp_path):
    folder, logits = saved
    AUTO.from_pretrained(folder).save_pretrained(tmp_path)
    plain = AUTO.from_pretrained(tmp_path)
    assert not packed(plain)
    assert error(plain(IDS).logits, logits) < 1e-5


def test_options_of_from_pretrained_apply_to_a_model_in_the_hubs_cache(saved, tmp_path):
    folder, logits = saved
    repository = tmp_path / "models--someone--tiny"
    shutil.copytree(folder, repository / "snapshots" / ("a" * 40) / "inner")
    (repository / "refs").mkdir()
    (repository / "refs" / "old").write_text("a" * 40)
    where = {"cache_dir": tmp_path, "revision": "old", "subfolder": "inner"}
    loaded = transformers.LlamaForCausalLM.from_pretrained(
        "someone/tiny",
        local_files_only=True,
        dtype=torch.float16,
        attn_implementation="eager",
        generation_config=transformers.GenerationConfig(max_new_tokens=7),
        **where,
    )
    assert (loaded.dtype, loaded.config._attn_implementation) == (torch.float16, "eager")
    assert loaded.generation_config.max_new_tokens == 7
    assert error(loaded(IDS).logits, logits) < 5e-3


@pytest.mark.parametrize("name", [pytest.param(one, marks=pytest.mark.slow) for one in MODELS])
def test_a_folder_opens_whose_config_does_not_name_sonic_as_none_did_before(name, tmp_path):
    model = MODELS[name]()
    sonic.save(model, tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / config.pop("quantization_config")["index"]).unlink()
    (tmp_path / "config.json").write_text(json.dumps(config))
    for kind in (AUTO, type(model)):
        assert same_state(kind.from_pretrained(tmp_path).state_dict(), model.state_dict())


def test_the_caller_may_give_a_config_of_their_own(saved):
    loaded = AUTO.from_pretrained(saved[0], config=tiny_config("llama", num_hidden_layers=1))
    assert error(loaded(IDS).logits, saved[1]) < 1e-5


def test_the_index_lists_every_file_that_a_download_needs(saved):
    folder, _ = saved
    (index,) = folder.glob("*/*.index.json")
    files = {str(file.relative_to(folder)) for file in folder.glob("*/*") if file != index}
    assert set(json.loads(index.read_text())["weight_map"].values()) == files | {"sonic-model.json"}


def test_no_weight_is_ever_made_up(saved):
    with pytest.raises(sonic.SonicError, match=r'has no tensor "score\.weight"'):
        transformers.AutoModelForSequenceClassification.from_pretrained(saved[0])
    with pytest.raises(sonic.SonicError, match="on one device"):
        AUTO.from_pretrained(saved[0], device_map={"model": "cpu", "lm_head": "disk"})
    with pytest.raises(sonic.SonicError, match="device_map has meta"):
        AUTO.from_pretrained(saved[0], device_map="meta")


@pytest.mark.filterwarnings("ignore:.*lm_head")
def test_a_model_with_a_head_and_its_backbone_open_from_each_others_folder(tmp_path):
    model = optimised(tiny("gpt2", n_layer=1))
    sonic.save(model, tmp_path / "whole")
    backbone = transformers.AutoModel.from_pretrained(tmp_path / "whole")
    assert packed(backbone) == packed(model.transformer) != []
    sonic.save(backbone, tmp_path / "backbone")
    assert error(AUTO.from_pretrained(tmp_path / "backbone")(IDS).logits, model(IDS).logits) < 1e-5


LOAD = """
from transformers import AutoModelForCausalLM
try:
    print(type(AutoModelForCausalLM.from_pretrained({!r}).model.layers[0].mlp.up_proj).__name__)
except OSError:
    print("refused")
"""


@pytest.mark.slow
def test_sonic_may_be_imported_first_or_last_and_without_it_nothing_loads(saved):
    load = LOAD.format(str(saved[0]))
    first = "import sonic, sys; assert not {'torch', 'transformers', 'peft'} & set(sys.modules)"
    assert python("-c", first + load).split() == ["RewrittenLinear"]
    assert python("-c", f"{load}import sonic{load}").split() == ["refused", "RewrittenLinear"]
