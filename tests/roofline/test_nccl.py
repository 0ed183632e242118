import contextlib
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from meshlens.commands.calibrate.nccl import load_tests, parse_tests
from meshlens.roofline.errors import InputError
from tests.roofline.nccl_logs import H100, log, ring_times

KINDS = {
    "all_reduce": "all-reduce",
    "all_gather": "all-gather",
    "reduce_scatter": "reduce-scatter",
    "alltoall": "all-to-all",
    "sendrecv": "collective-permute",
}
INFO = "node-1:4321:4400 [3] NCCL INFO Channel 05/32 :    0   1   2   3   4   5   6   7"
TIMES = ring_times("all_reduce", 16, 350)
CLEAN = log("all_reduce", TIMES, nodes=2)


def only(text, name="log.txt", gpus=None):
    (test,), notes = parse_tests(text, name, gpus)
    assert not notes
    return test


@given(
    program=st.sampled_from(list(KINDS)),
    layout=st.sampled_from(["old", "usual", "new"]),
    nodes=st.sampled_from([1, 2, 16]),
    per_node=st.sampled_from([2, 4, 8]),
    bus_gb_s=st.floats(5, 900),
)
def test_reads_every_program_in_every_layout(program, layout, nodes, per_node, bus_gb_s):
    times = ring_times(program, nodes * per_node, bus_gb_s)
    test = only(log(program, times, nodes=nodes, per_node=per_node, layout=layout))
    assert (test.kind, test.gpus, len(set(test.hosts))) == (KINDS[program], nodes * per_node, nodes)
    assert test.gpu_names == (H100,)
    assert dict(test.times_s) == pytest.approx(dict(times), rel=1e-3)


@pytest.mark.parametrize(
    "prefix",
    [
        "[1,0]<stdout>:",
        "[prterun-node-0-77@1,0]<stdout>: ",
        " 0: ",
        "2025-03-01T10:00:00.123Z ",
        "[pod/nccl-launcher/main] ",
        "\x1b[32m",
    ],
)
def test_launchers_prefixes_and_debug_lines_change_nothing(prefix):
    lines = [prefix + each for line in CLEAN.splitlines() for each in (line, INFO)]
    assert only("\n".join(lines)).times_s == only(CLEAN).times_s


@pytest.mark.parametrize("prefix", ["", "[1,0]<stdout>:", "0: "])
@pytest.mark.parametrize("inside", [r"(sum +-1)", r"(sum +-1 +\S+ +\S+ +\S+ +0)"])
def test_a_row_cut_by_debug_lines_is_joined(prefix, inside):
    cut = re.sub(inside, rf"\1{INFO}\n{INFO}\n", CLEAN)
    assert cut != CLEAN
    test = only("\n".join(prefix + line for line in cut.splitlines()))
    assert (test.kind, test.times_s) == ("all-reduce", only(CLEAN).times_s)


def test_columns_that_newer_versions_add():
    with_extras = re.sub(r"(\.\d\d +0)(?= |$)", r"\1  30.10  31.50  31.20  1.20", CLEAN, flags=re.MULTILINE)
    stamped = re.sub(r"(1\.20)$", r"\1  2025-10-01 12:00:00", with_extras, flags=re.MULTILINE)
    assert only(stamped).times_s == only(CLEAN).times_s


@pytest.mark.parametrize("layout", ["old", "usual", "new"])
def test_several_tests_in_one_log(layout):
    text = "".join(log(name, ring_times(name, 8 * nodes, 300), nodes=nodes, layout=layout) for name, nodes in PAIRS)
    tests, _ = parse_tests(text, "all_reduce_and_more.txt")
    assert [(test.kind, test.gpus) for test in tests] == [(KINDS[name], 8 * nodes) for name, nodes in PAIRS]


PAIRS = [("all_gather", 1), ("all_reduce", 2), ("alltoall", 1), ("reduce_scatter", 4)]


def test_without_checks_only_a_name_tells_all_gather_from_all_to_all():
    text = log("alltoall", ring_times("alltoall", 8, 300), checked=False)
    with pytest.raises(InputError, match="could be all-gather or all-to-all"):
        parse_tests(text, "log.txt")
    assert only(text, "logs/All-To-All.out").kind == "all-to-all"
    assert only("+ mpirun -np 8 build/alltoall_perf -b 8 -c 0\n" + text).kind == "all-to-all"


def test_the_numbers_outweigh_a_wrong_file_name():
    assert only(CLEAN, "all_gather.txt").kind == "all-reduce"


def test_split_groups_count_as_one_of_them():
    text = log("all_reduce", ring_times("all_reduce", 4, 45), nodes=4, per_node=1)
    ranks = [f"# Rank {n} Group {n % 8} Pid 1 on node-{n // 8} device {n % 8} [0x1b] {H100}" for n in range(32)]
    test = only("\n".join(ranks + [line for line in text.splitlines() if not re.search("Rank|nThread", line)]))
    assert test.hosts == ("node-0", "node-1", "node-2", "node-3")


def test_a_table_without_its_ranks_needs_their_number():
    bare = "\n".join(line for line in CLEAN.splitlines() if "Rank" not in line or "Rank 15" in line)
    with pytest.raises(InputError, match="--gpus"):
        parse_tests(bare, "log.txt")
    with pytest.raises(InputError, match="busbw does not follow from size and time"):
        parse_tests(bare, "log.txt", 8)
    assert (only(bare, gpus=16).gpus, only(bare, gpus=16).hosts) == (16, ())


def test_processes_that_ran_alone_are_refused():
    with pytest.raises(InputError, match="MPI=1"):
        parse_tests(re.sub(r"Rank +\d+", "Rank  0", CLEAN), "log.txt")


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        (log("all_reduce", ring_times("sendrecv", 1, 900), per_node=1), "one GPU"),
        (CLEAN.replace("sum      -1", "none       0"), "root"),
        (
            log("all_gather", ring_times("all_gather", 8, 300), layout="new").replace("all_gather", "hypercube"),
            "hyperc",
        ),
        (CLEAN.replace("      0  ", "    512  ", 1), "wrong values"),
    ],
)
def test_useless_tables_are_named_and_left_out(text, reason):
    tests, (note,) = parse_tests(text + CLEAN, "log.txt")
    assert len(tests) == 1
    assert reason in note


def test_a_log_that_stops_in_a_row_keeps_the_others():
    (test,), (note,) = parse_tests(CLEAN[: CLEAN.rindex("sum      -1") + 16], "log.txt")
    assert len(test.times_s) == len(TIMES) - 1
    assert "left out 1 of its rows" in note


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_as_windows_saves_them(tmp_path, encoding):
    (path := tmp_path / "log.txt").write_bytes(CLEAN.replace("\n", "\r\n").replace("  ", "\t").encode(encoding))
    assert load_tests(path)[0][0].times_s == only(CLEAN).times_s


def test_other_text_is_refused():
    with pytest.raises(InputError, match="holds no nccl-tests table"):
        parse_tests(f"{INFO}\n 23 24 25 26 27 28 29 30 31 32 33 34 35\n", "log.txt")


@given(start=st.integers(0, len(CLEAN)), length=st.integers(0, 300), noise=st.text("0123456789 .-e\nN/A#", max_size=9))
def test_damage_is_refused_or_leaves_large_messages_right(start, length, noise):
    with contextlib.suppress(InputError):
        for test in parse_tests(CLEAN[:start] + noise + CLEAN[start + length :], "log.txt")[0]:
            rates = [size / time_s for size, time_s in test.times_s if size > 4e9]
            assert rates == pytest.approx([350e9 / 1.875] * len(rates), rel=0.02)


def test_a_shortened_list_of_ranks_takes_the_stated_count():
    lines = log("all_reduce", ring_times("all_reduce", 128, 300), nodes=16).splitlines()
    for dots in (["#  ..."], []):
        text = "\n".join([*lines[:7], *dots, *lines[130:]])
        assert [test.gpus for test in parse_tests(text, "log", 128)[0]] == [128]
    with pytest.raises(InputError, match="--gpus"):
        parse_tests("\n".join([*lines[:7], "...", *lines[130:]]), "log")


def test_a_whole_list_of_ranks_outweighs_a_count_that_is_meant_for_another_log():
    assert parse_tests(log("all_reduce", ring_times("all_reduce", 8, 300)), "log", 128)[0][0].gpus == 8


def test_rank_tags_before_and_inside_rows_are_ignored():
    """MPICH tags each write, and nccl-tests prints a row in three."""
    plain = log("all_reduce", ring_times("all_reduce", 8, 300))
    tagged = re.sub(r"(?m)^", "[0] ", re.sub(r"( -1|     0)(?= +\d+\.?\d* +\d)", r"\1[0] ", plain))
    assert tagged.splitlines()[-4].count("[0]") == 3
    assert parse_tests(tagged, "log") == parse_tests(plain, "log")


@pytest.mark.parametrize(("right", "wrong"), [(r"(?m) 0$", " 7"), ("values : 0 OK", "values : 8 FAILED")])
def test_wrong_values_in_place_leave_a_test_out(right, wrong):
    tests, notes = parse_tests(re.sub(right, wrong, log("all_reduce", ring_times("all_reduce", 8, 300))), "log")
    assert not tests
    assert "wrong values" in notes[0]
