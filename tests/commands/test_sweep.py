import json
from dataclasses import replace

import pytest

SMALL = "sweep --model=llama3-8b --gpus=16 --batch=64 --only=offload=none,cp=1,pp<=2"


def slowed(ledger, factor):
    return replace(ledger, kernels=tuple(replace(kernel, count=kernel.count * factor) for kernel in ledger.kernels))


def recommended(document):
    return next(report for report in document["reports"] if report["name"] == document["recommended"])


def test_with_no_flags_it_shows_both_regimes_and_recommends(meshlens, compiler):
    document = meshlens("sweep --format=json").json
    reports = document["reports"]
    assert document["model"]["name"].startswith("llama3") and document["job"]["gpus"] > 8
    assert sum(report["source"] == "host" for report in reports) >= 6
    assert {"compute", "communication"} <= {report["bound"] for report in reports}
    assert {"pure DP", "pure FSDP", "FSDP×TP"} <= {report["landmark"] for report in reports}
    times = [report["step_time_s"] for report in reports if report["fits"]]
    assert times == sorted(times) and recommended(document)["source"] == "host"
    assert len(reports) < len(document["meshes"]) == len({mesh["label"] for mesh in document["meshes"]})
    assert document["searched"] > len(document["meshes"])


def test_it_really_compiles_and_then_uses_the_cache(meshlens, tiny):
    line = f"sweep {tiny} --gpus=4 --batch=8 --only=pp=1,cp=1 --compile=2"
    first, second = meshlens(line), meshlens(line)
    assert first.words.count(" compiled ") >= 2 and " formula " in first.words and first.out == second.out
    assert "(cached)" not in first.err and second.err.count("(cached)") == 2


def test_the_table_says_what_to_use_why_and_how_sure(meshlens):
    words = meshlens(f"{SMALL} --compile=0").words
    best = recommended(meshlens(f"{SMALL} --compile=0 --format=json").json)
    assert f"Use {best['name']}" in words.replace(", ", ",")
    assert f"(likely {best['step_time_range_s'][0]:.3g} s to" in words and "in useful kernels" in words
    assert "more in exposed tp traffic" in words and "Time against memory" in words


def test_leaders_that_are_too_close_to_call(meshlens):
    close = meshlens("sweep --layout=fsdp=16,zero=3 --layout=dp=2,fsdp=8 --compile=0 --format=json").json
    apart = meshlens("sweep --layout=fsdp=16 --layout=tp=16 --compile=0 --format=json").json
    assert close["recommended"].startswith("fsdp=16,") and "Too close to call" in str(close["recommendation"])
    assert [name.startswith("dp=2,fsdp=8,") for name in close["too_close"]] == [True]
    assert apart["too_close"] == [] and "Too close" not in str(apart["recommendation"])
    assert "tp=16 is communication-bound" in str(apart["recommendation"])


@pytest.mark.parametrize(("flags", "count"), [("--compile=2", 2), ("--compile=0", 0), ("--stack=megatron", 0)])
def test_how_many_are_compiled(meshlens, compiler, flags, count):
    reports = meshlens(f"{SMALL} {flags} --memory_margin=0.2 --format=json").json["reports"]
    assert len(compiler.asked) == sum(report["source"] == "host" for report in reports) == count


def test_compile_all_passes_the_compiler_its_flags(meshlens, compiler):
    flags = "--compile=all --no-cache --compile_timeout=7 --scheduler=tcp://127.0.0.1:8786 --compiler=cuda"
    document = meshlens(f"{SMALL},tp=8 {flags} --format=json").json
    assert (
        len({each.mesh_text() for each in compiler.asked}) == len(document["meshes"]) == 3
    )  # the other 2 goes to pp, dp or fsdp
    expected = {"cache": {}, "timeout_s": 7, "scheduler": "tcp://127.0.0.1:8786", "compiler": "cuda"}  # none on disk
    assert {key: compiler.settings[key] for key in expected} == expected


def test_a_formula_row_that_overtakes_is_compiled(meshlens, compiler):
    compiler.alter = lambda layout, ledger: slowed(ledger, 2 if layout.tp == 1 else 1)
    line = "sweep --gpus=64 --only=offload=none,cp=1,pp=1 --format=json"
    assert all(each["layout"]["tp"] == 1 for each in meshlens(f"{line} --compile=0").json["reports"][:6])
    best = recommended(meshlens(line).json)
    assert (best["source"], best["layout"]["tp"]) == ("host", 2)


def test_a_gap_that_all_compiled_rows_share_starts_no_long_chase(meshlens, compiler):
    compiler.alter = lambda layout, ledger: slowed(ledger, 1.2)
    document = meshlens(f"{SMALL} --format=json").json
    assert len(compiler.asked) <= 11
    assert document["reports"][0]["source"] == "formula" and recommended(document)["source"] == "host"
    assert "slower than their formulas" in str(document["recommendation"])


def test_a_failed_compile_keeps_its_formula_row(meshlens, compiler):
    compiler.alter = lambda layout, ledger: "The compiler crashed." if layout.tp == 2 else ledger
    line = "sweep --layout=fsdp=16 --layout=fsdp=8,tp=2"
    rows = {row["tp"]: (row["source"], row["compile_error"]) for row in meshlens(f"{line} --format=csv").csv}
    assert rows == {"1": ("host", ""), "2": ("formula", "The compiler crashed.")}
    assert "fsdp=8,tp=2 failed to compile, and keeps its formula. The compiler crashed." in meshlens(line).words


def test_settings_get_leaner_when_the_compiler_needs_more_memory(meshlens, compiler):
    [before] = meshlens("sweep --layout=fsdp=16 --compile=0 --format=json").json["reports"]
    extra = before["capacity_bytes"] - before["memory_bytes"] + 1e9
    compiler.alter = lambda layout, ledger: replace(ledger, memory=ledger.memory | {"more": extra})
    [after] = meshlens("sweep --layout=fsdp=16 --format=json").json["reports"]
    assert after["fits"] and after["source"] == "host" and after["name"] != before["name"]
    [pinned] = meshlens(f"sweep --layout={before['name']} --format=json").json["reports"]
    assert pinned["missing_bytes"] == pytest.approx(1e9)


def test_pins_bounds_margin_and_top(meshlens):
    line = "sweep --gpus=16 --compile=0 --only=tp<=2,remat=full|none,pp=1,cp=1 --memory_margin=50%"
    rows = meshlens(f"{line} --top=all --format=csv").csv
    assert len(rows) == 5 + 4  # ways to split 16 and 8 GPUs between dp and fsdp
    assert {row["tp"] for row in rows} == {"1", "2"} and {row["remat"] for row in rows} <= {"full", "none"}
    assert all(int(row["memory_bytes"]) < 84.9e9 / 2 for row in rows if row["fits"] == "true")
    best = meshlens(f"{line} --format=json").json["recommended"]
    assert meshlens(f"{line} --top=2 --format=csv").csv == rows[:2] + [row for row in rows[2:] if row["layout"] == best]


def test_fewer_gpus_a_domain_put_tp_on_the_slow_network(meshlens):
    line = "sweep --layout=tp=8 --compile=0 --format=json"
    whole, half = (meshlens(f"{line} {flag}").json["reports"][0] for flag in ("", "--gpus_per_domain=4"))
    assert (whole["gpus_per_domain"], half["gpus_per_domain"]) == (8, 4) and half["step_time_s"] > whole["step_time_s"]


def test_the_capacity_factor_adds_expert_flops(meshlens):
    line = "sweep --model=mixtral-8x7b --layout=dp=64,ep=8,remat=full,microbatch=1 --compile=0 --format=json"
    even, twice = (
        meshlens(f"{line} --capacity_factor={each}").json["reports"][0]["flops"]["matmul"] for each in (1, 2)
    )
    assert 1.8 < twice / even < 2  # the experts are 87% of the active parameters


def test_when_nothing_fits(meshlens):
    line = "sweep --model=llama3-70b --batch=64 --compile=0 --only=offload=none,cp=1,pp=1 --format=json"
    document = meshlens(f"{line} --gpus=8").json
    assert document["recommended"] is None and "Nothing fits on 8 × H100." in document["recommendation"]
    assert document["reports"][0]["missing_bytes"] == min(each["missing_bytes"] for each in document["reports"]) > 0
    assert document["fewest_gpus"] >= 14 * 70.6e9 / 84.9e9  # weights, moments and gradients alone
    assert meshlens(f"{line} --gpus={document['fewest_gpus']}").json["recommended"]


def test_lists_give_a_scaling_curve_and_a_map(meshlens):
    line = "sweep --gpus=8,64,1009 --cluster=a100-80,h100 --batch=64 --only=pp=1,cp=1,offload=none"
    document = meshlens(f"{line} --format=json").json
    points = {(point["cluster"], point["gpus"]): point for point in document["points"]}
    assert document["varied"] == ["cluster", "gpus"] and len(points) == 6 and len(document["reports"]) == 4
    assert points["h100", 64]["tokens_per_s"] > points["h100", 8]["tokens_per_s"] > points["a100-80", 8]["tokens_per_s"]
    assert points["h100", 64]["mfu"] < points["h100", 8]["mfu"]
    assert points["h100", 1009]["step_time_s"] is None and "No layout" in points["h100", 1009]["error"]
    assert "Regime map" in meshlens(line).words and len(meshlens(f"{line} --format=csv").csv) == 6


def test_a_scaling_curve_keeps_one_batch(meshlens):
    rows = meshlens("sweep --gpus=8,24 --only=pp=1,cp=1,tp=1 --format=csv").csv
    assert rows[0]["batch"] == rows[1]["batch"] and int(rows[0]["batch"]) % 24 == 0


def test_a_name_stays_text(meshlens, tmp_path):
    (path := tmp_path / "cluster.toml").write_text('base = "h100"\nname = "=[red]x[/]\\u001b[2J :smile:"')
    line = "sweep --layout=fsdp=8 --compile=0 --cluster"
    assert "(=[red]x[/]\ufffd[2J :smile:)" in meshlens(line, path).words
    assert meshlens(line, path, "--format=csv").csv[0]["cluster"].startswith("'=[red]")


def test_the_page_the_plot_and_the_trace(meshlens, tiny, tmp_path):
    files = [
        f"--{flag}={tmp_path / name}" for flag, name in (("html", "a.html"), ("plot", "a.svg"), ("trace", "a.json"))
    ]
    document = meshlens(f"sweep {tiny} --gpus=2 --compile=0 --format=json", *files).json
    assert document["regime_map"] and document["recommended"] in (tmp_path / "a.html").read_text(encoding="utf-8")
    assert "<svg" in (tmp_path / "a.svg").read_text(encoding="utf-8") and json.loads((tmp_path / "a.json").read_text())


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--gpus=1M", "outside the limit"),
        ("--gpus=8 --layout=dp=3", "multiplies to 3 GPUs, not 8"),
        ("--layout=dp=2 --layout=dp=4", "multiplies to 4 GPUs, not 2"),
        ("--layout=tp=3", "does not divide the model's 32 heads"),
        ("--layout=dp=2 --gpus=2,4", "one GPU count"),
        ("--layout=dp=2 --only=tp=1", "--only is for a search"),
        ("--model=lama3-8b", "Did you mean 'llama3-8b'?"),
        ("--cluster=h100,h10", "Did you mean 'h100'?"),
        ("--batch=8 --batch_tokens=1M", "Keep one"),
        ("--batch_tokens=512", "Did you mean --batch?"),
        ("--batch_tokens=15T", "for one step"),
        ("--precision=fp8 --cluster=a100-80", "no fp8"),
        ("--gpus_per_domain=9", "has 8 GPUs"),
        ("--memory_margin=100%", "leaves no memory"),
        ("--compile=some", "a number or all"),
        ("--gpus=8,16 --top=3", "--top is for one sweep"),
        ("--plot=figure.jpg", ".png, .svg, .pdf"),
        ("--html=no/such/folder/page.html", "Cannot write"),
        (f"--gpus={','.join(map(str, range(1, 100)))} --batch=1,2,3", "past the limit of 256"),
    ],
)
def test_bad_input_gets_one_message_before_any_compile(meshlens, compiler, flags, message):
    assert message in meshlens(f"sweep {flags}").refusal
    assert compiler.asked == []
