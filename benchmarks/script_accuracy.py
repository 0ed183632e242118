"""The plain-JAX Llama of `examples/train_llama.py` against every published bf16 MaxText run of a Llama on GPUs.

python -m benchmarks.script_accuracy

Each run's mesh, batch, remat and network go to the example's own step. `analyze` prices it, as `run` would.
"""

import statistics
from functools import partial

import jax
import jax.numpy as jnp
from jax.sharding import AbstractMesh, AxisType, NamedSharding, PartitionSpec

import meshlens
from examples import train_llama
from meshlens.commands.validate.runs import MeasuredRun, read_published


def predicted_s(run: MeasuredRun) -> float:
    job, settings, config = run.setup.job, run.setup.settings, train_llama.MODELS[run.model]
    axes = ("dp", "fsdp", "tp")
    mesh = AbstractMesh(tuple(settings[axis] for axis in axes), axes, axis_types=(AxisType.Auto,) * 3)
    shardings = train_llama.state_shardings(config, mesh)
    shapes = jax.eval_shape(partial(train_llama.init, config=config), jax.random.key(0))
    state = jax.tree.map(lambda shape, sharding: shape.update(sharding=sharding), shapes, shardings)
    by_sequence = NamedSharding(mesh, PartitionSpec(train_llama.BATCH))
    tokens = jax.ShapeDtypeStruct((job.batch, job.seq_len + 1), jnp.int32, sharding=by_sequence)
    step = train_llama.jitted_step(shardings, settings["remat"].split("+"))
    return meshlens.analyze(step, state, tokens, cluster=run.setup.cluster).step_time_s


def main() -> None:
    errors = []
    print(f"{'run':26}{'GPUs':>6}{'measured s':>12}{'script':>9}{'built-in':>10}")
    for run in read_published():
        if "maxtext" in run.family and run.model in train_llama.MODELS and run.setup.job.precision == "bf16":
            ours, built_in = (each / run.step_time_s - 1 for each in (predicted_s(run), run.setup.report().step_time_s))
            errors.append(ours)
            print(f"{run.id:26}{run.setup.gpus:6,}{run.step_time_s:12.3f}{ours:+9.1%}{built_in:+10.1%}", flush=True)
    within = sum(abs(error) <= 0.08 for error in errors)
    print(f"Mean error {statistics.mean(map(abs, errors)):.1%}, from {min(errors):+.1%} to {max(errors):+.1%}.")
    print(f"{within} of {len(errors)} runs are within the target of 8%.")


if __name__ == "__main__":
    main()
