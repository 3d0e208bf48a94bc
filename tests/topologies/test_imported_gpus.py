"""An import finds each GPU's model and memory in whatever was pasted beside the topology."""

import pytest

from tests.topologies.dumps import (
    RTX_5090,
    T400,
    XGMI,
    XML,
    amd,
    host,
    names,
    remarks,
    switched,
)

A6000 = ("NVIDIA RTX A6000", 49140)
A4000 = ("NVIDIA RTX A4000", 16376)


def status(*gpus):
    row = "|   {}  {}    On |\n| 1MiB / {}MiB |\n"
    return "".join(row.format(n, *gpu) for n, gpu in enumerate(gpus))


def job(*devs, kind='sm="86"'):
    pci = '<pci busid="{0}" class="0x0302"><gpu dev="{0}" rank="{1}" {2}/></pci>'
    gpus = "".join(pci.format(dev, rank, kind) for rank, dev in enumerate(devs))
    return f"<system><cpu>{gpus}</cpu></system>\n"


def mebibytes(machine):
    return [pe.memory_bytes >> 20 for pe in machine.pes]


@pytest.mark.parametrize(
    ("beside", "pe", "rate"),
    [
        ("GPU 0,1,2,3: NVIDIA GB200\nGPU 0,1,2,3 Compute Capability: 10.0", "gb200", 900e9),
        ("GPU models and configuration: GPU 0: NVIDIA H20\nNvidia driver version: 5", "h20", 450e9),
        ("GPU 0: NVIDIA B300 SXM6 AC (UUID: GPU-12345678-a100-4000)", "b300", 900e9),
        (
            "| NVIDIA-SMI 580 |\n|   0  NVIDIA H200 On  | 00000000:19:00.0 Off |",
            "h200-sxm",
            450e9,
        ),
        ("    Product Name      : NVIDIA GB300", "gb300", 900e9),
        ("19:00.0 3D controller [0302]: NVIDIA Corporation Device [10de:2901]", "b200", 900e9),
        ("19:00.0 3D controller: NVIDIA Corporation GH100 [H20] (rev a1)", "h20", 450e9),
        ("GPU 0,1,2,3 Compute Capability: 10.0", "b200", 900e9),
        ("\t Link 0: 53.125 GB/s", "b200", 900e9),
        ("This is on 4xB200.", "b200", 900e9),
        ("CUDA_VISIBLE_DEVICES=GPU-1234abcd-12ab-4b2c-b200-1234aabbccdd", "h100-sxm", 450e9),
        ("me@a100-login:~$ ssh node7 nvidia-smi topo -m", "h100-sxm", 450e9),
    ],
)
def test_the_rest_of_a_paste_tells_the_gpu(imported, beside, pe, rate):
    machine = imported(f"{beside}\n{switched(4)}")
    assert (names(machine), machine.bandwidth(0, 3)) == ([pe] * 4, rate)


def test_each_gpu_of_a_mixed_host_gets_its_own_name(imported):
    listed = "GPU 0: NVIDIA GeForce RTX 5090\nGPU 1: NVIDIA L4\n"
    assert names(imported(listed + switched(2, "PHB"))) == ["rtx-5090", "l4"]
    assert "as asked, but the source names l4" in remarks(
        imported(listed + switched(2, "PHB"), "t4")
    )


def test_an_unknown_gpu_does_not_take_the_name_of_the_one_beside_it(imported):
    machine = imported("GPU 0: NVIDIA Z900\nGPU 1: NVIDIA L4\n" + switched(2, "PHB"))
    assert names(machine) == ["a100-pcie", "l4"]
    assert 'nothing like "NVIDIA Z900"' in remarks(machine)


def test_a_gpu_outside_the_catalog_is_its_nearest_relative_with_its_own_memory(imported):
    status = "|   0  NVIDIA RTX A6000    Off |\n| 30%   30C    P8 |   1MiB / 49140MiB |\n"
    machine = imported(status + switched(2, "NV4"))
    assert (machine.pes[0].architecture, machine.pes[0].memory_bytes) == ("sm_86", 49140 << 20)
    assert machine.bandwidth(0, 1) == 56e9
    assert 'nearest to "NVIDIA RTX A6000"' in remarks(machine)


@pytest.mark.parametrize(
    ("beside", "pe", "mebibytes"),
    [
        ("GPU 0: NVIDIA A100-PCIE-40GB", "a100-sxm-40gb", 40960),
        ("GPU 0: Tesla V100-SXM2-16GB", "v100-sxm", 16384),
        ("GPU 0: A100-SXM4-40GB (UUID: GPU-0)", "a100-sxm-40gb", 40960),
        ("GPU 0: NVIDIA GH200 480GB", "gh200", 97871),
        ("|   0  NVIDIA A40  Off |\n| 1MiB / 46068MiB |", "a10", 46068),
        ("|   0  NVIDIA GeForce RTX 4090  Off |\n| 1MiB / 49140MiB |", "rtx-4090", 49140),
        ("GPU 0: NVIDIA H200\n| MIG devices: |\n| 1MiB / 16384MiB |", "h200-sxm", 143771),
    ],
)
def test_a_gpu_has_the_memory_that_the_paste_shows(imported, beside, pe, mebibytes):
    [gpu] = imported(f"{beside}\n{switched(1)}").pes
    assert (gpu.name, gpu.memory_bytes) == (pe, mebibytes << 20)


@pytest.mark.parametrize(
    ("cell", "tail", "pe"),
    [
        ("NV18", lambda gpu: "0-71 0,3-9,11-17 N/A" if gpu < 2 else "72-143 1,19-25 N/A", "gb200"),
        ("NV6", lambda gpu: f"{72 * gpu}-{72 * gpu + 71} {gpu} {4 + 8 * gpu}", "gh200"),
        ("NV2", lambda gpu: f"0-87 0 {252 + gpu}", "v100-sxm"),
    ],
)
def test_affinities_tell_a_gpu_beside_a_grace_cpu(imported, cell, tail, pe):
    assert names(imported(switched(4, cell, tail))) == [pe] * 4


def test_an_unknown_gpu_with_many_links_is_still_named(imported):
    machine = imported(host(["NVIDIA Z900"] * 2, cell="NV18"))
    assert names(machine) == ["h100-sxm"] * 2
    assert '"NVIDIA Z900"' in remarks(machine)


@pytest.mark.parametrize(
    ("before", "row"),
    [
        ("", "|   {0}  {1}    On |\n| 1MiB / {2}MiB |"),
        ("name, memory.free [MiB], memory.total [MiB]", "{1}, 4000 MiB, {2} MiB\r"),
        ("$ nvidia-smi --query-gpu=index,name,memory.total --format=csv,nounits", "{0}, {1}, {2}"),
        ("", "{1}, {2} MiB"),
        ("", "    Product Name  : {1}\n    FB Memory Usage\n        Total  : {2} MiB"),
    ],
)
def test_each_gpu_has_its_own_pasted_memory(imported, before, row):
    rows = (row.format(n, *gpu) for n, gpu in enumerate([A4000, (RTX_5090, 32000)]))
    machine = imported("\n".join([before, *rows, switched(2, "PHB")]))
    assert (names(machine), mebibytes(machine)) == (["a10", "rtx-5090"], [16376, 32000])


def test_one_gpus_memory_is_not_given_to_another(imported):
    assert mebibytes(imported(host([T400, "Tesla T4"]))) == [4096, 15360]
    machine = imported(status((T400, 4096)) + host([T400, RTX_5090]))
    assert mebibytes(machine) == [4096, 32607]
    assert "only some GPUs" in remarks(machine)


def test_the_gpus_of_a_job_get_the_memory_that_nvidia_smi_shows_for_them(imported):
    pasted = status((T400, 4096), A6000, A4000)
    assert mebibytes(imported(job(2, 1) + pasted)) == [16376, 49140]
    assert mebibytes(imported(job(0, kind='sm="90"') + pasted)) == [81559]


@pytest.mark.parametrize(
    ("content", "pe", "size", "other"),
    [
        (status(("NVIDIA H20-3e", 143771)) + switched(1), "h20", 143771, "NVIDIA H20-3e"),
        (job(0) + status(A6000), "rtx-3090", 49140, "NVIDIA RTX A6000"),
        (XML + status(*[("NVIDIA L40S", 46068)] * 3), "h100-sxm", 81559, "l40s"),
        (job(0, kind='sm="100"'), "h100-sxm", 81559, "sm_100"),
    ],
)
def test_the_pe_that_is_asked_for_meets_what_the_source_says(imported, content, pe, size, other):
    machine = imported(content, pe)
    assert (names(machine)[0], mebibytes(machine)[0]) == (pe, size)
    assert f"as asked, but the source names {other}." in remarks(machine)


@pytest.mark.parametrize(
    "topology", [amd("0", lambda a, b: "PCIE", gpus=2), job(0, 1, kind='gcn="gfx1100"')]
)
@pytest.mark.parametrize(
    "about",
    [
        "GPU[{0}] : Card Series: {1}\nGPU[{0}] : VRAM Total Memory (B): 25753026560\n",
        "GPU: {0}\n  MARKET_NAME: {1}\n  VRAM:\n    TYPE: GDDR6\n    SIZE: 24560 MB\n",
    ],
)
def test_a_radeon_is_named_and_has_its_own_memory(imported, topology, about):
    name = "AMD Radeon RX 7900 XTX"
    machine = imported(topology + about.format(0, name) + about.format(1, name))
    assert (names(machine), mebibytes(machine)) == (["mi250x"] * 2, [24560] * 2)
    assert f'nearest to "{name}"' in remarks(machine)


@pytest.mark.parametrize(
    ("content", "pe"),
    [
        ("VGA compatible controller: AMD [Radeon RX 6400]\n" + switched(2), "h100-sxm"),
        ("1 NVIDIA CUDA install, on 2xB200\n" + switched(2), "b200"),
        ("GPU[0] : Card Series: AMD Radeon Graphics\nOur MI325X:\n" + XGMI, "mi325x"),
    ],
)
def test_what_only_looks_like_the_gpus_name_is_passed_over(imported, content, pe):
    assert set(names(imported(content))) == {pe}
