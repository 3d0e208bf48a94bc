"""Runs the decode steps of one call, and keeps captured steps from one call to the next."""

import weakref
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any, Self

import torch
import torch.distributed as dist
from torch import Tensor, nn

from sonic.core.errors import warn
from sonic.models.generation.fingerprint import fingerprint
from sonic.models.generation.steps import EagerStep
from sonic.models.generation.support import Uncapturable
from sonic.models.rewrite.model_methods import ranks_sharing
from sonic.models.tracing.trace import describe_error

if TYPE_CHECKING:
    from sonic.models.generation.capture import CapturedStep

_GRANULE = 256
"""A cache's capacity is a multiple of this many tokens, so that similar lengths share a graph."""
_LEAST_ROOM = 1024
"""A cache has room for this many new tokens, or for half as many as it holds, and then grows."""
_MOST_KEPT = 2

_Key = tuple[int, int, bool]
"""A captured step's batch size and capacity, and whether it was to be compiled."""


@dataclass
class _Kept:
    """Holds what is known of a model in one state. Nothing in it refers to the model."""

    state: list[object]
    steps: dict[_Key, "CapturedStep"] = field(default_factory=dict)
    """The steps that no call is using, the least recently used first."""
    failure: str | None = None
    watcher: object = None


_kept: weakref.WeakKeyDictionary[nn.Module, _Kept] = weakref.WeakKeyDictionary()


def _kept_for(model: nn.Module) -> _Kept:
    """Returns what is kept for the model as it is now, and drops what was kept for any other."""
    state = fingerprint(model)
    kept = _kept.get(model)
    if kept is None or kept.state != state:
        kept = _kept[model] = _Kept(state)
        # `.to()` frees the first parameter before it moves any other, and the graphs go with it.
        storage = next(model.parameters()).untyped_storage()
        kept.watcher = weakref.ref(storage, partial(_drop_steps, weakref.ref(kept)))
    return kept


def _drop_steps(owner: weakref.ref[_Kept], _: object) -> None:
    if (kept := owner()) is not None:
        kept.steps.clear()


def failure_of(model: nn.Module) -> str | None:
    """Says why the model's step could not be captured, if it has not changed since."""
    has_failed = model in _kept and _kept[model].failure is not None
    return _kept_for(model).failure if has_failed else None


def has_graphs(device: torch.device) -> bool:
    return device.type == "cuda"


class Decoder:
    """Takes a call's decode steps from CUDA graphs, or eagerly where there are none."""

    def __init__(self, eager: EagerStep, steps: int, *, compiles: bool, fills_cache: bool) -> None:
        """The call takes at most so many `steps`. It `fills_cache` if its caller can see that."""
        self.model = eager.model
        self._eager = eager
        self._end = eager.length + steps
        self._compiles = compiles
        self._fills_cache = fills_cache
        self._ranks = ranks_sharing(self.model)
        self._captured: CapturedStep | None = None
        self._replays = 0
        """The number of steps that the captured step has taken, and the eager one lacks."""
        self._kept = _kept_for(self.model) if has_graphs(self.model.device) else None

    @property
    def can_replay(self) -> bool:
        """Whether the next step is a replay, which `finish` can take back."""
        captured = self._captured
        return captured is not None and self._eager.length + self._replays < captured.capacity

    def __call__(self, tokens: Tensor) -> Tensor:
        """Takes each sequence's next token as [batch, 1], and returns the logits that follow."""
        tokens = tokens.to(self._eager.positions.device)
        if self._kept is not None and not self.can_replay:
            self._store(self._replays)
            self._put_back()
            self._start_replaying(self._kept, tokens)
        if self._captured is None:
            return self._eager(tokens)
        self._replays += 1
        return self._captured(tokens)

    def finish(self, *, without: int) -> dict[str, Any]:
        """Returns the call's own cache by its name, `without` so many of the last replays."""
        if self._fills_cache:
            self._store(self._replays - without)
        return {self._eager.signature.cache_name: self._eager.cache}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        if kind is None:
            self._put_back()
        # A traceback may hold this object for long.
        self._captured = None

    def _store(self, count: int) -> None:
        if self._captured is not None:
            self._captured.static.store(self._eager, count)
        self._replays = 0

    def _put_back(self) -> None:
        captured, self._captured = self._captured, None
        if captured is None or self._kept is None:
            return
        # The next call may come on another stream, and a graph must outlast its replays.
        captured.static.length.item()
        if self._ranks is not None:
            # `destroy_process_group` would wait for ever for a graph that holds collectives.
            captured.release_graph()
        steps = self._kept.steps
        steps[self._key(captured.capacity)] = captured
        for key in list(steps)[:-_MOST_KEPT]:
            steps.pop(key, None)

    def _key(self, capacity: int) -> _Key:
        return len(self._eager.positions), capacity, self._compiles

    def _start_replaying(self, kept: _Kept, tokens: Tensor) -> None:
        """Loads a captured step with room to go on, or else leaves the rest to the eager one."""
        from sonic.models.generation.capture import CHECKED_STEPS, CapturedStep

        eager = self._eager
        if self._end - eager.length < CHECKED_STEPS:
            return
        needed = min(self._end, eager.length + max(_LEAST_ROOM, eager.length // 2))
        granule = max(_GRANULE, 1 << needed.bit_length() >> 3)
        capacity = -(-needed // granule) * granule
        # It is taken out while in use, so another thread gets its own.
        captured = kept.steps.pop(self._key(capacity), None)
        is_new = self._on_any_rank(captured is None)
        failure = None
        is_lasting = True
        try:
            # Tensors that are made in inference mode could not be written outside it.
            with torch.inference_mode(False), torch.no_grad():
                if captured is None or is_new:
                    captured = CapturedStep(eager, capacity, compiles=self._compiles)
                    captured.check(eager, tokens)
                captured.capture(eager)
                captured.static.load(eager)
        except Uncapturable as reason:
            failure = str(reason)
        except Exception as error:  # noqa: BLE001 (the eager step raises any that is the model's)
            failure = f"a step that fails with {describe_error(error)}"
            is_lasting = not isinstance(error, torch.OutOfMemoryError)
        if not self._on_any_rank(failure is not None):
            self._captured = captured
            return
        failure = failure or "a step that fails on another rank"
        # Ranks must all take the same way, and their models need not change together.
        kept.failure = failure if is_lasting and self._ranks is None else None
        self._kept = None
        warn(f"sonic.generate cannot capture {failure}. It decodes eagerly, which is slower.")

    def _on_any_rank(self, is_so: bool) -> bool:
        if self._ranks is None:
            return is_so
        count = self._eager.positions.new_full((1,), is_so)
        self._ranks.call(dist.all_reduce, count)
        return bool(count.item())
