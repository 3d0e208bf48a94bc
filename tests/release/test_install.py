import subprocess
import sys
from importlib import metadata
from pathlib import Path

from tests.conftest import ROOT
from tests.processes import environment
from tests.release.commands import printed_by


def test_it_plans_runs_and_draws_without_triton_or_any_extra(tmp_path):
    script = Path(__file__).with_name("first_use.py")
    done = subprocess.run(
        [sys.executable, script, "triton", "transformers", "huggingface_hub"],
        cwd=tmp_path,
        env=environment(CUDA_VISIBLE_DEVICES="", OMP_NUM_THREADS="1"),
        capture_output=True,
        text=True,
        timeout=400,
    )
    assert (done.returncode, done.stdout.strip()) == (0, str(ROOT / "sonic")), done.stderr


def test_the_version_is_that_of_the_installed_distribution(monkeypatch):
    monkeypatch.setattr(metadata, "version", {"sonic-planner": "7.8.9"}.__getitem__)
    assert printed_by("--version") == "sonic 7.8.9\n"
