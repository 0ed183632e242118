"""The view, JSON and CSV of a `Sweep`."""

from dataclasses import fields

from meshlens.candidates import Candidate, Problem, label
from meshlens.render.blocks import Answer, Block, Chart, Heading, View, remarks
from meshlens.render.progress import tell
from meshlens.render.report import cluster_document, model_document, stats
from meshlens.render.results import describe
from meshlens.render.words import counted
from meshlens.roofline.result import Json
from meshlens.roofline.search.recommendation import landmark
from meshlens.roofline.search.scores import Choice
from meshlens.roofline.workload.job import Job
from meshlens.roofline.workload.layout import KEYS
from meshlens.trainers.view import config_document, config_remarks, launch_blocks, launch_document

from . import regime_view as turns
from . import tables
from .advice import recommendation
from .ranking import DETAILED_ROWS, DRAWN_ROWS, REPORTS, Sweep
from .regime_view import regimes_document
from .tables import command

# The JSON and the CSV of a sweep.


_JOB_SETTINGS = [field.name for field in fields(Job) if field.name not in ("model", "batch", "seq_len")]
_CSV_FIGURES = ("mfu", "tokens_per_s", "memory_bytes", "fits", "missing_bytes", "bound", "bound_axis")


def problem_document(problem: Problem) -> Json:
    """Returns the keys that say what was priced."""
    job = problem.job
    return cluster_document(problem.cluster, problem.target.stack.name, problem.target.ideal, job.operands.dtype) | {
        **config_document(problem.config),
        "model": model_document(job.model) | {"trained_params": job.trained_params},
        "job": {
            "gpus": problem.gpus,
            "batch": job.batch,
            "seq_len": job.seq_len,
            "tokens": job.tokens,
            "tokens_per_gpu": job.tokens / problem.gpus,
            **{name: getattr(job, name) for name in _JOB_SETTINGS},
        },
    }


def candidate_document(row: Candidate) -> Json:
    """Returns a candidate's report, with its names and what its compile gave."""
    extras = {
        "command": command(row),
        "compile_error": row.compile_error,
        "formula_step_time_s": row.choice.step_time_s,
    }
    return {"name": row.name, "label": row.label} | row.explained.to_dict() | extras | launch_document(row.launch)


def choice_document(choice: Choice) -> Json:
    """Returns the few figures that the search has for a layout."""
    names = {"name": str(choice.layout), "label": label(choice.layout)}
    return names | {"step_time_s": choice.step_time_s, "memory_bytes": round(choice.memory_bytes), "fits": choice.fits}


def figures_document(row: Candidate) -> Json:
    """Returns the same for a candidate, with the compiler's figures where there are any."""
    return choice_document(row.figures) | {"name": row.name}


def sweep_document(sweep: Sweep, shown: dict[int, Candidate]) -> Json:
    """Returns the sweep's JSON, with a report for each candidate that is `shown`."""
    best = sweep.recommended
    reports = [
        {"rank": rank, "landmark": landmark(row.layout)} | candidate_document(row) for rank, row in shown.items()
    ]
    return problem_document(sweep.problem) | {
        "memory_margin": sweep.problem.target.memory_margin,
        "searched": sweep.searched,
        "exhaustive": True,
        "recommendation": recommendation(sweep),
        "recommended": best and best.name,
        **({"baseline": sweep.baseline.name} if sweep.baseline else {}),
        "too_close": [row.name for row in sweep.too_close],
        "fewest_gpus": sweep.fewest and sweep.fewest.layout.gpus,
        "reports": reports,
        "regimes": regimes_document(sweep),
        "frontier": [figures_document(row) | {"layout": row.layout.to_dict()} for row in sweep.trade_offs],
        "meshes": [figures_document(row) for row in sweep.every_row if not row.roomier],
    }


def csv_row(row: Candidate) -> Json:
    """Returns a candidate's figures and settings as one flat row."""
    problem, report, settings = row.problem, row.explained, row.layout.to_dict()
    low_s, high_s = report.step_time_range_s
    return {
        "model": problem.job.model.name,
        "cluster": problem.cluster.name,
        "gpus": problem.gpus,
        "batch": problem.job.batch,
        "seq_len": problem.job.seq_len,
        "layout": row.name,
        "source": report.source,
        "step_time_s": report.step_time_s,
        "step_time_low_s": low_s,
        "step_time_high_s": high_s,
        **{key: getattr(report, key) for key in _CSV_FIGURES},
        **{f"{cause}_s": seconds for cause, seconds in report.time_s.items()},
        **{key: settings[key] for key in KEYS},
        "findings": len(report.findings),
        "compile_error": row.compile_error,
        "fit": report.fit,
        "waits_on": report.waits_on,
    }


PLOTTED = 4  # charts


def rows(sweep: Sweep) -> list[Json]:
    """Returns a row for each listed layout."""
    return [{"rank": rank} | csv_row(candidate) for rank, candidate in sweep.reported_rows(REPORTS).items()]


def document(sweep: Sweep) -> Json:
    """Returns the sweep's JSON. That of a sweep that was drawn has all that its page has."""
    if not sweep.has_charts:
        return sweep_document(sweep, sweep.reported_rows(REPORTS))
    return sweep_document(sweep, sweep.reported_rows(DRAWN_ROWS)) | {"regime_map": sweep.regime_map}


def view(sweep: Sweep, full: bool, shown: dict[int, Candidate] | None = None) -> View:
    """Describes the sweep. It lists the rows that are `shown`, or else as many as there is room for."""
    shown = shown or (sweep.reported_rows(DRAWN_ROWS) if full or sweep.top or sweep.user_layouts else None)
    listing = tables.Listing(shown) if shown else tables.folded(sweep)
    detailed = sweep.top_rows(DETAILED_ROWS) if full and not sweep.top else listing.rows
    along_axes: list[Chart] = []
    charts: list[Chart] = []
    if full:
        from . import charts as drawing

        tell(f"Drawing {counted(len(listing.rows), 'layout')}...")
        along_axes, charts = drawing.curve_charts(sweep), drawing.sweep_charts(sweep, listing.rows, detailed)
    ranking = tables.ranking_table(sweep, listing, "Ranked layouts" if full else "")
    blocks: list[Block] = [Heading(), remarks(config_remarks(sweep.problem.config)), ranking]
    blocks += tables.legend(sweep, listing, short_forms=not full)
    blocks += [*turns.blocks(sweep, full), *along_axes, *(charts or tables.trade_offs(sweep))]
    blocks.append(Answer(title="Recommendation", tone="good" if sweep.recommended else "bad"))
    if sweep.recommended and not full:  # the page has it with each layout
        blocks += launch_blocks(sweep.recommended.launch)
    return View(
        command="sweep",
        title=tables.title_text(sweep.problem),
        subtitle=tables.job_text(sweep.problem),
        answer=recommendation(sweep),
        stats=stats(sweep.report),
        blocks=blocks,
        figure=[*charts[:PLOTTED], *along_axes],
        details=(
            tables.chosen(f"#{rank} {row.name}", row, in_full=rank in detailed) for rank, row in listing.rows.items()
        ),
        opens_on=next((at for at, row in enumerate(listing.rows.values()) if row is sweep.leader), 0),
    )


describe(Sweep, view=view, document=document, rows=rows)
