"""Lowers what would otherwise need a device or a Python process: Pallas kernels, callbacks and cuDNN attention."""

import inspect
import warnings
from collections.abc import Iterator, Sequence
from types import SimpleNamespace
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.extend import source_info_util
from jax.extend.mlir import ir

from meshlens.roofline.errors import InputError

from . import private

# Lowering rules for what needs a device or a Python process to be lowered: Pallas kernels and callbacks.
#
# Each becomes a custom call that carries what the HLO reader needs to price it, or to say that it cannot.


CALLS_BACK = "jax.calls_back"  # marks a module that had a callback
MOSAIC_ATTENTION = "jax.experimental.pallas.ops.gpu.attention_mgpu"
CUDA_VERSIONS = SimpleNamespace(cuda_runtime_get_version=lambda: 13000)  # for that module, which asks the driver
# That module leaves its kernels unnamed. By their grids and operands they take the names of Triton attention's, where
# the kernel for the keys' gradients stands for the arithmetic of the whole backward pass.
_MOSAIC_KERNELS = {
    (("heads", "q_seq", "batch"), 3): "mha_forward",
    (("heads", "q_seq", "batch"), 6): "mha_preprocess_backward",
    (("heads", "kv_seq", "batch"), 6): "mha_backward",
}
_ORDERINGS = ("ge", "gt", "le", "lt")


def equations(jaxpr: Any) -> Iterator[Any]:
    """Yields the equations of a jaxpr and of all those inside it. One that is called in several places comes once."""
    waiting, seen = [jaxpr], set()
    while waiting:
        current = waiting.pop()
        if id(current) not in seen:
            seen.add(id(current))
            for equation in current.eqns:
                yield equation
                waiting.extend(private.inner_jaxprs(equation.params))


def pallas_kernel(context: Any, *operands: Any, **params: Any) -> Sequence[Any]:
    """Lowers a Pallas kernel for any backend to a call with its name, its declared cost, and whether it is causal."""
    if params["interpret"]:
        return private.lowering_rules[context.primitive].rule(context, *operands, **params)
    body = params["jaxpr"] if "jaxpr" in params else params["jaxprs"][0]
    grid = next((tuple(getattr(mesh, "grid_names", ())) for mesh in params.get("meshes", ())), ())
    name = _MOSAIC_KERNELS.get((grid, len(operands)), params["name"])
    attributes = {"name": name or body.debug_info.func_name, "causal": _masks_by_position(body)}
    if estimate := params["cost_estimate"]:
        attributes["cost_estimate"] = {key: np.int64(getattr(estimate, key)) for key in ("flops", "bytes_accessed")}
    # The sizes of a dynamic grid come first among the operands, and aliases do not count them.
    skipped = params["grid_mapping"].num_dynamic_grid_bounds if "grid_mapping" in params else 0
    aliases = {skipped + operand: result for operand, result in dict(params["input_output_aliases"]).items()}
    return _opaque_call(context, "pallas_call", operands, attributes, aliases)


def callback(context: Any, *operands: Any, **params: Any) -> Sequence[Any]:
    """Lowers a call into Python to a kernel of unknown cost, or to nothing if it only prints or logs."""
    context.module_context.module.operation.attributes[CALLS_BACK] = ir.UnitAttr.get()
    context.set_tokens_out(context.tokens_in)
    return _opaque_call(context, "python_callback", operands, {}, {}) if context.avals_out else []


RULES = {"pallas_call": pallas_kernel, "mpmd_map": pallas_kernel}
_CALLBACKS = ("pure_callback", "io_callback", "debug_callback", "debug_print", "inspect_sharding")
RULES |= dict.fromkeys(_CALLBACKS, callback)


def _masks_by_position(body: Any) -> bool:
    """Whether the kernel asks which of two blocks of positions comes first, as a causal mask does."""
    for equation in equations(body):
        if equation.primitive.name in _ORDERINGS:
            types = [operand.aval for operand in equation.invars]
            if all(each.ndim >= 2 and np.issubdtype(each.dtype, np.integer) for each in types):
                return True
    return False


def _opaque_call(
    context: Any, target: str, operands: Sequence[Any], attributes: dict[str, Any], aliases: dict[int, int]
) -> Sequence[Any]:
    rule = jax.ffi.ffi_lowering(target, operand_output_aliases=aliases)
    return rule(context, *operands, **attributes)


# cuDNN attention without a driver: JAX's wrapper runs as it is, and calls our flash kernel in place of cuDNN's.


_VERSION = 91300  # cuDNN 9.13, which has every feature that JAX asks about
_BNTH = 1  # JAX's number for the layout with heads before positions
_SIGNATURE = inspect.signature(private.cudnn_attention)  # differs between JAX versions
_check_operands = private.cudnn_checks
source_info_util.register_exclusion(__file__)  # so that the kernel's source is the user's call


def stand_ins() -> dict[str, Any]:
    """Returns the private names of JAX to replace, each with its replacement."""
    return {
        "cudnn_attention": _attention,
        "cudnn_attention_fp8": _refuse,
        "cudnn_version": lambda: _VERSION,
        "cudnn_checks": _check,
    }


def _refuse(*args: Any) -> None:
    raise InputError("cuDNN attention in fp8 cannot be traced without a GPU. Leave out use_fp8 for this analysis.")


def _check(*operands: Any) -> None:
    try:
        _check_operands(*operands)
    except NotImplementedError as refusal:  # of a dtype, which does not keep us from pricing it
        warnings.warn(f"On a GPU, cuDNN would refuse this attention: {refusal}", stacklevel=4)


def _attention(*args: Any) -> Any:
    from ..model.fused import Band, attend

    given = _SIGNATURE.bind(*args).arguments

    def operand(name: str) -> Array | None:
        return given[name] if given[name].size else None  # JAX passes an empty array for none

    def swapped(x: Array) -> Array:
        return x.swapaxes(1, 2) if given["layout"] == _BNTH else x

    query, key, value = (swapped(given[name]) for name in ("query", "key", "value"))
    longest, window = max(query.shape[1], key.shape[1]), given["sliding_window_length"]
    causal = window or "CAUSAL" in given["mask_type"].name
    band = Band(query.shape[1], key.shape[1], window - 1 if window else longest, 0 if causal else longest)
    packed = operand("q_offsets") is not None  # then the lengths are those of segments, and cost nothing to apply
    lengths = None if packed or operand("q_seqlen") is None else (given["q_seqlen"], given["kv_seqlen"])
    out, log_sums = attend(band, float(given["scale"]), query, key, value, operand("bias"), lengths)
    return (swapped(out), log_sums) if given["return_residual"] else swapped(out)
