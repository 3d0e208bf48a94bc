"""How each group runs its all-reduces and all-gathers, as its ranks agreed at build."""

import math
from bisect import bisect_left
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist

from sonic.distributed.groups import Communicator, RankGroup, members_of
from sonic.distributed.symmetric.buffers import PeerBuffers, Shot
from sonic.planner.cost.collectives.symmetric import SYMMETRIC_BYTES
from sonic.planner.ir.steps import Op

SIZES = tuple(SYMMETRIC_BYTES >> shift for shift in range(10, -1, -2))
"""The bytes of a sum's terms, or of a gathered matrix, for which a method is chosen."""
_SERVED_UP_TO = (*(2 * size for size in SIZES[:-1]), SIZES[-1])
"""The largest collective that takes the method chosen for each of `SIZES`."""
OCTAVES = range(10, 37)
"""Rounding a sum before it is gathered is priced at each of these sizes, as log2 of its bytes."""

Choices = dict[Op, tuple[Shot | None, ...]]
"""The kernel for each of `SIZES`, or None where the group's backend is used."""


@dataclass(eq=False)
class Methods:
    """Holds one group's choices, which are the same on all its ranks."""

    members: RankGroup
    rounded_octaves: frozenset[int] = frozenset()
    """Those of `OCTAVES` at which the backend gathers a sum only after it is rounded."""
    may_share: bool = False
    """Whether the last plan built on the group's GPUs, and its ranks, allow symmetric memory."""
    buffers: PeerBuffers | None = None
    problem: str | None = None
    """Why the group has no symmetric memory, once that has been tried."""
    choices: dict[torch.dtype, Choices] = field(default_factory=dict)

    def buffers_on(self, device: torch.device) -> PeerBuffers | None:
        """Returns the shared buffers, if tensors on this device may go through them."""
        buffers = self.buffers
        return buffers if buffers and self.may_share and buffers.device == device else None

    def shot(self, op: Op, dtype: torch.dtype, nbytes: int) -> Shot | None:
        """Returns the kernel for a collective whose result has `dtype`, or None for the backend."""
        choices = self.choices.get(dtype)
        if choices and 0 < nbytes <= SYMMETRIC_BYTES:
            return choices[op][bisect_left(_SERVED_UP_TO, nbytes)]
        return None

    def gathers_rounded(self, nbytes: int) -> bool:
        """Tells whether the backend rounds the sum of so many bytes of terms before it gathers."""
        return nbytes > 0 and round(math.log2(nbytes)) in self.rounded_octaves

    @property
    def plain_below(self) -> float:
        """Gives the bytes below which an all-reduce is one call of the backend."""
        least = min(self.rounded_octaves, default=math.inf)
        return 0 if self.shares_memory else math.pow(2, least - 0.5)

    @property
    def shares_memory(self) -> bool:
        """Tells whether any collective goes through symmetric memory."""
        chosen = (shots for choices in self.choices.values() for shots in choices.values())
        return self.may_share and any(map(any, chosen))


_methods: WeakKeyDictionary[dist.ProcessGroup, Methods] = WeakKeyDictionary()
plain_below: dict[str, float] = {}
"""Each group's `Methods.plain_below` by the group's name, where `torch.compile` can guard on it."""


def methods_of(group: dist.ProcessGroup) -> Methods:
    """Returns a process group's methods. Until its ranks choose others, it uses its backend."""
    found = _methods.get(group)
    if found is None:
        found = _methods[group] = Methods(members_of(group))
    return found


def methods_named(name: Any) -> Methods:
    """Returns the methods of the process group that a traced graph refers to."""
    return methods_of(torch._C._distributed_c10d._resolve_process_group(name))


def library_of(ranks: Communicator, device: torch.device) -> str:
    """Names what carries a group's all-reduces and all-gathers of up to `SYMMETRIC_BYTES`."""
    methods = methods_of(ranks.group)
    if methods.shares_memory and methods.buffers_on(device):
        return "symmetric"
    return backend_of(ranks.group, device)


def backend_of(group: dist.ProcessGroup, device: torch.device) -> str:
    """Names the backend that a group uses for tensors on a device."""
    name: str = group._get_backend(device).name()
    return name
