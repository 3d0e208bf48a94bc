"""The search for degrees, and the plan that it gives."""

import json
import re
import time
from itertools import product

import pytest

import sonic
from sonic import SonicError
from sonic.planner.serving.arrangement import Arranger
from sonic.planner.serving.search import LEAST_GAIN
from tests.planner.models import LLAMA_70B, folder_with, llama
from tests.release.commands import printed_by

LOAD = {"input_tokens": 1024, "output_tokens": 256, "users": 64, "engine": "vllm"}
SMALL = {
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_attention_heads": 32,
    "num_hidden_layers": 16,
}
MIXTURE = SMALL | {"model_type": "mixtral", "num_local_experts": 4, "num_experts_per_tok": 2}
NVLINK = "{kind: nvlink, bandwidth: 300 GB/s, latency: 1 us}"
NETWORK = "{kind: network, bandwidth: 100 Gb/s, latency: 10 us}"


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    return llama(tmp_path_factory.mktemp("large"), "dense")


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    return llama(tmp_path_factory.mktemp("small"), "dense", **SMALL)


def planned(model, machine="dgx-h100", **changes):
    return sonic.plan(model, machine, **LOAD | changes)


def served(model, machine="dgx-h100", **changes):
    return planned(model, machine, **changes).serving


def machine_of(folder, *modules):
    path = folder / "machine.yaml"
    path.write_text("version: 1\nmodules:\n" + "".join(f"  {line}\n" for line in modules))
    return sonic.Machine.load(path)


def test_no_degrees_that_are_given_beat_the_search(small):
    best = served(small, "hgx-h100x4")
    choices = product((1, 2, 4), range(1, 5), range(1, 5))
    for tp, pp, dp in (one for one in choices if one[0] * one[1] * one[2] <= 4):
        other = served(small, "hgx-h100x4", tp=tp, pp=pp, dp=dp)
        assert other.degrees == (tp, pp, 1, dp)
        assert (1 - LEAST_GAIN) * other.tokens_per_second <= best.tokens_per_second


def test_a_pipeline_wins_on_pcie_and_not_on_nvlink(large):
    assert served(large, "pcie-l40sx8", users=256).pp > 1
    assert served(large, "dgx-h100", users=16).degrees == (8, 1, 1, 1)


def test_a_small_model_gets_replicas_that_share_the_users(small):
    found = served(small, users=1003)
    assert found.degrees == (1, 1, 1, 8)
    assert sorted(one.users for one in found.replicas) == [125] * 5 + [126] * 3
    assert found.tokens_per_second == pytest.approx(1003 * 256 / found.request_seconds)


def test_idle_pes_are_not_taken_and_cost_nothing(small):
    machine = sonic.Machine.load("pcie-l40sx8").with_values({"l40s.price": "3.6 USD/h"})
    plan = planned(small, machine, users=1)
    found = plan.serving
    assert len(plan.pes) == found.pe_count < 8
    assert found.cost_per_million_tokens == pytest.approx(1e3 / found.tokens_per_second_per_pe)
    assert found.joules_per_token == pytest.approx(350 / found.tokens_per_second_per_pe)


def test_groups_stay_inside_nodes_and_follow_wires(tmp_path):
    nodes = f"node: {{of: h100-sxm, count: 6, link: {NVLINK}}}"
    machine = machine_of(tmp_path, nodes, f"all: {{of: node, count: 2, link: {NETWORK}}}")
    [found] = Arranger(machine).arrangements(4, 1)
    assert found == [((0, 1, 2, 3),), ((6, 7, 8, 9),), ((4, 5, 10, 11),)]
    machine = machine_of(
        tmp_path,
        "box:",
        "  of: a100-pcie",
        "  count: 4",
        "  links:",
        "    pcie: {bandwidth: 25 GB/s, latency: 5 us}",
        "    nvlink: {bandwidth: 300 GB/s, latency: 1 us, wires: [{from: [0, 1], to: [2, 3]}]}",
    )
    assert Arranger(machine).arrangements(2, 2) == [[((0, 2), (1, 3))]]


def test_unequal_pes_get_unequal_stages_and_users(small, tmp_path):
    machine = machine_of(tmp_path, f"box: {{members: [a100-sxm, h100-sxm], link: {NVLINK}}}")
    [replica] = served(small, machine, tp=1, pp=2).replicas
    slow, fast = replica.stage_layers
    assert slow < fast
    assert slow + fast == 16
    found = served(small, machine, tp=1, pp=1, users=512)
    users = {one.stages[0][0]: one.users for one in found.replicas}
    assert users[0] < users[1] == 512 - users[0]
    halves = (served(small, machine.select([pe]), users=256) for pe in (0, 1))
    assert found.tokens_per_second > 0.98 * sum(one.tokens_per_second for one in halves)
    assert planned(small, machine, users=1, tp=1).pes == (1,)


def test_without_users_it_takes_the_most_within_the_limit(small):
    one_pe = {"tp": 1, "pp": 1, "dp": 1, "max_tpot": "10ms"}
    found = served(small, users=None, **one_pe)
    assert found.tpot_seconds <= 0.01
    with pytest.raises(SonicError, match=f"serve users={found.users}\\b"):
        served(small, users=found.users + 1, **one_pe)


@pytest.mark.parametrize(
    "limits", [{"max_tpot": "3ms"}, {"max_ttft": 0.03}, {"max_ttft": 1e-3, "max_tpot": 1e-4}]
)
def test_each_remedy_for_a_missed_limit_works(small, limits):
    asked = {"users": 2048, **limits}
    with pytest.raises(SonicError, match="no plan for") as caught:
        served(small, **asked)
    remedies = str(caught.value).partition("Allow ")[2].rstrip(".").split(", or ")
    assert caught.value.limit in limits
    for remedy in remedies:
        values = dict(re.findall(r"(\w+)=(\S+)", remedy))
        assert values
        served(small, **asked | {k: int(v) if k == "users" else v for k, v in values.items()})


def test_what_does_not_fit_says_what_would(large):
    with pytest.raises(SonicError, match=r"weights take 138 GB.*Leave the degrees out"):
        served(large, tp=1, pp=1)
    one_pe = sonic.Machine.load("dgx-h100").select([0])
    with pytest.raises(SonicError, match="uantise with weights=int4"):
        served(large, one_pe)
    served(large.with_values(weights="int4"), one_pe)
    with pytest.raises(SonicError, match="no room for the KV cache of 9,000,256 tokens"):
        served(large, input_tokens=9_000_000)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"tp": 3}, "Choose from 1, 2, 4 and 8"),
        ({"tp": 4, "dp": 4}, "would take 16 GPUs"),
        ({"ep": 2}, "Leave ep out"),
        ({"tp": 2, "ep": 4}, "does not divide tp"),
        ({"dp": 4, "users": 2}, "serve nobody"),
        ({"output_tokens": None}, "Give output_tokens too"),
        ({"users": 0}, "users must be a whole number"),
        ({"static": "yes"}, "True or False"),
        ({"engine": "vlm"}, 'Did you mean "vllm"'),
        ({"kv_dtype": "int3"}, "not supported"),
        ({"max_tpot": "20 GB"}, "max_tpot"),
        ({"batch": 8}, "set users"),
        ({"shards": 2}, "Set tp=2"),
        ({"deadline": 1}, "max_ttft"),
    ],
)
def test_bad_options_are_refused_by_name(small, changes, message):
    with pytest.raises(SonicError, match=message):
        served(small, **changes)


def test_one_matrix_is_not_served():
    with pytest.raises(SonicError, match="whole language models"):
        served(sonic.Workload.matmul((128, 128)))


def test_a_pipeline_agrees_with_itself_and_reopens_whole(large, tmp_path):
    machine = sonic.Machine.load("pcie-l40sx8").select(range(7, -1, -1))
    plan = planned(large, machine, tp=2, pp=3, kv_dtype="fp8")
    assert len(set(plan.pes)) == len(plan.to_dict()["shards"]) == 6
    assert {len(layer.sharding.pieces) for layer in plan.layers} == {2}
    assert 138e9 / 6 < plan.memory_bytes < 1.05 * 138e9 / 6
    assert plan.memory_bytes + plan.reserve_bytes < machine.pes[0].memory_bytes
    assert plan.serving.kv_bytes == 64 * 1280 * 80 * 2 * 8 * 128
    assert "VLLM_PP_LAYER_PARTITION=27,27,26 vllm serve MODEL" in plan.explain()
    plan.save(tmp_path / "plan.json")
    again = sonic.ModelPlan.load(tmp_path / "plan.json")
    assert again.serving == plan.serving
    assert (again.to_dict(), again.explain()) == (plan.to_dict(), plan.explain())
    data = plan.to_dict()
    data["serving"]["replicas"][0]["stages"][0][0] = 8
    (tmp_path / "plan.json").write_text(json.dumps(data))
    with pytest.raises(SonicError, match="replicas that do not suit"):
        sonic.ModelPlan.load(tmp_path / "plan.json")
    data["serving"]["asked"]["beams"] = 2
    (tmp_path / "plan.json").write_text(json.dumps(data))
    with pytest.raises(SonicError, match='unknown option "beams"'):
        sonic.ModelPlan.load(tmp_path / "plan.json")


def test_a_plan_without_a_load_keeps_its_version(small):
    plain = sonic.plan(small, "dgx-h100", shards=1)
    assert plain.serving is None
    assert "serving" not in plain.to_dict()
    assert plain.to_dict()["version"] == 2


def test_the_command_gives_the_same_as_python(tmp_path):
    folder = folder_with(tmp_path, LLAMA_70B | SMALL)
    flags = "--input-tokens 1024 --output-tokens 256 --users 64 --engine vllm --static --tp 2"
    flags += f" --machine dgx-h100 --max-ttft 9s --json --html {tmp_path / 'plan.html'}"
    data = json.loads(printed_by("plan", "--model", str(folder), *flags.split()))
    found = served(sonic.Workload.from_model(folder), static=True, tp=2, max_ttft=9)
    names = "ttft_seconds tpot_seconds request_seconds tokens_per_second tokens_per_second_per_pe"
    for name in f"{names} max_users kv_bytes cost_per_million_tokens tp pp ep dp".split():
        assert data["serving"][name] == getattr(found, name)
    assert f"Serve it with {found.degrees}" in (tmp_path / "plan.html").read_text()


@pytest.mark.parametrize(
    ("engine", "words"),
    [
        ("vllm", "--tensor-parallel-size 2 --data-parallel-size 4"),
        ("sglang", "--tp-size 2 --dp-size 4"),
        ("trtllm", "Start 4 servers"),
    ],
)
def test_a_dense_model_gets_flags_and_a_sparse_one_is_hypothetical(small, engine, words):
    given = {"engine": engine, "tp": 2, "pp": 1, "dp": 4}
    dense = planned(small, **given).explain()
    assert words in dense
    assert "hypothetical" not in dense
    sparse = planned(small.with_values(sparsity="2:4"), **given).explain()
    assert "hypothetical" in sparse
    assert "MODEL" not in sparse


def test_experts_are_shared_out_evenly(tmp_path):
    mixture = llama(tmp_path, "dense", **MIXTURE)
    plan = planned(mixture, tp=4, pp=1, ep=4)
    assert "--enable-expert-parallel" in plan.explain()
    assert "--data-parallel-size" not in plan.explain()
    with pytest.raises(SonicError, match="choose from 1, 2 and 4"):
        planned(mixture, tp=8, ep=8)


@pytest.mark.slow
@pytest.mark.parametrize(("nodes", "most_s"), [(1, 0.5), (128, 3.0)])
def test_a_full_search_is_quick(large, small, nodes, most_s):
    served(small)
    machine = sonic.Machine.load("h200-cluster").with_values({"nodes": nodes})
    start = time.process_time()
    served(large, machine, users=64 * nodes)
    assert time.process_time() - start < most_s


@pytest.mark.parametrize(
    ("engine", "weights", "machine", "rounded"),
    [
        ("vllm", "fp8", "hgx-h100x4", "fp8"),
        ("trtllm", "fp4", "hgx-b200", "fp4"),
        ("sglang", "fp8", "dgx-a100", None),
        ("vllm", "int8", "hgx-h100x4", None),
        ("sonic", "fp8", "hgx-h100x4", None),
    ],
)
def test_other_engines_round_x_for_floating_weights(small, engine, weights, machine, rounded):
    model = small.with_values(weights=weights)
    load = {"engine": engine, "tp": 1, "pp": 1, "dp": 1, "input_tokens": 4096}
    plan = planned(model, machine, **load)
    assert plan.serving.activations == rounded
    assert (f"x is rounded to {weights}" in plan.explain()) == bool(rounded)
    # `optimize` reads this, and must round nothing that the caller did not ask it to.
    assert plan.activations is None
    asked = served(model, machine, **load, activations=rounded or "none")
    assert plan.serving.ttft_seconds == asked.ttft_seconds
    if rounded:
        kept = served(model, machine, **load, activations="none")
        assert kept.activations is None
        assert kept.ttft_seconds > 1.1 * asked.ttft_seconds


def test_sparse_weights_are_kept_small_where_only_that_fits(large):
    model = large.with_values(weights="fp8", sparsity="2:4")
    one_gpu = sonic.Machine.load("pcie-l40sx8").with_values({"l40s.memory.capacity": "64 GB"})
    plan = planned(model, one_gpu.select([0]))
    assert plan.serving.hypothetical
    assert plan.memory_bytes < 50e9


def test_requests_do_not_stay_in_step_on_any_engine(small):
    vllm, sglang = (served(small, engine=name, dp=1, users=256) for name in ("vllm", "sglang"))
    assert sglang.ttft_seconds == pytest.approx(vllm.ttft_seconds, rel=0.2)


def test_the_explanation_has_only_what_bears_on_the_plan(large):
    plans = [planned(large.with_values(weights="fp8"), "mi300x-8", pp=1, tp=tp) for tp in (2, 4, 8)]
    for plan in plans:
        assert "pipeline bubbles" not in plan.explain()
        assert "Sparse kernels" not in plan.explain()
        assert "--set mi300x.price=" in plan.explain()


def test_a_cost_that_leaves_out_some_pes_says_so(small, tmp_path):
    members = "[{of: h100-sxm, count: 1}, {of: l40s, count: 1}]"
    machine = machine_of(tmp_path, f"node: {{members: {members}, link: {NVLINK}}}")
    text = planned(small, machine.with_values({"h100-sxm.price": "2 USD/h"}), dp=2).explain()
    assert "Costs count nothing for l40s.\nFor costs, give a price, as in --set l40s.price" in text


def test_a_request_of_one_token_meets_any_limit_on_later_ones(small):
    plan = planned(small, output_tokens=1, max_tpot="1 us")
    assert plan.serving.users == LOAD["users"]
    assert not re.search("max_tpot|each later", plan.explain())


def test_more_users_never_give_fewer_tokens_across_a_tiles_step(large):
    model = large.with_values(weights="int4")
    load = {"input_tokens": 16, "output_tokens": 64, "tp": 1, "pp": 1, "dp": 1}
    rates = [served(model, "dgx-a100", **load, users=n).tokens_per_second for n in (64, 80, 96)]
    assert rates == sorted(rates)


def test_a_small_cache_does_not_win_by_keeping_the_batch_within_max_tpot(large):
    plan = planned(large, users=500, max_tpot="45 ms")
    unqueued = served(large, users=None, max_tpot="45 ms")
    assert plan.serving.tpot_seconds <= 0.045
    assert plan.serving.tokens_per_second >= 0.98 * unqueued.tokens_per_second
    assert "run at once, to meet max_tpot" in plan.explain()


@pytest.mark.parametrize(
    ("config", "is_too_long"),
    [
        ({"max_position_embeddings": 1279}, True),
        ({"max_position_embeddings": 1280}, False),
        ({"max_position_embeddings": 1024, "rope_scaling": {"type": "linear", "factor": 2}}, False),
    ],
)
def test_a_request_longer_than_the_context_is_remarked_on(tmp_path, config, is_too_long):
    model = llama(tmp_path, "dense", **SMALL, **config)
    plan = sonic.plan(model, "hgx-h100x4", **LOAD, tp=1, pp=1)
    plan.save(tmp_path / "plan.json")
    sweep = sonic.whatif(model, "hgx-h100x4", **LOAD, vary={"tp": [1]})
    for text in (sonic.ModelPlan.load(tmp_path / "plan.json").explain(), str(sweep)):
        assert ("1,280 tokens is longer than the context" in text) is is_too_long
