import re
import shlex

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import meshlens as library
from meshlens.render.results import view_of
from meshlens.roofline.pricing.confidence import TOO_CLOSE

LLAMA = "serve --model=llama3-70b --gpus=8 --weight_dtype=fp8"
KEYS = {"layout", "batch", "ttft_s", "tpot_s", "tokens_per_s_per_gpu", "memory_bytes", "cache_bytes_per_token"}


def test_json_csv_and_the_library_agree(meshlens):
    document = meshlens(f"{LLAMA} --max_tpot=25ms --format=json").json
    assert document == library.serve(model="llama3-70b", gpus=8, weight_dtype="fp8", max_tpot=0.025).to_dict()
    best = document["reports"][0]
    assert document["format"] == 1 and best.keys() >= KEYS | {"fits", "bound", "source"}
    assert best["tpot_range_s"][0] < best["tpot_s"] <= 0.025 < best["tpot_range_s"][1]
    assert best["decode"]["hbm_bytes"] > best["memory"]["weights"] and best["prefill"]["flops"]["attention"] > 0
    rows = meshlens(f"{LLAMA} --max_tpot=25ms --format=csv").csv
    assert [float(row["tpot_s"]) for row in rows] == [report["tpot_s"] for report in document["reports"]]


@pytest.mark.parametrize(
    ("line", "phrases"),
    [
        (f"{LLAMA} --price_per_gpu_hour=2", ["not a request scheduler", "GPU-hours, or $0.", "--pools=separate"]),
        (f"{LLAMA} --pools=separate", ["for each that decodes", "cache crosses in"]),
        (f"{LLAMA} --max_tpot=1ms", ["Nothing meets 1 ms a token. The closest is tp=8 at a batch of 1,"]),
        ("serve --model=llama3-405b --cluster=a100-80", ["Nothing meets the default of 50 ms a token. The closest is"]),
        ("serve --model=llama3-70b --gpus=2 --prompt_len=50k", ["only with less headroom"]),
        ("serve --engine=vllm,sglang", ["8 × h100, sglang: at the same", "at the same speed per user"]),
        ("serve --model=llama3-405b --gpus=4", ["The model does not fit.", "It fits on 16 GPUs."]),
        ("serve --layout=tp=1 --batch=5000", ["A batch of 5,000 does not fit", "largest batch that fits"]),
        (
            f"{LLAMA} --pools=separate --prefill_layout=tp=1 --prompt_len=100k",
            ["prefill pool's replica, dp=1, does not"],
        ),
        (
            "serve --cluster=h100,tpu-v5e --gpus=8 --weight_dtype=int8",
            ["8 × h100:", "8 × tpu-v5e:", "times the tokens"],
        ),
        ("serve --cluster=tpu-v5e", ["tokens/s a chip"]),
        ("serve --model=gpt2 --prompt_len=2000", ["only 1,024 positions"]),
    ],
)
def test_what_it_says(meshlens, line, phrases):
    ran = meshlens(line)
    assert ran.status == 0
    assert [phrase for phrase in phrases if phrase not in ran.words] == []


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--layout=fsdp=8", "fsdp is a setting of training"),
        ("--layout=tp=3", "tp=3 does not divide the model's 32 heads"),
        ("--layout=dp=2,tp=2 --gpus=8", "multiplies to 4 GPUs, not 8"),
        ("--layout=dp=2,ep=2", "need a model with experts"),
        ("--model=mixtral-8x7b --layout=tp=8,ep=4", "Nearest: tp=8,ep=8"),
        ("--weight_dtype=fp6", "Choose from: bf16"),
        ("--dense_dtype=fp8", "is for a mixture"),
        ("--max_tpot=50m", "as in 0.05 or 50ms"),
        ("--engine=tgi", "Choose from: generic"),
        ("--max_ttft=0", "more than zero"),
        ("--prompt_len=1e9", "--prompt_len must be from 1 to"),
        ("--batch=1e12", "--batch must be from 1 to"),
        ("--gpus=1e7", "outside the limit"),
        ("--price_per_gpu_hour=2,50", "has 2 prices and --cluster has 1"),
        ("--prefill_layout=tp=2", "is for --pools=separate"),
    ],
)
def test_bad_input_names_its_cause(meshlens, flags, message):
    assert message in meshlens(f"serve {flags}").refusal


@pytest.mark.parametrize("flags", ["--max_tpot=20ms", "--cluster=h100,gb200", "--model=llama3-405b --gpus=2"])
def test_the_page_and_the_plot(meshlens, tmp_path, flags):
    page, plot = tmp_path / "serve.html", tmp_path / "serve.svg"
    assert meshlens(f"serve {flags}", f"--html={page}", f"--plot={plot}").status == 0
    for drawn in (page.read_text(encoding="utf-8"), plot.read_text(encoding="utf-8")):
        assert "Time per output token" in drawn
        assert ("Tokens a second for each user" in drawn) == ("405b" not in flags)


JOBS = st.fixed_dictionaries(
    {
        "model": st.sampled_from(["llama3-8b", "llama3-70b", "mixtral-8x7b", "gpt-oss-120b", "qwen3-235b-a22b"]),
        "cluster": st.sampled_from(["a100-80", "h100", "b200", "mi300x", "tpu-v6e"]),
        "gpus": st.sampled_from([4, 8, 16]),
        "weight_dtype": st.sampled_from(["bf16", "int8", "fp4"]),
        "prompt_len": st.sampled_from([64, 1000, 6000, 40_000]),
        "output_len": st.sampled_from([20, 500, 4000]),
        "pools": st.sampled_from(["shared", "separate"]),
        "engine": st.sampled_from(["generic", "sglang"]),
        "max_tpot": st.sampled_from([None, "none", 0.004, 0.02]),
        "max_ttft": st.sampled_from([None, "none", 0.1]),
    }
)
POINT = r"(\S+) at a batch of ([\d,]*\d)"


def check_reasons(job):
    """Holds each sentence to points that are priced again, one at a time, from the layout and batch that it names."""
    result = library.serve(**job)
    best, (frontier,), said = result.report, result.frontiers, " ".join(result.to_dict()["recommendation"])
    deployment = frontier.deployment
    if not best.fits:
        assert "does not fit" in said
        return

    def pinned(layout, batch):
        limits = {"max_ttft": deployment.max_ttft_s, "max_tpot": deployment.max_tpot_s}
        return library.serve(**job | limits, layout=layout, batch=batch).report

    layout, batch = re.search(POINT, said).groups()
    again = pinned(layout, batch)
    assert (again.tpot_s, again.tokens_per_s_per_gpu) == pytest.approx((best.tpot_s, best.tokens_per_s_per_gpu))
    shares = re.search(r"time goes to (.*?%)\.", said)[1]
    assert sum(map(int, re.findall(r"(\d+)%", shares))) == 100
    assert sum(best.causes.values()) == pytest.approx(best.tpot_s)

    usable = [report for report in frontier.curve if report.meets_limits]
    assert said.startswith("Nothing meets") == (not usable)
    if re.match(r"Nothing meets (the default of )?\S+ m?s a token\.", said):
        loose = library.serve(
            **job | {"max_tpot": "none", "max_ttft": "none" if job["pools"] == "shared" else job["max_ttft"]}
        )
        assert min(report.tpot_s for report in loose.frontiers[0].curve) > deployment.max_tpot_s
    if not usable:
        return
    most = max(report.tokens_per_s_per_gpu for report in usable) / best.tokens_per_s_per_gpu
    assert most <= (1 + 1e-6 if "gives the most" in said else 1 + TOO_CLOSE)
    ties = [
        (pinned(*point), float(gain)) for *point, gain in re.findall(POINT + r" gives (?:under )?([\d.]+)% more", said)
    ]
    assert bool(ties) != ("gives the most" in said)
    for tie, gain in ties:
        assert tie.fits and tie.meets_limits and (tie.layout.pp > 1) >= (best.layout.pp > 1)
        assert 100 * (tie.tokens_per_s_per_gpu / best.tokens_per_s_per_gpu - 1) == pytest.approx(gain, abs=0.1)
    if ties:  # the first that it names has the most
        assert ties[0][0].tokens_per_s_per_gpu >= most * best.tokens_per_s_per_gpu * (1 - 1e-6)
    if outcome := re.search(r"(?:larger batch|each microbatch) would (not fit|take over .*? a token|take over)", said):
        larger = pinned(layout, best.batch + best.layout.dp * best.layout.pp)
        limit = "tpot" if outcome[1].endswith("s a token") and "first" not in outcome[1] else "ttft"
        assert not larger.fits if outcome[1] == "not fit" else limit in larger.missed_limits


@settings(max_examples=12)
@given(JOBS)
def test_every_reason_is_true_on_random_jobs(job):
    check_reasons(job)


@pytest.mark.slow
@settings(max_examples=150)
@given(JOBS)
def test_every_reason_is_true_on_many_random_jobs(job):
    check_reasons(job)


@pytest.mark.parametrize(
    "job",
    [
        {"model": "mixtral-8x7b", "pools": "separate", "max_ttft": 0.05, "engine": "vllm"},
        {"cluster": ["h100", "tpu-v5e"], "topology": "2x4", "price_per_gpu_hour": [2, 1], "memory_margin": "20%"},
    ],
    ids=["separate pools", "two clusters"],
)
def test_a_rows_command_gives_that_row_again(meshlens, job):
    view = view_of(library.serve(**job), full=True)
    details = list(view.details)
    for detail in (details[0], details[1], details[-1]):
        _, *arguments = shlex.split(detail.blocks[0].lines[0])
        assert all(" ".join(line.split()) in meshlens(shlex.join(arguments)).words for line in detail.blocks[1].lines)
