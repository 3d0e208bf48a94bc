"""Lists the meshes that are worth estimating."""

import math
from collections.abc import Iterable
from functools import lru_cache
from itertools import islice

from sonic.core.alignment import VECTOR
from sonic.core.tiles import tiles_along
from sonic.planner.ir.mesh import Mesh, divisors, meshes_of
from sonic.planner.ir.operators import Operator
from sonic.planner.ir.placement import MOST_TAKING_PART, Placement
from sonic.planner.ir.usage import IOPlacement, PlanScore
from sonic.planner.search.estimates import Candidate, Estimates
from sonic.planner.search.problem import Problem
from sonic.topologies.tree import Module, size_of

EVERY_COUNT_UP_TO = 16
"""Every number of PEs up to this is tried, and beyond it only those that fill modules."""
_EVERY_MESH_UP_TO = 16
"""Every mesh of up to so many shards is tried, and beyond it only finer cuts of the leaders."""
_LEADERS = 4
"""How many of the best candidates so far are cut further."""
_MOST_NEARBY = 256
"""The most numbers of PEs that are tried around the best."""
_LARGE = 1024
"""A mesh of more shards than this grows only while that clearly gains."""
_WORTH_GROWING = 0.97
"""A large mesh must take no more than this of the time of one a quarter its size."""

_Leaders = list[tuple[PlanScore, Candidate]]


def on_first_pes(problem: Problem, estimates: Estimates, shards: int | None) -> list[Candidate]:
    """Returns candidates from few PEs to many, until more have long stopped helping.

    An estimate takes time in proportion to its PEs, so once something fits, a large mesh is tried
    only if it cuts one of the leaders further.
    """
    if shards is not None:
        return on_pes(problem, problem.on_first(shards), forced=True)
    found: list[Candidate] = []
    fresh: list[Candidate] = []
    leaders: _Leaders = []
    times: dict[int, float] = {}
    for count in _counts(problem):
        if count > _EVERY_MESH_UP_TO:
            leaders = _leaders(estimates, leaders, fresh)
            fresh = []
        if leaders:
            score, best = leaders[0]
            times[count] = score.seconds
            earlier = min((t for size, t in times.items() if 4 * size <= count), default=math.inf)
            stalls = best.mesh.size > _LARGE and score.seconds > _WORTH_GROWING * earlier
            if stalls or count > 4 * best.mesh.size:
                break
        more = on_pes(problem, problem.on_first(count))
        if leaders:
            more = [c for c in more if any(c.mesh.refines(best.mesh) for _, best in leaders)]
        found += more
        fresh += more
    return found


def near(problem: Problem, mesh: Mesh, *, is_on_time: bool) -> list[Candidate]:
    """Returns meshes that `on_first_pes` steps over: all of this one's size, and like ones."""
    size = mesh.size
    available = len(problem.machine.pes)
    if is_on_time:
        least = 1 if size <= 2 * EVERY_COUNT_UP_TO else size // 2
        counts = range(least, size, -(-size // 2 // _MOST_NEARBY))
    elif EVERY_COUNT_UP_TO // 2 < size <= _LARGE and available > EVERY_COUNT_UP_TO:
        step = size_of(problem.on_first(size).enclosure.runs[0].member)
        step *= -(-size // step // _MOST_NEARBY)
        counts = range(size // 2 // step * step + step, min(2 * size, available) + 1, step)
    else:
        return []

    def is_like(other: Candidate) -> bool:
        if other.placement.is_uniform or other.mesh.size == size:
            return True
        if is_on_time and len(other.mesh.splits) == 1:
            return True
        axes = ([axis for axis, _ in one.splits] for one in (mesh, other.mesh))
        return next(axes) == next(axes) and len(set(mesh.splits) - set(other.mesh.splits)) == 1

    def may_hold_like(placement: Placement) -> bool:
        resizes_one_axis = any(placement.size * parts % size == 0 for _, parts in mesh.splits)
        return resizes_one_axis or is_on_time or placement.is_uniform

    placements = filter(may_hold_like, map(problem.on_first, counts))
    every = (one for placement in placements for one in on_pes(problem, placement))
    return list(filter(is_like, every))


def on_pes(
    problem: Problem, placement: Placement, *, forced: bool = False, every_order: bool = False
) -> list[Candidate]:
    """Returns the meshes on these PEs that can be cut between whole tiles.

    For a `forced` number of shards it cuts inside tiles if there are too few, at regular sizes if
    it can, and leaves shards empty if it must.
    """
    if not problem.can_run_on(placement):
        return []
    batch = min(problem.batch.largest, placement.size)
    every_order = every_order or not placement.is_uniform
    meshes = _suitable(problem.operator, problem.io, placement.size, batch, forced, every_order)
    return [Candidate(mesh, placement) for mesh in meshes]


def round_counts(available: int) -> set[int]:
    """Returns the numbers of PEs that divide those available, and the powers of two that fit."""
    return {*divisors(available), *(1 << power for power in range(available.bit_length()))}


@lru_cache(maxsize=1024)
def _suitable(
    operator: Operator, io: IOPlacement, size: int, batch: int, forced: bool, every_order: bool
) -> tuple[Mesh, ...]:
    rows, cols = operator.shape
    every = meshes_of(size, every_order=every_order)
    meshes = [mesh for mesh in every if operator.allows(mesh, io)]
    tiles = tiles_along(rows), tiles_along(cols)
    kept = _within(meshes, (batch, *tiles))
    if forced and not _within(meshes, (1, *tiles)):
        regular = _within(meshes, (batch, -(-rows // VECTOR), -(-cols // VECTOR)))
        kept = regular or _within(meshes, (batch, rows, cols)) or meshes
    return tuple(kept)


def _leaders(estimates: Estimates, leaders: _Leaders, fresh: list[Candidate]) -> _Leaders:
    """Returns the best few candidates that fit, among the leaders so far and some fresh ones."""

    def leads(score: PlanScore) -> bool:
        return not score.missing_bytes and (len(leaders) < _LEADERS or score < leaders[-1][0])

    joined = [*leaders, *islice(estimates.ranked(fresh, leads), _LEADERS)]
    return sorted(joined, key=lambda pair: pair[0])[:_LEADERS]


def _counts(problem: Problem) -> list[int]:
    """Returns every small number of PEs, and larger ones that fill whole members of some level."""
    root = problem.machine.root
    available = len(problem.machine.pes)
    counts = {1, available}
    first_members = [slot.member for slot in root.path_to(0) if isinstance(slot.member, Module)]
    for level in (root, *first_members):
        members = {*divisors(level.count), *level.run_numbers[1:EVERY_COUNT_UP_TO]}
        # Where the plan is repeated, no copy should straddle two modules.
        if not problem.io.repeats or level.size >= available:
            members |= set(range(1, min(level.count, EVERY_COUNT_UP_TO)))
            members |= {1 << power for power in range(level.count.bit_length())}
        counts |= {level.slot(n).start if n < level.count else level.size for n in members}
    if problem.machine.selection is not None or any(len(m.runs) > 1 for m in root.modules):
        counts |= set(divisors(available))
    if not problem.io.repeats or available <= EVERY_COUNT_UP_TO:
        counts |= set(range(1, EVERY_COUNT_UP_TO))
    return sorted(count for count in counts if count <= min(available, MOST_TAKING_PART))


def _within(meshes: Iterable[Mesh], limits: tuple[int, int, int]) -> list[Mesh]:
    return [mesh for mesh in meshes if all(map(int.__le__, mesh.shape, limits))]
