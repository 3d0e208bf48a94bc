"""The groups for the portable kernels: tiles in fp32 and fp64, SpMV, and nearly empty weights."""

from collections.abc import Iterator, Sequence
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import linear

from sonic.api.build import build
from sonic.api.plan import plan
from sonic.api.run.check import relative_error
from sonic.bench.mosaic.comparison import Comparison
from sonic.bench.mosaic.peers import narrow_csr
from sonic.bench.weights import TileMix, make_weight, mesh, power_law
from sonic.core.dtypes import DType
from sonic.kernels.mosaic.mosaic import pack
from sonic.measure.timer import Call, copies_to_outrun_cache, time_calls
from sonic.nn.layers import Layer
from sonic.nn.weights import WeightLike

_ROUNDS = 5


def measure_block_sparse(device: torch.device, quick: bool) -> Iterator[Comparison]:
    """Times a weight with a quarter of its tiles, in fp32 and fp64, against cuBLAS."""
    for dtype in (torch.float32, torch.float64):
        weight = make_weight((8192, 8192), TileMix(0, empty=0.75), dtype, device)
        for batch in (16, 512):
            x = _random(batch, weight)
            layers = _layers(weight, batch, device)
            calls = [partial(layer, x) for layer in layers]
            peer = partial(linear, x, weight)
            yield _compared("block-sparse, over cuBLAS", 2.5, weight, x, layers, calls, peer)


def measure_very_sparse(device: torch.device, quick: bool) -> Iterator[Comparison]:
    """Times an fp16 weight with 99% zeros against cuBLAS, with either axis of `x` contiguous."""
    weight = make_weight((16384, 8192), TileMix(0, zeros=0.99), torch.float16, device)
    for batch in (256,) if quick else (250, 256):
        x = _random(batch, weight)
        columns = x.T.contiguous()
        layers = _layers(weight, batch, device)
        forms = {
            "layer(x)": [partial(layer, x) for layer in layers],
            "matmul": [partial(_matmul, layer, columns) for layer in layers],
        }
        for form, calls in forms.items():
            check = f"very-sparse, {form}, over cuBLAS"
            yield _compared(check, 1.3, weight, x, layers, calls, partial(linear, x, weight))


def measure_matvec(device: torch.device, quick: bool) -> Iterator[Comparison]:
    """Times a mesh of 29 million entries and a graph of 40 million against cuSPARSE's SpMV."""
    for make in (partial(mesh, 160), partial(power_law, 4_000_000, entries=40_000_000)):
        matrix = make(device)
        for dtype in (torch.float32,) if quick else (torch.float32, torch.float64):
            weight = matrix.to(dtype)
            x = _random(1, weight)
            layers = _layers(pack(weight), 1, device)
            calls = [partial(_matmul, layer, x.T) for layer in layers]
            peer = partial(torch.mv, narrow_csr(weight), x[0])
            yield _compared("matvec, over cuSPARSE", 1.1, weight, x, layers, calls, peer)


def _random(batch: int, weight: Tensor) -> Tensor:
    x = torch.empty(batch, weight.shape[1], dtype=weight.dtype, device=weight.device)
    return x.normal_(generator=torch.Generator(weight.device).manual_seed(batch))


def _layers(weight: WeightLike, batch: int, device: torch.device) -> list[Layer]:
    """Builds the planned layer, as many times as keep its weight out of L2."""
    make = partial(build, plan(weight, "local", batch=batch, shards=1), weight, device=device)
    first = make()
    return [first, *(make() for _ in range(copies_to_outrun_cache(first.nbytes, device) - 1))]


def _matmul(layer: Layer, columns: Tensor) -> Tensor | None:
    y = layer.matmul(columns)
    return None if y is None else y.T


def _compared(
    check: str,
    target: float,
    weight: Tensor,
    x: Tensor,
    layers: Sequence[Layer],
    calls: Sequence[Call],
    peer: Call,
) -> Comparison:
    y = calls[0]()
    assert isinstance(y, Tensor)
    dtype = DType.parse(weight.dtype)
    times = time_calls({"sonic": calls, "peer": [peer]}, x.device, rounds=_ROUNDS)
    return Comparison(
        check,
        f"{weight.shape[0]}x{weight.shape[1]}, {dtype}, batch {len(x)}",
        layers[0].kernel,
        times["sonic"],
        times["peer"],
        relative_error(y, x, weight, None),
        dtype.tolerance,
        target,
    )
