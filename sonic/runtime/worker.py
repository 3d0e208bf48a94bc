"""One of the ranks that `sonic.run` starts, and the folder through which it gets its work."""

import json
import os
import select
import sys
import threading
import traceback
import warnings
from dataclasses import asdict
from pathlib import Path

import torch
import torch.distributed as dist
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from sonic.core.errors import SonicError, SonicWarning
from sonic.kernels.sparse_tensors import coo
from sonic.planner.plan import Plan
from sonic.readers.matrix_file import MatrixFile, open_matrix
from sonic.runtime.distributed import rank_and_ranks, start_process_group
from sonic.runtime.trial import Matrix, Trial, try_out

_PLAN, _TENSORS, _RESULT = "plan.json", "tensors.safetensors", "result.json"


def write_job(folder: Path, plan: Plan, weight: Matrix | None, bias: Tensor | None) -> None:
    plan.save(folder / _PLAN)
    tensors = {"weight": weight} if isinstance(weight, Tensor) else {}
    notes = {"weight": f"{weight.path}:{weight.name}"} if isinstance(weight, MatrixFile) else None
    if isinstance(weight, Tensor) and weight.is_sparse:
        listed = weight.coalesce()
        tensors = {"weight": listed.values(), "places": listed.indices()}
    tensors = {name: tensor.cpu().contiguous() for name, tensor in tensors.items()}
    if bias is not None:
        tensors["bias"] = bias.detach().cpu().clone(memory_format=torch.contiguous_format)
    save_file(tensors, folder / _TENSORS, notes)


def read_result(folder: Path) -> tuple[Trial, list[str]]:
    """The trial, and the warnings that any rank gave."""
    result = json.loads((folder / _RESULT).read_text())
    return Trial(**result["trial"]), result["warnings"]


def join(folder: Path, device: torch.device) -> None:
    """Meets the other ranks through a file, so that no rendezvous port is opened."""
    if select.select([sys.stdin], [], [], 0)[0]:
        # Another rank may have removed the folder, and a store that waits for it stops all threads.
        _end_with_parent(folder)
    threading.Thread(target=_end_with_parent, args=(folder,), daemon=True).start()
    start_process_group(device, f"file://{folder.resolve() / 'store'}")


def _end_with_parent(folder: Path) -> None:
    """The parent writes nothing to standard input, so that is readable only once it has died."""
    os.read(sys.stdin.fileno(), 1)
    # Another program must do the removing. The main thread would make the store's file again, or
    # wait minutes for it to come back, holding the interpreter's lock.
    removal = "import shutil, sys; shutil.rmtree(sys.argv[1], ignore_errors=True); sys.exit(1)"
    os.execv(sys.executable, [sys.executable, "-P", "-c", removal, str(folder)])


def _work(folder: Path, device_type: str, kernel: str | None) -> None:
    rank, ranks = rank_and_ranks()
    device = torch.device("cuda", rank) if device_type == "cuda" else torch.device("cpu")
    join(folder, device)
    with safe_open(folder / _TENSORS, "pt") as file:
        tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        path = (file.metadata() or {}).get("weight")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", SonicWarning)
        plan = Plan.load(folder / _PLAN)
        weight = open_matrix(path) if path else tensors.get("weight")
        if (places := tensors.get("places")) is not None:
            weight = coo(places, tensors["weight"], plan.shape)
        trial = try_out(plan, weight, tensors.get("bias"), device, kernel)
    said = [[str(w.message) for w in caught if issubclass(w.category, SonicWarning)]] * ranks
    dist.all_gather_object(said, said[0])
    if rank == 0:
        messages = list(dict.fromkeys(message for each in said for message in each))
        (folder / _RESULT).write_text(json.dumps({"trial": asdict(trial), "warnings": messages}))
    dist.destroy_process_group()


if __name__ == "__main__":
    try:
        _work(Path(sys.argv[1]), sys.argv[2], sys.argv[3] or None)
    except SonicError as error:
        print(error, flush=True)
        # A normal exit could wait for ranks that are inside a collective.
        os._exit(2)
    except Exception:  # noqa: BLE001 (shown, and the parent reports it)
        traceback.print_exc()
        os._exit(1)
