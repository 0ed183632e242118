"""Transformer Engine 2.21 for JAX, which cannot load without CUDA: attention, dense and grouped layers, and fp8.

Each call has the library's signature, launches the kernels that it does, splits them by its rules and saves the same
arrays for the backward pass. `MODULES` lists what is here. Values are made up, as everywhere under `run`.
"""

import contextlib
import enum
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from types import SimpleNamespace
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen
from jax import Array, lax
from jax.ad_checkpoint import checkpoint_name
from jax.extend import source_info_util

from ..flash import Band, Flash, attend
from ..library_kernels import Axes, KernelResult, LibraryKernel, Matmul, Signature, opaque_call

source_info_util.register_exclusion(__file__)

# The mesh, and the recipes of quantization.


@dataclass
class MeshResource:
    """The names of the mesh axes that each kind of parallelism uses."""

    dp_resource: str | None = None
    tp_resource: str | None = None
    tpsp_resource: str | None = None
    fsdp_resource: str | None = None
    pp_resource: str | None = None
    cp_resource: str | None = None
    ep_resource: str | None = None


class Format(enum.Enum):
    """The dtypes of the forward pass's operands and of gradients."""

    E2M1 = (jnp.float4_e2m1fn, jnp.float4_e2m1fn)
    E4M3 = (jnp.float8_e4m3fn, jnp.float8_e4m3fn)
    HYBRID = (jnp.float8_e4m3fn, jnp.float8_e5m2)


class Recipe:
    """How matmul operands are quantized. Settings that do not change the cost are kept and not read."""

    fp8_format = Format.HYBRID
    history_length = 0  # of the maxima that are kept from step to step
    scans_first = False  # a kernel finds the tensor's maximum before another quantizes it
    by_blocks = False

    def __init__(self, **settings: Any) -> None:
        vars(self).update(settings)


class DelayedScaling(Recipe):
    """fp8 with one scale for each tensor, from the maxima of earlier steps."""

    amax_history_len = 1024
    history_length = property(lambda self: self.amax_history_len)  # type: ignore[assignment]


class Float8CurrentScaling(Recipe):
    """fp8 with one scale for each tensor, from its own maximum."""

    scans_first = True


class MXFP8BlockScaling(Recipe):
    """fp8 with a scale for each 32 elements. The scales' own bytes are not counted."""

    fp8_format, by_blocks = Format.E4M3, True


class NVFP4BlockScaling(Recipe):
    """fp4 with a scale for each 16 elements, and one for the tensor. The scales' own bytes are not counted."""

    fp8_format, by_blocks, scans_first, disable_stochastic_rounding = Format.E2M1, True, True, False


_CURRENT = SimpleNamespace(mesh=MeshResource(), recipe=None)


@contextlib.contextmanager
def autocast(
    enabled: bool = False, recipe: Recipe | None = None, mesh_resource: MeshResource | None = None
) -> Iterator[None]:
    """Sets the recipe and the mesh axes for the length of a `with` block."""
    before = dict(vars(_CURRENT))
    _CURRENT.mesh, _CURRENT.recipe = mesh_resource or MeshResource(), (recipe or DelayedScaling()) if enabled else None
    try:
        yield
    finally:
        vars(_CURRENT).update(before)


def _fp8_autocast(enabled: bool = False, fp8_recipe: Recipe | None = None, mesh_resource: Any = None) -> Any:
    return autocast(enabled, fp8_recipe, mesh_resource)


def _global_shard_guard(resource: MeshResource) -> Any:
    return autocast(_CURRENT.recipe is not None, _CURRENT.recipe, resource)


# Attention.

AttnBiasType = enum.Enum("AttnBiasType", "NO_BIAS PRE_SCALE_BIAS POST_SCALE_BIAS")
AttnMaskType = enum.Enum(
    "AttnMaskType",
    "NO_MASK PADDING_MASK CAUSAL_MASK PADDING_CAUSAL_MASK CAUSAL_BOTTOM_RIGHT_MASK PADDING_CAUSAL_BOTTOM_RIGHT_MASK",
)
AttnSoftmaxType = enum.Enum("AttnSoftmaxType", "VANILLA_SOFTMAX OFF_BY_ONE_SOFTMAX LEARNABLE_SOFTMAX")
QKVLayout = enum.Enum("QKVLayout", "BS3HD BSHD_BS2HD BSHD_BSHD_BSHD T3HD THD_T2HD THD_THD_THD")
CPStrategy = enum.Enum("CPStrategy", "DEFAULT ALL_GATHER RING")
ReorderStrategy = enum.Enum("ReorderStrategy", "DualChunkSwap Striped")


@jax.tree_util.register_dataclass
@dataclass
class SequenceDescriptor:
    """Where sequences end, and which are packed together. That is data, so it does not change the price."""

    seqlens: Any = None
    seq_offsets: Any = None
    segment_ids: Any = None
    segment_pos: Any = None

    @classmethod
    def from_seqlens(cls, seqlens: Any, seq_offsets: Any = None, segment_ids: Any = None) -> "SequenceDescriptor":
        """Describes sequences by their lengths."""
        return cls(seqlens, seq_offsets, segment_ids)

    from_seqlens_and_offsets = from_seqlens

    @classmethod
    def from_segment_ids_and_pos(cls, segment_ids: Any, segment_pos: Any = None, **_: Any) -> "SequenceDescriptor":
        """Describes packed sequences by each token's segment."""
        return cls(segment_ids=segment_ids, segment_pos=segment_pos)


def reorder_causal_load_balancing(
    tensor: Array, strategy: Any, cp_size: int, seq_dim: int, stripe_size: int | None = None, inverse: bool = False
) -> Array:
    """Deals a sequence out so that each of `cp_size` ranks gets as many early positions as late ones."""
    before, (length, *after) = tensor.shape[:seq_dim], tensor.shape[seq_dim:]
    if strategy is ReorderStrategy.Striped:
        chunks = length // (stripe_size or 1)
        order = [chunk for rank in range(cp_size) for chunk in range(rank, chunks, cp_size)]
    else:
        order = [chunk for rank in range(cp_size) for chunk in (rank, 2 * cp_size - 1 - rank)]
    if length % len(order):
        raise ValueError(f"A sequence of {length} cannot be cut into {len(order)} chunks for {cp_size} ranks.")
    if inverse:
        order = sorted(range(len(order)), key=order.__getitem__)
    chunked = tensor.reshape(*before, len(order), -1, *after)
    return chunked.take(jnp.array(order), axis=seq_dim).reshape(tensor.shape)


@dataclass(frozen=True)
class _Attention(Flash):
    """Flash attention whose sequence may be split along `axis`. The step waits for the busiest rank."""

    axis: str = ""
    ring: bool = False
    balanced: bool = False

    def split(self, given: Sequence[dict[str, Axes]]) -> dict[str, Axes]:
        return super().split(given) | (dict.fromkeys("ts", (self.axis,)) if self.axis in given[0]["t"] else {})

    def run(self, axes: Mapping[str, Axes], results: Sequence[Any], *shards: Array) -> Sequence[Array]:
        if not axes.get("s"):
            return super().run(axes, results, *shards)
        by_rank = self.band.keys_seen().reshape(lax.axis_size(self.axis), -1).sum(1)
        pairs = by_rank.mean() if self.balanced else by_rank.max()
        return self.summed(axes, (self._ring if self.ring else self._all_gather)(results, pairs, *shards))

    def _all_gather(self, results: Sequence[Any], pairs: float, q: Array, *others: Array) -> list[Array]:
        """Each rank gathers all keys and values, in each pass, and their gradients are reduce-scattered."""
        along, ranks = q.ndim - 3, lax.axis_size(self.axis)

        def reordered(x: Array, inverse: bool) -> Array:
            strategy = ReorderStrategy.DualChunkSwap
            return reorder_causal_load_balancing(x, strategy, ranks, along, inverse=inverse) if self.balanced else x

        whole = [reordered(lax.all_gather(x, self.axis, axis=along, tiled=True), True) for x in others[:2]]
        shards = q, *whole, *others[2:]
        if not self.backward:
            return self.launch(results, shards, pairs)
        dq, *dkv = self.launch(shards[:3], shards, pairs)
        return [
            dq,
            *(lax.psum_scatter(reordered(x, False), self.axis, scatter_dimension=along, tiled=True) for x in dkv),
        ]

    def _ring(self, results: Sequence[Any], pairs: float, q: Array, k: Array, v: Array, *rest: Array) -> list[Array]:
        """Keys and values go round the ranks while each attends to those that it holds. Their gradients follow them."""
        ranks = lax.axis_size(self.axis)
        hop = partial(lax.ppermute, axis_name=self.axis, perm=[(rank, (rank + 1) % ranks) for rank in range(ranks)])
        totals = self.launch(results, (q, k, v, *rest), pairs / ranks)
        for _ in range(ranks - 1):
            k, v = hop((k, v))
            more = self.launch(results, (q, k, v, *rest), pairs / ranks)
            if self.backward:
                totals = list(map(jnp.add, (totals[0], *hop(totals[1:])), more))
            else:
                weight = jax.nn.sigmoid(more[1] - totals[1]).swapaxes(-1, -2)[..., None]
                totals = [totals[0] + weight * (more[0] - totals[0]), jnp.logaddexp(totals[1], more[1])]
        return [totals[0], *hop(totals[1:])] if self.backward else [totals[0].astype(q.dtype), totals[1]]


def fused_attn(
    qkv: Sequence[Array],
    bias: Array | None,
    sequence_descriptor: Any,
    seed: Any,
    attn_bias_type: Any,
    attn_mask_type: Any,
    qkv_layout: Any,
    softmax_type: Any = None,
    scaling_factor: float = 1.0,
    dropout_probability: float = 0.0,
    is_training: bool = True,
    max_segments_per_seq: int = 1,
    window_size: Sequence[int] | None = None,
    context_parallel_strategy: Any = CPStrategy.DEFAULT,
    context_parallel_causal_load_balanced: bool = False,
    context_parallel_axis: str = "",
    context_checkpoint_name: str = "context",
    softmax_offset: Array | None = None,
    stripe_size: int | None = None,
    return_max_logit: bool = False,
) -> Any:
    """Returns cuDNN's attention over [B, S, H, D] arrays, which `qkv` holds apart or stacked on a third dimension."""
    q, k, v = (*qkv[:-1], *jnp.unstack(qkv[-1], axis=-3)) if len(qkv) < 3 else qkv
    queries, keys = q.shape[1], k.shape[1]
    back, ahead = (max(queries, keys) if side < 0 else side for side in window_size or (-1, -1))
    diagonal = keys - queries if "BOTTOM_RIGHT" in attn_mask_type.name else 0
    band = Band(queries, keys, back - diagonal, diagonal + (0 if "CAUSAL" in attn_mask_type.name else ahead))
    kernel = _Attention(
        band,
        float(scaling_factor),
        context_checkpoint_name,
        packed=qkv_layout.name.startswith("T"),
        axis=context_parallel_axis,
        ring=context_parallel_strategy is CPStrategy.RING,
        balanced=context_parallel_causal_load_balanced,
    )
    output, log_sums = attend(kernel, q, k, v, bias, None)
    if softmax_offset is not None:  # an attention sink: one more term in each denominator
        output = output + (0 * softmax_offset.sum()).astype(output.dtype)
    return (output, log_sums.max((0, 2))) if return_max_logit else output


def canonicalize_attn_mask_type(name: str) -> Any:
    """Returns the `AttnMaskType` for a name such as `padding_causal`, whose words may come in any order."""
    words = [word for word in ("PADDING", "CAUSAL", "BOTTOM_RIGHT") if word in name.upper()]
    return AttnMaskType["_".join([*words, "MASK"]) if words else name.upper()]


class DotProductAttention(linen.Module):
    """The Flax module around `fused_attn`."""

    head_dim: int
    num_attention_heads: int
    num_gqa_groups: int | None = None
    attention_dropout: float = 0.0
    attn_mask_type: str = "causal"
    attn_bias_type: str | None = None
    dtype: Any = None
    dropout_rng_name: str = "dropout"
    float32_logits: bool = False
    qkv_layout: str = "bshd_bshd_bshd"
    scale_factor: float | None = None
    transpose_batch_sequence: bool | None = None
    window_size: Sequence[int] | None = None
    max_segments_per_seq: int = 1
    context_parallel_causal_load_balanced: bool = False
    context_parallel_axis: str = ""
    context_parallel_strategy: str = "DEFAULT"
    context_checkpoint_name: str = "context"
    softmax_type: str = "vanilla"
    return_max_logit: bool = False

    @linen.compact
    def __call__(
        self, query: Array, key: Array, value: Array, sequence_descriptor: Any = None, bias: Any = None, **_: Any
    ) -> Any:
        """Returns the attention of `query` to `key` and `value`."""
        if os.environ.get("NVTE_FUSED_ATTN") == "0":
            raise ValueError("meshlens prices Transformer Engine's fused attention only. Unset NVTE_FUSED_ATTN.")
        layout, offset = QKVLayout[self.qkv_layout.upper()], None
        if self.softmax_type == "learnable":
            offset = self.param("softmax_offset", linen.initializers.zeros, (1, self.num_attention_heads, 1, 1))
        swapped = partial(jnp.swapaxes, axis1=0, axis2=1 if self.transpose_batch_sequence else 0)
        output = fused_attn(
            list(map(swapped, (query, key, value)[: len(layout.name.split("_"))])),
            bias,
            sequence_descriptor,
            None,
            self.attn_bias_type,
            canonicalize_attn_mask_type(self.attn_mask_type),
            layout,
            scaling_factor=self.scale_factor or self.head_dim**-0.5,
            window_size=self.window_size,
            context_parallel_strategy=CPStrategy.RING if self.context_parallel_strategy.upper() == "RING" else None,
            context_parallel_causal_load_balanced=self.context_parallel_causal_load_balanced,
            context_parallel_axis=self.context_parallel_axis,
            context_checkpoint_name=self.context_checkpoint_name,
            softmax_offset=offset,
            return_max_logit=self.return_max_logit,
        )
        return (swapped(output[0]), output[1]) if self.return_max_logit else swapped(output)


# Dense and grouped layers.


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class QuantizerSet:
    """A recipe, with the scales and histories of maxima that it keeps for a layer's input, weights and gradient."""

    states: tuple[Any, ...] = ((), (), ())
    recipe: Recipe | None = field(default=None, metadata={"static": True})
    saved_as: str | None = field(default=None, metadata={"static": True})


@dataclass(frozen=True)
class _Quantize(LibraryKernel):
    """Casts a tensor, and writes a second copy for the backward pass if `twice`. Its last result is the maximum."""

    dtype: Any
    twice: bool
    scans_first: bool

    def signature(self, *operands: Any) -> Signature:
        names = tuple(f"d{index}" for index in range(operands[0].ndim))
        copies = [KernelResult(names, self.dtype)] * (2 if self.twice else 1)
        return Signature([names, ("one",)], [*copies, KernelResult(("one",), jnp.float32)])

    def split(self, given: Sequence[dict[str, Axes]]) -> dict[str, Axes]:
        return given[0]

    def run(self, axes: Mapping[str, Axes], results: Sequence[Any], *shards: Array) -> Sequence[Array]:
        tensor, scale = shards
        if self.scans_first:
            (scale,) = opaque_call("te_amax", [scale], tensor)
        *copies, maximum = opaque_call("te_quantize", results, tensor, scale)
        across = tuple(axis for name, along in axes.items() if name.startswith("d") for axis in along)
        return [*copies, lax.pmax(maximum, across)]


def _quantized(quantizers: QuantizerSet, role: int, tensor: Array) -> tuple[Array, Array, Any]:
    """Returns a tensor as a matmul reads it along rows and along columns, and the next state of its quantizer.

    `role` is 0 for a layer's input, 1 for its weights and 2 for its output's gradient.
    """
    recipe, state = quantizers.recipe, quantizers.states[role]
    if recipe is None:
        return tensor, tensor, state
    # Only Blackwell multiplies fp8 in any layout, and blocks run along one dimension.
    twice = recipe.by_blocks or not str(getattr(jax.devices()[0], "compute_capability", "")).startswith(("10", "11"))
    forward, backward = recipe.fp8_format.value
    kernel = _Quantize(backward if role == 2 else forward, twice, recipe.scans_first)
    *copies, maximum = kernel(tensor, state[0] if state else jnp.ones(1))
    if state:
        history = state[1].at[:1].set(maximum)
        state = 1 / history.max(keepdims=True), jnp.roll(history, -1)
    return copies[0], copies[-1], state


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _multiply(gemm: Matmul, x: Array, weights: Array, groups: tuple[Array, ...], quantizers: QuantizerSet) -> Array:
    return _multiply_forward(gemm, x, weights, groups, quantizers)[0]


def _multiply_forward(gemm: Matmul, x: Array, weights: Array, groups: Any, quantizers: QuantizerSet) -> Any:
    (x, x_columns, x_state), (w, w_columns, w_state) = _quantized(quantizers, 0, x), _quantized(quantizers, 1, weights)
    saved = x_columns, w_columns
    if quantizers.recipe and quantizers.saved_as:
        saved = checkpoint_name(saved, quantizers.saved_as)
    updated = replace(quantizers, states=(x_state, w_state, quantizers.states[2]))
    return gemm(x, w, *groups)[0], (*saved, groups, updated, jnp.zeros((), weights.dtype))


def _multiply_backward(gemm: Matmul, saved: Any, gradient: Array) -> Any:
    """The quantizers' next state takes the place of their gradient."""
    x, weights, groups, quantizers, like_weights = saved
    rows, columns, state = _quantized(quantizers, 2, gradient)
    for_input, for_weights = gemm.transposes(gemm.dtype, like_weights.dtype)
    (dx,), (dw,) = for_input(rows, weights, *groups), for_weights(x, columns, *groups)
    return dx, dw, (None,) * len(groups), replace(quantizers, states=(*quantizers.states[:2], state))


_multiply.defvjp(_multiply_forward, _multiply_backward)
_UNQUANTIZED = QuantizerSet()


def dense(
    x: Array,
    kernel: Array,
    bias: Array | None = None,
    contracting_dims: Sequence[Sequence[int]] = ((1,), (0,)),
    transpose_batch_sequence: bool = False,
    input_axes: Any = None,
    kernel_axes: Any = None,
    output_axes: Any = None,
    collective_op_set: None = None,
    quantizer_set: QuantizerSet = _UNQUANTIZED,
) -> Array:
    """Returns `x @ kernel + bias`, which contracts the last dimensions of `x` with the first of `kernel`."""
    depth = len(contracting_dims[0])
    ranks = {"m": x.ndim - depth, "k": depth, "n": kernel.ndim - depth}
    m, k, n = (tuple(f"{name}{index}" for index in range(rank)) for name, rank in ranks.items())
    gemm = Matmul(m + k, k + n, m + n, x.dtype, _CURRENT.mesh.fsdp_resource)
    kernel = kernel if quantizer_set.recipe else kernel.astype(x.dtype)
    output = _multiply(gemm, _constrained(x, input_axes), _constrained(kernel, kernel_axes), (), quantizer_set)
    return _constrained(output if bias is None else output + bias, output_axes)


def _constrained(x: Array, logical_axes: Any) -> Array:
    return linen.with_logical_constraint(x, logical_axes) if logical_axes else x


def grouped_dense(
    x: Array,
    kernel: Array,
    group_sizes: Array,
    contracting_dims: Any = ((1,), (1,)),
    bias: Array | None = None,
    *_: Any,
    quantizer_set: QuantizerSet = _UNQUANTIZED,
    **settings: Any,
) -> Array:
    """Multiplies each group of the rows of `x` by its own matrix of `kernel`, which is [groups, k, n]."""
    gemm = Matmul(("m", "k"), ("g", "k", "n"), ("m", "n"), x.dtype)
    output = _multiply(gemm, x, kernel, (group_sizes,), quantizer_set)
    return output if bias is None else output + jnp.repeat(bias, group_sizes, 0, total_repeat_length=len(x))


class TransformerEngineBase(linen.Module):
    """A Flax module that keeps its quantizers' state in variables."""

    def generate_quantizer_set(
        self,
        postfix: str = "",
        variable_collection: str | None = None,
        quantization_checkpoint_name: str | None = None,
        fp8_recipe: Recipe | None = None,
        n_groups: int | None = None,
    ) -> QuantizerSet:
        """Returns the quantizers of one matmul, under `fp8_recipe` or else under the recipe of `autocast`."""
        recipe = fp8_recipe or _CURRENT.recipe
        if not (recipe and recipe.history_length):
            return QuantizerSet(recipe=recipe, saved_as=quantization_checkpoint_name)
        variable = partial(self.variable, variable_collection or "fp8_metas")
        states = tuple(
            (
                variable(f"{name}{postfix}_scale", jnp.ones, (1,)).value,
                variable(f"{name}{postfix}_amax_history", jnp.zeros, (recipe.history_length,)).value,
            )
            for name in ("x", "kernel", "grad")
        )
        return QuantizerSet(states, recipe, quantization_checkpoint_name)


class DenseGeneral(TransformerEngineBase):
    """The Flax module around `dense`."""

    features: Any
    kernel_init: Any = linen.initializers.lecun_normal()
    kernel_axes: tuple[str, ...] = ()
    use_bias: bool = True
    bias_init: Any = linen.initializers.zeros
    bias_axes: tuple[str, ...] = ()
    axis: Any = -1
    dtype: Any = jnp.float32
    input_axes: tuple[str, ...] = ()
    transpose_batch_sequence: bool = False
    quantization_checkpoint_name: str | None = None

    @linen.compact
    def __call__(self, inputs: Array) -> Array:
        """Returns the projection of the last dimensions of `inputs`."""
        features, axes = ((value,) if isinstance(value, int) else tuple(value) for value in (self.features, self.axis))

        def weights(name: str, init: Any, logical_axes: Any, shape: Sequence[int]) -> Any:
            return self.param(name, linen.with_logical_partitioning(init, logical_axes), shape, self.dtype)

        kernel = weights("kernel", self.kernel_init, self.kernel_axes, (*inputs.shape[-len(axes) :], *features))
        bias = weights("bias", self.bias_init, self.bias_axes, features).astype(inputs.dtype) if self.use_bias else None
        quantizers = self.generate_quantizer_set(quantization_checkpoint_name=self.quantization_checkpoint_name)
        return dense(inputs, kernel, bias, (axes, ()), False, self.input_axes, self.kernel_axes, None, None, quantizers)


def make_dot_general_cls(quantization_recipe: Recipe | None) -> Callable[..., linen.Module]:
    """Returns a class for the `dot_general_cls` of Flax's layers."""

    class DotGeneral(TransformerEngineBase):
        @linen.compact
        def __call__(self, x: Array, kernel: Array, dims: Any, **_: Any) -> Array:
            quantizers = self.generate_quantizer_set("", "_overwrite_with_gradient", None, quantization_recipe)
            return dense(x, kernel, contracting_dims=dims[0], quantizer_set=quantizers)

    return DotGeneral


def _named(*things: Any, **renamed: Any) -> dict[str, Any]:
    return {thing.__name__: thing for thing in things} | renamed


_AUTOCAST = _named(autocast, fp8_autocast=_fp8_autocast, NVTE_FP8_COLLECTION_NAME="fp8_metas")
_LAYERS = _named(TransformerEngineBase, DenseGeneral, make_dot_general_cls)
# The names in each of the library's modules, parents first.
MODULES: dict[str, dict[str, Any]] = {
    "": {"__version__": "2.21.0"},
    ".common": {},
    ".common.recipe": _named(
        Format, Recipe, DelayedScaling, Float8CurrentScaling, MXFP8BlockScaling, NVFP4BlockScaling
    ),
    ".jax": _named(MeshResource, **_AUTOCAST),
    ".jax.attention": _named(
        *(AttnBiasType, AttnMaskType, AttnSoftmaxType, QKVLayout, CPStrategy, ReorderStrategy, SequenceDescriptor),
        *(fused_attn, canonicalize_attn_mask_type, reorder_causal_load_balancing),
        inverse_reorder_causal_load_balancing=partial(reorder_causal_load_balancing, inverse=True),
        is_fused_attn_kernel_available=lambda *_, **__: True,
    ),
    ".jax.cpp_extensions": {"noop_collective_op_set": None},
    ".jax.dense": _named(dense, grouped_dense),
    ".jax.flax": _named(DotProductAttention, **_LAYERS),
    ".jax.flax.module": _LAYERS,
    ".jax.flax.transformer": _named(DotProductAttention),
    ".jax.quantize": _named(QuantizerSet, noop_quantizer_set=_UNQUANTIZED, **_AUTOCAST),
    ".jax.sharding": _named(
        MeshResource, global_shard_guard=_global_shard_guard, global_mesh_resource=lambda: _CURRENT.mesh
    ),
}
