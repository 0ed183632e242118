"""The constants of TPUs and AMD's GPUs against the published runs."""

import numpy as np
import pytest

from experiments.refit.chips import TABLES, fit_architecture
from meshlens.roofline.hardware.chip import FITTED_CHIPS
from meshlens.roofline.hardware.stack import FITTED


@pytest.mark.parametrize(("name", "constants", "error"), [("tpu", 8, 0.10), ("cdna", 3, 0.20)])
def test_models_left_out_of_the_fit_are_predicted(shared, name, constants, error):
    fit = fit_architecture(name, shared / "runs", FITTED)
    assert len(TABLES[name][1]) <= constants
    assert np.mean(np.abs(np.concatenate(list(fit.left_out.values())))) < error
    for section, values in fit.constants.items():
        assert FITTED_CHIPS[name][section] == pytest.approx(values, rel=0.05), "Run python -m experiments.refit."
