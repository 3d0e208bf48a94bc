"""Reads checked sizes from a model's config, and builds its layers and its attention from them."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from sonic.core.dtypes import DType
from sonic.core.errors import SonicError
from sonic.planner.ir.hidden_units import HiddenUnits
from sonic.planner.ir.node import TIED, Node, Stage
from sonic.planner.ir.usage import whole_number

_MOST_LAYERS = 10_000
_CONTEXT_KEYS = ("max_position_embeddings", "n_positions", "max_seq_len", "seq_length")
_WINDOW_KEYS = {"sliding_attention": "sliding_window", "chunked_attention": "attention_chunk_size"}
_ATTENTION_TYPES = {"full_attention", "attention", "indexed_attention", *_WINDOW_KEYS}
_SLIDING = {
    "mistral": (4096, None),
    "gemma2": (4096, 2),
    "gemma3_text": (4096, 6),
    "gpt_oss": (128, 2),
    "llama4_text": (8192, 4),
}
"""The usual window of a family, and the number of blocks of which the last sees every token."""


@dataclass(frozen=True)
class ConfigReader:
    """Reads checked sizes from a config, and builds dense layers in its dtype."""

    values: Mapping[str, Any]
    defaulted: tuple[str, ...]
    """The keys of the sizes that the config leaves out, for which `values` has the defaults."""
    where: str
    """The config's file, for error messages."""
    dtype: DType

    def number(self, key: str, default: int | None = None, *, least: int = 1) -> int:
        value = default if self.values.get(key) is None else self.values[key]
        if value is None:
            raise SonicError(f'{self.where}: has no "{key}". Add it, or give the whole config.')
        return whole_number(value, f'{self.where}: "{key}"', least=least)

    def first_given(self, keys: Sequence[str]) -> str | None:
        """Returns the first of these keys that has a value, preferring one that is no default."""
        given = [key for key in keys if self.values.get(key) is not None]
        return min(given, key=self.defaulted.__contains__, default=None)

    def depth(self, key: str) -> int:
        count = self.number(key)
        if count > _MOST_LAYERS:
            raise SonicError(f'{self.where}: "{key}" is {count}. Give at most {_MOST_LAYERS}.')
        return count

    def quotient(self, key: str, by: str) -> int:
        """Divides one size by another, which must divide it. An absent divisor gives 1."""
        whole = self.number(key)
        parts = self.number(by, whole)
        if whole % parts:
            absent = next((one for one in (by, key) if one in self.defaulted), None)
            remedy = f'"{absent}" has its default, so add it.' if absent else "Correct one of them."
            raise SonicError(
                f'{self.where}: "{key}" is {whole}, which "{by}" of {parts} does not divide. '
                + remedy
            )
        return whole // parts

    def listed(self, key: str) -> list[Any]:
        value = self.values.get(key)
        return value if isinstance(value, list) else []

    def of_block(self, key: str, index: int) -> Any:
        """Returns a block's entry in a list that has one for each, or else None."""
        entries = self.listed(key)
        return entries[index] if index < len(entries) else None

    @property
    def other_layer_types(self) -> tuple[str, ...]:
        """Gives the types of its blocks that are no attention, such as "linear_attention"."""
        types = map(str, self.listed("layer_types") or self.listed("layers_block_type"))
        return tuple(dict.fromkeys(one for one in types if one not in _ATTENTION_TYPES))

    @property
    def context(self) -> int | None:
        """The most tokens in a sequence if given, with any scaling of the rotary embedding."""
        key = self.first_given(_CONTEXT_KEYS)
        if key is None or key in self.defaulted or not isinstance(self.values[key], int):
            return None
        tokens: int = self.values[key]
        rope = self.values.get("rope_scaling") or self.values.get("rope_parameters")
        # Gemma 3's length already includes its factor.
        is_scaled = str(self.values.get("model_type")).startswith("gemma3")
        if isinstance(rope, Mapping) and not is_scaled:
            factor = rope.get("factor")
            unscaled = rope.get("original_max_position_embeddings") or tokens
            if isinstance(factor, int | float) and isinstance(unscaled, int) and factor < math.inf:
                return max(tokens, int(unscaled * factor))
        return tokens

    def window(self, index: int) -> int | None:
        """Returns the most tokens that a query of this block sees, if there is a limit."""
        values = self.values
        family = values["model_type"]
        usual, period = _SLIDING.get(family, (None, None))
        kind = self.of_block("layer_types", index)
        if kind is None:
            period = values.get("sliding_window_pattern", period)
            is_full = type(period) is int and period > 0 and (index + 1) % period == 0
            if family.startswith(("qwen", "smollm")):
                first = values.get("max_window_layers") if family in ("qwen2", "qwen3") else 0
                is_early = type(first) is int and index < first
                is_full = is_early or not values.get("use_sliding_window")
            limited = "chunked_attention" if family == "llama4_text" else "sliding_attention"
            kind = "full_attention" if is_full else limited
        size = values.get(_WINDOW_KEYS[kind], usual) if str(kind) in _WINDOW_KEYS else None
        return size if type(size) is int and size > 0 else None

    def layer(self, name: str, rows: int, cols: int) -> Node:
        return Node.dense(name, (rows, cols), self.dtype)

    def parallel_stages(
        self, prefix: str, block: HiddenUnits, hidden: int, outputs: Mapping[str, int], last: str
    ) -> Iterator[Stage]:
        """Yields the column-parallel layers with these `outputs`, then the row-parallel `last`."""
        layers = (self.layer(f"{prefix}.{name}", rows, hidden) for name, rows in outputs.items())
        yield Stage(tuple(layers), block)
        yield Stage((self.layer(f"{prefix}.{last}", hidden, block.units * block.width),))

    def gated_mlp(self, prefix: str, width: int) -> Iterator[Stage]:
        units = HiddenUnits.mlp(width, layers=2)
        gate_up = {"gate_proj": width, "up_proj": width}
        return self.parallel_stages(prefix, units, self.number("hidden_size"), gate_up, "down_proj")

    def head(self, name: str, hidden: int) -> Stage:
        why = TIED if self.values["tie_word_embeddings"] else None
        layer = self.layer(name, self.number("vocab_size"), hidden)
        return Stage((replace(layer, is_head=True, untouchable=why),))
