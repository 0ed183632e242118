"""The published MaxText runs, priced from the program that the real MaxText compiles for each.

python -m benchmarks.maxtext_runs PYTHON TABLE.csv... [--all]

PYTHON is the interpreter of an environment with MaxText. A run takes 15 to 100 s, so without --all only the middle row
of each family, model and precision is taken.
"""

import argparse
import itertools
import os
import statistics
from pathlib import Path

import meshlens
from meshlens.commands.run.result import ScriptRun
from meshlens.commands.validate.runs import MeasuredRun, read_runs
from meshlens.trainers import maxtext
from meshlens.trainers.trainer import Run

FAMILIES = ("maxtext", "tpu-recipes", "nvblog")
# MaxText's names for models that the table's columns cannot describe, such as those with sliding windows.
OWN_MODELS = {
    "gemma3-12b": "gemma3-12b",
    "gpt-oss-120b": "gpt-oss-120b",
    "llama4-scout": "llama4-17b-16e",
    "llama4-maverick": "llama4-17b-128e",
}
# What a recipe in AI-Hypercomputer/tpu-recipes sets, and the table has no column for, by model or row.
RECIPE_SETTINGS = {"gemma3-12b": {"num_vocab_tiling": "16"}, "tpu-recipes-v6e-008": {"weight_dtype": "bfloat16"}}
# The flags that change the program, of those in MaxText's own scripts for GPUs (configs/gpu).
XLA_FLAGS = """--xla_gpu_enable_latency_hiding_scheduler=true --xla_gpu_enable_triton_gemm=false
    --xla_gpu_pipeline_all_gather=on --xla_gpu_pipeline_reduce_scatter=on --xla_gpu_pipeline_all_reduce=on
    --xla_gpu_enable_while_loop_double_buffering=true --xla_gpu_all_gather_combine_threshold_bytes=134217728
    --xla_gpu_reduce_scatter_combine_threshold_bytes=67108864"""
OFFLINE = """run_name=r base_output_directory=out dataset_type=synthetic enable_checkpointing=false steps=4
    enable_goodput_recording=false monitor_goodput=false monitor_step_time_deviation=false
    enable_gcp_goodput_metrics=false enable_tensorboard=false"""


def arguments(run: MeasuredRun) -> list[str]:
    """Returns MaxText's settings for a row. The sources' tensor parallelism is MaxText's plain kind."""
    setup = run.setup
    written = maxtext.write(Run(setup.job, setup.cluster, setup.report().layout)).args
    keys = dict(word.replace("tensor_sequence_", "tensor_").split("=", 1) for word in written)
    if run.model in OWN_MODELS:
        shape = {*maxtext.write_model(setup.job.model)[0], "override_model_config"}
        keys = {key: value for key, value in keys.items() if key not in shape} | {"model_name": OWN_MODELS[run.model]}
    if keys.get("sparse_matmul") == "false" and keys.get("quantization", "").startswith("te_"):
        keys["quantization"] = "fp8"  # MaxText has no dense dispatch for Transformer Engine's formats
    keys |= RECIPE_SETTINGS.get(run.model, {}) | RECIPE_SETTINGS.get(run.id, {})
    return [*OFFLINE.split(), *(f"{key}={value}" for key, value in keys.items())]


def priced(run: MeasuredRun, python: Path) -> ScriptRun:
    base = next(python.parents[1].glob("lib/*/site-packages/maxtext/configs/base.yml"))
    os.environ |= {"DECOUPLE_GCLOUD": "TRUE", "XLA_FLAGS": " ".join(XLA_FLAGS.split())}
    keywords = {"cluster": run.setup.cluster, "gpus": run.setup.gpus, "python": python, "timeout": 1800}
    return meshlens.run(maxtext.PRETRAINING[2], str(base), *arguments(run), module=True, **keywords)


def chosen(tables: list[str], every: bool) -> list[MeasuredRun]:
    runs = [run for table in tables for run in read_runs(table)[0] if any(name in run.family for name in FAMILIES)]
    ran = sorted((run for run in runs if run.step_time_s), key=_kind)
    kinds = [list(rows) for _, rows in itertools.groupby(ran, _kind)]
    return ran if every else [rows[len(rows) // 2] for rows in kinds]


def _kind(run: MeasuredRun) -> tuple[str, ...]:
    return run.family, run.model, run.setup.job.precision


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("python", type=lambda path: Path(path).absolute())
    parser.add_argument("tables", nargs="+")
    parser.add_argument("--all", action="store_true")
    options = parser.parse_args()
    errors, misfits = [], 0
    print(f"{'run':28}{'chips':>6}{'measured s':>12}{'error':>9}{'GB':>7}  fits")
    for run in chosen(options.tables, options.all):
        try:
            report = priced(run, options.python).report
        except meshlens.InputError as error:
            print(f"{run.id:28}{error.message[:200]}")
            continue
        errors.append(report.step_time_s / run.step_time_s - 1)
        misfits += not report.fits
        figures = f"{run.setup.gpus:6,}{run.step_time_s:12.2f}{errors[-1]:+9.1%}{report.memory_bytes / 1e9:7.1f}"
        print(f"{run.id:28}{figures}  {report.fit}", flush=True)
    print(f"Mean error {statistics.mean(map(abs, errors)):.1%} over {len(errors)} runs. {misfits} do not fit.")


if __name__ == "__main__":
    main()
