"""The kernel that copies between a matrix with ragged rows and one whose rows are padded."""

from functools import partial
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra import cuda

from sonic.core.alignment import VECTOR
from sonic.kernels.gemm.interface import KernelFailure
from sonic.kernels.jit.cuda import has_dependent_launch, launch_directly, run_outside_capture
from sonic.kernels.jit.selfcheck import compiler_errors

_SIZES = ["rows", "width", "ragged_stride", "vectors"]


class _CopyBlock(NamedTuple):
    """Gives the part of a matrix that one program copies."""

    rows: int
    cols: int


_WIDE = _CopyBlock(1, 1024)
"""This block writes fewer partial sectors, where rows are long enough to fill it."""
_NARROW = _CopyBlock(8, 128)
_TALL = _CopyBlock(16, 128)
_MANY_PROGRAMS = 1024
"""Beyond so many, starting programs takes longer than copying a narrow tile each."""


class RowCopy:
    """Launches `restride`. It compiles every variant at once, so none is left for a capture."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self._device = device
        self._dtype = dtype
        self._overlaps = has_dependent_launch(device)
        self._compiled: dict[tuple[bool, _CopyBlock], Any] = {}
        for tile in (_WIDE, _NARROW, _TALL):
            run_outside_capture(device, partial(self._check, tile))

    def __call__(self, ragged: Tensor, padded: Tensor, pads: bool) -> None:
        rows, width = padded.shape
        is_tall = rows * width > _MANY_PROGRAMS * _NARROW.rows * _NARROW.cols
        tile = _WIDE if width >= _WIDE.cols else _TALL if is_tall else _NARROW
        if torch._C._cuda_getDevice() == self._device.index:
            self._launch(ragged, padded, pads, tile)
        else:
            with torch.cuda.device(self._device):
                self._launch(ragged, padded, pads, tile)

    def _launch(self, ragged: Tensor, padded: Tensor, pads: bool, tile: _CopyBlock) -> None:
        rows, width = ragged.shape
        padded_width = padded.shape[1]
        programs = -(-rows // tile.rows) * -(-padded_width // tile.cols)
        # The direct launch below takes these in the order of the kernel's parameters.
        arguments = {
            "rows": rows,
            "width": width,
            "ragged_stride": ragged.stride(0),
            "vectors": padded_width // VECTOR,
            "PADS": pads,
            "VECTOR": VECTOR,
            "ROWS": tile.rows,
            "COLS": tile.cols,
            "OVERLAPS": self._overlaps,
        }
        kernel = self._compiled.get((pads, tile))
        if kernel is None:
            options = {"launch_pdl": True} if self._overlaps else {}
            kernel = restride[programs, 1, 1](ragged, padded, **arguments, **options)
            self._compiled[pads, tile] = kernel
        addresses = ragged.data_ptr(), padded.data_ptr()
        launch_directly(kernel, programs, self._device.index, *addresses, *arguments.values())

    def _check(self, tile: _CopyBlock) -> None:
        """Raises `KernelFailure` unless padding and stripping with this block are exact."""
        rows, width = 2 * tile.rows + 3, tile.cols + 21
        values = (torch.arange(rows * width, device="cpu") % 251 + 1).to(self._dtype).view(rows, -1)
        expected = torch.nn.functional.pad(values, (0, -width % VECTOR))
        # The first turn compiles.
        for _ in range(2):
            wide, back = (torch.ones_like(one, device=self._device) for one in (expected, values))
            with compiler_errors():
                self._launch(values.to(self._device), wide, True, tile)
                self._launch(back, wide, False, tile)
        if not (wide.cpu().equal(expected) and back.cpu().equal(values)):
            raise KernelFailure("disagreed with the reference")


@triton.jit(do_not_specialize=["ragged", *_SIZES], do_not_specialize_on_alignment=["ragged"])
def restride(
    ragged: tl.tensor,
    padded: tl.tensor,
    rows: tl.int64,
    width: tl.int32,
    ragged_stride: tl.int64,
    vectors: tl.int32,
    PADS: tl.constexpr,
    VECTOR: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    OVERLAPS: tl.constexpr,
) -> None:
    """Writes `padded` from `ragged` if `PADS`, and else the reverse. A padded row has `vectors`."""
    if OVERLAPS:
        # With PDL, a tuned kernel that follows can load its weight meanwhile.
        cuda.gdc_launch_dependents()
        cuda.gdc_wait()
    across = tl.cdiv(vectors * VECTOR, COLS)
    top = (tl.program_id(0) // across).to(tl.int64) * ROWS
    row = tl.arange(0, ROWS)[:, None]
    col = tl.program_id(0) % across * COLS + tl.arange(0, COLS)[None, :]
    is_row = row < tl.minimum(rows - top, ROWS).to(tl.int32)
    in_ragged = ragged + (top + row) * ragged_stride + col
    in_padded = padded + (top + row) * (vectors * VECTOR) + col
    is_value = is_row & (col < width)
    is_padded = is_row & (col < vectors * VECTOR)
    if PADS:
        tl.store(in_padded, tl.load(in_ragged, is_value, 0.0), is_padded)
    else:
        tl.store(in_ragged, tl.load(in_padded, is_padded), is_value)
