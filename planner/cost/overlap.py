"""Overlap: the batch is cut into chunks, and each goes through the steps one turn after the last.

In a turn one chunk is multiplied while the collectives of others run, one after another. The
planner prices these turns, and the runtime takes them.
"""

from collections.abc import Iterator, Sequence

from sonic.core.cost.paths import two_four_path
from sonic.core.device import Device
from sonic.core.dtypes import DType
from sonic.core.precision import Precision
from sonic.core.tiles import TILE
from sonic.planner.ir.layout import MOST_CHUNKS

_NCCL_SHARE = 0.25
"""The share of a PE that a collective takes while it runs: NCCL uses up to 32 of 132 SMs."""


def chunk_rows_to_try(batch: int) -> list[int]:
    """Returns sizes of chunks, falling. One under a tile would do little but read the weight."""
    counts = (1 << power for power in range(1, MOST_CHUNKS.bit_length()))
    return [batch // count for count in counts if batch // count >= TILE]


def turns(chunks: int, steps: int) -> Iterator[list[tuple[int, int]]]:
    """Yields for each turn the chunks that are under way, oldest first, each with its step."""
    for turn in range(chunks + steps - 1):
        yield [(chunk, turn - chunk) for chunk in range(chunks) if 0 <= turn - chunk < steps]


def contention_on(device: Device, dtype: DType, *, has_mosaic: bool) -> float:
    """Returns the share of its speed that a kernel loses while a collective runs."""
    # A tuned kernel has a fixed task for every SM, and so waits for those that NCCL holds.
    return (
        1.0 if has_mosaic and two_four_path(device, Precision.of(dtype)).is_sparse else _NCCL_SHARE
    )


def added_seconds(chunks: Sequence[Sequence[float]], compute: int, contention: float) -> float:
    """Returns what communication adds, given each chunk's time in each step, and which computes."""
    if len(chunks) == 1:
        return sum([s for step, s in enumerate(chunks[0]) if step != compute], 0.0)
    added_s = 0.0
    for turn in turns(len(chunks), len(chunks[0])):
        computing_s = sum(chunks[chunk][step] for chunk, step in turn if step == compute)
        sent_s = sum(chunks[chunk][step] for chunk, step in turn if step != compute)
        added_s += turn_seconds(computing_s, sent_s, contention) - computing_s
    return added_s


def turn_seconds(compute_s: float, communication_s: float, contention: float) -> float:
    """Returns the time of a turn, in which a kernel and some collectives run side by side."""
    return max(communication_s, slowed_seconds(compute_s, communication_s, contention))


def slowed_seconds(compute_s: float, communication_s: float, contention: float) -> float:
    """Returns a kernel's time, if it loses the share `contention` of its speed to collectives."""
    return compute_s + contention * min(compute_s, communication_s)
