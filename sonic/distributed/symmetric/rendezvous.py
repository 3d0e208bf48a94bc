"""Gives torch's rendezvous a store of its own, through which a group's ranks swap their handles.

torch numbers its keys by how many exchanges the process has made, in any group. So ranks of which
only some have been in a smaller group wait for different keys. They also wait for one that failed.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import (
    FakeProcessGroup,
    Store,
    _register_process_group,
    _unregister_process_group,
)
from torch.distributed.distributed_c10d import GroupName

from sonic.distributed.agreement import store_of
from sonic.distributed.groups import RankGroup
from sonic.distributed.rendezvous import fresh_store, timeout_s, wait_until

_NAME = GroupName("sonic-rendezvous")
_FAILED = "failed"


class PeerFailure(RuntimeError):
    """Another rank has failed in the rendezvous, and has the reason."""


@contextmanager
def rendezvous_group(members: RankGroup) -> Iterator[GroupName]:
    """Gives the name of a process group for one rendezvous. All the members must enter it."""
    keys = fresh_store(store_of(members), "to share memory", members.rank)
    renumbered = _RenumberedStore(keys)
    group = dist.ProcessGroup(renumbered, members.pe, len(members))
    if hasattr(dist.ProcessGroup, "use_pg_for_symm_mem_rendezvous"):
        # torch reads that option from the default backend. Nothing is sent through this one.
        kind = dist.ProcessGroup.BackendType.CUSTOM
        backend = FakeProcessGroup._create_internal(members.pe, len(members))
        group._register_backend(torch.device("cpu"), kind, backend)
        group._set_default_backend(kind)
    _register_process_group(_NAME, group)
    try:
        yield _NAME
    except Exception:
        with suppress(dist.DistError):
            keys.set(_FAILED, "")
        raise
    finally:
        _unregister_process_group(_NAME)


class _RenumberedStore(Store):
    """Numbers the exchanges from zero, and stops waiting once a rank has failed."""

    def __init__(self, keys: Store) -> None:
        super().__init__()
        self._keys = keys
        self._numbers: dict[str, str] = {}

    def set(self, key: str, value: str) -> None:
        self._keys.set(self._own(key), value)

    def add(self, key: str, value: int) -> int:
        return self._keys.add(self._own(key), value)

    def get(self, key: str) -> bytes:
        self.wait([key])
        return self._keys.get(self._own(key))

    def wait(self, keys: list[str], timeout: timedelta | None = None) -> None:
        wanted = list(map(self._own, keys))
        wait_until(lambda: self._keys.check(wanted) or self._keys.check([_FAILED]), timeout_s())
        if self._keys.check(wanted):
            return
        if self._keys.check([_FAILED]):
            raise PeerFailure("another rank has failed")
        raise TimeoutError(f"torch's rendezvous waited {timeout_s():g} s for another rank")

    def _own(self, key: str) -> str:
        def renumbered(number: re.Match[str]) -> str:
            return self._numbers.setdefault(number[0], str(len(self._numbers)))

        return re.sub(r"\d+", renumbered, key, count=1)
