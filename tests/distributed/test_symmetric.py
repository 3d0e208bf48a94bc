"""Collectives over symmetric memory: on gloo ranks with a stand-in, and on a shared GPU."""

import functools
import json
import os
import re
import subprocess
import sys
from unittest import mock

import pytest
import torch

from sonic import SonicError
from sonic.api import doctor
from sonic.api.peer_profile import PeerProfile
from sonic.distributed.methods import SIZES, Methods
from sonic.distributed.symmetric import memory
from sonic.distributed.symmetric.buffers import Shot
from sonic.planner.ir.steps import Op
from tests.distributed import symmetric_ranks, symmetric_streams
from tests.ranks import run_ranks
from tests.tritons import OLDEST_QUICK, compiled_by

GPU = "cuda:0"
TOLERANCE = 1e-3


def job(device, ranks):
    mark = pytest.mark.gpu if device == GPU else pytest.mark.slow
    return pytest.param(device, ranks, id=f"{device}-{ranks}", marks=mark)


every_job = pytest.mark.parametrize(
    ("device", "ranks"), [("cpu", 2), job("cpu", 3), job("cpu", 4), job(GPU, 2), job(GPU, 4)]
)
every_pair = pytest.mark.parametrize(("device", "ranks"), [job("cpu", 2), job(GPU, 2)])


@pytest.fixture(scope="module")
def seen(tmp_path_factory):
    """What each rank saw in a stage. The ranks are started once, even if they fail."""

    @functools.cache
    def run(device, ranks, stages):
        folder = tmp_path_factory.mktemp("ranks")
        interprets = str(int(device == "cpu"))
        try:
            with mock.patch.dict(os.environ, TRITON_INTERPRET=interprets, STAGES=stages):
                run_ranks(symmetric_ranks, ranks, folder, device, cold=True)
        except SonicError as failure:
            return str(failure)
        files = [folder / f"seen-{rank}.jsonl" for rank in range(ranks)]
        return [dict(map(json.loads, file.read_text().splitlines())) for file in files]

    def seen(device, ranks, stage, name=None):
        if device == GPU:
            stages = (
                "layers model timed_choice moved death" if ranks == 2 else "layers handle_exchanges"
            )
        elif stage == "handle_exchanges":
            stages = stage
        else:
            stages = "layers" if stage == "layers" else "model choice death"
        if isinstance(found := run(device, ranks, stages), str):
            pytest.fail(found, pytrace=False)
        return [each[stage] if name is None else each[stage][name] for each in found]

    return seen


def assert_right_and_alike(found):
    assert all(each["error"] < TOLERANCE for each in found)
    assert len({each["bits"] for each in found}) == 1


@every_job
def test_all_ranks_get_the_same_right_bits_through_symmetric_memory(seen, device, ranks):
    by_rank = seen(device, ranks, "layers")
    for name in (name for name, case in by_rank[0].items() if isinstance(case, dict)):
        found = [each[name] for each in by_rank]
        assert_right_and_alike(found)
        assert all(each["launches"] for each in found), name
        assert all(each.get("collectives", "symmetric") == "symmetric" for each in found)
    assert all(each["sum of nothing"] == [0, 3, 384] for each in by_rank)
    assert all(each["gather of nothing"] == [0, 3, 640] for each in by_rank)


@every_job
def test_a_matmul_writes_straight_to_the_buffers_unless_chunks_overlap(seen, device, ranks):
    for rank, found in enumerate(seen(device, ranks, "layers")):
        assert found["dense sum"]["launches"] == [["one-shot", False]]
        assert found["chunks"]["launches"] == [["one-shot", True]] * 2
        if found["gather"]["kernel"] == "hopper":
            assert found["sum"]["launches"] == [["one-shot", False]]
            assert found["gather"]["launches"] == [["push", False]]
            assert found["mixed gather"]["launches"] == [["push", rank == 0]]


@every_job
def test_a_rank_that_runs_ahead_overwrites_nothing(seen, device, ranks):
    assert max(seen(device, ranks, "layers", "skewed")) < TOLERANCE


@every_pair
@pytest.mark.parametrize("name", ["plain", "compiled"])
def test_an_optimised_model_uses_it(seen, device, ranks, name):
    found = seen(device, ranks, "model", name)
    assert_right_and_alike(found)
    # A CPU has no product of 16 bits with sums in fp32 that could write there.
    assert all(each["launches"] == [["one-shot", device == "cpu"]] for each in found)


@every_pair
def test_a_compiled_gather_uses_it(seen, device, ranks):
    found = seen(device, ranks, "model", "compiled gather")
    assert_right_and_alike(found)
    assert all(each["launches"] == [["push", True]] for each in found)


@every_pair
def test_a_rank_whose_peer_never_comes_fails_after_the_groups_timeout(seen, device, ranks):
    waiter, _ = seen(device, ranks, "death")
    assert waiter["limit_s"] == 60
    assert ("device-side assert" if device == GPU else "lost touch") in waiter["error"]
    assert symmetric_ranks.SHORT_WAIT_S <= waiter["seconds"] < 30


@pytest.mark.parametrize(("device", "ranks"), [job("cpu", 3), job(GPU, 4)])
def test_ranks_meet_after_some_met_alone_and_leave_together_if_one_fails(seen, device, ranks):
    by_rank = seen(device, ranks, "handle_exchanges")
    assert [found["some"] for found in by_rank] == [ranks - 1] * (ranks - 1) + [None]
    for found in by_rank:
        assert found["all"] == found["after"] == ranks
        assert found["failing"] == "on rank 1, no socket"
        assert found["seconds"] < 15


@pytest.mark.gpu
def test_layers_on_the_cpu_keep_off_the_buffers_of_their_groups_gpus(seen):
    for axis in ("cols", "rows"):
        assert_right_and_alike(found := seen(GPU, 2, "moved", axis))
        assert not any(each["launches"] for each in found)
    assert seen(GPU, 2, "moved", "collectives") == [["symmetric", "gloo"]] * 2


def test_the_buffers_serve_only_their_own_device():
    methods = Methods(None, may_share=True, buffers=mock.Mock(device=torch.device(GPU)))
    found = [methods.buffers_on(torch.device(name)) for name in (GPU, "cuda:1", "cpu")]
    assert found == [methods.buffers, None, None]


@pytest.mark.gpu
def test_on_a_gpu_ranks_time_the_methods_and_agree_or_say_why_they_cannot(seen):
    first, second = timed = seen(GPU, 2, "timed_choice", "timed")
    assert_right_and_alike(timed)
    assert first["choices"] == second["choices"] is not None
    assert_right_and_alike(shared := seen(GPU, 2, "timed_choice", "shared"))
    assert all("share a GPU" in each["said"] and not each["launches"] for each in shared)


@pytest.mark.slow
def test_ranks_take_the_method_on_which_the_slowest_of_them_is_fastest(seen):
    found = seen("cpu", 2, "choice", "timed")
    assert_right_and_alike(found)
    for each in found:
        assert each["choices"] == {
            "all_reduce": ["two-shot"] * 5 + [None],
            "all_gather": [None] * 6,
        }
        assert ([shot for shot, _ in each["launches"]], each["said"]) == (["two-shot"], [])


@pytest.mark.slow
def test_a_later_run_keeps_the_method_and_so_the_bits_unless_another_is_clearly_faster(seen):
    for found in seen("cpu", 2, "choice"):
        assert found["timed with noise"]["choices"]["all_reduce"][:5] == ["two-shot"] * 5
        assert found["timed anew"]["choices"]["all_reduce"] == ["multicast"] * 6
    assert_right_and_alike(seen("cpu", 2, "choice", "timed anew"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("nccl", None),
        ("no peers", None),
        ("no peers on one rank", None),
        ("slower", "slower at every size"),
        ("no memory", "on rank 1, out of memory"),
        ("no room", "allocate"),
        ("unmapped", "on rank 0, its peers' stores do not arrive"),
        ("wrong", "on rank 1, the one-shot all_reduce gave a wrong result"),
        ("other host", "ranks 0 and 1 are on different hosts"),
    ],
)
def test_all_ranks_fall_back_together_and_say_once_why_unless_they_were_told_to(seen, name, reason):
    found = seen("cpu", 2, "choice", name)
    assert_right_and_alike(found)
    for each in found:
        assert (each["collectives"], each["launches"]) == ("gloo", [])
        assert [reason in said for said in each["said"]] == [True] * bool(reason)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "message"), [("mistyped", 'Did you mean "symmetric"'), ("differing", "nccl on rank 1")]
)
def test_a_bad_setting_stops_all_ranks(seen, name, message):
    assert all(message in refusal for refusal in seen("cpu", 2, "choice", name))


@pytest.mark.slow
def test_a_profile_has_the_slowest_ranks_time_for_every_method_and_size(seen):
    first, second = seen("cpu", 2, "choice", "profile")
    assert first == second
    assert [row["bytes"] for row in first["times"]] == [*SIZES, *SIZES]
    assert first["times"][0]["seconds"] == {"gloo": 5, "one-shot": 9, "two-shot": 2, "multicast": 7}
    assert re.search(r"16.4 kB +5 s +9 s +2 s +7 s +two-shot", first["text"])


@pytest.mark.parametrize(
    ("gpus", "outcome", "status", "reason"),
    [
        (1, None, "absent", "needs two GPUs"),
        (4, PeerProfile(4), "ok", "among 4 GPUs"),
        (4, PeerProfile(4, "no peer access"), "absent", "no peer access"),
        (4, PeerProfile(4, "a wrong result", failed=True), "failed", "a wrong result"),
        (4, SonicError("rank 1 of 4 ended"), "failed", "rank 1 of 4 ended"),
    ],
)
def test_doctor_fails_only_where_symmetric_memory_should_work(gpus, outcome, status, reason):
    with mock.patch.object(doctor, "profile_local_gpus", side_effect=[outcome]):
        check, peers = doctor._symmetric_check([GPU] * gpus)
    assert (check.status, reason in check.reason) == (status, True)
    assert doctor.Diagnosis({}, GPU, [], [], [check], peers, []).healthy == (status != "failed")


@pytest.mark.parametrize(("has_nccl", "ranks"), [(False, 1), (True, 3)])
def test_doctor_passes_without_nccl_or_with_too_few_gpus(monkeypatch, has_nccl, ranks):
    monkeypatch.setattr(doctor.dist, "is_nccl_available", lambda: has_nccl)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", str(ranks))
    with mock.patch.object(doctor, "profile_local_gpus", side_effect=SonicError("a rank ended")):
        assert doctor._symmetric_check([GPU] * 2)[0].status == "absent"


def test_the_setting_keeps_doctor_and_calibrate_off_symmetric_memory_too(monkeypatch):
    monkeypatch.setenv("SONIC_COLLECTIVES", "nccl")
    with pytest.raises(memory.Unavailable, match="SONIC_COLLECTIVES is nccl"):
        memory._locate(torch.device("cpu"))


def test_a_size_takes_the_method_of_the_nearest_that_was_timed_while_it_fits():
    methods = Methods(None, may_share=True, choices={"fp16": {Op.ALL_REDUCE: SIZES}})
    sizes = [0, 4, SIZES[0] * 2, SIZES[0] * 2 + 4, SIZES[-1], SIZES[-1] + 4]
    found = [methods.shot(Op.ALL_REDUCE, "fp16", nbytes) for nbytes in sizes]
    assert found == [None, SIZES[0], SIZES[0], SIZES[1], SIZES[-1], None]
    assert methods.shot(Op.ALL_REDUCE, "fp64", 4) is None


@pytest.mark.gpu
@pytest.mark.parametrize(("members", "dtype"), [(3, "float32"), (8, "bfloat16")])
def test_members_that_race_in_graphs_get_the_sum_in_order_of_rank(members, dtype):
    command = [sys.executable, "-m", symmetric_streams.__name__, str(members), dtype]
    environment = os.environ | {"CUDA_DEVICE_MAX_CONNECTIONS": "32"}
    found = json.loads(subprocess.check_output(command, env=environment, timeout=120))
    assert found["results"] > 0
    assert (found["wrong"], found["overtaken"]) == (0, [])


@pytest.mark.slow
@pytest.mark.parametrize("release", OLDEST_QUICK)
def test_the_kernels_compile_with_their_timeout_and_their_ordering(release):
    kernels = compiled_by(release, "tests.distributed.compile_symmetric", "all")
    assert {kernel["shot"] for kernel in kernels} == set(Shot)
    for kernel in kernels:
        for needed in ("__assertfail", "%globaltimer", "fence.acq_rel.sys", "sys.acquire"):
            assert needed in kernel["ptx"]
        assert ("multimem.ld_reduce" in kernel["ptx"]) == (kernel["shot"] == Shot.MULTICAST)
        # Loads that are not coherent could miss what a peer has just stored.
        assert ".nc" not in kernel["ptx"]
