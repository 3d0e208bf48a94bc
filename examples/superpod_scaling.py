"""How far does one large layer scale on a SuperPOD? Writes superpod-scaling.png to a folder."""

import sys
from pathlib import Path

import sonic

# The first MLP matrix of a model the size of GPT-3, while generating and while reading a prompt.
layer = sonic.Workload.matmul((49152, 12288), sparsity="2:4")
sweep = sonic.whatif(
    layer, "h100-superpod", data="sharded", vary={"batch": [16, 8192], "shards": "1..256"}
)
print(sweep)
sweep.save(Path(*sys.argv[1:2], "superpod-scaling.png"))
