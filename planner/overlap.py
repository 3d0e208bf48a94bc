"""Overlap: the batch is cut into chunks, and each goes through the steps one turn after the last.

In a turn one chunk is multiplied while the collectives of others run, one after another. The
planner prices these turns, and the runtime takes them.
"""

from collections.abc import Iterator

from sonic.core.tiles import TILE
from sonic.planner.steps import Span

MOST_CHUNKS = 8
LEAST_CONTENTION = 0.25
"""The share of a PE that a collective takes while it runs: NCCL uses up to 32 of 132 SMs."""


def chunk_sizes(batch: int, chunk_rows: int | None) -> list[int]:
    """As many even chunks as have at least `chunk_rows` each."""
    count = 1 if chunk_rows is None else max(1, min(batch // chunk_rows, MOST_CHUNKS))
    return [Span(0, batch).piece(index, count).length for index in range(count)]


def chunk_rows_to_try(batch: int) -> list[int]:
    """Each chunk reads the whole weight again, and under a tile of rows does little else."""
    counts = (1 << power for power in range(1, MOST_CHUNKS.bit_length()))
    return [batch // count for count in counts if batch // count >= TILE]


def turns(chunks: int, steps: int) -> Iterator[list[tuple[int, int]]]:
    """For each turn, the chunks that are under way, oldest first, and the step that each takes."""
    for turn in range(chunks + steps - 1):
        yield [(chunk, turn - chunk) for chunk in range(chunks) if 0 <= turn - chunk < steps]


def turn_seconds(compute_s: float, communication_s: float, contention: float) -> float:
    """A kernel loses the share `contention` of its speed for as long as it has company."""
    return max(communication_s, compute_s + contention * min(compute_s, communication_s))
