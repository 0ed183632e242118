"""Runs a training script unchanged, as though `jax.devices()` were the cluster, and prices its step.

This runs the script's code. It allocates no weights and executes no step, and it stops the script when the step
repeats or before it saves a checkpoint. Our flags come first: all that follows SCRIPT, or -m MODULE, is the script's.
The script's own output goes to stderr.

Examples:
  meshlens run --gpus=256 train.py --model=70b --tp=8
  meshlens run --gpus=64 --cluster=b200 -m project.train configs/base.yml
  meshlens run --gpus=256 --vary=tp=1,2,4,8 train.py --tp={tp}
"""

import itertools
import math
import os
import shlex
from dataclasses import dataclass
from typing import Any

from meshlens.options.call import TraceOptions, command
from meshlens.options.compiling import COMPILING, DECLARED, DeclaredOptions
from meshlens.options.declaration import MAX_POINTS, argument, choice, number, option, switch
from meshlens.options.hardware import RUNS_ON, HardwareOptions, gpus_option
from meshlens.render.progress import progress, tell
from meshlens.render.words import counted, hardware_text
from meshlens.roofline.errors import InputError
from meshlens.roofline.hardware.cluster import Cluster
from meshlens.roofline.io import expanded
from meshlens.roofline.workload.rules import check_gpus

from .result import ScriptRun

WHAT = "What to run"
DEFAULT_GPUS = 8


def _parse_varied(text: str, name: str) -> tuple[str, list[str]]:
    key, _, listed = (part.strip() for part in text.partition("="))
    values = [value.strip() for value in listed.split(",")]
    if not key or not all(values):
        raise InputError(f"{name} takes a name and its values, as in {name}=tp=1,2,4, not {text[:80]!r}.")
    return key, list(dict.fromkeys(values))


@dataclass(frozen=True, kw_only=True)
class RunOptions(HardwareOptions, DeclaredOptions, TraceOptions):
    """The options of `run`."""

    SECTIONS = (WHAT, RUNS_ON, DECLARED, COMPILING)

    script: str = argument("The script's file, or its module's name", section=WHAT, required=True)
    args: tuple[str, ...] = argument("The script's own arguments", section=WHAT, repeats=True, takes=str)
    module: bool = switch("The script is a module, as with `python -m`. Also written -m MODULE", section=WHAT)
    vary: tuple[Any, ...] = option(
        "NAME=A,B,...",
        "Run once for each value, put in place of {NAME} in the script's arguments, and rank the steps. Repeatable",
        _parse_varied,
        section=WHAT,
        repeats=True,
    )
    step: str | None = option("FUNCTION", "The step's name (default: the program that repeats)", section=WHAT)
    timeout: float = number("Seconds for the script to reach its step, and for a compile", default="600", section=WHAT)
    gpus: int | None = gpus_option(f"How many the script sees (default: {DEFAULT_GPUS})")
    compiler: str = choice(
        ("host", "cuda"),
        "XLA's partitioner, or its GPU compiler from meshlens[cuda]",
        default="host",
        section=COMPILING,
    )
    no_cache: bool = switch("Neither read nor write compiled results on disk", section=COMPILING)

    def combinations(self) -> list[dict[str, str]]:
        """Returns every choice of one value for each name that is varied."""
        names = [name for name, _ in self.vary]
        for name in names:
            if names.count(name) > 1:
                raise InputError(f"--vary names {name} twice. List all its values in one.")
            if not any(f"{{{name}}}" in each for each in self.args):
                raise InputError(f"--vary has nowhere to put {name}. Write {{{name}}} in the script's arguments.")
        if (runs := math.prod(len(values) for _, values in self.vary)) > MAX_POINTS:
            raise InputError(f"--vary makes {runs:,} runs, past the limit of {MAX_POINTS}. List fewer values.")
        return [dict(zip(names, each, strict=True)) for each in itertools.product(*(each for _, each in self.vary))]


@command(RunOptions)
def run(options: RunOptions) -> ScriptRun:
    """Runs a training script unchanged, as though `jax.devices()` were a cluster, and prices the programs it compiles.

    This runs the script's code, in a process of its own. No weight is allocated, and no step is executed.

    >>> meshlens.run("train.py", "--tp=8", gpus=256).report.step_time_s
    >>> meshlens.run("train.py", "--tp={tp}", gpus=256, vary={"tp": [1, 2, 4, 8]}).variants[0].values
    """
    from meshlens.roofline.target import Target
    from meshlens.sharding.capture.records import Request
    from meshlens.sharding.compiler.compiling import target_of
    from meshlens.sharding.hlo import Declared

    from .runner import Runner

    cluster, gpus = options.hardware(), options.gpus or options.fixed_gpus() or DEFAULT_GPUS
    check_gpus(gpus)
    cluster.topology.check(gpus)
    pricing = Target.of(cluster, options.stack, options.ideal, options.memory_margin)
    target, declared = target_of(options.compiler, cluster.gpu), Declared.of(**options.declared())
    runner = Runner(pricing, target, not options.no_cache, declared)
    request = Request(
        script=_found(options),
        is_module=options.module,
        args=options.args,
        devices=gpus * cluster.gpu.devices,
        device=_device(pricing.cluster),
        step=options.step,
        timeout_s=options.timeout,
    )
    command = " ".join([options.script, *(each if "{" in each else shlex.quote(each) for each in options.args)])
    where, combinations = hardware_text(gpus, cluster), options.combinations()
    if not options.vary:
        tell(f"Running {options.script} on a stand-in for {where}. The losses that it prints are made up.")
        return ScriptRun(command, request.devices, (runner.run(request),))
    doing = f"Running {counted(len(combinations), 'variant')} of {options.script} on a stand-in for {where}"
    with progress(doing, len(combinations)) as finished:
        return ScriptRun(command, request.devices, *runner.vary(request, combinations, finished))


def _found(options: RunOptions) -> str:
    if options.module:
        return options.script
    if not os.path.exists(path := str(expanded(options.script))):
        raise InputError(f"There is no script {options.script[:200]}. Check the path, or name a module with -m.")
    return path


def _device(cluster: Cluster) -> dict[str, Any]:
    """Returns what the script can read from each of its devices."""
    gpu = cluster.gpu
    maker = "" if cluster.topology.kind == "torus" else "NVIDIA " if gpu.compute_capability else "AMD Instinct "
    return {
        "platform": "gpu" if maker else "tpu",
        "device_kind": maker + gpu.name.replace("TPU v7x", "TPU7x"),  # JAX's own name for that one
        "compute_capability": gpu.compute_capability,
        "core_count": gpu.sms,
        "memory_bytes": round(gpu.memory_bytes),
    }
