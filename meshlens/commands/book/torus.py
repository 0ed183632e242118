"""The closed formulas of "How To Scale Your Model" for TPUs (jax-ml.github.io/scaling-book/training).

The layer and the assumptions are those of `formulas`. Here W is the bandwidth of one physical axis that wraps round,
in both directions, and M is how many such axes a mesh axis has. These are the book's limits for many chips.
"""

import math

from meshlens.roofline.hardware.cluster import Cluster
from meshlens.roofline.hardware.torus import Torus
from meshlens.roofline.workload.models import Model

from .formulas import BookEstimate, bubble_estimates, ridge_estimate, routing


def dimensions(cluster: Cluster) -> int:
    """Returns how many physical axes the cluster's torus has."""
    assert isinstance(cluster.topology, Torus)
    return len(cluster.topology.pod.cube)


def axis_bytes_per_s(cluster: Cluster) -> float:
    """Returns W, which is twice the rate of one link."""
    return cluster.levels[0].bytes_per_s / dimensions(cluster)


def critical_batch(cluster: Cluster, axes: int) -> float:
    """Returns C / (M W): the tokens a chip above which DP and FSDP over so many physical axes are compute-bound."""
    return cluster.gpu.bf16_flops / (axes * axis_bytes_per_s(cluster))


def largest_tp(cluster: Cluster, d_ff: int, axes: int) -> float:
    """Returns M F W / C: the degree below which TP over so many physical axes is compute-bound."""
    return d_ff / critical_batch(cluster, axes)


def best_fsdp(tokens: float, chips: int, d_ff: int, fsdp_axes: int, tp_axes: int) -> float:
    """Returns √(B N Mx / (F My)): the size of FSDP, with TP over the other chips, at which both take equally long."""
    return math.sqrt(tokens * chips * fsdp_axes / (d_ff * tp_axes))


def least_batch(cluster: Cluster, d_ff: int, fsdp_axes: int, tp_axes: int) -> float:
    """Returns (C / W)² / (Mx My F): the tokens a chip above which FSDP×TP, at its best split, is compute-bound."""
    return critical_batch(cluster, fsdp_axes) / largest_tp(cluster, d_ff, tp_axes)


def critical_slice_batch(cluster: Cluster) -> float:
    """Returns the tokens a slice above which DP between slices is compute-bound: C over a chip's share of the DCN."""
    return cluster.gpu.bf16_flops / cluster.levels[1].bytes_per_s


def estimates(
    model: Model, cluster: Cluster, *, seq_len: int = 4096, stages: int = 8, microbatches: int = 32
) -> list[BookEstimate]:
    """Returns the book's answers for this model's width, for experts and for pipelines."""
    axes, width = dimensions(cluster), model.d_ff or model.d_ff_expert
    sparsity, routed = routing(model)
    tp, least = largest_tp(cluster, width, 1), least_batch(cluster, width, axes - 1, 1)
    hop_s = 2 * seq_len * model.d_model / cluster.levels[1].bytes_per_s
    hop_note = f"A microbatch of {seq_len:,} tokens a chip, over that chip's share of the network."
    of_experts, per_chip = critical_batch(cluster, axes) * sparsity, "tokens a chip"
    return [
        ridge_estimate(cluster),
        BookEstimate("this model", "largest TP on one axis", "F W / C", tp, "chips", f"F = {width:,}."),
        BookEstimate("this model", "least batch of FSDP×TP", f"(C / W)² / ({axes - 1} F)", least, per_chip),
        BookEstimate("experts", "critical batch in a slice", f"(E / k) C / ({axes} W)", of_experts, per_chip, routed),
        BookEstimate("pipeline", "one hop between slices", "2 tokens D / W_dcn", hop_s, "s", hop_note),
        *bubble_estimates(stages, microbatches),
    ]
