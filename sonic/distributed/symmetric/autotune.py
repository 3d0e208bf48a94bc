"""Checks a group's symmetric kernels against its backend, and times both."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import groupby
from typing import NamedTuple

import torch
from torch import Tensor

from sonic.distributed.collectives import GroupCollective
from sonic.distributed.groups import Communicator, RankGroup
from sonic.distributed.methods import SIZES, Choices
from sonic.distributed.sums import sum_by_backend
from sonic.distributed.symmetric.buffers import PeerBuffers, Shot
from sonic.distributed.symmetric.memory import Unavailable, on_all
from sonic.kernels.jit import tuning_cache
from sonic.measure.timer import time_each
from sonic.planner.cost.collectives.symmetric import SYMMETRIC_OPS
from sonic.planner.ir.steps import CollectiveGroup, Op, Span

_CHECKED_SHAPES = ((3, 2731), (72, 8192))
"""The first shape runs the kernels for odd sizes, and the second makes some programs loop."""
_LARGEST_TERM = 1 << 12
"""Integers up to this sum exactly in fp32 in any order, and their sums need rounding to 16 bits."""
_ROOM_BYTES = 6 * SIZES[-1]
"""The memory that the tensors of a check or a timing take at most."""
_TIMED_WIDTH = 2048
_WARMUPS = 3
_RUNS = 15
_MARGIN = 1.15
"""An earlier winner stays unless it now takes so many times as long as the fastest."""


class MethodTime(NamedTuple):
    """Holds the slowest rank's time for one method at one of `SIZES`."""

    op: Op
    nbytes: int
    shot: Shot | None
    """The kernel, or None for the group's backend with the passes that pack and round."""
    seconds: float


class MethodTuner:
    """Checks and times a group's methods on the same data. All its ranks must make each call."""

    def __init__(self, members: RankGroup, buffers: PeerBuffers, dtype: torch.dtype) -> None:
        self._members = members
        self._buffers = buffers
        self._dtype = dtype

    def check(self) -> None:
        """Compiles the kernels, and raises `Unavailable` unless all give the backend's bits."""
        on_all(self._members, self._prepare)
        on_all(self._members, self._compare)

    def time(self) -> list[MethodTime]:
        """Times every method at every size, without the host's time. All ranks get one result."""
        cases = [(op, nbytes) for op in SYMMETRIC_OPS for nbytes in SIZES]
        methods = [(op, nbytes, shot) for op, nbytes in cases for shot in self._shots(op)]

        def seconds() -> Iterator[float]:
            for op, nbytes, shot in methods:
                itemsize = 4 if op is Op.ALL_REDUCE else self._dtype.itemsize
                shape = (nbytes // itemsize // _TIMED_WIDTH, _TIMED_WIDTH)
                call = (self._sum if op is Op.ALL_REDUCE else self._gather)(shot, shape, 0)
                yield time_each(call, self._buffers.device, warmups=_WARMUPS, runs=_RUNS)[0].median

        by_rank = on_all(self._members, lambda: list(seconds()))
        slowest = map(max, zip(*by_rank, strict=True))
        return [MethodTime(*method, own) for method, own in zip(methods, slowest, strict=True)]

    def choose(self) -> Choices:
        """Returns the fastest method for each operation and size, the same on all ranks.

        Methods may sum in different orders. So that noise does not change the bits from one run to
        the next, the tuning cache keeps the winners, and only a clearly faster one replaces them.
        """
        samples = self.time()
        key = self._key()
        is_first = self._members.pe == 0
        stored, *_ = on_all(
            self._members,
            lambda: tuning_cache.recall_times(key, len(samples)) if is_first else None,
        )
        seconds = [one.seconds for one in samples]
        kept = stored or list(seconds)
        winners: dict[Op, list[Shot | None]] = {op: [] for op in SYMMETRIC_OPS}
        for (op, _), group in groupby(range(len(samples)), lambda n: samples[n][:2]):
            rivals = list(group)
            least_s = min(seconds[number] for number in rivals)
            if seconds[min(rivals, key=kept.__getitem__)] > _MARGIN * least_s:
                for number in rivals:
                    kept[number] = seconds[number]
            winners[op].append(samples[min(rivals, key=kept.__getitem__)].shot)
        if is_first:
            tuning_cache.remember_times(key, kept)
        return {op: tuple(shots) for op, shots in winners.items()}

    def _key(self) -> str:
        device = self._buffers.device
        gpu = str(torch.cuda.get_device_properties(device).uuid) if device.type == "cuda" else None
        setting = (gpu, self._members.ranks, str(self._dtype), self._buffers.shots)
        return tuning_cache.digest("collectives", torch.__version__, *setting)

    def _prepare(self) -> None:
        """Does what may fail on one rank alone, before any kernel can be left waiting for it."""
        self._buffers.load(self._dtype)
        # torch's allocator keeps this for the tensors of the check and the timing.
        torch.empty(_ROOM_BYTES, dtype=torch.uint8, device=self._buffers.device)

    def _compare(self) -> None:
        cases = [
            (op, shot, shape)
            for shape in _CHECKED_SHAPES
            for op in SYMMETRIC_OPS
            for shot in self._shots(op)[1:]
        ]

        def result(seed: int, op: Op, shot: Shot | None, shape: tuple[int, int]) -> Tensor:
            if op is Op.ALL_GATHER:
                return self._gather(shot, shape, seed)()
            return self._sum(shot, shape, seed, copies=shape == _CHECKED_SHAPES[0])()

        # The kernels run back to back on new data, so a buffer that is reused too soon shows.
        found = [result(seed, *case) for seed, case in enumerate(cases)]
        wanted = [result(seed, op, None, shape) for seed, (op, _, shape) in enumerate(cases)]
        for (op, shot, _), own, right in zip(cases, found, wanted, strict=True):
            if not own.equal(right):
                raise Unavailable(f"the {shot} {op} gave a wrong result")

    def _shots(self, op: Op) -> list[Shot | None]:
        return [None, *(shot for shot in self._buffers.shots if shot.op is op)]

    def _terms(self, shape: tuple[int, int], seed: int) -> Tensor:
        device = self._buffers.device
        own_seed = seed * len(self._members) + self._members.pe
        generator = torch.Generator(device).manual_seed(own_seed)
        bounds = (-_LARGEST_TERM, _LARGEST_TERM)
        return torch.randint(*bounds, shape, generator=generator, device=device).float()

    def _sum(
        self, shot: Shot | None, shape: tuple[int, int], seed: int, copies: bool = False
    ) -> Callable[[], Tensor]:
        """Prepares a sum of terms that lie where a matmul leaves them, unless it `copies` them."""
        terms = self._terms(shape, seed)
        if shot:
            terms = terms if copies else self._buffers.terms(*shape).copy_(terms)
            return partial(self._buffers.all_reduce, shot, terms, self._dtype)
        ranks = Communicator(self._members)
        return partial(sum_by_backend, ranks, terms, self._dtype)

    def _gather(self, shot: Shot | None, shape: tuple[int, int], seed: int) -> Callable[[], Tensor]:
        batch, width = shape
        pes = tuple(range(len(self._members)))
        spans = tuple(Span(0, width).piece(pe, len(pes)) for pe in pes)
        gather = GroupCollective(
            Op.ALL_GATHER, CollectiveGroup.by_features(pes, spans), self._members
        )
        block = self._terms((batch, spans[self._members.pe].length), seed).to(self._dtype)
        if shot:
            return partial(self._buffers.all_gather, block, gather.place(batch))
        return partial(gather.all_gather_by_backend, block, batch)
