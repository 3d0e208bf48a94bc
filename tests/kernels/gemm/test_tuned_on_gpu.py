"""The tuned paths among streams, graphs, threads, compilers and caches."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch

import sonic
from sonic.core.dtypes import DType
from sonic.core.precision import Precision
from sonic.kernels.gemm.tuned.configs import CONFIGS
from sonic.nn.shard import ShardLinear
from tests.kernels.weights import assert_matches_float64, mixed

pytestmark = pytest.mark.gpu
CUDA = torch.device("cuda")


@pytest.fixture(scope="module")
def weight():
    return mixed(2048, 2048).cuda() / 32


@pytest.fixture
def layer(weight):
    layer = ShardLinear(weight, device=CUDA)
    if layer.kernel not in CONFIGS:
        pytest.skip("this GPU has no tuned path")
    return layer


def randn(batch, cols=2048):
    return torch.randn(batch, cols, device=CUDA, dtype=torch.float16)


@pytest.mark.parametrize("batch", [1, 16, 33, 100, 256, 700, 2048, 4096, 4097, 13_000])
def test_one_packed_copy_serves_every_batch(layer, weight, batch):
    x = randn(batch)
    assert_matches_float64(layer(x), x, weight)


@pytest.mark.parametrize("batch", [16, 1024, 5000])
def test_columns_are_multiplied_where_they_lie(layer, weight, batch):
    columns = randn(2048, batch)
    assert_matches_float64(layer.matmul(columns).T, columns.T, weight)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        layer.matmul(columns)
    assert "aten::copy_" not in {event.name for event in profile.events()}


@pytest.mark.parametrize("batch", [16, 300])
def test_a_launch_that_pdl_starts_early_still_waits_for_its_input(layer, batch):
    x = stepwise = randn(batch)
    for _ in range(8):
        stepwise = layer(stepwise)
        torch.cuda.synchronize()
    graph, chained = torch.cuda.CUDAGraph(), x
    with torch.cuda.graph(graph):
        for _ in range(8):
            chained = layer(chained)
    for _ in range(50):
        graph.replay()
        assert torch.equal(chained, stepwise)


def test_the_first_call_may_come_in_a_graph_capture(layer, weight, monkeypatch):
    monkeypatch.setattr("sonic.kernels.gemm.tuned.checked._outcomes", {})
    x, graph = randn(77), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = layer(x)
    x.copy_(randn(77))
    graph.replay()
    assert_matches_float64(y, x, weight)
    assert torch.equal(layer(x), y)


def test_streams_threads_and_graphs_may_share_a_layer_at_once(layer):
    inputs = [randn(batch) for batch in (16, 16, 200, 200)]
    expected = [layer(x) for x in inputs]
    graphs, outputs = [torch.cuda.CUDAGraph() for _ in inputs], []
    for graph, x in zip(graphs, inputs, strict=True):
        with torch.cuda.graph(graph):
            outputs.append([layer(x) for _ in range(20)])
    torch.cuda.synchronize()

    def work(number):
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(20_000_000)
            graphs[number].replay()
            results = [layer(inputs[number]) for _ in range(100)] + outputs[number]
            return all(torch.equal(y, expected[number]) for y in results)

    with ThreadPoolExecutor(len(inputs)) as pool:
        assert all(pool.map(work, range(len(inputs))))


@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_inductor_compiles_the_public_layer_whole(weight, mode):
    torch.compiler.reset()
    layer = sonic.build(sonic.plan(weight, "local", shards=1), weight, kernel="ampere")
    compiled = torch.compile(lambda x: -layer(x), fullgraph=True, dynamic=True, mode=mode)
    for batch in (5, 5, 5, 40, 40, 40):
        x = randn(batch)
        assert_matches_float64(-compiled(x), x, weight)


def test_a_layer_moves_between_cpu_and_gpu(layer, weight):
    tuned, x = layer.kernel, randn(4)
    assert layer.cpu().kernel == "torch"
    assert_matches_float64(layer(x.cpu()), x, weight)
    assert layer.cuda().kernel == tuned
    assert_matches_float64(layer(x), x, weight)


def test_a_kernel_that_computes_wrongly_is_caught_and_replaced(layer, weight, monkeypatch):
    from sonic.kernels.gemm.tuned import checked

    compile_kernel, tuned = checked.compile_kernel, layer.kernel

    def misreads_the_type(variant, capability, **parts):
        if variant.config.path == tuned:
            variant = replace(
                variant, precision=Precision(DType.BF16, DType.BF16, DType.FP16, DType.FP32)
            )
        return compile_kernel(variant, capability, **parts)

    monkeypatch.setattr(checked, "compile_kernel", misreads_the_type)
    monkeypatch.setattr(checked, "_outcomes", {})
    monkeypatch.setattr("sonic.kernels.gemm.bound._reported", set())
    x = randn(50)
    with pytest.warns(sonic.SonicWarning, match=f"{tuned} kernel disagreed with the reference"):
        assert_matches_float64(layer(x), x, weight)
    assert layer.kernel != tuned


COUNT_COMPILATIONS = """
import torch, triton
from sonic.nn.shard import ShardLinear
hits = []
triton.knobs.compilation.listener = lambda **event: hits.append(event["cache_hit"])
weight = torch.randn(4096, 4096, device="cuda").half()
weight[:, ::2] = 0
layer = ShardLinear(weight, device=weight.device)
for batch in range(1, 301):
    layer(weight[:batch])
print(hits.count(False))
"""


def test_300_batches_take_few_compilations_and_a_second_process_none(layer, tmp_path):
    command = [sys.executable, "-c", COUNT_COMPILATIONS]
    environment = os.environ | {"TRITON_CACHE_DIR": str(tmp_path)}
    first, second = (int(subprocess.check_output(command, env=environment)) for _ in range(2))
    assert 1 <= first <= 8
    assert second == 0


def test_a_search_is_stored_and_a_new_layer_follows_it(layer, weight, tmp_path, monkeypatch):
    from sonic.kernels.jit.tuning_cache import _record

    monkeypatch.setenv("SONIC_CACHE", str(tmp_path))
    sonic.tune(layer, batch=100)
    (file,) = tmp_path.glob("tuning/*.json")
    stored, choices = json.loads(file.read_text()), layer.product.kernel.choices(128)
    assert stored["choice"] in map(_record, choices)

    file.write_text(json.dumps(stored | {"choice": _record(choices[-1])}))
    fresh, x = ShardLinear(weight, device=CUDA), randn(100)
    assert_matches_float64(fresh(x), x, weight)
    assert [choice for choice, *_ in fresh.product.kernel._by_choice] == [choices[-1]]


@pytest.mark.parametrize("tokens", [(), (1,), (3, 1), (2, 5, 4), (128,), (2, 100)])
def test_a_repeated_call_gives_the_first_ones_bits_however_x_lies(layer, weight, tokens):
    x = torch.randn(*tokens, 2048, device=CUDA, dtype=torch.float16)
    first = layer(x)
    assert_matches_float64(first.view(-1, 2048), x.view(-1, 2048), weight)
    unaligned = x.new_empty(x.numel() + 1)[1:].view_as(x).copy_(x)
    strided = x.new_empty(*tokens, 4096)[..., :2048].copy_(x)
    for again in map(layer, (x, unaligned, strided)):
        assert torch.equal(again, first)
        assert again.is_contiguous()
        assert not again._is_view()
