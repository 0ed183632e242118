"""One microbatch through each part of the model, with weights fetched as they are needed.

Autodiff would return a microbatch's gradients as a second set of arrays, to be added to the first. So every pass also
takes and returns `sums`, untouched. Going backward, the cotangent that stands in their place is the step's
gradient so far, and each fetch adds its layer's share to it in place. A frozen parameter's sums are `None`.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array, lax

from meshlens.roofline.workload.layout import OUTPUTS

from ..model import Placement
from ..model.decoder import stacks

Tree = dict[str, Any]  # by part of the model, then as the modules nest


def _on_layer(fn: Callable[..., Array], slot: Array | None, arrays: tuple, specs: Any, place: Placement) -> Any:
    """Maps `fn(slot, *leaves)` over trees of stored arrays. A slot [stages] differs from stage to stage."""
    if slot is None or slot.ndim == 0:
        return jax.tree.map(partial(fn, slot), *arrays)
    return jax.shard_map(
        lambda slot, *arrays: jax.tree.map(partial(fn, slot[0]), *arrays),
        mesh=place.mesh,
        in_specs=(place.spec("stage"), *[specs] * len(arrays)),
        out_specs=specs,
        check_vma=False,
    )(slot, *arrays)


def _read(slot: Array | None, stack: Array) -> Array:
    return stack if slot is None else lax.dynamic_slice_in_dim(stack, slot, 1, allow_negative_indices=False)


def _add(slot: Array | None, stack: Array, addend: Array) -> Array:
    total = _read(slot, stack) + addend
    return (
        total if slot is None else lax.dynamic_update_slice_in_dim(stack, total, slot, 0, allow_negative_indices=False)
    )


def of_trained(fn: Callable[..., Any], storages: Tree, *trees: Tree) -> Tree:
    """Maps `fn(storage, *leaves)` over the trained parameters, and gives `None` for the frozen ones."""
    return jax.tree.map(
        lambda storage, *leaves: fn(storage, *leaves) if storage.axes.trained else None, storages, *trees
    )


def _fetcher(storages: Tree, place: Placement) -> Callable[[Tree, Tree, Array | None], tuple[Tree, Tree]]:
    def forward(resident: Tree, sums: Tree, slot: Array | None) -> tuple[tuple[Tree, Tree], Array | None]:
        specs = jax.tree.map(lambda s, x: s.sharding(x.shape, s.resident_cuts).spec, storages, resident)
        layer = _on_layer(_read, slot, (resident,), specs, place)
        return (jax.tree.map(lambda storage, x: storage.in_use(x), storages, layer), sums), slot

    def backward(slot: Array | None, cotangents: tuple[Tree, Tree]) -> tuple[None, Tree, None]:
        gradients, sums = cotangents
        # Sharing an index, the weights' slice and the sums' update would fuse, and a gather wait for a reduction.
        slot = lax.optimization_barrier(slot)
        addends = of_trained(lambda storage, gradient: storage.addend(gradient), storages, gradients)
        specs = of_trained(lambda s, x: s.sharding(x.shape, s.sums_cuts).spec, storages, sums)
        with jax.named_scope("accumulate"):
            sums = _on_layer(_add, slot, (sums, addends), specs, place)
            return None, of_trained(lambda storage, x: storage.pin(x, storage.sums_cuts), storages, sums), None

    with_gradients = jax.custom_vjp(lambda *args: forward(*args)[0])
    with_gradients.defvjp(forward, backward)

    def fetch(resident: Tree, sums: Tree, slot: Array | None) -> tuple[Tree, Tree]:
        weights, sums = with_gradients(resident, sums, slot)
        return jax.tree.map(lambda s, x: x if s.axes.trained else lax.stop_gradient(x), storages, weights), sums

    return fetch


class Passes:
    """The parts of the model as functions of the gradient's sums and the activations, which they return anew."""

    def __init__(self, graphs: dict[str, nnx.GraphDef], storages: Tree, resident: Tree, place: Placement) -> None:
        self.graphs, self.storages, self.resident, self.place = graphs, storages, resident, place

    def _module(self, part: str, sums: Tree, slot: Array | None = None) -> tuple[Any, Tree]:
        """A part of the model with its weights in use. `sums` are that part's."""
        weights, sums = _fetcher(self.storages[part], self.place)(self.resident[part], sums, slot)
        return nnx.merge(self.graphs[part], weights), sums

    def depth(self, part: str) -> tuple[int, int]:
        """Returns the layers in a stack, and the slots for them in one chunk of one stage."""
        storage = jax.tree.leaves(self.storages[part])[0]
        return storage.shape[0], storage.slots // storage.chunks

    def embed(self, sums: Tree, tokens: Array) -> tuple[Tree, Array]:
        """Takes tokens [W, N] to the residual stream."""
        with jax.named_scope("embed"):
            embedding, own = self._module("embed", sums["embed"])
            return sums | {"embed": own}, embedding(tokens, self.place)

    def leading(self, sums: Tree, x: Array, first_slot: Array | int = 0) -> tuple[Tree, Array]:
        """Runs the layers before the model's first period, such as the dense ones with which a mixture starts."""
        with jax.named_scope("leading"):
            for name, run in stacks(self.place.job.model, "leading").items():
                numbers = jnp.full_like(self.place.index("worker"), run.first)
                own, x = self._stack(name, sums[name], x, jnp.int32(first_slot), numbers, run.layers)
                sums = sums | {name: own}
        return sums, x

    def layers(self, sums: Tree, x: Array, chunk: Array | int = 0) -> tuple[Tree, Array]:
        """Runs one chunk of each worker's stage. An array [stages] gives each stage its own."""
        place, order, runs = self.place, self.place.job.model.order, stacks(self.place.job.model, "layers")
        stages, periods = place.size("stage"), self.depth("layers")[1] // runs["layers"].layers
        earlier = (place.index("stage") + chunk * stages) * periods * order.period_layers
        earlier = place.constrain(jnp.repeat(earlier, place.size("worker") // stages), "worker")
        padded = periods * stages * (place.layout.virtual if stages > 1 else 1) > order.periods

        def run_periods(own: Tree, x: Array, first: Array | int, count: int) -> tuple[Tree, Array]:
            for name, run in runs.items():
                slot = jnp.int32((chunk * periods + first) * run.layers)
                numbers = earlier + first * order.period_layers + run.first
                updated, x = self._stack(name, own[name], x, slot, numbers, count * run.layers, padded)
                own = own | {name: updated}
            return own, x

        own = {name: sums[name] for name in runs}
        with jax.named_scope("layers"):
            if len(runs) == 1:
                own, x = run_periods(own, x, 0, periods)
            else:
                (own, x), _ = lax.scan(
                    lambda carry, at: (run_periods(*carry, at, 1), None), (own, x), jnp.arange(periods)
                )
        return sums | own, x

    def _stack(
        self, part: str, sums: Tree, x: Array, first_slot: Array, first_number: Array, layers: int, padded: bool = False
    ) -> tuple[Tree, Array]:
        """So many layers of one stack, in a loop. If it is `padded`, those past the model's last change nothing."""
        place, layout = self.place, self.place.layout

        def layer(carry: tuple[Tree, Array], offset: Array) -> tuple[tuple[Tree, Array], None]:
            x, number = place.constrain(carry[1], "worker", "seq"), first_number + offset
            module, own = self._module(part, carry[0], first_slot + offset)
            y = module(x, number, place)
            if padded:
                y = jnp.where((number < place.job.model.layers)[:, None, None, None], y, x)
            return (own, place.constrain(y, "worker", "seq")), None

        # Weights in use have no name, so the backward pass fetches them again under every policy.
        kept = jax.checkpoint_policies.save_only_these_names(*filter(layout.keeps, (*OUTPUTS, "elementwise")))
        # A loop keeps XLA from merging the recomputation with the forward pass, but one layer makes no loop.
        body = jax.checkpoint(layer, policy=kept, prevent_cse=layers == 1)
        return lax.scan(body, (sums, x), jnp.arange(layers))[0]

    def head(self, sums: Tree, x: Array, targets: Array) -> tuple[Tree, Array]:
        """Takes the residual stream to each worker's summed loss, [W]."""
        with jax.named_scope("head"):
            head, own = self._module("head", sums["head"])
            sums = sums | {"head": own}
            if head.table is not None:
                return sums, head(x, targets, head.table.get_value(), self.place)
            fetch = _fetcher(self.storages["embed"]["table"], self.place)
            table, own = fetch(self.resident["embed"]["table"], sums["embed"]["table"], None)
            return sums | {"embed": sums["embed"] | {"table": own}}, head(x, targets, table, self.place)


def backpropagate(fn: Callable[..., tuple[Tree, Array]], sums: Tree, seed: Array, *inputs: Array) -> tuple[Any, ...]:
    """Runs a pass both ways: its result, the sums with its gradients added, and the gradients of `inputs`."""
    (_, result), pull_back = jax.vjp(fn, sums, *inputs)
    return result, *pull_back((sums, seed))
