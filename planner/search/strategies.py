"""Finds the sharding strategies of a model's stages.

A layer that stands alone is planned by the same `OperatorSearch` as any matrix. Layers that share
a launch or form a tensor-parallel group must be cut alike, so `regions` cuts them and
`launches` prices them.
"""

import math
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from functools import partial, reduce
from operator import add, attrgetter

import numpy as np

from sonic.core.alignment import SECTOR
from sonic.core.census import Census, TileCensus
from sonic.core.matmul import MOST_PACKED_SHARE, Storage
from sonic.core.precision import Precision
from sonic.core.tiles import RAGGED
from sonic.planner.explain import refusals
from sonic.planner.ir.mesh import copy_period
from sonic.planner.ir.node import Node, Reduction, ShapeOnly, Stage
from sonic.planner.ir.operators.matmul import LayerOverheads
from sonic.planner.ir.placement import Placement
from sonic.planner.ir.steps import Span
from sonic.planner.ir.usage import COLUMN_PARALLEL, ROW_PARALLEL, IOPlacement
from sonic.planner.search.candidates import on_pes
from sonic.planner.search.launches import LaunchPricer, Priority, Strategy, storages_of
from sonic.planner.search.problem import ANY_STORAGE, PACKED_STORAGES, PLAIN_STORAGE, Problem
from sonic.planner.search.regions import Region, even_rows, hidden_cuts
from sonic.planner.search.solver import OperatorSearch, best_of
from sonic.planner.search.subsets import other_placements


class StrategyFinder:
    """Remembers what it has found, so that layers and stages that are alike are planned once."""

    def __init__(self, pricer: LaunchPricer) -> None:
        self._pricer = pricer
        self._options = pricer.options
        self._layer_keys: dict[int, tuple[Node, int]] = {}
        self._kinds: dict[Hashable, int] = {}
        self._searches: dict[Hashable, OperatorSearch] = {}
        self._strategies: dict[Hashable, Strategy | None] = {}
        self._experts: dict[tuple[int, int], list[Strategy]] = {}
        self._strided: dict[int, list[tuple[int | None, Placement]]] = {}

    def kind_of(self, layer: Node) -> int:
        """Returns a number that is the same for layers that would be planned alike."""
        if id(layer) not in self._layer_keys:
            content = (
                *(_census_key(one) for one in (layer.census, *dict(layer.reductions).values())),
                *(reduction for reduction, _ in layer.reductions),
                layer.reordered and _census_key(layer.reordered),
                *(layer.dtype, layer.calls, storages_of(layer), layer.widening, layer.dead_inputs),
                *(bool(layer.untouchable), layer.may_run_in_two_parts, layer.launch_types),
                layer.experts and (layer.operator, layer.packed),
                layer.gathers_x,
            )
            # The layer is kept, so that no other can get its id.
            self._layer_keys[id(layer)] = layer, self._kinds.setdefault(content, len(self._kinds))
        return self._layer_keys[id(layer)][1]

    def stage_key(self, stage: Stage) -> Hashable:
        return stage.hidden, stage.may_share_launch, *map(self.kind_of, stage.layers)

    def as_a_matrix(self, layer: Node) -> Strategy | None:
        """Returns the best strategy on the whole machine for a layer that is all of its model."""
        if layer.untouchable or layer.experts:
            return None
        problem = replace(self._pricer.problem(layer), goal=self._options.goal)
        shards = self._options.shards
        best = best_of(OperatorSearch(problem, forced=shards is not None).explore(shards))
        found = self._pricer.from_search(layer, best)
        if found is None or (shards or 1) > 1:
            return found
        forms = self._with_other_forms(found, layer, Priority.TIME)
        return min(forms, key=attrgetter("judged_seconds"))

    def alone(self, stage: Stage, spans: tuple[int, ...], priority: Priority) -> Strategy | None:
        """Returns the best strategy that gives every PE all of each `y`, on one of these spans.

        A layer that cannot be split so stays whole. If that is all of them, there is no strategy.
        """
        key = self.stage_key(stage), spans, priority
        if key not in self._strategies:
            self._strategies[key] = self._alone(stage, spans, priority) if spans else None
        return self._strategies[key]

    def grouped(self, first: Stage, second: Stage, tp: int, priority: Priority) -> Strategy | None:
        """Returns the best strategy for two stages as a tensor-parallel group, if there is any."""
        key = self.stage_key(first), self.stage_key(second), tp, priority
        if key not in self._strategies:
            found = list(self._grouped(first, second.layers[0], tp, priority))
            self._strategies[key] = _best(found, priority) if found else None
        return self._strategies[key]

    def _alone(self, stage: Stage, spans: tuple[int, ...], priority: Priority) -> Strategy | None:
        found = [self._lone_layer(layer, spans, priority) for layer in stage.layers]
        if not any(found):
            return None
        apart = [
            strategy or self._whole_layer(layer, priority)
            for strategy, layer in zip(found, stage.layers, strict=True)
        ]
        candidates = [reduce(add, apart)]
        for count in spans if len(apart) > 1 else ():
            regions = [even_rows(layer, count) for layer in stage.layers]
            candidates += self._with_shared_launch(
                stage, regions, apart, self._pricer.ungrouped, priority
            )
        return _best(candidates, priority)

    def _whole_layer(self, layer: Node, priority: Priority) -> Strategy:
        whole = self._lone_layer(layer, (1,), priority)
        if whole is None:
            raise refusals.lacks_rate(self._pricer.machine, layer.dtype)
        return whole

    def _lone_layer(
        self, layer: Node, spans: tuple[int, ...], priority: Priority
    ) -> Strategy | None:
        key = self.kind_of(layer), spans, priority
        if key not in self._strategies:
            found: list[Strategy | None] = []
            if layer.experts:
                found += [one for span in spans for one in self._of_experts(layer, span)]
            else:
                plain = self._searched(layer, spans, priority)
                found += self._with_other_forms(plain, layer, priority) if 1 in spans else [plain]
            self._strategies[key] = (
                _best(list(filter(None, found)), priority) if any(found) else None
            )
        return self._strategies[key]

    def _of_experts(self, layer: Node, span: int) -> list[Strategy]:
        key = self.kind_of(layer), span
        if key not in self._experts:
            self._experts[key] = list(self._pricer.of_experts(layer, span))
        return self._experts[key]

    def _searched(self, layer: Node, spans: tuple[int, ...], priority: Priority) -> Strategy | None:
        """Returns what the matrix planner finds among meshes whose copies fill one of `spans`."""
        forced = self._options.shards is not None
        key = self.kind_of(layer), priority is Priority.MEMORY
        if key not in self._searches:
            self._searches[key] = OperatorSearch(
                self._pricer.problem(layer, priority), forced=forced
            )
        search = self._searches[key]
        problem = search.problem
        most = 1 if layer.untouchable else max(layer.shape) if forced else math.inf
        placements = [problem.on_first(span) for span in spans if span <= most]
        if not (forced or layer.untouchable):
            placements += self._strided_placements(problem, spans)
        candidates = [one for pes in placements for one in on_pes(problem, pes, forced=forced)]
        if priority is not Priority.TIME:
            candidates = [one for one in candidates if one.mesh.dp == 1]
        best = search.best_among(candidates)
        return None if best is None else self._pricer.from_search(layer, best)

    def _strided_placements(self, problem: Problem, spans: tuple[int, ...]) -> list[Placement]:
        most = max(spans)
        if most not in self._strided:
            others = other_placements(problem, None, most) if most > 2 else []
            self._strided[most] = [(copy_period(one.pes), one) for one in others]
        return [placement for period, placement in self._strided[most] if period in spans]

    def _with_other_forms(
        self, plain: Strategy | None, layer: Node, priority: Priority
    ) -> list[Strategy]:
        """Returns a layer's strategy as a mere matrix, and its others on one PE."""
        others = list(self._other_forms(layer, priority))
        if plain is None:
            return others
        is_whole = plain.shardings[0].layout.mesh.size == 1
        # A dense layer is forced into a mosaic only so that it loses its dead channels.
        if others and is_whole and layer.packed and layer.pattern == "dense":
            return others
        return [plain, *others]

    def _other_forms(self, layer: Node, priority: Priority) -> Iterator[Strategy]:
        """Yields the strategies on one PE that a mere matrix does not have."""
        rows, cols = (Span(0, length) for length in layer.shape)
        may_pad = self._options.max_padding > 0 and Precision.of(layer.dtype).uses_tensor_cores
        if may_pad and layer.may_run_in_two_parts:
            regular = rows.stop - rows.stop % SECTOR
            region = (Span(0, regular), Span(regular, rows.stop)), cols
            problem = replace(
                self._pricer.problem(layer),
                storages=frozenset([Storage.PADDED]),
                max_padding=math.inf,
                overheads=LayerOverheads(is_in_two_runs=True),
            )
            yield self._pricer.launch(problem, [(layer, [region])])
        if layer.untouchable or layer.violation or layer.narrow:
            return
        for reduction, _ in layer.reductions:
            is_compact = reduction is Reduction.COMPACT
            storages = storages_of(layer) & (ANY_STORAGE if is_compact else PACKED_STORAGES)
            if not storages:
                continue
            overheads = LayerOverheads(
                compacted_from=layer.shape if is_compact else None,
                checked_inputs=layer.checked_inputs,
            )
            problem = replace(
                self._pricer.problem(layer, priority), storages=storages, overheads=overheads
            )
            found = self._pricer.launch(problem, [(layer, [((rows,), cols)])], reduction)
            if layer.packed or found.nbytes < MOST_PACKED_SHARE * layer.dense_bytes:
                yield found

    def _grouped(self, first: Stage, last: Node, tp: int, priority: Priority) -> Iterator[Strategy]:
        hidden = first.hidden
        if hidden is None or any(one.untouchable or one.gathers_x for one in (*first.layers, last)):
            return
        pricer = self._pricer
        row_parallel = pricer.problem(last, priority, ROW_PARALLEL)
        all_rows = (Span(0, last.shape[0]),)
        for units in hidden_cuts(hidden, first.layers, row_parallel, tp):
            regions = [
                [(hidden.rows(number, span), Span(0, layer.shape[1])) for span in units]
                for number, layer in enumerate(first.layers)
            ]
            apart = [
                pricer.launch(pricer.problem(layer, priority, COLUMN_PARALLEL), [(layer, own)])
                for layer, own in zip(first.layers, regions, strict=True)
            ]
            shared = self._with_shared_launch(first, regions, apart, COLUMN_PARALLEL, priority)
            last_regions = [(all_rows, hidden.cols(span)) for span in units]
            columns = _best([reduce(add, apart), *shared], priority)
            yield columns + pricer.launch(row_parallel, [(last, last_regions)])

    def _with_shared_launch(
        self,
        stage: Stage,
        regions: Sequence[Sequence[Region]],
        apart: Sequence[Strategy],
        io: IOPlacement,
        priority: Priority,
    ) -> Iterator[Strategy]:
        """Yields the stage with the layers that can be stored alike in one launch."""
        if not stage.has_one_input or len(apart) < 2:
            return
        free = [n for n, layer in enumerate(stage.layers) if regions[n] and not layer.untouchable]
        packed = tuple(n for n in free if _gains_bytes_by_packing(stage.layers[n]))
        plain = tuple(
            n
            for n in free
            if Storage.DENSE in storages_of(stage.layers[n])
            # A layer that will run is not rewritten for the sake of a launch alone.
            and (len(regions[n]) > 1 or stage.layers[n].widening or not self._options.will_run)
        )
        storages = {packed: PACKED_STORAGES}
        storages[plain] = storages.get(plain, frozenset()) | PLAIN_STORAGE
        for numbers, allowed in storages.items():
            if len(numbers) < 2 or len({stage.layers[n].launch_types for n in numbers}) > 1:
                continue
            problem = self._pricer.problem(stage.layers[numbers[0]], priority, io)
            problem = replace(problem, storages=allowed, overheads=LayerOverheads(is_shared=True))
            others = [n for n in range(len(apart)) if n not in numbers]
            shared = self._pricer.launch(problem, [(stage.layers[n], regions[n]) for n in numbers])
            total = sum((apart[n] for n in others), shared)
            by_number = dict(zip((*numbers, *others), total.shardings, strict=True))
            shardings = tuple(by_number[n] for n in range(len(apart)))
            launches = sorted([numbers, *((n,) for n in others)])
            yield replace(total, shardings=shardings, launches=tuple(launches))


def _gains_bytes_by_packing(layer: Node) -> bool:
    if Storage.MOSAIC not in storages_of(layer):
        return False
    if layer.narrow:
        return True
    weight_bytes = partial(layer.operator.weight_bytes, layer.census.whole())
    packed, plain = weight_bytes(Storage.MOSAIC), weight_bytes(Storage.DENSE)
    return bool(layer.packed) or packed.item() < MOST_PACKED_SHARE * plain.item()


def _best(strategies: Sequence[Strategy], priority: Priority) -> Strategy:
    if priority is Priority.MEMORY:
        return min(strategies, key=lambda one: (one.nbytes, one.judged_seconds))
    return min(strategies, key=lambda one: (one.judged_seconds, one.nbytes))


def _census_key(census: Census | ShapeOnly) -> Hashable:
    """Returns a key that is equal for weights whose blocks all cost the same."""
    if not isinstance(census, TileCensus):
        return census
    is_ragged = np.isin(census.formats, [format.code for format in RAGGED])
    ragged = census.nonzeros[is_ragged], census.fits_two_four[is_ragged]
    arrays = census.tile_rows, census.tile_cols, census.formats, *ragged
    return census.shape, *(array.tobytes() for array in arrays)
