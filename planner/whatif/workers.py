"""Plans many points, on all cores where that is safe and pays."""

import multiprocessing
import os
import signal
import sys
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from typing import Any, TypeVar

from sonic.core.errors import warn

ResultT = TypeVar("ResultT")

_WARMING_S = 0.5
_WORTH_FORKING_S = 2.0
_TASK_S = 0.25
_MOST_WORKERS = 16

_work: Callable[[int], Any]
"""Set only in a worker."""


def results(work: Callable[[int], ResultT], count: int) -> Iterator[ResultT]:
    """`work` of each number in order. The first ones show how long the rest would take."""
    began, workers, done = time.monotonic(), _workers(), 0
    while done < count:
        yield work(done)
        done += 1
        spent_s = time.monotonic() - began
        each_s = spent_s / done
        if workers > 1 and spent_s > _WARMING_S and each_s * (count - done) > _WORTH_FORKING_S:
            chunk = max(1, int(_TASK_S / each_s))
            try:
                for result in _forked(work, range(done, count), workers, chunk):
                    yield result
                    done += 1
            except (OSError, NotImplementedError, BrokenExecutor) as error:
                warn(f"The sweep goes on in one process, as others could not serve: {error}")
                workers = 1


def _workers() -> int:
    """A fork needs no `__main__` guard and inherits warm caches, but is safe only on Linux."""
    is_main = threading.current_thread() is threading.main_thread()
    if sys.platform != "linux" or multiprocessing.current_process().daemon or not is_main:
        return 1
    cores = len(os.sched_getaffinity(0))
    asked = os.environ.get("SONIC_WORKERS", "")
    return min(cores, int(asked) if asked.isdecimal() else _MOST_WORKERS)


def _forked(
    work: Callable[[int], ResultT], numbers: range, workers: int, chunk: int
) -> Iterator[ResultT]:
    context = multiprocessing.get_context("fork")
    pool = ProcessPoolExecutor(min(workers, len(numbers)), context, _begin, (work,))
    try:
        with warnings.catch_warnings():
            # The other threads are those of BLAS and torch, whose locks planning never takes.
            warnings.filterwarnings("ignore", ".*multi-threaded", DeprecationWarning)
            found = pool.map(_do, numbers, chunksize=chunk)
        yield from found
    finally:
        pool.shutdown(cancel_futures=True)


def _begin(work: Callable[[int], Any]) -> None:
    global _work
    _work = work
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=_end_with_parent, daemon=True).start()


def _end_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _do(number: int) -> Any:
    return _work(number)
