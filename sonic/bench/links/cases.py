"""The weights, batches and link rates that are tried, and every plan for each."""

from dataclasses import replace

from sonic.bench.links.hosts import RANKS, Rates
from sonic.core.tiles import TILE
from sonic.planner.candidates import on_pes
from sonic.planner.overlap import chunk_rows_to_try
from sonic.planner.plan import Plan
from sonic.planner.problem import Problem
from sonic.planner.search import plan_on, search
from sonic.planner.subsets import other_placements
from sonic.planner.tables import split_name
from sonic.planner.usage import BatchMix, Ends
from sonic.planner.workload import Workload
from sonic.topologies.machine import Machine

Shape = tuple[int, int]

# The work for each byte of y grows with `in`. On ranks of about 14 GFLOP/s, the lists span the
# turns from one PE to a node, and from a node to both. Far below the first, losers take minutes.
SHAPES: dict[Rates, list[Shape]] = {
    Rates(200, 50): [
        (16384, 512), (12288, 640), (8192, 768), (2048, 3072), (1024, 4096), (512, 16384),
        (256, 32768),
    ],
    Rates(400, 100): [
        (32768, 256), (16384, 384), (4096, 1536), (2048, 2048), (4096, 4096), (1024, 8192),
        (512, 16384),
    ],
    Rates(800, 200): [
        (49152, 128), (32768, 192), (8192, 768), (4096, 1024), (2048, 2048), (4096, 4096),
        (1024, 8192),
    ],
}  # fmt: skip
QUICK: dict[Rates, list[Shape]] = {Rates(1600, 400): [(4096, 512), (1024, 8192)]}

_LEAST_PREDICTED_S = 0.15
"""So that calls take 100 ms, which is long beside a scheduler's time slice."""


def problem_of(shape: Shape, machine: Machine) -> Problem:
    """With the least batch at which the best plan is predicted to take long enough."""
    work, batch = Workload.matmul(shape, dtype="fp32"), TILE // 2
    while True:
        problem = Problem(work, machine, BatchMix.parse(batch), Ends.parse("all"))
        if search(problem).seconds >= _LEAST_PREDICTED_S:
            return problem
        batch += max(TILE // 2, batch // 8 // TILE * TILE)


def every_plan(problem: Problem) -> dict[str, Plan]:
    """The planner's choice first; then its grid in each number of chunks, and every other grid."""
    chosen = search(problem)
    sizes = [None, *chunk_rows_to_try(problem.batch.largest)] if len(chosen.shards) > 1 else []
    plans = [chosen, *(replace(chosen, layout=replace(chosen.layout, chunk_rows=n)) for n in sizes)]
    firsts = [problem.on_first(count) for count in range(1, RANKS + 1)]
    for placement in (*firsts, *other_placements(problem, None, RANKS)):
        for candidate in on_pes(problem, placement, every_order=True):
            plans.append(plan_on(problem, candidate.grid, placement.pes.tolist()))
    found: dict[str, Plan] = {}
    for plan in plans:
        found.setdefault(split_name(plan.outcome), plan)
    return found
