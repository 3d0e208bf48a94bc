"""Records a model's calls of its blocks, so that each block can run for all batches in turn.

A block is any outermost module with only a few layers. Each call keeps its own arguments. Those
that an earlier block returned are links, which a replay fills with what that block returns then.
All others keep the values that they had in the unchanged model.
"""

import copy
import functools
import inspect
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from enum import Enum
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from sonic.models.calibration.padding import Padding
from sonic.models.calibration.taps import LayerInput, Taps, ignore
from sonic.models.choosing import ChosenLayer
from sonic.models.experts.finding import is_llama4
from sonic.models.tracing.trace import ExampleInputs, has_scratch_state, tensors_in

BLOCK_LAYERS = 16
"""A block has at most this many layers. A replay of it is repeated for each that it fits."""
_GPU_SHARE = 0.6
"""Tensors wait on their GPU while less than this share of it is taken, and then on the host."""
_REPLAY_TOLERANCE = 1e-2


class Parked(NamedTuple):
    """A private copy of a tensor, since a module may write to its inputs and outputs."""

    values: Tensor
    device: torch.device

    @classmethod
    def of(cls, tensor: Tensor) -> "Parked":
        device = tensor.device
        is_full = tensor.is_cuda and (
            torch.cuda.memory_allocated(device)
            > _GPU_SHARE * torch.cuda.get_device_properties(device).total_memory
        )
        return cls(tensor.detach().to("cpu" if is_full else device, copy=True), device)

    def fetch(self) -> Tensor:
        return self.values.to(self.device, copy=True)


class _Link(NamedTuple):
    call: int
    output: int


class Use(NamedTuple):
    """One call of a layer."""

    call: int
    """The number of the block's call within which it comes."""
    input: int
    """Identifies the tensor that it reads, with that tensor's values at the time."""
    real: Tensor | None
    """Marks the rows that are not padding."""
    is_routed: bool
    """Whether its rows may be a choice of tokens, which would change with the weights."""


@dataclass
class _Call:
    forward: Callable[..., Any]
    arguments: Any
    links: set[_Link]
    layers: set[ChosenLayer] = field(default_factory=set)
    sizes: list[Tensor] = field(default_factory=list)
    """The norm of each output, by which a replay is checked."""


@dataclass
class Recording:
    """The calls that one batch makes, less those on which no layer depends."""

    calls: dict[int, _Call] = field(default_factory=dict)
    uses: dict[ChosenLayer, list[Use]] = field(default_factory=dict)
    last_reads: dict[_Link, int] = field(default_factory=dict)
    """The last call that takes each linked output."""
    tokens: int = 0
    """The most rows that a layer got."""
    real: Tensor | None = None
    """The [batch, length] mask under which the last layer ran, and so that of the output."""


@dataclass
class Replay:
    """A run of one recording that has paused between two calls."""

    recording: Recording
    position: int = 0
    """The calls with lower numbers have been made."""
    outputs: dict[_Link, Parked] = field(default_factory=dict)

    def fork(self) -> "Replay":
        return Replay(self.recording, self.position, dict(self.outputs))

    def run_to(self, stop: int) -> None:
        """Makes the calls whose numbers are below `stop`."""
        for number in range(self.position, stop):
            self.step(number)

    def step(self, number: int) -> object:
        """Makes the next call, which has this number, and returns its result."""
        self.position = number + 1
        call = self.recording.calls.get(number)
        if call is None:
            return None
        args, kwargs = _copied(call.arguments, (Parked, _Link), self._fetch)
        result = call.forward(*args, **kwargs)
        reads = self.recording.last_reads
        self.outputs = {link: one for link, one in self.outputs.items() if reads[link] > number}
        for place, tensor in enumerate(_floats_in(result)):
            if (link := _Link(number, place)) in reads:
                self.outputs[link] = Parked.of(tensor)
        return result

    def _fetch(self, leaf: Parked | _Link) -> Tensor:
        return (self.outputs[leaf] if isinstance(leaf, _Link) else leaf).fetch()


def replays_faithfully(recordings: Sequence[Recording]) -> bool:
    """Tells whether blocks give their recorded results when two batches take turns.

    They may not if they share state outside their arguments.
    """
    replays = [Replay(recordings[0]), Replay(recordings[-1])]
    for number in sorted({number for one in replays for number in one.recording.calls}):
        for replay in replays:
            if (call := replay.recording.calls.get(number)) is None:
                continue
            try:
                pairs = list(zip(_sizes(replay.step(number)), call.sizes, strict=True))
            except Exception:  # noqa: BLE001 (the whole model is then run, and shows a real failure)
                return False
            if not all(a.isclose(b, rtol=_REPLAY_TOLERANCE, equal_nan=True) for a, b in pairs):
                return False
    return True


def record(
    model: nn.Module,
    taps: Taps,
    layers: Sequence[ChosenLayer],
    batches: Iterator[ExampleInputs],
    *,
    is_whole: bool,
) -> Iterator[Recording]:
    """Runs each batch through an `isolated` model, which is a single block if it `is_whole`."""
    chosen = {layer.module for layer in layers}
    recorder = _Recorder()
    taps.on_input = recorder.note_use
    forwards = {one: one.forward for one in model.modules() if has_scratch_state(one)}
    for module, forward in forwards.items():
        count = sum(one in chosen for one in module.modules())
        is_block = is_whole or count <= BLOCK_LAYERS
        vars(module)["forward"] = recorder.wrapped(forward, is_block, count > 0)
    yield from (recorder.record(model, batch) for batch in batches)
    taps.on_input = ignore
    for module, forward in forwards.items():
        vars(module)["forward"] = forward


class _Recorder:
    def record(self, model: nn.Module, batch: ExampleInputs) -> Recording:
        self._recording = recording = Recording()
        self._calls: list[_Call] = []
        self._is_in_block = False
        self._padding = Padding()
        self._leaves = _ByValue()
        self._inputs = _ByValue()
        self._numbers = itertools.count()
        shapes = [tensor.shape for tensor in tensors_in([batch.args, batch.kwargs])]
        self._token_counts = {shape[:end].numel() for shape in shapes for end in range(1, 4)}
        batch.call(model)

        needed: set[int] = set()
        for number, call in reversed(list(enumerate(self._calls))):
            if call.layers or number in needed:
                recording.calls[number] = call
                needed |= {link.call for link in call.links}
                recording.last_reads = dict.fromkeys(call.links, number) | recording.last_reads
        return recording

    def note_use(self, layer: ChosenLayer, given: LayerInput) -> None:
        x = given.x
        self._calls[-1].layers.add(layer)
        identity = self._inputs.get(x, lambda _: next(self._numbers))
        is_routed = x.ndim == 2 and len(x) not in self._token_counts
        real = self._padding.real_rows(x)
        if given.experts is not None and given.scores is None:
            real = self._padding.real_copies(x, are_apart=is_llama4(layer.module))
        recording = self._recording
        use = Use(len(self._calls) - 1, identity, real, is_routed)
        recording.uses.setdefault(layer, []).append(use)
        recording.tokens = max(recording.tokens, x.shape[:-1].numel())
        recording.real = self._padding.real

    def wrapped(self, forward: Callable[..., Any], is_block: bool, has_layers: bool) -> Any:
        names = _parameter_names(forward)

        @functools.wraps(forward)
        def recorded(*args: Any, **kwargs: Any) -> Any:
            with self._padding.during(dict(zip(names, args, strict=False)) | kwargs):
                if self._is_in_block or not is_block:
                    return forward(*args, **kwargs)
                return self._call_block(forward, args, kwargs, has_layers)

        return recorded

    def _call_block(
        self, forward: Callable[..., Any], args: Any, kwargs: Any, has_layers: bool
    ) -> Any:
        links = set()

        def leaf(tensor: Tensor) -> object:
            if isinstance(tensor, nn.Parameter):
                return tensor
            found = self._leaves.get(tensor, Parked.of)
            if isinstance(found, _Link):
                links.add(found)
            return found

        call = _Call(forward, _copied((args, kwargs), (Tensor,), leaf), links)
        number = len(self._calls)
        self._calls.append(call)
        self._is_in_block = True
        try:
            result = forward(*args, **kwargs)
        finally:
            self._is_in_block = False
        # What comes before every layer, such as an embedding, never changes.
        if has_layers or links:
            call.sizes = _sizes(result)
            for place, tensor in enumerate(_floats_in(result)):
                self._leaves.set(tensor, _Link(number, place))
        return result


class _ByValue:
    """Maps tensors to objects, and forgets a tensor when it is written to or freed."""

    def __init__(self) -> None:
        self._entries: Any = WeakIdKeyDictionary()

    def get(self, tensor: Tensor, make: Callable[[Tensor], Any]) -> Any:
        if self._entries.get(tensor, (None,))[0] != _version(tensor):
            self.set(tensor, make(tensor))
        return self._entries[tensor][1]

    def set(self, tensor: Tensor, value: object) -> None:
        self._entries[tensor] = _version(tensor), value


def _version(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def _parameter_names(forward: Callable[..., Any]) -> list[str]:
    try:
        return list(inspect.signature(forward).parameters)
    except ValueError:
        return []


def _floats_in(result: object) -> list[Tensor]:
    """Lists the outputs that can be linked. Indices stay as recorded, and with them any shapes."""
    return [tensor for tensor in tensors_in(result) if tensor.is_floating_point()]


def _sizes(result: object) -> list[Tensor]:
    return [tensor.float().norm() for tensor in _floats_in(result)]


def _copied(
    item: Any,
    leaves: tuple[type, ...],
    change: Callable[[Any], Any],
    copies: dict[int, Any] | None = None,
) -> Any:
    """Copies containers and plain objects, such as a KV cache, and changes the leaves in them."""
    copies = {} if copies is None else copies
    # A closure that called itself would be a cycle, and keep each copy until a garbage collection.
    visit = functools.partial(_copied, leaves=leaves, change=change, copies=copies)
    if id(item) in copies:
        return copies[id(item)]
    if isinstance(item, leaves):
        return copies.setdefault(id(item), change(item))
    if isinstance(item, tuple):
        items = map(visit, item)
        return type(item)(*items) if hasattr(item, "_fields") else type(item)(items)
    has_attributes = hasattr(item, "__dict__") and not (
        callable(item) or isinstance(item, Tensor | Enum | ModuleType)
    )
    if not (has_attributes or isinstance(item, list | dict)):
        return item
    new = copies[id(item)] = copy.copy(item)
    if isinstance(item, list):
        new[:] = map(visit, item)
    elif isinstance(item, dict):
        for key, one in item.items():
            new[key] = visit(one)
    if has_attributes and new is not item:
        vars(new).update({name: visit(one) for name, one in vars(item).items()})
    return new
