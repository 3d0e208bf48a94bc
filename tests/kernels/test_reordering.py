"""Orders of rows and columns are used where they pay, and the caller never sees them."""

import copy

import pytest
import torch

import sonic
from sonic.core.cost import Storage
from tests.kernels.weights import assert_matches_float64

SIDE = 8192


def shuffled(mask):
    generator = torch.Generator().manual_seed(0)
    rows, cols = (torch.randperm(length, generator=generator) for length in mask.shape)
    return (torch.randn(mask.shape, generator=generator).half() * mask)[rows][:, cols]


def blocks(size=512, strays=0.0):
    group = torch.arange(SIDE) // size
    chance = torch.rand(SIDE, SIDE, generator=torch.Generator().manual_seed(1))
    return (group[:, None] == group) | (chance < strays)


def band(width=300):
    return (torch.arange(SIDE)[:, None] - torch.arange(SIDE)).abs() < width


def dead_lines():
    alive = torch.arange(SIDE) < SIDE // 4
    return alive[:, None] & alive


@pytest.fixture(scope="module")
def weight():
    return shuffled(blocks())


@pytest.mark.parametrize("make", [blocks, lambda: blocks(strays=1e-5), band, dead_lines])
def test_hidden_structure_is_gathered_into_few_tiles(make):
    weight = shuffled(make())
    for form in (weight, weight.to_sparse()):
        mosaic = sonic.pack(form)
        assert mosaic.orders is not None
        assert mosaic.census.counts["dense"] > 0.6 * weight.count_nonzero() / 128**2
        assert torch.equal(mosaic.to_dense(), weight)


@pytest.mark.parametrize("pattern", ["2:4", "90%", "99%"])
def test_a_weight_without_structure_is_not_even_tried(pattern, monkeypatch):
    monkeypatch.delattr("sonic.kernels.reordering._candidates")
    assert sonic.pack(sonic.prune(torch.randn(4096, 4096).half(), pattern)).orders is None


def test_a_gain_smaller_than_the_permutations_cost_is_left():
    assert sonic.pack(shuffled(blocks(128)[:1024, :1024])).orders is None


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("packs", [False, True])
def test_a_reordered_layer_speaks_the_callers_numbering(weight, packs, device):
    given, bias = sonic.pack(weight) if packs else weight, torch.randn(SIDE).half()
    plan = sonic.plan(given, "dgx-h100", batch=64, shards=1)
    assert plan.shards[0].storage is Storage.REORDERED
    layer = copy.deepcopy(sonic.build(plan, given, bias, device=device))
    assert layer.nbytes < 0.07 * weight.nbytes

    x = torch.randn(5, SIDE).half().to(device).requires_grad_()
    y, grad = layer(x), torch.randn(5, SIDE).half().to(device)
    y.backward(grad)
    assert_matches_float64(y, x, weight, bias)
    assert_matches_float64(layer.matmul(x.detach().T).T, x, weight, bias)
    assert_matches_float64(x.grad, grad, weight.T)
    state = layer.shard.state_dict()
    assert torch.equal(state["weight"], weight)
    assert torch.equal(state["bias"].half(), bias)


@pytest.mark.filterwarnings("ignore::sonic.SonicWarning")
@pytest.mark.parametrize("data", ["all", "one"])
def test_a_reordered_mosaic_is_sharded_in_the_callers_numbering(weight, data):
    mosaic, x = sonic.pack(weight), torch.randn(3, SIDE).half()
    plan = sonic.plan(mosaic, "dgx-h100", batch=1, shards=2, data=data)
    assert_matches_float64(sonic.build(plan, mosaic, device="cpu")(x), x, weight)
