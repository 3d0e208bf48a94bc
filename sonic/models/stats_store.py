"""Lets ranks that load one checkpoint each analyse a share of it, and exchange the results."""

import zlib

from safetensors.torch import load, save
from torch.distributed import PrefixStore  # type: ignore[attr-defined]

from sonic.core.validation import Section
from sonic.distributed.agreement import digest
from sonic.distributed.groups import RankGroup, store
from sonic.distributed.rendezvous import fresh_store
from sonic.models.weight_stats import WeightStats
from sonic.planner.ir.node import Violation
from sonic.planner.ir.steps import Span


class _StatsHeader(Section):
    """The JSON line that precedes a layer's arrays in the store."""

    shape: tuple[int, int]
    pattern: str
    violation: Violation | None


class StatsStore:
    """Passes layers' statistics between ranks.

    It uses the job's key-value store, which needs no process group and no device.
    """

    def __init__(self, rank_group: RankGroup) -> None:
        """Opens a new prefix in the store. Every rank must make one, so that the prefixes agree."""
        self._rank_group = rank_group
        self._store = fresh_store(
            PrefixStore(digest(rank_group.ranks), store()), "weight stats", rank_group.rank
        )

    def is_own_share(self, number: int) -> bool:
        """Tells whether this rank is the one to analyse the layer with this index."""
        # A hash spreads the large layers, whose period may be a multiple of the number of ranks.
        return zlib.crc32(str(number).encode()) % len(self._rank_group) == self._rank_group.pe

    def post(self, number: int, stats: WeightStats, violation: Violation | None) -> None:
        header = _StatsHeader(shape=stats.census.shape, pattern=stats.pattern, violation=violation)
        message = header.model_dump_json().encode() + b"\n" + zlib.compress(save(stats.arrays()))
        self._store.set(str(number), message)  # type: ignore[arg-type]

    def read(self, number: int) -> tuple[WeightStats, Violation | None]:
        line, _, compressed = self._store.get(str(number)).partition(b"\n")
        header = _StatsHeader.model_validate_json(line)
        arrays = load(zlib.decompress(compressed))
        return WeightStats.from_arrays(header.shape, header.pattern, arrays), header.violation

    def own_run(self, count: int) -> range:
        """Returns this rank's even share of so many things."""
        return range(*Span(0, count).piece(self._rank_group.pe, len(self._rank_group)))

    def post_own(self, name: str, text: str) -> None:
        self._store.set(f"{name} {self._rank_group.pe}", text)

    def read_all(self, name: str) -> list[str]:
        """Returns what each rank gave `post_own` under this name."""
        return [self._store.get(f"{name} {pe}").decode() for pe in range(len(self._rank_group))]
