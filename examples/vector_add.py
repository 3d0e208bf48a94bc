"""Should eight GPUs share a vector addition? Writes vector-add.png to a folder."""

import sys
from pathlib import Path

import sonic

# Both vectors start on one GPU, and their sum must end there.
add = sonic.Workload.elementwise(100_000_000, op="add")
sweep = sonic.whatif(
    add, "dgx-h100", data="one", vary={"node.link.bandwidth": "450GB/s..15TB/s:x2"}
)
print(sweep)
sweep.save(Path(*sys.argv[1:2], "vector-add.png"))
