"""The order of a step's microbatches: one after another, or through an SPMD pipeline."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ..model.decoder import NO_TARGET
from ..model.placement import Placement, positions
from .passes import Passes, Tree, backpropagate

# A step's tokens, in the order in which the workers take them.


class Batch(NamedTuple):
    """Arrays [rounds, W, N]. In a round each pipeline stage embeds one microbatch, and takes the loss of one."""

    tokens: Any
    targets: Any


def batch_shape(place: Placement) -> tuple[int, int, int]:
    """Returns the shape of each array of a `Batch`."""
    job, layout = place.job, place.layout
    rounds = -(-layout.microbatches(job.batch) // layout.pp)
    return rounds, place.size("worker"), layout.microbatch * job.seq_len // layout.cp


def arrange(sequences: np.ndarray, place: Placement) -> Batch:
    """Deals sequences [batch, seq_len + 1] out to the workers, as a data loader does."""
    job, layout, shape = place.job, place.layout, batch_shape(place)
    order = positions(np.arange(job.seq_len), job.seq_len, layout.cp)
    missing = shape[0] * shape[1] // layout.cp * layout.microbatch - job.batch

    def deal(tokens: np.ndarray, filler: int) -> np.ndarray:
        tokens = np.pad(tokens[:, order], ((0, missing), (0, 0)), constant_values=filler).astype(np.int32)
        return tokens.reshape(-1, layout.microbatch, layout.cp, job.seq_len // layout.cp).swapaxes(1, 2).reshape(shape)

    return Batch(deal(sequences[:, :-1], 0), deal(sequences[:, 1:], NO_TARGET))


# The order of a step's microbatches: one after another, or through a pipeline that is one SPMD program.
#
# All stages of that program do the same work. So the parts that belong to no stage (the embedding, a mixture's leading
# dense layers and the head) are stored cut among the stages, and each stage runs them on its share of the microbatches.


def one_by_one(passes: Passes, sums: Tree, batch: Batch, seed: Array) -> tuple[Tree, Array]:
    """Runs the microbatches one after another. Returns the gradient sums, and the losses [rounds, W]."""

    def microbatch(sums: Tree, batch: Batch) -> tuple[Tree, Array]:
        def forward(sums: Tree) -> tuple[Tree, Array]:
            return passes.head(*passes.layers(*passes.leading(*passes.embed(sums, batch.tokens))), batch.targets)

        loss, sums = backpropagate(forward, sums, seed)
        return sums, loss

    return lax.scan(microbatch, sums, batch)


def pipelined(passes: Passes, sums: Tree, batch: Batch, seed: Array) -> tuple[Tree, Array]:
    """Runs GPipe, and returns what `one_by_one` does.

    Every forward pass comes before every backward pass. Only the head turns around at once, to free its logits.
    """

    def body(sums: Tree, xs: Array) -> tuple[Tree, Array]:
        def leading(sums: Tree, inputs: tuple[Array, Array]) -> tuple[Tree, Array]:
            return passes.leading(sums, inputs[0], _first(inputs[1]))

        return _circulate(passes, *lax.scan(leading, sums, (xs, jnp.arange(len(xs)))))

    def head(sums: Tree, inputs: tuple[Array, Array]) -> Any:
        loss, sums, dx = backpropagate(lambda sums, x: passes.head(sums, x, inputs[1]), sums, seed, inputs[0])
        return sums, (loss, dx)

    def embed_backward(sums: Tree, inputs: tuple[Array, Array]) -> tuple[Tree, None]:
        return backpropagate(lambda sums: passes.embed(sums, inputs[0]), sums, inputs[1])[1], None

    xs = lax.map(lambda tokens: passes.embed(sums, tokens)[1], batch.tokens)
    (_, ys), pull_back = jax.vjp(body, sums, xs)
    sums, (losses, dys) = lax.scan(head, sums, (ys, batch.targets))
    sums, dxs = pull_back((sums, dys))
    return lax.scan(embed_backward, sums, (batch.tokens, dxs))[0], losses


def _first(iteration: Array) -> Array:
    """Index 0, as a loop's variable. Given a constant, JAX lifts the gathers out and keeps all weights whole."""
    return 0 * iteration


def _circulate(passes: Passes, sums: Tree, xs: Array) -> tuple[Tree, Array]:
    """Takes microbatches [rounds, W, ...] through all layers.

    They enter a round at a time. A round circles the ring of stages once for each chunk, and its first microbatch is
    back at the first stage just as its last has left, so nothing waits between laps.
    """
    place, layout = passes.place, passes.place.layout
    stages, laps, microbatches = layout.pp, layout.virtual, layout.microbatches(place.job.batch)
    first_stage = (place.index("worker") < place.size("worker") // stages)[:, None, None, None]

    @partial(jax.checkpoint, prevent_cse=False)  # or the choice would be saved for every element
    def choose(time: Array, fresh: Array, passed_on: Array) -> Array:
        return jnp.where(first_stage & (time // stages % laps == 0), fresh, passed_on)

    def tick(carry: tuple[Tree, Array], inputs: tuple[Array, Array]) -> tuple[tuple[Tree, Array], Array]:
        time, fresh = inputs
        chunk = (time - place.index("stage")) // stages % laps if laps > 1 else _first(time)
        sums, y = passes.layers(carry[0], choose(time, fresh, carry[1]), chunk)
        return (sums, _hop(y, place)), y

    with jax.named_scope("pipeline"):
        times = jnp.arange(microbatches * laps + stages - 1)
        idle = place.constrain(jnp.zeros(xs.shape[1:], xs.dtype), "worker", "seq")
        (sums, _), ys = lax.scan(tick, (sums, idle), (times, _enter(xs, len(times), place)))
        return sums, _leave(ys, len(xs), place)


def _between_stages(fn: Any, x: Array, place: Placement) -> Array:
    return place.local(lambda block: fn(block, place.rules["stage"]), "seq")(x)


def _hop(x: Array, place: Placement) -> Array:
    stages = place.size("stage")
    ring = [(stage, (stage + 1) % stages) for stage in range(stages)]
    with jax.named_scope("hop"):
        return _between_stages(lambda block, axes: lax.ppermute(block, axes, ring), x, place)


def _enter(xs: Array, ticks: int, place: Placement) -> Array:
    """Every stage's microbatches to the first stage, and so to all, each at the tick at which it starts."""

    def gather(rounds: Array, axes: tuple[str, ...]) -> Array:
        first_lap = lax.all_gather(rounds, axes, axis=1)[:, None]
        laps = jnp.pad(first_lap, ((0, 0), (0, place.layout.virtual - 1), (0, 0), (0, 0), (0, 0)))
        return _lengthen(laps.reshape(-1, *rounds.shape[1:]), ticks)

    with jax.named_scope("enter"):
        return jnp.moveaxis(_between_stages(gather, jnp.moveaxis(xs, 0, 2), place), 2, 0)


def _lengthen(x: Array, length: int) -> Array:
    return jnp.pad(x, ((0, length - len(x)), (0, 0), (0, 0)))


def _leave(ys: Array, rounds: int, place: Placement) -> Array:
    """Deals the last stage's finished microbatches back out, from every tick's output."""
    stages, laps = place.layout.pp, place.layout.virtual

    def deal(ticks: Array, axes: tuple[str, ...]) -> Array:
        done = _lengthen(ticks[stages - 1 :], rounds * laps * stages)
        done = done.reshape(rounds, laps, stages, *done.shape[1:])[:, -1]
        return lax.psum_scatter(done * (lax.axis_index(axes) == stages - 1), axes, scatter_dimension=1)

    with jax.named_scope("leave"):
        return jnp.moveaxis(_between_stages(deal, jnp.moveaxis(ys, 0, 2), place), 2, 0)
