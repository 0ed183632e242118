import itertools

import pytest

from meshlens.roofline.errors import InputError
from meshlens.roofline.formulas.step import formula_ledger
from meshlens.roofline.hardware.cluster import load_cluster
from meshlens.roofline.report import build_report
from meshlens.roofline.search import Abilities, Space, search
from meshlens.roofline.search.exact import complete
from meshlens.roofline.search.fewest import fewest_gpus
from meshlens.roofline.search.reports import formula_reports
from meshlens.roofline.target import Target
from meshlens.roofline.workload.job import Job
from meshlens.roofline.workload.layout import Layout
from meshlens.roofline.workload.models import load_model
from meshlens.roofline.workload.rules import Rule, valid

H100 = load_cluster("h100")


def best(model, gpus, batch, seq_len=4096, only="", cluster=H100, **options):
    return search(Job(load_model(model), batch, seq_len), cluster, gpus, space=Space.parse(only), **options)


def every_layout(gpus):
    """The space of the test below, spelt out: a setting that has no effect takes one value."""
    for pp, dp, fsdp, tp in itertools.product([1, 2, 3, 6], repeat=4):
        zeros = ([3, 2] if fsdp > 1 else [0]) + ([1] if dp > 1 else [])
        schedules = ["1f1b", "gpipe"] if pp > 1 else ["1f1b"]
        settings = itertools.product(zeros, schedules, [1, 2], [1, 2], ["none", "full"], [1, 2])
        for zero, schedule, microbatch, virtual, remat, ep in settings if pp * dp * fsdp * tp == gpus else ():
            chosen = {"zero": zero, "schedule": schedule, "microbatch": microbatch, "virtual": virtual, "ep": ep}
            yield Layout(pp=pp, dp=dp, fsdp=fsdp, tp=tp, sp=tp > 1, remat=remat, **chosen)


@pytest.mark.parametrize(("model", "stack"), [("llama3-8b", "megatron"), ("mixtral-8x7b,layers=8", "jax")])
def test_the_search_agrees_with_a_plain_loop(model, stack):
    job, looped, count = Job(load_model(model), 12, 4096), {}, 0
    for layout in (layout for layout in every_layout(6) if valid(job, layout)):
        report = build_report(formula_ledger(job, layout, stack), H100, stack=stack, job=job)
        score = (False, report.step_time_s) if report.fits else (True, report.memory_bytes)
        looped[layout.mesh_text()] = min(score, looped.get(layout.mesh_text(), score))
        count += 1
    only = "cp=1,microbatch<=2,virtual=1|2,remat=none|full,schedule=1f1b|gpipe,offload=none,ep<=2,etp=1,tp_overlap=0"
    found = search(job, H100, 6, stack=stack, space=Space.parse(f"{only},loss_chunks=1"))
    assert found.searched == count
    scores = {each.layout.mesh_text(): each.step_time_s if each.fits else each.memory_bytes for each in found.best}
    assert scores == pytest.approx({mesh: score for mesh, (_, score) in looped.items()})


@pytest.mark.parametrize(("stack", "schedules"), [("jax", {"gpipe"}), ("megatron", {"1f1b"})])
def test_a_stack_is_offered_only_its_schedules(stack, schedules):
    job, space = Job(load_model("llama3-8b"), 64, 4096), Space.parse("cp=1,tp=1").runnable_on(stack)
    piped = search(job, H100, 16, stack=stack, space=space).of_meshes(lambda layouts: layouts.pp > 1)
    assert {each.layout.schedule for each in piped} == schedules
    assert complete(Target.of(H100, stack), job, "pp=4,fsdp=4", space=space).winner.layout.schedule in schedules
    pinned = complete(Target.of(H100, stack), job, "pp=4,fsdp=4,schedule=dualpipe", space=space)
    assert pinned.winner.layout.schedule == "dualpipe"


def test_a_trainers_values_and_rules_hold_unless_the_user_pins_their_key():
    def rules(job, layouts):
        yield Rule((layouts.tp == 1) | (layouts.remat == "full"), "remat", lambda: "must be full with tp")

    job, trainer = (
        Job(load_model("llama3-8b"), 16, 4096),
        Abilities("Ours", {"remat": ("qkv", "full"), "pp": (1,)}, rules),
    )
    found = search(job, H100, 16, space=Space().limited_to(trainer)).best
    assert {(each.layout.pp, each.layout.tp > 1, each.layout.remat) for each in found if each.fits} == {
        (1, False, "qkv"),
        (1, True, "full"),
    }
    pinned = search(job, H100, 16, space=Space.parse("remat=none,pp=2,tp=2").limited_to(trainer)).winner.layout
    assert (pinned.pp, pinned.tp, pinned.remat) == (2, 2, "none")
    with pytest.raises(InputError, match="that Ours can run"):
        search(job, H100, 16, space=Space.parse("pp>1").limited_to(trainer))


def test_ruling_out_a_stacks_only_schedule_leaves_no_pipeline():
    space = Space.parse("schedule!=gpipe,cp=1").runnable_on("jax")
    assert set(search(Job(load_model("llama3-8b"), 16, 4096), H100, 8, space=space).along("pp")) == {1}


def test_the_loss_is_chunked_only_where_the_logits_do_not_fit():
    """Gemma's 262,144 logits for each of 32,768 tokens take 34 GB in fp32."""
    job = Job(load_model("gemma3-27b,layers=6"), 8, 32768)
    roomy, cramped = (
        complete(Target.of(H100, memory_margin=margin), job, "fsdp=8,offload=none").winner for margin in (0, 0.6)
    )
    assert (roomy.layout.loss_chunks, cramped.layout.loss_chunks, cramped.fits) == (1, 8, True)


def test_a_space_reads_back_from_its_text():
    space = Space.parse("tp<=8,remat=full|qkv+attn,sp=true,order=dp+pp,schedule!=dualpipe")
    assert Space.parse(space.text) == space


def test_small_dense_models_shard_their_data_and_nothing_else():
    layout = best("llama3-8b", 64, 512, 8192).winner.layout
    assert (layout.tp, layout.pp, layout.cp) == (1, 1, 1)
    assert layout.fsdp >= 8


def test_large_dense_models_take_tp_in_a_node_and_pp_across():
    layout = best("llama3-405b", 16384, 2048, 8192).winner.layout
    assert 2 <= layout.tp <= 16
    assert layout.pp >= 4
    assert layout.dp * layout.fsdp >= 32


@pytest.mark.parametrize(
    ("model", "gpus", "batch", "stack"), [("gpt-oss-120b", 256, 1024, "jax"), ("deepseek-v3", 2048, 15360, "megatron")]
)
def test_mixtures_prefer_experts_to_tensors(model, gpus, batch, stack):
    layout = best(model, gpus, batch, only="cp=1", stack=stack).winner.layout
    assert layout.ep >= 8 > layout.tp


def test_pins_bounds_and_the_margin_hold():
    found = best("llama3-8b", 24, 96, only="tp>=2,pp!=3,remat=qkv|full", memory_margin=0.5)
    assert all(each.layout.tp >= 2 and each.layout.pp != 3 for each in found.best)
    assert {each.layout.remat for each in found.best} <= {"qkv", "full"}
    assert all(each.memory_bytes < 0.5 * 84.9e9 for each in found.best if each.fits)


def test_the_trade_off_gives_up_time_for_memory():
    found = best("llama3-8b", 16, 64)
    times, memory = zip(*((each.step_time_s, each.memory_bytes) for each in found.frontier), strict=True)
    assert len(times) > 3
    assert times[0] == found.best[0].step_time_s
    assert (list(times), list(memory)) == (sorted(times), sorted(memory, reverse=True))


def test_settings_left_out_take_the_best_that_fit():
    job = Job(load_model("llama3-70b"), 64, 8192)
    choice = complete(Target.of(H100), job, "fsdp=32,microbatch=2,offload=none").best[0]
    assert choice.fits
    assert (choice.layout.microbatch, choice.layout.gpus) == (2, 32)
    assert not complete(Target.of(H100), job, "fsdp=32,microbatch=2,offload=none,remat=none").best[0].fits


def test_the_fewest_gpus_hold_the_weights_and_gradients():
    """Offloading leaves 8 bytes a weight, or 564 GB: more than six GPUs have."""
    job = Job(load_model("llama3-70b"), 64, 4096)
    assert not search(job, H100, 4).best[0].fits
    assert fewest_gpus(Target.of(H100), job, 4).layout.gpus == 8


@pytest.mark.parametrize(
    ("gpus", "only", "message"),
    [
        (10**6, "", "outside the limit"),
        (1009, "", "Try --batch=1009"),
        (8, "tp=3", "Loosen"),
        (8, "remat<full", "not a number"),
        (8, "tp", "not a condition"),
    ],
)
def test_refusals(gpus, only, message):
    with pytest.raises(InputError, match=message):
        best("llama3-8b", gpus, 64, only=only)


@pytest.mark.parametrize(
    ("model", "cluster", "stack"),
    [("mixtral-8x7b", "h100", "megatron"), ("llama3-8b", "tpu-v5p", "jax"), ("qwen3-30b-a3b", "gb200", "generic")],
)
def test_reports_sliced_from_a_grid_equal_those_priced_one_by_one(model, cluster, stack):
    job, target = Job(load_model(model), 64, 4096), Target.of(cluster, stack)
    layouts = [choice.layout for choice in search(job, target.cluster, 32, stack=stack).best[::6]]
    for layout, report in formula_reports(target, job, layouts).items():
        alone = target.report(formula_ledger(job, layout, stack), job, layout, findings=False)
        assert report.step_time_s == pytest.approx(alone.step_time_s, rel=1e-12)
        assert (report.memory, repr(report)) == (alone.memory, repr(alone))
