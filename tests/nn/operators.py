"""Checks of a layer as a linear operator, which hold in one process and, as a job, among ranks."""

import warnings
from functools import partial

import numpy as np
import pytest
import torch
from scipy.sparse import linalg

import sonic
from tests.nn.operands import error, random, scattered_weight
from tests.planner.problems import halo_plan_with, plan_with, sparse_plan_with
from tests.ranks import as_rank

RANKS = 3
PLANS = {
    "whole": partial(plan_with, splits={}),
    "rows": partial(plan_with, splits={"rows": 2}),
    "columns": partial(plan_with, splits={"cols": 3}, data="sharded"),
    "one part": partial(plan_with, splits={}, data="sharded"),
    "sparse rows": partial(sparse_plan_with, splits={"rows": 3}),
    "sparse halos": partial(halo_plan_with, splits={"rows": 3}),
    "sparse columns": partial(sparse_plan_with, splits={"cols": 2}),
}
DOUBLE = torch.float64


def built(name, weight, bias=None, device="cpu"):
    return sonic.build(PLANS[name](weight), weight, bias, device=device)


def on_whole(operator):
    """Gives `operator @ X` as a function from a whole `X` to a whole result."""
    return lambda X: operator.gather(operator @ operator.scatter(X))


def check_products(name, device):
    weight, bias = scattered_weight(260, 300, DOUBLE), random(260, dtype=DOUBLE)
    layer = built(name, weight, bias, device)
    assert (layer.shape, layer.T.shape, layer.T.T) == ((260, 300), (300, 260), layer)
    for operator, matrix, added in [(layer, weight, bias), (layer.T, weight.T, 0 * bias[:1])]:
        for leading, trailing in [((), ()), ((), (5,)), ((2, 3), (4,)), ((), (0,))]:
            X = random(*leading, matrix.shape[1], *trailing, dtype=DOUBLE)
            exact = matrix @ X + (added[:, None] if trailing else added)
            assert error(on_whole(operator)(X.to(device)), exact) < 1e-12
            found = on_whole(operator)(X.numpy())
            assert type(found) is np.ndarray
            assert error(torch.from_numpy(found), exact) < 1e-12
        # An operand on the left never gets the bias.
        Y = random(2, 5, len(matrix), dtype=DOUBLE)
        for operand in (Y.to(device), Y.numpy()):
            found = operator.T.gather(operator.T.scatter(operand) @ operator)
            assert error(torch.as_tensor(found), Y @ matrix) < 1e-12

    # There are as many features as some rank has nodes, which that rank cannot tell apart.
    for part in {shard.y_part.length for shard in layer.plan.shards if shard.y_part}:
        X = random(300, part, dtype=DOUBLE)
        assert error(on_whole(layer)(X.to(device)), weight @ X + bias[:, None]) < 1e-12


def check_promotion(name, device):
    weight, bias = scattered_weight(260, 300, torch.float32), random(260, dtype=torch.float32)
    layer = built(name, weight, bias, device)
    real, imaginary = np.random.default_rng(0).normal(size=(2, 300)) * 1000
    complex_ = real + 1j * imaginary
    operands = [real, real.astype(int), real.astype(np.int16), real > 0, real.astype(">f4")]
    for v in [*operands, complex_, complex_.astype(np.complex64), real[::-1]]:
        expected = np.result_type(np.float32, v)
        bound = 1e-12 if np.finfo(expected).bits == 64 else 1e-5
        products = [
            (on_whole(layer)(v), weight.double().numpy() @ v + bias.double().numpy()),
            (on_whole(layer.T)(v[:260]), v[:260] @ weight.double().numpy()),
        ]
        for found, exact in products:
            assert found.dtype == expected
            assert np.linalg.norm(found - exact) < bound * np.linalg.norm(exact)


def check_derivatives(name, device):
    weight, bias = scattered_weight(260, 300, DOUBLE), 1e9 * random(260, dtype=DOUBLE)
    layer = built(name, weight, bias, device)
    weight = weight.to(device)
    x, tangent = random(2, 300, dtype=DOUBLE).to(device)
    for operator, matrix in [(layer, weight), (layer.T, weight.T)]:
        apply, width = on_whole(operator), matrix.shape[1]
        # So large a bias would swamp a derivative from which it was taken off afterwards.
        _, found = torch.func.jvp(apply, (x[:width],), (tangent[:width],))
        assert error(found, (matrix @ tangent[:width]).cpu()) < 1e-12
        for jacobian in (torch.func.jacrev, torch.func.jacfwd):
            assert error(jacobian(apply)(x[:width]), matrix.cpu()) < 1e-12
        X = random(width, 3, 2, dtype=DOUBLE).to(device)
        assert error(torch.vmap(apply, 1)(X), apply(X.movedim(1, 0)).cpu()) < 1e-12

    layer = built(name, weight.cpu(), bias / 1e9, device)
    for operator, matrix in [(layer, weight), (layer.T, weight.T)]:
        apply, width = on_whole(operator), matrix.shape[1]
        hessian = torch.func.hessian(lambda x, apply=apply: apply(x).square().sum())(x[:width])
        assert error(hessian, 2 * (matrix.T @ matrix).cpu()) < 1e-12
        X = random(width, 2, dtype=DOUBLE).to(device).requires_grad_()
        torch.manual_seed(0)
        options = {"fast_mode": True, "check_batched_grad": True}
        assert torch.autograd.gradcheck(apply, X, check_forward_ad=True, **options)
        assert torch.autograd.gradgradcheck(lambda X, f=apply: f(X).sin(), X, **options)


def check_solvers(name, device):
    band = scattered_weight(260, 260, torch.float32)
    weight = band + band.T + torch.diag(torch.linspace(10, 20, 260) + 30 * torch.eye(260)[0])
    layer, matrix = built(name, weight, None, device), weight.double().numpy()
    b = np.random.default_rng(0).normal(size=260)
    solutions = [
        linalg.cg(layer, b, rtol=1e-12)[0],
        linalg.gmres(layer, b, rtol=1e-12)[0],
        linalg.lsqr(layer, b, atol=1e-13, btol=1e-13)[0],
    ]
    for x in solutions:
        assert np.linalg.norm(matrix @ x - b) < 1e-10 * np.linalg.norm(b)
    largest = pytest.approx(np.linalg.eigvalsh(matrix)[-1:], rel=1e-5)
    assert linalg.eigsh(layer, 1, v0=b, tol=1e-5)[0] == largest
    assert linalg.svds(layer, 1, v0=b, tol=1e-3)[1] == largest
    np.testing.assert_allclose(linalg.aslinearoperator(layer).H @ np.eye(260, 2), matrix[:, :2])
    np.testing.assert_allclose(layer.gather(layer.matvec(layer.scatter(b))), matrix @ b)


def check_autocast(name, device):
    weight = scattered_weight(260, 300, torch.float32)
    layer = built(name, weight, None, device)
    X = random(300, 4, dtype=torch.bfloat16).to(device).requires_grad_()
    with torch.autocast(X.device.type, torch.bfloat16):
        Y = on_whole(layer)(X)
        again = on_whole(layer.T)(Y)
        assert layer(layer.scatter(X.T)).dtype == Y.dtype == again.dtype == torch.bfloat16
        exact = weight.double() @ X.detach().cpu().double()
        assert error(on_whole(layer)(X.float()), exact) < 1e-5
    assert error(again, weight.double().T @ exact) < 8e-3
    Y.backward(Y.detach())
    assert error(X.grad, weight.double().T @ exact) < 8e-3

    layer = built(name, weight.half(), None, device)
    with torch.autocast(X.device.type, torch.bfloat16):
        for operand in (X, X.half()):
            assert error(on_whole(layer)(operand), exact) < 8e-3


CHECKS = [check_products, check_promotion, check_derivatives, check_solvers, check_autocast]


def check_data_on_one_rank(device):
    weight = scattered_weight(260, 300, DOUBLE)
    layer = sonic.build(plan_with(weight, {"rows": 2}, data="one"), weight, device=device)
    Y = random(260, 3, dtype=DOUBLE).to(device)
    is_first = layer.rank_group.pe == 0
    assert (layer.T @ Y is not None) == (layer.T @ Y.cpu().numpy() is not None) == is_first
    loss = (layer.T @ Y.requires_grad_()).square().sum()
    (first,) = torch.autograd.grad(loss, Y, create_graph=True)
    (second,) = torch.autograd.grad(first, Y, Y.detach())
    assert error(second, is_first * 2 * weight @ weight.T @ Y.detach().cpu()) < 1e-12


def check_a_solver_that_draws_its_own_start_is_stopped(device):
    weight = scattered_weight(260, 260, DOUBLE)
    for data in ("all", "sharded"):
        layer = sonic.build(plan_with(weight, {"rows": RANKS}, data=data), weight, device=device)
        start = np.random.default_rng(layer.rank_group.pe).normal(size=260)
        with pytest.raises(sonic.SonicError, match="the same v0"):
            linalg.eigsh(layer, 1, v0=start)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    with as_rank(240) as (folder, device):
        for name in (folder / "plans").read_text().splitlines():
            for check in CHECKS:
                check(name, device)
        check_data_on_one_rank(device)
        check_a_solver_that_draws_its_own_start_is_stopped(device)
