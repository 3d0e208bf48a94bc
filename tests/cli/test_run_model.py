import json

import pytest
import torch
from safetensors.torch import save_file

import sonic
from sonic.api.run import block_job, job, model_job
from sonic.api.run.model_job import BuiltLayer, PlanWeights
from sonic.distributed.launcher import launch
from sonic.kernels.mosaic.stacked import dense_matrix
from sonic.models.linears import find_linears
from sonic.models.rewrite.slices import LayerSlices
from sonic.nn.sharded import ShardedLayer
from tests.models.experts.mixtures import matrices, mixture, quantized_checkpoint
from tests.models.zoo import forced, mlp, tiny, tiny_config
from tests.planner.models import LLAMA_70B, folder_with
from tests.warm import starting_warm

IRREGULAR = {"hidden_size": 512, "intermediate_size": 1107, "vocab_size": 5003}
IRREGULAR |= {"num_hidden_layers": 1, "tie_word_embeddings": True}


@pytest.fixture
def run(sonic_command):
    def run(folder, options="", *, status=0):
        with starting_warm():
            printed = sonic_command(f"run --model '{folder}' --json {options}", status=status)
        return json.loads(printed.out)

    return run


@pytest.fixture
def saved(tmp_path):
    def save(model):
        model.save_pretrained(folder := tmp_path / "a modèle")
        return folder

    return save


@pytest.mark.parametrize("kind", ["llama", "gpt2", "t5"])
def test_the_plan_that_is_run_is_the_plan_that_is_printed(run, sonic_command, saved, kind):
    folder, options = saved(tiny(kind)), "--machine dgx-h100 --shards 4 --batch 64:1,2:3"
    result = run(folder, f"{options} --reserve 1GiB")
    planned = sonic_command(f"plan --model '{folder}' --json {options} --reserve 1GiB")
    assert result["plan"] == json.loads(planned.out)
    assert 0 < result["relative_error"] < 1e-5
    assert result["measured_seconds"] > 0


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_two_ranks_run_the_pairs_of_a_checkpoint(run, saved, kind):
    result = run(saved(tiny(kind)), "--ranks 2 --shards 2")
    assert sum(layer["paired"] for layer in result["plan"]["layers"]) >= 8
    assert (result["ranks"], result["emulated"]) == (2, False)
    assert 0 < result["relative_error"] < 1e-5


@pytest.mark.parametrize("options", ["--shards 1", "--shards 2 --ranks 2"])
def test_a_config_alone_runs_widened_and_tied_layers_on_drawn_weights(run, tmp_path, options):
    tiny_config("llama", **IRREGULAR).save_pretrained(tmp_path)
    result = run(tmp_path, f"--sparsity 2:4 --machine dgx-h100 --batch 300 {options}")
    *layers, head = result["plan"]["layers"]
    assert any(layer["widening"] for layer in layers)
    assert len(head["shards"][0]["rows"]) == 2
    assert 0 < result["relative_error"] < 1e-3


@pytest.mark.parametrize("how", ["llama", "gpt2", "gpt2 by Sonic", "no config"])
def test_the_weights_are_those_of_the_model(tmp_path, how):
    model = mlp(128, 256, 128) if how == "no config" else tiny(how.split()[0])
    true = {
        linear.name: linear.weight().clone()
        for linear in find_linears(model)[0]
        if not linear.is_tied
    }
    if " " in how:
        forced(model)
        sonic.save(model, tmp_path)
    else:
        model.save_pretrained(tmp_path)
    plan = sonic.plan(sonic.Workload.from_model(tmp_path), "dgx-h100")
    weights = PlanWeights.open(plan, tmp_path)
    linears = {layer.name: weights.linear(layer, on_gpu=False) for layer in plan.layers}
    assert len(true) >= 2
    assert all(weights.values.whole(linears[name]).equal(one) for name, one in true.items())


def test_drawn_weights_have_the_pattern_and_the_head_is_dense(tmp_path):
    tiny_config("llama").save_pretrained(tmp_path)
    plan = sonic.plan(sonic.Workload.from_model(tmp_path, sparsity="75%"), "dgx-h100")
    linears = (PlanWeights.open(plan, None).linear(layer, on_gpu=False) for layer in plan.layers)
    zeros = [float((linear.weight() == 0).float().mean()) for linear in linears]
    assert zeros == pytest.approx([0.75] * 14 + [0], abs=0.01)


@pytest.mark.parametrize("options", ["--shards 1", "--machine dgx-h100 --shards 2"])
def test_layers_that_overflow_underflow_or_have_one_live_row_are_correct(run, saved, options):
    model = tiny("llama").half()
    block = model.model.layers[1].mlp.requires_grad_(False)
    block.up_proj.weight.sign_().mul_(60_000)
    block.down_proj.weight.sign_().mul_(1e-7)
    block.gate_proj.weight[1:] = 0
    assert run(saved(model), f"--batch 1 {options}")["correct"] is True


def test_a_lost_partial_sum_is_found(run, saved, monkeypatch):
    multiply = ShardedLayer._launch

    def lossy(layer, pe, block):
        y = multiply(layer, pe, block)
        return y.zero_() if pe and layer.layout.gives_partial_sums else y

    monkeypatch.setattr(ShardedLayer, "_launch", lossy)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    result = run(saved(tiny("llama")), "--machine dgx-h100 --shards 2", status=1)
    assert result["relative_error"] == pytest.approx(0.5**0.5, abs=0.1)


def test_a_fault_in_widening_is_found(run, tmp_path, monkeypatch):
    widened = LayerSlices.widened
    monkeypatch.setattr(
        LayerSlices, "widened", lambda f, w: widened(f, w.flip(0) if f.sharding.widening else w)
    )
    tiny_config("llama", **IRREGULAR).save_pretrained(tmp_path)
    result = run(tmp_path, "--sparsity 2:4 --machine dgx-h100 --batch 300 --shards 1", status=1)
    assert ".mlp." in result["worst_layer"]


def test_each_layer_is_held_to_the_bound_of_its_own_dtype(sonic_command, tmp_path, monkeypatch):
    error = BuiltLayer.error
    monkeypatch.setattr(BuiltLayer, "error", lambda built, x, y: error(built, x, y * 1.002))
    values = torch.randn(128, 128, generator=torch.Generator().manual_seed(0))
    layers = {"coarse.weight": values.repeat(2, 1).bfloat16(), "fine.weight": values.half()}
    save_file(layers, tmp_path / "model.safetensors")
    printed = sonic_command(f"run --model {tmp_path}", status=1)
    assert "e-03 in layer fine (WRONG, not under 1e-03)" in printed.out
    assert "sonic doctor" in printed.err


def test_a_single_output_that_cancels_is_not_taken_for_a_wrong_one(run, tmp_path):
    x = torch.randn(1, 768, generator=torch.Generator().manual_seed(1))
    weight = torch.randn(1, 768, generator=torch.Generator().manual_seed(2))
    weight -= x * (weight @ x.T) / (x @ x.T)
    save_file({"score.weight": weight}, tmp_path / "model.safetensors")
    assert run(tmp_path, "--batch 1")["relative_error"] < 1e-5


def test_the_plan_leaves_no_rank_over(run, tmp_path):
    tiny_config("llama").save_pretrained(tmp_path)
    assert run(tmp_path, "--sparsity 2:4 --ranks 3 --batch 128")["ranks"] == 3


@pytest.mark.parametrize(
    ("options", "topic"),
    [("--shards {}", "the plan's split"), ("--batch {}", "the batch"), ("", "the weights")],
)
def test_ranks_that_would_run_different_things_say_so(saved, tmp_path, options, topic):
    folder = saved(tiny("llama"))
    models = [str(folder), str(folder if options else folder / "config.json")]
    (tmp_path / "rank.py").write_text(f"""
import os, pathlib, torch
from sonic.cli import main
from sonic.api.run.worker import join
rank = int(os.environ["RANK"])
join(pathlib.Path({str(tmp_path)!r}), torch.device("cpu"))
options = {options!r}.format(rank + 1).split()
main(["run", "--model", {models!r}[rank], "--machine", "dgx-h100", "--select", "0,1", *options])
""")
    with starting_warm(), pytest.raises(sonic.SonicError, match=f"ranks disagree on {topic}"):
        launch([str(tmp_path / "rank.py")], 2, tmp_path)


def test_the_time_is_that_of_every_layer_weighted_by_calls(run, saved, monkeypatch):
    def count_rows(calls, device):
        return sum(len(call.args[0]) for call in calls[0].args[0])

    monkeypatch.setattr(job, "median_seconds", count_rows)
    assert run(saved(tiny("llama")), "--batch 10:1,2:3")["measured_seconds"] == 15 * 4


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ("--shape 4x4", "takes the place of"),
        ("--op add", "Leave it out with --model"),
        ("--kernel dense", "not a whole model"),
        ("--tolerance 0.01", "not a whole model"),
        ("--shards 2 --ranks 3", "a multiple of 2"),
        ("--shards 2 --ranks 66", "up to 64"),
    ],
)
def test_what_a_model_cannot_take_is_one_line_of_error(sonic_command, tmp_path, options, words):
    folder = folder_with(tmp_path, LLAMA_70B | {"num_hidden_layers": 1})
    (error,) = sonic_command(
        f"run --model {folder} --machine dgx-h100 {options}", status=2
    ).err.splitlines()
    assert words in error


def test_a_model_too_large_for_the_host_is_refused_at_once(sonic_command, tmp_path, monkeypatch):
    monkeypatch.setattr(model_job, "host_memory_bytes", lambda: 16 << 30)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    line = f"run --model {folder_with(tmp_path, LLAMA_70B)} --sparsity 2:4 --machine dgx-h100"
    assert "Use sonic plan" in sonic_command(line, status=2).err


def test_a_saved_model_that_lost_its_manifest_is_not_run_with_random_weights(
    sonic_command, tmp_path
):
    sonic.save(tiny("llama"), tmp_path)
    (tmp_path / "sonic-model.json").unlink()
    assert "not its sonic-model.json" in sonic_command(f"run --model {tmp_path}", status=2).err


def test_a_file_without_layers_is_named(sonic_command, tmp_path):
    save_file({"w": torch.ones(8, 8)}, file := tmp_path / "w.safetensors")
    assert f"{file} has no linear layer" in sonic_command(f"run --model {file}", status=2).err


def test_a_reserve_is_refused_for_one_weight(sonic_command):
    assert "whole models" in sonic_command("run --shape 8x8 --reserve 1GiB", status=2).err


@pytest.mark.gpu
@pytest.mark.usefixtures("gives_memory_back")
@pytest.mark.parametrize("options", ["--select 0", "--machine dgx-h100 --shards 2"])
def test_a_large_block_runs_packed_on_a_gpu(run, tmp_path, options):
    folder = folder_with(tmp_path, LLAMA_70B | {"num_hidden_layers": 1})
    result = run(folder, f"--sparsity 2:4 {options}")
    assert result["device"].startswith("cuda")
    assert {"hopper", "ampere"} & set(result["kernel"].split("+"))
    assert 0 < result["relative_error"] < 1e-3


@pytest.mark.parametrize(
    ("kind", "form"),
    [
        ("mixtral", "fp8 block"),
        ("gpt_oss", None),
        pytest.param("qwen3_moe", "ordered", marks=pytest.mark.slow),
        pytest.param("llama4_text", None, marks=pytest.mark.slow),
        pytest.param("deepseek_v3", None, marks=pytest.mark.slow),
    ],
)
def test_experts_get_the_checkpoints_weights(tmp_path, monkeypatch, sonic_command, kind, form):
    if form:
        _, model = quantized_checkpoint(tmp_path, kind, form)
    else:
        model = sonic.prune_(mixture(kind), "2:4")
        model.save_pretrained(tmp_path)
    blocks = []
    build = block_job.ExpertsBlock
    monkeypatch.setattr(
        block_job, "ExpertsBlock", lambda *a, **k: blocks.append(build(*a, **k)) or blocks[-1]
    )
    sonic_command(f"run --model '{tmp_path}' --machine dgx-h100 --shards 1 --batch 8")
    [[part]] = (block.parts for block in blocks)
    held = [dense_matrix(one) for shard in (part.first, part.second) for one in shard.weights()]
    for found, stored in zip(held, matrices(model, kind), strict=True):
        if form == "ordered":
            found, stored = found.sort().values, stored.sort().values
        assert found.double().equal(stored.double())
