# Written by .ci/write_stub.py from the commands' option declarations. Edit those, and run it again.
from collections.abc import Mapping, Sequence
from os import PathLike
from typing import Any, TypeAlias

from meshlens.commands.analyze import analyze as analyze
from meshlens.commands.analyze import analyze_file as analyze_file
from meshlens.commands.book.result import BookResult
from meshlens.commands.calibrate.cluster import Calibration
from meshlens.commands.diff import Diff
from meshlens.commands.explain.result import Explanation
from meshlens.commands.plan.result import Forecast
from meshlens.commands.programs import sweep_program as sweep_program
from meshlens.commands.run.result import ScriptRun
from meshlens.commands.serve.result import Serving
from meshlens.commands.shard.result import FoundSharding
from meshlens.commands.sweep.ranking import Sweep
from meshlens.roofline.errors import InputError as InputError
from meshlens.roofline.hardware.cluster import Cluster as Cluster
from meshlens.roofline.hardware.cluster import load_cluster as load_cluster
from meshlens.roofline.report import Report as Report
from meshlens.roofline.result import Result
from meshlens.roofline.workload.layout import Layout as Layout
from meshlens.roofline.workload.models.load import load_model as load_model
from meshlens.roofline.workload.models.shape import Model as Model
from meshlens.sharding.compiler.flash import fused_attention as fused_attention

_Number: TypeAlias = float | str  # text is read as on the command line: "4M", "1ki", "5%"
_Text: TypeAlias = str | PathLike[str]

def sweep(
    *,
    model: _Text | Model | None = ...,
    batch: _Number | Sequence[_Number] | None = ...,
    batch_tokens: _Number | Sequence[_Number] | None = ...,
    seq_len: _Number | Sequence[_Number] | None = ...,
    precision: _Text | None = ...,
    fp8_scaling: _Text | None = ...,
    attention: _Text | None = ...,
    capacity_factor: _Number | None = ...,
    dispatch: _Text | None = ...,
    ep_kernel: _Text | None = ...,
    fused_loss: bool = ...,
    cuda_graphs: bool = ...,
    optimizer: _Text | None = ...,
    master_dtype: _Text | None = ...,
    state_dtype: _Text | None = ...,
    grad_dtype: _Text | None = ...,
    lora: _Number | None = ...,
    lora_targets: _Text | list | tuple | None = ...,
    frozen_dtype: _Text | None = ...,
    cluster: _Text | Cluster | Sequence[_Text | Cluster] | None = ...,
    topology: _Text | None = ...,
    slices: _Number | None = ...,
    gpus_per_domain: _Number | None = ...,
    stack: _Text | None = ...,
    memory_margin: _Number | None = ...,
    ideal: bool = ...,
    gpus: _Number | Sequence[_Number] | None = ...,
    chips: _Number | Sequence[_Number] | None = ...,
    trainer: _Text | None = ...,
    config: _Text | None = ...,
    layout: _Text | Layout | Mapping[str, Any] | Sequence[_Text | Layout | Mapping[str, Any]] | None = ...,
    only: _Text | None = ...,
    top: _Number | None = ...,
    compile: _Number | None = ...,
    compiler: _Text | None = ...,
    compile_timeout: _Number | None = ...,
    scheduler: _Text | None = ...,
    no_cache: bool = ...,
    html: _Text | None = ...,
    plot: _Text | None = ...,
    trace: _Text | None = ...,
) -> Sweep | Any:
    """Ranks every mesh shape with its best settings, compiles the leaders, and recommends one."""

def explain(
    path: _Text | None = ...,
    *,
    layout: _Text | Layout | Mapping[str, Any] | None = ...,
    mesh: _Text | Mapping[str, Any] | None = ...,
    top: _Number | None = ...,
    model: _Text | Model | None = ...,
    batch: _Number | None = ...,
    batch_tokens: _Number | None = ...,
    seq_len: _Number | None = ...,
    precision: _Text | None = ...,
    fp8_scaling: _Text | None = ...,
    attention: _Text | None = ...,
    capacity_factor: _Number | None = ...,
    dispatch: _Text | None = ...,
    ep_kernel: _Text | None = ...,
    fused_loss: bool = ...,
    cuda_graphs: bool = ...,
    optimizer: _Text | None = ...,
    master_dtype: _Text | None = ...,
    state_dtype: _Text | None = ...,
    grad_dtype: _Text | None = ...,
    lora: _Number | None = ...,
    lora_targets: _Text | list | tuple | None = ...,
    frozen_dtype: _Text | None = ...,
    cluster: _Text | Cluster | None = ...,
    topology: _Text | None = ...,
    slices: _Number | None = ...,
    gpus_per_domain: _Number | None = ...,
    stack: _Text | None = ...,
    memory_margin: _Number | None = ...,
    ideal: bool = ...,
    gpus: _Number | None = ...,
    chips: _Number | None = ...,
    trainer: _Text | None = ...,
    config: _Text | None = ...,
    compile: _Number | None = ...,
    compiler: _Text | None = ...,
    compile_timeout: _Number | None = ...,
    scheduler: _Text | None = ...,
    no_cache: bool = ...,
    save_hlo: _Text | None = ...,
    xla_cost: bool = ...,
    kernel_cost: _Text | Mapping[str, Any] | Sequence[_Text | Mapping[str, Any]] | None = ...,
    kernel_costs: _Text | Mapping[str, Any] | Sequence[_Text | Mapping[str, Any]] | None = ...,
    loop_count: _Text | Mapping[str, Any] | Sequence[_Text | Mapping[str, Any]] | None = ...,
    loop_counts: _Text | Mapping[str, Any] | Sequence[_Text | Mapping[str, Any]] | None = ...,
    html: _Text | None = ...,
    plot: _Text | None = ...,
    trace: _Text | None = ...,
) -> Explanation | Any:
    """Shows every collective, the costliest kernels and the findings of one layout, an HLO dump or a profile."""

def run(
    script: _Text | None = ...,
    *args: Any,
    module: bool = ...,
    step: _Text | None = ...,
    vary: _Text | Mapping[str, Any] | Sequence[_Text | Mapping[str, Any]] | None = ...,
    strict: bool = ...,
    cluster: _Text | Cluster | None = ...,
    topology: _Text | None = ...,
    slices: _Number | None = ...,
    gpus_per_domain: _Number | None = ...,
    stack: _Text | None = ...,
    memory_margin: _Number | None = ...,
    ideal: bool = ...,
    gpus: _Number | None = ...,
    chips: _Number | None = ...,
    devices_per_process: _Number | None = ...,
    python: _Text | None = ...,
    timeout: _Number | None = ...,
    network: bool = ...,
    write_limit: _Number | None = ...,
    unconfined: bool = ...,
    kernel_cost: _Text | Mapping[str, Any] | Sequence[_Text | Mapping[str, Any]] | None = ...,
    kernel_costs: _Text | Mapping[str, Any] | Sequence[_Text | Mapping[str, Any]] | None = ...,
    loop_count: _Text | Mapping[str, Any] | Sequence[_Text | Mapping[str, Any]] | None = ...,
    loop_counts: _Text | Mapping[str, Any] | Sequence[_Text | Mapping[str, Any]] | None = ...,
    compiler: _Text | None = ...,
    no_cache: bool = ...,
    html: _Text | None = ...,
    plot: _Text | None = ...,
    trace: _Text | None = ...,
) -> ScriptRun:
    """Runs a training script unchanged, as though `jax.devices()` were a cluster, and prices the programs it compiles."""

def shard(
    script: Any = ...,
    *args: Any,
    module: bool = ...,
    step: _Text | None = ...,
    strict: bool = ...,
    cluster: _Text | Cluster | None = ...,
    topology: _Text | None = ...,
    slices: _Number | None = ...,
    gpus_per_domain: _Number | None = ...,
    stack: _Text | None = ...,
    memory_margin: _Number | None = ...,
    ideal: bool = ...,
    gpus: _Number | None = ...,
    chips: _Number | None = ...,
    devices_per_process: _Number | None = ...,
    mesh: Any = ...,
    pin: _Text | Mapping[str, Any] | Sequence[_Text | Mapping[str, Any]] | None = ...,
    python: _Text | None = ...,
    timeout: _Number | None = ...,
    network: bool = ...,
    write_limit: _Number | None = ...,
    unconfined: bool = ...,
    kernel_cost: _Text | Mapping[str, Any] | Sequence[_Text | Mapping[str, Any]] | None = ...,
    kernel_costs: _Text | Mapping[str, Any] | Sequence[_Text | Mapping[str, Any]] | None = ...,
    loop_count: _Text | Mapping[str, Any] | Sequence[_Text | Mapping[str, Any]] | None = ...,
    loop_counts: _Text | Mapping[str, Any] | Sequence[_Text | Mapping[str, Any]] | None = ...,
    compiler: _Text | None = ...,
    no_cache: bool = ...,
    html: _Text | None = ...,
    plot: _Text | None = ...,
    trace: _Text | None = ...,
    compiler_options: dict[str, Any] | None = ...,
    timeout_s: float | None = ...,
) -> FoundSharding:
    """Finds the mesh and the shardings with which a step is fastest and fits. Nothing is allocated, and nothing runs."""

def plan(
    *,
    model: _Text | Model | None = ...,
    batch: _Number | None = ...,
    batch_tokens: _Number | None = ...,
    seq_len: _Number | None = ...,
    precision: _Text | None = ...,
    fp8_scaling: _Text | None = ...,
    attention: _Text | None = ...,
    capacity_factor: _Number | None = ...,
    dispatch: _Text | None = ...,
    ep_kernel: _Text | None = ...,
    fused_loss: bool = ...,
    cuda_graphs: bool = ...,
    optimizer: _Text | None = ...,
    master_dtype: _Text | None = ...,
    state_dtype: _Text | None = ...,
    grad_dtype: _Text | None = ...,
    lora: _Number | None = ...,
    lora_targets: _Text | list | tuple | None = ...,
    frozen_dtype: _Text | None = ...,
    params: _Number | None = ...,
    tokens: _Number | None = ...,
    dataset_tokens: _Number | None = ...,
    examples: _Number | None = ...,
    epochs: _Number | None = ...,
    cluster: _Text | Cluster | Sequence[_Text | Cluster] | None = ...,
    topology: _Text | None = ...,
    slices: _Number | None = ...,
    gpus_per_domain: _Number | None = ...,
    stack: _Text | None = ...,
    memory_margin: _Number | None = ...,
    ideal: bool = ...,
    gpus: _Number | Sequence[_Number] | None = ...,
    chips: _Number | Sequence[_Number] | None = ...,
    layout: _Text | Layout | Mapping[str, Any] | None = ...,
    only: _Text | None = ...,
    mfu: _Number | Sequence[_Number] | None = ...,
    mfu_of: _Text | None = ...,
    peak_flops: _Number | None = ...,
    trainer: _Text | None = ...,
    config: _Text | None = ...,
    deadline_days: _Number | None = ...,
    budget_usd: _Number | None = ...,
    budget_gpu_hours: _Number | None = ...,
    budget_flops: _Number | None = ...,
    tokens_per_param: _Number | None = ...,
    scaling: bool = ...,
    price_per_gpu_hour: _Number | Sequence[_Number] | None = ...,
    watts_per_gpu: _Number | None = ...,
    pue: _Number | None = ...,
    gpu_mtbf_hours: _Number | None = ...,
    restart_minutes: _Number | None = ...,
    checkpoint_minutes: _Number | None = ...,
    checkpoint_bytes_per_param: _Number | None = ...,
    async_checkpoints: bool = ...,
    no_failures: bool = ...,
    storage_gb_s: _Number | None = ...,
    bytes_per_token: _Number | None = ...,
    html: _Text | None = ...,
    plot: _Text | None = ...,
) -> Forecast:
    """Plans a whole training run: its days, GPU-hours, cost, energy, failures and checkpoints."""

def serve(
    *,
    model: _Text | Model | None = ...,
    prompt_len: _Number | None = ...,
    output_len: _Number | None = ...,
    weight_dtype: _Text | Sequence[_Text] | None = ...,
    dense_dtype: _Text | None = ...,
    cache_dtype: _Text | None = ...,
    cluster: _Text | Cluster | Sequence[_Text | Cluster] | None = ...,
    topology: _Text | None = ...,
    slices: _Number | None = ...,
    gpus_per_domain: _Number | None = ...,
    memory_margin: _Number | None = ...,
    ideal: bool = ...,
    engine: _Text | Sequence[_Text] | None = ...,
    gpus: _Number | Sequence[_Number] | None = ...,
    chips: _Number | Sequence[_Number] | None = ...,
    pools: _Text | Sequence[_Text] | None = ...,
    price_per_gpu_hour: _Number | Sequence[_Number] | None = ...,
    max_ttft: _Number | None = ...,
    max_tpot: _Number | None = ...,
    layout: _Text | Layout | Mapping[str, Any] | Sequence[_Text | Layout | Mapping[str, Any]] | None = ...,
    batch: _Number | None = ...,
    prefill_layout: _Text | Layout | Mapping[str, Any] | None = ...,
    compile: _Number | None = ...,
    compiler: _Text | None = ...,
    compile_timeout: _Number | None = ...,
    scheduler: _Text | None = ...,
    no_cache: bool = ...,
    html: _Text | None = ...,
    plot: _Text | None = ...,
) -> Serving:
    """Sweeps layouts and batches for serving, and finds the frontier of speed per user against throughput per GPU."""

def book(
    *,
    model: _Text | Model | None = ...,
    seq_len: _Number | None = ...,
    remat: _Text | None = ...,
    cluster: _Text | Cluster | None = ...,
    ideal: bool = ...,
    no_cache: bool = ...,
    html: _Text | None = ...,
    plot: _Text | None = ...,
) -> BookResult:
    """Sets the formulas of "How To Scale Your Model" beside compiled programs, and names each difference."""

def validate(
    *, runs: _Text | None = ..., top: _Number | None = ..., html: _Text | None = ..., plot: _Text | None = ...
) -> Result:
    """Sets predictions beside measured training runs: the published ones, or a table of your own."""

def diff(
    old: _Text | Result | None = ..., new: _Text | Result | None = ..., *, tolerance: _Number | None = ...
) -> Diff:
    """Compares two reports, explanations or sweeps, and finds the regressions among their differences."""

def calibrate(
    *logs: Any,
    nccl: _Text | Sequence[_Text] | None = ...,
    cluster: _Text | Cluster | None = ...,
    gpus: _Number | None = ...,
    no_benchmarks: bool = ...,
    output: _Text | None = ...,
    overwrite: bool = ...,
) -> Calibration:
    """Writes a cluster file from logs of nccl-tests, and from benchmarks of this machine's GPU."""
