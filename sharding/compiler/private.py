"""Every private name of JAX that lowering and `run` rest on. A test looks each one up on each JAX version.

Read one as an attribute of this module, and swap one with `replace` or `replaced`.
"""

import contextlib
import pkgutil
from collections.abc import Iterator
from typing import Any

import jax

from meshlens.roofline.errors import InputError

# Our name for each, and its place inside `jax._src`.
PLACES = {
    # Lowering
    "LoweringParameters": "interpreters.mlir:LoweringParameters",
    "lowering_rules": "interpreters.mlir:_lowerings",
    "free_shardings": "interpreters.pxla:get_prop_to_input_output",
    "needs_devices": "dispatch:jaxpr_has_prim_requiring_devices",
    "make_jit": "pjit:_cpp_pjit",
    "pmap_devices": "pmap:_get_mesh_devices",
    "parse_sharding_rule": "custom_partitioning_sharding_rule:str_to_sdy_sharding_rule",
    "sharding_rule_to_mlir": "custom_partitioning_sharding_rule:sdy_sharding_rule_to_mlir",
    "mlir_extension": "lib:jax_mlir_ext",
    "inner_jaxprs": "core:jaxprs_in_params",
    "plugins_loaded": "xla_bridge:_plugins_registered",
    "started": "xla_bridge:backends_are_initialized",
    # cuDNN attention
    "cudnn_attention": "cudnn.fused_attention_stablehlo:_dot_product_attention",
    "cudnn_attention_fp8": "cudnn.fused_attention_stablehlo:_dot_product_attention_fp8",
    "cudnn_version": "cudnn.fused_attention_stablehlo:check_cudnn_version",
    "cudnn_checks": "cudnn.fused_attention_stablehlo:check_layout",
    # A script's devices
    "default_device": "interpreters.pxla:get_default_device",
    "backend": "xla_bridge:_get_backend_uncached",
    "device_mesh": "mesh_utils:create_device_mesh",
    "on_one_device": "sharding_impls:make_single_device_sharding",
    "distributed_state": "distributed:global_state",
    # A script's calls
    "lowerings": "pjit:_pjit_lower",
    "modules": "interpreters.pxla:_cached_lowering_to_hlo",
    "pmap_to_global": "pmap:host_local_array_to_global_array",
    "pmap_to_local": "pmap:global_array_to_host_local_array",
    "call_jit": "pjit:_pjit_call_impl_python",
    "lower_jit": "pjit:_resolve_and_lower",
    "argument_type": "pjit:convert_to_metaty",
    "transfer": "dispatch:_batched_device_put_impl",
    "transfer_parts": "interpreters.pxla:batched_device_put",
    "array_from_callback": "array:make_array_from_callback",
    "placed_type": "core:update_aval_with_sharding",
    "full": "lax.lax:full",
    # A script's arrays
    "replica_ids": "sharding_impls:device_replica_id_map",
    "array_types": "core:pytype_aval_mappings",
    "gradient_adders": "ad_util:raw_jaxval_adders",
    "register_array": "dtypes:register_canonicalize_value_handler",
    "add_operators": "numpy.array_methods:_set_array_base_attributes",
    "register_constant": "interpreters.mlir:register_constant_handler",
    "KeyArray": "random.prng:PRNGKeyArray",
    "physical_sharding": "sharding_impls:physical_sharding",
    "physical_type": "core:physical_aval",
}
if jax.__version_info__ < (0, 10, 2):  # which only a script's own environment may have
    PLACES["KeyArray"] = "prng:PRNGKeyArray"
    PLACES["register_array"] = "dtypes:canonicalize_value_handlers.__setitem__"


def __getattr__(name: str) -> Any:
    if name not in PLACES:
        raise AttributeError(name)
    try:
        return pkgutil.resolve_name(f"jax._src.{PLACES[name]}")
    except (ImportError, AttributeError):
        raise InputError(
            f"meshlens needs {PLACES[name]}, which JAX {jax.__version__} has moved. Upgrade meshlens, or run: "
            "pip install 'jax>=0.10.2,<=0.12.2'"
        ) from None


def replace(name: str, stand_in: Any) -> Any:
    """Makes JAX use `stand_in` for the private `name`, and returns what it used before."""
    original = __getattr__(name)
    module, _, attribute = PLACES[name].partition(":")
    setattr(pkgutil.resolve_name(f"jax._src.{module}"), attribute, stand_in)
    return original


@contextlib.contextmanager
def replaced(**stand_ins: Any) -> Iterator[None]:
    """Replaces private names for the length of a `with` block."""
    with contextlib.ExitStack() as undo:
        for name, stand_in in stand_ins.items():
            undo.callback(replace, name, replace(name, stand_in))
        yield
