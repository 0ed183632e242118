"""The costs of kernels that HLO only names: library calls, Pallas kernels, and those that the user declares."""

import math
import re

from .graph import Op
from .matmuls import Arithmetic, convolution, gemm
from .syntax import Shape, integers, setting

# The Pallas kernels that JAX ships, for GPUs and TPUs, counted from their names and shapes.


_TARGETS = re.compile(r"pallas_call|tpu_custom_call|__gpu\$xla\.gpu\.triton|mosaic_gpu\w*")
_TRITON = re.compile(r"mha_(forward|backward)")
_TPU = re.compile(r"(?:splash_m[hq]a_|_?flash_attention|flash_mha_bwd_)_?(dq|dkv)?(?:fwd|kernel|_|$).*")
_PAGED = "paged_attention_block_h"
_PALLAS_MEMORY_BOUND = re.compile(r"mha_preprocess_backward|(?:ln|rms)_forward|ln_backward_\w+")
# Products of queries by keys. A backward pass counts five in all, as cuDNN's does, however it is split into kernels.
_FORWARD, _BACKWARD, _QUERY_GRADIENT = 2, 5, 1
_UNSEEN_MASK = "The mask of the attention kernel {} does not show in the module, so it is counted as causal."


def kernel_name(call: Op) -> str:
    """Returns the name of a Pallas kernel, such as `mha_forward`, and the target of any other custom call."""
    instruction = call.instruction
    if not _TARGETS.fullmatch(instruction.target):
        return instruction.target
    if instruction.target == "tpu_custom_call":  # TPU dumps name the instruction after its kernel
        return instruction.name.partition(".")[0]
    return setting(instruction.attributes.get("backend_config", ""), "name") or instruction.target


def shipped_kernel(call: Op) -> Arithmetic | None:
    """Returns the arithmetic of an attention, grouped-matmul or norm kernel that JAX ships, and None for any other."""
    if not _TARGETS.fullmatch(call.instruction.target):
        return None
    name, arrays = kernel_name(call), _real_arrays([value.shape for value in call.inputs])
    if _PALLAS_MEMORY_BOUND.fullmatch(name) and arrays:
        return Arithmetic("other", 0, arrays[0].dtype)
    if len(arrays) < 3:
        return _grouped_matmul(call, arrays)
    query, key = arrays[:2]
    if name.startswith(_PAGED) and len(query.dims) >= 3:
        pages = next((value.shape for value in call.inputs if value.shape.dtype == "s32"), None)
        return _decoding(query, pages.dims[-2] * pages.dims[-1] * key.dims[-2]) if pages else None
    if _TRITON.fullmatch(name) and len(key.dims) == len(query.dims) + 1:  # keys are cut into splits
        return _decoding(query, key.dims[-3] * key.dims[-2])
    if _TRITON.fullmatch(name) and len(query.dims) == len(key.dims) >= 4:
        return _pallas_attention(call, arrays, -3, _BACKWARD if name.endswith("backward") else _FORWARD)
    if match := _TPU.fullmatch(name):
        gradients = [shape for shape in _real_arrays([each.shape for each in call.outputs]) if shape.dtype == key.dtype]
        keys_only = len(gradients) < 3 or key.dtype == "f32"  # scratch space is returned too, in f32
        products = {None: _FORWARD, "dq": _QUERY_GRADIENT, "dkv": _BACKWARD - _QUERY_GRADIENT * keys_only}
        return _pallas_attention(call, arrays, -2, products[match[1]])
    return None


def paged_bytes(call: Op) -> float | None:
    """Returns what paged attention moves, which is only the pages in its tables. None for any other kernel."""
    work = shipped_kernel(call) if kernel_name(call).startswith(_PAGED) else None
    if not (work and work.shape):
        return None
    query, pages = _real_arrays([value.shape for value in call.inputs])[:2]
    heads, _, keys, width = work.shape
    elements = heads / max(query.dims[-2], 1) * keys * width  # the query's heads in one block share their keys
    cache_bytes = 2 * elements * pages.bytes / max(pages.size, 1)
    return cache_bytes + query.bytes + sum(value.shape.bytes for value in call.outputs)


def mask_note(call: Op) -> str | None:
    """Returns a note if the call is an attention kernel whose mask had to be assumed."""
    work = shipped_kernel(call) if call.opcode == "custom-call" else None
    square = work and work.kind == "attention" and work.shape and work.shape[1] == work.shape[2]
    return _UNSEEN_MASK.format(kernel_name(call)) if square and _is_causal(call) is None else None


def _real_arrays(shapes: list[Shape]) -> list[Shape]:
    """Leaves out the tables of indices and the masks that come before and after a kernel's own operands."""
    return [shape for shape in shapes if shape.dtype[0] in "fb" and len(shape.dims) >= 2]


def _is_causal(call: Op) -> bool | None:
    if stated := setting(call.instruction.attributes.get("backend_config", ""), "causal"):
        return stated == "true"
    return None


def _pallas_attention(call: Op, arrays: list[Shape], along: int, products: int) -> Arithmetic:
    """`along` is the dimension of the operands that holds the sequence."""
    query, key, value = arrays[:3]
    queries, keys, width = query.dims[along], key.dims[along], query.dims[-1]
    heads = query.size // max(queries * width, 1)
    causal = _is_causal(call)
    pairs = queries * keys / (2 if causal or (causal is None and queries == keys) else 1)
    flops = products * heads * pairs * (width + value.dims[-1])
    return Arithmetic("attention", flops, query.dtype, (heads, queries, keys, width))


def _decoding(query: Shape, keys: int) -> Arithmetic:
    """One query a head attends to a whole cache."""
    *heads, width = query.dims
    return Arithmetic("attention", 2 * _FORWARD * query.size * keys, query.dtype, (math.prod(heads), 1, keys, width))


def _grouped_matmul(call: Op, arrays: list[Shape]) -> Arithmetic | None:
    """These kernels have no telling name. They take the groups' sizes and multiply as a ragged dot does."""
    shapes = [*arrays, *(value.shape for value in call.outputs)]
    stacks, matrices = ([shape for shape in shapes if len(shape.dims) == rank] for rank in (3, 2))
    if len(shapes) != 3 or len(stacks) != 1 or len(matrices) != 2:
        return None
    (groups, *sides), (rows, k), (other_rows, n) = stacks[0].dims, matrices[0].dims, matrices[1].dims
    has_sizes = any(value.shape in (Shape("s32", (groups,)), Shape("s32", (groups + 1,))) for value in call.inputs)
    if not (has_sizes and groups and rows == other_rows and sorted(sides) == sorted((k, n))):
        return None
    share = -(-rows // groups)
    shape = (groups, k, n, share) if stacks[0] is shapes[-1] else (groups, share, n, k)
    narrowest = min(arrays, key=lambda array: array.bytes / max(array.size, 1))
    return Arithmetic("matmul", 2 * rows * k * n, narrowest.dtype, shape, grouped=True)


# Kernels that HLO only names: library calls, and users' own with a declared cost.


_NO_WORK = re.compile(r"AllocateBuffer|CreateBuffer|PrepareAsyncCall\w+|ConcatBitcast|Noop|Nop\w*|xla\.sdy\..*")
# No arithmetic to speak of: they take as long as their operands take to read and write.
_MEMORY_BOUND = re.compile(
    r"TopK|__gpu\$TopK|ApproxTopK|__cub\$.*|xla\.gpu\.ext\.cub_sort.*|cu_threefry2x32\w*|__cudnn\$norm.*"
    r"|te_(?:\w*norm|\w*quantize|d?act_lu|scaled_\w*softmax|\w*transpose)\w*"
)
_ESTIMATE = re.compile(r"\bcost_estimate\w*+[^{}a-z]{0,20}+\{[^{}]*+")
_ATTENTION_NAME = re.compile(r"(?<![a-z])(?:splash|flash|attention|attn|mha)(?![a-z])", re.IGNORECASE)
# Transformer Engine's NVTE_Mask_Type: causal and padded causal, aligned at the top left and at the bottom right.
_TE_CAUSAL_MASKS = ("2", "3", "4", "5")
# The backward pass recomputes the scores, then takes four products to the forward pass's two.
_BACKWARD_FACTOR = 2.5


def does_nothing(op: Op) -> bool:
    """Returns whether a custom call only allocates or renames buffers, and so launches no kernel."""
    return not op.declared and bool(_NO_WORK.fullmatch(op.instruction.target))


def is_opaque(op: Op) -> bool:
    """Returns whether a custom call is a kernel of the user's or of Pallas, and not one of a known library's."""
    return custom_call(op) is None or kernel_name(op) != op.instruction.target or "cost_estimate" in _config(op)


def custom_call(op: Op) -> Arithmetic | None:
    """Returns the arithmetic of a custom call, or None when nothing says what its kernel computes."""
    target, config = op.instruction.target, _config(op)
    dtype = next((value.shape.dtype for value in sorted(op.inputs, key=lambda value: -value.shape.bytes)), "f32")
    if op.declared:
        return Arithmetic(op.declared.kind if op.declared.flops else "other", op.declared.flops, dtype)
    if shipped := shipped_kernel(op):
        return shipped
    if target.startswith(("__cublas$gemm", "__cublas$lt$matmul", "__onednn$matmul")):
        return gemm(op)
    if target.startswith("__cudnn$conv"):
        return convolution(op)
    if target.startswith("__cudnn$fmha"):
        return _cudnn_attention(op, config)
    if target.startswith("te_fused_attn") and setting(config, "q_max_seqlen"):
        return _engine_attention(op, config)
    if flops := _declared(config, "flops"):
        return Arithmetic("attention" if _ATTENTION_NAME.search(kernel_name(op)) else "other", flops, dtype)
    if flops == 0 or does_nothing(op) or _MEMORY_BOUND.fullmatch(target):
        return Arithmetic("other", 0, dtype)
    return None


def declared_bytes(op: Op) -> float | None:
    """Returns the HBM traffic of a custom call if that is declared or is not simply that of its arrays, or None."""
    return op.declared.bytes if op.declared else _declared(_config(op), "bytes_accessed") or paged_bytes(op)


def _config(op: Op) -> str:
    attributes = op.instruction.attributes
    return attributes.get("backend_config", "") + attributes.get("frontend_attributes", "")


def _declared(config: str, key: str) -> float | None:
    estimate = _ESTIMATE.search(config)
    value = setting(estimate[0], key) if estimate else None
    return float(value) if value and re.fullmatch(r"\d{1,30}(?:\.\d*)?(?:e\+?\d\d?)?", value) else None


def _cudnn_attention(op: Op, config: str) -> Arithmetic:
    scores = setting(config.partition("intermediate_tensor_shape")[2], "dimensions") or ""
    batch, heads, queries, keys = integers(scores)
    query, value = op.inputs[0].shape, op.inputs[2].shape
    causal = "CAUSAL" in (setting(config, "mask_type") or "") or setting(config, "is_causal_mask") == "true"
    pairs = _pairs(queries, keys, causal, int(setting(config, "sliding_window_length") or 0))
    return _attention(op, (batch * heads, queries, keys, query.dims[-1]), value.dims[-1], pairs)


def _engine_attention(op: Op, config: str) -> Arithmetic:
    def number(*keys: str) -> int:
        return int(next(filter(None, (setting(config, key) for key in keys)), 0))

    queries, keys, width = number("q_max_seqlen"), number("kv_max_seqlen"), number("qk_head_dim", "head_dim")
    pairs = _pairs(queries, keys, setting(config, "mask_type") in _TE_CAUSAL_MASKS, number("window_size_left"))
    shape = (number("input_batch") * number("attn_heads"), queries, keys, width)
    return _attention(op, shape, number("v_head_dim") or width, pairs)


def _pairs(queries: int, keys: int, causal: bool, window: int) -> float:
    """The query-key pairs of one head that the mask leaves."""
    if 0 < window < keys:
        return queries * window * (1 - window / (2 * keys))
    return queries * keys / (2 if causal else 1)


def _attention(op: Op, shape: tuple[int, int, int, int], value_width: int, pairs: float) -> Arithmetic:
    flops = 2 * shape[0] * pairs * (shape[3] + value_width)
    backward = "backward" in op.instruction.target.lower()
    return Arithmetic("attention", flops * (_BACKWARD_FACTOR if backward else 1), op.inputs[0].shape.dtype, shape)
