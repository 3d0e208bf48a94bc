import json
import math
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import sonic
from sonic.bench.harness import RunFolder, SkippedGroup, read_json
from sonic.bench.mosaic import graphs, peers, wide
from sonic.bench.mosaic.cases import GROUPS, LARGE, CaseGroup, KernelCase
from sonic.bench.mosaic.comparison import Comparison
from sonic.bench.mosaic.contender import SonicContender
from sonic.bench.mosaic.graphs import measure_graphs
from sonic.bench.mosaic.measure import CaseTimes, Ceilings, errors_of, measure_cases
from sonic.bench.mosaic.suite import MosaicSuite, group_results
from sonic.bench.weights import TileMix, banded, make_weight, power_law, sparse_matrix
from sonic.core.dtypes import DType
from sonic.core.narrow import Narrow
from sonic.measure.timer import Timing

GROUP = CaseGroup("pair", LARGE[:2], (16,), {"cublas": 2.5, "cusparselt": 1.0})


def measured(case, **seconds):
    timings = {name.replace("_", "/"): Timing((s, s)) for name, s in seconds.items()}
    return CaseTimes(case, "hopper", timings, {"sonic": 1e-4}, 1.0, floor_seconds=0.5)


def verdicts_of(group, times):
    return [result.verdict() for result in group_results(group, times)]


@pytest.fixture
def measurements():
    first, second = GROUP.cases(quick=False)[::2]
    return [
        measured(first, sonic=1, cublas=1, cusparselt_default=9, cusparselt_searched=2),
        measured(second, sonic=1, cublas=4, cusparselt_default=2, cusparselt_searched=9),
    ]


@pytest.mark.parametrize(
    ("mix", "counts"),
    [
        (TileMix(), (0, 16, 0, 0, 0)),
        (TileMix(0.25), (0, 4, 12, 0, 0)),
        (TileMix(0, empty=0.5), (8, 0, 8, 0, 0)),
        (TileMix(0.5, zeros=0.7), (0, 8, 0, 8, 0)),
        (TileMix(regions=True), (0, 4, 4, 8, 0)),
    ],
)
def test_a_weight_has_the_mix_asked_for(mix, counts):
    weight = make_weight((512, 512), mix, torch.float16, torch.device("cpu"))
    assert tuple(sonic.pack(weight).census.counts.values()) == counts


def test_bunched_dense_tiles_fill_the_top_rows():
    weight = make_weight(
        (512, 512), TileMix(0.75, bunched=True), torch.float32, torch.device("cpu")
    )
    assert sonic.pack(weight[:128]).census.counts["dense"] == 4
    assert sonic.pack(weight[128:]).census.counts["2:4"] == 12


def test_a_peer_counts_with_its_best_variant_and_a_miss_is_shown(measurements):
    verdicts = verdicts_of(GROUP, measurements)
    assert [(v.value, v.met) for v in verdicts] == [(2, False), (pytest.approx(2), True)]
    assert [verdict.row()["verdict"] for verdict in verdicts] == ["MISSED", "met"]


def test_a_peer_that_is_slow_only_in_bf16_is_also_shown_in_fp16():
    slowness = {"fp16": 1.25, "bf16": 5}
    found = [measured(c, sonic=1, cusparselt=slowness[c.dtype]) for c in GROUP.cases(quick=False)]
    (verdict,) = verdicts_of(GROUP, found)
    assert (verdict.row()["found"], verdict.row()["in fp16"]) == ("2.500", "1.250")


def test_a_target_for_every_case_is_judged_by_the_worst(measurements):
    group = CaseGroup("all", LARGE[:2], (16,), {"cublas": 1.5}, every_case=True)
    assert [(v.value, v.met) for v in verdicts_of(group, measurements)] == [(1, False)]


def test_bytes_kept_are_judged_by_the_largest(measurements):
    group = CaseGroup("small", LARGE[:2], (16,), {}, most_kept=0.5)
    kept = [replace(m, kept_share=share) for m, share in zip(measurements, (0.4, 0.6), strict=True)]
    verdicts = verdicts_of(group, kept)
    assert [(v.value, v.met) for v in verdicts] == [(0.6, False)]
    assert verdicts[0].row()["target"] == "at most 0.500"


def test_generated_matrices_have_the_entries_and_the_rows_they_are_named_for(tmp_path):
    cpu = torch.device("cpu")
    graph, band = power_law(2000, cpu, 20_000), banded(10, cpu, 20_000)
    assert len(graph.values()) == 20_000
    assert graph.indices()[0].bincount().max() > 30 * 10
    assert band.indices()[0].bincount().max() == 10
    with pytest.warns(sonic.SonicWarning, match="SONIC_DATA"):
        assert sparse_matrix("cora.mtx", tmp_path, cpu) is None


def test_a_nan_error_is_a_wrong_result():
    errors = {"sonic": math.nan, "cublas": 2e-3, "bsr": 2e-2}
    times = CaseTimes(GROUP.cases(True)[0], "hopper", {}, errors, 1, 1)
    assert times.wrong_contenders == ["sonic", "bsr"]


def test_saved_times_give_the_table_the_plots_and_the_exit_status_without_a_gpu(
    measurements, sonic_command, tmp_path, monkeypatch
):
    measurements[1] = replace(measurements[1], errors={"sonic": 0.5})
    monkeypatch.setattr(MosaicSuite, "measure", lambda *_: iter(measurements))
    folder = MosaicSuite(False, [GROUP]).run(tmp_path)
    printed = sonic_command(f"bench mosaic --redraw {folder}", status=1)
    assert printed.out.count("MISSED") == 1
    assert "outside the error bound: 36864x9216" in printed.err
    assert [png.read_bytes()[1:4] for png in (folder / "plots").iterdir()] == [b"PNG", b"PNG"]


def test_a_mistyped_group_gets_the_nearest(sonic_command):
    printed = sonic_command("bench mosaic --only small-decod", status=2)
    assert 'Did you mean "small-decode"' in printed.err


@pytest.mark.gpu
def test_a_quick_run_checks_times_and_records(sonic_command, tmp_path):
    printed = sonic_command(f"bench mosaic --quick --only small-decode --json -o {tmp_path}")
    report = json.loads(printed.out)
    case = json.loads(Path(report["folder"], "times.jsonl").read_text())
    assert case["timings"].keys() == case["errors"].keys() >= {"sonic", "cublas"}
    assert report["overheads"]["kept_share"] <= 0.57
    assert not report["wrong"]


def test_a_case_that_two_groups_share_is_checked_and_timed_once_beside_both_peers(tmp_path):
    mixes = [TileMix(0.5, bunched=True)]
    groups = [
        CaseGroup(peer, [(256, 256)], (4,), {peer: 1.0}, mixes) for peer in ("even", "bitmap")
    ]
    [times] = measure_on_cpu(groups, tmp_path)
    assert times.timings.keys() == times.errors.keys() == {"sonic", "cublas", "even", "bitmap"}
    assert not times.is_wrong
    # Two tiles are dense and two are 2:4, which keep 9/16 of their bytes.
    moved = 128 * 128 * 2 * (2 + 2 * 9 / 16) + 2 * 4 * 256 * 2
    assert times.floor_seconds == pytest.approx(moved / 1e9, rel=0.01)


def test_a_target_may_hold_at_one_batch_and_another_for_the_worst_case():
    group = CaseGroup(
        "int4",
        LARGE[:1],
        (1, 16),
        {"cublas": 3, "humming": 1.6},
        dtypes=GROUP.dtypes[:1],
        judged_at={"humming": 16},
    )
    one, sixteen = group.cases(quick=False)
    times = [
        measured(one, sonic=1, cublas=8, humming_pdl=1),
        measured(sixteen, sonic=1, cublas=2, humming_pdl=2),
    ]
    assert [(v.name, round(v.value), v.met) for v in verdicts_of(group, times)] == [
        ("int4, over cuBLAS", 4, True),
        ("int4, over Humming int4 at batch 1", 1, None),
        ("int4, over Humming int4 at batch 16", 2, True),
    ]
    worst = verdicts_of(replace(group, worst_target=2.5), times)[1]
    assert (worst.name, worst.value, worst.met) == ("int4, over cuBLAS at worst", 2, False)


def test_every_peer_of_every_group_has_a_name_in_the_table():
    for group in GROUPS:
        timings = dict.fromkeys(("sonic", *group.targets), Timing((1, 1)))
        times = [CaseTimes(case, "hopper", timings, {}, 1, 1) for case in group.cases(True)]
        assert len({verdict.name for verdict in verdicts_of(group, times)}) >= len(group.targets)


def measure_on_cpu(groups, data):
    ceilings = Ceilings(read_bytes_per_s=1e9, dense_flops=1e15)
    return list(measure_cases(groups, torch.device("cpu"), ceilings, data, quick=True))


@pytest.mark.parametrize(
    ("weights", "tile_bytes"), [("fp8", 10240), ("int4", 6144 + 256), ("fp8-block", 10240 + 128)]
)
def test_a_quantised_case_is_checked_against_its_own_values(weights, tile_bytes, tmp_path):
    group = CaseGroup("narrow", [(256, 256)], (4,), {"cublas": 1}, weights=weights)
    [times] = measure_on_cpu([group], tmp_path)
    assert times.errors.keys() == {"sonic", "cublas"}
    assert not times.is_wrong
    assert str(Narrow.of(times.product.precision)) == weights
    # Besides four tiles there are a scale for each row, `x` and `y`.
    moved = 4 * tile_bytes + 256 * 4 + 2 * 4 * 256 * 2
    assert times.floor_seconds == pytest.approx(moved / 1e9, rel=0.01)


def test_a_layer_that_rounds_x_is_checked_against_the_rounded_x():
    kind = "fp8"
    weight = make_weight((4096, 4096), TileMix(), torch.float16, torch.device("cpu"))
    ours = SonicContender(weight, sonic.Machine.load("dgx-h100").select([0]), kind)
    rounds = []
    for batch in (1, 512):
        chosen = ours.plan(KernelCase(weight.shape, DType.FP16, TileMix(), batch, None, kind, kind))
        x = weight.new_empty(batch, 4096).normal_()
        contender = ours.contender(chosen, ours.layers(chosen, None), x)
        assert errors_of({"ours": contender}, row_step=31)["ours"] < 1e-3
        rounds.append(chosen.rounds_x)
    assert rounds == [False, True]


def test_peers_that_are_absent_or_fail_are_reported_and_the_rest_are_timed(tmp_path, monkeypatch):
    def scaled_mm(a, b, scale_a, scale_b, *, out_dtype, use_fast_accum):
        if use_fast_accum:
            raise RuntimeError("no fast\naccumulation")
        return (a.float() * scale_a @ b.float() * scale_b).to(out_dtype)

    monkeypatch.setitem(sys.modules, "humming", None)
    monkeypatch.setattr(torch, "_scaled_mm", scaled_mm)
    monkeypatch.setattr(torch.Tensor, "to_sparse_csr", None)
    targets = dict.fromkeys(("humming", "fp8", "cusparse"))
    found = measure_on_cpu([CaseGroup("some", [(128, 256)], (32, 33), targets)], tmp_path)
    notes = [str(one) for one in found if isinstance(one, SkippedGroup)]
    assert notes[0] == "Skipped humming: it is not installed. Run pip install humming-kernels."
    assert notes[1].startswith("Skipped cusparse for 128x256")
    assert notes[2].endswith("batch 32: RuntimeError: no fast accumulation")
    assert len(notes) == 1 + 2 * 3
    assert found[-1].timings.keys() == {"sonic", "cublas", "fp8/tensor", "fp8/rows"}
    assert not found[-1].is_wrong


@pytest.mark.gpu
@pytest.mark.parametrize("batch", [1, 48])
@pytest.mark.parametrize(
    "peer", ["fp8", "fp8+round", "cusparselt-fp8", "cusparselt-fp8+round", "humming"]
)
def test_each_variant_of_a_quantised_peer_multiplies_its_own_operands(peer, batch):
    if torch.cuda.get_device_capability() < (8, 9) or peers.why_absent(peer):
        pytest.skip(f"{peer} cannot run here")
    weight = make_weight((1024, 4096), TileMix(), torch.float16, torch.device("cuda"))
    variants = peers.Peers(weight).variants(peer, weight.new_empty(batch, 4096).normal_())
    assert len(variants) > 1
    assert max(errors_of(variants).values()) < 4e-3


def test_the_groups_are_read_back_from_a_run_with_the_same_cases(tmp_path):
    RunFolder(tmp_path).write("config.json", MosaicSuite(False, GROUPS))
    saved = read_json(tmp_path / "config.json", MosaicSuite).groups
    assert [set(one.cases(False)) for one in saved] == [set(one.cases(False)) for one in GROUPS]


def test_a_seed_gives_the_same_draws_and_they_cover_every_way_of_calling():
    drawn = wide.draws(3, quick=False)
    assert drawn == wide.draws(3, quick=False) != wide.draws(4, quick=False)
    assert len({draw.check for draw in drawn}) == 2 * len(wide.Interface) * 2
    assert {draw.dtype for draw in drawn} == set(DType)
    sizes = sorted(math.prod(draw.shape) for draw in drawn if isinstance(draw.pattern, TileMix))
    assert sizes[0] < 1e5 < 5e7 < sizes[-1]


@pytest.mark.parametrize("interface", wide.Interface)
@pytest.mark.parametrize("pattern", [TileMix(0.5), wide.SparseMatrix("power-law", 3)])
def test_a_draw_and_its_plain_alternative_compute_the_same_and_a_fault_shows(
    pattern, interface, device
):
    draw = wide.Draw((256, 256), pattern, DType.FP32, 5, interface, is_captured=True)
    built = wide.BuiltDraw(draw, sonic.Machine.load("local"), device)
    ours = built.calls["sonic"]
    torch.testing.assert_close(ours(), built.calls["plain"](), rtol=1e-4, atol=1e-4)
    assert not built.compare().is_wrong
    built.calls["sonic"] = lambda: ours() * 1.001
    assert built.error() > 1e-4


def test_a_comparison_under_its_target_is_named_in_the_report(sonic_command, tmp_path, monkeypatch):
    found = [
        Comparison("wide", case, "hopper", Timing((seconds,)), Timing((1,)), 0, 1, target=0.97)
        for case, seconds in (("quick", 0.5), ("slow", 2))
    ]
    monkeypatch.setattr(MosaicSuite, "measure", lambda *_: iter(found))
    printed = sonic_command(f"bench mosaic --redraw {MosaicSuite(False, []).run(tmp_path)}").out
    assert "Under its target: slow, hopper: 0.50x" in printed
    assert "quick, hopper" not in printed
    assert "MISSED" in printed


@pytest.mark.filterwarnings("ignore:Skipping PyTorch Geometric")
def test_a_nan_in_any_gradient_of_a_step_counts_as_wrong(monkeypatch):
    gradients = torch.ones(2), torch.full((2,), torch.nan)
    monkeypatch.setattr(graphs, "_STEPS", {"attention": lambda *_: gradients})
    monkeypatch.setattr(graphs, "_by_pyg", lambda *_: lambda: gradients)
    assert next(measure_graphs(torch.device("cpu"), True, 500)).is_wrong


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Skipping PyTorch Geometric")
def test_training_steps_and_updates_are_checked_and_timed(device):
    found = list(measure_graphs(torch.device(device), True, 5000))
    assert {one.check.split(", ")[1] for one in found} == {"GCN", "attention", "update_values"}
    assert not any(one.is_wrong for one in found)
