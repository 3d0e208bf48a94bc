"""Compiles the tuned kernels with whichever Triton is first on the path, and prints what it got."""

import json
import re

import triton

from sonic.core.dtypes import DType
from sonic.kernels.tuned.compiler import compile_kernel
from sonic.kernels.tuned.configs import CONFIGS, Variant

CAPABILITIES = {"hopper": [90], "ampere": [80, 89, 120]}
OUTPUTS = [(DType.BF16, DType.FP32, 1), (DType.BF16, DType.BF16, 4), (DType.FP16, DType.FP16, 4)]

if __name__ == "__main__":
    kernels = []
    for path, configs in CONFIGS.items():
        for capability in CAPABILITIES[path]:
            for number, config in enumerate(configs):
                variant = Variant(config, *OUTPUTS[number % 3], transposed=number % 4 == 1)
                binary = compile_kernel(variant, capability)
                kernels.append(
                    {
                        "path": path,
                        "capability": capability,
                        "shared_bytes": binary.shared_bytes,
                        "instructions": sorted(
                            set(re.findall(r"\b[a-z][\w:]*\.[\w.:]+", binary.ptx))
                        ),
                    }
                )
    print(json.dumps({"triton": triton.__version__, "kernels": kernels}))
