"""The compiled step's ledger, at real sizes: against the formulas, and against counts worked out by hand."""

import math
import subprocess
import sys
from functools import cache

import jax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.formulas_vs_compiler import (
    DENSE,
    FRONTIER,
    JOBS,
    MEMORY_TOLERANCE,
    TIME_TOLERANCE,
    Case,
    compiled_ledger,
    gaps_of,
)
from meshlens.roofline.errors import InputError
from meshlens.roofline.formulas.step import formula_ledger
from meshlens.sharding.train import abstract_step
from meshlens.sharding.train.trainer import Trainer

pytestmark = pytest.mark.compiler

HYBRID = Case("llama3-8b", "dp=2,fsdp=4,tp=8,remat=full", 4, 8192)
STAGED = Case("llama3-70b", "pp=6,dp=4,tp=8,zero=1,virtual=2", 12)  # 80 layers in 84 slots
MIXTURE = Case("deepseek-v3", "pp=8,fsdp=32,tp=2,ep=32,virtual=2,schedule=gpipe,remat=full", 8)
HYBRID_LAYERS = Case(
    "qwen3-next-80b-a3b,layers=12,attention_pattern=linear+full",
    "pp=2,fsdp=4,cp=2,tp=2,ep=8,schedule=dualpipe,loss_chunks=4",
    microbatches=4,
    options="optimizer=muon,dispatch=einsum,state_dtype=bf16",
)
SPARSE_LORA = Case(
    "glm-5,layers=8,dense_layers=0",
    "dp=2,fsdp=8,tp=2,ep=8,zero=1,remat=full",
    seq_len=8192,
    options="lora=16,lora_targets=q+down,frozen_dtype=nf4",
)
# With few layers a stage and many ticks, the peak comes in the forward pass.
LONG_PIPELINE = Case("llama2-13b,layers=8", "pp=4,fsdp=64,microbatch=2,schedule=gpipe,remat=full", microbatches=64)


@cache
def compiled(case):
    return compiled_ledger(*case.build())


def collectives(case, name, **wanted):
    found = (each for each in compiled(case)[0].collectives if each.name == name)
    return [each for each in found if all(getattr(each, key) == value for key, value in wanted.items())]


@pytest.mark.parametrize(
    ("suite", "case"),
    [
        (DENSE, HYBRID),
        (DENSE, Case("gpt2", "dp=6,fsdp=3,tp=4,zero=1,sp=false,remat=attn", seq_len=1024, attention="naive")),
        (DENSE, Case("gemma3-27b", "fsdp=48,tp=32,zero=2,remat=selective")),
        (FRONTIER, STAGED),
        (FRONTIER, MIXTURE),
        (FRONTIER, Case("llama3-8b", "pp=3,fsdp=4,cp=2,schedule=gpipe,cp_kind=all_gather,remat=full", 7)),
        (FRONTIER, Case("mixtral-8x7b", "dp=8,cp=2,tp=4,ep=4,etp=4,zero=1,remat=up", precision="fp8")),
        (FRONTIER, Case("gpt-oss-20b", "dp=2,cp=4,tp=4,ep=8,cp_kind=all_to_all,sp=false,remat=qkv")),
        (JOBS, HYBRID_LAYERS),
        (JOBS, SPARSE_LORA),
    ],
    ids=lambda value: getattr(value, "layout", ""),
)
def test_the_compiler_and_the_formulas_agree(suite, case):
    gaps = gaps_of(*compiled(case), formula_ledger(*case.build()))
    assert gaps.within(suite), gaps
    assert not compiled(case)[0].unknown


@pytest.mark.parametrize(
    "case", [HYBRID, STAGED, HYBRID_LAYERS, SPARSE_LORA, LONG_PIPELINE], ids=lambda case: case.model
)
def test_time_and_memory_agree_too(case):
    gaps = gaps_of(*compiled(case), formula_ledger(*case.build()))
    assert abs(gaps.time) <= TIME_TOLERANCE and abs(gaps.memory) <= MEMORY_TOLERANCE, gaps


@pytest.mark.slow
@pytest.mark.parametrize(
    "case",
    [
        *(
            Case("llama3-8b,layers=8", "fsdp=8,tp=2,microbatch=2", precision=precision)
            for precision in ("int8", "fp32")
        ),
        Case("llama3-8b,layers=8", "fsdp=8,tp=2,microbatch=2", precision="fp8", options="lora=16"),
        Case("qwen3-30b-a3b,layers=8", "fsdp=16,ep=8,microbatch=4,remat=full", options="ep_kernel=all_gather"),
        Case("qwen3-30b-a3b,layers=8", "fsdp=16,ep=8,remat=full", precision="fp8", options="ep_kernel=deepep"),
    ],
    ids=lambda case: f"{case.precision} {case.options}",
)
def test_they_agree_under_each_precision_and_ep_kernel(case):
    gaps = gaps_of(*compiled(case), formula_ledger(*case.build()))
    assert gaps.within(JOBS) and abs(gaps.time) <= TIME_TOLERANCE and abs(gaps.memory) <= MEMORY_TOLERANCE, gaps


def test_block_scaled_matmuls_are_declined_and_never_compiled_as_something_else():
    with pytest.raises(InputError, match=r"--precision=fp4 needs block-scaled matmuls.*--compile=0"):
        abstract_step(*Case("llama3-8b", "fsdp=8", precision="fp4").build())


def test_activations_are_offloaded_under_a_chunked_loss():
    """The sum of the chunks' gradients is cleared long before the backward pass, and is not its start."""
    ledger = compiled(Case("llama3-8b", "fsdp=64,microbatch=4,remat=full,loss_chunks=8,offload=activations"))[0]
    layer_input = 4 * 4096 * 4096 * 2
    assert ledger.host_bytes == pytest.approx((32 - 2) * layer_input, rel=0.05)


def test_frozen_weights_travel_in_their_narrow_form():
    (gather,) = collectives(SPARSE_LORA, "attention out weights", phase="forward")
    assert (gather.dtype, gather.bytes) == ("u8", 64 * 256 * 6144 / 2 * 4.25 / 8)
    assert not collectives(SPARSE_LORA, "attention out gradients")


def test_nothing_is_labelled_recomputation_when_everything_is_kept():
    ledger = compiled(Case("gpt2", "fsdp=4,remat=none", seq_len=1024))[0]
    assert {each.phase for each in ledger.collectives if each.kind == "all-gather"} == {"forward", "backward"}


def test_fsdp_gathers_a_layer_for_each_pass_and_dp_reduces_once_a_step():
    block = 2 * 4096 * 2 * 14336 // 8
    gathers = collectives(HYBRID, "mlp up weights", kind="all-gather", axes=("fsdp",), dtype="bf16", overlap="async")
    assert sorted((each.phase, each.bytes, each.count) for each in gathers) == [
        ("backward", block, 32 * 4),
        ("forward", block, 32 * 4),
    ]
    reductions = collectives(HYBRID, "mlp up gradients", dtype="bf16", phase="backward")
    assert sorted((each.kind, each.axes, each.part, each.bytes, each.count) for each in reductions) == [
        ("all-reduce", ("dp",), "step", 32 * block // 4, 1),
        ("reduce-scatter", ("fsdp",), "layers", block, 32 * 4),
    ]


def test_memory_is_sorted_into_its_parts():
    memory, params = compiled(HYBRID)[0].memory, 8_030_261_248 / (4 * 8)
    layer_inputs = 32 * 8192 // 8 * 4096 * 2
    expected = {"weights": 4 * params, "optimizer": 8 * params, "gradients": 4 * params, "activations": layer_inputs}
    assert {part: memory[part] for part in expected} == pytest.approx(expected, rel=0.02)
    assert 0 < memory["workspace"] < 1e9


def test_restaging_keeps_only_the_mean_stages_useful_work():
    job, _ = STAGED.build()
    ledger = compiled(STAGED)[0]
    assert ledger.flops("matmul") == pytest.approx(6 * job.model.matmul_params * job.tokens / (6 * 4 * 8))
    between_stages = [each for each in ledger.collectives if each.axes == ("pp",) and each.phase != "optimizer"]
    assert [(each.kind, each.overlap) for each in between_stages] == [("collective-permute", "async")] * 2
    assert [each.count for each in between_stages] == pytest.approx([12 * 2] * 2)
    assert "1f1b is not an SPMD program" in ledger.notes[-1]
    assert ledger.memory_bytes == pytest.approx(formula_ledger(*STAGED.build()).memory_bytes, rel=0.05)


def test_the_spmd_pipeline_counts_its_bubble_and_names_the_experts_axis():
    ticks, chunk = 8 * 2 + 8 - 1, 4
    assert [each.count for each in collectives(MIXTURE, "activations", axes=("pp",))] == [ticks] * 2
    (dispatch,) = collectives(MIXTURE, "expert dispatch", phase="forward")
    assert (dispatch.kind, dispatch.axes, dispatch.groups.size) == ("all-to-all", ("ep",), 32)
    assert (dispatch.bytes, dispatch.count) == (4096 // 2 * 8 * 7168 * 2, ticks * chunk)
    assert compiled(MIXTURE)[0].mesh == {"pp": 8, "dp": 1, "fsdp": 32, "cp": 1, "tp": 2}
    assert not compiled(MIXTURE)[0].notes


def test_fp8_reaches_the_layers_matmuls_but_not_the_head_or_the_router():
    ledger, _ = compiled(Case("mixtral-8x7b", "dp=8,cp=2,tp=4,ep=4,etp=4,zero=1,remat=up", precision="fp8"))
    assert not ledger.notes
    for kernel in (kernel for kernel in ledger.kernels if kernel.kind == "matmul"):
        assert kernel.dtype.startswith("f8") == (kernel.part != "head" and "router" not in kernel.scope), kernel.scope


def test_describing_a_405b_step_allocates_nothing():
    before = sum(array.nbytes for array in jax.live_arrays())
    _, arguments = abstract_step(*Case("llama3-405b", "pp=16,dp=128,tp=8,zero=1", 16).build())
    assert all(isinstance(leaf, jax.ShapeDtypeStruct) for leaf in jax.tree.leaves(arguments))
    assert sum(array.nbytes for array in jax.live_arrays()) - before < 1000


@settings(max_examples=20)
@given(st.integers(1, 80), st.integers(2, 3000), st.sampled_from([1, 2, 4]), st.sampled_from([1, 2, 3]))
def test_any_number_of_gpus_shares_the_weights_evenly(dp, fsdp, tp, zero):
    job, layout = Case("llama3-8b", f"dp={dp},fsdp={fsdp},tp={tp},zero={zero}", 1).build()
    masters = [storage.master for storage in jax.tree.leaves(Trainer(job, layout).storages)]
    held = sum(math.prod(master.sharding.shard_shape(master.shape)) for master in masters)
    assert held == pytest.approx(job.model.params / (fsdp * tp * (dp if zero == 1 else 1)), rel=0.02)


def test_making_a_ledger_needs_no_jax():
    check = "import sys, meshlens.sharding.train; sys.exit('jax' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", check], check=False).returncode == 0
