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
from experiments.refit.__main__ import refit
from experiments.refit.constants import ALL
from experiments.refit.ranges import BLIND, Confidence
from experiments.refit.training import Study
from meshlens.commands.validate.runs import PUBLISHED, read_published
from meshlens.commands.validate.scores import by, is_in_range, spearman, summarize
from meshlens.roofline.fitting import Measurements, PriceBatch, Prior, covering_range, fit_times
from meshlens.roofline.hardware.stack import FITTED


@pytest.fixture(scope="module")
def published():
    return meshlens.validate()


@pytest.fixture(scope="module")
def runs():
    return read_published()


def test_step_time(published):
    summary = published.summary
    assert summary.runs == 343
    assert summary.family_mean_error < 0.07
    assert summary.stacks["jax"].mean_error < 0.06
    assert summary.families["korthikanti22"].mean_error < 0.04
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
    assert max(errors.mean_error for errors in summary.families.values() if errors.runs >= 5) < 0.2
    assert summary.mean_regret < regret
    assert summary.fits_right > 0.95
    timed = by("family", (run for run in left_out if run.step_time_s))
    assert np.mean([np.mean(list(map(is_in_range, family))) for family in timed.values()]) > 0.8


def test_the_shipped_runs_are_predicted_with_their_source_left_out(runs):
    """It needs nothing outside the repository, so it is never skipped."""
    assert_holds_up(Confidence(Study(runs, FITTED)).left_out, mean_error=0.1, regret=0.03)


@pytest.mark.slow
def test_a_refit_to_all_runs_gives_the_shipped_constants_and_meets_the_claims(shared):
    fitted = refit(shared)
    assert_holds_up(fitted.left_out, mean_error=0.09, regret=0.03)
    for constant in ALL:
        shipped = reduce(getitem, constant.key, FITTED)
        assert reduce(getitem, constant.key, fitted.tables) == pytest.approx(shipped, rel=0.05), constant.key
    newest = [run for run in fitted.left_out if run.family in BLIND["errors"]]
    assert summarize(newest).family_mean_error < 0.14
    assert np.mean([np.sqrt(np.divide(*run.predicted_step_time_range_s[::-1])) for run in newest]) < 1.3
    assert summarize(fitted.left_out).oom_and_warned > 0.9


def test_the_manual_lists_every_fitted_constant_with_its_value():
    manual = (Path(__file__).parents[2] / "docs" / "internals" / "constants.md").read_text(encoding="utf-8")
    listed = dict(re.findall(r"(?m)^\| `([\w.-]+)` \| ([\d.e-]+) \|[^|]*\|$", manual.partition("## Measured")[0]))
    shipped = {constant.path: reduce(getitem, constant.key, FITTED) for constant in ALL}
    assert {key: float(value) for key, value in listed.items()} == pytest.approx(shipped, rel=0.01)


def test_a_batch_has_the_prices_of_its_parts(runs):
    prices = [run.setup.report().price for run in runs[::4]]
    (together,) = PriceBatch(prices).step_times_s(lambda price: (price.cluster, price.stack))
    assert together == pytest.approx([price.step_time_s for price in prices])


def test_a_sources_own_bias_cancels_in_its_differences():
    measured = Measurements([1, 2, 4, 8], ["a-1", "a-1", "b", "b"], ["x", "x", "y", "y"])
    errors = measured.comparisons(np.array([1.5, 3, 4, 8]))
    assert errors == pytest.approx([np.log(1.5)] * 2 + [0] * 10, abs=1e-8)


def test_a_fit_withstands_an_outlier_and_a_left_out_source_has_no_say_in_its_own_prediction():
    measured = Measurements([3] * 9 + [30], [f"usual-{at}" for at in range(9)] + ["odd"])
    fit = fit_times({"seconds": Prior(1, 10)}, lambda tried: tried["seconds"] * np.ones(10), measured, rounds=12)
    assert fit.constants["seconds"] == pytest.approx(3, rel=0.03)
    assert fit.left_out_s == pytest.approx([30] * 9 + [3], rel=0.01)
    assert fit.left_out["usual"]["seconds"] == pytest.approx(30, rel=0.01)


def test_a_range_is_lopsided_as_its_errors_are_and_counts_each_family_once():
    slower = Measurements([1.5] * 100 + [0.95, *[1] * 3], ["many"] * 100 + list("abcd"))
    assert covering_range(np.ones(104), slower) == pytest.approx((1 / 0.95 - 1, 0.5))


def test_rank_correlation_with_ties():
    first, second = [1, 2, 2, 5, 4], [3, 1, 4, 9, 9]
    assert spearman(first, second) == pytest.approx(spearmanr(first, second).statistic)
