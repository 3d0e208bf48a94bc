"""A rewritten model among the rest of PyTorch, on the CPU and on a GPU."""

import copy
import io
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import sonic
from sonic.kernels.gemm.dispatch import Product
from sonic.kernels.mosaic.tiled import Chunk
from tests.models.zoo import IDS, by_name, error, forced, mlp, rewritten, same_state, tiny

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
GREEDY = {"max_new_tokens": 8, "do_sample": False}


@pytest.fixture(params=DEVICES)
def device(request):
    return request.param


@pytest.fixture
def launches(monkeypatch):
    calls, multiply = [], Product.forward
    monkeypatch.setattr(Product, "forward", lambda *given: calls.append(1) or multiply(*given))
    return calls


@pytest.mark.parametrize("kind", ["llama", "qwen2", "gpt2", "opt", "phi3"])
def test_generate_gives_the_same_tokens(kind, device):
    before, report = forced(model := tiny(kind), device=device, example_inputs=(IDS,))
    assert len(rewritten(report)) >= 8
    ids = IDS.to(device)
    assert model.generate(ids, **GREEDY).equal(before.to(device).generate(ids, **GREEDY))


def test_t5_may_ask_for_its_weights_dtype_at_no_cost(recwarn):
    inputs = {"input_ids": IDS, "decoder_input_ids": IDS}
    before, report = forced(model := tiny("t5"), example_inputs=inputs)
    assert "encoder.block.0.layer.1.DenseReluDense.wo" in rewritten(report)
    assert error(model(**inputs).logits, before(**inputs).logits) < 1e-5
    assert not [one for one in recwarn if one.category is sonic.SonicWarning]


def test_projections_of_one_input_share_a_launch(launches):
    _, report = forced(model := tiny("qwen2"))
    assert [len(layers) for layers in report.plan.launches] == [3, 1, 2, 1] * 2 + [1]
    launches.clear()
    with torch.inference_mode():
        model(IDS)
    assert len(launches) == 8


def test_a_shared_launch_never_serves_a_stale_result():
    before, _ = forced(model := tiny("qwen2"))
    ours, theirs = (one.model.layers[0].self_attn for one in (model, before))
    x, other = torch.randn(2, 3, 128)
    assert error(ours.v_proj(x), theirs.v_proj(x)) < 1e-5
    ours.q_proj(x)
    assert error(ours.k_proj(other), theirs.k_proj(other)) < 1e-5
    x.mul_(2)
    assert error(ours.k_proj(x), theirs.k_proj(x)) < 1e-5


def test_a_shared_result_may_be_changed_in_place_under_autograd():
    before, _ = forced(model := tiny("olmo", clip_qkv=0.1))
    assert error(model(IDS[1:, :1]).logits, before(IDS[1:, :1]).logits) < 1e-5


def test_threads_may_share_a_model():
    before, _ = forced(model := tiny("llama"))
    inputs = [(IDS + shift) % 64 for shift in range(12)]
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda ids: model(ids).logits, inputs))
    assert max(error(y, before(x).logits) for x, y in zip(inputs, found, strict=True)) < 1e-5


@pytest.mark.parametrize("kind", ["qwen2", "gpt2"])
def test_a_state_dict_goes_both_ways(kind, device):
    before, _ = forced(model := tiny(kind), device=device)
    assert same_state(model.state_dict(), before.state_dict())
    other = tiny(kind, "70%")
    model.load_state_dict(other.state_dict())
    assert same_state(model.state_dict(), other.state_dict())
    assert error(model(IDS.to(device)).logits, other(IDS).logits) < 1e-5


def test_a_layer_of_a_shared_launch_unpacks_only_its_own_tiles(device, monkeypatch):
    model, unpacked, unpack = tiny("llama", "dense", intermediate_size=200).half(), [], Chunk.unpack
    block = model.model.layers[0].mlp
    sonic.prune_(block.gate_proj, "2:4")
    sonic.prune_(block.up_proj, "80%")
    before, report = forced(model, device=device, batch=1)
    assert by_name(report)["model.layers.0.mlp.up_proj"].launch.endswith("gate_proj")
    assert same_state(model.state_dict(), before.state_dict())
    monkeypatch.setattr(Chunk, "unpack", lambda one: unpacked.append(one.format) or unpack(one))
    block.gate_proj.state_dict()
    assert set(unpacked) == {"2:4"}


def test_a_state_dict_that_does_not_fit_is_refused_as_torch_would():
    forced(model := mlp(128, 128))
    state = model.state_dict()
    result = model.load_state_dict({"0.weight": state["0.weight"], "0.x": state["0.bias"]}, False)
    assert (result.missing_keys, result.unexpected_keys) == (["0.bias"], ["0.x"])
    with pytest.raises(RuntimeError, match=r"0.weight has shape \(4, 4\)"):
        model.load_state_dict(state | {"0.weight": torch.zeros(4, 4)})


def test_a_shallow_copy_of_a_block_runs_with_its_own_attributes():
    before, _ = forced(model := tiny("llama"))
    twins = [copy.copy(one.model.layers[0].mlp) for one in (model, before)]
    for twin in twins:
        twin._modules = twin._modules | {"act_fn": nn.Softmax(-1)}
    x = torch.randn(3, 128)
    assert error(*(twin(x) for twin in twins)) < 1e-5
    assert isinstance(twins[0], type(twins[1]))


def test_a_copy_is_independent(device):
    before, _ = forced(model := tiny("llama"), device=device)
    file = io.BytesIO()
    torch.save(model, file)
    copies = copy.deepcopy(model), torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    model.load_state_dict(tiny("llama", "90%").state_dict())
    del model
    for one in copies:
        assert error(one(IDS.to(device)).logits, before(IDS).logits) < 1e-5


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_to_changes_the_type_and_the_device(dtype, device):
    before, _ = forced(model := mlp(128, 256, 128))
    x = torch.randn(4, 128).to(device, dtype)
    y = model.to(device, dtype)(x)
    assert (y.dtype, model[0].weight.dtype, model[0].bias.device.type) == (dtype, dtype, device)
    assert error(y, before.to(device, dtype)(x)) < 4 * torch.finfo(dtype).eps


@pytest.mark.parametrize("stored", [torch.float32, torch.float16])
def test_autocast_gives_the_type_that_a_dense_model_gives(stored, device):
    before, _ = forced(model := tiny("llama").to(stored), device=device)
    with torch.autocast(device, torch.bfloat16):
        found, expected = (one.to(device)(IDS.to(device)).logits for one in (model, before))
        assert model.model.layers[0].mlp(torch.ones(1, 128).to(device)).dtype is torch.bfloat16
    assert error(found, expected) < 2e-2


def test_projections_share_their_launch_under_autocast(monkeypatch):
    forced(model := tiny("llama"))
    block, calls, multiply = model.model.layers[0].mlp, [], Product.__call__
    assert block.gate_proj.launch is block.up_proj.launch
    monkeypatch.setattr(Product, "__call__", lambda *args: calls.append(1) or multiply(*args))
    with torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
        block(torch.ones(1, 128, dtype=torch.bfloat16))
    assert len(calls) == 2


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:.*torch.jit.trace")
@pytest.mark.filterwarnings("ignore:The plan")
def test_a_split_model_is_traced_where_its_layers_inputs_require_gradients():
    model = mlp(128, 256, 128, activation=lambda: nn.LayerNorm(256))
    before, _ = forced(model, "dgx-h100", shards=2)
    traced = torch.jit.trace(model, torch.randn(4, 128), check_trace=False)
    x = torch.randn(3, 128, requires_grad=True)
    found, expected = traced(x), before(x)
    assert error(found, expected) < 1e-5
    assert error(*(torch.autograd.grad(y.square().sum(), x)[0] for y in (found, expected))) < 1e-5


@pytest.mark.filterwarnings("ignore:The plan")
def test_a_split_model_has_the_dense_second_derivative_even_beside_a_residual():
    before, _ = forced(model := mlp(128, 256, 128).half(), "dgx-h100", shards=2)
    x = torch.randn(2, 128).half().requires_grad_()

    def second(model):
        (first,) = torch.autograd.grad((model(x) + x).square().sum(), x, create_graph=True)
        return torch.autograd.grad(first.sum(), x)[0]

    assert error(second(model), second(before)) < 5e-3


def test_inputs_get_their_gradients_and_training_is_warned(device):
    before, _ = forced(model := tiny("qwen2"), device=device)
    for one in (model, before.to(device)):
        one(IDS.to(device)).logits.square().sum().backward()
    assert error(*(one.model.embed_tokens.weight.grad for one in (model, before))) < 1e-4
    with pytest.warns(sonic.SonicWarning, match="get no gradients"):
        model.train()(IDS.to(device)).logits.sum().backward()


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up, self.down = nn.Linear(128, 200), nn.Linear(128, 200), nn.Linear(200, 64)

    def forward(self, x):
        return self.down((self.gate(x).sigmoid() * self.up(x)).to(self.down.weight.dtype))


@torch.no_grad()
def test_no_caller_and_no_hook_gets_a_view_of_a_shared_result():
    before, _ = forced(model := tiny("llama"))
    assert model.model.layers[0].mlp.gate_proj(torch.randn(4, 128)).is_contiguous()
    for one in (model, before):
        gate = one.model.layers[0].mlp.gate_proj
        gate.register_forward_hook(lambda _, x, y: y.view(-1).mul_(x[0].mul_(2).max()).view_as(y))
    with torch.inference_mode():
        assert error(model(IDS).logits, before(IDS).logits) < 1e-5


def test_it_compiles_to_one_graph_that_keeps_the_shared_launch(device, launches, recwarn):
    before, _ = forced(model := tiny("llama"), device=device)
    ours, theirs = (one.model.layers[0].mlp for one in (model, before))
    backend = "inductor" if device == "cuda" else "aot_eager"
    compiled = torch.compile(ours, fullgraph=True, dynamic=True, backend=backend)
    for shape in ((1, 128), (2, 3, 128)):
        x = torch.randn(shape)
        launches.clear()
        with torch.no_grad():
            assert error(compiled(x.to(device)), theirs(x)) < 1e-5
        assert len(launches) == 2
    assert not [one for one in recwarn if one.category is sonic.SonicWarning]


def test_a_whole_language_model_compiles_to_one_graph(device):
    before, _ = forced(model := tiny("qwen3"), device=device)
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    found = compiled(IDS.to(device), use_cache=False).logits
    assert error(found, before(IDS).logits) < 1e-5


def test_one_compiled_block_serves_every_block():
    before, _ = forced(model := tiny("llama", num_hidden_layers=12))
    graphs = []

    def backend(graph, _):
        graphs.append(graph)
        return graph

    for block in model.model.layers:
        block.compile(fullgraph=True, backend=backend)
    with torch.no_grad():
        assert error(model(IDS, use_cache=False).logits, before(IDS).logits) < 1e-5
    assert len(graphs) == 1


@pytest.mark.gpu
def test_a_cuda_graph_replays_it_on_new_inputs():
    model = sonic.prune_(Gated().eval().half(), "2:4")
    before, report = forced(model, "local", device=None)
    assert set(report.kernels.values()) <= {"hopper", "ampere"}
    x, graph = torch.zeros(16, 128, dtype=torch.float16, device="cuda"), torch.cuda.CUDAGraph()
    with torch.no_grad():
        model(x)
        with torch.cuda.graph(graph):
            y = model(x)
    for _ in range(2):
        x.normal_()
        graph.replay()
        assert error(y, before.double()(x.double().cpu())) < 2e-3


@pytest.mark.gpu
def test_generate_with_a_static_cache_compiles_and_replays():
    before, _ = forced(model := tiny("llama"), "local", device=None)
    expected = before.cuda().generate(IDS.cuda(), **GREEDY)
    for _ in range(2):
        assert model.generate(IDS.cuda(), cache_implementation="static", **GREEDY).equal(expected)


@pytest.mark.gpu
def test_a_failure_moves_the_model_back_to_the_host():
    model = tiny("llama")
    with pytest.raises(sonic.SonicError, match="fails on example_inputs"):
        forced(model, "local", device=None, example_inputs=(IDS.float(),))
    assert {t.device.type for t in (*model.parameters(), *model.buffers())} == {"cpu"}


def test_the_short_way_of_inference_gives_the_bits_of_the_general_one(monkeypatch):
    model = tiny("qwen2", num_hidden_layers=1)
    forced(model)
    expected = model(IDS).logits
    monkeypatch.delattr("sonic.models.rewrite.launch.StackedLinear.result")
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            assert model(IDS).logits.equal(expected)
