"""What each of two ranks does to quantised models. It writes what it saw to a file."""

import json

import torch
import torch.distributed as dist

import sonic
from tests.models.each_rank import counting
from tests.models.quantized.models import WIDE, bits_of, llama, logit_error, quantized
from tests.models.zoo import IDS, head_all_reduces, on_meta, tiny
from tests.ranks import as_rank, leave_together

MODELS = {
    "int4": lambda: llama("int4"),
    "fp8-block": lambda: llama("fp8-block", "dense"),
    "narrow heads": lambda: llama("int4", num_attention_heads=8, head_dim=16),
    "phi3": lambda: quantized(tiny("phi3", **WIDE), "fp8-tensor"),
    "gpt2": lambda: quantized(tiny("gpt2", n_layer=1), "int4-g32-zp"),
}
CHECKPOINTS = ("awq", "ordered")


def split(name, folder, device, calls):
    model, reference = MODELS[name]()
    bits = bits_of(model)
    options = {"shards": 2, "device": device}
    report = sonic.optimize(model, "dgx-h100", example_inputs=(IDS,), **options)
    calls.clear()
    seen = {"error": logit_error(model, reference), "all_reduces": len(calls)}
    seen["all_reduces"] -= head_all_reduces(report.plan)
    model.load_state_dict(model.state_dict())
    sonic.save(model, folder / name)
    loaded = on_meta(model.config).half()
    sonic.optimize(loaded, "dgx-h100", checkpoint=folder / name, **options)
    seen["reloaded_error"] = logit_error(loaded, reference)
    return seen | {"same_bits": bits_of(loaded) == bits}


def from_checkpoint(checkpoint, device):
    from transformers import AutoConfig

    model = on_meta(AutoConfig.from_pretrained(checkpoint))
    sonic.optimize(model, "dgx-h100", checkpoint=checkpoint, shards=2, device=device)
    layer = model.model.layers[0].mlp.down_proj
    logits = model(IDS.to(device)).logits.float().tolist()
    return {"logits": logits, "bytes": sum(one.nbytes for one in layer.buffers())}


def different_scales(device):
    model, _ = quantized(tiny("gpt2", n_layer=1), "int8")
    layer = model.transformer.h[0].mlp.c_fc
    factor = 1 + dist.get_rank()
    state = layer.state_dict()
    layer.load_state_dict({key: one * factor for key, one in state.items() if key != "bias"}, False)
    try:
        sonic.optimize(model, "dgx-h100", shards=2, device=device)
    except sonic.SonicError as error:
        return str(error)


def main(folder, device):
    calls = []
    counting("all_reduce", calls)
    with torch.no_grad():
        seen = {name: split(name, folder, device, calls) for name in MODELS}
        seen |= {form: from_checkpoint(folder / form, device) for form in CHECKPOINTS}
        seen["different"] = different_scales(device)
    (folder / f"seen-{dist.get_rank()}.json").write_text(json.dumps(seen))
    leave_together()


if __name__ == "__main__":
    with as_rank(limit_s=400) as job:
        main(*job)
