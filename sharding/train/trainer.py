"""The training step: mixed precision, gradient accumulation, clipping and the optimizer."""

from functools import cached_property
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax import Array
from jax.sharding import AbstractMesh, Mesh

from meshlens.roofline.workload.job import Job
from meshlens.roofline.workload.layout import Layout

from ..model import Decoder, Placement
from ..model.decoder import stacks
from .optimizers import ArrayOptimizer
from .passes import Passes, Tree, of_trained
from .schedule import Batch, arrange, batch_shape, one_by_one, pipelined
from .storage import Storage

MAX_GRADIENT_NORM = 1.0
FP16_LOSS_SCALE = 1024.0  # lifts small gradients into float16's range


class State(NamedTuple):
    """What lasts from step to step. Both are trees like the `Decoder`'s, and a frozen parameter has no state."""

    weights: Tree
    optimizer: optax.OptState


def _storages(part: str, params: nnx.State, place: Placement) -> Tree:
    def storage(path: tuple, param: nnx.Param) -> Storage:
        section = part.partition("_")[0]
        name = " ".join(word for word in (section, *path) if word != "kernel")
        return Storage(name, param.shape, param.axes, place, staged=section == "layers")

    return nnx.traversals.unflatten_mapping({path: storage(path, param) for path, param in nnx.to_flat_state(params)})


class Trainer:
    """A job under one layout. On a mesh of real devices it trains; on an abstract one it can be compiled."""

    def __init__(
        self, job: Job, layout: Layout, mesh: Mesh | AbstractMesh | None = None, learning_rate: float = 3e-4
    ) -> None:
        self.place = Placement(job, layout, mesh)
        decoder = Decoder.abstract(job.model, job.lora, job.lora_targets)
        names = ("embed", *stacks(job.model, "leading"), *stacks(job.model, "layers"), "head")
        parts = {part: nnx.split(getattr(decoder, part)) for part in names}
        self.graphs = {part: graph for part, (graph, _) in parts.items()}
        self.storages = {part: _storages(part, params, self.place) for part, (_, params) in parts.items()}
        self.rules = of_trained(lambda storage: ArrayOptimizer(storage, learning_rate), self.storages)

    def gradients(self, weights: Tree, batch: Batch) -> tuple[Array, Tree]:
        """Returns the mean loss of a token, and its gradients in the form of the master weights, `None` if frozen."""
        place, job = self.place, self.place.job
        scale = FP16_LOSS_SCALE if job.precision == "fp16" else 1.0
        with jax.named_scope("step_start"):
            resident = jax.tree.map(Storage.resident, self.storages, weights)
            sums = jax.tree.map(Storage.zero_sums, self.storages)
            seed = place.constrain(jnp.full(place.size("worker"), scale / job.tokens, jnp.float32), "worker")
        schedule = pipelined if place.layout.pp > 1 else one_by_one
        sums, losses = schedule(Passes(self.graphs, self.storages, resident, place), sums, batch, seed)
        with jax.named_scope("step_end"):
            gradients = of_trained(Storage.gradient, self.storages, sums)
        with jax.named_scope("optimizer"):
            gradients = jax.tree.map(lambda x: x / scale, gradients) if scale != 1 else gradients
            return jnp.sum(losses) / job.tokens, gradients

    def update(self, state: State, gradients: Tree) -> State:
        """Returns the state after the optimizer has applied these gradients, clipped to a norm of 1."""
        squares = (jnp.sum(jnp.square(gradient.astype(jnp.float32))) for gradient in jax.tree.leaves(gradients))
        clipping = MAX_GRADIENT_NORM / jnp.maximum(jnp.sqrt(sum(squares)), MAX_GRADIENT_NORM)

        def apply(
            _: Storage, rule: ArrayOptimizer | None, master: Array, gradient: Array, old: optax.OptState
        ) -> State:
            return State(*rule.apply(master, gradient * clipping, old)) if rule else State(master, None)  # type: ignore[arg-type]

        applied = jax.tree.map(apply, self.storages, self.rules, state.weights, gradients, state.optimizer)
        return State(*(jax.tree.map(lambda _, new, at=at: new[at], self.storages, applied) for at in range(2)))

    @cached_property
    def step(self) -> Any:
        """The jitted function from (state, batch) to (state, loss). It takes the state by donation."""

        def train_step(state: State, batch: Batch) -> tuple[State, Array]:
            loss, gradients = self.gradients(state.weights, batch)
            with jax.named_scope("optimizer"):
                return jax.lax.with_sharding_constraint(self.update(state, gradients), self._shardings), loss

        return jax.jit(train_step, donate_argnums=0)

    @cached_property
    def _abstract_state(self) -> State:
        weights = jax.tree.map(lambda storage: storage.master, self.storages)
        return State(weights, jax.tree.map(ArrayOptimizer.abstract_state, self.rules))

    @property
    def _shardings(self) -> State:
        return jax.tree.map(lambda x: x.sharding, self._abstract_state)

    def abstract_arguments(self) -> tuple[State, Batch]:
        """Returns the shapes and shardings of the step's arguments."""
        tokens = jax.ShapeDtypeStruct(batch_shape(self.place), jnp.int32, sharding=self.place.sharding(None, "worker"))
        return self._abstract_state, Batch(tokens, tokens)

    def pack(self, params: Tree) -> Tree:
        """Returns a `Decoder`'s parameters, given as a pure dict, as master weights."""
        return jax.tree.map(Storage.pack, self.storages, params)

    def unpack(self, weights: Tree) -> Tree:
        """Returns master weights or their gradients in the `Decoder`'s own shapes."""
        return jax.tree.map(lambda storage, x: None if x is None else storage.unpack(x), self.storages, weights)

    def start(self, params: Tree) -> State:
        """Returns the state on the devices before the first step."""

        def state(params: Tree) -> State:
            weights = self.pack(params)
            return State(weights, of_trained(lambda _, rule, x: rule.start(x), self.storages, self.rules, weights))

        return jax.jit(state, out_shardings=self._shardings)(params)

    def batch(self, sequences: np.ndarray) -> Batch:
        """Returns sequences [batch, seq_len + 1] on the devices."""
        return jax.device_put(arrange(sequences, self.place), self.place.sharding(None, "worker"))
