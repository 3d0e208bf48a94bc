"""Random models in one process. `test_ranks.py` runs the same on two."""

import pytest

from tests.models.random_graphs import worst_errors
from tests.models.zoo import rewritten


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    "seed", [*range(4), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(4, 12))]
)
def test_outputs_and_gradients_are_the_dense_models_on_every_path(seed, device):
    outputs, gradients, report = worst_errors(seed, device, shards=1 + seed % 3)
    assert max(outputs, gradients) < 1e-9
    assert rewritten(report) or seed % 3 == 0
