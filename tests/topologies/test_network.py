"""Routes and bisections give groups of PEs the hops and bandwidth that their links allow."""

from itertools import combinations

import networkx as nx
import numpy as np
import pytest

from sonic import Machine, SonicError
from sonic.topologies.network.bisection import bisection_bytes_per_s
from sonic.topologies.network.routes import routes

PORT = 450e9
WIRED = """\
version: 1
modules:
  node:
    of: a100-pcie
    count: 8
    switches: [cpu]
    links:
      nvlink:
        {bandwidth: 300 GB/s, latency: 2 us, wires: [{from: "0:8:2", to: "1:8:2"}]}
      pcie:
        bandwidth: 32 GB/s
        latency: 4 us
        wires:
          - {mux: "0:4", to: cpu}
          - {broadcast: cpu, to: ["4:6", 7, 6]}
"""
TREE = """\
version: 1
modules:
  switch: {of: l40s, count: 4, link: {bandwidth: 32 GB/s, latency: 1 us}}
  socket: {of: switch, count: 2, link: {bandwidth: 32 GB/s, latency: 1 us}}
  node: {of: socket, count: 2, link: {bandwidth: 500 GB/s, latency: 1 us}}
"""


def node(topology, count=8):
    values = {"node.link.topology": topology, "node.count": count}
    return Machine.load("dgx-h100").with_values(values)


def crossings(machine, groups):
    return [crossing for route in routes(machine.root, np.array(groups)) for crossing in route]


def rate(machine, groups):
    return min(crossing.bytes_per_s for crossing in crossings(machine, groups))


SHAPES = [
    ("full", 6, nx.complete_graph(6)),
    ("ring", 8, nx.cycle_graph(8)),
    ("ring", 2, nx.path_graph(2)),
    ("mesh", [6], nx.path_graph(6)),
    ("mesh", 12, nx.grid_2d_graph(3, 4)),
    ("torus", [3, 4], nx.grid_2d_graph(3, 4, periodic=True)),
    ("torus", [2, 6], nx.grid_2d_graph(2, 6, periodic=True)),
    ("hypercube", 8, nx.hypercube_graph(3)),
]


@pytest.mark.parametrize(("topology", "count", "reference"), SHAPES)
def test_a_topology_has_the_wires_hops_and_cuts_of_its_graph(topology, count, reference):
    machine, pes = node(topology, count), range(len(reference))
    reference = nx.convert_node_labels_to_integers(reference, ordering="sorted")
    assert nx.utils.edges_equal(machine.graph().edges, reference.edges)
    for pair in combinations(pes, 2):
        [crossing] = crossings(machine, [pair])
        assert crossing.hops == nx.shortest_path_length(reference, *pair)
        assert crossing.bytes_per_s == machine.bandwidth(*pair) == PORT
    assert rate(machine, [pes]) == PORT * nx.edge_connectivity(reference)
    narrowest = min(nx.cut_size(reference, half) for half in combinations(pes, len(pes) // 2))
    assert bisection_bytes_per_s(machine.root) == PORT * narrowest


@pytest.mark.parametrize(
    ("topology", "groups", "ports"),
    [
        ("switch", [range(16)], 1),
        ("switch", [[0, 1], [2, 3]], 1),
        ("bus", [range(16)], 1 / 16),
        ("bus", [[0, 1], [2, 3]], 1 / 4),
        ("full", [[0, 1, 2]], 2),
        ("ring", [[0, 1], [2, 3]], 1),
        ("ring", [[0, 8], [1, 9], [2, 10], [3, 11]], 1 / 4),
        ("ring", [[14, 2], [15, 1]], 1 / 2),
        ("torus", np.arange(16).reshape(4, 4), 2),
        ("torus", np.arange(16).reshape(4, 4).T, 2),
        ("mesh", [[0, 2], [1, 3]], 1 / 2),
        ("mesh", [[0, 1, 4, 5], [2, 3, 6, 7]], 2),
        ("hypercube", np.arange(16).reshape(4, 4).T, 2),
    ],
)
def test_a_group_gets_the_wires_that_it_does_not_share(topology, groups, ports):
    assert rate(node(topology, 16), groups) == PORT * ports


def test_groups_that_leave_a_node_together_share_its_ports(load):
    across = [[pe, pe + 8] for pe in range(8)]
    assert rate(load(), across) == 50e9
    assert rate(load("ports: 8", "ports: 1"), across) == 50e9 / 8
    assert rate(load(), [range(16)]) == 8 * 50e9


@pytest.mark.parametrize("node", ["dgx-h100", "dgx-1"])
def test_a_ring_through_several_nodes_takes_a_hop_for_each_pe_but_one(node):
    pod = Machine.load("h100-superpod").with_values({"cluster.of": node})
    assert [crossing.hops for crossing in crossings(pod, [range(24)])] == [21, 2]


def test_four_gpus_behind_one_uplink_contend_even_on_their_way_to_another_socket(load):
    machine = load(text=TREE)
    for far in (4, 8):
        assert rate(machine, [[0, far]]) == 32e9
        assert rate(machine, [[pe, pe + far] for pe in range(4)]) == 8e9


def test_oversubscription_thins_collectives_and_the_bisection_but_not_one_pair(load):
    machine = load("ports: 8", 'ports: 8, oversubscription: "4:1"')
    assert (machine.bandwidth(0, 8), rate(machine, [range(16)])) == (50e9, 100e9)
    assert bisection_bytes_per_s(machine.root) == 100e9


def test_a_rail_skips_the_links_inside_a_node_and_cannot_borrow_a_port(load):
    pooled = load("ports: 8", "ports: 4").with_values({"node.link.bandwidth": "40 GB/s"})
    railed = pooled.with_values({"cluster.link.rails": True})
    assert [railed.bandwidth(0, pe) for pe in (8, 9, 10)] == [50e9, 50e9, 40e9]
    latencies = [crossings(railed, [[0, pe]])[-1].latency_s for pe in (8, 10)]
    assert latencies == pytest.approx([5e-6, 2 * 5e-6 + 2e-6])
    assert [rate(m, [[0, 8], [1, 9]]) for m in (pooled, railed)] == [40e9, 25e9]
    assert nx.shortest_path(railed.graph(), 2, 10) == [2, "cluster[0].rail1", 10]


def test_links_of_one_kind_add_up_and_the_fastest_kind_is_used(load):
    second = "    count: 8\n    links: {%s: {bandwidth: %s GB/s, latency: 1 us}}"
    rates = [
        load("    count: 8", second % link).bandwidth(0, 1)
        for link in [("more", 50), ("pcie", 50), ("pcie", 500)]
    ]
    assert rates == [500e9, 450e9, 500e9]


def test_a_slow_inner_link_is_the_bisection(load):
    assert bisection_bytes_per_s(load("450 GB/s", "1 GB/s").root) == 2 * 4e9


def test_bridged_pairs_use_their_bridge_and_a_mux_is_shared(load):
    machine = load(text=WIRED)
    assert [machine.bandwidth(1, pe) for pe in (0, 2, 7)] == [300e9, 32e9, 32e9]
    assert rate(machine, [[0, 1], [2, 3], [4, 5], [6, 7]]) == 300e9
    assert rate(machine, [[pe, pe + 4] for pe in range(4)]) == 8e9
    assert rate(machine, [[4, 6], [5, 7]]) == 32e9
    assert [crossings(machine, [[0, pe]])[0].latency_s for pe in (2, 4)] == pytest.approx(
        [4e-6, 6e-6]
    )
    assert bisection_bytes_per_s(machine.root) == 32e9


def test_a_bottleneck_of_pcie_is_priced_as_pcie_however_nvlink_is_written(load):
    machine = load(text=WIRED).with_values({"node.links.nvlink.bandwidth": "25 GB/s"})
    assert [crossing.link.kind for crossing in crossings(machine, [range(8)])] == ["pcie"]


def test_data_that_leaves_a_wired_module_shares_the_path_to_its_exit(load):
    machine = load(
        text="""
        version: 1
        modules:
          node:
            of: l40s
            count: 4
            switches: [nic]
            link: {kind: pcie, bandwidth: 32 GB/s, latency: 5 us, wires: [{mux: "0:4", to: nic}]}
          cluster: {of: node, count: 2, link: {bandwidth: 400 GB/s, latency: 5 us}}
        """
    )
    across = [[0, 4], [1, 5], [2, 6], [3, 7]]
    assert (machine.bandwidth(0, 4), rate(machine, across)) == (32e9, 8e9)
    assert rate(machine.with_values({"node.link.wires.0.ports": 2}), across) == 16e9
    assert rate(machine, [[0, 1], [2, 3]]) == 32e9
    assert "node[0].nic" in nx.shortest_path(machine.graph(), 0, 4)


def test_the_latency_of_a_link_that_data_only_passes_through_counts(load):
    machine = load().with_values({"node.link.latency": "30 us"})
    assert crossings(machine, [[0, 8]])[-1].latency_s == pytest.approx(35e-6)


def test_a_cube_mesh_gives_a_collective_all_six_links_and_a_quad_four():
    machine = Machine.load("dgx-1")
    assert [rate(machine, [range(n)]) for n in (8, 4)] == [150e9, 100e9]
    assert crossings(machine, [range(8)])[0].link.kind == "nvlink"


def test_members_forward_only_where_there_is_no_other_way(load):
    line = 'link: {bandwidth: 90 GB/s, latency: 1 us, wires: [{from: "0:3", to: "1:"}]}'
    text = f"version: 1\nmodules:\n  node:\n    of: l40s\n    count: 4\n    {line}\n"
    [forwarded] = crossings(load(text=text), [[0, 3]])
    assert (forwarded.bytes_per_s, forwarded.latency_s) == (90e9, pytest.approx(3e-6))
    with_pcie = load(text=text + "    links: {pcie: {bandwidth: 16 GB/s, latency: 5 us}}")
    assert [with_pcie.bandwidth(0, pe) for pe in (1, 3)] == [90e9, 16e9]


@pytest.mark.parametrize("name", ["dgx-1", "sonic-128", "h100-superpod"])
def test_any_selection_keeps_its_bandwidths_and_a_connected_graph(name):
    machine = Machine.load(name)
    kept = np.random.default_rng(0).permutation(len(machine.pes))[:5]
    chosen = machine.select(kept)
    for a, b in combinations(range(5), 2):
        direct = min(crossing.pe_bytes_per_s for crossing in crossings(machine, [kept[[a, b]]]))
        assert chosen.bandwidth(a, b) == chosen.bandwidth(b, a) == direct
    assert nx.is_connected(graph := chosen.graph())
    assert [pe for pe, kind in graph.nodes(data="kind") if kind == "pe"] == [0, 1, 2, 3, 4]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('["4:6", 7, 6]', '"4:6"', ":3: modules.node: member 6 cannot be reached"),
        ('"0:4", to: cpu', '"0:9", to: cpu', ':14: .*within "0:8"'),
        ('"0:4", to: cpu', "0-3, to: cpu", ':14: .*Did you mean "0:4"'),
        ('"0:4", to: cpu', '"0:4", to: cpu0', ':14: .*Did you mean "cpu"'),
        ('"0:4", to: cpu', '"0:4", to: [cpu, 5]', ":14: .*a mux leads to one"),
        ("7, 6]", "7, 8]", ":15: .*no member 8"),
        ("broadcast: cpu", "from: cpu", ":15: .*pairs 1 ends with 4"),
        ("broadcast: cpu", "broadcast: 7", ":15: .*wires 7 to itself"),
        ("broadcast: cpu, ", "", ":15: .*needs one of"),
        ("[cpu]", "[cpu, spare]", ':6: .*"spare" is wired to no member'),
        ("4 us", "4 us\n        topology: ring", ":14: .*Remove topology"),
        ("count: 8", "count: 65", "the limit is 64"),
    ],
)
def test_a_mistake_in_wiring_gets_its_line(load, old, new, message):
    with pytest.raises(SonicError, match=message):
        load(old, new, text=WIRED)


@pytest.mark.parametrize("name", ["h100-superpod", "gb200-nvl72", "tpu-v5p-torus", "dgx-1"])
@pytest.mark.parametrize("size", [2, 3, 4, 6, 8, 12, 16])
def test_groups_of_consecutive_pes_have_the_same_routes_in_any_order(name, size):
    root = Machine.load(name).root
    for count in range(1, min(root.size, 72) // size + 1):
        groups = np.arange(count * size).reshape(count, size)
        assert set(routes(root, groups)) == set(routes(root, groups[::-1]))
