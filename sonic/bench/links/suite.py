"""Runs the benchmark's groups, each on all its link rates."""

import signal
import sys
from collections.abc import Collection
from dataclasses import asdict
from pathlib import Path
from typing import Any

from sonic.bench.links import cases, gains, verdicts
from sonic.bench.links.measuring import measure, measure_gains
from sonic.measure.results import Results

_ROUNDS, _COMPRESSION_ROUNDS = 5, 9


def run_groups(groups: Collection[str], out: Path, *, quick: bool) -> tuple[dict[str, Any], str]:
    """What was found, as data and as tables."""
    weights = (cases.QUICK if quick else cases.CASES) if "decisions" in groups else {}
    layers = (gains.QUICK if quick else gains.CASES) if "compression" in groups else {}
    config = {
        "rounds": _ROUNDS,
        "cases": {str(rates): own for rates, own in weights.items()},
        "compression_rounds": _COMPRESSION_ROUNDS,
        "compression": {str(rates): own for rates, own in layers.items()},
    }
    results, contests, gained = Results(out, "links", config), [], []
    # Namespaces outlive a process, so a request to end must unwind as Ctrl-C does.
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        for rates in dict.fromkeys([*weights, *layers]):
            print(f"timing on {rates.inside} and {rates.between} Mb/s", file=sys.stderr)
            if rates in weights:
                contests += measure(rates, weights[rates], _ROUNDS, results)
            if rates in layers:
                gained += measure_gains(rates, layers[rates], _COMPRESSION_ROUNDS, results)
    finally:
        signal.signal(signal.SIGTERM, before)
    found, tables = [], []
    if contests:
        found, tables = verdicts.verdicts(contests), [verdicts.report(contests)]
    if gained:
        found, tables = found + gains.verdicts(gained), [*tables, gains.report(gained)]
    checks = [asdict(verdict) | {"met": verdict.met} for verdict in found]
    summary = {"folder": str(results.folder), "checks": checks}
    results.write("summary", summary)
    times = {"contests": list(map(asdict, contests)), "compression": list(map(asdict, gained))}
    return summary | times, "\n\n".join(tables)
