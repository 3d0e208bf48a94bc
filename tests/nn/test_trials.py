import copy
import json
import warnings
from dataclasses import replace

import pytest
import torch
import torch.distributed as dist
from torch import nn

import sonic
from sonic.bench.harness import relative_distance
from sonic.bench.weights import TileMix, make_weight
from sonic.core.matmul import Storage
from sonic.distributed import agreement
from sonic.distributed.groups import RankGroup
from sonic.kernels.gemm import dispatch
from sonic.measure.timer import Timing, time_cold
from sonic.nn import trials
from sonic.nn.devices import Devices
from sonic.planner.cost import close_calls

CPU = torch.device("cpu")
A100 = sonic.Machine.load("dgx-a100").select([0])


class Stopwatch:
    """Stands for a GPU on which each storage takes a given time."""

    def __init__(self):
        self.seconds = {"dense": 1e-5, "mosaic": 2e-5}
        self.free_bytes = 1 << 40
        self.uses = 0
        self.delay = lambda turn: 0

    def __call__(self, contenders, device, rounds, graphs):
        self.uses += 1
        return {
            name: Timing(tuple(self.seconds[name] + self.delay(turn) for turn in range(rounds)))
            for name in contenders
        }


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("SONIC_CACHE", str(tmp_path))
    return tmp_path / "tuning"


@pytest.fixture
def gpu(monkeypatch):
    """Makes the CPU pose as an A100, whose costs nobody has checked."""
    watch = Stopwatch()

    def close_calls_on(device, plan):
        return close_calls.CloseCalls(plan, A100.pes[0], is_checked=False)

    monkeypatch.setattr(trials, "_close_calls_on", close_calls_on)
    monkeypatch.setattr(trials, "_gpu_and_versions", lambda _: "A100")
    monkeypatch.setattr(trials, "_free_bytes", lambda _: watch.free_bytes)
    monkeypatch.setattr(trials, "time_cold", watch)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "NVIDIA A100-SXM4-80GB")
    return watch


def two_four(shape=(512, 512), device=CPU):
    return make_weight(shape, TileMix(), torch.float16, device)


def planned(weight, storage, machine=A100):
    plan = sonic.plan(weight, machine, batch=16)
    shards = (replace(plan.shards[0], storage=storage),)
    return replace(plan, layout=replace(plan.layout, shards=shards))


def build(plan, weight, **options):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", sonic.SonicWarning)
        return sonic.build(plan, weight, device=CPU, **options)


def test_a_packed_layer_that_loses_is_dense_and_says_so(gpu):
    weight = two_four()
    said = "stored dense, and not mosaic: timed on this GPU, it takes 20.* mosaic and 10.* dense"
    with pytest.warns(sonic.SonicWarning, match=said):
        layer = sonic.build(planned(weight, Storage.MOSAIC), weight, device=CPU)
    assert layer.nbytes == weight.nbytes
    assert "timed on this GPU" in repr(copy.deepcopy(layer))
    x = torch.randn(3, 512).half()
    assert relative_distance(layer(x), x.double() @ weight.double().T) < 1e-3


@pytest.mark.parametrize(
    ("storage", "mosaic_s", "chosen"),
    [
        (Storage.DENSE, 0.8e-5, Storage.MOSAIC),
        (Storage.DENSE, 0.99e-5, Storage.DENSE),
        (Storage.MOSAIC, 0.99e-5, Storage.DENSE),
    ],
)
def test_a_gain_that_the_plan_missed_is_taken_and_a_tie_goes_to_dense(
    gpu, storage, mosaic_s, chosen
):
    weight = two_four((2048, 2048))
    gpu.seconds["mosaic"] = mosaic_s
    layer = build(planned(weight, storage), weight)
    assert [trial.chosen for trial in layer.trials] == [chosen]
    assert (layer.nbytes == weight.nbytes) == (chosen is Storage.DENSE)


def test_an_outcome_is_timed_once_and_serves_only_weights_of_its_kind(gpu):
    weight = two_four()
    plan = planned(weight, Storage.MOSAIC)
    build(plan, weight)
    gpu.seconds["mosaic"] = 1e-9
    assert build(plan, weight.flip(0)).nbytes == weight.nbytes
    assert gpu.uses == 1
    weight[:256] = 0
    assert build(plan, weight).nbytes < weight.nbytes


def test_a_damaged_outcome_is_timed_again(gpu, cache):
    weight = two_four()
    plan = planned(weight, Storage.MOSAIC)
    build(plan, weight)
    [file] = cache.iterdir()
    file.write_text('{"version": 1, "seconds": ["fast", 1]}')
    assert build(plan, weight).nbytes == weight.nbytes
    assert json.loads(file.read_text())["seconds"] == [2e-5, 1e-5]


def test_without_a_cache_an_outcome_lasts_for_the_process(gpu, cache):
    cache.write_text("a file is in the way")
    weight = two_four()
    plan = planned(weight, Storage.MOSAIC)
    gpu.seconds["mosaic"] = 0.5e-5
    with pytest.warns(sonic.SonicWarning, match="SONIC_CACHE"):
        sonic.build(plan, weight, device=CPU)
    build(plan, weight)
    assert gpu.uses == 1


def test_a_plan_that_needs_the_saving_stays_packed(gpu):
    weight = two_four()
    plan = planned(weight, Storage.MOSAIC)
    full = replace(plan, memory_bytes=A100.pes[0].memory_bytes - weight.nbytes // 4)
    assert build(full, weight).nbytes < weight.nbytes
    gpu.free_bytes = weight.nbytes
    with pytest.warns(sonic.SonicWarning, match="too full"):
        assert sonic.build(plan, weight, device=CPU).nbytes < weight.nbytes
    assert gpu.uses == 0


def test_a_stored_outcome_is_followed_on_a_full_gpu_unless_it_takes_more_memory(gpu):
    weight = two_four()
    plan = planned(weight, Storage.MOSAIC)
    build(plan, weight)
    gpu.seconds["mosaic"] = 1e-9
    [stays] = build(plan, weight.triu()).trials
    gpu.free_bytes = 0
    assert build(plan, weight).nbytes < weight.nbytes
    assert build(plan, weight.triu()).trials == (stays,)


def test_times_that_other_work_has_disturbed_are_neither_used_nor_kept(gpu, cache):
    weight = two_four()
    plan = planned(weight, Storage.MOSAIC)
    gpu.delay = lambda turn: 1e-4 * turn
    with pytest.warns(sonic.SonicWarning, match="too busy"):
        assert sonic.build(plan, weight, device=CPU).nbytes < weight.nbytes
    assert not cache.exists()
    gpu.delay = lambda turn: 1e-4 * (turn % 10)
    assert build(plan, weight).trials[0].seconds == {"mosaic": 2e-5, "dense": 1e-5}


def test_what_the_caller_chose_is_not_timed(gpu, monkeypatch):
    weight = two_four()
    plan = planned(weight, Storage.MOSAIC)
    narrow = sonic.quantize(weight, "int8")
    layers = [build(plan, weight, kernel="torch"), build(sonic.plan(narrow, A100), narrow)]
    monkeypatch.setenv("SONIC_TRIALS", "0")
    layers.append(build(plan, weight))
    assert gpu.uses == 0
    assert all(layer.nbytes < weight.nbytes for layer in layers)


def test_ranks_with_caches_of_their_own_take_one_outcome(gpu, tmp_path, monkeypatch):
    store = dist.HashStore()
    monkeypatch.setattr(agreement, "store", lambda: store)
    weight = two_four()
    plan = planned(weight, Storage.MOSAIC)

    def storage_on(rank, rank_group):
        monkeypatch.setenv("SONIC_CACHE", str(tmp_path / str(rank)))
        held = trials.Trials(plan, Devices(CPU, {rank: CPU}), rank_group)
        return held.settle(plan.layout, lambda _: weight)[0].shards[0].storage

    assert storage_on(0, RankGroup((0, 1), 0)) is Storage.DENSE
    gpu.seconds["mosaic"] = 1e-9
    assert storage_on(1, RankGroup((0, 1), 1)) is Storage.DENSE
    assert storage_on(1, None) is Storage.DENSE


def stack_of_layers(device=CPU, side=2048):
    model = nn.Sequential(*(nn.Linear(side, side, dtype=torch.float16) for _ in range(3)))
    for layer in model:
        layer.weight.data = two_four((side, side)) / side**0.5
    return model.requires_grad_(False).to(device)


@pytest.mark.parametrize(("batch", "mosaic_s"), [(1, 2e-5), (256, 0.5e-5)])
def test_optimize_times_alike_layers_once_and_reports_it(gpu, batch, mosaic_s, tmp_path):
    gpu.seconds["mosaic"] = mosaic_s
    model = stack_of_layers()
    x = torch.randn(2, 2048).half()
    before = model(x)
    machine = sonic.Machine.load("dgx-h100").select([0]) if batch == 1 else A100
    report = sonic.optimize(model, machine, batch=batch, device=CPU, exclude="2")
    assert gpu.uses == 1
    assert [type(layer) is nn.Linear for layer in model] == [batch == 1, batch == 1, True]
    assert "timed on this GPU for 2 layers, which changed the storage of 2" in str(report)
    assert "timed on this GPU, it takes" in report.layers[0].reason
    assert relative_distance(model(x), before) < 2e-3
    report.plan.save(tmp_path / "plan.json")
    assert sonic.ModelPlan.load(tmp_path / "plan.json").layers[0] == report.layers[0]


@pytest.mark.gpu
@pytest.mark.parametrize("path", ["hopper", "ampere", "portable"])
@pytest.mark.parametrize("batch", [16, 1024])
def test_on_an_unchecked_gpu_a_layer_is_as_fast_as_the_better_storage(path, batch, monkeypatch):
    device = torch.device("cuda", 0)
    weight = two_four((8192, 4096), device)
    plan = planned(weight, Storage.MOSAIC, sonic.Machine.load("local").select([0]))
    plan = replace(plan, batch=plan.batch.parse(batch))
    if path not in dispatch.offered_paths(device, plan.layout.precision):
        pytest.skip(f"this GPU has no {path} path")
    monkeypatch.setattr(close_calls, "CHECKED_GPUS", ())
    monkeypatch.setattr(dispatch, "mosaic_paths", lambda *_: (path, "torch"))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", sonic.SonicWarning)
        layers = {name: sonic.build(plan, weight, kernel=name) for name in (path, "dense", None)}
        again = sonic.build(plan, weight)
    assert again.trials == layers[None].trials != ()
    x = torch.randn(batch, 4096, device=device).half()
    assert torch.equal(again(x), layers[None](x))
    found = time_cold({str(n): lambda f=f: f(x) for n, f in layers.items()}, device)
    assert found["None"].median < 1.1 * min(found[path].median, found["dense"].median)
