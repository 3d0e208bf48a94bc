"""Checks a kernel before it is trusted, on a small product with one right answer."""

import contextlib
import functools
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from sonic.core.alignment import VECTOR
from sonic.core.dtypes import DType, NarrowType
from sonic.core.errors import warn
from sonic.core.precision import Precision, Rounding
from sonic.core.tiles import TILE, Format
from sonic.kernels.gemm.interface import Kernel, KernelFailure, Target, torch_dtype
from sonic.kernels.gemm.rounding import LARGEST
from sonic.kernels.jit.cuda import run_outside_capture
from sonic.kernels.mosaic.census import take_census
from sonic.kernels.mosaic.quantization import Quantization, grid_shape
from sonic.kernels.mosaic.quantized import QuantizedTensor
from sonic.kernels.mosaic.tiled import Inspected, Tiled

K = TypeVar("K")
T = TypeVar("T")

_KINDS = (
    "ssss....ddddbccr",
    "s.dbs.dcs.dbs.dc",
    "................",
    "................",
    "...b......c.....",
    "sdssdbsdsdbcsdsd",
)
"""The probe's tiles are 2:4 (s), dense (d), bitmaps or empty. Each kind lies above each.

The bitmaps fit the least room that a tuned kernel has. They are laid out as stripes (b), as runs
that lie end to end (r), and as compact tiles (c).
"""

_passed: set[tuple[tuple[Format, ...], Precision, torch.device]] = set()


class Probe:
    """Holds a product of small integers, for which every order of summation gives the same bits."""

    def __init__(
        self,
        precision: Precision,
        device: torch.device,
        batch: int,
        ragged_rows: int,
        formats: Collection[Format],
    ) -> None:
        """Builds a weight with tiles of these formats, whose last tiles have `ragged_rows` rows.

        A quantised weight has 2:4 tiles, and dense ones if those are among the formats. If
        `precision` rounds `x`, so does the target, and rounding leaves this `x` as it is.
        """
        dtype = torch_dtype(precision.activation)
        out_dtype = torch_dtype(precision.output)
        generator = torch.Generator().manual_seed(0)

        def integers(most: int, *shape: int) -> Tensor:
            return torch.randint(-most, most + 1, shape, generator=generator, device="cpu").float()

        def tile(kind: str) -> Tensor:
            if precision.scales is not None and Format.DENSE not in formats and kind != ".":
                kind = "s"
            if [*formats] == [Format.BITMAP]:
                kind = {"s": "c", "d": "b"}.get(kind, kind)
            chance = torch.rand(TILE, TILE // 4, 4, generator=generator, device="cpu")
            if kind in "bc":
                groups = torch.rand(TILE, TILE // 4, 1, generator=generator, device="cpu")
                is_full_group = groups < (0.05 if kind == "b" else 0.01)
                kept = (chance < torch.where(is_full_group, 0.9, 0.04)).flatten(1)
            elif kind == "r":
                kept = torch.arange(TILE, device="cpu")[:, None] < 4
            else:
                kept = chance.argsort(2).flatten(1) < {".": 0, "s": 2, "d": 4}[kind]
            return integers(2, TILE, TILE) * kept

        rows = (len(_KINDS) - 1) * TILE + ragged_rows
        cols = len(_KINDS[0]) * TILE - 40
        weight = torch.cat([torch.cat([tile(kind) for kind in row], 1) for row in _KINDS])
        weight = weight[:rows, :cols]
        x = integers(1, batch, cols)
        bias = integers(9, rows)

        rounding = None
        if precision.rounded is not None:
            rounding = Rounding(precision.rounded, least_batch=1)
            # One largest value in each token makes its scale a power of two. It meets only zeros,
            # since fp8 tensor cores keep about 13 bits of a sum.
            tokens = torch.arange(batch, device="cpu")
            peaks = tokens % 7 * (cols - 1) // 6
            weight[:, peaks] = 0
            x[tokens, peaks] = LARGEST[precision.rounded]
            x /= 2 ** (tokens[:, None] % 3)

        self.weight: Tiled
        if precision.scales is None:
            self.weight = _in_formats(weight.to(dtype), formats)
        else:
            self.weight = _quantized(weight, precision, generator)
            weight = self.weight.dequantize()
        sums = torch_dtype(precision.accumulator)
        self.target = Target(device, out_dtype, bias.to(device, sums), rounding)
        self._x = x.to(device, dtype)
        self.plain = weight.to(dtype)
        self._expected = (x.double() @ weight.double().T + bias).to(out_dtype)

    def verify(self, kernel: Callable[[Tensor], Tensor], *, transposed: bool = False) -> None:
        """Raises `KernelFailure` unless `kernel` gives every output exactly."""
        x = self._x
        if transposed:
            x = pad(x.T, (0, -len(x) % VECTOR)).contiguous()[:, : len(x)].T
        require_equal(kernel(x), self._expected)


def require_equal(result: Tensor, expected: Tensor) -> None:
    """Raises `KernelFailure` unless a kernel's result is exactly what the host expected."""
    wrong = int((result.cpu() != expected).sum())
    if wrong:
        raise KernelFailure(
            f"disagreed with the reference in {wrong} of {expected.numel()} outputs"
        )


def _in_formats(weight: Tensor, formats: Collection[Format]) -> Inspected:
    census = take_census(weight).expanded()
    kinds = np.array([list(row) for row in _KINDS])[census.tile_rows, census.tile_cols]
    codes = census.formats.copy()
    if Format.BITMAP in formats:
        codes[np.isin(kinds, [*"bcr"]) | (len(formats) == 1)] = Format.BITMAP.code
    if Format.SCATTERED in formats:
        codes[:] = Format.SCATTERED.code
    return Inspected(weight, replace(census, formats=codes))


def _quantized(small: Tensor, precision: Precision, generator: torch.Generator) -> QuantizedTensor:
    """Draws a weight with the zeros of `small`, whose scales are 1, 1/2 or 1/4 by block."""
    scheme = precision.scales
    type = NarrowType(precision.weight)
    assert scheme is not None
    rows, cols = small.shape

    def integers(least: int, stop: int, shape: tuple[int, int]) -> Tensor:
        return torch.randint(least, stop, shape, generator=generator, device="cpu")

    block = (scheme.rows, scheme.cols)
    grid = grid_shape((rows, cols), block)
    scales = (1 / 2 ** integers(0, 3, grid)).to(torch_dtype(DType(scheme.dtype)))
    points = integers(0, 16, grid).byte() if scheme.zero_points else None
    quantization = Quantization(type, scales, block, points)
    if type is NarrowType.INT4:
        down, across = (torch.arange(length, device="cpu") for length in (rows, cols))
        values = integers(0, 16, (rows, cols)) - quantization.zero_points_at(down[:, None], across)
    elif type is NarrowType.INT8:
        values = integers(-128, 128, (rows, cols))
    else:
        values = small if precision.rounded else integers(-16, 17, (rows, cols))
    narrow = torch.float8_e4m3fn if type is NarrowType.FP8 else torch.int8
    values = (values * (small != 0)).float().to(narrow)
    return QuantizedTensor.of(values, quantization, torch_dtype(precision.activation))


def remembered(outcomes: dict[K, T | KernelFailure], key: K, check: Callable[[], T]) -> T:
    """Runs a check once for each key. A `KernelFailure` is remembered too, and raised again."""
    if key not in outcomes:
        try:
            outcomes[key] = check()
        except KernelFailure as failure:
            # The copy has no traceback, whose frames would hold tensors.
            outcomes[key] = KernelFailure(*failure.args)
            raise
    outcome = outcomes[key]
    if isinstance(outcome, KernelFailure):
        raise KernelFailure(*outcome.args)
    return outcome


def check_once(
    make_kernel: Callable[[Tiled, Target], Kernel],
    formats: tuple[Format, ...],
    precision: Precision,
    device: torch.device,
    *,
    batches: Sequence[int],
) -> None:
    """Checks the portable kernel for these formats at each batch, unless it has already passed."""
    key = (formats, precision, device)
    if key in _passed:
        return
    for batch in batches:
        probe = Probe(precision, device, batch, ragged_rows=101, formats=formats)
        with compiler_errors():
            probe.verify(make_kernel(probe.weight, probe.target))
    _passed.add(key)


@functools.cache
def passes(
    name: str,
    check: Callable[[Probe], None],
    formats: tuple[Format, ...],
    precision: Precision,
    device: torch.device,
) -> bool:
    """Checks, at its first use, a kernel that a path can do without. It warns if that fails."""

    def run() -> bool:
        with compiler_errors():
            check(Probe(precision, device, 1, ragged_rows=101, formats=formats))
        return True

    return bool(optional_kernel(name, lambda: run_outside_capture(device, run)))


def optional_kernel(name: str, load: Callable[[], T]) -> T | None:
    """Gives the kernel that `load` imports and checks, or warns and gives None if that fails."""
    try:
        with import_errors():
            return load()
    except KernelFailure as failure:
        warn_of_missing_kernel(name, failure)
        return None


def warn_of_missing_kernel(name: str, failure: KernelFailure) -> None:
    """Tells the user that slower code does the work of a kernel that failed."""
    warn(f"the {name} kernel {failure}. Doing without it, which is slower.")


@contextlib.contextmanager
def import_errors() -> Iterator[None]:
    """Turns the failure to import a module of Triton kernels into a `KernelFailure`."""
    try:
        yield
    except ImportError as error:
        raise KernelFailure(f"needs Triton 3.6 or later ({error})") from error


@contextlib.contextmanager
def compiler_errors() -> Iterator[None]:
    """Turns whatever Triton raises while it compiles into a `KernelFailure` that has the cause."""
    import triton

    try:
        yield
    except (KernelFailure, torch.OutOfMemoryError):
        raise
    except Exception as error:
        raise KernelFailure.of_compiler(triton.__version__, error) from error
