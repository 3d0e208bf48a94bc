"""Runs a sweep: its points and break-evens, and any sensitivity and failure analysis."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from functools import cached_property, partial

from sonic.core.formatting import format_seconds
from sonic.core.progress import Progress
from sonic.core.tiles import Format, tiles_along
from sonic.planner.explain.assumptions import about_prices, assumptions_of
from sonic.planner.explain.precision import speed_text
from sonic.planner.explain.serving_refusals import context_notes
from sonic.planner.ir.base_plan import BasePlan
from sonic.planner.ir.workload import ModelWorkload
from sonic.planner.serving.options import ServingOptions
from sonic.planner.whatif import workers
from sonic.planner.whatif.break_even import BreakEvenSearch, Decision, Flip
from sonic.planner.whatif.failures import Failure, HardwareFault, assess_fault
from sonic.planner.whatif.points import Point, group_by_paths, mark_pareto_fronts, seconds_of
from sonic.planner.whatif.ranking import Ranking
from sonic.planner.whatif.sensitivity import Sensitivity, sensitivities
from sonic.planner.whatif.sizing import Sizing, fewest_pes
from sonic.planner.whatif.spec import SweepSpec
from sonic.planner.whatif.variables import Variable
from sonic.topologies.machine import noun_of


@dataclass(frozen=True, eq=False, repr=False)
class SweepResult:
    """All that a sweep found. `sonic.reports` turns it into text, tables and charts."""

    spec: SweepSpec = field(repr=False)
    points: tuple[Point, ...]
    flips: tuple[Flip, ...]
    probes: tuple[Point, ...]
    """The points that were planned between the sweep's own, to narrow the flips."""
    bottlenecks: tuple[Sensitivity, ...]
    failures: tuple[Failure, ...]
    sizings: tuple[Sizing, ...]
    is_about_size: bool
    """Whether the question is how many PEs the users take."""

    @property
    def variables(self) -> list[Variable]:
        """The variables that have more than one value."""
        return [variable for variable in self.spec.variables if len(variable.values) > 1]

    @cached_property
    def noun(self) -> str:
        """The word for the PEs of every point, such as "GPU"."""
        planned = {id(p.plan.machine): p.plan.machine for p in self.points if p.plan}
        return noun_of(*(planned.values() or self.spec.machines.values()))

    @property
    def rivals(self) -> list[Variable]:
        """The variables whose values compete. Where there are several machines, only they do.

        Names always compete. So do just two figures, unless a break-even lies between them.
        """
        if len(self.spec.machines) > 1:
            return []
        candidates = [one for one in self.variables if one.has_rivals]
        choices = [one for one in candidates if one.is_a_choice]
        named = [one for one in choices if one.scale is None]
        if named or (len(choices) == 1 and choices[0].counts_parts):
            return named
        if any(flip.decision is not Decision.PE_COUNT for flip in self.flips):
            return []
        return [one for one in candidates if one.scale is None or len(one.values) == 2]

    @cached_property
    def contests(self) -> list[Ranking]:
        """The ranking of the machines, or of the `rivals`, at each setting of all else."""
        rivals = self.rivals
        if not rivals and len(self.spec.machines) == 1:
            return []
        paths = [variable.path for variable in self.variables if variable not in rivals]
        return [Ranking.of(group) for group in group_by_paths(self.points, paths)]

    @property
    def subject(self) -> str:
        """A heading that names the workload and the machines, and leaves out what is varied."""
        spec = self.spec
        paths = [variable.path for variable in spec.variables]
        name = spec.workload.title(
            with_sparsity="sparsity" not in paths, with_dtype=not {"dtype", "weights"} & set(paths)
        )
        if spec.options.serving:
            load = _load_text(spec.options.serving, paths)
            return f"{name} on {', '.join(spec.machines)}" + f": {load}" * bool(load)
        if "batch" not in paths and spec.workload.is_batched:
            name += f" at batch {spec.options.batch}"
        has_placement = "data" not in paths and spec.workload.takes_data_option
        placement = f", {spec.options.io}" if has_placement else ""
        return f"{name} on {', '.join(spec.machines)}{placement}"

    @property
    def notes(self) -> list[str]:
        """The assumptions and limits that a reader must know to trust the figures."""
        return list(dict.fromkeys(self._notes()))

    def _pruning_gains(self) -> Iterator[str]:
        """Says for each precision whether zeros pay, if any weights are quantised."""
        if not any(point.plan and point.plan.narrows for point in self.points):
            return
        gains: dict[str, list[float]] = {}
        for point in self.points:
            plan = point.plan
            is_sparse = plan and not self.spec.workload_at(point.setting).is_dense
            if plan and point.dense_seconds and is_sparse and _has_zeros(plan):
                rounded = f" rounded to {point.activations}" if point.rounds_x else ""
                gain = point.dense_seconds / seconds_of(plan)
                gains.setdefault(f"{point.precision}{rounded}", []).append(gain)
        for precision, own in gains.items():
            yield f"In {precision}, sparse is {speed_text(own)} as the best dense kernel."

    def _notes(self) -> Iterator[str]:
        spec = self.spec
        yield from self._pruning_gains()
        for name, path in sorted(spec.unread):
            yield f"{name} has no {path}, and is the same at each of its values."
        paths = [variable.path for variable in spec.variables]
        if "sparsity" in paths and spec.workload.is_real:
            yield "With sparsity varied, only the weight's shape is used, and not its own zeros."
        if paths and (self.bottlenecks or self.failures):
            yield "Bottlenecks and failures are those before anything is varied."
        if any(
            (p.cost or p.energy) and p.plan and p.pe_count != len(p.plan.machine.pes)
            for p in self.points
        ):
            yield f"Cost and energy count only the {self.noun}s in use, and what holds them."
        servings = [point.serving for point in self.points if point.serving]
        if servings and isinstance(spec.workload, ModelWorkload):
            longest = max(servings, key=lambda one: one.asked.tokens)
            yield from context_notes(spec.workload, longest.asked)
        if any(one.hypothetical for one in servings):
            yield "Sparse weights on another engine are hypothetical: only Sonic has the kernels."
        if any(one.users > one.max_users for one in servings):
            yield "Users beyond the KV cache queue, which shows in TTFT and not in their speed."
        yield from about_prices(point.plan for point in self.points if point.plan and point.serving)
        if any(one.parts and not one.parts[0][1].asked.max_ttft for one in self.sizings):
            yield f"Without max_ttft, the fewest {self.noun}s are those on which no user queues."
        if not all(point.plan.calibrated for point in self.points if point.plan):
            yield "Times are predictions that rest on datasheet figures, not calibrated."
        plans = [point.plan for point in self.points if point.plan]
        yield from (text for one in plans for text in one.scope)
        yield from (text for one in plans for text in assumptions_of(one))
        for machine in (*spec.machines.values(), *(plan.machine for plan in plans)):
            yield from (f"{machine.name}: {text}" for text in machine.definition.assumptions)


def _load_text(asked: ServingOptions, varied: Sequence[str]) -> str:
    """Lists the serving options that are given and not varied."""
    return ", ".join(
        name if value is True else f"{name} {format_seconds(value) if 'max' in name else value}"
        for name, value in asdict(asked).items()
        if value and name not in varied
    )


def _has_zeros(plan: BasePlan) -> bool:
    """Tells whether any tile of a plan's weights is held in another format than dense."""
    shards = (shard for layout, _ in plan.layout_calls for shard in layout.shards)
    return any(
        shard.tiles.get(Format.DENSE, 0) < 0.999 * math.prod(map(tiles_along, shard.shape))
        for shard in shards
        if not shard.storage.is_dense
    )


def run_sweep(
    spec: SweepSpec,
    *,
    with_bottlenecks: bool,
    fewest: bool | None,
    faults: Mapping[str, Sequence[HardwareFault]],
    progress: Progress,
) -> SweepResult:
    """Plans every point, and then finds the break-evens, the bottlenecks and what faults cost.

    `faults` lists the faults of each machine, by its name. `fewest` says whether to find the fewest
    PEs for the users. None does so if they are given, and nothing is varied or fails.
    """
    grid = spec.grid()
    points: list[Point] = []
    progress("Planning", 0, len(grid))
    for point in workers.parallel_map(lambda n: spec.full_point(*grid[n]), len(grid)):
        points.append(point)
        progress("Planning", len(points), len(grid))
    search = BreakEvenSearch(spec, points)
    flips = search.find(partial(progress, "Finding flips"))

    asked = spec.options.serving
    is_plain = not spec.variables and not any(faults.values())
    sizings: list[Sizing | None] = []
    if fewest or (fewest is None and asked and asked.users and is_plain):
        progress("Finding the fewest", 0, len(points))
        for sizing in workers.parallel_map(lambda n: fewest_pes(spec, points[n]), len(points)):
            sizings.append(sizing)
            progress("Finding the fewest", len(sizings), len(points))
    has_limits = asked is not None and bool(asked.max_ttft or asked.max_tpot)
    has_rivals = sum(point.plan is not None for point in points) > 1

    bottlenecks: list[Sensitivity] = []
    failures: list[Failure] = []
    for done, name in enumerate(spec.machines):
        if with_bottlenecks:
            progress("Doubling figures", done, len(spec.machines))
            bottlenecks += sensitivities(spec, name)
        if faults[name]:
            healthy = spec.point(name, {})
            for number, fault in enumerate(faults[name]):
                progress("Replanning after faults", number, len(faults[name]))
                failures.append(assess_fault(spec, healthy, fault))
    return SweepResult(
        spec,
        points=mark_pareto_fronts(points, spec.variables),
        flips=flips,
        probes=tuple(search.probes),
        bottlenecks=tuple(bottlenecks),
        failures=tuple(failures),
        sizings=tuple(filter(None, sizings)),
        is_about_size=any(sizings) and bool(fewest or (has_limits and not has_rivals)),
    )
