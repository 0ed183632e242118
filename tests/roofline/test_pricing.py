import json
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from meshlens.roofline.formulas.step import formula_ledger
from meshlens.roofline.hardware.cluster import load_cluster
from meshlens.roofline.hardware.stack import STACKS, load_stack
from meshlens.roofline.ledger import Collective, Kernel, Ledger, Pipeline, Strided, Unknown
from meshlens.roofline.pricing.confidence import time_range
from meshlens.roofline.pricing.kernels import roofline
from meshlens.roofline.pricing.step import Price
from meshlens.roofline.report import build_report
from meshlens.roofline.workload.job import Job
from meshlens.roofline.workload.layout import CHOICES, Layout
from meshlens.roofline.workload.models import load_model
from meshlens.roofline.workload.rules import valid
from meshlens.roofline.workload.schedules import in_flight, stage_layers

PEAK = 989e12
LLAMA = load_model("llama3-8b")


def matmul(seconds, **rest):
    return Kernel(name="matmul", kind="matmul", flops=seconds * PEAK, bytes=0, **rest)


def gather(seconds, **rest):
    groups = Strided(((8, 1),))
    return Collective(name="", kind="all-gather", bytes=seconds * 450e9 * 8 / 7, groups=groups, axes=("x",), **rest)


def ideal(*work, **rest):
    kernels, collectives = ([each for each in work if isinstance(each, kind)] for kind in (Kernel, Collective))
    ledger = Ledger(source="file", mesh={"x": 8}, kernels=tuple(kernels), collectives=tuple(collectives), **rest)
    return build_report(ledger, "h100", ideal=True)


def priced(layout, model=LLAMA, batch=64, cluster="h100", stack="jax", **rest):
    job, layout = Job(model, batch, 4096, **rest), Layout.of(layout) if isinstance(layout, str) else layout
    return build_report(formula_ledger(job, layout, stack), cluster, stack=stack, job=job, layout=layout)


@pytest.mark.parametrize(("intensity", "bound"), [(294, "memory"), (297, "compute")])
def test_the_ridge_is_near_296_flops_a_byte(intensity, bound):
    assert ideal(Kernel(name="", kind="matmul", flops=intensity * 1e9, bytes=1e9)).bound == bound


def test_gradient_traffic_cannot_hide_behind_the_forward_pass():
    report = ideal(matmul(5), matmul(2, phase="backward"), gather(3, phase="backward"))
    assert report.step_time_s == pytest.approx(5 + 3)
    assert report.price.no_overlap_s == pytest.approx(5 + 2 + 3)
    assert (report.bound, report.bound_axis) == ("communication", "x")
    assert report.exposed_by_axis_s == pytest.approx({"x": 1})


def test_a_schedule_hides_traffic_only_behind_its_own_region():
    def exposed_s(region):
        work = ideal(matmul(2, region=1), gather(1, region=region), scheduled=True).ledger
        report = build_report(work, "h100")
        return report.price.exposed_s[0] / report.price.collective_s[0]

    assert exposed_s(1) == pytest.approx(1 - load_stack("jax").overlap)
    assert exposed_s(2) == pytest.approx(1)


@pytest.mark.parametrize(
    ("schedule", "virtual", "bubble"),
    [("1f1b", 1, 15 / 32), ("1f1b", 4, 15 / 128), ("zero_bubble", 1, 15 / 32 / 3), ("dualpipe", 1, 14 / 32 / 3)],
)
def test_bubbles_of_16_stages_and_32_microbatches(schedule, virtual, bubble):
    report = ideal(matmul(1), matmul(2, phase="backward"), pipeline=Pipeline(64, 32, 16, virtual, schedule))
    assert report.step_time_s == pytest.approx(3 * (1 + bubble))


def test_two_stages_of_dualpipe_sum_every_gradient_between_them():
    """Both GPUs hold the whole model, so each sends all 8.03e9 fp32 gradients, as two replicas would."""
    collectives = priced("pp=2,schedule=dualpipe", batch=8).ledger.collectives
    sums = [each for each in collectives if each.kind == "all-reduce"]
    assert sum(each.sent_bytes * each.count for each in sums) == pytest.approx(4 * 8.03e9, rel=1e-3)


def test_the_last_stage_holds_everyone_up():
    """Stages of 1 s and 3 s a microbatch: the first microbatch takes 4 s, and the other seven 3 s each."""
    report = ideal(matmul(8), matmul(8, part="head"), pipeline=Pipeline(2, 8, 2))
    assert report.step_time_s == pytest.approx(4 + 7 * 3)


def test_an_spmd_pipeline_has_its_bubble_in_its_counts():
    report = priced("pp=4,schedule=gpipe", batch=8)
    layers_s = sum(
        k.count * s for k, s in zip(report.ledger.kernels, report.price.kernel_s, strict=True) if k.part == "layers"
    )
    assert report.price.breakdown["bubble"] == pytest.approx(layers_s * 3 / (8 + 3))


def test_uneven_stages_spare_the_ends():
    assert stage_layers(Pipeline(126, 32, 16)) == (7, 8, 7)
    assert stage_layers(Pipeline(61, 32, 16)) == (3, 4, 3)


def test_activations_in_flight():
    """arXiv:2205.05198, section 4.2.3: p microbatches, or p(1 + (p−1)/(pm)) with m chunks."""
    assert in_flight(Pipeline(96, 64, 8)) == 8
    assert in_flight(Pipeline(96, 64, 8, 3)) == pytest.approx(8 * (1 + 7 / 24))


def test_matmul_flops_are_six_for_each_weight_and_token():
    report = priced("dp=2,fsdp=2,tp=4,pp=2")
    assert report.ledger.flops("matmul") * 32 == pytest.approx(6 * 7_504_658_432 * 64 * 4096)


def test_fsdp_gathers_twice_and_scatters_once():
    sent = priced("fsdp=8,microbatch=8").ledger.sent_bytes()[("fsdp",)]
    table = 128256 * 4096  # the embedding and the head are gathered once
    assert sent == pytest.approx((3 * LLAMA.params - 2 * table) * 2 * 7 / 8, rel=1e-3)


def test_data_parallel_groups_cross_nodes_and_norms_stay_whole():
    report = priced("dp=8,tp=8,zero=0")
    (reduction,) = (row for row in report.collectives() if row["axes"] == ["dp"])
    norms = 65 * 4096
    assert reduction["bytes"] == 2 * ((LLAMA.params - norms) / 8 + norms)
    assert (reduction["network"], reduction["count"]) == ("scale-out", 1)


def test_state_takes_18_bytes_a_weight_until_it_is_sharded():
    def state(layout):
        return sum(priced(layout).memory[part] for part in ("weights", "optimizer", "gradients")) / LLAMA.params

    assert [state(f"{mesh}") for mesh in ("dp=8", "dp=8,zero=1", "fsdp=8")] == pytest.approx([18, 6 + 12 / 8, 16 / 8])


def test_leaving_the_domain_makes_an_all_to_all_jump():
    def exchange_s(ep, cluster):
        report = priced(f"dp=64,zero=1,ep={ep}", load_model("qwen3-30b-a3b"), cluster=cluster)
        return sum(row["time_s"] for row in report.collectives() if row["axes"] == ["ep"])

    assert exchange_s(16, "h100") > 3.5 * exchange_s(8, "h100")  # 4.5 times by the book's large-N limit
    assert exchange_s(16, "gb200") < 1.2 * exchange_s(8, "gb200")


def test_fp8_is_faster_but_not_twice_as_fast():
    assert 1.1 < priced("fsdp=8").step_time_s / priced("fsdp=8", precision="fp8").step_time_s < 2


def test_offloading_the_optimizer_moves_it_and_costs_the_link():
    plain, offloaded = priced("fsdp=8"), priced("fsdp=8,offload=optimizer")
    assert plain.memory_bytes - offloaded.memory_bytes == pytest.approx(LLAMA.params)
    assert offloaded.step_time_s - plain.step_time_s > 0.9 * 2 * LLAMA.params / 63e9


def test_what_the_host_cannot_hold_stays_on_the_gpu():
    small_host = load_cluster("h100").changed("host", memory_gb=1)
    offloaded = priced("fsdp=8,offload=optimizer", cluster=small_host)
    assert priced("fsdp=8").memory_bytes - offloaded.memory_bytes == pytest.approx(1e9)
    assert "Host memory is full" in offloaded.notes[0]


def test_dropped_tokens_do_not_count_towards_mfu():
    whole, quarter = (priced("fsdp=64", load_model("mixtral-8x7b"), 1024, capacity_factor=each) for each in (1, 0.25))
    assert quarter.mfu < 1.1 * whole.mfu
    assert "drop at least 75%" in quarter.notes[0]


def test_not_fitting_is_a_result():
    report = priced("dp=8")
    assert not report.fits
    assert report.missing_bytes > 18 * LLAMA.params - 84.9e9


def test_unknown_work_makes_the_totals_lower_bounds():
    report = ideal(matmul(1), unknown=(Unknown("kernel", "<b>mystery</b>"),))
    assert report.to_dict()["lower_bound"]
    assert "at least 1 s" in repr(report)
    assert "&lt;b&gt;mystery" in report._repr_html_()


layouts = st.builds(
    Layout,
    **dict.fromkeys(["pp", "dp", "fsdp", "cp", "tp"], st.sampled_from([1, 2, 4])),
    **{key: st.sampled_from(values) for key, values in CHOICES.items()},
    zero=st.just(1),
    sp=st.booleans(),
    tp_overlap=st.booleans(),
    remat=st.sampled_from(["none", "full", "qkv+out"]),
)
models = st.sampled_from(["llama3-8b", "gpt-oss-20b", "deepseek-v3", "gpt3-175b"]).map(load_model)


@given(layouts, models, st.sampled_from(list(STACKS)))
def test_a_step_lies_within_its_bounds_and_its_parts_add_up(layout, model, stack):
    assume(valid(Job(model, 256, 4096), layout))
    report = priced(layout, model, 256, stack=stack)
    figures = json.loads(json.dumps(report.to_dict(), allow_nan=False))
    assert 0 < figures["full_overlap_s"] <= figures["step_time_s"] <= figures["no_overlap_s"]
    assert sum(figures["time_s"].values()) == pytest.approx(figures["step_time_s"])
    assert sum(figures["memory"].values()) == pytest.approx(figures["memory_bytes"])
    assert min(figures["memory"].values()) >= 0
    assert 0 < figures["mfu"] < 1


FASTER = [("gpu", "hbm_gb_s"), ("gpu", "bf16_tflops"), ("nvlink", "gb_s"), ("scale_out", "gb_s"), ("host", "gb_s")]


@settings(max_examples=60, deadline=None, derandomize=True)
@given(layouts, models, st.sampled_from(list(STACKS)), st.sampled_from([16, 64, 256]), st.sampled_from([128, 4096]))
def test_faster_hardware_is_never_slower(layout, model, stack, batch, seq_len):
    """Short sequences leave an eager stack to its host, and small batches leave the traffic little to hide behind."""
    job, base = Job(model, batch * layout.dp * layout.fsdp // 4, seq_len), load_cluster("h100")
    assume(valid(job, layout))
    price = Price(formula_ledger(job, layout, stack), base, load_stack(stack))
    for section, key in FASTER:
        faster = base.changed(section, **{key: 1.3 * base.description[section][key]})
        assert replace(price, cluster=faster).step_time_s <= price.step_time_s * (1 + 1e-12), key


@given(layouts, models)
def test_the_leanest_settings_never_add_memory(layout, model):
    assume(valid(Job(model, 256, 4096), layout))
    leanest = replace(layout, remat="full", offload=CHOICES["offload"][-1])
    assert priced(leanest, model, 256).memory_bytes <= priced(layout, model, 256).memory_bytes + 1


def plain(*kernels, **constants):
    """The step on an eager stack that loses nothing but what `constants` say."""
    stack = replace(load_stack("megatron"), step_s=0, straggling=0, **constants)
    return Price(Ledger(source="formula", mesh={"dp": 1}, kernels=kernels), load_cluster("h100"), stack)


def test_the_slower_of_host_and_gpu_sets_the_pace():
    small = Kernel(name="small", bytes=0, count=1000)
    assert plain(small, dispatch_s=1e-3).step_time_s == pytest.approx(1)
    assert plain(small, matmul(0.01), dispatch_s=1e-3).step_time_s == pytest.approx(1, rel=2e-3)
    alone_s = plain(matmul(50), dispatch_s=0).step_time_s
    assert plain(small, matmul(50), dispatch_s=1e-3).step_time_s == pytest.approx(alone_s, rel=1e-3)


def test_a_host_that_is_late_in_the_layers_does_not_make_up_for_it_in_the_head():
    small, head = Kernel(name="small", bytes=0, count=1000), matmul(0.1, part="head")
    head_s = plain(head, dispatch_s=0).step_time_s
    assert plain(small, head, dispatch_s=1e-3).step_time_s == pytest.approx(1 + head_s, rel=1e-3)


def test_only_unfused_kernels_pay_for_an_eager_stacks_extra_passes():
    norm = Kernel(name="norm", bytes=1e12, flops=1)
    unfused, fused = (plain(replace(norm, fused=each), elementwise=2).step_time_s for each in (False, True))
    assert unfused == pytest.approx(2 * fused, rel=1e-3)


def test_a_ledger_has_one_price_whether_or_not_its_job_is_known():
    report = priced("fsdp=8")
    assert build_report(report.ledger, "h100").step_time_s == report.step_time_s


def test_megatron_hides_the_exchange_with_experts_only_in_an_interleaved_pipeline():
    def exposed_share(settings):
        report = priced(f"pp=4,zero=1,{settings}", load_model("qwen3-30b-a3b"), 1024, stack="megatron")
        exchanges = [row for row in report.collectives() if row["axes"] == ["ep"]]
        return sum(row["exposed_s"] for row in exchanges) / sum(row["time_s"] for row in exchanges)

    assert exposed_share("dp=16,ep=16,virtual=2") < 0.7
    assert exposed_share("dp=16,ep=16") == pytest.approx(1)
    assert exposed_share("dp=16,tp=2,etp=2,ep=16,virtual=2") == pytest.approx(1)


def test_a_range_is_narrowest_where_there_are_runs_and_leans_slower_for_an_unknown_trainer():
    dense = time_range(priced("fsdp=64").price)
    moe = time_range(priced("dp=64,ep=8,zero=1", load_model("qwen3-30b-a3b")).price)
    unknown = time_range(priced("fsdp=64", stack="generic").price)
    unmeasured = time_range(priced("fsdp=64", cluster="l40s").price)
    assert dense.faster < moe.faster < unmeasured.faster and dense.slower < moe.slower < unknown.slower
    assert unknown.slower > 1.5 * unknown.faster
    said = {"rests on published runs": dense, "MoE": moe, "this trainer": unknown, "few published runs": unmeasured}
    assert all(words in found.basis and "calibrate --runs" in found.basis for words, found in said.items())


def test_a_routes_own_error_widens_the_range_and_the_tight_band():
    ledger = Ledger(source="host", mesh={"x": 1}, memory={"all": 70e9})
    exact, rough = (build_report(replace(ledger, time_error=e, memory_error=e), "h100") for e in (0, 0.3))
    assert time_range(rough.price).slower == pytest.approx(np.hypot(time_range(exact.price).slower, 0.3))
    assert (exact.fit, rough.fit) == ("yes", "tight")


def test_grouping_costs_jax_the_same_time_in_fp8_and_an_eager_stack_none():
    def extra_s(dtype, stack):
        dense = Kernel(name="", kind="matmul", dtype=dtype, shape=(8, 4096, 1024, 2048), flops=2**37, bytes=1)
        grouped, plain = (
            roofline(k, load_cluster("h100").gpu, load_stack(stack)) for k in (dense.changed(grouped=True), dense)
        )
        return grouped.total_s - plain.total_s

    rows_s = 8 * 4096 * 2048 * 2 / (3352e9 * load_cluster("h100").gpu.hbm_efficiency)
    assert extra_s("bf16", "jax") == pytest.approx(load_stack("jax").grouped_passes * rows_s)
    assert extra_s("f8e4m3fn", "jax") == pytest.approx(extra_s("bf16", "jax"))
    assert extra_s("bf16", "megatron") == 0


@pytest.mark.parametrize(
    ("share", "verdict", "fits"),
    [(0.6, "yes", True), (0.97, "tight", True), (1.03, "tight", False), (1.3, "no", False)],
)
def test_memory_near_the_capacity_is_tight_on_both_sides(share, verdict, fits):
    report = build_report(Ledger(source="file", mesh={"x": 1}, memory={"all": share * (84.9e9 - 1.5e9)}), "h100")
    assert (report.fit, report.fits) == (verdict, fits)
