import json
from pathlib import Path
from xml.etree import ElementTree

import pytest
import torch

from sonic import Machine, SonicError, Workload, plan
from sonic.bench import harness
from sonic.bench.planner import experts, kernels, predictions
from sonic.bench.planner.predictions import PlannerCheck, PredictedSweep
from sonic.bench.planner.ranges import range_checks
from sonic.bench.planner.serving.checks import serving_checks
from sonic.bench.planner.serving.fit import OverheadsFit, predict
from sonic.bench.planner.serving.operators import median_error
from sonic.bench.planner.serving.runs import read_runs
from sonic.bench.planner.suite import PlannerSuite
from sonic.bench.products import TimedProduct
from sonic.bench.weights import TileMix
from sonic.core.dtypes import NarrowType
from sonic.core.tiles import Format
from sonic.planner.serving.engines import ENGINES
from sonic.reports.images import encoded


def test_the_model_of_collectives_meets_its_targets_on_every_public_sweep_that_they_name(
    public_data,
):
    targeted = [
        check for check in predictions.collective_checks(public_data) if check.target is not None
    ]
    assert [len(check.sweeps) for check in targeted] == [58, 54, 1, 4]
    assert [check.name for check in targeted if not check.met] == []


def test_a_folder_without_the_logs_is_refused(tmp_path):
    with pytest.raises(SonicError, match="has no collectives/aiconfigurator_a100"):
        next(predictions.collective_checks(tmp_path))


def test_a_check_is_the_median_over_sweeps_of_their_median_errors():
    sweeps = [
        PredictedSweep("near", (1, 1, 1), (1.1, 0.9, 9)),
        PredictedSweep("far", (2,), (3,)),
        PredictedSweep("between", (1, 1), (0.8, 1.2)),
    ]
    check = PlannerCheck.of("made up", sweeps, 0.15)
    assert check.value == pytest.approx(0.2)
    assert check.row()["verdict"] == "MISSED"


def test_dense_shards_are_within_15_percent_of_vidurs_times(public_data):
    [check] = predictions.dense_checks(public_data)
    assert len(check.sweeps) == 32
    assert check.value < 0.15


def test_experts_are_within_15_percent_of_vllms_times_on_shapes_left_out_of_the_fit(public_data):
    targeted = [check for check in experts.checks(public_data) if check.target is not None]
    assert [len(check.sweeps) for check in targeted] == [339, 121]
    assert [check.name for check in targeted if not check.met] == []


def test_error_ranges_hold_80_to_95_percent_of_the_public_measurements(public_data):
    targeted = [check for check in range_checks(public_data) if check.target is not None]
    assert len(targeted) == 6
    assert [str(check) for check in targeted if not check.met] == []


def test_the_shipped_engines_predict_public_runs_under_load(public_data):
    runs, unpriced = read_runs(public_data / "serving")
    assert sum(unpriced.values()) < 20
    # SGLang's runs have requests of exactly one length, which stay in step as Sonic's do not.
    loaded = [run for run in runs if run.setup.load == "concurrency" and run.engine != "sglang"]
    fit = OverheadsFit(loaded)
    predicted = predict(loaded, {name: engine.overheads for name, engine in ENGINES.items()})
    for metric, most in (("tpot", 0.08), ("ttft", 0.25)):
        own = fit.metrics == metric
        assert median_error(predicted[own], fit.measured[own]) < most


@pytest.mark.slow
def test_the_shipped_overheads_are_those_that_the_fit_gives(public_data):
    checks = [one for one in serving_checks(public_data) if one.name.startswith("Shipped")]
    assert len(checks) == 4
    assert [one.name for one in checks if one.value > 0.1] == []


def test_the_command_writes_its_figures_and_a_plot(
    public_data, tmp_path, sonic_command, monkeypatch
):
    monkeypatch.setenv("SONIC_DATA", str(public_data))
    printed = sonic_command(f"bench planner --quick -o {tmp_path} --only dense --json")
    summary = json.loads(printed.out)
    assert summary["checks"][0]["met"] is True
    [plot] = Path(summary["folder"], "plots").iterdir()
    assert plot.read_bytes().startswith(b"\x89PNG")


def test_a_group_without_its_data_is_skipped_by_name(tmp_path, sonic_command, monkeypatch):
    monkeypatch.setenv("SONIC_DATA", str(tmp_path))
    printed = sonic_command(f"bench planner --quick -o {tmp_path} --only traffic --only search")
    assert "Skipped traffic: it needs public data" in printed.out
    assert "Search against brute force" in printed.out


def test_data_with_a_file_missing_is_refused(tmp_path, sonic_command, monkeypatch):
    (tmp_path / "dense-matmul").mkdir()
    monkeypatch.setenv("SONIC_DATA", str(tmp_path))
    printed = sonic_command(f"bench planner --quick -o {tmp_path} --only dense", status=2)
    assert "vidur_a100" in printed.err


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(("group", "target"), [("kernels", 0.05), ("quantized-kernels", 0.05)])
def test_every_drawn_shape_is_timed_beside_its_prediction(device, group, target):
    products = list(
        kernels.measure_kernels(
            Machine.load("local"), torch.device(device), 4, longest=512, group=group
        )
    )
    median, worst = kernels.kernel_checks(products)
    assert sum(len(sweep.measured) for sweep in median.sweeps) == 4
    assert 0 < median.value < worst.value
    assert median.target == target
    assert not any(one.is_wrong for one in products)


def test_a_saved_product_holds_what_is_needed_to_price_it_again(tmp_path):
    machine = Machine.load("dgx-h100").select([0])
    workload = Workload.matmul((4096, 8192), sparsity="2:4", weights="fp8")
    run = harness.RunFolder(tmp_path)
    for batch in (1, 4096):
        product = TimedProduct.of(plan(workload, machine, batch=batch, activations="fp8"))
        run.add(kernels.KernelPrediction("", (1, 1), TileMix(), batch, "", 1, 1, product=product))
    decode, prefill = (one.product for one in run.read(kernels.KernelPrediction))
    assert prefill == product
    assert prefill.tiles[Format.TWO_FOUR] == 32 * 64
    assert (decode.precision.rounded, prefill.precision.rounded) == (None, NarrowType.FP8)


def test_products_for_fitting_are_not_judged():
    product = kernels.KernelPrediction("", (1, 1), TileMix(), 1, "", 1, 2, group="quantized-fit")
    assert [check.target for check in kernels.kernel_checks([product])] == [None, None]


def test_log_axes_show_powers_and_not_their_markup(tmp_path, monkeypatch):
    check = PlannerCheck.of("times", [PredictedSweep("all", (1e-6, 1), (2e-6, 2))], 0.1)
    monkeypatch.setattr(PlannerSuite, "measure", lambda *_: iter([check]))
    monkeypatch.setattr(harness, "encoded", lambda figure, _: encoded(figure, "svg"))
    folder = PlannerSuite(True, []).run(tmp_path)
    PlannerSuite.report(folder)
    shown = "".join(ElementTree.parse(folder / "plots" / "times.png").getroot().itertext())
    assert "measured (s)" in shown
    assert "mathdefault" not in shown
