"""What each rank of a job does to a few models. It writes what it saw to a file."""

import copy
import json
import os

import torch
import torch.distributed as dist

import sonic
from sonic.readers.matrix_file import MatrixFile
from tests.models.zoo import IDS, error, forced, mlp, on_meta, same_state, tiny
from tests.ranks import as_rank

KINDS = ("qwen2", "gpt2", "opt", "gpt_neox", "phi3")
GREEDY = {"max_new_tokens": 6, "do_sample": False}


def counting(name, calls):
    original = getattr(dist, name)
    setattr(dist, name, lambda *args, **kwargs: calls.append(name) or original(*args, **kwargs))


def split(kind, device, shards, calls):
    model, ids = tiny(kind), IDS.to(device)
    before, report = forced(model, "dgx-h100", shards=shards, device=device, example_inputs=(IDS,))
    before.to(device)
    calls.clear()
    found = model(ids, use_cache=True)
    seen = {
        "all_reduces": calls.count("all_reduce"),
        "planned_all_reduces": sum(phase.kind == "all_reduce" for phase in report.plan.phases),
        "error": error(found.logits, before(ids).logits),
        "cached_heads": found.past_key_values.layers[0].keys.shape[1],
        "same_tokens": model.generate(ids, **GREEDY).equal(before.generate(ids, **GREEDY)),
    }
    for one in (model, before):
        one(ids).logits.square().sum().backward()
    gradients = (one.get_input_embeddings().weight.grad for one in (model, before))
    seen["gradient_error"] = error(*gradients)
    twin, other = copy.deepcopy(model), tiny(kind, "70%").to(device)
    twin.load_state_dict(other.state_dict())
    model.load_state_dict(twin.state_dict())
    return seen | {"reloaded_error": error(model(ids).logits, other(ids).logits)}


def from_checkpoint(folder, device, ranks):
    """Also saves what the ranks share, and reopens that whole."""
    source, sizes, read = tiny("qwen2"), [], MatrixFile.__getitem__
    model, options = on_meta(source.config), {"device": device, "force": True}

    def noting(file, block):
        values = read(file, block)
        sizes.extend([values.numel()] * file.name.endswith("0.mlp.down_proj.weight"))
        return values

    MatrixFile.__getitem__ = noting
    sonic.optimize(model, "dgx-h100", shards=ranks, checkpoint=folder / "plain", **options)
    MatrixFile.__getitem__ = read
    seen = {"error": error(model(IDS.to(device)).logits, source(IDS).logits), "read": sizes}
    sonic.save(model, folder / "saved")
    whole = on_meta(source.config)
    sonic.optimize(whole, "dgx-h100", shards=1, checkpoint=folder / "saved", **options)
    return seen | {"saved_whole": same_state(whole.state_dict(), source.state_dict())}


def traced(device, ranks):
    model, x = mlp(128, 512, 128, 300), torch.randn(4, 128)
    before, report = forced(model, "dgx-h100", shards=ranks, device=device)
    backend = "inductor" if device.type == "cuda" else "aot_eager"
    with torch.no_grad():
        y = torch.compile(model, fullgraph=True, backend=backend)(held := x.to(device))
        errors = [error(y, before(x))]
        if device.type == "cuda":
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                y = model(held)
            held.mul_(2)
            graph.replay()
            errors.append(error(y, before(2 * x)))
    return {"error": max(errors), "kinds": sorted({phase.kind for phase in report.plan.phases})}


def widened(device, ranks):
    """Of three layers with irregular sizes between them: in the MLP's call, and outside it."""
    model, other = (mlp(256, 203, 307, 104, sparsity=kept).half() for kept in ("dense", "70%"))
    before, report = forced(model, "dgx-h100", shards=ranks, device=device, batch=65536)
    x = torch.randn(4, 256).half()
    errors = [error(call(x.to(device)), before(x)) for call in (model, model.forward)]
    model.load_state_dict(other.state_dict())
    errors.append(error(model(x.to(device)), other(x)))
    return {"error": max(errors), "shapes": [layer.way.shape for layer in report.layers]}


def refusals(device, rank, ranks):
    cases = {
        "one fails": {"exclude": "missing" if rank == 1 else (), "shards": ranks},
        "they differ": {"shards": ranks if rank else 1},
        "other weights": {"shards": ranks},
        "too few": {"shards": 8},
    }
    seen = {}
    for name, options in cases.items():
        model = mlp(128, 512, 128)
        model[2].weight.data *= 1 + rank * (name == "other weights")
        try:
            forced(model, "dgx-h100", device=device, **options)
        except sonic.SonicError as refusal:
            seen[name] = [str(refusal), type(model[0]).__name__]
    return seen


def main(folder, device):
    rank, ranks, calls = dist.get_rank(), dist.get_world_size(), []
    counting("all_reduce", calls)
    seen = {kind: split(kind, device, ranks, calls) for kind in KINDS[: 5 if ranks == 2 else 1]}
    seen["checkpoint"] = from_checkpoint(folder, device, ranks)
    if ranks == 2:
        seen |= {"refusals": refusals(device, rank, ranks), "traced": traced(device, ranks)}
        seen["widened"] = widened(device, ranks)
    else:
        seen["copies"] = split("gpt2", device, 2, calls)
    (folder / f"seen-{rank}.json").write_text(json.dumps(seen))
    dist.barrier()


if __name__ == "__main__":
    with as_rank(limit_s=400) as job:
        main(*job)
    os._exit(0)
