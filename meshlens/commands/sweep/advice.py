"""The recommendation in plain words: what to use, why, and how sure that is. Its figures are those of the table."""

from collections.abc import Iterator

from meshlens.candidates import Candidate
from meshlens.render.progress import tell
from meshlens.render.report import likely, range_basis
from meshlens.render.report_charts import placement_text
from meshlens.render.words import counted, listed, regime, whole_percents
from meshlens.roofline.io import split_settings
from meshlens.roofline.pricing.confidence import TOO_CLOSE
from meshlens.roofline.report import Report
from meshlens.roofline.search.recommendation import complexity, landmark
from meshlens.roofline.units import show_bytes, show_count, show_seconds

from .ranking import Sweep

NAMED = 3  # meshes, or causes, in one sentence
NOTABLY = 0.02  # slower, for the cause to be worth a sentence
OF_A_GAP = 0.1  # the least share of a gap for which a cause is named
NOTICEABLE = 0.005  # of a step
USUAL_TP = 8  # the tensor parallelism that a reader would try first


def recommendation(sweep: Sweep) -> list[str]:
    """Returns the verdict, and then its reasons and caveats."""
    best = sweep.recommended
    if not best:
        return list(_nothing_fits(sweep))
    sentences = [f"Use {best.name}", _forecast(best), _yours(sweep, best), _reason(sweep, best)]
    sentences += [_too_close(sweep), _where_time_goes(best), _against(sweep, best), *_caveats(sweep, best)]
    sentences.append(range_basis(best.report))
    return list(filter(None, sentences))


def _forecast(best: Candidate) -> str:
    report = best.report
    return (
        f"Expect {show_seconds(report.step_time_s)} a step ({likely(report) or 'on ideal hardware'}), "
        f"{show_count(report.tokens_per_s or 0)} tokens/s and {report.mfu:.0%} MFU, "
        f"in {show_bytes(report.memory_bytes)} of {show_bytes(report.capacity_bytes)} usable."
    )


def losses_s(report: Report) -> dict[str, float]:
    """Returns a step's seconds by cause, in words that fit a sentence."""
    times, kernels = report.time_s, zip(report.ledger.kernels, report.price.kernel_s, strict=True)
    again_s = sum(kernel.count * seconds for kernel, seconds in kernels if kernel.phase == "recompute")
    return {
        "kernels": times["compute"] - again_s,
        "recomputation": again_s,
        **{f"exposed {axis} traffic": seconds for axis, seconds in report.exposed_by_axis_s.items()},
        "the pipeline bubble": times["bubble"],
        "offloading": times["offload"],
        "kernel launches and other overhead": times["overhead"],
    }


def _reason(sweep: Sweep, best: Candidate) -> str:
    """States the clause of `recommend` that chose `best`: its speed if it has no tie, else safety, then simplicity."""
    if len(sweep.rows) == 1:
        return ""
    scaled = ", once formulas are scaled as the compiled rows were" if _drift_matters(sweep) else ""
    if not sweep.too_close:
        return f"It is the fastest layout that fits{scaled}."
    roomy = [row for row in sweep.ties if sweep.is_tight(row) == sweep.is_tight(best)]
    eligible = [row for row in roomy if bool(row.compile_error) == bool(best.compile_error)]
    conditions = ["room in memory"] if len(roomy) < len(sweep.ties) else []
    conditions += ["no failed compile"] if len(eligible) < len(roomy) else []
    among = f" with {listed(conditions)}" if conditions else ""
    as_simple = [row for row in eligible if complexity(row.layout) == complexity(best.layout)]
    if len(eligible) == 1:
        rule = "the only one"
    elif len(as_simple) == 1:
        rule = "the simplest"
    else:
        rule = "the fastest of the simplest" if len(as_simple) < len(eligible) else "the fastest"
    if sweep.problem.target.ideal:
        return f"Of {len(sweep.ties)} layouts that tie on ideal hardware, it is {rule}{among}."
    within = f"within {100 * sweep.tie_margin:.2g}% of the fastest{scaled}"
    return f"Of {len(sweep.ties)} layouts {within}, it is {rule}{among}."


def _where_time_goes(best: Candidate) -> str:
    report = best.report
    shares = {cause: seconds / report.step_time_s for cause, seconds in losses_s(report).items()}
    useful = shares.pop("kernels")
    largest = sorted(shares.items(), key=lambda item: -item[1])
    named = [(cause, share) for cause, share in largest[:NAMED] if share >= NOTICEABLE]
    rest = 1 - useful - sum(share for _, share in named)
    in_kernels, *lost, in_the_rest = whole_percents([useful, *(share for _, share in named), rest])
    losses = [f"{percent}% to {cause}" for percent, (cause, _) in zip(lost, named, strict=True) if percent]
    losses += [f"{in_the_rest}% to other causes"] if in_the_rest else []
    cause, share = largest[0]
    # The regime compares only kernels and network.
    lead = f"held back by {cause}" if share > useful and "traffic" not in cause else regime(report)
    lost_to = listed(losses or ["next to nothing"])
    return f"It is {lead}, with {in_kernels}% of a step in useful kernels. It loses {lost_to}."


def short_name(sweep: Sweep, row: Candidate) -> str:
    """Names a row by its mesh, and by the settings in which it differs from any other row of that mesh."""
    twins = [other.layout.to_dict() for other in sweep.rows if other.label == row.label]
    differing = (item for item in row.name.split(",") if len({str(twin[item.partition("=")[0]]) for twin in twins}) > 1)
    return ",".join([row.label, *differing])


def _too_close(sweep: Sweep) -> str:
    """Names the fastest of the other ties."""
    others = sweep.too_close
    if not others:
        return ""
    names = [f"{short_name(sweep, row)} ({show_seconds(row.figures.step_time_s)})" for row in others[:NAMED]]
    names += [f"{len(others) - NAMED} more"] if others[NAMED:] else []
    advice = "" if sweep.problem.target.ideal else " The model can get such a gap wrong: time a few steps of each."
    return f"Too close to call: {listed(names, '; ')}.{advice}"


def _drift_matters(sweep: Sweep) -> bool:
    """Without the scaling, the table would show other ties, or the same in another order."""
    slowest_s = sweep.rows[0].figures.step_time_s * (1 + sweep.tie_margin)
    as_shown = [row for row in sweep.rows if row.figures.fits and row.figures.step_time_s <= slowest_s]
    return list(map(id, as_shown)) != list(map(id, sweep.ties))


def _against(sweep: Sweep, best: Candidate) -> str:
    """Says what holds back the meshes that a reader would have tried first."""
    tied = set(map(id, sweep.ties))
    behind = [row for row in sweep.rows if id(row) not in tied and row is not sweep.baseline]
    plain = [row for row in behind if landmark(row.layout)]
    within_node = [row for row in plain if 1 < row.layout.tp <= min(sweep.problem.cluster.domain, USUAL_TP)]
    rivals = [row for row in plain if row.layout.tp == 1] + sorted(within_node, key=lambda row: row.layout.tp)[-1:]
    rivals = behind[:NAMED] if sweep.user_layouts else rivals or behind[:1]
    return " ".join(filter(None, (handicap(_rival_name(sweep, row), row, best) for row in rivals)))


def _yours(sweep: Sweep, best: Candidate) -> str:
    """Compares the user's own run with the recommended one, and says what to change."""
    if not (own := sweep.baseline):
        return ""
    if own is best:
        return "That is your own layout: nothing that the trainer can run is clearly faster."
    ours, theirs = (split_settings(row.name, "A layout") for row in (best, own))
    differing = [f"{key}={value}" for key, value in theirs.items() if value != ours.get(key)]
    return f"{_your_gap(own, best)} It has {listed(differing or [own.label])}."


def _your_gap(own: Candidate, best: Candidate) -> str:
    if not own.figures.fits:
        return handicap("Yours", own, best)
    gap_s = own.report.step_time_s - best.report.step_time_s
    if (slower := gap_s / best.report.step_time_s) <= TOO_CLOSE:
        return "Yours is as fast, as far as the model can tell."
    largest = sorted(_more_s(own, best).items(), key=lambda item: -item[1])[:NAMED]
    causes = [f"{show_seconds(more_s)} more in {cause}" for cause, more_s in largest if more_s >= OF_A_GAP * gap_s]
    return f"Yours is {slower:.0%} slower, because it spends {listed(causes or ['a little more everywhere'])}."


def _more_s(row: Candidate, best: Candidate) -> dict[str, float]:
    """By cause, the seconds that a step of `row` takes beyond one of `best`."""
    ours = losses_s(best.report)
    return {cause: seconds - ours.get(cause, 0) for cause, seconds in losses_s(row.report).items()}


def _rival_name(sweep: Sweep, row: Candidate) -> str:
    known_as = landmark(row.layout) or ""
    pure = known_as.startswith("pure") and row.layout.ep == 1 and not sweep.user_layouts
    return f"P{known_as[1:]}" if pure else short_name(sweep, row)


def handicap(name: str, row: Candidate, best: Candidate) -> str:
    """Says how much slower `row` is than `best`, and why, calling it `name`. A small gap gets no sentence."""
    if not row.figures.fits:
        return f"{name} does not fit, by {show_bytes(row.report.missing_bytes)}."
    ratio = row.report.step_time_s / best.report.step_time_s
    if ratio <= 1 + NOTABLY:
        return ""
    more_s = _more_s(row, best)
    bound = "is communication-bound and " if row.report.bound == "communication" != best.report.bound else ""
    traffic = [cause for cause in more_s if bound and "traffic" in cause and more_s[cause] > 0]
    cause = max(traffic or more_s, key=more_s.__getitem__)
    slower = f"takes {ratio - 1:.0%} longer" if ratio < 2 else f"takes {ratio:.1f} times as long"
    return f"{name} {bound}{slower}, with {show_seconds(more_s[cause])} more in {cause}."


def _caveats(sweep: Sweep, best: Candidate) -> Iterator[str]:
    layout, report = best.layout, best.explained
    if placed := placement_text(report):
        yield f"It lies on {placed}."
    if best.compile_error:
        yield "It failed to compile, so these figures are from formulas alone."
    elif not best.ledger and any(row.ledger for row in sweep.rows):
        yield "It was not compiled, though other rows were. Raise --compile to check it."
    if all(row is not sweep.rows[0] for row in sweep.ties):
        yield _not_first(sweep)
    if layout.pp > 1 and layout.schedule != "gpipe" and sweep.problem.stack == "jax":
        yield f"{layout.schedule} is not one SPMD program, so it needs a pipeline runtime. Plain jit runs only gpipe."
    if best.tight:
        yield _tight(sweep, best)
    if report.host_memory_bytes:
        avoidable = any(row.figures.fits and row.layout.offload == "none" for row in (*sweep.rows, *sweep.trade_offs))
        held, assumed = show_bytes(report.host_memory_bytes), show_bytes(report.cluster.host_memory_bytes)
        yield (
            f"It offloads {held} a {report.cluster.words.chip} to host memory, where {assumed} is assumed to be free. "
            f"Check that{', or use --only=offload=none' if avoidable else ''}."
        )
    if report.findings:
        yield f"It has {counted(len(report.findings), 'finding')}, which `meshlens explain` shows with this --layout."


def _tight(sweep: Sweep, best: Candidate) -> str:
    report = best.report
    spare = show_bytes(report.capacity_bytes - report.memory_bytes)
    warning = f"Memory is tight: it has {spare} to spare, and real runs have needed that much more than predicted."
    if not (safe := sweep.fallback):
        return warning
    return f"{warning} If it does not fit, use {safe.name}, at {show_seconds(safe.figures.step_time_s)} a step."


def _not_first(sweep: Sweep) -> str:
    drift = sweep.compiled_ratio - 1
    return (
        f"{short_name(sweep, sweep.rows[0])} ranks first in the table, but the compiled steps came out "
        f"{abs(drift):.0%} {'slower' if drift > 0 else 'faster'} than their formulas. Raise --compile to check it."
    )


def _nothing_fits(sweep: Sweep) -> Iterator[str]:
    problem, closest = sweep.problem, sweep.rows[0]
    report, chip = closest.report, problem.cluster.words.chip
    tell(f"Nothing fits. Looking for the fewest {chip}s that would do...")
    largest = max(report.memory, key=report.memory.__getitem__)
    subject = "None of these layouts" if sweep.user_layouts else "Nothing"
    yield f"{subject} fits on {problem.gpus:,} × {problem.cluster.gpu.name}."
    yield (
        f"The closest is {closest.name}, which needs {show_bytes(report.memory_bytes)} a {chip}: "
        f"{show_bytes(report.missing_bytes)} too much. The largest part is {largest}, at "
        f"{show_bytes(report.memory[largest])}."
    )
    if margin := problem.target.memory_margin:
        yield f"That keeps {margin:.0%} of memory free, as --memory_margin asks."
    if not (fewest := sweep.fewest):
        yield f"More {chip}s do not help this job either. Try a shorter --seq_len, a larger --batch or a looser --only."
        return
    gpus = fewest.layout.gpus
    lead = "Another layout fits on" if gpus == problem.gpus else f"The fewest {chip}s that would do are"
    yield f"{lead} {gpus:,}: {problem.name(fewest.layout)}, at {show_seconds(fewest.step_time_s)} a step."
