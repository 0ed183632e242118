"""Finds HLO text in files and dump folders, and the hardware that it was compiled for."""

import gzip
import math
import re
import zlib
from dataclasses import dataclass
from io import BufferedIOBase
from pathlib import Path

from meshlens.roofline.errors import InputError
from meshlens.roofline.io import decode, expanded
from meshlens.roofline.units import show_bytes

from .module import Module
from .parser import HOW_TO_DUMP, module_names
from .syntax import MAX_TEXT_BYTES, check_lines

_GZIP_MAGIC = b"\x1f\x8b"
_TEXT_SUFFIX = re.compile(r"\.(?:txt|hlo)(?:\.gz)?$")
_MODULE_NUMBER = re.compile(r"module_\d+\.[^.]*")
_HEAD_BYTES = 65536
_PIECE_BYTES = 2**22
# The stages of one module, from the most to the least telling. A host compiler's final program is not a GPU's: it has
# wider types and the host's fusions, so the module just after partitioning comes before it.
_STAGES = (
    r"(?<!cpu_)after_optimizations\.",
    r"after_spmd[-_]partition",
    r"cpu_after_optimizations\.",
    r"before_optimizations\.",
    r"",
)
_PRODUCTS = (b"dot(", b" convolution(", b"__cublas$", b"__cudnn$", b"__onednn$", b'"te_', b"triton", b"mosaic")
_COLLECTIVES = (b" all-reduce", b" all-gather", b" reduce-scatter", b"all-to-all", b" collective-permute")
_NAMED = 3  # of the modules that were not read
# Only the CPU compiler writes these. A GPU's makes every dot a kernel, and marks its collectives.
_CPU_MARKS = ("outer_dimension_partitions", "__onednn$", "__ynn", "__xnn")
_GPU_MARKS = ("__cublas$", "operation_queue_id", "collective_backend_config")
_NEVER_BARE_ON_GPU = frozenset({"dot", "all-gather", "all-reduce", "all-to-all"})
_SIDE_FILES = ("gpu_target_config.pbtxt", "target_arguments.txt", "topology.textproto")
_SIDE_FILE_BYTES = 65536
_GPU_NAME = re.compile(r'device_description_str: *"([^"\n]{1,80})"')
_INSTRUCTION_SET = re.compile(r"(?<![a-z])(?:sm_\d+\.?\d[af]?|gfx\d[\da-f]{2,3})(?![a-z\d])")
_TPU_VERSION = re.compile(r"TPU_VERSION_(\w+)")
_TPUS = {"PUFFERFISH": "TPU v4", "VIPERFISH": "TPU v5", "GHOSTLITE": "TPU v6 lite", "6acc60406": "TPU7x"}


def load_text(path: str | Path) -> tuple[str, tuple[str, ...]]:
    """Returns the HLO text in a file, a gzip file or a dump folder, and notes on how it was chosen.

    Raises `InputError` if the path cannot be read, is binary or is too large.
    """
    path = expanded(path)
    try:
        file, notes = _main_module(path) if path.is_dir() else (path, ())
        too_large = file.stat().st_size > MAX_TEXT_BYTES
        raw = b"" if too_large else _read(file, MAX_TEXT_BYTES + 1)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    if too_large or len(raw) > MAX_TEXT_BYTES:
        raise InputError(f"{file} is over the limit of {show_bytes(MAX_TEXT_BYTES)} of text. Check that it is HLO.")
    try:
        text = decode(raw, file)
    except InputError:
        raise InputError(f"{file} is a binary file, not HLO text. {HOW_TO_DUMP}") from None
    names = [name[:60] for name in module_names(text)]
    if len(names) > 1:
        notes += (
            f"{file.name} holds {len(names)} modules. Only the first, {names[0]}, was read: to read "
            f"{_some(names[1:])}, put it in a file of its own.",
        )
    return text, notes


def _some(names: list[str]) -> str:
    return " or ".join([*names[:_NAMED], "another"] if len(names) > _NAMED else names)


def _read(path: Path, limit_bytes: int) -> bytes:
    with path.open("rb") as file:
        try:
            return _read_lines(
                gzip.GzipFile(fileobj=file) if file.peek(2).startswith(_GZIP_MAGIC) else file, limit_bytes
            )
        except (EOFError, gzip.BadGzipFile, zlib.error):
            raise InputError(f"{path} is a truncated or damaged gzip file. Compress or copy it again.") from None


def _read_lines(file: BufferedIOBase, limit_bytes: int) -> bytes:
    """Reads piece by piece, so that a small archive of countless lines is refused before it is unpacked."""
    pieces, lines = [], 0
    while piece := file.read(min(limit_bytes, _PIECE_BYTES)):
        pieces.append(piece)
        limit_bytes, lines = limit_bytes - len(piece), lines + piece.count(b"\n")
        check_lines(lines)
    return b"".join(pieces)


def _main_module(folder: Path) -> tuple[Path, tuple[str, ...]]:
    """The best stage of each module, and of those the likeliest step: a run also compiles many small programs."""
    stages: dict[tuple[Path, str], list[Path]] = {}
    for file in _text_files(folder):
        stages.setdefault((file.parent, _module_of(file)), []).append(file)
    best = list(filter(None, map(_best_stage, stages.values())))
    if not best:
        raise InputError(f"The folder {folder} holds no HLO text. {HOW_TO_DUMP}")
    main, *others = sorted(best, key=_likeness_to_a_step, reverse=True)
    note = f"Read {main.relative_to(folder)} from the folder"
    if others:
        names = [_module_of(file) for file in others]
        note += f", the main one of {len(best)} modules there. Name a file to read {_some(names)}"
    return main, (f"{note}.",)


def _module_of(file: Path) -> str:
    number = _MODULE_NUMBER.match(file.name)
    return number[0] if number else file.name


def _likeness_to_a_step(file: Path) -> tuple[bool, bool, bool, int, str]:
    """Size alone misleads: drawing the first weights is a longer program than a step that scans over its layers."""
    text = _read(file, MAX_TEXT_BYTES).replace(b"\0", b"")
    multiplies, communicates = (any(mark in text for mark in marks) for marks in (_PRODUCTS, _COLLECTIVES))
    return multiplies, not re.search(r"[._]init", file.name), communicates, file.stat().st_size, file.name


def _text_files(folder: Path) -> list[Path]:
    """Those in the folder or, when it has none, one level down, where a run with several hosts puts them."""
    for pattern in ("*", "*/*"):
        files = [file for file in folder.glob(pattern) if _TEXT_SUFFIX.search(file.name) and file.is_file()]
        if files := [file for file in files if not file.name.startswith(".")]:
            return files
    return []


def _best_stage(files: list[Path]) -> Path | None:
    latest_first = sorted(files, reverse=True)
    ranked = (file for stage in _STAGES for file in latest_first if re.search(stage, file.name))
    return next((file for file in ranked if b"HloModule" in _read(file, _HEAD_BYTES).replace(b"\0", b"")), None)


# Which hardware a module was compiled for, as far as it and the files beside it say.


@dataclass(frozen=True)
class Backend:
    """The hardware that a dump names. What it does not say is an empty string."""

    platform: str = ""  # `gpu`, `tpu` or `cpu`
    device: str = ""  # such as `NVIDIA H100 80GB HBM3`, `sm_90a`, `gfx942` or `TPU v6 lite`
    topology: str = ""  # a TPU slice's chips along each axis, such as `4x4x8`


def platform_of(module: Module) -> str:
    """Returns `gpu`, `tpu` or `cpu` for a compiler's final program, and an empty string for an earlier stage."""
    if not module.scheduled:
        return ""
    if any(":T(" in text for text in module.attributes.values()):  # tiled layouts
        return "tpu"
    if any(mark in instruction.attribute_text for instruction in module.entry.instructions for mark in _GPU_MARKS):
        return "gpu"
    marked = any(mark in instruction.attribute_text for instruction in module.instructions() for mark in _CPU_MARKS)
    return (
        "cpu"
        if marked or any(instruction.opcode in _NEVER_BARE_ON_GPU for instruction in module.entry.instructions)
        else "gpu"
    )


def dump_target(path: str | Path, module: Module) -> Backend:
    """Returns the hardware of the dump at `path`, a file or a folder, from which `module` was read.

    The text shows only the platform. XLA names the chip in the file's name, and in small files beside it.
    """
    path = expanded(path)
    if path.is_dir():
        files = [*path.glob("*"), *path.glob("*/*")]
    else:
        number = re.match(r"module_\d+\.", path.name)
        files = [path, *path.parent.glob(f"{number[0]}*")] if number else [path]
    described = "\n".join(_first_with(suffix, files) for suffix in _SIDE_FILES)
    if version := _TPU_VERSION.search(described):
        lite = " lite" if version[1] == "VIPERFISH" and '"lite"' in described else ""
        return Backend("tpu", _TPUS.get(version[1], "") + lite, _slice_shape(described))
    if gpu := _GPU_NAME.search(described):
        return Backend("gpu", gpu[1])
    if instruction_set := _INSTRUCTION_SET.search(" ".join(sorted(file.name for file in files))):
        return Backend("gpu", instruction_set[0].replace(".", ""))
    return Backend(platform_of(module))


def _first_with(suffix: str, files: list[Path]) -> str:
    if not (file := min((file for file in files if file.name.endswith(suffix) and file.is_file()), default=None)):
        return ""
    with file.open(errors="replace") as opened:
        return opened.read(_SIDE_FILE_BYTES)


def _slice_shape(described: str) -> str:
    """A slice is a grid of hosts, each with a grid of chips."""
    grids = [re.search(rf"\b{key}:? *\{{([^}}]*)", described) for key in ("chips_per_host_bounds", "host_bounds")]
    bounds = [dict(re.findall(r"([xyz]): *(\d{1,4})", grid[1])) for grid in grids if grid]
    if len(bounds) < len(grids):
        return ""
    x, y, z = (math.prod(int(bound.get(axis, 1)) for bound in bounds) for axis in "xyz")
    return f"{x}x{y}" if z == 1 else f"{x}x{y}x{z}"


def backend_notes(module: Module) -> tuple[str, ...]:
    """Returns a note if the module is the final program of the TPU or the CPU compiler."""
    notes = {
        "tpu": "This module was compiled for a TPU, so its fusions, memory and schedule hold on TPUs only.",
        "cpu": "This looks like the CPU compiler's final program, which widens bf16 to f32 and has no reduce-scatter "
        "or overlap: bytes and times can be several times a GPU's. Use `meshlens.analyze`, or dump again with "
        "--xla_dump_hlo_pass_re=spmd-partitioning.",
    }
    platform = platform_of(module)
    return (notes[platform],) if platform in notes else ()
