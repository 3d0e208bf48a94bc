"""Stands in for GPUs that share memory, so that the real kernels run among gloo ranks.

Triton's interpreter runs them on files that every rank maps. Only the few instructions that it
lacks are replaced. A rank must have TRITON_INTERPRET=1 before it imports Triton.
"""

import itertools
import time
from types import SimpleNamespace

import numpy as np
import torch
import torch.distributed as dist
import torch.distributed._symmetric_memory as symmetric
import triton.language as tl

from sonic.distributed import selection
from sonic.distributed.symmetric import autotune, buffers, kernels, memory
from sonic.distributed.symmetric.geometry import BUFFER_BYTES, INBOX, TOTALS, VECTOR

MULTICAST = 1 << 40
"""The address that stands for all the buffers of the group that is launching."""


def install(folder):
    paths, launching, exchanges = {}, [], itertools.count()

    def allocate(device):
        path = folder / f"buffer-{dist.get_rank()}-{len(paths)}"
        own = torch.from_file(str(path), True, BUFFER_BYTES, dtype=torch.uint8)
        paths[own.data_ptr()] = str(path)
        return own

    def rendezvous(own, group):
        """Like torch's, it numbers its keys by the exchanges of this process in any group."""
        if isinstance(group, str):
            group = dist.distributed_c10d._resolve_process_group(group)
        assert not getattr(group, "use_pg_for_symm_mem_rendezvous", False)
        keys = dist.PrefixStore(f"CUDASymmetricMemory/{next(exchanges)}", group.get_group_store())
        keys.set(str(group.rank()), paths[own.data_ptr()])
        names = [keys.get(str(rank)).decode() for rank in range(group.size())]
        found = [torch.from_file(name, True, BUFFER_BYTES, dtype=torch.uint8) for name in names]
        found[group.rank()] = own
        return SimpleNamespace(
            rank=group.rank(),
            world_size=group.size(),
            multicast_ptr=MULTICAST,
            get_buffer=lambda rank, *_: found[rank],
        )

    def loaded(self, shot, dtype, vector):
        function, constants = buffers.specialise(shot, len(self.buffers), dtype, vector, False)
        return function, tuple(constants.values())

    def launch(self, function, programs, *arguments):
        launching[:] = self.buffers
        function[programs,](*arguments)

    def now():
        time.sleep(1e-3)
        return tl.full([], time.monotonic_ns(), tl.int64)

    def signal(flags, count, mask, releases):
        tl.atomic_xchg(flags, count, mask, sem="release", scope="sys")

    def sum_in_switch(multicast, at, TYPE):
        places = torch.from_numpy(at.handle.data[:, None] + np.arange(VECTOR)).flatten()
        total = sum(one[INBOX:TOTALS].view(torch.float32)[places] for one in launching)
        dtype = {tl.float16: torch.float16, tl.float32: torch.float32}[TYPE]
        for one in launching:
            one[TOTALS:].view(dtype)[places] = total.to(dtype)

    def expect_in_time(is_late):
        assert not is_late.handle.data.any(), "lost touch"

    kernels.globaltimer = now
    kernels._signal = signal
    kernels._sum_in_switch = sum_in_switch
    kernels._alias_fence = lambda: None
    kernels._expect_in_time = expect_in_time
    memory._locate = lambda device: memory._Location("here", "gpu", ["gpu"])
    memory._allocate = allocate
    symmetric.rendezvous = rendezvous
    buffers.PeerBuffers._loaded = loaded
    buffers.PeerBuffers._launch = launch
    selection._SHARING_DEVICE = "cpu"
    # The interpreter is slow, so fewer programs get their second turn at smaller sizes.
    buffers.MOST_PROGRAMS = 2
    autotune._CHECKED_SHAPES = ((3, 331), (3, 8192))
