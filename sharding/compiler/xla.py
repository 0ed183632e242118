"""The compiles, which use JAX's semi-private API. The tests hold it to an ordinary compile on 8 host devices."""

from typing import Any

import numpy as np
from jax._src.interpreters import mlir
from jax.extend import backend
from jax.extend.mlir import ir
from jaxlib import xla_client

from .gpu_rewrites import rewrite_as_for_gpus
from .program import Program, XlaMemory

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


def compile_on_host(program: Program, flags: dict[str, Any], *, stop: bool) -> None:
    """Compiles for any number of partitions on one host device. With `stop`, raises once they are partitioned."""
    client = backend.get_backend("cpu")
    options = _options(program, np.zeros(program.devices, int), flags, extra_results=int(stop))
    devices = xla_client.DeviceList(tuple(client.devices()[:1] * program.devices))  # a shorter list aborts
    with mlir.make_ir_context():
        module = ir.Module.parse(program.stablehlo)
        rewrite_as_for_gpus(module, program.stablehlo)
        if stop:
            _append_stop(module)
        client.compile_and_load(module, executable_devices=devices, compile_options=options)


def compile_for_devices(program: Program, devices: list[Any], flags: dict[str, Any]) -> tuple[str, XlaMemory]:
    """Compiles in full for the devices of a topology, which need not exist."""
    options = _options(program, np.array([device.id for device in devices]), flags)
    with mlir.make_ir_context():
        executable = devices[0].client.compile(
            ir.Module.parse(program.stablehlo),
            executable_devices=xla_client.DeviceList(tuple(devices)),
            compile_options=options,
        )
    return executable.hlo_modules()[0].to_string(), memory_of(executable.get_compiled_memory_stats())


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
