"""JAX's cuDNN attention without a driver: its wrapper runs as it is, and calls our flash kernel in place of cuDNN's."""

import functools
import inspect
import warnings
from typing import Any

from jax import Array
from jax.extend import source_info_util

from meshlens.roofline.errors import InputError

from .. import private
from ..flash import Band, Flash, attend

source_info_util.register_exclusion(__file__)  # so that the kernel's source line is the user's call

_VERSION = 91300  # cuDNN 9.13, which has every feature that JAX asks about
_BNTH = 1  # JAX's number for the layout with heads before positions
_SIGNATURE = inspect.signature(private.cudnn_attention)  # differs between JAX versions
_check_layout = private.cudnn_checks


def patches(module: Any) -> list[tuple[Any, str, Any]]:
    """Returns the stand-ins for JAX's module of cuDNN attention."""
    return [
        (module, "_dot_product_attention", _attention),
        (module, "_dot_product_attention_fp8", _refuse),
        (module, "check_cudnn_version", lambda: _VERSION),
        (module, "check_layout", _check),
    ]


def _refuse(*args: Any) -> None:
    raise InputError("cuDNN attention in fp8 cannot be traced without a GPU. Leave out use_fp8 for this analysis.")


@functools.wraps(_check_layout)  # Keras reads the signature, and catches the error to choose another kernel
def _check(*operands: Any, **named: Any) -> None:
    try:
        _check_layout(*operands, **named)
    except NotImplementedError as refusal:  # of a dtype, which does not keep us from pricing it
        if inspect.stack(0)[1].frame.f_globals is not _check_layout.__globals__:
            raise
        warnings.warn(f"On a GPU, cuDNN would refuse this attention: {refusal}", stacklevel=4)


def _attention(*args: Any) -> Any:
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
    kernel = Flash(band, float(given["scale"]), packed=packed)
    output, log_sums = attend(kernel, query, key, value, operand("bias"), lengths)
    return (swapped(output), log_sums) if given["return_residual"] else swapped(output)
