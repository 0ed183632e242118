"""Compiles the built-in step under many layouts, and sets each compiled ledger beside the formulas'.

python -m benchmarks.formulas_vs_compiler [MODEL ...]       the listed cases: FLOPs and bytes sent
python -m benchmarks.formulas_vs_compiler --random=50       random ones: step time and memory, too
"""

import argparse
import itertools
import statistics
import sys
from collections import defaultdict
from typing import NamedTuple

from benchmarks.random_jobs import Case, random_cases
from meshlens.roofline.formulas.step import formula_ledger, with_runtime
from meshlens.roofline.hardware.cluster import load_cluster
from meshlens.roofline.hardware.stack import load_stack
from meshlens.roofline.ledger import Ledger
from meshlens.roofline.pricing.step import Price
from meshlens.roofline.workload.job import Job
from meshlens.roofline.workload.layout import Layout
from meshlens.sharding.compiler.compiling import compile_step
from meshlens.sharding.hlo import parse_module, read_module
from meshlens.sharding.train import abstract_step, step_ledger

TIME_TOLERANCE, MEMORY_TOLERANCE = 0.05, 0.10
USUALLY = 0.9  # the share of random cases that must lie within each


class Suite(NamedTuple):
    name: str
    flops_tolerance: float
    bytes_tolerance: float
    cases: list[Case]


class Gaps(NamedTuple):
    """Compiled over formula, less 1."""

    matmul: float
    attention: float
    sent: dict[str, float]  # by mesh axis
    memory: float
    time: float  # on H100s
    rematerialized: bool

    @property
    def worst_sent(self) -> float:
        return max(map(abs, self.sent.values()), default=0.0)

    def within(self, suite: Suite) -> bool:
        flops = max(abs(self.matmul), abs(self.attention)) <= suite.flops_tolerance
        return flops and self.worst_sent <= suite.bytes_tolerance and not self.rematerialized


_DENSE_LAYOUTS = (
    "dp=8",
    "dp=48,zero=1,remat=selective",
    "fsdp=64,remat=full",
    "fsdp=6,zero=2,microbatch=2",
    "tp=8,remat=qkv+attn",
    "dp=4,tp=4,sp=false,remat=full",
    "dp=2,fsdp=4,tp=8,remat=full",
    "dp=4,fsdp=8,tp=2,zero=1,remat=out+up",
    "fsdp=16,tp=16,remat=qkv",
    "dp=2,fsdp=2048,tp=4,order=tp+dp+fsdp",
)
DENSE = Suite(
    "DP, FSDP and TP",
    0.005,
    0.03,
    [
        *(
            Case(model, layout, microbatches, seq_len)
            for model, microbatches, seq_len in (
                ("llama3-8b", 4, 8192),
                ("llama3-70b", 1, 4096),
                ("gpt3-175b", 2, 2048),
            )
            for layout in _DENSE_LAYOUTS
        ),
        Case("llama3-1b", "fsdp=8,tp=2", precision="fp16", attention="naive"),
        Case("gpt2", "dp=2,fsdp=3,tp=4,remat=attn", seq_len=1024, attention="naive"),
        Case("gemma3-27b", "fsdp=8,tp=4,remat=full"),
        Case("mistral-7b", "dp=2,tp=32,sp=false,remat=selective", seq_len=16384),
    ],
)
FRONTIER = Suite(
    "Pipelines, context and expert parallelism, fp8",
    0.01,
    0.05,
    [
        Case("llama3-8b", "pp=4,dp=2,schedule=gpipe", 8),
        Case("llama3-8b", "pp=3,fsdp=4,tp=2,schedule=gpipe,remat=full", 7),
        Case("llama3-8b", "pp=4,fsdp=4,zero=2,virtual=3,schedule=gpipe", 8),
        Case("llama3-8b", "pp=4,dp=4,zero=1,tp=2,sp=false", 3),
        Case("llama3-8b", "dp=2,cp=4,zero=1", seq_len=32768),
        Case("llama3-8b", "fsdp=4,cp=8,tp=2,cp_kind=all_gather,remat=full", seq_len=65536),
        Case("llama3-8b", "cp=8,tp=4,cp_kind=all_to_all,remat=qkv", seq_len=32768),
        Case("llama3-8b", "cp=4,fsdp=2,remat=attn", attention="naive"),
        Case("llama3-8b", "fsdp=8,tp=2,remat=full", precision="fp8"),
        Case("llama3-70b", "pp=8,dp=4,tp=8,zero=1,virtual=5", 16),
        Case("llama3-70b", "pp=6,fsdp=8,tp=4,schedule=zero_bubble,remat=selective", 12),
        Case("llama3-70b", "pp=4,dp=2,cp=2,tp=16,schedule=dualpipe,cp_kind=all_to_all,remat=attn", 8),
        Case("llama3-405b", "pp=16,fsdp=128,tp=8,zero=2,virtual=8", 16, 8192),
        Case("llama3-405b", "pp=16,fsdp=8,cp=16,tp=8,cp_kind=all_gather,remat=full", 16, 131072),
        Case("llama3-405b", "pp=16,dp=128,tp=8,zero=1,schedule=gpipe,order=dp+pp", 16, 8192, "fp8"),
        Case("gpt3-175b", "pp=8,dp=6,tp=8,virtual=3,remat=selective", 16, 2048),
        Case("gpt2", "pp=2,fsdp=2,cp=2,schedule=gpipe", 4, 1024),
        Case("gemma3-27b", "pp=4,fsdp=2,cp=2,tp=2,remat=out+down", 8, 16384),
        Case("mixtral-8x7b", "dp=8,ep=8"),
        Case("mixtral-8x7b", "fsdp=32,ep=4,remat=full", capacity_factor=1.25),
        Case("mixtral-8x7b", "dp=8,tp=4,ep=4,etp=4,zero=1,remat=up"),
        Case("mixtral-8x7b", "dp=2,tp=8,ep=2,sp=false,zero=1"),
        Case("mixtral-8x7b", "pp=4,dp=4,cp=2,tp=2,ep=8,zero=1,schedule=gpipe", 8),
        Case("qwen3-30b-a3b", "fsdp=16,tp=8,ep=32,remat=down"),
        Case("qwen3-30b-a3b", "dp=3,fsdp=4,zero=2", precision="fp8"),
        Case("gpt-oss-20b", "pp=2,dp=8,cp=2,ep=16,cp_kind=all_to_all,zero=1", 4),
        Case("gpt-oss-120b", "fsdp=64,tp=2,ep=16,etp=2,remat=selective"),
        Case("deepseek-v3", "pp=16,dp=128,ep=64,zero=1,schedule=dualpipe", 120, precision="fp8"),
        Case("deepseek-v3", "pp=8,fsdp=32,tp=2,ep=32,virtual=2,schedule=gpipe,remat=full", 8),
        Case("deepseek-v3", "fsdp=256,cp=2,tp=4,ep=64,remat=qkv+attn", seq_len=16384),
        Case("deepseek-v3", "pp=4,dp=16,tp=4,ep=16,etp=4,sp=false,zero=1", 6),
        Case("deepseek-v3", "pp=5,dp=2,fsdp=16,cp=2,ep=16,zero=2,cp_kind=all_gather,schedule=gpipe", 7),
    ],
)

JOBS = Suite(
    "Fine-tuning, optimizers, one-hot dispatch, chunked loss and newer layers",
    0.005,
    0.03,
    [
        Case("llama3-8b", "dp=1,remat=full", options="lora=16,frozen_dtype=nf4"),
        Case("llama3-8b", "dp=4,tp=2,zero=1", options="lora=8,lora_targets=q+v"),
        Case("llama3-70b", "fsdp=8,tp=2,remat=qkv+up", options="lora=64,frozen_dtype=int8"),
        Case(
            "llama3-70b", "pp=4,fsdp=2,zero=2,tp=2,remat=attn", 8, precision="fp8", options="lora=16,frozen_dtype=fp8"
        ),
        Case("mixtral-8x7b", "pp=2,dp=4,tp=2,ep=4,etp=2,schedule=gpipe,remat=full", 4, options="lora=16"),
        Case("llama3-8b", "dp=8,zero=1,remat=full", options="optimizer=muon"),
        Case("llama3-70b", "fsdp=32,tp=4,remat=full", options="optimizer=muon,state_dtype=bf16"),
        Case("deepseek-v3", "pp=8,dp=32,ep=16,zero=1,remat=full", 8, options="optimizer=muon"),
        Case("llama3-70b", "dp=4,fsdp=6,tp=2,zero=1,remat=full", options="optimizer=adafactor"),
        Case("mixtral-8x7b", "fsdp=16,ep=2,remat=full", options="optimizer=adafactor,master_dtype=bf16"),
        Case("llama3-8b", "dp=2,fsdp=4,zero=2", options="optimizer=lion,grad_dtype=bf16"),
        Case("smollm3-3b", "dp=8,microbatch=4,remat=full,loss_chunks=8", options="optimizer=sgd,master_dtype=bf16"),
        Case("gemma3-27b", "pp=2,fsdp=4,tp=4,remat=full,loss_chunks=4", 4),
        Case(
            "deepseek-v3",
            "fsdp=64,ep=8,microbatch=4,remat=full",
            1,
            capacity_factor=1.25,
            options="dispatch=einsum,master_dtype=bf16,state_dtype=bf16",
        ),
        Case("qwen3-30b-a3b", "dp=4,cp=2,tp=2,ep=8,zero=1,microbatch=2", options="dispatch=einsum"),
        Case("qwen3.5-27b", "fsdp=16,cp=2,tp=8,remat=full", seq_len=16384),
        Case("qwen3-next-80b-a3b", "pp=4,dp=16,ep=16,zero=1", 8),
        Case("gemma4-26b-a4b", "fsdp=8,tp=4,ep=8,remat=qkv+attn"),
        Case("llama4-maverick", "pp=3,fsdp=32,tp=2,ep=32,schedule=gpipe,remat=full", 6, 32768),
        Case("deepseek-v3.2", "fsdp=128,cp=2,tp=2,ep=64,remat=full", seq_len=32768),
        Case("glm-5", "pp=5,dp=32,cp=2,ep=32,zero=1,cp_kind=all_to_all,remat=attn", 10, 16384),
        Case("minimax-m2", "fsdp=32,tp=2,ep=16,remat=out", options="lora=16,lora_targets=q+k+v+out"),
    ],
)


def compiled_ledger(job: Job, layout: Layout) -> tuple[Ledger, str]:
    """The ledger, and what the compiler logged."""
    compiled = compile_step(*abstract_step(job, layout))
    reading = read_module(parse_module(compiled.text), mesh=compiled.mesh, source="host")
    return with_runtime(step_ledger(reading, job, layout), job, layout), compiled.log


def sent_by_axis(ledger: Ledger) -> dict[str, float]:
    """A collective over several axes counts on each of them."""
    totals: dict[str, float] = defaultdict(float)
    for axes, sent in ledger.sent_bytes().items():
        for axis in axes:
            totals[axis] += sent
    return totals


def _gap(compiled: float, formula: float) -> float:
    return compiled / formula - 1 if formula else float("inf") if compiled else 0.0


def _step_time_s(ledger: Ledger) -> float:
    return float(Price(ledger, load_cluster("h100"), load_stack("jax")).step_time_s)


def gaps_of(compiled: Ledger, log: str, formula: Ledger) -> Gaps:
    ours, theirs = sent_by_axis(compiled), sent_by_axis(formula)
    return Gaps(
        matmul=_gap(compiled.flops("matmul"), formula.flops("matmul")),
        attention=_gap(compiled.flops("attention"), formula.flops("attention")),
        sent={axis: _gap(ours[axis], theirs[axis]) for axis in sorted({*ours, *theirs})},
        memory=_gap(compiled.memory_bytes, formula.memory_bytes),
        time=_gap(_step_time_s(compiled), _step_time_s(formula)),
        rematerialized="Involuntary full rematerialization" in log,
    )


def run(suite: Suite) -> list[Gaps]:
    """Prints each case's gaps as it is compiled, and then a summary."""
    print(f"{suite.name}: compiled over formula")
    print(f"{'matmul':>8}{'attention':>10}{'memory':>8}{'time':>8}  layout and bytes sent")
    results = []
    for case in suite.cases:
        job, layout = case.build()
        results.append(gaps := gaps_of(*compiled_ledger(job, layout), formula_ledger(job, layout)))
        sent = " ".join(f"{axis} {gap:+.2%}" for axis, gap in gaps.sent.items())
        figures = f"{gaps.matmul:+8.2%}{gaps.attention:+10.2%}{gaps.memory:+8.1%}{gaps.time:+8.1%}"
        verdict = "" if gaps.within(suite) else "  MISS"
        print(f"{figures}  {case.model} {case.layout} {case.options}: {sent}{verdict}", flush=True)
    print(
        f"{len(results)} layouts. Largest gaps: matmul FLOPs {max(abs(gaps.matmul) for gaps in results):.3%}, "
        f"attention FLOPs {max(abs(gaps.attention) for gaps in results):.3%}, "
        f"bytes on an axis {max(gaps.worst_sent for gaps in results):.2%}. "
        f"Involuntary rematerializations: {sum(gaps.rematerialized for gaps in results)}."
    )
    return results


def usually_within(name: str, gaps: list[float], tolerance: float) -> bool:
    """Prints how many gaps lie within the tolerance, and returns whether enough do."""
    sizes = [abs(gap) for gap in gaps]
    within = sum(size <= tolerance for size in sizes)
    spread = f"median {statistics.median(sizes):.1%}, largest {max(sizes):.1%}"
    print(f"{name} within {tolerance:.0%}: {within} of {len(sizes)}; {spread}.")
    return within >= USUALLY * len(sizes)


def main() -> bool:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*")
    parser.add_argument("--random", type=int, default=0)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    suites = [DENSE, FRONTIER, JOBS]
    if options.random:
        suites = [Suite("Random", 0.005, 0.03, list(itertools.islice(random_cases(options.seed), options.random)))]
    passed = True
    for suite in suites:
        if cases := [case for case in suite.cases if not options.models or case.model in options.models]:
            results = run(suite._replace(cases=cases))
            in_time = usually_within("Time", [gaps.time for gaps in results], TIME_TOLERANCE)
            in_memory = usually_within("Memory", [gaps.memory for gaps in results], MEMORY_TOLERANCE)
            passed &= in_time and in_memory and (options.random > 0 or all(gaps.within(suite) for gaps in results))
    return passed


if __name__ == "__main__":
    sys.exit(not main())
