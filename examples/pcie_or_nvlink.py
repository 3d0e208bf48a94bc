"""Would NVLink pay for a pruned 70B model? Writes pcie-or-nvlink.png to a folder."""

import sys
from pathlib import Path

import sonic

here = Path(__file__).parent
model = sonic.Workload.from_model(here / "llama-2-70b", sparsity="2:4")  # reads only config.json
machines = [here / "h100-on-pcie.yaml", "dgx-h100"]
sweep = sonic.whatif(model, machines, reserve="20 GiB", vary={"batch": "1..4096:x4"})
print(sweep)
sweep.save(Path(*sys.argv[1:2], "pcie-or-nvlink.png"))
