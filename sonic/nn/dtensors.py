"""Takes and returns DTensors, where a plan places data as a DTensor's placements would.

DTensor records no cuts. It assumes those of `torch.chunk`, and would misread any others.
"""

import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, TypeGuard

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from sonic.core.errors import SonicError
from sonic.distributed.groups import RankGroup, ranks_of
from sonic.distributed.parts import Parts
from sonic.distributed.rendezvous import named
from sonic.planner.ir.steps import Span
from sonic.planner.ir.usage import Data

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor, Placement


_PLAIN = "Pass plain tensors, with layer.scatter and layer.gather for sharded ones."


def is_dtensor(value: object) -> TypeGuard["DTensor"]:
    if type(value) is Tensor:
        return False  # torch.compile would otherwise take seconds to guard on all of sys.modules.
    # Its module is slow to import, and only a caller who has imported it can hold one.
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(value, module.DTensor)


def local_block(tensor: "DTensor") -> list[Span]:
    """Returns where this rank's part lies along each dimension."""
    from torch.distributed.tensor import Replicate, Shard

    mesh = tensor.device_mesh
    spans = [Span(0, length) for length in tensor.shape]
    place = mesh.get_coordinate()
    if place is None or any(type(one) not in (Replicate, Shard) for one in tensor.placements):
        raise SonicError(
            f"the DTensor has placements {tensor.placements} on {named(ranks_of(mesh))}. "
            "Give one that has this rank in its mesh, and only Replicate and Shard placements."
        )
    for placement, index, count in zip(tensor.placements, place, mesh.shape, strict=True):
        if isinstance(placement, Shard):
            spans[placement.dim] = _chunk(spans[placement.dim], index, count)
    return spans


def unwrap(x: "DTensor", rank_group: RankGroup | None, x_parts: Parts, y_parts: Parts) -> Tensor:
    """Returns this rank's part of `x`. Every rank refuses alike, before anything is sent."""
    mesh = x.device_mesh
    if rank_group is None or ranks_of(mesh) != rank_group.ranks:
        raise SonicError(
            f"x is a DTensor on {named(ranks_of(mesh))}, and the layer was built on other ranks. "
            "Build it with group=x.device_mesh."
        )
    _placements("y", y_parts, mesh, x.ndim)
    if x_parts.data is not Data.ONE and all(one.is_replicate() for one in x.placements):
        is_part = x_parts.data is Data.SHARDED and x.shape[-1:] == (x_parts.length,)
        return x_parts.taken(x.to_local()) if is_part else x.to_local()
    wanted = _placements("x", x_parts, mesh, x.ndim)
    if list(x.placements) != wanted or x.shape[-1] != x_parts.length:
        raise SonicError(
            f"x is a DTensor of shape {tuple(x.shape)} with placements {list(x.placements)}, and "
            f"the plan needs {x_parts.length} features with {wanted}. "
            "Redistribute x, or plan with another data=."
        )
    return x.to_local()


def wrap(y: Tensor, mesh: DeviceMesh, parts: Parts) -> Tensor:
    """Returns the DTensor of which `y` is this rank's part."""
    from torch.distributed.tensor import DTensor

    shape = y.shape if parts.data is Data.ALL else torch.Size((*y.shape[:-1], parts.length))
    strides = torch.empty(shape, device="meta").stride()
    placements = _placements("y", parts, mesh, y.ndim)
    return DTensor.from_local(y, mesh, placements, shape=shape, stride=strides)


def _placements(name: str, parts: Parts, mesh: DeviceMesh, ndim: int) -> list["Placement"]:
    from torch.distributed.tensor import Replicate, Shard

    if parts.data is Data.ALL:
        return [Replicate()] * mesh.ndim
    if parts.data is Data.ONE or parts.is_reordered:
        how = "reorders it" if parts.is_reordered else "keeps it on one rank"
        raise SonicError(f"{name} cannot be a DTensor, since the plan {how}. {_PLAIN}")
    planned = [parts.span(pe) for pe in range(mesh.size())]
    assumed = [Span(0, parts.length)]
    for count in mesh.shape:
        assumed = [_chunk(span, index, count) for span in assumed for index in range(count)]
    if any(a != b and (a.length or b.length) for a, b in zip(planned, assumed, strict=True)):
        raise SonicError(
            f"{name} cannot be a DTensor: the plan gives ranks its features {_text(planned)}, and "
            f"DTensor would assume {_text(assumed)}. {_PLAIN}"
        )
    return [Shard(ndim - 1)] * mesh.ndim


def _chunk(span: Span, index: int, count: int) -> Span:
    size = -(-span.length // count)
    return Span(*(min(span.start + size * edge, span.stop) for edge in (index, index + 1)))


def _text(spans: Sequence[Span]) -> str:
    return ", ".join(f"{span.start}:{span.stop}" for span in spans)
