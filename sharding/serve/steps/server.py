"""The prefill and decode steps of the built-in model."""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import AbstractMesh, Mesh

from meshlens.roofline.errors import InputError
from meshlens.roofline.serving.service import Service
from meshlens.roofline.workload.job import Job
from meshlens.roofline.workload.layout import Layout
from meshlens.roofline.workload.models import Model
from meshlens.roofline.workload.models.dimensions import LayerRun, find_order
from meshlens.roofline.workload.models.layers import LayerKind, Mixer, Reach

from ...model import Placement
from ...model.decoder import stacks
from ...model.experts import Mixture
from ...model.quantize import DTYPES
from .layers import Cached, mix_experts, stack_shapes
from .weights import Tree, Weights

Cache = list[Any]  # a stack for each kind of attention and reach


class _Home(NamedTuple):
    """Where one layer's weights and cache lie."""

    part: str  # of the `Decoder`
    slot: int
    kind: tuple[Mixer, Reach]
    cache_slot: int


class _AtPosition(Placement):
    """A placement for one token of each sequence, all at `position`."""

    position: Array

    def positions(self) -> Array:
        return self.constrain(jnp.full((self.size("worker"), 1), self.position), "worker")


class Server:
    """A service under one layout with no pipeline. On real devices it generates; on an abstract mesh it compiles.

    Args:
        service: The model, its formats, and the lengths that the cache has room for.
        layout: How it is split. Its `microbatch` is the sequences of each `dp` rank, which advance in step.
        mesh: The devices.
        capacity_factor: An expert's slots over its even share. By default there are so many that no token is dropped.
        slots: The tokens that a layer of some reach has room for, if not all that it may need.

    Example:
        >>> server = Server(service, Layout(dp=2, tp=4, microbatch=3), mesh)
        >>> weights, cache = server.start(params)
        >>> logits, cache = server.prefill(weights, cache, prompts)  # [6, prompt_len] to [6, vocabulary]
        >>> logits, cache = server.decode(weights, cache, logits.argmax(-1)[:, None], service.prompt_len)
    """

    def __init__(
        self,
        service: Service,
        layout: Layout,
        mesh: Mesh | AbstractMesh | None = None,
        capacity_factor: float | None = None,
        slots: Callable[[Reach], int] | None = None,
    ) -> None:
        model = service.model
        if model.latent and model.qk_norm != "none":
            raise InputError("Latent attention with qk_norm cannot decode from its latents. Set qk_norm=none.")
        room_for_all = model.experts / model.top_k if model.experts else 1.0
        job = Job(model, 1, service.prompt_len, service.precision, capacity_factor=capacity_factor or room_for_all)
        self.service, self.place = service, Placement(job, layout, mesh)
        self.weights = Weights(service, self.place)
        self._slots = slots or (lambda reach: int(reach._replace(top=0).keys(service.total_len)))
        self._homes = _homes(model)
        self._layers_of = Counter(home.kind for home in self._homes)

    @cached_property
    def abstract_cache(self) -> Cache:
        """The shapes and shardings of the cache."""
        dtype = DTYPES[self.service.cache_format.dtype]
        return [
            stack_shapes(mixer, layers, self._slots(reach), dtype, self.place)
            for (mixer, reach), layers in self._layers_of.items()
        ]

    def start(self, params: Tree) -> tuple[Tree, Cache]:
        """Returns a `Decoder`'s parameters, given as a pure dict, as weights on the devices, and an empty cache."""
        empty = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype, device=x.sharding), self.abstract_cache)
        return jax.jit(self.weights.pack)(params), empty

    @cached_property
    def prefill(self) -> Any:
        """(weights, cache, prompts [sequences, prompt_len]) to (the last tokens' logits, cache), jitted."""

        def prefill(weights: Tree, cache: Cache, tokens: Array) -> tuple[Array, Cache]:
            return self._forward(weights, cache, tokens, None, self.place)

        return jax.jit(prefill, donate_argnums=1)

    @cached_property
    def decode(self) -> Any:
        """(weights, cache, tokens [sequences, 1], their position) to (logits, cache), jitted."""

        def decode(weights: Tree, cache: Cache, tokens: Array, position: Array) -> tuple[Array, Cache]:
            place = _AtPosition(replace(self.place.job, seq_len=1), self.place.layout, self.place.mesh)
            place.position = position
            return self._forward(weights, cache, tokens, position, place)

        return jax.jit(decode, donate_argnums=1)

    def abstract_step(self, *, decode: bool) -> tuple[Any, tuple[Any, ...]]:
        """Returns one of the two steps, and the shapes and shardings of its arguments. Nothing is allocated."""
        place = self.place
        shape = (place.size("worker") * place.layout.microbatch, 1 if decode else self.service.prompt_len)
        tokens = jax.ShapeDtypeStruct(shape, jnp.int32, sharding=place.sharding("worker"))
        arguments = self.weights.abstract(), self.abstract_cache, tokens
        position = jax.ShapeDtypeStruct((), jnp.int32, sharding=place.sharding())
        return (self.decode, (*arguments, position)) if decode else (self.prefill, arguments)

    def _forward(
        self, weights: Tree, cache: Cache, tokens: Array, position: Array | None, place: Placement
    ) -> tuple[Array, Cache]:
        with jax.named_scope("embed"):
            embedding = self.weights.module(weights, "embed")
            x = embedding(place.constrain(tokens.reshape(place.size("worker"), -1), "worker"), place)
        with jax.named_scope("layers"):
            x, cache = self._layers(partial(self._layer, weights, position, place), (x, cache))
        with jax.named_scope("head"):
            head = self.weights.module(weights, "head")
            table = (head.table if head.table is not None else embedding.table).get_value()
            last = x.reshape(*x.shape[:2], place.layout.microbatch, -1, x.shape[-1])[:, :, :, -1]
            logits = place.constrain(head.logits(last, table, place), "worker")
            logits = logits.swapaxes(1, 2).reshape(len(tokens), -1)[:, : place.job.model.vocab]
        return logits, lax.with_sharding_constraint(cache, jax.tree.map(lambda x: x.sharding, self.abstract_cache))

    def _layers(self, layer: Callable[..., Any], carry: Any) -> Any:
        """Loops over the layers. Those that share a loop have one stack of weights and one of the cache."""
        order = find_order([LayerKind(home.part, home.kind) for home in self._homes])  # type: ignore[arg-type]

        def through(runs: tuple[LayerRun, ...], offset: Array | int, carry: Any) -> Any:
            for run in runs:
                numbers = offset + run.first + jnp.arange(run.layers)
                carry, _ = lax.scan(partial(layer, self._homes[run.first]), carry, numbers)
            return carry

        offsets = order.period_layers * jnp.arange(order.periods)
        carry = through(order.leading, 0, carry)
        return lax.scan(lambda carry, offset: (through(order.period, offset, carry), None), carry, offsets)[0]

    def _layer(
        self, weights: Tree, position: Array | None, place: Placement, like: _Home, carry: Any, number: Array
    ) -> tuple[Any, None]:
        x, cache = carry
        slot, cache_slot = jnp.array([(home.slot, home.cache_slot) for home in self._homes])[number]
        layer, kind = self.weights.module(weights, like.part, slot), list(self._layers_of).index(like.kind)
        cached = Cached(cache[kind], cache_slot, like.kind[1], position, place)
        with jax.named_scope("attention"):
            x = layer.attention_norm(place.constrain(x, "worker", "seq"), partial(cached, layer.attention))
        with jax.named_scope("mlp"):
            mlp = partial(mix_experts, layer.mlp) if isinstance(layer.mlp, Mixture) else layer.mlp
            x = layer.mlp_norm(x, lambda y: mlp(y, place))
        return (place.constrain(x, "worker", "seq"), [*cache[:kind], cached.stack, *cache[kind + 1 :]]), None


def _homes(model: Model) -> list[_Home]:
    leading, period = (
        [part for part, run in stacks(model, section).items() for _ in range(run.layers)]
        for section in ("leading", "layers")
    )
    homes: list[_Home] = []
    seen: Counter[Any] = Counter()
    for part, layer in zip(leading + period * model.order.periods, model.layer_kinds, strict=True):
        kind = layer.mixer, layer.reach
        homes.append(_Home(part, seen[part], kind, seen[kind]))
        seen.update([part, kind])
    return homes
