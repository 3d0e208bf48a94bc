"""Finds how a model says that it is quantised, and gives each layer's scheme. It needs no torch."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import ValidationError

from sonic.core.dtypes import DType, NarrowType
from sonic.core.errors import SonicError
from sonic.core.validation import first_mistake
from sonic.io.model_folder import (
    CONFIG,
    LANGUAGE_SECTION,
    QUANTIZATION_FILES,
    SAVED_METHOD,
    dtype_in,
    read_config,
)
from sonic.io.quantized.methods import (
    METHODS,
    OTHER_MODALITIES,
    LayerScheme,
    QuantMethod,
    SchemeRule,
    Unsupported,
)

SECTIONS = ("quantization_config", "compression_config")
"""transformers and compressed-tensors describe a quantisation under these keys of a config."""
_NARROW_DTYPES = ("float8", "float4", "int", "uint")
_REQUANTISE = (
    "Start from the unquantised model, or from one that its own library has dequantised, and use "
    "sonic.quantize_."
)


class CannotHold(SonicError):
    """Refuses weights that Sonic cannot hold exactly. The text before the remedy is `finding`."""

    finding = ""


def cannot_hold(subject: str, fault: str, remedy: str = _REQUANTISE) -> CannotHold:
    """Returns the error for a model or a layer that has `fault`, a noun phrase."""
    error = CannotHold(f"{subject} has {fault}, which Sonic cannot hold exactly. {remedy}")
    error.finding = f"{subject} has {fault}"
    return error


@dataclass(frozen=True)
class QuantizationConfig:
    """What a model's config says of its quantisation."""

    clause: str
    """Says where it is declared, as in `its config.json has a "quantization_config" (fp8)`."""
    dtype: DType
    """The type of `x` and `y`, which has 16 bits."""
    method: QuantMethod | None = None
    rules: tuple[SchemeRule, ...] = ()
    unreadable: str | None = None
    """What keeps Sonic from even planning it, as a noun phrase. It then has no rules."""
    is_composite: bool = False
    """Whether a language model is only a part of the model."""

    @classmethod
    def read(
        cls, config: Mapping[str, Any], folder: Path | None = None
    ) -> "QuantizationConfig | None":
        """Reads a config, and the files beside it in `folder`. None means that it is plain."""
        dtype = DType.FP16 if dtype_in(config) is DType.FP16 else DType.BF16
        is_composite = any(_holds_language_model(key, config[key]) for key in config)
        for declared in _declarations(config, folder):
            try:
                method = _method(declared)
                rules = method.rules(dtype) if method else []
                for rule in rules:
                    re.compile(rule.pattern)
            except (Unsupported, ValidationError, re.error) as error:
                return cls(declared.clause, dtype, unreadable=_as_fault(error))
            if any(rule.scheme for rule in rules):
                outside = [SchemeRule(OTHER_MODALITIES, None)] if declared.is_for_language else []
                return cls(declared.clause, dtype, method, (*outside, *rules), None, is_composite)
        return None

    @cached_property
    def schemes(self) -> tuple[LayerScheme, ...]:
        return tuple(dict.fromkeys(rule.scheme for rule in self.rules if rule.scheme))

    @property
    def fault(self) -> str | None:
        """What keeps Sonic from running it, as a noun phrase."""
        if any(scheme.type is NarrowType.FP4 for scheme in self.schemes):
            return "fp4 values (mxfp4 or nvfp4)"
        return self.unreadable

    def check(self, where: str) -> None:
        """Refuses a model that Sonic cannot run."""
        if self.fault:
            raise cannot_hold(f"{where}: {self.clause} that", self.fault)

    def scheme_of(self, name: str, *, is_head: bool = False) -> LayerScheme | None:
        """Returns the scheme of the linear layer with this name, or None if it is left plain."""
        if self.method is None or (is_head and not self.method.may_quantise_head):
            return None
        names = [name, *_older_names(name)] if self.is_composite else [name]
        return next(
            (scheme for rule, scheme in self._compiled if any(map(rule.match, names))), None
        )

    @cached_property
    def _compiled(self) -> list[tuple[re.Pattern[str], LayerScheme | None]]:
        """The rules are compiled once, since an ignore list may have more names than `re` keeps."""
        return [(re.compile(pattern), scheme) for pattern, scheme in self.rules]


def _older_names(name: str) -> list[str]:
    """Returns the names that a layer of a multimodal model had in older transformers."""
    inner = name.removeprefix("model.")
    if inner == name:
        return [f"language_model.{name}"]
    if inner.startswith("language_model."):
        rest = inner.removeprefix("language_model.")
        return [f"language_model.model.{rest}", f"model.{rest}"]
    return [inner, inner.replace("vision_tower.", "vision_tower.vision_model.")]


class _Declaration(NamedTuple):
    clause: str
    section: Mapping[str, Any] | None
    """None stands for a narrow dtype, with nothing said of scales."""
    usual_method: str | None = None
    is_for_language: bool = False


def _declarations(config: Mapping[str, Any], folder: Path | None) -> Iterator[_Declaration]:
    """Yields each sign of quantisation, the most telling first."""
    narrow = []
    pending: list[tuple[str, Mapping[str, Any]]] = [("", config)]
    while pending:
        prefix, part = pending.pop(0)
        for key, value in part.items():
            clause = f'its {CONFIG} has a "{prefix}{key}"'
            if key in (*SECTIONS, "quantization") and isinstance(value, Mapping) and value:
                name = value.get("quant_method")
                named = f" ({getattr(name, 'value', name)})" if name else ""
                yield _Declaration(
                    clause + named, value, None, bool(LANGUAGE_SECTION.search(prefix))
                )
            elif key in ("dtype", "torch_dtype") and str(value).startswith(_NARROW_DTYPES):
                narrow.append(_Declaration(f"{clause} of {value}", None))
            elif isinstance(value, Mapping):
                pending.append((f"{prefix}{key}.", value))
    for name, method in QUANTIZATION_FILES.items():
        if folder is not None and (folder / name).is_file():
            content = read_config(folder / name)
            inner = content.get("quantization")
            section = inner if isinstance(inner, Mapping) else content
            yield _Declaration(f"its folder has a {name}", section, method)
    yield from narrow


def _holds_language_model(key: object, value: object) -> bool:
    return isinstance(value, Mapping) and bool(LANGUAGE_SECTION.search(str(key)))


def _method(declared: _Declaration) -> QuantMethod | None:
    """Checks a section. compressed-tensors also writes one for a model that is only pruned."""
    section = declared.section
    if section is None:
        raise Unsupported("no scales to go with it")
    given = section.get("quant_method")
    name = str(getattr(given, "value", given) or _implied_method(declared, section)).lower()
    if name == SAVED_METHOD:
        return None
    if name in ("compressed-tensors", "compressed_tensors", "sparseml"):
        if section.get("transform_config") and not section.get("config_groups"):
            raise Unsupported('the rotations of a "transform_config"')
        return METHODS["compressed-tensors"](**section) if section.get("config_groups") else None
    if name not in METHODS:
        raise Unsupported(f'the method "{name}"')
    return METHODS[name].model_validate(section)


def _implied_method(declared: _Declaration, section: Mapping[str, Any]) -> str:
    """Names the library of a section that has no `quant_method`."""
    if "config_groups" in section or "sparsity_config" in section:
        return "compressed-tensors"
    if "load_in_4bit" in section or "load_in_8bit" in section:
        return "bitsandbytes"
    if "quant_algo" in section:
        return "modelopt"
    if declared.usual_method is None:
        raise Unsupported('weights of no named "quant_method"')
    return declared.usual_method


def _as_fault(error: Exception) -> str:
    if isinstance(error, ValidationError):
        keys, message = first_mistake(error)
        return f"a section that is not valid ({'.'.join(map(str, keys))}: {message.rstrip('.')})"
    if isinstance(error, re.error):
        return f'a target "{error.pattern!s}" that is no regular expression ({error})'
    return str(error)
