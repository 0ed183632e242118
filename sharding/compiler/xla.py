"""The compiles, which use JAX's semi-private API. The tests hold them to an ordinary compile on 8 host devices.

The host route is XLA's partitioner, run by the CPU compiler and stopped before it changes dtypes or fuses.
"""

import math
import re
import tempfile
from functools import cache
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax._src.interpreters import mlir
from jax.extend import backend
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo
from jaxlib import xla_client

from .program import Compiled, CompileError, Program, XlaMemory, first_line
from .propagation import operations
from .workers import worker_log

_split_along_batch = cache(jax.ffi.register_ffi_target_as_batch_partitionable)
_EFFORT_LEVELS = {"O0": 9, "O1": 19, "O2": 29, "O3": 39}  # XLA's `ExecutionOptions.EffortLevel`
# XLA parses this call's missing configuration soon after it partitions, and gives up before the slow code generation.
# The operand must be a matrix: a scalar crashes the process.
_STOP = """
func.func @stop() -> tensor<2xf32> {
  %0 = stablehlo.constant dense<[[2.0, 7.0], [7.0, 1.828]]> : tensor<2x2xf32>
  %1:2 = stablehlo.custom_call @Eigh(%0) : (tensor<2x2xf32>) -> (tensor<2x2xf32>, tensor<2xf32>)
  return %1#1 : tensor<2xf32>
}
"""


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
            compile_on_host(program, flags, stop=stop)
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


def compile_on_host(program: Program, flags: dict[str, Any], *, stop: bool) -> None:
    """Compiles for any number of partitions on one host device. With `stop`, raises once they are partitioned."""
    client = backend.get_backend("cpu")
    options = _options(program, np.zeros(program.devices, int), flags, extra_results=int(stop))
    devices = xla_client.DeviceList(tuple(client.devices()[:1] * program.devices))  # a shorter list aborts
    with mlir.make_ir_context():
        module = _parsed(program)
        _rewrite_as_for_gpus(module, program.stablehlo)
        if stop:
            _append_stop(module)
        client.compile_and_load(module, executable_devices=devices, compile_options=options)


def compile_for_devices(program: Program, devices: list[Any], flags: dict[str, Any]) -> tuple[str, XlaMemory]:
    """Compiles in full for the devices of a topology, which need not exist."""
    options = _options(program, np.array([device.id for device in devices]), flags)
    with mlir.make_ir_context():
        executable = devices[0].client.compile(
            _parsed(program),
            executable_devices=xla_client.DeviceList(tuple(devices)),
            compile_options=options,
        )
    return executable.hlo_modules()[0].to_string(), memory_of(executable.get_compiled_memory_stats())


def _parsed(program: Program) -> Any:
    try:
        return ir.Module.parse(program.stablehlo)
    except ir.MLIRError as error:
        raise CompileError(
            f"JAX {jax.__version__} cannot read the program, as a newer JAX lowered it. Upgrade jax beside meshlens."
        ) from error


def memory_of(stats: Any) -> XlaMemory:
    """Converts the result of XLA's `memory_analysis()`."""
    outputs = stats.output_size_in_bytes - stats.alias_size_in_bytes
    return XlaMemory(stats.argument_size_in_bytes, outputs, stats.temp_size_in_bytes)


def _options(program: Program, device_ids: np.ndarray, flags: dict[str, Any], extra_results: int = 0) -> Any:
    if isinstance(level := flags.get("optimization_level"), str):
        flags = flags | {"optimization_level": _EFFORT_LEVELS[level]}
    options = backend.get_compile_options(
        num_replicas=1,
        num_partitions=program.devices,
        device_assignment=device_ids.reshape(1, -1),
        env_options_overrides=dict(flags),
        detailed_logging=False,
    )
    build = options.executable_build_options
    build.use_shardy_partitioner = program.shardy
    build.allow_spmd_sharding_propagation_to_parameters = list(program.free_arguments)
    build.allow_spmd_sharding_propagation_to_output = [*program.free_results, *[True] * extra_results]
    return options


def _append_stop(module: Any) -> None:
    """Makes the stopping call one more result of `main`, so that no pass can drop it."""
    main: Any = ir.SymbolTable(module.operation)["main"]
    donor = ir.Module.parse(_STOP)
    constant, call, _ = donor.body.operations[0].regions[0].blocks[0].operations
    body = main.regions[0].blocks[0].operations
    end = body[len(body) - 1]
    constant.move_before(end)
    call.move_before(end)
    with ir.InsertionPoint(end):
        ir.Operation.create("func.return", operands=[*end.operands, call.results[1]], loc=end.location)
    end.erase()
    signature = main.type
    extended = ir.FunctionType.get(signature.inputs, [*signature.results, call.results[1].type])
    main.attributes["function_type"] = ir.TypeAttr.get(extended)
    if "res_attrs" in main.attributes:
        main.attributes["res_attrs"] = ir.ArrayAttr.get([*main.attributes["res_attrs"], ir.DictAttr.get({})])


def _rewrite_as_for_gpus(module: Any, bytecode: bytes) -> None:
    """Does to `module` what XLA's GPU compiler does before it partitions and its CPU compiler does not.

    Its `bytecode` tells quickly whether there is anything to do.
    """
    if b"annotate_device_placement" in bytecode:
        for call in _named(module, "stablehlo.custom_call"):
            _keep_offloading(call)
    if b"num_batch_dims" in bytecode:  # the GPU's plugin would say that its solvers can be split along their batch
        for call in _named(module, "stablehlo.custom_call"):
            if "num_batch_dims" in str(call):
                _split_along_batch(call.attributes["call_target_name"].value)
    if b"top_k" in bytecode:
        for top_k in _named(module, "chlo.top_k"):
            _call_top_k(top_k)


def _named(module: Any, name: str) -> list[Any]:
    return operations(module, lambda operation: operation.name == name)


def _keep_offloading(call: Any) -> None:
    """Gives a move to or from host memory the form that it has in the GPU compiler, which can be partitioned."""
    attributes = call.attributes
    if attributes["call_target_name"].value == "annotate_device_placement":
        to_host = "_host" in str(attributes["mhlo.frontend_attributes"])
        attributes["call_target_name"] = ir.StringAttr.get("MoveToHost" if to_host else "MoveToDevice")
        attributes["has_side_effect"] = ir.BoolAttr.get(False)


def _call_top_k(top_k: Any) -> None:
    """Replaces the operation, which the partitioner would gather for, with the call on a matrix that it can split."""

    def as_matrix(value: Any) -> Any:
        *rows, columns = value.type.shape
        return ir.RankedTensorType.get([math.prod(rows), columns], value.type.element_type)

    (operand,) = top_k.operands
    with ir.InsertionPoint(top_k), top_k.location:
        matrix = stablehlo.reshape(as_matrix(operand), operand)
        call = stablehlo.CustomCallOp([as_matrix(result) for result in top_k.results], [matrix], "TopK")
        for old, new in zip(top_k.results, call.results, strict=True):
            old.replace_all_uses_with(stablehlo.reshape(old.type, new))
    top_k.erase()
