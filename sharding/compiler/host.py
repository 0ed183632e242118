"""The host route: XLA's partitioner, run by the CPU compiler and stopped before it changes dtypes or fuses."""

import re
import tempfile
from pathlib import Path

import jax

from . import xla
from .program import Compiled, CompileError, Program, first_line
from .workers import worker_log


def partition(program: Program) -> Compiled:
    """Splits the program over its devices, and returns one device's module. Only a worker can call this."""
    try:
        text = without_stop(dump(program, stop=True))
    except CompileError:
        text = dump(program, stop=False)  # slower, but it does not depend on where XLA stops
    return Compiled.of(program, text, worker_log())


def dump(program: Program, *, stop: bool) -> str:
    """Returns the module just after partitioning. What goes wrong later, in passes for CPUs, does not matter.

    With `stop`, a call is added that ends the compile there, and the module still holds it.
    """
    pipeline, last_pass = (
        ("spmd-partitioner", "spmd-partitioning") if program.devices > 1 else ("sharding-removal", "dce")
    )
    problem = "it wrote no module"
    with tempfile.TemporaryDirectory() as folder:
        flags = program.options | {"xla_dump_to": folder, "xla_dump_hlo_pass_re": last_pass}
        flags["xla_dump_hlo_pipeline_re"] = pipeline
        flags["xla_disable_hlo_passes"] = "strip-memory-placement-annotations,verifier,hlo-verifier"
        try:
            xla.compile_on_host(program, flags, stop=stop)
        except jax.errors.JaxRuntimeError as error:
            problem = str(error)
        for path in Path(folder).glob(f"*.after_{last_pass}.*.txt"):
            return path.read_text()
    raise CompileError(first_line(f"XLA cannot partition the program: {problem}"))


def without_stop(text: str) -> str:
    """Returns the module less its last result, the stopping call, and the instructions that compute it."""
    start = text.rindex("\nENTRY ")
    before, entry = text[:start], text[start:]
    comma = r"(?:, )?(?:/\*index=\d+\*/)?"
    root = re.search(rf"^( +ROOT \S+ = \(.*?){comma}f32\[2\]\S*(\) tuple\(.*?){comma}(%[\w.-]+)(?:#1)?\)", entry, re.M)
    if not root:
        raise CompileError("The stopping call is not the module's last result.")
    entry = entry[: root.start()] + f"{root[1]}{root[2]})" + entry[root.end() :]
    entry = _without_unused(entry, root[3])
    for unused in re.findall(r"(%[\w.-]+) = f32\[2,2\]\S* get-tuple-element\(", entry):  # the call's other result
        entry = _without_unused(entry, unused)
    entry = re.sub(rf"{comma}f32\[2\]\) \{{\n", ") {\n", entry, count=1)
    header, _, rest = before.partition("\n")
    header = re.sub(rf"{comma}f32\[2\]\{{0\}}\)\}}", ")}", header, count=1)
    header = re.sub(r"(allow_spmd_sharding_propagation_to_output=\{[a-z,]*?),?true\}", r"\1}", header)
    return f"{header}\n{rest}{entry}"


def _without_unused(computation: str, name: str) -> str:
    """Drops the instruction `name` if nothing uses it, and then likewise its operands."""
    if len(re.findall(rf"{re.escape(name)}(?![\w.-])", computation)) != 1:
        return computation
    line = re.search(rf"^ +{re.escape(name)} = (.*)\n", computation, re.M)
    assert line
    computation = computation[: line.start()] + computation[line.end() :]
    for operand in re.findall(r"%[\w.-]+", line[1]):
        computation = _without_unused(computation, operand)
    return computation
