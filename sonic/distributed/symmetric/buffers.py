"""One group's symmetric buffers as one rank sees them, and the launches that use them."""

from collections.abc import Sequence
from enum import StrEnum
from itertools import product
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sonic.distributed.symmetric import geometry
from sonic.distributed.symmetric.geometry import INBOX, MOST_PROGRAMS, TOTALS, VECTOR
from sonic.distributed.symmetric.order import UseOrder
from sonic.kernels.gemm.interface import new_matrix, on_device
from sonic.kernels.jit.cuda import launch_directly, run_outside_capture
from sonic.kernels.jit.selfcheck import compiler_errors
from sonic.planner.ir.steps import Op

_WIDE_ARGUMENTS = ("own", "limit_ns", "source", "y", "multicast")
"""These arguments of the kernels have 64 bits."""


class Shot(StrEnum):
    """Names a kernel over symmetric memory."""

    ONE_SHOT = "one-shot"
    """Every member loads and sums all the terms."""
    TWO_SHOT = "two-shot"
    """Each member sums a share of the terms, and stores the rounded totals to all."""
    MULTICAST = "multicast"
    """A two-shot sum, with the sums and the stores made by the NVSwitch (NVLS)."""
    PUSH = "push"
    """Each member stores its block of a gathered matrix to all."""

    @property
    def op(self) -> Op:
        return Op.ALL_GATHER if self is Shot.PUSH else Op.ALL_REDUCE


class Place(NamedTuple):
    """Says where a member's block starts in a gathered matrix of `rows` by `cols`."""

    top: int
    left: int
    rows: int
    cols: int

    @property
    def size(self) -> int:
        return self.rows * self.cols


class _CompiledShot(NamedTuple):
    """Holds a compiled kernel, and the constants that end the arguments of its launch."""

    binary: Any
    constants: tuple[object, ...]


class PeerBuffers:
    """Runs collectives through the buffers of a group's members, which are in order of rank.

    All members must make the same calls in the same order. The kernels' module says why no member
    then overwrites what another still reads.
    """

    def __init__(
        self, buffers: Sequence[Tensor], rank: int, multicast: int, limit_s: float
    ) -> None:
        """`multicast` is the address that stands for all the buffers, or 0 if there is none."""
        self.buffers = buffers
        self.device = buffers[rank].device
        self.multicast = multicast
        self._inbox = buffers[rank][INBOX:TOTALS]
        self._terms = self._inbox.view(torch.float32)
        self._inbox_address = self._inbox.data_ptr()
        self.rank = rank
        self._addresses = tuple(one.data_ptr() for one in buffers)
        self._leading = (self._addresses, self._addresses[rank], rank, int(limit_s * 1e9))
        self._share = sum_share(len(buffers))
        self._kernels: dict[tuple[Shot, torch.dtype, int], _CompiledShot] = {}
        self._destinations: dict[tuple[int, int, int], Tensor] = {}
        self._order = UseOrder(self.device)

    @property
    def shots(self) -> list[Shot]:
        return [shot for shot in Shot if self.multicast or shot is not Shot.MULTICAST]

    def load(self, dtype: torch.dtype) -> None:
        """Compiles and loads the kernels for results of `dtype`, or raises `KernelFailure`."""
        for shot, vector in product(self.shots, (VECTOR, 1)):
            self._kernels[shot, dtype, vector] = self._loaded(shot, dtype, vector)

    def terms(self, rows: int, cols: int) -> Tensor:
        """Gives the matrix in which the next all-reduce finds this rank's terms without a copy."""
        self._order.wait()
        return self._terms.as_strided((rows, cols), (cols, 1))

    def destinations(self, place: Place, dtype: torch.dtype) -> Tensor:
        """Gives the table by which a matmul stores its block to all, for the next all-gather."""
        self._order.wait()
        key = (place.cols, place.left, dtype.itemsize)
        if key not in self._destinations:
            starts = [address + INBOX + place.left * dtype.itemsize for address in self._addresses]
            table = [len(starts), place.cols, *starts[self.rank :], *starts[: self.rank]]
            self._destinations[key] = run_outside_capture(
                self.device, lambda: torch.tensor(table, device=self.device)
            )
        return self._destinations[key]

    def pushed(self, place: Place, width: int, dtype: torch.dtype) -> Tensor:
        """Gives the block that a matmul has stored to all, which `all_gather` need not copy."""
        own = self._inbox.view(dtype)
        return own.as_strided(
            (place.rows, width), (place.cols, 1), own.storage_offset() + place.left
        )

    def all_reduce(self, shot: Shot, terms: Tensor, dtype: torch.dtype) -> Tensor:
        """Returns the sum of the members' fp32 `terms`, rounded to `dtype`."""
        count = terms.numel()
        y = terms.new_empty(terms.shape, dtype=dtype)
        vector = 1 if count % VECTOR else VECTOR
        span = self._share * (1 if shot is Shot.ONE_SHOT else len(self.buffers))
        self._run(shot, terms, y, vector, span, count // vector, self.multicast)
        return y

    def all_gather(self, block: Tensor, place: Place) -> Tensor:
        """Returns the matrix that the members' blocks tile."""
        top, left, rows, cols = place
        height, width = block.shape
        y = new_matrix(block, rows, cols, block.dtype)
        vector = 1 if (cols | left | width) % VECTOR else VECTOR
        sizes = (
            rows * cols // vector,
            cols // vector,
            top,
            left // vector,
            height,
            width // vector,
        )
        self._run(Shot.PUSH, block, y, vector, geometry.GATHER_TILE, *sizes)
        return y

    def _run(self, shot: Shot, own: Tensor, y: Tensor, vector: int, span: int, *sizes: int) -> None:
        source = own.data_ptr()
        if 0 <= source - self._inbox_address < TOTALS - INBOX:
            source = 0
        elif source % 16 or not own.is_contiguous():
            own = own.clone(memory_format=torch.contiguous_format)
            source = own.data_ptr()
        kernel, constants = self._kernels[shot, y.dtype, vector]
        programs = min(-(-y.numel() // span), MOST_PROGRAMS)
        with on_device(self.device):
            self._order.wait()
            self._launch(kernel, programs, *self._leading, source, y.data_ptr(), *sizes, *constants)
            self._order.record()

    def _loaded(self, shot: Shot, dtype: torch.dtype, vector: int) -> _CompiledShot:
        major, minor = torch.cuda.get_device_capability(self.device)
        with compiler_errors(), torch.cuda.device(self.device):
            kernel = compile_shot(shot, len(self.buffers), dtype, vector, 10 * major + minor)
            kernel.binary._init_handles()
        return kernel

    def _launch(self, kernel: Any, programs: int, *arguments: object) -> None:
        launch_directly(kernel, programs, self.device.index, *arguments)


def sum_share(members: int) -> int:
    """Returns how many terms a program takes from each member in a turn."""
    return geometry.SUM_TILE >> (members - 1).bit_length()


def specialise(
    shot: Shot, members: int, dtype: torch.dtype, vector: int, overlaps: bool
) -> tuple[Any, dict[str, object]]:
    """Returns a Triton function and its constants, in the order of its parameters."""
    import triton.language as tl

    from sonic.distributed.symmetric import kernels

    type = getattr(tl, str(dtype).removeprefix("torch."))
    constants = {"TYPE": type, "VECTOR": vector, "OVERLAPS": overlaps}
    if shot is Shot.PUSH:
        return kernels.all_gather, constants
    return kernels.all_reduce, constants | {"METHOD": shot.value, "SHARE": sum_share(members)}


def compile_shot(
    shot: Shot, members: int, dtype: torch.dtype, vector: int, capability: int
) -> _CompiledShot:
    """Compiles a kernel, with or without a GPU."""
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource

    overlaps = capability >= 90
    function, constants = specialise(shot, members, dtype, vector, overlaps)
    signature: dict[str, object] = {
        name: "constexpr" if name in constants else "i64" if name in _WIDE_ARGUMENTS else "i32"
        for name in function.arg_names
    }
    signature["buffers"] = ("i64",) * members
    # Triton keeps the assertion that ends a wait only when it compiles for debugging.
    options: dict[str, object] = {"debug": True, "sanitize_overflow": False}
    options |= {"num_warps": geometry.THREADS // 32, "launch_pdl": overlaps}
    # Triton 3.9 warns unless fusion is chosen. The kernels have no multiply to fuse.
    options["enable_fp_fusion"] = False
    source = ASTSource(function, signature, constants)
    binary = triton.compile(source, GPUTarget("cuda", capability, 32), options)
    return _CompiledShot(binary, tuple(constants.values()))
