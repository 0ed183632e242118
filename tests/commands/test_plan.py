import contextlib
import csv
import io
import json
import math
import random
import re
import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import meshlens
from meshlens import cli
from meshlens.commands.plan.command import PlanOptions
from meshlens.render.results import view_of
from meshlens.roofline.pricing.confidence import TOO_CLOSE

# A search over few layouts keeps a test quick where the layout is not its subject.
FEW = "--only=pp=1,cp=1,dp=1,microbatch=1,offload=none"
RUN_70B = f"--params=70e9 --tokens=15e12 {FEW}"
RUN_8B = f"--model=llama3-8b --tokens=1T --batch=256 {FEW}"


def output(line):
    with contextlib.redirect_stdout(io.StringIO()) as out, contextlib.redirect_stderr(io.StringIO()) as err:
        status = cli.run(["plan", *line.split()])
    return status, out.getvalue(), err.getvalue()


def plan(line):
    status, out, err = output(f"{line} --format=json")
    assert status == 0, err
    return json.loads(out)


def said(document):
    return " ".join(document["summary"] + document["notes"])


class TestWorkedAnswers:
    def test_70b_on_one_rack(self):
        half = plan(f"{RUN_70B} --gpus=72 --peak_flops=2.5e15 --mfu=0.5")
        assert half["total_flops"] == pytest.approx(6.3e24)
        assert round(half["days"]) == 810
        assert round(plan(f"{RUN_70B} --gpus=72 --peak_flops=2.5e15 --mfu=30%")["days"] / 365.25, 1) == 3.7

    def test_70b_on_16384_h100s(self):
        found = plan(f"{RUN_70B} --gpus=16384 --mfu=0.4")
        assert found["days"] == pytest.approx(11.2, abs=0.06)
        assert (found["nodes"], found["racks"]) == (2048, 228)

    def test_a_model_cards_gpu_hours_in_days(self):
        found = plan(f"--params=70e9 --gpus=16384 --mfu=0.4 --budget_gpu_hours=6.4M {FEW}")
        assert round(found["days_with_failures"], 1) == 16.3

    def test_all_reduce_in_one_rack(self):
        gradients = plan(f"{RUN_70B} --gpus=72 --cluster=gb200 --mfu=0.5")["all_reduce"]
        assert (gradients["bytes"], round(gradients["line_rate_s"], 3)) == (140e9, 0.307)

    def test_input_for_a_step(self):
        found = plan(f"{RUN_70B} --gpus=72 --mfu=0.5 --batch=131072 --seq_len=4096")
        assert round(found["input"]["bytes_per_step"] / 1e9, 1) == 2.1

    def test_gpt3s_flops(self):
        assert plan("--params=175e9 --tokens=300e9 --gpus=1")["total_flops"] == pytest.approx(3.14e23, rel=0.005)
        assert f"{plan('--model=gpt3-175b --tokens=300e9 --gpus=1')['flops_6nd']:.2e}" == "3.14e+23"

    def test_a_year_of_one_card(self):
        found = plan(
            "--params=175e9 --cluster=rtx4070ti --peak_flops=40.09e12 --mfu=0.9 --deadline_days=365.25 --no_failures"
        )
        assert f"{found['total_flops']:.2e}" == "1.14e+21"

    @pytest.mark.parametrize(
        ("gpu", "years"), [("rtx4070ti --peak_flops=40.09e12", 276), ("rtx4070ti", 138), ("a100-40", 35)]
    )
    def test_gpt3_on_one_gpu(self, gpu, years):
        found = plan(f"--params=174.6e9 --tokens=300e9 --gpus=1 --mfu=0.9 --cluster={gpu}")
        assert round(found["days"] / 365.25) == years
        assert found["fits"] is False

    def test_llama_3s_failures(self):
        found = plan(f"--params=405e9 --gpus=16384 --mfu=0.4 --deadline_days=54 {FEW}")
        failures = found["failures"]
        assert (round(failures["count"]), round(failures["mtbf_s"] / 3600, 1)) == (419, 3.1)
        assert 0.9 < failures["useful_share"] < 0.95
        assert failures["write_s"] == pytest.approx(405e9 * 14 / 2e12)

    def test_a_70b_checkpoint_is_a_terabyte(self):
        assert plan(f"{RUN_70B} --gpus=64 --mfu=0.4")["failures"]["checkpoint_bytes"] == 0.98e12


def test_exact_flops_count_attention_and_only_the_active_experts():
    dense = plan(f"{RUN_8B} --gpus=64 --seq_len=8192")
    assert dense["total_flops"] == pytest.approx(1e12 * (6 * 7_504_658_432 + 3 * 32 * 549_755_813_888 / 8192))
    mixture = plan("--model=mixtral-8x7b --tokens=1T --layout=fsdp=64,ep=8")
    assert mixture["flops_6nd"] == pytest.approx(6 * 12_879_925_248 * 1e12)


def test_the_pace_is_that_of_the_layouts_step():
    found = plan("--model=llama3-8b --tokens=1T --batch=256 --layout=fsdp=32,tp=2")
    step = found["report"]
    assert (found["gpus"], found["basis"], found["layout"]["tp"]) == (64, "layout", 2)
    assert found["days"] == pytest.approx(1e12 / (256 * 4096) * step["step_time_s"] / 86400)
    assert found["mfu"] == pytest.approx(step["mfu"])
    assert [days / found["days"] * step["step_time_s"] for days in found["ranges"]["days"]] == pytest.approx(
        step["step_time_range_s"]
    )
    assert found["days_with_failures"] == pytest.approx(found["days"] / found["failures"]["useful_share"])


def test_cost_power_and_energy():
    found = plan(f"{RUN_70B} --gpus=1024 --mfu=0.4 --price_per_gpu_hour=$2.5 --watts_per_gpu=1000 --pue=1.2")
    hours = 6.3e24 / (0.4 * 989e12) / 3600
    wanted = {"gpu_hours": hours, "cost_usd": 2.5 * hours, "power_kw": 1228.8, "energy_kwh": 1.2 * hours}
    assert {key: found[key] for key in wanted} == pytest.approx(wanted)
    assert found["cost_with_failures_usd"] > found["cost_usd"]


def test_a_deadline_at_a_given_mfu_takes_the_fewest_nodes():
    needed = 6.3e24 / (0.4 * 989e12 * 30 * 86400)
    assert plan(f"{RUN_70B} --mfu=0.4 --deadline_days=30 --no_failures")["gpus"] == math.ceil(needed / 8) * 8
    gpus = plan(f"{RUN_70B} --mfu=0.4 --deadline_days=30")["gpus"]
    assert gpus > needed + 8
    assert not plan(f"{RUN_70B} --mfu=0.4 --deadline_days=30 --gpus={gpus - 8}")["deadline"]["met"]


def test_a_deadline_takes_the_fewest_gpus_of_a_plain_loop():
    run = "--model=llama3-8b --tokens=100B --batch=120 --only=pp=1,cp=1,tp=1,dp=1,offload=none"
    found = plan(f"{run} --deadline_days=4.2")
    looped = {gpus: output(f"{run} --gpus={gpus} --format=json") for gpus in range(8, found["gpus"] + 1, 8)}
    days = {gpus: json.loads(out)["days_with_failures"] for gpus, (status, out, _) in looped.items() if status == 0}
    assert [gpus for gpus in days if days[gpus] <= 4.2] == [found["gpus"]]
    assert found["days_with_failures"] == days[found["gpus"]]


def test_at_a_fixed_batch_scaling_stops():
    found = plan(f"{RUN_8B} --deadline_days=0.1")
    assert not found["deadline"]["met"]
    assert found["answer"].startswith("No number of GPUs meets")
    # 256 sequences give each of 256 GPUs one. Past that, only tensor parallelism over 32 heads is left.
    assert 256 <= found["scaling"]["stops_at_gpus"] <= found["scaling"]["fastest_gpus"] == found["gpus"] <= 256 * 32
    assert f"scaling stops at about {found['scaling']['stops_at_gpus']:,} GPUs" in said(found)


def test_a_budget_buys_tokens_and_is_spent_exactly():
    found = plan(f"--model=llama3-8b --gpus=64 --budget_usd=100k --price_per_gpu_hour=2 {FEW}")
    assert found["cost_with_failures_usd"] == pytest.approx(1e5, rel=1e-4)
    assert found["budget"]["met"]
    over = plan(f"--model=llama3-8b --gpus=64 --budget_gpu_hours=50k --tokens={1.01 * found['tokens']} {FEW}")
    assert "over the budget" in said(over)


def test_chinchillas_budget_buys_chinchilla():
    found = plan(f"--budget_flops=5.88e23 --gpus=1024 {FEW}")
    assert (found["model"]["params"], found["tokens"]) == pytest.approx((70e9, 1.4e12))


def test_the_compute_optimal_model_follows_the_predicted_pace():
    found = plan(f"--budget_gpu_hours=10k --deadline_days=7 {FEW}")
    assert (found["gpus"], found["basis"]) == (64, "layout")
    assert found["gpu_hours_with_failures"] == pytest.approx(1e4, rel=1e-3)
    assert found["tokens"] / found["model"]["params"] == pytest.approx(20, rel=0.1)


def test_given_the_tokens_a_budget_buys_the_largest_model_within_it():
    found = plan(f"--tokens=100B --budget_gpu_hours=5k --gpus=64 {FEW}")
    assert found["tokens"] == 1e11
    assert 0.95 * 5000 < found["gpu_hours_with_failures"] <= 5000


def test_a_budget_buys_no_model_that_does_not_fit():
    found = plan("--cluster=rtx4070ti --deadline_days=365")
    assert found["fits"]
    assert found["model"]["params"] < 10.5e9 / 8 < found["model"]["params_if_it_fitted"]
    assert found["days_with_failures"] == pytest.approx(365)


def test_clusters_side_by_side():
    line = f"--model=llama3-70b --tokens=1T --batch=64 --gpus=64 {FEW} --cluster=a100-80,h100,gb200"
    found = plan(f"{line} --price_per_gpu_hour=1,2,4")
    a100, h100, gb200 = found["comparison"]
    assert found["days"] == a100["days"] > h100["days"] > gb200["days"]
    assert gb200["cost_usd"] == pytest.approx(4 * gb200["gpu_hours"])
    assert (h100["nodes"], h100["nvlink_domain"], gb200["racks"]) == (8, None, 1)
    assert gb200["nvlink_domain"]["speedup"] > 1.05
    assert "The NVLink domain of 72 makes it" in output(line)[1].replace("\n", " ")
    rows = csv.DictReader(io.StringIO(output(f"{line} --format=csv")[1]))
    assert [(row["cluster"], float(row["days"])) for row in rows] == [
        (each["cluster"]["name"], each["days"]) for each in found["comparison"]
    ]


class TestOffers:
    LINE = f"--model=llama3-8b --tokens=1T --batch=512 {FEW}"

    def test_two_sizes_are_two_offers(self):
        found = plan(f"{self.LINE} --cluster=h100,b200 --gpus=512,256 --price_per_gpu_hour=2,5")
        alone = plan(f"{self.LINE} --cluster=b200 --gpus=256 --price_per_gpu_hour=5")
        h100, b200 = found["comparison"]
        assert [(each["label"], each["gpus"]) for each in (h100, b200)] == [("512 × h100", 512), ("256 × b200", 256)]
        assert b200["cost_with_failures_usd"] == alone["cost_with_failures_usd"] > h100["cost_with_failures_usd"]
        assert (found["ranking"]["by"], found["ranking"]["order"]) == ("cost", [0, 1])
        assert found["verdict"][0].startswith("512 × h100 is the cheapest")
        even = plan(f"{self.LINE} --cluster=b200 --gpus=256 --price_per_gpu_hour={b200['break_even_price']}")
        assert even["cost_with_failures_usd"] == pytest.approx(h100["cost_with_failures_usd"])

    @pytest.mark.parametrize(
        ("text", "sizes"),
        [
            *[("16,384", [16384]), ("24,576", [24576]), ("2,048", [2048]), ("1,500", [1500])],
            *[
                ("128,256", [128, 256]),
                ("512,512,8", [512, 512, 8]),
                ("1,024,2,048", [1024, 2048]),
                ("100, 200", [100, 200]),
            ],
        ],
    )
    def test_a_comma_marks_thousands_or_parts_offers(self, text, sizes):
        assert list(PlanOptions.of(gpus=text).lists["gpus"]) == sizes

    def test_the_cheapest_offer_loses_if_it_misses_the_deadline(self):
        line = f"{self.LINE} --gpus=64,256 --price_per_gpu_hour=1,3"
        small, large = plan(line)["comparison"]
        found = plan(f"{line} --deadline_days={(small['days'] + large['days']) / 2}")
        assert small["cost_usd"] < large["cost_usd"]
        assert found["ranking"]["order"] == [1, 0]
        assert "cannot be met on 64 × h100" in " ".join(found["verdict"])

    def test_an_offer_that_wins_only_by_its_claim_is_named(self):
        found = plan(f"{self.LINE} --gpus=64 --cluster=h100,h100 --price_per_gpu_hour=2,2.2 --mfu=0.4,0.75")
        assert (found["ranking"]["order"], found["ranking"]["first_as_predicted"]) == ([1, 0], 0)
        assert "At the predicted MFUs, h100 at $2 would win instead." in found["verdict"]

    def test_an_offer_that_does_not_fit_cannot_win(self):
        found = plan(f"--model=llama3-70b --tokens=1T --batch=64 --gpus=2,64 --price_per_gpu_hour=0.01,9 {FEW}")
        assert found["ranking"]["order"] == [1]

    def test_a_budget_goes_to_the_offer_that_buys_most(self):
        found = plan(f"--model=llama3-8b --budget_usd=10k --gpus=16 --cluster=h100,h100 --price_per_gpu_hour=3,2 {FEW}")
        assert (found["ranking"]["by"], found["ranking"]["order"]) == ("tokens", [1, 0])
        assert found["ranking"]["lead"] == pytest.approx(1.5, rel=1e-3)
        assert [each["label"] for each in found["comparison"]] == ["h100 at $3", "h100 at $2"]

    def test_gpus_and_tpus_compare_in_chips_and_in_money(self):
        line = f"{self.LINE} --cluster=h100,tpu-v5p --chips=64,128 --price_per_gpu_hour=2,1"
        gpus, tpus = plan(line)["comparison"]
        assert (gpus["nodes"], tpus["nodes"], tpus["slices"], tpus["nvlink_domain"]) == (8, None, 1, None)
        assert tpus["cost_usd"] == pytest.approx(24 * 128 * tpus["days"])
        assert "Chip-hours" in output(line)[1]
        assert "GPU" not in output(f"{self.LINE} --cluster=tpu-v5p --topology=4x4x4")[1]

    def test_the_page_labels_each_offer_and_states_every_assumption(self):
        asked = {"model": "llama3-8b", "tokens": 1e12, "batch": 8, "only": FEW.removeprefix("--only=")}
        result = meshlens.plan(**asked, cluster=["h100", "b200"], gpus=8, price_per_gpu_hour=[2, 4], memory_margin=0.1)
        view = view_of(result, full=True)
        assert [stat.label for stat in view.stats] == ["h100", "b200"]
        assert [detail.name.split(":")[0] for detail in view.details] == ["A step on h100", "A step on b200"]
        stated = " ".join(view.blocks[-1].values.values())
        for words in (
            asked["only"],
            "10% of each GPU",
            "h100: $2.00 a GPU-hour; b200: $4.00",
            "one in 50,700 GPU-hours",
        ):
            assert words in stated


class TestClaims:
    LINE = "--model=llama3-8b --tokens=1T --batch=256 --layout=fsdp=64"

    def test_a_claim_is_judged_by_the_likely_range(self):
        predicted = plan(self.LINE)
        mfu, (soonest, latest) = predicted["mfu"], predicted["ranges"]["days"]
        low, high = (mfu * predicted["days"] / days for days in (latest, soonest))
        claims = {0.99 * low: "conservative", 0.99 * high: "plausible", 1.01 * high: "optimistic", 0.9: "impossible"}
        for claimed, verdict in claims.items():
            found = plan(f"{self.LINE} --mfu={claimed}")
            assert (found["claim"]["verdict"], found["claim"]["likely_mfu"]) == (verdict, pytest.approx([low, high]))
        assert f"predicted at {mfu:.0%} (likely {low:.0%} to {high:.0%})" in said(found)

    def test_an_fp8_mfu_says_which_peak_it_is_of(self):
        found = plan(f"{self.LINE} --precision=fp8 --mfu=30% --mfu_of=fp8")
        assert found["mfu"] == pytest.approx(0.3 * 1979 / 989)
        assert "of the bf16 peak, 989 TFLOP/s. Of the fp8 peak, 60% is 30%." in said(found)


def test_gpus_that_do_not_suit_the_batch_get_the_count_and_the_batch_that_do():
    line = "--model=qwen3-30b-a3b --tokens=5T --stack=megatron --cluster=gb200 --only=cp=1,offload=none"
    found = plan(f"{line} --batch=4096 --gpus=288")
    assert [(each["gpus"], each["batch"]) for each in found["faster"]] == [(256, 4096), (288, 4608)]
    assert all(each["days"] < found["days"] for each in found["faster"])
    dense = plan(f"{RUN_8B} --gpus=64 --stack=megatron")
    assert found["ranges"]["days"][1] / found["days"] > dense["ranges"]["days"][1] / dense["days"]
    assert "256 GPUs would be faster" in said(found)
    assert "A batch of 4,608 sequences would be faster" in said(found)


def test_a_plan_takes_only_a_schedule_that_its_stack_has():
    line = "--model=llama3-8b --tokens=1T --batch=64 --gpus=8 --only=pp=4,dp=2"
    assert [plan(f"{line}{more}")["layout"]["schedule"] for more in ("", " --stack=megatron", ",schedule=1f1b")] == [
        *("gpipe", "1f1b", "1f1b")
    ]


def test_a_trainers_plan_launches_a_run_that_plans_the_same(tmp_path):
    found = plan("--model=llama3-8b --tokens=1T --batch=64 --gpus=16 --trainer=megatron")
    assert (found["assumptions"]["stack"], found["report"]["launch"]) == ("megatron", found["launch"])
    script = tmp_path / "train.sh"
    script.write_text(found["launch"]["command"])
    again = plan(f"--config={script} --tokens=1T --gpus=16")
    assert (again["layout"], again["batch"], again["config"]["trainer"]) == (found["layout"], 64, "megatron")
    assert again["days"] == pytest.approx(found["days"], rel=0.01)  # Megatron pads the vocabulary
    assert "To launch it with Megatron" in output(f"--config={script} --tokens=1T --gpus=16")[1]


def test_a_plan_names_the_memory_fraction_that_jax_needs():
    line = "--model=llama3-8b --tokens=1T --batch=64 --seq_len=5120 --layout=fsdp=8,zero=3,remat=none,offload=none"
    full, roomy = (plan(f"{line},microbatch={size}") for size in (2, 1))
    assert roomy["predicted"]["memory_bytes"] < 0.7 * 84.9e9 < 0.75 * 84.9e9 < full["predicted"]["memory_bytes"]
    assert ["XLA_CLIENT_MEM_FRACTION=" in said(each) for each in (full, roomy)] == [True, False]


def test_a_printed_layout_plans_the_same_run():
    line = "--model=mixtral-8x7b --tokens=1T --batch=64 --stack=megatron"
    found = plan(f"{line} --gpus=32 --only=tp=2,ep=1,etp=1,tp_overlap=false,pp=1,cp=1")
    again = plan(f"{line} --layout={found['layout_text']}")
    assert (again["layout"], again["days"]) == (found["layout"], found["days"])


def test_fine_tuning_takes_a_data_set_and_checkpoints_only_what_it_trains():
    found = plan("--model=llama3-8b --lora=16 --examples=50k --seq_len=1024 --epochs=3 --batch=16 --gpus=1")
    assert (found["tokens"], found["steps"]) == (3 * 50_000 * 1024, 3 * 50_000 / 16)
    assert found["failures"]["checkpoint_bytes"] == pytest.approx(14 * 41_943_040)
    assert 4 < found["total_flops"] / found["tokens"] / 7_504_658_432 < 4.3
    assert plan(f"{RUN_8B} --gpus=8 --epochs=2")["tokens"] == 2e12


@pytest.mark.parametrize(
    ("flags", "bytes_per_param"), [("--optimizer=lion", 4 + 2 + 4), ("--master_dtype=bf16 --state_dtype=bf16", 2 + 4)]
)
def test_a_checkpoint_holds_the_optimizers_own_state(flags, bytes_per_param):
    found = plan(f"{RUN_8B} --gpus=64 {flags}")
    assert found["failures"]["checkpoint_bytes"] == pytest.approx(bytes_per_param * found["model"]["params"])


def test_tight_memory_is_said_and_is_avoided_when_that_costs_little(tmp_path):
    """On a GPU that the fastest settings just fill, chunking the loss frees much memory for little time."""
    line, layout = "--model=llama3-8b --tokens=1T --batch=64", "--gpus=64 --only=fsdp=64,zero=3,microbatch=1,remat=full"
    roomy = plan(f"{line} --seq_len=32768 {layout},offload=none")
    memory_gb = (84.9e9 - roomy["predicted"]["capacity_bytes"] + 1.001 * roomy["predicted"]["memory_bytes"]) / 1e9
    (tmp_path / "small.toml").write_text(f'base = "h100"\n[gpu]\nmemory_gb = {memory_gb}')
    line += f" --seq_len=32768 --cluster={tmp_path / 'small.toml'} {layout},offload=none"
    tight, free = plan(f"{line},loss_chunks=1"), plan(line)
    assert [each["predicted"]["fit"] for each in (roomy, tight, free)] == ["yes", "tight", "yes"]
    assert tight["days"] < free["days"] < (1 + TOO_CLOSE) * tight["days"]
    margin = re.search(r"Memory is tight.* (--memory_margin=\d+%)", said(tight))[1]
    assert plan(f"{line} {margin}")["predicted"]["fit"] == "yes"


def test_a_cluster_can_be_too_large_to_make_progress():
    assert not plan(f"{RUN_70B} --gpus=16384 --mfu=0.4")["failures"]["too_large"]
    found = plan(f"{RUN_70B} --gpus=65536 --mfu=0.4 --gpu_mtbf_hours=100 --storage_gb_s=1M")
    assert found["days_with_failures"] is None
    assert "too large to make progress" in said(found)
    # With instant checkpoints the work done is N exp(−N R / mtbf), which peaks at N = mtbf / R.
    assert found["failures"]["most_useful_gpus"] == pytest.approx(100 * 60 / 10, rel=0.1)


def test_checkpoint_settings():
    line = f"{RUN_70B} --gpus=8192 --mfu=0.4 --storage_gb_s=10"
    best, hourly, background = (
        plan(f"{line} {more}")["failures"] for more in ("", "--checkpoint_minutes=60", "--async_checkpoints")
    )
    assert best["write_s"] == best["stall_s"] == 98
    assert hourly["interval_s"] == pytest.approx(3600, rel=0.01)
    assert hourly["useful_share"] < best["useful_share"] < background["useful_share"]


def test_slow_storage_holds_the_run_back():
    found = plan(f"{RUN_70B} --gpus=16384 --mfu=0.4 --storage_gb_s=0.01 --no_failures")
    assert found["days"] == pytest.approx(15e12 * 4 / 1e7 / 86400)
    assert "Storage cannot feed this run" in said(found)


def test_offload_shows_its_capacity_and_time():
    found = plan("--model=llama3-8b --tokens=1B --layout=fsdp=2,offload=optimizer --ideal")
    offload, moments = found["offload"], 8 * found["model"]["params"] / 2
    assert (offload["host_memory_bytes"], offload["transfer_s"]) == pytest.approx(
        (moments, 2 * moments / 63e9), rel=1e-3
    )


def test_gpt3_on_a_gaming_card_gets_its_centuries_and_what_would_fit():
    card = "--tokens=300B --cluster=rtx4070ti --seq_len=2048"
    found = plan(f"--model=gpt3-175b {card}")
    would = found["would_fit"]
    assert (found["gpus"], found["fits"], found["basis"]) == (1, False, "unlimited memory")
    assert 124 < found["days"] / 365.25 < 300  # 124 years at the peak rate
    assert "does not fit" in said(found)
    assert 10.5e9 / 30 < would["params"] < 10.5e9 / 16 < would["params_with_offload"] < 10.5e9 / 8
    assert plan(f"--params={would['params_with_offload']} {card}")["fits"]
    assert not plan(f"--params={1.2 * would['params_with_offload']} {card}")["fits"]
    assert plan(f"--model=gpt3-175b {card} --gpus={would['gpus']} --only=dp=1,microbatch=1,virtual=1,cp=1")["fits"]


def test_numbers_as_people_write_them():
    spellings = ("15T", "15e12", "15,000,000,000,000")
    assert len({output(f"--params=70B --gpus=1 --mfu=0.4 --tokens={tokens}") for tokens in spellings}) == 1


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--params=70B --tokens=0", "more than zero"),
        ("--params=-70B --tokens=1T", "more than zero"),
        ("--params=70B --tokens=nan", "must be a number"),
        ("--params=70B --tokens=1e999", "must be a number"),
        ("--params=70 --tokens=1T", "--params=70B"),
        ("--params=70B --tokens=1T --gpus=0", "more than zero"),
        ("--params=70B --tokens=1T --gpus=1M", "outside the limit"),
        ("--params=70B --tokens=1T --mfu=40", "For 40 percent, write 0.4 or 40%"),
        ("--params=70B --tokens=1T --mfu=140%", "at most 1"),
        ("--params=70B --tokens=1T --peak_flops=989", "--peak_flops=989e12"),
        ("--params=70B --model=llama3-8b --tokens=1T", "Keep one"),
        ("--params=70B", "needs --tokens"),
        ("--tokens=1T", "needs a model"),
        ("--params=70B --budget_usd=1M", "needs a price"),
        ("--params=70B --tokens=1T --price_per_gpu_hour=2,5", "2 prices"),
        ("--params=70B --tokens=1T --cluster=h100,b200 --gpus=8,16,32", "one for each offer"),
        ("--params=70B --tokens=1T --cluster=tpu-v5p --gpus=100 --mfu=0.5", "100"),
        ("--model=llama3-8b --tokens=1T --trainer=maxtext --layout=pp=4,schedule=1f1b", "MaxText"),
        ("--params=70B --tokens=1T --gpus=100,200", "is ambiguous"),
        ("--params=70B --deadline_days=9 --epochs=2", "needs the data set's size"),
        ("--params=70B --tokens=1T --examples=5k", "Keep one"),
        ("--params=70B --tokens=1T --mfu=0.4 --mfu_of=fp8", "Add --precision=fp8"),
        ("--params=70B --tokens=1T --cluster=h100,b200 --peak_flops=1e15", "several clusters"),
        ("--params=70B --tokens=1T --no_failures --restart_minutes=5", "no effect"),
        ("--params=70B --tokens=1T --layout=fsdp=8 --gpus=16 --mfu=0.4", "multiplies to 8"),
        ("--params=70B --tokens=1T --cluster=a100-80 --precision=fp8 --deadline_days=9", "no fp8"),
        ("--params=70B --tokens=1T --batch=1 --gpus=9973", "No layout"),
        ("--params=70B --tokens=1T --deadline_days=9 --only=tp=1,pp=1,fsdp=1,cp=1", "on any number"),
    ],
)
def test_bad_input_gets_one_clear_message(line, message):
    status, out, err = output(line)
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert message in err


@settings(max_examples=25)
@given(
    exponents=st.fixed_dictionaries(
        {"params": st.floats(5, 15), "gpu_mtbf_hours": st.floats(-2, 15), "storage_gb_s": st.floats(-6, 6)},
        optional={
            "tokens": st.floats(0, 20),
            "deadline_days": st.floats(-6, 9),
            "checkpoint_minutes": st.floats(-3, 9),
        },
    ),
    gpus=st.sampled_from(["", "--gpus=1", "--gpus=999983"]),
)
def test_any_figures_within_the_limits_get_an_answer_or_a_message(exponents, gpus):
    flags = " ".join(f"--{name}={10**exponent:.3g}" for name, exponent in exponents.items())
    status, out, _ = output(f"{flags} {gpus} --mfu=0.4 --only=pp=1,cp=1,tp=1,dp=1,microbatch=1,remat=full,offload=none")
    assert status in (0, 2)
    assert not {"nan", "inf"} & set(out.split())


def test_planning_does_not_import_jax():
    script = "import sys; from meshlens import cli; cli.run(sys.argv[1:]); sys.exit('jax' in sys.modules)"
    command = [sys.executable, "-c", script, "plan", "--model=gpt2", "--tokens=10B", "--gpus=1"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "Training gpt2 on 10B tokens takes" in done.stdout


@pytest.mark.parametrize("seed", [0, 1, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(2, 12))])
def test_extrapolating_finds_the_count_that_the_whole_ladder_does(seed, monkeypatch):
    draw = random.Random(seed).choice
    line = f"--model={draw(['llama3-8b', 'llama3-70b', 'qwen3-30b-a3b'])} --tokens={draw(['200B', '1T', '5T'])} "
    line += f"--deadline_days={draw([20, 45, 90])} --cluster={draw(['h100', 'b200'])} {draw(['', '--batch=1024'])}"
    quick = plan(line)
    monkeypatch.setattr("meshlens.commands.plan.solver.MOST_TRIES", 0)
    assert plan(line)["gpus"] == quick["gpus"]


def test_offers_that_are_sized_to_a_deadline_have_no_winner_without_prices():
    found = plan("--model=llama3-8b --tokens=200B --deadline_days=30 --cluster=rtx4090,h100 --only=tp=1,pp=1,cp=1")
    counts = [offer["gpus"] for offer in found["comparison"]]
    assert found["verdict"][0].startswith(f"The deadline is met by {counts[1]} × H100") and counts[0] > counts[1]
    assert "fastest" not in " ".join(found["verdict"])


def test_a_limit_that_no_offer_meets_comes_first():
    found = plan("--model=llama3-8b --tokens=1T --layout=fsdp=8 --deadline_days=10 --cluster=h100,b200")
    assert found["verdict"][0] == "No offer meets the deadline of 10 days."
