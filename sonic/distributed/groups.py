"""The job's process group, the group of ranks that a layer runs on, and their smaller groups."""

import atexit
import gc
import importlib
import os
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from datetime import timedelta
from functools import cache
from typing import Any, TypeAlias
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import Store  # type: ignore[attr-defined]
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.rendezvous import rendezvous as find_store

from sonic.core.errors import SonicError
from sonic.distributed.rendezvous import first_line, fresh_store, gather_json, named, timeout_s

Ranks = tuple[int, ...]
_Key = tuple[str | None, Ranks]
GroupLike: TypeAlias = "dist.ProcessGroup | DeviceMesh"

# Kept apart from the layers, so that layers share communicators and can be copied.
_groups: WeakKeyDictionary[object, dict[str | _Key, Any]] = WeakKeyDictionary()
"""For each job: the caller's groups by name, and Sonic's own by backend and ranks."""
_asked: WeakKeyDictionary[object, dict[Ranks, set[_Key]]] = WeakKeyDictionary()
"""For each job, the process groups that each group of only some ranks has asked for."""
_paired: WeakKeyDictionary[object, set[tuple[object, int]]] = WeakKeyDictionary()
"""For each process group, the collectives and roots for which NCCL has connected pairs of ranks."""
_names: dict[str, str] = {}
"""torch's name for each group that `connect` has made, by the `repr` of its key."""


@dataclass(frozen=True)
class RankGroup:
    """Lists the ranks that stand for a machine's PEs, in order, as this one of them sees it."""

    ranks: Ranks
    pe: int
    name: str | None = None
    """The name of the caller's process group for just these ranks, if there is one."""
    backend: str | None = None
    """The backend of the caller's process group, if that is not the job's."""

    def __len__(self) -> int:
        return len(self.ranks)

    @property
    def rank(self) -> int:
        return self.ranks[self.pe]

    def key(self, pes: Iterable[int]) -> str | _Key:
        """Returns the key under which the process group of these PEs is kept."""
        ranks = tuple(self.ranks[pe] for pe in sorted(pes))
        return self.name if self.name and ranks == self.ranks else (self.backend, ranks)

    def run_of(self, count: int) -> "RankGroup":
        """Returns this rank's run, if the group is cut into runs of so many consecutive ranks."""
        if count == len(self):
            return self
        first = self.pe - self.pe % count
        return RankGroup(self.ranks[first : first + count], self.pe - first, None, self.backend)


class Communicator:
    """Lets this rank call torch's collectives among some PEs of a group, once they are connected.

    It holds no process group, so layers that have one can be copied and pickled.
    """

    def __init__(self, rank_group: RankGroup, pes: Iterable[int] | None = None) -> None:
        """`pes` are the members, of which this rank is one. The first is the root."""
        members = tuple(range(len(rank_group)) if pes is None else pes)
        self.pe = rank_group.pe
        self.index = members.index(rank_group.pe)
        self._ranks = [rank_group.ranks[pe] for pe in members]
        self.root = self._ranks[0]
        self.size = len(members)
        self._key = rank_group.key(members)
        self._label = repr(self._key)

    @property
    def name(self) -> str:
        """Gives the name by which a compiled graph refers to the process group."""
        return _names[self._label]

    def rank_of(self, index: int) -> int:
        return self._ranks[index]

    @property
    def group(self) -> dist.ProcessGroup:
        world = dist.group.WORLD
        known = {} if world is None else _groups.get(world, {})
        if world is None or self._key not in known:
            raise SonicError("the layer's process group has been destroyed. Build the layer again.")
        found: dist.ProcessGroup = world if known[self._key] is None else known[self._key]
        return found

    def call(self, collective: Callable[..., object], *args: object) -> None:
        """Calls a collective of torch's on the group, and raises `SonicError` if a rank is lost."""
        try:
            collective(*args, group=self.group)
        except RuntimeError as error:
            # gloo reports a closed connection or a timeout as a plain RuntimeError.
            is_gloos = any(sign in str(error) for sign in ("gloo/transport", "pair closure"))
            if not (is_gloos or isinstance(error, dist.DistError)):
                raise
            rank = self._ranks[self.index]
            others = named(other for other in self._ranks if other != rank)
            raise SonicError(
                f"rank {rank} lost touch with {others}: a rank has ended, has stalled, or did not "
                "make the same call. Look in their output for the first error, and start the job "
                f"again. torch says: {first_line(error)}"
            ) from error

    def call_pairwise(self, collective: Callable[..., object], own: Tensor, *args: object) -> None:
        """Calls a scatter, a gather or an all-to-all, which NCCL makes of sends and receives.

        NCCL connects two ranks at their first message. That can deadlock with the collectives that
        are queued around it, as NCCL 2.28 does over sockets once a CUDA graph has used the group.
        So the first call runs alone on its stream.
        """
        paired = _paired.setdefault(self.group, set())
        use = collective, self.root
        if use in paired or not own.is_cuda or torch.cuda.is_current_stream_capturing():
            self.call(collective, own, *args)
            return
        stream = torch.cuda.current_stream(own.device)
        stream.synchronize()
        self.call(collective, own, *args)
        stream.synchronize()
        paired.add(use)


def is_rank() -> bool:
    """Tells whether this process is in a process group, or torchrun started it to be in one."""
    return dist.is_available() and (dist.is_initialized() or dist.is_torchelastic_launched())


def rank_and_ranks() -> tuple[int, int]:
    """Returns this process's rank and the world size, even before there is a process group."""
    if dist.is_initialized():
        return dist.get_rank(), dist.get_world_size()
    return int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])


def whole_job() -> RankGroup:
    rank, ranks = rank_and_ranks()
    return RankGroup(tuple(range(ranks)), rank)


ALONE: Any = object()
"""As a `group`, this has a rank act as if there were no others."""


def rank_group_of(group: "GroupLike | None") -> RankGroup | None:
    """Returns the ranks that the `group` option stands for, or None for a process that is alone."""
    if group is ALONE:
        return None
    if group is None:
        return whole_job() if is_rank() else None
    if not (is_rank() and isinstance(group, DeviceMesh | dist.ProcessGroup)):
        raise SonicError(
            f"group is {group!r}. Give a DeviceMesh or a process group that has this rank in it."
        )
    ranks = ranks_of(group)
    if dist.get_rank() not in ranks or list(ranks) != sorted(ranks):
        raise SonicError(
            f"group has {named(ranks)}, and this is rank {dist.get_rank()}. "
            "Give one that has this rank in it, and whose ranks ascend."
        )
    given = group.get_group(0) if isinstance(group, DeviceMesh) else group
    if given is dist.group.WORLD:
        return whole_job()
    name = given.group_name if given.size() == len(ranks) else None
    if name is not None:
        _known()[name] = given
    backend = str(dist.get_backend(given))
    own_backend = None if backend == dist.get_backend() else backend
    return RankGroup(ranks, ranks.index(dist.get_rank()), name, own_backend)


def ranks_of(group: GroupLike) -> Ranks:
    if isinstance(group, DeviceMesh):
        return tuple(group.mesh.flatten().tolist())
    return tuple(dist.get_process_group_ranks(group))


def store() -> Store:
    """Returns the job's key-value store, which is there before any process group is."""
    return _job_store("env://") if dist.group.WORLD is None else dist.group.WORLD.get_group_store()


def lacks_cpu_backend(rank_group: RankGroup | None = None) -> bool:
    """Tells whether there is a process group, and it carries only tensors that are on a GPU."""
    if rank_group and rank_group.backend:
        return "gloo" not in rank_group.backend
    return dist.is_initialized() and "cpu:" not in dist.get_backend_config()


def connect(
    groups: Iterable[Ranks], device: torch.device, rank_group: RankGroup | None = None
) -> None:
    """Makes the process groups of these PEs that are missing. All ranks must pass the same."""
    if not dist.is_initialized():
        start_process_group(device)
        atexit.register(_leave)
    rank_group = rank_group or whole_job()
    known = _known()
    if device.type == "cpu" and lacks_cpu_backend(rank_group):
        raise SonicError(
            "the layer is on the CPU, and the process group's backend is "
            f"{rank_group.backend or dist.get_backend()}. "
            'Start the group with backend="gloo", or build on a GPU.'
        )
    keys = [key for key in dict.fromkeys(map(rank_group.key, groups)) if not isinstance(key, str)]
    if len(rank_group) < dist.get_world_size():
        keys = _with_other_groups(rank_group, keys)
    for backend, ranks in keys:
        if (backend, ranks) not in known:
            limit = timedelta(seconds=timeout_s())
            known[backend, ranks] = dist.new_group(list(ranks), limit, backend)
    for key, group in known.items():
        # A rank that is no member of a group gets a mere number for it.
        found = dist.group.WORLD if group is None else group
        if isinstance(found, dist.ProcessGroup):
            _names[repr(key)] = found.group_name


def start_process_group(device: torch.device, rendezvous: str = "env://") -> None:
    """Starts the job's process group: on NCCL for a GPU, and on gloo for the CPU."""
    # Imported later, as by transformers, this would hold the group in its default arguments, and
    # gloo's threads would outlive it and may abort the process as it ends.
    importlib.import_module("torch.distributed.nn.functional")
    rank, ranks = rank_and_ranks()
    shared = _job_store(rendezvous)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    dist.init_process_group(
        "nccl" if device.type == "cuda" else "gloo",
        store=fresh_store(shared, "job", rank),
        rank=rank,
        world_size=ranks,
        timeout=timedelta(seconds=timeout_s()),
    )


def members_of(group: dist.ProcessGroup) -> RankGroup:
    """Returns the ranks of a process group that has been connected, each standing for one PE."""
    ranks = ranks_of(group)
    pe = ranks.index(dist.get_rank())
    key = next(key for key, known in _known().items() if (known or dist.group.WORLD) is group)
    return RankGroup(ranks, pe, key) if isinstance(key, str) else RankGroup(ranks, pe, None, key[0])


def _known() -> dict[str | _Key, Any]:
    """Returns this job's process groups by their keys. None stands for the whole job."""
    world = dist.group.WORLD
    if world not in _groups:
        _groups[world] = {(None, whole_job().ranks): None}
    return _groups[world]


@cache
def _job_store(url: str) -> Store:
    """Finds the job's store. Ranks that disagree on their number would wait there for ever."""
    rank, ranks = rank_and_ranks()
    limit = timedelta(seconds=timeout_s())
    # Told of more ranks than one, the server of a TCP store would itself wait for that many.
    awaited = 1 if url == "env://" else ranks
    try:
        shared: Store = next(find_store(url, rank, awaited, timeout=limit))[0]
    except dist.DistError as error:
        raise SonicError(
            f"rank {rank} cannot reach the others: {first_line(error)} "
            "Check that all were started, with the same address and port."
        ) from error
    sizes = gather_json(shared, "to start", range(ranks), rank, ranks, remedy="Start every rank.")
    if other := next((pair for pair in sizes.items() if pair[1] != ranks), None):
        raise SonicError(
            f"ranks disagree on the world size: rank {rank} has {ranks}, and rank {other[0]} has "
            f"{other[1]}. Start them all with the same WORLD_SIZE."
        )
    return shared


def _with_other_groups(rank_group: RankGroup, keys: list[_Key]) -> list[_Key]:
    """Returns the groups that any rank needs, since torch makes a group only with every rank.

    A rank comes even for groups that another layer has made, since other ranks may lack theirs.
    """
    job = whole_job()
    asked = _asked.setdefault(dist.group.WORLD, {}).setdefault(rank_group.ranks, set())
    if asked.issuperset(keys):
        return []
    wanted = gather_json(
        store(),
        "to make process groups",
        job.ranks,
        job.rank,
        keys,
        remedy="This plan communicates within parts of its group, and torch makes those only with "
        "every rank of the job. Have the others build it at the same point, on their own groups.",
        must_match=False,
    )
    asked.update(keys)
    every = ((backend, tuple(ranks)) for own in wanted.values() for backend, ranks in own)
    return list(dict.fromkeys(every))


def _leave() -> None:
    """Ends the process group, unless NCCL would wait for a graph or for a rank that has failed."""
    has_graphs = any(type(thing) is torch.cuda.CUDAGraph for thing in gc.get_objects())
    if dist.is_initialized() and not (has_graphs or hasattr(sys, "last_value")):
        dist.destroy_process_group()
