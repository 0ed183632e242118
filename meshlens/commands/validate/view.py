"""The view, JSON and CSV of a `Validation`."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, replace

from meshlens.render.blocks import (
    BLUE,
    INK,
    SLATE,
    Answer,
    Axis,
    Bars,
    Block,
    Cell,
    Chart,
    ChartSeries,
    Column,
    Curves,
    Fill,
    Note,
    Notes,
    Number,
    Point,
    Stat,
    Table,
    View,
    log_axis,
    number,
    styles,
)
from meshlens.render.results import describe
from meshlens.render.words import counted, percent, signed_percent, spaced, time_unit
from meshlens.roofline.hardware.stack import STACKS
from meshlens.roofline.result import FORMAT, Json
from meshlens.roofline.units import GB, show_bytes, show_seconds

from .scores import Errors, Prediction, Summary, Validation

WORST_RUNS, UNMEASURED_RUNS, WORST_GROUPS = 8, 40, 12  # that running text lists
RANKED = 3  # runs that a group needs for its order to say something


COLUMNS = ("id", "predicted_step_time_s", "predicted_memory_bytes", "fits")
MOST_NOTES, MOST_BARS = 12, 60
BAND_PERCENT = 10  # of the dashed lines in a chart of errors


_whole_percent = "{:+.0%}".format


def families_table(validation: Validation) -> Table:
    """Returns each family's errors in step time."""
    left_out, rows = validation.left_out_errors, []
    for name, family in validation.summary.families.items():
        errors = [number(family.mean_error, percent), number(family.bias, signed_percent)]
        row: list[Cell] = [name, number(family.runs), *errors, number(family.worst_error, _whole_percent)]
        rows.append([*row, number(left_out.get(name), percent)] if left_out else row)
    columns = ["family", "runs", "mean error", "bias", "worst", *(["left out of the fit"] if left_out else [])]
    return Table(title="Error in step time", columns=columns, rows=rows)


def all_runs(validation: Validation) -> Table:
    """Returns every run, to be searched and sorted."""
    table = _runs("Runs", _worst_first(validation.runs))
    facets = ["family", "model", "stack", "GPU", "fits"]
    return replace(table, caption="The worst first.", search_hint="Search, as in: h100 tp=8", facets=facets)


def notable_runs(validation: Validation) -> Iterator[Table]:
    """Returns the worst runs, and those that have only a prediction."""
    if timed := [run for run in validation.runs if run.error is not None]:
        yield _runs("Worst runs", _worst_first(timed)[: validation.top or WORST_RUNS])
    if untimed := [run for run in validation.runs if run.error is None]:
        shown = untimed[: validation.top or UNMEASURED_RUNS]
        yield _runs(f"Runs with no measured time ({len(shown)} of {len(untimed)})", shown)


def _worst_first(runs: Sequence[Prediction]) -> list[Prediction]:
    return sorted(runs, key=lambda run: -abs(run.error or 0))


def _runs(title: str, runs: Sequence[Prediction]) -> Table:
    names = ["run", "family", "model", "stack", "GPU", "GPUs", "predicted", "measured", "error"]
    names += ["peak memory", "memory", "fits", "layout"]
    only_on_page = {"family", "stack", "peak memory", "layout"} | (
        set() if any(run.model for run in runs) else {"model"}
    )
    columns = [Column(name, extra=name in only_on_page) for name in names]
    return Table(title=title, columns=columns, rows=list(map(_cells, runs)))


def _cells(run: Prediction) -> list[Cell]:
    return [
        *(run.id, run.family, run.model, run.stack, run.gpu),
        number(run.gpus),
        number(run.predicted_step_time_s, show_seconds),
        Number("out of memory", None) if run.oom else number(run.step_time_s, show_seconds),
        number(run.error, _whole_percent),
        number(run.peak_memory_bytes, show_bytes),
        number(run.predicted_memory_bytes, show_bytes),
        ("yes" if run.fits else "no") + (", tight" if run.tight else ""),
        spaced(run.layout),
    ]


def groups_table(summary: Summary, full: bool) -> list[Table]:
    """Returns the table of how well each group was ranked, if there are any. Running text has the worst."""
    ranked = {name: order for name, order in summary.groups.items() if full or order.runs >= RANKED}
    names = sorted(ranked, key=lambda name: -ranked[name].regret)[: None if full else WORST_GROUPS]
    rows: list[list[Cell]] = [
        [name, number(order.runs), number(order.spearman, "{:.2f}".format), number(order.regret, percent)]
        for name, order in zip(names, map(ranked.__getitem__, names), strict=True)
    ]
    table = Table(
        title=f"Ranking (the worst {len(names)} groups of {len(ranked)})" if len(names) < len(ranked) else "Ranking",
        caption="A group is one job in several layouts.",
        columns=["group", "layouts", "Spearman", "our first choice is slower by"],
        rows=rows,
    )
    return [table] if rows else []


def charts(validation: Validation) -> list[Chart]:
    """Returns the errors in time and memory of each run and each family, or the predictions if nothing was measured."""
    timed = [run for run in validation.runs if run.error is not None]
    weighed = [run for run in validation.runs if run.peak_memory_bytes]
    found: list[Chart] = [_errors("Step time", timed, "step_time_s", "predicted_step_time_s")] if timed else []
    found += [_errors("Peak memory", weighed, "peak_memory_bytes", "predicted_memory_bytes")] if weighed else []
    return [*found, _families(validation.summary.families) if timed else _predictions(validation.runs[:MOST_BARS])]


def _errors(title: str, runs: Sequence[Prediction], measured: str, predicted: str) -> Curves:
    unit, size, show = ("GB", GB, show_bytes) if measured.endswith("bytes") else ("s", 1, show_seconds)
    stacks: dict[str, list[Point]] = {stack: [] for stack in STACKS}
    for run in runs:
        real, ours = getattr(run, measured), getattr(run, predicted)
        tip = f"{run.id}\nmeasured {show(real)}, predicted {show(ours)}"
        stacks.setdefault(run.stack, []).append(Point(real / size, 100 * (ours / real - 1), tip))
    x = log_axis(f"measured ({unit})", [getattr(run, measured) / size for run in runs], 1.3)
    reach = 1.1 * max(1.5 * BAND_PERCENT, *(abs(point.y) for points in stacks.values() for point in points))

    def level(error: float) -> list[Point]:
        return [Point(x.low, error), Point(x.high, error)]

    series = [
        ChartSeries("", INK, level(0), "solid"),
        ChartSeries(f"±{BAND_PERCENT}%", SLATE, level(BAND_PERCENT), "dashed"),
        ChartSeries("", SLATE, level(-BAND_PERCENT), "dashed"),
    ]
    styled = zip(stacks.items(), styles(), strict=False)
    return Curves(
        title=title,
        caption="Each point is a run, marked by its software stack. Above the line, the prediction is too high.",
        x=x,
        y=Axis("error (%)", -min(reach, 100), reach),
        series=series
        + [ChartSeries(name, color, points, marker=marker) for (name, points), (color, marker) in styled if points],
    )


def _families(families: Mapping[str, Errors]) -> Bars:
    names = sorted(families, key=lambda name: -families[name].mean_error)[:MOST_BARS]
    return Bars(
        title="Error in step time, by family",
        caption="The mean absolute error, then the bias. A positive bias is a prediction slower than the run.",
        quantity="error",
        unit="%",
        labels=[f"{name} ({families[name].runs})" for name in names],
        fills=[Fill("mean absolute error", BLUE, [100 * families[name].mean_error for name in names])],
        totals=[f"{percent(families[name].mean_error)}, {signed_percent(families[name].bias)}" for name in names],
        wide=True,
    )


def _predictions(runs: Sequence[Prediction]) -> Bars:
    times_s = [run.predicted_step_time_s for run in runs]
    unit, unit_s = time_unit(times_s)
    fill = Fill("predicted", BLUE, [seconds / unit_s for seconds in times_s])
    labels, totals = [run.id for run in runs], list(map(show_seconds, times_s))
    return Bars(
        title="Predicted step time",
        quantity="step time",
        unit=unit,
        labels=labels,
        fills=[fill],
        totals=totals,
        wide=True,
    )


def document(validation: Validation) -> Json:
    """Returns the runs, the skipped rows and the scores."""
    skipped = [row._asdict() for row in validation.skipped]
    return {"format": FORMAT, "runs": validation.runs, "skipped": skipped, "summary": validation.summary}


def rows(validation: Validation) -> Iterator[Json]:
    """Returns a row for each run."""
    for run in validation.runs:
        row = asdict(run) | {"notes": " ".join(run.notes)}
        low_s, high_s = run.predicted_step_time_range_s
        del row["predicted_step_time_range_s"]
        yield row | {"predicted_step_time_low_s": low_s, "predicted_step_time_high_s": high_s}


def view(validation: Validation, full: bool) -> View:
    """Describes the errors by family, the runs and the rankings. Only the `full` view has charts and every run."""
    summary, figure = validation.summary, list[Chart]()
    if full:
        figure = charts(validation)
    families = [families_table(validation)] if summary.families else []
    runs = [all_runs(validation)] if full else notable_runs(validation)
    blocks: list[Block] = [*figure, *families, *runs, *groups_table(summary, full)]
    if full and validation.skipped:
        skipped = [Note(f"line {row.line}", row.reason, row.id) for row in validation.skipped]
        blocks.append(Notes(title="Rows that were skipped", notes=skipped))
    return View(
        command="validate",
        title="Predictions against measured runs",
        subtitle=f"{summary.runs:,} predicted · {summary.measured:,} with a measured step time",
        answer=list(_conclusions(validation)),
        stats=_stats(summary),
        blocks=[*blocks, Answer(tone="plain", bullet="")],
        figure=figure,
    )


def asides(validation: Validation) -> Iterator[str]:
    """Says which rows were skipped, and gives the commonest notes on the others."""
    for row in validation.skipped:
        yield f"Skipped line {row.line} ({row.id}): {row.reason}"
    noted = Counter(note for run in validation.runs for note in run.notes)
    for note, count in noted.most_common(MOST_NOTES):
        first = next(run.id for run in validation.runs if note in run.notes)
        others = f" and {count - 1:,} more" if count > 1 else ""
        yield f"Note on {first}{others}: {note}"
    if len(noted) > MOST_NOTES:
        yield "--format=json has the other notes."


def _conclusions(validation: Validation) -> Iterator[str]:
    summary, skipped = validation.summary, len(validation.skipped)
    bad_rows = f" and skipped {counted(skipped, 'bad row')}" if skipped else ""
    predicted = f"Predicted {counted(summary.runs, 'run')}{bad_rows}."
    if summary.measured:
        by_family, by_run = percent(summary.family_mean_error), percent(summary.mean_error)
        yield f"{predicted} The mean error is {by_family} over families and {by_run} over runs."
        yield f"{summary.in_range:.0%} of the measured times lie in their predicted range."
    else:
        yield f"{predicted} No row has a measured step time."
    if left_out := list(validation.left_out_errors.values()):
        mean = percent(sum(left_out) / len(left_out))
        yield f"The constants were fitted to these runs; with each source left out in turn the error is {mean}."
    if summary.mean_regret is not None:
        groups = counted(len(summary.groups), "group")
        yield f"Over {groups}, our first choice ran {percent(summary.mean_regret)} slower than the best, on average."
    yield from _memory_conclusions(summary)


def _memory_conclusions(summary: Summary) -> Iterator[str]:
    if summary.ran_and_fit is not None:
        yield f"Of the runs that ran, {summary.ran_and_fit:.0%} are predicted to fit."
    if summary.oom_and_refused is not None:
        refused, warned = summary.oom_and_refused, summary.oom_and_warned
        yield f"Of those that ran out of memory, {refused:.0%} are called unfit, and {warned:.0%} unfit or tight."
    if summary.wrong_and_tight is not None:
        yield f"Of the wrong answers on what fits, {summary.wrong_and_tight:.0%} were called tight."
    for family, error in summary.memory_errors.items():
        yield f"Peak memory is off by {percent(error)} on {family}."


def _stats(summary: Summary) -> list[Stat]:
    shares = [
        ("Error by family", summary.family_mean_error, "mean absolute, in step time"),
        ("Error by run", summary.mean_error, "mean absolute, in step time"),
        ("First choice", summary.mean_regret, "slower than the best of its group"),
        ("Predicted to fit", summary.ran_and_fit, "of the runs that ran"),
        ("Predicted not to fit", summary.oom_and_refused, "of those that ran out of memory"),
    ]
    return [Stat(label, percent(share), note) for label, share, note in shares if share is not None]


describe(Validation, view=view, document=document, rows=rows, columns=COLUMNS)
