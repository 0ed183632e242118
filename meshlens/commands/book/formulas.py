"""The closed formulas of "How To Scale Your Model" (jax-ml.github.io/scaling-book/gpus).

They model a layer as two matrices, [D, F] and [F, D], in bf16, at peak rates and with no latency. C is a GPU's FLOP/s
and W a bandwidth in one direction. A node is an NVLink domain.
"""

from dataclasses import dataclass

from meshlens.roofline.hardware.cluster import Cluster, load_cluster
from meshlens.roofline.workload.models import Model

D_MODEL, D_FF = 8192, 28672  # the book's running example, Llama 3 70B
EXAMPLE_EXPERTS = 128, 4  # and its mixture: experts, and those that a token visits


def ridge(cluster: Cluster) -> float:
    """Returns the FLOPs a byte above which a kernel is compute-bound."""
    return cluster.gpu.bf16_flops / cluster.gpu.hbm_bytes_per_s


def egress(cluster: Cluster, *, across: bool) -> float:
    """Returns the bytes a second out of one GPU within a node, or with `across` out of a whole node."""
    return cluster.domain * cluster.levels[1].bytes_per_s if across else cluster.levels[0].bytes_per_s


def gather_s(array_bytes: float, cluster: Cluster, gpus: int) -> float:
    """Returns the seconds of an all-gather or a reduce-scatter over `gpus`. An all-reduce takes twice this.

    It is B · max (Dᵢ − 1) / (Dᵢ Wᵢ), where level i joins Dᵢ units that each send Wᵢ.
    """
    slowest, child = 0.0, 1
    for level in cluster.levels:
        unit = min(level.gpus or gpus, gpus)
        slowest = max(slowest, (1 - child / unit) / (child * level.bytes_per_s))
        child = unit
    return array_bytes * slowest


def all_to_all_s(array_bytes: float, cluster: Cluster, gpus: int, top_k: int | None = None) -> float:
    """Returns the seconds of an all-to-all: B (N − 1) / (N² W) among the N GPUs of a node, or among N nodes.

    Routing each token to its `top_k` experts sends min(k / GPUs, 1) of the array.
    """
    across = gpus > cluster.domain
    units = gpus / cluster.domain if across else gpus
    sparsity = min(top_k / gpus, 1) if top_k else 1
    return sparsity * array_bytes * (units - 1) / (units**2 * egress(cluster, across=across))


def critical_batch(cluster: Cluster, gpus: int) -> float:
    """Returns the tokens a GPU above which DP and FSDP over `gpus` are compute-bound in the backward pass."""
    return cluster.gpu.bf16_flops * gather_s(1, cluster, gpus)


def critical_batch_limit(cluster: Cluster, *, across: bool) -> float:
    """Returns C / W, the critical batch of many GPUs in one node or, with `across`, in many nodes."""
    return cluster.gpu.bf16_flops / egress(cluster, across=across)


def moe_critical_batch(cluster: Cluster, experts: int, top_k: int) -> float:
    """Returns the critical batch across nodes when every expert's weights travel and a token uses `top_k`."""
    return critical_batch_limit(cluster, across=True) * experts / top_k


def largest_tp(cluster: Cluster, d_ff: int, gpus: int) -> float:
    """Returns the bound F W / C on the degree of TP, with the bandwidth that a group of `gpus` gets."""
    return d_ff / critical_batch(cluster, gpus)


def largest_tp_limit(cluster: Cluster, d_ff: int, *, across: bool) -> float:
    """Returns F W / C for many GPUs in one node or, with `across`, in many nodes."""
    return d_ff / critical_batch_limit(cluster, across=across)


def wide_expert(cluster: Cluster) -> float:
    """Returns the expert width above which EP scales over many nodes: a node's GPUs times C / W."""
    return cluster.domain * critical_batch_limit(cluster, across=True)


def pipeline_hop_s(cluster: Cluster, tokens: int, d_model: int, microbatches: int) -> float:
    """Returns the seconds to send one microbatch's activations from one node to the next. `tokens` is a step's."""
    return 2 * tokens * d_model / (egress(cluster, across=True) * microbatches)


def pipeline_bubble(stages: int, microbatches: int, virtual: int = 1) -> float:
    """Returns the share of a step that a stage idles."""
    return (stages - 1) / (microbatches * virtual + stages - 1)


@dataclass(frozen=True)
class BookEstimate:
    """One answer of the book that comes from a formula alone."""

    topic: str
    quantity: str
    formula: str
    value: float
    unit: str  # "s", "share", or words
    note: str = ""


def estimates(
    model: Model, cluster: Cluster, *, seq_len: int = 4096, stages: int = 8, microbatches: int = 32
) -> list[BookEstimate]:
    """Returns the book's answers for experts, pipelines and the NVL72 rack, on this model and cluster."""
    return [
        ridge_estimate(cluster),
        *_experts(model, cluster),
        *_pipeline(model, cluster, seq_len, stages, microbatches),
        *_rack(model),
    ]


def ridge_estimate(cluster: Cluster) -> BookEstimate:
    """Returns the intensity at which a matmul turns compute-bound."""
    return BookEstimate("kernels", "matmul ridge", "C / HBM bandwidth", ridge(cluster), "FLOPs a byte")


def bubble_estimates(stages: int, microbatches: int) -> list[BookEstimate]:
    """Returns a pipeline's bubble, plain and with four chunks a stage."""
    plain, interleaved = (pipeline_bubble(stages, microbatches, virtual) for virtual in (1, 4))
    shape = f"S = {stages} stages, M = {microbatches} microbatches"
    return [
        BookEstimate("pipeline", "bubble", "(S − 1) / (M + S − 1)", plain, "share", f"{shape}."),
        BookEstimate(
            "pipeline", "interleaved bubble", "(S − 1) / (M R + S − 1)", interleaved, "share", f"{shape}, R = 4."
        ),
    ]


def routing(model: Model) -> tuple[float, str]:
    """Returns E / k and a note that gives both. A dense model gets the book's example."""
    experts, top_k = (model.experts, model.top_k) if model.experts else EXAMPLE_EXPERTS
    example = "" if model.experts else ", the book's example"
    return experts / top_k, f"E = {experts}, k = {top_k}{example}."


def _experts(model: Model, cluster: Cluster) -> list[BookEstimate]:
    (sparsity, routed), nodes = routing(model), f"{cluster.words.domain}s"
    width, wide = model.d_ff_expert or model.d_ff, wide_expert(cluster)
    regime = f"above it, so EP can span many {nodes}" if width > wide else f"below it, so keep EP to 1 or 2 {nodes}"
    batch = critical_batch_limit(cluster, across=True) * sparsity
    regimes = f"Wider experts scale over many {nodes}; narrower ones do not. F = {width:,} is {regime}."
    return [
        BookEstimate("experts", f"critical batch across {nodes}", "(E / k) C / W_node", batch, "tokens a GPU", routed),
        BookEstimate("experts", "width between the EP regimes", f"{cluster.domain} C / W_node", wide, "wide", regimes),
    ]


def _pipeline(model: Model, cluster: Cluster, seq_len: int, stages: int, microbatches: int) -> list[BookEstimate]:
    hop_s = pipeline_hop_s(cluster, seq_len * microbatches, model.d_model, microbatches)
    hop = BookEstimate(
        "pipeline", "one hop", "2 tokens D / (W_node M)", hop_s, "s", f"A microbatch of {seq_len:,} tokens."
    )
    return [hop, *bubble_estimates(stages, microbatches)]


def _rack(model: Model) -> list[BookEstimate]:
    rack = load_cluster("gb200")
    inside, outside = (critical_batch_limit(rack, across=across) for across in (False, True))
    width = model.d_ff or model.d_ff_expert
    tp, reduce_s = largest_tp_limit(rack, width, across=False), 2 * gather_s(2 * model.params, rack, rack.domain)
    exit_note = f"{egress(rack, across=True) / 1e12:g} TB/s leaves a rack, so NVLink stays the slower level."
    return [
        BookEstimate("GB200 NVL72", "critical batch in a rack", "C / W", inside, "tokens a GPU"),
        BookEstimate("GB200 NVL72", "critical batch between racks", "C / W_node", outside, "tokens a GPU", exit_note),
        BookEstimate(
            "GB200 NVL72", "largest TP", "F W / C", tp, "GPUs", f"F = {width:,}. The domain does not limit it."
        ),
        BookEstimate("GB200 NVL72", "all-reduce of the bf16 gradients", "2 B (N − 1) / (N W)", reduce_s, "s"),
    ]
