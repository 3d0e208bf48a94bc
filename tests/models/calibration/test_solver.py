"""One layer is fitted under every pattern and every rounding, as well as SparseGPT and GPTQ do."""

import copy

import pytest
import torch
from torch.nn.utils import prune as torch_prune

import sonic
from sonic.kernels.gemm import summation
from sonic.models.calibration.solver import Moments
from sonic.models.quantized.linear import hold_quantized
from tests.kernels.quantized import SCHEMES
from tests.models.calibration.cases import correlated, fits, gain, linear, output_error

X, HELD_OUT = correlated(1024, 64), correlated(256, 64, seed=1)


def column_by_column(weight, x, choose):
    """The greedy update of both papers, in float64. `choose` gives a column its final values."""
    weight, hessian = weight.double().clone(), x.double().T @ x.double()
    hessian += 0.01 * hessian.diag().mean() * torch.eye(len(hessian))
    factor = torch.linalg.cholesky(hessian.inverse(), upper=True)
    for col in range(weight.shape[1]):
        lost = weight[:, col] - choose(weight, col, factor.diag())
        weight[:, col:] -= lost[:, None] * factor[col, col:] / factor[col, col]
    return weight


def loss(found, weight):
    return float((HELD_OUT.double() @ (found.double() - weight.double()).T).square().sum())


def test_pruning_loses_less_than_sparsegpt():
    model = linear(64, 96)
    weight = model[0].weight.detach().clone()
    kept = torch.zeros_like(weight)

    def choose(now, col, diagonal):
        if col % 4 == 0:
            best = (now / diagonal)[:, col : col + 4].abs().topk(2).indices
            kept.scatter_(1, col + best, 1)
        return now[:, col] * kept[:, col]

    sonic.prune_(model, "2:4", calibration=[X])
    assert loss(model[0].weight.detach(), weight) < 0.9 * loss(
        column_by_column(weight, X, choose), weight
    )


def test_rounding_loses_no_more_than_gptq():
    model = linear(64, 96, torch.float16)
    weight = model[0].weight.detach().clone()
    scales = sonic.quantize(weight, "int4").quantization.scales[:, 0].double()
    theirs = column_by_column(
        weight, X, lambda now, col, _: (now[:, col] / scales).round().clamp(-8, 7) * scales
    )
    sonic.quantize_(model, "int4", calibration=[X.half()])
    assert loss(model[0].dequantize(), weight) < 1.05 * loss(theirs, weight)


@pytest.mark.parametrize(("kept", "group"), [(2, 4), (1, 4), (4, 8), (3, 5), (5, 16)])
def test_any_n_of_m_holds_on_a_width_that_is_no_multiple(kept, group):
    model = linear(63, 10)
    assert gain(model, [X[:, :63]], HELD_OUT[:, :63], how=f"{kept}:{group}") < 0.6
    weight = model[0].weight
    assert fits(weight, kept, group)
    assert (
        weight.count_nonzero() == sonic.prune(torch.ones(10, 63), f"{kept}:{group}").count_nonzero()
    )


@pytest.mark.parametrize("percent", [10, 50, 90, 100])
def test_an_unstructured_share_is_exact(percent):
    model = linear(64, 50)
    assert gain(model, [X], HELD_OUT, how=f"{percent}%") <= (0.7 if percent < 100 else 1)
    assert (model[0].weight == 0).sum() == 32 * percent


@pytest.mark.parametrize("sparsity", ["dense", "4:4", "2:4@0%"])
def test_a_pattern_with_no_zeros_changes_no_bit(sparsity):
    assert sonic.prune_(linear(64, 8), sparsity, calibration=[X])[0].weight.equal(
        linear(64, 8)[0].weight
    )


@pytest.mark.parametrize("scheme", SCHEMES)
def test_every_scheme_gains_and_keeps_the_zeros(scheme):
    type, options = SCHEMES[scheme]
    dtype = torch.bfloat16 if "int4" in scheme else torch.float16
    model = sonic.prune_(linear(161, 9, dtype), "2:4")
    weight = model[0].weight.detach().clone()
    x = correlated(1280, 161).to(dtype)
    assert gain(model, [x[:1024]], x[1024:], sonic.quantize_, type, **options) < 0.8
    assert not model[0].dequantize()[weight == 0].any()
    assert (
        model[0].quantized().checked().quantization.scheme
        == sonic.quantize(weight, type, **options).quantization.scheme
    )


def test_zeros_that_were_there_stay():
    model = sonic.prune_(linear(64, 32), "70%")
    were_zero = model[0].weight == 0
    sonic.prune_(model, "2:4", calibration=[X])
    assert fits(model[0].weight)
    assert not model[0].weight[were_zero].any()


@pytest.mark.parametrize("is_ordered", [False, True])
def test_a_quantised_layer_is_pruned_within_its_scales(is_ordered):
    model = linear(64, 32, torch.float16)
    order = torch.randperm(64) if is_ordered else None
    codes = sonic.quantize(model[0].weight, "int4", group=32, zero_points=True)
    hold_quantized(model[0], codes, transposed=False, order=order)
    scales = codes.quantization.scales.clone()
    assert gain(model, [X.half()], HELD_OUT.half()) < 0.6
    assert fits(model[0].dequantize())
    assert model[0].quantization.scales.equal(scales)


def test_under_torchs_mask_the_zeros_go_to_the_mask():
    model, plain = linear(64, 32), linear(64, 32)
    torch_prune.l1_unstructured(model[0], "weight", 0.1)
    plain[0].weight.data.mul_(model[0].weight_mask)
    for one in (model, plain):
        sonic.prune_(one, "2:4", calibration=[X])
    assert model[0].weight_orig.all()
    assert model(X).equal(plain(X))


@pytest.mark.parametrize(
    "case", ["one token", "few tokens", "twins", "dead", "huge", "tiny", "outlier"]
)
def test_a_singular_or_badly_scaled_hessian_does_no_harm(case):
    def spoilt(x):
        x = x.clone() * {"huge": 1e12, "tiny": 1e-12}.get(case, 1)
        x[:, 32:] = {"twins": x[:, :32], "dead": 0 * x[:, 32:]}.get(case, x[:, 32:])
        x[:, 0] *= 1e4 if case == "outlier" else 1
        return x

    model = linear(64, 32)
    x = spoilt(X)[: {"one token": 1, "few tokens": 12}.get(case)]
    assert gain(model, [x], spoilt(HELD_OUT)) < (1.1 if case == "one token" else 0.9)
    assert (model[0].weight != 0).sum() == 32 * 32


def test_inputs_that_are_all_zero_leave_only_magnitudes():
    model = linear(64, 32)
    with pytest.warns(sonic.SonicWarning, match="no calibration token reached 0"):
        sonic.prune_(model, "2:4", calibration=[0 * X])
    torch.testing.assert_close(model[0].weight, sonic.prune_(linear(64, 32), "2:4")[0].weight)


def test_a_correction_does_not_overflow_fp16():
    model = linear(64, 8, torch.float16)
    model[0].weight.data.fill_(60000)
    x = (X[:, :1] + 0.01 * X).mul(1e-3).half()
    assert sonic.prune_(model, "1:4", calibration=[x])[0].weight.isfinite().all()


@pytest.mark.gpu
@pytest.mark.parametrize("how", ["2:4", "2:4@50%", "60%", "int4", "fp8"])
def test_a_gpu_fits_as_well_as_the_cpu(how):
    dense = linear(256, 256, torch.float16)
    x = correlated(4096, 256).half()
    change = sonic.quantize_ if how[0].isalpha() else sonic.prune_
    on_cpu, on_gpu = (
        change(copy.deepcopy(dense).to(device), how, calibration=[x]).cpu()
        for device in ("cpu", "cuda")
    )
    assert output_error(on_gpu, dense, x) == pytest.approx(output_error(on_cpu, dense, x), rel=0.05)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("is_old", [False, True])
def test_16_bit_inputs_give_the_hessian_of_fp64_on_any_gpu(dtype, is_old, monkeypatch):
    monkeypatch.setattr(summation, "_is_before_ampere", lambda _: is_old)
    monkeypatch.setattr(torch.backends.cuda.matmul, "allow_fp16_accumulation", True)
    x = X.to("cuda", dtype)
    moments = Moments(x.shape[1], x.device)
    moments.add(x, None, None)
    exact = x.double().T @ x.double()
    assert (moments.hessian - exact).norm() < 1e-5 * exact.norm()
