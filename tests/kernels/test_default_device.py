"""Weights on the host under another default device, for which "meta" stands in for "cuda"."""

import pytest
import torch

import sonic
from tests.kernels.weights import assert_matches_float64

FORMS = {
    "dense": lambda weight: weight,
    "sparse": lambda weight: weight.to_sparse(),
    "quantised": lambda weight: sonic.quantize(weight.half(), "int4"),
}


@pytest.fixture
def weight():
    """Has one dense tile among scattered ones."""
    torch.manual_seed(0)
    weight = torch.randn(600, 600, dtype=torch.float64)
    weight[128:] *= torch.rand(472, 600) < 0.002
    weight[:128, 128:] = 0
    return weight


@pytest.mark.parametrize("form", FORMS)
def test_a_weight_is_packed_saved_and_loaded(form, weight, tmp_path):
    expected = sonic.pack(FORMS[form](weight)).to_dense()
    with torch.device("meta"):
        sonic.pack(FORMS[form](weight)).save(tmp_path / "weight.safetensors")
        found = sonic.Mosaic.load(tmp_path / "weight.safetensors").to_dense()
    assert found.equal(expected)


@pytest.mark.parametrize("batch", [1, 3])
@pytest.mark.parametrize("form", ["dense", "sparse"])
def test_a_layer_multiplies_and_gives_its_values_a_gradient(form, batch, weight):
    given = FORMS[form](weight)
    x = torch.randn(batch, 600, dtype=weight.dtype)
    with torch.device("meta"):
        plan = sonic.plan(given, "local", batch=batch)
        layer = sonic.build(plan, given, device="cpu", kernel="torch", trainable=True)
        y = layer(x)
        y.sum().backward()
    assert_matches_float64(y.detach(), x, weight)
    torch.testing.assert_close(layer.values.grad, x.sum(0).expand_as(weight)[weight != 0])


def test_a_sparse_file_is_read(tmp_path):
    path = tmp_path / "weight.mtx"
    path.write_text("%%MatrixMarket matrix coordinate real general\n2 2 1\n2 1 3.5\n")
    with torch.device("meta"):
        found = sonic.load_matrix(path)
    assert found.to_dense().tolist() == [[0, 0], [3.5, 0]]
