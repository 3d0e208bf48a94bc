"""The weight that a command was given: a file, or a shape and a pattern."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

from sonic.cli.options import parse_lengths, parse_shape
from sonic.core.errors import SonicError
from sonic.core.formatting import format_bytes
from sonic.core.operations import Operation
from sonic.planner.models.workload import ModelWorkload
from sonic.planner.workload import Workload

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class FromShape:
    stand_in: Workload
    sparsity: str

    def tensor(self, *, on_gpu: bool) -> "Tensor":
        """Random values in the pattern, the same each time, scaled to give outputs near 1."""
        import torch

        from sonic.kernels.kernel import torch_dtype
        from sonic.pruning import prune_
        from sonic.topologies.local import host_memory_bytes

        (rows, cols), dtype = self.stand_in.shape, self.stand_in.dtype
        nbytes = rows * cols * dtype.nbytes
        # The GPU must have room for the layer and the check as well.
        on_gpu = on_gpu and torch.cuda.is_available() and 3 * nbytes < torch.cuda.mem_get_info()[0]
        if not on_gpu and 2 * nbytes > (host_bytes := host_memory_bytes() or math.inf):
            raise SonicError(
                f"a {rows}×{cols} {dtype} weight takes {format_bytes(nbytes)}, running it needs "
                f"twice that, and this computer has {format_bytes(host_bytes)}. "
                "Use sonic plan, or a smaller shape."
            )
        weight = torch.empty(
            rows, cols, dtype=torch_dtype(dtype), device="cuda" if on_gpu else "cpu"
        )
        weight.normal_(std=cols**-0.5, generator=torch.Generator(weight.device).manual_seed(0))
        return prune_(weight, self.sparsity)


@dataclass(frozen=True)
class FromFile:
    stand_in: "Tensor"

    def tensor(self, *, on_gpu: bool) -> "Tensor":
        return self.stand_in


def read_source(
    file: str | None, shape: str | None, sparsity: str | None, dtype: str | None
) -> FromShape | FromFile:
    if file is None and shape is not None:
        pattern = "dense" if sparsity is None else sparsity
        stand_in = Workload.matmul(parse_shape(shape), sparsity=pattern, dtype=dtype or "fp16")
        return FromShape(stand_in, pattern)
    if file is None or shape is not None:
        given = "neither" if file is None else "both"
        raise SonicError(f"give a FILE or a --shape such as 16384x4096; this has {given}.")
    if sparsity is not None:
        raise SonicError(
            "--sparsity describes a --shape, and a file's pattern is found from its values. "
            "Leave it out, or prune the weight first with sonic.prune."
        )
    from sonic.readers.matrix import load_matrix

    return FromFile(load_matrix(file, dtype))


def read_weight(
    file: str | None,
    shape: str | None,
    model: str | None,
    sparsity: str | None,
    op: str,
    dtype: str | None,
) -> "Tensor | Workload | ModelWorkload":
    """Whichever of them the options name, as `sonic.plan` takes it."""
    if model is not None and op != Operation.MATMUL:
        raise SonicError("--op is for a --shape. Leave it out with --model.")
    if model is not None:
        return read_model(model, file, shape, sparsity, dtype)
    if op == Operation.MATMUL:
        return read_source(file, shape, sparsity, dtype).stand_in
    return elementwise(op, file, shape, sparsity, dtype)


def read_model(
    model: str, file: str | None, shape: str | None, sparsity: str | None, dtype: str | None
) -> ModelWorkload:
    if file is not None or shape is not None:
        raise SonicError("--model takes the place of a FILE and of --shape. Give only one of them.")
    return Workload.from_model(model, sparsity=sparsity, dtype=dtype)


def elementwise(
    op: str, file: str | None, shape: str | None, sparsity: str | None, dtype: str | None
) -> Workload:
    operation = Operation.parse(op)
    if shape is None or file is not None or sparsity not in (None, "dense"):
        raise SonicError(
            f"--op {operation} works on dense tensors and has no weight. "
            "Give a --shape such as 100000000, with no FILE and no --sparsity."
        )
    return Workload.elementwise(parse_lengths(shape), op=operation, dtype=dtype or "fp16")
