"""Turns each library's `quantization_config` into rules that give a layer's scheme by its name."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from fnmatch import translate
from typing import Any, ClassVar, NamedTuple

from pydantic import AliasChoices, BaseModel, ConfigDict, Field, PositiveInt

from sonic.core.dtypes import DType, NarrowType
from sonic.core.narrow import Narrow
from sonic.core.precision import SMALLEST_GROUP, Scales

OTHER_MODALITIES = r"(.*\.)?\w*(vision|visual|audio|multi_modal)"
"""Matches the layers of a multimodal model that lie outside its language model."""
_ANY = ""
_IN_A_BLOCK = r".*\.\d+\."
_FP4_GROUP_COLUMNS = {"nvfp4": 16, "mxfp4": 32}
_ROUNDED_TYPES = {
    ("int", 8): NarrowType.INT8,
    ("float", 8): NarrowType.FP8,
    ("float", 4): NarrowType.FP4,
}


class Unsupported(Exception):
    """Says, as a noun phrase, what a checkpoint has that Sonic cannot hold exactly."""


@dataclass(frozen=True)
class LayerScheme:
    """Says how one layer is quantised."""

    type: NarrowType
    scales: Scales
    activations: NarrowType | None = None
    """The type to which the checkpoint asks that `x` be rounded, if it does."""
    reorders: bool = False
    """Whether groups follow the activation order. The layer's own `g_idx` has the last word."""

    @property
    def narrow(self) -> Narrow:
        return Narrow(self.type, self.scales)


class SchemeRule(NamedTuple):
    """Gives a scheme, or with None no quantisation, to the names that start with a regex."""

    pattern: str
    scheme: LayerScheme | None


class QuantMethod(BaseModel):
    """The part of a library's section that decides how its layers are stored."""

    model_config: ClassVar[ConfigDict] = ConfigDict(frozen=True, defer_build=True)

    def rules(self, dtype: DType) -> list[SchemeRule]:
        """Lists the rules for a model in `dtype`. The first that matches a layer decides."""
        raise NotImplementedError

    @property
    def may_quantise_head(self) -> bool:
        return False


def _scales(dtype: DType, rows: int | None, cols: int | None, zero_points: bool = False) -> Scales:
    """Checks the size of a group, which -1 makes a whole row."""
    if cols == -1:
        cols = None
    if cols is not None and (cols <= 0 or cols % SMALLEST_GROUP):
        raise Unsupported(f"groups of {cols} columns, not a multiple of {SMALLEST_GROUP}")
    return Scales(dtype, rows, cols, zero_points)


def _integers(bits: float, *, symmetric: bool) -> NarrowType:
    if bits not in (4, 8):
        raise Unsupported(f"{bits:g}-bit integers")
    if bits == 8 and not symmetric:
        raise Unsupported("asymmetric int8")
    return NarrowType.INT4 if bits == 4 else NarrowType.INT8


def _fp4(group: int, activations: NarrowType | None = None) -> LayerScheme:
    return LayerScheme(NarrowType.FP4, Scales(NarrowType.FP8, 1, group), activations)


def _leaving_out(modules: Iterable[str] | None) -> list[SchemeRule]:
    """Leaves modules unquantised. Libraries give any run of a name's parts, a glob or a regex."""
    rules = []
    for module in modules or ():
        spellings = [translate(module).removesuffix(r"\Z").removesuffix(r"\z")]
        try:
            spellings.append(re.compile(f"(?:{module})").pattern)
        except re.error:
            spellings.append(re.escape(module))
        rules.append(SchemeRule(rf"(.*\.)?({'|'.join(spellings)})((?<=\.)|\.|$)", None))
    return rules


def target_pattern(target: str) -> str:
    """Returns the regex for a target of compressed-tensors: a name, a class or "re:" and one."""
    if target.startswith("re:"):
        return target.removeprefix("re:")
    return _ANY if target == "Linear" else f"{re.escape(target)}$"


class _Arguments(BaseModel):
    """Says how compressed-tensors quantises a weight or an activation. The defaults are its own."""

    num_bits: int = 8
    type: str = "int"
    symmetric: bool = True
    strategy: str | None = None
    group_size: int | None = None
    block_structure: tuple[PositiveInt, PositiveInt] | str | None = None
    actorder: bool | str | None = None

    @property
    def rounded_type(self) -> NarrowType | None:
        """The type of these activations, if tensor cores take it."""
        return _ROUNDED_TYPES.get((self.type.lower(), self.num_bits))

    def scheme(self, dtype: DType, activations: NarrowType | None) -> LayerScheme:
        kind = self.type.lower()
        if kind == "int":
            narrow = _integers(self.num_bits, symmetric=self.symmetric)
        elif (kind, self.num_bits) == ("float", 4):
            return _fp4(self.group_size or _FP4_GROUP_COLUMNS["nvfp4"], activations)
        elif (kind, self.num_bits, self.symmetric) == ("float", 8, True):
            narrow = NarrowType.FP8
        else:
            symmetry = "" if self.symmetric else "asymmetric "
            raise Unsupported(f'{symmetry}{self.num_bits}-bit values of type "{self.type}"')
        scales = _scales(dtype, *self._block(), not self.symmetric)
        reorders = str(self.actorder).lower() in ("true", "group", "dynamic")
        return LayerScheme(narrow, scales, activations, reorders)

    def _block(self) -> tuple[int | None, int | None]:
        strategy = (self.strategy or ("group" if self.group_size else "tensor")).lower()
        block = self.block_structure
        if strategy == "tensor":
            return None, None
        if strategy == "channel":
            return 1, None
        if strategy == "group" and self.group_size:
            return 1, self.group_size
        if strategy == "block" and isinstance(block, tuple):
            return block
        if strategy == "block" and (sides := re.fullmatch(r"([1-9]\d*)x([1-9]\d*)", str(block))):
            return int(sides[1]), int(sides[2])
        raise Unsupported(f'weights of strategy "{strategy}" without a size for their scales')


class _Group(BaseModel):
    targets: list[str]
    weights: _Arguments | None = None
    input_activations: _Arguments | None = None
    format: str | None = None


class CompressedTensors(QuantMethod):
    """The section of compressed-tensors, which llm-compressor writes."""

    config_groups: dict[str, _Group]
    ignore: list[str] | None = None
    format: str | None = None
    transform_config: Mapping[str, Any] | None = None

    def rules(self, dtype: DType) -> list[SchemeRule]:
        if self.transform_config:
            raise Unsupported('the rotations of a "transform_config"')
        schemes: dict[str, LayerScheme | None] = {}
        for group in self.config_groups.values():
            if "marlin" in (layout := group.format or self.format or ""):
                raise Unsupported(f'weights repacked as "{layout}"')
            activations = group.input_activations.rounded_type if group.input_activations else None
            scheme = group.weights.scheme(dtype, activations) if group.weights else None
            schemes |= dict.fromkeys(group.targets, scheme)
        # As in the library, a name comes before a regex, and that before a class.
        targets = sorted(schemes, key=lambda one: (one == "Linear", one.startswith("re:"), one))
        ignored = [SchemeRule(target_pattern(target), None) for target in self.ignore or ()]
        return ignored + [SchemeRule(target_pattern(target), schemes[target]) for target in targets]

    @property
    def may_quantise_head(self) -> bool:
        return True


class Fp8(QuantMethod):
    """DeepSeek's block-scaled fp8, and AutoFP8's with a scale for each tensor."""

    fmt: str = "e4m3"
    weight_block_size: tuple[PositiveInt, PositiveInt] | None = None
    modules_to_not_convert: list[str] | None = None
    ignored_layers: list[str] | None = None

    def rules(self, dtype: DType) -> list[SchemeRule]:
        if self.fmt not in ("e4m3", "float8_e4m3fn"):
            raise Unsupported(f"fp8 values in {self.fmt}")
        scheme = LayerScheme(NarrowType.FP8, _scales(DType.FP32, *self._block()), NarrowType.FP8)
        left_out = self.modules_to_not_convert or self.ignored_layers
        return [*_leaving_out(left_out), SchemeRule(_ANY, scheme)]

    def _block(self) -> tuple[int | None, int | None]:
        return self.weight_block_size or (None, None)


class FbgemmFp8(Fp8):
    """FBGEMM's fp8, with a scale for each row."""

    def _block(self) -> tuple[int | None, int | None]:
        return 1, None


class Gptq(QuantMethod):
    """The section that AutoGPTQ, GPTQModel and optimum write."""

    bits: float
    group_size: int = 128
    sym: bool = True
    desc_act: bool | None = False
    static_groups: bool | None = False
    checkpoint_format: str | None = None
    format: str | None = None
    is_marlin_format: bool | None = False
    lm_head: bool = False
    dynamic: dict[str, dict[str, Any]] | None = None
    block_name_to_quantize: str | None = None
    modules_in_block_to_quantize: list[list[str]] | None = None
    modules_to_not_convert: list[str] | None = None
    adapter: object = None
    rotation: object = None
    meta: Mapping[str, Any] | None = None

    def rules(self, dtype: DType) -> list[SchemeRule]:
        if self.layout not in ("gptq", "gptq_v2"):
            raise Unsupported(f'weights repacked as "{self.layout}"')
        if self.adapter:
            raise Unsupported("an adapter that corrects its weights")
        if self.rotation:
            raise Unsupported(f'a "{self.rotation}" rotation of its activations')
        covered = _IN_A_BLOCK
        if self.block_name_to_quantize:
            covered = rf"{re.escape(self.block_name_to_quantize)}\."
        if self.modules_in_block_to_quantize:
            names = (re.escape(name) for step in self.modules_in_block_to_quantize for name in step)
            covered += f".*({'|'.join(names)})$"
        if self.lm_head:
            covered += "|.*(lm_head|embed_out)$"
        overrides = self.dynamic or {}
        skipped = [
            SchemeRule(key.removeprefix("-:"), None) for key in overrides if key.startswith("-:")
        ]
        changed = [
            SchemeRule(key.removeprefix("+:"), Gptq.model_validate(dict(self) | override).scheme())
            for key, override in overrides.items()
            if not key.startswith("-:")
        ]
        outside = [SchemeRule(OTHER_MODALITIES, None), SchemeRule(f"(?!{covered})", None)]
        outside += _leaving_out(self.modules_to_not_convert)
        return [*outside, *skipped, *changed, SchemeRule(_ANY, self.scheme())]

    def scheme(self) -> LayerScheme:
        scales = _scales(DType.FP16, 1, self.group_size, not self.sym)
        is_static = self.static_groups or (self.meta or {}).get("static_groups")
        reorders = bool(self.desc_act and scales.cols and not is_static)
        return LayerScheme(_integers(self.bits, symmetric=self.sym), scales, reorders=reorders)

    @property
    def layout(self) -> str:
        named = self.checkpoint_format or self.format or "gptq"
        return "marlin" if self.is_marlin_format else named.lower()

    @property
    def is_by_gptqmodel(self) -> bool:
        return "gptqmodel" in str((self.meta or {}).get("quantizer")).lower()

    @property
    def may_quantise_head(self) -> bool:
        return self.lm_head


class Awq(QuantMethod):
    """The section that AutoAWQ writes."""

    bits: float = Field(4, validation_alias=AliasChoices("bits", "w_bit"))
    group_size: int = Field(128, validation_alias=AliasChoices("group_size", "q_group_size"))
    zero_point: bool = True
    version: str = Field("gemm", validation_alias=AliasChoices("version", "format"))
    backend: str | None = None
    modules_to_not_convert: list[str] | None = None

    def rules(self, dtype: DType) -> list[SchemeRule]:
        layout = self.backend if self.backend == "llm-awq" else self.version.lower()
        if layout != "gemm":
            raise Unsupported(f'weights repacked as "{layout}"')
        if self.bits != 4:
            raise Unsupported(f"{self.bits:g}-bit AWQ")
        scheme = LayerScheme(
            NarrowType.INT4, _scales(DType.FP16, 1, self.group_size, self.zero_point)
        )
        left_out = _leaving_out(self.modules_to_not_convert)
        return [*left_out, SchemeRule(OTHER_MODALITIES, None), SchemeRule(_IN_A_BLOCK, scheme)]


class ModelOptimizer(QuantMethod):
    """NVIDIA's TensorRT Model Optimizer."""

    quant_algo: str | None
    exclude_modules: list[str] | None = None
    ignore: list[str] | None = None

    def rules(self, dtype: DType) -> list[SchemeRule]:
        if self.quant_algo is None:
            return []
        fp4 = _FP4_GROUP_COLUMNS.items()
        schemes = {name: _fp4(group, NarrowType.FP4) for name, group in fp4}
        schemes["fp8"] = LayerScheme(NarrowType.FP8, Scales(DType.FP32, None, None), NarrowType.FP8)
        if self.quant_algo.lower() not in schemes:
            raise Unsupported(f'the algorithm "{self.quant_algo}"')
        left_out = _leaving_out(self.exclude_modules or self.ignore)
        return [*left_out, SchemeRule(_ANY, schemes[self.quant_algo.lower()])]


class Mxfp4(QuantMethod):
    """gpt-oss's fp4, with a power of two for each group."""

    modules_to_not_convert: list[str] | None = None

    def rules(self, dtype: DType) -> list[SchemeRule]:
        scheme = _fp4(_FP4_GROUP_COLUMNS["mxfp4"])
        return [*_leaving_out(self.modules_to_not_convert), SchemeRule(_ANY, scheme)]


METHODS: dict[str, type[QuantMethod]] = {
    "compressed-tensors": CompressedTensors,
    "fp8": Fp8,
    "fbgemm_fp8": FbgemmFp8,
    "gptq": Gptq,
    "awq": Awq,
    "modelopt": ModelOptimizer,
    "mxfp4": Mxfp4,
}
"""These are the values of `quant_method` that Sonic reads."""
