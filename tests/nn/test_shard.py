import copy
import io
import weakref

import pytest
import torch
import torch.utils.checkpoint

import sonic
from sonic.core.matmul import Storage
from sonic.kernels.formats import FORMATS
from sonic.kernels.gemm import dispatch
from sonic.kernels.gemm.dense import DenseKernel
from sonic.kernels.gemm.interface import KernelFailure, precision_of
from sonic.kernels.gemm.reference import TorchKernel
from sonic.kernels.jit.selfcheck import Probe
from sonic.nn import op
from sonic.nn.shard import ShardLinear
from tests.kernels.weights import assert_matches_float64, mixed

CPU = torch.device("cpu")


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("storage", Storage)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_wide_types_keep_their_bounds(dtype, storage, device):
    weight, bias = mixed(300, 2000, dtype) / 3, torch.randn(300, dtype=dtype)
    x = torch.randn(50, 2000, dtype=dtype, device=device)
    layer = ShardLinear(weight, bias, device=x.device, storage=storage)
    assert_matches_float64(layer(x), x, weight, bias)


@pytest.mark.parametrize("storage", Storage)
@pytest.mark.parametrize("shape", [(0, 8), (8, 0)])
def test_a_shard_may_have_no_rows_or_no_columns(shape, storage):
    weight, bias, x = torch.ones(shape), torch.randn(shape[0]), torch.ones(3, shape[1])
    y = ShardLinear(weight, bias, device=CPU, storage=storage)(x)
    assert torch.equal(y, bias.expand(3, -1))


@pytest.mark.parametrize("storage", Storage)
def test_a_state_dict_is_that_of_a_plain_linear(storage):
    plain = torch.nn.Linear(200, 130)
    layer = ShardLinear(
        mixed(130, 200, torch.float32), torch.ones(130), device=CPU, storage=storage
    )
    layer.load_state_dict(plain.state_dict())
    x = torch.randn(4, 200)
    assert_matches_float64(layer(x), x, plain.weight, plain.bias)
    torch.testing.assert_close(layer.state_dict(), plain.state_dict(), rtol=0, atol=0)


def test_a_state_dict_of_the_wrong_shape_changes_nothing():
    weight = mixed(130, 200)
    layer = ShardLinear(weight, device=CPU)
    with pytest.raises(RuntimeError, match=r"\(5, 5\).*\(130, 200\)"):
        layer.load_state_dict({"weight": torch.ones(5, 5)})
    assert torch.equal(layer.state_dict()["weight"], weight)


def test_copies_and_casts_compute_the_same_product():
    weight, bias, x = mixed(130, 200), torch.randn(130).half(), torch.randn(4, 200).half()
    layer, file = ShardLinear(weight, bias, device=CPU), io.BytesIO()
    torch.save(layer, file)
    file.seek(0)
    for twin in (copy.deepcopy(layer), torch.load(file, weights_only=False)):
        assert torch.equal(twin(x), layer(x))
    assert_matches_float64(layer.float()(x.float()), x.float(), weight, bias)


@pytest.mark.parametrize("storage", Storage)
def test_autocast_does_not_narrow_the_product(storage):
    weight, x = mixed(130, 200, torch.float32), torch.randn(4, 200)
    with torch.autocast("cpu", torch.bfloat16):
        y = ShardLinear(weight, device=CPU, storage=storage)(x)
    assert_matches_float64(y, x, weight)


def test_a_dropped_layer_frees_its_weight_and_keeps_its_address():
    layer = ShardLinear(torch.ones(3, 3), device=CPU)
    address, held = layer._handle.data_ptr(), weakref.ref(layer.product)
    del layer
    assert held() is None
    assert ShardLinear(torch.ones(3, 3), device=CPU)._handle.data_ptr() != address


def test_a_gradient_outlives_its_layer():
    weight, x = mixed(130, 200, torch.float32), torch.randn(4, 200, requires_grad=True)
    total = ShardLinear(weight, device=CPU)(x).sum()
    total.backward()
    assert_matches_float64(x.grad, torch.ones(4, 130), weight.T)


def test_the_traced_operator_agrees_with_the_real_one():
    layer = ShardLinear(mixed(130, 200, torch.float32), device=CPU)
    x = torch.randn(200, 4).T
    real, traced = (
        op.linear(x.to(device), layer._handle.to(device), 130, torch.float32)
        for device in ("cpu", "meta")
    )
    assert (real.shape, real.stride(), real.dtype) == (traced.shape, traced.stride(), traced.dtype)


def test_one_compiled_graph_serves_many_layers():
    torch.compiler.reset()
    x = torch.randn(4, 128)
    for seed in range(12):
        weight = mixed(128, 128, torch.float32, seed)
        layer = torch.compile(ShardLinear(weight, device=CPU), fullgraph=True, backend="eager")
        assert_matches_float64(layer(x), x, weight)


def test_a_path_that_this_device_lacks_is_refused():
    with pytest.raises(sonic.SonicError, match=r'"hopper".*cpu'):
        ShardLinear(mixed(8, 8), device=CPU, kernel="hopper")


def test_the_self_check_notices_one_wrong_product():
    probe = Probe(precision_of(torch.bfloat16), CPU, 9, 100, FORMATS)
    probe.verify(TorchKernel(probe.weight, probe.target))
    probe.weight.weight[700, 1239] += 1
    with pytest.raises(KernelFailure, match="disagreed"):
        probe.verify(
            lambda x: (x.float() @ probe.weight.weight.float().T + probe.target.bias).to(x)
        )


@pytest.fixture
def broken_from_batch(monkeypatch):
    """Puts a path before `torch` that fails to build, or fails from some batch on."""

    def install(limit):
        class Flaky(TorchKernel):
            name = "hopper"

            def __call__(self, x):
                if len(x) >= limit:
                    raise KernelFailure("disagreed on purpose")
                return super().__call__(x)

        def make(path, weight, target):
            if path == "hopper" and not limit:
                raise KernelFailure("does not compile on purpose")
            return (Flaky if path == "hopper" else TorchKernel)(weight, target)

        monkeypatch.setattr(dispatch, "mosaic_paths", lambda *_: ("hopper", "torch"))
        monkeypatch.setattr(dispatch, "_mosaic_kernel", make)
        monkeypatch.setattr("sonic.kernels.gemm.bound._reported", set())

    return install


def test_a_path_that_cannot_compile_gives_way_with_one_warning(broken_from_batch):
    broken_from_batch(0)
    with pytest.warns(sonic.SonicWarning, match="hopper kernel does not compile.*torch") as seen:
        layers = [ShardLinear(mixed(8, 8), device=CPU) for _ in range(3)]
    assert len(seen) == 1
    assert {layer.kernel for layer in layers} == {"torch"}


def test_the_kernel_for_long_dense_rows_gives_way_to_the_library_if_it_fails_later(monkeypatch):
    class Flaky(DenseKernel):
        def __call__(self, x):
            raise KernelFailure("does not compile on purpose")

    monkeypatch.setattr(dispatch, "_suits_plain_kernel", lambda *_: True)
    monkeypatch.setattr(dispatch, "_plain_kernel", Flaky)
    weight, x = torch.randn(40, 300), torch.randn(3, 300)
    layer = ShardLinear(weight, device=CPU, storage=Storage.DENSE)
    with pytest.warns(sonic.SonicWarning, match="long-row kernel does not compile"):
        torch.testing.assert_close(layer(x), x @ weight.T, atol=1e-4, rtol=0)


def test_a_path_that_fails_later_gives_way_and_the_call_succeeds(broken_from_batch):
    broken_from_batch(10)
    weight, x = mixed(200, 200), torch.randn(10, 200).half()
    layer = ShardLinear(weight, device=CPU)
    layer(x[:9])
    assert layer.kernel == "hopper"
    with pytest.warns(sonic.SonicWarning, match="disagreed on purpose"):
        assert_matches_float64(layer(x), x, weight)
    assert layer.kernel == "torch"


def test_a_forced_path_that_fails_is_an_error(broken_from_batch):
    broken_from_batch(0)
    with pytest.raises(sonic.SonicError, match="does not compile on purpose"):
        ShardLinear(mixed(8, 8), device=CPU, kernel="hopper")


def gradient_in_a_batch(layer, x, of_y):
    twice = torch.stack([of_y, 2 * of_y])
    return torch.autograd.grad(layer(x), x, twice, is_grads_batched=True)[0][1] / 2


def gradient_with_offloading(layer, x, of_y):
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, torch.clone):
        return torch.autograd.grad(layer(x), x, of_y)[0]


def gradient_with_recomputation(layer, x, of_y):
    y = torch.utils.checkpoint.checkpoint(layer, x, use_reentrant=False)
    return torch.autograd.grad(y, x, of_y)[0]


def gradient_with_its_own_graph(layer, x, of_y):
    return torch.autograd.grad(layer(x), x, of_y.requires_grad_(), create_graph=True)[0]


def gradient_under_autocast(layer, x, of_y):
    with torch.autocast(x.device.type, torch.bfloat16):
        return torch.autograd.grad(layer(x), x, of_y)[0]


@pytest.mark.parametrize("place", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    "gradient",
    [
        gradient_in_a_batch,
        gradient_with_offloading,
        gradient_with_recomputation,
        gradient_with_its_own_graph,
        gradient_under_autocast,
    ],
)
def test_an_eager_call_serves_every_kind_of_backward_pass(place, gradient):
    weight = mixed(131, 203)
    layer = ShardLinear(weight, device=torch.device(place))
    x, of_y = (torch.randn(2, 3, width).to(place, weight.dtype) for width in (203, 131))
    assert_matches_float64(gradient(layer, x.requires_grad_(), of_y), of_y, weight.T)


def test_a_backward_pass_notices_that_its_layer_was_cast():
    layer = ShardLinear(mixed(131, 203), device=torch.device("cpu"))
    y = layer(torch.randn(3, 203).half().requires_grad_())
    layer.float()
    with pytest.raises(sonic.SonicError, match="moved or cast"):
        y.sum().backward()


@pytest.mark.parametrize("is_ready", [False, True])
def test_a_call_asks_about_a_capture_once_whether_or_not_a_launch_is_ready(is_ready):
    layer = ShardLinear(torch.eye(8), device=CPU, storage=Storage.DENSE)
    asked = []
    layer.product._note_capture = lambda: asked.append(True)
    layer.product.kernel.repeat = lambda x: x.clone() if is_ready else None
    x = torch.randn(2, 3, 8)
    assert layer(x).equal(x)
    assert len(asked) == 1
