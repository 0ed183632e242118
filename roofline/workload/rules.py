"""Which layouts can run. One list of rules both filters a grid of layouts and explains a bad one."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache, reduce
from typing import Any, NamedTuple

import numpy as np

from ..errors import InputError
from ..hardware.cluster import Cluster
from ..units import Amount
from .job import Job
from .layout import MAX_GPUS, Layout
from .models.layers import ExpertMlp, LinearHeads, Mixer


class Rule(NamedTuple):
    """One condition on a layout, or on each layout of a grid."""

    holds: Amount
    key: str  # the setting to change when it does not
    why: Callable[[], str]


@cache
def divisors(number: int) -> tuple[int, ...]:
    """Returns the whole numbers that divide `number`, in rising order."""
    small = [factor for factor in range(1, math.isqrt(number) + 1) if number % factor == 0]
    return tuple(sorted({*small, *(number // factor for factor in small)}))


def _head_rules(mixer: Mixer, layout: Layout) -> Iterator[Rule]:
    tp, cp = layout.tp, layout.cp
    if isinstance(mixer, LinearHeads):  # context parallelism always splits these by heads
        heads = mixer.key_heads
        yield Rule(heads % tp == 0, "tp", lambda: f"does not divide linear attention's {heads} key heads")
        yield Rule(
            heads // tp % cp == 0,
            "cp",
            lambda: f"does not divide the {heads // tp} key heads of linear attention on each tp rank",
        )
        return
    yield Rule(mixer.heads % tp == 0, "tp", lambda: f"does not divide the model's {mixer.heads} heads")
    shares_heads = (tp % mixer.kv_heads == 0) & (mixer.kv_heads * mixer.head_dim % tp == 0)
    yield Rule(
        (mixer.kv_heads % tp == 0) | shares_heads,
        "tp",
        lambda: f"must divide the model's {mixer.kv_heads} KV heads or be a multiple of them",
    )


def _mesh_rules(job: Job, layout: Layout) -> Iterator[Rule]:
    model, tp, cp, ranks = job.model, layout.tp, layout.cp, layout.dp * layout.fsdp
    for mixer in model.mixers:
        yield from _head_rules(mixer, layout)
    width = math.gcd(*((mlp.shared if isinstance(mlp, ExpertMlp) else mlp).width for mlp in model.mlps))
    yield Rule(width % tp == 0, "tp", lambda: f"does not divide the model's MLP width of {width:,}")
    piped = max(model.layers - model.order.leading_layers, model.moe_layers)
    yield Rule(
        layout.pp <= piped, "pp", lambda: f"has more stages than the {piped} layers that can be spread over them"
    )
    yield Rule(
        (cp == 1) | (job.seq_len % (2 * cp) == 0),
        "cp",
        lambda: f"cannot cut {job.seq_len:,} tokens into 2 × cp equal pieces, as causal balance needs",
    )
    yield Rule(
        job.batch % ranks == 0,
        "",
        lambda: (
            f"A batch of {job.batch:,} sequences does not divide among dp × fsdp = {ranks:,} ranks. "
            f"Use --batch={max(round(job.batch / ranks), 1) * ranks}, or fewer data-parallel ranks."
        ),
    )


def _expert_rules(job: Job, layout: Layout) -> Iterator[Rule]:
    model, ep, etp = job.model, layout.ep, layout.etp
    if not model.experts:
        yield Rule(ep == 1, "ep", lambda: "needs a model with experts")
        yield Rule(etp == 1, "etp", lambda: "needs a model with experts")
        return
    yield Rule(model.experts % ep == 0, "ep", lambda: f"does not divide the model's {model.experts} experts")
    yield Rule((etp == 1) | (etp == layout.tp), "etp", lambda: "must be 1 or equal to tp")
    yield Rule(model.d_ff_expert % etp == 0, "etp", lambda: f"does not divide an expert's width, {model.d_ff_expert}")
    yield Rule(
        math.prod(layout.ep_factors.values()) == ep,
        "ep",
        lambda: f"with etp={etp} does not divide the {layout.gpus // layout.pp:,} GPUs of a pipeline stage",
    )


def _setting_rules(job: Job, layout: Layout) -> Iterator[Rule]:
    per_rank, tp = job.batch // (layout.dp * layout.fsdp), layout.tp
    yield Rule(
        per_rank % layout.microbatch == 0,
        "microbatch",
        lambda: f"does not divide the {per_rank:,} sequences of each data-parallel rank",
    )
    yield Rule((layout.zero < 2) | (layout.fsdp > 1), "zero", lambda: "shards weights over fsdp, which is 1 here")
    yield Rule((layout.zero > 0) | (layout.fsdp == 1), "zero", lambda: "shards nothing, so it cannot go with fsdp")
    yield Rule(
        (job.seq_len // layout.cp % tp == 0) | np.logical_not(layout.sp | bool(job.model.experts)),
        "tp" if job.model.experts else "sp",
        lambda: f"cannot split the {job.seq_len // layout.cp:,} tokens of a sequence over {tp} GPUs",
    )
    yield Rule(
        (layout.cp_kind != "all_to_all") | (job.model.heads // tp % layout.cp == 0),
        "cp_kind",
        lambda: f"needs cp={layout.cp} to divide the {job.model.heads // tp} heads of each tp rank",
    )
    yield Rule(
        job.seq_len // layout.cp % layout.loss_chunks == 0,
        "loss_chunks",
        lambda: f"does not divide the {job.seq_len // layout.cp:,} tokens of a sequence on a GPU",
    )


def _schedule_rules(job: Job, layout: Layout) -> Iterator[Rule]:
    pp, virtual, microbatches = layout.pp, layout.virtual, layout.microbatches(job.batch)
    dual = (layout.schedule == "dualpipe") & (pp > 1)
    yield Rule((virtual == 1) | (pp > 1), "virtual", lambda: "needs a pipeline (pp above 1)")
    yield Rule(
        pp * (virtual - 1) < job.model.layers,
        "virtual",
        lambda: f"makes {pp * virtual} chunks of only {job.model.layers} layers",
    )
    yield Rule(
        (virtual == 1) | (microbatches % pp == 0),
        "virtual",
        lambda: f"needs the microbatches of a step ({microbatches}) to be a multiple of pp={pp}",
    )
    yield Rule(np.logical_not(dual) | (virtual == 1), "virtual", lambda: "does not go with dualpipe")
    yield Rule(
        np.logical_not(dual) | ((pp % 2 == 0) & (microbatches % 2 == 0) & (microbatches >= 2 * pp)),
        "schedule",
        lambda: f"needs an even pp and an even number of microbatches, at least 2 × pp = {2 * pp}, not {microbatches}",
    )
    yield Rule(
        (layout.schedule != "zero_bubble") | (microbatches >= pp),
        "schedule",
        lambda: f"needs at least pp={pp} microbatches a step, not {microbatches}",
    )


def _rules(job: Job, layout: Layout) -> Iterator[Rule]:
    for rules in (_mesh_rules, _expert_rules, _setting_rules, _schedule_rules):
        yield from rules(job, layout)


def valid(job: Job, layout: Layout) -> Amount:
    """Returns whether the layout can run the job, or a mask over a grid of layouts."""
    # Masks of one shape first and then the small ones, so that few of the ANDs run over the whole grid.
    by_shape: dict[tuple[int, ...], Amount] = {}
    for rule in _rules(job, layout):
        shape = getattr(rule.holds, "shape", ())
        by_shape[shape] = by_shape.get(shape, True) & rule.holds
    return reduce(np.logical_and, sorted(by_shape.values(), key=np.size))


def broken_rules(job: Job, layout: Layout) -> list[Rule]:
    """Returns the rules that one layout breaks."""
    return [rule for rule in _rules(job, layout) if not rule.holds]


def check_layout(job: Job, layout: Layout, gpus: int | None = None) -> None:
    """Raises for the first broken rule, with the nearest value that mends it."""
    check_gpus(layout.gpus)
    if gpus is not None and layout.gpus != gpus:
        raise InputError(
            f"The mesh {layout.mesh_text()} multiplies to {layout.gpus:,} GPUs, not {gpus:,}. "
            f"Change an axis, or use --gpus={layout.gpus}."
        )
    for index, rule in enumerate(_rules(job, layout)):
        if not rule.holds and not rule.key:
            raise InputError(rule.why())
        if not rule.holds:
            written = f"{rule.key}={str(getattr(layout, rule.key)).lower()}"
            raise InputError(f"{written} {rule.why()}. Nearest valid choice: {_nearest(job, layout, rule.key, index)}.")


def _nearest(job: Job, layout: Layout, key: str, broken: int) -> str:
    """The closest value of `key` that satisfies the rules about it, up to and after the one that broke."""
    given = getattr(layout, key)
    others: dict[str, list[Any]] = {"schedule": ["1f1b"], "cp_kind": ["ring"], "sp": [False]}
    others["zero"] = [1 if layout.fsdp == 1 else 3]
    if key in others:
        return f"{key}={str(others[key][0]).lower()}"
    values = np.arange(1, 2 * min(given, 2**15) + 1)
    rules = _rules(job, replace(layout, **{key: values}))  # type: ignore[arg-type]
    holds = reduce(np.logical_and, (rule.holds for at, rule in enumerate(rules) if at == broken or rule.key == key))
    values = values[np.broadcast_to(holds, values.shape)]
    return f"{key}={values[np.argmin(np.abs(values - given))] if values.size else 1}"


def check_gpus(gpus: int) -> None:
    """Raises an `InputError` for a number of GPUs outside the limit."""
    if not 1 <= gpus <= MAX_GPUS:
        raise InputError(f"{gpus:,} GPUs is outside the limit. Choose from 1 to {MAX_GPUS:,}.")


def check_precision(job: Job, cluster: Cluster) -> None:
    """Raises an `InputError` if the cluster's GPUs cannot multiply in the job's precision."""
    gpu = cluster.gpu
    if job.quantized and not gpu.quantized_flops[job.precision]:
        others = "".join(f"--precision={name} or " for name, flops in gpu.quantized_flops.items() if flops)
        raise InputError(f"The {gpu.name} has no {job.precision} matmuls. Use {others}--precision=bf16.")
