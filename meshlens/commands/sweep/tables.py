"""The heading and the tables of a sweep."""

import shlex
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from meshlens.candidates import Candidate, Problem
from meshlens.render.blocks import Cell, Column, Detail, Number, Table, Text, Tone, Words, number
from meshlens.render.report import detail, stats
from meshlens.render.words import SOURCES, counted, hardware_text, model_text, percent, zero_note
from meshlens.roofline.report import Report
from meshlens.roofline.units import GB, show_bytes, show_count, show_seconds
from meshlens.roofline.workload.layout import Layout
from meshlens.trainers.view import launch_blocks

from .ranking import Sweep

LAYOUT_COLUMNS = (
    Column("mesh"),
    Column("zero", right=True),
    Column("microbatch", "mb", right=True),
    Column("remat, and the rest", wraps=True),
)
FIGURE_COLUMNS = (
    Column("step"),
    Column("MFU"),
    Column("tokens/s", extra=True),
    Column("memory", "GB"),
    Column("fits", extra=True),
    Column("bound"),
)
SEARCH_HINT = "Filter, as in: tp>1 remat=none|full"
RUNNERS_UP = 4  # rows that the terminal lists after the ties
# The heading has these options already.
_IN_THE_HEADING = ("model", "cluster", "batch", "batch_tokens", "seq_len", "precision", "attention", "stack", "ideal")
TRADE_OFFS = 4
LESS_MEMORY = 0.8  # a trade-off is listed when it needs at most this much of the memory of the one before


class Listing(NamedTuple):
    """The rows of the ranking."""

    rows: dict[int, Candidate]  # by rank
    folded: Sequence[Candidate] = ()  # ties that share one line, under the recommended row


def folded(sweep: Sweep) -> Listing:
    """Returns the recommended row with its ties folded under it, and the rows that come next."""
    tied = set(map(id, sweep.too_close))
    leading = list(enumerate(sweep.rows, 1))[: sweep.ranked]
    others = [(rank, row) for rank, row in leading if id(row) not in tied and row is not sweep.leader]
    first = next(rank for rank, row in enumerate(sweep.rows, 1) if row is sweep.leader)
    own = [(rank, row) for rank, row in enumerate(sweep.rows, 1) if row is sweep.baseline]
    return Listing(dict([(first, sweep.leader), *sorted(dict(others[:RUNNERS_UP] + own).items())]), sweep.too_close)


def title_text(problem: Problem) -> str:
    """Says what is trained on what."""
    job = problem.job
    trained = f", training {show_count(job.trained_params)} with LoRA," if job.lora else ""
    return f"{model_text(job.model)}{trained} on {hardware_text(problem.gpus, problem.cluster)}"


def job_text(problem: Problem) -> str:
    """Says how large a step is, and what its price assumes."""
    job = problem.job
    tokens = f"{show_count(job.tokens)} tokens, {job.tokens / problem.gpus:,.0f} a {problem.cluster.words.chip}"
    return f"{counted(job.batch, 'sequence')} of {job.seq_len:,} tokens a step ({tokens}), {assumptions(problem)}"


def assumptions(problem: Problem) -> str:
    """Lists the precision, the stack, and whatever else is unusual."""
    job = problem.job
    unusual = (["naive attention"] if job.attention == "naive" else []) + (
        ["ideal hardware"] if problem.target.ideal else []
    )
    others = [f"--{name}={text}" for name, text in problem.options if name not in _IN_THE_HEADING]
    return ", ".join([job.precision, f"{problem.target.stack.name} stack", *unusual, *others])


def command(row: Candidate) -> str:
    """Returns the command that explains this candidate."""
    job, left_out = row.problem.job, ("batch_tokens", "only")
    options = {name: text for name, text in row.problem.options if name not in left_out}
    options |= {"batch": str(job.batch), "seq_len": str(job.seq_len), "layout": row.name}
    options["compile"] = "1" if row.ledger else "0"
    return shlex.join(["meshlens", "explain", *(f"--{name}={text}" for name, text in options.items())])


def chosen(name: str, row: Candidate, *, in_full: bool = True) -> Detail:
    """Returns what a page shows of a chosen candidate: its figures and commands and, if `in_full`, its whole report."""
    failure = [f"The compile failed. {row.compile_error}"] if row.compile_error else []
    failed = Text(lines=failure, tone="warning", attached=True)
    commands = [Text(title="Command", lines=[command(row)], tone="code"), failed, *launch_blocks(row.launch)]
    if in_full:
        return detail(name, row.explained, commands)
    more = Text(lines=["That command lists its collectives, kernels and findings. With --top, this page does too."])
    return Detail(name=name, stats=stats(row.report), blocks=[commands[0], more, *commands[1:]])


def facts(row: Candidate) -> dict[str, object]:
    """Returns what a page's filter can ask of a candidate: its layout's keys, and the size of its job."""
    problem = row.problem
    job = {"gpus": problem.gpus, "batch": problem.job.batch, "seq_len": problem.job.seq_len}
    return row.layout.to_dict() | {"order": "+".join(row.layout.order), "cluster": problem.cluster.name} | job


def layout_cells(layout: Layout) -> list[str]:
    """Returns the cells under `LAYOUT_COLUMNS`. Settings that go without saying are left out."""
    settings = layout.settings()
    zero, microbatch, remat = settings.pop("zero", ""), settings.pop("microbatch"), settings.pop("remat")
    prefixes = {"schedule": "", "cp_kind": "", "virtual": "v="}
    more = [
        key if value == "true" else prefixes.get(key, f"{key}=") + value.replace("optimizer+activations", "both")
        for key, value in settings.items()
        if (key, value) not in (("sp", "true"), ("virtual", "1"))
    ]
    return [layout.mesh_text(), zero, microbatch, " ".join([remat, *more])]


def figure_cells(report: Report) -> list[Cell]:
    """Returns the cells under `FIGURE_COLUMNS`."""
    return [
        number(report.step_time_s, show_seconds),
        number(report.mfu, percent),
        number(report.tokens_per_s, show_count),
        _memory(report.memory_bytes, "!" if not report.fits else ("~" if report.fit == "tight" else "")),
        report.fit,
        bound_cell(report),
    ]


def bound_text(report: Report) -> str:
    """Says in one word what bounds a step."""
    if report.bound_axis:
        return f"comm:{report.bound_axis}"
    return f"{report.bound}+{report.waits_on}" if report.waits_on else report.bound


def bound_cell(report: Report) -> Words:
    """Returns the cell that says what bounds a step."""
    waits = f", but waits on {report.waits_on}" if report.waits_on else ""
    return Words(
        f"communication on {report.bound_axis}" if report.bound_axis else report.bound + waits, bound_text(report)
    )


def source_cell(row: Candidate) -> Words:
    """Returns the cell that says where a candidate's counts come from."""
    source = "MaxText's own program" if row.verified else SOURCES[row.report.source]
    return Words(f"{source}*" if row.compile_error else source, source_text(row))


def source_text(row: Candidate) -> str:
    """Says in one word where a candidate's counts come from. A star marks a compile that failed."""
    if row.verified:
        return "MaxText"
    return "compiled" if row.ledger else "formula*" if row.compile_error else "formula"


def _memory(memory_bytes: float, mark: str = "") -> Number:
    gigabytes = f"{memory_bytes / GB:,.0f}" if memory_bytes >= 100 * GB else f"{memory_bytes / GB:.1f}"
    return Number(show_bytes(memory_bytes), memory_bytes, gigabytes + mark)


def ranking_table(sweep: Sweep, listing: Listing, title: str) -> Table:
    """Returns the table of the listed candidates. The recommended one and its ties are marked."""
    tied = set(map(id, sweep.too_close))
    rows: list[list[Cell]] = []
    tones: dict[int, Tone] = {}
    for at, (rank, row) in enumerate(listing.rows.items()):
        best = row is sweep.recommended
        mark = "> " if best else "= " if id(row) in tied else ""
        verdict = "recommended" if best else "tie" if mark else ""
        place = Number(str(rank), rank, f"{mark}{rank}")
        if row is sweep.baseline:  # the short table does not know the rank of a row so far down
            place, verdict = place._replace(short=f"{mark}yours"), " ".join(filter(None, ["yours", verdict]))
        rows.append([place, *layout_cells(row.layout), *figure_cells(row.report), source_cell(row), verdict])
        tones |= {at: "good"} if best else {} if row.figures.fits else {at: "bad"}
    if listing.folded:
        rows.insert(1, _fold(listing.folded))
        tones = {at + (at > 0): tone for at, tone in tones.items()} | {1: "aside"}
    return Table(
        title=title,
        caption="The best settings for each mesh. Choose a row to see it in full.",
        columns=["#", *LAYOUT_COLUMNS, *FIGURE_COLUMNS, "source", Column("verdict", extra=True)],
        rows=rows,
        tones=tones,
        facts=[] if listing.folded else list(map(facts, listing.rows.values())),
        search_hint=SEARCH_HINT,
        facets=["fits", "bound", "source", "verdict"],
        linked=True,
    )


def _fold(ties: Sequence[Candidate]) -> list[Cell]:
    times = dict.fromkeys(show_seconds(extreme(row.figures.step_time_s for row in ties)) for extreme in (min, max))
    return ["=", counted(len(ties), "tie"), "", "", " to ".join(times)]


def legend(sweep: Sweep, listing: Listing, *, short_forms: bool) -> Iterator[Text]:
    """Yields what was searched, what the table's `short_forms` mean if it has them, and which compiles failed."""
    shown = list(listing.rows.values())
    meshes, reports = sweep.found.meshes if sweep.found else len(shown), [row.report for row in shown]
    among = "to fill in the settings" if sweep.user_layouts else f"on {counted(meshes, 'mesh shape')}"
    hidden = "; --top=all lists them all" if len(shown) < meshes else ""
    keys = {
        "mb is the microbatch": True,
        "v virtual stages": any(row.layout.virtual > 1 for row in shown),
        "= too close to call": bool(sweep.too_close),
        "comm:AXIS communication-bound": any(report.bound_axis for report in reports),
        "+AXIS longer in its exposed traffic than in kernels": any(r.waits_on and not r.bound_axis for r in reports),
        "~ tight in memory": any(report.fit == "tight" and report.fits for report in reports),
        f"! over the usable {show_bytes(reports[0].capacity_bytes)}": not all(report.fits for report in reports),
    }
    lines = [f"Searched {counted(sweep.searched, 'layout')} {among}{hidden}."]
    lines += [", ".join(filter(keys.get, keys)) + "."] if short_forms else []
    zero = dict.fromkeys(zero_note(row.layout) for row in (*shown, *_much_leaner(sweep.trade_offs)))
    yield Text(lines=[*lines, *filter(None, zero)], tone="aside", attached=True)
    failed = (row for row in sweep.rows if row.compile_error)
    failures = [f"{row.label} failed to compile, and keeps its formula. {row.compile_error}" for row in failed]
    yield Text(lines=failures, tone="warning", bullet="* ", attached=True)


def trade_offs(sweep: Sweep) -> Iterator[Table]:
    """Yields the table of slower layouts that need much less memory, if there are any."""
    leaner = _much_leaner(sweep.trade_offs)
    if len(leaner) < 2:
        return
    fastest_s = leaner[0].figures.step_time_s
    rows = [
        [
            _memory(row.figures.memory_bytes),
            number(row.figures.step_time_s, show_seconds),
            number(row.figures.step_time_s / fastest_s - 1, "{:+.1%}".format) if at else "",
            *layout_cells(row.layout),
            source_text(row),
        ]
        for at, row in enumerate(leaner)
    ]
    columns = [Column("memory", "GB"), Column("step"), Column("slower"), *LAYOUT_COLUMNS, Column("source")]
    yield Table(title="Time against memory", columns=columns, rows=rows)


def _much_leaner(frontier: Sequence[Candidate]) -> list[Candidate]:
    kept = list(frontier[:1])
    for row in frontier:
        if row.figures.memory_bytes <= LESS_MEMORY * kept[-1].figures.memory_bytes:
            kept.append(row)
    return kept[:TRADE_OFFS]
