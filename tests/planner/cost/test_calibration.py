"""Calibration recovers a machine's figures from times that were predicted on it."""

import json
import re
import time
from dataclasses import replace

import jsonschema
import numpy as np
import pytest
from ruamel.yaml import YAML

import sonic
from sonic import Machine, SonicError
from sonic.core.dtypes import DType
from sonic.planner.cost.accuracy import device_accuracy, link_accuracy
from sonic.planner.cost.calibration.machine import calibrate
from sonic.planner.cost.calibration.measurements import CollectiveTimes, MatmulTimes
from sonic.planner.cost.collectives import bus_factor
from sonic.planner.ir.steps import Op
from sonic.topologies.definition import define
from sonic.topologies.language.document import Document
from sonic.topologies.language.schema import json_schema

SIZES = tuple(1 << power for power in range(8, 33, 2))
SHAPES = ((1, 128, 128), (1, 8192, 8192), (16, 16384, 8192), (2048, 4096, 4096), (4096,) * 3)
SLOW = {"node.link.bandwidth": "250 GB/s", "node.link.latency": "3 us"}
RINGS = {"node.link.in_switch_reduction": False}


def timed(machine, op=Op.ALL_REDUCE, pes=range(8)):
    """What a machine that follows the model exactly would measure."""
    times = CollectiveTimes("run.log", op, (tuple(pes),), SIZES, ())
    return replace(times, seconds=tuple(times.predicted(machine.root)))


def timed_products(machine):
    times = MatmulTimes("measurements", 0, DType.FP16, SHAPES, ())
    return replace(times, seconds=tuple(times.predicted(machine.root)))


def error(machine, times):
    return np.median(abs(times.predicted(machine.root) / times.seconds - 1))


def like(name, values):
    return Machine.load(name).with_values(values)


@pytest.fixture
def fit(tmp_path):
    """Calibrates, writes the result and loads it again."""

    def fit(machine, *measured, out="fitted.yaml"):
        (tmp_path / out).parent.mkdir(exist_ok=True)
        result = calibrate(Machine.load(machine), measured, tmp_path / out)
        (tmp_path / out).write_text(result.text)
        assert Machine.load(tmp_path / out) == result.machine
        return result

    return fit


@pytest.fixture
def write(tmp_path):
    def write(name, text):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
        return tmp_path / name

    return write


@pytest.mark.parametrize("name", ["dgx-a100", "dgx-h100", "hgx-h100x4", "pcie-l40sx8", "dgx-1"])
def test_one_all_reduce_predicts_other_collectives_and_groups(fit, name):
    link = Machine.load(name).root.links[0]
    slower = {
        "node.link.bandwidth": link.bytes_per_s * 0.8,
        "node.link.latency": link.latency_s * 1.4,
    }
    truth = like(name, slower)
    result = fit(name, timed(truth, pes=range(len(truth.pes))))
    assert result.error_before > 0.15
    assert result.error_after < 0.02
    for op in (Op.ALL_GATHER, Op.REDUCE_SCATTER, Op.ALL_TO_ALL):
        assert error(result.machine, timed(truth, op, range(4))) < 0.15


def test_one_and_two_nodes_predict_thirty_two(fit):
    truth = like("h100-superpod", {"cluster.link.bandwidth": 30e9, "cluster.link.latency": 14e-6})
    result = fit("h100-superpod", timed(truth), timed(truth, pes=range(16)))
    assert result.fitted == ("node.link", "cluster.link")
    assert error(result.machine, timed(truth, pes=range(256))) < 0.05


def test_times_between_nodes_leave_the_faster_link_inside_on_its_datasheet(fit):
    truth = like("h100-superpod", {"cluster.link.latency": "20 us"})
    root = fit("h100-superpod", timed(truth, pes=range(16))).machine.root
    assert [link_accuracy(module.links[0]).calibrated for module in root.modules] == [False, True]


def test_a_few_wild_times_do_not_move_the_fit_and_noise_widens_its_error(fit):
    clean = timed(like("dgx-a100", SLOW))
    wild = np.array(clean.seconds) * [9 if at in (1, 8) else 1 for at in range(len(SIZES))]
    assert error(fit("dgx-a100", replace(clean, seconds=tuple(wild))).machine, clean) < 0.03
    noisy = np.array(clean.seconds) * np.resize([0.7, 1.4], len(SIZES))
    fits = (fit("dgx-a100", replace(clean, seconds=tuple(s))) for s in (clean.seconds, noisy))
    exact, rough = (link_accuracy(each.machine.root.links[0]).error for each in fits)
    assert exact < 0.12 < 0.25 < rough


def test_a_switch_that_did_not_sum_is_found_out(fit):
    truth = like("dgx-h100", RINGS)
    result = fit("dgx-h100", timed(truth))
    assert "no reduction in its switch" in result.notes[0]
    assert error(result.machine, timed(truth, Op.ALL_GATHER)) < 0.03


def test_sweeps_that_no_one_link_can_explain_are_remarked_on(fit):
    pair = timed(Machine.load("pcie-l40sx8"), pes=range(2))
    crowd = timed(like("pcie-l40sx8", {"node.link.topology": "bus"}))
    assert "bottleneck that its file lacks" in fit("pcie-l40sx8", pair, crowd).notes[0]


def test_a_link_faster_than_its_file_is_scaled_and_remarked_on(fit):
    truth = like("dgx-a100", {"node.link.bandwidth": "900 GB/s"})
    result = fit("dgx-a100", timed(truth))
    assert "carried 2.5 times" in result.notes[0]
    assert result.error_after < 0.02
    assert 0.8 * 900e9 < result.machine.bandwidth(0, 1) < 900e9


@pytest.mark.parametrize("factor", [4, 0.2])
@pytest.mark.parametrize("rows", [[3], [9, 10]])
def test_sizes_that_a_fit_does_not_follow_put_the_link_in_doubt(fit, rows, factor):
    clean = timed(Machine.load("dgx-h100"))
    seconds = np.array(clean.seconds)
    seconds[rows] *= factor
    result = fit("dgx-h100", replace(clean, seconds=tuple(seconds)))
    assert f"has {len(rows)} size" in " ".join(result.notes)
    assert result.in_doubt["node.link"] >= 0.25


@pytest.mark.parametrize("sizes", [slice(9), slice(8, 9)])
def test_sizes_too_small_to_show_the_bandwidth_leave_nvls_on(fit, sizes):
    clean = timed(Machine.load("dgx-h100"))
    seconds = tuple(1.1 * np.array(clean.seconds[sizes]))
    result = fit("dgx-h100", replace(clean, nbytes=SIZES[sizes], seconds=seconds))
    assert "in_switch_reduction: false" not in result.text
    assert link_accuracy(result.machine.root.links[0]).error >= 0.25


def pair_at(bus_bytes_per_s, op):
    """A pair of GPUs that nears this bus bandwidth at large sizes."""
    seconds = tuple(12e-6 + size * bus_factor(op, 2) / bus_bytes_per_s for size in SIZES)
    return CollectiveTimes("run.log", op, ((0, 1),), SIZES, seconds)


@pytest.mark.parametrize("name", ["dgx-a100", "hgx-b200"])
@pytest.mark.parametrize(
    ("op", "share"), [(Op.ALL_GATHER, 0.7), (Op.REDUCE_SCATTER, 0.85), (Op.ALL_REDUCE, 0.83)]
)
def test_a_pair_within_its_links_rate_is_fitted_without_a_faster_link(fit, name, op, share):
    rate = Machine.load(name).bandwidth(0, 1)
    times = pair_at(share * rate, op)
    result = fit(name, times)
    assert times.predicted(result.machine.root)[-1] == pytest.approx(times.seconds[-1], rel=0.02)
    assert result.machine.bandwidth(0, 1) == rate
    assert not result.in_doubt
    assert "copy its own share" in result.notes[0]
    assert "version: 3" in result.text


def test_a_quicker_local_copy_is_kept_in_a_saved_plan(fit, tmp_path):
    machine = fit("hgx-b200", pair_at(700e9, Op.ALL_GATHER)).machine
    sonic.plan(sonic.Workload.matmul((8192, 8192)), machine, shards=2).save(tmp_path / "plan.json")
    loaded = sonic.Plan.load(tmp_path / "plan.json").machine
    assert timed(loaded, Op.ALL_GATHER, (0, 1)) == timed(machine, Op.ALL_GATHER, (0, 1))


def test_times_that_allow_the_typical_local_copy_keep_it(fit):
    result = fit("hgx-b200", pair_at(500e9, Op.ALL_GATHER))
    assert "local_copy_scale" not in result.text
    assert "version: 1" in result.text


def test_the_datasheet_stays_and_what_if_still_works(fit):
    fitted = fit("dgx-a100", timed(like("dgx-a100", SLOW))).machine
    assert fitted.bandwidth(0, 1) == 300e9
    before = timed(fitted).seconds
    faster = timed(fitted.with_values({"node.link.bandwidth": "600 GB/s"})).seconds
    nearer = timed(fitted.with_values({"node.link.latency": "1 us"})).seconds
    assert faster[-1] == pytest.approx(before[-1] / 2, rel=0.01)
    assert nearer[0] < 0.6 * before[0]


def test_a_devices_bandwidth_rate_and_launch_are_recovered(fit):
    figures = {"memory.bandwidth": 2e12, "dense.fp16": 600e12, "launch_latency": 6e-6}
    truth = like("dgx-h100", {f"h100-sxm.{path}": value for path, value in figures.items()})
    pe = fit("dgx-h100", timed_products(truth)).machine.pes[0]
    found = pe.bytes_per_s, pe.dense_flops[DType.FP16], pe.launch_s
    assert found == pytest.approx(tuple(figures.values()), rel=0.02)
    assert pe.two_four_flops[DType.FP16] == pytest.approx(1200e12, rel=0.02)
    assert device_accuracy(pe).calibrated
    assert not device_accuracy(truth.pes[0]).calibrated


def test_a_calibration_fits_the_schema_and_survives_in_a_plan_file(fit, tmp_path):
    truth = like("dgx-h100", {**SLOW, **RINGS, "h100-sxm.memory.bandwidth": "2 TB/s"})
    result = fit("dgx-h100", timed(truth), timed_products(truth))
    jsonschema.validate(YAML(typ="safe", pure=True).load(result.text), json_schema())
    sonic.plan(sonic.Workload.matmul((8192, 8192)), result.machine).save(tmp_path / "plan.json")
    embedded = sonic.Plan.load(tmp_path / "plan.json").machine
    assert embedded.root.links == result.machine.root.links
    assert embedded.pes[0] == result.machine.pes[0]
    assert error(embedded, timed(truth)) < 0.02


def test_calibrating_again_replaces_an_entry_and_keeps_the_others(fit, tmp_path):
    first = like("h100-superpod", {**RINGS, "h100-sxm.memory.bandwidth": "2 TB/s"})
    second = like("h100-superpod", {"node.link.latency": "4 us", "h100-sxm.launch_latency": "5 us"})
    fit("h100-superpod", timed(first), timed(first, pes=range(16)), timed_products(first))
    path = tmp_path / "fitted.yaml"
    path.write_text(path.read_text().replace("    bulk:", "    # In May.\n    bulk:", 1))

    again = fit(path, timed(second), timed_products(second), out="again.yaml")
    afresh = fit("h100-superpod", timed(second), timed_products(second), out="afresh.yaml")
    assert again.machine.root.modules[0].links == afresh.machine.root.modules[0].links
    assert again.machine.pes[0] == afresh.machine.pes[0]
    assert again.machine.root.links == Machine.load(path).root.links
    assert (again.text.count("node.link:"), again.text.count("# In May.")) == (1, 1)


PARTS = """\
version: 1
parameters: {gpus: 8}
tiers:
  nvlink: {bandwidth: 300 GB/s, latency: 3 us}
templates:
  server: {arguments: {n: }, of: a100-sxm, count: $n, link: nvlink}
"""
BODY = {"version": 1, "modules": {"all": {"of": "dgx-a100", "count": 1}}}
FILES = {
    "include": "# Ours.\nversion: 1\ninclude: ['lib/parts.yaml']  # shared\n"
    "modules:\n  all: {of: server, count: 1, with: {n: $gpus}}  # one",
    "member": "version: 1\nmodules:\n  # Bought.\n  node: {of: lib/box.yaml, count: 1}\n",
    "anchor": "version: 1\nparameters:\n  box: &b lib/box.yaml  # ours\nmodules:\n"
    "  all:\n    members: [$box, *b]\n    link: {bandwidth: 1 GB/s, latency: 9 us}\n",
    "indented": "---\n  version: 1\n  modules:\n    all: {of: dgx-a100, count: 1}\n# End.\n...\n",
    "empty section": "version: 1\ncalibration:  # todo\nmodules: {all: {of: dgx-a100, count: 1}}\n",
    "json": json.dumps(BODY, indent=1),
    "json with a section": json.dumps(BODY | {"calibration": {"a100-sxm": {"error": 0.1}}}),
}


@pytest.mark.parametrize("out", ["fitted.yaml", "else where/fitted.yaml"])
@pytest.mark.parametrize("text", FILES.values(), ids=FILES)
def test_any_way_of_writing_a_machine_is_calibrated_with_its_comments(fit, write, text, out):
    write("lib/parts.yaml", PARTS)
    write("lib/box.yaml", json.dumps(BODY))
    result = fit(write("mine.yaml", text), timed(like("dgx-a100", SLOW)), out=out)
    assert result.error_after < 0.02
    for line in text.splitlines():
        assert "".join(line.partition("#")[1:]) in result.text


def test_a_calibration_follows_its_template_when_a_parameter_changes(fit, write):
    write("lib/parts.yaml", PARTS)
    fitted = fit(write("mine.yaml", FILES["include"]), timed(like("dgx-a100", SLOW))).machine
    smaller = fitted.with_values({"gpus": 4})
    assert error(smaller, timed(like("dgx-a100", SLOW), pes=range(4))) < 0.05


def test_calibrated_files_keep_their_own_figures_as_members_of_another(fit, write):
    box = write("box.yaml", json.dumps(BODY))
    truths = [like("dgx-a100", {"node.link.bandwidth": rate}) for rate in (100e9, 200e9, 300e9)]
    fit(box, timed(truths[0]), out="a.yaml")
    fit(box, timed(truths[1]), out="b.yaml")
    link = {"bandwidth": "1 GB/s", "latency": "9 us"}
    modules = {"node": {"members": ["a.yaml", "b.yaml", "dgx-a100"], "link": link}}
    site = Machine.load(write("site.yaml", json.dumps({"version": 1, "modules": modules})))
    for machine in (site, Machine(define(Document("copy", site.definition.to_data())))):
        for number, truth in enumerate(truths):
            pes = tuple(range(8 * number, 8 * number + 8))
            assert error(machine, replace(timed(truth), groups=(pes,))) < 0.02


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("node.link:", "node.lnk:", r':\d+: calibration.node.lnk: .*Did you mean "node.link"'),
        ("efficiency: 0", "efficiency: 1", "low_latency.efficiency: .* not a plain number from"),
        ("    bulk:", "    # bulk:", "bulk.start: is missing"),
        ("    bulk:", "    launch_scale: 2\n    bulk:", "belongs to a PE"),
    ],
)
def test_a_mistake_in_a_calibration_gets_its_place(fit, write, old, new, message):
    text = fit("dgx-a100", timed(like("dgx-a100", SLOW))).text
    with pytest.raises(SonicError, match=message):
        Machine.load(write("edited.yaml", text.replace(old, new)))


def test_a_machine_that_differs_from_its_file_is_refused(fit):
    with pytest.raises(SonicError, match="would be another machine"):
        fit(like("dgx-a100", SLOW), timed(Machine.load("dgx-a100")))


def test_large_sizes_alone_do_not_narrow_the_stated_error(fit):
    whole = timed(like("dgx-h100", SLOW))
    large = replace(whole, nbytes=whole.nbytes[-4:], seconds=whole.seconds[-4:])
    links = (fit("dgx-h100", times).machine.root.links[0] for times in (whole, large))
    narrow, wide = (link_accuracy(link).error for link in links)
    assert narrow < wide == link_accuracy(Machine.load("dgx-h100").root.links[0]).error


def test_a_fit_that_raises_the_median_error_says_so(fit):
    right = [timed(Machine.load("dgx-h100"), op) for op in (Op.ALL_GATHER, Op.ALL_REDUCE)]
    result = fit("dgx-h100", *right, timed(like("dgx-h100", SLOW), Op.BROADCAST))
    assert result.error_after > result.error_before
    assert any("median error rose" in note for note in result.notes)


def stated(result):
    return link_accuracy(result.machine.root.links[0]).error


@pytest.mark.parametrize("kept", [slice(8), slice(None, None, len(SIZES) - 1)])
def test_sizes_that_miss_the_bandwidth_or_the_middle_do_not_narrow_the_error(fit, kept):
    whole = timed(Machine.load("dgx-h100"))
    part = replace(whole, nbytes=whole.nbytes[kept], seconds=whole.seconds[kept])
    assert stated(fit("dgx-h100", whole)) < stated(fit("dgx-h100", part)) == 0.25


def test_times_in_doubt_do_not_narrow_the_error(fit):
    times = timed(Machine.load("dgx-h100"))
    assert fit("dgx-h100", times).in_doubt == {}
    assert fit("dgx-h100", replace(times, in_doubt=True)).in_doubt == {"node.link": 0.25}


def test_a_fit_far_from_the_datasheet_states_an_error_that_spans_both(fit, tmp_path):
    times = timed(like("dgx-a100", {"node.link.bandwidth": "30 GB/s"}))
    for machine in ("dgx-a100", tmp_path / "fitted.yaml"):
        result = fit(machine, times)
        assert re.match(r"large collectives on node.link are .* times slower", result.notes[0])
        assert 1 + stated(result) == pytest.approx(10, rel=0.02)


def test_a_latency_far_from_the_datasheet_is_in_doubt(fit):
    times = timed(Machine.load("dgx-a100"))
    hurried = np.array(times.seconds) - 0.9 * times.seconds[0]
    result = fit("dgx-a100", replace(times, seconds=tuple(hurried)))
    assert "times faster than its figures give" in result.notes[0]
    assert list(result.in_doubt) == ["node.link"]


def test_a_collapse_at_the_largest_size_is_not_passed_over_as_an_outlier(fit):
    times = timed(Machine.load("dgx-a100"))
    result = fit("dgx-a100", replace(times, seconds=(*times.seconds[:-1], 3 * times.seconds[-1])))
    assert "off at its largest size, 4.29 GB" in result.notes[0]
    assert list(result.in_doubt) == ["node.link"]


@pytest.mark.parametrize(
    "sizes", [SIZES * 4000, range(1 << 10, 1 << 32, 1 << 16)], ids=["repeats", "small steps"]
)
def test_a_long_sweep_is_fitted_quickly_and_its_noise_still_counts(fit, sizes):
    truth = like("dgx-a100", {"node.link.bandwidth": "240 GB/s"})
    clean = replace(timed(truth), nbytes=tuple(sizes))
    noisy = clean.predicted(truth.root) * np.resize([0.7, 1, 1.4], len(sizes))
    began = time.process_time()
    result = fit("dgx-a100", replace(clean, seconds=tuple(noisy)))
    assert time.process_time() - began < 10
    assert abs(timed(result.machine).seconds[-1] / timed(truth).seconds[-1] - 1) < 0.03
    assert stated(result) > 0.3
