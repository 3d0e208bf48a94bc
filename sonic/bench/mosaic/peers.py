"""The libraries that Sonic is timed beside, each with enough copies of a weight to outrun L2.

Every call returns `y` as [batch, out]. A peer gets `x` in the form that it likes best and leaves
`y` in its own layout. Neither conversion is timed, except by a peer whose name ends in "+round".
"""

import functools
import importlib.util
import itertools
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import linear, pad

from sonic.core.dtypes import NarrowType
from sonic.core.tiles import FULLEST_BITMAP, Format
from sonic.kernels.gemm.rounding import round_tokens
from sonic.kernels.mosaic.census import take_census
from sonic.kernels.mosaic.entries import csr, quietly
from sonic.kernels.mosaic.mosaic import collect, with_census
from sonic.kernels.mosaic.quantization import SYMMETRIC_ZERO_POINT, pack_nibbles
from sonic.measure.timer import Call, copies_to_outrun_cache, time_calls, time_each
from sonic.nn.shard import ShardLinear

_BSR_BLOCKS = (32, 64, 128)
_OUTPUTS_OF_MANY_WAVES = 1 << 23
"""A product with so many outputs fills the GPU several times, so split-K cannot help it."""
_FINALISTS = 3
_FP8 = torch.float8_e4m3fn
_FP8_WEIGHT_SCALE = 8.0
"""The fp8 peers' values are so many times smaller than the weight's, or unscaled sums overflow."""
_FP8_PADDED_BATCH = 32
"""vLLM pads a batch to over 16 for `torch._scaled_mm`, which can then pick a faster kernel."""
_INT4_GROUP = 128
_INT4_STEP = 0.4
"""The mean scale of Humming's weight. At this one, standard normal values use all 16 codes."""
HUMMING_SETTINGS: Mapping[str, Mapping[str, bool]] = {
    "default": {},
    "pdl": {"use_pdl": True},
    "pdl-evict": {"use_pdl": True, "evict_weights_first": True},
}
"""These are laid over the launch that Humming chooses, which on Hopper leaves both of them off."""


@dataclass(frozen=True, eq=False)
class Contender:
    """One way to multiply, with the operands whose float64 product it must give."""

    calls: Sequence[Call]
    """The calls, of which there is one for each copy of the weight."""
    x: Tensor
    weight: Tensor


Contenders = dict[str, Contender]
"""Contenders by name, which is "peer" or "peer/variant"."""


def why_absent(peer: str) -> str | None:
    """Says why a peer is not on this computer, or returns None if it is."""
    if peer == "humming" and importlib.util.find_spec("humming") is None:
        return "it is not installed. Run pip install humming-kernels."
    if peer.startswith("cusparselt") and not torch.backends.cusparselt.is_available():
        return "this torch was built without it."
    return None


class Peers:
    """Holds one weight for all the peers. Each converts it when first asked."""

    def __init__(self, weight: Tensor) -> None:
        self._weight = weight
        self._searches: dict[tuple[torch.dtype, int], dict[str, Any]] = {}

    def variants(self, peer: str, x: Tensor) -> Contenders:
        """Returns every way in which one peer can multiply `x`."""
        makers: dict[str, Callable[[Tensor], Contenders]] = {
            "cublas": self._cublas,
            "cusparse": self._cusparse,
            "cusparselt": self._cusparselt,
            "bsr": self._bsr,
            "bitmap": self._bitmap,
            "fp8": functools.partial(self._scaled_mm, times_rounding=False),
            "fp8+round": functools.partial(self._scaled_mm, times_rounding=True),
            "cusparselt-fp8": functools.partial(self._cusparselt_fp8, times_rounding=False),
            "cusparselt-fp8+round": functools.partial(self._cusparselt_fp8, times_rounding=True),
            "humming": self._humming,
        }
        return {f"{peer}/{name}".rstrip("/"): one for name, one in makers[peer](x).items()}

    def _cublas(self, x: Tensor) -> Contenders:
        return {"": Contender(_each(functools.partial(linear, x), self._dense), x, self._weight)}

    def _cusparselt(self, x: Tensor) -> Contenders:
        padded = _padded(x, 8)
        calls = self._sparse_mm_calls(self._compressed, lambda: padded, len(x))
        return {name: Contender(own, x, self._weight) for name, own in calls.items()}

    def _cusparselt_fp8(self, x: Tensor, *, times_rounding: bool) -> Contenders:
        """Returns cuSPARSELt in fp8. It cannot scale by token, so it is spared both scales."""
        rounded = _rounder(_padded(x, 16), is_timed=times_rounding)
        calls = self._sparse_mm_calls(self._compressed_fp8, lambda: rounded()[0], len(x))
        values = rounded()[0][: len(x)]
        return {name: Contender(own, values, self._fp8[0]) for name, own in calls.items()}

    def _sparse_mm_calls(
        self, copies: Sequence[Tensor], padded_x: Callable[[], Tensor], batch: int
    ) -> dict[str, list[Call]]:
        """Returns calls of the default algorithm, which PyTorch uses, and of the searched one."""
        x = padded_x()
        out_dtype = self._weight.dtype if x.dtype == _FP8 else None
        key = x.dtype, len(x)

        def multiply(options: dict[str, Any], weight: Tensor) -> Tensor:
            y = torch._cslt_sparse_mm(weight, padded_x().T, out_dtype=out_dtype, **options)
            return y.T[:batch]

        if key not in self._searches:
            if len(self._weight) * batch >= _OUTPUTS_OF_MANY_WAVES:
                found = (
                    _fastest_algorithm(lambda n: multiply({"alg_id": n}, copies[0]), x.device),
                )
            else:
                library: Any = torch._C._cusparselt
                found = library.mm_search(copies[0], x.T, None, None, out_dtype, False)
            options = ("alg_id", "split_k", "split_k_mode")
            self._searches[key] = dict(zip(options, found, strict=False))

        return {
            "default": _each(functools.partial(multiply, {}), copies),
            "searched": _each(functools.partial(multiply, self._searches[key]), copies),
        }

    def _scaled_mm(self, x: Tensor, *, times_rounding: bool) -> Contenders:
        """Returns dense fp8 with a scale for each tensor or each row, and either accumulation."""
        one = x.new_ones((), dtype=torch.float32)
        row_scales = one.new_full((1, len(self._weight)), _FP8_WEIGHT_SCALE)

        def variant(given: Tensor, *, by_rows: bool, fast: bool) -> Contender:
            rounded = _rounder(given, is_timed=times_rounding)

            def multiply(weight: Tensor) -> Tensor:
                values, token_scales = rounded()
                scales = (token_scales, row_scales) if by_rows else (one, one)
                y = torch._scaled_mm(
                    values, weight.T, *scales, out_dtype=x.dtype, use_fast_accum=fast
                )
                return y[: len(x)]

            values, token_scales = (tensor[: len(x)] for tensor in rounded())
            if by_rows:
                values = values.double() * token_scales * _FP8_WEIGHT_SCALE
            return Contender(_each(multiply, self._fp8), values, self._fp8[0])

        variants = {
            "tensor": variant(x, by_rows=False, fast=False),
            "tensor-fast": variant(x, by_rows=False, fast=True),
            "rows": variant(x, by_rows=True, fast=False),
            "rows-fast": variant(x, by_rows=True, fast=True),
        }
        if len(x) < _FP8_PADDED_BATCH:
            variants["padded"] = variant(_padded(x, _FP8_PADDED_BATCH), by_rows=False, fast=True)
        return variants

    def _humming(self, x: Tensor) -> Contenders:
        """Returns dense int4 with a scale for each group of 128, and 16-bit `x`."""
        layers, weight = self._humming_layers

        def multiply(launch: str, layer: Callable[..., Tensor]) -> Tensor:
            return layer(x, tuning_config=launch)

        return {
            name: Contender(_each(functools.partial(multiply, launch), layers), x, weight)
            for name, launch in humming_launches(layers[0].humming_config, len(x)).items()
        }

    def _cusparse(self, x: Tensor) -> Contenders:
        """Returns torch's CSR products into a ready `y`, with either axis of `x` contiguous."""
        rows, batch = len(self._weight), len(x)
        layouts = {
            "rows": (x.T.contiguous(), x.new_zeros(rows, batch)),
            "columns": (x.T, x.new_zeros(batch, rows).T),
        }

        def multiply(columns: Tensor, y: Tensor, weight: Tensor) -> Tensor:
            return torch.addmm(y, weight, columns, beta=0, out=y).T

        return {
            name: Contender(_each(functools.partial(multiply, *pair), self._csr), x, self._weight)
            for name, pair in layouts.items()
        }

    def _bitmap(self, x: Tensor) -> Contenders:
        """Returns Sonic with one sparse format: a bitmap wherever one holds the tile."""
        census = take_census(self._weight)
        codes = np.where(census.nonzeros > FULLEST_BITMAP, Format.DENSE.code, Format.BITMAP.code)
        tiled = with_census(self._weight, replace(census, formats=codes.astype(np.uint8)))
        mosaic = collect(tiled, x.device)
        count = copies_to_outrun_cache(mosaic.nbytes, x.device)
        layers = [ShardLinear(mosaic, device=x.device) for _ in range(count)]
        return {"": Contender([functools.partial(layer, x) for layer in layers], x, self._weight)}

    def _bsr(self, x: Tensor) -> Contenders:
        """Returns `F.linear`, and the Triton kernel that it skips at a small batch."""
        from torch.sparse._triton_ops import bsr_dense_mm

        columns = x.T.contiguous()

        def multiply(weight: Tensor) -> Tensor:
            y: Tensor = bsr_dense_mm(weight, columns)
            return y.T

        calls = {f"triton-{block}": _each(multiply, own) for block, own in self._blocked.items()}
        calls["linear"] = _each(functools.partial(linear, x), self._blocked[max(_BSR_BLOCKS)])
        return {name: Contender(own, x, self._weight) for name, own in calls.items()}

    @functools.cached_property
    def _dense(self) -> list[Tensor]:
        return _copies(self._weight)

    @functools.cached_property
    def _compressed(self) -> list[Tensor]:
        return _copies(torch._cslt_compress(self._weight))

    @functools.cached_property
    def _fp8(self) -> list[Tensor]:
        return _copies((self._weight / _FP8_WEIGHT_SCALE).to(_FP8))

    @functools.cached_property
    def _compressed_fp8(self) -> list[Tensor]:
        return _copies(torch._cslt_compress(self._fp8[0]))

    @functools.cached_property
    def _humming_layers(self) -> tuple[list[Any], Tensor]:
        """Gives the copies of Humming's layer, and in fp32 the weight that they hold.

        Humming turns a weight that has no -8 into sign and magnitude, which is slower to widen.
        """
        weight = self._weight
        rows, cols = weight.shape
        zero = SYMMETRIC_ZERO_POINT
        values = (weight / _INT4_STEP).round_().clamp_(-zero, zero - 1)
        scales = weight.new_empty(rows, cols // _INT4_GROUP)
        generator = torch.Generator(weight.device).manual_seed(0)
        scales.uniform_(_INT4_STEP / 2, _INT4_STEP * 3 / 2, generator=generator)
        words = pack_nibbles((values + zero).to(torch.uint8)).view(torch.int32)
        count = copies_to_outrun_cache(words.nbytes + scales.nbytes, weight.device)
        layers = [humming_layer(words, scales) for _ in range(count)]
        exact = values.float().view(rows, -1, _INT4_GROUP).mul_(scales[..., None])
        return layers, exact.view(rows, cols)

    @functools.cached_property
    def _csr(self) -> list[Tensor]:
        matrix = narrow_csr(self._weight)
        arrays = matrix.crow_indices(), matrix.col_indices(), matrix.values()
        return _copies(matrix, sum(array.nbytes for array in arrays))

    @functools.cached_property
    def _blocked(self) -> dict[int, list[Tensor]]:
        with quietly():
            weights = {block: self._weight.to_sparse_bsr((block, block)) for block in _BSR_BLOCKS}
        return {block: _copies(w, w.values().nbytes) for block, w in weights.items()}


def _fastest_algorithm(multiply: Callable[[int], Tensor], device: torch.device) -> int:
    """Times each of cuSPARSELt's algorithms once, and then the best few again in turns.

    Its own search makes about 700 calls, which takes seconds on a large product.
    """
    seconds = {}
    for number in itertools.count():
        try:
            timing, _ = time_each(functools.partial(multiply, number), device, warmups=1, runs=1)
        except RuntimeError:
            if not number:
                raise
            break
        seconds[number] = timing.median
    best = sorted(seconds, key=seconds.__getitem__)[:_FINALISTS]
    calls = {str(number): [functools.partial(multiply, number)] for number in best}
    timings = time_calls(calls, device, rounds=3)
    return min(best, key=lambda number: timings[str(number)].median)


def narrow_csr(weight: Tensor) -> Tensor:
    """Returns a weight in CSR with 32-bit indices, with which cuSPARSE is fastest."""
    with quietly():
        wide = weight.to_sparse_csr()
    arrays = wide.crow_indices().int(), wide.col_indices().int(), wide.values()
    return csr(*arrays, (len(wide), wide.shape[1]))


def compile_humming(shape: tuple[int, int], batch: int, device: torch.device) -> None:
    """Calls each of Humming's launches once. It compiles them for every shape anew."""
    rows, cols = shape
    words = torch.zeros(rows, cols // 8, dtype=torch.int32, device=device)
    scales = torch.ones(rows, cols // _INT4_GROUP, dtype=torch.float16, device=device)
    layer = humming_layer(words, scales)
    for launch in humming_launches(layer.humming_config, batch).values():
        layer(scales.new_zeros(batch, cols), tuning_config=launch)


def humming_layer(words: Tensor, scales: Tensor) -> Any:
    """Builds Humming's layer from its stored integers, eight to a word, and their scales."""
    from humming.layer import HummingLayer

    rows, groups = scales.shape
    scheme = {"dtype": "uint4", "group_size": _INT4_GROUP}
    with scales.device:
        layer = HummingLayer(rows, groups * _INT4_GROUP, scheme, torch_dtype=scales.dtype)
    layer.load_from_tensors({"weight": words, "weight_scale": scales})
    layer.transform()
    return layer


def humming_launches(layer_config: object, batch: int) -> dict[str, str]:
    """Returns the JSON of each launch to time. Given none, Humming compiles for every batch."""
    from humming.tune import get_heuristics_config

    chosen = get_heuristics_config(layer_config, shape_m=batch)
    return {name: json.dumps(chosen | extra) for name, extra in HUMMING_SETTINGS.items()}


def _rounder(x: Tensor, *, is_timed: bool) -> Callable[[], tuple[Tensor, Tensor]]:
    """Returns a call that gives `x` in fp8 and its [batch, 1] scales.

    If it is to be timed, each call launches the one fused kernel that Sonic itself rounds with.
    """
    if not is_timed:
        values, scales = round_tokens(x, NarrowType.FP8)
        rounded = values.to(_FP8), scales
        return lambda: rounded

    from sonic.kernels.gemm.tuned.round_x import round_x

    def round_now() -> tuple[Tensor, Tensor]:
        values, scales = round_x(x, NarrowType.FP8, interleaved=False)
        return values.view(_FP8), scales

    return round_now


def _padded(x: Tensor, multiple: int) -> Tensor:
    return pad(x, (0, 0, 0, -len(x) % multiple))


def _each(multiply: Callable[[Any], Tensor], copies: Sequence[object]) -> list[Call]:
    return [functools.partial(multiply, one) for one in copies]


def _copies(weight: Tensor, nbytes: int | None = None) -> list[Tensor]:
    count = copies_to_outrun_cache(weight.nbytes if nbytes is None else nbytes, weight.device)
    return [weight, *(weight.clone() for _ in range(count - 1))]
