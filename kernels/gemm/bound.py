"""What a single and a grouped product share: falling back, and the CUDA graphs that hold them."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence
from typing import Self

import torch

from sonic.core.errors import SonicError, suggest, warn
from sonic.core.precision import Precision
from sonic.kernels.gemm.interface import Buffered, Buffers, KernelFailure, Target
from sonic.kernels.jit.graphs import CapturedGraph, graph_in_capture, keep_alive

_reported: set[str] = set()
"""These problems have been warned of, which happens once in a process."""


class BoundWeight(ABC):
    """Keeps a weight on a device, laid out for the first of its code paths that works."""

    precision: Precision
    _paths: tuple[str, ...]

    def __init__(self, target: Target, forced: str | None) -> None:
        self.target = target
        self._forced = forced is not None
        self._on_gpu = target.device.type == "cuda"
        self._graphs: set[CapturedGraph] = set()

    def retire(self) -> None:
        """Ends this product's use. A CUDA graph that captured it gives NaN from now on.

        Its memory is kept for as long as such a graph exists, and no longer.
        """
        self._wait_for_device()
        graphs = [graph for graph in self._graphs if graph.exists()]
        if not graphs:
            return
        keep_alive(self, graphs)
        buffers = self._buffers()
        with torch.inference_mode():
            for buffer in (*buffers.values, *buffers.bias):
                if buffer.is_floating_point():
                    buffer.fill_(torch.nan)
        self._wait_for_device()
        warn(
            "A Sonic layer was moved, cast or given another pattern of zeros after a CUDA graph "
            "captured it, so that graph now gives NaN. Capture it again; torch.compile does so "
            "by itself."
        )

    def _note_capture(self) -> None:
        """Remembers the CUDA graph that is capturing this call, if one is."""
        if not (self._on_gpu and torch._C._cuda_isCurrentStreamCapturing()):
            return
        graph = graph_in_capture(self.target.device)
        if graph is not None and graph not in self._graphs:
            self._graphs -= {old for old in list(self._graphs) if not old.exists()}
            self._graphs.add(graph)

    def _wait_for_device(self) -> None:
        if self._on_gpu:
            torch.cuda.synchronize(self.target.device)

    def _wait_for_layout(self) -> None:
        """Waits until the weight is written, as any stream may read it, and early under PDL."""
        if self._on_gpu:
            torch.cuda.current_stream(self.target.device).synchronize()

    @abstractmethod
    def _parts(self) -> Sequence[Buffered]:
        """Lists everything that a CUDA graph may have captured a launch of."""

    def _buffers(self) -> Buffers:
        """Lists every tensor that a captured launch may read."""
        return sum((part.buffers for part in self._parts()), Buffers()).with_bias(self.target.bias)

    def _layout(self) -> list[Hashable]:
        """Lists what two weights must share for one's buffers to be copied over the other's."""
        return [
            tuple((type(part), part.layout) for part in self._parts()),
            tuple((one.shape, one.dtype, one.device) for one in self._buffers()),
            self.target.bias is None,
            self.precision,
        ]

    def _copy_buffers(self, source: Self) -> None:
        """Takes the values of a weight that has the same layout."""
        self._wait_for_device()
        # Only inference mode may write to the tensors of a layer that was built in it.
        with torch.inference_mode():
            for own, new in zip(self._buffers(), source._buffers(), strict=True):
                own.copy_(new)
        # Under programmatic dependent launch, a kernel reads its weight ahead of stream order.
        self._wait_for_device()

    def _step_down(self, failure: KernelFailure) -> None:
        """Moves to the next path, with a warning, or raises if this one was forced."""
        problem = f"the {self._paths[0]} kernel {failure}"
        if self._forced:
            raise SonicError(f"{problem}. Leave out kernel= to use the next best.") from failure
        self._paths = self._paths[1:]
        if problem not in _reported:
            _reported.add(problem)
            warn(f"{problem}. Using the {self._paths[0]} kernel, which is slower.")


def forced_path(forced: str, offered: Sequence[str], what: str) -> tuple[str]:
    """Gives the only path to try, or refuses one that is not `offered` to run `what`."""
    if forced not in offered:
        raise SonicError(f'kernel "{forced}" does not run {what}. {suggest(str(forced), offered)}')
    return (forced,)
