"""Dumps of nvidia-smi, NCCL, rocm-smi and ASTRA-sim import with the links that they describe."""

import re
from itertools import combinations

import pytest

from sonic import Machine, SonicError
from sonic.topologies.importers.detect import import_machine
from tests.topologies.dumps import (
    ASTRA,
    GEN4,
    PAIRS,
    RTX_5090,
    T400,
    XGMI,
    XML,
    amd,
    host,
    names,
    remarks,
    switched,
    table,
)


def test_bridged_pairs_become_modules_and_nics_a_cluster(imported):
    machine = imported(PAIRS, "a100-pcie")
    assert [module.name for module in machine.root.modules] == ["pair", "node", "cluster"]
    assert [machine.bandwidth(0, pe) for pe in (1, 2)] == [100e9, 31.5e9]
    assert machine.with_values({"nodes": 2}).bandwidth(0, 4) == 25e9


@pytest.mark.parametrize(
    "mangle",
    [
        lambda text: "user@host:~$ nvidia-smi topo -m\n" + text.expandtabs(),
        lambda text: text.replace("\n", "\r\n").replace("\tGPU0", "\t\x1b[4mGPU0"),
        lambda text: text.replace("NODE\tNODE", "NODENODE").replace("NV4\tNODE", "NV4NODE"),
        lambda text: "".join(f"| {' | '.join(line.split())} |\n" for line in text.splitlines()),
        lambda text: "".join(f"[0] 12:00 {line}\n" for line in text.splitlines()),
        lambda text: text + text,
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_table_reads_the_same_however_it_was_pasted(imported, mangle, encoding):
    assert imported(mangle(PAIRS), encoding=encoding) == imported(PAIRS)


def clipped(text, width):
    return "\n".join(line[:width] for line in text.expandtabs().splitlines())


def wrapped(text, width):
    lines = text.expandtabs().splitlines()
    return "\n".join(line[at : at + width] for line in lines for at in range(0, len(line), width))


@pytest.mark.parametrize("narrowed", [clipped, wrapped])
@pytest.mark.parametrize("width", [40, 42, 48, 50])
def test_a_table_that_lost_nics_to_a_narrow_terminal_is_refused(imported, narrowed, width):
    with pytest.raises(SonicError, match="of the 2 NICs, so its line is wrapped or cut"):
        imported(narrowed(PAIRS, width))


def test_a_table_with_no_sign_of_what_was_cut_says_that_it_may_be(imported, tmp_path):
    imported(clipped("\n".join(PAIRS.splitlines()[:5]), 40))
    assert "ends before CPU Affinity" in (tmp_path / "out.yaml").read_text()
    imported(PAIRS)
    assert "ends before CPU Affinity" not in (tmp_path / "out.yaml").read_text()


def test_gpus_keep_their_numbers_where_groups_interleave(imported):
    machine = imported(table("X SYS NV4 SYS", "SYS X SYS PIX", "NV4 SYS X SYS", "SYS PIX SYS X"))
    assert [machine.bandwidth(*pair) for pair in [(0, 2), (1, 3)]] == [100e9, 31.5e9]


def test_uneven_pcie_groups_become_unequal_members(imported):
    machine = imported(table("X PIX SYS", "PIX X SYS", "SYS SYS X"), "l40s")
    assert [machine.bandwidth(0, pe) for pe in (1, 2)] == [31.5e9, 15.75e9]


@pytest.mark.parametrize(("cell", "topology"), [("NV6", "full"), ("NV18", "switch")])
def test_equal_links_are_a_switch_only_if_a_gpu_has_too_few_to_share_out(imported, cell, topology):
    rows = (" ".join("X" if a == b else cell for b in range(4)) for a in range(4))
    assert imported(table(*rows), "h100-sxm").root.links[0].topology == topology


@pytest.mark.parametrize("pe", [None, "h800"])
def test_three_h800s_have_too_few_links_for_nv8_without_a_switch(imported, pe):
    machine = imported(switched(3, "NV8"), pe)
    assert (names(machine), machine.root.links[0].topology) == (["h800"] * 3, "switch")


def test_xml_gives_the_models_and_the_rates_of_the_pcie_tree(imported):
    machine = imported("$ cat topo.xml\n" + XML)
    assert [pe.name for pe in machine.pes] == ["l40s", "l40s", "rtx-4090"]
    assert [machine.bandwidth(0, pe) for pe in (1, 2)] == [31.5e9, 7.875e9]


def test_each_npu_of_astra_sim_has_its_own_link_in_every_dimension(imported):
    machine = imported(ASTRA, "b200")
    assert [machine.bandwidth(0, pe) for pe in (1, 4, 5)] == [30e9, 50e9, 30e9]
    assert [module.links[0].latency_s for module in machine.root.modules] == [2e-9, 9e-9]


@pytest.mark.parametrize(("nics", "ports"), [(1, 1), (3, 3), (6, 4)])
def test_nics_far_from_every_gpu_still_join_hosts(imported, nics, ports):
    machine = imported(switched(4, tail=lambda gpu: "SYS " * nics + "0-55 0 N/A"))
    cluster = machine.with_values({"nodes": 2})
    assert (cluster.root.links[0].ports, cluster.bandwidth(0, 4)) == (ports, 50e9)


@pytest.mark.parametrize(
    ("around", "said"),
    [
        ("$ nvidia-smi topo -mp", "The table is from nvidia-smi topo -mp, which hides NVLink"),
        ("PIX = Connection traversing at most a single PCIe bridge", "The table is from"),
        ("", "The table may be from"),
        ("$ nvidia-smi topo -m", None),
        ("$ nvidia-smi topo -m\nGPU0 X CNS\nGPU1 CNS X", "no peer-to-peer access"),
    ],
)
def test_a_table_of_pcie_alone_says_what_it_may_hide(imported, around, said):
    found = remarks(imported(f"{around}\n{switched(2, 'NODE')}"))
    assert said in found if said else "hides NVLink" not in found


@pytest.mark.parametrize(
    "other",
    [
        "$ nvidia-smi topo -mp\n" + PAIRS.replace("NV4", "PIX"),
        "$ nvidia-smi topo -p2p r\n" + switched(4, "OK", lambda gpu: ""),
        XML.replace("device=", "model="),
    ],
)
def test_other_tables_beside_the_matrix_do_not_hide_it(imported, other):
    assert imported(other + PAIRS) == imported(PAIRS + other) == imported(PAIRS)


def test_a_gpu_that_fell_off_the_switch_does_not_make_the_others_a_mesh(imported):
    rows = ["X NV18 NV18 SYS", "NV18 X NV18 SYS", "NV18 NV18 X SYS", "SYS SYS SYS X"]
    machine = imported(table(*rows))
    assert machine.root.links[0].topology == "switch"
    assert "GPU3 shows no NVLink" in remarks(machine)


def trays(count, link='<nvlink target="fffffff:ff:ff.0" count="18" tclass="0x068000"/>', nets=""):
    def gpu(tray, dev):
        return (
            f'<pci busid="000{dev}:06:00.0" class="0x030200" {GEN4}>'
            f'<gpu dev="{dev}" sm="103" rank="{2 * tray + dev}">{link}<c2c bw="44712" count="5"/>'
            "</gpu></pci>"
        )

    cpus = (
        f'<cpu host_hash="{tray:#x}" numaid="0">{gpu(tray, 0)}{gpu(tray, 1)}<nic>{nets}</nic></cpu>'
        for tray in range(count)
    )
    return f"<system>{''.join(cpus)}</system>"


def test_the_trays_of_an_nvlink_domain_are_one_switch_with_all_their_nics(imported):
    machine = imported(trays(3, nets='<net name="mlx5_0" speed="800000"/>'))
    assert (names(machine), machine.bandwidth(0, 5)) == (["gb300"] * 6, 900e9)
    assert machine.with_values({"nodes": 2}).root.links[0].ports == 3


@pytest.mark.parametrize(
    ("nets", "ports", "rate"),
    [
        ([("a", 200, 0), ("b", 200, 0), ("a+b", 400, 1)], 1, 50e9),
        ([("a", 400, 1), ("a_dma", 400, 1)], 1, 50e9),
        ([("a", 200, 1), ("b", 200, 1), ("c", 200, 1), ("storage", 400, 1)], 3, 25e9),
    ],
)
def test_each_port_that_nccl_uses_counts_once(imported, nets, ports, rate):
    tags = "".join(f'<net name="{n}" speed="{gb}000" net="{used}"/>' for n, gb, used in nets)
    [link] = imported(trays(1, nets=tags)).with_values({"nodes": 2}).root.links
    assert (link.ports, link.bytes_per_s) == (ports, rate)


@pytest.mark.parametrize(
    ("content", "pe", "rate"),
    [
        (XGMI, "mi300x", 64e9),
        (XGMI + "PYTORCH_ROCM_ARCH=gfx90a", "mi300x", 64e9),
        (XGMI + "GPU[0] : Card Series: AMD Instinct MI325X", "mi325x", 64e9),
        (XGMI + "GPU[0] : Card Model: 0x75a3", "mi355x", 76.8e9),
        (amd("SELF", lambda a, b: "XGMI", "0000:{}c:00.0".format), "mi300x", 64e9),
    ],
)
def test_amds_tables_give_a_full_mesh_of_xgmi(imported, content, pe, rate):
    machine = imported(content)
    assert (names(machine), machine.bandwidth(0, 3)) == ([pe] * 4, rate)
    assert machine.root.links[0].topology == "full"


def test_xgmi_through_another_gpu_is_no_link_and_bandwidths_count_the_links(imported):
    weights = amd("0", lambda a, b: "30" if a ^ b == 3 else "15")
    bandwidths = amd("N/A", lambda a, b: ["50000-200000", "50000-50000", "0-0"][(a ^ b) - 1])
    machine = imported(weights + XGMI + bandwidths)
    assert names(machine) == names(imported(weights + XGMI)) == ["mi250x"] * 4
    assert [machine.bandwidth(0, pe) for pe in (1, 2)] == [200e9, 50e9]
    assert machine == imported(bandwidths)


def test_amd_gpus_on_pcie_are_grouped_by_numa_node(imported):
    nodes = "".join(f"GPU[{gpu}]\t\t: (Topology) Numa Node: {gpu // 2}\n" for gpu in range(4))
    machine = imported(amd("0", lambda a, b: "PCIE") + nodes)
    assert [machine.bandwidth(0, pe) for pe in (1, 2)] == [63e9, 31.5e9]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("".join(PAIRS.splitlines(keepends=True)[:4]), "no row for GPU3"),
        (PAIRS.replace("NV4", "NV2", 1), ":3: GPU1 has NV4 for GPU0, which has NV2"),
        (PAIRS.replace("NV4", "OK"), "no row for GPU1"),
        (table("X OK", "SYS X"), ':1: GPU0 has "OK" for GPU1'),
        (PAIRS + PAIRS.replace("NV4", "PIX"), "another row on line 2"),
        (trays(2, link=""), "several hosts that no NVSwitch joins"),
        (XGMI.replace("GPU1  XGMI", "GPU1  PCIE"), "GPU0 has XGMI for GPU1, which has PCIE"),
        (XGMI.replace("GPU2  XGMI", "GPU2"), "link types is not 4 by 4"),
        ("Hops between two GPUs\n" + amd("0", lambda a, b: "1"), "no table of link types"),
        (amd("0", lambda a, b: "XGMI", gpus=16), "in SPX mode"),
        (XML[:300], ":7: not valid XML"),
        ('<!DOCTYPE x [<!ENTITY e "x">]><system><cpu numaid="&e;"/></system>', "undefined entity"),
        (re.sub(r' class="\w+"', "", XML), "none of its 5 PCI devices says what it is"),
        (XML.replace("0000:12", "0000:11"), "2 GPUs have the busid"),
        (ASTRA.replace("30", "tbd"), ':3: bandwidth.0: "tbd" is not a number'),
        (ASTRA.replace("Ring", "Rink"), 'Did you mean "Ring"'),
        (ASTRA.replace("[ 1, 9 ]", "[ 1 ]"), ":4: latency: has 1 entries"),
        ("version: 1\nmodules: {}", "needs no import"),
        ("", "is empty"),
    ],
)
def test_what_cannot_be_read_for_certain_is_refused(imported, content, message):
    with pytest.raises(SonicError, match=message):
        imported(content)


NVL = "NVIDIA H100 NVL"


@pytest.mark.parametrize(
    ("display", "pe"),
    [
        (T400, "t4"),
        ("NVIDIA DGX Display", "t4"),
        ("NVIDIA GeForce RTX 3050", "rtx-3090"),
        ("NVIDIA Unheard Of", "a100-pcie"),
    ],
)
def test_a_display_card_costs_the_others_neither_their_names_nor_their_links(imported, display, pe):
    machine = imported(host([display, *[NVL] * 4], {(1, 2): "NV12", (3, 4): "NV12"}))
    assert names(machine) == [pe, *["h100-nvl"] * 4]
    assert [machine.bandwidth(1, other) for other in (2, 3)] == [300e9, 63e9]
    assert machine.bandwidth(0, 1) < 63e9
    assert f'"{display}"' in remarks(machine)


@pytest.mark.parametrize("place", [0, 2])
def test_a_display_card_is_not_put_on_the_nvswitch(imported, place):
    others = [gpu for gpu in range(5) if gpu != place]
    gpus = [T400 if gpu == place else "NVIDIA H200" for gpu in range(5)]
    machine = imported(host(gpus, dict.fromkeys(combinations(others, 2), "NV18")))
    assert [machine.bandwidth(4, gpu) for gpu in (1, place)] == [450e9, 15.75e9]


def test_each_bridge_has_the_rate_of_its_own_gpus(imported):
    gpus = ["NVIDIA GeForce RTX 3090", NVL] * 2
    machine = imported(host(gpus, {(0, 2): "NV4", (1, 3): "NV12"}))
    assert [machine.bandwidth(0, 2), machine.bandwidth(1, 3)] == [56e9, 300e9]


def test_a_display_card_does_not_slow_the_link_between_sockets(imported):
    machine = imported(host([T400, RTX_5090, RTX_5090], {(0, 1): "PHB"}, "SYS"))
    assert machine.bandwidth(1, 2) == 31.5e9


PUBLIC = {
    "astra-sim/FullyConnected.yml": (16, 50, 50),
    "astra-sim/HGX-H100-validated.yml": (8, 400, 400),
    "astra-sim/Ring_FullyConnected_Switch.yml": (64, 200, 50),
    "astra-sim/dgx_v100_8gpu.yml": '"tbd" is not a number',
    "astra-sim/hgx_h100_32gpu.yml": (32, 400, 50),
    "astra-sim/tpu_v3_32_2dtorus.yml": (32, 80, 80),
    "nccl-xml/aws_g5_48xl.xml": "none of its 9 PCI devices says what it is",
    "nccl-xml/aws_p4d.xml": (8, 15.75, 7.875),
    "nccl-xml/azure_ncv4.xml": (4, 15.75, 15.75),
    "nccl-xml/azure_ndv2.xml": (8, 31.5, 15.75),
    "nccl-xml/azure_ndv4.xml": (8, 31.5, 15.75),
    "nccl-xml/azure_ndv5.xml": (8, 63, 31.5),
    "nccl-xml/dump_h800_8gpu.xml": (8, 200, 200),
    "nccl-xml/dump_rtx4090_4gpu.xml": (4, 15.75, 15.75),
    "nccl-xml/rccl_8p_90a.xml": (8, 50, 31.5),
    "nccl-xml/rccl_8p_940.xml": (8, 64, 64),
    "nvidia-smi/1gpu.txt": (1,),
    "nvidia-smi/4gpu_nv12_pairs.txt": (4, 300, 15.75),
    "nvidia-smi/8gpu_nv8_bonded_nics.txt": (8, 200, 200),
    "nvidia-smi/a100_8gpu_nv12_nics.txt": (8, 300, 300),
    "nvidia-smi/a10_4gpu_sys.txt": (4, 15.75, 15.75),
    "nvidia-smi/gtx1080ti_2gpu_phb.txt": (2, 31.5, 31.5),
    "nvidia-smi/h100_8gpu_nv18_ansi.txt": (8, 450, 450),
    "nvidia-smi/h100_8gpu_nv18_fused_cells.txt": (8, 450, 450),
    "nvidia-smi/rtx6000ada_4gpu_node_sys.txt": (4, 31.5, 15.75),
    "nvidia-smi/v100_8gpu_dgx1_layout.txt": (8, 25, 7.875),
}


@pytest.mark.parametrize("name", PUBLIC)
def test_public_dumps_import_to_a_short_file_or_are_refused(public_data, imported, name):
    path, expected = public_data / "topologies" / name, PUBLIC[name]
    if isinstance(expected, str):
        with pytest.raises(SonicError, match=expected):
            import_machine(path)
        return
    machine, lines = imported(path.read_text()), import_machine(path).splitlines()
    ends = (1, len(machine.pes) - 1) if len(machine.pes) > 1 else ()
    assert (len(machine.pes), *(machine.bandwidth(0, pe) / 1e9 for pe in ends)) == expected
    assert len(lines) < 50
    assert any("# assumed" in line for line in lines)


def test_the_catalogs_dgx_1_has_the_nvlinks_of_a_real_one(public_data, imported):
    real = imported((public_data / "topologies/nvidia-smi/v100_8gpu_dgx1_layout.txt").read_text())
    ours = Machine.load("dgx-1")
    for pair in combinations(range(8), 2):
        assert max(real.bandwidth(*pair), 16e9) == max(ours.bandwidth(*pair), 16e9)
