import numpy as np
import pytest
import torch
from scipy import sparse

import sonic
from sonic import SonicError
from sonic.core.tiles import Format
from sonic.kernels.mosaic.entries import coo, csr, entries_of
from sonic.kernels.mosaic.sorted_pattern import SortedPattern
from tests.kernels.weights import mixed

pytestmark = pytest.mark.filterwarnings("ignore:Sparse .* beta")
FORMS = {
    "coo": torch.Tensor.to_sparse_coo,
    "csr": torch.Tensor.to_sparse_csr,
    "csc": torch.Tensor.to_sparse_csc,
    "bsr": lambda weight: weight.to_sparse_bsr((1, 1)),
    "scipy array": lambda weight: sparse.csr_array(weight.numpy()),
    "scipy matrix": lambda weight: sparse.lil_matrix(weight.numpy()),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_sparse_weight_packs_as_its_dense_form_does(form):
    weight = mixed(300, 388).float()
    weight[5, 5] = torch.nan
    packed, expected = sonic.pack(FORMS[form](weight)), sonic.pack(weight)
    torch.testing.assert_close(packed.to_dense(), weight, rtol=0, atol=0, equal_nan=True)
    for column in ("tile_rows", "tile_cols", "nonzeros", "fits_two_four", "formats"):
        assert np.array_equal(getattr(packed.census, column), getattr(expected.census, column))


@pytest.mark.parametrize("form", ["coo", "csr", "csc"])
def test_an_unsharded_weight_is_planned_and_built_without_being_listed_on_the_host(
    form, device, monkeypatch
):
    dense = mixed(300, 388).float()
    dense[:, 256:] *= torch.rand(300, 132, generator=torch.manual_seed(0)) < 0.001
    dense = torch.block_diag(dense, torch.eye(1500))
    weight = FORMS[form](dense.to(device))
    for name in ("rows", "cols"):
        monkeypatch.setattr(SortedPattern, name, property(lambda _: pytest.fail("It was listed.")))
    plan = sonic.plan(weight, "dgx-h100", data="sharded", shards=1)
    assert plan.shards == sonic.plan(dense, "dgx-h100", data="sharded", shards=1).shards
    x = torch.randn(3, dense.shape[1])
    y = sonic.build(plan, weight, device=device)(x.to(device))
    torch.testing.assert_close(y.cpu(), x @ dense.T, rtol=1e-4, atol=1e-4)


def test_repeated_entries_are_summed_and_stored_zeros_are_kept():
    places = ([0, 0, 200, 200, 300], [1, 1, 2, 2, 200])
    packed = sonic.pack(sparse.coo_array(([1.0, 2.0, 5.0, -5.0, 0.0], places), (400, 400)))
    assert packed.census.nonzeros.tolist() == [1, 1, 1]
    assert packed.to_dense()[0, 1] == 3


@pytest.mark.parametrize("convert", [lambda weight: weight, sonic.pack])
def test_the_entries_of_a_weight_are_its_nonzeros(convert):
    weight = mixed(300, 388)
    entries = entries_of(convert(weight))
    assert len(entries.values) == weight.count_nonzero()
    assert torch.equal(weight[entries.pattern.rows, entries.pattern.cols], entries.values)


@pytest.mark.parametrize(
    ("rows", "spacing", "batch"),
    [pytest.param(4, 1, 1, marks=pytest.mark.slow), (4, 1, 16), (2048, 2, 1), (2048, 2, 16)],
)
def test_rows_of_millions_of_entries_keep_the_bound_of_fp32(rows, spacing, batch):
    """Added one by one in fp32, they would be off by 2e-5."""
    rng, width = np.random.default_rng(0), 3_000_000
    if spacing == 1:
        weight = rng.standard_normal((rows, width), np.float32)
    else:
        cols = np.arange(0, width, spacing)
        places = np.repeat([0, 700, 1400], len(cols)), np.tile(cols, 3)
        values = rng.standard_normal(3 * len(cols), np.float32)
        weight = sparse.csr_array((values, places), (rows, width))
    x = rng.standard_normal((batch, width), np.float32)
    layer = sonic.build(sonic.plan(weight, "dgx-h100", batch=batch, shards=1), weight, device="cpu")
    y, exact = layer(torch.from_numpy(x)).numpy(), x.astype(np.float64) @ weight.T
    assert np.linalg.norm(y - exact) < 5e-6 * np.linalg.norm(exact)


def test_a_matrix_far_too_large_to_densify_is_planned_and_multiplied():
    weight = sparse.coo_array(([2.0, 3.0], ([7, 999_999], [999_999, 0])), (10**6, 10**6))
    plan = sonic.plan(weight, "dgx-h100", batch=1, shards=1)
    y = sonic.build(plan, weight, device="cpu")(torch.ones(10**6, dtype=torch.float64))
    assert (y[7], y[-1], y.sum()) == (2, 3, 5)


@pytest.mark.parametrize(
    ("weight", "message"),
    [
        (sparse.eye(3, dtype=np.int64), "int64"),
        (sparse.eye(3, dtype=np.complex64), "complex64"),
        (torch.ones(2, 2, 2).to_sparse(), "must be a matrix"),
        (torch.ones(2, 2).to_sparse(1), "sparse in both"),
    ],
)
def test_a_sparse_input_that_is_no_real_matrix_is_refused(weight, message):
    with pytest.raises(SonicError, match=message):
        sonic.pack(weight)


@pytest.mark.filterwarnings("ignore::sonic.SonicWarning")
@pytest.mark.parametrize("shards", [1, 4])
def test_a_matrix_too_vast_to_fill_in_never_is(tmp_path, shards):
    side, generator = 3_000_000, torch.Generator().manual_seed(0)
    places = torch.randint(side, (2, 20_000), generator=generator)
    values, columns = torch.randn(20_000), torch.randn(side, 2, dtype=torch.float64)
    matrix = torch.sparse_coo_tensor(places, values, (side, side), check_invariants=True)
    sonic.pack(matrix).save(tmp_path / "vast.safetensors")
    mosaic = sonic.Mosaic.load(tmp_path / "vast.safetensors")
    assert mosaic.nbytes == 20_000 * 12
    assert sonic.load_matrix(tmp_path / "vast.safetensors").is_sparse

    plan = sonic.plan(mosaic, "dgx-h100", batch=2, shards=shards)
    layer = sonic.build(plan, mosaic, device="cpu")
    torch.testing.assert_close(layer.matmul(columns.float()), matrix @ columns.float())
    layer.load_state_dict(layer.state_dict())
    torch.testing.assert_close(layer.double().matmul(columns), matrix.double() @ columns)


def test_repeats_are_summed_wide_whatever_torch_believes_of_them():
    starts, cols = torch.tensor([0, 5001, 5001]), torch.tensor([1, 0, *[1] * 4999])
    matrix = csr(starts, cols, torch.ones(5001, dtype=torch.float16), (2, 2))
    assert sonic.pack(matrix).to_dense().tolist() == [[1, 5000], [0, 0]]


@pytest.mark.parametrize("column", [-1, 50])
def test_an_entry_outside_the_shape_is_refused(column):
    matrix = coo(torch.tensor([[0, 1], [3, column]]), torch.ones(2), (50, 50))
    with pytest.raises(sonic.SonicError, match=rf"\(50, 50\).*\[1, {column}\]"):
        sonic.pack(matrix)


def test_a_layer_shares_nothing_with_its_mosaic_and_its_result_can_be_changed_in_place():
    mosaic = sonic.pack(torch.eye(3000).to_sparse())
    layer = sonic.build(sonic.plan(mosaic, "dgx-h100", shards=1), mosaic, device="cpu")
    mosaic.values[Format.SCATTERED].zero_()
    for batch in (1, 4):
        x = torch.randn(batch, 3000, requires_grad=True)
        layer(x).relu_().sum().backward()
        assert torch.equal(x.grad, (x > 0).float())


def test_very_many_repeats_of_an_entry_keep_the_bound_of_fp32():
    places, values = torch.zeros(2, 300_000, dtype=torch.long), torch.full((300_000,), 0.1)
    weight = torch.sparse_coo_tensor(places, values, (4, 4), check_invariants=False)
    assert float(sonic.pack(weight).to_dense()[0, 0]) == pytest.approx(30_000, rel=1e-6)
