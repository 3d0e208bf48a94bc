"""Both ends of a job whose ranks run a module of the tests: `python -m MODULE FOLDER DEVICE`."""

import faulthandler
import os
import sys
from contextlib import contextmanager, nullcontext
from pathlib import Path

import torch
import torch.distributed as dist

from sonic.api.run.worker import join
from sonic.distributed.launcher import launch
from tests.warm import starting_warm


def run_ranks(module, ranks, folder, device, *, cold=False):
    """They start warm where they can, unless they are to be `cold`."""
    with nullcontext() if cold else starting_warm():
        launch(["-m", module.__name__, str(folder), device], ranks, folder)


@contextmanager
def as_rank(limit_s):
    """Joins the job, and gives its folder and device. A failure or a hang ends the process."""
    try:
        folder, device = Path(sys.argv[1]), torch.device(sys.argv[2])
        faulthandler.dump_traceback_later(limit_s, exit=True)
        # NCCL refuses two ranks on one GPU, unless it takes them for two hosts.
        os.environ["NCCL_HOSTID"] = f"host-{os.environ['RANK']}"
        os.environ |= {"NCCL_IB_DISABLE": "1", "NCCL_DEBUG": "WARN"}
        join(folder, device)
        yield folder, device
    except BaseException:  # noqa: BLE001 (a normal exit could wait for the other ranks)
        sys.excepthook(*sys.exc_info())
        os._exit(1)


def leave_together():
    """Ends the process once all ranks are here. NCCL may still be sending after its own barrier."""
    store = dist.group.WORLD.get_group_store()
    store.set(f"done {dist.get_rank()}", "")
    store.wait([f"done {rank}" for rank in range(dist.get_world_size())])
    os._exit(0)
