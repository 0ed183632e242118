import pytest

import meshlens as library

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
