"""Lets ranks exchange small values through their store, which needs no device and cannot hang."""

import json
import math
import os
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import Any

import torch.distributed as dist
from torch.distributed import PrefixStore, Store  # type: ignore[attr-defined]

from sonic.core.errors import SonicError
from sonic.core.formatting import enumerated

_DEFAULT_TIMEOUT_S = 300.0
_LONGEST_TIMEOUT_S = 1e7
_GRACE_S = 5.0
"""The seconds for which ranks that are going to stop wait for the others to learn why."""
_LONGEST_POLL_S = 0.05
_MOST_NAMED = 8


def timeout_s() -> float:
    """Returns how long a rank waits for another."""
    text = os.environ.get("SONIC_TIMEOUT")
    if not text:
        return _DEFAULT_TIMEOUT_S
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not 0 < seconds <= _LONGEST_TIMEOUT_S:
        raise SonicError(f'SONIC_TIMEOUT is "{text}". Give seconds above zero, such as 600.')
    return seconds


def gather_json(
    store: Store,
    purpose: str,
    ranks: Sequence[int],
    rank: int,
    value: object,
    *,
    remedy: str,
    must_match: bool = True,
) -> dict[int, Any]:
    """Returns the JSON `value` of each of `ranks`, which all call this with the same `purpose`.

    If they `must_match` and do not, ranks that are late are left out: some may not even exist.
    """
    try:
        keys = fresh_store(store, purpose, rank)
        texts = _exchange_texts(keys, ranks, rank, json.dumps(value), must_match)
    except dist.DistError as error:
        raise SonicError(
            f"rank {rank} lost touch with the others {purpose}: {first_line(error)} "
            "Look in their output for the first error."
        ) from error
    absent = [other for other in ranks if other not in texts]
    if absent and not (must_match and len(set(texts.values())) > 1):
        raise SonicError(
            f"rank {rank} waited {timeout_s():g} s for {named(absent)} {purpose}. {remedy} "
            "If ranks are only slow, raise SONIC_TIMEOUT."
        )
    parsed = {text: json.loads(text) for text in set(texts.values())}
    return {other: parsed[text] for other, text in texts.items()}


def fresh_store(store: Store, purpose: str, rank: int) -> Store:
    """Returns unused keys, shared with the ranks that have asked as often for this purpose."""
    # torchrun may keep the store when it starts the ranks anew.
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
    series = PrefixStore(f"sonic/{attempt}/{purpose}", store)
    return PrefixStore(str(series.add(f"visits of {rank}", 1)), series)


def named(ranks: Iterable[int]) -> str:
    """Names ranks for a message, such as "rank 2" or "ranks 0 and 1"."""
    listed = [str(rank) for rank in ranks]
    return f"{'ranks' if len(listed) > 1 else 'rank'} {enumerated(listed, _MOST_NAMED)}"


def first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0].rstrip(".") + "."


def wait_until(condition: Callable[[], bool], limit_s: float) -> None:
    """Polls until the condition holds or time is up. Ctrl-C cannot end the store's own wait."""
    deadline = time.monotonic() + limit_s
    pause_s = 1e-4
    while not condition() and time.monotonic() < deadline:
        time.sleep(pause_s)
        pause_s = min(2 * pause_s, _LONGEST_POLL_S)


def _exchange_texts(
    keys: Store, ranks: Sequence[int], rank: int, text: str, must_match: bool
) -> dict[int, str]:
    """Returns each rank's text. If all are the same none is read, so the work stays linear."""

    def all_have(done: str) -> bool:
        return keys.add(done, 0) >= len(ranks)

    def differ() -> bool:
        return keys.add("differing", 0) > 0

    keys.set(str(rank), text)
    if keys.compare_set("first", "", text) != text.encode():
        keys.add("differing", 1)
    keys.add("came", 1)
    wait_until(lambda: all_have("came") or (must_match and differ()), timeout_s())
    if all_have("came") and not differ():
        texts = dict.fromkeys(ranks, text)
    else:
        if differ():
            wait_until(lambda: all_have("came"), _GRACE_S)
        texts = {r: keys.get(str(r)).decode() for r in ranks if keys.check([str(r)])}
    # The store may live in rank 0, which must then outlast the others' reading.
    with suppress(dist.DistError):
        keys.add("read", 1)
        if rank == 0 or len(set(texts.values())) > 1 or len(texts) < len(ranks):
            wait_until(lambda: keys.add("read", 0) >= len(texts), _GRACE_S)
    return texts
