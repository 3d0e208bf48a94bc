"""Figures as people read them: three significant digits and a unit."""

from collections.abc import Iterable, Sequence


def format_seconds(seconds: float) -> str:
    return _scaled(seconds * 1e9, ("ns", "us", "ms", "s"))


def format_bytes(nbytes: float) -> str:
    return _scaled(nbytes, ("B", "kB", "MB", "GB", "TB", "PB"))


def format_rate(bytes_per_s: float) -> str:
    return f"{format_bytes(bytes_per_s)}/s"


def format_flops(flops: float) -> str:
    return _scaled(flops / 1e6, ("MFLOP/s", "GFLOP/s", "TFLOP/s", "PFLOP/s"))


def format_watts(watts: float) -> str:
    return _scaled(watts, ("W", "kW", "MW"))


def format_joules(joules: float) -> str:
    return _scaled(joules * 1e3, ("mJ", "J", "kJ", "MJ", "GJ"))


def format_amount(amount: float) -> str:
    """Writes a number to three digits with no exponent, as in "0.0421" and "12,300"."""
    number = float(f"{amount:.3g}")
    return f"{number:,.0f}" if number >= 100 else f"{number:.12f}".rstrip("0").rstrip(".")


def counted(count: int, noun: str) -> str:
    """Writes a count with its noun, as in "1 PE" and "1,024 PEs"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def enumerated(names: Iterable[str], most: int = 4) -> str:
    """Lists names as "a, b and c", or as "a, b and 7 more" if there are over `most`."""
    listed = list(names)
    if len(listed) > most:
        listed[most - 1 :] = [f"{len(listed) - most + 1} more"]
    return " and ".join(filter(None, [", ".join(listed[:-1]), listed[-1]]))


def printable(text: str) -> str:
    """Replaces control characters, which a terminal would obey and XML cannot hold."""
    return "".join(c if c.isprintable() else " " if c.isspace() else "\ufffd" for c in text)


def short(text: str, most: int = 36) -> str:
    """Cuts a name to `most` printable characters. It keeps the end, where names often differ."""
    kept = most // 3
    return printable(text if len(text) <= most else f"{text[: most - kept - 1]}…{text[-kept:]}")


def format_table(rows: Sequence[Sequence[str]], *, indent: str = "  ") -> str:
    """Lays rows out as lines, with their columns aligned on the left."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(indent + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def _scaled(value: float, units: Sequence[str]) -> str:
    for unit in units:
        if abs(value) < 999.5:
            return f"{value:.3g} {unit}"
        value /= 1000
    return f"{value * 1000:,.0f} {units[-1]}"
