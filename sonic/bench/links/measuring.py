"""Sets up the hosts for some link rates, runs the ranks on them and collects what they measured."""

import json
import tempfile
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

from sonic.bench.links import rank
from sonic.bench.links.cases import Case
from sonic.bench.links.hosts import RANKS, Rates, shaped_hosts
from sonic.bench.links.verdicts import Contest
from sonic.core.files import write_atomically
from sonic.measure.results import Results
from sonic.runtime.launcher import launch

_KEEP_MEMORY = ["env", "MALLOC_MMAP_MAX_=0", f"MALLOC_TRIM_THRESHOLD_={1 << 32}"]
"""As a GPU's allocator does. glibc would have every large tensor fault its pages in afresh."""


def measure(rates: Rates, cases: Sequence[Case], rounds: int, results: Results) -> list[Contest]:
    """Keeps the times and the calibrated machine file among the results."""
    with tempfile.TemporaryDirectory(prefix="sonic-") as name, shaped_hosts(rates) as on_host:
        folder = Path(name)
        (folder / rank.NOMINAL).write_text(rates.machine_text())
        (folder / rank.JOB).write_text(json.dumps({"cases": cases, "rounds": rounds}))
        launch(
            ["-m", rank.__name__, name], RANKS, folder, prefix=lambda n: on_host(n) + _KEEP_MEMORY
        )
        write_atomically(results.folder / f"{rates}.yaml", (folder / rank.CALIBRATED).read_text())
        lines = (folder / rank.CONTESTS).read_text().splitlines()
    contests = [Contest.of(json.loads(line)) for line in lines]
    for contest in contests:
        results.append("times", asdict(contest))
    return contests
