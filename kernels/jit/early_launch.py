"""Lets the kernels of a captured CUDA graph start while an ordinary kernel ahead of them runs.

Under programmatic dependent launch (PDL), a kernel starts when the one ahead says that it may, and
then waits for that one's results itself. A kernel that knows nothing of PDL, such as a norm, says
so only by ending. A graph's edge can take its start as the signal instead, so that a tuned kernel
loads its weight meanwhile.
"""

from ctypes import Structure, byref, c_size_t, c_uint8, c_void_p

import torch

from sonic.kernels.jit.cuda import checked, entry_point, has_dependent_launch

_CUDA_WITH_EDGE_DATA = 12030
_PROGRAMMATIC = 1
"""This is the driver's type for an edge to a kernel that was launched with PDL."""
_ALL_BLOCKS_HAVE_STARTED = 2
"""This is the driver's `CU_GRAPH_KERNEL_NODE_PORT_LAUNCH_ORDER`."""


class _EdgeData(Structure):
    """Has the layout of the driver's `CUgraphEdgeData`."""

    _fields_ = (
        ("from_port", c_uint8),
        ("to_port", c_uint8),
        ("type", c_uint8),
        ("reserved", c_uint8 * 5),
    )


def start_dependents_early(graph: torch.cuda.CUDAGraph, device: torch.device) -> int:
    """Changes a graph that is kept and not yet instantiated, and returns how many edges changed."""
    if not has_dependent_launch(device):
        return 0
    from cuda.bindings import driver

    if checked(driver.cuDriverGetVersion(), "asking for its version") < _CUDA_WITH_EDGE_DATA:
        return 0
    handle = c_void_p(graph.raw_cuda_graph())

    # The wrappers of these functions have other arguments in each release of cuda-bindings.
    def call(function: str, *arguments: object) -> None:
        status = entry_point(function, _CUDA_WITH_EDGE_DATA)(handle, *arguments)
        checked((status,), "changing the edges of a CUDA graph")

    count = c_size_t()
    call("cuGraphGetEdges", None, None, None, byref(count))
    if not count.value:
        return 0
    sources, targets = ((c_void_p * count.value)() for _ in range(2))
    kinds = (_EdgeData * count.value)()
    call("cuGraphGetEdges", sources, targets, kinds, byref(count))
    edges = [
        one for one in zip(sources, targets, kinds, strict=True) if one[2].type == _PROGRAMMATIC
    ]
    # A kernel that itself starts early chooses the moment at which the next one may.
    starting_early = {target for _, target, _ in edges}
    edges = [one for one in edges if one[0] not in starting_early]
    for source, target, kind in edges:
        edge = byref(c_void_p(source)), byref(c_void_p(target)), byref(kind), c_size_t(1)
        call("cuGraphRemoveDependencies", *edge)
        kind.from_port = _ALL_BLOCKS_HAVE_STARTED
        call("cuGraphAddDependencies", *edge)
    return len(edges)
