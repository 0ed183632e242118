"""Describes how a step changes along each axis, and where its regime turns."""

from collections.abc import Iterator

from meshlens.candidates import Candidate
from meshlens.render.blocks import Block, Cell, Column, Number, Table, Text, Tone, Words, number
from meshlens.render.words import regime, whole, whole_percents
from meshlens.roofline.result import Json
from meshlens.roofline.units import show_seconds

from .ranking import Sweep
from .regimes import Curve, held_back
from .tables import bound_cell, source_cell

PARTS = ("compute", "memory", "exposed", "bubble", "other")
FEWEST_SIZES = 3  # that show a curve's shape
_QUANTITIES = {"tokens_per_gpu": "{} tokens a {chip}", "expert_width": "an expert's width of {}"}


def split_s(point: Candidate) -> dict[str, float]:
    """Returns a step's seconds as `PARTS`: compute- and memory-bound kernels, exposed traffic, the bubble, the rest."""
    report = point.report
    times, kernels_s = report.time_s, report.kernels_by_bound_s
    useful = times["compute"] / (sum(kernels_s.values()) or 1)  # one program also computes through its bubble
    parts = [useful * kernels_s["compute"], useful * kernels_s["memory"], times["communication"], times["bubble"]]
    return dict(zip(PARTS, [*parts, times["offload"] + times["overhead"]], strict=True))


def regimes_document(sweep: Sweep) -> Json:
    """Returns the curves with their turns, and the tokens at which FSDP would turn."""
    fsdp = sweep.fsdp_turn and sweep.fsdp_turn._asdict()
    return {"axes": {curve.axis: _curve_document(curve) for curve in sweep.curves}, "fsdp_turns_below": fsdp}


def _curve_document(curve: Curve) -> Json:
    points = [
        {"size": size, "name": point.name, "label": point.label}
        | {key: getattr(point.report, key) for key in ("source", "step_time_s", "memory_bytes", "fits")}
        | {"time_s": split_s(point)}
        | {key: getattr(point.report, key) for key in ("bound", "bound_axis", "waits_on")}
        for size, point in curve.points.items()
    ]
    cause = held_back(curve.turn) if curve.turn else None
    book = curve.book and curve.book._asdict()
    reach = {"largest": curve.fitting[-1], "limit": curve.limit}
    return {"turns_at": curve.turns_at, "cause": cause, "book": book, **reach, "points": points}


def drawn_curves(sweep: Sweep) -> list[Curve]:
    """Returns the curves that are worth showing. That of dp is that of fsdp backwards."""
    has_fsdp = any(curve.axis == "fsdp" for curve in sweep.curves)
    return [curve for curve in sweep.curves if curve.axis != "dp" or not has_fsdp]


def blocks(sweep: Sweep, full: bool) -> Iterator[Block]:
    """Yields the table of the curves and the sentences on their turns. Unless `full`, it has only the telling sizes."""
    curves = drawn_curves(sweep)
    if not curves:
        return
    rows: list[list[Cell]] = []
    tones: dict[int, Tone] = {}
    for curve in curves:
        for at, size in enumerate(curve.points if full else _telling_sizes(curve)):
            tones |= {len(rows): "warning"} if size == curve.turns_at else {}
            rows.append([Words(curve.axis, "" if at else curve.axis), number(size), *_cells(curve.points[size])])
    yield Table(
        title="Regimes: the best layout as each axis grows, and the shares of its step",
        caption="The other axes that split the model keep their recommended sizes. Data parallelism takes the rest.",
        columns=[
            "axis",
            "size",
            Column("mesh", wraps=True),
            "step",
            *PARTS,
            "bound",
            Column("source", extra=True),
        ],
        rows=rows,
        tones=tones,
    )
    yield Text(lines=list(sentences(sweep)), bullet="- ", attached=True)


def _telling_sizes(curve: Curve) -> list[int]:
    """These are the recommended size, the smallest that fits, both sides of the turn, and the largest."""
    fitting = curve.fitting
    before = [size for size in fitting if size < (curve.turns_at or 0)][-1:]
    sizes = {curve.recommended_size, fitting[0], *before, curve.turns_at or fitting[-1], fitting[-1]}
    sizes |= {fitting[len(fitting) // 2]} if len(sizes) < FEWEST_SIZES else set()
    return sorted(sizes if len(sizes) > 1 else {*sizes, min(curve.points), max(curve.points)})


def _cells(point: Candidate) -> list[Cell]:
    if not point.figures.fits:
        return [point.label, "does not fit"]
    report, parts = point.report, split_s(point)
    percents = whole_percents([parts[part] / report.step_time_s for part in PARTS])
    shares = [Number(f"{percent}%", percent / 100) for percent in percents]
    return [point.label, number(report.step_time_s, show_seconds), *shares, bound_cell(report), source_cell(point)]


def sentences(sweep: Sweep) -> Iterator[str]:
    """Yields a sentence on each turn, and one on the tokens at which FSDP would turn."""
    curves, problem = drawn_curves(sweep), sweep.problem
    chip = problem.cluster.words.chip
    yield from (turn_text(curve, chip) for curve in sorted(curves, key=lambda curve: not curve.turn))
    if fsdp := sweep.fsdp_turn:
        yield (
            f"Pure FSDP would turn communication-bound below about {whole(float(f'{fsdp.tokens_per_gpu:.2g}'))} tokens "
            f"a {chip} in a microbatch (the book: {whole(fsdp.book_tokens_per_gpu)}). "
            f"This job has {whole(problem.job.tokens / problem.gpus)} in a step."
        )


def turn_text(curve: Curve, chip: str) -> str:
    """Says where a curve turns and why, and where the book expects it to. If it does not, says how far it goes."""
    if curve.turn:
        return f"From {curve.axis}={curve.turns_at} on, {_cause(curve.turn)}.{_book(curve, chip)}"
    book = _book(curve, chip) if curve.axis in ("tp", "ep") else ""
    return f"Up to {curve.axis}={curve.fitting[-1]}, {_limit(curve, chip)}, the regime does not turn.{book}"


def _limit(curve: Curve, chip: str) -> str:
    problem = curve.points[curve.recommended_size].problem
    software = problem.trainer.title if problem.trainer else f"the {problem.stack} stack"
    return {
        "memory": "the most that fits",
        "gpus": f"which takes all the {chip}s that the other axes leave",
        "job": f"the most that the model, the batch and the number of {chip}s allow",
        "trainer": f"the most that {software} runs",
        "only": "the most that is searched under --only",
        "search": "the most that is searched unless --only asks for more",
    }[curve.limit]


def _cause(turn: Candidate) -> str:
    report = turn.report
    if held_back(turn) == "bubble":
        idle = report.time_s["bubble"] / report.step_time_s
        return f"the stages idle longer than they work, for {idle:.0%} of a step"
    return f"the step is {regime(report)}"


def _book(curve: Curve, chip: str) -> str:
    if not (limit := curve.book):
        return ""
    amount = _QUANTITIES.get(limit.quantity, f"{limit.quantity}={{}}").format(whole(limit.value), chip=chip)
    return f" The book puts the turn {limit.side} {amount} ({limit.formula.replace(' ', '')})."
