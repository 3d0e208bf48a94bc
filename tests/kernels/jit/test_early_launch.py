"""A captured kernel that starts while the one ahead of it runs still waits for its results."""

import pytest
import torch

import sonic
from sonic.kernels.jit.early_launch import start_dependents_early


@pytest.mark.gpu
def test_products_that_start_early_give_the_same_bits_after_a_slow_kernel():
    device = torch.device("cuda", 0)
    weight = sonic.prune(torch.randn(2048, 2048, device=device).half() / 32, "2:4")
    path = "hopper" if torch.cuda.get_device_capability(device) == (9, 0) else "portable"
    layer = sonic.build(sonic.plan(weight, "local", batch=16), weight, device=device, kernel=path)
    terms = torch.empty(16, 2048, 512, device=device, dtype=torch.half)

    def work():
        # The second product follows one that is launched with PDL, and is left as it is.
        return layer(layer(terms.cumsum(2).amax(2)))

    terms.normal_()
    work()
    graph = torch.cuda.CUDAGraph(keep_graph=True)
    with torch.cuda.graph(graph):
        y = work()
    assert start_dependents_early(graph, device) == (layer.kernel == "hopper")
    for _ in range(20):
        terms.normal_()
        graph.replay()
        assert torch.equal(y, work())
