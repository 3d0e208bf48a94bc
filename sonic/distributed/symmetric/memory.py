"""Gives a group symmetric memory, or finds out why it can have none.

After each stage the ranks exchange its outcome through their store, so that all go on or all stop.
"""

import os
import socket
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from sonic.distributed.agreement import Purpose, exchange
from sonic.distributed.groups import RankGroup, members_of
from sonic.distributed.rendezvous import first_line, named, timeout_s
from sonic.distributed.symmetric.buffers import PeerBuffers
from sonic.distributed.symmetric.geometry import BUFFER_BYTES, INBOX
from sonic.distributed.symmetric.rendezvous import PeerFailure, rendezvous_group
from sonic.kernels.gemm.interface import on_device
from sonic.kernels.jit.cuda import architecture_of
from sonic.planner.cost.collectives.symmetric import MOST_MEMBERS

SETTING = "SONIC_COLLECTIVES"
CHOOSING = Purpose("choose", "group's collectives", "sonic.build")


class Unavailable(RuntimeError):
    """Symmetric memory cannot be used in a group. All its ranks raise this, with one reason."""


class Absent(Unavailable):
    """The ranks' hardware or settings rule symmetric memory out, so nothing has gone wrong."""


class _Location(NamedTuple):
    """Says on which host and GPU a rank runs."""

    host: str
    gpu: str
    reaches: list[str]
    """The GPUs whose memory the rank can address."""


def share_memory(members: RankGroup, group: dist.ProcessGroup, device: torch.device) -> PeerBuffers:
    """Returns the group's buffers, or raises `Unavailable`. All its ranks must call this."""
    if len(members) > MOST_MEMBERS:
        raise Absent(f"the kernels serve at most {MOST_MEMBERS} ranks")
    try:
        locations = [_Location(*one) for one in on_all(members, lambda: _locate(device))]
    except Unavailable as problem:
        raise Absent(*problem.args) from None
    _check_peer_access(members, locations)
    own: list[Tensor] = []
    found: list[PeerBuffers] = []

    def allocate() -> None:
        own.append(_allocate(device))
        own[0][: INBOX + MOST_MEMBERS].zero_()
        _synchronize(device)

    def map_and_signal() -> bool:
        found.append(PeerBuffers(*_map(own[0], group), _timeout_s(group, device)))
        for buffer in found[0].buffers:
            buffer[INBOX + members.pe].fill_(1)
        _synchronize(device)
        return bool(found[0].multicast)

    def check_signals() -> None:
        # A kernel would wait for a flag that never comes, and then end the process.
        if not own[0][INBOX : INBOX + len(members)].all():
            raise Unavailable("its peers' stores do not arrive")

    with torch.inference_mode(False):
        on_all(members, allocate)
        if not all(on_all(members, map_and_signal)):
            found[0].multicast = 0
        on_all(members, check_signals)
    return found[0]


def on_all(members: RankGroup, stage: Callable[[], object]) -> list[Any]:
    """Returns each rank's JSON result of a stage, or raises on all if it fails on any."""
    try:
        outcome = [stage(), None]
    except PeerFailure:
        outcome = [None, None]
    except Exception as error:  # noqa: BLE001 (the others would wait for a rank that left alone)
        outcome = [None, first_line(error).rstrip(".")]
    outcomes = exchange(members, CHOOSING, outcome)
    for _, problem in outcomes.values():
        if problem is not None:
            ranks = [rank for rank, (_, own) in outcomes.items() if own == problem]
            raise Unavailable(f"on {named(ranks)}, {problem}")
    return [result for result, _ in outcomes.values()]


def _synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def _locate(device: torch.device) -> _Location:
    """Returns this rank's location, or raises if its GPU or settings rule symmetric memory out."""
    if os.environ.get(SETTING) == "nccl":
        raise Unavailable(f"{SETTING} is nccl")
    if not architecture_of(device) or torch.cuda.get_device_capability(device) < (8, 0):
        raise Unavailable("the kernels need an NVIDIA GPU of sm_80 or later")
    if os.environ.get("NCCL_P2P_DISABLE", "0") != "0" or os.environ.get("NCCL_P2P_LEVEL") == "LOC":
        raise Unavailable("NCCL_P2P_DISABLE or NCCL_P2P_LEVEL turns peer-to-peer off")
    import torch.distributed._symmetric_memory as symmetric

    # NVSHMEM allocates only with every rank of the job.
    if (backend := symmetric.get_backend(device)) != "CUDA":
        raise Unavailable(f"torch's symmetric memory is set to {backend}, and not CUDA")
    gpus = [str(torch.cuda.get_device_properties(n).uuid) for n in range(torch.cuda.device_count())]
    reaches = [
        gpu
        for number, gpu in enumerate(gpus)
        if number != device.index and torch.cuda.can_device_access_peer(device, number)
    ]
    if os.environ.get("TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES") == "1":
        reaches.append(gpus[device.index])
    return _Location(socket.gethostname(), gpus[device.index], reaches)


def _check_peer_access(members: RankGroup, locations: list[_Location]) -> None:
    for rank, own in zip(members.ranks, locations, strict=True):
        for peer, other in zip(members.ranks, locations, strict=True):
            if own.host != other.host:
                raise Absent(f"ranks {rank} and {peer} are on different hosts")
            if peer != rank and other.gpu not in own.reaches:
                raise Absent(
                    f"ranks {rank} and {peer} share a GPU"
                    if own.gpu == other.gpu
                    else f"rank {rank} cannot see the GPU of rank {peer}, or has no peer access"
                )


def _allocate(device: torch.device) -> Tensor:
    import torch.distributed._symmetric_memory as symmetric

    return symmetric.empty(BUFFER_BYTES, dtype=torch.uint8, device=device)


def _map(own: Tensor, group: dist.ProcessGroup) -> tuple[list[Tensor], int, int]:
    """Returns all the members' buffers, this rank's number, and the multicast address or 0."""
    import torch.distributed._symmetric_memory as symmetric

    with on_device(own.device), rendezvous_group(members_of(group)) as name:
        handle = symmetric.rendezvous(own, name)
        buffers = [handle.get_buffer(n, own.shape, own.dtype) for n in range(handle.world_size)]
    if buffers[handle.rank].data_ptr() != own.data_ptr():
        raise Unavailable("torch placed the buffer inside another allocation")
    buffers[handle.rank] = own
    return buffers, handle.rank, handle.multicast_ptr


def _timeout_s(group: dist.ProcessGroup, device: torch.device) -> float:
    """Returns the group's own timeout, which is `SONIC_TIMEOUT` if Sonic made it."""
    backend = group._get_backend(device)
    # TORCH_DISTRIBUTED_DEBUG wraps a backend, and one of a third party may have no options.
    options = getattr(getattr(backend, "wrapped_pg", backend), "options", None)
    return timeout_s() if options is None else float(options._timeout.total_seconds())
