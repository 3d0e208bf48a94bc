"""Has each group's ranks agree, as a layer is built, on how to run its collectives."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from enum import StrEnum

import torch

from sonic.core.errors import one_of, warn
from sonic.distributed.agreement import compare, exchange
from sonic.distributed.groups import Communicator, RankGroup
from sonic.distributed.methods import (
    OCTAVES,
    SIZES,
    Choices,
    Methods,
    backend_of,
    methods_of,
    plain_below,
)
from sonic.distributed.rendezvous import named
from sonic.distributed.symmetric.autotune import MethodTuner
from sonic.distributed.symmetric.buffers import Shot
from sonic.distributed.symmetric.memory import CHOOSING, SETTING, Absent, Unavailable, share_memory
from sonic.kernels.gemm.interface import torch_dtype
from sonic.planner.cost.collectives.symmetric import SYMMETRIC_OPS
from sonic.planner.cost.pricing import gathers_rounded, shares_memory
from sonic.planner.ir.layout import Layout
from sonic.planner.ir.lowering import lower_backward
from sonic.planner.ir.placement import Placement
from sonic.planner.ir.steps import Collective, CollectiveGroup, Op, Span
from sonic.topologies.machine import Machine

_SHARING_DEVICE = "cuda"
_SHARED_DTYPES = (torch.float16, torch.bfloat16, torch.float32)
_MOST_ONE_SHOT_BYTES = 1 << 20
"""Without timing, a sum takes one shot while a rank loads at most so much from all the members."""


class CollectivesSetting(StrEnum):
    """Lists the values of `SONIC_COLLECTIVES`."""

    AUTO = "auto"
    NCCL = "nccl"
    SYMMETRIC = "symmetric"


@dataclass
class _GroupUse:
    """Holds what some layouts do in one group, and what their machine says of its links."""

    ranks: Communicator
    dtypes: dict[torch.dtype, None] = field(default_factory=dict)
    rounded_octaves: list[int] | None = None
    has_peer_to_peer: bool = True
    is_priced_shared: bool = False


def choose_methods(
    layouts: Iterable[tuple[Layout, RankGroup]], machine: Machine, device: torch.device
) -> None:
    """Settles the methods of the groups in which each layout runs among its ranks.

    All ranks must call it with the same layouts, once they are connected.
    """
    uses: dict[str, _GroupUse] = {}
    for layout, rank_group in layouts:
        for step, ranks in shareable_steps(layout, rank_group):
            placement = Placement.of(machine, layout.pes, repeats=layout.io.repeats)
            use = uses.setdefault(ranks.name, _GroupUse(ranks))
            use.dtypes[torch_dtype(layout.dtype)] = None
            links = (one.link for route in placement.routes(step.members) for one in route)
            use.has_peer_to_peer &= all(link.peer_to_peer for link in links)
            use.is_priced_shared |= shares_memory(step.members, placement)
            if use.rounded_octaves is None and step.result_dtype is not None:
                use.rounded_octaves = _rounded_octaves(step, placement)
    for use in uses.values():
        if device.type == _SHARING_DEVICE or use.rounded_octaves is not None:
            _settle(use, device)


def shareable_steps(
    layout: Layout, rank_group: RankGroup
) -> Iterator[tuple[Collective, Communicator]]:
    """Yields this rank's exact all-reduces and all-gathers, in a call and in its backward pass."""
    offsets = layout.copy_offsets(len(rank_group))
    for step in (*layout.moves, *lower_backward(layout).moves):
        if isinstance(step, Collective) and step.op in SYMMETRIC_OPS and step.format is None:
            for pes in ([pe + offset for pe in own] for offset in offsets for own in step.members):
                if rank_group.pe in pes:
                    yield step, Communicator(rank_group, pes)


def checked_tuner(ranks: Communicator, device: torch.device, dtype: torch.dtype) -> MethodTuner:
    """Returns the group's tuner once its kernels pass their check, or raises `Unavailable`."""
    methods = methods_of(ranks.group)
    if methods.buffers is None:
        methods.buffers = share_memory(methods.members, ranks.group, device)
    tuner = MethodTuner(methods.members, methods.buffers, dtype)
    tuner.check()
    return tuner


def _rounded_octaves(step: Collective, placement: Placement) -> list[int]:
    """Returns the sizes, as powers of two, at which a rounded gather is priced as the faster."""
    column = tuple(
        CollectiveGroup.by_features(pes, (Span(0, 1),) * len(pes)) for pes in step.members
    )
    return [
        octave
        for octave in OCTAVES
        if gathers_rounded(replace(step, groups=column, batch=2**octave // 4), placement)
    ]


def _settle(use: _GroupUse, device: torch.device) -> None:
    """Has one group's ranks agree on their methods. All of them must call it."""
    methods = methods_of(use.ranks.group)
    own = [os.environ.get(SETTING) or "auto", use.rounded_octaves, use.has_peer_to_peer]
    by_rank = exchange(methods.members, CHOOSING, [*own, use.is_priced_shared])
    settings, octaves, have_peer_to_peer, are_priced_shared = zip(*by_rank.values(), strict=True)
    compare(SETTING, dict(zip(by_rank, settings, strict=True)), "Give all the same value.")
    setting = one_of(CollectivesSetting, settings[0], SETTING)
    # Ranks may have planned on different machines.
    if use.rounded_octaves is not None:
        methods.rounded_octaves = frozenset(OCTAVES).intersection(*octaves)
    if device.type == _SHARING_DEVICE:
        methods.may_share = setting is not CollectivesSetting.NCCL and all(have_peer_to_peer)
        is_expected = setting is CollectivesSetting.SYMMETRIC or any(are_priced_shared)
        for dtype in use.dtypes if methods.may_share else ():
            if dtype in _SHARED_DTYPES and dtype not in methods.choices and methods.problem is None:
                _choose_kernels(use.ranks, device, dtype, setting, is_expected)
    plain_below[use.ranks.name] = methods.plain_below


def _choose_kernels(
    ranks: Communicator,
    device: torch.device,
    dtype: torch.dtype,
    setting: CollectivesSetting,
    is_expected: bool,
) -> None:
    """Chooses the kernels for a type, and warns if a plan counted on some and there are none."""
    methods = methods_of(ranks.group)
    try:
        tuner = checked_tuner(ranks, device, dtype)
        choices = _untimed(methods) if setting is CollectivesSetting.SYMMETRIC else tuner.choose()
    except Unavailable as problem:
        reason = methods.problem = str(problem)
        is_expected |= not isinstance(problem, Absent)
    else:
        methods.choices[dtype] = choices
        if any(map(any, choices.values())):
            return
        reason = "it was timed, and was slower at every size"
    if is_expected:
        warn(
            f"Collectives among {named(methods.members.ranks)} use "
            f"{backend_of(ranks.group, device)} and not symmetric memory: {reason}. They may take "
            "longer than planned. If that is expected, give the machine's link peer_to_peer: false."
        )


def _untimed(methods: Methods) -> Choices:
    """Chooses kernels by size alone, for `SONIC_COLLECTIVES=symmetric`."""
    most = _MOST_ONE_SHOT_BYTES // len(methods.members)
    sums = tuple(Shot.ONE_SHOT if nbytes <= most else Shot.TWO_SHOT for nbytes in SIZES)
    return {Op.ALL_REDUCE: sums, Op.ALL_GATHER: (Shot.PUSH,) * len(SIZES)}
