"""Writes plain data as YAML, laid out as a person would, with comments beside values."""

import json
import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple


class Noted(NamedTuple):
    value: object
    note: str


def block(keys: Mapping[str, object], indent: str) -> Iterator[str]:
    """Mappings and lists take a line for each entry. Tuples, and all inside a list, take one."""
    for key, value in keys.items():
        if isinstance(value, dict):
            yield f"{indent}{key}:"
            yield from block(value, indent + "  ")
        elif isinstance(value, list):
            yield f"{indent}{key}:"
            yield from (f"{indent}  - {inline(entry, nested=False)}" for entry in value)
        else:
            yield f"{indent}{key}: {inline(value, nested=False)}"


def inline(value: object, *, nested: bool = True) -> str:
    if isinstance(value, Noted):
        return f"{inline(value.value)}  # {' '.join(value.note.split())}"
    if isinstance(value, dict):
        return f"{{{', '.join(f'{key}: {inline(entry)}' for key, entry in value.items())}}}"
    if isinstance(value, tuple):
        return f"[{', '.join(map(inline, value))}]"
    if not isinstance(value, str):
        return json.dumps(value)
    plain = r"[\w$][\w ./+-]*" if nested else r"[\w$][\w ./+,;()'-]*"
    is_plain = re.fullmatch(plain, value) and value == value.strip() and value.lower() != "null"
    return value if is_plain else json.dumps(value)
