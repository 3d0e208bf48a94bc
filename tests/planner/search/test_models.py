import json
import random
from itertools import product

import pytest
import torch

import sonic
from sonic.core.dtypes import DType
from sonic.kernels.mosaic.census import take_census
from sonic.planner.ir.hidden_units import HiddenUnits
from sonic.planner.ir.node import TIED, Node, Stage
from sonic.planner.ir.workload import ModelWorkload
from sonic.planner.search.launches import Strategy
from sonic.planner.search.shortest_path import StageCandidates, fastest_path, fastest_path_that_fits
from tests.planner.models import llama


def test_a_dense_70b_has_its_published_size(tmp_path):
    model = llama(tmp_path, "dense")
    assert sum(one.dense_bytes for one in model.layers) + model.other_bytes == 2 * 68_976_648_192


def test_rows_then_columns_with_one_all_reduce_emerges_on_nvlink(tmp_path):
    plan = sonic.plan(llama(tmp_path), "dgx-h100", batch=16)
    splits = {
        one.name.split(".")[-1]: (one.sharding.split, one.sharding.collective)
        for one in plan.layers
    }
    assert splits == {
        **dict.fromkeys(("q_proj", "k_proj", "v_proj", "gate_proj", "up_proj"), ("rows", None)),
        **dict.fromkeys(("o_proj", "down_proj"), ("cols", "all_reduce")),
        "lm_head": ("rows", "all_gather"),
    }
    assert plan.collectives["all_reduce"] == 160
    assert "160 all-reduces" in plan._repr_html_()
    assert plan.seconds == pytest.approx(sum(layer.seconds for layer in plan.layers))
    assert plan.seconds < min(other.seconds for other in plan.alternatives)


def test_a_small_model_stays_whole_over_pcie(tmp_path):
    model = llama(tmp_path, hidden_size=1024, intermediate_size=2048, vocab_size=1000)
    plan = sonic.plan(model, "pcie-l40sx8", batch=16)
    assert (plan.pes, plan.communication_seconds) == ((0,), 0)


@pytest.mark.parametrize("shards", [2, 3, 8, 16])
def test_attention_is_cut_between_heads_and_each_query_has_its_key(tmp_path, shards):
    model = llama(tmp_path, num_hidden_layers=1, head_dim=96)
    plan = sonic.plan(model, "gb200-nvl72", batch=16, shards=shards)
    q, k, _, o = (layer.sharding.pieces for layer in plan.layers[:4])
    assert [piece.rows for piece in q] == [(piece.cols,) for piece in o]
    heads = [range(piece.cols.start // 96, piece.cols.stop // 96) for piece in o]
    assert [head for own in heads for head in own] == list(range(64))
    for own, piece in zip(heads, k, strict=True):
        assert piece.rows == ((own[0] // 8 * 96, (own[-1] // 8 + 1) * 96),)


def test_a_tied_head_takes_two_launches_more_than_a_padded_one(tmp_path):
    work, machine = sonic.Workload.matmul((50257, 768)), sonic.Machine.load("dgx-h100").select([0])

    def planned(**facts):
        stage = Stage((Node("head", work.census, work.dtype, **facts),))
        return sonic.plan(ModelWorkload("one", (stage,), work.dtype), machine, batch=2048)

    tied, padded = planned(untouchable=TIED), planned()
    assert tied.layers[0].sharding.pieces[0].rows == ((0, 50256), (50256, 50257))
    assert tied.seconds == pytest.approx(padded.seconds + 2 * machine.pes[0].launch_s)
    assert (tied.layers[0].seconds, tied.seconds_at(0)) == (tied.seconds, 0)
    tied.save(tmp_path / "plan.json")
    assert sonic.ModelPlan.load(tmp_path / "plan.json").seconds == tied.seconds


def test_a_launch_is_shared_at_a_narrow_batch_and_not_where_copies_cost_more(tmp_path):
    model = llama(tmp_path, num_hidden_layers=1)
    narrow, wide = (sonic.plan(model, "dgx-h100", batch=n, shards=1) for n in (16, 16384))
    assert [len(launch) for launch in narrow.launches] == [3, 1, 2, 1, 1]
    assert max(map(len, wide.launches[-4:])) == 1


def test_memory_packs_no_more_layers_than_it_must(tmp_path):
    """At this batch, unstructured layers are slower packed."""
    model, options = llama(tmp_path, "60%", num_hidden_layers=40), {"batch": 4096, "shards": 1}
    roomy = sonic.plan(model, "dgx-h100", **options)
    capacity = roomy.machine.pes[0].memory_bytes
    tight = sonic.plan(model, "dgx-h100", reserve=capacity - 50 * 10**9, **options)
    assert {layer.decision for layer in roomy.layers} == {"dense"}
    assert 49e9 < tight.memory_bytes <= 50e9
    assert "packed, which saves memory" in {layer.reason for layer in tight.layers}


def test_a_deadline_takes_the_fewest_pes_that_meet_it(tmp_path):
    model = llama(tmp_path, num_hidden_layers=8)
    two = sonic.plan(model, "dgx-h100", shards=2).seconds
    assert len(sonic.plan(model, "dgx-h100", deadline=1.01 * two).pes) == 2
    with pytest.raises(sonic.SonicError, match="meets the deadline"):
        sonic.plan(model, "dgx-h100", deadline=1e-6)


def test_cuts_of_an_uneven_pair_share_out_its_bytes():
    weight = torch.ones(8192, 4096, dtype=torch.float16)
    weight[:4096] = 0
    up, down = (Node(str(w.shape), take_census(w), DType.FP16) for w in (weight, weight.T))
    stages = Stage((up,), HiddenUnits.mlp(8192)), Stage((down,))
    plan = sonic.plan(ModelWorkload("mlp", stages, DType.FP16), "dgx-h100", shards=2)
    assert [piece.cols for piece in plan.layers[1].sharding.pieces] == [(0, 6144), (6144, 8192)]


def test_the_shortest_path_is_the_one_that_brute_force_finds():
    def paths(stages):
        if not stages:
            yield []
        for stride, own in enumerate((stages[0].alone, stages[0].grouped) if stages else (), 1):
            yield from ([one, *rest] for one, rest in product(own, paths(stages[stride:])))

    def some(count):
        return [
            Strategy(judged_seconds=draw.random(), nbytes=draw.randrange(100)) for _ in range(count)
        ]

    def nbytes(path):
        return sum(one.nbytes for one in path)

    draw = random.Random(0)
    for _ in range(20):
        stages = [StageCandidates(some(2), some(draw.randrange(3) * (n < 5))) for n in range(6)]
        every = list(paths(stages))
        assert fastest_path(stages) == min(every, key=lambda p: sum(s.judged_seconds for s in p))
        room = min(map(nbytes, every)) + 20
        assert (
            nbytes(fastest_path_that_fits(stages, lambda p, room=room: nbytes(p) <= room)) <= room
        )


def test_a_models_plan_survives_its_file(tmp_path):
    plan = sonic.plan(llama(tmp_path, num_hidden_layers=2), "dgx-h100", batch={1: 9, 512: 1})
    plan.save(file := tmp_path / "plan.json")
    loaded = sonic.ModelPlan.load(file)
    assert (loaded.layers, loaded.explain()) == (plan.layers, plan.explain())
    assert loaded.seconds_at(77) == plan.seconds_at(77)
    with pytest.raises(sonic.SonicError, match=r"ModelPlan\.load"):
        sonic.Plan.load(file)
    data = json.loads(file.read_text())
    data["layers"][1]["shards"].pop()
    file.write_text(json.dumps(data))
    with pytest.raises(sonic.SonicError, match="differ in their shards"):
        sonic.ModelPlan.load(file)
