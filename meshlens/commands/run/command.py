"""Runs a training script unchanged, as though `jax.devices()` were the cluster, and prices its step.

This runs the script's code. It allocates no weights and executes no step. The script is process 0 of a multi-host
job, and its step is all that runs from one update of the weights to the next.
Our flags come first: all that follows SCRIPT, or -m MODULE, is the script's.
The script's own output goes to stderr.

Examples:
  meshlens run --gpus=256 train.py --model=70b --tp=8
  meshlens run --gpus=64 --cluster=b200 -m project.train configs/base.yml
  meshlens run --gpus=256 --vary=tp=1,2,4,8 train.py --tp={tp}
"""

import itertools
import math
import shlex
from dataclasses import dataclass
from typing import Any

from meshlens.options.call import TraceOptions, command
from meshlens.options.compiling import COMPILING, DECLARED, DeclaredOptions, auto_compiler_option, no_cache_option
from meshlens.options.declaration import MAX_POINTS, option, switch
from meshlens.options.hardware import RUNS_ON, HardwareOptions, gpus_option
from meshlens.options.script import PROCESS, WHAT, ScriptOptions
from meshlens.render.progress import progress, tell
from meshlens.render.words import counted, hardware_text
from meshlens.roofline.errors import InputError
from meshlens.roofline.hardware.cluster import Cluster
from meshlens.roofline.hardware.torus import Torus
from meshlens.roofline.units import parse_count
from meshlens.roofline.workload.rules import check_gpus
from meshlens.sharding.capture.records import Machines, Request

from .result import ScriptRun

DEFAULT_GPUS = 8
CHIPS_PER_HOST = 4  # on a TPU board, or in a tray of an NVL72 rack
LARGEST_SINGLE_TPU_HOST = 8  # chips of a v5e or v6e slice
# What JAX calls these chips.
TPU_KINDS = {"TPU v5e": "TPU v5 lite", "TPU v5p": "TPU v5", "TPU v6e": "TPU v6 lite", "TPU v7x": "TPU7x"}
AMD_ARCHITECTURES = {"MI300X": "gfx942", "MI325X": "gfx942", "MI355X": "gfx950"}


def _parse_varied(text: str, name: str) -> tuple[str, list[str]]:
    key, _, listed = (part.strip() for part in text.partition("="))
    values = [value.strip() for value in listed.split(",")]
    if not key or not all(values):
        raise InputError(f"{name} takes a name and its values, as in {name}=tp=1,2,4, not {text[:80]!r}.")
    return key, list(dict.fromkeys(values))


@dataclass(frozen=True, kw_only=True)
class SimulationOptions(ScriptOptions, HardwareOptions):
    """A script, and the cluster that it sees."""

    step: str | None = option("FUNCTION", "The step's name (default: the one that updates the weights)", section=WHAT)
    gpus: int | None = gpus_option(f"How many the script sees (default: {DEFAULT_GPUS})")
    devices_per_process: int | None = option(
        "N", "The script's local devices (default: a host's; 1 for a process a GPU)", parse_count, section=RUNS_ON
    )

    def request(self, gpus: int | None = None) -> Request:
        """Returns the request to run the script on `gpus` chips, by default as many as the options give."""
        gpus = gpus or self.gpus or self.fixed_gpus() or DEFAULT_GPUS
        return Request(
            script=self.script_path(),
            is_module=self.module,
            args=self.args,
            machines=machines_of(self.hardware(), gpus, self.devices_per_process),
            step=self.step,
        )


@dataclass(frozen=True, kw_only=True)
class RunOptions(SimulationOptions, DeclaredOptions, TraceOptions):
    """The options of `run`."""

    SECTIONS = (WHAT, RUNS_ON, PROCESS, DECLARED, COMPILING)

    vary: tuple[Any, ...] = option(
        "NAME=A,B,...",
        "Run once for each value, put in place of {NAME} in the script's arguments, and rank the steps. Repeatable",
        _parse_varied,
        section=WHAT,
        repeats=True,
    )
    strict: bool = switch("Exit 1 if the step does not fit, or if its price is only a lower bound", section=WHAT)
    compiler: str = auto_compiler_option()
    no_cache: bool = no_cache_option()

    def combinations(self) -> list[dict[str, str]]:
        """Returns every choice of one value for each name that is varied."""
        names = [name for name, _ in self.vary]
        for name in names:
            if names.count(name) > 1:
                raise InputError(f"--vary names {name} twice. List all its values in one.")
            if not any(f"{{{name}}}" in word for word in self.args):
                raise InputError(f"--vary has nowhere to put {name}. Write {{{name}}} in the script's arguments.")
        if (runs := math.prod(len(values) for _, values in self.vary)) > MAX_POINTS:
            raise InputError(f"--vary makes {runs:,} runs, past the limit of {MAX_POINTS}. List fewer values.")
        return [dict(zip(names, chosen, strict=True)) for chosen in itertools.product(*dict(self.vary).values())]


@command(RunOptions)
def run(options: RunOptions) -> ScriptRun:
    """Runs a training script unchanged, as though `jax.devices()` were a cluster, and prices the programs it compiles.

    This runs the script's code, in a process of its own. No weight is allocated, and no step is executed.

    >>> meshlens.run("train.py", "--tp=8", gpus=256).report.step_time_s
    >>> meshlens.run("train.py", "--tp={tp}", gpus=256, vary={"tp": [1, 2, 4, 8]}).variants[0].values
    """
    from meshlens.roofline.target import Target
    from meshlens.sharding.capture.process import Launcher
    from meshlens.sharding.compiler.compiling import target_of
    from meshlens.sharding.hlo import Declared

    from .runner import Runner

    cluster, request, combinations = options.hardware(), options.request(), options.combinations()
    target = Target.of(cluster, options.stack, options.ideal, options.memory_margin)
    target_of(options.compiler, cluster.gpu)  # refuses a compiler that cannot serve, before the script runs
    declared = Declared.of(**options.declared())
    machines = request.machines
    where = f"a simulated {hardware_text(machines.devices // machines.devices_per_chip, cluster)}"
    with Launcher(options.launch(), many=len(combinations) > 1) as launcher:
        runner = Runner(launcher, target, options.compiler, not options.no_cache, declared, options.timeout)
        if options.vary:
            doing = f"Running {counted(len(combinations), 'variant')} of {options.script} on {where}"
            with progress(doing, len(combinations)) as finished:
                variants, failures = runner.vary(request, combinations, finished)
        else:
            tell(f"Running {options.script} on {where}. The losses that it prints are made up.")
            variants, failures = (runner.run(request),), {}
    line = " ".join([options.script, *(word if "{" in word else shlex.quote(word) for word in options.args)])
    processes = machines.devices // machines.devices_per_process
    return ScriptRun(line, machines.devices, variants, failures, processes, options.strict)


def machines_of(cluster: Cluster, gpus: int, devices_per_process: int | None = None) -> Machines:
    """Describes a job on `gpus` chips as JAX and XLA would see it.

    XLA gives each NVLink domain a `slice_index` of its own, as it does each TPU slice. A process has a host's devices,
    unless `devices_per_process` says otherwise.
    """
    check_gpus(gpus)
    cluster.topology.check(gpus)
    gpu, topology = cluster.gpu, cluster.topology
    devices = gpus * gpu.devices
    shape: tuple[int, ...] = ()
    if isinstance(topology, Torus):
        shape = topology.slicing(gpus).shape
        chips = math.prod(shape)
        per_host = chips if len(shape) == 2 and chips <= LARGEST_SINGLE_TPU_HOST else math.gcd(chips, CHIPS_PER_HOST)
        per_slice, per_host = chips * gpu.devices, per_host * gpu.devices
        platform, kind, cores = "tpu", TPU_KINDS.get(gpu.name, gpu.name), max(topology.cloud_cores // gpu.devices, 1)
    else:
        in_racks = cluster.words.domain == "rack"
        node = (
            cluster.levels[1].gpus if cluster.words.domain == "pair" else None
        )  # NVLink joins only pairs of its cards
        per_slice = max(size for size in range(1, (node or cluster.usable_domain) + 1) if devices % size == 0)
        per_host = math.gcd(per_slice, CHIPS_PER_HOST) if in_racks else per_slice
        platform, cores = "cuda" if gpu.compute_capability else "rocm", gpu.sms
        kind = f"NVIDIA {gpu.name}" if gpu.compute_capability else f"AMD Instinct {gpu.name}"
    if devices % (devices_per_process or 1):
        raise InputError(f"--devices_per_process={devices_per_process} does not divide the {devices:,} devices.")
    return Machines(
        devices=devices,
        devices_per_process=devices_per_process or per_host,
        devices_per_slice=per_slice,
        platform=platform,  # type: ignore[arg-type]
        device_kind=kind,
        memory_bytes=round(gpu.memory_bytes / gpu.devices),
        compute_capability=gpu.compute_capability or AMD_ARCHITECTURES.get(gpu.name, ""),
        cores=cores,
        slice_shape=shape,
        devices_per_chip=gpu.devices,
    )
