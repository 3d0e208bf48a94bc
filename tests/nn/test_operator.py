"""A layer as a linear operator: `@`, `.T`, numpy, scipy's solvers, and derivatives of any order."""

import numpy as np
import pytest
import torch
from scipy.sparse import csr_array, linalg

import sonic
from sonic import SonicError
from tests.nn import operators
from tests.nn.operands import error, mixed_weight, random, scattered_weight
from tests.nn.operators import CHECKS, PLANS, RANKS, built
from tests.ranks import run_ranks

pytestmark = pytest.mark.filterwarnings("ignore:The plan", "ignore:.*torch.jit.script")
SAMPLE = ["whole", "sparse columns"]


@pytest.fixture(params=["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.mark.parametrize("check", CHECKS)
@pytest.mark.parametrize(
    "name", [n if n in SAMPLE else pytest.param(n, marks=pytest.mark.slow) for n in PLANS]
)
def test_in_one_process(name, check, device):
    check(name, device)


@pytest.mark.parametrize(
    "names",
    [
        pytest.param(["sparse halos"], id="sample"),
        pytest.param(list(PLANS), id="all", marks=pytest.mark.slow),
    ],
)
def test_among_ranks(names, device, tmp_path):
    (tmp_path / "plans").write_text("\n".join(names))
    run_ranks(operators, RANKS, tmp_path, device)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_torch_and_numpy_both_take_its_dtype(dtype):
    layer = built("whole", torch.eye(8).to(dtype))
    assert layer.dtype == layer.T.dtype == dtype
    assert layer.dtype != torch.float64
    assert (layer.dtype == np.float32) == (dtype is torch.float32)
    assert torch.ones(2, dtype=layer.dtype).dtype is torch.ones(2).to(layer.dtype).dtype is dtype
    assert np.ones(2, layer.dtype).dtype == np.float32
    assert linalg.eigsh(layer, 1)[0] == pytest.approx([1])


@pytest.mark.parametrize("quantised", [False, True])
def test_a_wider_array_meets_the_exact_weight_even_after_a_reload(quantised, device):
    weights = [mixed_weight(140, 256), 3 * mixed_weight(140, 256)]
    weights = [sonic.quantize(one, "int8") for one in weights] if quantised else weights
    layer, other = (built("whole", weight, None, device) for weight in weights)
    v = np.random.default_rng(0).normal(size=256)
    for weight in weights:
        exact = (weight.dequantize() if quantised else weight).double().numpy() @ v
        np.testing.assert_allclose(layer @ v, exact, rtol=1e-11)
        layer.load_state_dict(other.state_dict())


@pytest.mark.parametrize("name", ["whole", "columns"])
def test_a_second_derivative_in_16_bits_leaves_out_the_bias(name, device):
    weight, v = mixed_weight(140, 390), random(3, 140).to(device)
    layer = built(name, weight, 1000 * random(140), device)
    x, u = random(2, 3, 390).to(device)
    (first,) = torch.autograd.grad(layer(x.requires_grad_()), x, v.requires_grad_(), None, True)
    assert error(torch.autograd.grad(first, v, u)[0], u.cpu().double() @ weight.double().T) < 1e-3


@pytest.mark.parametrize("trainable", [False, True])
def test_the_transpose_has_no_bias_on_the_right_of_x_even_under_a_hook(trainable, device):
    weight, bias = scattered_weight(260, 300, torch.float32), random(260, dtype=torch.float32)
    layer = sonic.build(PLANS["whole"](weight), weight, bias, device=device, trainable=trainable)
    layer.register_forward_hook(lambda *_: None)
    x = random(3, 300, dtype=torch.float32)
    own = x.to(device).clone().requires_grad_()
    y, exact = own @ layer.T, x.double() @ weight.double().T
    assert error(y, exact) < 1e-5
    assert error(torch.autograd.grad(y, own, y)[0], exact @ weight.double()) < 1e-5


def test_nodes_by_features_stay_contiguous_in_both_passes(device):
    weight = scattered_weight(520, 650, torch.float32)
    layer = sonic.build(sonic.plan(weight, "dgx-h100", shards=1), weight, device=device)
    X = random(650, 8, dtype=torch.float32).to(device).requires_grad_()
    Y = layer @ X
    (gradient,) = torch.autograd.grad(Y, X, Y)
    assert Y.is_contiguous()
    assert gradient.is_contiguous()


def test_both_products_compile_to_one_graph():
    torch.compiler.reset()
    weight, bias = scattered_weight(260, 300, torch.float32), random(260, dtype=torch.float32)
    layer = built("whole", weight, bias)
    both = torch.compile(
        lambda X: layer.T.matmul(layer.matmul(X)), fullgraph=True, backend="aot_eager"
    )
    X = random(300, 4, dtype=torch.float32).requires_grad_()
    found, exact = both(X), weight.T @ (weight @ X + bias[:, None])
    torch.testing.assert_close(found, exact)
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), X) for y in (found, exact)))


def test_features_lie_along_the_dimension_that_is_named():
    weight = scattered_weight(260, 260, torch.float32)
    layer = built("sparse rows", weight)
    X = random(260, 2, 260, dtype=torch.float32)
    assert layer.gather(layer.scatter(X, dim=0), dim=0).equal(X)
    with pytest.raises(SonicError, match="dimension 1 is 260"):
        layer.scatter(X, dim=1)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda layer: layer @ [1.0] * 6, "given a list"),
        (lambda layer: layer @ csr_array(np.ones((6, 2))), "given a csr_array"),
        (lambda layer: layer @ np.ones(4), r"shape \(6, batch\) or \(6,\)"),
        (lambda layer: layer.T @ torch.ones(6, 2), r"4 rows here.*\(4, batch\)"),
        (lambda layer: np.ones((2, 6)) @ layer, r"shape \(batch, 4\)"),
        (lambda layer: layer @ np.array(1.0), r"shape \(\)"),
        (lambda layer: layer @ np.array(["a"] * 6), "array is of <U1"),
        (lambda layer: layer @ np.ones(6, np.longdouble), "at most double precision"),
        (lambda layer: layer.T @ torch.ones(4).double(), r"Pass x.to\(torch.float32\)"),
        (lambda layer: linalg.lsqr(layer, np.ones(4)), "has a bias"),
    ],
)
def test_a_bad_operand_is_refused(call, message):
    with pytest.raises(SonicError, match=message):
        call(built("whole", torch.ones(4, 6), torch.ones(4)))


def test_the_result_of_a_trainable_layer_may_be_changed_in_place_in_another_grad_mode():
    weight = scattered_weight(260, 300, torch.float32)
    layer = sonic.build(PLANS["whole"](weight), weight, device="cpu", trainable=True)
    with torch.no_grad():
        results = layer @ torch.ones(300, 2), layer(torch.ones(300))
    for y in results:
        assert y.add_(torch.ones((), requires_grad=True)).requires_grad
