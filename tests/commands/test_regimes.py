"""What a sweep recommends among ties, and where it says that the regime turns."""

import re
import shlex
from collections import defaultdict
from dataclasses import replace

import pytest

import meshlens as library
from meshlens.render.words import regime
from meshlens.roofline.units import show_seconds

LLAMA = "sweep --model=llama3-70b --gpus=256 --batch=512 --compile=0"


@pytest.fixture(scope="module")
def ideal():
    return library.sweep(model="llama3-70b", gpus=256, batch=512, compile=0, ideal=True).to_dict()


def test_the_simplest_tie_is_recommended_and_the_others_share_a_line(meshlens):
    line = "sweep --gpus=64 --compile=0"
    document, words = meshlens(f"{line} --format=json").json, meshlens(line).words
    times = {each["name"]: each["step_time_s"] for each in document["reports"]}
    assert document["recommended"].startswith("fsdp=64,") and len(document["too_close"]) > 1
    tied_s = [times[name] for name in document["too_close"]]
    assert tied_s == sorted(tied_s)
    assert f"= {len(tied_s)} ties" in words
    assert f"Too close to call: {document['too_close'][0].split(',zero')[0]}" in words


def test_the_books_turns_are_its_published_ones(ideal):
    tp, fsdp = ideal["regimes"]["axes"]["tp"], ideal["regimes"]["fsdp_turns_below"]
    assert fsdp["book_tokens_per_gpu"] == pytest.approx(2475 * 31 / 32, rel=0.002)  # across 32 nodes
    assert tp["book"]["formula"] == "F W / C" and 11.6 <= tp["book"]["value"] <= 14.95  # many nodes, and two
    # With peak rates, a real layer differs from the book's MLP by its attention alone.
    assert 0.8 < fsdp["tokens_per_gpu"] / fsdp["book_tokens_per_gpu"] < 1


def test_a_curve_turns_where_its_points_do_and_their_parts_add_up(ideal):
    curve = ideal["regimes"]["axes"]["tp"]
    fitting = [point for point in curve["points"] if point["fits"]]
    bound = [point["size"] for point in fitting if point["bound"] == "communication"]
    assert curve["turns_at"] == bound[0] > 8 and curve["cause"] == "communication"
    for point in fitting:
        assert sum(point["time_s"].values()) == pytest.approx(point["step_time_s"])


def test_fsdp_turns_at_the_tokens_that_the_sweep_names():
    def pure_fsdp(tokens):
        layout = "fsdp=64,zero=3,microbatch=1,remat=full"
        return library.explain(layout=layout, batch=64, seq_len=round(tokens), compile=0).report.bound

    turn = library.sweep(gpus=64, only="remat=full", compile=0).fsdp_turn.tokens_per_gpu
    assert pure_fsdp(0.8 * turn) == "communication" != pure_fsdp(1.25 * turn)


def test_a_step_that_mostly_waits_says_both_things():
    report = library.explain(layout="dp=8", compile=0).report
    [reduction] = [each for each in report.ledger.collectives if each.bytes > 1e9 and each.phase == "backward"]
    late = replace(reduction, phase="optimizer", overlap="blocking", count=1000)  # in no phase that sets the bound
    slow = replace(report, price=replace(report.price, ledger=replace(report.ledger, collectives=(late,))))
    assert (slow.to_dict()["bound"], slow.to_dict()["waits_on"]) == ("compute", "dp")
    assert "compute-bound" in regime(slow) and "exposed dp traffic" in regime(slow)
    assert regime(report) == "compute-bound"


def test_one_layout_has_one_time_and_one_memory(meshlens, compiler):
    compiler.alter = lambda layout, ledger: replace(ledger, kernels=ledger.kernels[1:], memory={"all": 3e10})
    document = meshlens("sweep --gpus=16 --format=json").json
    points = [point for curve in document["regimes"]["axes"].values() for point in curve["points"]]
    figures = defaultdict(set)
    for each in (*document["reports"], *document["frontier"], *document["meshes"], *points):
        figures[each["name"]].add((round(each["step_time_s"], 6), round(each["memory_bytes"], -3)))
    assert compiler.asked and max(map(len, figures.values())) == 1


def test_the_advice_agrees_with_the_table(meshlens, compiler):
    compiler.alter = lambda layout, ledger: replace(ledger, kernels=ledger.kernels + ledger.kernels[:1])
    document = meshlens("sweep --precision=fp8 --layout=fsdp=64 --layout=fsdp=8,tp=8 --compile=1 --format=json").json
    best, other = (each["step_time_s"] for each in document["reports"])
    said = " ".join(document["recommendation"])
    assert f"Expect {show_seconds(best)}" in said
    assert re.search(rf"takes ({other / best - 1:.0%} longer|{other / best:.1f} times)", said)


@pytest.mark.parametrize(
    "flags",
    [
        "--model=llama3-70b --gpus=64 --batch=256 --stack=megatron --only=tp_overlap=false",
        "--model=mixtral-8x7b --gpus=32",
    ],
)
def test_every_printed_layout_and_command_gives_the_same_report(meshlens, flags):
    for report in meshlens(f"sweep {flags} --compile=0 --top=6 --format=json").json["reports"]:
        [again] = meshlens("", *shlex.split(report["command"])[1:], "--format=json").json["reports"]
        assert (again["layout"], again["step_time_s"]) == (report["layout"], report["step_time_s"])


def test_jax_is_offered_only_what_it_can_run_unless_pinned(meshlens):
    def schedules(flags):
        rows = meshlens(f"{LLAMA} --format=csv --only=pp=4{flags}").csv
        return {row["schedule"] for row in rows}

    assert schedules("") == {"gpipe"} and schedules(",schedule=zero_bubble") == {"zero_bubble"}


def test_zero_1_with_fsdp_is_explained(meshlens):
    assert "zero=1 with fsdp shards the weights" in meshlens("sweep --layout=dp=2,fsdp=8,zero=1 --compile=0").words
    assert "zero=1 with fsdp" not in meshlens("explain --layout=dp=16,zero=1 --compile=0").words


def on_a_snug_gpu(only):
    """The fastest layout's report, and a sweep on a GPU that it only just fits."""
    roomy = library.load_cluster("h100").changed("gpu", memory_gb=200)
    fastest = library.sweep(only=only, cluster=roomy, compile=0).rows[0].report
    snug = roomy.changed("gpu", memory_gb=(fastest.memory_bytes + 200e9 - fastest.capacity_bytes) * 1.02e-9)
    return fastest, library.sweep(only=only, cluster=snug, compile=0)


def test_a_tight_winner_gives_way_to_a_safe_tie():
    fastest, sweep = on_a_snug_gpu("fsdp=64,offload=none")
    assert sweep.rows[0].report.fit == "tight" and sweep.report.fit == "yes"
    assert sweep.report.step_time_s <= 1.05 * fastest.step_time_s


def test_a_tight_winner_with_no_safe_tie_names_what_to_run_instead():
    """Recomputing everything frees most of the activations, and costs far more than a tie allows."""
    _, sweep = on_a_snug_gpu("fsdp=64,zero=3,microbatch=4,offload=none,loss_chunks=1,remat=none|full")
    assert (sweep.report.fit, sweep.fallback.report.fit, sweep.fallback.layout.remat) == ("tight", "yes", "full")
    assert f"If it does not fit, use {sweep.fallback.name}," in str(sweep.to_dict()["recommendation"])


def test_offloading_is_avoided_or_named(meshlens):
    line = "sweep --model=llama3-70b --cluster=h200 --gpus=256 --seq_len=128ki --batch_tokens=8M --stack=megatron"
    for flags, must_offload in (("", False), (" --only=offload=activations", True)):
        document = meshlens(f"{line}{flags} --top=3 --format=json").json
        offloads = "offload=none" not in document["recommended"]
        assert offloads >= must_offload and offloads == ("to host memory" in str(document["recommendation"]))


def test_collectives_of_several_sizes_show_their_range():
    report = library.explain(layout="fsdp=8", compile=0).report
    gather = next(each for each in report.ledger.collectives if each.kind == "all-gather")
    sizes = tuple(replace(gather, bytes=size) for size in (147e6, 294e6, 311e6))
    mixed = replace(report, price=replace(report.price, ledger=replace(report.ledger, collectives=sizes)))
    assert "147–311 MB" in repr(mixed)


def test_a_step_that_waits_for_kernel_launches_is_host_bound():
    report = library.explain(model="gpt2", layout="dp=1", batch=1, seq_len=8, stack="torchtitan").report
    assert report.time_s["overhead"] > report.time_s["compute"] and regime(report) == "host-bound"


def test_a_job_that_the_built_in_step_lacks_keeps_its_formulas(meshlens, compiler):
    ran = meshlens("explain --layout=fsdp=8 --cluster=b200 --precision=fp4")
    assert "from formulas alone" in ran.words and not compiler.asked


def test_a_tight_sweep_finds_a_fallback_on_another_mesh():
    sweep = library.sweep(model="llama3-70b", gpus=8, compile=0)
    assert (sweep.report.fit, sweep.fallback.report.fit) == ("tight", "yes")
    assert "--only=offload=none" not in repr(sweep)
