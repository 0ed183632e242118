"""The cost of kernels that HLO only names: cuBLAS, cuDNN, Transformer Engine, Pallas, and those with a stated cost.

`_LIBRARY_CALLS` and `_PALLAS_KERNELS`, at the end, map a kernel's name to the function that counts it.
"""

import math
import re
from collections.abc import Callable
from typing import Any

from .graph import Body, Op
from .matmuls import Arithmetic, convolution, gemm
from .syntax import Shape, bits, integers, setting

_PALLAS_TARGETS = re.compile(r"pallas_call|tpu_custom_call|__gpu\$xla\.gpu\.triton|mosaic_gpu\w*")
_NO_WORK = re.compile(r"AllocateBuffer|CreateBuffer|PrepareAsyncCall\w+|ConcatBitcast|Noop|Nop\w*|xla\.sdy\..*")
_ESTIMATE = re.compile(r"\bcost_estimate\w*+[^{}a-z]{0,20}+\{[^{}]*+")
_ATTENTION_NAME = re.compile(r"(?<![a-z])(?:splash|flash|attention|attn|mha)(?![a-z])", re.IGNORECASE)
_PAGED = "paged_attention_block_h"
_INDICES = ("s32", "u32", "s16", "pred")
# Transformer Engine's NVTE_Mask_Type: causal and padded causal, aligned at the top left and at the bottom right.
_TE_CAUSAL_MASKS = ("2", "3", "4", "5")
# Products of queries by keys. A backward pass recomputes the scores and takes four more, in however many kernels.
_FORWARD, _BACKWARD, _QUERY_GRADIENT = 2, 5, 1
_ROW_TILE = 2048  # the most that a grouped matmul's rows are padded by
_UNSEEN_MASK = "The mask of the attention kernel {} does not show in the module, so it is counted as causal."


def kernel_name(call: Op) -> str:
    """Returns the name of a Pallas kernel, such as `mha_forward`, and the target of any other custom call."""
    instruction = call.instruction
    if not _PALLAS_TARGETS.fullmatch(instruction.target):
        return instruction.target
    if instruction.target == "tpu_custom_call":  # TPU dumps name the instruction after its kernel
        return instruction.name.partition(".")[0]
    return _setting(call, "name") or instruction.target


def does_nothing(call: Op) -> bool:
    """Returns whether a custom call only allocates or renames buffers, and so launches no kernel."""
    return not call.declared and bool(_NO_WORK.fullmatch(call.instruction.target))


def is_opaque(call: Op) -> bool:
    """Returns whether a custom call is a kernel of the user's or of Pallas, and not one of a known library's."""
    return custom_call(call) is None or kernel_name(call) != call.instruction.target or "cost_estimate" in _config(call)


def custom_call(call: Op) -> Arithmetic | None:
    """Returns the arithmetic of a custom call, or None when nothing says what its kernel computes."""
    if call.declared:
        return Arithmetic(call.declared.kind if call.declared.flops else "other", call.declared.flops, _dtype(call))
    name, table = (
        kernel_name(call),
        _PALLAS_KERNELS if _PALLAS_TARGETS.fullmatch(call.instruction.target) else _LIBRARY_CALLS,
    )
    for pattern, count in table.items():
        if re.fullmatch(pattern, name) and (work := count(call)):
            return work
    if (flops := _estimate(call, "flops")) is None:
        return _memory_bound(call) if does_nothing(call) else None
    if flops and _ATTENTION_NAME.search(name):
        return Arithmetic("attention", flops, _dtype(call))
    return Arithmetic("matmul" if flops and _setting(call, "multiplies") == "true" else "other", flops, _dtype(call))


def declared_bytes(call: Op) -> float | None:
    """Returns the HBM traffic of a custom call if that is declared or is not simply that of its arrays, or None."""
    if call.declared:
        return call.declared.bytes
    # A kernel whose shape is known is priced at a fitted rate, which already holds the tiles that it reads again.
    estimate = _estimate(call, "bytes_accessed")
    return estimate if estimate and not getattr(custom_call(call), "shape", None) else _paged_bytes(call)


def mask_note(call: Op) -> str | None:
    """Returns a note if the call is a Pallas attention kernel whose mask had to be assumed."""
    if not _PALLAS_TARGETS.fullmatch(call.instruction.target) or _setting(call, "causal") or _setting(call, "pairs"):
        return None
    work = custom_call(call)
    return _UNSEEN_MASK.format(kernel_name(call)) if work and work.shape and work.shape[1] == work.shape[2] else None


def exchanged_rows(entry: Body) -> dict[int, int]:
    """Returns, by the rows of each buffer that a ragged all-to-all receives into, the rows that arrive on average.

    That is as many as each device sends. The buffer is sized for the worst case.
    """
    exchanges = (op.inputs[:2] for op in entry.walk() if op.opcode == "ragged-all-to-all")
    rows = ((sent.shape.dims[0], room.shape.dims[0]) for sent, room in exchanges)
    return {room: sent for sent, room in rows if sent < room}


def routed_share(kernel: Op, exchanged: dict[int, int]) -> float:
    """Returns the share of a grouped matmul's rows that lie in a group. It skips the others."""
    call = next((op for op in kernel.inner if op.opcode in ("custom-call", "ragged-dot")), kernel)
    rows = max((value.shape.dims[0] for value in call.inputs if len(value.shape.dims) == 2), default=0)
    arriving = (sent for room, sent in exchanged.items() if room <= rows < room + _ROW_TILE)
    routed = int(_setting(call, "rows") or next(arriving, rows))
    return min(routed / rows, 1) if rows else 1


def _config(call: Op) -> str:
    attributes = call.instruction.attributes
    return attributes.get("backend_config", "") + attributes.get("frontend_attributes", "")


def _setting(call: Op, key: str) -> str | None:
    return setting(call.instruction.attributes.get("backend_config", ""), key)


def _estimate(call: Op, key: str) -> float | None:
    estimate = _ESTIMATE.search(_config(call))
    value = setting(estimate[0], key) if estimate else None
    return float(value) if value and re.fullmatch(r"\d{1,30}(?:\.\d*)?(?:e\+?\d\d?)?", value) else None


def _dtype(call: Op) -> str:
    return next((value.shape.dtype for value in sorted(call.inputs, key=lambda value: -value.shape.bytes)), "f32")


def _real_arrays(values: list[Any]) -> list[Shape]:
    """Leaves out the tables of indices and the masks that come before and after a kernel's own operands."""
    return [value.shape for value in values if value.shape.dtype[0] in "fb" and len(value.shape.dims) >= 2]


def _memory_bound(call: Op) -> Arithmetic:
    """No arithmetic to speak of: it takes as long as its operands take to read and write."""
    return Arithmetic("other", 0, _dtype(call))


def _stated(call: Op) -> Arithmetic:
    """One of our stand-ins for a library's kernel. Tensor cores take two operands of the wider one's type."""
    kind: Any = _setting(call, "kind")
    shape: Any = integers(_setting(call, "shape") or "") or None
    dtype = _dtype(call) if kind == "other" else max((value.shape.dtype for value in call.inputs[:2]), key=bits)
    return Arithmetic(kind, int(_setting(call, "flops") or 0), dtype, shape, _setting(call, "grouped") == "true")


def _cudnn_attention(call: Op) -> Arithmetic:
    config = _config(call)
    batch, heads, queries, keys = integers(
        setting(config.partition("intermediate_tensor_shape")[2], "dimensions") or ""
    )
    causal = "CAUSAL" in (setting(config, "mask_type") or "") or setting(config, "is_causal_mask") == "true"
    shape = batch * heads, queries, keys, call.inputs[0].shape.dims[-1]
    window = int(setting(config, "sliding_window_length") or 0)
    return _library_attention(call, shape, call.inputs[2].shape.dims[-1], causal, window)


def _engine_attention(call: Op) -> Arithmetic | None:
    config = _config(call)

    def number(*keys: str) -> int:
        return int(next(filter(None, (setting(config, key) for key in keys)), 0))

    queries, keys, width = number("q_max_seqlen"), number("kv_max_seqlen"), number("qk_head_dim", "head_dim")
    shape = number("input_batch") * number("attn_heads"), queries, keys, width
    causal, window = setting(config, "mask_type") in _TE_CAUSAL_MASKS, number("window_size_left")
    return _library_attention(call, shape, number("v_head_dim") or width, causal, window) if queries else None


def _library_attention(
    call: Op, shape: tuple[int, int, int, int], value_width: int, causal: bool, window: int
) -> Arithmetic:
    heads, queries, keys, width = shape
    pairs = queries * (window * (1 - window / (2 * keys)) if 0 < window < keys else keys / (2 if causal else 1))
    products = _BACKWARD if "backward" in call.instruction.target.lower() else _FORWARD
    return Arithmetic("attention", products * heads * pairs * (width + value_width), call.inputs[0].shape.dtype, shape)


def _triton_attention(call: Op) -> Arithmetic | None:
    """Operands are [batch, length, heads, width]. In decoding, the keys are cut into splits."""
    if len(arrays := _real_arrays(call.inputs)) < 3:
        return None
    query, key, value = arrays[:3]
    if len(key.dims) == len(query.dims) + 1:
        return _decoding(query, key.dims[-3] * key.dims[-2])
    if len(query.dims) != len(key.dims) or len(key.dims) < 4:
        return None
    products = _BACKWARD if kernel_name(call).endswith("backward") else _FORWARD
    return _pallas_attention(call, query, (query.dims[-3], key.dims[-3], query.dims[-1]), value.dims[-1], products)


def _tpu_attention(call: Op) -> Arithmetic | None:
    """Each operand ends with its length and its width, in either order. The width is what queries and keys share."""
    if len(arrays := _real_arrays(call.inputs)) < 3:
        return None
    query, key, value = arrays[:3]
    width = min(set(query.dims[-2:]) & set(key.dims[-2:]), default=query.dims[-1])
    queries, keys = (math.prod(array.dims[-2:]) // width for array in (query, key))
    products, name = _FORWARD, kernel_name(call)
    if "_dkv" in name:
        gradients = [shape for shape in _real_arrays(call.outputs) if shape.dtype == key.dtype]
        # Scratch space is returned too, in f32. The fused kernel returns the queries' gradient in parts.
        fused = (len(gradients) >= 3 and key.dtype != "f32") or len(call.outputs[0].shape.dims) > len(query.dims)
        products = _BACKWARD if fused else _BACKWARD - _QUERY_GRADIENT
    elif "_dq" in name:
        products = _QUERY_GRADIENT
    return _pallas_attention(call, query, (queries, keys, width), math.prod(value.dims[-2:]) // keys, products)


def _pallas_attention(
    call: Op, query: Shape, sizes: tuple[int, int, int], value_width: int, products: int
) -> Arithmetic:
    queries, keys, width = sizes
    heads = query.size // max(queries * width, 1)
    causal = _setting(call, "causal") or ("true" if queries == keys else "false")
    pairs = float(_setting(call, "pairs") or queries * keys / (2 if causal == "true" else 1))
    # A window shortens the keys that a query passes over; a causal mask alone leaves the full length.
    shape = heads, queries, min(math.ceil(2 * pairs / max(queries, 1)), keys), width
    return Arithmetic("attention", products * heads * pairs * (width + value_width), query.dtype, shape)


def _paged_attention(call: Op) -> Arithmetic | None:
    arrays = _real_arrays(call.inputs)
    pages = next((value.shape for value in call.inputs if value.shape.dtype == "s32"), None)
    if len(arrays) < 3 or len(arrays[0].dims) < 3 or not pages:
        return None
    return _decoding(arrays[0], pages.dims[-2] * pages.dims[-1] * arrays[1].dims[-2])


def _decoding(query: Shape, keys: int) -> Arithmetic:
    """One query a head attends to a whole cache."""
    *heads, width = query.dims
    return Arithmetic("attention", 2 * _FORWARD * query.size * keys, query.dtype, (math.prod(heads), 1, keys, width))


def _paged_bytes(call: Op) -> float | None:
    """Paged attention moves only the pages in its tables."""
    work = _paged_attention(call) if kernel_name(call).startswith(_PAGED) else None
    if not (work and work.shape):
        return None
    query, pages = _real_arrays(call.inputs)[:2]
    heads, _, keys, width = work.shape
    elements = heads / max(query.dims[-2], 1) * keys * width  # the query's heads in one block share their keys
    cache_bytes = 2 * elements * pages.bytes / max(pages.size, 1)
    return cache_bytes + query.bytes + sum(value.shape.bytes for value in call.outputs)


def _grouped_matmul(call: Op) -> Arithmetic | None:
    """Megablox and its kin have no telling name. They take the groups' sizes, a stack of matrices, and rows.

    The sizes may be those of all experts, of which the stack holds a part. It then gets that part of the rows.
    """
    inputs, outputs = (
        [value.shape for value in side if value.shape.dtype not in _INDICES] for side in (call.inputs, call.outputs)
    )
    stack = max(
        (shape for shape in inputs + outputs if len(shape.dims) == 3), key=lambda shape: shape.size, default=None
    )
    if not stack or not stack.size:
        return None
    groups, k, n = stack.dims
    matrices = [shape for shape in inputs + outputs if len(shape.dims) == 2 and shape.dims[1] in (k, n)]
    tables = [value.shape.size for value in call.inputs if value.shape.dtype == "s32" and len(value.shape.dims) == 1]
    if len(matrices) < 2 or len({shape.dims[0] for shape in matrices}) > 1 or not tables:
        return None
    all_groups = next(
        (count for count in (tables[0] - 1, tables[0]) if count and count % groups == 0), None
    )  # offsets, or sizes
    if not all_groups:
        return None
    share = matrices[0].dims[0] / all_groups
    makes_stack = len(outputs[0].dims) == 3
    k, n = matrices[0].dims[1], k * n // matrices[0].dims[1]
    shape = (groups, k, n, math.ceil(share)) if makes_stack else (groups, math.ceil(share), n, k)
    dtype = max((matrices[0].dtype, matrices[1].dtype if makes_stack else stack.dtype), key=bits)
    return Arithmetic("matmul", 2 * groups * share * k * n, dtype, shape, grouped=True)


_Count = Callable[[Op], Arithmetic | None]
_LIBRARY_CALLS: dict[str, _Count] = {
    r"__library_call": _stated,
    r"(?:__cublas\$gemm|__cublas\$lt\$matmul|__onednn\$matmul).*": gemm,
    r"__cudnn\$conv.*": convolution,
    r"__cudnn\$fmha.*": _cudnn_attention,
    r"te_fused_attn.*": _engine_attention,
    r"te_(?:\w*norm|\w*quantize|d?act_lu|scaled_\w*softmax|\w*transpose)\w*|__cudnn\$norm.*": _memory_bound,
    r"(?:__gpu\$|Approx)?TopK|__cub\$.*|xla\.gpu\.ext\.cub_sort.*|cu_threefry2x32\w*": _memory_bound,
}
_PALLAS_KERNELS: dict[str, _Count] = {
    r"mha_preprocess_backward|(?:ln|rms)_forward|ln_backward_\w+": _memory_bound,
    r"mha_(?:forward|backward)": _triton_attention,
    r"(?:splash_m[hq]a_|_?flash_attention|flash_mha_bwd_).*": _tpu_attention,
    rf"{_PAGED}.*": _paged_attention,
    r".*": _grouped_matmul,
}
