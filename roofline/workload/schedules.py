"""Pipeline schedules: how layers fall into stages, what each stage holds, and how long the stages wait."""

from functools import reduce
from typing import NamedTuple

import numpy as np

from ..ledger import Pipeline
from ..units import Amount

Held = dict[str, Amount]  # bytes by memory part


class Stages(NamedTuple):
    """Layers on the first stage, on the fullest one, and on the last."""

    first: Amount
    fullest: Amount
    last: Amount


def ceil_div(amount: Amount, parts: Amount) -> Amount:
    """Returns the quotient, rounded up."""
    return -(-amount // parts)


def stage_layers(pipeline: Pipeline) -> Stages:
    """Returns the stages' layers. Spare room goes to the last, which has the head, and then to the first."""
    layers, stages = pipeline.layers, pipeline.stages
    last = layers // stages
    if pipeline.head_layers:
        even_share = (layers + pipeline.head_layers) / stages
        fewer = np.clip(np.round(even_share - pipeline.head_layers), 0, last)
        last = np.where(pipeline.schedule == "dualpipe", last, fewer).astype(int)
    others = np.maximum(stages - 1, 1)
    first = np.where(stages > 1, (layers - last) // others, last)
    return Stages(first, np.maximum(ceil_div(layers - last, others), last), last)


def ticks(pipeline: Pipeline) -> Amount:
    """Returns the iterations of the SPMD pipeline's loop. In each, every stage runs one chunk."""
    return pipeline.microbatches * pipeline.virtual + pipeline.stages - 1


def in_flight(pipeline: Pipeline, stage: Amount = 0) -> Amount:
    """Returns the microbatches whose activations `stage` holds at its peak, each over all of the stage's layers."""
    stages, virtual = pipeline.stages, pipeline.virtual
    later = np.maximum(stages - 1 - stage, 0)
    # Interleaving warms up with 2 chunks for each later stage and a round of all chunks but one (arXiv:2104.04473).
    held = np.where(virtual > 1, (2 * later + (virtual - 1) * stages + 1) / virtual, later + 1)
    held = np.where(pipeline.schedule == "dualpipe", stages + 1, held)
    held = np.where(pipeline.schedule == "gpipe", ticks(pipeline) / virtual, np.minimum(held, pipeline.microbatches))
    return np.where(stages > 1, held, 1)


def with_leading(pipeline: Pipeline, layer: Held, embed: Held, leading_layer: Held, leading: int) -> Held:
    """Returns the embedding's state, corrected for the `leading` layers that take the place of others on its stage."""
    replaced = np.minimum(leading, stage_layers(pipeline).first)
    return {part: size + (leading_layer[part] - layer[part]) * replaced for part, size in embed.items()}


def _has_own_stages(pipeline: Pipeline) -> bool:
    """Whether any layout runs a program of its own on each stage. A search is much quicker where none does."""
    return bool(np.any((pipeline.stages > 1) & (pipeline.schedule != "gpipe")))


def stage_memory(
    pipeline: Pipeline, layer: Held, embed: Held, head: Held, lends: bool = False, state_leaves: Amount = False
) -> Held:
    """Returns the memory of the stage that needs most, under a schedule that is not SPMD.

    The arguments are one layer's, the embedding's and the head's bytes on a GPU, with `activations` for one
    microbatch. A layer's `workspace` is needed once on a stage, not once a layer, and if it `lends` that space to
    the head, the stage needs only the larger of their two. Where the optimizer's `state_leaves` for the host, it has
    no say in which stage needs most.
    """
    layers, alone = stage_layers(pipeline), pipeline.stages == 1
    dual = pipeline.dual
    ends = alone | dual  # one GPU has both tables

    def held(count: Amount, stage: Amount, has_embed: Amount, has_head: Amount) -> Held:
        scales = {"activations": count * in_flight(pipeline, stage), "workspace": count > 0}
        in_layers = {part: size * scales.get(part, count * (1 + dual)) for part, size in layer.items()}
        at_ends = {part: embed.get(part, 0) * has_embed + head.get(part, 0) * has_head for part in layer}
        together = {part: in_layers[part] + at_ends[part] for part in layer}
        return together | {"workspace": np.maximum(in_layers["workspace"], at_ends["workspace"])} if lends else together

    first = held(layers.first, 0, True, ends)
    if not _has_own_stages(pipeline):
        return first
    others = held(layers.fullest, 1, alone, alone), held(layers.last, pipeline.stages - 1, ends, True)
    return _fullest([first, *others], state_leaves)


def _fullest(stages: list[Held], state_leaves: Amount) -> Held:
    stays = np.logical_not(state_leaves) if np.any(state_leaves) else 1
    resident = [held["weights"] + held["gradients"] + held["optimizer"] * stays + held["workspace"] for held in stages]
    totals = [rest + stage["activations"] for rest, stage in zip(resident, stages, strict=True)]
    peak, floor = reduce(np.maximum, totals), reduce(np.maximum, resident)
    is_first, is_second = totals[0] == peak, totals[1] == peak
    first, second, last = stages
    most = {part: np.where(is_first, first[part], np.where(is_second, second[part], last[part])) for part in first}
    # Offloading takes activations away, but cannot bring the peak under what another stage needs without them.
    stuck = floor - (peak - most["activations"])
    return most | {"activations": peak - floor, "workspace": most["workspace"] + stuck}


def waiting_s(pipeline: Pipeline, layers_s: Amount, embed_s: Amount, head_s: Amount, deferrable_s: Amount) -> Amount:
    """Returns the seconds that the mean stage stands idle in a step: the bubble, and the wait for the slowest stage.

    The arguments are the mean stage's times in a step. `deferrable_s` is the part of `layers_s` that computes weight
    gradients, which zero-bubble schedules move into the bubble.
    """
    stages, microbatches, schedule = pipeline.stages, pipeline.microbatches, pipeline.schedule
    if not _has_own_stages(pipeline):
        return 0.0
    layers, dual = stage_layers(pipeline), schedule == "dualpipe"
    layer_s = layers_s * (stages / pipeline.layers)  # one layer over all microbatches
    ends_s = (embed_s + head_s) * stages
    last_s = layers.last * layer_s + np.where(dual, ends_s / 2, head_s * stages)
    first_s = layers.first * layer_s + np.where(dual, ends_s / 2, embed_s * stages)
    slowest_s = np.maximum(np.maximum(first_s, layers.fullest * layer_s), last_s)
    mean_s = layers_s + embed_s + head_s

    # Filling and draining takes one microbatch through the other stages, a chunk at a time.
    chunk = ceil_div(layers.fullest, pipeline.virtual) / layers.fullest
    fill_s = (mean_s * stages - slowest_s) * (chunk / microbatches)
    # With forward F, backward B and its weight gradients W, against 1F1B's (S−1)(F+B) (arXiv:2412.19437, table 2):
    # zero-bubble idles (S−1)(F+B−2W), and DualPipe (S/2−1)(F+2B−3W), here with B = 2F.
    deferred = deferrable_s / np.maximum(layers_s, 1e-30)
    dual_share = (stages / 2 - 1) / np.maximum(stages - 1, 1)
    kept = np.where(dual, dual_share * (5 / 3 - 3 * deferred), 1 - 2 * deferred * (schedule == "zero_bubble"))
    return (slowest_s - mean_s + fill_s * kept) * ((stages > 1) & (schedule != "gpipe"))
