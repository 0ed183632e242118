"""The accuracy that the project claims, so that it cannot slip; and the parts of the fit that it rests on."""

import csv
import re
from functools import reduce
from operator import getitem
from pathlib import Path

import numpy as np
import pytest
from scipy.stats import spearmanr

import meshlens
from experiments.refit.constants import ALL
from experiments.refit.solver import Prior, constants, fit, fit_alike, stacked
from experiments.refit.training import Evidence, Study
from meshlens.commands.validate.runs import PUBLISHED, read_published
from meshlens.commands.validate.scores import by, is_in_range, spearman, summarize
from meshlens.roofline.hardware.stack import FITTED
from meshlens.roofline.pricing.step import Price


@pytest.fixture(scope="module")
def published():
    return meshlens.validate()


@pytest.fixture(scope="module")
def runs():
    return read_published()


def test_step_time(published):
    summary = published.summary
    assert summary.runs == 343
    assert summary.family_mean_error < 0.08
    assert summary.stacks["jax"].mean_error < 0.06
    assert summary.families["korthikanti22"].mean_error < 0.0365  # Calculon's error on these runs
    assert summary.mean_regret < 0.01


def test_the_largest_runs_fit_as_they_were_run(published):
    largest = [run for run in published.runs if run.family in ("llama3-paper", "deepseek-v3")]
    assert [(run.fits, abs(run.error) < 0.1) for run in largest] == [(True, True)] * 3


def test_memory(published):
    assert published.summary.memory_errors["simumax-b200"] < 0.04
    assert published.summary.memory_errors["ultrascale"] < 0.1
    assert published.summary.ran_and_fit > 0.98


def test_a_prediction_reads_no_label_or_measurement(tmp_path, published):
    with PUBLISHED.open(encoding="utf-8") as file:
        rows = list(csv.DictReader(file))[::25]
    hidden = {"id", "family", "model", "step_time_s", "peak_mem_gb", "oom", "group", "source", "assumed", "notes"}
    with (tmp_path / "blind.csv").open("w", encoding="utf-8") as file:
        writer = csv.DictWriter(file, [column for column in rows[0] if column not in hidden], extrasaction="ignore")
        writer.writeheader()
        writer.writerows(rows)
    for blind, known in zip(meshlens.validate(runs=file.name).runs, published.runs[::25], strict=False):
        assert blind.predicted_step_time_s == known.predicted_step_time_s
        assert blind.predicted_memory_bytes == known.predicted_memory_bytes


def assert_holds_up(left_out, *, mean_error, regret):
    summary = summarize(left_out)
    assert summary.family_mean_error < mean_error
    assert max(each.mean_error for each in summary.families.values() if each.runs >= 5) < 0.2
    assert summary.mean_regret < regret
    assert summary.fits_right > 0.95
    timed = by("family", (run for run in left_out if run.step_time_s))
    assert np.mean([np.mean(list(map(is_in_range, family))) for family in timed.values()]) > 0.8


def test_the_shipped_runs_are_predicted_with_their_source_left_out(runs):
    """It needs nothing outside the repository, so it is never skipped."""
    assert_holds_up(Study(runs, FITTED).left_out, mean_error=0.11, regret=0.03)


def test_a_refit_to_all_runs_gives_the_shipped_constants(shared):
    from experiments.refit.__main__ import study

    fitted = study(shared)
    assert_holds_up(fitted.left_out, mean_error=0.1, regret=0.03)
    for constant in ALL:
        shipped = reduce(getitem, constant.key, FITTED)
        assert reduce(getitem, constant.key, fitted.tables) == pytest.approx(shipped, rel=0.1), constant.key


def test_the_manual_lists_every_fitted_constant_with_its_value():
    manual = (Path(__file__).parents[2] / "docs" / "internals" / "constants.md").read_text(encoding="utf-8")
    listed = dict(re.findall(r"(?m)^\| `([\w.-]+)` \| ([\d.e-]+) \|.*\| [+-][\d.]+ \|$", manual))
    shipped = {".".join(each.key): reduce(getitem, each.key, FITTED) for each in ALL}
    assert {key: float(value) for key, value in listed.items()} == pytest.approx(shipped, rel=0.01)


def test_joined_ledgers_have_the_prices_of_their_parts(runs):
    prices = [run.setup.report().price for run in runs if run.family == "simumax-b200"]
    together = Price(stacked([price.ledger for price in prices]), prices[0].cluster, prices[0].stack)
    assert together.step_time_s == pytest.approx([price.step_time_s for price in prices])


def test_a_sources_own_bias_cancels_in_its_differences_and_leaving_it_out_removes_it(runs):
    evidence = Evidence(runs)
    biased = np.array([run.source == "ultrascale" for run in runs])
    errors = evidence.errors(evidence.measured_s * np.where(biased, 1.5, 1))
    assert errors[: len(runs)] == pytest.approx(np.log(1.5) * biased)
    assert errors[len(runs) :] == pytest.approx(0, abs=1e-12)
    assert evidence.weights() @ errors > 0
    assert evidence.weights(without="ultrascale") @ errors == 0


def test_both_solvers_recover_a_constant_despite_an_outlier():
    priors, measured = {("rate",): Prior(1, 10)}, np.array([3] * 9 + [30])
    offsets = fit(priors, {}, lambda tried: [np.log(tried["rate"] / each) for each in measured], np.ones((1, 10)), 0.01)
    assert constants(priors, offsets[0], {})["rate"] == pytest.approx(3, rel=0.01)
    weights = np.array([np.ones(10), measured == 30])
    offsets = fit_alike(priors, lambda tried: tried - np.log(measured), weights, 0.01, np.zeros((2, 1)), rounds=10)
    assert np.exp(offsets[:, 0]) == pytest.approx([3, 30], rel=0.01)


def test_rank_correlation_with_ties():
    first, second = [1, 2, 2, 5, 4], [3, 1, 4, 9, 9]
    assert spearman(first, second) == pytest.approx(spearmanr(first, second).statistic)
