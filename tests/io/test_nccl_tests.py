"""Logs of nccl-tests give their collectives and times, in every layout that versions print."""

import re

import pytest

from sonic import Machine, SonicError
from sonic.io.nccl_tests import read_logs
from tests.nccl_logs import OLD_COLUMNS, SIZES, json_report, line_of, log


@pytest.fixture
def read(tmp_path):
    def read(text, machine="h100-superpod", *, name="run.log", encoding="utf-8"):
        (tmp_path / name).write_bytes(text.encode(encoding))
        return read_logs([tmp_path / name], Machine.load(machine).root)

    return read


def assert_whole(logs, op="all_reduce"):
    [times] = logs.measured
    assert (times.op, times.nbytes) == (op, tuple(SIZES))
    assert times.seconds == pytest.approx([line_of(nbytes) for nbytes in SIZES], rel=1e-3)
    assert (logs.skipped, logs.notes, times.in_doubt) == ([], [], False)


@pytest.mark.parametrize("gpus", [2, 8])
@pytest.mark.parametrize("layout", ["named", "unnamed", "old"])
@pytest.mark.parametrize("op", OLD_COLUMNS)
def test_every_collective_is_recognised_in_every_layout(read, op, layout, gpus):
    assert_whole(read(log(op, layout=layout, gpus=gpus)), op)


def test_where_the_table_cannot_tell_the_name_does_or_the_guess_is_stated(read):
    text = log("all_to_all", layout="unnamed", checked=False)
    assert_whole(read(text, name="AllToAll-8.txt"), "all_to_all")
    [note] = read(text).notes
    assert "may be all_gather or all_to_all, and is taken for all_gather" in note


def test_a_misleading_file_name_loses_to_the_table(read):
    assert_whole(read(log(layout="old"), name="broadcast.log"))


INFO = "gpu0:700:712 [0] NCCL INFO Connected all rings\n"
WARNING = "[2026-03-01 10:00:00] gpu0:700:712 [0] net.cc:85 (poll) NCCL WARN Port is down\n"
MANGLINGS = {
    "srun": lambda text: re.sub(r"(?m)^", " 0: ", text),
    "timestamps": lambda text: re.sub(r"(?m)^", "2025-03-01T10:00:00.123Z ", text),
    "mpirun": lambda text: re.sub(r"(?m)^|(?<=-1)", "[1,0]<stdout>:", text),
    "debug lines": lambda text: text.replace("\n", "\n" + INFO),
    "debug lines inside rows": lambda text: text.replace("-1", "-1" + INFO + INFO),
    "a warning inside rows": lambda text: text.replace("-1", "-1\n" + WARNING),
    "another library inside rows": lambda text: text.replace("-1", "-1[17.5] UCX WARN slow\n"),
    "a timestamp column": lambda text: text.replace("  0\n", "  0  2026-03-01 10:00:00\n"),
    "per-iteration columns": lambda text: re.sub(r"(?<=\d  0)(?=\s)", "  19.5  22.5  1.25", text),
    "an unknown type": lambda text: text.replace("float", "f4e2m1"),
    "windows": lambda text: "\ufeff" + text.replace("\n", "\r\n"),
    "colours": lambda text: text.replace("\n", "\x1b[0m\n"),
    "tabs": lambda text: re.sub(" +", "\t", text),
    "no-break spaces": lambda text: text.replace(" ", "\N{NO-BREAK SPACE}"),
    "empty sizes": lambda text: text.replace(
        "#wrong\n", "#wrong\n 0 0 float sum -1 0.5 0.00 0.00 0 0.5 0.00 0.00 0\n"
    ),
    "out of place only": lambda text: re.sub(r"(?m)(?<=  0)  [\d. ]+$", "", text),
}


@pytest.mark.parametrize("mangle", MANGLINGS.values(), ids=MANGLINGS)
def test_what_launchers_and_editors_add_changes_nothing(read, mangle):
    assert mangle(log()) != log()
    assert_whole(read(mangle(log())))


def test_powershells_utf_16_is_read(read):
    assert_whole(read(log(), encoding="utf-16"))


def test_a_heading_for_every_size_makes_one_sweep(read):
    lines = log("reduce_scatter", layout="old").splitlines()
    heading, rows, end = lines[:11], lines[11:-2], lines[-2:]
    text = "\n".join(line for row in rows for line in (*heading, row, *end))
    assert_whole(read(text), "reduce_scatter")


@pytest.mark.parametrize("layout", ["named", "old"])
def test_one_file_may_hold_several_collectives_and_placements(read, layout):
    runs = [("all_reduce", 1), ("all_gather", 1), ("all_reduce", 2)]
    logs = read("".join(log(op, hosts=hosts, layout=layout) for op, hosts in runs))
    assert [(times.op, times.members // 8) for times in logs.measured] == runs


@pytest.mark.parametrize(
    ("text", "machine", "groups"),
    [
        (log(hosts=3, gpus=2), "h100-superpod", [(0, 1, 8, 9, 16, 17)]),
        (log(gpus=2).replace("device  1", "device  5"), "dgx-h100", [(0, 5)]),
        (log(hosts=2, gpus=2).replace("device  1", "device  0"), "h100-superpod", [(0, 1, 8, 9)]),
        (log(hosts=2, gpus=4), "gb200-nvl72", [tuple(range(8))]),
        (
            re.sub(r"(Rank  [13] Group  )0", r"\g<1>1", log("broadcast", hosts=2, gpus=2)),
            "h100-superpod",
            [(0, 8), (1, 9)],
        ),
    ],
    ids=["part of each node", "chosen GPUs", "one visible GPU", "trays of a rack", "split"],
)
def test_ranks_are_placed_by_their_hosts_and_devices(read, text, machine, groups):
    assert list(read(text, machine).measured[0].groups) == groups


@pytest.mark.parametrize(
    ("text", "machine", "message"),
    [
        ("", "dgx-h100", "run.log: holds no table"),
        ("version: 1\nmodules: {}\n\0\1", "dgx-h100", "holds no table"),
        (log().partition("        1024")[0], "dgx-h100", "run.log:1: .*no whole row"),
        (re.sub(r"#  Rank.*\n", "", log()), "dgx-h100", 'lacks "Rank'),
        (re.sub(r"#  Rank  [4-7].*\n", "", log()), "dgx-h100", "does not fit .* its 4 ranks"),
        (log(gpus=1), "dgx-h100", "used no link"),
        (log(hosts=2, gpus=4), "dgx-h100", "8 GPUs in 2 hosts, .* room for 1"),
        (log(), "hgx-h100x4", "a node of the machine has 4 PEs"),
        (log().replace("all_reduce_perf", "hypercube_perf"), "dgx-h100", "no model of hypercube"),
    ],
    ids=range(9),
)
def test_a_log_that_cannot_be_used_says_why(read, text, machine, message):
    with pytest.raises(SonicError, match=message):
        read(text, machine)


def test_an_unusable_run_is_skipped_by_its_line_and_the_rest_kept(read):
    logs = read(log() + log(hosts=2), "dgx-h100")
    assert [times.members for times in logs.measured] == [8]
    [reason] = logs.skipped
    assert f"run.log:{log().count(chr(10)) + 1}: it ran on 16 GPUs" in reason


@pytest.mark.parametrize("start", [r"(?m)^#\s+size", r"(?m)^ +\d"], ids=["columns", "rows"])
def test_a_second_run_without_its_ranks_is_not_added_to_the_first(read, start):
    second = log(hosts=2)
    logs = read(log() + second[re.search(start, second).start() :])
    assert [times.nbytes for times in logs.measured] == [tuple(SIZES)]
    assert 'lacks "Rank' in "".join(logs.skipped)


def test_a_log_cut_anywhere_gives_only_true_rows_and_says_so(read):
    text = log()
    for end in range(text.index("        4096"), text.index("# Out of"), 7):
        logs = read(text[:end])
        [times] = logs.measured
        assert times.seconds == pytest.approx([line_of(n) for n in times.nbytes], rel=1e-3)
        assert "cut short" in logs.notes[0]


def test_a_row_whose_rate_contradicts_its_time_is_left_out(read):
    logs = read(log().replace("  187.77  ", "  18.77  ", 1))
    assert 1 << 24 not in logs.measured[0].nbytes
    assert "1 row of this run cannot be read" in logs.notes[0]


def test_another_gpu_and_a_single_thread_are_remarked_on(read):
    logs = read(log().replace("nGpus 1", "nGpus 8"), "dgx-a100")
    assert logs.measured[0].one_thread
    assert "one thread drove 8 GPUs" in logs.notes[0]
    assert "ran on NVIDIA H100 80GB HBM3, and the machine has a100-sxm" in logs.notes[1]


@pytest.mark.parametrize("program", ["{}_perf_mpi", "{}_perf-cu13.exe", "/opt/my_{}_perf", "bench"])
@pytest.mark.parametrize("op", ["all_reduce", "reduce_scatter", "reduce"])
def test_a_program_may_have_any_suffix_or_name(read, op, program):
    assert_whole(read(log(op).replace(f"{op}_perf", program.format(op))), op)


@pytest.mark.parametrize("op", ["all_gather", "all_reduce"])
def test_rates_from_1000_have_one_decimal(read, op):
    text = log(op, lambda nbytes: 9e-6 + nbytes / 1234.56e9)
    text = re.sub(r"\b\d{4}\.\d\d\b", lambda figure: f"{float(figure[0]):.1f}", text)
    logs = read(text)
    assert (logs.measured[0].nbytes, logs.notes) == (tuple(SIZES), [])


@pytest.mark.parametrize("per_process", [1, 4])
def test_json_gives_the_same_sweep_as_text(read, per_process):
    [times] = read(json_report(hosts=2, per_process=per_process)).measured
    assert (times.op, times.groups) == ("all_reduce", (tuple(range(16)),))
    assert (times.one_thread, times.in_doubt) == (per_process > 1, False)
    assert times.seconds == pytest.approx([line_of(nbytes) for nbytes in SIZES])


def test_json_may_list_every_rank_of_a_process(read):
    assert read(json_report(ngpus=4)).measured[0].groups == (tuple(range(8)),)


def with_options(options):
    return log().replace("4294967296\n", f"4294967296 {options}\n", 1)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (with_options("agg iters: 32 validation: 1"), "agg iters: 32, .* -m 1"),
        (with_options("\nagg iters: 32"), "agg iters: 32"),
        (json_report(aggregated_iterations=4), "agg iters: 4"),
        (log().replace(" time", " cputime"), "without -C"),
        (json_report().replace('"time"', '"cpu_time"'), "without -C"),
        (json_report()[:-99], "cut short"),
        (log("all_reduce") + json_report(), "JSON after other text"),
        (json_report().replace("hostname", "host"), "config.devices.0.hostname: is missing"),
    ],
    ids=range(8),
)
def test_what_is_not_the_time_of_one_collective_is_refused(read, text, message):
    with pytest.raises(SonicError, match=message):
        read(text)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (log().replace("1048576 ", "1,048,576 ", 1), "1 row of this run cannot be read"),
        (log().replace(" 256  float", " ###"), "1 row of this run cannot be read"),
        (log().replace("187.77", "nan").partition("# Out")[0], "1 row of this run"),
        (json_report()[:-2] + ', {"size": 8, "count": 2, "type": "float"}]}', "1 row of this run"),
        (log().replace("0 OK", "3 FAILED"), "wrong results"),
        (log().replace("  0  187.77", "  1.2e+06  187.77"), "wrong results"),
        (json_report().replace('"nwrong": 0.0', '"nwrong": 7.0'), "wrong results"),
        (with_options("\n# Blocking Enabled: wait"), "without -z"),
        (json_report(blocking_collectives="true"), "without -z"),
        (with_options("graph: 0 unalign: 1"), "misaligned"),
        (json_report(maximum_bytes=2 * max(SIZES)), "cut short"),
        (json_report()[:-1] + ', "out_of_bounds": {"count": 2}}', "wrong results"),
        (log("broadcast").replace("#   size", "[...]\n#   size"), "ellipsis"),
    ],
    ids=range(13),
)
def test_lost_rows_and_disturbed_runs_put_a_sweep_in_doubt(read, text, message):
    logs = read(text)
    assert message in " ".join(logs.notes)
    assert logs.measured[0].in_doubt


def test_json_with_a_footer_or_its_largest_size_is_whole(read):
    assert_whole(read(json_report(maximum_bytes=max(SIZES))))
    stepped_past = json_report(maximum_bytes=max(SIZES) + 1)
    assert_whole(read(stepped_past[:-1] + ', "out_of_bounds": {"count": 0}}'))


def test_an_ellipsis_is_harmless_where_the_bus_bandwidth_confirms_the_ranks(read):
    assert_whole(read(log().replace("#   size", "...\n#   size")))


@pytest.mark.parametrize("op", ["broadcast", "send_recv"])
def test_a_run_with_fewer_rank_lines_than_nccl_counted_is_refused(read, op):
    said = "gpu0:7:7 [0] NCCL INFO comm 0x5 rank 0 nranks {} cudaDev 0 - Init COMPLETE\n#   size"
    assert_whole(read(log(op).replace("#   size", said.format(8))), op)
    with pytest.raises(SonicError, match=r"counted 16 ranks .* show 8"):
        read(log(op).replace("#   size", said.format(16)))


def test_settings_that_force_nccl_are_remarked_on(read):
    said = "gpu0:7:7 [0] NCCL INFO NCCL_{} set by environment to {}\n#   size"
    [note] = read(log().replace("#   size", said.format("ALGO", "Ring"))).notes
    assert "NCCL_ALGO=Ring" in note
    [note] = read(json_report().replace("A=1", "NCCL_P2P_DISABLE=1")).notes
    assert "NCCL_P2P_DISABLE=1" in note
    assert_whole(read(log().replace("#   size", said.format("P2P_DISABLE", 0))))


def test_settings_in_the_command_above_a_log_are_remarked_on(read):
    [note] = read("$ mpirun -x NCCL_P2P_DISABLE=1 -x NCCL_ALGO=Tree ./perf\n" + log()).notes
    assert "NCCL_ALGO=Tree and NCCL_P2P_DISABLE=1" in note
    assert_whole(read("export NCCL_IB_DISABLE=0 NCCL_NVLS_ENABLE=1\n" + log()))


@pytest.mark.parametrize(
    ("above", "setting"),
    [
        ('export NCCL_ALGO="Ring"', "NCCL_ALGO=Ring"),
        ("export NCCL_SHM_DISABLE='1'", "NCCL_SHM_DISABLE=1"),
        ("gpu0:7:7 [0] NCCL INFO NCCL_NVLS_ENABLE set by environment to 0.", "NCCL_NVLS_ENABLE=0"),
    ],
)
def test_a_setting_above_a_log_may_be_quoted_or_logged(read, above, setting):
    [note] = read(f"{above}\n{log()}").notes
    assert setting in note


def on_one_host_name(gpus):
    """Writes a log whose ranks have these devices and bus ids, and all name one host."""
    places = (f"localhost device {device} [{bus_id}]" for device, bus_id in gpus)
    return re.sub(r"gpu0 device.*\]", lambda _: next(places), log(gpus=len(gpus)))


A, B = "0000:18:00", "0000:28:00"


@pytest.mark.parametrize(
    ("gpus", "pes"),
    [
        ([(0, A), (1, B), (0, A), (1, B)], (0, 1, 8, 9)),
        ([(0, A), (0, A), (1, B), (1, B)], (0, 1, 8, 9)),
        ([(0, A), (0, B), (0, A), (0, B)], (0, 1, 8, 9)),
        ([(0, "0x00"), (1, "0x00"), (0, "0x00"), (1, "0x00")], (0, 1, 8, 9)),
        ([(0, A), (0, A)], (0, 8)),
        ([(0, "0x18"), (0, "0x18")], (0, 8)),
        ([(0, A), (0, B)], (0, 1)),
        ([(0, "0x01"), (0, "0x01")], (0, 1)),
    ],
)
def test_a_repeated_gpu_is_on_another_host(read, gpus, pes):
    [times] = read(on_one_host_name(gpus)).measured
    assert (times.groups, times.in_doubt) == ((pes,), 8 in pes)


def test_nccls_count_of_nodes_exposes_hosts_that_the_ranks_hide(read):
    said = "gpu0:7:7 [0] NCCL INFO comm 0x55 rank 0 nRanks 8 nNodes 2 localRanks 4\n#   size"
    assert_whole(read(log(hosts=2, gpus=4).replace("#   size", said)))
    with pytest.raises(SonicError, match="NCCL counted 2 nodes"):
        read(log().replace("#   size", said))


def test_a_repeated_gpu_never_calibrates_a_single_node(read):
    with pytest.raises(SonicError, match=r"more than once, .* room for 1"):
        read(on_one_host_name([(0, A), (1, B)] * 2), "dgx-h100")


@pytest.mark.parametrize(
    ("model", "machine", "differs"),
    [
        ("AMD Instinct MI300X", "dgx-h100", True),
        ("AMD Radeon Graphics", "dgx-h100", True),
        ("NVIDIA H800", "dgx-h100", True),
        ("NVIDIA H100 PCIe", "dgx-h100", True),
        ("NVIDIA Z900", "hgx-b200", True),
        ("AMD Instinct MI210", "mi300x-8", True),
        ("AMD Instinct MI300X VF", "mi300x-8", False),
        ("A100-SXM4-40GB", "dgx-a100", False),
        ("NVIDIA Graphics Device", "hgx-b200", False),
        ("", "dgx-h100", False),
    ],
)
def test_another_gpu_puts_a_sweep_in_doubt(read, model, machine, differs):
    logs = read(log().replace("NVIDIA H100 80GB HBM3", model), machine)
    assert logs.measured[0].in_doubt == differs
    assert sum(f"ran on {model}" in note for note in logs.notes) == differs


def test_every_public_log_is_recognised_without_its_name(public_data, read):
    paths = sorted((public_data / "collectives").glob("*.log"))
    assert paths
    for path in paths:
        _, layout, op = path.stem.split("_", 2)
        hosts, gpus = map(int, layout.split("x"))
        logs = read(path.read_text())
        five = ["all_reduce", "all_gather", "reduce_scatter", "all_to_all", "send_recv"]
        ops = five if op == "five-collectives" else [op.replace("alltoall", "all_to_all")]
        assert [times.op for times in logs.measured] == ops, path
        assert {times.members for times in logs.measured} == {hosts * gpus}
        assert logs.skipped == []
        assert not any(re.search("may be|cut short|cannot be read", note) for note in logs.notes)
