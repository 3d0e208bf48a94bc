"""A sweep's points are the planner's own plans, on one core or on several."""

import os

import pytest
import torch

import sonic
from sonic.nn import weights
from sonic.planner.whatif import workers
from tests.planner.whatif.cases import BANDWIDTH, LARGE, LAYER, machine_file, planned


def test_each_point_has_the_plan_that_sonic_plan_gives():
    vary = {BANDWIDTH: [25e9, 450e9], "batch": [4, 512], "sparsity": ["2:4", "90%"]}
    sweep = sonic.whatif(LAYER, ["pcie-l40sx8", "hgx-h100x4"], vary=vary, data="one")
    assert len({(point.machine, *point.values.values()) for point in sweep.points}) == 16
    for point in sweep.points[::3]:
        rate, batch, sparsity = point.values.values()
        sparse, dense = (
            planned(work, point.machine, {BANDWIDTH: rate}, batch=batch, data="one")
            for work in (
                sonic.Workload.matmul(LAYER.shape, sparsity=s) for s in (sparsity, "dense")
            )
        )
        assert point.plan.to_dict() == sparse.to_dict()
        assert point.dense_seconds == dense.seconds


def test_names_counts_and_parameters_can_be_varied_together():
    vary = {"nodes": [1, 2], "node.of": "a100-sxm,b200", "node.link.topology": "ring"}
    sweep = sonic.whatif(LAYER, "h100-superpod", vary=vary, shards=2)
    assert [point.plan.machine.inventory for point in sweep.points] == [
        f"{count} × {pe}" for count in (8, 16) for pe in ("a100-sxm", "b200")
    ]


def test_a_point_where_nothing_fits_does_not_end_the_sweep():
    vary = {"h100-sxm.memory.capacity": "50MB,1GB", "shards": [1, 16]}
    sweep = sonic.whatif(LARGE, "dgx-h100", vary=vary)
    assert [point.plan is not None for point in sweep.points] == [False, False, True, False]
    assert "does not fit in the memory" in sweep.points[0].reason
    assert "16 shards need as many GPUs" in sweep.points[3].reason
    assert sweep.points[2].dense_seconds is None
    assert str(sweep).count("nothing fits") == 3


def test_values_that_make_no_machine_together_are_a_point_without_a_plan():
    vary = {"node.link.topology": "ring,hypercube", "node.count": [3, 4]}
    sweep = sonic.whatif(LAYER, "dgx-h100", vary=vary)
    assert [point.plan is None for point in sweep.points] == [False, False, True, False]
    assert "power of two" in sweep.points[2].reason


def test_a_path_that_only_one_machine_has_leaves_the_other_as_it_is_and_says_so():
    vary = {"l40s.memory.bandwidth": "500GB/s,2TB/s"}
    sweep = sonic.whatif(LAYER, ["pcie-l40sx8", "dgx-h100"], vary=vary)
    slow, fast, *others = (point.seconds for point in sweep.points)
    assert fast < slow
    assert others == [sonic.plan(LAYER, "dgx-h100").seconds] * 2
    assert "dgx-h100 has no l40s.memory.bandwidth" in str(sweep)


def test_a_weight_is_inspected_once_and_planned_in_each_dtype(monkeypatch):
    weight = sonic.prune(torch.randn(1024, 512, dtype=torch.float16), "80%")
    expected = [sonic.plan(w, "dgx-h100", batch=64).to_dict() for w in (weight, weight.float())]
    seen, inspect = [], weights.inspect
    monkeypatch.setattr(weights, "inspect", lambda w: seen.append(w) or inspect(w))
    vary = {"batch": [64, 1], "dtype": ["fp16", "fp32"]}
    sweep = sonic.whatif(weight, "dgx-h100", vary=vary, bottleneck=True, remove_pe=1)
    assert len(seen) == 1
    assert [point.plan.to_dict() for point in sweep.points[:2]] == expected


def test_another_sparsity_for_a_real_weight_says_that_only_its_shape_counts():
    sweep = sonic.whatif(torch.ones(256, 256), "dgx-h100", vary={"sparsity": "dense,2:4"})
    assert [list(point.plan.shards[0].tiles) for point in sweep.points] == [["dense"], ["2:4"]]
    assert "only the weight's shape" in str(sweep)


def test_efficiency_is_the_speed_up_over_one_pe_for_each_pe():
    [point] = sonic.whatif(LARGE, "dgx-h100", bottleneck=False).points
    alone = sonic.plan(LARGE, "dgx-h100", shards=1)
    assert point.pe_count == 8
    assert point.efficiency == pytest.approx(alone.seconds / point.seconds / 8)


def test_the_pareto_front_leaves_out_what_is_both_slower_and_dearer(tmp_path):
    offers = {"fast": ("b200", 90), "cheap": ("l40s", 1), "bad": ("l40s", 50)}
    files = [
        machine_file(tmp_path, name, pe=pe, extra=f"price: {price} USD/h")
        for name, (pe, price) in offers.items()
    ]
    sweep = sonic.whatif(LARGE, [*files, "dgx-a100"], vary={"batch": [16, 64]})
    assert {p.machine for p in sweep.points if "cost" in p.pareto} == {"fast", "cheap"}
    # A smaller batch is other work, and beats nothing.
    assert sum("cost" in point.pareto for point in sweep.points) == 4
    cheap = sweep.points[2]
    assert cheap.cost == pytest.approx(cheap.seconds / 3600)
    assert cheap.energy == pytest.approx(cheap.seconds * 4 * 350)
    assert sweep.points[-1].cost is None


@pytest.mark.skipif(workers._worker_count() < 2, reason="needs Linux and two cores")
def test_a_sweep_on_several_cores_gives_the_same_answer(monkeypatch):
    def sweep():
        vary = {BANDWIDTH: "25GB/s..450GB/s:3", "batch": [4, 16]}
        return sonic.whatif(LAYER, "dgx-h100", vary=vary).to_dict()

    monkeypatch.setenv("SONIC_WORKERS", "1")
    alone = sweep()
    monkeypatch.delenv("SONIC_WORKERS")
    monkeypatch.setattr(workers, "_WARMING_S", 0)
    monkeypatch.setattr(workers, "_WORTH_FORKING_S", 0)
    assert set(workers.parallel_map(lambda _: os.getpid(), 4)) > {os.getpid()}
    assert sweep() == alone


@pytest.mark.skipif(workers._worker_count() < 2, reason="needs Linux and two cores")
def test_a_worker_that_dies_loses_no_point(monkeypatch):
    monkeypatch.setattr(workers, "_WARMING_S", 0)
    monkeypatch.setattr(workers, "_WORTH_FORKING_S", 0)
    here = os.getpid()
    with pytest.warns(sonic.SonicWarning, match="goes on in one process"):
        found = list(workers.parallel_map(lambda n: n if os.getpid() == here else os._exit(1), 5))
    assert found == [0, 1, 2, 3, 4]


def test_a_tolerance_reaches_every_point():
    options = {"batch": 4096, "shards": 8}
    sweep = sonic.whatif(LARGE, "pcie-l40sx8", tolerance=0.05, vary={BANDWIDTH: [5e9]}, **options)
    [point] = sweep.points
    exact = planned(LARGE, "pcie-l40sx8", point.values, **options)
    lossy = planned(LARGE, "pcie-l40sx8", point.values, tolerance=0.05, **options)
    assert point.seconds == lossy.seconds < exact.seconds


def test_the_degrees_of_a_stack_of_experts_can_be_varied():
    stack = sonic.Workload.matmul((8, 512, 1024))
    sweep = sonic.whatif(stack, "hgx-h100x4", top_k=2, vary={"tp": [2, 4], "ep": [1, 2]})
    assert len({point.plan.strategy for point in sweep.points}) == 4
    for point in sweep.points:
        assert point.seconds == sonic.plan(stack, "hgx-h100x4", top_k=2, **point.values).seconds
    [point] = sonic.whatif(stack, "hgx-h100x4", top_k=2, ep=2, bottleneck=False).points
    assert 0 < point.efficiency < 1
