"""Knows which CUDA graphs have captured a launch, and whether each of them still exists.

A graph replays raw addresses, so the memory behind them must outlive it. PyTorch does not say
when a graph is destroyed, but the driver does, through a user object that the graph owns.
"""

import ctypes
import time
from collections.abc import Iterable
from ctypes import POINTER, byref, c_int, c_size_t, c_uint64, c_void_p
from weakref import WeakValueDictionary

import torch

from sonic.kernels.jit.cuda import checked, entry_point, start_thread

_POLL_SECONDS = 0.1
"""A thread that waits for graphs to be destroyed looks at them this often."""

_allocate_lock = ctypes.PYFUNCTYPE(c_void_p)(("PyThread_allocate_lock", ctypes.pythonapi))


class CapturedGraph:
    """Stands for a CUDA graph, with every executable made from it."""

    def __init__(self, handle: int | None) -> None:
        """Watches the graph with this `handle`. Without one, it is taken to exist for ever."""
        # The driver calls a destructor on its own thread, perhaps after Python has ended. So the
        # destructor is a C function that needs no GIL: it releases this lock, which is never freed.
        self._lock = c_void_p(_allocate_lock())
        ctypes.pythonapi.PyThread_acquire_lock(self._lock, 0)
        self._exists = True
        if handle is not None:
            self._release_lock_with(handle)

    def _release_lock_with(self, handle: int) -> None:
        """Gives the graph the only reference to a user object whose destructor frees the lock."""
        from cuda.bindings import driver

        doing = "watching a CUDA graph"
        release = ctypes.cast(ctypes.pythonapi.PyThread_release_lock, c_void_p).value
        no_sync = int(driver.CUuserObject_flags.CU_USER_OBJECT_NO_DESTRUCTOR_SYNC)
        owned = checked(driver.cuUserObjectCreate(self._lock.value, release, 1, no_sync), doing)
        move = int(driver.CUuserObjectRetain_flags.CU_GRAPH_USER_OBJECT_MOVE)
        checked(driver.cuGraphRetainUserObject(handle, owned, 1, move), doing)

    def exists(self) -> bool:
        """Says whether the graph may still be replayed."""
        if self._exists and ctypes.pythonapi.PyThread_acquire_lock(self._lock, 0):
            self._exists = False
        return self._exists


_by_capture: WeakValueDictionary[int, CapturedGraph] = WeakValueDictionary()


def graph_in_capture(device: torch.device) -> CapturedGraph | None:
    """Gives the graph that the current stream of `device` is being captured into, if any."""
    if torch.version.hip is not None:
        return _by_capture.setdefault(0, CapturedGraph(None))
    if (found := _capture_of(device)) is None:
        return None
    capture, handle = found
    return _by_capture.get(capture) or _by_capture.setdefault(capture, CapturedGraph(handle.value))


def _capture_of(
    device: torch.device, last_nodes: object = None, count: object = None
) -> tuple[int, c_void_p] | None:
    """Gives the number and the graph of the current stream's capture, if it has one.

    It also fills in any `last_nodes` and their `count`, on which the next launch would depend.
    """
    from cuda.bindings import driver

    # The wrapper in cuda-bindings always asks for the last nodes, which can fail.
    get_capture_info = entry_point("cuStreamGetCaptureInfo", 11030)
    stream = c_void_p(torch._C._cuda_getCurrentRawStream(device.index))
    state = c_int()
    capture = c_uint64()
    graph = c_void_p()
    status = get_capture_info(stream, byref(state), byref(capture), byref(graph), last_nodes, count)
    checked((status,), "asking about a capture")
    is_active = state.value == driver.CUstreamCaptureStatus.CU_STREAM_CAPTURE_STATUS_ACTIVE
    return (capture.value, graph) if is_active else None


class TrailingRecord:
    """Records an event in the graph in capture, from a node that no other node waits for.

    A record in the stream itself would come between two kernels, and keep them from overlapping.
    """

    def __init__(self, event: torch.cuda.Event, device: torch.device) -> None:
        self._event = event
        self._device = device
        self._node = c_void_p()
        self._follows = c_void_p()

    def follow_stream(self) -> None:
        """Moves the node behind the kernel that has just been launched on the current stream."""
        last_nodes = POINTER(c_void_p)()
        count = c_size_t()
        found = _capture_of(self._device, byref(last_nodes), byref(count))
        assert found is not None
        assert count.value == 1
        _, graph = found

        def edit(function: str, *arguments: object) -> None:
            checked((entry_point(function, 11010)(*arguments),), "ordering a CUDA graph")

        edge = byref(self._follows), byref(self._node), count
        if self._node:
            edit("cuGraphRemoveDependencies", graph, *edge)
        else:
            event = c_void_p(self._event.cuda_event)
            edit("cuGraphAddEventRecordNode", byref(self._node), graph, None, c_size_t(0), event)
        self._follows.value = last_nodes[0]
        edit("cuGraphAddDependencies", graph, *edge)


_waiting: dict[frozenset[CapturedGraph], list[object]] = {}


def keep_alive(owner: object, graphs: Iterable[CapturedGraph]) -> None:
    """Holds a reference to `owner` until the last of `graphs` is destroyed."""
    key = frozenset(graphs)
    kept = [owner]
    # The layers of a model are in the same graphs, and share one waiting thread.
    shared = _waiting.setdefault(key, kept)
    if shared is not kept:
        shared.append(owner)
        return

    def wait() -> None:
        while any(graph.exists() for graph in key):
            time.sleep(_POLL_SECONDS)
        del _waiting[key]

    start_thread("sonic-graphs", wait, daemon=True)
