"""Checks and launches the kernel that pads and strips rows."""

from typing import Any

import torch
import triton
from torch import Tensor

from sonic.core.alignment import VECTOR
from sonic.kernels.cuda import prepare_aside
from sonic.kernels.kernel import KernelFailure
from sonic.kernels.portable.checking import current
from sonic.kernels.portable.padding_kernel import restride

_TILE_ELEMENTS = 1024
_NARROW, _WIDE = 128, 1024
"""The columns of a tile. A wide one writes fewer partial sectors, if rows are long enough."""


class RowCopy:
    def __init__(self, device: torch.device) -> None:
        is_nvidia = device.type == "cuda" and torch.version.hip is None
        self._overlaps = is_nvidia and torch.cuda.get_device_capability(device) >= (9, 0)
        self._options = {"launch_pdl": True} if self._overlaps else {}
        self._compiled: dict[tuple[bool, int], Any] = {}

    @classmethod
    def checked(cls, device: torch.device, dtype: torch.dtype) -> "RowCopy":
        """Compiles every variant, so that none is left for the middle of a graph's capture."""
        copy = cls(device)
        prepare_aside(device, lambda: copy._check(device, dtype))
        return copy

    def __call__(self, ragged: Tensor, padded: Tensor, pads: bool) -> None:
        (rows, width), stride = ragged.shape, padded.shape[1]
        cols = _WIDE if stride >= _WIDE else _NARROW
        tile = _TILE_ELEMENTS // cols, cols
        grid = -(-rows // tile[0]) * -(-stride // cols), 1, 1
        sizes = rows, width, ragged.stride(0), stride // VECTOR
        arguments = ragged, padded, *sizes, pads, VECTOR, *tile, self._overlaps
        with current(ragged.device):
            # Triton takes longer to find a kernel than to launch it, so it is asked only once.
            if (compiled := self._compiled.get((pads, cols))) is None:
                self._compiled[pads, cols] = restride[grid](*arguments, **self._options)
            else:
                compiled[grid](*arguments)

    def _check(self, device: torch.device, dtype: torch.dtype) -> None:
        for width in (_NARROW - 21, _WIDE + 5):
            self._check_at(width, device, dtype)

    def _check_at(self, width: int, device: torch.device, dtype: torch.dtype) -> None:
        values = (torch.arange(11 * width, device="cpu") % 251 + 1).view(11, width).to(dtype)
        expected = torch.nn.functional.pad(values, (0, -width % VECTOR))
        padded, back = (torch.ones_like(one, device=device) for one in (expected, values))
        try:
            self(values.to(device), padded, True)
            self(back, padded, False)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            raise KernelFailure.of_compiler(triton.__version__, error) from error
        if not (padded.cpu().equal(expected) and back.cpu().equal(values)):
            raise KernelFailure("disagreed with the reference")
