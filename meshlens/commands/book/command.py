"""Sets the hand formulas of "How To Scale Your Model" beside compiled programs, and names each difference.

DP, FSDP, TP and FSDP×TP are compiled twice: for the book's own two-matrix MLP, and for your model.

Examples:
  meshlens book
  meshlens book --model=mixtral-8x7b --cluster=gb200 --remat=none
"""

from dataclasses import dataclass, replace

from meshlens.options.call import PictureOptions, command
from meshlens.options.compiling import no_cache_option
from meshlens.options.declaration import count, option, switch
from meshlens.options.hardware import cluster_option
from meshlens.options.job import model_of, model_option
from meshlens.render.progress import progress
from meshlens.roofline.hardware.cluster import Cluster, load_cluster
from meshlens.roofline.workload.job import SEQ_LEN, seq_len_for
from meshlens.roofline.workload.models import Model

from .comparison import compare_with_book
from .decoding import compare_decoding
from .result import BookResult

COMPARED = "What to compare"


@dataclass(frozen=True, kw_only=True)
class BookOptions(PictureOptions):
    """The options of `book`."""

    SECTIONS = (COMPARED,)

    model: str | Model = model_option("llama3-70b", COMPARED)
    seq_len: int | None = count(f"Tokens a sequence (default: {SEQ_LEN}, or the model's limit)", section=COMPARED)
    remat: str = option(
        "POLICY",
        "Of the model: none, full, selective, or outputs to keep, as in qkv+out",
        default="full",
        section=COMPARED,
    )
    cluster: str | Cluster = cluster_option(COMPARED)
    ideal: bool = switch("Always on here: the book assumes peak rates, no latency and full overlap", section=COMPARED)
    no_cache: bool = no_cache_option(COMPARED)


@command(BookOptions)
def book(options: BookOptions) -> BookResult:
    """Sets the formulas of "How To Scale Your Model" beside compiled programs, and names each difference.

    >>> result = meshlens.book(model="llama3-8b", cluster="h100")
    >>> [(each.strategy, each.placement, each.book, each.compiled) for each in result.crossovers]
    """
    model, cluster = model_of(options.model), load_cluster(options.cluster)
    with progress(f"Compiling the book's MLP and {model.name}") as finished:
        training = compare_with_book(
            model,
            cluster,
            seq_len=options.seq_len or seq_len_for(model),
            remat=options.remat,
            cache=not options.no_cache,
            progress=lambda _, total: finished("", total),
        )
        decoding, failures = compare_decoding(model, cluster, training.seq_len, cache=not options.no_cache)
    return replace(training, decoding=tuple(decoding), notes=(*training.notes, *failures))
