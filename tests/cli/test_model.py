import json
import resource

import pytest

import sonic
from sonic.bench.model import fidelity
from tests.hub import downloaded
from tests.models.zoo import tiny
from tests.planner.models import LLAMA_70B, folder_with
from tests.processes import python
from tests.warm import starting_warm


def test_a_70b_config_is_planned_in_seconds_without_torch(tmp_path):
    script = (
        "import sys; sys.modules['torch'] = None; from sonic.cli import main; main(sys.argv[1:])"
    )
    line = f"plan --model {folder_with(tmp_path, LLAMA_70B)} --sparsity 2:4 --machine dgx-h100"
    before = resource.getrusage(resource.RUSAGE_CHILDREN).ru_utime
    text = python("-c", script, *line.split(), "--reserve", "30GiB", OPENBLAS_NUM_THREADS="1")
    assert resource.getrusage(resource.RUSAGE_CHILDREN).ru_utime - before < 5
    assert "Times cover the linear layers and their communication" in text
    assert "mlp.down_proj (×80)" in text


@pytest.mark.parametrize("asked", ["plan -o", "whatif --csv"])
@pytest.mark.parametrize("given", ["", "config.json", "model.safetensors"])
@pytest.mark.parametrize("name", ["config.json", "model.safetensors"])
def test_no_output_overwrites_a_file_of_the_model(sonic_command, tmp_path, asked, given, name):
    folder = folder_with(tmp_path, LLAMA_70B | {"num_hidden_layers": 1})
    (folder / "model.safetensors").write_bytes(b"weights")
    before, model = (folder / name).read_bytes(), f"--model {folder / given} --machine dgx-h100"
    assert "being read" in sonic_command(f"{asked} {folder / name} {model}", status=2).err
    assert (folder / name).read_bytes() == before


def test_a_plan_may_be_saved_beside_the_model_again_and_again(sonic_command, tmp_path):
    folder = folder_with(tmp_path, LLAMA_70B | {"num_hidden_layers": 1})
    for shards in (1, 2):
        line = f"plan --model {folder} --machine dgx-h100 --shards {shards} -o {folder}/plan.json"
        sonic_command(line)
        assert len(sonic.ModelPlan.load(folder / "plan.json").pes) == shards


def test_the_json_of_a_model_is_a_plan_file(sonic_command, tmp_path):
    model = folder_with(tmp_path, LLAMA_70B | {"num_hidden_layers": 2}) / "config.json"
    printed = sonic_command(
        f"plan --model {model} --machine dgx-h100 --shards 4 --dtype bf16 --json"
    )
    data = json.loads(printed.out)
    assert ([shard["pe"] for shard in data["shards"]], data["dtype"]) == ([0, 1, 2, 3], "bf16")
    assert "planned as dense" in data["notes"][0]
    (tmp_path / "plan.json").write_text(printed.out)
    assert sonic.ModelPlan.load(tmp_path / "plan.json").seconds == data["seconds"]


@pytest.mark.parametrize(
    ("config", "options", "words"),
    [
        (LLAMA_70B, "--shape 4x4", "takes the place of"),
        (LLAMA_70B, "--data one", "Leave out data"),
        (LLAMA_70B, "--reserve 30", "reserve"),
        (LLAMA_70B, "--select 0", "does not fit"),
        (LLAMA_70B | {"hidden_size": None}, "", 'has no "hidden_size"'),
        (LLAMA_70B | {"hidden_size": "big"}, "", "must be a whole number"),
        (LLAMA_70B | {"num_key_value_heads": 7}, "", "does not divide"),
        (LLAMA_70B | {"num_hidden_layers": 10**9}, "", "at most 10000"),
        ({}, "", 'has no "model_type"'),
        ([], "", "is not a JSON object"),
    ],
)
def test_a_bad_model_is_one_line_of_error(sonic_command, tmp_path, config, options, words):
    line = f"plan --model {folder_with(tmp_path, config)} --machine dgx-h100 {options}"
    (error,) = sonic_command(line, status=2).err.splitlines()
    assert words in error


@pytest.fixture
def check_fidelity(sonic_command, tmp_path):
    def check(folder, layers):
        line = f"bench model --quick --only fidelity --model {folder} --json --out {tmp_path}"
        with starting_warm():
            found = json.loads(sonic_command(line).out)["fidelity"]
        assert {(one["pattern"], one["ranks"]) for one in found} == {
            (pattern, ranks) for pattern in ("2:4", "2:4@50%", "70%") for ranks in (1, 2)
        }
        for one in found:
            assert (one["dtype"], one["rewritten"]) == ("fp32", layers)
            assert one["same_tokens"]
            assert one["relative_error"] < 1e-5

    return check


@pytest.mark.slow
def test_a_pruned_model_in_a_folder_keeps_its_logits_and_tokens_on_one_process_and_on_two(
    check_fidelity, tmp_path
):
    tiny("gpt2", "dense", n_embd=256).save_pretrained(folder := tmp_path / "model")
    letters = {letter: number for number, letter in enumerate("aeiou", 3)}
    tokenizer = pytest.importorskip("transformers").GPT2Tokenizer(vocab=letters, merges=[])
    tokenizer.save_pretrained(folder)
    check_fidelity(folder, layers=8)


@pytest.mark.slow
@pytest.mark.parametrize("name", fidelity.MODELS)
def test_pruned_pretrained_models_keep_their_logits_and_tokens_on_one_process_and_on_two(
    check_fidelity, name
):
    check_fidelity(downloaded(name), layers=24 if "gpt2" in name else 210)
