"""The interface of a trainer: which models and layouts it runs, how a run is launched, and how its config is read."""

import math
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, fields, replace
from functools import cache
from operator import attrgetter
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from meshlens.roofline.errors import InputError
from meshlens.roofline.hardware.cluster import Cluster
from meshlens.roofline.workload.job import Job
from meshlens.roofline.workload.layout import AXES, Layout
from meshlens.roofline.workload.models import PRESETS, Model, load_model
from meshlens.roofline.workload.rules import Rule

from .settings import Settings, text_of, trainer_data

if TYPE_CHECKING:
    from .command_line import Command


NODE_GPUS, RACK_NODE_GPUS = 8, 4  # the most GPUs in a server, and those in one tray of an NVL72 rack


def between_domains(cluster: Cluster, mesh: dict[str, int]) -> dict[str, int]:
    """Returns each mesh axis's factor across nodes or TPU slices. The inner axes fill a node first."""
    placement = cluster.place(mesh)
    if physical := placement.physical_axes():
        return {axis: physical.get(axis, {}).get("slices", 1) for axis in mesh}
    between, room = {}, int(placement.per_domain)
    for axis in reversed(mesh):
        inside = math.gcd(mesh[axis], room)
        between[axis], room = mesh[axis] // inside, room // inside
    return between


class Run(NamedTuple):
    """A job with its cluster and its layout. Rules also take one whose layout is a whole grid of them."""

    job: Job
    cluster: Cluster
    layout: Layout

    @property
    def on_tpus(self) -> bool:
        """Whether the cluster is one of TPUs."""
        return self.cluster.topology.kind == "torus"

    @property
    def overlaps_tp(self) -> bool:
        """Whether `tp_overlap` is on and has an effect, which takes sequence parallelism."""
        return bool(self.layout.tp_overlap and self.layout.sp and self.layout.tp > 1)

    @property
    def torchrun(self) -> tuple[str, ...]:
        """The launcher of a PyTorch trainer, with its node counts."""
        gpus, domain = self.layout.gpus, self.cluster.domain
        used = int(self.cluster.place(self.layout.mesh).per_domain)
        per_node = math.gcd(gpus, RACK_NODE_GPUS if domain > NODE_GPUS else used if domain > 1 else NODE_GPUS)
        return "torchrun", f"--nnodes={gpus // per_node}", f"--nproc_per_node={per_node}"


@dataclass(frozen=True, kw_only=True)
class Launch:
    """How to start a run.

    Attributes:
        trainer: The trainer's name, or "jax" for a program of the user's own.
        version: The version of the trainer that `args` are for.
        program: The words of the command that come before `args`.
        args: The trainer's arguments, one for each word of the command, with no quotes.
        environment: The variables to set.
        code: For a program of the user's own, Python that builds the mesh, the specs and the remat policy.
        files: The text of each file that the command needs in its working directory, by name.
        unset: The parts of a user's own run that no launch can set, such as a model that the trainer does not ship.
        caveats: Each setting that the trainer runs otherwise than it is priced, with how.
    """

    trainer: str
    version: str = ""
    program: tuple[str, ...] = ()
    args: tuple[str, ...] = ()
    environment: dict[str, str] = field(default_factory=dict)
    code: str = ""
    files: dict[str, str] = field(default_factory=dict)
    unset: tuple[str, ...] = ()
    caveats: tuple[str, ...] = ()


# These settings have an effect only on a mesh with this axis.
_NEEDS_AXIS = {"schedule": "pp", "virtual": "pp", "cp_kind": "cp", "sp": "tp", "tp_overlap": "tp"}


@dataclass(frozen=True, kw_only=True)
class Given:
    """What is known of a run before its configuration is read. Each value overrides the configuration's own.

    Attributes:
        cluster_stated: Whether the user or the script's launcher chose `cluster`. If not, the keys may name another.
        gpus: The count that the user or the script's launcher gives.
        usual_gpus: The count to take if nothing gives one.
    """

    cluster: Cluster
    cluster_stated: bool = True
    usual_gpus: int
    gpus: int | None = None
    model: Model | None = None
    seq_len: int | None = None
    batch: int | None = None

    def gpus_for(self, multiple: int) -> int:
        """Returns the given count or, if there is none, the usual one raised until `multiple` divides it."""
        return self.gpus or math.lcm(self.usual_gpus, multiple)


class ParsedConfig(NamedTuple):
    """A configuration in our terms: the keywords of its `Job`, and the settings of its `Layout`."""

    job: dict[str, Any]
    layout: dict[str, Any]
    cluster: Cluster
    gpus_stated: bool


Rules = Callable[[Run], Iterable[Rule]]


@dataclass(frozen=True, kw_only=True)
class TrainerSpec:
    """A training program that users launch.

    Attributes:
        name: Its name in `--trainer`.
        title: Its name in a sentence.
        version: The version that its arguments are written for.
        stack: The stack that prices its runs.
        job_values: For fields of a `Job`, the only values that it has.
        job_problem: Says why it cannot run a job whatever the layout, with the fix, or returns "".
        unwritable: Returns the parts of a job that the trainer may well run, and that we cannot write a launch for.
        values: For settings of a `Layout`, the only values that it has, plainest first.
        offered: The values that a search tries, where those are fewer or need listing.
        limits: The rules without which it refuses to start.
        caveats: The rules without which it runs, but not as priced. A search keeps to these unless a key is pinned.
        write: Returns a run's launch.
        signature: Matches a word of a command that launches it.
        suffixes: Those of its configuration files, which `file_signature` tells by their text.
        from_file: Reads such a file.
        from_command: Reads a command, with the files that it names. It returns None for one that trains nothing.
        read: Translates what either has read.
    """

    name: str
    title: str
    version: str
    stack: str
    job_values: Mapping[str, tuple[Any, ...]]
    job_problem: Callable[[Job, Cluster], str]
    unwritable: Callable[[Job, Cluster], tuple[str, ...]]
    values: Mapping[str, tuple[Any, ...]]
    offered: Mapping[str, tuple[Any, ...]]
    limits: Rules
    caveats: Rules
    write: Callable[[Run], Launch]
    signature: re.Pattern[str]
    suffixes: tuple[str, ...] = ()
    file_signature: re.Pattern[str] | None = None
    from_file: Callable[[Path], Settings] | None = None
    from_command: Callable[["Command"], Settings | None]
    read: Callable[[Settings, Given], ParsedConfig]

    @property
    def searched(self) -> dict[str, tuple[Any, ...]]:
        """The values that a search tries, for each setting where they are not the usual ones."""
        return {key: values for key, values in {**self.values, **self.offered}.items() if key != "sp"}

    def search_rules(self, cluster: Cluster, job: Job, layouts: Layout) -> Iterator[Rule]:
        """Yields the rules for a search. A limit has no key, so no pin lifts it, and all that it finds can start."""
        run = Run(job, cluster, layouts)
        yield from (rule._replace(key="") for rule in self._limits(run))
        yield from self.caveats(run)

    def check_job(self, job: Job, cluster: Cluster) -> None:
        """Raises if the trainer cannot run this job on this cluster in any layout."""
        for key, values in self.job_values.items():
            if (value := getattr(job, key)) not in values:
                choices = ", ".join(map(text_of, values))
                raise InputError(f"{self.title} has no --{key}={value}, only {choices}. {self._way_out}")
        if 0 < job.model.positions < job.seq_len:
            raise InputError(
                f"{job.model.name} has {job.model.positions:,} learned positions. Lower --seq_len to that."
            )
        if problem := self.job_problem(job, cluster):
            raise InputError(f"{self.title} {problem}")

    def check_writable(self, job: Job, cluster: Cluster) -> None:
        """Raises if a launch would start another job than this one."""
        if parts := self.unwritable(job, cluster):
            raise InputError(
                f"No launch of {self.title} {self.version} gives {job.model.name} with {', '.join(parts)}. "
                f"{self._way_out}"
            )

    def check_values(self, pins: Mapping[str, Iterable[Any]]) -> None:
        """Raises if the trainer has none of the values to which a setting is pinned."""
        for key, pinned in pins.items():
            if key in self.values and not set(pinned) & set(self.values[key]):
                self._refuse(f"{key}={'|'.join(map(_written, pinned))}: it has only {self._choices(key)}")

    def check_layout(self, run: Run, pinned: Collection[str]) -> None:
        """Raises for a limit that a layout breaks: by choice one about its mesh, or about a `pinned` setting."""
        if broken := [rule for rule in self._limits(run) if not rule.holds]:
            self._refuse(_explained(min(broken, key=lambda rule: rule.key not in (*AXES, *pinned)), run.layout))

    def departures(self, run: Run) -> tuple[str, ...]:
        """Returns each rule that a layout breaks, limit or caveat, as its setting and the reason."""
        rules = [*self._limits(run), *self.caveats(run)]
        return tuple(_explained(rule, run.layout) for rule in rules if not rule.holds)

    def _limits(self, run: Run) -> Iterator[Rule]:
        for key, values in self.values.items():
            idle = getattr(run.layout, _NEEDS_AXIS[key]) == 1 if key in _NEEDS_AXIS else False
            value = getattr(run.layout, key)
            among = value in values if key == "order" else np.isin(value, values)
            yield Rule(among | idle, key, lambda key=key: f"it has only {self._choices(key)}")  # type: ignore[misc]
        yield from self.limits(run)

    def _choices(self, key: str) -> str:
        return ", ".join(map(_written, self.values[key]))

    def _refuse(self, what: str) -> None:
        raise InputError(f"{self.title} cannot run {what}. {self._way_out}")

    @property
    def _way_out(self) -> str:
        return f"Change that, or price it with --stack={self.stack} and no trainer."


def effective(settings: Mapping[str, Any], model: Model) -> dict[str, Any]:
    """Returns a layout's settings without those that have no effect on its mesh and model."""
    idle = {key for key, axis in _NEEDS_AXIS.items() if settings.get(axis, 1) == 1}
    if math.prod(settings.get(axis, 1) for axis in ("dp", "fsdp", "cp")) == 1:
        idle.add("zero")
    if not settings.get("sp"):
        idle.add("tp_overlap")
    if not model.experts:
        idle |= {"ep", "etp"}
    return {key: value for key, value in settings.items() if key not in idle}


def needs_gpus(cluster: Cluster) -> str:
    """Returns the problem that a trainer for GPUs has with `cluster`, if any."""
    return "does not run on TPUs. Use --trainer=maxtext." if cluster.topology.kind == "torus" else ""


def offload_of(**offloaded: bool) -> str:
    """Returns a layout's `offload`, given whether each of `optimizer`, `master` and `activations` is on the host."""
    return "+".join(part for part, on_host in offloaded.items() if on_host) or "none"


def layout_text(settings: Mapping[str, Any]) -> str:
    """Returns settings as `--layout` takes them."""
    plain = dict.fromkeys(AXES, 1) | {"order": AXES}
    return ",".join(f"{key}={_written(value)}" for key, value in settings.items() if value != plain.get(key))


def _written(value: object) -> str:
    return "+".join(value) if isinstance(value, tuple) else text_of(value)


def _explained(rule: Rule, layout: Layout) -> str:
    return f"{rule.key}={_written(getattr(layout, rule.key))}: {rule.why()}"


# The models that trainers know by name, in our dimensions.

# Each dimension, and what it is compared by. A pattern can be written in several ways.
_COMPARED = {field.name: field.name for field in fields(Model) if field.compare and field.name != "name"}
_COMPARED |= {"attention_pattern": "attention_kinds", "mlp_pattern": "mlp_kinds"}
_shape = attrgetter(*_COMPARED.values())


@cache
def known_models() -> dict[str, Model]:
    """Returns our presets, then the other models that a trainer ships, by our names for them."""
    specs = {name: name for name in PRESETS} | trainer_data("models")["shapes"]
    return {name: replace(load_model(spec), name=name) for name, spec in specs.items()}


def changed(model: Model, dimensions: dict[str, Any]) -> Model:
    """Returns `model` with other `dimensions`. Its windows keep their share of the layers."""
    changes = {key: value for key, value in dimensions.items() if value != getattr(model, key)}
    if "layers" in changes:
        changes["window_layers"] = round(model.window_layers / model.layers * changes["layers"])
    return recognized(replace(model, name=f"{model.name} (modified)", **changes)) if changes else model


def shipped_models(trainer: str) -> dict[str, Model]:
    """Returns the models that a trainer ships, by its names for them."""
    return {theirs: known_models()[ours] for theirs, ours in trainer_data("models")[trainer].items()}


def recognized(model: Model) -> Model:
    """Returns the known model of this shape, so that it has its usual name, or else `model` itself."""
    return _by_shape().get(_shape(model), model)


@cache
def _by_shape() -> dict[tuple[Any, ...], Model]:
    return {_shape(model): model for model in reversed(known_models().values())}


def differences(model: Model, other: Model) -> dict[str, Any]:
    """Returns the dimensions of `model` that `other` does not share."""
    pairs = zip(_COMPARED, _shape(model), _shape(other), strict=True)
    return {key: getattr(model, key) for key, ours, theirs in pairs if ours != theirs}


def unset_dimensions(model: Model, written: Model) -> tuple[str, ...]:
    """Returns, as `key=value`, what a launch that builds the model `written` leaves out of `model`."""
    return tuple(f"{key}={text_of(value)}" for key, value in differences(model, written).items() if value != "")
