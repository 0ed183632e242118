"""The book's formula for a decode step, beside compiled steps."""

from dataclasses import dataclass

from meshlens.roofline.hardware.cluster import Cluster
from meshlens.roofline.ledger import Ledger
from meshlens.roofline.serving.engine import Platform
from meshlens.roofline.serving.formulas import most_sequences
from meshlens.roofline.serving.passes import Pass, every_layout, sequence_bytes
from meshlens.roofline.serving.service import Service
from meshlens.roofline.workload.layout import Layout
from meshlens.roofline.workload.models.shape import Model
from meshlens.sharding.serve.ledger import compile_passes

# The scaling book's formula for a decode step, beside a step that was compiled.


FORMULA = "batch × cache / HBM + max(weights / HBM, 2 × batch × parameters / C)"
BUSY_BATCH = 32
CROWD_BATCH, SHORT_CONTEXT = 1024, 128  # past every chip's ridge, with little cache
WIDEST_TP = 64


@dataclass(frozen=True, kw_only=True)
class Decoding:
    """One decode step in bf16, by the book and compiled. Counts are for one chip, and times are at peak rates.

    Attributes:
        tp: The chips that split the model.
        batch: The sequences that each gain a token.
        context: The tokens that each already has.
        cache_s: The book's time to read the caches, which it takes to divide evenly.
        weights_s: Its time to read all the weights but the input table.
        arithmetic_s: Its time for the matmuls.
        book_s: Its time for the step.
        book_bytes: The bytes of those caches and weights.
        compiled_bytes: Those of the compiled step, with its activations, and with only the experts that it touches.
        compiled_s: The compiled step's time.
    """

    tp: int
    batch: int
    context: int
    cache_s: float
    weights_s: float
    arithmetic_s: float
    book_s: float
    book_bytes: float
    compiled_bytes: float
    compiled_s: float


def decode_passes(model: Model, cluster: Cluster, context: int) -> list[Pass]:
    """Returns a step for each of the book's regimes: bound by the weights, by the cache and by arithmetic."""
    long, short = (Service(model, tokens, output_len=1) for tokens in (context, SHORT_CONTEXT))
    layout = _least_tp(long, cluster)
    cases = (long, 1), (long, BUSY_BATCH), (short, CROWD_BATCH)
    return [Pass(service, layout, batch, decode=True) for service, batch in cases]


def beside_the_book(step: Pass, compiled: Ledger, cluster: Cluster) -> Decoding:
    """Returns the book's terms for a decode step in bf16, with the counts of its compiled ledger."""
    service, gpu, tp = step.service, cluster.gpu, step.layout.tp
    model = service.model
    looked_up = 0 if model.tied else model.vocab * model.d_model
    weight_bytes = 2 * (model.params - looked_up) / tp
    cache_bytes = step.sequences * float(sequence_bytes(service, service.prompt_len)) / tp
    cache_s, weights_s = cache_bytes / gpu.hbm_bytes_per_s, weight_bytes / gpu.hbm_bytes_per_s
    arithmetic_s = 2 * step.sequences * model.matmul_params / tp / gpu.bf16_flops
    timing = Platform(cluster, ideal=True).time(step, compiled)
    return Decoding(
        tp=tp,
        batch=step.sequences,
        context=service.prompt_len,
        cache_s=cache_s,
        weights_s=weights_s,
        arithmetic_s=arithmetic_s,
        book_s=cache_s + max(weights_s, arithmetic_s),
        book_bytes=weight_bytes + cache_bytes,
        compiled_bytes=float(timing.price.ledger.hbm_bytes),
        compiled_s=float(timing.seconds),
    )


def _least_tp(service: Service, cluster: Cluster) -> Layout:
    """The least tensor parallelism that holds the busy batch, or else the most that the model allows."""
    counts = (2**power for power in range(WIDEST_TP.bit_length()))
    every = (layout for count in counts for layout in every_layout(service.model, count))
    layouts = [layout for layout in every if layout.gpus == layout.tp and layout.ep == 1]
    capacity_bytes = Platform(cluster).budget_bytes
    return next(
        (layout for layout in layouts if most_sequences(service, layout, capacity_bytes) >= BUSY_BATCH), layouts[-1]
    )


# Compiles the decode steps that are set beside the scaling book's formula.


def compare_decoding(model: Model, cluster: Cluster, context: int, *, cache: bool) -> tuple[list[Decoding], list[str]]:
    """Returns a comparison for each of the book's regimes of decoding, and a note for any that did not compile."""
    passes = decode_passes(model, cluster, context)
    ledgers = dict(compile_passes(passes, cache=cache))
    compared = [
        beside_the_book(step, ledger, cluster) for step in passes if not isinstance(ledger := ledgers[step], str)
    ]
    failures = dict.fromkeys(other for other in ledgers.values() if isinstance(other, str))
    return compared, [f"A decode step of {model.name} was not compiled: {failure}" for failure in failures]
