"""Times calls in interleaved rounds: with CUDA events on a GPU, and by the clock on a CPU."""

import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import NamedTuple

import torch

Call = Callable[[], object]

_ROUND_S = 2e-3
"""The seconds for which a round repeats a contender."""
_REPLAYED_ROUND_S = 1e-3
"""The seconds of a round that is replayed from a CUDA graph, whose times hardly vary."""
_MOST_CALLS = 200
"""The most calls in a round, and so the most copies of a weight that take turns."""
_EVENTS_S = 50e-6
"""The seconds that the host is allowed for recording a pair of CUDA events."""
_MOST_CLOCKS_PER_S = 3e9
"""No GPU's clock is faster, so a sleep that is counted at this rate lasts long enough."""
_MOST_COLD_CALLS = 12
"""The most calls in a round that empties L2 before each."""
_COLD_SUBMISSION_S = 100e-6
"""The seconds that the host is allowed for submitting a cold call, and the pass that empties L2."""


@dataclass(frozen=True)
class Timing:
    """The seconds that one call takes, as a sample from each round."""

    samples: tuple[float, ...]

    @property
    def median(self) -> float:
        return statistics.median(self.samples)

    @property
    def spread(self) -> float:
        """The interquartile range, as a share of the median."""
        if len(self.samples) < 2:
            return 0.0
        low, _, high = statistics.quantiles(self.samples, method="inclusive")
        return (high - low) / self.median


def copies_to_outrun_cache(nbytes: int, device: torch.device) -> int:
    """Returns how many copies of a weight must take turns for none to stay in L2 until its next."""
    if device.type != "cuda":
        return 1
    cache_bytes: int = torch.cuda.get_device_properties(device).L2_cache_size
    return min(-(-4 * cache_bytes // max(nbytes, 1)), _MOST_CALLS)


def time_calls(
    contenders: Mapping[str, Sequence[Call]],
    device: torch.device,
    *,
    rounds: int = 9,
    graphs: bool = True,
    repeats: int | None = None,
    before_round: Call | None = None,
) -> dict[str, Timing]:
    """Times each contender, which is a list of equivalent calls on separate copies of the data.

    On a GPU the calls are replayed from a CUDA graph, so host time is left out, unless `graphs`
    is off. A round makes each call `repeats` times, by default enough to last a
    millisecond or two. Ranks whose calls communicate must fix `repeats`, and pass a barrier as
    `before_round`. Contenders take turns in going first, since each warms the chip for the next.
    """
    replayed = graphs and device.type == "cuda"
    turns = {name: _turn(calls, device, replayed, repeats) for name, calls in contenders.items()}
    return _rounds(turns, device, rounds, before_round=before_round)


def time_cold(
    contenders: Mapping[str, Call], device: torch.device, *, rounds: int = 5, graphs: bool = True
) -> dict[str, Timing]:
    """Times the GPU's work for calls that find nothing in L2, and needs no copies of their data.

    Each call follows a pass that reads twice the cache's size, whose own time is then taken off.
    So a call does not overlap the one before, as it would not after another library's kernel.
    """
    if device.type != "cuda":
        return time_calls({n: [call] for n, call in contenders.items()}, device, rounds=rounds)
    cache_bytes: int = torch.cuda.get_device_properties(device).L2_cache_size
    filler = torch.zeros(cache_bytes // 2048, 1024, dtype=torch.float32, device=device)
    evict: Call = partial(torch.sum, filler, 1)
    for call in (evict, *contenders.values()):
        call()
    slowest = max(_elapsed(call, device) for call in contenders.values())
    repeats = max(1, min(round(_REPLAYED_ROUND_S / slowest), _MOST_COLD_CALLS))
    head_start_s = 0.0 if graphs else repeats * _COLD_SUBMISSION_S

    def timed(lists: Mapping[str, list[Call]]) -> dict[str, Timing]:
        turns = {n: _Turn(_runner(c * repeats, device, graphs), repeats) for n, c in lists.items()}
        return _rounds(turns, device, rounds, head_start_s=head_start_s)

    timings = timed({name: [evict, call] for name, call in contenders.items()})
    evicting_s = min(timed({"": [evict]})[""].samples)
    return {n: Timing(tuple(one - evicting_s for one in t.samples)) for n, t in timings.items()}


class _Turn(NamedTuple):
    """What one contender does in a round."""

    run: Call
    calls: int


def _turn(
    calls: Sequence[Call], device: torch.device, replayed: bool, repeats: int | None
) -> _Turn:
    """Warms calls up, and repeats them `repeats` times or else for about the length of a round.

    Turns of one length bear the fixed cost of a round alike.
    """
    _run(calls)
    if repeats is None:
        once = _runner(calls, device, replayed)
        round_s = _REPLAYED_ROUND_S if replayed else _ROUND_S
        repeats = round(min(round_s / _elapsed(once, device), _MOST_CALLS / len(calls)))
        if repeats <= 1:
            return _Turn(once, len(calls))
    return _Turn(_runner(list(calls) * repeats, device, replayed), len(calls) * repeats)


def _runner(calls: Sequence[Call], device: torch.device, replayed: bool) -> Call:
    return _captured(calls, device) if replayed else partial(_run, calls)


def _rounds(
    turns: Mapping[str, _Turn],
    device: torch.device,
    rounds: int,
    *,
    before_round: Call | None = None,
    head_start_s: float = 0.0,
) -> dict[str, Timing]:
    samples: dict[str, list[float]] = {name: [] for name in turns}
    names = list(turns)
    for number in range(rounds):
        for name in names[number % len(names) :] + names[: number % len(names)]:
            if before_round is not None:
                before_round()
            samples[name].append(
                _elapsed(turns[name].run, device, head_start_s) / turns[name].calls
            )
    return {name: Timing(tuple(seconds)) for name, seconds in samples.items()}


def time_each(call: Call, device: torch.device, *, warmups: int, runs: int) -> tuple[Timing, float]:
    """Times every run between its own CUDA events, and also returns the host's time for one.

    The GPU is held back until they are all submitted, or a short kernel would time the host.
    """
    host = torch.device("cpu")
    host_s = statistics.median(_elapsed(call, host) for _ in range(warmups))
    if device.type != "cuda":
        return Timing(tuple(_elapsed(call, host) for _ in range(runs))), host_s
    with torch.cuda.device(device):
        pairs = [[torch.Event(device, enable_timing=True) for _ in range(2)] for _ in range(runs)]
        torch.cuda.synchronize()
        torch.cuda._sleep(int(runs * (2 * host_s + _EVENTS_S) * _MOST_CLOCKS_PER_S))
        for start, end in pairs:
            start.record()
            call()
            end.record()
        torch.cuda.synchronize()
    return Timing(tuple(start.elapsed_time(end) / 1e3 for start, end in pairs)), host_s


def _run(calls: Sequence[Call]) -> None:
    for call in calls:
        call()


def _captured(calls: Sequence[Call], device: torch.device) -> Call:
    graph = torch.cuda.CUDAGraph()
    torch.cuda.synchronize(device)
    # `torch.cuda.graph` gives all cached memory back each time, which is slow to get again.
    free_bytes, total_bytes = torch.cuda.mem_get_info(device)
    if free_bytes < total_bytes / 2:
        torch.cuda.empty_cache()
    with torch.cuda.device(device), torch.cuda.stream(_capture_stream(device)):
        graph.capture_begin()
        try:
            _run(calls)
        finally:
            graph.capture_end()
    graph.replay()
    return graph.replay


@cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    """Returns a stream for captures, since torch's own belongs to whichever GPU captured first."""
    return torch.cuda.Stream(device)


def _elapsed(run: Call, device: torch.device, head_start_s: float = 0.0) -> float:
    if device.type != "cuda":
        began = time.perf_counter()
        run()
        return time.perf_counter() - began
    with torch.cuda.device(device):
        start, end = (torch.Event(device, enable_timing=True) for _ in range(2))
        # This keeps the GPU busy while the host submits the round, or the wait would be timed too.
        torch.cuda._sleep(200_000 + int(head_start_s * _MOST_CLOCKS_PER_S))
        start.record()
        run()
        end.record()
        end.synchronize()
    return start.elapsed_time(end) / 1e3
