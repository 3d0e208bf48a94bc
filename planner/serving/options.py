"""The serving keywords of `sonic.plan`, parsed and checked."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields
from typing import Any

from sonic.core.errors import SonicError, suggest
from sonic.planner.ir.usage import parse_seconds, whole_number
from sonic.planner.serving.engines import ENGINES

KV_DTYPES = ("fp8", "int8", "fp16", "bf16", "fp32")


@dataclass(frozen=True)
class ServingOptions:
    """Describes the load, the limits, and the degrees that are not the planner's to choose."""

    input_tokens: int
    output_tokens: int
    users: int | None = None
    """The requests in flight. None asks for as many as the limits and the KV cache allow."""
    static: bool = False
    """Whether the requests start together, once, and are not replaced as they end."""
    tp: int | None = None
    pp: int | None = None
    ep: int | None = None
    """Among how many of the PEs that `tp` counts the experts are shared out."""
    dp: int | None = None
    kv_dtype: str | None = None
    """The type of the KV cache, if it is not that of the activations."""
    engine: str = "sonic"
    max_ttft: float | None = None
    max_tpot: float | None = None

    @classmethod
    def parse(cls, **keywords: object) -> "ServingOptions | None":
        """Reads the keywords in `SERVING_KEYS`, and returns None if none of them is given."""
        given = {key: value for key, value in keywords.items() if value is not None}
        if given.get("static") is False:
            del given["static"]
        if not given:
            return None
        parsed = {key: _parse_value(key, value) for key, value in given.items()}
        if missing := [key for key in ("input_tokens", "output_tokens") if key not in given]:
            raise SonicError(
                f"{next(iter(given))} plans serving, which needs the lengths of a request. "
                f"Give {' and '.join(missing)} too."
            )
        options = cls(**parsed)
        if options.tp and options.ep and options.tp % options.ep:
            raise SonicError(
                f"ep is {options.ep}, which does not divide tp, {options.tp}. Experts are shared "
                f"out among the PEs that tp counts, so set tp={options.ep} or leave one out."
            )
        if options.users and options.dp and options.dp > options.users:
            raise SonicError(
                f"dp is {options.dp} and users is {options.users}, so a replica would serve "
                f"nobody. Set dp to at most {options.users}, or leave it out."
            )
        return options

    @property
    def given_degrees(self) -> str:
        """Names the degrees that the caller fixed, as in "tp=4, dp=2", or is empty."""
        degrees = {"tp": self.tp, "pp": self.pp, "ep": self.ep, "dp": self.dp}
        return ", ".join(f"{axis}={degree}" for axis, degree in degrees.items() if degree)

    @property
    def tokens(self) -> int:
        """Counts the tokens of a request at its full length."""
        return self.input_tokens + self.output_tokens

    def overrun(self, ttft_s: float, tpot_s: float) -> dict[str, float]:
        """Returns each limit that these times break, with the factor by which they do."""
        # A request of one token has no later ones.
        tpot_s *= self.output_tokens > 1
        pairs = {"max_ttft": (ttft_s, self.max_ttft), "max_tpot": (tpot_s, self.max_tpot)}
        return {name: time / most for name, (time, most) in pairs.items() if most and time > most}

    def with_values(self, values: Mapping[str, Any]) -> "ServingOptions":
        """Returns them with the values that a sweep gives to any of `SERVING_KEYS`."""
        changed = self.parse(**asdict(self) | serving_values(values))
        assert changed is not None
        return changed


SERVING_KEYS = tuple(field.name for field in fields(ServingOptions))


def serving_values(values: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the serving keywords among some named values, such as a function's `locals()`."""
    return {key: values[key] for key in SERVING_KEYS if key in values}


def _parse_value(key: str, value: object) -> Any:
    if key == "static":
        if not isinstance(value, bool):
            raise SonicError(f"static must be True or False, and {value!r} is neither.")
        return value
    if key in ("max_ttft", "max_tpot"):
        return parse_seconds(value, key, "20 ms")
    if choices := {"engine": tuple(ENGINES), "kv_dtype": KV_DTYPES}.get(key):
        # A torch.dtype is written as torch.float16, or as torch.float8_e4m3fn.
        name = str(value).removeprefix("torch.").replace("bfloat", "bf").replace("float", "fp")
        name = "fp8" if name.startswith(("fp8_e4m3", "fp8_e5m2")) else name
        if name not in choices:
            raise SonicError(f'{key} "{value}" is not supported. {suggest(name, choices)}')
        return name
    return whole_number(value, key)
