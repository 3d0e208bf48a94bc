"""The `exclude=` option, which `sonic.optimize` and `sonic.prune_` share."""

from collections.abc import Iterable, Sequence

from sonic.models.declared import matching


def excluded_names(exclude: str | Iterable[str] | None, names: Sequence[str]) -> set[str]:
    """Returns the `names` that some glob matches, and refuses a glob that matches none."""
    globs = exclude if isinstance(exclude, Iterable) and not isinstance(exclude, str) else [exclude]
    return {name for glob in globs if glob is not None for name in matching(glob, names, "exclude")}
