"""Prunes one layer of SmolLM2-135M-Instruct to 2:4, and runs it on this computer.

    python examples/smollm2_layer.py [model.safetensors]

Without a path it downloads the model (270 MB), which needs sonic-planner[models].
"""

import sys

import sonic

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LAYER = "model.layers.0.mlp.up_proj.weight"

if len(sys.argv) > 1:
    path = sys.argv[1]
else:
    from huggingface_hub import hf_hub_download

    path = hf_hub_download(MODEL, "model.safetensors")

dense = sonic.load_matrix(f"{path}:{LAYER}")
weight = sonic.prune(dense, "2:4")
mosaic = sonic.pack(weight)
print(f"{LAYER}: {mosaic}")
print(f"Pruning keeps {weight.float().norm() / dense.float().norm():.0%} of its norm.")
print(f"Packed, it takes {mosaic.nbytes / dense.nbytes:.0%} of its bytes.")

result = sonic.run(sonic.plan(mosaic, "local", batch=16), mosaic)
print(result)
raise SystemExit(not result.correct)
