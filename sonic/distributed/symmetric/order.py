"""Makes each use of a group's buffers follow the last, on any stream and in any CUDA graph.

One event stands for the last use. An eager call waits for it and then records it. So does a graph,
with a node before its first use and one after its last, as NCCL orders its own graphs.
"""

from dataclasses import dataclass, field

import torch

from sonic.kernels.jit.graphs import CapturedGraph, TrailingRecord, graph_in_capture


@dataclass
class _Capture:
    """Orders the uses within one graph, which may be on several of its streams."""

    trailing: TrailingRecord
    stream: int
    """The stream of the last use, or of the wait that precedes the first."""
    event: torch.cuda.Event = field(default_factory=torch.cuda.Event)


class UseOrder:
    """Brackets each use between `wait` and `record`, on the current stream."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._captures: dict[CapturedGraph, _Capture] = {}
        if device.type == "cuda":
            self._event = torch.cuda.Event(external=True)
            self._event.record(torch.cuda.current_stream(device))
            self._stream = self._current_stream()

    def wait(self) -> None:
        if self._device.type != "cuda":
            return
        stream = self._current_stream()
        if (graph := self._graph()) is None:
            # The host does not see a replay, so any graph may have made the last use.
            if self._captures or stream != self._stream:
                self._event.wait(torch.cuda.current_stream(self._device))
        elif graph not in self._captures:
            self._begin(graph, stream)
        elif stream != self._captures[graph].stream:
            self._captures[graph].event.wait(torch.cuda.current_stream(self._device))

    def record(self) -> None:
        if self._device.type != "cuda":
            return
        if (graph := self._graph()) is None:
            self._stream = self._current_stream()
            self._event.record()
            if self._captures:
                self._forget_destroyed_graphs()
        else:
            capture = self._captures[graph]
            capture.stream = self._current_stream()
            capture.event.record()
            capture.trailing.follow_stream()

    def _forget_destroyed_graphs(self) -> None:
        self._captures = {one: own for one, own in self._captures.items() if one.exists()}

    def _begin(self, graph: CapturedGraph, stream: int) -> None:
        self._forget_destroyed_graphs()
        current = torch.cuda.current_stream(self._device)
        self._event.wait(current)
        self._captures[graph] = _Capture(TrailingRecord(self._event, self._device), stream)
        self._captures[graph].event.record(current)

    def _graph(self) -> CapturedGraph | None:
        is_capturing = torch._C._cuda_isCurrentStreamCapturing()
        return graph_in_capture(self._device) if is_capturing else None

    def _current_stream(self) -> int:
        return torch._C._cuda_getCurrentRawStream(self._device.index)
