"""Fine-tuning, optimizers, dispatch and the chunked loss in the formulas, against counts worked out by hand."""

import itertools
from dataclasses import replace

import numpy as np
import pytest

import meshlens
from benchmarks.random_jobs import random_cases
from meshlens.roofline.errors import InputError
from meshlens.roofline.formulas.step import formula_ledger, grid_ledger
from meshlens.roofline.hardware.cluster import load_cluster
from meshlens.roofline.hardware.stack import STACKS, load_stack
from meshlens.roofline.pricing.step import Price
from meshlens.roofline.workload.job import Job
from meshlens.roofline.workload.layout import KEYS, Layout
from meshlens.roofline.workload.models import load_model
from meshlens.roofline.workload.parameters import parse_targets

LLAMA = Job(load_model("llama3-8b"), batch=8, seq_len=4096)
PARAMS, TABLE, NORMS = 8_030_261_248, 128_256 * 4096, 65 * 4096
MATRICES = PARAMS - 2 * TABLE - NORMS
SHAPES = [(4096, 6144), (4096, 4096), (4096, 28672), (14336, 4096)]  # of a layer, as they are fused


def ledger(layout, job=LLAMA, stack="jax", **changes):
    return formula_ledger(replace(job, **changes), Layout.of(layout), stack)


def sent(found, kind):
    return sum(each.bytes * each.count for each in found.collectives if each.kind == kind)


@pytest.mark.parametrize(("rank", "targets", "trained"), [(16, "all", 41_943_040), (8, "q_proj,v_proj", 3_407_872)])
def test_lora_trains_the_published_number_of_parameters(rank, targets, trained):
    assert replace(LLAMA, lora=rank, lora_targets=parse_targets(targets)).trained_params == trained


def test_lora_takes_four_flops_a_frozen_weight_and_six_an_adapters():
    job, found = replace(LLAMA, lora=16), ledger("dp=8", lora=16)
    assert found.flops("matmul") == 4096 * (4 * (MATRICES + TABLE) + 6 * 41_943_040)
    assert job.model_flops / 8 == found.flops("matmul") + 3 * 32 * job.model.attention_flops(4096)


@pytest.mark.parametrize(("dtype", "bits"), [("bf16", 16), ("int8", 8.125), ("fp8", 8.125), ("nf4", 4.25)])
def test_frozen_weights_are_gathered_but_have_no_state_and_are_never_reduced(dtype, bits):
    found, adapters = ledger("fsdp=8", lora=16, frozen_dtype=dtype), 41_943_040
    expected = {"weights": MATRICES * bits / 8 + 4 * TABLE + 4 * adapters, "optimizer": 8 * adapters}
    assert {part: 8 * found.memory[part] for part in expected} == pytest.approx(expected, rel=1e-3)
    assert 8 * found.memory["gradients"] == 4 * adapters
    assert sent(found, "reduce-scatter") == pytest.approx(2 * adapters)
    assert sent(found, "all-gather") == pytest.approx(2 * (MATRICES * bits / 8 + 2 * adapters) + 4 * TABLE)


@pytest.mark.parametrize(
    ("optimizer", "state_bytes"),
    [
        ("adamw", 8 * PARAMS),
        ("lion", 4 * PARAMS),
        ("sgd", 4 * PARAMS),
        ("muon", 4 * MATRICES + 8 * (PARAMS - MATRICES)),
        ("adafactor", 4 * (32 * sum(map(sum, SHAPES)) + 2 * (128_256 + 4096) + NORMS)),
    ],
)
def test_an_optimizers_state_is_the_same_in_memory_and_in_a_checkpoint(optimizer, state_bytes):
    job = replace(LLAMA, optimizer=optimizer)
    assert job.checkpoint_bytes == 4 * PARAMS + state_bytes
    assert ledger("dp=8", job).memory["optimizer"] == pytest.approx(state_bytes, rel=2e-3)
    assert ledger("dp=8", job, state_dtype="bf16").memory["optimizer"] == pytest.approx(state_bytes / 2, rel=2e-3)


def test_muon_shares_its_matmuls_among_the_gpus_that_shard_the_state():
    def added_flops(layout):
        return ledger(layout, optimizer="muon").flops("matmul") - ledger(layout).flops("matmul")

    whole = 32 * 5 * sum(4 * min(shape) ** 2 * max(shape) + 2 * min(shape) ** 3 for shape in SHAPES)
    assert (added_flops("dp=8"), added_flops("dp=8,zero=1")) == pytest.approx((whole, whole / 8))
    assert sent(ledger("fsdp=8", optimizer="muon"), "all-to-all") == 2 * 2 * MATRICES / 8


def test_deepseek_fits_on_64_b200s_only_with_everything_in_bf16():
    def fits(**dtypes):
        run = {"model": "deepseek-v3", "cluster": "b200", "batch": 256, "dispatch": "einsum", "capacity_factor": 1.25}
        layout = "fsdp=64,ep=8,zero=3,microbatch=4,remat=full,offload=none"
        return meshlens.explain(**run, **dtypes, layout=layout, compile=0).to_dict()["reports"][0]["fits"]

    assert fits(master_dtype="bf16", state_dtype="bf16") and not fits()


def test_an_update_on_the_host_leaves_only_a_narrow_copy_of_the_weights():
    found = ledger("fsdp=8,offload=optimizer+master")
    assert (found.memory["weights"], found.memory["optimizer"]) == pytest.approx((2 * PARAMS / 8, 0), rel=1e-3)
    assert found.host_bytes == pytest.approx(12 * PARAMS / 8, rel=1e-3)


def test_one_hot_dispatch_adds_five_products_of_tokens_by_slots():
    mixtral = Job(load_model("mixtral-8x7b"), 16, 4096, capacity_factor=1.25)
    plain, one_hot = (ledger("dp=8,ep=8,microbatch=2", mixtral, dispatch=way) for way in ("gather", "einsum"))
    one_product = 2 * 4096 * (4096 * 2 * 1.25) * 4096
    assert one_hot.flops("matmul") - plain.flops("matmul") == 32 * 2 * 5 * one_product
    assert sent(one_hot, "all-to-all") == sent(plain, "all-to-all")


def test_a_chunked_loss_trades_one_more_product_for_the_logits_memory():
    small = Job(load_model("llama3-1b"), 8, 4096)
    whole, chunked = (ledger(f"microbatch=8,remat=full,loss_chunks={n}", small, "megatron") for n in (1, 8))
    logits = 8 * 4096 * 128_256
    assert chunked.flops("matmul") - whole.flops("matmul") == 2 * logits * 2048
    assert whole.memory_bytes - chunked.memory_bytes == pytest.approx(4 * logits * 7 / 8, rel=0.05)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"frozen_dtype": "nf4"}, "frozen_dtype` is for fine-tuning with adapters. Give their rank"),
        ({"lora_targets": "q+v"}, "lora_targets` is for fine-tuning"),
        ({"lora": 8, "lora_targets": ["q", "value"]}, "Unknown LoRA target 'value'"),
        ({"lora": 8, "lora_targets": "gate", "model": "gpt2"}, "names no projection of gpt2"),
        ({"lora": 10**6}, "lora must be from 0 to 16,384"),
        ({"optimizer": "adam"}, "Did you mean 'adamw'"),
        ({"dispatch": "einsum"}, "dispatch` is for a model with experts"),
    ],
)
def test_bad_options_name_the_cause(keywords, message):
    with pytest.raises(InputError, match=message):
        meshlens.explain(layout="dp=1", compile=0, **keywords)


def test_saving_less_never_takes_more_memory():
    for case, stack in zip(itertools.islice(random_cases(0), 40), itertools.cycle(STACKS)):
        job, layout = case.build()
        leaner = ({}, {"remat": "full"}, {"loss_chunks": 8})
        held, *others = (formula_ledger(job, replace(layout, **each), stack).memory for each in leaner)
        assert min(held.values()) >= 0, case
        assert max(sum(other.values()) for other in others) <= sum(held.values()) * (1 + 1e-9), (case, stack)


def test_a_layouts_ledger_does_not_depend_on_the_grid_that_it_is_in():
    job = Job(load_model("qwen3-next-80b-a3b,layers=9"), 64, 4096, optimizer="muon")
    texts = ("dp=2,zero=1", "pp=2,fsdp=2,zero=2,schedule=gpipe", "pp=2,cp=2,tp=2,ep=2", "fsdp=2,cp=2,loss_chunks=8")
    layouts = [Layout.of(text) for text in texts]
    keys = set(KEYS) - {"order", "tp_overlap"}
    grid = Layout(**{key: np.array([getattr(each, key) for each in layouts]) for key in keys})
    for stack in map(load_stack, ("jax", "megatron")):
        together = Price(grid_ledger(job, grid, stack), load_cluster("h100"), stack)
        alone = [Price(formula_ledger(job, each, stack), load_cluster("h100"), stack) for each in layouts]
        assert together.step_time_s == pytest.approx([each.step_time_s for each in alone])
        assert together.memory_bytes == pytest.approx([each.memory_bytes for each in alone])


MOE = Job(load_model("qwen3-30b-a3b"), batch=16, seq_len=4096)


def price(found, cluster="h100", stack="jax", **options):
    return Price(found, load_cluster(cluster), load_stack(stack), **options)


def test_lora_in_fp8_needs_no_more_memory_than_full_training():
    full, lora = (ledger("fsdp=64,microbatch=8", precision="fp8", batch=512, lora=rank) for rank in (0, 16))
    assert lora.memory_bytes <= full.memory_bytes


@pytest.mark.parametrize(
    ("precision", "cluster", "tflops"),
    [
        ("int8", "tpu-v5e", 394),
        ("int8", "tpu-v5p", 918),
        ("int8", "a100-80", 624),
        ("fp4", "b200", 9000),
        ("fp32", "h100", 494.5),
    ],
)
def test_the_layers_matmuls_run_at_the_datasheets_rate_for_the_precision(precision, cluster, tflops):
    priced = price(ledger("fsdp=8", precision=precision), cluster, ideal=True)
    timed = zip(priced.ledger.kernels, priced.rooflines, strict=True)
    seconds = sum(times.compute_s * k.count for k, times in timed if (k.kind, k.part) == ("matmul", "layers"))
    assert seconds == pytest.approx(6 * MATRICES * 4096 / (tflops * 1e12))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"precision": "fp8", "cluster": "tpu-v5p"}, "has no fp8 matmuls. Use .*int8"),
        ({"precision": "int8", "cluster": "tpu-v7x"}, "has no int8 matmuls. Use .*fp8"),
        ({"precision": "fp4"}, "H100 has no fp4 matmuls"),
        ({"fp8_scaling": "block"}, "Add .*precision=.?fp8"),
        ({"ep_kernel": "deepep"}, "is for a model with experts"),
        ({"model": "mixtral-8x7b", "ep_kernel": "deepep", "dispatch": "einsum"}, "does not go with"),
    ],
)
def test_a_setting_that_cannot_apply_is_refused_with_its_fix(options, message):
    with pytest.raises(InputError, match=message):
        meshlens.sweep(gpus=8, compile=0, **options)


def test_block_scaling_saves_a_scale_byte_with_each_32_codes():
    plain, tensor, block = (
        ledger("fsdp=8", **job).memory["activations"]
        for job in ({}, {"precision": "fp8"}, {"precision": "fp8", "fp8_scaling": "block"})
    )
    assert (block - tensor) == pytest.approx((plain - tensor) / 32)


def test_cuda_graphs_take_the_host_out_of_an_eager_step_and_leave_jax_alone():
    launched, replayed = (ledger("tp=8", stack="megatron", seq_len=512, cuda_graphs=graphs) for graphs in (False, True))
    assert price(launched, stack="megatron").host_bound
    assert price(replayed, stack="megatron").breakdown["overhead"] == pytest.approx(0, abs=1e-9)
    assert price(ledger("tp=8", cuda_graphs=True)).step_time_s == price(ledger("tp=8")).step_time_s


def test_a_fused_loss_holds_a_bf16_logit_and_its_gradient():
    unfused, fused = (ledger("fsdp=8", stack="torchtitan", fused_loss=fused).memory_bytes for fused in (None, True))
    assert unfused - fused == pytest.approx(4096 * 128_256 * (14 - 4))


@pytest.mark.parametrize("stack", ["jax", "torchtitan", "megatron"])
def test_each_ep_kernel_moves_its_own_bytes_on_any_stack(stack):
    def dispatch(ep_kernel):
        moves = ledger("dp=16,ep=16", MOE, stack, ep_kernel=ep_kernel).collectives
        (found,) = (move for move in moves if (move.name, move.phase) == ("expert dispatch", "forward"))
        return found.kind, found.bytes / (4096 * 2048 * 2), found.copies

    assert dispatch("all_to_all") == ("all-to-all", 8, 1)
    assert dispatch("deepep") == ("all-to-all", 8, 8)
    assert dispatch("all_gather") == ("all-gather", 16, 1)


@pytest.mark.parametrize(("ep", "room"), [(1, 1), (4, 4), (32, 16)])
def test_dropless_buffers_under_xla_have_room_for_the_worst_routing(ep, room):
    """With 128 experts and 8 a token, a GPU gets at most all the group's tokens, for as many experts as it has."""
    layout, rows = f"dp=32,ep={ep},remat=up", 4096 * 8
    capped, dropless = (ledger(layout, MOE, batch=32, dropless=flag).memory["activations"] for flag in (False, True))
    assert dropless - capped == pytest.approx(48 * (room - 1) * rows * 2 * 768 * 2)
    eager = [ledger(layout, MOE, "megatron", batch=32, dropless=flag) for flag in (False, True)]
    assert eager[0] == eager[1]
