"""A sweep's CSV, charts and traces are legible, and show the figures of its plans."""

import csv
import itertools
import json
from xml.etree import ElementTree

import pytest
import torch
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.text import Text

import sonic
from sonic.nn.weights import workload_of
from sonic.reports.charts import panels
from sonic.reports.charts.plan import mosaic_panels, timeline_panel
from sonic.reports.charts.sweep import sweep_panels
from sonic.reports.images import styled
from tests.planner.models import llama
from tests.planner.whatif.cases import BANDWIDTH, LARGE, LAYER, machine_file

HOSTILE = '=1+1 <script>alert("x")</script> $\\frac$ [bold]&\x1b[2J'


@pytest.fixture(scope="module")
def hostile(tmp_path_factory):
    file = machine_file(tmp_path_factory.mktemp("hostile"), HOSTILE, extra="price: 9 USD/h")
    return sonic.whatif(LAYER, [file, "pcie-l40sx8"], vary={"batch": [1, 64]}, slow_pe={0: 2})


def test_the_csv_has_the_figures_of_the_json_and_no_formula(hostile, tmp_path):
    hostile.save(tmp_path / "a.csv")
    hostile.save(tmp_path / "a.json")
    rows = list(csv.DictReader((tmp_path / "a.csv").read_text().splitlines()))
    points = json.loads((tmp_path / "a.json").read_text())["points"]
    assert [float(row["seconds"]) for row in rows] == [p["plan"]["seconds"] for p in points]
    assert [int(row["batch"]) for row in rows] == [p["values"]["batch"] for p in points]
    assert points[0]["machine"] == HOSTILE
    assert rows[0]["machine"].startswith("'=1+1 <script>")


def test_a_name_stays_text_on_a_terminal_in_a_picture_and_in_a_notebook(hostile, tmp_path):
    assert "$\\frac$ [bold]&" in str(hostile)
    assert "\x1b" not in str(hostile) + repr(hostile)
    hostile.save(tmp_path / "a.svg")
    svg = ElementTree.parse(tmp_path / "a.svg").getroot()
    assert not [node for node in svg.iter() if node.tag.endswith("script")]
    assert '<script>alert("x")</script>' in "".join(svg.itertext())
    for html in (hostile._repr_html_(), hostile.points[0].plan._repr_html_()):
        assert "&lt;script&gt;" in html
        assert "<script" not in html


def test_a_file_that_cannot_be_saved_is_refused_and_the_old_one_kept(hostile, tmp_path):
    (old := tmp_path / "a.pdf").write_text("old")
    with pytest.raises(sonic.SonicError, match=r"\.html, \.png, \.svg, \.csv, \.json"):
        hostile.save(old)
    with pytest.raises(sonic.SonicError, match="cannot write"):
        hostile.save(tmp_path / "missing" / "a.png")
    assert old.read_text() == "old"


def overlaps(drawn):
    """Texts that cover one another or leave the picture; and every axis must have a label."""
    with styled(panels.STYLE):
        figure = panels.to_figure(drawn, "heading")
        canvas, boxes, draw = FigureCanvasAgg(figure), [], Text.draw

        def record(text, renderer):
            if text.get_visible() and text.get_text() and not text.get_rotation() % 90:
                boxes.append((text.get_text(), text.get_window_extent(renderer).padded(-1)))
            draw(text, renderer)

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(Text, "draw", record)
            canvas.draw()
    assert all(axes.get_xlabel() or axes.get_ylabel() for axes in figure.axes)
    outside = [text for text, box in boxes if figure.bbox.count_contains(box.corners()) < 4]
    pairs = itertools.combinations(boxes, 2)
    return outside + [(a, b) for (a, one), (b, other) in pairs if one.overlaps(other)]


@pytest.mark.parametrize(
    "options",
    [
        {"vary": {BANDWIDTH: "25GB/s..900GB/s:4", "batch": [16, 512]}, "deadline": 1e-4},
        {"vary": {"node.of": "v100-sxm,l40s,h100-sxm,b200", "dtype": "bf16,fp32"}},
        {"vary": {"h100-sxm.memory.capacity": "1MB,2MB"}},
        {"bottleneck": True, "remove_pe": 0, "slow_pe": {1: 3}},
    ],
    ids=["curves", "names", "nothing-fits", "bars"],
)
def test_no_text_in_a_chart_covers_another(options, tmp_path):
    machines = [
        machine_file(tmp_path, "a machine with a very long name " * 3, count=2),
        "hgx-h100x4",
    ]
    assert overlaps(sweep_panels(sonic.whatif(LAYER, machines, **options)._result)) == []


def test_the_mosaic_shows_a_weights_own_tiles_and_the_plans_cuts():
    weight = torch.randn(1024, 512, dtype=torch.float16)
    weight[:512] = sonic.prune(weight[:512], "2:4")
    plan = sonic.plan(weight, "dgx-h100", shards=2, batch=1, data=("all", "sharded"))
    [panel] = mosaic_panels(plan, workload_of(weight, with_pattern=False))
    [axes] = panels.to_figure([panel]).axes
    assert axes.images[0].get_array().tolist() == [[1] * 4] * 4 + [[2] * 4] * 4
    assert [line[0][1] for line in axes.collections[0].get_segments()] == [plan.shards[1].rows[0]]
    assert overlaps([panel, timeline_panel(plan)]) == []


def test_a_layers_pieces_are_labelled_with_the_pes_that_hold_them(tmp_path):
    slow = "{kind: pcie, bandwidth: 1 GB/s, latency: 50 us}"
    rails = "{kind: nvlink, bandwidth: 450 GB/s, latency: 2 us, ports: 2, rails: true}"
    (tmp_path / "rails.yaml").write_text(
        f"version: 1\nmodules:\n  pair: {{of: h100-sxm, count: 2, link: {slow}}}\n"
        f"  top: {{of: pair, count: 2, link: {rails}}}\n"
    )
    model = llama(tmp_path, "dense", num_hidden_layers=1)
    plan = sonic.plan(model, tmp_path / "rails.yaml")
    [axes] = panels.to_figure(mosaic_panels(plan, None)).axes
    assert [text.get_text() for text in axes.texts] == ["GPU 0", "GPU 2"]


@pytest.mark.parametrize(
    ("machine", "options", "chunked"),
    [
        ("dgx-h100", {}, False),
        ("pcie-l40sx8", {"batch": 4096, "shards": 8, "data": "one"}, True),
        ("h100-superpod", {"batch": {1: 9, 64: 1}, "shards": 24, "data": "sharded"}, False),
    ],
)
def test_a_trace_lasts_as_long_as_the_plan_and_no_track_overlaps(
    tmp_path, machine, options, chunked
):
    plan = sonic.plan(LARGE, machine, **options)
    assert (len(plan.chunks) > 1) == chunked
    sonic.save_trace(plan, tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    slices = sorted((e["tid"], e["ts"], e["ts"] + e["dur"]) for e in events if e["ph"] == "X")
    assert max(end for *_, end in slices) == pytest.approx(
        plan.seconds_at(plan.batch.largest) * 1e6, abs=2e-3
    )
    assert all(a[0] != b[0] or a[2] <= b[1] + 1e-6 for a, b in itertools.pairwise(slices))
    computes = [e for e in events if e["name"].startswith("compute")]
    assert len(computes) == len(plan.shards) * len(plan.chunks)
    assert sum(e["name"] == "process_name" for e in events) == len(plan.shards)


def test_a_reordered_plan_is_drawn_in_its_own_order():
    order = torch.randperm(1024, generator=torch.Generator().manual_seed(0))
    chain = torch.ones(512, 512).triu(-4).tril(4)
    weight = workload_of(torch.block_diag(chain, chain)[order][:, order], with_pattern=True)
    plan = sonic.plan(weight, "pcie-l40sx8", data="sharded", shards=2, batch=4096)
    assert plan.row_order is not None
    [axes] = panels.to_figure(mosaic_panels(plan, weight)).axes
    tiles = axes.images[0].get_array()
    assert (tiles[:4, 4:].any(), tiles[4:, :4].any(), tiles.diagonal().all()) == (
        False,
        False,
        True,
    )


def figure_of(sweep, title):
    drawn = [panel for panel in sweep_panels(sweep._result) if panel.title.startswith(title)]
    assert not overlaps(drawn)
    with styled(panels.STYLE):
        return panels.to_figure(drawn)


def test_a_far_slower_dense_time_does_not_flatten_the_curve():
    work = sonic.Workload.matmul((32768, 32768), sparsity="99.99%")
    times, _ = figure_of(sonic.whatif(work, "dgx-h100", vary={"batch": [8, 16]}), "Time of").axes
    assert times.get_yscale() == "log"


def test_the_curve_never_shows_more_pes_than_the_machine_has():
    sweep = sonic.whatif(LARGE, "dgx-h100", vary={"node.count": [2, 8]})
    _, counts = figure_of(sweep, "Time of").axes
    assert all(used <= count for count, used in counts.lines[0].get_path().vertices)


def test_points_on_the_front_are_named_among_many():
    sweep = sonic.whatif(LAYER, "dgx-h100", batch=192, vary={"node.count": "1..10"})
    [legend] = figure_of(sweep, "Time against").subfigs[0].legends
    named = {text.get_text() for text in legend.get_texts()}
    front = [point for point in sweep.points if point.pareto]
    shown = [point for point in front if f"node.count {point.values['node.count']}" in named]
    assert 1 < len(front) < 10
    # Machines on which the same plan wins lie on one spot, which is named once.
    assert {point.seconds for point in shown} == {point.seconds for point in front}


def test_a_collective_has_one_colour_whatever_else_a_plan_holds():
    colours = {}
    for data in ("all", "one", "sharded", ("one", "all")):
        plan = sonic.plan(LARGE, "dgx-h100", data=data, shards=4)
        [legend] = panels.to_figure([timeline_panel(plan)]).subfigs[0].legends
        for text, patch in zip(legend.get_texts(), legend.get_patches(), strict=True):
            colours.setdefault(text.get_text(), set()).add(patch.get_facecolor())
    assert len(colours) > 3
    assert len(set.union(*colours.values())) == sum(map(len, colours.values())) == len(colours)
