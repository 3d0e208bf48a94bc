"""What each rank of test_symmetric.py does, on a shared GPU or on CPUs with a stand-in.

Usage: STAGES=NAMES symmetric_ranks.py FOLDER DEVICE
"""

import hashlib
import json
import os
import time
import warnings
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from datetime import timedelta
from unittest import mock

import torch
import torch.distributed as dist
import torch.distributed._symmetric_memory as symmetric

import sonic
from sonic.api.peer_profile import profile_peers
from sonic.distributed.autograd import FeatureShards
from sonic.distributed.groups import rank_group_of, whole_job
from sonic.distributed.methods import SIZES, methods_of
from sonic.distributed.symmetric import autotune, memory
from sonic.distributed.symmetric.buffers import PeerBuffers, Place, Shot
from sonic.kernels.gemm.interface import torch_dtype
from tests.nn.operands import error, mixed_weight, random
from tests.planner.problems import plan_with
from tests.ranks import as_rank, leave_together

SHORT_WAIT_S = 0.3


def layer_for(device, splits, shape=(384, 512), dtype=torch.float16, *, chunk_rows=None, **options):
    """Returns a layer, and the same product in float64."""
    weight, bias = mixed_weight(*shape, dtype), random(shape[0], dtype=dtype)
    machine = options.pop("machine", None) or sonic.Machine.load("dgx-h100")
    data = options.pop("data", "all")
    plan = plan_with(
        weight, splits, machine=machine.select(range(dist.get_world_size())), data=data
    )
    plan = replace(plan, layout=replace(plan.layout, chunk_rows=chunk_rows))
    layer = sonic.build(plan, weight, bias, device=device, **options)
    return layer, lambda x: x.cpu().double() @ weight.double().T + bias.double()


def bits(y):
    return hashlib.sha256(y.detach().cpu().contiguous().view(torch.uint8).numpy()).hexdigest()


@contextmanager
def launches():
    """Records each symmetric kernel, and whether it had to copy this rank's part."""
    seen, run = [], PeerBuffers._run

    def spy(self, shot, own, *rest):
        own_buffer = self.buffers[self.rank]
        seen.append([shot, not 0 <= own.data_ptr() - own_buffer.data_ptr() < len(own_buffer)])
        run(self, shot, own, *rest)

    with mock.patch.object(PeerBuffers, "_run", spy):
        yield seen


def observed(layer, exact, x, call=None):
    with launches() as seen:
        y = layer.gather((call or layer)(layer.scatter(x.to(layer.device))))
    return {"error": error(y, exact(x)), "bits": bits(y), "launches": seen}


def layers(device, ranks):
    """Runs each kind of split, and records its kernels."""
    tuned = {"kernel": "hopper"} if is_hopper(device) else {}
    mixed = tuned if dist.get_rank() else {"kernel": "dense"}
    cases = {
        "sum": ({"cols": ranks}, {}, tuned),
        "dense sum": (
            {"cols": ranks},
            {"dtype": torch.float32, "shape": (40, 64 * ranks)},
            {"kernel": "dense"},
        ),
        "odd sum": ({"cols": ranks}, {"shape": (333, 512)}, {"kernel": "dense"}),
        "gather": ({"rows": ranks}, {"shape": (640, 256)}, tuned),
        "mixed gather": ({"rows": ranks}, {"shape": (640, 256)}, mixed),
        "odd gather": ({"rows": ranks}, {"shape": (515, 256)}, {"kernel": "dense"}),
        "batch gather": ({"batch": ranks}, {}, {"kernel": "dense"}),
        "sharded": ({"rows": ranks}, {"shape": (512, 512), "data": "sharded"}, {"kernel": "dense"}),
        "chunks": ({"cols": ranks}, {"chunk_rows": 3}, {"kernel": "dense"}),
    }
    if ranks == 4:
        cases["grid"] = ({"rows": 2, "cols": 2}, {}, tuned)
    built = {name: layer_for(device, s, **a, **b) for name, (s, a, b) in cases.items()}
    found = {}
    for name, (layer, exact) in built.items():
        x = random(7, layer.in_features, dtype=torch_dtype(layer.layout.dtype))
        found[name] = observed(layer, exact, x) | {"collectives": layer.collectives}
        found[name]["kernel"] = layer.kernel
    for name in ("sum", "gather"):
        layer, exact = built[name]
        x = random(2, 3, layer.in_features, dtype=torch.float16)
        found[f"{name} of three axes"] = observed(layer, exact, x)
        found[f"{name} of nothing"] = list(layer(x[:0].to(device)).shape)
    layer, exact = built["gather"]
    x = random(5, layer.in_features, dtype=torch.float16).to(device).requires_grad_()
    with launches() as seen:
        layer(x).sum().backward()
    wide = x.detach().cpu().double().requires_grad_()
    exact(wide).sum().backward()
    found["gradient"] = {"error": error(x.grad, wide.grad), "bits": bits(x.grad), "launches": seen}
    found["skewed"] = skewed(
        device, [built[name] for name in ("sum", "gather", "chunks", "odd sum")]
    )
    return found


def is_hopper(device):
    return device.type == "cuda" and torch.cuda.get_device_capability(device) == (9, 0)


def skewed(device, built):
    """Returns the worst error of calls in a row, or of a graph's replays, as ranks lag in turn."""
    inputs = [random(7, layer.in_features, dtype=torch.float16).to(device) for layer, _ in built]

    def call():
        return [layer(x) for (layer, _), x in zip(built, inputs, strict=True)]

    if device.type == "cuda":
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            outputs = call()
    kept = []
    for turn in range(3):
        for x in inputs:
            x.add_(0.25)
        if turn % dist.get_world_size() == dist.get_rank():
            time.sleep(0.02)
        if device.type == "cuda":
            graph.replay()
        else:
            outputs = call()
        kept += zip(built, map(torch.clone, inputs), map(torch.clone, outputs), strict=True)
    return max(error(y, exact(x)) for (_, exact), x, y in kept)


def model(device, ranks):
    """Runs a tensor-parallel pair, plain and compiled."""
    torch.manual_seed(0)
    linears = [torch.nn.Linear(128, 512), torch.nn.ReLU(), torch.nn.Linear(512, 128)]
    net = torch.nn.Sequential(*linears).half()
    x = random(5, 128, dtype=torch.float16)
    wanted = linears[2].float()(linears[0].float()(x.float()).relu()).detach().double()
    machine = sonic.Machine.load("dgx-h100").select(range(ranks))
    sonic.optimize(net.half(), machine, shards=ranks, device=device)
    found = {}
    compiled = torch.compile(net, backend="aot_eager", fullgraph=True)
    for name, call in {"plain": net, "compiled": compiled}.items():
        with torch.no_grad(), launches() as seen:
            y = call(x.to(device))
        found[name] = {"error": error(y, wanted), "bits": bits(y), "launches": seen}
    gather = FeatureShards.of_widths(whole_job(), range(5, 5 + ranks)).gather
    compiled = torch.compile(gather, backend="aot_eager", fullgraph=True, dynamic=True)
    whole = random(3, sum(range(5, 5 + ranks)))
    with launches() as seen:
        y = compiled(whole.split(list(range(5, 5 + ranks)), 1)[dist.get_rank()].to(device))
    found["compiled gather"] = {"error": error(y, whole), "bits": bits(y), "launches": seen}
    return found


def choice(device, ranks):
    """Builds on a new group each time, and returns what the ranks chose and said."""

    def outcome(setting="auto", **options):
        group = dist.new_group(list(range(ranks)))
        os.environ["SONIC_COLLECTIVES"] = setting
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            try:
                for _ in range(2):
                    layer, exact = layer_for(
                        device, {"cols": ranks}, group=group, kernel="dense", **options
                    )
            except sonic.SonicError as refusal:
                return str(refusal)
        found = observed(layer, exact, random(3, 512, dtype=torch.float16))
        said = [str(one.message) for one in caught if "symmetric" in str(one.message)]
        choices = methods_of(group).choices.get(torch.float16, {})
        return found | {"collectives": layer.collectives, "said": said, "choices": choices}

    def on_last_rank(owner, name, replacement):
        is_last = dist.get_rank() == ranks - 1
        return mock.patch.object(owner, name, replacement if is_last else getattr(owner, name))

    def no_memory(device):
        raise torch.OutOfMemoryError("out of memory")

    real_sum, real_map = PeerBuffers.all_reduce, memory._map

    def unmapped(own, group):
        buffers, rank, multicast = real_map(own, group)
        return (
            [b if n == rank else torch.empty_like(b) for n, b in enumerate(buffers)],
            rank,
            multicast,
        )

    def timed(backend_s, multicast_s=7):
        """The last rank alone finds one shot slow. Two shots are quick but at the largest size."""

        def made_up(call, *_, **__):
            shot = call.args[0] if isinstance(call.args[0], Shot) else None
            is_large = shot is Shot.TWO_SHOT and call.args[1].nbytes == SIZES[-1]
            one_shot_s = 9 if dist.get_rank() == ranks - 1 else 1
            seconds = {Shot.ONE_SHOT: one_shot_s, Shot.TWO_SHOT: 2, Shot.MULTICAST: multicast_s}
            is_push = isinstance(call.args[-1], Place)
            return mock.Mock(median=8 if is_large or is_push else seconds.get(shot, backend_s)), 0

        return mock.patch.object(autotune, "time_each", made_up)

    no_peers = sonic.Machine.load("dgx-h100").with_values({"node.link.peer_to_peer": False})
    found = {
        "nccl": outcome("nccl"),
        "no peers": outcome(machine=no_peers),
        "no peers on one rank": outcome(machine=no_peers if dist.get_rank() else None),
        "mistyped": outcome("symetric"),
        "differing": outcome("nccl" if dist.get_rank() else "auto"),
    }
    patches = {
        "timed": timed(5),
        "timed with noise": timed(5, multicast_s=1.9),
        "timed anew": timed(5, multicast_s=1.5),
        "slower": timed(0.5),
        "no memory": on_last_rank(memory, "_allocate", no_memory),
        "no room": on_last_rank(autotune, "_ROOM_BYTES", 1 << 60),
        "unmapped": on_last_rank(memory, "_map", unmapped),
        "wrong": on_last_rank(PeerBuffers, "all_reduce", lambda *given: real_sum(*given) + 64),
        "other host": on_last_rank(memory, "_locate", lambda _: memory._Location("there", "b", [])),
    }
    for name, patch in patches.items():
        with patch:
            found[name] = outcome()
    with timed(5):
        [profile] = profile_peers(device, [ranks])
    found["profile"] = vars(profile) | {"text": str(profile)}
    os.environ["SONIC_COLLECTIVES"] = "symmetric"
    return found


def timed_choice(device, ranks):
    """Builds as a user would: with real timing, and then on ranks that torch sees share a GPU."""
    found = {}
    for name, overlaps in {"timed": "1", "shared": "0"}.items():
        settings = {"SONIC_COLLECTIVES": "", "TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES": overlaps}
        # Ranks that share a GPU take milliseconds for each call.
        few_runs = mock.patch.multiple(autotune, _RUNS=1, _WARMUPS=1)
        group = dist.new_group(list(range(ranks)))
        with (
            mock.patch.dict(os.environ, settings),
            few_runs,
            warnings.catch_warnings(record=True) as caught,
        ):
            warnings.simplefilter("always")
            layer, exact = layer_for(device, {"cols": ranks}, group=group, kernel="dense")
        found[name] = observed(layer, exact, random(3, 512)) | {
            "said": " ".join(str(one.message) for one in caught),
            "choices": methods_of(group).choices.get(torch.float16),
        }
    return found


def handle_exchanges(device, ranks):
    """Shares memory among all ranks but the last, then among all, and then with one failing."""

    def outcome(size):
        group = dist.new_group(list(range(size)), timedelta(seconds=20))
        if dist.get_rank() >= size:
            return None
        try:
            return len(memory.share_memory(rank_group_of(group), group, device).buffers)
        except memory.Unavailable as problem:
            return str(problem)

    found = {"some": outcome(ranks - 1), "all": outcome(ranks)}
    failing = mock.patch.object(symmetric, "rendezvous", side_effect=OSError("no socket"))
    began = time.monotonic()
    with failing if dist.get_rank() == 1 else nullcontext():
        found["failing"] = outcome(ranks)
    return found | {"seconds": time.monotonic() - began, "after": outcome(ranks)}


def moved(device, ranks):
    """Runs layers on the CPU beside one on a GPU, in a group that serves both."""
    group = dist.new_group(list(range(ranks)), backend="cpu:gloo,cuda:nccl")
    on_gpu, _ = layer_for(device, {"cols": ranks}, group=group, kernel="dense")
    found = {}
    for axis in ("cols", "rows"):
        layer, exact = layer_for(device, {axis: ranks}, group=group, kernel="dense")
        found[axis] = observed(layer.cpu(), exact, random(3, 512, dtype=torch.float16))
    layer_for(torch.device("cpu"), {"cols": ranks}, group=group, kernel="dense")
    return found | {"collectives": [on_gpu.collectives, layer.collectives]}


def death(device, ranks):
    """Returns what a rank sees, and when, if its peer never makes the call. A GPU is then lost."""
    group = dist.new_group(list(range(ranks)), timedelta(seconds=60))
    layer, _ = layer_for(device, {"cols": ranks}, group=group, kernel="dense")
    buffers = methods_of(group).buffers
    found = {"limit_s": buffers._leading[-1] / 1e9}
    buffers._leading = (*buffers._leading[:-1], int(SHORT_WAIT_S * 1e9))
    began = time.monotonic()
    try:
        if dist.get_rank() == 0:
            layer(random(3, 512, dtype=torch.float16).to(device)).cpu()
    except Exception as failure:  # noqa: BLE001 (the interpreter and CUDA raise their own)
        found["error"] = str(failure)
    return found | {"seconds": time.monotonic() - began}


def main(folder, device):
    rank, ranks = dist.get_rank(), dist.get_world_size()
    os.environ["SONIC_CACHE"] = str(folder / "cache")
    os.environ["SONIC_COLLECTIVES"] = "symmetric"
    os.environ["TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES"] = "1"
    stages = [globals()[name] for name in os.environ["STAGES"].split()]
    if device.type == "cpu":
        from tests.distributed import stand_in

        stand_in.install(folder)
    with (folder / f"seen-{rank}.jsonl").open("w") as file:
        for stage in stages:
            print(json.dumps([stage.__name__, stage(device, ranks)]), file=file, flush=True)
    # Nothing that needs the GPU can follow the last stage, and NCCL's end does.
    leave_together()


if __name__ == "__main__":
    with as_rank(limit_s=400) as job:
        main(*job)
