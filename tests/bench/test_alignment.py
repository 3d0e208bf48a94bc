import json
import os
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

from sonic.bench.alignment import experiments, suite
from sonic.core.dtypes import DType
from tests.conftest import ROOT

FEW = replace(suite.SMOKE, sizes=(107, 112), dtypes=(DType.FP16,), tokens=(16,))
PLOTS = ["gemm-latency.png", "gemm-tflops.png", "sdpa-backend.png", "sdpa-latency.png"]


@pytest.fixture(autouse=True)
def few_sizes(monkeypatch):
    monkeypatch.setattr(suite, "SMOKE", FEW)


@pytest.mark.slow
def test_a_smoke_run_writes_records_from_which_plots_are_redrawn(sonic_command, tmp_path):
    summary = json.loads(sonic_command(f"bench alignment --smoke --json -o {tmp_path}").out)
    folder = Path(summary["folder"])
    config, env, gemm, attention = (
        json.loads((folder / f"{name}.json").read_text())
        for name in ("config", "env", "gemm_results", "sdpa_results")
    )
    assert (folder.parent.name, config["seed"], summary["wrong"]) == ("alignment", 42, 0)
    assert {"torch", "cuda", "driver", "gpu", "tf32", "cudnn", "python", "system"} <= env.keys()
    assert env["deterministic"]
    assert not torch.are_deterministic_algorithms_enabled()

    assert len(gemm) == 2 * 2 * 3
    assert {(r["m"], r["k"], r["n"]) for r in gemm if r["d"] == 107} == {
        (16, 64, 107),
        (64, 107, 64),
    }
    for record in gemm:
        times, flops = record["times"], 2 * record["m"] * record["k"] * record["n"]
        assert len(times["raw"]) == FEW.runs
        assert times["p50"] == np.median(times["raw"]) <= times["p90"] <= times["p99"]
        assert times["tflops"] == pytest.approx(flops / np.mean(times["raw"]) / 1e12)
    odd = {record["contender"]: record for record in attention if record["d"] == 107}
    assert (odd["math"]["backend"], odd["default"]["backend"]) == ("math", "flash")
    assert (odd["efficient"]["status"], odd["efficient"]["times"]) == ("refused", None)
    assert odd["efficient"]["reason"]
    assert len(summary["layers"]) == 12

    shutil.rmtree(folder / "plots")
    assert "speed-up" in sonic_command(f"bench alignment --redraw {folder}").out
    assert sorted(path.name for path in (folder / "plots").iterdir()) == PLOTS

    (folder / "gemm_results.json").write_text('[{"d": 107}]')
    assert "gemm_results.json" in sonic_command(f"bench alignment --redraw {folder}", status=2).err


def test_running_out_of_memory_is_a_result_and_a_wrong_answer_is_marked(monkeypatch):
    def exhausted(*_):
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 16 GiB. GPU 0 has")

    monkeypatch.setattr(experiments, "scaled_dot_product_attention", exhausted)
    monkeypatch.setattr(experiments, "attention", lambda query, *_: query)
    default, ours, *_ = experiments.measure_attention(
        replace(FEW, sizes=(107,)), torch.device("cpu")
    )
    assert (default.status, default.is_wrong, ours.is_wrong) == ("out_of_memory", False, True)
    assert default.reason.endswith("16 GiB")


def test_attention_that_gives_nan_fails_the_command(sonic_command, tmp_path, monkeypatch):
    monkeypatch.setattr(experiments, "attention", lambda query, *_: query * torch.nan)
    monkeypatch.setattr(suite.AlignmentSuite, "draw", lambda *_: ())
    printed = sonic_command(f"bench alignment --smoke --only sdpa --json -o {tmp_path}", status=1)
    assert json.loads(printed.out)["wrong"] == len(FEW.sizes)


def test_without_a_gpu_or_a_run_it_names_the_remedy(sonic_command, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert "--smoke" in sonic_command(f"bench alignment -o {tmp_path}", status=2).err
    assert "one run" in sonic_command(f"bench alignment --redraw {tmp_path}", status=2).err
    assert not list(tmp_path.iterdir())


def test_the_slurm_script_passes_its_options_on(tmp_path):
    (srun := tmp_path / "srun").write_text('#!/bin/sh\nexec "$@"\n')
    srun.chmod(0o755)
    env = os.environ | {"PATH": f"{tmp_path}:{os.environ['PATH']}", "PYTHON": sys.executable}
    script = ["bash", ROOT / "examples" / "bench_alignment.sbatch", "--help"]
    done = subprocess.run(script, env=env, cwd=ROOT, capture_output=True, text=True, check=True)
    assert "--redraw" in done.stdout
