from dataclasses import dataclass

import pytest
from hypothesis import given
from hypothesis import strategies as st

from meshlens.options.declaration import (
    Options,
    argument,
    choice,
    count,
    option,
    output,
    parse_counts,
    parse_share,
    switch,
)
from meshlens.options.flags import CommandLine
from meshlens.options.job import JobOptions
from meshlens.roofline.errors import InputError
from meshlens.roofline.workload.layout import Layout
from meshlens.roofline.workload.models import load_model
from meshlens.roofline.workload.rules import check_layout


@dataclass(frozen=True, kw_only=True)
class Tried(Options):
    path: str = argument("A file")
    batch_tokens: int = count("Tokens", default="4M")
    precision: str = choice(("bf16", "fp8"), "Dtype", default="bf16")
    no_cache: bool = switch("No cache")
    layout: tuple = option("LAYOUT", "Layouts", repeats=True)
    html: str = output("A page")
    trace: str = output("A timeline")


def parsed(*argv):
    keywords = CommandLine("try", Tried).parse(argv)
    del keywords["format"]
    return Tried.of(**keywords)


@pytest.mark.parametrize(
    "argv", [["--batch-tokens=15T"], ["--batch_tokens", "15e12"], ["-batch_tokens=15,000,000,000,000"]]
)
def test_spellings_of_one_flag(argv):
    assert parsed(*argv).batch_tokens == 15 * 10**12


def test_a_parse_leaves_nothing_for_the_next():
    first = parsed("--no-cache", "--layout=dp=2", "file", "--layout", "tp=2", "--precision=FP8")
    assert (first.no_cache, first.layout, first.path, first.precision) == (True, ("dp=2", "tp=2"), "file", "fp8")
    assert first.given == {"no_cache", "layout", "precision", "path"}
    second = parsed("--no_cache=no")
    assert (second.no_cache, second.layout, second.path, second.batch_tokens) == (False, (), None, 4_000_000)


def test_a_path_that_starts_with_a_dash_follows_two():
    assert parsed("--", "-dump.hlo").path == "-dump.hlo"


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        (["--batch_token=1"], "Did you mean --batch_tokens?"),
        (["--batch_tokens"], "needs a value: --batch_tokens=N"),
        (["--html", "--no_cache"], "--html needs a value"),
        (["--batch_tokens=nan"], "must be a number"),
        (["--batch_tokens=-4"], "more than zero"),
        (["--precision=fp9"], "Did you mean 'fp8'?"),
        (["--no_cache=perhaps"], "true or false"),
        (["one", "two"], "Unexpected argument 'two'"),
    ],
)
def test_bad_flags(argv, message):
    with pytest.raises(InputError) as error:
        parsed(*argv)
    assert message in str(error.value)


@given(
    st.lists(st.sampled_from(["--", "-", "--layout", "--no_cache", "--batch_tokens"]) | st.text("-=ab1,e ", max_size=6))
)
def test_any_words_parse_or_are_refused(argv):
    try:
        assert parsed(*argv).batch_tokens > 0
    except InputError as error:
        assert "\n" not in str(error)


def test_an_output_never_replaces_an_input_or_another_output(tmp_path):
    (dump := tmp_path / "dump.hlo").write_text("precious")
    for argv in ([str(dump), f"--html={dump}"], [f"--html={tmp_path}/a", f"--trace={tmp_path}/./a"]):
        with pytest.raises(InputError, match="would overwrite"):
            parsed(*argv)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["precious"]


@pytest.mark.parametrize(
    ("text", "counts"),
    [
        ("64,128,256", [64, 128, 256]),
        ("64,512", [64, 512]),
        ("16,384", [16384]),
        ("3,072", [3072]),
        ("512,1,024,2,048", [512, 1024, 2048]),
        ("1k, 2ki,1k", [1000, 2048]),
    ],
)
def test_lists_and_thousands(text, counts):
    assert parse_counts(text, "--gpus") == counts


def test_shares():
    assert parse_share("5%", "--tolerance") == parse_share("0.05", "--tolerance") == 0.05
    with pytest.raises(InputError, match=r"write 0\.05 or 5%"):
        parse_share("5", "--tolerance")


def job_for(gpus, *layouts, model="llama3-8b", **given):
    return JobOptions.of(**given).job(load_model(model), gpus, layouts)


@given(st.integers(1, 4096))
def test_the_default_batch_lets_pure_dp_run(gpus):
    job = job_for(gpus)
    assert job.batch % gpus == 0
    assert job.tokens <= 2**24


@given(st.integers(1, 40), st.integers(1, 5), st.sampled_from([2, 4, 16]), st.sampled_from(["1f1b", "dualpipe"]))
def test_the_default_batch_suits_a_layout(dp, microbatch, pp, schedule):
    layout = Layout(dp=dp, pp=pp, microbatch=microbatch, schedule=schedule, virtual=1 + (schedule == "1f1b"))
    check_layout(job_for(layout.gpus, layout), layout)


def test_the_production_batches_come_from_their_round_figures():
    llama = Layout.of("fsdp=128,tp=8,pp=16")
    assert job_for(16384, llama, seq_len=8192).batch == 2048
    assert job_for(16384, seq_len=8192, batch_tokens=16_000_000).batch == 2048
    assert job_for(2048, Layout.of("dp=128,pp=16"), batch_tokens=62_900_000).batch == 15360
    assert job_for(8, seq_len=1000, batch_tokens=999_000).batch == 999


def test_the_default_sequence_keeps_within_learned_positions():
    assert job_for(8, model="gpt2").seq_len == 1024
