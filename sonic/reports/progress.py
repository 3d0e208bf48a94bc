"""A progress bar on standard error."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

from sonic.planner.whatif.findings import Progress

_REFRESH_S = 0.1


@contextmanager
def progress_bar(wanted: bool | None) -> Iterator[Progress]:
    """Unless told, it is shown only on a terminal. It leaves no trace."""
    if not (sys.stderr is not None and sys.stderr.isatty() if wanted is None else wanted):
        yield lambda *_: None
        return
    from rich import progress
    from rich.console import Console

    columns = progress.BarColumn(), progress.MofNCompleteColumn(), progress.TimeRemainingColumn()
    # It refreshes in no thread of its own, since a sweep may fork.
    bar = progress.Progress(
        "{task.description}",
        *columns,
        console=Console(stderr=True),
        auto_refresh=False,
        transient=True,
        redirect_stdout=False,
        redirect_stderr=False,
    )
    task, shown_at = bar.add_task("", total=None), 0.0

    def update(stage: str, done: int, total: int) -> None:
        nonlocal shown_at
        if done == 0:
            bar.reset(task, description=stage, total=total)
        bar.update(task, completed=done)
        if (now := time.monotonic()) - shown_at > _REFRESH_S:
            bar.refresh()
            shown_at = now

    with bar:
        yield update
