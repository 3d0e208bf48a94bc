import torch

import sonic
from sonic.bench.model import decode
from sonic.bench.model.llama import Llama, Shape
from tests.models.zoo import error

SMALL = Shape(layers=2, hidden=128, wide=256, heads=4, vocabulary=64)


def test_the_decoder_gives_the_same_logits_fused_by_hand_and_by_sonic():
    torch.manual_seed(0)
    model, inputs = Llama(SMALL).eval(), decode._inputs(SMALL, 3, torch.device("cpu"))
    fused = Llama(SMALL).eval()
    fused.load_state_dict(sonic.prune_(model, "2:4").state_dict())
    for block in fused.blocks:
        block.fuse_by_hand()
    with torch.no_grad():
        expected = model(*inputs)
        report = sonic.optimize(
            model, "dgx-h100", shards=1, force=True, device="cpu", example_inputs=inputs
        )
        assert [len(layers) for layers in report.plan.launches[:4]] == [3, 1, 2, 1]
        assert max(error(one(*inputs), expected) for one in (model, fused)) < 3e-3
