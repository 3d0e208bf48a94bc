"""What each rank of a job does to a few models. It writes what it saw to a file."""

import copy
import json
import os
import sys
from unittest import mock

import torch
import torch.distributed as dist
from safetensors.torch import save_file

import sonic
from sonic.io.matrix_file import MatrixFile
from tests.models.random_graphs import worst_errors
from tests.models.zoo import IDS, error, forced, head_all_reduces, mlp, on_meta, same_state, tiny
from tests.ranks import as_rank, leave_together

KINDS = ("qwen2", "gpt2", "opt", "gpt_neox", "phi3", "llama", "qwen3", "gemma3_text")
GREEDY = {"max_new_tokens": 6, "do_sample": False}


def counting(name, calls):
    original = getattr(dist, name)
    setattr(dist, name, lambda *args, **kwargs: calls.append(name) or original(*args, **kwargs))


def split(kind, device, shards, calls):
    model, ids = tiny(kind), IDS.to(device)
    model.config.name_or_path = f"/copies/{dist.get_rank()}"
    before, report = forced(model, "dgx-h100", shards=shards, device=device, example_inputs=(IDS,))
    before.to(device)
    calls.clear()
    found = model(ids, use_cache=True)
    seen = {
        "all_reduces": calls.count("all_reduce"),
        "head_all_reduces": head_all_reduces(report.plan),
        "planned_all_reduces": report.plan.collectives["all_reduce"],
        "error": error(found.logits, before(ids).logits),
        "cached_heads": found.past_key_values.layers[0].keys.shape[1],
        "same_tokens": model.generate(ids, **GREEDY).equal(before.generate(ids, **GREEDY)),
    }
    for one in (model, before):
        one(ids).logits.square().sum().backward()
    expected = {name: parameter.grad for name, parameter in before.named_parameters()}
    seen["gradient_error"] = max(error(p.grad, expected[n]) for n, p in model.named_parameters())
    seen["whole_state"] = same_state(model.state_dict(), before.state_dict())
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
    return {"error": max(errors), "kinds": sorted(report.plan.collectives)}


def widened(device, ranks):
    """Of three layers with irregular sizes between them: in the MLP's call, and outside it."""
    model, other = (mlp(256, 203, 307, 104, sparsity=kept).half() for kept in ("dense", "70%"))
    before, report = forced(model, "dgx-h100", shards=ranks, device=device, batch=65536)
    x = torch.randn(4, 256).half()
    errors = [error(call(x.to(device)), before(x)) for call in (model, model.forward)]
    model.load_state_dict(other.state_dict())
    errors.append(error(model(x.to(device)), other(x)))
    return {"error": max(errors), "shapes": [layer.sharding.shape for layer in report.layers]}


def at_a_wide_batch(device, shards):
    """Runs layers that stand alone, and then a group, as they are planned for 65,536 rows."""
    seen = {"errors": [], "plans": []}
    for activation in (lambda: torch.nn.Softmax(-1), torch.nn.ReLU):
        model = mlp(128, 512, 128, sparsity="dense", activation=activation)
        before, report = forced(model, "dgx-h100", shards=shards, device=device, batch=65536)
        before.to(device)
        last = report.plan.operators[-1].layout
        wide = 2 * max(one.layout.chunk_rows or 0 for one in report.plan.operators) + 3
        seen["plans"].append([str(last.mesh), len(last.chunks(wide))])
        torch.compiler.reset()
        compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
        for call, rows in [(model, wide), (model, 1), (compiled, 6), (compiled, 9)]:
            x = torch.randn(rows, 128, generator=torch.Generator().manual_seed(0)).to(device)
            found, expected = (one(x.requires_grad_()) for one in (call, before))
            gradients = (torch.autograd.grad(y.square().sum(), x)[0] for y in (found, expected))
            seen["errors"] += [error(found, expected), error(*gradients)]
        assert same_state(model.state_dict(), before.state_dict())
    return seen


def looked_into(device, ranks):
    """Errors where a caller sees all heads or hidden features, of which each rank has a part."""
    model, ids = tiny("llama", attn_implementation="eager"), IDS.to(device)
    before, _ = forced(model, "dgx-h100", shards=ranks, device=device)
    both = model, before.to(device)
    masks = torch.randn(2, 8, 7, 7, generator=torch.Generator().manual_seed(0)).to(device)
    seen = {
        "weights": error(*(one(ids, output_attentions=True).attentions[1] for one in both)),
        "masks": error(*(one(ids, attention_mask=masks).logits for one in both)),
    }
    with torch.no_grad():
        seen["joined weights"] = error(
            *(m(ids, output_attentions=True).attentions[1] for m in both)
        )
        caches = [before(ids).past_key_values for _ in both]
        steps = (
            one(ids, past_key_values=cache).logits for one, cache in zip(both, caches, strict=True)
        )
        seen["whole cache"] = error(*steps)
    caches = [one(ids).past_key_values for one in both]
    steps = (
        m(ids, past_key_values=c, output_attentions=True) for m, c in zip(both, caches, strict=True)
    )
    seen["own cache"] = error(*(step.logits for step in steps))
    for name, shape in (("mask gradient", (2, 1, 7, 7)), ("head mask gradient", (2, 8, 7, 7))):
        mask = masks[: shape[0], : shape[1]].clone().requires_grad_()
        losses = (one(ids, attention_mask=mask).logits.square().sum() for one in both)
        seen[name] = error(*(torch.autograd.grad(loss, mask)[0] for loss in losses))
    for one in both:
        one.model.layers[0].mlp.act_fn.register_forward_hook(lambda _, __, y: y.softmax(-1))
        one.model.layers[1].self_attn.o_proj.register_forward_pre_hook(lambda _, x: x[0].flip(-1))
    return seen | {"hooks": error(*(one(ids).logits for one in both))}


def hooked_outside(device, rank, ranks):
    """A hook on an attention that reads its weights, and one that only rank 0 has."""
    model, ids = tiny("llama", attn_implementation="eager"), IDS.to(device)
    before, _ = forced(model, "dgx-h100", shards=ranks, device=device)
    weights = []
    for one in (model, before.to(device)):
        one.model.layers[0].self_attn.register_forward_hook(lambda *y: weights.append(y[2][1] + 0))
    if rank == 0:
        model.model.layers[1].self_attn.register_forward_hook(lambda *_: None)
    return max(error(model(ids).logits, before(ids).logits), error(*weights))


def patched_later(device, ranks):
    """An attention function that mixes heads is registered after the rewrite."""
    before, _ = forced(model := tiny("llama"), "dgx-h100", shards=ranks, device=device)
    functions = sys.modules[type(model).__module__].ALL_ATTENTION_FUNCTIONS
    plain = functions["sdpa"]
    functions["sdpa"] = lambda *args, **kwargs: (plain(*args, **kwargs)[0].flip(2), None)
    found = error(*(one.to(device)(IDS.to(device)).logits for one in (model, before)))
    del functions["sdpa"]
    return found


def unseeded(device, rank, ranks):
    """What each rank draws, though each has a seed of its own."""
    model, ids = tiny("gpt2"), IDS.to(device)
    torch.manual_seed(rank)
    forced(model, "dgx-h100", shards=ranks, device=device)
    seen = {"dropout": model.train()(ids).logits.tolist()}
    torch.manual_seed(rank)
    seen["tokens"] = model.eval().generate(ids, max_new_tokens=6, do_sample=True).tolist()
    torch.manual_seed(rank)
    model.resize_token_embeddings(70, mean_resizing=False)
    return seen | {"resized": model(ids + 6).logits.tolist()}


def saved_pretrained(folder, device, rank, ranks):
    """First by all ranks, and then by rank 0 alone, into a folder that does not exist."""
    before, _ = forced(model := tiny("llama"), "dgx-h100", shards=ranks, device=device)
    model.save_pretrained(folder / "pretrained")
    dist.barrier()
    reopened = type(model).from_pretrained(folder / "pretrained")
    seen = {"whole": same_state(reopened.state_dict(), before.state_dict())}
    if rank == 0:
        with mock.patch.dict(os.environ, SONIC_TIMEOUT="0.2"):
            try:
                model.save_pretrained(folder / "alone")
            except sonic.SonicError as refusal:
                seen["refusal"] = str(refusal)
    dist.barrier()
    return seen | {"wrote_alone": (folder / "alone").exists()}


def loaded_apart(device, rank, ranks):
    before, _ = forced(model := mlp(128, 512, 128), "dgx-h100", shards=ranks, device=device)
    before[2].weight.data[77, 301] += rank
    try:
        model.load_state_dict(before.state_dict())
    except sonic.SonicError as refusal:
        return str(refusal)
    return "loaded"


def refusals(folder, device, rank, ranks):
    cases = {
        "one fails": {"exclude": "missing" if rank == 1 else (), "shards": ranks},
        "they differ": {"shards": ranks if rank else 1},
        "other weights": {"shards": ranks},
        "other files": {"shards": ranks, "checkpoint": folder / f"own-{rank}.safetensors"},
        "too few": {"shards": 8},
    }
    seen, state = {}, mlp(128, 512, 128).state_dict()
    state["2.weight"][77, 301] += rank
    save_file(state, cases["other files"]["checkpoint"])
    for name, options in cases.items():
        model = mlp(128, 512, 128)
        model[2].weight.data[77, 301] += rank * (name == "other weights")
        try:
            forced(model, "dgx-h100", device=device, **options)
        except sonic.SonicError as refusal:
            seen[name] = [str(refusal), type(model[0]).__name__]
    unlike = {
        name: mlp(128, 512, 128) for name in ("other buffers", "other classes", "other slopes")
    }
    unlike["other buffers"].register_buffer("scale", torch.tensor(rank), persistent=False)
    unlike["other classes"][1] = torch.nn.SiLU() if rank else torch.nn.Mish()
    unlike["other slopes"][1] = torch.nn.LeakyReLU(0.1 + rank)
    unlike["other configs"] = tiny("llama", rms_norm_eps=1e-6 + rank)
    for name, model in unlike.items():
        try:
            forced(model, "dgx-h100", device=device, shards=ranks)
        except sonic.SonicError as refusal:
            first = next(one for one in model.modules() if hasattr(one, "in_features"))
            seen[name] = [str(refusal), type(first).__name__]
    return seen


def main(folder, device):
    rank, ranks, calls = dist.get_rank(), dist.get_world_size(), []
    counting("all_reduce", calls)
    seen = {kind: split(kind, device, ranks, calls) for kind in KINDS[: None if ranks == 2 else 1]}
    seen["checkpoint"] = from_checkpoint(folder, device, ranks)
    if ranks == 2:
        seen |= {"refusals": refusals(folder, device, rank, ranks), "traced": traced(device, ranks)}
        seen["widened"] = widened(device, ranks)
        seen["wide"] = at_a_wide_batch(device, ranks)
        seen["looked_into"] = looked_into(device, ranks)
        seen["loaded_apart"] = loaded_apart(device, rank, ranks)
        seen["looked_into"]["outer hooks"] = hooked_outside(device, rank, ranks)
        seen["looked_into"]["patched"] = patched_later(device, ranks)
        seen["unseeded"] = unseeded(device, rank, ranks)
        seen["random"] = [worst_errors(seed, device, shards=ranks)[:2] for seed in range(20, 28)]
        # Last, since it leaves rank 0 one rendezvous ahead.
        seen["saved_pretrained"] = saved_pretrained(folder, device, rank, ranks)
    else:
        seen["copies"] = split("gpt2", device, 2, calls)
    (folder / f"seen-{rank}.json").write_text(json.dumps(seen))
    leave_together()


if __name__ == "__main__":
    with as_rank(limit_s=400) as job:
        main(*job)
