"""The results of `sonic bench model`, as text."""

from collections.abc import Sequence

from sonic.bench.model.decode import DENSE, Measurement
from sonic.bench.model.fidelity import Fidelity
from sonic.core.formatting import format_bytes, format_seconds, format_table


def fidelity_table(found: Sequence[Fidelity]) -> str:
    headings = ("model", "pattern", "dtype", "ranks", "rewritten", "kernels", "error", "dense's")
    rows = [
        (
            *(one.model, one.pattern, one.dtype, str(one.ranks)),
            *(f"{one.rewritten} of {one.prunable}", one.kernels),
            *(f"{error:.1e}" for error in (one.relative_error, one.dense_error)),
            {None: "", True: "same", False: "differ"}[one.same_tokens],
        )
        for one in found
    ]
    return format_table([(*headings, "tokens"), *rows])


def decode_table(found: Sequence[Measurement]) -> str:
    dense = {(one.batch, one.compiled): one for one in found if one.contender == DENSE}
    rows = [("compiled", "batch", "contender", "step", "vs dense", "weights", "share", "error")]
    for one in sorted(found, key=lambda one: (one.compiled, one.batch, -one.seconds)):
        base = dense[one.batch, one.compiled]
        rows.append(
            (
                *("yes" if one.compiled else "no", str(one.batch), one.contender),
                *(format_seconds(one.seconds), f"{base.seconds / one.seconds:.3f}×"),
                *(format_bytes(one.weight_bytes), f"{one.weight_bytes / base.weight_bytes:.3f}"),
                f"{one.relative_error:.1e}",
            )
        )
    return format_table(rows)
