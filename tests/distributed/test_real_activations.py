"""Compressed plans for the layers of small language models, on their own activations."""

import pytest
import torch

import sonic
from tests.hub import DISTILGPT2, SMOLLM2, downloaded
from tests.nn.operands import error, product
from tests.planner.problems import two_nodes

TEXT = (
    "The harbour master counted the boats at dusk, as she had for 31 years. Two were missing.\n\n"
    "def count(boats):\n    return sum(1 for boat in boats if boat.is_home)\n\n"
    '"They will be sheltering behind the point," she said, and lit the lamp regardless.'
)
# Blocks with very large activations, and the first and last.
BLOCKS = {
    DISTILGPT2: (".0.", ".1.", ".5."),
    SMOLLM2: (".0.", ".11.", ".12.", ".29."),
}


@pytest.fixture(scope="module", params=BLOCKS)
def layers(request):
    """Each linear layer's name, and its weight, bias and input in fp16."""
    transformers, folder, found = pytest.importorskip("transformers"), downloaded(request.param), {}
    model = transformers.AutoModel.from_pretrained(folder, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    for name, module in model.named_modules():
        is_linear, is_conv = isinstance(module, torch.nn.Linear), type(module).__name__ == "Conv1D"
        if (is_linear or is_conv) and any(block in name for block in BLOCKS[request.param]):

            def keep(module, inputs, name=name, is_conv=is_conv):
                weight, bias = module.weight.T if is_conv else module.weight, module.bias
                tensors = weight, bias, inputs[0][0]
                found[name] = [t if t is None else t.detach().half().contiguous() for t in tensors]

            module.register_forward_pre_hook(keep)
    with torch.no_grad():
        model(tokenizer(TEXT, return_tensors="pt").input_ids)
    return found


@pytest.mark.filterwarnings("ignore::sonic.SonicWarning")
@pytest.mark.parametrize(
    ("data", "tolerance"),
    [
        ("all", 2e-2),
        pytest.param("one", 2e-2, marks=pytest.mark.slow),
        pytest.param(("sharded", "all"), 2e-2, marks=pytest.mark.slow),
        pytest.param("one", 1e-2, marks=pytest.mark.slow),
    ],
)
def test_every_layer_is_within_the_tolerance_despite_its_outliers(layers, data, tolerance):
    machine, plans, errors = two_nodes(ethernet="100 Mb/s"), {}, {}
    assert max(x.abs().max() / x.abs().median() for *_, x in layers.values()) > 100
    for name, (weight, bias, x) in layers.items():
        if weight.shape not in plans:
            work, options = sonic.Workload.matmul(weight.shape), {"shards": 4, "data": data}
            plans[weight.shape] = sonic.plan(
                work, machine, batch=len(x), tolerance=tolerance, **options
            )
        assert plans[weight.shape].compressed
        y = sonic.build(plans[weight.shape], weight, bias, device="cpu")(x)
        errors[name] = error(y, product(x, weight, bias))
    assert 1e-3 < max(errors.values()) < tolerance, errors
