import json
import time

import pytest

from sonic import Machine
from sonic.planner.cost.accuracy import device_accuracy, link_accuracy
from sonic.topologies import catalog
from tests.api.jobs import free_port
from tests.nccl_logs import as_on, log
from tests.processes import python
from tests.warm import warm

TRUTH = Machine.load("dgx-h100").with_values({"node.link.latency": "5 us"})


@pytest.fixture
def run(sonic_command, tmp_path, monkeypatch):
    """Runs a command in a folder that holds run.log."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "run.log").write_text(log("all_reduce", as_on(TRUTH, "all_reduce", range(8))))
    return sonic_command


def test_a_log_gives_a_new_file_that_other_commands_use(run, tmp_path):
    printed = run("calibrate --machine dgx-h100 run.log -o mine.yaml").out
    assert all(words in printed for words in ("before", "after", "node.link calibrated"))
    original = catalog.machine_files()["dgx-h100"].read_text()
    assert (tmp_path / "mine.yaml").read_text().startswith(original)

    [point] = json.loads(run("collective all_gather --machine mine.yaml --bytes 8MiB --json").out)
    assert point["seconds"] == pytest.approx(
        as_on(TRUTH, "all_gather", range(8))(8 << 20), rel=0.15
    )
    assert "rests on calibrated figures" in run("collective reduce --machine mine.yaml").out


def test_json_holds_the_errors_and_what_was_skipped(run, tmp_path):
    (tmp_path / "empty.log").touch()
    printed = run("calibrate --machine dgx-h100 run.log empty.log -o mine.yaml --json")
    report = json.loads(printed.out)
    assert report["error_after"] < 0.03 < 0.3 < report["error_before"]
    assert [sweep["source"] for sweep in report["sweeps"]] == ["run.log"]
    assert report["skipped"][0].startswith("empty.log: holds no table")
    assert "warning: Skipped empty.log" in printed.err


def test_a_fit_that_lost_rows_is_not_reported_as_good(run, tmp_path):
    (tmp_path / "torn.log").write_text(log().replace("187.77", "18x.77"))
    line = "calibrate --machine dgx-h100 torn.log -o mine.yaml"
    assert "node.link is in doubt" in run(line).out
    error = json.loads(run(f"{line} --json").out)["in_doubt"]["node.link"]
    assert link_accuracy(Machine.load("mine.yaml").root.links[0]).error == error >= 0.25


@pytest.mark.parametrize("out", ["run.log", "top.yaml", "./part.yaml", "alias.yaml"])
def test_no_input_is_overwritten(run, tmp_path, out):
    (tmp_path / "part.yaml").write_text("version: 1\nmodules: {all: {of: dgx-h100, count: 1}}")
    (tmp_path / "top.yaml").write_text("version: 1\ninclude: part.yaml")
    (tmp_path / "alias.yaml").symlink_to("top.yaml")
    before = (tmp_path / out).read_bytes()
    assert "being read" in run(f"calibrate --machine top.yaml run.log -o {out}", status=2).err
    assert (tmp_path / out).read_bytes() == before


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--machine hgx-h100x4 run.log -o mine.yaml", "no log can be used"),
        ("--machine dgx-h100 run.log lost.log -o mine.yaml", "lost.log: cannot read"),
        ("--machine dgx-h100 run.log -o lost/mine.yaml", "not a file in a folder that exists"),
        ("--machine sonic-128 -o mine.yaml", "Give logs of nccl-tests from that machine"),
    ],
)
def test_nothing_is_written_after_bad_input(run, tmp_path, line, message):
    assert message in run(f"calibrate {line}", status=2).err
    assert [path.name for path in tmp_path.iterdir()] == ["run.log"]


def test_fitting_a_log_imports_no_torch(run, tmp_path):
    program = f"""
import atexit, sys
from sonic.cli import main
atexit.register(lambda: print("torch" in sys.modules))
main(["calibrate", "--machine", "dgx-h100", r"{tmp_path}/run.log", "-o", r"{tmp_path}/mine.yaml"])
"""
    assert python("-c", program).endswith("False\n")


def test_with_no_log_this_computers_cpu_is_measured(tmp_path):
    line = "-m sonic calibrate --json -o"
    printed = warm(*line.split(), tmp_path / "here.yaml")
    assert json.loads(printed)["calibrated"] == ["cpu"]
    assert device_accuracy(Machine.load(tmp_path / "here.yaml").pes[0]).calibrated


@pytest.mark.slow
def test_under_torchrun_the_ranks_measure_their_link_and_one_reports(tmp_path):
    port = free_port()
    line = (
        f"-m torch.distributed.run --nproc-per-node 3 --master-addr 127.0.0.1 --master-port {port} "
        "-m sonic calibrate --machine local --json -o"
    )
    began = time.monotonic()
    report = json.loads(warm(*line.split(), tmp_path / "here.yaml"))
    assert time.monotonic() - began < 120
    names = {sweep["name"] for sweep in report["sweeps"]}
    assert {"all_reduce on 2 PEs", "all_gather on 3 PEs", "fp32 matmul on PE 0"} <= names
    assert link_accuracy(Machine.load(tmp_path / "here.yaml").root.links[0]).calibrated
