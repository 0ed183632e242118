"""The steady state, the two arrangements of pools, and the search for the frontier."""

import re
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest

import meshlens
from meshlens.commands.serve.frontier import confirm
from meshlens.roofline.pricing.confidence import TOO_CLOSE
from meshlens.roofline.serving.formulas import plain_ledger
from meshlens.roofline.serving.passes import every_layout, layout_text, stacked

LLAMA = {"model": "llama3-70b", "gpus": 8, "weight_dtype": "fp8"}
DEEPSEEK = {"model": "deepseek-v3", "cluster": "gb200", "gpus": 72, "weight_dtype": "fp8"}


def test_prefills_interrupt_decoding_in_proportion_to_their_arrivals():
    alone, crowd = (
        meshlens.serve(layout="tp=1", batch=batch, prompt_len=8192, output_len=256).report for batch in (1, 33)
    )
    assert alone.tpot_s == alone.decode_step_s
    # 32 others finish and are replaced in 256 steps. A long prefill gains little from sharing a step's weights.
    assert crowd.tpot_s - crowd.decode_step_s == pytest.approx(32 / 256 * crowd.ttft_s, rel=0.04)
    assert alone.tokens_per_s_per_gpu == pytest.approx(256 / (alone.ttft_s + 256 * alone.tpot_s), rel=0.01)


def simulated(state, requests):
    """Runs a closed loop of requests through a scheduler of chunked prefill, a step at a time: (TTFT, TPOT, cycle)."""
    prompt_len, output_len, now_s = state.service.prompt_len, state.service.output_len, 0.0
    token_s = (state.prefill.gpu_s - state.decode.saved_s(state.prefill)) / state.prefill_pass.tokens
    decoding = [{"left": 1 + output_len * place // state.batch} for place in range(state.batch)]
    waiting, done = [], []
    while len(done) < requests:
        room, prefilled = 8192, []
        while waiting and room:
            taken = min(waiting[0]["prompt"], room)
            waiting[0]["prompt"], room = waiting[0]["prompt"] - taken, room - taken
            prefilled += [] if waiting[0]["prompt"] else [waiting.pop(0)]
        now_s += max(state.decode.seconds + (8192 - room) * token_s, state.prefill.dispatch_s * (room < 8192))
        for request in decoding:
            request["left"] -= 1
        finished = [request | {"ended": now_s} for request in decoding if not request["left"]]
        decoding = [request for request in decoding if request["left"]]
        decoding += [request | {"first": now_s} for request in prefilled]
        waiting += [{"prompt": prompt_len, "left": output_len, "arrived": now_s} for _ in finished]
        done += [request for request in finished if "arrived" in request]
    settled = done[requests // 2 :]
    ttft_s = np.mean([request["first"] - request["arrived"] for request in settled])
    decoding_s = np.mean([request["ended"] - request["first"] for request in settled])
    return ttft_s, decoding_s / output_len, (ttft_s + decoding_s) / output_len


@pytest.mark.parametrize(
    ("layout", "batch", "prompt_len", "output_len"),
    [("tp=1", 32, 2048, 256), ("tp=8", 64, 256, 256), ("tp=2", 96, 4096, 16)],
    ids=["bound by the GPU", "bound by kernel launches", "bound by the chunk"],
)
def test_the_steady_state_agrees_with_a_simulated_scheduler(layout, batch, prompt_len, output_len):
    report = meshlens.serve(layout=layout, batch=batch, prompt_len=prompt_len, output_len=output_len).report
    state = report.deployment.state(report.layout, batch)
    ttft_s, tpot_s, cycle_s = simulated(state, 8 * batch)
    assert (report.tpot_s, state.cycle_s) == pytest.approx((tpot_s, cycle_s), rel=0.07)
    assert report.ttft_s == pytest.approx(ttft_s, rel=0.3)  # the simulation's includes the decode step that it joins


def test_a_short_prefill_takes_the_hosts_kernel_launches_on_a_gpu_but_not_on_a_tpu():
    def ttft_s(cluster, prompt_len):
        return meshlens.serve(cluster=cluster, layout="tp=8", batch=1, prompt_len=prompt_len).report.ttft_s

    assert ttft_s("b200", 64) == ttft_s("b200", 512) == ttft_s("h100", 64) > 32 * 0.5e-3
    assert ttft_s("tpu-v5e", 64) < 0.6 * ttft_s("tpu-v5e", 512)


def test_sglang_pauses_decoding_for_a_whole_prefill_and_other_engines_share_the_step():
    point = {"layout": "tp=1", "batch": 65, "prompt_len": 2048, "output_len": 256}
    apart, mixed = (meshlens.serve(**point, engine=name).report for name in ("sglang", "vllm"))
    assert apart.tpot_s - apart.decode_step_s == pytest.approx(64 / 256 * apart.ttft_s)
    assert mixed.tpot_s - mixed.decode_step_s < 0.95 * 64 / 256 * mixed.ttft_s


def test_a_prefill_holds_up_every_microbatch_of_a_pipeline():
    """Against a ring of four stages, through which four microbatches pass in order."""
    report = meshlens.serve(layout="pp=4", batch=16, prompt_len=4096, output_len=200).report
    has_prefill = np.random.default_rng(0).random((4000, 4)) < 15 / 4 / 200
    stage_s = (report.decode_step_s + has_prefill * report.ttft_s) / 4
    free_s, back_s = np.zeros(4), np.zeros(4)
    for round_s in stage_s:
        for microbatch, seconds in enumerate(round_s):
            for stage in range(4):
                free_s[stage] = back_s[microbatch] = max(free_s[stage], back_s[microbatch]) + seconds
    assert report.tpot_s == pytest.approx(back_s.max() / len(stage_s), rel=0.06)


def test_a_prefill_on_one_rank_holds_up_the_ranks_that_share_its_experts():
    """These short prompts take the host's kernel launches, whichever ranks bring them."""
    job = {"model": "qwen3-30b-a3b", "batch": 160, "prompt_len": 128, "output_len": 400, "engine": "sglang"}
    joined, apart = (meshlens.serve(**job, layout=f"dp=8,ep={ep}").report for ep in (8, 1))
    arrives = np.random.default_rng(0).random((200_000, 8)) < 19.5 / 400
    for report, stalled in ((joined, arrives.any(axis=1)), (apart, arrives[:, 0])):
        assert report.tpot_s - report.decode_step_s == pytest.approx(stalled.mean() * report.ttft_s, rel=0.08)
    held = meshlens.serve(**job | {"engine": "trtllm"}, layout="dp=8,ep=8").report
    assert held.tpot_s - held.decode_step_s < (joined.tpot_s - joined.decode_step_s) / 4
    alone = meshlens.serve(**job | {"batch": 1}, layout="dp=8,ep=8").report
    assert alone.tpot_s == alone.decode_step_s


def test_the_ideal_time_per_token_is_the_bare_step():
    report = meshlens.serve(layout="tp=2", batch=64, ideal=True).report
    assert report.tpot_s == report.decode_step_s == report.tpot_range_s[0]
    assert report.tokens_per_s_per_gpu == pytest.approx(64 / report.tpot_s / 2)


def test_replicas_change_nothing_for_a_user():
    one, four = (meshlens.serve(layout=f"dp={dp},tp=2", batch=16 * dp).report for dp in (1, 4))
    assert (four.tpot_s, four.tokens_per_s_per_gpu) == pytest.approx((one.tpot_s, one.tokens_per_s_per_gpu))
    assert (four.replicas, four.max_batch) == (4, 4 * one.max_batch)


def test_a_pipeline_holds_more_and_speeds_no_token():
    whole, piped = (meshlens.serve(layout=f"pp={pp}", batch=8 * pp, ideal=True).report for pp in (1, 4))
    assert (piped.tpot_s, piped.tokens_per_s_per_gpu) == pytest.approx((whole.tpot_s, whole.tokens_per_s_per_gpu))
    assert piped.memory["cache"] == whole.memory["cache"] and piped.max_batch > 4 * whole.max_batch
    uneven = meshlens.serve(layout="pp=5", batch=40, ideal=True).report  # 32 layers: the fullest stage has 7
    assert uneven.tpot_s == pytest.approx(whole.tpot_s * 5 * 7 / 32)


def test_the_largest_batch_fits_and_the_next_does_not():
    largest = meshlens.serve(layout="tp=1").report.max_batch
    at, past = (meshlens.serve(layout="tp=1", batch=batch).report for batch in (largest, largest + 1))
    assert at.fits and not past.fits
    assert at.memory_bytes <= at.deployment.platform.budget_bytes < past.memory_bytes


def test_a_separate_pool_keeps_pace_with_decoding():
    pinned = {"layout": "tp=8", "batch": 64, "prompt_len": 16_384, "pools": "separate", "prefill_layout": "tp=8"}
    report = meshlens.serve(**LLAMA | pinned, ideal=True).report
    prefill_s = meshlens.serve(**LLAMA, layout="tp=8", batch=1, prompt_len=16_384, ideal=True).report.ttft_s
    requests_per_s = 64 / (512 * report.tpot_s)
    assert report.tpot_s == report.decode_step_s
    assert report.prefill_gpus == pytest.approx(8 * requests_per_s * prefill_s)
    assert report.transfer_s == pytest.approx(16_384 * 327_680 / 8 / 50e9)  # to another node, a card for each GPU
    assert report.ttft_s == pytest.approx(prefill_s + report.transfer_s)
    assert report.tokens_per_s_per_gpu == pytest.approx(512 * requests_per_s / (8 + report.prefill_gpus))


def test_a_slow_network_starves_a_decoding_pool(tmp_path):
    (slow := tmp_path / "slow.toml").write_text('base = "h100"\n[scale_out]\ngb_s = 0.1\n')
    point = {"layout": "tp=8", "batch": 64, "prompt_len": 8192, "pools": "separate", "ideal": True}
    report = meshlens.serve(**LLAMA | point, cluster=str(slow)).report
    assert report.bound == "network_bandwidth"
    assert report.tpot_s == pytest.approx(64 / 512 * 8192 * 327_680 / 8 / 0.1e9)


@pytest.mark.parametrize("pools", ["shared", "separate"])
@pytest.mark.parametrize("limits", [{"max_tpot": "none"}, {"max_tpot": 0.021}, {"max_ttft": 0.07}])
def test_the_best_point_is_that_of_trying_every_batch(pools, limits):
    (frontier,) = meshlens.serve(**LLAMA, pools=pools, **limits).frontiers
    deployment = frontier.deployment
    grid = stacked(every_layout(deployment.service.model, 8))
    state = deployment.state(grid, grid.dp * grid.pp * np.arange(1, 1400))
    allowed = (state.batch <= state.max_batch) & (deployment.overrun(state.ttft_s, state.tpot_s) <= 1)
    assert frontier.status == "ok"
    most = state.tokens_per_s_per_gpu[allowed].max()
    assert max(tie.tokens_per_s_per_gpu for tie in frontier.tied) == pytest.approx(most, rel=0.003)
    assert frontier.best.tokens_per_s_per_gpu * (1 + TOO_CLOSE) >= most * 0.997
    assert frontier.reports[-1].tpot_s == pytest.approx(state.tpot_s[allowed].min())


@pytest.fixture(scope="module")
def rack():
    return meshlens.serve(**DEEPSEEK, max_tpot=0.03)


def test_no_point_of_the_frontier_beats_another_in_both(rack):
    assert len(rack.reports) > 8 and all(report.fits and report.tpot_s <= 0.03 for report in rack.reports)
    for slower, faster in pairwise(rack.reports):
        assert slower.tpot_s > faster.tpot_s and slower.tokens_per_s_per_gpu > faster.tokens_per_s_per_gpu


def test_throughput_takes_wide_expert_parallelism_and_speed_takes_tensor_parallelism(rack):
    assert rack.report.layout.ep >= 32 and rack.report.layout.tp == 1 and rack.reports[-1].layout.tp >= 4


def test_each_listed_point_is_the_same_when_pinned(rack):
    for listed in rack.reports[::5]:
        text = layout_text(listed.layout, listed.deployment.service.model)
        (pinned,) = meshlens.serve(**DEEPSEEK, layout=text, batch=listed.batch).reports
        assert pinned.layout == listed.layout
        assert (pinned.tpot_s, pinned.memory_bytes) == pytest.approx((listed.tpot_s, listed.memory_bytes))


def test_experts_that_do_not_divide_leave_spare_places():
    even, spare = (meshlens.serve(**DEEPSEEK | {"gpus": n}, layout=f"dp={n},ep={n}", batch=n).report for n in (64, 72))
    assert spare.memory["weights"] == even.memory["weights"]  # four experts a layer on each GPU


@pytest.mark.parametrize("job", [{}, DEEPSEEK, {"model": "mixtral-8x7b", "prompt_len": 32_768}], ids=str)
def test_the_default_is_a_point_that_someone_would_deploy(job):
    report = meshlens.serve(**job).report
    gpu = report.deployment.platform.cluster.gpu
    assert report.tpot_s <= 0.05 and report.ttft_s <= 2 * max(job.get("prompt_len", 0) / 8192, 1)
    assert report.layout.pp == 1 and report.memory_bytes <= 0.9 * gpu.memory_bytes


def test_none_lifts_a_limit_and_the_frontier_shows_what_lies_past_it():
    (limited,), (free,) = (meshlens.serve(**DEEPSEEK, **flags).frontiers for flags in ({}, {"max_tpot": "none"}))
    assert free.status == "ok" and free.best.tpot_s > 0.05 >= limited.best.tpot_s
    most = max(tie.tokens_per_s_per_gpu for tie in free.tied)
    assert limited.past_limits[-1].tokens_per_s_per_gpu == pytest.approx(most, rel=0.01)
    assert meshlens.serve(layout="tp=1", batch=200, prompt_len=2048, output_len=64).report.meets_limits


def test_a_default_gives_way_before_the_users_own_limit(tmp_path):
    """On this network tp=16 has the quicker prefill, and a pipeline the quicker token."""
    (cluster := tmp_path / "laggy.toml").write_text('base = "a100-80"\n[scale_out]\ngb_s = 100\nlaunch_us = 300\n')
    job = {"model": "llama3-405b", "cluster": str(cluster), "gpus": 16}
    fastest = meshlens.serve(**job).report
    prompt = meshlens.serve(**job, max_ttft=0.9 * fastest.ttft_s).report
    assert fastest.missed_limits == prompt.missed_limits == ["tpot"]
    assert prompt.ttft_s <= 0.9 * fastest.ttft_s and fastest.tpot_s < prompt.tpot_s


def test_a_first_token_that_is_always_late_still_gives_the_largest_batch_within_the_other_limit():
    report = meshlens.serve(max_ttft=0.001, max_tpot=0.02).report
    assert report.missed_limits == ["ttft"] and 0.018 < report.tpot_s <= 0.02


def test_clusters_are_compared_at_the_same_speed_per_user():
    result = meshlens.serve(**LLAMA, cluster=["h100", "b200"], max_tpot="none")
    for frontier in result.frontiers:
        name = frontier.deployment.platform.cluster.name
        alone = meshlens.serve(**LLAMA, cluster=name, max_tpot=1 / 50).report
        assert (frontier.at_speed[50].layout, frontier.at_speed[50].batch) == (alone.layout, alone.batch)
    speed, ratio = map(
        float, re.search(r"same (\d+) tokens/s a user, ([\d.]+) times", " ".join(repr(result).split())).groups()
    )
    fast, slow = (frontier.at_speed[speed].tokens_per_s_per_gpu for frontier in result.frontiers)
    assert ratio == pytest.approx(slow / fast, abs=0.005)


def test_a_limit_that_nothing_meets_gives_the_closest_point():
    (frontier,) = meshlens.serve(**LLAMA, max_tpot=0.001).frontiers
    assert frontier.status == "misses_limits"
    assert frontier.best.tpot_s == pytest.approx(meshlens.serve(**LLAMA).reports[-1].tpot_s)


def test_a_compiled_point_that_passes_the_limit_gives_way_to_a_smaller_batch():
    def slower(passes):
        ledgers = {step: plain_ledger(step) for step in passes}
        return {step: replace(own, source="host", collectives=own.collectives * 2) for step, own in ledgers.items()}

    (by_formulas,) = meshlens.serve(**LLAMA, layout="tp=8", max_tpot=0.02).frontiers
    best = confirm(by_formulas, 1, slower).best
    assert best.source == "host" and best.batch < by_formulas.best.batch and 0.018 < best.tpot_s <= 0.02


def test_a_model_that_does_not_fit_gives_the_closest_layout_and_a_count_that_does():
    (frontier,) = meshlens.serve(model="llama3-405b", gpus=4).frontiers
    assert (frontier.status, frontier.fitting_gpus) == ("does_not_fit", 16)
    assert frontier.best.memory["weights"] == pytest.approx(405.85e9 * 2 / 4, rel=0.01)
    assert meshlens.serve(model="llama3-405b", cluster="tpu-v5e", topology="2x2").frontiers[0].status == "does_not_fit"
    assert meshlens.serve(model="llama3-405b").report.deployment.gpus == 16


def test_prices_can_reverse_a_comparison():
    both = LLAMA | {"cluster": ["h100", "b200"], "max_tpot": 0.03}
    assert meshlens.serve(**both).report.deployment.platform.cluster.name == "b200"
    cheap = meshlens.serve(**both, price_per_gpu_hour=[1, 20]).report
    assert cheap.deployment.platform.cluster.name == "h100"
    assert cheap.usd_per_million_tokens == pytest.approx(1e6 / (3600 * cheap.tokens_per_s_per_gpu))


@pytest.mark.parametrize("weight_dtype", ["bf16", "int4"])
def test_a_larger_batch_never_gives_a_faster_token(weight_dtype):
    """The batches pass the ridge, at which the matmuls turn from reading their weights to arithmetic."""
    job = {"layout": "tp=1", "prompt_len": 256, "output_len": 512, "weight_dtype": weight_dtype}
    times_s = [meshlens.serve(batch=batch, **job).report.tpot_s for batch in range(256, 400, 16)]
    assert all(earlier < later < 1.08 * earlier for earlier, later in pairwise(times_s))


def test_narrower_weights_decode_one_sequence_faster():
    times_s = [
        meshlens.serve(layout="tp=1", batch=1, weight_dtype=name).report.tpot_s for name in ("int4", "int8", "bf16")
    ]
    assert times_s[0] < 0.8 * times_s[1] and times_s[1] < 0.8 * times_s[2]


def test_pools_are_not_compared_where_prefill_is_free():
    with pytest.raises(meshlens.InputError, match="cannot compare"):
        meshlens.serve(ideal=True, pools=["shared", "separate"])


def test_a_model_that_was_released_narrower_says_so():
    assert "--weight_dtype=fp8" in repr(meshlens.serve(**DEEPSEEK | {"weight_dtype": "bf16", "layout": None}))
    assert "released" not in repr(meshlens.serve(**DEEPSEEK))
