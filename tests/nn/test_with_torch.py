"""Layers from `sonic.build` under in-place operations, tracers, compilers and state dicts."""

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

import sonic
from sonic import SonicError
from tests.nn import with_torch
from tests.nn.operands import error, product, random
from tests.nn.with_torch import BIAS, PLANS, RANKS, TRACERS, WEIGHT, built
from tests.planner.problems import plan_with, sparse_plan_with
from tests.ranks import run_ranks

pytestmark = pytest.mark.filterwarnings(
    "ignore:The plan", "ignore:.*torch.jit.trace", "ignore::torch.jit.TracerWarning"
)
every_plan = pytest.mark.parametrize("name", PLANS)


@pytest.fixture(params=["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@every_plan
def test_a_result_may_be_changed_in_place_in_any_grad_mode(name, device):
    with_torch.check_results_may_change(name, device)


@every_plan
@pytest.mark.parametrize("tracer", TRACERS)
def test_a_trace_gives_the_result_and_the_gradient_at_other_batches(name, tracer, device):
    with_torch.check_trace(name, tracer, device)


@every_plan
def test_an_exported_graph_is_right_for_another_input_and_leaves_the_layer_working(name, device):
    layer, (first, second) = built(name, device), random(2, 4, 300).to(device)
    graphs = torch.export.export(layer, (first,)).module(), make_fx(layer)(first)
    for call in (*graphs, layer):
        assert error(call(second), product(second, WEIGHT, BIAS)) < (layer.plan.tolerance or 1e-3)


@pytest.mark.parametrize("data", ["all", "sharded"])
def test_an_elementwise_layer_is_right_in_place_and_when_traced(data, device):
    with_torch.check_elementwise(data, device)


@pytest.mark.parametrize(
    ("planner", "data"), [(plan_with, "all"), (plan_with, "one"), (sparse_plan_with, "sharded")]
)
def test_the_parts_of_a_gradient_are_summed_before_they_are_rounded(planner, data, device):
    with_torch.check_cancelling_gradient(planner, data, device)


@pytest.mark.slow
@pytest.mark.parametrize(
    "compiled", [["rows in chunks"], list(with_torch.PLANS)], ids=["sample", "all"]
)
def test_the_same_holds_among_ranks(compiled, device, tmp_path):
    (tmp_path / "to-compile").write_text("\n".join(compiled))
    run_ranks(with_torch, RANKS, tmp_path, device)


@every_plan
def test_a_state_dict_refuses_edits_and_an_edited_copy_takes_effect(name):
    layer, x = built(name, "cpu"), random(4, 300)
    before, state = layer(x), layer.state_dict()
    for tensor in filter(torch.numel, state.values()):
        with pytest.raises(SonicError, match="in place"):
            tensor.mul_(2)
    assert layer(x).equal(before)
    layer.load_state_dict({key: 2 * tensor for key, tensor in state.items()})
    assert error(layer(x), 2 * before.double()) < 1e-6
    layer.load_state_dict(state)
    assert layer(x).equal(before)


def test_the_state_dict_of_a_plan_in_another_order_is_refused():
    weights = torch.eye(256).roll(1, 0), torch.eye(256).roll(77, 0)
    one, other = (sonic.build(sparse_plan_with(w, {"rows": 2}), w, device="cpu") for w in weights)
    shapes = [[t.shape for t in layer.state_dict().values()] for layer in (one, other)]
    assert shapes[0] == shapes[1]
    with pytest.raises(RuntimeError, match=r"Unexpected key.*plan_digest"):
        one.load_state_dict(other.state_dict())


def test_a_backward_pass_never_uses_a_weight_that_was_loaded_after_its_call():
    layer = sonic.build(plan_with(WEIGHT, {"rows": 2}), WEIGHT, device="cpu")
    y = layer(random(4, 300).requires_grad_())
    layer.load_state_dict({key: -tensor for key, tensor in layer.state_dict().items()})
    with pytest.raises(SonicError, match="Call backward first"):
        y.sum().backward()


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_compiled_layer_says_that_its_weight_gets_no_gradient(device):
    torch.compiler.reset()
    weight = torch.randn(128, 128, requires_grad=True)
    layer = sonic.build(sonic.plan(weight, "local"), weight, device=device)
    backend = "inductor" if device == "cuda" else "aot_eager"
    compiled = torch.compile(layer, fullgraph=True, backend=backend)
    x = torch.randn(4, 128, device=device)
    y = compiled(x)
    with pytest.raises(sonic.SonicError, match="get no gradients"):
        y.sum().backward()
    with pytest.warns(sonic.SonicWarning, match="Only x gets a gradient"):
        compiled(x.requires_grad_()).sum().backward()
    torch.testing.assert_close(x.grad[0].cpu(), weight.detach().sum(0), atol=1e-4, rtol=1e-4)
