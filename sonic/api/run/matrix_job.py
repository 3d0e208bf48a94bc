"""The job of one operator: a layer from `sonic.build`, with its weight or its operands."""

import copy
import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from sonic.api.build import build
from sonic.api.run.check import (
    SLAB_ELEMENTS,
    Matrix,
    SquaredNorms,
    product_norms,
    random_x,
    relative_to_exact,
    rounded_already,
    rows_to_check,
    squared_norms,
)
from sonic.api.run.job import PLAN, CheckedLayers
from sonic.core.dtypes import DType
from sonic.core.errors import SonicError
from sonic.core.formatting import format_bytes
from sonic.core.operations import Operation
from sonic.distributed.groups import connect, is_rank
from sonic.io.matrix_file import MatrixFile, open_matrix
from sonic.kernels.gemm.interface import torch_dtype
from sonic.kernels.mosaic.entries import coo
from sonic.kernels.mosaic.mosaic import Mosaic, pack
from sonic.kernels.mosaic.quantized import QuantizedTensor
from sonic.measure.ranks import largest
from sonic.measure.timer import copies_to_outrun_cache
from sonic.models.prune.tensor import prune_
from sonic.nn.devices import DeviceLike
from sonic.nn.elementwise import FUNCTIONS
from sonic.nn.layers import Layer
from sonic.planner.ir.plan import Plan
from sonic.topologies.local import host_memory_bytes

_TENSORS = "tensors.safetensors"
_QUANTIZED = "quantized.safetensors"


@dataclass(frozen=True)
class MatrixJob:
    """The plan of one matrix or of an elementwise operation, with what it is built from."""

    plan: Plan
    weight: Matrix | None = None
    bias: Tensor | None = None
    kernel: str | None = None

    @property
    def pe_count(self) -> int:
        return self.plan.layout.reach

    def build_and_check(self, device: DeviceLike | None) -> CheckedLayers:
        layer = build(self.plan, self.weight, self.bias, device=device, kernel=self.kernel)
        copies = ready_to_time(layer, has_weight=self.weight is not None)
        error = 0.0
        calls = {}
        for batch, _ in self.plan.batch.shares:
            operands = _operands(layer, batch)
            parts = [layer.scatter(one) for one in operands]
            if self.weight is None:
                norms = _elementwise_norms(layer, operands, parts)
            else:
                norms = _product_norms(layer, batch, self.weight, self.bias)
            error = max(error, relative_to_exact(norms))
            calls[batch] = [partial(one, *parts) for one in copies]
        return CheckedLayers({None: error}, calls, layer.kernel, layer.device, layer.emulated)

    def write(self, folder: Path) -> None:
        self.plan.save(folder / PLAN)
        weight = self.weight
        notes = {"kernel": self.kernel or ""}
        tensors = {"weight": weight} if isinstance(weight, Tensor) else {}
        if isinstance(weight, QuantizedTensor):
            pack(weight).save(folder / _QUANTIZED)
        if isinstance(weight, MatrixFile):
            notes["weight"] = f"{weight.path}:{weight.name}"
        if isinstance(weight, Tensor) and weight.is_sparse:
            listed = weight.double().coalesce()
            tensors = {"weight": listed.values().to(weight.dtype), "places": listed.indices()}
        tensors = {name: tensor.cpu().contiguous() for name, tensor in tensors.items()}
        if self.bias is not None:
            tensors["bias"] = self.bias.detach().cpu().clone(memory_format=torch.contiguous_format)
        try:
            save_file(tensors, folder / _TENSORS, notes)
        except SafetensorError as error:
            raise SonicError(
                f"{folder.parent}: cannot write the weight for the ranks to read ({error}). "
                "Make room, or set TMPDIR to another folder."
            ) from error

    @classmethod
    def read(cls, folder: Path) -> "MatrixJob":
        with safe_open(folder / _TENSORS, "pt") as file:
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
            notes = file.metadata()
        plan = Plan.load(folder / PLAN)
        weight: Any = open_matrix(notes["weight"]) if "weight" in notes else tensors.get("weight")
        if plan.narrow is not None and plan.op is Operation.MATMUL:
            mosaic = Mosaic.load(folder / _QUANTIZED)
            weight = QuantizedTensor.from_tiles(mosaic, mosaic.device)
        if "places" in tensors:
            weight = coo(tensors["places"], tensors["weight"], plan.layout.shape)
        return cls(plan, weight, tensors.get("bias"), notes["kernel"] or None)


def random_weight(
    shape: tuple[int, ...], dtype: DType, sparsity: str, *, on_gpu: bool, seed: int = 0
) -> Tensor:
    """Draws a weight in a pattern: the same each time, and scaled to give outputs near 1.

    Ranks must draw on the host, where they are sure to get the same values.
    """
    nbytes = math.prod(shape) * dtype.nbytes
    # The GPU must have room for the layer and the check as well.
    on_gpu = on_gpu and torch.cuda.is_available() and 3 * nbytes < torch.cuda.mem_get_info()[0]
    if not on_gpu and 2 * nbytes > (host_bytes := host_memory_bytes() or math.inf):
        raise SonicError(
            f"a {'×'.join(map(str, shape))} {dtype} weight takes {format_bytes(nbytes)}, running "
            f"it needs twice that, and this computer has {format_bytes(host_bytes)}. "
            "Use sonic plan, or a smaller shape."
        )
    weight = torch.empty(shape, dtype=torch_dtype(dtype), device="cuda" if on_gpu else "cpu")
    weight.normal_(
        std=shape[-1] ** -0.5, generator=torch.Generator(weight.device).manual_seed(seed)
    )
    return prune_(weight, sparsity)


def _operands(layer: Layer, batch: int) -> list[Tensor]:
    """Draws the whole inputs of one call."""
    operator = layer.layout.operator
    x = random_x(operator.tensor_shape("x", batch), seed=batch)
    if operator.op is Operation.DIV:
        x[1] += x[1].sign()  # A divisor near zero would overflow fp16.
    x = x.to(layer.device, torch_dtype(operator.dtype))
    return [x] if operator.is_batched else list(x.unbind())


def _product_norms(
    layer: Layer, batch: int, weight: Matrix, bias: Tensor | None
) -> Iterator[SquaredNorms]:
    """Checks several calls. They share one pass over the weight, if their tensors are small."""
    total = rows_to_check(batch)
    at_once = batch * max(1, SLAB_ELEMENTS // (batch * max(weight.shape)))
    for first in range(0, total, at_once):
        x = random_x((min(at_once, total - first), layer.in_features), seed=batch + first)
        x = rounded_already(x, layer.layout).to(layer.device, torch_dtype(layer.plan.dtype))
        results = [layer(layer.scatter(rows)) for rows in x.split(batch)]
        if results[0] is not None:
            y = results[0] if len(results) == 1 else torch.cat(results)
            yield from product_norms(layer.gather(y), x, weight, bias)


def _elementwise_norms(
    layer: Layer, operands: list[Tensor], parts: list[Tensor]
) -> Iterator[SquaredNorms]:
    y = layer(*parts)
    if y is None:
        return
    slabs = (one.split(SLAB_ELEMENTS) for one in (layer.gather(y), *operands))
    for got, *inputs in zip(*slabs, strict=True):
        exact = FUNCTIONS[layer.plan.op](*(one.double() for one in inputs))
        yield squared_norms(got, exact, terms=1)


def ready_to_time(layer: Layer, *, has_weight: bool = True) -> list[Layer]:
    """Connects any ranks, and returns enough layers that none finds its weight in the GPU's L2."""
    device = layer.device
    if is_rank():
        connect([], device)
    if layer.emulated or not has_weight:
        return [layer]
    nbytes = largest(layer.nbytes, device) if is_rank() else layer.nbytes
    count = copies_to_outrun_cache(nbytes, device)
    count = largest(count, device) if is_rank() else count
    shared = {id(layer.plan): layer.plan, id(layer.layout): layer.layout}
    return [layer, *(copy.deepcopy(layer, dict(shared)) for _ in range(count - 1))]
