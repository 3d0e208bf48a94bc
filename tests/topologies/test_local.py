"""The "local" machine follows what CUDA, NVML and the environment say of this computer."""

import json
import os
import shutil
import sys
from types import SimpleNamespace

import pytest

import sonic
from sonic import Machine
from sonic.core.dtypes import DType
from sonic.topologies import cuda_devices
from sonic.topologies.local import define_local
from tests.topologies import fake_nvidia


def gpu(name, capability, mebibytes, sms, **others):
    major, minor = divmod(capability, 10)
    return dict(name=name, major=major, minor=minor, mebibytes=mebibytes, sms=sms, **others)


H100 = gpu("NVIDIA H100 80GB HBM3", 90, 81079, 132)
DISPLAY = gpu("NVIDIA T400", 75, 1860, 6, kilohertz=5_001_000, bits=64)


def forget():
    cuda_devices._ask_child.cache_clear()
    cuda_devices._ask_here.cache_clear()


@pytest.fixture
def local(tmp_path, monkeypatch):
    """Loads "local" from fake bindings: in this process, or as if CUDA were not yet initialised.

    Until it is called, the computer has no driver.
    """

    def no_driver(name):
        raise OSError(name)

    libraries = SimpleNamespace(CDLL=no_driver, byref=id, c_int=int)
    monkeypatch.setattr(cuda_devices, "ctypes", libraries)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.delenv("CUDA_DEVICE_ORDER", raising=False)
    monkeypatch.setenv("FAKE_INITS", str(tmp_path / "inits"))
    monkeypatch.setitem(sys.modules, "cuda.bindings", SimpleNamespace(driver=fake_nvidia))
    monkeypatch.setitem(sys.modules, "pynvml", fake_nvidia)
    bindings = tmp_path / "cuda" / "bindings"
    bindings.mkdir(parents=True)
    for package in (bindings, bindings.parent):
        (package / "__init__.py").touch()
    for module in (bindings / "driver.py", tmp_path / "pynvml.py"):
        shutil.copy(fake_nvidia.__file__, module)
    monkeypatch.syspath_prepend(tmp_path)

    def local(*gpus, initialised=True):
        forget()
        monkeypatch.setenv("FAKE_GPUS", json.dumps(gpus))
        status = 0 if initialised else 3
        libraries.CDLL = lambda name: SimpleNamespace(cuDeviceGetCount=lambda count: status)
        return Machine.load("local")

    yield local
    forget()


def names(machine):
    return [pe.name for pe in machine.pes]


@pytest.mark.parametrize(
    ("found", "name"),
    [
        (H100, "h100-sxm"),
        (gpu("NVIDIA H200", 90, 143156, 132), "h200-sxm"),
        (gpu("NVIDIA B300 SXM6 AC", 103, 274114, 148), "b300"),
        (gpu("Tesla T4", 75, 14916, 40), "t4"),
    ],
)
def test_a_known_gpu_gets_its_catalog_rates_and_its_real_memory(local, found, name):
    machine = local(found)
    [pe] = machine.pes
    assert (pe.name, pe.memory_bytes) == (name, found["mebibytes"] << 20)
    assert pe.architecture == f"sm_{found['major']}{found['minor']}"
    assert machine.definition.assumptions == ()


def test_an_unknown_gpu_has_the_drivers_figures_and_says_what_is_assumed(local):
    machine = local(DISPLAY)
    [pe] = machine.pes
    assert (pe.architecture, pe.two_four_flops, pe.sm_count) == ("sm_75", {}, 6)
    assert pe.bytes_per_s == pytest.approx(80e9, rel=0.01)
    assert "NVIDIA T400 is not in the catalog" in machine.definition.assumptions[0]


def test_a_mig_slice_is_its_share_of_the_gpu(local):
    name = "NVIDIA A100-SXM4-40GB MIG 1g.5gb"
    [pe] = local(gpu(name, 80, 4864, 14, kilohertz=1_215_000, bits=640)).pes
    assert (pe.memory_bytes, pe.sm_count) == (4864 << 20, 14)
    assert pe.bytes_per_s == pytest.approx(1555e9 / 8, rel=0.01)
    assert pe.dense_flops[DType.FP16] == pytest.approx(312e12 * 14 / 108, rel=0.01)
    assert pe.two_four_flops[DType.FP16] == pytest.approx(624e12 * 14 / 108, rel=0.01)


def test_a_slice_is_not_the_whole_gpu_whose_name_it_begins_with(local):
    [pe] = local(gpu("NVIDIA B300 SXM6 AC MIG 1g.34gb", 103, 31000, 18)).pes
    assert pe.dense_flops[DType.FP16] == pytest.approx(2250e12 * 18 / 148, rel=0.01)


def test_a_gb10_has_the_memory_that_it_shares_with_the_cpu(local):
    machine = local(gpu("NVIDIA GB10", 121, 122572, 48, integrated=1, kilohertz=8533000, bits=256))
    [pe] = machine.pes
    assert (pe.name, pe.memory_bytes, pe.bytes_per_s) == ("gb10", 122572 << 20, 273e9)
    assert "shares its memory" in machine.definition.assumptions[0]


def test_cuda_is_not_initialised_here_and_later_settings_still_count(local, monkeypatch, tmp_path):
    assert names(local(DISPLAY, H100, initialised=False)) == ["h100-sxm", "t400"]
    assert names(Machine.load("local")) == ["h100-sxm", "t400"]
    monkeypatch.setenv("CUDA_DEVICE_ORDER", "PCI_BUS_ID")
    assert names(Machine.load("local")) == ["t400", "h100-sxm"]
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1")
    assert names(Machine.load("local")) == ["h100-sxm"]
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert names(Machine.load("local")) == ["cpu"]
    inits = (tmp_path / "inits").read_text().split()
    assert len(inits) == 3
    assert str(os.getpid()) not in inits


def test_once_cuda_is_initialised_later_settings_do_not_count(local, monkeypatch):
    before = local(DISPLAY, H100)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1")
    assert Machine.load("local") == before


@pytest.mark.parametrize(
    ("wiring", "rate"),
    [
        ({"nvlinks": ["switch"] * 18}, 450e9),
        ({"nvlinks": ["unseen"] * 18}, 450e9),
        ({}, 63e9),
        ({"nvlinks": ["switch"] * 18, "no_nvml": True}, 63e9),
    ],
)
def test_links_are_nvlink_only_where_nvml_shows_it(local, wiring, rate):
    machine = local(H100 | wiring, H100 | wiring)
    assert machine.bandwidth(0, 1) == rate
    assert ("NVML shows no" in str(machine.definition.assumptions)) == ("no_nvml" in wiring)


@pytest.mark.parametrize(("visible", "kinds"), [("2,0", ["gpu"] * 2), ("-1", ["cpu"])])
def test_only_visible_gpus_count(local, monkeypatch, visible, kinds):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert [pe.kind for pe in local(H100, H100, H100).pes] == kinds


@pytest.mark.parametrize("visible", ["0,1,2", "1,0,2", "1,2,0"])
@pytest.mark.parametrize(
    ("ends", "rate"),
    [((["switch"] * 18,) * 2, 450e9), (([2] * 12, [1] * 12), 300e9), (([], []), 63e9)],
)
def test_a_display_card_does_not_slow_the_others(local, monkeypatch, visible, ends, rate):
    monkeypatch.setenv("CUDA_DEVICE_ORDER", "PCI_BUS_ID")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    display = gpu("NVIDIA GeForce RTX 3050", 86, 8000, 20)
    machine = local(display, *(H100 | {"nvlinks": each} for each in ends))
    weak, first, second = map(visible.split(",").index, "012")
    assert (machine.bandwidth(first, second), machine.bandwidth(weak, first)) == (rate, 31.5e9)


def test_visible_gpus_keep_their_own_links_in_the_order_given(local, monkeypatch):
    pairs = [H100 | {"nvlinks": [bus ^ 1] * 12, "socket": bus // 2} for bus in range(4)]
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,0,2")
    machine = local(*pairs, initialised=False)
    assert machine.bandwidth(0, 2) == 300e9
    assert machine.bandwidth(0, 1) == machine.bandwidth(1, 2) < 63e9


@pytest.mark.parametrize("initialised", [False, True])
def test_a_broken_driver_gives_the_cpu_and_says_why(local, initialised):
    machine = local(H100 | {"mismatched": True}, initialised=initialised)
    assert machine.pes[0].kind == "cpu"
    assert "(CUDA_ERROR_SYSTEM_DRIVER_MISMATCH)" in machine.definition.assumptions[0]


@pytest.mark.usefixtures("local")
def test_without_a_driver_the_machine_is_the_cpu_with_guessed_rates():
    machine = Machine.load("local")
    assert [pe.kind for pe in machine.pes] == ["cpu"]
    assert "guessed" in machine.definition.assumptions[0]


@pytest.mark.usefixtures("local")
def test_under_torchrun_each_rank_of_a_cpu_is_a_pe(monkeypatch):
    whole = Machine.load("local").pes[0]
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "4")
    assert [pe.memory_bytes for pe in Machine.load("local").pes] == [whole.memory_bytes // 4] * 4


def test_processes_that_outnumber_the_gpus_are_planned_on_the_cpu(local):
    local(H100, H100)
    assert define_local(processes=2).root.devices[0].kind == "gpu"
    crowded = define_local(processes=3)
    assert (crowded.root.devices[0].kind, crowded.root.size) == ("cpu", 3)
    assert "cannot share 2 GPUs" in crowded.assumptions[0]


@pytest.mark.parametrize(
    ("shape", "sparsity"), [((2048, 1023), "2:4"), ((1023, 2048), "dense"), ((4096, 4096), "99.9%")]
)
def test_a_plan_that_will_run_here_takes_no_second_launch_to_shorten_a_short_product(
    local, shape, sparsity
):
    def is_one_launch(machine, batch):
        plan = sonic.plan(sonic.Workload.matmul(shape, sparsity=sparsity), machine, batch=batch)
        [shard] = plan.shards
        return shard.storage == "dense" or not (sum(shape) % 8 or shard.tiles.get("scattered"))

    assert is_one_launch(local(H100), 128)
    assert not is_one_launch(Machine.load("dgx-h100").select([0]), 128)
    assert not is_one_launch(local(H100), 4096)
