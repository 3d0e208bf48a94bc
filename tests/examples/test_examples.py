"""The examples that run layers and models work, alone and under their launch scripts."""

import os
import re
import sys

import numpy as np
import pytest
from scipy.io import mmread

from tests.api.jobs import free_port
from tests.hub import DISTILGPT2, SMOLLM2, downloaded
from tests.processes import output_of, python
from tests.warm import warm, warm_python

# These stub Slurm's two commands, for a job on two nodes that are both this computer.
SCONTROL = 'test "$*" = "show hostnames node[1-2]" && echo 127.0.0.1 && echo 127.0.0.2'
SRUN = """shift
SLURM_NODEID=1 "$@" &
SLURM_NODEID=0 "$@" && wait $!"""


def test_the_demo_plans_for_two_machines_and_runs_here():
    printed = python("examples/plan_and_run.py")
    for part in ("on pcie-4090x8", "Split it over", "predicted:", "measured:", "(correct"):
        assert part in printed


def test_a_pruned_layer_of_a_real_model_runs():
    printed = warm("examples/smollm2_layer.py", downloaded(SMOLLM2) / "model.safetensors")
    assert "'2:4': 60, 'dense': 0" in printed
    assert "(correct" in printed


@pytest.fixture
def shell(tmp_path):
    """Returns a function that runs a command line with the stubs, and returns its output."""
    torchrun = f'exec "{warm_python()}" -m torch.distributed.run "$@"'
    for name, text in {"torchrun": torchrun, "scontrol": SCONTROL, "srun": SRUN}.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{text}\n")
        (tmp_path / name).chmod(0o755)

    def shell(line, **variables):
        path = f"{tmp_path}{os.pathsep}{os.environ['PATH']}"
        variables |= {"PATH": path, "PORT": str(free_port()), "CUDA_VISIBLE_DEVICES": ""}
        return output_of("sh", "-c", line, **variables)

    return shell


def each_holds_its_share(printed, ranks):
    """Returns whether every rank reported an equal share of the packed 2:4 weight."""
    share = 8192 * 2048 * 2 * 9 // 16 // ranks
    return all(f"rank {rank} holds {share:,} bytes" in printed for rank in range(ranks))


def test_on_one_host_each_rank_holds_half_of_the_weight(shell):
    assert each_holds_its_share(
        shell("examples/one_host.sh examples/sharded_layer.py", RANKS="2"), 2
    )


def test_two_hosts_of_two_ranks_share_the_weight(shell):
    first, second = (f"examples/two_hosts.sh {n} 127.0.0.1 examples/sharded_layer.py" for n in "01")
    assert each_holds_its_share(shell(f"{second} & {first} && wait $!", RANKS="2"), 4)


@pytest.mark.slow
def test_the_slurm_script_joins_its_nodes_in_one_job(shell):
    job = {"SLURM_JOB_NODELIST": "node[1-2]", "SLURM_JOB_NUM_NODES": "2", "RANKS": "1"}
    assert each_holds_its_share(
        shell("bash examples/slurm.sbatch examples/sharded_layer.py", **job), 2
    )


def iterate(shell, arguments=""):
    """Runs the power iteration on two ranks. Returns their total entries and their eigenvalues."""
    printed = shell(f"examples/one_host.sh examples/power_iteration.py {arguments}", RANKS="2")
    found = np.array(
        re.findall(r"(\d+) of \d+ entries here; eigenvalue (\d+\.\d{5})", printed), float
    )
    return found[:, 0].sum(), found[:, 1].tolist()


def test_a_power_iteration_on_sharded_vectors_finds_the_eigenvalue(shell):
    assert iterate(shell) == (576, pytest.approx([4 + 4 * np.cos(np.pi / 25)] * 2, abs=1e-5))


@pytest.mark.slow
def test_a_power_iteration_on_pubmed_agrees_with_scipy(shell, public_data):
    path = public_data / "matrices" / "pubmed.mtx"
    matrix = mmread(path).tocsr()
    vector = np.ones(matrix.shape[0])
    for _ in range(8):
        vector = matrix @ (vector / np.linalg.norm(vector))
    expected = pytest.approx([np.linalg.norm(vector)] * 2, rel=1e-5)
    assert iterate(shell, f"'{path}' --steps 8") == (19717, expected)


@pytest.mark.parametrize("ranks", [1, pytest.param(3, marks=pytest.mark.slow)])
def test_conjugate_gradients_solve_the_system_alone_and_under_torchrun(ranks, shell):
    script = "examples/conjugate_gradient.py"
    printed = (
        shell(f"examples/one_host.sh {script}", RANKS=str(ranks)) if ranks > 1 else warm(script)
    )
    found = re.findall(
        r"(\d+) of 2304 unknowns here; (\d+) steps; relative residual (.{7})", printed
    )
    unknowns, steps, residuals = np.array(found, float).T
    assert (len(unknowns), unknowns.sum()) == (ranks, 2304)
    assert steps.max() < 100
    assert residuals.max() < 1e-8


@pytest.mark.slow
def test_a_language_model_is_split_under_torchrun(shell):
    downloaded(DISTILGPT2)
    variables = {"PYTHON_EXEC": sys.executable, "HF_HUB_OFFLINE": "1"}
    printed = shell("examples/one_host.sh examples/optimize_model.py", RANKS="2", **variables)
    for part in ("12 all-reduces", "Outputs on the example differ by", "Text: 'A sparse matrix is"):
        assert part in printed
