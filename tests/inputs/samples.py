"""Provides a clean file for each reader, and reads it to a result that can be compared."""

import gzip
import io
import json
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from safetensors.torch import save
from scipy import sparse

import sonic
from sonic.io.nccl_tests import read_logs
from sonic.topologies.importers.detect import import_machine
from tests.io.test_sparse_files import MARKET, SMTX
from tests.nccl_logs import log
from tests.stored.originals import FILES, ramp
from tests.topologies.dumps import ASTRA, PAIRS, XML

NODE = sonic.Machine.load("dgx-h100")
MATRIX = ramp(3, 4, torch.float32)
CONFIG = {
    "model_type": "llama",
    "torch_dtype": "bfloat16",
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "num_hidden_layers": 1,
    "vocab_size": 100,
}
INDEX = {"metadata": {"total_size": 48}, "weight_map": {"fc.weight": "part 1.safetensors"}}


class Sample(NamedTuple):
    content: bytes
    read: Callable[[Path], object]


def machine(path):
    return sonic.Machine.load(path).definition.to_data()


def included(path):
    including = path.with_name("including.yaml")
    including.write_text(f"version: 1\nname: whole\ninclude: {path.name}\n", "utf-8")
    return machine(including)


def imported(path):
    return [line for line in import_machine(path).splitlines() if not line.startswith("name:")]


def times(path):
    logs = read_logs([path], NODE.root)
    return [(one.op, one.groups, one.nbytes, one.seconds) for one in logs.measured], logs.notes


def matrix(path):
    with warnings.catch_warnings(action="ignore"):
        found = sonic.load_matrix(path)
    if found.layout is torch.strided:
        return found.shape, found.tolist()
    found = found.to_sparse().coalesce()
    return found.shape, found.indices().tolist(), found.values().tolist()


def layers(path, sparsity="2:4"):
    found = sonic.Workload.from_model(path, sparsity=sparsity).layers
    return [(layer.name, layer.shape, layer.dtype) for layer in found]


def indexed(path):
    path.with_name("part 1.safetensors").write_bytes(save({"fc.weight": MATRIX}))
    return layers(path, None)


def plan(path, kind=sonic.Plan):
    found = kind.load(path)
    return found.explain(), found.to_dict()


def written(write):
    write(buffer := io.BytesIO())
    return buffer.getvalue()


def stored(name, read):
    return {name: Sample((FILES / name).read_bytes(), read)}


TEXT = {
    **stored("machine.yaml", machine),
    "included.yaml": Sample((FILES / "machine.yaml").read_bytes(), included),
    "topo.txt": Sample(PAIRS.encode(), imported),
    "topo.xml": Sample(XML.encode(), imported),
    "network.yml": Sample(ASTRA.encode(), imported),
    "run.log": Sample(log().encode(), times),
    "m.mtx": Sample(MARKET.encode(), matrix),
    "array.mtx": Sample(b"%%MatrixMarket matrix array real symmetric\n2 2\n1.5\n2\n-3\n", matrix),
    "m.smtx": Sample(SMTX.encode(), matrix),
    "config.json": Sample(json.dumps(CONFIG, indent=2).encode(), layers),
    "model.safetensors.index.json": Sample(json.dumps(INDEX, indent=2).encode(), indexed),
    **stored("plan.json", plan),
    **stored("plan-with-tolerance.json", plan),
    **stored("model-plan.json", lambda path: plan(path, sonic.ModelPlan)),
}
BINARY = {
    "m.mtx.gz": Sample(gzip.compress(MARKET.encode(), mtime=0), matrix),
    "w.npy": Sample(written(lambda file: np.save(file, MATRIX.numpy())), matrix),
    "w.npz": Sample(written(lambda file: np.savez(file, w=MATRIX.numpy())), matrix),
    "csr.npz": Sample(written(lambda f: sparse.save_npz(f, sparse.csr_array(MATRIX))), matrix),
    "w.pt": Sample(written(lambda file: torch.save({"fc": {"weight": MATRIX}}, file)), matrix),
    "sparse.pt": Sample(written(lambda file: torch.save(MATRIX.to_sparse(), file)), matrix),
    "w.safetensors": Sample(save({"w": MATRIX}), matrix),
    **stored("packed-weight.safetensors", matrix),
    **stored(
        "compressed-tensor.safetensors",
        lambda path: sonic.CompressedTensor.load(path).decompress().tolist(),
    ),
}
SAMPLES = TEXT | BINARY


def read(name, content, folder, saved_as=None):
    """Returns what the reader of the sample `name` makes of `content`."""
    path = folder / (saved_as or name)
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(content)
    return SAMPLES[name].read(path)
