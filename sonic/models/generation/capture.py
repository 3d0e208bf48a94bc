"""Captures a decode step in a CUDA graph, and checks its replays against the eager step."""

import functools
import gc
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from sonic.core.errors import warn
from sonic.kernels.jit.early_launch import start_dependents_early
from sonic.models.experts.held import HeldExperts
from sonic.models.generation.compiling import compiled
from sonic.models.generation.static import StaticStep
from sonic.models.generation.steps import EagerStep
from sonic.models.generation.support import Uncapturable
from sonic.models.tracing.trace import describe_error

CHECKED_STEPS = 2
"""The second step shows whether a replay moves on from where it was captured."""
_REPLAY_ERROR = {2: 2e-2, 4: 1e-4, 8: 1e-4}
"""By bytes of a logit, the most that a replay may differ from the same kernels run directly."""
_STATIC_ERROR = {2: 0.25, 4: 1e-2, 8: 1e-2}
"""The same against the eager step, which rounds otherwise and so may choose another expert."""
_HOST_READS = (torch.ops.aten._local_scalar_dense.default, torch.ops.aten.nonzero.default)
_lock = threading.Lock()


class CapturedStep:
    """Replays the decode step of one model, for one batch size and capacity."""

    def __init__(self, source: EagerStep, capacity: int, *, compiles: bool) -> None:
        self.static = StaticStep(source, capacity)
        self.capacity = capacity
        self._run: Callable[..., Tensor] = compiled(StaticStep.run) if compiles else StaticStep.run
        self._replay: Callable[[], Tensor] | None = None

    def __call__(self, tokens: Tensor) -> Tensor:
        """Returns the logits that follow these tokens, in memory that the next call overwrites."""
        assert self._replay is not None
        self.static.tokens.copy_(tokens)
        return self._replay()

    def check(self, source: EagerStep, tokens: Tensor) -> None:
        """Captures the step, and raises `Uncapturable` unless it follows the eager one."""
        # Any token below a given one is in the vocabulary too.
        probes = [tokens, (tokens - 1).abs()][:CHECKED_STEPS]

        def logits_of(step: Callable[[Tensor], Tensor]) -> Tensor:
            self.static.load(source)
            return torch.stack([step(probe).clone() for probe in probes])

        def directly(probe: Tensor) -> Tensor:
            self.static.tokens.copy_(probe)
            return self._run(self.static, source.model)

        expected = logits_of(source.fork())
        self.capture(source)
        with _experts_on_device(source.model):
            direct = logits_of(directly)
        replayed = logits_of(self)
        for reference, bounds in ((direct, _REPLAY_ERROR), (expected, _STATIC_ERROR)):
            error = _relative_error(replayed, reference)
            # Logits may be wider than the layers that gave them.
            if not error <= bounds[min(replayed.itemsize, source.model.dtype.itemsize)]:
                raise Uncapturable(f"a step whose replay is off by {error:.1e}")

    def capture(self, source: EagerStep) -> None:
        """Runs the step once, which compiles its kernels, and captures it, unless that is done."""
        if self._replay is not None:
            return
        model = source.model
        with _lock, _experts_on_device(model), _on_capture_stream(model.device):
            self.static.load(source)
            try:
                self._run(self.static, model)
            except torch._dynamo.exc.TorchDynamoException as error:
                warn(
                    f"The decode step does not compile ({describe_error(error)}). It is captured "
                    "as it is, which is slower."
                )
                self._run = StaticStep.run
                self._run(self.static, model)
            with ExitStack() as stack:
                if self._run is StaticStep.run:
                    self.static.load(source)
                    stack.enter_context(_FillingScalars())
                    with _RefusingHostReads(model.device):
                        self._run(self.static, model)
                self._replay = _record(functools.partial(self._run, self.static, model))

    def release_graph(self) -> None:
        self._replay = None


class _FillingScalars(TorchFunctionMode):
    """Fills in `torch.tensor(number)`, as a compiler does. A graph cannot copy it from the host."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.tensor and args and type(args[0]) in (bool, int, float):
            return torch.full((), *args, **(kwargs or {}))
        return func(*args, **(kwargs or {}))


class _RefusingHostReads(TorchDispatchMode):
    """Finds a model that is wrongly declared, before it spoils a capture and torch's state too."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._device = device

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _HOST_READS and args[0].device == self._device:
            raise Uncapturable("a step that reads a tensor on the host")
        if func is torch.ops.aten.lift_fresh.default and args[0].is_cuda:
            raise Uncapturable("a step that copies a tensor from the host")
        return func(*args, **(kwargs or {}))


def _relative_error(found: Tensor, expected: Tensor) -> float:
    """Leaves out the logits that both rule out, or that are NaN in both."""
    is_same = (found == expected) | (found.isnan() & expected.isnan())
    difference = (found.double() - expected.double()).masked_fill(is_same, 0)
    scale = expected.double().nan_to_num(0, 0, 0).norm().clamp(min=torch.finfo().tiny)
    return float(difference.norm() / scale)


@contextmanager
def _experts_on_device(model: Any) -> Iterator[None]:
    """Has transformers' own experts take, during the block, a path that reads no routing."""
    device = model.device
    is_hopper = device.type == "cuda" and torch.cuda.get_device_capability(device)[0] == 9
    groups_on_device = is_hopper and model.dtype is torch.bfloat16
    experts = (one for one in model.modules() if "has_bias" in vars(one))
    configs = [one.config for one in experts if not isinstance(one, HeldExperts)]
    before = [config._experts_implementation for config in configs]
    try:
        for config, name in zip(configs, before, strict=True):
            if not (name == "grouped_mm" and groups_on_device):
                config._experts_implementation = "batched_mm"
        yield
    finally:
        for config, name in zip(configs, before, strict=True):
            config._experts_implementation = name


@functools.cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    """cuBLAS keeps a workspace for each stream that it has seen, so all captures share one."""
    return torch.cuda.Stream(device)


@contextmanager
def _on_capture_stream(device: torch.device) -> Iterator[None]:
    torch.cuda.synchronize(device)
    try:
        with torch.cuda.device(device), torch.cuda.stream(_capture_stream(device)):
            yield
    finally:
        torch.cuda.synchronize(device)


def _record(work: Callable[[], Tensor]) -> Callable[[], Tensor]:
    """Returns a function that repeats the kernels of `work`, and holds no reference to it."""
    graph = torch.cuda.CUDAGraph(keep_graph=True)
    # Other threads, such as NCCL's watchdog or a streamer's reader, may go on using the GPU.
    stream = torch.cuda.current_stream()
    # The collector may free another graph, which CUDA forbids during a capture.
    collects = gc.isenabled()
    gc.disable()
    try:
        with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
            result = work()
    finally:
        if collects:
            gc.enable()
    start_dependents_early(graph, stream.device)
    graph.instantiate()

    def replay() -> Tensor:
        graph.replay()
        return result

    return replay
