"""tokamax's GPU kernels, which need Triton or Mosaic and a device.

Attention becomes our flash kernel, and a ragged dot a grouped matmul. Any other op runs its own XLA reference.
On a simulated TPU, its own Pallas kernels are traced.
"""

import math
import re
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend import source_info_util

from ..flash import Band, Flash, attend
from ..library_kernels import Matmul

source_info_util.register_exclusion(__file__)

_KERNEL_MODULE = re.compile(r"tokamax\._src\.ops\.(\w+)\.\w*(?:triton|mosaic|cutedsl)\w*")


def patches(module: Any) -> list[tuple[Any, str, Any]]:
    """Returns the stand-in for the call that all of tokamax's ops go through."""
    real_call = module.Op.__call__

    def call(op: Any, *args: Any, return_residuals: bool = False, **keywords: Any) -> Any:
        kernel = _KERNEL_MODULE.fullmatch(type(op).__module__)
        if not kernel or jax.default_backend() == "tpu":
            return real_call(op, *args, return_residuals=return_residuals, **keywords)
        if kernel[1] == "attention":
            return _attention(*args, return_residuals=return_residuals, **keywords)
        if kernel[1] == "ragged_dot" and not return_residuals:
            return _ragged_dot(*args, **keywords)
        reference = next((base for base in type(op).__mro__ if base.__module__.endswith(".base")), type(op))
        return real_call(reference(), *args, return_residuals=return_residuals, **keywords)

    return [(module.Op, "__call__", call)]


def _values(array: Any) -> Array:
    """A quantized array's narrow values. Its scales are not counted."""
    return getattr(array, "qvalue", getattr(array, "value", array))


def _attention(q: Any, k: Any, v: Any, *, mask: Any, bias: Any, return_residuals: bool, **settings: Any) -> Any:
    """Only a causal mask and a window lessen the work: other masks, and the positions of a shard, are data."""
    batch = q.shape[:-3]

    def flat(x: Any) -> Array:
        return jnp.broadcast_to(x, (*batch, *x.shape[-3:])).reshape(math.prod(batch), *x.shape[-3:])

    q, k, v = (flat(_values(x)) for x in (q, k, v))
    queries, keys = q.shape[1], k.shape[1]
    back = ahead = max(queries, keys)
    if (causal := mask.causal_mask) and isinstance(causal.offset, int):
        ahead = causal.offset + (0 if settings.get("q_indices") is None else keys - queries)  # the last shard's
        back = causal.window_size - 1 - ahead if isinstance(causal.window_size, int) else back
    if bias is not None:
        bias = bias.reshape(-1, *bias.shape[-3:]) if math.prod(bias.shape[:-3]) == 1 else flat(bias)
    output, log_sums = attend(Flash(Band(queries, keys, back, ahead), 1.0), q, k, v, bias, None)
    output, log_sums = output.reshape(*batch, *output.shape[1:]), log_sums.reshape(*batch, *log_sums.shape[1:])
    return (output, (log_sums, jnp.ones_like(log_sums))) if return_residuals else output


def _ragged_dot(lhs: Any, rhs: Any, *, group_sizes: Any, ragged_dot_dimension_numbers: Any, **settings: Any) -> Array:
    numbers = ragged_dot_dimension_numbers
    (lhs_contracting,), (rhs_contracting,) = numbers.dot_dimension_numbers[0]
    lhs_names = ("k", "m") if lhs_contracting == 0 else ("m", "k")
    rhs_names = tuple(
        "g" if dimension in numbers.rhs_group_dimensions else "k" if dimension == rhs_contracting else "n"
        for dimension in range(len(rhs.shape))
    )
    dtype = jnp.dtype(settings.get("preferred_element_type") or jnp.result_type(lhs.dtype, rhs.dtype))
    matmul = Matmul(lhs_names, rhs_names, ("m", "n") if "g" in rhs_names else ("g", "m", "n"), dtype)
    output = _multiply(matmul, _values(lhs), _values(rhs), jnp.asarray(_values(group_sizes)))
    if settings.get("fuse_gateup_activation"):
        return jnp.multiply(*jnp.split(output, 2, axis=-1))
    return settings["activation"](output) if settings.get("activation") else output


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _multiply(matmul: Matmul, lhs: Array, rhs: Array, sizes: Array) -> Array:
    return matmul(lhs, rhs, sizes)[0]


def _backward(matmul: Matmul, saved: tuple[Array, Array, Array], gradient: Array) -> tuple[Array, Array, None]:
    lhs, rhs, sizes = saved
    for_lhs, for_rhs = matmul.transposes(lhs.dtype, rhs.dtype)
    return for_lhs(gradient, rhs, sizes)[0], for_rhs(lhs, gradient, sizes)[0], None


_multiply.defvjp(lambda matmul, *operands: (matmul(*operands)[0], operands), _backward)
