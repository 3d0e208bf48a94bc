import json
from pathlib import Path
from xml.etree import ElementTree

import pytest
import torch

from sonic import Machine
from sonic.bench.planner import dense, kernels, report
from sonic.bench.planner.checks import Check, Sweep
from sonic.cli import main
from sonic.reports.images import encoded


def bench(capsys, folder, *arguments):
    with pytest.raises(SystemExit) as stop:
        main(["bench", "planner", "--quick", "-o", str(folder), *arguments])
    return stop.value.code, capsys.readouterr()


def test_a_check_is_the_median_over_sweeps_of_their_median_errors():
    sweeps = [
        Sweep("near", (1, 1, 1), (1.1, 0.9, 9)),
        Sweep("far", (2,), (3,)),
        Sweep("between", (1, 1), (0.8, 1.2)),
    ]
    check = Check.of("made up", sweeps, 0.15)
    assert check.value == pytest.approx(0.2)
    assert "MISSED" in report.table([check])


def test_dense_shards_are_within_15_percent_of_vidurs_times(public_data):
    [check] = dense.checks(public_data)
    assert len(check.sweeps) == 32
    assert check.value < 0.15


def test_the_command_writes_its_figures_and_a_plot(public_data, tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("SONIC_DATA", str(public_data))
    code, printed = bench(capsys, tmp_path, "--only", "dense", "--json")
    summary = json.loads(printed.out)
    assert (code, summary["checks"][0]["met"]) == (0, True)
    [plot] = Path(summary["folder"], "plots").iterdir()
    assert plot.read_bytes().startswith(b"\x89PNG")


def test_a_part_without_its_data_is_skipped_by_name(tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("SONIC_DATA", str(tmp_path))
    code, printed = bench(capsys, tmp_path, "--only", "traffic", "--only", "search")
    assert code == 0
    assert "Skipped traffic: it needs public data" in printed.out
    assert "Search against brute force" in printed.out


def test_data_with_a_file_missing_is_refused(tmp_path, capsys, monkeypatch):
    (tmp_path / "dense-matmul").mkdir()
    monkeypatch.setenv("SONIC_DATA", str(tmp_path))
    code, printed = bench(capsys, tmp_path, "--only", "dense")
    assert code == 2
    assert "vidur_a100" in printed.err


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_every_drawn_shape_is_timed_beside_its_prediction(device):
    median, worst = kernels.checks(Machine.load("local"), torch.device(device), 4, longest=512)
    assert sum(len(sweep.measured) for sweep in median.sweeps) == 4
    assert 0 < median.value < worst.value


def test_log_axes_show_powers_and_not_their_markup(monkeypatch):
    monkeypatch.setattr(report, "encoded", lambda figure, _: encoded(figure, "svg"))
    [svg] = report.draw([Check.of("times", [Sweep("all", (1e-6, 1), (2e-6, 2))], 0.1)]).values()
    shown = "".join(ElementTree.fromstring(svg).itertext())
    assert "measured (s)" in shown
    assert "mathdefault" not in shown
