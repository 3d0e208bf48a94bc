"""Compiles without a GPU every kernel that some products launch, and prints its instructions.

Usage: compile_portable.py all|sample
"""

import json
import re
import sys
from itertools import product
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.experimental.gluon._runtime import GluonASTSource
from triton.runtime.jit import JITFunction, create_function_from_signature

import sonic
from sonic.core.dtypes import DType
from sonic.kernels.gemm.interface import Target
from sonic.kernels.gemm.portable import blocks, sliced, split_attention
from sonic.kernels.gemm.portable.copy_values import RunCopy
from sonic.kernels.gemm.portable.hot_columns import HotSpmv
from sonic.kernels.gemm.portable.sddmm import TRITON_SAMPLERS
from sonic.kernels.gemm.portable.spmm import PortableSpmm
from sonic.kernels.gemm.portable.tiles import PortableKernel
from sonic.kernels.gemm.sddmm import Sddmm
from sonic.kernels.gemm.tuned.code_panels import lay_out
from sonic.kernels.gemm.tuned.transposed import PanelProducts
from sonic.kernels.gemm.value_map import Runs
from sonic.kernels.jit.bound import BoundKernel
from sonic.kernels.mosaic.entries import entries_of
from tests.kernels.quantized import quantize, quantized
from tests.kernels.weights import packed_as, ragged_rows, weight_of

CPU = torch.device("cpu")
CARDS = (80, 86, 89, 90, 100, 120)
SCHEMES = ("fp8", "int8", "int4", "int4-g32-zp")
ALL = [(*case, 16) for case in product((75, 80, 90), SCHEMES, ("float16", "bfloat16"))]
ALL += [(75, "tiles", "float16", 128), (90, "int4-g32-zp", "float16", 1)]
ALL += list(product(CARDS, ["tiles"], ("float32", "float64"), (16, 128)))
ALL += list(product((80, 100, 120), ["entries"], ("bfloat16", "float64"), (1, 35)))
ALL += [(card, "sliced", "bfloat16", 250) for card in CARDS] + [(90, "sliced", "float16", 256)]
ALL += [(card, "hot", "float32", 1) for card in (90, 100)]
ALL += list(product((80, 90, 100, 120), ("panels", "fp8 panels"), ["bfloat16"], (16, 64)))
ALL += list(product((86, 90), ["int4-g32-zp panels"], ["float16"], (16, 64)))
ALL += list(product((80, 90), ["values"], ("float16", "bfloat16", "float32", "float64"), (64, 67)))
ALL += list(product((75, 80, 86, 90), ["attention"], ("float16", "bfloat16"), (1, 4, 64)))
SAMPLE = [(80, "fp8", "bfloat16", 16)]


def multiply(kind, dtype, batch):
    target, x = Target(CPU, dtype, None), torch.empty(batch, 384, dtype=dtype)
    if kind == "entries":
        mosaic = packed_as(ragged_rows(9, 384, dtype), "e")
        PortableSpmm(mosaic.scattered(CPU), mosaic.shape, target)(x.T, None, transposed=True)
    elif kind in ("sliced", "hot"):
        entries = np.full(32, 2), torch.zeros(64, dtype=torch.int32), torch.ones(64, dtype=dtype)
        spmm = sliced.SlicedSpmm if kind == "sliced" else HotSpmv
        spmm(*entries, 384)(x.T, x.new_empty(32, batch), torch.empty(32, batch))
    elif kind.endswith("panels"):
        weight = weight_of(["sdb", "sd.", "sdb"], dtype=dtype)
        weight[128:256, 256:] = sonic.prune(torch.randn(128, 128), "90%")
        tiles = packed_as(weight, "b") if kind == "panels" else quantize(weight, kind.split()[0])
        products = PanelProducts(lay_out(tiles, CPU, compacts=True), target.precision(dtype), None)
        products.expander.slab(x, range(3), range(3))
        products._blocks(x, dtype, transposed=True)
    elif kind == "values":
        pattern = entries_of(weight_of(["de."], dtype=dtype)).pattern
        sddmm = Sddmm(pattern, pattern.census(DType.FP16), dtype, CPU, TRITON_SAMPLERS)
        sddmm(x, x.new_empty(batch, 128), dtype)
        index = torch.arange(0, 512, 8, dtype=torch.int32)
        for runs in ((1, None, None), (1, index, None), (8, None, index), (8, index, index)):
            RunCopy(Runs(x.view(-1, runs[0]), *runs[1:]))(x)
    elif kind == "attention":
        # The last two are the largest that `decode_attention.takes`.
        queries, size = {1: (1, 80), 4: (64, 128), 64: (32, 256)}[batch]
        query, key = (torch.empty(1, 2, rows, size, dtype=dtype) for rows in (queries, 256))
        split_attention.attend(query, key, key, torch.ones(1, 256, dtype=torch.bool), 0.1)
    elif kind == "tiles":
        kernel = PortableKernel(packed_as(weight_of(["sdb"] * 3, dtype=dtype), "b"), target)
        kernel.transposed(kernel(x), dtype)
    else:
        # A launch makes a constant of each size that is 1.
        shape = (1, 1) if batch == 1 else (300, 384)
        PortableKernel(quantized(*shape, kind, dtype), target)(x[:, : shape[1]])


def compiled(capability, kind, dtype_name, batch):
    target = GPUTarget("cuda", capability, 32)
    backend = make_backend(target)
    binaries = []

    def compile_only(self, programs, tensors, sizes, num_warps=4):
        compile_call(self._function, *tensors, *sizes, **self._fixed | {"num_warps": num_warps})

    def compile_call(function, *arguments, grid=None, warmup=False, **named):
        named["debug"] = False
        bind = create_function_from_signature(function.signature, function.params, backend)
        options, *source = function._pack_args(backend, named, *bind(*arguments, **named))
        Source = GluonASTSource if function.is_gluon() else ASTSource
        binaries.append(triton.compile(Source(function, *source), target, vars(options)))

    blocks._divided.cache_clear()
    with (
        patch.object(BoundKernel, "__call__", compile_only),
        patch.object(JITFunction, "run", compile_call),
        patch(
            "torch.cuda.get_device_properties", lambda _: SimpleNamespace(multi_processor_count=1)
        ),
        patch.object(blocks, "architecture_of", lambda device: f"sm_{capability}"),
        patch.object(blocks, "has_fast_fp64", lambda device: capability in (80, 90, 100)),
    ):
        multiply(kind, getattr(torch, dtype_name), batch)
    return [
        {
            "case": [capability, kind, dtype_name, binary.name],
            "shared_bytes": binary.metadata.shared,
            "instructions": sorted(set(re.findall(r"\b[a-z][\w:]*\.[\w.:]+", binary.asm["ptx"]))),
        }
        for binary in binaries
    ]


if __name__ == "__main__":
    cases = ALL if sys.argv[1] == "all" else SAMPLE
    kernels = [kernel for case in cases for kernel in compiled(*case)]
    print(json.dumps({"triton": triton.__version__, "kernels": kernels}))
