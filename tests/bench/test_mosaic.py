import json
import math
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import sonic
from sonic.bench import plots, summary
from sonic.bench.cases import LARGE, Group, Mix
from sonic.bench.matrices import banded, power_law, sparse_matrix
from sonic.bench.mosaic import Measurement
from sonic.bench.weights import make_weight
from sonic.cli import main
from sonic.measure.timer import Timing

GROUP = Group("pair", LARGE[:2], (16,), {"cublas": 2.5, "cusparselt": 1.0})


def measured(case, **seconds):
    timings = {name.replace("_", "/"): Timing((s, s)) for name, s in seconds.items()}
    return Measurement(case, "hopper", timings, {"sonic": 1e-4}, 1.0, floor_seconds=0.5)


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
        (Mix(), (0, 16, 0, 0, 0)),
        (Mix(0.25), (0, 4, 12, 0, 0)),
        (Mix(0, empty=0.5), (8, 0, 8, 0, 0)),
        (Mix(0.5, zeros=0.7), (0, 8, 0, 8, 0)),
        (Mix(regions=True), (0, 4, 4, 8, 0)),
    ],
)
def test_a_weight_has_the_mix_asked_for(mix, counts):
    weight = make_weight((512, 512), mix, torch.float16, torch.device("cpu"))
    assert tuple(sonic.pack(weight).census.counts.values()) == counts


def test_bunched_dense_tiles_fill_the_top_rows():
    weight = make_weight((512, 512), Mix(0.75, bunched=True), torch.float32, torch.device("cpu"))
    assert sonic.pack(weight[:128]).census.counts["dense"] == 4
    assert sonic.pack(weight[128:]).census.counts["2:4"] == 12


def test_a_peer_counts_with_its_best_variant_and_a_miss_is_shown(measurements):
    verdicts = summary.summarise([GROUP], measurements)
    assert [(v.reached, v.met) for v in verdicts] == [(2, False), (pytest.approx(2), True)]
    assert ["missed" in line for line in summary.table(verdicts).splitlines()[1:]] == [True, False]


def test_a_peer_that_is_slow_only_in_bf16_is_also_shown_in_fp16():
    slowness = {"fp16": 1.25, "bf16": 5}
    found = [measured(c, sonic=1, cusparselt=slowness[c.dtype]) for c in GROUP.cases(quick=False)]
    (verdict,) = summary.summarise([GROUP], found)
    assert (verdict.reached, verdict.reached_in_fp16) == pytest.approx((2.5, 1.25))
    assert summary.table([verdict]).splitlines()[1].split()[3:5] == ["2.500", "1.250"]


def test_a_target_for_every_case_is_judged_by_the_worst(measurements):
    group = Group("all", LARGE[:2], (16,), {"cublas": 1.5}, every_case=True)
    assert [(v.reached, v.met) for v in summary.summarise([group], measurements)] == [(1, False)]


def test_bytes_kept_are_judged_by_the_largest(measurements):
    group = Group("small", LARGE[:2], (16,), {}, most_kept=0.5)
    kept = [replace(m, kept_share=share) for m, share in zip(measurements, (0.4, 0.6), strict=True)]
    verdicts = summary.summarise([group], kept)
    assert [(v.reached, v.met) for v in verdicts] == [(0.6, False)]
    assert "missed" in summary.table(verdicts)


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
    assert Measurement(GROUP.cases(True)[0], "hopper", {}, errors, 1, 1).wrong == ["sonic", "bsr"]


def test_both_pictures_are_drawn(measurements):
    pictures = plots.draw(measurements, "a GPU")
    assert [png[1:4] for png in pictures.values()] == [b"PNG", b"PNG"]


def test_a_mistyped_group_gets_the_nearest(capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["bench", "mosaic", "--only", "small-decod"])
    assert 'Did you mean "small-decode"' in capsys.readouterr().err


@pytest.mark.gpu
def test_a_quick_run_checks_times_and_records(tmp_path, capsys):
    with pytest.raises(SystemExit, match="0"):
        main(
            ["bench", "mosaic", "--quick", "--only", "small-decode", "--json", "-o", str(tmp_path)]
        )
    report = json.loads(capsys.readouterr().out)
    case = json.loads(Path(report["folder"], "times.jsonl").read_text())
    assert case["timings"].keys() == case["errors"].keys() >= {"sonic", "cublas"}
    assert report["overheads"]["kept_share"] <= 0.57
    assert not report["wrong"]
