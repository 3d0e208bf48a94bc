"""How a rank's buffer is laid out, and how the kernels share out their work."""

from sonic.planner.cost.collectives.symmetric import SYMMETRIC_BYTES

THREADS = 128
VECTOR = 8
"""A thread moves so many adjacent elements at once, where the sizes are multiples of it."""
SUM_TILE = 8192
"""A program loads so many terms in one turn, from all the members together."""
GATHER_TILE = 4096
"""A program of an all-gather moves so many elements in one turn."""
MOST_PROGRAMS = 63
"""A launch has at most so many programs, which keep 2 MB of loads in flight.

The number is odd, so that a block of a matrix whose width is a power of two falls to all of them.
"""

FLAGS_PER_PROGRAM = 16
"""A program has a 64-bit flag for each member, in a cache line of its own."""
INBOX = (MOST_PROGRAMS + 1) * FLAGS_PER_PROGRAM * 8
"""The offset of the inbox, which holds this rank's terms of a sum, or a whole gathered matrix."""
_REGION_BYTES = SYMMETRIC_BYTES + 4 * SUM_TILE
TOTALS = INBOX + _REGION_BYTES
"""The offset of the rounded totals that the members of a two-shot sum send each other."""
BUFFER_BYTES = TOTALS + _REGION_BYTES
