"""Chooses the device for each shard, and says so when it is not what the plan was made for."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch.distributed.device_mesh import DeviceMesh

from sonic.core.errors import SonicError
from sonic.core.formatting import counted
from sonic.distributed.groups import GroupLike, is_rank, lacks_cpu_backend
from sonic.topologies.local import local_ranks
from sonic.topologies.machine import Machine

DeviceLike = torch.device | str | int


@dataclass(frozen=True)
class Devices:
    """Says where this process runs the shard of each PE that it stands for."""

    home: torch.device
    """The device that holds `x` and `y`."""
    by_pe: Mapping[int, torch.device]
    caveat: str = ""
    """The warning to give if these are not the devices that the plan was made for."""

    def of(self, pe: int) -> torch.device:
        """Returns a shard's device. A rank runs its shard at `home`, whichever PE it is for."""
        return self.by_pe.get(pe, self.home)

    @property
    def emulated(self) -> bool:
        """Tells whether several shards take turns on one device."""
        return len(set(self.by_pe.values())) < len(self.by_pe)


def choose_devices(
    machine: Machine, weight_device: torch.device, asked: DeviceLike | None, *, pes: Sequence[int]
) -> Devices:
    """Returns devices for the `pes` that this process stands for."""
    gpus = torch.cuda.device_count()
    caveats = []
    if asked is not None:
        device = _checked(asked)
    elif machine.pes[0].kind == "cpu":
        device = torch.device("cpu")
    elif not torch.cuda.is_available():
        device = weight_device
        caveats.append(
            f"The plan is for the GPUs of {machine.name} and torch finds none here, "
            f"so it runs on {device}."
        )
    elif local_ranks() > gpus and not shown_own_gpu(gpus):
        # Every rank of the host must decide alike, or they could not share a backend.
        needs_gpu = weight_device.type == "cpu" and lacks_cpu_backend()
        device = torch.device("cuda", torch.cuda.current_device()) if needs_gpu else weight_device
        caveats.append(
            f"The plan is for a GPU on each rank, and torch finds {gpus} here for "
            f"{local_ranks()} ranks, so this one runs on {device}."
        )
    elif not is_rank() and 0 < pes[-1] < gpus:
        return Devices(torch.device("cuda", 0), {pe: torch.device("cuda", pe) for pe in pes})
    elif weight_device.type == "cuda" and "LOCAL_RANK" not in os.environ:
        device = weight_device
    else:
        device = _checked("cuda")
    if len(pes) > 1:
        caveats.append(
            f"The plan's {len(pes)} shards are emulated: they run in turn on {device}, "
            "with the right result and not the predicted time."
        )
    return Devices(device, dict.fromkeys(pes, device), " ".join(caveats))


def device_of_group(group: "GroupLike | None") -> DeviceLike | None:
    """Returns the device that a `DeviceMesh` implies. Any other group implies none."""
    if not isinstance(group, DeviceMesh):
        return None
    return torch.cuda.current_device() if group.device_type == "cuda" else group.device_type


def shown_own_gpu(gpus: int) -> bool:
    """Tells whether a launcher shows each rank only its own GPU, whatever its local rank."""
    return gpus == 1 and "CUDA_VISIBLE_DEVICES" in os.environ


def _checked(asked: DeviceLike) -> torch.device:
    try:
        device = torch.device("cuda", asked) if isinstance(asked, int) else torch.device(asked)
    except (RuntimeError, TypeError, ValueError) as error:
        raise SonicError(f'{asked!r} is not a device. Write "cpu" or "cuda:0".') from error
    if device.type == "cpu":
        return torch.device("cpu")
    if device.type != "cuda":
        raise SonicError(f'Sonic does not run on "{device}". Use "cpu" or "cuda".')
    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    index: int | None = device.index
    if index is None and gpus:
        local_rank = None if shown_own_gpu(gpus) else os.environ.get("LOCAL_RANK")
        index = torch.cuda.current_device() if local_rank is None else int(local_rank)
    if index is None or index >= gpus:
        raise SonicError(
            f"this process needs cuda:{index or 0}, and torch finds {counted(gpus, 'GPU')}. "
            "Start no more ranks on a host than it has GPUs, or pass another device."
        )
    return torch.device("cuda", index)
