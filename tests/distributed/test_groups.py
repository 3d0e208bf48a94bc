"""A communicator's first sends. test_compressed.py hangs on NCCL if they do not run alone."""

from types import SimpleNamespace

import pytest
import torch

from sonic.distributed.groups import Communicator, RankGroup

ON_GPU = SimpleNamespace(is_cuda=True, device=None)
ALONE = ["wait", "send", "wait"]


class Group:
    """Stands for a process group."""


@pytest.fixture
def events_of(monkeypatch):
    events = []
    stream = SimpleNamespace(synchronize=lambda: events.append("wait"))
    monkeypatch.setattr(torch.cuda, "current_stream", lambda _: stream)
    monkeypatch.setattr(Communicator, "group", Group())
    monkeypatch.setattr(Communicator, "call", lambda *_: events.append("send"))

    def run(collective, pes=(0, 1), tensor=ON_GPU, *, captures=False):
        monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: captures)
        events.clear()
        Communicator(RankGroup((0, 1), 0), pes).call_pairwise(collective, tensor)
        return events

    return run


def test_only_the_first_call_for_each_collective_root_and_group_waits(events_of, monkeypatch):
    assert events_of("scatter") == ALONE
    assert events_of("scatter") == ["send"]
    assert events_of("gather") == ALONE
    assert events_of("scatter", pes=(1, 0)) == ALONE
    monkeypatch.setattr(Communicator, "group", Group())
    assert events_of("scatter") == ALONE


def test_a_cpu_and_a_capture_never_wait(events_of):
    assert events_of("scatter", tensor=torch.zeros(1)) == ["send"]
    assert events_of("scatter", captures=True) == ["send"]
    assert events_of("scatter") == ALONE
