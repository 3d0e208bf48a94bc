"""Chooses which of a layout's collectives to compress, and how much."""

from dataclasses import replace
from itertools import product
from typing import NamedTuple

from numpy.typing import ArrayLike

from sonic.core.collective_compression import CompressionFormat
from sonic.planner.cost.compression import CompressionChoice, formats_for, is_within
from sonic.planner.cost.pricing import compressed_cost, exact_seconds, price, price_compressed
from sonic.planner.ir.layout import Layout
from sonic.planner.ir.lowering import MeshCollective
from sonic.planner.ir.placement import Placement
from sonic.planner.ir.steps import Collective, Move
from sonic.planner.search.problem import Problem


class _Encoding(NamedTuple):
    """Holds one way to send a move, with its mean time and the memory that it adds."""

    move: Move
    seconds: float
    extra_bytes: int = 0


def with_compression(
    problem: Problem, layout: Layout, placement: Placement, room_bytes: float
) -> tuple[Layout, int] | None:
    """Returns the fastest layout within the tolerance and its extra memory, unless it is exact."""
    tolerance = problem.goal.tolerance or 0
    each_move = [
        [
            one
            for one in _encodings(problem, layout, move, placement)
            if one.extra_bytes <= room_bytes
        ]
        for move in layout.moves
    ]
    allowed = (
        encodings
        for encodings in product(*each_move)
        if is_within(_choices([one.move for one in encodings]), layout.dtype, tolerance)
    )
    best = min(allowed, key=lambda encodings: sum(one.seconds for one in encodings))
    compressed = replace(layout, moves=tuple(one.move for one in best))
    return (compressed, max(one.extra_bytes for one in best)) if compressed.compression else None


def within_tolerance(layout: Layout, tolerance: float) -> Layout:
    """Gives each step that could exceed the tolerance a finer format, or none.

    The first release wrote such steps into plan files. Every other step keeps its format.
    """
    kept: list[Move] = []
    for move in layout.moves:
        if isinstance(move, Collective) and move.format:
            formats = [
                move.format,
                *formats_for(move.op, move.tensor, layout.dtype, tolerance),
                None,
            ]
            finer = (replace(move, format=format) for format in formats)
            move = next(
                m for m in finer if is_within(_choices([*kept, m]), layout.dtype, tolerance)
            )
        kept.append(move)
    return replace(layout, moves=tuple(kept))


def best_ratio(problem: Problem, collective: MeshCollective) -> float:
    """Returns the largest factor by which the collective's bytes could shrink."""
    dtype = collective.op.travels_as(problem.workload.dtype)
    return max((format.ratio(dtype) for format in _formats(problem, collective)), default=1.0)


def least_seconds(
    problem: Problem,
    collective: MeshCollective,
    nbytes: float,
    groups: ArrayLike,
    placement: Placement,
) -> float:
    """Returns the time of a collective of `nbytes`, if it had all of the tolerance to itself."""
    op = collective.op
    dtype = op.travels_as(problem.workload.dtype)
    in_place = not problem.operator.is_batched
    exact_s = exact_seconds(
        op, nbytes, groups, placement, in_place=in_place, dtype=problem.workload.dtype
    )
    costs = (
        compressed_cost(op, format, dtype, nbytes / format.ratio(dtype), groups, placement)
        for format in _formats(problem, collective)
    )
    return min((cost.seconds for cost in costs if cost.break_even_s < exact_s), default=exact_s)


def _choices(moves: list[Move]) -> list[CompressionChoice]:
    return [(move.op, move.tensor, move.format) for move in moves if isinstance(move, Collective)]


def _formats(problem: Problem, collective: MeshCollective | Collective) -> list[CompressionFormat]:
    """Returns the formats that it may be sent in. The codec works on the rows of a batch."""
    tolerance = problem.goal.tolerance
    if tolerance is None or not problem.operator.is_batched:
        return []
    return formats_for(collective.op, collective.tensor, problem.workload.dtype, tolerance)


def _encodings(
    problem: Problem, layout: Layout, move: Move, placement: Placement
) -> list[_Encoding]:
    """Returns the exact move, and the move in each format that is clearly faster."""
    shares = problem.batch.shares
    exact_s = sum(part * price([layout.at_batch(move, n)], placement)[0] for n, part in shares)
    found = [_Encoding(move, exact_s)]
    if not isinstance(move, Collective):
        return found
    for format in _formats(problem, move):
        packed = replace(move, format=format)
        costs = [
            (price_compressed(replace(packed, batch=n), placement), part) for n, part in shares
        ]
        if sum(part * cost.break_even_s for cost, part in costs) < exact_s:
            seconds = sum(part * cost.seconds for cost, part in costs)
            extra_bytes = _extra_bytes(replace(packed, batch=problem.batch.largest))
            found.append(_Encoding(packed, seconds, extra_bytes))
    return found


def _extra_bytes(step: Collective) -> int:
    """Returns the memory that compressing a step adds on each PE.

    A sum receives its terms beside those that it sends, and then its messages. A gather holds its
    own piece unrounded, and its messages are gone before `y` is joined.
    """
    if step.op.sums:
        return step.term_bytes + step.nbytes
    unrounded = replace(step, format=None, dtype=step.dtype.accumulator)
    return unrounded.nbytes // len(step.groups[0].pes)
