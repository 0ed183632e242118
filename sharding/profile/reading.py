"""From a profile's files to its programs, each with its ledger and its measured step."""

import contextlib
import gzip
import mmap
import re
import tempfile
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np

from meshlens.roofline.errors import InputError
from meshlens.roofline.io import expanded
from meshlens.roofline.ledger import Ledger

from ..compiler.program import CompileError
from ..compiler.workers import run_in_worker
from ..findings.marking import mark_waste
from ..hlo.module import Module
from ..hlo.parser import parse_module
from ..hlo.reading import Reading
from .timing import Busy, Kernels, MeasuredTiming, ProfiledProgram, is_graph
from .xplane import ABSENT, CorruptProfile, Message, Plane, planes

SUFFIXES = (".xplane.pb", ".xplane.pb.gz")
MAX_UNPACKED_BYTES = 2**33

_FIRST_PLANE = re.compile(rb"\n.{1,17}\x12.(/host:|/device:|Task Environment)", re.DOTALL)
_DEVICE = re.compile(r"/device:(GPU|TPU):\d+")
_PROGRAM = re.compile(r"(.*)\((\d+)\)", re.DOTALL)  # as in jit_train_step(3)
_INSTRUCTION = re.compile(r"%?([^\s=]*)")  # a TPU names an event by the whole text of its instruction
_GPU_STATS = ("program_id", "hlo_module", "hlo_op", "correlation_id", "cuda_graph_node_id")
_DERIVED_LINES = (
    "XLA ",
    "Steps",
    "Framework ",
    "TensorFlow ",
    "Source code",
    "Launch Stats",
)  # they repeat the streams

# Field numbers in OpenXLA's hlo.proto and xla_data.proto.
_MODULE = 1
_MODULE_COMPUTATIONS, _MODULE_DEVICE_ASSIGNMENT = 3, 15
_ASSIGNMENT_REPLICAS, _ASSIGNMENT_PARTITIONS = 1, 2
_COMPUTATION_INSTRUCTIONS = 2
_INSTRUCTION_NAME, _INSTRUCTION_DEVICE_LIST = 1, 87
_DEVICE_LIST_IOTA = 2
_IOTA_GROUPS, _IOTA_GROUP_SIZE, _IOTA_DIMENSIONS, _IOTA_PERMUTATION = 1, 2, 3, 4

_NO_GROUPS = re.compile(r"^( *(?:ROOT )?%?([^\s=]+) = .*?replica_groups=)\{\}", re.MULTILINE)


class Chip(NamedTuple):
    """The accelerator that a profile was taken on. What the profile does not say is empty or 0."""

    name: str  # such as `NVIDIA H100 80GB HBM3` or `TPU v6 Lite`
    instruction_set: str = ""  # such as `sm_90` or `gfx942`
    memory_bytes: int = 0
    cores: int = 0


class MeasuredProgram(NamedTuple):
    """One compiled program of a profile."""

    function: str  # as in `jit_train_step`
    ledger: Ledger
    timing: MeasuredTiming


class Profile(NamedTuple):
    """The programs of a profile, costliest first, with what a reader of their figures has to know."""

    chip: Chip
    programs: list[MeasuredProgram]
    notes: list[str]


def profile_files(name: str | Path) -> list[Path]:
    """Returns the profile's file for each host, or none if `name` is no profile.

    `jax.profiler.trace(FOLDER)` writes FOLDER/plugins/profile/TIME/HOST.xplane.pb. Of several, this takes the last.
    """
    path: Path = expanded(name)
    if not path.is_dir():
        return [path] if path.name.lower().endswith(SUFFIXES) or _starts_like_a_profile(path) else []
    for depth in ("", "plugins/profile/*/", "profile/*/", "*/", "*/plugins/profile/*/"):
        files = [file for suffix in SUFFIXES for file in path.glob(f"{depth}*{suffix}") if file.is_file()]
        if files := [file for file in files if not file.name.startswith("._")]:  # macOS adds those to archives
            last = max((file.parent for file in files), key=lambda folder: (folder.name, folder))
            return sorted(file for file in files if file.parent == last)
    return []


def _starts_like_a_profile(path: Path) -> bool:
    with contextlib.suppress(OSError):
        if path.is_file():
            with path.open("rb") as opened:
                return bool(_FIRST_PLANE.match(opened.read(64)))
    return False


def read_profile(
    files: list[Path],
    count: Callable[[Module], Reading],
    on_device: Callable[[str, int], None] = lambda name, total: None,
) -> Profile:
    """Reads the files of one trace, a device at a time.

    Args:
        files: One for each host, as `profile_files` returns them.
        count: `read_module`, with the user's settings.
        on_device: Called after each device, with its name and the number of devices.
    """
    reader = _Reader(count)
    for file in files:
        try:
            with _mapped(file) as data:
                for name, devices in reader.read(planes(data), file):
                    on_device(f"{file.name} {name}", devices * len(files))
        except CorruptProfile:
            raise InputError(
                f"{file} is cut short, or is no profile. Copy it again, and end the trace before the program exits."
            ) from None
    return reader.profile(files[0] if len(files) == 1 else files[0].parent)


@contextlib.contextmanager
def _mapped(file: Path) -> Iterator[mmap.mmap]:
    with contextlib.ExitStack() as stack:
        try:
            if not file.is_file():
                raise InputError(f"There is no file {file}.")
            opened: IO[bytes] = stack.enter_context(file.open("rb"))
            if opened.read(2) == b"\x1f\x8b":
                packed, opened = stack.enter_context(gzip.open(file)), stack.enter_context(tempfile.TemporaryFile())
                while chunk := packed.read(2**20):
                    opened.write(chunk)
                    if opened.tell() > MAX_UNPACKED_BYTES:
                        raise InputError(f"{file} unpacks to over 8 GiB. Trace fewer steps.")
                opened.flush()
            data = stack.enter_context(mmap.mmap(opened.fileno(), 0, access=mmap.ACCESS_READ))
        except InputError:
            raise
        except (EOFError, ValueError, zlib.error, gzip.BadGzipFile):  # mmap refuses an empty file with ValueError
            raise CorruptProfile from None
        except OSError as error:
            raise InputError(f"Cannot read {file}: {error.strerror}.") from None
        yield data


@dataclass
class _Reader:
    """Gathers each program's timings, over the devices of all hosts."""

    count: Callable[[Module], Reading]
    chip: Chip | None = None
    has_hlo: bool = False
    shortened: bool = False
    programs: dict[str, ProfiledProgram | str] = field(default_factory=dict)  # or why it cannot be read
    timings: dict[str, list[MeasuredTiming]] = field(default_factory=lambda: defaultdict(list))
    unread_s: dict[str, float] = field(default_factory=lambda: defaultdict(float))
    total_s: float = 0.0

    def read(self, all_planes: list[Plane], file: Path) -> Iterator[tuple[str, int]]:
        """Adds one host's devices, and yields after each its name and their number."""
        if not any(plane.name.startswith(("/host:", "/device:")) for plane in all_planes):
            raise InputError(f"{file} is no profile. Name the .xplane.pb that jax.profiler.trace wrote, or its folder.")
        tables = (plane for plane in all_planes if plane.name == "/host:metadata")
        protos = {name: proto for plane in tables for name, proto in plane.attachments("Hlo Proto")}
        self.has_hlo |= bool(protos)
        devices = [plane for plane in all_planes if _DEVICE.fullmatch(plane.name) and plane.lines]
        for plane in devices:
            self.chip = self.chip or _chip(plane)
            by_program, busy, shortened = (_tpu_kernels if "TPU" in plane.name else _gpu_kernels)(plane)
            self.shortened |= shortened
            names = {key: match[0] for match in map(_PROGRAM.fullmatch, protos) if match for key in match.groups()}
            for number, kernels in by_program:
                name = names.get(number, "")
                seconds = float(np.sum(kernels.end_ns - kernels.start_ns)) / 1e9
                self.total_s += seconds
                if isinstance(program := self._program(name, protos[name]) if name else None, ProfiledProgram):
                    self.timings[name].append(program.timing(kernels, busy))
                else:
                    self.unread_s[name] += seconds
            yield plane.name, len(devices)

    def _program(self, name: str, proto: Message) -> ProfiledProgram | str:
        if name not in self.programs:
            try:
                module, starts = _read_proto(proto)
                reading = self.count(module)
            except CompileError as error:
                advice = "Install the version of JAX that took the profile."
                self.programs[name] = f"This jaxlib cannot read its HLO ({str(error).rstrip('.')}). {advice}"
            except InputError as error:
                self.programs[name] = error.message
            else:
                ledger = replace(mark_waste(module, reading), own_program=True)
                self.programs[name] = ProfiledProgram(module, reading.program, ledger, starts)
        return self.programs[name]

    def _left_out(self, name: str) -> str:
        share = f"{self.unread_s[name] / self.total_s:.0%} of the kernels' time"
        if not name:
            return f"{share} is left out: it is XLA's autotuning during a compile, or a program whose HLO is missing."
        return f"{name}, with {share}, is left out. {self.programs[name]}"

    def profile(self, origin: Path) -> Profile:
        """Returns what has been gathered, or raises `InputError` if that holds no step."""
        if not self.chip:
            raise InputError(
                f"{origin} has no kernels of a GPU or a TPU, so it is from a CPU or the devices were not traced. Trace "
                "the step on its accelerator, and call block_until_ready before the trace ends."
            )
        if not self.has_hlo:
            raise InputError(
                f"{origin} holds no HLO, so there is nothing to price. Trace again with jax.profiler.trace, and leave "
                "ProfileOptions.enable_hlo_proto on."
            )
        unread = sorted(self.unread_s, key=self.unread_s.__getitem__, reverse=True)
        notes = [self._left_out(name) for name in unread if self.unread_s[name] > 0.01 * self.total_s]
        if not self.timings:
            why = notes[0] if notes else "Trace a few whole steps of a jitted function."
            raise InputError(f"{origin} has no step to explain. {why}")
        if self.shortened:
            notes.append("The trace is very long, so only the last million kernels of each stream were read.")
        programs = [
            MeasuredProgram(name.rpartition("(")[0], program.ledger, MeasuredTiming.mean(self.timings[name]))
            for name, program in self.programs.items()
            if isinstance(program, ProfiledProgram)
        ]
        programs.sort(key=lambda program: -program.timing.step_s * program.timing.steps)
        return Profile(self.chip, programs, notes)


def _chip(plane: Plane) -> Chip:
    def number(stat: str) -> int:
        return value if isinstance(value := plane.stats.get(stat), int) else 0

    name = str(plane.stats.get("gpu_device_name") or plane.stats.get("device_type_string") or "")
    major, minor = number("compute_cap_major"), number("compute_cap_minor")
    instruction_set = f"sm_{major}{minor}"
    if str(plane.stats.get("device_vendor")) == "AMD":  # its last digit is not recorded
        instruction_set = "gfx942" if (major, minor) == (9, 4) else f"gfx{major}{minor}0"
    return Chip(name, instruction_set if major else "", number("memory_size"), number("core_count"))


def _labelled(*columns: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Numbers the distinct rows in the order in which they first occur. Returns each row's number, and those firsts."""
    key = np.zeros(len(columns[0]), np.int64)
    for column in columns:
        values, codes = np.unique(column, return_inverse=True)
        _, firsts, key = np.unique(key * len(values) + codes, return_index=True, return_inverse=True)
    return np.argsort(np.argsort(firsts))[key], np.sort(firsts)


def _gpu_kernels(plane: Plane) -> tuple[list[tuple[str, Kernels]], Busy, bool]:
    """Returns each program's number and kernels, when the GPU was busy, and whether early kernels were left out."""
    streams = [line for line in plane.lines if not line.name.startswith(_DERIVED_LINES)]
    events, shortened = plane.events(streams, _GPU_STATS)
    program, function, instruction, launch, node = events.stats.T
    program = np.where(program == ABSENT, function, program)
    order = np.lexsort((events.start_ns, launch, program))
    order = order[(program[order] != ABSENT) & (instruction[order] != ABSENT)]
    graphs = [code for code in np.unique(instruction).tolist() if is_graph(plane.text(code))]
    by_program = []
    for own in np.split(order, np.flatnonzero(np.diff(program[order])) + 1) if order.size else ():
        # The kernels of a graph share one launch. Where its nodes have no ids, their places in it tell them apart.
        place = np.arange(len(own)) - np.searchsorted(launch[own], launch[own])
        in_graph = np.where(node[own] == ABSENT, place, node[own]) * np.isin(instruction[own], graphs)
        label, firsts = _labelled(events.name[own], instruction[own], in_graph)
        labels = [(plane.text(events.name[first]), plane.text(instruction[first])) for first in own[firsts]]
        kernels = Kernels(events.start_ns[own], events.end_ns[own], label, labels)
        by_program.append((plane.text(program[own[0]]), kernels))
    return by_program, Busy(events.start_ns, events.end_ns), shortened


def _tpu_kernels(plane: Plane) -> tuple[list[tuple[str, Kernels]], Busy, bool]:
    """Returns the same for a TPU, which has one line for the runs of programs and one for their instructions."""
    runs, _ = plane.events(line for line in plane.lines if line.name == "XLA Modules")
    events, shortened = plane.events(line for line in plane.lines if line.name == "XLA Ops")
    traced = runs.start_ns >= (events.start_ns.min() if shortened else -np.inf)
    by_program = []
    for code in np.unique(runs.name[traced]).tolist():
        began_ns, ended_ns = (np.sort(column[traced & (runs.name == code)]) for column in runs[:2])
        run = np.searchsorted(began_ns, events.start_ns, side="right") - 1
        own = np.flatnonzero((run >= 0) & (events.start_ns < ended_ns[run]))
        own = own[np.argsort(events.start_ns[own], kind="stable")]
        if own.size and (match := _PROGRAM.fullmatch(plane.text(code))):
            label, firsts = _labelled(events.name[own])
            names = [_INSTRUCTION.findall(plane.text(name))[0] for name in events.name[own[firsts]]]
            labels = list(zip(names, names, strict=True))
            kernels = Kernels(events.start_ns[own], events.end_ns[own], label, labels, began_ns)
            by_program.append((match[2], kernels))
    return by_program, Busy(events.start_ns, events.end_ns), shortened


def _read_proto(proto: Message) -> tuple[Module, dict[str, str]]:
    """Returns an `HloProto`'s module, and the start of each asynchronous instruction by that instruction's name.

    Raises `CompileError` if jaxlib cannot read it.
    """
    module = next(proto.children(_MODULE), proto)
    text, starts = run_in_worker(_hlo_text, bytes(module))
    header, newline, body = text.partition("\n")
    # The numbers of devices belong to a module's config, which is not stored.
    assignment = dict(next(module.children(_MODULE_DEVICE_ASSIGNMENT), ()))
    for key, number in (("replica_count", _ASSIGNMENT_REPLICAS), ("num_partitions", _ASSIGNMENT_PARTITIONS)):
        if isinstance(count := assignment.get(number), int) and count > 1 and f"{key}=" not in header:
            header += f", {key}={count}"
    if "replica_groups={}" in body:
        groups = {starts.get(name, name): text for name, text in _older_groups(module).items()}
        body = _NO_GROUPS.sub(lambda match: match[1] + groups.get(match[2], "{}"), body)
    return parse_module(header + newline + body), starts


def _hlo_text(module_proto: bytes) -> tuple[str, dict[str, str]]:
    """Runs in a worker, since jaxlib ends the process on some modules."""
    from jaxlib import _hlo  # type: ignore[attr-defined]

    module = _hlo.HloModule.from_serialized_hlo_module_proto(module_proto)
    instructions = (instruction for computation in module.computations() for instruction in computation.instructions())
    starts = (instruction for instruction in instructions if instruction.opcode == _hlo.HloOpcode.kAsyncStart)
    return module.to_string(), {start.async_wrapped_root().name: start.name for start in starts}


def _older_groups(module: Message) -> dict[str, str]:
    """Returns the replica groups that are stored as XLA did until 2025, by the names of their instructions.

    jaxlib no longer knows that field, and prints `{}`, which would mean one group of all devices.
    """
    groups = {}
    for computation in module.children(_MODULE_COMPUTATIONS):
        for instruction in computation.children(_COMPUTATION_INSTRUCTIONS):
            for devices in instruction.children(_INSTRUCTION_DEVICE_LIST):
                for iota in devices.children(_DEVICE_LIST_IOTA):
                    count, size, dimensions, permutation = (
                        ",".join(map(str, iota.numbers(field)))
                        for field in (_IOTA_GROUPS, _IOTA_GROUP_SIZE, _IOTA_DIMENSIONS, _IOTA_PERMUTATION)
                    )
                    name = str(next(instruction.children(_INSTRUCTION_NAME), ""))
                    groups[name] = f"[{count},{size}]<=[{dimensions}]T({permutation})"
    return groups
