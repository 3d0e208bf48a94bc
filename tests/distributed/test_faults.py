"""Ranks that die, stall, never come or are interrupted. None is left waiting, or left behind."""

import os
import signal
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path

import pytest

from sonic import SonicError
from sonic.distributed.launcher import launch
from sonic.distributed.rendezvous import timeout_s
from tests.api.jobs import free_port, is_running, wait_until
from tests.processes import environment
from tests.warm import warm_python

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")

TIMEOUT_S = 4
LEEWAY_S = 15
PROGRAM = """
import dataclasses, os, sys, torch, sonic, sonic.api.build
weight, x = torch.ones(256, 256), torch.ones(8, 256)
plan = sonic.plan(weight, "dgx-h100", shards=2)
plan = dataclasses.replace(plan, layout=dataclasses.replace(plan.layout, chunk_rows={chunk_rows}))
print(os.getpid(), flush=True)
input()
for _ in range({builds}):
    layer = sonic.build(plan, weight, device="cpu")
layer(x)
print("running", flush=True)
while {loops}:
    layer(x)
input()
"""


@pytest.fixture
def start():
    """Starts ranks as torchrun would on hosts of their own, where no agent ends them together."""
    with ExitStack() as stack:

        def start(sizes=(2, 2), builds=(1, 1), chunk_rows=None, loops=True, timeout=TIMEOUT_S):
            ranks, port = [], str(free_port())
            for rank, (size, count) in enumerate(zip(sizes, builds, strict=True)):
                job = {"RANK": str(rank), "WORLD_SIZE": str(size), "TORCHELASTIC_RUN_ID": "test"}
                job |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "GLOO_SOCKET_IFNAME": "lo"}
                program = PROGRAM.format(builds=count, chunk_rows=chunk_rows, loops=loops)
                process = subprocess.Popen(
                    [warm_python(), "-c", program],
                    env=environment(**job, SONIC_TIMEOUT=str(timeout), OMP_NUM_THREADS="1"),
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=subprocess.PIPE,
                    text=True,
                )
                ranks.append(stack.enter_context(process))
                stack.callback(process.kill)
            # Starting can take longer than the timeout, so they set off together.
            for rank in ranks:
                rank.forked_pid = int(rank.stdout.readline())
            for rank in ranks:
                print(file=rank.stdin, flush=True)
            return ranks

        yield start


def last_words(process, within_s):
    assert process.wait(within_s) != 0
    return process.stderr.read()


@pytest.mark.parametrize(
    ("fault", "chunk_rows"), [("SIGKILL", None), ("SIGSTOP", None), ("SIGSTOP", 2)]
)
def test_a_killed_or_stalled_rank_ends_the_other_within_the_timeout(start, fault, chunk_rows):
    victim, survivor = start(chunk_rows=chunk_rows)
    assert survivor.stdout.readline() == "running\n"
    os.kill(victim.forked_pid, signal.Signals[fault])
    assert "SonicError: rank 1 lost touch with rank 0" in last_words(survivor, TIMEOUT_S + LEEWAY_S)


def test_a_rank_that_skips_a_layer_is_named(start):
    waiting, _ = start(builds=(2, 1), loops=False)
    said = last_words(waiting, TIMEOUT_S + LEEWAY_S)
    assert f"waited {TIMEOUT_S} s for rank 1 to build a layer" in said


def test_ctrl_c_ends_a_rank_that_waits_to_build(start):
    waiting, _ = start(builds=(2, 1), loops=False, timeout=300)
    time.sleep(2)
    os.kill(waiting.forked_pid, signal.SIGINT)
    assert "KeyboardInterrupt" in last_words(waiting, LEEWAY_S)


def test_ranks_that_disagree_on_the_world_size_both_say_so(start):
    first, second = start(sizes=(3, 2), timeout=300)
    assert "world size: rank 0 has 3, and rank 1 has 2" in last_words(first, 2 * LEEWAY_S)
    assert "world size: rank 1 has 2, and rank 0 has 3" in last_words(second, 2 * LEEWAY_S)


@pytest.mark.parametrize("text", ["soon", "0", "-1", "nan", "inf"])
def test_a_timeout_that_is_no_time_is_refused(monkeypatch, text):
    monkeypatch.setenv("SONIC_TIMEOUT", text)
    with pytest.raises(SonicError, match=f'SONIC_TIMEOUT is "{text}"'):
        timeout_s()


def test_a_rank_that_outstays_the_others_is_ended_with_its_children(tmp_path, monkeypatch):
    monkeypatch.setenv("SONIC_TIMEOUT", "2")
    program = """
import os, subprocess
if os.environ["RANK"] == "1":
    print((child := subprocess.Popen(["sleep", "300"])).pid, flush=True)
    child.wait()
"""
    with pytest.raises(SonicError, match="rank 1 of 2 had not ended 2 s after the others"):
        launch(["-c", program], 2, tmp_path)
    wait_until(lambda: not is_running(Path("/proc", (tmp_path / "rank-1.log").read_text().strip())))


@pytest.mark.parametrize(
    "fault",
    [
        "Ctrl-C",
        pytest.param("stalled rank", marks=pytest.mark.slow),
        pytest.param("stalled rank and killed parent", marks=pytest.mark.slow),
    ],
)
def test_sonic_run_leaves_no_process_behind(tmp_path, fault):
    command = "-m sonic run --shape 2048x2048 --batch 4096 --shards 2 --ranks 2"
    variables = {"TMPDIR": str(tmp_path), "SONIC_TIMEOUT": "10", "CUDA_VISIBLE_DEVICES": ""}
    with subprocess.Popen(
        [sys.executable, *command.split()],
        env=environment(**variables),
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as parent:
        try:
            wait_until(lambda: any(tmp_path.glob("sonic-*/store")))
            pids = Path(f"/proc/{parent.pid}/task/{parent.pid}/children").read_text().split()
            assert len(pids) == 2
            if fault == "Ctrl-C":
                os.killpg(parent.pid, signal.SIGINT)
            else:
                os.kill(int(pids[1]), signal.SIGSTOP)
            if "killed" in fault:
                wait_until(lambda: "State:\tT" in Path("/proc", pids[1], "status").read_text())
                parent.kill()
            said = last_words(parent, 10 + 2 * LEEWAY_S)
        finally:
            parent.kill()
    wait_until(lambda: not any(is_running(Path("/proc", pid)) for pid in pids))
    assert "Traceback" not in said
    assert not any(tmp_path.glob("sonic-*"))
    if fault == "stalled rank":
        assert (parent.returncode, "rank 0" in said) == (2, True)


def test_a_rank_that_joins_after_its_parent_and_folder_are_gone_ends_at_once(tmp_path):
    program = """
import os, pathlib, sys, time, torch
from sonic.api.run.worker import join
# The thread that watches the parent is slow to get a core.
os.read = lambda *given, read=os.read: time.sleep(1) or read(*given)
join(pathlib.Path(sys.argv[1]), torch.device("cpu"))
"""
    done = subprocess.run(
        [sys.executable, "-c", program, tmp_path / "removed"],
        env=environment(RANK="0", WORLD_SIZE="2"),
        input=b"",
        capture_output=True,
        timeout=4 * LEEWAY_S,
    )
    assert (done.returncode, "Traceback" in done.stderr.decode()) == (1, False)


def test_the_rank_that_holds_the_store_may_finish_first():
    program = """
import os, time, torch, torch.distributed as dist, sonic, sonic.api.build
plan = sonic.plan(weight := torch.ones(8, 8), "dgx-h100", shards=1)
dist.init_process_group("gloo")
time.sleep(dist.get_rank() == 0)
sonic.build(plan, weight, device="cpu")
os._exit(0)
"""
    job = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "GLOO_SOCKET_IFNAME": "lo"}
    with ExitStack() as stack:
        ranks = []
        for rank in "01":
            own = environment(**job, RANK=rank, WORLD_SIZE="2")
            ranks.append(subprocess.Popen([warm_python(), "-c", program], env=own))
            stack.callback(ranks[-1].kill)
        assert [rank.wait(120) for rank in ranks] == [0, 0]
